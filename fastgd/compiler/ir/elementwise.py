"""The elementwise primitives. All operands of one node have the same shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
lazy import scipy.special

from fastgd.compiler.ir.graph import BOOL, INT64, DType, IRError, Node, Primitive, TensorType
from fastgd.compiler.ir.structural import broadcast_scalar, make_literal
from fastgd.kernels.model.operations import OPERATIONS, Expression

COMPARISONS = "less", "less_equal", "equal", "not_equal"
# The dtype kinds that each operation accepts, where they are not just floats.
_OPERAND_KINDS = {
    **dict.fromkeys([*COMPARISONS, "where", "copy", "maximum", "minimum"], "biuf"),
    **dict.fromkeys(["add", "multiply", "product", "positive", "absolute", "detached"], "biuf"),
    **dict.fromkeys(["subtract", "negative", "square", "sign", "power"], "iuf"),
    **dict.fromkeys(["floor_divide", "remainder"], "iuf"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor", "invert"], "biu"),
    **dict.fromkeys(["left_shift", "right_shift"], "iu"),
}
# The operations that neither NumPy nor SciPy has under that name.
_NUMPY_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "copy": np.asarray,
    "positive": np.asarray,
    "detached": np.asarray,
    "product": np.multiply,
    "scaled": lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
}


def apply_operation(name: str, *operands: Node | float, is_exact: bool = False) -> Node:
    """Apply an elementwise operation, and broadcast scalar operands.

    A Python number takes the dtype of the other operands. Nodes are never cast implicitly. An
    operation that `is_exact` rounds as NumPy does, at some cost in speed.
    """
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    graph, shape = nodes[0].graph, max([node.shape for node in nodes], key=len)
    inputs = [
        broadcast_scalar(operand, shape)
        if isinstance(operand, Node)
        else make_literal(graph, operand, TensorType(shape, nodes[-1].dtype))
        for operand in operands
    ]
    return graph.add_node(ELEMENTWISE[name], inputs, is_exact)


def cast_node(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else x.graph.add_node(CAST, [x], dtype)


def check_index(index: Node, length: int) -> Node:
    """Return `index` as an int64 in `range(length)`, counting negative values from the end.

    An invalid value becomes 0, so the access is safe. Programs report it by `find_invalid_index`.
    """
    return index.graph.add_node(CHECK_INDEX, [cast_node(index, INT64)], length)


def find_invalid_index(checked: Node) -> Node:
    """Return the mask of the values that the `check_index` node `checked` replaces."""
    (index,), length = checked.inputs, checked.attributes
    is_low, is_high = (
        apply_operation("less", index, -length),
        apply_operation("less", length - 1, index),
    )
    return apply_operation("bitwise_or", is_low, is_high)


class NodeExpression(Expression):
    """A float node, as an operand of a derivative rule or an update rule. Booleans are 1 and 0.

    If it `is_sharp`, its products are 0 wherever a factor is 0, even if the other is not finite.
    """

    def __init__(self, node: Node, *, is_sharp: bool = False) -> None:
        self.node, self.is_sharp = node, is_sharp

    @property
    def is_float32(self) -> bool:
        return self.node.dtype == np.float32

    def make_constant(self, number: float) -> NodeExpression:
        return NodeExpression(make_literal(self.node.graph, number, self.node.type))

    def apply_operation(self, name: str, *others: Any) -> NodeExpression:
        operands = [
            x.node if isinstance(x, NodeExpression) else self.make_constant(x).node
            for x in (self, *others)
        ]
        if name == "where":
            operands[0] = apply_operation("not_equal", operands[0], 0)
        is_sharp = self.is_sharp and name == "multiply"
        result = apply_operation("scaled" if is_sharp else name, *operands)
        return NodeExpression(cast_node(result, operands[-1].dtype), is_sharp=is_sharp)


def _infer_elementwise(name: str, inputs: Sequence[Node], is_exact: bool) -> TensorType:
    shape, dtype = inputs[-1].shape, inputs[-1].dtype
    for position, operand in enumerate(inputs):
        expected_dtype = BOOL if name == "where" and position == 0 else dtype
        if operand.shape != shape or operand.dtype != expected_dtype:
            raise IRError(f"{name} has the operand types {[x.type for x in inputs]}")
    if dtype.kind not in _OPERAND_KINDS.get(name, "f"):
        raise IRError(f"{name} is not defined for {dtype}")
    return TensorType(shape, BOOL if name in COMPARISONS else dtype)


def _evaluate_elementwise(node: Node, *values: Any) -> Any:
    name = node.op
    if name in OPERATIONS and (evaluate := OPERATIONS[name].evaluate):
        return evaluate(*values)
    function = _NUMPY_EQUIVALENTS.get(name) or vars(np).get(name) or getattr(scipy.special, name)
    return function(*values)


def _differentiate_elementwise(node: Node, adjoint: Node, is_sharp: bool) -> list[Node | None]:
    if node.op == "copy":
        return [adjoint]
    if node.op == "product":
        return [apply_operation("product", adjoint, other) for other in reversed(node.inputs)]
    operands = (NodeExpression(cast_node(operand, node.dtype)) for operand in node.inputs)
    terms = OPERATIONS[node.op].rule(
        NodeExpression(adjoint, is_sharp=is_sharp), NodeExpression(node), *operands
    )
    return [term and term.node for term in terms]


def _infer_checked_index(inputs: Sequence[Node], length: int) -> TensorType:
    if inputs[0].dtype != INT64 or length < 1:
        raise IRError(f"check_index has dtype={inputs[0].dtype} and {length=}")
    return inputs[0].type


def _evaluate_checked_index(node: Node, index: Any) -> Any:
    length = node.attributes
    return np.where((-length <= index) & (index < length), index % length, 0)


# "product" is the multiplication inside a contraction, and "copy" gives a view its own buffer.
ELEMENTWISE = {
    name: Primitive(
        name,
        partial(_infer_elementwise, name),
        _evaluate_elementwise,
        _differentiate_elementwise,
        is_elementwise=True,
    )
    for name in (*OPERATIONS, *_OPERAND_KINDS)
}
CAST = Primitive(
    "cast",
    lambda inputs, dtype: TensorType(inputs[0].shape, dtype),
    lambda node, x: x.astype(node.dtype),
    lambda node, adjoint, _: [cast_node(adjoint, node.inputs[0].dtype)],
    is_elementwise=True,
)
CHECK_INDEX = Primitive(
    "check_index", _infer_checked_index, _evaluate_checked_index, is_elementwise=True
)
