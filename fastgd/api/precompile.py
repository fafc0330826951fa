"""Fill the kernel cache ahead of time, by making typical calls on generated data."""

import warnings
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
lazy from scipy import sparse

from fastgd.api.curves import curve_fit, curve_fit_many
from fastgd.api.functions import minimize
from fastgd.api.linear import fit
from fastgd.api.paths import fit_path
from fastgd.api.training import train
from fastgd.runtime.cache import find_cache_directory
from fastgd.runtime.memory import Array

_SHAPES = (300, 6), (40_000, 120)  # Small and large problems use different solvers.
_QUIET: dict[str, Any] = {"progress": False}


def _generate_arrays() -> Iterator[Array]:
    return map(np.random.default_rng(0).standard_normal, _SHAPES)


def _generate_targets(score: Array) -> list[tuple[str, Array]]:
    rng = np.random.default_rng(0)
    noisy = score + rng.normal(size=score.size)
    return [
        ("squared", noisy),
        ("logistic", noisy > 0),
        ("logistic", np.digitize(noisy, [-1, 1])),
        ("poisson", rng.poisson(np.exp(np.tanh(score)))),
    ]


def _fit_each_loss(X: Any, score: Array) -> None:
    for loss, y in _generate_targets(score):
        fit(X, y, loss=loss, **_QUIET).predict(X)
        fit(X, y, loss=loss, l2=1e-3, **_QUIET)
        fit(X, y, loss=loss, l1=1e-3, **_QUIET)


def _compile_dense() -> None:
    for X in _generate_arrays():
        _fit_each_loss(X, X[:, 0])
        for loss, y in _generate_targets(X[:, 0]):
            fit(X, y, loss=loss, errors="robust", **_QUIET)


def _compile_tables() -> None:
    for X in _generate_arrays():
        numeric_columns = dict(zip("abcd", X.T, strict=False))
        _fit_each_loss(numeric_columns, X[:, 0])
        for label_count in 3, 30:  # Many labels make the rows sparse.
            category = [f"label_{row % label_count}" for row in range(len(X))]
            _fit_each_loss(numeric_columns | {"category": category}, X[:, 0])


def _compile_sparse() -> None:
    for row_count, column_count in (300, 50), (5000, 20_000):
        X = sparse.random_array(
            (row_count, column_count), density=20 / column_count, format="csr", random_state=0
        )
        score = X @ np.random.default_rng(0).normal(size=column_count)
        for loss, y in _generate_targets(score - score.mean()):
            fit(X, y, loss=loss, l2=1e-3, **_QUIET).predict(X)
            fit(X, y, loss=loss, l1=1e-3, **_QUIET)


def _compile_descents() -> None:
    for X in _generate_arrays():
        for loss, y in _generate_targets(X[:, 0])[:2]:
            for method in "batch", "minibatch", "sgd":
                fit(X, y, loss=loss, l2=1e-3, method=method, **_QUIET)


def _compile_paths() -> None:
    for X in _generate_arrays():
        for loss, y in _generate_targets(X[:, 0])[:2]:
            for l1_ratio in 0, 1:
                fit_path(X, y, loss=loss, l1_ratio=l1_ratio, strengths=10, cv=2, **_QUIET)


def _compile_functions() -> None:
    def decay(t: Array, amplitude: float, rate: float) -> Array:
        return amplitude * np.exp(-rate * t)

    minimize(lambda v: np.sum((v - 1) ** 4 + v**2), [3.0, 2.0], errors="model", **_QUIET)
    circle = {"type": "eq", "fun": lambda v: v @ v - 1}
    minimize(lambda v: v[0], [1.0, 0.0], constraints=circle, **_QUIET)
    minimize(
        lambda v: reduce(lambda z, _: np.cos(z * v[0]), range(3000), v[0] ** 2),
        [0.5],
        max_steps=2,
        **_QUIET,
    )
    for X in _generate_arrays():
        t = np.linspace(0, 4, len(X))
        spectra = decay(t, 2, 1) + 0.01 * X.T[:6]
        curve_fit(decay, t, spectra[0], [1, 2], **_QUIET)
        curve_fit_many(decay, t, spectra, [1, 2], **_QUIET)


def _compile_training() -> None:
    def loss(weights: Array, x: Array, y: Array) -> float:
        return np.mean((np.tanh(x @ weights).sum(axis=1) - y) ** 2)

    for X in _generate_arrays():
        for dtype in np.float32, np.float64:
            rows: Array = X[:300].astype(dtype)
            train(loss, 0.1 * rows[: X.shape[1], :5], (rows, rows[:, 0]), validation=0.2, **_QUIET)


_WORKLOADS: dict[str, Callable[[], None]] = {
    "dense": _compile_dense,
    "tables": _compile_tables,
    "sparse": _compile_sparse,
    "descents": _compile_descents,
    "paths": _compile_paths,
    "functions": _compile_functions,
    "train": _compile_training,
}


def precompile(*kinds: str) -> None:
    """Compile the kernels of typical calls into the cache on disk, as when building an image.

    The linear models cover float64 under the squared, logistic, softmax and Poisson losses. Any
    other call compiles its own kernels when it first runs.

    Parameters
    ----------
    *kinds : str
        Any of "dense", "tables", "sparse", "descents", "paths", "functions" and "train". The
        default is all of them.

    Raises
    ------
    OSError
        If no cache directory is writable.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.precompile("functions")
    """
    if unknown := [kind for kind in kinds if not (isinstance(kind, str) and kind in _WORKLOADS)]:
        raise ValueError(
            f"kinds must be among {', '.join(map(repr, _WORKLOADS))}, not {unknown[0]!r}"
        )
    find_cache_directory()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Any warning would concern the generated data.
        for kind in kinds or _WORKLOADS:
            _WORKLOADS[kind]()
