"""The covariance of a linear model's weights, from its Hessian over all the rows.

For a softmax, the first class is held at zero, and each later class is a contrast with it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd import budget
from fastgd.glm.inference import inverse_factor
from fastgd.glm.inference.cluster_sums import Clustering, sum_by_cluster
from fastgd.glm.inference.fit_statistics import compute_likelihood_statistics, estimate_dispersion
from fastgd.glm.inference.information import RowSums, project_rows, select_curvatures
from fastgd.glm.inference.inverse_factor import (
    InverseFactor,
    Refinement,
    add_submatrix,
    factor_inverse,
    multiply_blocks,
    symmetrize,
)
from fastgd.glm.inference.observations import Weighting
from fastgd.glm.objective import make_standardized_objective
from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.model.outputs import OneVsRest
from fastgd.runtime.memory import Array

MAX_COVARIANCE_WEIGHTS = 8192  # Each covariance matrix over this many weights takes 0.5 GB.
FIT_STATISTIC_NAMES = (
    "log_likelihood",
    "aic",
    "deviance",
    "dispersion",
    "degrees_of_freedom",
    "pearson_dispersion",
)
_MAX_REFINEMENT_WORK, _MAX_REFINED_DIRECTIONS = 2**36, 512
# A weight with a larger relative component in a null direction is not identified.
_NULL_COMPONENT_TOLERANCE = 1e-6
_MIN_VARIANCE = 1e-300


class InferenceInfo(NamedTuple):
    """What a summary needs besides the covariance. It is saved as JSON.

    A term is an index into the summary's rows. The defaults are those of format version 2.
    """

    kind: str
    intercept: bool
    references: list[int]  # Indices of the reference labels in [b, w1, ..., wd].
    figures: dict[str, float]
    title: str | None = None
    weight_kind: str | None = None
    remarks: Sequence[str] = ()
    infinite_terms: Sequence[int] = ()
    nested_terms: Sequence[int] = ()
    # Softmax contrasts whose variance is finite, though their classes' `covariance` is not.
    contrast_terms: Sequence[int] = ()
    contrast_variances: Sequence[float] = ()


def check_errors_supported(task: GLMTask, has_l1: bool) -> None:
    if has_l1:
        raise ValueError("errors do not apply under l1, which selects weights; use l2, or neither")
    if isinstance(task.outputs, OneVsRest):
        raise ValueError("errors for three or more classes need loss='logistic'")
    if (weight_count := task.output_count * (task.data.column_count + 1)) > MAX_COVARIANCE_WEIGHTS:
        raise ValueError(
            f"errors take up to {MAX_COVARIANCE_WEIGHTS:,} weights, and this model has "
            f"{weight_count:,}"
        )


def subtract_first_class(weights: Array) -> Array:
    """From ... x outputs x [b, w1, ..., wd] to ... x contrasts x [b, w1, ..., wd]."""
    return weights[..., 1:, :] - weights[..., :1, :] if weights.shape[-2] > 1 else weights


def compute_contrast_variances(covariance: Array, output_count: int) -> Array:
    """Return the variance of each term of a summary."""
    if output_count == 1:
        return covariance.diagonal().copy()
    variances = covariance.diagonal().reshape(output_count, -1)
    indices = np.arange(variances.shape[1])
    shared = covariance.reshape(variances.shape * 2)[1:, indices, 0, indices]
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(shared), np.inf, variances[1:] + variances[0] - 2 * shared).ravel()


class Covariance(NamedTuple):
    matrix: Array  # Over [b, w1, ..., wd], class after class; infinite where not determined.
    term_variances: Array
    replaced_count: int  # Of the negative two-way variances.


class CovarianceEstimator:
    """`weights` is [b, w1, ..., wd] for each output, and `references` are features held at zero."""

    def __init__(
        self, task: GLMTask, weights: Array, references: list[int], kind: str, weighting: Weighting
    ) -> None:
        self.task, self.weighting, self.references = task, weighting, references
        # A user's loss is taken as a quasi-likelihood, with an estimated dispersion.
        has_model_errors = task.loss.likelihood is not None or task.loss.is_user_defined
        # Under class weights the loss is not a likelihood, so only the sandwich estimator is valid.
        self.is_model_based = (
            kind == "model" and has_model_errors and not weighting.has_class_weights
        )
        self.observation_count = weighting.count_observations(task)
        self.objective = objective = make_standardized_objective(
            replace(task, penalties=Penalties())
        )
        self.scale = objective.design.basis.scale[: objective.column_count + 1]
        self.mask = self.scale > 0
        self.mask[references] = False
        self.l2 = np.append(task.penalties.l2 * self.scale[:-1] ** 2, 0.0)
        theta = objective.from_original_units(weights[:, 1:], weights[:, 0])
        curvatures = select_curvatures(objective, theta, weighting, is_expected=self.is_model_based)
        self.row_sums = RowSums(theta, self.mask, curvatures, weighting)

    @cached_property
    def _class_coupling(self) -> Array:
        """L2 between contrasts: it applies to a softmax's weights, which add up to zero."""
        count = self.task.output_count
        return np.eye(count - 1) - 1 / count if count > 1 else np.eye(1)

    @cached_property
    def _hessian(self) -> Array:
        hessian = self.objective.average(self.row_sums.compute_hessian)
        l2 = self.l2[self.mask]
        blocks, indices = hessian.reshape((len(self._class_coupling), l2.size) * 2), range(l2.size)
        blocks[:, indices, :, indices] += l2[:, None, None] * self._class_coupling
        return hessian

    def _project_hessian(self, directions: Array) -> tuple[Array, Array]:
        curvatures = self.row_sums.compute_curvatures
        images, gram = project_rows(self.objective, self.mask, curvatures, directions)
        penalty = directions * self.l2[self.mask]
        return images + penalty, gram + multiply_blocks(penalty, directions.T)

    @cached_property
    def _factor(self) -> InverseFactor:
        if self.task.output_count > 1:
            return factor_inverse(self._hessian)
        data = self.task.data
        refinement = Refinement(
            self._project_hessian,
            min(_MAX_REFINED_DIRECTIONS, _MAX_REFINEMENT_WORK // data.work),
            inverse_factor.MIN_GRAM_EIGENVALUE
            if data.is_float32
            else inverse_factor.MIN_ROW_EIGENVALUE,
        )
        return factor_inverse(self._hessian, refinement)

    def _count_parameters(self, inverse_root: Array, mask: Array) -> float:
        """Return the effective number: the trace of the inverse Hessian times its loss part."""
        if not (l2 := self.l2[mask]).any():
            return len(inverse_root)
        blocks = inverse_root.reshape(len(inverse_root), len(self._class_coupling), l2.size)
        penalty = np.einsum("aki,aki,i->", blocks, blocks, l2)
        if self.task.output_count > 1:
            penalty -= (blocks.sum(axis=1) ** 2 @ l2).sum() / self.task.output_count
        return len(inverse_root) - float(penalty)

    @cached_property
    def parameter_count(self) -> float:
        return self._count_parameters(self._factor.axes, self.mask)

    @cached_property
    def clustering(self) -> Clustering | None:
        if self.is_model_based or not self.task.data.reduce(lambda chunk: len(chunk.clusters), max):
            return None
        schema = self.task.schema
        categories = (
            [schema.get_feature_slice(column) for column in schema.categories] if schema else []
        )
        return sum_by_cluster(self.objective, self.row_sums, categories)

    def _count_nested_parameters(self, categories: list[slice]) -> float:
        """Return what the nested `categories` add to a constant. They may be collinear."""
        if not categories:
            return 0.0
        mask = np.append(np.zeros(self.objective.column_count, bool), self.task.intercept)
        has_constant = self.task.intercept
        for features in categories:
            mask[features] = self.mask[features]
            has_constant |= not any(features.start <= j < features.stop for j in self.references)
        contrast_count = self.row_sums.contrast_count
        indices = np.flatnonzero(np.tile(mask[self.mask], contrast_count))
        hessian = np.zeros((indices.size, indices.size))
        add_submatrix(hessian, 1, self._hessian, indices)
        inverse_root = factor_inverse(hessian).axes
        return max(
            self._count_parameters(inverse_root, mask) - (contrast_count if has_constant else 0), 0
        )

    @cached_property
    def _estimated_dispersion(self) -> float:
        counts = self.observation_count, self.parameter_count
        return estimate_dispersion(self.objective, self.row_sums, *counts)

    @property
    def _dispersion(self) -> float:
        likelihood = self.task.loss.likelihood
        return 1.0 if likelihood and not likelihood.has_dispersion else self._estimated_dispersion

    def _convert_directions(self, directions: Array) -> Array:
        """From the estimated coordinates to directions x outputs x [b, w1, ..., wd]."""
        output_count, contrast_count = self.task.output_count, self.row_sums.contrast_count
        indices = np.flatnonzero(self.mask)
        center = self.objective.design.center[: self.objective.column_count]
        converted = np.zeros((len(directions), output_count, self.mask.size))
        for start in range(0, len(directions), inverse_factor.BLOCK_SIZE):
            block_rows = slice(start, start + inverse_factor.BLOCK_SIZE)
            block = converted[block_rows]
            budget.charge_work(block.size)
            values = directions[block_rows].reshape(len(block), contrast_count, indices.size)
            block[:, -contrast_count:, (indices + 1) % self.mask.size] = (
                values * self.scale[indices]
            )
            if output_count > 1:  # A softmax's weights add up to zero.
                block -= block.mean(axis=1, keepdims=True)
            block[..., 0] -= block[..., 1:] @ center
        return converted

    def _compute_robust_middle(self) -> Array:
        """Return the covariance of the gradient along the axes, for independent rows."""
        inverse_root, _, refined_count = self._factor
        products = self.objective.average(self.row_sums.compute_gradient_products)
        middle = multiply_blocks(multiply_blocks(inverse_root, products), inverse_root.T)
        if refined_count:
            factors = self.row_sums.compute_squared_derivatives
            refined = slice(-refined_count, None)
            images, gram = project_rows(self.objective, self.mask, factors, inverse_root[refined])
            middle[refined] = multiply_blocks(images, inverse_root.T)
            middle[:, refined] = middle[refined].T.copy()
            middle[refined, refined] = gram
        middle /= self.task.data.total_weight
        return middle

    def _compute_cluster_middles(self, clustering: Clustering) -> tuple[Array, list[Array]]:
        """Return the covariance of the gradient along the axes, and that of each dimension."""
        count, inverse_root = self.observation_count, self._factor.axes
        nested_count = self._count_nested_parameters(clustering.nested_categories)
        residual_count = count - self.parameter_count + nested_count
        correction = (count - 1) / residual_count if residual_count > 0 else math.inf
        correction *= clustering.min_cluster_count / (clustering.min_cluster_count - 1)
        middles = [
            sums.compute_products(self.objective, self.mask, inverse_root, correction)
            for sums in clustering.dimensions
        ]
        if clustering.intersection is None:
            return middles[0], []
        total = clustering.intersection.compute_products(
            self.objective, self.mask, inverse_root, -correction
        )
        for middle in middles:
            total += middle
        return total, middles

    def find_moved_terms(self, directions: Array) -> Array:
        """Return whether any of directions x outputs x [b, w1, ..., wd] moves each weight."""
        scale = self.scale[:-1]
        # The intercept is measured against the terms that add up to it.
        intercept_unit = 1 + np.abs(self.objective.design.center[: scale.size] * scale).max()
        null_components = np.abs(directions) / np.append(
            intercept_unit, np.where(scale > 0, scale, 1.0)
        )
        return (
            null_components
            > _NULL_COMPONENT_TOLERANCE * null_components.max(axis=(1, 2), keepdims=True)
        ).any(axis=0)

    def _find_undetermined(self) -> tuple[Array, Array]:
        """Return a mask of the weights, and one of the summary's terms."""
        is_constant = (self.scale[:-1] == 0) & (self.task.penalties.l2 == 0)
        is_constant[self.references] = False
        hides_intercept = self.task.intercept and self.task.statistics.mean[is_constant].any()
        is_constant = np.append(hides_intercept, is_constant)
        null_space = self._convert_directions(self._factor.null_space)
        return (
            (self.find_moved_terms(null_space) | is_constant).ravel(),
            (self.find_moved_terms(subtract_first_class(null_space)) | is_constant).ravel(),
        )

    def compute_covariance(self) -> Covariance:
        size = self.task.output_count * self.mask.size
        inverse_root = self._convert_directions(self._factor.axes).reshape(-1, size)
        one_way_middles: list[Array] = []
        if self.is_model_based:
            matrix, has_noise = multiply_blocks(inverse_root.T, inverse_root), self._dispersion > 0
            matrix *= self._dispersion / self.task.data.total_weight
        else:
            if self.clustering:
                middle, one_way_middles = self._compute_cluster_middles(self.clustering)
            else:
                middle = self._compute_robust_middle()
            matrix = multiply_blocks(inverse_root.T, multiply_blocks(middle, inverse_root))
            has_noise = bool(middle.diagonal().any())
        is_estimated = inverse_root.any(axis=0)
        if has_noise and (is_estimated & (np.abs(matrix.diagonal()) < _MIN_VARIANCE)).any():
            raise ValueError("errors below 1e-150 have no variance in float64; rescale X or y")
        symmetrize(matrix)

        # A two-way covariance is a difference, which need not be positive semidefinite.
        negative = np.flatnonzero(matrix.diagonal() < 0)
        one_way_variances = [
            (multiply_blocks(middle, inverse_root[:, negative]) * inverse_root[:, negative]).sum(
                axis=0
            )
            for middle in one_way_middles
        ]
        matrix[negative, negative] = np.max([np.zeros(negative.size), *one_way_variances], axis=0)

        is_undetermined, is_term_undetermined = self._find_undetermined()
        if not np.isfinite(matrix.diagonal()).all():  # No degrees of freedom, or overflow.
            overflows = np.ix_(*[is_estimated & ~np.isfinite(matrix.diagonal())] * 2)
            np.nan_to_num(matrix, copy=False, nan=0.0, posinf=math.inf, neginf=math.inf)
            matrix[overflows] = math.inf
        term_variances = compute_contrast_variances(matrix, self.task.output_count)
        term_variances[is_term_undetermined] = math.inf
        matrix[is_undetermined], matrix[:, is_undetermined] = math.inf, math.inf
        return Covariance(matrix, term_variances, negative.size if one_way_middles else 0)

    def compute_figures(self) -> dict[str, float]:
        """Return those of `FIT_STATISTIC_NAMES` that apply and are finite."""
        likelihood, weighting = self.task.loss.likelihood, self.weighting
        fit_statistics: dict[str, float] = {}
        if likelihood or self.is_model_based:
            fit_statistics["dispersion"] = self._dispersion
        if likelihood and likelihood.can_overdisperse:
            fit_statistics["pearson_dispersion"] = self._estimated_dispersion
        if likelihood:
            has_scaled_rows = weighting.kind == "precision" and likelihood.has_dispersion
            fit_statistics |= compute_likelihood_statistics(
                self.objective,
                self.row_sums.theta,
                self._dispersion,
                self.parameter_count,
                has_likelihood=not (has_scaled_rows or weighting.has_class_weights),
            )
        residual_count = self.observation_count - self.parameter_count
        uses_student_t = likelihood is None or likelihood.uses_student_t
        if self.clustering:
            fit_statistics["degrees_of_freedom"] = self.clustering.min_cluster_count - 1
        elif self.is_model_based and uses_student_t and residual_count > 0:
            fit_statistics["degrees_of_freedom"] = residual_count
        return {
            name: float(value) for name, value in fit_statistics.items() if math.isfinite(value)
        }
