"""Results of `minimize` and the curve fits, verified against the user's real function."""

import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import fastgd
from fastgd import Batch, ConvergenceWarning, DivergenceError, curve_fit, curve_fit_many, minimize
from tests.support import make_untraceable

traced_and_untraced = pytest.mark.parametrize(
    "wrap", [lambda f: f, make_untraceable], ids=["traced", "untraced"]
)
MIXTURE_COUNTS = np.repeat([0, 1, 6], [60, 25, 15])
TARGET = np.array([1.35, 0.69, 0.27])


def create_nbinom_loss(counts):
    def compute_loss(v):
        return -stats.nbinom.logpmf(counts, np.exp(v[1]), 1 / (1 + np.exp(v[0] - v[1]))).sum()

    return compute_loss


def compute_mixture_loss(rates):
    first, second = (stats.poisson.pmf(MIXTURE_COUNTS, rate) for rate in rates)
    return -np.log(0.7 * first + 0.3 * second).sum()


@traced_and_untraced
@pytest.mark.parametrize("seed", [7, 1, 2, 3])
def test_a_search_does_not_end_in_rounding_error(seed, wrap):
    random = np.random.default_rng(seed)
    counts = random.poisson(3, 200) if seed == 7 else random.binomial(12, 0.25, 200)
    loss = create_nbinom_loss(counts)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = minimize(wrap(loss), [0, 0])
    poisson_limit = -stats.poisson.logpmf(counts, counts.mean()).sum()
    assert result.objective == loss(result.x) == pytest.approx(poisson_limit, abs=2e-3)
    assert math.exp(result.x[0]) == pytest.approx(counts.mean(), rel=1e-3)
    assert result.history.loss.min() > poisson_limit - 2e-3


@traced_and_untraced
@pytest.mark.parametrize(("seed", "trial_count"), [(1, 10), (1, 12), (2, 10), (3, 10), (4, 12)])
def test_a_beta_binomial_fit_converges_to_the_binomial_limit(seed, trial_count, wrap):
    counts = np.random.default_rng(seed).binomial(10, 0.3, 200)
    loss = wrap(lambda v: -stats.betabinom.logpmf(counts, trial_count, *np.exp(v)).sum())
    result = minimize(loss, [0, 0])
    limit = -stats.binom.logpmf(counts, trial_count, counts.mean() / trial_count).sum()
    assert (result.converged, result.objective) == (True, pytest.approx(limit, rel=1e-5))


def test_a_trace_that_cancels_to_the_same_constant_is_rejected():
    counts = np.random.default_rng(6).binomial(10, 0.3, 200)

    def loss(v):
        (a, b), gammaln = np.exp(v), special.gammaln
        numerator = gammaln(counts + a) + gammaln(12 - counts + b) - gammaln(12 + a + b)
        return -np.sum(numerator - gammaln(a) - gammaln(b) + gammaln(a + b))

    result, rate = minimize(loss, [0, 0]), counts.mean() / 12
    limit = -np.sum(counts * np.log(rate) + (12 - counts) * np.log(1 - rate))
    assert (result.converged, result.objective) == (True, pytest.approx(limit, rel=1e-5))


def test_cancellation_does_not_end_the_search_in_another_variable():
    counts = np.random.default_rng(1).binomial(10, 0.3, 200)

    def loss(v):
        return (v[2] - 100) ** 2 / 1e4 - stats.betabinom.logpmf(counts, 12, *np.exp(v[:2])).sum()

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = minimize(make_untraceable(loss), [0, 0, 0])
    limit = -stats.binom.logpmf(counts, 12, counts.mean() / 12).sum()
    assert result.objective == pytest.approx(limit, rel=1e-5)


@traced_and_untraced
def test_a_distant_plateau_is_not_cancellation(wrap):
    result = minimize(wrap(lambda v: 1 + np.maximum(500 - v, 0).sum()), [0, 3])
    assert (result.converged, result.objective) == (True, 1)


@pytest.mark.parametrize("seed", [0, 4])
def test_a_student_t_fit_converges_to_the_normal_limit(seed):
    sample = np.random.default_rng(seed).uniform(size=100)
    result = minimize(
        lambda v: -stats.t.logpdf(sample, np.exp(v[0]), v[1], np.exp(v[2])).sum(), [1, 0, 0]
    )
    limit = -stats.norm.logpdf(sample, sample.mean(), sample.std()).sum()
    assert (result.converged, result.objective) == (True, pytest.approx(limit, rel=1e-6))


def test_a_dispersion_converges_to_a_bound_at_which_the_function_is_nan():
    k = np.random.default_rng(0).binomial(10, 0.3, 200)

    def loss(v):
        size, odds = 1 / v[1], v[1] * v[0]
        coefficient = special.gammaln(k + size) - special.gammaln(size) - special.gammaln(k + 1)
        return -np.sum(coefficient + k * np.log(odds) - (k + size) * np.log(1 + odds))

    result = minimize(loss, [1, 1], bounds=(0, None))
    limit = -stats.poisson.logpmf(k, k.mean()).sum()
    assert (result.converged, result.objective) == (True, pytest.approx(limit, rel=1e-5))


@traced_and_untraced
def test_a_callback_may_change_a_value_that_the_function_reads(wrap):
    state = {"target": 0.0}
    loss = wrap(lambda v: (v[0] - state["target"]) ** 4)
    result = minimize(loss, [1.0], callback=lambda _: state.update(target=5.0))
    assert (result.converged, result.x[0]) == (True, pytest.approx(5, abs=1e-3))


def test_no_start_wins_by_rounding_error():
    counts = np.random.default_rng(7).poisson(3, 200)
    loss = create_nbinom_loss(counts)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = fastgd.maximize(lambda v: -loss(v), [0, 0], starts=6)
    assert [run.objective for run in result.runs] == pytest.approx([-380.35] * 6, abs=0.01)


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_a_wrong_traced_derivative_does_not_end_a_run(method):
    result = minimize(compute_mixture_loss, [3, 5], bounds=(0, 20), method=method)
    assert result.converged
    assert result.objective == compute_mixture_loss(result.x) == pytest.approx(130.47832)


def test_a_wrong_traced_derivative_ends_none_of_several_runs():
    result = minimize(compute_mixture_loss, [3, 5], bounds=(0, 20), starts=15)
    assert result.objective == min(run.objective for run in result.runs)
    for run in result.runs:
        polished = optimize.minimize(compute_mixture_loss, run.x, bounds=[(0, 20)] * 2)
        assert run.objective == pytest.approx(polished.fun, rel=1e-7)


def test_a_false_trace_is_detected_at_a_minimum_that_is_not_the_best():
    def loss(v):
        is_real_call = type(v) is np.ndarray
        return (v[0] ** 2 - 1) ** 2 + v[0] / 4 + is_real_call * np.maximum(v[0], 0) ** 3

    result = minimize(loss, starts=[-1.5, -0.5, 1.5, 2.0])
    assert not result.compiled
    assert [run.objective for run in result.runs] == [loss(run.x) for run in result.runs]


def test_a_wrong_traced_jacobian_does_not_end_a_fit():
    def model(k, height, rate):
        return height * stats.poisson.pmf(k, rate)

    k = np.arange(8.0)
    ydata = model(k, np.array([[50], [80], [20]]), 0.3)
    assert_allclose(curve_fit(model, k, ydata[0], [40, 0], bounds=(0, 99)).x, [50, 0.3])
    fits = curve_fit_many(model, k, ydata, [40, 0], bounds=(0, 99))
    assert fits.converged.all()
    assert_allclose(fits.x, [[50, 0.3], [80, 0.3], [20, 0.3]])


def test_a_large_curve_is_verified_at_its_worst_point():
    x = np.linspace(0, 1, 20_000)
    spike = np.arange(x.size) == 12_345
    xdata = np.array([x, spike])

    def model(data, slope):
        is_real_call = isinstance(slope, float)
        return slope * data[0] + is_real_call * 100 * data[1] * np.maximum(slope - 1, 0)

    y = 2 * x + 100 * spike
    result = curve_fit(model, xdata, y, [0.0])
    assert result.objective == pytest.approx(np.mean((model(xdata, *result.x) - y) ** 2) / 2)
    assert result.x == pytest.approx([2])


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_a_stopped_run_on_a_false_trace_is_no_worse_than_its_start(method):
    def loss(v):
        return (v[0] - 3) ** 2 + (type(v) is np.ndarray) * 100 * np.maximum(v[0] - 1, 0)

    result = minimize(loss, [0.0], method=method, callback=lambda state: state.x[0] > 2)
    assert result.status == "stopped"
    assert result.objective == loss(result.x) <= 9


@pytest.mark.parametrize("starts", [None, 12])
def test_one_minimum_costs_three_calls_of_the_real_function(starts):
    class CountingFunction:
        __slots__ = ("call_count",)  # The tracer does not copy it.

        def __call__(self, v):
            self.call_count += type(v) is np.ndarray
            return 1 + (1 - v[0]) ** 2 + 100 * (v[1] - v[0] ** 2) ** 2

    function = CountingFunction()
    function.call_count = 0
    assert minimize(function, [-1.2, 1], starts=starts).compiled
    assert function.call_count == 3


@traced_and_untraced
@pytest.mark.parametrize("height", [math.inf, math.nan, 1e10, 50.0])
@pytest.mark.parametrize("bounds", [(0, 1), None])
def test_an_oblique_discontinuity_is_not_convergence(bounds, height, wrap):
    def loss(v):
        return height if v.sum() > 1 else np.sum((v - TARGET) ** 2)

    with pytest.warns(ConvergenceWarning, match="blocked"):
        result = minimize(wrap(loss), [0.05] * 3, bounds=bounds)
    assert result.status == "budget"
    assert result.objective == loss(result.x) < loss(np.full(3, 0.05))
    assert result.steps < 2000


@traced_and_untraced
@pytest.mark.parametrize("height", [math.inf, 1e10])
def test_discontinuities_on_single_variables_act_as_bounds(height, wrap):
    def loss(v):
        return height if v[0] > 1 or v[1] > 0.5 else np.sum((v - TARGET) ** 2) + v[0] * v[2] / 5

    result = minimize(wrap(loss), [0.05] * 3)
    assert result.converged
    assert_allclose(result.x, [1, 0.5, 0.17], atol=1e-4)


@traced_and_untraced
@pytest.mark.parametrize("height", [math.inf, 1e10])
def test_a_discontinuity_in_a_curve_is_not_convergence(height, wrap):
    def model(x, a, b):
        return x * 0 + height if a + b > 1 else a * x + b

    x = np.linspace(1, 3, 20)
    with pytest.warns(ConvergenceWarning):
        assert not curve_fit(wrap(model), x, 2 * x + 1, [0.1, 0.1]).converged


@pytest.mark.parametrize(
    ("wrap", "bounds"),
    [(lambda f: f, (0, 1)), (lambda f: f, (0, None)), (make_untraceable, (0, 1))],
)
def test_a_kink_at_a_bound_is_not_unbounded(wrap, bounds):
    loss = wrap(lambda v: np.sum((v - [2, 1, 0.5, 1.8]) ** 2) + 100 * abs(v.sum() - 1))
    result = minimize(loss, [0.5] * 4, bounds=bounds)
    assert (result.converged, result.objective) == (True, pytest.approx(5.17, rel=1e-5))


def test_a_continuous_penalty_solves_the_constrained_problem():
    def loss(v):
        return np.sum((v - TARGET) ** 2) + 100 * max(v.sum() - 1, 0)

    result = minimize(loss, [0.05] * 3, bounds=(0, 1))
    assert result.converged
    assert_allclose(result.x, [0.83, 0.17, 0], atol=1e-4)


@traced_and_untraced
@pytest.mark.parametrize("height", [1, 1e40])
@pytest.mark.parametrize("method", ["auto", "batch"])
def test_a_start_at_a_minimum_of_zero_is_no_discontinuity(method, height, wrap):
    loss = wrap(lambda v: height * ((v[0] - 1) ** 2 + (v[0] + v[1] - 1.3) ** 4))
    assert minimize(loss, [1 + 2e-16, 0.3], method=method).converged


X = np.arange(6.0)
COLLAPSING = {
    "bounded": (lambda v: -stats.norm.logpdf([3, 3], *v).sum(), ([None, 0], [None, None])),
    "free": (lambda v: -stats.norm.logpdf([3, 3], *v).sum(), None),
    "zero mean": (lambda v: -stats.norm.logpdf([0, 0], *v).sum(), None),
    "logarithm": (lambda v: -stats.norm.logpdf([3, 3], v[0], np.exp(v[1])).sum(), None),
    "known mean": (lambda v: v[0] ** 2 - stats.norm.logpdf(3, 3, np.exp(v[1])), None),
    "variance": (lambda v: np.log(v[1] ** 2) + (v[0] - 0.1) ** 2 / v[1] ** 2, None),
    "exact line": (lambda v: -stats.norm.logpdf(X / 10 * 7, v[0] * X, v[1]).sum(), None),
    "correlation": (lambda v: np.log(1 - (v[1] / 2) ** 2) + v[0] ** 2, None),
}


@traced_and_untraced
@pytest.mark.parametrize("name", COLLAPSING)
def test_a_collapsed_scale_is_unbounded(name, wrap):
    loss, bounds = COLLAPSING[name]
    with pytest.warns(ConvergenceWarning, match="no finite optimum"):
        result = minimize(wrap(loss), [0.5, 1], bounds=bounds)
    assert result.status == "unbounded"
    with np.errstate(all="ignore"):
        assert result.objective == loss(result.x) < loss(np.array([0.5, 1]))


@traced_and_untraced
def test_a_descent_reports_a_collapse_too(wrap):
    loss, bounds = COLLAPSING["bounded"]
    with pytest.warns(ConvergenceWarning, match="collapses"):
        assert minimize(wrap(loss), [0, 1], bounds=bounds, method="batch").status == "unbounded"


@pytest.mark.parametrize(("center", "scale"), [(0, 1e-12), (3, 1e-9)])
def test_a_small_scale_is_not_a_collapse(center, scale):
    sample = np.random.default_rng(0).normal(center, scale, 50)
    result = minimize(lambda v: -stats.norm.logpdf(sample, *v).sum(), [0.5, 1])
    assert (result.converged, result.x[1] / sample.std()) == (True, pytest.approx(1, rel=1e-3))


def test_the_best_regular_run_wins():
    random = np.random.default_rng(0)
    sample = np.r_[random.normal(0, 1, 20), random.normal(4, 1, 10)].round(1)

    def loss(v):
        first, second = stats.norm.pdf(sample, v[0], v[1]), stats.norm.pdf(sample, v[2], v[3])
        return -np.log(v[4] * first + (1 - v[4]) * second).sum()

    bounds = [-5, 0, -5, 0, 0], [8, 3, 8, 3, 1]
    result = minimize(loss, [0, 1, 3, 1, 0.5], bounds=bounds, starts=40)
    assert (result.converged, result.objective) == (True, pytest.approx(54.6205815))
    lower_runs = [run for run in result.runs if run.objective < 54]
    assert {run.status for run in lower_runs} == {"unbounded"}


def test_the_advised_rate_converges_from_the_first_finite_start():
    options = {"f": lambda v: 50 * v[0] ** 2 - np.log(v[0]), "starts": [[-1.0], [2.0]]}
    with pytest.raises(DivergenceError, match="works here") as caught:
        minimize(**options, method=Batch(1.0))
    assert minimize(**options, method=Batch(caught.value.rate)).x == pytest.approx([0.1])


@pytest.mark.parametrize("function", [np.log, np.sqrt, lambda x: x + x**1.5])
def test_no_rate_is_advised_where_every_rate_diverges(function):
    with pytest.raises(DivergenceError, match="no lower rate") as caught:
        minimize(function, 1.0, method=Batch(0.3))
    assert caught.value.rate == 0
