"""Proxies for the distributions of `scipy.stats`, whose methods accept tracers."""

import functools
import inspect
import math
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.elementwise import as_float
from fastgd.compiler.frontend.library.families import (
    FAMILIES,
    LOG_SQRT_TAU,
    Family,
    Formula,
    Power,
    compute_log_probability,
    gammaln,
    make_power,
)
from fastgd.compiler.frontend.library.special import compute_log_gamma_ratio
from fastgd.compiler.frontend.tracer import TRACED_FUNCTIONS, Tracer, as_tracers, find_tape

# The value of each cumulative method below the support, and above it.
_LIMITS = {
    "cdf": (0.0, 1.0),
    "sf": (1.0, 0.0),
    "logcdf": (-math.inf, 0.0),
    "logsf": (0.0, -math.inf),
}
# Each takes the value for the standard distribution, loc and scale.
_SUMMARIES: dict[str, Formula] = {
    "mean": lambda value, loc, scale: loc + scale * value,
    "median": lambda value, loc, scale: loc + scale * value,
    "std": lambda value, loc, scale: scale * value,
    "var": lambda value, loc, scale: scale**2 * value,
    "entropy": lambda value, loc, scale: value + np.log(scale),
}


def _as_operand(value: Any) -> Any:
    """Convert to a float tracer, or to an array if `value` contains no tracer."""
    return as_float(as_tracers(value)[0]) if find_tape([value]) else np.asarray(value, float)[()]


def _replace_where(condition: Any, replacement: Any, value: Any) -> Any:
    """Return `np.where`, but record no step if `condition` is data that is false everywhere."""
    if not isinstance(condition, Tracer) and not np.any(condition):
        return value
    return np.where(condition, replacement, value)


def _multiply_powers(log_factor: Any, *powers: Power) -> Any:
    """Return exp(`log_factor`) times the `powers`, with correct derivatives where a base is 0."""
    for base, _, log_value in powers:
        log_factor = log_factor + _replace_where(base == 0, 0.0, log_value)
    product = np.exp(log_factor)
    for base, exponent, _ in powers:
        if isinstance(base, Tracer) or np.any(base == 0):
            product = product * np.where(base == 0, base**exponent, 1.0)
    return product


def _find_outside(
    family: Family, z: Any, shapes: list[Any], *, includes_high: bool
) -> tuple[Any, Any]:
    """Return the masks of `z` below the support and above it. They are False without a bound."""
    low, high = (
        bound(*shapes) if callable(bound) else bound for bound in (family.low, family.high)
    )
    is_below = family.low != -math.inf and (z <= low if family.excludes_low else z < low)
    if includes_high:
        return is_below, z >= high
    if family.high == math.inf:
        return is_below, family.low != -math.inf and z == math.inf
    return is_below, z > high


def _compute_density(family: Family, method: str, z: Any, shapes: list[Any]) -> Any:
    factors = family.log_density(z, *shapes)
    log_factor, *powers = factors if isinstance(factors, tuple) else [factors]
    if method.startswith("log"):
        value, zero = sum((power.log_value for power in powers), log_factor), -math.inf
    else:
        value, zero = _multiply_powers(log_factor, *powers), 0.0
    for is_outside in _find_outside(family, z, shapes, includes_high=False):
        value = _replace_where(is_outside, zero, value)
    return _replace_where(np.floor(z) < z, zero, value) if method.endswith("pmf") else value


def _compute_cumulative(family: Family, method: str, z: Any, shapes: list[Any]) -> Any:
    if formula := getattr(family, method):
        value = formula(z, *shapes)
    else:
        cdf, sf = (getattr(family, name)(z, *shapes) for name in ("cdf", "sf"))
        value = compute_log_probability(*((cdf, sf) if method == "logcdf" else (sf, cdf)))
    masks = _find_outside(family, z, shapes, includes_high=True)
    for is_outside, limit in zip(masks, _LIMITS[method], strict=True):
        value = _replace_where(is_outside, limit, value)
    return value


@functools.cache
def _make_signature(point_name: str, shapes: str, *optional_names: str) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required_names = point_name, *shapes.replace(",", " ").split()
    return inspect.Signature(
        [inspect.Parameter(name, kind) for name in required_names]
        + [inspect.Parameter(name, kind, default=None) for name in optional_names]
    )


def _bind_arguments(distribution: Any, method: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """Name the arguments of a univariate method, and raise `TypeError` where SciPy would."""
    is_discrete = hasattr(distribution, "pmf")
    point_name = "q" if method in ("ppf", "isf") else "k" if is_discrete else "x"
    optional_names = ["loc"] if is_discrete else ["loc", "scale"]
    signature = _make_signature(point_name, distribution.shapes or "", *optional_names)
    arguments = signature.bind(*args, **kwargs).arguments
    return {name: _as_operand(value) for name, value in arguments.items()}


def _compute_univariate(distribution: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    family = FAMILIES[distribution.name]
    arguments = _bind_arguments(distribution, method, args, kwargs)
    loc, scale = arguments.pop("loc", None), arguments.pop("scale", None)
    x, *shapes = arguments.values()
    if method in ("ppf", "isf"):
        assert family.quantile
        value = family.quantile(*((x, 1 - x) if method == "ppf" else (1 - x, x)), *shapes)
        value = value if scale is None else value * scale
        value = value if loc is None else value + loc
        value = _replace_where((x < 0) | (x > 1), math.nan, value)
    else:
        z = x if loc is None else x - loc
        z = z if scale is None else z / scale
        if method in _LIMITS:
            z = np.floor(z) if hasattr(distribution, "pmf") else z
            value = _compute_cumulative(family, method, z, shapes)
        else:
            value = _compute_density(family, method, z, shapes)
            if scale is not None:
                value = value / scale if method == "pdf" else value - np.log(scale)
    is_valid = family.accepts_shapes(*shapes)
    return _replace_where(
        (is_valid if scale is None else (scale > 0) * is_valid) == 0, math.nan, value
    )


def _compute_summary(distribution: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Return one of `_SUMMARIES`, from SciPy's value for loc=0 and scale=1."""
    arguments = _bind_arguments(distribution, method, (0.0, *args), kwargs)
    loc, scale = arguments.pop("loc", 0.0), arguments.pop("scale", 1.0)
    _, *shapes = arguments.values()
    if tape := find_tape(shapes):
        raise tape.make_trace_error(f"it calls {distribution.name}.{method} with a traced shape")
    value = _SUMMARIES[method](getattr(distribution, method)(*shapes), loc, scale)
    value = value + np.zeros(np.shape(loc), value.dtype)
    return _replace_where((scale > 0) == 0, math.nan, value)


def _whiten_points(x: Any, mean: Any, cov: Any) -> tuple[Any, Any, int]:
    """Return the squared Mahalanobis distances, half of log(det(`cov`)), and the dimension."""
    x, cov = _as_operand(x), _as_operand(1.0 if cov is None else cov)
    mean = np.zeros(cov.shape[:1]) if mean is None else _as_operand(mean)
    size = mean.size
    if size > 1 and x.shape[-1:] != (size,):
        x = x + np.zeros(size)  # Broadcast the last axis as SciPy does, or raise its ValueError.
    offsets = x.reshape(-1, size) - mean.reshape(-1)
    lower = np.linalg.cholesky(cov if cov.ndim == 2 else cov * np.eye(size))
    whitened = TRACED_FUNCTIONS["scipy.linalg.solve_triangular"](lower, offsets.T, lower=True)
    distances = (whitened**2).sum(0).reshape(x.shape if size == 1 else x.shape[:-1]).squeeze()
    return distances, np.log(lower.diagonal()).sum(), size


def _compute_multivariate_t(
    is_log: bool, x: Any, loc: Any = None, shape: Any = 1.0, df: Any = 1.0, *, seed: Any = None
) -> Any:
    if not find_tape([df]) and df == math.inf:
        return _compute_multivariate_normal(is_log, x, loc, shape)
    distances, log_root, size = _whiten_points(x, loc, shape)
    constant = compute_log_gamma_ratio(df / 2, size / 2) - size / 2 * np.log(math.pi * df)
    logs = constant - log_root - (df + size) / 2 * np.log1p(distances / df)
    return logs if is_log else np.exp(logs)


def _compute_multivariate_normal(
    is_log: bool,
    x: Any,
    mean: Any = None,
    cov: Any = 1.0,
    allow_singular: bool = False,
    seed: Any = None,
) -> Any:
    if allow_singular:
        raise find_tape([x, mean, cov]).make_trace_error(
            "it calls multivariate_normal with allow_singular=True"
        )
    distances, log_root, size = _whiten_points(x, mean, cov)
    logs = -0.5 * distances - log_root - size * LOG_SQRT_TAU
    return logs if is_log else np.exp(logs)


def _reduce_powers(is_log: bool, log_factor: Any, power: Power) -> Any:
    """Return exp(`log_factor`) times the product of `power` over its last axis, or the log."""
    if is_log:
        return log_factor + power.log_value.sum(axis=-1)
    base, exponent, log_value = power
    root_factors = np.where(base == 0, base**exponent, 1.0)
    return np.exp(
        log_factor + np.where(base == 0, 0.0, log_value).sum(axis=-1)
    ) * root_factors.prod(axis=-1)


def _compute_multinomial(is_log: bool, x: Any, n: Any, p: Any, seed: Any = None) -> Any:
    x, n, p = map(_as_operand, (x, n, p))
    n = np.trunc(n)
    value = _reduce_powers(is_log, gammaln(n + 1) - gammaln(x + 1).sum(axis=-1), make_power(p, x))
    is_outside = (((x < 0) | (np.floor(x) != x)).sum(axis=-1) > 0) | (x.sum(axis=-1) != n)
    value = _replace_where(is_outside, -math.inf if is_log else 0.0, value)
    is_unnormalized = abs(p.sum(axis=-1) - 1) > math.sqrt(np.finfo(p.dtype).eps)
    is_invalid = (((p < 0) | (p > 1)).sum(axis=-1) > 0) | is_unnormalized | (n < 0)
    return _replace_where(is_invalid, math.nan, value)


def _compute_dirichlet(is_log: bool, x: Any, alpha: Any, seed: Any = None) -> Any:
    """Return NaN for the values at which SciPy raises `ValueError`."""
    x, alpha = _as_operand(x), _as_operand(alpha)
    if len(x) == len(alpha) - 1:
        x = np.concatenate([x, (1 - x.sum(axis=0))[None]])
    log_factor = gammaln(alpha.sum()) - gammaln(alpha).sum()
    value = _reduce_powers(is_log, log_factor, make_power(x.T, alpha - 1))
    is_unnormalized = abs(x.sum(axis=0) - 1) > math.sqrt(np.finfo(x.dtype).eps)
    is_invalid = is_unnormalized | ((x < 0).sum(axis=0) > 0) | ((alpha <= 0).sum() > 0)
    return _replace_where(is_invalid, math.nan, value)


_MULTIVARIATE: dict[str, Formula] = {
    "multivariate_normal_gen": _compute_multivariate_normal,
    "multivariate_t_gen": _compute_multivariate_t,
    "multinomial_gen": _compute_multinomial,
    "dirichlet_gen": _compute_dirichlet,
}


def list_traced_methods(distribution: Any) -> list[str]:
    """Return the methods of the SciPy `distribution` that accept tracers."""
    is_discrete = hasattr(distribution, "pmf")
    methods = ["pmf", "logpmf"] if is_discrete else ["pdf", "logpdf"]
    if family := FAMILIES.get(getattr(distribution, "name", "")):
        methods += [*(_LIMITS if family.cdf else ()), *(("ppf", "isf") if family.quantile else ())]
    return methods


class Distribution:
    """A proxy for a SciPy distribution. Calls without a tracer go to SciPy.

    Calling it freezes it with its parameters.
    """

    def __init__(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._original, self._args, self._kwargs = original, args, kwargs

    def __call__(self, *args: Any, **kwargs: Any) -> Distribution:
        return Distribution(self._original, *args, **kwargs)

    def _compute_nnlf(self, theta: Any, x: Any) -> Any:
        """Return the negative log-likelihood, which is inf for invalid parameters."""
        total = -np.sum(getattr(self, list_traced_methods(self._original)[1])(x, *theta))
        return np.where(np.isnan(total), math.inf, total)

    def __getattr__(self, method: str) -> Any:
        original, attribute = self._original, getattr(self._original, method)
        if not callable(attribute):
            return attribute

        def call_method(*args: Any, **kwargs: Any) -> Any:
            tape = find_tape([*args, *self._args, *kwargs.values(), *self._kwargs.values()])
            if not tape:
                is_frozen = self._args or self._kwargs
                source = original(*self._args, **self._kwargs) if is_frozen else original
                return getattr(source, method)(*args, **kwargs)
            if method == "nnlf":
                return self._compute_nnlf(*args, **kwargs)
            if method in _SUMMARIES and type(original).__name__ not in _MULTIVARIATE:
                return _compute_summary(
                    original, method, *args, *self._args, **kwargs, **self._kwargs
                )
            if method not in list_traced_methods(original):
                name = type(original).__name__.removesuffix("_gen")
                raise tape.make_trace_error(f"it calls {name}.{method}")
            if self._args and not args:  # The point is a keyword, and precedes the parameters.
                args, kwargs = tuple(kwargs.values()), {}
            with np.errstate(all="ignore"):
                if formula := _MULTIVARIATE.get(type(original).__name__):
                    is_log = method.startswith("log")
                    return formula(is_log, *args, *self._args, **kwargs, **self._kwargs)
                return _compute_univariate(
                    original, method, *args, *self._args, **kwargs, **self._kwargs
                )

        return call_method


def wrap_distribution(value: Any) -> Any:
    """Return the `Distribution` for an object of `scipy.stats`, or else the object itself."""
    if type(value).__name__ in _MULTIVARIATE or getattr(value, "name", None) in FAMILIES:
        return Distribution(value)
    if getattr(getattr(value, "dist", None), "name", None) in FAMILIES:
        return Distribution(value.dist, *value.args, **value.kwds)
    return value
