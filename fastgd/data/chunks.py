"""The source of chunks for `fit` and `train`: streams, slices of arrays, and Dask blocks.

A reader yields the chunks of one pass, and a parser converts each to what its consumer needs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from fastgd.kernels import epoch_order
from fastgd.runtime.memory import Array

NO_SHUFFLE = -1


class SizedChunk(Protocol):
    @property
    def size(self) -> int:
        """The row count."""


# Takes a shuffle seed, which a reader without random access ignores.
type ChunkReader[Chunk] = Callable[[int], Iterable[Chunk]]
# Takes a raw chunk, its index, and the index of its first row in the full input.
type ChunkParser[Raw, Chunk] = Callable[[Raw, int, int], Chunk]


class ChunkSource[Chunk: SizedChunk]:
    """A re-iterable sequence of chunks, which must have the same row count in every pass."""

    def __init__(self, name: str, reader: ChunkReader[Chunk]) -> None:
        self.name, self._reader = name, reader
        self.row_count: int | None = None  # Known after the first complete pass.

    def iterate_chunks(self, seed: int = NO_SHUFFLE) -> Iterator[Chunk]:
        """Yield the chunks that have rows. The reader may overwrite each as soon as it resumes."""
        row_count = 0
        for chunk in self._reader(seed):
            row_count += chunk.size
            if chunk.size:
                yield chunk
        if self.row_count not in (None, row_count):
            raise ValueError(
                f"the chunks held {self.row_count:,} rows on the first pass and {row_count:,} on a "
                f"later one; {self.name} must yield the same rows in every pass, which an "
                "exhausted generator does not"
            )
        if not row_count:
            raise ValueError(f"{self.name} has no rows")
        self.row_count = row_count


def apply_to_chunk[*Arguments, Result](
    chunk_index: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Return `function(*arguments)`, prefixing input errors with `chunk_index`."""
    try:
        return function(*arguments)
    except (ValueError, TypeError) as error:
        error.args = (f"chunk {chunk_index}: {error}",)
        raise


def apply_unless_empty[Chunk, Result](
    function: Callable[[Chunk], Result], chunk_index: int, chunk: Chunk | None
) -> Result | None:
    return None if chunk is None else apply_to_chunk(chunk_index, function, chunk)


def pack_values(*values: object) -> tuple[object, ...]:
    return values


def get_chunk[Chunk](chunk: Chunk) -> Chunk:
    """The identity function. Unlike a lambda, it is pickled by name."""
    return chunk


def as_repeatable(chunks: object) -> Callable[[], Any]:
    """Return a function that opens a new pass over `chunks`."""
    if isinstance(chunks, Iterator):
        raise TypeError(
            "the chunks are a generator or iterator, which one pass would exhaust, and training "
            "needs several; pass a list, an object with __iter__, or a function that returns a new "
            "generator"
        )
    return chunks if callable(chunks) else lambda: chunks


def make_stream_reader[Chunk: SizedChunk](
    name: str, chunks: object, parse: ChunkParser[object, Chunk]
) -> ChunkReader[Chunk]:
    """Return a reader of a re-iterable, or of a function that returns an iterable."""
    open_stream = as_repeatable(chunks)

    def read_stream(seed: int) -> Iterator[Chunk]:
        stream = open_stream()
        if not (isinstance(stream, Iterable) or hasattr(stream, "__getitem__")):
            raise TypeError(f"{name}() must give the chunks, but it returned {stream!r:.60}")
        row_offset = 0
        for index, raw_chunk in enumerate(stream):
            yield (chunk := apply_to_chunk(index, parse, raw_chunk, index, row_offset))
            row_offset += chunk.size

    return read_stream


def list_chunk_order(chunk_count: int, seed: int) -> Sequence[int]:
    return range(chunk_count) if seed < 0 else epoch_order(chunk_count, seed, 0).tolist()


def make_indexed_reader[Raw, Chunk](
    load_chunk: Callable[[int], Raw], row_offsets: Sequence[int], parse: ChunkParser[Raw, Chunk]
) -> ChunkReader[Chunk]:
    """Return a reader of chunks that load by index, and start at `row_offsets`.

    Given a seed, it shuffles the chunks, so that sorted data does not bias the end of an epoch.
    """

    def read_chunks(seed: int) -> Iterator[Chunk]:
        for index in list_chunk_order(len(row_offsets), seed):
            yield apply_to_chunk(index, parse, load_chunk(index), index, row_offsets[index])

    return read_chunks


def make_slice_reader[Chunk](
    arrays: Sequence[Array], slice_rows: int, parse: ChunkParser[list[Array], Chunk]
) -> ChunkReader[Chunk]:
    """Return a reader of views of `slice_rows` rows. Scalars and None pass to every slice."""

    def load_slice(index: int) -> list[Array]:
        rows = slice(index * slice_rows, (index + 1) * slice_rows)
        return [array[rows] if np.ndim(array) else array for array in arrays]

    return make_indexed_reader(load_slice, range(0, len(arrays[0]), slice_rows), parse)
