"""pandas, Polars and Arrow tables."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from fastgd import DataWarning, fit
from tests.fixtures import datasets
from tests.support import METHODS, requires_datasets

rng = np.random.default_rng(0)
COLUMNS = {
    "area": rng.uniform(50, 200, 90).tolist(),
    "town": rng.choice(["Ayr", "Bath", "Cork"], 90, p=[0.6, 0.3, 0.1]).tolist(),
    "rooms": rng.integers(1, 6, 90).tolist(),
    "garden": (rng.random(90) < 0.5).tolist(),
}
FRAME = pd.DataFrame(COLUMNS)
ONE_HOT = pd.get_dummies(FRAME).iloc[:, [0, 3, 4, 5, 1, 2]].to_numpy(float)
PRICE = ONE_HOT @ [2, 0, 30, 80, 5, 10] + rng.normal(0, 3, 90)
parametrize_table_library = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])


@parametrize_table_library
@pytest.mark.parametrize("method", METHODS)
def test_categories_are_one_hot_and_names_are_matched(table, method):
    model = fit(table(COLUMNS), PRICE, l2=0.01, method=method)
    assert model.feature_names == ["area", "town=Ayr", "town=Bath", "town=Cork", "rooms", "garden"]
    assert model.objective == pytest.approx(
        fit(ONE_HOT, PRICE, l2=0.01).objective, rel=2e-3 if method in ("sgd", "minibatch") else 1e-8
    )
    shuffled = table({"note": ["x"] * 90} | dict(reversed(COLUMNS.items())))
    assert_allclose(model.predict(shuffled), ONE_HOT @ model.coef + model.intercept)


@pytest.mark.parametrize(
    "table",
    [
        FRAME.convert_dtypes(),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype(object),
        FRAME.astype({"town": pd.CategoricalDtype(["Cork", "Derry", "Bath", "Ayr"])}),
        FRAME.assign(rooms=FRAME.rooms.map(Decimal), town=" " + FRAME.town).set_axis(
            range(90, 0, -1)
        ),
        pl.DataFrame(COLUMNS).cast({"rooms": pl.Decimal(9, 2), "town": pl.Categorical}),
        pa.table(
            COLUMNS
            | {
                "town": pa.array(COLUMNS["town"]).dictionary_encode(),
                "rooms": list(map(Decimal, COLUMNS["rooms"])),
            }
        ),
    ],
)
def test_common_column_dtypes(table):
    assert_allclose(fit(table, PRICE, l2=0.01).coef, fit(ONE_HOT, PRICE, l2=0.01).coef, rtol=1e-6)


@parametrize_table_library
def test_numeric_tables_and_arrays_are_interchangeable(table):
    numbers = table({"b": ONE_HOT[:, 0], "a": ONE_HOT[:, 4]})
    table_model, array_model = fit(numbers, PRICE), fit(ONE_HOT[:, [0, 4]], PRICE)
    assert (table_model.feature_names, array_model.feature_names) == (["b", "a"], None)
    with pytest.warns(DataWarning, match=r"taken to be \['b', 'a'\]"):
        assert_allclose(table_model.predict(ONE_HOT[:, [0, 4]]), array_model.predict(numbers))


@parametrize_table_library
def test_unseen_category_gets_mean_effect(table):
    model = fit(table(COLUMNS), PRICE)
    with pytest.warns(DataWarning, match="'town' of X .* 'Derry', in 100% of the rows"):
        predictions = model.predict(table(COLUMNS | {"town": ["Derry"] * 90}))
    assert predictions.mean() == pytest.approx(PRICE.mean())


def test_numeric_column_with_categorical_dtype():
    model = fit(FRAME.astype({"rooms": "category"}), PRICE, l2=[0, 1e9, 0.1, 0])
    assert "rooms=3" in model.feature_names
    assert abs(model.coef[1:4]).max() < 1e-6
    assert_allclose(
        model.predict(FRAME.astype({"rooms": float})),
        model.predict(FRAME.astype({"rooms": "category"})),
    )


@parametrize_table_library
@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        (["1", "2", "1,5"], "'1,5' in row 2.*looks like numbers"),
        (["950", "1,200", "80"], "'1,200' in row 1"),
        (["1.5", "n/a", "2"], "'n/a' in row 1"),
        (["USD 5.10", "R$ 7", "inf"], "looks like numbers"),
        (["2020-01", "Jan 2020", "12:30"], "dates"),
        (["$5", "$7", "12%"], "looks like numbers"),
        ([1.0, None, 2.0], "row 1: a value is missing"),
        ([True, None, False], "row 1: a value is missing"),
        (["a", "b", None], "row 2: a value is missing"),
        (["a", " ", "b"], "row 1: a value is missing"),
        ([1.0, np.inf, 2.0], "row 1: it is infinite"),
        ([datetime.datetime(2020, 1, day) for day in (1, 2, 3)], "2020.*dates"),
        (["2020-01-03", "2020-01-04", "2020-02-01"], "'2020-01-03' in row 0: dates"),
        ([[1], [2], [3]], "one number or one label"),
    ],
    ids=str,
)
def test_errors_name_the_column_and_a_cell(table, values, pattern):
    with pytest.raises(ValueError, match=f"column 'odd' of X has .*{pattern}"):
        fit(table({"fine": [1.0, 2.0, 4.0], "odd": values}), [1, 2, 3])


@pytest.mark.parametrize(
    ("X", "error", "pattern"),
    [
        (FRAME.drop(columns="rooms"), ValueError, r"lacks the model's columns \['rooms'\]"),
        (FRAME.assign(area="big"), ValueError, "column 'area' of X has 'big'"),
        (FRAME.assign(area=np.nan), ValueError, "column 'area' of X has nan"),
        (FRAME.assign(town=range(90)), ValueError, "has become numbers"),
        (ONE_HOT, TypeError, "must be a table"),
        (pl.LazyFrame(COLUMNS), TypeError, "in memory"),
    ],
    ids=range(6),
)
def test_predict_rejects_incompatible_tables(X, error, pattern):
    with pytest.raises(error, match=pattern):
        fit(FRAME, PRICE).predict(X)


def test_numbers_with_units_are_not_categories():
    with pytest.raises(ValueError, match=r"'area'.*looks like numbers"):
        fit(FRAME.assign(area=[f"{area:.0f} m²" for area in FRAME.area]), PRICE)


def test_numbers_mixed_with_placeholder_text_raise():
    with pytest.raises(ValueError, match=r"'area' of X has 'unknown'"):
        fit(FRAME.assign(area=FRAME.area.astype(str).where(FRAME.index % 3 == 0, "unknown")), PRICE)


def test_options_are_matched_by_name():
    l2 = pd.Series({"rooms": 0, "garden": 0, "town": 1, "area": 1e12})
    assert abs(fit(pa.record_batch(COLUMNS), PRICE, l2=l2).coef[0]) < 1e-6


def test_model_str_shows_status_and_escapes_names():
    model = fit(FRAME.rename(columns={"area": "m\n2"}), PRICE)
    lines = str(model).splitlines()
    assert "converged" in lines[0]
    assert lines[3].split() == ["'m\\n2'", f"{model.coef[0]:.6g}"]


@requires_datasets
@pytest.mark.parametrize(
    ("name", "loss"), [("adult", "logistic"), ("cars", "poisson"), ("ames", "squared")]
)
def test_public_tables(name, loss):
    from_table, from_array = (
        fit(*load(name), loss=loss, l2=1e-4)
        for load in (datasets.load_table, datasets.load_dataset)
    )
    assert from_table.converged
    assert from_table.objective == pytest.approx(from_array.objective, rel=1e-8)


def test_int128_column_and_nan_column_name():
    a, b, y = np.arange(9) ** 2, np.arange(9.0), np.sin(np.arange(9))
    array_model = fit(np.c_[a, b], y)
    int128_table = pl.DataFrame({"a": pl.Series(a, dtype=pl.Int128), "b": b})
    for table in int128_table, pd.DataFrame({np.nan: a, 1.5: b}):
        np.testing.assert_allclose(fit(table, y).predict(table), array_model.predict(np.c_[a, b]))
