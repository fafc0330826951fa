"""A uniform random sample of rows that arrive in blocks, in bounded memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd import costs
from fastgd.data.batches import RowArray, RowBlock, concatenate_batches
from fastgd.runtime.memory import Array

_RETAINED_FRACTION = 0.75  # Of the capacity after thinning, so that thinning is infrequent.


class _BlockSample(NamedTuple):
    block_index: int
    keys: Array  # One uniform random number for each row.
    arrays: tuple[RowArray, ...]

    def filter_rows(self, threshold: float) -> _BlockSample:
        indices = np.flatnonzero(self.keys < threshold)
        arrays = tuple(array.take(indices, axis=0) for array in self.arrays)
        return _BlockSample(self.block_index, self.keys[indices], arrays)


def compute_capacity(block: RowBlock, batch_size: int) -> int:
    """Return how many rows like those of `block` a sample may hold."""
    row_bytes = sum(array.nbytes // len(array) for array in block.arrays)
    return max(costs.SLICE_BYTES // row_bytes, 2 * batch_size)


class RowSampler:
    """Copies the rows whose random keys are lowest. Up to `capacity` rows, it retains them all."""

    def __init__(self, capacity: int, seed: Sequence[int]) -> None:
        self._capacity, self._random = capacity, np.random.default_rng(seed)
        self._threshold, self._row_count, self._block_count = 1.0, 0, 0
        self._samples: list[_BlockSample] = []

    def add_block(self, block: RowBlock) -> None:
        keys = self._random.random(block.size)
        self._row_count += int(np.count_nonzero(keys < self._threshold))
        if self._row_count > self._capacity:
            all_keys = np.concatenate([keys, *(sample.keys for sample in self._samples)])
            self._row_count = int(_RETAINED_FRACTION * self._capacity)
            self._threshold = np.partition(all_keys, self._row_count)[self._row_count]
            samples = (sample.filter_rows(self._threshold) for sample in self._samples)
            self._samples = [sample for sample in samples if sample.keys.size]
        self._block_count += 1
        if not (mask := keys < self._threshold).any():
            return
        if block.row_indices.size or self._threshold < 1:
            arrays = block.take_rows(block.get_row_indices()[mask])
        else:  # Several times faster than indexing.
            arrays = tuple(array.copy() for array in block.arrays)
        self._samples.append(_BlockSample(self._block_count - 1, keys[mask], arrays))

    def build_block(self) -> RowBlock:
        """Return the sample, in the order in which its rows arrived."""
        return RowBlock(concatenate_batches(sample.arrays for sample in self._samples))

    def build_block_indices(self) -> Array:
        """Return the index of the source block of each row in the sample."""
        sizes = [sample.keys.size for sample in self._samples]
        return np.repeat([sample.block_index for sample in self._samples], sizes)


def subsample_rows(block: RowBlock, max_rows: int) -> RowBlock:
    """Return at most `max_rows` random rows of `block`, the same ones at each call. No copy."""
    if block.size <= max_rows:
        return block
    indices = np.sort(np.random.default_rng(0).choice(block.size, max_rows, replace=False))
    return block.select_rows(indices)
