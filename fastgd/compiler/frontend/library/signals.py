"""Convolutions and filters, as products with a view of sliding windows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    as_operand,
    check_argument,
    register,
    register_all,
)
from fastgd.compiler.frontend.tracer import as_tracers, find_tape

_MAX_WINDOW_ELEMENTS = 2**24  # Windows of several dimensions may be copied.
# The modes of `np.pad`, by the names in `scipy.ndimage` and in `scipy.signal`.
_IMAGE_MODES = {
    **{"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"},
    **{"wrap": "wrap", "constant": "constant"},
}
_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _correlate_padded(
    signal: Operand, kernel: Operand, widths: Any, mode: Any = "constant", fill_value: Any = 0
) -> Operand:
    """Pad the last `kernel.ndim` axes of `signal`, and correlate them with `kernel`."""
    options = {"constant_values": fill_value} if mode == "constant" else {}
    if np.any(widths):
        signal = np.pad(signal, [(0, 0)] * (signal.ndim - kernel.ndim) + widths, mode, **options)
    if find_tape([kernel]):  # The windows of a plain array would be copied to the tape.
        signal = as_tracers(signal, kernel)[0]
    windows = sliding_window_view(signal, kernel.shape, tuple(range(-kernel.ndim, 0)))
    if kernel.ndim == 1:
        return windows @ +kernel
    check_argument("kernel.shape", kernel.shape, is_supported=windows.size <= _MAX_WINDOW_ELEMENTS)
    return np.tensordot(windows, kernel, kernel.ndim)


def _convolve_arrays(
    a: Any, b: Any, mode: str, *padding: Any, late_center: bool = False
) -> Operand:
    """Convolve as `scipy.signal` does. `late_center` shifts mode "same" for an even kernel."""
    a, b = as_operand(a), as_operand(b)
    if a.ndim != b.ndim or not a.ndim:
        raise ValueError(f"cannot convolve arrays of shapes {a.shape} and {b.shape}")
    check_argument("mode", mode, is_supported=mode in ("full", "same", "valid"))
    if mode != "same" and b.size > a.size and (mode == "valid" or not padding):
        a, b = b, a
    widths = [
        {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode]
        for n in b.shape
    ]
    return _correlate_padded(
        a, np.flip(b), [w[::-1] if late_center else w for w in widths], *padding
    )


@register("numpy.convolve")
def _convolve_vectors(a: Any, v: Any, mode: str = "full") -> Operand:
    a, v = np.atleast_1d(as_operand(a)), np.atleast_1d(as_operand(v))
    check_argument("a.shape", a.shape, is_supported=a.ndim == 1)
    return _convolve_arrays(v, a, mode) if len(v) > len(a) else _convolve_arrays(a, v, mode)


@register("numpy.correlate")
def _correlate_vectors(a: Any, v: Any, mode: str = "valid") -> Operand:
    if len(v) > len(a):
        return _correlate_vectors(v, a, mode)[::-1]
    return _convolve_vectors(a, as_operand(v)[::-1], mode)


@register("scipy.signal.fftconvolve", "scipy.signal.oaconvolve")
def _convolve_by_fft(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Operand:
    check_argument("axes", axes, is_supported=axes is None)
    return _convolve_arrays(in1, in2, mode)


def _convolve_images(
    is_correlation: bool,
    in1: Any,
    in2: Any,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: Any = 0,
) -> Operand:
    check_argument("boundary", boundary, is_supported=boundary in _BOUNDARIES)
    kernel = np.flip(as_operand(in2)) if is_correlation else in2
    padding = _BOUNDARIES[boundary], fillvalue
    return _convolve_arrays(in1, kernel, mode, *padding, late_center=is_correlation)


@register("scipy.signal.lfilter")
def _apply_recursive_filter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """Unroll the recursion, which the interpreter runs at any length."""
    b, a = (np.atleast_1d(as_float_operand(c)) for c in (b, a))
    x = np.moveaxis(as_float_operand(x), axis, -1)
    length, order = x.shape[-1], max(len(a), len(b)) - 1
    # The `order` extra terms after the signal become the final state.
    terms = _correlate_padded(x, b[::-1] / a[0], [(len(b) - 1, order)])
    outputs, feedback = list(np.moveaxis(terms, -1, 0)), list(a[1:] / a[0])
    for t, state in enumerate(() if zi is None else np.moveaxis(as_operand(zi), axis, 0)):
        outputs[t] = outputs[t] + state
    for t in range(length):
        for lag, weight in enumerate(feedback, 1):
            outputs[t + lag] = outputs[t + lag] - weight * outputs[t]
    result = as_operand(outputs)
    y, final_state = (np.moveaxis(part, 0, axis) for part in (result[:length], result[length:]))
    return y if zi is None else (y, final_state)


def _filter_image(
    is_convolution: bool,
    input: Any,
    weights: Any,
    output: None = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Operand:
    """Filter the last `weights.ndim` axes as `scipy.ndimage` does."""
    input, weights = as_operand(input), as_operand(weights)
    check_argument("output", output, is_supported=output is None)
    check_argument("input.dtype", input.dtype, is_supported=input.dtype.kind == "f")
    check_argument("mode", mode, is_supported=isinstance(mode, str) and mode in _IMAGE_MODES)
    origins = np.broadcast_to(origin, weights.ndim).tolist()
    widths = [(n // 2 + k, (n - 1) // 2 - k) for n, k in zip(weights.shape, origins, strict=True)]
    if is_convolution:
        weights, widths = np.flip(weights), [width[::-1] for width in widths]
    return _correlate_padded(input, weights.astype(input.dtype), widths, _IMAGE_MODES[mode], cval)


def _filter_axis(
    is_convolution: bool, input: Any, weights: Any, axis: int = -1, *args: Any, **kwargs: Any
) -> Operand:
    rows = np.moveaxis(as_operand(input), axis, -1)
    return np.moveaxis(_filter_image(is_convolution, rows, weights, *args, **kwargs), -1, axis)


@register("scipy.ndimage.gaussian_filter1d")
def _apply_gaussian(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: None = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Operand:
    check_argument("order", order, is_supported=order in (0, 1, 2))
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    z = np.arange(-radius, radius + 1.0) / sigma
    weights = np.exp(-0.5 * z**2)
    weights = weights / weights.sum() * (1.0, -z / sigma, (z**2 - 1) / sigma**2)[order]
    return _filter_axis(True, input, weights, axis, output, mode, cval)


@register("scipy.ndimage.uniform_filter1d")
def _apply_uniform(input: Any, size: int, axis: int = -1, *args: Any, **kwargs: Any) -> Operand:
    return _filter_axis(False, input, np.full(size, 1 / size), axis, *args, **kwargs)


def _apply_separable(
    function: Callable[..., Any], input: Any, widths: Any, axes: Any, **options: Any
) -> Operand:
    """Apply a 1-D filter along each of `axes`. `widths` and `options` may differ between axes."""
    input = as_operand(input)
    axes = range(input.ndim) if axes is None else normalize_axis_tuple(axes, input.ndim)
    for k, axis in enumerate(axes):
        width, *values = (v[k] if np.ndim(v) else v for v in (widths, *options.values()))
        if find_tape([width]) or width > 0:
            input = function(input, width, axis, **dict(zip(options, values, strict=True)))
    return input


@register("scipy.ndimage.laplace")
def _apply_laplace(input: Any, output: None = None, mode: str = "reflect", cval: Any = 0.0) -> Any:
    axes = range(np.ndim(input))
    return sum(_filter_axis(False, input, [1, -2, 1], axis, output, mode, cval) for axis in axes)


@register("scipy.ndimage.sobel")
def _apply_sobel(
    input: Any, axis: int = -1, output: None = None, mode: str = "reflect", cval: Any = 0.0
) -> Operand:
    ndim = np.ndim(input)
    result = _filter_axis(False, input, [-1, 0, 1], axis, output, mode, cval)
    for other in sorted({*range(ndim)} - {axis % ndim}):
        result = _filter_axis(False, result, [1, 2, 1], other, output, mode, cval)
    return result


register_all(
    "scipy.signal",
    convolve=lambda in1, in2, mode="full", method="auto": _convolve_arrays(in1, in2, mode),
    correlate=lambda in1, in2, mode="full", method="auto": _convolve_arrays(
        in1, np.flip(as_operand(in2)), mode
    ),
    convolve2d=partial(_convolve_images, False),
    correlate2d=partial(_convolve_images, True),
)
register_all(
    "scipy.ndimage",
    convolve=partial(_filter_image, True),
    correlate=partial(_filter_image, False),
    convolve1d=partial(_filter_axis, True),
    correlate1d=partial(_filter_axis, False),
    gaussian_filter=lambda input, sigma, order=0, *, axes=None, **options: _apply_separable(
        _apply_gaussian, input, sigma, axes, order=order, **options
    ),
    uniform_filter=lambda input, size=3, *, axes=None, **options: _apply_separable(
        _apply_uniform, input, size, axes, **options
    ),
)
