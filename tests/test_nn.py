"""`fastgd.nn` against JAX and SciPy: on arrays, and traced by `train` and `gradient`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import fastgd
from fastgd import nn


def convolve_in_jax(x, kernel, stride=1, padding="valid"):
    strides = np.broadcast_to(stride, 2).tolist()
    if not isinstance(padding, str):
        padding = [(width, width) for width in np.broadcast_to(padding, 2).tolist()]
    return jax.lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def pool_in_jax(x, size):
    window = (1, *np.broadcast_to(size, 2).tolist(), 1)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "valid")


def normalize_in_jax(x):
    return jax.nn.standardize(x, epsilon=1e-5)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


IMAGES, KERNEL = draw_normal(3, 7, 8, 2), draw_normal(3, 2, 2, 4, seed=1)
LABELS = np.arange(3 * 7 * 8).reshape(3, 7, 8) % 2
# Each entry holds the function, its JAX equivalent, and the arguments after the input.
CASES = {
    "relu": (nn.relu, jax.nn.relu),
    "gelu": (nn.gelu, jax.nn.gelu),
    "exact_gelu": (lambda x: nn.gelu(x, approximate=False), lambda x: jax.nn.gelu(x, False)),
    "layer_norm": (nn.layer_norm, normalize_in_jax),
    "max_pool2d": (nn.max_pool2d, pool_in_jax, 2),
    "max_pool2d_pair": (nn.max_pool2d, pool_in_jax, (3, 1)),
    "conv2d": (nn.conv2d, convolve_in_jax, KERNEL),
    "conv2d_same": (nn.conv2d, convolve_in_jax, KERNEL, 1, "same"),
    "conv2d_strided_same": (nn.conv2d, convolve_in_jax, KERNEL, (2, 3), "same"),
    "conv2d_strided_padded": (nn.conv2d, convolve_in_jax, KERNEL, 2, (1, 2)),
    "cross_entropy": (
        nn.cross_entropy,
        lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z, y).mean(),
        LABELS,
    ),
    "binary_cross_entropy": (
        nn.binary_cross_entropy,
        lambda z, y: optax.sigmoid_binary_cross_entropy(z, y).mean(),
        np.random.default_rng(2).random(IMAGES.shape),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_jax(name):
    function, reference, *args = CASES[name]
    np.testing.assert_allclose(function(IMAGES, *args), reference(IMAGES, *args), atol=1e-12)
    np.testing.assert_allclose(
        fastgd.gradient(lambda x: np.sum(np.sin(function(x, *args))), IMAGES),
        jax.grad(lambda x: jnp.sum(jnp.sin(reference(x, *args))))(IMAGES),
        atol=1e-12,
    )


@pytest.mark.parametrize("name", CASES)
def test_float32_is_preserved(name):
    function, _, *args = CASES[name]
    args = [arg.astype("f4") if arg is KERNEL else arg for arg in args]
    assert function(IMAGES.astype("f4"), *args).dtype == np.float32


@pytest.mark.slow
def test_training_step_matches_jax():
    def compute_loss(p, x, label, y):
        x = fastgd.nn.max_pool2d(fastgd.nn.relu(nn.conv2d(x, p["K"], (1, 2), "same")), 2)
        logits = nn.gelu(nn.layer_norm(x.reshape(len(x), -1))) @ p["W"]
        return nn.cross_entropy(logits, label) + nn.binary_cross_entropy(logits[:, 0], y)

    def compute_reference(p, x, label, y):
        x = pool_in_jax(jax.nn.relu(convolve_in_jax(x, p["K"], (1, 2), "same")), 2)
        logits = jax.nn.gelu(normalize_in_jax(x.reshape(len(x), -1))) @ p["W"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, label)
        return jnp.mean(losses + optax.sigmoid_binary_cross_entropy(logits[:, 0], y))

    params = {"K": KERNEL, "W": draw_normal(24, 5) / 5}
    data = IMAGES, np.array([4, 0, 2], np.uint8), np.array([True, False, True])
    method = fastgd.MiniBatch(3, 0.01, "plain")
    result = fastgd.train(compute_loss, params, data, method=method, max_epochs=1, tol=None)
    for name, gradient in jax.grad(compute_reference)(params, *data).items():
        np.testing.assert_allclose(result.x[name], params[name] - 0.01 * gradient, atol=1e-12)


def test_extreme_inputs_do_not_overflow_or_cancel():
    logits = np.array([[1e30, -1e30, -np.inf], [50.0, 0.0, -np.inf]], np.float32)
    assert nn.cross_entropy(logits, [0, 1]) == 25
    assert nn.binary_cross_entropy([40.0], [1]) == pytest.approx(np.exp(-40), rel=1e-12, abs=0)
    assert nn.binary_cross_entropy(np.float32([1e30, -1e30]), [0, 0]) == np.float32(5e29)
    np.testing.assert_array_equal(nn.gelu(np.float32([-1e30, 1e30])), np.float32([0, 1e30]))
    np.testing.assert_allclose(nn.layer_norm([[1e9, 1e9 + 2], [5, 5]]), [[-1, 1], [0, 0]], 1e-5)


def test_lists_and_series_are_accepted():
    assert nn.cross_entropy([[0, 0]], pd.Series([True])) == pytest.approx(np.log(2))
    gradient = fastgd.gradient(lambda w: nn.cross_entropy([w[0], w[1]], 1), np.zeros(2))
    np.testing.assert_allclose(gradient, [0.5, -0.5])


def test_dropout_preserves_the_mean():
    x, rng = np.ones((200, 100), np.float32), np.random.default_rng(0)
    dropped = nn.dropout(x, 0.2, rng)
    assert dropped.dtype == np.float32
    assert np.unique(dropped).tolist() == [0, 1.25]
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_inactive_dropout_draws_nothing():
    rng = np.random.default_rng(0)
    np.testing.assert_array_equal(nn.dropout(IMAGES, 0.2, rng, training=False), IMAGES)
    np.testing.assert_array_equal(nn.dropout(IMAGES, 0, rng), IMAGES)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("function", "args", "error_type", "message"),
    [
        (nn.relu, (["a"],), TypeError, "x must be an array of real numbers"),
        (nn.dropout, (IMAGES, 1, np.random), ValueError, r"rate must be in \[0, 1\), not 1"),
        (nn.dropout, (IMAGES, 0.5, 42), TypeError, "rng must be a generator.*not 42"),
        (nn.conv2d, (IMAGES[0], KERNEL), ValueError, r"x must have shape.*\(7, 8, 2\)"),
        (nn.conv2d, (IMAGES, KERNEL[:, :, :1]), ValueError, r"kernel must have.*width, 2, "),
        (nn.conv2d, (IMAGES[:, :2], KERNEL), ValueError, r"kernel of size \(3, 2\) exceeds"),
        (nn.conv2d, (IMAGES, KERNEL, 0), ValueError, "stride must be at least 1"),
        (nn.conv2d, (IMAGES, KERNEL, (1, 1, 1)), ValueError, "stride must be an integer or a pair"),
        (nn.conv2d, (IMAGES, KERNEL, 1, "full"), ValueError, "padding must be one of"),
        (nn.conv2d, (IMAGES, KERNEL, 1, -1), ValueError, "padding must be at least 0"),
        (nn.max_pool2d, (IMAGES, 8), ValueError, "size=8 exceeds"),
        (nn.layer_norm, (1.0,), ValueError, "x must have at least one axis"),
        (nn.cross_entropy, (np.eye(2), [[0], [1]]), ValueError, r"labels has shape \(2, 1\)"),
        (nn.cross_entropy, (np.eye(2), [0.0, 1.0]), TypeError, "labels must hold integer"),
        (nn.cross_entropy, (np.eye(2), [-1, 1]), ValueError, r"\[0, 1\], but holds -1"),
        (nn.binary_cross_entropy, ([[0], [1]], [0, 1]), ValueError, r"y has shape \(2,\)"),
        (nn.binary_cross_entropy, ([0, 1], [-1, 1]), ValueError, r"\[0, 1\], but holds -1"),
    ],
)
def test_invalid_argument_is_named(function, args, error_type, message):
    with pytest.raises(error_type, match=message):
        function(*args)


@pytest.mark.parametrize("label", [-1, 3])
def test_train_rejects_one_invalid_label(label):
    labels = np.arange(6400) % 3
    labels[4321] = label
    with pytest.raises(ValueError, match=f"row 4321: .* has {label},"):
        fastgd.train(
            lambda W, x, y: nn.cross_entropy(x @ W, y),
            np.zeros((2, 3)),
            (draw_normal(6400, 2), labels),
            method=fastgd.MiniBatch(32, 0.1),
        )


def test_losses_accept_a_selection_by_a_mask():
    rng = np.random.default_rng(0)
    x, start = rng.normal(size=(20, 4)), rng.normal(size=(4, 3))
    labels = np.where(rng.random(20) < 0.3, -100, rng.integers(3, size=20))
    targets = np.where(rng.random((20, 3)) < 0.3, np.nan, rng.integers(2, size=(20, 3)))

    def compute_loss(weights, x, labels, targets):
        logits, is_labelled, is_known = x @ weights, labels >= 0, ~np.isnan(targets)
        multiclass_loss = nn.cross_entropy(logits[is_labelled], labels[is_labelled])
        return multiclass_loss + nn.binary_cross_entropy(logits[is_known], targets[is_known])

    data, method = (x, labels, targets), fastgd.MiniBatch(20, 1.0)
    result = fastgd.train(compute_loss, start, data, method=method, max_epochs=1, tol=None)
    gradient = [
        (compute_loss(start + shift, *data) - compute_loss(start - shift, *data)) / 2e-6
        for shift in 1e-6 * np.eye(12).reshape(12, 4, 3)
    ]
    np.testing.assert_allclose((start - result.x).ravel(), gradient, atol=1e-8)


def test_one_binary_label_out_of_range_is_refused_before_training():
    y = np.r_[np.zeros(41), 7, np.ones(278)]
    with pytest.raises(ValueError, match="loss is NaN at the start"):
        fastgd.train(lambda w, x, y: nn.binary_cross_entropy(w * x, y), 0.0, (np.ones(320), y))
