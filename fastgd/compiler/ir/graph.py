"""Immutable typed nodes, the graph that hash-conses them, and traversals."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastgd import budget
from fastgd.compiler.ir.layout import Shape

type DType = np.dtype[Any]
BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f4", "f8"))
_POLL_INTERVAL = 2048  # Nodes between two checks of the deadline.


class IRError(Exception):
    """A graph violates a rule of the IR. This is a fault in the compiler, not in its input."""


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False)
class Primitive:
    """One operation of the IR."""

    name: str
    # Returns the result type for the inputs and attributes, or raises `IRError`.
    infer_type: Callable[[Sequence[Node], Any], TensorType]
    # Computes a node in NumPy from its inputs' values. None if the node accesses memory.
    evaluate: Callable[..., NDArray[Any]] | None = None
    # vjp(node, adjoint, is_sharp) returns each input's adjoint, or None; see `Operation.sharp`.
    vjp: Callable[[Node, Node, bool], Sequence[Node | None]] | None = None
    is_elementwise: bool = False


class Node:
    """The result of a primitive: an array in C order. Only `Graph.add_node` creates nodes."""

    __slots__ = "attributes", "dtype", "graph", "id", "inputs", "op", "primitive", "shape", "size"

    def __init__(
        self, graph: Graph, primitive: Primitive, inputs: tuple[Node, ...], attributes: Any
    ) -> None:
        self.shape, self.dtype = primitive.infer_type(inputs, attributes)
        self.graph, self.primitive, self.op = graph, primitive, primitive.name
        self.inputs, self.attributes, self.size = inputs, attributes, math.prod(self.shape)
        self.id: int = len(graph.nodes)  # Larger than the id of every input.

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


class Graph:
    """The owner of a set of nodes. Equal expressions are the same node."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}

    def add_node(
        self, primitive: Primitive, inputs: Sequence[Node] = (), attributes: Hashable = None
    ) -> Node:
        key = primitive, tuple(inputs), attributes
        if (node := self.nodes.get(key)) is None:
            node = self.nodes[key] = Node(self, *key)
            if not node.id % _POLL_INTERVAL:
                budget.charge_work(0)
        return node


def list_ancestors(outputs: Iterable[Node]) -> list[Node]:
    """Return `outputs` and every node that they depend on, in topological order."""
    visited = set(outputs)
    pending = list(visited)
    while pending:
        for operand in pending.pop().inputs:
            if operand not in visited:
                visited.add(operand)
                pending.append(operand)
    return sorted(visited, key=attrgetter("id"))


def count_uses(outputs: Sequence[Node]) -> Counter[Node]:
    """Count how often each node is an input or one of the `outputs`."""
    uses = Counter(operand for node in list_ancestors(outputs) for operand in node.inputs)
    uses.update(outputs)
    return uses


def rewrite_graph(
    outputs: Sequence[Node],
    rewrite_node: Callable[[Graph, Node, list[Node]], Node],
    graph: Graph | None = None,
) -> list[Node]:
    """Rebuild `outputs` in `graph`, or in a new one, by `rewrite_node(graph, node, new_inputs)`."""
    graph, new_nodes = graph or Graph(), dict[Node, Node]()
    for node in list_ancestors(outputs):
        new_nodes[node] = rewrite_node(graph, node, [new_nodes[operand] for operand in node.inputs])
    return [new_nodes[output] for output in outputs]


def copy_node(graph: Graph, node: Node, inputs: Sequence[Node]) -> Node:
    return graph.add_node(node.primitive, inputs, node.attributes)
