"""Indirect calls to user functions from kernels that were compiled and cached without them."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastgd.runtime.denormals import emit_set_flush_flags
from fastgd.runtime.simd import INT32, INT64, VECTOR, IntrinsicDefinition, SimdType, emit_splat

POINTER = ir.DoubleType().as_pointer()


class FunctionPointer(NamedTuple):
    """The `address` of machine code, or the `id` of a Python function in `callback`.

    A Python callback receives each array argument as the address of its data.
    """

    address: int
    callback: int = 0


NULL_FUNCTION = FunctionPointer(0)


def _emit_python_call(
    context: BaseContext, builder: ir.IRBuilder, callback: ir.Value, arguments: list[ir.Value]
) -> None:
    """Emit a call to a Python function, with the GIL held and denormal flushing disabled.

    Any exception, including KeyboardInterrupt, propagates through the kernel. A ctypes callback
    would discard it.
    """
    api = context.get_python_api(builder)
    previous_flags, gil_state = emit_set_flush_flags(builder, INT32(0)), api.gil_ensure()
    integers = [x if x.type == INT64 else builder.ptrtoint(x, INT64) for x in arguments]
    objects = [api.long_from_ssize_t(integer) for integer in integers]
    result = api.call_function_objargs(builder.inttoptr(callback, api.pyobj), objects)
    for reference in (*objects, result):
        api.decref(reference)
    api.gil_release(gil_state)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        context.call_conv.return_exc(builder)
    emit_set_flush_flags(builder, previous_flags)


def _emit_native_call(
    builder: ir.IRBuilder, address: ir.Value, return_type: ir.Type, arguments: list[ir.Value]
) -> ir.Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)


@intrinsic
def call_function_pointer(
    typing_context: TypingContext, function: types.Type, arguments: types.Type
) -> IntrinsicDefinition:
    """Call `function` with `arguments`, a tuple of float64 arrays and integers."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        address, callback = cgutils.unpack_tuple(builder, values[0])
        raw_arguments = [
            context.make_array(argument_type)(context, builder, value).data
            if isinstance(argument_type, types.Array)
            else context.cast(builder, value, argument_type, types.int64)
            for argument_type, value in zip(
                arguments, cgutils.unpack_tuple(builder, values[1]), strict=True
            )
        ]
        with builder.if_else(cgutils.is_null(builder, callback), likely=True) as (
            native_branch,
            python_branch,
        ):
            with native_branch:
                _emit_native_call(builder, address, ir.VoidType(), raw_arguments)
            with python_branch:
                _emit_python_call(context, builder, callback, raw_arguments)

    return types.none(function, arguments), codegen


@intrinsic
def call_user_loss(
    typing_context: TypingContext,
    scalar_function: types.Type,
    vector_function: types.Type,
    constants: types.Type,
    z: types.Type,
    y: types.Type,
) -> IntrinsicDefinition:
    """Return the value, derivative and curvature of a user loss, for a scalar or a vector `z`.

    Machine code is called as `derivative = function(z, y, frame, constants)` and writes the value
    and the curvature to `frame`. A Python callback reads z and y from `frame` and writes all three
    results to it.
    """
    is_vector = isinstance(z, SimdType)
    real_type = z if is_vector else types.float64

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        llvm_type = VECTOR if is_vector else ir.DoubleType()
        address, callback = cgutils.unpack_tuple(builder, values[is_vector])
        score, target = values[3], values[4]
        target = emit_splat(builder, target) if target.type != llvm_type else target
        frame = cgutils.alloca_once(builder, llvm_type, 3)
        derivative = cgutils.alloca_once(builder, llvm_type)
        slots = [builder.gep(frame, [INT64(k)]) for k in range(3)]
        frame_pointer = builder.bitcast(frame, POINTER)
        with builder.if_else(cgutils.is_null(builder, callback), likely=True) as (
            native_branch,
            python_branch,
        ):
            with native_branch:
                data = context.make_array(constants)(context, builder, values[2]).data
                builder.store(
                    _emit_native_call(
                        builder, address, llvm_type, [score, target, frame_pointer, data]
                    ),
                    derivative,
                )
            with python_branch:
                builder.store(score, slots[0])
                builder.store(target, slots[1])
                _emit_python_call(
                    context,
                    builder,
                    callback,
                    [frame_pointer, INT64(getattr(llvm_type, "count", 1))],
                )
                builder.store(builder.load(slots[2]), derivative)
        terms = [builder.load(pointer) for pointer in (slots[0], derivative, slots[1])]
        return context.make_tuple(builder, signature.return_type, terms)

    return types.UniTuple(real_type, 3)(
        scalar_function, vector_function, constants, real_type, y
    ), codegen
