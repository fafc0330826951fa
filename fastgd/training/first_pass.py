"""The first pass over the training rows: the objective at the start, and a random sample."""

import time

import numpy as np

from fastgd import budget, costs
from fastgd.data.batches import BlockSource, RowBlock, align_to_batches
from fastgd.data.cluster_rows import ClusterRows
from fastgd.data.sampling import RowSampler, compute_capacity, subsample_rows
from fastgd.kernels.loops.training import run_loss_pass
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.masked_values import verify_masking

_MAX_SAMPLE_ROWS = 2**15
_SECONDS_AFTER_COMPILING = 0.1
# Limits on the probe rows, for the compiled loss and for the real one.
_PROBE_WORK_DIVISOR, _MAX_PROBE_BATCHES = 4, 2048


def compute_sample_size(block: RowBlock, batch_size: int) -> int:
    """Return the row count of a random sample of rows like those of `block`."""
    return max(min(compute_capacity(block, batch_size), _MAX_SAMPLE_ROWS), 2 * batch_size)


class FirstPass:
    """Its attributes stay readable if a timeout or Ctrl-C ends `run` early."""

    sample: RowBlock  # Rows from all the blocks; the data itself if that is one block.
    block_indices: Array  # For chunks in this process: the source block of each row of `sample`.
    probe_rows: BlockSource  # A subset of `sample` on which a pass is always quick.

    def __init__(self, loss: BatchLoss, rows: BlockSource, work_budget: budget.WorkBudget) -> None:
        """`work_budget` is the budget that is active during `run`."""
        self.loss, self.rows, self._work_budget = loss, rows, work_budget
        self.total, self.row_count, self.is_complete = 0.0, 0, False

    @property
    def objective(self) -> float:
        """The mean loss of the rows read so far."""
        return self.total / self.row_count

    def estimate_objective(self, values: list[Array]) -> tuple[float, int]:
        """Return the mean loss at the start `values` and its row count, without reading more."""
        if self.row_count:
            return self.objective, self.row_count
        batch = self._select_first_batch()
        value = self.loss.python_loss.evaluate(values, batch.take_rows(batch.row_indices))
        return value, batch.size

    def _select_first_batch(self) -> RowBlock:
        block = self.rows.first_block
        return block.select_rows(np.arange(min(self.loss.batch_size, block.size)))

    def run(self, theta: Array) -> None:
        if self.is_complete:
            return
        loss, rows = self.loss, self.rows
        first_block = rows.in_memory_block or self._select_first_batch()
        # Compile first. If that passes the deadline, a small run still takes a step.
        run_loss_pass(loss.bind_batches(first_block, {"theta": theta}), 0, 0, 0.0)
        self._work_budget.deadline = max(
            self._work_budget.deadline, time.monotonic() + _SECONDS_AFTER_COMPILING
        )
        capacity = compute_sample_size(rows.first_block, loss.batch_size)
        if isinstance(rows, ClusterRows):
            self.sample, row_count = rows.draw_sample(capacity), sum(rows.data.sizes)
            self.total, self.row_count = row_count * loss.compute_mean_loss(rows, theta), row_count
        else:
            self._read_rows(theta, RowSampler(capacity, [0]))
        loss.validate_training_inputs(rows, first_block, theta)
        verify_masking(loss, rows, theta)
        self.probe_rows = BlockSource(rows.name, self._select_probe(theta))
        self.is_complete = True

    def _read_rows(self, theta: Array, sampler: RowSampler) -> None:
        loss, rows = self.loss, self.rows

        def add_to_sample(block: RowBlock) -> RowBlock:
            sampler.add_block(block)
            return block

        blocks = rows.iterate_blocks()
        for block in (
            blocks
            if rows.in_memory_block
            else align_to_batches(map(add_to_sample, blocks), loss.batch_size)
        ):
            for total, row_count in loss.sweep_slices(block, {"theta": theta}):
                self.total, self.row_count = self.total + total, self.row_count + row_count
        loss.raise_recorded_error(rows, theta)
        self.sample = rows.in_memory_block or sampler.build_block()
        self.block_indices = np.empty(0) if rows.in_memory_block else sampler.build_block_indices()

    def _select_probe(self, theta: Array) -> RowBlock:
        loss, sample = self.loss, self.sample
        work = loss.get_program(sample, theta).work
        batch_count = costs.PASS_SLICE_WORK // _PROBE_WORK_DIVISOR // work
        batch_count = min(batch_count, _MAX_SAMPLE_ROWS // loss.batch_size, _MAX_PROBE_BATCHES)
        if sample.size < self.row_count:  # A short last batch would need its own compiled code.
            batch_count = min(batch_count, sample.size // loss.batch_size)
        return subsample_rows(sample, max(batch_count, 1) * loss.batch_size)
