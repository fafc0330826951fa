"""Traced gradients are correct, and captured arrays are inputs of the trace, not constants."""

import array
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import fastgd
from fastgd import reference
from fastgd.compiler.programs.function import compile_function
from tests.support import make_untraceable, trace_function

A = np.random.default_rng(0).normal(size=(7, 6))
seeds = st.integers(0, 2**32)


def with_item_assignment(v):
    w = np.zeros_like(v)
    w[1:] = v[:-1] ** 2
    w[0] = v[5]
    w *= v
    return w.sum()


def with_aliased_views(v):
    w, buffer = v * 1.0, np.ones(6)
    tail, M = w[1:], np.outer(v, v)
    tail *= np.where(tail > 0.5, 5, 1)
    w[:2] += v[4:]
    M[0][1] = v @ buffer
    buffer[0] = 3
    return w @ buffer + tail @ tail + M.sum() + ((v[0] > 0.2) + (v[1] > 0.2)) * v[2]


def rosenbrock_loop(v):
    total = 0
    for i in range(len(v) - 1):
        total += 100 * (v[i + 1] - v[i] ** 2) ** 2 + (1 - v[i]) ** 2
    return total


UNARY_UFUNCS = "exp expm1 exp2 log log1p log2 log10 sqrt cbrt sin cos tan tanh"
UNARY_UFUNCS += " sinh cosh arcsin arccos arctan arcsinh arctanh square reciprocal negative"
FUNCTIONS = {
    **{
        name: lambda v, name=name: getattr(np, name)(0.9 * v) @ A[0]
        for name in UNARY_UFUNCS.split()
    },
    "arccosh": lambda v: np.arccosh(1 + v).sum(),
    "pairs": lambda v: np.sum(np.arctan2(v, v[::-1]) + np.hypot(v, 2) + np.logaddexp(v, -v[0])),
    "powers": lambda v: np.sum(v**-3 + v**1.7 + 2**v + v ** v[0] + (-v) ** np.arange(6) + v**0),
    "where": lambda v: np.where((v > 0.5) & ~(v >= 2), np.sqrt(v - 0.5), abs(v - 0.3) ** 3).sum(),
    "extremes": lambda v: (
        v.max() * np.min(v) + np.clip(v, 0.3, 0.6).sum() + v.reshape(2, 3).max(axis=1) @ v[:2]
    ),
    "slices": lambda v: (
        np.sum((v[1:] - v[:-1] ** 2) ** 2) + v[-1] * v[::2].sum() + v[[0, 0, 3]].prod()
    ),
    "masks": lambda v: np.sin(v[A[0] > 0]).sum() + np.roll(v, 2) @ v + np.diff(v, 2) @ v[2:],
    "matrices": lambda v: v @ A.T @ A @ v + np.dot(A, v).var() + np.trace(np.outer(v, v) @ A[:6]),
    "axes": lambda v: np.log(np.exp(A * v).sum(axis=1)).mean() + (v[:, None] * v).mean(0)[2],
    "norms": lambda v: np.linalg.norm(v) + np.linalg.norm(v - 0.5, 1) + np.std(v, ddof=1),
    "joins": lambda v: (
        np.concatenate([v, [1, v[0]]]) @ np.append(v[::-1], v[:2])
        + np.stack([v, v**2], 1)[3].prod()
    ),
    "object arrays": lambda v: (
        np.sum(np.exp(np.array([v[0], v[1] * v[2]])) @ A[:2, :2]) + np.asarray(v) @ A[1]
    ),
    "running sums": lambda v: np.sum(np.cumsum(v) ** 2) + np.polyval(v, 0.3) + sum(v**3),
    "shared scalars": lambda v: np.sum(np.sin(v * v.sum()) * v.mean()) * np.log(v @ v),
    "constant": lambda v: 3.0,
    "assignment": with_item_assignment,
    "loop": rosenbrock_loop,
    "views": with_aliased_views,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@given(seeds)
def test_values_and_gradients_match_numpy(name, seed):
    f, x = FUNCTIONS[name], np.random.default_rng(seed).uniform(0.1, 1, 6)
    value, gradient = trace_function(f, x).evaluate(x)
    with np.errstate(invalid="ignore"):
        assert value == pytest.approx(f(x), rel=1e-12, abs=1e-14)
        assert_allclose(gradient, reference.numerical_gradient(f, x), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_starts_in_simd_lanes_match_scalar_steps(name):
    f, starts = FUNCTIONS[name], np.random.default_rng(1).uniform(0.2, 0.9, (11, 6))
    result = fastgd.minimize(f, starts=starts, method=fastgd.Batch(1e-7), tol=None, max_steps=1)
    expected = [start - 1e-7 * fastgd.gradient(f, start) for start in starts]
    assert_allclose([run.x for run in result.runs], expected, rtol=1e-15)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sqrt"])
def test_elementary_functions_over_their_whole_range(name):
    function, magnitudes = (
        getattr(np, name),
        np.r_[0, 1e-310, np.geomspace(1e-300, 1e14, 300), np.linspace(0.01, 30, 300), np.inf],
    )
    compiled = trace_function(lambda v: function(v[0]), [0.5])
    points = np.r_[magnitudes, -magnitudes, np.nan]
    with np.errstate(all="ignore"):
        assert_allclose(
            [compiled.evaluate([x])[0] for x in points], function(points), rtol=1e-15, atol=1e-307
        )


@given(seeds)
def test_no_direction_is_steeper_than_the_gradient(seed):
    x, direction = np.random.default_rng(seed).normal(size=(2, 6))
    gradient = fastgd.gradient(rosenbrock_loop, x)
    steepest = fastgd.directional_derivative(rosenbrock_loop, x, 1e-200 * gradient)
    assert steepest == pytest.approx(np.linalg.norm(gradient))
    assert abs(fastgd.directional_derivative(rosenbrock_loop, x, direction)) <= steepest


def test_kinks_and_unused_branches_give_no_nan():
    assert fastgd.gradient(
        lambda v: np.linalg.norm(v) + np.linalg.norm(v) ** 2, [0, 0]
    ).tolist() == [0, 0]
    assert fastgd.gradient(
        lambda v: np.where(v > 0, v * np.log(v), -v).sum(), [-1, 1]
    ).tolist() == [-1, 1]
    assert fastgd.gradient(lambda v: np.logaddexp(0, v[0]) + abs(v[1]) ** 1.5, [0, 0]).tolist() == [
        0.5,
        0,
    ]


def test_intermediate_overflow_gives_no_nan():
    assert fastgd.gradient(lambda v: np.sum(1 / (1 + np.exp(-1000 * v))), [-1.2, 0]).tolist() == [
        0,
        250,
    ]
    assert fastgd.gradient(
        lambda v: np.sum(np.exp(-np.exp(v)) + np.exp(-v / np.zeros(1))), [900]
    ) == [0]


@pytest.mark.parametrize(
    ("f", "x", "derivative"),
    [
        (math.exp, 5e-17, 1),
        (math.sin, 1e6, math.cos(1e6)),
        (math.log, 1e-20, 1e20),
        (math.log, 1e20, 1e-20),
    ],
)
def test_finite_differences_adapt_step_size(f, x, derivative):
    assert fastgd.gradient(make_untraceable(f), np.float64(x)) == pytest.approx(
        derivative, rel=1e-7
    )


@pytest.mark.parametrize("sum_function", [np.sum, sum])
def test_a_likelihood_is_not_unrolled(sum_function):
    data = np.random.default_rng(0).normal(3, 2, 100_000)

    def f(v):
        return sum_function(np.log(v[1]) + 0.5 * ((data - v[0]) / v[1]) ** 2)

    assert sum(map(len, trace_function(f, [0, 1]).program.program.executable.object_files)) < 10_000
    assert_allclose(fastgd.minimize(f, [0, 1]).x, [data.mean(), data.std()], rtol=1e-8)


def test_a_python_loop_over_a_thousand_variables():
    from scipy.optimize import rosen_der

    x = np.linspace(-1, 1, 1000)
    assert_allclose(
        trace_function(rosenbrock_loop, x).evaluate(x)[1], rosen_der(x), rtol=1e-12, atol=1e-12
    )


SHIFT, SCALE = np.array([1.0, 2.0]), 3.0


def test_changed_globals_apply_without_recompilation(monkeypatch):
    def f(v, offset):
        return SCALE * np.sum((v - SHIFT) ** 2) + offset

    assert_allclose(fastgd.minimize(f, [0, 0], args=1.0).x, [1, 2])
    miss_count = compile_function.cache_info().misses
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    monkeypatch.setitem(globals(), "SHIFT", SHIFT.copy())
    SHIFT[0] = 7
    assert_allclose(fastgd.minimize(f, [0, 0], args=(2.0,)).x, [7, 2])
    assert fastgd.gradient(f, [0, 0], args=(0,)).tolist() == [-70, -20]
    assert compile_function.cache_info().misses == miss_count


@pytest.mark.parametrize(
    ("f", "pattern"),
    [
        (lambda v: special.shichi((v[0] - 2) ** 2)[0] + (v[1] - 1) ** 2, "shichi, which is not"),
        (
            lambda v: np.sum(abs(v.astype(complex) - [2, 1]) ** 2),
            r"complex128 \(line \d+ of test_gradients",
        ),
        (lambda v: np.sum(np.square(array.array("d", v - [2, 1]))), "plain number .*array.array"),
        (
            lambda v: np.sum((v - [2, 1]) ** 2) * (1 + (type(v) is np.ndarray)),
            "its trace does not",
        ),
    ],
)
def test_untraceable_function_falls_back_to_python(f, pattern):
    result = fastgd.minimize(f, [0.5, -1])
    assert (result.converged, result.compiled) == (True, False)
    assert re.search(pattern, result.message)
    assert_allclose(result.x, [2, 1], rtol=1e-6)


@pytest.mark.parametrize("size", [2, 7, 8, 9, 10, 30, 129, 141])
def test_vectors_of_any_length(size):
    x, weights = np.linspace(0.1, 1, size), np.arange(size) + 1.0

    def aligned(v):
        return np.sum(weights * np.exp(v)) * np.sum(v**2)

    def shifted(v):
        return np.sum(v[1:] * np.sin(v[:-1]) * v[0])

    expected = weights * np.exp(x) * (x @ x) + 2 * x * (weights @ np.exp(x))
    value, gradient = trace_function(aligned, x).evaluate(x)
    assert_allclose([value, *gradient], [aligned(x), *expected], rtol=1e-13)

    expected = x[0] * (np.r_[0, np.sin(x[:-1])] + np.r_[x[1:] * np.cos(x[:-1]), 0])
    expected[0] += x[1:] @ np.sin(x[:-1])
    value, gradient = trace_function(shifted, x).evaluate(x)
    assert_allclose([value, *gradient], [shifted(x), *expected], rtol=1e-13)
