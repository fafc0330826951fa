"""Numerical differentiation and integration of sampled values."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    as_operand,
    check_argument,
    register,
)


def _differentiate_samples(f: Operand, spacing: Operand, edge_order: int) -> Operand:
    """Differentiate along the last axis. `spacing` is a step, or the coordinates."""
    steps = np.diff(spacing) if spacing.ndim else np.broadcast_to(spacing, f.shape[-1] - 1)
    steps = steps.astype(f.dtype)
    quotients = np.diff(f) / steps
    curvatures = np.diff(quotients) / (steps[:-1] + steps[1:])
    first, last = quotients[..., :1], quotients[..., -1:]
    if edge_order == 2:
        first, last = (
            first - steps[0] * curvatures[..., :1],
            last + steps[-1] * curvatures[..., -1:],
        )
    return np.concatenate([first, quotients[..., :-1] + steps[:-1] * curvatures, last], -1)


@register("numpy.gradient")
def _compute_gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_float_operand(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    check_argument("edge_order", edge_order, is_supported=edge_order in (1, 2))
    spacings = [as_float_operand(spacing) for spacing in varargs or [1.0]]
    gradients = tuple(
        np.moveaxis(_differentiate_samples(np.moveaxis(f, k, -1), spacing, edge_order), -1, k)
        for k, spacing in zip(
            axes, spacings * len(axes) if len(spacings) == 1 else spacings, strict=True
        )
    )
    return gradients if len(axes) > 1 else gradients[0]


@register("numpy.ediff1d")
def _compute_flat_differences(ary: Any, to_end: Any = None, to_begin: Any = None) -> Operand:
    parts = to_begin, np.diff(as_operand(ary).reshape(-1)), to_end
    return np.concatenate([as_operand(part).reshape(-1) for part in parts if part is not None])


@register("numpy.cumulative_sum")
def _accumulate_sum(x: Any, *, axis: int | None = None, include_initial: bool = False) -> Operand:
    sums = np.cumsum(x, axis)
    return np.insert(sums, 0, 0, axis) if include_initial else sums


@register("numpy.unwrap")
def _unwrap_phase(p: Any, *, axis: int = -1, period: float = 2 * np.pi) -> Operand:
    p = np.moveaxis(as_float_operand(p), axis, -1)
    periods = np.diff(p, prepend=p[..., :1]) / period
    jumps = np.sign(periods) * np.ceil(abs(periods) - 0.5)
    return np.moveaxis(p - period * np.cumsum(jumps, -1), -1, axis)


@register("scipy.integrate.simpson")
def _integrate_simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Operand:
    """Integrate a parabola over each two intervals; and over the last alone, if one is left."""
    y = np.moveaxis(as_float_operand(y), axis, -1)
    count = y.shape[-1] - 1
    if x is None:
        steps = np.broadcast_to(as_float_operand(dx), count)
    else:
        x = as_float_operand(x)
        steps = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    trapezoids = np.sum(steps * (y[..., 1:] + y[..., :-1]), -1) / 2
    if count < 2:
        return trapezoids
    curvatures = np.diff(np.diff(y) / steps) / (steps[..., :-1] + steps[..., 1:])
    parabolas = np.minimum(np.arange(count) // 2 * 2, count - 2)
    return trapezoids - np.sum(curvatures[..., parabolas] * steps**3, -1) / 6
