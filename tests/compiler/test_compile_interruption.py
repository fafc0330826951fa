"""`max_time` and Ctrl-C during tracing and compilation, injected at the compiler's polls."""

import math
import sys
import time

import numpy as np
import pytest

import fastgd
from fastgd import budget
from fastgd.compiler.programs import function, pointwise, step
from tests.fixtures.networks import compute_gru_loss, init_gru

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 2))
Y = X @ [1.0, -2.0] + RNG.normal(size=70)
MAX_TIME = 1000
COMPILER_MODULES = "fastgd.compiler.", "fastgd.training.step_compiler"


class Injector:
    """At the compiler's poll number `poll_index`, it raises Ctrl-C or advances the clock."""

    def __init__(self, monkeypatch, cache_directory):
        self.cache_directory, self.monkeypatch = cache_directory, monkeypatch
        self.clock_offset, self.reset_count = 0, 0
        self.charge_work, get_time = budget.charge_work, time.monotonic
        monkeypatch.setattr(budget, "charge_work", self.poll_budget)
        monkeypatch.setattr(time, "monotonic", lambda: get_time() + self.clock_offset)
        self.reset_caches()

    def reset_caches(self, poll_index=None, cause=None):
        self.poll_index, self.cause, self.poll_count = poll_index, cause, 0
        self.reset_count += 1
        directory = self.cache_directory / str(self.reset_count)
        self.monkeypatch.setenv("FASTGD_CACHE_DIR", str(directory))
        step.compile_step.cache_clear()
        pointwise.compile_curve.cache_clear()
        function.compile_function.cache_clear()
        function.compile_descent.cache_clear()

    def poll_budget(self, work):
        if sys._getframe(1).f_globals["__name__"].startswith(COMPILER_MODULES):
            self.poll_count += 1
            if self.poll_count == self.poll_index:
                if self.cause == "interrupt":
                    raise KeyboardInterrupt
                self.clock_offset += 2 * MAX_TIME
        self.charge_work(work)


@pytest.fixture
def injector(monkeypatch, tmp_path):
    return Injector(monkeypatch, tmp_path)


def run_until_cut_short(call, cause):
    if cause == "timeout":
        result = call()
        assert result.status == "timeout"
        return result
    with pytest.raises(KeyboardInterrupt) as caught:
        call()
    assert caught.value.result is None or caught.value.result.status == "stopped"
    return caught.value.result


def compute_cosh(x):
    return np.sum(np.cosh(x - np.array([1.0, 2.0])))


CALLS = {
    "train": lambda: fastgd.train(
        lambda w, x, y: np.mean((x @ w - y) ** 2), np.zeros(2), (X, Y), max_time=MAX_TIME
    ),
    "minimize": lambda: fastgd.minimize(compute_cosh, [0.0, 0.0], max_time=MAX_TIME),
    "descent": lambda: fastgd.minimize(
        compute_cosh, starts=X, method=fastgd.Batch(learning_rate=0.05), max_time=MAX_TIME
    ),
    "curve_fit": lambda: fastgd.curve_fit(
        lambda t, a, b: a * np.exp(b * t), X[:, 0], np.exp(X[:, 0]), [2, 0.1], max_time=MAX_TIME
    ),
}


# A curve is compiled only if its estimated cost fits `max_time`, and then to completion.
@pytest.mark.parametrize(
    ("name", "cause"),
    [(name, "interrupt") for name in CALLS]
    + [(name, "timeout") for name in CALLS if name != "curve_fit"],
)
def test_compilation_ends_at_the_next_poll(name, cause, injector):
    expected, poll_count = CALLS[name](), injector.poll_count
    assert poll_count
    for poll_index in {1, poll_count // 3 + 1, 2 * poll_count // 3 + 1, poll_count}:
        injector.reset_caches(poll_index, cause)
        run_until_cut_short(CALLS[name], cause)
        assert injector.poll_count == poll_index
        # The caches hold no partial program.
        np.testing.assert_array_equal(CALLS[name]().x, expected.x)


@pytest.mark.parametrize("cause", ["timeout", "interrupt"])
def test_tracing_of_a_long_recurrence_ends_at_the_next_poll(cause, injector):
    x, y, params = RNG.normal(size=(64, 1000, 2)), RNG.integers(0, 3, 64), init_gru(2, 4, 3)
    finished_calls = []

    def compute_loss(params, x, y):
        finished_calls.append(loss := compute_gru_loss(params, x, y))
        return loss

    injector.reset_caches(3, cause)
    result = run_until_cut_short(
        lambda: fastgd.train(compute_loss, params, (x, y), max_time=MAX_TIME), cause
    )
    assert injector.poll_count <= 4  # A failed trace is retried once, up to its first poll.
    assert (result.steps, finished_calls) == (0, [result.objective])
    assert math.isfinite(result.objective)
    assert not any(injector.cache_directory.iterdir())


def test_ctrl_c_in_gradient_is_not_a_trace_error(injector):
    injector.reset_caches(1, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        fastgd.gradient(compute_cosh, [0.0, 0.0])
    np.testing.assert_allclose(fastgd.gradient(compute_cosh, [0.0, 0.0]), np.sinh([-1, -2]), 1e-14)
