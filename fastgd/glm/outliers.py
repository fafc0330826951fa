"""Detection of outliers in X so extreme that standardising would erase the other rows.

Such a value dominates its column's mean, and subtracting that mean rounds all other values to the
same number. No test in standardised coordinates can then see that the column still matters.
"""

import math
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from fastgd import costs
from fastgd.data.chunked import Combine
from fastgd.data.dataset import Dataset
from fastgd.glm.task import GLMTask
from fastgd.runtime.memory import Array

_OUTLIER_RATIO = 1e11  # An outlier's distance from the median, relative to the typical distance.
_SUSPECT_RATIO = 1e8  # A column's range, relative to 1 or to the smallest standard deviation.
_TIE_TOLERANCE = 1e-12  # Relative to the median. Closer values differ by rounding error only.
_SAMPLE_ROWS = 255
_MIN_EXAMINED_COLUMNS = 16


class Outliers(NamedTuple):
    """The columns that have extreme outliers, and the interval of each one's other values."""

    columns: Array
    low: Array
    high: Array

    def filter_columns(self, task: GLMTask) -> Outliers:
        """Return the columns whose range in `task` exceeds their interval."""
        mask = 2 * task.statistics.max_deviation[self.columns] > self.high - self.low
        return Outliers(self.columns[mask], self.low[mask], self.high[mask])

    def find_rows(self, data: Dataset) -> Array:
        """Return a mask of the rows of `data` that have an outlier."""
        values = read_columns(data, self.columns)
        return np.any((values < self.low) | (values > self.high), axis=1)


def read_columns(data: Dataset, columns: Array) -> Array:
    """Return these `columns` of the selected rows as a dense float64 array."""
    matrix, rows = data.matrix, data.copy_row_indices()
    if data.is_sparse or rows.size > _SAMPLE_ROWS:
        values = matrix.take_columns(columns, data.thread_count).get_dense_rows(rows)
    else:
        values = matrix.get_dense_rows(rows)[:, columns]
    return values.astype(float, copy=False)


def _find_suspect_columns(task: GLMTask) -> Array:
    """Screen by the column statistics alone, so that ordinary data costs no further pass."""
    std, deviation = task.statistics.std, task.statistics.max_deviation
    if not std.size:
        return np.empty(0, np.intp)
    min_std = std[std.argmin()] or std.min(where=std > 0, initial=1.0)
    thresholds: Array | float = _SUSPECT_RATIO * min(min_std, 1.0)
    if not (task.data.is_sparse or task.loss.quadratic):
        # At any scale: one row accounts for all of the variance.
        thresholds = np.minimum(thresholds, 0.999 * math.sqrt(task.data.row_count - 1) * std)
    columns = (deviation > thresholds).nonzero()[0]
    max_count = max(costs.LARGE_ENTRIES // task.data.row_count, _MIN_EXAMINED_COLUMNS)
    if columns.size > max_count:
        columns = np.sort(columns[np.argsort(deviation[columns])[-max_count:]])
    return columns


def _estimate_inlier_intervals(columns: Array, data: Dataset) -> Array:
    """Return the lower limits and the negated upper limits, so that `np.maximum` intersects."""
    # A sample would miss the values of a rare sparse column.
    values = read_columns(data if data.is_sparse else data.sample_rows(_SAMPLE_ROWS), columns)
    median = np.sort(values, axis=0)[(len(values) - 1) // 2]
    distances = np.abs(values - median)
    distances[distances <= _TIE_TOLERANCE * np.abs(median)] = np.inf
    distances.sort(axis=0)
    quartile_index = np.isfinite(distances).sum(axis=0) // 4
    radius = _OUTLIER_RATIO * distances[quartile_index, np.arange(columns.size)]
    return np.array([median - radius, -median - radius])


def find_outliers(task: GLMTask) -> Outliers | None:
    """Return the extreme outliers of `task`'s X, or None if it has none."""
    if not (columns := _find_suspect_columns(task)).size:
        return None
    low, negated_high = task.data.reduce(
        partial(_estimate_inlier_intervals, columns), cast("Combine[Array]", np.maximum)
    )
    outliers = Outliers(columns, low, -negated_high).filter_columns(task)
    return outliers if outliers.columns.size else None
