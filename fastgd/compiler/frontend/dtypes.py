"""NumPy's rules for the dtype in which an elementwise operation is computed."""

import functools

import numpy as np

from fastgd.compiler.ir.graph import BOOL, FLOAT32, FLOAT64, INT64, DType

MAX_EXACT_INTEGER = 2**53  # Every integer up to this is a float64.
COMPARISONS = frozenset(["less", "less_equal", "equal", "not_equal"])
ROUNDINGS = frozenset(["floor", "ceil", "trunc"])  # These return integers unchanged.
_BOOL_OPERATIONS = {
    *("add", "multiply", "maximum", "minimum", "absolute", "positive", "detached", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", *COMPARISONS, *ROUNDINGS),
}
_SIGNED_OPERATIONS = {"subtract", "negative", "sign"}
_INTEGER_OPERATIONS = {
    *("square", "power", "floor_divide", "remainder", "fmod", "left_shift", "right_shift")
}

# A dtype; or the type of a Python number, which is weak and adapts to the other operands.
type OperandType = DType | type[int | float]


@functools.cache
def normalize_dtype(dtype: DType) -> DType:
    """Return the nearest dtype that is traced, as an object that can be compared by identity."""
    if dtype.kind == "f":
        return FLOAT32 if dtype.itemsize <= 4 else FLOAT64
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")


def promote_types(types: list[OperandType]) -> DType:
    return normalize_dtype(np.result_type(*[t() if isinstance(t, type) else t for t in types]))


def resolve_operand_dtype(operation: str, dtype: DType) -> DType:
    """Return the dtype in which `operation` is applied to operands that promote to `dtype`.

    Where NumPy would use float16, this is float32.
    """
    if dtype.kind == "f" or operation in _BOOL_OPERATIONS:
        return dtype
    if operation in _SIGNED_OPERATIONS:
        if dtype is BOOL:
            raise TypeError(f"{operation} is not defined for dtype=bool; use ^ or ~")
        return dtype
    if operation in _INTEGER_OPERATIONS:
        return np.dtype(np.int8) if dtype is BOOL else dtype
    is_narrow = dtype.itemsize <= 2 and operation != "divide" and operation in vars(np)
    return FLOAT32 if is_narrow else FLOAT64


def get_accumulator_dtype(dtype: DType) -> DType:
    """Return the dtype of a sum or a product of elements of `dtype`."""
    return dtype if dtype.kind == "f" else np.dtype(np.uint64) if dtype.kind == "u" else INT64
