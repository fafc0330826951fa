"""`train` on an iterator of chunks, which it can read only once."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd.data import one_shot as windows
from fastgd.training import first_pass

WEIGHTS, START, NOISE = np.array([1.0, -2.0, 0.5]), np.zeros(3), 0.1
FIXED = fastgd.MiniBatch(32, 0.02, "adam")


@pytest.fixture(autouse=True)
def use_small_windows(monkeypatch):
    monkeypatch.setattr(windows, "_MAX_WINDOW_ROWS", 512)
    monkeypatch.setattr(first_pass, "_MAX_SAMPLE_ROWS", 4096)


def squared_error(w, x, y):
    return np.mean((x @ w - y) ** 2)


def train(data, params=START, loss=squared_error, **options):
    return fastgd.train(loss, params, data, threads=1, **options)


def generate_chunks(sizes, seed=0):
    rng = np.random.default_rng(seed)
    for size in sizes:
        x = rng.normal(size=(size, 3))
        yield x, x @ WEIGHTS + rng.normal(0, NOISE, size)


def reuse_buffers(chunks):
    buffers = np.empty((1000, 3)), np.empty(1000)
    for chunk in chunks:
        views = tuple(buffer[: len(chunk[0])] for buffer in buffers)
        for view, array in zip(views, chunk, strict=True):
            view[:] = array
        yield views


@pytest.mark.parametrize(
    "method",
    [
        FIXED,
        fastgd.MiniBatch(32, 1e-3, reduction="sum", shuffle=False),
        fastgd.SGD(lambda update: 0.1 / (10 + update), average=True),
    ],
    ids=["adam", "sum", "function"],
)
@pytest.mark.parametrize("sizes", [[20, 0, 44], [100, 1, 0, 700, 5, 300, 300, 600, 10]])
def test_fixed_rate_matches_list_and_resumes(method, sizes):
    actual = expected = START
    for seed in 0, 1:
        chunks = [*generate_chunks(sizes, seed)]
        actual = train(reuse_buffers(chunks), actual, method=method)
        expected = train(chunks, expected, method=method, max_epochs=1, tol=None)
        assert_array_equal(actual.x, expected.x)
        assert actual.objective == pytest.approx(expected.objective, 1e-12)
        assert_allclose(actual.history.loss, expected.history.loss, 0.01)
        assert (actual.status, actual.epochs) == ("budget", seed + 1)
        assert f"on {sum(sizes):,} of the {sum(sizes):,} rows" in actual.message
        assert "estimated" not in actual.message


def test_sparse_chunks_match_list():
    chunks = [(scipy.sparse.coo_array(x * (x > 0)), y) for x, y in generate_chunks([160] * 8)]
    expected = train(chunks, method=FIXED, max_epochs=1, tol=None)
    assert_array_equal(train(iter(chunks), method=FIXED).x, expected.x)


def test_auto_trains_on_each_row_once_and_estimates_the_objective():
    def loss(w, x, y, row, *, state):
        return squared_error(w, x, y), state + np.bincount(row % 7, minlength=7)

    chunks = (
        (x, y, np.arange(k * 250, (k + 1) * 250))
        for k, (x, y) in enumerate(generate_chunks([250] * 80))
    )
    result = train(chunks, loss=loss, state=np.zeros(7, int))
    assert_array_equal(result.state, np.bincount(np.arange(20_000) % 7))
    assert_allclose(result.x, WEIGHTS, atol=0.02)
    assert result.objective == pytest.approx(NOISE**2, 0.1)
    assert "random rows of 20,000" in result.message
    assert not result.converged


def test_objective_covers_the_full_stream():
    """Without a step, the loss is 0 on the first half of the rows, and 4 on the second."""
    chunks = ((np.zeros((256, 3)), np.full(256, 2.0 * (k >= 50))) for k in range(100))
    result = train(chunks, method=FIXED)
    assert result.objective == pytest.approx(2, 0.1)
    assert_allclose(result.history.loss, 2)


def test_auto_resumes_with_separate_validation():
    (validation,) = generate_chunks([256], 9)
    first = train(generate_chunks([64] * 3), validation=validation)
    second = train(generate_chunks([256] * 40, 1), first, validation=validation)
    assert second.epochs == 2
    assert second.history.validation[-1] == pytest.approx(squared_error(second.x, *validation))
    assert second.history.validation[-1] < 1.3 * NOISE**2


def test_auto_lowers_its_rate_if_later_rows_overflow():
    def generate_growing_chunks():
        for k, (x, y) in enumerate(generate_chunks([512] * 8)):
            yield (x, y) if k < 4 else (1000 * x, 1000 * y)

    result = train(generate_growing_chunks(), method=fastgd.MiniBatch(4))
    assert_allclose(result.x, WEIGHTS, atol=0.05)
    assert "on 4,096 of the 4,096 rows" in result.message


def test_memory_does_not_grow_with_the_stream():
    def measure_peak(chunk_count):
        tracemalloc.start()
        try:
            train(generate_chunks([256] * chunk_count), method=FIXED)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(50)  # Compiles.
    assert measure_peak(1000) < 2**21  # The stream has 8 MB.


def test_endless_stream_ends_at_max_time_or_divergence():
    train(generate_chunks([256] * 4), method=FIXED)  # Compiles.
    result = train(generate_chunks(itertools.repeat(256)), method=FIXED, max_time=1)
    assert result.status == "timeout"
    assert result.objective == pytest.approx(
        squared_error(result.x, *next(generate_chunks([9999]))), 0.3
    )
    with pytest.raises(fastgd.DivergenceError):
        train(generate_chunks(itertools.repeat(256)), method=fastgd.MiniBatch(32, 50.0))


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_failing_source_leaves_the_model_so_far(error_type):
    def generate_and_fail():
        yield from generate_chunks([256] * 5)
        raise error_type

    with pytest.raises(error_type) as raised:
        train(generate_and_fail(), method=FIXED)
    assert "on 1,024 of the 1,280 rows" in raised.value.result.message
    assert_array_equal(raised.value.result.x, train(generate_chunks([256] * 4), method=FIXED).x)


def test_invalid_value_in_a_late_chunk_is_located_before_it_is_trained_on():
    chunks = [*generate_chunks([256] * 8)]
    chunks[5][0][20, 1] = np.nan
    with pytest.raises(ValueError, match=r"data\[0\]\[1300, 1\] is NaN") as raised:
        train(iter(chunks), method=FIXED)
    assert_array_equal(raised.value.result.x, train(iter(chunks[:4]), method=FIXED).x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_epochs": 2}, ValueError, "max_epochs=2, but data is a generator"),
        ({"method": "batch"}, ValueError, "method=Batch"),
        ({"validation": 0.1}, ValueError, "validation=0.1"),
        ({"validation": iter([])}, TypeError, "validation is a generator"),
    ],
)
def test_second_pass_is_refused_before_any_row_is_read(options, error, message):
    chunks = generate_chunks([8])
    with pytest.raises(error, match=message):
        train(chunks, **options)
    assert len([*chunks]) == 1


def test_exhausted_iterator_is_an_error():
    with pytest.raises(ValueError, match="data has no rows"):
        train(iter([]))


def test_validation_columns_follow_those_of_chunks():
    ((x, y),) = generate_chunks([640])
    table = pd.DataFrame(x, columns=[*"abc"])
    result = train(iter([(table, y)]), method=FIXED, validation=(table[[*"cab"]], y))
    assert_array_equal(result.x, train(iter([(x, y)]), method=FIXED).x)
