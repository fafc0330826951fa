"""`minimize` and `curve_fit` under a learning rate that is a function of the update number."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import SGD, Batch, MiniBatch, reference
from fastgd.kernels import epoch_order

START, OPTIMUM = np.array([3.0, -2.0]), np.array([1.0, 2.0])
X = np.linspace(0, 1, 23)
Y = 2 * np.exp(-X) + 0.05 * np.sin(40 * X)


def compute_loss(x):
    return 1 + np.sum((x - OPTIMUM) ** 2)


def predict(x, amplitude, decay):
    return amplitude * np.exp(-decay * x)


def test_minimize_and_maximize_match_reference():
    rates = np.random.default_rng(0).uniform(-1e-3, 4e-3, 300).clip(0).tolist()
    options = {"method": Batch(rates.__getitem__), "tol": None, "max_steps": 300}
    rule = reference.make_rule("plain")
    expected = list(reference.descend_function(lambda x: 2 * (x - OPTIMUM), START, rates, rule))
    assert_allclose(fastgd.minimize(compute_loss, START, **options).history.x[1:], expected)
    assert_allclose(fastgd.maximize(lambda x: -compute_loss(x), START, **options).x, expected[-1])


@pytest.mark.parametrize(("kind", "batch_size"), [(Batch, 23), (MiniBatch, 5), (SGD, 1)])
def test_curve_fit_matches_reference(kind, batch_size):
    batch_count = -(-X.size // batch_size)
    function = np.linspace(0, 0.1, 4 * batch_count).tolist().__getitem__
    method = MiniBatch(batch_size, function) if kind is MiniBatch else kind(function)

    def compute_gradient(p, rows):
        return reference.numerical_gradient(
            lambda p: 0.5 * np.mean((predict(X[rows], *p) - Y[rows]) ** 2), p
        )

    p, rule = np.ones(2), reference.make_rule("plain")
    for epoch in range(4):
        order, first_update = epoch_order(X.size, 0, epoch), epoch * batch_count
        p = reference.train_epoch(
            compute_gradient, p, order, batch_size, function, rule, first_update=first_update
        )
    result = fastgd.curve_fit(predict, X, Y, [1, 1], method=method, tol=None, max_steps=4)
    assert_allclose(result.x, p, rtol=1e-8)


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
@pytest.mark.parametrize("options", [{}, {"starts": 5, "bounds": (-5, 5)}])
def test_run_converges_only_after_its_warm_up(stop, options):
    method = Batch(lambda t: 0.0 if t < 50 else 0.2 * 2.0 ** min(t - 150, 0))
    result = fastgd.minimize(compute_loss, START, method=method, stop=stop, **options)
    assert result.converged
    assert_allclose(result.x, OPTIMUM, rtol=1e-3)


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
def test_rate_that_decays_too_soon_is_not_convergence(stop):
    with pytest.warns(fastgd.ConvergenceWarning, match=r"learning_rate decayed from 0\.01"):
        result = fastgd.minimize(
            compute_loss, START, method=Batch(lambda t: 0.01 * 0.9**t), stop=stop
        )
    assert result.status == "budget"
    assert result.steps < 1000


def test_divergence_advises_a_rate_that_works():
    with pytest.raises(fastgd.DivergenceError, match="learning_rate function <lambda>") as error:
        fastgd.minimize(compute_loss, START, method=Batch(lambda t: 0.9 * t))
    assert fastgd.minimize(compute_loss, START, method=Batch(error.value.rate)).converged
