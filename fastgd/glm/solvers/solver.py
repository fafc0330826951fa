"""`method="auto"`: adapts a search for the optimum to the run loop, and describes its result."""

from functools import partial

import numpy as np

from fastgd import budget
from fastgd.data.schema import format_features
from fastgd.glm.convergence import (
    Search,
    SearchFunction,
    SearchResult,
    SearchStep,
    Tolerances,
    get_default_tolerances,
)
from fastgd.glm.objective import EvaluatedPoint, GLMObjective, make_standardized_objective
from fastgd.glm.outliers import find_outliers
from fastgd.glm.solvers import dispatch, recovery
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.monitor import CONVERGED, RUNNING, record_epoch
from fastgd.optimize.report import History
from fastgd.optimize.run_log import RunLog
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import (
    Termination,
    make_stall_termination,
    make_timeout_termination,
)
from fastgd.runtime.memory import Array

MAX_STEPS = 20_000
# A message names the weights with at least this fraction of the largest recession component.
_MIN_REPORTED_FRACTION = 0.2
_MAX_REPORTED_COLUMNS = 8


def _format_recession_columns(objective: GLMObjective, recession: Array) -> str:
    magnitudes = np.abs(recession[:, : objective.column_count]).max(axis=0)
    columns = np.flatnonzero(magnitudes > _MIN_REPORTED_FRACTION * magnitudes.max())
    suffix = (
        f" and {columns.size - _MAX_REPORTED_COLUMNS:,} more"
        if columns.size > _MAX_REPORTED_COLUMNS
        else ""
    )
    return (
        f" (chiefly {format_features(objective.task.schema, columns[:_MAX_REPORTED_COLUMNS])}"
        f"{suffix})"
        if columns.size
        else ""
    )


def make_termination(
    objective: GLMObjective, result: SearchResult, objective_scale: float = 1.0
) -> Termination:
    """Describe `result`. `objective_scale` converts its gap to the reported objective's units."""
    gap = abs(result.gap) * objective_scale
    qualifier = "at most" if result.is_bound else "an estimated"
    if result.status == "converged":
        message = f"Converged: the objective is {qualifier} {gap:.1e} above the optimum."
    elif result.status == "unbounded":
        assert result.recession is not None
        columns_note = _format_recession_columns(objective, result.recession)
        loss = objective.task.loss
        if loss.classifies:
            cause = "some classes are separable"
        elif loss.log_link:
            cause = "some rows with y = 0 are separable from the other rows"
        else:
            cause = "the loss has no minimum"
        message = (
            f"There is no finite optimum: {cause}, so weights{columns_note} are unbounded. "
            f"The objective is {qualifier} {gap:.1e} above its limit. Set l2='cv' to keep "
            "them finite."
        )
    else:
        message = (
            f"Rounding error stopped the descent {qualifier} {gap:.1e} above the optimum. "
            "Set l2, drop columns that are nearly collinear, or remove extreme outliers from X."
        )
    return Termination(result.status, message, gap, result.is_bound)


def _search_from_best_start(
    objective: GLMObjective, point: EvaluatedPoint, search: SearchFunction
) -> Search:
    """Search from `point`, or from the constant model if its objective is lower."""
    constant_point = objective.evaluate_value(objective.make_constant_model())
    if constant_point.value < point.value:
        point = constant_point
        yield SearchStep(point.theta, point.value)
    return (yield from search(objective, point))


class OptimumSolver:
    """A `Solver` that runs one step of a search per epoch."""

    objective_scale = 1.0

    def __init__(
        self,
        task: GLMTask,
        name: str,
        stopping: StoppingCriteria,
        start: tuple[Array, Array] | None = None,
        previous_history: History | None = None,
        *,
        full_precision: bool = False,
    ) -> None:
        self.objective, self.stopping = make_standardized_objective(task), stopping
        if outliers := find_outliers(task):
            self.objective = recovery.uncenter_outliers(self.objective, outliers)
        self.name = dispatch.choose_method(self.objective, name)
        self.work_budget = budget.WorkBudget(stopping.deadline)
        origin = self.objective.make_constant_model()
        point = self.objective.evaluate_value(
            origin if start is None else self.objective.from_original_units(*start)
        )
        self.objective.check_initial_value(point.value)
        self.theta, self.value = point.theta, point.value
        self.log = RunLog(
            point.value,
            origin,
            stopping.get_epoch_limit(MAX_STEPS),
            previous_history,
            point.theta if task.is_plottable else None,
        )
        self.log.enable_stopping_rule(stopping, 1e-8, stall_limit=2)
        tolerances = get_default_tolerances(task)
        if not stopping.seeks_optimum or (full_precision and stopping.tol == "auto"):
            tolerances = tolerances.with_full_precision()
        elif isinstance(stopping.tol, float):
            tolerances = Tolerances(stopping.tol, stopping.tol)
        search = partial(recovery.search_with_recovery, tolerances=tolerances, method=self.name)
        if outliers:
            self.search = recovery.search_with_outliers(
                self.objective, tolerances, self.name, outliers
            )
        elif start is None or task.loss.is_user_defined:
            self.search = search(self.objective, point)
        else:
            self.search = _search_from_best_start(self.objective, point, search)
        self.search_result: SearchResult | None = None

    def advance(self, epochs: int) -> Termination | None:
        previous = self.theta
        if self.search_result is None:
            try:
                with self.work_budget:
                    self.theta, self.value = next(self.search)
            except budget.BudgetExhaustedError:
                return make_timeout_termination(
                    self.log.epoch - self.log.first_epoch, self.stopping, "epochs"
                )
            except StopIteration as stop:
                self.search_result = stop.value
                self.theta, self.value = stop.value.theta, stop.value.value
                if self.stopping.tol is not None:
                    return make_termination(self.objective, stop.value)
        record_epoch(self.log.monitor, self.value, self.theta, previous)
        state = self.log.current
        if (
            state["status"] == CONVERGED
            and not self.search_result
            and np.array_equal(self.theta, previous)
        ):
            # The search is still solving an auxiliary problem.
            state["status"], state["stall_count"] = RUNNING, 0
        return make_stall_termination(self.stopping) if state["status"] == CONVERGED else None

    def get_result(self) -> SearchStep:
        return SearchStep(self.theta, self.value)

    def finalize_termination(self, termination: Termination) -> Termination:
        return termination

    def make_checkpoint(self) -> None:
        """Return None: a search has no state to save besides the weights."""

    def get_current_theta(self) -> Array:
        return self.theta
