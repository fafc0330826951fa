"""Runs a traced loss over rows, as the updates of the epoch loop or as one full pass."""

from typing import NamedTuple

from fastgd.kernels.linalg.dense import clear_matrix, copy_matrix
from fastgd.runtime.calls import NULL_FUNCTION, FunctionPointer, call_function_pointer
from fastgd.runtime.denormals import flush_denormals, set_flush_flags
from fastgd.runtime.jit import Record, kernel, record
from fastgd.runtime.memory import Array

# The entries of `CompiledBatches.accumulators`, which generated code reads and writes. ERROR_CODE
# is 1 + k if index k is out of range, or -1 - k if array k is not finite.
RATE, UPDATES, LOSS, ERROR_CODE, ERROR_BATCH_START = range(5)
# For an automatically tuned step: the rule's eps, and the threshold of gradient clipping.
EPS, MAX_GRADIENT_NORM = range(5, 7)
ACCUMULATOR_COUNT = 7


class BatchRoutine(NamedTuple):
    """The generated code for one batch size, and the addresses of its buffers."""

    code: FunctionPointer  # code(addresses, accumulators, order, order size, start, stop)
    addresses: Array
    rows: int
    prologue: FunctionPointer = NULL_FUNCTION  # A Python prologue(start, stop) for each batch.


@record
class CompiledBatches(Record):
    """Generated training steps. The epoch loop uses this as both its samples and its strategy."""

    order: Array
    full_batch: BatchRoutine
    last_batch: BatchRoutine  # For a short last batch.
    accumulators: Array
    worker_count: int  # The caller must wake this many workers.

    def run_updates(
        self,
        samples: CompiledBatches,
        weights: TrainingWeights,
        counters: Array,
        start: int,
        stop: int,
        rate: float,
    ) -> float:
        accumulators = self.accumulators
        full_batches_stop = stop - (stop - start) % self.full_batch.rows
        accumulators[RATE] = rate
        accumulators[UPDATES] = counters[0].updates
        accumulators[LOSS] = 0.0
        _run_batches(self, self.full_batch, start, full_batches_stop)
        if full_batches_stop < stop:
            _run_batches(self, self.last_batch, full_batches_stop, stop)
        counters[0].updates = int(accumulators[UPDATES])
        return accumulators[LOSS]

    def accumulate_loss(self, start: int, stop: int, row_weight: float) -> float:
        """Return the total loss of rows `start:stop`.

        Accumulate any gradient times `row_weight`.
        """
        accumulators = self.accumulators
        full_batches_stop = stop - (stop - start) % self.full_batch.rows
        accumulators[RATE], accumulators[LOSS] = row_weight * self.full_batch.rows, 0.0
        _run_batches(self, self.full_batch, start, full_batches_stop)
        if full_batches_stop < stop:
            accumulators[RATE] = row_weight * self.last_batch.rows
            _run_batches(self, self.last_batch, full_batches_stop, stop)
        return accumulators[LOSS]


@kernel
def _run_batches(batches: CompiledBatches, routine: BatchRoutine, start: int, stop: int) -> None:
    order, accumulators = batches.order, batches.accumulators
    step = routine.rows if routine.prologue.callback else max(stop - start, 1)
    for first in range(start, stop, step):
        if routine.prologue.callback:
            call_function_pointer(routine.prologue, (first, first + step))
        call_function_pointer(
            routine.code, (routine.addresses, accumulators, order, order.size, first, first + step)
        )
        accumulators[UPDATES] += step // routine.rows


@kernel
def run_loss_pass(batches: CompiledBatches, start: int, stop: int, row_weight: float) -> float:
    previous_flags = flush_denormals()
    loss_sum = batches.accumulate_loss(start, stop, row_weight)
    set_flush_flags(previous_flags)
    return loss_sum


@kernel
def score_batches(batches: CompiledBatches, start: int, stop: int, means: Array) -> None:
    """Fill `means` with the loss of each batch of the rows from `start` to `stop`."""
    previous_flags, size = flush_denormals(), batches.full_batch.rows
    for index in range(means.size):
        batch_start = start + index * size
        last = min(batch_start + size, stop)
        means[index] = batches.accumulate_loss(batch_start, last, 0.0) / (last - batch_start)
    set_flush_flags(previous_flags)


@record
class TrainingWeights(Record):
    """The `WeightStore` of a user model, whose weights the generated code updates."""

    theta: Array
    average: Array
    previous: Array

    def get_weight_arrays(self) -> tuple[Array, Array, Array]:
        return self.theta, self.average, self.previous

    def compute_penalty(self) -> float:
        return 0.0

    def flush_updates(self, counters: Array) -> None:
        pass


@record
class FullPassObjective(Record):
    """The mean loss over all rows, as the objective of batch descent.

    The generated code reads `theta` and writes `gradient`.
    """

    batches: CompiledBatches
    row_count: int
    theta: Array
    gradient: Array

    def evaluate(self, theta: Array, gradient: Array) -> float:
        copy_matrix(theta, self.theta)
        clear_matrix(self.gradient)
        loss_sum = self.batches.accumulate_loss(0, self.row_count, 1.0 / self.row_count)
        copy_matrix(self.gradient, gradient)
        return loss_sum / self.row_count
