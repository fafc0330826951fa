"""Benchmark regularisation paths, cross-validation, standard errors and multiple targets.

Usage: python -m scripts.benchmarks.bench_paths [section]
"""

import sys
import warnings
from functools import partial
from importlib.util import find_spec

import celer
import glmnet
import numpy as np
import pandas as pd
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import KFold
lazy import adelie

import fastgd
from scripts.benchmarks.timing import SpeedupTable, run_sections, time_calls
from tests.fixtures import datasets

warnings.simplefilter("ignore")

SHAPES = {
    "tall": (50_000, 100),
    "square": (1000, 1000),
    "wide": (200, 20_000),
    "sparse": (5000, 20_000),
}
MODEL_TYPES = {
    "lasso": ("squared", 1.0),
    "elastic net": ("squared", 0.5),
    "L1 logistic": ("logistic", 1.0),
}
STRENGTH_COUNT = 60


def make_problem(shape, loss):
    rng, (row_count, column_count) = np.random.default_rng(0), SHAPES[shape]
    if shape == "sparse":
        X = sparse.csr_matrix(datasets.make_sparse_text(row_count, column_count, 40), dtype=float)
    else:
        X = rng.standard_normal((row_count, column_count)) + 0.5 * rng.standard_normal(
            (row_count, 1)
        )
    z = X @ (
        rng.standard_normal(column_count)
        * (np.arange(column_count) < (200 if shape == "sparse" else 30))
    )
    y = 2 * (z - z.mean()) / z.std() + rng.standard_normal(row_count)
    # Standardise y, since glmnet would otherwise rescale it.
    y = (y > 0) * 1.0 if loss == "logistic" else (y - y.mean()) / y.std()
    max_strength = np.abs(X.T @ (y - y.mean())).max() / row_count
    return X, y, max_strength * np.geomspace(1, 1e-3 if shape == "tall" else 1e-2, STRENGTH_COUNT)


def compute_objectives(X, y, loss, l1_ratio, strengths, coef, intercept):
    """Return the objective at each strength, or infinities if the path is incomplete."""
    if len(coef) < len(strengths):
        return np.full(len(strengths), np.inf)
    z = X @ coef.T + intercept
    losses = (
        np.logaddexp(0, z) - y[:, None] * z if loss == "logistic" else (z - y[:, None]) ** 2 / 2
    )
    return losses.mean(0) + strengths * (l1_ratio * abs(coef) + (1 - l1_ratio) / 2 * coef**2).sum(1)


def run_adelie(X, y, loss, l1_ratio, strengths, tol):
    family = adelie.glm.binomial(y) if loss == "logistic" else adelie.glm.gaussian(y)
    options = {"early_exit": False, "progress_bar": False, "n_threads": 2, "irls_tol": tol}
    X = adelie.matrix.sparse(X, n_threads=2) if sparse.issparse(X) else X
    state = adelie.grpnet(X, family, alpha=l1_ratio, lmda_path=strengths, tol=tol, **options)
    return state.betas.toarray(), state.intercepts


def run_glmnet(X, y, loss, l1_ratio, strengths, tol):
    estimator_class = glmnet.LogitNet if loss == "logistic" else glmnet.ElasticNet
    model = estimator_class(
        l1_ratio, lambda_path=strengths, standardize=False, n_splits=0, tol=tol
    ).fit(X, y)
    return np.squeeze(model.coef_path_).T, np.ravel(model.intercept_path_)


def run_coordinate_descent(path_function, X, y, loss, l1_ratio, strengths, tol):
    """Run scikit-learn's or celer's `path_function`, which requires centred columns."""
    column_means = X.mean(axis=0)
    coef = path_function(X - column_means, y, l1_ratio=l1_ratio, alphas=strengths, tol=tol)[1].T
    return coef, -coef @ column_means


def find_loosest_call(peer, is_accurate):
    """Return `peer` bound to the loosest tolerance whose result passes `is_accurate`, or None."""
    return next(
        (call for k in range(4, 14) if is_accurate((call := partial(peer, 10.0**-k))())), None
    )


def prepare_comparison(shape, model_type):
    """Return fastgd's call, the peers' calls that are accurate to 1e-6, and their arguments."""
    (loss, l1_ratio), (X, y, strengths) = (
        MODEL_TYPES[model_type],
        make_problem(shape, MODEL_TYPES[model_type][0]),
    )
    options = {"loss": loss, "l1_ratio": l1_ratio, "strengths": (strengths := strengths / l1_ratio)}
    fastgd_call = partial(fastgd.fit_path, X, y, penalty_factor=1, **options)
    optima, peer_arguments = (
        fastgd_call().objective,
        (X.tocsc() if shape == "sparse" else np.asfortranarray(X), y, loss, l1_ratio, strengths),
    )
    peers = {"glmnet": run_glmnet}
    if find_spec("adelie"):  # adelie may have no build for the latest Python.
        peers["adelie"] = run_adelie
    if loss == "squared" and shape != "sparse":
        peers["scikit-learn"] = partial(
            run_coordinate_descent, partial(linear_model.enet_path, max_iter=10**4)
        )
        peers["celer"] = partial(run_coordinate_descent, partial(celer.celer_path, pb="lasso"))

    def is_accurate(solution):
        objective_values = compute_objectives(*peer_arguments, *solution)
        assert (objective_values > optima * (1 - 1e-7)).all()
        return (objective_values < optima * (1 + 1e-6)).all()

    fastgd_call = partial(fastgd_call, tol=1e-6)
    assert is_accurate(((path := fastgd_call()).coef, path.intercept))
    calls = {
        name: find_loosest_call(partial(peer, *peer_arguments), is_accurate)
        for name, peer in peers.items()
    }
    return fastgd_call, {name: call for name, call in calls.items() if call}, peer_arguments


def compare_with_peers(table, label, fastgd_call, peers, min_ratio=None):
    times = time_calls({"ours": fastgd_call, **peers}, rounds=2)[0]
    fastest_peer = min(peers, key=times.get)
    table.add_row(
        label,
        fastgd_seconds=times["ours"],
        peer_seconds=times[fastest_peer],
        peer_name=fastest_peer,
        min_ratio=min_ratio,
    )


def benchmark_paths():
    table = SpeedupTable(
        f"Paths of {STRENGTH_COUNT} strengths", "problem", min_ratio=1.5, min_mean_ratio=3
    )
    for shape in SHAPES:
        for model_type in MODEL_TYPES:
            compare_with_peers(
                table, f"{model_type}, {shape}", *prepare_comparison(shape, model_type)[:2]
            )
    table.print_summary()


def benchmark_folds():
    table, cv = (
        SpeedupTable("Five-fold cross-validation", "problem", min_ratio=2, min_mean_ratio=5),
        KFold(5),
    )
    for shape in "tall", "square", "wide":
        fastgd_call, calls, (X, y, _, _, strengths) = prepare_comparison(shape, "lasso")
        tol = calls["scikit-learn"].args[-1]
        peers = {
            "LassoCV": partial(
                linear_model.LassoCV(
                    alphas=strengths, cv=cv, tol=tol, n_jobs=2, max_iter=10**4
                ).fit,
                X,
                y,
            )
        }

        def run_cross_validation(full_data_call, X=X, y=y):
            for train_indices, _ in cv.split(X):
                full_data_call.func(
                    np.asfortranarray(X[train_indices]), y[train_indices], *full_data_call.args[2:]
                )
            full_data_call()

        peers |= {
            name: partial(run_cross_validation, calls[name])
            for name in {"adelie", "glmnet"} & {*calls}
        }
        compare_with_peers(table, f"lasso, {shape}", partial(fastgd_call, cv=cv), peers)
    strengths = np.geomspace(10, 1e-5, 20)
    for loss in "squared", "logistic":
        X, y, _ = make_problem("tall", loss)
        fastgd_call = partial(
            fastgd.fit_path,
            X,
            y,
            loss=loss,
            l1_ratio=0,
            strengths=strengths,
            penalty_factor=1,
            cv=cv,
        )
        if loss == "squared":
            peer = linear_model.RidgeCV(strengths * len(y), cv=cv)
        else:
            options = {"solver": "newton-cholesky", "scoring": "neg_log_loss", "n_jobs": 2}
            peer = linear_model.LogisticRegressionCV(alphas=strengths * len(y), cv=cv, **options)
        compare_with_peers(
            table,
            f"L2 {loss}, tall, 20 strengths",
            fastgd_call,
            {type(peer).__name__: partial(peer.fit, X, y)},
        )
    table.print_summary()


def benchmark_findings():
    table, rng = (
        SpeedupTable("Many targets, and standard errors", "work", min_ratio=2),
        np.random.default_rng(0),
    )
    X, Y = rng.standard_normal((2, 20_000, 200))
    fastgd_call, peer = partial(fastgd.fit, X, Y, l2=0.01), linear_model.Ridge(200)
    np.testing.assert_allclose(fastgd_call().coef, peer.fit(X, Y).coef_, atol=1e-9)
    compare_with_peers(
        table, "200 targets on 20,000 x 200", fastgd_call, {"Ridge": partial(peer.fit, X, Y)}
    )

    frame = pd.DataFrame(rng.standard_normal((100_000, 10))).add_prefix("x")
    frame = frame.assign(
        **{
            f"c{n}": pd.Categorical.from_codes(
                rng.integers(n, size=len(frame)), [f"{k:02}" for k in range(n)]
            )
            for n in (5, 12, 30)
        }
    )
    y = rng.poisson(np.exp(frame["x0"] / 3 + frame["c5"].cat.codes / 9))
    fastgd_call = partial(fastgd.fit, frame, y, loss="poisson", errors="model")

    def run_statsmodels():
        design = sm.add_constant(pd.get_dummies(frame, drop_first=True, dtype=float))
        return sm.GLM(y, design, sm.families.Poisson()).fit().bse

    def run_glum():
        peer = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, robust=False)
        return peer.fit(frame, y).std_errors(frame, y)

    standard_errors = fastgd_call().summary().stderr
    for name, peer in ("statsmodels", run_statsmodels), ("glum", run_glum):
        np.testing.assert_allclose(standard_errors[standard_errors > 0], peer(), rtol=1e-2)
        compare_with_peers(
            table,
            "Poisson errors, 100,000 rows",
            fastgd_call,
            {name: peer},
            min_ratio=5 if peer is run_statsmodels else 2,
        )


if __name__ == "__main__":
    run_sections((benchmark_paths, benchmark_folds, benchmark_findings), sys.argv[1:])
