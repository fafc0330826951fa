"""SGD and mini-batch descent over the blocks of a cluster."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.dataset_blocks import DATASET_OPERATIONS, list_cluster_blocks
from fastgd.glm.descent.samples import SampleBuilder
from fastgd.glm.descent.streamed import ChunkedStochasticDescent
from fastgd.kernels.loops.objective import evaluate_penalty
from fastgd.kernels.loops.stochastic import EpochPlan, PipelinedStrategy, UpdateStrategy
from fastgd.kernels.model.update import AVERAGE, MEAN, MEAN_SQUARE, SLOT_COUNT, THETA
from fastgd.optimize.cluster_descent import ClusterDescent, DescentState
from fastgd.optimize.driver import EpochKernel
from fastgd.optimize.rate_function import RateTable
from fastgd.runtime.memory import Array, allocate_aligned

_SLOTS = {"theta": THETA, "average": AVERAGE, "mean": MEAN, "mean_square": MEAN_SQUARE}


def _rebind_stepper(stepper: Any, slots: Array, update_count: int) -> Any:
    """Return `stepper` for `slots`, with no deferred updates, as after every chunk."""
    fields = {"optimizer": stepper.optimizer._replace(slots=slots)}
    if "update_counts" in stepper._fields:
        fields["update_counts"] = np.full(slots.shape[1:], update_count, np.int64)
    if "rate_sums" in stepper._fields:
        fields["rate_sums"] = np.zeros((2, *slots.shape[1:]))
    return stepper._replace(**fields)


class _ChunkDescent(NamedTuple):
    """The updates of one epoch, which workers apply to chunks."""

    sample_builder: SampleBuilder
    strategy: UpdateStrategy
    stepper: Any  # Its arrays are empty.
    plan: EpochPlan
    rate: float | RateTable
    epoch: int

    def visit_chunks(
        self, state: DescentState, replica_index: int, *chunks: Dataset
    ) -> DescentState:
        slots = allocate_aligned(SLOT_COUNT, *state.arrays["theta"].shape, sparse_access=True)
        for name, array in state.arrays.items():
            slots[_SLOTS[name]] = array
        strategy, counters = self.strategy, state.counters.copy()
        if isinstance(strategy, PipelinedStrategy):  # A worker's threads share `self`.
            strategy = strategy._replace(row_buffers=allocate_aligned(*strategy.row_buffers.shape))
        stepper = _rebind_stepper(self.stepper, slots, counters["updates"][0])
        for chunk in map(Dataset.to_row_major, chunks):
            plan = self.plan._replace(row_indices=chunk.row_indices)
            samples = self.sample_builder.build_samples(chunk)
            kernel = EpochKernel(strategy, samples, stepper, plan, counters)
            loss_sum = kernel.run_chunk(self.rate, state.get_shuffle_index(self.epoch))
            state = state.add_chunk(loss_sum, chunk.row_count)
        arrays = {name: slots[_SLOTS[name]].copy() for name in state.arrays}
        return state._replace(arrays=arrays, counters=counters)


class ClusterStochasticDescent(ChunkedStochasticDescent):
    @cached_property
    def _descent(self) -> ClusterDescent:
        data = self.chunks
        row_work = self.work_factor * (self.epoch_work - data.latency) / data.row_count
        return ClusterDescent(
            list_cluster_blocks(data), DATASET_OPERATIONS, self.method, row_work * self.batch_size
        )

    def _restore_state(self, state: DescentState) -> None:
        for name, array in state.arrays.items():
            self.slots[_SLOTS[name]] = array
        self.state[:], self.update_counts[:] = state.counters, state.counters["updates"]
        self._latest_losses = state.loss_sum, state.row_count

    def _stream_epoch(self, rate: float | RateTable) -> Iterator[float]:
        descent, epoch = self._descent, self.log.epoch
        is_used = True, self.uses_averaging, self.rule.uses_momentum, self.rule.normalizes
        arrays = {
            name: self.slots[slot].copy()
            for (name, slot), used in zip(_SLOTS.items(), is_used, strict=True)
            if used
        }
        stepper = self._make_stepper(self.slots, self.update_counts, self.rate_sums)
        updates = _ChunkDescent(
            self.sample_builder._replace(task=self.task.without_data()),
            self.update_strategy,
            _rebind_stepper(stepper, np.empty((0, 0, 0)), 0),
            self.epoch_plan,
            rate,
            epoch,
        )
        state = DescentState(arrays, self.state.copy())
        loss = descent.run_epoch(
            updates.visit_chunks, state, self._restore_state, [self.seed, epoch]
        )
        yield loss + evaluate_penalty(self.objective.penalty, self.slots[THETA])
