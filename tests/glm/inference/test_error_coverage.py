"""Seeded simulations: 95% intervals contain the true weights 95% of the time."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from threadpoolctl import threadpool_limits

from fastgd import fit

REPLICATE_COUNT = 600


@pytest.fixture(autouse=True)
def limit_blas_threads():
    """On a busy machine, BLAS threads make each small factorisation wait."""
    with threadpool_limits(1):
        yield


def simulate_sampling_weights(rng):
    """Rows are sampled by their outcome, and weighted by the inverse probability."""
    x = rng.normal(size=3000)
    y = 2 * x + rng.normal(size=3000)
    probabilities = 0.1 + 0.4 * expit(y)
    is_sampled = rng.random(3000) < probabilities
    weights = 1 / probabilities[is_sampled]
    return fit(x[is_sampled], y[is_sampled], sample_weight=weights, errors="robust"), [2]


def simulate_class_weights(rng):
    """Class weights move only the intercept of a logistic model."""
    X = rng.normal(size=(2000, 2))
    y = rng.random(2000) < expit(X @ [0.7, 0] - 2.5)
    return fit(X, y, loss="logistic", class_weight="balanced", errors="model"), [0.7, 0]


def simulate_five_clusters(rng):
    labels = np.arange(200) % 5
    x = rng.normal(size=200)
    y = x * (1 + rng.normal(size=5)[labels]) + rng.normal(size=200)
    return fit(x, y, clusters=labels), [1]


def simulate_nested_effects(rng):
    labels = np.arange(120) // 2
    effects = rng.normal(size=60)[labels]
    x = effects + rng.normal(size=120)
    X = {"x": x, "person": pd.Categorical(labels)}
    return fit(X, x + 3 * effects + rng.normal(size=120), clusters=labels), [1]


def simulate_ridge(rng):
    """The weights come from the prior that L2 stands for."""
    X, weights = rng.normal(size=(40, 25)), rng.normal(size=25) / 4
    return fit(X, X @ weights + rng.normal(size=40), l2=16 / 40, errors="model"), weights


def simulate_robust_ridge(rng):
    """The sandwich is for the population's penalised weights."""
    X, weights = rng.normal(size=(500, 3)), np.array([1, -1, 0])
    y = X @ weights + rng.normal(size=500) * (1 + abs(X[:, 0]))
    return fit(X, y, l2=0.2, errors="robust"), weights / 1.2


@pytest.mark.parametrize(
    "simulate",
    [
        simulate_sampling_weights,
        simulate_class_weights,
        simulate_five_clusters,
        pytest.param(simulate_nested_effects, marks=pytest.mark.slow),
        simulate_ridge,
        simulate_robust_ridge,
    ],
)
def test_intervals_cover_95_percent(simulate):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(REPLICATE_COUNT):
        model, expected = simulate(rng)
        summary, terms = model.summary(), slice(1, 1 + len(expected))
        is_covered.append((summary.low[terms] < expected) & (expected < summary.high[terms]))
    tolerance = 2.5 * np.sqrt(0.95 * 0.05 / REPLICATE_COUNT)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=tolerance)
