"""`jacobian` against closed forms and against `gradient`."""

import math

import numpy as np
import pytest
from scipy.integrate import odeint

import fastgd

TIMES = np.linspace(0, 2, 7)


def decay(p, times):
    return p[0] * np.exp(-p[1] * times)


def differentiate_decay(p, times):
    return np.c_[np.exp(-p[1] * times), -p[0] * times * np.exp(-p[1] * times)]


@pytest.mark.parametrize("output_count", [1, 2, 7], ids=["wide", "square", "tall"])
def test_a_traced_jacobian_is_exact(output_count):
    times = TIMES[-output_count:]
    matrix = fastgd.jacobian(decay, [3, 0.5], args=(times,))
    np.testing.assert_allclose(matrix, differentiate_decay([3, 0.5], times), rtol=1e-14)


@pytest.mark.parametrize("repeats", [1, 2], ids=["reverse", "forward"])
def test_each_row_is_a_gradient(repeats):
    def f(v):
        rows = [np.sqrt(v[0]), np.where(v[0] > 0, np.log(v[0]), v[1]), max(v[1], v[2]) * v[3], 4.0]
        return rows * repeats

    x = [0.0, 2.0, 3.0, -1.0]
    expected = [fastgd.gradient(lambda v, k=k: f(v)[k], x) for k in range(4)]
    np.testing.assert_array_equal(fastgd.jacobian(f, x), expected * repeats)


def test_the_shape_is_that_of_the_outputs_and_then_the_variables():
    assert fastgd.jacobian(lambda t: t**3, 2) == 12
    assert fastgd.jacobian(lambda t: [t, math.sin(t)], 0).tolist() == [1, 1]
    assert fastgd.jacobian(lambda v: v @ v, [1, 2]).tolist() == [2, 4]
    assert fastgd.jacobian(lambda v: v, [1, 2]).tolist() == [[1, 0], [0, 1]]
    assert fastgd.jacobian(lambda v: v[:0], [1, 2]).shape == (0, 2)
    assert fastgd.jacobian(lambda v: np.ones(3), [1, 2]).tolist() == [[0, 0]] * 3
    assert fastgd.jacobian(lambda v: np.outer(v, [1, 2, 3]).T, [1, 2])[2].tolist() == [
        [3, 0],
        [0, 3],
    ]
    nested = fastgd.jacobian(lambda p: p["a"] * p["w"], {"a": 2, "w": np.array([3, 4])})
    assert nested.tolist() == [[3, 2, 0], [4, 0, 2]]


@pytest.mark.parametrize("x", [1.0, 1 + 1e-9])
def test_the_branch_at_x_is_differentiated(x):
    def f(v):
        return v * (2 if v[0] > 1 else 5)

    assert fastgd.jacobian(f, [x]).tolist() == [[2 if x > 1 else 5]]


def test_outputs_that_cancel_stay_exact():
    matrix = np.random.default_rng(0).normal(size=(30, 20))
    root = np.linspace(1, 2, 20)
    targets = matrix @ root
    np.testing.assert_array_equal(fastgd.jacobian(lambda v: matrix @ v - targets, root), matrix)


def test_an_untraced_function_takes_differences():
    def solve_decay(p):
        return odeint(lambda y, _: -p[1] * y, p[:1], TIMES, rtol=1e-12, atol=1e-12)[:, 0]

    expected = differentiate_decay([3, 0.5], TIMES)
    np.testing.assert_allclose(fastgd.jacobian(solve_decay, [3, 0.5]), expected, atol=1e-5)


def test_a_trace_that_differs_from_the_function_is_not_used():
    def f(v):
        return v**2 if type(v) is np.ndarray else v

    np.testing.assert_allclose(fastgd.jacobian(f, [1, 1]), 2 * np.eye(2), atol=1e-8)


@pytest.mark.parametrize(
    ("f", "x", "error", "message"),
    [
        (np.log, [1, 0], ValueError, r"f\(x\)"),
        (lambda v: "text", [1], TypeError, "must return real numbers"),
        (lambda v: v * 1j, [1], TypeError, "must return real numbers"),
        (lambda v: v + np.random.default_rng().random(), [1], ValueError, "from call to call"),
        (np.sin, [], ValueError, "x holds no numbers"),
        (np.sin, [math.nan], ValueError, "x"),
        (3, [1], TypeError, "f must be a function"),
    ],
)
def test_invalid_input_is_refused(f, x, error, message):
    with pytest.raises(error, match=message):
        fastgd.jacobian(f, x)
