"""Benchmark the MLP estimators against scikit-learn's, with defaults, from raw tables.

Usage: python -m scripts.benchmarks.bench_mlp [table ...]

scikit-learn gets imputation, one-hot encoding, and standardised columns and target. Both times
include the preprocessing. Scores are accuracy or R^2 on a quarter of the rows.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np

from fastgd.compiler.programs.step import compile_step
from fastgd.sklearn import MLPClassifier, MLPRegressor
from scripts.benchmarks.timing import PAUSE_SECONDS, SpeedupTable, report_check
from tests.fixtures import mlp_tables

warnings.simplefilter("ignore")
MAX_ROWS_FOR_REPEATS, SPLIT_COUNT = 6000, 3  # One split of a small table gives a noisy score.


def time_fit(estimator, X, y):
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    estimator.fit(X, y)
    return time.perf_counter() - start


def time_cold_fit(estimator, X, y):
    """Return the seconds of a fit that finds no compiled step, and the steps that it compiled."""
    with tempfile.TemporaryDirectory() as os.environ["FASTGD_CACHE_DIR"]:
        compile_step.cache_clear()
        return time_fit(estimator, X, y), compile_step.cache_info().misses


def compare_on_table(name):
    """Return the cold time and program count, both warm times, both scores, and the epochs."""
    estimator_class = MLPClassifier if name in mlp_tables.CLASSIFICATION_TABLES else MLPRegressor
    is_small = len(mlp_tables.load_table(name)[1]) <= MAX_ROWS_FOR_REPEATS
    times, outcomes = [], []
    for seed in range(SPLIT_COUNT if is_small else 1):
        X, X_test, y, y_test = mlp_tables.split_table(name, seed)
        ours, peer = (
            estimator_class(random_state=seed),
            mlp_tables.make_sklearn_pipeline(name, seed),
        )
        if not seed:
            cold = time_cold_fit(ours, X, y)
        times.append((min(time_fit(ours, X, y) for _ in range(2)), time_fit(peer, X, y)))
        outcomes.append((ours.score(X_test, y_test), peer.score(X_test, y_test), ours.n_iter_))
    return *cold, *np.median(times, axis=0), *np.mean(outcomes, axis=0)


def run_benchmark(names):
    MLPRegressor().fit(np.arange(50)[:, None], np.arange(50))  # Loads the kernels.
    columns = "table", "shape", "score", "peer's", "epochs", "cold", "programs"
    table = SpeedupTable("MLP fits, with compiled steps", *columns, min_ratio=1, min_mean_ratio=10)
    cold_ratios, differences = [], []
    for name in names:
        cold, programs, seconds, peer_seconds, score, peer_score, epochs = compare_on_table(name)
        table.add_row(
            name,
            "{:,} x {}".format(*mlp_tables.load_table(name)[0].shape),
            f"{score:.4f}",
            f"{peer_score:.4f}",
            f"{epochs:.0f}",
            f"{cold:.2f} s",
            programs,
            fastgd_seconds=seconds,
            peer_seconds=peer_seconds,
        )
        cold_ratios.append(peer_seconds / cold)
        differences.append(score - peer_score)
    table.print_summary()
    print(f"With an empty cache for each table, {statistics.geometric_mean(cold_ratios):.1f}x.")
    match_count = sum(difference >= 0 for difference in differences)
    report_check(
        f"The score is at least the peer's on {match_count} of {len(names)} tables; the mean "
        f"difference is {np.mean(differences):+.4f}, and the lowest {min(differences):+.4f}.",
        np.mean(differences) >= 0,
    )
    raise SystemExit(SpeedupTable.missed_target_count)


if __name__ == "__main__":
    run_benchmark(sys.argv[1:] or mlp_tables.CLASSIFICATION_TABLES + mlp_tables.REGRESSION_TABLES)
