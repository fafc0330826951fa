"""Integer arithmetic: exact on a batch tape, and emulated in float64 on a function's tape."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.compiler.frontend.dtypes import COMPARISONS, MAX_EXACT_INTEGER, resolve_operand_dtype
from fastgd.compiler.frontend.library import elementwise  # noqa: F401  (These entries replace its own.)
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    NumberTracer,
    Tracer,
    apply_elementwise,
    apply_unary,
    as_tracer,
    as_tracers,
    get_common_dtype,
    make_filled,
    make_tracer,
    record_elementwise,
)
from fastgd.compiler.ir.graph import BOOL, FLOAT64, DType

_LOGICAL_EQUIVALENTS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_ADDITIONS = {"add", "subtract", "negative", "absolute"}
_MULTIPLICATIONS = {"multiply", "square", "power"}


def _wrap_integers(x: Tracer, dtype: DType, *, may_be_inexact: bool = False) -> Tracer:
    """Wrap the float64 integers `x` into `dtype`. One that a float64 cannot hold becomes NaN."""
    if dtype == np.uint64:
        x = apply_elementwise("where", x >= 0, x, math.nan)
    if may_be_inexact:
        x = apply_elementwise("where", abs(x) < MAX_EXACT_INTEGER, x, math.nan)
    if dtype.itemsize < 8:
        period = 256.0**dtype.itemsize
        x = x - period * apply_unary("floor", (x - np.iinfo(dtype).min) / period)
    return make_tracer(x.tape, x.address, x.shape, dtype)


def _emulate_integers(operation: str, tracers: list[Tracer], dtype: DType) -> Tracer:
    """Apply an operation on integers of `dtype`, on a tape that holds them as float64."""
    tape = tracers[0].tape
    for x in tracers:
        constant: Any = x.value if isinstance(x, NumberTracer) else tape.arrays.get(x.address, 0)
        if x.kind == "i" and (largest := np.max(abs(constant))) > MAX_EXACT_INTEGER:
            raise tape.make_trace_error(f"it computes with the integer {largest}, above 2**53")
    if operation in COMPARISONS:
        return record_elementwise(operation, tracers, BOOL)
    for x in tracers[operation == "where" :]:
        if x.is_weak:
            x.astype(dtype)  # This raises OverflowError if the number is out of range.
    if operation not in _ADDITIONS | _MULTIPLICATIONS:
        return record_elementwise(operation, tracers, dtype)
    result = record_elementwise(operation, tracers, FLOAT64)
    if operation == "power":
        result = apply_unary("rint", result)
    is_product = operation in _MULTIPLICATIONS and all(x.dtype is not BOOL for x in tracers)
    return _wrap_integers(result, dtype, may_be_inexact=is_product)


def _compare_integers(operation: str, a: Tracer, b: Tracer) -> Tracer:
    """Compare integers or booleans exactly, even if no dtype holds both."""
    dtype, compare = get_common_dtype([a, b]), getattr(np, operation)
    if dtype is FLOAT64:  # One is a uint64, and the other is signed.
        is_first_signed = a.dtype.kind == "i"
        unsigned = [x.astype(np.uint64) for x in (a, b)]
        if_negative = compare(-1, 0) if is_first_signed else compare(0, -1)
        is_negative = (a if is_first_signed else b) < 0
        result = record_elementwise(operation, unsigned, BOOL)
        return apply_elementwise("where", is_negative, if_negative, result)
    for number, other in (a, b), (b, a):
        if isinstance(number, NumberTracer) and number.is_weak:
            if other.dtype is BOOL and number.value in (0, 1):
                dtype = BOOL
            elif not np.iinfo(dtype).min <= number.value <= np.iinfo(dtype).max:
                sign = 1 if number.value > 0 else -1
                result = compare(sign, 0) if number is a else compare(0, sign)
                return make_filled(as_tracer(a.tape, result), other.shape)
    return record_elementwise(operation, [x.astype(dtype, copy=False) for x in (a, b)], BOOL)


def _divide_integers(name: str, a: Tracer, b: Tracer) -> Tracer:
    """Apply floor_divide, remainder or fmod. Division by 0 gives 0."""
    dtype = resolve_operand_dtype(name, get_common_dtype([a, b]))
    a, b = a.astype(dtype), b.astype(dtype)
    if not a.tape.is_batch:
        result = apply_elementwise(name, a.astype(float), b.astype(float))
        return apply_elementwise("where", b == 0, 0.0, result).astype(dtype)
    if name != "fmod":
        return apply_elementwise(name, a, b)
    remainder = apply_elementwise("remainder", a, b)
    has_wrong_sign = (remainder != 0) & ((a < 0) != (b < 0))
    return apply_elementwise("where", has_wrong_sign, remainder - b, remainder)


def _make_division(name: str) -> Callable[[Any, Any], Tracer]:
    def apply(a: Any, b: Any) -> Tracer:
        tracers = as_tracers(a, b)
        if get_common_dtype(tracers).kind == "f":
            return apply_elementwise(name, *tracers)
        return _divide_integers(name, *tracers)

    return apply


def _make_bitwise(name: str) -> Callable[..., Tracer]:
    def apply(*operands: Any) -> Tracer:
        tracers = as_tracers(*operands)
        tape, dtype = tracers[0].tape, get_common_dtype(tracers)
        if dtype.kind == "f":
            raise TypeError(f"{name} is not defined for dtype={dtype}")
        if tape.is_batch:
            return apply_elementwise(name, *tracers)
        if dtype is not BOOL or name not in _LOGICAL_EQUIVALENTS:
            raise tape.make_trace_error(f"it applies {name} to the bits of a variable")
        return TRACED_FUNCTIONS[_LOGICAL_EQUIVALENTS[name]](*tracers)

    return apply


TRACED_FUNCTIONS |= {name: _make_division(name) for name in ("floor_divide", "remainder", "fmod")}
TRACED_FUNCTIONS |= {
    name: _make_bitwise(name) for name in (*_LOGICAL_EQUIVALENTS, "left_shift", "right_shift")
}
TRACED_FUNCTIONS |= {
    "wrap_integers": _wrap_integers,
    "emulate_integers": _emulate_integers,
    "compare_integers": _compare_integers,
}
