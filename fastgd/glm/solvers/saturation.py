"""Searches without the rows whose loss is saturated (has a zero derivative), such as far outliers.

An outlier dominates its column's mean and scale, so standardising costs the other rows their
precision. Their optimum bounds the full optimum from below, and equals it if the omitted rows are
saturated there.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

import numpy as np

from fastgd.data.chunked import get_statistics
from fastgd.data.dataset import Dataset
from fastgd.glm.convergence import (
    ConvergenceTest,
    Search,
    SearchFunction,
    SearchResult,
    SearchStep,
    Tolerances,
    map_steps,
)
from fastgd.glm.objective import GLMObjective, make_standardized_objective
from fastgd.runtime.memory import Array

RowSelector = Callable[[GLMObjective], Array]  # Returns a mask of the rows of one chunk.
_SATURATED_DERIVATIVE = 1e-100


def find_unsaturated_rows(theta: Array, objective: GLMObjective) -> Array:
    derivatives = objective.compute_derivatives(theta).derivatives[:, : objective.data.row_count]
    return ~(np.abs(derivatives).max(axis=0) <= _SATURATED_DERIVATIVE)  # NaN is an overflow.


def _compute_chunk_fractions(select_rows: RowSelector, objective: GLMObjective) -> Array:
    mask = select_rows(objective)
    return np.array([objective.dataset.compute_mean(mask), objective.dataset.compute_mean(~mask)])


def compute_fractions(objective: GLMObjective, select_rows: RowSelector) -> list[float]:
    """Return the weight fractions of the selected rows and of the others."""
    return list(map(float, objective.average(partial(_compute_chunk_fractions, select_rows))))


def _take_rows(select_rows: RowSelector, objective: GLMObjective) -> Dataset | None:
    mask = select_rows(objective)
    return objective.dataset.take_subset(np.flatnonzero(mask)) if mask.any() else None


def search_subset(
    objective: GLMObjective,
    select_rows: RowSelector,
    current: SearchStep,
    tolerances: Tolerances,
    search: SearchFunction,
) -> Generator[SearchStep, None, SearchResult | None]:
    """Solve the selected rows, and judge the solution on all rows; None if it selects all or none.

    The search starts from `current`, which it yields in place of its own steps.
    """
    task, penalties = objective.task, objective.task.penalties
    fraction, omitted_fraction = compute_fractions(objective, select_rows)
    if not (fraction and omitted_fraction):
        return None
    data = task.data.map_and_recount(objective.bind_to_chunks(partial(_take_rows, select_rows)))
    assert data is not None
    penalties = replace(penalties, l1=penalties.l1 / fraction, l2=penalties.l2 / fraction)
    subset = make_standardized_objective(
        replace(task, data=data, statistics=get_statistics(data), penalties=penalties)
    )
    start = subset.evaluate(subset.convert_theta(objective, current.theta))
    result = yield from map_steps(search(subset, start), lambda _: current)

    # Evaluate the weights that the caller gets, on all rows, in the basis that has the precision.
    theta = objective.convert_theta(subset, result.theta)
    full = GLMObjective(task, subset.design.basis)
    value = full.evaluate(full.convert_theta(objective, theta)).value
    in_full_units = result._replace(
        value=task.loss_lower_bound + fraction * (result.value - subset.task.loss_lower_bound),
        gap=fraction * result.gap,
    )
    recession = None
    if result.recession is not None:
        recession = objective.convert_theta(subset, result.recession)
    convergence = ConvergenceTest(full, tolerances, start.value)
    return convergence.transfer_result(in_full_units, theta, value, recession)


def search_unsaturated(
    objective: GLMObjective, stalled: SearchResult, tolerances: Tolerances, search: SearchFunction
) -> Search:
    """Solve again without the saturated rows. Return `stalled` if that does not help."""
    result = yield from search_subset(
        objective,
        partial(find_unsaturated_rows, stalled.theta),
        SearchStep(stalled.theta, stalled.value),
        tolerances,
        search,
    )
    if result and (
        result.status == "converged"
        or (result.status == "budget" and result.value < stalled.value - stalled.gap)
    ):
        yield SearchStep(result.theta, result.value)
        return result
    return stalled
