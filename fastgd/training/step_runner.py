"""The training steps over one block of rows at a time, in this process or on a worker."""

from collections.abc import Iterator
from typing import NamedTuple

from fastgd.data.batches import RowBlock
from fastgd.kernels.loops.stochastic import EpochPlan
from fastgd.kernels.loops.training import TrainingWeights
from fastgd.optimize.driver import EpochKernel
from fastgd.optimize.rate_function import RateTable
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.step_compiler import StepOptions


class StepRunner(NamedTuple):
    """Its methods update `buffers` and `counters` in place."""

    loss: BatchLoss
    buffers: dict[str, Array]  # With any bounds.
    counters: Array
    options: StepOptions
    uses_sum_reduction: bool
    plan: EpochPlan  # It must not shuffle.
    slice_rows: int

    def run_block(self, block: RowBlock, rate: float | RateTable) -> float:
        """Visit the rows of `block` in their given order. Return the sum of the losses."""
        buffers, theta = self.buffers, self.buffers["theta"]
        batches = self.loss.bind_batches(
            block, buffers, sums=self.uses_sum_reduction, **self.options
        )
        weights = TrainingWeights(theta, buffers.get("average", theta), theta)
        return EpochKernel(
            batches, batches, weights, self.plan, self.counters, batches.worker_count
        ).run_chunk(rate)

    def split_block(self, block: RowBlock) -> Iterator[RowBlock]:
        """Yield the rows of each time slice."""
        row_indices = block.get_row_indices()
        for start in range(0, block.size, self.slice_rows):
            yield block._replace(row_indices=row_indices[start : start + self.slice_rows])

    def run_slices(self, block: RowBlock, rate: float | RateTable) -> Iterator[float]:
        """`run_block`, which yields the sum of the losses of each time slice."""
        for part in self.split_block(block):
            yield self.run_block(part, rate)
