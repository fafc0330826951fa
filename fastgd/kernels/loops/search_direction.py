"""The L-BFGS search direction, and the update of its curvature model after a step."""

import math
from typing import NamedTuple

from fastgd.kernels.linalg.dense import (
    add_scaled,
    clear_matrix,
    copy_matrix,
    dot,
    multiply_matrix_vector,
    solve_cholesky,
)
from fastgd.kernels.loops.local_search import (
    BFGS_INVERSE,
    DIRECTION,
    FREE,
    GRADIENT,
    NO_FACTOR,
    SCALE,
    SCRATCH,
    TRIAL,
    TRIAL_GRADIENT,
    VECTOR_COUNT,
    ZERO,
    SearchBatch,
    get_variable_scale,
)
from fastgd.kernels.loops.quasi_newton import (
    CurvaturePairs,
    run_first_loop,
    run_second_loop,
    store_pair,
)
from fastgd.kernels.loops.user_objectives import CURRENT_X, INITIAL_X
from fastgd.kernels.model.penalties import RidgePenalty
from fastgd.runtime.jit import inlined
from fastgd.runtime.memory import Array

_MAX_PAIRS = 8
WORKSPACE_ROWS = VECTOR_COUNT + 2 * _MAX_PAIRS + 2
# A variable that starts within this factor of 1 is assumed to have unit scale.
_UNIT_SCALE_RANGE = 10.0
# A step is measured relative to |x| plus this fraction of the maximum of |x| so far.
_MIN_RELATIVE_SCALE = 1e-8


class DirectionMeasures(NamedTuple):
    """What the line search and the termination tests need to know of row DIRECTION."""

    derivative: float  # The directional derivative.
    relative_step: float  # The largest entry, relative to |x|.
    scaled_step: float  # The largest entry, relative to the maximum of |x| so far.


@inlined
def _get_pairs(vectors: Array) -> CurvaturePairs:
    first_change_row = VECTOR_COUNT + _MAX_PAIRS
    return CurvaturePairs(
        vectors[VECTOR_COUNT:first_change_row],
        vectors[first_change_row : first_change_row + _MAX_PAIRS],
        vectors[first_change_row + _MAX_PAIRS :],
    )


@inlined
def compute_direction(batch: SearchBatch, i: int, iterates: Array) -> DirectionMeasures:
    """Write the quasi-Newton direction to row DIRECTION, by the two-loop recursion.

    Right after `refresh_hessian` there are no pairs, so it is Newton's direction.
    """
    state, vectors = batch.states[i], batch.vectors[i]
    pairs, direction, max_scaled_gradient = _get_pairs(vectors), vectors[DIRECTION], 0.0
    for j in range(batch.variable_count):
        direction[j] = -vectors[GRADIENT, j] if vectors[FREE, j] else 0.0
        scaled_gradient = abs(direction[j]) * get_variable_scale(iterates, j)
        max_scaled_gradient = max(max_scaled_gradient, scaled_gradient)

    run_first_loop(pairs, state.newest_slot, state.pair_count, direction)
    if state.factor_kind == BFGS_INVERSE:
        multiply_matrix_vector(batch.matrices[i, 1], direction, vectors[SCRATCH])
        copy_matrix(vectors[SCRATCH : SCRATCH + 1], vectors[DIRECTION : DIRECTION + 1])
    elif state.factor_kind != NO_FACTOR:
        solve_cholesky(batch.matrices[i, 1], vectors[SCALE], vectors[DIRECTION : DIRECTION + 1])
    elif state.pair_count:
        change = pairs.gradient_changes[state.newest_slot]
        initial_scaling = pairs.products[0, state.newest_slot] / dot(change, change)
        for j in range(batch.variable_count):
            direction[j] *= initial_scaling
    elif max_scaled_gradient > 0.0:
        for j in range(batch.variable_count):
            scale = get_variable_scale(iterates, j)
            direction[j] = direction[j] * scale / max_scaled_gradient * scale
    run_second_loop(pairs, state.newest_slot, state.pair_count, direction)

    relative_step = scaled_step = 0.0
    for j in range(batch.variable_count):
        direction[j] *= vectors[FREE, j]
        size = abs(direction[j]) if math.isfinite(direction[j]) else math.inf
        scale = get_variable_scale(iterates, j)
        magnitude = abs(iterates[CURRENT_X, j]) + _MIN_RELATIVE_SCALE * scale
        relative_step = max(relative_step, size / magnitude)
        scaled_step = max(scaled_step, size / scale)
    return DirectionMeasures(dot(direction, vectors[GRADIENT]), relative_step, scaled_step)


@inlined
def _update_bfgs_inverse(batch: SearchBatch, i: int, initial_x: Array) -> None:
    """Apply the newest pair to a full BFGS inverse Hessian, which can follow kinks."""
    state, vectors, inverse = batch.states[i], batch.vectors[i], batch.matrices[i, 1]
    pairs, inverse_times_change = _get_pairs(vectors), vectors[SCRATCH]
    step = pairs.steps[state.newest_slot]
    gradient_change = pairs.gradient_changes[state.newest_slot]
    curvature = pairs.products[0, state.newest_slot]
    if state.factor_kind != BFGS_INVERSE:
        clear_matrix(inverse)
        scaled_step_norm = 0.0
        # Infer a variable's scale only from an initial value that is far from 1.
        for j in range(batch.variable_count):
            magnitude = abs(initial_x[j]) if initial_x[j] and not state.has_kinks else 1.0
            clipped = min(max(magnitude, 1.0 / _UNIT_SCALE_RANGE), _UNIT_SCALE_RANGE)
            inverse[j, j] = (magnitude / clipped) ** 2
            scaled_step_norm += step[j] ** 2 / inverse[j, j]
        for j in range(batch.variable_count):
            inverse[j, j] *= scaled_step_norm / curvature
    multiply_matrix_vector(inverse, gradient_change, inverse_times_change)
    step_coefficient = 1.0 + dot(gradient_change, inverse_times_change) / curvature
    for j in range(batch.variable_count):
        add_scaled(
            inverse[j], (step_coefficient * step[j] - inverse_times_change[j]) / curvature, step
        )
        add_scaled(inverse[j], -step[j] / curvature, inverse_times_change)
    state.factor_kind, state.pair_count = BFGS_INVERSE, 0


@inlined
def update_curvature(batch: SearchBatch, i: int, iterates: Array) -> bool:
    """Add the step to row TRIAL to the curvature model. Return False unless its s'y is positive."""
    state, vectors = batch.states[i], batch.vectors[i]
    slot = (state.newest_slot + 1) % _MAX_PAIRS
    curvature = store_pair(
        _get_pairs(vectors),
        slot,
        RidgePenalty(vectors[ZERO]),
        iterates[CURRENT_X : CURRENT_X + 1],
        vectors[TRIAL : TRIAL + 1],
        vectors[GRADIENT : GRADIENT + 1],
        vectors[TRIAL_GRADIENT : TRIAL_GRADIENT + 1],
        True,
    )
    if not curvature > 0.0:
        state.pair_count = 0
        return False
    state.newest_slot, state.pair_count = slot, min(state.pair_count + 1, _MAX_PAIRS)
    has_hessian = state.factor_kind != NO_FACTOR and state.factor_kind != BFGS_INVERSE
    has_costly_gradient = batch.value_resolution > 0.0
    if batch.matrices.size and (state.has_kinks or (has_costly_gradient and not has_hessian)):
        _update_bfgs_inverse(batch, i, iterates[INITIAL_X])
    return True
