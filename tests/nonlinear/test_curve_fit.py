"""`curve_fit`, and `fit` with a custom loss."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import fastgd
from fastgd import SGD, Batch, MiniBatch, curve_fit, fit, reference
from fastgd.kernels import epoch_order
from tests.fixtures import datasets
from tests.support import LOSSES, METHODS, make_problem, make_untraceable, requires_datasets

x = np.linspace(1, 60, 301)
y = 900 * (1 - np.exp(-0.12 * x)) + 40 + np.random.default_rng(0).normal(0, 20, x.size)
P0 = [500, 0.3, 0]


def saturating_exponential(x, a, k, c):
    return a * (1 - np.exp(-k * x)) + c


untraceable_model = make_untraceable(saturating_exponential)


@requires_datasets
@pytest.mark.parametrize("name", datasets.NIST_MODELS)
@pytest.mark.parametrize("start", [0, 1])
def test_matches_nist_certified_values(name, start):
    model, xdata, ydata, starts, certified, certified_errors = datasets.load_nist_nonlinear(name)
    result = curve_fit(model, xdata, ydata, starts[start])
    assert (result.converged, result.compiled) == (True, True)
    assert_allclose(result.x, certified, rtol=1e-5)
    if name != "Lanczos1":  # Lanczos1's residuals, and so its standard errors, are rounding error.
        assert_allclose(np.sqrt(result.covariance.diagonal()), certified_errors, rtol=1e-4)


@pytest.mark.parametrize("model", [saturating_exponential, untraceable_model])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": x},
        {"sigma": 3.0, "absolute_sigma": True},
        {"bounds": ([0, 0.13, 0], [2000, 1, 90])},
    ],
    ids=str,
)
def test_parameters_and_covariance_match_scipy(model, options):
    result = curve_fit(model, list(x), y, P0, **options)
    expected, covariance = optimize.curve_fit(
        saturating_exponential, x, y, P0, xtol=1e-15, ftol=1e-15, gtol=1e-15, **options
    )
    assert (result.converged, result.compiled) == (True, model is saturating_exponential)
    assert_allclose(result.x, expected, rtol=1e-6, atol=1e-8)
    assert_allclose(result.covariance, covariance, rtol=1e-4)
    assert result.objective == pytest.approx(
        0.5 * np.mean(((saturating_exponential(x, *result.x) - y) / options.get("sigma", 1)) ** 2)
    )


@pytest.mark.parametrize("model", [saturating_exponential, untraceable_model])
@pytest.mark.parametrize(
    "method", ["batch", "minibatch", "sgd", MiniBatch(rule="adam"), SGD(rule="momentum")], ids=str
)
def test_descents_converge_with_automatic_rate(method, model):
    result = curve_fit(model, x, y, P0, method=method)
    assert result.converged
    assert result.objective == pytest.approx(
        curve_fit(saturating_exponential, x, y, P0).objective, rel=2e-3
    )
    assert result.objective == pytest.approx(
        0.5 * np.mean((saturating_exponential(x, *result.x) - y) ** 2)
    )


@pytest.mark.parametrize("rule", ["plain", "adam"])
@given(st.integers(1, 320), st.sampled_from(["mean", "sum"]), st.booleans(), st.integers(0, 2**32))
def test_fixed_rate_iterates_match_reference(rule, batch_size, reduction, full_batch, seed):
    method = (
        Batch(1e-5, rule, reduction) if full_batch else MiniBatch(batch_size, 1e-5, rule, reduction)
    )
    result = curve_fit(
        lambda x, a, b: a * np.log(x) + b,
        x,
        y,
        [0, 0],
        method=method,
        seed=seed,
        tol=None,
        max_steps=2,
    )
    objective, update_rule = (
        reference.Objective(np.c_[np.log(x), np.ones(x.size)], y),
        reference.make_rule(rule),
    )
    theta = np.zeros(2)
    for epoch in range(2):
        theta = reference.minibatch_epoch(
            objective,
            theta,
            epoch_order(x.size, seed, epoch),
            x.size if full_batch else batch_size,
            1e-5,
            update_rule,
            reduction,
        )
    assert_allclose(result.x, theta, rtol=1e-9)
    assert result.objective == pytest.approx(
        objective.value(theta) * (x.size if reduction == "sum" else 1)
    )


@pytest.mark.parametrize(
    ("model", "xdata", "true_parameters", "p0"),
    [
        (
            lambda x, maximum, k, m: maximum / (1 + np.exp(-k * (x - m))),
            np.linspace(0, 2000, 50),
            [5, 0.01, 1000],
            [1, 1, 1000],
        ),
        (lambda x, a, b: a * np.exp(-b / x), np.arange(5.0), [3, 2], [1, 1]),
        (lambda x, a, b: np.sqrt(a) * x + b, x, [4, 1], [0, 0]),
        (lambda x, a, b: a * np.exp(b * x), np.linspace(0, 100, 50), [5, 0.03], [1, 0.3]),
        (lambda x, a, b: a * np.exp(b * x), np.linspace(0, 100, 50), [5, 0.03], [1, 1]),
        (lambda x, a, b: a * x + b, 1.7e9 + np.linspace(0, 10, 50), [2, -3.4e9], [1, 1]),
        (
            lambda x, maximum, half_saturation: maximum * x / (half_saturation + x),
            np.linspace(0.05, 5, 50),
            [4, 0.8],
            [1, 1],
        ),
    ],
)
def test_converges_despite_overflow_poles_and_poor_starts(model, xdata, true_parameters, p0):
    with np.errstate(divide="ignore"):
        result = curve_fit(model, xdata, model(xdata, *true_parameters), p0)
    assert result.converged
    assert_allclose(result.x, true_parameters, rtol=1e-6)


def test_several_predictors_on_a_grid():
    def gaussian_2d(grid, height, u, v):
        return (height * np.exp(-((grid[0] - u) ** 2) - (grid[1] - v) ** 2)).ravel()

    grid = np.meshgrid(np.linspace(-2, 2, 9), np.linspace(-2, 2, 11))
    result = curve_fit(gaussian_2d, grid, gaussian_2d(grid, 3, 0.5, -0.2), [1, 0, 0])
    assert (result.converged, result.compiled) == (True, True)
    assert_allclose(result.x, [3, 0.5, -0.2])


def test_multistart_finds_sine_frequency():
    def sine(x, a, w):
        return a * np.sin(w * x)

    assert_allclose(
        curve_fit(sine, x, sine(x, 2, 1.3), [1, 0.2], bounds=(0, 3), starts=200).x, [2, 1.3]
    )


def test_unidentifiable_parameters_have_infinite_covariance():
    result = curve_fit(lambda x, a, b: a * b * x, x, 6 * x + np.sin(x), [0, 0])
    assert result.converged
    assert result.x.prod() == pytest.approx(6, rel=1e-3)
    assert np.isinf(result.covariance).all()


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"ydata": y[:-1]}, ValueError, "300 real numbers"),
        ({"ydata": y[:2], "xdata": x[:2]}, ValueError, "too few"),
        ({"xdata": np.where(x > 1, x, np.nan)}, ValueError, r"xdata\[0\] is NaN"),
        ({"sigma": 0 * x}, ValueError, "sigma must be positive"),
        ({"p0": [1, 2]}, TypeError, "f raised this"),
        ({"f": lambda x, a, k, c: np.sqrt(-a * x)}, ValueError, "f returns NaN at the start, p0"),
        (
            {"method": SGD(1.0), "f": lambda x, a, k, c: a + k * x + c * x**2},
            fastgd.DivergenceError,
            "works here",
        ),
    ],
)
def test_invalid_input_raises(overrides, error, pattern):
    with pytest.raises(error, match=pattern):
        curve_fit(**{"f": saturating_exponential, "xdata": x, "ydata": y, "p0": P0, **overrides})


def huber(z, y):
    if abs(z - y) <= 0.7:
        return 0.5 * (z - y) ** 2
    return 0.7 * (abs(z - y) - 0.35)


CUSTOM_LOSSES = {
    "squared": lambda z, y: 0.5 * (z - y) ** 2,
    "huber": huber,
    "logistic": lambda z, y: np.logaddexp(0, -y * z),
    "poisson": lambda z, y: np.exp(z) - y * z,
    "gamma": lambda z, y: z + y * math.exp(-z),
    "hinge": lambda z, y: max(0, 1 - y * z),
    "quantile": lambda z, y: np.where(y > z, 0.3 * (y - z), 0.7 * (z - y)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CUSTOM_LOSSES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_custom_loss_matches_built_in_optimum(storage, method, name):
    X, targets = make_problem(80, 4, name, density=0.6)
    model, built_in = (
        fit(storage(X), targets, loss=loss, method=method, l2=0.01)
        for loss in (CUSTOM_LOSSES[name], LOSSES[name][0])
    )
    tol = 2e-3 if method != "auto" else 1e-4 if name in ("hinge", "quantile") else 1e-8
    assert model.converged
    assert model.objective == pytest.approx(built_in.objective, rel=tol)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.decision_function(X))


def test_custom_loss_matches_built_in_iterates():
    options = {"method": SGD(0.01), "tol": None, "max_epochs": 3}
    assert_allclose(
        fit(*make_problem(), loss=huber, **options).coef,
        fit(*make_problem(), loss=fastgd.Huber(0.7), **options).coef,
    )


def test_custom_loss_with_large_counts_or_nonconvexity():
    X, counts = make_problem(200, 3, "poisson")
    assert_allclose(
        fit(X, 1e4 * counts, loss=CUSTOM_LOSSES["poisson"]).coef,
        fit(X, counts, loss="poisson").coef,
        rtol=1e-4,
    )
    targets = X @ [1, 2, 3] + 50 * (np.arange(200) % 10 == 0)
    model = fit(X, targets, loss=lambda z, y: np.log1p((z - y) ** 2), l2=1e-9)
    assert (model.converged, model.gap_is_bound) == (True, False)
    assert_allclose(model.coef, [1, 2, 3], atol=0.01)


@pytest.mark.parametrize(
    ("loss", "error", "pattern"),
    [
        (lambda z, y: [z, y], TypeError, "one real number"),
        (lambda z: z, TypeError, "loss raised this"),
        (lambda z, y: np.log(-1 - z * z), ValueError, "NaN"),
    ],
)
def test_invalid_custom_loss_raises(loss, error, pattern):
    with pytest.raises(error, match=pattern):
        fit(*make_problem(), loss=loss)


@pytest.mark.parametrize(
    "loss", [lambda z, y: z - y, lambda z, y: -((z - y) ** 2), CUSTOM_LOSSES["logistic"]]
)
def test_custom_loss_without_finite_optimum_is_unbounded(loss):
    with pytest.warns(fastgd.ConvergenceWarning, match="no finite optimum"):
        assert fit([-2, -1, 1, 2], [-1, -1, 1, 1], loss=loss).status == "unbounded"


@pytest.mark.parametrize("method", [fastgd.SGD(), fastgd.MiniBatch(), fastgd.Batch()])
def test_distant_start_does_not_loosen_tolerance(method):
    def exponential(x, a, b):
        return a * np.exp(b * x)

    x = np.linspace(0, 10, 200)
    y = exponential(x, 2, 0.3) + np.random.default_rng(0).normal(0, 0.5, 200)
    result = fastgd.curve_fit(exponential, x, y, [1, 3.0], method=method)
    assert result.converged
    assert result.objective == pytest.approx(0.114950962, rel=2e-3)


@pytest.mark.parametrize("container", [np.array, list, pd.Series, pl.Series, lambda x: x])
def test_integer_xdata_does_not_overflow(container):
    x = range(0, 3000, 100)
    y = 2e-20 * np.array(x, float) ** 6 + 3
    result = curve_fit(lambda x, a, b: a * x**6 + b, container(x), y, [1e-20, 1])
    assert_allclose(result.x, [2e-20, 3])


@pytest.mark.parametrize(
    ("model", "true_parameters"),
    [
        (lambda x, maximum, half_saturation: maximum * x / (half_saturation + x), [4.2, 0.72]),
        (lambda x, maximum, half_saturation: maximum * x / (half_saturation + x), [100, 0.3]),
        (lambda x, a, b, c: a / (x + b) + c, [5, 0.3, 2]),
    ],
)
def test_fit_from_all_ones_does_not_cross_a_pole(model, true_parameters):
    x = np.linspace(0.05, 5, 50)
    fitted = fastgd.curve_fit(model, x, model(x, *true_parameters), np.ones(len(true_parameters)))
    np.testing.assert_allclose(fitted.x, true_parameters, rtol=1e-8)


@pytest.mark.parametrize("bounds", [None, ([0, 1560, 1, 0, 1595, 1, -np.inf], np.inf)])
def test_overlapping_peaks_from_an_inexact_start(bounds):
    def peaks(x, a, m, s, b, n, w, baseline):
        return a * np.exp(-0.5 * ((x - m) / s) ** 2) + b / (1 + ((x - n) / w) ** 2) + baseline

    rng, x = np.random.default_rng(0), np.linspace(1500, 1700, 300)
    true_parameters = rng.normal(
        [500, 1585, 10, 300, 1610, 8, 100], [80, 3, 1, 60, 3, 1, 10], (200, 7)
    )
    counts = rng.poisson(peaks(x, *true_parameters.T[:, :, None]))
    p0 = [300, 1575, 5, 300, 1620, 5, 0]
    fits = fastgd.curve_fit_many(peaks, x, counts, p0, sigma=counts**0.5, bounds=bounds)
    assert np.mean(fits.objective < 0.75) >= 0.99
