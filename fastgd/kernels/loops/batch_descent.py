"""Batch gradient descent: one simultaneous update per gradient of the full objective.

The automatic learning rate is that of Barzilai and Borwein (1988) for the plain rule, and the bold
driver heuristic for other rules.
"""

import numpy as np

from fastgd.kernels.linalg.dense import clear_matrix, copy_matrix
from fastgd.kernels.loops.monitor import RUNNING, Monitor
from fastgd.kernels.loops.objective import SmoothObjective
from fastgd.kernels.model.penalties import sum_penalty
from fastgd.kernels.model.update import (
    GRADIENT,
    MEAN,
    PREVIOUS,
    PREVIOUS_GRADIENT,
    THETA,
    OptimizerState,
    StepParameters,
    update_simultaneously,
)
from fastgd.runtime.denormals import flush_denormals, set_flush_flags
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, broadcast_scalar, sum_lanes, where

FIXED_RATE, BARZILAI_BORWEIN, BOLD_DRIVER = range(3)  # The methods that control the learning rate.

BATCH_STATE_DTYPE = np.dtype(
    [
        ("control", np.int64),
        ("pending", np.int64),  # THETA is a step that has not been evaluated yet.
        ("updates", np.int64),
        ("gain", np.float64),
        ("rate", np.float64),
        ("short_rate", np.float64),  # The previous short Barzilai-Borwein rate, s'y / y'y.
        ("value", np.float64),  # The objective at the last accepted point.
        ("floor", np.float64),  # Below this loss, evaluation from X'X is too inaccurate.
    ]
)


@inlined
def take_trial_step(optimizer: OptimizerState, state: Array, rate: float) -> None:
    """Take a step along the stored gradient. `rate` is used only under FIXED_RATE control."""
    current, slots = state[0], optimizer.slots
    if current.pending:
        return
    current.pending = 1
    current.updates += 1
    copy_matrix(slots[THETA], slots[PREVIOUS])
    if current.control != FIXED_RATE:
        copy_matrix(slots[GRADIENT], slots[PREVIOUS_GRADIENT])
        rate = current.rate
    update_simultaneously(
        optimizer, 1.0, StepParameters(rate, current.gain, float(current.updates))
    )


@inlined
def _compute_secant_products(optimizer: OptimizerState) -> tuple[float, float, float]:
    """Return s's, s'y and y'y, for the last step s and the resulting gradient change y."""
    slots = optimizer.slots
    ss = sy = yy = broadcast_scalar(0.0)
    for k in range(slots.shape[1]):
        for j in range(0, slots.shape[2], LANES):
            index = lane_slice(j)
            s = slots[THETA, k][index] - slots[PREVIOUS, k][index]
            y = slots[GRADIENT, k][index] - slots[PREVIOUS_GRADIENT, k][index]
            # Exclude coordinates that stayed at a bound or at zero.
            y = where(s == 0.0, 0.0, y + optimizer.penalty.l2[index] * s)
            ss, sy, yy = ss + s * s, sy + s * y, yy + y * y
    return sum_lanes(ss), sum_lanes(sy), sum_lanes(yy)


@inlined
def _adapt_rate(optimizer: OptimizerState, state: Array, decreased: bool) -> None:
    """Set the next learning rate by the Barzilai-Borwein method or the bold driver."""
    current = state[0]
    ss, sy, yy = _compute_secant_products(optimizer)
    if ss == 0.0:
        return
    if current.control == BOLD_DRIVER:
        current.rate *= 1.05 if decreased else 0.5
    elif not decreased:
        current.rate = max(
            0.01 * current.rate, min(0.5 * current.rate, ss / sy if sy > 0.0 else 0.0)
        )
    elif sy > 0.0:
        long_rate, short_rate = ss / sy, sy / yy
        current.rate = (
            min(short_rate, current.short_rate) if short_rate < 0.5 * long_rate else long_rate
        )
        current.short_rate = short_rate
    else:
        current.rate *= 2.0


@inlined
def accept_or_reject_step(
    optimizer: OptimizerState, state: Array, monitor: Monitor, loss: float
) -> None:
    """End the epoch, given `loss` and GRADIENT at the trial point.

    Under an automatic rate, a step that increases the objective is reverted.
    """
    current, slots = state[0], optimizer.slots
    current.pending = 0
    value = loss + sum_penalty(optimizer.penalty, slots[THETA])
    if current.control != FIXED_RATE:
        decreased = value <= current.value
        _adapt_rate(optimizer, state, decreased)
        if not decreased:
            copy_matrix(slots[PREVIOUS], slots[THETA])
            copy_matrix(slots[PREVIOUS_GRADIENT], slots[GRADIENT])
            clear_matrix(slots[MEAN])
            monitor.record(current.value, slots[THETA])
            return
    current.value = value
    monitor.record(value, slots[THETA])
    monitor.check_convergence(slots[THETA], slots[PREVIOUS])


@kernel
def run_batch_epochs(
    objective: SmoothObjective,
    optimizer: OptimizerState,
    state: Array,
    monitor: Monitor,
    rates: Array,
    epoch_count: int,
) -> None:
    """Run up to `epoch_count` epochs. `rates` has one entry per epoch, or a single entry."""
    previous_flags = flush_denormals()
    for epoch in range(epoch_count):
        take_trial_step(optimizer, state, rates[min(epoch, rates.size - 1)])
        loss = objective.evaluate(optimizer.slots[THETA], optimizer.slots[GRADIENT])
        accept_or_reject_step(optimizer, state, monitor, loss)
        if monitor.state[0].status != RUNNING or state[0].value < state[0].floor:
            break
    set_flush_flags(previous_flags)


# When a gradient needs several kernel calls, Python calls these two kernels before and after it.


@kernel
def propose_step(optimizer: OptimizerState, state: Array, rate: float) -> None:
    previous_flags = flush_denormals()
    take_trial_step(optimizer, state, rate)
    set_flush_flags(previous_flags)


@kernel
def conclude_step(optimizer: OptimizerState, state: Array, monitor: Monitor, loss: float) -> None:
    accept_or_reject_step(optimizer, state, monitor, loss)
