"""The shuffle that orders the rows of each epoch."""

import numpy as np

from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _mix_bits(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def shuffle_indices(order: Array, row_indices: Array, seed: int, epoch: int) -> None:
    """Fill `order` with a Fisher-Yates permutation of `row_indices`, set by `seed` and `epoch`.

    An empty `row_indices` means 0, 1, 2, ...
    """
    counter = _mix_bits(_mix_bits(np.uint64(seed) + _GOLDEN_GAMMA) + np.uint64(epoch))
    half_bits = np.uint64(32)
    for order_index in range(np.uint64(order.size)):
        counter += _GOLDEN_GAMMA
        bits, candidate_count = _mix_bits(counter), np.uint64(order_index) + np.uint64(1)
        low_product = ((bits << half_bits) >> half_bits) * candidate_count
        # bits * candidate_count / 2^64
        swap_index = (
            (bits >> half_bits) * candidate_count + (low_product >> half_bits)
        ) >> half_bits
        order[order_index] = order[swap_index]
        order[swap_index] = row_indices[order_index] if row_indices.size else np.uint32(order_index)
