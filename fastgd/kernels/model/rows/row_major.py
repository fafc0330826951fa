"""Readers of dense matrices, one row at a time."""

import numpy as np

from fastgd.kernels.model.rows.base import (
    MAX_ABS,
    SUM,
    SUM_SQUARES,
    BlockRowReader,
    RowReaderBase,
    apply_scale,
    get_row_index,
)
from fastgd.runtime.jit import Record, record
from fastgd.runtime.memory import (
    Array,
    broadcast_tile,
    lane_slice,
    load_row_indices,
    load_segment,
    load_tile,
    pad_to_lanes,
    prefetch,
)
from fastgd.runtime.simd import (
    LANES,
    Real,
    SimdIndex,
    broadcast_scalar,
    make_zero_tile,
    max_tile_columns,
    maximum,
    sum_lanes,
    sum_tile_columns,
    sum_tile_rows,
)

_PREFETCH_ELEMENTS = 768
_SEQUENTIAL_PREFETCH = 960  # Additional prefetch distance, in elements, for sequential reads.


@record
class DenseRows(RowReaderBase):
    """A matrix whose rows are each contiguous."""

    X: Array
    center: Array
    scale: Array | None

    def with_origin(self, origin: Array) -> BlockRowReader:
        return DenseRows(self.X, origin, None)

    def make_zero(self) -> Real:
        return broadcast_scalar(0.0)

    def get_positions(self, i: int) -> range:
        return range(0, self.center.size, LANES)

    def load_entry(self, i: int, j: int) -> tuple[SimdIndex, Real]:
        index = lane_slice(j)
        return index, apply_scale(
            load_segment(self.X, i, j) - self.center[index], self.scale, index
        )

    def compute_dot(self, i: int, weights: Array) -> float:
        return self.dot_and_prefetch(i, weights, i, i, True)

    def dot_and_prefetch(
        self, i: int, weights: Array, near_row: int, far_row: int, scores_only: bool
    ) -> float:
        products = broadcast_scalar(0.0)
        for j in self.get_positions(i):
            prefetch(self.X, near_row, j if scores_only else j >> 1)
            index, x = self.load_entry(i, j)
            products += x * weights[index]
        prefetch(self.X, near_row, self.X.shape[1] - 1)
        return sum_lanes(products)

    def prefetch_remainder(self, near_row: int, j: int) -> None:
        prefetch(self.X, near_row, (self.center.size + j) >> 1)

    def compute_squared_norm(self, i: int) -> float:
        squares = broadcast_scalar(0.0)
        for j in self.get_positions(i):
            x = self.load_entry(i, j)[1]
            squares += x * x
        return sum_lanes(squares)

    def update_intercept(self, weights: Array, factor: float) -> None:
        pass

    def get_prefetch_distance(self) -> int:
        return 1 + min(_PREFETCH_ELEMENTS // self.center.size, 23)

    def select_prefetch_rows(self, order: Array, order_index: int) -> tuple[int, int, int, int]:
        """Return four row indices to prefetch, from `order_index` on.

        For sequential reads they lie further ahead, possibly past the last row.
        """
        if order.size == 0:
            order_index += _SEQUENTIAL_PREFETCH // self.center.size
            return order_index, order_index + 1, order_index + 2, order_index + 3
        last = order.size - 1
        a, b = order[min(order_index, last)], order[min(order_index + 1, last)]
        return a, b, order[min(order_index + 2, last)], order[min(order_index + 3, last)]

    def prefetch_data(self, prefetch_rows: tuple[int, int, int, int], j: int) -> None:
        a, b, c, d = prefetch_rows
        prefetch(self.X, a, j)
        prefetch(self.X, b, j)
        prefetch(self.X, c, j)
        prefetch(self.X, d, j)

    # `compute_scores` prefetches the first half of a later block and `accumulate_rows` the second
    # half, which spreads the memory traffic over both.

    def compute_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array, scores_only: bool
    ) -> None:
        prefetch_start = start + max(stop - start, self.get_prefetch_distance())
        for tile_start in range(start, stop, LANES):
            order_index = prefetch_start + (
                tile_start - start if scores_only else (tile_start - start) >> 1
            )
            row_indices = load_row_indices(order, tile_start, stop)
            prefetch_rows = self.select_prefetch_rows(order, order_index)
            extra_prefetch_rows = self.select_prefetch_rows(order, order_index + 4)
            products = make_zero_tile()
            for j in range(0, self.center.size, LANES):
                index = lane_slice(j)
                self.prefetch_data(prefetch_rows, j)
                if scores_only:
                    self.prefetch_data(extra_prefetch_rows, j)
                centered = load_tile(self.X, row_indices, j) - self.center[index]
                products += centered * (apply_scale(weights[index], self.scale, index))
            out[lane_slice(tile_start - start)] = sum_tile_rows(products)
            if order.size:  # A row's end may lie on one more cache line.
                self.prefetch_data(prefetch_rows, self.X.shape[1] - 1)

    def accumulate_rows(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        prefetch_start = (
            start
            + max(stop - start, self.get_prefetch_distance())
            + (pad_to_lanes(stop - start) >> 1)
        )
        for tile_start in range(start, stop, LANES):
            row_indices = load_row_indices(order, tile_start, stop)
            prefetch_rows = self.select_prefetch_rows(
                order, prefetch_start + ((tile_start - start) >> 1)
            )
            factor = broadcast_tile(factors, tile_start - start)
            for j in range(0, self.center.size, LANES):
                index = lane_slice(j)
                self.prefetch_data(prefetch_rows, j)
                centered = load_tile(self.X, row_indices, j) - self.center[index]
                out[index] += apply_scale(sum_tile_columns(centered * factor), self.scale, index)
            if order.size:
                self.prefetch_data(prefetch_rows, self.X.shape[1] - 1)

    # Multiclass passes are compute-bound, so each loaded tile is reused for several classes.

    def compute_class_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array
    ) -> None:
        last = weights.shape[0] - 1
        for tile_start in range(start, stop, LANES):
            row_indices = load_row_indices(order, tile_start, stop)
            output_index = lane_slice(tile_start - start)
            for a in range(0, last + 1, 3):
                b, c = min(a + 1, last), min(a + 2, last)
                sum_a = sum_b = sum_c = make_zero_tile()
                for j in range(0, self.center.size, LANES):
                    index = lane_slice(j)
                    x = apply_scale(
                        load_tile(self.X, row_indices, j) - self.center[index], self.scale, index
                    )
                    sum_a = sum_a + x * weights[a][index]
                    sum_b = sum_b + x * weights[b][index]
                    sum_c = sum_c + x * weights[c][index]
                out[a][output_index] = sum_tile_rows(sum_a)
                out[b][output_index] = sum_tile_rows(sum_b)
                out[c][output_index] = sum_tile_rows(sum_c)

    def accumulate_class_rows(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        prefetch_distance = max(stop - start, self.get_prefetch_distance())
        for tile_start in range(start, stop, LANES):
            row_indices = load_row_indices(order, tile_start, stop)
            near_rows = self.select_prefetch_rows(order, tile_start + prefetch_distance)
            far_rows = self.select_prefetch_rows(order, tile_start + prefetch_distance + LANES - 4)
            for j in range(0, self.center.size, LANES):
                index = lane_slice(j)
                self.prefetch_data(near_rows, j)
                self.prefetch_data(far_rows, j)
                x = apply_scale(
                    load_tile(self.X, row_indices, j) - self.center[index], self.scale, index
                )
                for k in range(out.shape[0]):
                    out[k][index] += sum_tile_columns(
                        x * broadcast_tile(factors[k], tile_start - start)
                    )

    def accumulate_moments(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        prefetch_distance = max(LANES, self.get_prefetch_distance())
        for tile_start in range(start, stop, LANES):
            row_indices = load_row_indices(order, tile_start, stop)
            factor = broadcast_tile(factors, tile_start - start)
            near_rows = self.select_prefetch_rows(order, tile_start + prefetch_distance)
            far_rows = self.select_prefetch_rows(order, tile_start + prefetch_distance + LANES - 4)
            for j in range(0, self.center.size, LANES):
                index = lane_slice(j)
                self.prefetch_data(near_rows, j)
                self.prefetch_data(far_rows, j)
                x = apply_scale(
                    load_tile(self.X, row_indices, j) - self.center[index], self.scale, index
                )
                weighted = x * factor
                out[SUM][index] += sum_tile_columns(weighted)
                out[SUM_SQUARES][index] += sum_tile_columns(weighted * x)
                out[MAX_ABS][index] = maximum(out[MAX_ABS][index], max_tile_columns(abs(x)))

    def unpack_rows(self, order: Array, start: int, stop: int, factors: Array, out: Array) -> None:
        last = (order.size if order.size else self.X.shape[0]) - 1
        prefetch_distance = self.get_prefetch_distance()
        for order_index in range(start, stop):
            i = get_row_index(order, order_index)
            near_row = get_row_index(order, min(order_index + prefetch_distance, last))
            target, factor = out[order_index - start], factors[order_index - start]
            for j in self.get_positions(i):
                prefetch(self.X, near_row, j)
                index, x = self.load_entry(i, j)
                target[index] = x * factor


@record
class StridedRows(Record):
    """A non-contiguous matrix. It supports scoring only; other operations are faster on a copy."""

    X: Array
    center: Array
    scale: None

    def compute_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array, scores_only: bool
    ) -> None:
        column_count = self.X.shape[1]
        for order_index in range(start, stop):
            row, odd = self.X[get_row_index(order, order_index)], 0.0
            even = float(-self.center[column_count] * weights[column_count])
            for j in range(np.uint64(column_count)):
                even, odd = odd, even + (row[j] - self.center[j]) * weights[j]
            out[order_index - start] = even + odd
