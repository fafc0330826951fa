"""Search directions under an L1 penalty and bounds."""

import numpy as np

from fastgd import budget, costs
from fastgd.glm.objective import EvaluatedPoint
from fastgd.glm.solvers.line_search import SearchRay
from fastgd.kernels.linalg.dense import compute_inner_product
from fastgd.kernels.loops.proximal import (
    ITERATE,
    MAX_REFINEMENTS,
    WAS_FREE,
    ElasticNetModel,
    apply_prox_to_all,
    refine_model,
    reset_model,
)
from fastgd.kernels.model.penalties import ElasticNetPenalty
from fastgd.runtime.memory import Array


def apply_prox(penalty: ElasticNetPenalty, theta: Array, step: Array | float) -> Array:
    """Return `theta` after the proximal operator of `penalty`, with step size `step`."""
    result = np.empty_like(theta)
    apply_prox_to_all(penalty, theta, np.broadcast_to(step, theta.shape[1]).copy(), result)
    return result


def _compute_orthant_bounds(penalty: ElasticNetPenalty, sign: Array) -> tuple[Array, Array]:
    """Return the bounds, tightened so that no L1-penalised weight crosses zero."""
    sign = sign * (penalty.l1 > 0)
    low = np.where(sign > 0, np.maximum(penalty.low, 0.0), penalty.low)
    return low, np.where(sign < 0, np.minimum(penalty.high, 0.0), penalty.high)


def make_orthant_ray(
    penalty: ElasticNetPenalty, theta: Array, subgradient: Array, direction: Array
) -> SearchRay:
    """Restrict `direction` to the orthant in which the objective is smooth, as in OWL-QN."""
    direction = np.where(penalty.is_free(theta) | (direction * subgradient < 0), direction, 0.0)
    return SearchRay(
        direction,
        compute_inner_product(direction, subgradient),
        _compute_orthant_bounds(penalty, np.where(theta != 0, theta, -subgradient)),
    )


def allocate_elastic_model(hessian: Array, penalty: ElasticNetPenalty) -> ElasticNetModel:
    size, output_count = len(hessian), len(hessian) // penalty.l2.size
    penalty_arrays = penalty.l2, penalty.l1, penalty.low, penalty.high
    tiled_penalty = (
        penalty
        if output_count == 1
        else ElasticNetPenalty(*(np.tile(array, output_count) for array in penalty_arrays))
    )
    workspaces = np.empty(size, np.int64), np.empty(6 * size), np.empty(size * size)
    return ElasticNetModel(hessian, tiled_penalty, np.empty((WAS_FREE + 1, size)), *workspaces)


def minimize_elastic_model(
    model: ElasticNetModel, point: EvaluatedPoint, precision: float
) -> tuple[SearchRay, bool]:
    """Return the ray to the minimum of `model` around `point`, and whether it met `precision`."""
    reset_model(model, point.theta.ravel(), point.gradient.ravel())
    solution = model.vectors[ITERATE]
    for _ in range(MAX_REFINEMENTS):
        budget.charge_work(costs.estimate_cholesky_work(int(np.count_nonzero(solution))))
        is_solved, derivative = refine_model(model, precision)
        if is_solved:
            break
    direction = solution.reshape(point.theta.shape) - point.theta
    width = point.theta.shape[1]
    box = model.penalty.low[:width], model.penalty.high[:width]
    return SearchRay(direction, derivative, box), is_solved
