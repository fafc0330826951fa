"""The convergence test of a descent: a second-order search from one of the descent's iterates.

The gradient norm says little about the gap of an ill-conditioned problem, and noisy stochastic
steps say less. So once progress plateaus, a few preconditioned steps are taken from the current
iterate. The search pauses as soon as it proves that the descent has not converged. Its weights are
never used.
"""

import math
from functools import cached_property

from fastgd import budget, costs
from fastgd.glm.convergence import SAFETY_FACTOR, ConvergenceTest, Search, SearchResult, Tolerances
from fastgd.glm.objective import GLMObjective, make_standardized_objective
from fastgd.glm.outliers import find_outliers
from fastgd.glm.solvers import dispatch, recovery
from fastgd.kernels.model.outputs import Softmax
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array

# The search's work limit, relative to the descent's work over `max_epochs`.
_MAX_WORK_FRACTION = 0.25
_MIN_PASSES = 4  # With a smaller work limit, the search could prove nothing.
# A relative decrease below this starts the search, however small the tolerance.
_PLATEAU_TOL = 1e-6
# The same where rows may be separable, and progress slows without ever stopping.
_SEPARABLE_PLATEAU_TOL = 1e-4
# First-order steps cannot approach a perfect fit as closely as Newton steps. Gaps are relative to
# at least these fractions of the initial objective, or to all of it if the infimum is not attained.
_SMOOTH_FLOOR, _KINKED_FLOOR = 1e-6, 1e-3


class Lookahead:
    def __init__(
        self,
        descent_objective: GLMObjective,
        tolerances: Tolerances,
        stopping: StoppingCriteria,
        epoch_work: float,
    ) -> None:
        self.descent_objective, self.tolerances = descent_objective, tolerances
        self.epoch_work = epoch_work
        work = epoch_work * (math.inf if stopping.max_epochs is None else stopping.max_epochs)
        max_work = max(_MAX_WORK_FRACTION * work, costs.MIN_LOOKAHEAD_WORK)
        self.work_budget = budget.WorkBudget(stopping.deadline, max_work)
        self.best_descent_value = self.best_search_value = math.inf
        self.result: SearchResult | None = None
        self.objective: GLMObjective | None = None  # The search's objective, once it has started.
        self._search: Search | None = None
        self._resolution = 0.0

    @cached_property
    def convergence(self) -> ConvergenceTest:
        start = self.descent_objective.evaluate_value(self.descent_objective.make_constant_model())
        return ConvergenceTest(self.descent_objective, self.tolerances, start.value)

    def _compute_gap_scale(self, value: float, *, is_unbounded: bool) -> float:
        floor = (
            _KINKED_FLOOR if self.descent_objective.task.loss.is_piecewise_linear else _SMOOTH_FLOOR
        )
        return self.convergence.compute_gap_scale(value, 1.0 if is_unbounded else floor)

    def get_target_value(self, relative_tol: float) -> float:
        """Return the objective within `relative_tol` of the optimum, or -inf while unknown."""
        relative_tol = (
            relative_tol
            if self.descent_objective.work < costs.TIGHT_TOLERANCE_PASS_WORK
            else self.tolerances.tol
        )
        if (
            (result := self.result) is None
            or result.status == "budget"
            or not math.isfinite(result.gap)
        ):
            return -math.inf
        scale = self._compute_gap_scale(result.value, is_unbounded=result.status == "unbounded")
        return result.value - result.gap + relative_tol * scale + self._resolution

    def _search_from(self, theta: Array) -> Search:
        objective = self.objective = self.descent_objective
        if objective.data.is_sparse or not objective.design.center[: objective.column_count].any():
            objective = self.objective = make_standardized_objective(objective.task)
            theta = objective.convert_theta(self.descent_objective, theta)
        last_point, task = objective.last_point, objective.task
        point = (
            last_point
            if last_point and last_point.theta is theta
            else objective.evaluate(theta.copy())
        )
        method = dispatch.choose_method(objective)
        # SDCA cannot start from a primal point.
        if method == "dual" and not task.loss.is_piecewise_linear:
            method = "lbfgs"
        if objective.work < costs.TIGHT_TOLERANCE_PASS_WORK:
            tolerances = Tolerances(
                SAFETY_FACTOR * self.tolerances.tol,
                SAFETY_FACTOR * self.tolerances.target_tol,
                "newton",
            )
        else:  # A softmax Hessian costs more than the steps needed to close the duality gap.
            use_duality_gap = task.has_duality_gap and isinstance(task.outputs, Softmax)
            tolerances = Tolerances(
                self.tolerances.tol / 2,
                self.tolerances.tol / 2,
                "bound" if use_duality_gap else "estimate",
            )
        initial_value = self.convergence.initial_value
        if outliers := find_outliers(task):
            objective = make_standardized_objective(task)
            objective = self.objective = recovery.uncenter_outliers(objective, outliers)
            search = recovery.search_with_outliers(objective, tolerances, method, outliers)
        else:
            search = dispatch.search_optimum(
                objective, point, tolerances, method, initial_value=initial_value
            )
        result = yield from search
        iterate = ConvergenceTest(objective, tolerances, initial_value).measure_iterate(
            point._replace(theta=result.theta, value=result.value), with_duality_gap=False
        )
        self._resolution = 0.0 if outliers else 3 * iterate.resolution  # Outliers would inflate it.
        return result

    def advance_search(
        self, theta: Array, value: float, epochs: int, *, is_final: bool = False
    ) -> None:
        """Start or continue the search, given the descent's exact objective after `epochs`."""
        if self.work_budget.max_work < _MIN_PASSES * self.descent_objective.work:
            return
        decrease = self.best_descent_value - value
        self.best_descent_value = min(self.best_descent_value, value)
        is_unbounded = self.descent_objective.task.may_separate
        scale = self._compute_gap_scale(value, is_unbounded=is_unbounded)
        plateau_tol = _SEPARABLE_PLATEAU_TOL if is_unbounded else _PLATEAU_TOL
        if (
            self.objective is None
            and math.isfinite(value)
            and (is_final or decrease <= max(self.tolerances.tol, plateau_tol) * scale)
        ):
            self._search = self._search_from(theta)
        # If there may be no finite optimum, do not pause: the descent may never catch up, and
        # separation must be reported.
        max_gap = math.inf if is_unbounded and not is_final else self.tolerances.tol * scale
        # Interleave with the descent, so that the search never does more work than the descent has.
        work_quota = max(epochs * self.epoch_work, costs.MIN_LOOKAHEAD_WORK)
        try:
            with self.work_budget:
                while self._search and self.work_budget.spent_work <= work_quota:
                    if (
                        value - self.best_search_value > max_gap
                        and self.work_budget.spent_work >= costs.TIGHT_TOLERANCE_WORK * is_final
                    ):
                        break
                    self.best_search_value = min(self.best_search_value, next(self._search).value)
        except StopIteration as stop:
            self.result, self._search = stop.value, None
        except budget.BudgetExhaustedError:
            self._search = None
