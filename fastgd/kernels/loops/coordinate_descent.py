"""Coordinate descent on the quadratic model of an L1 objective, directly on the columns of X.

This is the inner loop of glmnet (Friedman, Hastie and Tibshirani, 2010). The intercept stays
optimal throughout, because each column is centred with the rows' curvatures as weights.
"""

import math
from typing import NamedTuple

from fastgd.kernels.loops.stochastic import shuffle_indices
from fastgd.kernels.model.penalties import ElasticNetPenalty
from fastgd.kernels.model.rows import RowReader
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.parallel_for import PartitionedRange, make_job, run_parallel
from fastgd.runtime.simd import LANES, broadcast_scalar, sum_lanes, where

# The rows of `CoordinateModel.table`, which has one column per column of X. SHIFT is the centring
# not applied to sparse columns, PREVIOUS_WEIGHT the weight after the previous sweep, and MAX_STEP
# the largest change allowed in a weight.
WEIGHT, PREVIOUS_WEIGHT, CENTERED_GRADIENT, SCALE = range(4)
SHIFT, MAX_STEP, WEIGHTED_SUM, CURVATURE = range(4, 8)
_MAX_MOMENTUM = 0.9


class CoordinateModel(NamedTuple):
    columns: RowReader  # X transposed.
    curvatures: Array  # Each row's curvature times its normalised sample weight.
    residuals: Array  # Each row's curvature times the change in its score.
    previous_residuals: Array
    table: Array
    penalty: ElasticNetPenalty
    inverse_curvature: float  # The inverse of the intercept's curvature, or 0 without an intercept.
    theta: Array
    gradient: Array
    intercept: int


@kernel
def list_candidate_columns(
    model: CoordinateModel, subgradients: Array, free_columns: Array, violating_columns: Array
) -> tuple[int, int]:
    """List the free columns, and those at a kink or bound that violate the KKT conditions.

    Return the lengths of both lists.
    """
    penalty, free_count, violating_count = model.penalty, 0, 0
    for j in range(model.intercept):
        is_free = penalty.is_free(model.theta[j], j) & (model.table[SCALE, j] > 0.0)
        free_columns[free_count] = violating_columns[violating_count] = j
        free_count = free_count + is_free
        violating_count = violating_count + ((subgradients[j] != 0.0) & ~is_free)
    return free_count, violating_count


@inlined
def _measure_partition(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    model: CoordinateModel,
    active_columns: Array,
    damping: float,
) -> None:
    columns, table, intercept_index = model.columns, model.table, model.intercept
    for j in active_columns[begin:end]:
        sums = squares = columns.make_zero()
        for position in columns.get_positions(j):
            index, x = columns.load_entry(j, position)
            weighted = model.curvatures[index] * x
            sums, squares = sums + weighted, squares + weighted * x
        weighted_sum = sum_lanes(sums) * table[SCALE, j]
        square = sum_lanes(squares) * table[SCALE, j] ** 2
        centered = max(
            square - weighted_sum * weighted_sum * model.inverse_curvature, 1e-8 * square
        )
        table[WEIGHTED_SUM, j] = weighted_sum
        table[CURVATURE, j] = centered + damping + model.penalty.l2[j]
        table[WEIGHT, j] = model.theta[j]
        table[CENTERED_GRADIENT, j] = (
            model.gradient[j]
            + (table[SHIFT, j] - weighted_sum * model.inverse_curvature)
            * model.gradient[intercept_index]
        )


@kernel
def measure_columns(
    partitioning: PartitionedRange, model: CoordinateModel, active_columns: Array, damping: float
) -> None:
    """Compute WEIGHTED_SUM, CENTERED_GRADIENT and CURVATURE for each of `active_columns`."""
    run_parallel(partitioning, make_job(_measure_partition, (model, active_columns, damping)))


@inlined
def _update_coordinate(model: CoordinateModel, j: int, residual_sum: float) -> tuple[float, bool]:
    """Minimise the model over weight `j`. Return its change, and whether to revisit it."""
    columns, curvatures, residuals = model.columns, model.curvatures, model.residuals
    table, penalty, inverse_curvature = model.table, model.penalty, model.inverse_curvature
    weight, scale, step = table[WEIGHT, j], table[SCALE, j], 1.0 / table[CURVATURE, j]
    derivative = (
        table[CENTERED_GRADIENT, j]
        + penalty.l2[j] * weight
        - table[WEIGHTED_SUM, j] * residual_sum * inverse_curvature
    )
    derivative += scale * columns.compute_dot(j, residuals)
    initial_weight, max_step = model.theta[j], table[MAX_STEP, j]
    table[WEIGHT, j] = min(
        max(penalty.apply_prox(weight - step * derivative, step, j), initial_weight - max_step),
        initial_weight + max_step,
    )
    change = table[WEIGHT, j] - weight
    if change != 0.0:
        for position in columns.get_positions(j):
            index, x = columns.load_entry(j, position)
            residuals[index] += (change * scale) * x * curvatures[index]
    return change, change != 0.0 or abs(derivative) > 0.8 * penalty.l1[j]


@inlined
def _extrapolate_weights(
    model: CoordinateModel, active_columns: Array, residual_sum: float, momentum: float
) -> float:
    """Extrapolate the last sweep's step by `momentum`, if that decreases the model.

    Return the updated `residual_sum`.
    """
    curvatures = model.curvatures
    residuals = model.residuals
    previous_residuals = model.previous_residuals
    table, penalty, inverse_curvature = model.table, model.penalty, model.inverse_curvature
    model_change, residual_sum_change, quadratic_changes = 0.0, 0.0, broadcast_scalar(0.0)
    for j in active_columns:
        weight = table[WEIGHT, j]
        change = momentum * (weight - table[PREVIOUS_WEIGHT, j])
        model_change += (
            table[CENTERED_GRADIENT, j] * change
            + penalty.compute_value(weight + change, j)
            - penalty.compute_value(weight, j)
        )
        model_change += 0.0 if penalty.low[j] <= weight + change <= penalty.high[j] else math.inf
        residual_sum_change += table[WEIGHTED_SUM, j] * change
    for i in range(0, residuals.size, LANES):
        index = lane_slice(i)
        residual_change = momentum * (residuals[index] - previous_residuals[index])
        quadratic_changes += where(
            curvatures[index] > 0.0,
            residual_change / curvatures[index] * (residuals[index] + 0.5 * residual_change),
            0.0,
        )
    if (
        not model_change
        + sum_lanes(quadratic_changes)
        - inverse_curvature * residual_sum_change * (residual_sum + 0.5 * residual_sum_change)
        < 0.0
    ):
        momentum = residual_sum_change = 0.0
    for j in active_columns:
        weight = table[WEIGHT, j]
        table[WEIGHT, j] = weight + momentum * (weight - table[PREVIOUS_WEIGHT, j])
        table[PREVIOUS_WEIGHT, j] = weight
    for i in range(0, residuals.size, LANES):
        current = residuals[lane_slice(i)]
        residuals[lane_slice(i)] = current + momentum * (
            current - previous_residuals[lane_slice(i)]
        )
        previous_residuals[lane_slice(i)] = current
    return residual_sum + residual_sum_change


@kernel
def sweep_columns(
    model: CoordinateModel,
    active_columns: Array,
    queues: Array,
    max_sweeps: int,
    tolerance: float,
    seed: int,
    direction: Array,
) -> tuple[int, float]:
    """Sweep in random order until a sweep gives at most `tolerance` of the total decrease.

    `queues` is two rows of scratch space. Write the step to `direction`, and return the sweep count
    and the objective's directional derivative along it.
    """
    table, penalty, queue, order = model.table, model.penalty, queues[0], queues[1]
    total_decrease = residual_sum = decrease = 0.0
    queue_length = sweep_count = 0
    for j in active_columns:
        queue[queue_length], table[PREVIOUS_WEIGHT, j] = j, table[WEIGHT, j]
        queue_length += 1
    while True:
        shuffle_indices(order[:queue_length], queue, seed, sweep_count)
        previous_decrease, decrease, retained_count = decrease, 0.0, 0
        for j in order[:queue_length]:
            change, needs_revisit = _update_coordinate(model, j, residual_sum)
            decrease += table[CURVATURE, j] * change * change
            residual_sum += change * table[WEIGHTED_SUM, j]
            queue[retained_count] = j
            retained_count += needs_revisit or table[WEIGHT, j] != table[PREVIOUS_WEIGHT, j]
        total_decrease = total_decrease + decrease
        queue_length = retained_count
        sweep_count = sweep_count + 1
        if decrease <= tolerance * total_decrease or sweep_count == max_sweeps:
            break
        momentum = min(decrease / previous_decrease, _MAX_MOMENTUM) if previous_decrease else 0.0
        residual_sum = _extrapolate_weights(model, queue[:queue_length], residual_sum, momentum)
    intercept_gradient = model.gradient[model.intercept]
    directional_derivative = 0.0
    intercept_step = -(intercept_gradient + residual_sum) * model.inverse_curvature
    for j in active_columns:
        old_weight, new_weight = model.theta[j], table[WEIGHT, j]
        direction[j] = new_weight - old_weight
        directional_derivative += (model.gradient[j] + penalty.l2[j] * old_weight) * (
            new_weight - old_weight
        )
        directional_derivative += penalty.l1[j] * (abs(new_weight) - abs(old_weight))
        intercept_step += table[SHIFT, j] * (new_weight - old_weight)
    direction[model.intercept] = intercept_step
    return sweep_count, directional_derivative + intercept_gradient * intercept_step
