"""Complex arithmetic on pairs of symbolic real values."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ComplexPair:
    """A complex number whose parts are any values with Python's arithmetic operators."""

    real: Any
    imag: Any

    def __add__(self, other: Any) -> ComplexPair:
        if isinstance(other, ComplexPair):
            return ComplexPair(self.real + other.real, self.imag + other.imag)
        return ComplexPair(self.real + other, self.imag)

    def __mul__(self, other: Any) -> ComplexPair:
        if isinstance(other, ComplexPair):
            return ComplexPair(
                self.real * other.real - self.imag * other.imag,
                self.real * other.imag + self.imag * other.real,
            )
        return ComplexPair(self.real * other, self.imag * other)

    def compute_reciprocal(self) -> ComplexPair:
        inverse_norm = 1 / (self.real * self.real + self.imag * self.imag)
        return ComplexPair(self.real * inverse_norm, -self.imag * inverse_norm)
