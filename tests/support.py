"""Small synthetic problems, their NumPy reference objectives, and shared assertions."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

import fastgd
from fastgd import costs, reference
from fastgd.api.functions import make_user_function
from fastgd.nonlinear.start_points import as_bounds_array
from tests.fixtures import datasets

ROOT = Path(fastgd.__file__).parents[1]
RULES = ["plain", "momentum", "nesterov", "adagrad", "rmsprop", "adam"]
DESCENT_METHODS = ["batch", "minibatch", "sgd"]
METHODS = ["auto", *DESCENT_METHODS]
TEXTBOOK_OPTIONS = {"standardize": False, "fit_intercept": False, "tol": None}

# name: (`loss` argument of fit, reference loss, class count or 0 for regression)
LOSSES = {
    "squared": ("squared", reference.squared, 0),
    "huber": (fastgd.Huber(0.7), reference.huber(0.7), 0),
    "quantile": (fastgd.Quantile(0.3), reference.quantile(0.3), 0),
    "poisson": ("poisson", reference.poisson, 0),
    "gamma": ("gamma", reference.gamma, 0),
    "tweedie": (fastgd.Tweedie(1.3), reference.tweedie(1.3), 0),
    "logistic": ("logistic", reference.logistic, 2),
    "hinge": ("hinge", reference.hinge, 2),
    "squared_hinge": ("squared_hinge", reference.squared_hinge, 2),
    "softmax": ("logistic", reference.softmax, 3),
    "hinge_3": ("hinge", reference.one_against_rest(reference.hinge), 3),
    "squared_hinge_3": ("squared_hinge", reference.one_against_rest(reference.squared_hinge), 3),
}
KINKED_LOSSES = {"quantile", "hinge", "hinge_3"}

requires_datasets = pytest.mark.skipif(
    not datasets.DATA_DIRECTORY.is_dir(), reason="FASTGD_DATA is not set"
)


def force_small_partitions():
    """Return a patch of the `costs` thresholds that makes even tiny passes run in parallel."""
    return mock.patch.multiple(
        costs,
        PARTITION_WORK=50,
        SDCA_PARALLEL_WIDTH=1,
        BATCH_PARTITION_WORK=1,
        BATCH_PARTITION_ROWS=2,
    )


def make_problem(row_count=60, column_count=4, loss="squared", seed=0, density=1.0):
    """Return random (X, y) that suit `loss`, a key of LOSSES."""
    rng = np.random.default_rng(seed)
    X = rng.normal(0.3, 1, (row_count, column_count)) * (
        rng.random((row_count, column_count)) < density
    )
    z = X @ rng.normal(size=column_count) / column_count**0.5 + rng.normal(0.2, 0.7, row_count)
    class_count = LOSSES[loss][2]
    if class_count:
        y = np.argsort(np.argsort(z)) * class_count // row_count
        return X, (2.0 * y - 1 if class_count == 2 else y.astype(float))
    if loss in ("poisson", "tweedie"):
        return X, rng.poisson(np.exp(z / 2)) + (np.arange(row_count) == 0) * 1.0
    return X, np.exp(z / 2) if loss == "gamma" else z


def get_theta(model, fit_intercept=True):
    """Return the model's coefficients, preceded by the intercept if `fit_intercept`."""
    if not fit_intercept:
        return model.coef
    return np.concatenate([np.asarray(model.intercept)[..., None], model.coef], axis=-1)


def build_reference_objective(X, y, loss="squared", *, standardize=False, **options):
    """Return the reference objective for `fit`'s options, and a map of theta to original units."""
    intercept = options.get("fit_intercept", True)
    A, mean, scale = reference.design(
        X.toarray() if sparse.issparse(X) else X,
        intercept,
        standardize,
        options.get("sample_weight"),
    )
    lower, upper = options.get("bounds") or (-np.inf, np.inf)

    def prepend_intercept(intercept_value, per_feature):
        return np.r_[[intercept_value] * intercept, per_feature]

    objective = reference.Objective(
        A,
        y,
        LOSSES[loss][1],
        prepend_intercept(0, options.get("l2", 0) / scale**2),
        prepend_intercept(0, options.get("l1", 0) / scale),
        prepend_intercept(-np.inf, lower * scale),
        prepend_intercept(np.inf, upper * scale),
        options.get("sample_weight"),
        options.get("offset", 0.0),
    )

    def to_original_units(theta):
        theta = theta / prepend_intercept(1, scale)
        if intercept:
            theta[..., 0] -= theta[..., 1:] @ mean
        return theta

    return objective, to_original_units


def compute_lstsq_objective(X, y):
    std = X.std(axis=0)
    Z = (X - X.mean(axis=0))[:, std > 0] / std[std > 0]
    weights = np.linalg.lstsq(Z, y - y.mean(), rcond=1e-11)[0]
    return 0.5 * np.mean((Z @ weights - y + y.mean()) ** 2)


def assert_bitwise_equal(actual, expected):
    assert np.array_equal(get_theta(actual), get_theta(expected))
    assert (actual.objective, actual.epochs) == (expected.objective, expected.epochs)
    assert np.array_equal(actual.history.loss, expected.history.loss)


def run_script(directory, code, *arguments, **environment_overrides):
    """Run `code` in a subprocess on the package in `directory`; return the numbers it prints."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(directory), **environment_overrides}
    command = [sys.executable, "-W", "error", "-c", code, *arguments]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    return [float(token) for token in process.stdout.split()]


def make_untraceable(f):
    """Wrap `f` in a buffer conversion that cannot be traced, so that it runs in Python."""
    return lambda *arguments: np.frombuffer(memoryview(np.array(f(*arguments), ndmin=1))).squeeze()[
        ()
    ]


def trace_function(f, x, *, interpreted=False):
    """Trace `f` at `x` as the solvers do, and assert that tracing succeeded."""
    x = np.array(x, float)
    function = make_user_function(
        f, (), x, x, as_bounds_array(None, x.size), max_compile_cost=1 if interpreted else None
    )
    assert function.trace_error is None, function.trace_error
    return function
