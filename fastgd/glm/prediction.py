"""Scores, classes and probabilities from the weights of a linear model."""

import numpy as np

from fastgd import costs
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import Matrix
from fastgd.data.targets import NO_OFFSET, NO_WEIGHTS
from fastgd.kernels.loops.passes import RowTargets, compute_argmax
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import resolve_thread_count

_NO_TARGETS = RowTargets(NO_WEIGHTS, NO_WEIGHTS, NO_OFFSET)


def compute_scores(matrix: Matrix, coef: Array, intercept: Array | float) -> Array:
    """Return `matrix @ coef.T + intercept`, by the parallel kernel if `matrix` is large."""
    if matrix.entry_count < costs.SCORING_ENTRIES:
        with np.errstate(all="ignore"):
            return matrix.values @ coef.T + intercept
    data, coef = Dataset(matrix, _NO_TARGETS, resolve_thread_count(None)), np.atleast_2d(coef)
    center, weights = np.zeros(data.width), np.zeros((len(coef), data.width))
    intercept_index = data.column_count
    center[intercept_index] = -1.0
    weights[:, :intercept_index], weights[:, intercept_index] = coef, intercept
    scores = data.compute_scores(matrix.as_kernel_rows(center), weights)[:, : data.row_count]
    return scores[0] if len(coef) == 1 else scores.T


def find_best_classes(scores: Array) -> Array:
    """Return the index of each row's highest score."""
    if scores.size < costs.SCORING_ENTRIES // 4:
        return scores.argmax(axis=1)
    best = np.empty(len(scores), np.intp)
    compute_argmax(scores, best)  # NumPy's argmax is slow across short rows.
    return best


def compute_probabilities(scores: Array, *, is_binary: bool) -> Array:
    """Return the softmax of `scores`. A binary score is the log odds of the second class."""
    scores = np.array([np.zeros_like(scores.T), scores.T]) if is_binary else scores.T
    with np.errstate(under="ignore"):
        probabilities = np.exp(scores - scores.max(axis=0))
    probabilities /= probabilities.sum(axis=0)
    return probabilities.T
