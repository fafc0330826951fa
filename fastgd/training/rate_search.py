"""The search for a learning rate, by short trials on a geometric grid."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd import budget
from fastgd.data.batches import RowBlock
from fastgd.data.sampling import subsample_rows
from fastgd.kernels.loops.stochastic import shuffle_indices
from fastgd.runtime.memory import Array

_RATE_GRID_FACTOR, _MAX_TRIALS = 3.0, 40
# A trial's increase and decrease, as fractions of the loss.
_TOLERATED_INCREASE, _MIN_SIGNIFICANT_DECREASE = 1e-2, 1e-3
_TRIAL_ROWS, _SCORED_ROWS = (3200, 32_000), 4096
_MAX_SHUFFLED_ROWS = 2**20  # The trials need only a few of them.
# Trials that differ by less do not show which rate is better in a long run.
_TIE_DECREASE_FRACTION, _TIE_LOSS_FRACTION = 0.02, 0.05
_UNTESTED_RATE_DIVISOR = 9  # Where `max_time` leaves no time for the trials.


def make_trial_orders(
    sample: RowBlock, row_count: int, batch_size: int, seed: int
) -> tuple[Array, Array]:
    """Return the rows of `sample` that a trial trains on, and those that it is scored on."""
    sample = subsample_rows(sample, _MAX_SHUFFLED_ROWS)
    order = np.empty(sample.size, np.uint32)
    shuffle_indices(order, sample.row_indices, seed, 2**61)

    def take_batches(rows: Array, count: int) -> Array:
        return np.resize(rows[: count + batch_size], -(-count // batch_size) * batch_size)

    trained_count = max(int(np.clip(row_count // 4, *_TRIAL_ROWS)), 20 * batch_size)
    scored_count = min(_SCORED_ROWS, order.size)
    return take_batches(order, trained_count), take_batches(order[::-1], scored_count)


class TieBreak(NamedTuple):
    """Prefers a rule's usual rate to one whose trial is only slightly better."""

    usual_rate: float
    can_memorize: bool  # Whether a trial trains repeatedly on the rows that it is scored on.

    def select_rate(self, final_values: dict[float, float], initial_value: float) -> float:
        best_rate = min(final_values, key=final_values.__getitem__)
        best_value, target_rate = final_values[best_rate], self.usual_rate * _RATE_GRID_FACTOR
        margin = _TIE_DECREASE_FRACTION * (initial_value - best_value)
        # Memorising takes the loss to zero, and fastest at a rate that generalises badly.
        if not (self.can_memorize and best_rate > target_rate):
            margin = min(margin, _TIE_LOSS_FRACTION * abs(best_value))
        rates = sorted(rate for rate, value in final_values.items() if value <= best_value + margin)
        # Rounded, so that the lower of two equally distant rates is selected.
        return min(rates, key=lambda rate: round(abs(math.log(rate / target_rate)), 6))


def search_learning_rate(
    run_trial: Callable[[float], float],
    initial_rate: float,
    max_rate: float = math.inf,
    tie_break: TieBreak | None = None,
) -> float:
    """Return the rate whose `run_trial` ends lowest, divided by a safety factor.

    The factor allows for the higher curvature that a long run meets. From a good start no trial may
    decrease the loss; the highest rate that barely increases it is then used.
    """
    initial_value = run_trial(0.0)
    final_values = {initial_rate: min(math.inf, run_trial(initial_rate))}  # NaN becomes inf.
    max_tolerated = initial_value + _TOLERATED_INCREASE * abs(initial_value)
    significant_value = initial_value - _MIN_SIGNIFICANT_DECREASE * abs(initial_value)
    for factor in _RATE_GRID_FACTOR, 1 / _RATE_GRID_FACTOR:
        rate, failure_count, min_value = initial_rate, 0, min(final_values.values())
        if min_value < min(final_values[initial_rate], initial_value):
            break  # A higher rate is better than `initial_rate`, so skip the lower ones.
        for _ in range(_MAX_TRIALS):
            rate *= factor
            if (
                failure_count >= (2 if factor > 1 or min_value < initial_value else 4)
                or rate > max_rate
            ):
                break
            final_values[rate] = value = min(math.inf, run_trial(rate))
            if value < min(min_value, initial_value):
                failure_count = 0
            elif factor > 1:  # The rate may still be too low to change the loss.
                failure_count += value != initial_value
            else:  # Every rate so far may have been too high.
                failure_count += min(min_value, value) <= max_tolerated
            min_value = min(min_value, value)
    tolerated_rates = [
        rate for rate, value in final_values.items() if initial_value != value <= max_tolerated
    ]
    best_trial_rate = min(final_values, key=final_values.__getitem__)
    if final_values[best_trial_rate] >= significant_value:
        best_trial_rate = max(tolerated_rates, default=best_trial_rate)
    elif tie_break and math.isfinite(initial_value - final_values[best_trial_rate]):
        best_trial_rate = tie_break.select_rate(final_values, initial_value)
    return best_trial_rate / _RATE_GRID_FACTOR


def search_before_deadline(
    run_trial: Callable[[float], float],
    initial_rate: float,
    deadline: float,
    tie_break: TieBreak | None = None,
) -> float:
    """Search for at most half of the remaining time, so that some is left to train."""
    scores: dict[float, float] = {}

    def record_trial(rate: float) -> float:
        scores[rate] = run_trial(rate)
        return scores[rate]

    try:
        with budget.WorkBudget((time.monotonic() + deadline) / 2):
            return search_learning_rate(record_trial, initial_rate, tie_break=tie_break)
    except budget.BudgetExhaustedError:
        if time.monotonic() > deadline:
            raise
    if improving := [rate for rate, score in scores.items() if score < scores[0.0]]:
        return min(improving, key=scores.__getitem__) / _RATE_GRID_FACTOR
    return min((rate for rate in scores if rate), default=initial_rate) / _UNTESTED_RATE_DIVISOR
