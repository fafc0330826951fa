"""A backtracking search on the L1 merit function, with a second-order correction."""

import math
from typing import NamedTuple

from fastgd.kernels.linalg.dense import dot
from fastgd.kernels.loops.local_search import ARMIJO_FRACTION, RELATIVE_NOISE
from fastgd.kernels.loops.sqp.evaluation import evaluate_constraints, evaluate_objective
from fastgd.kernels.loops.sqp.subproblem import add_correction
from fastgd.kernels.loops.sqp.workspace import (
    ACTIVE,
    CORRECTION,
    DIRECTION,
    DUAL_STEP,
    GRADIENT,
    MAGNITUDE,
    MAX_MULTIPLIER,
    MEMBERSHIP,
    MULTIPLIER,
    NORM,
    SCALE,
    TARGET,
    TRIAL,
    TRIAL_VALUE,
    VALUE,
    WEIGHT,
    ConstrainedProblem,
    SqpWorkspace,
    clear_vector,
)
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array

_MAX_STEP = 2.0  # No variable moves by more than this multiple of its scale.
_MAX_CORRECTIONS = 12  # Later attempts only shorten the step.
_WEIGHT_MARGIN = 1.5  # The ratio of a merit weight to its multiplier.


class MeritStep(NamedTuple):
    length: float  # The accepted fraction of DIRECTION, or 0 if there is none.
    max_length: float  # The fraction that was tried first.
    value: float  # The objective at TRIAL.
    decrease: float  # Of the merit function.


@inlined
def _measure_step(work: SqpWorkspace, step: Array) -> float:
    size = 0.0
    for j in range(work.variable_count):
        size = max(size, abs(step[j]) / work.vectors[SCALE, j])
    return size


@inlined
def _sum_violations(work: SqpWorkspace, values: Array) -> float:
    total = 0.0
    for k in range(work.jacobian.shape[0]):
        total += work.rows[WEIGHT, k] * work.measure_violation(k, values[k])
    return total


@inlined
def _update_weights(work: SqpWorkspace) -> float:
    """Make DIRECTION a descent direction of the merit function. Return the predicted decrease."""
    rows, direction = work.rows, work.vectors[DIRECTION]
    decrease = -dot(work.vectors[GRADIENT], direction)
    for k in range(work.jacobian.shape[0]):
        required = _WEIGHT_MARGIN * abs(rows[MULTIPLIER, k])
        weight = max(required, 0.5 * (rows[WEIGHT, k] + required))
        # Low weights have let this run leave the feasible set before.
        variation = rows[NORM, k] + work.measure_distance(k)
        if work.state.restoration_count and variation > 0.0:
            balance = work.state.gradient_scale / variation
            weight = max(weight, balance * 10.0**work.state.restoration_count)
        rows[WEIGHT, k] = min(weight, rows[MAX_MULTIPLIER, k])
        remaining = work.measure_violation(k, rows[VALUE, k] + work.multiply_row(k, direction))
        decrease += rows[WEIGHT, k] * (work.measure_violation(k, rows[VALUE, k]) - remaining)
    return decrease


@inlined
def _make_trial_point(work: SqpWorkspace, length: float) -> None:
    vectors, row_count = work.vectors, work.jacobian.shape[0]
    for j in range(work.variable_count):
        step = length * (vectors[DIRECTION, j] + length * vectors[CORRECTION, j])
        vectors[TRIAL, j] = work.clip_variable(j, work.x[j] + step)
        if work.rows[MEMBERSHIP, row_count + j] == ACTIVE:  # Meet the bound without rounding error.
            bound = work.rows[TARGET, row_count + j]
            if length == 1.0 or work.x[j] == bound:
                vectors[TRIAL, j] = bound


@inlined
def _correct_for_curvature(work: SqpWorkspace, length: float) -> bool:
    """Bend the path back to the active constraints. Return whether that correction is usable."""
    rows, direction, correction = work.rows, work.vectors[DIRECTION], work.vectors[CORRECTION]
    has_error = False
    for i in range(work.state.active_count):
        k = work.active_set[i]
        error = rows[TRIAL_VALUE, k] - rows[VALUE, k] - length * work.multiply_row(k, direction)
        is_nonlinear = work.linear_count <= k < work.jacobian.shape[0]
        work.vectors[DUAL_STEP, i] = -error / (length * length) if is_nonlinear else 0.0
        has_error |= is_nonlinear and abs(error) > RELATIVE_NOISE * rows[MAGNITUDE, k]
    if not has_error:
        return False
    add_correction(work, correction)
    size = length * _measure_step(work, correction)
    if 0.0 < size <= _measure_step(work, direction) and math.isfinite(dot(correction, correction)):
        return True
    clear_vector(correction)
    return False


@inlined
def estimate_rounding_error(work: SqpWorkspace, weights: Array) -> float:
    """Return the rounding error of the objective plus the constraints times `weights`."""
    magnitude = abs(work.state.value)
    for j in range(work.variable_count):
        magnitude += abs(work.vectors[GRADIENT, j] * work.x[j])
    for k in range(work.jacobian.shape[0]):
        if work.rows[MULTIPLIER, k] != 0.0:
            magnitude += abs(weights[k]) * work.rows[MAGNITUDE, k]
    return RELATIVE_NOISE * magnitude


@kernel
def search_merit_function(
    problem: ConstrainedProblem, work: SqpWorkspace, noise: float
) -> MeritStep:
    """Find an acceptable point along DIRECTION, and leave it in TRIAL with its values."""
    predicted, size = _update_weights(work), _measure_step(work, work.vectors[DIRECTION])
    merit = work.state.value + _sum_violations(work, work.rows[VALUE])
    noise += estimate_rounding_error(work, work.rows[WEIGHT])
    length = max_length = _MAX_STEP / max(size, _MAX_STEP)
    clear_vector(work.vectors[CORRECTION])
    max_penalty = math.inf  # A further correction needs a penalty below this.
    for attempt in range(60 if predicted > -noise and size > 0.0 else 0):
        _make_trial_point(work, length)
        evaluate_constraints(problem, work)
        penalty, value = _sum_violations(work, work.rows[TRIAL_VALUE]), math.nan
        cutoff = merit - ARMIJO_FRACTION * length * predicted + noise - penalty
        if math.isfinite(penalty):
            value = evaluate_objective(problem, work, cutoff)
        if value <= cutoff and (value > -1e300 or penalty <= noise):
            return MeritStep(length, max_length, value, merit - value - penalty - noise)
        if attempt < _MAX_CORRECTIONS and penalty < max_penalty:
            max_penalty = 0.5 * penalty
            if _correct_for_curvature(work, length):
                continue
        max_penalty = math.inf
        # The minimum of the interpolating parabola.
        fraction = 0.5 * length * predicted / (value + penalty - merit + length * predicted)
        length *= min(max(fraction, 0.1), 0.5) if math.isfinite(value) else 0.5
        if not length * predicted > noise:
            break
    return MeritStep(0.0, max_length, math.nan, 0.0)
