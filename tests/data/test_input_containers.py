"""Indexes, masks, names and categories survive the container that holds them."""

import dask.array as da
import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from fastgd import fit, fit_path
from fastgd.sklearn import GDClassifier, GDRegressor


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    x, z, noise = random.standard_normal((3, 120))
    town = random.choice(["b", "c", "a"], 120)
    return pd.DataFrame({"x": x, "z": z, "town": town, "y": 3 * x + (town == "a") + noise / 9})


@pytest.mark.parametrize("make_label", [int, "row {}".format], ids=["integers", "text"])
def test_dask_index_in_another_order_is_refused(table, make_label):
    shuffled = table.rename(index=make_label).sample(frac=1, random_state=0)
    X, y = dd.from_pandas(shuffled[["x"]], 4), shuffled["y"]
    model = fit(shuffled[["x"]], y)
    for call in (
        lambda: fit(X, y),
        lambda: fit(X, dd.from_pandas(y, 3, sort=False)),
        lambda: fit(shuffled[["x"]], dd.from_pandas(y, 4)),
        lambda: fit(X, y.sort_index(), sample_weight=y.abs()),
        lambda: fit_path(X, y),
        lambda: model.predict(X, offset=y),
        lambda: GDRegressor().fit(X, y),
    ):
        with pytest.raises(ValueError, match="same index as X, but in another order"):
            call()
    for aligned_y in y.sort_index(), dd.from_pandas(y, 3):
        assert_allclose(fit(X, aligned_y).coef, model.coef)


def test_columns_of_one_dask_frame_are_checked_in_one_pass(table):
    reads = []

    def read_partition(start):
        reads.append(start)
        return table[start : start + 60]

    frame = dd.from_map(read_partition, [0, 60], meta=table[:0])
    model = fit(table[["x"]], table["y"])
    predictions = model.predict(frame[["x"]], offset=frame["z"])
    assert sorted(reads) == [0, 60]
    assert_allclose(predictions.compute(), model.predict(table, table["z"]))


def test_a_model_matrix_is_the_frame_that_it_wraps(table):
    y, X = formulaic.model_matrix("y ~ 0 + x + z + town", table)
    frame = X.__wrapped__
    model = fit(X, y, fit_intercept=False)
    assert model.feature_names == list(frame.columns)
    reordered = formulaic.model_matrix("0 + z + x + town", table)
    assert_allclose(model.predict(reordered), frame.to_numpy() @ model.coef)
    assert GDRegressor().fit(X, table["y"]).feature_names_in_.tolist() == list(frame.columns)
    for output in "numpy", "sparse":
        matrix = formulaic.model_matrix("0 + x + z + town", table, output=output)
        assert_allclose(fit(matrix, y, fit_intercept=False).coef, model.coef, atol=1e-6)


def test_masked_cells_in_lists_are_refused(table):
    X, y = table[["x", "z"]].to_numpy(), table["y"].to_numpy()
    masked = np.ma.array(X, mask=np.arange(240).reshape(120, 2) == 7)
    model, estimator = fit(X, y), GDRegressor().fit(X, y)
    for rows in list(masked), tuple(masked), [*X[:3].tolist(), *masked[3:]]:
        for call in fit, fit_path, GDRegressor().fit, GDRegressor().partial_fit:
            with pytest.raises(ValueError, match=r"X\[3, 1\] is masked"):
                call(rows, y)
        for predict in model.predict, estimator.predict:
            with pytest.raises(ValueError, match=r"X\[3, 1\] is masked"):
                predict(rows)
    assert_allclose(fit(list(np.ma.array(X, mask=False)), y).coef, model.coef)


def test_masked_targets_are_refused(table):
    X, y = table[["x"]].to_numpy(), np.ma.array(table["y"], mask=np.arange(120) == 5)
    for call in (
        lambda: fit(X, list(y)),
        lambda: fit(da.from_array(X, 60), y),
        lambda: GDRegressor().fit(X, y),
        lambda: GDClassifier().fit(X, y > 0),
        lambda: GDRegressor().fit(X, y.data).score(X, y),
    ):
        with pytest.raises(ValueError, match=r"y\[5\] is masked"):
            call()


def test_a_category_with_the_pyarrow_backend(table, tmp_path):
    table["town"] = pd.Categorical(table["town"], ["c", "unused", "a", "b"])
    table[["x", "town"]].to_parquet(tmp_path / "table.parquet", row_group_size=50)
    loaded = pd.read_parquet(tmp_path / "table.parquet", dtype_backend="pyarrow")
    expected = fit(table[["x", "town"]], table["y"])
    for X in loaded, dict(loaded):
        model = fit(X, table["y"])
        assert model.feature_names == expected.feature_names
        assert_allclose(model.coef, expected.coef)
        assert_allclose(expected.predict(X), expected.predict(table))
        assert "town=unused" in GDRegressor().partial_fit(X, table["y"]).model_.feature_names


@pytest.mark.parametrize(
    ("make_column", "make_table"),
    [
        (lambda labels: pl.Series(labels, dtype=pl.Categorical), pl.DataFrame),
        (lambda labels: pl.Series(labels, dtype=pl.Enum(["c", "a", "b", "d"])), pl.DataFrame),
        (lambda labels: pa.array(labels).dictionary_encode(), pa.table),
        (lambda labels: pa.array([*map(ord, labels)]).dictionary_encode(), pa.table),
        (lambda labels: pa.chunked_array([labels]).dictionary_encode(), pa.table),
        (lambda labels: pd.Series(pd.Categorical(labels, ["c", "a", "b", "d"])), pd.DataFrame),
        (lambda labels: pd.Categorical(labels, ["c", "a", "b", "d"]), pd.DataFrame),
    ],
)
def test_a_categorical_in_a_dict_is_read_as_in_a_table(table, make_column, make_table):
    unrelated = pl.Series(["unrelated", "c"], dtype=pl.Categorical)
    columns = {"x": table["x"].to_numpy(), "town": make_column(table["town"].tolist())}
    y = table["y"].to_numpy()
    for fit_model in fit, lambda X, y: GDRegressor().partial_fit(X, y).model_:
        model, expected = fit_model(columns, y), fit_model(make_table(columns), y)
        assert model.feature_names == expected.feature_names
        assert len(model.feature_names) >= 4
        assert f"town={unrelated[0]}" not in model.feature_names
        assert_allclose(model.coef, expected.coef)


def test_nul_padding_makes_no_new_label(table):
    X, y = table[["x", "town"]], table["y"]
    padded = X.assign(town=[town + "\0" * (row % 3) for row, town in enumerate(X["town"])])
    expected, model = fit(X, y), fit(padded, y)
    assert model.feature_names == expected.feature_names
    assert_allclose(expected.predict(padded), expected.predict(X))


def test_an_error_quotes_the_cell_that_made_a_column_text(table):
    model = fit(table[["x"]], table["y"])
    with pytest.raises(ValueError, match=r"'\u22120\.2' in row 1"):
        model.predict({"x": ["0.1", "\u22120.2", "0.3"]})
