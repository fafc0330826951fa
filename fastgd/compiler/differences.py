"""Calling a function that could not be traced, and its derivatives by central differences."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.runtime.memory import Array

_SPACING = 6e-6  # The cube root of float64's precision.
_ERROR, _ONE_SIDED_ERROR = 1e-9, 1e-7  # Acceptable relative errors.
# A derivative that changes by less than this fraction over the spacing needs no second estimate.
_LINEAR_TOLERANCE = 1e-4

Function = Callable[[Array], Any]


def _get_max_abs(values: Any) -> float:
    return abs(values) if isinstance(values, float) else float(np.abs(values).max())


def _is_jump(increase: Any, opposite_increase: Any, value: Any) -> bool:
    """Return whether a short step doubles a scalar f, and the opposite step does far less."""
    return (
        isinstance(value, float)
        and increase > abs(value)
        and increase > 1e4 * abs(opposite_increase)
    )


def view_address(address: int, size: int) -> Array:
    return np.frombuffer((ctypes.c_double * size).from_address(address))


def call_user_function(
    form: str, function: Callable[..., Any], x: Any, *arguments: Any, strict: bool
) -> Any:
    """Return `function(*arguments)` at the point x. Unless `strict`, a domain error gives NaN."""
    try:
        return function(*arguments)
    except Exception as error:
        is_domain_error = isinstance(error, ValueError) and any(
            words in str(error)
            for words in ("domain", "expected a", "infs or NaNs", "definite", "ingular")
        )
        if not strict and (is_domain_error or isinstance(error, ArithmeticError)):
            return math.nan
        name, where = form.partition("(")[0], np.array2string(np.asarray(x), threshold=12)
        error.add_note(f"{name} raised this at {where}, when called as {form}.")
        raise


class Differences:
    """Central differences, one-sided at the `limits` and at the edge of f's domain.

    A variable's magnitude says little about f's curvature along it. So each variable's spacing is
    chosen by trial, and again whenever the variable changes tenfold. With `prefers_one_sided`, most
    differences are forward ones, corrected by the last second difference.
    """

    def __init__(self, limits: Array, size: int) -> None:
        self.limits, self.spacings, self.chosen_at = limits, [0.0] * size, [math.nan] * size
        self.prefers_one_sided, self.noise = False, 0.0
        self.kink_spacings: tuple[float, ...] = ()  # If set, these replace the chosen ones.
        self._curvatures: list[Any] = [None] * size
        self._curvature_point = self._last_point = np.full(size, math.nan)

    def set_noise(self, noise: float) -> None:
        self.noise, self.chosen_at = noise, [math.nan] * len(self.spacings)

    def get_curvatures(self) -> Array:
        """Return half of each second derivative, as last estimated; NaN if unknown."""
        return np.array(self._curvatures, float)

    def _evaluate_step(
        self, j: int, offset: float, f: Function, x: Array, value: Any
    ) -> tuple[float, Any]:
        """Return the feasible step along variable `j`, and the change in f over it."""
        origin, moved = float(x[j]), x.copy()
        moved[j] = target = min(max(origin + offset, self.limits[0, j]), self.limits[1, j])
        increase = 0.0 if target == origin else f(moved) - value
        finite = (
            math.isfinite(increase)
            if isinstance(increase, float)
            else math.isfinite(increase.sum())
        )
        return (target - origin, increase) if finite else (0.0, 0.0)

    def _compute_central(
        self, j: int, spacing: float, f: Function, x: Array, value: Any
    ) -> tuple[Any, Any]:
        """Return the derivative, and half the second derivative if both sides are feasible."""
        (left, low), (right, high) = (
            self._evaluate_step(j, offset, f, x, value) for offset in (-spacing, spacing)
        )
        if left and right:  # A jump to a large constant is an edge of f's domain too.
            (left, low), (right, high) = (
                (0.0, 0.0) if _is_jump(increase, other, value) else (offset, increase)
                for offset, increase, other in ((left, low, high), (right, high, low))
            )
        if not (left and right):
            return (high - low) / (right - left) if right > left else value * math.nan, None
        curvature = (high / right - low / left) / (right - left)
        return high / right - curvature * right, curvature

    def _estimate_rounding_error(self, value: Any, spacing: float) -> float:
        return (2e-16 * _get_max_abs(value) + self.noise) / spacing

    def estimate_derivative(
        self, j: int, spacing: float, f: Function, x: Array, value: Any
    ) -> tuple[Any, Any, float]:
        """Return the derivative, half the second derivative, and the former's estimated error."""
        derivative, curvature = self._compute_central(j, spacing, f, x, value)
        error = self._estimate_rounding_error(value, spacing)
        is_linear = curvature is not None and _get_max_abs(
            curvature
        ) * spacing < _LINEAR_TOLERANCE * _get_max_abs(derivative)
        if not (is_linear and self.prefers_one_sided):
            error += _get_max_abs(
                derivative - self._compute_central(j, 0.4 * spacing, f, x, value)[0]
            )
        return derivative, curvature, math.inf if math.isnan(error) else error

    def _choose_spacing(self, j: int, f: Function, x: Array, value: Any) -> Any:
        size, min_error, best_relative = abs(float(x[j])), math.inf, math.inf
        unit = size or 1.0
        scales = [size, 1.0, 1e-3 * unit, 1e-6 * unit, 1e-10 * (size == 0), 1e3 * size]
        if self.noise:
            scales = [1e2 * unit, 1e3 * unit, 1e4 * unit, unit, 1e3, 0.03 * unit]
        spacings = [*(_SPACING * scale for scale in scales), self.spacings[j]]
        self.spacings[j], self.chosen_at[j] = 0.0, size
        for spacing in filter(None, dict.fromkeys(spacings)):
            derivative, curvature, error = self.estimate_derivative(j, spacing, f, x, value)
            magnitude = _get_max_abs(derivative)
            relative = min(error / magnitude, 1.0) if magnitude > 0 else 1.0
            # A wider spacing may have a small error only because it has stepped over everything.
            is_better = error < min_error and (
                relative <= best_relative or spacing < self.spacings[j]
            )
            if is_better or not self.spacings[j]:
                min_error, best_relative, self.spacings[j], self._curvatures[j], best = (
                    error,
                    relative,
                    spacing,
                    curvature,
                    derivative,
                )
            # Near a minimum, the curvature sets the scale.
            if self.prefers_one_sided and not self.noise and curvature is not None:
                magnitude = max(magnitude, _get_max_abs(curvature) * spacing / _SPACING / 100)
            if error < (_ONE_SIDED_ERROR if self.prefers_one_sided else _ERROR) * magnitude:
                break
        return best

    def _is_stale(self, x: Array) -> bool:
        """Return whether the cached curvatures are too old for steps as short as the last."""
        moved, step = (
            _get_max_abs((x - old) / self.spacings)
            for old in (self._curvature_point, self._last_point)
        )
        return not (moved < 100 or step > 100 * min(1.0, 10 * _SPACING * moved))

    def __call__(self, f: Function, x: Array, value: Any) -> Array:
        """Return the derivatives, one row for each variable."""
        rows = np.zeros((x.size, *np.shape(value)))
        with np.errstate(all="ignore"):
            central = not self.prefers_one_sided or self.noise > 0 or self._is_stale(x)
            self._curvature_point, self._last_point = (
                x.copy() if central else self._curvature_point,
                x.copy(),
            )
            for j, size in enumerate(np.abs(x).tolist()):
                if not self.limits[0, j] < self.limits[1, j]:
                    self.spacings[j] = 1.0
                    continue
                if self.kink_spacings:
                    rows[j] = self._compute_central(j, self.kink_spacings[j], f, x, value)[0]
                    continue
                if not 0.1 * self.chosen_at[j] <= size <= 10 * self.chosen_at[j]:
                    rows[j] = self._choose_spacing(j, f, x, value)
                    continue
                curvature, spacing = self._curvatures[j], self.spacings[j]
                offset, increase = (
                    (0.0, 0.0)
                    if central or curvature is None
                    else self._evaluate_step(j, spacing, f, x, value)
                )
                if offset and not _is_jump(increase, 0.0, value):
                    rows[j] = increase / offset - curvature * offset
                else:
                    rows[j], self._curvatures[j] = self._compute_central(j, spacing, f, x, value)
        return rows


def estimate_noise(f: Function, x: Array, limits: Array) -> float:
    """Estimate f's noise near x from fourth differences (Moré and Wild, 2011).

    Unlike noise or a jump, a kink's contribution shrinks with the spacing, so the smaller of two
    estimates is returned. The samples exclude x, where a narrow minimum would resemble noise.
    """
    low, high = limits[:, : x.size]
    direction = (perturb_point(x, limits) - x) * ((low < x) & (x < high))
    levels = []
    for spacing in 1e-6, 1e-3, 1.0:
        values = np.array([f(x + k * spacing * direction) for k in np.arange(-3.5, 3)])
        if np.isfinite(values).all() and np.ptp(values, axis=0).any():
            levels.append(_get_max_abs(np.diff(values, 4, axis=0)) / 6)
            if len(levels) == 2 or levels[0] < 1e-13 * _get_max_abs(values):
                break
    return min(levels, default=0.0)


def perturb_point(x: Array, limits: Array) -> Array:
    """Return a point close to x without its ties, zeros or symmetries."""
    moved = x + 1e-3 * np.where(x == 0, 1.0, x) * np.sin(np.arange(1.0, x.size + 1) ** 2)
    return np.clip(moved, limits[0, : x.size], limits[1, : x.size])


@functools.lru_cache(8)
def get_test_direction(size: int) -> Array:
    """Return a read-only vector with irregular signs, and magnitudes between 0.5 and 1."""
    sines = np.sin(np.arange(1.0, size + 1) ** 2)
    direction = (sines + np.sign(sines)) / 2
    direction.flags.writeable = False
    return direction


def matches_trapezoid(change: float, first: float, last: float, tolerance: float) -> bool:
    """Return whether f's `change` over a step fits its directional derivatives at the two ends."""
    return (
        abs(change - (first + last) / 2) <= 1e-4 * (abs(first) + abs(last)) + tolerance < math.inf
    )


def estimate_step_sizes(f: Function, x: Array, increase: float, max_steps: Array) -> Array:
    """Return each variable's step, up to `max_steps`, at which f's curvature adds `increase`."""
    value, step_sizes = f(x), np.minimum(1e-3 * np.where(x == 0, 1.0, np.abs(x)), max_steps)
    for j, limit in enumerate(max_steps.tolist()):
        for _ in range(12 * (limit > 0)):
            step = step_sizes * (np.arange(x.size) == j)
            curvature = abs((f(x + step) + f(x - step)) / 2 - value)
            limit = limit if math.isfinite(curvature) else step[j] / 10
            factor = math.sqrt(increase / curvature) if curvature > 0 else math.inf
            step_sizes[j] = min(step[j] * min(max(factor, 1e-2), 1e3), limit)
            if 0.5 < step_sizes[j] / step[j] < 2:
                break
    return step_sizes


def compute_second_differences(f: Function, x: Array, steps: Array) -> Array:
    """Return S H S', for the Hessian H and the rows S of `steps`."""
    value, out = f(x), np.zeros((len(steps), len(steps)))
    for i, step in enumerate(steps):
        out[i, i] = f(x + step) + f(x - step) - 2 * value
        for j, other in enumerate(steps[:i]):
            both = f(x + step + other) + f(x - step - other) - 2 * value
            out[i, j] = out[j, i] = (both - out[i, i] - out[j, j]) / 2
    return out
