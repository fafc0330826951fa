"""Gradient descent on a function."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastgd.reference.aliases import Array, Rule


def numerical_gradient(f: Callable[[Array], float], x: Array, spacing: float = 1e-6) -> Array:
    """Estimate a gradient by central differences.

    Parameters
    ----------
    f : callable
        A function from a vector to a number.
    x : ndarray of shape (n_variables,)
        The point at which to differentiate.
    spacing : float, default=1e-6
        The step to each side.

    Returns
    -------
    ndarray of shape (n_variables,)
        The gradient.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> reference.numerical_gradient(lambda x: x @ x, np.array([1.0, 2.0])).round(3)
    array([2., 4.])
    """
    return np.array(
        [(f(x + step) - f(x - step)) / (2 * spacing) for step in spacing * np.eye(len(x))]
    )


def descend_function(
    gradient: Callable[[Array], Array],
    x: Array,
    rates: Iterable[float],
    rule: Rule,
    low: Any = -np.inf,
    high: Any = np.inf,
) -> Iterator[Array]:
    """Run projected gradient descent on any function.

    Parameters
    ----------
    gradient : callable
        `gradient(x)`.
    x : ndarray
        The initial point.
    rates : iterable of float
        The learning rate of each step.
    rule : callable
        A result of `make_rule`, whose state is updated.
    low, high : float or ndarray, optional
        The bounds on `x`.

    Yields
    ------
    ndarray
        The point after each step.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> rule = reference.make_rule("plain")
    >>> list(reference.descend_function(lambda x: 2 * x, np.ones(1), [0.25, 0.25], rule))
    [array([0.5]), array([0.25])]
    """
    for rate in rates:
        x = np.clip(x - rate * rule(gradient(x))[0], low, high)
        yield x
