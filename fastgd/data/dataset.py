"""A validated in-memory data set, and the data sets derived from it."""

from collections.abc import Callable

import numpy as np

from fastgd import costs
from fastgd.data.arrays import as_read_only
from fastgd.data.matrix import Matrix
from fastgd.data.row_passes import RowPasses
from fastgd.data.row_selection import ALL_ROWS
from fastgd.kernels.loops.passes import RowTargets
from fastgd.kernels.model.rows import RowReader
from fastgd.runtime.memory import Array


class Dataset(RowPasses):
    """The rows `row_indices` of an in-memory matrix and its targets; empty selects all rows.

    `ChunkedDataset` has the same `reduce`, `average`, `map_chunks`, `map_and_recount` and
    `sample_rows`.
    """

    is_in_memory, latency, chunk_count, label_summary = True, 0, 1, None
    clusters: tuple[Array, ...] = ()  # For each dimension, a label for each row of the matrix.
    sample_weights: Array | None = None  # `targets.weight` before class weights, if there are any.
    # Set when many fits need the same transpose.
    transpose_cache: dict[bytes, tuple[RowReader, Array]] | None = None

    def reduce[R](self, function: Callable[[Dataset], R], combine: Callable[[R, R], R]) -> R:
        return function(self)

    def average[R](self, function: Callable[[Dataset], R]) -> R:
        """Return the mean over all rows, given a `function` that computes it for one chunk."""
        return function(self)

    def map_chunks(
        self, transform: Callable[[Dataset], Dataset], column_count: int | None = None
    ) -> Dataset:
        return transform(self)

    def map_and_recount[R: Dataset | None](self, transform: Callable[[Dataset], R]) -> R:
        return transform(self)

    def take_columns(self, columns: Array) -> Dataset:
        return self.with_matrix(self.matrix.take_columns(columns, self.thread_count))

    def get_sample_weights(self) -> Array:
        """Return each selected row's weight, without any class weight."""
        weights = self.targets.weight if self.sample_weights is None else self.sample_weights
        return self.select_rows(weights) if weights.size else np.ones(self.row_count)

    def take_subset(self, indices: Array) -> Dataset:
        """Return the selected rows at `indices`. X is copied only if it is column-major."""
        rows = self.row_indices[indices] if self.row_indices.size else indices.astype(np.uint32)
        if self.matrix.is_row_major:
            return self._derive_dataset(self.matrix, self.targets, rows)
        return self.copy_rows(rows)

    def copy_rows(self, rows: Array) -> Dataset:
        """Return a copy of these `rows` of the matrix, whether or not they are selected."""
        target_arrays = (
            as_read_only(np.ascontiguousarray(array[..., rows])) if array.size else array
            for array in (self.targets.y, self.targets.weight, self.targets.offset)
        )
        matrix = self.matrix.take_rows(rows, self.thread_count)
        other = self._derive_dataset(matrix, RowTargets(*target_arrays), ALL_ROWS)
        other.clusters = tuple(labels[rows] for labels in self.clusters)
        if self.sample_weights is not None and self.sample_weights.size:
            other.sample_weights = self.sample_weights[rows]
        return other

    def drop_zero_weight_rows(self) -> Dataset:
        return (
            self
            if self.weight is None or self.weight.all()
            else self.take_subset(np.flatnonzero(self.weight))
        )

    def sample_rows(self, sample_size: int) -> Dataset:
        """Sample one row from each of `sample_size` equal strata, so sorted data is covered."""
        if sample_size >= self.row_count:
            return self
        # In column-major storage, adjacent rows share cache lines, so sample blocks of 8.
        block_rows = 1 if self.matrix.is_row_major or sample_size < costs.BLOCK_SAMPLE_ROWS else 8
        edges = (
            np.arange(sample_size // block_rows + 1)
            * (self.row_count // block_rows)
            // (sample_size // block_rows)
        )
        jitter = np.random.default_rng(0).random(sample_size // block_rows) * np.diff(edges)
        block_starts = block_rows * (edges[:-1] + jitter.astype(np.int64))
        return self.take_subset(np.add.outer(block_starts, np.arange(block_rows)).ravel())

    def to_row_major(self) -> Dataset:
        """Return the data with contiguous rows, for per-sample updates. Copies Fortran order."""
        return (
            self
            if self.matrix.is_row_major
            else self.with_matrix(self.matrix.to_row_major(self.thread_count))
        )

    def get_transpose(self, center: Array) -> tuple[RowReader, Array]:
        """Return the transpose of the selected rows minus `center`, and the work per column."""
        cache, key = {} if self.transpose_cache is None else self.transpose_cache, center.tobytes()
        if key not in cache:
            matrix = self.matrix
            matrix = (
                matrix.take_rows(self.row_indices, self.thread_count)
                if self.row_indices.size
                else matrix
            )
            cache[key] = matrix.build_transpose(center[: self.column_count], self.thread_count)
        return cache[key]

    def _derive_dataset(self, matrix: Matrix, targets: RowTargets, row_indices: Array) -> Dataset:
        other = Dataset(matrix, targets, self.thread_count, row_indices, self.lanes)
        other.clusters, other.sample_weights = self.clusters, self.sample_weights
        return other

    def with_matrix(self, matrix: Matrix) -> Dataset:
        return self._derive_dataset(matrix, self.targets, self.row_indices)

    def with_targets(self, targets: RowTargets) -> Dataset:
        return self._derive_dataset(self.matrix, targets, self.row_indices)
