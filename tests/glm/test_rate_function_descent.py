"""`fit` and `partial_fit` under a learning rate that is a function of the update number."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastgd
from fastgd import SGD, Batch, MiniBatch, costs, reference
from fastgd.kernels import epoch_order
from fastgd.sklearn import GDRegressor
from tests.support import assert_bitwise_equal, build_reference_objective, get_theta, make_problem

X, Y = make_problem(60, 12, density=0.25)


def warm_up(t):
    return 0.02 * min(t / 10, 1 / (1 + t / 100))


def fit_epochs(X, method, epoch_count=3, y=Y, **options):
    options = {"standardize": False, **options}
    return fastgd.fit(X, y, method=method, tol=None, max_epochs=epoch_count, **options)


def fit_reference(X, method, epoch_count=3, y=Y, **options):
    objective, to_original_units = build_reference_objective(X, y, **options)
    theta, rule = np.zeros(objective.A.shape[1]), reference.make_rule(method.rule)
    batch_size, reduction = method.get_batch_size(len(y)), getattr(method, "reduction", "mean")
    for epoch in range(epoch_count):
        order = epoch_order(len(y), 0, epoch) if method.shuffles else np.arange(len(y))
        first_update = epoch * -(-len(y) // batch_size)
        theta = reference.minibatch_epoch(
            objective, theta, order, batch_size, method.learning_rate, rule, reduction, first_update
        )
    return to_original_units(theta)


@pytest.mark.parametrize(
    ("kind", "rule"), [(Batch, "adam"), (MiniBatch, "adam"), (MiniBatch, "plain"), (SGD, "plain")]
)
@settings(max_examples=15)
@given(st.integers(4, 120), st.integers(1, 40), st.sampled_from([list, np.array]), st.integers(0))
def test_iterates_match_reference(kind, rule, row_count, batch_size, container, seed):
    X, y = make_problem(row_count, 5, seed=seed)
    batch_size = {Batch: row_count, SGD: 1, MiniBatch: batch_size}[kind]
    # Exactly as many rates as updates, of which a sixth are zero.
    rates = np.random.default_rng(seed).uniform(-0.004, 0.02, 3 * -(-row_count // batch_size))
    function = container(rates.clip(0)).__getitem__
    method = MiniBatch(batch_size, function, rule) if kind is MiniBatch else kind(function, rule)
    model, expected = (fit(X, method, y=y, l2=0.1) for fit in (fit_epochs, fit_reference))
    assert_allclose(get_theta(model), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("method", [SGD(warm_up), MiniBatch(7, warm_up, reduction="sum")])
@pytest.mark.parametrize(
    ("penalty", "tolerance"),
    [
        ({"l2": 2.0}, 1e-12),
        ({"l1": 0.05, "bounds": (-0.01, 1.0)}, 1e-12),
        ({"l1": 0.05, "l2": np.geomspace(1e-9, 0.3, 12)}, 1e-6),
    ],
)
def test_lazy_sparse_updates_match_reference(method, penalty, tolerance):
    model = fit_epochs(sparse.csr_array(X), method, **penalty)
    assert_allclose(get_theta(model), fit_reference(X, method, **penalty), rtol=0, atol=tolerance)


def test_sparse_step_may_decay_the_weights_to_zero():
    method = SGD(lambda t: 1 / (2.0 * (t + 1)))  # Pegasos.
    model = fit_epochs(sparse.csr_array(X), method, l2=2.0)
    assert_allclose(get_theta(model), fit_reference(X, method, l2=2.0), atol=1e-12)


def test_chunks_and_partial_fit_count_updates_across_chunks():
    method = MiniBatch(5, warm_up, shuffle=False)
    chunks = [(X[:20], Y[:20]), (X[20:], Y[20:])]
    expected = fit_reference(X, method, 2)
    assert_allclose(get_theta(fit_epochs(lambda: chunks, method, 2, y=None)), expected, atol=1e-12)
    estimator = GDRegressor(method=method, standardize=False)
    for chunk in 2 * chunks:
        estimator.partial_fit(*chunk)
    assert_allclose(get_theta(estimator.model_), expected, atol=1e-12)


@pytest.mark.slow
def test_sparse_partial_fit_matches_reference():
    estimator = GDRegressor(method=SGD(warm_up, shuffle=False), standardize=False, l1=0.05)
    for rows in (slice(20), slice(20, None)):
        estimator.partial_fit(sparse.csr_array(X[rows]), Y[rows])
    expected = fit_reference(X, estimator.method, 1, l1=0.05)
    assert_allclose(get_theta(estimator.model_), expected, atol=1e-12)


def test_estimator_takes_the_function_as_a_parameter():
    estimator = GDRegressor(learning_rate=warm_up, tol=None, max_epochs=3, standardize=False)
    assert_allclose(get_theta(estimator.fit(X, Y).model_), fit_reference(X, SGD(warm_up)))


def test_slow_function_lets_a_long_epoch_pause():
    X, y = make_problem(5000, 2)

    def interrupt_at_update_3000(t):
        if int(t) == 3000:
            raise KeyboardInterrupt
        return 0.01

    with pytest.raises(KeyboardInterrupt) as interrupt:
        fit_epochs(X, SGD(interrupt_at_update_3000), y=y)
    assert interrupt.value.result._checkpoint.scalars["position"] >= 1000


def save_and_load(model):
    model.save(file := io.BytesIO())
    return fastgd.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("copy", [save_and_load, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("kind", [Batch, MiniBatch, SGD])
def test_loaded_model_resumes_bit_for_bit(kind, copy):
    def make_method():
        return kind(learning_rate=lambda t: 0.02 * np.sin(t / 50) ** 2)

    loaded = copy(fit_epochs(X, make_method(), 5))
    assert_bitwise_equal(fit_epochs(X, make_method(), init=loaded), fit_epochs(X, make_method(), 8))


def test_sparse_fit_interrupted_within_an_epoch_resumes_bit_for_bit(monkeypatch):
    monkeypatch.setattr(costs, "SLICE_WORK", 1)
    monkeypatch.setattr(costs, "UPDATE_BLOCK_WORK", 1)
    rows, options = sparse.csr_array(X), {"l1": 0.05, "l2": 0.1}

    def interrupt_at_update_85(t):
        if t == 85:
            raise KeyboardInterrupt
        return warm_up(t)

    with pytest.raises(KeyboardInterrupt) as interrupt:
        fit_epochs(rows, SGD(interrupt_at_update_85), **options)
    loaded = save_and_load(interrupt.value.result)
    assert loaded._checkpoint.scalars["position"] == 25
    resumed = fit_epochs(rows, SGD(warm_up), 2, init=loaded, **options)
    assert_array_equal(get_theta(resumed), get_theta(fit_epochs(rows, SGD(warm_up), **options)))


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
@pytest.mark.parametrize("kind", [Batch, MiniBatch])
@pytest.mark.parametrize(
    "function",
    [lambda t: 0.0 if t < 60 else 0.3, lambda t: 0.3 * min(1.1 ** (min(t, 400) - 300), 1)],
)
def test_run_converges_only_after_its_warm_up(function, kind, stop):
    method = Batch(function) if kind is Batch else MiniBatch(60, function)
    model = fastgd.fit(X, Y, method=method, stop=stop)
    assert model.converged
    assert model.objective < 1.01 * fastgd.fit(X, Y).objective


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
@pytest.mark.parametrize("kind", [Batch, SGD])
@pytest.mark.parametrize("function", [lambda t: 0.01 * 0.8**t, lambda t: max(0.01 - t / 2000, 0)])
def test_rate_that_decays_too_soon_is_not_convergence(function, kind, stop):
    with pytest.warns(fastgd.ConvergenceWarning, match=r"learning_rate decayed from 0\.01"):
        model = fastgd.fit(X, Y, method=kind(function), stop=stop)
    assert model.status == "budget"
    assert model.epochs < 1000


def test_early_stopping_waits_for_the_warm_up():
    method = Batch(lambda t: 0.0 if t < 30 else 0.1)
    assert fastgd.fit(X, Y, method=method, validation=(X, Y)).epochs > 50


def test_divergence_advises_a_rate_that_works():
    with pytest.raises(fastgd.DivergenceError, match="learning_rate function <lambda>") as error:
        fastgd.fit(X, Y, method=Batch(lambda t: 5.0 * t))
    assert fastgd.fit(X, Y, method=Batch(error.value.rate)).converged
