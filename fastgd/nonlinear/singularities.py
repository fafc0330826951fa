"""Points at which a search stops although the objective still decreases.

At a *discontinuity* f jumps to infinity, to NaN or to a large constant. At a *pole* f
tends to minus infinity, as a negative log-likelihood does when a scale collapses to zero.
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.compiler.differences import get_test_direction
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.saddle_check import MinimumProbe
from fastgd.runtime.memory import Array

_DISCONTINUITY_DISTANCE = 1e-4  # The search radius, relative to each variable's scale.
_MIN_JUMP = 1e-3  # Relative to the objective's scale, as are the next two.
_MIN_DECREASE = 1e-10  # Predicted by the gradient over the search radius.
_MIN_LOG_INCREASE = 1e-7  # Over a factor of 1000 in the distance from a pole.
_MAX_ROUNDING = 1e-12  # Absolute, for a run that began at a minimum of zero and so has no scale.
_BISECTIONS = 50
_MAX_AXES, _MAX_SCALE_CANDIDATES = 200, 4
_MIN_SCALE = 1e-70  # A smaller scale's fourth power nears underflow.
_MIN_EXPONENT = 150.0  # exp(x) ** 4 leaves the range of float64 at |x| = 177.


class Discontinuity(NamedTuple):
    """Two adjacent points, one on each side of a discontinuity."""

    inside: Array
    outside: Array


def _is_jump(probe: MinimumProbe, inside_value: float, outside_value: float) -> bool:
    min_jump = _MIN_JUMP * probe.value_scale + _MAX_ROUNDING
    return math.isfinite(inside_value) and not outside_value - inside_value <= min_jump


def _locate_discontinuity(probe: MinimumProbe, step: Array) -> Discontinuity | None:
    """Bisect `step` for a discontinuity up to which the objective does not increase."""
    inside, outside = probe.x, np.clip(probe.x + step, probe.low, probe.high)
    inside_value, outside_value = probe.value, probe.evaluate_value(outside)
    total_increase = outside_value - inside_value
    for _ in range(_BISECTIONS):
        if not _is_jump(probe, inside_value, outside_value):
            return None
        middle = (inside + outside) / 2
        value = probe.evaluate_value(middle)
        if _is_jump(probe, probe.value, value):
            outside, outside_value = middle, value
        else:
            inside, inside_value = middle, value
    if outside_value - inside_value < 1e-6 * total_increase:  # It is steep, but continuous.
        return None
    tolerance = probe.noise + _MIN_DECREASE * probe.value_scale
    return Discontinuity(inside, outside) if inside_value <= probe.value + tolerance else None


def is_at_discontinuity(probe: MinimumProbe) -> bool:
    """Return whether a discontinuity blocks steepest descent from `probe.x`."""
    unit = probe.max_scaled_gradient or 1.0
    step = -_DISCONTINUITY_DISTANCE * (probe.gradient * probe.scales) / unit * probe.scales
    if not -probe.gradient @ step > _MIN_DECREASE * probe.value_scale:
        return False
    # A difference across a finite jump reverses the sign of the gradient.
    signs = (1, -1) if probe.function.trace_error else (1,)
    return any(_locate_discontinuity(probe, sign * step) for sign in signs)


def is_at_kink(probe: MinimumProbe) -> bool:
    """Return whether second differences grow with the step, and not with its square."""
    if not isinstance(probe.function, UserFunction):
        return False
    is_interior = np.minimum(probe.x - probe.low, probe.high - probe.x) > 1e-3 * probe.scales
    step = get_test_direction(probe.x.size) * probe.scales * is_interior
    short, long = (
        probe.evaluate_value(probe.x + length * step)
        + probe.evaluate_value(probe.x - length * step)
        - 2 * probe.value
        for length in (1e-4, 1e-3)
    )
    return short > 1e-7 * probe.value_scale and 8 < long / short < 15


def find_axis_discontinuities(probe: MinimumProbe) -> list[Discontinuity]:
    """Return the discontinuities that a small change of a single variable reaches."""
    axes = np.flatnonzero(probe.low < probe.high)[:_MAX_AXES]
    steps = (
        _DISCONTINUITY_DISTANCE * probe.scales * (np.arange(probe.x.size) == axis) for axis in axes
    )
    discontinuities = (
        _locate_discontinuity(probe, sign * step) for step in steps for sign in (1, -1)
    )
    return [discontinuity for discontinuity in discontinuities if discontinuity]


def convert_to_bounds(probe: MinimumProbe, discontinuities: list[Discontinuity]) -> Array | None:
    """Return bounds that include `discontinuities`, or None unless each depends on one variable."""
    bounds = probe.function.bounds.copy()
    low, high = bounds[:, : probe.x.size]
    for inside, outside in discontinuities:
        low[outside < inside] = inside[outside < inside]
        high[outside > inside] = inside[outside > inside]
    shift = 10 * _DISCONTINUITY_DISTANCE * probe.scales * get_test_direction(probe.x.size)
    shift[(probe.x + shift < low) | (probe.x + shift > high)] *= -1
    shifted = np.clip(probe.x + shift, low, high)
    for discontinuity in discontinuities:
        is_axis = discontinuity.inside != discontinuity.outside
        values = (probe.evaluate_value(np.where(is_axis, side, shifted)) for side in discontinuity)
        if not _is_jump(probe, *values):
            return None
    return bounds if discontinuities else None


def _is_logarithmic(probe: MinimumProbe, pole: Array, offset: Array) -> bool:
    """Return whether the objective increases with the logarithm of the distance from `pole`."""
    near, middle, far = (
        probe.evaluate_clipped(pole + factor * offset) for factor in (1.0, 1e3, 1e6)
    )
    min_increase = _MIN_LOG_INCREASE * probe.value_scale
    return middle - near > min_increase and 0.7 < (far - middle) / (middle - near) < 1.4


def _decreases_to_zero(probe: MinimumProbe, is_scaled: Array) -> bool:
    """Return whether f decreases until underflow as the masked variables shrink together."""
    x, previous = probe.x, probe.value
    while (size := np.abs(x[is_scaled]).max()) > _MIN_SCALE:
        x = np.where(is_scaled, x / 1e3, x)
        if (x < probe.low).any() or (x > probe.high).any():
            return False
        if not (value := probe.evaluate_value(x)) < previous:
            break
        previous = value
    return bool(size <= _MIN_SCALE)


def _has_zero_scale(probe: MinimumProbe) -> bool:
    """Return whether a variable, or all that are tiny together, tend to a pole at zero."""
    x = probe.x
    ratios = np.where(x == 0, math.inf, np.abs(x) / probe.scales)
    is_tiny = (ratios < 1e-8) & (probe.low < x) & (x < probe.high)
    if not is_tiny.any():
        return False
    axes = [axis for axis in np.argsort(ratios) if is_tiny[axis]][:_MAX_SCALE_CANDIDATES]
    masks = [is_tiny, *(np.arange(x.size) == axis for axis in axes if len(axes) > 1)]
    return any(
        _is_logarithmic(probe, np.where(mask, 0.0, x), np.where(mask, x, 0.0))
        and (_decreases_to_zero(probe, mask) or _is_narrower_than(probe, 4096, math.inf))
        for mask in masks
    )


def _is_narrower_than(probe: MinimumProbe, ulp_count: int, max_increase: float) -> bool:
    """Return whether f increases on both sides within `ulp_count` ulps of x.

    A scale stops at such a width when rounding keeps the residuals from reaching zero. An increase
    above `max_increase`, relative to the objective's scale, is taken for a discontinuity.
    """
    step = ulp_count * np.spacing(probe.x) * np.sign(get_test_direction(probe.x.size))
    increases = (probe.evaluate_clipped(probe.x + sign * step) - probe.value for sign in (1, -1))
    return all(
        1e-4 * probe.value_scale < increase < max_increase * probe.value_scale
        for increase in increases
    )


def _has_extreme_exponent(probe: MinimumProbe, function: UserFunction) -> bool:
    """Return whether f decreases linearly in some variable until its exponential underflows."""
    x, start = probe.x, function.start
    is_extreme = (np.abs(x) > np.abs(start) + _MIN_EXPONENT) & (probe.low < x) & (x < probe.high)
    for axis in np.flatnonzero(is_extreme)[:_MAX_SCALE_CANDIDATES]:
        offset = x * (np.arange(x.size) == axis)
        ahead, near, far, beyond = (
            np.clip(x + factor * offset, probe.low, probe.high) for factor in (0.01, -0.1, -0.2, 4)
        )
        if probe.value + probe.noise < probe.evaluate_value(ahead) < math.inf:
            continue
        increase = probe.evaluate_value(near) - probe.value
        is_linear = (
            increase > 1e-4 * probe.value_scale
            and 1.7 < (probe.evaluate_value(far) - probe.value) / increase < 2.4
        )
        if is_linear and function.has_range_error(beyond) and not function.has_range_error(start):
            return True
    return False


def is_at_pole(probe: MinimumProbe, start: Array) -> bool:
    """Return whether the run that began at `start` has collapsed a scale."""
    function = probe.function
    if not isinstance(function, UserFunction):  # A sum of squares is bounded below.
        return False
    if _has_zero_scale(probe) or _has_extreme_exponent(probe, function):
        return True
    # A run that began at a minimum of zero has no scale against which to judge a width.
    has_moved = (
        probe.total_decrease > 1e-3 and (np.abs(probe.x - start) > 1e-3 * probe.scales).any()
    )
    return bool(has_moved) and _is_narrower_than(probe, 16, 1e3)


def is_pole(probe: MinimumProbe, discontinuity: Discontinuity) -> bool:
    """Return whether f tends to minus infinity at `discontinuity`, as at a correlation of 1."""
    offset = 1e-13 * np.sign(discontinuity.inside - discontinuity.outside) * probe.scales
    return isinstance(probe.function, UserFunction) and _is_logarithmic(
        probe, discontinuity.inside, offset
    )
