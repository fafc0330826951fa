"""What scikit-learn's meta-estimators assume of weights, classes and routed metadata."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn import config_context
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import fastgd
from fastgd.sklearn import GDClassifier, GDRegressor


@pytest.fixture
def X():
    return np.random.default_rng(0).standard_normal((90, 2))


@pytest.fixture
def y(X):
    return (X[:, 0] + np.random.default_rng(1).standard_normal(90) > 0).astype(int)


@pytest.mark.parametrize("method", ["predict_proba", "predict_log_proba", "decision_function"])
def test_a_pipeline_routes_the_offset(X, y, method):
    offset = X[:, 1] ** 2
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), GDClassifier()).fit(X, y, offset=offset)
        result = getattr(pipeline, method)(X, offset=offset)
    assert_allclose(result, getattr(GDClassifier().fit(X, y, offset=offset), method)(X, offset))


def test_a_scalar_sample_weight_applies_to_every_row(X, y):
    options = {"errors": "model", "weight_kind": "frequency"}
    expected = fastgd.fit(X, y, sample_weight=np.full(90, 2.0), **options)
    assert_allclose(fastgd.fit(X, y, sample_weight=2.0, **options).covariance, expected.covariance)
    for estimator in GDRegressor(), GDClassifier():
        score = estimator.fit(X, y).score(X, y)
        assert estimator.fit(X, y, 2.0).score(X, y, 2) == pytest.approx(score)
    with pytest.raises(ValueError, match="sample_weight must not be negative"):
        GDRegressor().partial_fit(X, y, -1.0)


@pytest.mark.parametrize("class_count", [2, 3])
def test_bagging_with_a_rare_class(X, y, class_count):
    y = y * (class_count - 2)
    y[0] = class_count - 1
    bagging = BaggingClassifier(GDClassifier(l2=0.1), 8, random_state=0).fit(X, y)
    assert not all(0 in rows for rows in bagging.estimators_samples_)
    probabilities = bagging.predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert 0 < probabilities[:, -1].mean() < 0.05
    assert_allclose(np.exp(bagging.predict_log_proba(X)), probabilities)
    assert np.isfinite(bagging.decision_function(X)).all()


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge"])
def test_a_class_of_weight_zero_is_listed_and_never_predicted(X, y, loss):
    labels = np.array(["a", "c"])[y]
    labels[:5] = "b"
    options = {"loss": loss, "l2": 0.1}
    estimator = GDClassifier(class_weight={"a": 2, "b": 9}, **options).fit(X, labels, labels != "b")
    estimator = pickle.loads(pickle.dumps(estimator))
    expected = GDClassifier(class_weight={"a": 2}, **options).fit(X[5:], labels[5:])
    assert estimator.classes_.tolist() == ["a", "b", "c"]
    assert np.array_equal(estimator.predict(100 * X), expected.predict(100 * X))
    if loss == "logistic":
        probabilities = np.insert(expected.predict_proba(X), 1, 0, axis=1)
        assert_allclose(estimator.predict_proba(X), probabilities, atol=1e-7)
        scores = X @ estimator.coef_.T + estimator.intercept_
        assert_allclose(softmax(scores, axis=1), probabilities, atol=1e-7)


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("row_count", [1, 20])
def test_the_only_weighted_class_is_always_predicted(X, y, label, row_count):
    weight = np.zeros(90)
    weight[np.flatnonzero(y == label)[:row_count]] = 1
    estimator = GDClassifier().fit(X, y, weight)
    assert_allclose(estimator.predict_proba(X)[:, label], 1)
    assert estimator.partial_fit(X, y).classes_.tolist() == [0, 1]


@pytest.mark.parametrize("container", ["categorical", "series", "dask", "stream"])
def test_classes_are_sorted_whatever_order_y_declares(X, y, container):
    labels = pd.Categorical.from_codes(y, ["control", "case"])
    frame = pd.DataFrame(X, columns=["u", "v"])
    estimator = GDClassifier()
    if container == "stream":
        estimator.partial_fit(frame, labels, classes=labels.unique())
    elif container == "dask":
        estimator.fit(dd.from_pandas(frame, 2), dd.from_pandas(pd.Series(labels), 2))
    else:
        estimator.fit(frame, pd.Series(labels) if container == "series" else labels)
    assert estimator.classes_.tolist() == ["case", "control"]
    assert estimator.coef_[0, 0] < 0
    assert estimator.predict_proba({"u": 3.0, "v": 0.0})[0, 0] > 0.5


def test_regressor_reads_categorical_dask_targets_as_numbers(X, y):
    frame, targets = pd.DataFrame(X, columns=["u", "v"]), pd.Series(3.0 * y).astype("category")
    estimator = GDRegressor().fit(dd.from_pandas(frame, 2), dd.from_pandas(targets, 2))
    assert_allclose(estimator.coef_, GDRegressor().fit(X, 3.0 * y).coef_, rtol=1e-4)


def test_class_weight_may_name_an_absent_label(X, y):
    expected = GDClassifier(class_weight={0: 1, 1: 3}).fit(X, y)
    assert_allclose(GDClassifier(class_weight={0: 1, 1: 3, 2: 9}).fit(X, y).coef_, expected.coef_)
    with pytest.raises(ValueError, match="class_weight names 2"):
        GDClassifier(class_weight={0: 1, 2: 9}).fit(X, y)


@pytest.mark.parametrize("container", ["array", "series"])
def test_dask_labels_without_categories_equal_those_in_memory(X, y, container):
    frame, labels = dd.from_pandas(pd.DataFrame(X), 2), dd.from_pandas(pd.Series(y), 2)
    if container == "array":
        frame, labels = frame.to_dask_array(lengths=True), labels.to_dask_array(lengths=True)
    expected = GDClassifier().fit(X, y)
    assert_allclose(GDClassifier().fit(frame, labels).coef_, expected.coef_, atol=1e-4)


def test_score_of_proportions_is_the_fraction_of_correct_trials(X, y):
    estimator = GDClassifier().fit(X, y)
    expected = 0.25 + 0.5 * estimator.score(X, y)
    assert estimator.score(X, 0.25 + 0.5 * y) == pytest.approx(expected)


def test_score_of_several_targets_counts_rows_with_every_label_correct(X, y):
    targets = np.c_[y, y[::-1]]
    estimator = GDClassifier().fit(X, targets)
    expected = accuracy_score(targets, estimator.predict(X))
    assert estimator.score(X, targets) == pytest.approx(expected)


def test_weightless_class_among_four_leaves_the_others_unchanged(X):
    labels = np.arange(90) % 4
    is_weighted = labels < 3
    expected = GDClassifier().fit(X[is_weighted], labels[is_weighted]).predict_proba(X)
    actual = GDClassifier().fit(X, labels, 1.0 * is_weighted).predict_proba(X)
    assert_allclose(actual, np.c_[expected, np.zeros(90)], atol=1e-4)


def test_first_chunk_without_weight_leaves_the_estimator_unfitted(X, y):
    assert not hasattr(GDRegressor().partial_fit(X, y, np.zeros(90)), "n_features_in_")


def test_partial_fit_minimises_a_user_loss(X):
    estimator = GDRegressor(loss=lambda z, y: (z - y) ** 2 / 2)
    for _ in range(30):
        estimator.partial_fit(X, X @ [2.0, -1.0])
    assert_allclose(estimator.coef_, [2, -1], atol=0.05)
