"""Benchmark `minimize` with constraints against SciPy's SLSQP, with a warm compile cache.

Usage: python -m scripts.benchmarks.bench_constraints [section ...]

Both get the same functions, and SLSQP also a portfolio's gradient. It runs at the loosest of
`TOLERANCES` that reaches the optimum to 1e-6, and is timed only where there is one.
"""

import sys
import warnings
from functools import partial

import fastgd
from scripts.benchmarks.timing import SpeedupTable, report_check, run_sections, time_calls
from tests.fixtures import constrained_models as models
from tests.fixtures.hock_schittkowski import PROBLEMS

warnings.simplefilter("ignore")

TOLERANCES = 1e-4, 1e-6, 1e-8, 1e-10, 1e-12


def tune_slsqp(options, is_solved):
    """Return the fastest call of SLSQP whose result `is_solved`, or None."""
    calls = (partial(models.solve_by_slsqp, **options, ftol=ftol) for ftol in TOLERANCES)
    return next((call for call in calls if is_solved(call())), None)


def add_timing_row(table, name, solve, solve_by_peer):
    seconds, results = time_calls({"fastgd": solve, "peer": solve_by_peer}, pause=0)
    table.add_row(
        name,
        f"{results['fastgd'].objective:.9g}",
        f"{results['peer'].fun:.9g}",
        fastgd_seconds=seconds["fastgd"],
        peer_seconds=seconds["peer"],
    )


def make_table(title):
    columns = "problem", "objective", "SLSQP's"
    return SpeedupTable(title, *columns, min_ratio=0.1, min_mean_ratio=2)


def benchmark_hock_schittkowski():
    table, solved, peer_solved = make_table("Hock-Schittkowski problems"), set(), set()
    for number, problem in PROBLEMS.items():
        solve = partial(fastgd.minimize, **problem.options)
        if (result := solve()).converged and problem.is_solved_at(result.x):
            solved.add(number)
        solve_by_peer = tune_slsqp(problem.options, lambda peer, p=problem: p.is_solved_at(peer.x))
        if solve_by_peer:
            peer_solved.add(number)
            add_timing_row(table, number, solve, solve_by_peer)
    table.print_summary()
    report_check(
        f"Of {len(PROBLEMS)}, fastgd misses {sorted(PROBLEMS.keys() - solved)}, "
        f"and SLSQP {sorted(PROBLEMS.keys() - peer_solved)}.",
        len(solved) >= len(peer_solved),
    )


def benchmark_models():
    table = make_table("Models")
    cases = {
        "mixture, 2,000 x 6": models.make_mixture(),
        "mixture, 50,000 x 12": models.make_mixture(50_000, 12),
        "GARCH, 2,000 returns": models.make_garch(2000),
        **{f"portfolio, {count} assets": models.make_portfolio(count) for count in (20, 100, 300)},
    }
    for name, options in cases.items():
        solve = partial(fastgd.minimize, **options | {"grad": None})
        result = solve()
        solve_by_peer = tune_slsqp(
            options, lambda peer, best=result: abs(peer.fun / best.objective - 1) <= 1e-6
        )
        if result.converged and solve_by_peer:
            add_timing_row(table, name, solve, solve_by_peer)
        else:
            report_check(f"{name}: {result.status}, but SLSQP gives another objective.", False)
    table.print_summary()


if __name__ == "__main__":
    run_sections([benchmark_hock_schittkowski, benchmark_models], sys.argv[1:])
