"""Invalid calls of the public API raise an error that names the argument and the cause."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import KFold

import fastgd
from fastgd import curve_fit, fit, fit_path, minimize, reference
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.support import make_problem

X, y = make_problem(30, 3)
LABELS = np.arange(30) % 3
DASK_X, DASK_Y = da.from_array(X, (15, 3)), da.from_array(y, 15)


def sum_squares(x):
    return np.sum(x**2)


def fit_classifier(labels):
    return fit(X, labels, loss="logistic")


def resume_with_unsorted_classes():
    init = fit_classifier(pd.Categorical.from_codes(LABELS % 2, ["b", "a"]))
    GDClassifier(init=init).partial_fit(X, ["a"] * 30)


TYPE_ERRORS = {
    "grad must be a function, not 3": lambda: minimize(sum_squares, [1.0], grad=3),
    "f must be a function, not 3": lambda: fastgd.gradient(3, 1.0),
    "loss must be a function, not 3": lambda: fastgd.train(3, 0.0, (y,)),
    "y must be dense": lambda: fit(X, sparse.csr_array(X)),
    "cv must be a number of folds": lambda: fit_path(DASK_X, DASK_Y, cv=KFold(2)),
    "but not from a vector": lambda: GDRegressor(init=np.zeros(4)).partial_fit(X, y),
    "parameter offset names a column": lambda: GDRegressor(offset=y).fit(X, y),
}
VALUE_ERRORS = {
    "bounds names 'b', but f's parameters are": lambda: curve_fit(
        lambda t, a: a * t, y, y, [1.0], bounds={"b": (0, 1)}
    ),
    "takes up to 5,000 variables, not 5,001": lambda: minimize(
        sum_squares, np.ones(5001), errors="model"
    ),
    "x holds no numbers": lambda: fastgd.gradient(sum_squares, []),
    "f returns NaN at x": lambda: fastgd.gradient(lambda x: x * np.nan, 1.0),
    "direction must have x's shape": lambda: fastgd.directional_derivative(sum_squares, [1], [0]),
    "tol is too large for a float": lambda: fit(X, y, tol=10**400),
    "init is for one target, but y has 3 columns": lambda: fit(X, X, init=np.zeros(4)),
    "for each of 3 classes": lambda: fit(X, LABELS, loss="logistic", init=np.zeros(4)),
    r"init has the classes \[1 2 3\]": lambda: fit(
        X, LABELS, loss="logistic", init=fit_classifier(LABELS + 1)
    ),
    "same two labels; column 1": lambda: fit_classifier(np.c_[LABELS % 2, LABELS % 2 + 1]),
    "scores overflow": lambda: fit(X, X @ [9.0, 9.0, 9.0]).predict(np.full((1, 3), 1e308)),
    "loss must be built in": lambda: fit(DASK_X, DASK_Y, loss=lambda z, y: (z - y) ** 2),
    "but the model has 3 columns": lambda: fit(X, y).predict(DASK_X[:, :2]),
    "strongest penalty overflows": lambda: fit_path(X, y, strengths=[1e300], penalty_factor=1e10),
    "n_splits=31": lambda: fit_path(X, y, cv=KFold(31)),
    "only cross-validation can choose": lambda: fit_path(X, y, strengths=2).best,
    "classes must be passed on the first call": lambda: GDClassifier().partial_fit(X, LABELS),
    "is for classification": lambda: GDRegressor(init=fit_classifier(LABELS)).partial_fit(X, y),
    "GDClassifier needs them sorted": resume_with_unsorted_classes,
    "no rule named 'lion'": lambda: reference.make_rule("lion")(np.ones(1)),
}


@pytest.mark.parametrize("pattern", TYPE_ERRORS)
def test_invalid_type_raises_type_error(pattern):
    with pytest.raises(TypeError, match=pattern):
        TYPE_ERRORS[pattern]()


@pytest.mark.parametrize("pattern", VALUE_ERRORS)
def test_invalid_value_raises_value_error(pattern):
    with pytest.raises(ValueError, match=pattern):
        VALUE_ERRORS[pattern]()
