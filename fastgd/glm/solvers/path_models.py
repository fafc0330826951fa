"""Newton's method along a regularisation path, reusing one quadratic model across strengths."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Protocol

import numpy as np
lazy from scipy.linalg.lapack import dtrtri

from fastgd import budget, costs
from fastgd.glm.convergence import (
    ConvergenceTest,
    MeasuredIterate,
    NewtonStep,
    SearchResult,
    Tolerances,
)
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers.lagged_hessian import (
    STEP_PRECISION,
    compute_loss_hessian,
    estimate_model_error,
)
from fastgd.glm.solvers.line_search import SearchRay, run_line_search
from fastgd.glm.solvers.proximal import allocate_elastic_model
from fastgd.kernels.loops.passes import LOSS
from fastgd.kernels.loops.regularization_path import (
    HIGH,
    L1,
    L2,
    LOW,
    UNIT_L1,
    UNIT_L2,
    PathPrediction,
    solve_model_path,
)
from fastgd.kernels.model.penalties import ElasticNetPenalty
from fastgd.runtime.memory import Array

_MAX_STEPS = 30
# The objective may decrease to this fraction of its value within one call.
_MIN_OBJECTIVE_RATIO = 1e-4


class StepModel(Protocol):
    """The source of a `NewtonPathModel`'s directions."""

    def compute_step(
        self, point: EvaluatedPoint, allowed_gap: float, previous_decrease: float
    ) -> tuple[SearchRay, NewtonStep | None]:
        """Return the search ray, and the Newton step if its gap may be within `allowed_gap`."""


def _extrapolate_optima(history: dict[float, Array], strength: float) -> Array:
    """Evaluate the Lagrange polynomial through the optima in `history`, keyed by strength."""
    weights = [
        math.prod([(strength - other) / (node - other) for other in history if other != node])
        for node in history
    ]
    return np.dot([weights], [*history.values()])


class PathModel(ABC):
    """Solves a sequence of decreasing strengths. It overwrites the objective's penalty.

    `penalty_table` is laid out as in `kernels.loops.regularization_path`.
    """

    def __init__(
        self, objective: GLMObjective, theta: Array, penalty_table: Array, tol: float
    ) -> None:
        self.objective, self.penalty_table, self.tol = objective, penalty_table, tol
        self._l2_and_l1 = penalty_table[L2 : L1 + 1].copy()
        objective.penalty = ElasticNetPenalty(*self._l2_and_l1, *penalty_table[LOW : HIGH + 1])
        point = objective.evaluate(theta)
        self.point = point._replace(value=point.row_means.item(LOSS))
        self.convergence = ConvergenceTest(objective, Tolerances(tol, tol), self.point.value)

    @abstractmethod
    def solve(self, strengths: Array) -> list[SearchResult]:
        """Solve `strengths` in order, stopping before the first that does not converge."""


class NewtonPathModel(PathModel):
    """Newton's method at each strength, from an extrapolation of the last `history_size` optima."""

    def __init__(
        self,
        make_model: Callable[[GLMObjective, EvaluatedPoint], StepModel],
        history_size: int,
        objective: GLMObjective,
        theta: Array,
        penalty_table: Array,
        tol: float,
    ) -> None:
        super().__init__(objective, theta, penalty_table, tol)
        self.model, self.history_size = make_model(objective, self.point), history_size
        self.history: dict[float, Array] = {}
        self._is_smooth_at_zero = penalty_table[UNIT_L1] + penalty_table[L1] == 0
        self._has_bounds = np.isfinite(penalty_table[LOW : HIGH + 1]).any()

    def _choose_start(self, strength: float) -> EvaluatedPoint:
        objective, last = self.objective, self.point
        if len(self.history) > 1:
            theta = _extrapolate_optima(self.history, strength)
            theta *= (theta * last.theta > 0) | self._is_smooth_at_zero  # Stop at zero.
            trial = objective.evaluate(
                objective.clip_to_bounds(theta) if self._has_bounds else theta
            )
            if trial.value <= last.value:
                return trial
        return objective.evaluate(last.theta)

    def _solve_strength(self, strength: float) -> SearchResult | None:
        table, convergence = self.penalty_table, self.convergence
        np.add(table[L2 : L1 + 1], strength * table[UNIT_L2:], out=self._l2_and_l1)
        point, decrease = self._choose_start(strength), math.inf
        for _ in range(_MAX_STEPS):
            iterate = convergence.measure_iterate(point, with_duality_gap=False)
            ray, step = self.model.compute_step(point, iterate.get_allowed_gap(self.tol), decrease)
            if step and (result := convergence.check_newton_step(iterate, step)):
                self.point, self.history[strength] = point, (point.theta + ray.direction)[0]
                if len(self.history) > self.history_size:
                    del self.history[next(iter(self.history))]
                return result if result.status == "converged" else None
            if not (accepted := run_line_search(self.objective, iterate, ray)):
                return None
            point, decrease = accepted.point, -0.5 * ray.derivative
        return None

    def solve(self, strengths: Array) -> list[SearchResult]:
        results = []
        for strength in strengths.tolist():
            if not (result := self._solve_strength(strength)):
                break
            results.append(result)
        return results


def _solve_eigenproblem(diagonal: Array, metric: Array) -> tuple[Array, Array]:
    """Compute `scipy.linalg.eigh(np.diag(diagonal), metric)`, which would not release the GIL."""
    inverse = dtrtri(np.linalg.cholesky(metric).T, overwrite_c=True)[0]
    scaled = inverse.T * np.sqrt(diagonal)
    values, vectors = np.linalg.eigh(scaled @ scaled.T)
    return values, inverse @ vectors


class GramPathModel(PathModel):
    """Least squares, whose quadratic model is exact, so that no strength reads the rows."""

    def __init__(
        self, objective: GLMObjective, theta: Array, penalty_table: Array, tol: float
    ) -> None:
        super().__init__(objective, theta, penalty_table, tol)
        self.hessian = compute_loss_hessian(objective, self.point)
        self.diagonal = self.hessian.diagonal().copy()
        self.is_ridge = bool(
            not penalty_table[[L1, UNIT_L1]].any()
            and np.isinf(penalty_table[[LOW, HIGH]]).all()
            and penalty_table[UNIT_L2, : objective.column_count].all()
        )

    def _run_native[R](self, function: Callable[[], R]) -> R:
        """Run a `function` that factors the Hessian several times, and cannot poll."""
        budget.charge_work(work := costs.estimate_cholesky_work(self.diagonal.size))
        return budget.run_in_background(function) if work > costs.BACKGROUND_WORK else function()

    @cached_property
    def _solve_model_path(self) -> Callable[[Array, float, PathPrediction], int]:
        model = allocate_elastic_model(self.hessian, self.objective.elastic_penalty)
        return partial(solve_model_path, model, self.diagonal, self.penalty_table)

    def _solve_elastic_path(self, strengths: Array, precision: float) -> tuple[PathPrediction, int]:
        thetas = np.empty((strengths.size + 1, self.diagonal.size))
        losses, objectives = np.empty((2, len(thetas)))
        thetas[0], losses[0] = self.point.theta, self.point.value
        prediction = PathPrediction(thetas, losses, objectives, self.point.gradient[0].copy())
        solve = partial(self._solve_model_path, strengths, precision, prediction)
        return prediction, self._run_native(solve)

    @cached_property
    def _eigendecomposition(self) -> tuple[Array, Array, float]:
        """Eigenvalues e, vectors V and a strength s: V'(H + l2)V = 1 + (strength / s - 1) * e."""
        unit_l2 = self.penalty_table[UNIT_L2]
        strength = 1e-3 / float(np.median(unit_l2[unit_l2 > 0]))
        metric = self.hessian + np.diag(self.penalty_table[L2] + strength * unit_l2)
        return *self._run_native(partial(_solve_eigenproblem, strength * unit_l2, metric)), strength

    def _solve_ridge_path(self, strengths: Array) -> PathPrediction:
        point, (eigenvalues, vectors, reference_strength) = self.point, self._eigendecomposition
        strengths = np.append(strengths[0], strengths)[:, None]
        l2 = self.penalty_table[L2] + strengths * self.penalty_table[UNIT_L2]
        curvatures = 1 + (strengths / reference_strength - 1) * eigenvalues
        steps = -((point.gradient + l2 * point.theta) @ vectors / curvatures) @ vectors.T
        thetas, hessian_steps = point.theta + steps, steps @ self.hessian
        losses = point.value + np.vecdot(steps, point.gradient + 0.5 * hessian_steps)
        objectives = losses + 0.5 * np.vecdot(l2, thetas**2)
        return PathPrediction(thetas, losses, objectives, point.gradient[0] + hessian_steps[-1])

    def solve(self, strengths: Array) -> list[SearchResult]:
        convergence, start, results = self.convergence, self.point, []
        scale = _MIN_OBJECTIVE_RATIO * convergence.compute_gap_scale(start.value)
        precision = STEP_PRECISION * self.tol * scale
        if self.is_ridge:
            prediction, count = self._solve_ridge_path(strengths), strengths.size
        else:
            prediction, count = self._solve_elastic_path(strengths, precision)
        thetas = prediction.thetas[: count + 1, None]
        # Each point is the model's minimum, so its gap is the error of the model and its solver.
        gaps = np.maximum(estimate_model_error(self.diagonal.max(), thetas[1:, 0]), precision)
        for theta, value, gap in zip(
            thetas[1:], prediction.objectives[1:].tolist(), gaps.tolist(), strict=False
        ):
            point = EvaluatedPoint(theta, value, start.gradient, start.row_means)
            iterate = MeasuredIterate(point, convergence.compute_gap_scale(value))
            if not (
                result := convergence.check_gap(iterate, gap, is_stalled=False, is_bound=False)
            ):
                break
            results.append(result)
        self.point = start._replace(
            theta=thetas[count], value=prediction.losses[count], gradient=prediction.gradient[None]
        )
        return results
