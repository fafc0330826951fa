"""The top-level search, with fallbacks for problems that exceed the precision of float64."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fastgd.glm.convergence import Search, SearchResult, SearchStep, Tolerances, map_steps
from fastgd.glm.objective import EvaluatedPoint, GLMObjective, make_standardized_objective
from fastgd.glm.outliers import Outliers
from fastgd.glm.solvers import collinearity, dispatch, saturation
from fastgd.glm.task import GLMTask
from fastgd.runtime.memory import Array

_MAX_ROUNDS = 8  # Of adding outliers back.
_PROBE_STEP_LENGTH = 1e3  # The multiple of a recession direction at which outliers are tested.


def _is_stalled(result: SearchResult, task: GLMTask, tolerances: Tolerances) -> bool:
    if task.loss.is_user_defined or not task.loss.convex:
        return False
    if result.status == "converged" and task.loss.can_separate:
        # The convergence test excuses a gap that it attributes to rounding.
        return result.gap > tolerances.tol * (result.value - task.loss_lower_bound)
    return result.status == "budget"


def search_with_recovery(
    objective: GLMObjective, point: EvaluatedPoint, tolerances: Tolerances, method: str
) -> Search:
    """Search from `point`. If that stalls, solve an equivalent, better conditioned problem."""
    result = yield from dispatch.search_optimum(objective, point, tolerances, method)
    if _is_stalled(result, objective.task, tolerances):
        search = partial(dispatch.search_optimum, tolerances=tolerances, method=method)
        result = yield from collinearity.search_orthogonalized(
            objective, result, tolerances, search
        )
    if _is_stalled(result, objective.task, tolerances):
        search = partial(search_with_recovery, tolerances=tolerances, method=method)
        result = yield from saturation.search_unsaturated(objective, result, tolerances, search)
    return result


def uncenter_outliers(objective: GLMObjective, outliers: Outliers) -> GLMObjective:
    """Return `objective` with the outliers' columns uncentred, to preserve the intercept."""
    basis = objective.design.basis
    center, shift = basis.center.copy(), basis.shift.copy()
    center[outliers.columns] = 0.0
    if shift.size:
        shift[outliers.columns] = 0.0
    return GLMObjective(objective.task, basis._replace(center=center, shift=shift))


def _select_active_rows(
    outliers: Outliers, probes: Sequence[Array], objective: GLMObjective
) -> Array:
    """Select the rows that have no outlier, or that are unsaturated at any theta in `probes`."""
    unsaturated = (saturation.find_unsaturated_rows(theta, objective) for theta in probes)
    return np.any([~outliers.find_rows(objective.dataset), *unsaturated], axis=0)


def _search_standardized(
    objective: GLMObjective,
    point: EvaluatedPoint,
    tolerances: Tolerances,
    method: str,
    outliers: Outliers,
) -> Search:
    """Search with outliers that are not saturated, and so pin their columns' weights near zero."""
    task = objective.task
    standardized = make_standardized_objective(task)
    start = standardized.evaluate(standardized.make_constant_model())
    result = yield from map_steps(
        search_with_recovery(standardized, start, tolerances, method),
        lambda step: step._replace(theta=objective.convert_theta(standardized, step.theta)),
    )
    result = result._replace(theta=objective.convert_theta(standardized, result.theta))
    # Outliers that share rows pin only a combination of weights, and hide the rest.
    columns = outliers.filter_columns(task).columns
    if columns.size > 1 and not (
        collinearity.orthogonalize_columns(task, columns).diagonal()[1:].all()
    ):
        return SearchResult(
            "budget", result.theta, result.value, result.value - task.loss_lower_bound
        )
    return result


def search_with_outliers(
    objective: GLMObjective, tolerances: Tolerances, method: str, outliers: Outliers
) -> Search:
    """Omit the outliers' rows, then add back those that are unsaturated, as an active-set method.

    `objective` comes from `uncenter_outliers`. The search starts from the constant model.
    """
    search = partial(_search_standardized, tolerances=tolerances, method=method, outliers=outliers)
    constant = objective.evaluate(objective.make_constant_model())
    current = SearchStep(constant.theta, constant.value)
    probes: list[Array] = []
    is_finite = False  # Whether a subset of the rows has a finite optimum, as all rows then do.
    loss = objective.task.loss
    select_rows = partial(_select_active_rows, outliers, ())
    can_saturate = loss.classifies or loss.log_link or loss.is_user_defined
    for _ in range(_MAX_ROUNDS if can_saturate else 0):
        result = yield from saturation.search_subset(
            objective, select_rows, current, tolerances, search
        )
        if result is None:
            break
        is_finite |= result.status != "unbounded"
        probes.append(result.theta)
        if result.recession is not None:
            probes.append(result.theta + _PROBE_STEP_LENGTH * result.recession)
        previous_fractions = saturation.compute_fractions(objective, select_rows)
        select_rows = partial(_select_active_rows, outliers, tuple(probes))
        if saturation.compute_fractions(objective, select_rows) == previous_fractions:
            yield SearchStep(result.theta, result.value)
            break
    else:
        result = None
    result = result or (yield from search(objective, constant))
    if is_finite and result.status == "unbounded":
        return result._replace(status="converged", recession=None)
    return result
