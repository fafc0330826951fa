"""The dtype, shape and memory order that a compiled gradient expects of each argument."""

from typing import Any, Literal, NamedTuple

import numpy as np

from fastgd.runtime.memory import Array

# A scalar is passed in the widest dtype of its kind, so that any Python or NumPy number fits.
_SCALAR_DTYPES = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}
_SCALAR_DESCRIPTIONS = {"bool": "a boolean", "int64": "an integer", "float64": "a real number"}


def get_argument_name(index: int) -> str:
    """Return the name of entry `index` of `(x, *args)`."""
    return f"args[{index - 1}]" if index else "x"


def convert_argument(name: str, value: Any) -> Array | float:
    """Return `value` as an ndarray of one or more dimensions, or as a Python number."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or remove them")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must be a number or a rectangular array") from error
    dtype = array.dtype
    if dtype.kind not in _SCALAR_DTYPES or not dtype.isnative or dtype.char in "eg":
        description = f"an array of dtype {dtype}" if array.ndim else f"{value!r:.60}"
        raise TypeError(
            f"{name} must be a number, or an array of booleans, integers, float32 or float64, but "
            f"it is {description}. Let f read any other object from a closure or a global."
        )
    return array if array.ndim else array.item()


class ArgumentType(NamedTuple):
    """What numba checks when it compiles a call."""

    dtype: str
    ndim: int  # 0 for a scalar.
    order: Literal["C", "F"]  # An array in any other order is copied.

    def describe_values(self) -> str:
        if self.ndim:
            return f"an array of dtype {self.dtype}"
        return _SCALAR_DESCRIPTIONS[self.dtype]

    def accepts_dtype(self, dtype: np.dtype[Any]) -> bool:
        if self.ndim:
            return dtype == self.dtype
        return np.can_cast(dtype, self.dtype, "same_kind")


class ArgumentSpec(NamedTuple):
    type: ArgumentType
    shape: tuple[int, ...]

    @classmethod
    def from_example(cls, example: Array | float) -> ArgumentSpec:
        array = np.asarray(example)
        dtype = array.dtype.name if array.ndim else _SCALAR_DTYPES[array.dtype.kind]
        return cls(ArgumentType(dtype, array.ndim, "F" if array.flags.fnc else "C"), array.shape)

    def check_value(self, name: str, value: Array | float) -> None:
        """Raise the error of compiled code for `value`, with the details that it cannot give."""
        array = np.asarray(value)
        if array.shape != self.shape:
            raise ValueError(
                f"{name} has the shape {array.shape}, but the gradient was compiled for the shape "
                f"{self.shape}"
            )
        if not self.type.accepts_dtype(array.dtype):
            raise TypeError(
                f"{name} has the dtype {array.dtype}, but the gradient was compiled for "
                f"{self.type.describe_values()}"
            )
