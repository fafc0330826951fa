"""The input rows of `train` on a cluster, of which only bounded samples reach the client."""

import copy
import itertools
import operator
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
lazy from distributed import Client

from fastgd import budget
from fastgd.data.arrays import is_dask
from fastgd.data.batches import (
    BlockParser,
    BlockSource,
    RowArray,
    RowBlock,
    as_block_source,
    concatenate_batches,
)
from fastgd.data.block_mixing import RowOperations, SizedBlocks
from fastgd.data.chunks import apply_to_chunk, get_chunk, list_chunk_order, pack_values
from fastgd.data.cluster_blocks import ClusterBlocks, Piece
from fastgd.data.column_order import ColumnOrder
from fastgd.data.dask_source import pack_blocks
from fastgd.data.holdout import split_row_indices
from fastgd.data.sparse_rows import SparseRows
from fastgd.data.task_graph import find_client
from fastgd.runtime.memory import Array

_HEAD_ROWS = 256


def _copy_rows(block: RowBlock, indices: Array) -> RowBlock:
    """Return a copy of the rows at `indices` within `block`."""
    rows = block.row_indices[indices] if block.row_indices.size else indices
    return RowBlock(block.take_rows(rows))


def _copy_range(block: RowBlock, start: int, stop: int) -> RowBlock:
    return _copy_rows(block, np.arange(start, stop))


def _copy_random_rows(block: RowBlock, count: int, seed: int) -> RowBlock:
    indices = np.random.default_rng(seed).choice(block.size, count, replace=False)
    return _copy_rows(block, np.sort(indices))


def _concatenate_blocks(*blocks: RowBlock) -> RowBlock:
    return RowBlock(concatenate_batches(block.arrays for block in blocks))


def _list_arrays(block: RowBlock) -> list[Any]:
    return [x.to_scipy() if isinstance(x, SparseRows) else x for x in block.arrays]


ROW_BLOCK_OPERATIONS = RowOperations(
    RowBlock.select_rows, _copy_rows, _concatenate_blocks, _list_arrays
)


class BlockBatches(NamedTuple):
    """The batches that start in one block."""

    parts: list[RowBlock]
    first_index: int  # Of its first batch, among those of all the blocks.


def _select_batches(
    block: RowBlock, rows: range, spanning_batch: RowBlock | None, first_index: int
) -> BlockBatches:
    parts = [block.select_rows(np.arange(rows.start, rows.stop))] if rows else []
    return BlockBatches(parts if spanning_batch is None else [*parts, spanning_batch], first_index)


def _pad_block(batch_size: int, block: RowBlock) -> BlockBatches:
    return BlockBatches([block.pad_rows(batch_size)], 0)


def _list_short_batches(batch_size: int, block: BlockBatches) -> list[RowBlock]:
    return [part for part in block.parts if part.size < batch_size]


def _select_subset(subset_index: int, block: RowBlock, subsets: list[Array]) -> RowBlock:
    return block._replace(row_indices=subsets[subset_index])


class ClusterRows(BlockSource):
    """Passes send their function to `data`. Iterating copies each block to the client."""

    def __init__(self, name: str, all_blocks: SizedBlocks, input_row_count: int) -> None:
        """Some of `all_blocks` may be empty. `input_row_count` precedes any holdout split."""
        self._all_blocks, self.data = all_blocks, all_blocks.drop_empty()
        blocks, sizes, _ = self.data
        if not sizes:
            raise ValueError(f"{name} has no rows")
        copies = blocks.map_lazily(_copy_range, [0] * len(sizes), sizes)
        super().__init__(name, lambda seed: map(copies.fetch_block, range(len(sizes))))
        self._input_row_count, self.row_count = input_row_count, sum(sizes)
        self._batches: dict[int, ClusterBlocks] = {}

    def list_block_order(self, seed: int) -> list[int]:
        """Return indices into `data`, in the order in which a reader visits Dask's blocks."""
        sizes = self._all_blocks.sizes
        indices = np.cumsum(np.greater(sizes, 0)) - 1
        return [int(indices[k]) for k in list_chunk_order(len(sizes), seed) if sizes[k]]

    @cached_property
    def first_block(self) -> RowBlock:
        """The shapes, types and size of the first block. Its first few rows repeat."""
        size = self.data.sizes[0]
        count = min(size, _HEAD_ROWS)
        head = self.data.blocks.select_blocks([0]).map_lazily(_copy_range, [0], [count])
        with budget.suspend_budget():
            return head.fetch_block(0).select_rows(np.arange(size) % count)

    def split_holdout(self, fraction: float, seed: int) -> tuple[ClusterRows, ClusterRows]:
        blocks, _, byte_count = self._all_blocks
        subsets = blocks.map_chunks(lambda block: split_row_indices(block.size, fraction, seed))
        sizes = np.array(subsets.collect_results(lambda pair: [rows.size for rows in pair]))
        training, holdout = (
            SizedBlocks(
                blocks.map_lazily(partial(_select_subset, k), subsets),
                sizes[:, k].tolist(),
                int(byte_count * sizes[:, k].sum() / sizes.sum()),
            )
            for k in (0, 1)
        )
        count = self._input_row_count
        return ClusterRows(self.name, training, count), ClusterRows(self.name, holdout, count)

    def draw_sample(self, max_rows: int) -> RowBlock:
        """Return at most `max_rows` random rows, from each block in proportion to its size."""
        blocks, sizes, _ = self.data
        row_count = sum(sizes)
        edges = np.cumsum([0, *sizes]) * min(max_rows, row_count) // row_count
        samples = blocks.map_lazily(_copy_random_rows, np.diff(edges).tolist(), range(len(sizes)))
        return _concatenate_blocks(*samples.collect_results(get_chunk))

    def get_batches(self, batch_size: int) -> ClusterBlocks:
        """Return each block's `BlockBatches`, with the parts that `align_to_batches` yields.

        A batch that spans blocks is copied, once, to the worker of the block where it starts.
        """
        if batch_size not in self._batches:
            self._batches[batch_size] = self._align_to_batches(batch_size)
        return self._batches[batch_size]

    def pad_blocks(self, batch_size: int) -> ClusterBlocks:
        """Return `BlockBatches` in which no batch spans blocks, because rows repeat instead."""
        return self.data.blocks.map_lazily(partial(_pad_block, batch_size))

    def fetch_short_batch(self, batch_size: int) -> list[RowBlock]:
        """Return the last batch, if it has fewer than `batch_size` rows."""
        list_batches = partial(_list_short_batches, batch_size)
        batches = self.get_batches(batch_size).reduce(list_batches, operator.add) or []
        return [batch._replace(row_offset=self._input_row_count - batch.size) for batch in batches]

    def _align_to_batches(self, batch_size: int) -> ClusterBlocks:
        blocks, sizes, _ = self.data
        aligned_rows, pieces, owner = list[range](), dict[int, list[Piece]](), 0
        *offsets, _ = itertools.accumulate(sizes, initial=0)
        for index, (size, offset) in enumerate(zip(sizes, offsets, strict=True)):
            start = min(-offset % batch_size, size)
            stop = start + (size - start) // batch_size * batch_size
            aligned_rows.append(range(start, stop))
            if start:
                pieces[owner].append((index, (0, start)))
            if stop < size:
                pieces[owner := index] = [(index, (stop, size))]
        groups = [pieces.get(index, []) for index in range(len(sizes))]
        spanning = blocks.regroup_rows(_copy_range, _concatenate_blocks, groups, blocks.threads)
        first_indices = [-(-offset // batch_size) for offset in offsets]
        return blocks.map_lazily(_select_batches, aligned_rows, spanning, first_indices)


def _take_no_rows(values: tuple[Any, ...]) -> tuple[object, ...]:
    return tuple(value[:0] if np.ndim(value) else value for value in values)


def _count_rows(values: tuple[Any, ...]) -> int:
    return next(value.shape[0] for value in values if np.ndim(value))


def _parse_block(parser: BlockParser, indexed_values: tuple[object, int, int]) -> RowBlock:
    return copy.deepcopy(parser)(*indexed_values)


def _describe_block(block: RowBlock) -> tuple[RowBlock, int] | None:
    """Return the types of `block`, as a block without rows, and its size in bytes."""
    byte_count = sum(array.nbytes for array in block.arrays)
    return (_copy_range(block, 0, 0), byte_count) if block.size else None


def _merge_descriptions(
    left: tuple[RowBlock, int], right: tuple[RowBlock, int]
) -> tuple[RowBlock, int]:
    return _concatenate_blocks(left[0], right[0]), left[1] + right[1]


def _convert_array(array: RowArray, prototype: RowArray) -> RowArray:
    array = array if array.dtype == prototype.dtype else array.astype(prototype.dtype)
    if isinstance(array, SparseRows) and isinstance(prototype, SparseRows):
        return array.widen_lengths(prototype.row_lengths)
    return array


def _convert_block(prototype: RowBlock, block: RowBlock) -> RowBlock:
    """Give `block` the types that all blocks share, so that one trace serves them."""
    arrays = map(_convert_array, block.arrays, prototype.arrays, strict=True)
    return block._replace(arrays=tuple(arrays))


def _load_rows(
    client: Client, name: str, arrays: Mapping[str, object], columns: ColumnOrder
) -> ClusterRows:
    raw = ClusterBlocks.from_delayed(client, pack_blocks(arrays, pack_values))
    parser = BlockParser(name, columns)
    # The first block defines the column order and the shapes that the workers' parsers expect.
    apply_to_chunk(0, parser, raw.map_lazily(_take_no_rows).fetch_block(0), 0, 0)
    sizes = raw.collect_results(_count_rows)
    *row_offsets, row_count = itertools.accumulate(sizes, initial=0)
    indexed = raw.map_lazily(pack_values, range(len(sizes)), row_offsets)
    blocks = indexed.map_chunks(partial(_parse_block, parser))
    if (description := blocks.reduce(_describe_block, _merge_descriptions)) is None:
        raise ValueError(f"{name} has no rows")
    prototype, byte_count = description
    blocks = blocks.map_lazily(partial(_convert_block, prototype))
    return ClusterRows(name, SizedBlocks(blocks, sizes, byte_count), row_count)


def open_block_source(name: str, data: object, columns: ColumnOrder) -> BlockSource:
    """`as_block_source`, which leaves Dask collections on the workers if there is a cluster."""
    values = data if isinstance(data, tuple | list) else (data,)
    if any(map(is_dask, values)) and (client := find_client()):
        return _load_rows(client, name, {f"{name}[{k}]": x for k, x in enumerate(values)}, columns)
    return as_block_source(name, data, columns)
