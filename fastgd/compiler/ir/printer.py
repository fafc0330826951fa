"""A graph as text, with one line for each node."""

from collections.abc import Sequence

from fastgd.compiler.ir.graph import Node, list_ancestors
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument


def _format_layout(layout: Layout) -> str:
    text = f"offset={layout.offset} strides={[*layout.strides]}"
    if layout.index_length:
        text += f" index_stride={layout.index_stride} index_length={layout.index_length}"
    return text


def _format_argument(argument: Argument) -> str:
    return f"{argument.region}[{argument.offset}:{argument.offset + argument.size}]"


def _format_attributes(node: Node) -> str:
    attributes = node.attributes
    match node.op:
        case "input":
            return _format_argument(attributes[0])
        case "literal":
            return repr(attributes.value)
        case "constant":
            return f"number={attributes.number}"
        case "view" | "iota":
            return _format_layout(attributes)
        case "sum" | "select":
            return f"{attributes.combiner} {_format_layout(attributes.layout)}"
        case "write":
            targets = " ".join(map(_format_argument, attributes.targets))
            return f"{attributes.combiner} {targets} {_format_layout(attributes.layout)}"
        case "load":
            return f"{attributes.region} strides={[*attributes.strides]}"
        case "check_index":
            return f"length={attributes}"
        case "truncate":
            return f"expected={attributes}"
    return "exact" if attributes is True else ""


def format_graph(outputs: Sequence[Node]) -> str:
    names = {node: f"%{number}" for number, node in enumerate(list_ancestors(outputs))}
    lines = [
        f"{name}: {node.dtype}{[*node.shape]} = {node.op}"
        f"({', '.join(map(names.__getitem__, node.inputs))}) {_format_attributes(node)}".rstrip()
        for node, name in names.items()
    ]
    return "\n".join([*lines, f"return {', '.join(map(names.__getitem__, outputs))}"])
