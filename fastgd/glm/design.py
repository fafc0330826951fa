"""The design matrix: the rows in a standardised basis, independent of loss and penalty.

theta has shape (outputs, padded columns), with the intercept in the column after the last feature.
"""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from fastgd import budget, costs
from fastgd.data.chunked import Combine, Data
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import SparseMatrix
from fastgd.data.row_selection import get_padded_width
from fastgd.data.statistics import ColumnStatistics
from fastgd.glm.basis import Basis
from fastgd.kernels.loops.objective import finalize_gram, to_weights
from fastgd.kernels.loops.passes import compute_squared_norms
from fastgd.kernels.model.rows import BlockRowReader, RowReader
from fastgd.runtime.memory import Array, allocate_aligned


class ArrowStructure(NamedTuple):
    """The block-arrowhead structure of a sparse X'X.

    No row has entries in two `one_hot_columns`, so their block is diagonal. The last of the
    `dense_columns` is the intercept. Unless `is_complete`, some columns are in neither set, and
    only their diagonal is known.
    """

    dense_columns: Array
    one_hot_columns: slice
    is_complete: bool


def _find_next_cooccurring(data: Dataset) -> Array:
    assert isinstance(data.matrix, SparseMatrix)
    return data.matrix.find_next_cooccurring()


class DesignMatrix:
    """Products with the standardised X.

    Methods that read the rows need them in memory; `GLMObjective` applies them to each chunk.
    """

    def __init__(
        self, data: Data, statistics: ColumnStatistics, intercept: bool, basis: Basis
    ) -> None:
        self.data, self.statistics, self.intercept, self.basis = data, statistics, intercept, basis
        self.column_count: int = data.column_count
        self.cached_gram: Array | None = None  # X'X over all rows, if a solver has cached it.

    @cached_property
    def dataset(self) -> Dataset:
        assert isinstance(self.data, Dataset)
        return self.data

    @cached_property
    def rows(self) -> BlockRowReader:
        return self.dataset.matrix.as_kernel_rows(self.basis.center)

    @cached_property
    def scaled_rows(self) -> BlockRowReader:
        return self.dataset.matrix.as_kernel_rows(self.basis.center, self.basis.scale)

    @cached_property
    def center(self) -> Array:
        """The total that standardisation subtracts from each column, including the intercept's."""
        return self.basis.center + self.basis.shift if self.basis.shift.size else self.basis.center

    @cached_property
    def mean_squares(self) -> Array:
        """The weighted mean square of each standardised column: the Gram matrix's diagonal."""
        statistics, squares = self.statistics, np.zeros(self.data.width)
        scale = self.basis.scale[: self.column_count]
        residual_mean = statistics.mean - self.center[: self.column_count]
        squares[: self.column_count] = (statistics.std * scale) ** 2 + (residual_mean * scale) ** 2
        squares[self.column_count] = self.intercept
        return squares

    @cached_property
    def max_magnitudes(self) -> Array:
        """An upper bound on the absolute values in each standardised column."""
        statistics, bound = self.statistics, np.ones(self.data.width)
        bound[: self.column_count] = statistics.max_deviation + np.abs(
            statistics.mean - self.center[: self.column_count]
        )
        return bound * self.basis.scale

    @cached_property
    def arrow(self) -> ArrowStructure | None:
        """The structure around the longest one-hot block, if block elimination saves work."""
        if not self.data.is_sparse or self.column_count < costs.ARROW_LABELS:
            return None
        next_cooccurring = self.data.reduce(
            _find_next_cooccurring, cast("Combine[Array]", np.minimum)
        )
        block_ends = np.minimum.accumulate(next_cooccurring[::-1])[::-1]
        block_start = int(np.argmax(block_ends - np.arange(self.column_count)))
        block_size = int(block_ends[block_start]) - block_start
        one_hot_columns = slice(block_start, block_start + block_size)
        is_other = np.ones(self.column_count + 1, bool)
        is_other[one_hot_columns], dense_count = False, self.column_count + 1 - block_size
        if dense_count * (dense_count + block_size) <= costs.MAX_HESSIAN**2:
            worthwhile = block_size >= max(costs.ARROW_LABELS, dense_count // 2)
            if worthwhile or self.data.width > costs.MAX_HESSIAN:
                return ArrowStructure(np.flatnonzero(is_other), one_hot_columns, True)
        elif self.statistics.fully_stored is not None:
            # Fully stored columns are numeric features, among which collinearity is common.
            dense_columns = np.flatnonzero(is_other & np.append(self.statistics.fully_stored, True))
            if (
                dense_columns.size > 1
                and dense_columns.size * (dense_columns.size + block_size) <= costs.MAX_HESSIAN**2
            ):
                return ArrowStructure(dense_columns, one_hot_columns, False)
        return None

    def restrict_to_columns(self, theta: Array, columns: Array) -> Array:
        """Return `theta` in the padded layout of a problem with only these `columns`."""
        restricted = np.zeros((len(theta), get_padded_width(columns.size, self.data.lanes)))
        restricted[:, : columns.size + 1] = theta[:, np.append(columns, self.column_count)]
        return restricted

    def expand_from_columns(self, restricted: Array, columns: Array) -> Array:
        """Invert `restrict_to_columns`, with zeros for the other columns."""
        theta = np.zeros((len(restricted), self.data.width))
        theta[:, np.append(columns, self.column_count)] = restricted[:, : columns.size + 1]
        return theta

    def compute_scores(self, theta: Array) -> Array:
        """Return X theta without the offset, with shape (outputs, padded rows)."""
        weights = allocate_aligned(*theta.shape)
        to_weights(theta, self.basis.scale, self.basis.shift, self.column_count, weights)
        return self.dataset.compute_scores(self.rows, weights)

    def compute_mean_row(self, factors: Array) -> Array:
        """Return X' factors: per output, the weighted mean of each row times its factor."""
        sums = self.dataset.compute_mean_row(self.rows, factors)
        if self.basis.shift.size:
            sums -= sums[:, self.column_count, None] * self.basis.shift
        return sums * self.basis.scale

    def compute_gram(self, curvatures: Array | None = None) -> Array:
        """Return the weighted mean over the rows of curvature * x x'."""
        gram, basis = self.dataset.compute_gram(self.scaled_rows, curvatures), self.basis
        scratch = np.empty((2, len(gram)))
        finalize_gram(
            gram, self.data.is_sparse, basis.shift, basis.scale, self.column_count, scratch
        )
        return gram

    def compute_squared_row_norms(self) -> Array:
        """Return the squared norm of each row, indexed by its row in the underlying matrix."""
        data, norms = self.dataset, np.zeros(self.dataset.matrix.row_count)
        slice_rows = max(1, data.row_count * costs.PASS_SLICE_WORK // data.work)
        for start in range(0, data.row_count, slice_rows):
            budget.charge_work(0)
            compute_squared_norms(
                cast("RowReader", self.scaled_rows),
                data.row_indices,
                start,
                min(start + slice_rows, data.row_count),
                norms,
            )
        return norms
