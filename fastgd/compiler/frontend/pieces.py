"""Finding the strided pieces of an array of addresses."""

from collections import Counter
from typing import Any

import numpy as np

from fastgd.compiler.frontend.tape import Piece, Shape, Tape
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.runtime.memory import Array

_MAX_PIECES_PER_SOURCE = 32  # Padding three axes by reflection takes 27.
_MAX_SMALL_PIECES, _MIN_MEAN_SIZE = 8, 64


def find_affine_strides(values: Array) -> Shape | None:
    """Return the strides with which `values` are an affine function of their coordinates."""
    first, packed = values.item(0), get_packed_strides(values.shape)
    strides = tuple(
        values.item(stride) - first if length > 1 else 0
        for stride, length in zip(packed, values.shape, strict=True)
    )
    last = first + sum(s * (length - 1) for s, length in zip(strides, values.shape, strict=True))
    is_affine = last == values.item(-1) and np.array_equal(
        values, Layout(values.shape, first, strides).compute_positions()
    )
    return strides if is_affine else None


def _count_leading(mask: Array) -> int:
    """Return the number of True values before the first False."""
    return len(mask) if mask[index := int(mask.argmin())] else index


def _take_piece(addresses: Array, is_free: Array, start: int, low: int, high: int) -> Piece:
    """Grow a box from the flat position `start`, with addresses in `range(low, high)`.

    Its elements are cleared in `is_free`.
    """
    origin = [int(k) for k in np.unravel_index(start, addresses.shape)]
    box, first = [slice(k, k + 1) for k in origin], addresses.item(start)
    strides, target_strides = [0] * addresses.ndim, [*get_packed_strides(addresses.shape)]
    for axis in reversed(range(addresses.ndim)):
        key: Any = (*origin[:axis], slice(origin[axis], None), *origin[axis + 1 :])
        line = addresses[key]
        offsets = np.flatnonzero(is_free[key] & (low <= line) & (line < high))
        if len(offsets) == 1:
            continue
        step, counts = int(offsets[1]), np.arange(len(offsets))
        stride = line.item(step) - first
        count = _count_leading(
            (offsets == step * counts) & (line[offsets] == first + stride * counts)
        )
        box[axis] = slice(origin[axis], origin[axis] + step * count, step)
        leading = (0,) * axis  # These axes of the box still have length 1.
        slabs = addresses[*box][leading].reshape(count, -1)
        is_valid = is_free[*box].reshape(count, -1) & (low <= slabs) & (slabs < high)
        is_valid &= slabs == slabs[0] + stride * counts[:count, None]
        count = _count_leading(is_valid.all(axis=1))
        box[axis] = slice(origin[axis], origin[axis] + step * count, step)
        if count > 1:
            strides[axis], target_strides[axis] = stride, target_strides[axis] * step
    is_free[*box] = False
    return Piece(first, tuple(strides), Layout(is_free[*box].shape, start, tuple(target_strides)))


def find_pieces(tape: Tape, addresses: Array) -> list[Piece] | None:
    """Cover `addresses` with disjoint strided views of steps, or return None if it takes many."""
    is_free = np.ones(addresses.shape, bool)
    flat, start, pieces = is_free.reshape(-1), 0, list[Piece]()
    piece_counts, single_count, covered_size = Counter[int](), 0, 0
    while flat[start := start + int(flat[start:].argmax())]:
        low, high = tape.get_step_range(addresses.item(start))
        pieces.append(_take_piece(addresses, is_free, start, low, high))
        piece_counts[low] += 1
        single_count += pieces[-1].target.size == 1
        if piece_counts[low] > _MAX_PIECES_PER_SOURCE or single_count > _MAX_SMALL_PIECES:
            return None
        covered_size += pieces[-1].target.size
        # Many small pieces are quicker to trace and interpret as runs.
        if not tape.is_batch and _MIN_MEAN_SIZE * (len(pieces) - _MAX_SMALL_PIECES) > covered_size:
            return None
    return pieces
