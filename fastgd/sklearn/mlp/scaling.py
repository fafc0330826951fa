"""Weighted column statistics, which can be merged over chunks of rows."""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from fastgd.runtime.memory import Array

_TINY = np.finfo(float).tiny
_MAX_SCALE_RATIO = 3.0


class ColumnMoments(NamedTuple):
    """Each column's total sample weight, mean, standard deviation and range."""

    weight: Array
    mean: Array
    std: Array
    low: Array
    high: Array

    @classmethod
    def from_no_rows(cls, column_count: int) -> Self:
        return cls(*np.repeat([[0.0], [0.0], [0.0], [np.inf], [-np.inf]], column_count, axis=1))

    @classmethod
    def from_dense(cls, values: Array, sample_weight: Array) -> Self:
        """Skip each NaN. `sample_weight` is positive."""
        low = np.fmin.reduce(values, initial=np.inf)
        high = np.fmax.reduce(values, initial=-np.inf)
        is_present, fractions = ~np.isnan(values), sample_weight / sample_weight.sum()
        present_fraction = fractions @ is_present
        # Values in [0, 1] have no square that overflows, and a constant has a deviation of 0.
        origin = np.where(low <= high, low, 0.0)
        extent = np.maximum(high - origin, _TINY)
        units = np.where(is_present, (values - origin) / extent, 0.0)
        mean = fractions @ units / np.maximum(present_fraction, _TINY)
        variance = fractions @ np.square((units - mean) * is_present)
        std = extent * np.sqrt(variance / np.maximum(present_fraction, _TINY))
        return cls(sample_weight.sum() * present_fraction, origin + extent * mean, std, low, high)

    @classmethod
    def from_sparse(cls, values: csr_array, sample_weight: Array) -> Self:
        """Use only the non-zeros, about a mean of 0, so that scaling keeps the matrix sparse."""
        column_count, magnitudes = values.shape[1], np.nan_to_num(np.abs(values.data))
        weights = np.repeat(sample_weight, np.diff(values.indptr)) * (magnitudes > 0)
        weight = np.bincount(values.indices, weights, column_count).astype(float)
        largest = np.full(column_count, _TINY)
        np.maximum.at(largest, values.indices, magnitudes)
        squares = weights * np.square(magnitudes / largest[values.indices])
        total = np.bincount(values.indices, squares, column_count)
        rms = largest * np.sqrt(total / np.maximum(weight, _TINY))
        unbounded = np.full(column_count, np.inf)
        return cls(weight, np.zeros(column_count), rms, -unbounded, unbounded)

    def merge(self, other: ColumnMoments) -> ColumnMoments:
        weight = self.weight + other.weight
        fraction = other.weight / np.maximum(weight, _TINY)
        difference = other.mean - self.mean
        within = np.hypot(self.std * np.sqrt(1 - fraction), other.std * np.sqrt(fraction))
        between = difference * np.sqrt(fraction * (1 - fraction))
        mean, std = self.mean + fraction * difference, np.hypot(within, between)
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return ColumnMoments(weight, mean, std, low, high)

    def compute_scale(self) -> Array:
        """Return the divisor of each column: usually its deviation, and 1 if it is constant.

        A column that is nearly always at one end of its range, such as a rare indicator, has a tiny
        deviation, which would make outliers of its other values. Their typical size is used then.
        """
        std = np.where(self.std < _TINY, 1.0, self.std)
        margin = np.minimum(self.mean - self.low, self.high - self.mean)
        return std * np.maximum(1.0, std / np.where(margin > 0, margin, np.inf))

    def compute_shared_scale(self) -> Array:
        """Return the median deviation as the divisor of each column whose own is near it.

        The relative sizes of sparse columns are often meaningful, as in TF-IDF.
        """
        is_used = self.std >= _TINY
        median = np.median(self.std[is_used]) if is_used.any() else 1.0
        std = np.where(is_used, self.std, median)
        return np.clip(median, std / _MAX_SCALE_RATIO, std * _MAX_SCALE_RATIO)
