"""`train` learns from rows and columns in any order, and from sources that reuse a buffer."""

import dask.array
import dask.dataframe
import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_digits

from fastgd import MiniBatch, costs, train
from fastgd.data.batches import RowBlock
from fastgd.data.sampling import RowSampler
from tests.fixtures import models

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(320, 2)), columns=["a", "b"])
Y = (3 * TABLE["a"] - TABLE["b"]).to_numpy() + RANDOM.normal(0, 0.1, 320)


def compute_squared_error(w, x, y):
    return np.mean((x @ w - y) ** 2)


@pytest.fixture(scope="module")
def sorted_digits():
    X, y = load_digits(return_X_y=True)
    order = np.argsort(y[:1280], kind="stable")
    return X[order] / 16, y[order]


def split_rows(X, y):
    return [*zip(np.split(X, 10), np.split(y, 10), strict=True)]


@pytest.mark.parametrize("fits_in_memory", [True, False])
@pytest.mark.parametrize("source", ["chunks", "dask"])
def test_blocks_sorted_by_label(sorted_digits, source, fits_in_memory, monkeypatch):
    X, y = sorted_digits
    if not fits_in_memory:
        monkeypatch.setattr(costs, "SLICE_BYTES", X.nbytes // 5)
    data = split_rows(X, y) if source == "chunks" else (dask.array.from_array(X, (128, 64)), y)
    result = train(models.classes, models.init_layers([64, 32, 10]), data, max_epochs=30, tol=None)
    assert np.mean(models.forward(result.x, X).argmax(axis=1) == y) > 0.97


def test_large_shuffled_chunks_are_streamed_and_sorted_ones_resume(sorted_digits, monkeypatch):
    X, y = sorted_digits
    monkeypatch.setattr(costs, "SLICE_BYTES", X.nbytes // 5)
    order, start = np.random.default_rng(0).permutation(len(y)), models.init_layers([64, 32, 10])
    shuffled = train(models.classes, start, split_rows(X[order], y[order]), max_epochs=1, tol=None)
    assert shuffled._checkpoint.scalars["updates"] == len(y) // 32
    chunks = split_rows(X, y)
    expected = train(models.classes, start, chunks, max_epochs=6, tol=None)
    first = train(models.classes, start, chunks, max_epochs=2, tol=None)
    resumed = train(models.classes, first, chunks, max_epochs=4, tol=None)
    assert_array_equal(resumed.x[0][0], expected.x[0][0])


def test_the_sample_is_uniform_over_blocks_of_any_size():
    sampler = RowSampler(2000, [0])
    for rows in np.split(np.arange(100_000), [10, 50_000, 50_100, 70_000]):
        sampler.add_block(RowBlock((rows,)))
    (sample,) = sampler.build_block().arrays
    assert 1500 <= np.unique(sample).size == sample.size <= 2000
    assert np.histogram(sample, 4, (0, 100_000))[0] == pytest.approx(
        [sample.size / 4] * 4, rel=0.15
    )


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda table: formulaic.model_matrix("0 + " + " + ".join(table), table),
    ],
    ids=["pandas", "polars", "arrow", "formulaic"],
)
def test_columns_are_matched_by_name(convert):
    table, swapped = convert(TABLE), convert(TABLE[["b", "a"]])
    arguments = compute_squared_error, np.zeros(2)
    expected = train(*arguments, (table, Y), validation=(table, Y))
    assert expected.x == pytest.approx([3, -1], abs=0.02)
    assert train(*arguments, (table, Y), validation=(swapped, Y)).x == pytest.approx(expected.x)
    assert train(*arguments, [(table, Y), (swapped, Y)]).x == pytest.approx([3, -1], abs=0.02)
    with pytest.raises(ValueError, match=r"missing \['b'\], unexpected \['c'\]"):
        train(*arguments, (table, Y), validation=(convert(TABLE.rename(columns={"b": "c"})), Y))


@pytest.mark.parametrize("method", ["auto", MiniBatch(32, 0.05)])
@pytest.mark.parametrize("wrap", [np.asarray, lambda buffer: pd.DataFrame(buffer, copy=False)])
def test_a_generator_may_refill_its_buffer(wrap, method):
    chunks, buffer = split_rows(TABLE.to_numpy()[:300], Y[:300]), np.empty((30, 2))

    def refill_buffer():
        for x, y in chunks:
            buffer[:] = x
            yield wrap(buffer), y

    options = {"method": method, "max_epochs": 20, "tol": None}
    expected = train(compute_squared_error, np.zeros(2), chunks, **options)
    result = train(compute_squared_error, np.zeros(2), refill_buffer, **options)
    assert result.x == pytest.approx(expected.x, rel=1e-12)
    assert result.x == pytest.approx([3, -1], abs=0.05)


def test_a_dask_frame_beside_a_shuffled_series_is_rejected():
    table = TABLE.assign(y=Y).sample(frac=1, random_state=0)
    data = dask.dataframe.from_pandas(table[["a", "b"]], 4), table["y"]
    with pytest.raises(ValueError, match=r"data\[1\] has the same index"):
        train(compute_squared_error, np.zeros(2), data)


def test_a_list_of_masked_rows_is_rejected():
    rows = [*np.ma.masked_equal(TABLE.to_numpy(), TABLE["b"][7])]
    with pytest.raises(ValueError, match=r"data\[0\]\[7, 1\] is masked"):
        train(compute_squared_error, np.zeros(2), (rows, Y))
