"""Detection of NaN and masked points in a curve's data, and their removal from `xdata`."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as narwhals

from fastgd.data.arrays import as_finite, as_floats, check_finite, format_element
from fastgd.data.frames import is_table
from fastgd.nonlinear.curve_model import CurveModel
from fastgd.runtime.memory import Array

MISSING_VALUE_HINT = 'drop or fill the missing values, or pass nan_policy="omit"'


def fill_masked(value: Any) -> Any:
    """Return `value` with NaN for each masked number, also in nested lists, tuples and dicts."""
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "fiub":
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    if isinstance(value, list | tuple):
        return [fill_masked(item) for item in value]
    if isinstance(value, dict) and any(map(np.ma.isMaskedArray, value.values())):
        return {key: fill_masked(item) for key, item in value.items()}
    return value


def as_floats_with_nan(name: str, value: object) -> Array:
    """Return `value` as a float array in which NaN marks every missing entry."""
    return as_floats(name, fill_masked(value))


def check_no_missing(name: str, value: object) -> None:
    """Raise an error that names the first NaN or masked entry of `value`."""
    if (is_missing := np.isnan(as_floats_with_nan(name, value))).any():
        index = np.unravel_index(is_missing.argmax(), is_missing.shape)
        entry: Any = value
        for position in index:
            entry = entry[position] if isinstance(entry, list | tuple | np.ndarray) else entry
        problem = "masked" if entry is np.ma.masked else "NaN"
        raise ValueError(
            f"{format_element(name, index)} is {problem}; {MISSING_VALUE_HINT}"
        ) from None


def as_unmasked(name: str, value: object) -> Array:
    """Return a float array that may hold NaN. The error for a masked value names `nan_policy`."""
    try:
        return as_floats(name, value)
    except ValueError:
        check_no_missing(name, value)
        raise


def as_complete(name: str, value: object) -> Array:
    """Return a finite float64 array. The error for a missing value names `nan_policy`."""
    try:
        return as_finite(name, value)
    except ValueError:
        check_no_missing(name, value)
        raise


def _view_by_point(array: Array, point_count: int) -> tuple[Array, int] | None:
    """Merge the trailing axes that index the points, or else the leading ones.

    Return the reshaped array and its point axis, or None if no axes have `point_count` entries.
    """
    for split in reversed(range(array.ndim)):
        if math.prod(array.shape[split:]) == point_count:
            return array.reshape(*array.shape[:split], point_count), -1
    for split in range(1, array.ndim):
        if math.prod(array.shape[:split]) == point_count:
            return array.reshape(point_count, *array.shape[split:]), 0
    return None


def _wrap_native(xdata: object) -> Any:
    """Return a narwhals frame or series, or `xdata` itself if it is neither."""
    return narwhals.from_native(xdata, eager_only=True, allow_series=True, pass_through=True)


def _is_array_like(xdata: object) -> bool:
    return isinstance(xdata, list | tuple | range) or hasattr(xdata, "__array__")


def select_points(xdata: Any, is_selected: Array) -> Any:
    """Return the selected points of `xdata`. What has no point axis is returned unchanged."""
    if isinstance(xdata, Mapping):
        return {key: select_points(value, is_selected) for key, value in xdata.items()}
    if not isinstance(xdata, np.ndarray | list | tuple | range):
        wrapped = _wrap_native(xdata)
        if wrapped is not xdata and len(wrapped) == is_selected.size:
            return wrapped[np.flatnonzero(is_selected)].to_native()
    if _is_array_like(xdata) and (view := _view_by_point(np.asarray(xdata), is_selected.size)):
        return view[0].compress(is_selected, view[1])
    return xdata


def _find_nan_points(values: Any, point_count: int) -> Array:
    """Return a mask of the points at which an array or a series is NaN or null."""
    if isinstance(values, narwhals.Series) and not values.dtype.is_float():
        values = np.where(values.is_null().to_numpy(), np.nan, 0.0)
    array = np.asarray(values) if _is_array_like(values) else np.empty(0)
    if array.dtype.kind != "f" or not (view := _view_by_point(np.isnan(array), point_count)):
        return np.zeros(point_count, bool)
    return np.moveaxis(*view, 0).reshape(point_count, -1).any(axis=1)


def _get_columns(table: Any) -> Mapping[Any, Any]:
    if isinstance(table, Mapping):
        return table
    return {column.name: column for column in _wrap_native(table).iter_columns()}


def _drop_column(table: Any, key: Hashable) -> Any:
    if isinstance(table, Mapping):
        return {other: value for other, value in table.items() if other != key}
    return _wrap_native(table).drop(key).to_native()


def _find_missing_by_column(
    model: CurveModel, table: Any, x: Array, point_count: int
) -> dict[Hashable, Array]:
    """Return the missing points of each column of `table` that has some and that f reads."""
    masks = {
        key: mask
        for key, column in _get_columns(table).items()
        if (mask := _find_nan_points(column, point_count)).any()
    }
    if not masks:
        return {}
    # f may fail on a missing value, so the complete rows are preferred.
    is_complete = ~np.any([*masks.values()], axis=0)
    sample = select_points(table, is_complete) if is_complete.sum() > x.size else table
    expected = model.try_prediction(sample, x)

    def is_column_read(key: Hashable) -> bool:
        actual = model.try_prediction(_drop_column(sample, key), x)
        return actual is None or expected is None or not np.array_equal(actual, expected, True)

    return {key: mask for key, mask in masks.items() if is_column_read(key)}


def _has_columns(xdata: object) -> bool:
    """Return whether `xdata` is a mapping or a data frame."""
    return isinstance(xdata, Mapping) or (is_table(xdata) and _wrap_native(xdata) is not xdata)


def check_complete_table(model: CurveModel, xdata: Any, x: Array, point_count: int) -> None:
    """Raise an error if `xdata` is a table with a missing value in a column that f reads."""
    if _has_columns(xdata):
        masks = _find_missing_by_column(model, fill_masked(xdata), x, point_count)
        for key, mask in masks.items():
            raise ValueError(
                f"xdata[{key!r}] is missing at point {mask.argmax()}; {MISSING_VALUE_HINT}"
            )


def drop_missing_xdata(
    model: CurveModel, xdata: Any, x: Array, point_count: int
) -> tuple[Any, Array]:
    """Return `xdata` without its missing points, and a mask of the points that remain.

    f is called at the parameters x, to find the columns of a table that it does not read.
    """
    xdata = fill_masked(xdata)
    if _has_columns(xdata):
        masks = _find_missing_by_column(model, xdata, x, point_count).values()
        is_missing = np.any([np.zeros(point_count, bool), *masks], axis=0)
    elif isinstance(xdata, list | np.ndarray):
        xdata = as_floats("xdata", xdata)
        is_nan = np.isnan(xdata)
        if is_nan.any() and not _view_by_point(xdata, point_count):
            raise ValueError(
                f"xdata has missing values, but its shape {xdata.shape} has no axis for the "
                f"{point_count} points of ydata"
            )
        check_finite("xdata", np.where(is_nan, 0.0, xdata))
        is_missing = _find_nan_points(xdata, point_count)
    else:
        is_missing = _find_nan_points(_wrap_native(xdata), point_count)
    return select_points(xdata, ~is_missing) if is_missing.any() else xdata, ~is_missing
