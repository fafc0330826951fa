"""The line-search Newton method on a quasi-Newton model, for a smooth loss under any penalty."""

import math

from fastgd.glm.convergence import ConvergenceTest, MeasuredIterate, Search, SearchStep
from fastgd.glm.objective import EvaluatedPoint
from fastgd.glm.solvers.line_search import run_line_search
from fastgd.glm.solvers.quadratic_model import QuadraticModel

# Steps without progress before only exact Newton steps are taken, and before the search ends.
_STALL_STEPS, _MAX_STALLED_STEPS = 8, 14
# A reduction to these fractions counts as progress.
_PREDICTION_PROGRESS_RATIO, _GAP_PROGRESS_RATIO = 0.25, 0.7


class _StallDetector:
    """Counts steps that improve neither the objective, the predicted decrease nor the gap.

    The objective is the least sensitive of the three.
    """

    def __init__(self, value: float) -> None:
        self.value, self.stalled_steps = value, 0
        self.predicted_decrease = self.duality_gap = math.inf
        self.is_gap_decreasing = False

    @property
    def is_stalled(self) -> bool:
        return self.stalled_steps >= _STALL_STEPS

    def record_step(self, iterate: MeasuredIterate, predicted_decrease: float) -> None:
        self.stalled_steps += 1
        if iterate.point.value < self.value - iterate.noise:
            self.value, self.predicted_decrease = iterate.point.value, predicted_decrease
            self.stalled_steps = 0
        elif predicted_decrease < _PREDICTION_PROGRESS_RATIO * self.predicted_decrease:
            self.predicted_decrease, self.stalled_steps = predicted_decrease, 0
        self.is_gap_decreasing = iterate.duality_gap < _GAP_PROGRESS_RATIO * self.duality_gap
        if self.is_gap_decreasing:
            self.duality_gap, self.stalled_steps = iterate.duality_gap, 0

    def record_failure(self) -> None:
        """Record that the line search found no decrease."""
        self.stalled_steps, self.is_gap_decreasing = self.stalled_steps + _STALL_STEPS // 2, False


def search_newton(
    model: QuadraticModel, point: EvaluatedPoint, convergence: ConvergenceTest
) -> Search:
    iterate, stall_detector = convergence.measure_iterate(point), _StallDetector(point.value)
    while not (
        result := convergence.check_duality_gap(iterate, is_stalled=stall_detector.is_stalled)
    ):
        ray = model.compute_direction(iterate, convergence.tolerances)
        predicted_decrease = (
            -0.5 * ray.derivative / model.get_sample_fraction(convergence.tolerances)
        )
        if stall_detector.is_stalled or convergence.should_check_newton_step(
            iterate,
            predicted_decrease,
            has_hessian=model.has_hessian,
            is_gap_decreasing=stall_detector.is_gap_decreasing,
        ):
            # If there is known to be no finite optimum, an accurate gap is not worth its cost.
            is_truncated = not model.has_hessian and convergence.has_separating_column()
            ray, step = model.compute_newton_step(
                iterate, convergence.tolerances, is_truncated=is_truncated
            )
            if result := convergence.check_newton_step(
                iterate, step, is_stalled=stall_detector.is_stalled
            ):
                return result
            if stall_detector.stalled_steps >= _MAX_STALLED_STEPS:
                return convergence.make_stalled_result(iterate, step)
        if accepted := run_line_search(model.objective, iterate, ray):
            model.record_step(iterate.point, ray, accepted)
            iterate = convergence.measure_iterate(accepted.point)
            stall_detector.record_step(iterate, -0.5 * ray.derivative)
            yield SearchStep(accepted.point.theta, accepted.point.value)
        else:
            model.memory.clear_pairs()
            stall_detector.record_failure()
    return result
