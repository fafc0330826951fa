"""Complex arithmetic, on pairs of real operands."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_operand,
    call_checked,
    check_argument,
    register_all,
)
from fastgd.compiler.frontend.tracer import (
    NUMBERS,
    TRACED_FUNCTIONS,
    ArrayTracer,
    ScalarTracer,
    find_tape,
    get_function_name,
)

_REAL_TYPES = NUMBERS | {ArrayTracer, ScalarTracer}
# The functions that accept a `ComplexTracer`, named as in `TRACED_FUNCTIONS`.
COMPLEX_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def _make_operator(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: COMPLEX_FUNCTIONS[name](*operands[:: -1 if swapped else 1])


def _make_in_place_operator(name: str) -> Callable[..., Any]:
    def apply(self: ComplexTracer, other: Any) -> Any:
        result = COMPLEX_FUNCTIONS[name](self, other)
        if not self.is_writable:
            return result
        self[...] = result
        return self

    return apply


class ComplexTracer:
    """A complex array. Its parts have one shape, and at least one is a tracer."""

    __array_priority__ = __pandas_priority__ = 20_000
    dtype = np.dtype(complex)

    def __init__(self, real: Operand, imag: Operand) -> None:
        shape = np.broadcast_shapes(np.shape(real), np.shape(imag))
        self.real, self.imag = (
            part if getattr(part, "shape", None) == shape else +np.broadcast_to(part, shape)
            for part in (real, imag)
        )
        self.shape, self.ndim, self.size = shape, len(shape), self.real.size

    __add__ = __radd__ = _make_operator("add")
    __mul__ = __rmul__ = _make_operator("multiply")
    __sub__, __rsub__ = _make_operator("subtract"), _make_operator("subtract", swapped=True)
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_operator("divide", swapped=True)
    __pow__, __rpow__ = _make_operator("power"), _make_operator("power", swapped=True)
    __matmul__, __rmatmul__ = _make_operator("matmul"), _make_operator("matmul", swapped=True)
    __neg__, __abs__ = _make_operator("negative"), _make_operator("absolute")
    __iadd__, __isub__ = _make_in_place_operator("add"), _make_in_place_operator("subtract")
    __imul__, __itruediv__ = _make_in_place_operator("multiply"), _make_in_place_operator("divide")
    conj = conjugate = _make_operator("conjugate")
    T = property(np.transpose)

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, index: Any) -> Any:
        return make_complex(self.real[index], self.imag[index])

    @property
    def is_writable(self) -> bool:
        return bool(self.shape) and type(self.real) is type(self.imag) is ArrayTracer

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.is_writable:
            raise self._make_trace_error("it writes into a complex array that has a constant part")
        real, imag = (+part for part in _get_parts(value))  # `value` may be a view of this array.
        self.real[index], self.imag[index] = real, imag

    def _make_trace_error(self, reason: str) -> Exception:
        return find_tape([self.real, self.imag]).make_trace_error(reason)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise self._make_trace_error("it hands complex variables to code that needs plain numbers")

    __complex__ = __array__

    def __bool__(self) -> bool:
        return bool(abs(self))

    def __eq__(self, other: object) -> Any:
        return abs(self - other) == 0

    def __ne__(self, other: object) -> Any:
        return abs(self - other) != 0

    def __getattr__(self, name: str) -> Any:
        if f"numpy.{name}" not in COMPLEX_FUNCTIONS:
            raise AttributeError(f"a traced complex array has no attribute {name!r}")
        return partial(COMPLEX_FUNCTIONS[f"numpy.{name}"], self)

    def reshape(self, *shape: Any) -> Any:
        return make_complex(self.real.reshape(*shape), self.imag.reshape(*shape))

    def _call_function(self, name: str, args: Any, kwargs: Any) -> Any:
        if name not in COMPLEX_FUNCTIONS:
            raise self._make_trace_error(f"it calls {name} on complex numbers, which is not traced")
        return call_checked(name, COMPLEX_FUNCTIONS[name], *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("out", [None])[0] is args[0]:  # `array += self` rebinds the name.
            del kwargs["out"]
        suffix = "" if method == "__call__" else f".{method}"
        return self._call_function(ufunc.__name__ + suffix, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call_function(get_function_name(function), args, kwargs)


def split_complex(z: Any) -> tuple[Operand, Operand | None]:
    """Return the real and imaginary parts. The latter is None if `z` is real."""
    if isinstance(z, list | tuple) and is_complex(z):
        z = _join_arrays(np.stack, z)
    z = z if isinstance(z, ComplexTracer) else as_operand(z)
    return (z.real, z.imag) if z.dtype.kind == "c" else (z, None)


def is_complex(value: object) -> bool:
    """Return whether `value` is complex, or a list or tuple with a complex item."""
    if isinstance(value, list | tuple):
        return not _REAL_TYPES.issuperset(map(type, value)) and any(map(is_complex, value))
    return isinstance(value, complex | ComplexTracer) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "c"
    )


def holds_complex_tracer(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_complex_tracer, value))
    return isinstance(value, ComplexTracer)


def _get_parts(z: Any) -> tuple[Operand, Operand]:
    real, imag = split_complex(z)
    return real, np.zeros(real.shape) if imag is None else imag


def make_complex(real: Operand, imag: Operand = 0.0) -> Any:
    return ComplexTracer(real, imag) if find_tape([real, imag]) else real + 1j * imag


def _apply_bilinear(product: Callable[..., Any], left: Any, right: Any) -> Any:
    (a, b), (c, d) = split_complex(left), split_complex(right)
    if b is None:
        return make_complex(product(a, c), product(a, d))
    if d is None:
        return make_complex(product(a, c), product(b, c))
    return make_complex(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _apply_linear(function: Callable[..., Any], z: Any, *args: Any, **kwargs: Any) -> Any:
    return make_complex(*(function(part, *args, **kwargs) for part in _get_parts(z)))


def _join_arrays(function: Callable[..., Any], arrays: Any, *args: Any, **kwargs: Any) -> Any:
    parts = zip(*map(_get_parts, arrays), strict=True)
    return make_complex(*(function(part, *args, **kwargs) for part in parts))


def _apply_to_pairs(function: Callable[..., Any], left: Any, right: Any) -> Any:
    return make_complex(*map(function, _get_parts(left), _get_parts(right), strict=True))


def _divide_complex(left: Any, right: Any) -> Any:
    real, imag = split_complex(right)
    if imag is None:
        return _apply_linear(lambda part: part / real, left)
    modulus = np.hypot(real, imag)  # Its square could overflow.
    inverse = make_complex(real / modulus / modulus, -imag / modulus / modulus)
    return _apply_bilinear(operator.mul, left, inverse)


def _compute_angle(z: Any, deg: bool = False) -> Operand:
    angle = np.arctan2(*_get_parts(z)[::-1])
    return np.degrees(angle) if deg else angle


def _compute_exp(z: Any) -> Any:
    real, imag = _get_parts(z)
    modulus = np.exp(real)
    return make_complex(modulus * np.cos(imag), modulus * np.sin(imag))


def _compute_log(z: Any) -> Any:
    return make_complex(np.log(np.hypot(*_get_parts(z))), _compute_angle(z))


def _compute_power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in range(1, 9):
        return reduce(operator.mul, [base] * int(exponent)) if exponent > 1 else np.copy(base)
    return _compute_exp(_apply_bilinear(operator.mul, _compute_log(base), exponent))


def _compute_tanh(z: Any) -> Any:
    sign = np.where(z.real < 0, -1.0, 1.0)
    decay = _compute_exp(z * (-2 * sign))
    return (1 - decay) / (1 + decay) * sign


def _make_array(values: Any, dtype: Any = complex) -> Any:
    check_argument("dtype", dtype, is_supported=np.dtype(dtype) == complex)
    return make_complex(*_get_parts(values))


def _copy_array(values: Any, dtype: Any = complex) -> Any:
    return _apply_linear(operator.pos, _make_array(values, dtype))


def _compute_einsum(subscripts: Any, *operands: Any, **options: Any) -> Any:
    """Expand the product in the first complex operand, and recurse for the others."""
    check_argument("subscripts", subscripts, is_supported=isinstance(subscripts, str))
    index = next((k for k, operand in enumerate(operands) if is_complex(operand)), None)
    if index is None:
        return np.einsum(subscripts, *operands, **options)
    real, imag = (
        _compute_einsum(subscripts, *operands[:index], part, *operands[index + 1 :], **options)
        for part in _get_parts(operands[index])
    )
    return real + 1j * imag


def _embed_matrices(a: Any) -> Operand:
    """Return real matrices of twice the size, whose sums and products match those of `a`."""
    real, imag = _get_parts(a)
    return np.block([[real, -imag], [imag, real]])


def apply_matrix_function(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply `function`, a power series with real coefficients, to the complex matrices `a`."""
    result = function(_embed_matrices(a), *args, **kwargs)
    return make_complex(*(+part for part in np.split(result[..., : result.shape[-1] // 2], 2, -2)))


def _solve_complex(a: Any, b: Any) -> Any:
    """Solve the real system of twice the size."""
    parts = _get_parts(b)
    axis = -min(parts[0].ndim, 2)
    solution = np.linalg.solve(_embed_matrices(a), np.concatenate(parts, axis))
    return make_complex(*np.split(solution, 2, axis))


COMPLEX_FUNCTIONS |= {
    "add": partial(_apply_to_pairs, operator.add),
    "subtract": partial(_apply_to_pairs, operator.sub),
    "multiply": partial(_apply_bilinear, operator.mul),
    "matmul": partial(_apply_bilinear, operator.matmul),
    "divide": _divide_complex,
    "power": _compute_power,
    "negative": partial(_apply_linear, operator.neg),
    "conjugate": lambda z: make_complex(+z.real, -z.imag),
    "absolute": lambda z: np.hypot(z.real, z.imag),
    "square": lambda z: z * z,
    "reciprocal": lambda z: 1 / z,
    "sqrt": lambda z: z**0.5,
    "exp": _compute_exp,
    "log": _compute_log,
    "sinh": lambda z: (np.exp(z) - np.exp(-z)) / 2,
    "cosh": lambda z: (np.exp(z) + np.exp(-z)) / 2,
    "sin": lambda z: np.sinh(1j * z) * -1j,
    "cos": lambda z: np.cosh(1j * z),
    "tanh": _compute_tanh,
    "numpy.real": lambda val: val.real,
    "numpy.imag": lambda val: val.imag,
    "numpy.angle": _compute_angle,
    "numpy.array": _copy_array,
    "numpy.copy": _copy_array,
    "numpy.einsum": _compute_einsum,
    "numpy.kron": partial(_apply_bilinear, np.kron),
    "numpy.inner": partial(_apply_bilinear, np.inner),
    "numpy.tensordot": lambda a, b, axes=2: _apply_bilinear(partial(np.tensordot, axes=axes), a, b),
    "numpy.asarray": _make_array,
    "numpy.polyval": lambda p, x: reduce(lambda value, c: value * x + c, p, 0 * x),
    "numpy.linalg.solve": _solve_complex,
    "numpy.linalg.inv": partial(apply_matrix_function, np.linalg.inv),
    "numpy.linalg.matrix_power": partial(apply_matrix_function, np.linalg.matrix_power),
    "numpy.dot": partial(_apply_bilinear, np.dot),
    "numpy.outer": partial(_apply_bilinear, np.outer),
    "numpy.vdot": lambda a, b: np.sum(np.conj(np.ravel(a)) * np.ravel(b)),
    "numpy.where": lambda condition, x, y: _apply_to_pairs(partial(np.where, condition), x, y),
    "numpy.linalg.norm": lambda x, *, axis=None: np.linalg.norm(abs(x), axis=axis),
}
COMPLEX_FUNCTIONS |= {
    get_function_name(function): partial(_apply_linear, function)
    for function in (
        np.sum,
        np.mean,
        np.cumsum,
        np.ravel,
        np.reshape,
        np.transpose,
        np.roll,
        np.trace,
        np.take,
        np.take_along_axis,
        np.diag,
        np.diagonal,
        np.tril,
        np.triu,
        np.flip,
        np.tile,
        np.repeat,
        np.squeeze,
        np.expand_dims,
        np.swapaxes,
        np.moveaxis,
    )
}
COMPLEX_FUNCTIONS |= {
    get_function_name(function): partial(_join_arrays, function)
    for function in (np.concatenate, np.stack, np.hstack, np.vstack)
}
COMPLEX_FUNCTIONS |= {f"cmath.{name}": COMPLEX_FUNCTIONS[name] for name in ("exp", "log", "sqrt")}
# A real tracer's operators call these when the other operand is complex.
TRACED_FUNCTIONS |= {
    f"complex.{name}": function for name, function in COMPLEX_FUNCTIONS.items() if "." not in name
}
register_all(
    "cmath", exp=_compute_exp, log=_compute_log, sqrt=partial(_compute_power, exponent=0.5)
)
register_all("numpy", imag=lambda val: np.zeros_like(val), angle=_compute_angle)
