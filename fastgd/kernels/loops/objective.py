"""The mean loss and its gradient in standardised coordinates, from the rows or from X'X."""

from typing import Any, Protocol

from fastgd.kernels.linalg.dense import add_scaled, clear_matrix, dot
from fastgd.kernels.loops.passes import (
    CURVATURE_SQUARES,
    DERIVATIVE_SQUARES,
    LOSS,
    OUTPUT_HESSIAN,
    RowTargets,
    differentiate_lanes,
)
from fastgd.kernels.model.outputs import BlockBuffers, OutputModel
from fastgd.kernels.model.penalties import Penalty, sum_penalty
from fastgd.kernels.model.rows import BlockRowReader
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.parallel_for import PartitionedRange, make_job, run_parallel
from fastgd.runtime.simd import LANES, broadcast_scalar, sum_lanes


class SmoothObjective(Protocol):
    def evaluate(self, theta: Array, gradient: Array) -> float:
        """Write the gradient of the mean loss at `theta` to `gradient`, and return that loss."""


@kernel
def to_weights(theta: Array, scale: Array, shift: Array, column_count: int, weights: Array) -> None:
    """Convert `theta` to `weights` on unscaled rows. `shift` centres sparse rows implicitly."""
    for k in range(theta.shape[0]):
        for j in range(0, scale.size, LANES):
            weights[k][lane_slice(j)] = theta[k][lane_slice(j)] * scale[lane_slice(j)]
        if shift.size:
            weights[k, column_count] -= dot(weights[k], shift)


@inlined
def _accumulate_gradient(
    partition: int, worker_id: int, begin: int, end: int, objective: RowObjective
) -> None:
    rows = objective.rows
    order = objective.order
    outputs = objective.outputs
    targets = objective.targets
    buffers = objective.buffers
    gradients = objective.gradients
    hessian_weights = objective.hessian_weights
    # With one buffer per partition, the rows' curvatures remain available after the pass.
    local_buffers = buffers[partition if buffers.shape[0] == gradients.shape[0] else worker_id]
    scratch = BlockBuffers(local_buffers[0], local_buffers[1], local_buffers[2])
    output_count, block_size = outputs.count_outputs(), local_buffers.shape[2]
    gradient, partition_sums = gradients[partition], objective.sums[partition]
    losses = derivative_squares = curvature_squares = curvatures = broadcast_scalar(0.0)
    for start in range(begin, end, block_size):
        stop = min(start + block_size, end)
        outputs.compute_scores(rows, order, start, stop, objective.weights, scratch.scores)
        for vector_start in range(start, stop, LANES):
            index = lane_slice(vector_start - start)
            weight = objective.weight_scale * targets.load_weights(order, vector_start, stop)
            losses += weight * differentiate_lanes(
                outputs, targets, order, start, vector_start, stop, scratch
            )
            for k in range(output_count):
                derivative, curvature = scratch.derivatives[k][index], scratch.curvatures[k][index]
                scratch.derivatives[k][index] = weight * derivative
                derivative_squares += weight * derivative * derivative
                curvature_squares += weight * curvature * curvature
                if output_count == 1:
                    curvatures += weight * curvature
                    if hessian_weights.size:
                        hessian_weights[lane_slice(vector_start)] = curvature
                else:
                    for other_k in range(k + 1):
                        hessian_entry = sum_lanes(
                            weight * outputs.get_hessian_entry(scratch, index, k, other_k)
                        )
                        partition_sums[OUTPUT_HESSIAN + k * output_count + other_k] += hessian_entry
        outputs.accumulate_gradient(rows, order, start, stop, scratch.derivatives, gradient)
    partition_sums[LOSS] += sum_lanes(losses)
    partition_sums[DERIVATIVE_SQUARES] += sum_lanes(derivative_squares)
    partition_sums[CURVATURE_SQUARES] += sum_lanes(curvature_squares)
    partition_sums[OUTPUT_HESSIAN] += sum_lanes(curvatures)


@kernel
def run_gradient_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Accumulate each partition's weighted loss and gradient in one pass over X."""
    run_parallel(partitioning, make_job(_accumulate_gradient, arguments))


@kernel
def finalize_gram(
    gram: Array, both_triangles: bool, shift: Array, scale: Array, column_count: int, scratch: Array
) -> None:
    """Symmetrise `gram` and centre it by `shift`. `scratch` has two rows.

    Dense rows accumulate products in the upper triangle, and sparse rows in `both_triangles`.
    """
    for column in range(0, scale.size, LANES):
        for i in range(column, scale.size):
            for j in range(column, min(column + LANES, i)):
                gram[i, j] = gram[j, i] = gram[j, i] + (gram[i, j] if both_triangles else 0.0)
    means, sums = scratch[0], scratch[1]
    for j in range(shift.size):
        means[j] = shift[j] * scale[j]
        sums[j] = gram[column_count, j] - 0.5 * gram[column_count, column_count] * means[j]
    for i in range(shift.size):
        for j in range(0, shift.size, LANES):
            gram[i][lane_slice(j)] -= (
                means[i] * sums[lane_slice(j)] + sums[i] * means[lane_slice(j)]
            )


@kernel
def evaluate_penalty(penalty: Penalty, theta: Array) -> float:
    return sum_penalty(penalty, theta)


@record
class RowObjective(Record):
    """The mean loss and its gradient, evaluated by a pass over in-memory rows."""

    partitioning: PartitionedRange
    buffers: Array
    rows: BlockRowReader
    order: Array
    outputs: OutputModel
    targets: RowTargets
    # Scales the sample weights to about 1, so that products do not underflow or overflow.
    weight_scale: float
    weights: Array
    hessian_weights: Array  # If not empty, receives each row's curvature. Single output only.
    gradients: Array
    sums: Array
    scale: Array
    shift: Array
    columns: int
    inverse_total_weight: float

    def evaluate(self, theta: Array, gradient: Array) -> float:
        to_weights(theta, self.scale, self.shift, self.columns, self.weights)
        clear_matrix(self.sums)
        run_gradient_pass(self.partitioning, (self,))
        return reduce_partitions(self, gradient)


@kernel
def reduce_partitions(objective: RowObjective, gradient: Array) -> float:
    """Sum the partitions of a gradient pass in order, and return the mean loss.

    `gradient` is converted to standardised coordinates. Row 0 of `sums` receives the means, and
    `gradients` is reset to zero.
    """
    gradients = objective.gradients
    sums = objective.sums
    inverse_total_weight = objective.inverse_total_weight
    scale, shift, column_count = objective.scale, objective.shift, objective.columns
    for k in range(gradient.shape[0]):
        for j in range(0, scale.size, LANES):
            partition_total = broadcast_scalar(0.0)
            for partition in range(gradients.shape[0]):
                partition_total += gradients[partition, k][lane_slice(j)]
                gradients[partition, k][lane_slice(j)] = 0.0
            gradient[k][lane_slice(j)] = inverse_total_weight * partition_total
        if shift.size:
            add_scaled(gradient[k], -gradient[k, column_count], shift)
        for j in range(0, scale.size, LANES):
            gradient[k][lane_slice(j)] *= scale[lane_slice(j)]
    for entry in range(sums.shape[1]):
        for partition in range(1, sums.shape[0]):
            sums[0, entry] += sums[partition, entry]
        sums[0, entry] *= inverse_total_weight
    return sums[0, LOSS]


@record
class GramObjective(Record):
    """Least squares as its exact quadratic expansion about `anchor`.

    The cost of an evaluation is independent of the row count.
    """

    gram: Array  # The rows of the unpadded coordinates, rounded up to an even count.
    anchor: Array
    anchor_gradient: Array
    anchor_loss: float

    def evaluate(self, theta: Array, gradient: Array) -> float:
        point, gradient_row = theta[0], gradient[0]
        change = broadcast_scalar(0.0)
        for j in range(0, point.size, LANES):
            index = lane_slice(j)
            even = odd = broadcast_scalar(0.0)
            for i in range(1, self.gram.shape[0], 2):
                even += (point[i - 1] - self.anchor[i - 1]) * self.gram[i - 1][index]
                odd += (point[i] - self.anchor[i]) * self.gram[i][index]
            gradient_row[index] = new_gradient = self.anchor_gradient[index] + even + odd
            change += (point[index] - self.anchor[index]) * (
                self.anchor_gradient[index] + new_gradient
            )
        return max(self.anchor_loss + 0.5 * sum_lanes(change), 0.0)


@kernel
def compute_value_and_gradient(objective: Any, theta: Array, gradient: Array) -> float:
    return objective.evaluate(theta, gradient)
