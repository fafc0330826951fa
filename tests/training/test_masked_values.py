"""NaN in the data trains if the loss masks it, and is an error that names its row otherwise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastgd import MiniBatch, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(96, 3))
IS_OBSERVED = RNG.random((96, 2)) < 0.7
Y = np.where(IS_OBSERVED, X @ RNG.normal(size=(3, 2)) + RNG.normal(size=(96, 2)), np.nan)
START, OPTIONS = np.zeros((3, 2)), {"method": MiniBatch(32, 0.1), "max_epochs": 3, "tol": None}
MASKED_LOSSES = {
    "where": lambda W, x, y, mask: np.sum(np.where(np.isnan(y), 0, (x @ W - y) ** 2)) / 32,
    "separate mask": lambda W, x, y, mask: np.sum(np.where(mask, x @ W - y, 0) ** 2) / 32,
    "nansum": lambda W, x, y, mask: np.nansum((x @ W - y) ** 2) / 32,
    "selection": lambda W, x, y, mask: np.sum((x @ W - y)[np.isfinite(y)] ** 2) / 32,
    "nan_to_num": lambda W, x, y, mask: np.sum(mask * (x @ W - np.nan_to_num(y)) ** 2) / 32,
}


def insert_nan(array, index):
    array = array.copy()
    array[index] = np.nan
    return array


@pytest.mark.parametrize("name", MASKED_LOSSES)
def test_masked_nan_gives_the_result_of_filled_data(name):
    filled = X, np.nan_to_num(Y), IS_OBSERVED
    expected = train(MASKED_LOSSES["nan_to_num"], START, filled, validation=filled, **OPTIONS)
    data = X, Y, IS_OBSERVED
    result = train(MASKED_LOSSES[name], START, data, validation=data, **OPTIONS)
    assert_allclose(result.x, expected.x, rtol=1e-12)
    assert_allclose(result.history.validation, expected.history.validation, rtol=1e-12)


def test_automatic_rate_reaches_the_optimum_of_the_observed_targets():
    result = train(MASKED_LOSSES["where"], START, (X, Y, IS_OBSERVED))
    expected = [
        np.linalg.lstsq(X[rows], y[rows])[0] for y, rows in zip(Y.T, IS_OBSERVED.T, strict=True)
    ]
    assert result.status == "converged"
    assert_allclose(result.x.T, expected, atol=1e-3)


@pytest.mark.parametrize("argument", ["data", "validation"])
def test_unmasked_nan_is_named_among_masked_ones(argument):
    arguments = dict.fromkeys(["data", "validation"], (X, Y, IS_OBSERVED))
    arguments[argument] = insert_nan(X, (70, 1)), Y, np.ones_like(IS_OBSERVED)
    with pytest.raises(ValueError, match=rf"{argument}\[0\]\[70, 1\] is NaN"):
        train(MASKED_LOSSES["where"], START, **arguments, **OPTIONS)


def test_nan_that_only_reaches_the_gradient_is_named():
    data = insert_nan(X, (40, 2)), Y, IS_OBSERVED
    with pytest.raises(ValueError, match=r"data\[0\]\[40, 2\] is NaN.*reaches the gradient"):
        train(MASKED_LOSSES["nansum"], START, data, **OPTIONS)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda w, label: np.mean((w[0] - (label == 1)) ** 2),
        lambda w, label: np.mean((w[label.astype(int)] - 1) ** 2),
        lambda w, label: np.mean(w[label.astype(np.int32)] * np.where(label > 0, label, 0)),
        lambda w, label: np.mean((w[label] - 1) ** 2),
        lambda w, label, training: np.mean((w[0] - label if training else w[0]) ** 2),
    ],
)
def test_nan_that_leaves_no_sign_in_the_evaluated_loss_is_named(compute_loss):
    with pytest.raises(ValueError, match=r"data\[0\]\[50\] is NaN"):
        train(compute_loss, np.zeros(2), insert_nan(np.ones(96), 50), **OPTIONS)


def test_missing_index_in_a_nullable_column_is_named():
    users = pd.Series([0, 1, None, 1] * 8, dtype="Int64")
    with pytest.raises(ValueError, match=r"validation\[0\]\[2\] is NaN"):
        train(lambda w, k: np.mean(w[k] ** 2), np.ones(2), users.fillna(0), validation=users)


def test_batch_without_an_observed_target_is_no_divergence():
    def compute_loss(w, y):
        return np.nanmean((w - y) ** 2)

    y = insert_nan(np.ones(33), slice(0, 30))
    result = train(compute_loss, 0.0, y, **OPTIONS | {"max_epochs": 100})
    assert result.x == pytest.approx(1)
    with pytest.raises(ValueError, match=r"data\[0\]\[32\] is NaN.*the mask is empty"):
        train(compute_loss, 0.0, y[::-1], **OPTIONS)
