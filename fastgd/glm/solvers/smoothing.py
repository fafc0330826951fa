"""Kinked losses by continuation: a sequence of smoothed losses, each warm-started by the last.

For the hinge and quantile losses this is the log-barrier method. A smoothed loss lies below the
true loss, so its optimum is a lower bound on the true optimum.
"""

import math
from collections.abc import Callable

from fastgd.glm.convergence import (
    ConvergenceTest,
    Search,
    SearchResult,
    SearchStep,
    Tolerances,
    limit_steps,
    map_steps,
)
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.runtime.memory import Array

SmoothSolver = Callable[[GLMObjective, EvaluatedPoint, ConvergenceTest], Search]

_INITIAL_WIDTH, _MIN_WIDTH = 0.3, 1e-16  # Relative to the distance that the scores must move.
# A larger ratio takes more Newton steps in total but fewer stages, whose overhead dominates small
# problems.
_WIDTH_RATIO, _SMALL_WIDTH_RATIO = 5, 20
_STAGE_PRECISION = 0.01  # A stage is solved to this fraction of the smoothing error.
_MIN_STAGE_TOL = 1e-13
_EXTRA_STEPS = 100  # The step limit of a stage after `tol` has been met.
_REPORT_STRIDE = 3  # Each reported step costs a pass with the true loss.


class _SmoothingContinuation:
    def __init__(
        self, convergence: ConvergenceTest, point: EvaluatedPoint, solve: SmoothSolver
    ) -> None:
        self.objective, self.convergence, self.solve = convergence.objective, convergence, solve
        self.best = self.latest = point  # Evaluated with the true loss.
        self.optima_by_width: dict[float, Array] = {}  # Of the last three stages.
        self.lower_bound = self.objective.task.loss_lower_bound
        self.is_bound = True
        self.meets_tol = False

    def _record_step(self, step: SearchStep) -> SearchStep:
        if step.theta is not self.latest.theta:
            self.latest = self.objective.evaluate(step.theta)
        self.best = self.latest if self.latest.value < self.best.value else self.best
        return SearchStep(self.best.theta, self.best.value)

    def _extrapolate_start(
        self, stage_objective: GLMObjective, point: EvaluatedPoint, width: float
    ) -> EvaluatedPoint:
        """Extrapolate the last two optima linearly in `width`, if that improves on `point`."""
        if len(self.optima_by_width) < 2 or width in self.optima_by_width:
            return point
        (older_width, older), (newer_width, newer) = list(self.optima_by_width.items())[-2:]
        extrapolated = newer + (newer - older) * (
            (newer_width - width) / (older_width - newer_width)
        )
        trial = stage_objective.evaluate(stage_objective.clip_to_bounds(extrapolated))
        return trial if trial.value < point.value else point

    def solve_stage(self, width: float, *, is_rough: bool) -> Search:
        stage_objective = self.objective.with_loss(self.objective.task.loss.smooth_kinks(width))
        point = stage_objective.evaluate(self.latest.theta)
        smoothing_error = abs(self.latest.value - point.value)
        point = self._extrapolate_start(stage_objective, point, width)
        scale = ConvergenceTest(
            stage_objective, self.convergence.tolerances, point.value
        ).compute_gap_scale(point.value)
        precision = _STAGE_PRECISION * min(smoothing_error / scale, 1.0) + _MIN_STAGE_TOL
        tolerances = Tolerances(precision, precision, "rough" if is_rough else "newton")
        search = self.solve(
            stage_objective, point, ConvergenceTest(stage_objective, tolerances, point.value)
        )
        search = limit_steps(_EXTRA_STEPS, search) if self.meets_tol else search
        stage_result = yield from map_steps(search, self._record_step, _REPORT_STRIDE)
        yield self._record_step(SearchStep(stage_result.theta, stage_result.value))
        self.optima_by_width = dict(
            [*self.optima_by_width.items(), (width, stage_result.theta)][-3:]
        )
        return stage_result

    def check_lower_bound(self, lower_bound: float, *, is_stalled: bool) -> SearchResult | None:
        iterate = self.convergence.measure_iterate(self.best, with_duality_gap=False)
        return self.convergence.check_gap(
            iterate, self.best.value - lower_bound, is_stalled=is_stalled, is_bound=self.is_bound
        )


def _search_with_estimated_gap(
    continuation: _SmoothingContinuation, width: float, width_ratio: float
) -> Search:
    """Estimate the gap by each stage's decrease, which at small widths exceeds what remains."""
    scale = continuation.convergence.compute_gap_scale(continuation.best.value)
    width, previous_value = min(width, _INITIAL_WIDTH * scale), math.inf
    while True:
        stage_result = yield from continuation.solve_stage(width, is_rough=True)
        current_value = continuation.latest.value
        if stage_result.status != "converged" or width < _MIN_WIDTH * scale:
            return SearchResult(
                "budget", continuation.best.theta, continuation.best.value, math.inf
            )
        continuation.is_bound = False
        lower_bound = min(
            current_value - abs(previous_value - current_value), continuation.best.value
        )
        if result := continuation.check_lower_bound(
            max(lower_bound, stage_result.value - stage_result.gap), is_stalled=False
        ):
            return result
        width, previous_value = width / width_ratio, current_value


def search_by_smoothing(
    objective: GLMObjective,
    point: EvaluatedPoint,
    convergence: ConvergenceTest,
    solve: SmoothSolver,
    *,
    is_small: bool,
) -> Search:
    loss, score_distance = objective.task.loss, objective.estimate_score_distance(point)
    continuation = _SmoothingContinuation(convergence, point, solve)
    width = _INITIAL_WIDTH * score_distance
    width_ratio = _SMALL_WIDTH_RATIO if is_small else _WIDTH_RATIO
    if loss.is_piecewise_linear and convergence.tolerances.certificate == "estimate":
        return (yield from _search_with_estimated_gap(continuation, width, width_ratio))
    while loss.smooth_kinks(width) is not loss:
        stage_result = yield from continuation.solve_stage(
            width, is_rough=not continuation.meets_tol
        )
        if loss.is_piecewise_linear:
            # A rough stage gives no valid lower bound.
            if not (continuation.meets_tol or stage_result.is_bound):
                if continuation.check_lower_bound(
                    stage_result.value - stage_result.gap, is_stalled=True
                ):
                    stage_result = yield from continuation.solve_stage(width, is_rough=False)
                else:
                    stage_result = stage_result._replace(status="budget")
            if (
                stage_result.status == "converged"
                and stage_result.value - stage_result.gap > continuation.lower_bound
            ):
                continuation.lower_bound = stage_result.value - stage_result.gap
                continuation.is_bound = stage_result.is_bound
            is_exhausted = width < _MIN_WIDTH * score_distance
            if result := continuation.check_lower_bound(
                continuation.lower_bound,
                is_stalled=is_exhausted or stage_result.status != "converged",
            ):
                return result
            if is_exhausted:
                return SearchResult(
                    "budget",
                    continuation.best.theta,
                    continuation.best.value,
                    continuation.best.value - continuation.lower_bound,
                    continuation.is_bound,
                )
            continuation.meets_tol = (
                continuation.check_lower_bound(continuation.lower_bound, is_stalled=True)
                is not None
            )
        width /= width_ratio
    return (
        yield from solve(objective, objective.ensure_gradient(continuation.latest), convergence)
    )
