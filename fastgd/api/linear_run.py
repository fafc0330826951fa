"""One run of a linear solver, and the `Model` that it yields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.api.callbacks import State
from fastgd.api.model import Model
from fastgd.api.problem import LinearProblem, squeeze_single_output
from fastgd.glm.descent.batch import BatchDescent
from fastgd.glm.descent.stochastic import StochasticDescent
from fastgd.glm.descent.validation import Validator
from fastgd.glm.landscape import ObjectiveSurface
from fastgd.glm.solvers.solver import OptimumSolver
from fastgd.optimize.interruption import handle_interrupt, limit_setup
from fastgd.optimize.progress import ProgressOption
from fastgd.optimize.run_loop import EpochCallback, run_solver_with_budget
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import INTERRUPTED, Termination, interpret_callback_result
from fastgd.runtime.memory import Array

LinearSolver = OptimumSolver | BatchDescent | StochasticDescent


@dataclass
class FitRun:
    """One run of a solver, and the construction of its model."""

    solver: LinearSolver
    problem: LinearProblem
    validator: Validator | None
    callback: Callable[[State], bool | None] | None

    def run_to_model(self, stopping: StoppingCriteria, progress: ProgressOption) -> Model:
        epoch_callbacks: list[EpochCallback] = []
        if self.validator:
            with limit_setup(stopping, is_resident=self.problem.data.is_in_memory):
                self._check_validation()
            epoch_callbacks.append(self._check_validation)
        if self.callback:
            epoch_callbacks.append(self._invoke_callback)
        with handle_interrupt(lambda _: self._build_model(INTERRUPTED), stopping):
            termination = self.solver.finalize_termination(
                run_solver_with_budget(self.solver, stopping, epoch_callbacks, progress)
            )
        return self._build_model(termination)

    def _to_reported_objective(self, value: Any) -> Any:
        return (value + self.solver.objective.constant_penalty) * self.solver.objective_scale

    def _to_original_trajectory(self, pairs: Array) -> Array:
        """Convert rows of theta[:2] to [b, w] in original units, or to w without an intercept."""
        objective, thetas = self.solver.objective, np.zeros((len(pairs), 3))
        thetas[:, :2] = pairs
        coef, intercept = objective.to_original_units(thetas)
        return np.column_stack([intercept, coef]) if objective.task.intercept else coef

    def _check_validation(self) -> Termination | None:
        assert self.validator
        solver = self.solver
        termination = self.validator.check_epoch(
            solver.objective, solver.get_current_theta(), solver.log
        )
        if termination and not isinstance(solver, OptimumSolver) and solver.is_warming_up:
            return None
        return termination

    def _invoke_callback(self) -> Termination | None:
        assert self.callback
        log = self.solver.log
        weights = squeeze_single_output(
            *self.solver.objective.to_original_units(self.solver.get_current_theta())
        )
        return interpret_callback_result(
            self.callback(State(log.epoch, self._to_reported_objective(log.loss), *weights))
        )

    def _build_model(self, termination: Termination) -> Model:
        solver, validator, task = self.solver, self.validator, self.solver.objective.task
        theta, value = solver.get_result()
        if (
            validator
            and validator.best_theta is not None
            and not np.array_equal(validator.best_theta, theta)
        ):
            theta = validator.best_theta
            value = validator.evaluate_best(solver.objective, solver.stopping)
            if validator.best_epoch < solver.log.epoch or termination.status == "converged":
                termination = validator.make_termination()
        weights = solver.objective.to_original_units(theta)
        checkpoint = solver.make_checkpoint()
        if checkpoint:
            checkpoint.weights = np.concatenate([weights[1][:, None], weights[0]], axis=1)
        return self.problem.build_model(
            task,
            weights,
            termination,
            reference_coded=isinstance(solver, OptimumSolver) and solver.stopping.seeks_optimum,
            epochs=solver.log.epoch,
            objective=self._to_reported_objective(value),
            method=solver.name,
            history=solver.log.build_history(
                self._to_reported_objective,
                solver.get_current_theta(),
                self._to_original_trajectory,
            ),
            _surface=ObjectiveSurface.from_task(task, solver.objective_scale),
            _checkpoint=checkpoint,
        )
