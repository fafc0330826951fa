"""The functions of `scipy.special` that are compositions of operations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import scipy.special

from fastgd.compiler.frontend.library.complex_numbers import make_complex
from fastgd.compiler.frontend.library.elementwise import as_float, convert_to_floats, where
from fastgd.compiler.frontend.library.registration import check_argument, register
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    Tracer,
    apply_elementwise,
    apply_unary,
    as_tracers,
    find_tape,
)
from fastgd.kernels.model.expression import evaluate_polynomial
from fastgd.runtime.ir_special import STIRLING_COEFFICIENTS

# From this argument on, four terms of Stirling's series have full precision.
_STIRLING_START = 30
# Below this magnitude of u, f(u) / u is a series, because the quotient's derivatives cancel.
_SERIES_LIMIT, _SERIES_TERM_COUNT = 0.03, 11
_LAMBERT_STEP_COUNT = 4


def call_special(name: str, *operands: Any) -> Any:
    """Call `scipy.special.<name>`. Without a tracer in `operands`, SciPy computes it once."""
    if find_tape(operands):
        return TRACED_FUNCTIONS[name](*operands)
    return getattr(scipy.special, name)(*operands)


def multiply_strong_zero(a: Any, b: Any) -> Any:
    """Return a * b, but 0 where either is 0, even if the other is not finite."""
    if find_tape([a, b]):
        return apply_elementwise("scaled", a, b)
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def divide_log1p(c: Any, x: Any) -> Any:
    """Return log1p(c x) / c, which is smooth through c = 0. c x is clipped below at -1."""
    u = multiply_strong_zero(c, x)
    series = evaluate_polynomial(-u, [1 / (k + 1) for k in range(_SERIES_TERM_COUNT)])
    return np.where(abs(u) < _SERIES_LIMIT, x * series, np.log1p(np.where(u < -1, -1.0, u)) / c)


def divide_expm1(c: Any, x: Any) -> Any:
    """Return expm1(c x) / c, which is smooth through c = 0."""
    u = multiply_strong_zero(c, x)
    series = evaluate_polynomial(u, [1 / math.factorial(k + 1) for k in range(_SERIES_TERM_COUNT)])
    return np.where(abs(u) < _SERIES_LIMIT, x * series, np.expm1(u) / c)


def _compute_stirling_remainder(x: Any) -> Any:
    inverse = 1 / x
    return inverse * evaluate_polynomial(inverse * inverse, STIRLING_COEFFICIENTS[:4])


@np.errstate(all="ignore")
def compute_log_gamma_ratio(x: Any, shift: Any) -> Any:
    """Return gammaln(x + shift) - gammaln(x), without cancellation for a large x."""
    total = x + shift
    asymptotic = (
        (total - 0.5) * np.log1p(shift * (1 / x))
        + shift * (np.log(x) - 1)
        + (_compute_stirling_remainder(total) - _compute_stirling_remainder(x))
    )
    direct = call_special("gammaln", total) - call_special("gammaln", x)
    return np.where(np.minimum(x, total) > _STIRLING_START, asymptotic, direct)


def _has_cancelling_poles(a: Tracer, b: Tracer) -> Tracer:
    """Return whether a + b and one of a and b are poles of gamma, which leaves beta finite."""
    return (np.floor(a) == a) & (np.floor(b) == b) & _is_gamma_pole(a + b) & (np.maximum(a, b) > 0)


def _compute_regular_betaln(a: Tracer, b: Tracer) -> Tracer:
    large, small = where(a > b, a, b), where(a > b, b, a)
    return apply_unary("gammaln", small) - compute_log_gamma_ratio(large, small)


def _compute_betaln(a: Tracer, b: Tracer) -> Tracer:
    is_cancelling = _has_cancelling_poles(a, b)
    a, b = where(is_cancelling, np.maximum(a, b), a), where(is_cancelling, 1 - a - b, b)
    return where(_is_gamma_pole(a) | _is_gamma_pole(b), math.inf, _compute_regular_betaln(a, b))


def _is_gamma_pole(x: Tracer) -> Tracer:
    return (x <= 0) & (np.floor(x) == x)


def _compute_parity_sign(k: Any) -> Tracer:
    """Return (-1)^k for an integer k."""
    return 1 - 2 * (k - 2 * np.floor(k / 2))


def _compute_sin_pi(x: Tracer) -> Tracer:
    """Return sin(pi x) / pi, which is exactly 0 at the integers."""
    nearest = np.rint(x)
    return _compute_parity_sign(nearest) * np.sin(math.pi * (x - nearest)) / math.pi


def _compute_gammasgn(x: Tracer) -> Tracer:
    sign = where(x >= 0, np.copysign(1.0, x), _compute_parity_sign(np.floor(x)))
    return where((x < 0) & _is_gamma_pole(x), math.nan, sign)


def _compute_signed_beta(a: Tracer, b: Tracer) -> Tracer:
    """Return beta(a, b), where neither a, b nor a + b is a pole of gamma."""
    sign = _compute_gammasgn(a) * _compute_gammasgn(b) * _compute_gammasgn(a + b)
    return sign * np.exp(_compute_regular_betaln(a, b))


def _compute_beta(a: Tracer, b: Tracer) -> Tracer:
    direct = apply_unary("gamma", a) * (apply_unary("gamma", b) * apply_unary("rgamma", a + b))
    regular = where(_is_gamma_pole(a + b), direct, _compute_signed_beta(a, b))
    sign = where(_has_cancelling_poles(a, b), _compute_parity_sign(np.maximum(a, b)), 1.0)
    at_pole = sign * np.exp(_compute_betaln(a, b))
    return where(_is_gamma_pole(a) | _is_gamma_pole(b), at_pole, regular)


def _compute_binom(n: Tracer, k: Tracer) -> Tracer:
    """The roots are where k or n - k is a negative integer, and are those of a sine."""
    small = where(k < n - k, k, n - k)
    reflected = _compute_signed_beta(n + 1, -small) * _compute_sin_pi(small + 1)
    direct = 1 / ((n + 1) * _compute_signed_beta(small + 1, n - small + 1))
    other_root = (
        apply_unary("gamma", n + 1)
        * apply_unary("rgamma", k + 1)
        * apply_unary("rgamma", n - k + 1)
    )
    result = where(small < -0.5, reflected, direct)
    result = where(_is_gamma_pole(n - small + 1), other_root, result)
    return where(_is_gamma_pole(n + 1), math.nan, result)


def _make_weighted_log(logarithm: np.ufunc) -> Callable[[Any, Any], Tracer]:
    """The logarithm is a step of its own, so that it is computed once for a scalar or for data."""

    def multiply_log(x: Any, y: Any) -> Tracer:
        with np.errstate(all="ignore"):
            logs = logarithm(as_tracers(y)[0] if find_tape([y]) else y)
        if find_tape([y]) or not np.isfinite(logs).all():
            return apply_elementwise("multiply_log", x, logs, y)
        return TRACED_FUNCTIONS["multiply"](x, logs)

    return multiply_log


def _compute_logit(p: Tracer) -> Tracer:
    return where(p < 0.25, np.log(p / (1 - p)), np.log1p((2 * p - 1) / (1 - p)))


def _compute_rel_entr(x: Tracer, y: Tracer) -> Tracer:
    is_near = (x < 2 * y) & (y < 2 * x)
    log_ratio = where(is_near, np.log1p((x - y) / y), np.log(x) - np.log(y))
    # Where x is 0, the derivative in x is -inf and that in y is 0.
    value = where(x == 0, call_special("xlogy", x, x) - call_special("xlogy", x, y), x * log_ratio)
    return where(((x < 0) & (y == y)) | ((y < 0) & (x == x)), math.inf, value)


def _compute_kl_div(x: Tracer, y: Tracer) -> Tracer:
    entropy = _compute_rel_entr(x, y)
    return where(entropy == math.inf, math.inf, entropy - (x - y))


def _compute_huber(delta: Tracer, r: Tracer) -> Tracer:
    value = where(abs(r) <= delta, 0.5 * r**2, delta * (abs(r) - 0.5 * delta))
    return where(delta < 0, math.inf, value)


def _compute_pseudo_huber(delta: Tracer, r: Tracer) -> Tracer:
    radius = np.hypot(delta, r)
    excess = where(abs(r) < delta, r * (r / (radius + delta)), radius - delta)
    return where(delta < 0, math.inf, multiply_strong_zero(delta, excess))


def _make_boxcox(logarithm: np.ufunc) -> Callable[[Any, Any], Tracer]:
    """Only `lmbda` is converted to a tracer, so that logarithms of data are computed once."""
    return np.errstate(all="ignore")(
        lambda x, lmbda: divide_expm1(as_float(as_tracers(lmbda, x)[0]), logarithm(x))
    )


def _compute_log_inverse_boxcox(y: Tracer, lmbda: Tracer) -> Tracer:
    return where(lmbda * y < -1, math.nan, divide_log1p(lmbda, y))


def _compute_polygamma(n: Any, x: Any) -> Tracer:
    tape = find_tape([n, x])
    if find_tape([n]) or np.ndim(n) or n < 0 or n % 1:
        raise tape.make_trace_error(f"it calls polygamma with {n=}, not a fixed integer >= 0")
    x = as_float(as_tracers(x)[0])
    return (
        apply_unary(("psi", "trigamma")[int(n)], x)
        if n < 2
        else apply_elementwise("polygamma", float(n), x)
    )


def _compute_multigammaln(a: Any, d: int) -> Tracer:
    (a,) = as_tracers(a)
    total = sum(apply_unary("gammaln", a - j / 2) for j in range(d))
    return where(a <= (d - 1) / 2, math.nan, total + d * (d - 1) / 4 * math.log(math.pi))


@register("scipy.special.lambertw")
def _compute_lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Any:
    """Return the principal branch. Below -1/e, where it is not real, the result is NaN."""
    check_argument("k", k, is_supported=not find_tape([k]) and not np.ndim(k) and k == 0)
    z = as_float(as_tracers(z)[0])
    constant = apply_unary("detached", z)
    p, log = np.sqrt(2 * (math.e * constant + 1)), np.log1p(constant)
    if not z.tape.is_batch and np.any(z < -1 / math.e):
        raise z.tape.make_trace_error("it calls lambertw with z < -1/e, where it is not real")
    w = where(constant < -0.25, p - p**2 / 3 - 1, log * (1 - np.log1p(log) / (2 + log)))
    # Newton's method. Its last two steps carry the first three derivatives.
    for target in [constant] * _LAMBERT_STEP_COUNT + [z, z]:
        w = w - (w - target * np.exp(-w)) / (1 + w)
    return make_complex(w, np.zeros(w.shape, w.dtype))


def compute_positive_betaln(a: Any, b: Any) -> Any:
    """Return betaln(a, b) for positive operands, without the steps that handle its poles."""
    if find_tape([a, b]):
        return _compute_regular_betaln(*as_tracers(a, b))
    return scipy.special.betaln(a, b)


_COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "logit": _compute_logit,
    "scipy.special.softplus": lambda x: -apply_unary("log_expit", -x),
    "ndtr": lambda x: 0.5 * apply_unary("erfc", x * -math.sqrt(0.5)),
    "erfcinv": lambda x: apply_unary("ndtri", x / 2) * -math.sqrt(0.5),
    "gammasgn": _compute_gammasgn,
    "loggamma": lambda x: where(x < 0, math.nan, apply_unary("gammaln", x)),
    "betaln": _compute_betaln,
    "beta": _compute_beta,
    "binom": _compute_binom,
    "entr": lambda x: where(x < 0, -math.inf, -call_special("xlogy", x, x)),
    "rel_entr": _compute_rel_entr,
    "kl_div": _compute_kl_div,
    "exprel": lambda x: where(x == math.inf, math.inf, divide_expm1(x, 1.0)),
    "huber": _compute_huber,
    "pseudo_huber": _compute_pseudo_huber,
    "inv_boxcox": lambda y, lmbda: np.exp(_compute_log_inverse_boxcox(y, lmbda)),
    "inv_boxcox1p": lambda y, lmbda: np.expm1(_compute_log_inverse_boxcox(y, lmbda)),
    "chdtr": lambda df, x: call_special("gammainc", df / 2, x / 2),
    "chdtrc": lambda df, x: call_special("gammaincc", df / 2, x / 2),
}
TRACED_FUNCTIONS |= {name: convert_to_floats(function) for name, function in _COMPOSITIONS.items()}
TRACED_FUNCTIONS |= {
    "xlogy": _make_weighted_log(np.log),
    "xlog1py": _make_weighted_log(np.log1p),
    "boxcox": _make_boxcox(np.log),
    "boxcox1p": _make_boxcox(np.log1p),
    "scipy.special.polygamma": _compute_polygamma,
    "scipy.special.multigammaln": _compute_multigammaln,
}
