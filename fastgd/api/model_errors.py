"""Adding standard errors to a fitted linear model, without the risk of losing it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc

from fastgd import budget, checks
from fastgd.api.model import Model
from fastgd.api.problem import squeeze_single_output
from fastgd.data.cluster_labels import get_cluster_columns
from fastgd.data.schema import TableSchema, format_features
from fastgd.glm.inference.observations import WeightKind, resolve_weighting
from fastgd.glm.inference.separated_rows import FiniteTask, remove_separated_rows
from fastgd.glm.inference.standard_errors import (
    Covariance,
    CovarianceEstimator,
    InferenceInfo,
    compute_contrast_variances,
    subtract_first_class,
)
from fastgd.glm.task import GLMTask, Penalties
from fastgd.notices import warn_unconverged
from fastgd.optimize.interruption import handle_interrupt
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import should_warn
from fastgd.runtime.memory import Array

_GRACE_SECONDS = 0.25  # After max_time, so that a short run that uses all of it still has errors.
# Pearson's dispersion gets advice if it is both this large and this significant.
_MIN_OVERDISPERSION, _OVERDISPERSION_P_VALUE = 1.2, 0.01
_WEIGHT_DESCRIPTIONS = {
    "frequency": "frequency weights",
    "precision": "precision weights",
    "trials": "weights as trials",
}


class ErrorOptions(NamedTuple):
    kind: str
    weight_kind: WeightKind
    cluster_columns: Sequence[str]  # The columns of X that `clusters` names.

    @classmethod
    def from_options(
        cls, errors: str | None, clusters: object, weight_kind: WeightKind
    ) -> ErrorOptions | None:
        """Validate these options of `fit`. Return None if they request no standard errors."""
        checks.check_choice("weight_kind", weight_kind, ["auto", "frequency", "precision"])
        if errors is None and clusters is None:
            return None
        kind = checks.check_choice(
            "errors", errors or "robust", ["model", "robust"], alternatives="None"
        )
        if kind == "model" and clusters is not None:
            raise ValueError("clusters needs errors='robust'")
        return cls(kind, weight_kind, get_cluster_columns(clusters))


def _check_bounds(task: GLMTask, coef: Array) -> None:
    is_active = ((coef <= task.penalties.low) | (coef >= task.penalties.high)).any(axis=0)
    if is_active.any():
        column = format_features(task.schema, [is_active.argmax()])
        raise ValueError(f"errors do not apply on a bound, where {column} is")


def _restrict_to_finite(model: Model, task: GLMTask) -> FiniteTask:
    if model.status != "unbounded":
        return FiniteTask(task, np.empty((0, *model._stack_weights().shape)))
    finite = None if task.loss.is_user_defined else remove_separated_rows(task)
    if finite is None or not len(finite.recessions):
        raise ValueError(f"errors do not apply here. {model.message}")
    return finite


def _prefer_finite_references(schema: TableSchema, finite: FiniteTask) -> TableSchema:
    """A reference with an infinite weight would make every contrast with it infinite."""
    is_present = finite.task.statistics.mean > 0
    is_finite = is_present & ~finite.recessions[..., 1:].any(axis=(0, 1))
    eligible = np.zeros(is_present.size)
    for features in map(schema.get_feature_slice, schema.categories):
        eligible[features] = (is_finite if is_finite[features].any() else is_present)[features]
    references = schema.with_label_fractions(eligible).find_reference_features(
        np.ones(eligible.size, bool)
    )
    orders = {
        column: [schema.categories[column][index - schema.get_feature_slice(column).start]]
        for column, index in references.items()
    }
    return replace(schema, category_orders=orders)


def _apply_references(schema: TableSchema, task: GLMTask, weights: Array) -> list[int]:
    """Make each outputs x [b, w1, ..., wd] a contrast with the reference labels, in place."""
    rows = weights.reshape(-1, weights.shape[-1])
    is_free = task.penalties.get_free_mask(task.data.column_count)
    schema.apply_reference_coding(rows[:, 1:], rows[:, 0] if task.intercept else None, is_free)
    # Bounds keep a category's weights as they are, but leave its labels as redundant.
    is_unpenalized = Penalties(task.penalties.l2).get_free_mask(task.data.column_count)
    return schema.apply_reference_coding(
        rows[:, 1:].copy(), np.zeros(len(rows)) if task.intercept else None, is_unpenalized
    )


def _describe_kind(estimator: CovarianceEstimator) -> str:
    if not estimator.clustering:
        return "model" if estimator.is_model_based else "robust"
    counts = " and ".join(f"{sums.cluster_count:,}" for sums in estimator.clustering.dimensions)
    return f"cluster-robust ({counts} clusters)"


def _format_title(model: Model, estimator: CovarianceEstimator) -> str:
    weighting, parts = estimator.weighting, [model._describe_loss()]
    if model.classes is not None and model.classes.size > 2:
        parts.append(f" against {model.classes.tolist()[0]!r:.60}")
    parts.append(f" on {estimator.observation_count:,.10g} rows")
    weights = [_WEIGHT_DESCRIPTIONS[weighting.kind]] if weighting.kind else []
    weights += ["class weights"] if weighting.has_class_weights else []
    parts.append(f" ({' and '.join(weights)})" if weights else "")
    parts.append(", under l2" if np.any(model.l2) else "")
    return f"{''.join(parts)}, with {_describe_kind(estimator)} errors"


def _list_remarks(
    estimator: CovarianceEstimator,
    covariance: Covariance,
    figures: dict[str, float],
    options: ErrorOptions,
    removed_count: int,
) -> list[str]:
    remarks = [
        f"Column {column!r} gives the clusters, and so is not a feature. For both, pass its values "
        f"as clusters=X[{column!r}], or name a copy of it."
        for column in options.cluster_columns
    ]
    if removed_count:
        remarks.append(
            f"Infinite weights fit {removed_count:,} of the rows perfectly. The errors are those "
            "of the model without these rows."
        )
    if covariance.replaced_count:
        remarks.append(
            f"The two-way variance is negative for {covariance.replaced_count:,} of the weights, "
            "which have their larger one-way variance instead."
        )
    dispersion = figures.get("pearson_dispersion", 0.0)
    residual_count = estimator.observation_count - estimator.parameter_count
    if (
        estimator.is_model_based
        and dispersion > _MIN_OVERDISPERSION
        and chdtrc(residual_count, residual_count * dispersion) < _OVERDISPERSION_P_VALUE
    ):
        remarks.append(
            f"Pearson's dispersion is {dispersion:.3g}, but these errors assume 1, and so are too "
            "small. Use errors='robust'."
        )
    return remarks


def _find_nested_terms(estimator: CovarianceEstimator) -> list[int]:
    """A label within one cluster has a gradient sum of zero, and so no valid error by cluster."""
    task = estimator.task
    is_nested = np.zeros(task.data.column_count + 1, bool)
    for features in estimator.clustering.nested_categories if estimator.clustering else ():
        is_nested[1:][features] = True
    is_nested[0] = is_nested[1:][estimator.references].any()  # The reference label's level.
    return np.flatnonzero(np.tile(is_nested, max(task.output_count - 1, 1))).tolist()


def _compute_errors(model: Model, task: GLMTask, options: ErrorOptions) -> Model:
    weights, references = model._stack_weights(), []
    _check_bounds(task, weights[:, 1:])
    weighting = resolve_weighting(task, options.weight_kind)
    finite = _restrict_to_finite(model, task)
    if schema := model._schema:
        if len(finite.recessions):
            schema = _prefer_finite_references(schema, finite)
            _apply_references(schema, task, finite.recessions)
        references = _apply_references(schema, task, weights)
    estimator = CovarianceEstimator(finite.task, weights, references, options.kind, weighting)
    covariance, figures = estimator.compute_covariance(), estimator.compute_figures()
    variances = covariance.term_variances
    is_moved = estimator.find_moved_terms(subtract_first_class(finite.recessions)).ravel()
    is_hidden = np.isinf(compute_contrast_variances(covariance.matrix, task.output_count))
    contrast_terms = np.flatnonzero(is_hidden & np.isfinite(variances))
    removed_count = task.data.row_count - finite.task.data.row_count
    inference_info = InferenceInfo(
        _describe_kind(estimator),
        task.intercept,
        [j + 1 for j in references],
        figures,
        title=_format_title(model, estimator),
        weight_kind=weighting.kind,
        remarks=_list_remarks(estimator, covariance, figures, options, removed_count),
        infinite_terms=np.flatnonzero(is_moved & np.isinf(variances)).tolist(),
        nested_terms=_find_nested_terms(estimator),
        contrast_terms=contrast_terms.tolist(),
        contrast_variances=variances[contrast_terms].tolist(),
    )
    coef, intercept = squeeze_single_output(weights[:, 1:], weights[:, 0])
    return replace(
        model,
        coef=coef,
        intercept=intercept,
        covariance=covariance.matrix,
        _inference_info=inference_info,
    )


def _omit_errors(model: Model, cause: str) -> Model:
    return replace(model, message=f"{model.message} There are no standard errors: {cause}.")


def add_standard_errors(
    model: Model, task: GLMTask, options: ErrorOptions, stopping: StoppingCriteria
) -> Model:
    """Return `model` with its covariance, or without one if time or memory runs out.

    Any exception, Ctrl-C included, carries the model as its `result`.
    """

    def recover_model(error: BaseException) -> Model:
        error.add_note("The fitted model is this exception's `result`.")
        return _omit_errors(model, f"computing them raised {type(error).__name__}")

    try:
        with (
            handle_interrupt(recover_model, error_type=BaseException),
            budget.WorkBudget(stopping.deadline + _GRACE_SECONDS),
        ):
            return _compute_errors(model, task, options)
    except budget.BudgetExhaustedError:
        model = _omit_errors(model, f"max_time={stopping.max_time:g} was reached")
        if model.status == "timeout" and should_warn(model.status, stopping):
            return model  # The run has warned of that timeout.
    except (MemoryError, np.linalg.LinAlgError) as error:
        model = _omit_errors(model, f"computing them raised {error!r}")
    warn_unconverged(model.message)
    return model
