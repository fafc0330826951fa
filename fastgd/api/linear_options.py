"""From the options of `fit` to a penalised task and its solver."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from fastgd import checks
from fastgd.api.callbacks import State
from fastgd.api.linear_init import as_initial_state
from fastgd.api.linear_run import FitRun, LinearSolver
from fastgd.api.model import Model
from fastgd.api.model_errors import ErrorOptions, add_standard_errors
from fastgd.api.paths import cross_validate
from fastgd.api.problem import LinearProblem
from fastgd.data.chunked import ChunkedDataset
from fastgd.data.cluster_blocks import ClusterBlocks
from fastgd.glm.descent.batch import BatchDescent
from fastgd.glm.descent.cluster import ClusterStochasticDescent
from fastgd.glm.descent.first_order import InitialState
from fastgd.glm.descent.stochastic import StochasticDescent
from fastgd.glm.descent.streamed import ChunkedStochasticDescent
from fastgd.glm.descent.validation import Validator, split_validation
from fastgd.glm.inference.standard_errors import check_errors_supported
from fastgd.glm.solvers.solver import OptimumSolver
from fastgd.glm.task import GLMTask, Penalties
from fastgd.notices import warn_unconverged
from fastgd.optimize.interruption import limit_setup
from fastgd.optimize.methods import Batch, DescentMethod
from fastgd.optimize.progress import ProgressOption
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import should_warn


class FitOptions(NamedTuple):
    """The options of `fit` that do not affect how the data is loaded."""

    l2: Any
    l1: Any
    penalty_factor: Any
    bounds: Any
    errors: ErrorOptions | None
    method: str | DescentMethod
    standardize: bool
    init: Any
    seed: int
    stopping: StoppingCriteria
    validation: Any
    callback: Callable[[State], bool | None] | None
    progress: ProgressOption

    @property
    def cv_flags(self) -> list[bool]:
        """Whether l1, and whether l2, is chosen by cross-validation."""
        return [
            isinstance(value, str)
            and bool(checks.check_choice(name, value, ["cv"], alternatives="a strength"))
            for name, value in (("l1", self.l1), ("l2", self.l2))
        ]

    @property
    def needs_only_optimum(self) -> bool:
        """Whether only the optimum is requested, so that any solver may be used."""
        is_observed = self.callback or self.validation is not None or self.errors
        return self.method == "auto" and self.stopping.seeks_optimum and not is_observed

    def _build_penalties(self, problem: LinearProblem) -> Penalties:
        l1, l2 = (
            0.0 if is_cv else x for x, is_cv in zip((self.l1, self.l2), self.cv_flags, strict=True)
        )
        return Penalties.from_options(
            l2, l1, self.bounds, problem.data.column_count, problem.schema
        )

    def _apply_penalty_factor(self, penalties: Penalties, problem: LinearProblem) -> Penalties:
        return penalties.scale_by(problem.resolve_penalty_factor(self.penalty_factor)(problem.task))

    def get_direct_penalties(self, problem: LinearProblem) -> Penalties | None:
        """Return the penalties if a closed-form solution would satisfy the options, else None."""
        if any(self.cv_flags) or not self.needs_only_optimum:
            return None
        return self._apply_penalty_factor(self._build_penalties(problem), problem)

    def _make_solver(self, task: GLMTask, start: InitialState) -> LinearSolver:
        method, options = self.method, (self.standardize, self.stopping, start)
        if isinstance(method, str):
            # A summary prints six digits.
            needs_all_digits = bool(self.errors) and not task.loss.is_piecewise_linear
            return OptimumSolver(
                task,
                method,
                self.stopping,
                start.weights,
                start.history,
                full_precision=needs_all_digits,
            )
        if isinstance(method, Batch) and not (
            method.has_auto_rate and task.loss.is_piecewise_linear
        ):
            return BatchDescent(task, method, *options)
        # At a kink, monotone batch steps stall. Averaged steps do not.
        solver_class = StochasticDescent
        if isinstance(task.data, ChunkedDataset):
            is_distributed = isinstance(task.data.source, ClusterBlocks)
            solver_class = ClusterStochasticDescent if is_distributed else ChunkedStochasticDescent
        return solver_class(task, method, *options, self.seed)

    def solve(
        self, problem: LinearProblem, warn: Callable[[str], None] = warn_unconverged
    ) -> Model:
        """Fit one target. `warn` receives the message of a run that did not converge."""
        penalties, validation_set = self._build_penalties(problem), None
        tunes_l1, tunes_l2 = self.cv_flags
        start = as_initial_state(self.init, problem.training, problem.fit_intercept)
        if self.errors:
            check_errors_supported(problem.task, penalties.has_l1 or tunes_l1)
        if self.validation is not None:
            with limit_setup(self.stopping, is_resident=problem.data.is_in_memory):
                data, validation_set = split_validation(
                    problem.training, self.validation, problem.loss, self.seed
                )
            problem = problem.with_data(data)
        if tunes_l1 or tunes_l2:
            l1_ratio = tunes_l1 / (tunes_l1 + tunes_l2)
            best = cross_validate(
                problem,
                penalties,
                self.penalty_factor,
                l1_ratio,
                self.seed,
                self.stopping,
                self.progress,
            )
            if self.needs_only_optimum or best.status == "timeout":
                if not best.converged:
                    warn(best.message)
                return best
            penalties = replace(penalties, l1=best.l1, l2=best.l2)
        elif self.penalty_factor is not None:
            penalties = self._apply_penalty_factor(penalties, problem)
        task = replace(problem.task, penalties=penalties)
        validator = None if validation_set is None else Validator(task, validation_set)
        with limit_setup(self.stopping, is_resident=problem.data.is_in_memory):
            solver = self._make_solver(task, start)
        if validator and start.weights and start.history and start.checkpoint:
            validator.restore_best(start.weights, solver.objective, start.history)
        fit_run = FitRun(solver, problem, validator, self.callback)
        model = fit_run.run_to_model(self.stopping, self.progress)
        if should_warn(model.status, self.stopping):
            warn(model.message)
        return (
            add_standard_errors(model, task, self.errors, self.stopping) if self.errors else model
        )
