"""A compiled gradient inside the user's `@njit` code."""

import gc
import os
import subprocess
import sys
from unittest import mock

import numba
import numpy as np
import pytest

import fastgd

TARGETS, ROWS = np.array([1.0, 2.0, 4.0]), np.array([0, 1, 1])


def compile_scaled(factor):
    def f(x, targets, rows, weight):
        return factor * weight * np.sum((x[rows] - targets) ** 2)

    return fastgd.compile_gradient(f, np.zeros(2), args=(TARGETS, ROWS, 1.0))


GLOBAL_FUNCTION = compile_scaled(2.0)


@numba.njit
def call_function(function, *arguments):
    return function(*arguments)


def test_it_is_a_global_a_closure_or_an_argument():
    def make_caller(function):
        @numba.njit
        def call_all(argument, x):
            results = GLOBAL_FUNCTION(x, TARGETS, ROWS, 1), function(x, TARGETS, ROWS, 1)
            return (*results, argument(x, TARGETS, ROWS, 1))

        return call_all

    call_all = make_caller(compile_scaled(3.0))
    for factor in 5.0, 7.0:
        results = call_all(compile_scaled(factor), np.zeros(2))
        assert [(value, *gradient) for value, gradient in results] == [
            (21 * k, -2 * k, -12 * k) for k in (2, 3, factor)
        ]
    assert len(call_all.signatures) == 1


def read_gradient(function, x):
    for _ in range(2):
        _, gradient = function(x, TARGETS, ROWS, 1.0)
    return gradient[0] + function(x, TARGETS, ROWS, 1.0)[1][1]


def read_last_value(function, x):
    value = 0.0
    for _ in range(2):
        value, _gradient = function(x, TARGETS, ROWS, 1.0)
    return value


def read_value_by_index(function, x):
    return function(x, TARGETS, ROWS, 1.0)[-2] + function(x, TARGETS, ROWS, 1.0)[:1][0]


@pytest.mark.parametrize("caller", [read_gradient, read_last_value, read_value_by_index])
def test_the_value_is_omitted_only_if_it_is_never_read(caller):
    function, x = compile_scaled(3.0), np.zeros(2)
    with mock.patch.object(function, "link_code", wraps=function.link_code) as link_code:
        assert numba.njit(caller)(function, x) == caller(function, x)
    assert link_code.call_count == (caller is read_gradient)


def test_compiled_code_keeps_it_alive():
    namespace = {"function": compile_scaled(3.0), "TARGETS": TARGETS, "ROWS": ROWS}
    call_global = numba.njit(eval("lambda x: function(x, TARGETS, ROWS, 1.0)[0]", namespace))
    assert call_global(np.zeros(2)) == 63
    stored = numba.typed.List([compile_scaled(5.0)])
    namespace["function"] = None
    gc.collect()
    compile_scaled(7.0)
    assert call_global(np.zeros(2)) == 63
    assert stored[0](np.zeros(2), TARGETS, ROWS, 1.0)[0] == 105


def test_it_runs_under_prange():
    @numba.njit(parallel=True)
    def evaluate_columns(function, points):
        results = np.empty((points.shape[1], 3))
        for i in numba.prange(points.shape[1]):
            results[i, 0] = GLOBAL_FUNCTION(points[:, i], TARGETS, ROWS, i)[0]
            results[i, 1:] = function(points[:, i], TARGETS, ROWS, i)[1]
        return results

    points = np.random.default_rng(0).normal(size=(2, 1000))
    expected = [np.r_[GLOBAL_FUNCTION(x, TARGETS, ROWS, i)] for i, x in enumerate(points.T)]
    np.testing.assert_allclose(evaluate_columns(GLOBAL_FUNCTION, points), expected, rtol=1e-13)


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs a worker thread")
def test_an_error_on_a_worker_thread_is_reported(monkeypatch):
    @numba.njit(parallel=True)
    def evaluate_rows(rows):
        total = 0.0
        for i in numba.prange(len(rows)):
            total += GLOBAL_FUNCTION(TARGETS[:2], TARGETS, rows[i], 1.0)[0]
        return total

    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    try:
        evaluate_rows(np.array([ROWS, ROWS + 1]))
    except SystemError as error:  # The calling thread took that row.
        reports.append(type(error.__cause__))
    assert reports == [IndexError]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.zeros(3), TARGETS, ROWS, 1.0), ValueError, "x does not have the shape"),
        ((np.zeros(2), TARGETS, ROWS[:2], 1.0), ValueError, r"args\[1\] does not have the shape"),
        ((np.zeros(2), TARGETS, ROWS + 1, 1.0), IndexError, "out of bounds"),
        ((np.zeros(2), TARGETS[None], ROWS, 1.0), ValueError, r"args\[0\] does not have the shape"),
        ((np.zeros(2), ROWS, ROWS, 1.0), TypeError, r"args\[0\] has the type array\(int64"),
        ((np.zeros(2), TARGETS, ROWS, None), TypeError, r"args\[2\] has the type none"),
        ((np.zeros(2), TARGETS, ROWS), TypeError, "takes 4 arguments"),
    ],
)
def test_a_mismatched_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        call_function(GLOBAL_FUNCTION, *arguments)


CACHED_CALLERS = """
import sys, warnings
import numba, numpy as np, fastgd

factor = float(sys.argv[1])
function = fastgd.compile_gradient(lambda x: np.sum((x - factor) ** 2), np.zeros(int(factor)))

@numba.njit(cache=True)
def call_global(x):
    return function(x)[0]

@numba.njit(cache=True)
def call_argument(function, x):
    return function(x)[0], fastgd.kernels.minimize(function, x)[1]

x = np.zeros(int(factor))
with warnings.catch_warnings(record=True) as caught:
    print(call_global(x), *call_argument(function, x), x[0].round(6))
assert ["Cannot cache" in str(w.message) and "call_global" in str(w.message) for w in caught] == [1]
print(len(call_global.stats.cache_hits), len(call_argument.stats.cache_hits))
"""


@pytest.mark.slow
def test_a_cached_caller_holds_no_address(tmp_path):
    (script := tmp_path / "callers.py").write_text(CACHED_CALLERS)
    outputs = [
        subprocess.check_output([sys.executable, script, factor], env=os.environ, text=True).split()
        for factor in ("2", "3")
    ]
    assert outputs == [
        ["8.0", "8.0", "True", "2.0", "0", "0"],
        ["27.0", "27.0", "True", "3.0", "0", "1"],
    ]
