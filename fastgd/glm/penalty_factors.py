"""The `penalty_factor` option: explicit factors, and those computed from the columns."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastgd.data.arrays import as_per_feature
from fastgd.data.schema import TableSchema
from fastgd.data.statistics import measure_density
from fastgd.glm.task import GLMTask, PerFeature
from fastgd.runtime.memory import Array

_MIN_DENSITY = 0.1


def as_penalty_factor(value: Any, column_count: int, schema: TableSchema | None) -> PerFeature:
    if value is None:
        return 1.0
    if hasattr(value, "keys") and not schema:
        raise TypeError("penalty_factor is given by name, but X is not a table")
    value = schema.expand_option("penalty_factor", value, 1.0) if schema else value
    factor = as_per_feature("penalty_factor", value, column_count)
    if not np.all((factor >= 0) & (factor < math.inf)):
        raise ValueError("penalty_factor must be finite and not negative")
    return factor


def _compute_std_factors(task: GLMTask) -> Array:
    """Return each column's standard deviation as its penalty factor.

    A constant column gets 1, or 0 if it acts as the intercept.
    """
    mean, std = task.statistics.mean, task.statistics.std
    return np.where(std > 0, std, 1.0 * (task.intercept | (mean == 0)))


def _compute_adjusted_std(task: GLMTask) -> Array:
    """Return the standard deviations, as if each column had a density of at least `_MIN_DENSITY`.

    A sparse column's standard deviation falls with its density, whatever its units. As a penalty
    factor, it would leave the weights that have the least evidence almost unpenalised.
    """
    limit = _MIN_DENSITY if task.data.is_in_memory else math.inf
    density = task.data.average(partial(measure_density, limit))
    return _compute_std_factors(task) * np.sqrt(
        np.maximum(_MIN_DENSITY / np.where(density, density, 1.0), 1.0)
    )


FACTOR_FUNCTIONS = {"std": _compute_std_factors, "adjusted_std": _compute_adjusted_std}
