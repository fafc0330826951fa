"""The interpreter's intrinsics, which select an entry of `OPERATIONS` by its index at run time."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import Any

from fastgd.kernels.model.expression import Expression
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime import ir_math
from fastgd.runtime.ir_math import IRValue
from fastgd.runtime.ir_switch import make_switch_intrinsic


class _IRExpression(Expression):
    """If it `is_sharp`, its products are 0 where a factor is 0, even if the other is not finite."""

    def __init__(self, value: IRValue, *, is_sharp: bool = False) -> None:
        self.value, self.is_sharp = value, is_sharp

    def make_constant(self, number: float) -> _IRExpression:
        return _IRExpression(self.value.coerce_operand(number))

    def apply_operation(self, name: str, *others: Any) -> _IRExpression:
        operands = [
            (x if isinstance(x, _IRExpression) else self.make_constant(x)).value
            for x in (self, *others)
        ]
        name = "scaled" if self.is_sharp and name == "multiply" else name
        # Outlining keeps one copy of each long operation, which shortens the compilation.
        result = ir_math.call_outlined(name, OPERATIONS[name].emit, *operands)
        return _IRExpression(result, is_sharp=self.is_sharp)


class _DualExpression(Expression):
    """A value and its directional derivative, which is None for a constant."""

    def __init__(self, primal: _IRExpression, tangent: _IRExpression | None = None) -> None:
        self.primal, self.tangent = primal, tangent

    def make_constant(self, number: float) -> _DualExpression:
        return _DualExpression(self.primal.make_constant(number))

    def apply_operation(self, name: str, *others: Any) -> _DualExpression:
        operands = [
            x if isinstance(x, _DualExpression) else self.make_constant(x) for x in (self, *others)
        ]
        primals = [operand.primal for operand in operands]
        y, terms = primals[0].apply_operation(name, *primals[1:]), list[_IRExpression]()
        for index, operand in enumerate(operands):
            if operand.tangent:
                # An elementwise rule multiplies by a partial derivative, so it serves both modes.
                seed = _IRExpression(operand.tangent.value, is_sharp=True)
                terms += filter(None, OPERATIONS[name].rule(seed, y, *primals)[index : index + 1])
        return _DualExpression(y, reduce(add, terms) if terms else None)


def _apply_rule[E: Expression](name: str, operands: Sequence[E]) -> list[E]:
    """Return the result of operation `name`, and its partial derivatives in three operands."""
    first, *others = operands = operands[: OPERATIONS[name].arity]
    y = first.apply_operation(name, *others)
    partials = [*OPERATIONS[name].rule(y.make_constant(1), y, *operands), None, None, None][:3]
    return [output or y.make_constant(0) for output in (y, *partials)]


def _emit_partials(name: str, *values: IRValue) -> list[IRValue]:
    return [output.value for output in _apply_rule(name, [*map(_IRExpression, values)])]


def _emit_partial_tangents(name: str, *values: IRValue) -> list[IRValue]:
    expressions = [*map(_IRExpression, values)]
    operands = map(_DualExpression, expressions[:3], expressions[3:], strict=True)
    _, *partials = _apply_rule(name, [*operands])
    return [(dual.tangent or dual.primal.make_constant(0)).value for dual in partials]


# evaluate_operation(k, (a, b, c)) returns the value of operation k and its partial derivatives in
# a, b and c.
evaluate_operation = make_switch_intrinsic(
    [partial(_emit_partials, name) for name in OPERATIONS], 4
)
# differentiate_partials(k, (a, b, c, da, db, dc)) returns the derivatives of those three partial
# derivatives along (da, db, dc). Second partials alone could overflow where these products do not.
differentiate_partials = make_switch_intrinsic(
    [partial(_emit_partial_tangents, name) for name in OPERATIONS], 3
)
