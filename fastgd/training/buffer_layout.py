"""The layout of a model's parameters in a flat buffer."""

import itertools
from collections.abc import Sequence

import numpy as np

from fastgd.runtime.memory import Array, allocate_aligned
from fastgd.training.model_tree import ModelTree

# The widest SIMD vector of any processor, in entries, so that buffers are portable.
ALIGNMENT = 16


class BufferLayout:
    """A buffer is a 1 x `width` array with all the parameters in order."""

    def __init__(self, structure: ModelTree, *, is_float32: bool, aligned: bool) -> None:
        """Lay out the parameters. Training steps need each one `aligned` to a SIMD vector."""
        self.structure, self.is_float32 = structure, is_float32
        self.dtype = np.float32 if is_float32 else np.float64
        sizes = [leaf.stop - leaf.start for leaf in structure.leaves]
        alignment = ALIGNMENT if aligned else 1
        padded_sizes = (-(-size // alignment) * alignment for size in sizes)
        *starts, end = itertools.accumulate(padded_sizes, initial=0)
        self.spans = tuple(zip(starts, sizes, strict=True))
        self.width = -(-end // ALIGNMENT) * ALIGNMENT

    def allocate_buffer(
        self, values: Sequence[Array | float] = (), width: int | None = None
    ) -> Array:
        """Return a buffer of `values` (one array per parameter) or zeros, padded by a vector."""
        width = self.width if width is None else width
        memory = allocate_aligned(width + ALIGNMENT, sparse_access=True, dtype=self.dtype)
        buffer = memory[None, :width]
        for view, value in zip(self.split_buffer(buffer) if values else (), values, strict=True):
            view[...] = value
        return buffer

    def copy_buffer(self, buffer: Array) -> Array:
        return self.allocate_buffer(self.split_buffer(buffer))

    def flatten_buffer(self, buffer: Array) -> Array:
        """Return the parameters as one float64 vector, without the padding."""
        return np.concatenate(self.split_buffer(buffer), axis=None, dtype=np.float64)

    def split_buffer(self, buffer: Array) -> list[Array]:
        pairs = zip(self.spans, self.structure.leaves, strict=True)
        return [
            buffer[0, start : start + size].reshape(leaf.shape) for (start, size), leaf in pairs
        ]
