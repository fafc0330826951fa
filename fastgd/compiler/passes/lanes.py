"""Running a graph on several independent inputs at once, one in each SIMD lane."""

from collections.abc import Sequence

from fastgd.compiler.ir.graph import Graph, Node, copy_node, list_ancestors, rewrite_graph
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.compiler.ir.memory import read_argument
from fastgd.compiler.ir.structural import Reduction, make_view
from fastgd.compiler.passes.differentiate import find_dependents


def _append_lane_axis(layout: Layout, lane_count: int, *, is_mapped: bool) -> Layout:
    """`is_mapped` tells whether the array that `layout` addresses has the lane axis."""
    scale = lane_count if is_mapped else 1
    return Layout(
        (*layout.shape, lane_count),
        layout.offset * scale,
        (*(stride * scale for stride in layout.strides), int(is_mapped)),
        layout.index_stride * scale,
        layout.index_length,
    )


def map_lanes(outputs: Sequence[Node], lane_count: int) -> list[Node]:
    """Append an axis of `lane_count` to every input and output. Constants are shared."""
    nodes = list_ancestors(outputs)
    mapped = find_dependents(nodes, (node for node in nodes if node.op == "input"))

    def get_mapped(old: Node, new: Node) -> Node:
        if old in mapped:
            return new
        return make_view(
            new, Layout((*old.shape, lane_count), 0, (*get_packed_strides(old.shape), 0))
        )

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        attributes, shape = node.attributes, (*node.shape, lane_count)
        if node not in mapped:
            return copy_node(graph, node, inputs)
        if node.op == "input":
            argument = attributes[0]
            offset, size = argument.offset * lane_count, argument.size * lane_count
            return read_argument(graph, argument._replace(offset=offset, size=size), shape)
        if node.op == "view":
            layout = _append_lane_axis(attributes, lane_count, is_mapped=node.inputs[0] in mapped)
            return make_view(
                inputs[0], layout, *map(get_mapped, node.inputs[1:], inputs[1:], strict=True)
            )
        if isinstance(attributes, Reduction):
            layout = _append_lane_axis(attributes.layout, lane_count, is_mapped=True)
            attributes = Reduction(layout, shape, attributes.combiner)
        return graph.add_node(
            node.primitive, [*map(get_mapped, node.inputs, inputs, strict=True)], attributes
        )

    return [*map(get_mapped, outputs, rewrite_graph(outputs, rewrite_node), strict=True)]
