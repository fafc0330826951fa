"""The univariate families of `scipy.stats`, as formulas of tracers or arrays.

Each formula takes the standardised value z (or the count k, or a probability) and the shapes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd.compiler.frontend.library.special import (
    call_special,
    compute_log_gamma_ratio,
    compute_positive_betaln,
    divide_expm1,
    divide_log1p,
    multiply_strong_zero,
)

type Formula = Callable[..., Any]

LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_LOG_2 = math.log(2)
gammaln, gammainc, gammaincc, betainc = (
    partial(call_special, name) for name in ("gammaln", "gammainc", "gammaincc", "betainc")
)
ndtr, log_ndtr, ndtri, expit, log_expit = (
    partial(call_special, name) for name in ("ndtr", "log_ndtr", "ndtri", "expit", "log_expit")
)


class Power(NamedTuple):
    """A factor `base ** exponent` of a density. At base = 0, exp(`log_value`) has no derivative."""

    base: Any
    exponent: Any
    log_value: Any


def make_power(base: Any, exponent: Any) -> Power:
    return Power(base, exponent, call_special("xlogy", exponent, base))


def _make_complement_power(p: Any, exponent: Any) -> Power:
    return Power(1 - p, exponent, call_special("xlog1py", exponent, -p))


def _are_positive(*shapes: Any) -> Any:
    return math.prod(shape > 0 for shape in shapes)


def _are_finite(*shapes: Any) -> Any:
    return math.prod(np.isfinite(shape) for shape in shapes)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def _is_count(n: Any) -> Any:
    return (n >= 0) & (np.floor(n) == n)


class Family(NamedTuple):
    """The formulas of a family, which need to hold only within its support."""

    # The log density; or a tuple of the logarithm of one factor, and the `Power`s that remain.
    log_density: Formula
    cdf: Formula | None = None
    sf: Formula | None = None
    logcdf: Formula | None = None
    logsf: Formula | None = None
    # Takes a probability p and 1 - p. Whichever is smaller is accurate.
    quantile: Formula | None = None
    # The bounds of the support, or formulas of the shapes for them.
    low: float | Formula = -math.inf
    high: float | Formula = math.inf
    # Whether the density is 0 at `low`, whatever `log_density` gives there.
    excludes_low: bool = False
    accepts_shapes: Formula = _are_positive


def compute_log_probability(p: Any, complement: Any) -> Any:
    """Return log(p), from whichever of p and `complement` = 1 - p is accurate."""
    return np.where(p <= 0.5, np.log(p), np.log1p(-complement))


def _compute_log1mexp(x: Any) -> Any:
    """Return log(1 - exp(x)) for x <= 0."""
    return compute_log_probability(-np.expm1(x), np.exp(x))


def _make_symmetric(
    log_density: Formula,
    cdf: Formula,
    logcdf: Formula | None = None,
    lower_quantile: Formula | None = None,
) -> Family:
    """`lower_quantile` needs to hold only for probabilities up to 1/2."""

    def compute_quantile(p: Any, complement: Any) -> Any:
        assert lower_quantile
        lower = lower_quantile(np.where(p <= 0.5, p, complement))
        return np.where(p <= 0.5, lower, -lower)

    return Family(
        log_density,
        cdf,
        lambda z, *shapes: cdf(-z, *shapes),
        logcdf,
        logcdf and (lambda z, *shapes: logcdf(-z, *shapes)),
        lower_quantile and compute_quantile,
    )


def _make_from_hazard(
    log_density: Formula, hazard: Formula, inverse: Formula | None = None, **fields: Any
) -> Family:
    """Build a family from its cumulative `hazard`, -logsf, and the `inverse` of that."""
    return Family(
        log_density,
        cdf=lambda *at: -np.expm1(-hazard(*at)),
        sf=lambda *at: np.exp(-hazard(*at)),
        logsf=lambda *at: -hazard(*at),
        quantile=inverse
        and (lambda p, q, *shapes: inverse(0 - compute_log_probability(q, p), *shapes)),
        **{"low": 0, **fields},
    )


def _make_from_reversed_hazard(
    log_density: Formula, hazard: Formula, inverse: Formula, **fields: Any
) -> Family:
    """Build a family from its cumulative reversed `hazard`, -logcdf, and the `inverse` of that."""
    return Family(
        log_density,
        cdf=lambda *at: np.exp(-hazard(*at)),
        sf=lambda *at: -np.expm1(-hazard(*at)),
        logcdf=lambda *at: -hazard(*at),
        quantile=lambda p, q, *shapes: inverse(0 - compute_log_probability(p, q), *shapes),
        **fields,
    )


def _make_from_gamma(log_density: Formula, transform: Formula, low: float = 0) -> Family:
    """`transform` gives the arguments of `gammainc` that make the cdf."""
    return Family(
        log_density,
        lambda *at: gammainc(*transform(*at)),
        lambda *at: gammaincc(*transform(*at)),
        low=low,
    )


def _make_from_beta(log_density: Formula, transform: Formula, **fields: Any) -> Family:
    """`transform` gives a, b, x and 1 - x, such that the cdf is `betainc(a, b, x)`."""

    def compute_sf(*at: Any) -> Any:
        a, b, _, complement = transform(*at)
        return betainc(b, a, complement)

    return Family(
        log_density, lambda *at: betainc(*transform(*at)[:3]), compute_sf, low=0, **fields
    )


def _compute_normal(z: Any) -> Any:
    return -0.5 * z**2 - LOG_SQRT_TAU


def _compute_normal_quantile(p: Any, complement: Any) -> Any:
    return np.where(p <= 0.5, 1.0, -1.0) * ndtri(np.where(p <= 0.5, p, complement))


def _compute_log_normal_mass(a: Any, b: Any) -> Any:
    """Return log(ndtr(b) - ndtr(a)), from the tail that is nearer to the interval."""
    low, high = log_ndtr(np.where(a > 0, -b, a)), log_ndtr(np.where(a > 0, -a, b))
    return np.where(a == b, -math.inf, high + _compute_log1mexp(low - high))


def _compute_truncnorm_logcdf(z: Any, a: Any, b: Any) -> Any:
    total = _compute_log_normal_mass(a, b)
    lower, upper = _compute_log_normal_mass(a, z) - total, _compute_log_normal_mass(z, b) - total
    return np.where(lower < upper, lower, np.log1p(-np.exp(upper)))


def _compute_t(z: Any, df: Any) -> Any:
    log_constant = compute_log_gamma_ratio(df / 2, 0.5) - np.log(math.pi * df) / 2
    log_constant = np.where(df == math.inf, -LOG_SQRT_TAU, log_constant)
    log_kernel = -(df + 1) / 2 * np.log1p(z**2 / df)
    return log_constant + np.where(df == math.inf, -0.5 * z**2, log_kernel)


def _compute_genextreme(z: Any, c: Any) -> Any:
    y = divide_log1p(-c, z)
    is_outside = ((c * z >= 1) & (c != 1)) | (y == -math.inf)
    return np.where(is_outside, -math.inf, -multiply_strong_zero(1 - c, y) - np.exp(-y))


def _compute_softplus_of_power(z: Any, c: Any) -> Any:
    """Return log(1 + z^c), even if z^c overflows."""
    return np.where(z <= 1, np.log1p(z**c), -log_expit(-c * np.log(z)))


def _compute_invgauss_log_tail(sign: int, z: Any, mu: Any) -> Any:
    """Return logcdf if `sign` is 1, and logsf if it is -1."""
    inverse_root = 1 / np.sqrt(z)
    first = log_ndtr(sign * inverse_root * (z / mu - 1))
    second = 2 / mu + log_ndtr(-inverse_root * (z / mu + 1))
    result = first + np.log1p(sign * np.exp(second - first))
    is_edge = (z == 0) | (z == math.inf)
    return np.where(is_edge, np.where((z == 0) == (sign > 0), -math.inf, 0.0), result)


def _compute_gennorm_cdf(z: Any, beta: Any) -> Any:
    tail = 0.5 * gammaincc(1 / beta, abs(z) ** beta)
    # At 0, the chain rule would multiply 0 by infinity.
    center = 0.5 + z * np.exp(np.log(beta / 2) - gammaln(1 / beta))
    return np.where(z == 0, center, np.where(z > 0, 1 - tail, tail))


def _compute_log_choose(n: Any, k: Any) -> Any:
    return -np.log1p(n) - compute_positive_betaln(n - k + 1, k + 1)


def _compute_log_multichoose(n: Any, k: Any) -> Any:
    """Return log(binom(n + k - 1, k))."""
    return compute_log_gamma_ratio(n, k) - gammaln(k + 1)


def _compute_log_beta_ratio(a: Any, b: Any, a_shift: Any, b_shift: Any) -> Any:
    """Return betaln(a + a_shift, b + b_shift) - betaln(a, b)."""
    numerator = compute_log_gamma_ratio(a, a_shift) + compute_log_gamma_ratio(b, b_shift)
    return numerator - compute_log_gamma_ratio(a + b, a_shift + b_shift)


_CONTINUOUS_FAMILIES = {
    "norm": _make_symmetric(_compute_normal, ndtr, log_ndtr, ndtri),
    "logistic": _make_symmetric(
        lambda z: 2 * log_expit(np.where(z > 0, z, -z)) - np.where(z > 0, z, -z),
        expit,
        log_expit,
        partial(call_special, "logit"),
    ),
    "cauchy": _make_symmetric(
        lambda z: -np.log1p(z**2) - math.log(math.pi),
        lambda z: np.arctan2(1, -z) / math.pi,
        lower_quantile=lambda p: np.where(
            p < 0.25, -1 / np.tan(math.pi * p), np.tan(math.pi * (p - 0.5))
        ),
    ),
    "laplace": _make_symmetric(
        lambda z: -abs(z) - _LOG_2,
        lambda z: np.where(z > 0, 1 - np.exp(-z) / 2, np.exp(z) / 2),
        lambda z: np.where(z > 0, np.log1p(-np.exp(-z) / 2), z - _LOG_2),
        lambda p: np.log(2 * p),
    ),
    "t": _make_symmetric(_compute_t, lambda z, df: call_special("stdtr", df, z)),
    "gennorm": _make_symmetric(
        lambda z, beta: np.log(beta / 2) - gammaln(1 / beta) - abs(z) ** beta, _compute_gennorm_cdf
    ),
    "skewnorm": Family(
        lambda z, a: _LOG_2 + _compute_normal(z) + log_ndtr(multiply_strong_zero(a, z)),
        accepts_shapes=_are_finite,
    ),
    "exponnorm": Family(
        lambda z, K: np.where(
            z == -math.inf, z, (0.5 / K - z) / K + log_ndtr(z - 1 / K) - np.log(K)
        )
    ),
    "truncnorm": Family(
        lambda z, a, b: _compute_normal(z) - _compute_log_normal_mass(a, b),
        lambda z, a, b: np.exp(_compute_truncnorm_logcdf(z, a, b)),
        lambda z, a, b: np.exp(_compute_truncnorm_logcdf(-z, -b, -a)),
        _compute_truncnorm_logcdf,
        lambda z, a, b: _compute_truncnorm_logcdf(-z, -b, -a),
        low=lambda a, b: a,
        high=lambda a, b: b,
        accepts_shapes=lambda a, b: a < b,
    ),
    "vonmises": Family(
        lambda z, kappa: (
            -2 * kappa * np.sin(z / 2) ** 2 - np.log(math.tau * call_special("i0e", kappa))
        ),
        accepts_shapes=lambda kappa: kappa >= 0,
    ),
    "gumbel_l": _make_from_hazard(lambda z: z - np.exp(z), np.exp, np.log, low=-math.inf),
    "gumbel_r": _make_from_reversed_hazard(
        lambda z: -z - np.exp(-z), lambda z: np.exp(-z), lambda h: -np.log(h)
    ),
    "genextreme": _make_from_reversed_hazard(
        _compute_genextreme,
        lambda z, c: np.exp(-divide_log1p(-c, z)),
        lambda h, c: divide_expm1(-c, -np.log(h)),
        high=lambda c: np.where(c > 0, 1 / c, math.inf),
        accepts_shapes=_are_finite,
    ),
    "invweibull": _make_from_reversed_hazard(
        lambda z, c: np.log(c) - (c + 1) * np.log(z) - z**-c,
        lambda z, c: z**-c,
        lambda h, c: h ** (-1 / c),
        low=0,
        excludes_low=True,
    ),
    "genpareto": _make_from_hazard(
        lambda z, c: np.where(z == z, -multiply_strong_zero(1 + c, divide_log1p(c, z)), z),
        lambda z, c: divide_log1p(c, z),
        lambda h, c: divide_expm1(c, h),
        high=lambda c: np.where(c < 0, -1 / c, math.inf),
        accepts_shapes=_are_finite,
    ),
    "expon": _make_from_hazard(lambda z: -z, lambda z: z, lambda h: h),
    "weibull_min": _make_from_hazard(
        lambda z, c: (np.log(c) - z**c, make_power(z, c - 1)),
        lambda z, c: z**c,
        lambda h, c: h ** (1 / c),
    ),
    "rayleigh": _make_from_hazard(
        lambda z: (-(z**2) / 2, make_power(z, 1.0)), lambda z: z**2 / 2, lambda h: np.sqrt(2 * h)
    ),
    "gompertz": _make_from_hazard(
        lambda z, c: np.log(c) + z - c * np.expm1(z),
        lambda z, c: c * np.expm1(z),
        lambda h, c: np.log1p(h / c),
    ),
    "pareto": _make_from_hazard(
        lambda z, b: np.log(b) - (b + 1) * np.log(z),
        lambda z, b: b * np.log(z),
        lambda h, b: np.exp(h / b),
        low=1,
    ),
    "lomax": _make_from_hazard(
        lambda z, c: np.log(c) - (c + 1) * np.log1p(z),
        lambda z, c: c * np.log1p(z),
        lambda h, c: np.expm1(h / c),
    ),
    "fisk": _make_from_hazard(
        lambda z, c: (np.log(c) - 2 * _compute_softplus_of_power(z, c), make_power(z, c - 1)),
        _compute_softplus_of_power,
        lambda h, c: np.expm1(h) ** (1 / c),
    ),
    "burr12": _make_from_hazard(
        lambda z, c, d: (
            np.log(c * d) - (d + 1) * _compute_softplus_of_power(z, c),
            make_power(z, c - 1),
        ),
        lambda z, c, d: d * _compute_softplus_of_power(z, c),
        lambda h, c, d: np.expm1(h / d) ** (1 / c),
    ),
    "halfnorm": Family(
        lambda z: _compute_normal(z) + _LOG_2,
        lambda z: call_special("erf", z * math.sqrt(0.5)),
        lambda z: 2 * ndtr(-z),
        logsf=lambda z: np.where(
            z < 1, np.log1p(-call_special("erf", z * math.sqrt(0.5))), log_ndtr(-z) + _LOG_2
        ),
        quantile=lambda p, q: np.where(
            p <= 0.5, math.sqrt(2) * call_special("erfinv", p), -ndtri(q / 2)
        ),
        low=0,
    ),
    "halfcauchy": Family(
        lambda z: math.log(2 / math.pi) - np.log1p(z**2),
        lambda z: np.arctan(z) * (2 / math.pi),
        lambda z: np.arctan2(1, z) * (2 / math.pi),
        quantile=lambda p, q: np.where(
            p <= 0.5, np.tan(math.pi / 2 * p), 1 / np.tan(math.pi / 2 * q)
        ),
        low=0,
    ),
    "lognorm": Family(
        lambda z, s: _compute_normal(np.log(z) / s) - np.log(z) - np.log(s),
        lambda z, s: ndtr(np.log(z) / s),
        lambda z, s: ndtr(-np.log(z) / s),
        lambda z, s: log_ndtr(np.log(z) / s),
        lambda z, s: log_ndtr(-np.log(z) / s),
        lambda p, q, s: np.exp(s * _compute_normal_quantile(p, q)),
        low=0,
        excludes_low=True,
    ),
    "gamma": _make_from_gamma(
        lambda z, a: (-z - gammaln(a), make_power(z, a - 1)), lambda z, a: (a, z)
    ),
    "chi2": _make_from_gamma(
        lambda z, df: (-z / 2 - gammaln(df / 2) - df / 2 * _LOG_2, make_power(z, df / 2 - 1)),
        lambda z, df: (df / 2, z / 2),
    ),
    "chi": _make_from_gamma(
        lambda z, df: (
            -(z**2) / 2 - gammaln(df / 2) - (df / 2 - 1) * _LOG_2,
            make_power(z, df - 1),
        ),
        lambda z, df: (df / 2, z**2 / 2),
    ),
    "nakagami": _make_from_gamma(
        lambda z, nu: (_LOG_2 + nu * (np.log(nu) - z**2) - gammaln(nu), make_power(z, 2 * nu - 1)),
        lambda z, nu: (nu, nu * z**2),
    ),
    "invgamma": Family(
        lambda z, a: -(a + 1) * np.log(z) - 1 / z - gammaln(a),
        lambda z, a: gammaincc(a, 1 / z),
        lambda z, a: gammainc(a, 1 / z),
        low=0,
        excludes_low=True,
    ),
    "invgauss": Family(
        lambda z, mu: _compute_normal((z / mu - 1) / z**0.5) - 1.5 * np.log(z),
        lambda z, mu: np.exp(_compute_invgauss_log_tail(1, z, mu)),
        lambda z, mu: np.exp(_compute_invgauss_log_tail(-1, z, mu)),
        partial(_compute_invgauss_log_tail, 1),
        partial(_compute_invgauss_log_tail, -1),
        low=0,
        excludes_low=True,
    ),
    "uniform": Family(
        lambda z: 0.0 * z, lambda z: z, lambda z: 1 - z, quantile=lambda p, q: p, low=0, high=1
    ),
    "beta": _make_from_beta(
        lambda z, a, b: (
            -compute_positive_betaln(a, b),
            make_power(z, a - 1),
            _make_complement_power(z, b - 1),
        ),
        lambda z, a, b: (a, b, z, 1 - z),
        high=1,
    ),
    "betaprime": _make_from_beta(
        lambda z, a, b: (
            -compute_positive_betaln(a, b) - (a + b) * np.log1p(z),
            make_power(z, a - 1),
        ),
        lambda z, a, b: (a, b, np.where(z < 1, z / (1 + z), 1 / (1 + 1 / z)), 1 / (1 + z)),
        excludes_low=True,
    ),
}
_DISCRETE_FAMILIES = {
    "poisson": Family(
        lambda k, mu: (-mu - gammaln(k + 1), make_power(mu, k)),
        lambda k, mu: gammaincc(k + 1, mu),
        lambda k, mu: gammainc(k + 1, mu),
        low=0,
        accepts_shapes=lambda mu: mu >= 0,
    ),
    "bernoulli": Family(
        lambda k, p: (0.0, make_power(p, k), _make_complement_power(p, 1 - k)),
        lambda k, p: 1 - p + 0 * k,
        lambda k, p: p + 0 * k,
        low=0,
        high=1,
        accepts_shapes=_is_probability,
    ),
    "binom": _make_from_beta(
        lambda k, n, p: (
            _compute_log_choose(n, k),
            make_power(p, k),
            _make_complement_power(p, n - k),
        ),
        lambda k, n, p: (n - k, k + 1, 1 - p, p),
        high=lambda n, p: n,
        accepts_shapes=lambda n, p: _is_count(n) & _is_probability(p),
    ),
    "nbinom": _make_from_beta(
        lambda k, n, p: (
            _compute_log_multichoose(n, k) + n * np.log(p),
            _make_complement_power(p, k),
        ),
        lambda k, n, p: (n, k + 1, p, 1 - p),
        accepts_shapes=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "geom": Family(
        lambda k, p: (np.log(p), _make_complement_power(p, k - 1)),
        lambda k, p: np.where(p < 0.5, -np.expm1(k * np.log1p(-p)), 1 - (1 - p) ** k),
        lambda k, p: np.where(p < 0.5, np.exp(k * np.log1p(-p)), (1 - p) ** k),
        logsf=lambda k, p: k * np.log1p(-p),
        low=1,
        accepts_shapes=lambda p: (p > 0) & (p <= 1),
    ),
    "logser": Family(
        lambda k, p: k * np.log(p) - np.log(k) - np.log(-np.log1p(-p)),
        low=1,
        accepts_shapes=lambda p: (p > 0) & (p < 1),
    ),
    "betabinom": Family(
        lambda k, n, a, b: _compute_log_choose(n, k) + _compute_log_beta_ratio(a, b, k, n - k),
        low=0,
        high=lambda n, a, b: n,
        accepts_shapes=lambda n, a, b: _is_count(n) & (a > 0) & (b > 0),
    ),
    "betanbinom": Family(
        lambda k, n, a, b: _compute_log_multichoose(n, k) + _compute_log_beta_ratio(a, b, n, k),
        low=0,
        accepts_shapes=lambda n, a, b: _is_count(n) & (a > 0) & (b > 0),
    ),
}
FAMILIES = _CONTINUOUS_FAMILIES | _DISCRETE_FAMILIES
