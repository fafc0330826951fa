"""The public kernels, elementary functions and loss derivatives."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastgd
from fastgd import kernels, reference
from fastgd.kernels.model.losses import as_loss
from fastgd.runtime.elementary import exp, log
from fastgd.runtime.memory import lane_slice
from fastgd.runtime.simd import LANES
from tests.support import LOSSES, build_reference_objective, make_problem


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@given(
    st.integers(1, 20),
    st.lists(st.integers(0, 11), min_size=1, max_size=40),
    st.integers(1, 20),
    st.booleans(),
    st.booleans(),
)
def test_epoch_kernels_match_reference_for_any_order(
    dtype, column_count, order, batch_size, intercept, summed
):
    X, y = make_problem(12, column_count)
    X, order = X.astype(dtype), np.array(order)
    objective, _ = build_reference_objective(X, y, l2=0.1, fit_intercept=intercept)
    start, rule = np.linspace(-1, 1, column_count + intercept), reference.make_rule("plain")

    theta = start.copy()
    kernels.sgd_epoch(X, y, theta, order, 0.01, 0.1)
    assert_allclose(theta, reference.sgd_epoch(objective, start, order, 0.01, rule), atol=1e-12)

    theta, reduction = start.copy(), "sum" if summed else "mean"
    kernels.minibatch_epoch(X, y, theta, order, 0.01, batch_size, 0.1, summed)
    assert_allclose(
        theta,
        reference.minibatch_epoch(objective, start, order, batch_size, 0.01, rule, reduction),
        atol=1e-12,
    )


def test_simultaneous_update_handles_aliased_gradient():
    theta = np.arange(1.0, 21.0)
    expected = theta - 0.5 * theta[::-1]
    kernels.simultaneous_update(theta, theta[::-1], 0.5)
    assert np.array_equal(theta, expected)


def test_kernels_are_callable_from_njit():
    @numba.njit
    def train(X, y):
        theta = np.zeros(X.shape[1] + 1)
        for epoch in range(3):
            kernels.sgd_epoch(X, y, theta, kernels.epoch_order(len(y), 5, epoch), 0.01)
        after_sgd = theta.copy()
        kernels.minibatch_epoch(X, y, theta, np.arange(len(y)), 0.01, 8)
        kernels.simultaneous_update(theta, theta, 1.0)
        return after_sgd, theta

    X, y = make_problem()
    model = fastgd.fit(
        X, y, method=fastgd.SGD(0.01), standardize=False, seed=5, tol=None, max_epochs=3
    )
    after_sgd, cancelled = train(X, y)
    assert_allclose(after_sgd, [model.intercept, *model.coef], atol=1e-14)
    assert not cancelled.any()


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"order": np.array([60])}, ValueError, "order contains an index outside"),
        ({"order": np.array([-1])}, ValueError, "order contains an index outside"),
        ({"y": np.zeros(3)}, ValueError, "y must have one value"),
        ({"theta": np.zeros(9)}, ValueError, "theta must have one value"),
        ({"theta": np.zeros(4, int)}, TypeError, "theta must be a 1-D float array"),
        ({"rate": np.nan}, ValueError, "rate must be positive"),
    ],
)
def test_kernels_reject_invalid_arguments(overrides, error, pattern):
    X, y = make_problem()
    arguments = {
        "X": X,
        "y": y,
        "theta": np.zeros(4),
        "order": np.arange(60),
        "rate": 0.1,
        **overrides,
    }
    with pytest.raises(error, match=pattern):
        kernels.sgd_epoch(*arguments.values())


def test_epoch_order_is_a_uniform_permutation():
    orders = np.array([kernels.epoch_order(4, 1, epoch) for epoch in range(12_000)])
    assert (np.sort(orders) == np.arange(4)).all()
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert np.sum((counts - 500) ** 2 / 500) < 50  # Chi-squared, 23 degrees of freedom, p = 0.001.


@numba.njit
def compute_exp_and_log(x, positive):
    exps, logs = np.empty_like(x), np.empty_like(x)
    for j in range(0, x.size, LANES):
        exps[lane_slice(j)], logs[lane_slice(j)] = (
            exp(x[lane_slice(j)]),
            log(positive[lane_slice(j)]),
        )
    return exps, logs, exp(-800.0), exp(800.0), exp(np.nan)


def test_exp_and_log_are_accurate_to_machine_precision():
    x = np.r_[np.linspace(-699, 708, 4000), np.linspace(-1e-3, 1e-3, 800)]
    exps, logs, *edge_cases = compute_exp_and_log(x, np.exp(x))
    assert_allclose(exps, np.exp(x), rtol=5e-16)
    assert_allclose(logs, np.log(np.exp(x)), rtol=7e-16)
    assert np.array_equal(edge_cases, [0, np.inf, np.nan], equal_nan=True)


@numba.njit
def compute_loss_terms(loss, z, y):
    out = np.empty((3, z.size))
    for i in range(z.size):
        out[0, i], out[1, i], out[2, i] = loss.compute_terms(z[i], y[i])
    return out


@pytest.mark.parametrize(
    "name", [name for name, (_, _, class_count) in LOSSES.items() if class_count < 3]
)
def test_loss_derivatives_match_finite_differences(name):
    loss, y = as_loss(LOSSES[name][0]), make_problem(200, 2, name)[1]
    z, h = np.random.default_rng(1).normal(0, 2, 200), 1e-6
    assert_allclose(
        compute_loss_terms(loss.packed, z, y)[:2], LOSSES[name][1](z, y), rtol=1e-13, atol=1e-15
    )
    for packed in loss.packed, loss.smooth_kinks(1.5).packed:
        numerical = (
            compute_loss_terms(packed, z + h, y) - compute_loss_terms(packed, z - h, y)
        ) / (2 * h)
        assert_allclose(compute_loss_terms(packed, z, y)[1:], numerical[:2], rtol=1e-6, atol=1e-7)


def test_logistic_loss_is_accurate_at_extreme_scores():
    z = np.array([-1e300, -600, -40, 40, 600, 1e300])
    assert_allclose(
        compute_loss_terms(as_loss("logistic").packed, z, np.ones(6))[:2],
        reference.logistic(z, np.ones(6)),
        rtol=1e-14,
    )
