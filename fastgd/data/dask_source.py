"""Dask collections as chunk sources. Blocks are processed and reduced on the workers."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
lazy import dask
lazy import dask.array
lazy from dask.delayed import Delayed

from fastgd import budget
from fastgd.data.arrays import as_array, check_index_alignment, is_dask
from fastgd.data.chunked import ChunkedDataset, Combine, combine_optional
from fastgd.data.chunks import ChunkParser, ChunkReader, apply_unless_empty, make_indexed_reader
from fastgd.data.cluster_blocks import ClusterBlocks
from fastgd.data.targets import RawExamples
from fastgd.data.task_graph import build_reduction_tree, combine_results, find_client
from fastgd.runtime.memory import Array


def is_dask_array(collection: object) -> bool:
    # A data frame may have a column of that name.
    return hasattr(type(collection), "chunks")


def _split_row_blocks(X: Any) -> tuple[list[Delayed], tuple[float, ...]]:
    """Return delayed blocks of complete rows, and their lengths (NaN where unknown)."""
    if not is_dask_array(X):
        # Optimising would fuse partitions, and differently for X and for y.
        return X.to_delayed(optimize_graph=False), (math.nan,) * X.npartitions
    X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
    return list(X.to_delayed().ravel()), X.chunks[0]


def _resolve_lengths(blocks: list[Delayed], lengths: tuple[float, ...]) -> tuple[int, ...]:
    are_known = not np.isnan(lengths).any()
    return tuple(map(int, lengths if are_known else dask.compute(*map(dask.delayed(len), blocks))))


def _align_blocks(
    name: str, value: Any, blocks: list[Delayed], lengths: tuple[float, ...]
) -> list[Delayed]:
    """Return `value` split into blocks that match the `blocks` of X."""
    if not is_dask(value) and np.ndim(value) == 0:
        return [value] * len(blocks)
    if is_dask(value):
        value_blocks, value_lengths = _split_row_blocks(value)
        if len(value_blocks) == len(blocks) and not np.any(
            np.subtract(value_lengths, lengths) ** 2 > 0
        ):
            return value_blocks
        parts = zip(
            map(dask.delayed(np.asanyarray), value_blocks),
            _resolve_lengths(value_blocks, value_lengths),
            strict=True,
        )
        row_shape = value.shape[1:] if is_dask_array(value) else ()
        dtype = getattr(value, "dtype", None)
        dtype = dtype if isinstance(dtype, np.dtype) else object
        value = dask.array.concatenate(
            [dask.array.from_delayed(part, (n, *row_shape), dtype) for part, n in parts]
        )
    else:
        value = dask.array.from_array(as_array(name, value), chunks=-1)
    block_lengths = _resolve_lengths(blocks, lengths)
    if len(value) != sum(block_lengths):
        raise ValueError(f"{name} has {len(value)} values, but X has {sum(block_lengths)} rows")
    return _split_row_blocks(value.rechunk({0: block_lengths}))[0]


def _split_aligned_blocks(
    arrays: Mapping[str, object],
) -> tuple[list[list[Delayed]], tuple[float, ...]]:
    """Split each of the named `arrays` like the first Dask collection; also return the lengths."""
    (first_name, first), *others = arrays.items()
    for name, array in others:
        check_index_alignment(name, array, first, first_name)
    blocks, lengths = _split_row_blocks(reference := next(filter(is_dask, arrays.values())))
    return [
        blocks if array is reference else _align_blocks(name, array, blocks, lengths)
        for name, array in arrays.items()
    ], lengths


def make_dask_reader[Chunk](
    arrays: Mapping[str, object], parse: ChunkParser[object, Chunk]
) -> ChunkReader[Chunk]:
    """Return a reader that fetches one block of all `arrays` at a time into this process."""
    parts, lengths = _split_aligned_blocks(arrays)
    reference_blocks = next(itertools.compress(parts, map(is_dask, arrays.values())))
    row_offsets = [0, *itertools.accumulate(_resolve_lengths(reference_blocks, lengths))][:-1]
    return make_indexed_reader(
        lambda index: dask.compute(*(blocks[index] for blocks in parts)), row_offsets, parse
    )


def pack_blocks(arrays: Mapping[str, object], pack: Callable[..., object]) -> list[Delayed]:
    """Return delayed blocks, each of which is `pack` of the same rows of all `arrays`."""
    parts, _ = _split_aligned_blocks(arrays)
    return list(map(dask.delayed(pack), *parts, strict=True))


def _pack_chunk(X: Array, *row_arrays: object) -> RawExamples | None:
    return RawExamples(X, *row_arrays) if X.shape[0] else None


class DaskSource:
    """A `ChunkReducer` of delayed blocks, for a scheduler without a cluster.

    Every pass recomputes the blocks, because such a scheduler cannot spill them to disk.
    """

    is_remote = True

    def __init__(self, blocks: list[Delayed]) -> None:
        self.blocks = blocks

    def _map_delayed(self, function: Callable[[Any], object]) -> list[Delayed]:
        delayed_function = dask.delayed(function, traverse=False)  # Serialised once for all blocks.
        return [
            dask.delayed(apply_unless_empty)(delayed_function, *pair)
            for pair in enumerate(self.blocks)
        ]

    def map_chunks(self, function: Callable[[Any], object]) -> DaskSource:
        return DaskSource(self._map_delayed(function))

    def reduce[R](self, function: Callable[[Any], R | None], combine: Combine[R]) -> R | None:
        metered = budget.BudgetedFunction(function)
        delayed_combine = dask.delayed(partial(combine_results, combine))
        total = build_reduction_tree(
            self._map_delayed(metered), lambda group: delayed_combine(*group)
        )
        with metered:
            return total.compute(optimize_graph=False)


class SerialDaskSource(DaskSource):
    """Computes one block at a time, and reduces them in order on the calling thread."""

    def reduce[R](self, function: Callable[[Any], R | None], combine: Combine[R]) -> R | None:
        total = None
        for index, block in enumerate(self.blocks):
            budget.charge_work(0)
            result = apply_unless_empty(function, index, block.compute())
            total = combine_optional(combine, total, result)
        return total


def make_passes_serial(data: ChunkedDataset) -> ChunkedDataset:
    """Return `data` with passes that visit one chunk at a time, in order, as those of a stream."""
    if not isinstance(data.source, DaskSource):
        return data
    other = copy.copy(data)
    other.source = SerialDaskSource(data.source.blocks)
    return other


def open_dask_source(examples: RawExamples) -> ClusterBlocks | DaskSource:
    arrays = dict(zip(("X", "y", "sample_weight", "offset"), examples, strict=True))
    blocks = pack_blocks(arrays, _pack_chunk)
    client = find_client()
    return ClusterBlocks.from_delayed(client, blocks) if client else DaskSource(blocks)


def _predict_block(
    predict: Callable[..., Array], empty_result: Array, X: Array, offset: object
) -> Array:
    return predict(X, offset) if X.shape[0] else empty_result


def predict_lazily(
    predict: Callable[..., Array], X: object, offset: object, empty_result: Array
) -> dask.array.Array:
    """Return `predict(block, offset)` as a Dask array. `empty_result` is its value for no rows."""
    parts, lengths = _split_aligned_blocks({"X": X, "offset": offset})
    delayed_function, apply = dask.delayed(predict, traverse=False), dask.delayed(_predict_block)
    return dask.array.concatenate(
        [
            dask.array.from_delayed(
                apply(delayed_function, empty_result, block, block_offset),
                (length, *empty_result.shape[1:]),
                meta=empty_result,
            )
            for block, block_offset, length in zip(*parts, lengths, strict=True)
        ]
    )
