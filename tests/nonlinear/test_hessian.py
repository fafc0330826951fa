"""Exact Hessians and error bars, interpreted and compiled, against JAX and closed forms."""

import warnings

import jax
import jax.numpy as jnp
import jax.scipy.special as jax_special
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import fastgd
from fastgd import DataWarning, costs
from fastgd.nonlinear import function
from tests.support import make_untraceable

RNG = np.random.default_rng(0)
X = np.c_[np.ones(203), RNG.normal(size=(203, 3))]
COUNTS = RNG.poisson(np.exp(X @ [0.2, 0.5, -0.3, 0.1]))
GROUPS = RNG.integers(0, 4, len(X))
POINT = np.array([0.3, 0.7, 1.4, 0.55])


@pytest.fixture(params=["interpreted", "compiled"])
def mode(request, monkeypatch):
    """Select the mechanism, and fail if the test uses another one."""
    if request.param == "compiled":
        monkeypatch.setattr(function, "_MAX_INTERPRETED_HESSIAN_WORK", 0)
        monkeypatch.delattr("fastgd.compiler.frontend.interpreter.Interpreter.multiply_hessian")
    else:
        monkeypatch.delattr(function, "compile_hessian_product")
    monkeypatch.delattr(function, "compute_second_differences")


def compute_mixture(x, np, special):
    scores = X[:, 1:3] * x[:2] - np.exp(x[2:]) * X[:, 2:] ** 2
    return -special.logsumexp(scores, axis=1).sum()


FUNCTIONS = {
    "scalars": lambda x, np, _: x[0] ** x[1] / np.hypot(x[2], x[3]) + np.arctan2(x[0], x[2] * x[1]),
    "unary": lambda x, np, _: np.sum(np.tanh(x) * np.sin(x[::-1]) + np.log1p(x) * np.sqrt(x)) ** 2,
    "special": lambda x, np, special: np.prod(special.gammaln(x + 2) + special.erf(x * x[0])),
    "poisson": lambda x, np, _: np.sum(np.exp(X @ x) - COUNTS * (X @ x)),
    "mixture": compute_mixture,
    "gather": lambda x, np, _: np.sum(np.cos(x[GROUPS] * x[GROUPS[::-1]] + X[:, 1])),
    "products": lambda x, np, _: np.trace((m := x.reshape(2, 2)) @ m @ m.T) * (x @ x),
    "extrema": lambda x, np, _: np.max(x**3) * np.sum(np.maximum(x, 0.6) ** 2),
    "join": lambda x, np, _: np.sum(np.cumsum(np.concatenate([x**2, x[:2] * x[2:]])) ** 2),
    "log_determinant": lambda x, np, _: np.linalg.slogdet(np.outer(x, x) + np.diag(x))[1],
    "linear": lambda x, np, _: np.sum(X @ x),
}


def assert_matches_jax(f, x):
    with jax.enable_x64():
        expected = np.array(jax.jit(jax.hessian(lambda x: f(x, jnp, jax_special)))(x))
    actual = fastgd.hessian(lambda x: f(x, np, special), x)
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-13 * np.abs(expected).max())
    assert (actual == actual.T).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_hessian_matches_jax(name, mode):
    assert_matches_jax(FUNCTIONS[name], POINT)


def test_long_recursion_matches_jax(monkeypatch):
    monkeypatch.delattr(function, "compile_function")
    squares = np.random.default_rng(1).normal(size=2000) ** 2

    def advance(p, variance, square, np):
        return p[0] + p[1] * square + p[2] * variance, np.log(variance) + square / variance

    def compute_garch(p, np, _):
        if np is jnp:
            return jax.lax.scan(lambda v, square: advance(p, v, square, np), 1.0, squares)[1].sum()
        variance, total = 1.0, 0.0
        for square in squares:
            variance, term = advance(p, variance, square, np)
            total += term
        return total

    assert_matches_jax(compute_garch, np.array([0.1, 0.15, 0.8]))


def test_tape_beyond_the_interpreter_limit_is_compiled(monkeypatch):
    monkeypatch.setattr(costs, "MAX_TAPE_VALUES", 100)
    monkeypatch.setattr(function, "_MAX_INTERPRETED_HESSIAN_VALUES", 100)
    actual = fastgd.hessian(FUNCTIONS["poisson"], POINT, args=(np, special))
    assert_allclose(actual, X.T * np.exp(X @ POINT) @ X, rtol=1e-12)


@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
@pytest.mark.parametrize("x", [[0, 0], [0.5, -2]])
def test_extreme_units(x, unit, mode):
    def f(x):
        u = x / unit
        return np.sum(np.log(np.cosh(u)) + u**2) + u[0] * u[1]

    expected = np.diag(np.cosh(x) ** -2 + 1) + 1
    assert_allclose(fastgd.hessian(f, unit * np.array(x)) * unit**2, expected, rtol=1e-12)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_variance_in_extreme_units(unit, mode):
    def f(p):
        return np.log(p[1] ** 2) / 2 + (p[0] - unit) ** 2 / (2 * p[1] ** 2)

    actual = fastgd.hessian(f, [4 * unit, 2 * unit]) * unit**2
    assert_allclose(actual, [[1 / 4, -3 / 4], [-3 / 4, 23 / 16]], rtol=1e-12)


@pytest.mark.parametrize("center", [0.0, 3.0])
@pytest.mark.parametrize("norm", [np.abs, np.linalg.norm, lambda x: np.hypot(*x)])
def test_squared_norm_at_its_root(norm, center, mode):
    actual = fastgd.hessian(lambda x: np.sum(norm(x - center) ** 2), [center, center])
    assert_allclose(actual, 2 * np.eye(2), atol=1e-12)


def test_untaken_branch_and_zero_base(mode):
    def f(x):
        return np.where(x[0] > 0, np.sqrt(x[0]), x[0] ** 3) + x[1] ** 4 + x[1] * x[0]

    assert fastgd.hessian(f, [-2.0, 0.0]).tolist() == [[-12, 1], [1, 0]]


def test_branch_is_that_of_the_point():
    def f(x):
        return x[0] ** 3 if x[0] > 1 else 5 * x[0] ** 2

    for x, expected in (1.0, 10), (1 + 2.0**-50, 6), (-3.0, 10):
        assert fastgd.hessian(f, [x])[0, 0] == pytest.approx(expected, rel=1e-12)


def test_errors_match_statsmodels(mode):
    design = X * [1, 1e3, 1e-3, 1]
    result = fastgd.minimize(
        lambda w: np.sum(np.exp(design @ w) - COUNTS * (design @ w)), np.zeros(4), errors="model"
    )
    information = -sm.Poisson(COUNTS, design).hessian(result.x)
    assert_allclose(result.covariance, np.linalg.inv(information), rtol=1e-11)


def test_errors_after_a_change_of_branch():
    def f(x):
        return -np.cosh(3 * x[0] - 6) if x[0] > 0 else -np.cosh(6) + 600 * x[0]

    result = fastgd.maximize(f, [-1.0], errors="model")
    assert result.covariance[0, 0] == pytest.approx(1 / 9, rel=1e-11)


def test_kink_leaves_other_errors_exact(mode):
    with pytest.warns(DataWarning, match=r"no standard error for x\[0\]:"):
        result = fastgd.minimize(
            lambda x: abs(x[0]) + x[0] ** 2 + np.cosh(2 * x[1]), [1.0, 1.0], errors="model"
        )
    assert result.covariance[0, 0] == np.inf
    assert result.covariance[1, 1] == pytest.approx(1 / 4, rel=1e-9)


def test_untraced_function_with_every_bound_active_does_not_warn():
    f = make_untraceable(lambda x: np.sum((x - 3) ** 2))
    with warnings.catch_warnings(action="error"):
        result = fastgd.minimize(f, [0.0, 0.5], bounds=[(-1, 1), (-1, 1)])
    assert result.x.tolist() == [1, 1]
