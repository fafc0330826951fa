"""`GDRegressor` and `GDClassifier`: scikit-learn estimators over `fastgd.fit`."""

import inspect
import numbers
import operator
from dataclasses import fields
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, d2_tweedie_score, r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from fastgd import checks
from fastgd.api.docstrings import fill_docstring
from fastgd.api.incremental import IncrementalFit
from fastgd.api.linear import fit
from fastgd.api.model import Model
from fastgd.api.weightless_classes import fit_all_classes
from fastgd.data.arrays import check_index_alignment, check_unmasked, is_dask
from fastgd.data.classes import are_proportions, find_class_indices
from fastgd.data.dask_source import is_dask_array
from fastgd.data.features import interpret_series
from fastgd.data.frames import as_table_reader, is_table, resolve_row_values
from fastgd.data.schema import TableSchema
from fastgd.data.targets import RawExamples
from fastgd.kernels.model.losses import LOSSES, as_loss
from fastgd.optimize.methods import DESCENT_METHODS, DescentMethod
from fastgd.runtime.memory import Array
from fastgd.sklearn.conventions import (
    check_targets_given,
    record_input_columns,
    use_estimator_warning,
    validate_features,
)

_DESCENT_DEFAULTS = {"learning_rate": "auto", "batch_size": None, "rule": "plain"}


def _are_equal(left: Any, right: Any) -> bool:
    return left is right or np.array_equal(left, right)


def _decode_dask_categories(y: Any) -> Any:
    """A categorical Dask column as its plain labels. Any other collection is unchanged."""
    if is_dask_array(y) or (y.ndim == 2 and len(y.columns) != 1):
        return y
    column = y[y.columns[0]] if y.ndim == 2 else y
    if column.dtype != "category":
        return y
    column = column.cat.as_known()
    return column.astype(column.cat.categories.dtype)


class _Estimator(BaseEstimator):
    """Takes the options of `fit`, and a descent's `learning_rate`, `batch_size` and `rule`."""

    _settings: tuple[Any, ...]  # The parameter values that the current `partial_fit` learner uses.

    # With metadata routing enabled, these methods receive `offset` by default.
    __metadata_request__fit: ClassVar = {"offset": True}
    __metadata_request__partial_fit: ClassVar = {"offset": True}
    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}

    def _set_parameters(
        self,
        loss: Any = "squared",
        *,
        l2: Any = 0.0,
        l1: Any = 0.0,
        penalty_factor: Any = None,
        bounds: Any = None,
        sample_weight: str | None = None,
        class_weight: Any = None,
        offset: str | None = None,
        errors: Any = None,
        clusters: str | list[str] | None = None,
        weight_kind: Any = "auto",
        fit_intercept: bool = True,
        method: Any = "auto",
        learning_rate: Any = "auto",
        batch_size: int | None = None,
        rule: Any = "plain",
        standardize: bool = True,
        init: Any = None,
        seed: int = 0,
        threads: int | None = None,
        stop: Any = "optimum",
        tol: Any = "auto",
        max_epochs: int | None = None,
        max_time: float | None = None,
        validation: Any = None,
        callback: Any = None,
        progress: Any = "auto",
    ) -> None:
        arguments = dict(locals())  # A debugger may change the original at any line.
        self.__dict__.update({name: arguments[name] for name in _PARAMETERS})

    __init__: Any = checks.with_sklearn_name_check(_set_parameters)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A scikit-learn name such as `alpha` gets an error with its equivalent.

        Parameters
        ----------
        **params : dict
            New values, by parameter name.

        Returns
        -------
        self
            The estimator.

        Examples
        --------
        >>> GDRegressor().set_params(l2=0.1)
        GDRegressor(l2=0.1)
        """
        checks.reject_sklearn_names(params, ValueError)
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle an online learner as its model, whose checkpoint can resume it."""
        state = dict(super().__getstate__())
        if state.pop("_settings", None):
            state["_fitted"] = self.model_
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def penalty(self) -> str | None:
        """The scikit-learn penalty name, which tells `SelectFromModel` that zeros are exact."""
        l1, l2 = (
            isinstance(strength, str)
            or bool(
                np.any(list(dict(strength).values()) if hasattr(strength, "keys") else strength)
            )
            for strength in (self.l1, self.l2)
        )
        return ("elasticnet" if l2 else "l1") if l1 else "l2" if l2 else None

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def _build_fit_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _PARAMETERS}
        del options["sample_weight"], options["offset"]
        loss, method = options["loss"], options["method"]
        is_classifier = isinstance(self, ClassifierMixin)
        if is_classifier != (not callable(loss) and as_loss(loss).classifies):
            raise ValueError(
                f"loss={loss!r} is one for {'GDRegressor' if is_classifier else 'GDClassifier'}"
            )
        overrides = {
            name: value
            for name, default in _DESCENT_DEFAULTS.items()
            if (value := options.pop(name)) != default
        }
        if overrides:
            if method == "auto":
                method = "minibatch" if "batch_size" in overrides else "sgd"
            method_class: Any = (
                type(method) if isinstance(method, DescentMethod) else DESCENT_METHODS.get(method)
            )
            for name in overrides.keys() - {
                field.name for field in (fields(method_class) if method_class else ())
            }:
                raise ValueError(f"{name} does not apply to method={method!r}")
            options["method"] = method_class(
                **(vars(method) if isinstance(method, DescentMethod) else {}) | overrides
            )
        return options

    def _validate_targets(self, y: Any) -> Any:
        check_targets_given(self, y)
        if is_dask(y):  # `classes_` is sorted, whatever order a categorical type declares.
            return _decode_dask_categories(y)
        check_unmasked("y", y)
        if (
            len(shape := np.shape(y if hasattr(y, "shape") else np.asarray(y))) == 2
            and shape[1] > 1
        ):
            return np.asarray(y)
        return np.asarray(y) if getattr(y, "ndim", None) == 1 else column_or_1d(y, warn=True)

    def _validate_examples(
        self, X: Any, y: Any, weight: Any, offset: Any, *, fitted: bool
    ) -> RawExamples:
        for name in "sample_weight", "offset":
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"the parameter {name} names a column; pass the values to fit")
        X = validate_features(self, X, fitted=fitted)
        check_index_alignment("y", y, X)
        weight = self.sample_weight if weight is None else weight
        return RawExamples(
            X, self._validate_targets(y), weight, self.offset if offset is None else offset
        )

    def _store_fitted_state(
        self,
        fitted: Model | IncrementalFit,
        examples: RawExamples,
        schema: TableSchema | None,
        feature_count: int,
    ) -> None:
        X, keys = examples.X, []
        if schema and (is_table(X) or is_dask(X)):
            keys = list(X.columns if is_dask(X) else as_table_reader("X", X).keys.values())
        self._fitted, self._column_names = fitted, [str(key).strip() for key in keys]
        self._needs_offset = not isinstance(examples.offset, str | None)
        record_input_columns(self, keys, feature_count)

    def _fit_model(self, examples: RawExamples, options: dict[str, Any]) -> Model:
        X, y, sample_weight, offset = examples
        return fit(X, y, sample_weight=sample_weight, offset=offset, **options)

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model, discarding any previous fit.

        Parameters
        ----------
        {X}
        {y}
        {sample_weight}
        {offset}

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
        >>> GDRegressor().fit(X, y).coef_.round(3)
        array([2.])
        """
        options = self._build_fit_options()
        examples = self._validate_examples(X, y, sample_weight, offset, fitted=False)
        with use_estimator_warning():
            model = self._fit_model(examples, options)
        self._store_fitted_state(model, examples, model._schema, model.coef.shape[-1])
        return self

    def _partial_fit(self, X: Any, y: Any, classes: Any, sample_weight: Any, offset: Any) -> Self:
        state = vars(self)
        previous, settings = state.get("_fitted"), _get_parameter_values(state)
        examples = self._validate_examples(X, y, sample_weight, offset, fitted=previous is not None)
        if previous is not None:
            self._check_offset(examples.offset)
        if isinstance(previous, IncrementalFit) and (
            all(map(operator.is_, settings, self._settings, strict=False))
            or all(map(_are_equal, settings, self._settings, strict=False))
        ):
            previous.fit_chunk(examples, classes)
            return self
        learner = IncrementalFit(
            None if previous is None else self.model_, self._build_fit_options()
        )
        if learner.fit_chunk(examples, classes):
            self._settings = settings
            if previous is None:
                self._store_fitted_state(
                    learner, examples, learner.schema, learner.online.column_count
                )
            self._fitted = learner
        return self

    @property
    def model_(self) -> Model:
        if "_fitted" not in vars(self):
            raise exceptions.NotFittedError(
                f"This {type(self).__name__} is not fitted yet; call fit or partial_fit first."
            )
        return (
            self._fitted.get_model() if isinstance(self._fitted, IncrementalFit) else self._fitted
        )

    @property
    def n_iter_(self) -> int:
        return max(self.model_.epochs, 1)

    def _compute_column_coef(self) -> Array:
        """Return one coefficient per input column.

        For a categorical column, it is the standard deviation of its coefficients over the rows.
        """
        model = self.model_
        coef, schema = np.atleast_2d(model.coef), model._schema
        if not (schema and self._column_names):
            return coef
        entries = dict(zip(schema.names, coef[:, schema.feature_offsets[:-1]].T, strict=True))
        squares = schema.center_coef(coef) ** 2
        entries |= {
            name: np.sqrt(schema.compute_mean_coef(name, squares)) for name in schema.categories
        }
        return np.transpose([entries.get(name, np.zeros(len(coef))) for name in self._column_names])

    def _check_offset(self, offset: Any) -> None:
        if offset is None and self._needs_offset:
            raise ValueError(
                f"this {type(self).__name__} was fitted with an offset, so it needs one here too "
                "(offset=0 means none). In a search, make it a column of X, and name that in the "
                "parameter offset."
            )

    def _prepare_prediction(self, X: Any, offset: Any) -> tuple[Model, Any]:
        model = self.model_
        self._check_offset(offset)
        return model, validate_features(
            self, interpret_series(X, model._schema), fitted=True, min_rows=0
        )

    @fill_docstring
    def predict(self, X: Any, offset: Any = None) -> Array:
        """Predict targets, or labels for a classifier.

        Parameters
        ----------
        {X}
        {offset}

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions; a lazy Dask array if X is a Dask collection.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
        >>> GDRegressor().fit(X, y).predict([[3.0]]).round(3)
        array([7.])
        """
        model, X = self._prepare_prediction(X, offset)
        return model.predict(X, offset)

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Score the predictions for X against y.

        Parameters
        ----------
        {X}
        {y}
        {sample_weight}
        {offset}

        Returns
        -------
        float
            Accuracy for labels; D^2 for the Poisson, gamma and Tweedie losses; otherwise R^2.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
        >>> round(GDRegressor().fit(X, y).score(X, y), 3)
        1.0
        """
        predicted, model = np.asarray(self.predict(X, offset)), self.model_
        check_index_alignment("y", y, X)
        check_unmasked("y", y)
        check_unmasked("sample_weight", sample_weight)
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(len(predicted), sample_weight)
        weight = RawExamples(X, y, sample_weight).with_default_columns(model._schema).weight
        weight = (
            X[weight]
            if is_dask(X) and isinstance(weight, str)
            else resolve_row_values("sample_weight", weight, X)
        )
        return float(
            self._compute_score(
                column_or_1d(y) if predicted.ndim == 1 else np.asarray(y), predicted, weight
            )
        )


_PARAMETERS = list(inspect.signature(_Estimator._set_parameters).parameters)[1:]
_get_parameter_values = operator.itemgetter(*_PARAMETERS)


@fill_docstring
class GDRegressor(RegressorMixin, _Estimator):
    """A linear regression model, fitted by `fastgd.fit`.

    Parameters
    ----------
    loss : str, Huber, Quantile, Tweedie or callable, default="squared"
        "squared", "poisson", "gamma", a loss object, or a function of one score and one target.
    {estimator_parameters}

    Attributes
    ----------
    coef_ : ndarray of shape (n_features_in_,) or (n_targets, n_features_in_)
        One weight per column of X. A categorical column's is the standard deviation of its
        labels' weights, which `model_.coef` holds.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    {estimator_attributes}

    Examples
    --------
    >>> from fastgd.sklearn import GDRegressor
    >>> regressor = GDRegressor().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> regressor.predict([[10.0]]).round(3)
    array([21.])
    """

    score = _Estimator.score

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        loss = LOSSES.get(self.loss) if isinstance(self.loss, str) else self.loss
        tags.target_tags.positive_only = getattr(loss, "log_link", False)
        # scikit-learn's multi-output check uses negative targets regardless of `positive_only`.
        tags.target_tags.multi_output = not tags.target_tags.positive_only
        return tags

    def _compute_score(self, y: Array, predicted: Array, weight: Any) -> Any:
        loss: Any = self.model_.loss
        if loss.log_link:
            pairs = zip(*(np.reshape(x, (len(y), -1)).T for x in (y, predicted)), strict=True)
            return np.mean(
                [d2_tweedie_score(*pair, sample_weight=weight, power=loss.power) for pair in pairs]
            )
        return r2_score(y, predicted, sample_weight=weight)

    @fill_docstring
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Make one pass over more rows. A chunk that is invalid or has no weight changes nothing.

        Parameters
        ----------
        {X}
        {y}
        {sample_weight}
        {offset}

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
        >>> regressor = GDRegressor()
        >>> for _ in range(200):
        ...     regressor = regressor.partial_fit(X, y)
        >>> regressor.coef_.round(1)
        array([2.])
        """
        return self._partial_fit(X, y, None, sample_weight, offset)

    @property
    def coef_(self) -> Array:
        return self._compute_column_coef()[0 if self.model_.coef.ndim == 1 else slice(None)]

    @property
    def intercept_(self) -> Any:
        return self.model_.intercept


@fill_docstring
class GDClassifier(ClassifierMixin, _Estimator):
    """A linear classifier, fitted by `fastgd.fit`.

    Parameters
    ----------
    loss : str, default="logistic"
        "logistic", "hinge" or "squared_hinge".
    {estimator_parameters}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted even if y is categorical. A label whose rows all have weight 0 is
        listed, and never predicted.
    coef_ : ndarray of shape (1, n_features_in_) or (n_classes, n_features_in_)
        One weight per column of X; with two classes, for `classes_[1]`. A categorical column's
        is the standard deviation of its labels' weights, which `model_.coef` holds.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    {estimator_attributes}

    Examples
    --------
    >>> from fastgd.sklearn import GDClassifier
    >>> classifier = GDClassifier(l2=0.1).fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> classifier.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    # The same parameters, with another default loss.
    _set_parameters = FunctionType(
        _Estimator._set_parameters.__code__, globals(), argdefs=("logistic",)
    )
    _set_parameters.__kwdefaults__ = _Estimator._set_parameters.__kwdefaults__
    __init__ = checks.with_sklearn_name_check(_set_parameters)
    score = _Estimator.score

    __metadata_request__decision_function: ClassVar = {"offset": True}
    __metadata_request__predict_proba: ClassVar = {"offset": True}
    __metadata_request__predict_log_proba: ClassVar = {"offset": True}

    def _fit_model(self, examples: RawExamples, options: dict[str, Any]) -> Model:
        X, y, sample_weight, _ = examples
        fit_model = super()._fit_model
        # A class of weight 0 needs an intercept, and has no standard errors.
        has_errors = self.errors is not None or self.clusters is not None
        expandable = self.fit_intercept and not (has_errors or is_dask(X) or is_dask(y))
        if sample_weight is None or not expandable or y.ndim != 1:
            return fit_model(examples, options)
        return fit_all_classes(
            lambda **overrides: fit_model(examples, options | overrides),
            examples,
            self.loss,
            self.class_weight,
        )

    def _validate_targets(self, y: Any) -> Any:
        y = super()._validate_targets(y)
        is_fractional = (
            not is_dask(y)
            and y.dtype.kind == "f"
            and np.isfinite(y).all()
            and (y != np.rint(y)).any()
        )
        if is_fractional and not are_proportions(y, as_loss(self.loss)):
            check_classification_targets(y)
        return y

    def _compute_score(self, y: Array, predicted: Array, weight: Any) -> Any:
        model = self.model_
        if are_proportions(y, model.loss):  # The fraction of trials predicted correctly.
            return np.average(np.where(predicted == 1, y, 1 - y), weights=weight)
        if y.ndim == 2:  # The fraction of rows with every label correct.
            return np.average((y == predicted).all(axis=1), weights=weight)
        codes, is_known = find_class_indices(y, self.classes_)
        # Use the model's form of each label.
        y = self.classes_.take(codes) if is_known.all() else y
        return accuracy_score(y, predicted, sample_weight=weight)

    @fill_docstring
    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, offset: Any = None
    ) -> Self:
        """Make one pass over more rows. A chunk that is invalid or has no weight changes nothing.

        Parameters
        ----------
        {X}
        {y}
        classes : array-like of shape (n_classes,), optional
            Every label of the stream. Required on the first call.
        {sample_weight}
        {offset}

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> GDClassifier().partial_fit([[0.0]], ["b"], classes=["b", "a"]).classes_.tolist()
        ['a', 'b']
        """
        init_classes = self.init.classes if isinstance(self.init, Model) else None
        if init_classes is not None and (init_classes[:-1] > init_classes[1:]).any():
            raise ValueError(
                f"init has the classes {init_classes[:10].tolist()}, but GDClassifier needs them "
                "sorted; fit init on a y that has no categorical dtype"
            )
        classes = np.asarray(classes) if hasattr(classes, "dtype") else classes
        return self._partial_fit(X, y, classes, sample_weight, offset)

    @property
    def classes_(self) -> Any:
        return self.model_.classes

    @property
    def coef_(self) -> Array:
        return self._compute_column_coef()

    @property
    def intercept_(self) -> Array:
        return np.atleast_1d(self.model_.intercept)

    @fill_docstring
    def decision_function(self, X: Any, offset: Any = None) -> Array:
        """Compute the scores `X @ coef_.T + intercept_ + offset`.

        Parameters
        ----------
        {X}
        {offset}

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, one score per row, which is positive for `classes_[1]`.

        Examples
        --------
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
        >>> GDClassifier().fit(X, y).decision_function([[0], [1]]).round(2)
        array([-0.69,  0.69])
        """
        model, X = self._prepare_prediction(X, offset)
        return model.decision_function(X, offset)

    @available_if(lambda self: self.loss == "logistic")
    @fill_docstring
    def predict_proba(self, X: Any, offset: Any = None) -> Array:
        """Predict class probabilities. Only `loss="logistic"` has this method.

        Parameters
        ----------
        {X}
        {offset}

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.

        Examples
        --------
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
        >>> GDClassifier().fit(X, y).predict_proba([[1]]).round(2)
        array([[0.33, 0.67]])
        """
        model, X = self._prepare_prediction(X, offset)
        return model.predict_proba(X, offset)

    @available_if(lambda self: self.loss == "logistic")
    @fill_docstring
    def predict_log_proba(self, X: Any, offset: Any = None) -> Array:
        """Predict log probabilities, without underflow. Only `loss="logistic"` has this method.

        Parameters
        ----------
        {X}
        {offset}

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The natural logarithms of the probabilities, in the order of `classes_`.

        Examples
        --------
        >>> X, y = [[0], [0], [0], [1], [1], [1]], ["a", "a", "b", "a", "b", "b"]
        >>> GDClassifier().fit(X, y).predict_log_proba([[1]]).round(2)
        array([[-1.1 , -0.41]])
        """
        scores = np.asarray(self.decision_function(X, offset))
        if self.classes_.size == 2:
            scores = np.stack([np.zeros_like(scores), scores], axis=-1)
        return log_softmax(scores, axis=-1)
