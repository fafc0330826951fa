"""Machine code that runs a training step on each batch in a range of rows."""

from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from fastgd.compiler.backend.executable import ENTRY_POINT, ExecutableBuilder, define_function
from fastgd.compiler.backend.plans import THREAD_POOL, emit_plan
from fastgd.compiler.backend.vectors import (
    POINTER,
    allocate_array,
    load_word,
    offset_pointer,
    store_words,
)
from fastgd.compiler.cache import cache_programs
from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.compiler.ir.graph import INT64 as INDEX_DTYPE
from fastgd.compiler.lowering.plan import CONSTANTS, WORKSPACE, Plan, plan_graph
from fastgd.compiler.programs.program import Program
from fastgd.compiler.programs.step_graph import StepProperties, build_step_graph
from fastgd.compiler.programs.step_settings import SETTINGS
from fastgd.compiler.programs.step_spec import StepSpec, list_data_regions
from fastgd.kernels.loops.training import ACCUMULATOR_COUNT
from fastgd.runtime.simd import INT64

# The code takes an array of addresses: of these regions, and then of each array of the data. After
# those come three entries of THREAD_POOL, and each array's row stride and element stride in bytes.
BUFFER_REGIONS = "theta", "mean", "mean_square", "low", "high", "gradient"
_REGIONS = *BUFFER_REGIONS, SETTINGS, WORKSPACE, CONSTANTS
_MAX_PARTITIONS, _MIN_PARTITION_ROWS = 8, 16
_MAX_COPIED_BYTES = 512


@dataclass(frozen=True)
class StepProgram:
    """Its code is `void(addresses, accumulators, order, order_size, start, stop)`."""

    program: Program
    properties: StepProperties

    @property
    def work(self) -> int:
        """Its code is vectorised, so several operations take the time of one unit of `costs`."""
        return self.program.work // 2 + 1


def _copy_to_stack(builder: ir.IRBuilder, source: ir.Value, word_count: int) -> ir.Value:
    """Return a copy, whose entries LLVM can keep in registers across the steps."""
    copy = allocate_array(builder, FLOAT64, word_count)
    cgutils.raw_memcpy(builder, copy, source, INT64(word_count), 8)
    return copy


def _emit_entry_point(executable: ExecutableBuilder, plan: Plan, spec: StepSpec) -> None:
    builder, (addresses, accumulators, order, order_size, start, stop) = define_function(
        executable.module, ENTRY_POINT, ir.VoidType(), [POINTER] * 3 + [INT64] * 3
    )
    names = [*_REGIONS, *list_data_regions(spec.formats)]
    regions = {name: load_word(builder, addresses, k, POINTER) for k, name in enumerate(names)}
    regions[THREAD_POOL] = offset_pointer(builder, addresses, 8 * len(names))
    strides = offset_pointer(builder, addresses, 8 * (len(names) + 3))
    regions["strides"] = _copy_to_stack(builder, strides, 2 * len(spec.formats))
    regions["accumulators"] = _copy_to_stack(builder, accumulators, ACCUMULATOR_COUNT)
    if plan.is_inlined and plan.constants.byte_count <= _MAX_COPIED_BYTES:
        word_count = plan.constants.byte_count // 8
        regions[CONSTANTS] = _copy_to_stack(builder, regions[CONSTANTS], word_count)
    # An empty order is the identity. It is never read, and the data may end at `stop`.
    has_order = cgutils.is_not_null(builder, order_size)
    regions["order"] = builder.select(has_order, order, addresses)
    last = builder.sub(builder.select(has_order, order_size, stop), INT64(1))
    regions["range"] = allocate_array(builder, INDEX_DTYPE, 3)
    store_words(
        builder, regions["range"], [start, last, builder.select(has_order, INT64(4), INT64(0))]
    )
    step_count = builder.udiv(builder.sub(stop, start), INT64(spec.row_count))
    emit_plan(executable, builder, plan, regions, step_count)
    cgutils.raw_memcpy(builder, accumulators, regions["accumulators"], INT64(ACCUMULATOR_COUNT), 8)
    builder.ret_void()


@cache_programs
def compile_step(trace: Trace, spec: StepSpec, target: str | None = None) -> StepProgram:
    """Compile for this machine, or for the LLVM triple `target`."""
    outputs, properties = build_step_graph(trace, spec)
    partition_limit = min(max(spec.row_count // _MIN_PARTITION_ROWS, 2), _MAX_PARTITIONS)
    plan = plan_graph(outputs, 1 << (partition_limit.bit_length() - 1))
    executable = ExecutableBuilder(target)
    _emit_entry_point(executable, plan, spec)
    return StepProgram(Program.from_plan(plan, executable.build_executable()), properties)
