"""Traced pandas objects: a tracer with an index, and with pandas' meaning for its methods.

pandas itself selects, shifts and aligns a frame of positions, which then index the tracer.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd  # type: ignore[import-untyped]

from fastgd.compiler.frontend.library import missing_values
from fastgd.compiler.frontend.library.missing_values import fill_missing, find_missing
from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_operand,
    call_checked,
    check_argument,
)
from fastgd.compiler.frontend.library.windows import ExponentialWindow, Groups, RollingWindow
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    Tracer,
    as_tracer,
    as_tracers,
    find_tape,
    get_function_name,
    has_labels,
)

# The methods that only move elements or change labels.
_REARRANGEMENTS = {
    *("head", "tail", "take", "drop", "reindex", "rename", "sort_index", "set_axis"),
    *("stack", "unstack", "to_frame", "squeeze", "transpose", "copy"),
}
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_ALIASES = {"subtract": "sub", "multiply": "mul", "div": "truediv", "divide": "truediv"}
# The NumPy functions that call a pandas object's method of the same name.
_DELEGATING_FUNCTIONS = {
    f"numpy.{name}"
    for name in (*missing_values.REDUCTIONS, "cumsum", "cumprod", "clip", "round")
    if name not in ("median", "quantile")
}


class _Indexer:
    """`loc` or `iloc`."""

    def __init__(self, owner: LabelledTracer, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: Any) -> Any:
        return self._owner.move_elements(lambda p: getattr(p, self._name)[_evaluate_key(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        owner, target = self._owner, self[key]
        if has_labels([value]):
            value = value.reindex(target.index)
        positions = getattr(owner.make_positions(), self._name)[_evaluate_key(key)]
        elements = owner.array.flatten()
        elements[np.asarray(positions)] = remove_labels(value)
        owner.array = elements.reshape(owner.shape)


class LabelledTracer(Tracer):
    """A Series, or a DataFrame of one dtype. `axes` holds its index, and any columns."""

    __slots__ = ("array", "axes", "name")
    is_labelled = True

    def __init__(self, array: Operand, axes: list[Any], name: Any = None) -> None:
        self.tape, self.array, self.axes, self.name = array.tape, array, axes, name

    address = property(lambda self: self.array.address)
    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)
    values = property(lambda self: self.array)
    index = property(lambda self: self.axes[0])
    columns = property(lambda self: self.axes[1])
    loc = property(lambda self: _Indexer(self, "loc"))
    iloc = property(lambda self: _Indexer(self, "iloc"))
    T = property(lambda self: self.transpose())

    def to_numpy(self, dtype: Any = None) -> Tracer:
        return self.array.astype(dtype or self.dtype)

    def relabel(self, array: Operand) -> LabelledTracer:
        """Return `array` with this object's labels."""
        return LabelledTracer(array, self.axes, self.name)

    def make_positions(self) -> Any:
        """Return a pandas object with these labels, which holds each element's flat index."""
        positions = np.arange(self.size).reshape(self.shape)
        if self.ndim == 1:
            return pd.Series(positions, self.index, name=self.name)
        return pd.DataFrame(positions, *self.axes)

    def move_elements(self, move: Callable[[Any], Any]) -> Any:
        """Apply `move`, which may only select elements, relabel them or insert NaN."""
        moved = move(self.make_positions())
        positions = np.asarray(moved, float)
        is_inserted = np.isnan(positions)
        array = self.array.reshape(-1)[np.where(is_inserted, 0, positions).astype(int)]
        if self.kind == "f" or is_inserted.any():
            # Behind `where`, a NaN that was dropped adds nothing to the gradient.
            array = np.where(is_inserted, np.nan, array)
        return _copy_labels(array, moved) if has_labels([moved]) else array

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array if self.ndim == 1 else self.columns)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.array.__array__(dtype)

    def __getitem__(self, key: Any) -> Any:
        return self.move_elements(lambda positions: positions[_evaluate_key(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.ndim == 1:
            (self.iloc if isinstance(key, slice) else self.loc)[key] = value
            return
        columns = {name: self[name] for name in self.columns} | {key: value}
        frame = make_frame(columns, self.index)
        self.array, self.axes = frame.array, frame.axes

    def __getattr__(self, name: str) -> Any:
        if name in _REARRANGEMENTS:
            return lambda *args, **kwargs: self.move_elements(
                operator.methodcaller(name, *args, **kwargs)
            )
        if name in METHODS:
            return partial(call_checked, f"pandas' {name}", METHODS[name], self)
        if self.ndim == 2 and name in self.columns:
            return self[name]
        raise AttributeError(f"a traced pandas object has no attribute {name!r}")

    def __array_function__(self, function: Any, kinds: Any, operands: Any, options: Any) -> Any:
        return call_labelled(get_function_name(function), *operands, **options)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        return self.relabel(self.array.astype(dtype, copy=copy))

    def transpose(self, *axes: Any) -> Tracer:
        return LabelledTracer(self.array.T, self.axes[::-1], self.name)

    def rearrange_elements(self, move: Callable[[Any], Any]) -> Tracer:
        return self.array.rearrange_elements(move)


def _copy_labels(array: Operand, source: Any) -> LabelledTracer:
    return LabelledTracer(array, source.axes, source.name if source.ndim == 1 else None)


def _evaluate_key(key: Any) -> Any:
    """Replace the tracers in an index by their values, under a guard."""
    if isinstance(key, tuple):
        return tuple(map(_evaluate_key, key))
    if isinstance(key, LabelledTracer):
        kind = pd.Series if key.ndim == 1 else pd.DataFrame
        return kind(key.array.get_guarded_value(), *key.axes)
    return key.get_guarded_value() if isinstance(key, Tracer) else key


def remove_labels(value: Any) -> Any:
    if isinstance(value, LabelledTracer):
        return value.array
    return as_operand(np.asarray(value)) if has_labels([value]) else value


def as_labelled(value: Any, *others: Any) -> LabelledTracer:
    """Convert a pandas object. It, or one of `others`, must hold a tracer."""
    if isinstance(value, LabelledTracer):
        return value
    array = np.asarray(value)
    return _copy_labels(as_tracer(find_tape([others, array]), array), value)


def _join_labels(indexes: list[Any]) -> Any:
    labels = indexes[0]
    for other in indexes[1:]:
        labels = labels if labels.equals(other) else labels.join(other, how="outer")
    return labels


def _conform_labels(x: Any, axes: list[Any]) -> Operand:
    """Return the elements of `x` in the order of `axes`, with NaN for the labels that it lacks."""
    if not all(actual.equals(labels) for actual, labels in zip(x.axes, axes, strict=True)):
        x = x.reindex(**dict(zip(("index", "columns"), axes, strict=False)))
    return remove_labels(x)


def apply_aligned(function: Callable[..., Any], *operands: Any, axis: Any = 1) -> Any:
    """Apply an elementwise `function`. A vector matches a frame's `axis`."""
    labelled = [x for x in operands if has_labels([x])]
    ndim = max(x.ndim for x in labelled)
    vector_axis = min(_get_axis_number(axis), ndim - 1)
    axes = [
        _join_labels([x.axes[k % x.ndim] for x in labelled if x.ndim == 2 or k == vector_axis])
        for k in range(ndim)
    ]
    arrays = [
        _conform_labels(x, axes if x.ndim == 2 else [axes[vector_axis]]) if has_labels([x]) else x
        for x in operands
    ]
    if ndim == 2 and vector_axis == 0:
        arrays = [as_operand(x)[:, None] if np.ndim(x) == 1 else x for x in arrays]
    result = function(*arrays)
    if not isinstance(result, Tracer) or result.shape != tuple(map(len, axes)):
        return result
    return LabelledTracer(result, axes, labelled[0].name if ndim == 1 else None)


def _multiply_matrices(a: Any, b: Any) -> Any:
    if has_labels([a]) and has_labels([b]):
        if not a.axes[-1].sort_values().equals(b.index.sort_values()):
            raise ValueError("matrices are not aligned")
        right = _conform_labels(b, [a.axes[-1], *b.axes[1:]])
    else:
        right = remove_labels(b)
    result = np.matmul(remove_labels(a), right)
    left_axes, right_axes = (x.axes if has_labels([x]) else [None] * np.ndim(x) for x in (a, b))
    axes = [*left_axes[:-1], *right_axes[1:]]
    if all(labels is None for labels in axes):
        return result
    axes = [pd.RangeIndex(n) if x is None else x for x, n in zip(axes, result.shape, strict=True)]
    return LabelledTracer(result, axes)


def call_labelled(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the traced function `name`, one of whose arguments is a pandas object."""
    if name == "matmul":
        return _multiply_matrices(*args)
    if name in _DELEGATING_FUNCTIONS and has_labels(args[:1]):
        method = name.removeprefix("numpy.")
        if method in missing_values.REDUCTIONS:
            kwargs = ({} if args[1:] else {"axis": None}) | kwargs
            kwargs = ({"ddof": 0} if method in ("var", "std") else {}) | kwargs
        kwargs = {{"a_min": "lower", "a_max": "upper"}.get(k, k): v for k, v in kwargs.items()}
        return getattr(as_labelled(*args, *kwargs.values()), method)(*args[1:], **kwargs)
    if name not in TRACED_FUNCTIONS:
        raise find_tape(args).make_trace_error(f"it calls {name}, which is not traced")
    if "." not in name:
        return apply_aligned(TRACED_FUNCTIONS[name], *args)
    options = {key: remove_labels(value) for key, value in kwargs.items()}
    return TRACED_FUNCTIONS[name](*map(remove_labels, args), **options)


def make_series(data: Any, index: Any = None, *, name: Any = None) -> LabelledTracer:
    if has_labels([data]):
        return (data if index is None else data.reindex(index)).rename(name)
    if isinstance(data, dict):
        return make_series(make_series([*data.values()], [*data]), index, name=name)
    (array,) = as_tracers(data)
    labels = pd.RangeIndex(array.size) if index is None else pd.Series(0, index).index
    return LabelledTracer(+array.broadcast_to((len(labels),)), [labels], name)


def make_frame(data: Any, index: Any = None, columns: Any = None) -> Any:
    """Return a `LabelledTracer` for a matrix, or for a dict of numeric columns."""
    if isinstance(data, dict):
        check_argument("columns", columns, is_supported=columns is None)
        indexes = [x.index for x in data.values() if has_labels([x])]
        index = _join_labels(indexes) if index is None and indexes else index
        arrays = [_conform_labels(x, [index]) if has_labels([x]) else x for x in data.values()]
        columns, data = [*data], np.stack(np.broadcast_arrays(*as_tracers(*arrays)), 1)
    check_argument("data", data, is_supported=not has_labels([data]))
    (array,) = as_tracers(data)
    array = array.reshape(len(array), -1)
    return LabelledTracer(+array, pd.DataFrame(np.empty(array.shape, bool), index, columns).axes)


def _get_axis_number(axis: Any) -> int:
    return {"index": 0, "columns": 1}.get(axis, axis)


def _reduce_axis(
    name: str, x: LabelledTracer, axis: Any = 0, *, skipna: bool = True, **options: Any
) -> Any:
    array, axis = (x.array.reshape(-1), 0) if axis is None else (x.array, _get_axis_number(axis))
    missing = find_missing(array) if skipna else np.zeros(array.shape, bool)
    result = missing_values.reduce_present(name, array, missing, axis, **options)
    return (
        LabelledTracer(as_tracers(result, x)[0], [x.axes[1 - axis]]) if array.ndim == 2 else result
    )


def _compute_quantile(x: LabelledTracer, q: Any = 0.5, axis: Any = 0) -> Any:
    check_argument("q", q, is_supported=x.ndim == 1 or not np.ndim(q))
    result = _reduce_axis("quantile", x, axis, q=q)
    return make_series(result, q) if np.ndim(q) else result


def _scan_axis(name: str, x: LabelledTracer, axis: Any = 0) -> Tracer:
    axis = _get_axis_number(axis or 0)
    return x.relabel(missing_values.scan_present(name, x.array, find_missing(x.array), axis))


def _shift_elements(x: Any, periods: int = 1, *, axis: Any = 0, fill_value: Any = None) -> Any:
    shifted = x.move_elements(lambda positions: positions.shift(periods, axis=axis))
    if fill_value is None:
        return shifted
    is_inserted = x.make_positions().shift(periods, axis=axis).isna().to_numpy()
    return x.relabel(np.where(is_inserted, fill_value, shifted.array))


def _drop_missing(x: LabelledTracer, **options: Any) -> Any:
    missing = np.asarray(find_missing(x.array))
    return x.move_elements(lambda positions: positions.mask(missing).dropna(**options))


def _propagate_values(name: str, x: LabelledTracer, **options: Any) -> Any:
    missing = np.asarray(find_missing(x.array))
    return x.move_elements(lambda positions: getattr(positions.mask(missing), name)(**options))


def _replace_missing(x: LabelledTracer, value: Any) -> Any:
    check_argument("value", value, is_supported=not (isinstance(value, dict) or np.ndim(value)))
    return x.relabel(fill_missing(x.array, find_missing(x.array), value))


def _keep_where(x: LabelledTracer, cond: Any, other: Any = np.nan) -> Any:
    check_argument("cond", cond, is_supported=np.shape(cond) == x.shape)
    cond, other = (_conform_labels(v, x.axes) if has_labels([v]) else v for v in (cond, other))
    return x.relabel(np.where(cond == 1, x.array, other))


def _clip_values(x: Any, lower: Any = None, upper: Any = None) -> Any:
    """A bound that is NaN has no effect."""
    for bound, exceeds in ((lower, operator.lt), (upper, operator.gt)):
        if bound is not None:
            x = apply_aligned(lambda a, b, f=exceeds: np.where(f(a, b), b, a), x, bound)
    return x


def _apply_operator(function: Callable[..., Any], x: Any, other: Any, axis: Any = 1) -> Any:
    other = np.asarray(other) if isinstance(other, list) and not find_tape(other) else other
    return apply_aligned(function, x, other, axis=axis)


def _compute_covariance(x: LabelledTracer, other: Any = None, *, is_scaled: bool) -> Any:
    function: Any = np.corrcoef if is_scaled else np.cov
    if x.ndim == 2:
        check_argument("values", "NaN", is_supported=not np.any(find_missing(x.array)))
        return LabelledTracer(function(x.array.T), [x.columns] * 2)
    return function(_drop_missing(make_frame({0: x, 1: other})).array.T)[0, 1]


def _reset_index(x: LabelledTracer, *, drop: bool = False) -> Any:
    check_argument("drop", drop, is_supported=drop)
    return LabelledTracer(x.array, [pd.RangeIndex(len(x)), *x.axes[1:]], x.name)


def _sort_values(x: LabelledTracer, *, ascending: bool = True) -> Any:
    check_argument("ndim", x.ndim, is_supported=x.ndim == 1)
    return x.iloc[np.argsort(x.array if ascending else -x.array)]


def _map_values(x: LabelledTracer, func: Any) -> Any:
    check_argument("func", func, is_supported=x.ndim == 1 and callable(func))
    return x.relabel(as_tracers([func(element) for element in x.array], x)[0])


def _assign_columns(x: LabelledTracer, **columns: Any) -> Any:
    result = x.relabel(x.array)
    for name, value in columns.items():
        result[name] = value(result) if callable(value) else value
    return result


def _group_series(x: LabelledTracer, by: Any = None, **options: Any) -> Groups:
    check_argument("ndim", x.ndim, is_supported=x.ndim == 1)
    return Groups(x, x.make_positions().groupby(_evaluate_key(by), **options))


def _swap_operands(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(b, a)


def _make_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: apply_aligned(function, *operands)


def _make_in_place_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(self: LabelledTracer, other: Any) -> Tracer:
        self.array = _conform_labels(apply_aligned(function, self, other), self.axes)
        return self

    return apply


METHODS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduce_axis, name) for name in missing_values.REDUCTIONS},
    **{name: partial(_scan_axis, name) for name in missing_values.SCANS},
    **{name: partial(_propagate_values, name) for name in ("ffill", "bfill")},
    **dict.fromkeys(("isna", "isnull"), np.isnan),
    **dict.fromkeys(("notna", "notnull"), lambda x: ~np.isnan(x)),
    **dict.fromkeys(("map", "apply"), _map_values),
    "quantile": _compute_quantile,
    "shift": _shift_elements,
    "diff": lambda x, periods=1, axis=0: x - x.shift(periods, axis=axis),
    "pct_change": lambda x, periods=1: x / x.shift(periods) - 1,
    "dropna": _drop_missing,
    "fillna": _replace_missing,
    "where": _keep_where,
    "mask": lambda x, cond, other=np.nan: _keep_where(x, ~cond, other),
    "clip": _clip_values,
    "between": lambda x, left, right: (x >= left) & (x <= right),
    "abs": operator.abs,
    "round": lambda x, decimals=0: x.relabel(np.round(x.array, decimals)),
    "dot": _multiply_matrices,
    "cov": partial(_compute_covariance, is_scaled=False),
    "corr": partial(_compute_covariance, is_scaled=True),
    "reset_index": _reset_index,
    "sort_values": _sort_values,
    "nlargest": lambda x, n=5: _sort_values(x.dropna(), ascending=False).head(n),
    "nsmallest": lambda x, n=5: _sort_values(x.dropna()).head(n),
    "assign": _assign_columns,
    "pipe": lambda x, func, *args, **kwargs: func(x, *args, **kwargs),
    "groupby": _group_series,
    "rolling": RollingWindow,
    "expanding": lambda x, min_periods=1: RollingWindow(x, len(x), min_periods),
    "ewm": ExponentialWindow,
}
for _name in (*_ARITHMETIC, *_COMPARISONS, "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    METHODS[_name] = partial(_apply_operator, _function)
    setattr(LabelledTracer, f"__{_name}__", _make_operator(_function))
    if _name not in _COMPARISONS:
        METHODS[f"r{_name}"] = partial(_apply_operator, _swap_operands(_function))
        setattr(LabelledTracer, f"__r{_name}__", _make_operator(_swap_operands(_function)))
        setattr(LabelledTracer, f"__i{_name}__", _make_in_place_operator(_function))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(LabelledTracer, f"__{_name}__", _make_operator(getattr(operator, _name)))
METHODS |= {alias: METHODS[name] for alias, name in _ALIASES.items()}
TRACED_FUNCTIONS |= {"call_labelled": call_labelled, "apply_aligned": apply_aligned}
