"""Selections by a mask that changes from batch to batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.passes.differentiate import compute_gradient
from tests.compiler.tracing_support import assert_matches_numpy, trace_graph

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(7, 3)), RNG.normal(size=(3, 3))
LABELS = np.array([-100, 2, 0, -100, 1, 2, -100])


def assign_rows(x, labels):
    result = x.copy()
    result[labels >= 0] = np.exp(x[labels >= 0])
    result[labels < 0] += x[0]
    result[result > 1] *= 2
    result[labels == 5] = x[1]
    return result


def assign_repeated_indices(x, labels):
    result = np.zeros((3, 3))
    result[labels[labels >= 0] - 3, 1:] = x[labels >= 0, :2]
    return result


def update_through_alias(x, labels):
    selected = alias = x[labels >= 0]
    alias *= 3
    return selected.sum(0)


def assign_columns(x, labels):
    result = x.copy()
    result[:, x[0] > 0] = x[1, 1]
    return result


CALLS = {
    "columns": assign_columns,
    "counts": lambda x, k: x * (len(x[k > 0]) + x[k < 0].size == 12),
    "norms": lambda x, k: np.linalg.norm(x[k > 0]) + special.logsumexp(x[k > 0]),
    "inner product": lambda x, _: x[x > 0] @ np.log(x[x > 0]),
    "logarithm": lambda x, _: np.log(x[x > 0]).mean(),
    "operators": lambda x, k: (x[0, 0] - 2 / x[k > 0] ** 2 * x[1] + -abs(x[k > 0])).sum(),
    "summaries": lambda x, k: np.stack([f(x[k >= 0], 0) for f in (np.sum, np.prod, np.std)]),
    "extrema": lambda x, k: x[k >= 0].max(axis=0) + np.min(x[k < 0]),
    "centering": lambda x, k: ((x[k >= 0] - x[k >= 0].mean(0, keepdims=True)) ** 2).sum(),
    "product": lambda x, k: special.logsumexp(x[k >= 0] @ WEIGHTS, axis=1).mean(),
    "ignored labels": lambda x, k: x[np.flatnonzero(k >= 0), k[k >= 0]].sum(),
    "table": lambda x, k: WEIGHTS[k[k >= 0]][..., 1:].sum(0) * x[0, 0],
    "where": lambda x, _: np.where(x[np.where(x < 1)] > 0, 1.0, x[x < 1]).sum(),
    "empty": lambda x, k: np.log(x[k == 5]).sum(),
    "assignment": assign_rows,
    "repeated indices": assign_repeated_indices,
    "alias": update_through_alias,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CALLS)
def test_selection_matches_numpy(name, dtype):
    assert_matches_numpy(CALLS[name], X.astype(dtype), LABELS)


@pytest.mark.parametrize("labels", [LABELS, np.full(7, -1)])
def test_unselected_nan_does_not_reach_gradient(labels):
    x = np.where(labels[:, None] < 0, np.nan, X)
    traced = trace_graph(lambda w, x, k: ((x[k >= 0] @ w) ** 2).sum(), WEIGHTS, X, LABELS)
    gradient = compute_gradient(traced.output, traced.inputs[0])
    selected = x[labels >= 0]
    expected = 2 * selected.T @ selected @ WEIGHTS
    assert_allclose(traced.evaluate(WEIGHTS, x, labels, output=gradient), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, k: x[k > 0] + x[k < 0],
        lambda x, k: x[k > 0] + x,
        lambda x, k: x[k > 0][:, :1] * k[k > 0],
        lambda x, k: x[k > 0][0],
        lambda x, k: x[k > 0].shape[0],
        lambda x, k: x[k > 0].T,
        lambda x, k: x[k > 0].cumsum(0),
        lambda x, k: np.median(x[k > 0]),
        lambda x, k: special.softmax(x[k > 0]),
        lambda x, k: np.concatenate([x[k > 0], x]),
        lambda x, k: x[:, x[0] > 0],
    ],
)
def test_use_that_depends_on_row_count_is_refused(call):
    with pytest.raises(TraceError, match="by a mask"):
        trace_graph(lambda x, k: np.sum(call(x, k)), X, LABELS)
