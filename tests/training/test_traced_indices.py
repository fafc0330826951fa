"""Compiled losses use NumPy's integers and indices, and so give NumPy's gradient."""

import numpy as np
import pytest
from scipy.special import logsumexp

import fastgd

ROW_COUNT = 64


def take_one_step(loss, params, data):
    """Return the gradient that `train` uses, from one step of plain descent on all the rows."""
    method = fastgd.MiniBatch(ROW_COUNT, 1.0, average=False)
    result = fastgd.train(loss, params, data, method=method, max_epochs=1, tol=None)
    return params - result.x


def assert_gradient_matches(loss, params, data):
    steps = 1e-6 * np.eye(params.size).reshape(-1, *params.shape)
    expected = [(loss(params + step, *data) - loss(params - step, *data)) / 2e-6 for step in steps]
    np.testing.assert_allclose(take_one_step(loss, params, data).ravel(), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("compute_index", "values"),
    [
        (lambda k: 2**k, np.arange(5)),
        (lambda a: np.floor(np.log10(a)).astype(int), 10.0 ** np.arange(16)),
        (lambda user: (user * 6364136223846793005 >> 40) % 17, 2**60 + np.arange(40)),
        (lambda byte: (byte + 200) // 16, np.arange(0, 256, 5, dtype=np.uint8)),
    ],
)
def test_computed_indices(compute_index, values):
    values = np.resize(values, ROW_COUNT)
    gradient = take_one_step(lambda p, v: np.mean(p[compute_index(v)]), np.zeros(17), (values,))
    np.testing.assert_allclose(gradient, np.bincount(compute_index(values), None, 17) / ROW_COUNT)


def test_integers_stay_exact_with_float32_parameters():
    def loss(p, user):
        return np.mean(p * (user == 20_000_001))

    users = 20_000_000 + np.arange(ROW_COUNT) % 4
    assert take_one_step(loss, np.zeros(1, np.float32), (users,)) == 0.25


def compute_padded_loss(p, x, y):
    padded = np.pad(x[:, :, None, None] * p, [(0, 0), (1, 0), (2, 1), (0, 1)], constant_values=0.5)
    return np.mean(np.tanh(padded[:, 1:, 1:] + padded[:, :-1, :-1])) + np.pad(p, 1)[1:].max()


def compute_one_hot_loss(p, x, y):
    targets = np.zeros((len(y), 4))
    targets[np.arange(len(y)), y] = 1
    return np.mean((x @ p - targets) ** 2)


def compute_overwriting_loss(p, x, y):
    z = x @ p
    z[np.arange(len(y)), y] = x[:, 0] * p[0, 0]
    return np.mean(z**2)


LOSSES = {
    "pad": compute_padded_loss,
    "one-hot": compute_one_hot_loss,
    "assignment": compute_overwriting_loss,
    "columns": lambda p, x, y: np.mean(np.tanh(p[:, y] * x.T)),
    "masked logsumexp": lambda p, x, y: np.mean(
        logsumexp(x @ p + 900 * np.eye(4)[y], 1, b=1 - np.eye(4)[y])
    ),
    "argmax": lambda p, x, y: np.mean(p[x.argmax(1), y] ** 2),
    "median": lambda p, x, y: np.mean(np.median(x @ p, axis=1) ** 2),
    "interp": lambda p, x, y: np.mean(np.interp(x, np.linspace(-2, 2, 12), p.ravel()) ** 2),
    "bincount": lambda p, x, y: np.mean(np.bincount(y, x @ p[:, 0], 4) ** 2) / len(y),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients(name):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(ROW_COUNT, 3)), rng.integers(4, size=ROW_COUNT)
    assert_gradient_matches(LOSSES[name], rng.normal(size=(3, 4)), data)


def test_masked_logsumexp_in_minimize():
    def f(x):
        return logsumexp(np.array([x[0], -x[0], 1000 + x[0]]), b=[1, 4, 0])

    result = fastgd.minimize(f, [0.0])
    assert result.compiled
    assert result.x[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_index_that_only_exceeds_the_short_last_batch_is_reported(is_chunked):
    def compute_loss(w, partner, x):
        return np.mean((w * x)[partner] ** 2)

    partners, method = np.zeros(803, int), fastgd.MiniBatch(8, 0.01, shuffle=False)
    partners[801] = 5
    data = partners, np.ones(803)
    if is_chunked:
        data = [(part, np.ones(part.size)) for part in np.split(partners, [100, 402])]
    with pytest.raises(ValueError, match=r"row 801: data\[0\] \(partner\) has 5, .* length 3$"):
        fastgd.train(compute_loss, 1.0, data, method=method, max_epochs=1)


def test_an_invalid_index_that_depends_only_on_params_names_no_row():
    def compute_loss(w, x):
        return np.mean(np.arange(3.0)[w.astype(int)] - w * x)

    with pytest.raises(ValueError, match=r"computes from params is out of range .* length 3;"):
        fastgd.train(compute_loss, 0.5, np.ones(16), method=fastgd.MiniBatch(8, 1.0), max_epochs=5)
