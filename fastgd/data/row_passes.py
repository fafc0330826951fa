"""The partitioned, interruptible kernel passes that solvers make over rows in memory."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from fastgd import budget, costs
from fastgd.data.row_selection import RowSelection, get_padded_width
from fastgd.kernels.loops import passes
from fastgd.kernels.loops.objective import RowObjective, run_gradient_pass
from fastgd.kernels.model.outputs import BlockBuffers, OutputModel, calls_python
from fastgd.kernels.model.rows import MAX_ABS, BlockRowReader
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.parallel_for import PartitionedRange
from fastgd.runtime.simd import LANES
from fastgd.runtime.thread_pool import partition_range, wake_workers

_MAX_PARTITIONS = 64
_PANEL_ROWS = 96


class _HasWork(Protocol):
    work: int


def allocate_pass_buffer(data: _HasWork, *shape: int) -> Array:
    """Return zeros for a pass over `data`, aligned only if the pass is long enough to benefit."""
    return allocate_aligned(*shape) if data.work > costs.ALIGNMENT_WORK else np.zeros(shape)


class RowPasses(RowSelection):
    """The passes of a `Dataset`. Each runs one kernel over all selected rows."""

    def choose_partition_count(self, work: float, output_size: int) -> int:
        """Return the maximum partition count of a pass. Each needs an `output_size` buffer."""
        if work < 2 * costs.PARTITION_WORK:
            return 1
        max_partitions = max(2, self.entry_count // (32 * output_size))
        if not self.matrix.is_row_major:  # Short column segments are slow to read.
            max_partitions = min(max_partitions, max(2, self.row_count // self.matrix.block_rows))
        return min(
            int(work) // costs.PARTITION_WORK,
            _MAX_PARTITIONS,
            max_partitions,
            max(1, self.row_count // LANES),
        )

    def partition_rows(
        self, partition_count: int, outputs: OutputModel | None = None
    ) -> PartitionedRange:
        return partition_range(
            0, self.row_count, partition_count, 1 if calls_python(outputs) else self.thread_count
        )

    def _run_pass(
        self,
        kernel: Callable[..., None],
        work: float,
        partitioning: PartitionedRange,
        *arguments: object,
    ) -> None:
        """Run `kernel` over all rows, in slices between which Ctrl-C and the budget are checked."""
        slice_count = 1 + int(work) // costs.PASS_SLICE_WORK
        slice_rows = pad_to_lanes(-(-self.row_count // slice_count))
        for begin in range(0, self.row_count, slice_rows):
            budget.charge_work(work / slice_count + costs.CALL_WORK)
            wake_workers(partitioning.worker_count)
            end = min(begin + slice_rows, self.row_count)
            kernel(
                partitioning._replace(begin=begin, end=end) if slice_count > 1 else partitioning,
                arguments,
            )

    def compute_moments(self, center: Array, scale: Array | None = None) -> Array:
        """Return the moments of (x - center) * scale, laid out as in `kernels.model.rows`."""
        partitioning = self.partition_rows(self.choose_partition_count(self.work, 4 * self.width))
        moments = allocate_pass_buffer(self, partitioning.partition_count, 4, self.width)
        buffers = allocate_pass_buffer(self, partitioning.worker_count + 1, self.matrix.block_rows)
        self._run_pass(
            passes.run_moments_pass,
            self.work,
            partitioning,
            buffers,
            self.matrix.as_kernel_rows(center, scale),
            self.row_indices,
            self.targets,
            moments,
        )
        if partitioning.partition_count == 1:
            return moments[0]
        totals: Array = moments.sum(axis=0)
        totals[MAX_ABS] = moments[:, MAX_ABS].max(axis=0)
        return totals

    def add_gradient(self, objective: RowObjective) -> None:
        """Accumulate the gradient of `objective` over all rows."""
        work = self.work * objective.outputs.count_outputs()
        self._run_pass(run_gradient_pass, work, objective.partitioning, objective)

    def compute_scores(self, rows: BlockRowReader, weights: Array) -> Array:
        """Return the linear predictor without the offset, as outputs x padded rows."""
        output_count = weights.shape[0]
        work = self.work * output_count
        scores = np.empty((output_count, pad_to_lanes(self.row_count)))
        scores[:, self.row_count :] = 0.0
        arguments = self.matrix.block_rows, rows, self.row_indices, weights, scores
        self._run_pass(
            passes.run_scores_pass,
            work,
            self.partition_rows(self.choose_partition_count(work, 1)),
            *arguments,
        )
        return scores

    def compute_mean_row(self, rows: BlockRowReader, factors: Array) -> Array:
        """Return, for each output, the weighted mean of the rows times their `factors`."""
        weighted = np.zeros((len(factors), pad_to_lanes(self.row_count)))
        work = self.work * len(factors)
        np.multiply(
            factors[:, : self.row_count], self.normalized_weights, out=weighted[:, : self.row_count]
        )
        partitioning = self.partition_rows(
            self.choose_partition_count(work, len(factors) * self.width)
        )
        sums = allocate_pass_buffer(self, partitioning.partition_count, len(factors), self.width)
        self._run_pass(
            passes.run_sums_pass,
            work,
            partitioning,
            self.matrix.block_rows,
            rows,
            self.row_indices,
            weighted,
            sums,
        )
        return sums.sum(axis=0)

    def compute_sign_flags(self, groups: Array, group_count: int) -> Array:
        """Return groups x columns flags of the signs that occur, as in `kernels.linalg.signs`.

        `groups` assigns each row to one of `group_count` groups.
        """
        sign_flags = np.zeros((group_count, self.column_count), np.uint8)
        rows = self.copy_row_indices()
        slice_rows = max(1, self.row_count * costs.SLICE_WORK // self.work)
        for start in range(0, self.row_count, slice_rows):
            budget.charge_work(self.work * min(slice_rows / self.row_count, 1))
            self.matrix.record_signs(
                rows[start : start + slice_rows], groups[start : start + slice_rows], sign_flags
            )
        return sign_flags

    def compute_derivatives(self, outputs: OutputModel, scores: Array) -> BlockBuffers:
        """Return each row's unweighted first and second loss derivatives. Overwrites `scores`."""
        work = costs.ROW_WORK * scores.size
        scratch = BlockBuffers(scores, np.empty_like(scores), np.empty_like(scores))
        partitioning = self.partition_rows(self.choose_partition_count(work, 1), outputs)
        self._run_pass(
            passes.run_derivatives_pass,
            work,
            partitioning,
            self.row_indices,
            outputs,
            self.targets,
            scratch,
        )
        return scratch

    def estimate_gram_work(self) -> float:
        per_product = costs.SPARSE_PRODUCT_WORK if self.matrix.is_sparse else costs.PRODUCT_WORK
        return self.work + self.row_count * self.matrix.products_per_row * per_product

    def compute_row_scales(self, curvatures: Array | None) -> Array:
        """Return the row multipliers that make X'X the weighted mean of curvature * x x'."""
        if curvatures is None:
            return np.full(self.row_count, np.sqrt(self.normalized_weights))
        return np.sqrt(curvatures[: self.row_count] * self.normalized_weights)

    @property
    def panel_shape(self) -> tuple[int, int]:
        # An odd number of cache lines per row spreads a strip of the panel over all cache sets.
        return _PANEL_ROWS, (self.width + 7) // 16 * 16 + 8

    def compute_gram(self, rows: BlockRowReader, curvatures: Array | None) -> Array:
        """Return the weighted mean of curvature * x x', as the raw sum of the Gram kernel."""
        work = self.estimate_gram_work()
        # At this width, touching the memory of each partition delays Ctrl-C by half a second.
        is_wide = self.width > costs.MAX_HESSIAN
        is_brief = is_wide and work < self.width**2
        partitioning = self.partition_rows(
            1 if is_brief else self.choose_partition_count(work, self.width**2)
        )
        if is_wide:
            grams = allocate_aligned(
                partitioning.partition_count, self.width, self.width, sparse_access=True
            )
        else:
            grams = allocate_pass_buffer(self, partitioning.partition_count, self.width, self.width)
        panels = allocate_pass_buffer(self, partitioning.worker_count + 1, *self.panel_shape)
        self._run_pass(
            passes.run_gram_pass,
            work,
            partitioning,
            panels,
            rows,
            self.row_indices,
            self.compute_row_scales(curvatures),
            grams,
        )
        for partial_gram in grams[1:]:
            budget.charge_work(0)
            grams[0] += partial_gram
        budget.charge_work(0)
        return grams[0]

    def compute_arrow_gram(
        self, rows: BlockRowReader, curvatures: Array | None, dense_columns: Array, labels: slice
    ) -> Array:
        """Return the arrowhead Gram matrix of `dense_columns` and the one-hot columns `labels`.

        The layout is that of `passes.run_arrowhead_pass`.
        """
        label_count, work = labels.stop - labels.start, self.estimate_gram_work()
        dense_width = get_padded_width(dense_columns.size - 1, self.lanes)
        slots = np.full(self.column_count + 1, dense_width + label_count, np.uint32)
        slots[dense_columns] = np.arange(dense_columns.size)
        slots[labels] = dense_width + np.arange(label_count)
        partitioning = self.partition_rows(
            self.choose_partition_count(work, dense_width * (dense_width + label_count))
        )
        # Each worker's scratch row is long enough to share no cache line with the next.
        worker_count, length = partitioning.worker_count + 1, dense_width + 64
        scratch = (
            np.empty((worker_count, length), np.uint32),
            allocate_aligned(worker_count, 2, length),
        )
        sums = allocate_aligned(
            partitioning.partition_count, dense_width + label_count, dense_width + LANES
        )
        self._run_pass(
            passes.run_arrowhead_pass,
            work,
            partitioning,
            rows,
            self.row_indices,
            self.compute_row_scales(curvatures),
            slots,
            *scratch,
            sums,
        )
        return sums.sum(axis=0)[:, : dense_width + 1]
