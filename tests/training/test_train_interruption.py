"""Ctrl-C and `max_time` end `train` in any phase, with a result that resumes."""

import math
import pickle
import time
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd import Batch, ConvergenceWarning, MiniBatch, Trained, budget, costs, train
from fastgd.compiler.programs import step
from fastgd.training import outcome
from fastgd.training.polishing import _FullBatchFunction
from fastgd.training.rate_search import search_before_deadline
from fastgd.training.step_runner import StepRunner

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1280, 3)) * [1, 10, 0.1]
Y = X.sum(axis=1) + RANDOM.normal(size=1280)
CHUNKS = [*zip(np.split(X, 8), np.split(Y, 8), strict=True)]
START = np.zeros(3)


def compute_loss(w, x, y):
    return np.mean((x @ w - y) ** 2)


class Source:
    """Chunks on a simulated clock, at 0.1 s each. Read `interrupt_at` raises Ctrl-C."""

    def __init__(self, interrupt_at=None):
        self.read_count, self.interrupt_at = 0, interrupt_at

    def __iter__(self):
        for chunk in CHUNKS:
            self.read_count += 1
            if self.read_count == self.interrupt_at:
                raise KeyboardInterrupt
            yield chunk

    def get_time(self):
        return 0.1 * self.read_count


def list_read_counts(**options):
    """Return reads from every phase of an uninterrupted run."""
    source = Source()
    train(compute_loss, START, source, **options)
    return [2, 5, 12, *range(20, source.read_count - 9, source.read_count // 15), source.read_count]


def check_result(result, options):
    assert isinstance(result, Trained)
    if "objective is from the first" not in result.message:
        tolerance = 0.2 if "validation" in options else 1e-9
        assert result.objective == pytest.approx(compute_loss(result.x, X, Y), rel=tolerance)
    assert compute_loss(result.x, X, Y) <= compute_loss(START, X, Y)


OPTIONS = [{}, {"method": "batch"}, {"validation": 0.2}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_ctrl_c_at_any_read(options, monkeypatch):
    for read_count in list_read_counts(**options):
        source = Source(read_count)
        monkeypatch.setattr(time, "monotonic", source.get_time)
        with pytest.raises(KeyboardInterrupt) as caught:
            train(compute_loss, START, source, **options)
        assert source.read_count - read_count <= 4
        assert caught.value.result.status == "stopped"
        check_result(caught.value.result, options)


@pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_max_time_at_any_read(options, monkeypatch):
    for read_count in list_read_counts(**options)[:-2]:
        source = Source()
        monkeypatch.setattr(time, "monotonic", source.get_time)
        result = train(compute_loss, START, source, max_time=0.1 * read_count, **options)
        assert source.read_count - read_count <= 7
        assert result.status == "timeout"
        check_result(result, options)


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_ctrl_c_before_the_first_row_returns_a_start_that_resumes(method):
    with pytest.raises(KeyboardInterrupt) as caught:
        train(compute_loss, START, Source(1), method=method)
    result = pickle.loads(pickle.dumps(caught.value.result))
    assert_array_equal(result.x, START)
    expected = train(compute_loss, START, CHUNKS, method=method)
    resumed = train(compute_loss, result, CHUNKS, method=method)
    assert_array_equal(resumed.x, expected.x)
    assert_array_equal(resumed.history.loss, expected.history.loss)


def test_ctrl_c_while_polishing_keeps_the_lowest_point(monkeypatch):
    evaluate, objectives = _FullBatchFunction._handle_kernel_call, []

    def interrupt_evaluation(self, *arguments):
        evaluate(self, *arguments)
        objectives.append(self.best_objective)
        if objectives[-1] < 0.999 * objectives[0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(_FullBatchFunction, "_handle_kernel_call", interrupt_evaluation)
    x = X * [1, 100, 0.01]
    with pytest.raises(KeyboardInterrupt) as caught:
        train(compute_loss, START, (x, Y))
    result = caught.value.result
    assert result.objective == pytest.approx(objectives[-1], rel=1e-9)
    assert result.objective == pytest.approx(compute_loss(result.x, x, Y), rel=1e-9)


def test_a_long_sum_of_batches_resumes_bit_for_bit():
    y = np.random.default_rng(1).normal(size=400_000)

    def compute_variance(m, y):
        return np.mean((m - y) ** 2) - 1

    options = {"method": "sgd", "tol": None}
    expected = train(compute_variance, 1.0, y, max_epochs=2, **options)
    first = train(compute_variance, 1.0, y, max_epochs=1, **options)
    assert train(compute_variance, first, y, max_epochs=1, **options).x == expected.x


def test_ctrl_c_in_the_rate_trials_returns_the_start(monkeypatch):
    visit = StepRunner.run_block

    def interrupt_visit(*arguments):
        visit(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(StepRunner, "run_block", interrupt_visit)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(compute_loss, START, (X, Y))
    assert_array_equal(caught.value.result.x, START)
    assert caught.value.result.objective == pytest.approx(compute_loss(START, X, Y))


@pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
def test_slow_rate_trials_leave_time_to_train(monkeypatch):
    visit, clock = StepRunner.run_block, Source()

    def count_visit(*arguments):
        clock.read_count += 1
        return visit(*arguments)

    monkeypatch.setattr(StepRunner, "run_block", count_visit)
    monkeypatch.setattr(time, "monotonic", clock.get_time)
    result = train(compute_loss, START, [(X, Y)], max_time=0.5)
    assert result.status == "timeout"
    assert result.epochs > 0
    assert result.objective < compute_loss(START, X, Y)


@pytest.mark.parametrize("method", [MiniBatch(32, 0.01, "adam"), Batch(rule="adam")])
def test_an_interrupted_resume_and_an_estimated_objective_resume_bit_for_bit(method, monkeypatch):
    monkeypatch.setattr(costs, "SLICE_BYTES", 10_000)
    monkeypatch.setattr(costs, "PASS_ROWS", 32)
    options, source = {"method": method, "tol": None}, Source()
    expected = train(compute_loss, START, CHUNKS, max_epochs=6, **options)
    train(compute_loss, START, source, max_epochs=3, **options)
    source = Source(source.read_count - 2)  # In the final pass.
    monkeypatch.setattr(time, "monotonic", source.get_time)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(compute_loss, START, source, max_epochs=3, **options)
    first = caught.value.result
    assert "objective is estimated from" in first.message
    assert first.objective == pytest.approx(compute_loss(first.x, X, Y), rel=0.25)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(compute_loss, first, Source(4), max_epochs=3, **options)
    resumed = train(compute_loss, caught.value.result, CHUNKS, max_epochs=3, **options)
    assert_array_equal(resumed.x, expected.x)
    assert_array_equal(resumed.history.loss, expected.history.loss)


def test_a_timeout_in_the_diagnosis_is_not_converged(monkeypatch):
    def exhaust_budget(probe):
        raise budget.BudgetExhaustedError

    expected = train(compute_loss, START, (X, Y))
    monkeypatch.setattr(outcome, "find_fault", exhaust_budget)
    with pytest.warns(ConvergenceWarning, match="while verifying convergence"):
        result = train(compute_loss, START, (X, Y))
    assert (result.status, result.objective) == ("timeout", expected.objective)


def test_a_timeout_before_any_rate_improves_selects_a_low_rate():
    def run_trial(rate):
        if rate > 1:
            raise budget.BudgetExhaustedError
        return 1 + rate

    assert search_before_deadline(run_trial, 0.9, math.inf) == pytest.approx(0.1)


@pytest.mark.parametrize("method", [Batch(0.001), MiniBatch(32, 0.001, shuffle=False)])
def test_resuming_under_another_rule_discards_the_optimizer_state(method):
    options = {"max_epochs": 2, "tol": None}
    first = train(compute_loss, START, (X, Y), method=replace(method, rule="adam"), **options)
    options["method"] = replace(method, rule="momentum")
    resumed = train(compute_loss, first, (X, Y), **options)
    assert_array_equal(resumed.x, train(compute_loss, first.x, (X, Y), **options).x)


@pytest.mark.parametrize("method", ["auto", Batch(0.001), MiniBatch(32, 0.001)], ids=str)
def test_a_timeout_while_recompiling_evaluates_the_new_loss_in_python(
    method, monkeypatch, tmp_path
):
    clock, settings, build_graph = Source(), {"is_penalized": False}, step.build_step_graph

    def compute_penalized_loss(w, x, y):
        penalty = np.sum(np.cosh(w) ** 3) if settings["is_penalized"] else 0
        return compute_loss(w, x, y) + penalty

    def build_graph_slowly(*arguments):
        clock.read_count += 1000
        return build_graph(*arguments)

    def enable_penalty(_):
        settings["is_penalized"] = True
        monkeypatch.setenv("FASTGD_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(step, "build_step_graph", build_graph_slowly)

    monkeypatch.setattr(time, "monotonic", clock.get_time)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        result = train(
            compute_penalized_loss,
            START,
            (X, Y),
            method=method,
            callback=enable_penalty,
            max_time=50,
        )
    assert not [*tmp_path.glob("*.program")]
    assert (result.status, result.epochs) == ("timeout", 1)
    assert result.objective == pytest.approx(compute_penalized_loss(result.x, X, Y), rel=1e-12)
    assert result.objective < compute_penalized_loss(START, X, Y)
