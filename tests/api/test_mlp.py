"""`MLPClassifier` and `MLPRegressor`: scikit-learn's interface, and raw tables.

Most tests use at most 16 features and the default layers, so that they share compiled code.
"""

import copy
import inspect
import pickle
import pickletools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastgd
from fastgd.sklearn import MLPClassifier, MLPRegressor
from fastgd.sklearn.mlp.monitor import Holdout
from fastgd.sklearn.mlp.rows import TrainingRows
from fastgd.sklearn.mlp.scaling import ColumnMoments

ignore_convergence = pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")


def make_regression(row_count=600, seed=0):
    """Return columns of very different scales, and a nonlinear target in the thousands."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(row_count, 3))
    y = np.abs(z[:, 0]) + z[:, 1] * z[:, 2] + rng.normal(0, 0.05, row_count)
    return z * [1e-4, 1, 1e5] + [0, 1e6, 0], 5e4 + 1e3 * y


def make_table(row_count=800, city_count=3, seed=0):
    """Return columns as lists, and a target that depends on whether each value is missing."""
    rng = np.random.default_rng(seed)
    size, city = rng.normal(size=row_count), rng.integers(city_count, size=row_count)
    lacks_size, lacks_city = rng.random((2, row_count)) < 0.2
    y = np.where(lacks_size, 3, size) + np.where(lacks_city, -3, city % 3)
    cities = np.where(lacks_city, None, [f"city_{k}_name" for k in city])
    return {"size": np.where(lacks_size, None, size).tolist(), "city": cities.tolist()}, y


X, y = make_regression()
X_TEST, Y_TEST = make_regression(seed=1)


@pytest.fixture(scope="module")
def regressor():
    return MLPRegressor(random_state=0).fit(X, y)


@pytest.mark.slow
@parametrize_with_checks([MLPRegressor(), MLPClassifier()])
@pytest.mark.filterwarnings("default::UserWarning", "ignore::fastgd.ConvergenceWarning")
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_signatures_extend_sklearn(estimator_class):
    original = getattr(neural_network, estimator_class.__name__)
    for method in "__init__", "fit", "partial_fit":
        actual, expected = (
            [(p.name, p.kind) for p in inspect.signature(getattr(c, method)).parameters.values()]
            for c in (estimator_class, original)
        )
        assert [entry for entry in actual if entry[0] != "dropout"] == expected


def test_defaults_fit_unscaled_data(regressor):
    assert regressor.score(X_TEST, Y_TEST) > 0.97
    assert regressor.n_iter_ == len(regressor.loss_curve_) > len(regressor.validation_scores_)
    assert regressor.loss_ == regressor.loss_curve_[-1] < 0.05 * regressor.loss_curve_[0]
    assert (regressor.n_layers_, regressor.n_outputs_, regressor.n_features_in_) == (3, 1, 3)


def test_coefs_are_in_raw_units(regressor):
    (W, V), (b, c) = regressor.coefs_, regressor.intercepts_
    assert_allclose(regressor.predict(X), (np.maximum(X @ W + b, 0) @ V + c)[:, 0])


def test_random_state_decides_the_result(regressor):
    assert_array_equal(clone(regressor).fit(X, y).coefs_[0], regressor.coefs_[0])
    assert not np.allclose(MLPRegressor(random_state=1).fit(X, y).coefs_[1], regressor.coefs_[1])


@pytest.mark.parametrize("factor", [1e-150, 1e150])
def test_extreme_scales_do_not_overflow(factor):
    estimator = MLPRegressor(random_state=0).fit(X * factor, y * 1e-30)
    assert estimator.score(X_TEST * factor, Y_TEST * 1e-30) > 0.97


def test_constant_column_has_no_effect():
    estimator = MLPRegressor(random_state=0).fit(np.c_[X, np.full(len(X), 0.1)], y)
    assert_array_equal(estimator.coefs_[0][3], 0)


@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame])
def test_table_with_missing_values(make_frame):
    (table, target), (test_table, test_target) = make_table(), make_table(seed=1)
    estimator = MLPRegressor(random_state=0).fit(make_frame(table), target)
    assert estimator.feature_names_in_.tolist() == ["size", "city"]
    assert estimator.coefs_[0].shape == (1 + 4 + 1, 100)
    reordered = make_frame(dict(reversed(test_table.items())))
    assert estimator.score(reordered, test_target) > 0.99
    for missing in None, np.nan:
        row = make_frame({"size": [missing], "city": [missing]})
        assert estimator.predict(row) == pytest.approx([3 - 3], abs=0.3)


def test_unseen_label_counts_as_the_average():
    table, target = make_table()
    estimator = MLPRegressor(random_state=0).fit(table, target)
    with pytest.warns(fastgd.DataWarning, match="'city' of X has labels that training did not see"):
        prediction = estimator.predict({"size": [1.0], "city": ["Oslo"]})
    assert prediction == pytest.approx([1 + 0.8 * 1 + 0.2 * -3], abs=0.6)


@pytest.mark.slow
def test_many_labels_are_embedded():
    (table, target), (test_table, test_target) = (make_table(4000, 200, seed) for seed in (0, 1))
    estimator = MLPRegressor(random_state=0).fit(pd.DataFrame(table), target)
    assert estimator.coefs_[0].shape == (1 + 201 + 1, 100)
    assert estimator.score(pd.DataFrame(test_table), test_target) > 0.98


@pytest.mark.slow
def test_wide_sparse_matrix():
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((3000, 300), density=0.03, rng=rng, format="csc")
    labels = np.where(matrix @ rng.normal(size=300) > 0, "spam", "ham")
    matrix = sparse.csr_array(matrix * 10.0 ** rng.integers(-5, 5, 300))
    estimator = MLPClassifier(random_state=0).fit(matrix[:2500], labels[:2500])
    assert estimator.score(matrix[2500:], labels[2500:]) > 0.85
    assert_allclose(estimator.predict_proba(matrix.toarray()), estimator.predict_proba(matrix))


def test_pickle_names_only_public_modules_and_resumes():
    table, target = make_table()
    estimator = MLPRegressor(random_state=0).partial_fit(table, target)
    content = pickle.dumps(estimator)
    names = {x for _, x, _ in pickletools.genops(content) if isinstance(x, str) and "fastgd" in x}
    assert names == {"fastgd", "fastgd.sklearn"}
    assert_array_equal(
        pickle.loads(content).partial_fit(table, target).predict(table),
        estimator.partial_fit(table, target).predict(table),
    )


def test_partial_fit_learns_after_a_chunk_of_one_row():
    estimator = MLPRegressor(random_state=0, learning_rate_init=0.01).partial_fit(X[:1], y[:1])
    for rows in np.split(np.arange(600), 3) * 15:
        estimator.partial_fit(X[rows], y[rows])
    assert estimator.score(X_TEST, Y_TEST) > 0.9
    assert (estimator.n_iter_, len(estimator.loss_curve_), estimator.t_) == (1, 46, 9001)


def test_partial_fit_checks_classes():
    estimator = MLPClassifier(random_state=0)
    with pytest.raises(ValueError, match="classes must be passed"):
        estimator.partial_fit(X[:2], ["a", "b"])
    estimator.partial_fit(X[:2], ["c", "c"], classes=["c", "b", "a"])
    assert estimator.predict_proba(X).shape == (600, 3)
    with pytest.raises(ValueError, match="label 'd', which is not in classes_"):
        estimator.partial_fit(X[:2], ["a", "d"])
    with pytest.raises(ValueError, match="differs from classes_"):
        estimator.partial_fit(X[:2], ["a", "b"], classes=["a", "b"])
    assert estimator.t_ == 2


@ignore_convergence
def test_warm_start_continues_from_assigned_coefs(regressor):
    estimator = MLPRegressor(max_iter=1, warm_start=True, learning_rate_init=1e-9).fit(X, y)
    estimator.coefs_, estimator.intercepts_ = regressor.coefs_, regressor.intercepts_
    estimator.fit(X[:300], y[:300])
    assert_allclose(estimator.predict(X), regressor.predict(X), rtol=1e-6)
    assert (estimator.n_iter_, len(estimator.loss_curve_)) == (1, 2)
    with pytest.raises(ValueError, match=r"cannot continue with hidden_layer_sizes=\[5\]"):
        estimator.set_params(hidden_layer_sizes=5).fit(X, y)
    with pytest.raises(ValueError, match="cannot continue with loss='poisson'"):
        estimator.set_params(loss="poisson").fit(X, y)


def test_no_hidden_layer_gives_a_linear_model():
    estimator = MLPRegressor(hidden_layer_sizes=(), random_state=0).fit(X, X @ [1e4, 2, 3e-5])
    assert_allclose(estimator.coefs_[0][:, 0], [1e4, 2, 3e-5], rtol=0.01)


def test_one_outlying_row_does_not_decide_the_holdout_loss():
    features, targets = np.zeros((400, 1)), np.ones((400, 1))
    features[0] = 1e3
    holdout = Holdout(TrainingRows(targets, np.ones(400), [features]), "relu", "identity")
    loss, score = holdout.evaluate_params({"dense": np.ones((1, 1)), "biases": [np.zeros(1)]})
    assert loss == pytest.approx(0.5)
    assert score < -1000


@pytest.mark.slow
@ignore_convergence
@pytest.mark.parametrize(
    "options",
    [
        # scikit-learn adds epsilon before the bias correction, so it must be negligible.
        {"solver": "adam", "activation": "tanh", "beta_1": 0.8, "epsilon": 1e-12},
        {"solver": "sgd", "activation": "logistic", "momentum": 0.5, "nesterovs_momentum": False},
        {"solver": "sgd", "activation": "relu"},
    ],
)
def test_explicit_settings_give_sklearn_iterates(options):
    features, target = (X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std()
    weight = np.tile([1.0, 3.0], 300)
    # Standardise under the weights, so that the estimator's own scaling is the identity.
    features, target = (a - np.average(a, 0, weight) for a in (features, target))
    features, target = (a / np.sqrt(np.average(a**2, 0, weight)) for a in (features, target))
    options = options | {
        "hidden_layer_sizes": (4, 3),
        "alpha": 0.5,
        "batch_size": 50,
        "shuffle": False,
    }
    options |= {"learning_rate_init": 0.01, "early_stopping": False, "warm_start": True}
    ours = MLPRegressor(max_iter=1, random_state=0, **options).fit(features, target, weight)
    with pytest.warns(ConvergenceWarning):
        expected = neural_network.MLPRegressor(max_iter=1, **options).fit(features, target)
    expected.coefs_, expected.intercepts_ = copy.deepcopy((ours.coefs_, ours.intercepts_))
    with pytest.warns(ConvergenceWarning):
        expected.set_params(max_iter=3).fit(features, target, weight)
    ours.set_params(max_iter=3).fit(features, target, weight)
    assert_allclose(ours.predict(features), expected.predict(features), atol=1e-4)
    assert_allclose(ours.loss_curve_[1:], expected.loss_curve_[1:], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"solver": "lbfgs", "hidden_layer_sizes": 20},
        {"solver": "sgd"},
        {"solver": "sgd", "learning_rate": "adaptive", "learning_rate_init": 0.05},
        {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.1},
    ],
)
def test_other_solvers_converge(options):
    assert MLPRegressor(random_state=0, **options).fit(X, y).score(X_TEST, Y_TEST) > 0.9


def test_early_stopping_keeps_the_best_score():
    estimator = MLPRegressor(early_stopping=True, n_iter_no_change=3, tol=0, random_state=0)
    scores = estimator.fit(X, np.random.default_rng(0).permutation(y)).validation_scores_
    assert estimator.n_iter_ == len(scores) == np.argmax(scores) + 1 + 4
    assert (estimator.best_validation_score_, estimator.best_loss_) == (max(scores), None)


def test_max_iter_warns_and_verbose_prints(capsys):
    options = {"early_stopping": False, "tol": 1e9, "n_iter_no_change": np.inf, "verbose": 1}
    with pytest.warns(ConvergenceWarning, match="max_iter=20"):
        estimator = MLPRegressor(max_iter=20, **options).fit(X, y)
    assert (estimator.n_iter_, estimator.t_, estimator.validation_scores_) == (20, 12_000, None)
    assert f"Iteration 20, loss = {estimator.loss_:.8f}" in capsys.readouterr().out


def test_sample_weight_tilts_the_prediction():
    features, target = np.tile(np.linspace(0, 1, 300), 2)[:, None], np.repeat([0.0, 10.0], 300)
    estimator = MLPRegressor(random_state=0).fit(features, target, np.repeat([1, 4], 300))
    assert estimator.predict([[0.5]]) == pytest.approx([8], abs=0.3)


@pytest.mark.slow
def test_dropout_regularizes_and_prediction_is_deterministic(regressor):
    estimator = MLPRegressor(dropout=0.5, random_state=0).fit(X, y)
    assert estimator.loss_ > 3 * regressor.loss_
    assert estimator.score(X_TEST, Y_TEST) > 0.85
    assert_array_equal(estimator.predict(X), estimator.predict(X))


@pytest.mark.slow
def test_poisson_loss_predicts_the_rate():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (2000, 1))
    rates = 50 * np.exp(2 * features[:, 0])
    estimator = MLPRegressor("poisson", random_state=0).fit(features, rng.poisson(rates))
    assert_allclose(estimator.predict(features), rates, rtol=0.1)
    with pytest.raises(ValueError, match="needs a non-negative y"):
        estimator.fit(features, -rates)


@pytest.mark.slow
def test_multiple_outputs_and_labels():
    targets = np.c_[y, -1e-6 * y, X[:, 2]]
    assert MLPRegressor(random_state=0).fit(X, targets).score(X, targets) > 0.97
    labels = (targets > np.median(targets, axis=0)).astype(int)
    classifier = MLPClassifier(random_state=0).fit(X, sparse.csr_array(labels))
    assert classifier.score(X, labels) > 0.9
    assert_allclose(np.exp(classifier.predict_log_proba(X)), classifier.predict_proba(X))


def test_tiny_data_is_fitted_without_a_holdout():
    features, labels = [[0, 0], [0, 1], [1, 0], [1, 1]], [False, True, True, False]
    classifier = MLPClassifier(random_state=0).fit(features, labels)
    assert classifier.predict(features).tolist() == labels
    assert classifier.validation_scores_ is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_layer_sizes": (5, 0)}, "hidden_layer_sizes must be at least 1, not 0"),
        ({"activation": "swish"}, "activation must be one of"),
        ({"learning_rate": 0.01}, "learning_rate_init"),
        ({"dropout": 1}, r"dropout must be in \[0, 1\)"),
        ({"dropout": 0.1, "solver": "lbfgs"}, "dropout=0.1 needs solver"),
        ({"loss": "huber"}, "loss must be one of"),
        ({"early_stopping": True, "validation_fraction": 0.001}, "holds out 1 of 600 rows"),
    ],
)
def test_invalid_parameter_changes_nothing(regressor, options, message):
    estimator = copy.deepcopy(regressor).set_params(**options)
    with pytest.raises((TypeError, ValueError), match=message):
        estimator.fit(X[:, :2], y)
    assert_array_equal(estimator.predict(X), regressor.predict(X))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.array([[0, 1], [2, np.inf]]), r"X\[1, 1\] is inf"),
        (sparse.csr_array([[0, 1], [-np.inf, 0]]), r"X\[1, 0\] is -?inf"),
        ({"a": ["u", "v"], "b": [1, np.inf]}, "column 'b' of X has inf in row 1"),
        (np.zeros((3, 1)), "y has 2 rows, but X has 3"),
    ],
)
def test_invalid_features_are_located(features, message):
    with pytest.raises(ValueError, match=message):
        MLPRegressor().fit(features, [0, 1])


def test_merged_moments_match_numpy():
    rng = np.random.default_rng(0)
    values, weight = rng.normal(1e6, 3, (50, 2)), rng.random(50)
    values[:20, 1] = np.nan
    first, second = (ColumnMoments.from_dense(values[s], weight[s]) for s in np.s_[:10, 10:])
    moments = ColumnMoments.from_no_rows(2).merge(first).merge(second)
    for column, rows in enumerate(np.s_[:, 20:]):
        assert_allclose(moments.mean[column], np.average(values[rows, column], 0, weight[rows]))
        variance = np.cov(values[rows, column], aweights=weight[rows], ddof=0)
        assert_allclose(moments.std[column] ** 2, variance)
