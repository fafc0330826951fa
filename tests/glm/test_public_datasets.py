"""Default settings on unscaled public data sets."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import fastgd
from fastgd import fit
from tests.fixtures import datasets
from tests.fixtures.oracles import solve_linear_program
from tests.support import compute_lstsq_objective, get_theta, requires_datasets

pytestmark = [requires_datasets, pytest.mark.slow]
BINARY_DATASETS = [name for name in datasets.CLASSIFICATION_DATASETS if name != "news20"]


@pytest.mark.parametrize("name", datasets.NIST_LINEAR)
def test_matches_nist_certified_values(name):
    X, y, certified = datasets.load_nist_linear(name)
    intercept = len(certified) > X.shape[1]
    model = fit(X, y, fit_intercept=intercept)
    assert model.converged
    np.testing.assert_allclose(get_theta(model, intercept), certified, rtol=1e-6)


@pytest.mark.parametrize("name", datasets.REGRESSION_DATASETS)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_least_squares_by_every_method(storage, name):
    X, y = datasets.load_dataset(name)
    optimum = compute_lstsq_objective(X, y)
    for method, tol in {"auto": 1e-8, "batch": 1e-8, "minibatch": 2e-3, "sgd": 2e-3}.items():
        model = fit(storage(X), y, method=method)
        assert model.converged
        assert 0.5 * np.mean((model.predict(X) - y) ** 2) == pytest.approx(optimum, rel=tol)


@pytest.mark.parametrize("name", datasets.REGRESSION_DATASETS)
def test_single_precision(name):
    X, y = datasets.load_dataset(name)
    X_float32 = X.astype(np.float32)
    assert fit(X_float32, y).objective == pytest.approx(
        compute_lstsq_objective(X_float32.astype(float), y), rel=1e-6
    )


@pytest.mark.parametrize("name", datasets.REGRESSION_DATASETS)
@pytest.mark.parametrize(
    "loss",
    ["squared", "poisson", fastgd.Tweedie(1.5), fastgd.Huber(1.0), fastgd.Quantile(0.9)],
    ids=str,
)
def test_every_regression_converges(loss, name):
    for options in {"l2": 1e-3}, {"l1": 1e-4}, {"bounds": (0, np.inf)}:
        assert fit(*datasets.load_dataset(name), loss=loss, **options).converged


@pytest.mark.parametrize("name", BINARY_DATASETS)
def test_logistic_by_every_method(name):
    X, y = datasets.load_dataset(name)
    baseline = LogisticRegression(
        alpha=1e-4 * len(y), solver="newton-cg" if name == "sms" else "newton-cholesky", tol=1e-11
    ).fit(X, y)
    start = np.r_[baseline.intercept_, baseline.coef_[0]]
    optimum = fit(X, y, loss="logistic", l2=1e-4, init=start, tol=None, max_epochs=0).objective
    for method, tol in {"auto": 1e-8, "minibatch": 2e-3, "sgd": 2e-3}.items():
        model = fit(X, y, loss="logistic", l2=1e-4, method=method)
        assert model.converged
        assert model.gap_is_bound or method != "auto"
        assert model.objective == pytest.approx(optimum, rel=tol)


@pytest.mark.parametrize("name", datasets.CLASSIFICATION_DATASETS)
@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
@pytest.mark.parametrize("penalty", [{"l2": 1e-4}, {"l1": 1e-3}], ids=str)
def test_every_classifier_converges(penalty, loss, name):
    X, y = datasets.load_dataset(name)
    rows = np.isin(y, np.unique(y)[:8])  # All 20 classes of news20 take minutes.
    model = fit(X[rows], y[rows], loss=loss, **penalty)
    assert model.converged
    assert model.gap <= (1e-4 if loss == "hinge" else 1e-8) * model.objective


@pytest.mark.parametrize("name", ["adult", "a8a", "w8a", "mushroom", "sms", "news20"])
def test_separable_datasets_are_unbounded(name):
    with pytest.warns(fastgd.ConvergenceWarning, match="separable"):
        assert fit(*datasets.load_dataset(name), loss="logistic").status == "unbounded"


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("heart", "hinge"),
        ("portland", fastgd.Quantile(0.5)),
        ("wine", fastgd.Quantile(0.9)),
        ("ames", fastgd.Quantile(0.5)),
    ],
)
def test_kinked_losses_against_a_linear_program(name, loss):
    X, y = datasets.load_dataset(name)
    assert fit(X, y, loss=loss).objective == pytest.approx(
        solve_linear_program(X, y, loss, 0.0), rel=1e-4
    )


def test_poisson_with_exposure_offset():
    features, claims = datasets.load_table("cars")
    exposure = features["exposure"].to_numpy()
    X = np.delete(datasets.load_dataset("cars")[0], list(features).index("exposure"), axis=1)
    model = fit(X, claims, loss="poisson", offset=np.log(exposure), l2=1e-4)
    baseline = PoissonRegressor(
        alpha=1e-4 / exposure.mean(), solver="newton-cholesky", tol=1e-12
    ).fit(X, claims / exposure, exposure)
    np.testing.assert_allclose(
        model.predict(X, np.log(exposure)), baseline.predict(X) * exposure, rtol=1e-2
    )
    optimum = fit(
        X,
        claims,
        loss="poisson",
        offset=np.log(exposure),
        l2=1e-4,
        init=np.r_[baseline.intercept_, baseline.coef_],
        tol=None,
        max_epochs=0,
    )
    assert model.objective == pytest.approx(optimum.objective, rel=1e-8)
    for method in "sgd", "minibatch":
        stochastic = fit(X, claims, loss="poisson", offset=np.log(exposure), l2=1e-4, method=method)
        assert stochastic.objective == pytest.approx(optimum.objective, rel=2e-3)
