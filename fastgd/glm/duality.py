"""The duality gap, where every weight is penalised or bounded."""

import math

import numpy as np

from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.kernels.loops.passes import CURVATURE_SQUARES, OUTPUT_HESSIAN
from fastgd.kernels.loops.quasi_newton import compute_duality_gap

# Relative to the typical curvature; regularises intercepts with zero curvature.
_INTERCEPT_RIDGE = 1e-12
_MIN_CURVATURE = 1e-290  # Keeps `_INTERCEPT_RIDGE` times the curvature above the denormal range.


def _compute_intercept_decrement(objective: GLMObjective, point: EvaluatedPoint) -> float:
    """Return g' H^-1 g over the intercepts: twice the decrease from optimising only them."""
    if not objective.task.intercept:
        return 0.0
    typical_curvature = objective.estimate_curvature(point)
    intercept_gradient, output_count = point.gradient[:, objective.column_count], objective.shape[0]
    if output_count == 1:
        return float(
            intercept_gradient[0] ** 2
            / (point.row_means[OUTPUT_HESSIAN] + _INTERCEPT_RIDGE * typical_curvature)
        )
    typical_curvature = max(typical_curvature, _MIN_CURVATURE)
    lower_triangle = point.row_means[OUTPUT_HESSIAN:].reshape(output_count, output_count)
    hessian = (
        lower_triangle
        + np.tril(lower_triangle, -1).T
        + typical_curvature * (1 / output_count + _INTERCEPT_RIDGE * np.eye(output_count))
    )
    return abs(float(intercept_gradient @ np.linalg.solve(hessian, intercept_gradient)))


def compute_duality_bound(objective: GLMObjective, point: EvaluatedPoint) -> float:
    """Return the duality gap with the loss derivatives as the dual point, or inf if there is none.

    With an intercept, dual feasibility requires the derivatives to sum to zero. Shifting each in
    proportion to its curvature achieves that and costs half the intercept decrement (counted in
    full, to cover higher-order terms). By Cauchy-Schwarz, it changes the gradient of a centred
    column by at most `gradient_slack` times the column's standard deviation.
    """
    decrement, mean_curvature = _compute_intercept_decrement(objective, point), point.mean_curvature
    if objective.shape[0] > 1:
        curvature_dispersion = 0.25  # No class's curvature exceeds this.
    else:
        curvature_dispersion = (
            max(point.row_means[CURVATURE_SQUARES] / mean_curvature - mean_curvature, 0.0)
            if mean_curvature > 0
            else 0.0
        )
    gradient_slack = math.sqrt(curvature_dispersion * decrement)
    max_decrease = point.value - objective.task.loss_lower_bound
    feature_gap = compute_duality_gap(
        objective.penalty,
        point.theta,
        point.gradient,
        objective.design.mean_squares,
        gradient_slack,
        objective.column_count,
        max_decrease,
    )
    return (
        max(decrement + feature_gap, 0.0)
        if math.isfinite(gradient_slack + feature_gap)
        else math.inf
    )
