"""Default fits reach the optimum that other solvers find, and report a valid status and gap."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model

import fastgd
from fastgd import ConvergenceWarning, fit
from tests.fixtures.oracles import solve_linear_program, solve_with_lbfgsb
from tests.support import (
    DESCENT_METHODS,
    KINKED_LOSSES,
    LOSSES,
    METHODS,
    assert_bitwise_equal,
    build_reference_objective,
    get_theta,
    make_problem,
)

pytestmark = pytest.mark.slow

SMOOTH_LOSSES = [name for name in LOSSES if name not in KINKED_LOSSES]
seeds = st.integers(0, 2**32)


@st.composite
def problems(draw, loss):
    row_count, column_count, seed = draw(st.integers(12, 80)), draw(st.integers(1, 14)), draw(seeds)
    X, y = make_problem(row_count, column_count, loss, seed, draw(st.sampled_from([0.4, 1.0])))
    rng, class_count = np.random.default_rng(seed), LOSSES[loss][2]
    options = draw(
        st.sampled_from(
            [
                {"l2": 0.01},
                {"l1": 0.02},
                {"l1": rng.uniform(0.001, 0.1, column_count), "l2": 0.1},
                {"bounds": (-0.3, 0.5)},
                {"bounds": (0, np.inf), "l2": rng.uniform(0.001, 1, column_count)},
            ]
        )
    )
    extra_options = {
        "sample_weight": rng.uniform(0.1, 3, row_count),
        "offset": rng.normal(0, 0.3, (row_count, class_count) if class_count > 2 else row_count),
        "fit_intercept": False,
    }
    return (
        X,
        y,
        options | {name: value for name, value in extra_options.items() if draw(st.booleans())},
    )


@pytest.mark.parametrize("loss", SMOOTH_LOSSES)
@given(
    st.data(),
    st.sampled_from([np.asarray, sparse.csr_array]),
    st.sampled_from(["auto", "lbfgs"]),
    st.sampled_from([1e-2, 1e-5, "auto"]),
)
def test_gap_bounds_the_suboptimality(loss, data, storage, method, tol):
    X, y, options = data.draw(problems(loss))
    model = fit(storage(X), y, loss=LOSSES[loss][0], method=method, tol=tol, **options)
    objective, _ = build_reference_objective(X, y, loss, **options)
    theta = get_theta(model, options.get("fit_intercept", True))
    best_objective, rounding_error = solve_with_lbfgsb(objective, theta), 1e-13
    assert model.converged
    assert model.objective == pytest.approx(objective.value(theta), rel=1e-11, abs=rounding_error)
    assert (
        model.objective - best_objective
        <= (1e-8 if tol == "auto" else tol) * abs(best_objective) + rounding_error
    )
    if model.gap_is_bound:
        assert model.objective - best_objective <= model.gap + rounding_error


@pytest.mark.parametrize("loss", ["quantile", "hinge"])
@pytest.mark.parametrize("method", ["newton", "dual"])
@given(
    st.integers(12, 80),
    st.integers(1, 30),
    st.sampled_from([0.003, 0.05]),
    st.sampled_from([1e-2, "auto"]),
    seeds,
)
def test_kinked_losses_match_a_linear_program(loss, method, row_count, column_count, l1, tol, seed):
    X, y = make_problem(row_count, column_count, loss, seed)
    model = fit(X, y, loss=LOSSES[loss][0], l1=l1, tol=tol, method=method)
    best_objective = solve_linear_program(X, y, LOSSES[loss][0], l1)
    assert model.converged
    assert (
        -1e-9
        <= model.objective - best_objective
        <= min(model.gap + 1e-9, (1e-4 if tol == "auto" else tol) * best_objective)
    )


@pytest.mark.parametrize(
    "loss", [*sorted(KINKED_LOSSES), "softmax", "logistic", "poisson", "huber"]
)
@given(st.data(), st.sampled_from([np.asarray, sparse.csr_array]))
def test_dual_ascent_agrees_with_newton(loss, data, storage):
    X, y, options = data.draw(problems(loss))
    options |= {"l2": 0.05, "loss": LOSSES[loss][0]}
    dual, newton = fit(storage(X), y, method="dual", **options), fit(X, y, **options)
    assert dual.converged
    assert dual.gap_is_bound
    assert -newton.gap - 1e-12 <= dual.objective - newton.objective <= dual.gap + 1e-12
    assert dual.gap <= (1e-4 if loss in KINKED_LOSSES else 1e-8) * abs(dual.objective)


@pytest.mark.parametrize(
    ("loss", "options", "baseline"),
    [
        ("squared", {"l2": 0.1}, linear_model.Ridge(alpha=6)),
        (
            "squared",
            {"l1": 0.05, "l2": 0.15},
            linear_model.ElasticNet(0.2, l1_ratio=0.25, tol=1e-13),
        ),
        (
            "logistic",
            {"l2": 0.1},
            linear_model.LogisticRegression(alpha=6, solver="newton-cg", tol=1e-12),
        ),
        (
            "softmax",
            {"l2": 0.1},
            linear_model.LogisticRegression(alpha=6, solver="newton-cg", tol=1e-12),
        ),
        (
            "poisson",
            {"l2": 0.1},
            linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12),
        ),
        ("gamma", {}, linear_model.GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)),
        (
            "tweedie",
            {"l2": 0.1},
            linear_model.TweedieRegressor(
                power=1.3, alpha=0.1, solver="newton-cholesky", tol=1e-12
            ),
        ),
        ("quantile", {"l1": 0.02}, linear_model.QuantileRegressor(quantile=0.3, alpha=0.02)),
    ],
)
def test_weights_and_predictions_match_scikit_learn(loss, options, baseline):
    X, y = make_problem(60, 5, loss)
    model = fit(X, y, loss=LOSSES[loss][0], **options)
    assert_allclose(model.coef, baseline.fit(X, y).coef_.squeeze(), atol=1e-6)
    assert_allclose(model.predict(X), baseline.predict(X), atol=1e-6)
    if hasattr(baseline, "predict_proba"):
        assert_allclose(model.predict_proba(X), baseline.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        "squared",
        "huber",
        "poisson",
        "gamma",
        "logistic",
        "softmax",
        "squared_hinge_3",
        "hinge",
        "quantile",
    ],
)
@pytest.mark.parametrize("method", DESCENT_METHODS)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_descents_reach_optimum_with_all_options(storage, method, loss):
    X, y = make_problem(300, 8, loss, density=0.4)
    X, rng, class_count = X * np.geomspace(0.01, 100, 8), np.random.default_rng(0), LOSSES[loss][2]
    offset = rng.normal(0, 0.3, (300, class_count) if class_count > 2 else 300)
    options = {
        "loss": LOSSES[loss][0],
        "l2": 0.01,
        "l1": 0.01,
        "bounds": (-0.2, 2),
        "sample_weight": rng.integers(0, 4, 300),
        "offset": offset,
    }
    model = fit(storage(X), y, method=method, **options)
    tol = 1e-8 if method == "batch" and loss not in KINKED_LOSSES else 2e-3
    assert model.converged
    assert model.objective == pytest.approx(fit(X, y, **options).objective, rel=tol)


@pytest.mark.parametrize("rule", ["momentum", "adagrad", "adam"])
def test_rules_without_an_exact_lazy_form_reach_the_same_optimum(rule):
    X, y = make_problem(400, 30, density=0.1)
    model = fit(sparse.csr_array(X), y, l2=0.02, l1=0.003, method=fastgd.SGD(rule=rule))
    assert model.objective == pytest.approx(fit(X, y, l2=0.02, l1=0.003).objective, rel=2e-3)


@pytest.mark.parametrize("loss", ["squared", "softmax"])
def test_integer_sample_weights_equal_repeated_rows(loss):
    X, y = make_problem(50, 4, loss)
    repeat_counts = np.arange(50) % 4
    X[0], y[0] = 1e300, 99  # Row 0 has weight zero, so both values are ignored.
    options = {"loss": LOSSES[loss][0], "l2": 0.01}
    weighted, repeated = (
        fit(X, y, sample_weight=repeat_counts, **options),
        fit(X.repeat(repeat_counts, 0), y.repeat(repeat_counts), **options),
    )
    assert_allclose(get_theta(weighted), get_theta(repeated), atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_bounds_hold_on_a_constant_column(method):
    X, y = make_problem()
    X[:, 0] = 5
    model = fit(X, y, bounds=([2, -9, -9, -9], 9), l2=0.1, method=method)
    assert model.coef[0] == 2
    assert model.objective == pytest.approx(
        build_reference_objective(X, y, l2=0.1)[0].value(get_theta(model))
    )


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax"])
@pytest.mark.parametrize("penalty", [{"l2": 0.01}, {"l1": 0.02}], ids=str)
def test_more_columns_than_rows(penalty, loss, storage):
    X, y = make_problem(60, 4000, loss, density=0.05 if storage is sparse.csr_array else 1)
    model = fit(storage(X), y, loss=LOSSES[loss][0], **penalty)
    best_objective = solve_with_lbfgsb(
        build_reference_objective(X, y, loss, **penalty)[0], get_theta(model)
    )
    assert (model.converged, model.gap_is_bound) == (True, True)
    assert model.objective - best_objective <= model.gap + 1e-14 <= 1.01e-8 * best_objective


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
def test_row_subsampling_reaches_optimum_on_irregular_data(loss):
    """Use sorted rows, a category of four rows, a heavy-tailed column and a duplicate column."""
    X, y = make_problem(60_000, 100, loss)
    X, y = X[np.argsort(y)], np.sort(y)
    X[:, 0] = np.isin(np.arange(60_000), [5, 9, 59_000, 59_990])
    X[:, 1], X[:, 2] = np.random.default_rng(0).standard_cauchy(60_000), X[:, 3]
    model = fit(X, y, loss=loss)
    assert model.converged
    assert model.objective - solve_with_lbfgsb(
        build_reference_objective(X, y, loss)[0], get_theta(model)
    ) < 1e-8 * abs(model.objective)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("options", [{}, {"bounds": (-1e12, np.inf)}], ids=str)
@pytest.mark.parametrize("perturbation", [1e-4, 1e-6, 1e-8])
def test_signal_in_difference_of_nearly_collinear_columns(perturbation, options, loss):
    X, y = make_problem(3000, 3, loss)
    collinear = X.copy()
    collinear[:, 1] = X[:, 0] + perturbation * X[:, 1]
    model = fit(collinear, y, loss=loss, **options)
    assert model.converged
    assert model.objective == pytest.approx(fit(X, y, loss=loss).objective, rel=1e-8)


def test_duplicate_columns_get_equal_coefficients():
    X, y = make_problem(500, 3)
    assert_allclose(fit(np.c_[X, X], y).coef, np.tile(fit(X, y).coef, 2) / 2, rtol=1e-8)


@pytest.mark.parametrize("loss", ["logistic", "softmax", "poisson", "tweedie"])
@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_quasi_separation_by_one_category_is_unbounded(method, loss):
    X, y = make_problem(400, 3, loss)
    X[:, 2] = (y == y.min()) & (np.arange(400) % 9 == 0)
    options = {"loss": LOSSES[loss][0], "method": method}
    with pytest.warns(ConvergenceWarning, match=r"no finite optimum.*column 2\)"):
        model = fit(X, y, **options)
    remaining_rows = X[:, 2] == 0
    assert model.status == "unbounded"
    assert model.objective == pytest.approx(
        remaining_rows.mean() * fit(X[remaining_rows], y[remaining_rows], **options).objective,
        rel=1e-8,
    )
    assert fit(X, y, l2=[0, 0, 1e-6], **options).converged
    assert fit(X, y, bounds=([-np.inf, -np.inf, -3], [np.inf, np.inf, 3]), **options).converged


def test_counts_that_are_all_zero_have_no_finite_optimum():
    with pytest.warns(ConvergenceWarning, match="no finite optimum"):
        assert (
            fit(make_problem()[0], np.zeros(60), loss="poisson", l2=1.0)
            .predict(make_problem()[0])
            .max()
            < 1e-8
        )


@pytest.mark.parametrize("outlier", [1e5, 1e7, 1e8, 1e10, 1e12])
def test_extreme_outlier_is_not_reported_as_separation(outlier):
    for x, y, loss, expected_coef in [
        ([-1, -1, -1, 1, 1, 1, outlier], [0, 0, 1, 0, 1, 1, 1], "logistic", np.log(2)),
        ([0, 0, 1, 1, -outlier], [0, 2, 3, 5, 0], "poisson", np.log(4)),
        ([0, 0, 1, 1, -outlier], [0, 2, 3, 5, 0], fastgd.Tweedie(1.5), np.log(4)),
    ]:
        model = fit(x, y, loss=loss)
        assert model.converged
        # At the optimum, the outlier's loss is zero.
        best_objective = fit(x[:-1], y[:-1], loss=loss).objective * (1 - 1 / len(y))
        assert model.objective - best_objective <= model.gap + 1e-15
        assert model.coef[0] == pytest.approx(expected_coef, rel=1e-4)


def test_median_regression_is_robust_to_outlier():
    model = fit(np.arange(9), [0, 2, 4, 6, 8, 10, 12, 14, 1e9], loss=fastgd.Quantile(0.5))
    assert_allclose(get_theta(model), [0, 2], atol=1e-3)


def test_classes_that_barely_overlap_have_an_optimum():
    x = np.r_[np.linspace(-50, -0.01, 100), 0.001, -0.001, np.linspace(0.01, 50, 100)]
    assert fit(x, np.arange(202) > 100, loss="logistic").converged


@pytest.mark.parametrize("class_count", [2, 3])
def test_probabilities_at_extreme_scores(class_count):
    model = fit([0, 1, 2, 3, 4, 5], np.arange(6) * class_count // 6, loss="logistic", l2=0.1)
    probabilities, scores = (
        model.predict_proba([-1e300, 100, 1e300]),
        model.decision_function([100]),
    )
    assert probabilities[[0, 2]].tolist() == np.eye(class_count)[[0, -1]].tolist()
    assert probabilities[1, 0] == pytest.approx(
        np.exp(-scores[0] if class_count == 2 else scores[0, 0] - scores[0, 2]), rel=1e-9, abs=0
    )


@pytest.mark.parametrize(
    ("column_count", "loss", "name"),
    [(5, "logistic", "newton"), (4000, "squared", "lbfgs"), (4000, "hinge", "dual")],
)
def test_explicit_method_matches_auto_selection(column_count, loss, name):
    X, y = make_problem(40, column_count, loss, density=0.2)
    model = fit(sparse.csr_array(X), y, loss=loss, l2=0.1)
    assert model.method == name
    assert_bitwise_equal(model, fit(sparse.csr_array(X), y, loss=loss, l2=0.1, method=name))


def test_reaching_max_epochs_warns():
    with pytest.warns(ConvergenceWarning, match="max_epochs"):
        assert fit(*make_problem(loss="logistic"), loss="logistic", max_epochs=1).status == "budget"


@pytest.mark.parametrize("method", METHODS)
def test_a_huge_sparse_matrix_is_never_densified(method):
    X, y = make_problem(2000, 10, density=0.3)
    wide = sparse.csr_array(X)
    wide = sparse.csr_array((wide.data, wide.indices * 50_000, wide.indptr), (2000, 500_000))
    model = fit(wide, y, l2=0.01, method=method)
    assert model.objective == pytest.approx(fit(X, y, l2=0.01).objective, rel=2e-3)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_far_outliers_cost_a_penalized_fit_no_digits(penalty):
    X, y = make_problem(500, 3, "logistic")
    expected = fit(X[2:], y[2:], loss="logistic", **{penalty: 1e-3 / 0.996}).coef
    X[0, 0], X[1, 1] = 1e12 * np.sign(expected[:2]) * y[:2]
    model = fit(X, y, loss="logistic", **{penalty: 1e-3})
    assert model.converged
    assert_allclose(model.coef, expected, atol=1e-5)
