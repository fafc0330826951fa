"""The likelihoods of `bench_functions`. Peer subprocesses import this module."""

import numpy as np
from scipy.special import expit, logsumexp

L2_PENALTY = 1e-4


def compute_logistic_loss(w, X, y, np=np):
    z = X @ w
    return np.mean(np.logaddexp(0, z) - y * z)


def make_logistic_problem(row_count, feature_count):
    """Return `(f, start, args)` for a logistic regression."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, feature_count))
    y = rng.binomial(1, expit(X @ rng.normal(0, 0.5, feature_count))).astype(float)
    return compute_logistic_loss, np.zeros(feature_count), (X, y)


def compute_softmax_loss(w, X, y, np=np, logsumexp=logsumexp):
    z = X @ w.reshape(X.shape[1], -1)
    return np.mean(logsumexp(z, axis=1) - z[np.arange(len(y)), y]) + L2_PENALTY / 2 * (w @ w)


def make_softmax_problem(row_count, feature_count, class_count):
    """Return `(f, start, args)` for a penalised softmax regression."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, feature_count))
    z = X @ rng.normal(0, 0.2, (feature_count, class_count))
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    return compute_softmax_loss, np.zeros(feature_count * class_count), (X, y)
