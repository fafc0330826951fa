"""A fitted linear model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastgd.api.docstrings import fill_docstring
from fastgd.api.summary import Summary, format_table
from fastgd.data import streams
from fastgd.data.arrays import NoRowsError, is_dask
from fastgd.data.dask_source import is_dask_array, predict_lazily
from fastgd.data.features import encode_features, interpret_series, warn_unseen_labels
from fastgd.data.frames import resolve_row_values
from fastgd.data.schema import TableSchema
from fastgd.data.statistics import ColumnStatistics
from fastgd.data.targets import as_offset
from fastgd.glm.descent.checkpoint import Checkpoint
from fastgd.glm.inference.standard_errors import (
    InferenceInfo,
    compute_contrast_variances,
    subtract_first_class,
)
from fastgd.glm.landscape import ObjectiveSurface
from fastgd.glm.prediction import compute_probabilities, compute_scores, find_best_classes
from fastgd.kernels.model.losses import Loss
from fastgd.notices import emit_warning
from fastgd.optimize.report import Report
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import resolve_thread_count
from fastgd.storage.storable import Storable

_MAX_SHOWN_FEATURES = 20


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
@fill_docstring
class Model(Report, Storable):
    """A fitted linear model: the result of `fit`.

    With three or more classes, or several targets, `coef` and `intercept` have a leading axis for
    them.

    Attributes
    ----------
    coef : ndarray of shape (n_features,) or (n_outputs, n_features)
        The weights, in the units of X.
    intercept : float or ndarray of shape (n_outputs,)
        The intercept.
    loss : loss object
        The loss that was minimised.
    classes : ndarray or None
        The labels of a classifier: sorted, unless the categorical type of y declares an order.
    feature_names : list of str or None
        A table's column names, with "column=label" for each category.
    epochs : int
        The epoch count, including that of any resumed run.
    l1, l2 : float, ndarray or None
        The penalty strengths, including `penalty_factor`. None if a loaded file lacks them.
    covariance : ndarray or None
        With `errors`, the covariance of `[intercept, *coef]`, for each class in turn.
    {report}

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.converged, model.coef.round(3)
    (True, array([2.]))
    """

    coef: Array
    intercept: Any
    loss: Loss
    classes: Array | None
    epochs: int
    l1: Any = None
    l2: Any = None
    covariance: Array | None = None
    _inference_info: InferenceInfo | None = None
    # The offset was passed as values, so `predict` cannot read it from X.
    _had_offset: bool = False
    _schema: TableSchema | None = None
    _checkpoint: Checkpoint | None = None
    _surface: ObjectiveSurface | None = None  # Holds training rows, so it is never saved.
    # The column statistics and total sample weight, for `partial_fit`.
    _training_statistics: tuple[ColumnStatistics, float]

    @property
    def feature_names(self) -> list[str] | None:
        """A table's column names, with "column=label" for each category."""
        return self._schema.feature_names if self._schema else None

    def _stack_weights(self) -> Array:
        """Return one row [b, w1, ..., wd] per output."""
        return np.column_stack([np.atleast_1d(self.intercept), np.atleast_2d(self.coef)])

    @property
    def _is_binary(self) -> bool:
        """Whether each target has exactly two classes."""
        return self.classes is not None and self.classes.size == 2

    def summary(self) -> Summary:
        """Tabulate the estimates with their standard errors. This needs `fit(..., errors=...)`.

        With three or more classes, the estimates are each later class's contrast with the first.

        Returns
        -------
        Summary
            The estimates, standard errors, p-values and 95% intervals.

        Examples
        --------
        >>> import fastgd
        >>> model = fastgd.fit([[0], [1], [2], [3]], [1, 3, 4, 8], errors="model")
        >>> model.summary().estimate.round(3)
        array([0.7, 2.2])
        """
        if self.covariance is None or self._inference_info is None:
            raise ValueError(
                "summary needs a covariance: fit with errors='model' or errors='robust'. "
                "If you did, this model's message says why it has none."
            )
        info, weights = self._inference_info, self._stack_weights()
        names = [
            "intercept",
            *(self.feature_names or (f"x[{j}]" for j in range(weights.shape[1] - 1))),
        ]
        variances = compute_contrast_variances(self.covariance, len(weights))
        variances[list(info.contrast_terms)] = info.contrast_variances
        terms = np.arange(variances.size)
        note_masks = {
            "reference": np.isin(terms % len(names), info.references),
            "fixed": (terms % len(names) == 0) & (not info.intercept),
            "infinite": np.isin(terms, info.infinite_terms),
            "nested in clusters": np.isin(terms, info.nested_terms),
        }
        if self.classes is not None and len(weights) > 1:
            names = [f"{label}: {name}" for label in self.classes[1:].tolist() for name in names]
        penalty_note = ", under l2" if np.any(self.l2) else ""
        title = (
            f"{self.loss} on {self._training_statistics[1]:,.10g} rows{penalty_note}, with "
            f"{info.kind} errors"
        )
        summary = Summary.from_estimates(
            info.title or title,
            names,
            subtract_first_class(weights).ravel(),
            variances,
            note_masks,
            **info.figures,
        )
        return replace(summary, weight_kind=info.weight_kind, remarks=tuple(info.remarks))

    def _describe_loss(self) -> str:
        """Name the loss, and the class that a positive score predicts."""
        if self.classes is None or not self._is_binary:
            return str(self.loss)
        negative, positive = self.classes.tolist()
        return f"{self.loss} for {positive!r:.60} against {negative!r:.60}"

    def _get_valid_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint, or None if the weights were modified after it was made."""
        checkpoint = self._checkpoint
        is_unchanged = checkpoint and np.array_equal(
            np.asarray(checkpoint.weights), self._stack_weights()
        )
        return checkpoint if is_unchanged else None

    def _predict_lazily(
        self, method: str, X: Any, offset: Any, row_shape: tuple[int, ...], dtype: Any = float
    ) -> Any:
        column_count = self.coef.shape[-1]
        if is_dask_array(X) and (*X.shape, 1)[1] != column_count:
            raise ValueError(f"X has shape {X.shape}, but the model has {column_count} columns")
        minimal_model = replace(self, _checkpoint=None, covariance=None, _inference_info=None)
        return predict_lazily(
            getattr(minimal_model, method), X, offset, np.empty((0, *row_shape), dtype)
        )

    @fill_docstring
    def decision_function(self, X: Any, offset: Any = None) -> Array:
        """Compute the scores z = X w + b + offset.

        Parameters
        ----------
        {prediction_input}

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            With two classes, one score per row, which is positive for `classes[1]`.

        Examples
        --------
        >>> import fastgd
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
        >>> fastgd.fit(X, y, loss="logistic").decision_function([[0], [1]]).round(2)
        array([-0.69,  0.69])
        """
        if is_dask(X):
            return self._predict_lazily("decision_function", X, offset, self.coef.shape[:-1])
        if streams.should_slice_memmap(X, sequential_access=True):
            chunks = streams.stream_memmap(X, None, None, offset).iterate_examples()
            return np.concatenate(
                [self.decision_function(rows, chunk_offset) for rows, *_, chunk_offset in chunks]
            )
        schema, column_count = self._schema, self.coef.shape[-1]
        X = interpret_series(X, schema)
        try:
            matrix, unseen = encode_features(
                "X", X, schema, column_count, resolve_thread_count(None), for_prediction=True
            )
        except NoRowsError:
            return np.empty((0, *self.coef.shape[:-1]))
        offset = resolve_row_values(
            "offset", schema.offset if schema and offset is None else offset, X
        )
        if offset is None and self._had_offset:
            emit_warning(
                "The model was fitted with an offset, but is given none. For none, pass offset=0."
            )
        warn_unseen_labels(matrix, unseen)
        scores = compute_scores(matrix, self.coef, self.intercept)
        if not np.isfinite(scores).all():
            matrix.check_finite("X")
            raise ValueError("X holds values so large that the scores overflow")
        for column, (rows, _) in unseen.items():
            scores[rows] += schema.compute_mean_coef(column, self.coef)  # type: ignore[union-attr]
        if (
            offset is not None
            and scores.ndim == 2 > np.ndim(offset)
            and (self.classes is None or self._is_binary)
        ):
            # Several targets may share one offset.
            scores += as_offset(offset, matrix.row_count, 1).T
        elif offset is not None:
            scores += as_offset(offset, matrix.row_count, np.size(self.intercept)).T.reshape(
                scores.shape
            )
        return scores

    @fill_docstring
    def predict(self, X: Any, offset: Any = None) -> Array:
        """Predict targets or labels.

        Parameters
        ----------
        {prediction_input}

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            Labels for a classifier, exp(z) for a loss with a log link, and otherwise the scores z.

        Examples
        --------
        >>> import fastgd
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
        >>> fastgd.fit(X, y, loss="logistic").predict([[0], [1]]).tolist()
        ['a', 'b']
        """
        if is_dask(X):
            row_shape = self.coef.shape[:-1] if self.classes is None or self._is_binary else ()
            return self._predict_lazily(
                "predict",
                X,
                offset,
                row_shape,
                float if self.classes is None else self.classes.dtype,
            )
        scores = self.decision_function(X, offset)
        if self.classes is not None:
            return self.classes.take(scores > 0 if self._is_binary else find_best_classes(scores))
        return np.exp(scores) if self.loss.log_link else scores

    @fill_docstring
    def predict_proba(self, X: Any, offset: Any = None) -> Array:
        """Predict class probabilities. This needs `loss="logistic"`.

        Parameters
        ----------
        {prediction_input}

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples, n_targets, 2)
            The probabilities, in the order of `classes`.

        Examples
        --------
        >>> import fastgd
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
        >>> fastgd.fit(X, y, loss="logistic").predict_proba([[1]]).round(2)
        array([[0.33, 0.67]])
        """
        if not self.loss.has_probabilities:
            raise ValueError(
                f"predict_proba needs loss='logistic', but this model's is {self.loss}"
            )
        if is_dask(X):
            target_shape = self.coef.shape[:-1] if self._is_binary else ()
            row_shape = target_shape + np.shape(self.classes)  # type: ignore[arg-type]
            return self._predict_lazily("predict_proba", X, offset, row_shape)
        return compute_probabilities(self.decision_function(X, offset), is_binary=self._is_binary)

    def __repr__(self) -> str:
        coef = np.atleast_2d(self.coef)
        contrasts = self._schema.center_coef(coef) if self._schema else coef
        with np.errstate(over="ignore"):
            effects = np.abs(contrasts).max(axis=0) * self._training_statistics[0].std
        shown_indices = np.argsort(-effects, kind="stable")[:_MAX_SHOWN_FEATURES]
        names = self.feature_names or {j: f"x[{j}]" for j in shown_indices}
        rows = (
            [["", *map(str, self.classes[:6])]]
            if self.classes is not None and not self._is_binary
            else []
        )
        for name, weights in [
            ("intercept", np.atleast_1d(self.intercept)),
            *((names[j], coef[:, j]) for j in shown_indices),
        ]:
            rows.append([name, *(f"{weight:.6g}" for weight in weights[:6])])
        lines = [
            f"Model: {self._describe_loss()}, by {self.method}; "
            f"{self.status} after {self.epochs:,} epochs at objective {self.objective:.8g}",
            self.message,
            *format_table(rows),
        ]
        if shown_indices.size < coef.shape[1] or len(coef) > 6:
            lines.append(
                f"  These have the most effect, of {coef.size:,} weights; see coef for all."
            )
        return "\n".join(lines)
