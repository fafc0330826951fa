"""The quadratic subproblem of SQP, by the dual active-set method of Goldfarb and Idnani (1983).

Each multiplier is confined to [-MAX_MULTIPLIER, MAX_MULTIPLIER]. That is the dual of an L1 penalty
on the violations (elastic mode), so inconsistent linearisations still have a solution.

With B the model Hessian and N the active gradients, the rows of the matrix BASIS satisfy
BASIS B BASIS' = I and BASIS N = [R; 0]. Row i of the matrix FACTOR holds column i of R.
"""

import math

from fastgd.kernels.linalg.dense import add_scaled, clear_matrix, dot
from fastgd.kernels.loops.sqp.workspace import (
    ACTIVE,
    BASIS,
    DIRECTION,
    DUAL_STEP,
    EQUILIBRATION,
    FACTOR,
    GRADIENT,
    INACTIVE,
    MAGNITUDE,
    MAX_MULTIPLIER,
    MEMBERSHIP,
    MULTIPLIER,
    NORM,
    PRIMAL_STEP,
    PROJECTION,
    REDUNDANT,
    TARGET,
    VALUE,
    SqpWorkspace,
    clear_vector,
)
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, lane_slice, pad_to_lanes
from fastgd.runtime.simd import LANES

# A gradient is linearly dependent if this fraction of its squared norm is outside the active span.
_DEPENDENCE_TOLERANCE = 1e-17
# Violations below these fractions of MAGNITUDE are ignored: of any row, and of a dependent one.
_ROUNDING_TOLERANCE, _REDUNDANCY_TOLERANCE = 1e-15, 1e-13


@inlined
def _start_unconstrained(work: SqpWorkspace) -> None:
    """Invert the Cholesky factor into BASIS, and set DIRECTION to the unconstrained minimiser."""
    factor, basis, direction = work.matrices[FACTOR], work.matrices[BASIS], work.vectors[DIRECTION]
    clear_matrix(basis)
    clear_vector(direction)
    for i in range(work.variable_count):
        work.poll_interrupt(i)
        basis[i, i] = work.vectors[EQUILIBRATION, i] / factor[i, i]
        for k in range(i):
            if factor[k, i] != 0.0:
                add_scaled(basis[i, : pad_to_lanes(k + 1)], -factor[k, i] / factor[i, i], basis[k])
        add_scaled(direction, -dot(basis[i], work.vectors[GRADIENT]), basis[i])


@inlined
def _compute_residual(work: SqpWorkspace, k: int) -> float:
    """Return the distance from constraint k's linearisation to its TARGET."""
    change = work.multiply_row(k, work.vectors[DIRECTION])
    return work.rows[TARGET, k] - work.rows[VALUE, k] - change


@inlined
def _select_constraint(work: SqpWorkspace) -> int:
    """Return the inactive constraint that is furthest from optimality, or -1. Set its TARGET."""
    rows, limits = work.rows, work.limits
    selected, max_distance = -1, 0.0
    for k in range(rows.shape[1]):
        if rows[MEMBERSHIP, k] != INACTIVE or rows[NORM, k] == 0.0:
            continue
        change = work.multiply_row(k, work.vectors[DIRECTION])
        below = limits[0, k] - rows[VALUE, k] - change
        above = rows[VALUE, k] - limits[1, k] + change
        if rows[MULTIPLIER, k] > 0.0:  # Saturated, which is optimal only while it is violated.
            error, side = -below, 0
        elif rows[MULTIPLIER, k] < 0.0:
            error, side = -above, 1
        else:
            error, side = max(below, above), 0 if below > above else 1
        if error > max(_ROUNDING_TOLERANCE * rows[MAGNITUDE, k], max_distance * rows[NORM, k]):
            selected, max_distance = k, error / rows[NORM, k]
            rows[TARGET, k] = limits[side, k]
    return selected


@inlined
def _compute_steps(work: SqpWorkspace, k: int) -> float:
    """Compute the primal and dual steps for a unit change in multiplier k.

    Return the change in constraint k, or 0 if it depends linearly on the active set.
    """
    basis, triangle, active_count = (
        work.matrices[BASIS],
        work.matrices[FACTOR],
        work.state.active_count,
    )
    projection, primal, dual = (
        work.vectors[PROJECTION],
        work.vectors[PRIMAL_STEP],
        work.vectors[DUAL_STEP],
    )
    clear_vector(primal)
    inside = outside = 0.0
    for i in range(work.variable_count):
        dual[i] = projection[i] = work.multiply_row(k, basis[i])
        if i < active_count:
            inside += projection[i] * projection[i]
        elif projection[i] != 0.0:
            outside += projection[i] * projection[i]
            add_scaled(primal, projection[i], basis[i])
    for i in range(active_count - 1, -1, -1):
        solved = dual[i] / triangle[i, i]
        add_scaled(dual[: pad_to_lanes(i)], -solved, triangle[i])
        dual[i] = solved
    return outside if outside > _DEPENDENCE_TOLERANCE * inside else 0.0


@inlined
def _is_redundant(work: SqpWorkspace, k: int) -> bool:
    """Return whether the active set implies the dependent constraint k, up to rounding error."""
    rows = work.rows
    mismatch, magnitude = rows[TARGET, k] - rows[VALUE, k], rows[MAGNITUDE, k]
    distance = abs(mismatch)
    for i in range(work.state.active_count):
        index, coefficient = work.active_set[i], work.vectors[DUAL_STEP, i]
        term = coefficient * (rows[TARGET, index] - rows[VALUE, index])
        mismatch, distance = mismatch - term, distance + abs(term)
        magnitude += abs(coefficient) * rows[MAGNITUDE, index]
    return abs(mismatch) <= _REDUNDANCY_TOLERANCE * magnitude + 1e-9 * distance


@inlined
def _get_multiplier_limit(work: SqpWorkspace, k: int, rate: float) -> float:
    """Return the end of multiplier k's interval that it reaches by changing at `rate`."""
    side = 1 if rate > 0.0 else 0
    if work.rows[TARGET, k] == work.limits[side, k] and not work.is_equality(k):
        return 0.0
    return math.copysign(work.rows[MAX_MULTIPLIER, k], rate)


@inlined
def _add_constraint(work: SqpWorkspace, k: int, squared_norm: float) -> None:
    """Append constraint k to the active set, by a Householder reflection of the free basis."""
    basis, position = work.matrices[BASIS], work.state.active_count
    projection, reflector = work.vectors[PROJECTION], work.vectors[PRIMAL_STEP]
    diagonal = -math.copysign(math.sqrt(squared_norm), projection[position])
    add_scaled(reflector, -diagonal, basis[position])
    projection[position] -= diagonal
    factor = 1.0 / (diagonal * projection[position])
    for i in range(position, work.variable_count):
        if projection[i] != 0.0:
            add_scaled(basis[i], factor * projection[i], reflector)
    column = work.matrices[FACTOR, position]
    for i in range(column.size):
        column[i] = projection[i] if i < position else 0.0
    column[position] = diagonal
    work.active_set[position], work.rows[MEMBERSHIP, k] = k, ACTIVE
    work.state.active_count += 1


@inlined
def _drop_constraint(work: SqpWorkspace, position: int) -> None:
    """Remove an entry of the active set, and restore the triangle by Givens rotations."""
    basis, triangle = work.matrices[BASIS], work.matrices[FACTOR]
    for k in range(work.rows.shape[1]):
        if work.rows[MEMBERSHIP, k] == REDUNDANT or k == work.active_set[position]:
            work.rows[MEMBERSHIP, k] = INACTIVE
    work.state.active_count -= 1
    for i in range(position, work.state.active_count):
        work.active_set[i] = work.active_set[i + 1]
        radius = math.hypot(triangle[i + 1, i], triangle[i + 1, i + 1])
        cosine, sine = triangle[i + 1, i] / radius, triangle[i + 1, i + 1] / radius
        for column in range(i + 1, work.state.active_count + 1):
            first, second = triangle[column, i], triangle[column, i + 1]
            triangle[column, i] = cosine * first + sine * second
            triangle[column, i + 1] = cosine * second - sine * first
        triangle[i + 1, i + 1] = 0.0
        for j in range(0, basis.shape[1], LANES):
            triangle[i][lane_slice(j)] = triangle[i + 1][lane_slice(j)]
            upper, lower = basis[i][lane_slice(j)], basis[i + 1][lane_slice(j)]
            basis[i][lane_slice(j)] = cosine * upper + sine * lower
            basis[i + 1][lane_slice(j)] = cosine * lower - sine * upper


@inlined
def _enforce_constraint(work: SqpWorkspace, k: int) -> bool:
    """Change multiplier k until the constraint is active or the multiplier is at a limit.

    Return False if rounding error leaves no finite step.
    """
    multipliers, dual = work.rows[MULTIPLIER], work.vectors[DUAL_STEP]
    sign, is_first_step = math.copysign(1.0, _compute_residual(work, k)), True
    while True:
        curvature = _compute_steps(work, k)
        if curvature == 0.0 and is_first_step and _is_redundant(work, k):
            work.rows[MEMBERSHIP, k] = REDUNDANT
            return True
        limit, blocking, is_first_step = _get_multiplier_limit(work, k, sign), -1, False
        length = abs(limit - multipliers[k])
        for i in range(work.state.active_count):
            index, rate = work.active_set[i], -sign * dual[i]
            active_limit = _get_multiplier_limit(work, index, rate)
            if abs(active_limit - multipliers[index]) < length * abs(rate):
                length = abs((active_limit - multipliers[index]) / rate)
                limit, blocking = active_limit, i
        distance = max(sign * _compute_residual(work, k), 0.0)
        is_reached = distance < length * curvature
        length = distance / curvature if is_reached else length
        if not length < math.inf:
            return False
        if curvature > 0.0:
            add_scaled(work.vectors[DIRECTION], sign * length, work.vectors[PRIMAL_STEP])
        multipliers[k] += sign * length
        for i in range(work.state.active_count):
            multipliers[work.active_set[i]] -= sign * length * dual[i]
        if is_reached:
            _add_constraint(work, k, curvature)
            return True
        if blocking < 0:
            multipliers[k] = limit
            return True
        multipliers[work.active_set[blocking]] = limit
        _drop_constraint(work, blocking)


@inlined
def add_correction(work: SqpWorkspace, out: Array) -> None:
    """Add to `out` the shortest step that changes the active constraints by DUAL_STEP."""
    changes, triangle = work.vectors[DUAL_STEP], work.matrices[FACTOR]
    for i in range(work.state.active_count):
        for previous in range(i):
            changes[i] -= triangle[i, previous] * changes[previous]
        changes[i] /= triangle[i, i]
        add_scaled(out, changes[i], work.matrices[BASIS, i])


@kernel
def solve_subproblem(work: SqpWorkspace) -> bool:
    """Compute DIRECTION and MULTIPLIER from the model's FACTOR. Return whether they are optimal."""
    _start_unconstrained(work)
    clear_vector(work.rows[MULTIPLIER])
    clear_vector(work.rows[MEMBERSHIP])
    work.state.active_count, is_refined = 0, False
    for iteration in range(100 + 10 * work.rows.shape[1]):
        work.poll_interrupt(iteration)
        k = _select_constraint(work)
        if k >= 0:
            is_refined = False
            if not _enforce_constraint(work, k):
                return False
        elif is_refined:
            return True
        else:  # A distant unconstrained minimiser leaves a large rounding error.
            for i in range(work.state.active_count):
                work.vectors[DUAL_STEP, i] = _compute_residual(work, work.active_set[i])
            add_correction(work, work.vectors[DIRECTION])
            is_refined = True
    return False
