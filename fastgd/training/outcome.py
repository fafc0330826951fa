"""The end of a run: which parameters it returns, their real objective, and its final status."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd import budget
from fastgd.data.batches import BlockSource, RowBlock
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import get_evaluation_context
from fastgd.training.diagnosis import find_fault, find_untrained_parameters
from fastgd.training.loss_audit import Audit, audit_loss
from fastgd.training.loss_probe import LossProbe
from fastgd.training.trainer import Trainer

_GRACE_SECONDS = budget.GRACE_SECONDS / 2  # For the final pass, after `max_time` or Ctrl-C.
_AUDIT_FRACTION = 0.02  # Of the run's work, for calls of the real loss.
_BACKTRACKING = 0.999, 0.99, 0.9, 0.5, 0.0  # Fractions of the distance from the start.


class Outcome(NamedTuple):
    theta: Array
    objective: float  # By the real loss, or by a trace that agrees with it.
    audit: Audit
    termination: Termination


def _append_message(termination: Termination, sentence: str) -> Termination:
    return termination._replace(message=f"{termination.message} {sentence}")


def _note_sample_size(termination: Termination, sample_size: int, row_count: int) -> Termination:
    note = f"objective is estimated from {sample_size:,} random rows of {row_count:,}."
    return termination if sample_size == row_count else _append_message(termination, note)


def _cast_parameters(trainer: Trainer, theta: Array, dtypes: Sequence[np.dtype]) -> list[Array]:
    parts = zip(trainer.batch_loss.split_buffer(theta), dtypes, strict=True)
    return [part.astype(dtype, copy=False) for part, dtype in parts]


class _Evaluator:
    def __init__(
        self, trainer: Trainer, rows: BlockSource, dtypes: Sequence[np.dtype], *, is_cut_short: bool
    ) -> None:
        """A run that `is_cut_short` by `max_time` or Ctrl-C gets only the minimal audit."""
        self.is_cut_short = is_cut_short
        self.trainer, self.loss, self.rows, self.dtypes = trainer, trainer.batch_loss, rows, dtypes

    def _audit(self, theta: Array, work: float) -> Audit:
        values = _cast_parameters(self.trainer, theta, self.dtypes)
        return audit_loss(self.loss, self.rows, theta, values, work)

    def _evaluate(self, theta: Array, termination: Termination) -> Outcome:
        log = self.trainer.log
        work = _AUDIT_FRACTION * (log.epoch - log.first_epoch) * self.trainer.epoch_work
        audit = self._audit(theta, 0.0 if self.is_cut_short else work)
        if not audit.agrees and audit.real is None:
            audit = self._audit(theta, math.inf)
        return Outcome(
            theta, audit.traced if audit.real is None else audit.real, audit, termination
        )

    def _backtrack(self, outcome: Outcome) -> Outcome:
        """Move towards the start until the real loss is no higher than it is there."""
        start, theta = self.loss.allocate_buffer(self.trainer.setup.initial_values), outcome.theta
        limit = self._evaluate(start, outcome.termination).objective
        for fraction in _BACKTRACKING:
            if outcome.objective <= limit:
                break
            point = self.loss.allocate_buffer()
            point[:] = start + fraction * (theta - start)
            outcome = self._evaluate(point, outcome.termination)
        return outcome

    def select_outcome(self, termination: Termination) -> Outcome:
        trainer = self.trainer
        outcome = self._evaluate(trainer.get_selected_theta(), termination)
        if fallback := trainer.get_fallback():
            fallback_theta, limit = fallback
            if self.rows is not trainer.source:
                limit = self.loss.compute_mean_loss(self.rows, fallback_theta)
            if not outcome.audit.traced <= limit and not np.array_equal(
                fallback_theta, outcome.theta
            ):
                outcome = self._evaluate(fallback_theta, termination)
        real, traced = outcome.objective, outcome.audit.traced
        if outcome.audit.agrees or math.isclose(real, traced, rel_tol=self.loss.mean_tolerance):
            return outcome
        sentence = (
            f"loss gives {trainer.objective_scale * real:.8g} where its trace gives "
            f"{trainer.objective_scale * traced:.8g}, so training has followed rounding "
            "error or inexact integer arithmetic. Rewrite loss in a numerically stable form, or "
            "set bounds."
        )
        if termination.status == "converged":
            termination = Termination("budget", "This need not be an optimum:")
        outcome = outcome._replace(termination=_append_message(termination, sentence))
        return self._backtrack(outcome) if trainer.method.has_auto_rate else outcome


def _diagnose(trainer: Trainer, outcome: Outcome) -> Termination:
    termination, validator = outcome.termination, trainer.validator
    stopped_early = validator is not None and termination == validator.make_termination()
    if not (termination.status == "converged" or stopped_early):
        return termination
    highest = [batch.block for batch in outcome.audit.highest]
    probe = LossProbe(trainer, outcome.theta, outcome.objective, highest)
    fault = find_untrained_parameters(probe) if stopped_early else find_fault(probe)
    return fault or termination


def _estimate_in_python(
    trainer: Trainer, block: RowBlock, dtypes: Sequence[np.dtype], termination: Termination
) -> Outcome:
    """Evaluate the result without compiled code, on the batches that fit in the grace period."""
    loss, candidates = trainer.batch_loss, [trainer.get_selected_theta()]
    if fallback := trainer.get_fallback():
        candidates += fallback[0], loss.allocate_buffer(trainer.setup.initial_values)
    parameters = [_cast_parameters(trainer, theta, dtypes) for theta in candidates]
    rows, deadline = block.get_row_indices(), time.monotonic() + _GRACE_SECONDS
    totals, row_count = [0.0] * len(candidates), 0
    for start in np.random.default_rng(0).permutation(range(0, rows.size, loss.batch_size)):
        batch = block.take_rows(rows[start : start + loss.batch_size])
        row_count, context = row_count + len(batch[0]), get_evaluation_context(block, int(start))
        for k, values in enumerate(parameters):
            totals[k] += len(batch[0]) * loss.python_loss.evaluate(values, batch, context)
        if time.monotonic() > deadline:
            break
    best = int(np.argsort(totals, stable=True)[0])  # NaN sorts last.
    mean = totals[best] / row_count
    termination = _note_sample_size(termination, row_count, trainer.row_count)
    return Outcome(candidates[best], mean, Audit(mean, mean, True, []), termination)


def build_outcome(
    trainer: Trainer,
    rows: BlockSource,
    termination: Termination,
    dtypes: Sequence[np.dtype],
    *,
    is_cut_short: bool,
) -> Outcome:
    """Evaluate the run's result on `rows`, or on a sample if they would take far past the deadline.

    `dtypes` are those in which the parameters are returned. `is_cut_short` says whether
    `max_time` or Ctrl-C ended the run.
    """
    validator, outcome = trainer.validator, None
    if validator and validator.best_epoch < trainer.log.epoch:
        early = validator.make_termination()
        termination = _append_message(termination, early.message) if is_cut_short else early
    deadline = max(trainer.stopping.deadline, time.monotonic()) + _GRACE_SECONDS
    try:
        with budget.WorkBudget(deadline):
            evaluator = _Evaluator(trainer, rows, dtypes, is_cut_short=is_cut_short)
            outcome = evaluator.select_outcome(termination)
            termination = _diagnose(trainer, outcome)
    except budget.BudgetExhaustedError:
        if termination.status == "converged":
            termination = Termination("timeout", "Reached max_time while verifying convergence.")
    if outcome:
        termination = _note_sample_size(termination, rows.row_count or 1, trainer.row_count)
        return outcome._replace(termination=termination)
    rows, theta = trainer.setup.first_pass.probe_rows, trainer.get_current_theta()
    try:
        with budget.WorkBudget(deadline):  # It has expired, so only existing code can be bound.
            trainer.batch_loss.bind_batches(rows.first_block, {"theta": theta})
    except budget.BudgetExhaustedError:
        return _estimate_in_python(trainer, rows.first_block, dtypes, termination)
    termination = _note_sample_size(termination, rows.first_block.size, trainer.row_count)
    return _Evaluator(trainer, rows, dtypes, is_cut_short=True).select_outcome(termination)
