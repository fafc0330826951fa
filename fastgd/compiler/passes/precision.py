"""Choosing the precision and the rounding of each floating-point operation."""

from collections.abc import Sequence

from fastgd.compiler.ir.elementwise import COMPARISONS, cast_node
from fastgd.compiler.ir.graph import (
    FLOAT32,
    FLOAT64,
    Graph,
    Node,
    copy_node,
    list_ancestors,
    rewrite_graph,
)
from fastgd.compiler.passes.differentiate import find_dependents

_STEP_FUNCTIONS = {
    *(*COMPARISONS, "sign", "copysign", "floor", "ceil", "trunc", "rint"),
    *("floor_divide", "remainder", "fmod"),
}


def _is_float_cast(node: Node, target_kinds: str) -> bool:
    return (
        node.op == "cast" and node.inputs[0].dtype.kind == "f" and node.dtype.kind in target_kinds
    )


def assign_precision(
    outputs: Sequence[Node], variables: Sequence[Node], *, is_float32: bool
) -> list[Node]:
    """Demote float64 arithmetic to float32 if `is_float32`, except where an ulp changes the result.

    That is on the way to an integer, and on the way from data to a step function. Where such a
    path depends on none of the `variables`, it is also marked as exact.
    """
    nodes = list_ancestors(outputs)
    varying = find_dependents(nodes, variables)
    sensitive = set(
        list_ancestors(
            node
            for node in nodes
            if _is_float_cast(node, "iu")
            or ((node.op in _STEP_FUNCTIONS or _is_float_cast(node, "b")) and node not in varying)
        )
    )

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        dtype = FLOAT32 if is_float32 and node not in sensitive else FLOAT64
        if node.op == "cast":
            return cast_node(inputs[0], dtype if node.dtype == FLOAT64 else node.dtype)
        if node.op != "view":  # A view is cast by its user, so that a table is not cast in full.
            inputs = [
                cast_node(new, dtype) if old.dtype == FLOAT64 else new
                for old, new in zip(node.inputs, inputs, strict=True)
            ]
        if node in sensitive and node not in varying and node.attributes is False:
            return graph.add_node(node.primitive, inputs, inputs[-1].dtype.kind == "f")
        return copy_node(graph, node, inputs)

    return rewrite_graph(outputs, rewrite_node)
