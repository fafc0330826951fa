"""Benchmark `compile_gradient` and `kernels.minimize`.

Usage: python -m scripts.benchmarks.bench_numba [section ...]

To include JAX 0.4.31, set FASTGD_OLD_JAX_PYTHON as scripts/setup_old_jax.sh describes.
"""

import sys
from contextlib import ExitStack
from functools import partial

import numba
import numpy as np
from scipy import optimize
from scipy.special import expit

import fastgd
from fastgd import kernels
from scripts.benchmarks.peer_process import start_jax_processes
from scripts.benchmarks.posteriors import POSTERIORS, logistic_regression, make_classes
from scripts.benchmarks.timing import (
    SpeedupTable,
    report_check,
    run_sections,
    run_timers,
    time_call,
    time_calls,
)

STEP_COUNT, STEP_SIZE = 100_000, 0.005
COMPARED_STEP_COUNT = 200  # Longer trajectories are chaotic, and amplify rounding error.
CALL_COUNT, PROBLEM_COUNT = 1000, 10_000


@numba.njit
def integrate(value_and_gradient, position, momentum, args, step_count):
    """Take leapfrog steps, with the momentum half a step behind."""
    position, momentum = position.copy(), momentum.copy()
    for _ in range(step_count):
        _, gradient = value_and_gradient(position, *args)
        for j in range(position.size):
            momentum[j] -= STEP_SIZE * gradient[j]
            position[j] += STEP_SIZE * momentum[j]
    return position


def benchmark_leapfrog():
    with ExitStack() as exit_stack:
        processes = start_jax_processes(exit_stack)
        title = f"{STEP_COUNT:,} leapfrog steps in @njit"
        table = SpeedupTable(title, "posterior", "variables", min_ratio=1.2, min_mean_ratio=2)
        for name, make_posterior in POSTERIORS.items():
            f, size, args = make_posterior(rng := np.random.default_rng(0))
            state = np.zeros(size), rng.normal(size=size)
            function = fastgd.compile_gradient(f, state[0], args=args)
            timers = {"fastgd": partial(time_call, integrate, function, *state, args)}
            for peer, process in processes.items():
                builder = "scripts.benchmarks.leapfrog_jax:build_leapfrog_runners"
                variants = process.load_timers(builder, f, *state, args, STEP_SIZE)
                timers |= {f"{peer}, data as {variant}": t for variant, t in variants.items()}
            _, positions = run_timers(timers, COMPARED_STEP_COUNT, rounds=1)
            for position in positions.values():
                np.testing.assert_allclose(positions["fastgd"], position, atol=1e-8)
            times, _ = run_timers(timers, STEP_COUNT, rounds=2)
            seconds, peer = times.pop("fastgd"), min(times, key=times.get)
            table.add_row(
                name, size, fastgd_seconds=seconds, peer_seconds=times[peer], peer_name=peer
            )
        table.print_summary()


def differentiate_logistic(w, X, y):
    z = X @ w
    return np.sum(np.logaddexp(0, z) - y * z) + 0.5 * (w @ w), (expit(z) - y) @ X + w


def decay_error(p, times, y):
    return 0.5 * np.sum((p[0] * np.exp(-p[1] * times) + p[2] - y) ** 2)


def differentiate_decay(p, times, y):
    decay = np.exp(-p[1] * times)
    residuals = p[0] * decay + p[2] - y
    weighted = residuals * decay
    gradient = np.array([weighted.sum(), -p[0] * (weighted @ times), residuals.sum()])
    return 0.5 * (residuals @ residuals), gradient


def make_small_problems(count):
    """Yield a name, f, its gradient by hand, a start, and two arrays with a row per problem."""
    rng = np.random.default_rng(0)
    X, y = map(np.array, zip(*(make_classes(rng, 50, 5) for _ in range(count)), strict=True))
    yield "logistic, 50 x 5", logistic_regression, differentiate_logistic, np.full(5, 0.1), X, y
    times = rng.uniform(0, 5, (count, 40))
    y = 3 * np.exp(-rng.uniform(0.5, 2, (count, 1)) * times) + rng.normal(1, 0.1, times.shape)
    yield "decay, 40 points", decay_error, differentiate_decay, np.ones(3), times, y


def call_repeatedly(function, x, a, b):
    for _ in range(CALL_COUNT):
        result = function(x, a, b)
    return result


def benchmark_call():
    table = SpeedupTable("One call from Python", "model", min_ratio=5)
    for name, f, by_hand, x, (a,), (b,) in make_small_problems(1):
        functions = {"fastgd": fastgd.compile_gradient(f, x, args=(a, b)), "NumPy": by_hand}
        times, results = time_calls(
            {key: partial(call_repeatedly, g, x, a, b) for key, g in functions.items()}
        )
        np.testing.assert_allclose(np.r_[results["fastgd"]], np.r_[results["NumPy"]], rtol=1e-10)
        seconds, peer_seconds = (times[key] / CALL_COUNT for key in functions)
        table.add_row(name, fastgd_seconds=seconds, peer_seconds=peer_seconds, peer_name="NumPy")


@numba.njit(parallel=True)
def minimize_each(value_and_gradient, start, a, b):
    """Return each problem's minimum, or NaN if it has not converged."""
    values = np.empty(len(a))
    for i in numba.prange(len(a)):
        value, converged = kernels.minimize(value_and_gradient, start.copy(), (a[i], b[i]))
        values[i] = value if converged else np.nan
    return values


def minimize_with_scipy(by_hand, start, a, b):
    minimize = partial(optimize.minimize, by_hand, start, jac=True, method="L-BFGS-B")
    return np.array([minimize(args=args).fun for args in zip(a, b, strict=True)])


def benchmark_minimize():
    title = f"{PROBLEM_COUNT:,} small problems under prange"
    table = SpeedupTable(title, "model", "mean minimum", "SciPy's", min_ratio=50)
    results_agree = True
    for name, f, by_hand, start, a, b in make_small_problems(PROBLEM_COUNT):
        function = fastgd.compile_gradient(f, start, args=(a[0], b[0]))
        times, values = time_calls(
            {
                "fastgd": partial(minimize_each, function, start, a, b),
                "SciPy": partial(minimize_with_scipy, by_hand, start, a, b),
            }
        )
        results_agree &= (values["fastgd"] <= values["SciPy"] * (1 + 1e-12)).all()
        table.add_row(
            name,
            *(f"{minima.mean():.10f}" for minima in values.values()),
            fastgd_seconds=times["fastgd"],
            peer_seconds=times["SciPy"],
            peer_name="L-BFGS-B",
        )
    report_check("\nEvery problem converged, to a value no higher than SciPy's.", results_agree)


if __name__ == "__main__":
    run_sections([benchmark_leapfrog, benchmark_call, benchmark_minimize], sys.argv[1:])
