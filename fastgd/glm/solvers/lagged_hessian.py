"""A quadratic model whose Hessian is reused across the strengths of a path."""

import math

import numpy as np

from fastgd.glm.convergence import NewtonStep
from fastgd.glm.hessian import Hessian
from fastgd.glm.objective import EPSILON, EvaluatedPoint, GLMObjective
from fastgd.glm.solvers.line_search import SearchRay
from fastgd.glm.solvers.proximal import allocate_elastic_model, minimize_elastic_model
from fastgd.kernels.model.penalties import RidgePenalty
from fastgd.runtime.memory import Array

STEP_PRECISION = 0.01  # Of the subproblem, as a fraction of the allowed gap.
_MAX_CONTRACTION = 0.1  # If the predicted decrease shrinks by less, the Hessian is rebuilt.
_MIN_CURVATURE_RATIO = 0.01  # Likewise below this, which would inflate the gap too much.


def compute_loss_hessian(objective: GLMObjective, point: EvaluatedPoint) -> Array:
    """Return the Hessian without the L2 penalty, which changes with the strength."""
    penalty, objective.penalty = objective.penalty, RidgePenalty(np.zeros(objective.shape[1]))
    try:
        return Hessian(objective, objective, point, coupled=True, arrow=None, damping=0.0).matrix
    finally:
        objective.penalty = penalty


def estimate_model_error(max_diagonal: float, thetas: Array) -> Array:
    """Estimate the rounding error in a quadratic model's minimum: X'X has half the digits of X."""
    return 100 * EPSILON * max_diagonal * np.abs(thetas).sum(axis=-1) ** 2


class LaggedHessian:
    """Proximal Newton steps from the Hessian at an earlier point.

    If each row retains a fraction r of its curvature, the true Hessian is at least r times this
    one, so the true Newton decrement is at most 1 / r times this model's.
    """

    def __init__(self, objective: GLMObjective, point: EvaluatedPoint) -> None:
        self.objective = objective
        self._rebuild_hessian(point)

    def _rebuild_hessian(self, point: EvaluatedPoint) -> None:
        objective, self._theta = self.objective, point.theta
        hessian = compute_loss_hessian(objective, point)
        self._model = allocate_elastic_model(hessian, objective.elastic_penalty)
        self._penalized_diagonal = hessian.reshape(-1)[:: len(hessian) + 1]  # A view.
        self._diagonal = hessian.diagonal().copy()
        self._max_diagonal = float(self._diagonal.max())
        if objective.data.is_in_memory:
            self._curvatures = objective.compute_hessian_weights(point.theta) + 1e-300

    def _measure_curvature_ratio(self, theta: Array) -> float:
        if theta is self._theta:
            return 1.0
        if not self.objective.data.is_in_memory:  # A new Hessian costs no more passes.
            return 0.0
        ratios = self.objective.compute_hessian_weights(theta) / self._curvatures
        return min(float(ratios.min()), 1.0)

    def compute_step(
        self, point: EvaluatedPoint, allowed_gap: float, previous_decrease: float
    ) -> tuple[SearchRay, NewtonStep | None]:
        model = self._model
        np.add(self._diagonal, model.penalty.l2, out=self._penalized_diagonal)
        ray, is_solved = minimize_elastic_model(model, point, STEP_PRECISION * allowed_gap)
        decrease = 0.5 * abs(ray.derivative)
        if is_solved and 2 * decrease <= allowed_gap:
            if (ratio := self._measure_curvature_ratio(point.theta)) >= _MIN_CURVATURE_RATIO:
                error = estimate_model_error(self._max_diagonal, point.theta).item()
                gap = decrease / ratio + 0.5 * error
                return ray, NewtonStep(ray.direction / ratio, gap, self.objective)
        elif decrease <= _MAX_CONTRACTION * previous_decrease or point.theta is self._theta:
            return ray, None
        self._rebuild_hessian(point)
        return self.compute_step(point, allowed_gap, math.inf)
