"""Fourier transforms, and other functions that are linear along one axis of one argument.

The library's own function, applied to an identity matrix, gives the matrix of the transform. So
its options have exactly the library's meaning.
"""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy import scipy.signal

from fastgd.compiler.frontend.library.complex_numbers import (
    COMPLEX_FUNCTIONS,
    ComplexTracer,
    make_complex,
    split_complex,
)
from fastgd.compiler.frontend.library.registration import (
    Operand,
    UnsupportedArgumentError,
    as_operand,
    check_argument,
    register,
)
from fastgd.compiler.frontend.tracer import find_tape

_MAX_LENGTH = 2048  # The matrix has the square of this many elements.
_FFT_NAMES = "fft", "ifft", "rfft", "irfft"
_LINEAR_ARGUMENTS = {
    **{f"numpy.fft.{name}": "a" for name in _FFT_NAMES},
    **{f"scipy.fft.{name}": "x" for name in (*_FFT_NAMES, "dct", "idct", "dst", "idst")},
    **{
        f"scipy.signal.{name}": "x"
        for name in ("savgol_filter", "filtfilt", "sosfilt", "sosfiltfilt", "resample", "hilbert")
    },
    "scipy.signal.detrend": "data",
    "scipy.integrate.cumulative_simpson": "y",
    "scipy.integrate.romb": "y",
}


def apply_linear_map(function: Callable[[Any], Any], x: Any, axis: int = 0) -> Operand:
    """Return the linear `function` along `axis`. It must map the columns of a plain matrix."""
    real, imag = split_complex(x)
    length = real.shape[axis]
    check_argument("an axis of length n", length, is_supported=length <= _MAX_LENGTH)
    if isinstance(offset := function(np.zeros((length, 1))), tuple) or np.any(offset):
        raise UnsupportedArgumentError("a constant term or an initial state")

    def multiply_part(part: Operand, unit: complex) -> Any:
        matrix = function(unit * np.eye(length))

        def apply_matrix(values: Any) -> Operand:
            result = np.moveaxis(part, axis, -1) @ values.T.astype(
                np.result_type(part.dtype, np.float32)
            )
            return np.moveaxis(result, -1, axis)

        if np.iscomplexobj(matrix):
            return make_complex(apply_matrix(matrix.real), apply_matrix(matrix.imag))
        return apply_matrix(matrix)

    return (
        multiply_part(real, 1) if imag is None else multiply_part(real, 1) + multiply_part(imag, 1j)
    )


def _call_linear(name: str, /, *args: Any, **kwargs: Any) -> Operand:
    function = pkgutil.resolve_name(name)
    # The functions of `scipy.fft` are multimethods, whose signatures are their extractors'.
    options = (
        inspect.signature(getattr(function, "arg_extractor", function))
        .bind(*args, **kwargs)
        .arguments
    )
    x, axis = options.pop(_LINEAR_ARGUMENTS[name]), options.pop("axis", -1)
    for key, value in options.items():
        check_argument(key, value, is_supported=key != "out" and not find_tape([value]))
    return apply_linear_map(
        lambda basis: function(**options, **{_LINEAR_ARGUMENTS[name]: basis}, axis=0), x, axis
    )


def _transform_planes(
    name: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None
) -> Any:
    for length, axis in zip(s or [None] * len(axes), axes, strict=True):
        a = _call_linear(f"numpy.fft.{name}", a, length, axis, norm)
    return a


@register("scipy.signal.freqz")
def _compute_frequency_response(
    b: Any, a: Any = 1, worN: Any = 512, whole: bool = False, *, fs: Any = 2 * np.pi
) -> tuple[Any, Any]:
    check_argument("worN", worN, is_supported=not find_tape([worN]))
    check_argument("fs", fs, is_supported=not find_tape([fs]))
    frequencies = scipy.signal.freqz([1.0], worN=worN, whole=whole, fs=fs)[0]

    def evaluate_polynomial(name: str, coefficients: Any) -> Any:
        coefficients = np.atleast_1d(as_operand(coefficients))
        check_argument(f"{name}.shape", coefficients.shape, is_supported=coefficients.ndim == 1)
        phases = np.multiply.outer(frequencies * (-2 * np.pi / fs), np.arange(len(coefficients)))
        return make_complex(np.cos(phases) @ coefficients, np.sin(phases) @ coefficients)

    return frequencies, evaluate_polynomial("b", b) / evaluate_polynomial("a", a)


def _shift_spectrum(sign: int, x: Any, axes: Any = None) -> Any:
    x = x if isinstance(x, ComplexTracer) else as_operand(x)
    axes = tuple(range(x.ndim) if axes is None else np.atleast_1d(axes).tolist())
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


_TRANSFORMS: dict[str, Callable[..., Any]] = {
    **{name: partial(_call_linear, name) for name in _LINEAR_ARGUMENTS},
    **{
        f"{p}.fft.{name}2": partial(_transform_planes, name)
        for p in ("numpy", "scipy")
        for name in ("fft", "ifft")
    },
    "numpy.fft.fftshift": partial(_shift_spectrum, 1),
    "numpy.fft.ifftshift": partial(_shift_spectrum, -1),
}
COMPLEX_FUNCTIONS |= _TRANSFORMS
for _name, _function in _TRANSFORMS.items():
    register(_name)(_function)
