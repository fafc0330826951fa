"""Full-batch L-BFGS steps that finish the training of a small model.

A single learning rate cannot reach the optimum on unscaled columns; a search that measures
curvature can.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.compiler.differences import Differences, view_address
from fastgd.kernels.loops.monitor import RUNNING
from fastgd.kernels.loops.user_objectives import VALUE_CUTOFF, FunctionObjective
from fastgd.nonlinear.differentiable import PYTHON_CALL_WORK, DifferentiableFunction
from fastgd.nonlinear.search_batches import ALL_RUNS_FINISHED, BatchedSearch
from fastgd.nonlinear.start_points import as_bounds_array
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.trainer import Trainer

_MAX_STEPS, _TOL = 300, 1e-6
# A run that plateaus further above the optimum, relatively, has not converged.
_MAX_RELATIVE_GAP = 0.02


class _FullBatchFunction(DifferentiableFunction):
    def __init__(self, trainer: Trainer, start: Array) -> None:
        training_loss, self.source = trainer.batch_loss, trainer.source
        self.batch_loss = BatchLoss(
            training_loss.python_loss.function,
            training_loss.structure,
            costs.PASS_ROWS,
            training_loss.thread_count,
            training_loss.options,
        )
        self.batch_loss.compiler.warns_of_broadcast = False
        self.variable_count = training_loss.structure.stop
        self.evaluation_work = PYTHON_CALL_WORK + (self.source.row_count or 0) * training_loss.width
        self.bounds = as_bounds_array(trainer.compute_limits(start), self.variable_count)
        self.differences = Differences(self.bounds, self.variable_count)
        self.code = self.register_callback(self._handle_kernel_call)
        self.theta = self.batch_loss.allocate_buffer()
        self.gradient = self.batch_loss.allocate_buffer()
        self.best_x, self.best_objective = np.zeros(self.variable_count), math.inf

    def _handle_kernel_call(
        self, x_address: int, gradient_address: int, _: int, workspace_address: int
    ) -> None:
        budget.charge_work(0)
        self.theta[0, : self.variable_count] = view_address(x_address, self.variable_count)
        view_address(workspace_address, 1)[0] = value = self.batch_loss.compute_mean_loss(
            self.source, self.theta, self.gradient
        )
        if value < self.best_objective:
            self.best_x, self.best_objective = self.theta[0, : self.variable_count].copy(), value
        view_address(gradient_address, self.variable_count)[:] = self.gradient[
            0, : self.variable_count
        ]

    def get_kernel_objective(
        self, lane_count: int = 1, *, thread_local: bool = False
    ) -> FunctionObjective:
        return FunctionObjective(self.code, np.empty(0), np.full(VALUE_CUTOFF + 1, math.inf))


class PolishedPoint(NamedTuple):
    values: list[Array]
    objective: float
    termination: Termination


def polish_parameters(
    trainer: Trainer,
    theta: Array,
    on_interrupt: Callable[[list[Array], float], None] | None = None,
) -> PolishedPoint | None:
    """Return the point at which L-BFGS from `theta` ends; None if it is unsuitable or too slow.

    After a timeout or Ctrl-C, `on_interrupt` receives the best values so far and their objective.
    """
    loss = trainer.batch_loss
    is_small = (
        loss.structure.stop <= costs.MAX_POLISHED_PARAMETERS
        and not trainer.program.properties.is_layered
    )
    if trainer.validator or not (
        is_small and trainer.stopping.seeks_optimum and trainer.minimizes_objective
    ):
        return None
    start = loss.flatten_buffer(theta)[None]
    function = _FullBatchFunction(trainer, start[0])
    stopping = StoppingCriteria("optimum", _TOL, _MAX_STEPS, math.inf, 0.0)
    search = BatchedSearch(function, start, function.bounds, stopping, 1, uses_residuals=False)
    split_values = loss.structure.split_vector
    try:
        run_solver(search, stopping, [], False)
    except budget.BudgetExhaustedError, KeyboardInterrupt:
        if on_interrupt:
            on_interrupt(split_values(function.best_x), function.best_objective)
        raise
    if search.log.statuses[0] == RUNNING or not math.isfinite(search.log.loss):
        return None
    return PolishedPoint(
        split_values(search.log.get_x(0)),
        search.log.loss,
        search.log.get_termination(0, ALL_RUNS_FINISHED),
    )


def verify_convergence(trainer: Trainer, termination: Termination) -> Termination:
    """Check `termination` by L-BFGS: on unscaled columns, SGD plateaus far from the optimum."""
    theta, value = trainer.get_current_theta(), trainer.evaluate_current()
    if (fallback := trainer.get_fallback()) and not value <= fallback[1]:
        theta, value = fallback
    if not (polished := polish_parameters(trainer, theta)):
        return termination
    gap = max(value - polished.objective, 0.0)
    if gap <= _MAX_RELATIVE_GAP * abs(value - gap) + 1e-6 * abs(trainer.plateau.first_check_value):
        return termination._replace(gap=gap)
    return Termination(
        "budget",
        f"The loss has stopped falling, but about {trainer.objective_scale * gap:.1e} above an "
        "optimum that method='auto' would reach. Standardise the columns, or lower a fixed rate.",
        gap,
    )
