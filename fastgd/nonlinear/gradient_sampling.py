"""A feasible descent direction at a kink of the objective or of the constraints.

The direction is the negated shortest vector in the convex hull of the objective's nearby gradients,
plus the cone of the active constraints' outward normals. Each round samples both along the last
direction, which reveals any smooth piece that blocks it.
"""

import numpy as np
lazy from scipy import optimize

from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.function import UserFunction
from fastgd.runtime.memory import Array

_SAMPLING_RADIUS = 1e-6  # Relative to the variables' scales.
# The cost of a multiplier. Without it, the normals of one curved constraint would span everything.
_MULTIPLIER_COST = 1e-4
_MAX_ROUNDS = 100


def _find_shortest_vector(gradients: Array, normals: Array) -> Array:
    """Return a positive multiple of the shortest vector in conv(gradients) + cone(normals)."""
    columns = np.vstack([gradients, normals]).T
    is_gradient = np.arange(columns.shape[1]) < len(gradients)
    costs = _MULTIPLIER_COST * np.eye(columns.shape[1])[~is_gradient]
    matrix = np.vstack([is_gradient, columns, costs])
    target = np.zeros(len(matrix))
    target[0] = 1.0
    return columns @ optimize.nnls(matrix, target, maxiter=100 * columns.shape[1])[0]


def find_descent_direction(
    function: UserFunction, constraints: ConstraintSet, x: Array, scales: Array, norms: Array
) -> Array | None:
    """Return a direction that is as long as `scales`, or None if x appears to be stationary.

    `norms` has the 1-norm of the scaled gradient of each constraint's row, and then `scales`.
    """
    values, row_count = np.concatenate([constraints.compute_values(x), x]), constraints.row_count
    slacks = np.array([values - constraints.limits[0], constraints.limits[1] - values])
    sides, indices = np.nonzero(slacks <= _SAMPLING_RADIUS * norms)
    signs, is_row = 2.0 * sides[:, None] - 1.0, indices < row_count
    normals = signs[~is_row] * (indices[~is_row, None] - row_count == np.arange(x.size))
    gradients, direction = np.empty((0, x.size)), np.zeros(x.size)
    for _ in range(_MAX_ROUNDS):
        point = function.clip_to_bounds(x + _SAMPLING_RADIUS * scales * direction)
        gradient = function.evaluate(point)[1] * scales
        outward = signs[is_row] * constraints.compute_jacobian(point, indices[is_row]) * scales
        outward /= np.maximum(np.linalg.norm(outward, axis=1, keepdims=True), 1e-300)
        if not np.isfinite(gradient.sum() + outward.sum()):
            return None
        if len(gradients):  # Keep only what the earlier samples did not predict.
            outward = outward[outward @ direction > (normals @ direction).max(initial=0.0) + 1e-5]
            if gradient @ direction < 0.5 * (gradients @ direction).max() and not len(outward):
                return scales * direction
        gradients, normals = np.vstack([gradients, gradient]), np.vstack([normals, outward])
        shortest = _find_shortest_vector(gradients / max(np.abs(gradients).max(), 1e-300), normals)
        if not (length := np.linalg.norm(shortest)) > 0.1 * _MULTIPLIER_COST:
            return None
        direction = -shortest / length
    return scales * direction
