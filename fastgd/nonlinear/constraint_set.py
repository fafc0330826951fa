"""All the constraints of a problem, as numbered rows: the linear ones, then the nonlinear ones."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd.data.constraints import Constraint, MatrixConstraint, write_limits
from fastgd.data.structure import ParameterTree
from fastgd.nonlinear.constraint_function import ConstraintCall, ConstraintFunction
from fastgd.runtime.memory import Array


class RowBlock(NamedTuple):
    """The rows of one of the user's constraints."""

    name: str
    start: int
    stop: int


def describe_row(blocks: Sequence[RowBlock], row: int) -> str:
    name, start, stop = next(block for block in blocks if row < block.stop)
    return name if stop - start == 1 else f"row {row - start} of {name}"


class ConstraintSet:
    """`limits` has a lower and an upper row, for the constraints' rows and then the variables."""

    def __init__(
        self,
        constraints: Sequence[Constraint],
        structure: ParameterTree | None,
        start: Array,
        bounds: Array,
        max_time: float,
        *,
        is_scalar: bool,
    ) -> None:
        """`is_scalar` tells whether x0 is a number."""
        self.linear = [c for c in constraints if isinstance(c, MatrixConstraint)]
        with np.errstate(all="ignore"):
            calls = [
                ConstraintCall(constraint, structure, start, is_scalar=is_scalar)
                for constraint in constraints
                if not isinstance(constraint, MatrixConstraint)
            ]
        sizes: list[tuple[Constraint, int]] = [(c, len(c.matrix)) for c in self.linear]
        self.linear_count = sum(size for _, size in sizes)
        sizes += [(call.constraint, call.row_count) for call in calls]
        self.row_count = sum(size for _, size in sizes)
        self.limits, self.blocks = np.empty((2, self.row_count + start.size)), list[RowBlock]()
        self.limits[:, self.row_count :], row = bounds[:, : start.size], 0
        for constraint, size in sizes:
            write_limits(constraint, self.limits[:, row : row + size])
            self.blocks.append(RowBlock(constraint.name, row, row := row + size))
        self._check_limits()
        calls = [call for call in calls if call.row_count]
        self.function = ConstraintFunction(calls, start, bounds, max_time) if calls else None

    def _check_limits(self) -> None:
        for row, (lower, upper) in enumerate(self.limits[:, : self.row_count].T.tolist()):
            if not (lower <= upper and lower < math.inf and upper > -math.inf):
                raise ValueError(
                    f"{describe_row(self.blocks, row)} has lb={lower:g} and ub={upper:g}, "
                    "which no finite value satisfies"
                )

    def write_linear_rows(self, jacobians: Array) -> None:
        """Fill the linear rows of `jacobians`, whose last two axes are rows and variables."""
        for constraint, block in zip(self.linear, self.blocks, strict=False):
            jacobians[..., block.start : block.stop, : constraint.matrix.shape[1]] = (
                constraint.matrix
            )

    @cached_property
    def _linear_rows(self) -> Array:
        matrix = np.empty((self.linear_count, self.limits.shape[1] - self.row_count))
        self.write_linear_rows(matrix)
        return matrix

    def compute_values(self, x: Array) -> Array:
        """Return each row's value at x, as the kernels compute it."""
        values = self._linear_rows @ x
        if not self.function:
            return values
        point = np.concatenate([x, np.zeros(self.function.row_count)])
        return np.concatenate([values, self.function.evaluate(point)[1][x.size :]])

    def compute_jacobian(self, x: Array, rows: Array) -> Array:
        """Return the gradient at x of each row whose index is in `rows`."""
        jacobian = np.empty((rows.size, x.size))
        for gradient, row in zip(jacobian, rows.tolist(), strict=True):
            if row < self.linear_count:
                gradient[:] = self._linear_rows[row]
            else:
                assert self.function
                weights = np.arange(self.linear_count, self.row_count) == row
                gradient[:] = self.function.evaluate(np.concatenate([x, weights]))[1][: x.size]
        return jacobian

    def close(self) -> None:
        if self.function:
            self.function.close()
