"""The straight-line code of one tile of a kernel: its loads, operations and stores."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from fastgd.compiler.backend.values import (
    emit_combination,
    emit_instruction,
    get_lane_count,
    make_llvm_constant,
)
from fastgd.compiler.backend.vectors import (
    allocate_stack,
    emit_load,
    emit_prefetch,
    emit_store,
    extract_lane,
    offset_pointer,
    pack_lanes,
    select_lanes,
    transpose_vectors,
)
from fastgd.compiler.ir.graph import INT64
from fastgd.compiler.ir.layout import Shape
from fastgd.compiler.ir.structural import get_identity
from fastgd.compiler.lowering.kernel import Kernel
from fastgd.compiler.lowering.nest import Store
from fastgd.compiler.lowering.schedule import Schedule, get_vector_length
from fastgd.runtime.memory import CACHE_LINE
from fastgd.runtime.simd import emit_shuffle

_PREFETCH_BYTES = 512  # The processor fetches the rest of a longer row by itself.


class Point(NamedTuple):
    """One vector of a tile."""

    coordinates: Shape  # Of its first lane, relative to the tile.
    length: int  # Its lanes that lie in the tile.
    width: int  # Its lanes in the registers. Any beyond `length` hold arbitrary values.


class TileContext:
    """What all tiles of one kernel share."""

    def __init__(self, builder: ir.IRBuilder, kernel: Kernel, schedule: Schedule) -> None:
        self.builder, self.kernel, self.schedule = builder, kernel, schedule
        self.instruction_axes = [sorted(axes) for axes in kernel.instruction_axes]
        # One wide load is faster than several narrow ones, but cannot forward from narrow stores.
        self.pads_vectors = not schedule.is_unrolled and all(
            self._can_overread(x.attribute, x.operands)
            for x in kernel.instructions
            if x.op == "load"
        )
        self.running_sums = {
            number: allocate_stack(builder, ir.IntType(64))
            for number, instruction in enumerate(kernel.instructions)
            if instruction.op == "prefix_sum"
        }
        for slot in self.running_sums.values():
            builder.store(make_llvm_constant(0, INT64), slot)

    def is_vector(self, instruction: int) -> bool:
        return self.schedule.vector_axis in self.instruction_axes[instruction]

    def get_vector_stride(self, access: int) -> int:
        axis = self.schedule.vector_axis
        return 0 if axis is None else self.kernel.operands[access].strides[axis]

    def _can_overread(self, access: int, index: Sequence[int]) -> bool:
        if any(map(self.is_vector, index)):
            return False
        stride = self.get_vector_stride(access)
        return not stride or (stride == 1 and self.kernel.operands[access].is_padded)


class Tile:
    def __init__(
        self,
        context: TileContext,
        pointers: Sequence[ir.Value],
        shape: Shape,
        outer: Tile | None = None,
    ) -> None:
        """`pointers` has the address of each access at the tile's first element.

        The values that the enclosing block `outer` has computed are reused.
        """
        self.context, self.pointers, self.shape = context, pointers, shape
        self.builder, self.kernel = context.builder, context.kernel
        self._values: dict[object, ir.Value] = {**outer._values} if outer else {}

    def iterate_points(self, collapsed_axes: Sequence[int] = ()) -> Iterator[Point]:
        """Yield the vectors of the tile, with only the first element of `collapsed_axes`."""
        _, axis, lanes, *_ = self.context.schedule
        shape = [1 if k in collapsed_axes else length for k, length in enumerate(self.shape)]
        ranges = [range(1 if k == axis else length) for k, length in enumerate(shape)]
        for coordinates in itertools.product(*ranges):
            if axis is None:
                yield Point(coordinates, 1, 1)
                continue
            for start in range(0, shape[axis], lanes):
                count = min(lanes, shape[axis] - start)
                width = 1 << (count - 1).bit_length() if self.context.pads_vectors else count
                yield Point((*coordinates[:axis], start, *coordinates[axis + 1 :]), count, width)

    def _get_position(self, access: int, point: Point, lane: int) -> int:
        position = int(math.sumprod(point.coordinates, self.kernel.operands[access].strides))
        return position + lane * self.context.get_vector_stride(access)

    def _get_address(
        self, access: int, point: Point, index: ir.Value | None = None, lane: int = 0
    ) -> ir.Value:
        builder, operand = self.builder, self.kernel.operands[access]
        pointer = self.pointers[access]
        if index is not None:
            step = make_llvm_constant(operand.index_bytes, INT64)
            pointer = offset_pointer(
                builder, pointer, builder.mul(extract_lane(builder, index, lane), step)
            )
        return offset_pointer(
            builder, pointer, self._get_position(access, point, lane) * operand.itemsize
        )

    def _locate_vectors(
        self, access: int, point: Point, lane: int, count: int
    ) -> tuple[list[ir.Value], int, int] | None:
        """Apply `Operand.misalignment` to `count` elements, if it is in force.

        Return the addresses of the aligned vectors that hold them, the length of those vectors,
        and the lane of the first element.
        """
        operand = self.kernel.operands[access]
        if operand.misalignment is None or not self.context.schedule.is_unrolled:
            return None
        width, position = (
            get_vector_length(operand.itemsize),
            self._get_position(access, point, lane),
        )
        first_lane = (operand.misalignment + position) % width
        starts = range(position - first_lane, position + count, width)
        offsets = (start * operand.itemsize for start in starts)
        pointers = [offset_pointer(self.builder, self.pointers[access], x) for x in offsets]
        return (pointers, width, first_lane) if count <= width else None

    def _load_elements(
        self, access: int, point: Point, index: ir.Value | None, lane: int, count: int
    ) -> ir.Value:
        """Load `count` consecutive elements, from that of `lane` on."""
        builder, dtype = self.builder, self.kernel.operands[access].dtype
        if index is not None or not (located := self._locate_vectors(access, point, lane, count)):
            return emit_load(builder, self._get_address(access, point, index, lane), dtype, count)
        pointers, width, first_lane = located
        vectors = [emit_load(builder, pointer, dtype, width) for pointer in pointers]
        lanes = range(first_lane, first_lane + count)
        if len(vectors) == 1:
            return select_lanes(builder, vectors[0], lanes)
        return emit_shuffle(builder, vectors[0], vectors[1], [*lanes])

    def _store_elements(
        self, access: int, point: Point, index: ir.Value | None, lane: int, value: ir.Value
    ) -> None:
        builder, dtype, count = (
            self.builder,
            self.kernel.operands[access].dtype,
            get_lane_count(value),
        )
        if index is not None or not (located := self._locate_vectors(access, point, lane, count)):
            return emit_store(builder, self._get_address(access, point, index, lane), dtype, value)
        pointers, width, first_lane = located
        widened = select_lanes(builder, value, [min(k, count - 1) for k in range(width)])
        for number, pointer in enumerate(pointers):
            sources = [number * width + k - first_lane for k in range(width)]
            lanes = [x if 0 <= x < count else width + k for k, x in enumerate(sources)]
            previous = emit_load(builder, pointer, dtype, width)
            emit_store(builder, pointer, dtype, emit_shuffle(builder, widened, previous, lanes))

    def _load_transposed(self, access: int, point: Point) -> ir.Value | None:
        """Load a square block whose rows are contiguous across the vectors, if there is one."""
        operand, lanes = self.kernel.operands[access], self.context.schedule.lanes
        axis = operand.strides.index(1) if 1 in operand.strides else None
        if axis is None or not self.shape[axis] == point.length == lanes:
            return None
        origin_coordinates = (*point.coordinates[:axis], 0, *point.coordinates[axis + 1 :])
        if (access, origin_coordinates, 0) not in self._values:
            origin = point._replace(coordinates=origin_coordinates)
            rows = [
                emit_load(
                    self.builder,
                    self._get_address(access, origin, None, lane),
                    operand.dtype,
                    lanes,
                )
                for lane in range(lanes)
            ]
            for k, column in enumerate(transpose_vectors(self.builder, rows)):
                self._values[access, origin_coordinates, k] = column
        return self._values[access, origin_coordinates, point.coordinates[axis]]

    def _load_vector(self, access: int, point: Point, index: ir.Value | None) -> ir.Value:
        builder, stride = self.builder, self.context.get_vector_stride(access)
        if index is None or get_lane_count(index) == 1:
            if stride in (0, 1):
                lanes = point.width if stride else 1
                return self._load_elements(access, point, index, 0, lanes)
            if stride == -1:
                reversed_vector = self._load_elements(
                    access, point, index, point.length - 1, point.length
                )
                return select_lanes(builder, reversed_vector, range(point.length)[::-1])
        if index is None and (column := self._load_transposed(access, point)):
            return column
        scalars = [self._load_elements(access, point, index, k, 1) for k in range(point.length)]
        return pack_lanes(builder, scalars)

    def _emit_iota(self, access: int, point: Point) -> ir.Value:
        first = self.builder.ptrtoint(self._get_address(access, point), ir.IntType(64))
        stride = self.context.get_vector_stride(access)
        if not stride or point.width == 1:
            return first
        vector = select_lanes(self.builder, first, range(point.width))
        return self.builder.add(vector, vector.type([k * stride for k in range(point.width)]))

    def get_value(self, number: int, point: Point) -> ir.Value:
        """Return instruction `number` at `point`. It is a scalar if it is the same in all lanes."""
        key = number, tuple(point.coordinates[k] for k in self.context.instruction_axes[number])
        if key not in self._values:
            self._values[key] = self._emit_value(number, point)
        return self._values[key]

    def _emit_value(self, number: int, point: Point) -> ir.Value:
        op, dtype, operands, attribute = instruction = self.kernel.instructions[number]
        values = [self.get_value(operand, point) for operand in operands]
        match op, attribute:
            case "literal", bytes(bits):
                return make_llvm_constant(np.frombuffer(bits, dtype).item(), dtype)
            case "iota", int(access):
                return self._emit_iota(access, point)
            case "load", int(access):
                return self._load_vector(access, point, *(values or [None]))
            case "prefix_sum", _:
                slot = self.context.running_sums[number]
                total = self.builder.add(self.builder.load(slot, typ=values[0].type), values[0])
                self.builder.store(total, slot)
                return total
        if self.context.is_vector(number):
            values = [
                self._get_vector(operand, point, value)
                for operand, value in zip(operands, values, strict=True)
            ]
        operand_dtype = self.kernel.instructions[operands[-1]].dtype
        return emit_instruction(self.builder, instruction, operand_dtype, values)

    def _get_vector(self, number: int, point: Point, value: ir.Value) -> ir.Value:
        """Broadcast the `value` of instruction `number` to the lanes of `point`."""
        if self.context.is_vector(number):
            return value
        if (key := (id(value), point.width, None, None)) not in self._values:
            self._values[key] = select_lanes(self.builder, value, range(point.width))
        return self._values[key]

    def get_stored_value(self, store: Store, point: Point) -> ir.Value:
        return self._get_vector(store.value, point, self.get_value(store.value, point))

    def compute_point(self, point: Point) -> None:
        """Emit every instruction, so that all loads precede the stores of an update in place."""
        for number in range(len(self.kernel.instructions)):
            self.get_value(number, point)

    def hoist_invariants(self, loop_axes: set[int]) -> None:
        """Emit the instructions that are the same in all iterations over `loop_axes`."""
        for number, axes in enumerate(self.context.instruction_axes):
            if loop_axes.isdisjoint(axes):
                for point in self.iterate_points(
                    [k for k in range(len(self.shape)) if k not in axes]
                ):
                    self.get_value(number, point)

    def prefetch_rows(self) -> None:
        """Fetch the start of this tile's row in each operand that `is_prefetched`."""
        instructions, origin = self.kernel.instructions, Point((0,) * len(self.shape), 1, 1)
        indices = {x.access: x.index_operand for x in self.kernel.stores} | {
            x.attribute: x.operands[0] for x in instructions if x.op == "load" and x.operands
        }
        rows = {
            (operand.pointer, indices[access]): access
            for access, operand in enumerate(self.kernel.operands)
            if operand.is_prefetched
        }
        for (_, number), access in rows.items():
            if number is None or self.context.instruction_axes[number] != [0]:
                continue
            itemsize = self.kernel.operands[access].itemsize
            start = self._get_address(access, origin, self.get_value(number, origin))
            last_byte = min(self.shape[1] * itemsize, _PREFETCH_BYTES) - 1
            for offset in (*range(0, last_byte, CACHE_LINE), last_byte):
                emit_prefetch(self.builder, offset_pointer(self.builder, start, offset))

    def emit_write(
        self, store: Store, point: Point, value: ir.Value, is_first: ir.Value | bool
    ) -> None:
        """Combine `value` into memory. Where `is_first`, the memory counts as the identity."""
        builder, dtype = self.builder, self.kernel.operands[store.access].dtype
        index = None if store.index_operand is None else self.get_value(store.index_operand, point)
        is_contiguous = self.context.get_vector_stride(store.access) == 1 and (
            index is None or get_lane_count(index) == 1
        )
        # Single lanes are written in order, so an index may repeat.
        pieces = [range(point.length)] if is_contiguous else [[k] for k in range(point.length)]
        for lanes in pieces:
            if store.combiner == "prefetch":
                emit_prefetch(builder, self._get_address(store.access, point, index, lanes[-1]))
                if not any(point.coordinates) and len(lanes) > 1:
                    emit_prefetch(builder, self._get_address(store.access, point, index))
                continue
            piece = select_lanes(builder, value, lanes)
            if store.combiner != "last" and is_first is not True:
                previous = self._load_elements(store.access, point, index, lanes[0], len(lanes))
                if is_first is not False:
                    identity = make_llvm_constant(
                        get_identity(store.combiner, dtype), dtype, len(lanes)
                    )
                    previous = builder.select(is_first, identity, previous)
                piece = emit_combination(builder, store.combiner, dtype, previous, piece)
            self._store_elements(store.access, point, index, lanes[0], piece)
