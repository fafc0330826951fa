"""Negative log-posteriors for `bench_numba`. Their parameter `np` may be bound to JAX's.

This module must run on Python 3.12 without fastgd or numba.
"""

from functools import partial

import numpy as np


def logistic_regression(w, X, y, np=np):
    z = X @ w
    return np.sum(np.logaddexp(0, z) - y * z) + 0.5 * (w @ w)


def eight_schools(q, effects, errors, np=np):
    mean, log_scale, offsets = q[0], q[1], q[2:]
    residuals = (effects - mean - np.exp(log_scale) * offsets) / errors
    prior = mean**2 / 50 + np.log1p(np.exp(2 * log_scale) / 25) - log_scale
    return 0.5 * (residuals @ residuals + offsets @ offsets) + prior


def robust_regression(q, X, y, np=np):
    """Student's t with 4 degrees of freedom, and an unknown scale."""
    log_scale, w = q[0], q[1:]
    residuals = (y - X @ w) * np.exp(-log_scale)
    return 2.5 * np.sum(np.log1p(residuals**2 / 4)) + len(y) * log_scale + 0.5 * (q @ q)


def varying_intercepts(q, groups, x, y, np=np):
    slope, mean, log_spread, log_noise, offsets = q[0], q[1], q[2], q[3], q[4:]
    intercepts = mean + np.exp(log_spread) * offsets
    residuals = (y - intercepts[groups] - slope * x) * np.exp(-log_noise)
    return 0.5 * (residuals @ residuals + q @ q) + len(y) * log_noise


def correlated_normal(q, precision, np=np):
    return 0.5 * (q @ (precision @ q))


def stochastic_volatility(q, returns, np=np):
    mean, persistence, log_scale, h = q[0], np.tanh(q[1]), q[2], q[3:]
    shocks = h[1:] - persistence * h[:-1]
    log_variances = mean + np.exp(log_scale) * h
    likelihood = np.sum(log_variances + returns**2 * np.exp(-log_variances))
    return 0.5 * (likelihood + shocks @ shocks + h[0] ** 2 + q[:3] @ q[:3])


def make_classes(rng, row_count, column_count):
    X = rng.normal(size=(row_count, column_count))
    scores = X @ rng.normal(size=column_count) / np.sqrt(column_count)
    return X, (scores + rng.logistic(size=row_count) > 0).astype(float)


def make_logistic_posterior(row_count, column_count, rng):
    return logistic_regression, column_count, make_classes(rng, row_count, column_count)


def make_schools_posterior(rng):
    """The coaching experiments of Rubin (1981)."""
    effects, errors = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    return eight_schools, 10, (np.array(effects, float), np.array(errors, float))


def make_robust_posterior(rng):
    X = rng.normal(size=(200, 19))
    return robust_regression, 20, (X, 0.2 * X.sum(axis=1) + rng.standard_t(4, 200))


def make_intercepts_posterior(rng):
    groups, x = rng.integers(0, 85, 900), rng.normal(size=900)
    y = rng.normal(0, 0.5, 85)[groups] + 0.5 * x + rng.normal(size=900)
    return varying_intercepts, 89, (groups, x, y)


def make_normal_posterior(rng):
    return correlated_normal, 100, (np.cov(rng.normal(size=(100, 300))),)


def make_volatility_posterior(rng):
    return stochastic_volatility, 200, (rng.standard_t(5, 197),)


# Each takes a random generator, and returns the function, its variable count and its data.
POSTERIORS = {
    "logistic regression, 100 rows": partial(make_logistic_posterior, 100, 5),
    "eight schools": make_schools_posterior,
    "robust regression, 200 rows": make_robust_posterior,
    "logistic regression, 1,000 rows": partial(make_logistic_posterior, 1000, 25),
    "varying intercepts, 900 rows": make_intercepts_posterior,
    "correlated normal": make_normal_posterior,
    "stochastic volatility": make_volatility_posterior,
}
