"""The objective and the descents of a linear model.

theta is `[b, w1, ..., wd]`, or one such row per class, and A is X with a leading column of ones
where there is an intercept.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.reference.aliases import Array, Loss, Rate, Rule
from fastgd.reference.losses import squared
from fastgd.reference.rules import get_rate


def design(
    X: Any, fit_intercept: bool = True, standardize: bool = False, weight: Array | None = None
) -> tuple[Array, Array, Array]:
    """Build the design matrix.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The features.
    fit_intercept : bool, default=True
        Whether to prepend a column of ones.
    standardize : bool, default=False
        Whether to scale the columns, and with an intercept to centre them.
    weight : ndarray of shape (n_samples,), optional
        The row weights for the mean and scale.

    Returns
    -------
    A, mean, scale : ndarray
        The design matrix, and the mean and scale of each feature.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> reference.design([[1.0], [5.0]], standardize=True)[0].tolist()
    [[1.0, -1.0], [1.0, 1.0]]
    """
    X = np.asarray(X, float)
    mean, scale = np.zeros(X.shape[1]), np.ones(X.shape[1])
    if standardize:
        constant, average = np.ptp(X, axis=0) == 0, np.average(X, axis=0, weights=weight)
        std = np.sqrt(np.average((X - average) ** 2, axis=0, weights=weight))
        mean = np.where(constant, X[0], average) * fit_intercept
        scale = np.where(constant, np.where(X[0] != 0, np.abs(X[0]), 1), std)
    return np.hstack([np.ones((len(X), int(fit_intercept))), (X - mean) / scale]), mean, scale


def gradient_by_samples(A: Array, y: Array, theta: Array) -> Array:
    """Compute the least-squares gradient as the sum over i of (a_i . theta - y_i) a_i.

    Parameters
    ----------
    A : ndarray of shape (n_samples, n_weights)
        The design matrix.
    y : ndarray of shape (n_samples,)
        The targets.
    theta : ndarray
        The weights.

    Returns
    -------
    ndarray of shape (n_weights,)
        The gradient of half the sum of squared residuals.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> reference.gradient_by_samples(np.eye(2), np.array([1.0, 2.0]), np.zeros(2))
    array([-1., -2.])
    """
    gradient = np.zeros(len(theta))
    for row, target in zip(A, y, strict=True):
        gradient += (row @ theta - target) * row
    return gradient


def gradient_by_matrix(A: Array, y: Array, theta: Array) -> Array:
    """Compute the least-squares gradient as A'(A theta - y).

    Parameters
    ----------
    A : ndarray of shape (n_samples, n_weights)
        The design matrix.
    y : ndarray of shape (n_samples,)
        The targets.
    theta : ndarray
        The weights.

    Returns
    -------
    ndarray of shape (n_weights,)
        The gradient of half the sum of squared residuals.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> reference.gradient_by_matrix(np.eye(2), np.array([1.0, 2.0]), np.zeros(2))
    array([-1., -2.])
    """
    return A.T @ (A @ theta - y)


@dataclass
class Objective:
    """The weighted mean loss of a linear model, with penalties and bounds.

    Parameters
    ----------
    A : ndarray of shape (n_samples, n_weights)
        The design matrix.
    y : ndarray of shape (n_samples,)
        The targets.
    loss : callable, default=squared
        A function from `(z, y)` to the losses and their derivatives.
    l2, l1 : float or ndarray, default=0.0
        The penalty strengths: one number, or one per column of `A`.
    low, high : float or ndarray, optional
        The bounds on the weights, shaped like `l2`.
    weight : ndarray of shape (n_samples,), optional
        The row weights.
    offset : float or ndarray, default=0.0
        Added to the scores.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> objective = reference.Objective(np.eye(2), np.array([2.0, 4.0]))
    >>> objective.value(np.zeros(2))
    5.0
    """

    A: Array
    y: Array
    loss: Loss = squared
    l2: Array | float = 0.0
    l1: Array | float = 0.0
    low: Array | float = -np.inf
    high: Array | float = np.inf
    weight: Array | None = None
    offset: Array | float = 0.0

    @property
    def weights(self) -> Array:
        return np.ones(len(self.A)) if self.weight is None else self.weight

    def value(self, theta: Array) -> float:
        """Evaluate the objective.

        Parameters
        ----------
        theta : ndarray
            The weights.

        Returns
        -------
        float
            The mean loss plus the penalties.

        Examples
        --------
        >>> import numpy as np
        >>> from fastgd import reference
        >>> reference.Objective(np.eye(2), np.ones(2), l1=0.5).value(np.ones(2))
        1.0
        """
        losses, _ = self.loss(self.A @ theta.T + self.offset, self.y)
        penalty = np.sum(self.l2 / 2 * theta**2 + self.l1 * np.abs(theta))
        return float(np.average(losses, weights=self.weights) + penalty)

    def gradient(self, theta: Array, rows: Any = slice(None)) -> Array:
        """Estimate the gradient from some rows, excluding the L1 term.

        Parameters
        ----------
        theta : ndarray
            The weights.
        rows : slice or array-like of int, optional
            The row indices; by default all rows.

        Returns
        -------
        ndarray
            The gradient, with the shape of `theta`.

        Examples
        --------
        >>> import numpy as np
        >>> from fastgd import reference
        >>> objective = reference.Objective(np.eye(2), np.array([2.0, 4.0]))
        >>> objective.gradient(np.zeros(2))
        array([-1., -2.])
        """
        _, derivatives = self.loss(self.A @ theta.T + self.offset, self.y)
        row_weights = self.weights[rows] / self.weights.mean() / len(self.A[rows])
        return (derivatives[rows].T * row_weights) @ self.A[rows] + self.l2 * theta

    def prox(self, theta: Array, step: Array | float) -> Array:
        """Apply the proximal operator of the L1 penalty and the bounds.

        Parameters
        ----------
        theta : ndarray
            The weights.
        step : float or ndarray
            The step size.

        Returns
        -------
        ndarray
            `theta`, soft-thresholded by `step * l1` and clipped to the bounds.

        Examples
        --------
        >>> import numpy as np
        >>> from fastgd import reference
        >>> reference.Objective(np.eye(2), np.ones(2), l1=1.0).prox(np.array([3.0, 0.5]), 1.0)
        array([2., 0.])
        """
        return np.clip(
            np.sign(theta) * np.maximum(np.abs(theta) - step * self.l1, 0), self.low, self.high
        )


def descend(
    objective: Objective,
    theta: Array,
    batches: Iterable[Any],
    rate: Rate,
    rule: Rule,
    reduction: str = "mean",
    first_update: int = 0,
) -> Iterator[Array]:
    """Update all weights simultaneously, once per batch.

    Parameters
    ----------
    objective : Objective
        The problem.
    theta : ndarray
        The weights.
    batches : iterable of array-like
        The row indices of each batch.
    rate : float or callable
        The learning rate, or a function from the update number to it.
    rule : callable
        A result of `make_rule`, whose state is updated.
    reduction : {"mean", "sum"}, default="mean"
        How the gradients of a batch's rows are combined.
    first_update : int, default=0
        The number of the first update, for a `rate` that is a function.

    Yields
    ------
    ndarray
        The weights after each batch.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> objective = reference.Objective(np.eye(2), np.array([2.0, 4.0]))
    >>> rule = reference.make_rule("plain")
    >>> list(reference.descend(objective, np.zeros(2), [[0], [1]], 0.5, rule))
    [array([1., 0.]), array([1., 2.])]
    """
    for update_number, rows in enumerate(batches, first_update):
        update_rate = get_rate(rate, update_number)
        gradient_scale = len(rows) * objective.weights.mean() if reduction == "sum" else 1.0
        update, step = rule(gradient_scale * objective.gradient(theta, rows))
        theta = objective.prox(theta - update_rate * update, update_rate * gradient_scale * step)
        yield theta


def batch_epoch(
    objective: Objective,
    theta: Array,
    rate: Rate,
    rule: Rule,
    reduction: str = "mean",
    first_update: int = 0,
) -> Array:
    """Make one update from all rows.

    Parameters
    ----------
    objective : Objective
        The problem.
    theta : ndarray
        The weights.
    rate : float or callable
        The learning rate, or a function from the update number to it.
    rule : callable
        A result of `make_rule`, whose state is updated.
    reduction : {"mean", "sum"}, default="mean"
        How the gradients of a batch's rows are combined.
    first_update : int, default=0
        The number of the first update, for a `rate` that is a function.

    Returns
    -------
    ndarray
        The new weights.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> objective = reference.Objective(np.eye(2), np.array([2.0, 4.0]))
    >>> rule = reference.make_rule("plain")
    >>> reference.batch_epoch(objective, np.zeros(2), 0.5, rule)
    array([0.5, 1. ])
    """
    batches = [np.arange(len(objective.A))]
    return next(descend(objective, theta, batches, rate, rule, reduction, first_update))


def minibatch_epoch(
    objective: Objective,
    theta: Array,
    order: Any,
    size: int,
    rate: Rate,
    rule: Rule,
    reduction: str = "mean",
    first_update: int = 0,
) -> Array:
    """Make one update per batch of rows. The last batch may be short.

    Parameters
    ----------
    objective : Objective
        The problem.
    theta : ndarray
        The weights.
    order : array-like of int
        The row indices, in visiting order.
    size : int
        The batch size.
    rate : float or callable
        The learning rate, or a function from the update number to it.
    rule : callable
        A result of `make_rule`, whose state is updated.
    reduction : {"mean", "sum"}, default="mean"
        How the gradients of a batch's rows are combined.
    first_update : int, default=0
        The number of the first update, for a `rate` that is a function.

    Returns
    -------
    ndarray
        The new weights.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> objective = reference.Objective(np.eye(2), np.array([2.0, 4.0]))
    >>> rule = reference.make_rule("plain")
    >>> reference.minibatch_epoch(objective, np.zeros(2), [1, 0], 2, 0.5, rule)
    array([0.5, 1. ])
    """
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return list(descend(objective, theta, batches, rate, rule, reduction, first_update))[-1]


def sgd_epoch(
    objective: Objective, theta: Array, order: Any, rate: Rate, rule: Rule, first_update: int = 0
) -> Array:
    """Make one update per row.

    Parameters
    ----------
    objective : Objective
        The problem.
    theta : ndarray
        The weights.
    order : array-like of int
        The row indices, in visiting order.
    rate : float or callable
        The learning rate, or a function from the update number to it.
    rule : callable
        A result of `make_rule`, whose state is updated.
    first_update : int, default=0
        The number of the first update, for a `rate` that is a function.

    Returns
    -------
    ndarray
        The new weights.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> objective = reference.Objective(np.eye(2), np.array([2.0, 4.0]))
    >>> rule = reference.make_rule("plain")
    >>> reference.sgd_epoch(objective, np.zeros(2), [1, 0], 0.5, rule)
    array([1., 2.])
    """
    batches = ([i] for i in order)
    return list(descend(objective, theta, batches, rate, rule, first_update=first_update))[-1]
