"""Extreme scales and unusual array layouts."""

import numpy as np
import pytest
from scipy import sparse

import fastgd
from fastgd.data.matrix import as_matrix
from fastgd.glm.solvers import compiled_newton
from fastgd.optimize.rate_policies import LinearModelPolicy
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.support import METHODS, assert_bitwise_equal, get_theta, make_problem

pytestmark = pytest.mark.slow


def test_huge_counts_under_l2_reach_the_optimum():
    X, y = make_problem(30, 3, "poisson")
    well_scaled = fastgd.fit(X, y, loss="poisson")
    badly_scaled = fastgd.fit(X * 1e-20, y * 1e100, loss="poisson", l2=1e-3)
    np.testing.assert_allclose(badly_scaled.coef * 1e-20, well_scaled.coef, rtol=1e-6)


@pytest.mark.parametrize("loss", [fastgd.Quantile(0.3), fastgd.Huber(0.7)])
def test_active_bounds_with_tiny_targets(loss):
    X, y = make_problem(9, 3)
    options = {"loss": loss, "bounds": ([0.1, -np.inf, -np.inf], np.inf)}
    model, at_zero = fastgd.fit(X, y * 1e-150, **options), fastgd.fit(X, 0 * y, **options)
    assert model.objective == pytest.approx(at_zero.objective, rel=2e-4)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_quantile_fit_is_scale_equivariant(scale):
    X, y = make_problem()
    model, well_scaled = (fastgd.fit(X, y * u, loss=fastgd.Quantile(0.3)) for u in (scale, 1))
    np.testing.assert_allclose(get_theta(model) / scale, get_theta(well_scaled), rtol=1e-6)


def test_hinge_weight_stays_bounded_under_negligible_penalty():
    X, y = make_problem(8, 1, "hinge")
    X = np.column_stack([X, (np.arange(8) == 0) * 1e150])
    model = fastgd.fit(X, y, loss="hinge", l2=1e-3)
    assert model.converged
    assert abs(model.coef[1]) < 1e-144


def test_bounds_that_overflow_the_objective_raise():
    with pytest.raises(ValueError, match="overflows"):
        fastgd.fit(np.ones((3, 1)), [1, 2, 3], l2=1e20, bounds=(1e149, np.inf))


def test_partial_fit_rolls_back_on_overflow():
    X, y = make_problem(loss="poisson")
    estimator = GDRegressor("poisson").partial_fit(X, y)
    control = GDRegressor("poisson").partial_fit(X, y).partial_fit(X, y)
    with pytest.raises(ValueError, match="offset"):
        estimator.partial_fit(X, y, offset=1000)
    np.testing.assert_array_equal(estimator.partial_fit(X, y).coef_, control.coef_)


def test_huge_minimizer_is_not_reported_unbounded():
    result = fastgd.minimize(lambda x: np.sum((x / 1e150 - 3) ** 4), [1e150, 2e150])
    assert result.converged
    np.testing.assert_allclose(result.x, 3e150, rtol=1e-3)


def test_distant_start_does_not_loosen_descent_tolerance():
    result = fastgd.minimize(lambda x: (x[0] - 3) ** 2, [1e10], method=fastgd.Batch(0.05))
    assert result.converged
    assert result.x[0] == pytest.approx(3, abs=1e-5)


def test_a_weight_on_an_empty_sparse_column_decays_under_adam():
    X, y = make_problem()
    X[:, 0] = 0
    method = fastgd.SGD(0.01, "adam")
    model = fastgd.fit(
        sparse.csr_array(X), y, l2=0.1, method=method, standardize=False, init=np.ones(5), tol=None
    )
    assert abs(model.coef[0]) < 1e-3


@pytest.mark.parametrize("method", [fastgd.Batch(0.5), fastgd.SGD(0.01), fastgd.MiniBatch(8, 0.1)])
def test_denormals_are_flushed_only_inside_kernels(method):
    X, y = make_problem()
    X[:, 0] = 0
    options = {"standardize": False, "init": np.ones(5), "tol": None, "max_epochs": 5000}
    weight = fastgd.fit(X, y, l2=0.6, method=method, **options).coef[0]
    assert weight == 0 or np.finfo(float).tiny <= weight < 1e-300
    assert np.finfo(float).tiny / 4 > 0


def test_denormal_mode_is_restored_for_python_calls_and_exceptions():
    denormal_checks, tiny = [], np.finfo(float).tiny

    def f(x):
        denormal_checks.append(tiny / 4 > 0)
        if float(x[0]) < 0.5:
            raise KeyboardInterrupt
        return x[0] ** 2

    with pytest.raises(KeyboardInterrupt):
        fastgd.minimize(f, [1.0], method=fastgd.Batch(0.1))
    assert all(denormal_checks)
    assert tiny / 4 > 0


@pytest.mark.parametrize(
    ("dtype", "order"), [("u1", "C"), ("i8", "F"), ("?", "C"), (">i2", "F"), ("f2", "C")]
)
def test_large_arrays_of_any_dtype_match_float_bitwise(dtype, order):
    rng = np.random.default_rng(0)
    X = rng.integers(-3 * ("i" in dtype), 200, (2**16, 33)).astype(dtype, order=order)
    y, floats = rng.normal(size=len(X)), X.astype(np.float32 if dtype == "f2" else float)
    for method in "auto", fastgd.SGD(1e-4):
        options = {"method": method, "tol": None, "max_epochs": 1}
        assert_bitwise_equal(model := fastgd.fit(X, y, **options), fastgd.fit(floats, y, **options))
    np.testing.assert_array_equal(model.predict(X), model.predict(floats))
    if dtype == "i8":
        assert np.shares_memory(as_matrix("X", X, None, 1).values, X)


STRIDED_VIEWS = {
    "but the last column": lambda X: np.c_[X, X[:, 0] * np.nan][:, :-1],
    "every other row": lambda X: np.repeat(X, 2, axis=0)[::2],
    "backwards": lambda X: X[::-1].copy()[::-1],
    "the top of Fortran order": lambda X: np.asfortranarray(np.r_[X, X[:3] * np.nan])[:-3],
}


@pytest.mark.parametrize("view", STRIDED_VIEWS.values(), ids=STRIDED_VIEWS)
def test_large_views_are_not_copied_and_match_bitwise(view):
    X, y = make_problem(3001, 203, "logistic")
    rows = view(X)
    assert np.shares_memory(as_matrix("X", rows, None, 1).values, rows)
    contiguous, weights = rows.copy(order="K"), np.arange(len(y)) % 3
    sgd_options = {"method": fastgd.SGD(1e-4), "tol": None, "max_epochs": 1}
    for options in {}, {"l1": 0.01}, {"sample_weight": weights}, sgd_options:
        model, expected = (
            fastgd.fit(matrix, y, loss="logistic", **options) for matrix in (rows, contiguous)
        )
        assert_bitwise_equal(model, expected)
    np.testing.assert_array_equal(model.predict_proba(rows), model.predict_proba(contiguous))


@pytest.mark.parametrize("class_count", [2, 3])
def test_scoring_strided_and_duplicate_entry_matrices(class_count):
    X, _ = make_problem(4001, 37)
    model = fastgd.fit(X, np.arange(len(X)) % class_count, loss="logistic")
    strided, halves = np.repeat(X, 2, axis=1)[:, ::2], sparse.csr_array(np.repeat(X / 2, 2, axis=1))
    with_duplicates = sparse.csr_array((halves.data, halves.indices // 2, halves.indptr), X.shape)
    for rows in strided, strided[:, ::-1].copy()[:, ::-1], with_duplicates:
        scores = model.decision_function(rows)
        np.testing.assert_allclose(scores, X @ model.coef.T + model.intercept, atol=1e-12)
    assert np.shares_memory(as_matrix("X", strided, None, 1, for_prediction=True).values, strided)
    strided[4000, 36] = np.nan
    with pytest.raises(ValueError, match=r"X\[4000, 36\] is NaN"):
        model.predict(strided)


def test_large_strided_and_fortran_arrays_reach_the_same_optimum():
    X, y = make_problem(100_000, 50, "logistic")
    models = [
        fastgd.fit(rows, y, loss="logistic")
        for rows in (X, np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2])
    ]
    assert_bitwise_equal(models[0], models[2])
    assert models[1].objective == pytest.approx(models[0].objective, rel=1e-8)


def test_large_chunks_sorted_by_label_reach_the_same_optimum():
    X, y = make_problem(240_000, 50, "logistic")
    in_memory_model = fastgd.fit(X, y, loss="logistic", l2=1e-4)
    for order in np.arange(len(y)), np.argsort(y):
        chunks = [(X[rows], y[rows]) for rows in np.split(order, 3)]
        model = fastgd.fit(chunks, loss="logistic", l2=1e-4)
        assert model.objective == pytest.approx(in_memory_model.objective, rel=1e-8)


@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax"])
@pytest.mark.parametrize("options", [{}, {"l2": 0.01}, {"l1": 0.02}])
def test_compiled_newton_matches_general_solver(loss, options, monkeypatch):
    X, y = make_problem(90, 5, loss, density=0.7)
    options = options | {"loss": loss.replace("softmax", "logistic"), "sample_weight": X[:, 0] ** 2}
    compiled_model = fastgd.fit(X, y, **options)
    monkeypatch.setattr(compiled_newton, "is_applicable", lambda problem: False)
    np.testing.assert_allclose(
        get_theta(compiled_model), get_theta(fastgd.fit(X, y, **options)), atol=1e-6
    )


@pytest.mark.parametrize("method", METHODS)
def test_oversized_problems_raise(method):
    with pytest.raises(ValueError, match="looks continuous"):
        fastgd.fit(np.ones((100_000, 1)), np.arange(1e5), loss="logistic", method=method)
    with pytest.raises(ValueError, match="the limits are"):
        fastgd.fit(sparse.csr_array((2, 2**40)), [0, 1], method=method)


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_log_probabilities_stay_finite_at_extreme_scores(loss):
    X, y = make_problem(loss=loss)
    estimator = GDClassifier(l2=0.01).fit(X, y)
    np.testing.assert_allclose(np.exp(estimator.predict_log_proba(X)), estimator.predict_proba(X))
    scores, log_probabilities = (
        estimator.decision_function(X * 1e6),
        estimator.predict_log_proba(X * 1e6),
    )
    margins = np.abs(scores) if scores.ndim == 1 else np.ptp(scores, axis=1)
    np.testing.assert_allclose(log_probabilities.min(axis=1), -margins)


def test_descent_converges_at_minimizer_zero():
    result = fastgd.minimize(lambda x: np.exp(x[0]) + np.exp(-x[0]), [30.0], method="batch")
    assert (result.status, result.objective) == ("converged", 2)


@pytest.mark.parametrize("options", [{}, {"l2": 1.0}, {"l1": 0.1}])
@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_distant_init_does_not_loosen_tolerance(options, method):
    rng = np.random.default_rng(0)
    X, y = rng.random((100, 2)) * [100, 1], rng.poisson(2, 100)
    baseline = fastgd.fit(X, y, loss="poisson", **options).objective
    model = fastgd.fit(X, y, loss="poisson", init=[0, 1, 1], method=method, **options)
    assert model.objective == pytest.approx(baseline, rel=1e-7)


def test_large_offset_in_column_span_preserves_objective():
    X, y = make_problem(100, 2, "poisson")
    model = fastgd.fit(X, y, loss="poisson", offset=30 * X[:, 0], fit_intercept=False)
    expected = fastgd.fit(X, y, loss="poisson", fit_intercept=False)
    assert model.objective == pytest.approx(expected.objective, rel=1e-7)


def test_l1_converges_from_saturated_start():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X, options = rng.normal(size=(3, 8)), {"loss": "logistic", "l1": 1e-6}
        distant_start_model = fastgd.fit(X, [0, 1, 0], init=100 * rng.normal(size=9), **options)
        assert distant_start_model.objective == pytest.approx(
            fastgd.fit(X, [0, 1, 0], **options).objective, 1e-6
        )


def test_nonzero_bytes_are_true_in_large_boolean_array():
    mask = (np.random.default_rng(0).integers(2, size=(70_000, 31), dtype="u1") * 255).view(bool)
    assert fastgd.fit(mask, 1.0 * mask[:, 0]).coef[0] == pytest.approx(1)


def test_partial_fit_ignores_zero_weight_sparse_rows():
    X, y = make_problem(53, 200, density=0.02)
    X[50:] = 1
    padded = GDRegressor().partial_fit(sparse.csr_array(X), y, sample_weight=np.arange(53) < 50)
    expected = GDRegressor().partial_fit(sparse.csr_array(X[:50]), y[:50])
    np.testing.assert_allclose(padded.coef_, expected.coef_, rtol=1e-12)


def test_a_hinge_optimum_at_a_large_weight():
    x, y = np.array([[-2], [-1], [0], [0.004], [1], [2.0]]), np.array([-1, -1, -1, 1, 1, 1.0])
    assert fastgd.fit(x, y, loss="hinge").objective < 1e-9


def test_lbfgs_does_not_report_stall_as_convergence():
    X, y = make_problem(30, 4, "logistic")
    options = {"loss": "logistic", "fit_intercept": False}
    model, baseline = (fastgd.fit(X + 1e7, y, method=m, **options) for m in ("lbfgs", "auto"))
    assert model.objective == pytest.approx(baseline.objective, rel=1e-6)


def test_perfect_fit_of_one_row_terminates():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(1, 2)), rng.normal(size=1)
        assert fastgd.fit(X, y, fit_intercept=False).predict(X) == pytest.approx(y)


@pytest.mark.parametrize("scale", [1e-149, 1e149])
@pytest.mark.parametrize("chunked", [False, True])
def test_extreme_weights_on_extreme_targets(scale, chunked):
    (X, y), weights = make_problem(), 1.0 + np.arange(60) % 3
    rows = X, scale * y, scale * weights
    model = fastgd.fit([rows, rows]) if chunked else fastgd.fit(*rows[:2], sample_weight=rows[2])
    expected = fastgd.fit(X, y, sample_weight=weights)
    assert model.converged
    assert model.objective / scale**2 == pytest.approx(expected.objective)


def test_penalty_that_overflows_when_standardized_raises():
    X, y = make_problem()
    with pytest.raises(ValueError, match="l2 is too large"):
        fastgd.fit(1e-151 * X, y, l2=1.0, bounds=(1e149, None), method=fastgd.Batch(0.1))


@pytest.mark.parametrize("row_count", [2, 40])
def test_dual_ascent_terminates_at_rounding_error(row_count):
    rng = np.random.default_rng(0)
    X, y = (
        rng.normal(size=(row_count, 3100)) * rng.lognormal(size=3100),
        1 + np.arange(row_count) % 4,
    )
    model = fastgd.fit(X, y, loss="poisson", l2=1e-4)
    assert (model.method, model.status) == ("dual", "converged")
    assert model.predict(X) == pytest.approx(y, rel=1e-5)


@pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
def test_solver_cycling_in_rounding_error_terminates():
    X, y = [[-1.096423791803174, 1.2347950556195523e-150]], [-0.3005282]
    model = fastgd.fit(X, y, loss=fastgd.Quantile(0.3), l2=[1e-6, 1e-306], fit_intercept=False)
    assert model.epochs < 2000
    assert model.predict(X) == pytest.approx(y)


@pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
def test_curvature_overflow_is_not_reported_converged():
    def scaled_rosenbrock(x):
        a, b = x[0] / 1e-150 + 0.66, x[1] / 1e-150 + 0.93
        return 1e100 * (a**2 + 100 * (b - a**2 - 2 * a) ** 2)

    starts = np.random.default_rng(0).uniform(-40e-150, 0, (20, 2))
    runs = fastgd.minimize(
        scaled_rosenbrock, starts=starts, bounds=(-41e-150, -0.2e-150), max_steps=2000
    ).runs
    objectives = [run.objective for run in runs if run.converged]
    assert len(objectives) >= 5
    assert max(objectives) < 1e94


def test_callable_x_must_return_chunks():
    with pytest.raises(TypeError, match=r"X\(\) must give the chunks"):
        fastgd.fit(object)


@pytest.mark.filterwarnings("ignore::fastgd.ConvergenceWarning")
def test_dual_ascent_gap_is_valid_at_extreme_scales():
    converged_count = 0
    for seed in range(16):
        scales = np.tile([1e-150, 1e-100, 1e150 if seed < 8 else 3], 3)
        options = {"loss": "logistic", "l2": 1e-3, "bounds": (-0.3 / scales, 0.5 / scales)}
        X, y = make_problem(17, 9, "softmax", seed, density=0.5)
        X = sparse.csr_array(X * scales)
        model, baseline = (
            fastgd.fit(X, y, method=m, max_epochs=300, **options) for m in ("dual", "auto")
        )
        assert baseline.converged
        assert (
            model.objective - baseline.objective
            <= (model.gap if model.converged else np.inf) + 1e-12
        )
        converged_count += model.converged
    assert converged_count >= 8


def test_perfect_fit_with_flat_directions_converges():
    options = {"loss": "logistic", "l2": 1e6, "fit_intercept": False, "max_epochs": 1000}
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=3), [1e100, 0, 0], 1e100 * rng.normal(1e4, 1, (3, 2))]
        model = fastgd.fit(X, [1, 0, 2], **options)
        assert model.converged
        assert model.objective < 1e-16


def test_dual_ascent_with_tiny_columns_and_huge_targets():
    X, y = make_problem(9, 1)
    options = {"loss": fastgd.Quantile(0.3), "l1": 1e100, "tol": None, "max_epochs": 500}
    model = fastgd.fit(1e-100 * X, 1e150 * y, method="dual", **options)
    baseline = fastgd.fit(X, y, **options)
    assert model.objective == pytest.approx(1e150 * baseline.objective, rel=1e-2)


def test_starts_sampled_around_huge_x0_are_finite():
    options = {"starts": 20, "tol": None, "max_steps": 0}
    result = fastgd.minimize(lambda x: (1e-308 * x[0]) ** 2, [1e308], **options)
    assert np.isfinite([run.x for run in result.runs]).all()


def test_repeated_rate_reduction_keeps_adam_eps_finite():
    auto_rate = LinearModelPolicy(fastgd.Adam())
    auto_rate.initialize_rate(1.0, 1e250, 1.0, 1.0)
    with np.errstate(over="ignore"):
        for _ in range(200):
            auto_rate.reduce_rate(4.0)
    assert 1e250 < auto_rate.get_tuned_rule().eps < np.inf
