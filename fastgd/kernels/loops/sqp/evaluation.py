"""The values, derivatives and scales of the objective and the constraints at a point."""

import math

from fastgd.kernels.linalg.dense import add_scaled, dot
from fastgd.kernels.loops.sqp.workspace import (
    ESTIMATE,
    GRADIENT,
    MAGNITUDE,
    MAX_MULTIPLIER,
    MIN_SCALE,
    MULTIPLIER,
    NORM,
    RELATIVE_VIOLATION,
    REPORT_SIZE,
    SCALE,
    TRIAL,
    TRIAL_GRADIENT,
    TRIAL_VALUE,
    VALUE,
    VIOLATED_INDEX,
    VIOLATION,
    ConstrainedProblem,
    SqpWorkspace,
    clear_vector,
    copy_vector,
    get_violation_unit,
)
from fastgd.kernels.loops.user_objectives import VALUE_CUTOFF
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array

# The elastic penalty, relative to the multiplier at which a constraint balances the objective.
_ELASTIC_PENALTY = 1e3
_SINGULARITY_OFFSET = 1e-12  # Relative distance at which an infinite derivative is replaced.


@inlined
def _load_trial(problem: ConstrainedProblem, work: SqpWorkspace) -> None:
    """Set the argument of the weighted sum to TRIAL, with zero weights."""
    clear_vector(problem.buffers[0])
    copy_vector(work.vectors[TRIAL], problem.buffers[0, : work.variable_count])


@inlined
def _call_weighted_sum(problem: ConstrainedProblem) -> None:
    problem.weighted_sum.evaluate(problem.buffers[:1], problem.buffers[1:])


@inlined
def evaluate_objective(problem: ConstrainedProblem, work: SqpWorkspace, cutoff: float) -> float:
    """Return f at TRIAL. Its gradient, in TRIAL_GRADIENT, may be NaN if f exceeds `cutoff`."""
    problem.objective.workspace[VALUE_CUTOFF] = cutoff
    value = problem.objective.evaluate(
        work.vectors[TRIAL : TRIAL + 1], work.vectors[TRIAL_GRADIENT : TRIAL_GRADIENT + 1]
    )
    problem.objective.workspace[VALUE_CUTOFF] = math.inf
    return value


@inlined
def evaluate_constraints(problem: ConstrainedProblem, work: SqpWorkspace) -> None:
    """Write the constraints at TRIAL to TRIAL_VALUE."""
    values, trial, row_count = work.rows[TRIAL_VALUE], work.vectors[TRIAL], work.jacobian.shape[0]
    for k in range(work.linear_count):
        values[k] = dot(work.jacobian[k], trial)
    if row_count > work.linear_count:
        _load_trial(problem, work)
        _call_weighted_sum(problem)
        copy_vector(
            problem.buffers[1, work.variable_count :], values[work.linear_count : row_count]
        )
    copy_vector(trial, values[row_count:])


@inlined
def evaluate_lagrangian_gradient(problem: ConstrainedProblem, work: SqpWorkspace) -> None:
    """Write the gradient of the Lagrangian's nonlinear terms at TRIAL to TRIAL_GRADIENT."""
    evaluate_objective(problem, work, math.inf)
    _load_trial(problem, work)
    weights, has_weight = problem.buffers[0, work.variable_count :], False
    for k in range(work.linear_count, work.jacobian.shape[0]):
        weights[k - work.linear_count] = work.rows[ESTIMATE, k]
        has_weight |= work.rows[ESTIMATE, k] != 0.0
    if has_weight:
        _call_weighted_sum(problem)
        for j in range(work.variable_count):
            work.vectors[TRIAL_GRADIENT, j] -= problem.buffers[1, j]


@inlined
def compute_lagrangian_gradient(work: SqpWorkspace, out: Array) -> None:
    """Write the gradient of the Lagrangian's nonlinear terms at x to `out`."""
    copy_vector(work.vectors[GRADIENT], out)
    for k in range(work.linear_count, work.jacobian.shape[0]):
        add_scaled(out, -work.rows[ESTIMATE, k], work.jacobian[k])


@kernel
def linearize_at_trial(problem: ConstrainedProblem, work: SqpWorkspace) -> bool:
    """Adopt the values at TRIAL, and compute the Jacobian. Return whether all of it is finite.

    A derivative that is not finite, as of `sqrt` or a norm at 0, is taken at an adjacent point.
    """
    trial, variable_count = work.vectors[TRIAL], work.variable_count
    copy_vector(work.rows[TRIAL_VALUE], work.rows[VALUE])
    for attempt in range(3):
        if attempt:
            for j in range(variable_count):
                offset = (3 - 2 * attempt) * _SINGULARITY_OFFSET * work.vectors[SCALE, j]
                is_inside = work.clip_variable(j, work.x[j] + offset) != work.x[j]
                trial[j] = work.clip_variable(j, work.x[j] + (offset if is_inside else -offset))
            evaluate_objective(problem, work, math.inf)
        _load_trial(problem, work)
        weights, total = problem.buffers[0, work.variable_count :], 0.0
        for k in range(work.linear_count, work.jacobian.shape[0]):
            work.poll_interrupt(k)
            weights[k - work.linear_count] = 1.0
            _call_weighted_sum(problem)
            weights[k - work.linear_count] = 0.0
            for j in range(variable_count):
                is_fixed = work.is_equality(work.jacobian.shape[0] + j)
                work.jacobian[k, j] = 0.0 if is_fixed else problem.buffers[1, j]
                total += work.jacobian[k, j]
        for j in range(variable_count):
            is_fixed = work.is_equality(work.jacobian.shape[0] + j)
            work.vectors[GRADIENT, j] = 0.0 if is_fixed else work.vectors[TRIAL_GRADIENT, j]
            total += work.vectors[GRADIENT, j]
        if math.isfinite(total):
            return True
    return False


@kernel
def update_scales(work: SqpWorkspace, report: Array) -> None:
    """Measure the variables and the constraints at x, and write the violation to `report`."""
    state, vectors, rows, row_count = work.state, work.vectors, work.rows, work.jacobian.shape[0]
    gradient_scale = 0.0
    for j in range(work.variable_count):
        vectors[MIN_SCALE, j] = max(vectors[MIN_SCALE, j], min(abs(work.x[j]), 1.0))
        vectors[SCALE, j] = max(vectors[MIN_SCALE, j], abs(work.x[j]))
        rows[NORM, row_count + j] = rows[MAGNITUDE, row_count + j] = vectors[SCALE, j]
        rows[MAX_MULTIPLIER, row_count + j] = math.inf
        gradient_scale = max(gradient_scale, abs(vectors[GRADIENT, j]) * vectors[SCALE, j])
    state.max_abs_value = max(state.max_abs_value, abs(state.value))
    if 0.0 < gradient_scale < math.inf:
        state.gradient_scale = gradient_scale
    report[RELATIVE_VIOLATION] = report[VIOLATION] = 0.0
    for k in range(row_count):
        norm = terms = 0.0
        for j in range(work.variable_count):
            if math.isfinite(work.jacobian[k, j]):
                norm += abs(work.jacobian[k, j]) * vectors[SCALE, j]
                terms += abs(work.jacobian[k, j] * work.x[j])
        violation = work.measure_violation(k, rows[VALUE, k])
        nearest_value = min(max(rows[VALUE, k], work.limits[0, k]), work.limits[1, k])
        rows[NORM, k], rows[MAGNITUDE, k] = norm, terms + abs(nearest_value) + min(norm, 1.0)
        variation = norm + 1e-3 * work.measure_distance(k)
        if variation > 0.0:
            penalty = _ELASTIC_PENALTY * state.gradient_scale / variation
            rows[MAX_MULTIPLIER, k] = max(rows[MAX_MULTIPLIER, k], min(penalty, 1e250))
        report[REPORT_SIZE + k] = get_violation_unit(rows[MAGNITUDE, k])
        relative = violation / report[REPORT_SIZE + k]
        if not relative <= report[RELATIVE_VIOLATION]:
            report[RELATIVE_VIOLATION] = relative if relative < math.inf else math.inf
            report[VIOLATED_INDEX], report[VIOLATION] = k, violation


@inlined
def is_saturated(work: SqpWorkspace, k: int) -> bool:
    """Return whether the subproblem paid the elastic penalty instead of meeting constraint k."""
    return abs(work.rows[MULTIPLIER, k]) >= work.rows[MAX_MULTIPLIER, k] > 0.0
