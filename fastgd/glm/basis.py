"""Standardised coordinates: theta holds the coefficients of (x - center - shift) * scale.

Kernels subtract `center` from each entry. That is not possible for a sparse column with implicit
zeros, so full passes account for its mean, the `shift`, in the intercept.
"""

from typing import Literal, NamedTuple

import numpy as np

from fastgd import costs
from fastgd.data.row_passes import allocate_pass_buffer
from fastgd.glm.task import GLMTask
from fastgd.runtime.memory import Array

NO_SHIFT = np.empty(0)


class Basis(NamedTuple):
    """The affine map from the original columns to standardised columns."""

    center: Array
    shift: Array
    scale: Array  # Zero for an uninformative column.


def _allocate_basis(task: GLMTask) -> Basis:
    """Return a zero basis in which only the intercept column is set."""
    center = allocate_pass_buffer(task.data, task.data.width)
    scale = allocate_pass_buffer(task.data, task.data.width)
    if task.intercept:
        center[task.data.column_count], scale[task.data.column_count] = -1.0, 1.0
    return Basis(center, NO_SHIFT, scale)


def make_identity_basis(task: GLMTask) -> Basis:
    """Return the basis that leaves the columns in their original units."""
    basis = _allocate_basis(task)
    basis.scale[: task.data.column_count] = 1.0
    return basis


def make_standardized_basis(
    task: GLMTask, *, per_sample: bool, curvature: float | Literal["textbook"]
) -> Basis:
    """Return a basis that scales the columns, and centres them if there is an intercept.

    With `curvature="textbook"`, columns are divided by their standard deviation. With the loss's
    `curvature` as a number, the scale equalises the diagonal of the Hessian, L2 included. With
    `per_sample`, the basis has no `shift`, which per-sample solvers cannot apply.
    """
    center, shift, scale = _allocate_basis(task)
    column_count = task.data.column_count
    mean = task.statistics.mean
    std = task.statistics.std
    fully_stored = task.statistics.fully_stored
    residual_mean: Array | None = mean  # The mean of each column after centring.
    if task.intercept and fully_stored is None:
        center[:column_count], residual_mean = mean, None
    elif task.intercept and fully_stored is not None:
        # Centring directly costs a lookup per entry, so use it only where `shift` would cause
        # severe cancellation.
        center_directly = (
            fully_stored
            if per_sample or task.data.entry_count < costs.TINY_ENTRIES
            else fully_stored & (np.abs(mean) > 100 * std)
        )
        center[:column_count] = np.where(center_directly, mean, 0.0)
        residual_mean = mean - center[:column_count]
        if not per_sample:
            shift = np.zeros_like(center)
            shift[:column_count], residual_mean = residual_mean, None
    if residual_mean is None:
        magnitude = std
    elif curvature == "textbook":
        magnitude = np.where(std > 0, std, np.abs(residual_mean))
    else:
        magnitude = np.hypot(std, residual_mean)
    is_informative = magnitude > 0
    if curvature != "textbook" and task.penalties.has_l2:
        magnitude = np.hypot(magnitude, np.sqrt(task.penalties.l2 / curvature))
    np.divide(1.0, magnitude, out=scale[:column_count], where=is_informative)
    return Basis(center, shift, scale)
