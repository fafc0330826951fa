"""Reductions and scans along axes, and the methods and options of ufuncs."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastgd.compiler.frontend.dtypes import get_accumulator_dtype
from fastgd.compiler.frontend.library.arranging import move_axis
from fastgd.compiler.frontend.library.joining import concatenate_arrays, join_arrays
from fastgd.compiler.frontend.library.lookups import apply_at
from fastgd.compiler.frontend.tape import BUFFERS, TABLES, Access, Shape, Tape
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    ArrayTracer,
    Tracer,
    apply_elementwise,
    apply_unary,
    as_tracer,
    as_tracers,
    assign_output,
    make_filled,
    make_tracer,
)
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.compiler.ir.layout import Layout, get_packed_strides

# The ufuncs that are associative and commutative, so that a reduction may take any order.
_REORDERABLE = {
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin", "logaddexp", "logaddexp2", "hypot"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
}
_IDENTITIES = {"add": 0, "multiply": 1}
_where = partial(apply_elementwise, "where")


def _normalize_axes(x: Tracer, axis: Any) -> Shape:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _get_reduced_shape(x: Tracer, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes)


def _count_reduced(x: Tracer, axis: Any) -> int:
    """Return the number of elements that are combined into each result."""
    return x.size if axis is None else math.prod(x.shape[k] for k in _normalize_axes(x, axis))


def _widen_integers(a: Any, dtype: Any = None) -> Tracer:
    """Cast to `dtype` if there is one, and then to the dtype in which NumPy adds and multiplies."""
    x = a if isinstance(a, Tracer) else as_tracers(a)[0]
    x = x if dtype is None else x.astype(dtype, copy=False)
    return x if x.dtype is FLOAT64 else x.astype(get_accumulator_dtype(x.dtype), copy=False)


def _convert_to_float(a: Any) -> Tracer:
    (x,) = as_tracers(a)
    return x if x.kind == "f" else x.astype(FLOAT64)


@functools.lru_cache(256)
def _make_total_form(shape: Shape, combiner: str) -> tuple[str, Shape, Access]:
    return "reduce", (), Access(Layout.make_broadcast(shape), (), combiner)


def _record_reduction(combiner: str, x: Tracer, axis: Any, keepdims: bool) -> Tracer:
    """Record a sum, maximum or minimum of the non-empty `x`."""
    if axis is None and not keepdims:
        form = _make_total_form(x.shape, combiner)
    else:
        axes = _normalize_axes(x, axis)
        packed = get_packed_strides(_get_reduced_shape(x, axes, True))
        strides = tuple(0 if k in axes else stride for k, stride in enumerate(packed))
        access = Access(Layout(x.shape, 0, strides), (), combiner)
        form = "reduce", _get_reduced_shape(x, axes, keepdims), access
    return make_tracer(x.tape, x.tape.add(form, x.address), form[1], x.dtype)


def compute_sum(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    x = _widen_integers(x, dtype)
    total = (
        _record_reduction("add", x, axis, keepdims)
        if x.size
        else reduce_along("add", x, axis, keepdims=keepdims)
    )
    return total if dtype is None else total.astype(dtype, copy=False)


def reduce_along(operation: str, x: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    """Reduce by the ufunc `operation`, without widening integers."""
    (x,) = as_tracers(x)
    if x.size and operation in ("maximum", "minimum"):
        return _record_reduction(operation, x, axis, keepdims)
    axes, combine = _normalize_axes(x, axis), TRACED_FUNCTIONS[operation]
    shape = _get_reduced_shape(x, axes, keepdims)
    if not x.size:
        if operation not in _IDENTITIES and not _count_reduced(x, axes):
            raise ValueError(f"zero-size array to reduction operation {operation}")
        return make_filled(as_tracer(x.tape, x.dtype.type(_IDENTITIES.get(operation, 0))), shape)
    if x.ndim != 1 or not axes:
        x = x.rearrange_elements(lambda array: np.moveaxis(array, axes, range(len(axes))))
        x = x.reshape(-1, *x.shape[len(axes) :])
    leftovers = []
    while operation in _REORDERABLE and (half := x.shape[0] // 2):  # This takes O(log n) steps.
        if x.shape[0] % 2:
            leftovers.append(x[-1])
        x = combine(x[:half], x[half : 2 * half])
    result = +functools.reduce(combine, [*(x[k] for k in range(x.shape[0])), *leftovers])
    return result.reshape(shape) if keepdims else result


def _apply_reduction(
    operation: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tracer:
    """Implement `ufunc.reduce`."""
    x = _widen_integers(a, dtype) if operation in _IDENTITIES else as_tracers(a)[0]
    x = x if dtype is None or operation in _IDENTITIES else x.astype(dtype)
    if out is not None or (operation not in _REORDERABLE and initial is not None):
        raise x.tape.make_trace_error(f"it reduces by {operation} with out= or initial=")
    if initial is not None:
        initial = as_tracer(x.tape, initial).astype(x.dtype)
    if where is not True:
        neutral = initial if operation in ("maximum", "minimum") else _IDENTITIES.get(operation)
        if neutral is None:
            raise x.tape.make_trace_error(f"it reduces by {operation} with where= and no identity")
        x = _where(as_tracer(x.tape, where).broadcast_to(x.shape), x, neutral)
    if operation == "add":
        result = compute_sum(x, axis, keepdims=keepdims)
    else:
        result = reduce_along(operation, x, axis, keepdims=keepdims)
    result = result if initial is None else TRACED_FUNCTIONS[operation](result, initial)
    return result if dtype is None else result.astype(dtype, copy=False)


def _make_reduction(operation: str) -> Callable[..., Tracer]:
    """Return a reduction like `np.max`, which has no dtype parameter."""
    return lambda a, axis=None, *options, **named: _apply_reduction(
        operation, a, axis, None, *options, **named
    )


def _count_selected(x: Tracer, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return _count_reduced(x, axis)
    mask = as_tracer(x.tape, where).broadcast_to(x.shape)
    return compute_sum(mask, axis, x.dtype, keepdims=keepdims)


def compute_mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    x = _convert_to_float(a) if dtype is None else as_tracers(a)[0].astype(dtype)
    total = _apply_reduction("add", x, axis, dtype, out, keepdims, where=where)
    mean = total / _count_selected(x, axis, keepdims, where)
    return mean if dtype is None else mean.astype(dtype, copy=False)


def _compute_average(
    a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False
) -> Tracer:
    if weights is None:
        return compute_mean(a, axis, keepdims=keepdims)
    x, weights = as_tracers(a, weights)
    if weights.shape != x.shape:
        if axis is None or weights.shape != (x.shape[axis],):
            raise ValueError(f"weights of shape {weights.shape} do not fit {x.shape} along {axis=}")
        weights = move_axis(weights.broadcast_to(move_axis(x, axis, -1).shape), -1, axis)
    total = compute_sum(_convert_to_float(x) * weights, axis, keepdims=keepdims)
    return total / compute_sum(weights, axis, keepdims=keepdims)


def _compute_variance(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    x = _convert_to_float(a) if dtype is None else as_tracers(a)[0].astype(dtype)
    if x.kind != "f":
        raise x.tape.make_trace_error(f"it takes a variance in dtype={x.dtype}")
    squares = (x - compute_mean(x, axis, keepdims=True, where=where)) ** 2
    total = _apply_reduction("add", squares, axis, None, out, keepdims, where=where)
    count = _count_selected(x, axis, keepdims, where) - ddof
    return total / (np.maximum(count, 0) if isinstance(count, Tracer) else max(count, 0))


def _slice_axis(x: Tracer, axis: int, start: int | None, stop: int | None) -> Tracer:
    return x[*[slice(None)] * normalize_axis_index(axis, x.ndim), start:stop]


def _apply_scan(operation: str, a: Any, axis: Any = None, dtype: Any = None) -> Tracer:
    """Implement `ufunc.accumulate`, by steps that double their span (Hillis and Steele, 1986)."""
    x = _widen_integers(a, dtype) if operation in _IDENTITIES else as_tracers(a)[0]
    x = x if dtype is None or operation in _IDENTITIES else x.astype(dtype)
    if operation not in _REORDERABLE:
        raise x.tape.make_trace_error(f"it calls {operation}.accumulate, which is not traced")
    x, axis = (x.flatten(), 0) if axis is None else (+x, axis)
    span = 1
    while span < x.shape[axis]:
        head, tail = _slice_axis(x, axis, None, -span), _slice_axis(x, axis, span, None)
        combined = TRACED_FUNCTIONS[operation](head, tail)
        x = concatenate_arrays([_slice_axis(x, axis, None, span), combined], axis)
        span *= 2
    return x if dtype is None else x.astype(dtype, copy=False)


def _compute_differences(
    a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Tracer:
    parts = as_tracers(*(part for part in (prepend, a, append) if part is not None))
    x = parts[prepend is not None]
    if n < 0:
        raise ValueError(f"the order of a difference must be non-negative, but {n=}")
    if n and len(parts) > 1:
        shape = _get_reduced_shape(x, _normalize_axes(x, axis), True)
        x = concatenate_arrays(
            [part if part.shape else part.broadcast_to(shape) for part in parts], axis
        )
    for _ in range(n):
        tail, head = _slice_axis(x, axis, 1, None), _slice_axis(x, axis, None, -1)
        x = tail != head if x.kind == "b" else tail - head
    return x


def _compute_trapezoids(y: Any, x: Any, dx: Any, axis: int) -> Tracer:
    """Return the area of each trapezoid, with `axis` moved last."""
    y = move_axis(as_tracers(y, x if x is not None else dx)[0], axis, -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    return (y[..., 1:] + y[..., :-1]) * (dx / 2)


def _integrate_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tracer:
    return compute_sum(_compute_trapezoids(y, x, dx, axis), -1)


def _integrate_cumulatively(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Tracer:
    if initial not in (None, 0):
        raise ValueError(f"initial must be None or 0, not {initial!r}")
    sums = _apply_scan("add", _compute_trapezoids(y, x, dx, axis), -1)
    if initial is not None:
        sums = join_arrays(np.concatenate, [np.zeros((*sums.shape[:-1], 1), sums.dtype), sums], -1)
    return move_axis(sums, -1, axis)


def _compute_shift(x: Tracer, axis: Any) -> Tracer:
    """Return what to subtract from x so that its exponentials neither overflow nor all vanish."""
    largest = reduce_along("maximum", apply_unary("detached", x), axis, keepdims=True)
    return _where(abs(largest) == math.inf, 0.0, largest)


def _compute_logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    x = _convert_to_float(a if b is None else as_tracers(a, b)[0])
    if b is None:
        shift = _compute_shift(x, axis)
        terms = apply_unary("exp", x - shift)
    else:  # An element of weight 0 is ignored, however large it is.
        weights = as_tracer(x.tape, b)
        shift = _compute_shift(_where(weights == 0, -math.inf, x), axis)
        terms = apply_elementwise("scaled", weights, apply_unary("exp", x - shift))
    total = compute_sum(terms, axis, keepdims=keepdims)
    result = apply_unary("log", abs(total) if return_sign else total) + shift.reshape(total.shape)
    return (result, apply_unary("sign", total)) if return_sign else result


def _compute_softmax(x: Any, axis: Any = None) -> Tracer:
    x = _convert_to_float(x)
    terms = apply_unary("exp", x - _compute_shift(x, axis))
    return terms / compute_sum(terms, axis, keepdims=True)


def _compute_log_softmax(x: Any, axis: Any = None) -> Tracer:
    x = _convert_to_float(x)
    shifted = x - _compute_shift(x, axis)
    return shifted - apply_unary(
        "log", compute_sum(apply_unary("exp", shifted), axis, keepdims=True)
    )


def _count_nonzero(a: Any, axis: Any = None, **options: Any) -> Tracer:
    return _apply_reduction("add", as_tracers(a)[0].astype(bool, copy=False), axis, **options)


def _test_all(a: Any, axis: Any = None, **options: Any) -> Tracer:
    return _count_nonzero(as_tracers(a)[0] == 0, axis, **options) == 0


def _compute_nansum(a: Any, *options: Any, **named: Any) -> Tracer:
    (x,) = as_tracers(a)
    return _apply_reduction("add", _where(x == x, x, 0), *options, **named)


def _compute_nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    (x,) = as_tracers(a)
    return compute_mean(x, axis, keepdims=keepdims, where=x == x)


def _compute_range(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    largest = reduce_along("maximum", a, axis, keepdims=keepdims)
    return largest - reduce_along("minimum", a, axis, keepdims=keepdims)


def _apply_ufunc(tape: Tape, name: str, method: str, *operands: Any, **options: Any) -> Any:
    """Apply a ufunc's method, or call it with options."""
    if name not in TRACED_FUNCTIONS:
        raise tape.make_trace_error(f"it calls {name}, which is not traced")
    if method in ("reduce", "accumulate"):
        x = as_tracer(tape, operands[0])
        x = x.astype(bool) if name.startswith("logical") else x
        return (_apply_reduction if method == "reduce" else _apply_scan)(
            name, x, **{"axis": 0} | options
        )
    if method == "reduceat":
        x, axis = as_tracer(tape, operands[0]), options.pop("axis", 0)
        starts, rows = (
            np.asarray(operands[1]).tolist(),
            x.rearrange_elements(lambda a: np.moveaxis(a, axis, 0)),
        )
        parts = [
            _apply_reduction(name, rows[start : max(end, start + 1)], axis=0, **options)
            for start, end in zip(starts, [*starts[1:], x.shape[axis]], strict=True)
        ]
        return np.stack(parts, axis)
    if method == "outer" and not options:
        a, b = (as_tracer(tape, operand) for operand in operands)
        return TRACED_FUNCTIONS[name](a.reshape(a.shape + (1,) * b.ndim), b)
    if (
        method == "at"
        and name in ("add", "subtract", "maximum", "minimum")
        and isinstance(operands[0], ArrayTracer)
    ):
        return apply_at(name, *operands)
    if method == "at" and tape.is_batch:  # The target may be a plain array of integers.
        tape.requested_workarounds |= {TABLES}
    if method != "__call__" or options.keys() - {"out", "where"}:
        raise tape.make_trace_error(f"it calls {name}.{method} in a way that is not traced")
    result, (out,) = TRACED_FUNCTIONS[name](*operands), options.get("out", [None])
    if "where" in options:
        result = _where(options["where"], result, result.dtype.type(0) if out is None else out)
    if out is None:
        return result
    if isinstance(out, ArrayTracer):
        return assign_output(out, result)
    if BUFFERS in tape.requested_workarounds:
        raise tape.make_trace_error("it writes a variable into a plain array")
    # `array += tracer` binds the name to this, which is right unless the array has other names.
    return assign_output(
        ArrayTracer(tape, 0, out.shape, as_tracer(tape, out.dtype.type(0)).dtype), result
    )


TRACED_FUNCTIONS |= dict.fromkeys(["numpy.max", "numpy.amax"], _make_reduction("maximum"))
TRACED_FUNCTIONS |= dict.fromkeys(["numpy.min", "numpy.amin"], _make_reduction("minimum"))
TRACED_FUNCTIONS |= dict.fromkeys(
    ["numpy.trapezoid", "scipy.integrate.trapezoid"], _integrate_trapezoid
)
TRACED_FUNCTIONS |= {
    "ufunc": _apply_ufunc,
    "numpy.sum": lambda a, *options, **named: (
        _apply_reduction("add", a, *options, **named) if options or named else compute_sum(a)
    ),
    "numpy.prod": partial(_apply_reduction, "multiply"),
    "numpy.nansum": _compute_nansum,
    "numpy.nanmean": _compute_nanmean,
    "numpy.mean": compute_mean,
    "numpy.average": _compute_average,
    "numpy.var": _compute_variance,
    "numpy.std": lambda *operands, **options: _compute_variance(*operands, **options) ** 0.5,
    "numpy.ptp": _compute_range,
    "numpy.cumsum": partial(_apply_scan, "add"),
    "numpy.cumprod": partial(_apply_scan, "multiply"),
    "numpy.any": lambda a, axis=None, **options: _count_nonzero(a, axis, **options) > 0,
    "numpy.all": _test_all,
    "numpy.count_nonzero": _count_nonzero,
    "numpy.diff": _compute_differences,
    "scipy.integrate.cumulative_trapezoid": _integrate_cumulatively,
    "scipy.special.logsumexp": _compute_logsumexp,
    "scipy.special.softmax": _compute_softmax,
    "scipy.special.log_softmax": _compute_log_softmax,
}
