"""What all the estimators share of scikit-learn's conventions: its warning, checks and messages."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array

from fastgd import notices
from fastgd.data.arrays import check_unmasked, is_dask, is_sparse
from fastgd.data.frames import is_table


class ConvergenceWarning(notices.ConvergenceWarning, exceptions.ConvergenceWarning):
    """The estimators' warning, which matches filters for fastgd's or scikit-learn's class.

    Examples
    --------
    >>> from sklearn import exceptions
    >>> from fastgd.sklearn import ConvergenceWarning
    >>> issubclass(ConvergenceWarning, exceptions.ConvergenceWarning)
    True
    """


@contextlib.contextmanager
def use_estimator_warning() -> Iterator[None]:
    """Make fastgd's calls emit this module's `ConvergenceWarning`."""
    context_token = notices.convergence_warning_class.set(ConvergenceWarning)
    try:
        yield
    finally:
        notices.convergence_warning_class.reset(context_token)


def validate_features(estimator: BaseEstimator, X: Any, *, fitted: bool, min_rows: int = 1) -> Any:
    """Validate X with scikit-learn's checks and messages, unless it is clearly valid."""
    is_numeric_matrix = (
        isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind in "fiub"
    )
    if not is_numeric_matrix:
        if is_table(X) or is_dask(X) or (not min_rows and isinstance(X, list) and not X):
            return X
        if not is_sparse(X) or 0 in X.shape:
            check_unmasked("X", X)
            X = check_array(
                X,
                accept_sparse=True,
                ensure_all_finite=False,
                ensure_min_samples=min_rows,
                estimator=estimator,
            )
    if fitted and X.shape[-1] != estimator.n_features_in_:
        raise ValueError(
            f"X has {X.shape[-1]} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input"
        )
    return X


def check_targets_given(estimator: BaseEstimator, y: object) -> None:
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )


def record_input_columns(
    estimator: BaseEstimator, keys: Sequence[object], column_count: int
) -> None:
    """Set `n_features_in_` and `feature_names_in_`. `keys` is empty unless X is a table."""
    estimator.n_features_in_ = len(keys) or column_count
    vars(estimator).pop("feature_names_in_", None)
    if keys and all(isinstance(key, str) for key in keys):
        estimator.feature_names_in_ = np.array(keys, object)
