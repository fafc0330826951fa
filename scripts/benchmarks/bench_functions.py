"""Benchmark `minimize` and `curve_fit`.

Usage: python -m scripts.benchmarks.bench_functions [section ...]

To include JAX 0.4.31, set FASTGD_OLD_JAX_PYTHON as scripts/setup_old_jax.sh describes.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
from scipy import optimize

import fastgd
from scripts.benchmarks.function_jax import make_value_and_gradient
from scripts.benchmarks.function_workloads import make_logistic_problem, make_softmax_problem
from scripts.benchmarks.peer_process import start_jax_processes
from scripts.benchmarks.timing import (
    SpeedupTable,
    format_duration,
    report_check,
    run_sections,
    run_timers,
    time_call,
    time_calls,
    time_in_new_processes,
)
from tests.fixtures import standard_functions as standard
from tests.fixtures.natural_functions import PROBLEMS

warnings.simplefilter("ignore")

LEARNING_RATE = 1e-5
FIXED_RATE_CASES = [
    (standard.rosenbrock, 2),
    (standard.himmelblau, 2),
    (standard.wood, 4),
    (standard.rosenbrock, 10),
    (standard.rastrigin, 10),
    (standard.styblinski, 30),
    (standard.raydan, 30),
    (standard.rosenbrock, 100),
    (standard.rastrigin, 100),
]
# Further cases, each with its own target speed-up.
FIXED_RATE_TARGETS = {(standard.rosenbrock, 3): 2, (standard.rosenbrock, 40): 1.5}
LARGE_LIKELIHOODS = {
    "logistic, 500,000 x 20": partial(make_logistic_problem, 500_000, 20),
    "softmax, 50,000 x 100 x 10": partial(make_softmax_problem, 50_000, 100, 10),
}
LIKELIHOOD_GAP = 1e-8  # Relative to the minimum.


def load_jax_timers(processes, builder_name, *args):
    """Return each JAX version's timer for the runner that `builder_name` builds."""
    timers = {}
    for peer, process in processes.items():
        builder_path = f"scripts.benchmarks.function_jax:{builder_name}"
        (timers[peer],) = process.load_timers(builder_path, *args).values()
    return timers


def compare_fixed_rate_steps(table, processes, label, problem, step_count, min_ratio=None):
    f, points, args = problem
    options = {"method": fastgd.Batch(LEARNING_RATE), "tol": None, "max_steps": step_count}
    fastgd_call = partial(fastgd.minimize, f, starts=np.atleast_2d(points), args=args, **options)
    timers = load_jax_timers(
        processes, "build_fixed_rate_runners", *problem, LEARNING_RATE, step_count
    )
    times, results = run_timers({"fastgd": partial(time_call, fastgd_call), **timers})
    for peer in processes:
        np.testing.assert_allclose(
            results["fastgd"].runs[-1].x, np.atleast_2d(results[peer])[-1], atol=1e-8
        )
    fastest_peer = min(processes, key=times.get)
    table.add_row(
        label,
        f"{step_count:,}",
        *(format_duration(times[peer]) for peer in processes),
        fastgd_seconds=times["fastgd"],
        peer_seconds=times[fastest_peer],
        peer_name=fastest_peer,
        min_ratio=min_ratio,
    )


def benchmark_steps():
    with ExitStack() as exit_stack:
        processes = start_jax_processes(exit_stack)
        table = SpeedupTable(
            "Fixed-rate steps against JAX's compiled loop",
            "function",
            "steps",
            *processes,
            min_ratio=1.2,
            min_mean_ratio=1.5,
        )
        compare = partial(compare_fixed_rate_steps, table, processes)
        for f, dimension in [*FIXED_RATE_TARGETS, *FIXED_RATE_CASES]:
            problem = f, np.linspace(0.1, 0.4, dimension), ()
            min_ratio = FIXED_RATE_TARGETS.get((f, dimension))
            compare(f"{f.__name__}, {dimension}", problem, 10**6, min_ratio)
        compare("logistic, 150 x 5", make_logistic_problem(150, 5), 200_000, min_ratio=1.5)
    table.print_summary()


def benchmark_starts():
    with ExitStack() as exit_stack:
        processes = start_jax_processes(exit_stack)
        table = SpeedupTable(
            "1,000 starts against JAX's vmap of that loop",
            "function",
            "steps",
            *processes,
            min_ratio=4,
        )
        for f, dimension in FIXED_RATE_CASES[:6]:
            points = np.random.default_rng(0).uniform(0.1, 0.4, (1000, dimension))
            label = f"{f.__name__}, {dimension}"
            compare_fixed_rate_steps(table, processes, label, (f, points, ()), 10_000)


def compare_likelihood(table, processes, label, problem):
    f, start, args = problem
    timers = load_jax_timers(processes, "build_lbfgs_runners", *problem, LIKELIHOOD_GAP)
    for thread_count in 1, 2:
        fastgd_call = partial(fastgd.minimize, f, start, args=args, threads=thread_count)
        timers[thread_count] = partial(time_call, fastgd_call)
    times, results = run_timers(timers)
    fastest_peer = min(processes, key=times.get)
    for thread_count in 1, 2:
        assert results[thread_count].objective <= results[fastest_peer] * (1 + LIKELIHOOD_GAP)
    table.add_row(
        label,
        *(format_duration(times[key]) for key in (*processes, 1)),
        f"{times[1] / times[2]:.1f}x",
        fastgd_seconds=times[2],
        peer_seconds=times[fastest_peer],
        peer_name=fastest_peer,
    )


def benchmark_likelihoods():
    with ExitStack() as exit_stack:
        processes = start_jax_processes(exit_stack)
        table = SpeedupTable(
            "Large likelihoods, with threads=2, against L-BFGS-B with a JAX gradient",
            "function",
            *processes,
            "threads=1",
            "parallel speed-up",
            min_ratio=1,
        )
        for label, make_problem in LARGE_LIKELIHOODS.items():
            compare_likelihood(table, processes, label, make_problem())


def benchmark_solve():
    table = SpeedupTable(
        "Solving to 1e-8 against scipy.optimize.minimize", "function", min_ratio=10
    )
    for name, (f, start, minimum) in standard.STANDARD_PROBLEMS.items():
        value_and_gradient, peers = make_value_and_gradient(f), {}
        for method in "BFGS", "L-BFGS-B", "CG", "Newton-CG", "TNC", "SLSQP":
            for tol in 10.0 ** -np.arange(2, 15):
                peer = partial(
                    optimize.minimize, value_and_gradient, start, jac=True, method=method, tol=tol
                )
                if peer().fun - minimum <= 1e-8 * max(abs(minimum), 1):
                    peers[method] = peer
                    break
        times, results = time_calls({"ours": partial(fastgd.minimize, f, start), **peers}, rounds=2)
        assert results["ours"].objective - minimum <= 1e-8 * max(abs(minimum), 1)
        fastest_peer = min(peers, key=times.get)
        table.add_row(
            name,
            fastgd_seconds=times["ours"],
            peer_seconds=times[fastest_peer],
            peer_name=fastest_peer,
        )


CURVES = {
    "decay": (lambda x, a, k, c: a * np.exp(-k * x) + c, [3, 0.7, 1], [1, 1, 0]),
    "peak": (
        lambda x, a, m, s, c: a * np.exp(-0.5 * ((x - m) / s) ** 2) + c,
        [3, 2, 0.6, 1],
        [2, 2.4, 1, 0],
    ),
    "saturation": (lambda x, top, half: top * x / (half + x), [4, 0.8], [1, 1]),
}


def benchmark_curves():
    table = SpeedupTable(
        "curve_fit against SciPy's", "model", "points", min_ratio=2, min_mean_ratio=5
    )
    for name, (f, true_parameters, p0) in CURVES.items():
        for point_count in 50, 1000, 20_000, 200_000:
            x = np.linspace(0.05, 5, point_count)
            y = f(x, *true_parameters) + np.random.default_rng(0).normal(0, 0.1, point_count)
            fits = {"ours": fastgd.curve_fit, "SciPy": optimize.curve_fit}
            times, results = time_calls(
                {key: partial(fit, f, x, y, p0) for key, fit in fits.items()}
            )
            np.testing.assert_allclose(results["ours"].x, results["SciPy"][0], rtol=1e-4)
            table.add_row(
                name, f"{point_count:,}", fastgd_seconds=times["ours"], peer_seconds=times["SciPy"]
            )
    table.print_summary()


def compare_with_scipy(table, name, problem):
    times, results = time_calls(
        {"ours": problem.solve_with_fastgd, "SciPy": problem.solve_with_scipy}, rounds=2
    )
    scipy_objective = problem.compute_objective(results["SciPy"])
    assert results["ours"].objective <= scipy_objective + 1e-7 * abs(scipy_objective), name
    table.add_row(name.replace("_", " "), fastgd_seconds=times["ours"], peer_seconds=times["SciPy"])


def benchmark_natural():
    table, first_call_times = (
        SpeedupTable("Functions as people write them", "function", min_ratio=1, min_mean_ratio=4),
        [],
    )
    fastgd.minimize(np.cosh, 1)  # Load the kernels before timing.
    for name, make_problem in PROBLEMS.items():
        problem, start_time = make_problem(), time.perf_counter()
        assert problem.solve_with_fastgd().compiled
        first_call_times.append(time.perf_counter() - start_time)
        compare_with_scipy(table, name, problem)
    table.print_summary()
    median = format_duration(statistics.median(first_call_times))
    report_check(
        f"First calls: {median} at the median, {format_duration(max(first_call_times))} at most",
        max(first_call_times) < 3,
    )


def benchmark_untraced():
    table = SpeedupTable(
        "The same functions, with tracing disabled", "function", min_ratio=0.5, min_mean_ratio=0.5
    )
    with mock.patch("fastgd.compiler.frontend.tracing.record_call", side_effect=TypeError):
        for name, make_problem in PROBLEMS.items():
            compare_with_scipy(table, name, make_problem())
    table.print_summary()


def benchmark_many():
    table = SpeedupTable(
        "10,000 spectra against a loop over SciPy's", "model", "points", min_ratio=20
    )
    rng = np.random.default_rng(0)
    for name, (f, true_parameters, p0) in CURVES.items():
        for point_count in 50, 500:
            x = np.linspace(0.05, 5, point_count)
            row_parameters = true_parameters * rng.uniform(0.8, 1.2, (10_000, len(true_parameters)))
            y = f(x, *row_parameters.T[:, :, None]) + rng.normal(0, 0.1, (10_000, point_count))

            def fit_each_row(f=f, x=x, y=y, p0=p0):
                return [optimize.curve_fit(f, x, row, p0)[0] for row in y]

            fastgd_call = partial(fastgd.curve_fit_many, f, x, y, p0)
            times, results = time_calls({"ours": fastgd_call, "SciPy": fit_each_row}, rounds=2)
            scipy_objective = (
                np.mean((f(x, *np.array(results["SciPy"]).T[:, :, None]) - y) ** 2, 1) / 2
            )
            assert np.mean(results["ours"].objective <= scipy_objective * (1 + 1e-7)) > 0.999
            table.add_row(
                name, point_count, fastgd_seconds=times["ours"], peer_seconds=times["SciPy"]
            )


def benchmark_shapes():
    peak_rss = []
    for length in range(100, 2400):
        fastgd.minimize(lambda p, y: np.sum((y - p[0]) ** 2), [0.0], args=np.arange(1.0 * length))
        peak_rss.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    growth = (peak_rss[-1] - peak_rss[299]) / 2000
    report_check(
        f"\nThe process grows by {growth:.1f} kB for each of 2,000 new shapes", growth < 10
    )


def benchmark_own_loss():
    table = SpeedupTable(
        "A user-defined loss against the built-in one", "loss", "method", min_ratio=1 / 1.3
    )
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200_000, 50))
    z = X @ rng.standard_normal(50) / 7 + rng.standard_normal(len(X))
    losses = {
        "squared": (lambda z, y: 0.5 * (z - y) ** 2, z),
        "logistic": (lambda z, y: np.logaddexp(0, -y * z), np.sign(z)),
        "poisson": (lambda z, y: np.exp(z) - y * z, rng.poisson(np.exp(z / 2)) * 1.0),
    }
    for name, (loss, y) in losses.items():
        for method in "auto", fastgd.MiniBatch(32, 1e-3), fastgd.SGD(1e-4):
            options = {} if method == "auto" else {"tol": None, "max_epochs": 10}
            fit = partial(fastgd.fit, X, y, l2=1e-4, method=method, **options)
            times, results = time_calls(
                {"own": partial(fit, loss=loss), "built-in": partial(fit, loss=name)}
            )
            assert abs(results["own"].objective / results["built-in"].objective - 1) < 1e-8
            table.add_row(
                name,
                results["own"].method,
                fastgd_seconds=times["own"],
                peer_seconds=times["built-in"],
            )


FIRST_CALL_TEMPLATE = """
import time, numpy as np, fastgd
x, start = np.arange(1.0, 51), time.perf_counter()
fastgd.{}
print(time.perf_counter() - start)
"""


def benchmark_first_call():
    print("\n### The first call on a new function, in a new process\n")
    for label, call in {
        "minimize": "minimize(lambda v: np.cosh(v[0] - 1) + (v[1] - v[0])**2, [0, 0])",
        "a million fixed-rate steps": "minimize(lambda v: v @ v, [1, 2], "
        "method=fastgd.Batch(1e-6), tol=None, max_steps=10**6)",
        "curve_fit": "curve_fit(lambda x, a, b: a * np.log(x) + b, x, np.sqrt(x), [1, 0])",
    }.items():
        seconds = min(time_in_new_processes(FIRST_CALL_TEMPLATE.format(call))[0] for _ in range(2))
        report_check(f"- {label}: {format_duration(seconds)}", seconds < 3)


if __name__ == "__main__":
    sections = (
        benchmark_steps,
        benchmark_starts,
        benchmark_likelihoods,
        benchmark_solve,
        benchmark_curves,
        benchmark_natural,
        benchmark_untraced,
        benchmark_many,
        benchmark_shapes,
        benchmark_own_loss,
        benchmark_first_call,
    )
    # First-call times must not benefit from the compiled user code of a previous run.
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["FASTGD_CACHE_DIR"] = cache_directory
        run_sections(sections, sys.argv[1:])
