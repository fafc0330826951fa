"""Minimisation of a quadratic plus an L1 penalty within bounds.

Coordinate descent alternates with Newton steps on the current face: the subspace of the coordinates
that are at neither a bound nor the L1 kink.
"""

import math

from fastgd.kernels.linalg.dense import (
    DIAGONAL_SHIFT,
    MAX_SHIFT,
    SHIFT_GROWTH,
    add_scaled,
    clear_matrix,
    drop_cholesky_row,
    factor_cholesky_rows,
    solve_cholesky,
)
from fastgd.kernels.model.penalties import ElasticNetPenalty, Penalty
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, lane_slice, pad_to_lanes
from fastgd.runtime.simd import LANES, broadcast_scalar, sum_lanes

# The rows of `ElasticNetModel.vectors`: the current, initial and trial points, each with the
# quadratic's gradient, and the previous free set.
ITERATE, ITERATE_GRADIENT, START, START_GRADIENT, TRIAL, TRIAL_GRADIENT, WAS_FREE = range(7)
# The rows of a `face` array, which has one column per free coordinate.
_POINT, _NEGATIVE_GRADIENT, _LOW, _HIGH, _SCALE, _STEP = range(6)
MAX_REFINEMENTS = 60
_ACTIVE_SET_WORK = 2**27


@kernel
def apply_prox_to_all(penalty: Penalty, theta: Array, steps: Array, out: Array) -> None:
    for k in range(theta.shape[0]):
        for j in range(0, theta.shape[1], LANES):
            out[k][lane_slice(j)] = penalty.apply_prox(
                theta[k][lane_slice(j)], steps[lane_slice(j)], lane_slice(j)
            )


@inlined
def _run_coordinate_sweeps(
    hessian: Array, penalty: ElasticNetPenalty, x: Array, gradient: Array, tolerance: float
) -> float:
    """Run coordinate descent, updating `x` and `gradient`. Return the last sweep's decrease."""
    decrease = 0.0
    for sweep in range(10 + x.size // 64):
        decrease, active_set_changes = 0.0, 0
        for j in range(x.size):
            step = 1.0 / hessian[j, j]
            minimizer = penalty.apply_prox(x[j] - step * gradient[j], step, j)
            if minimizer != x[j]:
                decrease += 0.5 * hessian[j, j] * (minimizer - x[j]) * (minimizer - x[j])
                active_set_changes += not (
                    minimizer * x[j] > 0.0 and penalty.low[j] < minimizer < penalty.high[j]
                )
                add_scaled(gradient, minimizer - x[j], hessian[j])
                x[j] = minimizer
        # Once the active set is stable, a Newton step is faster.
        if decrease <= tolerance or (sweep and not active_set_changes):
            break
    return decrease


@inlined
def _solve_face(factor: Array, face: Array) -> None:
    for j in range(face.shape[1]):
        face[_STEP, j] = face[_NEGATIVE_GRADIENT, j]
    solve_cholesky(factor, face[_SCALE], face[_STEP:])


@inlined
def _run_active_set_steps(factor: Array, face: Array, max_blocking_steps: int) -> None:
    """Follow the Newton step to the first blocking bound, fix that coordinate, and repeat."""
    x = face[_POINT]
    negative_gradient = face[_NEGATIVE_GRADIENT]
    low = face[_LOW]
    high = face[_HIGH]
    step = face[_STEP]
    for _ in range(max_blocking_steps):
        step_length, blocking_index = 1.0, -1
        for j in range(x.size):
            bound_distance = (high[j] if step[j] > 0.0 else low[j]) - x[j]
            if abs(bound_distance) < step_length * abs(step[j]):
                step_length, blocking_index = abs(bound_distance / step[j]), j
        for j in range(x.size):
            x[j] = min(max(x[j] + step_length * step[j], low[j]), high[j])
            negative_gradient[j] *= 1.0 - step_length
        if blocking_index < 0:
            return
        x[blocking_index] = (
            high[blocking_index] if step[blocking_index] > 0.0 else low[blocking_index]
        )
        negative_gradient[blocking_index] = 0.0
        drop_cholesky_row(factor, blocking_index)
        _solve_face(factor, face)


@record
class ElasticNetModel(Record):
    """The objective's quadratic model about a point, with its L1 penalty and bounds, flattened."""

    hessian: Array
    penalty: ElasticNetPenalty
    vectors: Array
    free_indices: Array  # The coordinates that are at neither a bound nor the L1 kink.
    face_buffer: Array
    factor_buffer: Array

    def reset_at(self, theta: Array, gradient: Array) -> None:
        vectors = self.vectors
        for j in range(0, theta.size, LANES):
            index = lane_slice(j)
            vectors[ITERATE][index] = vectors[START][index] = theta[index]
            smooth_gradient = gradient[index] + self.penalty.l2[index] * theta[index]
            vectors[ITERATE_GRADIENT][index] = vectors[START_GRADIENT][index] = smooth_gradient
            vectors[WAS_FREE][index] = -1.0

    def compute_change(
        self, from_row: int, to_row: int, gradient_row: int, other_gradient_row: int
    ) -> float:
        """Return the model's change between two rows of `vectors`, from their mean gradient."""
        vectors, changes = self.vectors, broadcast_scalar(0.0)
        for j in range(0, vectors.shape[1], LANES):
            index = lane_slice(j)
            old, new = vectors[from_row][index], vectors[to_row][index]
            changes += (
                0.5
                * (vectors[gradient_row][index] + vectors[other_gradient_row][index])
                * (new - old)
            )
            changes += self.penalty.l1[index] * (abs(new) - abs(old))
        return sum_lanes(changes)

    def compute_linear_change(self) -> float:
        """Return the first-order change in the objective from START to ITERATE."""
        return self.compute_change(START, ITERATE, START_GRADIENT, START_GRADIENT)

    def list_free_coordinates(self) -> tuple[int, bool]:
        """Fill `free_indices`. Return their count, and whether the set is unchanged."""
        penalty, free_count, is_unchanged = self.penalty, 0, True
        for j in range(self.free_indices.size):
            is_free = penalty.is_free(self.vectors[ITERATE, j], j)
            is_unchanged &= self.vectors[WAS_FREE, j] == is_free
            self.vectors[WAS_FREE, j], self.free_indices[free_count] = is_free, j
            free_count += is_free
        return free_count, is_unchanged

    def try_face_step(self, face: Array, free_count: int, step_length: float) -> bool:
        """Move `step_length` along the step of `face`, unless that increases the model."""
        vectors = self.vectors
        for j in range(0, vectors.shape[1], LANES):
            vectors[TRIAL][lane_slice(j)] = vectors[ITERATE][lane_slice(j)]
            vectors[TRIAL_GRADIENT][lane_slice(j)] = vectors[ITERATE_GRADIENT][lane_slice(j)]
        for i in range(free_count):
            j, x = self.free_indices[i], face[_POINT, i] + step_length * face[_STEP, i]
            vectors[TRIAL, j] = min(max(x, face[_LOW, i]), face[_HIGH, i])
            add_scaled(
                vectors[TRIAL_GRADIENT], vectors[TRIAL, j] - vectors[ITERATE, j], self.hessian[j]
            )
        if not self.compute_change(ITERATE, TRIAL, ITERATE_GRADIENT, TRIAL_GRADIENT) <= 0.0:
            return False
        for j in range(0, vectors.shape[1], LANES):
            vectors[ITERATE][lane_slice(j)] = vectors[TRIAL][lane_slice(j)]
            vectors[ITERATE_GRADIENT][lane_slice(j)] = vectors[TRIAL_GRADIENT][lane_slice(j)]
        return True

    def solve_free_coordinates(self, free_count: int) -> None:
        """Take a Newton step in the free coordinates, where coordinate descent converges slowly."""
        hessian = self.hessian
        penalty = self.penalty
        vectors = self.vectors
        free_indices = self.free_indices
        size, shift = pad_to_lanes(free_count), DIAGONAL_SHIFT
        face = self.face_buffer[: (_STEP + 1) * size].reshape(_STEP + 1, size)
        factor = self.factor_buffer[: size * size].reshape(size, size)
        clear_matrix(face)
        for i in range(free_count):
            j = free_indices[i]
            x, l1 = vectors[ITERATE, j], penalty.l1[j]
            face[_POINT, i] = x
            face[_NEGATIVE_GRADIENT, i] = -vectors[ITERATE_GRADIENT, j] - math.copysign(l1, x)
            face[_LOW, i] = max(penalty.low[j], 0.0) if x > 0.0 < l1 else penalty.low[j]
            face[_HIGH, i] = min(penalty.high[j], 0.0) if x < 0.0 < l1 else penalty.high[j]
            face[_SCALE, i] = 1.0 / math.sqrt(hessian[j, j])
        # `factorize_hessian` would need a second copy of the face's Hessian.
        while shift < MAX_SHIFT:
            clear_matrix(factor)
            for i in range(size):
                for other in range(i + 1, free_count):
                    entry = hessian[free_indices[i], free_indices[other]]
                    factor[i, other] = entry * face[_SCALE, i] * face[_SCALE, other]
                factor[i, i] = 1.0 + shift
            if factor_cholesky_rows(factor, 0, size, 0.5 * shift):
                break
            shift *= SHIFT_GROWTH
        _solve_face(factor, face)
        # Projection activates many bounds at once, but may not decrease the model.
        if not self.try_face_step(face, free_count, 1.0):
            _run_active_set_steps(factor, face, 1 + _ACTIVE_SET_WORK // (size * size))
            self.try_face_step(face, free_count, 0.0)


@kernel
def reset_model(model: ElasticNetModel, theta: Array, gradient: Array) -> None:
    model.reset_at(theta, gradient)


@kernel
def refine_model(model: ElasticNetModel, tolerance: float) -> tuple[bool, float]:
    """Run one iteration of coordinate descent followed by a Newton step.

    Return whether the model is minimised to `tolerance`, and the first-order change in the
    objective.
    """
    x, gradient = model.vectors[ITERATE], model.vectors[ITERATE_GRADIENT]
    decrease = _run_coordinate_sweeps(model.hessian, model.penalty, x, gradient, 1e-6 * tolerance)
    free_count, face_unchanged = model.list_free_coordinates()
    solved = face_unchanged and decrease <= max(tolerance, -1e-8 * model.compute_linear_change())
    if free_count and not solved:
        model.solve_free_coordinates(free_count)
    return solved, model.compute_linear_change()
