"""Decorators that compile kernels, and the record types that kernels take as arguments."""

import dataclasses
import functools
import inspect
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast, dataclass_transform

from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate
from numba.extending import infer_getattr, lower_builtin, overload, register_jitable

from fastgd.runtime.cache import CachePerSignature
from fastgd.runtime.numba_internals import EntryPoint, Kernel, make_fragment_options


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point that is cached on disk, releases the GIL and cannot allocate.

    It is also callable from `@njit` code.
    """
    register_jitable(**make_fragment_options(inlined=False))(function)
    return cast(Function, Kernel(function, CachePerSignature(function, allocates=False)))


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point that can allocate its own scratch arrays."""
    return cast(Function, EntryPoint(function, CachePerSignature(function, allocates=True)))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    return cast(Function, register_jitable(**make_fragment_options(inlined=True))(function))


@functools.cache
def _make_method_template(method: Callable[..., Any]) -> type[AbstractTemplate]:
    """Type and lower `receiver.method(...)` as the inlined call `method(receiver, ...)`."""

    def resolve(
        typing_context: TypingContext, arguments: Sequence[types.Type]
    ) -> tuple[types.Function, Signature]:
        typing_context.refresh()
        function = typing_context.resolve_value_type(method)
        return function, function.get_call_type(
            typing_context, tuple(map(types.unliteral, arguments)), {}
        )

    class Template(AbstractTemplate):
        key = (method,)

        def generic(
            self, arguments: Sequence[types.Type], keywords: dict[str, types.Type]
        ) -> Signature:
            signature = resolve(self.context, (cast(Any, self).this, *arguments))[1]
            return signature.replace(pysig=inspect.signature(method)).as_method()

    @lower_builtin(Template.key, types.VarArg(types.Any))
    def lower(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return context.get_function(*resolve(context.typing_context, signature.args))(
            builder, values
        )

    inlined(method)
    return Template


@infer_getattr
class _RecordMethodResolver(AttributeTemplate):
    """Resolves the methods of records.

    numba's `overload_method` would shadow fields of the same name in all other named tuples.
    """

    key = types.BaseNamedTuple

    def generic_resolve(
        self, receiver: types.BaseNamedTuple, name: str
    ) -> types.BoundFunction | None:
        method = getattr(receiver.instance_class, "_compiled_methods", {}).get(name)
        return method and types.BoundFunction(_make_method_template(method), receiver)


def _attach_methods(tuple_class: Any, source: type) -> None:
    tuple_class._compiled_methods = dict(inspect.getmembers(source, inspect.isfunction))


class Record:
    """Base of the classes that `record` makes."""

    if TYPE_CHECKING:

        def _replace(self, **changes: Any) -> Self: ...


@dataclass_transform(frozen_default=True)
def record[Class: type](cls: Class) -> Class:
    """Make a class with named fields, and methods that kernels resolve by type at compile time.

    numba sees a named tuple. mypy sees a frozen dataclass, which supports inheritance and cannot be
    indexed.
    """
    field_names = [*getattr(cls, "_fields", ()), *inspect.get_annotations(cls)]
    fields = namedtuple(cls.__name__, field_names)  # type: ignore[misc]
    record_class = type(
        cls.__name__, (fields, cls), {"__module__": cls.__module__, "__doc__": cls.__doc__}
    )
    _attach_methods(record_class, record_class)
    return cast(Class, record_class)


class Setting:
    """Base of the frozen dataclasses of floats (losses and rules) that kernels take."""

    Packed: ClassVar[Any]
    option_name: ClassVar[str]  # The name in options and in saved models. It must never change.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "packed"}

    @cached_property
    def packed(self) -> Any:
        """The same fields and methods as a named tuple, which is what numba accepts."""
        return self.Packed(*(float(getattr(self, name, 0)) for name in self.Packed._fields))


def packable[Class: type](cls: Class) -> Class:
    """Attach the named-tuple class `Packed` to a `Setting` dataclass."""
    # numba drops an empty tuple from a method call, so there is always one field.
    fields = [field.name for field in dataclasses.fields(cls)] or ["unused"]
    # numba identifies named tuples by name alone, so the prefix avoids clashes with user classes.
    packed = namedtuple(f"fastgd_{cls.__name__}", fields, module=cls.__module__)  # type: ignore[misc]
    packed.__qualname__ = f"{cls.__qualname__}.Packed"
    _attach_methods(packed, cls)
    cast(Any, cls).Packed = packed
    return cls


def collect_named_classes(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the classes in `namespace` that define their own `option_name`, keyed by it."""
    classes = (cls for cls in namespace.values() if isinstance(cls, type))
    return {vars(cls)["option_name"]: cls for cls in classes if "option_name" in vars(cls)}


def check_array_type(array: object, ndim: int, dtype_kind: str, message: str) -> None:
    """Raise TypeError(message) at compile time unless `array` has this `ndim` and `dtype_kind`.

    `dtype_kind` names classes in `numba.types`, separated by spaces. Outside a kernel the function
    does nothing.
    """


@overload(check_array_type, prefer_literal=True, strict=False)
def _overload_check_array_type(
    array: types.Type, ndim: types.Type, dtype_kind: types.Type, message: types.Type
) -> Callable[..., None] | None:
    if not isinstance(message, types.Literal):
        return None
    expected = [(ndim.literal_value, getattr(types, k)) for k in dtype_kind.literal_value.split()]
    if isinstance(array, types.Array) and (array.ndim, type(array.dtype)) in expected:
        return lambda array, ndim, dtype_kind, message: None
    raise TypeError(message.literal_value)


def check_writable(array: object, name: str) -> None:
    """Raise TypeError at compile time if `array` is read-only. Outside a kernel it does nothing."""


@overload(check_writable, prefer_literal=True, strict=False)
def _overload_check_writable(array: types.Type, name: types.Type) -> Callable[..., None] | None:
    if not isinstance(name, types.Literal):
        return None
    if isinstance(array, types.Array) and not array.mutable:
        raise TypeError(f"{name.literal_value} is read-only, but it is updated in place")
    return lambda array, name: None
