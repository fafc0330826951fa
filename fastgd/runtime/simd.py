"""SIMD registers as numba values, with Python's operators.

A *vector* is `LANES` float64 values and a *tile* is `LANES` vectors. Scalars, vectors and tiles
broadcast as in NumPy, so one loss or rule serves a single sample and a vector of samples. Explicit
vectors fix the order of every sum and avoid scalar remainder loops on short rows.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel.manager import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastgd.runtime.processor import LANES as LANES

Real = Any  # A float64, a vector or a tile.
SimdIndex = Any  # An integer, a `lane_slice`, or a gather index from `load_lane_indices`.

Emitter = Callable[..., ir.Value]  # Takes an `ir.IRBuilder`, and then the operands.
# What an `@intrinsic` returns: its signature and its code generator.
IntrinsicDefinition = tuple[Signature, Callable[..., ir.Value | None]]

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
MASK = ir.VectorType(ir.IntType(1), LANES)
CONTRACT_FLAGS = ("contract",)


class SimdType(types.Type):
    """A numba type that is one LLVM value."""

    def __init__(self, name: str, llvm_type: ir.Type) -> None:
        self.llvm_type = llvm_type
        super().__init__(name=f"fastgd_{name}")


@register_model(SimdType)
class _SimdTypeModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, register: SimdType) -> None:
        super().__init__(manager, register, register.llvm_type)


vector_type = SimdType("vector", VECTOR)
tile_type = SimdType("tile", ir.ArrayType(VECTOR, LANES))
mask_type = SimdType("mask", MASK)
lane_slice_type = SimdType("lane_slice", INT64)
lane_indices_type = SimdType("lane_indices", ir.ArrayType(INT64, LANES))


def emit_shuffle(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, lanes: list[int]
) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(lanes))(lanes))


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    undefined_vector = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return emit_shuffle(
        builder,
        builder.insert_element(undefined_vector, scalar, INT32(0)),
        undefined_vector,
        [0] * lanes,
    )


def call_llvm(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _get_widest_type(*operands: types.Type) -> types.Type:
    if tile_type in operands:
        return tile_type
    return vector_type if vector_type in operands or mask_type in operands else types.float64


def _make_broadcasting_codegen(emit: Emitter) -> Callable[..., ir.Value]:
    """Turn `emit(builder, *operands)` into a code generator that broadcasts its operands."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        widest_type = _get_widest_type(*signature.args)

        def broadcast_operand(operand_type: types.Type, value: ir.Value, row: int) -> ir.Value:
            if operand_type == tile_type:
                return builder.extract_value(value, row)
            if isinstance(operand_type, SimdType | types.Boolean):
                return value
            scalar = context.cast(builder, value, operand_type, types.float64)
            return scalar if widest_type == types.float64 else emit_splat(builder, scalar)

        rows = [
            emit(
                builder,
                *(
                    broadcast_operand(*pair, row)
                    for pair in zip(signature.args, values, strict=True)
                ),
            )
            for row in range(LANES if widest_type == tile_type else 1)
        ]
        return cgutils.pack_array(builder, rows) if widest_type == tile_type else rows[0]

    return codegen


def _define_operator(
    function: Callable[..., object], emit: Emitter, result_type: types.Type | None = None
) -> None:
    def typer(left: types.Type, right: types.Type) -> types.Type | None:
        widest_type = _get_widest_type(left, right)
        return None if widest_type == types.float64 else result_type or widest_type

    type_callable(function)(lambda context: typer)
    for operands in (SimdType, SimdType), (SimdType, types.Number), (types.Number, SimdType):
        lower_builtin(function, *operands)(_make_broadcasting_codegen(emit))


def _make_arithmetic_emitter(instruction: str) -> Emitter:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=CONTRACT_FLAGS)


def _make_comparison_emitter(symbol: str) -> Emitter:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _make_arithmetic_emitter(_instruction))
    _define_operator(getattr(operator, f"i{_name}"), _make_arithmetic_emitter(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operator(getattr(operator, _name), _make_comparison_emitter(_symbol), mask_type)


def get_intrinsic_suffix(llvm_type: ir.Type) -> str:
    """Return the type suffix of an overloaded LLVM intrinsic, such as "v8f64"."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{get_intrinsic_suffix(llvm_type.element)}"
    return str(llvm_type.intrinsic_name)


def _make_intrinsic_emitter(name: str) -> Emitter:
    def emit(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        llvm_type = operands[0].type
        return call_llvm(
            builder, f"llvm.{name}.{get_intrinsic_suffix(llvm_type)}", llvm_type, *operands
        )

    return emit


for _function, _emit in (
    (operator.neg, lambda builder, x: builder.fneg(x)),
    (abs, _make_intrinsic_emitter("fabs")),
):
    type_callable(_function)(lambda context: lambda x: x if isinstance(x, SimdType) else None)
    lower_builtin(_function, SimdType)(_make_broadcasting_codegen(_emit))


def make_lanewise(name: str, emit: Emitter) -> Callable[..., Any]:
    """Turn `emit` into an elementwise kernel function of scalars, vectors or tiles.

    Called from Python on the compiler's IR nodes, it applies the operation `name`, so that
    generated code can reuse the kernels' update rules.
    """

    def call(*operands: Any) -> Any:
        return next(x for x in operands if hasattr(x, "apply_lanewise")).apply_lanewise(
            name, *operands
        )

    class Template(AbstractTemplate):
        key = call

        def generic(
            self, operands: Sequence[types.Type], keywords: dict[str, types.Type]
        ) -> Signature:
            return _get_widest_type(*operands)(*map(types.unliteral, operands))

    infer_global(call, types.Function(Template))
    lower_builtin(call, types.VarArg(types.Any))(_make_broadcasting_codegen(emit))
    return call


sqrt = make_lanewise("sqrt", _make_intrinsic_emitter("sqrt"))
# a * b + c with one rounding, on every processor.
fused_multiply_add = make_lanewise("fused_multiply_add", _make_intrinsic_emitter("fma"))
where = make_lanewise("where", lambda builder, *operands: builder.select(*operands))


def _make_extremum_emitter(symbol: str) -> Emitter:
    return lambda builder, x, limit: builder.select(
        builder.fcmp_ordered(symbol, limit, x), limit, x
    )


# Both propagate a NaN in the first argument.
maximum = make_lanewise("maximum", _make_extremum_emitter(">"))
minimum = make_lanewise("minimum", _make_extremum_emitter("<"))


@intrinsic
def broadcast_scalar(typing_context: TypingContext, value: types.Type) -> IntrinsicDefinition:
    """Return a vector with `value` in every lane."""
    return vector_type(types.float64), lambda context, builder, _, values: emit_splat(
        builder, values[0]
    )


@intrinsic
def make_zero_tile(typing_context: TypingContext) -> IntrinsicDefinition:
    return tile_type(), lambda *_: tile_type.llvm_type(None)


def emit_prefix_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Emit a mask of the first `count` lanes, for `count` >= 0.

    Scalar integer arithmetic leaves the vector units and load ports free.
    """
    active_count = call_llvm(builder, "llvm.umin.i64", INT64, count, INT64(LANES))
    bits = builder.sub(builder.shl(INT64(1), active_count), INT64(1))
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), MASK)


@intrinsic
def make_prefix_mask(typing_context: TypingContext, count: types.Type) -> IntrinsicDefinition:
    """Return a mask that is true in the first `count` lanes."""
    return mask_type(types.int64), lambda context, builder, _, values: emit_prefix_mask(
        builder, *values
    )


def _extract_rows(builder: ir.IRBuilder, tile: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(tile, row) for row in range(LANES)]


def _make_lane_reduction(combine: Emitter) -> IntrinsicDefinition:
    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        (value,) = values
        while (half := value.type.count // 2) > 0:
            low = emit_shuffle(builder, value, value, list(range(half)))
            value = combine(
                builder, low, emit_shuffle(builder, value, value, list(range(half, 2 * half)))
            )
        return builder.extract_element(value, INT32(0))

    return types.float64(vector_type), codegen


@intrinsic
def sum_lanes(typing_context: TypingContext, x: types.Type) -> IntrinsicDefinition:
    """Return the horizontal sum of a vector, or a scalar `x` unchanged."""
    if x == types.float64:
        return x(x), lambda context, builder, _, values: values[0]
    return _make_lane_reduction(_make_arithmetic_emitter("fadd"))


@intrinsic
def max_lanes(typing_context: TypingContext, x: types.Type) -> IntrinsicDefinition:
    return _make_lane_reduction(_make_extremum_emitter(">"))


@intrinsic
def sum_tile_rows(typing_context: TypingContext, tile: types.Type) -> IntrinsicDefinition:
    """Return the vector whose lane r is the sum of row r of `tile`."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        rows = _extract_rows(builder, values[0])
        run_length = 1
        while len(rows) > 1:  # Each iteration interleaves pairs of rows and doubles `run_length`.
            low = [lane + (LANES - run_length) * (lane // run_length % 2) for lane in range(LANES)]
            high = [lane + run_length for lane in low]
            rows = [
                builder.fadd(emit_shuffle(builder, a, b, low), emit_shuffle(builder, a, b, high))
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
            run_length *= 2
        return rows[0]

    return vector_type(tile_type), codegen


def _make_column_reduction(combine: Emitter) -> IntrinsicDefinition:
    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        rows = _extract_rows(builder, values[0])
        even, odd = rows[:2]  # Two independent dependency chains halve the latency.
        for row in range(2, LANES, 2):
            even, odd = combine(builder, even, rows[row]), combine(builder, odd, rows[row + 1])
        return combine(builder, even, odd)

    return vector_type(tile_type), codegen


@intrinsic
def sum_tile_columns(typing_context: TypingContext, tile: types.Type) -> IntrinsicDefinition:
    return _make_column_reduction(_make_arithmetic_emitter("fadd"))


@intrinsic
def max_tile_columns(typing_context: TypingContext, tile: types.Type) -> IntrinsicDefinition:
    return _make_column_reduction(_make_extremum_emitter(">"))
