"""The loop that advances every solver and applies its limits and callbacks."""

from collections.abc import Callable
from typing import Protocol

from fastgd.budget import BudgetExhaustedError
from fastgd.optimize.progress import ProgressBar, ProgressOption
from fastgd.optimize.run_log import EpochCounter
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import (
    Termination,
    make_limit_termination,
    make_timeout_termination,
)


class Solver(Protocol):
    """An iterative solver that `run_solver` advances in short time slices."""

    @property
    def log(self) -> EpochCounter: ...

    def advance(self, epochs: int) -> Termination | None:
        """Run one time slice of at most `epochs` epochs. Return a termination when finished."""


EpochCallback = Callable[[], Termination | None]


def run_solver(
    solver: Solver,
    stopping: StoppingCriteria,
    epoch_callbacks: list[EpochCallback],
    progress: ProgressOption,
    unit: str = "epochs",
) -> Termination:
    """Advance `solver` until it terminates, calling `epoch_callbacks` after every epoch."""
    log, bar = solver.log, ProgressBar(progress, stopping, solver.log, unit)
    try:
        while (epoch := log.epoch) < log.last_epoch:
            termination = solver.advance(1 if epoch_callbacks else log.last_epoch - epoch)
            bar.update()
            if epoch_callbacks and log.epoch > epoch:
                terminations = [epoch_callback() for epoch_callback in epoch_callbacks]
                termination = termination or next(filter(None, terminations), None)
            if termination:
                return termination
            if log.epoch < log.last_epoch and stopping.is_expired:
                return make_timeout_termination(log.epoch - log.first_epoch, stopping, unit)
    finally:
        bar.close()
    return make_limit_termination(
        "budget", f"Ran {log.last_epoch - log.first_epoch:,} {unit}", stopping, unit
    )


def run_solver_with_budget(
    solver: Solver,
    stopping: StoppingCriteria,
    epoch_callbacks: list[EpochCallback],
    progress: ProgressOption,
    unit: str = "epochs",
) -> Termination:
    """`run_solver`, which also aborts a step that is still running shortly after the deadline."""
    try:
        with stopping.create_grace_budget(0.5):
            return run_solver(solver, stopping, epoch_callbacks, progress, unit)
    except BudgetExhaustedError:
        return make_timeout_termination(solver.log.epoch - solver.log.first_epoch, stopping, unit)
