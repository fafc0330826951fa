"""The chunk source of `fit` for streams and memory maps, which reads ahead while computing."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.data.arrays import as_array
from fastgd.data.chunked import Combine, combine_optional
from fastgd.data.chunks import (
    ChunkReader,
    ChunkSource,
    apply_to_chunk,
    make_slice_reader,
    make_stream_reader,
)
from fastgd.data.copying import copy_data
from fastgd.data.frames import count_rows
from fastgd.data.targets import RawExamples
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import submit_or_run

_PAGE_BYTES = 4096


class _ExampleChunk(NamedTuple):
    examples: RawExamples
    chunk_index: int
    size: int


def _time_call[Value](function: Callable[[], Value]) -> tuple[Value, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


class StreamSource(ChunkSource[_ExampleChunk]):
    """The caller's thread reads the next chunk while another computes on this one.

    So the iterable stays on its own thread, as a database cursor must. A reader may overwrite a
    chunk as soon as it resumes, so reading overlaps only with computing on a copy. Timings decide
    whether that is worth the copy; the result is the same either way.
    """

    is_remote = False

    def __init__(self, reader: ChunkReader[_ExampleChunk], *, immutable: bool = False) -> None:
        """`immutable` guarantees that `reader` never overwrites a chunk, so none is copied."""
        super().__init__("X", reader)
        self._transform: Callable[[RawExamples], object] = lambda examples: examples
        self._immutable = immutable
        self._copy_seconds = 0.0  # Of the latest copy.

    def iterate_examples(self) -> Iterator[RawExamples]:
        return (chunk.examples for chunk in self.iterate_chunks())

    def map_chunks(self, function: Callable[[RawExamples], object]) -> StreamSource:
        other = copy.copy(self)
        other._transform = function
        return other

    def _detach_examples(self, examples: RawExamples, overlap_seconds: float) -> RawExamples | None:
        """Return `examples` in memory that the reader cannot overwrite, if that saves time."""
        if self._immutable:
            return examples
        if overlap_seconds <= self._copy_seconds:
            return None
        try:
            copied, self._copy_seconds = _time_call(lambda: RawExamples(*map(copy_data, examples)))
        except NotImplementedError:
            copied, self._copy_seconds = None, math.inf
        return copied

    def reduce[R](self, function: Callable[[Any], R | None], combine: Combine[R]) -> R | None:
        def compute_chunk(chunk_index: int, examples: RawExamples) -> tuple[R | None, float]:
            return _time_call(
                partial(apply_to_chunk, chunk_index, lambda: function(self._transform(examples)))
            )

        total, compute_seconds = None, 0.0
        pending: Future[tuple[R | None, float]] | None = None
        with ThreadPoolExecutor(1) as worker, budget.BudgetedFunction(compute_chunk) as metered:
            read_start = time.perf_counter()
            for examples, chunk_index, _ in self.iterate_chunks():
                read_seconds = time.perf_counter() - read_start
                detached = self._detach_examples(examples, min(read_seconds, compute_seconds))
                if pending:
                    result, compute_seconds = pending.result()
                    total = combine_optional(combine, total, result)
                budget.charge_work(0)
                pending = submit_or_run(worker, metered, chunk_index, detached or examples)
                if not detached:
                    compute_seconds = pending.result()[1]
                read_start = time.perf_counter()
            assert pending  # A pass without rows raises.
            return combine_optional(combine, total, pending.result()[0])


def stream_chunks(
    chunks: object, weight_column: str | None = None, offset_column: str | None = None
) -> StreamSource:
    """Stream the user's `chunks`. The column names apply to the chunks that give no values."""

    def parse_chunk(chunk: object, chunk_index: int, row_offset: int) -> _ExampleChunk:
        if not isinstance(chunk, tuple | list) or not 2 <= len(chunk) <= 4 or np.isscalar(chunk[0]):
            raise TypeError(
                "y is missing: pass X and y, or chunks that are each (X, y), "
                f"(X, y, sample_weight) or (X, y, sample_weight, offset); got {chunk!r:.60}"
            )
        examples = RawExamples(*chunk).with_defaults(weight_column, offset_column)
        return _ExampleChunk(examples, chunk_index, count_rows(examples.X))

    return StreamSource(make_stream_reader("X", chunks, parse_chunk))


def should_slice_memmap(X: object, *, sequential_access: bool) -> bool:
    """Return whether X is a large memory map that would otherwise be copied or read at random."""
    if not isinstance(X, np.memmap) or X.ndim != 2 or X.size * 8 <= 2 * costs.SLICE_BYTES:
        return False
    is_readable = X.dtype in (np.float32, np.float64) and X.flags.forc and X.flags.aligned
    return not (is_readable and sequential_access)


def _page_in_slice(arrays: Sequence[Array], chunk_index: int, row_offset: int) -> _ExampleChunk:
    rows = np.asarray(arrays[0])
    if rows.flags.c_contiguous:
        rows.reshape(-1).view(np.uint8)[::_PAGE_BYTES].max()
    else:
        rows = np.ascontiguousarray(rows)
    return _ExampleChunk(RawExamples(rows, *arrays[1:]), chunk_index, len(rows))


def stream_memmap(X: Array, *row_arrays: Any) -> StreamSource:
    """Stream a memory map in slices, paging in each while the previous one is processed."""
    arrays = [X]
    for name, array in zip(("y", "sample_weight", "offset"), row_arrays, strict=True):
        if np.ndim(array) and len(array := as_array(name, array)) != len(X):
            raise ValueError(f"{name} has {len(array)} values, but X has {len(X)} rows")
        arrays.append(array)
    slice_rows = max(costs.SLICE_BYTES // (8 * X[0].size), 1)
    return StreamSource(make_slice_reader(arrays, slice_rows, _page_in_slice), immutable=True)
