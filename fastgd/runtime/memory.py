"""Loads and stores of SIMD vectors and tiles, and prefetching.

`array[lane_slice(j)]` accesses LANES consecutive elements, so such arrays are padded to a multiple
of LANES. User data is not padded, and is read by the masked loads `load_segment` and `load_tile`.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, type_callable
from numpy.typing import DTypeLike, NDArray

from fastgd.runtime.jit import inlined
from fastgd.runtime.processor import AVX512, MAX_LANES
from fastgd.runtime.simd import (
    INT32,
    INT64,
    LANES,
    VECTOR,
    IntrinsicDefinition,
    SimdType,
    call_llvm,
    emit_prefix_mask,
    emit_splat,
    lane_indices_type,
    lane_slice_type,
    tile_type,
    vector_type,
)

Array = NDArray[Any]
CACHE_LINE = 64
_get_first_byte: Any = ctypes.c_char.from_buffer
_ROW_INDICES_TYPE = types.UniTuple(types.int64, LANES)


@inlined
def pad_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of LANES."""
    return -(-count // LANES) * LANES


def allocate_aligned(*shape: int, sparse_access: bool = False, dtype: DTypeLike = float) -> Array:
    """Allocate a zero-filled array aligned to a cache line, as stores that cross one are slow.

    The pages are written eagerly: a new page that is read first faults twice, at eight times the
    cost. Only a very large array with `sparse_access` leaves its pages untouched.
    """
    size = math.prod(shape) + CACHE_LINE // 4
    if sparse_access and size > 2**21:
        buffer = np.zeros(size, dtype)
    else:
        buffer = np.empty(size, dtype)
        buffer.fill(0.0)
    return np.ndarray(shape, dtype, buffer, -ctypes.addressof(_get_first_byte(buffer)) % CACHE_LINE)


def _emit_element_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    value: ir.Value,
    *index: ir.Value,
    checked_length: int = 1,
) -> ir.Value:
    """Emit a pointer to an element. With bounds checking on, check `checked_length` elements."""
    array = context.make_array(array_type)(context, builder, value)
    if context.enable_boundscheck and checked_length:
        last_indices = [*index[:-1], builder.add(index[-1], INT64(checked_length - 1))]
        for end, length in zip(
            last_indices, cgutils.unpack_tuple(builder, array.shape), strict=True
        ):
            cgutils.do_boundscheck(context, builder, end, length)
    return cgutils.get_item_pointer(context, builder, array_type, array, index)


def _emit_vector_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    value: ir.Value,
    *index: ir.Value,
) -> ir.Value:
    pointer = _emit_element_pointer(
        context, builder, array_type, value, *index, checked_length=LANES
    )
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _as_vector(builder: ir.IRBuilder, element_type: types.Type, lanes: ir.Value) -> ir.Value:
    if isinstance(element_type, types.Integer):
        return (builder.sitofp if element_type.signed else builder.uitofp)(lanes, VECTOR)
    return lanes if lanes.type == VECTOR else builder.fpext(lanes, VECTOR)


def _is_vector_access(array: types.Type, index: types.Type) -> bool:
    """Return whether `array[index]` is a vector load or store.

    int64 and float32 elements are converted to and from float64.
    """
    if index not in (lane_slice_type, lane_indices_type) or not isinstance(array, types.Array):
        return False
    is_supported = index == lane_indices_type or array.dtype in (
        types.float64,
        types.float32,
        types.int64,
    )
    return is_supported and (array.ndim, array.layout) == (1, "C")


@intrinsic
def lane_slice(typing_context: TypingContext, start: types.Type) -> IntrinsicDefinition:
    """Return the index of the LANES consecutive elements from `start`."""
    return lane_slice_type(types.int64), lambda context, builder, _, values: values[0]


@type_callable(operator.getitem)
def _type_load(context: TypingContext) -> Callable[..., types.Type | None]:
    return lambda array, index: vector_type if _is_vector_access(array, index) else None


@lower_builtin(operator.getitem, types.Array, SimdType)
def _lower_load(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    array_type = signature.args[0]
    if signature.args[1] == lane_slice_type:
        lanes = builder.load(
            _emit_vector_pointer(context, builder, array_type, *values),
            align=array_type.dtype.bitwidth // 8,
        )
    else:  # Scalar loads and stores are faster than hardware gather and scatter instructions.
        lanes = ir.VectorType(context.get_data_type(array_type.dtype), LANES)(ir.Undefined)
        for lane, element_index in enumerate(cgutils.unpack_tuple(builder, values[1])):
            element = builder.load(
                _emit_element_pointer(context, builder, array_type, values[0], element_index)
            )
            lanes = builder.insert_element(lanes, element, INT32(lane))
    return _as_vector(builder, array_type.dtype, lanes)


@type_callable(operator.setitem)
def _type_store(context: TypingContext) -> Callable[..., types.Type | None]:
    return lambda array, index, value: types.none if _is_vector_access(array, index) else None


@lower_builtin(operator.setitem, types.Array, SimdType, types.Any)
def _lower_store(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    array, index, value = values
    if signature.args[2] != vector_type:
        value = emit_splat(builder, context.cast(builder, value, signature.args[2], types.float64))
    array_type = signature.args[0]
    if array_type.dtype == types.int64:
        value = builder.fptosi(value, ir.VectorType(INT64, LANES))
    if array_type.dtype == types.float32:
        value = builder.fptrunc(value, ir.VectorType(ir.FloatType(), LANES))
    if signature.args[1] == lane_slice_type:
        pointer = _emit_vector_pointer(context, builder, array_type, array, index)
        builder.store(value, pointer, align=array_type.dtype.bitwidth // 8)
    else:
        for lane, element_index in enumerate(cgutils.unpack_tuple(builder, index)):
            element = builder.extract_element(value, INT32(lane))
            builder.store(
                element, _emit_element_pointer(context, builder, array_type, array, element_index)
            )
    return context.get_dummy_value()


def _emit_opaque_copy(builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
    """Emit a copy of `index` that LLVM's optimiser cannot analyse.

    Loop strength reduction would otherwise keep one induction variable for each row that a loop
    reads, and spill registers.
    """
    identity_asm = ir.InlineAsm(ir.FunctionType(INT64, [INT64]), "", "=r,0")
    return builder.call(identity_asm, [index], attrs=("readnone", "nounwind"))


def _emit_conditional(
    builder: ir.IRBuilder,
    condition: ir.Value,
    emit_true: Callable[[], ir.Value],
    emit_false: Callable[[], ir.Value],
) -> ir.Value:
    """Emit an if-else, and return the phi of the results of `emit_true` and `emit_false`."""
    results = []
    with builder.if_else(condition) as branches:
        for branch, emit in zip(branches, (emit_true, emit_false), strict=True):
            with branch:
                results.append((emit(), builder.block))
    merged = builder.phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return merged


def _emit_masked_loads(
    builder: ir.IRBuilder, array_type: types.Array, base_pointers: list[ir.Value], count: ir.Value
) -> list[ir.Value]:
    """Load `count` elements from each of `base_pointers`, with zeros in the other lanes.

    Masking is free on AVX-512. It takes several instructions on AVX2 and a branch for each lane on
    ARM, so there a full vector is loaded without a mask.
    """
    element_type, is_integer = array_type.dtype, isinstance(array_type.dtype, types.Integer)
    float_type = ir.DoubleType() if element_type == types.float64 else ir.FloatType()
    stored_type = ir.VectorType(
        ir.IntType(element_type.bitwidth) if is_integer else float_type, LANES
    )
    name = f"llvm.masked.load.v{LANES}{'i' if is_integer else 'f'}{element_type.bitwidth}.p0"
    pointers = [
        builder.bitcast(base_pointer, stored_type.as_pointer()) for base_pointer in base_pointers
    ]

    def pack_vectors(loads: Iterable[ir.Value]) -> ir.Value:
        return cgutils.pack_array(builder, [_as_vector(builder, element_type, x) for x in loads])

    def load_full() -> ir.Value:
        return pack_vectors(builder.load(pointer, align=1) for pointer in pointers)

    def load_masked() -> ir.Value:
        # With LANES < MAX_LANES, an array may be padded to MAX_LANES, which makes `count` negative.
        remaining_count = (
            count
            if LANES == MAX_LANES
            else call_llvm(builder, "llvm.smax.i64", INT64, count, INT64(0))
        )
        options = INT32(1), emit_prefix_mask(builder, remaining_count), stored_type(None)
        return pack_vectors(
            call_llvm(builder, name, stored_type, pointer, *options) for pointer in pointers
        )

    if AVX512:
        return cgutils.unpack_tuple(builder, load_masked())
    is_full = builder.icmp_signed(">=", count, INT64(LANES))
    return cgutils.unpack_tuple(
        builder, _emit_conditional(builder, is_full, load_full, load_masked)
    )


def _emit_row_loads(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    value: ir.Value,
    rows: Sequence[ir.Value],
    column: ir.Value,
) -> list[ir.Value]:
    row_count, column_count = cgutils.unpack_tuple(
        builder, context.make_array(array_type)(context, builder, value).shape
    )
    remaining_count = builder.sub(column_count, column)
    # Check only the row indices. The mask guards the columns, whose count may be zero.
    for row in rows if context.enable_boundscheck else ():
        cgutils.do_boundscheck(context, builder, row, row_count)
    row_pointers = [
        _emit_element_pointer(context, builder, array_type, value, row, INT64(0), checked_length=0)
        for row in rows
    ]
    return _emit_masked_loads(
        builder,
        array_type,
        [builder.gep(row_pointer, [column]) for row_pointer in row_pointers],
        remaining_count,
    )


@intrinsic
def load_segment(
    typing_context: TypingContext, matrix: types.Type, row: types.Type, column: types.Type
) -> IntrinsicDefinition:
    """Load `matrix[row, column:column + LANES]` as float64, with zeros past the last column."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return _emit_row_loads(context, builder, matrix, values[0], [values[1]], values[2])[0]

    return vector_type(matrix, types.int64, types.int64), codegen


@intrinsic
def load_tile(
    typing_context: TypingContext, matrix: types.Type, rows: types.Type, column: types.Type
) -> IntrinsicDefinition:
    """Apply `load_segment` to each of the LANES indices in `rows`."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        row_indices = cgutils.unpack_tuple(builder, values[1])
        column = _emit_opaque_copy(builder, values[2])
        loaded = _emit_row_loads(context, builder, matrix, values[0], row_indices, column)
        return cgutils.pack_array(builder, loaded)

    return tile_type(matrix, _ROW_INDICES_TYPE, types.int64), codegen


@intrinsic
def add_tile(
    typing_context: TypingContext,
    matrix: types.Type,
    row: types.Type,
    column: types.Type,
    addend: types.Type,
) -> IntrinsicDefinition:
    """Compute `matrix[row:row + LANES, column:column + LANES] += addend`."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        for row_offset in range(LANES):
            index = builder.add(values[1], INT64(row_offset)), values[2]
            pointer = _emit_vector_pointer(context, builder, matrix, values[0], *index)
            old = builder.load(pointer, align=8)
            builder.store(
                builder.fadd(old, builder.extract_value(values[3], row_offset)), pointer, align=8
            )

    return types.none(matrix, types.int64, types.int64, tile_type), codegen


@intrinsic
def broadcast_tile(
    typing_context: TypingContext, array: types.Type, start: types.Type
) -> IntrinsicDefinition:
    """Return the tile whose row r has `array[start + r]` in every lane."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        pointer = _emit_element_pointer(context, builder, array, *values, checked_length=LANES)
        scalars = [builder.load(builder.gep(pointer, [INT64(row)])) for row in range(LANES)]
        return cgutils.pack_array(builder, [emit_splat(builder, scalar) for scalar in scalars])

    return tile_type(array, types.int64), codegen


def _emit_clamped_indices(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    order: ir.Value,
    start: ir.Value,
    stop: ir.Value,
) -> list[ir.Value]:
    last = builder.sub(stop, INT64(1))
    positions = [builder.add(start, INT64(lane)) for lane in range(LANES)]
    clamped_positions = [
        call_llvm(builder, "llvm.smin.i64", INT64, position, last) for position in positions
    ]
    if order is None:
        return clamped_positions
    row_indices = [
        builder.load(_emit_element_pointer(context, builder, array_type, order, position))
        for position in clamped_positions
    ]
    return [context.cast(builder, row, array_type.dtype, types.int64) for row in row_indices]


def _branch_on_order(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    order: ir.Value,
    emit: Callable[[ir.Value | None], ir.Value],
) -> ir.Value:
    """Emit a run-time branch to `emit(order)`, or to `emit(None)` if `order` is empty."""
    size = context.make_array(array_type)(context, builder, order).nitems
    has_order = builder.icmp_signed(">", size, INT64(0))
    return _emit_conditional(builder, has_order, lambda: emit(order), lambda: emit(None))


@intrinsic
def load_row_indices(
    typing_context: TypingContext, order: types.Type, start: types.Type, stop: types.Type
) -> IntrinsicDefinition:
    """Load the first LANES row indices of `order[start:stop]`, repeating the last as padding.

    An empty `order` is the identity permutation.
    """

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        def emit(optional_order: ir.Value | None) -> ir.Value:
            return cgutils.pack_array(
                builder, _emit_clamped_indices(context, builder, order, optional_order, *values[1:])
            )

        return _branch_on_order(context, builder, order, values[0], emit)

    return _ROW_INDICES_TYPE(order, types.int64, types.int64), codegen


@intrinsic
def load_lane_indices(
    typing_context: TypingContext, indices: types.Type, start: types.Type, stop: types.Type
) -> IntrinsicDefinition:
    """Return a gather index of the first LANES entries of `indices[start:stop]`.

    If `indices` is None, use `range(start, stop)`. The last entry is repeated as padding, so its
    lanes all access the same element.
    """

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        optional_indices = None if indices == types.none else values[0]
        return cgutils.pack_array(
            builder, _emit_clamped_indices(context, builder, indices, optional_indices, *values[1:])
        )

    return lane_indices_type(indices, types.int64, types.int64), codegen


@intrinsic
def gather_vector(
    typing_context: TypingContext,
    array: types.Type,
    order: types.Type,
    start: types.Type,
    stop: types.Type,
) -> IntrinsicDefinition:
    """Load the first LANES of `array[order[start:stop]]`. Lanes past `stop` hold finite values."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        def emit(optional_order: ir.Value | None) -> ir.Value:
            if optional_order is None:
                pointer = _emit_element_pointer(context, builder, array, values[0], values[2])
                return _emit_masked_loads(
                    builder, array, [pointer], builder.sub(values[3], values[2])
                )[0]
            gathered = VECTOR(ir.Undefined)
            for lane, row in enumerate(
                _emit_clamped_indices(context, builder, order, optional_order, *values[2:])
            ):
                element = builder.load(
                    _emit_element_pointer(context, builder, array, values[0], row)
                )
                gathered = builder.insert_element(gathered, element, INT32(lane))
            return gathered

        return _branch_on_order(context, builder, order, values[1], emit)

    return vector_type(array, order, types.int64, types.int64), codegen


@intrinsic
def prefetch(
    typing_context: TypingContext, array: types.Type, row: types.Type, column: types.Type
) -> IntrinsicDefinition:
    """Prefetch the element at offset `column` from the start of `row`. This never faults."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        index = [values[1], INT64(0)][: array.ndim]
        start = _emit_element_pointer(context, builder, array, values[0], *index, checked_length=0)
        column = _emit_opaque_copy(builder, values[2]) if array.ndim > 1 else values[2]
        pointer = builder.bitcast(builder.gep(start, [column]), cgutils.voidptr_t)
        read_access, max_locality, data_cache = INT32(0), INT32(3), INT32(1)
        call_llvm(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            pointer,
            read_access,
            max_locality,
            data_cache,
        )

    return types.none(array, types.int64, types.int64), codegen
