"""Grouping the nodes of a simplified graph into loop nests.

Every operation gets the latest level that its users allow, counted back from the outputs. Reading
an array through a view or after a reduction takes one level. Connected operations of one level form
a nest. The rule is local, so each iteration of a Python loop gives the same nests.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from fastgd import budget, costs
from fastgd.compiler.ir.graph import Node, count_uses, list_ancestors
from fastgd.compiler.ir.layout import Layout, Shape
from fastgd.compiler.ir.memory import Argument
from fastgd.compiler.ir.ragged import RaggedLength, find_ragged_lengths
from fastgd.compiler.ir.structural import is_strided_view
from fastgd.compiler.lowering.nest import (
    CHEAP_OPERATIONS,
    Access,
    Buffer,
    Instruction,
    LoopBound,
    LoopNest,
    Store,
)
from fastgd.compiler.lowering.order import sort_nests
from fastgd.runtime.processor import MAX_LANES

_REDUCED = frozenset(["sum", "select", "accumulate"])
_IN_MEMORY = _REDUCED | {"input", "constant"}
_MAX_REPEATED_OPERATIONS = 4  # A scalar this cheap is computed again in every nest that uses it.
_HASH_WINDOW = 32  # The operations before a cut that decide whether to cut there.


@dataclass(eq=False)
class _Item:
    """One node to compute, or one store if `targets` is not empty."""

    node: Node
    shape: Shape
    operands: Sequence[Node]  # For a store: a value for each target, and then any index.
    level: int
    targets: Sequence[Buffer] = ()
    layout: Layout | None = None
    combiner: str = "last"
    length: RaggedLength | None = None  # Of its first axis.
    producers: list[Node] = field(default_factory=list)  # Operands that may be in its nest.
    # The nodes that it reads from memory, each with its layout and index.
    reads: list[tuple[Node, Layout, Node | None]] = field(default_factory=list)
    write: _Item | None = None  # The only write that it serves, if there is one.

    @property
    def position(self) -> tuple[int, bool]:
        """The order in its nest. A store follows its operands directly."""
        if self.targets:
            return max(operand.id for operand in self.operands), True
        return self.node.id, False


def _is_shifted(layout: Layout, other: Layout) -> bool:
    """Return whether the vectors of two stores overlap. In one loop, each would stall the other."""
    shift = abs(layout.offset - other.offset)
    is_alike = layout._replace(offset=other.offset) == other
    return is_alike and any(x == 1 and 0 < shift < min(n, MAX_LANES) for x, n in layout.extents)


class _Fuser:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes, self.uses = list_ancestors(outputs), count_uses(outputs)
        writes = (node for node in self.nodes if node.op == "write")
        self.written = {target for node in writes for target in node.attributes.targets}
        self.read = {node.attributes[0] for node in self.nodes if node.op == "input"}
        self.buffers: dict[object, Buffer] = {}
        self.lengths = find_ragged_lengths(self.nodes)
        self.truncations = {
            node.inputs[0]: node
            for node in self.lengths
            if node.op == "truncate"
            and node.inputs[0].op in _REDUCED
            and self.uses[node.inputs[0]] == 1
        }
        self.truncated_nodes = defaultdict[Node, list[Node]](list)  # By their length.
        for source, truncation in self.truncations.items():
            self.truncated_nodes[truncation.inputs[1]].append(source)
        self.inlined = self._find_inlined_nodes()
        self.items: list[_Item] = []
        self.computed: dict[Node, _Item] = {}
        self.levels: dict[Node, int] = {}
        self.users: dict[Node, list[_Item]] = defaultdict(list)
        self.stored: set[Node] = set()

    def _find_inlined_nodes(self) -> set[Node]:
        """Return the nodes that each user computes for itself."""
        inlined, scalar_costs = set[Node](), dict[Node, int]()
        length_nodes = {length.node for length in self.lengths.values()}
        for node in self.nodes:
            if (
                node.op in ("literal", "iota", "truncate")
                or is_strided_view(node)
                or (
                    node.op == "product"
                    and all(x in inlined or x.op in _IN_MEMORY for x in node.inputs)
                )
            ):
                inlined.add(node)
            if node.shape or node in length_nodes:
                continue
            source = node.inputs[0] if is_strided_view(node) else node
            if source.op in ("literal", "constant") or (
                source.op == "input" and source.attributes[0] not in self.written
            ):
                scalar_costs[node] = 0
            elif node.primitive.is_elementwise and node.op in CHEAP_OPERATIONS:
                cost = 1 + sum(scalar_costs.get(x, _MAX_REPEATED_OPERATIONS) for x in node.inputs)
                if cost <= _MAX_REPEATED_OPERATIONS:
                    scalar_costs[node] = cost
                    inlined.add(node)
        return inlined

    def get_buffer(self, node: Node) -> Buffer:
        match node.op:
            case "input":
                return self._get_argument_buffer(node.attributes[0])
            case "constant":
                key = source = node.attributes
            case _:
                key, source = node, None
        if key not in self.buffers:
            combiner = getattr(node.attributes, "combiner", None)
            combiner = "add" if node.op == "accumulate" else combiner
            self.buffers[key] = Buffer(node.size, node.dtype, source, combiner)
        return self.buffers[key]

    def get_bound(self, length: RaggedLength, capacity: int) -> LoopBound:
        return LoopBound(self.get_buffer(length.node), capacity, length.expected)

    def _get_argument_buffer(self, argument: Argument) -> Buffer:
        return self.buffers.setdefault(argument, Buffer(argument.size, argument.dtype, argument))

    def get_address(self, node: Node) -> tuple[Buffer, Layout]:
        """Return what a gather or an unchecked load reads."""
        if node.op == "view":
            return self.get_buffer(node.inputs[0]), node.attributes
        buffer = self.buffers.setdefault(
            node.attributes[:2], Buffer(0, node.dtype, node.attributes)
        )
        return buffer, Layout(node.shape, 0, node.attributes.strides, 1, 1)

    def is_inlined_view(self, node: Node) -> bool:
        """Return whether `node` is a view that broadcasts an inlined scalar."""
        return not node.inputs[0].shape and node.inputs[0] in self.inlined

    def _classify_operand(self, item: _Item, operand: Node) -> None:
        if operand.op in _IN_MEMORY:
            item.reads.append((operand, Layout.make_packed(operand.shape), None))
        elif operand not in self.inlined:
            if self.lengths.get(operand) == item.length:
                item.producers.append(operand)
            else:
                item.reads.append((operand, Layout.make_packed(operand.shape), None))
        elif operand.op == "view" and not self.is_inlined_view(operand):
            item.reads.append((operand.inputs[0], operand.attributes, None))
        else:
            for inner in operand.inputs:
                self._classify_operand(item, inner)

    def _may_read_in_place(self, item: _Item) -> bool:
        """Return whether every element that `item` reads is written, if at all, right after."""
        write = item.write
        for node, layout, index in item.reads:
            if node.op == "input" and node.attributes[0] in self.written:
                if not (write and self.get_buffer(node) in write.targets):
                    return False
                indices = [*write.operands[len(write.targets) :]]
                if layout != write.layout or indices != ([index] if index else []):
                    return False
                if index and write.combiner != "last":
                    return False
        return True

    def _add_item(self, item: _Item, *, is_fusible: bool = True) -> None:
        budget.charge_work(0)
        node = item.node
        if node.op == "view" and not item.targets:
            item.reads.append((node.inputs[0], node.attributes, node.inputs[1]))
        for operand in item.operands:
            self._classify_operand(item, operand)
        if item.length:
            self._classify_operand(item, item.length.node)
        if not is_fusible:
            item.reads += ((x, Layout.make_packed(x.shape), None) for x in item.producers)
            item.producers.clear()
        if node.op == "write":
            item.write = item
        elif not item.targets:
            self.computed[node] = item
            writes = {user.write for user in self.users[node]}
            item.write = writes.pop() if len(writes) == 1 else None
        if not item.level and item.write is not item and not self._may_read_in_place(item):
            item.level = self.levels[node] = 1
        for producer in item.producers:
            self.levels[producer] = max(self.levels.get(producer, 0), item.level)
            self.users[producer].append(item)
        for source, _, _ in item.reads:
            self.levels[source] = max(self.levels.get(source, 0), item.level + 1)
            self.stored.add(source)
        self.items.append(item)

    def _add_write(self, node: Node) -> None:
        (targets, layout, combiner, _), value = node.attributes, node.inputs[0]
        buffers = [*map(self._get_argument_buffer, targets)]
        is_full_copy = combiner == "last" and layout.is_packed and layout.size == targets[0].size
        is_only_user = self.uses[value] == len(targets) == 1 and targets[0] not in self.read
        if value.op in ("sum", "accumulate") and is_full_copy and is_only_user:
            buffers[0].combiner = "add"
            self.buffers[value], self.levels[value] = buffers[0], 1
        else:
            length = self.lengths.get(node)
            self._add_item(
                _Item(node, layout.shape, node.inputs, 0, buffers, layout, combiner, length)
            )

    def _add_reduction(self, node: Node) -> None:
        targets, level, previous = [self.get_buffer(node)], self.levels[node], list[Layout]()
        for term in node.inputs if node.op == "accumulate" else [node]:
            # Repeating a shared sum costs less than storing it, unless it is a contraction.
            if term is node or (
                term.op == "sum" and (self.uses[term] == 1 or term.inputs[0].size <= term.size)
            ):
                operands, (layout, _, combiner) = term.inputs, term.attributes
                length = self.lengths.get(term)
            else:
                operands, layout, combiner = (term,), Layout.make_packed(term.shape), "add"
                length = None
            item = _Item(node, layout.shape, operands, level, targets, layout, combiner, length)
            if truncation := self.truncations.get(node):  # Its buffer is filled up to the length.
                targets[0].bound = self.get_bound(self.lengths[truncation], node.shape[0])
                item.reads.append((truncation.inputs[1], Layout.make_packed(()), None))
            self._add_item(
                item, is_fusible=not any(_is_shifted(layout, other) for other in previous[-4:])
            )
            previous.append(layout)

    def assign_levels(self) -> None:
        for node in reversed(self.nodes):
            length = self.lengths.get(node)
            # A length precedes the reductions that it truncates, even those of a lower id.
            for source in self.truncated_nodes.get(node, ()):
                if source in self.levels:
                    self.levels[node] = max(self.levels[node], self.levels[source] + 1)
            if node.op == "write":
                self._add_write(node)
            elif node.op == "prefetch":
                (load,) = node.inputs
                buffer, layout = self.get_address(load)
                self._add_item(
                    _Item(
                        node, load.shape, load.inputs[-1:], 1, [buffer], layout, "prefetch", length
                    )
                )
            elif node not in self.levels or node.op in ("input", "constant"):
                continue
            elif node.op in _IN_MEMORY:
                self._add_reduction(node)
            else:
                operands = node.inputs[1:] if node.op == "view" else node.inputs
                self._add_item(_Item(node, node.shape, operands, self.levels[node], length=length))
        # A reduction joins the nest of its operand, which then need not be stored for it.
        for item in self.items:
            if item.targets and item.producers and item.node.op != "write":
                item.level = min(
                    *(self.levels[producer] for producer in item.producers),
                    *(self.levels[node] - 1 for node, _, _ in item.reads if node.inputs),
                    self.levels[item.producers[0]],
                )

    def iterate_groups(self) -> Iterator[list[_Item]]:
        neighbors = defaultdict[_Item, list[_Item]](list)
        for item in self.items:
            for producer in map(self.computed.__getitem__, item.producers):
                if producer.level == item.level:
                    neighbors[item].append(producer)
                    neighbors[producer].append(item)
        visited = set[_Item]()
        for first in reversed(self.items):
            if first not in visited:
                visited.add(first)
                group = [first]
                for item in group:  # The list grows while it is traversed.
                    group += (
                        new := [x for x in dict.fromkeys(neighbors[item]) if x not in visited]
                    )
                    visited.update(new)
                yield from _split_group(sorted(group, key=attrgetter("position")))


def _split_group(items: list[_Item]) -> Iterator[list[_Item]]:
    """Cut a long group where a hash of the preceding operations is smallest.

    A Python loop gives a periodic sequence. The cuts then fall at one point of the period, so the
    pieces are equal and are compiled once.
    """
    start, max_length = 0, costs.MAX_NEST_OPERATIONS

    def hash_prefix(end: int) -> int:
        window = items[max(end - _HASH_WINDOW, 0) : end]
        return zlib.crc32(" ".join(item.node.op for item in window).encode())

    while len(items) - start > max_length:
        end = min(range(start + max_length // 4 + 1, start + max_length + 1), key=hash_prefix)
        yield items[start:end]
        start = end
    yield items[start:]


class _NestBuilder:
    def __init__(self, fuser: _Fuser, items: Sequence[_Item]) -> None:
        self.fuser, self.items, self.shape = fuser, items, items[0].shape
        self.accesses: list[Access] = []
        self.instructions: list[Instruction] = []
        self.numbers: dict[Node, int] = {}

    def _add_access(self, buffer: Buffer | None, layout: Layout) -> int:
        if layout.shape != self.shape:  # An inlined scalar.
            layout = Layout.make_broadcast(self.shape, layout.offset)
        self.accesses.append(Access(buffer, layout))
        return len(self.accesses) - 1

    def _add_instruction(self, node: Node, op: str, operands: Sequence[Node], extra: object) -> int:
        numbers = tuple(map(self._get_value, operands))
        self.instructions.append(Instruction(op, node.dtype, numbers, extra))
        self.numbers[node] = len(self.instructions) - 1
        return self.numbers[node]

    def _compute_node(self, node: Node) -> int:
        match node.op:
            case "view" if is_strided_view(node) and self.fuser.is_inlined_view(node):
                return self._get_value(node.inputs[0])
            case "view" | "load":
                access = self._add_access(*self.fuser.get_address(node))
                index = () if is_strided_view(node) else node.inputs[-1:]
                return self._add_instruction(node, "load", index, access)
            case "truncate":
                return self._get_value(node.inputs[0])
            case "iota":
                return self._add_instruction(
                    node, "iota", (), self._add_access(None, node.attributes)
                )
            case "literal":
                return self._add_instruction(node, "literal", (), node.attributes.bits)
        return self._add_instruction(node, node.op, node.inputs, node.attributes)

    def _get_value(self, node: Node) -> int:
        if node in self.numbers:
            return self.numbers[node]
        if node in self.fuser.inlined:
            return self._compute_node(node)
        access = self._add_access(self.fuser.get_buffer(node), Layout.make_packed(node.shape))
        return self._add_instruction(node, "load", (), access)

    def build_nest(self) -> LoopNest:
        fuser, local_items, stores = self.fuser, set(self.items), list[Store]()
        bound = None
        if length := self.items[0].length:
            bound = fuser.get_bound(length, self.shape[0])
            access, instruction = bound.make_load(self.shape)
            self.accesses, self.instructions = [access], [instruction]
        for item in self.items:
            if item.layout:
                values = [*map(self._get_value, item.operands)]
                index = values[-1] if item.layout.index_length else None
                for target, value in zip(item.targets, values, strict=False):
                    number = self._add_access(target, item.layout)
                    stores.append(Store(number, value, index, item.combiner))
                continue
            value = self._compute_node(item.node)
            if item.node in fuser.stored or not local_items.issuperset(fuser.users[item.node]):
                number = self._add_access(
                    fuser.get_buffer(item.node), Layout.make_packed(self.shape)
                )
                stores.append(Store(number, value, None, "last"))
        return LoopNest(
            self.shape, tuple(self.accesses), tuple(self.instructions), tuple(stores), bound=bound
        )


def fuse_graph(outputs: Sequence[Node]) -> list[LoopNest]:
    """Return the nests that perform the writes in `outputs`, in a valid order."""
    fuser = _Fuser(outputs)
    fuser.assign_levels()
    nests = []
    for group in sorted(fuser.iterate_groups(), key=lambda group: group[-1].position):
        budget.charge_work(0)
        nests.append(_NestBuilder(fuser, group).build_nest())
    return sort_nests(nests)
