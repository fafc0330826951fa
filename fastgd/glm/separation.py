"""Separation: a recession direction, along which the objective decreases without a minimum.

Such a direction lowers some rows' loss and raises none (Albert and Anderson, 1984). That depends on
neither sample weights nor offsets, so these tests read neither, except for `EXCLUDED_OFFSET`.
"""

import operator
from functools import partial
from typing import cast

import numpy as np
lazy from scipy.sparse.csgraph import connected_components

from fastgd.data.chunked import Combine
from fastgd.data.dataset import Dataset
from fastgd.glm.hessian import is_short_step
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.kernels.linalg.signs import NEGATIVE, POSITIVE
from fastgd.kernels.loops.passes import OUTPUT_HESSIAN
from fastgd.runtime.memory import Array

# How a row's score may change without increasing its loss.
_MAY_DECREASE, _MAY_INCREASE, _FIXED = range(3)
# Negative margins below this fraction of a typical score change are solver error.
_VIOLATION_TOLERANCE = 1e-6
# Rounding error relative to the terms of a score change; and the factor by which a margin must
# exceed it.
_RELATIVE_ROUNDING, _MIN_SIGNAL_RATIO = 1e-14, 100
# The multiple of a step by which a user's loss would have started to increase.
_PROBE_STEP_LENGTH = 1e3
_SAMPLE_ROWS = 33
# Excludes a class from one row of a softmax. It is below any offset that a caller can pass.
EXCLUDED_OFFSET = -1e305


def _find_unbounded_directions(objective: GLMObjective) -> tuple[Array, Array]:
    """Return masks of the weights that are unconfined above, and of those unconfined below."""
    is_unconfined = objective.design.mean_squares > 0
    is_unconfined[: objective.column_count] &= np.logical_not(objective.task.penalties.is_confined)
    if objective.task.penalties.is_smooth:
        return is_unconfined, is_unconfined
    return is_unconfined & np.isinf(objective.elastic_penalty.high), is_unconfined & np.isinf(
        objective.elastic_penalty.low
    )


def _assign_row_groups(objective: GLMObjective) -> Array:
    """Return each row's class; for one output, the direction in which its score may change."""
    y = objective.dataset.select_rows(objective.dataset.targets.y)
    if objective.shape[0] > 1:
        return y.astype(np.intp)
    if objective.task.loss.log_link:
        return np.where(y > 0, _FIXED, _MAY_DECREASE)
    return np.where(np.abs(y) < 1, _FIXED, y > 0)


def _compute_group_signs(objective: GLMObjective) -> Array:
    return objective.dataset.compute_sign_flags(
        _assign_row_groups(objective), max(objective.shape[0], _FIXED + 1)
    )


def find_excluded_classes(data: Dataset) -> Array:
    """Return a mask that broadcasts to outputs x rows."""
    offset = data.targets.offset
    return data.select_rows(offset) == EXCLUDED_OFFSET if offset.size else np.array(False)


def _has_excluded_classes(data: Dataset) -> bool:
    return bool(find_excluded_classes(data).any())


def find_separating_columns(objective: GLMObjective) -> Array | None:
    """Return a direction over the columns that each separate on their own, or None.

    An example is the indicator of a label that occurs in only one class.
    """
    if objective.task.loss.is_user_defined:
        return None
    sign_flags = objective.reduce(_compute_group_signs, operator.or_)
    column_count = objective.column_count
    positive = sign_flags & POSITIVE > 0
    negative = sign_flags & NEGATIVE > 0
    is_nonzero = sign_flags.any(axis=0)
    if objective.shape[0] > 1:
        can_increase = ~negative & (positive.sum(axis=0) == positive)
        can_decrease = ~positive & (negative.sum(axis=0) == negative)
    else:
        can_increase = ~(positive[_MAY_DECREASE] | negative[_MAY_INCREASE]) & (
            sign_flags[_FIXED] == 0
        )
        can_decrease = ~(negative[_MAY_DECREASE] | positive[_MAY_INCREASE]) & (
            sign_flags[_FIXED] == 0
        )
    unbounded_above, unbounded_below = _find_unbounded_directions(objective)
    direction = np.zeros(objective.shape)
    direction[:, :column_count] = is_nonzero * (
        1.0 * (can_increase & unbounded_above[:column_count])
        - (can_decrease & unbounded_below[:column_count])
    )
    if not direction.any():
        return None
    if len(direction) > 1 and objective.data.reduce(_has_excluded_classes, max):
        # The signs include the excluded classes, whose loss cannot decrease further.
        uncentered = direction.copy()
        uncentered[:, column_count] = direction @ (
            objective.design.center * objective.design.basis.scale
        )
        rounding = _RELATIVE_ROUNDING * (np.abs(uncentered) * objective.design.max_magnitudes).sum()
        if compute_margin_range(objective, uncentered)[1] <= _MIN_SIGNAL_RATIO * rounding:
            return None
    return direction


def is_intercept_infinite(objective: GLMObjective) -> bool:
    """For one output: whether one change of the intercept lowers the loss of every row."""
    if objective.shape[0] > 1 or not objective.task.intercept:
        return False
    groups = objective.reduce(lambda part: np.unique(_assign_row_groups(part)), np.union1d)
    return groups.tolist() in ([_MAY_DECREASE], [_MAY_INCREASE])


def compute_margins(direction: Array, objective: GLMObjective) -> Array:
    """Return outputs x rows: positive where `direction` lowers a row's loss at any distance."""
    groups = _assign_row_groups(objective)
    score_changes = objective.design.compute_scores(direction)[:, : groups.size]
    if len(score_changes) > 1:
        margins = score_changes[groups, np.arange(groups.size)] - score_changes
        margins[find_excluded_classes(objective.dataset)] = 0.0
    else:
        margins = np.where(
            groups == _FIXED,
            -np.abs(score_changes),
            np.where(groups == _MAY_INCREASE, score_changes, -score_changes),
        )
    return margins


def _compute_extreme_margins(direction: Array, objective: GLMObjective) -> Array:
    """Return the largest margin violation and the largest margin along `direction`."""
    margins = compute_margins(direction, objective)
    return np.array([-margins.min(), margins.max()])


def compute_margin_range(objective: GLMObjective, direction: Array) -> Array:
    """Return minus the smallest margin over all the rows, and the largest."""
    return objective.reduce(partial(_compute_extreme_margins, direction), np.maximum)


def _estimate_robust_scales(data: Dataset) -> Array:
    """Estimate each column's scale from the spacing of sorted values, ignoring outliers."""
    sample = data.sample_rows(_SAMPLE_ROWS)
    rows = sample.matrix.get_dense_rows(sample.copy_row_indices()).astype(float)
    gaps = np.diff(np.sort(rows, axis=0), axis=0)
    return sample.row_count * gaps.min(axis=0, where=gaps > 0, initial=np.inf)


def verify_recession(
    objective: GLMObjective, point: EvaluatedPoint, direction: Array
) -> Array | None:
    """Return the unconfined component of `direction` if it is a recession direction."""
    candidate = direction * np.where(direction > 0, *_find_unbounded_directions(objective))
    design = objective.design
    if objective.task.loss.is_user_defined:
        probe = objective.evaluate(
            objective.clip_to_bounds(point.theta + _PROBE_STEP_LENGTH * candidate)
        )
        return (
            candidate
            if probe.value <= point.value and not is_short_step(objective, candidate)
            else None
        )
    max_violation, max_margin = compute_margin_range(objective, candidate)
    rounding = _RELATIVE_ROUNDING * (np.abs(candidate) * design.max_magnitudes).sum()
    if not (
        _MIN_SIGNAL_RATIO * rounding < max_margin
        and max_violation <= _VIOLATION_TOLERANCE * max_margin + rounding
    ):
        return None
    # A distant outlier dominates `max_margin`, so also compare with a robust scale.
    scales = np.minimum(
        objective.data.reduce(_estimate_robust_scales, cast("Combine[Array]", np.minimum)),
        design.statistics.std,
    )
    typical_change = (
        np.abs(candidate * design.basis.scale)[:, : objective.column_count] * scales
    ).sum()
    return candidate if max_violation <= _VIOLATION_TOLERANCE * typical_change + rounding else None


def find_separated_classes(
    objective: GLMObjective, point: EvaluatedPoint, min_overlap: float
) -> Array | None:
    """Return the softmax weights averaged over overlapping classes, if a recession direction.

    Two classes overlap if the mean product of their probabilities exceeds `min_overlap`. The few
    rows nearest to another group retain some curvature, which corrupts a null direction computed
    from the Hessian.
    """
    overlaps = -point.row_means[OUTPUT_HESSIAN:].reshape(len(point.theta), -1) > min_overlap
    group_count, groups = connected_components(overlaps, directed=False)
    means = np.array([point.theta[groups == group].mean(axis=0) for group in range(group_count)])
    return verify_recession(objective, point, means[groups]) if group_count > 1 else None
