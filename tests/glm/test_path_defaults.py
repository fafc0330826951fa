"""The default penalty factor, range and folds of a path, and the gaps that it reports."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, train_test_split

from fastgd import costs, fit, fit_path
from tests.fixtures import datasets
from tests.support import make_problem, requires_datasets


def make_rare_columns():
    """Densities from 0.5% to 60%, and weights of one scale."""
    random = np.random.default_rng(0)
    X = 1.0 * (random.random((3000, 150)) < np.geomspace(0.005, 0.6, 150))
    return X, X @ random.normal(size=150) / 3 + random.normal(size=3000)


@requires_datasets
@pytest.mark.slow
def test_ridge_on_tf_idf_matches_unscaled_ridge():
    X, X_test, y, y_test = train_test_split(*datasets.load_dataset("sms"), random_state=0)
    options = {"loss": "logistic", "l1_ratio": 0, "strengths": 30, "cv": 5, "tol": 1e-5}
    default, unscaled = (
        log_loss(y_test, fit_path(X, y, **options, **factor).best.predict_proba(X_test))
        for factor in ({}, {"penalty_factor": 1})
    )
    assert default < 1.03 * unscaled  # Under "std", the ratio is 1.3.


def test_cv_does_not_overfit_rare_columns():
    X, y = make_rare_columns()
    default, by_std = (
        fit(X[:400], y[:400], l2="cv", penalty_factor=factor) for factor in (None, "std")
    )
    errors = [np.mean((m.predict(X[400:]) - y[400:]) ** 2) for m in (default, by_std)]
    assert errors[0] < 0.97 * errors[1]


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_cv_is_independent_of_units_and_storage(penalty):
    X, y = (part[:400] for part in make_rare_columns())
    units = 10.0 ** (np.arange(150) % 7 - 3)
    expected = fit(X, y, **{penalty: "cv"}).coef
    rescaled = fit(sparse.csr_array(X * units), y, **{penalty: "cv"})
    assert_allclose(rescaled.coef * units, expected, atol=1e-5)


def test_adjusted_std_counts_weighted_rows_in_all_chunks():
    X, y = make_problem(200, 3)
    X[5:, 0] = X[40:, 1] = 0
    weight = 1.0 + (np.arange(200) < 5)
    repeated = np.r_[X, X[:5]]
    expected = repeated.std(axis=0) * np.sqrt([0.1 * 205 / 10, 1, 1])
    options = {"l1": 1.0, "penalty_factor": "adjusted_std"}
    assert_allclose(fit(X, y, sample_weight=weight, **options).l1, expected)
    chunks = [(X[rows], y[rows], weight[rows]) for rows in np.split(np.arange(200), 4)]
    assert_allclose(fit(chunks, **options).l1, expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_a_bounded_path_starts_where_the_first_weight_moves(sign, l1_ratio):
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 5))
    y = sign * (X @ [-50, 0.5, 0.2, 0, 0] + random.normal(size=2000))
    bounds = (0, np.inf) if sign > 0 else (-np.inf, 0)
    path = fit_path(X, y, bounds=bounds, l1_ratio=l1_ratio)
    assert path.coef.any(axis=1).tolist() == [False] + [True] * 99


@pytest.mark.parametrize("splitter", [KFold(3), StratifiedKFold(3)])
def test_a_splitter_takes_a_dict_of_columns(splitter):
    X, y = make_problem(90, 2, "logistic")
    options = {"loss": "logistic", "strengths": 5, "cv": splitter}
    path = fit_path({"a": X[:, 0], "b": X[:, 1]}, y, **options)
    assert_allclose(path.cv_loss, fit_path(X, y, **options).cv_loss, rtol=1e-6)


def test_a_group_splitter_gets_advice_that_works():
    (X, y), groups = make_problem(90, 2), np.arange(90) % 6
    with pytest.raises(ValueError, match=r"cv=list\(GroupKFold\(.*\)\.split\(y, y, groups\)\)"):
        fit_path(X, y, cv=GroupKFold(5))
    assert fit_path(X, y, cv=list(GroupKFold(5).split(y, y, groups))).best.converged


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_every_gap_on_a_path_covers_the_true_gap(loss, storage, monkeypatch):
    monkeypatch.setattr(costs, "SPARSE_PATH_COLUMNS", 0)
    monkeypatch.setattr(costs, "PATH_COLUMNS", 0)
    monkeypatch.setattr(costs, "INITIAL_WORKING_SET", 4)
    X, y = make_problem(150, 160, loss, density=0.2)
    X[:, 1::2] = X[:, ::2] + 0.1 * X[:, 1::2]
    strengths = np.geomspace(0.1, 1e-4, 25)
    path = fit_path(storage(X), y, loss=loss, strengths=strengths)
    assert path.converged.all()
    for model in path:
        optimum = fit(X, y, loss=loss, l1=model.l1, tol=1e-12, init=model).objective
        assert model.objective - optimum <= 2e-8 * abs(optimum)


def test_a_repeated_strength_has_the_same_optimum():
    X, y = make_problem(200, 4, "logistic")
    path = fit_path(X, y, loss="logistic", strengths=[0.1, 0.05, 0.05, 0.05, 0.01])
    assert_array_equal(path.converged, True)
    assert_allclose(path.coef[3], path.coef[1], atol=1e-5)
