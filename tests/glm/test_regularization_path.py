"""Regularisation paths and cross-validation, compared with `fit` at each strength."""

import pickle
from unittest import mock

import dask.array
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold, TimeSeriesSplit

import fastgd
from fastgd import costs, fit, fit_path
from fastgd.glm.solvers import path as path_solver
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.support import KINKED_LOSSES, LOSSES, build_reference_objective, get_theta, make_problem


def assert_path_matches_fit(
    path, X, y, loss="squared", l1_ratio=1.0, penalty_factor=None, **options
):
    assert path.converged.all()
    penalty_factor = (
        (X.toarray() if sparse.issparse(X) else X).std(axis=0)
        if penalty_factor is None
        else penalty_factor
    )
    for k in {*np.linspace(0, len(path) - 1, 5).astype(int)}:
        model, strength = path[k], path.strengths[k]
        penalties = {
            "l1": strength * l1_ratio * penalty_factor,
            "l2": strength * (1 - l1_ratio) * penalty_factor**2,
        }
        assert_allclose(model.l1 + model.l2, sum(penalties.values()))
        optimum = fit(X, y, loss=LOSSES[loss][0], **penalties, **options).objective
        assert model.objective == pytest.approx(
            optimum, rel=3e-4 if loss in KINKED_LOSSES else 3e-8
        )
        objective = build_reference_objective(X, y, loss, **penalties, **options)[0]
        assert model.objective == pytest.approx(
            objective.value(get_theta(model, options.get("fit_intercept", True))), rel=1e-8
        )


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5, 0.0])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "softmax", "huber", "quantile"])
def test_every_point_is_an_optimum(loss, l1_ratio):
    X, y = make_problem(200, 6, loss)
    X *= 10.0 ** np.arange(6)
    path = fit_path(X, y, loss=LOSSES[loss][0], l1_ratio=l1_ratio, strengths=12)
    assert_path_matches_fit(path, X, y, loss, l1_ratio)
    assert path.coef.shape == (12, *path[0].coef.shape)
    if l1_ratio and loss not in KINKED_LOSSES:
        assert [path.coef[0].any(), path.coef[1].any()] == [False, True]


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize(
    "options", [{}, {"bounds": (0, np.inf)}, {"fit_intercept": False}], ids=str
)
def test_working_sets_on_wide_data(options, loss, storage):
    X, y = make_problem(80, 1500, loss, density=0.3)
    with mock.patch.multiple(costs, INITIAL_WORKING_SET=4, SPARSE_PATH_COLUMNS=120):
        path = fit_path(storage(X), y, loss=loss, strengths=40, **options)
    assert_path_matches_fit(path, X, y, loss, **options)


def test_penalty_factors_weights_offsets_and_explicit_strengths():
    X, y = make_problem(150, 4, "poisson")
    row_options = {"sample_weight": np.arange(150) % 3, "offset": np.sin(np.arange(150))}
    penalty_factor, strengths = np.array([0, 1, 2, 5.0]), [0.01, 0.3, 0.05]
    path = fit_path(
        X, y, loss="poisson", strengths=strengths, penalty_factor=penalty_factor, **row_options
    )
    assert_array_equal(path.strengths, strengths)
    assert_path_matches_fit(path, X, y, "poisson", penalty_factor=penalty_factor, **row_options)
    first_coef = fit_path(X, y, loss="poisson", penalty_factor=penalty_factor, **row_options).coef[
        0
    ]
    assert (first_coef != 0).tolist() == [True, False, False, False]
    model = fit(X, y, l1=0.1, l2=0.2, penalty_factor="std")
    assert_allclose(model.coef, fit(X, y, l1=0.1 * X.std(0), l2=0.2 * X.var(0)).coef)


@pytest.mark.parametrize("input_format", ["chunks", "dask", "table"])
def test_path_on_chunks_dask_and_tables(input_format):
    X, y = make_problem(300, 5, "logistic")
    inputs = {
        "chunks": [[(X[:100], y[:100]), (X[100:], y[100:])]],
        "dask": [dask.array.from_array(X, 150), y],
        "table": [pd.DataFrame(X), y],
    }[input_format]
    path = fit_path(*inputs, loss="logistic", strengths=6, cv=2)
    assert_path_matches_fit(path, X, y, "logistic")
    assert_allclose(
        path.cv_loss, fit_path(X, y, loss="logistic", strengths=6, cv=2).cv_loss, rtol=0.1
    )


@pytest.mark.parametrize("loss", ["squared", "gamma", "softmax"])
def test_folds_do_not_leak_held_out_rows(loss):
    X, y = make_problem(120, 4, loss)
    X[-30:] *= 3
    sample_weight, splitter, name = np.arange(120) % 3, TimeSeriesSplit(3), LOSSES[loss][0]
    offset = np.cos(np.arange(120)) if loss != "softmax" else np.cos(np.arange(360)).reshape(120, 3)
    options = {
        "loss": name,
        "strengths": [0.1, 0.01],
        "sample_weight": sample_weight,
        "offset": offset,
    }
    path, losses = fit_path(np.asfortranarray(X), y, cv=splitter, **options), []
    for train_indices, test_indices in splitter.split(X):
        row_options = {
            "sample_weight": sample_weight[train_indices],
            "offset": offset[train_indices],
        }
        model = fit(
            X[train_indices],
            y[train_indices],
            loss=name,
            l1=0.01,
            penalty_factor="std",
            **row_options,
        )
        objective = build_reference_objective(
            X[test_indices],
            y[test_indices],
            loss,
            sample_weight=sample_weight[test_indices],
            offset=offset[test_indices],
        )[0]
        losses.append(objective.value(get_theta(model)))
    assert path.cv_loss[1] == pytest.approx(np.mean(losses), rel=1e-4)
    assert path.cv_error[1] == pytest.approx(np.std(losses, ddof=1) / 3**0.5, rel=1e-3)


def test_selected_strength_matches_lasso_cv():
    X, y = make_problem(200, 30)
    baseline = LassoCV(cv=KFold(5), tol=1e-10, max_iter=10**5).fit(X, y)
    path = fit_path(X, y, strengths=baseline.alphas_, penalty_factor=1, cv=[*KFold(5).split(X)])
    assert_allclose(path.cv_loss, baseline.mse_path_.mean(axis=1) / 2, rtol=1e-6)
    assert path.best.l1 == baseline.alpha_ < path.simplest.l1
    assert_allclose(pickle.loads(pickle.dumps(path)).best.coef, baseline.coef_, atol=1e-6)


@pytest.mark.parametrize(
    ("penalty", "l1_ratio"), [({"l1": "cv"}, 1), ({"l2": "cv"}, 0), ({"l1": "cv", "l2": "cv"}, 0.5)]
)
def test_fit_with_cv_penalty_matches_path(penalty, l1_ratio):
    X, y = make_problem(200, 8, "logistic")
    best = fit_path(X, y, loss="logistic", l1_ratio=l1_ratio, cv=5, threads=1).best
    assert_array_equal(fit(X, y, loss="logistic", **penalty).coef, best.coef)
    assert_allclose(GDClassifier(**penalty).fit(X * 1000, y).coef_[0] * 1000, best.coef, atol=1e-6)
    assert fit(X, y, loss="logistic", method="batch", **penalty).objective == pytest.approx(
        best.objective
    )
    with pytest.raises(ValueError, match="needs all the rows"):
        GDRegressor(**penalty).partial_fit(X, y)


def test_grid_extends_when_best_strength_is_last():
    X, noise = make_problem(300, 3)[0], np.random.default_rng(1).normal(size=300)
    path = fit_path(X, X @ [1, 1e-3, 0] + 1e-6 * noise, cv=5)
    assert len(path) > 100
    assert path.best.coef[1] == pytest.approx(1e-3, rel=1e-2)


def test_keyboard_interrupt_keeps_completed_strengths(monkeypatch):
    X, y = make_problem(100, 3, "huber")
    original, calls = path_solver.solve_by_search, []

    def interrupt_sixth_call(*arguments):
        calls.append(0)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return original(*arguments)

    full_path = fit_path(X, y, loss=fastgd.Huber(), strengths=9)
    monkeypatch.setattr(path_solver, "solve_by_search", interrupt_sixth_call)
    with pytest.raises(KeyboardInterrupt) as exc_info:
        fit_path(X, y, loss=fastgd.Huber(), strengths=9)
    assert_array_equal(exc_info.value.result.coef, full_path.coef[:4])


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"strengths": [1, -1]}, "strengths"),
        ({"strengths": 10**9}, "limit"),
        ({"penalty_factor": [1, -1, 1]}, "penalty_factor"),
        ({"penalty_factor": "var"}, "penalty_factor"),
        ({"cv": 1}, "cv"),
        ({"cv": 61}, "at least that many rows"),
        ({"cv": [([0, 1], [60])]}, r"cv\[0\]\[1\] has row indices"),
    ],
)
def test_invalid_input_raises(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        fit_path(*make_problem(60, 3), **options)


def test_plot_penalties():
    plt.switch_backend("Agg")
    X, y = make_problem(100, 2)
    path = fit_path({"$a": X[:, 0], "_b": X[:, 1]}, y, cv=3)
    coef_axes, loss_axes = fastgd.plot.penalties(path)
    coef_axes.figure.canvas.draw()
    assert {text.get_text() for text in coef_axes.get_legend().get_texts()} == {"$a", "_b"}
    assert_array_equal(loss_axes.lines[0].get_ydata(), path.cv_loss[::-1])
    plt.close("all")
