"""The epochs of `train` over the blocks of a cluster."""

import math
from typing import NamedTuple

import numpy as np

from fastgd.compiler.programs.step_settings import SEED
from fastgd.data.batches import RowBlock, align_to_batches
from fastgd.data.cluster_rows import ROW_BLOCK_OPERATIONS, ClusterRows
from fastgd.kernels.loops.training import ERROR_CODE
from fastgd.optimize.cluster_descent import ClusterDescent, DescentState
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.rate_function import RateTable
from fastgd.runtime.memory import Array
from fastgd.training import row_order
from fastgd.training.buffer_layout import BufferLayout
from fastgd.training.step_runner import StepRunner

PREVIOUS_ROUND = "previous_round"  # The buffer of the replicas' mean before the latest round.
_STATE_BUFFERS = "theta", "average", "mean", "mean_square", PREVIOUS_ROUND
_BOUND_BUFFERS = "low", "high"
# With n replicas, each takes 1 / n of an epoch's steps. Momentum between rounds makes up for that:
# it multiplies a steady step by 1 / (1 - momentum). A higher local rate would too, but its noise
# raises the loss of the replicas' mean, so few replicas even use a lower one.
_MOMENTUM_GAIN, _MAX_MOMENTUM = 2.0, 0.875  # The gain is per replica.
_FULL_RATE_REPLICAS = 4
_REPLICA_SEED_SHIFT = 40


def _list_integer_entries(layout: BufferLayout) -> Array:
    """Return the indices of the state that is no float, such as a counter, in a buffer."""
    spans = (layout.spans[number] for number in layout.structure.integer_dtypes)
    return np.array([k for start, size in spans for k in range(start, start + size)], np.intp)


def _export_state(runner: StepRunner, state: DescentState) -> DescentState:
    buffers = runner.buffers
    return state._replace(
        arrays={name: buffers[name].copy() for name in _STATE_BUFFERS if name in buffers},
        unaveraged=buffers["theta"][0, _list_integer_entries(runner.loss)],
        counters=runner.counters.copy(),
        error_code=int(runner.loss.accumulators[ERROR_CODE]),
    )


def _import_state(runner: StepRunner, state: DescentState) -> None:
    for name, array in state.arrays.items():
        runner.buffers[name][:] = array
    runner.buffers["theta"][0, _list_integer_entries(runner.loss)] = state.unaveraged
    runner.counters[:], runner.loss.accumulators[ERROR_CODE] = state.counters, state.error_code


@np.errstate(all="ignore")
def _apply_block_momentum(runner: StepRunner, momentum: float) -> None:
    """Start a round further along the previous round's step: block momentum."""
    buffers, layout = runner.buffers, runner.loss
    start, size = layout.spans[layout.structure.parameter_count - 1]
    theta, previous = (buffers[name][:, : start + size] for name in ("theta", PREVIOUS_ROUND))
    step = theta - previous
    previous[:] = theta
    theta += momentum * step
    if "low" in buffers:
        np.clip(theta, *(buffers[name][:, : start + size] for name in _BOUND_BUFFERS), out=theta)


class _BlockDescent(NamedTuple):
    """The updates of one epoch, which workers apply to blocks."""

    template: StepRunner  # With an exported loss, and no buffers but the bounds.
    rate: float | RateTable
    momentum: float
    seed: int
    epoch: int
    row_count: int

    def _create_runner(self, state: DescentState, replica_index: int) -> StepRunner:
        loss = self.template.loss.create_replica()
        # Replicas share their update numbers, so each needs its own seed for random draws.
        loss.settings.view(np.int64)[SEED] ^= replica_index << _REPLICA_SEED_SHIFT
        buffers = {name: loss.copy_buffer(x) for name, x in self.template.buffers.items()}
        buffers |= {name: loss.allocate_buffer() for name in state.arrays}
        runner = self.template._replace(loss=loss, buffers=buffers, counters=state.counters.copy())
        _import_state(runner, state)
        return runner

    def visit_blocks(
        self, state: DescentState, replica_index: int, *blocks: RowBlock
    ) -> DescentState:
        runner = self._create_runner(state, replica_index)
        if self.momentum:
            _apply_block_momentum(runner, self.momentum)
        batch_size = runner.loss.batch_size
        for block in blocks:
            shuffled = row_order.shuffle_block(
                block, self.seed, state.get_shuffle_index(self.epoch)
            )
            rows = [shuffled] if state.remainder is None else [state.remainder, shuffled]
            loss_sum, row_count, remainder = 0.0, 0, None
            for part in align_to_batches(rows, batch_size):
                end = state.row_count + row_count + part.size
                if part.size < batch_size and end < self.row_count:
                    remainder = part
                else:
                    loss_sum += sum(runner.run_slices(part, self.rate))
                    row_count += part.size
            state = state.add_chunk(loss_sum, row_count)._replace(remainder=remainder)
        return _export_state(runner, state)


class ClusterEpochs:
    """Runs the steps of `runner` on the workers, and copies their result into its buffers."""

    def __init__(
        self, runner: StepRunner, rows: ClusterRows, method: DescentMethod, step_work: int
    ) -> None:
        self._runner, self._rows = runner, rows
        self._descent = ClusterDescent(rows.data, ROW_BLOCK_OPERATIONS, method, step_work)

    def run_epoch(self, rate: float | RateTable, seed: int, epoch: int) -> float:
        """Return the epoch's mean loss. A negative `seed` disables shuffling."""
        runner, rows, descent = self._runner, self._rows, self._descent
        momentum = 0.0
        if (replica_count := descent.replica_count) > 1 and isinstance(rate, float):
            rate *= math.sqrt(min(replica_count / _FULL_RATE_REPLICAS, 1.0))
            momentum = min(1 - 1 / (_MOMENTUM_GAIN * replica_count), _MAX_MOMENTUM)
        template = runner._replace(
            loss=runner.loss.export_traces(rows, runner.buffers["theta"], modes=[True]),
            buffers={name: x for name, x in runner.buffers.items() if name in _BOUND_BUFFERS},
        )
        return descent.run_epoch(
            _BlockDescent(template, rate, momentum, seed, epoch, sum(rows.data.sizes)).visit_blocks,
            _export_state(runner, DescentState({}, runner.counters)),
            lambda state: _import_state(runner, state),
            [max(seed, 0), epoch],
            rows.list_block_order(row_order.get_chunk_seed(seed, epoch)),
        )
