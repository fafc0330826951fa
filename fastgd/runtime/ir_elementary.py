"""The elementary functions on `IRValue`s, accurate to a few ulp over their whole domains."""

import math
from decimal import Decimal

import numpy as np

from fastgd.runtime import elementary
from fastgd.runtime.approximations import EXP_COEFFICIENTS, TANH_RATIONAL
from fastgd.runtime.elementary import FloatEmitter
from fastgd.runtime.ir_math import (
    Emit,
    IRValue,
    compute_in_double,
    replace_rare_lanes,
    wrap_c_function,
)

# A number as the unevaluated sum of a high and a low part, with about twice the precision.
type ExtendedValue = tuple[IRValue, IRValue]

# Split into three parts for Cody-Waite range reduction, which is accurate up to `_MAX_ANGLE`.
_HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33
_MAX_ANGLE = 1e14
_DENORMAL_SHIFT = 54


def _split_constant(constant: Decimal, template: IRValue) -> ExtendedValue:
    high = float(template.format.dtype.type(float(constant)))
    return template.coerce_operand(high), template.coerce_operand(float(constant - Decimal(high)))


def _multiply_extended(x: IRValue, high: IRValue, low: IRValue) -> ExtendedValue:
    product = x * high
    return product, x.call_intrinsic("fma", high, -product) + x * low


def emit_exp(x: IRValue, low_part: IRValue | None = None) -> IRValue:
    """Emit exp(x + low_part) = 2^n exp(r), with |r| <= ln(2) / 2.

    2^n is applied as two factors, so that the product overflows and underflows where exp does.
    """
    builder, emitter, float_format = x.builder, FloatEmitter(x.builder, x.raw), x.format
    double_bias = 2 * (np.finfo(float_format.dtype).maxexp - 1)
    limit, offset = double_bias * math.log(2), float_format.rounding_constant + double_bias
    r = x.clip_to(-limit, limit)
    rounded = r * (1 / math.log(2)) + offset
    n = rounded - offset
    for ln2_part in float_format.ln2:
        r = n * -ln2_part + r
    if low_part is not None:
        r = r + x.coerce_operand(0).replace_where(abs(x) < limit, low_part)
    coefficients = EXP_COEFFICIENTS[float_format.dtype.itemsize]
    if x.is_float32:
        result = r.emit_horner([1, 1, *coefficients])
    else:
        result = 1 + (r + r * r * r.emit_polynomial(coefficients))
    bits = builder.bitcast(rounded.raw, emitter.integer_type)
    half = builder.lshr(bits, emitter.make_constant(1))
    for biased_exponent in half, builder.sub(bits, half):
        factor = builder.shl(biased_exponent, emitter.make_constant(float_format.fraction_bits))
        result = result * x.wrap_raw(builder.bitcast(factor, emitter.real_type))
    return result


def make_exponential(base: int) -> Emit:
    """Return the emitter of `base` ** x."""
    return lambda x: emit_exp(*_multiply_extended(x, *_split_constant(Decimal(base).ln(), x)))


def emit_expm1(x: IRValue) -> IRValue:
    series = x + x * x * x.emit_polynomial(EXP_COEFFICIENTS[x.format.dtype.itemsize])
    return (emit_exp(x) - 1).replace_where(abs(x) < 0.35, series)


def _normalize_denormal(x: IRValue) -> tuple[IRValue, IRValue]:
    """Return a normal number and a shift, such that x = normal * 2^shift."""
    is_denormal = x < np.finfo(x.format.dtype).tiny
    return (
        x.replace_where(is_denormal, x * 2.0**_DENORMAL_SHIFT),
        x.coerce_operand(0).replace_where(is_denormal, -_DENORMAL_SHIFT),
    )


def _apply_log_limits(result: IRValue, x: IRValue) -> IRValue:
    """Correct `result`, a logarithm of `x`, where `x` is not positive and finite."""
    invalid = x.coerce_operand(math.nan).replace_where(x.equals(0), -math.inf)
    return invalid.replace_where(x > 0, x.replace_where(x < math.inf, result))


def emit_log(x: IRValue) -> IRValue:
    normal, shift = _normalize_denormal(x)
    result = x.wrap_raw(elementary.emit_log(x.builder, normal.raw)) + shift * math.log(2)
    return _apply_log_limits(result, x)


def _emit_extended_log(x: IRValue) -> ExtendedValue:
    """Emit log(2^n (1 + f)) = n ln(2) + 2 atanh(s / 2), with s = 2 f / (2 + f).

    `x` must be positive and finite.
    """
    normal, shift = _normalize_denormal(x)
    n, mantissa = map(x.wrap_raw, elementary.split_exponent(x.builder, normal.raw))
    n, f = n + shift, mantissa - 1
    inverse = 1 / (2 + f)
    s = x.wrap_raw(x.builder.fmul((f + f).raw, inverse.raw))  # Rounded once, and never fused.
    s_error, square = (-s).call_intrinsic("fma", f, 2 * (f - s)) * inverse, s * s
    coefficients = [1 / ((2 * k + 1) * 4**k) for k in range(1, x.format.log_term_count + 1)]
    tail = s * square * square.emit_polynomial(coefficients) + s_error * (1 + 0.25 * square)
    ln2_high, ln2_low = x.format.ln2
    head = n * ln2_high + s
    tail = tail + ((n * ln2_high - head) + s) + n * ln2_low
    total = head + tail
    return total, (head - total) + tail


def make_logarithm(base: int) -> Emit:
    """Return the emitter of the logarithm to `base`, which is exact at the powers of `base`."""

    def emit_logarithm(x: IRValue) -> IRValue:
        high, low = _emit_extended_log(x)
        factor_high, factor_low = _split_constant(1 / Decimal(base).ln(), x)
        result = high.call_intrinsic("fma", factor_high, high * factor_low + low * factor_high)
        return _apply_log_limits(result, x)

    return emit_logarithm


def emit_log1p(x: IRValue) -> IRValue:
    one_plus_x = 1 + x
    rounding_error = (x - (one_plus_x - 1)) / one_plus_x
    return emit_log(one_plus_x) + rounding_error.replace_where(rounding_error.is_nan(), 0)


def emit_power(base: IRValue, exponent: IRValue) -> IRValue:
    builder, absolute_base, half_exponent = base.builder, abs(base), 0.5 * exponent
    high, low = _emit_extended_log(absolute_base)
    magnitude = emit_exp(*_multiply_extended(exponent, _apply_log_limits(high, absolute_base), low))
    magnitude = magnitude.replace_where(builder.or_(exponent.equals(0), absolute_base.equals(1)), 1)
    is_odd = (half_exponent - half_exponent.call_intrinsic("floor")).equals(0.5)
    is_integer = exponent.call_intrinsic("floor").equals(exponent)
    is_invalid = builder.and_(builder.and_(base < 0, base > -math.inf), builder.not_(is_integer))
    signed = magnitude.replace_where(is_odd, magnitude.call_intrinsic("copysign", base))
    return signed.replace_where(is_invalid, math.nan)


def emit_saturating_rational(
    x: IRValue, rational: tuple[list[float], list[float]], limit: float
) -> IRValue:
    """Emit x P(x^2) / Q(x^2), clipped to [-1, 1]. The quotient must exceed 1 at `limit`."""
    x = x.clip_to(-limit, limit)
    numerator, denominator = map((x * x).emit_horner, rational)
    return (x * numerator / denominator).clip_to(-1, 1)


def emit_tanh(x: IRValue) -> IRValue:
    if x.is_float32:
        return emit_saturating_rational(x, TANH_RATIONAL, 12)
    exp_minus_one = emit_expm1(-2 * abs(x))
    return (exp_minus_one / (exp_minus_one + 2)).call_intrinsic("copysign", x)


def emit_log_expit(x: IRValue) -> IRValue:
    """Emit min(x, 0) - log1p(exp(-|x|)). The argument of the logarithm is in [1, 2] or NaN."""
    exponential = emit_exp(-abs(x))
    total = 1 + exponential
    log_total = x.wrap_raw(elementary.emit_log(x.builder, total.raw))
    return x.replace_where(x > 0, 0) - (log_total + (exponential - (total - 1)) / total)


def emit_logaddexp(a: IRValue, b: IRValue) -> IRValue:
    distance = abs(a - b).replace_where(a.equals(b), 0)  # Equal infinities have no difference.
    return a.replace_where(a < b, b) - emit_log_expit(distance)


def emit_sine_and_cosine(x: IRValue) -> tuple[IRValue, IRValue]:
    """Emit sin(x) and cos(x), for a float64 with |x| <= `_MAX_ANGLE`."""
    rounded = x * (2 / math.pi) + x.format.rounding_constant
    quadrant_count, r = rounded - x.format.rounding_constant, x
    for half_pi_part in _HALF_PI:
        r = quadrant_count.call_intrinsic("fma", -half_pi_part, r)
    square = r * r
    sine_series = r + r * square * square.emit_polynomial(
        [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]
    )
    cosine_series = 1 + square * square.emit_polynomial(
        [(-1) ** k / math.factorial(2 * k) for k in range(1, 9)]
    )

    def select_series(quadrant: IRValue) -> IRValue:
        result = sine_series.replace_where(quadrant.test_bit(0), cosine_series)
        return result.replace_where(quadrant.test_bit(1), -result)

    return select_series(rounded), select_series(rounded + 1)


def make_trigonometric(name: str, combine: Emit) -> Emit:
    """Return the emitter of `combine(sin(x), cos(x))`. The C function `name` takes huge angles."""

    def emit_trigonometric(x: IRValue) -> IRValue:
        result = combine(*emit_sine_and_cosine(x))
        return replace_rare_lanes(result, abs(x) > _MAX_ANGLE, name, wrap_c_function(name), x)

    return compute_in_double(emit_trigonometric)


def emit_hypot(a: IRValue, b: IRValue) -> IRValue:
    a, b = abs(a), abs(b)
    large, small = a.replace_where(a < b, b), b.replace_where(a < b, a)
    ratio = (small / large).replace_where(small.equals(0), 0)
    is_infinite = a.builder.or_(a.equals(math.inf), b.equals(math.inf))
    return (large * (1 + ratio * ratio).call_intrinsic("sqrt")).replace_where(is_infinite, math.inf)


def emit_fmod(a: IRValue, b: IRValue) -> IRValue:
    """Emit the exact remainder of the truncated division."""
    builder, quotient = a.builder, (abs(a) / abs(b)).call_intrinsic("floor")
    result = (-quotient).call_intrinsic("fma", abs(b), abs(a))
    # The quotient is 1 too large if it was rounded up to an integer.
    result = result.replace_where(result < 0, result + abs(b)).call_intrinsic("copysign", a)
    is_rare = builder.or_(quotient > 2.0**a.format.fraction_bits, abs(b).equals(math.inf))
    return replace_rare_lanes(result, is_rare, "fmod", wrap_c_function("fmod"), a, b)


def emit_divmod(a: IRValue, b: IRValue) -> tuple[IRValue, IRValue]:
    """Emit the floored quotient and its remainder, with the roundings of `np.divmod`."""
    builder, remainder = a.builder, emit_fmod(a, b)
    quotient = (a - remainder) / b
    signs_differ = builder.select(b < 0, remainder > 0, remainder < 0)
    quotient = quotient.replace_where(signs_differ, quotient - 1)
    floor = quotient.call_intrinsic("floor")
    return (
        floor.replace_where(quotient - floor > 0.5, floor + 1)
        .replace_where(b.equals(0), math.inf)
        .replace_where((a / b).is_nan(), math.nan)
        .call_intrinsic("copysign", a / b),
        remainder.replace_where(signs_differ, remainder + b).call_intrinsic("copysign", b),
    )
