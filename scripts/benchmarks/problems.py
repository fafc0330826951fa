"""The problems of the time-to-optimum benchmark, and their objective in plain NumPy."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from scipy import optimize, sparse, special

from tests.fixtures import datasets


@dataclass
class BenchmarkProblem:
    X: Any
    y: np.ndarray
    loss: str
    l2: float = 0.0
    l1: float = 0.0
    fit_intercept: bool = True

    def __post_init__(self):
        self.is_sparse = sparse.issparse(self.X)
        if self.is_sparse:
            self.X = sparse.csr_matrix(self.X).sorted_indices()
        if self.loss == "logistic":
            self.y = np.unique(self.y, return_inverse=True)[1]
        self.y = self.y.astype(float)
        self.is_softmax = self.loss == "logistic" and self.y.max() > 1
        self.row_count, self.column_count = self.X.shape

    @cached_property
    def X_column_major(self):
        """X in the layout that coordinate descent needs. The conversion is not timed."""
        return self.X.tocsc() if self.is_sparse else np.asfortranarray(self.X)

    def compute_objective(self, coef, intercept):
        """Return the penalised objective, minimised over the intercept if `intercept` is None."""
        if intercept is None:
            return optimize.minimize_scalar(partial(self.compute_objective, coef), tol=1e-6).fun
        coef = np.asarray(coef, float).reshape(-1, self.column_count)
        z, y = self.X @ coef.T + np.ravel(intercept), self.y
        if self.is_softmax:
            losses = special.logsumexp(z, axis=1) - z[np.arange(self.row_count), y.astype(int)]
        else:
            z = z[:, 0]
            losses = {
                "squared": lambda: 0.5 * (z - y) ** 2,
                "logistic": lambda: np.logaddexp(0, z) - y * z,
                "poisson": lambda: np.exp(z) - y * z,
            }[self.loss]()
        return losses.mean() + 0.5 * self.l2 * np.sum(coef**2) + self.l1 * np.abs(coef).sum()


def make_correlated_features(row_count, column_count, rng):
    """Return features with AR(1) correlation 0.6 between columns, plus five shared factors."""
    X = rng.standard_normal((column_count, row_count))
    for j in range(1, column_count):
        X[j] = 0.6 * X[j - 1] + 0.8 * X[j]
    X += rng.standard_normal((column_count, 5)) @ rng.standard_normal((5, row_count)) / 5
    return np.ascontiguousarray(X.T)


def make_synthetic_problem(model_type, shape, seed=0):
    rng = np.random.default_rng(seed)
    is_sparse = len(shape) == 3
    X = (
        datasets.make_sparse_text(*shape, seed)
        if is_sparse
        else make_correlated_features(*shape, rng)
    )
    row_count, column_count = X.shape
    true_coef = rng.standard_normal((column_count, 10 if model_type == "softmax" else 1))
    if "lasso" in model_type or "L1" in model_type:
        true_coef[
            rng.random(column_count) > max(0.01, 20 / column_count) * (5 if is_sparse else 1)
        ] = 0
    z = X @ true_coef
    z /= z.std()
    if model_type == "softmax":
        y, loss = (2 * z + rng.gumbel(size=z.shape)).argmax(axis=1), "logistic"
    elif "logistic" in model_type:
        y, loss = 2 * z[:, 0] + rng.logistic(size=row_count) > 0.5, "logistic"
    elif model_type == "Poisson":
        y, loss = rng.poisson(np.exp(0.5 * z[:, 0] + 0.5)), "poisson"
    else:
        y, loss = z[:, 0] + 0.5 * rng.standard_normal(row_count), "squared"
    return make_penalised_problem(
        model_type,
        X,
        y,
        loss,
        l2=1e-2 if column_count > row_count and not is_sparse else 1 / row_count,
    )


def make_penalised_problem(model_type, X, y, loss, l2):
    """Return a problem with the penalty of `model_type`.

    The L1 strength is 1/50 of the smallest that zeroes every weight. Sparse logistic problems
    have no intercept, because liblinear and Snap ML would penalise it.
    """
    problem = BenchmarkProblem(X, y, loss)
    problem.fit_intercept = not (problem.is_sparse and "logistic" in model_type)
    if "lasso" in model_type or "L1" in model_type:
        problem.l1 = (
            np.abs(problem.X.T @ (problem.y - problem.y.mean())).max() / problem.row_count / 50
        )
    else:
        problem.l2 = l2
    return problem


def load_real_problem(model_type, name):
    loss = (
        "logistic"
        if "logistic" in model_type or model_type == "softmax"
        else "poisson"
        if model_type == "Poisson"
        else "squared"
    )
    X, y = datasets.make_images(60_000) if name == "pixels" else datasets.load_dataset(name)
    if name in datasets.R_DATASETS and "logistic" in model_type:
        y = y > np.median(y)
    # Without scaling, L1 would select only the one or two largest columns.
    if model_type == "lasso":
        X = X / np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
    return make_penalised_problem(model_type, X, y, loss, l2=1e-2 if name == "news20" else 1e-4)


TALL, MEDIUM, WIDE, SPARSE = (500_000, 50), (40_000, 500), (2000, 10_000), (100_000, 30_000, 40)
CASES = [
    *(
        (model_type, shape)
        for model_type in ("logistic", "ridge", "lasso", "Poisson")
        for shape in (TALL, MEDIUM, WIDE, SPARSE)
    ),
    ("L1 logistic", MEDIUM),
    ("L1 logistic", SPARSE),
    ("softmax", (100_000, 50)),
    ("softmax", (20_000, 784)),
    ("softmax", (30_000, 10_000, 40)),
    *(
        ("logistic", name)
        for name in ("admissions", "heart", "adult", "a8a", "w8a", "mushroom", "sms")
    ),
    ("L1 logistic", "a8a"),
    ("L1 logistic", "sms"),
    *(("ridge", name) for name in ("portland", "wine", "housing", "king_county", "ames")),
    ("lasso", "housing"),
    ("lasso", "ames"),
    ("Poisson", "bike"),
    ("Poisson", "cars"),
    ("softmax", "wine"),
    ("softmax", "news20"),
    ("softmax", "pixels"),
    *((model_type, name) for name in datasets.R_DATASETS for model_type in ("logistic", "ridge")),
    ("Poisson", "diamonds"),
    ("lasso", "flights"),
]


def format_label(case):
    model_type, source = case
    if isinstance(source, str):
        return f"{model_type}, {source}"
    return f"{model_type}, {source[0]:,} x {source[1]:,}" + (" sparse" if len(source) == 3 else "")


@lru_cache(maxsize=1)
def build_problem(case):
    return (load_real_problem if isinstance(case[1], str) else make_synthetic_problem)(*case)
