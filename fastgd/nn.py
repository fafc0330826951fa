"""Layers and losses of neural networks, as functions of NumPy arrays.

Each serves inside a traced loss and for predicting, and keeps the float type of its input.
"""

import math
from typing import Any, Literal, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import special

from fastgd import checks
from fastgd.compiler.frontend.library.masking import MaskedTracer, call_masked
from fastgd.compiler.frontend.tracer import Tracer, as_tracer, call_traced, find_tape
from fastgd.runtime.memory import Array

__all__ = [
    "binary_cross_entropy",
    "conv2d",
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "max_pool2d",
    "relu",
]

# Beyond this, the tanh approximation of the normal distribution function is exactly 0 or 1.
_GELU_SATURATION = 30.0


class _RandomSource(Protocol):
    def random(self, size: tuple[int, ...], /) -> Array: ...


# The tracer does not rebind this module's globals. So a function here may call only what reaches a
# tracer through NumPy's dispatch protocols: `np.asarray` and SciPy's other functions do not.
def _as_array(name: str, value: Any) -> Any:
    """Return `value` as a real array, or as a tracer if it holds one."""
    if isinstance(value, Tracer):
        return value
    if tape := find_tape([value]):
        return as_tracer(tape, value)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of real numbers, but has dtype {array.dtype}")
    return array


def _as_floats(name: str, value: Any) -> Any:
    array = _as_array(name, value)
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _get_static_shape(array: Any) -> tuple[int, ...]:
    """Return the shape of `array`. A traced selection by a mask counts its unselected rows too."""
    return (array.rows if isinstance(array, MaskedTracer) else array).shape


def _as_images(x: Any) -> Any:
    x = _as_array("x", x)
    if x.ndim != 4:
        raise ValueError(f"x must have shape (rows, height, width, channels), not {x.shape}")
    return x


def _check_pair(name: str, value: object, low: int) -> tuple[int, int]:
    """Return an integer or a pair of integers as `(vertical, horizontal)`."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or a pair of integers, not {value!r}")
    return checks.check_integer(name, pair[0], low), checks.check_integer(name, pair[1], low)


def _check_range(name: str, values: Any, high: int) -> None:
    """Check that `values` is in [0, `high`], unless it is traced and so has no values."""
    if not isinstance(values, Tracer) and (is_invalid := (values < 0) | (values > high)).any():
        raise ValueError(f"{name} must be in [0, {high}], but holds {values[is_invalid][0]}")


def relu(x: ArrayLike) -> Array:
    """Apply the rectified linear unit, `max(x, 0)`.

    Parameters
    ----------
    x : array-like
        The input, of any shape.

    Returns
    -------
    ndarray
        The activations, with the shape of `x`.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.nn.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return np.maximum(_as_array("x", x), 0)


def gelu(x: ArrayLike, *, approximate: bool = True) -> Array:
    """Apply the Gaussian error linear unit, `x` times the normal distribution function of `x`.

    Parameters
    ----------
    x : array-like
        The input, of any shape.
    approximate : bool, default=True
        Use the tanh approximation, as JAX does. It is within 0.0005 of the exact function, which
        is PyTorch's default.

    Returns
    -------
    ndarray
        The activations, with the shape of `x`.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.nn.gelu([-1.0, 1.0]).round(3)
    array([-0.159,  0.841])
    """
    values = _as_floats("x", x)
    if not checks.check_bool("approximate", approximate):
        return values * special.ndtr(values)
    clipped = np.clip(values, -_GELU_SATURATION, _GELU_SATURATION)
    # (1 + tanh(u)) / 2 is expit(2 u), which does not cancel in the lower tail.
    return values * special.expit(math.sqrt(8 / math.pi) * clipped * (1 + 0.044715 * clipped**2))


def dropout(x: ArrayLike, rate: float, rng: _RandomSource, *, training: bool = True) -> Array:
    """Set each element to zero with probability `rate`, and divide the others by `1 - rate`.

    Parameters
    ----------
    x : array-like
        The input, of any shape.
    rate : float
        The probability of dropping an element, in [0, 1).
    rng : numpy.random.Generator
        The source of the mask. For `train`, create it outside the loss.
    training : bool, default=True
        If False, `x` is returned unchanged and nothing is drawn.

    Returns
    -------
    ndarray
        An array with the shape of `x`, whose expected value is `x`.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> fastgd.nn.dropout(np.ones(4), 0.5, np.random.default_rng(0))
    array([2., 0., 0., 0.])
    """
    values, rate = _as_floats("x", x), checks.check_real("rate", rate, 0.0, 1.0)
    if not checks.check_bool("training", training) or rate == 0:
        return values
    if not hasattr(rng, "random"):
        raise TypeError(f"rng must be a generator, such as np.random.default_rng(), not {rng!r}")
    is_retained = rng.random(values.shape).astype(np.float32) >= rate  # Twice the SIMD lanes.
    return np.where(is_retained, values * (1 / (1 - rate)), 0)


def _compute_padding(
    padding: object, sizes: tuple[int, ...], kernel_sizes: tuple[int, ...], strides: tuple[int, int]
) -> list[tuple[int, int]]:
    """Return the number of zeros before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(width, width) for width in _check_pair("padding", padding, 0)]
    if checks.check_choice("padding", padding, ("valid", "same"), alternatives="a width") != "same":
        return [(0, 0), (0, 0)]
    totals = (
        max((math.ceil(size / stride) - 1) * stride + kernel_size - size, 0)
        for size, kernel_size, stride in zip(sizes, kernel_sizes, strides, strict=True)
    )
    return [(total // 2, total - total // 2) for total in totals]


def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    stride: int | tuple[int, int] = 1,
    padding: Literal["valid", "same"] | int | tuple[int, int] = "valid",
) -> Array:
    """Cross-correlate images with a kernel, as a convolutional layer does.

    Parameters
    ----------
    x : array-like of shape (rows, height, width, input_channels)
        The images.
    kernel : array-like of shape (kernel_height, kernel_width, input_channels, output_channels)
        The weights.
    stride : int or pair of int, default=1
        The vertical and horizontal distance between windows.
    padding : {"valid", "same"}, int or pair of int, default="valid"
        "valid" adds no zeros. "same" adds enough for an output size of `ceil(size / stride)`, with
        an odd one at the end. An integer is the number of zeros on each side.

    Returns
    -------
    ndarray of shape (rows, output_height, output_width, output_channels)
        The feature maps.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> fastgd.nn.conv2d(np.ones((5, 8, 8, 3)), np.ones((3, 3, 3, 16)), 2, "same").shape
    (5, 4, 4, 16)
    """
    images, weights = _as_images(x), _as_floats("kernel", kernel)
    strides = _check_pair("stride", stride, 1)
    if weights.ndim != 4 or weights.shape[2] != images.shape[3] or not weights.size:
        raise ValueError(
            f"kernel must have shape (height, width, {images.shape[3]}, output_channels) for x of "
            f"shape {images.shape}, not {weights.shape}"
        )
    widths = _compute_padding(padding, images.shape[1:3], weights.shape[:2], strides)
    if any(map(any, widths)):
        images = np.pad(images, [(0, 0), *widths, (0, 0)])
    if weights.shape[0] > images.shape[1] or weights.shape[1] > images.shape[2]:
        raise ValueError(
            f"kernel of size {weights.shape[:2]} exceeds the images of x, of size "
            f"{images.shape[1:3]} with padding={padding!r}"
        )
    windows = sliding_window_view(images, weights.shape[:2], axis=(1, 2))
    windows = windows[:, :: strides[0], :: strides[1]]
    return np.einsum("nhwcij,ijco->nhwo", windows, weights, optimize=True)


def max_pool2d(x: ArrayLike, size: int | tuple[int, int]) -> Array:
    """Take the maximum of each window of an image. The windows do not overlap.

    Parameters
    ----------
    x : array-like of shape (rows, height, width, channels)
        The images. Trailing pixels that do not fill a window are dropped.
    size : int or pair of int
        The height and width of a window.

    Returns
    -------
    ndarray of shape (rows, height // size, width // size, channels)
        The maxima.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> fastgd.nn.max_pool2d(np.arange(8).reshape(1, 2, 4, 1), 2).ravel()
    array([5, 7])
    """
    images = _as_images(x)
    window_height, window_width = _check_pair("size", size, 1)
    row_count, height, width, channel_count = images.shape
    if window_height > height or window_width > width:
        raise ValueError(f"size={size!r} exceeds the images of x, of size {(height, width)}")
    height, width = height // window_height, width // window_width
    images = images[:, : height * window_height, : width * window_width]
    windows = images.reshape(row_count, height, window_height, width, window_width, channel_count)
    return windows.max(axis=(2, 4))


def layer_norm(x: ArrayLike, *, eps: float = 1e-5) -> Array:
    """Standardise along the last axis. Multiply by a gain and add a bias to complete the layer.

    Parameters
    ----------
    x : array-like of shape (..., features)
        The input.
    eps : float, default=1e-5
        Added to the variance.

    Returns
    -------
    ndarray
        An array with the shape of `x`, of mean 0 and variance 1 along the last axis.

    Examples
    --------
    >>> import fastgd
    >>> fastgd.nn.layer_norm([[10.0, 30.0]]).round(3)
    array([[-1.,  1.]])
    """
    values, eps = _as_floats("x", x), checks.check_real("eps", eps, 0.0)
    if not values.ndim:
        raise ValueError("x must have at least one axis, but is a scalar")
    centered = values - values.mean(axis=-1, keepdims=True)
    return centered * (1 / np.sqrt(np.mean(centered**2, axis=-1, keepdims=True) + eps))


def compute_label_losses(logits: Any, labels: Any) -> Any:
    """Return the terms of `cross_entropy`, for arguments that are already checked."""
    if isinstance(logits, Tracer):
        call_function = call_masked if isinstance(logits, MaskedTracer) else call_traced
        log_probabilities = call_function("scipy.special.log_softmax", logits, axis=-1)
    else:
        log_probabilities = special.log_softmax(logits, axis=-1)
    return -np.take_along_axis(log_probabilities, labels[..., None], axis=-1)[..., 0]


def compute_binary_losses(logits: Any, y: Any) -> Any:
    """Return the terms of `binary_cross_entropy`, for arguments that are already checked."""
    return -y * special.log_expit(logits) - (1 - y) * special.log_expit(-logits)


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> float:
    """Compute the mean negative log-likelihood of class labels under a softmax.

    Parameters
    ----------
    logits : array-like of shape (..., classes)
        Unnormalised log-probabilities. `-inf` excludes a class.
    labels : array-like of int, of shape (...)
        The index of the true class, from 0.

    Returns
    -------
    float
        The mean over all labels, in nats.

    Examples
    --------
    >>> import fastgd
    >>> round(float(fastgd.nn.cross_entropy([[0.0, 0.0], [0.0, 1000.0]], [0, 1])), 3)
    0.347
    """
    scores, indices = _as_floats("logits", logits), _as_array("labels", labels)
    scores_shape, labels_shape = _get_static_shape(scores), _get_static_shape(indices)
    if not scores_shape or labels_shape != scores_shape[:-1]:
        raise ValueError(
            f"labels must have the shape of logits without its last axis, but labels has shape "
            f"{labels_shape} and logits has shape {scores_shape}"
        )
    if indices.dtype.kind == "f":
        raise TypeError(f"labels must hold integer class indices, but has dtype {indices.dtype}")
    class_count, indices = scores_shape[-1], indices.astype(np.int64)
    _check_range("labels", indices, class_count - 1)
    # A traced negative label must fail the bounds check, and not count from the end.
    indices = np.where(indices < 0, class_count, indices)
    return np.mean(compute_label_losses(scores, indices))


def binary_cross_entropy(logits: ArrayLike, y: ArrayLike) -> float:
    """Compute the mean negative log-likelihood of binary targets under a logistic function.

    Parameters
    ----------
    logits : array-like
        The log-odds of a 1.
    y : array-like
        Booleans or probabilities, with exactly the shape of `logits`.

    Returns
    -------
    float
        The mean over all elements, in nats.

    Examples
    --------
    >>> import fastgd
    >>> round(float(fastgd.nn.binary_cross_entropy([0.0, -1000.0], [1, 0])), 3)
    0.347
    """
    scores, targets = _as_floats("logits", logits), _as_array("y", y)
    scores_shape, targets_shape = _get_static_shape(scores), _get_static_shape(targets)
    if targets_shape != scores_shape:
        raise ValueError(
            f"y must have the shape of logits, but y has shape {targets_shape} and logits has "
            f"shape {scores_shape}"
        )
    _check_range("y", targets, 1)
    targets = targets.astype(scores.dtype)
    if isinstance(targets, Tracer):  # Compiled code cannot raise, but `train` refuses a NaN loss.
        targets = np.where((targets < 0) | (targets > 1), np.nan, targets)
    return np.mean(compute_binary_losses(scores, targets))
