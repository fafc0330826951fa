"""A categorical y declares the order of the classes."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from fastgd import fit
from fastgd.sklearn import GDClassifier

X = np.random.default_rng(0).normal(size=(200, 2))
SCORES = X[:, 0] + np.random.default_rng(1).logistic(size=200)
LABELS = np.where(SCORES > 0, "case", "control")
ORDER = ["control", "unused", "case"]
DECLARED = pd.Series(pd.Categorical(LABELS, ORDER))
ENUM = pl.Series("y", LABELS, dtype=pl.Enum(ORDER))


@pytest.mark.parametrize(
    "y",
    [DECLARED, DECLARED.array, DECLARED.to_frame(), ENUM, ENUM.to_frame()],
    ids=lambda y: type(y).__name__,
)
def test_the_second_declared_class_is_positive(y):
    model, expected = (
        fit(X, y, loss="logistic", errors="model"),
        fit(X, SCORES > 0, loss="logistic"),
    )
    assert model.classes.tolist() == ["control", "case"]
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), rtol=1e-6)
    assert ((model.predict(X) == "case") == expected.predict(X)).all()
    for report in model, model.summary():
        assert "for 'case' against 'control'" in repr(report)


@pytest.mark.parametrize("order", [[30, 10, 20], [2.5, 1.5, 0.5], ["low", "middle", "high"]])
def test_many_classes_keep_their_order_in_chunks_and_validation(order):
    codes = np.digitize(SCORES, [-1, 1])
    y, expected = pd.Series(pd.Categorical.from_codes(codes, order)), fit(X, codes, loss="logistic")
    for data in (X, y), ([(X[:80], y[:80]), (X[80:], y[80:])],):
        model = fit(*data, loss="logistic")
        assert model.classes.tolist() == order
        assert_allclose(model.predict_proba(X), expected.predict_proba(X), rtol=1e-3)
    validated = fit(X, y, loss="logistic", validation=(X, y.to_numpy()))
    assert_allclose(validated.history.validation, validated.history.loss)


def test_an_undeclared_order_is_sorted():
    y = pl.Series(sorted(LABELS, reverse=True), dtype=pl.Categorical)
    assert fit(X, y, loss="logistic").classes.tolist() == ["case", "control"]


def test_init_keeps_its_order():
    for first, second in (LABELS, DECLARED), (DECLARED, LABELS):
        previous = fit(X, first, loss="logistic")
        resumed = fit(X, second, loss="logistic", init=previous)
        assert resumed.classes.tolist() == previous.classes.tolist()
        assert_allclose(resumed.coef, previous.coef, rtol=1e-5)


def test_the_estimator_sorts_its_classes():
    assert GDClassifier().fit(X, DECLARED).classes_.tolist() == ["case", "control"]


def test_dask_follows_the_order_but_the_estimator_sorts():
    import dask.dataframe

    data = [dask.dataframe.from_pandas(part, 2) for part in (pd.DataFrame(X), DECLARED)]
    assert fit(*data, loss="logistic").classes.tolist() == ["control", "case"]
    assert GDClassifier().fit(*data).classes_.tolist() == ["case", "control"]
