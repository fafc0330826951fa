"""Initialising the buffers that reductions accumulate into."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fastgd.compiler.ir.layout import Layout, squeeze_shape
from fastgd.compiler.ir.structural import get_identity
from fastgd.compiler.lowering.nest import Access, Buffer, Instruction, LoopNest, Store


@functools.lru_cache(256)
def _tile_array(layouts: tuple[Layout, ...], size: int) -> bool:
    """Return whether `layouts` are disjoint, and together cover an array of `size` elements."""
    if sum(layout.footprint for layout in layouts) != size or any(
        layout.index_length or layout.has_overlap for layout in layouts
    ):
        return False
    if len(layouts) == 1:
        return True
    is_covered = np.zeros(size, bool)
    for layout in layouts:
        strides, shape = zip(*layout.extents, (0, 1), strict=True)
        np.ndarray(shape, bool, is_covered.data, layout.offset, strides).fill(True)
    return bool(is_covered.all())


def find_tiled_buffers(nests: Sequence[LoopNest]) -> set[Buffer]:
    """Return the results of reductions whose terms write each position once, in any order."""
    terms, ragged_targets = defaultdict[Buffer, list[Access]](list), set[Buffer]()
    for nest in nests:
        for buffer, access in nest.iterate_writes():
            if buffer.combiner:
                terms[buffer].append(access)
            if nest.bound:
                ragged_targets.add(buffer)
    return {
        buffer
        for buffer, accesses in terms.items()
        if buffer not in ragged_targets
        and _tile_array(
            tuple(x.layout for x in accesses), accesses[0].partition_stride or buffer.size
        )
    }


def _make_fill_nest(buffer: Buffer) -> LoopNest:
    assert buffer.combiner
    bits = np.array(get_identity(buffer.combiner, buffer.dtype), buffer.dtype).tobytes()
    literal = Instruction("literal", buffer.dtype, (), bits)
    if bound := buffer.bound:
        shape = squeeze_shape((bound.capacity, buffer.size // bound.capacity))
        length_access, length = bound.make_load(shape)
        accesses = length_access, Access(buffer, Layout.make_packed(shape))
        return LoopNest(
            shape, accesses, (length, literal), (Store(1, 1, None, "last"),), bound=bound
        )
    shape = squeeze_shape((buffer.size,))
    return LoopNest(
        shape,
        (Access(buffer, Layout.make_packed(shape)),),
        (literal,),
        (Store(0, 0, None, "last"),),
    )


def initialize_reductions(nests: Sequence[LoopNest]) -> list[LoopNest]:
    """Let the first term of each reduction overwrite its buffer, or else fill the buffer first."""
    tiled, initialized = find_tiled_buffers(nests), set[Buffer]()
    result = []
    for nest in nests:
        targets, stores = [buffer for buffer, _ in nest.iterate_writes()], list(nest.stores)
        for number, store in enumerate(stores):
            buffer, layout, partition_stride = nest.accesses[store.access]
            assert buffer
            if buffer.combiner in (None, "last") or store.combiner == "prefetch":
                continue
            is_first = buffer not in initialized
            initialized.add(buffer)
            covers = not nest.bound and layout.covers_array(partition_stride or buffer.size)
            if buffer in tiled or (is_first and covers and targets.count(buffer) == 1):
                stores[number] = store._replace(initializes=True)
            elif is_first:
                result.append(_make_fill_nest(buffer))
        result.append(nest._replace(stores=tuple(stores)))
    return result
