"""The objective's Hessian: as a matrix, as a diagonal, and as Hessian-vector products."""

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fastgd.glm.design import ArrowStructure
from fastgd.glm.factorization import (
    MIN_RESOLVED_EIGENVALUE,
    ArrowFactor,
    DenseFactor,
    HessianFactor,
)
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.kernels.linalg.dense import (
    add_outer_product,
    compute_inner_product,
    multiply_matrix_vector,
)
from fastgd.kernels.loops.newton import regularize_softmax_hessian
from fastgd.runtime.memory import Array

# Relative to a typical diagonal entry. With a smaller pivot, rounding error in the gradient would
# appear as a gap.
_DIAGONAL_FLOOR = 1e-14
# Relative to the typical curvature. Separated rows have less than this.
_SATURATED_CURVATURE = 1e-9
_SATURATION_STEPS = 40  # After this many short steps, a row's curvature is negligible.
_PROJECTION_ITERATIONS = 5  # Each removes most of the component outside the null space.
# An eigenvalue within this factor of the sample ridge comes from the ridge, not the data.
_MIN_EIGENVALUE_TO_RIDGE = 3
_NEGLIGIBLE_DERIVATIVE = 1e-13  # Relative to the RMS derivative of the rows.
# Under a log or logit link, no curvature halves within this change of a score.
_MAX_SHORT_SCORE_CHANGE = 0.4


def estimate_hessian_diagonal(objective: GLMObjective, point: EvaluatedPoint) -> Array:
    """Estimate the Hessian's diagonal, assuming that all rows have the same curvature."""
    return (
        objective.estimate_curvature(point) * objective.preconditioner_diagonal
        + objective.penalty.l2
    )


def _compute_shared_weights(theta: Array, objective: GLMObjective) -> Array | None:
    """Return one Hessian weight per row, shared by all outputs; None for least squares."""
    if objective.task.loss.quadratic:
        return None
    return objective.compute_hessian_weights(theta)


def _compute_weighted_gram(theta: Array, objective: GLMObjective) -> Array:
    return objective.design.compute_gram(_compute_shared_weights(theta, objective))


def _compute_arrow_sums(theta: Array, arrow: ArrowStructure, objective: GLMObjective) -> Array:
    weights = _compute_shared_weights(theta, objective)
    return objective.dataset.compute_arrow_gram(
        objective.design.scaled_rows, weights, arrow.dense_columns, arrow.one_hot_columns
    )


def _compute_softmax_hessian(theta: Array, objective: GLMObjective) -> Array:
    output_count, width = objective.shape
    probabilities = objective.compute_derivatives(theta).scores
    blocks = np.zeros((output_count, width, output_count, width))
    for k in range(output_count):
        for other in range(k):
            gram = objective.design.compute_gram(probabilities[k] * probabilities[other])
            blocks[k, :, other] = blocks[other, :, k] = -gram
            blocks[k, :, k] += gram
            blocks[other, :, other] += gram
    hessian, intercept_index = blocks.reshape(output_count * width, -1), objective.column_count
    regularize_softmax_hessian(
        hessian,
        width,
        0 if objective.task.penalties.is_smooth else intercept_index,
        intercept_index + 1,
    )
    return hessian


class Hessian:
    """The Hessian over a `sample` of the rows, which may be the full objective.

    Unless `coupled`, one matrix approximates the block of every softmax class. With an `arrow`,
    only the factor is stored. `damping` is the Levenberg parameter, relative to the typical
    diagonal.
    """

    def __init__(
        self,
        objective: GLMObjective,
        sample: GLMObjective,
        point: EvaluatedPoint,
        *,
        coupled: bool,
        arrow: ArrowStructure | None,
        damping: float,
    ) -> None:
        self.sample = sample
        self.sample_fraction = sample.data.total_weight / objective.data.total_weight
        typical_curvature = objective.estimate_curvature(point)
        squares = objective.design.mean_squares
        # A sample can miss a rare column, so add one row's worth of curvature to each.
        sample_ridge = (
            typical_curvature * squares * (sample is not objective) / sample.data.row_count
        )
        diagonal_addend = (
            typical_curvature * ((damping + _DIAGONAL_FLOOR) * squares + (squares == 0))
            + sample_ridge
            + objective.penalty.l2
        )
        self._relative_ridge, self._saturation_ridge = 0.0, 0.0
        if arrow:
            sums = sample.average(partial(_compute_arrow_sums, point.theta, arrow))
            self.factor = ArrowFactor(
                objective.design,
                arrow,
                sums,
                diagonal_addend,
                estimate_hessian_diagonal(objective, point),
            )
            return
        compute_matrix = (
            _compute_softmax_hessian
            if coupled and objective.shape[0] > 1
            else _compute_weighted_gram
        )
        cached_gram = sample.design.cached_gram if objective.task.loss.quadratic else None
        self.matrix = (
            sample.average(partial(compute_matrix, point.theta))
            if cached_gram is None
            else cached_gram.copy()
        )
        diagonal = self.matrix.reshape(-1)[:: len(self.matrix) + 1].reshape(-1, squares.size)
        np.maximum(diagonal, 0.0, out=diagonal)
        diagonal += diagonal_addend
        self._saturation_ridge = (
            _SATURATED_CURVATURE
            * typical_curvature
            * (diagonal < MIN_RESOLVED_EIGENVALUE * typical_curvature * squares).any()
        )
        if sample is not objective:
            self._relative_ridge = float((sample_ridge / diagonal).max())

    @cached_property
    def factor(self) -> HessianFactor:
        return DenseFactor(self.matrix)

    @property
    def is_undersampled(self) -> bool:
        """Whether the sample ridge dominates the sampled Hessian in some direction."""
        return (
            self._relative_ridge > 0
            and isinstance(self.factor, DenseFactor)
            and self.factor.min_eigenvalue < _MIN_EIGENVALUE_TO_RIDGE * self._relative_ridge
        )

    def project_onto_null_space(self, theta: Array) -> Array | None:
        """Return the component of `theta` with zero curvature, or None if none is possible."""
        may_be_singular = (
            self._saturation_ridge
            or isinstance(self.factor, ArrowFactor)
            or self.factor.min_eigenvalue < MIN_RESOLVED_EIGENVALUE
        )
        if not (may_be_singular and has_saturated_rows(self.sample, theta)):
            return None
        factor, null_component = self.factor, theta.copy()
        if self._saturation_ridge:  # Equilibration would hide a vanishing diagonal entry.
            factor = DenseFactor(self.matrix + self._saturation_ridge * np.eye(len(self.matrix)))
        for _ in range(_PROJECTION_ITERATIONS):
            # The explicit matrix is too imprecise.
            range_component = multiply_by_hessian(self.sample, theta, null_component).vector
            factor.solve(range_component, project=False)
            null_component -= range_component
        return null_component

    def factor_free_block(self, free: Array) -> HessianFactor:
        """Factor the Hessian with the off-diagonal entries of non-`free` weights set to zero."""
        mask = free.ravel()
        free_block = self.matrix * mask
        free_block *= mask[:, None]
        np.fill_diagonal(free_block, self.matrix.diagonal())
        return DenseFactor(free_block)

    def apply_bfgs_update(self, step: Array, gradient_change: Array) -> None:
        """Apply the BFGS update to the matrix itself, for solvers that do not use its inverse."""
        multiply_matrix_vector(self.matrix, step, hessian_step := np.empty_like(step))
        observed_curvature = compute_inner_product(step[None], gradient_change[None])
        model_curvature = compute_inner_product(step[None], hessian_step[None])
        # The update must not cancel a diagonal entry down to its rounding error.
        is_safe = (
            hessian_step * hessian_step <= 0.99 * model_curvature * self.matrix.diagonal()
        ).all()
        if is_safe and 0.1 * model_curvature < observed_curvature < 10 * model_curvature:
            for vector, sign in (
                (gradient_change / math.sqrt(observed_curvature), 1.0),
                (hessian_step / math.sqrt(model_curvature), -1.0),
            ):
                add_outer_product(self.matrix, sign, vector)
            vars(self).pop("factor", None)


class HessianVectorProduct(NamedTuple):
    """The second-order terms along a direction v. The two scalars are computed from X v.

    They stay accurate where the curvature along v is too small for X'X, which loses twice as many
    digits as X.
    """

    vector: Array  # H v
    curvature: float  # v' H v
    derivative: float  # Directional derivative of the mean loss.


def _compute_chunk_product(theta: Array, direction: Array, objective: GLMObjective) -> Array:
    data, terms = objective.dataset, objective.compute_derivatives(theta, cache=True)
    score_changes = objective.design.compute_scores(direction)
    if len(score_changes) == 1:
        derivative_changes = score_changes * terms.curvatures
    else:
        score_changes -= (terms.scores * score_changes).sum(axis=0)
        derivative_changes = score_changes * terms.scores
    means = [
        data.compute_mean(np.einsum("ki,ki->i", score_changes, values)[: data.row_count])
        for values in (derivative_changes, terms.derivatives)
    ]
    return np.append(means, objective.design.compute_mean_row(derivative_changes))


def multiply_by_hessian(
    objective: GLMObjective, theta: Array, direction: Array
) -> HessianVectorProduct:
    means = objective.average(partial(_compute_chunk_product, theta, direction))
    l2_product = objective.penalty.l2 * direction
    return HessianVectorProduct(
        means[2:].reshape(theta.shape) + l2_product,
        means[0] + compute_inner_product(direction, l2_product),
        means[1],
    )


def _compute_max_score_change(direction: Array, objective: GLMObjective) -> float:
    score_changes = objective.design.compute_scores(direction)[:, : objective.data.row_count]
    return float(
        np.abs(score_changes).max()
        if len(score_changes) == 1
        else np.ptp(score_changes, axis=0).max()
    )


def is_short_step(objective: GLMObjective, direction: Array) -> bool:
    """Return whether `direction` changes every score by less than `_MAX_SHORT_SCORE_CHANGE`."""
    bound = (np.abs(direction) * objective.design.max_magnitudes).sum()
    return (
        bound < _MAX_SHORT_SCORE_CHANGE
        or objective.reduce(partial(_compute_max_score_change, direction), max)
        < _MAX_SHORT_SCORE_CHANGE
    )


def has_saturated_rows(objective: GLMObjective, theta: Array) -> bool:
    """Return whether some score at `theta` is large enough for its curvature to vanish."""
    return not is_short_step(objective, theta / _SATURATION_STEPS)


def _has_curvature_loss(
    theta: Array, direction: Array, threshold: float, objective: GLMObjective
) -> bool:
    before, after = (
        objective.compute_derivatives(position).curvatures
        for position in (theta, theta + direction)
    )
    is_significant = before * np.abs(objective.design.compute_scores(direction)) > threshold
    return bool((is_significant & (after < 0.5 * before))[:, : objective.data.row_count].any())


def is_curvature_stable(objective: GLMObjective, point: EvaluatedPoint, direction: Array) -> bool:
    """Return whether every row retains half its curvature over the step `direction`.

    If so for the Newton step, the derivatives that it predicts are dual feasible, and the Newton
    decrement approximates a duality gap. If not, a row such as a distant outlier may mask a further
    decrease.
    """
    threshold = _NEGLIGIBLE_DERIVATIVE * point.derivative_rms
    return not objective.reduce(
        partial(_has_curvature_loss, point.theta, direction, threshold), max
    )
