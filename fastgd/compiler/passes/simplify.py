"""Local rewrites into the canonical form that the later passes expect.

In that form no axis has length 1, and the source of a view is never a literal, an iota or a view
without an index.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fastgd.compiler.ir.elementwise import apply_operation, cast_node
from fastgd.compiler.ir.graph import (
    BOOL,
    DType,
    Graph,
    Node,
    TensorType,
    copy_node,
    count_uses,
    rewrite_graph,
)
from fastgd.compiler.ir.layout import Layout, compose_layouts, squeeze_shape
from fastgd.compiler.ir.memory import read_argument
from fastgd.compiler.ir.structural import (
    Constant,
    Reduction,
    accumulate_terms,
    is_strided_view,
    make_iota,
    make_literal,
    make_view,
)

_MAX_SEARCHED_TERMS = 16


def _find_scalar_terms(x: Node, position: int) -> list[Node] | None:
    """Return the terms at `position` if `x` is assembled from a few scalars, or else None."""
    sums = x.inputs if x.op == "accumulate" else [x]
    if len(sums) > _MAX_SEARCHED_TERMS or any(
        term.op != "sum" or len(term.inputs) > 1 or term.inputs[0].shape for term in sums
    ):
        return None
    return [term.inputs[0] for term in sums if term.attributes.layout.offset == position]


def _simplify_view(x: Node, layout: Layout, index: Node | None = None) -> Node:
    if x.op == "literal":
        return make_literal(x.graph, x.attributes.value, TensorType(layout.shape, x.dtype))
    if index and (layout.index_length == 1 or not layout.index_stride):
        layout, index = Layout(*layout[:3]), None
    if layout.shape == x.shape and layout.is_packed:
        return x
    if not (layout.shape or index) and (terms := _find_scalar_terms(x, layout.offset)):
        return functools.reduce(functools.partial(apply_operation, "add"), terms)
    if is_strided_view(x) or x.op == "iota":
        composed = compose_layouts(layout, x.attributes)
        if composed and x.op == "view":
            return _simplify_view(x.inputs[0], composed, index)
        if composed and not index:
            return make_iota(x.graph, composed)
        x = apply_operation("copy", x)
    return make_view(x, layout, index)


def _simplify_cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if x.op == "literal":
        return _fold_literals(cast_node(x, dtype))
    if x.op == "constant":  # It is cast once, when the constants are packed.
        number, _, previous_dtypes = x.attributes
        constant = Constant(number, TensorType(x.shape, dtype), (*previous_dtypes, x.dtype))
        return x.graph.add_node(x.primitive, (), constant)
    if x.op == "cast" and _is_lossless(x.inputs[0].dtype, x.dtype):
        return _simplify_cast(x.inputs[0], dtype)
    if x.op == "view":
        source, *index = x.inputs
        if source.op == "constant" or (not index and source.size < x.size):
            return _simplify_view(_simplify_cast(source, dtype), x.attributes, *index)
    return cast_node(x, dtype)


def _is_lossless(source: DType, target: DType) -> bool:
    return source == BOOL or (source.kind == target.kind and source.itemsize <= target.itemsize)


@np.errstate(all="ignore")
def _fold_literals(node: Node) -> Node:
    assert node.primitive.evaluate
    values = (np.array(x.attributes.value, x.dtype) for x in node.inputs)
    return make_literal(node.graph, node.primitive.evaluate(node, *values).item(), node.type)


def _simplify_elementwise(node: Node) -> Node:
    numbers = [x.attributes.value if x.op == "literal" else None for x in node.inputs]
    if None not in numbers:
        return _fold_literals(node)
    match node.op, numbers:
        case "positive", _:
            return node.inputs[0]
        case "multiply" | "product" | "scaled" | "divide", [None, 1]:
            return node.inputs[0]
        case "multiply" | "product" | "scaled", [1, None]:
            return node.inputs[1]
        case "scaled", [None, factor] | [factor, None] if factor and math.isfinite(factor):
            return apply_operation("multiply", *node.inputs)
        case "not_equal", [None, 0] if node.inputs[0].op == "cast":
            if (source := node.inputs[0].inputs[0]).dtype == BOOL:
                return source
    return node


def _simplify_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
    attributes, shape = node.attributes, squeeze_shape(node.shape)
    match node.op:
        case "view":
            return _simplify_view(inputs[0], attributes.squeeze_axes(), *inputs[1:])
        case "cast":
            return _simplify_cast(inputs[0], node.dtype)
        case "input":
            return read_argument(graph, attributes[0], shape)
        case "literal" | "constant":
            attributes = attributes._replace(type=TensorType(shape, node.dtype))
        case "iota":
            attributes = attributes.squeeze_axes()
        case "load":
            strides = Layout(node.shape, 0, attributes.strides).squeeze_axes().strides
            attributes = attributes._replace(strides=strides)
        case "sum" | "select":
            attributes = Reduction(attributes.layout.squeeze_axes(), shape, attributes.combiner)
            if attributes.layout.is_packed and attributes.layout.size == node.size:
                return _simplify_view(inputs[0], Layout.make_packed(shape))
        case "truncate" if inputs[1].op != "copy":  # A loop reads its length from a buffer.
            inputs = [inputs[0], apply_operation("copy", inputs[1])]
        case "prefix_sum" if not shape:
            return inputs[0]
        case "write":
            attributes = attributes._replace(layout=attributes.layout.squeeze_axes())
            # Another write may overwrite the source of a value that is only moved.
            inputs = [apply_operation("copy", x) if _is_argument_view(x) else x for x in inputs]
        case "prefetch" if inputs[0].op != node.inputs[0].op or is_strided_view(inputs[0]):
            return make_literal(graph, 0, node.type)  # The index has been removed.
    result = graph.add_node(node.primitive, inputs, attributes)
    return _simplify_elementwise(result) if node.primitive.is_elementwise else result


def _is_argument_view(x: Node) -> bool:
    return (x.inputs[0] if is_strided_view(x) else x).op == "input"


def simplify_graph(outputs: Sequence[Node]) -> list[Node]:
    return rewrite_graph(outputs, _simplify_node)


def merge_sums(outputs: Sequence[Node]) -> list[Node]:
    """Turn a chain of additions of sums, as in `out += a @ b`, into one accumulation in place."""
    uses = count_uses(outputs)
    # For each link of a chain: its sums, and any other addend.
    chains = dict[Node, tuple[list[Node], list[Node]]]()

    def split_addend(old: Node, new: Node) -> tuple[list[Node], list[Node]]:
        if uses[old] == 1 and old in chains:
            return chains[old]
        return ([new], []) if uses[old] == 1 and new.op == "sum" and new.shape else ([], [new])

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        if node.op == "add" and not node.attributes:
            left, right = map(split_addend, node.inputs, inputs, strict=True)
            sums, others = left[0] + right[0], left[1] + right[1]
            if sums and len(others) <= 1:
                chains[node], total = (sums, others), accumulate_terms(sums)
                return apply_operation("add", total, *others) if others else total
        return copy_node(graph, node, inputs)

    return rewrite_graph(outputs, rewrite_node)
