"""The numba type of a compiled gradient.

It holds only the dtypes and dimensions of the arguments. The addresses and the shapes are read at
run time from a descriptor, so a caller that takes the gradient as an argument is compiled once, and
can be cached.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core import ir as numba_ir
from numba.core.base import BaseContext
from numba.core.pythonapi import _BoxContext, _UnboxContext
from numba.core.rewrites import Rewrite, register_rewrite
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import (
    NativeValue,
    box,
    models,
    register_model,
    unbox,
)
from numba.np.numpy_support import from_dtype

from fastgd.runtime.argument_specs import (
    ArgumentType,
)
from fastgd.runtime.cache import describe_target
from fastgd.runtime.simd import INT64
from fastgd.runtime.unused_results import VariableUses

# Code that reads a gradient from a global or a closure holds its address until the process ends.
_embedded_gradients: set[object] = set()


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class GradientType(types.Callable):
    def __init__(self, argument_types: tuple[ArgumentType, ...], omits_value: bool = False) -> None:
        """`omits_value` marks the receiver of a call whose value is never read."""
        self.argument_types, self.omits_value = argument_types, omits_value
        arguments = ", ".join(f"{dtype} {ndim}d {order}" for dtype, ndim, order in argument_types)
        # The hash invalidates the user's cached callers when fastgd changes.
        name = "CompiledGradientOnly" if omits_value else "CompiledGradient"
        super().__init__(f"{name}({arguments}; {hash_text(describe_target())})")

    @property
    def gradient_type(self) -> types.Array:
        return types.Array(from_dtype(np.dtype(self.argument_types[0].dtype)), 1, "C")

    def get_call_type(
        self,
        context: TypingContext,
        arguments: Sequence[types.Type],
        keywords: dict[str, types.Type],
    ) -> Signature | None:
        """Accept any positional arguments, so that a mismatch raises an ordinary exception."""
        if keywords:
            return None
        argument_types = (t.type if isinstance(t, types.Optional) else t for t in arguments)
        result_type = types.Tuple([types.float64, self.gradient_type])
        return Signature(result_type, tuple(map(types.unliteral, argument_types)), recvr=self)

    def get_call_signatures(self) -> tuple[tuple[Signature, ...], bool]:
        return (), True

    def get_impl_key(self, signature: Signature) -> type:
        return GradientType


@register_rewrite("after-inference")
class _UnusedValueRewrite(Rewrite):
    """Marks the calls that read only the gradient, as a leapfrog step does."""

    def match(
        self,
        function: numba_ir.FunctionIR,
        block: numba_ir.Block,
        variable_types: dict[str, types.Type],
        signatures: dict[numba_ir.Expr, Signature],
    ) -> bool:
        for assignment in block.find_insts(numba_ir.Assign):
            call = assignment.value
            if (
                isinstance(call, numba_ir.Expr)
                and call.op == "call"
                and isinstance(receiver := variable_types.get(call.func.name), GradientType)
                and not VariableUses(function).reads_first_of_pair(assignment.target.name)
            ):
                marked = GradientType(receiver.argument_types, omits_value=True)
                signatures[call] = signatures.pop(call).replace(recvr=marked)
        return False  # The block itself needs no change.


@register_model(GradientType)
class _GradientModel(models.StructModel):
    def __init__(self, manager: object, gradient_type: GradientType) -> None:
        members = [
            ("descriptor", types.CPointer(types.int64)),
            ("meminfo", types.MemInfoPointer(types.voidptr)),  # Keeps `parent` alive.
            ("parent", types.pyobject),
        ]
        super().__init__(manager, gradient_type, members)


@unbox(GradientType)
def _unbox_gradient(gradient_type: GradientType, parent: ir.Value, c: _UnboxContext) -> NativeValue:
    gradient = cgutils.create_struct_proxy(gradient_type)(c.context, c.builder)
    address_object = c.pyapi.object_getattr_string(parent, "descriptor_address")
    address = c.pyapi.long_as_voidptr(address_object)
    c.pyapi.decref(address_object)
    gradient.descriptor, gradient.parent = c.builder.bitcast(address, INT64.as_pointer()), parent
    gradient.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(address, parent)
    return NativeValue(gradient._getvalue())


@box(GradientType)
def _box_gradient(gradient_type: GradientType, value: ir.Value, c: _BoxContext) -> ir.Value:
    parent = cgutils.create_struct_proxy(gradient_type)(c.context, c.builder, value).parent
    c.pyapi.incref(parent)
    c.context.nrt.decref(c.builder, gradient_type, value)
    return parent


@imputils.lower_constant(GradientType)
def _embed_gradient(
    context: BaseContext, builder: ir.IRBuilder, gradient_type: GradientType, parent: Any
) -> ir.Value:
    """numba refuses to cache a function that has a dynamic address."""
    _embedded_gradients.add(parent)
    gradient = cgutils.create_struct_proxy(gradient_type)(context, builder)
    address = context.add_dynamic_addr(builder, parent.descriptor_address, "gradient descriptor")
    gradient.descriptor = builder.bitcast(address, INT64.as_pointer())
    gradient.parent = context.add_dynamic_addr(builder, id(parent), "gradient")
    return gradient._getvalue()
