"""Outliers in X so extreme that standardising would erase the other rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

import fastgd
from fastgd import ConvergenceWarning, fit

ROW_COUNT = 300


def make_rows(loss="logistic"):
    """Return X and y, whose first two targets are 0. The true weights are 1, -1 and 0.5."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 3))
    scores = X @ [1, -1, 0.5]
    y = scores + rng.logistic(size=ROW_COUNT) > 0
    y = rng.poisson(np.exp(scores)) if loss == "poisson" else y.astype(int)
    y[:2] = 0
    return X, y


def assert_first_row_is_ignored(model, X, y, **options):
    fraction = 1 - 1 / ROW_COUNT
    penalties = {name: options.pop(name) / fraction for name in ("l1", "l2") if name in options}
    expected = fit(X[1:], y[1:], **options, **penalties)
    assert model.converged
    assert_allclose(model.coef, expected.coef, rtol=1e-3)
    assert model.intercept == pytest.approx(expected.intercept, abs=1e-3)
    assert model.objective == pytest.approx(fraction * expected.objective, rel=1e-8)


@pytest.mark.parametrize("outlier", [1e14, 1e15, 1e18, 1e100])
@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-3}, {"l1": 1e-3}])
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_saturated_outlier_does_not_change_the_weights(loss, penalty, outlier):
    X, y = make_rows(loss)
    X[0, 0] = -outlier
    assert_first_row_is_ignored(fit(X, y, loss=loss, **penalty), X, y, loss=loss, **penalty)


@pytest.mark.parametrize("variant", ["sparse", "chunks", "small units"])
def test_saturated_outlier_in_other_inputs(variant):
    X, y = make_rows()
    X[0, 0] = -1e18
    if variant == "small units":
        X = X[:, :1] * 1e-18
    inputs = {"sparse": (csr_array(X), y), "chunks": ([(X[:99], y[:99]), (X[99:], y[99:])],)}
    model = fit(*inputs.get(variant, (X, y)), loss="logistic")
    assert_first_row_is_ignored(model, X, y, loss="logistic")


@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-3}])
def test_opposing_outlier_pins_only_its_own_weight(penalty):
    X, y = make_rows()
    X[0, 0] = X[1, 1] = -1e18  # The second opposes its column's negative weight.
    model = fit(X, y, loss="logistic", **penalty)
    penalty = {name: strength / (1 - 2 / ROW_COUNT) for name, strength in penalty.items()}
    expected = fit(X[2:, [0, 2]], y[2:], loss="logistic", **penalty).coef
    assert model.converged
    assert_allclose(model.coef, np.insert(expected, 1, 0.0), atol=1e-4)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_unrepresentable_optimum_is_not_reported_as_converged(loss):
    X, y = make_rows()
    X[0] = 1e18  # The optimal weights cancel to 18 digits.
    with pytest.warns(ConvergenceWarning, match="extreme outliers"):
        assert fit(X, y, loss=loss).status == "budget"


def test_separation_is_detected_despite_an_outlier():
    X, _ = make_rows()
    X[0, 0] = 1e18
    with pytest.warns(ConvergenceWarning, match="separable"):
        assert fit(X, X[:, 0] > 0.5, loss="logistic").status == "unbounded"


def test_path_ignores_a_saturated_outlier():
    X, y = make_rows()
    X[0, 0], strengths = -1e18, np.array([1e-2, 1e-3])
    options = {"loss": "logistic", "penalty_factor": np.ones(3)}
    path = fastgd.fit_path(X, y, strengths=strengths, **options)
    expected = fastgd.fit_path(X[1:], y[1:], strengths=strengths / (1 - 1 / ROW_COUNT), **options)
    assert_allclose(path.coef, expected.coef, atol=1e-3)


@pytest.mark.parametrize("l2", [0.0, 1e-3])
def test_descent_reports_that_it_cannot_reach_the_optimum(l2):
    X, y = make_rows()
    X[0, 0] = -1e18
    with pytest.warns(ConvergenceWarning):
        assert fit(X, y, loss="logistic", l2=l2, method="batch", max_epochs=300).status == "budget"
