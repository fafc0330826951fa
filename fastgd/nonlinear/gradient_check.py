"""The check of a user's `grad` against the derivatives of f."""

import math
from collections.abc import Callable

import numpy as np

from fastgd.compiler.differences import Differences, perturb_point
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.runtime.memory import Array

_GRADIENT_TOLERANCE = 1e-4  # Relative error allowed in a user's gradient.

type Mismatch = tuple[int, float]  # The index of a wrong entry, and f's derivative there.


def _estimate_derivative(
    function: DifferentiableFunction, x: Array, value: float, direction: Array
) -> tuple[float, float]:
    """Return the finite-difference derivative along `direction`, and a bound on its error."""
    differences, point = Differences(np.array([[-1e-2], [1e-2]]), 1), np.zeros(1)
    differences.prefers_one_sided = True

    def evaluate_along(t: Array) -> float:
        return function.evaluate_directly(x + t[0] * direction)

    derivative, _, error = differences.estimate_derivative(0, 1e-6, evaluate_along, point, value)
    return derivative, 100 * (error + function.noise / 1e-6)


@np.errstate(all="ignore")
def _compare_with_differences(
    function: DifferentiableFunction, x: Array, value: float, user_gradient: Array
) -> Mismatch | None:
    """Check one directional derivative, and bisect its variables while it disagrees."""
    low, high = function.bounds[:, : x.size]
    direction = np.where(x == 0, 1.0, x) * np.cos(np.arange(x.size) ** 2)
    is_interior = np.minimum(x - low, high - x) > 1e-5 * np.abs(direction)
    candidates = [np.flatnonzero(is_interior)]
    while candidates:
        partial_direction, indices = np.zeros(x.size), candidates.pop()
        partial_direction[indices] = direction[indices]
        derivative, error_bound = _estimate_derivative(function, x, value, partial_direction)
        tolerance = _GRADIENT_TOLERANCE * np.linalg.norm(user_gradient * partial_direction)
        if not abs(user_gradient @ partial_direction - derivative) <= tolerance + error_bound:
            if indices.size == 1:
                return int(indices[0]), derivative / direction[indices[0]]
            candidates += np.array_split(indices, 2)[::-1] if math.isfinite(derivative) else []
    return None


def _compare_with_trace(x: Array, traced_gradient: Array, user_gradient: Array) -> Mismatch | None:
    floor = 1e-7 * np.abs(traced_gradient * x).max() / np.abs(np.where(x == 0, 1.0, x))
    tolerance = _GRADIENT_TOLERANCE * np.abs(traced_gradient) + floor
    wrong = np.flatnonzero(~(np.abs(user_gradient - traced_gradient) <= tolerance))
    return (int(wrong[0]), traced_gradient[wrong[0]]) if wrong.size else None


def check_user_gradient(
    function: DifferentiableFunction, grad: Callable[[Array], Array], sign: float
) -> None:
    """Raise ValueError unless `grad` is the gradient of `function`, which is `sign` * f.

    It is checked near the start, at which a wrong formula may be right or f may have a kink.
    """
    x = perturb_point(function.start, function.bounds)
    if not math.isfinite(value := function.evaluate_value(x)):
        return
    user_gradient = grad(x)
    if function.trace_error:
        mismatch = _compare_with_differences(function, x, value, user_gradient)
    else:
        mismatch = _compare_with_trace(x, function.evaluate(x)[1], user_gradient)
    if mismatch:
        j, derivative = mismatch
        raise ValueError(
            f"grad disagrees with f: near x0, grad(x)[{j}] is {sign * user_gradient[j]:.6g}, "
            f"but f's derivative is {sign * derivative:.6g}. Correct grad, or omit it."
        )
