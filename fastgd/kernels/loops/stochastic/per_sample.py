"""The per-sample update of stochastic gradient descent."""

from fastgd.kernels.loops.steppers import Stepper
from fastgd.kernels.loops.stochastic.samples import TrainingSamples, clip_derivative
from fastgd.kernels.model.outputs import BlockBuffers
from fastgd.kernels.model.rows import DenseRows
from fastgd.kernels.model.update import THETA, StepParameters
from fastgd.runtime.jit import Record, inlined, record
from fastgd.runtime.memory import Array, prefetch
from fastgd.runtime.simd import Real, SimdIndex, broadcast_scalar, maximum, sum_lanes


@inlined
def _compute_row_derivatives(
    samples: TrainingSamples, i: int, far_row: int, effective_rate: float
) -> float:
    """Convert the scores of row `i` in `buffers[0]` to weighted derivatives in `buffers[1]`.

    Return the row's weighted loss. Also prefetch the targets of `far_row`.
    """
    outputs, targets, buffers = samples.outputs, samples.targets, samples.buffers
    inverse_mean_weight = samples.inverse_mean_weight
    squared_norms = samples.squared_norms
    inverse_max_step = samples.inverse_max_step
    scratch = BlockBuffers(buffers[0], buffers[1], buffers[2])
    targets.prefetch_data(far_row)
    if targets.offset.size:
        for k in range(outputs.count_outputs()):
            scratch.scores[k, 0] += targets.offset[k, i]
    loss = outputs.differentiate_loss(scratch, 0, targets.y[i])
    if not (targets.weight.size or squared_norms.size):
        return loss
    prefetch(squared_norms, far_row, 0)
    weight = inverse_mean_weight * targets.weight[i] if targets.weight.size else 1.0
    lipschitz = effective_rate * weight * squared_norms[i] if squared_norms.size else 0.0
    for k in range(outputs.count_outputs()):
        derivative, curvature = scratch.derivatives[k, 0], scratch.curvatures[k, 0]
        # Rarely true, so the branch is well predicted.
        if lipschitz * maximum(curvature, abs(derivative) * inverse_max_step) > 1.0:
            derivative = clip_derivative(derivative, curvature, lipschitz, inverse_max_step)
        scratch.derivatives[k, 0] = weight * derivative
    return weight * loss


@record
class PerSampleStrategy(Record):
    """The update strategy of stochastic gradient descent: one update per row."""

    step_scale: float  # The rule's factor on the learning rate under a constant gradient.

    def run_updates(
        self,
        samples: TrainingSamples,
        stepper: Stepper,
        counters: Array,
        start: int,
        stop: int,
        rate: float,
    ) -> float:
        """Take one update for each row of `order[start:stop]`.

        Return the sum of weighted losses.
        """
        rows, order, theta = samples.rows, samples.order, stepper.optimizer.slots[THETA]
        scores, derivatives = samples.buffers[0], samples.buffers[1]
        prefetch_distance, last_index, losses = rows.get_prefetch_distance(), order.size - 1, 0.0
        for order_index in range(start, stop):
            i = order[order_index]
            near_row = order[min(order_index + prefetch_distance, last_index)]
            far_row = order[min(order_index + 2 * prefetch_distance + 8, last_index)]
            stepper.prepare_rows(rows, order, order_index, order_index + 1, counters)
            for k in range(samples.outputs.count_outputs()):
                scores[k, 0] = stepper.get_weight_scale(counters) * rows.dot_and_prefetch(
                    i, theta[k], near_row, far_row, False
                )
            losses += _compute_row_derivatives(samples, i, far_row, rate * self.step_scale)
            step_parameters = stepper.begin_update(
                StepParameters(rate, 1.0, counters[0].updates + 1.0), counters
            )
            for k in range(samples.outputs.count_outputs()):
                stepper.step_row(rows, i, k, derivatives[k, 0], step_parameters, near_row)
            counters[0].updates += 1
        return losses


@inlined
def _apply_weight_decay(x: Real, rate: float, l2: Array | None, index: SimdIndex) -> Real:
    return x if l2 is None else x - x * (rate * l2[index])


@record
class PipelinedStrategy(Record):
    """Per-sample updates for the plain rule, dense rows and one output, at a third of the latency.

    A plain step is linear, so the next row's score is its product with the weights from before the
    current step, minus one correction term. Both dot products start before the derivative is known.
    """

    row_buffers: Array  # The two standardised rows in the pipeline.
    l2: Array | None

    def run_updates(
        self,
        samples: TrainingSamples,
        stepper: Stepper,
        counters: Array,
        start: int,
        stop: int,
        rate: float,
    ) -> float:
        rows: DenseRows = samples.rows  # type: ignore[assignment]
        order, theta = samples.order, stepper.optimizer.slots[THETA, 0]
        prefetch_distance, last_index = rows.get_prefetch_distance() + 2, order.size - 1
        losses = score = uncorrected = overlap = 0.0
        row, next_row = self.row_buffers[0], self.row_buffers[1]
        for order_index in range(start - 2, stop):  # Two iterations at rate zero fill the pipeline.
            current_rate = rate * (order_index >= start)
            next_rate = rate * (order_index + 1 >= start)
            incoming_row = order[min(order_index + 2, last_index)]
            near_row = order[min(order_index + prefetch_distance, last_index)]
            scaled_derivative = 0.0
            if order_index >= start:
                samples.buffers[0, 0, 0] = score
                losses += _compute_row_derivatives(samples, order[order_index], near_row, rate)
                scaled_derivative = rate * samples.buffers[1, 0, 0]
            score = uncorrected - scaled_derivative * overlap
            products = overlaps = broadcast_scalar(0.0)
            for j in rows.get_positions(incoming_row):
                prefetch(rows.X, near_row, j)
                index, x = rows.load_entry(incoming_row, j)
                weights = (
                    _apply_weight_decay(theta[index], current_rate, self.l2, index)
                    - scaled_derivative * row[index]
                )
                theta[index], row[index] = weights, x
                products += _apply_weight_decay(x, next_rate, self.l2, index) * weights
                overlaps += x * next_row[index]
            prefetch(rows.X, near_row, rows.X.shape[1] - 1)
            uncorrected, overlap = sum_lanes(products), sum_lanes(overlaps)
            row, next_row = next_row, row
        counters[0].updates += stop - start
        return losses
