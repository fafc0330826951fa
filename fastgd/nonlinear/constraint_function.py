"""The user's constraint functions, as one weighted sum that is traced and compiled like f."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
lazy from scipy import sparse

from fastgd import budget
from fastgd.compiler.differences import (
    Differences,
    call_user_function,
    estimate_noise,
    get_test_direction,
    perturb_point,
)
from fastgd.compiler.frontend.tracer import ArrayTracer, ScalarTracer, Tracer, as_tracer
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.data.constraints import FunctionConstraint
from fastgd.data.structure import ParameterTree
from fastgd.nonlinear.differentiable import PYTHON_CALL_WORK
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.start_points import as_bounds_array
from fastgd.runtime.memory import Array

_JACOBIAN_TOLERANCE = 1e-3  # Relative error allowed in a user's `jac`.
_MAX_RELATIVE_NOISE = 1e-3  # If calls at one point differ by more, the constraint is random.


class ConstraintCall:
    """One constraint function, as a vector function of the flat variables."""

    def __init__(
        self,
        constraint: FunctionConstraint,
        structure: ParameterTree | None,
        start: Array,
        *,
        is_scalar: bool,
    ) -> None:
        """`is_scalar` tells whether x0 is a number."""
        self.constraint, self.name, self._structure = constraint, constraint.name, structure
        self._passes_scalar = is_scalar
        try:
            self.initial_values = self._call_function(start, strict=True)
        except TypeError, IndexError, AttributeError:
            if not is_scalar:
                raise
            self._passes_scalar = False  # Like f, it may expect a vector of length 1.
            self.initial_values = self._call_function(start, strict=True)
        self.row_count = self.initial_values.size

    def unflatten(self, x: Any) -> Any:
        if self._structure:
            return self._structure.unflatten(x)
        return x[0] if self._passes_scalar else x

    def _call_function(self, x: Array, *, strict: bool) -> Array:
        fun, args = self.constraint.fun, self.constraint.args
        result = call_user_function(
            f"{self.name}(x, *args)", fun, x, self.unflatten(x.copy()), *args, strict=strict
        )
        values = np.asarray(result)
        if values.dtype.kind == "c" and not strict:
            return np.array([math.nan])  # Python's ** gives a complex number for a negative base.
        if values.dtype.kind not in "fiu":
            advice = "; write a <= b as b - a" if values.dtype.kind == "b" else ""
            raise TypeError(
                f"fun of {self.name} must return real numbers, not {result!r:.60}{advice}"
            )
        return values.reshape(-1)

    def compute_values(self, x: Array) -> Array:
        """Return the values at x; NaN outside the function's domain."""
        values = self._call_function(x, strict=False)
        if values.size == self.row_count:
            return values
        if values.size == 1 and math.isnan(values[0]):
            return np.full(self.row_count, math.nan)
        raise ValueError(
            f"fun of {self.name} returned {self.row_count} values at x0, but {values.size} at {x}"
        )

    def call_jacobian(self, x: Array) -> Array:
        """Return the user's `jac` at x, as rows x variables."""
        jac, args = self.constraint.jac, self.constraint.args
        assert jac
        result = call_user_function(
            f"jac of {self.name}(x, *args)", jac, x, self.unflatten(x.copy()), *args, strict=True
        )
        if self._structure and isinstance(result, Mapping):
            result = self._structure.flatten(f"jac of {self.name}", result)
        matrix = np.asarray(result.toarray() if sparse.issparse(result) else result)
        shape = self.row_count, x.size
        is_transposed = matrix.ndim == 2 and min(shape) > 1 and matrix.shape != shape
        if matrix.size != math.prod(shape) or is_transposed or matrix.dtype.kind not in "fiu":
            raise ValueError(
                f"jac of {self.name} must return real numbers of shape {shape}, "
                f"but it returned {result!r:.80}"
            )
        return matrix.reshape(shape)


class ConstraintFunction(UserFunction):
    """The function w . c(x) of the point (x, w), where c stacks the constraint functions.

    Its gradient is J'w followed by c(x), so one program gives the values, each row of the Jacobian
    and the gradient of the Lagrangian.
    """

    def __init__(
        self, calls: Sequence[ConstraintCall], start: Array, bounds: Array, max_time: float
    ) -> None:
        self.calls, self.x_size = calls, start.size
        self._offsets = [*accumulate((call.row_count for call in calls), initial=0)]
        self.row_count = self._offsets[-1]
        self.untraced_name = "constraints"  # The constraint that ended the trace, if it is known.
        # The latest values and Jacobian, each with the bytes of its point.
        self._values = (
            start.tobytes(),
            np.concatenate([c.initial_values for c in calls], dtype=float),
        )
        self._jacobian = b"", np.empty(0)
        point = np.concatenate([start, get_test_direction(self.row_count)])
        point_bounds = as_bounds_array(None, point.size)
        point_bounds[:, : start.size] = bounds[:, : start.size]
        super().__init__(Tracing(self._trace_weighted_sum, max_time), None, point, point_bounds)

    def _trace_weighted_sum(self, rebind: Callable[[Any], Any], point: Tracer) -> Any:
        x = ArrayTracer(point.tape, 0, (self.x_size,), FLOAT64)
        weights = ArrayTracer(point.tape, self.x_size, (self.row_count,), FLOAT64)
        return self.trace_product(rebind, x, weights)

    def trace_product(self, rebind: Callable[[Any], Any], x: Tracer, weights: Any) -> Any:
        """Record `weights` . c(x) on the tape of x."""
        tape, terms = x.tape, list[Any]()
        address = as_tracer(tape, weights).address
        for call in self.calls:
            self.untraced_name, stop = call.name, address + call.row_count
            # Each function gets its own tracer, since it may write to it.
            argument = call.unflatten(ArrayTracer(tape, x.address, x.shape, FLOAT64))
            result = rebind(call.constraint.fun)(*map(rebind, (argument, *call.constraint.args)))
            for part in result if type(result) in (list, tuple) else [result]:
                values = as_tracer(tape, part)
                if values.shape:
                    terms.append((values * ArrayTracer(tape, address, values.shape, FLOAT64)).sum())
                else:
                    terms.append(values * ScalarTracer(tape, address))
                address += values.size
            if address != stop:
                raise tape.make_trace_error("the size of its result changes")
        self.untraced_name = "constraints"
        return sum(terms[1:], terms[0])

    @np.errstate(all="ignore")
    def compute_values(self, x: Array) -> Array:
        """Return c(x) by calling the user's functions."""
        if (key := x.tobytes()) != self._values[0]:
            budget.charge_work(0)
            self._values = (
                key,
                np.concatenate([c.compute_values(x) for c in self.calls], dtype=float),
            )
        return self._values[1]

    def clear_cache(self) -> None:
        self._values = self._jacobian = b"", np.empty(0)

    @np.errstate(all="ignore")
    def compute_outputs(self, x: Array, *, strict: bool = False) -> float:
        return float(x[self.x_size :].dot(self.compute_values(x[: self.x_size])))

    @cached_property
    def _call_differences(self) -> list[Differences]:
        return [Differences(self.bounds, self.x_size) for _ in self.calls]

    def _estimate_jacobian(self, index: int, x: Array) -> Array:
        values = self.compute_values(x)[self._offsets[index] : self._offsets[index + 1]]
        return self._call_differences[index](self.calls[index].compute_values, x, values).T

    @np.errstate(all="ignore")
    def _compute_jacobian(self, x: Array) -> Array:
        if (key := x.tobytes()) != self._jacobian[0]:
            blocks = [
                call.call_jacobian(x) if call.constraint.jac else self._estimate_jacobian(index, x)
                for index, call in enumerate(self.calls)
            ]
            self._jacobian = key, np.concatenate(blocks, dtype=float)
        return self._jacobian[1]

    def _evaluate_in_python(self, x: Array, gradient: Array, value_cutoff: float) -> float:
        x, weights = x[: self.x_size], x[self.x_size :]
        gradient[self.x_size :], rows = self.compute_values(x), weights.nonzero()[0]
        with np.errstate(all="ignore"):
            gradient[: x.size] = weights[rows] @ self._compute_jacobian(x)[rows] if rows.size else 0
            return float(weights @ gradient[x.size :])

    def update_noise_estimate(self, x: Array) -> bool:
        """Measure each function's noise at x. Adopt any that far exceeds its estimate."""
        has_increased = False
        for call, differences in zip(self.calls, self._call_differences, strict=True):
            noise = estimate_noise(call.compute_values, x, self.bounds)
            magnitude = np.abs([call.compute_values(x), call.initial_values]).max()
            if noise > max(10 * differences.noise, 1e-13 * magnitude):
                differences.set_noise(noise)
                self._set_noise(noise, magnitude)
                self.clear_cache()
                has_increased = True
        return has_increased

    def _check_call(self, index: int, x: Array) -> None:
        """Raise ValueError if a constraint is random at x, or if its `jac` is wrong there."""
        call = self.calls[index]
        values = call.compute_values(x)
        spread = np.abs(call.compute_values(x) - values)
        if (spread > _MAX_RELATIVE_NOISE * (np.abs(values) + np.abs(call.initial_values))).any():
            raise ValueError(
                f"fun of {call.name} gives results that differ by {spread.max():.2g} from call to "
                "call at one point. Draw any random numbers once, outside it."
            )
        if not call.constraint.jac:
            return
        actual, expected = call.call_jacobian(x), self._estimate_jacobian(index, x)
        scales = np.where(x == 0, 1.0, np.abs(x))
        terms = (np.abs(expected) * scales).max(axis=1) + 1e-4 * np.abs(values)
        is_wrong = np.abs(actual - expected) * scales > _JACOBIAN_TOLERANCE * terms[:, None]
        is_wrong &= self.bounds[0, : x.size] < self.bounds[1, : x.size]
        if is_wrong.any():
            row, j = np.argwhere(is_wrong)[0].tolist()
            raise ValueError(
                f"jac of {call.name} disagrees with its fun: near x0, entry [{row}, {j}] is "
                f"{actual[row, j]:.6g}, but the derivative is {expected[row, j]:.6g}. "
                "Correct jac, or omit it."
            )

    @np.errstate(all="ignore")
    def fall_back_to_python(self, trace_error: str, x: Array) -> None:
        self.trace_error = trace_error
        self._discard_trace()
        has_jacobians = all(call.constraint.jac for call in self.calls)
        self.difference_step = 1e-6 if has_jacobians else 1e-4
        self.evaluation_work = PYTHON_CALL_WORK * (2 if has_jacobians else 2 * self.x_size + 1)
        for index in range(len(self.calls)):
            self._check_call(index, perturb_point(x[: self.x_size], self.bounds))
