"""The optimiser state, and the in-place simultaneous update through a temporary buffer."""

from typing import NamedTuple

from fastgd.kernels.model.penalties import Penalty
from fastgd.kernels.model.rules import Rule
from fastgd.runtime.jit import Record, inlined, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, Real, SimdIndex

# Indices into `OptimizerState.slots`: the weights, the rule's two moments, and scratch buffers.
THETA, MEAN, MEAN_SQUARE, TEMP, GRADIENT, PREVIOUS, PREVIOUS_GRADIENT, AVERAGE = range(8)
SLOT_COUNT = 8


class StepParameters(NamedTuple):
    rate: float
    # 1 for the mean reduction; the batch's total sample weight for the sum reduction.
    gradient_scale: float
    update_number: float  # Starts at 1.


@record
class OptimizerState(Record):
    """The weights and their buffers, with the update rule and the penalty.

    `slots` has shape SLOT_COUNT x outputs x padded columns; one array is cheaper to pass than
    eight.
    """

    slots: Array
    rule: Rule
    penalty: Penalty

    def compute_updated_weight(
        self, k: int, index: SimdIndex, gradient: Real, step_parameters: StepParameters
    ) -> Real:
        """Return the next value of theta[k, index], given the mean loss `gradient` there."""
        weight, mean_square = self.slots[THETA, k][index], self.slots[MEAN_SQUARE, k]
        gradient = step_parameters.gradient_scale * self.penalty.add_l2_gradient(
            gradient, weight, index
        )
        direction = self.rule.compute_direction(
            gradient, self.slots[MEAN, k], mean_square, index, step_parameters.update_number
        )
        step = step_parameters.rate * self.rule.compute_step_scale(
            mean_square, index, step_parameters.update_number
        )
        return self.penalty.apply_prox(
            weight - step * direction, step * step_parameters.gradient_scale, index
        )


@inlined
def update_simultaneously(
    optimizer: OptimizerState, gradient_factor: float, step_parameters: StepParameters
) -> None:
    """Step along `gradient_factor` * GRADIENT, computing all new weights before storing any."""
    slots = optimizer.slots
    for k in range(slots.shape[1]):
        for j in range(0, slots.shape[2], LANES):
            index = lane_slice(j)
            slots[TEMP, k][index] = optimizer.compute_updated_weight(
                k, index, gradient_factor * slots[GRADIENT, k][index], step_parameters
            )
    for k in range(slots.shape[1]):
        for j in range(0, slots.shape[2], LANES):
            slots[THETA, k][lane_slice(j)] = slots[TEMP, k][lane_slice(j)]
