"""The SQP iteration: model Hessian, subproblem, termination test and line search.

A minimum is reported only if the first-order (KKT) conditions hold, and the Hessians from forward
and from backward differences are both positive definite along the binding constraints. One of them
is not at an inflection point. Every other end is UNVERIFIED, and left to Python.
"""

import math
from typing import NamedTuple

from fastgd.kernels.linalg.dense import clear_matrix, dot
from fastgd.kernels.loops.local_search import INITIALIZED, NEW_RUN, RELATIVE_NOISE, SearchBatch
from fastgd.kernels.loops.monitor import DIVERGED, IDLE, MINIMUM, RUNNING, UNVERIFIED
from fastgd.kernels.loops.sqp.evaluation import (
    compute_lagrangian_gradient,
    evaluate_constraints,
    evaluate_objective,
    is_saturated,
    linearize_at_trial,
    update_scales,
)
from fastgd.kernels.loops.sqp.hessian import (
    factorize_model,
    get_local_scale,
    refresh_model,
    reset_model,
    update_model,
)
from fastgd.kernels.loops.sqp.line_search import (
    MeritStep,
    estimate_rounding_error,
    search_merit_function,
)
from fastgd.kernels.loops.sqp.subproblem import solve_subproblem
from fastgd.kernels.loops.sqp.workspace import (
    DIRECTION,
    ESTIMATE,
    LAGRANGIAN_GRADIENT,
    MAX_MULTIPLIER,
    MIN_SCALE,
    MODEL,
    MULTIPLIER,
    RELATIVE_VIOLATION,
    SCALE,
    TARGET,
    TRIAL,
    UNCERTAINTY,
    VALUE,
    VIOLATION,
    ConstrainedProblem,
    ConstraintBatch,
    SqpWorkspace,
    clear_vector,
    copy_vector,
)
from fastgd.kernels.loops.user_objectives import (
    CURRENT_X,
    INITIAL_X,
    MAX_ABS_X,
    PREVIOUS_X,
    RunArrays,
)
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array
from fastgd.runtime.parallel_for import claim_next_index

MAX_GROWTH = 1e60  # A variable that grows by this factor is on its way to infinity.
_MIN_PIVOT = 1e-14
_MAX_STALLED_STEPS, _MAX_FAILURES, _MAX_FAILED_CHECKS = 4, 3, 12
_PENALTY_GROWTH, _MAX_PENALTY_INCREASES = 100.0, 10
# After this many short steps, the functions are taken to have kinks, which only BFGS can follow.
_MAX_SHORT_STEPS, _SHORT_STEP = 12, 0.02
# After this many shifted Hessians in a row, BFGS gets many steps between them. It can learn a
# curvature that is too small for differences to resolve.
_MAX_SHIFTED = 10


class Optimality(NamedTuple):
    """The distance from a KKT point, as the subproblem predicts it."""

    gap: float  # In the objective.
    is_stationary: bool  # The gap and the step are both within their tolerances.
    # The Lagrangian's gradient is negligible too. At a kink, a huge model shortens any step.
    is_balanced: bool
    is_flat: bool  # The gap is negligible, however long the step.
    cancellation_error: float  # Near a minimum, the rounding error of terms of f that cancel.


@inlined
def _initialize_run(problem: ConstrainedProblem, work: SqpWorkspace, iterates: Array) -> None:
    state = work.state
    clear_matrix(work.vectors)
    for row in range(work.rows.shape[0]):
        clear_vector(work.rows[row])
    for j in range(work.variable_count):
        scale = 1.0 if iterates[INITIAL_X, j] == 0.0 else min(iterates[MAX_ABS_X, j], 1.0)
        work.vectors[MIN_SCALE, j], work.vectors[SCALE, j] = scale, max(scale, abs(work.x[j]))
    copy_vector(work.x, work.vectors[TRIAL])
    evaluate_constraints(problem, work)
    state.value = evaluate_objective(problem, work, math.inf)
    state.check_count = state.failed_check_count = state.stall_count = state.failure_count = 0
    state.short_step_count = state.penalty_increase_count = state.is_stationary = 0
    state.shifted_count = 0
    state.gradient_scale, state.damping = abs(state.value) if state.value else 1.0, 1.0


@inlined
def _measure_optimality(work: SqpWorkspace, batch: SearchBatch, report: Array) -> Optimality:
    rows, direction, model = work.rows, work.vectors[DIRECTION], work.matrices[MODEL]
    gap = relative_step = curvature = residual = 0.0
    for j in range(work.variable_count):
        scale = get_local_scale(work, j, batch.difference_step)
        lagrangian_gradient = dot(model[j], direction)
        gap += 0.5 * direction[j] * lagrangian_gradient
        residual = max(residual, abs(lagrangian_gradient) * work.vectors[SCALE, j])
        relative_step = max(relative_step, abs(direction[j]) / scale)
        curvature += model[j, j] * scale * scale
    report[UNCERTAINTY] = rounding_error = estimate_rounding_error(work, rows[MULTIPLIER])
    for k in range(rows.shape[1]):
        if rows[MULTIPLIER, k] != 0.0:
            multiplier = abs(rows[MULTIPLIER, k])
            gap += multiplier * abs(rows[TARGET, k] - rows[VALUE, k])
            report[UNCERTAINTY] += multiplier * work.measure_violation(k, rows[VALUE, k])
    min_gap = 1e-4 * batch.tol**2 * min(work.state.max_abs_value, 1.0)
    noise = rounding_error + 1e-28 * curvature + batch.noise
    # Only a step far below the difference step rules out a kink or an inflection within that.
    is_short = relative_step <= 1e-3 * batch.difference_step
    max_gap = batch.tol * abs(work.state.value) + min_gap + noise
    is_balanced = residual <= 1e-6 * work.state.gradient_scale + max_gap
    cancellation_error = RELATIVE_NOISE * curvature if relative_step < 1e-6 else 0.0
    return Optimality(
        gap, is_short and gap <= max_gap, is_balanced, gap <= min_gap, cancellation_error
    )


@inlined
def _update_estimates(work: SqpWorkspace, length: float) -> None:
    """Move the multipliers by this fraction of the way to the subproblem's."""
    estimates, multipliers = work.rows[ESTIMATE], work.rows[MULTIPLIER]
    for k in range(estimates.size):
        estimates[k] += (length if multipliers[k] else 1.0) * (multipliers[k] - estimates[k])


@inlined
def _increase_penalties(work: SqpWorkspace) -> bool:
    """Raise the elastic penalties if one of them limited the last subproblem."""
    state, is_limited = work.state, False
    for k in range(work.jacobian.shape[0]):
        is_limited |= is_saturated(work, k)
    if not is_limited or state.penalty_increase_count >= _MAX_PENALTY_INCREASES:
        return False
    for k in range(work.jacobian.shape[0]):
        work.rows[MAX_MULTIPLIER, k] *= _PENALTY_GROWTH
    state.penalty_increase_count += 1
    state.check_count = state.failure_count = state.stall_count = state.failed_check_count = 0
    return True


@inlined
def _adapt_to_step(work: SqpWorkspace, step: MeritStep, min_decrease: float) -> None:
    """Update the damping, and the counters that detect a stall or kinks."""
    state, fraction = work.state, step.length / step.max_length
    if fraction == 1.0:
        state.damping = max(state.damping * (0.1 if step.length == 1.0 else 1.0), 1e-12)
    else:
        state.damping = min(max(state.damping, 1e-4) / fraction, 1e4)
    state.short_step_count += fraction < _SHORT_STEP
    state.failed_check_count += state.check_count > 0
    state.check_count, state.age = 0, state.age + 1
    if step.decrease > min_decrease:
        state.stall_count = state.failure_count = 0
    else:
        state.stall_count += 1


@inlined
def _has_escaped(work: SqpWorkspace, iterates: Array) -> bool:
    has_escaped = False
    for j in range(work.variable_count):
        has_escaped |= abs(work.x[j]) > MAX_GROWTH * max(abs(iterates[INITIAL_X, j]), 1.0)
    return has_escaped


@inlined
def _take_step(
    problem: ConstrainedProblem,
    work: SqpWorkspace,
    runs: RunArrays,
    run: int,
    step: MeritStep,
    report: Array,
) -> bool:
    """Move to TRIAL, and update the model. Return whether the derivatives there are finite."""
    _update_estimates(work, step.length)
    compute_lagrangian_gradient(work, work.vectors[LAGRANGIAN_GRADIENT])
    work.state.value = step.value
    # Ctrl-C may arrive before the new violation has been measured.
    report[RELATIVE_VIOLATION], report[VIOLATION] = math.inf, 0.0
    runs.record_step(run, work.vectors[TRIAL], work.variable_count, step.value)
    is_finite = linearize_at_trial(problem, work)
    update_scales(work, report)
    update_model(work, runs.iterates[run, PREVIOUS_X])
    return is_finite


@inlined
def _run_iteration(
    problem: ConstrainedProblem,
    work: SqpWorkspace,
    runs: RunArrays,
    batch: SearchBatch,
    constraints: ConstraintBatch,
    run: int,
) -> int:
    """Take a step, or prepare another attempt at the same point. Return the run's status."""
    state, report, monitor = work.state, constraints.reports[run], runs.monitors[run]
    has_kinks, is_definite = state.short_step_count >= _MAX_SHORT_STEPS, False
    is_check = state.check_count > 0 and state.age > 0
    if is_check or (state.age >= constraints.hessian_period and not has_kinks):
        difference_step = batch.difference_step * (-1.0 if state.check_count == 2 else 1.0)
        is_definite = refresh_model(
            problem, work, difference_step, 0.0 if is_check else state.damping
        )
        state.shifted_count = 0 if is_definite else state.shifted_count + 1
        state.age = -20 - 5 * work.variable_count if state.shifted_count > _MAX_SHIFTED else 0
    if not factorize_model(work, _MIN_PIVOT):
        reset_model(work)
        if not factorize_model(work, _MIN_PIVOT):
            return UNVERIFIED
    is_solved = solve_subproblem(work)
    gap, is_stationary, is_balanced, is_flat, cancellation_error = _measure_optimality(
        work, batch, report
    )
    is_feasible = report[RELATIVE_VIOLATION] <= 0.5 * constraints.feasibility_tol
    may_end = is_solved and is_feasible
    state.is_stationary = may_end and is_stationary and is_balanced and is_check
    monitor.gap = gap
    if may_end and (is_stationary or is_flat):
        _update_estimates(work, 1.0)
        if state.check_count > 0 and not (is_stationary and is_definite):
            return UNVERIFIED
        state.check_count, state.age = state.check_count + 1, 1
        return MINIMUM if state.check_count > 2 else RUNNING

    noise = batch.noise + (cancellation_error if is_definite else 0.0)
    step = MeritStep(0.0, 1.0, math.nan, 0.0)
    if state.stall_count < _MAX_STALLED_STEPS and math.isfinite(gap):
        step = search_merit_function(problem, work, noise)
    if not is_feasible and step.decrease <= 1e-6 * gap and _increase_penalties(work):
        return RUNNING
    if step.length == 0.0:  # Retry with the undamped Hessian, and then with a diagonal model.
        state.failure_count, state.stall_count = state.failure_count + 1, 0
        state.check_count = state.age = 1 if state.failure_count == 1 else 0
        if state.failure_count == 2:
            reset_model(work)
        return RUNNING if state.failure_count < _MAX_FAILURES else UNVERIFIED

    _adapt_to_step(work, step, 1e-5 * batch.tol * abs(step.value))
    is_finite = _take_step(problem, work, runs, run, step, report)
    if state.failed_check_count > _MAX_FAILED_CHECKS or _has_escaped(work, runs.iterates[run]):
        return UNVERIFIED
    return RUNNING if is_finite and monitor.status == RUNNING else UNVERIFIED


@kernel
def run_sqp(
    job_counter: Array,
    problem: ConstrainedProblem,
    runs: RunArrays,
    batch: SearchBatch,
    constraints: ConstraintBatch,
    last_step: int,
) -> None:
    """Advance each run of the batch until it has a final status or reaches `last_step`."""
    while True:
        i = claim_next_index(job_counter)
        if i >= batch.states.size:
            return
        run = batch.first_run + i
        state, monitor = batch.states[i], runs.monitors[run]
        work = SqpWorkspace(
            state,
            runs.iterates[run, CURRENT_X],
            batch.vectors[i],
            batch.matrices[i],
            constraints.rows[i],
            constraints.jacobians[i],
            constraints.active_sets[i],
            constraints.limits,
            batch.variable_count,
            constraints.linear_count,
            problem.poll,
        )
        if state.init_stage != INITIALIZED:
            _initialize_run(problem, work, runs.iterates[run])
            if state.init_stage == NEW_RUN:
                runs.initialize(run, state.value)
            is_finite = linearize_at_trial(problem, work)
            update_scales(work, constraints.reports[run])
            reset_model(work)
            state.init_stage, monitor.loss = INITIALIZED, state.value
            state.age = 0 if batch.value_resolution > 0.0 else constraints.hessian_period
            if not math.isfinite(state.value):
                monitor.status = DIVERGED
            elif not is_finite:
                monitor.status = UNVERIFIED
            for k in range(work.jacobian.shape[0]):
                if not math.isfinite(work.rows[VALUE, k]):
                    monitor.status = DIVERGED
        while monitor.epoch < last_step and monitor.status == IDLE:
            runs.record_step(run, work.x, batch.variable_count, state.value)
        while monitor.epoch < last_step and monitor.status == RUNNING:
            monitor.status = _run_iteration(problem, work, runs, batch, constraints, run)
