"""The primitives that access the caller's memory.

A program receives the address of each named region. Every read sees the memory as it was before
any write.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastgd.compiler.ir.graph import INT64, DType, Graph, IRError, Node, Primitive, TensorType
from fastgd.compiler.ir.layout import Layout, Shape
from fastgd.compiler.ir.structural import check_layout


class Argument(NamedTuple):
    """An array in a region. The arguments of one graph do not overlap."""

    region: str
    offset: int  # In elements.
    size: int
    dtype: DType
    is_padded: bool = False  # Whether a SIMD vector can be read past its end.


class Write(NamedTuple):
    targets: tuple[Argument, ...]
    layout: Layout
    combiner: str  # "add", or "last" to overwrite.
    # Equal nodes are merged, so this keeps apart the additions of equal values to one target.
    term_number: int = 0


class UncheckedLoad(NamedTuple):
    region: str
    dtype: DType
    strides: Shape


def read_argument(graph: Graph, argument: Argument, shape: Shape | None = None) -> Node:
    """Return `argument` in `shape`, or as a vector."""
    return graph.add_node(INPUT, (), (argument, (argument.size,) if shape is None else shape))


def load_unchecked(region: str, dtype: DType, byte_offsets: Node, strides: Shape) -> Node:
    """Read element i at `byte_offsets[i]` in `region`, plus `strides @ i` elements.

    This reads arrays whose length and row stride are known only at run time.
    """
    return byte_offsets.graph.add_node(LOAD, [byte_offsets], UncheckedLoad(region, dtype, strides))


def write_arguments(
    values: dict[Argument, Node],
    layout: Layout | None = None,
    combiner: str = "last",
    index: Node | None = None,
    *,
    term_number: int = 0,
) -> Node:
    """Return a node that writes `values` through `layout`, or to the whole of each argument.

    Where `index` repeats under "last", all but the last element must write the unchanged value.
    That allows an update in place.
    """
    nodes = [*values.values()]
    layout = layout or Layout.make_packed(nodes[0].shape)
    write = Write(tuple(values), layout, combiner, term_number)
    return nodes[0].graph.add_node(WRITE, nodes if index is None else [*nodes, index], write)


def prefetch_node(load: Node) -> Node:
    """Return a node that fetches the addresses of a gather or an unchecked load into the cache."""
    return load.graph.add_node(PREFETCH, [load])


def _infer_input(_: Sequence[Node], attributes: tuple[Argument, Shape]) -> TensorType:
    argument, shape = attributes
    if math.prod(shape) != argument.size:
        raise IRError(f"{argument} does not have {shape=}")
    return TensorType(shape, argument.dtype)


def _infer_load(inputs: Sequence[Node], load: UncheckedLoad) -> TensorType:
    if inputs[0].dtype != INT64 or len(inputs[0].shape) != len(load.strides):
        raise IRError(f"{load} has byte offsets of type {inputs[0].type}")
    return TensorType(inputs[0].shape, load.dtype)


def _infer_write(inputs: Sequence[Node], write: Write) -> TensorType:
    for target, value in zip(write.targets, inputs, strict=False):
        if value.type != (write.layout.shape, target.dtype):
            raise IRError(f"{target} is assigned a value of type {value.type}")
        check_layout(write.layout, target.size, inputs[len(write.targets) :])
    return inputs[0].type


def _infer_prefetch(inputs: Sequence[Node], _: None) -> TensorType:
    (load,) = inputs
    if load.op != "load" and not (load.op == "view" and load.attributes.index_length):
        raise IRError(f"prefetch has the operand {load.op}")
    return load.type


INPUT = Primitive("input", _infer_input)
LOAD = Primitive("load", _infer_load)
WRITE = Primitive("write", _infer_write)
PREFETCH = Primitive("prefetch", _infer_prefetch, lambda node, value: value)
