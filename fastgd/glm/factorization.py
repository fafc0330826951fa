"""Cholesky factors of Hessians that may be singular, or nearly so."""

import math
from functools import cached_property

import numpy as np

from fastgd import budget, costs
from fastgd.glm.design import ArrowStructure, DesignMatrix
from fastgd.kernels.linalg.dense import (
    DIAGONAL_SHIFT,
    MAX_SHIFT,
    SHIFT_GROWTH,
    compute_inner_product,
    equilibrate_matrix,
    estimate_min_eigenvalue,
    factor_cholesky_rows,
    multiply_matrix_vector,
    solve_cholesky,
    subtract_gram,
    subtract_transposed_product,
)
from fastgd.runtime.memory import Array, allocate_aligned

# A minimum eigenvalue above this is well clear of the shift and of rounding error.
MIN_RESOLVED_EIGENVALUE = 1e-7
GRADIENT_NOISE = 2e-14  # Rounding error of a gradient, relative to the terms of its sum.
_SINGULAR_PIVOT_RATIO = 1e3  # A squared pivot within this factor of the shift is numerically zero.
_PANEL_ROWS = 96

# A factorisation of H + shift * diag(H). The shift keeps steps out of the null space of H.
type HessianFactor = DenseFactor | ArrowFactor


class DenseFactor:
    """A dense Cholesky factor, computed in slices so that timeouts and Ctrl-C can interrupt it."""

    def __init__(self, hessian: Array, diagonal: Array | None = None) -> None:
        """Factor `hessian`, increasing the shift until that succeeds.

        For a Schur complement, pass the `diagonal` before elimination, which sets its rounding
        error.
        """
        size = len(hessian)
        self.scale = (hessian.diagonal() if diagonal is None else diagonal) ** -0.5
        self.upper, self.shift = allocate_aligned(size, size), DIAGONAL_SHIFT
        while True:
            equilibrate_matrix(hessian, self.scale, self.shift, self.upper)
            if diagonal is not None:
                np.fill_diagonal(self.upper, hessian.diagonal() / diagonal + self.shift)
            if (
                all(map(self._factor_slice, range(0, size, costs.CHOLESKY_SLICE_ROWS)))
                or self.shift > MAX_SHIFT
            ):
                return
            self.shift *= SHIFT_GROWTH

    def _factor_slice(self, start: int) -> bool:
        stop = min(start + costs.CHOLESKY_SLICE_ROWS, len(self.upper))
        budget.charge_work(
            costs.estimate_cholesky_work(len(self.upper) - start)
            - costs.estimate_cholesky_work(len(self.upper) - stop)
        )
        return factor_cholesky_rows(self.upper, start, stop, self.shift / 2)

    @cached_property
    def min_eigenvalue(self) -> float:
        """An estimate of the smallest eigenvalue of the equilibrated matrix."""
        return estimate_min_eigenvalue(self.upper, np.empty((2, self.scale.size)))

    @cached_property
    def _is_singular(self) -> bool:
        return bool(self.upper.diagonal().min() ** 2 < _SINGULAR_PIVOT_RATIO * self.shift)

    def _apply_null_filter(self, x: Array, power: int) -> Array:
        """Overwrite x with (shift (H + shift)^-1)^power x, in equilibrated coordinates."""
        root = np.full(self.scale.size, math.sqrt(self.shift))
        for _ in range(power):
            solve_cholesky(self.upper, root, x)
        return x

    def solve(self, vectors: Array, *, project: bool = True) -> None:
        """Solve in place. With `project`, remove the components in the numerical null space."""
        rows = vectors.reshape(-1, self.scale.size)
        solve_cholesky(self.upper, self.scale, rows)
        for _ in range(2 * (project and self._is_singular)):
            rows -= self._apply_null_filter(rows / self.scale, 1) * self.scale

    def has_null_component(self, gradient: Array, term_scale: float) -> bool:
        """Return whether `gradient` has a null-space component larger than rounding error.

        `term_scale` is the magnitude of the terms that were summed to compute `gradient`.
        """
        if self.min_eigenvalue > MIN_RESOLVED_EIGENVALUE:
            return False
        x = self._apply_null_filter(gradient.reshape(-1, self.scale.size) * self.scale, 3)
        return math.sqrt(compute_inner_product(x, x)) > GRADIENT_NOISE * term_scale


class ArrowFactor:
    """Block elimination of the diagonal one-hot block, then Cholesky of the Schur complement.

    It works on columns without the basis's `shift`, which would make the one-hot block dense.
    """

    def __init__(
        self,
        design: DesignMatrix,
        arrow: ArrowStructure,
        sums: Array,
        diagonal_addend: Array,
        diagonal: Array,
    ) -> None:
        """Factor the matrix in `sums`, with `diagonal_addend` added to its diagonal.

        `sums` comes from `Dataset.compute_arrow_gram`. `diagonal` approximates the Hessian for the
        columns that `arrow` omits.
        """
        self.arrow, self.intercept_index, size = arrow, design.column_count, sums.shape[1] - 1
        self.inverse_diagonal, self.column_means = 1 / diagonal, np.zeros_like(diagonal)
        for columns in (
            (arrow.dense_columns, arrow.one_hot_columns) if design.basis.shift.size else ()
        ):
            self.column_means[columns] = design.basis.shift[columns] * design.basis.scale[columns]
        self.inverse_roots = (sums[size:, size] + diagonal_addend[arrow.one_hot_columns]) ** -0.5
        self.border = np.multiply(
            sums[size:, :size],
            self.inverse_roots[:, None],
            out=allocate_aligned(self.inverse_roots.size, size),
        )
        schur_complement = sums[:size, :size] + sums[:size, :size].T
        original_diagonal = np.ones(size)
        original_diagonal[: arrow.dense_columns.size] = (
            schur_complement.diagonal()[: arrow.dense_columns.size]
            + diagonal_addend[arrow.dense_columns]
        )
        np.fill_diagonal(schur_complement, original_diagonal)
        for start in range(0, self.inverse_roots.size, _PANEL_ROWS):
            budget.charge_work(_PANEL_ROWS * size**2 * costs.PRODUCT_WORK / 2)
            subtract_gram(self.border[start : start + _PANEL_ROWS], schur_complement)
        self.schur = DenseFactor(schur_complement, original_diagonal)

    def _take_dense_entries(self, vector: Array) -> Array:
        entries = np.zeros(self.border.shape[1])
        entries[: self.arrow.dense_columns.size] = vector[self.arrow.dense_columns]
        return entries

    def _eliminate_one_hot(self, gradient: Array) -> tuple[Array, Array]:
        gradient = gradient + self.column_means * gradient[self.intercept_index]
        one_hot_entries = gradient[self.arrow.one_hot_columns] * self.inverse_roots
        dense_entries = self._take_dense_entries(gradient)
        subtract_transposed_product(self.border, one_hot_entries, dense_entries)
        return one_hot_entries, dense_entries

    def _back_substitute(
        self, one_hot_entries: Array | float, dense_entries: Array, out: Array
    ) -> None:
        multiply_matrix_vector(
            self.border, dense_entries, products := np.empty(self.inverse_roots.size)
        )
        out[self.arrow.one_hot_columns] = (one_hot_entries - products) * self.inverse_roots
        out[self.arrow.dense_columns] = dense_entries[: self.arrow.dense_columns.size]
        out[self.intercept_index] += compute_inner_product(self.column_means[None], out[None])

    def solve(self, vectors: Array, *, project: bool = True) -> None:
        for vector in vectors:
            one_hot_entries, dense_entries = self._eliminate_one_hot(vector)
            self.schur.solve(dense_entries, project=project)
            vector *= self.inverse_diagonal
            self._back_substitute(one_hot_entries, dense_entries, vector)

    def has_null_component(self, gradient: Array, term_scale: float) -> bool:
        return self.schur.has_null_component(self._eliminate_one_hot(gradient[0])[1], term_scale)
