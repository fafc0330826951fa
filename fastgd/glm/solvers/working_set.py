"""L1 on many columns, by working sets (Massias, Gramfort and Salmon, 2018).

Each round solves a subproblem over a few columns, and one full pass finds the columns to add.
"""

import math
from functools import partial

import numpy as np

from fastgd import costs
from fastgd.glm.convergence import (
    ConvergenceTest,
    Search,
    SearchResult,
    Tolerances,
    limit_steps,
    map_steps,
)
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers import newton
from fastgd.glm.solvers.quadratic_model import QuadraticModel
from fastgd.runtime.memory import Array

# A subproblem is solved to this fraction of the full gap; to the second if its set omits violating
# columns.
_PRECISION, _TRUNCATED_PRECISION = 0.01, 0.1
_ALTERNATION_STEPS = 200, 20  # Steps of OWL-QN and of coordinate descent that cost about the same.


def _get_max_set_size(objective: GLMObjective) -> int:
    """Return the size limit. A working set is a copy, so it is smaller for a large dense X."""
    is_large = objective.data.entry_count > costs.LARGE_ENTRIES and not objective.data.is_sparse
    return objective.column_count // (5 if is_large else 3)


def _compute_priorities(objective: GLMObjective, point: EvaluatedPoint) -> Array:
    """Return each zero column's scaled KKT violation (negative if none); inf for the support."""
    column_count = objective.column_count
    slack = (
        np.abs(point.gradient).max(axis=0)[:column_count]
        - objective.elastic_penalty.l1[:column_count]
    )
    violation = np.abs(objective.compute_subgradient(point)).max(axis=0)[:column_count]
    priorities = np.where(violation > 0, violation, -np.abs(slack))
    squares = objective.design.mean_squares[:column_count]
    np.divide(priorities, np.sqrt(squares), out=priorities, where=squares > 0)
    priorities[squares == 0] = -np.inf
    priorities[point.theta[:, :column_count].any(axis=0)] = np.inf
    return priorities


class _Subproblem:
    """The problem restricted to `columns`, with a quadratic model that persists between solves."""

    def __init__(
        self, objective: GLMObjective, columns: Array, point: EvaluatedPoint, use_hessian: bool
    ) -> None:
        self.columns = columns
        self.expand_theta = partial(objective.design.expand_from_columns, columns=columns)
        restrict_theta = partial(objective.design.restrict_to_columns, columns=columns)
        self.point = point._replace(
            theta=restrict_theta(point.theta), gradient=restrict_theta(point.gradient)
        )
        self.model = QuadraticModel(objective.take_columns(columns), use_hessian=use_hessian)

    def solve(self, tolerances: Tolerances, initial_value: float) -> Search:
        objective = self.model.objective
        point = objective.ensure_gradient(self.point)
        search = newton.search_newton(
            self.model, point, ConvergenceTest(objective, tolerances, initial_value)
        )
        inner_result = yield from map_steps(
            search, lambda step: step._replace(theta=self.expand_theta(step.theta))
        )
        self.point = point._replace(theta=inner_result.theta, gradient=np.empty(0))
        recession = (
            None if inner_result.recession is None else self.expand_theta(inner_result.recession)
        )
        return inner_result._replace(
            theta=self.expand_theta(inner_result.theta), recession=recession
        )


def _search_all_columns(
    objective: GLMObjective, point: EvaluatedPoint, convergence: ConvergenceTest, use_hessian: bool
) -> Search:
    """Search over all columns. Without a Hessian, alternate OWL-QN and coordinate descent.

    Coordinate descent identifies the zeros, and OWL-QN handles collinearity.
    """
    models = [QuadraticModel(objective, use_hessian=use_hessian)]
    if models[0].has_hessian or not models[0].coordinate_model:
        return (yield from newton.search_newton(models[0], point, convergence))
    models.insert(0, QuadraticModel(objective, use_hessian=False))
    while True:
        for model, max_steps in zip(models, _ALTERNATION_STEPS, strict=True):
            inner_result = yield from limit_steps(
                max_steps, newton.search_newton(model, point, convergence)
            )
            if inner_result.status != "stopped":
                return inner_result
            point = objective.evaluate(inner_result.theta)


def search_working_set(
    objective: GLMObjective,
    point: EvaluatedPoint,
    convergence: ConvergenceTest,
    *,
    use_hessian: bool,
) -> Search:
    tolerances = convergence.tolerances
    max_size = _get_max_set_size(objective)
    set_size = costs.INITIAL_WORKING_SET
    subproblem: _Subproblem | None = None
    final_result: SearchResult | None = None
    max_relative_gap = 1.0  # Used where the duality gap is uninformative.
    while not (
        result := convergence.check_duality_gap(iterate := convergence.measure_iterate(point))
    ):
        priorities = _compute_priorities(objective, point)
        candidate_count = int((priorities > 0).sum())
        support_size = int((priorities == np.inf).sum())
        missing_count = candidate_count - (
            np.count_nonzero(priorities[subproblem.columns] > 0) if subproblem else 0
        )
        if final_result and not missing_count:
            return final_result
        inner_tolerances = tolerances
        if missing_count or not subproblem:
            # The set never shrinks; otherwise rounding error could make columns cycle in and out.
            set_size = max(
                set_size + bool(final_result) * set_size // 8,
                min(3 * support_size, candidate_count + candidate_count // 4 + 32),
            )
            if set_size > max_size and (
                final_result or support_size + support_size // 4 + 8 > max_size
            ):
                return (yield from _search_all_columns(objective, point, convergence, use_hessian))
            set_size, subproblem = min(set_size, max_size), None  # Free the old copy first.
            subproblem = _Subproblem(
                objective,
                np.sort(np.argpartition(priorities, -set_size)[-set_size:]),
                point,
                use_hessian,
            )
            inner_tol = min(iterate.duality_gap / iterate.scale, max_relative_gap)
            inner_tol *= _TRUNCATED_PRECISION if candidate_count > set_size else _PRECISION
            inner_tolerances = (
                Tolerances(inner_tol, inner_tol) if inner_tol > tolerances.tol else tolerances
            )
        inner_result = yield from subproblem.solve(inner_tolerances, convergence.initial_value)
        if iterate.duality_gap == math.inf or not inner_result.value < point.value:
            max_relative_gap *= _PRECISION
        point = objective.evaluate(inner_result.theta)
        final_result = inner_result if inner_tolerances is tolerances else None
    return result
