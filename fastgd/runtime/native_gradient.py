"""Machine code for a value and a gradient, as an object that Python and `@njit` code can call."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.core.typing import Signature

from fastgd.runtime.argument_specs import (
    ArgumentSpec,
    convert_argument,
    get_argument_name,
)
from fastgd.runtime.cache import CachePerSignature
from fastgd.runtime.gradient_call import (
    CODE,
    CONSTANTS,
    FIRST_LENGTH,
    GRADIENT_CONSTANTS,
    describe_count_error,
    fill_gradient,
    find_type_error,
)
from fastgd.runtime.gradient_type import GradientType, hash_text
from fastgd.runtime.memory import Array
from fastgd.runtime.numba_internals import EntryPoint

_NUMBERS = frozenset({float, int, bool, np.float64, np.int64})
_FUNCTION_TYPE: GradientType  # A global of each copy of `_call_from_python`.


def _call_from_python(address: int, gradient: Array, arguments: tuple[Any, ...]) -> float:
    return fill_gradient(_FUNCTION_TYPE, address, gradient, arguments)  # noqa: F821


class _PythonEntry(EntryPoint):
    """The kernel through which Python calls every gradient of one type.

    Typing the gradient as an argument, and returning an array, would each double its overhead.
    """

    def __init__(self, function_type: GradientType) -> None:
        namespace = globals() | {"_FUNCTION_TYPE": function_type}
        function = FunctionType(_call_from_python.__code__, namespace)
        # numba's symbols and the cache files are named after the function.
        function.__name__ = function.__qualname__ = f"call_{hash_text(function_type.name)}"
        super().__init__(function, CachePerSignature(function, allocates=True))
        self._argument_types = function_type.argument_types

    def compile(self, signature: Signature) -> Callable[..., object]:
        arguments = signature[-1]
        is_typed = isinstance(arguments, types.BaseTuple)
        if not is_typed or find_type_error(self._argument_types, arguments):
            raise TypeError(f"the gradient was not compiled for {arguments}")
        return super().compile(signature)


_get_python_entry = functools.cache(_PythonEntry)


class LinkedCode(NamedTuple):
    address: int
    constants: Array
    owner: object  # Keeps the code at `address` alive.


class NativeGradient:
    """`value, gradient = function(x, *args)`. It has no workspace, so threads can share it."""

    def __init__(self, specs: Sequence[ArgumentSpec]) -> None:
        self._specs, self._linked = specs, {True: self.link_code(computes_value=True)}
        lengths = (length for spec in specs for length in spec.shape)
        self._descriptor = np.array([*[0] * FIRST_LENGTH, *lengths], np.int64)
        address, constants, _ = self._linked[True]
        self._descriptor[[CODE, CONSTANTS]] = address, constants.ctypes.data
        self.descriptor_address = self._descriptor.ctypes.data
        self._numba_type_ = GradientType(tuple(spec.type for spec in specs))
        self._entry = _get_python_entry(self._numba_type_)
        self._size, self._dtype = specs[0].shape[0], np.dtype(specs[0].type.dtype)

    def link_code(self, *, computes_value: bool) -> LinkedCode:
        raise NotImplementedError

    @property
    def gradient_code_address(self) -> int:
        """The address of the code that omits the value. Reading it compiles that code."""
        # If threads race, all take the first result.
        address, constants, _ = self._linked.setdefault(False, self.link_code(computes_value=False))
        self._descriptor[GRADIENT_CONSTANTS] = constants.ctypes.data
        return address

    def __call__(self, *arguments: Any) -> tuple[float, Array]:
        # numba's dispatcher would overlook a mask, and read any byte order as the native one.
        for value in arguments:
            if not (value.dtype.isnative if type(value) is np.ndarray else type(value) in _NUMBERS):
                arguments = self.convert_arguments(arguments)
                break
        gradient = np.empty(self._size, self._dtype)
        try:
            return self._entry(self.descriptor_address, gradient, arguments), gradient
        except Exception:
            pass  # Either convert what numba does not accept, or raise a more detailed error.
        arguments = self.convert_arguments(arguments)
        return self._entry(self.descriptor_address, gradient, arguments), gradient

    def convert_arguments(self, arguments: Sequence[Any]) -> tuple[Array | float, ...]:
        """Return `(x, *args)` as arrays and numbers, or raise unless they match the examples."""
        if len(arguments) != len(self._specs):
            raise TypeError(describe_count_error(len(self._specs), len(arguments)))
        values = [convert_argument(get_argument_name(k), v) for k, v in enumerate(arguments)]
        if isinstance(arguments[0], list | tuple):  # A Python sequence has no dtype.
            values[0] = np.asarray(values[0], self._dtype)
        for index, (spec, value) in enumerate(zip(self._specs, values, strict=True)):
            spec.check_value(get_argument_name(index), value)
        return tuple(values)
