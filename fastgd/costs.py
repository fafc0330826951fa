"""The cost model: every size threshold at which Python code selects another code path.

The unit of work is one dense entry read, so the selection depends on the data and never on timing.
Read these as `costs.NAME` at the point of use: the tests lower them all, so that small data takes
the code paths of large data.
"""

# Work per row, per sparse entry and per multiplication. These are unit costs, not thresholds.
ROW_WORK, SPARSE_ENTRY_WORK = 16, 6
PRODUCT_WORK, SPARSE_PRODUCT_WORK = 1 / 16, 2.5


def estimate_cholesky_work(size: int) -> float:
    """Return the work of a Cholesky factorisation of a `size` x `size` matrix."""
    return size**3 / 40


# Minimum sizes at which another thread is worth its overhead
PARTITION_WORK = 100_000  # Per partition of a pass.
BATCH_PARTITION_WORK = 7000  # Per partition of one mini-batch.
BATCH_PARTITION_ROWS = 128  # Likewise, to outweigh summing the partitions' results.
CURVE_PARTITION_WORK = 15_000  # Per partition of a curve, in operations.
MULTISTART_THREAD_WORK = 200_000  # Per thread, for the starts of a function.
FOLD_THREAD_WORK = 2**19  # For folds; smaller ones only contend for the GIL.
COPY_THREAD_ENTRIES = 2**20  # Per thread, for a NumPy copy.
PARALLEL_PROGRAM_WORK = 200_000  # Of a training step, or of one evaluation of a function.
PROGRAM_PARTITION_WORK = 8_000_000  # Per partition of those, beyond two.
SDCA_PARALLEL_WIDTH = 3000  # Row width at which two SDCA threads outweigh their synchronisation.

# Maximum sizes between two returns to Python, which checks for Ctrl-C and the deadline
PASS_SLICE_WORK = 2**28  # Within one pass.
SLICE_WORK = 2**26  # Of gradient descent steps; about 30 ms.
FUNCTION_SLICE_WORK = 2**25
CHOLESKY_SLICE_ROWS = 256  # Rows of a Cholesky factor.
BACKGROUND_WORK = 2**23  # Of a factor; beyond, a call that takes dozens moves to another thread.
UPDATE_BLOCK_WORK = 2**20  # Of an uninterrupted block of stochastic updates.

# Local SGD on a cluster: the work of each worker between two averages, which must outweigh two
# round trips to the scheduler and the transfer of the optimiser's state.
ROUND_WORK, ROUND_WORK_PER_ENTRY = 2**30, 2**9

# Memory
CACHED_ENTRIES = 2**16  # Size of a slice that stays in cache while NumPy processes it.
L1_CACHE_ENTRIES = 4400  # Capacity of the L1 cache, excluding the rows being streamed.
SLICE_BYTES = 2**25  # Size of one slice of a memory map.
MAPPED_BYTES = 2**30  # `train` avoids random access to a larger memory map.
PASS_ROWS = 1024  # Rows per call of a user loss in a full pass.
SCORED_ROWS = 2**14  # Rows of a fold scored at a time, for many penalty strengths.
LARGE_ENTRIES = 2**22  # From this size, copying a dense X is expensive.
IN_PLACE_ENTRIES = 2**17  # From this size, compile for X's dtype to avoid a copy.
ORTHOGONALIZED_ENTRIES = 2**24  # Per chunk, to solve nearly collinear columns in a dense copy.
ORTHOGONALIZED_COLUMNS = 512
MAX_HESSIAN = 3072  # Coordinates; three matrices of this size take 226 MB.
CG_HISTORY_ENTRIES = 2**21  # Total size of the stored conjugate gradient directions.
MAX_FUNCTION_HESSIAN = 2048  # Variables.
START_BATCH_ENTRIES = 2**23  # Workspace size of one batch of starts.
HISTORY_ENTRIES = 2**16  # Total over all starts, subject to a minimum per start.
INT32_ENTRIES = 2**31  # From this size, a sparse matrix needs int64 row pointers.

# Setup costs that only large problems amortise
ALIGNMENT_WORK = 20_000  # Aligning buffers to cache lines.
SCORING_ENTRIES = 30_000  # Predicting with a kernel instead of NumPy.
LARGE_WORK = 2**22  # Avoiding one pass.
BLOCK_SAMPLE_ROWS = 2000  # Sampling blocks of adjacent rows of a column-major X.
ARROW_LABELS = 256  # Eliminating a categorical block from the Hessian.
CALL_WORK = 150_000  # Python overhead of one pass or one Gram matrix.
GRAM_SETUP_WORK = 100_000  # Python overhead of switching batch descent to X'X.

# Extra accuracy that only small problems can afford
TINY_ENTRIES = 2000  # Solving to full precision.
TIGHT_TOLERANCE_WORK = 2**23  # A tighter tolerance for gradient descent; a few milliseconds.
SMALL_STEP_WORK = 10**6  # An exact Hessian at every step.
REFINED_COLUMNS = 64  # Refining a tiny least-squares solution by SVD.
MAX_POLISHED_PARAMETERS = 500  # Polishing a user model's parameters after training.
TIGHT_TOLERANCE_PASS_WORK = 2**18  # A lookahead that can certify the tighter tolerance.
MIN_LOOKAHEAD_WORK = 2**24  # Lookahead budget, however small the descent's budget.

# L1 penalty
INITIAL_WORKING_SET = 128  # Columns.
ADMITTED_COLUMNS = 256  # At least this many may enter coordinate descent per step.
PATH_COLUMNS = 300  # A path with more columns uses a working set.
SPARSE_PATH_COLUMNS = 256  # On sparse rows, coordinate descent replaces it at this size.
SWEEP_WORK = 2**27  # Coordinate descent budget for one search direction.

# Compilation of user functions
STACK_BYTES = 2**15  # Total size of stack arrays, which LLVM can promote to registers.
MAX_NEST_OPERATIONS = 160  # A longer chain of operations is cut into pieces, which may be equal.
# Beyond either limit, a program calls its kernels from a table instead of inlining them.
MAX_INLINED_OPERATIONS, MAX_INLINED_WORK = 3000, 20_000
PREFETCHED_TABLE_SIZE = 2**14  # Entries of a parameter whose gathered rows are prefetched.
MAX_WORKSPACE_BYTES = 2**33
MAX_PROGRAM_CACHE_BYTES = 2**27  # On disk.
# In scalar operations. A longer tape takes LLVM seconds, so it is interpreted.
MAX_COMPILE_COST = 2000
COMPARED_POINTS = 2048  # A larger curve is checked against its trace on a sample.
BASE_COMPILE_COST = 50  # Fixed cost of any compilation.
# The limit for gradient descent, whose many steps amortise compilation.
MAX_DESCENT_COMPILE_COST = 4000
MAX_TAPE_STEPS = 2**24  # Each operation takes 32 bytes.
MAX_TAPE_VALUES = 2**25  # Each interpreted value takes 32 bytes too.
