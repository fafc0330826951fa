"""The covariance of a likelihood's estimates, within the surface of the active constraints."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
lazy from scipy import linalg

from fastgd.compiler.frontend.tracer import Tracer
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.covariance import compute_likelihood_covariance
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.start_points import as_bounds_array
from fastgd.runtime.memory import Array

_RANK_TOLERANCE = 1e-8  # Relative to the unit rows of the scaled Jacobian.


def _compute_scales(jacobian: Array, x: Array) -> Array:
    """Return |x|, raised up to 1 until each variable's term is comparable to its rows' largest.

    Scaled by |x| alone, a variable that is zero up to rounding error would drop out of its rows.
    """
    scales, entries = np.where(x == 0, 1.0, np.abs(x)), np.abs(jacobian)
    while True:
        max_terms = (entries * scales).max(axis=1, keepdims=True)
        ratios = np.divide(max_terms, entries, out=np.zeros_like(entries), where=entries > 0)
        raised = np.minimum(ratios.max(axis=0, initial=0), 1.0)
        if not (is_raised := raised > 10 * scales).any():
            return scales
        scales[is_raised] = raised[is_raised]


class ActiveSurface:
    """The constraints that hold with equality at x, linearised there."""

    def __init__(
        self, function: UserFunction, constraints: ConstraintSet, x: Array, tolerances: Array
    ) -> None:
        """A row is active if it is within its entry of `tolerances` of a limit."""
        self.function, self.constraints, self.x = function, constraints, x
        values = constraints.compute_values(x)
        jacobian = constraints.compute_jacobian(x, np.arange(constraints.row_count))
        jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0)
        lower, upper = constraints.limits[:, : constraints.row_count]
        self._is_equality = lower == upper
        self._is_active = self._is_equality | (
            np.minimum(values - lower, upper - values) <= tolerances
        )
        self._scales = _compute_scales(jacobian[self._is_active], x)
        scaled = jacobian * self._scales
        self._norms = np.maximum(np.linalg.norm(scaled, axis=1), 1e-300)
        self._normals = scaled / self._norms[:, None]

    def count_equalities(self) -> int:
        """Return the number of degrees of freedom that the equality constraints remove."""
        low, high = self.function.bounds[:, : self.x.size]
        normals = self._normals[np.ix_(self._is_equality, low < high)]
        return int(np.linalg.matrix_rank(normals, _RANK_TOLERANCE)) if normals.size else 0

    def _eliminate_variables(self, free: Array) -> tuple[Array, Array]:
        """Return the independent variables, and the derivative of x by them within the surface."""
        columns, rank = np.flatnonzero(free), 0
        normals = self._normals[np.ix_(self._is_active, free)]
        if normals.size:
            triangle, order = linalg.qr(normals, mode="r", pivoting=True)
            rank = int(np.count_nonzero(np.abs(triangle.diagonal()) > _RANK_TOLERANCE))
            columns = columns[order]
        dependent, independent = columns[:rank], columns[rank:]
        tangents = np.zeros((self.x.size, independent.size))
        tangents[independent] = np.eye(independent.size)
        if rank and independent.size:
            solved = -linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
            solved[np.abs(solved) < 1e-13] = 0.0
            tangents[dependent] = solved * self._scales[dependent, None] / self._scales[independent]
        return independent, tangents

    def _estimate_multipliers(self, free: Array) -> Array:
        """Return the least-squares multipliers of the nonlinear rows."""
        gradient = np.nan_to_num(self.function.evaluate(self.x)[1] * self._scales)[free]
        multipliers = np.zeros(self.constraints.row_count)
        normals = self._normals[np.ix_(self._is_active, free)]
        multipliers[self._is_active] = np.linalg.lstsq(normals.T, gradient, _RANK_TOLERANCE)[0]
        return (multipliers / self._norms)[self.constraints.linear_count :]

    def _make_lagrangian(self, free: Array, independent: Array, tangents: Array) -> UserFunction:
        """Return the Lagrangian on the tangent plane, in the independent variables."""
        function, constraint_function = self.function, self.constraints.function
        multipliers, center = self._estimate_multipliers(free), self.x[independent]

        def call_lagrangian(rebind: Callable[[Any], Any], u: Any) -> Any:
            value = function.sign * function.tracing.call(rebind, self.x + tangents @ (u - center))
            if not (constraint_function and multipliers.any()):
                return value
            x = self.x + tangents @ (u - center)
            if isinstance(u, Tracer):
                return value - constraint_function.trace_product(rebind, x, multipliers)
            return value - multipliers @ constraint_function.compute_values(x)

        bounds = as_bounds_array(tuple(function.bounds[:, independent]), independent.size)
        tracing = Tracing(call_lagrangian, function.tracing.seconds)
        return UserFunction(tracing, None, center, bounds, max_compile_cost=1)

    def compute_covariance(self, free: Array) -> Array:
        """Return T (T'HT)^-1 T', for the Lagrangian's Hessian H and the surface's tangents T.

        As without constraints, a variable that is not `free` has 0, and an undetermined one inf.
        """
        if not self._is_active.any():
            return compute_likelihood_covariance(self.function, self.x, free)
        independent, tangents = self._eliminate_variables(free)
        if not independent.size:
            return np.zeros((self.x.size, self.x.size))
        with closing(self._make_lagrangian(free, independent, tangents)) as lagrangian:
            reduced = compute_likelihood_covariance(
                lagrangian, lagrangian.start, np.ones(independent.size, bool)
            )
        is_undetermined = tangents[:, ~np.isfinite(reduced.diagonal())].any(axis=1)
        covariance = tangents @ np.nan_to_num(reduced, posinf=0) @ tangents.T
        covariance[is_undetermined], covariance[:, is_undetermined] = math.inf, math.inf
        return covariance
