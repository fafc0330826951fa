"""The code paths for large data, run on small data by lowering the thresholds in `costs`."""

import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import costs
from fastgd.compiler.programs.function import compile_function
from fastgd.compiler.programs.step import compile_step
from tests.fixtures import models
from tests.fixtures.standard_functions import rosenbrock
from tests.support import (
    DESCENT_METHODS,
    KINKED_LOSSES,
    LOSSES,
    build_reference_objective,
    get_theta,
    make_problem,
)

pytestmark = pytest.mark.slow

UNIT_COSTS = {
    "ROW_WORK",
    "SPARSE_ENTRY_WORK",
    "PRODUCT_WORK",
    "SPARSE_PRODUCT_WORK",
    "BASE_COMPILE_COST",
}
# Lowering these would prevent every function from compiling; see `test_long_tapes`.
TAPE_LIMITS = {"MAX_COMPILE_COST", "MAX_DESCENT_COMPILE_COST", "MAX_TAPE_STEPS", "MAX_TAPE_VALUES"}
LOWERED_THRESHOLDS = {
    "PARTITION_WORK": 500,
    "PARALLEL_PROGRAM_WORK": 1,
    "PROGRAM_PARTITION_WORK": 1000,
    "STACK_BYTES": 16,
    "MAX_NEST_OPERATIONS": 8,
    "MAX_INLINED_OPERATIONS": 1,
    "MAX_INLINED_WORK": 1,
    "PREFETCHED_TABLE_SIZE": 1,
    "MAX_PROGRAM_CACHE_BYTES": 2**26,
    "MAX_WORKSPACE_BYTES": 2**26,
    "BATCH_PARTITION_WORK": 1,
    "BATCH_PARTITION_ROWS": 8,
    "CURVE_PARTITION_WORK": 50,
    "MULTISTART_THREAD_WORK": 1,
    "COPY_THREAD_ENTRIES": 100,
    "FOLD_THREAD_WORK": 1,
    "BACKGROUND_WORK": 100,
    "ORTHOGONALIZED_ENTRIES": 1000,
    "ORTHOGONALIZED_COLUMNS": 8,
    "SCORED_ROWS": 16,
    "SDCA_PARALLEL_WIDTH": 1,
    "PASS_SLICE_WORK": 5000,
    "SLICE_WORK": 5000,
    "FUNCTION_SLICE_WORK": 1000,
    "CHOLESKY_SLICE_ROWS": 8,
    "UPDATE_BLOCK_WORK": 1000,
    "CACHED_ENTRIES": 500,
    "L1_CACHE_ENTRIES": 1,
    "SLICE_BYTES": 2**13,
    "LARGE_ENTRIES": 100,
    "IN_PLACE_ENTRIES": 100,
    "MAX_HESSIAN": 8,
    "MAX_FUNCTION_HESSIAN": 1,
    "START_BATCH_ENTRIES": 1,
    "HISTORY_ENTRIES": 1,
    "INT32_ENTRIES": 100,
    "ALIGNMENT_WORK": 1,
    "SCORING_ENTRIES": 4,
    "LARGE_WORK": 100,
    "BLOCK_SAMPLE_ROWS": 16,
    "CALL_WORK": 1,
    "GRAM_SETUP_WORK": 1,
    "TINY_ENTRIES": 1,
    "TIGHT_TOLERANCE_WORK": 1,
    "SMALL_STEP_WORK": 1,
    "REFINED_COLUMNS": 1,
    "TIGHT_TOLERANCE_PASS_WORK": 1,
    "MIN_LOOKAHEAD_WORK": 1,
    "ARROW_LABELS": 2,
    "CG_HISTORY_ENTRIES": 1,
    "INITIAL_WORKING_SET": 1,
    "ADMITTED_COLUMNS": 1,
    "SWEEP_WORK": 1,
    "PATH_COLUMNS": 1,
    "SPARSE_PATH_COLUMNS": 4,
    "COMPARED_POINTS": 10,
    "MAPPED_BYTES": 1,
    "PASS_ROWS": 7,
    "ROUND_WORK": 5000,
    "ROUND_WORK_PER_ENTRY": 1,
    "MAX_POLISHED_PARAMETERS": 1,
}
# Lowering these two disables code paths that the others enable, so test both values of each.
_EXCLUSIVE_THRESHOLDS = "MAX_HESSIAN", "PASS_SLICE_WORK"
THRESHOLD_SETS = {
    "+".join(unchanged) or "all": {
        name: threshold for name, threshold in LOWERED_THRESHOLDS.items() if name not in unchanged
    }
    for unchanged_count in range(3)
    for unchanged in itertools.combinations(_EXCLUSIVE_THRESHOLDS, unchanged_count)
}
STORAGES = {"C": np.asarray, "Fortran": np.asfortranarray, "CSR": sparse.csr_array}


def lower_thresholds(threshold_set="all"):
    return mock.patch.multiple(costs, **THRESHOLD_SETS[threshold_set])


def test_every_threshold_is_lowered():
    assert (
        LOWERED_THRESHOLDS.keys()
        == {name for name in vars(costs) if name.isupper()} - UNIT_COSTS - TAPE_LIMITS
    )
    assert all(threshold < getattr(costs, name) for name, threshold in LOWERED_THRESHOLDS.items())


def assert_reaches_optimum(model, X, y, loss, options, tol):
    baseline = fastgd.fit(X, y, loss=LOSSES[loss][0], **options)
    assert model.converged
    assert model.objective == pytest.approx(
        baseline.objective, rel=2e-4 + tol if loss in KINKED_LOSSES else tol
    )
    objective = build_reference_objective(X, y, loss, **options)[0]
    assert model.objective == pytest.approx(objective.value(get_theta(model)), rel=1e-10)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("storage", STORAGES)
def test_default_fit_reaches_optimum(storage, loss):
    X, y = make_problem(1500 if loss not in KINKED_LOSSES else 300, 11, loss, density=0.5)
    for threshold_set, options in itertools.product(
        THRESHOLD_SETS, [{}, {"l2": 0.01}, {"l1": 0.03}]
    ):
        if storage == "Fortran" and (options or loss not in ("squared", "softmax", "quantile")):
            continue
        with lower_thresholds(threshold_set):
            model = fastgd.fit(STORAGES[storage](X), y, loss=LOSSES[loss][0], **options)
            scores = model.decision_function(STORAGES[storage](X))
        assert_reaches_optimum(model, X, y, loss, options, 2e-8)
        assert_allclose(scores, X @ model.coef.T + model.intercept, atol=1e-12)


@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax", "squared_hinge_3", "quantile"])
@pytest.mark.parametrize("method", DESCENT_METHODS)
@pytest.mark.parametrize("storage", ["C", "CSR"])
def test_descents_reach_optimum(storage, method, loss):
    (X, y), options = make_problem(400, 11, loss, density=0.5), {"l2": 0.01}
    with lower_thresholds("MAX_HESSIAN"):
        model = fastgd.fit(STORAGES[storage](X), y, loss=LOSSES[loss][0], method=method, **options)
    assert_reaches_optimum(model, X, y, loss, options, 2e-3)


@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax"])
@pytest.mark.parametrize("input_format", ["chunks", "memory map", "whole numbers", "table"])
def test_chunks_memory_maps_integers_and_tables(input_format, loss, tmp_path):
    X, y = make_problem(4000, 3, loss)
    X = np.round(10 * X)
    if input_format == "memory map":
        rows = np.memmap(tmp_path / "X", "i2", "w+", shape=X.shape)
        rows[:] = X
    elif input_format == "table":
        rows = pd.DataFrame(X).assign(kind=np.array([*"abc"])[np.arange(4000) % 3])
        X = pd.get_dummies(rows).to_numpy(float)
    else:
        rows = X.astype(int) if input_format == "whole numbers" else X
    inputs = (
        [[(X[:2000], y[:2000]), (X[2000:], y[2000:])]] if input_format == "chunks" else [rows, y]
    )
    with lower_thresholds("MAX_HESSIAN"):
        model = fastgd.fit(*inputs, loss=LOSSES[loss][0], l2=0.01)
        predictions = model.predict(rows)
    assert_reaches_optimum(model, X, y, loss, {"l2": 0.01}, 2e-8)
    assert_allclose(predictions, model.predict(rows), atol=1e-12)


@pytest.mark.parametrize("method", ["auto", "batch", fastgd.Batch(1e-3)], ids=str)
def test_functions_and_curves(method, request):
    compile_function.cache_clear()  # The cache holds code compiled under other thresholds.
    request.addfinalizer(compile_function.cache_clear)
    x = np.linspace(0, 5, 300)
    with lower_thresholds():
        result = fastgd.minimize(rosenbrock, np.zeros(3), starts=3, bounds=(0, 2), method=method)
        curve = fastgd.curve_fit(lambda x, a, k: a * np.exp(-k * x), x, 3 * np.exp(-x / 2), [1, 1])
    assert all(run.converged for run in (*result.runs, curve))
    assert_allclose(result.x, 1, rtol=1e-5)
    assert_allclose(curve.x, [3, 0.5])


@pytest.mark.parametrize("limit", [None, "MAX_TAPE_STEPS", "MAX_TAPE_VALUES"])
def test_long_tapes(limit):
    def f(x):
        return rosenbrock(x) + np.mean(np.zeros(40_000) * x[0] * x[1])

    with mock.patch.multiple(
        costs, **{name: 1 for name in TAPE_LIMITS if "COMPILE_COST" in name or name == limit}
    ):
        result = fastgd.minimize(f, np.zeros(3))
    assert (result.converged, result.compiled) == (True, limit is None)
    assert_allclose(result.x, 1, rtol=1e-4)


@pytest.mark.parametrize(
    "method", [fastgd.MiniBatch(6, 0.1, "momentum"), fastgd.Batch(0.1)], ids=str
)
def test_parallel_training_matches_serial(method, request):
    X, y = make_problem(40, 140, "softmax")
    arguments = models.classes, models.init_layers([140, 21, 9, 3]), (X, y.astype(int))
    serial = fastgd.train(*arguments, method=method, max_epochs=3, tol=None)
    compile_step.cache_clear()
    request.addfinalizer(compile_step.cache_clear)
    with lower_thresholds():
        parallel = fastgd.train(*arguments, method=method, max_epochs=3, tol=None, threads=3)
    assert_allclose(parallel.x[0][0], serial.x[0][0], atol=1e-12)
    assert_allclose(parallel.history.loss, serial.history.loss)
