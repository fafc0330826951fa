"""A kernel as an LLVM function: its loops, and the registers in which its reductions accumulate."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastgd.compiler.backend.tiles import Point, Tile, TileContext
from fastgd.compiler.backend.values import emit_combination, emit_operation, make_llvm_constant
from fastgd.compiler.backend.vectors import (
    POINTER,
    allocate_stack,
    offset_pointer,
    pad_vector,
    reduce_lanes,
    select_lanes,
)
from fastgd.compiler.ir.layout import Shape
from fastgd.compiler.ir.structural import get_identity
from fastgd.compiler.lowering.kernel import Kernel
from fastgd.compiler.lowering.nest import Store
from fastgd.compiler.lowering.schedule import Schedule, count_registers
from fastgd.runtime.simd import INT64

# For each enclosing loop: its axis, and whether this is its first iteration.
type _OuterLoops = Sequence[tuple[int, ir.Value | bool]]
_PREFETCH_DISTANCE = 8  # Rows of a ragged loop.


class _Accumulators:
    """The registers of one store, which live across the innermost loops that it reduces."""

    def __init__(self, tile: Tile, store: Store) -> None:
        self.tile, self.store, self.builder = tile, store, tile.builder
        self.dtype = tile.kernel.operands[store.access].dtype
        self.reduced_axes = tile.kernel.get_reduced_axes(store)
        self.combine = functools.partial(emit_combination, self.builder, store.combiner, self.dtype)
        _, vector_axis, lanes, _, unrolls_sum = tile.context.schedule
        self.is_horizontal = vector_axis in self.reduced_axes
        points = [*tile.iterate_points([*self.reduced_axes])]
        # Successive terms go to different registers, if there are too few to hide the latency.
        max_count = count_registers(len(points))
        self.registers: dict[Shape, list[tuple[ir.Value, ir.Constant]]] = {}
        self.term_counts = Counter[Shape]()
        for point in points:
            width = point.width
            if vector_axis is not None and self.is_horizontal:
                width = min(lanes, 1 << (tile.shape[vector_axis] - 1).bit_length())
            count = max_count if unrolls_sum else min(max_count, self._count_terms())
            self.registers[point.coordinates] = [self._make_register(width) for _ in range(count)]

    def _count_terms(self) -> int:
        """Return how many terms one tile adds to each position."""
        loops, vector_axis, lanes, *_ = self.tile.context.schedule
        steps = dict(enumerate(self.tile.shape)) | dict(loops)
        lengths = {axis: min(steps[axis], self.tile.shape[axis]) for axis in self.reduced_axes}
        return math.prod(
            -(-n // lanes) if axis == vector_axis else n for axis, n in lengths.items()
        )

    def _make_register(self, width: int) -> tuple[ir.Value, ir.Constant]:
        identity = make_llvm_constant(
            get_identity(self.store.combiner, self.dtype), self.dtype, width
        )
        slot = allocate_stack(self.builder, identity.type)
        self.builder.store(identity, slot)
        return slot, identity

    def add_value(self, point: Point, value: ir.Value) -> None:
        builder = self.builder
        key = tuple(
            0 if axis in self.reduced_axes else k for axis, k in enumerate(point.coordinates)
        )
        slot, identity = self.registers[key][self.term_counts[key] % len(self.registers[key])]
        self.term_counts[key] += 1
        if self.is_horizontal:
            value = pad_vector(builder, select_lanes(builder, value, range(point.length)), identity)
        builder.store(self.combine(builder.load(slot, typ=identity.type), value), slot)

    def flush_registers(self, outer_loops: _OuterLoops) -> None:
        builder, is_first = self.builder, self.store.initializes
        for axis, is_first_iteration in outer_loops:
            if (
                axis in self.reduced_axes
                and is_first is not False
                and is_first_iteration is not True
            ):
                is_static = is_first is True or is_first_iteration is False
                is_first = (
                    is_first_iteration if is_static else builder.and_(is_first, is_first_iteration)
                )
        for point in self.tile.iterate_points([*self.reduced_axes]):
            totals = [
                builder.load(slot, typ=x.type) for slot, x in self.registers[point.coordinates]
            ]
            while len(totals) > 1:
                totals = [*totals[2:], self.combine(*totals[:2])]
            (total,) = totals
            if self.is_horizontal:
                total = reduce_lanes(builder, total, self.combine)
            self.tile.emit_write(self.store, point, total, is_first)


class _LoopEmitter:
    def __init__(self, context: TileContext) -> None:
        self.context, self.builder, self.kernel = context, context.builder, context.kernel
        self.loops = context.schedule.loops
        self.accumulators: dict[int, _Accumulators] = {}  # By the number of the store.
        self.accumulation_depths: dict[int, int] = {}
        for number, store in enumerate(self.kernel.stores):
            if reduced_axes := self.kernel.get_reduced_axes(store):
                free = [k + 1 for k, loop in enumerate(self.loops) if loop.axis not in reduced_axes]
                self.accumulation_depths[number] = max(free, default=0)

    def _emit_tile(self, tile: Tile) -> None:
        for point in tile.iterate_points():
            tile.compute_point(point)
            for number, store in enumerate(self.kernel.stores):
                value = tile.get_stored_value(store, point)
                if number in self.accumulators:
                    self.accumulators[number].add_value(point, value)
                else:
                    tile.emit_write(store, point, value, store.initializes)

    def _advance_pointers(
        self, pointers: Sequence[ir.Value], axis: int, step: int, count: ir.Value | int
    ) -> list[ir.Value]:
        """Return `pointers` after `count` iterations."""
        advanced, offsets = [], dict[int, ir.Value | int]({0: 0})
        for pointer, operand in zip(pointers, self.kernel.operands, strict=True):
            if (stride := step * operand.strides[axis] * operand.itemsize) not in offsets:
                is_static = isinstance(count, int)
                offsets[stride] = (
                    count * stride if is_static else self.builder.mul(count, INT64(stride))
                )
            advanced.append(offset_pointer(self.builder, pointer, offsets[stride]))
        return advanced

    def _prefetch_ahead(self, block: Tile, row: ir.Value, row_count: ir.Value) -> None:
        """Prefetch what a later iteration of a ragged loop gathers."""
        builder = self.builder
        if any(operand.is_prefetched for operand in self.kernel.operands):
            later_row = builder.add(row, INT64(_PREFETCH_DISTANCE))
            with builder.if_then(builder.icmp_signed("<", later_row, row_count), likely=True):
                pointers = self._advance_pointers(block.pointers, 0, 1, later_row)
                Tile(self.context, pointers, (1, *block.shape[1:]), block).prefetch_rows()

    def _emit_loop(self, block: Tile, outer: _OuterLoops) -> None:
        (axis, step), shape = self.loops[len(outer)], block.shape
        block.hoist_invariants({loop.axis for loop in self.loops[len(outer) :]})
        if self.context.schedule.unrolls_sum and len(outer) == len(self.loops) - 1:
            (accumulators,) = self.accumulators.values()
            step = count_registers(len(accumulators.registers))
        full_count, remainder = divmod(shape[axis], step)

        def emit_iteration(number: ir.Value | int, length: int, is_first: ir.Value | bool) -> None:
            pointers = self._advance_pointers(block.pointers, axis, step, number)
            tile = Tile(self.context, pointers, (*shape[:axis], length, *shape[axis + 1 :]), block)
            self.emit_level(tile, [*outer, (axis, is_first)])

        if full_count == 1:
            emit_iteration(0, step, True)
        elif full_count:
            count = INT64(full_count)
            if is_ragged := self.kernel.is_ragged and not outer:
                length = block.get_value(0, Point((0,) * len(shape), 1, 1))
                count = emit_operation(self.builder, "minimum", np.dtype(np.int64), [length, count])
            with cgutils.for_range(self.builder, count) as loop:
                if is_ragged:
                    self._prefetch_ahead(block, loop.index, count)
                emit_iteration(
                    loop.index, step, self.builder.icmp_signed("==", loop.index, INT64(0))
                )
        if remainder:
            emit_iteration(full_count, remainder, not full_count)

    def emit_level(self, tile: Tile, outer: _OuterLoops) -> None:
        """Emit the loops inside the `outer` ones, over the block `tile`."""
        numbers = [k for k, depth in self.accumulation_depths.items() if depth == len(outer)]
        for number in numbers:
            self.accumulators[number] = _Accumulators(tile, self.kernel.stores[number])
        if len(outer) == len(self.loops):
            self._emit_tile(tile)
        else:
            self._emit_loop(tile, outer)
        for number in numbers:
            self.accumulators.pop(number).flush_registers(outer)


def emit_kernel(module: ir.Module, kernel: Kernel, schedule: Schedule) -> ir.Function:
    """Return a function of the kernel's pointers, which LLVM inlines into its callers."""
    function_type = ir.FunctionType(ir.VoidType(), [POINTER] * len(kernel.noalias))
    function = ir.Function(module, function_type, module.get_unique_name("nest"))
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    for argument, is_noalias in zip(function.args, kernel.noalias, strict=True):
        if is_noalias:
            argument.add_attribute("noalias")
    builder = ir.IRBuilder(function.append_basic_block())
    pointers = [function.args[operand.pointer] for operand in kernel.operands]
    context = TileContext(builder, kernel, schedule)
    _LoopEmitter(context).emit_level(Tile(context, pointers, kernel.shape), [])
    builder.ret_void()
    return function
