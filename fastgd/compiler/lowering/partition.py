"""Splitting loop nests among threads, and finding where the threads must synchronise.

The shapes alone decide the partitions, so the thread count does not change the rounding. A nest
that reads only what its own partition wrote needs no barrier. So a forward and a backward pass that
are split by the batch's rows run without one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate

from fastgd import budget
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import UncheckedLoad
from fastgd.compiler.lowering.nest import Access, Buffer, Instruction, LoopNest, Store
from fastgd.compiler.lowering.reductions import find_tiled_buffers

# In the units of `LoopNest.work`.
_BARRIER_WORK, _SPLIT_WORK = 20_000, 800
_REMOTE_BYTE_WORK = 1.0  # Of reading a byte that another core wrote.

# Identifies which partition accesses each position of a buffer. None if several may.
type Ownership = Hashable
_SERIAL = "serial"


def get_partition_range(length: int, partition: int, partition_count: int) -> tuple[int, int]:
    return length * partition // partition_count, length * (partition + 1) // partition_count


def _get_range_ownership(length: int, stride: int, partition_count: int) -> Ownership:
    """Equal for all axes that give the same positions to each partition."""
    return length * stride, stride if length % partition_count else 0


def get_ownership(access: Access, axis: int | None, partition_count: int) -> Ownership:
    if axis is None:
        return _SERIAL
    if access.partition_stride:
        return _get_range_ownership(partition_count, access.partition_stride, partition_count)
    layout = access.layout
    length, stride = layout.shape[axis], layout.strides[axis]
    if stride <= 0:
        return None
    # The other axes must stay within one step of this axis, or move by multiples of all its steps.
    period, extents = length * stride, layout.extents
    extents.remove((stride, length))
    spans = [step * (count - 1) for step, count in extents if step % period]
    low = layout.offset % period + sum(span for span in spans if span < 0)
    if low < 0 or low + sum(map(abs, spans)) >= stride:
        return None
    return _get_range_ownership(length, stride, partition_count)


class _Partitioner:
    def __init__(self, nests: Sequence[LoopNest], partition_count: int) -> None:
        self.partition_count, self.tiled = partition_count, find_tiled_buffers(nests)
        self.write_counts = Counter(buffer for x in nests for buffer, _ in x.iterate_writes())
        self.read_counts = Counter(
            (buffer, access.layout.offset) for x in nests for buffer, access in x.iterate_reads()
        )
        self.owners = defaultdict[Buffer, set[Ownership]](set)

    def find_races(self, nest: LoopNest, axis: int | None) -> list[int]:
        """Return the accesses whose positions several partitions would write."""
        if axis is None:
            return []
        stores = defaultdict[Buffer | None, list[int]](list)
        for store in nest.stores:
            if store.combiner != "prefetch":
                stores[nest.accesses[store.access].buffer].append(store.access)
        races = []
        for buffer, numbers in stores.items():
            accesses = [nest.accesses[number] for number in numbers]
            owners = {get_ownership(access, axis, self.partition_count) for access in accesses}
            is_disjoint = (len(accesses) == 1 or buffer in self.tiled) and all(
                access.layout.strides[axis] and not access.layout.has_overlap for access in accesses
            )
            if not is_disjoint and (None in owners or len(owners) > 1):
                races += numbers
        return races

    def _estimate_cost(self, nest: LoopNest, axis: int | None) -> float:
        count, cost, needs_barrier = self.partition_count, float(nest.work), False
        if axis is not None:
            cost *= math.ceil(nest.shape[axis] / count) / nest.shape[axis]
            # However small a nest on the batch's data is, its users are split by the rows.
            if not any(isinstance(x.source, UncheckedLoad) for x, _ in nest.iterate_reads()):
                cost += _SPLIT_WORK
        for number in self.find_races(nest, axis):
            buffer = nest.accesses[number].buffer
            if not buffer or buffer.combiner in (None, "last") or buffer.bound:
                return math.inf
            # The copies of all terms of a reduction are combined once.
            copy_bytes = buffer.size * buffer.dtype.itemsize
            cost += count * copy_bytes * _REMOTE_BYTE_WORK / self.write_counts[buffer]
        for (buffer, access), (_, expected) in zip(
            nest.iterate_reads(), nest.shorten_to_expected().iterate_reads(), strict=True
        ):
            if buffer not in self.write_counts:
                continue
            ownership = get_ownership(access, axis, count)
            if buffer.source:  # An update is split by the parameter's first axis.
                is_local = isinstance(ownership, tuple) and ownership[0] == buffer.size
            else:
                is_local = ownership is not None and self.owners[buffer] <= {ownership}
                needs_barrier |= not is_local and bool(self.owners[buffer])
            if not is_local:
                is_split = axis is not None and access.layout.strides[axis]
                byte_count = (
                    expected.layout.footprint * buffer.dtype.itemsize / (count if is_split else 1)
                )
                cost += (
                    byte_count
                    * _REMOTE_BYTE_WORK
                    / max(self.read_counts[buffer, access.layout.offset], 1)
                )
        return cost + (_BARRIER_WORK if needs_barrier else 0)

    def choose_axis(self, nest: LoopNest, excluded_axis: int = -1) -> LoopNest:
        budget.charge_work(0)
        axes = [axis for axis in _list_axes(nest, self.partition_count) if axis != excluded_axis]
        return nest._replace(parallel_axis=min(axes, key=partial(self._estimate_cost, nest)))

    def record_writes(self, nest: LoopNest) -> None:
        for buffer, access in nest.iterate_writes():
            self.owners[buffer].add(get_ownership(access, nest.parallel_axis, self.partition_count))


def _list_axes(nest: LoopNest, partition_count: int) -> list[int | None]:
    axes = range(1 if nest.is_sequential else 0, len(nest.shape))
    return [*(axis for axis in axes if nest.shape[axis] >= partition_count), None]


def _is_source(nest: LoopNest) -> bool:
    """Return whether a nest only converts inputs or constants, and so can be split in any way."""
    reads = [buffer for buffer, _ in nest.iterate_reads()]
    return (
        all(buffer.source for buffer in (reads[1:] if nest.bound else reads))
        and all(store.combiner == "last" for store in nest.stores)
        and all(x.layout.is_packed and not buffer.source for buffer, x in nest.iterate_writes())
    )


def _make_combining_nest(copies: Buffer, target: Buffer, partition_count: int) -> LoopNest:
    assert target.combiner
    shape = target.size, partition_count
    return LoopNest(
        shape,
        (
            Access(copies, Layout(shape, 0, (1, target.size))),
            Access(target, Layout(shape, 0, (1, 0))),
        ),
        (Instruction("load", target.dtype, (), 0),),
        (Store(1, 0, None, target.combiner),),
    )


def split_nests(nests: Sequence[LoopNest], partition_count: int) -> list[LoopNest]:
    """Choose the parallel axis of every nest but the sources; see `split_sources`.

    Where partitions would race on a reduction, each accumulates into its own copy.
    """
    partitioner, copies = _Partitioner(nests, partition_count), dict[Buffer, Buffer]()
    remaining_writes, result = partitioner.write_counts.copy(), []
    for nest in nests:
        if _is_source(nest):
            result.append(nest)
            continue
        nest = partitioner.choose_axis(nest)
        targets, accesses = [buffer for buffer, _ in nest.iterate_writes()], list(nest.accesses)
        for number in partitioner.find_races(nest, nest.parallel_axis):
            buffer, layout, _ = accesses[number]
            assert buffer
            if buffer not in copies:
                size = partition_count * buffer.size
                copies[buffer] = Buffer(size, buffer.dtype, None, buffer.combiner)
            accesses[number] = Access(copies[buffer], layout, buffer.size)
        result.append(nest._replace(accesses=tuple(accesses)))
        partitioner.record_writes(result[-1])
        for buffer in targets:
            remaining_writes[buffer] -= 1
            if buffer in copies and not remaining_writes[buffer]:
                partitioner.write_counts[copies[buffer]] = 1
                nest = _make_combining_nest(copies[buffer], buffer, partition_count)
                result.append(partitioner.choose_axis(nest, excluded_axis=1))
                partitioner.record_writes(result[-1])
    return result


def split_sources(nests: Sequence[LoopNest], partition_count: int) -> list[LoopNest]:
    """Split each source or fill like the next access to its results, to avoid a barrier."""
    next_owners, result = dict[Buffer | None, Ownership](), []

    def count_remote_elements(nest: LoopNest, axis: int | None) -> float:
        return sum(
            buffer.size
            for buffer, access in nest.iterate_writes()
            if get_ownership(access, axis, partition_count) != next_owners[buffer]
        )

    for nest in reversed(nests):
        if _is_source(nest):
            axes = _list_axes(nest, partition_count)
            preferred = axes if nest.work > _BARRIER_WORK else axes[::-1]
            axis = min(preferred, key=lambda axis: count_remote_elements(nest, axis))
            nest = nest._replace(parallel_axis=axis)
        for access in nest.accesses:
            next_owners[access.buffer] = get_ownership(access, nest.parallel_axis, partition_count)
        result.append(nest)
    return result[::-1]


class _Dependences:
    """For each buffer and ownership, the highest phase of the accesses that were visited so far."""

    def __init__(self, tiled: set[Buffer], partition_count: int) -> None:
        self.tiled, self.partition_count = tiled, partition_count
        self.reads = defaultdict[Buffer, dict[Ownership, int]](dict)
        self.writes = defaultdict[Buffer, dict[Ownership, int]](dict)

    def visit_nest(self, nest: LoopNest, min_phase: int) -> int:
        """Return the lowest phase from `min_phase` on that `nest` can have after those accesses."""
        reads, writes = (
            [
                (buffer, get_ownership(x, nest.parallel_axis, self.partition_count))
                for buffer, x in pairs
            ]
            for pairs in (nest.iterate_reads(), nest.iterate_writes())
        )
        conflicts = [
            *((self.writes[buffer], ownership) for buffer, ownership in reads),
            *((self.reads[buffer], ownership) for buffer, ownership in writes),
            *(
                (self.writes[buffer], ownership)
                for buffer, ownership in writes
                if buffer not in self.tiled
            ),
        ]
        phase = min_phase
        for visited, ownership in conflicts:
            for other_ownership, other_phase in visited.items():
                needs_barrier = ownership is None or ownership != other_ownership
                phase = max(phase, other_phase + 1 if needs_barrier else other_phase)
        for history, accesses in (self.reads, reads), (self.writes, writes):
            for buffer, ownership in accesses:
                history[buffer][ownership] = max(phase, history[buffer].get(ownership, phase))
        return phase


def assign_phases(nests: Sequence[LoopNest], partition_count: int) -> list[list[LoopNest]]:
    """Group the nests into the fewest phases. The threads synchronise between two phases."""
    tiled = find_tiled_buffers(nests)
    forward, backward = (_Dependences(tiled, partition_count) for _ in range(2))
    earliest = [forward.visit_nest(nest, 0) for nest in nests]
    # A nest that could run early stays with its predecessors in the order, if its users allow it.
    # Its result is then used sooner. The backward traversal counts negated phases.
    phases = defaultdict[int, list[LoopNest]](list)
    for nest, latest in reversed([*zip(nests, accumulate(earliest, max), strict=True)]):
        budget.charge_work(0)
        phases[-backward.visit_nest(nest, -latest)].append(nest)
    return [phases[phase][::-1] for phase in sorted(phases)]
