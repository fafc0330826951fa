"""Benchmark estimators, tables, streams and Dask.

Usage: python -m scripts.benchmarks.bench_integrations [section]
"""

import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import fastgd
from fastgd.sklearn import GDClassifier
from scripts.benchmarks import problems
from scripts.benchmarks.timing import SpeedupTable, run_sections, time_calls
from tests.fixtures import datasets, models

warnings.simplefilter("ignore")
LOGISTIC_OPTIONS = {"loss": "logistic", "l2": 1e-4}


def make_tall_data(row_count=500_000):
    problem = problems.make_synthetic_problem("logistic", (row_count, 50))
    return problem.X, problem.y


def benchmark_overhead():
    table = SpeedupTable(
        "Each input type, against the array call and one conversion",
        "500,000 x 50",
        min_ratio=1 / 1.2,
    )
    X, y = make_tall_data()
    frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(50)])
    cases = {"GDClassifier": (lambda: GDClassifier(l2=1e-4).fit(X, y), lambda: X)}
    for name, data in {
        "pandas": frame,
        "Polars": pl.from_pandas(frame),
        "Arrow": pa.table(frame),
    }.items():
        cases[name] = partial(fastgd.fit, data, y, **LOGISTIC_OPTIONS), partial(np.asarray, data)
    for name, (fastgd_call, convert) in cases.items():
        times, _ = time_calls(
            {
                "ours": fastgd_call,
                "array": lambda convert=convert: fastgd.fit(convert(), y, **LOGISTIC_OPTIONS),
            }
        )
        table.add_row(name, fastgd_seconds=times["ours"], peer_seconds=times["array"])


def benchmark_categories():
    import glum

    table = SpeedupTable("Tables with categories against glum", "table", "loss", min_ratio=2)
    for name, loss, family in ("adult", "logistic", "binomial"), ("cars", "poisson", "poisson"):
        frame, y = datasets.load_table(name)
        frame = frame.astype(
            dict.fromkeys(frame.select_dtypes(exclude="number"), "category")
        ).rename(columns=str)
        y = np.unique(y, return_inverse=True)[1]
        fastgd_call = partial(fastgd.fit, frame, y, loss=loss, l2=1e-4)
        optimal_model, feature_names = (
            fastgd_call(),
            fastgd.fit(frame, y, loss=loss, tol=None, max_epochs=0).feature_names,
        )
        for tol in 10.0 ** -np.arange(1, 9):
            peer = glum.GeneralizedLinearRegressor(
                family=family,
                alpha=1e-4,
                l1_ratio=0,
                gradient_tol=tol,
                categorical_format="{name}={category}",
            )
            peer.fit(frame, y)
            coef_by_name = {
                key.replace("= ", "="): value
                for key, value in zip(peer.feature_names_, peer.coef_, strict=True)
            }
            peer_parameters = [peer.intercept_, *map(coef_by_name.get, feature_names)]
            if (
                fastgd_call(init=peer_parameters, tol=None, max_epochs=0).objective
                - optimal_model.objective
                <= 1e-6 * optimal_model.objective
            ):
                break
        times, _ = time_calls({"ours": fastgd_call, "glum": partial(peer.fit, frame, y)})
        table.add_row(name, loss, fastgd_seconds=times["ours"], peer_seconds=times["glum"])


MEMORY_LIMITED_PROGRAM = """
import resource, sys, time, numpy as np, fastgd
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[2]),) * 2)
X, y = (np.load(f"{sys.argv[1]}/{name}.npy", mmap_mode="r") for name in "Xy")
def chunks():
    for start in range(0, len(X), 20_000):
        yield np.array(X[start : start + 20_000]), np.array(y[start : start + 20_000])
for name, data in {"memory map": (X, y), "chunks": (chunks,)}.items():
    for method in "auto", "batch", "minibatch", "sgd":
        start = time.perf_counter()
        model = fastgd.fit(*data, loss="logistic", l2=1e-4, method=method)
        seconds = time.perf_counter() - start
        print(f"| {name} | {method} | {model.status} | {model.objective:.8f} | {seconds:.1f} s |")
"""


def benchmark_beyond_memory():
    memory_limit, column_count, rng = 800 * 10**6, 200, np.random.default_rng(0)
    row_count, true_coef = (
        4 * memory_limit // (8 * column_count),
        rng.standard_normal(column_count) / 10,
    )
    with tempfile.TemporaryDirectory() as directory:
        X = np.lib.format.open_memmap(
            Path(directory, "X.npy"), "w+", float, (row_count, column_count)
        )
        for start in range(0, row_count, 50_000):
            X[start : start + 50_000] = rng.standard_normal((50_000, column_count))
        y = (X @ true_coef + rng.logistic(size=row_count) > 0) * 1.0
        np.save(Path(directory, "y.npy"), y)
        print(f"\n### {X.nbytes / 1e9:.1f} GB under a cap of {memory_limit / 1e9:.1f} GB\n")
        print("| input | method | status | objective | time |\n|---|---|---|---|---|", flush=True)
        subprocess.run(
            [sys.executable, "-c", MEMORY_LIMITED_PROGRAM, directory, str(memory_limit)], check=True
        )
        table, X_in_memory = (
            SpeedupTable(
                "A cached memory map against the same rows in memory", "method", min_ratio=1 / 1.5
            ),
            np.array(X),
        )
        for method in "auto", fastgd.SGD(1e-4):
            options = LOGISTIC_OPTIONS | (
                {} if method == "auto" else {"tol": None, "max_epochs": 3}
            )
            times, results = time_calls(
                {
                    k: partial(fastgd.fit, data, y, method=method, **options)
                    for k, data in enumerate((X, X_in_memory))
                },
                rounds=2,
            )
            table.add_row(results[0].method, fastgd_seconds=times[0], peer_seconds=times[1])


@contextmanager
def start_cluster(**options):
    from distributed import Client, LocalCluster

    defaults = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**defaults | options) as local_cluster, Client(local_cluster) as client:
        yield client


def benchmark_cluster():
    import dask.array
    from dask_ml.linear_model import LogisticRegression
    from distributed import wait

    table, (X, y) = (
        SpeedupTable("Logistic regression on Dask against dask-ml", "rows", min_ratio=5),
        make_tall_data(2_000_000),
    )
    objective = problems.BenchmarkProblem(X, y, "logistic", l2=1 / len(y)).compute_objective
    with start_cluster(n_workers=2) as client:
        dask_arrays = [
            dask.array.concatenate(
                [
                    dask.array.from_delayed(client.scatter(chunk), chunk.shape, float)
                    for chunk in np.split(array, 8)
                ]
            )
            for array in (X, y)
        ]
        dask_arrays = dask.persist(*dask_arrays)
        wait(dask_arrays)
        fastgd_call = partial(fastgd.fit, *dask_arrays, loss="logistic", l2=1 / len(y))
        optimum, peers = fastgd_call().objective, {}
        for solver in "lbfgs", "newton", "admm":
            for tol in 1, 1e-1, 1e-2, 1e-4, 1e-6:
                start_time = time.perf_counter()
                peer = LogisticRegression(
                    solver=solver, tol=tol, max_iter=5 if solver == "admm" else 100
                ).fit(*dask_arrays)
                if objective(peer.coef_, peer.intercept_) - optimum <= 1e-6 * optimum:
                    peers[solver] = partial(peer.fit, *dask_arrays)
                if solver in peers or time.perf_counter() - start_time > 15:
                    break
        times, _ = time_calls({"ours": fastgd_call, **peers}, rounds=2, min_seconds=4)
        fastest_peer = min(peers, key=times.get)
        table.add_row(
            f"{len(y):,} x 50",
            fastgd_seconds=times["ours"],
            peer_seconds=times[fastest_peer],
            peer_name=fastest_peer,
        )


def draw_teacher_rows(seed, row_count):
    """Return 32 normal columns, and labels that are drawn from a random network's softmax."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 32), np.float32)
    scores = 8 * models.forward(models.init_layers([32, 64, 10], np.float32, seed=1), X)
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)


def persist_teacher_rows(block_count, block_rows):
    import dask.array
    from distributed import wait

    X, y = draw_teacher_rows(1, block_count * block_rows)
    arrays = dask.persist(*(dask.array.from_array(a, (block_rows, *a.shape[1:])) for a in (X, y)))
    wait(arrays)
    return arrays


def train_to_loss(layer_sizes, data, target_loss, max_epochs):
    """Train until the held-out loss is at most `target_loss`.

    Return that loss and the seconds since the call, before the first epoch and after each.
    """
    held_out, start = draw_teacher_rows(0, 10_000), models.init_layers(layer_sizes, np.float32)
    curve, start_time = [(models.classes(start, *held_out), 0.0)], time.perf_counter()

    def record_epoch(step):
        curve.append((models.classes(step.x, *held_out), time.perf_counter() - start_time))
        return bool(curve[-1][0] <= target_loss)

    options = {"max_epochs": max_epochs, "tol": None, "callback": record_epoch, "threads": 1}
    fastgd.train(models.classes, start, tuple(data), **options)
    return np.array(curve).T


def interpolate_at_loss(losses, values, target_loss):
    """Return `values` where `losses` first reach `target_loss`, between epochs; inf if never."""
    if losses[-1] > target_loss:
        return np.inf
    return np.interp(target_loss, losses[:-3:-1], values[:-3:-1])


def benchmark_local_sgd(block_rows=125_000, epoch_count=5):
    layer_sizes, target_loss, seconds = [32, 256, 128, 10], -np.inf, {}
    for worker_count in 1, 2:
        with start_cluster(n_workers=worker_count):
            data = persist_teacher_rows(8, block_rows)
            train_to_loss(layer_sizes, data, np.inf, 1)  # Compile on the workers.
            max_epochs = epoch_count * worker_count
            losses, times = train_to_loss(layer_sizes, data, target_loss, max_epochs)
        target_loss = losses[-1] if worker_count == 1 else target_loss
        seconds[worker_count] = interpolate_at_loss(losses, times, target_loss)
        print(f"{worker_count} workers: losses {losses.round(4)} at seconds {times.round(1)}")
    table = SpeedupTable("train on two workers against one", "rows", "held-out loss", min_ratio=1.6)
    table.add_row(
        f"{8 * block_rows:,} x 32",
        f"{target_loss:.4f}",
        fastgd_seconds=seconds[2],
        peer_seconds=seconds[1],
    )


def benchmark_averaging(thread_counts=(1, 2, 4, 8, 16), epoch_count=5, max_epochs=60):
    """Count epochs, not seconds. Each thread of this process stands for a worker."""
    print("\n### Epochs of local SGD to a held-out loss\n")
    print("| workers | held-out loss | epochs | speed-up without overhead |\n|---|---|---|---|")
    target_loss = -np.inf
    for count in thread_counts:
        with start_cluster(n_workers=1, threads_per_worker=count, processes=False, protocol="tcp"):
            data, limit = persist_teacher_rows(8, 32_768), epoch_count if count == 1 else max_epochs
            losses, _ = train_to_loss([32, 64, 10], data, target_loss, limit)
        target_loss = losses[-1] if count == 1 else target_loss
        epochs = interpolate_at_loss(losses, np.arange(losses.size), target_loss)
        cells = count, f"{losses[-1]:.4f}", f"{epochs:.1f}", f"{count * epoch_count / epochs:.1f}x"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    sections = [benchmark_overhead, benchmark_categories, benchmark_beyond_memory]
    sections += benchmark_cluster, benchmark_local_sgd, benchmark_averaging
    run_sections(sections, sys.argv[1:])
