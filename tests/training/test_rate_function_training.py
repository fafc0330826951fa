"""`train` under a learning rate that is a function of the update number."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import Batch, MiniBatch, costs, reference, train
from fastgd.kernels import epoch_order
from tests.support import ROOT, make_problem, run_script

X, Y = make_problem(45, 3)
START = np.zeros(3)


def compute_loss(w, x, y):
    return np.mean((x @ w - y) ** 2)


def compute_gradient(w, rows):
    return 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(rows)


def warm_up(t):
    return 0.02 * min(t / 10, 1 / (1 + t / 100))


def train_epochs(method, epoch_count, start=START, data=(X, Y)):
    return train(compute_loss, start, data, method=method, tol=None, max_epochs=epoch_count)


@pytest.mark.parametrize("batch_size", [8, 45])
@settings(max_examples=10)
@given(st.integers(1, 60), st.sampled_from([list, np.array]), st.integers(0))
def test_iterates_match_reference(batch_size, epoch_count, container, seed):
    batch_count = -(-45 // batch_size)
    rates = np.random.default_rng(seed).uniform(-0.004, 0.02, epoch_count * batch_count)
    function = container(rates.clip(0)).__getitem__
    method = Batch(function, "adam") if batch_size == 45 else MiniBatch(8, function, "adam")
    w, rule = START, reference.make_rule("adam")
    for epoch in range(epoch_count):
        order, first_update = epoch_order(45, 0, epoch), epoch * batch_count
        w = reference.train_epoch(
            compute_gradient, w, order, batch_size, function, rule, first_update=first_update
        )
    assert_allclose(train_epochs(method, epoch_count).x, w, rtol=1e-9)


def test_chunks_give_the_iterates_of_resident_rows():
    method, chunks = (
        MiniBatch(8, warm_up, "adam", shuffle=False),
        [(X[:20], Y[:20]), (X[20:], Y[20:])],
    )
    assert_allclose(train_epochs(method, 3, data=lambda: chunks).x, train_epochs(method, 3).x)


def save_and_load(trained):
    trained.save(file := io.BytesIO())
    return fastgd.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("copy", [save_and_load, lambda result: pickle.loads(pickle.dumps(result))])
def test_loaded_result_resumes_bit_for_bit_within_an_epoch(copy, monkeypatch):
    monkeypatch.setattr(costs, "PASS_SLICE_WORK", 1)
    monkeypatch.setattr(costs, "UPDATE_BLOCK_WORK", 1)

    def interrupt_at_update_9(t):
        if t == 9:
            raise KeyboardInterrupt
        return warm_up(t)

    with pytest.raises(KeyboardInterrupt) as interrupt:
        train_epochs(MiniBatch(8, interrupt_at_update_9, "adam"), 3)
    loaded, method = copy(interrupt.value.result), MiniBatch(8, warm_up, "adam")
    assert loaded._checkpoint.scalars["position"] == 24
    assert_array_equal(train_epochs(method, 2, loaded).x, train_epochs(method, 3).x)


def make_method(kind, function):
    return Batch(function) if kind is Batch else MiniBatch(45, function)


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
@pytest.mark.parametrize("kind", [Batch, MiniBatch])
def test_run_converges_only_after_its_warm_up(kind, stop):
    method = make_method(kind, lambda t: 0.0 if t < 1500 else 0.1 * 1.1 ** min(t - 1800, 0))
    trained = train(compute_loss, START, (X, Y), method=method, stop=stop)
    assert trained.converged
    assert_allclose(trained.x, np.linalg.lstsq(X, Y)[0], atol=0.02)


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
@pytest.mark.parametrize("kind", [Batch, MiniBatch])
@pytest.mark.parametrize("function", [lambda t: 0.01 * 0.8**t, lambda t: 0.01 if t < 9 else 1e-9])
def test_rate_that_decays_too_soon_is_not_convergence(function, kind, stop):
    with pytest.warns(fastgd.ConvergenceWarning):
        trained = train(
            compute_loss,
            START,
            (X, Y),
            method=make_method(kind, function),
            stop=stop,
            max_epochs=2000,
        )
    assert (trained.status, trained.steps) == ("budget", 2000)


def test_run_without_a_limit_ends_once_its_rate_is_zero():
    method = MiniBatch(8, lambda t: max(0.01 - t / 2000, 0))
    with pytest.warns(fastgd.ConvergenceWarning, match=r"decayed from 0\.01 to 0 "):
        assert train(compute_loss, START, (X, Y), method=method).steps < 100


def test_early_stopping_waits_for_the_warm_up():
    method = MiniBatch(45, lambda t: 0.0 if t < 30 else 0.05)
    assert train(compute_loss, START, (X, Y), method=method, validation=(X, Y)).steps > 50


def test_divergence_advises_a_rate_that_works():
    with pytest.raises(fastgd.DivergenceError, match="learning_rate function <lambda>") as error:
        train_epochs(MiniBatch(8, lambda t: 0.5 * t), 50)
    assert train_epochs(MiniBatch(8, error.value.rate), 50).objective < compute_loss(START, X, Y)


OPTAX_COMPARISON_SCRIPT = """
import jax, numpy as np, optax, fastgd
from tests.support import make_problem
jax.config.update("jax_enable_x64", True)
X, y = make_problem(48, 3)
schedule = optax.warmup_cosine_decay_schedule(0.0, 0.05, 30, 300)
loss = lambda w, x, y: 0.5 * ((x @ w - y) ** 2).mean()
peer = optax.adam(schedule)

@jax.jit
def update(w, state, x, y):
    updates, state = peer.update(jax.grad(loss)(w, x, y), state)
    return optax.apply_updates(w, updates), state

expected, state = np.zeros(3), peer.init(np.zeros(3))
for rows in 50 * np.split(np.arange(48), 6):
    expected, state = update(expected, state, X[rows], y[rows])
options = dict(method=fastgd.MiniBatch(8, schedule, "adam", shuffle=False), max_epochs=50, tol=None)
trained = fastgd.train(loss, np.zeros(3), (X, y), **options)
model = fastgd.fit(X, y, fit_intercept=False, standardize=False, **options)
print(abs(trained.x - expected).max(), abs(model.coef - expected).max())
"""


@pytest.mark.slow
def test_train_and_fit_match_optax_under_its_schedule():
    # In a subprocess, as JAX's threads would break the tests that fork.
    train_error, fit_error = run_script(ROOT, OPTAX_COMPARISON_SCRIPT)
    assert max(train_error, fit_error) < 1e-8
