"""Messy tables and labels: normalisation, index alignment, and options by column name."""

import datetime
import io
import pickle
import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import fastgd
from fastgd import ConvergenceWarning, DataWarning, fit
from tests.data.test_tables import COLUMNS, FRAME, PRICE, parametrize_table_library
from tests.support import METHODS, get_theta

LABEL_MEANS = [0.0, 100.0, 300.0]


def fit_on_labels(labels):
    return fit(pd.DataFrame({"key": pd.Categorical(labels * 2)}), LABEL_MEANS * 2)


@pytest.mark.parametrize(
    ("labels", "variants"),
    [
        (["Ayr", "Bath", "Cork"], ["AYR", "bath", " CORK "]),
        (
            ["Éze", "Köln", "Łódź"],
            [unicodedata.normalize("NFD", x) for x in ("Éze", "Köln", "Łódź")],
        ),
        (["New York", "Le Mans", "Rio"], ["New\xa0York", "Le  Mans", "\ufeffRio"]),
        ([1, 20, 300], ["1.0", "20.00", "+300"]),
        (["02134", "00501", "10001"], [2134, 501, 10001]),
        (["0.50", "1.25", "0"], [0.5, 1.25, 0.0]),
        (["Ayr", "Bath", "TRUE"], ["ayr", "BATH", True]),
        (list(pd.date_range("2020", periods=3)), [datetime.date(2020, 1, k) for k in (1, 2, 3)]),
    ],
    ids=range(8),
)
def test_label_variants_match_the_known_label(labels, variants):
    for table in pd.DataFrame({"key": variants}), {"key": variants}:
        assert_allclose(fit_on_labels(labels).predict(table), LABEL_MEANS, atol=1e-9)


def test_labels_differing_in_case_stay_distinct_and_warn():
    with pytest.warns(
        DataWarning, match="column 'key' of X has both 'Ayr' and 'ayr'"
    ) as recorded_warnings:
        model = fit_on_labels(["Ayr", "ayr", "Cork"])
    assert recorded_warnings[0].filename == __file__
    with pytest.warns(DataWarning, match="'AYR', in 25% of the rows"):
        predictions = model.predict({"key": ["Ayr", "ayr", "CORK", "AYR"]})
    assert_allclose(predictions, [*LABEL_MEANS, np.mean(LABEL_MEANS)], atol=1e-9)


def test_unicode_and_whitespace_variants_are_merged():
    towns = FRAME.town.replace({"Ayr": "Éze sur Mer"})
    unnormalized = towns.where(
        FRAME.index % 2 == 0, towns.replace({"Éze sur Mer": "E\u0301ze\xa0sur  Mer"})
    )
    clean, model = (fit(FRAME.assign(town=column), PRICE) for column in (towns, unnormalized))
    assert model.feature_names == clean.feature_names
    assert np.array_equal(model.coef, clean.coef)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series])
def test_target_labels_are_normalized(container):
    x, options = np.arange(6.0), {"loss": "logistic", "l2": 0.1}
    clean = fit(x, ["no", "no", "yes", "no", "yes", "yes"], **options)
    unnormalized = ["no", " no", "yes ", "no", "yes", "yes\xa0"]
    for model in (
        fit(x, container(unnormalized), **options),
        fit(
            [(x[:2], container(unnormalized[:2])), (x[2:], container(unnormalized[2:]))], **options
        ),
    ):
        assert model.classes.tolist() == ["no", "yes"]
        assert_allclose(get_theta(model), get_theta(clean), rtol=1e-6)
    with pytest.raises(ValueError, match=r"y\[2\] is missing"):
        fit(x, container(["no", "no", " ", "no", "yes", ""]), **options)
    with pytest.warns(DataWarning, match="y has both 'Yes' and 'yes'"):
        fit(x, container(["no", "no", "Yes", "no", "yes", "yes"]), **options)


def test_predictions_keep_consistent_label_padding():
    y = [" <=50K", " <=50K", " >50K", " >50K"]
    assert fit([1, 2, 3, 4], y, loss="logistic", l2=0.01).predict([1, 2, 3, 4]).tolist() == y


@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
def test_permuted_index_raises(name):
    rows, series = FRAME.sort_values("area"), pd.Series(PRICE)
    inputs = {"y": PRICE, name: series}
    with pytest.raises(ValueError, match=f"^{name} has the same index as X, but in another order"):
        fit(rows, **inputs)
    with pytest.raises(ValueError, match="same index"):
        fit([(rows, inputs["y"], inputs.get("sample_weight"), inputs.get("offset"))])


def test_other_indexes_match_by_position():
    y, expected = pd.Series(PRICE), fit(FRAME[:-1], PRICE[1:]).coef
    assert np.array_equal(fit(FRAME[:-1], y[1:]).coef, expected)
    assert np.array_equal(
        fit(FRAME[:-1].set_axis(range(100, 189)), y[1:].reset_index(drop=True)).coef, expected
    )
    with pytest.raises(ValueError, match="validation y has the same index"):
        fit(FRAME, y, validation=(FRAME[::-1], y))


@pytest.mark.parametrize(
    "template",
    [
        "{} sq ft",
        "{} months",
        "₹{}",
        "Rs. {}",
        "{} m2",
        "{} km per hour",
        "₩{},000",
        "~{}",
        "₹{} lakh",
    ],
)
def test_numbers_with_units_raise(template):
    with pytest.raises(ValueError, match=r"column 'area' .* looks like numbers"):
        fit(FRAME.assign(area=[template.format(round(area)) for area in FRAME.area]), PRICE)


@pytest.mark.parametrize(
    "intervals", [["<25", "25-29", "30-35", ">35"], ["<=50", ">50"], ["0", "1", "2", "3 to 5"]]
)
def test_interval_strings_are_categorical(intervals):
    model = fit({"age": np.resize(intervals, len(PRICE))}, PRICE)
    assert sorted(model.feature_names) == sorted(f"age={band}" for band in intervals)


@pytest.mark.parametrize("template", ["shop {}", "S{}", "{0}-{0}9 years", "store_{}"])
def test_names_containing_digits_are_categorical(template):
    model = fit(pd.DataFrame({"key": [template.format(k % 15) for k in range(90)]}), PRICE)
    assert model.coef.size == 15


def test_identifier_column_warns():
    with pytest.warns(DataWarning, match="column 'name' of X has 90 labels in 90 rows"):
        fit(FRAME.assign(name=[f"house {k}" for k in range(90)]), PRICE, l2=1.0)


@pytest.mark.parametrize("index", [None, "id"])
def test_pandas_index_in_arrow_or_polars_is_not_a_feature(index):
    row_mask = FRAME.area > 80
    frame = FRAME[row_mask].rename_axis(index)
    arrow, expected = pa.Table.from_pandas(frame), fit(frame, PRICE[row_mask])
    for table in [arrow, arrow.to_batches()[0]] + [pl.from_arrow(arrow)] * (index is None):
        model = fit(table, PRICE[row_mask])
        assert model.feature_names == expected.feature_names
        assert_allclose(model.predict(table), expected.predict(frame))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_unnamed_csv_index_column_raises(read):
    with pytest.raises(ValueError, match=r"no heading .* index_col=0"):
        fit(read(io.BytesIO(FRAME.to_csv().encode())), PRICE)


@pytest.mark.parametrize("name", ["dask", "chunks", "columns", "keys", "iloc", "__dask_graph__"])
def test_a_column_may_have_any_name(name):
    frame = FRAME.rename(columns={"area": name})
    for table in [frame] + [dd.from_pandas(frame, npartitions=2)] * (name == "chunks"):
        model = fit(table, PRICE)
        assert model.feature_names[0] == name
        assert_allclose(np.asarray(model.predict(table)), fit(FRAME, PRICE).predict(FRAME))


def test_xarray():
    X = FRAME[["area", "rooms"]].to_numpy()
    model = fit(xr.DataArray(X), xr.DataArray(PRICE))
    assert np.array_equal(model.predict(xr.DataArray(X)), fit(X, PRICE).predict(X))


@pytest.mark.parametrize(
    "rows",
    [
        COLUMNS,
        FRAME.to_dict("records"),
        FRAME.to_records(index=False),
        dict(FRAME.items()),
        {name: np.array(values) for name, values in COLUMNS.items()},
    ],
    ids=range(5),
)
def test_dicts_and_records_are_tables(rows):
    model = fit(FRAME, PRICE)
    assert np.array_equal(model.predict(rows), model.predict(FRAME))
    assert np.array_equal(fit(rows, PRICE).coef, model.coef)
    assert_allclose(fit([(rows, PRICE)]).predict(FRAME), model.predict(FRAME))


def test_predict_one_row_from_series_or_dict():
    model, row = fit(FRAME, PRICE), FRAME.iloc[3]
    for inputs in row, row.to_dict(), [row.to_dict()]:
        assert np.array_equal(model.predict(inputs), model.predict(FRAME[3:4]))
    grid = model.predict(row.to_dict() | {"area": [row.area, row.area + 1]})
    assert np.diff(grid) == pytest.approx(model.coef[0])
    one_column_model = fit(FRAME[["area"]], PRICE)
    assert np.array_equal(one_column_model.predict(FRAME.area), one_column_model.predict(FRAME))


@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        (
            [FRAME.iloc[0].to_dict(), {"area": 1, "town": "Ayr", "garden": True}],
            "'rooms' of X has None in row 1",
        ),
        (COLUMNS | {"rooms": [1, 2]}, "'rooms' of X has 2 values, but 'area' has 90"),
        (COLUMNS | {"area": "80"}, "'area' of X has '80' in row 0: the model takes numbers"),
        (COLUMNS | {"town": ["Ayr", np.nan] * 45}, "'town' of X has nan in row 1"),
        (
            FRAME.rename(columns={"area": "Area"}),
            r"lacks the model's columns \['area'\]. Is 'Area' meant",
        ),
    ],
    ids=range(5),
)
def test_predict_rejects_invalid_records(rows, pattern):
    with pytest.raises(ValueError, match=pattern):
        fit(FRAME, PRICE).predict(rows)


@pytest.mark.parametrize("class_count", [2, 3])
def test_predict_on_zero_rows(class_count):
    labels = np.array(list("abc"))[np.arange(90) % class_count]
    table, array = (
        fit(X, labels, loss="logistic", l2=1.0)
        for X in (FRAME, FRAME.area.to_numpy()[:, None] ** [1, 2])
    )
    for model, rows in (
        (table, FRAME[:0]),
        (table, []),
        (table, pl.DataFrame(COLUMNS)[:0]),
        (array, []),
        (array, np.empty((0, 2))),
    ):
        assert (model.predict(rows).shape, model.predict(rows).dtype) == ((0,), labels.dtype)
        assert model.predict_proba(rows).shape == (0, class_count)


def test_option_dicts_may_omit_columns():
    inf = np.inf
    for dict_options, list_options in [
        ({"l2": {"town": 1}}, {"l2": [0, 1, 0, 0]}),
        ({"l1": {...: 0.5, "area": 0}}, {"l1": [0, 0.5, 0.5, 0.5]}),
        ({"l2": {"town=Bath": 9, "town": 1}}, {"l2": [0, 1, 9, 1, 0, 0]}),
        ({"bounds": {"rooms": (None, 1)}}, {"bounds": (-inf, [inf, inf, 1, inf])}),
        ({"bounds": ({"area": 3}, None)}, {"bounds": [(3, None), *[(None, None)] * 3]}),
    ]:
        assert np.array_equal(
            fit(FRAME, PRICE, **dict_options).coef, fit(FRAME, PRICE, **list_options).coef
        )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"l2": {"room": 1}}, "l2 names 'room', which is no feature of X. Is 'rooms' meant"),
        ({"l1": {"rooms": -1}}, "l1 must be finite and not negative for column 'rooms'"),
        ({"bounds": {"town=Cork": (1, 0)}}, "infeasible for column 'town=Cork'"),
        ({"offset": "room"}, "offset is the column 'room', which X lacks. Is 'rooms' meant"),
        ({"sample_weight": "town"}, "column 'town' of X has '[A-Za-z]+' in row"),
        ({"X": FRAME.assign(area=FRAME.area * 1e299)}, "column 'area' of X spans"),
        ({"init": "rooms"}, r"only init has \[\], and only X has \['rooms'\]"),
    ],
    ids=range(7),
)
def test_error_messages_use_column_names(options, pattern):
    if "init" in options:
        options = {"init": fit(FRAME.drop(columns="rooms"), PRICE)}
    with pytest.raises(ValueError, match=pattern):
        fit(**{"X": FRAME, "y": PRICE} | options)


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_separation_is_reported_by_name(method):
    y = (np.arange(90) % 2 == 0) | (FRAME.town == "Cork")
    with pytest.warns(ConvergenceWarning, match="chiefly columns? .*'town=Cork'"):
        fit(FRAME, y, loss="logistic", method=method)


def test_model_str_ranks_coefficients_by_effect_size():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"noise{j}": rng.normal(0, 1e-3, 200) for j in range(30)})
    table["income"] = rng.normal(5e4, 1e4, 200)
    lines = str(fit(table, 1e-3 * table.income + rng.normal(size=200))).splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["intercept", "income"]


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("validation_kind", ["given", "fraction"])
def test_validation_scores_a_new_label_as_predict_does(loss, validation_kind):
    y = PRICE if loss == "squared" else np.argsort(np.argsort(PRICE)) // 30
    options = {"loss": loss, "method": "batch", "tol": None, "max_epochs": 9}
    if validation_kind == "given":
        rows = FRAME.town == "Bath"
        with pytest.warns(DataWarning, match="'town' of validation X .* 'Bath'"):
            model = fit(FRAME[~rows], y[~rows], validation=(FRAME[rows], y[rows]), **options)
        table = FRAME
    else:  # Each row has a unique label, so a zero coefficient identifies a held-out row.
        table = FRAME.assign(town=pd.Categorical([f"town {k:02}" for k in range(90)]))
        model = fit(table, y, validation=0.2, **options)
        rows = ~np.atleast_2d(model.coef)[:, 1:91].any(axis=0)
        assert rows.sum() == 18
    with pytest.warns(DataWarning, match="did not see"):
        scores = model.decision_function(table[rows])
    losses = (
        0.5 * (scores - y[rows]) ** 2
        if loss == "squared"
        else np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(scores)), y[rows]]
    )
    assert model.history.validation.min() == pytest.approx(losses.mean(), rel=1e-9)


EXPOSURE = np.log(np.linspace(0.5, 9, 90))
CLAIMS = np.random.default_rng(1).poisson(np.exp(EXPOSURE + FRAME.rooms / 5))
POLICIES = COLUMNS | {"exposure": EXPOSURE.tolist(), "count": (1 + np.arange(90) % 3).tolist()}
COLUMN_NAME_OPTIONS = {
    "loss": "poisson",
    "l2": 0.01,
    "offset": "exposure",
    "sample_weight": "count",
}


@parametrize_table_library
def test_offset_and_sample_weight_by_name(table):
    expected = fit(
        FRAME,
        CLAIMS,
        **COLUMN_NAME_OPTIONS | {"offset": EXPOSURE, "sample_weight": POLICIES["count"]},
    )
    model = pickle.loads(pickle.dumps(fit(table(POLICIES), CLAIMS, **COLUMN_NAME_OPTIONS)))
    assert model.feature_names == expected.feature_names
    assert np.array_equal(model.predict(table(POLICIES)), expected.predict(FRAME, EXPOSURE))
    assert np.array_equal(model.predict(table(COLUMNS), offset=0), expected.predict(FRAME, 0))
    with pytest.raises(ValueError, match="offset is the column 'exposure', which X lacks"):
        model.predict(table(COLUMNS))


def test_columns_by_name_in_chunks_on_dask_and_in_validation():
    table = pd.DataFrame(POLICIES)
    in_memory_model, frame = (
        fit(table, CLAIMS, **COLUMN_NAME_OPTIONS),
        dd.from_pandas(table, npartitions=3),
    )
    for X, y in ([(table[:40], CLAIMS[:40]), (table[40:], CLAIMS[40:])], None), (frame, CLAIMS):
        model = fit(X, y, **COLUMN_NAME_OPTIONS)
        assert model.objective == pytest.approx(in_memory_model.objective, rel=1e-8)
        assert_allclose(model.predict(frame).compute(), in_memory_model.predict(table), rtol=1e-3)
    model = fit(table, CLAIMS, validation=(table, CLAIMS), **COLUMN_NAME_OPTIONS | {"l2": 0})
    assert_allclose(model.history.validation, model.history.loss)


DOSE, SUCCESSES, TRIALS = (
    np.arange(6.0),
    np.array([3, 9, 16, 35, 44, 47]),
    np.array([40, 50, 45, 60, 55, 50]),
)


@pytest.mark.parametrize("method", METHODS)
def test_proportions_match_individual_bernoulli_trials(method):
    model = fit(DOSE, SUCCESSES / TRIALS, loss="logistic", sample_weight=TRIALS, method=method)
    outcomes = np.concatenate([np.arange(n) < k for k, n in zip(SUCCESSES, TRIALS, strict=True)])
    bernoulli_model = fit(DOSE.repeat(TRIALS), outcomes, loss="logistic")
    assert model.converged
    assert model.classes.tolist() == [0, 1]
    assert_allclose(get_theta(bernoulli_model), [-2.598, 1.007], atol=1e-3)
    assert model.objective == pytest.approx(
        bernoulli_model.objective, rel=1e-8 if method in ("auto", "batch") else 2e-3
    )
    assert_allclose(model.predict_proba(DOSE), bernoulli_model.predict_proba(DOSE), atol=0.02)


def test_proportions_chunked_saturated_and_separated():
    proportions = np.array([0.0, 1.0, 0.3, 0.5, 0.9, 1e-6])
    chunks = [(DOSE[:2], proportions[:2]), (DOSE[2:], proportions[2:])]
    assert fit(chunks, loss="logistic").objective == pytest.approx(
        fit(DOSE, proportions, loss="logistic").objective
    )
    saturated = fit(np.eye(4), proportions[2:], loss="logistic")
    assert saturated.converged
    assert_allclose(saturated.predict_proba(np.eye(4))[:, 1], proportions[2:], rtol=1e-4)
    with pytest.warns(ConvergenceWarning, match="no finite optimum"):
        fit(np.eye(6), proportions, loss="logistic")
    assert fastgd.fit(DOSE, [0.5, 1.5] * 3, loss="logistic").classes.tolist() == [0.5, 1.5]
