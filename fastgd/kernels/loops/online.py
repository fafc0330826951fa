"""Online learning on one chunk: update the running moments and weights, and test for drift."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.linalg.dense import add_scaled, clear_matrix, copy_matrix
from fastgd.kernels.loops.passes import (
    RowTargets,
    add_moments,
    compute_squared_norms,
    differentiate_lanes,
)
from fastgd.kernels.loops.steppers import Stepper
from fastgd.kernels.loops.stochastic import EpochPlan, TrainingSamples, run_chunk
from fastgd.kernels.model.outputs import BlockBuffers, OutputModel
from fastgd.kernels.model.rows import MAX_ABS, SUM, SUM_SQUARES, RowReader, get_row_index
from fastgd.kernels.model.update import AVERAGE, MEAN_SQUARE, PREVIOUS, THETA, OptimizerState
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import (
    LANES,
    broadcast_scalar,
    make_prefix_mask,
    max_lanes,
    maximum,
    sqrt,
    sum_lanes,
    where,
)

# The rows of `OnlineContext.table`. Rows 0-3 receive a chunk's moments about ORIGIN. The penalty's
# four rows are stored twice: in original units and in standardised coordinates.
MEAN, VARIANCE, ORIGIN, CENTER, SCALE, ORIGINAL_PENALTY, SCALED_PENALTY = 4, 5, 6, 7, 8, 9, 13
TABLE_ROW_COUNT = 17
REPORTED = PREVIOUS  # Online learning has no other use for this slot.

UPDATE_MOMENTS, UPDATE_WEIGHTS = 1, 2  # Bit flags for the `stages` of `process_chunk`.
CHUNK_OK, X_OUT_OF_RANGE, Y_OUT_OF_RANGE = range(3)  # The status codes of `process_chunk`.
# After about this many updates, the automatic rate decays as a power of the update count.
_DECAY_UPDATES = 300
_DRIFT_THRESHOLD = 25.0  # A log-likelihood ratio that a stationary stream does not reach by chance.
_FORGETTING_FACTOR = 0.1  # The fraction of `age` that is retained after drift is detected.
_NOISE_ROWS = 500  # The approximate window of the noise estimate, in rows.

_FLAGS = [
    *("intercept", "centers", "scales", "sparse", "automatic", "averages", "detects_drift"),
    "shuffles",
    *("classifies", "log_link", "is_piecewise_linear", "is_nonsmooth", "normalizes", "accumulates"),
]
ONLINE_STATE_DTYPE = np.dtype(
    [
        *((name, np.int64) for name in ("columns", "seed", "rows", "chunks")),
        ("amplification", np.float64),
        ("largest_l2", np.float64),
        # The loss's Lipschitz constant, or 0 if it must be estimated.
        ("known_lipschitz", np.float64),
        ("weight", np.float64),
        ("chunk_weight", np.float64),
        ("y_weight", np.float64),  # Excludes the rows that a resumed model was trained on.
        ("y_mean", np.float64),
        ("y_variance", np.float64),
        ("length", np.float64),  # The mean squared norm of the standardised rows.
        ("lipschitz", np.float64),
        ("std", np.float64),
        ("auto_rate", np.float64),
        ("age", np.float64),  # The number of rows seen, reduced at each detected drift.
        ("noise", np.float64),  # The mean squared derivative over recent rows.
        ("cusum", np.float64),  # The CUSUM statistic of the drift test.
        ("loss", np.float64),  # The loss of the reported weights on the last chunk.
        *((name, np.bool_) for name in _FLAGS),
    ],
    align=True,
)


class OnlineContext(NamedTuple):
    state: Array  # One ONLINE_STATE_DTYPE record.
    table: Array
    outputs: OutputModel
    buffers: Array
    stepper: Stepper
    counters: Array


@inlined
def _merge_moments(
    table: Array,
    state: Any,
    moments: Array,
    weight: float,
    fraction: float,
    inverse_curvature: float,
) -> float:
    """Merge the `moments` of a chunk of total `weight`, which is `fraction` of all weight so far.

    `inverse_curvature` is 1 / the loss's curvature if the scale accounts for L2, and otherwise 0.
    Return the mean squared norm of the standardised rows. If `moments` overflowed, return NaN and
    change nothing.
    """
    column_count = state.columns
    centers = state.centers
    scales = state.scales
    tracks_mean = not state.sparse
    for j in range(column_count):
        if not moments[SUM_SQUARES, j] < 1e300:
            return math.nan
    squared_norm_sums = broadcast_scalar(0.0)
    for j in range(0, column_count, LANES):
        # The mask leaves the intercept's entries unchanged.
        index, is_feature = lane_slice(j), make_prefix_mask(column_count - j)
        offset = moments[SUM][index] * (1.0 / weight)
        chunk_variance = maximum(
            moments[SUM_SQUARES][index] * (1.0 / weight) - offset * offset, 0.0
        )
        mean_difference = table[ORIGIN][index] + offset - table[MEAN][index]
        variance = table[VARIANCE][index]
        variance += fraction * (
            chunk_variance - variance + (1.0 - fraction) * mean_difference * mean_difference
        )
        mean = table[MEAN][index] + fraction * mean_difference
        table[MEAN][index] = mean
        table[VARIANCE][index] = variance
        table[ORIGIN][index] = where(tracks_mean, mean, 0.0)
        table[CENTER][index] = where(is_feature, where(centers, mean, 0.0), table[CENTER][index])
        second_moment = variance + (0.0 if centers else 1.0) * mean * mean
        scale = broadcast_scalar(1.0)
        if scales:
            scale = where(
                second_moment > 0.0,
                1.0 / sqrt(second_moment + table[ORIGINAL_PENALTY][index] * inverse_curvature),
                0.0,
            )
        table[SCALE][index] = where(is_feature, scale, table[SCALE][index])
        table[SCALED_PENALTY][index] = table[ORIGINAL_PENALTY][index] * scale * scale
        table[SCALED_PENALTY + 1][index] = table[ORIGINAL_PENALTY + 1][index] * scale
        for side in range(2, 4):
            bound = where(scale > 0.0, table[ORIGINAL_PENALTY + side][index] / scale, 0.0)
            table[SCALED_PENALTY + side][index] = where(
                is_feature, bound, table[SCALED_PENALTY + side][index]
            )
        squared_norm_sums += second_moment * scale * scale
    return sum_lanes(squared_norm_sums)


@inlined
def _estimate_lipschitz(context: OnlineContext, mean: float, std: float) -> float:
    """Return the larger of the curvature and |derivative| / typical_step at a typical row."""
    state, buffers, outputs = context.state[0], context.buffers, context.outputs
    if state.known_lipschitz:
        return state.known_lipschitz
    z, y, typical_step = mean + std, mean, std
    if state.classifies:
        z, y, typical_step = 0.0, 1.0, 1.0
    elif state.log_link:
        z, typical_step = math.log(mean or 1.0), math.inf
    for k in range(outputs.count_outputs()):
        buffers[0, k, 0] = z
    outputs.differentiate_loss(BlockBuffers(buffers[0], buffers[1], buffers[2]), 0, y)
    return max(buffers[2, 0, 0], abs(buffers[1, 0, 0]) / typical_step) or 1.0


@inlined
def _update_statistics(
    context: OnlineContext, rows: RowReader, row_indices: Array, row_count: int, targets: RowTargets
) -> int:
    """Merge a chunk into the running moments of X and y, and return a status code."""
    state, table = context.state[0], context.table
    mean, variance, weight = state.y_mean, state.y_variance, 0.0
    for order_index in range(row_count):
        i = get_row_index(row_indices, order_index)
        sample_weight = targets.weight[i] if targets.weight.size else 1.0
        weight += sample_weight
        if not state.classifies:
            if abs(targets.y[i]) > 1e150:
                return Y_OUT_OF_RANGE
            fraction = sample_weight / (state.y_weight + weight)
            mean_difference = targets.y[i] - mean
            variance += fraction * ((1.0 - fraction) * mean_difference * mean_difference - variance)
            mean += fraction * mean_difference
    std = math.sqrt(variance) or abs(mean) or 1.0
    lipschitz = _estimate_lipschitz(context, mean, std)
    moments = table[: MAX_ABS if state.sparse else MEAN]
    clear_matrix(moments)
    add_moments(
        rows.with_origin(table[ORIGIN]),
        row_indices,
        targets,
        0,
        row_count,
        context.buffers[0, 0],
        moments,
    )
    fraction, inverse_curvature = weight / (state.weight + weight), state.automatic / lipschitz
    mean_squared_norm = _merge_moments(table, state, moments, weight, fraction, inverse_curvature)
    if math.isnan(mean_squared_norm):
        return X_OUT_OF_RANGE
    state.weight, state.y_weight = state.weight + weight, state.y_weight + weight
    state.chunk_weight, state.y_mean, state.y_variance, state.std = weight, mean, variance, std
    state.length, state.lipschitz = (mean_squared_norm + state.intercept) or 1.0, lipschitz
    return CHUNK_OK


@inlined
def _compute_auto_rate(state: Any, batch_size: int) -> float:
    age = 1.0 + state.age / batch_size / _DECAY_UPDATES
    if state.normalizes:
        typical_step = 1.0 if state.classifies or state.log_link else state.std
        return (
            typical_step
            / math.sqrt(state.length)
            * (1.0 if state.accumulates else 0.05 / math.sqrt(age))
        )
    max_curvature = state.lipschitz * (state.length / math.sqrt(batch_size) + state.scales)
    max_curvature += 0.0 if state.scales else state.largest_l2
    # With kinks or bounds, the gradient noise of a high rate causes bias, so decay faster.
    return 0.5 / (
        max_curvature * state.amplification * age ** (0.7 if state.is_nonsmooth else 0.25)
    )


@inlined
def _write_reported_weights(optimizer: OptimizerState, averages: bool) -> None:
    """Write the REPORTED weights, with the zeros of THETA and within the bounds.

    An average is never exactly zero, and may violate bounds whose scale has changed.
    """
    slots, penalty = optimizer.slots, optimizer.penalty
    for k in range(slots.shape[1]):
        for j in range(0, slots.shape[2], LANES):
            index = lane_slice(j)
            weight = slots[AVERAGE if averages else THETA, k][index]
            if penalty.has_prox():
                weight = penalty.apply_prox(
                    where(slots[THETA, k][index] == 0.0, 0.0, weight), 0.0, index
                )
            slots[REPORTED, k][index] = weight


@kernel
def _evaluate_chunk(
    samples: TrainingSamples, row_indices: Array, weights: Array
) -> tuple[float, float, float]:
    """Return the chunk's weighted sums of loss and squared derivative, and its largest loss."""
    rows = samples.rows
    outputs = samples.outputs
    targets = samples.targets
    buffers = samples.buffers
    scratch = BlockBuffers(buffers[0], buffers[1], buffers[2])
    block_size = buffers.shape[2]
    row_count = samples.order.size
    losses = squares = max_loss = broadcast_scalar(0.0)
    for start in range(0, row_count, block_size):
        stop = min(start + block_size, row_count)
        outputs.compute_scores(rows, row_indices, start, stop, weights, scratch.scores)
        for vector_start in range(start, stop, LANES):
            weight = samples.inverse_mean_weight * targets.load_weights(
                row_indices, vector_start, stop
            )
            loss = weight * differentiate_lanes(
                outputs, targets, row_indices, start, vector_start, stop, scratch
            )
            derivative = weight * scratch.derivatives[0][lane_slice(vector_start - start)]
            losses = losses + loss
            squares = squares + derivative * derivative
            max_loss = maximum(max_loss, loss)
    return sum_lanes(losses), sum_lanes(squares), max_lanes(max_loss)


@inlined
def _detect_drift(
    state: Any, row_count: int, excess_loss: float, squares: float, max_loss: float
) -> bool:
    """Apply Page's (1954) CUSUM test to the loss of the average minus the progressive loss.

    On a stationary stream the averaged weights are the better model. `excess_loss` divided by the
    dispersion is a log-likelihood ratio. The chunk's own noise is used if it is larger, so that one
    outlier cannot trigger the test.
    """
    state.noise += (
        row_count
        / max(min(state.rows, _NOISE_ROWS), row_count)
        * (squares / row_count - state.noise)
    )
    if state.classifies:
        dispersion = max(1.0, 0.25 * max_loss)
    else:
        dispersion = max(state.noise, squares / row_count) / state.lipschitz
    cusum = state.cusum + excess_loss / dispersion
    state.cusum = cusum if 0.0 < cusum <= _DRIFT_THRESHOLD else 0.0
    return cusum > _DRIFT_THRESHOLD


@inlined
def _reset_after_drift(context: OnlineContext) -> None:
    """Restart the average and raise the learning rate.

    Persistent drift triggers this repeatedly.
    """
    state, slots = context.state[0], context.stepper.optimizer.slots
    state.age *= _FORGETTING_FACTOR
    context.counters[0].averaged = 0
    copy_matrix(slots[THETA], slots[AVERAGE])
    for k in range(slots.shape[1] if state.accumulates else 0):
        add_scaled(slots[MEAN_SQUARE, k], _FORGETTING_FACTOR - 1.0, slots[MEAN_SQUARE, k])


@kernel
def process_chunk(
    context: OnlineContext,
    strategy: Any,
    rows: RowReader,
    targets: RowTargets,
    row_indices: Array,
    order: Array,
    squared_row_norms: Array,
    batch_size: int,
    block_size: int,
    rate: float,
    stages: int,
) -> int:
    """Run the selected `stages` on one chunk, and return a status code.

    `order` and `squared_row_norms` are scratch space. The model is unchanged unless the status is
    CHUNK_OK.
    """
    state, row_count = context.state[0], order.size
    if stages & UPDATE_MOMENTS:
        status = _update_statistics(context, rows, row_indices, row_count, targets)
        if status != CHUNK_OK:
            return status
    if stages & UPDATE_WEIGHTS:
        for order_index in range(row_count):
            order[order_index] = get_row_index(row_indices, order_index)
        clips_derivatives = state.automatic and not state.normalizes
        compute_squared_norms(
            rows, row_indices, 0, row_count if clips_derivatives else 0, squared_row_norms
        )
        inverse_max_step = (
            1.0 if state.log_link else 1.0 / state.std if state.is_piecewise_linear else 0.0
        )
        inverse_mean_weight = (state.rows + row_count) / state.weight
        squared_row_norms = squared_row_norms[: squared_row_norms.size if clips_derivatives else 0]
        samples = TrainingSamples(
            rows,
            order,
            context.outputs,
            targets,
            context.buffers,
            inverse_mean_weight,
            squared_row_norms,
            inverse_max_step,
        )
        seed = state.seed if state.shuffles else -1
        epoch_plan = EpochPlan(
            row_indices, seed, block_size, state.averages, 3.0 if state.automatic else 0.0
        )
        state.auto_rate = _compute_auto_rate(state, batch_size)
        rate = state.auto_rate if state.automatic else rate
        progressive_loss = run_chunk(
            strategy, samples, context.stepper, epoch_plan, context.counters, state.chunks, rate
        )
        state.rows = state.rows + row_count
        state.age = state.age + row_count
        state.chunks = state.chunks + 1
        optimizer, check_drift = context.stepper.optimizer, state.detects_drift
        while True:
            _write_reported_weights(optimizer, state.averages)
            losses, squares, max_loss = _evaluate_chunk(
                samples, row_indices, optimizer.slots[REPORTED]
            )
            if not (
                check_drift
                and _detect_drift(state, row_count, losses - progressive_loss, squares, max_loss)
            ):
                break
            _reset_after_drift(context)
            check_drift = False
        state.loss = losses / (inverse_mean_weight * state.chunk_weight)
    return CHUNK_OK
