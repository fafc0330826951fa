"""The chunk source that `fit` and `train` share, and the holdout split."""

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastgd
from fastgd import budget, costs
from fastgd.data.batches import as_block_source
from fastgd.data.column_order import ColumnOrder
from fastgd.data.holdout import make_holdout_mask, make_split_order, split_row_indices
from fastgd.data.schema_inference import SchemaScanner
from fastgd.kernels import epoch_order

X = np.random.default_rng(0).standard_normal((40, 2))
Y = X @ [1.0, -2.0]


def compute_loss(params, x, y):
    return np.mean((x @ params - y) ** 2)


@pytest.fixture(params=["fit", "train"])
def consume_chunks(request):
    if request.param == "fit":
        return fastgd.fit
    return lambda chunks: fastgd.train(compute_loss, np.zeros(2), chunks, max_epochs=2, tol=None)


def test_a_changing_row_count_raises(consume_chunks):
    lengths = iter(range(40, 0, -1))

    def read_chunks():
        length = next(lengths)
        yield X[:length], Y[:length]

    with pytest.raises(ValueError, match=r"\d+ rows on the first pass and \d+ on a later one"):
        consume_chunks(read_chunks)


def test_the_index_in_an_error_counts_empty_chunks(consume_chunks):
    with pytest.raises(ValueError, match=r"^chunk 2: .* has 9 "):
        consume_chunks([(X, Y), (X[:0], Y[:0]), (X[:10], Y[:9])])


@pytest.mark.parametrize(
    ("chunks", "error", "pattern"),
    [
        (lambda: None, TypeError, r"\(\) must give the chunks, but it returned None"),
        ([(X[:0], Y[:0])], ValueError, "has no rows"),
        (iter([(X, Y)]), (TypeError, ValueError), "one pass would exhaust|read only once"),
        ([(X, Y), (X[:, :1], Y)], ValueError, r"2 columns, and another 1|shapes \[\(1,\), \(\)\]"),
    ],
)
def test_invalid_chunks_raise(consume_chunks, chunks, error, pattern):
    with pytest.raises(error, match=pattern):
        consume_chunks(chunks)


@pytest.mark.parametrize("storage", ["stream", "memmap", "dask"])
def test_blocks_carry_their_row_offsets(storage, tmp_path, monkeypatch):
    rows = np.arange(40.0)
    if storage == "memmap":
        monkeypatch.setattr(costs, "MAPPED_BYTES", 0)
        monkeypatch.setattr(costs, "SLICE_BYTES", 7 * 8)
        np.save(tmp_path / "rows.npy", rows)
        data = np.load(tmp_path / "rows.npy", mmap_mode="r")
    elif storage == "dask":
        data = dask.array.from_array(rows, 7)
    else:
        data = [(rows[start : start + 7],) for start in range(0, 40, 7)]
    source = as_block_source("data", data, ColumnOrder())
    blocks = list(source.iterate_blocks(seed=3))
    expected_order = np.arange(6) if storage == "stream" else epoch_order(6, 3, 0)
    assert_array_equal([block.row_offset for block in blocks], 7 * expected_order)
    for block in blocks:
        assert_array_equal(block.arrays[0], rows[block.row_offset :][:7])
    assert source.row_count == 40


@pytest.mark.parametrize("fraction", [0.1, 1 / 3, 0.999])
def test_the_split_does_not_depend_on_slices_or_threads(fraction, monkeypatch):
    training, holdout = split_row_indices(1001, fraction, 5)
    assert holdout.size == round(1001 * fraction)
    assert_array_equal(np.union1d(training, holdout), np.arange(1001))
    monkeypatch.setattr(costs, "CACHED_ENTRIES", 64)
    monkeypatch.setattr(costs, "SLICE_WORK", 0)
    for actual, expected in zip(
        split_row_indices(1001, fraction, 5), (training, holdout), strict=True
    ):
        assert_array_equal(actual, expected)


def test_an_expired_budget_stops_a_large_split_but_not_the_first_block(monkeypatch):
    monkeypatch.setattr(costs, "CACHED_ENTRIES", 8)
    order = make_split_order(40, 0)
    monkeypatch.setattr(costs, "SLICE_WORK", 0)
    training, _ = as_block_source("data", [(X, Y)], ColumnOrder()).split_holdout(0.25, 0)
    with budget.WorkBudget(deadline=0.0):
        assert training.first_block.size == 30
        with pytest.raises(budget.BudgetExhaustedError):
            make_holdout_mask(order, 0.25)


def test_an_expired_budget_stops_a_table_scan():
    with budget.WorkBudget(deadline=0.0), pytest.raises(budget.BudgetExhaustedError):
        SchemaScanner("X", {"color": ["red", "blue"]})


def test_max_time_stops_a_large_split_in_train(monkeypatch):
    monkeypatch.setattr(costs, "CACHED_ENTRIES", 8)
    monkeypatch.setattr(costs, "SLICE_WORK", 0)
    monkeypatch.setattr(budget.WorkBudget, "is_expired", lambda self, now: True)
    with pytest.warns(fastgd.ConvergenceWarning, match="No row was read"):
        result = fastgd.train(compute_loss, np.ones(2), (X, Y), validation=0.25, max_time=1)
    assert (result.status, result.steps) == ("timeout", 0)
    assert_array_equal(result.x, [1, 1])
