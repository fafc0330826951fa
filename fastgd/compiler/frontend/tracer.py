"""Proxies for numbers and arrays, which record on a tape the operations applied to them.

An array that has been indexed or written to is a view of a `Storage`, which has an ndarray of
addresses. NumPy does the indexing on that, so views share their writes exactly as real ones do.
"""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastgd.compiler.frontend.dtypes import (
    COMPARISONS,
    ROUNDINGS,
    OperandType,
    normalize_dtype,
    promote_types,
    resolve_operand_dtype,
)
from fastgd.compiler.frontend.gathers import (
    MAX_SMALL_SIZE,
    gather_addresses,
    read_strided,
    take_elements,
)
from fastgd.compiler.frontend.storage import Storage
from fastgd.compiler.frontend.tape import (
    OPERATION_NUMBERS,
    PRODUCTS,
    STEP,
    TABLES,
    Shape,
    Tape,
)
from fastgd.compiler.ir.graph import BOOL, FLOAT32, FLOAT64, INT64, DType
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.memory import Array

# What `library` defines: ufuncs by their bare names, and functions by `get_function_name`.
TRACED_FUNCTIONS: dict[str, Callable[..., Any]] = {}

NUMBERS = frozenset([float, int, np.float64, np.int64])
DTYPES = {"f": FLOAT64, "i": INT64, "b": BOOL}
_ARITIES = {name: operation.arity for name, operation in OPERATIONS.items()}
_IN_PLACE_METHODS = {"partition", "put", "resize"}
_MAX_UNROLLED_EXPONENT = 64
_pack, _new = STEP.pack, object.__new__


def get_function_name(function: Any) -> str:
    """Return a name such as "numpy.linalg.solve", without any private modules."""
    if isinstance(function, np.ufunc):
        return function.__name__
    package, _, rest = str(getattr(function, "__module__", "")).partition(".")
    inner = "" if rest.startswith("_") else rest.partition(".")[0]
    return f"{package}.{inner}{inner and '.'}{getattr(function, '__name__', '')}"


def has_labels(operands: Sequence[Any]) -> bool:
    """Return whether any of `operands` is a pandas Series or DataFrame, traced or not."""
    for operand in operands:  # noqa: SIM110  (A generator is several times slower.)
        if hasattr(type(operand), "iloc"):
            return True
    return False


def call_traced(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if has_labels(args):
        return TRACED_FUNCTIONS["call_labelled"](name, *args, **kwargs)
    return TRACED_FUNCTIONS[name](*args, **kwargs)


def _make_dispatcher(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    if swapped:
        return lambda self, other: call_traced(name, other, self)
    return lambda *operands: call_traced(name, *operands)


def _make_operator(operation: str, *, swapped: bool = False) -> Callable[..., Tracer]:
    """Return a method that has fast paths for a float64 and an operand that needs no cast."""
    result_dtype = BOOL if operation in COMPARISONS else FLOAT64

    def apply(self: Tracer, other: Any) -> Tracer:
        tape, shape, other_type = self.tape, self.shape, type(other)
        if self.dtype is not FLOAT64 or tape.is_batch:
            stride = None
        elif other_type in NUMBERS:
            address, stride = tape.add_number(other), 0
        elif other_type is ScalarTracer:
            address, stride = other.address, 0
        elif other_type is ArrayTracer and other.shape and (shape == other.shape or not shape):
            address, shape, stride = other.address, other.shape, 1
        elif (
            other_type is np.ndarray
            and other.ndim
            and other.dtype.kind in "fiub"
            and shape in ((), other.shape)
        ):
            address, shape, stride = tape.add_array(other), other.shape, 1
        else:
            stride = None
        if stride is None:
            if isinstance(other, Tracer) and other.is_masked:
                return NotImplemented
            if operation == "multiply" and hasattr(other, "tocsr"):  # A sparse matrix's `*`.
                return TRACED_FUNCTIONS["multiply_sparse"](
                    *((other, self) if swapped else (self, other))
                )
            return apply_elementwise(operation, *((other, self) if swapped else (self, other)))
        self_stride = 1 if self.shape else 0
        if swapped:
            a, b, strides = address, self.address, (stride, self_stride)
        else:
            a, b, strides = self.address, address, (self_stride, stride)
        if shape:
            address = tape.add((operation, shape, strides), a, b)
            return ArrayTracer(tape, address, shape, result_dtype)
        return make_tracer(tape, tape.add_scalar(operation, a, b), shape, result_dtype)

    return apply


def _make_scalar_operator(operation: str, *, swapped: bool = False) -> Callable[..., Tracer]:
    """Long Python loops spend their time here, and so it calls nothing."""
    number, otherwise = OPERATION_NUMBERS[operation], _make_operator(operation, swapped=swapped)

    def apply(self: ScalarTracer, other: Any) -> Tracer:
        tape, other_type = self.tape, type(other)
        if other_type is ScalarTracer:
            operand = other.address
        elif other_type in NUMBERS:
            tape.numbers.append(other)
            operand = -len(tape.numbers)
        else:
            return otherwise(self, other)
        if swapped:
            tape.steps += _pack(number, operand, self.address, 0)
        else:
            tape.steps += _pack(number, self.address, operand, 0)
        result = _new(ScalarTracer)
        result.tape, result.address = tape, (address := tape.size)
        tape.size = address + 1
        if address > tape.next_check:
            tape.check_limits()
        return result

    return apply


def _make_in_place_operator(name: str) -> Callable[..., Tracer]:
    def apply(self: ArrayTracer, other: Any) -> Tracer:
        result = TRACED_FUNCTIONS[name](self, other)
        return assign_output(self, result) if self.shape else result

    return apply


def assign_output(out: ArrayTracer, result: Tracer) -> Tracer:
    """Store a ufunc's `result` in `out`, under NumPy's "same_kind" rule."""
    if result.dtype is not out.dtype and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast a result of dtype={result.dtype} to dtype={out.dtype}")
    out[...] = result
    return out


def _unroll_power(x: Tracer, exponent: int) -> Tracer:
    if exponent < 0:
        return 1.0 / _unroll_power(x, -exponent)
    if exponent < 2:
        return +x if exponent else make_filled(NumberTracer(x.tape, 1, x.dtype), x.shape)
    square = apply_unary("square", x if exponent < 4 else _unroll_power(x, exponent // 2))
    return square * x if exponent % 2 else square


class Tracer:
    """The base class of traced numbers and arrays."""

    __slots__ = ("tape",)
    __array_priority__ = __pandas_priority__ = 10_000
    tape: Tape
    address: int  # The address of the first element; the others follow it.
    shape: Shape
    dtype: DType
    is_weak = False  # Whether it is a Python number, which takes the dtype of the other operands.
    is_masked = False  # Whether it is a `MaskedTracer`, which implements the mixed operators.
    is_labelled = False  # Whether it is a `LabelledTracer`, whose `array` has the elements.

    __add__, __radd__ = _make_operator("add"), _make_operator("add", swapped=True)
    __sub__, __rsub__ = _make_operator("subtract"), _make_operator("subtract", swapped=True)
    __mul__, __rmul__ = _make_operator("multiply"), _make_operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_operator("divide", swapped=True)
    __lt__, __gt__ = _make_operator("less"), _make_operator("less", swapped=True)
    __le__, __ge__ = _make_operator("less_equal"), _make_operator("less_equal", swapped=True)
    __eq__, __ne__ = _make_operator("equal"), _make_dispatcher("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _make_dispatcher("bitwise_and")
    __or__ = __ror__ = _make_dispatcher("bitwise_or")
    __xor__ = __rxor__ = _make_dispatcher("bitwise_xor")
    __matmul__, __rmatmul__ = _make_dispatcher("matmul"), _make_dispatcher("matmul", swapped=True)
    __mod__, __rmod__ = _make_dispatcher("remainder"), _make_dispatcher("remainder", swapped=True)
    __floordiv__, __rfloordiv__ = (
        _make_dispatcher("floor_divide"),
        _make_dispatcher("floor_divide", swapped=True),
    )
    __lshift__, __rlshift__ = (
        _make_dispatcher("left_shift"),
        _make_dispatcher("left_shift", swapped=True),
    )
    __rshift__, __rrshift__ = (
        _make_dispatcher("right_shift"),
        _make_dispatcher("right_shift", swapped=True),
    )
    __rpow__, __invert__ = _make_dispatcher("power", swapped=True), _make_dispatcher("invert")
    __neg__, __abs__ = _make_dispatcher("negative"), _make_dispatcher("absolute")

    def __divmod__(self, other: Any) -> tuple[Tracer, Tracer]:
        return self // other, self % other

    def __pos__(self) -> Tracer:
        """Return a copy, which needs no step unless this is a strided view."""
        return make_tracer(self.tape, self.address, self.shape, self.dtype)

    def __deepcopy__(self, memo: Any = None) -> Tracer:
        return +self

    __copy__ = __deepcopy__

    def __pow__(self, exponent: Any) -> Tracer:
        if type(exponent) not in NUMBERS:
            return apply_elementwise("power", self, exponent)
        x = self
        if x.dtype is not FLOAT64:
            dtype = get_common_dtype(as_tracers(x, exponent))
            x = x.astype(dtype, copy=False)
            if exponent < 0 and dtype.kind != "f":
                raise ValueError("Integers to negative integer powers are not allowed.")
        if exponent == 2:
            return apply_unary("square", x)
        if abs(exponent) <= _MAX_UNROLLED_EXPONENT and exponent == int(exponent):
            return _unroll_power(x, int(exponent))
        return (
            apply_unary("sqrt", x) if exponent == 0.5 else apply_elementwise("power", x, exponent)
        )

    def __repr__(self) -> str:
        return "<traced>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("The truth value of an array with more than one element is ambiguous")
        condition = self.astype(BOOL, copy=False) if self.tape.is_batch else self
        return self.tape.decide_branch(condition.address)

    def __float__(self) -> float:
        raise self.tape.make_trace_error("it hands a variable to code that needs a plain number")

    def __complex__(self) -> complex:
        raise self.tape.make_trace_error("it computes with complex numbers")

    def __int__(self) -> int:
        return int(self.astype(int).get_guarded_value().item())

    def __index__(self) -> int:
        if self.kind != "i" or self.shape:
            raise TypeError(f"an index must be one integer, not {self.dtype} of shape {self.shape}")
        self.tape.requested_workarounds |= {TABLES} if self.tape.is_batch else set()
        return int(self)

    def __round__(self, digits: int | None = None) -> Tracer:
        rounded = TRACED_FUNCTIONS["numpy.round"](self, digits or 0)
        return rounded.astype(int) if digits is None else rounded

    def get_value(self) -> Array:
        """Return the value at the point of tracing. Code that acts on it must `add_guard`."""
        start = self.address
        return self.tape.get_values()[start : start + self.size or None].reshape(self.shape).copy()

    def get_guarded_value(self) -> Array:
        """Return the value of integers or booleans. A change in it will cause a new trace."""
        value = self.get_value()
        add_guard(self == value)
        return value.astype(self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("scipy.sparse"):
            return np.array(None)  # A sparse matrix then leaves the product to `__rmatmul__`.
        if self.kind != "f":
            self.tape.requested_workarounds |= {TABLES} if self.tape.is_batch else set()
            return self.get_guarded_value().astype(dtype or self.dtype)
        if dtype is not None and np.dtype(dtype).kind != "O":
            raise self.tape.make_trace_error(
                "it hands the variables to code that needs plain floats"
            )
        if "dot" in caller.f_code.co_names and PRODUCTS not in self.tape.workarounds:
            # An array's `dot` method ignores NumPy's dispatch protocols.
            self.tape.requested_workarounds |= {PRODUCTS}
            raise self.tape.make_trace_error("it multiplies by an array's dot method")
        elements = np.empty(self.size, object)
        for i, address in enumerate(self.get_addresses().ravel().tolist()):
            elements[i] = make_tracer(self.tape, address, (), self.dtype)
        return elements.reshape(self.shape)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.__name__ in TRACED_FUNCTIONS:
            return call_traced(ufunc.__name__, *operands)
        return TRACED_FUNCTIONS["ufunc"](self.tape, ufunc.__name__, method, *operands, **options)

    def __array_function__(self, function: Any, kinds: Any, operands: Any, options: Any) -> Any:
        if (name := get_function_name(function)) not in TRACED_FUNCTIONS:
            raise self.tape.make_trace_error(f"it calls {name}, which is not traced")
        return call_traced(name, *operands, **options)

    def __getattr__(self, name: str) -> Any:
        """Array methods such as `sum`, and the `exp` that NumPy asks of an object in an array."""
        function = TRACED_FUNCTIONS.get(f"numpy.{name}" if hasattr(np.ndarray, name) else name)
        if function is None or name in _IN_PLACE_METHODS:
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return lambda *operands, **options: function(self, *operands, **options)

    @property
    def kind(self) -> str:
        """The letter "f" for a float, "i" for any integer, or "b" for a boolean."""
        return "i" if (kind := self.dtype.kind) == "u" else kind

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tracer:
        return self.rearrange_elements(np.transpose)

    def get_strided_layout(self) -> tuple[int, Shape]:
        """Return the first element's address and the strides, without copying a view."""
        return self.address, get_packed_strides(self.shape)

    def get_broadcast_layout(self, shape: Shape) -> tuple[int, Shape]:
        """Return `get_strided_layout()` after broadcasting to `shape`, which must be possible."""
        start, strides = self.get_strided_layout()
        strides = tuple(s if n > 1 else 0 for s, n in zip(strides, self.shape, strict=True))
        return start, (0,) * (len(shape) - len(strides)) + strides

    def get_addresses(self) -> Array:
        """Return each element's address. The caller must not modify the result."""
        return Layout(self.shape, *self.get_strided_layout()).compute_positions()

    real = property(lambda self: self)
    flat = property(lambda self: self.reshape(-1, copy=False))
    imag, mT = property(np.imag), property(np.matrix_transpose)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Tracer:
        if order == "F":
            return self.T.reshape(np.ravel(shape).tolist()[::-1], copy=copy).T
        if order != "C":
            raise self.tape.make_trace_error(f"it uses {order=}, which depends on memory layout")
        if not copy:
            try:
                return self.rearrange_elements(lambda array: array.reshape(*shape, copy=False))
            except ValueError:  # The new shape has no strides, or the wrong size.
                if copy is not None:
                    raise
        return (+self).rearrange_elements(lambda array: array.reshape(*shape))

    def transpose(self, *axes: Any) -> Tracer:
        return self.rearrange_elements(lambda array: array.transpose(*axes))

    def flatten(self, order: str = "C") -> Tracer:
        return self.reshape(-1, order=order, copy=True)

    def ravel(self, order: str = "C") -> Tracer:
        return self.flatten(order)

    def item(self) -> Tracer:
        return make_tracer(self.tape, self.reshape(()).address, (), self.dtype)

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.shape else self  # type: ignore[attr-defined]

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        if dtype is not self.dtype:
            dtype = check_dtype(self.tape, dtype)
        if dtype is self.dtype and not self.is_weak:
            return +self if copy else self
        return self._cast(dtype)

    def _cast(self, dtype: DType) -> Tracer:
        tape, shape = self.tape, self.shape
        if tape.is_batch:
            return ArrayTracer(tape, tape.add(("cast", shape, dtype), self.address), shape, dtype)
        if dtype is BOOL:
            return self != 0
        if dtype is FLOAT64 or np.can_cast(self.dtype, dtype):
            return make_tracer(tape, self.address, shape, dtype)
        return TRACED_FUNCTIONS["wrap_integers"](
            TRACED_FUNCTIONS["trunc"](self.astype(FLOAT64)), dtype
        )

    def __getitem__(self, index: Any) -> Tracer:
        return ArrayTracer(self.tape, self.address, self.shape, self.dtype)[index]

    def rearrange_elements(self, move: Callable[[Array], Any]) -> Tracer:
        """Apply `move`, a NumPy function that only indexes or reshapes its argument."""
        return ArrayTracer(self.tape, self.address, self.shape, self.dtype).rearrange_elements(move)

    def broadcast_to(self, shape: Shape) -> Tracer:
        if shape == self.shape:
            return self
        return self.rearrange_elements(lambda array: np.broadcast_to(array, shape))


class NumberTracer(Tracer):
    """A constant scalar. It is recorded only when used, so that it is converted exactly."""

    __slots__ = ("dtype", "is_weak", "value")
    shape = ()

    def __init__(self, tape: Tape, value: float, dtype: DType, *, is_weak: bool = False) -> None:
        self.tape, self.value, self.dtype, self.is_weak = tape, value, dtype, is_weak

    @property
    def address(self) -> int:  # type: ignore[override]
        tape, dtype = self.tape, self.dtype
        if dtype is FLOAT64 or not tape.is_batch:
            return tape.add_number(float(self.value))
        if dtype is FLOAT32:
            return tape.add(("cast", (), dtype), tape.add_number(float(self.value)))
        return tape.add(("literal", (), (int(self.value), dtype)))

    def _cast(self, dtype: DType) -> Tracer:
        if dtype.kind == "f" and self.is_weak:
            return NumberTracer(self.tape, float(self.value), dtype)
        # A weak integer that is out of range raises OverflowError; a NumPy integer wraps.
        source = self.value if self.is_weak else np.array(self.value, self.dtype)
        return NumberTracer(self.tape, np.array(source, dtype).item(), dtype)


class ScalarTracer(Tracer):
    """One float64, on a tape that is not a batch tape."""

    __slots__ = ("address",)
    shape, dtype, kind = (), FLOAT64, "f"

    def __init__(self, tape: Tape, address: int) -> None:
        self.tape, self.address = tape, address

    __add__, __radd__ = _make_scalar_operator("add"), _make_scalar_operator("add", swapped=True)
    __sub__, __rsub__ = (
        _make_scalar_operator("subtract"),
        _make_scalar_operator("subtract", swapped=True),
    )
    __mul__, __rmul__ = (
        _make_scalar_operator("multiply"),
        _make_scalar_operator("multiply", swapped=True),
    )
    __truediv__ = _make_scalar_operator("divide")
    __rtruediv__ = _make_scalar_operator("divide", swapped=True)

    def __neg__(self) -> Tracer:
        return ScalarTracer(self.tape, self.tape.add_scalar("negative", self.address))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """An element of an array, on the left of an operator, comes this way."""
        if ufunc in _REFLECTED and method == "__call__" and not options and operands[1] is self:
            return _REFLECTED[ufunc](self, operands[0])
        return super().__array_ufunc__(ufunc, method, *operands, **options)


_REFLECTED = {
    np.add: ScalarTracer.__radd__,
    np.subtract: ScalarTracer.__rsub__,
    np.multiply: ScalarTracer.__rmul__,
    np.divide: ScalarTracer.__rtruediv__,
}


class ArrayTracer(Tracer):
    """An array, or a scalar that is not a `ScalarTracer`."""

    __slots__ = ("_address", "_storage", "_version", "_view", "dtype", "shape")
    _storage: Storage
    _version: int  # The storage's version when `_address` was computed.

    def __init__(self, tape: Tape, address: int, shape: Shape, dtype: DType) -> None:
        self.tape, self._address, self.shape, self.dtype = tape, address, shape, dtype
        self._view: Any = None  # Of the storage's addresses.

    __iadd__, __isub__ = _make_in_place_operator("add"), _make_in_place_operator("subtract")
    __imul__, __itruediv__ = _make_in_place_operator("multiply"), _make_in_place_operator("divide")
    __ipow__, __imod__ = _make_in_place_operator("power"), _make_in_place_operator("remainder")
    __iand__, __ior__ = (
        _make_in_place_operator("bitwise_and"),
        _make_in_place_operator("bitwise_or"),
    )
    __ixor__, __ifloordiv__ = (
        _make_in_place_operator("bitwise_xor"),
        _make_in_place_operator("floor_divide"),
    )
    __ilshift__, __irshift__ = (
        _make_in_place_operator("left_shift"),
        _make_in_place_operator("right_shift"),
    )

    def _get_view(self, stride: int = 1) -> Array:
        """Return the view of the storage, which the first call creates with `stride`."""
        if self._view is None:
            self._storage = Storage(self._address, stride, self.size)
            self._view = self._storage.addresses.reshape(self.shape)
            self._version = 0 if stride else -1
        return self._view

    @property
    def address(self) -> int:  # type: ignore[override]
        if self._view is not None and self._version != (storage := self._storage).version:
            if storage.is_written:
                self._address = gather_addresses(self.tape, self._view)
            elif storage.stride and self._view.flags.c_contiguous:
                self._address = storage.get_first_address(self._view)
            else:
                self._address = read_strided(self.tape, self.shape, *self.get_strided_layout())
            self._version = storage.version
        return self._address

    def get_strided_layout(self) -> tuple[int, Shape]:
        view = self._view
        if view is None or self._storage.is_written or not view.size:
            return self.address, get_packed_strides(self.shape)
        scale, axes = self._storage.stride, zip(view.strides, view.shape, strict=True)
        strides = tuple(scale * stride // 8 if length > 1 else 0 for stride, length in axes)
        return self._storage.get_first_address(view), strides

    def get_addresses(self) -> Array:
        view = self._get_view()
        return view if self._storage.is_filled else super().get_addresses()

    def ravel(self, order: str = "C") -> Tracer:
        is_packed = (self._get_view().T if order == "F" else self._get_view()).flags.c_contiguous
        return self.reshape(-1, order=order, copy=not is_packed)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Tracer:
        tape = self.tape
        if (
            type(index) is int
            and len(self.shape) == 1
            and self.dtype is FLOAT64
            and not tape.is_batch
        ):
            if self._view is None:
                if 0 <= index < self.shape[0]:
                    return ScalarTracer(tape, self._address + index)
            elif self._storage.is_filled:
                return ScalarTracer(tape, self._view.item(index))
        view, storage = self._get_view(), self._storage
        if tape.is_batch or not storage.is_filled:
            keys = index if isinstance(index, tuple) else (index,)
            if not all(map(is_basic_key, keys)):
                return TRACED_FUNCTIONS["lookup"](self, index)
            # With an ellipsis, one element is a view too.
            return self._wrap_addresses(view[keys if ... in keys else (*keys, ...)])
        addresses = view[index]
        if addresses.ndim and not storage.is_written and not np.may_share_memory(view, addresses):
            length = storage.addresses.size if storage.stride else 1
            address = take_elements(tape, storage.start, length, addresses - storage.start)
            return ArrayTracer(tape, address, addresses.shape, self.dtype)
        return self._wrap_addresses(addresses)

    def rearrange_elements(self, move: Callable[[Array], Any]) -> Tracer:
        view = self._get_view()
        moved = move(view)
        if not self._storage.is_filled:
            parts = moved if isinstance(moved, list | tuple) else [moved]
            if any(part.size and not np.may_share_memory(view, part) for part in parts):
                return self._wrap_addresses(move(self.get_addresses()))
        return self._wrap_addresses(moved)

    def _wrap_addresses(self, addresses: Any) -> Any:
        """Return the tracer of a view or a copy of the storage's addresses."""
        tape, storage = self.tape, self._storage
        if isinstance(addresses, list | tuple):
            return type(addresses)(map(self._wrap_addresses, addresses))
        if not addresses.ndim and storage.is_filled:
            return make_tracer(tape, int(addresses), (), self.dtype)
        if not addresses.size:
            return ArrayTracer(tape, 0, addresses.shape, self.dtype)
        if not np.may_share_memory(storage.addresses, addresses):
            return make_tracer(tape, gather_addresses(tape, addresses), addresses.shape, self.dtype)
        if not addresses.ndim:
            return make_tracer(tape, storage.get_first_address(addresses), (), self.dtype)
        view = ArrayTracer(tape, 0, addresses.shape, self.dtype)
        view._view, view._storage, view._version = addresses, storage, -1
        return view

    def __setitem__(self, index: Any, value: Any) -> None:
        tape = self.tape
        if type(value) is ScalarTracer and self.dtype is FLOAT64 and not tape.is_batch:
            addresses: Any = value.address
        elif tape.is_batch and find_tape([index]):
            self[...] = TRACED_FUNCTIONS["overwrite"](self, index, value)
            return
        else:
            source = as_tracer(tape, value).astype(self.dtype, copy=False)
            if index is Ellipsis and self._replace_elements(source):
                return
            if source.size <= MAX_SMALL_SIZE:
                addresses = source.get_addresses()
            else:  # If it has been written to, it is assembled once, and is then one piece.
                addresses = Tracer.get_addresses(source)
        view, storage = self._get_view(), self._storage
        if not storage.is_filled:
            storage.fill_addresses()
        view[index] = addresses
        storage.is_written = True
        storage.version += 1

    def _replace_elements(self, source: Tracer) -> bool:
        """Assign `source` in one step if this array is its entire storage, and return whether."""
        if source.ndim > self.ndim:
            return False
        if self._view is None:
            self._address = source.broadcast_to(self.shape).address
            return True
        flags, storage = self._view.flags, self._storage
        if not (flags.c_contiguous and flags.writeable and 0 < self.size == storage.addresses.size):
            return False
        storage.replace_elements(source.broadcast_to(self.shape).address)
        storage.version += 1
        return True

    def sort(self, axis: int = -1, kind: Any = None) -> None:
        self[...] = TRACED_FUNCTIONS["numpy.sort"](self, axis)

    def fill(self, value: Any) -> None:
        self[...] = value


def is_basic_key(key: object) -> bool:
    """Return whether NumPy's indexing by `key` gives a view."""
    return key is None or key is ... or type(key) in (int, slice) or isinstance(key, np.integer)


def make_tracer(tape: Tape, address: int, shape: Shape, dtype: DType = FLOAT64) -> Tracer:
    if shape or dtype is not FLOAT64 or tape.is_batch:
        return ArrayTracer(tape, address, shape, dtype)
    return ScalarTracer(tape, address)


def make_input(tape: Tape, key: Hashable, shape: Shape, dtype: DType) -> Tracer:
    """Add an input to a batch tape. `import_trace` passes `key` to its `get_input`."""
    dtype = normalize_dtype(np.dtype(dtype))
    return ArrayTracer(tape, tape.add(("input", shape, (key, dtype))), shape, dtype)


def make_filled(value: Tracer, shape: Shape) -> Tracer:
    """Return a new array of `shape`, whose elements are all the scalar `value`."""
    if not math.prod(shape):
        return ArrayTracer(value.tape, 0, shape, value.dtype)
    array = make_tracer(value.tape, value.address, shape, value.dtype)
    if shape and isinstance(array, ArrayTracer):
        array._get_view(stride=0)
    return array


def add_guard(condition: Tracer) -> None:
    """Make the trace give NaN, and so be retraced, wherever `condition` is not all true."""
    condition.tape.guards[False].append((condition == 0).sum().address)


def apply_guards(result: Tracer) -> Tracer:
    """Return `result`, or NaN wherever a guard fails."""
    tape = result.tape
    for truth, conditions in enumerate(tape.guards):
        if conditions:
            address = gather_addresses(tape, np.array(conditions))
            zeros = ArrayTracer(tape, address, (len(conditions),), FLOAT64) == 0
            broken = (zeros if truth else ~zeros).sum()
            result = result + apply_elementwise("where", broken, math.nan, 0.0)
    return result


def find_tape(operands: Any) -> Any:
    """Return the tape of the first tracer in `operands`, or None."""
    for operand in operands:
        if isinstance(operand, Tracer):
            return operand.tape
        if isinstance(operand, list | tuple) and (tape := find_tape(operand)):
            return tape
        if (
            type(operand) is np.ndarray
            and operand.dtype.hasobject
            and (tape := find_tape(operand.flat))
        ):
            return tape
    return None


def check_dtype(tape: Tape, dtype: Any) -> DType:
    """Return `dtype` normalised, or raise `TraceError` if `tape` cannot represent it."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iub" or dtype == FLOAT64 or (dtype == FLOAT32 and tape.is_batch):
        return normalize_dtype(dtype)
    raise tape.make_trace_error(f"it converts the variables to {dtype}")


def get_common_dtype(tracers: Sequence[Tracer]) -> DType:
    """Return the dtype to which NumPy promotes `tracers`."""
    if any(x.dtype is FLOAT64 and not x.is_weak for x in tracers):
        return FLOAT64
    types: list[OperandType] = [
        (float if x.dtype is FLOAT64 else int) if x.is_weak else x.dtype for x in tracers
    ]
    return promote_types(types)


def cast_to_common(tracers: Sequence[Tracer]) -> list[Tracer]:
    """Cast `tracers` to one dtype, as `np.array` does: Python numbers are not weak."""
    dtypes = {x.dtype for x in tracers}
    if len(dtypes) == 1:
        return [*tracers]
    dtype = promote_types([*dtypes])
    return [x.astype(dtype, copy=False) for x in tracers]


def _stack_values(tape: Tape, values: Any) -> Tracer:
    parts = cast_to_common([x if type(x) is ScalarTracer else as_tracer(tape, x) for x in values])
    shape, size, runs = parts[0].shape, parts[0].size, list[int]()
    for part in parts:
        if part.shape != shape:
            raise ValueError(f"an array cannot have parts of the shapes {shape} and {part.shape}")
        runs += part.address, size
    shape = len(parts), *shape
    return ArrayTracer(tape, tape.join(shape, runs), shape, parts[0].dtype)


def _is_uniform(array: Array) -> bool:
    if array.item(0) != array.item(-1) or array.itemsize > 8:
        return False
    bits = array.view(f"u{array.itemsize}")
    return bool((bits == bits.item(0)).all())


def as_tracer(tape: Tape, value: Any) -> Tracer:
    """Convert anything that NumPy accepts as an array."""
    if isinstance(value, Tracer):
        return value.array if value.is_labelled else value
    if type(value) is float:
        if tape.is_batch:
            return NumberTracer(tape, value, FLOAT64, is_weak=True)
        return ScalarTracer(tape, tape.add_number(value))
    if type(value) is int:
        return NumberTracer(tape, value, INT64, is_weak=True)
    if isinstance(value, list | tuple) and find_tape(value):
        return _stack_values(tape, value)
    if isinstance(value, np.ndarray) and type(value).__name__ in ("MaskedArray", "matrix"):
        raise tape.make_trace_error(f"it uses a NumPy {type(value).__name__}")
    array = np.asarray(value)
    if array.dtype == object and find_tape(array.flat):
        return _stack_values(tape, array.flat).reshape(array.shape)
    if array.dtype.kind not in "fiub":
        raise tape.make_trace_error(f"it computes with values of type {array.dtype}")
    dtype = normalize_dtype(array.dtype) if tape.is_batch or array.dtype.kind != "f" else FLOAT64
    if not array.ndim:
        return NumberTracer(tape, array.item(), dtype)
    if array.size > MAX_SMALL_SIZE and tape.copies and _is_uniform(array):
        return make_filled(NumberTracer(tape, array.item(0), dtype), array.shape)
    address = tape.add_array(array, dtype if tape.is_batch else FLOAT64)
    return ArrayTracer(tape, address, array.shape, dtype)


def as_tracers(*operands: Any) -> list[Tracer]:
    tape = find_tape(operands)
    return [as_tracer(tape, operand) for operand in operands]


def apply_unary(operation: str, x: Any) -> Tracer:
    if type(x) is ScalarTracer:
        return ScalarTracer(x.tape, x.tape.add_scalar(operation, x.address))
    if type(x) is ArrayTracer and x.dtype is FLOAT64 and x.shape:
        address = x.tape.add((operation, x.shape, (1,)), x.address)
        return ArrayTracer(x.tape, address, x.shape, FLOAT64)
    return apply_elementwise(operation, x)


def record_elementwise(operation: str, tracers: Sequence[Tracer], dtype: DType) -> Tracer:
    """Broadcast `tracers`, which need no cast, and record a step whose result has `dtype`."""
    tape, shapes = tracers[0].tape, {x.shape for x in tracers if x.shape}
    if not (shapes or tape.is_batch):
        return make_tracer(
            tape, tape.add_scalar(operation, *[x.address for x in tracers]), (), dtype
        )
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    strides = tuple([int(x.shape == shape or x.size != 1) for x in tracers])
    addresses = [
        read_strided(tape, shape, *x.get_broadcast_layout(shape))
        if stride and x.shape != shape
        else x.address
        for x, stride in zip(tracers, strides, strict=True)
    ]
    return ArrayTracer(tape, tape.add((operation, shape, strides), *addresses), shape, dtype)


def has_complex_dtype(value: Any) -> bool:
    return type(value) is complex or getattr(getattr(value, "dtype", None), "kind", "") == "c"


def apply_elementwise(operation: str, *operands: Any) -> Tracer:
    """Record an operation of the IR, with NumPy's promotion and broadcasting."""
    if len(operands) != _ARITIES.get(operation, len(operands)):
        raise TypeError(f"{operation} takes {_ARITIES[operation]} operands, not {len(operands)}")
    if has_labels(operands):
        return TRACED_FUNCTIONS["apply_aligned"](partial(apply_elementwise, operation), *operands)
    if any(map(has_complex_dtype, operands)) and f"complex.{operation}" in TRACED_FUNCTIONS:
        return TRACED_FUNCTIONS[f"complex.{operation}"](*operands)
    tracers = as_tracers(*operands)
    tape, condition_count = tracers[0].tape, int(operation == "where")
    values, is_comparison = tracers[condition_count:], operation in COMPARISONS
    if is_comparison and tape.is_batch and all(x.kind != "f" for x in values):
        return TRACED_FUNCTIONS["compare_integers"](operation, *values)
    dtype = resolve_operand_dtype(operation, get_common_dtype(values))
    if dtype.kind != "f" and operation in ROUNDINGS:
        return +values[0]
    if dtype is BOOL and operation == "add":
        operation = "maximum"
    if tape.is_batch:
        tracers = [x.astype(BOOL, copy=False) for x in tracers[:condition_count]]
        tracers += [x.astype(dtype, copy=False) for x in values]
    elif dtype.kind == "f":
        dtype = FLOAT64
    elif dtype is not BOOL:
        return TRACED_FUNCTIONS["emulate_integers"](operation, tracers, dtype)
    return record_elementwise(operation, tracers, BOOL if is_comparison else dtype)
