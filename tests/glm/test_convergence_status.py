"""The convergence status is correct on large, ill-conditioned and high-cardinality tables."""

import time
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastgd
from fastgd import ConvergenceWarning, Huber, Quantile, budget, costs, fit
from fastgd.glm.objective import GLMObjective
from tests.fixtures.oracles import solve_linear_program
from tests.support import LOSSES, assert_bitwise_equal, make_problem

pytestmark = pytest.mark.slow


@cache
def make_shop_tables(row_count=20_000, label_count=4000):
    """Return a table with year and year**2, the same table with the year centred, and y."""
    rng = np.random.default_rng(0)
    x, year = rng.normal(size=row_count), rng.integers(2000, 2021, row_count)
    shop = rng.integers(label_count, size=row_count)
    y = (
        x
        + rng.normal(size=label_count)[shop]
        + (year - 2010) ** 2 / 50
        + rng.normal(size=row_count)
    )
    table = pd.DataFrame({"x": x, "year": year, "square": year**2, "shop": pd.Categorical(shop)})
    return table, table.assign(year=year - 2010, square=(year - 2010) ** 2), y


def encode_one_hot(table):
    indicators = sparse.eye_array(table.shop.cat.categories.size, format="csr")[
        table.shop.cat.codes
    ]
    return sparse.hstack([table.drop(columns="shop").to_numpy(float), indicators], format="csr")


def test_median_on_ill_conditioned_high_cardinality_table():
    table, centered, y = make_shop_tables()
    optimum = solve_linear_program(encode_one_hot(centered), y, Quantile(0.5), 0.0)
    for rows in table, encode_one_hot(table):
        model = fit(rows, y, loss=Quantile(0.5))
        assert model.converged
        assert -1e-9 <= model.objective - optimum <= min(model.gap, 1e-4 * optimum)


@pytest.mark.parametrize("variant", ["one category", "two", "chunks", "lbfgs"])
@pytest.mark.parametrize("loss", ["squared", "huber", "gamma"])
def test_smooth_losses_on_ill_conditioned_high_cardinality_table(loss, variant):
    table, centered, y = make_shop_tables()
    y, options = np.exp(y / 4) if loss == "gamma" else y, {"loss": LOSSES[loss][0]}
    if variant == "two":
        second = pd.Categorical(np.random.default_rng(1).integers(3500, size=y.size))
        table, centered = table.assign(buyer=second), centered.assign(buyer=second)
    arguments = (
        [[(table[:9000], y[:9000]), (table[9000:], y[9000:])]]
        if variant == "chunks"
        else [table, y]
    )
    if loss == "huber" and variant in ("two", "lbfgs"):
        options["l2"] = {"shop": 1e-5, "buyer": 1e-5} if variant == "two" else {"shop": 1e-5}
    model = fit(*arguments, method="lbfgs" if variant == "lbfgs" else "auto", **options)
    assert model.converged
    assert model.objective == pytest.approx(fit(centered, y, **options).objective, rel=1e-8)


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
@pytest.mark.parametrize("label_count", [300, 4000])
@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_separation_warning_names_single_class_categories(method, label_count, loss):
    table, _, y = make_shop_tables(5 * label_count, label_count)
    y = y > 0 if loss == "logistic" else np.random.default_rng(1).poisson(np.exp(y / 2 - 1))
    sums, sizes = (
        pd.Series(y).groupby(table.shop.astype(str)).agg(aggregation)
        for aggregation in ("sum", "size")
    )
    single_class_labels = sums.index[(sums == 0) | ((sums == sizes) & (loss == "logistic"))]
    pattern = (
        f"columns 'shop={single_class_labels[0]}', .* and {single_class_labels.size - 8:,} more"
    )
    with pytest.warns(ConvergenceWarning, match=pattern):
        assert fit(table, y, loss=loss, method=method).status == "unbounded"


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_categories_with_both_classes_converge(method):
    table, _, y = make_shop_tables()
    mixed = pd.Series(y > 0).groupby(table.shop, observed=True).transform("nunique").to_numpy() == 2
    assert fit(table[mixed], y[mixed] > 0, loss="logistic", method=method).converged


@pytest.mark.parametrize("loss", ["squared", "quantile", "logistic", "hinge"])
@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-12}, {"l1": 1e-12}], ids=str)
@pytest.mark.parametrize("row_count", [400, 40_000])
def test_signal_in_difference_of_timestamp_columns(row_count, penalty, loss):
    X, y = make_problem(row_count, 10, loss)
    X[:, 0] = np.random.default_rng(1).uniform(1.6e9, 1.7e9, row_count)
    timestamps = np.c_[X[:, 0], X[:, 0] + 5 + 2 * X[:, 4], X[:, 1:4], X[:, 5:]]
    well_conditioned = np.c_[
        timestamps[:, 0], timestamps[:, 1] - timestamps[:, 0], timestamps[:, 2:]
    ]
    model, optimum = (
        fit(rows, y, loss=LOSSES[loss][0], **penalty) for rows in (timestamps, well_conditioned)
    )
    assert model.converged
    assert model.objective == pytest.approx(
        optimum.objective, rel=1e-4 if model.loss.is_piecewise_linear else 1e-8
    )


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "logistic"])
@pytest.mark.parametrize("seed", range(6))
def test_sentinel_outlier_among_small_values_converges(seed, loss):
    X, y = make_problem(1000, 3, loss, seed)
    X[:, 0] = 0.05 + 0.01 * X[:, 0]
    without_sentinel = fit(X[1:], y[1:], loss=loss)
    # The other rows' coefficient classifies this row correctly.
    X[0, 0], y[0] = -999_999, -np.sign(without_sentinel.coef[0])
    model = fit(X, y, loss=loss)
    assert model.converged
    assert model.objective == pytest.approx(
        0.999 * without_sentinel.objective, rel=1e-4 if loss == "hinge" else 1e-8
    )


@pytest.mark.parametrize("loss", [Huber(1), Quantile(0.5)], ids=str)
def test_outlier_targets_do_not_inflate_tolerance(loss):
    X, y = make_problem(4000, 5)
    X, is_outlier = X.astype(np.float32), np.arange(4000) % 20 == 0
    model, small_outlier_model = (
        fit(X, np.where(is_outlier, outlier, y), loss=loss) for outlier in (99_999_999, 99)
    )
    assert model.converged
    np.testing.assert_allclose(
        model.coef, small_outlier_model.coef, atol=1e-2 if loss.is_piecewise_linear else 2e-3
    )


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_nearly_collinear_columns_without_hessian(loss):
    X, y = make_problem(3000, 40, loss)
    collinear = np.c_[X[:, 0], X[:, 0] + 1e-7 * X[:, 1], X[:, 2:]]
    with mock.patch.object(costs, "MAX_HESSIAN", 8):
        model = fit(collinear, y, loss=loss)
    assert (model.method, model.status) == ("lbfgs", "converged")
    assert model.objective == pytest.approx(fit(X, y, loss=loss).objective, rel=1e-8)


def test_max_time_is_checked_during_hessian_and_factorization(monkeypatch):
    X, y = make_problem(3000, 1200)
    X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    X += X[:, 2:3] * np.geomspace(1, 100, 1200)  # Too ill-conditioned for L-BFGS alone.
    work_amounts, original = [], budget.charge_work
    monkeypatch.setattr(
        budget, "charge_work", lambda work: work_amounts.append(work) or original(work)
    )
    monkeypatch.setattr(costs, "PASS_SLICE_WORK", 2**24)
    monkeypatch.setattr(costs, "CHOLESKY_SLICE_ROWS", 64)
    assert fit(X, y).converged
    assert (
        max(work_amounts)
        < 2**24 + 2 * costs.CALL_WORK
        < costs.estimate_cholesky_work(1200)
        < sum(work_amounts)
    )

    clock_readings = iter([0.0] * (len(work_amounts) // 2))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock_readings, 9.0))
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = fit(X, y, max_time=1)
    assert model.objective == pytest.approx(0.5 * np.mean((model.predict(X) - y) ** 2))


@pytest.mark.parametrize("method", ["sgd", "minibatch", "batch"])
def test_short_descent_skips_convergence_passes(method, monkeypatch):
    X, y = make_problem(3000, 45, "logistic")
    calls, original = [], GLMObjective.evaluate_into
    monkeypatch.setattr(
        GLMObjective, "evaluate_into", lambda *arguments: calls.append(1) or original(*arguments)
    )
    monkeypatch.setattr(costs, "MIN_LOOKAHEAD_WORK", 0)
    options = {"loss": "logistic", "method": method, "max_epochs": 1}
    unchecked, pass_count = fit(X, y, tol=None, **options), len(calls)
    with pytest.warns(ConvergenceWarning, match="max_epochs"):
        assert_bitwise_equal(fit(X, y, **options), unchecked)
    assert len(calls) == 2 * pass_count


@pytest.mark.parametrize("method", ["sgd", "minibatch"])
def test_descent_stalled_far_from_optimum_warns(method):
    table, _, y = make_shop_tables(2000, 5)
    with pytest.warns(ConvergenceWarning, match="above the optimum"):
        model = fastgd.fit(table, y, method=method, max_epochs=300)
    assert model.objective > 1.05 * fit(table, y).objective


@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_l1_on_all_but_one_of_many_columns(loss):
    (X, y), l1 = make_problem(2000, 700, loss), np.r_[0, np.full(699, 0.02)]
    options = {"loss": LOSSES[loss][0], "l1": l1, "max_time": 100}
    model = fit(X, y, **options)
    assert model.converged
    assert model.objective == pytest.approx(
        fit(X, y, method="lbfgs", **options).objective, rel=1e-8
    )


def test_lasso_on_ill_conditioned_high_cardinality_table():
    table, _, y = make_shop_tables()
    model, other = (fit(table, y, l1=1e-5, method=m, max_epochs=2000) for m in ("auto", "lbfgs"))
    assert model.converged
    assert model.objective == pytest.approx(other.objective, rel=1e-8)


def test_large_scale_column_selects_newton_over_dual_ascent():
    _, centered, y = make_shop_tables()
    table = centered[["x", "shop"]].assign(buyer=pd.Categorical(np.arange(y.size) % 3500))
    small, large = (
        fit(table.assign(x=scale * table.x), y, loss=Quantile(0.5), l2=1e-4) for scale in (1, 5e4)
    )
    assert (small.method, large.method, large.status) == ("dual", "newton", "converged")
    assert large.objective == pytest.approx(small.objective, rel=3e-4)
