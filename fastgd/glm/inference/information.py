"""Sums over the rows that a covariance is made from. A softmax's first class is held at zero."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri

from fastgd.glm.inference.inverse_factor import add_submatrix
from fastgd.glm.inference.observations import Weighting
from fastgd.glm.inference.row_slices import average_slices
from fastgd.glm.objective import GLMObjective
from fastgd.kernels.model.losses import Kink
from fastgd.runtime.memory import Array

_MAX_SAMPLED_ROWS = 20_000
_NORMAL_INTERQUARTILE_RANGE = 1.349
_DIFFERENCE_STEP = 1e-4  # Relative to the residuals' standard deviation.


def compute_scores(theta: Array, objective: GLMObjective) -> Array:
    """Return each row's score, including its offset, for a model with one output."""
    data = objective.dataset
    scores = objective.design.compute_scores(theta)[0, : data.row_count]
    offset = data.targets.offset
    return scores + data.select_rows(offset[0]) if offset.size else scores


def _compute_residuals(theta: Array, objective: GLMObjective) -> Array:
    return compute_scores(theta, objective) - objective.dataset.select_rows(
        objective.dataset.targets.y
    )


def _estimate_residual_std(objective: GLMObjective, theta: Array, weighting: Weighting) -> float:
    """Estimate it from the residuals' quartiles, with each row repeated by its frequency."""

    def collect_residuals(part: GLMObjective) -> Array:
        return np.array([_compute_residuals(theta, part), weighting.get_frequencies(part.dataset)])

    sample = objective.with_data(objective.data.sample_rows(_MAX_SAMPLED_ROWS))
    residuals, frequencies = sample.reduce(collect_residuals, lambda *pair: np.hstack(pair))
    order = np.argsort(residuals)
    ends = np.cumsum(frequencies[order] / min(frequencies.mean(), 1.0))
    positions = (ends[-1] - 1) * np.array([0.25, 0.75])
    indices = np.searchsorted(ends[:-1], [np.floor(positions), np.ceil(positions)], "right")
    below, above = residuals[order[indices]]
    low, high = below + (positions % 1) * (above - below)
    return float(high - low) / _NORMAL_INTERQUARTILE_RANGE


def _compute_bandwidth(kink: Kink, observation_count: float) -> float:
    """Return Hall and Sheather's (1988) bandwidth, in standard deviations of normal residuals."""
    quantile, z = kink.quantile, ndtri(kink.quantile)
    density = math.exp(-z * z / 2) / math.sqrt(math.tau)
    fraction = (5.76 * density**2 / (2 * z * z + 1) / observation_count) ** (1 / 3)
    fraction = min(fraction, 0.9 * min(quantile, 1 - quantile))
    return float(ndtri(quantile + fraction) - ndtri(quantile - fraction)) / 2


def _compute_observed_curvatures(theta: Array, objective: GLMObjective) -> Array:
    return objective.compute_derivatives(theta).curvatures[0, : objective.data.row_count]


def _compute_expected_curvatures(theta: Array, objective: GLMObjective) -> Array:
    return objective.task.loss.compute_information(compute_scores(theta, objective))


def _compute_secant_curvatures(step: float, theta: Array, objective: GLMObjective) -> Array:
    """Central differences of the derivative, which measure a kink of any size at any score."""
    data, scores = objective.dataset, objective.design.compute_scores(theta)
    low, high = (
        data.compute_derivatives(objective.task.outputs, scores + shift).derivatives[
            0, : data.row_count
        ]
        for shift in (-step, step)
    )
    return (high - low) / (2 * step)


def _compute_widened_curvatures(
    kink: Kink, bandwidth: float, theta: Array, objective: GLMObjective
) -> Array:
    """Spread the unit curvature of a rounded kink over the bandwidth."""
    is_inside = np.abs(_compute_residuals(theta, objective)) <= bandwidth
    return np.where(is_inside, kink.half_width / bandwidth, 0.0)


def select_curvatures(
    objective: GLMObjective, theta: Array, weighting: Weighting, *, is_expected: bool
) -> Callable[[GLMObjective], Array]:
    """Return the function that gives each row's curvature, for a model with one output."""
    loss = objective.task.loss
    if is_expected and loss.likelihood:
        return partial(_compute_expected_curvatures, theta)
    if kink := loss.get_kink():
        bandwidth = _compute_bandwidth(kink, weighting.count_observations(objective.task))
        bandwidth *= _estimate_residual_std(objective, theta, weighting)
        if bandwidth > kink.half_width > 0:
            return partial(_compute_widened_curvatures, kink, bandwidth, theta)
        if bandwidth > kink.half_width:
            return partial(_compute_secant_curvatures, bandwidth, theta)
    elif not loss.convex:  # The kernels clamp a negative curvature to zero.
        step = _DIFFERENCE_STEP * _estimate_residual_std(objective, theta, weighting)
        if step > 0:
            return partial(_compute_secant_curvatures, step, theta)
    return partial(_compute_observed_curvatures, theta)


def _project_slice(
    compute_factors: Callable[[GLMObjective], Array], directions: Array, objective: GLMObjective
) -> Array:
    data = objective.dataset
    scores = objective.design.compute_scores(directions)[:, : data.row_count]
    scaled = scores * compute_factors(objective)
    return np.hstack(
        [objective.design.compute_mean_row(scaled), (scaled * data.normalized_weights) @ scores.T]
    )


def project_rows(
    objective: GLMObjective,
    mask: Array,
    compute_factors: Callable[[GLMObjective], Array],
    rows: Array,
) -> tuple[Array, Array]:
    """Return V M and V M V' for V = `rows`, where M is the mean of factor * x x' on `mask`."""
    width, indices = objective.shape[1], np.flatnonzero(mask)
    directions = np.zeros((len(rows), width))
    directions[:, indices] = rows
    project = partial(_project_slice, compute_factors, directions)
    means = average_slices(objective, project, len(rows))
    return means[:, indices], means[:, width:]


class RowSums(NamedTuple):
    """Each method takes an objective whose rows are in memory."""

    theta: Array
    mask: Array  # Which of [w1, ..., wd, b] are estimated, in every class.
    compute_curvatures: Callable[[GLMObjective], Array]
    weighting: Weighting

    @property
    def contrast_count(self) -> int:
        return max(len(self.theta) - 1, 1)

    def compute_derivatives(self, objective: GLMObjective) -> Array:
        """Return the loss derivatives, with shape contrasts x rows."""
        derivatives = objective.compute_derivatives(self.theta).derivatives
        return derivatives[-self.contrast_count :, : objective.data.row_count]

    def _compute_gram_blocks(
        self, objective: GLMObjective, compute_factors: Callable[[int, int], Array]
    ) -> Array:
        """The mean of compute_factors(k, other) * x x', for each pair of contrasts."""
        indices, count = np.flatnonzero(self.mask), self.contrast_count
        blocks = np.zeros((count, indices.size, count, indices.size))
        for k in range(count):
            for other in range(k + 1):
                factors = compute_factors(k, other)
                for sign in 1, -1:
                    if (sign * factors > 0).any():
                        gram = objective.design.compute_gram(np.maximum(sign * factors, 0.0))
                        add_submatrix(blocks[k, :, other], sign, gram, indices)
                if other < k:
                    blocks[other, :, k] = blocks[k, :, other]
        return blocks.reshape(count * indices.size, count * indices.size)

    def compute_hessian(self, objective: GLMObjective) -> Array:
        if len(self.theta) == 1:
            return self._compute_gram_blocks(
                objective, lambda *_: self.compute_curvatures(objective)
            )
        probabilities = objective.compute_derivatives(self.theta).scores[
            1:, : objective.data.row_count
        ]
        return self._compute_gram_blocks(
            objective,
            lambda k, other: probabilities[k] * (float(k == other) - probabilities[other]),
        )

    def compute_squared_derivatives(self, objective: GLMObjective) -> Array:
        """For one output: each row's factor in `compute_gradient_products`."""
        precisions = self.weighting.get_precisions(objective.dataset)
        return self.compute_derivatives(objective)[0] ** 2 * precisions

    def compute_gradient_products(self, objective: GLMObjective) -> Array:
        """The weighted mean of precision * g g', for each row's gradient g."""
        derivatives = self.compute_derivatives(objective)
        precisions = self.weighting.get_precisions(objective.dataset)
        return self._compute_gram_blocks(
            objective, lambda k, other: derivatives[k] * derivatives[other] * precisions
        )
