"""The dispersion, log-likelihood and deviance of a fitted linear model."""

import math
from functools import partial

import numpy as np

from fastgd.glm.inference.information import RowSums, compute_scores
from fastgd.glm.inference.row_slices import average_slices
from fastgd.glm.objective import GLMObjective
from fastgd.kernels.loops.passes import LOSS
from fastgd.runtime.memory import Array


def _average_pearson(theta: Array, objective: GLMObjective) -> Array:
    data, loss = objective.dataset, objective.task.loss
    mean = loss.compute_mean(compute_scores(theta, objective))
    squares = (data.select_rows(data.targets.y) - mean) ** 2
    return np.array(
        data.compute_mean(np.where(squares > 0, squares / loss.compute_variance(mean), 0.0))
    )


def _average_derivatives(row_sums: RowSums, objective: GLMObjective) -> Array:
    data = objective.dataset
    curvatures = row_sums.compute_curvatures(objective) / row_sums.weighting.get_precisions(data)
    return np.array(
        [
            data.compute_mean(row_sums.compute_derivatives(objective)[0] ** 2),
            data.compute_mean(curvatures),
        ]
    )


def estimate_dispersion(
    objective: GLMObjective,
    row_sums: RowSums,
    observation_count: float,
    parameter_count: float,
) -> float:
    """Return Pearson's estimate, or without a likelihood, squared derivatives over curvatures.

    That ratio is 1 for a likelihood. Unlike a mean of ratios, it allows rows without curvature.
    """
    if observation_count <= parameter_count:
        return math.inf
    if objective.task.loss.likelihood:
        mean = average_slices(objective, partial(_average_pearson, row_sums.theta))
        total = float(mean * objective.data.total_weight)
    else:
        squares, curvature = average_slices(objective, partial(_average_derivatives, row_sums))
        total = observation_count * squares / curvature if curvature > 0 else math.inf
    return float(total / (observation_count - parameter_count))


def _average_normalizer(dispersion: float, objective: GLMObjective) -> Array:
    data = objective.dataset
    y, weights = data.select_rows(data.targets.y), data.get_sample_weights()
    normalizers = objective.task.loss.compute_log_normalizer(y, weights, dispersion)
    return np.array(data.compute_mean(normalizers))


def compute_likelihood_statistics(
    objective: GLMObjective,
    theta: Array,
    dispersion: float,
    parameter_count: float,
    *,
    has_likelihood: bool,
) -> dict[str, float]:
    """Return the deviance; and the log-likelihood and AIC, if the weights leave a likelihood."""
    total_weight, mean_loss = objective.data.total_weight, objective.evaluate(theta).row_means[LOSS]
    statistics = {"deviance": 2 * total_weight * (mean_loss - objective.task.loss_lower_bound)}
    if has_likelihood:
        dispersion = objective.task.loss.get_likelihood_dispersion(mean_loss, dispersion)
        normalizer = average_slices(objective, partial(_average_normalizer, dispersion))
        log_likelihood = total_weight * (normalizer - mean_loss / dispersion)
        statistics |= {
            "log_likelihood": log_likelihood,
            "aic": 2 * (parameter_count - log_likelihood),
        }
    return statistics
