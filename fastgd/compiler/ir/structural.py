"""The primitives that create arrays or move their elements.

`view` reads an array through a `Layout`: a slice, transposition, broadcast, window or gather.
`sum` adds through one: a reduction, padding or scatter. Each is the adjoint of the other.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastgd.compiler.ir.graph import INT64, DType, Graph, IRError, Node, Primitive, TensorType
from fastgd.compiler.ir.layout import Layout, Shape


class Literal(NamedTuple):
    """An array filled with one number."""

    bits: bytes  # Unlike a float, these tell -0.0 from 0.0, and NaN equals NaN.
    type: TensorType

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.type.dtype).item()


class Constant(NamedTuple):
    """Array `number` of the trace, whose values are given at run time."""

    number: int
    type: TensorType
    previous_dtypes: tuple[DType, ...] = ()  # It is cast to each of these, and then to `type`.

    @np.errstate(all="ignore")
    def convert_array(self, array: ArrayLike) -> NDArray[Any]:
        """Return the values, except for the last cast."""
        return functools.reduce(np.asarray, self.previous_dtypes, np.asarray(array))


class Reduction(NamedTuple):
    """Combines each element into the position that `layout` gives it, in an array of `shape`."""

    layout: Layout
    shape: Shape
    # "add", "maximum" or "minimum", starting from its identity. Under "last", the last element
    # wins, and a position without an element is undefined.
    combiner: str


@functools.lru_cache(1024)
def _encode_number(text: str, value: float, dtype: DType) -> bytes:
    """`text` is part of the cache key, because -0.0 == 0.0."""
    with np.errstate(over="ignore"):
        return np.array(value, dtype).tobytes()


def make_literal(graph: Graph, value: float, tensor_type: TensorType) -> Node:
    bits = _encode_number(repr(value), value, tensor_type.dtype)
    return graph.add_node(LITERAL, (), Literal(bits, tensor_type))


def make_constant(graph: Graph, number: int, tensor_type: TensorType) -> Node:
    return graph.add_node(CONSTANT, (), Constant(number, tensor_type))


def make_iota(graph: Graph, layout: Layout) -> Node:
    """Return the positions of `layout`, as int64 values."""
    return graph.add_node(IOTA, (), layout)


def make_view(x: Node, layout: Layout, index: Node | None = None) -> Node:
    """Read `x` through `layout`. `index` has its shape, and must lie within its `index_length`."""
    return x.graph.add_node(VIEW, [x] if index is None else [x, index], layout)


def is_strided_view(x: Node) -> bool:
    """Return whether `x` is a view without an index."""
    return x.op == "view" and len(x.inputs) == 1


def reshape_node(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else make_view(x, Layout.make_packed(shape))


def broadcast_scalar(x: Node, shape: Shape) -> Node:
    """Broadcast `x` to `shape` if it is a scalar, and otherwise return it."""
    return make_view(x, Layout.make_broadcast(shape)) if shape and not x.shape else x


def make_sum(x: Node, layout: Layout, shape: Shape, index: Node | None = None) -> Node:
    """Return zeros of `shape`, with each element of `x` added at its position in `layout`."""
    return x.graph.add_node(
        SUM, [x] if index is None else [x, index], Reduction(layout, shape, "add")
    )


def accumulate_terms(terms: Sequence[Node]) -> Node:
    """Return the sum of `terms`. Sums among them add straight into its buffer."""
    return terms[0] if len(terms) == 1 else terms[0].graph.add_node(ACCUMULATE, terms)


def concatenate_nodes(parts: Sequence[Node]) -> Node:
    """Return the elements of `parts` end to end, as a vector."""
    size, offset, terms = sum(part.size for part in parts), 0, []
    for part in parts:
        terms.append(make_sum(part, Layout.make_packed(part.shape, offset), (size,)))
        offset += part.size
    return accumulate_terms(terms)


def get_identity(combiner: str, dtype: DType) -> float:
    if combiner in ("add", "last"):
        return 0
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combiner == "maximum" else high


def check_layout(layout: Layout, size: int, indices: Sequence[Node]) -> None:
    """Raise `IRError` unless `layout` and `indices` stay within an array of `size` elements."""
    low, high = layout.position_range
    if not layout.size or low < 0 or high >= size or len(layout.shape) != len(layout.strides):
        raise IRError(f"{layout} does not fit an array of {size} elements")
    if [index.type for index in indices] != (
        [(layout.shape, INT64)] if layout.index_length else []
    ):
        raise IRError(f"{layout} has the index types {[index.type for index in indices]}")


def combine_into(target: Any, positions: Any, values: Any, combiner: str) -> None:
    """Combine `values` into the flat array `target`, in NumPy."""
    if combiner == "last":
        target[positions.ravel()] = values.ravel()
    else:
        getattr(np, combiner).at(target, positions, values)


def _infer_view(inputs: Sequence[Node], layout: Layout) -> TensorType:
    check_layout(layout, inputs[0].size, inputs[1:])
    return TensorType(layout.shape, inputs[0].dtype)


def _evaluate_view(node: Node, x: Any, index: Any = None) -> Any:
    return x.reshape(-1)[node.attributes.compute_positions(index)]


def _differentiate_view(node: Node, adjoint: Node, is_sharp: bool) -> list[Node]:
    x, *index = node.inputs
    return [make_sum(adjoint, node.attributes, x.shape, *index)]


def infer_reduction(inputs: Sequence[Node], reduction: Reduction) -> TensorType:
    if inputs[0].shape != reduction.layout.shape:
        raise IRError(f"{reduction} has an operand of shape {inputs[0].shape}")
    check_layout(reduction.layout, math.prod(reduction.shape), inputs[1:])
    return TensorType(reduction.shape, inputs[0].dtype)


def evaluate_reduction(node: Node, x: Any, index: Any = None) -> Any:
    layout, shape, combiner = node.attributes
    result = np.full(node.size, get_identity(combiner, node.dtype), node.dtype)
    combine_into(result, layout.compute_positions(index), x, combiner)
    return result.reshape(shape)


def _differentiate_sum(node: Node, adjoint: Node, is_sharp: bool) -> list[Node]:
    return [make_view(adjoint, node.attributes.layout, *node.inputs[1:])]


def _infer_accumulation(inputs: Sequence[Node], _: None) -> TensorType:
    if len(types := {term.type for term in inputs}) != 1:
        raise IRError(f"accumulate has the operand types {types}")
    return types.pop()


LITERAL = Primitive(
    "literal",
    lambda _, literal: literal.type,
    lambda node: np.full(node.shape, node.attributes.value, node.dtype),
)
CONSTANT = Primitive("constant", lambda _, constant: constant.type)
IOTA = Primitive(
    "iota",
    lambda _, layout: TensorType(layout.shape, INT64),
    lambda node: node.attributes.compute_positions(),
)
VIEW = Primitive("view", _infer_view, _evaluate_view, _differentiate_view)
SUM = Primitive("sum", infer_reduction, evaluate_reduction, _differentiate_sum)
ACCUMULATE = Primitive(
    "accumulate",
    _infer_accumulation,
    lambda node, *terms: functools.reduce(np.add, terms),
    lambda node, adjoint, _: [adjoint] * len(node.inputs),
)
