"""The gamma, error and Faddeeva functions on `IRValue`s."""

import functools
import math

import numpy as np

from fastgd.runtime.approximations import (
    ERF_COEFFICIENTS,
    ERF_RATIONAL,
    ERFCX_COEFFICIENTS,
    GAMMALN_COEFFICIENTS,
)
from fastgd.runtime.complex_pair import ComplexPair
from fastgd.runtime.ir_elementary import (
    emit_exp,
    emit_log,
    emit_saturating_rational,
    emit_sine_and_cosine,
)
from fastgd.runtime.ir_math import (
    Emit,
    IRValue,
    apply_per_lane,
    compute_in_double,
    outline_emitter,
    replace_rare_lanes,
    wrap_c_function,
)

_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6  # B2, B4 and so on.
# The series of gammaln(z) - Stirling's formula, divided by 1 / z, in 1 / z^2.
STIRLING_COEFFICIENTS = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
# Stirling's series reaches full precision for arguments from this value on.
_STIRLING_THRESHOLD = 10
_ZETA_TERM_COUNT = 20
_FADDEEVA_TERM_COUNT = 40
_FADDEEVA_SCALE = math.sqrt(_FADDEEVA_TERM_COUNT / math.sqrt(2))


def _shift_for_stirling(x: IRValue) -> tuple[IRValue, IRValue, IRValue, IRValue]:
    """Reflect x <= 0 to z = 1 - x, and shift z into the range of Stirling's series.

    Return the shifted z, the rising factorial z (z + 1) ... of the shift, and its two derivatives.
    """
    z = x.replace_where(x <= 0, 1 - x)
    product, first, second = z, z.coerce_operand(1), z.coerce_operand(0)
    for step in range(1, _STIRLING_THRESHOLD):
        factor = z + step
        product, first, second = (
            product * factor,
            first * factor + product,
            second * factor + 2 * first,
        )
    is_large = z > _STIRLING_THRESHOLD
    return (
        (z + _STIRLING_THRESHOLD).replace_where(is_large, z),
        product.replace_where(is_large, 1),
        first.replace_where(is_large, 0),
        second.replace_where(is_large, 0),
    )


def _make_reflection_term(name: str, combine: Emit) -> Emit:
    """Return the emitter of `combine(sin(pi x), cos(pi x))` for x <= 0, and of 1 for other x.

    The sine and cosine may both have the wrong sign.
    """

    def emit_term(x: IRValue) -> IRValue:
        return combine(*emit_sine_and_cosine(math.pi * (x - x.call_intrinsic("rint"))))

    return lambda x: replace_rare_lanes(x.coerce_operand(1), x <= 0, name, emit_term, x)


_emit_sine_term = _make_reflection_term("sine_term", lambda sine, _: abs(sine) / math.pi)
_emit_cotangent_term = _make_reflection_term(
    "cotangent_term",
    lambda sine, cosine: (math.pi * cosine / sine).replace_where(sine.equals(0), math.nan),
)


def _emit_positive_gammaln(z: IRValue) -> IRValue:
    """Emit Stirling's series for a large z, and reduce any other z to [1.5, 2.5] by recurrence."""
    product = z.replace_where(z < 0.5, z * (z + 1)).replace_where(z > 1.5, 1)
    for step in range(1, _STIRLING_THRESHOLD - 1):
        product = product * z.coerce_operand(1).replace_where(z > step + 1.5, z - step)
    is_large, inverse = z > _STIRLING_THRESHOLD, 1 / z
    logarithm = emit_log(product.replace_where(is_large, z))
    series = inverse * (inverse * inverse).emit_polynomial(STIRLING_COEFFICIENTS)
    stirling_value = (z - 0.5) * (logarithm - 1) + ((math.log(math.tau) - 1) / 2 + series)
    t = (z - (z - 0.5).call_intrinsic("ceil")).replace_where(z.equals(0.5), -0.5)
    reduced_value = t * t.emit_polynomial(GAMMALN_COEFFICIENTS)
    small_value = reduced_value + (-logarithm).replace_where(z > 1.5, logarithm)
    return small_value.replace_where(is_large, stirling_value)


def _emit_reflected_gammaln(x: IRValue) -> IRValue:
    sine_term = _emit_sine_term(x)
    result = -emit_log(sine_term) - _emit_positive_gammaln(1 - x)
    return result.replace_where(sine_term.equals(0), math.inf).replace_where(x.equals(-math.inf), x)


@compute_in_double
@outline_emitter
def emit_gammaln(x: IRValue) -> IRValue:
    result = _emit_positive_gammaln(x)
    return replace_rare_lanes(result, x <= 0, "gammaln", _emit_reflected_gammaln, x)


@compute_in_double
@outline_emitter
def emit_digamma(x: IRValue) -> IRValue:
    z, product, first, _ = _shift_for_stirling(x)
    coefficients, inverse = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)], 1 / z
    series = inverse * (0.5 + inverse * (inverse * inverse).emit_polynomial(coefficients))
    value = emit_log(z) - series - first / product
    reflected = value - _emit_cotangent_term(x)
    return value.replace_where(x < 0, reflected).replace_where(x.equals(0), -1 / x)


@compute_in_double
@outline_emitter
def emit_trigamma(x: IRValue) -> IRValue:
    z, product, first, second = _shift_for_stirling(x)
    inverse, ratio = 1 / z, first / product
    series = inverse * (0.5 + inverse * (inverse * inverse).emit_polynomial([*_BERNOULLI]))
    value = inverse * (1 + series) + (ratio * first - second) / product
    cosecant = 1 / _emit_sine_term(x)
    return value.replace_where(x <= 0, cosecant * cosecant - value)


@outline_emitter
def _emit_hurwitz_zeta(s: IRValue, x: IRValue) -> IRValue:
    """Emit the sum of (x + k)^-s over k >= 0, for x > 0, by the Euler-Maclaurin formula."""
    emit_power = wrap_c_function("pow")
    z = x + _ZETA_TERM_COUNT
    tail, factor = x.coerce_operand(0.5), s / z
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * ((s + (2 * k - 1)) / z) * ((s + 2 * k) / z)
    total = emit_power(z, 1 - s) / (s - 1) + emit_power(z, -s) * tail
    for k in reversed(range(_ZETA_TERM_COUNT)):
        total = total + emit_power(x + k, -s)
    return total


@apply_per_lane
@outline_emitter
def emit_polygamma(order: IRValue, x: IRValue) -> IRValue:
    """Emit (-1)^(order + 1) order! zeta(order + 1, x), for an integer `order` >= 1."""
    s, fraction = order + 1, x - x.call_intrinsic("floor")
    sign = wrap_c_function("pow")(x.coerce_operand(-1), s)
    zeta = _emit_hurwitz_zeta(s, x.replace_where(x <= 0, fraction))
    factor = sign * wrap_c_function("tgamma")(s)
    with x.builder.if_then(x < 0):
        negative_terms = _emit_hurwitz_zeta(s, 1 - fraction) - _emit_hurwitz_zeta(s, 1 - x)
        x.builder.ret((factor * (zeta + sign * negative_terms)).raw)
    return factor * zeta


def _emit_small_erf(x: IRValue) -> IRValue:
    return x * (x * x).emit_polynomial(ERF_COEFFICIENTS[x.format.dtype.itemsize])


def _emit_positive_erfcx(x: IRValue) -> IRValue:
    inverse = 1 / (x + 3)
    t = 1 - 6 * inverse
    return inverse * t.emit_polynomial(ERFCX_COEFFICIENTS[x.format.dtype.itemsize])


def _emit_exp_of_square(x: IRValue, factor: float) -> IRValue:
    """Emit exp(factor x^2) without the rounding error of x^2. `factor` is a power of 2."""
    square = x * x
    return emit_exp(factor * square, factor * x.call_intrinsic("fma", x, -square))


def _emit_erfc_tail(x: IRValue) -> IRValue:
    """Emit erfc(|x|)."""
    return _emit_positive_erfcx(abs(x)) * _emit_exp_of_square(x, -1)


def emit_erf(x: IRValue) -> IRValue:
    if x.is_float32:
        return emit_saturating_rational(x, ERF_RATIONAL, 5)
    result = (1 - _emit_erfc_tail(x)).call_intrinsic("copysign", x)
    return result.replace_where(abs(x) < 0.5, _emit_small_erf(x))


def emit_erfc(x: IRValue) -> IRValue:
    tail = _emit_erfc_tail(x)
    return tail.replace_where(x < 0, 2 - tail).replace_where(abs(x) < 0.5, 1 - _emit_small_erf(x))


def emit_erfcx(x: IRValue) -> IRValue:
    result = _emit_positive_erfcx(abs(x))
    return result.replace_where(x < 0, 2 * _emit_exp_of_square(x, 1) - result)


def emit_log_ndtr(x: IRValue) -> IRValue:
    scaled_tail, is_negative = 0.5 * _emit_positive_erfcx(abs(x) * math.sqrt(0.5)), x < 0
    tail = scaled_tail * _emit_exp_of_square(x, -0.5)
    # One logarithm serves both signs. The correction makes log(1 - tail) into log1p(-tail).
    complement = 1 - tail
    correction = ((1 - complement) - tail) / complement
    logarithm = emit_log(complement.replace_where(is_negative, scaled_tail))
    return logarithm + correction.replace_where(is_negative, -0.5 * x * x)


@functools.cache
def _compute_faddeeva_coefficients() -> list[float]:
    """Return the coefficients of Weideman's rational approximation, in descending order."""
    sample_count = 4 * _FADDEEVA_TERM_COUNT
    t = _FADDEEVA_SCALE * np.tan(np.pi * np.fft.fftfreq(sample_count))
    spectrum = np.fft.fft(np.exp(-(t**2)) * (_FADDEEVA_SCALE**2 + t**2)).real / sample_count
    return [*map(float, spectrum[_FADDEEVA_TERM_COUNT:0:-1])]


@compute_in_double
@outline_emitter
def emit_voigt_dispersion(x: IRValue, sigma: IRValue, gamma: IRValue) -> IRValue:
    """Emit the imaginary part of the complex function whose real part is `voigt_profile`.

    That is w(z) / (sigma sqrt(2 pi)), with z = (x + i gamma) / (sigma sqrt(2)). The approximation
    of Faddeeva's w holds for Im(z) >= 0, and w(z) = 2 exp(-z^2) - w(-z) gives the rest.
    """
    is_reflected, width = sigma * gamma < 0, sigma * math.sqrt(2)
    sign = x.coerce_operand(1).replace_where(is_reflected, -1)
    inverse = ComplexPair(_FADDEEVA_SCALE * width + sign * gamma, -sign * x).compute_reciprocal()
    t = inverse * (2 * _FADDEEVA_SCALE * width) + -1.0
    series = ComplexPair(x.coerce_operand(0), x.coerce_operand(0))
    for coefficient in _compute_faddeeva_coefficients():
        series = series * t + coefficient
    result = ((series * inverse * (2 * width) + 1 / math.sqrt(math.pi)) * inverse).imag
    u, v = x / width, gamma / width
    gaussian = -emit_exp(v * v - u * u) * emit_sine_and_cosine(2 * u * v)[0] / width
    return result.replace_where(is_reflected, 2 * gaussian - result) / math.sqrt(math.pi)
