"""Explaining a loss that is not finite: the line at which it overflows, and the remedy."""

import math
from collections.abc import Iterable

import numpy as np

from fastgd.compiler.frontend.errors import locate_error
from fastgd.compiler.programs.step_settings import UNDEFINED_LOSS
from fastgd.data.batches import BlockSource
from fastgd.runtime.memory import Array
from fastgd.training.batch_loss import BatchLoss, get_evaluation_context
from fastgd.training.loss_audit import audit_loss


def find_floating_point_error(loss: BatchLoss, rows: BlockSource, theta: Array) -> str | None:
    """Return NumPy's error and its line, if the loss is not finite on some batch."""
    values = loss.split_buffer(theta)
    batch = audit_loss(loss, rows, theta, values).highest[0]
    if math.isfinite(batch.loss):
        return None
    # The trace computes in the precision of params, whatever that of the data is.
    arrays = [a.astype(loss.dtype) if a.dtype.kind == "f" else a for a in batch.block.arrays]
    try:
        with np.errstate(all="raise", under="ignore"):
            loss.python_loss.call(values, arrays, get_evaluation_context(batch.block))
    except (ArithmeticError, ValueError) as error:
        return f"{error}{locate_error(error)}"
    return None


def describe_overflow(loss: BatchLoss, rows: BlockSource, points: Iterable[Array]) -> str:
    """Return sentences on the first of the buffers `points` at which the loss is not finite."""
    finite_points = (theta for theta in points if np.isfinite(theta).all())
    errors = (find_floating_point_error(loss, rows, theta) for theta in finite_points)
    error = next(filter(None, errors), None)
    cause = f"NumPy reports {error}. " if error else ""
    precision = ", use float64 params" if loss.is_float32 else ""
    if loss.settings[UNDEFINED_LOSS] == 0:
        cause += "If a batch can be masked entirely, divide a masked sum by np.maximum(count, 1). "
    return (
        f"{cause}Compute in log space (np.logaddexp, scipy.special.log_expit or log_softmax)"
        f"{precision}, or keep params inside the domain of loss with bounds."
    )
