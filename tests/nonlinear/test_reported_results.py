"""The status and objective that `minimize` and `curve_fit` report are correct for any function."""

import gc
import math
import time
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize

import fastgd
from fastgd import Batch, curve_fit, minimize
from fastgd.compiler.programs.function import FunctionProgram
from tests.fixtures import mgh_problems
from tests.fixtures.natural_functions import PROBLEMS
from tests.support import make_untraceable

pytestmark = pytest.mark.slow

parametrize_tracing = pytest.mark.parametrize(
    "wrap", [lambda f: f, make_untraceable], ids=["traced", "in Python"]
)


@pytest.mark.parametrize("name", PROBLEMS)
def test_idiomatic_functions_compile_and_converge(name):
    problem = PROBLEMS[name]()
    result = problem.solve_with_fastgd()
    assert result.compiled, result.message
    assert result.converged, result.message
    assert result.objective == pytest.approx(problem.compute_objective(result.x), rel=1e-9)
    with warnings.catch_warnings(action="ignore"):
        polished = problem.compute_objective(problem.solve_with_scipy(result.x))
    assert result.objective <= polished + 1e-7 * abs(polished)


@pytest.mark.parametrize("entry_point", ["minimize", "curve_fit"])
def test_more_garbow_hillstrom_problems(entry_point):
    outcomes = []
    for label, result, sum_of_squares, reached_minimum, f in mgh_problems.solve_problems(
        entry_point
    ):
        outcomes.append(reached_minimum)
        # It must then be a local minimum that the paper does not list.
        if result.converged and not reached_minimum:
            with warnings.catch_warnings(action="ignore"):
                polished = optimize.least_squares(f, result.x, x_scale="jac")
            assert 2 * polished.cost > sum_of_squares * (1 - 1e-6), label
    assert len(outcomes) == 119
    assert sum(outcomes) >= 112


@parametrize_tracing
def test_ill_conditioning_is_not_mistaken_for_a_kink(wrap):
    residuals, standard_start, (minimum,) = mgh_problems.PROBLEMS["Meyer"]
    for factor in np.geomspace(9, 20, 12):
        with warnings.catch_warnings(action="ignore"):
            result = minimize(
                wrap(lambda x: np.sum(residuals(x) ** 2)), np.multiply(standard_start, factor)
            )
        assert result.converged == (result.objective < minimum * (1 + 1e-5)), factor


def test_function_with_lazy_imports_is_traced():
    module = {"__name__": "users_own"}
    exec("lazy import math\nlazy from scipy.stats import norm", module)
    f = eval("lambda x: math.exp(x[0]) - norm.logpdf(x[1])", module)
    assert fastgd.gradient(f, [1.0, 2.0]) == pytest.approx([math.e, 2], rel=1e-14)


def test_no_result_depends_on_an_earlier_call():
    t = pd.Series(np.random.default_rng(0).normal(size=50))
    y = 1.32 * t
    for column in y, y.sort_values(), y:
        result = minimize(lambda p, y: ((y - p[0] * t) ** 2).sum(), [0.0], args=column)
        assert result.x == pytest.approx([1.32])


def mutate_argument(x):
    raw = np.array(x)
    x[:] = np.clip(x, -1, 1)
    return np.sum((x - 0.5) ** 2) + np.sum((raw - x) ** 2)


def catch_trace_error(x):
    try:
        penalty = 1 + memoryview(x)[0] ** 2
    except Exception:
        penalty = 0
    return (x[0] - 3) ** 2 + penalty


def branch_on_argument_type(x):
    return (x[0] - 3) ** 2 + (type(x) is np.ndarray) * max(x[0] - 1, 0) ** 2


@pytest.mark.parametrize(
    ("f", "x0", "x"),
    [
        (mutate_argument, np.full(65, 2.0), 0.5),
        (catch_trace_error, [0.0], 1.5),
        (branch_on_argument_type, [0], 2),
    ],
)
def test_reported_objective_equals_f_at_solution(f, x0, x):
    result = minimize(f, x0)
    assert result.objective == pytest.approx(f(result.x.copy()), abs=1e-12)
    np.testing.assert_allclose(result.x, x, rtol=1e-6)


@parametrize_tracing
def test_stochastic_function_raises(wrap):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 3)), rng.choice([-1, 1], 500)

    def f(w):
        rows = rng.integers(500, size=32)
        return np.mean(np.logaddexp(0, -y[rows] * (X[rows] @ w)))

    with pytest.raises(ValueError, match=r"from call to call.*fastgd\.train"):
        minimize(wrap(f), np.zeros(3))


@parametrize_tracing
@pytest.mark.parametrize("entry_point", ["minimize", "curve_fit"])
@pytest.mark.parametrize(
    ("model", "t", "true_parameters"),
    [
        (lambda x, a, b, c: c + b * x**a, np.geomspace(0.02, 0.3, 12), [-0.4, 2, -3]),
        (lambda t, a, r, c: a * np.exp(-r * t) + c, np.linspace(1, 190, 17), [-0.05, 0.03, 1]),
    ],
    ids=["valley", "plateau"],
)
def test_plateau_is_not_reported_converged(model, t, true_parameters, entry_point, wrap):
    y = model(t, *true_parameters)
    with warnings.catch_warnings(action="ignore", category=fastgd.ConvergenceWarning):
        if entry_point == "minimize":
            result = minimize(wrap(lambda p: np.sum((model(t, *p) - y) ** 2)), np.ones(3))
        else:
            result = curve_fit(wrap(model), t, y, np.ones(3))
    assert result.converged == np.allclose(result.x, true_parameters, rtol=1e-3)


def test_a_flat_direction_does_not_prolong_the_run():
    rng = np.random.default_rng(0)
    skill, (a, b) = rng.normal(size=200), rng.integers(200, size=(2, 20_000))
    won = rng.logistic(size=a.size) < skill[a] - skill[b]
    winner, loser = np.where(won, a, b), np.where(won, b, a)
    result = minimize(lambda s: np.logaddexp(0, s[loser] - s[winner]).sum(), np.zeros(200))
    assert result.converged
    assert result.steps < 60


def test_user_gradient_avoids_finite_differences():
    centre, calls = np.random.default_rng(0).normal(size=2000), []
    f = make_untraceable(lambda x: np.sum(np.cosh(x - centre)))

    def count_calls(x):
        calls.append(0)
        return f(x)

    result = minimize(
        OpaqueCallable(count_calls), np.zeros(2000), grad=lambda x: np.sinh(x - centre)
    )
    np.testing.assert_allclose(result.x, centre, atol=1e-4)
    assert 0 < len(calls) < 40


class OpaqueCallable:
    """A wrapper that tracing does not copy, so that the test sees the side effects of `f`."""

    __slots__ = ("f",)

    def __init__(self, f):
        self.f = f

    def __call__(self, x):
        return self.f(x)


@pytest.mark.parametrize("p0", [[0.5, 0.2], [2, 0.1], [0.1, 0.01]])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_curve_through_an_ode_solver(p0, is_traced):
    def logistic_growth(t, a, b):
        options = {"t_eval": t} | ({} if is_traced else {"dense_output": True})
        return integrate.solve_ivp(lambda _, y: a * y - b * y * y, (0, 10), [0.1], **options).y[0]

    t = np.linspace(0, 10, 30)
    result = curve_fit(
        logistic_growth, t, logistic_growth(t, 1, 0.5) + 0.02 * np.cos(np.arange(30) ** 2), p0
    )
    assert result.converged
    assert result.compiled == is_traced
    assert is_traced or "test_reported_results.py: return integrate.solve_ivp" in result.message
    np.testing.assert_allclose(result.x, [1, 0.5], rtol=0.03)


@pytest.mark.parametrize("noise", [1e-10, 1e-7])
def test_noisy_function_converges_to_noise_level(noise):
    rng = np.random.default_rng(0)
    result = minimize(lambda x: 1 + optimize.rosen(x) + noise * rng.normal(), [-1.2, 1])
    assert result.converged
    assert optimize.rosen(result.x) < 1000 * noise


def test_slow_finite_differences_warn_early_and_respect_max_time():
    calls = []

    def f(x):
        calls.append(time.sleep(0.002))
        return np.sum(np.fft.hfft(x - 1) ** 2)

    with pytest.raises(
        fastgd.PerformanceWarning, match=r"line \d+ of test_reported_results.py.*fft"
    ):
        minimize(OpaqueCallable(f), np.zeros(800))
    assert len(calls) < 10
    with warnings.catch_warnings(action="ignore"):
        assert minimize(OpaqueCallable(f), np.zeros(800), max_time=0.2).status == "timeout"
    assert len(calls) < 800


def test_compiled_program_cache_is_bounded():
    for length in range(100, 180):
        y = np.arange(float(length))
        minimize(lambda p, y: np.sum((y - p[0]) ** 2), [0.0], args=y)
    gc.collect()
    assert sum(type(instance) is FunctionProgram for instance in gc.get_objects()) <= 64


def test_fixed_rate_converges_or_detects_oscillation():
    assert minimize(lambda x: x**2, 1.0, method=Batch(0.5)).steps <= 2
    with pytest.warns(fastgd.ConvergenceWarning, match="oscillat"):
        assert minimize(lambda x: x**2, 1.0, method=Batch(1.0)).steps < 1000


def test_lists_and_tuples_of_arrays():
    def f(layers):
        (W, b), (v,) = layers
        return np.sum((W - 1) ** 2) + np.sum((b - 2) ** 2) + math.cosh(v - 3)

    result = minimize(f, [(np.zeros((2, 3)), np.zeros(3)), (0.0,)])
    (W, b), (v,) = result.x
    assert (type(result.x), type(result.x[0]), W.shape) == (list, tuple, (2, 3))
    np.testing.assert_allclose([*W.flat, *b, v], [1] * 6 + [2] * 3 + [3], rtol=1e-6)
