"""Stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013), with momentum.

The dual requires an L2 penalty. A weight without one gets an L2 term centred on its previous value
(the proximal point method). That applies to the intercept, and to all weights when a kinked loss
has only an L1 penalty.
"""

import math
from dataclasses import replace

import numpy as np

from fastgd import budget, costs
from fastgd.glm import basis
from fastgd.glm.convergence import ConvergenceTest, Search, SearchStep
from fastgd.glm.duality import compute_duality_bound
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers.proximal import apply_prox
from fastgd.glm.solvers.smoothing import SmoothSolver
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.quasi_newton import compute_duality_gap
from fastgd.kernels.loops.sdca import (
    DUAL_VARIABLES,
    SCORE_STEP,
    WEIGHT_STEP,
    DualState,
    ParallelRowUpdate,
    SerialRowUpdate,
    run_dual_steps,
)
from fastgd.kernels.loops.stochastic import shuffle_indices
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.thread_pool import partition_range, wake_workers

# A row whose dual gain is below this fraction of the mean is skipped until the next full sweep.
_SHRINKING_THRESHOLD = 0.3
_MAX_MOMENTUM = 0.8
# How far a typical row's derivative changes its own score, in units of `score_scale`.
_PROXIMAL_STEP_SCALE = 30
# Above this mean ratio of a row's squared norm to the total L2, SDCA beats Newton's method.
_MIN_CONDITION_PER_ROW = 3
# This many columns must not exceed the sum of all the others by this ratio.
_DOMINANT_COLUMN_COUNT, _MAX_DOMINANCE_RATIO = 32, 20
# The intercept column's value relative to a typical row norm; a larger one would correlate all
# rows.
_INTERCEPT_SCALING = 0.3
_SWEEP_OVERHEAD_ROWS = 100  # The Python overhead of a sweep, in row updates.
_RELATIVE_ROUNDING = 1e-14  # Of the dual objective.
_TARGET_TOL_EPOCHS = 500  # After this many epochs, `tol` replaces `target_tol`.


def _is_linear_program(task: GLMTask) -> bool:
    return bool(
        task.loss.is_piecewise_linear and np.all(task.penalties.l1) and not task.penalties.has_l2
    )


def is_applicable(task: GLMTask) -> bool:
    if not (task.loss.supports_dual_ascent and task.data.is_in_memory):
        return False
    return bool(np.all(task.penalties.l2) and not task.may_separate) or _is_linear_program(task)


def is_faster_than_newton(task: GLMTask) -> bool:
    """Return whether SDCA beats Newton's method: for kinked losses, or wide and weakly penalised X.

    SDCA works in the penalty's units, where a few dominant columns would make all rows nearly
    parallel.
    """
    squares = task.statistics.std**2 + task.statistics.mean**2 * (not task.intercept)
    column_ratios = squares / (1.0 if _is_linear_program(task) else task.penalties.l2)
    condition_number = column_ratios.sum()
    dominant_count = min(_DOMINANT_COLUMN_COUNT, column_ratios.size // 2)
    if (
        condition_number
        > _MAX_DOMINANCE_RATIO
        * np.partition(column_ratios, -dominant_count - 1)[
            : column_ratios.size - dominant_count
        ].sum()
    ):
        return False
    if task.loss.is_piecewise_linear:
        return True
    is_wide = task.data.row_count < task.data.column_count and task.dataset.matrix.is_row_major
    is_wide &= task.penalties.is_smooth
    return (
        is_wide
        and not task.loss.quadratic
        and bool(condition_number > _MIN_CONDITION_PER_ROW * task.data.row_count)
    )


class _DualAscent:
    def __init__(self, task: GLMTask, intercept: Array) -> None:
        data, l2, output_count = task.dataset.to_row_major(), task.penalties.l2, task.output_count
        self.proximal_center: Array | None = None
        if _is_linear_program(task):
            self.proximal_center = np.zeros((output_count, data.width))
            total_variance = float(np.sum(task.statistics.std**2))
            l2 = max(
                (total_variance or 1.0)
                / (_PROXIMAL_STEP_SCALE * data.row_count * task.score_scale),
                1e-300,
            )
        self.task = replace(task, data=data)
        intercept_index = data.column_count
        max_l2 = float(np.max(l2))
        standardized = basis.make_standardized_basis(task, per_sample=True, curvature=1.0)
        center, scale = standardized.center, standardized.scale
        # Rescale so that all columns have the same L2.
        scale[:intercept_index] = np.where(scale[:intercept_index] > 0, np.sqrt(max_l2 / l2), 0.0)
        self.objective = GLMObjective(self.task, basis.Basis(center, basis.NO_SHIFT, scale))
        norms = self.objective.design.compute_squared_row_norms() - task.intercept

        self.intercept_scale = _INTERCEPT_SCALING * math.sqrt(
            np.median(data.select_rows(norms)) or norms.max() or 1.0
        )
        center = center.copy()
        center[intercept_index] *= self.intercept_scale
        row_state = allocate_aligned(data.matrix.row_count, DUAL_VARIABLES + output_count)
        weight = data.targets.weight if data.targets.weight.size else 1.0
        row_state[:, WEIGHT_STEP] = weight / (data.total_weight * max_l2)
        row_state[:, SCORE_STEP] = (
            row_state[:, WEIGHT_STEP] * (norms + task.intercept * self.intercept_scale**2) + 1e-300
        )
        unprojected = allocate_aligned(output_count, data.width)
        unprojected[:, intercept_index] = self.intercept_center = intercept / self.intercept_scale
        rows = data.matrix.as_sample_rows(center, None if isinstance(l2, float) else scale)
        self.dual = DualState(
            rows,
            task.outputs,
            data.targets,
            self.objective.penalty,
            1 / max_l2,
            row_state,
            np.zeros((3, output_count, 1)),
            np.zeros(output_count),
            unprojected,
            self.objective.clip_to_bounds(unprojected),
        )
        self.sweep_count, self.worker_count, self.gain, self.previous_gain = 0, 0, 0.0, 0.0
        self.previous_state: list[Array] = []  # The state after the second-to-last sweep.
        self.update_strategy: ParallelRowUpdate | SerialRowUpdate = SerialRowUpdate(0.0)
        if not data.is_sparse and data.width >= costs.SDCA_PARALLEL_WIDTH:
            self.update_strategy = ParallelRowUpdate(
                partition_range(0, data.width, 2, data.thread_count),
                allocate_aligned(2, pad_to_lanes(output_count)),
            )
            self.worker_count = self.update_strategy.partitioning.worker_count

    def _run_sweep(self, row_indices: Array) -> Array:
        """Update `row_indices` in a new random order. Return those that are still active."""
        data, dual = self.task.data, self.dual
        order, gains = np.empty_like(row_indices), np.empty(row_indices.size)
        shuffle_indices(order, row_indices, 0, self.sweep_count)
        self.sweep_count += 1
        slice_rows = max(1, data.row_count * costs.SLICE_WORK // (data.work * len(dual.theta)))
        for start in range(0, order.size, slice_rows):
            budget.charge_work(self.objective.work * min(slice_rows, order.size) / data.row_count)
            wake_workers(self.worker_count)
            run_dual_steps(
                self.update_strategy,
                dual,
                order[start : start + slice_rows],
                gains[start : start + slice_rows],
            )
        # Move the proximal centre halfway to the intercept, which shifts the intercept equally.
        intercept_shift = 0.5 * (dual.theta[:, data.column_count] - self.intercept_center)
        self.intercept_center += intercept_shift
        dual.unprojected[:, data.column_count] = dual.theta[:, data.column_count] = (
            dual.theta[:, data.column_count] + intercept_shift
        )
        self.gain = float(gains.sum())
        return order[gains > _SHRINKING_THRESHOLD * self.gain / data.row_count]

    def _move_proximal_center(self, center: Array) -> None:
        unprojected, theta = self.dual.unprojected, self.dual.theta
        features = slice(self.objective.column_count)
        unprojected[:, features] += theta[:, features] - center[:, features]
        center[:] = theta
        theta[:] = apply_prox(self.objective.elastic_penalty, unprojected, self.dual.inverse_l2)

    def _apply_momentum(self, gain_ratio: float) -> None:
        """Extrapolate between sweeps, with more momentum the closer `gain_ratio` is to 1."""
        dual = self.dual
        state = dual.row_state[:, DUAL_VARIABLES:], dual.unprojected, self.intercept_center
        previous_state, self.previous_state = self.previous_state, [array.copy() for array in state]
        if gain_ratio < 1:
            for array, previous in zip(state, previous_state, strict=True):
                previous -= array
                previous *= min(gain_ratio, _MAX_MOMENTUM)
                array -= previous
            if dual.penalty.has_prox():
                dual.theta[:] = apply_prox(
                    self.objective.elastic_penalty, dual.unprojected, dual.inverse_l2
                )

    def run_epochs(self, epochs: int, gain_tol: float) -> int:
        """Run up to `epochs`, or until a sweep gains at most `gain_tol`. Return the number run."""
        all_rows = self.task.dataset.copy_row_indices()
        if self.task.loss.is_piecewise_linear:
            self._run_with_shrinking(all_rows, epochs)
            return epochs
        for epoch in range(epochs):
            if self.gain:
                self._apply_momentum(
                    self.gain / self.previous_gain if self.previous_gain else math.inf
                )
            self.previous_gain = self.gain
            self._run_sweep(all_rows)
            if self.gain <= gain_tol:
                return epoch + 1
        return epochs

    def _run_with_shrinking(self, all_rows: Array, epochs: int) -> None:
        """Sweep mostly the active rows: with a kinked loss, most duals converge early."""
        remaining_work = epochs * all_rows.size
        while remaining_work > 0:
            if self.proximal_center is not None:
                self._move_proximal_center(self.proximal_center)
            active, round_work = self._run_sweep(all_rows), 3 * all_rows.size
            remaining_work -= all_rows.size
            while active.size and min(remaining_work, round_work) > 0:
                cost = active.size + _SWEEP_OVERHEAD_ROWS
                remaining_work, round_work = remaining_work - cost, round_work - cost
                if not self._run_sweep(active).size:
                    break

    def get_weights(self) -> tuple[Array, Array]:
        theta = self.dual.theta.copy()
        theta[:, self.objective.column_count] *= self.intercept_scale
        return self.objective.to_original_units(theta)

    def compute_kinked_dual_value(self, value: float) -> float:
        """Return a kinked loss's dual objective, with the dual variables scaled to sum to zero."""
        task, data, objective = self.task, self.task.dataset, self.objective
        derivatives = self.dual.row_state[:, DUAL_VARIABLES].copy()
        positive_mass, negative_mass = (
            data.compute_mean(np.maximum(sign * data.select_rows(derivatives), 0))
            for sign in (1, -1)
        )
        if task.intercept and positive_mass != negative_mass:
            derivatives[(derivatives > 0) == (positive_mass > negative_mass)] *= min(
                positive_mass, negative_mass
            ) / max(positive_mass, negative_mass)
        y, offset, zero = data.targets.y, data.targets.offset, np.zeros(objective.shape)
        gradient = objective.design.compute_mean_row(data.select_rows(derivatives)[None])
        conjugate_value = compute_duality_gap(
            objective.penalty, zero, gradient, zero[0], 0.0, data.column_count, value
        )
        return (
            -data.compute_mean(
                data.select_rows(derivatives * (y - offset[0] if offset.size else y))
            )
            - conjugate_value
        )


def search_dual(
    objective: GLMObjective,
    point: EvaluatedPoint,
    convergence: ConvergenceTest,
    fallback: SmoothSolver,
) -> Search:
    """Run SDCA. Switch to `fallback` if ill-conditioning stalls it or causes overflow."""
    task, initial_value, best = objective.task, point.value, point
    ascent = _DualAscent(task, objective.to_original_units(point.theta)[1])
    lower_bound, epoch_count, gain_tol, stalled_count = task.loss_lower_bound, 0, 0.0, 0
    while True:
        epoch_count += ascent.run_epochs(
            min((8 if gain_tol else 3) + epoch_count // 8, 100), gain_tol
        )
        point = objective.evaluate(objective.from_original_units(*ascent.get_weights()))
        stalled_count = (
            stalled_count + 1
            if abs(point.value - best.value) <= _RELATIVE_ROUNDING * abs(best.value)
            else 0
        )
        best, dual_value = point if point.value < best.value else best, lower_bound
        if task.loss.is_piecewise_linear:
            dual_value = ascent.compute_kinked_dual_value(best.value)
        elif point.value <= initial_value:
            # Far from the optimum, the bound's intercept correction is invalid.
            dual_value = (
                point.value
                - compute_duality_bound(objective, point)
                - _RELATIVE_ROUNDING * abs(point.value)
            )
        lower_bound = max(lower_bound, dual_value) if math.isfinite(dual_value) else lower_bound
        iterate = convergence.measure_iterate(best, with_duality_gap=False)
        gap = best.value - lower_bound
        rounding = 3 * _RELATIVE_ROUNDING * max(iterate.scale, abs(best.value))
        iterate = iterate._replace(resolution=iterate.resolution + rounding)
        if result := convergence.check_gap(
            iterate, gap, is_stalled=epoch_count >= _TARGET_TOL_EPOCHS
        ):
            return result
        # The gap is proportional to the gain, which predicts when to check again.
        if not task.loss.is_piecewise_linear:
            relative_tol = (
                convergence.tolerances.target_tol
                if epoch_count < _TARGET_TOL_EPOCHS
                else convergence.tolerances.tol
            )
            gain_tol = 0.7 * ascent.gain * iterate.get_allowed_gap(relative_tol) / gap
        yield SearchStep(best.theta, best.value)
        if (stalled_count == 3 or math.isnan(point.value)) and not task.loss.is_piecewise_linear:
            return (yield from fallback(objective, objective.ensure_gradient(best), convergence))
