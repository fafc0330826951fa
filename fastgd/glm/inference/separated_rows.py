"""Removal of the rows that infinite weights fit perfectly, so that the rest have an optimum."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd.data.arrays import as_read_only
from fastgd.data.chunked import get_statistics
from fastgd.data.dataset import Dataset
from fastgd.glm import separation
from fastgd.glm.convergence import SearchIterator, get_default_tolerances
from fastgd.glm.objective import GLMObjective, make_standardized_objective
from fastgd.glm.solvers import dispatch
from fastgd.glm.task import GLMTask, Penalties
from fastgd.runtime.memory import Array

# A positive margin exceeds this multiple of the most negative, and this fraction of the largest.
_NOISE_FACTOR, _MIN_RELATIVE_MARGIN = 100.0, 1e-9


class FiniteTask(NamedTuple):
    task: GLMTask
    recessions: Array  # Directions x outputs x [b, w1, ..., wd], in the caller's units.


def _find_recession(task: GLMTask) -> Array | None:
    """Return a direction as outputs x [b, w1, ..., wd], or None if the optimum is finite."""
    if not task.may_separate:
        return None
    objective = make_standardized_objective(task)
    scale = objective.design.basis.scale[: objective.column_count]
    if (direction := separation.find_separating_columns(objective)) is not None:
        return np.column_stack([np.zeros(len(direction)), direction[:, : scale.size] * scale])
    start = objective.evaluate_value(objective.make_constant_model())
    method = dispatch.choose_method(objective)
    search = SearchIterator(
        dispatch.search_optimum(objective, start, get_default_tolerances(task), method)
    )
    for _ in search:
        pass
    assert search.result
    if (direction := search.result.recession) is None:
        return None
    coef = direction[:, : scale.size] * scale
    intercept = direction[:, scale.size] - coef @ objective.design.center[: scale.size]
    return np.column_stack([intercept, coef])


def _find_excluded(
    direction: Array, threshold: float, objective: GLMObjective
) -> tuple[Array, Array]:
    """Return a mask of the outputs x rows that are separated, and one of the rows that remain."""
    is_excluded = separation.compute_margins(direction, objective) > threshold
    if len(direction) == 1:
        return is_excluded, ~is_excluded[0]
    is_excluded |= separation.find_excluded_classes(objective.dataset)
    return is_excluded, (~is_excluded).sum(axis=0) > 1


def _count_remaining(direction: Array, threshold: float, objective: GLMObjective) -> int:
    return int(_find_excluded(direction, threshold, objective)[1].sum())


def _exclude_rows(direction: Array, threshold: float, objective: GLMObjective) -> Dataset | None:
    data = objective.dataset
    is_excluded, is_remaining = _find_excluded(direction, threshold, objective)
    if len(direction) > 1:
        offset = np.zeros((len(direction), data.matrix.row_count))
        offset += data.targets.offset if data.targets.offset.size else 0.0
        outputs, rows = np.nonzero(is_excluded)
        offset[outputs, data.copy_row_indices()[rows]] = separation.EXCLUDED_OFFSET
        data = data.with_targets(data.targets._replace(offset=as_read_only(offset)))
    return data.take_subset(np.flatnonzero(is_remaining)) if is_remaining.any() else None


def _remove_rows(task: GLMTask, recession: Array) -> GLMTask | None:
    """Return the task without the rows that `recession` separates; None if it has no optimum."""
    objective = make_standardized_objective(replace(task, penalties=Penalties()))
    direction = objective.from_original_units(recession[:, 1:], recession[:, 0])
    noise, max_margin = separation.compute_margin_range(objective, direction)
    threshold = min(max(_NOISE_FACTOR * noise, _MIN_RELATIVE_MARGIN * max_margin), max_margin / 2)
    if max_margin <= noise:
        return None  # Not a recession direction at this precision.
    if not objective.reduce(partial(_count_remaining, direction, threshold), max):
        return None
    data = task.data.map_and_recount(
        objective.bind_to_chunks(partial(_exclude_rows, direction, threshold))
    )
    assert data is not None
    # The objective is a mean, so L2 must grow to keep its ratio to the remaining rows' loss.
    l2 = task.penalties.l2 * (task.data.total_weight / data.total_weight)
    penalties = replace(task.penalties, l2=l2)
    return replace(task, data=data, statistics=get_statistics(data), penalties=penalties)


def remove_separated_rows(task: GLMTask) -> FiniteTask | None:
    """For a built-in loss. Returns None if every row is separated.

    A row of a softmax that only some classes are separated from stays, without those classes.
    """
    recessions = []
    while (recession := _find_recession(task)) is not None:
        recessions.append(recession)
        reduced = _remove_rows(task, recession)
        if reduced is None or separation.is_intercept_infinite(
            make_standardized_objective(reduced)
        ):
            return None
        task = reduced
    shape = len(recessions), task.output_count, task.data.column_count + 1
    return FiniteTask(task, np.reshape(recessions, shape))
