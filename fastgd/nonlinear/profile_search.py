"""Search for lower points along a flat valley or a plateau, which may be curved.

One variable is fixed far along the valley, and the objective is minimised over the others. That
gives the objective's profile along that variable.
"""

import math
from contextlib import closing

import numpy as np

from fastgd.compiler.differences import estimate_step_sizes
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.saddle_check import MinimumProbe
from fastgd.nonlinear.search_batches import run_short_search
from fastgd.runtime.memory import Array

# Factors that multiply the fixed variable.
_GROWTH_FACTORS = [2.0, 10.0, 1e3]
_SHRINK_FACTORS = [0.5, 0.1, 0.01, 1e-3, 1e-5, 1e-8]
_SIGN_FLIP_FACTORS = [-1e-3]  # To test whether the valley continues at the opposite sign.
# Relative changes of the fixed variable, in both directions.
_RELATIVE_OFFSETS = [1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1]
_FLAT_TOLERANCE = 1e-9  # A profile whose relative change is smaller is flat.
_ZERO_TOLERANCE = 1e-24  # An objective below this fraction of the total decrease counts as zero.
# A variable that has changed by this factor along a valley may tend to zero or infinity.
_DIVERGING_FACTOR = 100
# The width of a narrow minimum, relative to x; and a difference step, relative to that width.
_NARROW_WIDTH, _HESSIAN_STEP = 1e-5, 0.02
_MAX_STEPS, _MAX_VARIABLES = 60, 64


def _extrapolate_valley(x: Array, direction: Array, j: int, factor: float) -> list[Array]:
    """Return points with x[j] scaled by `factor`: by a power law, linearly, and in x[j] alone."""
    with np.errstate(all="ignore"):
        relative_direction = np.nan_to_num(direction / x, posinf=0, neginf=0)
        powers = relative_direction / relative_direction[j]
        powers = np.where(np.abs(powers - powers.round()) < 0.2, powers.round(), powers)
        power_law_point = (
            x * abs(factor) ** powers * np.where(np.abs(powers) > 0.5, np.sign(factor), 1)
        )
    single_variable_point = np.where(np.arange(x.size) == j, factor * x, x)
    return [
        power_law_point,
        x + (factor - 1) * x[j] / direction[j] * direction,
        single_variable_point,
    ]


def _get_zero_threshold(probe: MinimumProbe) -> float:
    return (
        probe.function.rounding_floor
        if isinstance(probe.function, UserCurve)
        else _ZERO_TOLERANCE * probe.total_decrease
    )


def _scan_profile(probe: MinimumProbe, direction: Array, j: int, factors: list[float]) -> bool:
    """Evaluate the profile along x[j]. Return whether it increases at the first factor.

    Any lower point is stored in `probe.lower_point`.
    """
    x, previous_factor, bounds = probe.x, 1.0, probe.function.bounds.copy()
    tolerance = max(
        _FLAT_TOLERANCE * abs(probe.value),
        probe.noise,
        4 * probe.measured_noise,
        _get_zero_threshold(probe),
    )
    for factor in factors:
        value = math.inf
        if probe.low[j] <= factor * probe.x[j] <= probe.high[j]:
            scaled_direction = direction * np.nan_to_num(x / probe.x, nan=1, posinf=1, neginf=1)
            candidates = np.clip(
                _extrapolate_valley(x, scaled_direction, j, factor / previous_factor),
                probe.low,
                probe.high,
            )
            x = candidates[
                np.nan_to_num([*map(probe.evaluate_value, candidates)], nan=math.inf).argmin()
            ]
            bounds[:, j], previous_factor = x[j], factor
            value, x = run_short_search(probe.function, x, bounds, _MAX_STEPS)
        if not value <= probe.value + tolerance:
            return factor == factors[0]
        if value < min(
            probe.value - tolerance, probe.lower_point[0] if probe.lower_point else math.inf
        ):
            probe.lower_point = value, x
    return False


def _compute_log_growth(probe: MinimumProbe, initial_x: Array) -> Array:
    """Return log |probe.x / initial_x|, the growth of each variable."""
    return np.nan_to_num(np.log(np.abs(probe.x / initial_x)), posinf=0, neginf=0)


def follow_valleys(probe: MinimumProbe, initial_x: Array) -> None:
    """Profile along each flat direction, and store any lower point in `probe.lower_point`."""
    x, profiled_variables = probe.x, set()
    log_growth = _compute_log_growth(probe, np.where(initial_x == 0, 1.0, initial_x))
    if x.size > _MAX_VARIABLES or abs(probe.value) <= _get_zero_threshold(probe):
        return
    if log_growth.max() > math.log(_DIVERGING_FACTOR) and probe.flat_directions:
        for factors in _SIGN_FLIP_FACTORS, _GROWTH_FACTORS:
            if not probe.lower_point:
                _scan_profile(probe, log_growth * x, int(log_growth.argmax()), factors)
    for direction in probe.flat_directions:
        relative_direction = np.nan_to_num(np.abs(direction / x), posinf=0)
        # Of the variables that the direction changes most, take the largest relative to its scale.
        j = int(
            np.argmax(
                np.abs(x / probe.scales) * (relative_direction > relative_direction.max() / 2)
            )
        )
        if relative_direction[j] and j not in profiled_variables and not probe.lower_point:
            profiled_variables.add(j)
            increases = [
                _scan_profile(probe, direction, j, factors)
                for factors in (_SHRINK_FACTORS, _GROWTH_FACTORS)
            ]
            for sign in (1, -1) if all(increases) else ():  # The profile's minimum is bracketed.
                if not probe.lower_point:
                    _scan_profile(
                        probe, direction, j, [1 + sign * offset for offset in _RELATIVE_OFFSETS]
                    )


def is_unbounded_valley(probe: MinimumProbe, entry_point: Array) -> bool:
    """Return whether the valley from `entry_point` continues with a negligible decrease."""
    log_growth = _compute_log_growth(probe, entry_point)
    is_bounded = np.isfinite(np.where(probe.x > 0, probe.high, probe.low))
    log_growth[(log_growth > 0) & is_bounded] = 0.0
    for axis in np.flatnonzero(np.abs(log_growth) > math.log(_DIVERGING_FACTOR)):
        # A variable that can reach zero, as at a kink or a bound, has a finite optimum there.
        at_zero = probe.x * (np.arange(log_growth.size) != axis)
        if (
            probe.evaluate_clipped(at_zero)
            <= probe.value + _FLAT_TOLERANCE * abs(probe.value) + probe.noise
        ):
            log_growth[axis] = 0.0
    j = int(np.abs(log_growth).argmax())
    if (
        abs(log_growth[j]) < math.log(_DIVERGING_FACTOR)
        or log_growth.max() <= 0.1
        or abs(probe.value) <= _get_zero_threshold(probe)
    ):
        return False
    return not _scan_profile(probe, log_growth * probe.x, j, [2.0 if log_growth[j] > 0 else 0.5])


def search_rescaled(probe: MinimumProbe) -> bool:
    """Search again in rescaled variables, if the minimum is far narrower than |x|.

    Steps and tolerances are relative to x, and so too coarse for, say, a Unix timestamp. Return
    whether the search found the minimum, which is `probe.lower_point` if set and otherwise x.
    """
    function, x = probe.function, probe.x
    value_increase = 1e-3 * abs(probe.value) + 1e-6 * probe.total_decrease
    if not (isinstance(function, UserFunction) and x.size <= _MAX_VARIABLES and value_increase > 0):
        return False
    max_widths = np.minimum(np.minimum(x - probe.low, probe.high - x), probe.scales)
    scales = estimate_step_sizes(probe.evaluate_value, x, value_increase, max_widths)
    if not ((scales < _NARROW_WIDTH * np.abs(x)) & (scales < max_widths)).any():
        return False
    scales = np.where(scales > 0, scales, probe.scales)
    with closing(function.make_rescaled(x, scales)) as rescaled:
        # The noise from the floating-point spacing of x.
        rescaled.differences.set_noise(value_increase * np.max(np.spacing(np.abs(x)) / scales))
        value, rescaled_x = run_short_search(
            rescaled, rescaled.start, rescaled.bounds, 2 * _MAX_STEPS
        )
        free = (rescaled.bounds[0, : x.size] < rescaled_x) & (
            rescaled_x < rescaled.bounds[1, : x.size]
        )
        eigenvalues = np.linalg.eigvalsh(
            np.nan_to_num(
                rescaled.compute_projected_hessian(rescaled_x, _HESSIAN_STEP * np.eye(x.size)[free])
            )
        )
        gradient = rescaled.evaluate(rescaled_x)[1][free]
    probe.try_step(scales * rescaled_x)
    # Each variable also has a small width across a narrow valley, so check the eigenvalues.
    is_positive_definite = (
        eigenvalues.min(initial=math.inf) > 1e-2 * value_increase * _HESSIAN_STEP**2
    )
    return bool(
        is_positive_definite
        and gradient @ gradient < _NARROW_WIDTH * value_increase**2
        and value <= probe.value
    )
