"""Affine maps from the coordinates of a loop to the positions in a flat array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Shape = tuple[int, ...]


def get_packed_strides(shape: Shape) -> Shape:
    """Return the strides of a C-ordered array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) if 1 in shape else shape


class Layout(NamedTuple):
    """Element i of `shape` is at `offset + strides @ i + index_stride * index[i]`.

    `index` is an integer operand with values in `range(index_length)`. A layout whose
    `index_length` is 0 has no such operand.
    """

    shape: Shape
    offset: int
    strides: Shape
    index_stride: int = 0
    index_length: int = 0

    @classmethod
    def make_packed(cls, shape: Shape, offset: int = 0) -> Layout:
        return cls(shape, offset, get_packed_strides(shape))

    @classmethod
    def make_broadcast(cls, shape: Shape, offset: int = 0) -> Layout:
        """Return the layout that maps every element to `offset`."""
        return cls(shape, offset, (0,) * len(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether consecutive elements have consecutive positions."""
        shape, _, strides, _, index_length = self.squeeze_axes()
        return not index_length and strides == get_packed_strides(shape)

    @property
    def extents(self) -> list[tuple[int, int]]:
        """The (stride, length) of each axis that changes the position, the index included."""
        axes = zip(
            (*self.strides, self.index_stride), (*self.shape, self.index_length), strict=True
        )
        return [(stride, length) for stride, length in axes if stride and length > 1]

    @property
    def position_range(self) -> tuple[int, int]:
        """The smallest and the largest position."""
        spans = [stride * (length - 1) for stride, length in self.extents]
        low = self.offset + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans))

    @property
    def has_overlap(self) -> bool:
        """Whether two elements may share a position, other than along an axis of stride 0."""
        span = 0
        for stride, length in sorted((abs(stride), length) for stride, length in self.extents):
            if stride <= span:
                return True
            span += stride * (length - 1)
        return False

    @property
    def footprint(self) -> int:
        """An upper bound on the number of distinct positions."""
        low, high = self.position_range
        return min(math.prod(length for _, length in self.extents), high - low + 1, self.size)

    def covers_array(self, size: int) -> bool:
        """Return whether it certainly reaches every position of an array of `size` elements."""
        return not (self.index_length or self.has_overlap) and self.footprint == size

    def squeeze_axes(self) -> Layout:
        if 1 not in self.shape:
            return self
        strides = tuple(s for s, n in zip(self.strides, self.shape, strict=True) if n != 1)
        return self._replace(shape=squeeze_shape(self.shape), strides=strides)

    def compute_positions(self, index: NDArray[np.integer] | None = None) -> NDArray[np.int64]:
        positions = np.array(self.offset, np.int64)
        for length, stride in zip(self.shape, self.strides, strict=True):
            positions = np.add.outer(positions, stride * np.arange(length))
        return positions if index is None else positions + self.index_stride * index.astype(int)


def merge_axes(layouts: Sequence[Layout]) -> list[Layout]:
    """Merge the adjacent axes that all `layouts` traverse uniformly, and drop those of length 1."""
    lengths: list[int] = []
    inner_axes: list[int] = []  # The innermost original axis of each merged axis.
    for axis, length in enumerate(layouts[0].shape):
        if length == 1:
            continue
        if lengths and all(
            layout.strides[inner_axes[-1]] == layout.strides[axis] * length for layout in layouts
        ):
            lengths[-1], inner_axes[-1] = lengths[-1] * length, axis
        else:
            lengths.append(length)
            inner_axes.append(axis)
    return [
        layout._replace(
            shape=tuple(lengths), strides=tuple(layout.strides[axis] for axis in inner_axes)
        )
        for layout in layouts
    ]


def compose_layouts(outer: Layout, inner: Layout) -> Layout | None:
    """Return the layout of an `outer` view of an `inner` view, or None if it is not affine."""
    if inner.is_packed:
        return outer._replace(offset=outer.offset + inner.offset)
    if inner.index_length:
        return None
    (inner,) = merge_axes([inner])
    packed_strides = get_packed_strides(inner.shape)

    def to_coordinates(position: int) -> list[int]:
        sign = -1 if position < 0 else 1
        axes = zip(packed_strides, inner.shape, strict=True)
        return [sign * (abs(position) // stride % length) for stride, length in axes]

    # Each step of `outer` must change the coordinates of `inner` without a carry between them.
    for axis, length in enumerate(inner.shape):
        spans = [to_coordinates(stride)[axis] * (count - 1) for stride, count in outer.extents]
        low = to_coordinates(outer.offset)[axis] + sum(span for span in spans if span < 0)
        if low < 0 or low + sum(map(abs, spans)) >= length:
            return None
    offset, index_stride, *strides = (
        math.sumprod(to_coordinates(position), inner.strides)
        for position in (outer.offset, outer.index_stride, *outer.strides)
    )
    return Layout(
        outer.shape,
        inner.offset + int(offset),
        tuple(map(int, strides)),
        int(index_stride),
        outer.index_length,
    )
