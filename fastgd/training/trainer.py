"""Base class of the mini-batch and full-batch trainers: initialisation, stopping and resuming."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd import budget
from fastgd.compiler.programs.step import StepProgram
from fastgd.data.batches import BlockSource
from fastgd.kernels.loops.monitor import CONVERGED, DIVERGED, RUNNING
from fastgd.kernels.model.rules import as_rule
from fastgd.optimize.early_stopping import EarlyStopping
from fastgd.optimize.limits import (
    DIVERGENCE_RATIO,
    FINAL_DIVERGENCE_RATIO,
    MIN_EPOCH_LIMIT,
    compute_epoch_limit,
)
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.plateau import PlateauDetector
from fastgd.optimize.rate_phase import make_rate_phase
from fastgd.optimize.report import DivergenceError, History, make_divergence_error
from fastgd.optimize.run_log import RunLog
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination, make_stall_termination
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.first_pass import FirstPass
from fastgd.training.masked_values import verify_masking
from fastgd.training.overflow import describe_overflow
from fastgd.training.rate_search import search_learning_rate
from fastgd.training.trace_check import verify_trace

_DEFAULT_WORK_LIMIT = 2**38  # The default limit on work: some tens of seconds.
_VERIFICATION_WORK, _VERIFICATION_COUNT = 2**31, 3  # For the rate that an error advises.
_SUMMATION_ERROR = 1e-11  # The first and the final pass add the batches in different orders.
_MIN_CHECKED_DRAWS = 256  # Batches in a check of a loss that is random in evaluation too.
_PLATEAU_TERMINATION = Termination(
    "converged", "The loss has stopped falling. That need not be an optimum."
)


@dataclass(eq=False)
class TrainerCheckpoint:
    """The state needed to resume a run, as scalars and arrays that suit any processor."""

    method: DescentMethod
    scalars: dict[str, Any]
    buffers: dict[str, Array]


class PreviousRun(NamedTuple):
    """A run to resume."""

    objective: float
    history: History
    checkpoint: TrainerCheckpoint


class TrainingSetup(NamedTuple):
    batch_loss: BatchLoss
    initial_values: list[Array]  # One array per parameter.
    bounds: Array | None  # Rows of lower and upper bounds, over the flattened parameters.
    source: BlockSource
    validation_source: BlockSource | None
    method: DescentMethod
    stopping: StoppingCriteria
    seed: int
    previous: PreviousRun | None
    first_pass: FirstPass
    metric: Callable[[Array], float] | None = None  # Of a buffer. It replaces the validation loss.


class Trainer(ABC):
    """Subclasses implement the steps, and keep their resumable state in `buffers` and `state`."""

    buffers: dict[str, Array]
    state: Array  # A structured array of one record.
    check_interval: int  # Epochs between the first plateau checks.
    tol: float  # The relative decrease required per `check_interval`.
    epoch_work: int
    program: StepProgram
    has_diverged = False  # If so, trials of lower rates have overwritten the buffers.

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup, self.batch_loss, self.source = setup, setup.batch_loss, setup.source
        self.method, self.stopping = setup.method, setup.stopping
        self.rule, self.seed = as_rule(self.method.rule), setup.seed
        self.rate_phase = make_rate_phase(self.method, self.stopping)
        self.first_block = self.source.first_block
        self.validator = EarlyStopping() if setup.validation_source else None
        self._is_validation_verified = False
        self._cached_loss: tuple[int, float] | None = None
        # How often the loss was not finite under the automatic rate; and the best objective then.
        self.overflow_count, self.overflow_objective = 0, 0.0

    def _evaluate_start(self, theta: Array) -> float:
        loss, first_pass = self.batch_loss, self.setup.first_pass
        first_pass.run(theta)
        value, self.first_block = first_pass.objective, first_pass.sample
        verify_trace(loss, self.first_block, theta)
        batch_size = min(loss.batch_size, self.first_block.size)
        self.modes = loss.compiler.describe_modes(self.first_block, batch_size, theta)
        if not math.isfinite(value):
            description = "NaN" if math.isnan(value) else "infinite"
            raise ValueError(
                f"loss is {description} at the start, on some batch. Start params inside "
                "its domain; and let it take any rows, for a batch may have just one, or an "
                "empty mask."
            )
        self.row_count, self.plateau = self.source.row_count or 1, PlateauDetector(value, value)
        self.objective_scale = float(self.row_count) if self.method.uses_sum_reduction else 1.0
        return value

    @property
    def minimizes_objective(self) -> bool:
        """Whether the steps lead to a minimum of the evaluated loss, so that one can be sought."""
        loss, modes = self.batch_loss, self.modes
        is_regularized = modes.differs_in_training or any(loss.options.weight_decays)
        return not (is_regularized or modes.draws_numbers or loss.structure.state)

    def compute_limits(self, x: Array) -> tuple[Array | float, Array | float]:
        """Return the bounds of a search from the flattened model `x`. They fix untrained leaves."""
        low, high = (-math.inf, math.inf) if self.setup.bounds is None else self.setup.bounds
        if all(update.is_trained for update in self.batch_loss.compiler.updates):
            return low, high
        is_trained = self.batch_loss.get_trained_mask()
        return np.where(is_trained, low, x), np.where(is_trained, high, x)

    def _restore_checkpoint(self, value: float) -> bool:
        """Load the state of `setup.previous`. Return whether this run continues it exactly."""
        if (previous := self.setup.previous) is None:
            return False
        checkpoint, theta = previous.checkpoint, self.buffers["theta"]
        if (
            checkpoint.buffers["theta"].shape != theta.shape
            or as_rule(checkpoint.method.rule).option_name != self.rule.option_name
            # Empty moments need the bias correction of a first update.
            or self.batch_loss.options.unfreezes_parameter(checkpoint.scalars.get("settings", []))
        ):
            return False
        # Any change to the rows, the loss or the parameters changes the objective.
        objective = checkpoint.scalars.get("traced_objective", previous.objective)
        is_same_run = (
            checkpoint.method.is_equivalent(self.method)
            and checkpoint.scalars["rows"] == self.row_count
            and checkpoint.scalars.get("settings", []) == self.batch_loss.options.list_settings()
        )
        epsilon = max(float(np.finfo(array.dtype).eps) for array in self.setup.initial_values)
        magnitude = abs(objective) + abs(self.objective_scale * checkpoint.scalars["plateau"][0])
        tolerance = 100 * epsilon * abs(objective) + _SUMMATION_ERROR * magnitude
        if is_same_run and not abs(value * self.objective_scale - objective) <= tolerance:
            # A run that was cut short may have estimated its objective.
            estimate = self.batch_loss.compute_mean_loss(self.setup.first_pass.probe_rows, theta)
            is_same_run = abs(estimate * self.objective_scale - objective) <= tolerance
        is_same_run &= checkpoint.buffers.keys() == self.buffers.keys()
        moments = {"mean", "mean_square"} & self.buffers.keys() & checkpoint.buffers.keys()
        for name in self.buffers if is_same_run else moments:
            self.buffers[name][:] = checkpoint.buffers[name]
        for name in self.state.dtype.names or () if is_same_run else ["updates"]:
            self.state[name] = checkpoint.scalars[name]
        if is_same_run:
            self.plateau = PlateauDetector(*checkpoint.scalars["plateau"])
            self.overflow_count = checkpoint.scalars.get("overflow_count", 0)
            self.overflow_objective = checkpoint.scalars.get("overflow_objective", 0.0)
            if self.validator:
                self.validator.best_loss, self.validator.best_epoch = checkpoint.scalars[
                    "validation"
                ]
        return bool(is_same_run)

    def make_checkpoint(self, traced_objective: float) -> TrainerCheckpoint:
        scalars = dict(zip(self.state.dtype.names or (), self.state.item(), strict=True))
        scalars |= {"rows": self.row_count, "plateau": tuple(self.plateau), "seed": self.seed}
        scalars["traced_objective"] = self.objective_scale * traced_objective
        if settings := self.batch_loss.options.list_settings():
            scalars["settings"] = settings
        scalars["overflow_count"] = self.overflow_count
        scalars["overflow_objective"] = self.overflow_objective
        if self.validator:
            scalars["validation"] = self.validator.best_loss, self.validator.best_epoch
        return TrainerCheckpoint(self.method, scalars, self._export_buffers())

    def _export_buffers(self) -> dict[str, Array]:
        return self.buffers

    def _initialize_run(self, value: float, is_resumed: bool) -> None:
        stopping, previous = self.stopping, self.setup.previous
        initial_theta = self.batch_loss.allocate_buffer(
            width=self.batch_loss.width if stopping.rule == "step" else 0
        )
        self.log = RunLog(
            value,
            initial_theta,
            compute_epoch_limit(stopping, _DEFAULT_WORK_LIMIT, self.epoch_work),
            previous.history if previous else None,
        )
        self.log.enable_stopping_rule(stopping, self.tol, stall_limit=5)
        if not is_resumed:
            self.plateau = self.plateau._replace(epoch=self.log.epoch)
        self.reference_value = max(abs(self.plateau.initial_value), 1.0 if previous else 0.0) or 1.0
        # Bounded steps cannot diverge, so only an objective that is not finite aborts them.
        has_bounded_steps = self.method.has_auto_rate or self.rule.normalizes
        self.log.current["divergence_threshold"] = (
            sys.float_info.max if has_bounded_steps else DIVERGENCE_RATIO * self.reference_value
        )
        self._cached_loss = None if is_resumed else (int(self.state["updates"][0]), value)

    def get_current_theta(self) -> Array:
        """Return the current parameter buffer, before any fallback to a better iterate."""
        return self.buffers["theta"]

    def evaluate_current(self) -> float:
        updates = int(self.state["updates"][0])
        if self._cached_loss is None or self._cached_loss[0] != updates:
            loss, round_count = self.batch_loss, 1
            if self.modes.draws_in_evaluation:  # The minimum for a few fixed draws is biased.
                round_count = math.ceil(_MIN_CHECKED_DRAWS / -(-self.row_count // loss.batch_size))
            evaluate = partial(loss.compute_mean_loss, self.source, self.get_current_theta())
            self._cached_loss = updates, loss.average_rounds(evaluate, round_count)
        return self._cached_loss[1]

    def get_selected_theta(self) -> Array:
        """Return the latest parameters, or those of the lowest validation loss."""
        if self.validator and self.validator.best_epoch < self.log.epoch:
            return self.buffers["validated"]
        return self.get_current_theta()

    def get_fallback(self) -> tuple[Array, float] | None:
        """Return a theta to use if the selected one's objective exceeds a limit, and the limit."""
        return None

    def reload_loss(self) -> bool:
        """Apply any change that a callback has made to a value that the loss reads.

        Returns whether that has changed the objective by more than the stopping tolerance.
        """
        loss, plateau = self.batch_loss, self.plateau
        if not loss.compiler.retrace(self.first_block, self.get_current_theta()):
            return False
        self._cached_loss = None
        self._rebind_batches()
        if self.validator:
            self.validator.best_loss = self._score_validation(self.buffers["validated"])
        start = loss.compute_mean_loss(self.source, loss.allocate_buffer(self.setup.initial_values))
        best = (
            loss.compute_mean_loss(self.source, self.buffers["best"])
            if "best" in self.buffers
            else self.evaluate_current()
        )
        tolerance = self.stopping.get_tolerance(self.tol) * abs(best) + 1e-12 * abs(start)
        is_significant = not abs(best - plateau.best_value) <= tolerance
        self.plateau = plateau._replace(initial_value=start, best_value=best)
        if "best" in self.buffers and not best <= start:
            self.buffers["best"][:] = loss.allocate_buffer(self.setup.initial_values)
            self.plateau = self.plateau._replace(best_value=start)
        if is_significant:
            self.plateau = self.plateau._replace(first_check_value=math.nan, stall_count=0)
            self.log.current["stall_count"], self.log.current["best"] = 0, best
            if self.log.current["status"] == CONVERGED:
                self.log.current["status"] = RUNNING
        self.reference_value = max(self.reference_value, abs(start), abs(best))
        self.log.current["divergence_threshold"] = max(
            self.log.current["divergence_threshold"], DIVERGENCE_RATIO * self.reference_value
        )
        return is_significant

    @abstractmethod
    def _rebind_batches(self) -> None:
        """Replace whatever depends on the previous trace."""

    def _score_validation(self, theta: Array) -> float:
        loss, rows, metric = self.batch_loss, self.setup.validation_source, self.setup.metric
        assert rows
        if metric and self._is_validation_verified:
            return metric(theta)
        value = loss.compute_mean_loss(rows, theta)
        if not self._is_validation_verified:
            verify_masking(loss, rows, theta)
            self._is_validation_verified = True
        return metric(theta) if metric else value

    def check_validation(self) -> Termination | None:
        assert self.validator
        if not self._is_validation_verified and self.validator.best_loss < math.inf:
            # A resumed run may have another metric, or other validation rows.
            self.validator.best_loss = self._score_validation(self.buffers["validated"])
        theta = self.get_current_theta()
        if self.validator.record_loss(self._score_validation(theta), self.log):
            self.buffers["validated"][:] = theta
        termination = self.validator.check_stall(
            self.log, self.check_interval * 5 if self.method.has_auto_rate else 0
        )
        return None if termination and self._is_warming_up() else termination

    @property
    def update_count(self) -> int:
        return int(self.state["updates"][0])

    def _is_warming_up(self) -> bool:
        return bool(self.rate_phase and self.rate_phase.is_warming_up(self.update_count))

    @abstractmethod
    def _run_until_check(self, epochs: int) -> bool:
        """Run one time slice of at most `epochs`. Return whether it ended with a plateau check."""

    @abstractmethod
    def _score_trial_rate(self, rate: float, epochs: float = 0.0) -> float:
        """Return the loss after a short run from the start, of at least `epochs`."""

    def _record_check(self) -> None:
        tol = self.stopping.get_tolerance(self.tol)
        if self.rate_phase:
            tol *= self.rate_phase.compute_peak_ratio(self.update_count)
        is_strict = self.program.properties.is_layered and not self.method.has_auto_rate
        plateau = self.plateau.record_check(
            self.log.epoch, self.evaluate_current(), self.check_interval, tol, is_strict=is_strict
        )
        self.plateau = plateau._replace(stall_count=0) if self._is_warming_up() else plateau

    def _test_convergence(self) -> Termination | None:
        """Return the termination, if the latest check shows that the run has converged."""
        return self._test_plateau()

    def _test_plateau(self) -> Termination | None:
        is_converged = self.plateau.is_reached and self.stopping.seeks_optimum
        phase = self.rate_phase
        if is_converged and phase and not phase.is_stall_conclusive(self.update_count):
            return phase.check_decay(self.update_count, is_stalled=True)
        return _PLATEAU_TERMINATION if is_converged else None

    def advance(self, epochs: int) -> Termination | None:
        is_checked = self._run_until_check(epochs)
        self.batch_loss.raise_recorded_error(self.source, self.get_current_theta())
        if self.log.current["status"] == DIVERGED:
            raise self.make_divergence_error()
        phase = self.rate_phase
        termination = phase.review_stalls(self.log.state, self.update_count) if phase else None
        if self.log.current["status"] == CONVERGED:
            return make_stall_termination(self.stopping)
        return (self._test_convergence() if is_checked else None) or termination

    def check_divergence(self, value: float) -> None:
        """Raise DivergenceError if the final `value` is far above the initial one."""
        is_stable = self.method.has_auto_rate or (math.isfinite(value) and self.rule.normalizes)
        if not (is_stable or value <= FINAL_DIVERGENCE_RATIO * self.reference_value):
            raise self.make_divergence_error()

    def _find_safe_rate(self) -> float:
        """Return a rate that survives a run which gets as far as the diverged one did, or 0."""
        log = self.log
        if self.rate_phase is None:
            failed_rate = float(self.method.compute_rates(0, 1)[0])
        elif not (failed_rate := self.rate_phase.estimate_peak_rate(self.update_count)):
            return 0.0
        epoch_count = log.epoch - log.first_epoch
        # A failure right after progress is overflow, which a lower rate may only postpone.
        previous_loss = log.losses[0, max(log.epoch - 1, 0) // log.current["stride"]]
        is_overflow = self.rule.normalizes or (
            epoch_count > 1 and previous_loss < self.plateau.initial_value
        )
        max_epochs = min(_VERIFICATION_WORK / self.epoch_work, MIN_EPOCH_LIMIT)
        start = self._score_trial_rate(0.0)
        rate = search_learning_rate(self._score_trial_rate, failed_rate / 3, failed_rate / 3)
        for _ in range(_VERIFICATION_COUNT):
            epochs = 2 * epoch_count * failed_rate / rate
            if is_overflow and epochs > max_epochs:
                break
            if self._score_trial_rate(rate, min(epochs, max_epochs)) <= start + abs(start):
                return rate
            rate /= 3
        return 0.0

    def make_divergence_error(self) -> DivergenceError:
        safe_rate, advice = 0.0, ""
        last = self.batch_loss.copy_buffer(self.get_current_theta())
        self.has_diverged = True
        with suppress(budget.BudgetExhaustedError):
            if not (safe_rate := self._find_safe_rate()):
                advice = f" {describe_overflow(self.batch_loss, self.source, [last])}"
        error = make_divergence_error(
            self.method.learning_rate, safe_rate, f" by epoch {self.log.epoch:,}"
        )
        return DivergenceError(f"{error}{advice}", error.rate)
