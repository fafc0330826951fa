"""Hessians, standard errors and summaries against statsmodels and SciPy, and `curve_fit_many`."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import fastgd
from fastgd import curve_fit, curve_fit_many, minimize
from tests.support import make_untraceable

parametrize_tracing = pytest.mark.parametrize(
    "wrap", [lambda f: f, make_untraceable], ids=["traced", "in Python"]
)
RNG = np.random.default_rng(0)
X = np.c_[np.ones(400), RNG.normal(size=400), RNG.uniform(0, 900, 400)]
COUNTS = RNG.poisson(np.exp(X @ [0.2, 0.5, 1e-3]))
T = np.linspace(0, 5, 60)


def peak(t, height, centre, width, floor):
    return height * np.exp(-0.5 * ((t - centre) / width) ** 2) + floor


TRUE_PARAMETERS, P0 = [3, 2, 0.6, 1], [2, 2.3, 1, 0.5]
Y = peak(T, *TRUE_PARAMETERS) + RNG.normal(0, 0.1, T.size)


def poisson_log_likelihood(w):
    return np.sum(COUNTS * (X @ w) - np.exp(X @ w) - special.gammaln(COUNTS + 1))


@pytest.mark.parametrize(("wrap", "digits"), [(lambda f: f, 8), (make_untraceable, 5)])
@pytest.mark.parametrize("x", [[-1.2, 1, 0.3], [0, 0, 0], [1, 1, 1], [300, 1e-3, -2]])
def test_hessian_matches_analytic(x, wrap, digits):
    expected = optimize.rosen_hess(np.array(x, float))
    actual = fastgd.hessian(
        wrap(lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)), x
    )
    np.testing.assert_allclose(actual, expected, atol=10.0**-digits * abs(expected).max())
    assert fastgd.hessian(wrap(lambda x, k: k * x**3), 2.0, args=2) == pytest.approx(24, rel=1e-5)


@parametrize_tracing
@pytest.mark.parametrize("sign", [1, -1])
def test_a_likelihood_matches_statsmodels(sign, wrap):
    optimizer = fastgd.maximize if sign > 0 else minimize
    result = optimizer(
        wrap(lambda w: sign * poisson_log_likelihood(w)), np.zeros(3), errors="model"
    )
    summary, baseline = result.summary(), sm.Poisson(COUNTS, X).fit(disp=0, tol=1e-12)
    np.testing.assert_allclose(result.covariance, baseline.cov_params(), rtol=1e-3)
    np.testing.assert_allclose(summary.stderr, baseline.bse, rtol=1e-5 if result.compiled else 1e-4)
    np.testing.assert_allclose(np.c_[summary.low, summary.high], baseline.conf_int(), rtol=1e-4)
    np.testing.assert_allclose(np.log(summary.p_value), np.log(baseline.pvalues), rtol=1e-3)
    assert (summary.log_likelihood, summary.aic) == pytest.approx((baseline.llf, baseline.aic))


def test_summary_marks_parameters_without_standard_error():
    def f(p):
        return -stats.norm.logpdf(Y, p["a"] + p["<b>"], p["sd"]).sum() + p["c"] + p["d"] ** 2

    start = {"a": 0, "<b>": 0, "sd": 1, "c": 1, "d": 2}
    bounds = {"c": (0, 5), "d": (2, 2), "sd": (0.01, None)}
    with pytest.warns(fastgd.DataWarning, match="no standard error for a, <b>, c"):
        result = minimize(f, start, bounds=bounds, errors="model")
    summary = pickle.loads(pickle.dumps(result)).summary()
    assert summary.notes == ["not determined", "not determined", "", "on a bound", "fixed"]
    assert summary.stderr[2] == pytest.approx(Y.std() / np.sqrt(2 * Y.size), rel=1e-6)
    assert "&lt;b&gt;" in summary._repr_html_()
    with pytest.raises(ValueError, match="errors='model'"):
        minimize(f, start, bounds=bounds).summary()


def test_curve_summary_uses_parameter_names():
    result, (x, covariance) = curve_fit(peak, T, Y, P0), optimize.curve_fit(peak, T, Y, P0)
    summary, errors = result.summary(), np.sqrt(covariance.diagonal())
    assert summary.names.tolist() == ["height", "centre", "width", "floor"]
    np.testing.assert_allclose(summary.high, x + stats.t.ppf(0.975, 56) * errors, rtol=1e-5)
    assert len(str(result).splitlines()) == 6
    assert f"± {errors[1]:.3g}" in str(result).splitlines()[3]


@parametrize_tracing
def test_fixed_parameter_uses_no_degree_of_freedom(wrap):
    result = curve_fit(wrap(peak), T, Y, [2, 2.3, 1, 1], bounds=[(None, None)] * 3 + [(1, 1)])
    covariance = optimize.curve_fit(lambda t, *p: peak(t, *p, 1), T, Y, P0[:3])[1]
    np.testing.assert_allclose(result.covariance, np.pad(covariance, (0, 1)), rtol=1e-3, atol=1e-8)
    assert result.summary().degrees_of_freedom == 57


@parametrize_tracing
@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_sigma_as_a_matrix(absolute_sigma, wrap):
    sigma = 0.01 * 0.6 ** abs(np.subtract.outer(range(60), range(60)))
    result = curve_fit(wrap(peak), T, Y, P0, sigma=sigma, absolute_sigma=absolute_sigma)
    x, covariance = optimize.curve_fit(peak, T, Y, P0, sigma, absolute_sigma, ftol=1e-13)
    np.testing.assert_allclose(result.x, x, rtol=1e-6)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-3, atol=1e-7)
    with pytest.raises(ValueError, match="not positive definite"):
        curve_fit(peak, T, Y, P0, sigma=sigma - 0.005 * np.eye(60))


@parametrize_tracing
def test_huber_curve_fit_matches_scipy(wrap):
    y = Y + 5 * (np.arange(60) % 13 == 0)
    result = curve_fit(wrap(peak), T, y, P0, loss=fastgd.Huber(0.15))
    options = {"loss": "huber", "f_scale": 0.15, "ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}
    baseline = optimize.least_squares(lambda p: peak(T, *p) - y, P0, **options)
    assert result.converged
    assert result.objective == pytest.approx(baseline.cost / 60, rel=1e-8)


def test_robust_errors_match_statsmodels():
    y = 1 + 2 * T + np.random.default_rng(1).standard_t(2, 60)
    baseline = sm.RLM(y, sm.add_constant(T)).fit(tol=1e-13)
    loss = fastgd.Huber(1.345 * baseline.scale)
    summary = curve_fit(lambda t, a, b: a + b * t, T, y, [0, 0], loss=loss).summary()
    np.testing.assert_allclose(
        [summary.estimate, summary.stderr], [baseline.params, baseline.bse], 1e-4
    )


def make_noisy_peaks(curve_count):
    rng = np.random.default_rng(2)
    true_parameters = TRUE_PARAMETERS * rng.uniform(0.8, 1.2, (curve_count, 4))
    return peak(T, *true_parameters.T[:, :, None]) + rng.normal(0, 0.1, (curve_count, T.size))


def smoothed_peak(t, *p):
    return np.convolve(peak(t, *p), [0.25, 0.5, 0.25], "same")


@pytest.mark.parametrize("model", [peak, smoothed_peak, make_untraceable(peak)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": 0.1 + T / 50, "absolute_sigma": True},
        {"loss": fastgd.Huber(0.1)},
        {"bounds": (0, 3)},
    ],
)
def test_curve_fit_many_matches_individual_fits(model, options):
    ydata = make_noisy_peaks(9)
    results = curve_fit_many(model, T, ydata, P0, **options)
    assert results.converged.all()
    for row in 0, 4, 8:
        single_fit = curve_fit(model, T, ydata[row], P0, **options)
        assert (
            results.objective[row] == results[row].objective == pytest.approx(single_fit.objective)
        )
        np.testing.assert_allclose(results.x[row], single_fit.x, rtol=1e-4)
        np.testing.assert_allclose(
            results.covariance[row], single_fit.covariance, rtol=1e-2, atol=1e-7
        )


@pytest.mark.parametrize("model", [peak, smoothed_peak, make_untraceable(peak)])
def test_invalid_curve_does_not_affect_others(model):
    ydata, p0 = make_noisy_peaks(40), np.tile(P0, (40, 1))
    clean = curve_fit_many(model, T, ydata, p0, threads=1)
    ydata[0, 7], ydata[5], ydata[6], p0[9, 0], p0[11] = np.nan, 0, 1e200, np.nan, [1, 0, 0, 1]
    with pytest.warns(fastgd.ConvergenceWarning, match="of 40 curves did not converge"):
        results = curve_fit_many(model, T, ydata, p0)
    assert (results.status[[0, 9, 11]] == "diverged").all()
    assert np.isnan(results.x[[0, 9, 11]]).all()
    valid_rows = np.delete(np.arange(40), [0, 5, 6, 9, 11])
    np.testing.assert_allclose(
        results.x[valid_rows], clean.x[valid_rows], rtol=0 if results.compiled else 1e-6
    )


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"ydata": Y}, "a row for each curve"),
        ({"ydata": make_noisy_peaks(3)[:, 1:]}, "59 real numbers"),
        ({"ydata": np.full((3, 60), np.nan)}, "every row"),
        ({"p0": np.ones((2, 4))}, "each of the 3 curves"),
        ({"sigma": np.ones(3)}, "sigma must be"),
    ],
)
def test_curve_fit_many_rejects_invalid_input(overrides, pattern):
    with pytest.raises(ValueError, match=pattern):
        curve_fit_many(
            **{"f": peak, "xdata": T, "ydata": make_noisy_peaks(3), "p0": P0} | overrides
        )


@parametrize_tracing
@pytest.mark.parametrize(("centre", "width"), [(0, 1e-9), (1000, 1e-3), (1.7e9, 60), (5e9, 1)])
def test_likelihood_covariance_is_scale_equivariant(centre, width, wrap):
    def fit_gumbel(centre, width):
        sample = centre + width * np.random.default_rng(0).gumbel(size=300)
        f = wrap(lambda p: -stats.gumbel_r.logpdf(sample, *p).sum())
        return f, minimize(f, [centre + width, 2 * width], errors="model")

    (f, unscaled), (_, standardized) = fit_gumbel(centre, width), fit_gumbel(0, 1)
    np.testing.assert_allclose((unscaled.x - [centre, 0]) / width, standardized.x, atol=1e-4)
    np.testing.assert_allclose(unscaled.covariance / width**2, standardized.covariance, rtol=1e-2)
    np.testing.assert_allclose(
        fastgd.hessian(f, unscaled.x) @ unscaled.covariance, np.eye(2), atol=1e-2
    )


def test_standard_errors_with_collinear_polynomial():
    years, counts = np.vander(np.arange(1990, 2025.0), 3), COUNTS[:35] + 40
    result = minimize(
        lambda w: -stats.poisson.logpmf(counts, np.exp(years @ w)).sum(),
        np.zeros(3),
        errors="model",
    )
    baseline = sm.GLM(counts, years, sm.families.Poisson()).fit()
    np.testing.assert_allclose(result.summary().stderr, baseline.bse, rtol=1e-3)


@parametrize_tracing
@pytest.mark.parametrize("family", [stats.expon, stats.laplace])
def test_no_standard_error_at_kink_or_support_boundary(family, wrap):
    sample = family.rvs(5, 2, size=201, random_state=0)
    with pytest.warns(fastgd.DataWarning, match=r"no standard error for x\[0\]"):
        minimize(wrap(lambda p: -family.logpdf(sample, *p).sum()), [1, 1], errors="model")


def test_curve_bounds_by_parameter_name():
    result = curve_fit(peak, T, Y, P0, bounds={"height": (None, 2.5), "floor": (1, 1)})
    assert result.summary().notes == ["on a bound", "", "", "fixed"]


def test_robust_interval_coverage_with_small_delta():
    ydata = 1000 * (peak(T, *TRUE_PARAMETERS) + np.random.default_rng(0).normal(0, 0.1, (200, 60)))
    results = curve_fit_many(peak, T, ydata, [2000, 2.1, 0.7, 900], loss=fastgd.Huber(1))
    assert (
        0.85 < np.mean(abs(results.x[:, 1] - 2) < 2 * np.sqrt(results.covariance[:, 1, 1])) < 0.99
    )
