"""Steppers, which apply a stochastic gradient to the weights.

A dense row updates every weight. A sparse row updates only its stored columns, and the penalty on
the others is deferred.
"""

from typing import Any, Protocol

import numpy as np

from fastgd.kernels.linalg.dense import clear_matrix
from fastgd.kernels.model.penalties import Penalty, soft_threshold, sum_penalty
from fastgd.kernels.model.rows import SparseRows
from fastgd.kernels.model.update import (
    AVERAGE,
    GRADIENT,
    MEAN_SQUARE,
    PREVIOUS,
    THETA,
    OptimizerState,
    StepParameters,
    update_simultaneously,
)
from fastgd.runtime.elementary import exp, log
from fastgd.runtime.jit import Record, inlined, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import (
    LANES,
    Real,
    SimdIndex,
    broadcast_scalar,
    max_lanes,
    maximum,
    minimum,
    where,
)

COUNTERS_DTYPE = np.dtype(
    [
        ("position", np.int64),  # Rows processed in this epoch.
        ("updates", np.int64),
        ("averaged", np.int64),  # Iterates in the running average.
        ("loss_sum", np.float64),
        ("weight_scale", np.float64),  # The common scale of the weights in `ScaledStepper`.
        # For `LazyStepper`: rate * gradient_scale of the deferred updates.
        ("deferred_rate", np.float64),
    ]
)


class WeightStore(Protocol):
    """The interface through which the epoch loop accesses the weights."""

    def get_weight_arrays(self) -> tuple[Array, Array, Array]:
        """Return theta, its running average, and the buffer for its previous epoch's value."""

    def compute_penalty(self) -> float:
        """Return the value of the penalty."""

    def flush_updates(self, counters: Array) -> None:
        """Apply all deferred updates, so that the stored weights equal the true weights."""


class Stepper(WeightStore, Protocol):
    """Applies updates for one storage format. The loops call the methods in the order below."""

    @property
    def optimizer(self) -> OptimizerState: ...

    def prepare_rows(self, rows: Any, order: Array, start: int, stop: int, counters: Array) -> None:
        """Bring the weights that these rows will read up to date."""

    def get_weight_scale(self, counters: Array) -> float:
        """Return the factor that converts the stored weights to the true weights."""

    def begin_update(self, step_parameters: StepParameters, counters: Array) -> StepParameters:
        """Start an update, and return the step parameters to use for it."""

    def step_row(
        self,
        rows: Any,
        i: int,
        k: int,
        derivative: float,
        step_parameters: StepParameters,
        near_row: int,
    ) -> None:
        """Apply the gradient of row `i` to output `k`, while prefetching `near_row`."""

    def step_batch(
        self, rows: Any, order: Array, start: int, stop: int, step_parameters: StepParameters
    ) -> None:
        """Apply a batch's gradient from the GRADIENT slot. The alternative to `step_row`."""


@record
class DenseStepper(Record):
    """The stepper for dense rows, which updates every weight at every step."""

    optimizer: OptimizerState

    def get_weight_arrays(self) -> tuple[Array, Array, Array]:
        slots = self.optimizer.slots
        return slots[THETA], slots[AVERAGE], slots[PREVIOUS]

    def compute_penalty(self) -> float:
        return sum_penalty(self.optimizer.penalty, self.optimizer.slots[THETA])

    def prepare_rows(self, rows: Any, order: Array, start: int, stop: int, counters: Array) -> None:
        pass

    def get_weight_scale(self, counters: Array) -> float:
        return 1.0

    def begin_update(self, step_parameters: StepParameters, counters: Array) -> StepParameters:
        return step_parameters

    def update_weight(
        self, k: int, index: SimdIndex, derivative: float, x: Real, step_parameters: StepParameters
    ) -> None:
        self.optimizer.slots[THETA, k][index] = self.optimizer.compute_updated_weight(
            k, index, derivative * x, step_parameters
        )

    def step_intercept(
        self, rows: Any, k: int, derivative: float, step_parameters: StepParameters
    ) -> None:
        pass

    def step_row(
        self,
        rows: Any,
        i: int,
        k: int,
        derivative: float,
        step_parameters: StepParameters,
        near_row: int,
    ) -> None:
        for position in rows.get_positions(i):
            rows.prefetch_remainder(near_row, position)
            index, x = rows.load_entry(i, position)
            self.update_weight(k, index, derivative, x, step_parameters)
        self.step_intercept(rows, k, derivative, step_parameters)

    def step_batch(
        self, rows: Any, order: Array, start: int, stop: int, step_parameters: StepParameters
    ) -> None:
        update_simultaneously(self.optimizer, 1.0 / (stop - start), step_parameters)
        clear_matrix(self.optimizer.slots[GRADIENT])

    def flush_updates(self, counters: Array) -> None:
        pass


class _SparseStepper(DenseStepper):
    """Base class of the steppers for sparse rows."""

    def step_intercept(
        self, rows: SparseRows, k: int, derivative: float, step_parameters: StepParameters
    ) -> None:
        self.update_weight(k, rows.columns, derivative, rows.bias, step_parameters)

    def step_batch(
        self, rows: SparseRows, order: Array, start: int, stop: int, step_parameters: StepParameters
    ) -> None:
        gradient, inverse_batch_size = self.optimizer.slots[GRADIENT], 1.0 / (stop - start)
        for k in range(gradient.shape[0]):
            for order_index in range(start, stop):
                for position in rows.get_positions(order[order_index]):
                    j = rows.indices[position]
                    self.update_weight(k, j, inverse_batch_size, gradient[k, j], step_parameters)
                    gradient[k, j] = 0.0
            self.step_intercept(
                rows, k, inverse_batch_size * gradient[k, rows.columns], step_parameters
            )
            gradient[k, rows.columns] = 0.0


@record
class ScaledStepper(_SparseStepper):
    """The plain rule on sparse rows with a uniform L2 strength.

    Weight decay is accumulated in one scale factor that all weights share.
    """

    l2: float
    intercept: int

    def get_weight_scale(self, counters: Array) -> float:
        return counters[0].weight_scale

    def begin_update(self, step_parameters: StepParameters, counters: Array) -> StepParameters:
        theta = self.optimizer.slots[THETA]
        decay = 1.0 - step_parameters.rate * step_parameters.gradient_scale * self.l2
        if counters[0].weight_scale < 1e-20:
            self.flush_updates(counters)
        counters[0].weight_scale *= decay
        for k in range(theta.shape[0]):
            theta[k, self.intercept] *= 1.0 / decay
        return StepParameters(
            step_parameters.rate * step_parameters.gradient_scale / counters[0].weight_scale,
            1.0,
            step_parameters.update_number,
        )

    def update_weight(
        self, k: int, index: SimdIndex, derivative: float, x: Real, step_parameters: StepParameters
    ) -> None:
        self.optimizer.slots[THETA, k][index] -= step_parameters.rate * derivative * x

    def flush_updates(self, counters: Array) -> None:
        theta, weight_scale = self.optimizer.slots[THETA], counters[0].weight_scale
        if weight_scale != 1.0:
            for k in range(theta.shape[0]):
                for j in range(0, theta.shape[1], LANES):
                    theta[k][lane_slice(j)] *= weight_scale
            counters[0].weight_scale = 1.0


@inlined
def _apply_skipped_steps(
    weight: Real, step: Real, skipped_count: Real, penalty: Penalty, index: SimdIndex
) -> Real:
    """Return `weight` after `skipped_count` plain steps with a zero loss gradient."""
    decay = minimum(step * penalty.l2[index], 1.0)
    effective_steps = skipped_count
    if max_lanes(decay) > 0.0:
        series = skipped_count * (
            1.0 - 0.5 * (skipped_count - 1) * decay * (1.0 - (skipped_count - 2) * decay * (1 / 3))
        )
        closed_form = (1.0 - exp(skipped_count * log(1.0 - decay))) / decay
        # For a small total decay, the closed form suffers cancellation.
        effective_steps = where(decay * skipped_count < 1e-5, series, closed_form)
    return penalty.apply_prox(
        weight * (1.0 - decay * effective_steps), step * effective_steps, index
    )


@record
class LazyStepper(_SparseStepper):
    """Any rule and penalty on sparse rows. A weight's penalty is deferred until it is next read."""

    update_counts: Array  # The number of updates applied to each weight.

    def get_skipped_steps(self, k: int, index: SimdIndex, counters: Array) -> tuple[Real, Real]:
        """Return the learning rate and the number of the steps that these weights have skipped."""
        skipped_count = maximum(float(counters[0].updates) - self.update_counts[k][index], 0.0)
        return broadcast_scalar(counters[0].deferred_rate), skipped_count

    def mark_current(self, k: int, index: SimdIndex, counters: Array) -> None:
        self.update_counts[k][index] = float(counters[0].updates)

    def apply_deferred_penalty(self, index: SimdIndex, counters: Array) -> None:
        slots = self.optimizer.slots
        rule = self.optimizer.rule
        penalty = self.optimizer.penalty
        updates = float(counters[0].updates)
        for k in range(slots.shape[1]):
            weight = slots[THETA, k][index]
            rate, skipped_count = self.get_skipped_steps(k, index, counters)
            step = rate * rule.compute_step_scale(slots[MEAN_SQUARE, k], index, updates)
            # Before a weight's first gradient, normalise the step by the penalty's gradient.
            if max_lanes(-step) == 0.0:
                penalty_gradient = maximum(
                    abs(penalty.compute_min_subgradient(weight, 0.0, index)), 1e-280
                )
                step = where(step == 0.0, rate / penalty_gradient, step)
            slots[THETA, k][index] = _apply_skipped_steps(
                weight, step, skipped_count, penalty, index
            )
            self.mark_current(k, index, counters)

    def prepare_rows(
        self, rows: SparseRows, order: Array, start: int, stop: int, counters: Array
    ) -> None:
        for i in order[start:stop]:
            for position in rows.get_vector_positions(i):
                self.apply_deferred_penalty(rows.load_entry_vector(i, position)[0], counters)

    def begin_update(self, step_parameters: StepParameters, counters: Array) -> StepParameters:
        if counters[0].deferred_rate != step_parameters.rate * step_parameters.gradient_scale:
            self.flush_updates(counters)
            counters[0].deferred_rate = step_parameters.rate * step_parameters.gradient_scale
        return step_parameters

    def update_weight(
        self, k: int, index: SimdIndex, derivative: float, x: Real, step_parameters: StepParameters
    ) -> None:
        # A column may occur in several rows of a batch; update it once.
        if self.update_counts[k, index] < step_parameters.update_number:
            self.update_counts[k, index] = int(step_parameters.update_number)
            self.optimizer.slots[THETA, k][index] = self.optimizer.compute_updated_weight(
                k, index, derivative * x, step_parameters
            )

    def step_row(
        self,
        rows: SparseRows,
        i: int,
        k: int,
        derivative: float,
        step_parameters: StepParameters,
        near_row: int,
    ) -> None:
        for position in rows.get_vector_positions(i):
            index, x = rows.load_entry_vector(i, position)
            self.update_counts[k][index] = step_parameters.update_number
            self.optimizer.slots[THETA, k][index] = self.optimizer.compute_updated_weight(
                k, index, derivative * x, step_parameters
            )
        self.step_intercept(rows, k, derivative, step_parameters)

    def flush_updates(self, counters: Array) -> None:
        for j in range(0, self.update_counts.shape[1], LANES):
            self.apply_deferred_penalty(lane_slice(j), counters)


@record
class LazyL1Stepper(LazyStepper):
    """The plain rule with only an L1 penalty.

    Soft thresholds compose additively, so the current step's threshold is deferred too.
    """

    def apply_deferred_penalty(self, index: SimdIndex, counters: Array) -> None:
        theta, l1 = self.optimizer.slots[THETA], self.optimizer.penalty.l1  # type: ignore[attr-defined]
        updates, rate = counters[0].updates, counters[0].deferred_rate
        for k in range(theta.shape[0]):
            threshold = (updates - self.update_counts[k][index]) * rate * l1[index]
            theta[k][index] = soft_threshold(theta[k][index], threshold)
            self.update_counts[k][index] = updates

    def prepare_rows(
        self, rows: SparseRows, order: Array, start: int, stop: int, counters: Array
    ) -> None:
        for i in order[start:stop]:
            for position in rows.get_positions(i):
                self.apply_deferred_penalty(rows.indices[position], counters)

    def update_weight(
        self, k: int, index: SimdIndex, derivative: float, x: Real, step_parameters: StepParameters
    ) -> None:
        self.optimizer.slots[THETA, k][index] -= (
            step_parameters.rate * step_parameters.gradient_scale * derivative * x
        )

    step_row = DenseStepper.step_row
