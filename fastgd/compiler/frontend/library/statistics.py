"""Sample statistics: covariances, quantiles, moments, and reductions that skip NaN."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import scipy.special

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    as_operand,
    check_argument,
    register,
    register_all,
)
from fastgd.compiler.frontend.tracer import TRACED_FUNCTIONS, find_tape


@register("numpy.cov")
def _compute_covariance(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Operand:
    parts = [as_float_operand(part) for part in (m, y) if part is not None]
    x = np.vstack([part if rowvar else part.T for part in parts])
    reliability = 1.0 if aweights is None else as_operand(aweights)
    weights = reliability * (
        np.ones(x.shape[1], x.dtype) if fweights is None else as_operand(fweights)
    )
    total, ddof = weights.sum(), (0 if bias else 1) if ddof is None else ddof
    x = x - (x @ weights / total)[:, None]
    return np.squeeze((x * weights) @ x.T / (total - ddof * np.sum(weights * reliability) / total))


@register("numpy.corrcoef")
def _compute_correlation(x: Any, y: Any = None, rowvar: bool = True) -> Operand:
    covariance = np.atleast_2d(_compute_covariance(x, y, rowvar))
    deviations = np.diagonal(covariance) ** 0.5
    return np.squeeze(covariance / deviations[:, None] / deviations)


class _Correlation(NamedTuple):
    statistic: Operand
    pvalue: Operand


@register("scipy.stats.pearsonr")
def _compute_pearson(x: Any, y: Any) -> _Correlation:
    x, y = as_float_operand(x), as_float_operand(y)
    check_argument("x.shape", x.shape, is_supported=x.ndim == 1 and len(x) > 2)
    check_argument("y.shape", y.shape, is_supported=y.shape == x.shape)
    r, shape = _compute_correlation(x, y)[0, 1], len(x) / 2 - 1
    return _Correlation(r, 2 * scipy.special.betainc(shape, shape, np.maximum(1 - abs(r), 0) / 2))


@register("scipy.stats.variation")
def _compute_variation(a: Any, axis: int | None = 0, *, ddof: int = 0) -> Operand:
    a = as_float_operand(a)
    return np.std(a, axis, ddof=ddof) / np.mean(a, axis)


@register("numpy.quantile")
def _compute_quantile(
    a: Any, q: Any, axis: int | None = None, *, method: str = "linear", keepdims: Any = False
) -> Operand:
    check_argument("method", method, is_supported=method == "linear")
    check_argument("axis", axis, is_supported=not isinstance(axis, tuple))
    a, q = as_float_operand(a), as_operand(q)
    if not np.all((q >= 0) & (q <= 1)):
        raise ValueError("q must be between 0 and 1, or 0 and 100 for a percentile")
    ordered = np.sort(a.reshape(-1) if axis is None else np.moveaxis(a, axis, 0), 0)
    position = q * (len(ordered) - 1.0)
    below = np.asarray(np.floor(position).astype(int))
    low, high = ordered[below], ordered[np.minimum(below + 1, len(ordered) - 1)]
    fraction = np.reshape(position - below, q.shape + (1,) * (ordered.ndim - 1))
    result = np.where(np.isnan(ordered[-1]), math.nan, low + fraction * (high - low))
    reduced_shape = [1 if axis is None or k == axis % a.ndim else n for k, n in enumerate(a.shape)]
    return result.reshape(*q.shape, *reduced_shape) if keepdims else result


def _find_nan_extremum(sign: int, a: Any, axis: Any = None, *, keepdims: Any = False) -> Operand:
    a = as_float_operand(a)
    reduce = np.max if sign > 0 else np.min
    result = reduce(np.where(a == a, a, -sign * math.inf), axis, keepdims=keepdims)
    return np.where(np.any(a == a, axis, keepdims=keepdims), result, math.nan)


@register("numpy.nanvar")
def _compute_nan_variance(
    a: Any, axis: Any = None, *, ddof: int = 0, keepdims: Any = False
) -> Operand:
    a = as_float_operand(a)
    is_valid = a == a
    count = np.sum(is_valid, axis, keepdims=True).astype(a.dtype)
    mean = np.sum(np.where(is_valid, a, 0.0), axis, keepdims=True) / count
    squares = np.sum(np.where(is_valid, a - mean, 0.0) ** 2, axis, keepdims=True)
    variance = np.where(count > ddof, squares / (count - ddof), math.nan)
    return variance if keepdims else np.squeeze(variance, axis)


def _compute_moment(a: Any, order: int, axis: int | None) -> Operand:
    a = as_float_operand(a)
    return np.mean((a - np.mean(a, axis, keepdims=True)) ** order, axis)


def _count_samples(a: Any, axis: int | None) -> int:
    return math.prod(np.shape(a)) if axis is None else np.shape(a)[axis]


@register("scipy.stats.skew")
def _compute_skewness(a: Any, axis: int | None = 0, bias: bool = True) -> Operand:
    skewness = _compute_moment(a, 3, axis) / _compute_moment(a, 2, axis) ** 1.5
    n = _count_samples(a, axis)
    return skewness if bias or n < 3 else skewness * math.sqrt(n * (n - 1)) / (n - 2)


@register("scipy.stats.kurtosis")
def _compute_kurtosis(
    a: Any, axis: int | None = 0, fisher: bool = True, bias: bool = True
) -> Operand:
    excess = _compute_moment(a, 4, axis) / _compute_moment(a, 2, axis) ** 2 - 3
    if not bias and (n := _count_samples(a, axis)) > 3:
        excess = ((n + 1) * excess + 6) * (n - 1) / ((n - 2) * (n - 3))
    return excess if fisher else excess + 3


@register("scipy.stats.entropy")
def _compute_entropy(pk: Any, qk: Any = None, base: float | None = None, axis: int = 0) -> Operand:
    def normalize_weights(weights: Any) -> Operand:
        return as_operand(weights) / np.sum(as_operand(weights), axis, keepdims=True)

    p = normalize_weights(pk)
    terms = (
        scipy.special.entr(p) if qk is None else scipy.special.rel_entr(p, normalize_weights(qk))
    )
    return np.sum(terms, axis) / (1.0 if base is None else math.log(base))


@register("numpy.histogram")
def _sum_by_bin(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    """Return the sums of traced `weights`, in the bins of constant `a`."""
    check_argument("a", a, is_supported=not find_tape([a, bins, range]))
    a = np.ravel(a)
    edges = np.histogram_bin_edges(a, bins, range)
    is_inside = (a >= edges[0]) & (a <= edges[-1])
    indices = np.searchsorted(edges[1:-1], a[is_inside], "right")
    return np.bincount(indices, as_operand(weights).reshape(-1)[is_inside], len(edges) - 1), edges


@register("scipy.stats.zscore")
def _compute_zscore(a: Any, axis: int | None = 0, ddof: int = 0) -> Operand:
    a = as_float_operand(a)
    return (a - np.mean(a, axis, keepdims=True)) / np.std(a, axis, ddof=ddof, keepdims=True)


register_all(
    "numpy",
    percentile=lambda a, q, axis=None, **options: _compute_quantile(
        a, as_operand(q) / 100, axis, **options
    ),
    # A sorted array is one of the partitions that NumPy may return.
    partition=lambda a, kth, axis=-1: np.sort(a, axis),
    argpartition=lambda a, kth, axis=-1: np.argsort(a, axis),
    nanmax=partial(_find_nan_extremum, 1),
    nanmin=partial(_find_nan_extremum, -1),
    nanstd=lambda a, axis=None, **options: _compute_nan_variance(a, axis, **options) ** 0.5,
)
register_all(
    "scipy.stats",
    gmean=lambda a, axis=0: np.exp(np.mean(np.log(as_operand(a)), axis)),
    hmean=lambda a, axis=0: 1 / np.mean(1 / as_operand(a), axis),
    moment=lambda a, order, axis=0: _compute_moment(a, order, axis),
)
register_all(
    "statistics",
    mean=lambda data: np.mean(as_operand(data)),
    fmean=lambda data: np.mean(as_operand(data)),
)


class _Regression(NamedTuple):
    slope: Operand
    intercept: Operand
    rvalue: Operand
    pvalue: Operand
    stderr: Operand


@register("scipy.stats.linregress")
def _regress_linearly(x: Any, y: Any) -> _Regression:
    x, y = as_operand(x), as_operand(y)
    (xx, xy), (_, yy) = np.cov(x, y)
    slope, r, df = xy / xx, xy / np.sqrt(xx * yy), len(x) - 2
    stderr = np.sqrt((1 - r**2) * yy / xx / df)
    pvalue = 2 * TRACED_FUNCTIONS["stdtr"](df, -abs(slope / stderr))
    return _Regression(slope, y.mean() - slope * x.mean(), r, pvalue, stderr)


@register("scipy.stats.rankdata")
def _rank_values(a: Any, *, axis: int | None = None) -> Operand:
    """Return average ranks, by comparing every pair."""
    x = as_operand(a).reshape(-1) if axis is None else np.moveaxis(as_operand(a), axis, -1)
    check_argument("a.shape", x.shape, is_supported=x.shape[-1] <= 1024)
    element, other = x[..., None], x[..., None, :]
    ranks = (np.sum(other < element, -1) + np.sum(other <= element, -1) + 1) / 2
    return np.moveaxis(ranks, -1, axis or 0)


@register("scipy.stats.trim_mean")
def _compute_trimmed_mean(a: Any, proportiontocut: float, axis: int = 0) -> Operand:
    ranked = np.moveaxis(np.sort(as_operand(a), axis), axis, 0)
    count = int(proportiontocut * len(ranked))
    return ranked[count : len(ranked) - count].mean(0)


register("scipy.stats.sem")(
    lambda a, axis=0, ddof=1: np.std(as_operand(a), axis, ddof=ddof) / np.shape(a)[axis] ** 0.5
)
register("scipy.stats.iqr")(
    lambda x, axis=None: np.subtract(*np.quantile(as_operand(x), [0.75, 0.25], axis))
)
