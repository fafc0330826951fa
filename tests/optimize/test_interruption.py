"""Ctrl-C and `max_time` in linear fits, on a simulated clock."""

import itertools
import math
import pickle
import threading
import time
import warnings

import dask
import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import ConvergenceWarning, Huber, Model, budget, costs, fit, fit_path
from fastgd.api.linear_options import FitOptions
from fastgd.glm.descent import online
from fastgd.glm.solvers import cross_validation, path
from fastgd.runtime.compiling import guard_compilation
from fastgd.sklearn import GDRegressor
from tests.support import make_problem

X, y = make_problem(120, 4)
Y = y[:, None] + np.random.default_rng(1).normal(size=(120, 30))


class Clock:
    now = 0.0

    def expire(self):
        self.now += 10 + 0.6 * budget.GRACE_SECONDS


@pytest.fixture
def clock(monkeypatch):
    """It advances only when a test says so. `expire` passes a `max_time` of 10."""
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


def raise_interrupt():
    raise KeyboardInterrupt


def trigger_on_call(monkeypatch, owner, name, call_number, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def call_original(*args, **kwargs):
        if next(calls) == call_number:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_original)


@pytest.fixture(params=["timeout", "stopped"])
def run_cut_short(request, monkeypatch, clock):
    """Run a function, and end it by `max_time` or Ctrl-C at the given call of `owner.name`."""

    def run_function(function, owner, name, call_number):
        is_timeout = request.param == "timeout"
        action = clock.expire if is_timeout else raise_interrupt
        trigger_on_call(monkeypatch, owner, name, call_number, action)
        if is_timeout:
            with pytest.warns(ConvergenceWarning, match="max_time") as caught:
                result = function(max_time=10)
            assert len(caught) == 1
            return result, request.param
        with pytest.raises(KeyboardInterrupt) as interrupt:
            function()
        return interrupt.value.result, request.param

    return run_function


@pytest.mark.parametrize("options", [{"l1": 0.001}, {"l1": "cv"}, {"loss": "logistic", "l2": 0.1}])
def test_finished_targets_are_kept(options, run_cut_short):
    targets = Y > 0 if "loss" in options else Y
    expected = fit(X, targets[:, :5], **options)
    model, status = run_cut_short(
        lambda **limit: fit(X, targets, **options, **limit), FitOptions, "solve", 6
    )
    assert (model.status, model.coef.shape) == (status, (30, 4))
    assert "after 5 of 30 targets" in model.message
    assert_array_equal(model.coef[:5], expected.coef)
    assert not model.coef[6:].any()
    if options == {"l1": 0.001}:
        assert_allclose(model.intercept[6:], Y[:, 6:].mean(axis=0))
        losses = 0.5 * np.mean((model.predict(X) - Y) ** 2, axis=0)
        assert model.objective == pytest.approx(losses.sum() + 0.001 * np.abs(model.coef).sum())
    assert_array_equal(pickle.loads(pickle.dumps(model)).coef, model.coef)


def test_targets_are_skipped_once_the_grace_period_is_over(monkeypatch, clock):
    def skip_ahead():
        clock.now = 20.0

    trigger_on_call(monkeypatch, FitOptions, "solve", 3, skip_ahead)
    with pytest.warns(ConvergenceWarning, match="The last 27 have no intercept"):
        model = fit(X, Y, l1=0.001, max_time=10)
    assert model.coef[:2].all()
    assert not model.intercept[3:].any()


def test_unconverged_targets_share_one_warning():
    with pytest.warns(ConvergenceWarning, match="3 of 3 targets") as caught:
        fit(X, X[:, :3] > 0, loss="logistic")
    assert len(caught) == 1


def test_finished_folds_are_kept(run_cut_short):
    folds = [(np.delete(np.arange(120), held), held) for held in np.split(np.arange(120), 20)]
    expected = fit_path(X, y, strengths=[0.1, 0.01], cv=folds[:7])
    result, _ = run_cut_short(
        lambda **limit: fit_path(X, y, strengths=[0.1, 0.01], cv=folds, **limit),
        cross_validation,
        "get_statistics",
        8,
    )
    assert_array_equal(result.cv_loss, expected.cv_loss)
    assert "cut short: it covers 7 of 20 folds" in result.best.message
    assert result.converged.all()


def test_a_strength_that_no_fold_reached_has_no_loss(run_cut_short):
    result, _ = run_cut_short(
        lambda **limit: fit_path(X, y, loss=Huber(), strengths=60, cv=3, **limit),
        path,
        "solve_by_search",
        1 + 60 + 55,
    )
    assert np.isnan(result.cv_loss).tolist() == [False] * 50 + [True] * 10
    assert result.simplest_index <= result.best_index < 50
    assert_array_equal(pickle.loads(pickle.dumps(result)).cv_loss, result.cv_loss)


@pytest.mark.parametrize("fold_number", [1, 3])
@pytest.mark.parametrize("method", ["auto", "newton"])
def test_cv_as_a_strength_gives_a_model(method, fold_number, run_cut_short):
    model, status = run_cut_short(
        lambda **limit: fit(X, y, l1="cv", method=method, **limit),
        cross_validation,
        "get_statistics",
        fold_number,
    )
    assert isinstance(model, Model)
    assert model.status == status
    assert "cut short" in model.message
    assert_allclose(model.coef, fit(X, y, l1=model.l1).coef, atol=1e-6)


def test_a_path_without_time_has_its_starting_point(monkeypatch, clock):
    trigger_on_call(monkeypatch, path, "solve_by_search", 1, clock.expire)
    with pytest.warns(ConvergenceWarning, match="after 0 of 100 strengths"):
        result = fit_path(X, y, max_time=10)
    assert [model.status for model in result] == ["timeout"]


def test_ctrl_c_before_any_work_has_no_result(monkeypatch):
    trigger_on_call(monkeypatch, path, "solve_by_search", 1, raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        fit(X, y, l1="cv")
    assert interrupt.value.result is None


class SlowChunks:
    """Each of 12 chunks takes 0.125 s of the simulated clock to read."""

    def __init__(self, clock):
        self.clock = clock

    def __iter__(self):
        for rows in np.split(np.arange(120), 12):
            self.clock.now += 0.125
            yield X[rows], y[rows]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1": "cv"},
        {"method": "batch"},
        {"method": "sgd"},
        {"method": "sgd", "validation": 0.3},
    ],
    ids=str,
)
def test_max_time_holds_in_every_pass_over_chunks(options, clock):
    statuses = set()
    for max_time in np.arange(0.3, 30, 1.1):
        clock.now = 0.0
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            try:
                model = fit(SlowChunks(clock), max_time=max_time, **options)
            except TimeoutError:
                assert not statuses  # More time never loses the model.
            else:
                statuses.add(model.status)
                assert math.isfinite(model.objective)
        assert clock.now <= max_time + 1
    assert statuses & {"timeout", "stopped"}


@pytest.mark.parametrize("chunk_number", [1, 7, 15])
@pytest.mark.parametrize(
    "options", [{}, {"l1": "cv"}, {"method": "sgd", "validation": 0.3}], ids=str
)
def test_compile_time_does_not_count_against_the_first_passes(options, chunk_number, clock):
    calls = itertools.count(1)

    def read_chunks():
        for rows in np.split(np.arange(120), 12):
            if next(calls) == chunk_number:
                with guard_compilation(), guard_compilation():
                    clock.now += 20
            yield X[rows], y[rows]

    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = fit(read_chunks, max_time=2, **options)
    assert model.status == "timeout"
    assert math.isfinite(model.objective)


def test_earlier_compile_time_does_not_extend_the_first_passes(clock):
    with budget.measure_compilation():
        clock.now += 20
    with pytest.raises(TimeoutError, match=r"max_time=0\.3 "):
        fit(SlowChunks(clock), max_time=0.3)


def test_a_compilation_under_way_extends_only_an_exempt_budget(clock):
    deadline = 1 - budget.get_compile_seconds()
    with budget.measure_compilation():
        clock.now += 20
        with budget.CompileExemptBudget(deadline):
            budget.charge_work(0)
        with (
            pytest.raises(budget.BudgetExhaustedError),
            budget.WorkBudget(1.0),
            budget.CompileExemptBudget(deadline),
        ):
            budget.charge_work(0)


@pytest.mark.parametrize(
    "call",
    [
        lambda f: fastgd.minimize(f, [1.0]),
        lambda f: fastgd.maximize(f, [1.0]),
        lambda f: fastgd.curve_fit(f, y, y, [1.0]),
        lambda f: fastgd.curve_fit_many(f, y, Y.T, [1.0]),
        fit,
        fit_path,
    ],
    ids=["minimize", "maximize", "curve_fit", "curve_fit_many", "fit", "fit_path"],
)
def test_ctrl_c_in_the_first_user_call_has_no_result(call):
    with pytest.raises(KeyboardInterrupt) as interrupt:
        call(lambda *_: raise_interrupt())
    assert interrupt.value.result is None


def test_ctrl_c_in_a_streamed_descent_starts_no_full_pass(monkeypatch, clock):
    def interrupt_reading():
        for chunk in SlowChunks(clock):
            if clock.now == 30.5:
                raise KeyboardInterrupt
            yield chunk

    with pytest.raises(KeyboardInterrupt) as interrupt:
        fit(interrupt_reading, method="sgd", tol=None)
    assert clock.now <= 31.5
    assert_allclose(interrupt.value.result.coef, fit(X, y).coef, atol=0.1)


def test_max_time_holds_within_a_dask_pass(clock):
    def read_block(block):
        clock.now += 0.25
        return block

    rows = dask.array.from_array(X, (5, 4)).map_blocks(read_block, meta=X[:0])
    with dask.config.set(scheduler="synchronous"), pytest.raises(TimeoutError, match="max_time=1 "):
        fit(rows, y, max_time=1)
    assert clock.now <= 2


def test_ctrl_c_cancels_the_folds_on_other_threads(monkeypatch):
    helper_started, was_cancelled = threading.Event(), threading.Event()

    def poll_until_cancelled(*_):
        if threading.current_thread() is threading.main_thread():
            assert helper_started.wait(60)
            raise KeyboardInterrupt
        helper_started.set()
        try:
            for _ in range(6000):
                budget.charge_work(0)
                time.sleep(0.01)
        except budget.BudgetExhaustedError:
            was_cancelled.set()
            raise

    monkeypatch.setattr(costs, "FOLD_THREAD_WORK", 0)
    monkeypatch.setattr(cross_validation, "_SLICE_SECONDS", 60)
    monkeypatch.setattr(cross_validation, "solve_path", poll_until_cancelled)
    with pytest.raises(KeyboardInterrupt):
        fit_path(X, y, cv=3, threads=2)
    assert was_cancelled.is_set()


def test_a_background_call_is_abandoned_at_the_deadline(clock):
    release = threading.Event()
    with pytest.raises(budget.BudgetExhaustedError), budget.WorkBudget(-1.0):
        budget.run_in_background(release.wait)
    release.set()
    with pytest.raises(ZeroDivisionError):
        budget.run_in_background(lambda: 1 / 0)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_a_background_factorization_gives_the_same_path(l1_ratio, monkeypatch):
    expected = fit_path(X, y, l1_ratio=l1_ratio)
    monkeypatch.setattr(costs, "BACKGROUND_WORK", 0)
    assert_array_equal(fit_path(X, y, l1_ratio=l1_ratio).coef, expected.coef)


def test_ctrl_c_in_a_large_chunk_keeps_the_earlier_chunks(monkeypatch):
    expected = GDRegressor().partial_fit(X[:60], y[:60]).partial_fit(X[60:], y[60:])
    monkeypatch.setattr(costs, "SLICE_WORK", 0)
    estimator = GDRegressor().partial_fit(X[:60], y[:60])

    def finish_and_interrupt(function):
        function()
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(online.budget, "run_in_background", finish_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            estimator.partial_fit(X, -y)
    assert_array_equal(estimator.partial_fit(X[60:], y[60:]).coef_, expected.coef_)
