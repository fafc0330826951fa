"""A selection of weighted rows from an in-memory matrix."""

import math
from functools import cached_property

import numpy as np

from fastgd import costs
from fastgd.data.matrix import Matrix
from fastgd.kernels.loops.passes import RowTargets
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import LANES

ALL_ROWS = np.empty(0, np.uint32)


def get_padded_width(column_count: int, lanes: int) -> int:
    """Return `column_count` + 1 (the intercept), rounded up to a multiple of `lanes`."""
    return (column_count + lanes) // lanes * lanes


class RowSelection:
    """The rows `row_indices` of a matrix and its targets, with their counts and weights."""

    def __init__(
        self,
        matrix: Matrix,
        targets: RowTargets,
        thread_count: int,
        row_indices: Array = ALL_ROWS,
        lanes: int = LANES,
    ) -> None:
        """Coefficient vectors for this data set are padded to a multiple of `lanes`."""
        self.matrix, self.targets, self.row_indices = matrix, targets, row_indices
        self.thread_count, self.lanes = thread_count, lanes
        self.row_count: int = row_indices.size or matrix.row_count
        self.column_count: int = matrix.column_count
        self.width = get_padded_width(self.column_count, lanes)
        self.entry_count = matrix.entry_count * self.row_count // matrix.row_count
        self.work = (
            self.entry_count * (costs.SPARSE_ENTRY_WORK if matrix.is_sparse else 1)
            + costs.ROW_WORK * self.row_count
        )
        self.total_weight = (
            float(self.select_rows(targets.weight).sum())
            if targets.weight.size
            else float(self.row_count)
        )

    def __sizeof__(self) -> int:
        """Return the size in bytes, which Dask uses to decide whether to move a block."""
        return (
            self.entry_count * (12 if self.is_sparse else self.matrix.values.itemsize)
            + 8 * self.row_count
        )

    @property
    def is_sparse(self) -> bool:
        return self.matrix.is_sparse

    @property
    def is_float32(self) -> bool:
        return bool(self.matrix.values.dtype == np.float32)

    def select_rows(self, row_values: Array) -> Array:
        return (
            row_values[..., self.row_indices]
            if self.row_indices.size and row_values.size
            else row_values
        )

    @cached_property
    def weight(self) -> Array | None:
        return self.select_rows(self.targets.weight) if self.targets.weight.size else None

    @property
    def weight_scale(self) -> float:
        """A power of two that brings the mean weight near 1."""
        return 2.0 ** (1 - math.frexp(self.total_weight / self.row_count)[1])

    def compute_mean(self, values: Array) -> float:
        """Return the weighted mean of `values`, which has one entry per selected row."""
        if self.weight is None:
            return float(values.sum()) / self.row_count
        return float((values * (self.weight * self.weight_scale)).sum()) / (
            self.total_weight * self.weight_scale
        )

    def copy_row_indices(self) -> Array:
        """Return the selected rows' indices as a new array."""
        return (
            self.row_indices.copy()
            if self.row_indices.size
            else np.arange(self.row_count, dtype=np.uint32)
        )

    @property
    def normalized_weights(self) -> Array | float:
        """Each row's fraction of the total sample weight."""
        return 1.0 / self.row_count if self.weight is None else self.weight / self.total_weight
