"""The steps and the random draws of `train`."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastgd.reference.aliases import Array, Rate, Rule
from fastgd.reference.rules import get_rate


def train_epoch(
    gradient: Callable[[Array, Any], Array],
    x: Array,
    order: Any,
    size: int,
    rate: Rate,
    rule: Rule,
    read: Callable[[Any], Any] = lambda rows: True,
    low: Any = -np.inf,
    high: Any = np.inf,
    first_update: int = 0,
    *,
    weight_decay: Any = 0.0,
    learning_rate_factor: Any = 1.0,
    clip_norm: float = np.inf,
) -> Array:
    """Run one epoch of mini-batch descent on any model.

    Parameters
    ----------
    gradient : callable
        `gradient(x, rows)`: the gradient of a batch's loss.
    x : ndarray
        The initial point.
    order : array-like of int
        The row indices, in visiting order.
    size : int
        The batch size.
    rate : float or callable
        The learning rate, or a function from the update number to it.
    rule : callable
        A result of `make_rule`, whose state is updated.
    read : callable, optional
        `read(rows)`: a mask of the entries of `x` that the batch reads. The others are unused
        rows of embedding tables, and are not updated.
    low, high : float or ndarray, optional
        The bounds on `x`.
    first_update : int, default=0
        The number of the first update, for a `rate` that is a function.
    weight_decay, learning_rate_factor : float or ndarray, optional
        As in `train`, for each entry of `x`. A frozen entry does not count towards `clip_norm`.
    clip_norm : float, optional
        The largest norm of the gradient.

    Returns
    -------
    ndarray
        The point after the epoch.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> rule = reference.make_rule("plain")
    >>> reference.train_epoch(lambda x, rows: 2 * x, np.ones(1), [0, 1], 1, 0.25, rule)
    array([0.25])
    """
    for update_number, start in enumerate(range(0, len(order), size), first_update):
        rows, update_rate = order[start : start + size], get_rate(rate, update_number)
        g = np.where(np.equal(learning_rate_factor, 0), 0.0, gradient(x, rows))
        if (norm := np.linalg.norm(g)) > clip_norm:
            g = g * clip_norm / norm
        update = rule(g, read(rows))[0] + weight_decay * x * read(rows)
        x = np.clip(x - update_rate * learning_rate_factor * update, low, high)
    return x


def train_epoch_with_state(
    step: Callable[[Array, Any, Any], tuple[Array, Any]],
    x: Array,
    state: Any,
    *args: Any,
    **kwargs: Any,
) -> tuple[Array, Any]:
    """Run `train_epoch` on a model that has state, such as running means.

    Parameters
    ----------
    step : callable
        `step(x, state, rows)`: the gradient of a batch's loss, and the next state.
    x : ndarray
        The initial point.
    state : object
        The initial state.
    *args
        The arguments of `train_epoch`, from `order`.
    **kwargs
        Its keyword arguments.

    Returns
    -------
    tuple
        The point and the state after the epoch.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> def step(x, count, rows):
    ...     return 2 * x, count + len(rows)
    >>> rule = reference.make_rule("plain")
    >>> reference.train_epoch_with_state(step, np.ones(1), 0, [0, 1], 1, 0.25, rule)
    (array([0.25]), 2)
    """

    def compute_gradient(x: Array, rows: Any) -> Array:
        nonlocal state
        gradient, state = step(x, state, rows)
        return gradient

    x = train_epoch(compute_gradient, x, *args, **kwargs)
    return x, state


def _hash_integer(x: int) -> int:
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x % 2**64 ^ x % 2**64 >> shift) * multiplier
    return x


def make_generator(seed: int, update_number: int) -> SimpleNamespace:
    """Make a generator that gives the random numbers of one update of `train`.

    Parameters
    ----------
    seed : int
        The `seed` of `train`.
    update_number : int
        The number of earlier updates.

    Returns
    -------
    SimpleNamespace
        It has `random`, `uniform`, `standard_normal`, `normal`, `integers` and `binomial`, with
        the leading parameters of NumPy's. Call them in the order in which the loss does.

    Examples
    --------
    >>> from fastgd import reference
    >>> reference.make_generator(0, 0).random(3).shape
    (3,)
    """
    golden_ratio, draw_numbers = 0x9E3779B97F4A7C15, itertools.count(1)
    update_key = _hash_integer(_hash_integer(seed + golden_ratio) + update_number * golden_ratio)

    def draw_bits(size: Any, *parameters: Any) -> Any:
        shape = np.broadcast(0, *parameters).shape if size is None else size
        stride, offset = divmod(
            _hash_integer(update_key + next(draw_numbers) * golden_ratio), 2**32
        )
        x = (np.arange(np.prod(shape, dtype=int), dtype=np.uint64) * (stride | 1) + offset) % 2**32
        for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
            x = (x ^ x >> shift) * multiplier % 2**32
        return x.astype(np.int64).reshape(shape)

    def draw_uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + (high - low) * (draw_bits(size, low, high) // 2**9 + 0.5) / 2**23

    def draw_normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        shape = np.broadcast(loc, scale).shape if size is None else size
        radius = np.sqrt(-2 * np.log(draw_uniform(size=shape)))
        return loc + scale * radius * np.cos(2 * np.pi * draw_uniform(size=shape))

    def draw_integers(low: Any, high: Any = None, size: Any = None) -> Any:
        low, high = (0, low) if high is None else (low, high)
        integers = draw_bits(size, low, high) // 2 * 2**32 + draw_bits(size, low, high)
        return low + integers % (high - low)

    def draw_binomial(n: int, p: Any, size: Any = None) -> Any:
        if n != 1:
            raise ValueError(f"n must be 1, not {n}")
        return (draw_uniform(size=np.shape(p) if size is None else size) < p).astype(np.int64)

    return SimpleNamespace(
        random=lambda size=None: draw_uniform(size=size),
        uniform=draw_uniform,
        standard_normal=lambda size=None: draw_normal(size=size),
        normal=draw_normal,
        integers=draw_integers,
        binomial=draw_binomial,
    )
