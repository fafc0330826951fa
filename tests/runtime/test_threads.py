"""Parallel results are bitwise independent of the thread count, and workers go idle afterwards."""

import subprocess
import sys
import time

import numpy as np
import pytest
from scipy import sparse

import fastgd
from fastgd.runtime import parallel_for, thread_pool
from tests.support import assert_bitwise_equal, force_small_partitions, get_theta, make_problem

FIXED_EPOCH_OPTIONS = {"tol": None, "max_epochs": 4}
SOLVER_CASES = {
    "compiled Newton": ("logistic", {"l2": 0.01}),
    "compiled Newton, classes": ("softmax", {"l2": 0.01}),
    "L-BFGS": ("logistic", {"l2": 0.01, "method": "lbfgs", "tol": None, "max_epochs": 40}),
    "dual": ("logistic", {"l2": 0.01, "l1": 0.01, "method": "dual"}),
    "dual, classes": ("softmax", {"l2": 0.01, "method": "dual"}),
    "batch": ("logistic", {"method": fastgd.Batch(0.1), **FIXED_EPOCH_OPTIONS}),
    "mini-batch": ("logistic", {"method": fastgd.MiniBatch(70, 0.1), **FIXED_EPOCH_OPTIONS}),
    "mini-batch, classes": (
        "softmax",
        {"method": fastgd.MiniBatch(70, 0.1), **FIXED_EPOCH_OPTIONS},
    ),
}


@pytest.mark.parametrize("solver_case", SOLVER_CASES)
def test_partitioning_changes_only_rounding_and_thread_count_nothing(solver_case):
    loss_name, options = SOLVER_CASES[solver_case]
    X, y = make_problem(301, 21, loss_name)
    options = {"loss": "logistic", "sample_weight": 1 + np.arange(301) % 3, **options}
    unpartitioned = fastgd.fit(X, y, **options)
    with force_small_partitions():
        first, *others = (
            fastgd.fit(X, y, threads=thread_count, **options) for thread_count in (1, 2, 2, 5)
        )
    np.testing.assert_allclose(get_theta(first), get_theta(unpartitioned), rtol=1e-7, atol=1e-10)
    for other in others:
        assert_bitwise_equal(first, other)


def test_coordinate_descent_is_independent_of_thread_count(small_parts):
    X, y = make_problem(300, 900, "logistic", density=0.02)
    options = {"loss": "logistic", "l1": 1e-3}
    assert_bitwise_equal(
        *(fastgd.fit(sparse.csr_array(X), y, threads=k, **options) for k in (1, 3))
    )


def test_curve_fit_is_independent_of_thread_count():
    x = np.linspace(0, 5, 30_001)
    y = 3 * np.exp(-0.7 * x) + 0.01 * np.sin(1000 * x)
    serial, parallel = (
        fastgd.curve_fit(lambda x, a, k: a * np.exp(-k * x), x, y, [1, 1], threads=k)
        for k in (1, 3)
    )
    assert serial.x == pytest.approx([3, 0.7], rel=1e-4)
    assert np.array_equal(serial.x, parallel.x)
    assert np.array_equal(serial.covariance, parallel.covariance)


def test_exception_in_python_loss_propagates(small_parts):
    X, y = make_problem(64, 3)
    calls = iter(range(10**6))

    def loss(z, y):
        if next(calls) > 10_000:
            raise LookupError("mine")
        return (memoryview(np.array([z], float))[0] - y) ** 2

    with pytest.raises(LookupError, match="mine"):
        fastgd.fit(X, y, loss=loss, method=fastgd.Batch(1e-3), tol=None, threads=2)


def test_exception_in_any_partition_propagates():
    code = """
import numba, numpy as np
from fastgd.runtime.thread_pool import partition_range, wake_workers
from fastgd.runtime.jit import inlined
from fastgd.runtime.parallel_for import make_job, run_parallel

@inlined
def body(part, worker, begin, end, failing):
    if part == failing:
        raise ValueError("mine")

@numba.njit(nogil=True)
def run(shared, failing):
    run_parallel(shared, make_job(body, (failing,)))

raised = 0
for failing in np.arange(900) % 9:
    wake_workers(1)
    try:
        run(partition_range(0, 64, 8, 2), failing)
    except ValueError:
        raised += 1
print(raised)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "800\n"


@pytest.mark.parametrize("method", ["auto", fastgd.MiniBatch(1024, 0.01)])
def test_workers_go_idle_after_fit(method):
    fastgd.fit(*make_problem(20_000, 50), method=method, threads=3, **FIXED_EPOCH_OPTIONS)
    pool, deadline = thread_pool._worker_state, time.monotonic() + 30
    assert pool.submitted_count > 1
    while pool.job_descriptor[parallel_for.EXITED_WORKERS] < pool.submitted_count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_fit_on_a_thread_that_outlives_the_main_one():
    code = """
import threading, numpy as np, fastgd
X = np.random.default_rng(0).normal(size=(60_000, 80))[:, ::2]
def late():
    threading.main_thread().join()
    print(fastgd.fit(X, X[:, 0], threads=2).status, fastgd.fit([(X, X[:, 0])] * 2).status)
threading.Thread(target=late).start()
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == "converged converged\n"
