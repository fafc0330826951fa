"""Portability: other SIMD widths, CPU limits, and running under a debugger."""

import os
import pickle
import re
import sys

import dask.array as da
import llvmlite.binding as llvm
import numpy as np
import pytest
from distributed import Client, LocalCluster
from llvmlite import ir
from numba.core import types
from numpy.testing import assert_allclose

import fastgd
from fastgd.runtime import memory, thread_pool
from fastgd.runtime.simd import LANES
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.support import ROOT, get_theta, make_problem, run_script

pytestmark = pytest.mark.slow

OTHER_LANES_ENVIRONMENT = {"FASTGD_LANES": str(12 - LANES)}


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.xdist_group("cluster")
def test_dask_worker_with_different_simd_width():
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=1, env=OTHER_LANES_ENVIRONMENT, **settings) as cluster,
        Client(cluster) as client,
    ):
        (worker_lanes,) = client.run(lambda: __import__("fastgd").runtime.simd.LANES).values()
        assert worker_lanes != LANES
        for loss, method in ("squared", "auto"), ("logistic", "auto"), ("logistic", "batch"):
            X, y = make_problem(300, 10, loss)  # The two SIMD widths pad 11 weights differently.
            blocks, options = da.from_array(X, chunks=(150, 10)), {"loss": loss, "l2": 0.01}
            model = fastgd.fit(blocks, y, method=method, **options)
            assert model.objective == pytest.approx(fastgd.fit(X, y, **options).objective, rel=1e-8)
            assert_allclose(model.predict(blocks).compute(), model.predict(X))
        chunks = [(X[:150], y[:150]), (X[150:], y[150:])]
        options = {"method": fastgd.MiniBatch(30, 0.1, shuffle=False), "tol": None, "max_epochs": 2}
        expected = fastgd.fit(chunks, **options).coef
        assert_allclose(fastgd.fit(blocks, y, **options).coef, expected, rtol=1e-10)
        arguments = lambda w, x, y: np.mean((x @ w - y) ** 2), np.zeros(10)
        expected = fastgd.train(*arguments, chunks, **options).x
        assert_allclose(fastgd.train(*arguments, (blocks, y), **options).x, expected, rtol=1e-10)


def test_pickles_resume_with_different_simd_width(tmp_path):
    X, y = make_problem(300, 10)
    options = {"method": fastgd.SGD(0.01, "adam"), "tol": None, "max_epochs": 2}
    estimator, model = GDRegressor().partial_fit(X, y + 5), fastgd.fit(X, y, **options)
    (tmp_path / "all").write_bytes(pickle.dumps((X, y, options, estimator, model)))
    code = """
import pickle, pathlib, sys, fastgd
X, y, options, estimator, model = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
for model in estimator.partial_fit(X, y + 5).model_, fastgd.fit(X, y, init=model, **options):
    print(model.intercept, *model.coef)
"""
    local_models = estimator.partial_fit(X, y + 5).model_, fastgd.fit(X, y, init=model, **options)
    subprocess_theta = run_script(ROOT, code, tmp_path / "all", **OTHER_LANES_ENVIRONMENT)
    assert_allclose(subprocess_theta, np.concatenate([*map(get_theta, local_models)]), rtol=1e-9)


def test_on_arm_a_full_vector_is_loaded_without_a_mask(monkeypatch):
    monkeypatch.setattr(memory, "AVX512", False)
    module, pointer = ir.Module(), ir.DoubleType().as_pointer()
    function = ir.Function(module, ir.FunctionType(memory.VECTOR, [pointer, memory.INT64]), "load")
    builder, (address, lane_count) = ir.IRBuilder(function.append_basic_block()), function.args
    builder.ret(memory._emit_masked_loads(builder, types.float64[::1], [address], lane_count)[0])
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    blocks = re.split(r"\n(?:\.LBB\w+:|// %bb)", assembly)
    # A q register holds two float64 values.
    loads = [len(re.findall(r"\bq\d+", block)) for block in blocks]
    assert max(loads) >= LANES // 2


@pytest.mark.parametrize(
    ("quota", "omp_num_threads", "expected"),
    [(2, "", 2), (64, "3", 3), (64, "4,2", 4), (2, "8", 2), (5, "many", 5), (5, "0", 5)],
)
def test_thread_count_respects_cpu_quota_and_omp_num_threads(
    quota, omp_num_threads, expected, monkeypatch
):
    monkeypatch.setattr(thread_pool, "cpu_count", lambda: quota)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    assert thread_pool._count_usable_cores.__wrapped__() == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_thread_count_respects_cpu_affinity():
    code = """
import os
from fastgd.runtime.thread_pool import resolve_thread_count
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(resolve_thread_count(None))
"""
    assert run_script(ROOT, code) == [1]


def test_estimators_under_a_debugger():
    def trace(frame, *_):
        frame.f_locals  # noqa: B018
        return trace

    original = sys.gettrace()
    sys.settrace(trace)
    try:
        estimators = GDRegressor(l2=2.0), GDClassifier(l2=2.0)
    finally:
        sys.settrace(original)
    assert [(estimator.loss, estimator.l2) for estimator in estimators] == [
        ("squared", 2),
        ("logistic", 2),
    ]
