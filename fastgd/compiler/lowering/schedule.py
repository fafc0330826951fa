"""Choosing the vector axis, the register tile and the loop order of a kernel."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastgd.compiler.ir.layout import Shape
from fastgd.compiler.lowering.kernel import Kernel
from fastgd.compiler.lowering.nest import CHEAP_OPERATIONS, count_operations, is_contraction
from fastgd.runtime.memory import CACHE_LINE
from fastgd.runtime.processor import LANES, VECTOR_REGISTER_COUNT

# Sizes of unrolled code, in vector instructions. In an inlined kernel, unrolling everything lets
# LLVM keep the buffers in registers.
_MAX_TILE_INSTRUCTIONS, _MAX_INLINED_INSTRUCTIONS = 64, 1000
_MAX_INLINED_VECTORS, _MAX_SCALARIZED_SIZE = 32, 3
_MAX_INNER_REDUCTION = 64  # Elements. A longer reduction is traversed in memory order.
_MAX_TILE_ROWS = 12
_FMA_LATENCY = 4.6  # Cycles, with a margin. Two FMAs or loads start in each.
_PANEL_BYTES = 16_384  # What stays in the first-level cache beside the other operand.
_MAX_PANEL_DEPTH, _FEW_ROWS = 112, 32
_STREAM_COUNT = 8  # Rows that the hardware prefetcher follows at once.


class Loop(NamedTuple):
    axis: int
    step: int


class Schedule(NamedTuple):
    """`loops`, outermost first, cut the shape into tiles. A tile is unrolled."""

    loops: tuple[Loop, ...]
    vector_axis: int | None
    lanes: int
    is_unrolled: bool = False
    # Whether a tile with few accumulators takes several steps of the innermost loop at once.
    unrolls_sum: bool = False


class Tiling(NamedTuple):
    """A register tile of a contraction (Goto and van de Geijn, 2008)."""

    cycles: float
    vector_axis: int
    vector_count: int
    row_axis: int | None
    row_count: int


def get_vector_length(itemsize: int) -> int:
    return 8 * LANES // max(itemsize, 4)


def count_registers(sum_count: int) -> int:
    """Return how many registers each of `sum_count` sums needs, to hide the latency of addition."""
    return min(max(8 // sum_count, 1), 4)


def _split_length(length: int, step: int) -> list[tuple[int, int]]:
    """Return the count and the length of the full tiles, and of any shorter one."""
    pairs = (length // step, step), (1, length % step)
    return [(count, size) for count, size in pairs if count and size]


def _iterate_tilings(shape: Shape, strides: Sequence[Shape], lanes: int) -> Iterator[Tiling]:
    *factors, result = strides
    for vector_axis, length in enumerate(shape):
        vectors = -(-length // lanes)
        load_costs = [1 if x[vector_axis] in (0, 1) else min(lanes, length) for x in factors]
        store_cost = {1: 1.5, 0: 4.0}.get(result[vector_axis], 2.0 * min(lanes, length))
        other_axes = [axis for axis in range(len(shape)) if axis != vector_axis]
        depth = math.prod(shape[axis] for axis in other_axes if not result[axis])
        row_axes: list[int | None] = [axis for axis in other_axes if result[axis]]
        for row_axis in row_axes or [None]:
            rows = 1 if row_axis is None else shape[row_axis]
            repeats = math.prod(shape) // (length * rows * depth)
            # A load that overlaps a recent store waits for it.
            stalls = row_axis is not None and result[vector_axis] and abs(result[row_axis]) < length
            for vector_count, row_count in itertools.product(
                range(1, min(vectors, 8) + 1), range(1, min(rows, _MAX_TILE_ROWS) + 1)
            ):
                # The sums, and the factors if they are reused.
                factor_registers = vector_count + 1 if row_count > 1 else vector_count
                if vector_count * row_count + factor_registers > VECTOR_REGISTER_COUNT:
                    continue
                cycles = 0.0
                for (across, width), (down, height) in itertools.product(
                    _split_length(vectors, vector_count), _split_length(rows, row_count)
                ):
                    loads = sum(
                        cost
                        * (width if x[vector_axis] else 1)
                        * (height if row_axis is not None and x[row_axis] else 1)
                        for cost, x in zip(load_costs, factors, strict=True)
                    )
                    latency = _FMA_LATENCY / (count_registers(width * height) if depth > 1 else 1)
                    step = max(width * height / 2, loads / 2, latency) + loads / 16
                    stores = width * height * store_cost * (4 if stalls else 1) + 8
                    store_count = (
                        across if result[vector_axis] else across / -(-vectors // vector_count)
                    )
                    cycles += down * (across * depth * step + store_count * stores)
                yield Tiling(cycles * repeats, vector_axis, vector_count, row_axis, row_count)


@functools.lru_cache(1024)
def choose_tiling(shape: Shape, strides: tuple[Shape, ...], lanes: int) -> Tiling:
    """Return the fastest tile, given the `strides` of the two factors and of the result."""
    return min(_iterate_tilings(shape, strides, lanes), key=lambda tiling: tiling.cycles)


def _schedule_contraction(kernel: Kernel, lanes: int) -> Schedule:
    shape, strides = kernel.shape, tuple(operand.strides for operand in kernel.operands)
    _, vector_axis, vector_count, row_axis, row_count = choose_tiling(shape, strides, lanes)
    steps = dict.fromkeys(range(len(shape)), 1) | {vector_axis: vector_count * lanes}
    if row_axis is not None:
        steps[row_axis] = row_count
    reduced = sorted(
        (axis for axis in steps if not strides[2][axis]),
        key=lambda axis: (axis == vector_axis, -abs(strides[0][axis]) - abs(strides[1][axis])),
    )
    # The factor that is loaded as vectors is reused by all rows, from the cache: either one panel
    # of its columns at a time, or all of them if few rows repay fetching a panel.
    depth, vector_bytes = math.prod(shape[axis] for axis in reduced), 8 * LANES
    full_width_depth = _PANEL_BYTES // (-(-shape[vector_axis] // lanes) * vector_bytes)
    has_few_rows = row_axis is not None and shape[row_axis] <= _FEW_ROWS
    is_full_width = full_width_depth >= (min(depth, _FEW_ROWS) if has_few_rows else depth)
    inner = [row_axis, vector_axis] if is_full_width else [vector_axis, row_axis]
    order = [*(axis for axis in steps if axis not in inner), *inner]
    free = [axis for axis in order if axis is not None and axis not in reduced]
    loops = [Loop(axis, steps[axis]) for axis in (*free, *reduced)]
    if vector_axis in reduced:
        max_depth = _PANEL_BYTES // vector_bytes * lanes
    elif row_axis is None:
        max_depth = _STREAM_COUNT
    else:
        max_depth = full_width_depth if is_full_width else _MAX_PANEL_DEPTH
    if depth > 1.25 * max_depth and any(shape[axis] > steps[axis] for axis in free):
        axis, step = reduced[0], steps[reduced[0]]
        loops.insert(0, Loop(axis, -(-shape[axis] // (-(-depth // max_depth) * step)) * step))
    unrolls_sum = bool(reduced) and reduced[-1] != vector_axis
    return Schedule(tuple(loops), vector_axis, lanes, unrolls_sum=unrolls_sum)


def _estimate_vector_cost(kernel: Kernel, axis: int, lanes: int) -> float:
    """Return the instructions for each element, if the vectors lie along `axis`."""
    length, axis_sets = kernel.shape[axis], kernel.instruction_axes

    def is_scattered(access: int, index: int | None) -> bool:
        has_vector_index = index is not None and axis in axis_sets[index]
        return has_vector_index or abs(kernel.operands[access].strides[axis]) > 1

    loads = (x for x in kernel.instructions if x.op == "load")
    lane_cost = 2 * sum(is_scattered(x.attribute, next(iter(x.operands), None)) for x in loads)
    row_cost = 2
    for store in kernel.stores:
        strides = kernel.operands[store.access].strides
        if is_scattered(store.access, store.index_operand):
            lane_cost += 4
        elif not strides[axis] and any(strides):  # Each row ends with a sum across the lanes.
            row_cost += 8
    vector_cost = count_operations(kernel.instructions) + lane_cost * min(length, lanes)
    return (-(-length // lanes) * vector_cost + row_cost) / length


def _schedule_elementwise(kernel: Kernel, lanes: int) -> Schedule:
    """A sequential axis is left to the caller."""
    shape, axes = kernel.shape, range(1 if kernel.is_sequential else 0, len(kernel.shape))
    vector_axis = min(reversed(axes), key=lambda axis: _estimate_vector_cost(kernel, axis, lanes))
    if not CHEAP_OPERATIONS.issuperset(x.op for x in kernel.instructions):
        # A function is a long chain of dependent instructions. LLVM interleaves the parts of a
        # vector that is wider than the registers.
        lanes *= 2 if shape[vector_axis] >= 2 * lanes else 1
    vectors = -(-shape[vector_axis] // lanes)
    max_vectors = max(_MAX_TILE_INSTRUCTIONS // (count_operations(kernel.instructions) + 1), 1)
    reduced_axes = [kernel.get_reduced_axes(store) for store in kernel.stores]
    # Several accumulators hide the latency of a sum along the vectors.
    vector_count = min(max_vectors, 4) if any(vector_axis in x for x in reduced_axes) else 1
    steps = dict.fromkeys(axes, 1) | {
        vector_axis: lanes * (vectors if vectors <= min(max_vectors, 8) else vector_count)
    }
    for operand in kernel.operands:  # A square tile is transposed in registers.
        if abs(operand.strides[vector_axis]) > 1 and 1 in operand.strides and max_vectors >= lanes:
            steps |= {operand.strides.index(1): lanes, vector_axis: lanes}
            break
    inner = [axis for axis in axes if axis != vector_axis and all(axis in x for x in reduced_axes)]
    if math.prod(shape[axis] for axis in inner) > _MAX_INNER_REDUCTION:
        inner = []
    order = [*(axis for axis in axes if axis not in (*inner, vector_axis)), vector_axis, *inner]
    tile_vectors = math.prod(steps.values()) // lanes
    if inner and tile_vectors * math.prod(shape[axis] for axis in inner) <= max_vectors:
        order = order[: -len(inner)]
    return Schedule(tuple(Loop(axis, steps[axis]) for axis in order), vector_axis, lanes)


def is_scalarized(kernel: Kernel) -> bool:
    """Return whether an inlined kernel is so small that shuffles would dominate it."""
    is_cheap = all(x.op in CHEAP_OPERATIONS - {"divide", "sqrt"} for x in kernel.instructions)
    return is_cheap and not kernel.is_sequential and math.prod(kernel.shape) <= _MAX_SCALARIZED_SIZE


def choose_schedule(kernel: Kernel, *, is_inlined: bool) -> Schedule:
    if not kernel.shape:
        return Schedule((), None, 1)
    if kernel.is_sequential and len(kernel.shape) == 1:
        return Schedule((Loop(0, 1),), None, 1)
    if is_inlined and is_scalarized(kernel):
        return Schedule((), None, 1, is_unrolled=True)
    axis_sets = kernel.instruction_axes
    # An index that is constant along the innermost axis is a scalar, so its width does not count.
    vectorized = [x.dtype for x, axes in zip(kernel.instructions, axis_sets, strict=True) if axes]
    floats = [dtype for dtype in vectorized if dtype.kind == "f"]
    lanes = get_vector_length(min((dtype.itemsize for dtype in floats or vectorized), default=4))
    if all(store.combiner == "prefetch" for store in kernel.stores):
        lanes = CACHE_LINE // kernel.operands[kernel.stores[0].access].itemsize
    schedule = (
        _schedule_contraction(kernel, lanes)
        if is_contraction(kernel.instructions, kernel.stores)
        else _schedule_elementwise(kernel, lanes)
    )
    assert schedule.vector_axis is not None
    length = kernel.shape[schedule.vector_axis]
    vectors = math.prod(kernel.shape) // length * -(-length // lanes)
    instruction_count = vectors * count_operations(kernel.instructions)
    if (
        is_inlined
        and not kernel.is_sequential
        and vectors <= _MAX_INLINED_VECTORS
        and (instruction_count <= _MAX_INLINED_INSTRUCTIONS or vectors <= 4)
    ):
        return schedule._replace(loops=(), is_unrolled=True)
    loops = tuple(loop for loop in schedule.loops if loop.step < kernel.shape[loop.axis])
    return schedule._replace(loops=(Loop(0, 1), *loops) if kernel.is_sequential else loops)
