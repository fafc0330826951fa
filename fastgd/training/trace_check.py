"""The comparison of a compiled loss with the Python one, before training starts."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastgd.data.batches import RowArray, RowBlock
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss, get_evaluation_context
from fastgd.training.python_loss import CallContext, PythonLoss

_PERTURBATION = 0.03 * np.sin(np.arange(1.0, 4100) ** 2)


def _verify_new_state(loss: PythonLoss, values: Sequence[Array], batch: Sequence[RowArray]) -> None:
    """Raise if a first step gives NaN state. Steps skip such entries, which would hide it."""
    if (state := loss.structure.state) is None:
        return
    with np.errstate(all="ignore"):
        _, new_state = loss.call(values, batch, CallContext(True, 0))
    for leaf, value in zip(state.leaves, new_state, strict=True):
        if np.isnan(value).any():
            raise ValueError(
                f"loss returns NaN for {leaf.name} at the start, on a batch of size "
                f"{len(batch[0])}; state must be finite"
            )


def verify_trace(
    loss: BatchLoss,
    block: RowBlock,
    theta: Array,
    run_first_update: Callable[[RowBlock, Array], float] | None = None,
) -> None:
    """Check the trace against the user's loss, on one batch sampled across `block`.

    `theta` is perturbed, because zero initial weights would hide most of the loss. The trace of a
    training step is checked if `run_first_update` is given, which returns a batch's total loss.
    """
    python_loss, perturbed = loss.python_loss, loss.allocate_buffer()
    row_indices = block.get_row_indices()[:: max(block.size // loss.batch_size, 1)]
    block = block._replace(row_indices=row_indices[-loss.batch_size :].copy())
    context = CallContext(True, 0) if run_first_update else get_evaluation_context(block)
    get_batch = partial(block.take_rows, block.row_indices)  # The loss may write to its batch.
    perturbation = np.resize(_PERTURBATION[: theta.size].astype(loss.dtype), theta.shape)
    np.add(theta, perturbation, out=perturbed)
    for point in perturbed, theta:
        values = loss.split_buffer(point)
        if math.isfinite(real := python_loss.evaluate_checked(values, get_batch(), context)):
            break
    if run_first_update:
        traced = run_first_update(block, point) / block.size
    else:
        traced = loss.sum_loss(block, {"theta": point}) / block.size
    # A loss that draws runs on a new copy of its variables, so only a second call on the same copy
    # reveals a counter.
    call_count = 2 if python_loss.random_modes else 1
    repeated = python_loss.evaluate_checked(values, get_batch(), context, call_count)
    if abs(repeated - real) > 1e-3 * python_loss.get_tolerance(block.arrays) * abs(real):
        raise ValueError(
            "loss gives another result at each call. It is traced once, so a counter must be "
            "part of state=, and random numbers must come from np.random or a NumPy Generator"
        )
    if not python_loss.is_rounding_error(real, traced, values, get_batch(), context):
        raise ValueError(
            f"loss gives {real:.8g} on a batch, but its trace gives {traced:.8g}. In the "
            "trace, floats have the precision of params, and arrays are not of type ndarray. "
            "Do whatever depends on that on the data beforehand."
        )
    if not run_first_update:
        _verify_new_state(python_loss, loss.split_buffer(theta), get_batch())
