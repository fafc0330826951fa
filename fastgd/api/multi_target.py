"""`fit` for a y with several columns: one model per target, sharing passes where possible."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastgd import budget
from fastgd.api.linear_options import FitOptions
from fastgd.api.model import Model
from fastgd.api.problem import LinearProblem
from fastgd.data.arrays import (
    as_array,
    as_floats,
    as_read_only,
    check_index_alignment,
    check_magnitude,
    is_dask,
    is_sparse,
)
from fastgd.data.chunks import as_repeatable
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import check_weight_count
from fastgd.data.targets import RawExamples, as_regression_targets
from fastgd.glm import basis
from fastgd.glm.objective import GLMObjective
from fastgd.glm.solvers.multi_target import solve_least_squares
from fastgd.glm.task import Penalties
from fastgd.notices import warn_unconverged
from fastgd.optimize.interruption import get_partial_result, handle_interrupt
from fastgd.optimize.report import History
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import INTERRUPTED, Termination

_EXACT_TERMINATION = Termination(
    "converged", "Converged: each target's normal equations are solved.", 0.0
)


def _select_column(values: Any, k: int, target_count: int) -> Any:
    """Return column `k` of y, or of an offset that has one column per target."""
    values = (
        values
        if is_dask(values) or isinstance(values, str) or values is None
        else as_array("y", values)
    )
    if len(getattr(values, "shape", ())) != 2 or values.shape[1] != target_count:
        return values
    return values.iloc[:, k] if hasattr(values, "iloc") else values[:, k]


def _iterate_target_chunks(chunks: Any, k: int, target_count: int) -> Iterator[Any]:
    for chunk in as_repeatable(chunks)():
        yield _select_target(RawExamples(*chunk), k, target_count)


def _select_target(examples: RawExamples, k: int, target_count: int) -> RawExamples:
    if examples.y is None:
        return examples._replace(X=partial(_iterate_target_chunks, examples.X, k, target_count))
    return examples._replace(
        y=_select_column(examples.y, k, target_count),
        offset=_select_column(examples.offset, k, target_count),
    )


def _stack_strengths(strengths: list[Any], column_count: int) -> Any:
    are_equal = all(np.array_equal(strength, strengths[0]) for strength in strengths)
    return (
        strengths[0]
        if are_equal
        else np.array([np.broadcast_to(x, column_count) for x in strengths])
    )


def _stack_models(models: list[Model]) -> Model:
    first_model, objective = models[0], sum(model.objective for model in models)
    for k, model in enumerate(models):
        if model.coef.ndim > 1 or not np.array_equal(
            np.asarray(model.classes), np.asarray(first_model.classes)
        ):
            raise ValueError(
                f"every column of y must hold the same two labels; column {k} has {model.classes}"
            )
    k, worst = next(
        ((k, model) for k, model in enumerate(models) if not model.converged), (0, first_model)
    )
    gaps = [model.gap for model in models if model.gap is not None]
    return replace(
        first_model,
        coef=np.array([model.coef for model in models]),
        intercept=np.array([model.intercept for model in models]),
        l1=_stack_strengths([model.l1 for model in models], first_model.coef.size),
        l2=_stack_strengths([model.l2 for model in models], first_model.coef.size),
        objective=objective,
        status=worst.status,
        message="Converged for every target."
        if worst.converged
        else f"Target {k}: {worst.message}",
        gap=sum(gaps) if len(gaps) == len(models) else None,
        gap_is_bound=all(model.gap_is_bound for model in models),
        epochs=0,
        history=History(np.zeros(1, int), np.array([objective])),
        _checkpoint=None,
        _surface=None,
    )


class _TargetFits:
    """The models of the targets that have been fitted so far."""

    def __init__(
        self,
        examples: RawExamples,
        target_count: int,
        make_problem: Callable[[RawExamples], LinearProblem],
        stopping: StoppingCriteria,
    ) -> None:
        self.examples, self.target_count = examples, target_count
        self.make_problem, self.stopping = make_problem, stopping
        self.first_problem = make_problem(_select_target(examples, 0, target_count))
        self.models: dict[int, Model] = {}
        data, loss = self.first_problem.data, self.first_problem.loss
        check_weight_count(data.column_count, target_count)
        can_reuse_rows = (
            isinstance(data, Dataset)
            and examples.y is not None
            and data.matrix.row_count == len(examples.y)
            and not (loss.classifies or loss.is_user_defined or np.ndim(examples.offset) == 2)
        )
        self.Y = as_floats("y", examples.y) if can_reuse_rows else None

    def _list_missing(self) -> list[int]:
        return [index for index in range(self.target_count) if index not in self.models]

    def _create_problem(self, index: int) -> LinearProblem:
        first, data = self.first_problem, self.first_problem.data
        if index == 0:
            return first
        if self.Y is None:
            return self.make_problem(_select_target(self.examples, index, self.target_count))
        assert isinstance(data, Dataset)
        y = as_read_only(
            as_regression_targets(f"y[:, {index}]", self.Y[:, index], len(self.Y), first.loss)
        )
        problem = first.with_data(data.with_targets(data.targets._replace(y=y)))
        problem.task = replace(first.task, data=problem.data)
        return problem

    def solve_directly(self, penalties: Penalties | None) -> None:
        """Solve the targets that one Cholesky factor serves, if there are any."""
        first = self.first_problem
        if self.Y is None or not (penalties and penalties.is_smooth and first.loss.quadratic):
            return
        task = replace(first.task, penalties=penalties)
        with suppress(budget.BudgetExhaustedError), self.stopping.create_grace_budget(0.5):
            for index, coef, intercept, value in solve_least_squares(task, self.Y):
                budget.charge_work(0)
                weights = coef[None], np.array([intercept])
                self.models[index] = first.build_direct_model(
                    task, weights, _EXACT_TERMINATION, value
                )

    def solve_remaining(self, solve: Callable[[LinearProblem], Model]) -> None:
        if (missing := self._list_missing()) and self.Y is not None:
            check_magnitude("y", self.Y)
        for index in missing:
            if self.models and self.stopping.is_expired:
                return
            try:
                self.models[index] = solve(self._create_problem(index))
            except TimeoutError:
                if not (self.models and self.stopping.is_expired):
                    raise

    def _fit_constant(self, index: int, termination: Termination) -> Model:
        problem = self._create_problem(index)
        task = problem.task.take_columns(np.empty(0, np.intp))
        objective = GLMObjective(task, basis.make_identity_basis(task))
        point = objective.evaluate(objective.make_constant_model())
        coef = np.zeros((task.output_count, problem.data.column_count))
        weights = coef, objective.to_original_units(point.theta)[1]
        return problem.build_direct_model(problem.task, weights, termination, point.value)

    def stack_interrupted(self, interrupt: BaseException) -> Model | None:
        """Include the partial model of the target that was being fitted."""
        if isinstance(model := get_partial_result(interrupt), Model):
            self.models[self._list_missing()[0]] = model
        return self.stack_incomplete(INTERRUPTED) if self.models else None

    def stack_incomplete(self, termination: Termination) -> Model:
        """A target that was never started gets zero weights, and its best constant score."""
        status, missing = termination.status, self._list_missing()
        done_count = sum(model.status != status for model in self.models.values())
        cause = termination.message.removesuffix(".")
        message = f"{cause} after {done_count:,} of {self.target_count:,} targets."
        template = next(iter(self.models.values()))
        penalties: Any = {"l1": template.l1, "l2": template.l2}
        with (
            suppress(budget.BudgetExhaustedError, TimeoutError),
            self.stopping.create_grace_budget(),
        ):
            for index in missing:
                self.models[index] = replace(self._fit_constant(index, termination), **penalties)
        if missing:
            message += f" From target {missing[0]} on, {len(missing):,} have zero weights."
        if skipped := self._list_missing():
            message += f" The last {len(skipped):,} have no intercept or part in the objective."
        zero = replace(
            template, coef=np.zeros_like(template.coef), intercept=0.0, objective=0.0, gap=None
        )
        model = _stack_models([self.models.get(index, zero) for index in range(self.target_count)])
        return replace(model, status=status, message=message, gap_is_bound=False)


def fit_multi_target(
    examples: RawExamples,
    target_count: int,
    make_problem: Callable[[RawExamples], LinearProblem],
    options: FitOptions,
) -> Model:
    """Fit each column of y. The objective is the sum of the targets' objectives."""
    if is_sparse(examples.y):
        raise TypeError("y must be dense, not a sparse matrix")
    check_index_alignment("y", examples.y, examples.X)
    fits = _TargetFits(examples, target_count, make_problem, options.stopping)
    warnings: list[str] = []
    with handle_interrupt(fits.stack_interrupted, options.stopping):
        fits.solve_directly(options.get_direct_penalties(fits.first_problem))
        fits.solve_remaining(lambda problem: options.solve(problem, warnings.append))
    if len(fits.models) < target_count:
        model = fits.stack_incomplete(Termination("timeout", "Reached max_time"))
        warn_unconverged(model.message)
        return model
    model = _stack_models([fits.models[index] for index in range(target_count)])
    if warnings:
        warn_unconverged(
            f"{len(warnings):,} of {target_count:,} targets did not converge. {model.message}"
        )
    return model
