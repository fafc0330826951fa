"""Full-batch training in float64, with the batch descent of `fit`."""

import math

import numpy as np

from fastgd import budget, costs
from fastgd.kernels.loops.batch_descent import (
    BARZILAI_BORWEIN,
    BATCH_STATE_DTYPE,
    BOLD_DRIVER,
    FIXED_RATE,
    conclude_step,
    propose_step,
    run_batch_epochs,
)
from fastgd.kernels.loops.training import FullPassObjective
from fastgd.kernels.model.rules import Plain
from fastgd.kernels.model.update import (
    GRADIENT,
    MEAN,
    MEAN_SQUARE,
    SLOT_COUNT,
    THETA,
    OptimizerState,
)
from fastgd.nonlinear.function_descent import make_bounds_penalty
from fastgd.optimize.run_log import RunLog
from fastgd.runtime.memory import Array, allocate_aligned
from fastgd.runtime.thread_pool import wake_workers
from fastgd.training.trainer import Trainer, TrainingSetup

_TRIAL_EPOCHS = 50


class FullBatchTrainer(Trainer):
    check_interval, tol = 20, 1e-7

    def __init__(self, setup: TrainingSetup) -> None:
        super().__init__(setup)
        loss, self.state = self.batch_loss, np.zeros(1, BATCH_STATE_DTYPE)
        self.rate_table = self.method.make_rate_table()
        self.pass_buffers = {
            "theta": loss.allocate_buffer(setup.initial_values),
            "gradient": loss.allocate_buffer(),
        }
        self.program = loss.compile_training_step(
            self.first_block, self.pass_buffers["theta"], computes_gradient=True
        )
        value = self._evaluate_start(self.pass_buffers["theta"])
        self.epoch_work = -(-self.row_count // loss.batch_size) * self.program.work + 8 * loss.width
        # The extra slot pads the last one by a SIMD vector.
        slots = allocate_aligned(SLOT_COUNT + 1, 1, loss.width)[:SLOT_COUNT]
        self.buffers = {
            "theta": slots[THETA],
            "mean": slots[MEAN],
            "mean_square": slots[MEAN_SQUARE],
            "gradient": slots[GRADIENT],
        }
        if self.validator:
            self.buffers["validated"] = loss.allocate_buffer(setup.initial_values)
        bounds = np.outer([-math.inf, math.inf], np.ones(loss.width))
        if setup.bounds is not None:
            bounds[:, : loss.structure.stop] = setup.bounds
        self.optimizer = OptimizerState(slots, self.rule.packed, make_bounds_penalty(bounds))
        self._reset_state()
        self._initialize_run(value, self._restore_checkpoint(value))
        self._bind_objective()

    def _rebind_batches(self) -> None:
        self._bind_objective()
        self.state["value"] = value = self.batch_loss.compute_mean_loss(
            self.source, self.buffers["theta"], self.buffers["gradient"]
        )
        self._cached_loss = int(self.state["updates"][0]), value

    def _bind_objective(self) -> None:
        if block := self.source.in_memory_block:
            batches = self.batch_loss.bind_batches(block, self.pass_buffers, computes_gradient=True)
            self.kernel_objective = FullPassObjective(
                batches, self.row_count, self.pass_buffers["theta"], self.pass_buffers["gradient"]
            )

    def _reset_state(self) -> None:
        theta, gradient, state = self.buffers["theta"], self.buffers["gradient"], self.state[0]
        self.optimizer.slots[:], self.state[:] = 0.0, 0
        theta[:] = self.batch_loss.allocate_buffer(self.setup.initial_values)
        state["value"] = self.batch_loss.compute_mean_loss(self.source, theta, gradient)
        state["floor"] = -math.inf
        state["gain"], state["short_rate"] = self.objective_scale, math.inf
        if self.method.has_auto_rate:
            max_gradient = (
                self.objective_scale * np.abs(gradient).max() * self.rule.amplification or 1.0
            )
            max_step = 0.1 * (np.abs(theta).max() or 1.0)
            divisor = 1.0 if self.rule.normalizes else max_gradient / self.objective_scale
            state["rate"], state["gain"] = max_step / divisor, 1.0
            state["control"] = BARZILAI_BORWEIN if isinstance(self.rule, Plain) else BOLD_DRIVER

    def _take_steps(self, log: RunLog, rates: Array, epochs: int) -> None:
        if self.source.in_memory_block and self.epoch_work <= costs.PASS_SLICE_WORK:
            wake_workers(self.kernel_objective.batches.worker_count)
            run_batch_epochs(
                self.kernel_objective, self.optimizer, self.state, log.monitor, rates, epochs
            )
            return
        slots, state = self.optimizer.slots.copy(), self.state.copy()
        try:
            propose_step(self.optimizer, self.state, float(rates[0]))
            value = self.batch_loss.compute_mean_loss(
                self.source, self.buffers["theta"], self.buffers["gradient"]
            )
        except budget.BudgetExhaustedError, KeyboardInterrupt:
            # Undo the step, whose objective is unknown and whose gradient is incomplete.
            self.optimizer.slots[:], self.state[:] = slots, state
            raise
        conclude_step(self.optimizer, self.state, log.monitor, value)

    def _run_until_check(self, epochs: int) -> bool:
        log, check_epoch = self.log, math.inf
        if self.stopping.seeks_optimum:
            check_epoch = self.plateau.get_next_check_epoch(self.check_interval)
        epoch, slice_epochs = log.epoch, 1 + costs.PASS_SLICE_WORK // self.epoch_work
        if (epochs := int(min(epochs, check_epoch - epoch, slice_epochs))) > 0:
            if self.rate_table:
                rates = self.rate_table.compute_rates(int(self.state["updates"][0]), 1, epochs)
                self._take_steps(log, rates, rates.size)
            else:
                self._take_steps(log, self.method.compute_rates(epoch, epoch + epochs), epochs)
            self._cached_loss = int(self.state["updates"][0]), float(self.state["value"][0])
        if is_check_due := log.epoch >= check_epoch:
            self._record_check()
        return is_check_due

    def get_selected_theta(self) -> Array:
        """Return a copy: the result's parameters are views of it."""
        return self.batch_loss.copy_buffer(super().get_selected_theta())

    def _export_buffers(self) -> dict[str, Array]:
        """Copy the buffers: a view would keep all the solver's slots alive."""
        return {name: buffer.copy() for name, buffer in self.buffers.items()}

    def _score_trial_rate(self, rate: float, epochs: float = 0.0) -> float:
        epoch_count = max(_TRIAL_EPOCHS, int(epochs))
        self._reset_state()
        self.state["control"], log = FIXED_RATE, RunLog(0.0, self.buffers["theta"], epoch_count)
        for _ in range(epoch_count * (rate > 0)):
            budget.charge_work(0)
            self._take_steps(log, np.array([rate]), 1)
        return float(self.state["value"][0])
