"""Sorting and searching.

A function's tape takes the order at the point of tracing, under a guard. A batch tape has no
values, and computes the order by comparisons. As in NumPy, NaN is larger than any number.
"""

from functools import partial
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.arranging import move_axis
from fastgd.compiler.frontend.library.joining import join_arrays
from fastgd.compiler.frontend.library.lookups import make_iota, scatter_along_axis, take_along_axis
from fastgd.compiler.frontend.library.reducing import compute_mean, compute_sum, reduce_along
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    Tracer,
    add_guard,
    apply_elementwise,
    as_tracers,
    find_tape,
)

_MAX_BATCH_SORT_LENGTH = 1024  # Ranking compares every pair.
_MAX_LINEAR_SEARCH_LENGTH = 16


def _compare_less(a: Tracer, b: Tracer) -> Tracer:
    """Return whether `a` sorts before `b`."""
    return ~(b <= a) & (a == a) if "f" in (a.kind, b.kind) else a < b


def _compute_ranks(x: Tracer) -> Tracer:
    """Return each element's index after a stable sort of the last axis."""
    length = x.shape[-1]
    if length > _MAX_BATCH_SORT_LENGTH:
        raise x.tape.make_trace_error(
            f"it sorts an axis of length {length}, and the limit is {_MAX_BATCH_SORT_LENGTH}"
        )
    element, other, indices = x[..., None], x[..., None, :], make_iota(x.tape, (length,))
    has_lower_index = indices < indices[:, None]
    precedes = _compare_less(other, element) | (has_lower_index & ~_compare_less(element, other))
    return compute_sum(precedes, -1)


def _flatten_without_axis(a: Any, axis: int | None) -> tuple[Tracer, int]:
    (x,) = as_tracers(a)
    return (x.reshape(-1), 0) if axis is None else (x, axis)


def _find_sort_order(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """The order is always stable."""
    x, axis = _flatten_without_axis(a, axis)
    if x.tape.is_batch:
        ranks = _compute_ranks(move_axis(x, axis, -1))
        return move_axis(
            scatter_along_axis(make_iota(x.tape, ranks.shape[-1:]), ranks, -1), -1, axis
        )
    order = np.argsort(x.get_value(), axis, kind="stable")
    ranked = move_axis(take_along_axis(x, order, axis), axis, 0)
    add_guard(ranked[:-1] <= ranked[1:])
    return order


def _sort_values(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    x, axis = _flatten_without_axis(a, axis)
    return take_along_axis(x, _find_sort_order(x, axis), axis)


def _sort_lexically(keys: Any) -> Any:
    first, *others = as_tracers(*keys)
    order = _find_sort_order(first)
    for key in others:
        order = take_along_axis(
            as_tracers(order, key)[0], _find_sort_order(take_along_axis(key, order))
        )
    return order


def _compute_median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    x, along = _flatten_without_axis(a, axis)
    ranked, length = move_axis(_sort_values(x, along), along, -1), x.shape[along]
    median = compute_mean(ranked[..., (length - 1) // 2 : length // 2 + 1], -1)
    if x.tape.is_batch and x.kind == "f":
        largest = ranked[..., -1]
        median = apply_elementwise("where", largest == largest, median, largest)
    if keepdims:
        return (
            median.reshape((1,) * np.ndim(a)) if axis is None else move_axis(median[None], 0, axis)
        )
    return median


def _find_extremum(
    operation: str, a: Any, axis: int | None = None, *, keepdims: bool = False
) -> Any:
    """Return the index of the first maximum or minimum, or of the first NaN."""
    x, along = _flatten_without_axis(a, axis)
    if x.tape.is_batch:
        is_best = x == reduce_along(operation, x, along, keepdims=True)
        is_best = is_best | (x != x) if x.kind == "f" else is_best
        length = x.shape[along]
        indices = make_iota(x.tape, (length,) + (1,) * (x.ndim - 1 - along % x.ndim))
        candidates = apply_elementwise("where", is_best, indices, length - 1)
        result: Any = reduce_along("minimum", candidates, along, keepdims=True)
    else:
        find_index = np.argmax if operation == "maximum" else np.argmin
        result = find_index(x.get_value(), along, keepdims=True)
        best = take_along_axis(x, result, along)
        add_guard(best >= x if operation == "maximum" else best <= x)
    if keepdims:
        return result.reshape((1,) * np.ndim(a)) if axis is None else result
    return result.squeeze(along)[()]


def _search_batch(edges: Tracer, x: Tracer, side: str) -> Tracer:
    def precedes(edge: Tracer, value: Tracer) -> Tracer:
        return _compare_less(edge, value) if side == "left" else ~_compare_less(value, edge)

    if edges.size <= _MAX_LINEAR_SEARCH_LENGTH:
        return compute_sum(precedes(edges, x[..., None]), -1)
    # The result is always in [start, start + length].
    start: Any = 0
    length = edges.size
    while length > 1:
        half = length // 2
        start = start + apply_elementwise("where", precedes(edges[start + half], x), half, 0)
        length -= half
    return start + precedes(edges[start], x)


def _search_sorted(a: Any, v: Any, side: Any = "left") -> Any:
    edges, x = as_tracers(a, v)
    if side not in ("left", "right") or edges.ndim != 1:
        raise ValueError(f"searchsorted has {side=}, and a sorted array of shape {edges.shape}")
    if x.tape.is_batch:
        return _search_batch(edges, x, side)
    indices = np.searchsorted(edges.get_value(), x.get_value(), side)
    bounds = join_arrays(np.hstack, [-np.inf, edges, np.inf])
    low, high = bounds[indices], bounds[indices + 1]
    add_guard((low < x) & (x <= high) if side == "left" else (low <= x) & (x < high))
    return indices


def _find_bins(x: Any, bins: Any, right: bool = False) -> Any:
    side = "left" if right else "right"
    if find_tape([bins]):
        (bins,) = as_tracers(bins)
        is_decreasing = bins[-1] < bins[0]
        indices = _search_sorted(np.where(is_decreasing, bins[::-1], bins), x, side)
        return np.where(is_decreasing, len(bins) - indices, indices)
    np.digitize(0, bins := np.asarray(bins))  # This checks that the bins are monotonic.
    if bins.size and bins[-1] < bins[0]:
        return len(bins) - _search_sorted(bins[::-1], x, side)
    return _search_sorted(bins, x, side)


def _interpolate_linearly(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    tape, has_traced_indices = find_tape([x, xp, fp, left, right]), find_tape([x, xp])
    x, xp, fp = (
        as_tracers(v)[0].astype(float) if find_tape([v]) else np.asarray(v, float)
        for v in (x, xp, fp)
    )
    if xp.ndim != 1 or xp.shape != fp.shape:
        raise ValueError(f"xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}")
    search = _search_sorted if has_traced_indices else np.searchsorted
    end = np.clip(search(xp, x, "right"), 1, len(xp) - 1)
    if tape.is_batch and has_traced_indices:
        x, xp, fp = as_tracers(x, xp, fp)
    fraction = (x - xp[end - 1]) / (xp[end] - xp[end - 1])
    inside = fp[end - 1] + fraction * (fp[end] - fp[end - 1]) if len(xp) > 1 else fp[0]
    outside = np.where(
        x < xp[0], fp[0] if left is None else left, fp[-1] if right is None else right
    )
    return np.where((x < xp[0]) | (x > xp[-1]), outside, inside)


TRACED_FUNCTIONS |= {
    "numpy.sort": _sort_values,
    "numpy.argsort": _find_sort_order,
    "numpy.lexsort": _sort_lexically,
    "numpy.median": _compute_median,
    "numpy.argmax": partial(_find_extremum, "maximum"),
    "numpy.argmin": partial(_find_extremum, "minimum"),
    "numpy.searchsorted": _search_sorted,
    "numpy.digitize": _find_bins,
    "numpy.interp": _interpolate_linearly,
}
