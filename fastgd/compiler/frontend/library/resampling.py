"""Interpolation on a grid: `ndimage`'s geometric transforms, and `RegularGridInterpolator`."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
lazy import scipy.interpolate
lazy import scipy.ndimage

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    call_checked,
    check_argument,
    register,
)
from fastgd.compiler.frontend.tracer import as_tracer, find_tape

type Taps = list[tuple[Operand, Operand]]  # Along one axis: indices as floats, and their weights.

_MAX_DENSE_WORK = 2**22  # Points times grid values. Beyond this, indices are taken under a guard.
_SPLINE_PADDING = 12  # SciPy extends an image by this before its prefilter, for mode="nearest".


def _combine_taps(values: Operand, axes: Sequence[Taps]) -> Operand:
    """Return the weighted sums of `values` for a vector of points."""
    tape, point_count = find_tape([values, axes]), len(axes[0][0][0])
    if not tape.is_batch and find_tape(axes) and point_count * values.size <= _MAX_DENSE_WORK:
        # Weights for every node need no guard, so the trace serves when a point changes its cell.
        first, *others = (
            sum(np.where(i[:, None] == np.arange(length), w[:, None], 0.0) for i, w in taps)
            for taps, length in zip(axes, values.shape, strict=False)
        )
        values = np.tensordot(first, values, 1)
        for weights in others:
            values = np.einsum("pj,pj...->p...", weights, values)
        return values
    table, shape = as_tracer(tape, values), (-1, *[1] * (values.ndim - len(axes)))
    return sum(
        table[*(i.astype(int) for i, _ in corner)]
        * np.reshape(math.prod(w for _, w in corner), shape)
        for corner in itertools.product(*axes)
    )


def _fold_index(index: Operand, length: int, mode: str) -> Operand:
    if mode == "nearest":
        return np.clip(index, 0, length - 1)
    if mode == "grid-wrap":
        return index % length
    period = 2 * length if mode == "reflect" else max(2 * length - 2, 1)
    index = index % period
    return np.where(index < length, index, period - (mode == "reflect") - index)


def _compute_taps(x: Operand, length: int, order: int, mode: str) -> Taps:
    start = np.floor(x if order else x + 0.5)
    t, u = x - start, 1 - (x - start)
    if order == 3:
        weights = [u**3 / 6, 2 / 3 - t**2 * (1 - t / 2), 2 / 3 - u**2 * (1 - u / 2), t**3 / 6]
    else:
        weights = [u, t] if order else [np.ones_like(t)]
    return [(_fold_index(start + k, length, mode), w) for k, w in enumerate(weights, -(order // 2))]


@register("scipy.ndimage.map_coordinates")
def _map_coordinates(
    input: Any,
    coordinates: Any,
    *,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Operand:
    check_argument("order", order, is_supported=order in (0, 1, 3))
    is_known = mode in ("constant", "nearest", "mirror", "reflect", "grid-wrap")
    check_argument("mode", mode, is_supported=is_known)
    image, coordinates = as_float_operand(input), as_float_operand(coordinates)
    points = coordinates.reshape(image.ndim, -1)
    if order == 3 and prefilter:
        if mode == "nearest":
            image, points = np.pad(image, _SPLINE_PADDING, "edge"), points + _SPLINE_PADDING
        for length in image.shape:  # Each product moves the filtered axis to the end.
            matrix = scipy.ndimage.spline_filter1d(np.eye(length), 3, 0, mode=mode)
            image = np.tensordot(image, matrix.astype(image.dtype), (0, 1))
    axes = [_compute_taps(x, n, order, mode) for x, n in zip(points, image.shape, strict=True)]
    result = _combine_taps(image, axes)
    if mode == "constant":
        is_outside = (points < 0) | (points > np.subtract(image.shape, 1)[:, None])
        result = np.where(np.any(is_outside, 0), cval, result)
    return result.reshape(coordinates.shape[1:])


@register("scipy.ndimage.affine_transform")
def _transform_image(
    input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, **options: Any
) -> Operand:
    matrix, ndim = as_float_operand(matrix), np.ndim(input)
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    if matrix.shape[1] > ndim:
        matrix, offset = matrix[:ndim, :ndim], matrix[:ndim, ndim]
    grid = np.indices(output_shape or np.shape(input), float)
    points = matrix @ grid.reshape(ndim, -1) + as_float_operand(offset).reshape(-1, 1)
    name = "scipy.ndimage.affine_transform"
    return call_checked(name, _map_coordinates, input, points.reshape(grid.shape), **options)


@register("scipy.ndimage.shift")
def _shift_image(input: Any, shift: Any, **options: Any) -> Operand:
    return _transform_image(input, np.eye(np.ndim(input)), -as_float_operand(shift), **options)


class GridInterpolator:
    """A `RegularGridInterpolator`. Where SciPy would raise a bounds error, a trace gives NaN."""

    def __init__(self, points: Any, values: Any, *args: Any, **kwargs: Any) -> None:
        self._points, self._values = points, as_float_operand(values)
        constants = np.zeros(self._values.shape) if find_tape([values]) else values
        self._original = scipy.interpolate.RegularGridInterpolator(
            points, constants, *args, **kwargs
        )

    def __getattr__(self, name: str) -> Any:
        return self._values if name == "values" else getattr(self._original, name)

    def __call__(self, xi: Any, *args: Any, **kwargs: Any) -> Any:
        if not find_tape([xi, self._values]):
            return self._original(xi, *args, **kwargs)
        interpolate = partial(self._interpolate_linearly, xi, *args, **kwargs)
        return call_checked("RegularGridInterpolator", lambda _: interpolate(), [xi, self._values])

    def _interpolate_linearly(self, xi: Any, method: str | None = None) -> Operand:
        original, ndim = self._original, len(self._points)
        method = method or original.method
        check_argument("method", method, is_supported=method == "linear")
        if isinstance(xi, tuple) and len(xi) > 1:
            xi = np.stack(np.broadcast_arrays(*map(as_float_operand, xi)), -1)
        elif (xi := as_float_operand(xi)).ndim == 1:
            xi = xi.reshape(-1, ndim)
        axes: list[Taps] = []
        is_outside: Operand = False
        for x, nodes in zip(xi.reshape(-1, ndim).T, map(np.asarray, self._points), strict=True):
            is_outside = is_outside | (x < nodes.min()) | (x > nodes.max())
            x, nodes = (x, nodes) if nodes[0] < nodes[-1] else (-x, -nodes)
            is_past, widths = 1.0 * (x[:, None] >= nodes[1:-1]), np.diff(nodes)
            fraction = (x - nodes[0] - is_past @ widths[:-1]) / (
                widths[0] + is_past @ np.diff(widths)
            )
            axes.append([(is_past.sum(1), 1 - fraction), (is_past.sum(1) + 1, fraction)])
        result = _combine_taps(self._values, axes)
        if original.bounds_error or original.fill_value is not None:
            fill_value = np.nan if original.bounds_error else original.fill_value
            result = np.where(is_outside, fill_value, result.T).T
        return result.reshape(xi.shape[:-1] + result.shape[1:])


def wrap_grid_interpolator(original: Any) -> GridInterpolator:
    options = {name: getattr(original, name) for name in ("method", "bounds_error", "fill_value")}
    return GridInterpolator(original.grid, original.values, **options)


register("scipy.interpolate.RegularGridInterpolator")(GridInterpolator)
register("scipy.interpolate.interpn")(
    lambda points, values, xi, *args, **kwargs: GridInterpolator(points, values, *args, **kwargs)(
        xi
    )
)
