"""The `math` module, and the functions that would ask a tracer for its value."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library import elementwise  # noqa: F401  (It registers the ufuncs.)
from fastgd.compiler.frontend.library.complex_numbers import make_complex
from fastgd.compiler.frontend.library.labelled import LabelledTracer
from fastgd.compiler.frontend.library.masking import MaskedTracer
from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    as_operand,
    register_all,
)
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    ArrayTracer,
    Tracer,
    as_tracers,
    find_tape,
)

_UFUNC_NAMES = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "lgamma": "gammaln",
    "pow": "power",
}


def _get_iterated_array(values: Any) -> Any:
    """Return the array of a traced Series, and any other `values` unchanged."""
    return values.array if isinstance(values, LabelledTracer) and values.ndim == 1 else values


def _make_extremum(
    builtin: Any, reduction: Any, is_better: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """Return a `min` or `max` that selects instead of branching."""

    def find_extremum(*args: Any, **kwargs: Any) -> Any:
        if (
            len(args) == 1
            and not kwargs
            and isinstance(array := _get_iterated_array(args[0]), ArrayTracer)
        ):
            return reduction(array, 0)
        values = list(args[0]) if len(args) == 1 else args
        if kwargs or not find_tape(values) or any(isinstance(v, list | tuple) for v in values):
            return builtin(values, **kwargs)
        tracers: list[Operand] = as_tracers(*values)
        return reduce(lambda best, x: np.where(is_better(x, best), x, best), tracers)

    return find_extremum


def _compute_sum(values: Any, /, start: Any = 0) -> Any:
    values = _get_iterated_array(values)
    return np.sum(values, 0) + start if isinstance(values, ArrayTracer) else sum(values, start)


def _compute_fsum(values: Any, /) -> Any:
    values = _get_iterated_array(values)
    values = values if isinstance(values, ArrayTracer) else list(values)
    return np.sum(as_float_operand(values)) if find_tape([values]) else math.fsum(values)


def _get_length(value: Any, /) -> Any:
    return value.mask.sum() if type(value) is MaskedTracer else len(value)


def _is_instance(value: Any, classes: Any, /) -> bool:
    if isinstance(classes, partial):  # The proxy of a sparse matrix class.
        classes = classes.args[0]
    if isinstance(value, LabelledTracer):
        value = value.make_positions()
    elif isinstance(value, Tracer):
        value = np.empty(0) if value.shape else value.dtype.type(0)
    return isinstance(value, classes)


def _make_conversion(original: type, convert: Callable[..., Any]) -> type:
    """Return a class that acts as `original`, also as a dtype, but calls `convert` on tracers."""

    class Conversion(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return convert(*args, **kwargs) if find_tape(args) else original(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

    return Conversion(original.__name__, (), {"dtype": np.dtype(original)})


class Vectorized:
    """`np.vectorize`, whose function may receive or return tracers."""

    def __init__(
        self,
        pyfunc: Any = None,
        otypes: Any = None,
        doc: str | None = None,
        excluded: Iterable[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        self.pyfunc, self.otypes, self.signature = pyfunc, otypes, signature
        self.excluded = set(excluded or ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.pyfunc is None:  # A decorator with options.
            return Vectorized(args[0], self.otypes, None, self.excluded, False, self.signature)
        if self.signature:
            options: Any = {"excluded": self.excluded, "signature": self.signature}
            return np.vectorize(self.pyfunc, self.otypes, **options)(*args, **kwargs)
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        arrays = {key: as_operand(x) for key, x in arguments.items() if key not in self.excluded}
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
        columns = [np.broadcast_to(array, shape).reshape(-1).tolist() for array in arrays.values()]
        results = []
        for elements in zip(*columns, strict=True):
            call = arguments | dict(zip(arrays, elements, strict=True))
            results.append(self.pyfunc(*[call.pop(k) for k in range(len(args))], **call))
        is_tuple = isinstance(results[0], tuple)
        outputs = tuple(
            as_operand(output)
            .astype(self.otypes[k] if self.otypes else as_operand(output[0]).dtype)
            .reshape(shape)
            for k, output in enumerate(zip(*results, strict=True) if is_tuple else [results])
        )
        return outputs if is_tuple else outputs[0]


def _apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Operand:
    arr = as_operand(arr)
    rows, axis = np.moveaxis(arr, axis, -1), range(arr.ndim)[axis]
    results = [func1d(row, *args, **kwargs) for row in rows.reshape(-1, rows.shape[-1])]
    first = as_operand(results[0])
    stacked = as_operand(results).astype(first.dtype).reshape(rows.shape[:-1] + first.shape)
    return np.moveaxis(stacked, range(-first.ndim, 0), range(axis, axis + first.ndim))


def _collect_iterable(iter: Any, dtype: Any, count: int = -1) -> Operand:
    items = list(iter if count < 0 else itertools.islice(iter, count))
    return as_operand(items).astype(dtype) if find_tape(items) else np.fromiter(items, dtype, count)


# These are replaced whatever their arguments, since a generator or a function may hide tracers.
REPLACEMENTS = {
    len: _get_length,
    max: _make_extremum(max, np.max, operator.gt),
    min: _make_extremum(min, np.min, operator.lt),
    sum: _compute_sum,
    math.fsum: _compute_fsum,
    isinstance: _is_instance,
    float: _make_conversion(float, lambda x: x.astype(float).item()),
    complex: _make_conversion(complex, make_complex),
    np.float64: _make_conversion(np.float64, lambda x: as_operand(x).astype(float)),
    np.vectorize: Vectorized,
    np.apply_along_axis: _apply_along_axis,
    np.fromiter: _collect_iterable,
}

TRACED_FUNCTIONS |= {
    f"math.{name}": TRACED_FUNCTIONS[_UFUNC_NAMES.get(name, name)]
    for name in dir(math)
    if _UFUNC_NAMES.get(name, name) in TRACED_FUNCTIONS
    and name not in ("remainder", "nextafter", "frexp")
}
register_all(
    "math",
    log=lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    hypot=lambda *sides: reduce(np.hypot, sides, 0.0),
    floor=lambda x: np.floor(x).astype(int),
    ceil=lambda x: np.ceil(x).astype(int),
    trunc=lambda x: x.astype(int),
    remainder=lambda x, y: x - y * np.rint(x / y),
    fma=lambda x, y, z: x * y + z,
    dist=lambda p, q: np.sum((as_operand(p) - as_operand(q)) ** 2) ** 0.5,
    isclose=lambda a, b, *, rel_tol=1e-9, abs_tol=0.0: (
        (a == b)
        | (
            np.isfinite(a - b)
            & (abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol))
        )
    ),
)
