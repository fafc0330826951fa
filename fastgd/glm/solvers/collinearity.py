"""Recovery from a search that nearly collinear columns have stalled.

Their weights are huge and cancel, which fills the scores with rounding error. Orthogonalising the
unpenalised columns in extended precision gives an equivalent problem that has no such cancellation.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fastgd import budget, costs
from fastgd.data.chunked import get_statistics
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import DenseMatrix
from fastgd.glm.convergence import (
    ConvergenceTest,
    Search,
    SearchFunction,
    SearchResult,
    SearchStep,
    Tolerances,
    map_steps,
)
from fastgd.glm.objective import GLMObjective, make_standardized_objective, make_unscaled_objective
from fastgd.glm.outliers import read_columns
from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.loops.objective import evaluate_penalty
from fastgd.runtime.memory import Array

# A residual below this fraction of the terms that cancel in it is rounding error in X.
_RANK_TOLERANCE = 1e-14
_MIN_CONDITION_NUMBER = 1e4  # Below this, collinearity is not what stalled the search.
_PROJECTION_PASSES = 3
# Adding this keeps 21 bits of a value below 1, so that sums of 2,048 products of two are exact.
_SPLITTER = 1.5 * 2.0**31


def _round_up_to_power_of_two(values: Array) -> Array:
    return np.ldexp(1.0, np.frexp(values)[1])


def _read_scaled_rows(task: GLMTask, columns: Array, data: Dataset) -> tuple[Array, Array]:
    """Return the intercept's column and `columns`, scaled exactly to below 1; and the divisors."""
    magnitudes = (np.abs(task.statistics.mean) + task.statistics.max_deviation)[columns]
    divisors = _round_up_to_power_of_two(np.append(1.0, magnitudes))
    rows = np.c_[np.full(data.row_count, float(task.intercept)), read_columns(data, columns)]
    return rows / divisors, divisors


def _factor_chunk(task: GLMTask, columns: Array, data: Dataset) -> Array:
    budget.charge_work(data.row_count * columns.size**2)
    rows, divisors = _read_scaled_rows(task, columns, data)
    return np.linalg.qr(rows, mode="r") * divisors


def _merge_factors(left: Array, right: Array) -> Array:
    return np.linalg.qr(np.vstack([left, right]), mode="r")


def orthogonalize_columns(task: GLMTask, columns: Array) -> Array:
    """Return T such that [1, X[:, columns]] T is orthonormal, by Gram-Schmidt on its R factor.

    T has a zero column for each that depends on the earlier ones, to within rounding error.
    """
    factor_chunk = partial(_factor_chunk, task.without_data(), columns)
    factor = task.data.reduce(factor_chunk, _merge_factors)
    norms = np.hypot.reduce(factor, axis=0, initial=0.0)
    transform, orthonormal = np.zeros((norms.size, norms.size)), np.zeros_like(factor)
    for j in np.flatnonzero(norms):
        combination = (np.arange(norms.size) == j) / norms[j]
        for _ in range(_PROJECTION_PASSES):
            combination -= transform @ (factor @ combination @ orthonormal)
        residual = factor @ combination
        if (length := np.linalg.norm(residual)) > _RANK_TOLERANCE * np.abs(combination) @ norms:
            transform[:, j], orthonormal[:, j] = combination / length, residual / length
    return transform


def _transform_chunk(task: GLMTask, transform: Array, data: Dataset) -> Dataset:
    """Replace X by [1, X] `transform`, with 21 more bits than float64 (Ozaki et al., 2012)."""
    rows, divisors = _read_scaled_rows(task, np.arange(data.column_count), data)
    transform = transform * divisors[:, None]
    splitters = _SPLITTER * _round_up_to_power_of_two(np.abs(transform).max(axis=0))
    high_rows, high_transform = rows + _SPLITTER - _SPLITTER, transform + splitters - splitters
    remainder = high_rows @ (transform - high_transform) + (rows - high_rows) @ transform
    values = np.zeros((data.matrix.row_count, transform.shape[1]))
    values[data.copy_row_indices()] = high_rows @ high_transform + remainder
    return data.with_matrix(DenseMatrix(values))


def _transform_task(task: GLMTask, transform: Array) -> GLMTask:
    data = task.data.map_and_recount(partial(_transform_chunk, task.without_data(), transform))
    return replace(task, data=data, statistics=get_statistics(data), schema=None)


def _evaluate_accurately(objective: GLMObjective, theta: Array) -> float:
    """Return the objective of the weights that the caller gets, from extended-precision scores."""
    coef, intercept = objective.to_original_units(theta)
    task = replace(objective.task, penalties=Penalties())
    task = _transform_task(task, np.c_[intercept, coef].T)
    score_objective = make_unscaled_objective(task)
    loss = score_objective.evaluate(np.eye(*score_objective.shape)).value
    return loss + evaluate_penalty(objective.penalty, theta)


def _find_transform(task: GLMTask) -> Array | None:
    """Return the map from [1, X] to well-conditioned columns, or None if it would not help."""
    data = task.data
    free = np.flatnonzero(task.penalties.get_free_mask(data.column_count))
    entry_count = data.row_count // data.chunk_count * data.column_count
    is_affordable = entry_count <= costs.ORTHOGONALIZED_ENTRIES
    if not (free.size and is_affordable and data.column_count <= costs.ORTHOGONALIZED_COLUMNS):
        return None
    block = orthogonalize_columns(task, free)[:, 1:] * np.sqrt(data.row_count)
    if not np.abs(block[1:].T * task.statistics.std[free]).max() > _MIN_CONDITION_NUMBER:
        return None
    transform = np.eye(data.column_count + 1)[:, 1:]
    transform[np.ix_(np.append(0, free + 1), free)] = block
    return transform


def search_orthogonalized(
    objective: GLMObjective, stalled: SearchResult, tolerances: Tolerances, search: SearchFunction
) -> Search:
    """Solve again with orthogonalised columns. Return `stalled` if that does not help."""
    if (transform := _find_transform(objective.task)) is None:
        return stalled
    orthogonal = make_standardized_objective(_transform_task(objective.task, transform))

    def to_theta(orthogonal_theta: Array) -> Array:
        coef, intercept = orthogonal.to_original_units(orthogonal_theta)
        if len(coef) > 1 and result.status == "unbounded":
            # A common shift is free. Keep overlapping classes' weights small, and so precise.
            coef -= np.median(coef, axis=0) * objective.task.penalties.get_free_mask(coef.shape[1])
        return objective.from_original_units(
            coef @ transform[1:].T, intercept + coef @ transform[0]
        )

    start = orthogonal.evaluate(orthogonal.make_constant_model())
    result = yield from map_steps(
        search(orthogonal, start), lambda _: SearchStep(stalled.theta, stalled.value)
    )
    if result.status == "budget":
        return stalled
    theta = to_theta(result.theta)
    value = _evaluate_accurately(objective, theta)
    yield SearchStep(theta, value)
    return ConvergenceTest(objective, tolerances, start.value).transfer_result(
        result, theta, value, None if result.recession is None else to_theta(result.recession)
    )
