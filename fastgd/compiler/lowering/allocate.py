"""Giving each intermediate result an offset in the workspace, and reusing those that are dead."""

from collections import defaultdict
from collections.abc import Sequence

from fastgd import budget
from fastgd.compiler.lowering.nest import Buffer, LoopNest
from fastgd.compiler.lowering.partition import Ownership, get_ownership
from fastgd.runtime.memory import CACHE_LINE


def get_aligned_bytes(buffer: Buffer) -> int:
    """Round up to cache lines. An odd count puts consecutive buffers in different cache sets."""
    return (-(-buffer.size * buffer.dtype.itemsize // CACHE_LINE) | 1) * CACHE_LINE


def allocate_buffers(
    phases: Sequence[Sequence[LoopNest]], partition_count: int, excluded: set[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Return the byte offset of each intermediate result that is not `excluded`, and their total.

    Partitions do not wait for each other within a phase. So until its end, a dead buffer can serve
    only one of the same size whose positions belong to the same partitions.
    """
    last_nests = dict[Buffer, LoopNest]()
    owners = defaultdict[tuple[Buffer, int], set[Ownership]](set)
    for phase, nests in enumerate(phases):
        for nest in nests:
            budget.charge_work(0)
            for access in nest.accesses:
                if (buffer := access.buffer) and not (buffer.source or buffer in excluded):
                    last_nests[buffer] = nest
                    ownership = get_ownership(access, nest.parallel_axis, partition_count)
                    owners[buffer, phase].add(ownership)

    def get_pool_key(buffer: Buffer, phase: int) -> object:
        ownership, *others = owners[buffer, phase]
        return (
            None if others or ownership is None else (ownership, buffer.size, buffer.dtype.itemsize)
        )

    offsets, total = dict[Buffer, int](), 0
    free = defaultdict[int, list[int]](list)  # By size.
    for phase, nests in enumerate(phases):
        released = defaultdict[object, list[Buffer]](list)  # In this phase, by `get_pool_key`.
        for nest in nests:
            buffers = dict.fromkeys(x.buffer for x in nest.accesses if x.buffer in last_nests)
            for buffer in filter(None, buffers):
                if buffer in offsets:
                    continue
                key, size = get_pool_key(buffer, phase), get_aligned_bytes(buffer)
                if key and released[key]:
                    offsets[buffer] = offsets[released[key].pop()]
                elif free[size]:
                    offsets[buffer] = free[size].pop()
                else:
                    offsets[buffer], total = total, total + size
            for buffer in filter(None, buffers):
                if last_nests[buffer] is nest:
                    released[get_pool_key(buffer, phase)].append(buffer)
        for buffer in (buffer for pool in released.values() for buffer in pool):
            free[get_aligned_bytes(buffer)].append(offsets[buffer])
    return offsets, total
