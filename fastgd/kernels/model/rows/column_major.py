"""The reader of dense matrices in Fortran order."""

import numpy as np

from fastgd.kernels.model.rows.base import MAX_ABS, SUM, SUM_SQUARES, RowReaderBase, apply_scale
from fastgd.runtime.jit import record
from fastgd.runtime.memory import Array, lane_slice, load_segment, prefetch
from fastgd.runtime.simd import (
    LANES,
    Real,
    broadcast_scalar,
    make_prefix_mask,
    max_lanes,
    maximum,
    sum_lanes,
    where,
)

_CACHED_COLUMNS = 128  # A Fortran-order block with at most this many columns stays in the cache.


@record
class DenseColumns(RowReaderBase):
    """A matrix with contiguous columns, stored transposed. It ignores `order`: full passes only."""

    X: Array
    center: Array
    scale: Array | None

    def load_centered(self, j: int, row_start: int) -> Real:
        """Load LANES centred entries of column `j`, from `row_start` on."""
        return load_segment(self.X, j, row_start) - self.center[j]

    def get_column_group(self, j: int) -> tuple[int, int, int, int]:
        """Return four column indices from `j` on, clamped to the last column."""
        last = self.X.shape[0] - 1
        return j, min(j + 1, last), min(j + 2, last), min(j + 3, last)

    def get_scaled_weight(self, weights: Array, j: int) -> Real:
        """Return the scaled weight of column `j`, or 0 if `j` is past the last column."""
        return apply_scale(weights[j], self.scale, j) if j < self.X.shape[0] else 0.0

    def add_column_sum(self, out: Array, j: int, products: Real) -> None:
        if j < self.X.shape[0]:
            out[j] += apply_scale(sum_lanes(products), self.scale, j)

    def prefetch_data(self, j: int, row_start: int) -> None:
        prefetch(self.X, j, row_start)
        prefetch(self.X, j + 1, row_start)
        prefetch(self.X, j + 2, row_start)
        prefetch(self.X, j + 3, row_start)

    def compute_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array, scores_only: bool
    ) -> None:
        column_count = self.X.shape[0]
        for r in range(0, stop - start, LANES):
            out[lane_slice(r)] = -self.center[column_count] * weights[column_count]
        for j in range(0, column_count, 4):
            a, b, c, d = self.get_column_group(j)
            weight_a = self.get_scaled_weight(weights, j)
            weight_b = self.get_scaled_weight(weights, j + 1)
            weight_c = self.get_scaled_weight(weights, j + 2)
            weight_d = self.get_scaled_weight(weights, j + 3)
            for i in range(start, stop, LANES):
                self.prefetch_data(j + 4, i)
                partial_sum = (
                    out[lane_slice(i - start)]
                    + self.load_centered(a, i) * weight_a
                    + self.load_centered(b, i) * weight_b
                )
                out[lane_slice(i - start)] = (
                    partial_sum
                    + self.load_centered(c, i) * weight_c
                    + self.load_centered(d, i) * weight_d
                )

    def accumulate_rows(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        column_count = self.X.shape[0]
        factor_sums = broadcast_scalar(0.0)
        for r in range(0, stop - start, LANES):
            factor_sums += factors[lane_slice(r)]
        out[column_count] -= apply_scale(
            sum_lanes(factor_sums) * self.center[column_count], self.scale, column_count
        )
        # Iterate in reverse, as the columns read last are still cached.
        for j in range((column_count - 1) & -4, -1, -4):
            a, b, c, d = self.get_column_group(j)
            # A narrow block is still cached, so prefetch the next block instead.
            prefetch_column, row_offset = (
                (j - 4, 0) if column_count > _CACHED_COLUMNS else (j, stop - start)
            )
            sum_a = sum_b = sum_c = sum_d = broadcast_scalar(0.0)
            for i in range(start, stop, LANES):
                self.prefetch_data(prefetch_column, i + row_offset)
                factor = factors[lane_slice(i - start)]
                sum_a = sum_a + self.load_centered(a, i) * factor
                sum_b = sum_b + self.load_centered(b, i) * factor
                sum_c = sum_c + self.load_centered(c, i) * factor
                sum_d = sum_d + self.load_centered(d, i) * factor
            self.add_column_sum(out, j, sum_a)
            self.add_column_sum(out, j + 1, sum_b)
            self.add_column_sum(out, j + 2, sum_c)
            self.add_column_sum(out, j + 3, sum_d)

    def accumulate_moments(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        for j in range(self.X.shape[0]):
            sums = squares = max_abs = broadcast_scalar(0.0)
            for r in range(0, stop - start, LANES):
                prefetch(self.X, j + 2, start + r)
                x = apply_scale(self.load_centered(j, start + r), self.scale, j)
                x = where(make_prefix_mask(stop - start - r), x, 0.0)
                sums += x * factors[lane_slice(r)]
                squares += x * factors[lane_slice(r)] * x
                max_abs = maximum(max_abs, abs(x))
            out[SUM, j] += sum_lanes(sums)
            out[SUM_SQUARES, j] += sum_lanes(squares)
            out[MAX_ABS, j] = maximum(max_lanes(max_abs), out[MAX_ABS, j])

    def unpack_rows(self, order: Array, start: int, stop: int, factors: Array, out: Array) -> None:
        column_count = self.X.shape[0]
        for j in range(column_count + 1):
            center, scale = self.center[j], apply_scale(1.0, self.scale, j)
            for r in range(stop - start):
                x = self.X[j, np.uint64(start + r)] if j < column_count else 0.0
                out[np.uint64(r), j] = (x - center) * scale * factors[np.uint64(r)]
