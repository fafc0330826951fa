"""Stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

Each row has a dual variable, which estimates its loss derivative, and the penalty maps the dual
variables to the weights. A step sets one row's dual variable to the loss derivative at the score
that results from that same change.
"""

from fastgd.kernels.loops.passes import RowTargets
from fastgd.kernels.model.outputs import BlockBuffers, OutputModel
from fastgd.kernels.model.penalties import Penalty
from fastgd.kernels.model.rows import DenseRows, RowReader
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, prefetch
from fastgd.runtime.parallel_for import PartitionedRange, make_job, run_parallel
from fastgd.runtime.simd import LANES, Real, SimdIndex, broadcast_scalar, sum_lanes

# The columns of `DualState.row_state`. A unit change in a row's dual variable moves the weights by
# WEIGHT_STEP * x and the row's score by SCORE_STEP. One dual variable per output follows.
WEIGHT_STEP, SCORE_STEP, DUAL_VARIABLES = range(3)


@record
class DualState(Record):
    rows: RowReader
    outputs: OutputModel
    targets: RowTargets
    penalty: Penalty
    inverse_l2: float
    row_state: Array
    buffers: Array
    # For each output, the multiple of the previous row still to be subtracted from the weights.
    pending_steps: Array
    unprojected: Array  # The weights before the proximal operator of L1 and the bounds.
    theta: Array  # The same array as `unprojected` if there is no L1 term or bound.

    def update_weight(self, k: int, index: SimdIndex, change: Real) -> Real:
        """Add `change` to the unprojected weight, and return the new weight."""
        self.unprojected[k][index] = weight = self.unprojected[k][index] + change
        if self.penalty.has_prox():
            self.theta[k][index] = weight = self.penalty.apply_prox(weight, self.inverse_l2, index)
        return weight


# Each `update_and_score` applies the `pending_steps` of `previous_row`, and writes the scores of
# row i to `buffers`.


@record
class SerialRowUpdate(Record):
    unused: float

    def update_and_score(
        self, dual: DualState, previous_row: int, i: int, near_row: int, far_row: int
    ) -> None:
        rows = dual.rows
        for k in range(dual.outputs.count_outputs()):
            pending_step = dual.pending_steps[k]
            if pending_step != 0.0:
                for position in rows.get_positions(previous_row):
                    index, x = rows.load_entry(previous_row, position)
                    dual.update_weight(k, index, -pending_step * x)
                rows.update_intercept(dual.unprojected[k], -pending_step)
                if dual.penalty.has_prox():
                    rows.update_intercept(dual.theta[k], -pending_step)
            dual.buffers[0, k, 0] = rows.dot_and_prefetch(i, dual.theta[k], near_row, far_row, True)


@inlined
def _update_column_partition(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    dual: DualState,
    previous_row: int,
    i: int,
    near_row: int,
    partial_scores: Array,
) -> None:
    rows: DenseRows = dual.rows  # type: ignore[assignment]
    for k in range(dual.outputs.count_outputs()):
        pending_step, products = dual.pending_steps[k], broadcast_scalar(0.0)
        for j in range(begin, end, LANES):
            prefetch(rows.X, near_row, j)
            index, x = rows.load_entry(previous_row, j)
            products += dual.update_weight(k, index, -pending_step * x) * rows.load_entry(i, j)[1]
        partial_scores[partition, k] = sum_lanes(products)


@kernel
def _run_column_partitions(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    run_parallel(partitioning, make_job(_update_column_partition, arguments))


@record
class ParallelRowUpdate(Record):
    """Splits the columns of long dense rows between threads, as the steps are sequential."""

    partitioning: PartitionedRange
    partial_scores: Array  # Partitions x outputs.

    def update_and_score(
        self, dual: DualState, previous_row: int, i: int, near_row: int, far_row: int
    ) -> None:
        _run_column_partitions(
            self.partitioning, (dual, previous_row, i, near_row, self.partial_scores)
        )
        for k in range(dual.outputs.count_outputs()):
            dual.buffers[0, k, 0] = 0.0
            for partition in range(self.partitioning.partition_count):
                dual.buffers[0, k, 0] += self.partial_scores[partition, k]


@kernel
def run_dual_steps(
    strategy: SerialRowUpdate | ParallelRowUpdate, dual: DualState, order: Array, gains: Array
) -> None:
    """Take one step for each row in `order`, and write its approximate dual increase to `gains`."""
    rows, outputs, targets = dual.rows, dual.outputs, dual.targets
    row_state, buffers, pending_steps = dual.row_state, dual.buffers, dual.pending_steps
    scratch = BlockBuffers(buffers[0], buffers[1], buffers[2])
    prefetch_distance, last_index = rows.get_prefetch_distance(), order.size - 1
    # The extra iteration only applies the last pending step.
    for order_index in range(order.size + 1):
        previous_row, i = order[max(order_index - 1, 0)], order[min(order_index, last_index)]
        near_row = order[min(order_index + prefetch_distance, last_index)]
        far_row = order[min(order_index + 2 * prefetch_distance + 8, last_index)]
        targets.prefetch_data(far_row)
        prefetch(row_state, far_row, 0)
        strategy.update_and_score(dual, previous_row, i, near_row, far_row)
        for k in range(outputs.count_outputs()):
            pending_steps[k] = 0.0
            scratch.scores[k, 0] += targets.offset[k, i] if targets.offset.size else 0.0
        if order_index > last_index:
            return
        outputs.solve_implicit(
            scratch, targets.y[i], row_state[i, DUAL_VARIABLES:], row_state[i, SCORE_STEP]
        )
        gains[order_index] = 0.0
        for k in range(outputs.count_outputs()):
            pending_steps[k] = pending_step = (
                scratch.derivatives[k, 0] - row_state[i, DUAL_VARIABLES + k]
            ) * row_state[i, WEIGHT_STEP]
            if pending_step != 0.0:
                gains[order_index] += (
                    pending_step
                    * pending_step
                    * row_state[i, SCORE_STEP]
                    / row_state[i, WEIGHT_STEP]
                )
                row_state[i, DUAL_VARIABLES + k] = scratch.derivatives[k, 0]
