"""Batch gradient descent on a linear model, over the rows or, for least squares, over X'X."""

import math

import numpy as np

from fastgd import costs
from fastgd.glm.convergence import SearchStep, get_default_tolerances
from fastgd.glm.descent import lipschitz_bounds
from fastgd.glm.descent.checkpoint import BATCH_FIELDS
from fastgd.glm.descent.first_order import FirstOrderSolver, InitialState
from fastgd.glm.objective import GLMObjective
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.batch_descent import (
    BARZILAI_BORWEIN,
    BATCH_STATE_DTYPE,
    BOLD_DRIVER,
    conclude_step,
    propose_step,
    run_batch_epochs,
)
from fastgd.kernels.loops.monitor import CONVERGED, RUNNING
from fastgd.kernels.loops.objective import (
    GramObjective,
    SmoothObjective,
    compute_value_and_gradient,
    evaluate_penalty,
)
from fastgd.kernels.loops.passes import LOSS
from fastgd.kernels.loops.quasi_newton import estimate_score_magnitude
from fastgd.kernels.model.rules import Plain
from fastgd.kernels.model.update import GRADIENT, PREVIOUS, THETA, OptimizerState
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.rate_policies import get_next_check_epoch
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import wake_workers

_FIRST_CHECK_EPOCH = 4  # One rejected step must not be mistaken for a plateau.
# The Gram form loses one digit for each factor of 10 by which the loss is below the anchor's.
_REANCHOR_RATIO = 1e-6


def _compute_gram(objective: GLMObjective) -> Array:
    return objective.design.compute_gram()


class BatchDescent(FirstOrderSolver):
    kind, checkpoint_fields = "batch", BATCH_FIELDS

    def __init__(
        self,
        task: GLMTask,
        method: DescentMethod,
        standardize: bool,
        stopping: StoppingCriteria,
        start: InitialState,
    ) -> None:
        super().__init__(task, method, standardize, stopping, start, per_sample=False)
        objective, self.state = self.objective, np.zeros(1, BATCH_STATE_DTYPE)
        self.current_state, self.rate_table = self.state[0], method.make_rate_table()
        self.current_state["gain"] = 1.0 if method.has_auto_rate else self.objective_scale
        if method.has_auto_rate:
            self._initialize_rate()
        self.parameters = OptimizerState(self.slots, self.rule.packed, objective.penalty)
        self.gram_objective: GramObjective | None = None
        self.kernel_objective: SmoothObjective | None = (
            objective.kernel_objective if objective.is_single_call else None
        )
        self.work = objective.work + 8 * self.slots[THETA].size
        self.gram_epoch = self._choose_gram_epoch()

        previous = self._restore_checkpoint()
        self.current_state["floor"] = -math.inf
        if previous is not None and "anchor" in previous.arrays and task.loss.quadratic:
            anchor = np.zeros(objective.shape)
            anchor[:, : objective.column_count + 1] = previous.arrays["anchor"]
            self._set_anchor(anchor)
        if not self.current_state["pending"]:
            self._update_value()
        steady_epoch_work = (
            self.work + task.data.latency
            if self.gram_epoch == math.inf
            else objective.shape[1] ** 2
        )
        self._initialize_run(
            float(self.current_state["value"]),
            get_default_tolerances(task),
            steady_epoch_work,
            stall_limit=3,
        )
        self._exact_value: tuple[int, float] | None = (
            (self.log.epoch, self.initial_value) if self.gram_objective is None else None
        )

    def _initialize_rate(self) -> None:
        objective, squares = self.objective, self.objective.design.mean_squares
        self.current_state["control"] = (
            BARZILAI_BORWEIN if isinstance(self.rule, Plain) else BOLD_DRIVER
        )
        if self.rule.normalizes:
            self.rule = self.rule.with_eps(
                vars(self.rule)["eps"] * (self.null_point.derivative_rms or 1.0)
            )
            rate = self.task.score_scale / (np.sqrt(squares).sum() or 1.0)
        else:
            rate = 1 / (self.typical_curvature * squares.sum() + objective.penalty.l2.max() or 1.0)
        self.current_state["rate"] = rate / self.rule.amplification
        self.current_state["short_rate"] = math.inf

    def _choose_gram_epoch(self) -> float:
        """Return the epoch at which least squares switches to X'X: after three times its cost.

        It does not depend on `max_epochs`, so a resumed run switches at the same epoch.
        """
        data = self.task.data
        if (
            not self.task.loss.quadratic
            or data.width > costs.MAX_HESSIAN
            or data.width**2 > max(data.work, 2**12)
        ):
            return math.inf
        passes = data.estimate_gram_work() / (data.work + data.latency)
        return (0 if passes < 8 else int(3 * passes)) + costs.GRAM_SETUP_WORK // (
            data.work + data.latency
        )

    def _evaluate_loss(self) -> float:
        theta, gradient = self.slots[THETA], self.slots[GRADIENT]
        if self.gram_objective is None:
            return float(self.objective.evaluate_into(theta, gradient)[LOSS])
        return compute_value_and_gradient(self.gram_objective, theta, gradient)

    def _set_anchor(
        self, theta: Array, gradient_and_loss: tuple[Array, float] | None = None
    ) -> None:
        """Expand the quadratic about `theta`, reusing its exact `gradient_and_loss` if given."""
        objective = self.objective
        if gradient_and_loss is None:
            point = objective.evaluate(theta)
            gradient_and_loss = point.gradient, float(point.row_means[LOSS])
        if objective.design.cached_gram is None:
            objective.design.cached_gram = objective.average(_compute_gram)
        gram = objective.design.cached_gram[: objective.column_count // 2 * 2 + 2]
        self.kernel_objective = self.gram_objective = GramObjective(
            gram, theta[0].copy(), gradient_and_loss[0][0].copy(), gradient_and_loss[1]
        )
        self.work = gram.size // 2 + 64
        # Once the loss is at rounding level, a new anchor would not improve it.
        at_rounding = math.sqrt(abs(gradient_and_loss[1])) < 1e-14 * estimate_score_magnitude(
            theta, objective.design.mean_squares
        )
        self.current_state["floor"] = (
            -math.inf if at_rounding else _REANCHOR_RATIO * gradient_and_loss[1]
        )

    def _get_extra_state(self) -> tuple[dict[str, float], dict[str, Array]]:
        return {}, {} if self.gram_objective is None else {
            "anchor": self.gram_objective.anchor[None]
        }

    def _update_value(self) -> None:
        self.current_state["value"] = self._evaluate_loss() + evaluate_penalty(
            self.objective.penalty, self.slots[THETA]
        )

    def _renew_anchor(self) -> None:
        self._set_anchor(self.slots[THETA])
        self._update_value()

    def _compute_rates(self, epochs: int) -> Array:
        """Return the rates of the next `epochs`. A rate function may give those of fewer."""
        if self.rate_table:  # A pending step has been counted, and only awaits its evaluation.
            first_update = self.update_count - int(self.current_state["pending"])
            return self.rate_table.compute_rates(first_update, 1, epochs)
        return self.method.compute_rates(self.log.epoch, self.log.epoch + epochs)

    def _run_epochs(self, epochs: int) -> None:
        monitor = self.log.monitor
        if self.kernel_objective is None:
            propose_step(self.parameters, self.state, float(self._compute_rates(1)[0]))
            conclude_step(self.parameters, self.state, monitor, self._evaluate_loss())
            return
        epochs_until_gram = (
            math.inf if self.gram_objective else max(self.gram_epoch - self.log.epoch, 1)
        )
        epochs = int(min(epochs, epochs_until_gram, 1 + costs.SLICE_WORK // self.work))
        rates = self._compute_rates(epochs)
        if self.gram_objective is None:
            wake_workers(self.objective.partitioning.worker_count)
        run_batch_epochs(
            self.kernel_objective,
            self.parameters,
            self.state,
            monitor,
            rates,
            rates.size if self.rate_table else epochs,
        )

    def advance(self, epochs: int) -> Termination | None:
        log, state, lookahead = self.log, self.current_state, self.lookahead
        theta = self.slots[THETA]
        if self.gram_objective is None and log.epoch >= self.gram_epoch and not state["pending"]:
            loss = state["value"] - evaluate_penalty(self.objective.penalty, theta)
            self._set_anchor(theta, (self.slots[GRADIENT], loss))
        is_lookahead_pending = lookahead is not None and lookahead.result is None
        check_epoch = (
            get_next_check_epoch(log.epoch, _FIRST_CHECK_EPOCH)
            if is_lookahead_pending
            else math.inf
        )
        self._run_epochs(int(min(epochs, check_epoch - log.epoch)))
        if lookahead and log.epoch == check_epoch and log.current["status"] == RUNNING:
            lookahead.advance_search(theta, float(state["value"]), log.epoch - log.first_epoch)
            log.current["target"] = lookahead.get_target_value(self.tolerances.target_tol)
            log.current["status"] = (
                CONVERGED if state["value"] <= log.current["target"] else RUNNING
            )
        if self.gram_objective is None:
            self._exact_value = log.epoch, float(state["value"])
        elif (
            lookahead
            and state["value"] <= log.current["target"]
            and self._evaluate_result().value > lookahead.get_target_value(self.tolerances.tol)
        ):
            log.current["status"] = RUNNING  # Rounding error in X'X understated the loss.
            self._renew_anchor()
        elif state["value"] < state["floor"]:
            self._renew_anchor()
        return self._check_status()

    def get_current_theta(self) -> Array:
        return self.slots[PREVIOUS if self.current_state["pending"] else THETA].copy()

    def _estimate_result(self) -> SearchStep:
        return SearchStep(self.get_current_theta(), float(self.current_state["value"]))

    def _evaluate_result(self) -> SearchStep:
        theta = self.get_current_theta()
        if self._exact_value is None or self._exact_value[0] != self.log.epoch:
            self._exact_value = self.log.epoch, self.objective.evaluate(theta).value
        return SearchStep(theta, self._exact_value[1])

    def _is_diverging(self, value: float) -> bool:
        # Plain steps at a constant rate increase a quadratic only if they diverge.
        has_constant_rate = isinstance(self.rule, Plain) and not callable(self.method.learning_rate)
        has_increased = (
            value - self.initial_value > 1e-6 * self._get_reference_value()
            and self.task.penalties.is_smooth
        )
        return (
            has_constant_rate and self.task.loss.quadratic and has_increased
        ) or super()._is_diverging(value)

    def estimate_safe_rate(self) -> float:
        objective = self.objective
        lipschitz = (
            lipschitz_bounds.estimate_max_eigenvalue(objective, 12)
            * lipschitz_bounds.estimate_max_curvature(objective)
            + objective.penalty.l2.max()
        )
        return 1 / (float(lipschitz) * self.objective_scale * self.rule.amplification)
