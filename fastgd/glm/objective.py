"""The objective of a `GLMTask` and its gradient, in the coordinates of a `DesignMatrix`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.data.chunked import Data
from fastgd.data.dataset import Dataset
from fastgd.data.row_passes import allocate_pass_buffer
from fastgd.data.schema import format_features
from fastgd.data.targets import NO_OFFSET
from fastgd.glm.basis import Basis, make_identity_basis, make_standardized_basis
from fastgd.glm.design import DesignMatrix
from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.loops.objective import (
    RowObjective,
    compute_value_and_gradient,
    evaluate_penalty,
    reduce_partitions,
    to_weights,
)
from fastgd.kernels.loops.passes import DERIVATIVE_SQUARES, LOSS, OUTPUT_HESSIAN
from fastgd.kernels.loops.quasi_newton import compute_min_subgradient, estimate_score_magnitude
from fastgd.kernels.model.losses import Loss
from fastgd.kernels.model.outputs import BlockBuffers
from fastgd.kernels.model.penalties import ElasticNetPenalty, Penalty, RidgePenalty
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.thread_pool import wake_workers

EPSILON = 2.0**-52
_MAX_L2 = 1e300  # A larger L2 would also hold the weight at zero.
_NO_GRADIENT, _NO_HESSIAN_WEIGHTS = np.empty((0, 0)), np.empty(0)


class EvaluatedPoint(NamedTuple):
    """A parameter array with the objective's value and gradient there."""

    theta: Array
    value: float  # Mean loss plus penalty.
    gradient: Array  # Of the mean loss, without the penalty.
    row_means: Array  # Means over the rows, laid out as in `kernels.loops.passes`.

    @property
    def derivative_rms(self) -> float:
        return math.sqrt(self.row_means[DERIVATIVE_SQUARES])

    @property
    def mean_curvature(self) -> float:
        """The loss's second derivative, averaged over rows and outputs."""
        output_count = len(self.theta)
        return float(
            self.row_means[OUTPUT_HESSIAN]
            if output_count == 1
            else self.row_means[OUTPUT_HESSIAN :: output_count + 1].mean()
        )


def _apply_to_chunk[R](
    task: GLMTask, basis: Basis, function: Callable[[GLMObjective], R], chunk: Dataset
) -> R:
    return function(GLMObjective(replace(task, data=chunk), basis))


def _evaluate_flattened(theta: Array, objective: GLMObjective) -> Array:
    point = objective.evaluate(theta)
    return np.concatenate([point.gradient, point.row_means], axis=None)


def _drop_offset(data: Dataset) -> Dataset:
    return data.with_targets(data.targets._replace(offset=NO_OFFSET))


class GLMObjective:
    """The mean loss plus penalty of a linear model, as a function of standardised `theta`."""

    _last_theta: Array | None = None  # The `theta` of the most recent pass over the rows.
    last_point: EvaluatedPoint | None = None
    # A `theta` and the per-row derivatives at it.
    _cached_derivatives: tuple[Array, BlockBuffers] | None = None

    def __init__(self, task: GLMTask, basis: Basis) -> None:
        self.task, self.data, self.column_count = task, task.data, task.data.column_count
        self.design = DesignMatrix(task.data, task.statistics, task.intercept, basis)
        self.shape = task.output_count, task.data.width
        self.penalty, self.work = self._build_scaled_penalty(), task.data.work * self.shape[0]
        # A pass fits in one kernel call.
        self.is_single_call = task.data.is_in_memory and self.work < costs.PASS_SLICE_WORK
        if task.data.is_in_memory:
            self.partitioning = task.dataset.partition_rows(
                task.dataset.choose_partition_count(self.work, math.prod(self.shape)), task.outputs
            )

    @cached_property
    def dataset(self) -> Dataset:
        """The data, for code that needs its rows in memory."""
        return self.task.dataset

    def bind_to_chunks[R](self, function: Callable[[GLMObjective], R]) -> Callable[[Dataset], R]:
        return partial(_apply_to_chunk, self.task.without_data(), self.design.basis, function)

    def average[R](self, function: Callable[[GLMObjective], R]) -> R:
        """Return the weighted mean of `function` over the in-memory objectives of all chunks."""
        return (
            function(self)
            if self.data.is_in_memory
            else self.data.average(self.bind_to_chunks(function))
        )

    def reduce[R](self, function: Callable[[GLMObjective], R], combine: Callable[[R, R], R]) -> R:
        return (
            function(self)
            if self.data.is_in_memory
            else self.data.reduce(self.bind_to_chunks(function), combine)
        )

    def _build_scaled_penalty(self) -> Penalty:
        penalties, scale = self.task.penalties, self.design.basis.scale[: self.column_count]
        penalty_arrays = allocate_pass_buffer(
            self.data, 1 if penalties.is_smooth else 4, self.shape[1]
        )
        if not isinstance(penalties.l2, float) or penalties.l2:
            with np.errstate(over="ignore"):
                penalty_arrays[0, : self.column_count] = np.minimum(
                    penalties.l2 * scale * scale, _MAX_L2
                )
        if penalties.is_smooth:
            return RidgePenalty(penalty_arrays[0])
        penalty_arrays[1, : self.column_count] = penalties.l1 * scale
        penalty_arrays[2], penalty_arrays[3] = -math.inf, math.inf
        np.divide(penalties.low, scale, out=penalty_arrays[2, : self.column_count], where=scale > 0)
        np.divide(
            penalties.high, scale, out=penalty_arrays[3, : self.column_count], where=scale > 0
        )
        if penalty_arrays[0].max() == _MAX_L2:
            for j in np.flatnonzero(
                (penalty_arrays[0] == _MAX_L2) & ((penalty_arrays[2] > 0) | (penalty_arrays[3] < 0))
            ):
                column = format_features(self.task.schema, [j])
                raise ValueError(
                    f"l2 is too large for {column} of X, whose bounds exclude zero; rescale X"
                )
        return ElasticNetPenalty(*penalty_arrays)

    def with_data(self, data: Data) -> GLMObjective:
        """Return the same objective, in the same basis, over `data`."""
        return GLMObjective(replace(self.task, data=data), self.design.basis)

    def take_columns(self, columns: Array) -> GLMObjective:
        task = self.task.take_columns(columns)
        selected = np.append(columns, self.column_count)
        basis_arrays = (
            np.pad(array[selected], (0, task.data.width - selected.size)) if array.size else array
            for array in self.design.basis
        )
        return GLMObjective(task, Basis(*basis_arrays))

    def with_loss(self, loss: Loss) -> GLMObjective:
        other = GLMObjective(replace(self.task, loss=loss), self.design.basis)
        other.design = self.design
        return other

    @property
    def elastic_penalty(self) -> ElasticNetPenalty:
        """The penalty of a task that has L1 or bounds."""
        assert isinstance(self.penalty, ElasticNetPenalty)
        return self.penalty

    @cached_property
    def _column_centers(self) -> Array:
        return self.design.center[: self.column_count]

    @cached_property
    def constant_penalty(self) -> float:
        """The penalty of the weights that bounds force on uninformative columns.

        It is added to the reported objective.
        """
        penalties = self.task.penalties
        if penalties.is_smooth:
            return 0.0
        forced_coef = np.where(
            self.design.basis.scale[: self.column_count] > 0,
            0.0,
            np.clip(0.0, penalties.low, penalties.high),
        )
        if not forced_coef.any():
            return 0.0
        return self.shape[0] * float(
            np.sum(0.5 * penalties.l2 * forced_coef**2 + penalties.l1 * np.abs(forced_coef))
        )

    def to_original_units(self, theta: Array) -> tuple[Array, Array]:
        """Return the coefficients (outputs x columns) and intercepts in original units."""
        column_count, penalties = self.column_count, self.task.penalties
        coef = theta[:, :column_count] * self.design.basis.scale[:column_count]
        if not penalties.is_smooth:
            # Undo the rounding error of scaling and unscaling.
            for bound in penalties.low, penalties.high:
                coef = np.where(np.abs(coef - bound) <= 8 * EPSILON * np.abs(coef), bound, coef)
            coef = np.clip(coef, penalties.low, penalties.high) + 0.0
        return coef, theta[:, column_count] - (coef * self._column_centers).sum(axis=1)

    def from_original_units(self, coef: Array, intercept: Array) -> Array:
        theta = np.zeros((len(coef), self.shape[1]))
        scale = self.design.basis.scale[: self.column_count]
        np.divide(coef, scale, out=theta[:, : self.column_count], where=scale > 0)
        if self.task.intercept:
            theta[:, self.column_count] = intercept + (coef * self._column_centers).sum(axis=1)
        return self.clip_to_bounds(theta)

    def convert_theta(self, source: GLMObjective, theta: Array) -> Array:
        """Express `theta`, which is in the basis of `source`, in this objective's basis."""
        return self.from_original_units(*source.to_original_units(theta))

    def clip_to_bounds(self, theta: Array) -> Array:
        return (
            theta
            if self.task.penalties.is_smooth
            else np.clip(theta, self.elastic_penalty.low, self.elastic_penalty.high)
        )

    def check_initial_value(self, value: float) -> None:
        if not math.isfinite(value + self.constant_penalty):
            raise ValueError(
                "the objective overflows at the initial point: "
                "y, offset, bounds or init is too large"
            )
        if abs(value) < 1e-303 and self.task.score_scale < 1e-151:
            raise ValueError("the objective underflows: y varies by less than 1e-150; rescale it")

    def make_constant_model(self) -> Array:
        theta = np.zeros(self.shape)
        theta[:, self.column_count] = self.task.initial_intercept
        return self.clip_to_bounds(theta)

    def evaluate_into(self, theta: Array, gradient: Array) -> Array:
        """Write the gradient of the mean loss into `gradient`, and return the row means."""
        if not self.data.is_in_memory:
            means = self.average(partial(_evaluate_flattened, theta))
            gradient[:] = means[: theta.size].reshape(theta.shape)
            return means[theta.size :]
        kernel_objective, self._last_theta = self.kernel_objective, None
        try:
            if self.is_single_call:
                budget.charge_work(self.work + costs.CALL_WORK)
                wake_workers(self.partitioning.worker_count)
                compute_value_and_gradient(kernel_objective, theta, gradient)
            else:
                to_weights(
                    theta,
                    kernel_objective.scale,
                    kernel_objective.shift,
                    self.column_count,
                    kernel_objective.weights,
                )
                kernel_objective.sums.fill(0.0)
                self.dataset.add_gradient(kernel_objective)
                reduce_partitions(kernel_objective, gradient)
        except KeyboardInterrupt, budget.BudgetExhaustedError:
            kernel_objective.gradients.fill(0.0)
            raise
        self._last_theta = theta
        return kernel_objective.sums[0, : OUTPUT_HESSIAN + self.shape[0] ** 2].copy()

    def evaluate(self, theta: Array) -> EvaluatedPoint:
        gradient = np.empty(self.shape)
        row_means = self.evaluate_into(theta, gradient)
        value = row_means.item(LOSS) + evaluate_penalty(self.penalty, theta)
        self.last_point = EvaluatedPoint(theta, value, gradient, row_means)
        return self.last_point

    def evaluate_value(self, theta: Array) -> EvaluatedPoint:
        """Evaluate at `theta`, possibly without the gradient.

        For a constant model, this avoids reading a large X.
        """
        can_skip_features = (
            self.data.work >= costs.LARGE_WORK
            if self.data.is_in_memory
            else self.data.label_summary
        )
        if not can_skip_features or theta[:, : self.column_count].any():
            return self.evaluate(theta)
        task = replace(self.task, data=self.data.label_summary or self.data).take_columns(
            np.empty(0, np.intp)
        )
        intercept_only = make_unscaled_objective(task)
        point = intercept_only.evaluate(
            intercept_only.from_original_units(theta[:, :0], theta[:, self.column_count])
        )
        return point._replace(theta=theta, gradient=_NO_GRADIENT)

    def compute_subgradient(self, point: EvaluatedPoint) -> Array:
        """Return the minimum-norm subgradient of the loss plus the penalty."""
        subgradient = np.empty(self.shape)
        compute_min_subgradient(self.penalty, point.theta, point.gradient, subgradient)
        return subgradient

    def ensure_gradient(self, point: EvaluatedPoint) -> EvaluatedPoint:
        """Return `point`, evaluated again if `evaluate_value` omitted its gradient."""
        return point if point.gradient.size else self.evaluate(point.theta)

    @cached_property
    def kernel_objective(self) -> RowObjective:
        return self.build_kernel_objective(
            self.partitioning.worker_count + 1, self.dataset.matrix.block_rows
        )

    def build_kernel_objective(self, buffer_count: int, block_rows: int) -> RowObjective:
        """Return the mean loss as a kernel record, with `buffer_count` scratch buffers."""
        data, basis, output_count = self.dataset, self.design.basis, self.shape[0]
        vectors = allocate_aligned(self.partitioning.partition_count + 1, *self.shape)
        return RowObjective(
            self.partitioning,
            allocate_aligned(buffer_count, 3, output_count, block_rows),
            self.design.rows,
            data.row_indices,
            self.task.outputs,
            data.targets,
            data.weight_scale,
            vectors[0],
            _NO_HESSIAN_WEIGHTS,
            vectors[1:],
            allocate_pass_buffer(
                data,
                self.partitioning.partition_count,
                pad_to_lanes(OUTPUT_HESSIAN + output_count**2),
            ),
            basis.scale,
            basis.shift,
            self.column_count,
            1 / (data.total_weight * data.weight_scale),
        )

    def compute_derivatives(self, theta: Array, *, cache: bool = False) -> BlockBuffers:
        """Return the per-row derivatives. With `cache`, retain them for the same `theta`."""
        if self._cached_derivatives and self._cached_derivatives[0] is theta:
            return self._cached_derivatives[1]
        self._cached_derivatives = None
        terms = self.dataset.compute_derivatives(
            self.task.outputs, self.design.compute_scores(theta)
        )
        self._cached_derivatives = (theta, terms) if cache else None
        return terms

    def compute_hessian_weights(self, theta: Array) -> Array:
        """Return each row's curvature, averaged over outputs.

        For one output, every later pass records the curvatures as a by-product.
        """
        if self.shape[0] > 1:
            return self.compute_derivatives(theta).curvatures.mean(axis=0)
        if not self.kernel_objective.hessian_weights.size:
            self.kernel_objective = self.kernel_objective._replace(
                hessian_weights=allocate_aligned(pad_to_lanes(self.data.row_count))
            )
            self._last_theta = None
        if theta is not self._last_theta:
            self.evaluate(theta)
        return self.kernel_objective.hessian_weights[: self.data.row_count]

    @cached_property
    def null_model_value(self) -> float:
        """The objective of the best constant score, ignoring bounds, offset and `init`."""
        data = self.data.map_chunks(_drop_offset)
        task = replace(self.task, data=data, penalties=Penalties(), intercept=True)
        null_objective = make_unscaled_objective(task)
        return null_objective.evaluate_value(null_objective.make_constant_model()).value

    @cached_property
    def preconditioner_diagonal(self) -> Array:
        """The columns' mean squares, for a diagonal preconditioner; 1 for empty columns.

        With more columns than rows, unequal scaling would move the iterate out of the row space of
        X, and only L2 would correct that, slowly. So columns are then scaled equally in the
        penalty's units, except those whose norm exceeds that of a typical row.
        """
        squares, l2 = self.design.mean_squares, self.penalty.l2
        if self.column_count > self.data.row_count and self.task.penalties.is_smooth:
            level = np.sum(squares[l2 > 0] / l2[l2 > 0]) / self.data.row_count
            return np.maximum(squares, level * l2) + (squares == 0)
        return squares + (squares == 0)

    def estimate_score_distance(self, point: EvaluatedPoint) -> float:
        """Estimate how far the scores must move, which bounds or `init` may increase."""
        loss_distance = 0.1 * float(point.row_means[LOSS]) / (point.derivative_rms or math.inf)
        rounding = 1e-14 * estimate_score_magnitude(point.theta, self.design.mean_squares)
        return max(self.task.score_scale, loss_distance, rounding)

    def estimate_curvature(self, point: EvaluatedPoint) -> float:
        """Return the typical curvature near `point`; at kinks, derivative per unit of score."""
        loss = self.task.loss
        if (loss.can_separate or loss.log_link or loss.quadratic) and point.mean_curvature > 0:
            return point.mean_curvature
        derivative_rms = point.derivative_rms / math.sqrt(self.shape[0])
        return (
            max(point.mean_curvature, derivative_rms / self.estimate_score_distance(point)) or 1.0
        )


def make_unscaled_objective(task: GLMTask) -> GLMObjective:
    return GLMObjective(task, make_identity_basis(task))


def make_standardized_objective(task: GLMTask) -> GLMObjective:
    return GLMObjective(task, make_standardized_basis(task, per_sample=False, curvature=1.0))
