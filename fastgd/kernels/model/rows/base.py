"""The row reader protocols, and the code that all storage formats share."""

from typing import Protocol

import numpy as np

from fastgd.kernels.linalg.dense import add_panel_product
from fastgd.runtime.jit import Record, inlined
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, SimdIndex

# The rows of a `moments` array. For sparse rows, it may end after the first two.
SUM, SUM_SQUARES, MAX_ABS, STORED_COUNT = range(4)


@inlined
def get_row_index(order: Array, order_index: int) -> int:
    """Return `order[order_index]`. An empty `order` is the identity permutation."""
    return np.int64(order[order_index]) if order.size else order_index  # type: ignore[return-value]


@inlined
def apply_center(x: Real, center: Array | None, index: SimdIndex) -> Real:
    return 1.0 * x if center is None else x - center[index]


@inlined
def apply_scale(x: Real, scale: Array | None, index: SimdIndex) -> Real:
    return x if scale is None else x * scale[index]


class BlockRowReader(Protocol):
    """The block operations that full passes need from a storage format."""

    def compute_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array, scores_only: bool
    ) -> None:
        """Write each row's dot product with `weights` to `out`.

        `scores_only` means that no `accumulate_rows` follows to do half of the prefetching.
        """

    def accumulate_rows(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        """Add each row times its factor to `out`."""

    def compute_class_scores(
        self, order: Array, start: int, stop: int, weights: Array, out: Array
    ) -> None:
        """Apply `compute_scores` for each row of `weights`."""

    def accumulate_class_rows(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        """Apply `accumulate_rows` for each row of `factors`."""

    def accumulate_moments(
        self, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        """Update each column's SUM, SUM_SQUARES, MAX_ABS and STORED_COUNT in `out`."""

    def add_outer_products(
        self, order: Array, start: int, stop: int, factors: Array, panel: Array, out: Array
    ) -> None:
        """Add the outer product of each row times its factor to `out`. `panel` is scratch space."""


class RowReader(BlockRowReader, Protocol):
    """The additional single-row operations that per-sample updates need."""

    def with_origin(self, origin: Array) -> BlockRowReader:
        """Return a reader of the same rows, unscaled, and centred on `origin` if they are dense."""

    def make_zero(self) -> Real:
        """Return a zero of the type that `load_entry` returns: a vector or a scalar."""

    def get_positions(self, i: int) -> range: ...

    def load_entry(self, i: int, position: int) -> tuple[SimdIndex, Real]: ...

    def compute_dot(self, i: int, weights: Array) -> float:
        """Return the dot product of row `i` and `weights`."""

    def dot_and_prefetch(
        self, i: int, weights: Array, near_row: int, far_row: int, scores_only: bool
    ) -> float:
        """Return `compute_dot(i, weights)` while prefetching `near_row` and `far_row`.

        Unless `scores_only`, the update that follows must call `prefetch_remainder`, which spreads
        the memory traffic over both loops.
        """

    def prefetch_remainder(self, near_row: int, position: int) -> None: ...

    def compute_squared_norm(self, i: int) -> float: ...

    def update_intercept(self, weights: Array, factor: float) -> None:
        """Add `factor` times the intercept entry to `weights`, unless `get_positions` covers it."""

    def get_prefetch_distance(self) -> int:
        """Return how many rows ahead a prefetch must start to hide the memory latency."""


class RowReaderBase(Record):
    """Default block methods, which a storage format may override with faster ones."""

    def unpack_rows(self, order: Array, start: int, stop: int, factors: Array, out: Array) -> None:
        """Write each row times its factor to a row of `out`."""
        raise NotImplementedError

    def add_outer_products(
        self, order: Array, start: int, stop: int, factors: Array, panel: Array, out: Array
    ) -> None:
        self.unpack_rows(order, start, stop, factors, panel)
        add_panel_product(panel, 0, stop - start, 0, 1.0, out)

    def compute_class_scores(
        self: BlockRowReader, order: Array, start: int, stop: int, weights: Array, out: Array
    ) -> None:
        for k in range(weights.shape[0]):
            self.compute_scores(order, start, stop, weights[k], out[k], False)

    def accumulate_class_rows(
        self: BlockRowReader, order: Array, start: int, stop: int, factors: Array, out: Array
    ) -> None:
        for k in range(out.shape[0]):
            self.accumulate_rows(order, start, stop, factors[k], out[k])
