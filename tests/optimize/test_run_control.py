"""Limits, stopping criteria, history, callbacks, resuming, divergence, interrupts and progress."""

import _thread
import itertools
import pickle
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import SGD, Batch, ConvergenceWarning, DivergenceError, MiniBatch, fit
from fastgd.glm.descent.stochastic import StochasticDescent
from fastgd.optimize.run_log import RunLog
from tests.support import (
    DESCENT_METHODS,
    METHODS,
    RULES,
    assert_bitwise_equal,
    compute_lstsq_objective,
    get_theta,
    make_problem,
)

X, y = make_problem(200, 6)
X = X @ np.random.default_rng(0).normal(size=(6, 6)) * [1, 10, 100, 1e3, 1e-3, 1] + 50
OPTIMUM = compute_lstsq_objective(X, y)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("method_class", [Batch, MiniBatch, SGD])
def test_automatic_rate_converges_for_every_rule(method_class, rule):
    model = fit(X, y, method=method_class(rule=rule))
    assert model.converged
    assert model.objective / OPTIMUM - 1 < (1e-8 if method_class is Batch else 2e-3)
    assert model.gap >= model.objective - OPTIMUM - 1e-12
    if method_class is Batch:
        assert (np.diff(model.history.loss) <= 1e-10 * OPTIMUM).all()


@pytest.mark.parametrize("rule", ["plain", "momentum", "adam"])
@pytest.mark.parametrize("method_class", [Batch, MiniBatch, SGD])
@pytest.mark.parametrize("standardize", [True, False])
def test_automatic_rate_is_stable_on_heavy_tails(method_class, rule, standardize):
    rng = np.random.default_rng(3)
    heavy_tailed, targets = rng.standard_cauchy((500, 5)) ** 3, rng.standard_cauchy(500)
    model = fit(
        heavy_tailed,
        targets,
        method=method_class(rule=rule),
        standardize=standardize,
        tol=None,
        max_epochs=30,
    )
    assert model.objective <= model.history.loss[0]
    assert np.isfinite(model.history.loss).all()


@pytest.mark.parametrize(
    "method",
    [
        "sgd",
        "minibatch",
        "batch",
        SGD(0.01),
        SGD(0.01, average=True),
        SGD(fastgd.StepDecay(0.01, 3)),
        MiniBatch(7, fastgd.CosineDecay(0.01, 10), "adam"),
        MiniBatch(rule="adam"),
        Batch(0.1, "nesterov"),
        Batch(fastgd.ExponentialDecay(0.1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_resumed_fit_is_bitwise_equal(method, storage):
    data, targets = make_problem(150, 9, density=0.4)
    options = {"method": method, "l2": 0.01, "tol": None, "seed": 4}
    halfway_model = pickle.loads(pickle.dumps(fit(storage(data), targets, max_epochs=5, **options)))
    uninterrupted = fit(storage(data), targets, max_epochs=10, **options)
    for _ in range(2):  # Resuming must not modify the `init` model.
        assert_bitwise_equal(
            fit(storage(data), targets, max_epochs=5, init=halfway_model, **options), uninterrupted
        )


def test_resuming_keeps_best_validation_weights():
    options = {"method": SGD(0.05), "validation": 0.2, "tol": None}
    resumed, uninterrupted = (
        fit(X, y, max_epochs=4, init=fit(X, y, max_epochs=5, **options), **options),
        fit(X, y, max_epochs=9, **options),
    )
    assert_allclose(get_theta(resumed), get_theta(uninterrupted), rtol=1e-12)


def test_resuming_under_a_new_rate_keeps_the_momentum():
    options = {"tol": None, "max_epochs": 5}
    first = fit(X, y, method=Batch(0.1, "momentum"), **options)
    resumed = fit(X, y, method=Batch(0.05, "momentum"), init=first, **options)
    stepped = fit(X, y, method=Batch(fastgd.StepDecay(0.1, 5), "momentum"), tol=None, max_epochs=10)
    assert_allclose(get_theta(resumed), get_theta(stepped), rtol=1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_is_a_warm_start_for_another_problem(method):
    previous = fit(X, y, method=method)
    for data, targets, l2 in (X[:90] * 2, -y[:90], 0.0), (X, y, 100.0), (X, y[::-1], 0.0):
        model = fit(data, targets, l2=l2, method=method, init=previous)
        assert model.converged
        assert model.objective == pytest.approx(fit(data, targets, l2=l2).objective, rel=2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_init_vector_is_in_original_units(method):
    start = np.linspace(-0.01, 0.01, 7)
    model = fit(X, y, method=method, init=start, tol=None, max_epochs=0)
    assert_allclose(get_theta(model), start, atol=1e-14)
    assert model.objective == pytest.approx(0.5 * np.mean((X @ start[1:] + start[0] - y) ** 2))


def test_schedule_values():
    epochs = np.array([0, 3, 8])
    assert_allclose(fastgd.InversePower(6)(epochs), [6, 3, 2])
    assert_allclose(fastgd.ExponentialDecay(1, 0.5)(epochs), [1, 1 / 8, 1 / 256])
    assert_allclose(fastgd.StepDecay(1, 4, 0.1)(epochs), [1, 1, 0.01])
    assert_allclose(fastgd.CosineDecay(3, 6, 1)(epochs), [3, 2, 1])


@pytest.mark.parametrize("stop", ["step", "loss"])
@pytest.mark.parametrize("method", METHODS)
def test_step_and_loss_stopping_criteria(method, stop):
    data, targets = make_problem(300, 4)
    loose, tight = (fit(data, targets, method=method, stop=stop, tol=tol) for tol in (1e-2, "auto"))
    assert loose.converged
    assert tight.converged
    assert loose.epochs <= tight.epochs
    assert tight.objective == pytest.approx(compute_lstsq_objective(data, targets), rel=1e-2)


@pytest.mark.parametrize("method", [Batch(1e-9), SGD(1e-12), SGD(0.1)], ids=str)
def test_stalled_or_noisy_run_is_not_converged(method):
    with pytest.warns(ConvergenceWarning, match="above the optimum"):
        model = fit(X, y, method=method, max_epochs=200)
    assert (model.status, model.epochs) == ("budget", 200)
    assert model.gap == pytest.approx(model.objective - OPTIMUM, rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_tol_none_runs_all_epochs_without_warning(method):
    model = fit(X, y, method=method, tol=None, max_epochs=37)
    assert (model.status, model.epochs, model.history.step.tolist()) == (
        "budget",
        37,
        list(range(38)),
    )


def test_million_epochs_use_few_kernel_calls_and_thin_history(monkeypatch):
    from fastgd.glm.descent import batch

    calls, kernel = [], batch.run_batch_epochs
    monkeypatch.setattr(
        batch, "run_batch_epochs", lambda *arguments: calls.append(kernel(*arguments))
    )
    options = {"method": Batch(1e-6), "tol": None}
    model = fit(X[:47], y[:47], max_epochs=1_000_001, **options)
    step, loss = model.history.step, model.history.loss
    assert len(calls) < 20
    assert 5000 <= len(step) == len(loss) <= 10_001
    assert (step[0], step[-1]) == (0, 1_000_001)
    assert loss[100] == pytest.approx(
        fit(X[:47], y[:47], max_epochs=step[100], **options).objective, rel=1e-12
    )
    previous = fit(X[:47], y[:47], max_epochs=30_001, **options)
    assert_bitwise_equal(fit(X[:47], y[:47], max_epochs=970_000, init=previous, **options), model)


def test_max_time_gives_timeout_status():
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = fit(X, y, method=SGD(1e-12), max_time=0.05)
    assert model.status == "timeout"
    assert fit(X, y, method=SGD(1e-12), max_time=0.05, tol=None).status == "timeout"


@pytest.mark.parametrize("method", METHODS)
def test_callback_runs_each_epoch_and_can_stop_the_fit(method):
    states = []
    model = fit(
        X,
        y > 0,
        loss="logistic",
        method=method,
        callback=lambda state: states.append(state) or state.epoch == 2,
    )
    assert (model.status, model.epochs, [state.epoch for state in states]) == ("stopped", 2, [1, 2])
    assert [state.loss for state in states] == model.history.loss[1:].tolist()


@pytest.mark.parametrize("method", ["auto", "batch", MiniBatch(8, 0.01), SGD(0.002)], ids=str)
def test_validation_restores_the_best_weights(method):
    data, targets = make_problem(140, 60)
    validation_data = data[70:], targets[70:]
    model = fit(data[:70], targets[:70], method=method, validation=validation_data)
    assert 0.5 * np.mean(
        (model.predict(validation_data[0]) - validation_data[1]) ** 2
    ) == pytest.approx(model.history.validation.min())
    assert model.objective == pytest.approx(
        0.5 * np.mean((model.predict(data[:70]) - targets[:70]) ** 2)
    )
    assert model.status == "stopped"


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_a_fraction_is_held_out_of_training(storage):
    states, options = [], {"method": SGD(0.1), "fit_intercept": False, "standardize": False}
    model = fit(
        storage(np.eye(40)), np.arange(1.0, 41), validation=0.25, callback=states.append, **options
    )
    assert np.count_nonzero(states[-1].coef) == 30
    assert len(model.history.validation) == model.epochs + 1


@pytest.mark.parametrize(
    "method",
    [
        Batch(5.0),
        Batch(0.1, reduction="sum"),
        Batch(9.0, "momentum"),
        MiniBatch(16, 5.0),
        MiniBatch(16, 1.0, reduction="sum"),
        SGD(2.0),
        SGD(1.0, "nesterov"),
    ],
    ids=str,
)
@pytest.mark.parametrize("standardize", [True, False])
def test_divergence_error_suggests_a_stable_rate(method, standardize):
    with pytest.raises(DivergenceError) as exc_info:
        fit(X, y, method=method, standardize=standardize)
    rate = pickle.loads(pickle.dumps(exc_info.value)).rate
    stable_method = type(method)(**{**vars(method), "learning_rate": rate})
    model = fit(X, y, method=stable_method, standardize=standardize, tol=None, max_epochs=300)
    assert model.objective < 1.5 * model.history.loss[0]


@pytest.mark.parametrize(
    "method", [Batch(1e-9), MiniBatch(8, 1e-9), SGD(1e-9)], ids=DESCENT_METHODS
)
def test_keyboard_interrupt_keeps_resumable_result(method):
    options = {"method": method, "tol": None}
    fit(X, y, max_epochs=1, **options)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt) as exc_info:
        fit(X, y, max_epochs=10**15, **options)
    partial_model = exc_info.value.result
    assert partial_model.status == "stopped"
    assert partial_model.objective == pytest.approx(
        0.5 * np.mean((partial_model.predict(X) - y) ** 2)
    )
    assert_bitwise_equal(
        fit(X, y, max_epochs=2, init=partial_model, **options),
        fit(X, y, max_epochs=partial_model.epochs + 2, **options),
    )


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_a_run_paused_in_mid_epoch_resumes_exactly(storage, monkeypatch):
    data, targets = make_problem(30_000, 40, density=0.5)
    options = {"method": SGD(1e-3), "l2": 0.1, "tol": None}
    uninterrupted = fit(storage(data), targets, max_epochs=2, **options)
    monkeypatch.setattr("fastgd.costs.SLICE_WORK", 1000)
    paused = fit(storage(data), targets, max_epochs=2, max_time=1e-9, **options)
    assert (paused.epochs, paused.coef.any()) == (0, True)
    assert_bitwise_equal(
        fit(storage(data), targets, max_epochs=2, init=paused, **options), uninterrupted
    )


@pytest.mark.parametrize(
    ("progress", "is_tty", "slow", "shown"),
    [
        (True, False, False, True),
        (False, True, True, False),
        ("auto", True, True, True),
        ("auto", True, False, False),
        ("auto", False, True, False),
    ],
)
def test_progress_bar_visibility(progress, is_tty, slow, shown, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_tty)
    monkeypatch.setattr("fastgd.optimize.progress._PROGRESS_DELAY_SECONDS", 0.0 if slow else 1e9)
    fit(
        X,
        y,
        method="sgd",
        tol=None,
        max_epochs=3,
        progress=progress,
        callback=lambda _: time.sleep(0.06),
    )
    assert ("objective" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("method_name", ["_run_epochs", "_evaluate_current", "_adapt_rate"])
def test_interrupt_during_rate_adaptation_resumes_bitwise(method_name, monkeypatch):
    options = {"method": "sgd", "tol": None}
    uninterrupted, original = (
        fit(X, y, max_epochs=30, **options),
        getattr(StochasticDescent, method_name),
    )
    for call_number in range(1, 9):
        calls = itertools.count(1)

        def interrupt_after_call(*arguments, calls=calls, call_number=call_number):
            result = original(*arguments)
            if next(calls) == call_number:
                raise KeyboardInterrupt
            return result

        with monkeypatch.context() as patches:
            patches.setattr(StochasticDescent, method_name, interrupt_after_call)
            with pytest.raises(KeyboardInterrupt) as exc_info:
                fit(X, y, max_epochs=30, **options)
        partial_model = exc_info.value.result
        assert_bitwise_equal(
            fit(X, y, max_epochs=30 - partial_model.epochs, init=partial_model, **options),
            uninterrupted,
        )


@pytest.mark.parametrize("rule", [fastgd.Adam, fastgd.RMSprop, fastgd.Adagrad, fastgd.Momentum])
def test_update_rule_rejects_learning_rate(rule):
    for make_rule in lambda: rule(1e-3), lambda: rule(lr=1e-3), lambda: rule(learning_rate=0.5):
        with pytest.raises(TypeError, match="learning_rate"):
            make_rule()


def test_resuming_keeps_the_path_of_two_parameters():
    x = np.linspace(0, 1, 20)[:, None]
    y, options = 1 + 2 * x[:, 0], {"method": Batch(0.1), "tol": None}
    expected = fit(x, y, max_epochs=6, **options)
    resumed = fit(x, y, init=fit(x, y, max_epochs=3, **options), max_epochs=3, **options)
    assert resumed.history.x.shape == (7, 2)
    assert_allclose(resumed.history.x, expected.history.x)


def test_a_thinned_history_keeps_the_validation_loss_of_each_recorded_epoch():
    log = RunLog(1.0, np.zeros((1, 2)), 3)
    log.current["stride"] = 2
    for epoch in range(4):
        log.current["epoch"] = epoch
        log.record_validation_loss(10.0 * epoch)
    history = log.build_history(np.asarray, np.zeros((1, 2)), np.asarray)
    assert (history.step.tolist(), history.validation.tolist()) == ([0, 2, 3], [0, 20, 30])
