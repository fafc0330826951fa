"""Converting a finished tape to IR."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress
from typing import Any

from fastgd.compiler.frontend.tape import Access, Trace, decode_steps
from fastgd.compiler.ir.elementwise import apply_operation, cast_node, check_index
from fastgd.compiler.ir.graph import BOOL, FLOAT64, Graph, Node, TensorType
from fastgd.compiler.ir.layout import Layout, Shape
from fastgd.compiler.ir.selection import make_selection
from fastgd.compiler.ir.structural import (
    accumulate_terms,
    make_constant,
    make_iota,
    make_literal,
    make_sum,
    make_view,
)

_MAX_SEPARATE_RUNS = 3  # More runs at equal intervals are copied by one loop.


class _AddressMap:
    """The node that holds each address of a tape."""

    def __init__(self, numbers: Node) -> None:
        self.numbers, self.starts, self.nodes = numbers, list[int](), list[Node]()

    def locate_address(self, address: int) -> tuple[Node, int]:
        """Return the node that holds `address`, and the position in it."""
        if address < 0:
            return self.numbers, -address - 1
        step = bisect_right(self.starts, address) - 1
        return self.nodes[step], address - self.starts[step]

    def read_strided(self, address: int, shape: Shape, strides: Shape) -> Node:
        node, offset = self.locate_address(address)
        return make_view(node, Layout(shape, offset, strides))

    def read_packed(self, address: int, shape: Shape) -> Node:
        node, offset = self.locate_address(address)
        return node if node.shape == shape else make_view(node, Layout.make_packed(shape, offset))

    def read_index(self, address: int, access: Access) -> Node | None:
        layout = access.layout
        if not layout.index_length:
            return None
        if Layout(layout.shape, 0, access.index_strides).is_packed:
            return self.read_packed(address, layout.shape)
        return self.read_strided(address, layout.shape, access.index_strides)

    def _split_runs(self, runs: Sequence[int]) -> Iterator[tuple[Node, int, int]]:
        """Yield the node, offset and length of each part of a run that lies in one node."""
        for address, length in zip(runs[::2], runs[1::2], strict=True):
            while length:
                node, offset = self.locate_address(address)
                count = min(length, node.size - offset)
                yield node, offset, count
                address, length = address + count, length - count

    def join_runs(self, runs: Sequence[int], shape: Shape) -> Node:
        series: list[tuple[Node, int, list[tuple[int, int]]]] = []
        latest, size = dict[tuple[Node, int], list[tuple[int, int]]](), 0
        for node, offset, count in self._split_runs(runs):
            starts = latest.get((node, count), [])
            expected = [2 * b - a for a, b in zip(*starts[-2:], strict=True)] if starts[1:] else []
            if not starts or expected not in ([], [offset, size]):
                starts = latest[node, count] = []
                series.append((node, count, starts))
            starts.append((offset, size))
            size += count
        terms = []
        for node, count, starts in series:
            for group in [starts] if len(starts) > _MAX_SEPARATE_RUNS else [[s] for s in starts]:
                axes = [n > 1 for n in (len(group), count)]
                source, target = (
                    Layout(
                        tuple(compress((len(group), count), axes)),
                        a,
                        tuple(compress((b - a, 1), axes)),
                    )
                    for a, b in zip(group[0], group[len(group) > 1], strict=True)
                )
                terms.append(make_sum(make_view(node, source), target, shape))
        return accumulate_terms(terms)


def _import_step(
    known: _AddressMap, kind: str, shape: Shape, attributes: Any, addresses: Sequence[int]
) -> Node:
    """Return the node of a step that is computed from other steps."""
    a, b, _ = addresses
    match kind:
        case "literal":
            return make_literal(known.numbers.graph, attributes[0], TensorType((), attributes[1]))
        case "iota":
            return make_iota(known.numbers.graph, Layout.make_packed(shape))
        case "cast":
            return cast_node(known.read_packed(a, shape), attributes)
        case "index":
            return check_index(known.read_packed(a, shape), attributes)
        case "read":
            return known.read_strided(a, shape, attributes)
        case "gather":
            source, offset = known.locate_address(a)
            layout = attributes.layout._replace(offset=offset + attributes.layout.offset)
            return make_view(source, layout, known.read_index(b, attributes))
        case "reduce":
            layout, _, combiner = attributes
            source, index = known.read_packed(a, layout.shape), known.read_index(b, attributes)
            if combiner == "add":
                return make_sum(source, layout, shape, index)
            return make_selection(source, layout, shape, combiner, index)
        case "assemble":
            terms = [
                make_sum(known.read_strided(address, target.shape, strides), target, shape)
                for address, strides, target in attributes.pieces
            ]
            return accumulate_terms(terms)
        case "contract":
            left = known.read_strided(a, attributes.loop_shape, attributes.left_strides)
            right = known.read_strided(b, attributes.loop_shape, attributes.right_strides)
            layout = Layout(attributes.loop_shape, 0, attributes.result_strides)
            return make_sum(apply_operation("product", left, right), layout, shape)
    operands = [
        known.read_packed(address, shape if stride else ())
        for address, stride in zip(addresses, attributes, strict=False)
    ]
    if kind == "where":
        operands[0] = cast_node(operands[0], BOOL)
    node = apply_operation(kind, *operands)
    return node if node.shape == shape else make_view(node, Layout.make_broadcast(shape))


def import_results(trace: Trace, graph: Graph, get_input: Callable[[Hashable], Node]) -> list[Node]:
    """Add the steps of `trace` to `graph`, and return its result and then any extra results.

    `get_input(key)` returns the node of an input; the key of a function's variables is None.
    Constant 0 holds the tape's numbers, and the others are its arrays in order.
    """
    numbers = make_constant(graph, 0, TensorType((trace.numbers,), FLOAT64))
    known, runs, array_count = _AddressMap(numbers), array("q", trace.runs), 0
    for (kind, shape, attributes), address, operands in decode_steps(trace.steps, trace.forms):
        if kind == "input":
            key, dtype = attributes or (None, FLOAT64)
            node = cast_node(get_input(key), dtype)
        elif kind == "data":
            array_count += 1
            node = make_constant(graph, array_count, TensorType(shape, attributes))
        elif kind == "join":
            node = known.join_runs(runs[operands[0] : operands[1]], shape)
        else:
            node = _import_step(known, kind, shape, attributes, operands)
            node = node if trace.is_typed else cast_node(node, FLOAT64)
        known.starts.append(address)
        known.nodes.append(node)
    return [known.read_packed(*result) for result in ((trace.result, ()), *trace.extra_results)]


def import_trace(trace: Trace, graph: Graph, get_input: Callable[[Hashable], Node]) -> Node:
    return import_results(trace, graph, get_input)[0]
