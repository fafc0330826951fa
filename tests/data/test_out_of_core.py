"""Fits on chunks, memory maps and Dask reach the same optimum as fits in memory."""

import threading
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import fit
from tests.fixtures.placement import persist_evenly
from tests.support import (
    KINKED_LOSSES,
    LOSSES,
    METHODS,
    assert_bitwise_equal,
    get_theta,
    make_problem,
)

pytestmark = pytest.mark.slow


def split_into_chunks(*arrays, chunk_size=70):
    return [
        tuple(array[start : start + chunk_size] for array in arrays)
        for start in range(0, len(arrays[1]), chunk_size)
    ]


def make_unscaled_problem(loss, row_count=400):
    """Return badly scaled rows sorted by target, so that chunks differ in labels and in scale."""
    X, y = make_problem(row_count, 5, loss, density=0.6)
    order = np.argsort(y, kind="stable")
    return X[order] * [1, 10, 1e3, 1e-2, 1] + [0, 0, 0, 0, 1e4], y[order]


def get_tolerance(method, loss):
    return 2e-3 if method in ("sgd", "minibatch") or loss in KINKED_LOSSES else 1e-8


@pytest.mark.parametrize(
    "loss", ["squared", "poisson", "logistic", "softmax", "squared_hinge_3", "quantile"]
)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_chunked_fit_matches_in_memory(storage, method, loss):
    X, y = make_unscaled_problem(loss)
    sample_weight, class_count = np.arange(400) % 3 * (np.arange(400) >= 70), LOSSES[loss][2]
    offset = np.random.default_rng(0).normal(0, 0.2, (400, class_count) if class_count > 2 else 400)
    options = {"loss": LOSSES[loss][0], "l2": 0.01, "l1": 0.001}
    model = fit(split_into_chunks(storage(X), y, sample_weight, offset), method=method, **options)
    assert model.converged
    assert model.objective == pytest.approx(
        fit(X, y, sample_weight=sample_weight, offset=offset, **options).objective,
        rel=get_tolerance(method, loss),
    )


@pytest.mark.parametrize(
    "method",
    [
        fastgd.SGD(0.01, shuffle=False),
        fastgd.MiniBatch(10, 0.01, "adam", shuffle=False),
        fastgd.Batch(0.1),
    ],
    ids=str,
)
def test_fixed_rate_iterates_are_independent_of_chunking(method):
    options = {"method": method, "tol": None, "max_epochs": 3}
    assert_allclose(
        get_theta(fit(split_into_chunks(*make_unscaled_problem("squared")), **options)),
        get_theta(fit(*make_unscaled_problem("squared"), **options)),
        rtol=1e-8,
    )


def test_resuming_on_chunks():
    chunks, options = (
        split_into_chunks(*make_unscaled_problem("squared")),
        {"method": "sgd", "tol": None},
    )
    assert_bitwise_equal(
        fit(chunks, init=fit(chunks, max_epochs=3, **options), max_epochs=3, **options),
        fit(chunks, max_epochs=6, **options),
    )


def test_chunks_with_collinearity_separation_and_other_options():
    X, y = make_problem(900, 3)
    collinear = np.c_[X[:, 0], X[:, 0] + 1e-7 * X[:, 1], X[:, 2]]
    assert fit(split_into_chunks(collinear, y)).objective == pytest.approx(
        fit(X, y).objective, rel=1e-8
    )
    with pytest.warns(fastgd.ConvergenceWarning, match="separable"):
        assert fit(split_into_chunks(X, X[:, 0] > 0), loss="logistic").status == "unbounded"
    X, y = make_problem(140, 4000, density=0.05)
    assert fit(split_into_chunks(sparse.csr_array(X), y), l1=0.02).objective == pytest.approx(
        fit(X, y, l1=0.02).objective, rel=1e-8
    )
    assert fit(split_into_chunks(X[:, :90], y), validation=0.3, method="sgd").status == "stopped"
    custom_loss_model = fit(split_into_chunks(X[:, :9], y), loss=lambda z, y: (z - y) ** 2 / 2)
    assert custom_loss_model.objective == pytest.approx(fit(X[:, :9], y).objective)


def make_categorical_table():
    X, y = make_unscaled_problem("logistic")
    return pd.DataFrame(
        {
            "a": X[:, 0],
            "b": X[:, 4],
            "town": np.array(list("uvwx"))[np.arange(400) // 130 * (X[:, 1] > 0)],
        }
    ), np.where(y > 0, "yes", "no")


def test_table_chunks_merge_categories():
    table, y = make_categorical_table()
    chunks = [
        (chunk.iloc[:, :: (-1) ** k], labels)
        for k, (chunk, labels) in enumerate(split_into_chunks(table, y))
    ]
    model, in_memory_model = (
        fit(chunks, loss="logistic", l2=0.01),
        fit(table, y, loss="logistic", l2=0.01),
    )
    assert model.feature_names == in_memory_model.feature_names
    assert_allclose(model.predict_proba(table), in_memory_model.predict_proba(table), atol=1e-4)


def test_buffer_reusing_reader_runs_on_calling_thread():
    X, y = make_problem(40_000, 30)
    buffer, threads = np.empty((4000, 30)), set()

    def read_chunks():
        for start in range(0, len(X), 4000):
            threads.add(threading.current_thread())
            buffer[:] = X[start : start + 4000]
            yield buffer, y[start : start + 4000]

    assert fit(read_chunks).objective == pytest.approx(fit(X, y).objective, rel=1e-8)
    assert threads == {threading.current_thread()}


class SinglePassChunks:
    def __init__(self):
        self.chunks = iter(split_into_chunks(*make_problem(200)))

    def __iter__(self):
        return self.chunks


@pytest.mark.parametrize(
    ("chunks", "error", "pattern"),
    [
        (iter(split_into_chunks(*make_problem(200))), TypeError, "one pass would exhaust"),
        (SinglePassChunks(), ValueError, "200 rows on the first pass and 0"),
        ([], ValueError, "no rows"),
        ([[1, 2], [3, 4]], TypeError, "y is missing"),
        ([make_problem(9, 2), make_problem(9, 3)], ValueError, "2 columns, and another 3"),
        ([make_problem(2, 1), ([[1], [np.nan]], [1, 2])], ValueError, r"chunk 1: X\[1, 0\] is NaN"),
        (
            [(pd.DataFrame({"a": values}), [1, 2]) for values in ([1, 2], ["3", "n/a"])],
            ValueError,
            "'a' of X has 'n/a'",
        ),
    ],
    ids=range(7),
)
def test_invalid_chunks_raise(chunks, error, pattern):
    with pytest.raises(error, match=pattern):
        fit(chunks)


@pytest.mark.parametrize(
    ("method", "dtype", "order"),
    [
        ("auto", "i2", "C"),
        ("batch", ">f8", "C"),
        ("sgd", "f8", "F"),
        ("minibatch", "f4", "C"),
        ("auto", "f8", "C"),
    ],
)
def test_memory_map_is_not_fully_copied(method, dtype, order, tmp_path, monkeypatch):
    monkeypatch.setattr("fastgd.costs.SLICE_BYTES", 2**19)
    X, y = make_problem(40_000, 60)
    mapped = np.memmap(tmp_path / "X", dtype, "w+", shape=X.shape, order=order)
    mapped[:] = X = np.round(100 * X)
    # Compile first, so that tracemalloc excludes the compiler.
    fit(mapped, y, method=method).predict(mapped)
    tracemalloc.start()
    model = fit(mapped, y, method=method)
    predictions = model.predict(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert model.objective == pytest.approx(
        fit(X, y).objective, rel=get_tolerance(method, "squared")
    )
    assert_allclose(predictions, X @ model.coef + model.intercept, atol=1e-9)


@pytest.fixture(scope="module")
def client():
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "processes": True,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.xdist_group("cluster")
class TestDaskCluster:
    @pytest.mark.parametrize(
        ("loss", "method"), [("squared", "batch"), ("logistic", "batch"), ("softmax", "auto")]
    )
    def test_array_fit_matches_in_memory(self, client, loss, method):
        X, y = make_unscaled_problem(loss)
        options = {"loss": LOSSES[loss][0], "l2": 0.01, "sample_weight": 1 + np.arange(400) % 3}
        blocks = da.from_array(X, chunks=(150, 2))
        model = fit(blocks, da.from_array(y, chunks=77), method=method, **options)
        assert model.objective == pytest.approx(fit(X, y, **options).objective, rel=1e-8)
        lazy = model.predict(blocks)
        assert (type(lazy), lazy.shape) == (da.Array, (400,))
        assert_allclose(lazy.compute(), model.predict(X))

    def test_a_frame_with_an_empty_partition(self, client):
        table, y = make_categorical_table()
        frame = dd.from_pandas(table.assign(y=y, row=range(400)), npartitions=4)
        frame = frame[frame.row >= 100]
        model = fit(frame[list(table)], frame.y, loss="logistic", l2=0.01)
        in_memory_model = fit(table[100:], y[100:], loss="logistic", l2=0.01)
        assert model.objective == pytest.approx(in_memory_model.objective, rel=1e-8)
        assert_allclose(
            model.predict_proba(frame).compute(),
            in_memory_model.predict_proba(table[100:]),
            atol=1e-4,
        )

    def test_a_frame_from_parquet(self, client, tmp_path):
        table, y = make_categorical_table()
        dd.from_pandas(table.assign(y=y), npartitions=6).to_parquet(tmp_path)
        frame, options = dd.read_parquet(tmp_path), {"loss": "logistic", "l2": 0.01}
        for labels in frame.y, frame.y.repartition(npartitions=2):
            assert fit(frame[list(table)], labels, **options).objective == pytest.approx(
                fit(table, y, **options).objective, rel=1e-8
            )

    def test_blocks_are_not_transferred(self, client):
        def count_bytes_sent():
            return sum(
                client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
            )

        X = da.random.default_rng(0).normal(size=(400_000, 20), chunks=(50_000, 20))
        X, y = persist_evenly(client, X, X[:, 0] + X[:, 1] ** 3)
        fit(X, y)  # Compile first: work stealing moves blocks off a worker that is compiling.
        before = count_bytes_sent()
        assert fit(X, y).converged
        # The scheduler may still rebalance one block.
        assert count_bytes_sent() - before < X.nbytes / 4

    def test_fit_survives_worker_removal(self, client):
        X, y = make_unscaled_problem("logistic")
        removed_worker = next(iter(client.nthreads()))

        def remove_worker(state):
            if state.epoch == 1:
                assert client.has_what()[removed_worker]
                client.sync(
                    client.cluster.scheduler.remove_worker, removed_worker, stimulus_id="lost"
                )

        options = {"loss": "logistic", "l2": 0.01}
        model = fit(da.from_array(X, chunks=40), y, callback=remove_worker, **options)
        assert removed_worker not in client.nthreads()
        assert model.objective == pytest.approx(fit(X, y, **options).objective, rel=1e-8)
