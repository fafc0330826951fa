"""The rules that every graph must satisfy, which are checked after each pass."""

from collections.abc import Sequence
from itertools import pairwise

from fastgd.compiler.ir.graph import IRError, Node, list_ancestors
from fastgd.compiler.ir.memory import Argument
from fastgd.compiler.ir.ragged import find_ragged_lengths


def _check_arguments(arguments: set[Argument]) -> None:
    def get_start(argument: Argument) -> tuple[str, int]:
        return argument.region, argument.offset * argument.dtype.itemsize

    for first, second in pairwise(sorted(arguments, key=get_start)):
        if (first.region, (first.offset + first.size) * first.dtype.itemsize) > get_start(second):
            raise IRError(f"{first} overlaps {second}")


def verify_graph(outputs: Sequence[Node], pass_name: str) -> None:
    """Raise `IRError` if the `outputs` of the pass `pass_name` are not a valid graph."""
    arguments, nodes = set[Argument](), list_ancestors(outputs)
    for node in nodes:
        try:
            for operand in node.inputs:
                if operand.graph is not node.graph or operand.id >= node.id:
                    raise IRError("an operand is in another graph, or follows its user")
                if operand.op in ("write", "prefetch"):
                    raise IRError(f"its operand {operand.op} has no value")
            if (expected := node.primitive.infer_type(node.inputs, node.attributes)) != node.type:
                raise IRError(f"its type is {node.type}, but its operands give {expected}")
        except IRError as error:
            raise IRError(f"after {pass_name}, node {node.id} ({node.op}): {error}") from None
        if node.op == "input":
            arguments.add(node.attributes[0])
        elif node.op == "write":
            arguments.update(node.attributes.targets)
    _check_arguments(arguments)
    try:
        find_ragged_lengths(nodes)
    except IRError as error:
        raise IRError(f"after {pass_name}, {error}") from None
