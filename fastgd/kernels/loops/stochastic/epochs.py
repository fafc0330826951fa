"""The epoch loop, which shuffles, runs an update strategy and averages the iterates."""

from typing import NamedTuple

from fastgd.kernels.linalg.dense import copy_matrix
from fastgd.kernels.loops.monitor import BY_STEP, RUNNING, Monitor
from fastgd.kernels.loops.steppers import Stepper, WeightStore
from fastgd.kernels.loops.stochastic.samples import OrderedSamples, UpdateStrategy
from fastgd.kernels.loops.stochastic.shuffle import shuffle_indices
from fastgd.runtime.denormals import flush_denormals, set_flush_flags
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES


class EpochPlan(NamedTuple):
    row_indices: Array  # The rows to shuffle; empty for all.
    seed: int  # Negative for no shuffling.
    block_size: int  # Rows between budget checks, and between iterates of the average.
    averages: bool
    averaging_power: float  # Iterate t has a weight of about t ** averaging_power in the average.


@inlined
def _update_average(theta: Array, average: Array, counters: Array, averaging_power: float) -> None:
    """Add `theta` to the polynomial-decay `average` (Shamir and Zhang, 2013)."""
    counters[0].averaged += 1
    newest_weight = (averaging_power + 1.0) / (counters[0].averaged + averaging_power)
    for k in range(theta.shape[0]):
        for j in range(0, theta.shape[1], LANES):
            average[k][lane_slice(j)] += newest_weight * (
                theta[k][lane_slice(j)] - average[k][lane_slice(j)]
            )


@inlined
def _run_blocks(
    strategy: UpdateStrategy,
    samples: OrderedSamples,
    stepper: WeightStore,
    plan: EpochPlan,
    counters: Array,
    rate: float,
    row_budget: int,
) -> int:
    """Process blocks until the epoch or `row_budget` ends. Return the remaining budget."""
    progress, row_count, previous_flags = counters[0], samples.order.size, flush_denormals()
    while progress.position < row_count and row_budget > 0:
        stop = min(progress.position + plan.block_size, row_count)
        progress.loss_sum += strategy.run_updates(
            samples, stepper, counters, progress.position, stop, rate
        )
        row_budget -= stop - progress.position
        progress.position = stop
        if plan.averages or stop == row_count:
            stepper.flush_updates(counters)
        if plan.averages:
            theta, average, _ = stepper.get_weight_arrays()
            _update_average(theta, average, counters, plan.averaging_power)
    set_flush_flags(previous_flags)
    return row_budget


@kernel
def run_chunk(
    strategy: UpdateStrategy,
    samples: OrderedSamples,
    stepper: WeightStore,
    plan: EpochPlan,
    counters: Array,
    chunk_index: int,
    rate: float,
) -> float:
    """Run one pass over a chunk, shuffled by `chunk_index`. Return the sum of its losses."""
    if plan.seed >= 0:
        shuffle_indices(samples.order, plan.row_indices, plan.seed, chunk_index)
    _run_blocks(strategy, samples, stepper, plan, counters, rate, samples.order.size)
    losses, counters[0].position, counters[0].loss_sum = counters[0].loss_sum, 0, 0.0
    return losses


@kernel
def run_stochastic_epochs(
    strategy: UpdateStrategy,
    samples: OrderedSamples,
    stepper: WeightStore,
    plan: EpochPlan,
    counters: Array,
    monitor: Monitor,
    rates: Array,
    epoch_count: int,
    row_budget: int,
) -> None:
    """Run up to `epoch_count` epochs, pausing mid-epoch once `row_budget` is exhausted.

    `rates` has one entry per epoch, or a single entry.
    """
    progress, row_count = counters[0], samples.order.size
    theta, average, previous = stepper.get_weight_arrays()
    reported = average if plan.averages else theta
    for epoch in range(epoch_count):
        rate = rates[min(epoch, rates.size - 1)]
        if row_budget > 0 and progress.position == 0:
            if plan.seed >= 0:
                shuffle_indices(samples.order, plan.row_indices, plan.seed, monitor.state[0].epoch)
            if monitor.state[0].rule == BY_STEP:
                copy_matrix(reported, previous)
        row_budget = _run_blocks(strategy, samples, stepper, plan, counters, rate, row_budget)
        if progress.position < row_count:
            return
        monitor.record(progress.loss_sum / row_count + stepper.compute_penalty(), reported)
        monitor.check_convergence(reported, previous)
        progress.position, progress.loss_sum = 0, 0.0
        if monitor.state[0].status != RUNNING:
            return


@kernel
def flush_stepper(stepper: Stepper, counters: Array) -> None:
    stepper.flush_updates(counters)
