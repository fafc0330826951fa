"""A call of a compiled gradient from numba code: its checks and its calling convention."""

import itertools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import (
    intrinsic,
    lower_builtin,
)
from numba.np.numpy_support import as_dtype, from_dtype

from fastgd.runtime.argument_specs import (
    ArgumentType,
    get_argument_name,
)
from fastgd.runtime.gradient_type import GradientType
from fastgd.runtime.simd import INT32, INT64, IntrinsicDefinition
from fastgd.runtime.unlinked_calls import emit_lazy_address

# The code is `int32 status(value, gradient, constants, x, *args)`, and takes only pointers.
SUCCESS, INVALID_INDEX, OUT_OF_MEMORY = range(3)
# The entries of the descriptor: the addresses of the code, of the code that omits the value (or 0
# until that is needed), and of the constants of each; and then the shapes of all arguments.
CODE, GRADIENT_CODE, CONSTANTS, GRADIENT_CONSTANTS, FIRST_LENGTH = range(5)


def _describe_shape_error(index: int) -> str:
    name = get_argument_name(index)
    return f"{name} does not have the shape for which the gradient was compiled"


def describe_count_error(expected_count: int, count: int) -> str:
    return f"the gradient takes {expected_count} arguments (x, *args), but the call has {count}"


def find_type_error(
    expected_types: Sequence[ArgumentType], actual_types: Sequence[types.Type]
) -> tuple[type[Exception], str] | None:
    if len(actual_types) != len(expected_types):
        return TypeError, describe_count_error(len(expected_types), len(actual_types))
    for index, (expected, actual) in enumerate(zip(expected_types, actual_types, strict=True)):
        is_array = isinstance(actual, types.Array) and actual.ndim > 0
        element = actual.dtype if is_array else actual
        is_numeric = isinstance(element, types.Number | types.Boolean)
        if is_numeric and (actual.ndim if is_array else 0) != expected.ndim:
            return ValueError, _describe_shape_error(index)
        if not (is_numeric and expected.accepts_dtype(as_dtype(element))):
            return TypeError, (
                f"{get_argument_name(index)} has the type {actual}, but the gradient was compiled "
                f"for {expected.describe_values()}"
            )
    return None


def _report_on_worker_thread(
    context: BaseContext, builder: ir.IRBuilder, error_type: type[Exception], message: str
) -> None:
    """Pass the error to `sys.unraisablehook` on a thread of `prange`, where numba discards it."""
    api = context.get_python_api(builder)
    get_thread_state = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(cgutils.voidptr_t, []), "PyGILState_GetThisThreadState"
    )
    with builder.if_then(cgutils.is_null(builder, builder.call(get_thread_state, []))):
        gil_state = api.gil_ensure()
        api.err_set_string(f"PyExc_{error_type.__name__}", message)
        api.err_write_unraisable(api.get_null_object())
        api.gil_release(gil_state)


class _CallEmitter:
    """Emits one call: the checks, any copies, the call itself and its errors."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, descriptor: ir.Value) -> None:
        self.context, self.builder, self.descriptor = context, builder, descriptor
        self._copies: list[tuple[types.Array, ir.Value]] = []
        self._code, self._constants = self._load_entry(CODE), self._load_entry(CONSTANTS)

    def _load_entry(self, index: int) -> ir.Value:
        return self.builder.load(self.builder.gep(self.descriptor, [INT64(index)]))

    def omit_value(self, parent: ir.Value) -> None:
        """Call the code for the gradient alone, which `parent` compiles on first use."""
        slot = self.builder.gep(self.descriptor, [INT64(GRADIENT_CODE)])
        self._code = emit_lazy_address(
            self.context,
            self.builder,
            slot,
            lambda api: api.object_getattr_string(parent, "gradient_code_address"),
        )
        self.builder.fence("acquire")  # Another thread may just have filled the descriptor.
        self._constants = self._load_entry(GRADIENT_CONSTANTS)

    def _raise_error(self, error_type: type[Exception], message: str) -> None:
        _report_on_worker_thread(self.context, self.builder, error_type, message)
        self.context.call_conv.return_user_exc(self.builder, error_type, (message,))

    def raise_if(self, condition: ir.Value, error_type: type[Exception], message: str) -> None:
        with cgutils.if_unlikely(self.builder, condition):
            self._raise_error(error_type, message)

    def _check_values(self, value_types: Sequence[types.Type], values: Sequence[ir.Value]) -> None:
        builder, lengths = self.builder, map(self._load_entry, itertools.count(FIRST_LENGTH))
        for index, (value_type, value) in enumerate(zip(value_types, values, strict=True)):
            if isinstance(value_type, types.Array):
                shape = self.context.make_array(value_type)(self.context, builder, value).shape
                for length in cgutils.unpack_tuple(builder, shape):
                    differs = builder.icmp_signed("!=", length, next(lengths))
                    self.raise_if(differs, ValueError, _describe_shape_error(index))
            elif value_type == types.uint64:
                message = f"{get_argument_name(index)} must be below 2**63"
                self.raise_if(cgutils.is_neg_int(builder, value), ValueError, message)

    def _get_pointer(
        self, expected: ArgumentType, value_type: types.Type, value: ir.Value
    ) -> ir.Value:
        """Return a pointer to the elements of `value`, in the expected dtype and order."""
        context, builder = self.context, self.builder
        if not expected.ndim:
            scalar_type = from_dtype(np.dtype(expected.dtype))
            scalar = context.cast(builder, value, value_type, scalar_type)
            data = context.get_value_as_data(builder, scalar_type, scalar)
            return cgutils.alloca_once_value(builder, data)
        if value_type.layout != expected.order:
            convert = np.asfortranarray if expected.order == "F" else np.ascontiguousarray
            signature = context.typing_context.resolve_function_type(convert, [value_type], {})
            value = context.compile_internal(builder, lambda a: convert(a), signature, [value])
            self._copies.append((value_type := signature.return_type, value))
        return context.make_array(value_type)(context, builder, value).data

    def prepare_inputs(
        self,
        function_type: GradientType,
        value_types: Sequence[types.Type],
        values: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """Check the shapes of `(x, *args)`, and return a pointer to the elements of each."""
        self._check_values(value_types, values)
        expected_types = function_type.argument_types
        return [*map(self._get_pointer, expected_types, value_types, values, strict=True)]

    def allocate_gradient(self, gradient_type: types.Array) -> ir.Value:
        """Return a new array as long as x. `np.empty` would spend a division on its alignment."""
        context, builder, length = self.context, self.builder, self._load_entry(FIRST_LENGTH)
        array = context.make_array(gradient_type)(context, builder)
        itemsize = INT64(gradient_type.dtype.bitwidth // 8)
        meminfo = context.nrt.meminfo_alloc(builder, builder.mul(length, itemsize))
        data = builder.bitcast(context.nrt.meminfo_data(builder, meminfo), array.data.type)
        context.populate_array(
            array, data=data, shape=[length], strides=[itemsize], itemsize=itemsize, meminfo=meminfo
        )
        return array._getvalue()

    def call_code(
        self, gradient_type: types.Array, gradient: ir.Value, inputs: Sequence[ir.Value]
    ) -> tuple[ir.Value, ir.Value]:
        """Fill `gradient`, and return the value and the status."""
        context, builder = self.context, self.builder
        value = cgutils.alloca_once(builder, ir.DoubleType())
        data = context.make_array(gradient_type)(context, builder, gradient).data
        constants = builder.inttoptr(self._constants, cgutils.voidptr_t)
        pointers = [value, data, constants, *inputs]
        function_type = ir.FunctionType(INT32, [pointer.type for pointer in pointers])
        code = builder.inttoptr(self._code, function_type.as_pointer())
        status = builder.call(code, pointers)
        for copy_type, copy in self._copies:
            context.nrt.decref(builder, copy_type, copy)
        return builder.load(value), status

    def raise_status(self, status: ir.Value) -> None:
        """Raise the error of a `status` other than SUCCESS."""
        is_invalid = self.builder.icmp_signed("==", status, INT32(INVALID_INDEX))
        self.raise_if(
            is_invalid, IndexError, "an index that f takes from x or args is out of bounds"
        )
        self._raise_error(MemoryError, "the intermediate arrays of f do not fit in memory")


@lower_builtin(GradientType, GradientType, types.VarArg(types.Any))
def _lower_call(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    (function_type, *value_types), (function, *values) = signature.args, values
    function = cgutils.create_struct_proxy(function_type)(context, builder, function)
    emitter = _CallEmitter(context, builder, function.descriptor)
    gradient_type = function_type.gradient_type
    if error := find_type_error(function_type.argument_types, value_types):
        emitter.raise_if(cgutils.true_bit, *error)
        return context.get_constant_null(signature.return_type)
    if function_type.omits_value:
        emitter.omit_value(function.parent)
    inputs = emitter.prepare_inputs(function_type, value_types, values)
    gradient = emitter.allocate_gradient(gradient_type)
    value, status = emitter.call_code(gradient_type, gradient, inputs)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
        context.nrt.decref(builder, gradient_type, gradient)
        emitter.raise_status(status)
    return context.make_tuple(builder, signature.return_type, [value, gradient])


@intrinsic
def fill_gradient(
    typing_context: TypingContext,
    type_reference: types.TypeRef,
    address: types.Type,
    gradient: types.Type,
    arguments: types.BaseTuple,
) -> IntrinsicDefinition:
    """Call the gradient whose descriptor is at `address`, and return its value."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        emitter = _CallEmitter(context, builder, builder.inttoptr(values[1], INT64.as_pointer()))
        argument_values = cgutils.unpack_tuple(builder, values[3], len(arguments))
        inputs = emitter.prepare_inputs(type_reference.instance_type, arguments, argument_values)
        value, status = emitter.call_code(gradient, values[2], inputs)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
            emitter.raise_status(status)
        return value

    return types.float64(type_reference, address, gradient, arguments), codegen
