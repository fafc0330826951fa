"""Under `nan_policy="omit"`, a NaN or masked point is no observation."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import fastgd
from fastgd import curve_fit, curve_fit_many
from fastgd.nonlinear import curve
from tests.support import make_untraceable

RNG = np.random.default_rng(0)
T = np.linspace(0, 5, 24)
Y = 3 * np.exp(-0.7 * T) + RNG.normal(0, 0.05, T.size)
SIGMA = RNG.uniform(0.03, 0.08, T.size)
IS_MISSING = np.isin(np.arange(T.size), [0, 5, 6, 23])
CURVES = Y + RNG.normal(0, 0.02, (4, T.size))
CURVE_MASKS = RNG.random(CURVES.shape) < np.array([[0.2], [0.0], [0.5], [0.7]])
OPTIONS = [{}, {"absolute_sigma": True}, {"loss": fastgd.Huber(0.5)}, {"bounds": {"rate": (1, 1)}}]


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def interpreted_decay(t, height, rate):
    return np.cumsum(np.diff(decay(t, height, rate), prepend=0.0))


def untraceable_decay(t, height, rate):
    return make_untraceable(decay)(t, height, rate)


def insert_nan(values, is_missing=IS_MISSING):
    return np.where(is_missing, np.nan, values)


def insert_mask(values, is_missing=IS_MISSING):
    return np.ma.array(np.where(is_missing, -999.0, values), mask=is_missing)


def assert_same_fit(actual, expected, rtol=1e-6):
    assert actual.converged
    assert expected.converged
    assert_allclose(actual.x, expected.x, rtol=rtol)
    assert_allclose(actual.objective, expected.objective, rtol=rtol)
    assert_allclose(actual.history.loss[0], expected.history.loss[0], rtol=rtol)
    assert_allclose(actual.covariance, expected.covariance, rtol=10 * rtol)
    assert actual.summary().degrees_of_freedom == expected.summary().degrees_of_freedom
    assert_allclose(actual.summary().low, expected.summary().low, rtol=10 * rtol)


@pytest.mark.parametrize("insert_missing", [insert_nan, insert_mask])
@pytest.mark.parametrize("name", ["xdata", "ydata", "sigma"])
@pytest.mark.parametrize("options", OPTIONS)
def test_fit_equals_that_without_the_points(options, name, insert_missing):
    data = {"xdata": T, "ydata": Y, "sigma": SIGMA}
    observed = {key: values[~IS_MISSING] for key, values in data.items()}
    data[name] = insert_missing(data[name])
    result = curve_fit(decay, p0=[1, 1], nan_policy="omit", **data, **options)
    assert result.compiled
    assert_same_fit(result, curve_fit(decay, p0=[1, 1], **observed, **options), rtol=1e-14)


def test_matches_scipy_with_a_covariance_matrix():
    sigma = 0.01 * 0.5 ** abs(T - T[:, None])
    arguments = decay, insert_nan(T, T[9] == T), insert_nan(Y), [1, 1]
    expected = optimize.curve_fit(*arguments, sigma=sigma, nan_policy="omit")
    result = curve_fit(*arguments, sigma=sigma, nan_policy="omit")
    assert_allclose(result.x, expected[0], rtol=1e-5)
    assert_allclose(result.covariance, expected[1], rtol=1e-4)


def test_descent_visits_only_the_observations():
    options = {"method": fastgd.MiniBatch(4, 0.01), "max_steps": 5, "tol": None}
    result = curve_fit(decay, T, insert_nan(Y), [1, 1], nan_policy="omit", **options)
    expected = curve_fit(decay, T[~IS_MISSING], Y[~IS_MISSING], [1, 1], **options)
    assert_array_equal(result.x, expected.x)


GAPPED = insert_nan(T)
COLUMNS = {"t": GAPPED, "unused": insert_nan(T, T > 2)}
NULLABLE = [None if np.isnan(t) else t for t in GAPPED]


@pytest.mark.parametrize(
    ("xdata", "get_time"),
    [
        (GAPPED.tolist(), lambda x: x),
        ((insert_mask(T), T), lambda x: x[0]),
        (np.column_stack([T, GAPPED]), lambda x: x[:, 1]),
        (pd.Series(GAPPED), lambda x: x),
        (pl.Series(NULLABLE), lambda x: x),
        (pd.DataFrame(COLUMNS | {"label": "a"}), lambda x: x["t"]),
        (pl.DataFrame(COLUMNS | {"t": NULLABLE}), lambda x: x["t"].to_numpy()),
        (COLUMNS | {"t": insert_mask(T), "factor": 1.0}, lambda x: x["t"] * x["factor"]),
    ],
)
def test_containers_of_xdata(xdata, get_time):
    def model(x, height, rate):
        return decay(get_time(x), height, rate)

    ydata, is_observed = insert_nan(Y, T[9] == T), ~IS_MISSING & (T[9] != T)
    expected = curve_fit(decay, T[is_observed], Y[is_observed], [1, 1])
    assert_same_fit(curve_fit(model, xdata, ydata, [1, 1], nan_policy="omit"), expected)
    fits = curve_fit_many(model, xdata, [Y, ydata], [1, 1], nan_policy="omit")
    assert_same_fit(fits[1], expected)


def test_image_with_missing_pixels():
    grid, image = np.stack([T, 0 * T]).reshape(2, 4, 6), insert_mask(Y).reshape(4, 6)
    expected = curve_fit(decay, T[~IS_MISSING], Y[~IS_MISSING], [1, 1])

    def model(x, height, rate):
        return decay(x[0] + x[1], height, rate)

    assert_same_fit(curve_fit(model, grid, image, [1, 1], nan_policy="omit"), expected)
    assert_same_fit(curve_fit_many(model, grid, [image], [1, 1], nan_policy="omit")[0], expected)


@pytest.mark.parametrize(
    ("model", "xdata"),
    [
        (lambda t, height, rate: decay(t - t[0], height, rate), T),
        (lambda t, height, rate: untraceable_decay(t - t[0], height, rate), T),
        (lambda t, height, rate: decay((t + T) / 2, height, rate), T),
        (lambda _, height, rate: decay(T, height, rate), None),
    ],
    ids=["first point", "untraceable", "global array", "no xdata"],
)
def test_model_that_needs_all_of_xdata_receives_it(model, xdata):
    result = curve_fit(model, xdata, insert_nan(Y), [1, 1], nan_policy="omit")
    assert_same_fit(result, curve_fit(decay, T[~IS_MISSING], Y[~IS_MISSING], [1, 1]))


@pytest.mark.parametrize("model", [decay, interpreted_decay, untraceable_decay])
@pytest.mark.parametrize("options", OPTIONS)
def test_each_curve_omits_its_own_points(options, model):
    sigma = np.tile(SIGMA, (len(CURVES), 1))
    sigma[:, 3], sigma[0, 2], sigma[CURVE_MASKS] = 1e10, np.nan, 0.0
    ydata = insert_nan(CURVES, CURVE_MASKS)
    fits = curve_fit_many(model, T, ydata, [1, 1], sigma=sigma, nan_policy="omit", **options)
    assert fits.compiled == (model is not untraceable_decay)
    for result, y, errors in zip(pickle.loads(pickle.dumps(fits)), ydata, sigma, strict=True):
        is_observed = ~np.isnan(y + errors)
        expected = curve_fit(
            decay, T[is_observed], y[is_observed], [1, 1], sigma=errors[is_observed], **options
        )
        assert_same_fit(result, expected)


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: y[::-1][::-1] + np.zeros(2).sum()])
def test_model_may_be_undefined_at_an_omitted_point(wrap):
    def model(t, height, rate):
        return wrap(height * np.log(rate * t))

    ydata = np.append(np.nan, model(T[1:], 2, 3) + 0.1 * Y[1:])
    expected = curve_fit(model, T[1:], ydata[1:], [1, 1])
    fits = curve_fit_many(model, T, [ydata], [1, 1], nan_policy="omit")
    result = curve_fit(lambda _, *p: model(T, *p), None, ydata, [1, 1], nan_policy="omit")
    for actual in fits[0], result:
        assert actual.compiled
        assert_same_fit(actual, expected)


def test_all_patterns_share_one_program(monkeypatch):
    programs, compile_curve = [], curve.compile_curve

    def record_program(*arguments):
        programs.append(compile_curve(*arguments))
        return programs[-1]

    monkeypatch.setattr(curve, "compile_curve", record_program)
    for masks in CURVE_MASKS, CURVE_MASKS[[1, 3, 2, 0]]:
        curve_fit_many(decay, T, insert_mask(CURVES, masks), [1, 1], nan_policy="omit")
    assert len(programs) == 2
    assert programs[0] is programs[1]


def test_curves_with_too_few_points_are_not_fitted():
    ydata = insert_nan(CURVES, np.arange(T.size) >= np.array([[0], [1], [2], [24]]))
    with pytest.warns(fastgd.ConvergenceWarning, match="2 of 4 .* row 0: .* has 0 points"):
        fits = curve_fit_many(decay, T, ydata, [1, 1], nan_policy="omit")
    assert fits.converged.tolist() == [False, False, True, True]
    assert np.isnan(fits.x[:2]).all()
    assert np.isnan(fits.covariance[:2]).all()
    assert "too few for 2 parameters" in pickle.loads(pickle.dumps(fits))[1].message
    assert fits[2].summary().degrees_of_freedom == 0
    assert (fits.covariance[2] == np.inf).all()
    assert_same_fit(fits[3], curve_fit(decay, T, CURVES[3], [1, 1]))


@pytest.mark.parametrize("nan_policy", [None, "raise"])
@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"xdata": GAPPED}, r"xdata\[0\] is NaN"),
        ({"ydata": insert_mask(Y)}, r"ydata\[0\] is masked"),
        ({"sigma": insert_nan(SIGMA)}, r"sigma\[0\] is NaN"),
        (
            {"f": lambda x, *p: decay(x["t"], *p), "xdata": pd.DataFrame(COLUMNS)},
            r"xdata\['t'\] is missing at point 0",
        ),
    ],
)
def test_error_names_the_option(overrides, pattern, nan_policy):
    arguments = {"f": decay, "xdata": T, "ydata": Y, "p0": [1, 1]} | overrides
    with pytest.raises(ValueError, match=f'{pattern}.*nan_policy="omit"'):
        curve_fit(**arguments, nan_policy=nan_policy)


def test_many_curves_name_the_option():
    ydata = insert_nan(CURVES, CURVE_MASKS)
    with pytest.warns(fastgd.ConvergenceWarning, match='nan_policy="omit"'):
        assert curve_fit_many(decay, T, ydata, [1, 1]).converged.tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match=r'ydata\[0, \d+\] is NaN.*nan_policy="omit"'):
        curve_fit_many(decay, T, ydata, [1, 1], nan_policy="raise")
    with pytest.raises(ValueError, match=r'is masked.*nan_policy="omit"'):
        curve_fit_many(decay, T, insert_mask(CURVES, CURVE_MASKS), [1, 1])


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"nan_policy": "propagate"}, "nan_policy must be one of"),
        ({"ydata": np.nan * Y}, "each of the 24 points is NaN"),
        ({"ydata": insert_nan(Y, T > 0)}, "too few"),
        ({"ydata": insert_nan(np.where(T[9] == T, np.inf, Y))}, r"ydata\[9\] is infinite"),
        ({"sigma": SIGMA[~IS_MISSING]}, "each of the 24 points"),
        ({"xdata": GAPPED[:-2]}, "no axis for the 24 points"),
    ],
)
def test_invalid_input_raises(overrides, pattern):
    arguments = {"xdata": T, "ydata": insert_nan(Y), "p0": [1, 1], "nan_policy": "omit"}
    with pytest.raises(ValueError, match=pattern):
        curve_fit(decay, **arguments | overrides)
