"""Functions that create arrays, or only rearrange their elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastgd.compiler.frontend.library.complex_numbers import (
    COMPLEX_FUNCTIONS,
    ComplexTracer,
    split_complex,
)
from fastgd.compiler.frontend.library.joining import join_arrays
from fastgd.compiler.frontend.library.lookups import scatter_add
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    ArrayTracer,
    Tracer,
    apply_elementwise,
    as_tracer,
    as_tracers,
    find_tape,
    make_filled,
)

__all__ = ["join_arrays", "move_axis", "scatter_add"]


def move_axis(x: Tracer, source: int, destination: int) -> Tracer:
    if source == destination and x.ndim > source >= 0:
        return x
    return x.rearrange_elements(lambda addresses: np.moveaxis(addresses, source, destination))


def _get_option_value(option: Any) -> Any:
    return option.get_guarded_value() if isinstance(option, Tracer) else option


def _apply_rearrangement(function: Any, x: Any, *options: Any, **named: Any) -> Any:
    """Apply `function`, which only moves or copies the elements of its first argument."""
    options = tuple(map(_get_option_value, options))
    named = {name: _get_option_value(option) for name, option in named.items()}
    if not find_tape([x]):
        return function(x, *options, **named)
    return as_tracers(x)[0].rearrange_elements(lambda array: function(array, *options, **named))


def _make_at_least(function: Any) -> Callable[..., Any]:
    def apply(*arrays: Any) -> Any:
        results = tuple(_apply_rearrangement(function, x) for x in arrays)
        return results[0] if len(results) == 1 else results

    return apply


def _repeat_elements(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if not isinstance(repeats, int | np.integer):
        return _apply_rearrangement(np.repeat, a, repeats, axis)
    (x,) = as_tracers(a)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = x.reshape(*outer, length, 1, *inner).broadcast_to(
        (*outer, length, int(repeats), *inner)
    )
    return copies.reshape(*outer, length * repeats, *inner, copy=True)


def _tile_array(A: Any, reps: Any) -> Any:
    counts = np.ravel(_get_option_value(reps)).tolist()
    if not find_tape([A]):
        return np.tile(A, counts)
    x = _convert_array(A, ndmin=len(counts))
    pairs = [*zip([1] * (x.ndim - len(counts)) + counts, x.shape, strict=True)]
    copies = x.reshape([n for length in x.shape for n in (1, length)])
    copies = copies.broadcast_to(tuple(n for pair in pairs for n in pair))
    return copies.reshape([count * length for count, length in pairs], copy=True)


def _convert_array(
    x: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0, order: Any = "K"
) -> Any:
    """`order` has no effect, since every use that depends on memory layout is refused."""
    (x,) = as_tracers(x)
    x = x.astype(x.dtype if dtype is None else dtype, copy=bool(copy))
    return x if x.ndim >= ndmin else x.reshape((1,) * (ndmin - x.ndim) + x.shape)


def _convert_without_copy(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _convert_array(a, dtype, copy=copy)


def _make_full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Tracer:
    value, shape = _convert_array(fill_value, dtype), np.broadcast_shapes(shape)
    return +value.broadcast_to(shape) if value.shape else make_filled(value, shape)


def _make_full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Tracer | ComplexTracer:
    (template, template_imag), (real, imag) = split_complex(a), split_complex(fill_value)
    tape = find_tape([template, template_imag, real, imag])
    shape = template.shape if shape is None else shape
    if dtype is None:
        dtype = template.dtype if template_imag is None else complex
    if np.dtype(dtype) != complex:
        return _make_full(shape, as_tracer(tape, real), dtype)
    parts = real, 0.0 if imag is None else imag
    return ComplexTracer(*(_make_full(shape, as_tracer(tape, part), float) for part in parts))


def _bind_fill_value(value: int) -> Callable[..., Tracer | ComplexTracer]:
    return lambda a, *options, **named: _make_full_like(a, value, *options, **named)


def _apply_diag(v: Any, k: int = 0) -> Tracer:
    (x,) = as_tracers(v)
    if x.ndim != 1:
        return x.rearrange_elements(lambda addresses: np.diag(addresses, k))
    size, indices = x.size + abs(k), np.arange(x.size)
    positions = (indices + max(-k, 0)) * size + indices + max(k, 0)
    return scatter_add(x, positions, (size, size)).astype(x.dtype, copy=False)


def _keep_triangle(function: Any, m: Any, k: int = 0) -> Tracer:
    (x,) = as_tracers(m)
    return apply_elementwise("where", function(np.ones(x.shape[-2:], bool), k), x, x.dtype.type(0))


def _fill_diagonal(a: ArrayTracer, val: Any) -> None:
    a[np.diag_indices(min(a.shape), a.ndim)] = val


def _make_linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    return start + np.multiply.outer(np.linspace(0, 1, num, endpoint), stop - start)


def _make_grids(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [*range(len(xi))]
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    grids = [
        np.reshape(x, [-1 if k == axis else 1 for k in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    shape = np.broadcast_shapes(*(grid.shape for grid in grids))
    return tuple(np.copy(grid if sparse else np.broadcast_to(grid, shape)) for grid in grids)


def _find_nonzero(function: Any, a: Any) -> Any:
    return function(as_tracers(a)[0].astype(bool).get_guarded_value())


TRACED_FUNCTIONS |= {
    f"numpy.{name}": partial(_apply_rearrangement, getattr(np, name))
    for name in (
        *("transpose", "squeeze", "expand_dims", "moveaxis", "swapaxes", "broadcast_to"),
        *("flip", "fliplr", "flipud", "roll", "rot90", "delete", "diagonal"),
        *("split", "array_split", "hsplit", "vsplit"),
    )
}
TRACED_FUNCTIONS |= {
    f"numpy.{function.__name__}": _make_at_least(function)
    for function in (np.atleast_1d, np.atleast_2d)
}
TRACED_FUNCTIONS |= {
    f"numpy.{function.__name__}": partial(_find_nonzero, function)
    for function in (np.nonzero, np.flatnonzero, np.argwhere)
}
TRACED_FUNCTIONS |= {
    "numpy.reshape": lambda a, /, shape, order="C", *, copy=None: as_tracers(a)[0].reshape(
        shape, order=order, copy=copy
    ),
    "numpy.ravel": lambda a, order="C": as_tracers(a)[0].ravel(order),
    "numpy.repeat": _repeat_elements,
    "numpy.tile": _tile_array,
    "numpy.array": _convert_array,
    "numpy.asarray": _convert_without_copy,
    "numpy.asanyarray": _convert_without_copy,
    "numpy.ascontiguousarray": lambda a, dtype=None: _convert_array(a, dtype, copy=None, ndmin=1),
    "numpy.copy": lambda a, order="K": _convert_array(a),
    "numpy.full": _make_full,
    "numpy.full_like": _make_full_like,
    "numpy.zeros_like": _bind_fill_value(0),
    "numpy.empty_like": _bind_fill_value(0),
    "numpy.ones_like": _bind_fill_value(1),
    "numpy.lib.sliding_window_view": partial(
        _apply_rearrangement, np.lib.stride_tricks.sliding_window_view
    ),
    "numpy.diag": _apply_diag,
    "numpy.tril": partial(_keep_triangle, np.tril),
    "numpy.triu": partial(_keep_triangle, np.triu),
    "numpy.fill_diagonal": _fill_diagonal,
    "numpy.diag_indices_from": lambda x: np.diag_indices(len(x), x.ndim),
    "numpy.tril_indices_from": lambda x, k=0: np.tril_indices(x.shape[0], k, x.shape[1]),
    "numpy.triu_indices_from": lambda x, k=0: np.triu_indices(x.shape[0], k, x.shape[1]),
    "numpy.linspace": _make_linspace,
    "numpy.meshgrid": _make_grids,
    "numpy.shape": lambda x: as_tracers(x)[0].shape,
    "numpy.size": lambda x: as_tracers(x)[0].size,
    "numpy.ndim": lambda x: as_tracers(x)[0].ndim,
    "numpy.isscalar": lambda x: isinstance(x, Tracer) and not x.shape,
}
COMPLEX_FUNCTIONS |= {
    f"numpy.{name}_like": TRACED_FUNCTIONS[f"numpy.{name}_like"]
    for name in ("full", "zeros", "empty", "ones")
}
