"""Constrained problems with known answers: Hock-Schittkowski, linear programs and models."""

import numpy as np
import pytest
from scipy import optimize

import fastgd
from fastgd import costs
from tests.fixtures import constrained_models as models
from tests.fixtures.hock_schittkowski import PROBLEMS
from tests.support import make_untraceable

# From the published start, SLSQP also ends at a local minimum of these.
LOCAL_MINIMA = {16: 23.14466094, 20: 40.19872981, 55: 20 / 3}
# Starts from which SLSQP solves the problems that it otherwise misses.
SLSQP_STARTS = {
    16: [0.4, 0.2],
    20: [0.5, 0.86],
    33: [0, 1.4, 1.4],
    47: [0.7, 0.7, 1.2, 1.7, 1.5],
    55: [0, 4 / 3, 5 / 3, 1, 2 / 3, 1 / 3],
    61: [5, -2, 3],
}


@pytest.fixture(autouse=True)
def interpret_functions(monkeypatch):
    """Compiling each of these many functions would take longer than all the searches."""
    monkeypatch.setattr(costs, "MAX_COMPILE_COST", 1)


def assert_solves(number, result):
    problem = PROBLEMS[number]
    assert result.converged
    assert result.objective == problem.f(result.x)
    assert problem.measure_violation(result.x) < (
        1e-6 if number == 106 else 1e-7
    )  # Its terms are 1e6.
    # Problem 13 ends in a cusp, where a violation of 1e-11 lowers f by 4e-4.
    tolerance = 1e-3 if number == 13 else 1e-6
    expected = LOCAL_MINIMA.get(number, problem.optimum)
    assert result.objective == pytest.approx(expected, rel=tolerance, abs=1e-8)


@pytest.mark.parametrize("number", PROBLEMS)
def test_solves_hock_schittkowski_problem(number):
    result = fastgd.minimize(**PROBLEMS[number].options)
    assert result.compiled
    assert_solves(number, result)


@pytest.mark.parametrize("number", PROBLEMS)
def test_slsqp_confirms_the_listed_optimum(number):
    problem = PROBLEMS[number]
    options = problem.options | {"x0": SLSQP_STARTS.get(number, problem.x0)}
    peers = (models.solve_by_slsqp(**options, ftol=ftol) for ftol in (1e-9, 1e-7, 1e-11))
    peer = next(peer for peer in peers if problem.is_solved_at(peer.x))
    assert peer.fun == pytest.approx(problem.optimum, rel=1e-2 if number == 13 else 1e-5, abs=1e-6)


@pytest.mark.parametrize("number", LOCAL_MINIMA)
def test_starts_find_the_global_minimum(number):
    assert PROBLEMS[number].is_solved_at(fastgd.minimize(**PROBLEMS[number].options, starts=8).x)


@pytest.mark.parametrize("number", [7, 15, 26, 33, 47, 61, 62, 71, 74, 100, 106])
def test_solves_hock_schittkowski_problem_by_differences(number):
    options = PROBLEMS[number].options
    options["f"] = make_untraceable(options["f"])
    for constraint in options["constraints"]:
        constraint["fun"] = make_untraceable(constraint["fun"])
    result = fastgd.minimize(**options)
    assert not result.compiled
    assert_solves(number, result)


@pytest.mark.parametrize("seed", range(40))
def test_degenerate_linear_program_has_the_status_and_optimum_of_highs(seed):
    rng = np.random.default_rng(seed)
    row_count, upper_bound = rng.integers(2, 20), np.inf if seed % 3 == 0 else 5
    matrix, cost = rng.integers(-2, 3, (row_count, 8)), rng.integers(-3, 4, 8)
    upper = matrix @ rng.integers(0, 3, 8) + rng.integers(0, 2, row_count)
    lower = np.where(rng.random(row_count) < 0.2, upper, -np.inf)
    expected = optimize.milp(
        cost,
        constraints=optimize.LinearConstraint(matrix, lower, upper),
        bounds=optimize.Bounds(0, upper_bound),
        options={"presolve": False},
    )
    scales = 10.0 ** rng.integers(-4, 5, row_count)
    scaled = optimize.LinearConstraint(matrix * scales[:, None], lower * scales, upper * scales)

    def solve():
        x0, bounds = rng.normal(size=8), (0, upper_bound)
        return fastgd.minimize(lambda x: cost @ x, x0, bounds=bounds, constraints=scaled)

    if expected.success:
        result = solve()
        assert result.converged
        assert result.objective == pytest.approx(expected.fun, abs=1e-7)
    else:
        with pytest.warns(fastgd.ConvergenceWarning):
            assert solve().status == {2: "infeasible", 3: "unbounded"}[expected.status]


@pytest.mark.parametrize(
    "options",
    [models.make_mixture(), models.make_garch(), models.make_portfolio(80)],
    ids=["mixture", "garch", "portfolio"],
)
def test_model_matches_slsqp(options):
    result, peer = fastgd.minimize(**options), models.solve_by_slsqp(**options)
    assert result.converged
    assert result.compiled
    assert result.objective == pytest.approx(peer.fun, rel=1e-8)
    np.testing.assert_allclose(result.x, peer.x, atol=1e-4)


def test_garch_persistence_ends_on_its_limit():
    assert fastgd.minimize(**models.make_garch()).x[1:].sum() == pytest.approx(0.999, abs=1e-12)
