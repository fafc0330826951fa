"""Kernels: loop nests without their addresses, so that equal nests share their machine code."""

from collections import Counter
from typing import NamedTuple

from fastgd import costs
from fastgd.compiler.ir.graph import INT64, DType
from fastgd.compiler.ir.layout import Layout, Shape, merge_axes
from fastgd.compiler.ir.memory import Argument, UncheckedLoad
from fastgd.compiler.lowering.nest import (
    Buffer,
    Instruction,
    LoopNest,
    Store,
    find_instruction_axes,
    has_sequential_axis,
)
from fastgd.compiler.lowering.partition import get_partition_range


class Operand(NamedTuple):
    """How a kernel makes one access of its nest."""

    pointer: int  # The number of the kernel's argument.
    dtype: DType
    itemsize: int  # 1 for an iota, whose pointer is its value.
    strides: Shape
    index_bytes: int  # The step in the address for each unit of the index.
    is_padded: bool  # Whether a SIMD vector can be read past the last element.
    # If not None, unrolled code accesses only whole aligned vectors, and the pointer is this many
    # elements past one. LLVM can then keep an array that is read with shifts in registers.
    misalignment: int | None = None
    is_prefetched: bool = False  # Whether a ragged loop fetches the rows that it will gather soon.


class Kernel(NamedTuple):
    shape: Shape
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    noalias: tuple[bool, ...]  # For each argument.
    is_ragged: bool = False  # Whether instruction 0 is the length of the first axis.

    @property
    def is_sequential(self) -> bool:
        return has_sequential_axis(self.instructions, is_ragged=self.is_ragged)

    @property
    def instruction_axes(self) -> list[set[int]]:
        """The axes along which each instruction's value can change."""
        return find_instruction_axes(self.instructions, [x.strides for x in self.operands])

    def get_reduced_axes(self, store: Store) -> set[int]:
        """Return the axes along which `store` combines its values into one position."""
        if store.combiner in ("last", "prefetch"):
            return set()
        strides = self.operands[store.access].strides
        axes = {axis for axis, stride in enumerate(strides) if not stride}
        return (
            axes
            if store.index_operand is None
            else axes - self.instruction_axes[store.index_operand]
        )


class KernelCall(NamedTuple):
    kernel: Kernel
    arguments: list[tuple[Buffer | None, int]]  # Each with an offset in elements.


def _is_padded(buffer: Buffer | None) -> bool:
    source = buffer and buffer.source
    return (
        source.is_padded if isinstance(source, Argument) else not isinstance(source, UncheckedLoad)
    )


def _gathers_table_rows(buffer: Buffer, layout: Layout) -> bool:
    is_table = isinstance(buffer.source, Argument) and buffer.size >= costs.PREFETCHED_TABLE_SIZE
    return is_table and bool(layout.index_length) and layout.strides == (0, 1)


def make_kernel_call(nest: LoopNest, partition: int, partition_count: int) -> KernelCall:
    """Return the call that runs one partition of `nest`, or all of a serial nest."""
    layouts = [access.layout for access in nest.accesses]
    if (axis := nest.parallel_axis) is not None:
        start, stop = get_partition_range(nest.shape[axis], partition, partition_count)
        shape = *nest.shape[:axis], stop - start, *nest.shape[axis + 1 :]
        layouts = [
            layout._replace(
                shape=shape,
                offset=layout.offset + start * layout.strides[axis] + partition * partition_stride,
            )
            for _, layout, partition_stride in nest.accesses
        ]
    if nest.bound:  # No other axis can be merged with the rows of this extra layout.
        shape = layouts[0].shape
        *layouts, _ = merge_axes([*layouts, Layout(shape, 0, (1, *(0 for _ in shape[1:])))])
    else:
        layouts = merge_axes(layouts)
    arguments, operands = dict[tuple[Buffer | None, int], int](), []
    for (buffer, _, _), layout in zip(nest.accesses, layouts, strict=True):
        pointer = arguments.setdefault((buffer, layout.offset), len(arguments))
        dtype, itemsize = (buffer.dtype, buffer.dtype.itemsize) if buffer else (INT64, 1)
        is_unchecked = buffer and isinstance(buffer.source, UncheckedLoad)
        index_bytes = 1 if is_unchecked else layout.index_stride * itemsize
        operand = Operand(pointer, dtype, itemsize, layout.strides, index_bytes, _is_padded(buffer))
        is_prefetched = nest.bound and buffer and _gathers_table_rows(buffer, layout)
        operands.append(operand._replace(is_prefetched=True) if is_prefetched else operand)
    pointer_counts = Counter(buffer for buffer, _ in arguments)
    written = {buffer for buffer, _ in nest.iterate_writes()}
    noalias = tuple(buffer not in written or pointer_counts[buffer] == 1 for buffer, _ in arguments)
    kernel = Kernel(
        layouts[0].shape, tuple(operands), nest.instructions, nest.stores, noalias, bool(nest.bound)
    )
    return KernelCall(kernel, [*arguments])
