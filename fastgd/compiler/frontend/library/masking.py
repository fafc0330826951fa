"""Selection by a mask that changes from batch to batch, such as `errors[is_valid].mean()`.

Compiled shapes are fixed, so a selection keeps one row for each element of its mask. Row-wise
functions apply to all rows, and reductions skip the unselected ones. These repeat the first
selected row, so that they add no NaN to a gradient and no index that is out of bounds.
"""

import inspect
import math
import operator
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgd.compiler.frontend.library import arranging  # noqa: F401  (It registers `nonzero`.)
from fastgd.compiler.frontend.library.lookups import gather_elements, make_iota, overwrite_elements
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    ArrayTracer,
    Tracer,
    as_tracers,
    find_tape,
    get_function_name,
    is_basic_key,
)
from fastgd.compiler.ir.graph import BOOL

_ELEMENTWISE = {"numpy.where", "numpy.clip", "numpy.copy", "numpy.zeros_like", "numpy.ones_like"}
# The reductions that accept `where`.
_SUMMARIES = {f"numpy.{name}" for name in ("sum", "prod", "mean", "var", "std")}
_EXTREMA = {"numpy.max": -math.inf, "numpy.min": math.inf}
# The functions that are row-wise if `axis` excludes the rows.
_AXIS_FUNCTIONS = {
    *_SUMMARIES,
    *_EXTREMA,
    *(f"numpy.{name}" for name in ("argmax", "argmin", "cumsum", "take_along_axis", "linalg.norm")),
    *(f"scipy.special.{name}" for name in ("softmax", "log_softmax", "logsumexp")),
}


def _make_operator(function: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: _map_rows(function, *operands[:: -1 if swapped else 1])


class MaskedTracer(Tracer):
    """The rows of `rows` where the vector `mask` is true. It has no `shape` and no `address`."""

    __slots__ = ("dtype", "mask", "rows")
    is_masked = True

    def __init__(self, rows: Tracer, mask: Tracer) -> None:
        self.tape, self.dtype, self.rows, self.mask = rows.tape, rows.dtype, rows, mask

    def refuse_use(self, *_: object) -> NoReturn:
        raise self.tape.make_trace_error(
            "it selects by a mask, whose count changes from batch to batch, and uses the result "
            "other than row by row or in a sum, mean or extremum; "
            "multiply by the mask, or use np.where"
        )

    shape = address = property(refuse_use)
    __len__ = __iter__ = __setitem__ = refuse_use

    @property
    def ndim(self) -> int:
        return self.rows.ndim

    @property
    def size(self) -> Any:
        return self.mask.sum() * math.prod(self.rows.shape[1:])

    def broadcast_mask(self) -> Tracer:
        """Return `mask` with as many dimensions as `rows`."""
        return self.mask.reshape(-1, *[1] * (self.ndim - 1))

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        return MaskedTracer(self.rows.astype(dtype, copy=copy), self.mask)

    def __getitem__(self, index: Any) -> Tracer:
        first, *others = index if isinstance(index, tuple) else (index,)
        if not all(map(is_basic_key, [first, *others])):
            self.refuse_use()
        keeps_rows = first is ... and sum(key is not None for key in others) < self.ndim
        if not (keeps_rows or first == slice(None)):
            self.refuse_use()
        return MaskedTracer(self.rows[index], self.mask)

    def __matmul__(self, other: Any) -> Tracer:
        if self.ndim == 1 and _is_masked(other):
            return (self * other).sum()
        if self.ndim < 2 or _is_masked(other) or not 1 <= np.ndim(other) <= 2:
            self.refuse_use()
        return MaskedTracer(self.rows @ other, self.mask)

    def __getattr__(self, name: str) -> Any:
        super().__getattr__(name)  # Raises AttributeError for an unknown method.
        return partial(call_masked, f"numpy.{name}", self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.signature:
            self.refuse_use()
        return _map_rows(ufunc, *operands)

    def __array_function__(self, function: Any, kinds: Any, operands: Any, options: Any) -> Any:
        return call_masked(get_function_name(function), *operands, **options)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    setattr(MaskedTracer, f"__{_name}__", _make_operator(_function))
    setattr(MaskedTracer, f"__r{_name}__", _make_operator(_function, swapped=True))
    setattr(MaskedTracer, f"__i{_name}__", _make_operator(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(MaskedTracer, f"__{_name}__", _make_operator(getattr(operator, _name)))


def _is_masked(value: object) -> bool:
    return type(value) is MaskedTracer


def has_masked_operand(operands: Sequence[Any]) -> bool:
    return any(map(_is_masked, operands))


def _unwrap_rows(operands: Sequence[Any], reference: MaskedTracer) -> list[Any]:
    """Replace selections by their rows. All `operands` must broadcast row by row to `reference`."""
    for x in operands:
        if _is_masked(x):  # A batch tape gives equal masks one address.
            is_aligned = x.ndim == reference.ndim and (
                (x.mask.address, x.mask.shape) == (reference.mask.address, reference.mask.shape)
            )
        else:
            shape = np.shape(x)
            is_aligned = len(shape) < reference.ndim or shape[: -reference.ndim + 1 or None] == (1,)
        if not is_aligned:
            reference.refuse_use()
    return [x.rows if _is_masked(x) else x for x in operands]


def _map_rows(function: Callable[..., Any], *operands: Any, **options: Any) -> Tracer:
    reference = next(filter(_is_masked, operands))
    _unwrap_rows([*options.values()], reference)
    return MaskedTracer(function(*_unwrap_rows(operands, reference), **options), reference.mask)


def _reduce_rows(name: str, x: MaskedTracer, options: dict[str, Any]) -> Tracer:
    """Reduce across rows. An extremum of no rows, for which NumPy raises, is NaN."""
    function = TRACED_FUNCTIONS[name]
    if name in _SUMMARIES:
        return function(x.rows, where=x.broadcast_mask(), **options)
    if name == "scipy.special.logsumexp":
        return function(np.where(x.broadcast_mask(), x.rows, -math.inf), **options)
    if name == "numpy.linalg.norm" and options.get("ord") is None:
        return function(np.where(x.broadcast_mask(), x.rows, 0), **options)
    if name not in _EXTREMA or x.kind != "f" or "initial" in options:
        x.refuse_use()
    extremum = function(x.rows, where=x.broadcast_mask(), initial=_EXTREMA[name], **options)
    return TRACED_FUNCTIONS["numpy.where"](x.mask.any(), extremum, math.nan)


def call_masked(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the traced function `name`, one of whose arguments is a `MaskedTracer`."""
    x = next(filter(_is_masked, args), None)
    if x is None:  # The selection is a keyword argument, or is in a list.
        raise find_tape([args, [*kwargs.values()]]).make_trace_error(
            f"it passes {name} a selection by a mask, whose count changes from batch to batch"
        )
    if name in ("matmul", "numpy.dot") and x is args[0] and not kwargs:
        return x @ args[1]
    is_ufunc = "." not in name and not getattr(getattr(np, name, None), "signature", None)
    if is_ufunc or (name in _ELEMENTWISE and (name != "numpy.where" or len(args) == 3)):
        return _map_rows(TRACED_FUNCTIONS[name], *args, **kwargs)
    if name not in _AXIS_FUNCTIONS or x is not args[0]:
        x.refuse_use()
    signature = inspect.signature(pkgutil.resolve_name(name))
    options = signature.bind(*args, **kwargs).arguments
    array_count = 2 if name == "numpy.take_along_axis" else 1
    arrays = [options.pop(key) for key in [*options][:array_count]]
    if options.keys() & {"where", "out", "b", "mean", "return_sign"}:
        x.refuse_use()
    axis = options.get("axis", signature.parameters["axis"].default)
    if axis is None or 0 in normalize_axis_tuple(axis, x.ndim):
        return _reduce_rows(name, x, options)
    return MaskedTracer(TRACED_FUNCTIONS[name](*_unwrap_rows(arrays, x), **options), x.mask)


def _find_nonzero(a: Tracer) -> tuple[Tracer, ...]:
    """Return `np.nonzero(a)` on a batch tape."""
    mask = a.reshape(-1).astype(BOOL)
    positions = np.where(mask, make_iota(a.tape, mask.shape), np.argmax(mask))
    if a.ndim == 1:
        return (MaskedTracer(positions, mask),)  # type: ignore[arg-type]
    return tuple(
        MaskedTracer(positions // math.prod(a.shape[axis + 1 :]) % length, mask)
        for axis, length in enumerate(a.shape)
    )


def _split_masked_index(x: Tracer, index: Any) -> tuple[MaskedTracer, list[Any]] | None:
    """Return the selection that indexes the first axis of `x`, and the keys for all its rows."""
    keys = [*index] if isinstance(index, tuple) else [index]
    if not (x.tape.is_batch and keys and isinstance(first := keys[0], Tracer)):
        return None
    if first.dtype is BOOL and first.shape:
        if first.shape != x.shape[: first.ndim]:
            raise IndexError(f"a mask of shape {first.shape} does not match the shape {x.shape}")
        keys[:1] = _find_nonzero(first)
    if not _is_masked(reference := keys[0]):
        return None
    if not all(is_basic_key(key) or (_is_masked(key) and key.kind == "i") for key in keys):
        reference.refuse_use()
    return reference, [k if is_basic_key(k) else _unwrap_rows([k], reference)[0] for k in keys]


def _read_elements(x: Tracer, index: Any) -> Tracer:
    if not (masked_index := _split_masked_index(x, index)):
        return gather_elements(x, index)
    reference, keys = masked_index
    # Without a selected row to repeat, use a value that is in the domain of most functions.
    filler = x.dtype.type(1 if x.kind == "f" else 0)
    rows = TRACED_FUNCTIONS["numpy.where"](reference.mask.any(), x[*keys], filler)
    return MaskedTracer(rows, reference.mask)


def _broadcast_column_mask(x: Tracer, index: Any) -> Any:
    """Return a mask with the shape of `x` if `index` is like `[:, mask]`, and else `index`."""
    *slices, mask = index if isinstance(index, tuple) and index else (index,)
    if not (slices and type(mask) is ArrayTracer and mask.dtype is BOOL):
        return index
    if not all(type(key) is slice and key == slice(None) for key in slices):
        return index
    if mask.shape != x.shape[len(slices) :][: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not match the shape {x.shape}")
    padding = [1] * (x.ndim - len(slices) - mask.ndim)
    return mask.reshape(*mask.shape, *padding).broadcast_to(x.shape)


def _write_elements(x: ArrayTracer, index: Any, value: Any) -> Tracer:
    """Return x after `x[index] = value`. Unselected rows are written to an extra row."""
    index = index if _is_masked(value) or np.ndim(value) else _broadcast_column_mask(x, index)
    is_mask = isinstance(index, Tracer) and index.dtype is BOOL
    is_fill = is_mask and not _is_masked(value) and math.prod(np.shape(value)) == 1
    if is_fill or not (masked_index := _split_masked_index(x, index)):
        return overwrite_elements(x, index, value)
    reference, keys = masked_index
    (value,) = _unwrap_rows([value], MaskedTracer(x[*keys], reference.mask))
    checked = make_iota(x.tape, (len(x),))[keys[0]]
    targets = np.where(reference.broadcast_mask(), checked, len(x))
    padded = TRACED_FUNCTIONS["numpy.concatenate"]([x, x[:1]])
    return overwrite_elements(padded, (targets, *keys[1:]), value)[:-1]


def _extend_to_batches(name: str, function: Callable[[Tracer], Any]) -> None:
    """Make `function` the traced form of `name`, for a call with one argument on a batch tape."""
    original = TRACED_FUNCTIONS[name]

    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and find_tape(args).is_batch:
            return function(*as_tracers(*args))
        return original(*args, **kwargs)

    TRACED_FUNCTIONS[name] = dispatch_call


_extend_to_batches("numpy.nonzero", _find_nonzero)
_extend_to_batches("numpy.flatnonzero", lambda a: _find_nonzero(a.reshape(-1))[0])
TRACED_FUNCTIONS |= {"lookup": _read_elements, "overwrite": _write_elements}
