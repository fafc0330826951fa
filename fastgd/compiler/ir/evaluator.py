"""The NumPy evaluator, which defines what a graph means. Tests hold the compiler to it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastgd.compiler.ir.graph import Node, list_ancestors
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument
from fastgd.compiler.ir.ragged import REDUCTIONS, find_ragged_lengths
from fastgd.compiler.ir.structural import combine_into

type Regions = Mapping[str, NDArray[Any]]


def _get_argument(regions: Regions, argument: Argument) -> NDArray[Any]:
    elements = regions[argument.region].reshape(-1).view(argument.dtype)
    return elements[argument.offset : argument.offset + argument.size]


def _evaluate_load(node: Node, regions: Regions, byte_offsets: NDArray[Any]) -> NDArray[Any]:
    region, dtype, strides = node.attributes
    starts = byte_offsets + dtype.itemsize * Layout(node.shape, 0, strides).compute_positions()
    data = regions[region].reshape(-1).view(np.uint8)
    return data[np.add.outer(starts, np.arange(dtype.itemsize))].view(dtype)[..., 0]


def _shorten_node(
    node: Node, operands: list[NDArray[Any]], length: int
) -> tuple[Node, list[NDArray[Any]]]:
    """Return a copy of `node` that loops over only `length` rows, and its operands."""
    node, attributes = copy.copy(node), node.attributes
    if node.op not in REDUCTIONS:
        node.shape = min(length, node.shape[0]), *node.shape[1:]
    if node.op == "view":
        node.attributes = attributes._replace(shape=node.shape)
        return node, [operands[0], *(index[:length] for index in operands[1:])]
    operands = [x[:length] if x.ndim else x for x in operands]
    if hasattr(attributes, "layout"):
        layout = attributes.layout._replace(shape=operands[0].shape)
        node.attributes = attributes._replace(layout=layout)
    return node, operands


@np.errstate(all="ignore")
def evaluate_graph(
    outputs: Sequence[Node], regions: Regions, constants: Sequence[ArrayLike] = ()
) -> list[NDArray[Any]]:
    """Return the values of `outputs`, and apply their writes to the contiguous `regions`.

    The value of a ragged node has only the rows that exist.
    """
    values, writes, nodes = dict[Node, NDArray[Any]](), [], list_ancestors(outputs)
    lengths = find_ragged_lengths(nodes)
    for original in nodes:
        node, operands = original, [values[operand] for operand in original.inputs]
        if length := lengths.get(node):
            node, operands = _shorten_node(node, operands, max(int(values[length.node]), 0))
        match node.op:
            case "input":
                value = _get_argument(regions, node.attributes[0]).reshape(node.shape).copy()
            case "constant":
                array = node.attributes.convert_array(constants[node.attributes.number])
                value = array.reshape(node.shape).astype(node.dtype)
            case "load":
                value = _evaluate_load(node, regions, *operands)
            case "write":
                value = operands[0]
                writes.append((node.attributes, operands))
            case _:
                assert node.primitive.evaluate
                value = node.primitive.evaluate(node, *operands)
        values[original] = np.asarray(value).astype(node.dtype, casting="same_kind", copy=False)
    for (targets, layout, combiner, _), operands in writes:
        positions = layout.compute_positions(*operands[len(targets) :])
        for target, value in zip(targets, operands, strict=False):
            combine_into(_get_argument(regions, target), positions, value, combiner)
    return [values[output] for output in outputs]
