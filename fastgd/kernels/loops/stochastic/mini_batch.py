"""Mini-batch descent: gradient accumulation over a batch of rows, then one update."""

from typing import NamedTuple

from fastgd.kernels.linalg.dense import add_scaled, clear_matrix
from fastgd.kernels.loops.passes import differentiate_lanes
from fastgd.kernels.loops.steppers import Stepper
from fastgd.kernels.loops.stochastic.samples import TrainingSamples, clip_derivative
from fastgd.kernels.model.outputs import BlockBuffers
from fastgd.kernels.model.update import GRADIENT, THETA, StepParameters
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, gather_vector, lane_slice
from fastgd.runtime.parallel_for import PartitionedRange, make_job, run_parallel
from fastgd.runtime.simd import LANES, Real, broadcast_scalar, sum_lanes


class BatchContext(NamedTuple):
    """The values shared by all rows of one mini-batch."""

    theta: Array
    weight_scale: float
    step: float  # The factor by which one row's gradient moves the weights.


@record
class MiniBatchStrategy(Record):
    """The update strategy of mini-batch descent: one update per `batch_size` rows."""

    step_scale: float
    batch_size: int
    uses_sum: bool

    def add_block(
        self,
        samples: TrainingSamples,
        batch: BatchContext,
        start: int,
        stop: int,
        buffers: Array,
        out: Array,
    ) -> Real:
        """Add the gradient of a block of rows to `out`, and return their losses."""
        rows = samples.rows
        order = samples.order
        outputs = samples.outputs
        targets = samples.targets
        inverse_mean_weight = samples.inverse_mean_weight
        squared_norms = samples.squared_norms
        inverse_max_step = samples.inverse_max_step
        theta, weight_scale, step = batch
        scratch, losses = BlockBuffers(buffers[0], buffers[1], buffers[2]), broadcast_scalar(0.0)
        for order_index in range(start + 64, min(stop + 64, order.size)):
            targets.prefetch_data(order[order_index])
        outputs.compute_scores(rows, order, start, stop, theta, scratch.scores)
        for vector_start in range(start, stop, LANES):
            index = lane_slice(vector_start - start)
            weight = inverse_mean_weight * targets.load_weights(order, vector_start, stop)
            for k in range(outputs.count_outputs()):
                scratch.scores[k][index] *= weight_scale
            losses += weight * differentiate_lanes(
                outputs, targets, order, start, vector_start, stop, scratch
            )
            for k in range(outputs.count_outputs()):
                derivative = scratch.derivatives[k][index]
                if squared_norms.size:
                    lipschitz = (
                        step * weight * gather_vector(squared_norms, order, vector_start, stop)
                    )
                    derivative = clip_derivative(
                        derivative, scratch.curvatures[k][index], lipschitz, inverse_max_step
                    )
                scratch.derivatives[k][index] = weight * derivative
        outputs.accumulate_gradient(rows, order, start, stop, scratch.derivatives, out)
        return losses

    def accumulate_gradient(
        self,
        samples: TrainingSamples,
        batch: BatchContext,
        start: int,
        stop: int,
        buffers: Array,
        out: Array,
    ) -> Real:
        """Apply `add_block` to `order[start:stop]` in blocks that fit `buffers`."""
        losses, block_size = broadcast_scalar(0.0), buffers.shape[2]
        for block_start in range(start, stop, block_size):
            losses += self.add_block(
                samples, batch, block_start, min(block_start + block_size, stop), buffers, out
            )
        return losses

    def compute_batch_gradient(
        self, samples: TrainingSamples, batch: BatchContext, start: int, stop: int, out: Array
    ) -> Real:
        return self.accumulate_gradient(samples, batch, start, stop, samples.buffers, out)

    def run_updates(
        self,
        samples: TrainingSamples,
        stepper: Stepper,
        counters: Array,
        start: int,
        stop: int,
        rate: float,
    ) -> float:
        """Take one update for each batch of `order[start:stop]`.

        Return the sum of weighted losses.
        """
        slots, losses = stepper.optimizer.slots, broadcast_scalar(0.0)
        for batch_start in range(start, stop, self.batch_size):
            batch_stop = min(batch_start + self.batch_size, stop)
            stepper.prepare_rows(samples.rows, samples.order, batch_start, batch_stop, counters)
            batch = BatchContext(
                slots[THETA],
                stepper.get_weight_scale(counters),
                rate * self.step_scale / self.batch_size,
            )
            losses += self.compute_batch_gradient(
                samples, batch, batch_start, batch_stop, slots[GRADIENT]
            )
            gradient_scale = (
                (batch_stop - batch_start) / samples.inverse_mean_weight if self.uses_sum else 1.0
            )
            # The automatic rate is scaled so that rows of a short last batch get the same step as
            # other rows.
            batch_rate = (
                rate * (batch_stop - batch_start) / self.batch_size
                if samples.squared_norms.size
                else rate
            )
            step_parameters = stepper.begin_update(
                StepParameters(batch_rate, gradient_scale, counters[0].updates + 1.0), counters
            )
            stepper.step_batch(
                samples.rows, samples.order, batch_start, batch_stop, step_parameters
            )
            counters[0].updates += 1
        return sum_lanes(losses)


@record
class ParallelBatchStrategy(MiniBatchStrategy):
    """A `MiniBatchStrategy` that splits each large batch between threads."""

    partitioning: PartitionedRange
    buffers: Array
    gradients: Array
    losses: Array

    def compute_batch_gradient(
        self, samples: TrainingSamples, batch: BatchContext, start: int, stop: int, out: Array
    ) -> Real:
        _accumulate_partitions(self, samples, batch, start, stop)
        losses = broadcast_scalar(0.0)
        for partition in range(self.partitioning.partition_count):
            losses += self.losses[partition][lane_slice(0)]
            for k in range(out.shape[0]):
                add_scaled(out[k], 1.0, self.gradients[partition, k])
        return losses


@inlined
def _accumulate_partition(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    strategy: ParallelBatchStrategy,
    samples: TrainingSamples,
    batch: BatchContext,
) -> None:
    buffers, gradient = strategy.buffers[worker_id], strategy.gradients[partition]
    clear_matrix(gradient)
    strategy.losses[partition][lane_slice(0)] = strategy.accumulate_gradient(
        samples, batch, begin, end, buffers, gradient
    )


@kernel
def _accumulate_partitions(
    strategy: ParallelBatchStrategy,
    samples: TrainingSamples,
    batch: BatchContext,
    start: int,
    stop: int,
) -> None:
    partitioning = PartitionedRange(
        strategy.partitioning.job_descriptor,
        strategy.partitioning.worker_count,
        start,
        stop,
        strategy.partitioning.partition_count,
    )
    run_parallel(partitioning, make_job(_accumulate_partition, (strategy, samples, batch)))
