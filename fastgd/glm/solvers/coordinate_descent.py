"""The proximal Newton direction without an explicit Hessian, by coordinate descent on X."""

import math
from functools import cached_property

import numpy as np

from fastgd import budget, costs
from fastgd.glm.convergence import NewtonStep
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers.line_search import SearchRay
from fastgd.kernels.loops.coordinate_descent import (
    CURVATURE,
    MAX_STEP,
    SCALE,
    SHIFT,
    CoordinateModel,
    list_candidate_columns,
    measure_columns,
    sweep_columns,
)
from fastgd.kernels.model.rows import RowReader
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.thread_pool import partition_range, wake_workers

# The most that one coordinate update may change a score, where curvature is exponential in the
# score.
_MAX_SCORE_CHANGE = 2.0
_INITIAL_STEP_PASSES = 5  # The assumed cost of a step, in passes, before the first one is measured.
_MAX_SWEEPS, _SLOW_SWEEP_COUNT = 100, 20
_MIN_DAMPING = 1e-10
_TOLERABLE_FRACTION = 0.06  # On a path, a step may leave this fraction of its gap to the next.
_PRECISION = 1e-3  # A solved subproblem's last sweep gains at most this fraction of the tolerance.


def is_applicable(objective: GLMObjective) -> bool:
    """Return whether there is one output and X is cheap to transpose."""
    data = objective.data
    return bool(
        objective.shape[0] == 1
        and data.is_in_memory
        and (data.is_sparse or data.entry_count <= costs.LARGE_ENTRIES)
    )


class CoordinateDescentModel:
    """Minimises the quadratic model by coordinate descent, on a lazily transposed copy of X."""

    def __init__(self, objective: GLMObjective) -> None:
        self.objective, data = objective, objective.data
        self.column_table = allocate_aligned(CURVATURE + 1, data.width)
        shift, self.column_table[SCALE] = objective.design.basis.shift, objective.design.basis.scale
        if shift.size:
            self.column_table[SHIFT] = shift * self.column_table[SCALE]
        # The rows of a rare column may have almost no curvature, and its huge update would spoil
        # the whole step.
        loss = objective.task.loss
        self.column_table[MAX_STEP] = (
            _MAX_SCORE_CHANGE / objective.design.max_magnitudes
            if loss.can_separate or loss.log_link
            else np.inf
        )
        self.index_buffers = np.empty((4, data.width), np.uint32)
        self.step_count = 0
        self.sweep_count = self.work = self.active_count = 0  # Of the most recent step.
        self.remainder = math.inf  # At least its last sweep's fraction of the decrease.

    @cached_property
    def _transposed(self) -> tuple[RowReader, Array]:
        return self.objective.dataset.get_transpose(self.objective.design.basis.center)

    @property
    def passes_per_step(self) -> float:
        """The cost of a step, in passes over the data."""
        return 1 + (
            self.work / self.objective.data.work if self.step_count else _INITIAL_STEP_PASSES
        )

    @property
    def is_slow(self) -> bool:
        """Whether the last step cost more than a Hessian of its active columns would have."""
        return (
            self.sweep_count > _SLOW_SWEEP_COUNT
            and 10 * self.work > costs.estimate_cholesky_work(self.active_count)
        )

    def compute_direction(
        self,
        point: EvaluatedPoint,
        subgradient: Array,
        damping: float,
        tolerable_fraction: float,
        *,
        max_remainder: float = 1.0,
    ) -> SearchRay:
        """Admit the columns with the largest subgradients, and sweep until the decrease is small.

        Leaving `tolerable_fraction` of the gap would still meet the tolerance. `max_remainder` caps
        the fraction of the decrease that the last sweep may contribute.
        """
        objective, data = self.objective, self.objective.dataset
        penalty = objective.elastic_penalty
        columns, column_work = self._transposed
        damping = max(damping, _MIN_DAMPING) * objective.estimate_curvature(point)
        curvatures, *row_buffers = allocate_aligned(3, pad_to_lanes(data.row_count + 1))
        row_curvatures = curvatures[: data.row_count]
        row_curvatures[:] = data.normalized_weights
        if not objective.task.loss.quadratic:
            row_curvatures *= objective.compute_hessian_weights(point.theta) + damping
        inverse_intercept_curvature = 1 / row_curvatures.sum() if objective.task.intercept else 0.0
        point_fields = point.theta[0], point.gradient[0], data.column_count
        model = CoordinateModel(
            columns,
            curvatures,
            row_buffers[0],
            row_buffers[1],
            self.column_table,
            penalty,
            inverse_intercept_curvature,
            *point_fields,
        )

        free_count, candidate_count = list_candidate_columns(
            model, subgradient[0], self.index_buffers[0], self.index_buffers[1]
        )
        candidates = self.index_buffers[1, :candidate_count]
        max_admitted = max(free_count, costs.ADMITTED_COLUMNS)
        if candidate_count > max_admitted:
            order = np.argpartition(np.abs(subgradient[0].take(candidates)), -max_admitted)
            candidates = candidates[order[-max_admitted:]]
        active_columns = np.concatenate([self.index_buffers[0, :free_count], candidates])
        work, self.step_count = int(column_work.take(active_columns).sum()) + 1, self.step_count + 1
        partitioning = partition_range(
            0, active_columns.size, data.choose_partition_count(work, 1), data.thread_count
        )
        wake_workers(partitioning.worker_count)
        measure_columns(partitioning, model, active_columns, 1e-3 * damping)
        # While the active set is still changing, an accurate solution would be wasted.
        sweep_tol = (
            0.1
            if candidate_count > 0.1 * free_count
            else 0.01
            if candidate_count > 0.003 * free_count
            else 1e-4
        )
        sweep_tol = min(max(sweep_tol, 0.03 * tolerable_fraction), max_remainder)
        direction = np.zeros_like(point.theta)
        max_sweeps = min(2 + costs.SWEEP_WORK // work, _MAX_SWEEPS)
        self.sweep_count, derivative = sweep_columns(
            model,
            active_columns,
            self.index_buffers[2:],
            max_sweeps,
            sweep_tol,
            self.step_count,
            direction[0],
        )
        self.work, self.active_count = 2 * (self.sweep_count + 1) * work, active_columns.size
        self.remainder = (
            sweep_tol
            if self.sweep_count < max_sweeps and candidate_count <= max_admitted
            else math.inf
        )
        budget.charge_work(self.work)
        return SearchRay(direction, derivative, (penalty.low, penalty.high))


class CoordinateStepModel(CoordinateDescentModel):
    """The `StepModel` of a path that is too wide for an explicit Hessian."""

    def compute_step(
        self, point: EvaluatedPoint, allowed_gap: float, previous_decrease: float
    ) -> tuple[SearchRay, NewtonStep | None]:
        subgradient = self.objective.compute_subgradient(point)
        for max_remainder in 1.0, _PRECISION:
            ray = self.compute_direction(
                point, subgradient, 0.0, _TOLERABLE_FRACTION, max_remainder=max_remainder
            )
            decrease = 0.5 * abs(ray.derivative)
            if 2 * decrease > allowed_gap:
                break
            if not decrease or self.remainder * decrease <= _PRECISION * allowed_gap:
                return ray, NewtonStep(ray.direction, decrease, self.objective)
        return ray, None
