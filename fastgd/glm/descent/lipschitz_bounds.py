"""Lipschitz constants of the full gradient and of single rows, for choosing learning rates."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from fastgd.data.arrays import as_read_only
from fastgd.data.dataset import Dataset
from fastgd.data.targets import NO_OFFSET
from fastgd.glm.objective import GLMObjective
from fastgd.kernels.linalg.dense import compute_inner_product
from fastgd.kernels.model.losses import Squared
from fastgd.runtime.memory import Array


def _zero_targets(data: Dataset) -> Dataset:
    zeros = as_read_only(np.zeros(data.matrix.row_count))
    return data.with_targets(data.targets._replace(y=zeros, offset=NO_OFFSET))


def estimate_max_eigenvalue(objective: GLMObjective, iteration_count: int) -> float:
    """Estimate the largest eigenvalue of the standardised X'X / n by power iteration.

    Each product is computed as the least-squares gradient with y = 0.
    """
    data = objective.data.map_chunks(_zero_targets)
    least_squares = GLMObjective(
        replace(objective.task, data=data, loss=Squared(), output_count=1), objective.design.basis
    )
    x = np.sqrt(objective.design.mean_squares) * (1.5 + np.sin(np.arange(objective.shape[1])))
    x = x[None]
    for _ in range(iteration_count):
        if not (max_entry := np.abs(x).max()) > 0:
            break
        x = x / max_entry
        x = least_squares.evaluate(x / math.sqrt(compute_inner_product(x, x))).gradient
    max_entry = np.abs(x).max()
    return max(
        max_entry * math.sqrt(compute_inner_product(x / max_entry, x / max_entry))
        if max_entry
        else 0.0,
        objective.design.mean_squares.max(),
    )


def _compute_max_curvature(thetas: tuple[Array, ...], objective: GLMObjective) -> float:
    row_count = objective.data.row_count
    hessian_weights = (
        objective.compute_derivatives(theta).curvatures[0, :row_count].max() for theta in thetas
    )
    return float(
        max(*hessian_weights, objective.dataset.targets.y.max() * objective.task.loss.log_link)
    )


def estimate_max_curvature(objective: GLMObjective) -> float:
    """Estimate the loss's maximum curvature between zero weights and the optimum."""
    if objective.task.loss.classifies:
        return 2.0
    starts = np.zeros(objective.shape), objective.make_constant_model()
    return float(objective.reduce(partial(_compute_max_curvature, starts), max)) or 1.0


def compute_max_row_norm(objective: GLMObjective) -> float:
    """Return the maximum over the rows of squared norm times sample weight."""
    norms = objective.dataset.select_rows(objective.design.compute_squared_row_norms())
    sample_weight = objective.dataset.weight
    return float((norms if sample_weight is None else norms * sample_weight).max())
