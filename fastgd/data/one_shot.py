"""An iterator of chunks that can be read only once, as a sequence of buffered windows."""

import itertools
import time
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd.data.batches import BlockSource, RowBlock, as_block_source, concatenate_batches
from fastgd.data.column_order import ColumnOrder
from fastgd.data.sampling import compute_capacity

_MAX_WINDOW_ROWS = 2**16
_WINDOW_TIME_FRACTION = 0.25  # Of the remaining time, so that a slow source leaves time to train.


class ChunkWindow(NamedTuple):
    """A copy of consecutive chunks."""

    block: RowBlock
    chunk_sizes: list[int]

    def iterate_chunks(self) -> Iterator[RowBlock]:
        for start, stop in itertools.pairwise(itertools.accumulate(self.chunk_sizes, initial=0)):
            yield self.block._replace(row_indices=np.arange(start, stop, dtype=np.uint32))


class OneShotStream:
    def __init__(
        self,
        name: str,
        chunks: Iterator[object],
        columns: ColumnOrder,
        batch_size: int,
        deadline: float,
        max_window_seconds: float,
    ) -> None:
        """A window ends when it is full, or when it has two batches and its time is over."""
        self._chunks = as_block_source(name, lambda: chunks, columns).iterate_blocks()
        self._batch_size, self._deadline = batch_size, deadline
        self._max_window_seconds = max_window_seconds
        self.row_count = 0  # Read so far.
        # The first window, which can be read any number of times.
        self.prefix = BlockSource(name, lambda seed: [self._first_window.block])

    def _read_window(self) -> ChunkWindow | None:
        start = time.monotonic()
        seconds = min(self._max_window_seconds, _WINDOW_TIME_FRACTION * (self._deadline - start))
        min_rows, row_offset = 2 * self._batch_size, self.row_count
        batches, max_rows = [], 0
        for chunk in self._chunks:
            self.row_count += chunk.size
            max_rows = max_rows or min(compute_capacity(chunk, self._batch_size), _MAX_WINDOW_ROWS)
            row_count = self.row_count - row_offset
            is_late = row_count >= min_rows and time.monotonic() > start + seconds
            if row_count >= max(max_rows, min_rows) or is_late:
                batches.append(chunk.arrays)
                break
            batches.append(tuple(x.copy() for x in chunk.arrays))  # The source may reuse a buffer.
        if not batches:
            return None
        block = RowBlock(concatenate_batches(batches), row_offset=row_offset)
        return ChunkWindow(block, [len(arrays[0]) for arrays in batches])

    @cached_property
    def _first_window(self) -> ChunkWindow:
        window = self._read_window()
        assert window  # A source without rows has raised ValueError.
        return window

    def iterate_windows(self) -> Iterator[ChunkWindow]:
        """Yield the first window, and then consume the rest of the iterator."""
        yield self._first_window
        yield from iter(self._read_window, None)
