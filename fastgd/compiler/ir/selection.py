"""The reductions that select one element for each position: maximum, minimum and last."""

from fastgd.compiler.ir.elementwise import apply_operation, cast_node
from fastgd.compiler.ir.graph import Node, Primitive
from fastgd.compiler.ir.layout import Layout, Shape
from fastgd.compiler.ir.structural import (
    Reduction,
    evaluate_reduction,
    infer_reduction,
    make_sum,
    make_view,
)


def make_selection(
    x: Node, layout: Layout, shape: Shape, combiner: str, index: Node | None = None
) -> Node:
    """Like `make_sum`, with another `combiner`; see `Reduction`. "last" is not differentiable."""
    inputs = [x] if index is None else [x, index]
    return x.graph.add_node(SELECT, inputs, Reduction(layout, shape, combiner))


def _differentiate_selection(node: Node, adjoint: Node, is_sharp: bool) -> list[Node]:
    """Tied elements get equal fractions of the adjoint."""
    (x, *index), (layout, shape, _) = node.inputs, node.attributes
    is_selected = apply_operation("equal", x, make_view(node, layout, *index))
    counts = make_sum(cast_node(is_selected, x.dtype), layout, shape, *index)
    fractions = make_view(apply_operation("divide", adjoint, counts), layout, *index)
    return [apply_operation("where", is_selected, fractions, 0)]


SELECT = Primitive("select", infer_reduction, evaluate_reduction, _differentiate_selection)
