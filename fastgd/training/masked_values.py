"""Data that is not finite is valid if the loss masks it, in its value and in its gradient."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from fastgd.compiler.programs.step_settings import MASKED_COUNT, UNDEFINED_LOSS
from fastgd.data.batches import BlockSource, RowArray, RowBlock
from fastgd.data.sparse_rows import SparseRows
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.row_errors import get_first_error, make_value_error

_MODES = False, True  # The value is checked in evaluation, and the gradient in training.
_GRADIENT_ADVICE = (
    "loss masks it only after a product, where it still reaches the gradient. Replace it first, "
    "as in np.where(np.isnan(x), 0, x)"
)
_EMPTY_MASK_ADVICE = (
    "If loss masks it, then the mask is empty on this row's batch; divide a masked sum by "
    "np.maximum(count, 1)"
)


def _is_finite(loss: BatchLoss, block: RowBlock, theta: Array, *, in_gradient: bool) -> bool:
    buffers = {"theta": theta} | ({"gradient": loss.allocate_buffer()} if in_gradient else {})
    total = loss.sum_loss(block, buffers, 1 / block.size, is_training=in_gradient)
    return math.isfinite(total) and bool(np.isfinite(buffers.get("gradient", 0.0)).all())


def _find_invalid_batch(
    loss: BatchLoss, block: RowBlock, theta: Array, *, in_gradient: bool
) -> Array:
    """Return the rows of the first batch that is not finite, by bisection."""
    rows, size = block.get_row_indices(), loss.batch_size
    while rows.size > size:
        head, tail = np.split(rows, [max(rows.size // size // 2, 1) * size])
        head_block = block._replace(row_indices=head)
        rows = tail if _is_finite(loss, head_block, theta, in_gradient=in_gradient) else head
    return rows


def _fill_rows(batch: tuple[RowArray, ...], dtype: type[np.floating]) -> Iterator[tuple[int, int]]:
    """Zero what is not finite, one row of one array at a time. Yield that array and that row."""
    for array_index, array in enumerate(batch):
        if isinstance(array, SparseRows):  # Its entries are known to be finite.
            continue
        with np.errstate(over="ignore"):
            is_invalid = ~np.isfinite(array.astype(dtype))
        for row in np.unique(is_invalid.nonzero()[0]).tolist():
            array[row] = np.where(is_invalid[row], 0, array[row])
            yield array_index, row


def _find_unmasked_value(
    name: str, loss: BatchLoss, buffers: dict[str, Array], blocks: Iterable[RowBlock], _: int
) -> ValueError | None:
    theta = buffers["theta"]
    for block, in_gradient in ((block, mode) for block in blocks for mode in _MODES):
        if _is_finite(loss, block, theta, in_gradient=in_gradient):
            continue
        rows = _find_invalid_batch(loss, block, theta, in_gradient=in_gradient)
        batch = RowBlock(block.take_rows(rows))
        is_all_missing = [
            not isinstance(array, SparseRows) and np.isnan(array).all(axis=0).any()
            for array in batch.arrays
        ]
        for array_index, row in _fill_rows(batch.arrays, loss.dtype):
            if _is_finite(loss, batch, theta, in_gradient=in_gradient):
                error = make_value_error(name, block, int(rows[row]), array_index, loss.dtype)
                if is_all_missing[array_index]:
                    return ValueError(f"{error}. {_EMPTY_MASK_ADVICE}")
                return ValueError(f"{error}. {_GRADIENT_ADVICE}") if in_gradient else error
    return None


def verify_masking(loss: BatchLoss, source: BlockSource, theta: Array) -> None:
    """Raise ValueError if the passes since the last call found a value that is not masked."""
    if not loss.settings[MASKED_COUNT]:
        return
    find_error = partial(_find_unmasked_value, source.name)
    if error := loss.reduce_batches(source, {"theta": theta}, find_error, get_first_error, _MODES):
        # A batch that spans two chunks does not know the indices of its rows.
        raise loss.search_rows(source, theta, find_error, _MODES) or error
    loss.settings[MASKED_COUNT] = 0
    # A shuffled batch may be masked entirely. Its mean is then 0 / 0, which is no divergence.
    loss.settings[UNDEFINED_LOSS] = 0.0
