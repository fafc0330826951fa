"""Check every loss, method and storage at full size.

Usage: python -m scripts.benchmarks.full_size [name filters]

Each result is verified in NumPy: the objective and predictions must match the returned weights,
and the status must agree with the optimum. Each line that ends in "wrong" adds one to the exit
status. A slow run stops at its time limit and reports that status, which is not a failure.
"""

import sys
import tempfile
import time
import warnings
from functools import cached_property

import dask.array as da
import numpy as np
import pandas as pd
from scipy import sparse

import fastgd
from fastgd import reference
from tests.fixtures import datasets

MAX_SECONDS, L2, CHUNK_ROWS = 20, 1e-3, 20_000
LOSSES = {
    "squared": ("squared", reference.squared),
    "huber": (fastgd.Huber(1.0), reference.huber(1.0)),
    "quantile": (fastgd.Quantile(0.3), reference.quantile(0.3)),
    "poisson": ("poisson", reference.poisson),
    "gamma": ("gamma", reference.gamma),
    "tweedie": (fastgd.Tweedie(1.5), reference.tweedie(1.5)),
    "logistic": ("logistic", reference.logistic),
    "softmax": ("logistic", reference.softmax),
    "hinge": ("hinge", reference.one_against_rest(reference.hinge)),
    "squared_hinge": ("squared_hinge", reference.one_against_rest(reference.squared_hinge)),
}
METHODS = ["auto", "lbfgs", "batch", "minibatch", "sgd"]


def make_pixel_features(rng):
    X = rng.standard_normal((60_000, 784), np.float32)
    X += rng.standard_normal((60_000, 20), np.float32) @ rng.random((20, 784), np.float32)
    return np.clip(X / 8, 0, 1)


def make_cover_features(rng):
    numeric_columns = rng.normal(size=(600_000, 10)) * np.geomspace(10, 1500, 10) + 2000
    return np.c_[numeric_columns, *(np.eye(k)[rng.integers(k, size=600_000)] for k in (4, 40))]


def make_shop_table(rng):
    table = pd.DataFrame(rng.lognormal(size=(300_000, 6)), columns=[*"abcdef"])
    popularity = 1 / np.arange(20, 5020)
    return table.assign(
        shop=rng.choice([f"shop {k}" for k in range(5000)], 300_000, p=popularity / sum(popularity))
    )


# name: feature generator, number of classes
DATASETS = {
    "pixels": (make_pixel_features, 10),
    "cover": (make_cover_features, 7),
    "text": (lambda rng: datasets.make_sparse_text(20_000, 100_000, 80), 20),
    "shops": (make_shop_table, 3),
    "tall": (lambda rng: rng.standard_normal((10_000_000, 20), np.float32), 3),
}


class FullSizeDataset:
    """A generated data set. `fit_input` is passed to `fit`, and `X` is its numeric matrix."""

    def __init__(self, name):
        make_features, self.class_count = DATASETS[name]
        self.rng = np.random.default_rng(0)
        self.fit_input = self.X = make_features(self.rng)
        if isinstance(self.fit_input, pd.DataFrame):
            codes = np.unique(self.fit_input.shop, return_inverse=True)[1]
            one_hot = sparse.eye_array(codes.max() + 1, format="csr")[codes]
            self.X = sparse.hstack([self.fit_input.iloc[:, :-1].to_numpy(), one_hot], format="csr")
        self.row_count, self.column_count = self.X.shape

    def compute_scores(self, coef, intercept=0.0):
        starts = range(0, self.row_count, CHUNK_ROWS)
        return np.concatenate([self.X[i : i + CHUNK_ROWS] @ coef.T for i in starts]) + intercept

    @cached_property
    def true_scores(self):
        z = self.compute_scores(self.rng.normal(size=(self.class_count, self.column_count)))
        return np.clip((z - z.mean(axis=0)) / z.std(), -4, 4)

    def make_targets(self, loss):
        rng, z = np.random.default_rng(1), self.true_scores[:, 0]
        if loss in ("poisson", "tweedie"):
            return 1.0 * rng.poisson(np.exp(z / 2))
        if loss == "gamma":
            return rng.gamma(2, np.exp(z / 2))
        if loss == "logistic":
            return np.sign(2 * z + rng.logistic(size=z.size))
        if loss in ("softmax", "hinge", "squared_hinge"):
            return (2 * self.true_scores + rng.gumbel(size=self.true_scores.shape)).argmax(axis=1)
        return z + rng.normal(size=z.size)

    def generate_storages(self, directory):
        """Yield (name, function from y to `fit`'s positional arguments), unconverted first."""
        features, chunk_rows = self.fit_input, self.row_count // 8
        yield "unconverted", lambda y: (features, y)
        starts = range(0, self.row_count, chunk_rows)
        yield (
            "chunks",
            lambda y: ([(features[i : i + chunk_rows], y[i : i + chunk_rows]) for i in starts],),
        )
        if isinstance(features, np.ndarray):
            yield "Fortran", lambda y: (np.asfortranarray(features), y)
            yield "CSR", lambda y: (sparse.csr_array(features), y)
            yield "Dask", lambda y: (da.from_array(features, (chunk_rows, -1), name=False), y)
            np.save(f"{directory}/X.npy", features)
            yield "memory map", lambda y: (np.load(f"{directory}/X.npy", "r"), y)


def find_errors(dataset, loss, y, model, optimal_model):
    """Yield a message for each check that `model` fails."""
    scores = dataset.compute_scores(model.coef, model.intercept)
    objective = LOSSES[loss][1](scores, y)[0].mean() + 0.5 * L2 * np.sum(model.coef**2)
    if not np.isclose(model.objective, objective, rtol=1e-9):
        yield f"NumPy's objective is {objective:.10g}"
    if not np.allclose(model.decision_function(dataset.fit_input), scores, atol=1e-8):
        yield "the scores differ"
    if not objective <= model.history.loss[0] * (1 + 1e-9):
        yield f"objective={objective:.10g} exceeds the initial {model.history.loss[0]:.10g}"
    if (
        optimal_model.gap_is_bound
        and objective < optimal_model.objective - optimal_model.gap - 1e-9 * abs(objective)
    ):
        yield (
            f"objective={objective:.10g} is below the lower bound "
            f"{optimal_model.objective - optimal_model.gap:.10g}"
        )
    tol = 2e-4 if model.loss.is_piecewise_linear else 2e-6
    tol = (
        2.2e-3
        if model.method in ("sgd", "minibatch")
        or (model.method == "batch" and model.loss.is_piecewise_linear)
        else tol
    )
    if model.converged and objective - optimal_model.objective > tol * abs(objective):
        yield f"the optimum is {optimal_model.objective:.10g}"


def generate_runs(dataset, directory):
    """Yield every loss and method on the first storage, and two of each on the other storages."""
    for storage_index, (storage, make_arguments) in enumerate(dataset.generate_storages(directory)):
        for loss in ("squared", "softmax") if storage_index else LOSSES:
            for method in (
                ("auto", "batch" if storage == "Dask" else "sgd") if storage_index else METHODS
            ):
                yield loss, method, storage, make_arguments


def main(name_filters):
    failure_count = 0
    warnings.simplefilter("ignore", fastgd.ConvergenceWarning)
    for name in [name for name in DATASETS if name in name_filters] or DATASETS:
        dataset, optimal_models = FullSizeDataset(name), {}
        with tempfile.TemporaryDirectory() as directory:
            for loss, method, storage, make_arguments in generate_runs(dataset, directory):
                label = f"{name}, {loss}, {method}, {storage}"
                if not all(word in label for word in set(name_filters) - DATASETS.keys()):
                    continue
                y, options = dataset.make_targets(loss), {"loss": LOSSES[loss][0], "l2": L2}
                fit_arguments, start_time = make_arguments(y), time.perf_counter()
                model = fastgd.fit(*fit_arguments, method=method, max_time=MAX_SECONDS, **options)
                seconds = time.perf_counter() - start_time
                if loss not in optimal_models:
                    is_default_run = (method, storage) == ("auto", "unconverted")
                    optimal_models[loss] = (
                        model if is_default_run else fastgd.fit(dataset.fit_input, y, **options)
                    )
                error_text = "".join(
                    f"; {error}: wrong"
                    for error in find_errors(dataset, loss, y, model, optimal_models[loss])
                )
                print(
                    f"{label}: {model.status} at {model.objective:.10g} in {seconds:.1f} "
                    f"s{error_text}",
                    flush=True,
                )
                if error_text:
                    failure_count += 1
    raise SystemExit(failure_count)


if __name__ == "__main__":
    main(sys.argv[1:])
