"""The status, history and errors that a run reports."""

import math
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Context
from typing import Literal

from fastgd.optimize.rate_function import get_function_name
from fastgd.optimize.schedules import Schedule
from fastgd.runtime.memory import Array

Status = Literal[
    "converged", "budget", "timeout", "stopped", "stationary", "unbounded", "infeasible", "diverged"
]


class DivergenceError(ArithmeticError):
    """Raised when the objective diverges under the given learning rate.

    Parameters
    ----------
    message : str
        The error message.
    rate : float
        A learning rate that works, or 0 if none is known. It is also an attribute.

    Attributes
    ----------
    result : Result or None
        For a function or a curve, the run that diverged, which can be plotted.

    Examples
    --------
    >>> import fastgd
    >>> try:
    ...     fastgd.minimize(lambda x: x**2, 1.0, method=fastgd.Batch(2.0))
    ... except fastgd.DivergenceError as error:
    ...     print(fastgd.minimize(lambda x: x**2, 1.0, method=fastgd.Batch(error.rate)).status)
    converged
    """

    result: Report | None = None

    def __init__(self, message: str, rate: float) -> None:
        super().__init__(message, rate)
        self.rate = rate

    def __str__(self) -> str:
        return str(self.args[0])


def describe_learning_rate(learning_rate: object) -> str:
    if callable(learning_rate) and not isinstance(learning_rate, Schedule):
        return f"the learning_rate function {get_function_name(learning_rate)}"
    return f"learning_rate={learning_rate!r}"


def make_divergence_error(
    learning_rate: object, stable_rate: float, context: str = ""
) -> DivergenceError:
    """Build the error for `learning_rate`. It advises `stable_rate`, rounded down to two digits.

    A `stable_rate` that is not positive and finite means that no working rate is known.
    """
    summary = f"The objective diverged{context} under {describe_learning_rate(learning_rate)}."
    if not 0 < stable_rate < math.inf:
        advice = "No lower rate is known to work; rescale the data, and check for overflow."
        return DivergenceError(f"{summary} {advice}", 0.0)
    rate = float(Context(2, ROUND_FLOOR).create_decimal(repr(float(stable_rate))))
    alternative = "" if learning_rate == "auto" else " Alternatively, 'auto' adapts the rate."
    return DivergenceError(f"{summary} learning_rate={rate:g} works here.{alternative}", rate)


@dataclass(frozen=True, eq=False)
class History:
    """The objective over a run. Beyond 10,000 entries, it is thinned.

    Attributes
    ----------
    step : ndarray of shape (n_entries,)
        The epoch or step of each entry; 0 is the start.
    loss : ndarray of shape (n_entries,)
        The objective. A stochastic method records the running mean over the epoch.
    validation : ndarray of shape (n_entries,) or None
        The mean loss on the validation rows, without penalties.
    x : ndarray of shape (n_entries, n_variables) or None
        The iterates, if there are one or two variables; `[intercept, *coef]` for a `Model`.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(0.25)
    >>> result = fastgd.minimize(lambda x: x**2, 1.0, method=method, max_steps=2, tol=None)
    >>> result.history.step.tolist(), result.history.loss.tolist()
    ([0, 1, 2], [1.0, 0.25, 0.0625])
    """

    step: Array
    loss: Array
    validation: Array | None = None
    x: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Report:
    """The outcome of a run.

    `gap` is the suboptimality of `objective`: a duality bound if `gap_is_bound`, else an estimate,
    and None if the stopping rule did not measure it.
    """

    objective: float
    status: Status
    message: str
    method: str
    history: History = field(repr=False)
    gap: float | None = None
    gap_is_bound: bool = False

    @property
    def converged(self) -> bool:
        return self.status == "converged"
