"""Direct calls of a user's function that detect rounding error and wrong derivatives."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

import numpy as np

from fastgd.compiler.differences import estimate_noise, get_test_direction, matches_trapezoid
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.saddle_check import get_objective_scale
from fastgd.runtime.memory import Array

_MAX_GROUPS = 128  # Of variables, in the search for a wrong derivative.
_ROUNDING_OFFSETS = 1e-14 * 3.0 ** np.arange(9)  # Relative to x. A smooth f is monotonic here.
_MIN_GROWTH = 10.0  # Of |x| since the start. A variable that grew less has cancelled no term.
_MAX_GROWN_VARIABLES = 4
_PATH_FRACTIONS = np.linspace(1, 0, 48, endpoint=False)


def _measure_rounding_error(
    function: DifferentiableFunction, x: Array, value: float, tolerance: float
) -> float:
    """Return the non-monotonic variation of f over a few ulps of x; 0 if below `tolerance`."""
    direction, values = x * get_test_direction(x.size), [value]
    for offset in _ROUNDING_OFFSETS:
        values.append(function.evaluate_directly(function.clip_to_bounds(x + offset * direction)))
        if len(values) == 4 and np.ptp(values) <= tolerance:
            return 0.0
    changes = np.nan_to_num(np.diff(values), posinf=0, neginf=0)
    return float(min(changes[changes > 0].sum(), -changes[changes < 0].sum()))


def is_piecewise_constant(function: DifferentiableFunction, x: Array, start: Array) -> bool:
    """Return whether f is constant, or jumps, along a variable that is far beyond `start`."""
    growth = np.abs(x) - np.abs(start)
    grown_axes = np.flatnonzero(growth > _MIN_GROWTH)
    for axis in grown_axes[np.argsort(-growth[grown_axes])][:_MAX_GROWN_VARIABLES]:
        step = -1e-3 * x * (np.arange(x.size) == axis)
        value, first, second = (
            function.evaluate_value(function.clip_to_bounds(x + factor * step))
            for factor in (0.0, 1.0, 1.000001)
        )
        if not 0 < abs(second - first) < 1e-4 * abs(first - value):
            return True
    return False


def _is_path_noisy(
    function: DifferentiableFunction, x: Array, value: float, start: Array, start_value: float
) -> bool:
    """Return whether f is far noisier than at `start` somewhere on a path back to it from x."""
    measure_noise = partial(estimate_noise, function.evaluate_directly, limits=function.bounds)
    min_noise = 100 * measure_noise(start)
    origin, end = np.arcsinh(start), np.arcsinh(x)  # The path visits every order of magnitude.
    for fraction in _PATH_FRACTIONS:
        point = function.clip_to_bounds(np.sinh(origin + fraction * (end - origin)))
        if not (np.abs(point) - np.abs(start) > _MIN_GROWTH).any():
            break
        point_value = function.evaluate_directly(point)
        tolerance = 1e-6 * get_objective_scale(point_value, start_value - value)
        if point_value != value and measure_noise(point) > max(tolerance, min_noise):
            return True
    return False


def has_lost_precision(
    function: DifferentiableFunction, x: Array, value: float, start: Array, start_value: float
) -> bool:
    """Return whether f has lost digits at x that it still had at `start`.

    Terms that have cancelled completely leave a constant, which shows no rounding error. It
    differs from a true plateau by the rounding error on the path to it.
    """
    tolerance = 1e-7 * abs(value) + 1e-9 * abs(start_value - value)
    error = _measure_rounding_error(function, x, value, tolerance)
    if not error > tolerance:
        return is_piecewise_constant(function, x, start) and _is_path_noisy(
            function, x, value, start, start_value
        )
    start = function.clip_to_bounds(np.where(start == 0, 1e-9, start))
    start_error = _measure_rounding_error(function, start, function.evaluate_directly(start), 0.0)
    return error > 100 * start_error


def generate_lower_points(
    function: DifferentiableFunction,
    x: Array,
    value: float,
    final_x: Array,
    decrease: float,
    lengths: Iterable[float],
) -> Iterator[tuple[Array, float]]:
    """Yield points along each axis, or towards `final_x`, that gain a sixth digit; and f there.

    The step `lengths` are relative to x.
    """
    scales, path = np.where(x == 0, 1.0, np.abs(x)), final_x - x
    directions = [*np.diag(scales), path / (np.abs(path / scales).max() or 1.0)]
    threshold = value - 1e-6 * min(abs(value), decrease)
    for length, sign, direction in product(lengths, (1, -1), directions):
        point = function.clip_to_bounds(x + sign * length * direction)
        if (point_value := function.evaluate_directly(point)) < threshold:
            yield point, point_value


def find_missed_descent(
    function: DifferentiableFunction, x: Array, value: float, step: Array, decrease: float
) -> tuple[Array, float] | None:
    """Return a point where f is lower than the traced derivative allows, and its value.

    A kink also fails the trapezoid rule, but at a minimum it gives no lower point. Each group
    of variables that fails is bisected.
    """
    gradient = np.nan_to_num(function.evaluate(x)[1], posinf=0, neginf=0)
    tolerance = 1e-12 * get_objective_scale(value, decrease)
    tolerance += 10 * _measure_rounding_error(function, x, value, 0.0)
    groups = [np.flatnonzero(step)]
    for _ in range(_MAX_GROUPS):
        if not groups:
            break
        group, has_failed = groups.pop(), False
        for sign in 1, -1:
            moved = x.copy()
            moved[group] += sign * step[group]
            moved = function.clip_to_bounds(moved)
            change, first = function.evaluate_directly(moved) - value, gradient @ (moved - x)
            last = function.evaluate(moved)[1] @ (moved - x)
            if not matches_trapezoid(change, first, last, tolerance):
                if change < min(first, 0.0) - tolerance:
                    return moved, value + change
                has_failed = True
        if has_failed and group.size > 1:
            groups += np.array_split(group, 2)
    return None
