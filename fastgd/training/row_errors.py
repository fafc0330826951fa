"""Locating and describing a row on which a compiled step recorded an error."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from fastgd.data.arrays import format_element, make_non_finite_error
from fastgd.data.batches import BlockSource, RowBlock
from fastgd.data.cluster_rows import ClusterRows
from fastgd.runtime.memory import Array


def find_invalid_row(
    order: Array, batch_size: int, find_invalid_batch: Callable[[Array], int | None]
) -> tuple[int, int] | None:
    """Return the first invalid row in `order`, and the row count of its batch.

    `find_invalid_batch` evaluates some row indices, and returns where the first bad batch starts.
    The error of the returned row is the last one that it recorded.
    """
    if (start := find_invalid_batch(order)) is None:
        return None
    rows = order[start : start + batch_size]
    for row in rows:
        if find_invalid_batch(np.full(rows.size, row)) is not None:
            return int(row), rows.size
    find_invalid_batch(rows)  # The index is computed from several rows.
    return int(rows[0]), rows.size


def make_value_error(
    name: str, block: RowBlock, row: int, array_index: int, dtype: type[np.floating]
) -> ValueError:
    """Return the error for an entry of `row` that is not finite in `dtype`."""
    values = np.asarray(block.arrays[array_index][row])
    with np.errstate(over="ignore"):
        entry_index = np.unravel_index(np.isfinite(values.astype(dtype)).argmin(), values.shape)
    location = format_element(f"{name}[{array_index}]", (block.row_offset + row, *entry_index))
    if math.isfinite(values[entry_index]):
        return ValueError(f"{location} is too large for float32, which params are in")
    return make_non_finite_error(location, float(values[entry_index]))


def _format_array_name(loss: Callable[..., object], name: str, array_index: int) -> str:
    try:
        parameter = [*inspect.signature(loss).parameters.values()][1 + array_index]
    except ValueError, IndexError:
        return f"{name}[{array_index}]"
    suffix = "" if parameter.kind == parameter.VAR_POSITIONAL else f" ({parameter.name})"
    return f"{name}[{array_index}]{suffix}"


def format_array_names(loss: Callable[..., object], name: str, array_count: int) -> list[str]:
    return [_format_array_name(loss, name, k) for k in range(array_count)]


def make_index_error(
    array_names: Sequence[str],
    block: RowBlock,
    row: int,
    array_indices: Iterable[int],
    axis_length: int,
) -> ValueError:
    """Return the error for an index that the loss computes from these arrays in `row`."""
    descriptions = " and ".join(
        f"{array_names[k]} has {block.arrays[k][row].tolist()!s:.60}" for k in array_indices
    )
    if not descriptions:
        return ValueError(
            f"an index that loss draws or computes from params is out of range for an axis of "
            f"length {axis_length}; clip the index, or set bounds"
        )
    return ValueError(
        f"an index is out of range in row {block.row_offset + row}: {descriptions}, "
        f"but loss indexes an axis of length {axis_length}"
    )


def get_first_error(first: ValueError | None, second: ValueError | None) -> ValueError | None:
    return first or second


def _find_missing_in_block(name: str, block: RowBlock) -> ValueError | None:
    for array_index, array in enumerate(block.arrays):
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            is_missing = np.isnan(array)
            if is_missing.any() and np.all(is_missing | (array == np.floor(array))):
                row = int(is_missing.nonzero()[0][0])
                return make_value_error(name, block, row, array_index, np.float64)
    return None


def _find_missing_index(source: BlockSource) -> ValueError | None:
    """Return the error for an array of integers that a missing value has turned into floats."""
    find_error = partial(_find_missing_in_block, source.name)
    if isinstance(source, ClusterRows):
        return source.data.blocks.reduce(find_error, get_first_error)
    return next(filter(None, map(find_error, source.iterate_blocks())), None)


@contextmanager
def name_missing_index(*sources: BlockSource | None) -> Iterator[None]:
    """Replace NumPy's refusal of a float index by an error that names the missing value."""
    try:
        yield
    except IndexError as error:
        if "integer" in str(error):
            for cause in filter(None, map(_find_missing_index, filter(None, sources))):
                raise cause from error
        raise
