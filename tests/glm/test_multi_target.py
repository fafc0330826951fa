"""Multi-target fits (a 2-D y), and class weights."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.utils.class_weight import compute_sample_weight

from fastgd import fit
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.support import make_problem

X = make_problem(90, 4)[0]
Y = np.exp(
    X @ np.random.default_rng(1).normal(size=(4, 3)) / 3 + np.cos(np.arange(270)).reshape(90, 3)
)
ROW_OPTIONS = {"sample_weight": np.arange(90) % 3, "offset": np.sin(np.arange(90))}


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 0.1, **ROW_OPTIONS},
        {"fit_intercept": False},
        {"l1": "cv"},
        {"loss": "gamma", "offset": Y / 9},
        {"loss": "logistic"},
    ],
    ids=lambda options: "+".join(options),
)
def test_multi_target_fit_matches_individual_fits(options, storage):
    targets = np.where(Y > 1, "yes", "no") if options.get("loss") == "logistic" else Y
    model = pickle.loads(pickle.dumps(fit(storage(X), targets, **options)))
    offsets = [
        options["offset"][:, k] if np.ndim(options.get("offset")) == 2 else options.get("offset")
        for k in range(3)
    ]
    single_models = [
        fit(X, y, **options | {"offset": offset})
        for y, offset in zip(targets.T, offsets, strict=True)
    ]
    assert model.converged
    assert_allclose(model.coef, [single_model.coef for single_model in single_models], atol=1e-7)
    assert_allclose(
        model.intercept, [single_model.intercept for single_model in single_models], atol=1e-7
    )
    assert model.objective == pytest.approx(
        sum(single_model.objective for single_model in single_models)
    )
    predictions = [
        single_model.predict(X, offset)
        for single_model, offset in zip(single_models, offsets, strict=True)
    ]
    assert (
        pytest.approx(np.array(predictions), abs=1e-6) == model.predict(X, options.get("offset")).T
    )


def test_target_prone_to_cancellation_is_accurate():
    model = fit(X, np.c_[Y[:, 0], X @ [1, 2, 3, 4] + 1e9, np.zeros(90)])
    assert_allclose(model.coef[1:], [[1, 2, 3, 4], [0] * 4], atol=1e-6)
    with pytest.raises(ValueError, match=r"y\[3, 1\] is NaN"):
        fit(X, np.where(np.arange(270).reshape(90, 3) == 10, np.nan, Y))


def test_multi_target_input_formats():
    expected = fit(X, Y)
    for inputs in (
        [X, Y.tolist()],
        [pd.DataFrame(X), pd.DataFrame(Y)],
        [[(X[:40], Y[:40]), (X[40:], Y[40:])]],
        [dask.array.from_array(X, 40), Y],
    ):
        assert_allclose(fit(*inputs).coef, expected.coef, atol=1e-7)
    assert fit(X, Y[:, :1]).coef.shape == (4,)
    estimator = GDRegressor().fit(X, Y)
    assert_allclose(estimator.coef_, expected.coef)
    assert estimator.score(X, Y) == pytest.approx(
        np.mean([GDRegressor().fit(X, y).score(X, y) for y in Y.T])
    )


@pytest.mark.parametrize("class_weight", ["balanced", {"b": 3.0}], ids=str)
@pytest.mark.parametrize("bin_edges", [[2], [0.5, 2]])
def test_class_weight_matches_equivalent_sample_weight(bin_edges, class_weight):
    y = np.array([*"abc"])[np.digitize(Y[:, 0], bin_edges)]
    sample_weight, options = compute_sample_weight(class_weight, y), {"loss": "logistic", "l2": 0.1}
    expected = fit(X, y, sample_weight=sample_weight, **options).coef
    assert_allclose(fit(X, y, class_weight=class_weight, **options).coef, expected, atol=1e-7)
    chunks = [(X[:40], y[:40]), (X[40:], y[40:])]
    assert_allclose(fit(chunks, class_weight=class_weight, **options).coef, expected, atol=1e-4)
    assert_allclose(
        GDClassifier(class_weight=class_weight, **options).fit(X, y).model_.coef,
        expected,
        atol=1e-7,
    )
    if class_weight != "balanced":
        estimator = GDClassifier(class_weight=class_weight).partial_fit(X, y, np.unique(y))
        assert_allclose(
            estimator.coef_, GDClassifier().partial_fit(X, y, np.unique(y), sample_weight).coef_
        )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"class_weight": {2: 1}}, "names 2"),
        ({"class_weight": {1: -1}}, "class_weight"),
        ({"loss": "squared"}, "classifies"),
    ],
)
def test_invalid_class_weight_raises(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        fit(X, (Y[:, 0] > 1) * 1, **{"loss": "logistic", "class_weight": "balanced"} | options)
