"""Special functions that are computed by a quadrature or a series of fixed length."""

import math
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.complex_numbers import COMPLEX_FUNCTIONS, make_complex
from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    check_argument,
    register,
)
from fastgd.compiler.frontend.library.special import call_special
from fastgd.compiler.frontend.tracer import apply_elementwise, apply_unary, as_tracers, find_tape

_NEGLIGIBLE_EXPONENT = 40  # exp(-40) is below float64's rounding error.
_ZERO_SHIFT = 1e-18  # Its square is a normal number in float32.
_NODE_COUNT, _TERM_COUNT, _MEAN_ITERATION_COUNT = 160, 64, 9


def _add_term_axis(*values: Any) -> list[Operand]:
    return [as_float_operand(value)[..., None] for value in values]


def _detach_value(x: Operand) -> Operand:
    return apply_unary("detached", x) if find_tape([x]) else x


def _compute_kve(v: Any, z: Any) -> Operand:
    """Integrate exp(z - z cosh t) cosh(v t) over t > 0, by the trapezoidal rule."""
    v, z = _add_term_axis(v, z)
    end: Operand = 0.0
    for _ in range(4):
        end = 2 * np.arcsinh(np.sqrt((_NEGLIGIBLE_EXPONENT + abs(v) * end) / (2 * z)))
    spacing, nodes = _detach_value(end) / _NODE_COUNT, np.arange(_NODE_COUNT)
    t = spacing * nodes
    terms = np.exp(-2 * z * np.sinh(t / 2) ** 2) * np.cosh(v * t) * np.where(nodes, 1, 0.5)
    return np.where(z == 0, math.inf, spacing * np.sum(terms, -1, keepdims=True))[..., 0]


def _compute_kv(v: Any, z: Any) -> Operand:
    z = as_float_operand(z)
    return np.where(z == math.inf, 0.0, _compute_kve(v, z) * np.exp(-z))


def _compute_ive(v: Any, z: Any) -> Operand:
    """Sum the power series around its largest term. A wide peak is sampled with a stride."""
    v, z = _add_term_axis(v, z)
    is_integer = v == np.floor(v)
    v = np.where(is_integer & (v < 0), -v, v)
    x = np.where(z == 0, z + _ZERO_SHIFT, abs(z))
    peak = _detach_value(np.hypot(v, x) - v) / 2
    stride = np.maximum(np.floor(np.sqrt(peak * (peak + v) / (2 * peak + v + 1e-300)) / 2), 1)
    stride = np.where(peak < _TERM_COUNT / 4, 1.0, stride)
    k = np.floor(np.maximum(peak - stride * _TERM_COUNT / 2, 0)) + stride * np.arange(_TERM_COUNT)
    log_factorials = call_special("gammaln", k + 1) + call_special("gammaln", k + v + 1)
    terms = np.exp((2 * k + v) * np.log(x / 2) - log_factorials - x)
    sign = np.where(z < 0, np.where(is_integer, 1 - 2 * (v % 2), math.nan), 1.0)
    total = np.sum(terms * np.where(v > -1, sign * stride, math.nan), -1, keepdims=True)
    # At 0, the shifted series gives only the derivatives.
    limit = np.where(v < 0, math.inf, np.where(v == 0, 1.0, 0.0))
    return np.where(z == 0, total - _detach_value(total) + limit, total)[..., 0]


@register("exp1")
def _compute_exponential_integral(x: Any) -> Operand:
    """Integrate exp(-x exp(t)) over t > 0, by a Gauss rule."""
    (x,) = _add_term_axis(x)
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    half = _detach_value(np.log1p(_NEGLIGIBLE_EXPONENT / x)) / 2
    terms = np.exp(-x * np.exp(half * (nodes + 1))) * half * weights
    return np.where(x[..., 0] == 0, math.inf, np.sum(terms, -1))


def _compute_elliptic_integrals(m: Any) -> tuple[Operand, Operand]:
    """Return K(m) and E(m) by the arithmetic-geometric mean."""
    a, b, deficit = 1.0, np.sqrt(1 - m), m / 2
    for k in range(_MEAN_ITERATION_COUNT):
        a, b, deficit = (a + b) / 2, np.sqrt(a * b), deficit + 2**k * ((a - b) / 2) ** 2
    first_kind = math.pi / 2 / a
    second_kind = np.where(m == -math.inf, math.inf, first_kind * (1 - deficit))
    return np.where(m == 1, math.inf, first_kind), np.where(m == 1, 1.0, second_kind)


def _compute_dawson_integral(x: Any) -> Operand:
    return np.where(abs(x) == math.inf, 0.0, _compute_faddeeva(x).imag * (math.sqrt(math.pi) / 2))


def _compute_faddeeva(z: Any) -> Any:
    x, y = as_tracers(z.real, z.imag)
    check_argument("z", "Im(z) < 0", is_supported=x.tape.is_batch or np.all(y >= 0))
    scale = np.where(y >= 0, math.sqrt(math.pi), math.nan)
    parts = "voigt_profile", "voigt_dispersion"
    return make_complex(*(apply_elementwise(name, x, math.sqrt(0.5), y) * scale for name in parts))


COMPLEX_FUNCTIONS["wofz"] = register("wofz")(_compute_faddeeva)
_FUNCTIONS: dict[str, Any] = {
    "kve": _compute_kve,
    "kv": _compute_kv,
    "k0": lambda z: _compute_kv(0, z),
    "k1": lambda z: _compute_kv(1, z),
    "ive": _compute_ive,
    "iv": lambda v, z: _compute_ive(v, z) * np.exp(abs(z)),
    "ellipk": lambda m: _compute_elliptic_integrals(m)[0],
    "ellipe": lambda m: _compute_elliptic_integrals(m)[1],
    "dawsn": _compute_dawson_integral,
}
for _name, _function in _FUNCTIONS.items():
    register(_name)(_function)
