"""One model of each kind, as a release saved it, with what that release made of it.

Each release that writes a new format version adds its directory to tests/storage/released:

    python -m tests.storage.releases tests/storage/released/version_N

With --pickles, the script writes pickles of the objects in stored_results.py instead.
"""

import argparse
import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import fastgd
from fastgd import SGD, Batch, MiniBatch
from fastgd.sklearn import GDClassifier, GDRegressor
from tests.storage import stored_results

# Only RandomState guarantees the same stream in every NumPy version.
rng = np.random.RandomState(0)
X = rng.normal(0.5, 1, (48, 9)) * (rng.rand(48, 9) < 0.6) * np.geomspace(0.1, 10, 9)
SPARSE_X = sparse.csr_array(X)
SCORES = X / X.std(axis=0) @ rng.normal(0, 0.3, 9) + rng.normal(0, 0.5, 48)
AMOUNTS, COUNTS = np.exp(SCORES), rng.poisson(np.exp(SCORES))
BINARY_LABELS = np.where(np.median(SCORES) < SCORES, "yes", "no")
MULTICLASS_LABELS = np.array(["low", "mid", "high"], object)[np.argsort(np.argsort(SCORES)) // 16]
TOWNS = rng.choice(["Ayr", "New\xa0York", "E\u0301ze", "Fife"], 48)
TABLE = pd.DataFrame({"area": 100 + 9 * X[:, 4], "town": TOWNS, "garden": X[:, 0] > 0})
SAMPLE_WEIGHTS = 1.0 + np.arange(48) % 3


def quartic(z, y):
    return (z - y) ** 4


def _make_descent_options(method, **options):
    return {"method": method, "l2": 0.01, "tol": None, "max_epochs": 5, "seed": 3, **options}


_RULES = [
    fastgd.Plain(),
    fastgd.Momentum(beta=0.8),
    fastgd.Nesterov(beta=0.7),
    fastgd.Adagrad(eps=1e-6),
    fastgd.RMSprop(beta=0.95, eps=1e-7),
    fastgd.Adam(beta1=0.8, beta2=0.99, eps=1e-6),
]
_SCHEDULES = [
    fastgd.InversePower(0.02, 0.6),
    fastgd.ExponentialDecay(0.02, 0.9),
    fastgd.StepDecay(0.02, 3, 0.4),
    fastgd.CosineDecay(0.02, 8, 0.001),
]
_LOSSES = {
    "squared": ("squared", SCORES),
    "huber": (fastgd.Huber(0.4), SCORES),
    "quantile": (fastgd.Quantile(0.3), SCORES),
    "poisson": ("poisson", COUNTS),
    "gamma": ("gamma", AMOUNTS),
    "tweedie": (fastgd.Tweedie(1.3), COUNTS),
    "logistic": ("logistic", BINARY_LABELS),
    "softmax": ("logistic", MULTICLASS_LABELS),
    "hinge": ("hinge", BINARY_LABELS),
    "squared_hinge": ("squared_hinge", MULTICLASS_LABELS),
    "own": (quartic, SCORES),
}

# name: (X, y, options of fit)
FIT_CASES = {
    name: (X, y, _make_descent_options("minibatch", loss=loss))
    for name, (loss, y) in _LOSSES.items()
}
FIT_CASES |= {
    f"{method_class.name}_{type(rule).__name__.lower()}": (
        X,
        SCORES,
        _make_descent_options(method_class(learning_rate=0.01, rule=rule)),
    )
    for method_class in (Batch, MiniBatch, SGD)
    for rule in _RULES
}
FIT_CASES |= {
    type(schedule).__name__.lower(): (X, SCORES, _make_descent_options(SGD(schedule, average=True)))
    for schedule in _SCHEDULES
}
FIT_CASES |= {
    "optimum": (
        X,
        BINARY_LABELS,
        {"loss": "logistic", "l1": 0.02, "sample_weight": SAMPLE_WEIGHTS},
    ),
    "optimum_softmax": (X, MULTICLASS_LABELS, {"loss": "logistic", "l2": 0.1}),
    "table_optimum": (TABLE, SCORES, {"l2": 0.01}),
    "table": (
        TABLE,
        MULTICLASS_LABELS,
        _make_descent_options(MiniBatch(8, 0.05, "adam"), loss="logistic"),
    ),
    "batch": (X, SCORES, _make_descent_options("batch")),
    "batch_on_gram": (
        X,
        SCORES,
        _make_descent_options(Batch(1e-4, reduction="sum"), max_epochs=200),
    ),
    "sgd": (
        X,
        SCORES,
        _make_descent_options("sgd", sample_weight=SAMPLE_WEIGHTS, offset=SCORES / 3),
    ),
    "sgd_automatic_adam": (X, SCORES, _make_descent_options(SGD(rule="adam"))),
    "validated": (X, SCORES, _make_descent_options(SGD(0.002), validation=0.25)),
    "sparse": (SPARSE_X, SCORES, _make_descent_options(SGD(1e-3), standardize=False)),
    "sparse_lazy": (
        SPARSE_X,
        SCORES,
        _make_descent_options(SGD(0.01, "adam"), l1=0.01, bounds=(-1, 1)),
    ),
    "sparse_batch": (
        SPARSE_X,
        BINARY_LABELS,
        _make_descent_options(Batch(0.1, "momentum"), loss="logistic"),
    ),
}

CLAIMS = TABLE.assign(
    exposure=np.log(SAMPLE_WEIGHTS), policies=SAMPLE_WEIGHTS[::-1], street=np.arange(48) // 4
)
COLUMN_OPTIONS = {"offset": "exposure", "sample_weight": "policies", "clusters": "street"}
FIT_CASES |= {
    "optimum_errors": (X, SCORES, {"errors": "model"}),
    "optimum_softmax_errors": (
        X[:, :2],
        MULTICLASS_LABELS,
        {"loss": "logistic", "errors": "robust"},
    ),
    "optimum_rating": (CLAIMS, COUNTS, {"loss": "poisson", "errors": "robust", **COLUMN_OPTIONS}),
    "optimum_shares": (X, AMOUNTS / (1 + AMOUNTS), {"loss": "logistic", "l2": 0.01}),
    "optimum_factors": (TABLE, SCORES, {"l1": 0.02, "penalty_factor": "std"}),
    "optimum_balanced": (
        X,
        COUNTS > 1,
        {"loss": "logistic", "l2": 0.1, "class_weight": "balanced"},
    ),
    "optimum_targets": (X, np.column_stack([SCORES, AMOUNTS]), {"l2": 0.01}),
}

# name: (estimator, X, y)
STREAM_CASES = {
    "stream": (GDRegressor(l2=0.01), X, SCORES),
    "stream_fixed_rate": (GDRegressor(learning_rate=0.01, rule="adam"), X, SCORES),
    "stream_sparse": (GDClassifier(l1=0.01), SPARSE_X, BINARY_LABELS),
    "stream_table": (GDClassifier(batch_size=4), TABLE, MULTICLASS_LABELS),
}


def _train_stream_case(name, init):
    template, X, y = STREAM_CASES[name]
    estimator = type(template)(**template.get_params() | {"init": init})
    classes = {"classes": np.unique(y)} if isinstance(template, GDClassifier) else {}
    return estimator.partial_fit(X, y, **classes).model_


def train_case(name, init=None):
    if name in STREAM_CASES:
        return _train_stream_case(name, init)
    X, y, options = FIT_CASES[name]
    return fastgd.fit(X, y, init=None if np.ndim(y) > 1 else init, **options)


def stack_weights(model):
    return np.column_stack([np.atleast_1d(model.intercept), np.atleast_2d(model.coef)])


def get_predict_inputs(name):
    """Return the (X, offset) arguments of `predict`; offset is 0 if the fit had an offset array."""
    if name in STREAM_CASES:
        return STREAM_CASES[name][1], None
    X, _, options = FIT_CASES[name]
    return X, 0 if np.ndim(options.get("offset")) else None


def collect_inference_values(model):
    """Return the penalties and inference results, which format version 2 added, as one vector."""
    values = [np.ravel(strength) for strength in (model.l1, model.l2) if strength is not None]
    if model.covariance is not None:
        summary = model.summary()
        values += [summary.estimate, summary.stderr, summary.p_value, model.covariance.ravel()]
    return np.concatenate([[], *values])


def save_release_models(directory):
    directory.mkdir(parents=True, exist_ok=True)
    expected = {}
    for name in FIT_CASES | STREAM_CASES:
        (original := train_case(name)).save(directory / f"{name}.fastgd")
        expected[f"{name}/findings"] = collect_inference_values(original)
        model = fastgd.load(directory / f"{name}.fastgd")
        expected[f"{name}/scores"] = model.decision_function(*get_predict_inputs(name))
        expected[f"{name}/predictions"] = np.array(
            model.predict(*get_predict_inputs(name)).tolist()
        )
        expected[f"{name}/resumed"] = stack_weights(train_case(name, model))
    np.savez_compressed(directory / "expected.npz", **expected)


def write_pickle(value, stem):
    stem.with_suffix(".pickle.gz").write_bytes(gzip.compress(pickle.dumps(value), mtime=0))


def write_saved_file(value, stem):
    value.save(stem.with_suffix(".fastgd"))


def pin_objects(output_directory, names, write_object):
    """Store each object, with its description and that of the training resumed from it."""
    output_directory.mkdir(parents=True, exist_ok=True)
    expected = {}
    for name in names:
        write_object(value := stored_results.build_object(name), output_directory / name)
        expected[name] = {
            "description": stored_results.describe_object(value),
            "resumed": stored_results.describe_resumed(name, value),
        }
    content = gzip.compress(json.dumps(expected).encode(), mtime=0)
    (output_directory / "expected.json.gz").write_bytes(content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the fixtures of the installed fastgd.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--pickles", action="store_true", help="write pickles, not saved files")
    arguments = parser.parse_args()
    if arguments.pickles:
        names = stored_results.RESULTS | stored_results.PICKLE_ONLY
        pin_objects(arguments.output_directory, names, write_pickle)
    else:
        save_release_models(arguments.output_directory)
        results_directory = arguments.output_directory / "results"
        pin_objects(results_directory, stored_results.RESULTS, write_saved_file)
