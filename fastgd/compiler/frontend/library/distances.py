"""The distances of `scipy.spatial`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy import scipy.spatial
lazy import scipy.special

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    call_checked,
    check_argument,
    register,
    register_all,
)


def _compute_euclidean(u: Operand, v: Operand) -> Operand:
    """Return the distance, with a derivative of 0 where the points coincide."""
    squares = np.sum((u - v) ** 2, -1)
    return np.where(squares == 0, 0.0, squares**0.5)


def _compute_cosine(u: Operand, v: Operand) -> Operand:
    return 1 - np.sum(u * v, -1) / (np.sum(u**2, -1) * np.sum(v**2, -1)) ** 0.5


def _compute_mahalanobis(u: Operand, v: Operand, VI: Any) -> Operand:
    squares = np.sum((u - v) @ as_float_operand(VI) * (u - v), -1)
    return np.where(squares == 0, 0.0, squares**0.5)


def _compute_jensen_shannon(u: Operand, v: Operand) -> Operand:
    u, v = (x / np.sum(x, -1, keepdims=True) for x in (u, v))
    return (sum(np.sum(scipy.special.rel_entr(x, (u + v) / 2), -1) for x in (u, v)) / 2) ** 0.5


# Each takes points along the last axis, and broadcasts over the others.
_METRICS: dict[str, Callable[..., Operand]] = {
    "euclidean": _compute_euclidean,
    "sqeuclidean": lambda u, v: np.sum((u - v) ** 2, -1),
    "cityblock": lambda u, v: np.sum(abs(u - v), -1),
    "chebyshev": lambda u, v: np.max(abs(u - v), -1),
    "minkowski": lambda u, v, p=2: np.linalg.norm(u - v, p, -1),
    "cosine": _compute_cosine,
    "correlation": lambda u, v: _compute_cosine(*(x - x.mean(-1, keepdims=True) for x in (u, v))),
    "jensenshannon": _compute_jensen_shannon,
    "mahalanobis": _compute_mahalanobis,
}


def _apply_metric(metric: str, u: Any, v: Any, *args: Any, **options: Any) -> Operand:
    check_argument("metric", metric, is_supported=metric in _METRICS)
    u, v = as_float_operand(u), as_float_operand(v)
    return call_checked(f"the {metric} distance", _METRICS[metric], u, v, *args, **options)


@register("scipy.spatial.cdist")
def _compute_cross_distances(XA: Any, XB: Any, metric: str = "euclidean", **options: Any) -> Any:
    return _apply_metric(metric, as_float_operand(XA)[:, None], XB, **options)


@register("scipy.spatial.pdist")
def _compute_pair_distances(X: Any, metric: str = "euclidean", **options: Any) -> Operand:
    rows, columns = np.triu_indices(len(X := as_float_operand(X)), 1)
    return _apply_metric(metric, X[rows], X[columns], **options)


@register("scipy.spatial.squareform")
def _convert_squareform(X: Any, *, checks: bool = True) -> Operand:
    if (X := as_float_operand(X)).ndim == 2:
        return X[np.triu_indices(len(X), 1)]
    indices = scipy.spatial.distance.squareform(np.arange(1, len(X) + 1))
    return np.concatenate([np.zeros(1, X.dtype), X])[indices]


def _compute_distance(metric: str, u: Any, v: Any, *args: Any, **options: Any) -> Operand:
    check_argument("u.shape", np.shape(u), is_supported=np.ndim(u) == np.ndim(v) == 1)
    return _apply_metric(metric, u, v, *args, **options)


register_all("scipy.spatial", **{name: partial(_compute_distance, name) for name in _METRICS})
register_all(
    "scipy.spatial",
    distance_matrix=lambda x, y, p=2: _compute_cross_distances(x, y, "minkowski", p=p),
)
