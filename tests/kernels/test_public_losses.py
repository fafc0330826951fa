"""The `loss` argument of the public epoch kernels."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import kernels, reference
from tests.support import LOSSES, build_reference_objective, get_theta, make_problem

LOSS_NAMES = ["squared", "logistic", "hinge", "poisson"]


def to_kernel_targets(y, loss):
    """Convert the reference's labels, -1 and 1, to 0 and 1."""
    return (y + 1) / 2 if loss in ("logistic", "hinge") else y


@pytest.mark.parametrize("loss", LOSS_NAMES)
@given(
    st.integers(1, 20),
    st.lists(st.integers(0, 11), min_size=1, max_size=40),
    st.integers(1, 20),
    st.booleans(),
    st.booleans(),
)
def test_epochs_match_reference(loss, column_count, order, batch_size, intercept, summed):
    (X, y), order = make_problem(12, column_count, loss), np.array(order)
    objective, _ = build_reference_objective(X, y, loss, l2=0.1, fit_intercept=intercept)
    start, rule = np.linspace(-0.2, 0.3, column_count + intercept), reference.make_rule("plain")
    targets, reduction = to_kernel_targets(y, loss), "sum" if summed else "mean"

    theta = start.copy()
    kernels.sgd_epoch(X, targets, theta, order, 0.002, 0.1, loss)
    assert_allclose(theta, reference.sgd_epoch(objective, start, order, 0.002, rule), atol=1e-12)

    theta = start.copy()
    kernels.minibatch_epoch(X, targets, theta, order, 0.002, batch_size, 0.1, summed, loss)
    expected = reference.minibatch_epoch(
        objective, start, order, batch_size, 0.002, rule, reduction
    )
    assert_allclose(theta, expected, atol=1e-12)

    scores = X @ start[-column_count:] + (start[0] if intercept else 0)
    mean_loss = kernels.minibatch_epoch(X, targets, start, order, 0.002, 40, 0.1, summed, loss)
    assert mean_loss == pytest.approx(LOSSES[loss][1](scores, y)[0][order].mean())


@pytest.mark.slow
def test_literal_and_variable_losses_in_njit_match_fit():
    @numba.njit
    def train(X, y, loss):
        thetas = np.zeros((2, X.shape[1] + 1))
        for epoch in range(3):
            order = kernels.epoch_order(len(y), 5, epoch)
            kernels.sgd_epoch(X, y, thetas[0], order, 0.01, loss="logistic")
            kernels.sgd_epoch(X, y, thetas[1], order, rate=0.01, loss=loss)
        return thetas

    X, y = make_problem(loss="logistic")
    options = {"standardize": False, "seed": 5, "tol": None, "max_epochs": 3, "init": np.zeros(5)}
    model = fastgd.fit(X, y, loss="logistic", method=fastgd.SGD(0.01), **options)
    thetas = train(X, y > 0, "logistic")
    assert_allclose(thetas, [get_theta(model)] * 2, atol=1e-14)
    assert not np.allclose(train(X, y > 0, "hinge")[1], thetas[1])
    with pytest.raises(ValueError, match="got 'huber'"):
        train(X, y > 0, "huber")


@pytest.mark.parametrize(
    ("loss", "last_target", "error", "pattern"),
    [
        ("logistic", -1.0, ValueError, "y must be 0 or 1"),
        ("logistic", np.nan, ValueError, "y must be 0 or 1"),
        ("hinge", 0.5, ValueError, "y must be 0 or 1"),
        ("poisson", -1.0, ValueError, "y must be finite and not negative"),
        ("poisson", np.inf, ValueError, "y must be finite and not negative"),
        ("log_loss", 1.0, ValueError, "loss must be one of 'squared', .* got 'log_loss'"),
        (2, 1.0, TypeError, "loss must be one of"),
    ],
)
def test_invalid_loss_or_targets_change_nothing(loss, last_target, error, pattern):
    X, theta, order = make_problem()[0], np.ones(4), np.arange(60)
    y = np.append(np.zeros(59), last_target)
    with pytest.raises(error, match=pattern):
        kernels.sgd_epoch(X, y, theta, order, 0.1, 0.0, loss)
    with pytest.raises(error, match=pattern):
        kernels.minibatch_epoch(X, y, theta, order, 0.1, 8, 0.0, False, loss)
    assert_array_equal(theta, 1.0)
    assert_array_equal(y[:-1], 0.0)
