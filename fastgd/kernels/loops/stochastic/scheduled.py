"""The update strategy and the sparse steppers for a learning rate that changes at every update."""

from typing import Any

from fastgd.kernels.linalg.dense import clear_matrix
from fastgd.kernels.loops.steppers import LazyStepper, ScaledStepper
from fastgd.kernels.loops.stochastic.samples import UpdateStrategy
from fastgd.kernels.model.rows import SparseRows
from fastgd.kernels.model.update import StepParameters
from fastgd.runtime.jit import Record, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, Real, SimdIndex, maximum, minimum, where


@record
class ScheduledStrategy(Record):
    """Runs `strategy` one update at a time, with the learning rate of each from a table."""

    strategy: UpdateStrategy
    batch_size: int
    rates: Array
    first_update: int  # The update number of `rates[0]`.

    def run_updates(
        self, samples: Any, stepper: Any, counters: Array, start: int, stop: int, _rate: float
    ) -> float:
        losses = 0.0
        for batch_start in range(start, stop, self.batch_size):
            rate = self.rates[min(counters[0].updates - self.first_update, self.rates.size - 1)]
            batch_stop = min(batch_start + self.batch_size, stop)
            losses += self.strategy.run_updates(
                samples, stepper, counters, batch_start, batch_stop, rate
            )
        return losses


@record
class ScheduledScaledStepper(ScaledStepper):
    """A `ScaledStepper` for rates that are not known to be below 1 / l2."""

    begin_scaled_update = ScaledStepper.begin_update

    def begin_update(self, step_parameters: StepParameters, counters: Array) -> StepParameters:
        rate, gradient_scale, update_number = step_parameters
        # The common scale must stay invertible. Pegasos' rate 1 / (l2 * t) would zero it at t = 1.
        if abs(1.0 - rate * gradient_scale * self.l2) < 2.0**-51:
            rate *= 1.0 - 2.0**-49
        return self.begin_scaled_update(
            StepParameters(rate, gradient_scale, update_number), counters
        )


@record
class ScheduledLazyStepper(LazyStepper):
    """A `LazyStepper` that defers the penalty across changes of the learning rate.

    A weight's skipped steps are replaced by equal steps with the same sum of rates and of squared
    rates. That is exact for L1. The relative error of L2 decay is of third order in rate * l2.
    """

    # 2 x outputs x columns: the sums of the rates and of their squares, from the last flush to each
    # weight's last update. Every update includes the intercept, so its entries hold the totals.
    rate_sums: Array
    intercept: int

    update_lazy_weight = LazyStepper.update_weight
    step_lazy_row = LazyStepper.step_row

    def mark_current(self, k: int, index: SimdIndex, counters: Array) -> None:
        self.mark_updated(k, index)

    def mark_updated(self, k: int, index: SimdIndex) -> None:
        self.rate_sums[0, k][index] = self.rate_sums[0, 0, self.intercept]
        self.rate_sums[1, k][index] = self.rate_sums[1, 0, self.intercept]

    def get_skipped_steps(self, k: int, index: SimdIndex, counters: Array) -> tuple[Real, Real]:
        rate_sum = maximum(self.rate_sums[0, 0, self.intercept] - self.rate_sums[0, k][index], 0.0)
        square_sum = self.rate_sums[1, 0, self.intercept] - self.rate_sums[1, k][index]
        # The squares of tiny rates are lost to rounding. One step then stands for all of them.
        is_resolved = minimum(square_sum, rate_sum) > 0.0
        rate = where(is_resolved, square_sum / rate_sum, rate_sum)
        return rate, where(is_resolved, rate_sum / rate, 1.0)

    def begin_update(self, step_parameters: StepParameters, counters: Array) -> StepParameters:
        rate = step_parameters.rate * step_parameters.gradient_scale
        self.rate_sums[0, 0, self.intercept] += rate
        self.rate_sums[1, 0, self.intercept] += rate * rate
        return step_parameters

    def update_weight(
        self, k: int, index: SimdIndex, derivative: float, x: Real, step_parameters: StepParameters
    ) -> None:
        self.update_lazy_weight(k, index, derivative, x, step_parameters)
        self.mark_updated(k, index)

    def step_row(
        self,
        rows: SparseRows,
        i: int,
        k: int,
        derivative: float,
        step_parameters: StepParameters,
        near_row: int,
    ) -> None:
        self.step_lazy_row(rows, i, k, derivative, step_parameters, near_row)
        for position in rows.get_vector_positions(i):
            self.mark_updated(k, rows.load_entry_vector(i, position)[0])

    def flush_updates(self, counters: Array) -> None:
        for j in range(0, self.update_counts.shape[1], LANES):
            self.apply_deferred_penalty(lane_slice(j), counters)
        # Restarting the sums bounds the cancellation in their differences.
        clear_matrix(self.rate_sums[0])
        clear_matrix(self.rate_sums[1])
