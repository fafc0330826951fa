"""Dividing a cluster's blocks into shards that have the same size and distribution of rows."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd import costs
from fastgd.data.chunks import pack_values
from fastgd.data.cluster_blocks import ClusterBlocks, Piece
from fastgd.runtime.memory import Array

_GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2
_FAN_OUT = 16  # Pieces per block, in one stage of mixing.
_SUMMARY_ROWS = 1024  # Per block.
# Blocks differ if they explain this fraction of a column's variance, beyond a multiple of chance.
_MAX_BETWEEN_FRACTION, _CHANCE_MULTIPLE = 0.02, 10
_MAX_IMBALANCE = 1.25  # Batches of the largest shard, relative to an even division.


class RowOperations[Block](NamedTuple):
    """The operations on one type of block."""

    select_rows: Callable[[Block, Array], Block]  # It need not copy.
    copy_rows: Callable[[Block, Array], Block]
    concatenate: Callable[..., Block]
    list_arrays: Callable[[Block], Sequence[Any]]  # Of a copy: dense or sparse, with rows first.


class SizedBlocks(NamedTuple):
    blocks: ClusterBlocks
    sizes: list[int]  # In rows.
    byte_count: int

    def drop_empty(self) -> SizedBlocks:
        indices = [index for index, size in enumerate(self.sizes) if size]
        sizes = [self.sizes[index] for index in indices]
        return SizedBlocks(self.blocks.select_blocks(indices), sizes, self.byte_count)


def compute_span_indices(size: int, start: int, stop: int) -> Array:
    """Return the entries `start:stop` of a permutation of `size` rows, which repeats.

    Any span is spread evenly over the rows, and costs only its own length.
    """
    stride = int(_GOLDEN_FRACTION * size)
    while math.gcd(stride, size) != 1:
        stride += 1
    positions = np.arange(start, stop, dtype=np.uint64) % size
    return np.sort((positions * stride % size).astype(np.uint32))


def take_span[Block](
    take_rows: Callable[[Block, Array], Block], block: Block, size: int, start: int, stop: int
) -> Block:
    return take_rows(block, compute_span_indices(size, start, stop))


def _sum_moments(operations: RowOperations[Any], sized_block: tuple[object, int]) -> Array:
    """Return each column's mean, squared mean and mean square, times the block's size."""
    block, size = sized_block
    sample = take_span(operations.copy_rows, block, size, 0, min(size, _SUMMARY_ROWS))
    tables = [x.reshape(x.shape[0], -1).astype(float) for x in operations.list_arrays(sample)]
    with np.errstate(all="ignore"):
        mean = np.concatenate([table.mean(axis=0) for table in tables], axis=None)
        mean_square = np.concatenate([(table * table).mean(axis=0) for table in tables], axis=None)
        return size * np.array([mean, mean * mean, mean_square])


@np.errstate(all="ignore")
def _are_heterogeneous(data: SizedBlocks, operations: RowOperations[Any]) -> bool:
    """Return whether any column's mean differs between the blocks, as it does in sorted data."""
    sized_blocks = data.blocks.map_lazily(pack_values, data.sizes)
    sums = sized_blocks.reduce(partial(_sum_moments, operations), operator.add)
    mean, squared_mean, mean_square = np.asarray(sums) / sum(data.sizes)
    chance = np.average(1 / np.minimum(data.sizes, _SUMMARY_ROWS), weights=data.sizes)
    limit = (_MAX_BETWEEN_FRACTION + _CHANCE_MULTIPLE * chance) * (mean_square - mean**2)
    return bool(np.any(squared_mean - mean**2 > limit + 1e-12 * mean_square))


def _are_unbalanced(data: SizedBlocks, shard_count: int, batch_size: int) -> bool:
    loads = np.bincount(data.blocks.threads, np.ceil(np.divide(data.sizes, batch_size)))
    is_uneven = loads.max() * batch_size * shard_count > _MAX_IMBALANCE * sum(data.sizes)
    return bool(is_uneven or np.count_nonzero(loads) > shard_count)


def _mix_once(
    data: SizedBlocks, operations: RowOperations[Any], threads: list[int], seed: int
) -> SizedBlocks:
    """Split each block into pieces, and distribute those over one new block for each `threads`."""
    output_count = len(threads)
    piece_count = max(min(output_count, _FAN_OUT), -(-output_count // len(data.sizes)))
    groups: list[list[Piece]] = [[] for _ in threads]
    sizes, output = [0] * output_count, 0
    for index in np.random.default_rng(seed).permutation(len(data.sizes)).tolist():
        size = data.sizes[index]
        for piece in range(piece_count):
            start, stop = piece * size // piece_count, (piece + 1) * size // piece_count
            if start < stop:
                groups[output].append((index, (size, start, stop)))
                sizes[output] += stop - start
                output = (output + 1) % output_count
    copy_span = partial(take_span, operations.copy_rows)
    blocks = data.blocks.regroup_rows(copy_span, operations.concatenate, groups, threads)
    return SizedBlocks(blocks, sizes, data.byte_count).drop_empty()


def make_shards(
    data: SizedBlocks, operations: RowOperations[Any], shard_count: int, batch_size: int
) -> SizedBlocks:
    """Return blocks on at most `shard_count` threads, each of which has a fair sample of the rows.

    Blocks that are sorted or unbalanced are mixed into a copy. So is all small data, which makes
    its shards independent of where Dask has put the blocks.
    """
    if not (
        data.byte_count <= costs.SLICE_BYTES
        or _are_unbalanced(data, shard_count, batch_size)
        or _are_heterogeneous(data, operations)
    ):
        return data
    block_bytes = max(data.byte_count / len(data.sizes), costs.SLICE_BYTES)
    threads = [*range(shard_count)] * math.ceil(data.byte_count / block_bytes / shard_count)
    for stage in range(1 if len(threads) <= _FAN_OUT else 2):
        data = _mix_once(data, operations, threads, stage)
    return data
