"""Damped Gauss-Newton steps (Levenberg, 1944; Marquardt, 1963), with Moré's (1978) scaling."""

import math

from fastgd.kernels.linalg.dense import (
    clear_matrix,
    copy_matrix,
    dot,
    factorize_hessian,
    mirror_lower_triangle,
    solve_cholesky,
)
from fastgd.kernels.loops.local_search import (
    ARMIJO_FRACTION,
    DIRECTION,
    FREE,
    GRADIENT,
    INITIALIZED,
    NEW_RUN,
    RELATIVE_NOISE,
    SCALE,
    SCRATCH,
    TRIAL,
    SearchBatch,
    SearchState,
    get_variable_scale,
    make_trial_point,
    mark_free_variables,
)
from fastgd.kernels.loops.monitor import IDLE, MINIMUM, RUNNING, UNVERIFIED
from fastgd.kernels.loops.user_objectives import CURRENT_X, VALUE_CUTOFF, CurveObjective, RunArrays
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array
from fastgd.runtime.parallel_for import claim_next_index

PRODUCTS, TRIAL_PRODUCTS, FACTOR = range(3)  # Indices of a run's matrices.
_MAX_DIAGONAL = SCRATCH  # Row of `vectors` with the decaying maximum of each diagonal entry of J'J.
_MIN_PIVOT = 1e-14  # A smaller pivot of the equilibrated J'J is rounding error.
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 1e-5, 1e-20, 1e18
# Consecutive steps whose decrease is below the noise; consecutive steps with a rank-deficient J.
_STALL_LIMIT, _MAX_SINGULAR_STEPS = 5, 50
# Looser tolerances, used once no step makes progress.
_STALLED_STEP_TOL, _STALLED_GAP_TOL = 1e-6, 1e-10
# A step along which the curvature grows by a larger factor has probably crossed a pole.
_MAX_CURVATURE_GROWTH = 30.0
# A parameter is linear if a step in it alone gives the predicted decrease to this relative error.
_LINEARITY_TOL = 1e-6
# With less damping, the amplitudes of similar terms would grow and cancel.
_LINEAR_STEP_DAMPING = 0.1
# After the linear step. From a poor start, a less damped step often loses a peak.
_POST_LINEAR_DAMPING = 0.3
# A parameter whose diagonal entry of J'J shrinks by this ratio in one step no longer affects the
# model.
_MIN_SENSITIVITY_RATIO = 1e-4


@kernel
def build_normal_equations(curve: CurveObjective, theta: Array, products: Array) -> float:
    """Write J'J / n to `products`, with J'r / n as the next row. Return the objective."""
    value = curve.compute_products(theta, 0, products)
    mirror_lower_triangle(products, curve.jacobian_block.shape[0] - 1)
    return value


@inlined
def _solve_damped_step(
    vectors: Array, matrices: Array, parameter_count: int, damping: float
) -> bool:
    """Solve for the step, into row DIRECTION. If `damping` is 0, return whether J has full rank."""
    has_full_rank = True
    for j in range(parameter_count):
        curvature = vectors[_MAX_DIAGONAL, j] if damping else matrices[PRODUCTS, j, j]
        vectors[SCALE, j] = vectors[FREE, j] / math.sqrt(curvature) if curvature > 1e-300 else 0.0
        vectors[DIRECTION, j] = -vectors[GRADIENT, j]
        has_full_rank &= curvature > 1e-300 or not vectors[FREE, j]
    shift = damping
    while not factorize_hessian(
        matrices[PRODUCTS], vectors[SCALE], shift, max(0.5 * shift, _MIN_PIVOT), matrices[FACTOR]
    ):
        shift, has_full_rank = max(10.0 * shift, 10.0 * _MIN_PIVOT), False
        if shift > 1e300:
            break
    solve_cholesky(matrices[FACTOR], vectors[SCALE], vectors[DIRECTION : DIRECTION + 1])
    return has_full_rank


@inlined
def _accept_trial(
    vectors: Array, matrices: Array, iterates: Array, value: float, parameter_count: int
) -> None:
    copy_matrix(matrices[TRIAL_PRODUCTS], matrices[PRODUCTS])
    for j in range(parameter_count):
        vectors[GRADIENT, j] = matrices[PRODUCTS, parameter_count, j]
        # Floor the curvature, so that a parameter with negligible sensitivity takes no long step
        # for a small decrease.
        curvature = max(
            matrices[PRODUCTS, j, j], 1e-2 * value / get_variable_scale(iterates, j) ** 2
        )
        vectors[_MAX_DIAGONAL, j] = min(
            max(0.9 * vectors[_MAX_DIAGONAL, j], curvature), 1e4 * curvature
        )


@inlined
def _compute_relative_step(x: Array, step: Array, products: Array, parameter_count: int) -> float:
    """Return max |step / x| over the entries that change the model by more than rounding error."""
    squared_model_size = max_relative_step = 0.0
    for j in range(parameter_count):
        squared_model_size += products[j, j] * x[j] ** 2
    for j in range(parameter_count):
        if not products[j, j] * step[j] ** 2 <= 1e-29 * squared_model_size:
            max_relative_step = max(
                max_relative_step, abs(step[j] / x[j]) if math.isfinite(step[j]) else math.inf
            )
    return max_relative_step


@inlined
def _compute_curvature(products: Array, step: Array, parameter_count: int) -> float:
    """Return step' J'J step / n."""
    total = 0.0
    for j in range(parameter_count):
        total += step[j] * dot(products[j], step)
    return total


@inlined
def _has_finite_trace(products: Array, parameter_count: int) -> bool:
    trace = 0.0
    for j in range(parameter_count):
        trace += products[j, j]
    return math.isfinite(trace)


@inlined
def preserves_sensitivity(old_products: Array, new_products: Array, parameter_count: int) -> bool:
    """Return False if a step loses a parameter's sensitivity, as where exp(-k x) underflows."""
    is_preserved = True
    for j in range(parameter_count):
        is_preserved &= _MIN_SENSITIVITY_RATIO * old_products[j, j] <= new_products[j, j] < math.inf
    return is_preserved


@inlined
def _free_linear_parameters(
    curve: CurveObjective,
    x: Array,
    value: float,
    vectors: Array,
    matrices: Array,
    batch: SearchBatch,
) -> None:
    """Leave only the parameters that enter the model linearly marked FREE.

    An amplitude that is far from its optimum distorts the steps of rates and widths.
    """
    curve.workspace[VALUE_CUTOFF] = -math.inf
    for j in range(batch.variable_count):
        if vectors[FREE, j]:
            clear_matrix(vectors[DIRECTION : DIRECTION + 1])
            vectors[DIRECTION, j] = -vectors[GRADIENT, j] / max(matrices[PRODUCTS, j, j], 1e-300)
            predicted_change = make_trial_point(x, 1.0, vectors, batch.bounds, batch.variable_count)
            predicted_change += 0.5 * matrices[PRODUCTS, j, j] * (vectors[TRIAL, j] - x[j]) ** 2
            actual_change = (
                build_normal_equations(curve, vectors[TRIAL : TRIAL + 1], matrices[TRIAL_PRODUCTS])
                - value
            )
            vectors[FREE, j] = abs(actual_change - predicted_change) < _LINEARITY_TOL * abs(
                predicted_change
            )
            if vectors[FREE, j]:  # A linear parameter can take a step of any length.
                vectors[_MAX_DIAGONAL, j] = matrices[PRODUCTS, j, j]


@inlined
def _test_termination(
    batch: SearchBatch, state: SearchState, gap: float, relative_step: float, is_finite: bool
) -> int:
    """Return the status that the `gap` and `relative_step` of the Gauss-Newton step imply."""
    is_stalled = state.damping > _MAX_DAMPING or state.stall_count > _STALL_LIMIT or not is_finite
    # Near a perfect fit, or for a parameter as large as a timestamp, a tiny relative step can give
    # a large decrease.
    step_tol = batch.tol * (_STALLED_STEP_TOL if gap > batch.tol * state.value else 1.0)
    gap_tol = max(batch.tol**2, batch.value_resolution)
    is_converged = relative_step <= step_tol or gap <= gap_tol * state.value
    if not (is_converged or is_stalled or state.age > _MAX_SINGULAR_STEPS + state.check_countdown):
        return RUNNING
    is_converged |= relative_step <= _STALLED_STEP_TOL or gap <= _STALLED_GAP_TOL * state.value
    return MINIMUM if is_converged and state.age == 0 else UNVERIFIED


@inlined
def _try_damped_step(curve: CurveObjective, batch: SearchBatch, i: int, x: Array) -> bool:
    """Write the damped step to row TRIAL. If it is acceptable, update the state and return True."""
    state, vectors, matrices = batch.states[i], batch.vectors[i], batch.matrices[i]
    parameter_count, step = batch.variable_count, vectors[DIRECTION]
    _solve_damped_step(vectors, matrices, parameter_count, state.damping)
    predicted_change = make_trial_point(x, 1.0, vectors, batch.bounds, parameter_count)
    for j in range(parameter_count):
        step[j] = vectors[TRIAL, j] - x[j]
    curvature = _compute_curvature(matrices[PRODUCTS], step, parameter_count)
    predicted_change += 0.5 * curvature
    noise = 100.0 * RELATIVE_NOISE * state.value
    curve.workspace[VALUE_CUTOFF] = state.value + noise
    value = build_normal_equations(curve, vectors[TRIAL : TRIAL + 1], matrices[TRIAL_PRODUCTS])
    actual_change, curve.workspace[VALUE_CUTOFF] = value - state.value, math.inf
    # The predicted decrease is below the objective's rounding error.
    is_below_noise = -noise < predicted_change < 0.0 and actual_change <= noise
    meets_armijo = predicted_change < 0.0 and actual_change < ARMIJO_FRACTION * predicted_change
    trial_curvature = _compute_curvature(matrices[TRIAL_PRODUCTS], step, parameter_count)
    if not (
        (is_below_noise or meets_armijo)
        and trial_curvature <= _MAX_CURVATURE_GROWTH * abs(curvature) + noise
        and preserves_sensitivity(matrices[PRODUCTS], matrices[TRIAL_PRODUCTS], parameter_count)
    ):
        return False
    gain_ratio = 1.0 if is_below_noise else actual_change / predicted_change
    damping_factor = max(0.1, 1.0 - (2.0 * gain_ratio - 1.0) ** 3)
    state.damping = max(state.damping * damping_factor, _MIN_DAMPING)
    state.value, state.stall_count = value, state.stall_count + 1 if is_below_noise else 0
    return True


@inlined
def _advance_run(
    curve: CurveObjective, runs: RunArrays, batch: SearchBatch, i: int, last_step: int
) -> None:
    """Advance run `i` of the batch by Levenberg-Marquardt, until it ends or reaches `last_step`."""
    run, parameter_count = batch.first_run + i, batch.variable_count
    state, vectors, matrices = batch.states[i], batch.vectors[i], batch.matrices[i]
    iterates, monitor = runs.iterates[run], runs.monitors[run]
    x, products = iterates[CURRENT_X], matrices[PRODUCTS]
    if curve.run_targets.size:
        curve.select_run(run)
    if state.init_stage != INITIALIZED:
        state.value = build_normal_equations(
            curve, iterates[CURRENT_X : CURRENT_X + 1], matrices[TRIAL_PRODUCTS]
        )
        if state.init_stage == NEW_RUN:
            runs.initialize(run, state.value)
        clear_matrix(vectors)
        _accept_trial(vectors, matrices, iterates, state.value, parameter_count)
        state.init_stage, state.damping = INITIALIZED, _INITIAL_DAMPING
        state.stall_count, state.age, state.check_countdown = 0, 0, monitor.epoch // 4
    while monitor.epoch < last_step and monitor.status == IDLE:
        runs.record_step(run, x, parameter_count, state.value)

    damping_growth, may_try_linear_step, is_linear_step = 2.0, monitor.epoch == 0, False
    while monitor.epoch < last_step and monitor.status == RUNNING:
        mark_free_variables(x, vectors, batch.bounds, parameter_count)
        has_full_rank = _solve_damped_step(vectors, matrices, parameter_count, 0.0)
        state.age = 0 if has_full_rank else state.age + 1  # Consecutive rank-deficient steps.
        monitor.gap = -0.5 * dot(vectors[DIRECTION], vectors[GRADIENT])
        relative_step = _compute_relative_step(x, vectors[DIRECTION], products, parameter_count)
        is_finite = _has_finite_trace(products, parameter_count)
        monitor.status = _test_termination(batch, state, monitor.gap, relative_step, is_finite)
        if monitor.status != RUNNING:
            return
        # The first step is too long, or was rejected.
        if may_try_linear_step and (relative_step > 1.0 or damping_growth > 2.0):
            may_try_linear_step, is_linear_step, state.damping = False, True, _LINEAR_STEP_DAMPING
            _free_linear_parameters(curve, x, state.value, vectors, matrices, batch)
        if _try_damped_step(curve, batch, i, x):
            _accept_trial(vectors, matrices, iterates, state.value, parameter_count)
            runs.record_step(run, vectors[TRIAL], parameter_count, state.value)
            state.damping = _POST_LINEAR_DAMPING if is_linear_step else state.damping
            damping_growth, may_try_linear_step, is_linear_step = 2.0, False, False
        else:
            state.damping, damping_growth = state.damping * damping_growth, 2.0 * damping_growth


@kernel
def run_levenberg_marquardt(
    job_counter: Array, curve: CurveObjective, runs: RunArrays, batch: SearchBatch, last_step: int
) -> None:
    """Advance each run of the batch until it has a final status or reaches `last_step`."""
    run_count = batch.states.size
    # Claim adjacent runs together, to avoid false sharing of cache lines.
    runs_per_job = 1 + run_count // 64
    while True:
        first_run = claim_next_index(job_counter) * runs_per_job
        if first_run >= run_count:
            return
        for i in range(first_run, min(first_run + runs_per_job, run_count)):
            _advance_run(curve, runs, batch, i, last_step)


@kernel
def compute_covariances(
    curve: CurveObjective,
    runs: RunArrays,
    free: Array,
    is_variance_known: bool,
    matrices: Array,
    out: Array,
) -> None:
    """Write each run's covariance of the `free` parameters to `out`, or NaN if J'J is singular.

    `out` must be zero on entry.
    """
    products, scale, parameter_count = matrices[PRODUCTS], matrices[TRIAL_PRODUCTS, 0], out.shape[1]
    degrees_of_freedom = curve.point_count
    for j in range(parameter_count):
        degrees_of_freedom -= free[j]
    for run in range(out.shape[0]):
        if curve.run_targets.size:
            curve.select_run(run)
        value = build_normal_equations(
            curve, runs.iterates[run, CURRENT_X : CURRENT_X + 1], products
        )
        variance = (
            1.0 / curve.point_count if is_variance_known else 2.0 * value / degrees_of_freedom
        )
        is_determined = math.isfinite(variance)
        for j in range(parameter_count):
            scale[j], out[run, j, j] = 1.0 / math.sqrt(products[j, j]) if free[j] else 0.0, variance
            is_determined &= 0.0 < scale[j] < math.inf or not free[j]
        is_determined &= factorize_hessian(products, scale, 0.0, _MIN_PIVOT, matrices[FACTOR])
        solve_cholesky(matrices[FACTOR], scale, out[run])
        for j in range(parameter_count):
            for k in range(parameter_count):
                out[run, j, k] = out[run, min(j, k), max(j, k)] if is_determined else math.nan
