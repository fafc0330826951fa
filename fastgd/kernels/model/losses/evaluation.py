"""Kernels that evaluate a loss on arrays of scores."""

from fastgd.kernels.model.losses.base import CompiledLoss
from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, broadcast_scalar, sum_lanes, where


@kernel
def tabulate_terms(loss: CompiledLoss, z: Array, y: Array, out: Array) -> None:
    """Write the value, derivative and curvature at each (z, y) to the three rows of `out`."""
    for i in range(z.size):
        out[0, i], out[1, i], out[2, i] = loss.compute_terms(z[i], y[i])


@kernel
def add_losses(
    loss: CompiledLoss, scores: Array, y: Array, sample_weights: Array, out: Array
) -> None:
    """Add the weighted sum of losses for each row of `scores` to `out`. All inputs are padded."""
    for k in range(scores.shape[0]):
        losses = broadcast_scalar(0.0)
        for i in range(0, y.size, LANES):
            index = lane_slice(i)
            losses += where(
                sample_weights[index] > 0.0,
                sample_weights[index] * loss.compute_terms(scores[k][index], y[index])[0],
                0.0,
            )
        out[k] += sum_lanes(losses)
