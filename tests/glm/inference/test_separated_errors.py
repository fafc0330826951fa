"""Standard errors where some labels have infinite weights."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import fastgd
from fastgd import fit


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    towns, kinds = rng.choice(list("abcde"), 400), rng.choice(list("pqr"), 400)
    return pd.DataFrame({"x": rng.normal(size=400), "town": towns, "kind": kinds})


def create_counts(table):
    return np.random.default_rng(1).poisson(np.exp(table["x"] / 2))


def fit_unbounded(*arguments, **options):
    with pytest.warns(fastgd.ConvergenceWarning, match="no finite optimum") as warnings:
        model = fit(*arguments, **options)
    assert len(warnings) == 1
    return model


def assert_same_summary(model, expected_model, infinite_names):
    actual, expected = (
        pd.DataFrame(each.summary().to_dict()).set_index("names")
        for each in (model, expected_model)
    )
    assert actual.index[actual["notes"] == "infinite"].tolist() == infinite_names
    assert np.isinf(actual.loc[infinite_names, "stderr"]).all()
    actual = actual.drop(infinite_names)
    assert actual["notes"].to_dict() == expected["notes"].to_dict()
    columns = ["estimate", "stderr", "low"]
    assert_allclose(actual[columns], expected[columns], rtol=1e-4, atol=1e-5)
    assert model.summary().aic == pytest.approx(expected_model.summary().aic, rel=1e-6)


@pytest.mark.parametrize("label", "ac")
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "poisson", "errors": "model"},
        {"loss": "poisson", "errors": "robust", "fit_intercept": False},
        {"loss": "poisson", "errors": "model", "l2": {"x": 0.1}},
        {"loss": "logistic", "clusters": "group"},
        {"loss": fastgd.Tweedie(1.5), "errors": "model"},
    ],
    ids=str,
)
def test_other_terms_have_the_errors_without_the_separated_rows(table, options, label):
    is_kept = (table["town"] != label).to_numpy()
    y = create_counts(table) * is_kept
    y = y > 0 if options["loss"] == "logistic" else y
    table = table.assign(group=np.arange(400) // 20) if "clusters" in options else table
    model = fit_unbounded(table, y, **options)
    if "l2" in options:  # The same penalty, relative to the sum of the losses.
        options = options | {"l2": {"x": 0.1 / is_kept.mean()}}
    expected = fit(table[is_kept], y[is_kept], **options)
    assert_same_summary(model, expected, [f"town={label}"])
    assert_allclose(
        model.decision_function(table[is_kept]),
        expected.decision_function(table[is_kept]),
        atol=1e-4,
    )
    assert f"fit {np.sum(~is_kept)} of the rows perfectly" in repr(model.summary())


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_label_that_is_separated_only_after_another(table, is_chunked):
    y = np.where(table["town"] == "b", True, (create_counts(table) > 0) & (table["kind"] != "q"))
    order = np.argsort(table["town"] != "b", kind="stable")  # The first chunk is all separated.
    table, y = table.iloc[order], y[order]
    data = ([(table[:40], y[:40]), (table[40:], y[40:])],) if is_chunked else (table, y)
    model = fit_unbounded(*data, loss="logistic", errors="model")
    is_kept = (table["town"] != "b") & (table["kind"] != "q")
    expected = fit(table[is_kept], y[is_kept], loss="logistic", errors="model")
    assert_same_summary(model, expected, ["town=b", "kind=q"])


def test_separation_by_a_combination_of_numeric_columns(table):
    is_kept = (table["town"] != "a").to_numpy()
    X, y = np.c_[table["x"], is_kept], create_counts(table) * is_kept
    summary = fit_unbounded(X, y, loss="poisson", errors="model").summary()
    assert summary.notes == ["infinite", "", "infinite"]
    peer = sm.GLM(y[is_kept], sm.add_constant(X[is_kept, 0]), sm.families.Poisson()).fit()
    assert summary.stderr[1] == pytest.approx(peer.bse[1], rel=1e-5)


@pytest.mark.parametrize("label", "ac")
def test_a_softmax_label_with_one_class(table, label):
    is_kept = (table["town"] != label).to_numpy()
    y = np.where(is_kept, create_counts(table).clip(max=2), 0)
    model = fit_unbounded(table, y, loss="logistic", errors="model")
    expected = fit(table[is_kept], y[is_kept], loss="logistic", errors="model")
    assert_same_summary(model, expected, [f"1: town={label}", f"2: town={label}"])


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("label", "ac")
def test_a_softmax_label_that_lacks_one_class(table, label, fit_intercept):
    y = create_counts(table).clip(max=np.where(table["town"] == label, 1, 2))
    options = {"loss": "logistic", "errors": "model", "fit_intercept": fit_intercept}
    summary = fit_unbounded(table, y, **options).summary()
    notes = np.array(summary.notes)
    assert summary.names[notes == "infinite"].tolist() == [f"2: town={label}"]
    assert "not determined" not in notes
    # Under a tiny L2 on that label alone, the other terms are near their limits.
    design = pd.get_dummies(table, dtype=float)
    design = design.drop(
        columns=[name[3:].replace("=", "_") for name in summary.names[notes == "reference"]]
    )
    limit = fit(design, y, l2={f"town_{label}": 1e-10}, **options).summary()
    is_finite = (notes == "")[notes != "reference"]
    assert_allclose(summary.stderr[notes == ""], limit.stderr[is_finite], rtol=1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_complete_separation_keeps_the_model(table, class_count):
    y = np.digitize(table["x"], [0, 1][: class_count - 1])
    with pytest.raises(ValueError, match="no finite optimum") as raised:
        fit_unbounded(table, y, loss="logistic", errors="model")
    assert (raised.value.result.predict(table) == y).all()


def test_a_softmax_that_is_separated_in_two_stages(table):
    """Town c lacks class 2, and a numeric column separates its other two classes."""
    is_kept = (table["town"] != "c").to_numpy()
    y = np.where(is_kept, create_counts(table).clip(max=2), table["x"] > 0.3)
    X = table.assign(z=np.where(is_kept, 0, table["x"]))
    summary = fit_unbounded(X, y, loss="logistic", errors="robust").summary()
    expected = fit(table[is_kept], y[is_kept], loss="logistic", errors="robust").summary()
    assert f"on {is_kept.sum()} rows" in summary.title
    assert_allclose(
        summary.stderr[np.isfinite(summary.stderr)], expected.stderr, rtol=1e-4, atol=1e-8
    )


def test_a_saved_model_has_the_same_summary(table, tmp_path):
    y = create_counts(table).clip(max=np.where(table["town"] == "c", 1, 2))
    options = {"clusters": table["kind"], "sample_weight": np.full(400, 0.5)}
    model = fit_unbounded(table, y, loss="logistic", **options)
    model.save(tmp_path / "model.fastgd")
    actual, expected = fastgd.load(tmp_path / "model.fastgd").summary(), model.summary()
    assert {"infinite", "nested in clusters"} <= set(actual.notes)
    assert (repr(actual), actual.weight_kind) == (repr(expected), "precision")
