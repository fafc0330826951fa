"""The random split of rows into a training set and a holdout set."""

import numpy as np

from fastgd import budget, costs
from fastgd.kernels import epoch_order
from fastgd.runtime.memory import Array

_SPLIT_EPOCH = 2**62  # No run reaches it, so the split is independent of every epoch's order.


def make_split_order(row_count: int, seed: int) -> Array:
    """Return the random permutation that holdout sets and folds are taken from."""
    if row_count * costs.ROW_WORK <= costs.SLICE_WORK:
        return epoch_order(row_count, seed, _SPLIT_EPOCH)
    epoch_order(0, seed, _SPLIT_EPOCH)  # Compile on this thread, which Ctrl-C can interrupt.
    return budget.run_in_background(lambda: epoch_order(row_count, seed, _SPLIT_EPOCH))


def make_holdout_mask(order: Array, fraction: float) -> Array:
    """Return a mask of `fraction` of the rows, evenly spaced along `order`."""
    is_held_out = np.zeros(order.size, bool)
    for start in range(0, order.size, costs.CACHED_ENTRIES):
        if start * costs.ROW_WORK > costs.SLICE_WORK:  # A brief split always finishes.
            budget.charge_work(0)
        rows = order[start : start + costs.CACHED_ENTRIES]
        counts = np.floor(np.arange(start, start + rows.size + 1.0) * fraction + 0.5)
        is_held_out[rows[counts[1:] > counts[:-1]]] = True
    return is_held_out


def split_row_indices(row_count: int, fraction: float, seed: int) -> list[Array]:
    """Return the sorted indices of the training rows, and those of the holdout rows."""
    is_held_out = make_holdout_mask(make_split_order(row_count, seed), fraction)
    return [np.flatnonzero(mask).astype(np.uint32) for mask in (~is_held_out, is_held_out)]
