"""Ordering loop nests by their dependences."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter

from fastgd.compiler.lowering.nest import Buffer, LoopNest


def sort_nests(nests: Sequence[LoopNest]) -> list[LoopNest]:
    """Return a valid order that is close to the given one.

    An intermediate result is read after all its writes. An argument is written after all its
    reads, and as early as possible, while its gradient is still in the cache.
    """
    sorter = TopologicalSorter[int | Buffer]()
    is_urgent = defaultdict[int, bool](bool)
    for number, nest in enumerate(nests):
        sorter.add(number)
        written = {buffer: None for buffer, _ in nest.iterate_writes()}
        for buffer in written:
            if buffer.bound:  # The nest that fills it is inserted before its first term.
                sorter.add(number, buffer.bound.buffer)
            if buffer.source and not buffer.combiner:
                sorter.add(number, buffer)
                is_urgent[number] = True
            else:
                sorter.add(buffer, number)
        for buffer, _ in nest.iterate_reads():
            if not buffer.source:
                sorter.add(number, buffer)
            elif buffer not in written:
                sorter.add(buffer, number)
    sorter.prepare()
    ready, ordered = list[tuple[bool, int]](), list[LoopNest]()
    while sorter.is_active():
        if vertices := sorter.get_ready():
            for vertex in vertices:
                if isinstance(vertex, Buffer):
                    sorter.done(vertex)
                else:
                    heapq.heappush(
                        ready, (not is_urgent[vertex] and bool(nests[vertex].shape), vertex)
                    )
        else:
            _, number = heapq.heappop(ready)
            ordered.append(nests[number])
            sorter.done(number)
    return ordered
