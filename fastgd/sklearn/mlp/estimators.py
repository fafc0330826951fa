"""The estimator classes: their scikit-learn interface, and the encoding of their targets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastgd import checks
from fastgd.api.result import Result
from fastgd.data.arrays import check_index_alignment, is_dask
from fastgd.data.features import interpret_series
from fastgd.data.frames import resolve_row_values
from fastgd.data.targets import as_sample_weights
from fastgd.runtime.memory import Array
from fastgd.sklearn import conventions
from fastgd.sklearn.mlp import network
from fastgd.sklearn.mlp.docstrings import fill_docstring
from fastgd.sklearn.mlp.features import FeatureEncoder, RawFeatures, read_initial_features
from fastgd.sklearn.mlp.rows import TrainingRows
from fastgd.sklearn.mlp.settings import MLPSettings
from fastgd.sklearn.mlp.solver import MLPSolver
from fastgd.sklearn.mlp.targets import (
    LabelEncoder,
    NumberEncoder,
    TargetEncoder,
    restore_encoder,
    validate_labels,
    validate_numbers,
)

_OUT_ACTIVATIONS = {"squared_error": "identity", "poisson": "exp"}


class _FittedState(NamedTuple):
    """What a fit leaves, besides the public attributes."""

    features: FeatureEncoder
    targets: TargetEncoder
    activation: str
    result: Result  # Its checkpoint has the moments that `partial_fit` continues with.


def _has_stochastic_solver(estimator: _MLP) -> bool:
    return estimator.solver != "lbfgs"


class _MLP(BaseEstimator):
    solver: Any
    random_state: Any
    _fitted: _FittedState

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Name no internal class. The result pickles itself in the saved format."""
        state = dict(super().__getstate__())
        if fitted := state.get("_fitted"):
            encoders = {
                "features": fitted.features.to_state(),
                "targets": fitted.targets.to_state(),
            }
            state["_fitted"] = fitted._asdict() | encoders
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if saved := state.get("_fitted"):
            features = FeatureEncoder.from_state(saved["features"])
            targets = restore_encoder(saved["targets"])
            self._fitted = _FittedState(features, targets, saved["activation"], saved["result"])

    def _create_target_encoder(self, y: Array, classes: Any) -> TargetEncoder:
        raise NotImplementedError

    def _validate_targets(self, y: Any, row_count: int) -> Array:
        raise NotImplementedError

    def _read_features(
        self, X: Any, *, is_fitted: bool, is_incremental: bool = False
    ) -> RawFeatures:
        if is_dask(X):
            raise TypeError(
                f"{type(self).__name__} needs X in memory, not in Dask; call partial_fit on each "
                "block, or use fastgd.train"
            )
        if not is_fitted:
            X = conventions.validate_features(self, X, fitted=False)
            return read_initial_features(X, include_unused_labels=is_incremental)
        encoder = self._fitted.features
        X = conventions.validate_features(self, interpret_series(X, encoder.schema), fitted=True)
        return encoder.read_features(X)

    def _get_scaled_layers(self, settings: MLPSettings) -> network.Layers:
        """Return `coefs_` and `intercepts_`, which the user may have set, in the scaled units."""
        features, targets, _, _ = self._fitted
        sizes = [features.is_dense.size, *settings.hidden_layer_sizes, targets.output_count]
        shapes = [np.shape(weights) for weights in self.coefs_]
        if shapes != list(pairwise(sizes)):
            raise ValueError(
                f"coefs_ has the shapes {shapes}, so training cannot continue with "
                f"hidden_layer_sizes={settings.hidden_layer_sizes}; fit a clone instead"
            )
        return network.compose_scaling(
            (self.coefs_, self.intercepts_),
            network.invert_scaling(*features.compute_scaling()),
            network.invert_scaling(*targets.compute_scaling()),
        )

    def _fit_network(
        self, X: Any, y: Any, sample_weight: Any, classes: Any = None, *, is_incremental: bool
    ) -> Self:
        """Train. No attribute changes before that has succeeded."""
        settings = MLPSettings.from_estimator(self)
        if is_incremental and settings.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        previous = vars(self).get("_fitted") if is_incremental or settings.warm_start else None
        conventions.check_targets_given(self, y)
        raw = self._read_features(X, is_fitted=bool(previous), is_incremental=is_incremental)
        check_index_alignment("y", y, X)
        y = self._validate_targets(y, row_count := raw.matrix.shape[0])
        weight = as_sample_weights(resolve_row_values("sample_weight", sample_weight, X), row_count)
        targets = previous.targets if previous else self._create_target_encoder(y, classes)
        y, weight = targets.encode_targets(y), weight if weight.size else np.ones(row_count)
        if not (is_used := weight > 0).all():
            raw, y, weight = raw.select_rows(is_used), y[is_used], weight[is_used]
        features = previous.features if previous else FeatureEncoder.from_features(raw)
        if is_incremental or not previous:  # The first chunk of a stream may be one row.
            features, targets = features.add_rows(raw, weight), targets.add_rows(y, weight)

        seed = check_random_state(self.random_state).randint(2**31)
        rng = np.random.default_rng([seed, self.t_ if previous else 0])
        if previous:
            layers = self._get_scaled_layers(settings)
        else:
            sizes = [*settings.hidden_layer_sizes, targets.output_count]
            layers = network.initialize_layers(features.find_varying_dense_features(), sizes, rng)
        dtype = np.float64 if settings.solver == "lbfgs" else np.float32
        params = network.pack_layers(layers, features, dtype)
        rows = TrainingRows(
            targets.scale_targets(y, dtype), weight, features.build_blocks(raw, dtype)
        )
        solver = MLPSolver(
            settings, targets.out_activation, rows, rng, is_incremental=is_incremental
        )
        with conventions.use_estimator_warning():
            if is_incremental:
                result: Result = solver.run_one_epoch(params, previous and previous.result)
            elif settings.solver == "lbfgs":
                result = solver.run_lbfgs(params)
            else:
                result = solver.run_stochastic(params)

        self._store_model(_FittedState(features, targets, settings.activation, result))
        self._store_history(solver, is_continued=bool(previous))
        if not previous:
            conventions.record_input_columns(self, raw.column_keys, raw.matrix.shape[1])
        return self

    def _store_model(self, fitted: _FittedState) -> None:
        features, targets, _, result = self._fitted = fitted
        self.coefs_, self.intercepts_ = network.compose_scaling(
            network.unpack_layers(result.x, features),
            features.compute_scaling(),
            targets.compute_scaling(),
        )
        self.n_layers_, self.n_outputs_ = len(self.coefs_) + 1, targets.output_count
        self.out_activation_ = targets.out_activation

    def _store_history(self, solver: MLPSolver, *, is_continued: bool) -> None:
        monitor, result = solver.monitor, self._fitted.result
        self.t_: int = solver.visited_row_count + (self.t_ if is_continued else 0)
        self.loss_curve_: list[float] = (self.loss_curve_ if is_continued else []) + monitor.losses
        previous_scores = (self.validation_scores_ if is_continued else None) or []
        self.validation_scores_: list[float] | None = previous_scores + monitor.scores or None
        self.best_validation_score_ = max(self.validation_scores_ or [], default=None)
        self.n_iter_ = len(monitor.losses) or result.steps
        self.loss_ = monitor.losses[-1] if monitor.losses else result.objective
        self.best_loss_ = None if monitor.uses_score else min([self.loss_, *self.loss_curve_])

    def _compute_outputs(self, X: Any) -> Array:
        """Return the linear outputs of the last layer, with a column for each."""
        check_is_fitted(self)
        features, _, activation, _ = self._fitted
        first, *weights = self.coefs_
        products = features.iterate_products(self._read_features(X, is_fitted=True), first)
        apply_activation = network.ACTIVATIONS[activation]
        return np.concatenate(
            [network.apply_layers(x, weights, self.intercepts_, apply_activation) for x in products]
        )

    @fill_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the network, from new random weights unless `warm_start` is set.

        Parameters
        ----------
        {mlp_examples}

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from fastgd.sklearn import MLPRegressor
        >>> regressor = MLPRegressor(random_state=0).fit([[0], [1], [2]], [1, 3, 5])
        >>> [weights.shape for weights in regressor.coefs_]
        [(1, 100), (100, 1)]
        """
        return self._fit_network(X, y, sample_weight, is_incremental=False)

    @fill_docstring
    def predict(self, X: Any) -> Array:
        """Predict targets, or labels for a classifier.

        Parameters
        ----------
        {mlp_X}

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions.

        Examples
        --------
        >>> from fastgd.sklearn import MLPRegressor
        >>> regressor = MLPRegressor(random_state=0).fit([[0], [1], [2]], [1, 3, 5])
        >>> regressor.predict([[1]]).round()
        array([3.])
        """
        outputs = self._compute_outputs(X)
        return self._fitted.targets.decode_outputs(outputs)


@fill_docstring
class MLPRegressor(RegressorMixin, _MLP):
    """A multi-layer perceptron for regression, with the parameters of scikit-learn's.

    It scales the columns and the target, imputes missing values and embeds categories.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}, default="squared_error"
        "poisson" is for non-negative targets, and predicts the exponential of the output.
    {mlp_parameters}

    Attributes
    ----------
    {mlp_attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd.sklearn import MLPRegressor
    >>> X = np.linspace(0, 3000, 500)[:, None]
    >>> y = 1e5 * np.sin(X[:, 0] / 1000)
    >>> MLPRegressor(random_state=0).fit(X, y).score(X, y) > 0.99
    True
    """

    loss: Any

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        dropout: float = 0.0,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float | str = "auto",
        power_t: float = 0.5,
        max_iter: int = 1000,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool | str = "auto",
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float | str = "auto",
        max_fun: int = 15000,
    ) -> None:
        self._store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        # scikit-learn's multi-output check uses negative targets regardless of `positive_only`.
        tags.target_tags.multi_output = not tags.target_tags.positive_only
        return tags

    def _validate_targets(self, y: Any, row_count: int) -> Array:
        return validate_numbers(y, row_count)

    def _get_out_activation(self) -> str:
        return _OUT_ACTIVATIONS[checks.check_choice("loss", self.loss, _OUT_ACTIVATIONS)]

    def _create_target_encoder(self, y: Array, classes: Any) -> TargetEncoder:
        return NumberEncoder.from_targets(y, self._get_out_activation())

    def _get_scaled_layers(self, settings: MLPSettings) -> network.Layers:
        if self._get_out_activation() != self.out_activation_:
            raise ValueError(
                f"out_activation_ is {self.out_activation_!r}, so training cannot continue with "
                f"loss={self.loss!r}; fit a clone instead"
            )
        return super()._get_scaled_layers(settings)

    @available_if(_has_stochastic_solver)
    @fill_docstring
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on more rows, and add them to the scaling's statistics.

        Parameters
        ----------
        {mlp_examples}

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from fastgd.sklearn import MLPRegressor
        >>> MLPRegressor().partial_fit([[0], [1]], [1, 3]).partial_fit([[2]], [5]).t_
        3
        """
        return self._fit_network(X, y, sample_weight, is_incremental=True)


@fill_docstring
class MLPClassifier(ClassifierMixin, _MLP):
    """A multi-layer perceptron for classification, with the parameters of scikit-learn's.

    It scales the columns, imputes missing values and embeds categories.

    Parameters
    ----------
    {mlp_parameters}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels; for a matrix y, its column indices.
    {mlp_attributes}

    Examples
    --------
    >>> from fastgd.sklearn import MLPClassifier
    >>> X = {"size": [1, 2, 8, 9], "colour": ["red", "blue", None, "red"]}
    >>> classifier = MLPClassifier(random_state=0).fit(X, ["no", "no", "yes", "yes"])
    >>> classifier.predict({"size": [8.5], "colour": ["red"]}).tolist()
    ['yes']
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        dropout: float = 0.0,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float | str = "auto",
        power_t: float = 0.5,
        max_iter: int = 1000,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool | str = "auto",
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float | str = "auto",
        max_fun: int = 15000,
    ) -> None:
        self._store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _validate_targets(self, y: Any, row_count: int) -> Array:
        return validate_labels(y, row_count)

    def _create_target_encoder(self, y: Array, classes: Any) -> TargetEncoder:
        return LabelEncoder.from_targets(y, classes)

    def _store_model(self, fitted: _FittedState) -> None:
        super()._store_model(fitted)
        assert isinstance(fitted.targets, LabelEncoder)
        self.classes_ = fitted.targets.classes

    @available_if(_has_stochastic_solver)
    @fill_docstring
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on more rows, and add them to the scaling's statistics.

        Parameters
        ----------
        {mlp_examples}
        classes : array-like of shape (n_classes,), optional
            Every label of the stream. Required on the first call.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from fastgd.sklearn import MLPClassifier
        >>> MLPClassifier().partial_fit([[0.0]], ["b"], classes=["b", "a"]).classes_.tolist()
        ['a', 'b']
        """
        if not hasattr(self, "classes_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} differs from classes_={self.classes_!r}")
        return self._fit_network(X, y, sample_weight, classes, is_incremental=True)

    def _compute_logits(self, X: Any) -> Array:
        """Return a column for each class, also if there are two."""
        outputs = self._compute_outputs(X)
        return np.hstack([-outputs, outputs]) if self.n_outputs_ == 1 else outputs

    @fill_docstring
    def predict_proba(self, X: Any) -> Array:
        """Predict class probabilities.

        Parameters
        ----------
        {mlp_X}

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`. For a matrix y, they are independent.

        Examples
        --------
        >>> from fastgd.sklearn import MLPClassifier
        >>> classifier = MLPClassifier(random_state=0).fit([[0], [1]], ["a", "b"])
        >>> classifier.predict_proba([[1]]).round(1)
        array([[0., 1.]])
        """
        logits = self._compute_logits(X)
        return softmax(logits, axis=1) if self.out_activation_ == "softmax" else expit(logits)

    @fill_docstring
    def predict_log_proba(self, X: Any) -> Array:
        """Predict log probabilities, without underflow.

        Parameters
        ----------
        {mlp_X}

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The natural logarithms of the probabilities, in the order of `classes_`.

        Examples
        --------
        >>> from fastgd.sklearn import MLPClassifier
        >>> classifier = MLPClassifier(random_state=0).fit([[0], [1]], ["a", "b"])
        >>> classifier.predict_log_proba([[1]]).argmax(axis=1)
        array([1])
        """
        logits = self._compute_logits(X)
        is_softmax = self.out_activation_ == "softmax"
        return log_softmax(logits, axis=1) if is_softmax else log_expit(logits)
