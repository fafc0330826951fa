"""Demonstrate the descent methods on raw data, train a network, and time against scikit-learn."""

import warnings
from functools import partial

import numpy as np
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.neural_network import MLPClassifier

import fastgd
from scripts.benchmarks.timing import format_duration, time_calls
from tests.fixtures import models


def compute_objective(model, X, y):
    return 0.5 * np.mean((model.predict(X) - y) ** 2)


def run_diabetes_demo():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    optimum = compute_objective(LinearRegression().fit(X, y), X, y)
    print(
        f"Diabetes (Efron et al., 2004), {len(X)} patients in raw units. "
        f"The optimum is {optimum:.4f}."
    )
    print("The first run compiles the kernels, which takes a few seconds for each method.\n")
    print(f"  {'defaults':28}{'objective':>12}{'epochs':>8}{'time':>10}")
    fits = {
        f"fastgd {method}": partial(fastgd.fit, X, y, method=method)
        for method in ("auto", "batch", "minibatch", "sgd")
    }
    fits["scikit-learn SGDRegressor"] = partial(SGDRegressor(random_state=0).fit, X, y)
    for name, call in fits.items():
        times, results = time_calls({name: call}, rounds=2)
        epochs = getattr(results[name], "epochs", None) or results[name].n_iter_
        print(
            "  "
            f"{name:28}{compute_objective(results[name], X, y):>12.8g}"
            f"{epochs:>8}{format_duration(times[name]):>10}"
        )
    print("\nSGDRegressor diverges here, since it expects standardised columns.")


def run_network_demo():
    X, y = load_digits(return_X_y=True)
    (X, X_test), (y, y_test) = np.split(X / 16, [1400]), np.split(y, [1400])
    print("\nA network of 100 hidden units, written in NumPy, on 1,400 handwritten digits.\n")
    print(f"  {'defaults':28}{'held-out accuracy':>20}{'time':>10}")
    fastgd_call = partial(fastgd.train, models.classes, models.init_layers([64, 100, 10]), (X, y))
    fits = {
        "fastgd train": fastgd_call,
        "scikit-learn MLPClassifier": partial(MLPClassifier(random_state=0).fit, X, y),
    }
    times, results = time_calls(fits, rounds=2)
    trained, peer = results.values()
    predictions = models.forward(trained.x, X_test).argmax(axis=1), peer.predict(X_test)
    for name, predicted_labels in zip(fits, predictions, strict=True):
        print(
            f"  {name:28}{np.mean(predicted_labels == y_test):>20.1%}"
            f"{format_duration(times[name]):>10}"
        )


def run_speed_demo():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1_000_000, 20))
    y = X @ rng.standard_normal(20) + rng.standard_normal(len(X))
    print("\nTen epochs over 1,000,000 generated rows of 20 columns.\n")
    print(f"  {'':28}{'objective':>12}{'time':>10}{'speed-up':>10}")
    peer = SGDRegressor(
        penalty=None, learning_rate="constant", eta0=1e-4, max_iter=10, tol=None, random_state=0
    )
    fits = {"scikit-learn SGDRegressor": partial(peer.fit, X, y)}
    for method in fastgd.SGD(1e-4), fastgd.MiniBatch(32, 32e-4), fastgd.Batch(0.5):
        fits[f"fastgd {method.name}"] = partial(
            fastgd.fit, X, y, method=method, max_epochs=10, tol=None
        )
    times, results = time_calls(fits, rounds=2)
    for name, model in results.items():
        ratio = times["scikit-learn SGDRegressor"] / times[name]
        print(
            f"  {name:28}{compute_objective(model, X, y):>12.4f}"
            f"{format_duration(times[name]):>10}{ratio:>9.1f}x"
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    run_diabetes_demo()
    run_network_demo()
    run_speed_demo()
