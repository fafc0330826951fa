"""The reader of sparse matrices in CSR format."""

import numpy as np

from fastgd.kernels.model.rows.base import (
    MAX_ABS,
    STORED_COUNT,
    SUM,
    SUM_SQUARES,
    BlockRowReader,
    RowReaderBase,
    apply_center,
    apply_scale,
    get_row_index,
)
from fastgd.runtime.jit import record
from fastgd.runtime.memory import Array, load_lane_indices, prefetch
from fastgd.runtime.simd import LANES, Real, SimdIndex, maximum


@record
class SparseRows(RowReaderBase):
    """A CSR matrix with unsigned indices. Only `compute_scores` supports duplicate entries.

    `center` applies to stored entries only, so it is zero in every column with an implicit zero.
    `get_positions` excludes the intercept column, whose value is `bias`.
    """

    data: Array
    indices: Array
    indptr: Array
    prefetch_length: int  # An entry count that most rows do not exceed.
    columns: int
    bias: float
    center: Array | None
    scale: Array | None

    def with_origin(self, origin: Array) -> BlockRowReader:
        return SparseRows(
            self.data,
            self.indices,
            self.indptr,
            self.prefetch_length,
            self.columns,
            0.0,
            None,
            None,
        )

    def make_zero(self) -> Real:
        return 0.0

    def get_positions(self, i: int) -> range:
        return range(np.uint64(self.indptr[i]), np.uint64(self.indptr[i + 1]))

    def load_entry(self, i: int, position: int | np.uint64) -> tuple[SimdIndex, Real]:
        j = self.indices[position]
        return j, apply_scale(apply_center(self.data[position], self.center, j), self.scale, j)

    def get_vector_positions(self, i: int) -> range:
        """Return the positions of row `i` in steps of LANES."""
        return range(np.int64(self.indptr[i]), np.int64(self.indptr[i + 1]), LANES)

    def load_entry_vector(self, i: int, position: int) -> tuple[SimdIndex, Real]:
        """Load LANES entries of row `i` and their column indices, repeating the last as padding."""
        end = np.int64(self.indptr[i + 1])
        index = load_lane_indices(self.indices, position, end)
        x = self.data[load_lane_indices(None, position, end)]
        return index, apply_scale(apply_center(x, self.center, index), self.scale, index)

    def prefetch_data(self, array: Array, i: int) -> None:
        """Prefetch row `i` of `array`, which is `data` or `indices`.

        Most rows use the same `prefetch_length`, as a branch misprediction would cost more.
        """
        row_start, entry_count = self.indptr[i], np.int64(self.indptr[i + 1] - self.indptr[i])
        for offset in range(
            0, max(int(entry_count), self.prefetch_length) + 7, 64 // array.itemsize
        ):
            prefetch(array, row_start, offset)

    def compute_dot(self, i: int, weights: Array) -> float:
        position, end, one = np.uint64(self.indptr[i]), np.uint64(self.indptr[i + 1]), np.uint64(1)
        # Two dependency chains hide the latency of the additions.
        even, odd = self.bias * weights[self.columns], 0.0
        while position + one < end:
            j, x = self.load_entry(i, position)
            next_j, next_x = self.load_entry(i, position + one)
            even, odd = even + x * weights[j], odd + next_x * weights[next_j]
            position += one + one
        if position < end:
            j, x = self.load_entry(i, position)
            even += x * weights[j]
        return even + odd

    def dot_and_prefetch(
        self, i: int, weights: Array, near_row: int, far_row: int, scores_only: bool
    ) -> float:
        prefetch(self.indptr, far_row, 0)
        # Two short prefetch bursts leave capacity to load the weights; one long burst stalls.
        self.prefetch_data(self.indices, near_row)
        score = self.compute_dot(i, weights)
        self.prefetch_data(self.data, near_row)
        return score

    def prefetch_remainder(self, near_row: int, position: int) -> None:
        pass

    def compute_squared_norm(self, i: int) -> float:
        even, odd = self.bias * self.bias, 0.0
        for position in self.get_positions(i):
            even, odd = odd, even + self.load_entry(i, position)[1] ** 2
        return even + odd

    def update_intercept(self, weights: Array, factor: float) -> None:
        weights[self.columns] += factor * self.bias

    def get_prefetch_distance(self) -> int:
        return 4

    def compute_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array, scores_only: bool
    ) -> None:
        for order_index in range(start, stop):
            if order_index + 2 * LANES < order.size:
                near_row, far_row = order[order_index + LANES], order[order_index + 2 * LANES]
                out[order_index - start] = self.dot_and_prefetch(
                    order[order_index], weights, near_row, far_row, True
                )
            else:
                out[order_index - start] = self.compute_dot(
                    get_row_index(order, order_index), weights
                )

    def accumulate_rows(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        factor_sum = 0.0
        for order_index in range(start, stop):
            i, factor = get_row_index(order, order_index), factors[order_index - start]
            factor_sum += factor
            if factor != 0.0:
                for position in self.get_positions(i):
                    j, x = self.load_entry(i, position)
                    out[j] += factor * x
        out[self.columns] += self.bias * factor_sum

    def accumulate_moments(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        for order_index in range(start, stop):
            i, factor = get_row_index(order, order_index), factors[order_index - start]
            for position in self.get_positions(i):
                j, x = self.load_entry(i, position)
                out[SUM, j] += factor * x
                out[SUM_SQUARES, j] += factor * x * x
                if out.shape[0] > MAX_ABS:
                    out[MAX_ABS, j] = maximum(out[MAX_ABS, j], abs(x))
                    out[STORED_COUNT, j] += 1.0

    def add_outer_products(
        self, order: Array, start: int, stop: int, factors: Array, panel: Array, out: Array
    ) -> None:
        """Add each product to either triangle of `out`, as `indices` may be unsorted."""
        entries, one, intercept_row = panel[0], np.uint64(1), out[self.columns]
        for order_index in range(start, stop):
            i, factor = get_row_index(order, order_index), factors[order_index - start]
            if factor == 0.0:
                continue
            row_start, row_end = np.uint64(self.indptr[i]), np.uint64(self.indptr[i + 1])
            indices = self.indices[row_start:row_end]
            entry_count = row_end - row_start
            bias = factor * self.bias
            intercept_row[self.columns] += bias * bias
            for a in range(entry_count):
                j, x = self.load_entry(i, row_start + a)
                entries[a] = x = factor * x
                intercept_row[j] += bias * x
            # Update two rows of `out` at a time, so that they share the loads of later entries.
            for a in range(np.uint64(0), entry_count - (entry_count & one), np.uint64(2)):
                first_row, second_row = out[indices[a]], out[indices[a + one]]
                x, next_x = entries[a], entries[a + one]
                first_row[indices[a]] += x * x
                for b in range(a + one, entry_count):
                    j, other_x = indices[b], entries[b]
                    first_row[j] += x * other_x
                    second_row[j] += next_x * other_x
            if entry_count & one:
                out[indices[entry_count - one], indices[entry_count - one]] += (
                    entries[entry_count - one] ** 2
                )
