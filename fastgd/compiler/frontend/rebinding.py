"""A proxy of the user's function, in whose namespace `math`, `np.zeros` and so on accept tracers.

Ufuncs and most of NumPy reach a tracer by NumPy's own protocols; these would not. The proxy shares
the function's code, and looks each global up on first use. The user's functions, classes, objects
and containers are copied as they are reached, so nothing outside the proxies is modified.
"""

import builtins
import functools
import inspect
import sys
from abc import ABCMeta
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    LazyImportType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from fastgd.compiler.frontend.errors import is_library
from fastgd.compiler.frontend.generators import substitute_generator
from fastgd.compiler.frontend.library import distributions
from fastgd.compiler.frontend.library.complex_numbers import (
    COMPLEX_FUNCTIONS,
    ComplexTracer,
    holds_complex_tracer,
    is_complex,
)
from fastgd.compiler.frontend.library.frames import wrap_pandas_object
from fastgd.compiler.frontend.library.interpolation import wrap_interpolant
from fastgd.compiler.frontend.library.iterations import ITERATIVE_SOLVERS
from fastgd.compiler.frontend.library.labelled import call_labelled
from fastgd.compiler.frontend.library.masking import call_masked, has_masked_operand
from fastgd.compiler.frontend.library.python import REPLACEMENTS, Vectorized
from fastgd.compiler.frontend.library.registration import call_checked
from fastgd.compiler.frontend.library.rotations import RotationClassProxy
from fastgd.compiler.frontend.library.sampling import make_generator
from fastgd.compiler.frontend.library.solvers import SOLVERS
from fastgd.compiler.frontend.library.sparse_matrices import SPARSE_FUNCTIONS
from fastgd.compiler.frontend.random_stream import RandomStream
from fastgd.compiler.frontend.tape import BUFFERS, PRODUCTS, TABLES, BatchTape, Tape
from fastgd.compiler.frontend.tracer import (
    NUMBERS,
    TRACED_FUNCTIONS,
    Tracer,
    as_tracer,
    as_tracers,
    find_tape,
    get_function_name,
    has_labels,
)

# A workaround: `array.copy()`, new complex arrays and the results of `_RARE_CREATORS` are tracers,
# and so writable.
_COPIES = "copies"
_EMPTY_CELL = CellType()
_HEAP_TYPE = 1 << 9  # In `type.__flags__`.
_SCALAR_TYPES = frozenset({*NUMBERS, bool, str, type(None)})
_REPLACEMENTS_BY_ID = {id(original): proxy for original, proxy in REPLACEMENTS.items()}
# Traced values may be assigned into the results of these functions.
_CREATORS = {
    f"numpy.{name}"
    for name in (
        *("zeros", "empty", "ones", "full", "zeros_like", "empty_like", "ones_like", "full_like"),
        *("eye", "identity", "array", "copy", "diag", "tile"),
    )
}
_RARE_CREATORS = {
    f"numpy.{name}" for name in ("linspace", "arange", "concatenate", "append", "outer", "repeat")
}
# These are called with or without a tracer, and take the original function first.
_WRAPPERS = (
    SOLVERS | ITERATIVE_SOLVERS | SPARSE_FUNCTIONS | {"numpy.random.default_rng": make_generator}
)
_TRACED_PACKAGES = "numpy", "scipy", "math", "cmath", "statistics", "pandas"
_NUMPY_FUNCTION_TYPES = np.ufunc, type(np.sum)
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict, defaultdict), (list, tuple, set, frozenset, deque)
# Class attributes that `type` creates, or whose side effects a copy must not repeat.
_UNCOPIED_MEMBERS = {
    *("__dict__", "__weakref__", "__slots__", "__del__", "__init_subclass__", "_abc_impl"),
}


class _Dispatcher:
    """Calls a library function's traced form if an argument holds a tracer, even inside a list."""

    def __init__(self, original: Any, name: str, traced: Callable[..., Any]) -> None:
        self._original, self._name, self._traced = original, name, traced
        self._is_ufunc = isinstance(original, np.ufunc)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tape = find_tape(args)
        if tape and tape.is_batch and has_masked_operand(args):
            return call_masked(self._name, *args, **kwargs)
        if tape and has_labels(args) and not (self._is_ufunc and kwargs):
            return call_labelled(self._name, *args, **kwargs)
        if self._is_ufunc:  # The protocol handles `out` and `where`.
            if kwargs or not tape:
                return self._original(*args, **kwargs)
            return self._traced(*args)
        if (
            self._name in COMPLEX_FUNCTIONS
            and is_complex(args)
            and (tape or holds_complex_tracer(args))
        ):
            return call_checked(self._name, COMPLEX_FUNCTIONS[self._name], *args, **kwargs)
        if tape or (kwargs and find_tape(kwargs.values())):
            return call_checked(self._name, self._traced, *args, **kwargs)
        result = self._original(*args, **kwargs)
        return wrap_interpolant(result) if self._name.startswith("scipy.interpolate") else result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _ConstantArray(np.ndarray[Any, Any]):
    """An array that a tracer can index. What is computed from it alone is computed once."""

    tape: Tape | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", None)

    def __getitem__(self, index: Any) -> Any:
        tape = find_tape([index])
        return as_tracer(tape, self)[index] if tape else super().__getitem__(index)

    def copy(self, order: Any = "C") -> Any:
        is_user_call = not is_library(sys._getframe(1).f_globals.get("__name__"))
        if self.tape and self.dtype.kind == "f" and is_user_call:
            return +as_tracer(self.tape, self)
        return super().copy(order)


class _Concatenator:
    """`np.r_` or `np.c_`."""

    def __init__(self, original: Any, name: str) -> None:
        self._original, self._join = original, TRACED_FUNCTIONS[name]

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not find_tape(parts):
            return self._original[key]
        return self._join(as_tracers(*(np.r_[p] if isinstance(p, slice) else p for p in parts)))


def _rename_dot(code: CodeType) -> CodeType:
    """Replace the name `dot` by `__matmul__`. `_restore_name` undoes it for modules and globals."""
    names = tuple("__matmul__" if name == "dot" else name for name in code.co_names)
    constants = (_rename_dot(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_names=names, co_consts=tuple(constants))


def _restore_name(name: str) -> str:
    return "dot" if name == "__matmul__" else name


def _is_user_function(value: object) -> bool:
    """Return whether `value` is the user's function, or a decorator's wrapper of one."""
    if not isinstance(value, FunctionType):
        return False
    if not is_library(value.__globals__.get("__name__")):
        return True
    wrapped = inspect.unwrap(value)
    return wrapped is not value and _is_user_function(wrapped)


def _is_user_class(kind: type) -> bool:
    """Return whether `kind` is defined in Python, outside the known libraries."""
    is_extension = isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    return bool(kind.__flags__ & _HEAP_TYPE) and not (is_extension or is_library(kind.__module__))


class _ModuleProxy:
    def __init__(self, original: ModuleType, rebind: Rebinding) -> None:
        self.__original, self.__rebind = original, rebind

    def __getattr__(self, name: str) -> Any:
        proxy = vars(self)[name] = self.__rebind(getattr(self.__original, _restore_name(name)))
        return proxy


class _GlobalsProxy(dict[str, Any]):
    def __init__(self, original: dict[str, Any], rebind: Rebinding) -> None:
        super().__init__(__name__=original.get("__name__"), __builtins__=rebind.builtins)
        self.original, self.rebind = original, rebind

    def __missing__(self, name: str) -> Any:
        key = _restore_name(name)
        namespace = self.original if key in self.original else vars(builtins)
        proxy = self[name] = self.rebind(namespace[key])
        return proxy


class Rebinding:
    """Maps a value to its proxy, which for most values is the value itself.

    Each value has one proxy, so identity comparisons and dict keys keep their meaning.
    """

    _replacements = _REPLACEMENTS_BY_ID

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.builtins = {
            "__import__": self._import_module,
            "__build_class__": builtins.__build_class__,
        }
        self._proxies: dict[int, tuple[Any, Any]] = {}  # Holding the original reserves its id.
        wraps_arrays = TABLES in tape.workarounds or _COPIES in tape.workarounds
        self._plain_types = _SCALAR_TYPES if wraps_arrays else _SCALAR_TYPES | {np.ndarray}
        self._may_need_copies, self._tracer_count = False, 0
        self.random_stream = RandomStream.from_tape(tape) if tape.has_fresh_draws else None

    def release(self) -> None:
        """Break the reference cycles, so that the tape is freed without the garbage collector."""
        tape = self.tape
        if (
            self._may_need_copies
            and tape.trace_error
            and tape.requested_workarounds <= tape.workarounds
        ):
            tape.requested_workarounds |= {_COPIES}  # The last resort.
        self._proxies.clear()
        del self.tape

    def list_proxies(self) -> list[tuple[Any, Any]]:
        """Return each value that the call reached, with its proxy. Globals have None as value."""
        return list(self._proxies.values())

    def _import_module(self, name: str, namespace: Any = None, *rest: Any) -> Any:
        return self(__import__(name, getattr(namespace, "original", namespace), *rest))

    def __call__(self, value: Any) -> Any:
        if type(value) in self._plain_types:
            return value
        if isinstance(value, Tracer):
            self._tracer_count += 1
            return value
        if known := self._proxies.get(id(value)):
            return known[1]
        tracer_count = self._tracer_count
        self._record_proxy(value, value)  # Ends the recursion if `value` holds itself.
        proxy = self._record_proxy(
            value, self._replacements.get(id(value)) or self._make_proxy(value)
        )
        if self._tracer_count > tracer_count:  # The call's own argument, which does not outlive it.
            del self._proxies[id(value)]
        return proxy

    def _record_proxy[T](self, original: object, proxy: T) -> T:
        self._proxies[id(original)] = original, proxy
        return proxy

    def _make_proxy(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _NUMPY_FUNCTION_TYPES:
            return self._wrap_library_function(value)
        if kind is np.ndarray:
            return self._wrap_array(value)
        if kind is LazyImportType:
            return self(value.resolve())
        if isinstance(value, ModuleType):
            is_traced = value.__name__.partition(".")[0] in _TRACED_PACKAGES
            is_random = value.__name__ == "random" and self.random_stream is not None
            is_proxied = is_traced or is_random or not is_library(value.__name__)
            return _ModuleProxy(value, self) if is_proxied else value
        if _is_user_function(value):
            return self._copy_function(value)
        if kind is MethodType:
            return self._copy_method(value)
        if kind is BuiltinFunctionType and type(value.__self__) in _MAPPINGS + _COLLECTIONS:
            return getattr(self(value.__self__), value.__name__)
        if kind is functools.partial:
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        if kind in (staticmethod, classmethod):
            return kind(self(value.__func__))
        if kind is property:
            return property(self(value.fget), self(value.fset), self(value.fdel))
        if kind is functools.cached_property:
            return kind(self(value.func))
        if kind is functools._lru_cache_wrapper and not is_library(value.__module__):
            return self._bypass_cache(value)
        if kind in _MAPPINGS or kind in _COLLECTIONS:
            return self._copy_container(value)
        if isinstance(value, type) and _is_user_class(value):
            return self._copy_class(value)
        if kind is SimpleNamespace or _is_user_class(kind):
            return value if isinstance(value, type) else self._copy_instance(value)
        generator = self.random_stream and substitute_generator(
            self.random_stream, value, self, self._wrap_library_function
        )
        return generator or self._wrap_library_object(value)

    def _wrap_array(self, array: Any) -> Any:
        if array.dtype.kind not in "fiub":
            return array
        view = array.view(_ConstantArray)
        view.tape = self.tape if _COPIES in self.tape.workarounds else None
        return view

    def _wrap_library_object(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind.__module__.startswith("scipy.stats"):
            return distributions.wrap_distribution(value)
        owner = value if isinstance(value, type) else kind
        if owner.__name__ in ("Series", "DataFrame") and owner.__module__.startswith("pandas"):
            return wrap_pandas_object(value)
        if kind.__module__.startswith("numba") and hasattr(value, "py_func"):
            return self(value.py_func)
        if kind is np.vectorize:
            return Vectorized(
                self(value.pyfunc), value.otypes, excluded=value.excluded, signature=value.signature
            )
        if value is np.r_ or value is np.c_:
            return _Concatenator(value, "numpy.hstack" if value is np.r_ else "numpy.column_stack")
        if kind.__module__.startswith("scipy.interpolate"):
            return wrap_interpolant(value)
        return self._wrap_library_function(value) if callable(value) else value

    def _wrap_library_function(self, original: Any) -> Any:
        name, workarounds = get_function_name(original), self.tape.workarounds
        if name in _WRAPPERS:
            return functools.partial(_WRAPPERS[name], original)
        if name == "scipy.spatial.Rotation":
            return RotationClassProxy(original)
        traced = TRACED_FUNCTIONS.get(name)
        proxy = _Dispatcher(original, name, traced) if traced else original
        self._may_need_copies |= name in _RARE_CREATORS
        if name not in _CREATORS and not (name in _RARE_CREATORS and _COPIES in workarounds):
            return proxy

        def create_array(*args: Any, **kwargs: Any) -> Any:
            array = proxy(*args, **kwargs)
            if not isinstance(array, np.ndarray) or not array.ndim:
                return array
            if array.dtype == complex:
                self._may_need_copies = True
                if _COPIES not in workarounds:
                    return array
                array = np.zeros_like(array) if "empty" in name else array
                return ComplexTracer(
                    *(as_tracer(self.tape, part) for part in (array.real, array.imag))
                )
            if array.dtype.kind not in ("fiub" if TABLES in workarounds else "f"):
                return array
            if not {BUFFERS, TABLES, _COPIES} & workarounds:
                self.tape.requested_workarounds |= {BUFFERS}
                return array
            return as_tracer(self.tape, np.zeros_like(array) if "empty" in name else array)

        return create_array

    def _copy_container(self, original: Any) -> Any:
        """Return a copy, so that no tracer is left in a container of the user's, such as a log."""
        kind, is_mapping = type(original), isinstance(original, dict)
        item_types = {*map(type, original), *map(type, original.values() if is_mapping else ())}
        if kind in (tuple, frozenset):
            return original if item_types <= self._plain_types else kind(map(self, original))
        proxy = self._record_proxy(original, original.copy())
        if not item_types <= self._plain_types:
            proxy.clear()
            self._fill_container(proxy, original)
        return proxy

    def _fill_container(self, proxy: Any, original: Any) -> None:
        if isinstance(original, dict):
            proxy.update({self(key): self(item) for key, item in original.items()})
        else:
            (proxy.update if isinstance(proxy, set) else proxy.extend)(map(self, original))

    def _copy_function(self, original: FunctionType) -> FunctionType:
        code, namespace = original.__code__, original.__globals__
        if not is_library(namespace.get("__name__")):
            if id(namespace) not in self._proxies:
                self._proxies[id(namespace)] = None, _GlobalsProxy(namespace, self)
            namespace = self._proxies[id(namespace)][1]
            code = _rename_dot(code) if PRODUCTS in self.tape.workarounds else code
            self._may_need_copies |= "copy" in code.co_names
        # The cells are filled last, because they may hold this function or its class.
        cells = original.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._proxies]
        for cell in new_cells:
            self._record_proxy(cell, CellType())
        closure = tuple(self._proxies[id(cell)][1] for cell in cells)
        proxy = self._record_proxy(
            original, FunctionType(code, namespace, original.__name__, None, closure)
        )
        for cell in new_cells:
            if cell != _EMPTY_CELL:
                self._proxies[id(cell)][1].cell_contents = self(cell.cell_contents)
        proxy.__defaults__, proxy.__kwdefaults__ = (
            self(original.__defaults__),
            self(original.__kwdefaults__),
        )
        vars(proxy).update({name: self(item) for name, item in vars(original).items()})
        return proxy

    def _copy_method(self, original: MethodType) -> Any:
        owner = self(original.__self__)
        if owner is not original.__self__ and is_library(type(original.__self__).__module__):
            return getattr(owner, original.__name__)
        return MethodType(self(original.__func__), owner)

    def _bypass_cache(self, cached: Any) -> Any:
        """Return a function that uses the user's `functools.cache` only for plain arguments."""
        function = self(cached.__wrapped__)

        @functools.wraps(cached, ("__name__", "cache_info", "cache_clear"), ())
        def call_function(*args: Any, **kwargs: Any) -> Any:
            if {*map(type, args), *map(type, kwargs.values())} <= _SCALAR_TYPES:
                return self(cached(*args, **kwargs))
            return function(*args, **kwargs)

        return call_function

    def _copy_class(self, original: Any) -> Any:
        """Return a class with rebound bases and members. Its instances have no `__slots__`."""
        if type(original) not in (type, ABCMeta) or issubclass(original, BaseException):
            return original
        del self._proxies[id(original)]  # A base's members may refer to this class.
        bases = tuple(self(base) if _is_user_class(base) else base for base in original.__bases__)
        if known := self._proxies.get(id(original)):
            return known[1]
        members = {
            name: member
            for name, member in vars(original).items()
            if name not in _UNCOPIED_MEMBERS and not isinstance(member, MemberDescriptorType)
        }
        header = {
            name: members[name] for name in ("__module__", "__orig_bases__") if name in members
        }
        proxy = self._record_proxy(original, type(original)(original.__name__, bases, header))
        for name, member in members.items():
            is_metadata = name.startswith("__") and isinstance(member, dict | tuple | frozenset)
            setattr(proxy, name, rebound := member if is_metadata else self(member))
            if isinstance(rebound, functools.cached_property):
                rebound.__set_name__(proxy, name)
        if PRODUCTS in self.tape.workarounds and "dot" in members:
            proxy.__matmul__ = proxy.dot
        return proxy

    def _copy_instance(self, original: Any) -> Any:
        """Return an instance of the class's proxy, with rebound attributes."""
        kind: Any = type(original)
        del self._proxies[id(original)]  # The class's members may refer to this instance.
        proxy_class: Any = kind if kind is SimpleNamespace else self(kind)
        if known := self._proxies.get(id(original)):
            return known[1]
        self._record_proxy(original, original)
        base = next(c for c in kind.__mro__ if not _is_user_class(c) and "__new__" in vars(c))
        if proxy_class is kind is not SimpleNamespace:
            return original
        if base is tuple:
            return tuple.__new__(proxy_class, map(self, original))
        if base not in (object, SimpleNamespace, dict, list):
            return original
        proxy = self._record_proxy(original, base.__new__(proxy_class))
        if base in (dict, list):
            self._fill_container(proxy, original)
        state: Any = vars(original) if base is SimpleNamespace else object.__getstate__(original)
        for attributes in state if isinstance(state, tuple) else [state]:  # A dict, then slots.
            vars(proxy).update({name: self(item) for name, item in (attributes or {}).items()})
        return proxy


class GeneratorRebinding(Rebinding):
    """Replaces only the random generators, so that plain arrays get the draws of compiled code."""

    def __init__(self, random_stream: RandomStream) -> None:
        super().__init__(BatchTape())
        self.random_stream, self._replacements = random_stream, {}

    def _wrap_library_object(self, value: Any) -> Any:
        return value

    _wrap_library_function = _wrap_library_object  # type: ignore[assignment]
