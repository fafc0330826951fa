"""`minimize` and `maximize`: reference iterates, known minima, multistart and invalid input."""

import _thread
import math
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

import fastgd
from fastgd import Batch, ConvergenceWarning, DivergenceError, maximize, minimize, reference
from tests.fixtures.standard_functions import STANDARD_PROBLEMS, rosenbrock
from tests.support import RULES, make_problem, make_untraceable

parametrize_tracing = pytest.mark.parametrize(
    "wrap", [lambda f: f, make_untraceable], ids=["traced", "python"]
)


def double_well(v):
    return (v[0] ** 2 - 1) ** 2 + 0.3 * v[0]


def test_the_update_is_simultaneous():
    result = minimize(
        lambda v: v[0] ** 2 + v[0] * v[1] + v[1] ** 2,
        [1, 1],
        method=Batch(0.1),
        tol=None,
        max_steps=1,
    )
    assert_allclose(result.x, [0.7, 0.7])
    assert_allclose(result.history.loss, [3, 1.47])
    assert_allclose(result.history.x, [[1, 1], [0.7, 0.7]])


@pytest.mark.parametrize("rule", RULES)
@given(
    st.sampled_from([2, 13]),
    st.integers(1, 12),
    st.booleans(),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_iterates_match_the_reference(rule, variable_count, start_count, bounded, scheduled, seed):
    points, rate = (
        np.random.default_rng(seed).uniform(-0.5, 0.5, (start_count, variable_count)),
        1e-4,
    )
    schedule, bounds = fastgd.InversePower(rate), (-0.5, 0.5) if bounded else (-np.inf, np.inf)
    method = Batch(schedule if scheduled else rate, rule)
    result = minimize(
        rosenbrock, starts=points, method=method, bounds=bounds, tol=None, max_steps=8
    )
    rates = schedule(np.arange(8)) if scheduled else [rate] * 8
    for start, run in zip(points, result.runs, strict=True):
        iterates = [
            start,
            *reference.descend_function(
                optimize.rosen_der, start, rates, reference.make_rule(rule), *bounds
            ),
        ]
        assert_allclose(run.x, iterates[-1], rtol=1e-10, atol=1e-14)
        assert_allclose(run.history.loss, [rosenbrock(x) for x in iterates], rtol=1e-10)


@pytest.mark.parametrize(
    ("variable_count", "start_count", "rule", "bounds"),
    [(2, 1, "plain", None), (13, 1, "adam", (-0.5, 0.6)), (2, 70, "momentum", (-0.5, 0.6))],
)
def test_long_runs_with_thinned_history_match_reference(variable_count, start_count, rule, bounds):
    points, schedule = (
        np.random.default_rng(0).uniform(-0.5, 0.5, (start_count, variable_count)),
        fastgd.InversePower(1e-4, 0.2),
    )
    run = minimize(
        rosenbrock,
        starts=points,
        method=Batch(schedule, rule),
        bounds=bounds,
        tol=None,
        max_steps=10_501,
    ).runs[-1]
    iterates = [
        points[-1],
        *reference.descend_function(
            optimize.rosen_der,
            points[-1],
            schedule(np.arange(10_501)),
            reference.make_rule(rule),
            *bounds or (),
        ),
    ]
    assert_allclose(run.x, iterates[-1], rtol=1e-8)
    assert run.history.step[-1] == run.steps == 10_501
    assert_allclose(
        run.history.loss, [rosenbrock(iterates[k]) for k in run.history.step], rtol=1e-8
    )


@pytest.mark.parametrize("name", STANDARD_PROBLEMS)
@parametrize_tracing
def test_standard_functions_reach_known_minima(wrap, name):
    f, start, minimum = STANDARD_PROBLEMS[name]
    if wrap is make_untraceable and len(start) > 30:
        start = start[:12]
        minimum = minimize(f, start).objective
    result = minimize(wrap(f), start)
    assert (result.converged, result.compiled) == (True, wrap is not make_untraceable)
    assert result.objective == pytest.approx(minimum, rel=1e-8, abs=1e-8)


@pytest.mark.parametrize("value_scale", [1e-100, 1e-12, 1, 1e100])
@pytest.mark.parametrize("x_scales", [(1, 1), (1e-9, 1e9), (1e12, 1e12), (1e-30, 1e-30)])
@parametrize_tracing
def test_minimize_is_scale_invariant(wrap, x_scales, value_scale):
    result = minimize(
        wrap(lambda v: value_scale * rosenbrock(v / np.array(x_scales))),
        np.array([-1.2, 1]) * x_scales,
    )
    assert result.converged
    assert_allclose(result.x, x_scales, rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "x0", "x"),
    [
        (lambda x: 1e-12 * (x - 3) ** 2, 0, 3),
        (lambda x: 1e20 + (x - 3) ** 2, 0, 3),
        (lambda x: (x - 1e12) ** 2, 0, 1e12),
        (lambda x: np.cosh(1e9 * x - 3), 0, 3e-9),
        (lambda x: np.cosh(x - 1), 600, 1),
        (lambda x: -np.exp(-((x - 1) ** 2)), 12, 1),
        (lambda x: -np.exp(-((x - 1) ** 2)), 40, 1),
        (lambda x: x - 1e-3 * np.log(x), 5, 1e-3),
        (lambda x: x - 1e-3 * math.log(x), 5, 1e-3),
        (lambda x: abs(x - 2), 0, 2),
        (lambda x: x - np.sqrt(x), 0, 0.25),
        (lambda x: math.cosh(x - 1e3) + x, 990, 1e3 - math.asinh(1)),
        (lambda x: np.maximum(x - 2, 0) ** 4 + np.maximum(2 - x, 0) ** 2, 7, 2),
        (lambda x: x**3 + x**4, 0, -0.75),
        (lambda x: x**3 + x**4, 1, -0.75),
    ],
)
def test_flat_steep_nonsmooth_and_restricted_domain_functions(f, x0, x):
    result = minimize(f, x0)
    assert result.converged
    assert result.x == pytest.approx([x], rel=1e-6)


def test_least_absolute_deviations_matches_quantile_fit():
    A, b = make_problem(100, 20)
    exact = fastgd.fit(A, b, loss=fastgd.Quantile(0.5), fit_intercept=False, tol=1e-10).objective
    result = minimize(lambda v: np.abs(A @ v - b).mean() / 2, np.zeros(20))
    assert (result.converged, result.objective) == (True, pytest.approx(exact, rel=1e-8))


@pytest.mark.parametrize("steepness", [1, 10, 100])
def test_nonsmooth_rosenbrock_reaches_minimum(steepness):
    result = minimize(lambda v: steepness * abs(v[1] - v[0] ** 2) + (1 - v[0]) ** 2, [-1.2, 1])
    assert result.converged
    assert result.objective < 1e-7


@pytest.mark.parametrize(
    ("f", "x0", "minimum"),
    [
        (lambda v: np.cos(v[0]), [0], -1),
        (lambda v: v[0] ** 2 - v[1] ** 2 + v[1] ** 4, [0, 0], -0.25),
        (lambda v: v[0] ** 2 - v[1] ** 2 + v[1] ** 4, [1, 0], -0.25),
        (lambda v: v[0] * v[1] + (v @ v) ** 2 / 4, [0, 0], -0.25),
        (lambda v: np.prod(v) + np.sum(v**4), [0, 0, 0], -1 / 256),
        (lambda v: v[1:] @ v[1:] - v[0] ** 2 + v[0] ** 4, np.arange(500.0), -0.25),
    ],
)
def test_saddle_point_is_not_reported_converged(f, x0, minimum):
    for method in "auto", "batch":
        result = minimize(f, x0, method=method)
        assert (result.converged, result.objective) == (True, pytest.approx(minimum))
    with pytest.warns(ConvergenceWarning, match="saddle"):
        result = minimize(f, x0, method=Batch(0.1))
    assert result.status == "stationary"


@pytest.mark.parametrize(
    "f", [lambda x: x, lambda x: -(x**2), np.exp, np.log, lambda x: -np.log(x), lambda x: 1 / x]
)
def test_no_finite_minimum_is_unbounded(f):
    with pytest.warns(ConvergenceWarning, match="no finite optimum"):
        assert minimize(f, 1.0).status == "unbounded"


@pytest.mark.parametrize(
    "method", ["auto", "batch", Batch(rule="adam"), Batch(1e-3), Batch(1e-3, "nesterov")], ids=str
)
@pytest.mark.parametrize("bounds", [None, ([None, 0], [0.5, 2])])
def test_maximize_with_every_method(method, bounds):
    result = maximize(lambda v: 7 - rosenbrock(v), [-1.2, 1], method=method, bounds=bounds)
    assert result.converged
    assert_allclose(result.x, [0.5, 0.25] if bounds else [1, 1], rtol=1e-5)
    assert result.history.loss[[0, -1]] == pytest.approx([7 - 24.2, 6.75 if bounds else 7])


@given(st.integers(1, 12), st.integers(0, 2**32))
def test_bounded_quadratics_match_scipy(variable_count, seed):
    rng = np.random.default_rng(seed)
    A, b = (
        rng.normal(size=(15, variable_count)) * np.geomspace(0.1, 10, variable_count),
        rng.normal(size=15),
    )
    result = minimize(lambda v: np.sum((A @ v - b) ** 2), np.zeros(variable_count), bounds=(0, 0.3))
    assert result.converged
    assert_allclose(result.x, optimize.lsq_linear(A, b, (0, 0.3), "bvls").x, atol=1e-7)


@parametrize_tracing
def test_starts_terminate_independently(wrap):
    result = minimize(wrap(double_well), starts=[[-2], [2], [100]], method=Batch(0.01))
    assert [run.status for run in result.runs] == ["converged", "converged", "diverged"]
    assert [run.x[0] for run in result.runs[:2]] == pytest.approx([-1.035579, 0.960150], abs=1e-6)
    assert result.x == result.runs[0].x
    assert pickle.loads(pickle.dumps(result)).runs[1].objective == result.runs[1].objective


@pytest.mark.parametrize("method", ["auto", Batch(0.01)], ids=str)
def test_sampled_starts_are_independent_of_thread_count(method):
    serial, parallel = (
        minimize(double_well, [2], starts=3000, bounds=(-2, 2), method=method, threads=k)
        for k in (1, 2)
    )
    assert [run.x[0] for run in serial.runs] == [run.x[0] for run in parallel.runs]
    assert {round(run.x[0], 5) for run in serial.runs} == {-1.03558, 0.96015}
    assert serial.runs[0].history.x[0] == [2]


def test_starts_in_multiple_batches(monkeypatch):
    monkeypatch.setattr("fastgd.costs.START_BATCH_ENTRIES", 1)
    assert all(run.converged for run in minimize(rosenbrock, [0, 0], starts=9).runs)
    assert {
        run.steps for run in minimize(rosenbrock, [0, 0], starts=9, tol=None, max_steps=3).runs
    } == {3}


@pytest.mark.parametrize("method", ["auto", "batch", Batch(1e-3)], ids=str)
def test_budgets_callbacks_and_stopping_rules(method):
    options, losses = {"f": rosenbrock, "x0": [-1.2, 1], "method": method}, []
    for steps in 0, 300:
        assert minimize(**options, tol=None, max_steps=steps).history.step.tolist() == list(
            range(steps + 1)
        )
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        assert minimize(**options, max_steps=3).status == "budget"
    stopped = minimize(
        **options, callback=lambda state: losses.append(state.loss) or state.step == 4
    )
    assert (stopped.status, losses) == ("stopped", stopped.history.loss[1:].tolist())
    for stop in "step", "loss":
        assert minimize(
            lambda v: 1 + rosenbrock(v), [-1.2, 1], method=method, stop=stop, tol=1e-12
        ).objective == pytest.approx(1)


def test_divergence_error_suggests_a_stable_rate():
    with pytest.raises(DivergenceError) as exc_info:
        minimize(rosenbrock, [-1.2, 1], method=Batch(0.5))
    assert minimize(rosenbrock, [-1.2, 1], method=Batch(exc_info.value.rate)).converged


@parametrize_tracing
def test_keyboard_interrupt_and_max_time(wrap):
    options = {"f": wrap(rosenbrock), "x0": [0, 0], "method": Batch(1e-12), "tol": None}
    assert minimize(**options, max_time=0.05).status == "timeout"
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt) as exc_info:
        minimize(**options, max_steps=10**15)
    assert exc_info.value.result.objective == pytest.approx(rosenbrock(exc_info.value.result.x))


@parametrize_tracing
def test_user_gradient_is_verified(wrap):
    assert_allclose(minimize(wrap(rosenbrock), [0, 0], grad=optimize.rosen_der).x, [1, 1])
    with pytest.raises(ValueError, match=r"grad disagrees with f.*\[1\]"):
        minimize(wrap(rosenbrock), [0, 0], grad=lambda v: optimize.rosen_der(v) * [1, 2])


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"f": lambda v: np.log(v[0] - 5)}, ValueError, "f returns NaN at the start"),
        ({"f": lambda v: math.nan}, ValueError, "f returns NaN at the start"),
        ({"f": lambda v: v**2}, TypeError, r"one real number.*shape \(2,\)"),
        ({"f": lambda v: None}, TypeError, "returned None"),
        ({"f": lambda v: v[2]}, IndexError, "f raised this at"),
        ({"f": lambda v: {}["key"] if v[0] > 0.5 else rosenbrock(v)}, KeyError, "f raised this at"),
        ({"f": 3}, TypeError, "f must be a function"),
        ({"grad": lambda v: 1.0}, ValueError, "grad must return 2"),
        ({"x0": [0, np.nan]}, ValueError, r"x0\[1\] is NaN"),
        ({"x0": []}, ValueError, "x0 must be a vector"),
        ({"f": lambda v: v @ v, "x0": np.ones((3, 2)), "starts": 3}, ValueError, "not both"),
        ({"x0": np.zeros((4, 3))}, ValueError, r'starts=x0 .* \{"W": x0\}'),
        ({"x0": None}, TypeError, "x0 is missing"),
        ({"starts": np.ones((4, 3))}, ValueError, "starts must have a row of 2 values"),
        ({"starts": [[0, np.nan]]}, ValueError, r"starts\[0, 1\] is NaN"),
        ({"starts": 10**12}, ValueError, "starts must be at most"),
        ({"bounds": [[0, 2], [1, 5]]}, ValueError, "could mean"),
        ({"bounds": (1, 0)}, ValueError, "bounds are infeasible"),
        ({"method": "sgd"}, ValueError, "method must be one of"),
    ],
)
def test_invalid_input_raises(overrides, error, pattern):
    with pytest.raises(error, match=pattern):
        minimize(**{"f": rosenbrock, "x0": [0, 0], **overrides})


def quadratic(v):
    return (v[0] - 4) ** 2 + (v[1] - 1) ** 2


@pytest.mark.parametrize(
    ("bounds", "x"),
    [
        (((0, 5), (0, 10)), [4, 1]),
        (((0, 5), (0, None)), [4, 1]),
        ([[0, 5], [0, 10]], [4, 1]),
        (np.array([[0, 5], [0, 10]]), [4, 1]),
        ([(0, 9), (0, 9)], [4, 1]),
        ([(0, 2), (1.5, 5)], [2, 1.5]),
        (([0, 2], [1, 5]), [1, 2]),
        (((0, 0), (3, 10)), [3, 1]),
        (optimize.Bounds([0, 5], [0, 10]), [0, 5]),
    ],
    ids=str,
)
def test_bounds_formats_for_two_variables(bounds, x):
    assert_allclose(minimize(quadratic, [1, 1], bounds=bounds).x, x)


def test_starts_as_an_array():
    for x0, run_count in (None, 2), ([2], 2), ([0.5], 3):
        result = minimize(double_well, x0, starts=[[2], [-2]])
        assert (len(result.runs), result.x[0]) == (run_count, pytest.approx(-1.035579))
    assert len(minimize(lambda v: (v - 1) @ (v - 1), np.zeros((3, 2))).runs) == 3


@parametrize_tracing
def test_dict_and_matrix_variables(wrap):
    A = np.arange(12.0).reshape(4, 3)
    f = wrap(lambda x: np.sum((x["W"] - A) ** 2) + (x["b"] - 2) ** 2)
    result = minimize(f, {"W": np.zeros((4, 3)), "b": 0}, bounds={"b": (None, 1)})
    assert_allclose(result.x["W"], A, atol=1e-6)
    assert (result.x["b"], result.compiled) == (1, wrap is not make_untraceable)
    matrix = minimize(wrap(lambda W: np.sum((W.T @ np.eye(4) - A.T) ** 2)), np.zeros((4, 3)))
    assert_allclose(matrix.x, A, atol=1e-6)
