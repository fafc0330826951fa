"""The Newton step by preconditioned conjugate gradients, with matrix-free Hessian products.

It is used where there is no explicit Hessian, or where collinear columns make it too imprecise. It
is implemented as L-BFGS with exact line searches, which is equivalent and keeps each direction
conjugate to the last few despite rounding error (Nazareth, 1979).
"""

import math
from collections.abc import Callable

import numpy as np

from fastgd import costs
from fastgd.glm import hessian
from fastgd.glm.factorization import GRADIENT_NOISE
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers.lbfgs import LBFGSMemory
from fastgd.kernels.linalg.dense import DIAGONAL_SHIFT, compute_inner_product
from fastgd.runtime.memory import Array

# Relative to the typical curvature. Anything smaller is rounding error in X.
_MIN_RELATIVE_CURVATURE = 1e-26
# Relative to the RMS derivative of the rows. A larger derivative with zero curvature implies a
# large decrease.
_MIN_SIGNIFICANT_DERIVATIVE = 1e-9
_SATURATED_CURVATURE = 1e-8  # The relative curvature that remains in a separated row.
# Far from the optimum, stop when an iteration adds only this fraction of the decrease.
_TRUNCATION_FRACTION = 0.01
# The remaining decrease is estimated as this multiple of that from the second half of the
# iterations.
_REMAINDER_FACTOR = 10


def _find_max_orthant_step(theta: Array, direction: Array) -> float:
    """Return the step length at which the first weight reaches zero, or 0 if none does."""
    approaches_zero = theta * direction < 0
    return (
        float((-theta[approaches_zero] / direction[approaches_zero]).min())
        if approaches_zero.any()
        else 0.0
    )


def solve_newton_cg(
    objective: GLMObjective,
    point: EvaluatedPoint,
    gradient: Array,
    free: Array | bool,
    precondition: Callable[[Array], object],
    max_products: int,
    allowed_gap: float,
    relative_residual: float = 0.0,
) -> tuple[Array, float]:
    """Return the step over the `free` weights and its predicted decrease, inflated if truncated.

    While the decrease is within `allowed_gap`, iterate until the residual is rounding error, or is
    `relative_residual` times the norm of `gradient`.
    """
    typical_curvature, squares = objective.estimate_curvature(point), objective.design.mean_squares
    memory = LBFGSMemory(objective, min(max_products, costs.CG_HISTORY_ENTRIES // gradient.size))
    step, residual, decreases = np.zeros_like(gradient), gradient.copy(), [0.0]
    inverse_squares = np.divide(1.0, squares, out=np.zeros_like(squares), where=squares > 0)
    residual_floor = max(
        GRADIENT_NOISE * point.derivative_rms,
        relative_residual * math.sqrt(compute_inner_product(gradient, gradient * inverse_squares)),
    )
    for _ in range(max_products):
        if math.sqrt(compute_inner_product(residual, residual * inverse_squares)) <= residual_floor:
            return step, decreases[-1]
        direction = memory.compute_direction(residual, precondition, rescale=False) * free
        direction /= math.sqrt(compute_inner_product(direction, direction * squares)) or 1.0
        product = hessian.multiply_by_hessian(objective, point.theta, direction)
        derivative = compute_inner_product(direction, residual)
        error = product.derivative - compute_inner_product(direction, point.gradient)
        if not abs(error) < -0.5 * derivative:  # Rounding error dominates the gradient.
            return step, decreases[-1]
        is_l1_dominated = (
            objective.task.penalties.has_l1 and abs(product.derivative) < -0.5 * derivative
        )
        # Stop where a weight reaches zero.
        if is_l1_dominated and product.curvature < DIAGONAL_SHIFT * typical_curvature:
            step_length = _find_max_orthant_step(
                point.theta + step, direction * (objective.elastic_penalty.l1 > 0)
            )
            step_length = min(
                step_length, -derivative / (product.curvature or _MIN_RELATIVE_CURVATURE)
            )
            return step + step_length * direction, decreases[-1] - 0.5 * step_length * derivative
        if product.curvature <= _MIN_RELATIVE_CURVATURE * typical_curvature:
            if -derivative > _MIN_SIGNIFICANT_DERIVATIVE * point.derivative_rms:
                return direction * objective.estimate_score_distance(point), math.inf
            return step, decreases[-1]
        step_length = -(derivative + error) / product.curvature
        increment, gradient_change = step_length * direction, step_length * product.vector * free
        memory.add_pair(increment, gradient_change, step_length * step_length * product.curvature)
        step, residual = step + increment, residual + gradient_change
        decreases.append(decreases[-1] + 0.5 * step_length * step_length * product.curvature)
        if (
            decreases[-1] > allowed_gap
            and decreases[-1] - decreases[-2] < _TRUNCATION_FRACTION * decreases[-1]
        ):
            return step, decreases[-1]
    return step, decreases[-1] + _REMAINDER_FACTOR * (
        decreases[-1] - decreases[len(decreases) // 2]
    )


def compute_null_component(
    objective: GLMObjective,
    point: EvaluatedPoint,
    precondition: Callable[[Array], object],
    max_products: int,
) -> Array | None:
    """Return the component of theta in the Hessian's null space; None if no row is saturated."""
    if not hessian.has_saturated_rows(objective, point.theta):
        return None
    hessian_theta = hessian.multiply_by_hessian(objective, point.theta, point.theta).vector
    return (
        point.theta
        + solve_newton_cg(
            objective,
            point,
            hessian_theta,
            True,
            precondition,
            max_products,
            math.inf,
            _SATURATED_CURVATURE,
        )[0]
    )
