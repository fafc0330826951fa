"""Benchmark every entry point against the call it replaces.

Usage: python -m scripts.benchmarks.bench_sweep [section]

fastgd runs with its defaults. The peer is the fastest of its candidates, each at the loosest
tolerance that comes within 1e-6 of fastgd's objective (1e-3 for nonsmooth losses). Each ratio
is printed to stderr when measured, and the lowest are listed at the end.
The environment variable SHAPES selects a key of `SHAPE_SETS`.
"""

import os
import sys
import time
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
from scipy import optimize, sparse
from sklearn import compose, model_selection, neural_network, pipeline, preprocessing, svm
from sklearn import linear_model as lm
from statsmodels.tools.numdiff import approx_hess2

import fastgd
from fastgd import reference
from fastgd.sklearn import GDClassifier, GDRegressor
from scripts.benchmarks import problems, timing
from tests.fixtures import datasets, models

warnings.simplefilter("ignore")
SHAPE_SETS = {
    "first": [(73, 4), (6000, 37), (130_000, 83), (35_000, 9000, 25)],
    "second": [(140, 7), (9000, 26), (90_000, 140), (24_000, 14_000, 33)],
    "third": [(95, 11), (3500, 58), (260_000, 45), (52_000, 21_000, 18)],
    "fourth": [(120, 9), (4700, 43), (170_000, 61), (41_000, 17_000, 22)],
}
SIZES = dict(
    zip(
        ["tiny", "medium", "large", "text"],
        SHAPE_SETS[os.environ.get("SHAPES", "fourth")],
        strict=True,
    )
)
DENSE_SIZES = ["tiny", "medium", "large"]
INPUT_FORMATS = {
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "int64": lambda X: np.rint(3 * X).astype(np.int64),
    "uint8": lambda X: np.rint(3 * X + 20).clip(0).astype(np.uint8),
    "float32": lambda X: X.astype(np.float32),
}
L2, L1, MAX_ITERATIONS, TIMEOUT_SECONDS = 1e-3, 2e-3, 10_000, 2.0
MEASUREMENTS = []


@cache
def make_features(size):
    shape = SIZES[size]
    if len(shape) == 3:
        return sparse.csr_matrix(datasets.make_sparse_text(*shape, 7))
    return problems.make_correlated_features(*shape, np.random.default_rng(7))


@cache
def make_targets(size, target_type):
    X, rng = make_features(size), np.random.default_rng(8)
    z = X @ (rng.standard_normal((X.shape[1], 4)) * (rng.random((X.shape[1], 1)) < 0.6))
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    noise = rng.gumbel(size=z.shape)
    return {
        "real": 3 + z[:, 0] + 0.5 * rng.standard_t(4, len(z)),
        "two": np.where(z[:, 0] + noise[:, 0] - noise[:, 1] > 0.3, 1.0, -1.0),
        "four": (z + noise).argmax(axis=1).astype(float),
        "count": rng.poisson(np.exp(0.4 * z[:, 0])).astype(float),
        "positive": rng.gamma(3, np.exp(0.4 * z[:, 0])),
    }[target_type]


def compare_with_peers(label, size, fastgd_call, peers, results_agree=None):
    """Time `fastgd_call` against the fastest peer, and append the ratio to `MEASUREMENTS`.

    `peers` maps each name to a call, or to the seconds after which that peer timed out.
    """
    calls = {name: call for name, call in peers.items() if callable(call)}
    times, results = timing.time_calls(
        {"ours": fastgd_call, **calls}, rounds=2, min_seconds=0.03, pause=0.06
    )
    for name in calls if results_agree else ():
        assert results_agree(results["ours"], results[name]), (label, size, name)
    fastgd_seconds, times = (
        times.pop("ours"),
        times or {f"{name}, or more": seconds for name, seconds in peers.items()},
    )
    fastest_peer = min(times, key=times.get)
    MEASUREMENTS.append(
        (
            times[fastest_peer] / fastgd_seconds,
            label,
            size,
            fastgd_seconds,
            times[fastest_peer],
            fastest_peer,
        )
    )
    print(
        f"{label}, {size}: {timing.format_duration(fastgd_seconds)}, "
        f"{times[fastest_peer] / fastgd_seconds:.1f}x",
        file=sys.stderr,
        flush=True,
    )


def find_loosest_fits(factories, X, y, is_accurate):
    """Return each factory's fit call at the loosest tolerance that passes `is_accurate`.

    A factory that exceeds `TIMEOUT_SECONDS` or never passes maps to its last time in seconds.
    """
    fits = {}
    for name, factory in factories.items():
        for tol in 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8:
            start_time, fit = time.perf_counter(), partial(factory(tol=tol).fit, X, y)
            accurate, fits[name] = is_accurate(fit()), time.perf_counter() - start_time
            if accurate or fits[name] > TIMEOUT_SECONDS:
                fits[name] = fit if accurate else fits[name]
                break
    return fits


def make_solver_factories(estimator_class, *names, **options):
    return {
        f"{estimator_class.__name__} {name}": partial(estimator_class, solver=name, **options)
        for name in names
    }


def make_fit_cases(row_count, is_dense):
    """Return {name: (target type, `fit` options, reference loss, peer factories)}."""
    newton_solvers = ["lbfgs", "newton-cholesky"] if is_dense else ["lbfgs"]
    glm_options, summed_loss_options = (
        {"alpha": L2, "max_iter": MAX_ITERATIONS},
        {"alpha": row_count * L2, "max_iter": MAX_ITERATIONS},
    )
    liblinear_options = {"intercept_scaling": 10.0}
    l1 = L1 if is_dense else L1 / 30

    def make_cd_factories(estimator_class, **options):
        return {
            estimator_class.__name__: partial(
                estimator_class, precompute=is_dense, max_iter=MAX_ITERATIONS, **options
            )
        }

    def make_svc_factories(loss):
        return {
            "LinearSVC": partial(
                svm.LinearSVC,
                loss=loss,
                C=1 / (row_count * L2),
                max_iter=MAX_ITERATIONS,
                **liblinear_options,
            )
        }

    ridge_solvers = ["lsqr", "sparse_cg", "cholesky"] if is_dense else ["lsqr", "sparse_cg"]
    l1_solver = "newton-cd-gram" if is_dense else "newton-cd"
    ridge_peers = make_solver_factories(lm.Ridge, *ridge_solvers, alpha=row_count * L2)
    least_squares_peers = make_solver_factories(lm.Ridge, "lsqr", "cholesky", alpha=0.0)
    logistic_peers = make_solver_factories(
        lm.LogisticRegression,
        *newton_solvers,
        "liblinear",
        **summed_loss_options,
        **liblinear_options,
    )
    l1_options = {"alpha": row_count * l1, "l1_ratio": 1.0, "max_iter": 1000, **liblinear_options}
    cases = {
        "ridge": ("real", {"l2": L2}, reference.squared, ridge_peers),
        "lasso": ("real", {"l1": l1}, reference.squared, make_cd_factories(lm.Lasso, alpha=l1)),
        "elastic net": (
            "real",
            {"l1": l1, "l2": l1},
            reference.squared,
            make_cd_factories(lm.ElasticNet, alpha=2 * l1),
        ),
        "bounded ridge": (
            "real",
            {"l2": L2, "bounds": (0, np.inf)},
            reference.squared,
            make_solver_factories(lm.Ridge, "lbfgs", alpha=row_count * L2, positive=True)
            | make_cd_factories(lm.ElasticNet, alpha=L2, l1_ratio=0.0, positive=True),
        ),
        "logistic": ("two", {"loss": "logistic", "l2": L2}, reference.logistic, logistic_peers),
        "L1 logistic": (
            "two",
            {"loss": "logistic", "l1": l1},
            reference.logistic,
            make_solver_factories(lm.LogisticRegression, "liblinear", l1_solver, **l1_options),
        ),
        "softmax": (
            "four",
            {"loss": "logistic", "l2": L2},
            reference.softmax,
            make_solver_factories(lm.LogisticRegression, *newton_solvers, **summed_loss_options),
        ),
        "hinge": ("two", {"loss": "hinge", "l2": L2}, reference.hinge, make_svc_factories("hinge")),
        "squared hinge": (
            "two",
            {"loss": "squared_hinge", "l2": L2},
            reference.squared_hinge,
            make_svc_factories("squared_hinge"),
        ),
        "Poisson": (
            "count",
            {"loss": "poisson", "l2": L2},
            reference.poisson,
            make_solver_factories(lm.PoissonRegressor, *newton_solvers, **glm_options),
        ),
        "gamma": (
            "positive",
            {"loss": "gamma", "l2": L2},
            reference.gamma,
            make_solver_factories(lm.GammaRegressor, *newton_solvers, **glm_options),
        ),
        "Tweedie": (
            "count",
            {"loss": fastgd.Tweedie(1.5), "l2": L2},
            reference.tweedie(1.5),
            make_solver_factories(lm.TweedieRegressor, *newton_solvers, power=1.5, **glm_options),
        ),
        "Huber": (
            "real",
            {"loss": fastgd.Huber(0.8), "l2": L2},
            reference.huber(0.8),
            {"SciPy L-BFGS-B": ScipyHuberRegressor},
        ),
    }
    if is_dense:
        cases["least squares"] = "real", {}, reference.squared, least_squares_peers
    if row_count < 10_000:  # With more rows, the peer's linear program takes minutes.
        quantile_peers = {
            "QuantileRegressor": lambda tol: lm.QuantileRegressor(quantile=0.7, alpha=l1)
        }
        options = {"loss": fastgd.Quantile(0.7), "l1": l1}
        cases["quantile"] = "real", options, reference.quantile(0.7), quantile_peers
    return cases


class ScipyHuberRegressor:
    """Huber regression with a fixed delta by L-BFGS-B. scikit-learn offers it only through SGD."""

    def __init__(self, tol):
        self.tol = tol

    def fit(self, X, y):
        def objective(theta):
            residuals = X @ theta[1:] + theta[0] - y
            derivatives = residuals.clip(-0.8, 0.8)
            value = (
                derivatives @ (residuals - derivatives / 2) / len(y)
                + L2 / 2 * theta[1:] @ theta[1:]
            )
            return value, np.r_[derivatives.mean(), X.T @ derivatives / len(y) + L2 * theta[1:]]

        start = np.r_[np.median(y), np.zeros(X.shape[1])]
        theta = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=self.tol).x
        self.intercept_, self.coef_ = theta[0], theta[1:]
        return self


def compute_objective(X, y, loss, options, coef, intercept):
    coef = np.squeeze(np.asarray(coef, float))
    penalty = options.get("l2", 0) / 2 * np.sum(coef**2) + options.get("l1", 0) * np.abs(coef).sum()
    return loss(X @ coef.T + intercept, y)[0].mean() + penalty


def compare_fit(name, size, input_format=None, fit_function=fastgd.fit, label="fit"):
    X = INPUT_FORMATS[input_format](make_features(size)) if input_format else make_features(size)
    target_type, options, loss, factories = make_fit_cases(X.shape[0], size in DENSE_SIZES)[name]
    y = make_targets(size, target_type)
    model, evaluate_objective = (
        fastgd.fit(X, y, **options),
        partial(compute_objective, X, y, loss, options),
    )
    optimum, max_gap = (
        evaluate_objective(model.coef, model.intercept),
        1e-3 if model.loss.is_piecewise_linear else 1e-6,
    )
    assert model.converged, (name, size, input_format)

    def is_accurate(peer):
        relative_gap = evaluate_objective(peer.coef_, peer.intercept_) / optimum - 1
        assert relative_gap > -max_gap / 10 - (1e-6 if input_format == "float32" else 0), (
            name,
            size,
            input_format,
        )
        return relative_gap < max_gap

    label = ", ".join(filter(None, [label, name, input_format]))
    compare_with_peers(
        label,
        size,
        partial(fit_function, X, y, **options),
        find_loosest_fits(factories, X, y, is_accurate),
    )


def benchmark_losses():
    for size, shape in SIZES.items():
        for name in make_fit_cases(shape[0], size in DENSE_SIZES):
            compare_fit(name, size)


def benchmark_forms():
    for size in DENSE_SIZES:
        for input_format in INPUT_FORMATS:
            for name in "ridge", "lasso", "logistic":
                compare_fit(name, size, input_format)


def benchmark_estimators():
    for size in SIZES:
        for name, estimator_class in ("ridge", GDRegressor), ("logistic", GDClassifier):
            compare_fit(
                name,
                size,
                None,
                lambda X, y, k=estimator_class, **o: k(**o).fit(X, y),
                estimator_class.__name__,
            )


def run_numpy_descent(X, y, rule, learning_rate, batch_size, epochs):
    """Fit logistic regression by mini-batch descent in plain NumPy, and return the coefficients."""
    theta, rule = np.zeros(X.shape[1] + 1), reference.make_rule(rule)
    for epoch in range(epochs):
        order = fastgd.kernels.epoch_order(len(y), 0, epoch)
        for start in range(0, len(y), batch_size):
            batch, signs = (
                X[order[start : start + batch_size]],
                y[order[start : start + batch_size]],
            )
            derivatives = -signs / (1 + np.exp(signs * (batch @ theta[1:] + theta[0]))) / len(signs)
            theta -= learning_rate * rule(np.append(derivatives.sum(), derivatives @ batch))[0]
    return theta[1:]


def benchmark_rules():
    fixed_epoch_options = {"standardize": False, "tol": None, "max_epochs": 10}
    for size in DENSE_SIZES:
        X, y = make_features(size), make_targets(size, "two")
        for rule in "plain", "momentum", "nesterov", "adagrad", "rmsprop", "adam":
            method = fastgd.MiniBatch(100, 0.01, rule)
            compare_with_peers(
                f"fit, mini-batch, {rule}",
                size,
                partial(fastgd.fit, X, y, loss="logistic", method=method, **fixed_epoch_options),
                {"NumPy": partial(run_numpy_descent, X, y, rule, 0.01, 100, 10)},
                lambda model, coef: np.allclose(model.coef, coef, atol=1e-6),
            )
    sklearn_options = {"learning_rate": "constant", "eta0": 1e-4, "max_iter": 10, "tol": None}
    for size in SIZES:
        y, cases = make_targets(size, "two"), [("l2", None), ("l1", None)]
        for penalty, input_format in cases + [
            ("l2", input_format) for input_format in INPUT_FORMATS if size in DENSE_SIZES
        ]:
            X = (
                INPUT_FORMATS[input_format](make_features(size))
                if input_format
                else make_features(size)
            )
            options = {"loss": "logistic", penalty: 1e-5}
            evaluate_objective = partial(compute_objective, X, y, reference.logistic, options)
            peer = lm.SGDClassifier("log_loss", penalty=penalty, alpha=1e-5, **sklearn_options)
            compare_with_peers(
                ", ".join(filter(None, ["fit, SGD", penalty, input_format])),
                size,
                partial(
                    fastgd.fit, X, y, method=fastgd.SGD(1e-4), **options, **fixed_epoch_options
                ),
                {"SGDClassifier": partial(peer.fit, X, y)},
                lambda model, peer, evaluate=evaluate_objective, skip=input_format == "uint8": (
                    skip or abs(evaluate(peer.coef_, peer.intercept_) / model.objective - 1) < 0.03
                ),
            )


def benchmark_predict():
    for size in SIZES:
        for target_type in "real", "two", "four":
            X, y = make_features(size), make_targets(size, target_type)
            estimator = (GDRegressor if target_type == "real" else GDClassifier)(l2=L2).fit(X, y)
            peer = (lm.Ridge if target_type == "real" else lm.LogisticRegression)().fit(
                X[:70], y[:70]
            )
            peer.coef_, peer.intercept_ = estimator.coef_, estimator.intercept_
            for input_format in [None, *(INPUT_FORMATS if size in DENSE_SIZES else ())]:
                X_input = INPUT_FORMATS[input_format](X) if input_format else X
                with_probabilities = target_type != "real" and not input_format
                for method_name in (
                    ["predict", "predict_proba"] if with_probabilities else ["predict"]
                ):
                    compare_with_peers(
                        ", ".join(filter(None, [method_name, target_type, input_format])),
                        size,
                        partial(getattr(estimator, method_name), X_input),
                        {type(peer).__name__: partial(getattr(peer, method_name), X_input)},
                        np.allclose,
                    )


def benchmark_partial_fit():
    for size in SIZES:
        X = make_features(size)
        for target_type, fastgd_class, peer_class, extra_arguments in (
            ("real", GDRegressor, partial(lm.SGDRegressor, eta0=1e-3), ()),
            ("two", GDClassifier, partial(lm.SGDClassifier, "log_loss"), ([-1.0, 1.0],)),
            ("four", GDClassifier, partial(lm.SGDClassifier, "log_loss"), (np.arange(4.0),)),
        ):
            y = make_targets(size, target_type)
            for row_slice, name in (slice(1), "one row"), (slice(None), "all rows"):
                fastgd_call, peer_call = (
                    partial(
                        model_class().partial_fit(X, y, *extra_arguments).partial_fit,
                        X[row_slice],
                        y[row_slice],
                    )
                    for model_class in (fastgd_class, peer_class)
                )
                compare_with_peers(
                    f"partial_fit, {target_type}, {name}",
                    size,
                    fastgd_call,
                    {"scikit-learn": peer_call},
                )


def benchmark_tables():
    for size in DENSE_SIZES:
        X, y, rng = make_features(size), make_targets(size, "two"), np.random.default_rng(9)
        numeric_frame = pd.DataFrame(X).add_prefix("x")
        string_columns = {f"c{k}": rng.choice(list("abcdefgh"), len(X)) for k in range(3)}
        mixed_frame = numeric_frame.assign(x0=np.rint(X[:, 0]).astype(int), **string_columns)
        for name, frame in ("numbers", numeric_frame), ("mixed", mixed_frame):
            for library, table in ("pandas", frame), ("Polars", pl.from_pandas(frame)):
                steps = []
                if name == "mixed":
                    encoder = preprocessing.OneHotEncoder(), list(string_columns)
                    steps = [compose.make_column_transformer(encoder, remainder="passthrough")]
                classifier = lm.LogisticRegression(alpha=len(X) * L2, solver="newton-cholesky")
                peer = pipeline.make_pipeline(*steps, classifier)
                fastgd_call = partial(fastgd.fit, table, y, loss="logistic", l2=L2)
                compare_with_peers(
                    f"fit, {library}, {name}",
                    size,
                    fastgd_call,
                    {"scikit-learn": partial(peer.fit, table, y)},
                )
                compare_with_peers(
                    f"predict, {library}, {name}",
                    size,
                    partial(fastgd_call().predict_proba, table),
                    {"scikit-learn": partial(peer.predict_proba, table)},
                    partial(np.allclose, atol=0.01),
                )


def benchmark_chunks():
    def run_partial_fit(data_chunks):
        model = lm.SGDClassifier("log_loss", alpha=L2, learning_rate="constant", eta0=1e-3)
        for chunk in data_chunks * 10:
            model.partial_fit(*chunk, [-1.0, 1.0])

    for size in SIZES:
        X, y = make_features(size), make_targets(size, "two")
        data_chunks = [
            (X[row_indices], y[row_indices]) for row_indices in np.array_split(np.arange(len(y)), 9)
        ]
        fastgd_call, peer = (
            partial(fastgd.fit, data_chunks, loss="logistic", l2=L2),
            partial(run_partial_fit, data_chunks),
        )
        sgd = partial(
            fastgd_call, method=fastgd.SGD(1e-3), standardize=False, tol=None, max_epochs=10
        )
        for name, call in ("the optimum", fastgd_call), ("10 epochs of SGD", sgd):
            compare_with_peers(f"chunks, {name}", size, call, {"10 epochs of partial_fit": peer})


def benchmark_functions():
    def dixon_price(x):
        return (x[0] - 1) ** 2 + np.sum(np.arange(2, len(x) + 1) * (2 * x[1:] ** 2 - x[:-1]) ** 2)

    def soft_chain(x):
        return np.sum(np.log(np.cosh(x - 1))) + np.sum((x[1:] - x[:-1]) ** 2)

    for size, count in ("tiny", 3), ("medium", 40), ("large", 400):
        start = np.linspace(0.9, 0.5, count)
        for f in dixon_price, soft_chain:
            for bounds in None, (0.55, 2):
                scipy_bounds = bounds and optimize.Bounds(*bounds)
                compare_with_peers(
                    f"minimize, {f.__name__}" + (", bounded" if bounds else ""),
                    size,
                    partial(fastgd.minimize, f, start, bounds=bounds),
                    {
                        "SciPy": partial(
                            optimize.minimize, f, start, method="L-BFGS-B", bounds=scipy_bounds
                        )
                    },
                    lambda result, peer_result: result.objective <= peer_result.fun + 1e-9,
                )
            compare_with_peers(
                f"gradient, {f.__name__}",
                size,
                partial(fastgd.gradient, f, start),
                {"SciPy's differences": partial(optimize.approx_fprime, start, f)},
                partial(np.allclose, atol=1e-3),
            )
            compare_with_peers(
                f"hessian, {f.__name__}",
                size,
                partial(fastgd.hessian, f, start[:40]),
                {"statsmodels": partial(approx_hess2, start[:40], f)},
                partial(np.allclose, atol=0.1),
            )

    def sigmoid(x, top, middle, width, floor):
        return floor + top / (1 + np.exp((middle - x) / width))

    for size in DENSE_SIZES:
        x = 3 * make_features(size)[:, 0]
        y = sigmoid(x, 5, 1, 0.7, 2) + 0.2 * make_features(size)[:, 3]
        for bounds in (-np.inf, np.inf), (0, 20):
            arguments = sigmoid, x, y, [4, 0.5, 1, 1]
            compare_with_peers(
                "curve_fit, bounded" if bounds[0] == 0 else "curve_fit",
                size,
                partial(fastgd.curve_fit, *arguments, bounds=bounds),
                {"SciPy": partial(optimize.curve_fit, *arguments, bounds=bounds)},
                lambda result, peer_result: np.allclose(result.x, peer_result[0], rtol=1e-4),
            )
    x, p0 = np.linspace(-5, 5, 70), [4, 0.5, 1, 1]
    for size, count in ("tiny", 3), ("medium", 300):
        rows = sigmoid(x, 5, 1, 0.7, 2) + np.random.default_rng(4).normal(0, 0.2, (count, x.size))
        compare_with_peers(
            "curve_fit_many",
            size,
            partial(fastgd.curve_fit_many, sigmoid, x, rows, p0),
            {"SciPy": lambda rows=rows: [optimize.curve_fit(sigmoid, x, y, p0)[0] for y in rows]},
            lambda result, peer_result: np.allclose(result.x, peer_result, rtol=1e-4),
        )


def benchmark_paths():
    """Benchmark `fit_path`. The peers use their default tolerances, so they stop far earlier."""

    def coefficients_agree(path, peer_result):
        return np.allclose(
            path.best.coef, peer_result.coef_, atol=0.05 * np.abs(path.best.coef).max()
        )

    for size in SIZES:
        X, y, signs = make_features(size), make_targets(size, "real"), make_targets(size, "two")
        max_strength = np.abs(X.T @ (y - y.mean())).max() / len(y)
        strengths, cv = max_strength * np.geomspace(1, 0.02, 40), model_selection.KFold(5)
        fastgd_call = partial(fastgd.fit_path, X, strengths=strengths, penalty_factor=1)
        lasso = partial(lm.lasso_path, X, y, alphas=strengths)
        compare_with_peers(
            "fit_path, lasso",
            size,
            partial(fastgd_call, y, fit_intercept=False),
            {"lasso_path": lasso},
            lambda path, peer_result: np.allclose(
                path.coef, peer_result[1].T, atol=0.05 * path.coef.max()
            ),
        )
        if size not in DENSE_SIZES:  # The peers' cross-validation would take minutes.
            continue
        peers = {
            f"LassoCV, {job_count} jobs": partial(
                lm.LassoCV(alphas=strengths, cv=cv, n_jobs=job_count).fit, X, y
            )
            for job_count in (1, 2)
        }
        compare_with_peers(
            "fit_path, lasso, folds",
            size,
            partial(fastgd_call, y, cv=cv),
            peers,
            coefficients_agree,
        )
        strengths = np.geomspace(1, 1e-5, 10)
        ridge = partial(fastgd_call, l1_ratio=0, strengths=strengths, cv=cv)
        peer = lm.RidgeCV(strengths * len(y), cv=cv)
        compare_with_peers(
            "fit_path, ridge, folds", size, partial(ridge, y), {"RidgeCV": partial(peer.fit, X, y)}
        )
        peers = make_solver_factories(
            lm.LogisticRegressionCV,
            "lbfgs",
            "newton-cholesky",
            alphas=strengths * len(y),
            cv=cv,
            scoring="neg_log_loss",
        )
        peers = {name: partial(factory().fit, X, signs) for name, factory in peers.items()}
        compare_with_peers(
            "fit_path, logistic, folds", size, partial(ridge, signs, loss="logistic"), peers
        )


def benchmark_findings():
    for size in DENSE_SIZES:
        X, design = make_features(size), sm.add_constant(make_features(size))
        for loss, target_type, peer in (
            ("squared", "real", sm.OLS),
            ("logistic", "two", lambda y, X: sm.Logit(y > 0, X)),
            ("poisson", "count", sm.Poisson),
        ):
            y = make_targets(size, target_type)
            for errors, cov_type in ("model", "nonrobust"), ("robust", "HC0"):
                compare_with_peers(
                    f"summary, {loss}, {errors}",
                    size,
                    lambda a=(X, y), k=loss, e=errors: fastgd.fit(*a, loss=k, errors=e).summary(),
                    {"statsmodels": partial(run_statsmodels, peer, y, design, cov_type)},
                    lambda summary, peer_result: np.allclose(
                        summary.stderr, peer_result[0], rtol=1e-3
                    ),
                )
        Y = X[:, :1] + np.random.default_rng(3).standard_normal((len(X), 12))
        compare_with_peers(
            "fit, 12 targets",
            size,
            partial(fastgd.fit, X, Y, l2=L2),
            {"Ridge": partial(lm.Ridge(len(X) * L2).fit, X, Y)},
            lambda model, peer_result: np.allclose(model.coef, peer_result.coef_, atol=1e-6),
        )


def run_statsmodels(model_class, y, design, cov_type):
    """Fit with statsmodels, and compute every statistic that fastgd's summary contains."""
    result = model_class(y, design).fit(cov_type=cov_type, disp=False)
    return result.bse, result.pvalues, result.conf_int(), result.aic


def benchmark_networks():
    for size in DENSE_SIZES:
        X, y, epochs = make_features(size), make_targets(size, "real"), 2 if size == "large" else 20
        for hidden_sizes, batch_size in ([24], 16), ([90, 45], 100):
            options = {"batch_size": batch_size, "max_iter": epochs, "alpha": 0, "tol": 0}
            peer = neural_network.MLPRegressor(
                hidden_layer_sizes=hidden_sizes, random_state=0, **options
            )
            compare_with_peers(
                f"train, {hidden_sizes} units, batch {batch_size}",
                size,
                partial(
                    fastgd.train,
                    models.numbers,
                    models.init_layers([X.shape[1], *hidden_sizes, 1], "f8"),
                    (X, y),
                    method=fastgd.MiniBatch(batch_size, 1e-3, "adam"),
                    max_epochs=epochs,
                    tol=None,
                ),
                {"MLPRegressor": partial(peer.fit, X, y)},
                lambda result, peer_result, size=size: (
                    size == "tiny" or result.objective < 1.3 * peer_result.loss_
                ),
            )


def main(section_names):
    sections = [
        benchmark_losses,
        benchmark_forms,
        benchmark_estimators,
        benchmark_rules,
        benchmark_predict,
        benchmark_partial_fit,
        benchmark_tables,
        benchmark_chunks,
        benchmark_functions,
    ]
    sections += [benchmark_paths, benchmark_findings, benchmark_networks]
    print("### The sweep\n\n| section | calls | slower | under 2x | geometric mean |")
    print("|---|---|---|---|---|")
    for section in sections:
        section_name = section.__name__.removeprefix("benchmark_")
        if section_name in section_names or not section_names:
            first_index = len(MEASUREMENTS)
            section()
            ratios = np.array([row[0] for row in MEASUREMENTS[first_index:]])
            counts = f"{ratios.size} | {(ratios < 1).sum()} | {(ratios < 2).sum()}"
            print(f"| {section_name} | {counts} | {np.exp(np.log(ratios).mean()):.1f}x |")
    table = timing.SpeedupTable("The sweep's worst", "call", "size", min_ratio=1)
    for _, label, size, fastgd_seconds, peer_seconds, peer in sorted(MEASUREMENTS)[:20]:
        table.add_row(
            label, size, fastgd_seconds=fastgd_seconds, peer_seconds=peer_seconds, peer_name=peer
        )
    raise SystemExit(sum(row[0] < 1 for row in MEASUREMENTS))


if __name__ == "__main__":
    main(sys.argv[1:])
