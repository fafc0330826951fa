"""The order in which an epoch of `train` visits chunks and their rows."""

from collections.abc import Callable, Iterator

import numpy as np

from fastgd.data.batches import BlockSource, RowBlock, align_to_batches
from fastgd.data.sampling import RowSampler, compute_capacity
from fastgd.kernels.loops.stochastic import shuffle_indices
from fastgd.runtime.memory import Array

_MAX_SWEEPS = 4  # Over one epoch's sample of chunks that do not fit in memory.
_ORDER_TOLERANCES = 0.1, 0.01  # Fractions of a trial's decrease, and of its loss.


def shuffle_block(block: RowBlock, seed: int, shuffle_index: int) -> RowBlock:
    """Return `block` with new row indices, which are shuffled unless `seed` is negative."""
    order = block.row_indices.copy() if block.row_indices.size else block.get_row_indices()
    if seed >= 0:
        shuffle_indices(order, block.row_indices, seed, shuffle_index)
    return block._replace(row_indices=order)


def get_chunk_seed(seed: int, epoch: int) -> int:
    """Return the seed of the order in which an epoch visits chunks that have random access."""
    return seed if seed < 0 else (seed + epoch) % 2**62


def shuffle_chunks(
    source: BlockSource, batch_size: int, seed: int, epoch: int
) -> Iterator[RowBlock]:
    """Yield one chunk after another, each shuffled. A batch may span two chunks."""
    chunks = source.iterate_blocks(get_chunk_seed(seed, epoch))
    shuffled = (shuffle_block(chunk, seed, (epoch << 32) + k) for k, chunk in enumerate(chunks))
    return align_to_batches(shuffled, batch_size)


def resample_chunks(
    source: BlockSource, batch_size: int, seed: int, epoch: int
) -> Iterator[RowBlock]:
    """Read every chunk, and yield a new random sample of their rows in shuffled sweeps."""
    sampler = RowSampler(compute_capacity(source.first_block, batch_size), [seed, epoch])
    for chunk in source.iterate_blocks():
        sampler.add_block(chunk)
    sample = sampler.build_block()
    row_count, total_row_count = sample.size, source.row_count or 1
    if row_count < total_row_count:  # A short last batch would need its own compiled code.
        row_count -= row_count % batch_size
    for sweep in range(min(-(-total_row_count // row_count), _MAX_SWEEPS)):
        order = shuffle_block(sample, seed, (epoch << 32) + sweep).row_indices
        yield sample._replace(row_indices=order[:row_count])


def is_order_harmful(
    run_trial: Callable[[Array], float], order: Array, chunk_indices: Array, initial_value: float
) -> bool:
    """Whether a trial on the rows `order` ends clearly higher by chunks than by random groups."""
    ordered, shuffled = (
        run_trial(order[np.argsort(groups[order], kind="stable")])
        for groups in (chunk_indices, np.random.default_rng(0).permutation(chunk_indices))
    )
    margin = np.dot(_ORDER_TOLERANCES, (max(initial_value - shuffled, 0.0), abs(shuffled)))
    return not ordered <= shuffled + margin
