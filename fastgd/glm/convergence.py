"""Convergence tests for linear models: the optimality gap of a point, and its tolerance.

The gap comes from a duality gap, from a lower bound that a solver provides, or from the Newton
decrement.
"""

import math
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from fastgd import costs
from fastgd.glm import hessian, separation
from fastgd.glm.duality import compute_duality_bound
from fastgd.glm.objective import EPSILON, EvaluatedPoint, GLMObjective
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.quasi_newton import estimate_score_magnitude
from fastgd.optimize.report import Status
from fastgd.runtime.memory import Array

# A solver's own gap estimate must be this fraction of the tolerance before a full test is run.
SAFETY_FACTOR = 0.1
_FULL_PRECISION_FACTOR = 1e-6  # `target_tol / tol` for a tiny problem.
# If the predicted decrease is this fraction of the tolerance and the duality gap is still too
# large, it will not close.
_LOOSE_BOUND_FACTOR = 1e-12
# At a smaller gap, the curvature of separated rows would vanish from the Hessian.
_SEPARATION_CHECK_GAP = 1e-9
_PERFECT_FIT = 1e-10  # Relative to the initial objective, where all classes are separable.
# A perfect fit has a zero objective, so gaps are then relative to these fractions of the initial
# objective.
_SMOOTH_FLOOR, _KINKED_FLOOR, _SEPARABLE_FLOOR = 1e-16, 1e-9, 1e-4
# The minimum gap scale relative to the excess loss, for a loss that crosses zero.
_MIN_SCALE_FRACTION = 1e-3
# The same where outlying targets dominate the objective and limit its precision.
_MIN_OUTLIER_SCALE_FRACTION = 1e-6
_MIN_SCALE = 1e-305


class Tolerances(NamedTuple):
    """Relative gaps: `tol` counts as converged, and `target_tol` is pursued while that is cheap.

    `certificate` is the evidence that a search requires. "bound" is a duality gap where one exists,
    and otherwise falls back to "newton", the Newton decrement. "estimate" trusts a subsampled
    Hessian. "rough" is for an intermediate problem, whose solution only starts the next.
    """

    tol: float
    target_tol: float
    certificate: Literal["bound", "newton", "estimate", "rough"] = "bound"

    def with_full_precision(self) -> Tolerances:
        return self._replace(target_tol=_FULL_PRECISION_FACTOR * self.tol)


def get_default_tolerances(task: GLMTask) -> Tolerances:
    """Return the tolerances for `task`: full precision if it is tiny, since that is cheap."""
    tol = 1e-4 if task.loss.is_piecewise_linear else 1e-6 if task.data.is_float32 else 1e-8
    return (
        Tolerances(tol, tol).with_full_precision()
        if task.data.entry_count <= costs.TINY_ENTRIES
        else Tolerances(tol, tol)
    )


class SearchStep(NamedTuple):
    theta: Array
    value: float


class SearchResult(NamedTuple):
    """The result of a search for the optimum. Status "budget" means that it stalled."""

    status: Status
    theta: Array
    value: float
    gap: float
    is_bound: bool = False
    recession: Array | None = None  # The recession direction of an unbounded objective.


Search = Generator[SearchStep, None, SearchResult]
SearchFunction = Callable[[GLMObjective, EvaluatedPoint], Search]


class SearchIterator:
    """An iterable over the steps of a search, which sets `result` once it is exhausted."""

    result: SearchResult | None = None

    def __init__(self, search: Search) -> None:
        self._search = search

    def __iter__(self) -> Iterator[SearchStep]:
        self.result = yield from self._search


def map_steps(
    search: Search, translate: Callable[[SearchStep], SearchStep], stride: int = 1
) -> Search:
    """Yield every `stride`-th step of a search on a related problem, mapped by `translate`."""
    for step in islice(iterator := SearchIterator(search), stride - 1, None, stride):
        yield translate(step)
    assert iterator.result
    return iterator.result


def limit_steps(max_steps: int, search: Search) -> Search:
    """Run `search` for up to `max_steps`. The status is "stopped" if it needs more."""
    for step in islice(iterator := SearchIterator(search), max_steps):
        yield step
    return iterator.result or SearchResult("stopped", step.theta, step.value, math.inf)


class MeasuredIterate(NamedTuple):
    """A point, with the scale and rounding levels against which its gap is measured."""

    point: EvaluatedPoint
    scale: float
    resolution: float = 0.0  # The smallest gap that rounding error allows.
    noise: float = 0.0  # Rounding error of the objective's value.
    duality_gap: float = math.inf  # Infinite if there is none.

    def get_allowed_gap(self, relative: float) -> float:
        return relative * self.scale + self.resolution

    def make_result(
        self, status: Status, gap: float, *, is_bound: bool = False, recession: Array | None = None
    ) -> SearchResult:
        return SearchResult(
            status, self.point.theta, self.point.value, max(gap, 0.0), is_bound, recession
        )


class NewtonStep(NamedTuple):
    """A Newton step from a Hessian that was evaluated at the point itself, over `sample`."""

    direction: Array  # Divided by the sample fraction, to account for the omitted rows.
    gap: float  # At least half the squared Newton decrement.
    sample: GLMObjective
    # The component of theta with zero curvature, if one is possible.
    null_component: Array | None = None


class ConvergenceTest:
    """Decides whether a point is converged or unbounded. Checks return None to continue."""

    def __init__(
        self, objective: GLMObjective, tolerances: Tolerances, initial_value: float
    ) -> None:
        """`initial_value` is the objective at the start of the fit."""
        self.objective = objective
        self.task = objective.task
        self.tolerances = tolerances
        self.initial_value = initial_value
        self._recession: Array | None = None
        self._has_checked_columns = False

    def compute_gap_scale(self, value: float, floor: float = 0.0) -> float:
        """Return the denominator of a relative gap: `value` minus its irreducible part.

        That part is the constant term of a count loss, or the contribution of outlying targets to a
        robust loss.
        """
        task, excess = self.task, value - self.task.loss_lower_bound
        inlier_scale = max(task.inlier_loss, _MIN_OUTLIER_SCALE_FRACTION * excess)
        scale = min(max(min(excess, abs(value)), _MIN_SCALE_FRACTION * excess), inlier_scale)
        default_floor = (
            _SEPARABLE_FLOOR
            if task.may_separate
            else _KINKED_FLOOR
            if task.loss.is_piecewise_linear
            else _SMOOTH_FLOOR
        )
        floor = max(floor, default_floor)
        # The initial point may itself be extreme.
        if scale < floor * (self.initial_value - task.loss_lower_bound):
            initial_value = (
                min(self.initial_value, self.objective.null_model_value) - task.loss_lower_bound
            )
            scale = max(scale, floor * min(initial_value, inlier_scale))
        return max(scale, _MIN_SCALE)

    def measure_iterate(
        self, point: EvaluatedPoint, *, with_duality_gap: bool = True
    ) -> MeasuredIterate:
        objective, task = self.objective, self.task
        score_norm = estimate_score_magnitude(point.theta, objective.design.mean_squares)
        error, typical_curvature = 2 * EPSILON * score_norm, objective.estimate_curvature(point)
        resolution = typical_curvature * error * error + 4 * EPSILON * max(
            abs(task.loss_lower_bound), abs(point.value)
        )
        # `derivative_rms` is infinite if the squared derivatives overflow.
        score_sensitivity = (
            score_norm * point.derivative_rms if point.derivative_rms < math.inf else 0.0
        )
        noise = 8 * EPSILON * (abs(point.value) + score_sensitivity) + resolution
        gap = (
            compute_duality_bound(objective, point)
            if with_duality_gap and task.has_duality_gap
            else math.inf
        )
        return MeasuredIterate(point, self.compute_gap_scale(point.value), resolution, noise, gap)

    def check_duality_gap(
        self, iterate: MeasuredIterate, *, is_stalled: bool = False
    ) -> SearchResult | None:
        """Test the duality gap, or the distance from a perfect fit if that is smaller."""
        task, point = self.task, iterate.point
        excess = abs(point.value - task.loss_lower_bound)
        if (
            task.loss.is_user_defined
            and point.value < 1.1 * task.loss_lower_bound - _KINKED_FLOOR * abs(self.initial_value)
        ):
            return iterate.make_result("unbounded", math.inf, recession=point.theta)
        if not task.may_separate:
            return self.check_gap(iterate, min(iterate.duality_gap, excess), is_stalled=is_stalled)
        if task.loss.classifies and excess <= _PERFECT_FIT * min(self.initial_value, 1.0):
            recession = separation.verify_recession(self.objective, point, point.theta)
            if recession is not None:
                return iterate.make_result("unbounded", excess, is_bound=True, recession=recession)
        return None

    def check_gap(
        self, iterate: MeasuredIterate, gap: float, *, is_stalled: bool, is_bound: bool = True
    ) -> SearchResult | None:
        """Test `gap`, the distance from a lower bound on the optimum, against the tolerance."""
        is_within_tol = gap <= iterate.get_allowed_gap(
            self.tolerances.tol if is_stalled else self.tolerances.target_tol
        )
        return iterate.make_result("converged", gap, is_bound=is_bound) if is_within_tol else None

    def should_check_newton_step(
        self,
        iterate: MeasuredIterate,
        predicted_decrease: float,
        *,
        has_hessian: bool,
        is_gap_decreasing: bool = False,
    ) -> bool:
        """Return whether `predicted_decrease` is small enough to test the Newton decrement."""
        threshold = self.tolerances.target_tol * (
            0.5 if self.tolerances.certificate == "estimate" and has_hessian else SAFETY_FACTOR
        )
        if self.task.has_duality_gap and (
            self.tolerances.certificate == "bound" or not has_hessian
        ):
            # The duality gap is probably the cheaper test.
            if is_gap_decreasing or not has_hessian:
                return False
            threshold = _LOOSE_BOUND_FACTOR * self.tolerances.target_tol
        elif self.task.may_separate:
            threshold = max(threshold, _SEPARATION_CHECK_GAP)
        return predicted_decrease <= iterate.get_allowed_gap(threshold)

    def has_separating_column(self) -> bool:
        if self.task.may_separate and not (
            self._has_checked_columns or self._recession is not None
        ):
            self._has_checked_columns = True
            self._recession = separation.find_separating_columns(self.objective)
        return self._recession is not None

    def _find_recession(
        self, point: EvaluatedPoint, step: NewtonStep, is_short: bool
    ) -> Array | None:
        if (not is_short or step.null_component is not None) and self.has_separating_column():
            return self._recession
        for direction in None if is_short else step.direction, step.null_component:
            if direction is not None and direction.any():
                recession = separation.verify_recession(self.objective, point, direction)
                if recession is not None:
                    return recession
        return None

    def _is_decrement_reliable(self, point: EvaluatedPoint, step: NewtonStep) -> bool:
        loss = self.task.loss
        # A user's loss may have finite-difference curvatures, too inaccurate to compare.
        if (
            loss.quadratic
            or self.tolerances.certificate == "rough"
            or (loss.is_user_defined and not loss.can_separate)
        ):
            return True
        is_short = (loss.log_link or loss.can_separate) and hessian.is_short_step(
            step.sample, step.direction
        )
        if self.task.may_separate and self._recession is None:
            self._recession = self._find_recession(point, step, is_short)
        return (
            is_short
            or self._recession is not None
            or hessian.is_curvature_stable(step.sample, point, step.direction)
        )

    def check_newton_step(
        self, iterate: MeasuredIterate, step: NewtonStep, *, is_stalled: bool = False
    ) -> SearchResult | None:
        """Test the Newton decrement of `step`, and check for separation."""
        gap, tolerances = 2 * step.gap, self.tolerances  # The curvature may halve over the step.
        max_gap = iterate.get_allowed_gap(
            max(tolerances.tol, _SEPARATION_CHECK_GAP / SAFETY_FACTOR)
        )
        if gap > max_gap or not self._is_decrement_reliable(iterate.point, step):
            return None
        if self._recession is not None:
            is_within_tol = gap <= iterate.get_allowed_gap(
                tolerances.tol if is_stalled else tolerances.tol / 2
            )
            return (
                iterate.make_result("unbounded", gap, recession=self._recession)
                if is_within_tol
                else None
            )
        if self.check_gap(iterate, gap, is_stalled=is_stalled) is None:
            return None
        # Cancellation among huge weights adds noise to the objective, and to the derivative along a
        # separating direction.
        rounding_error = iterate.noise / (4 * math.sqrt(self.task.data.row_count))
        if self.task.may_separate and rounding_error > max_gap:
            return iterate.make_result("budget", gap + rounding_error)
        gap += rounding_error
        return self.check_gap(iterate, iterate.duality_gap, is_stalled=True) or iterate.make_result(
            "converged", gap
        )

    def transfer_result(
        self, related: SearchResult, theta: Array, value: float, recession: Array | None
    ) -> SearchResult:
        """Judge `theta` by the result of a `related` problem, whose optimum is no higher."""
        gap = max(value - related.value + related.gap, 0.0)
        allowed_gap = self.tolerances.tol * self.compute_gap_scale(value)
        status = related.status
        if status == "converged" and not gap <= max(allowed_gap, 2 * related.gap):
            status = "budget"
        return SearchResult(status, theta, value, gap, recession=recession)

    def make_stalled_result(self, iterate: MeasuredIterate, step: NewtonStep) -> SearchResult:
        """Return the result of a search that has stalled because of rounding error."""
        # For a piecewise loss, rounding keeps moving some rows across a breakpoint. They mask no
        # decrease, because Newton steps have now been taken from both sides.
        if (
            self.task.loss.is_piecewise_quadratic
            and 2 * step.gap <= SAFETY_FACTOR * iterate.get_allowed_gap(self.tolerances.tol)
        ):
            return iterate.make_result("converged", 2 * step.gap + iterate.noise)
        if self.task.may_separate and self._recession is None:
            self._recession = self._find_recession(iterate.point, step, False)
            allowed_gap = iterate.get_allowed_gap(self.tolerances.tol)
            at_limit = 2 * step.gap + iterate.noise <= allowed_gap
            if self._recession is None and at_limit and self.task.output_count > 1:
                self._recession = separation.find_separated_classes(
                    self.objective, iterate.point, allowed_gap
                )
        status: Status = "budget" if self._recession is None else "unbounded"
        return iterate.make_result(status, 2 * step.gap, recession=self._recession)
