"""Iterative refinement (Björck, 1967): full-precision weights for tiny least-squares problems.

The SVD of X has twice the precision of X'X, and compensated sums make the gradient accurate enough
to exploit it. Larger problems are solved to a tolerance on the objective, which needs neither.
"""

import math

import numpy as np

from fastgd import costs
from fastgd.glm.convergence import ConvergenceTest, NewtonStep, Search, SearchStep
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.kernels.linalg.compensated import add_gradient_compensated, compute_scores_compensated
from fastgd.kernels.loops.objective import evaluate_penalty
from fastgd.runtime.memory import Array

_RANK_TOLERANCE = 1e-13  # A singular value below this fraction of the largest is rounding error.
_MAX_STEPS = 10


def is_applicable(objective: GLMObjective) -> bool:
    data, task = objective.data, objective.task
    is_tiny = data.is_in_memory and data.row_count * data.column_count <= costs.TINY_ENTRIES
    return bool(
        is_tiny
        and data.column_count < costs.REFINED_COLUMNS
        and task.loss.quadratic
        and task.penalties.is_smooth
    )


def _evaluate_compensated(objective: GLMObjective, rows: Array, theta: Array) -> EvaluatedPoint:
    data, center, scale = objective.dataset, objective.design.center, objective.design.basis.scale
    compute_scores_compensated(
        rows, center, theta[0] * scale, residuals := np.empty(data.row_count)
    )
    residuals -= data.select_rows(
        data.targets.y - data.targets.offset[0] if data.targets.offset.size else data.targets.y
    )
    high, low = np.zeros((2, *theta.shape))
    derivatives = (
        residuals if data.weight is None else residuals * (data.weight * data.weight_scale)
    )
    add_gradient_compensated(rows, center, derivatives, high[0], low[0])
    value = 0.5 * data.compute_mean(residuals**2) + evaluate_penalty(objective.penalty, theta)
    gradient = (high + low) * scale / (data.total_weight * data.weight_scale)
    return objective.evaluate(theta)._replace(value=value, gradient=gradient)


def search_by_refinement(
    objective: GLMObjective, point: EvaluatedPoint, convergence: ConvergenceTest
) -> Search:
    data, design, l2 = objective.dataset, objective.design, objective.penalty.l2
    rows = np.ascontiguousarray(data.matrix.get_dense_rows(data.copy_row_indices()), np.float64)
    scaled = (
        np.pad(rows, ((0, 0), (0, data.width - data.column_count))) - design.center
    ) * design.basis.scale
    stacked = np.vstack([scaled * data.compute_row_scales(None)[:, None], np.diag(np.sqrt(l2))])
    _, singular_values, right_vectors = np.linalg.svd(stacked, full_matrices=False)
    is_nonzero = singular_values > _RANK_TOLERANCE * singular_values[0]
    inverse_root = (
        right_vectors[is_nonzero] / singular_values[is_nonzero, None] * (design.basis.scale > 0)
    )
    point, previous_gap = _evaluate_compensated(objective, rows, point.theta), math.inf
    for _ in range(_MAX_STEPS):
        whitened = (point.gradient + l2 * point.theta) @ inverse_root.T
        step = NewtonStep(-whitened @ inverse_root, 0.5 * float(np.sum(whitened**2)), objective)
        if not 0 < step.gap < 0.25 * previous_gap:
            break
        point = _evaluate_compensated(objective, rows, point.theta + step.direction)
        previous_gap = step.gap
        yield SearchStep(point.theta, point.value)
    iterate = convergence.measure_iterate(point)
    return convergence.check_newton_step(
        iterate, step, is_stalled=True
    ) or convergence.make_stalled_result(iterate, step)
