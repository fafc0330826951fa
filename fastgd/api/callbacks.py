"""The arguments of the user's `callback`."""

from dataclasses import dataclass
from typing import Any

from fastgd.runtime.memory import Array


@dataclass(frozen=True, eq=False)
class State:
    """The argument of the callback of `fit`, after each epoch.

    Attributes
    ----------
    epoch : int
        The number of completed epochs.
    loss : float
        This epoch's entry in `history.loss`.
    coef : ndarray
        The current weights, shaped as in `Model`.
    intercept : float or ndarray
        The current intercept.

    Examples
    --------
    >>> import fastgd
    >>> def stop_after_two(state):
    ...     return state.epoch == 2
    >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 4.0]
    >>> fastgd.fit(X, y, method=fastgd.Batch(0.1), callback=stop_after_two).epochs
    2
    """

    epoch: int
    loss: float
    coef: Array
    intercept: Any


@dataclass(frozen=True, eq=False)
class Step:
    """The argument of the callback of `minimize`, `maximize`, `curve_fit` and `train`.

    Attributes
    ----------
    step : int
        The number of completed steps or epochs of the best run so far.
    loss : float
        Its objective.
    x : ndarray or nested containers
        Its variables.
    validation : float or None
        In `train` with `validation`: this epoch's validation loss, or its `metric`.
    state : nested containers or None
        In `train` with `state`: the state that goes with `x`.

    Examples
    --------
    >>> import fastgd
    >>> def stop_after_two(step):
    ...     return step.step == 2
    >>> method = fastgd.Batch(0.1)
    >>> fastgd.minimize(lambda x: x**2, 1.0, method=method, callback=stop_after_two).steps
    2
    """

    step: int
    loss: float
    x: Any
    validation: float | None = None
    state: Any = None


class ReadOnlyCallback:
    """Base of callbacks that change nothing the loss reads, so `train` need not trace it again."""
