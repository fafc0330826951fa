"""The symbolic values that derivative rules are written in. Booleans are 1 and 0."""

from collections.abc import Sequence
from typing import Any, Self


class Expression:
    """Base class that maps Python's operators to entries of `OPERATIONS`."""

    @property
    def is_float32(self) -> bool:
        """Whether a rule may trade float64 accuracy for speed."""
        return False

    def apply_operation(self, name: str, *others: Any) -> Self:
        raise NotImplementedError

    def make_constant(self, number: float) -> Self:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self.apply_operation("add", other)

    def __sub__(self, other: Any) -> Self:
        return self.apply_operation("subtract", other)

    def __rsub__(self, other: float) -> Self:
        return self.make_constant(other) - self

    def __mul__(self, other: Any) -> Self:
        return self.apply_operation("multiply", other)

    def __truediv__(self, other: Any) -> Self:
        return self.apply_operation("divide", other)

    def __rtruediv__(self, other: float) -> Self:
        return self.make_constant(other) / self

    def __abs__(self) -> Self:
        return self.apply_operation("absolute")

    def __neg__(self) -> Self:
        return self.apply_operation("negative")

    def __lt__(self, other: Any) -> Self:
        return self.apply_operation("less", other)

    def __gt__(self, other: Any) -> Self:
        operand: Any = other if isinstance(other, Expression) else self.make_constant(other)
        return operand.apply_operation("less", self)

    __radd__, __rmul__ = __add__, __mul__


def evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Apply Horner's scheme to two or more `coefficients` in ascending order."""
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result
