"""The Wolfe line search of `minimize`, along a direction that is projected onto the bounds.

`fit` has an equivalent in Python, because a kernel cannot call a pass over chunks or a cluster.
"""

import math

from fastgd.kernels.loops.local_search import (
    ARMIJO_FRACTION,
    DIRECTION,
    RELATIVE_NOISE,
    TRIAL,
    TRIAL_GRADIENT,
    SearchBatch,
    make_trial_point,
)
from fastgd.kernels.loops.user_objectives import VALUE_CUTOFF, FunctionObjective
from fastgd.runtime.jit import inlined
from fastgd.runtime.memory import Array

# If the derivative is still this fraction of the initial one, lengthen the step.
_WOLFE_CURVATURE = 0.9
# Trials per line search, and how many of them may lengthen the step.
_MAX_TRIALS, _MAX_EXPANSION_TRIALS = 200, 40


@inlined
def _find_boundary_length(x: Array, direction: Array, bounds: Array, variable_count: int) -> float:
    """Return the step length that just passes the nearest bound."""
    boundary_length = math.inf
    for j in range(variable_count):
        length = (bounds[int(direction[j] > 0.0), j] - x[j]) / direction[j]
        if length > 0.0:
            boundary_length = min(boundary_length, length * (1.0 + 1e-9))
    return boundary_length


@inlined
def _interpolate_length(
    lower: float, upper: float, predicted_change: float, actual_change: float
) -> float:
    """Return the minimum of the parabola through the trial at `upper`, well inside the bracket."""
    length = upper * predicted_change / (2.0 * (predicted_change - actual_change))
    length = length if length > 0.0 else 0.0
    return lower + min(max(length - lower, 0.1 * (upper - lower)), 0.5 * (upper - lower))


@inlined
def run_line_search(
    function: FunctionObjective, batch: SearchBatch, i: int, x: Array, length: float
) -> float:
    """Write a point that meets the Wolfe conditions to row TRIAL. Return its value, or NaN.

    A non-finite value counts as too high, so the search backtracks into the domain of f. Where
    rounding error hides the change in value, the derivatives decide.
    """
    vectors, value, variable_count = batch.vectors[i], batch.states[i].value, batch.variable_count
    boundary_length = _find_boundary_length(x, vectors[DIRECTION], batch.bounds, variable_count)
    noise = RELATIVE_NOISE * abs(value) + batch.noise
    lower, upper, growth = 0.0, math.inf, 2.0  # The first two bracket the step length.
    for trial_index in range(_MAX_TRIALS):
        predicted_change = make_trial_point(x, length, vectors, batch.bounds, variable_count)
        function.workspace[VALUE_CUTOFF] = value + noise
        trial_value = function.evaluate(
            vectors[TRIAL : TRIAL + 1], vectors[TRIAL_GRADIENT : TRIAL_GRADIENT + 1]
        )
        function.workspace[VALUE_CUTOFF] = math.inf
        if trial_value == -math.inf:
            return trial_value
        derivative, actual_change = 0.0, trial_value - value
        for j in range(variable_count):
            derivative += vectors[TRIAL_GRADIENT, j] * (vectors[TRIAL, j] - x[j])
        meets_armijo = actual_change <= ARMIJO_FRACTION * predicted_change or (
            actual_change <= noise and derivative <= -_WOLFE_CURVATURE * predicted_change
        )
        must_accept = trial_index > _MAX_EXPANSION_TRIALS
        if meets_armijo and predicted_change < 0.0 and math.isfinite(derivative):
            meets_curvature = derivative >= _WOLFE_CURVATURE * predicted_change
            if meets_curvature or must_accept or length > boundary_length or upper < 1.1 * length:
                return trial_value
            lower, growth = length, 2.0 * growth
            length = min(growth * length, 1.0) if length < 1.0 else growth * length
            length = min(length, 0.5 * (lower + upper))
        elif predicted_change == 0.0 and upper == math.inf and trial_index < 12:
            length *= 16.0  # The step is too short to change x.
        elif lower == 0.0 and (
            predicted_change == 0.0 or (-noise < predicted_change < 0.0 and batch.value_resolution)
        ):
            break
        else:
            upper = length
            length = _interpolate_length(lower, upper, predicted_change, actual_change)
            if lower and (must_accept or upper < 1.1 * lower):
                length = lower
            elif length < boundary_length < 0.999 * upper:
                length = boundary_length
    return math.nan
