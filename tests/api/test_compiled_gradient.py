"""`compile_gradient`, called from Python."""

import copy
import gc
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special

import fastgd
from fastgd.api import compiled_gradient


def logistic_loss(w, X, y, l2):
    z = X @ w
    return np.sum(np.logaddexp(0, z) - y * z) + l2 * (w @ w)


def make_problem(seed, row_count=30):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(row_count, 3)), rng.integers(0, 2, row_count).astype(float)
    return rng.normal(size=3), X, y, rng.random()


def assert_logistic_result(result, w, X, y, l2, rtol=1e-12):
    np.testing.assert_allclose(result[0], logistic_loss(w, X, y, l2), rtol)
    np.testing.assert_allclose(result[1], (special.expit(X @ w) - y) @ X + 2 * l2 * w, rtol)


def compile_at(f, x, *args):
    return fastgd.compile_gradient(f, x, args=args)


@pytest.fixture(scope="module")
def function():
    return compile_at(logistic_loss, np.zeros(3), np.zeros((30, 3)), np.zeros(30), 0.0)


def test_the_examples_fix_no_values(function):
    problems = [make_problem(seed) for seed in range(3)]
    results = [function(*problem) for problem in problems]
    for result, problem in zip(results, problems, strict=True):
        assert_logistic_result(result, *problem)


@pytest.mark.parametrize("example_order", "CF")
def test_any_layout_is_read(example_order):
    w, X, y, l2 = make_problem(0)
    function = compile_at(logistic_loss, w, np.asarray(X, order=example_order), y, l2)
    read_only = X.copy()
    read_only.flags.writeable = False
    for matrix in np.asfortranarray(X), read_only, np.broadcast_to(X[0], X.shape):
        assert_logistic_result(function(w, matrix, y, l2), w, matrix, y, l2)
    strided = w[::-1], np.repeat(X, 2, axis=1)[:, ::2], y[::-1], l2
    assert_logistic_result(function(*strided), *strided)


def test_lists_tables_and_numpy_scalars_are_converted(function):
    _, X, y, _ = make_problem(0)
    for l2 in 2, np.float32(2), np.array(2.0):
        result = function([1, 0, 2], pd.DataFrame(X), pd.Series(y), l2)
        assert_logistic_result(result, np.array([1, 0, 2]), X, y, 2)


def test_arrays_and_scalars_keep_their_dtypes():
    def f(x, rows, counts, mask, scale, shift, is_doubled):
        terms = np.where(mask, x[rows] * (counts + counts) * scale, 0)  # uint8 wraps around.
        return (2 if is_doubled else 1) * np.sum(terms**2) + x[shift % 3]

    rows, counts = np.array([2, -3, 2, 1], np.int32), np.array([1, 200, 3, 4], np.uint8)
    arrays = rows, counts, np.array([True, True, True, False]), np.float32([1, 2, 3, 4])
    x = np.array([1.0, 2.0, 3.0])
    function = compile_at(f, x, *arrays, 0, False)
    for scalars in (7, True), (np.int8(-1), False):
        value, gradient = function(x, *arrays, *scalars)
        assert value == f(x, *arrays, *scalars)
        assert gradient.tolist() == fastgd.gradient(f, x, args=(*arrays, *scalars)).tolist()
    with pytest.raises(TypeError, match=r"args\[4\] has the dtype float64.*an integer"):
        function(x, *arrays, 1.5, True)


def test_float32_variables_give_a_float32_gradient():
    w, X, y, l2 = make_problem(0)
    problem = *(array.astype(np.float32) for array in (w, X, y)), l2
    result = compile_at(logistic_loss, *problem)(*problem)
    assert result[1].dtype == np.float32
    assert_logistic_result(result, w, X, y, l2, rtol=1e-4)


def test_a_function_may_ignore_its_inputs():
    value, gradient = compile_at(lambda x, unused: 3, [1, 2], np.empty((0, 2)))(
        np.ones(2), np.empty((0, 2))
    )
    assert (value, gradient.tolist()) == (3, [0, 0])


def test_what_f_reads_elsewhere_is_fixed():
    weights = np.array([1.0, 2.0])
    function = compile_at(lambda x: weights @ x, [0, 0])
    weights[:] = 0
    assert function(np.ones(2))[1].tolist() == [1, 2]


def test_an_njit_function_with_loops_and_branches():
    @numba.njit
    def f(x, y):
        if x[1] <= 0:
            return np.inf
        residuals = np.empty(len(y))
        for i in range(len(y)):
            residuals[i] = max(y[i] - x[0], 0.0) / x[1]
        return np.sum(residuals**2) + math.log(x[1])

    y = np.array([1.0, 4.0, 6.0])
    function = compile_at(f, [0, 0], y)
    assert function(np.array([0.0, -1.0]), y)[0] == np.inf
    value, gradient = function(np.array([2.0, 2.0]), y)
    np.testing.assert_allclose([value, *gradient], [5 + math.log(2), -3, -4.5])


@pytest.mark.parametrize("row_count", [30, 20_000], ids=["stack", "heap"])
def test_threads_share_no_workspace(row_count):
    problems = [make_problem(seed, row_count) for seed in range(4)]
    function = compile_at(logistic_loss, *problems[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: function(*problem), problems * 25))
    for k, (value, gradient) in enumerate(results):
        assert (value, *gradient) == (results[k % 4][0], *results[k % 4][1])
    for result, problem in zip(results, problems, strict=False):
        assert_logistic_result(result, *problem, rtol=1e-10)


def test_scipy_takes_it_with_jac(function):
    w, *args = make_problem(0)
    result = optimize.minimize(function, w, args=tuple(args), jac=True, tol=1e-8)
    expected = optimize.minimize(logistic_loss, w, args=tuple(args), tol=1e-8).x
    np.testing.assert_allclose(result.x, expected, atol=1e-6)


def test_a_copy_outlives_the_original():
    problem = make_problem(0)
    original = compile_at(lambda *args: logistic_loss(*args), *problem)
    copies = copy.copy(original), copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    del original
    gc.collect()
    for function in copies:
        assert_logistic_result(function(*problem), *problem)


@pytest.mark.slow
def test_a_pickle_is_compiled_for_the_processor_that_loads_it(function, tmp_path):
    problem = make_problem(0)
    source = (
        "import pickle, sys; function, problem = pickle.load(sys.stdin.buffer); "
        "pickle.dump(function(*problem), sys.stdout.buffer)"
    )
    environment = {"NUMBA_CPU_NAME": "generic", "FASTGD_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", source],
        input=pickle.dumps((function, problem)),
        env=os.environ | environment,
    )
    assert_logistic_result(pickle.loads(output), *problem)
    assert any(tmp_path.glob("*.program"))


def test_a_pickle_of_another_version_is_refused(function, monkeypatch):
    content = pickle.dumps(function)
    monkeypatch.setattr(compiled_gradient, "hash_compiler_sources", lambda: b"later")
    with pytest.raises(pickle.UnpicklingError, match="another version"):
        pickle.loads(content)


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, np.zeros(4), ValueError, r"x has the shape \(4,\).*\(3,\)"),
        (0, np.zeros((3, 1)), ValueError, "x has the shape"),
        (0, np.zeros(3, int), TypeError, "x has the dtype int"),
        (1, np.zeros((3, 30)), ValueError, r"args\[0\] has the shape \(3, 30\)"),
        (1, np.zeros((30, 3), np.float32), TypeError, r"args\[0\] has the dtype float32"),
        (1, np.zeros((30, 3), ">f8"), TypeError, r"args\[0\] must be"),
        (1, sparse.csr_array((30, 3)), TypeError, r"args\[0\] must be"),
        (2, 1.0, ValueError, r"args\[1\] has the shape \(\)"),
        (2, np.ma.masked_all(30), ValueError, r"args\[1\] has masked"),
        (3, np.ones(1), ValueError, r"args\[2\] has the shape"),
        (3, 1j, TypeError, r"args\[2\] must be"),
        (3, None, TypeError, r"args\[2\] must be"),
    ],
)
def test_a_mismatched_argument_is_refused(function, index, value, error, message):
    arguments = list(make_problem(0))
    arguments[index] = value
    with pytest.raises(error, match=message):
        function(*arguments)


@pytest.mark.parametrize("count", [0, 3, 5])
def test_a_wrong_argument_count_is_refused(function, count):
    with pytest.raises(TypeError, match=f"takes 4 arguments.*has {count}"):
        function(*(*make_problem(0), 1.0)[:count])


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_an_index_out_of_bounds_is_refused(index):
    def f(x, rows, k):
        return np.sum(x[rows] ** 2) + np.bincount(rows % 3, minlength=3)[k] * x[0]

    function = compile_at(f, np.ones(3), np.arange(2), 0)
    for args in (np.array([0, index]), 0), (np.arange(2), index):
        with pytest.raises(IndexError, match="out of bounds"):
            function(np.ones(3), *args)


def test_an_index_on_a_branch_that_is_not_taken_is_no_error():
    function = compile_at(lambda x, k: x[k] if k < 2 else 0.0, [1, 2], 0)
    assert function(np.ones(2), 5)[0] == 0


def halve_until_small(x):
    while x[0] > 1e-3:
        x = x / 2
    return x[0]


def make_stateful_function():
    state = {0: 0.0}

    def f(x):
        state[0] = state[0] + x[0]
        return state[0]

    return f


@pytest.mark.parametrize(
    ("f", "x", "args", "error", "message"),
    [
        (halve_until_small, [1], (), TypeError, r"line \d+ of .*while x\[0\] > 1e-3"),
        (lambda x, n: x[:n].sum(), [1, 2], (1,), TypeError, r"size, a slice.*line \d+"),
        (lambda x: special.airy(x[0])[0], [1], (), TypeError, "airy"),
        (lambda x, t: x @ t["a"], [1], (pd.DataFrame({"a": [1]}),), TypeError, "as a DataFrame"),
        (lambda x: sum(x[0] for _ in range(10**6)), [1], (), TypeError, "loops unroll"),
        (make_stateful_function(), [1], (), TypeError, "keeps state"),
        (lambda x: x, [1, 2], (), TypeError, "must return one real number"),
        (lambda x: x[2], [1, 2], (), IndexError, "out of bounds"),
        (lambda x, k: x[k], [1, 2], (2,), IndexError, "out of bounds"),
        (lambda x: x[0] * (1 if type(x) is np.ndarray else 2), [0], (), ValueError, "its compiled"),
        (lambda x: x[0] + np.random.default_rng().random(), [0], (), ValueError, "and then"),
        (lambda x, name: x[0], [1], ("text",), TypeError, r"args\[0\] must be"),
        (np.sum, [[1, 2]], (), ValueError, "x must be a 1-D array"),
        (np.sum, [], (), ValueError, "x must be a 1-D array"),
        (np.sum, [np.nan], (), ValueError, "NaN"),
        (None, [1], (), TypeError, "f must be a function"),
    ],
)
def test_a_function_that_cannot_be_compiled_is_refused(f, x, args, error, message):
    with pytest.raises(error, match=message):
        fastgd.compile_gradient(f, x, args=args)


def test_cancellation_is_no_mismatch():
    data = np.random.default_rng(0).normal(1e6, 1, 1000)

    def f(x, data):
        return (np.sum((data + 1e-6 * x[0]) ** 2) - np.sum(data) ** 2 / 1000) / 1000

    np.testing.assert_allclose(compile_at(f, [0], data)(np.zeros(1), data)[1], 2, rtol=1e-6)
