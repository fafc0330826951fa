"""NumPy's ufuncs, and its other elementwise functions."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    Tracer,
    apply_elementwise,
    apply_unary,
    as_tracer,
    as_tracers,
    find_tape,
)
from fastgd.kernels.model.expression import evaluate_polynomial
from fastgd.kernels.model.operations import OPERATIONS

where = partial(apply_elementwise, "where")


def _wrap_operator(name: str) -> Callable[[Any, Any], Tracer]:
    """Return the ufunc for Python's operator `name`, whose methods have the fast paths."""
    forward, backward = getattr(operator, name), operator.attrgetter(f"__r{name}__")

    def apply_ufunc(a: Any, b: Any) -> Tracer:
        if isinstance(a, Tracer):
            return forward(a, b)
        return backward(b)(a) if isinstance(b, Tracer) else forward(*as_tracers(a, b))

    return apply_ufunc


def convert_operands(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function`, so that all its operands are tracers."""
    return lambda *operands: function(*as_tracers(*operands))


def as_float(x: Tracer) -> Tracer:
    return x if x.dtype.kind == "f" else x.astype(float)


def convert_to_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function`, so that all its operands are float tracers."""
    return lambda *operands: function(*map(as_float, as_tracers(*operands)))


def _as_bool(x: Tracer) -> Tracer:
    return x.astype(bool, copy=False)


def _apply_where(condition: Any, *choices: Any) -> Any:
    return where(condition, *choices) if choices else condition.nonzero()


def _select_choices(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        default = np.where(condition, choice, default)
    return default


def _evaluate_piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    """Evaluate every piece at every point, so that the trace does not depend on the conditions."""
    x, conditions = _as_array(x), _as_array(condlist)
    conditions = [*conditions] if conditions.ndim > x.ndim else [conditions]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(
            f"piecewise has {len(conditions)} conditions and {len(funclist)} functions"
        )
    with np.errstate(all="ignore"):
        values = [piece(x, *args, **kwargs) if callable(piece) else piece for piece in funclist]
    default = values.pop() if len(values) > len(conditions) else 0.0
    return _select_choices(conditions[::-1], values[::-1], default)


def zero_infinities(x: Tracer) -> Tracer:
    return where(abs(x) == math.inf, 0.0, x)


def _clip_values(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    out: Any = None,
) -> Any:
    if out is not None:
        out[...] = _clip_values(a, a_min, a_max, min=min, max=max)
        return out
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return +a
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def _as_array(x: Any) -> Any:
    return as_tracers(x)[0] if find_tape([x]) else np.asarray(x)


def _evaluate_descending_polynomial(p: Any, x: Any) -> Any:
    x = _as_array(x)
    value = 0.0 * x
    for coefficient in p:
        value = value * x + coefficient
    return value


def _evaluate_ascending_polynomial(x: Any, c: Any, tensor: bool = True) -> Any:
    x, c = _as_array(x), _as_array(c)
    if tensor and c.ndim > 1:
        c = c.reshape(c.shape + (1,) * x.ndim)
    return _evaluate_descending_polynomial(c[::-1], x)


def _compute_sinc(x: Tracer) -> Tracer:
    angle = math.pi * x  # Near 0, the derivatives of the quotient cancel.
    series = evaluate_polynomial(
        angle**2, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    )
    return where(abs(angle) < 0.3, series, apply_unary("sin", angle) / angle)


def _replace_non_finite(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    result = source = as_tracer(find_tape([x, nan, posinf, neginf]), x)
    if source.dtype.kind == "f":
        max_float = float(np.finfo(source.dtype).max)
        result = where(source == source, source, nan)
        result = where(source == math.inf, max_float if posinf is None else posinf, result)
        result = where(source == -math.inf, -max_float if neginf is None else neginf, result)
    if copy or not source.ndim or isinstance(x, list | tuple):
        return +result
    x[...] = result
    return x


def _compare_close(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = _as_array(a), _as_array(b)
    is_close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


def _round_to_decimals(a: Tracer, decimals: int = 0) -> Tracer:
    factor, is_float = 10.0 ** abs(operator.index(decimals)), a.dtype.kind == "f"
    if decimals < 0:
        rounded = apply_unary("rint", a / factor) * factor
        return rounded if is_float else rounded.astype(a.dtype)
    return apply_unary("rint", a * factor) / factor if is_float else +a


def _compute_power(a: Any, b: Any) -> Tracer:
    return a**b if isinstance(a, Tracer) else apply_elementwise("power", a, b)


TRACED_FUNCTIONS |= {
    name: partial(apply_unary if operation.arity == 1 else apply_elementwise, name)
    for name, operation in OPERATIONS.items()
}
TRACED_FUNCTIONS |= {
    "add": _wrap_operator("add"),
    "subtract": _wrap_operator("sub"),
    "multiply": _wrap_operator("mul"),
    "divide": _wrap_operator("truediv"),
    "greater": lambda a, b: apply_elementwise("less", b, a),
    "greater_equal": lambda a, b: apply_elementwise("less_equal", b, a),
    "not_equal": lambda a, b: apply_elementwise("equal", a, b) == 0,
    "logical_and": convert_operands(lambda a, b: _as_bool(a) * _as_bool(b)),
    "logical_or": convert_operands(lambda a, b: _as_bool(a) + _as_bool(b)),
    "logical_xor": convert_operands(lambda a, b: _as_bool(a) != _as_bool(b)),
    "logical_not": convert_operands(lambda x: x == 0),
    "isnan": convert_operands(lambda x: x != x),
    "isinf": convert_operands(lambda x: abs(x) == math.inf),
    "isfinite": convert_operands(lambda x: abs(x) < math.inf),
    "fabs": convert_to_floats(abs),
    "fmax": convert_operands(lambda a, b: where((a > b) | (b != b), a, b)),
    "fmin": convert_operands(lambda a, b: where((a < b) | (b != b), a, b)),
    "signbit": convert_to_floats(lambda x: np.copysign(1.0, x) < 0),
    "heaviside": convert_to_floats(lambda x, middle: where(x == 0, middle, (1 + np.sign(x)) / 2)),
    "reciprocal": convert_operands(
        lambda x: 1.0 / x if x.dtype.kind == "f" else (1.0 / x).astype(x.dtype)
    ),
    "power": _compute_power,
    "float_power": lambda a, b: _compute_power(as_float(as_tracers(a, b)[0]), b),
    "logaddexp2": convert_to_floats(
        lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)
    ),
    "numpy.where": _apply_where,
    "numpy.select": _select_choices,
    "numpy.piecewise": _evaluate_piecewise,
    "numpy.clip": _clip_values,
    "numpy.polyval": _evaluate_descending_polynomial,
    "numpy.polynomial.polyval": _evaluate_ascending_polynomial,
    "numpy.sinc": convert_to_floats(_compute_sinc),
    "numpy.nan_to_num": _replace_non_finite,
    "numpy.isclose": _compare_close,
    "numpy.i0": partial(apply_unary, "i0"),
}
TRACED_FUNCTIONS |= dict.fromkeys(
    ["deg2rad", "radians"], convert_operands(lambda x: x * (math.pi / 180))
)
TRACED_FUNCTIONS |= dict.fromkeys(
    ["rad2deg", "degrees"], convert_operands(lambda x: x * (180 / math.pi))
)
TRACED_FUNCTIONS |= dict.fromkeys(["numpy.round", "numpy.around"], _round_to_decimals)
TRACED_FUNCTIONS |= dict.fromkeys(
    ["positive", "conjugate", "numpy.conj", "numpy.conjugate", "numpy.real"],
    convert_operands(operator.pos),
)
