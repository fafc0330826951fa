"""Concatenation and padding, as strided pieces of the operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastgd.compiler.frontend.gathers import assemble_pieces, gather_addresses
from fastgd.compiler.frontend.tape import Piece, Shape
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    ArrayTracer,
    Tracer,
    as_tracer,
    as_tracers,
    cast_to_common,
    find_tape,
    make_tracer,
)
from fastgd.compiler.ir.layout import Layout, get_packed_strides

_MAX_RUNS_PER_PART = 16  # Up to this many runs are quicker to trace and interpret than a piece.


def _concatenate_as(
    parts: Sequence[Tracer], shapes: Sequence[Shape], axis: int, dtype: Any
) -> Tracer:
    """Concatenate `parts`, as if axes of length 1 were inserted to give them `shapes`."""
    if dtype is not None and not all(np.can_cast(x.dtype, dtype, "same_kind") for x in parts):
        raise TypeError(f"cannot cast the arrays to dtype={np.dtype(dtype)} by 'same_kind'")
    parts = cast_to_common(parts) if dtype is None else [x.astype(dtype) for x in parts]
    tape, dtype, axis = parts[0].tape, parts[0].dtype, normalize_axis_index(axis, len(shapes[0]))
    outer, inner = shapes[0][:axis], shapes[0][axis + 1 :]
    for shape in shapes:
        if len(shape) != len(shapes[0]) or shape[:axis] != outer or shape[axis + 1 :] != inner:
            raise ValueError(f"the shapes {shapes[0]} and {shape} do not match outside {axis=}")
    result_shape = (*outer, sum(shape[axis] for shape in shapes), *inner)
    if not math.prod(result_shape):
        return ArrayTracer(tape, 0, result_shape, dtype)
    if not tape.is_batch and (run_count := math.prod(outer)) <= _MAX_RUNS_PER_PART:
        sources, runs = [(x.address, x.size // run_count) for x in parts if x.size], list[int]()
        for k in range(run_count):
            for address, length in sources:
                runs += address + k * length, length
        return ArrayTracer(tape, tape.join(result_shape, runs), result_shape, dtype)
    pieces, offset, target_strides = [], 0, get_packed_strides(result_shape)
    for x, shape in zip(parts, shapes, strict=True):
        if x.size:
            address, strides = x.get_strided_layout()
            remaining = (s for s, length in zip(strides, x.shape, strict=True) if length > 1)
            strides = tuple(next(remaining) if length > 1 else 0 for length in shape)
            pieces.append(Piece(address, strides, Layout(shape, offset, target_strides)))
            offset += shape[axis] * target_strides[axis]
    return ArrayTracer(tape, assemble_pieces(tape, pieces, result_shape), result_shape, dtype)


def concatenate_arrays(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> Tracer:
    parts = as_tracers(*arrays)
    if axis is None:
        parts, axis = [x.reshape(-1) for x in parts], 0
    return _concatenate_as(parts, [x.shape for x in parts], axis, dtype)


def _stack_arrays(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Tracer:
    parts = as_tracers(*arrays)
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return _concatenate_as(
        parts, [(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis, dtype
    )


def _make_stacker(axis: int, *expansions: Callable[..., Shape]) -> Callable[..., Tracer]:
    """Return a function like `np.vstack`. `expansions[k]` reshapes an operand of k dimensions."""

    def stack(tup: Any, *, dtype: Any = None) -> Tracer:
        parts = as_tracers(*tup)
        shapes = [
            expansions[x.ndim](*x.shape) if x.ndim < len(expansions) else x.shape for x in parts
        ]
        return _concatenate_as(parts, shapes, min(axis, len(shapes[0]) - 1), dtype)

    return stack


_JOINS: dict[Any, Callable[..., Tracer]] = {
    np.concatenate: concatenate_arrays,
    np.stack: _stack_arrays,
    np.hstack: _make_stacker(1, lambda: (1,)),
    np.vstack: _make_stacker(0, lambda: (1, 1), lambda n: (1, n)),
    np.column_stack: _make_stacker(1, lambda: (1, 1), lambda n: (n, 1)),
    np.dstack: _make_stacker(2, lambda: (1, 1, 1), lambda n: (1, n, 1), lambda m, n: (m, n, 1)),
}


def join_arrays(function: Any, parts: Any, *options: Any, **named: Any) -> Tracer:
    """Apply `function`, which only copies the elements of a sequence of arrays."""
    if function in _JOINS:
        return _JOINS[function](parts, *options, **named)
    tracers = cast_to_common(as_tracers(*parts))
    addresses = function([x.get_addresses() for x in tracers], *options, **named)
    tape, dtype = tracers[0].tape, tracers[0].dtype
    return make_tracer(tape, gather_addresses(tape, addresses), addresses.shape, dtype)


def _insert_values(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tracer:
    x, values = as_tracers(arr, values)
    return join_arrays(
        lambda parts: np.insert(parts[0], obj, parts[1], axis), [x, values.astype(x.dtype)]
    )


def _pad_array(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tracer:
    tape = find_tape([array, *options.values()])
    x = as_tracer(tape, array)
    if mode in ("edge", "reflect", "symmetric", "wrap") and not options:
        return x.rearrange_elements(lambda addresses: np.pad(addresses, pad_width, mode))
    if mode != "constant" or options.keys() - {"constant_values"}:
        raise tape.make_trace_error(f"it pads by {mode=} with the options {[*options]}")
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    if widths.dtype.kind != "i" or (widths < 0).any():
        raise ValueError(f"pad_width must hold non-negative integers, not {pad_width!r}")
    shape = tuple((x.shape + widths.sum(axis=1)).tolist())
    strides = get_packed_strides(shape)
    offsets = (widths[:, 0] * strides).tolist()
    pieces = [Piece(*x.get_strided_layout(), Layout(x.shape, sum(offsets), strides))]
    fill = options.get("constant_values", 0)
    if find_tape([fill]) or np.any(fill) or not x.size:
        addresses = np.broadcast_to(
            as_tracer(tape, fill).astype(x.dtype).get_addresses(), widths.shape
        )
        for (axis, side), width in np.ndenumerate(widths):  # Later axes own the corners.
            offset = sum(offsets[axis + 1 :]) + side * (shape[axis] - int(width)) * strides[axis]
            border = (*shape[:axis], int(width), *x.shape[axis + 1 :])
            address = int(addresses[axis, side])
            pieces.append(Piece(address, (0,) * x.ndim, Layout(border, offset, strides)))
    pieces = [piece for piece in pieces if piece.target.size]
    return make_tracer(tape, assemble_pieces(tape, pieces, shape) if pieces else 0, shape, x.dtype)


TRACED_FUNCTIONS |= {f"numpy.{function.__name__}": join for function, join in _JOINS.items()}
TRACED_FUNCTIONS |= {
    "numpy.append": lambda arr, values, axis=None: concatenate_arrays([arr, values], axis),
    "numpy.insert": _insert_values,
    "numpy.pad": _pad_array,
}
