"""Loop nests: the form of a program between the IR graph and machine code."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastgd.compiler.ir.graph import INT64, DType
from fastgd.compiler.ir.layout import Layout, Shape
from fastgd.compiler.ir.memory import Argument, UncheckedLoad
from fastgd.compiler.ir.structural import Constant

# Operations of about one instruction. Any other counts as `_FUNCTION_WORK` of them.
CHEAP_OPERATIONS = frozenset(
    [
        *("load", "iota", "literal", "cast", "copy", "detached", "check_index", "where"),
        *("add", "subtract", "multiply", "product", "scaled", "divide", "negative", "square"),
        *("absolute", "sign", "maximum", "minimum", "floor", "ceil", "trunc", "rint", "sqrt"),
        *("less", "less_equal", "equal", "not_equal", "invert", "left_shift", "right_shift"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "prefix_sum"),
    ]
)
_FUNCTION_WORK = 16


class LoopBound(NamedTuple):
    """The run-time length of a ragged first axis."""

    buffer: Buffer  # One int64.
    capacity: int
    expected: int

    def make_load(self, shape: Shape) -> tuple[Access, Instruction]:
        """Return the first access and the first instruction of a nest of `shape`."""
        return Access(self.buffer, Layout.make_broadcast(shape)), Instruction("load", INT64, (), 0)


@dataclass(eq=False)
class Buffer:
    size: int
    dtype: DType
    # None for an intermediate result, which lies in the workspace or on the stack.
    source: Argument | Constant | UncheckedLoad | None = None
    combiner: str | None = None  # If it is the result of a reduction.
    bound: LoopBound | None = None  # If only that many rows of a reduction are read.


class Access(NamedTuple):
    buffer: Buffer | None  # None for an iota, whose value is the position itself.
    layout: Layout
    partition_stride: int = 0  # Added to the offset for each partition, if each has its own copy.


class Instruction(NamedTuple):
    """An elementwise operation, a "literal", or a "load" or "iota" of access `attribute`.

    A "prefix_sum" adds up its operand over the iterations so far.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...]  # Earlier instructions. That of a load is its index.
    attribute: Any = None


class Store(NamedTuple):
    access: int
    value: int  # An instruction. A prefetch ignores it.
    index_operand: int | None  # An instruction.
    combiner: str  # That of a `Reduction`, or "prefetch".
    initializes: bool = False  # Whether it may ignore what its positions held before the nest.


class LoopNest(NamedTuple):
    """For each element of `shape`, run the instructions and then the stores."""

    shape: Shape
    accesses: tuple[Access, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    parallel_axis: int | None = None  # Each partition takes one range of it.
    bound: LoopBound | None = None  # Its value is instruction 0.

    @property
    def is_sequential(self) -> bool:
        return has_sequential_axis(self.instructions, is_ragged=bool(self.bound))

    def shorten_to_expected(self) -> LoopNest:
        """Return the nest as it typically runs, for the cost models."""
        if not self.bound:
            return self
        shape = min(self.bound.expected, self.shape[0]), *self.shape[1:]
        accesses = tuple(x._replace(layout=x.layout._replace(shape=shape)) for x in self.accesses)
        return self._replace(shape=shape, accesses=accesses, bound=None)

    def iterate_reads(self) -> Iterator[tuple[Buffer, Access]]:
        for instruction in self.instructions:
            if instruction.op == "load":
                access = self.accesses[instruction.attribute]
                yield access.buffer, access

    def iterate_writes(self) -> Iterator[tuple[Buffer, Access]]:
        for store in self.stores:
            if store.combiner != "prefetch":
                access = self.accesses[store.access]
                assert access.buffer
                yield access.buffer, access

    @property
    def work(self) -> int:
        """The cost in scalar operations, as in `costs`."""
        if self.bound:
            return self.shorten_to_expected().work
        size = math.prod(self.shape)
        if is_contraction(self.instructions, self.stores):
            return size // 4 + sum(access.layout.footprint for access in self.accesses) // 2
        strides = tuple(access.layout.strides for access in self.accesses)
        return size * len(self.stores) + _count_executions(self.shape, self.instructions, strides)


def has_sequential_axis(instructions: Sequence[Instruction], *, is_ragged: bool) -> bool:
    """Return whether the first axis is run one row at a time, in order, and by one partition."""
    return is_ragged or any(instruction.op == "prefix_sum" for instruction in instructions)


def find_instruction_axes(
    instructions: Sequence[Instruction], strides: Sequence[Shape]
) -> list[set[int]]:
    """Return the axes along which each value can change, given the `strides` of each access."""
    axis_sets: list[set[int]] = []
    for instruction in instructions:
        axes = set[int]().union(*(axis_sets[number] for number in instruction.operands))
        if instruction.op in ("load", "iota"):
            axes.update(axis for axis, x in enumerate(strides[instruction.attribute]) if x)
        elif instruction.op == "prefix_sum":
            axes.add(0)
        axis_sets.append(axes)
    return axis_sets


@functools.lru_cache(1024)
def _count_executions(
    shape: Shape, instructions: tuple[Instruction, ...], strides: tuple[Shape, ...]
) -> int:
    """Count the operations of a nest whose invariants are hoisted."""
    return sum(
        count_operations((instruction,)) * math.prod(shape[axis] for axis in axes)
        for instruction, axes in zip(
            instructions, find_instruction_axes(instructions, strides), strict=True
        )
    )


def count_operations(instructions: tuple[Instruction, ...]) -> int:
    """Estimate the machine instructions of one iteration."""
    return sum(1 if x.op in CHEAP_OPERATIONS else _FUNCTION_WORK for x in instructions)


def is_contraction(instructions: tuple[Instruction, ...], stores: tuple[Store, ...]) -> bool:
    """Return whether a nest only sums the products of two arrays, without indices."""
    return (
        [instruction.op for instruction in instructions] == ["load", "load", "product"]
        and len(stores) == 1
        and stores[0].combiner == "add"
        and stores[0].index_operand is None
    )
