"""`kernels.minimize`: its minima, its `converged`, and its errors."""

import numba
import numpy as np
import pytest
from scipy import optimize

import fastgd
from fastgd import kernels
from tests.fixtures import mgh_problems


def minimize_from(f, start, **options):
    x = np.array(start, float)
    value, converged = kernels.minimize(fastgd.compile_gradient(f, x), x, **options)
    if converged:
        np.testing.assert_allclose(value, f(x), atol=1e-12)
    return x, converged


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def symmetric_peak_error(x):
    """The center, x[2], starts at its optimum of 0."""
    return np.sum(mgh_problems.PROBLEMS["Gaussian"][0](x) ** 2)


def make_wide_function(size):
    center, weights = np.sin(np.arange(size)), np.linspace(1, 30, size)
    return lambda x: weights @ np.cosh(x - center), np.zeros(size), center


@pytest.mark.parametrize(
    ("f", "start", "expected", "tolerance"),
    [
        pytest.param(rosenbrock, [-1.2, 1], 1, 1e-8, id="Rosenbrock"),
        pytest.param(rosenbrock, [1, 1], 1, 0, id="at the minimum"),
        pytest.param(rosenbrock, np.zeros(30), 1, 1e-8, id="30 variables"),
        pytest.param(lambda x: x @ x, [3, -2], 0, 1e-12, id="at the origin"),
        pytest.param(lambda x: np.sum(x - 1e-3 * np.log(x)), [5, 2], 1e-3, 1e-11, id="domain"),
        pytest.param(lambda x: np.sum((x - 1) ** 4), [3, 0], 1, 1e-6, id="singular Hessian"),
        pytest.param(
            lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [1, 0], [0, 1], 1e-8, id="past a saddle"
        ),
        pytest.param(
            symmetric_peak_error, [0.4, 1, 0], [0.39896, 1.00002, 0], 1e-5, id="stays at zero"
        ),
        pytest.param(*make_wide_function(300), 1e-6, id="300 variables"),
        pytest.param(*make_wide_function(3000), 1e-6, id="no Hessian"),
    ],
)
def test_it_converges_to_the_minimum(f, start, expected, tolerance):
    x, converged = minimize_from(f, start)
    assert converged
    np.testing.assert_allclose(abs(x), np.abs(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("f", "start"),
    [
        pytest.param(lambda x: x[0] - x[1], [0, 0], id="linear"),
        pytest.param(lambda x: x[0] ** 2 - x[1] ** 2, [0, 0], id="saddle"),
        pytest.param(lambda x: x[0] ** 3 + x[1] ** 2, [0, 0], id="inflection"),
        pytest.param(lambda x: -(x[0] ** 3) + x[1] ** 2, [0, 0], id="mirrored inflection"),
        pytest.param(lambda x: np.exp(-x[0]) + x[1] ** 2 + 1, [0, 1], id="asymptote"),
        pytest.param(lambda x: np.sum(np.logaddexp(0, -x)), [0, 1], id="separation"),
        pytest.param(lambda x: -np.exp(-x @ x), [50, 50], id="plateau"),
        pytest.param(lambda x: np.log(abs(x[0] ** 2 - 2)) + x[1] ** 2, [1, 1], id="pole"),
        pytest.param(lambda x: np.inf if x.sum() < 1 else x @ x, [3, 1], id="discontinuity"),
        pytest.param(lambda x: np.sum(np.log(x)), [-1, 1], id="NaN at the start"),
        pytest.param(lambda x: x[1:] @ x[1:] - x[0] ** 2, np.r_[0, np.ones(600)], id="wide saddle"),
    ],
)
def test_it_does_not_converge_where_there_is_no_minimum(f, start):
    assert not minimize_from(f, start)[1]


def test_the_steps_are_those_of_minimize():
    for max_steps in 0, 5:
        x, converged = minimize_from(rosenbrock, [-1.2, 1], max_steps=max_steps)
        assert not converged
        with pytest.warns(fastgd.ConvergenceWarning):
            expected = fastgd.minimize(rosenbrock, [-1.2, 1], max_steps=max_steps).x
        np.testing.assert_allclose(x, expected, rtol=1e-9)


def test_a_larger_tol_stops_earlier():
    x, converged = minimize_from(rosenbrock, [-1.2, 1], tol=1e-2)
    assert converged
    assert 1e-8 < abs(x - 1).max() <= 2e-2


def decay_error(p, times, y):
    return np.sum((p[0] * np.exp(-p[1] * times) - y) ** 2)


@pytest.mark.slow
def test_it_solves_many_problems_under_prange():
    times, rng = np.linspace(0, 3, 20), np.random.default_rng(0)
    curves = 3 * np.exp(-rng.uniform(0.5, 2, (50, 1)) * times) + rng.normal(0, 0.1, (50, 20))
    function = fastgd.compile_gradient(decay_error, np.ones(2), args=(times, curves[0]))

    @numba.njit(parallel=True)
    def fit_curves(curves):
        columns, converged = np.ones((2, len(curves))), np.zeros(len(curves), np.bool_)
        for i in numba.prange(len(curves)):
            _, converged[i] = kernels.minimize(function, columns[:, i], args=(times, curves[i]))
        return columns.T, converged

    fits, converged = fit_curves(curves)
    assert converged.all()
    for fit, y in zip(fits, curves, strict=True):
        expected, _ = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), times, y, ftol=1e-14)
        np.testing.assert_allclose(fit, expected, rtol=1e-5)


@numba.njit
def differentiate_by_hand(x, limit, gradient_size):
    if x[0] > limit:
        raise ArithmeticError("x[0] exceeds the limit")
    x -= 2
    return (x * x).sum(), 2 * x[:gradient_size]


def test_it_takes_an_njit_function():
    x = np.zeros(2)
    assert kernels.minimize(differentiate_by_hand, x, (np.inf, 2))[1]
    np.testing.assert_allclose(x, 2)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [((1.0, 2), ArithmeticError, "exceeds the limit"), ((np.inf, 1), ValueError, "as long as x")],
)
def test_an_error_during_the_search_leaves_x_unchanged(args, error, message):
    x = np.zeros(2)
    with pytest.raises(error, match=message):
        kernels.minimize(differentiate_by_hand, x, args)
    assert not x.any()


@numba.njit
def minimize_in_jit(function, x, tol, max_steps):
    return kernels.minimize(function, x, tol=tol, max_steps=max_steps)


@pytest.mark.parametrize("minimize", [kernels.minimize, minimize_in_jit], ids=["Python", "njit"])
@pytest.mark.parametrize(
    ("size", "tol", "max_steps", "message"),
    [(3, 1e-8, 9, "shape"), (0, 1e-8, 9, "x"), (2, np.nan, 9, "tol"), (2, 1e-8, -1, "max_steps")],
)
def test_an_invalid_value_is_refused(minimize, size, tol, max_steps, message):
    function = fastgd.compile_gradient(rosenbrock, np.zeros(2))
    with pytest.raises(ValueError, match=message):
        minimize(function, np.zeros(size), tol=tol, max_steps=max_steps)


def test_an_invalid_type_is_refused():
    function = fastgd.compile_gradient(rosenbrock, np.zeros(2))
    for x in [0.0, 0.0], np.zeros(2, int), np.zeros(2, np.float32), np.broadcast_to(0.0, 2):
        with pytest.raises(TypeError, match="x must be a writable float64 array"):
            kernels.minimize(function, x)
    with pytest.raises(TypeError, match="value_and_gradient must be"):
        kernels.minimize(rosenbrock, np.zeros(2))
