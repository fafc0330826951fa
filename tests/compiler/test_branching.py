"""A batch loss may branch on values. The paths that are not taken have no effect."""

import numpy as np
import pytest

from tests.compiler.test_field_functions import (
    BATCH_SIZE,
    LEARNING_RATE,
    assert_gradient_matches,
    train_one_step,
)

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
WEIGHTS, X = RNG.normal(size=3), RNG.normal(size=(BATCH_SIZE, 3))


def compute_loss(w, x, labels):
    x = x.copy()
    x -= 0.5
    loss, mask = np.sum(w**2), labels > 0
    if mask.any():
        loss += np.sum((x @ w) ** 2 * mask) / mask.sum()
    if labels.max() < 3:
        loss += np.mean(w[labels] ** 3)
    elif labels.min():
        return np.mean(np.tanh(np.log(x + labels[:, None]) @ w))
    return np.sqrt(-w[0]) * loss if w[0] < 0 else loss


@pytest.mark.parametrize("labels", [[0, 0], [0, 2], [0, 7], [8, 9]])
def test_value_and_gradient_on_each_path(labels):
    batch = X, np.resize(labels, BATCH_SIZE)
    result = train_one_step(compute_loss, WEIGHTS, batch)
    assert result.history.loss[-1] == pytest.approx(compute_loss(WEIGHTS, *batch), rel=1e-9)
    gradient = (WEIGHTS - result.x) / LEARNING_RATE
    assert_gradient_matches(gradient, lambda w: compute_loss(w, *batch), WEIGHTS)


def test_index_is_checked_on_the_path_taken():
    with pytest.raises(ValueError, match="has -9"):
        train_one_step(compute_loss, WEIGHTS, (X, np.resize([-9, 1], BATCH_SIZE)))


def test_too_many_paths_are_refused():
    with pytest.raises(TypeError, match="more than 16 paths"):
        train_one_step(lambda w, x: sum(z if z > 0 else 0.0 for z in x @ w), WEIGHTS, (X,))
