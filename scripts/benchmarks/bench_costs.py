"""Benchmark per-call overhead, memory and scaling.

Usage: python -m scripts.benchmarks.bench_costs [section]
"""

import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial

import joblib
import numpy as np
from sklearn import linear_model

import fastgd
from fastgd.runtime.thread_pool import resolve_thread_count
from fastgd.sklearn import GDClassifier, GDRegressor
from scripts.benchmarks import problems
from scripts.benchmarks.timing import (
    SpeedupTable,
    format_duration,
    report_check,
    run_sections,
    time_calls,
)
from tests.fixtures import datasets

warnings.filterwarnings("ignore", "The solver 'liblinear' was deprecated")
LOGISTIC_OPTIONS = {"loss": "logistic", "l2": 1e-4}
FIRST_CALL_TEMPLATE = """
import time, numpy as np, pandas as pd
from fastgd import *
random = np.random.default_rng(0)
X, t = random.normal(size=(1000, 10)), np.linspace(0, 4, 1000)
y, table = X @ X[0] + X[::-1, 0], pd.DataFrame(X[:, :2]).assign(c=random.choice([*"abcdefg"], 1000))
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
FIRST_CALLS = {
    "least squares": "fit(X, y)",
    "lasso": "fit(X, y, l1=0.1)",
    "softmax": "fit(X, np.digitize(y, [-1, 1]), loss='logistic', l2=1e-3)",
    "SGD": "fit(X, y, method='sgd')",
    "a Poisson table": "fit(table, random.poisson(2, 1000), loss='poisson')",
    "minimize": "minimize(lambda v: (1 - v[0]) ** 2 + 100 * (v[1] - v[0] ** 2) ** 2, [-1.2, 1])",
    "curve_fit": "curve_fit(lambda t, a, k: a * np.exp(-k * t), t, np.exp(-t) + y / 99, [2, 2])",
}


def make_logistic_data(*shape):
    problem = problems.make_synthetic_problem("logistic", shape)
    return problem.X, problem.y


def make_fixed_epoch_options(epochs, method, **options):
    """Return `fit` options that run exactly `epochs` epochs, with no convergence test."""
    return {"method": method, "tol": None, "max_epochs": epochs, **options}


def benchmark_small():
    table = SpeedupTable("Small calls against scikit-learn", "call", min_ratio=2)
    X, y = (array[:100] for array in make_logistic_data(1000, 50))
    X, z = np.ascontiguousarray(X[:, :5]), X[:, 0] + X[:, 9]
    fits = {
        "least squares, 100 x 5": (
            GDRegressor(),
            z,
            [linear_model.LinearRegression(), linear_model.Ridge(1e-9)],
        ),
        "logistic, 100 x 5": (
            GDClassifier(l2=0.01),
            y,
            [linear_model.LogisticRegression(solver=s) for s in ("liblinear", "lbfgs")],
        ),
    }
    for name, (estimator, target, peers) in fits.items():
        times, _ = time_calls(
            {k: partial(model.fit, X, target) for k, model in enumerate([estimator, *peers])}
        )
        table.add_row(name, fastgd_seconds=times.pop(0), peer_seconds=min(times.values()))
    models = {
        "ours": GDRegressor().partial_fit(X, z),
        "peer": linear_model.SGDRegressor().partial_fit(X, z),
    }
    for method_name, arguments, min_ratio in (
        ("partial_fit", (X[:1], z[:1]), 10),
        ("predict", (X[:1],), 3),
    ):
        times, _ = time_calls(
            {key: partial(getattr(model, method_name), *arguments) for key, model in models.items()}
        )
        table.add_row(
            f"{method_name}, one row",
            fastgd_seconds=times["ours"],
            peer_seconds=times["peer"],
            min_ratio=min_ratio,
        )


def benchmark_start_up():
    print("\n### A new process, from import to the end of a first fit\n")
    programs = {
        "fastgd": "import fastgd; fastgd.fit([[1], [2], [3]], [1, 2, 4])",
        "scikit-learn": "from sklearn.linear_model import Ridge; Ridge().fit([[1], [2], [3]], [1, "
        "2, 4])",
    }
    commands = {name: [sys.executable, "-c", code] for name, code in programs.items()}
    times, _ = time_calls(
        {name: partial(subprocess.run, command, check=True) for name, command in commands.items()},
        rounds=4,
    )
    ratio = times["scikit-learn"] / times["fastgd"]
    report_check(
        f"- warm cache: {format_duration(times['fastgd'])}, {ratio:.1f}x scikit-learn", ratio >= 1.5
    )
    first_call_times = []
    for name, call in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            code, environment = (
                FIRST_CALL_TEMPLATE.format(call),
                os.environ | {"NUMBA_CACHE_DIR": cache_directory},
            )
            first_call_times.append(
                float(subprocess.check_output([sys.executable, "-c", code], env=environment))
            )
        print(f"- empty cache, {name}: {format_duration(first_call_times[-1])}")
    report_check(
        f"- their mean: {format_duration(np.mean(first_call_times))}",
        np.mean(first_call_times) < 4.2,
    )


def benchmark_fortran():
    table = SpeedupTable(
        "Fortran order against C order", "shape", "method", "memory", min_ratio=1 / 1.5
    )
    for shape in (1_000_000, 12), (150_000, 110), (12_000, 1300):
        X, y = make_logistic_data(*shape)
        for name, options in (
            ("auto", {}),
            ("batch", make_fixed_epoch_options(20, fastgd.Batch(0.1))),
        ):
            calls = {
                order: partial(
                    fastgd.fit, np.asarray(X, order=order), y, **LOGISTIC_OPTIONS, **options
                )
                for order in "FC"
            }
            times, _ = time_calls(calls)
            tracemalloc.start()
            calls["F"]()
            memory_fraction = tracemalloc.get_traced_memory()[1] / X.nbytes
            tracemalloc.stop()
            if memory_fraction > 0.5:
                SpeedupTable.missed_target_count += 1
            cells = f"{shape[0]:,} x {shape[1]:,}", name, f"{memory_fraction:.0%} of X"
            table.add_row(*cells, fastgd_seconds=times["F"], peer_seconds=times["C"])


def benchmark_long_runs():
    """Check that decaying weights and moments do not slow a long run by becoming denormal."""
    print("\n### The last tenth of a long run against the first\n")
    print("| rows | method | time | above the optimum |\n|---|---|---|---|")
    X, y = make_logistic_data(500, 40)
    X_dense, X_sparse = (
        X.astype(np.float32),
        datasets.make_sparse_text(500, 2000, 10).astype(np.float32),
    )
    X_dense[:, 20:] = 0  # The weights of these columns start at 1 and only decay.
    for name, features in ("float32", X_dense), ("sparse", X_sparse):
        options = {"loss": "logistic", "l2": 0.1, "standardize": False}
        optimum = fastgd.fit(features, y, **options, tol=1e-12).objective
        for rule in "plain", "momentum", "adam":
            for method in (
                fastgd.SGD(1e-3, rule),
                fastgd.Batch(1e-3 if rule == "adam" else 0.5, rule),
            ):
                epochs = 2000 if method.name == "batch" else 300
                run = partial(fastgd.fit, features, y, **options, method=method, tol=None)
                ones = np.ones(features.shape[1] + 1)
                warm_start = run(max_epochs=9 * epochs, init=ones)
                starts = {"first": ones, "last": warm_start}
                times, results = time_calls(
                    {k: partial(run, max_epochs=epochs, init=v) for k, v in starts.items()}
                )
                slowdown, relative_gap = (
                    times["last"] / times["first"],
                    results["last"].objective / optimum - 1,
                )
                report_check(
                    f"| {name} | {method.name}, {rule} | {slowdown:.2f}x | "
                    f"{abs(relative_gap):.0e} |",
                    slowdown < 1.3 and relative_gap < (1e-5 if method.name == "batch" else 0.2),
                )


def benchmark_threads():
    print("\n### Two threads against one\n")
    problem = problems.make_synthetic_problem("softmax", (20_000, 200))
    run = partial(
        fastgd.fit,
        problem.X,
        problem.y,
        **LOGISTIC_OPTIONS,
        **make_fixed_epoch_options(50, fastgd.Batch(0.1)),
    )
    times, _ = time_calls(
        {num_threads: partial(run, threads=num_threads) for num_threads in (1, 2)}, rounds=5
    )
    report_check(f"- softmax passes: {times[1] / times[2]:.2f}x", times[1] > 1.7 * times[2])
    with joblib.Parallel(2) as parallel:
        worker_thread_counts = parallel(
            joblib.delayed(resolve_thread_count)(None) for _ in range(2)
        )
        jobs = {"joblib": lambda: parallel(joblib.delayed(run)() for _ in range(4))}
        joblib_times, _ = time_calls(jobs)
    ratio = 4 * times[1] / joblib_times["joblib"]
    report_check(
        f"- two joblib workers take {worker_thread_counts[0]} thread each, "
        f"and run {ratio:.2f}x one thread's speed",
        sum(worker_thread_counts) <= joblib.cpu_count() and ratio > 1.5,
    )


def get_resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm_file:
        return int(statm_file.read().split()[1]) * resource.getpagesize()


def benchmark_flat_memory():
    print("\n### Growth of the process\n")
    X, y = make_logistic_data(50, 2)

    def run_steps(count):
        fastgd.fit(X, y, **make_fixed_epoch_options(count // len(y), fastgd.SGD(1e-3)))

    def run_fits(count):
        for k in range(count // 4):
            fastgd.fit(X, y, **LOGISTIC_OPTIONS)
            fastgd.fit(X, y, **make_fixed_epoch_options(3, "minibatch"), seed=k)
            fastgd.minimize(lambda v, k=k: (v[0] - k) ** 2, [0.5])
            fastgd.curve_fit(lambda x, a: a * x, X[:, 0], y + k, [1.0])

    for label, workload, count in ("steps", run_steps, 10**9), ("fits", run_fits, 10_000):
        workload(count // 100)
        initial_bytes = get_resident_bytes()
        workload(count)
        growth = get_resident_bytes() - initial_bytes
        report_check(f"- {count:,} {label}: {growth / 1e6:+.1f} MB", growth < 2e6)


def benchmark_scaling():
    print("\n### The time for ten times the data\n")
    for name, shapes in {
        "rows": [(100_000, 60), (1_000_000, 60)],
        "non-zeros": [(100_000, 20_000, 30), (1_000_000, 20_000, 30)],
    }.items():
        data = [make_logistic_data(*shape) for shape in shapes]
        for method, options in (
            ("auto", {}),
            ("batch", make_fixed_epoch_options(10, fastgd.Batch(0.1))),
        ):
            calls = {
                k: partial(fastgd.fit, *data[k], **LOGISTIC_OPTIONS, **options) for k in (0, 1)
            }
            times, _ = time_calls(calls)
            report_check(
                f"- {name}, {method}: {times[1] / times[0]:.1f}x", times[1] < 13 * times[0]
            )


def benchmark_verdicts():
    print("\n### Overhead of the convergence test\n")
    print("| problem | method | epochs | time without the test | overhead |\n|---|---|---|---|---|")
    cases = [
        ("logistic", (30_000, 450)),
        ("logistic", (500_000, 50)),
        ("ridge", (500_000, 50)),
        ("logistic", problems.SPARSE),
        ("softmax", (100_000, 50)),
        ("lasso", problems.MEDIUM),
        ("logistic", "adult"),
        ("hinge", "adult"),
    ]
    for kind, source in cases:
        problem = problems.build_problem(("logistic" if kind == "hinge" else kind, source))
        call = partial(
            fastgd.fit,
            problem.X,
            problem.y,
            loss="hinge" if kind == "hinge" else problem.loss,
            l2=problem.l2,
            l1=problem.l1,
        )
        for method in ["sgd", "minibatch"] if kind == "hinge" else ["sgd", "minibatch", "batch"]:
            epochs = call(method=method).epochs
            calls = {
                "with_test": partial(call, method=method),
                "without_test": partial(call, **make_fixed_epoch_options(epochs, method)),
            }
            times, results = time_calls(calls, rounds=2)
            overhead = times["with_test"] / times["without_test"] - 1
            label = problems.format_label((kind, source))
            report_check(
                f"| {label} | {method} | {epochs} | {format_duration(times['without_test'])} "
                f"| {overhead:+.0%} |",
                results["with_test"].converged and overhead <= 0.3,
            )


def benchmark_limits():
    print("\n### Long fits\n")
    X = problems.make_correlated_features(4000, 2500, np.random.default_rng(0))
    y, X[:, 1] = X[:, 1].copy(), X[:, 0] + 1e-7 * X[:, 1]
    overruns = []
    # The first run includes compilation, and is not reported.
    for max_time in 10, 0.5, 1, 1.5, 2, 3:
        start = time.perf_counter()
        fastgd.fit(X, y, tol=None, max_time=max_time)
        overruns.append(time.perf_counter() - start - max_time)
    report_check(
        f"- past max_time, 4,000 x 2,500: {format_duration(max(overruns[1:]))}",
        max(overruns[1:]) < 1,
    )
    fit_median = partial(
        fastgd.fit, *datasets.load_dataset("flights by plane"), loss=fastgd.Quantile(0.5)
    )
    times, results = time_calls({0: fit_median}, rounds=2)
    report_check(
        f"- a median, flights by plane: {format_duration(times[0])}",
        results[0].converged and times[0] < 5,
    )


if __name__ == "__main__":
    sections = (
        benchmark_small,
        benchmark_start_up,
        benchmark_fortran,
        benchmark_long_runs,
        benchmark_threads,
        benchmark_flat_memory,
        benchmark_scaling,
        benchmark_verdicts,
        benchmark_limits,
    )
    run_sections(sections, sys.argv[1:])
