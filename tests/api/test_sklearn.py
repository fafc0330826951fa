"""The scikit-learn estimators, and online learning with `partial_fit`."""

import pickle
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context, exceptions, linear_model
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastgd
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.support import LOSSES, make_problem


@parametrize_with_checks([GDRegressor(), GDClassifier(), GDRegressor("poisson", l2=0.01)])
@pytest.mark.filterwarnings("default::UserWarning", "ignore::fastgd.ConvergenceWarning")
def test_check_estimator(estimator, check):
    check(estimator)


def test_a_parallel_search_over_a_pipeline():
    X, y = make_problem(300, 3)
    pipeline = make_pipeline(PolynomialFeatures(), GDRegressor(tol=None, max_epochs=20))
    grid = {"gdregressor__learning_rate": [1e-6, 0.01], "gdregressor__batch_size": [8, 10_000]}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=3, error_score="raise").fit(X, y)
    assert search.best_params_ == {"gdregressor__learning_rate": 0.01, "gdregressor__batch_size": 8}
    assert np.array_equal(
        pickle.loads(pickle.dumps(search)).predict(X),
        clone(search.best_estimator_).fit(X, y).predict(X),
    )


CONVERGED_SGD_OPTIONS = {
    "learning_rate": "adaptive",
    "eta0": 0.01,
    "tol": 1e-7,
    "max_iter": 10**5,
    "random_state": 0,
}


# The rows of the table in docs/integrations.md, for n = 200.
@pytest.mark.parametrize(
    ("baseline", "estimator", "atol"),
    [
        (linear_model.Ridge(alpha=20), GDRegressor(l2=20 / 200), 1e-7),
        (linear_model.Lasso(alpha=0.1, tol=1e-12), GDRegressor(l1=0.1), 1e-7),
        (
            linear_model.LogisticRegression(alpha=10, solver="newton-cg", tol=1e-12),
            GDClassifier(l2=1 / (0.1 * 200)),
            1e-6,
        ),
        (linear_model.SGDRegressor(alpha=0.1, **CONVERGED_SGD_OPTIONS), GDRegressor(l2=0.1), 2e-3),
        (
            linear_model.SGDRegressor(
                alpha=0.1, penalty="elasticnet", l1_ratio=0.3, **CONVERGED_SGD_OPTIONS
            ),
            GDRegressor(l1=0.03, l2=0.07),
            2e-3,
        ),
        (
            linear_model.SGDRegressor("huber", epsilon=0.5, alpha=0.1, **CONVERGED_SGD_OPTIONS),
            GDRegressor(fastgd.Huber(0.5), l2=0.1),
            2e-3,
        ),
        (
            linear_model.SGDClassifier(alpha=0.1, **CONVERGED_SGD_OPTIONS),
            GDClassifier("hinge", l2=0.1),
            5e-3,
        ),
        (
            linear_model.SGDClassifier("log_loss", alpha=0.1, **CONVERGED_SGD_OPTIONS),
            GDClassifier(l2=0.1),
            2e-3,
        ),
    ],
    ids=range(8),
)
def test_the_same_objective_as_in_scikit_learn(baseline, estimator, atol):
    X, y = make_problem(200, 4, "logistic" if isinstance(estimator, GDClassifier) else "squared")
    baseline.fit(X, y), estimator.fit(X, y)
    assert_allclose(estimator.coef_, baseline.coef_, atol=atol)
    assert_allclose(estimator.intercept_, baseline.intercept_, atol=atol)


def test_parameters_are_applied_or_rejected():
    assert (
        GDRegressor(method=fastgd.MiniBatch(4), rule="adam", tol=None, max_epochs=1)
        .fit(*make_problem())
        .model_.method
        == "minibatch"
    )
    for estimator, pattern in (
        (GDRegressor(method="sgd", batch_size=8), "batch_size does not apply"),
        (GDRegressor("hinge"), "GDClassifier"),
    ):
        with pytest.raises(ValueError, match=pattern):
            estimator.fit(*make_problem())


def test_the_same_objective_under_weights():
    (X, y), weights = make_problem(200), 1.0 + np.arange(200) % 5
    estimator = GDRegressor(l2=20 / weights.sum()).fit(X, y, weights)
    assert_allclose(estimator.coef_, linear_model.Ridge(alpha=20).fit(X, y, weights).coef_)


def test_selecting_features():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    selected = SelectFromModel(linear_model.Lasso(0.1)).fit(X, y).get_feature_names_out().tolist()
    assert len(selected) == 7
    assert (
        SelectFromModel(GDRegressor(l1=0.1)).fit(X, y).get_feature_names_out().tolist() == selected
    )
    table = X.rename(columns={"bmi": " bmi "}).assign(sex=np.where(X.sex > 0, "f", "m"), ward="A")
    selector = SelectFromModel(GDRegressor(l1=0.1)).fit(table, y)
    assert selector.get_feature_names_out().tolist() == [
        f" {k} " if k == "bmi" else k for k in selected
    ]
    assert selector.transform(table).shape == (len(y), 7)


def test_fitted_attributes():
    X, y = make_problem()
    estimator = GDRegressor().fit(pd.DataFrame(X, columns=[" a", "b", "c", "d"]), y)
    assert estimator.feature_names_in_.tolist() == [" a", "b", "c", "d"]
    assert estimator.n_iter_ >= 1
    assert not hasattr(estimator.fit(pd.DataFrame(X), y), "feature_names_in_")


def test_grid_search_requires_offset_for_scoring():
    rng = np.random.default_rng(0)
    X, exposure = rng.normal(size=(600, 3)), rng.normal(0, 1.5, 600)
    X[:, 0] -= exposure
    y, grid = rng.poisson(np.exp(exposure + 0.5 * X[:, 0])), {"l2": [0.1, 10]}

    def make_search(**parameters):
        return GridSearchCV(GDRegressor("poisson", **parameters), grid, error_score="raise")

    with pytest.raises(ValueError, match="fitted with an offset"):
        make_search().fit(X, y, offset=exposure)
    by_name = make_search(offset="exposure").fit(
        pd.DataFrame(X, columns=[*"abc"]).assign(exposure=exposure), y
    )
    with config_context(enable_metadata_routing=True):
        routed = make_search().fit(X, y, offset=exposure)
    assert by_name.best_params_ == routed.best_params_ == {"l2": 0.1}
    assert by_name.best_score_ == pytest.approx(routed.best_score_)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.3), ("gamma", 2)])
def test_the_score_of_a_log_link_is_the_deviance_explained(loss, power):
    (X, y), weights = make_problem(loss=loss), 1.0 + np.arange(60) % 3
    baseline = linear_model.TweedieRegressor(
        power=power, alpha=0, solver="newton-cholesky", tol=1e-12
    )
    estimator = GDRegressor(LOSSES[loss][0]).fit(X, y)
    assert estimator.score(X, y, weights) == pytest.approx(baseline.fit(X, y).score(X, y, weights))


@pytest.mark.parametrize("category", [exceptions.ConvergenceWarning, fastgd.ConvergenceWarning])
def test_convergence_warning_matches_both_categories(category):
    estimator, data = GDClassifier(max_epochs=1), make_problem(loss="logistic")
    with warnings.catch_warnings(action="ignore", category=category):
        assert not estimator.fit(*data).model_.converged
    with pytest.warns(category):
        estimator.fit(*data)


@pytest.mark.parametrize(
    ("sklearn_name", "fastgd_name"),
    [("alpha", "l2="), ("C", "l2="), ("max_iter", "max_epochs"), ("random_state", "seed")],
)
def test_sklearn_parameter_name_suggests_equivalent(sklearn_name, fastgd_name):
    for call in GDRegressor, GDClassifier, GDClassifier().set_params, partial(fastgd.fit, [1], [1]):
        with pytest.raises(
            (TypeError, ValueError), match=f"no option {sklearn_name}; use {fastgd_name}"
        ):
            call(**{sklearn_name: 1})


def partial_fit_in_chunks(estimator, X, y, chunk_size):
    options = {"classes": np.unique(y)} if isinstance(estimator, GDClassifier) else {}
    for start in range(0, len(y), chunk_size):
        estimator.partial_fit(
            X[start : start + chunk_size], y[start : start + chunk_size], **options
        )
    return estimator


def compute_suboptimality(estimator, X, y, **options):
    """Return the objective's excess over the optimum, as a fraction of the constant model's."""
    start = np.column_stack(
        [np.atleast_1d(estimator.intercept_), np.atleast_2d(estimator.coef_)]
    ).squeeze()
    best, current = (
        fastgd.fit(X, y, **options),
        fastgd.fit(X, y, init=start, tol=None, max_epochs=0, **options),
    )
    return (current.objective - best.objective) / (best.history.loss[0] - best.objective)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", ["squared", "huber", "quantile", "poisson", "gamma", "logistic", "hinge", "softmax"]
)
@pytest.mark.parametrize(
    ("chunk_size", "settings"),
    [(1, {}), (500, {}), (100, {"batch_size": 10}), (7, {"rule": "adam"})],
    ids=str,
)
def test_one_pass_over_unscaled_rows_nears_optimum(chunk_size, settings, loss):
    X, y = make_problem(8000, 5, loss)
    X = X * [1e-6, 1, 1e3, 1e6, 1] + [0, 0, 0, 1e7, 2000]
    y = y + 1e5 if loss in ("squared", "huber", "quantile") else y
    estimator_class = GDClassifier if LOSSES[loss][2] else GDRegressor
    assert (
        compute_suboptimality(
            partial_fit_in_chunks(estimator_class(LOSSES[loss][0], **settings), X, y, chunk_size),
            X,
            y,
            loss=LOSSES[loss][0],
        )
        < 0.03
    )


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_partial_fit_tracks_concept_drift(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(57_000, 20))
    z = X.sum(axis=1) * np.where(np.arange(57_000) < 50_000, 1, -1)
    y, estimator = z + rng.logistic(size=z.size) > 0, GDClassifier(loss)
    partial_fit_in_chunks(estimator, X[:52_000], y[:52_000], 100)
    errors = []
    for rows in np.arange(52_000, 57_000).reshape(-1, 100):
        errors.append(np.mean(estimator.predict(X[rows]) != y[rows]))
        estimator.partial_fit(X[rows], y[rows])
    assert np.mean(errors) < np.mean((z > 0) != y) + 0.02
    margins = estimator.decision_function(X[rows]) * (2.0 * y[rows] - 1)
    losses = np.logaddexp(0, -margins) if loss == "logistic" else np.maximum(1 - margins, 0)
    assert estimator.model_.objective == pytest.approx(losses.mean())


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
@pytest.mark.parametrize("chunk_size", [10, 1000])
def test_stationary_stream_averages_all_iterates(chunk_size, loss):
    (X, y), estimator_class = (
        make_problem(30_000, 10, loss),
        GDClassifier if loss == "logistic" else GDRegressor,
    )
    auto_averaged, always_averaged = (
        partial_fit_in_chunks(
            estimator_class(loss, method=fastgd.SGD(average=average)), X, y, chunk_size
        )
        for average in ("auto", True)
    )
    assert np.array_equal(auto_averaged.coef_, always_averaged.coef_)


def test_a_sparse_stream_with_penalties():
    X, y = make_problem(40_000, 40, density=0.1)
    options = {"l1": 0.003, "l2": 0.01, "bounds": (-0.1, 1)}
    estimator = partial_fit_in_chunks(GDRegressor(**options), sparse.csr_array(X), y, 200)
    assert compute_suboptimality(estimator, X, y, **options) < 0.05
    assert estimator.coef_.min() >= -0.1


def test_partial_fit_resumes_from_saved_model(tmp_path):
    X, y = make_problem(600)
    fastgd.fit(X, y).save(tmp_path / "model")
    estimator = GDRegressor(init=fastgd.load(tmp_path / "model")).partial_fit(X[:1], y[:1])
    assert compute_suboptimality(estimator, X, y) < 0.01
    assert estimator.set_params(fit_intercept=False).partial_fit(X, y).intercept_ == 0


def test_nullable_labels_keep_their_type():
    labels = pd.Series([2**53, 2**53 + 1, 5] * 20, dtype="Int64")
    assert GDClassifier(l2=1.0).fit(make_problem()[0], labels).classes_.tolist() == [
        5,
        2**53,
        2**53 + 1,
    ]


def test_partial_fit_resumes_after_fit_and_pickling():
    X, y = make_problem(4000, 5)
    X = 100 * X + 1e4
    estimator = partial_fit_in_chunks(
        GDRegressor().fit(X[:3000], y[:3000]), X[3000:3500], y[3000:3500], 1
    )
    assert compute_suboptimality(estimator, X, y) < 0.01
    copy = pickle.loads(pickle.dumps(estimator))
    assert np.array_equal(
        partial_fit_in_chunks(copy, X[3500:], y[3500:], 9).coef_,
        partial_fit_in_chunks(estimator, X[3500:], y[3500:], 9).coef_,
    )


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"y": [0, 7]}, r"y\[1\] is 7, which is not one of"),
        ({"X": [[1, 2], [np.nan, 0]]}, r"X\[1, 0\] is NaN"),
        ({"X": [[1, 2], [1e200, 0]]}, "beyond 1e150"),
        ({"X": [[1], [2]]}, "expecting 2 features"),
        ({"classes": [0, 1, 2]}, "not the same"),
        ({"sample_weight": [0, 0]}, None),
    ],
    ids=str,
)
def test_invalid_or_zero_weight_chunk_leaves_state_unchanged(overrides, pattern):
    chunk = {"X": [[1, 2], [3, 5]], "y": [0, 1]}
    estimator, control = (GDClassifier().partial_fit(**chunk, classes=[0, 1]) for _ in range(2))
    if pattern:
        with pytest.raises(ValueError, match=pattern):
            estimator.partial_fit(**chunk | overrides)
    else:
        estimator.partial_fit(**chunk | overrides)
    assert np.array_equal(estimator.partial_fit(**chunk).coef_, control.partial_fit(**chunk).coef_)


def test_divergence_in_partial_fit_leaves_state_unchanged():
    X, y = make_problem()
    estimator = GDRegressor(learning_rate=0.01, standardize=False).partial_fit(X, y)
    before = pickle.dumps(estimator)
    with pytest.raises(fastgd.DivergenceError):
        estimator.partial_fit(1e4 * X, y)
    assert np.array_equal(
        estimator.partial_fit(X, y).coef_, pickle.loads(before).partial_fit(X, y).coef_
    )


def test_a_stream_of_tables():
    towns = pd.Categorical(np.tile(list("abc"), 400))
    table, y = pd.DataFrame({"x": np.arange(1200) % 7, "town": towns}), 10.0 * towns.codes
    estimator = partial_fit_in_chunks(GDRegressor(), table, y, 2)
    assert estimator.feature_names_in_.tolist() == ["x", "town"]
    assert_allclose(estimator.predict(table[:3]), [0, 10, 20], atol=0.1)
    with pytest.raises(ValueError, match="new category"):
        estimator.partial_fit(table[:1].assign(town="d"), y[:1])
