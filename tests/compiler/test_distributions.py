"""Every traced method of every distribution matches SciPy, in value and in two derivatives."""

import itertools
import math

import numpy as np
import pytest
from numpy.polynomial import Polynomial
from numpy.testing import assert_allclose
from scipy import special, stats

import fastgd
from fastgd import reference
from fastgd.compiler.frontend.library.distributions import list_traced_methods
from fastgd.compiler.frontend.library.families import FAMILIES
from tests.compiler.pointwise import assert_close_at, evaluate_pointwise, make_grid
from tests.support import trace_function

INF, NAN = math.inf, math.nan
POINTS = [-INF, -30, -2, -0.5, 0, 2**-20, 0.25, 0.5, 1, 2, 2.5, 5, 6, 30, INF, NAN]
PROBABILITIES = [-0.5, 0, 2**-40, 0.125, 0.5, 0.75, 1 - 2**-20, 1, 2, NAN]
# The values of each shape parameter, valid or not. Derivatives are compared at the first.
POSITIVE = [1.75, 0.5, 1, 2, 40, 0, -1, NAN]
SIGNED = [0.125, 0, 2**-30, -0.5, 0.5, 1, -1, 2, -2, NAN]
PROBABILITY = [0.375, 2**-20, 0, 1, -0.5, 1.5, NAN]
COUNT = [5, 1, 0, 2.5, -1, NAN]
SHAPES = {
    "t": [[*POSITIVE, 1e9, INF]],
    # SciPy's formulas cancel at a large exponent.
    "fisk": [[x for x in POSITIVE if x != 40]],
    "skewnorm": [SIGNED],
    "genextreme": [SIGNED],
    "genpareto": [SIGNED],
    "truncnorm": [[-1, -INF, 0.25, 5, NAN], [3, INF, 0.25, 6]],
    "bernoulli": [PROBABILITY],
    "geom": [PROBABILITY],
    "logser": [PROBABILITY],
    "binom": [COUNT, PROBABILITY],
    "nbinom": [POSITIVE, PROBABILITY],
    "betabinom": [COUNT, POSITIVE, [2.5, 1, 0]],
    "betanbinom": [COUNT, POSITIVE, [2.5, 1, 0]],
}
CASES = [
    (name, method) for name in FAMILIES for method in list_traced_methods(getattr(stats, name))
]


def get_shape_axes(name):
    return SHAPES.get(name, [POSITIVE] * getattr(stats, name).numargs)


def make_method(name, method):
    return lambda *arguments: getattr(getattr(stats, name), method)(*arguments)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "method"), CASES)
def test_values_match_scipy(name, method):
    function, distribution = make_method(name, method), getattr(stats, name)
    points = make_grid(PROBABILITIES if method in ("ppf", "isf") else POINTS, *get_shape_axes(name))
    expected = function(*points)
    if (name, method) == ("burr12", "logcdf"):  # SciPy's cancels in the lower tail.
        expected = np.where(expected < -1, np.log(distribution.cdf(*points)), expected)
    # SciPy's own formulas give NaN at some infinite arguments, where any limit is acceptable.
    is_valid = ~np.isnan(distribution.support(*points[1:])[0])
    expected[~is_valid] = NAN  # SciPy's discrete logcdf omits this above the support.
    is_compared = ~(is_valid & np.isinf(points[0]) & np.isnan(expected))
    for dtype, rtol, min_log in (np.float64, 1e-11, -700), (np.float32, 3e-4, -80):
        actual = evaluate_pointwise(function, points, dtype, order=1).value
        is_checked, tolerance = is_compared.copy(), rtol * abs(expected) + math.exp(min_log)
        if method.startswith("log"):
            # Either side may take the logarithm of a probability that underflows.
            is_checked &= ~(
                (actual < min_log) & (expected < min_log) & (np.isinf(actual) | np.isinf(expected))
            )
        if method not in ("cdf", "sf", "pdf", "pmf"):
            tolerance += 0.01 * rtol
        is_checked &= ~(np.isfinite(expected) & (abs(expected) > np.finfo(dtype).max))
        assert_close_at(*(x[..., is_checked] for x in (points, actual, expected, tolerance)))


@pytest.mark.parametrize(("name", "method"), CASES)
def test_derivatives_match_differences_of_scipy(name, method):
    function, is_discrete = make_method(name, method), hasattr(getattr(stats, name), "pmf")
    x = [0.25, 0.4375, 0.625] if method in ("ppf", "isf") else [0.75, 1, 1.25]
    if name == "pareto" and method not in ("ppf", "isf"):
        x = [2, 3]
    if is_discrete:
        x = [0] if name == "bernoulli" else [1, 3]
    axes = [axis[:1] for axis in get_shape_axes(name)] + ([] if is_discrete else [[0.125], [1.5]])
    points = make_grid(x, *axes)
    first_index = is_discrete + (name in ("binom", "betabinom", "betanbinom"))
    # One call to SciPy evaluates the whole stencil.
    indices, weights = range(first_index, len(points)), np.array([-1, 9, -45, 0, 45, -9, 1]) / 60
    step, offsets = 2e-3, np.arange(-3, 4)
    actual = {
        dtype: evaluate_pointwise(function, points, dtype) for dtype in (np.float64, np.float32)
    }
    for i, j in itertools.combinations_with_replacement(indices, 2):
        stencil = points[:, :, None, None] + np.zeros((7, 7))
        stencil[i] += step * offsets[:, None]
        stencil[j] += step * offsets
        first = weights @ function(*stencil) / step
        second = first @ weights / step
        assert_allclose(actual[np.float64].first[i], first[:, 3], rtol=1e-8, atol=1e-9)
        assert_allclose(actual[np.float32].first[i], first[:, 3], rtol=1e-4, atol=3e-5)
        for result in actual[np.float64].second[[i, j], [j, i]]:
            assert_allclose(result, second, rtol=1e-6, atol=1e-7)
        assert_allclose(actual[np.float32].second[i, j], second, rtol=5e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "method"), [case for case in CASES if case[1] in ("cdf", "sf", "logcdf", "logsf")]
)
def test_infinite_censoring_bounds_have_zero_derivatives(name, method):
    bounds = {"logcdf": [INF], "logsf": [-INF]}.get(method, [-INF, INF])
    axes = [axis[:1] for axis in get_shape_axes(name)]
    location_axes = [] if hasattr(getattr(stats, name), "pmf") else [[0.125], [1.5]]
    points = make_grid(bounds, *axes, *location_axes)
    result = evaluate_pointwise(make_method(name, method), points)
    assert_allclose(result.first[1:], 0, atol=1e-12)
    assert_allclose(result.second[1:, 1:], 0, atol=1e-9)


P = Polynomial([0, 1])
EXP = Polynomial([1, -1, 1 / 2])  # exp(-p), to the second order.
# Functions of p, with polynomials that have the same two derivatives at a root of a factor.
ROOT_CASES = {
    "binom": (lambda p: stats.binom.pmf(1, 5, p), 5 * P * (1 - P) ** 4, [0, 1]),
    "binom squared": (lambda p: stats.binom.pmf(2, 3, p), 3 * P**2 * (1 - P), [0, 1]),
    "binom zero": (lambda p: stats.binom.pmf(0, 2, p), (1 - P) ** 2, [0, 1]),
    "binom cdf": (lambda p: stats.binom.cdf(0, 2, p), (1 - P) ** 2, [0, 1]),
    "bernoulli": (lambda p: stats.bernoulli.pmf(1, p), P, [0, 1]),
    "geom": (lambda p: stats.geom.pmf(2, p), P * (1 - P), [1]),
    "nbinom": (lambda p: stats.nbinom.pmf(1, 2, p), 2 * P**2 * (1 - P), [1]),
    "poisson": (lambda p: stats.poisson.pmf(1, p), P * EXP, [0]),
    "poisson cdf": (lambda p: stats.poisson.cdf(1, p), (1 + P) * EXP, [0]),
    "gamma": (lambda x: stats.gamma.pdf(x, 2), P * EXP, [0]),
    "beta": (lambda x: stats.beta.pdf(x, 2, 3), 12 * P * (1 - P) ** 2, [0, 1]),
    "weibull": (lambda x: stats.weibull_min.pdf(x, 2), 2 * P, [0]),
    "rayleigh": (lambda x: stats.rayleigh.pdf(x), P, [0]),
    "multinomial": (
        lambda p: stats.multinomial.pmf([1, 2], 3, np.stack([p, 1 - p], 1)),
        3 * P * (1 - P) ** 2,
        [0, 1],
    ),
    "dirichlet": (lambda p: stats.dirichlet.pdf(p[None], [2, 3]), 12 * P * (1 - P) ** 2, [0, 1]),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ROOT_CASES)
def test_derivatives_at_roots(name, dtype):
    function, polynomial, points = ROOT_CASES[name]
    for order, actual in enumerate(evaluate_pointwise(function, [points], dtype)):
        assert_allclose(actual.ravel(), polynomial.deriv(order)(points), rtol=1e-5, atol=1e-6)


def test_the_poisson_limit_of_nbinom_does_not_cancel():
    n = np.array([1e10, 1e13])
    result = evaluate_pointwise(lambda n: stats.nbinom.logpmf(3, n, 0.5), [n], order=1)
    assert_allclose(result.first[0] + math.log(2), 3 / n, rtol=1e-2)
    result = evaluate_pointwise(lambda a: stats.betabinom.logpmf(3, 10, a, 3 * a), [n], order=1)
    assert_allclose(result.value, stats.binom.logpmf(3, 10, 0.25), rtol=1e-9)


COVARIANCE = np.array([[2, 0.5], [0.5, 1]])
SAMPLES = np.random.default_rng(0).normal(size=(3, 4, 2))
CALLS = {
    "frozen": lambda v: stats.gamma(v[0], scale=v[1]).logsf(x=[1, 2]),
    "keywords": lambda v: stats.t.cdf(scale=v[1], df=v[0], x=0.3, loc=-1),
    "frozen quantile": lambda v: stats.norm(v[0], v[1]).isf(q=[0.1, 0.7]),
    "shifted counts": lambda v: stats.poisson.pmf([0, 1, 2.5, 4], v[0], loc=1),
    "fractional counts": lambda v: stats.nbinom.cdf([-0.5, 2.5], v[0], v[1]),
    "negative scale": lambda v: np.isnan(stats.norm.ppf(0.3, v[0], -v[1])) * v[0],
    "nnlf": lambda v: stats.gamma.nnlf((v[0], 0, v[1]), [1, 2]),
    "invalid nnlf": lambda v: np.minimum(stats.norm.nnlf((v[0], -v[1]), [1, 2]), 9),
    "batched normal": lambda v: stats.multivariate_normal.logpdf(SAMPLES, v, COVARIANCE)[1],
    "diagonal normal": lambda v: stats.multivariate_normal([0, 1], cov=v).pdf(SAMPLES[0]),
    "scalar normal": lambda v: stats.multivariate_normal.logpdf([0.1, 2], cov=v[0]),
    "multinomial": lambda v: stats.multinomial.pmf(
        [[1, 2], [1, 1], [-1, 4]], 3, special.softmax(v)
    ),
    "dirichlet": lambda v: stats.dirichlet.logpdf([[0.2, 0.6]], v),
}


@pytest.mark.parametrize("name", CALLS)
def test_calling_conventions(name):
    def compute_total(v):
        return np.sum(CALLS[name](v))

    x = np.array([1.5, 0.4])
    value, gradient = trace_function(compute_total, x, interpreted=True).evaluate(x)
    assert value == pytest.approx(compute_total(x), rel=1e-12)
    assert_allclose(gradient, reference.numerical_gradient(compute_total, x), atol=1e-6)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda v: stats.norm(v[0]).moment(1) ** 2, "norm.moment"),
        (lambda v: stats.gamma.ppf(0.3, 2, v[0]) ** 2, "gamma.ppf"),
        (lambda v: -stats.multivariate_normal.logpdf(0, v[0], 1, True), "allow_singular=True"),
    ],
)
def test_untraced_methods_fall_back_to_python(f, reason):
    result = fastgd.minimize(f, [1.0])
    assert (result.converged, result.compiled) == (True, False)
    assert reason in result.message
