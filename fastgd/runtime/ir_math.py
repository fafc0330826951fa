"""LLVM IR values with Python's operators, and calls to functions of them.

A value is a float64, a float32, or a vector of any length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from fastgd.runtime.elementary import DOUBLE, SINGLE, FloatEmitter, FloatFormat
from fastgd.runtime.simd import (
    CONTRACT_FLAGS,
    INT32,
    call_llvm,
    emit_splat,
    get_intrinsic_suffix,
)

type Emit = Callable[..., IRValue]

_MAX_INLINED_INSTRUCTIONS = 30


def _promote_operands(*operands: Any) -> list[ir.Value]:
    """Promote `operands` to LLVM values of one type.

    As in NumPy, a Python number takes the type of a vector or float32 operand.
    """
    values = (x for x in operands if isinstance(x, IRValue))
    template = max(values, key=lambda x: (x.lanes, x.scalar_type == SINGLE))
    return [x if isinstance(x, ir.Value) else template.coerce_operand(x).raw for x in operands]


def _make_arithmetic_operator(instruction: str, *, swapped: bool = False) -> Callable[..., IRValue]:
    def apply_instruction(self: IRValue, other: IRValue | float) -> IRValue:
        operands = _promote_operands(self, other)[:: -1 if swapped else 1]
        return self.wrap_raw(getattr(self.builder, instruction)(*operands, flags=CONTRACT_FLAGS))

    return apply_instruction


def _make_comparison_operator(symbol: str) -> Callable[..., ir.Value]:
    return lambda self, other: self.builder.fcmp_ordered(symbol, *_promote_operands(self, other))


class IRValue:
    """An LLVM floating-point value. Comparisons return LLVM conditions for `replace_where`."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw = builder, raw

    __add__ = _make_arithmetic_operator("fadd")
    __radd__ = _make_arithmetic_operator("fadd", swapped=True)
    __sub__ = _make_arithmetic_operator("fsub")
    __rsub__ = _make_arithmetic_operator("fsub", swapped=True)
    __mul__ = _make_arithmetic_operator("fmul")
    __rmul__ = _make_arithmetic_operator("fmul", swapped=True)
    __truediv__ = _make_arithmetic_operator("fdiv")
    __rtruediv__ = _make_arithmetic_operator("fdiv", swapped=True)
    __lt__, __le__, __gt__, equals = map(_make_comparison_operator, ["<", "<=", ">", "=="])

    def __neg__(self) -> IRValue:
        return self.wrap_raw(self.builder.fneg(self.raw))

    def __abs__(self) -> IRValue:
        return self.call_intrinsic("fabs")

    def wrap_raw(self, raw: ir.Value) -> IRValue:
        return IRValue(self.builder, raw)

    @property
    def lanes(self) -> int:
        return int(getattr(self.raw.type, "count", 1))

    @property
    def scalar_type(self) -> ir.Type:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def format(self) -> FloatFormat:
        return FloatEmitter(self.builder, self.raw).format

    @property
    def is_float32(self) -> bool:
        return bool(self.scalar_type == SINGLE)

    def convert_to(self, scalar_type: ir.Type, lanes: int) -> IRValue:
        """Convert to the precision `scalar_type`, and broadcast a scalar to `lanes` lanes."""
        raw = self.raw
        if scalar_type != self.scalar_type:
            convert = self.builder.fpext if scalar_type == DOUBLE else self.builder.fptrunc
            raw = convert(
                raw, scalar_type if self.lanes == 1 else ir.VectorType(scalar_type, self.lanes)
            )
        return self.wrap_raw(raw if lanes == self.lanes else emit_splat(self.builder, raw, lanes))

    def coerce_operand(self, other: IRValue | float) -> IRValue:
        """Convert `other`, an `IRValue` or a Python number, to the type of this value."""
        if isinstance(other, IRValue):
            return other.convert_to(self.scalar_type, self.lanes)
        return self.wrap_raw(FloatEmitter(self.builder, self.raw).make_constant(float(other)))

    def replace_where(self, condition: ir.Value, replacement: IRValue | float) -> IRValue:
        return self.wrap_raw(
            self.builder.select(condition, self.coerce_operand(replacement).raw, self.raw)
        )

    def is_nan(self) -> ir.Value:
        return self.builder.fcmp_unordered("uno", self.raw, self.raw)

    def call_intrinsic(self, name: str, *others: IRValue | float) -> IRValue:
        llvm_type = self.raw.type
        operands = [self.raw, *(self.coerce_operand(other).raw for other in others)]
        return self.wrap_raw(
            call_llvm(
                self.builder, f"llvm.{name}.{get_intrinsic_suffix(llvm_type)}", llvm_type, *operands
            )
        )

    def emit_polynomial(self, coefficients: list[float]) -> IRValue:
        return self.wrap_raw(
            FloatEmitter(self.builder, self.raw).emit_polynomial(self.raw, coefficients)
        )

    def emit_horner(self, coefficients: Sequence[float]) -> IRValue:
        """Evaluate a polynomial in the fewest instructions; `emit_polynomial` has less latency."""
        result = self.coerce_operand(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result * self + coefficient
        return result

    def clip_to(self, low: float, high: float) -> IRValue:
        """Clip to [`low`, `high`]. NaN is preserved."""
        clipped = self.replace_where(self < low, low)
        return clipped.replace_where(clipped > high, high)

    def test_bit(self, bit_index: int) -> ir.Value:
        emitter = FloatEmitter(self.builder, self.raw)
        masked = self.builder.and_(
            self.builder.bitcast(self.raw, emitter.integer_type),
            emitter.make_constant(1 << bit_index),
        )
        return self.builder.icmp_unsigned("!=", masked, emitter.make_constant(0))


def compute_in_double(function: Emit) -> Emit:
    """Wrap a `function` that has no float32 implementation, so that it runs in float64."""

    @functools.wraps(function)
    def emit_in_double(x: IRValue, *others: IRValue) -> IRValue:
        return x.coerce_operand(function(*(v.convert_to(DOUBLE, x.lanes) for v in (x, *others))))

    return emit_in_double


def call_outlined(name: str, emit: Emit, *operands: IRValue) -> IRValue:
    """Call `emit` through an LLVM function, which a module defines once for each operand type.

    `emit` may branch. LLVM inlines the function if it is short.
    """
    builder, llvm_type = operands[0].builder, operands[0].raw.type
    symbol = f"fastgd.{name}.{get_intrinsic_suffix(llvm_type)}"
    function = builder.module.globals.get(symbol)
    if function is None:
        signature = ir.FunctionType(llvm_type, [llvm_type] * len(operands))
        function = ir.Function(builder.module, signature, symbol)
        function.linkage = "internal"
        body = ir.IRBuilder(function.append_basic_block())
        body.ret(emit(*(IRValue(body, argument) for argument in function.args)).raw)
        function.attributes.add("readnone")
        function.attributes.add("nounwind")
        if sum(len(block.instructions) for block in function.blocks) > _MAX_INLINED_INSTRUCTIONS:
            function.attributes.add("noinline")
    return operands[0].wrap_raw(builder.call(function, [operand.raw for operand in operands]))


def outline_emitter(emit: Emit) -> Emit:
    """Decorate a long emitter, so that a module contains its code only once."""
    return functools.wraps(emit)(functools.partial(call_outlined, emit.__name__, emit))


def apply_per_lane(emit: Emit) -> Emit:
    """Extend `emit`, which takes float64 scalars, to vectors and to float32."""

    @functools.wraps(emit)
    def emit_lanes(x: IRValue, *others: IRValue) -> IRValue:
        builder, result = x.builder, x.raw
        if result.type == DOUBLE:
            return emit(x, *others)
        for lane in map(INT32, range(x.lanes)):
            scalars = (x.wrap_raw(builder.extract_element(v.raw, lane)) for v in (x, *others))
            result = builder.insert_element(result, emit(*scalars).raw, lane)
        return x.wrap_raw(result)

    return compute_in_double(emit_lanes)


def wrap_c_function(name: str, *trailing_arguments: ir.Value) -> Emit:
    """Return an emitter that calls the float64 C function `name` once for each lane."""

    def call_function(x: IRValue, *others: IRValue) -> IRValue:
        operands = (value.raw for value in (x, *others))
        result = call_llvm(x.builder, name, DOUBLE, *operands, *trailing_arguments)
        result.callee.attributes.add("readnone")
        result.callee.attributes.add("nounwind")
        return x.wrap_raw(result)

    return apply_per_lane(call_function)


def replace_rare_lanes(
    result: IRValue, is_rare: ir.Value, name: str, fallback: Emit, *operands: IRValue
) -> IRValue:
    """Replace the lanes of `result` that are `is_rare` by `fallback(*operands)`.

    `fallback` runs only if there is such a lane. `name` identifies it within the module.
    """

    def emit_branch(fast: IRValue, flags: IRValue, *arguments: IRValue) -> IRValue:
        builder, mask = fast.builder, flags > 0
        bits = builder.bitcast(mask, ir.IntType(fast.lanes))
        with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
            slow = call_outlined(f"{name}.fallback", fallback, *arguments)
            builder.ret(fast.replace_where(mask, slow).raw)
        return fast

    flags = result.coerce_operand(0).replace_where(is_rare, 1)
    return call_outlined(f"{name}.branch", emit_branch, result, flags, *operands)
