"""A pass of a compiled loss over the blocks of a cluster, with the effects of a local pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastgd.compiler.programs.step_settings import MASKED_COUNT
from fastgd.data.chunked import Combine
from fastgd.data.cluster_blocks import ClusterBlocks
from fastgd.data.cluster_rows import BlockBatches
from fastgd.kernels.loops.training import ERROR_CODE
from fastgd.runtime.memory import Array


class _Loss(Protocol):
    """What a pass needs of a `BatchLoss`."""

    accumulators: Array
    settings: Array

    def create_replica(self) -> Self: ...

    def copy_buffer(self, buffer: Array) -> Array: ...

    def allocate_buffer(self) -> Array: ...


class _PassResult(NamedTuple):
    value: Any
    gradient: Array | float  # 0 if none is computed.
    error_code: float
    masked_count: float


def _run_on_block(
    exported: _Loss,
    theta: Array,
    has_gradient: bool,
    function: Callable[..., object],
    block: BlockBatches,
) -> _PassResult:
    loss = exported.create_replica()
    buffers = {"theta": loss.copy_buffer(theta)}  # Generated code needs a buffer's padding.
    if has_gradient:
        buffers["gradient"] = loss.allocate_buffer()
    value, gradient = function(loss, buffers, *block), buffers.get("gradient", 0.0)
    return _PassResult(value, gradient, loss.accumulators[ERROR_CODE], loss.settings[MASKED_COUNT])


@np.errstate(all="ignore")
def _merge_results(combine: Combine[Any], left: _PassResult, right: _PassResult) -> _PassResult:
    return _PassResult(
        combine(left.value, right.value),
        left.gradient + right.gradient,
        left.error_code or right.error_code,
        left.masked_count + right.masked_count,
    )


def run_pass[R](
    loss: _Loss,
    exported: _Loss,
    blocks: ClusterBlocks,
    buffers: dict[str, Array],
    function: Callable[..., R],
    combine: Combine[R],
) -> R:
    """Reduce `function` over `blocks`. Add to any gradient, and record errors in `loss`."""
    has_gradient = "gradient" in buffers
    run_on_block = partial(_run_on_block, exported, buffers["theta"].copy(), has_gradient, function)
    result = blocks.reduce(run_on_block, partial(_merge_results, combine), prevents_stealing=True)
    assert result is not None
    if has_gradient:
        buffers["gradient"] += result.gradient
    loss.accumulators[ERROR_CODE] = loss.accumulators[ERROR_CODE] or result.error_code
    loss.settings[MASKED_COUNT] += result.masked_count
    return result.value
