"""A chunk reader may overwrite its buffers as soon as it resumes."""

import operator
import threading
import time

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd.data.copying import copy_data
from fastgd.data.streams import stream_chunks

# Each wraps the buffer without copying it.
CONTAINERS = {
    "array": lambda buffer: buffer[:, None],
    "sparse": lambda buffer: sparse.csr_array(
        (buffer, np.zeros(buffer.size, np.int32), np.arange(buffer.size + 1, dtype=np.int32))
    ),
    "dict": lambda buffer: {"x": buffer},
    "dict_of_series": lambda buffer: {"x": pl.Series(buffer)},
    "pandas": lambda buffer: pd.DataFrame({"x": buffer}, copy=False),
    "pandas_arrow": lambda buffer: pa.table({"x": buffer}).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda buffer: pl.DataFrame({"x": buffer}),
    "arrow": lambda buffer: pa.table({"x": buffer}),
    "record_batch": lambda buffer: pa.record_batch({"x": buffer}),
}


def get_column(table):
    if sparse.issparse(table):
        return table.data
    return table[:, 0] if isinstance(table, np.ndarray) else np.asarray(table["x"])


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_copy_shares_no_memory(container):
    buffer = np.arange(8.0)
    original = CONTAINERS[container](buffer)
    duplicate = copy_data(original)
    buffer[:] = -1
    assert get_column(original).tolist() == [-1] * 8
    assert get_column(duplicate).tolist() == list(range(8))


@pytest.mark.parametrize("container", [*CONTAINERS, "formulaic"])
def test_fit_on_a_refilled_buffer(container):
    random = np.random.default_rng(0)
    x = random.standard_normal((6, 5000))
    y = 3 * x + random.standard_normal(x.shape)
    wrap = CONTAINERS.get(
        container, lambda buffer: formulaic.ModelMatrix(CONTAINERS["pandas"](buffer))
    )

    def read_chunks():
        x_buffer, y_buffer = np.empty((2, 5000))
        for x_buffer[:], y_buffer[:] in zip(x, y, strict=True):
            yield wrap(x_buffer), pl.Series(y_buffer)
            x_buffer[:] = np.nan
            time.sleep(0.002)  # Slow enough to be worth reading ahead.

    assert_allclose(fastgd.fit(read_chunks).coef, np.polyfit(x.ravel(), y.ravel(), 1)[0], rtol=1e-6)


def test_a_slow_reader_overlaps_with_computing_on_a_copy():
    computing, overlaps = threading.Event(), []

    def read_chunks():
        buffer = np.empty(4)
        for value in range(5):
            buffer[:] = value
            yield buffer, buffer
            overlaps.append(computing.wait(0.1))
            time.sleep(0.01)

    def sum_slowly(chunk):
        computing.set()
        time.sleep(0.1)
        computing.clear()
        return chunk[0].sum()

    assert stream_chunks(read_chunks).reduce(sum_slowly, operator.add) == 40
    assert any(overlaps)
