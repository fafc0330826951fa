"""A point that a huge `sigma` ignores is no observation."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import fastgd
from fastgd import curve_fit, curve_fit_many
from tests.support import make_untraceable

T = np.linspace(0, 5, 20)
Y = 3 * np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.05, T.size)
IS_IGNORED = np.arange(T.size) % 2 == 1


def decay(t, height, rate):
    return height * np.exp(-rate * t)


@pytest.mark.parametrize("model", [decay, make_untraceable(decay)], ids=["traced", "untraced"])
@pytest.mark.parametrize(("value", "sigma"), [(0, 1e6), (-999, 1e10), (1, 1e300)])
@pytest.mark.parametrize("options", [{}, {"absolute_sigma": True}, {"loss": fastgd.Huber(0.05)}])
def test_the_errors_are_those_without_the_points(options, value, sigma, model):
    ydata, sigmas = np.where(IS_IGNORED, value, Y), np.where(IS_IGNORED, sigma, 1.0)
    summary = curve_fit(model, T, ydata, [1, 1], sigma=sigmas, **options).summary()
    expected = curve_fit(decay, T[~IS_IGNORED], Y[~IS_IGNORED], [1, 1], **options).summary()
    assert_allclose(summary.stderr, expected.stderr, rtol=1e-4)
    assert summary.degrees_of_freedom == expected.degrees_of_freedom


def test_a_covariance_matrix_ignores_points_too():
    sigma = np.diag(np.where(IS_IGNORED, 1e20, 1.0))
    expected = optimize.curve_fit(decay, T[~IS_IGNORED], Y[~IS_IGNORED], [1, 1])[1]
    assert_allclose(curve_fit(decay, T, Y, [1, 1], sigma=sigma).covariance, expected, rtol=1e-4)


def test_relative_errors_over_many_decades_ignore_no_point():
    y = decay(T, 3, 4) * np.random.default_rng(0).lognormal(0, 0.05, T.size)
    result = curve_fit(decay, T, y, [3, 4], sigma=y)
    assert_allclose(result.covariance, optimize.curve_fit(decay, T, y, [3, 4], y)[1], rtol=1e-4)
    assert result.summary().degrees_of_freedom == 18


def test_each_of_many_curves_has_its_own_observations():
    is_ignored = np.array([IS_IGNORED, T > 4, T < 0])
    sigma = np.where(is_ignored, 1e9, 1.0)
    fits = curve_fit_many(decay, T, np.where(is_ignored, 0, Y), [1, 1], sigma=sigma)
    for covariance, mask in zip(fits.covariance, is_ignored, strict=True):
        expected = optimize.curve_fit(decay, T[~mask], Y[~mask], [1, 1])[1]
        assert_allclose(covariance, expected, rtol=1e-4)
    for result in fits, pickle.loads(pickle.dumps(fits)):
        assert [result[row].summary().degrees_of_freedom for row in range(3)] == [8, 14, 18]
