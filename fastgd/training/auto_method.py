"""The batch size and the rule of `method="auto"`."""

import math
from dataclasses import replace
from typing import NamedTuple

from fastgd.data.batches import BlockSource
from fastgd.optimize.methods import MiniBatch
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.termination import Termination
from fastgd.training.polishing_trainer import PolishingTrainer
from fastgd.training.stochastic import StochasticTrainer
from fastgd.training.trainer import TrainingSetup

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 32, 256
# If Adam overfits within this limit, its rate is reduced so that it takes twice the limit.
_ADAM_TRIAL_EPOCHS = 10
_USUAL_RATE = 1e-2
_MIN_REDUCED_RATE = 1e-3  # A lower one takes longer, and generalises no better.
# If Adam overfits a factorisation within the first limit, the plain rule gets the second.
_EARLY_OVERFIT_EPOCHS, _PLAIN_TRIAL_EPOCHS = 4, 12
_MAX_TRIAL_WORK = 2**35  # A few seconds.
_TRIAL_TIME_FRACTION = 0.2  # Of the time that remains.


def choose_method(source: BlockSource) -> MiniBatch:
    """Return Adam on mini-batches. More rows allow larger batches, which cost less per row."""
    batch_size = 1 << (math.isqrt(source.first_block.size) // 4).bit_length()
    return MiniBatch(min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE), rule="adam")


class _TrialResult(NamedTuple):
    best_loss: float
    best_epoch: int
    has_overfitted: bool


def _run_trial(setup: TrainingSetup, epochs: int, initial_rate: float = 0.0) -> _TrialResult:
    """Train for at most `epochs`, stopping as soon as the validation loss increases."""
    elapsed = setup.stopping.get_elapsed_seconds()
    max_time = elapsed + _TRIAL_TIME_FRACTION * (setup.stopping.max_time - elapsed)
    stopping = replace(setup.stopping, max_epochs=epochs, max_time=max_time)
    trainer = StochasticTrainer(setup._replace(stopping=stopping), initial_rate)
    validator, log = trainer.validator, trainer.log
    assert validator

    def check_validation() -> Termination | None:
        trainer.check_validation()
        return validator.make_termination() if validator.best_epoch < log.epoch else None

    check_validation()
    run_solver(trainer, stopping, [check_validation], False)
    return _TrialResult(validator.best_loss, validator.best_epoch, validator.best_epoch < log.epoch)


def _count_trial_epochs(trainer: StochasticTrainer) -> int:
    """Return the limit of the trial for overfitting.

    It ignores `max_epochs`, so that a run in several parts equals a single one.
    """
    properties = trainer.program.properties
    epoch_count = min(_MAX_TRIAL_WORK // trainer.epoch_work, _ADAM_TRIAL_EPOCHS)
    if not (trainer.validator and properties.is_sparse):
        return 0
    if not properties.is_layered:
        return max(epoch_count, _EARLY_OVERFIT_EPOCHS)
    can_reduce_rate = trainer.plateau.rate > _MIN_REDUCED_RATE
    return epoch_count if can_reduce_rate and trainer.source.in_memory_block else 0


def choose_trainer(setup: TrainingSetup) -> StochasticTrainer:
    """Use Adam, at a lower rate or replaced by the plain rule if it overfits a table early.

    Adam takes full steps on the rarely read rows of a table, so it fits noise as early as signal,
    and more so at a high rate. The plain rule fits the strong effects first, but may converge
    slowly.
    """
    plain_setup = setup._replace(method=MiniBatch(setup.batch_loss.batch_size))
    if previous := setup.previous:
        was_plain = (
            previous.checkpoint.method.is_equivalent(plain_setup.method) and setup.validation_source
        )
        return PolishingTrainer(plain_setup if was_plain else setup)
    trainer = PolishingTrainer(setup)
    rate, trial_epochs = trainer.plateau.rate, _count_trial_epochs(trainer)
    if trial_epochs < 2 or not (trial := _run_trial(setup, trial_epochs, rate)).has_overfitted:
        return trainer
    if (
        not trainer.program.properties.is_layered
        and trial.best_epoch < _EARLY_OVERFIT_EPOCHS
        and _run_trial(plain_setup, _PLAIN_TRIAL_EPOCHS).best_loss < trial.best_loss
    ):
        return StochasticTrainer(plain_setup)
    # Above the usual rate, a network overfits in about as few epochs.
    base_rate = min(rate, _USUAL_RATE) if trainer.program.properties.is_layered else rate
    reduced_rate = max(base_rate * trial.best_epoch / (2 * trial_epochs), _MIN_REDUCED_RATE)
    trainer.plateau = trainer.plateau._replace(rate=min(rate, reduced_rate))
    return trainer
