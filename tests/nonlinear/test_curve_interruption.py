"""Ctrl-C and `max_time` keep the finished fits and covariances of functions and curves."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import ConvergenceWarning, curve_fit, curve_fit_many, minimize
from fastgd.compiler.programs import pointwise
from tests.support import make_untraceable

T = np.linspace(0, 5, 40)
YDATA = 3 * np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.05, (30, T.size))


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def compute_loss(p):
    return np.sum((decay(T, *p) - YDATA[0]) ** 2) / 0.005


class ScheduledFunction:
    """An untraceable function that runs `action` in every call from `first_call` on."""

    __slots__ = ("action", "call_count", "first_call", "function")

    def __init__(self, function, first_call=float("inf"), action=None):
        self.function, self.first_call, self.action = make_untraceable(function), first_call, action
        self.call_count = 0

    def __call__(self, *arguments):
        self.call_count += 1
        if self.call_count >= self.first_call:
            self.action()
        return self.function(*arguments)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def advance_clock(monkeypatch):
    """Stop the monotonic clock, and return a function that advances it by a second."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda: now.__setitem__(0, now[0] + 1)


def assert_finished_fits_are_kept(fits, status, loss):
    expected = curve_fit_many(decay, T, YDATA, [1, 1], loss=loss)
    assert isinstance(fits, fastgd.CurveFits)
    assert set(fits.status) == {"converged", status}
    indices = np.flatnonzero(fits.converged)[:-1]  # The last may have ended just before.
    assert indices.size >= 3
    assert_allclose(fits.x[indices], expected.x[indices], rtol=1e-5)
    assert_allclose(fits.covariance[indices], expected.covariance[indices], rtol=1e-3)
    assert fits[-1].status == status
    assert np.isnan(fits.covariance[-1]).all()


@pytest.mark.parametrize("loss", ["squared", fastgd.Huber(0.05)], ids=str)
def test_ctrl_c_keeps_the_finished_curves(loss):
    with pytest.raises(KeyboardInterrupt) as caught:
        curve_fit_many(ScheduledFunction(decay, 500, raise_interrupt), T, YDATA, [1, 1], loss=loss)
    assert_finished_fits_are_kept(caught.value.result, "stopped", loss)


def test_max_time_keeps_the_finished_curves(advance_clock):
    model = ScheduledFunction(decay, 500, advance_clock)
    with pytest.warns(ConvergenceWarning, match="max_time") as caught:
        fits = curve_fit_many(model, T, YDATA, [1, 1], max_time=0.5)
    assert len(caught) == 1
    assert model.call_count <= 502
    assert_finished_fits_are_kept(fits, "timeout", "squared")


def test_compiled_curves_in_several_batches_match_one_batch(monkeypatch):
    expected = curve_fit_many(decay, T, YDATA, [1, 1])
    monkeypatch.setattr("fastgd.costs.FUNCTION_SLICE_WORK", 5000)
    fits = curve_fit_many(decay, T, YDATA, [1, 1], threads=1)
    assert_allclose(fits.covariance, expected.covariance)
    with pytest.warns(ConvergenceWarning, match="30 of 30"):
        assert set(curve_fit_many(decay, T, YDATA, [1, 1], max_steps=2).status) == {"budget"}


def count_search_calls():
    function = ScheduledFunction(compute_loss)
    minimize(function, [1, 1])
    return function.call_count


def test_ctrl_c_in_the_covariance_keeps_the_optimum():
    function = ScheduledFunction(compute_loss, count_search_calls() + 3, raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(function, [1, 1], errors="model")
    result = caught.value.result
    assert result.converged
    assert_allclose(result.x, curve_fit(decay, T, YDATA[0], [1, 1]).x, rtol=1e-5)
    assert np.isnan(result.covariance).all()


def test_max_time_ends_the_covariance(advance_clock):
    function = ScheduledFunction(compute_loss, count_search_calls() + 3, advance_clock)
    with pytest.warns(ConvergenceWarning, match="before every covariance") as caught:
        result = minimize(function, [1, 1], errors="model", max_time=0.5)
    assert (len(caught), result.converged) == (1, True)
    assert function.call_count == function.first_call
    assert np.isnan(result.covariance).all()


def test_max_time_abandons_the_compilation_of_a_curve(monkeypatch, tmp_path):
    differentiate, elapsed_seconds = pointwise.differentiate_trace, [0.0]

    def differentiate_slowly(*arguments):
        elapsed_seconds[0] += 100
        return differentiate(*arguments)

    def model(t, height, rate):
        return np.cbrt(decay(t, height, rate)) ** 3

    monkeypatch.setenv("FASTGD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pointwise, "differentiate_trace", differentiate_slowly)
    monkeypatch.setattr(time, "monotonic", lambda: elapsed_seconds[0])
    with pytest.warns(ConvergenceWarning, match="max_time"):
        result = curve_fit(model, T, YDATA[0], [1, 1], max_time=50)
    assert not [*tmp_path.glob("*.program")]
    assert result.status == "timeout"
    assert_allclose(result.x, [1, 1])
