"""Recognising formulas that users write out, and that have a faster primitive."""

from collections.abc import Mapping, Sequence

from fastgd.compiler.ir.elementwise import apply_operation
from fastgd.compiler.ir.graph import Graph, Node, copy_node, rewrite_graph
from fastgd.compiler.ir.structural import is_strided_view, make_literal


def fix_numbers(outputs: Sequence[Node], numbers: Mapping[int, float]) -> list[Node]:
    """Replace the entries of constant 0 that `numbers` lists by literals, outside contractions."""

    def fix_operand(node: Node) -> Node:
        source = node.inputs[0] if is_strided_view(node) else node
        if source.op == "constant" and source.attributes.number == 0:
            low, high = (0, node.size - 1) if source is node else node.attributes.position_range
            if low == high and low in numbers:
                return make_literal(node.graph, numbers[low], node.type)
        return node

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        is_fixed = node.primitive.is_elementwise and node.op != "product"
        return copy_node(graph, node, [*map(fix_operand, inputs)] if is_fixed else inputs)

    return rewrite_graph(outputs, rewrite_node)


def _is_one(node: Node) -> bool:
    return node.op == "literal" and node.attributes.value == 1


def _find_logistic_exponent(denominator: Node) -> Node | None:
    """Return z if `denominator` is 1 + exp(z)."""
    if denominator.op == "add":
        for one, term in denominator.inputs, denominator.inputs[::-1]:
            if _is_one(one) and term.op == "exp":
                return term.inputs[0]
    return None


def replace_idioms(outputs: Sequence[Node]) -> list[Node]:
    """Replace 1 / (1 + exp(-z)) by expit(z), whose derivative needs no intermediate result."""

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        is_reciprocal = node.op == "divide" and not node.attributes and _is_one(inputs[0])
        if is_reciprocal and (exponent := _find_logistic_exponent(inputs[1])):
            is_negated = exponent.op == "negative"
            z = exponent.inputs[0] if is_negated else apply_operation("negative", exponent)
            return apply_operation("expit", z)
        return copy_node(graph, node, inputs)

    return rewrite_graph(outputs, rewrite_node)
