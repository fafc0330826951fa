"""Moving slices and reshapes from the result of an elementwise operation to its operands."""

from collections import defaultdict
from collections.abc import Sequence

from fastgd.compiler.ir.graph import Graph, Node, copy_node, list_ancestors, rewrite_graph
from fastgd.compiler.ir.layout import Layout, compose_layouts
from fastgd.compiler.ir.structural import is_strided_view, make_view

_MAX_VIEWS = 8


def _find_viewed_layouts(outputs: Sequence[Node]) -> dict[Node, list[Layout]]:
    """Return the elementwise nodes that are only read in parts, each part once; and those parts."""
    # The layouts in which each node is requested. None stands for the node itself.
    requests = defaultdict[Node, dict[Layout | None, None]](dict)
    for output in outputs:
        requests[output][None] = None
    viewed = {}
    for node in reversed(list_ancestors(outputs)):
        layouts = [layout for layout in requests[node] if layout]
        operand_requests: Sequence[Layout | None] = [None]
        if is_strided_view(node):
            operand_requests = [node.attributes]
        elif (
            node.primitive.is_elementwise
            and node.op not in ("copy", "product")
            and len(requests[node]) == len(layouts) <= _MAX_VIEWS
            and sum(layout.size for layout in layouts) <= node.size
            and all(
                compose_layouts(layout, operand.attributes)
                for operand in filter(is_strided_view, node.inputs)
                for layout in layouts
            )
        ):
            operand_requests = viewed[node] = layouts
        for operand in node.inputs:
            requests[operand].update(dict.fromkeys(operand_requests))
    return viewed


def push_views(outputs: Sequence[Node]) -> list[Node]:
    """Compute `(a + b)[:, :n]` as `a[:, :n] + b[:, :n]`, so that it fuses with its users."""
    viewed, parts = _find_viewed_layouts(outputs), dict[tuple[Node, Layout], Node]()

    def get_part(old: Node, new: Node, layout: Layout) -> Node:
        return parts.get((old, layout)) or make_view(new, layout)

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        if is_strided_view(node):
            return get_part(node.inputs[0], inputs[0], node.attributes)
        for layout in viewed.get(node, ()):
            operands = [get_part(*pair, layout) for pair in zip(node.inputs, inputs, strict=True)]
            parts[node, layout] = copy_node(graph, node, operands)
        return copy_node(graph, node, inputs)

    return rewrite_graph(outputs, rewrite_node)
