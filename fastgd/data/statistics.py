"""Column means and standard deviations, from one pass that also detects NaN and infinity."""

import math
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.data.dataset import Dataset
from fastgd.data.row_passes import allocate_pass_buffer
from fastgd.kernels.loops.moments import MAX_DEVIATION, MEAN, STD, summarize_moments
from fastgd.kernels.model.rows import MAX_ABS, STORED_COUNT
from fastgd.runtime.memory import Array


class ColumnStatistics(NamedTuple):
    mean: Array
    std: Array  # The standard deviation; exactly zero for a constant column.
    max_deviation: Array  # An upper bound on abs(x - mean).
    fully_stored: Array | None  # For sparse data, a mask of the columns stored in every row.

    def take_columns(self, columns: Array) -> ColumnStatistics:
        return ColumnStatistics(*(None if array is None else array[columns] for array in self))  # type: ignore[arg-type]


def compute_statistics(data: Dataset, name: str = "X") -> ColumnStatistics:
    """Compute column statistics. Dense data is shifted by its first row to avoid cancellation."""
    column_count, matrix, fully_stored = data.column_count, data.matrix, None
    origin, summary = allocate_pass_buffer(data, data.width), np.empty((3, column_count))
    first_row = data.row_indices[0] if data.row_indices.size else 0
    if not matrix.is_sparse:
        origin[:column_count] = matrix.get_row(first_row)
    moments = data.compute_moments(origin)
    if matrix.is_sparse:
        fully_stored = moments[STORED_COUNT, :column_count] == data.row_count
    scale = np.empty(data.width)
    scale.fill(1.0)  # Faster than `np.ones`.
    is_accurate = summarize_moments(moments, origin, scale, data.total_weight, summary)
    # Fully stored columns can be shifted too.
    if not is_accurate and fully_stored is not None and fully_stored.any():
        origin[:column_count] = np.where(fully_stored, matrix.get_row(first_row), 0.0)
        moments = data.compute_moments(origin)
        is_accurate = summarize_moments(moments, origin, scale, data.total_weight, summary)
    if not is_accurate:
        # Squares overflowed or underflowed, or the first row is an outlier. Rescale and recentre.
        matrix.check_finite(name)
        max_magnitudes = moments[MAX_ABS]
        if not (max_magnitudes < 1e300).all():
            column = matrix.format_column(int(np.argmax(max_magnitudes)))
            raise ValueError(f"{column} of {name} spans more than 1e300; rescale it")
        scale[:] = np.where(max_magnitudes > 1e-300, max_magnitudes, 1.0)
        summarize_moments(
            data.compute_moments(origin, 1.0 / scale), origin, scale, data.total_weight, summary
        )
        origin[:column_count] = (
            summary[MEAN] if fully_stored is None else np.where(fully_stored, summary[MEAN], 0.0)
        )
        summarize_moments(
            data.compute_moments(origin, 1.0 / scale), origin, scale, data.total_weight, summary
        )
    return ColumnStatistics(summary[MEAN], summary[STD], summary[MAX_DEVIATION], fully_stored)


def measure_density(limit: float, data: Dataset) -> Array:
    """The weighted fraction of rows in which each column is nonzero; exact up to `limit`."""
    density, rows = np.zeros(data.column_count), data.copy_row_indices()
    weights = np.broadcast_to(data.normalized_weights, data.row_count)
    block_entries = max(costs.CACHED_ENTRIES, 8 * data.column_count)
    step = max(block_entries * data.row_count // max(data.entry_count, 1), 1)
    for start in range(0, data.row_count, step):
        budget.charge_work(block_entries)
        block = slice(start, start + step)
        density += weights[block] @ (data.matrix.values[rows[block]] != 0)
        if density.min() >= limit:
            break
    return density


def merge_statistics(
    left: ColumnStatistics, right: ColumnStatistics, right_fraction: float
) -> ColumnStatistics:
    """Combine the statistics of two row sets; `right` has `right_fraction` of the weight."""
    mean_difference, left_fraction = right.mean - left.mean, 1 - right_fraction
    within_std = np.hypot(
        math.sqrt(left_fraction) * left.std, math.sqrt(right_fraction) * right.std
    )
    std = np.hypot(within_std, math.sqrt(left_fraction * right_fraction) * mean_difference)
    max_deviation = np.maximum(
        left.max_deviation + right_fraction * np.abs(mean_difference),
        right.max_deviation + left_fraction * np.abs(mean_difference),
    )
    fully_stored = (
        None
        if left.fully_stored is None or right.fully_stored is None
        else left.fully_stored & right.fully_stored
    )
    return ColumnStatistics(
        left.mean + right_fraction * mean_difference, std, max_deviation, fully_stored
    )
