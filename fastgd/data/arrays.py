"""Validation and conversion of user input to numeric arrays that are safe for kernels."""

import decimal
import numbers
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal, Protocol, SupportsIndex, TypeGuard

import numpy as np
from numpy.typing import DTypeLike
lazy from scipy.sparse import sparray

from fastgd.data.index_order import is_permutation
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import run_on_slices

REAL_TYPES = numbers.Real, decimal.Decimal, np.bool_
_MAX_MAGNITUDE = np.float64(1e290)
_MAX_DIMENSIONS = 64  # NumPy's limit.
_NESTED = frozenset((list, tuple))
_KIND_NAMES = {
    "c": "complex numbers",
    "U": "text",
    "S": "text",
    "T": "text",
    "M": "dates",
    "m": "durations",
}


class NoRowsError(ValueError):
    """The input has no rows, which is an error in training but not in prediction."""


class MultipleColumnsError(ValueError):
    """The input has several values per row, which for y may mean multiple targets."""

    name, column_count = "", 0


def is_dask(value: object) -> bool:
    dask = sys.modules.get("dask.base")
    return dask is not None and isinstance(value, getattr(dask, "DaskMethodsMixin", ()))


def is_sparse(value: object) -> TypeGuard[sparray]:
    # A sparse matrix implies that this module is imported.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def format_element(name: str, index: Sequence[SupportsIndex]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def as_read_only(array: Array) -> Array:
    """Return a read-only view, which also avoids a numba specialisation per writeable flag."""
    view = array.view()
    view.setflags(write=False)
    return view


def _find_masked_cell(value: Any) -> tuple[int, ...] | None:
    """The index of the first masked cell of an array, or of nested lists of arrays."""
    if not isinstance(value, list | tuple):
        return tuple(np.argwhere(np.ma.getmaskarray(value))[0]) if np.ma.is_masked(value) else None
    # Scan the types level by level, since a Python call for each row would be slow.
    level: Sequence[Any] = value
    for _ in range(_MAX_DIMENSIONS):
        item_types = set(map(type, level))
        if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types):
            indices = enumerate(map(_find_masked_cell, value))
            return next(((row, *index) for row, index in indices if index is not None), None)
        if item_types.isdisjoint(_NESTED):
            break
        rows = [item for item in level if type(item) in _NESTED]
        # In a row of numbers, NumPy itself warns of a masked cell, and converts it to NaN.
        if not rows[0] or np.isscalar(rows[0][0]):
            break
        level = list(chain.from_iterable(rows))
    return None


def check_unmasked(name: str, value: object) -> None:
    """Refuse masked cells, whose mask `np.asarray` would drop."""
    if (index := _find_masked_cell(value)) is not None:
        raise ValueError(
            f"{format_element(name, index)} is masked; drop or fill the missing values"
        )


def as_array(name: str, value: object) -> Array:
    """Return `value` as an ndarray of any dtype, rejecting masked entries and ragged rows."""
    if type(value) is np.ndarray:
        return value
    if is_sparse(value):
        raise TypeError(f"{name} must be dense, not a sparse matrix")
    check_unmasked(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: its rows differ in length") from error


def _check_objects(name: str, array: Array) -> None:
    """Reject non-numbers: NumPy would silently convert "1.5" to 1.5 and None to NaN."""
    if all(issubclass(item_type, REAL_TYPES) for item_type in set(map(type, array.flat))):
        return
    index, item = next(
        pair for pair in np.ndenumerate(array) if not isinstance(pair[1], REAL_TYPES)
    )
    raise TypeError(
        f"{name} must hold real numbers, but {format_element(name, index)} is {item!r:.60}"
    )


def _check_numeric(name: str, array: Array) -> None:
    kind = array.dtype.kind
    if kind == "O":
        _check_objects(name, array)
    elif kind not in "fiub":
        example = f", such as {array.flat[0]!s:.40}" if array.size else ""
        raise TypeError(
            f"{name} must hold real numbers, not {_KIND_NAMES.get(kind, array.dtype)}{example}"
        )


def as_floats(name: str, value: object) -> Array:
    """Return an aligned, contiguous, native float32 or float64 array, copying only if needed."""
    array = as_array(name, value)
    flags = array.flags
    if array.dtype in (np.float64, np.float32) and flags.aligned and flags.forc:
        return array
    _check_numeric(name, array)
    is_float32 = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    try:
        return array.astype(np.float32 if is_float32 else np.float64)
    except OverflowError as error:
        raise ValueError(f"{name} holds a number too large for a float") from error


def copy_array(
    array: Array, dtype: DTypeLike, order: Literal["C", "F"], thread_count: int
) -> Array:
    copy = np.empty(array.shape, dtype, order)
    source, target = (array, copy) if order == "C" else (array.T, copy.T)
    run_on_slices(
        lambda rows: np.copyto(target[rows], source[rows]),
        len(source),
        source.shape[1],
        thread_count,
    )
    return copy


def make_non_finite_error(location: str, value: float) -> ValueError:
    problem = "NaN; drop or fill the missing values" if np.isnan(value) else "infinite"
    return ValueError(f"{location} is {problem}")


def check_finite(name: str, array: Array) -> None:
    finite = np.isfinite(array)
    if np.count_nonzero(finite) < array.size:  # Much faster than `all` on small arrays.
        index = np.unravel_index(np.argmin(finite), array.shape)
        raise make_non_finite_error(format_element(name, index), array[index])


def as_finite(name: str, value: object) -> Array:
    array = as_floats(name, value).astype(np.float64, copy=False)
    check_finite(name, array)
    return array


def check_magnitude(name: str, array: Array) -> None:
    if np.count_nonzero(np.abs(array) <= _MAX_MAGNITUDE) < array.size:
        check_finite(name, array)
        raise ValueError(f"{name} holds values beyond {_MAX_MAGNITUDE:g}; rescale it")


def as_row_values(name: str, array: Array, row_count: int) -> Array:
    """Return `array` as a vector of length `row_count`; a single column is accepted."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        error = MultipleColumnsError(
            f"{name} must have one value per row, but its shape is {array.shape}"
        )
        error.name, error.column_count = name, array.shape[1] if array.ndim == 2 else 0
        raise error
    if array.size != row_count:
        raise ValueError(f"{name} has {array.size} values, but X has {row_count} rows")
    return array


class _Indexed(Protocol):
    """A pandas or Dask data frame or series."""

    index: Any


def _has_index(value: object) -> TypeGuard[_Indexed]:
    return hasattr(value, "iloc") or (is_dask(value) and hasattr(type(value), "index"))


def check_index_alignment(
    name: str, value: object, reference: object, reference_name: str = "X"
) -> None:
    """Reject a pandas index that is a permutation of that of `reference`.

    fastgd matches rows by position, whereas pandas would match them by index.
    """
    if not (_has_index(reference) and _has_index(value)):
        return
    if is_dask(value) or is_dask(reference):
        if is_permutation(value.index, reference.index):
            raise ValueError(
                f"{name} has the same index as {reference_name}, but in another order "
                "(dask.dataframe.from_pandas sorts by index unless sort=False). Take both from one "
                "data frame, or pass an array if the rows already match by position."
            )
        return
    index, expected_index = value.index, reference.index
    is_reordered = len(index) == len(expected_index) and not index.equals(expected_index)
    if is_reordered and index.isin(expected_index).all() and expected_index.isin(index).all():
        raise ValueError(
            f"{name} has the same index as {reference_name}, but in another order. Put it "
            "in that order with .loc, or pass .to_numpy() if the rows already match by position."
        )


def as_column(name: str, value: object, row_count: int) -> Array:
    """Return `row_count` float64 values, small enough to sum without overflow."""
    column = np.ascontiguousarray(
        as_row_values(name, as_floats(name, value), row_count), np.float64
    )
    check_magnitude(name, column)
    return column


def as_per_feature(name: str, value: object, column_count: int) -> Array | float:
    """Return a scalar, or one value per column. Infinity is accepted; NaN is not."""
    if type(value) is float and value == value:
        return value
    array = as_floats(name, value).astype(np.float64)
    if array.shape not in ((), (column_count,)):
        raise ValueError(
            f"{name} must be one number or one for each of the {column_count} columns, "
            f"but its shape is {array.shape}"
        )
    if np.isnan(array).any():
        raise ValueError(f"{name} must not be NaN")
    return array if array.ndim else float(array)
