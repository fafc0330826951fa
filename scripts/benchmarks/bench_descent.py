"""Benchmark the descent methods on equal work.

Usage: python -m scripts.benchmarks.bench_descent [section]
"""

import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numba
import numpy as np
from sklearn.linear_model import SGDClassifier, SGDRegressor

import fastgd
from scripts.benchmarks.timing import SpeedupTable, report_check, run_sections, time_calls
from tests.fixtures.datasets import make_sparse_text

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore")

# Rows, columns, epochs.
SHAPES = [
    (50, 2, 10),
    (50, 2, 1000),
    (1000, 10, 10),
    (10_000, 50, 10),
    (100_000, 100, 10),
    (1_000_000, 20, 10),
    (20_000, 1000, 10),
]
DTYPES = [np.float64, np.float32]


def make_regression_data(row_count, column_count, dtype):
    rng = np.random.default_rng(row_count + column_count)
    X = rng.standard_normal((row_count, column_count), dtype)
    y = (
        X @ rng.standard_normal(column_count, dtype) / column_count**0.5
        + rng.standard_normal(row_count, dtype)
        + 1
    )
    return X, y.astype(dtype)


def generate_cases():
    for row_count, column_count, epochs in SHAPES:
        for dtype in DTYPES:
            yield (
                (f"{row_count:,} x {column_count:,}", dtype.__name__, epochs),
                *make_regression_data(row_count, column_count, dtype),
            )


def compare_with_peers(table, cells, X, y, method, peers, tolerance, min_ratio=None):
    """Time `method` against `peers`, and add a row to `table`. `cells[2]` is the epoch count.

    Each peer returns (coef, intercept), and must match fastgd's objective to within `tolerance`.
    """
    run = partial(fastgd.fit, X, y, method=method, tol=None, max_epochs=cells[2])
    times, results = time_calls(
        {"raw": partial(run, standardize=False), "standardized": run, **peers}
    )
    for name in peers:
        coef, intercept = results[name]
        objective = 0.5 * np.mean((X @ np.asarray(coef) + float(intercept) - y) ** 2, dtype=float)
        assert abs(objective / results["raw"].objective - 1) < tolerance, (
            name,
            objective,
            results["raw"].objective,
        )
    fastest_peer, standardize_overhead = (
        min(peers, key=times.get),
        times["standardized"] / times["raw"] - 1,
    )
    if standardize_overhead > 0.3:
        SpeedupTable.missed_target_count += 1
    table.add_row(
        *cells,
        f"{standardize_overhead:+.0%}",
        fastgd_seconds=times["raw"],
        peer_seconds=times[fastest_peer],
        peer_name=fastest_peer if len(peers) > 1 else "",
        min_ratio=min_ratio,
    )


def run_sklearn_sgd(estimator_class, X, y, learning_rate, epochs, **options):
    model = estimator_class(
        learning_rate="constant",
        eta0=learning_rate,
        max_iter=epochs,
        tol=None,
        random_state=0,
        **options,
    )
    model.fit(X, y)
    return model.coef_.ravel(), model.intercept_[0]


def benchmark_sgd():
    table = SpeedupTable(
        "Shuffled SGD against SGDRegressor",
        "shape",
        "dtype",
        "epochs",
        "standardising",
        min_ratio=2.5,
        min_mean_ratio=4,
    )
    for cells, X, y in generate_cases():
        learning_rate = 0.01 / X.shape[1]
        peer = partial(run_sklearn_sgd, SGDRegressor, X, y, learning_rate, cells[2], penalty=None)
        compare_with_peers(
            table, cells, X, y, fastgd.SGD(learning_rate), {"scikit-learn": peer}, 0.02
        )
    table.print_summary()


def run_numpy_minibatch(X, y, learning_rate, batch_size, epochs):
    rng, coef, intercept = np.random.default_rng(0), np.zeros(X.shape[1], X.dtype), 0.0
    for _ in range(epochs):
        order = rng.permutation(len(X))
        for start in range(0, len(X), batch_size):
            row_indices = order[start : start + batch_size]
            batch = X.take(row_indices, axis=0)
            residual = (batch @ coef + intercept - y.take(row_indices)) * (
                learning_rate / len(row_indices)
            )
            coef -= residual @ batch
            intercept -= residual.sum()
    return coef, intercept


@jax.jit
def run_jax_scan(X, y, batches, learning_rate):
    def apply_update(weights, row_indices):
        coef, intercept = weights
        batch = X[row_indices]
        residual = (batch @ coef + intercept - y[row_indices]) * (learning_rate / len(row_indices))
        return (coef - residual @ batch, intercept - residual.sum()), None

    return jax.lax.scan(
        apply_update, (jax.numpy.zeros(X.shape[1], X.dtype), jax.numpy.zeros((), X.dtype)), batches
    )[0]


def run_jax_minibatch(X, y, learning_rate, batch_size, epochs):
    """Run mini-batch descent in JAX, dropping an incomplete last batch.

    NumPy shuffles the rows, because JAX's permutation is a slow sort.
    """
    orders = np.tile(np.arange(len(X), dtype=np.int32), (epochs, 1))
    orders = np.random.default_rng(0).permuted(orders, axis=1, out=orders).ravel()
    return jax.block_until_ready(
        run_jax_scan(
            X,
            y,
            orders[: orders.size // batch_size * batch_size].reshape(-1, batch_size),
            learning_rate,
        )
    )


def benchmark_minibatch():
    columns = "shape", "dtype", "epochs", "batch", "standardising"
    table = SpeedupTable(
        "Mini-batch against the faster of NumPy and JAX",
        *columns,
        min_ratio=1.5,
        min_mean_ratio=2.5,
    )
    for cells, X, y in generate_cases():
        device_arrays = jax.device_put(X), jax.device_put(y)
        for batch_size in (16, 256) if len(X) >= 256 else (16,):
            learning_rate = min(0.01 * batch_size / X.shape[1], 0.2)
            peers = {
                "JAX": partial(
                    run_jax_minibatch, *device_arrays, learning_rate, batch_size, cells[2]
                )
            }
            # With more batches, the NumPy loop takes seconds and is slower than JAX.
            if len(X) / batch_size < 10_000:
                peers["NumPy"] = partial(
                    run_numpy_minibatch, X, y, learning_rate, batch_size, cells[2]
                )
            tolerance = 0.3 if len(X) < 100 else 0.03
            compare_with_peers(
                table,
                (*cells, batch_size),
                X,
                y,
                fastgd.MiniBatch(batch_size, learning_rate),
                peers,
                tolerance,
            )
    table.print_summary()


def run_numpy_batch(X, y, learning_rate, epochs):
    coef, intercept, step_size = np.zeros(X.shape[1], X.dtype), 0.0, learning_rate / len(X)
    for _ in range(epochs):
        residual = X @ coef
        residual += intercept
        residual -= y
        coef -= step_size * (residual @ X)
        intercept -= step_size * residual.sum()
    return coef, intercept


def benchmark_batch():
    table = SpeedupTable(
        "Batch against a NumPy loop", "shape", "dtype", "epochs", "standardising", min_ratio=1.5
    )
    long_run_cases = [
        ((f"{n:,} x {d}", "float64", epochs), *make_regression_data(n, d, np.float64))
        for n, d, epochs in [(47, 2, 100_000), (1000, 10, 100_000)]
    ]
    wide_case = ("4,000 x 5,000", "float64", 10), *make_regression_data(4000, 5000, np.float64)
    for cells, X, y in [*long_run_cases, *generate_cases(), wide_case]:
        peer = partial(run_numpy_batch, X, y, 0.1, cells[2])
        compare_with_peers(
            table,
            cells,
            X,
            y,
            fastgd.Batch(0.1),
            {"NumPy": peer},
            1e-4,
            100 if cells[2] > 10_000 else None,
        )
    table.print_summary()


@numba.njit(nogil=True, fastmath=True)
def sum_values(values):
    return values.sum()


def benchmark_bandwidth():
    print("\n### One batch pass against the read bandwidth\n")
    with ThreadPoolExecutor(2) as pool:
        for dtype in DTYPES:
            X, y = make_regression_data(100_000, 1000, dtype)
            run = partial(fastgd.fit, X, y, method=fastgd.Batch(0.1), tol=None)
            halves = np.array_split(X.ravel(), 2)
            calls = {
                "read": lambda halves=halves: list(pool.map(sum_values, halves)),
                "few": partial(run, max_epochs=2),
                "more": partial(run, max_epochs=22),
            }
            times, _ = time_calls(calls, rounds=5, min_seconds=0.1)
            read_bandwidth, fastgd_bandwidth = (
                X.nbytes / times["read"],
                X.nbytes * 20 / (times["more"] - times["few"]),
            )
            report_check(
                f"- {dtype.__name__}: {fastgd_bandwidth / 1e9:.0f} of "
                f"{read_bandwidth / 1e9:.0f} GB/s, {fastgd_bandwidth / read_bandwidth:.0%}",
                fastgd_bandwidth > 0.8 * read_bandwidth,
            )


def benchmark_memory():
    print("\n### Memory beyond a 200,000 x 200 input\n")
    X, y = make_regression_data(200_000, 200, np.float64)
    for method in "auto", "batch", "minibatch", "sgd":
        fastgd.fit(X[:5000], y[:5000], method=method)
        tracemalloc.start()
        fastgd.fit(X, y, method=method)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        report_check(
            f"- {method}: {peak_bytes / 1e6:.1f} MB, {peak_bytes / X.nbytes:.1%} of X",
            peak_bytes < 0.05 * X.nbytes,
        )


def benchmark_classifiers():
    for name, min_ratio in ("Dense", 4), ("Sparse", 2):
        table = SpeedupTable(
            f"{name} SGD against SGDClassifier, 10 epochs", "shape", "loss", min_ratio=min_ratio
        )
        shapes = (
            [(10_000, 50), (500_000, 20), (20_000, 1000)]
            if name == "Dense"
            else [(20_000, 50_000, 80), (200_000, 50_000, 50), (200_000, 1_000_000, 20)]
        )
        for shape in shapes:
            X = (
                make_regression_data(*shape, np.float64)[0]
                if name == "Dense"
                else make_sparse_text(*shape)
            )
            rng = np.random.default_rng(1)
            scores = X @ rng.standard_normal(X.shape[1])
            y = np.where(2 * scores / scores.std() + rng.logistic(size=len(scores)) > 0, 1.0, -1.0)
            learning_rate = 0.01 / X.shape[1] if name == "Dense" else 0.02
            for loss, sklearn_loss in ("logistic", "log_loss"), ("hinge", "hinge"):
                options = {"loss": loss, "l2": 1e-4, "standardize": False, "tol": None}
                fastgd_call = partial(
                    fastgd.fit, X, y, method=fastgd.SGD(learning_rate), max_epochs=10, **options
                )
                times, results = time_calls(
                    {
                        "ours": fastgd_call,
                        "peer": partial(
                            run_sklearn_sgd,
                            SGDClassifier,
                            X,
                            y,
                            learning_rate,
                            10,
                            loss=sklearn_loss,
                            alpha=1e-4,
                        ),
                    }
                )
                peer_objective = fastgd.fit(
                    X, y, init=np.r_[results["peer"][::-1]], max_epochs=0, **options
                ).objective
                assert abs(peer_objective / results["ours"].objective - 1) < 0.03, (
                    peer_objective,
                    results["ours"].objective,
                )
                table.add_row(
                    " x ".join(f"{length:,}" for length in X.shape),
                    loss,
                    fastgd_seconds=times["ours"],
                    peer_seconds=times["peer"],
                )


if __name__ == "__main__":
    run_sections(
        (
            benchmark_sgd,
            benchmark_minibatch,
            benchmark_batch,
            benchmark_bandwidth,
            benchmark_memory,
            benchmark_classifiers,
        ),
        sys.argv[1:],
    )
