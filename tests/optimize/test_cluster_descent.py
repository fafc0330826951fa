"""Stochastic descent on a `dask.distributed` cluster, for `fit` and `train`."""

import itertools
import os
import pickle
import signal
import threading
import time
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits

import fastgd
from fastgd import SGD, Batch, MiniBatch, costs, fit, train
from fastgd.data.block_mixing import compute_span_indices
from fastgd.data.cluster_blocks import assign_threads
from tests.fixtures import models
from tests.fixtures.placement import persist_evenly
from tests.support import make_problem

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("cluster"),
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
]

# One block is empty, one is shorter than a batch, and the last batch is short.
BLOCK_SIZES = (70, 0, 5, 101, 64, 63)
X, Y = make_problem(sum(BLOCK_SIZES), 10)
MAX_TIME = 6  # Many times what the passes before the stalled block take.
THREE_EPOCHS = {"max_epochs": 3, "tol": None}


@pytest.fixture(scope="module")
def client():
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # Any free HTTP port.
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client


def split_chunks(*arrays):
    edges = itertools.pairwise(np.cumsum([0, *BLOCK_SIZES]))
    return [tuple(array[start:stop] for array in arrays) for start, stop in edges]


def make_blocks(array):
    """Return `array`, which may be sparse, as a Dask array of `BLOCK_SIZES`."""
    blocks = [
        da.from_delayed(dask.delayed(chunk), chunk.shape, meta=chunk[:0])
        for (chunk,) in split_chunks(array)
    ]
    return da.concatenate(blocks)


def count_bytes_sent(client):
    """Return the bytes that the workers have sent to the client, and to each other."""

    def read_log(dask_worker):
        return [(entry["who"], entry["total"]) for entry in dask_worker.transfer_outgoing_log]

    entries = [*itertools.chain(*client.run(read_log).values())]
    to_workers = sum(total for receiver, total in entries if receiver)
    return np.array([sum(total for _, total in entries) - to_workers, to_workers])


@pytest.fixture(scope="module")
def large_blocks(client):
    """48 MB of shuffled rows, which is too much to be mixed for its size alone."""
    x = da.random.default_rng(0).normal(size=(600_000, 10), chunks=(75_000, 10))
    noise = da.random.default_rng(1).normal(size=600_000, chunks=75_000)
    return persist_evenly(client, x, x[:, 0] - 2 * x[:, 1] + noise)


def test_a_span_is_spread_over_the_rows_and_spans_cover_them():
    spans = [compute_span_indices(1000, start, start + 100) for start in range(950, 1950, 100)]
    assert_array_equal(np.sort(np.concatenate(spans)), np.arange(1000))
    assert_allclose([np.bincount(span // 250) for span in spans], 25, atol=5)


def test_blocks_leave_their_worker_only_to_balance_the_threads():
    assert assign_threads([["a"], ["b"], ["b"], ["a"]], ["a", "b"]) == [0, 1, 1, 0]
    assert assign_threads([["a"], ["a"], ["a"], ["b"]], ["a", "b"]) == [0, 0, 1, 1]
    assert assign_threads([["a"], ["a"], ["lost"]], ["a", "b", "a"]) == [0, 2, 1]


class TestFit:
    @pytest.mark.parametrize(
        ("method", "convert", "options"),
        [
            (SGD(0.01), np.asarray, {"validation": 0.2}),
            (MiniBatch(16, lambda t: 0.1 / (1 + t), "adam", average=True), np.asfortranarray, {}),
            (SGD(0.01), sparse.csr_array, {"l1": 0.01}),
        ],
    )
    def test_a_fixed_rate_gives_the_iterates_of_chunks(self, client, method, convert, options):
        options = options | THREE_EPOCHS | {"method": method}
        expected = fit(split_chunks(convert(X), Y), **options)
        for scheduler in client, "threads":
            with dask.config.set(scheduler=scheduler):
                model = fit(make_blocks(convert(X)), Y, **options)
            assert_allclose(model.coef, expected.coef, rtol=1e-11)
            assert_allclose(model.history.loss, expected.history.loss, rtol=1e-11)

    @pytest.mark.parametrize("is_small", [True, False])
    def test_the_automatic_rate_converges_on_sorted_blocks(self, client, is_small, monkeypatch):
        monkeypatch.setattr(costs, "SLICE_BYTES", 2**25 if is_small else 10_000)
        x, y = make_problem(4000, 10)
        x, y, weight = x[np.argsort(y)], np.sort(y), 1.0 + np.arange(4000) % 3
        model = fit(da.from_array(x, (1000, 10)), y, sample_weight=weight, method="sgd")
        assert model.converged
        assert model.epochs <= 6
        assert model.objective == pytest.approx(fit(x, y, sample_weight=weight).objective, rel=2e-3)

    def test_batch_descent_at_a_kink_matches_chunks(self, client):
        options = THREE_EPOCHS | {"loss": fastgd.Quantile(0.5), "method": "batch"}
        expected = fit(split_chunks(X, Y), **options)
        assert_allclose(fit(make_blocks(X), Y, **options).coef, expected.coef, rtol=1e-9)

    @pytest.mark.parametrize("method", [SGD(), SGD(0.01)])
    def test_a_result_resumes(self, client, method):
        run = partial(fit, make_blocks(X), Y, method=method, tol=None)
        resumed = run(init=run(max_epochs=1), max_epochs=2)
        assert_array_equal(resumed.coef, run(max_epochs=3).coef)

    @pytest.mark.parametrize("method", [SGD(), SGD(1e-4)])
    def test_blocks_stay_on_the_workers(self, client, large_blocks, method):
        before = count_bytes_sent(client)
        model = fit(*large_blocks, method=method, **THREE_EPOCHS)
        to_client, to_workers = count_bytes_sent(client) - before
        assert_allclose(model.coef[:3], [1, -2, 0], atol=0.03)
        assert 0 < to_client < 100_000
        assert to_workers < large_blocks[0].nbytes / 4


RANDOM = np.random.default_rng(0)
START = {"w": np.zeros(10), "b": 0.5}


def compute_squared_error(p, x, y):
    return np.mean((x @ p["w"] + p["b"] - y) ** 2)


def compute_noisy_error(p, x, y, *, state, training):
    """Depends on which rows share a batch, on random draws and on the state."""
    centered = x - (x.mean(axis=0) if training else state["mean"])
    scores = fastgd.nn.dropout(centered, 0.2, RANDOM) @ p["w"] + p["b"]
    new_state = {"mean": 0.9 * state["mean"] + 0.1 * x.mean(axis=0), "count": state["count"] + 1}
    return np.mean((scores - y) ** 2), new_state


NOISY_OPTIONS = THREE_EPOCHS | {
    "state": {"mean": np.zeros(10), "count": np.int64(0)},
    "weight_decay": 0.1,
    "clip_norm": 1.0,
    "learning_rate_factor": {"b": 0},
    "bounds": {"w": (-0.2, None)},
}


def train_locally(*arguments, **options):
    with dask.config.set(scheduler="sync"):
        return train(*arguments, **options)


class TestTrain:
    @pytest.mark.parametrize(
        "method",
        [MiniBatch(16, 0.05), MiniBatch(16, lambda t: 0.1 / (1 + t), average=True), Batch(0.1)],
    )
    def test_a_fixed_rate_gives_the_iterates_of_one_machine(self, client, method):
        arguments = compute_squared_error, START, (make_blocks(X), Y)
        expected = train_locally(*arguments, method=method, **THREE_EPOCHS)
        result = train(*arguments, method=method, **THREE_EPOCHS)
        assert_allclose(result.x["w"], expected.x["w"], rtol=1e-12)
        assert_allclose(result.history.loss, expected.history.loss, rtol=1e-12)
        assert result.objective == pytest.approx(expected.objective, rel=1e-12)

    def test_every_option_gives_the_iterates_of_one_machine(self, client):
        arguments = compute_noisy_error, START, (make_blocks(X), Y)
        options = NOISY_OPTIONS | {"method": MiniBatch(16, 0.01, "adam"), "validation": 0.21}
        expected, result = train_locally(*arguments, **options), train(*arguments, **options)
        assert_array_equal(result.x["w"], expected.x["w"])
        assert_array_equal(result.state["mean"], expected.state["mean"])
        assert_allclose(result.history.validation, expected.history.validation, rtol=1e-12)
        assert result.objective == pytest.approx(expected.objective, rel=1e-12)

    def test_averaging_keeps_counters_frozen_parameters_and_bounds(self, client):
        x, y = make_problem(16 * 41, 10)  # Each of two shards has 21 batches.
        method, blocks = MiniBatch(16, rule="adam"), da.from_array(x, (100, 10))
        result = train(compute_noisy_error, START, (blocks, y), method=method, **NOISY_OPTIONS)
        assert result.state["count"] == 3 * 21
        assert result.x["b"] == START["b"]
        assert result.x["w"].min() >= -0.2
        assert result.objective < 0.9 * result.history.loss[0]

    def test_a_metric_gets_all_the_held_out_rows(self, client):
        arguments = compute_squared_error, START, (make_blocks(X), Y)
        options = THREE_EPOCHS | {"method": MiniBatch(16, 0.05), "validation": 0.21}
        options["metric"] = lambda p, x, y: np.median(np.abs(x @ p["w"] - y))
        expected = train_locally(*arguments, **options).history.validation
        assert_array_equal(train(*arguments, **options).history.validation, expected)

    def test_sparse_blocks(self, client):
        matrix = sparse.csr_array(X * (np.abs(X) > np.arange(len(X))[:, None] / 200))
        options = THREE_EPOCHS | {"method": MiniBatch(101, 0.05, shuffle=False)}
        expected = train(compute_squared_error, START, (matrix, Y), **options)
        result = train(compute_squared_error, START, (make_blocks(matrix), Y), **options)
        assert_allclose(result.x["w"], expected.x["w"], rtol=1e-12)

    def test_a_value_that_a_callback_changes_reaches_the_workers(self, client):
        # The lock shows that the loss is never pickled.
        settings = {"target": 0.0, "lock": threading.Lock()}

        def compute_loss(p, x, y):
            return compute_squared_error(p, x, y + settings["target"])

        def shift_target(step):
            settings["target"] = 10.0

        options = THREE_EPOCHS | {"method": MiniBatch(101, 0.2), "callback": shift_target}
        assert train(compute_loss, START, (make_blocks(X), Y), **options).x["b"] > 4

    def test_a_small_model_reaches_its_optimum_from_a_frame(self, client):
        x, y = make_problem(4096, 10)
        frame = dd.from_pandas(pd.DataFrame(x).assign(y=y), npartitions=2)
        result = train(compute_squared_error, START, (frame[[*range(10)]], frame.y))
        assert result.converged
        assert_allclose(
            result.x["w"], np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0][:-1], atol=1e-3
        )

    @pytest.mark.parametrize("is_small", [True, False])
    def test_blocks_sorted_by_label(self, client, is_small, monkeypatch):
        x, y = load_digits(return_X_y=True)
        order = np.argsort(y[:1280], kind="stable")
        x, y = x[order] / 16, y[order]
        monkeypatch.setattr(costs, "SLICE_BYTES", 2**25 if is_small else x.nbytes // 5)
        data, start = (da.from_array(x, (128, 64)), y), models.init_layers([64, 32, 10])
        result = train(models.classes, start, data, max_epochs=12, tol=None)
        assert np.mean(models.forward(result.x, x).argmax(axis=1) == y) > 0.97

    def test_blocks_stay_on_the_workers_which_share_the_steps(self, client, large_blocks):
        before = count_bytes_sent(client)
        result = train(compute_squared_error, START, large_blocks, validation=0.1, **THREE_EPOCHS)
        to_client, to_workers = count_bytes_sent(client) - before
        assert_allclose(result.x["w"][:3], [1, -2, 0], atol=0.03)
        sample_bytes = 2**15 * 11 * 8
        assert sample_bytes < to_client < sample_bytes + 400_000
        assert to_workers < large_blocks[0].nbytes / 4
        batch_count = 3 * 540_000 / 128
        assert result._checkpoint.scalars["updates"] == pytest.approx(batch_count / 2, rel=0.01)

    @pytest.mark.parametrize("method", [MiniBatch(8, rule="adam"), MiniBatch(16, 0.05)])
    def test_a_saved_result_resumes(self, client, method):
        run = partial(
            train, compute_squared_error, data=(make_blocks(X), Y), method=method, tol=None
        )
        resumed = run(pickle.loads(pickle.dumps(run(START, max_epochs=1))), max_epochs=2)
        assert_array_equal(resumed.x["w"], run(START, max_epochs=3).x["w"])

    @pytest.mark.parametrize("row", [72, 200])  # The first is in a batch that spans three blocks.
    def test_an_error_names_its_row(self, client, row):
        options, x = {"method": MiniBatch(16, 0.05)}, X.copy()
        x[row, 3] = np.nan
        with pytest.raises(ValueError, match=rf"data\[0\]\[{row}, 3\] is NaN"):
            train(compute_squared_error, START, (make_blocks(x), Y), **options)
        labels = make_blocks(np.where(np.arange(len(X)) == row, 9, 0))
        with pytest.raises(ValueError, match=rf"row {row}: data\[0\] \(label\) has 9"):
            train(lambda w, label: np.mean(w[label] ** 2), np.ones(3), labels, **options)


def stall_last_block(lock_path, process_id, update_number):
    """A learning rate that stalls the second epoch's last block while `lock_path` exists."""
    if update_number == 2 * 21 - 1 and process_id:
        time.sleep(0.5)  # The client learns that the previous block is finished.
        os.kill(process_id, signal.SIGINT)
    while update_number == 2 * 21 - 1 and lock_path.exists():
        time.sleep(0.02)
    return 0.05


@pytest.mark.parametrize("cause", ["Ctrl-C", "max_time"])
def test_an_unfinished_epoch_keeps_its_finished_blocks(client, cause, tmp_path):
    lock_path = tmp_path / "lock"
    rate = partial(stall_last_block, lock_path, os.getpid() if cause == "Ctrl-C" else None)
    run = partial(fit, make_blocks(X), Y, method=MiniBatch(16, rate), tol=None)
    run(max_epochs=1)  # Compile first.
    lock_path.touch()
    try:
        if cause == "Ctrl-C":
            with pytest.raises(KeyboardInterrupt) as interrupt:
                run(max_epochs=2)
            model = interrupt.value.result
        else:
            model = run(max_epochs=2, max_time=MAX_TIME)
    finally:
        lock_path.unlink()
    assert (model.epochs, model._checkpoint.scalars["updates"]) == (1, 2 * 21 - 4)


def test_a_killed_worker_loses_no_work(client):
    options = THREE_EPOCHS | {"method": MiniBatch(8, rule="adam")}
    arguments = compute_squared_error, START, (make_blocks(X), Y)
    expected = train(*arguments, **options)
    worker, process_id = next(iter(client.run(os.getpid).items()))

    def kill_worker(step):
        if step.step == 1:
            assert client.has_what()[worker]
            os.kill(process_id, signal.SIGKILL)

    result = train(*arguments, callback=kill_worker, **options)
    assert worker not in client.nthreads()
    assert_array_equal(result.x["w"], expected.x["w"])
