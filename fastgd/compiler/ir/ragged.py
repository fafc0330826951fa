"""Arrays whose first axis has a length that is known only at run time.

The shape of such a *ragged* node gives its capacity. Only its first rows exist, and only they are
computed, reduced or written. `truncate` makes a node ragged. So is what is computed from one
element by element, gathered by a ragged index, or viewed row by row.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastgd.compiler.ir.graph import INT64, IRError, Node, Primitive, TensorType, list_ancestors
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.structural import is_strided_view, make_iota

# Their results have a static shape, whatever their operands have.
REDUCTIONS = frozenset(["sum", "select"])


class RaggedLength(NamedTuple):
    node: Node  # An int64 scalar, which is clipped to the capacity.
    expected: int  # A typical value, for the cost models.


def truncate_node(x: Node, length: RaggedLength) -> Node:
    """Return the first `length` rows of `x`. If `x` is a reduction, only those are initialised."""
    return x.graph.add_node(TRUNCATE, [x, length.node], length.expected)


def make_ragged_range(length: RaggedLength, capacity: int) -> Node:
    return truncate_node(make_iota(length.node.graph, Layout.make_packed((capacity,))), length)


def make_prefix_sum(x: Node) -> Node:
    """Return the inclusive cumulative sum of an int64 vector."""
    return x.graph.add_node(PREFIX_SUM, [x])


def _is_row_view(view: Node) -> bool:
    """Return whether each row of the strided `view` reads only the same row of its source."""
    (source,), (shape, offset, strides, *_) = view.inputs, view.attributes
    row_size = math.prod(source.shape[1:])
    low, high = Layout(shape[1:], offset, strides[1:]).position_range
    return (shape[:1], strides[:1]) == (
        source.shape[:1],
        (row_size,),
    ) and 0 <= low <= high < row_size


def find_ragged_lengths(nodes: Iterable[Node]) -> dict[Node, RaggedLength]:
    """Return the length of each of the sorted `nodes` that loops over a ragged axis.

    These are the ragged nodes, and the reductions and writes of them.
    """
    lengths = dict[Node, RaggedLength]()
    for node in nodes:
        if not lengths and node.op != "truncate":
            continue
        is_gather = node.op == "view" and not is_strided_view(node)
        operands = node.inputs[1:] if is_gather else node.inputs
        inherited = {lengths[x] for x in operands if x in lengths and x.op not in REDUCTIONS}
        if node.op == "truncate":
            inherited.add(RaggedLength(node.inputs[1], node.attributes))
        if not inherited:
            continue
        if len(inherited) > 1:
            raise IRError(f"node {node.id} ({node.op}) has operands of different run-time lengths")
        if node.op == "accumulate" or (is_strided_view(node) and not _is_row_view(node)):
            raise IRError(f"node {node.id} ({node.op}) reads beyond the length of its operand")
        (lengths[node],) = inherited
    return lengths


def find_ragged_length(node: Node) -> RaggedLength | None:
    return find_ragged_lengths(list_ancestors([node])).get(node)


def _infer_truncation(inputs: Sequence[Node], expected: int) -> TensorType:
    x, length = inputs
    # `simplify` would remove an axis of length 1.
    if not x.shape or x.shape[0] < 2 or length.type != ((), INT64):
        raise IRError(f"truncate has the operand types {x.type} and {length.type}")
    return x.type


def _infer_prefix_sum(inputs: Sequence[Node], _: None) -> TensorType:
    if len(inputs[0].shape) != 1 or inputs[0].dtype != INT64:
        raise IRError(f"prefix_sum has the operand type {inputs[0].type}")
    return inputs[0].type


TRUNCATE = Primitive("truncate", _infer_truncation, lambda node, x, length: x)
PREFIX_SUM = Primitive("prefix_sum", _infer_prefix_sum, lambda node, x: np.cumsum(x))
