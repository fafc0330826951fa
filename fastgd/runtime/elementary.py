"""exp and log for scalars and SIMD vectors. numba's versions call libm once for each lane."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from fastgd.runtime.jit import inlined
from fastgd.runtime.simd import CONTRACT_FLAGS, Real, make_lanewise, where

DOUBLE, SINGLE = ir.DoubleType(), ir.FloatType()


class FloatFormat(NamedTuple):
    """A floating-point format, with the series lengths that reach its full precision."""

    dtype: np.dtype[np.floating]
    exp_term_count: int
    log_term_count: int
    # High and low parts. The trailing zero bits of the high part make its multiples exact.
    ln2: tuple[float, float]

    @property
    def fraction_bits(self) -> int:
        return int(np.finfo(self.dtype).nmant)

    @property
    def rounding_constant(self) -> float:
        """The constant whose addition leaves the nearest integer in the low mantissa bits."""
        return 1.5 * 2.0**self.fraction_bits

    def to_bits(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(f"i{self.dtype.itemsize}"))


_FORMATS = {
    DOUBLE: FloatFormat(np.dtype("f8"), 14, 11, (0.6931471803691238, 1.9082149292705877e-10)),
    SINGLE: FloatFormat(np.dtype("f4"), 8, 5, (0.693359375, -2.1219444005469057e-4)),
}


class FloatEmitter:
    """Emits LLVM arithmetic on values of the same type as `template`."""

    def __init__(self, builder: ir.IRBuilder, template: ir.Value) -> None:
        self.builder = builder
        self.real_type, self.lanes = template.type, getattr(template.type, "count", 0)
        self.format = _FORMATS[getattr(template.type, "element", template.type)]
        scalar_integer_type = ir.IntType(8 * self.format.dtype.itemsize)
        self.integer_type = (
            ir.VectorType(scalar_integer_type, self.lanes) if self.lanes else scalar_integer_type
        )

    def make_constant(self, value: float) -> ir.Value:
        llvm_type = self.integer_type if isinstance(value, int) else self.real_type
        return llvm_type([value] * self.lanes if self.lanes else value)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.builder.fadd(
            self.builder.fmul(a, b, flags=CONTRACT_FLAGS), c, flags=CONTRACT_FLAGS
        )

    def emit_polynomial(self, x: ir.Value, coefficients: list[float]) -> ir.Value:
        """Evaluate a polynomial by Estrin's scheme, with `coefficients` in ascending order.

        Its short dependency chain suits the latency-bound per-sample loop.
        """
        terms = [self.make_constant(coefficient) for coefficient in coefficients]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired = terms[len(terms) // 2 * 2 :]
            terms = [self.multiply_add(high, x, low) for low, high in pairs] + unpaired
            x = self.builder.fmul(x, x)
        return terms[0]


def emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Emit exp(x) = 2^n exp(r), with |r| <= ln(2) / 2."""
    emitter = FloatEmitter(builder, x)
    float_format = emitter.format
    rounded = emitter.multiply_add(
        x,
        emitter.make_constant(1 / math.log(2)),
        emitter.make_constant(float_format.rounding_constant),
    )
    n, r = builder.fsub(rounded, emitter.make_constant(float_format.rounding_constant)), x
    for ln2_part in float_format.ln2:
        r = emitter.multiply_add(n, emitter.make_constant(-ln2_part), r)
    exponent = builder.shl(
        builder.bitcast(rounded, emitter.integer_type),
        emitter.make_constant(float_format.fraction_bits),
    )
    power = builder.bitcast(
        builder.add(exponent, emitter.make_constant(float_format.to_bits(1.0))), emitter.real_type
    )
    series = emitter.emit_polynomial(
        r, [1 / math.factorial(k) for k in range(float_format.exp_term_count)]
    )
    return builder.fmul(series, power)


def split_exponent(builder: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Emit the floats n and m for which x = 2^n m and 1/sqrt(2) <= m < sqrt(2)."""
    emitter = FloatEmitter(builder, x)
    bits = builder.bitcast(x, emitter.integer_type)
    fraction_bits = emitter.make_constant(emitter.format.fraction_bits)
    n = builder.ashr(
        builder.sub(bits, emitter.make_constant(emitter.format.to_bits(0.5**0.5))), fraction_bits
    )
    m = builder.bitcast(builder.sub(bits, builder.shl(n, fraction_bits)), emitter.real_type)
    return builder.sitofp(n, emitter.real_type), m


def emit_log(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Emit log(2^n m) = n ln(2) + 2 atanh((m - 1) / (m + 1))."""
    emitter = FloatEmitter(builder, x)
    n, m = split_exponent(builder, x)
    s = builder.fdiv(
        builder.fsub(m, emitter.make_constant(1.0)), builder.fadd(m, emitter.make_constant(1.0))
    )
    coefficients = [2 / (2 * k + 1) for k in range(emitter.format.log_term_count)]
    series = emitter.emit_polynomial(builder.fmul(s, s), coefficients)
    exponent_term = builder.fmul(n, emitter.make_constant(math.log(2)))
    return emitter.multiply_add(s, series, exponent_term)


_exp_in_range = make_lanewise("exp", emit_exp)
# The argument must be positive and finite. Zero is treated as the smallest normal number.
log = make_lanewise("log", emit_log)


@inlined
def exp(x: Real) -> Real:
    return where(x < -700.0, 0.0, where(x > 709.0, math.inf, _exp_in_range(x)))
