"""The record of why a run ended, and the rule for when that warrants a warning."""

from typing import NamedTuple

import numpy as np

from fastgd.optimize.report import Status
from fastgd.optimize.stopping import StoppingCriteria


class Termination(NamedTuple):
    """Why a run ended, and the suboptimality `gap` if it was measured."""

    status: Status
    message: str
    gap: float | None = None
    gap_is_bound: bool = False


INTERRUPTED = Termination("stopped", "Interrupted.")


def should_warn(status: Status, stopping: StoppingCriteria) -> bool:
    """Return whether a run ended short of the optimum, other than at the caller's request.

    Under `tol=None`, the epoch and time limits are the requested end.
    """
    if status in ("budget", "timeout"):
        return stopping.tol is not None
    return status in ("stationary", "unbounded", "infeasible")


def make_stall_termination(stopping: StoppingCriteria) -> Termination:
    """Return the termination for a run that met the "step" or "loss" stopping rule."""
    description = (
        "parameters no longer move" if stopping.rule == "step" else "objective no longer falls"
    )
    return Termination(
        "converged",
        f"The {description}. Only stop='optimum' measures the distance from the optimum.",
    )


def interpret_callback_result(callback_result: object) -> Termination | None:
    """Return a "stopped" termination if the user's callback returned True."""
    should_stop = isinstance(callback_result, bool | np.bool_) and callback_result
    return Termination("stopped", "The callback ended the run.") if should_stop else None


def make_timeout_termination(
    completed_epochs: int, stopping: StoppingCriteria, unit: str
) -> Termination:
    return make_limit_termination(
        "timeout", f"Reached max_time after {completed_epochs:,} {unit}", stopping, unit
    )


def make_limit_termination(
    status: Status, description: str, stopping: StoppingCriteria, unit: str
) -> Termination:
    if stopping.tol is None:
        return Termination(status, f"{description}, as asked.")
    return Termination(
        status,
        f"{description} without converging. Raise max_{unit} or max_time, or resume from here.",
    )
