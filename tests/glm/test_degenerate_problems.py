"""Invalid options, degenerate data and the fallbacks of the linear solvers."""

import pickle
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import costs, fit, fit_path
from fastgd.glm.inference import standard_errors
from fastgd.sklearn import GDRegressor
from tests.support import make_problem

X, Y = make_problem()
ONES = np.ones(len(Y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": (X,)}, "but it has 1 items"),
        ({"validation": (X, Y), "offset": ONES}, "validation needs an offset"),
        ({"validation": (X, Y, 0 * ONES)}, "validation sample_weight is zero for every row"),
        ({"method": "dual"}, "method='dual' needs l2 > 0"),
        ({"X": [(X, Y)], "y": None, "method": "dual", "l2": 1.0}, "and rows in memory"),
        (
            {"l2": 1e305, "bounds": (1, 2), "method": "batch", "standardize": False},
            "l2 is too large for column 0 of X",
        ),
        ({"y": 1e-160 * Y}, "the objective underflows"),
        ({"X": 1e100 * X, "y": 1e-100 * Y, "errors": "model"}, "errors below 1e-150"),
        (
            {"y": np.arange(len(Y)) % 3, "loss": "squared_hinge", "errors": "robust"},
            "errors for three or more classes need loss='logistic'",
        ),
    ],
)
def test_invalid_problem_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"X": X, "y": Y} | options)


@pytest.mark.parametrize("name", ["l2", "penalty_factor"])
def test_option_by_column_name_requires_table(name):
    with pytest.raises(TypeError, match=f"{name} is given by name, but X is not a table"):
        fit(X, Y, **{"l2": 1.0, name: {"age": 1.0}})


def test_newton_rejects_too_many_columns():
    with (
        mock.patch.object(costs, "MAX_HESSIAN", 4),
        pytest.raises(ValueError, match="method='newton' takes up to 3 columns"),
    ):
        fit(X, Y, method="newton")


def test_partial_fit_rejects_huge_targets():
    with pytest.raises(ValueError, match="y holds values beyond 1e150"):
        GDRegressor().partial_fit(X, 1e200 * Y)


def test_divergence_without_safe_rate_advises_rescaling():
    with pytest.raises(fastgd.DivergenceError, match="rescale them, or set standardize=True"):
        fit(1e160 * X, Y, method=fastgd.Batch(0.1), standardize=False)


@pytest.mark.parametrize("errors", ["model", "robust"])
def test_errors_without_refinement_match_refined_errors(errors):
    collinear = np.c_[X[:, 0], X[:, 0] + 1e-4 * X[:, 1], X[:, 2:]]
    expected = fit(collinear, Y, errors=errors).covariance
    with mock.patch.object(standard_errors, "_MAX_REFINED_DIRECTIONS", 0):
        actual = fit(collinear, Y, errors=errors).covariance
    assert_allclose(actual.diagonal(), expected.diagonal(), rtol=1e-5)


def test_errors_without_degrees_of_freedom_are_infinite():
    assert np.isposinf(fit(X[:5], Y[:5], errors="model").covariance).all()


@pytest.mark.parametrize(
    "features", [np.c_[X, X[:, 0]], X + 1e6], ids=["duplicate column", "large mean"]
)
def test_ill_conditioned_multi_target_matches_single_fits(features):
    targets = np.c_[Y, Y**2]
    expected = np.transpose([fit(X, y).predict(X) for y in targets.T])
    assert_allclose(fit(features, targets).predict(features), expected, atol=1e-7)


def test_path_on_constant_columns_is_the_constant_model():
    path = fit_path(np.ones_like(X), Y)
    assert not path.coef.any()
    assert_allclose(path.intercept, Y.mean())


def test_path_beyond_working_set_limit_matches_default_path():
    features, y = make_problem(40, 200)
    expected = fit_path(features, y, strengths=[0.1, 0.05])
    with mock.patch.object(costs, "MAX_HESSIAN", 100):
        actual = fit_path(features, y, strengths=[0.1, 0.05])
    assert_allclose(actual.coef, expected.coef, atol=1e-5)


def test_validation_resumes_model_fitted_without_it():
    options = {"method": "batch", "max_epochs": 3, "tol": None}
    previous = fit(X, Y, **options)
    assert fit(X, Y, init=previous, validation=(X, Y), **options).objective < previous.objective


def test_user_loss_pickles_as_its_name():
    def compute_loss(z, y):
        return (z - y) ** 2

    assert pickle.loads(pickle.dumps(fit(X, Y, loss=compute_loss).loss)).name == "compute_loss"


def test_user_loss_with_too_many_branches_is_evaluated_in_python():
    def compute_loss(z, y):
        scale = 1.0
        while abs(z - y) >= scale:  # Tracing takes the true branch indefinitely.
            scale += scale
        return 0.5 * (z - y) ** 2

    assert_allclose(fit(X, Y, loss=compute_loss).coef, fit(X, Y).coef, atol=1e-6)


def test_user_loss_that_differs_from_its_trace_is_evaluated_in_python():
    def compute_loss(z, y):
        return (z - y) ** 2 * (0.5 if type(z).__module__ in ("builtins", "numpy") else 1.0)

    assert fit(X, Y, loss=compute_loss).objective == pytest.approx(fit(X, Y).objective)


def test_dual_ascent_accepts_smooth_user_loss():
    model = fit(X, Y, loss=lambda z, y: 0.5 * (z - y) ** 2, l2=0.1, method="dual")
    assert model.objective == pytest.approx(fit(X, Y, l2=0.1).objective, rel=1e-8)


def test_minibatch_on_zero_columns_keeps_zero_weights():
    model = fit(0 * X, Y, method="minibatch", fit_intercept=False)
    assert model.converged
    assert not model.coef.any()


def test_diverging_classifier_suggests_stable_rate():
    options = {"X": X, "y": Y > 0, "loss": "squared_hinge", "max_epochs": 200, "tol": None}
    with pytest.raises(fastgd.DivergenceError) as raised:
        fit(method=fastgd.Batch(1e3), **options)
    losses = fit(method=fastgd.Batch(raised.value.rate), **options).history.loss
    assert (np.diff(losses) <= 1e-15).all()


def test_sparse_sgd_with_strong_weight_decay_matches_dense():
    options = {"l2": 95.0, "method": fastgd.SGD(0.01), "standardize": False, "tol": None}
    actual, expected = (fit(rows, Y, max_epochs=2, **options) for rows in (sparse.csr_array(X), X))
    assert_allclose(actual.coef, expected.coef, rtol=1e-9)


def test_descent_on_wide_data_reaches_optimum_of_dual_ascent():
    features, y = make_problem(40, 200, "logistic")
    options = {"loss": "logistic", "l2": 0.1}
    with mock.patch.object(costs, "MAX_HESSIAN", 100):
        expected, actual = (fit(features, y, method=name, **options) for name in ("auto", "batch"))
    assert (expected.method, actual.status) == ("dual", "converged")
    assert actual.objective == pytest.approx(expected.objective, rel=2e-8)


def test_outlier_is_found_among_many_large_columns():
    features, y = make_problem(400, 20, "logistic")
    options = {"loss": "logistic", "l2": 1e-3}
    features *= 1e9
    inlier_model = fit(features[1:], y[1:], **options)
    features[0, 0] = 1e30 * y[0] * np.sign(inlier_model.coef[0])
    with mock.patch.object(costs, "LARGE_ENTRIES", 400):
        model = fit(features, y, **options)
    assert model.objective == pytest.approx(399 / 400 * inlier_model.objective, rel=1e-7)
