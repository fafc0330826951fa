"""Subclasses of pandas' Series and DataFrame, which would split a tracer into its elements."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import pandas as pd  # type: ignore[import-untyped]

from fastgd.compiler.frontend.library.labelled import (
    LabelledTracer,
    as_labelled,
    make_frame,
    make_series,
    remove_labels,
)
from fastgd.compiler.frontend.library.registration import call_checked, register
from fastgd.compiler.frontend.library.windows import Groups
from fastgd.compiler.frontend.tracer import Tracer, as_tracers, find_tape, has_labels

# The methods of a constant pandas object that may receive a tracer.
_TRACED_METHODS = (
    *("add", "sub", "mul", "div", "truediv", "pow", "subtract", "multiply", "divide"),
    *("radd", "rsub", "rmul", "dot", "clip", "where", "mask", "fillna", "ewm"),
)


def _holds_tracer(values: Any) -> bool:
    return any(find_tape([[*v.values()] if isinstance(v, dict) else v]) for v in values)


def _make_method(base: Any, name: str) -> Callable[..., Any]:
    def call_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not find_tape(arguments := [*args, *kwargs.values()]):
            return getattr(base, name)(self, *args, **kwargs)
        if name.startswith("__"):  # Python then applies the operator that is not in place.
            return NotImplemented
        return getattr(as_labelled(self, *arguments), name)(*args, **kwargs)

    return call_method


def _convert_objects(value: Any) -> Any:
    """Return a `LabelledTracer` if `value` is a numeric pandas object that holds tracers."""
    if not has_labels([value]) or not np.any(value.dtypes == np.dtype(object)):
        return value
    elements = np.asarray(value)
    if find_tape([elements]) and all(isinstance(x, Tracer | float | int) for x in elements.flat):
        return as_labelled(value)
    return value


class _FrameGroups:
    """The groups of a frame that has traced columns."""

    def __init__(self, frame: Any, groups: Any) -> None:
        self._frame, self._groups = frame, groups

    def __getitem__(self, name: Any) -> Any:
        column = self._frame[name]
        is_traced = isinstance(column, LabelledTracer) and column.ndim == 1
        return Groups(column, self._groups[name]) if is_traced else self._groups[name]

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self._frame else getattr(self._groups, name)

    def __iter__(self) -> Any:
        return iter(self._groups)


@functools.cache
def _make_subclasses() -> dict[str, Any]:
    class Series(pd.Series):
        _constructor = property(lambda self: Series)
        _constructor_expanddim = property(lambda self: Frame)

        def apply(self, *args: Any, **kwargs: Any) -> Any:
            return _convert_objects(super().apply(*args, **kwargs))

        def map(self, func: Any = None, *args: Any, **kwargs: Any) -> Any:
            if not callable(func) and _holds_tracer([func]):
                return make_series(make_series(func).reindex(self.to_numpy()).array, self.index)
            return _convert_objects(super().map(func, *args, **kwargs))

    class Frame(pd.DataFrame):
        _constructor = property(lambda self: Frame)
        _constructor_sliced = property(lambda self: Series)
        _metadata = ["_traced_columns"]  # noqa: RUF012
        _traced_columns: Any = None  # By name: the tracer, and the elements that pandas was given.

        def __setitem__(self, key: Any, value: Any) -> None:
            columns = dict(self._traced_columns or {})
            if isinstance(key, str):
                columns.pop(key, None)
                if isinstance(value, Tracer):
                    if has_labels([value]) and not value.index.equals(self.index):
                        value = value.reindex(self.index)
                    array = +remove_labels(value).broadcast_to((len(self),))
                    value = np.fromiter(array, object)  # For pandas' own methods.
                    columns[key] = array, value.copy()
            super().__setitem__(key, value)
            self._traced_columns = columns

        def __getitem__(self, key: Any) -> Any:
            if sys._getframe(1).f_globals["__name__"].startswith("pandas."):
                return super().__getitem__(key)
            if isinstance(key, str) and key in (self._traced_columns or ()):
                (array, elements), current = self._traced_columns[key], super().__getitem__(key)
                # pandas may since have moved or overwritten the elements.
                if len(current) == len(elements) and all(
                    map(operator.is_, current, elements, strict=True)
                ):
                    return LabelledTracer(array, [self.index], key)
            if isinstance(key, Tracer):
                key = remove_labels(key).get_guarded_value()
            result = super().__getitem__(key)
            return _convert_objects(result) if isinstance(key, str | list) else result

        def __getattr__(self, name: str) -> Any:
            is_column = not name.startswith("_") and name in self.columns
            return self[name] if is_column else super().__getattr__(name)

        def apply(self, *args: Any, **kwargs: Any) -> Any:
            return _convert_objects(super().apply(*args, **kwargs))

        def groupby(self, *args: Any, **kwargs: Any) -> Any:
            groups = super().groupby(*args, **kwargs)
            return _FrameGroups(self, groups) if self._traced_columns else groups

    for subclass in (Series, Frame):
        for name in (*_TRACED_METHODS, "__iadd__", "__isub__", "__imul__", "__itruediv__"):
            setattr(subclass, name, _make_method(subclass.__base__, name))
    return {"Series": Series, "DataFrame": Frame}


def _make_mixed_frame(data: Any, index: Any = None, columns: Any = None) -> Any:
    """Return a frame in which the constant columns of a dict keep their dtypes."""
    if not isinstance(data, dict) or all(find_tape([x]) for x in data.values()):
        return make_frame(data, index, columns)
    traced = {name: x for name, x in data.items() if find_tape([x])}
    placeholders = {
        name: x.make_positions() if has_labels([x]) else np.zeros(np.shape(as_tracers(x)[0]))
        for name, x in traced.items()
    }
    frame = _make_subclasses()["DataFrame"](data | placeholders, index, columns)
    for name, x in traced.items():
        frame[name] = x if isinstance(x, Tracer) else as_tracers(x)[0]
    return frame


@register("pandas.concat")
def _concatenate_objects(objs: Any, **options: Any) -> Any:
    parts = [as_labelled(x, *objs) for x in objs]
    starts = np.cumsum([0, *(x.size for x in parts)])
    positions = [x.make_positions() + start for x, start in zip(parts, starts, strict=False)]
    elements = make_series(np.concatenate([x.array.reshape(-1) for x in parts]))
    return elements.move_elements(lambda _: pd.concat(positions, **options))


def wrap_pandas_object(value: Any) -> Any:
    """Return a proxy if `value` is a Series, a DataFrame or one of those classes; else `value`."""
    if type(value) in (pd.Series, pd.DataFrame):
        return _make_subclasses()[type(value).__name__](value)
    if value is not pd.Series and value is not pd.DataFrame:
        return value
    make_traced = make_series if value is pd.Series else _make_mixed_frame

    class Constructor(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if _holds_tracer([*args, *kwargs.values()]):
                return call_checked(f"pandas.{value.__name__}", make_traced, *args, **kwargs)
            return _make_subclasses()[value.__name__](*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, value)

        def __getattr__(cls, name: str) -> Any:
            return getattr(value, name)

    return Constructor(value.__name__, (), {})
