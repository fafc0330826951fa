"""Reading and writing through index arrays, which may change from batch to batch."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastgd.compiler.frontend.branching import zero_unless_taken
from fastgd.compiler.frontend.gathers import make_flat_access, read_strided, take_elements
from fastgd.compiler.frontend.pieces import find_affine_strides
from fastgd.compiler.frontend.tape import Access, Shape, Tape
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    ArrayTracer,
    Tracer,
    apply_elementwise,
    as_tracer,
    as_tracers,
    find_tape,
    is_basic_key,
    make_filled,
    make_tracer,
)
from fastgd.compiler.ir.graph import BOOL, INT32, INT64
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.runtime.memory import Array


class _Selection(NamedTuple):
    """The positions that an index selects."""

    layout: Layout
    # The layout's index operand, broadcastable to its shape: a tracer, an ndarray or None.
    index: Any = None

    def compute_positions(self) -> Array:
        return self.layout.compute_positions(self.index)


class _IndexedAxis(NamedTuple):
    key: Any  # An integer tracer or ndarray.
    length: int
    stride: int


def make_iota(tape: Tape, shape: Shape) -> Tracer:
    """Return `np.arange` in `shape`, without storing it. `tape` must be a batch tape."""
    return make_tracer(tape, tape.add(("iota", shape, None)), shape, INT64)


def _convert_key(tape: Tape, key: Any) -> Any:
    """Return an index array as a tracer if it changes from batch to batch, else as an ndarray."""
    if find_tape([key]):
        key = as_tracer(tape, key)
        if key.kind == "f":
            raise tape.make_trace_error(
                "it indexes by floats; pass that array as integers, by .astype(int)"
            )
        if not tape.is_batch:
            return key.get_guarded_value()
        if key.kind == "b":
            raise tape.make_trace_error(
                "it selects by a mask, whose count changes from batch to batch; "
                "multiply by the mask, or use np.where"
            )
        return key
    array = np.asarray(key)
    if array.dtype == BOOL and not array.ndim:
        raise tape.make_trace_error(f"it indexes by the scalar {key}")
    if array.dtype.kind not in "iub" and (array.size or array is key):
        raise IndexError(f"an index array must be of integer or boolean type, not {array.dtype}")
    return array if array.dtype == BOOL else array.astype(np.int64, copy=False)


def _check_key(tape: Tape, key: Any, length: int) -> Any:
    """Return `key` in `range(length)`. A tracer is checked at run time."""
    if not isinstance(key, Tracer):
        if key.size and not -length <= key.min() <= key.max() < length:
            invalid = key.max() if key.max() >= length else key.min()
            raise IndexError(f"index {invalid} is out of bounds for an axis with size {length}")
        return np.where(key < 0, key + length, key)
    if not length:
        raise IndexError("an axis with size 0 cannot be indexed")
    key = zero_unless_taken(key)
    return make_tracer(tape, tape.add(("index", key.shape, length), key.address), key.shape, INT64)


def _split_index(
    tape: Tape, shape: Shape, strides: Shape, index: Any
) -> tuple[Layout, list[_IndexedAxis], int]:
    """Return the sliced axes, the indexed axes, and where NumPy puts the latter in the result."""
    keys: list[Any] = [
        key if key is None or key is ... or isinstance(key, slice) else _convert_key(tape, key)
        for key in (index if isinstance(index, tuple) else (index,))
    ]
    is_array = [isinstance(key, Tracer | np.ndarray) for key in keys]
    axis_counts = [
        key.ndim if getattr(key, "dtype", None) is BOOL else int(key is not None and key is not ...)
        for key in keys
    ]
    ellipsis_count = sum(key is ... for key in keys)
    if sum(axis_counts) > len(shape) or ellipsis_count > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    axes, offset, position = list(zip(shape, strides, strict=True)), 0, 0
    sliced, indexed = list[tuple[int, int]](), list[_IndexedAxis]()
    for key, count in zip(keys, axis_counts, strict=True):
        count = len(shape) - sum(axis_counts) if key is ... else count
        key_axes, axes = axes[:count], axes[count:]
        if key is None or key is ...:
            sliced += [(1, 0)] if key is None else key_axes
        elif isinstance(key, slice):
            ((length, stride),) = key_axes
            selected = range(length)[key]
            offset += selected.start * stride
            sliced.append((len(selected), selected.step * stride))
        else:
            if key.dtype is BOOL and key.shape != tuple(length for length, _ in key_axes):
                raise IndexError(f"a mask of shape {key.shape} does not match the shape {shape}")
            position = len(sliced)
            for part, axis in zip(
                key.nonzero() if key.dtype is BOOL else [key], key_axes, strict=True
            ):
                indexed.append(_IndexedAxis(_check_key(tape, part, axis[0]), *axis))
    slots = np.flatnonzero(is_array)
    are_adjacent = slots.size and slots[-1] - slots[0] < slots.size
    sliced += axes
    layout = Layout(tuple(n for n, _ in sliced), offset, tuple(stride for _, stride in sliced))
    return layout, indexed, position if are_adjacent else 0


def _select_positions(tape: Tape, shape: Shape, strides: Shape, index: Any) -> _Selection:
    """Apply NumPy's `index` to a strided array. A constant progression becomes a stride."""
    sliced, indexed, position = _split_index(tape, shape, strides, index)
    try:
        key_shape = np.broadcast_shapes(*(axis.key.shape for axis in indexed))
    except ValueError:
        shapes = [axis.key.shape for axis in indexed]
        raise IndexError(f"index arrays of the shapes {shapes} cannot be broadcast") from None
    offset, key_strides, irregular = sliced.offset, [0] * len(key_shape), list[_IndexedAxis]()
    for axis in indexed:
        key, _, stride = axis
        if isinstance(key, Tracer) or not key.size or (steps := find_affine_strides(key)) is None:
            irregular.append(axis)
            continue
        offset += key.item(0) * stride
        for k, step in enumerate(steps, len(key_shape) - key.ndim):
            key_strides[k] += step * stride
    layout = Layout(
        (*sliced.shape[:position], *key_shape, *sliced.shape[position:]),
        offset,
        (*sliced.strides[:position], *key_strides, *sliced.strides[position:]),
    )
    if not (irregular and layout.size):
        return _Selection(layout)
    key, length, unit = irregular[0]
    if len(irregular) > 1:
        unit = math.gcd(*(axis.stride for axis in irregular)) or 1
        spans = [(axis.length - 1) * (axis.stride // unit) for axis in irregular]
        low = sum(span for span in spans if span < 0)
        key = sum((axis.key * (axis.stride // unit) for axis in irregular), start=-low)
        offset, length = offset + low * unit, sum(map(abs, spans)) + 1
    key = key.reshape(key.shape + (1,) * (len(sliced.shape) - position))
    return _Selection(layout._replace(offset=offset, index_stride=unit, index_length=length), key)


def _record_index(tape: Tape, selection: _Selection, combiner: str = "add") -> tuple[Access, int]:
    """Return the attributes of a step on a batch tape, and the address of its index."""
    if selection.index is None:
        return Access(selection.layout, (), combiner), 0
    address, strides = as_tracer(tape, selection.index).get_broadcast_layout(selection.layout.shape)
    return Access(selection.layout, strides, combiner), address


def gather_elements(x: Tracer, index: Any) -> Tracer:
    """Return `x[index]` for an index that has arrays, at the cost of the elements it reads."""
    tape = x.tape
    if (
        isinstance(index, tuple)
        and isinstance(index[0], Tracer)
        and all(map(is_basic_key, index[1:]))
        and index[0].kind == "i"
        and index[0].shape
    ):
        # So `table[user, 0]` and `table[user, 1:]` share one gather of rows.
        return gather_elements(x, index[0])[*[slice(None)] * index[0].ndim, *index[1:]]
    start, strides = x.get_strided_layout()
    selection = _select_positions(tape, x.shape, strides, index)
    layout, shape = selection.layout, selection.layout.shape
    if not layout.size:
        address = 0
    elif selection.index is None:
        address = read_strided(tape, shape, start + layout.offset, layout.strides)
    elif tape.is_batch:
        access, index_address = _record_index(tape, selection)
        address = tape.add(("gather", shape, access), start, index_address)
    else:
        low, high = layout.position_range
        table = selection.compute_positions() - low
        address = take_elements(tape, start + low, high - low + 1, table)
    return make_tracer(tape, address, shape, x.dtype)


def _record_scatter(values: Tracer, selection: _Selection, shape: Shape, combiner: str) -> Tracer:
    """Combine `values` into an array of `shape` that is filled with the combiner's identity."""
    tape, values = values.tape, values.broadcast_to(selection.layout.shape)
    if tape.is_batch or selection.index is None:
        access, index_address = _record_index(tape, selection, combiner)
    else:
        access = make_flat_access(values.shape, math.prod(shape), combiner)
        index_address = tape.add_array(selection.compute_positions(), INT64)
    address = tape.add(("reduce", shape, access), values.address, index_address)
    return make_tracer(tape, address, shape, values.dtype)


def scatter_at(values: Tracer, index: Any, shape: Shape, combiner: str = "add") -> Tracer:
    """Return zeros of `shape` after `np.add.at(zeros, index, values)`; or another `combiner`."""
    selection = _select_positions(values.tape, shape, get_packed_strides(shape), index)
    if not selection.layout.size:
        return make_filled(as_tracer(values.tape, 0).astype(values.dtype), shape)
    return _record_scatter(values, selection, shape, combiner)


def scatter_add(values: Tracer, positions: Array, shape: Shape) -> Tracer:
    """Return zeros of `shape`, with each of the `values` added at its flat position."""
    values = values.astype(INT64) if values.dtype is BOOL else values
    return scatter_at(values, positions, (math.prod(shape),)).reshape(shape)


def apply_at(operation: str, x: ArrayTracer, index: Any, operand: Any) -> None:
    """Implement `ufunc.at` for add, subtract, maximum and minimum."""
    values = as_tracer(x.tape, operand)
    if x.kind != "f" and (values.kind == "f" or x.dtype is BOOL):
        raise x.tape.make_trace_error(f"it calls {operation}.at on {x.dtype} with {values.dtype}")
    selection = _select_positions(x.tape, x.shape, get_packed_strides(x.shape), index)
    if selection.layout.size:
        combiner = "add" if operation == "subtract" else operation
        combined = _record_scatter(values.astype(x.dtype), selection, x.shape, combiner)
        x[...] = TRACED_FUNCTIONS[operation](x, combined)


def overwrite_elements(x: ArrayTracer, index: Any, value: Any) -> Tracer:
    """Return x after `x[index] = value`. Where the index repeats, the last value wins."""
    tape, values = x.tape, as_tracer(x.tape, value).astype(x.dtype)
    if isinstance(index, Tracer) and index.dtype is BOOL and values.size == 1:
        if index.shape != x.shape[: index.ndim]:
            raise IndexError(f"a mask of shape {index.shape} does not match the shape {x.shape}")
        mask = index.reshape(index.shape + (1,) * (x.ndim - index.ndim))
        return apply_elementwise("where", mask, values.item(), x)
    selection = _select_positions(tape, x.shape, get_packed_strides(x.shape), index)
    shape = selection.layout.shape
    if not selection.layout.size:
        return x
    if values.size == 1:
        counts = _record_scatter(as_tracer(tape, INT32.type(1)), selection, x.shape, "add")
        return apply_elementwise("where", counts > 0, values.item(), x)
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).broadcast_to(shape)
    winners = _record_scatter(make_iota(tape, shape), selection, x.shape, "maximum")
    return apply_elementwise("where", winners >= 0, values.reshape(-1)[np.maximum(winners, 0)], x)


def _take_indices(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tracer:
    x = as_tracer(find_tape([a, indices]), a)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    indices = as_tracers(indices)[0] if find_tape([indices]) else np.asarray(indices)
    if indices.dtype == BOOL or not indices.size:
        indices = indices.astype(INT64)
    if mode == "wrap":
        indices = indices % x.shape[axis]
    elif mode == "clip":
        indices = np.clip(indices, 0, x.shape[axis] - 1)
    elif mode != "raise":
        raise ValueError(f"mode must be 'clip', 'raise' or 'wrap', not {mode!r}")
    return +x[*[slice(None)] * axis, indices]


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tracer:
    x = as_tracer(find_tape([arr, indices]), arr)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return x[_make_axis_index(x.shape, indices, axis)]


def _make_axis_index(shape: Shape, indices: Any, axis: int) -> tuple[Any, ...]:
    if indices.ndim != len(shape):
        raise ValueError(f"indices has {indices.ndim} dimensions, but arr has {len(shape)}")
    keys: list[Any] = [*np.ix_(*map(np.arange, shape))]
    keys[axis] = indices
    return tuple(keys)


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    if not isinstance(arr, ArrayTracer):
        raise find_tape([indices, values]).make_trace_error(
            "it writes a variable into a plain array"
        )
    arr[_make_axis_index(arr.shape, indices, axis)] = values


def scatter_along_axis(values: Tracer, indices: Tracer, axis: int) -> Tracer:
    """Return the array that `take_along_axis` turns into `values`, for a permutation `indices`."""
    return scatter_at(values, _make_axis_index(indices.shape, indices, axis), indices.shape)


def _count_bins(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    tape = find_tape([x, weights])
    if weights is not None and (weights := as_tracer(tape, weights)).shape != np.shape(x):
        raise ValueError(f"weights has shape {weights.shape}, but x has shape {np.shape(x)}")
    if not (tape.is_batch and find_tape([x])):
        counts = np.bincount(x := np.asarray(x), minlength=minlength)
        return counts if weights is None else scatter_add(weights.astype(float), x, counts.shape)
    if (x := as_tracer(tape, x)).ndim != 1:
        raise ValueError(f"bincount needs a vector, but x has shape {x.shape}")
    if not minlength:
        raise tape.make_trace_error(
            "it calls bincount without minlength, so the result's length depends on the batch"
        )
    x = x if x.kind == "f" else x.astype(INT64)
    index = np.where(x < 0, x - minlength, x)  # A negative value must be reported, not wrapped.
    values = as_tracer(tape, 1).astype(INT64) if weights is None else weights.astype(float)
    return scatter_at(values, index, (minlength,))


TRACED_FUNCTIONS |= {
    "numpy.take": _take_indices,
    "numpy.take_along_axis": take_along_axis,
    "numpy.put_along_axis": _put_along_axis,
    "numpy.bincount": _count_bins,
}
