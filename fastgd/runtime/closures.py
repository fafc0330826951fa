"""Passing any function that numba can call, with its arguments, to a kernel that is compiled once.

The kernel receives a C function and a closure. An exception cannot cross that call, so the closure
stores it until the kernel has returned.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.callconv import Status, excinfo_ptr_t
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, overload

from fastgd.runtime.cache import CachePerSignature
from fastgd.runtime.calls import POINTER
from fastgd.runtime.gradient_type import GradientType
from fastgd.runtime.memory import Array
from fastgd.runtime.native_gradient import NativeGradient
from fastgd.runtime.numba_internals import EntryPoint
from fastgd.runtime.simd import INT32, INT64, IntrinsicDefinition

type JitFunction = NativeGradient | CPUDispatcher

# A closure begins with the status code and the exception of the first call that failed.
_ERROR = ir.LiteralStructType([INT32, excinfo_ptr_t])
_CLOSURE_TYPE, _DOUBLE_POINTER_TYPE = types.float64[::1], types.CPointer(types.float64)


def is_jit_function(value: object) -> bool:
    return isinstance(value, NativeGradient | CPUDispatcher)


def _evaluate_function(
    x: Array, gradient: Array, function: Callable[..., Any], size: int, args: tuple[Any, ...]
) -> float:
    point = np.empty(size)  # A copy, since `function` may write to it.
    for j in range(size):
        point[j] = x[j]
    value, result = function(point, *args)
    if len(result) != size:
        raise ValueError("value_and_gradient must return a gradient that is as long as x")
    for j in range(size):
        gradient[j] = result[j]
    return value


def _define_callback(
    context: BaseContext, module: ir.Module, bound_types: Sequence[types.Type], closure: ir.Type
) -> ir.Function:
    function_type = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, closure, POINTER])
    function = ir.Function(module, function_type, module.get_unique_name("callback"))
    function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
    x, gradient, closure_pointer, workspace = function.args
    error, *bound_values = cgutils.unpack_tuple(
        builder, builder.load(closure_pointer), 1 + len(bound_types)
    )
    builder.store(ir.DoubleType()(math.nan), workspace)
    with builder.if_then(cgutils.is_null(builder, builder.extract_value(error, 0)), likely=True):
        signature = types.float64(_DOUBLE_POINTER_TYPE, _DOUBLE_POINTER_TYPE, *bound_types)
        callee = context.compile_subroutine(builder, _evaluate_function, signature).fndesc
        status, value = context.call_internal_no_propagate(
            builder, callee, signature, [x, gradient, *bound_values]
        )
        with builder.if_else(status.is_error, likely=False) as (failure, success):
            with failure:
                error = cgutils.make_anonymous_struct(builder, [status.code, status.excinfoptr])
                builder.store(error, cgutils.gep_inbounds(builder, closure_pointer, 0, 0))
            with success:
                builder.store(value, workspace)
    builder.ret_void()
    return function


@intrinsic
def make_callback(
    typing_context: TypingContext, function: types.Type, size: types.Type, args: types.Type
) -> IntrinsicDefinition:
    """Return the address of `void(x, gradient, closure, workspace)`, and the closure as an array.

    That code calls `function(x[:size], *args)`, and writes its value to `workspace[0]`, or NaN
    after an exception. The closure is on the stack, and borrows `function` and `args`: so both must
    be parameters of the calling kernel.
    """

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        fields = cgutils.make_anonymous_struct(builder, [_ERROR(None), *values])
        closure = cgutils.alloca_once_value(builder, fields)
        callback = _define_callback(context, builder.module, signature.args, closure.type)
        array = context.make_array(_CLOSURE_TYPE)(context, builder)
        data = builder.bitcast(closure, POINTER)
        context.populate_array(
            array, data=data, shape=[INT64(0)], strides=[INT64(8)], itemsize=8, meminfo=None
        )
        results = [builder.ptrtoint(callback, INT64), array._getvalue()]
        return context.make_tuple(builder, signature.return_type, results)

    return types.Tuple([types.int64, _CLOSURE_TYPE])(function, size, args), codegen


@intrinsic
def raise_callback_error(typing_context: TypingContext, closure: types.Type) -> IntrinsicDefinition:
    """Raise the exception that a closure of `make_callback` has stored, if any."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        data = context.make_array(closure)(context, builder, values[0]).data
        error = builder.load(builder.bitcast(data, _ERROR.as_pointer()))
        code, exception = cgutils.unpack_tuple(builder, error, 2)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, code)):
            fields = dict.fromkeys(Status._fields) | {"code": code, "excinfoptr": exception}
            context.call_conv.return_status_propagate(builder, Status(**fields))

    return types.none(closure), codegen


class _GradientOnlyCache(CachePerSignature):
    """The type of an `@njit` function is its identity, which no later process could match."""

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        is_cached = isinstance(signature[0], GradientType)
        return super().load_overload(signature, context) if is_cached else None

    def save_overload(self, signature: Signature, compile_result: CompileResult) -> None:
        if isinstance(signature[0], GradientType):
            super().save_overload(signature, compile_result)


def higher_order_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an allocating kernel whose first parameter is a `JitFunction`."""
    return cast(Function, EntryPoint(function, _GradientOnlyCache(function, allocates=True)))


def replace_in_jit[Function: Callable[..., Any]](
    replacement: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Make `@njit` code call `replacement`, of the same signature, for the decorated function."""

    def register_replacement(function: Function) -> Function:
        overload(function, strict=False)(functools.wraps(replacement)(lambda *_, **__: replacement))
        return function

    return register_replacement
