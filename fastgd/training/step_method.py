"""The batch size and the precision in which a loss is compiled for a method."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastgd import costs
from fastgd.data.batches import BlockSource
from fastgd.optimize.methods import Batch, DescentMethod, MiniBatch
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.model_options import ModelOptions
from fastgd.training.model_tree import ModelTree


def _needs_compiled_update(loss: BatchLoss, source: BlockSource, values: list[Array]) -> bool:
    """Return whether a step is more than the rule applied to the gradient of a fixed objective."""
    if loss.options.changes_update or loss.structure.state:
        return True
    block = source.first_block
    row_count = min(loss.batch_size, block.size)
    modes = loss.compiler.describe_modes(block, row_count, loss.allocate_buffer(values))
    return modes.differs_in_training or modes.draws_numbers


def build_batch_loss(
    function: Callable[..., object],
    structure: ModelTree,
    values: list[Array],
    options: ModelOptions,
    source: BlockSource,
    method: DescentMethod,
    thread_count: int,
) -> tuple[BatchLoss, DescentMethod]:
    """Return the loss, and the method that takes its steps.

    That is `method`, except that a `Batch` may become one mini-batch of all the rows.
    """
    make_loss = partial(BatchLoss, function, structure, thread_count=thread_count, options=options)
    if not isinstance(method, Batch):
        # As in NumPy, a scalar does not promote the dtype of the arrays.
        parameters = values[: structure.parameter_count]
        arrays = [value for value in parameters if value.ndim] or parameters
        is_float32 = all(value.dtype == np.float32 for value in arrays)
        return make_loss(method.get_batch_size(2**62), is_float32=is_float32, aligned=True), method
    if not _needs_compiled_update(loss := make_loss(costs.PASS_ROWS), source, values):
        return loss, method
    if (block := source.in_memory_block) is None:
        raise ValueError(
            "method=Batch needs data in memory for random draws, training, state, weight_decay, "
            "clip_norm or a learning_rate_factor other than 0 or 1; use MiniBatch for chunks"
        )
    single_batch = MiniBatch(block.size, method.learning_rate, method.rule, method.reduction, False)
    return make_loss(block.size, aligned=True), single_batch
