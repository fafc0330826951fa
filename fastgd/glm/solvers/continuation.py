"""Working sets along a regularisation path. One pass checks KKT conditions at many strengths."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd import costs
from fastgd.glm.basis import make_standardized_basis
from fastgd.glm.convergence import SearchResult, get_default_tolerances
from fastgd.glm.objective import GLMObjective
from fastgd.glm.outliers import find_outliers
from fastgd.glm.solvers.coordinate_descent import CoordinateStepModel
from fastgd.glm.solvers.lagged_hessian import LaggedHessian
from fastgd.glm.solvers.path_models import GramPathModel, NewtonPathModel, PathModel
from fastgd.glm.solvers.solver import make_termination
from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.loops.regularization_path import HIGH, L1, L2, LOW, UNIT_L1, UNIT_L2
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array

CoefAndIntercept = tuple[Array, Array]
_STRENGTHS_PER_CHECK = 8  # Strengths whose KKT conditions are checked in one pass.
_MAX_ROUNDS, _MAX_FAILURES = 30, 3
# The ratio of working-set size to support size; and the fraction of the columns above which all are
# used. A dense Hessian is rebuilt often, so its set is kept smaller.
_GRAM_SET_LIMITS, _HESSIAN_SET_LIMITS = (2.0, 1 / 3), (1.3, 0.8)
_KKT_THRESHOLD = 1 + 1e-7  # The maximum |gradient| / L1 of a column outside the working set.


class PenaltyGrid(NamedTuple):
    """Penalties as a linear function of the strength: `base` plus strength times the units."""

    base: Penalties
    unit_l1: Array  # Per feature, at a strength of 1.
    unit_l2: Array

    def get_penalties(self, strength: float) -> Penalties:
        l1, l2 = (
            fixed + (float(strength * unit[0]) if np.ptp(unit) == 0 else strength * unit)
            for fixed, unit in ((self.base.l1, self.unit_l1), (self.base.l2, self.unit_l2))
        )
        return replace(self.base, l1=l1, l2=l2)


class PathSolution(NamedTuple):
    weights: CoefAndIntercept
    value: float
    termination: Termination


class PathContinuation:
    """Solves successive strengths on a working set of columns, each warm-started by the last."""

    def __init__(self, task: GLMTask, penalty_grid: PenaltyGrid, tol: float) -> None:
        """`task` has the penalties of any one strength, which decide the convergence test."""
        unpenalized = replace(task, penalties=Penalties())
        self.full_objective = GLMObjective(
            task, make_standardized_basis(unpenalized, per_sample=False, curvature=1.0)
        )
        self.penalty_grid = penalty_grid
        self.tol = get_default_tolerances(task).target_tol if math.isnan(tol) else tol
        self.tol = max(self.tol, 1e-11)
        data, base = task.data, penalty_grid.base
        scale = self.full_objective.design.basis.scale[: data.column_count]
        self.penalty_table = np.zeros((UNIT_L1 + 1, data.width))
        self.penalty_table[LOW], self.penalty_table[HIGH] = -math.inf, math.inf
        feature_penalties = self.penalty_table[:, : data.column_count]
        feature_penalties[L2] = base.l2 * scale**2
        feature_penalties[UNIT_L2] = penalty_grid.unit_l2 * scale**2
        feature_penalties[L1] = base.l1 * scale
        feature_penalties[UNIT_L1] = penalty_grid.unit_l1 * scale
        for row, bound in (LOW, base.low), (HIGH, base.high):
            np.divide(bound, scale, out=feature_penalties[row], where=scale > 0)
        can_screen = data.is_in_memory and feature_penalties[UNIT_L1].any()
        is_tall = task.loss.quadratic and data.row_count >= data.column_count and not data.is_sparse
        prefers_all_columns = data.column_count <= costs.PATH_COLUMNS or is_tall or not can_screen
        self.uses_all_columns = prefers_all_columns and data.width <= costs.MAX_HESSIAN
        self.failure_count = 0 if self.uses_all_columns or can_screen else _MAX_FAILURES
        self.uses_coordinate_descent = False
        self.subproblem: PathModel | None = None
        self.working_set, self.gradient = np.arange(data.column_count), np.empty(0)

    @classmethod
    def from_task(
        cls, task: GLMTask, penalty_grid: PenaltyGrid, strength: float, tol: float
    ) -> PathContinuation | None:
        """Return a continuation for `task`, or None if it is unsupported.

        It requires one output, a smooth loss, a finite optimum, bounds that include zero, and no
        extreme outliers.
        """
        loss, base = task.loss, penalty_grid.base
        smooth = (loss.is_smooth and loss.convex) and not loss.is_user_defined
        if not smooth or task.output_count > 1 or np.any((base.low > 0) | (base.high < 0)):
            return None
        task = replace(task, penalties=penalty_grid.get_penalties(strength))
        return None if task.may_separate or find_outliers(task) else cls(task, penalty_grid, tol)

    @property
    def is_usable(self) -> bool:
        return self.failure_count < _MAX_FAILURES

    def _compute_kkt_ratios(self, gradient: Array, strengths: Array) -> Array:
        """Return |gradient| / L1 for each strength and column; 0 where a bound is active."""
        _, base_l1, low, high, _, unit_l1 = self.penalty_table[
            :, : self.full_objective.column_count
        ]
        feature_gradient = gradient[:, : self.full_objective.column_count]
        kkt_ratios = np.abs(feature_gradient) / (base_l1 + strengths[:, None] * unit_l1 + 1e-300)
        if not (low.all() and high.all()):
            kkt_ratios *= np.where(feature_gradient > 0, low < 0, high > 0)
        return kkt_ratios

    def _choose_working_set(self, theta: Array, strength: float) -> bool:
        """Choose columns that should suffice down to `strength`. Return whether any solver can."""
        objective, data = self.full_objective, self.full_objective.data
        if not self.gradient.size:
            self.gradient = objective.evaluate(theta).gradient
        kkt_ratios = self._compute_kkt_ratios(self.gradient, np.array([strength]))[0]
        kkt_ratios[theta[0, : data.column_count] != 0] = math.inf
        support_size, candidate_count = int(np.sum(kkt_ratios > 1e100)), int(np.sum(kkt_ratios > 1))
        is_cheap = objective.task.loss.quadratic or data.is_sparse
        growth_factor, max_fraction = _GRAM_SET_LIMITS if is_cheap else _HESSIAN_SET_LIMITS
        set_size = min(int(growth_factor * support_size) + 64, 3 * candidate_count // 2 + 32)
        set_size = max(costs.INITIAL_WORKING_SET, set_size)
        max_size = costs.SPARSE_PATH_COLUMNS if data.is_sparse else costs.MAX_HESSIAN - 16
        if set_size > max_fraction * data.column_count and data.width <= costs.MAX_HESSIAN:
            self.uses_all_columns = True
        elif set_size <= min(max_size, data.column_count):
            self.working_set = np.sort(np.argpartition(kkt_ratios, -set_size)[-set_size:])
        else:
            self.uses_all_columns = self.uses_coordinate_descent = data.is_sparse
            return self.uses_coordinate_descent
        return True

    def _build_subproblem(self, theta: Array) -> PathModel:
        full, table = self.full_objective, self.penalty_table
        if self.uses_all_columns:
            objective = full.with_data(full.data)
        else:
            objective = full.take_columns(self.working_set)
            table = full.design.restrict_to_columns(table, self.working_set)
            table[LOW : HIGH + 1, self.working_set.size :] = [[-math.inf], [math.inf]]
            theta = full.design.restrict_to_columns(theta, self.working_set)
        arguments = objective, theta, table, self.tol
        if self.uses_coordinate_descent:  # Columns enter too often to extrapolate from 3 optima.
            return NewtonPathModel(lambda *_: CoordinateStepModel(objective), 2, *arguments)
        if full.task.loss.quadratic:
            return GramPathModel(*arguments)
        return NewtonPathModel(LaggedHessian, 3, *arguments)

    def _to_solutions(self, results: list[SearchResult]) -> list[PathSolution]:
        assert self.subproblem
        restricted_coef, intercept = self.subproblem.objective.to_original_units(
            np.vstack([result.theta for result in results])
        )
        coef = restricted_coef
        if not self.uses_all_columns:
            coef = np.zeros((len(restricted_coef), self.full_objective.column_count))
            coef[:, self.working_set] = restricted_coef
        return [
            PathSolution(
                (coef[k : k + 1], intercept[k : k + 1]),
                result.value,
                make_termination(self.full_objective, result),
            )
            for k, result in enumerate(results)
        ]

    def _compute_gradients(self, derivatives: Array) -> Array:
        """Return X' derivatives. For several vectors, a matrix product beats a kernel pass."""
        design, data = self.full_objective.design, self.full_objective.dataset
        if data.is_sparse or data.matrix.values.dtype != float or not data.matrix.values.flags.forc:
            return design.compute_mean_row(derivatives)
        factors = np.zeros((len(derivatives), data.matrix.row_count))
        np.add.at(
            factors.T,
            data.copy_row_indices(),
            (derivatives[:, : data.row_count] * data.normalized_weights).T,
        )
        sums = factors @ data.matrix.values
        sums -= factors.sum(axis=1, keepdims=True) * design.center[: data.column_count]
        sums *= design.basis.scale[: data.column_count]
        return sums

    def _count_kkt_satisfied(self, results: list[SearchResult], strengths: Array) -> int:
        """Count the leading `results` that are optimal with the other columns at zero.

        Store the gradient from which to choose the next working set.
        """
        assert self.subproblem
        derivatives = np.vstack(
            [
                self.subproblem.objective.compute_derivatives(result.theta).derivatives
                for result in results
            ]
        )
        gradients = self._compute_gradients(derivatives)
        kkt_ratios = self._compute_kkt_ratios(gradients, strengths[: len(results)])
        kkt_ratios[:, self.working_set] = 0.0
        accepted_count = int(np.argmax(np.append(kkt_ratios.max(axis=1) > _KKT_THRESHOLD, True)))
        self.gradient = gradients[min(accepted_count, len(results) - 1)][None]
        return accepted_count

    def _choose_batch_size(self) -> int:
        """Return how many strengths one call solves, between polls of the time limit."""
        width, subproblem = self.full_objective.data.width, self.subproblem
        if not (self.uses_all_columns and self.full_objective.task.loss.quadratic):
            return _STRENGTHS_PER_CHECK
        is_ridge = isinstance(subproblem, GramPathModel) and subproblem.is_ridge
        work = (
            3 * width**2 * costs.PRODUCT_WORK if is_ridge else costs.estimate_cholesky_work(width)
        )
        return max(int(costs.SLICE_WORK // (work + costs.CALL_WORK)), _STRENGTHS_PER_CHECK)

    def solve(self, strengths: Array, start: CoefAndIntercept | None) -> list[PathSolution]:
        """Solve a prefix of `strengths`. If that is empty, the next call restarts from `start`."""
        full, strengths = self.full_objective, strengths[: self._choose_batch_size()].copy()
        if self.subproblem is None:
            theta = full.from_original_units(*start) if start else full.make_constant_model()
        for _ in range(_MAX_ROUNDS if self.is_usable else 0):
            if self.subproblem is None:
                if not (self.uses_all_columns or self._choose_working_set(theta, strengths[-1])):
                    self.failure_count = _MAX_FAILURES
                    break
                self.subproblem = self._build_subproblem(theta)
            if not (results := self.subproblem.solve(strengths)):
                break
            count = len(results)
            if not self.uses_all_columns:
                count = self._count_kkt_satisfied(results, strengths)
            solutions = self._to_solutions(results[:count]) if count else []
            if count < len(strengths):
                self.subproblem = None
            if solutions:
                return solutions
            theta = full.design.expand_from_columns(results[0].theta, self.working_set)
        self.subproblem, self.gradient = None, np.empty(0)
        self.failure_count += 1
        return []
