"""Typed access to one section of a saved object: a JSON object and the arrays under a prefix."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.runtime.memory import Array

Header = dict[str, Any]
Shape = tuple[int | None, ...]  # None matches any length.
MAX_INTEGER = 2**62  # A kernel may add to a counter without overflowing int64.


@dataclass(frozen=True)
class SectionWriter:
    """Collects the arrays. An encoder returns its section of the header."""

    arrays: dict[str, Array]
    objects: list[object] | None  # What a pickle holds beside the file; None for `save`.
    prefix: str = ""

    def open_section(self, name: str) -> SectionWriter:
        return SectionWriter(self.arrays, self.objects, f"{self.prefix}{name}/")

    def add_array(self, name: str, array: Array | float | None) -> None:
        """Add the member `name`, unless `array` is None."""
        if array is not None:
            self.arrays[self.prefix + name] = np.asarray(array)

    def add_object(self, value: object, reason: str) -> Header:
        """Return a reference to a `value` that only a pickle can hold.

        Under `save`, raise a TypeError with the message `reason`.
        """
        if self.objects is None:
            raise TypeError(f"{reason}, or use pickle")
        self.objects.append(value)
        return {"object": len(self.objects) - 1}


def is_reference(value: object) -> bool:
    """Return whether `value` is a result of `SectionWriter.add_object`."""
    return isinstance(value, dict) and value.keys() == {"object"}


@dataclass(frozen=True)
class SectionReader:
    """Each getter checks its value, and raises a ValueError that names the key."""

    header: Header
    arrays: dict[str, Array]
    objects: Sequence[object]
    prefix: str = ""

    def open_section(self, name: str) -> SectionReader:
        return SectionReader(
            self._get_value(name, dict), self.arrays, self.objects, f"{self.prefix}{name}/"
        )

    def check_consistent(self, condition: object, name: str) -> None:
        if not condition:
            raise ValueError(f"its {self.prefix}{name} is inconsistent")

    def has_value(self, key: str) -> bool:
        return self.header.get(key) is not None

    def has_array(self, name: str) -> bool:
        return self.prefix + name in self.arrays

    def _get_value(self, key: str, *types: type) -> Any:
        if key not in self.header:
            raise ValueError(f"its {self.prefix}{key} is missing")
        if type(value := self.header[key]) not in types:
            raise ValueError(
                f"its {self.prefix}{key} is {value!r:.60}, not of type {types[0].__name__}"
            )
        return value

    def get_text(self, key: str, choices: Collection[str] | None = None) -> str:
        text = self._get_value(key, str)
        self.check_consistent(choices is None or text in choices, key)
        return text

    def get_optional_text(self, key: str) -> str | None:
        return self.get_text(key) if self.has_value(key) else None

    def get_flag(self, key: str) -> bool:
        return self._get_value(key, bool)

    def get_float(self, key: str) -> float:
        return float(self._get_value(key, float, int))

    def get_integer(self, key: str, low: int = 0, high: int = MAX_INTEGER) -> int:
        integer = self._get_value(key, int)
        self.check_consistent(low <= integer <= high, key)
        return integer

    def get_list[Item](self, key: str, item_type: type[Item]) -> list[Item]:
        items = self._get_value(key, list)
        self.check_consistent(all(isinstance(item, item_type) for item in items), key)
        return items

    def get_object(self, reference: Header) -> Any:
        return self.objects[reference["object"]]

    def get_array(self, name: str, shape: Shape | None = None, dtype: Any = np.float64) -> Array:
        """Return the member `name`. `dtype` may be abstract, such as `np.floating`."""
        if (array := self.arrays.get(self.prefix + name)) is None:
            raise ValueError(f"its {self.prefix}{name}.npy is missing")
        has_shape = shape is None or (
            array.ndim == len(shape)
            and all(length in (None, n) for length, n in zip(shape, array.shape, strict=True))
        )
        if not (has_shape and np.issubdtype(array.dtype, dtype)):
            raise ValueError(
                f"its {self.prefix}{name}.npy has an inconsistent shape {array.shape} "
                f"or dtype {array.dtype}"
            )
        return array

    def get_optional_array(self, name: str, shape: Shape, dtype: Any = np.float64) -> Array | None:
        return self.get_array(name, shape, dtype) if self.has_array(name) else None
