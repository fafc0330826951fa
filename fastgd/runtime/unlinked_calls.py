"""Calling a large kernel by its address.

numba would link a copy of it into every caller, and optimise each copy for seconds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.pythonapi import PythonAPI
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastgd.runtime.numba_internals import EntryPoint
from fastgd.runtime.simd import INT64, IntrinsicDefinition


def _find_kernel_address(kernel: EntryPoint, signature: Signature) -> int:
    kernel.compile(signature.args)
    result = kernel.overloads[signature.args]
    if result.signature.return_type != signature.return_type:
        raise TypeError(f"a cached caller of {kernel.__name__} is from another version of fastgd")
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@dataclass(frozen=True)
class _AddressLookup:
    """It unpickles as the kernel's address in the process that loads it."""

    kernel: EntryPoint
    signature: Signature

    def __reduce__(self) -> tuple[object, ...]:
        return _find_kernel_address, (self.kernel, self.signature)


def emit_lazy_address(
    context: BaseContext,
    builder: ir.IRBuilder,
    slot: ir.Value,
    emit_python_call: Callable[[PythonAPI], ir.Value],
) -> ir.Value:
    """Return the address in `slot`. While that is 0, fill it with the result of a Python call."""
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(slot))):
        api = context.get_python_api(builder)
        gil_state = api.gil_ensure()
        address = emit_python_call(api)
        with builder.if_then(cgutils.is_not_null(builder, address)):
            builder.store(api.long_as_longlong(address), slot)
        api.decref(address)
        api.gil_release(gil_state)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
            # Python's exception propagates. numba prunes reference counts only across a branch
            # that also stores one of its own.
            context.call_conv.set_static_user_exc(builder, RuntimeError)
            context.call_conv.return_exc(builder)
    return builder.load(slot)


def _emit_kernel_address(
    context: BaseContext, builder: ir.IRBuilder, kernel: EntryPoint, signature: Signature
) -> ir.Value:
    """Look the address up on first use. A constant would make the caller uncacheable."""
    name = builder.module.get_unique_name("kernel_address")
    slot = cgutils.add_global_variable(builder.module, INT64, name)
    slot.linkage, slot.initializer = "internal", INT64(0)
    lookup = _AddressLookup(kernel, signature)
    return emit_lazy_address(
        context, builder, slot, lambda api: api.unserialize(api.serialize_object(lookup))
    )


def make_unlinked_call[Result](
    kernel: Callable[..., Result],
) -> Callable[[tuple[Any, ...]], Result]:
    """Return a function for kernels, which calls an allocating `kernel` on a tuple."""
    assert isinstance(kernel, EntryPoint)

    @intrinsic
    def call_kernel(
        typing_context: TypingContext, arguments: types.BaseTuple
    ) -> IntrinsicDefinition:
        kernel.compile(argument_types := tuple(arguments))
        result_type = kernel.overloads[argument_types].signature.return_type

        def codegen(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            address = _emit_kernel_address(context, builder, kernel, result_type(*argument_types))
            function_type = context.call_conv.get_function_type(result_type, argument_types)
            status, result = context.call_conv.call_function(
                builder,
                builder.inttoptr(address, function_type.as_pointer()),
                result_type,
                argument_types,
                cgutils.unpack_tuple(builder, values[0], len(argument_types)),
            )
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return result

        return result_type(arguments), codegen

    return call_kernel
