"""A warm start from the approximate optimum of a subsample, at the cost of one or two passes."""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from fastgd import costs
from fastgd.glm.convergence import ConvergenceTest, Tolerances
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers import newton
from fastgd.glm.solvers.quadratic_model import QuadraticModel
from fastgd.runtime.memory import Array

_MIN_ROWS_PER_WEIGHT, _MAX_ROWS_PER_WEIGHT = 15, 200
_MAX_SAMPLE_FRACTION = 0.1
_MAX_STEPS = 25
# Stop when two steps gain less than this fraction of the sample's expected overfit.
_NOISE_FRACTION = 0.2
# The warm start's decrease must be this multiple of its generalisation gap.
_MIN_GAIN_TO_OVERFIT = 4


def _solve_subsample(theta: Array, row_count: int, objective: GLMObjective) -> Array:
    """Return the subsample's approximate minimum value, followed by the flattened minimiser."""
    task = objective.task
    # One row's worth of L2 regularises the columns that are rare in the sample.
    l2 = task.penalties.l2 + np.minimum(task.statistics.std, 1e150) ** 2 / row_count
    task = replace(
        task, data=objective.data.sample_rows(row_count), penalties=replace(task.penalties, l2=l2)
    )
    sample = GLMObjective(task, objective.design.basis)
    point = sample.evaluate(theta)
    values, convergence = [point.value], ConvergenceTest(sample, Tolerances(0.0, 0.0), point.value)
    for step in islice(
        newton.search_newton(QuadraticModel(sample, use_hessian=False), point, convergence),
        _MAX_STEPS,
    ):
        values, theta = [*values, step.value], step.theta
        min_decrease = (
            _NOISE_FRACTION * theta.size / row_count * (step.value - task.loss_lower_bound)
        )
        if len(values) > 3 and values[-3] - step.value < min_decrease:
            break
    return np.append(values[-1], theta)


def compute_warm_start(objective: GLMObjective, start: EvaluatedPoint) -> EvaluatedPoint | None:
    """Return the warm start, or None if a sample is too expensive, too small or misleading."""
    data, weight_count = objective.data, start.theta.size
    # Per chunk.
    row_count = min(
        int(_MAX_SAMPLE_FRACTION * data.row_count) // data.chunk_count,
        _MAX_ROWS_PER_WEIGHT * weight_count,
    )
    if (
        data.work < costs.LARGE_WORK * data.chunk_count
        or data.is_sparse
        or row_count < _MIN_ROWS_PER_WEIGHT * weight_count
    ):
        return None
    sample_result = objective.average(partial(_solve_subsample, start.theta, row_count))
    trial = objective.evaluate(objective.clip_to_bounds(sample_result[1:].reshape(objective.shape)))
    return (
        trial
        if start.value - trial.value
        > _MIN_GAIN_TO_OVERFIT * max(trial.value - sample_result[0], 0.0)
        else None
    )
