"""The positive definite model of the Lagrangian's Hessian: by differences, then BFGS updates."""

import math

from fastgd.kernels.linalg.dense import add_scaled, clear_matrix, dot, factorize_hessian
from fastgd.kernels.loops.sqp.evaluation import (
    compute_lagrangian_gradient,
    evaluate_lagrangian_gradient,
    is_saturated,
)
from fastgd.kernels.loops.sqp.workspace import (
    BASIS,
    CORRECTION,
    EQUILIBRATION,
    ESTIMATE,
    FACTOR,
    LAGRANGIAN_GRADIENT,
    MIN_SCALE,
    MODEL,
    NORM,
    PRIMAL_STEP,
    PROJECTION,
    SCALE,
    TRIAL,
    TRIAL_GRADIENT,
    ConstrainedProblem,
    SqpWorkspace,
    copy_vector,
)
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array

# A smaller multiplier, relative to the objective's derivatives, does not hold its constraint.
_MIN_MULTIPLIER = 1e-7
_RANK_TOLERANCE = 1e-7  # Of the binding constraints' gradients, which may be differences.
_MIN_CURVATURE_FRACTION = 0.2  # Powell's damping of the BFGS update.


@inlined
def get_local_scale(work: SqpWorkspace, j: int, difference_step: float) -> float:
    """Return |x[j]|, or a floor at which differences of the gradient are still accurate."""
    return max(abs(work.x[j]), min(1e3 * difference_step, 1.0) * work.vectors[MIN_SCALE, j])


@inlined
def _is_binding(work: SqpWorkspace, k: int, objective_scale: float) -> bool:
    force = abs(work.rows[ESTIMATE, k]) * work.rows[NORM, k]
    is_held = work.is_equality(k) or force > _MIN_MULTIPLIER * objective_scale
    return is_held and not is_saturated(work, k)


@inlined
def reset_model(work: SqpWorkspace) -> None:
    """Set the model to a diagonal matrix whose step is as long as the variables' scales."""
    clear_matrix(work.matrices[MODEL])
    for j in range(work.variable_count):
        scale = work.vectors[SCALE, j]
        work.matrices[MODEL, j, j] = work.state.gradient_scale / scale / scale


@kernel
def factorize_model(work: SqpWorkspace, min_pivot: float) -> bool:
    """Write the equilibrated model's Cholesky factor to FACTOR, and return whether it exists."""
    model, equilibration = work.matrices[MODEL], work.vectors[EQUILIBRATION]
    for j in range(work.variable_count):
        if not 0.0 < model[j, j] < math.inf:
            return False
        equilibration[j] = 1.0 / math.sqrt(model[j, j])
    return factorize_hessian(model, equilibration, 0.0, min_pivot, work.matrices[FACTOR])


@inlined
def _differentiate_gradient(problem: ConstrainedProblem, work: SqpWorkspace, step: float) -> bool:
    """Write the Hessian to BASIS, by one-sided differences. Return whether all were finite.

    A variable that is held at a bound is decoupled, and marked by a zero in PROJECTION.
    """
    vectors, hessian, row_count = work.vectors, work.matrices[BASIS], work.jacobian.shape[0]
    is_free, trial, is_finite = vectors[PROJECTION], vectors[TRIAL], True
    compute_lagrangian_gradient(work, vectors[LAGRANGIAN_GRADIENT])
    clear_matrix(hessian)
    copy_vector(work.x, trial)
    for j in range(work.variable_count):
        k, scale = row_count + j, vectors[SCALE, j]
        side = 0 if work.rows[ESTIMATE, k] > 0.0 else 1
        objective_scale = max(work.state.gradient_scale, work.matrices[MODEL, j, j] * scale * scale)
        is_held = work.x[j] == work.limits[side, k] and _is_binding(work, k, objective_scale)
        is_free[j] = 0.0 if is_held else 1.0
    for j in range(work.variable_count):
        work.poll_interrupt(j)
        if is_free[j] == 0.0:
            continue
        offset, total = step * get_local_scale(work, j, abs(step)), math.nan
        for _ in range(2):
            trial[j] = work.clip_variable(j, work.x[j] + offset)
            opposite = work.clip_variable(j, work.x[j] - offset)
            if abs(trial[j] - work.x[j]) < 0.5 * abs(opposite - work.x[j]):
                trial[j] = opposite
            evaluate_lagrangian_gradient(problem, work)
            total, offset = 0.0, -offset
            for i in range(work.variable_count):
                if is_free[i] != 0.0:
                    change = vectors[TRIAL_GRADIENT, i] - vectors[LAGRANGIAN_GRADIENT, i]
                    hessian[j, i] = change / (trial[j] - work.x[j])
                    total += hessian[j, i]
            if math.isfinite(total):
                break
        trial[j], is_finite = work.x[j], is_finite and math.isfinite(total)
    return is_finite


@inlined
def _load_scaled_hessian(work: SqpWorkspace) -> float:
    """Set the model to the symmetrised Hessian in scaled variables, and return its norm."""
    model, hessian, scales = work.matrices[MODEL], work.matrices[BASIS], work.vectors[SCALE]
    norm = 1e-3 * work.state.gradient_scale
    for j in range(work.variable_count):
        for i in range(work.variable_count):
            model[j, i] = 0.5 * (hessian[j, i] + hessian[i, j]) * scales[i] * scales[j]
            norm = max(norm, abs(model[j, i]))
    for j in range(work.variable_count):
        if not work.vectors[PROJECTION, j]:
            model[j, j] = norm
    return norm


@inlined
def _project_model(work: SqpWorkspace, norm: float) -> None:
    """Keep the model's curvature along the binding constraints, and set it to `norm` across."""
    model, normals, vectors = work.matrices[MODEL], work.matrices[BASIS], work.vectors
    product, row_count, rank = vectors[PRIMAL_STEP], work.jacobian.shape[0], 0
    for k in range(work.rows.shape[1]):
        work.poll_interrupt(k)
        if rank == work.variable_count or not _is_binding(work, k, norm):
            continue
        normal = normals[rank]
        for j in range(work.variable_count):
            entry = work.jacobian[k, j] if k < row_count else (1.0 if j == k - row_count else 0.0)
            normal[j] = entry * vectors[SCALE, j] * vectors[PROJECTION, j]
        initial_length = math.sqrt(dot(normal, normal))
        for previous in range(2 * rank if initial_length > 0.0 else 0):  # Gram-Schmidt, twice.
            add_scaled(normal, -dot(normal, normals[previous % rank]), normals[previous % rank])
        length = math.sqrt(dot(normal, normal))
        if not length > _RANK_TOLERANCE * initial_length:
            continue
        for j in range(work.variable_count):
            normal[j] /= length
        for j in range(work.variable_count):
            product[j] = dot(model[j], normal)
        add_scaled(product, -0.5 * (dot(product, normal) + norm), normal)
        for j in range(work.variable_count):
            add_scaled(model[j], -normal[j], product)
            add_scaled(model[j], -product[j], normal)
        rank += 1


@inlined
def _shift_model(work: SqpWorkspace, shift: float) -> None:
    for j in range(work.variable_count):
        work.matrices[MODEL, j, j] += shift


@kernel
def refresh_model(
    problem: ConstrainedProblem, work: SqpWorkspace, step: float, damping: float
) -> bool:
    """Replace the model by the Hessian from differences of the signed relative length `step`.

    Return whether the damped Hessian is positive definite along the binding constraints. If it is
    not, it is shifted. FACTOR is left undefined.
    """
    if not _differentiate_gradient(problem, work, step):
        return False
    norm, min_pivot = _load_scaled_hessian(work), 1e-3 * abs(step)
    _shift_model(work, damping * work.state.gradient_scale)
    is_definite = factorize_model(work, min_pivot)
    if not is_definite:
        _project_model(work, norm + damping * work.state.gradient_scale)
        is_definite = factorize_model(work, min_pivot)
    shift = 0.0 if is_definite else min_pivot * norm
    while 0.0 < shift < 1e6 * norm:
        _shift_model(work, shift)
        if factorize_model(work, min_pivot):
            _shift_model(work, shift)  # The smallest sufficient shift may leave it almost singular.
            break
        shift *= 10.0 if shift < 1e-3 * norm else 3.0
    for j in range(work.variable_count):
        for i in range(work.variable_count):
            work.matrices[MODEL, j, i] /= work.vectors[SCALE, i] * work.vectors[SCALE, j]
    return is_definite


@inlined
def update_model(work: SqpWorkspace, previous_x: Array) -> None:
    """Apply a damped BFGS update. LAGRANGIAN_GRADIENT holds the gradient at `previous_x`."""
    model, vectors = work.matrices[MODEL], work.vectors
    step, product, change = vectors[CORRECTION], vectors[PRIMAL_STEP], vectors[PROJECTION]
    compute_lagrangian_gradient(work, change)
    add_scaled(change, -1.0, vectors[LAGRANGIAN_GRADIENT])
    for j in range(work.variable_count):
        step[j] = work.x[j] - previous_x[j]
    for j in range(work.variable_count):
        product[j] = dot(model[j], step)
    predicted, observed = dot(step, product), dot(step, change)
    if not predicted > 0.0:
        return
    if observed < _MIN_CURVATURE_FRACTION * predicted:
        fraction = (1.0 - _MIN_CURVATURE_FRACTION) * predicted / (predicted - observed)
        for j in range(work.variable_count):
            change[j] = fraction * change[j] + (1.0 - fraction) * product[j]
        observed = _MIN_CURVATURE_FRACTION * predicted
    for j in range(work.variable_count):
        add_scaled(model[j], change[j] / observed, change)
        add_scaled(model[j], -product[j] / predicted, product)
