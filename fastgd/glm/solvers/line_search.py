"""A line search for a step length that satisfies the Wolfe conditions."""

import math
from typing import NamedTuple

import numpy as np

from fastgd.glm.convergence import MeasuredIterate
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.kernels.linalg.dense import compute_inner_product
from fastgd.kernels.loops.local_search import ARMIJO_FRACTION
from fastgd.runtime.memory import Array

_MAX_TRIALS = 60
# Lengthen the step while the derivative is steeper than this fraction of the initial one.
_WOLFE_CURVATURE = 0.8
_EXPANSION_FACTOR = 4
# A positive derivative this many times the initial magnitude is past the minimum.
_OVERSHOOT_RATIO = 3
# Relative to the objective. With more noise, gradients are not extrapolated.
_MAX_RELATIVE_NOISE = 1e-10


class SearchRay(NamedTuple):
    """A search direction. With a `box`, trial points are clipped and the search only backtracks."""

    direction: Array
    derivative: float  # The objective's directional derivative, which is negative.
    box: tuple[Array, Array] | None = None


class LineSearchResult(NamedTuple):
    point: EvaluatedPoint
    step_length: float


def _compute_derivative(objective: GLMObjective, point: EvaluatedPoint, direction: Array) -> float:
    return compute_inner_product(point.gradient + objective.penalty.l2 * point.theta, direction)


def _minimize_quadratic(
    objective: GLMObjective, start: EvaluatedPoint, trial: EvaluatedPoint, ray: SearchRay
) -> LineSearchResult | None:
    """Return the exact minimum of a quadratic along `ray`, without another pass over the data.

    The gradient is linear along the ray. Return None if the improvement is negligible, or if
    extrapolation would amplify rounding error too much.
    """
    derivative = _compute_derivative(objective, trial, ray.direction)
    step_length = (
        ray.derivative / (ray.derivative - derivative) if derivative > ray.derivative else math.inf
    )
    value = trial.value + 0.5 * derivative * (step_length - 1)
    if not (0.02 < abs(step_length - 1) < 10 and value > 0.001 * trial.value):
        return None
    gradient = trial.gradient + (step_length - 1) * (trial.gradient - start.gradient)
    return LineSearchResult(
        EvaluatedPoint(start.theta + step_length * ray.direction, value, gradient, trial.row_means),
        step_length,
    )


def run_line_search(
    objective: GLMObjective, iterate: MeasuredIterate, ray: SearchRay
) -> LineSearchResult | None:
    """Search along `ray`, and return None if no trial point decreases the objective.

    Where the change in the objective is within rounding error, derivatives decide.
    """
    if not ray.derivative < 0:
        return None
    start, noise, is_quadratic = iterate.point, iterate.noise, objective.task.loss.quadratic
    lower, step_length, upper = 0.0, 1.0, math.inf
    # A near-singular Hessian predicts more decrease than is possible.
    if not is_quadratic and -ray.derivative > iterate.scale:
        step_length = min(
            1.0,
            _EXPANSION_FACTOR
            * abs(start.value - objective.task.loss_lower_bound)
            / -ray.derivative,
        )
    best: LineSearchResult | None = None
    for _ in range(_MAX_TRIALS):
        theta = start.theta + (ray.direction if step_length == 1.0 else step_length * ray.direction)
        if ray.box is not None:
            theta = np.minimum(np.maximum(theta, ray.box[0]), ray.box[1])
        trial = objective.evaluate(theta)
        increase, predicted_change = trial.value - start.value, step_length * ray.derivative
        has_linear_gradient = is_quadratic and ray.box is None and step_length == 1.0
        is_above_noise = noise < min(-predicted_change, _MAX_RELATIVE_NOISE * start.value)
        if (
            has_linear_gradient
            and is_above_noise
            and (result := _minimize_quadratic(objective, start, trial, ray))
        ):
            return result
        is_within_noise = (
            objective.task.loss.is_barrier and ray.box is None and 0 < increase <= noise
        )
        if (
            is_within_noise
            and _compute_derivative(objective, trial, ray.direction)
            > _OVERSHOOT_RATIO * -ray.derivative
        ):
            # The increase is real; accepting it would make a narrow barrier cycle.
            noise = increase / 2
        if not increase <= ARMIJO_FRACTION * predicted_change + noise:
            upper = step_length
            interpolated = (
                step_length * predicted_change / (2 * (predicted_change - increase))
                if math.isfinite(increase)
                else 0.0
            )
            step_length = lower + min(
                max(interpolated - lower, 0.1 * (upper - lower)), 0.5 * (upper - lower)
            )
            if -step_length * ray.derivative < 1e-3 * noise:
                break
            continue
        if ray.box is not None:
            return LineSearchResult(trial, step_length)
        if best is None or trial.value <= best.point.value:
            best = LineSearchResult(trial, step_length)
        meets_curvature = (
            _compute_derivative(objective, trial, ray.direction)
            >= _WOLFE_CURVATURE * ray.derivative
        )
        if meets_curvature or -predicted_change < noise or upper < 1.1 * step_length:
            return best
        lower = step_length
        step_length = (
            _EXPANSION_FACTOR * step_length if upper == math.inf else 0.5 * (step_length + upper)
        )
    return best
