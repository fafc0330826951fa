"""L-BFGS search for a local minimum of any function: direction, line search, termination test.

It is preconditioned by a finite-difference Hessian, recomputed whenever the steps since the last
one have cost as much. A minimum is reported only for a freshly computed, positive definite Hessian.

If gradients are costly (`value_resolution > 0`), it starts as full BFGS and leaves the final status
to Python.
"""

import math

from fastgd.kernels.linalg.dense import clear_matrix
from fastgd.kernels.loops.hessian_preconditioner import refresh_hessian
from fastgd.kernels.loops.line_search import run_line_search
from fastgd.kernels.loops.local_search import (
    DEFINITE,
    GRADIENT,
    INITIALIZED,
    NEW_RUN,
    NO_FACTOR,
    RELATIVE_NOISE,
    TRIAL,
    TRIAL_GRADIENT,
    SearchBatch,
    mark_free_variables,
)
from fastgd.kernels.loops.monitor import IDLE, MINIMUM, RUNNING, UNVERIFIED
from fastgd.kernels.loops.search_direction import compute_direction, update_curvature
from fastgd.kernels.loops.search_termination import TerminationTest
from fastgd.kernels.loops.user_objectives import CURRENT_X, FunctionObjective, RunArrays
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array
from fastgd.runtime.parallel_for import claim_next_index

_MAX_CERTIFIED_VARIABLES = 200  # With more variables, no Hessian is built only to verify a minimum.
_CERTIFICATION_INTERVAL = 10  # Steps after a failed check for a minimum, before the next.
# Without reliable curvature, no variable moves by more than this fraction of its scale.
_MAX_INITIAL_STEP = 0.3


@inlined
def _get_hessian_period(variable_count: int, has_costly_gradient: bool) -> int:
    """Return the number of steps that cost as much as one Hessian and its factorisation."""
    evaluation_steps = 25 + 4 * variable_count if has_costly_gradient else 1 + variable_count // 2
    return evaluation_steps + variable_count * variable_count // 400


@inlined
def _prepare_iteration(batch: SearchBatch, i: int, x: Array, step: int) -> TerminationTest:
    """Update the active set and the assumption of kinks. Return the iteration's tolerances."""
    state, is_small = batch.states[i], batch.variable_count <= _MAX_CERTIFIED_VARIABLES
    if mark_free_variables(x, batch.vectors[i], batch.bounds, batch.variable_count):
        state.pair_count, state.factor_kind = 0, NO_FACTOR
    # With Hessians, a smooth function seldom takes this many steps.
    if is_small and step == 400 + 40 * batch.variable_count:
        state.has_kinks = 1
    has_costly_gradient = batch.value_resolution > 0.0
    is_certifiable = (
        batch.matrices.size > 0
        and not (state.has_kinks or has_costly_gradient)
        and (is_small or state.factor_kind != NO_FACTOR)
    )
    min_decrease = max(batch.value_resolution, RELATIVE_NOISE) * abs(state.value) + batch.noise
    return TerminationTest(batch.tol, min_decrease, has_costly_gradient, is_certifiable)


@inlined
def _advance_run(
    function: FunctionObjective, runs: RunArrays, batch: SearchBatch, i: int, last_step: int
) -> None:
    """Advance run `i` of the batch by L-BFGS, until it ends or reaches `last_step`."""
    run, variable_count = batch.first_run + i, batch.variable_count
    state, vectors = batch.states[i], batch.vectors[i]
    iterates, monitor = runs.iterates[run], runs.monitors[run]
    x, has_costly_gradient = iterates[CURRENT_X], batch.value_resolution > 0.0
    hessian_period = _get_hessian_period(variable_count, has_costly_gradient)
    if state.init_stage != INITIALIZED:
        clear_matrix(vectors)
        state.value = function.evaluate(
            iterates[CURRENT_X : CURRENT_X + 1], vectors[GRADIENT : GRADIENT + 1]
        )
        if state.init_stage == NEW_RUN:
            runs.initialize(run, state.value)
        state.init_stage, state.factor_kind = INITIALIZED, NO_FACTOR
        state.pair_count = state.stall_count = 0
        state.age = hessian_period if variable_count <= 4 and not has_costly_gradient else 0
    while monitor.epoch < last_step and monitor.status == IDLE:
        runs.record_step(run, x, variable_count, state.value)

    is_stalled = False
    while monitor.epoch < last_step and monitor.status == RUNNING:
        test = _prepare_iteration(batch, i, x, monitor.epoch)
        direction = compute_direction(batch, i, iterates)
        is_stalled |= test.has_stalled(state, direction)
        if test.is_step_too_costly(state, direction, is_stalled):
            monitor.status, monitor.gap = UNVERIFIED, -0.5 * direction.derivative
            return

        should_certify = test.should_certify(state, direction, is_stalled)
        uses_hessian = batch.matrices.size > 0 and not state.has_kinks
        if should_certify or (uses_hessian and state.age >= hessian_period):
            refresh_hessian(function, batch, i, iterates, should_certify)
            direction = compute_direction(batch, i, iterates)
        if should_certify:
            state.check_countdown = _CERTIFICATION_INTERVAL
            if test.has_converged(state, direction, is_stalled):
                monitor.status, monitor.gap = MINIMUM, -0.5 * direction.derivative
                return

        length, value = 1.0, math.nan
        is_scaled = monitor.epoch > 0 and (state.factor_kind >= DEFINITE or state.pair_count > 0)
        if not (is_scaled or direction.scaled_step < _MAX_INITIAL_STEP):
            length = _MAX_INITIAL_STEP / direction.scaled_step
        if direction.derivative < 0.0:
            value = run_line_search(function, batch, i, x, length)
        if is_stalled and not test.ends_stall(state, direction, value):
            monitor.status, monitor.gap = UNVERIFIED, -0.5 * direction.derivative
            return
        is_stalled = math.isnan(value) and (test.is_certifiable or state.pair_count == 0)
        if math.isnan(value):  # Retry without the curvature pairs.
            state.pair_count = 0
            continue

        state.age += 1 if update_curvature(batch, i, iterates) else 1 + hessian_period // 4
        is_negligible = test.is_step_negligible(state, direction, value)
        state.stall_count = state.stall_count + 1 if is_negligible else 0
        state.value, state.check_countdown = value, state.check_countdown - 1
        for j in range(variable_count):
            vectors[GRADIENT, j] = vectors[TRIAL_GRADIENT, j]
        runs.record_step(run, vectors[TRIAL], variable_count, value)


@kernel
def run_lbfgs(
    job_counter: Array,
    function: FunctionObjective,
    runs: RunArrays,
    batch: SearchBatch,
    last_step: int,
) -> None:
    """Advance each run of the batch until it has a final status or reaches `last_step`."""
    while True:
        i = claim_next_index(job_counter)
        if i >= batch.states.size:
            return
        _advance_run(function, runs, batch, i, last_step)
