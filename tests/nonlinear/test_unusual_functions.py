"""Functions and models with unusual inputs, return types and failures."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from fastgd import (
    Batch,
    ConvergenceWarning,
    DivergenceError,
    InversePower,
    MiniBatch,
    costs,
    curve_fit,
    minimize,
)

X = np.linspace(0.1, 3, 30)
Y = 2 * np.exp(-0.7 * X)


def remove_tracer(value):
    """Return `value` unchanged as a float, by a conversion that cannot be traced."""
    return float(repr(float(value)))


@pytest.mark.parametrize(
    ("make_xdata", "get_column"),
    [
        (lambda x: {"t": x}, lambda xdata: xdata["t"]),
        (lambda x: pd.DataFrame({"t": x}), lambda xdata: xdata["t"].to_numpy()),
        (lambda x: pl.DataFrame({"t": x}), lambda xdata: xdata["t"].to_numpy()),
        (pd.Series, lambda xdata: xdata.to_numpy()),
        (lambda x: {"t": x, "unit": "s"}, lambda xdata: xdata["t"]),
    ],
    ids=["dict", "pandas", "polars", "series", "dict with text"],
)
def test_integers_in_a_container_do_not_overflow(make_xdata, get_column):
    x = np.arange(0, 3000, 100)
    y = 2e-20 * x.astype(float) ** 6 + 3
    result = curve_fit(
        lambda xdata, a, b: a * get_column(xdata) ** 6 + b, make_xdata(x), y, [1e-20, 1]
    )
    assert_allclose(result.x, [2e-20, 3])


def test_integers_that_index_an_array_stay_integers():
    result = curve_fit(lambda xdata, a: a * Y[xdata["row"]], {"row": np.arange(30)}, 3 * Y, [1.0])
    assert_allclose(result.x, [3])


def test_an_asymmetric_covariance_raises():
    with pytest.raises(ValueError, match="covariance of ydata, but it is not symmetric"):
        curve_fit(lambda x, a: a * x, X, Y, [1.0], sigma=np.triu(np.ones((30, 30))))


def test_a_model_that_returns_too_few_values_is_outside_its_domain():
    failed_rates = []

    def decay(x, amplitude, rate):
        if remove_tracer(rate) < 0.5:
            failed_rates.append(rate)
            return np.ones(3)
        return amplitude * np.exp(-rate * x)

    assert_allclose(curve_fit(decay, X, Y, [1.0, 5.0]).x, [2, 0.7], rtol=1e-6)
    assert failed_rates


def test_a_model_that_rejects_a_subset_of_xdata_descends_in_batches():
    def decay(x, amplitude):
        return remove_tracer(amplitude) * np.exp(-0.7 * x.reshape(30))

    assert_allclose(curve_fit(decay, X, Y, [1.0], method=MiniBatch(10)).x, [2], rtol=1e-3)


def test_a_curve_falls_back_to_python_if_a_later_branch_cannot_be_traced():
    def decay(x, amplitude, rate):
        return amplitude * np.exp(-(rate if rate > 1 else remove_tracer(rate)) * x)

    assert_allclose(curve_fit(decay, X, Y, [1.0, 1.5]).x, [2, 0.7], rtol=1e-6)


def test_a_function_falls_back_to_python_if_a_later_branch_cannot_be_traced():
    def f(x):
        return ((x[0] if x[0] > 2 else remove_tracer(x[0])) - 1) ** 2

    assert_allclose(minimize(f, [3.0]).x, [1], rtol=1e-6)


def test_a_complex_power_is_outside_the_domain():
    def f(x):
        return x[0] - remove_tracer(x[0]) ** 0.5

    assert_allclose(minimize(f, [30.0]).x, [0.25], rtol=1e-5)


def test_a_function_may_return_an_array_of_one_value():
    result = minimize(lambda x: np.array([(remove_tracer(x[0]) - 1) ** 2]), [3.0])
    assert_allclose(result.x, [1], rtol=1e-6)


def test_structured_starts_find_the_lower_minimum():
    result = minimize(
        lambda p: (p["a"] ** 2 - 1) ** 2 + 0.1 * (p["a"] + 1) ** 2,
        {"a": 2.0},
        starts=[{"a": -2.0}],
    )
    assert result.x["a"] == pytest.approx(-1)


def test_equal_bounds_fix_both_variables():
    result = minimize(lambda x: x @ x, [0.0, 0.0], bounds=([2, 1], [2, 1]))
    assert_allclose(result.x, [2, 1])


@pytest.mark.parametrize(
    ("f", "start"),
    [
        (lambda x: np.log(1 - x[0] ** 2) / 2 + (1 - x[0]) / (1 - x[0] ** 2), 0.2),
        (lambda x: 1 / np.log(x[0]), 1e100),
        (lambda x: 1e295 * x[0] ** 3, 0.0),
    ],
    ids=["correlation of 1", "asymptote", "inflection point"],
)
def test_a_function_without_a_minimum_is_unbounded(f, start):
    with pytest.warns(ConvergenceWarning, match="no finite optimum"):
        assert minimize(f, [start]).status == "unbounded"


def test_a_kink_whose_curvature_overflows_is_found():
    result = minimize(lambda x: abs(1e160 * x[0] - 1) + 1, [3e-160])
    assert result.converged
    assert_allclose(result.x, [1e-160])


def test_a_user_gradient_may_start_at_the_edge_of_the_domain():
    def compute_gradient(x):
        return -1.5 * np.sqrt(1 - x) + 2 * (x + 1)

    result = minimize(lambda x: (1 - x[0]) ** 1.5 + (x[0] + 1) ** 2, [1.0], grad=compute_gradient)
    assert_allclose(compute_gradient(result.x), 0, atol=1e-8)


def test_a_user_gradient_may_be_infinite_at_a_bound():
    result = minimize(
        lambda x: remove_tracer(x[0]) ** 0.5 + (x[1] - 1) ** 2,
        [1.0, 3.0],
        grad=lambda x: [0.5 / np.sqrt(x[0]), 2 * (x[1] - 1)],
        bounds=([0, -9], [9, 9.5]),
    )
    assert result.converged
    assert_allclose(result.x, [0, 1], atol=1e-5)


def test_a_scheduled_rate_converges():
    result = minimize(
        lambda x: x @ x, [1.0, 2.0], method=Batch(learning_rate=InversePower(0.1, 0.1))
    )
    assert result.converged
    assert_allclose(result.x, 0, atol=1e-7)


def test_no_rate_is_advised_if_every_trial_leaves_the_domain():
    with pytest.raises(DivergenceError, match="no lower rate was found"):
        minimize(lambda x: np.sqrt(x[0]), [1e-90], method=Batch(learning_rate=1.0))


def test_a_divergence_of_the_trace_alone_is_not_reported():
    def f(x):
        is_traced = type(x) is not np.ndarray
        return (x[0] - 1) ** 2 + np.log(1 + 2 * np.minimum(x[0], 0) * is_traced)

    result = minimize(f, [3.0], method=Batch(learning_rate=0.9))
    assert (result.converged, result.compiled) == (True, False)
    assert_allclose(result.x, [1], rtol=1e-6)


def test_an_untraced_curve_with_a_covariance_descends_in_batches():
    result = curve_fit(
        lambda x, a: remove_tracer(a) * np.exp(-0.7 * x),
        X,
        Y,
        [1.0],
        sigma=np.eye(30),
        method=MiniBatch(10),
    )
    assert_allclose(result.x, [2], rtol=1e-3)


def test_a_mismatch_in_the_sampled_points_discards_the_trace(monkeypatch):
    def decay(x, amplitude):
        return (amplitude if type(amplitude) is np.float64 else 2 * amplitude) * np.exp(-0.7 * x)

    monkeypatch.setattr(costs, "COMPARED_POINTS", 10)
    result = curve_fit(decay, X, Y, [1.0])
    assert not result.compiled
    assert_allclose(result.x, [2], rtol=1e-6)
