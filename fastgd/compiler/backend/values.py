"""LLVM values of every dtype, and the elementwise operations on them.

A value is a scalar or a vector of any length. A boolean is an i1, and takes a byte in memory.
"""

import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from fastgd.compiler.ir.graph import BOOL, INT64, DType
from fastgd.compiler.lowering.nest import Instruction
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.elementary import DOUBLE, SINGLE
from fastgd.runtime.ir_math import IRValue

_COMPARISON_SYMBOLS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_IDENTITIES = {"copy", "positive", "detached"}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "product": "fmul"}
_BITWISE_INSTRUCTIONS = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_INTEGER_INSTRUCTIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "product": "mul"}
_BOOLEAN_INSTRUCTIONS = {
    **dict.fromkeys(["add", "maximum"], "or_"),
    **dict.fromkeys(["multiply", "product", "minimum"], "and_"),
}


def get_lane_count(value: ir.Value) -> int:
    return int(getattr(value.type, "count", 1))


@functools.cache
def get_llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    if dtype.kind == "f":
        element = SINGLE if dtype.itemsize == 4 else DOUBLE
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def make_llvm_constant(number: float, dtype: DType, lanes: int = 1) -> ir.Constant:
    number = float(number) if dtype.kind == "f" else int(number)
    return get_llvm_type(dtype, lanes)(number if lanes == 1 else [number] * lanes)


def _emit_float_to_integer(builder: ir.IRBuilder, x: ir.Value, source: DType) -> ir.Value:
    """Truncate to 64 bits. As in NumPy on x86, NaN and values out of range give the minimum."""
    lanes, value = get_lane_count(x), IRValue(builder, x)
    truncated = builder.fptosi(x, get_llvm_type(INT64, lanes))
    return builder.select(
        abs(value) < 2.0**63, truncated, make_llvm_constant(-(2**63), INT64, lanes)
    )


def emit_cast(builder: ir.IRBuilder, x: ir.Value, source: DType, target: DType) -> ir.Value:
    lanes = get_lane_count(x)
    target_type = get_llvm_type(target, lanes)
    if target == BOOL:
        return _emit_comparison(builder, "!=", source, x, make_llvm_constant(0, source, lanes))
    if target.kind == "f":
        if source.kind == "f":
            return (builder.fpext if target > source else builder.fptrunc)(x, target_type)
        if source == BOOL:
            return builder.select(x, *(make_llvm_constant(k, target, lanes) for k in (1, 0)))
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(x, target_type)
    if source.kind == "f":
        signed = _emit_float_to_integer(builder, x, source)
        if target == np.uint64:
            value = IRValue(builder, x)  # Out of range, `fptoui` gives poison.
            is_large = builder.and_(value > 2.0**62, value < 2.0**64)
            return builder.select(is_large, builder.fptoui(x, target_type), signed)
        x, source = signed, INT64
    if source != BOOL and target.itemsize <= source.itemsize:
        return builder.trunc(x, target_type)
    return (builder.sext if source.kind == "i" else builder.zext)(x, target_type)


def _emit_comparison(
    builder: ir.IRBuilder, symbol: str, dtype: DType, a: ir.Value, b: ir.Value
) -> ir.Value:
    if dtype.kind == "f":
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
    return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(symbol, a, b)


class _IntegerEmitter:
    """Integer operations with NumPy's results. None has undefined behaviour in LLVM."""

    def __init__(self, builder: ir.IRBuilder, dtype: DType, lanes: int) -> None:
        self.builder, self.dtype, self.bit_count = builder, dtype, 8 * dtype.itemsize
        self.make_constant = functools.partial(make_llvm_constant, dtype=dtype, lanes=lanes)

    def compare_values(self, a: ir.Value, symbol: str, b: ir.Value | int) -> ir.Value:
        b = self.make_constant(b) if isinstance(b, int) else b
        return _emit_comparison(self.builder, symbol, self.dtype, a, b)

    def emit_negation(self, x: ir.Value) -> ir.Value:
        return self.builder.sub(self.make_constant(0), x)

    def emit_division(self, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the floored quotient and the remainder. Both are 0 for a divisor of 0."""
        builder, zero, one = self.builder, self.make_constant(0), self.make_constant(1)
        is_zero = self.compare_values(b, "==", 0)
        if self.dtype.kind == "u":
            divisor = builder.select(is_zero, one, b)
            return builder.select(is_zero, zero, builder.udiv(a, divisor)), builder.urem(a, divisor)
        # The smallest integer divided by -1 would trap.
        is_trivial = builder.or_(is_zero, self.compare_values(b, "==", -1))
        divisor = builder.select(is_trivial, one, b)
        quotient, remainder = builder.sdiv(a, divisor), builder.srem(a, divisor)
        rounds_up = builder.and_(
            self.compare_values(remainder, "!=", 0),
            self.compare_values(builder.xor(remainder, divisor), "<", 0),
        )
        quotient = builder.select(rounds_up, builder.sub(quotient, one), quotient)
        return (
            builder.select(is_trivial, builder.mul(a, b), quotient),
            builder.select(rounds_up, builder.add(remainder, divisor), remainder),
        )

    def emit_power(self, base: ir.Value, exponent: ir.Value) -> ir.Value:
        """Square and multiply, in a loop over the bits of `exponent`."""
        builder, one, entry = self.builder, self.make_constant(1), self.builder.block
        body, end = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        result, factor, bits = phis = [builder.phi(base.type) for _ in range(3)]
        is_odd = self.compare_values(builder.and_(bits, one), "!=", 0)
        product = builder.select(is_odd, builder.mul(result, factor), result)
        updated = product, builder.mul(factor, factor), builder.lshr(bits, one)
        for phi, first, later in zip(phis, (one, base, exponent), updated, strict=True):
            phi.add_incoming(first, entry)
            phi.add_incoming(later, body)
        mask_type = ir.IntType(get_lane_count(base))
        remaining = builder.bitcast(self.compare_values(updated[2], "!=", 0), mask_type)
        builder.cbranch(builder.icmp_unsigned("!=", remaining, mask_type(0)), body, end)
        builder.position_at_end(end)
        return product

    def emit_shift(self, name: str, x: ir.Value, count: ir.Value) -> ir.Value:
        builder, largest = self.builder, self.make_constant(self.bit_count - 1)
        is_in_range = builder.icmp_unsigned("<=", count, largest)
        count = builder.select(is_in_range, count, largest)
        if name == "right_shift" and self.dtype.kind == "i":
            return builder.ashr(x, count)
        shifted = (builder.shl if name == "left_shift" else builder.lshr)(x, count)
        return builder.select(is_in_range, shifted, self.make_constant(0))

    def emit_checked_index(self, index: ir.Value, length: int) -> ir.Value:
        builder, limit = self.builder, self.make_constant(length)
        wrapped = builder.select(
            self.compare_values(index, "<", 0), builder.add(index, limit), index
        )
        is_valid = builder.icmp_unsigned("<", wrapped, limit)
        return builder.select(is_valid, wrapped, self.make_constant(0))

    def emit_operation(self, name: str, a: ir.Value, b: ir.Value | None = None) -> ir.Value:
        builder = self.builder
        arithmetic = _BOOLEAN_INSTRUCTIONS if self.dtype == BOOL else _INTEGER_INSTRUCTIONS
        if instruction := arithmetic.get(name) or _BITWISE_INSTRUCTIONS.get(name):
            return getattr(builder, instruction)(a, b)
        match name:
            case "invert":
                return builder.not_(a)
            case "negative":
                return self.emit_negation(a)
            case "square":
                return builder.mul(a, a)
            case "absolute":
                return builder.select(self.compare_values(a, "<", 0), self.emit_negation(a), a)
            case "sign":
                is_positive, is_negative = (self.compare_values(a, x, 0) for x in "><")
                return builder.sub(
                    builder.zext(is_positive, a.type), builder.zext(is_negative, a.type)
                )
            case "maximum" | "minimum":
                return builder.select(
                    self.compare_values(a, ">" if name == "maximum" else "<", b), a, b
                )
            case "floor_divide" | "remainder":
                quotient, remainder = self.emit_division(a, b)
                return remainder if name == "remainder" else quotient
            case "power":
                return self.emit_power(a, b)
        return self.emit_shift(name, a, b)


def emit_operation(
    builder: ir.IRBuilder,
    name: str,
    dtype: DType,
    operands: Sequence[ir.Value],
    *,
    is_exact: bool = False,
) -> ir.Value:
    """Emit an operation on `operands` of one lane count. The last of them has `dtype`."""
    if name in _IDENTITIES:
        return operands[0]
    if name == "where":
        return builder.select(*operands)
    if name in _COMPARISON_SYMBOLS:
        return _emit_comparison(builder, _COMPARISON_SYMBOLS[name], dtype, *operands)
    if dtype.kind != "f":
        return _IntegerEmitter(builder, dtype, get_lane_count(operands[0])).emit_operation(
            name, *operands
        )
    if is_exact and name == "square":
        name, operands = "multiply", [operands[0]] * 2
    if name in _FLOAT_INSTRUCTIONS:
        return getattr(builder, _FLOAT_INSTRUCTIONS[name])(
            *operands, flags=[] if is_exact else ["contract"]
        )
    operation = OPERATIONS[name]
    emit = (is_exact and operation.exact_emit) or operation.emit
    return emit(*(IRValue(builder, operand) for operand in operands)).raw


def emit_instruction(
    builder: ir.IRBuilder, instruction: Instruction, dtype: DType, operands: Sequence[ir.Value]
) -> ir.Value:
    """Emit an elementwise `instruction` whose last operand has `dtype`."""
    op, result_dtype, _, attribute = instruction
    if op == "cast":
        return emit_cast(builder, operands[0], dtype, result_dtype)
    if op == "check_index":
        assert isinstance(attribute, int)
        emitter = _IntegerEmitter(builder, dtype, get_lane_count(operands[0]))
        return emitter.emit_checked_index(operands[0], attribute)
    return emit_operation(builder, op, dtype, operands, is_exact=bool(attribute))


def emit_combination(
    builder: ir.IRBuilder, combiner: str, dtype: DType, a: ir.Value, b: ir.Value
) -> ir.Value:
    if combiner == "add" and dtype.kind == "f":
        return builder.fadd(a, b, flags=["nsz", "contract"])
    return emit_operation(builder, combiner, dtype, [a, b])
