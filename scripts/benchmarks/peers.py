"""Adapters that minimise the same objective with each library.

A solver takes a problem and a tolerance, and returns (coef, intercept).
"""

import warnings
from functools import partial
from importlib.util import find_spec

import cyanure.estimators
import glum
import skglm
from sklearn import linear_model
lazy import snapml

import fastgd

warnings.simplefilter("ignore")
MAX_ITERATIONS = 100_000


def run_fastgd(problem, tol):
    model = fastgd.fit(
        problem.X,
        problem.y,
        loss=problem.loss,
        l2=problem.l2,
        l1=problem.l1,
        fit_intercept=problem.fit_intercept,
        tol=tol,
    )
    return model.coef, model.intercept


def compute_intercept_scaling(problem):
    """Return a scaling at which liblinear's and Snap ML's intercept penalty is just negligible."""
    return max(
        1.0,
        (problem.l2 / 1e-5) ** 0.5,
        problem.l1 / 2e-4 / (problem.y.std() if problem.loss == "squared" else 1),
    )


def fit_parameters(model, X, y):
    model.fit(X, y)
    return model.coef_, model.intercept_


def run_scikit_learn(solver, problem, tol):
    common_options = {
        "fit_intercept": problem.fit_intercept,
        "tol": tol,
        "max_iter": MAX_ITERATIONS,
    }
    if problem.loss == "logistic":
        penalty_options = {
            "alpha": problem.row_count * (problem.l1 or problem.l2),
            "l1_ratio": float(problem.l1 > 0),
        }
        dual_options = {
            "dual": solver == "liblinear dual",
            "intercept_scaling": compute_intercept_scaling(problem),
        }
        # random_state is fixed because liblinear does not terminate under some shuffles.
        model = linear_model.LogisticRegression(
            solver=solver.split()[0],
            random_state=0,
            **penalty_options,
            **dual_options,
            **common_options,
        )
    elif problem.loss == "poisson":
        model = linear_model.PoissonRegressor(solver=solver, alpha=problem.l2, **common_options)
    elif problem.l1:
        return fit_parameters(
            linear_model.Lasso(problem.l1, precompute=solver == "gram", **common_options),
            problem.X_column_major,
            problem.y,
        )
    else:
        model = linear_model.Ridge(problem.l2 * problem.row_count, solver=solver, **common_options)
    return fit_parameters(model, problem.X, problem.y)


def run_glum(problem, tol):
    family = {"squared": "normal", "logistic": "binomial"}.get(problem.loss, problem.loss)
    model = glum.GeneralizedLinearRegressor(
        family=family,
        alpha=problem.l1 or problem.l2,
        l1_ratio=float(problem.l1 > 0),
        fit_intercept=problem.fit_intercept,
        gradient_tol=tol,
        max_iter=1000,
    )
    return fit_parameters(model, problem.X_column_major, problem.y)


def run_skglm(problem, tol):
    estimator_class = skglm.Lasso if problem.loss == "squared" else skglm.SparseLogisticRegression
    return fit_parameters(
        estimator_class(
            alpha=problem.l1, tol=tol, fit_intercept=problem.fit_intercept, max_iter=200
        ),
        problem.X_column_major,
        problem.y,
    )


def run_cyanure(problem, tol):
    loss = "multiclass-logistic" if problem.is_softmax else "logistic"
    estimator_class = (
        partial(cyanure.estimators.Classifier, loss=loss)
        if problem.loss == "logistic"
        else cyanure.estimators.Regression
    )
    model = estimator_class(
        penalty="l1" if problem.l1 else "l2",
        lambda_1=problem.l1 or problem.l2,
        fit_intercept=problem.fit_intercept,
        tol=tol,
        max_iter=5000,
        duality_gap_interval=3,
        n_threads=2,
        verbose=False,
    )
    model.fit(problem.X, problem.y)
    return model.coef_.T, model.intercept_ if problem.fit_intercept else 0.0


def run_snapml(dual, problem, tol):
    estimator_class = (
        snapml.LogisticRegression if problem.loss == "logistic" else snapml.LinearRegression
    )
    model = estimator_class(
        penalty="l1" if problem.l1 else "l2",
        regularizer=(problem.l1 or problem.l2) * problem.row_count,
        fit_intercept=problem.fit_intercept,
        intercept_scaling=compute_intercept_scaling(problem),
        dual=dual,
        tol=tol,
        max_iter=2000,
        n_jobs=2,
    )
    model.fit(problem.X if dual else problem.X_column_major, problem.y)
    # The primal solver fits an intercept but reports zero, so None has it optimised after timing.
    return model.coef_, None if problem.fit_intercept else 0.0


def get_solvers(problem):
    """Return the solvers that support `problem` by name, with the likely fastest first."""
    is_narrow = problem.column_count * (problem.y.max() + 1 if problem.is_softmax else 1) <= 1000
    if problem.loss == "squared" and problem.l1:
        sklearn_solvers = ["gram", "cd"] if is_narrow and not problem.is_sparse else ["cd"]
    elif problem.loss == "squared":
        sklearn_solvers = (
            ["lsqr", "sparse_cg"] if problem.is_sparse else ["cholesky", "lsqr", "sparse_cg"]
        )
    elif problem.l1:
        sklearn_solvers = ["newton-cd-gram"] if is_narrow else []
        sklearn_solvers += ["newton-cd", "liblinear", "saga"]
    else:
        sklearn_solvers = ["newton-cholesky", "lbfgs"] if is_narrow else ["lbfgs"]
        if problem.loss == "logistic":
            liblinear_solvers = [] if problem.is_softmax else ["liblinear", "liblinear dual"]
            sklearn_solvers += ["newton-cg", *liblinear_solvers, "saga"]
    solvers_by_name = {
        f"scikit-learn {name}": partial(run_scikit_learn, name) for name in sklearn_solvers
    }
    if problem.l1:
        solvers_by_name["skglm"] = run_skglm
    if not problem.is_softmax and (is_narrow or problem.l1):
        solvers_by_name["glum"] = run_glum
    if problem.loss != "poisson":
        solvers_by_name["Cyanure"] = run_cyanure
        # Snap ML may have no build for the latest Python.
        if not problem.is_softmax and find_spec("snapml"):
            solvers_by_name["Snap ML primal"] = partial(run_snapml, False)
            if not problem.l1:
                solvers_by_name["Snap ML dual"] = partial(run_snapml, True)
    return solvers_by_name
