"""The public kernels that take one step of a rule."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import kernels, reference
from tests.support import ROOT, run_script

SIZES, SEEDS, RATES = st.integers(0, 20), st.integers(0, 2**32), st.floats(0, 1)
BETAS = st.floats(0, 0.9999)


def make_gradients(seed, size):
    """Return the gradients of six steps, with some exact zeros."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(6, size)) * rng.choice([0, 1e-6, 1, 1e6], (6, size))


@given(SIZES, SEEDS, RATES, BETAS)
def test_momentum_matches_reference(size, seed, rate, beta):
    theta, velocity, expected = np.ones(size), np.zeros(size), np.ones(size)
    rule = reference.make_rule("momentum", beta)
    for gradient in make_gradients(seed, size):
        kernels.momentum_update(theta, gradient, velocity, rate, beta)
        expected -= rate * rule(gradient)[0]
    assert_allclose(theta, expected, rtol=1e-9, atol=1e-12)


@given(SIZES, SEEDS, RATES, BETAS, BETAS, st.floats(1e-12, 1))
def test_adam_matches_reference(size, seed, rate, beta1, beta2, eps):
    (mean, mean_square), theta, expected = np.zeros((2, size)), np.ones(size), np.ones(size)
    rule = reference.make_rule("adam", beta1, beta2, eps)
    for step, gradient in enumerate(make_gradients(seed, size), 1):
        kernels.adam_update(theta, gradient, mean, mean_square, step, rate, beta1, beta2, eps)
        expected -= rate * rule(gradient)[0]
    assert_allclose(theta, expected, rtol=1e-9, atol=1e-10)


OPTAX_COMPARISON_SCRIPT = """
import jax, numpy as np, optax
from fastgd import kernels
jax.config.update("jax_enable_x64", True)
gradients = np.random.default_rng(0).normal(size=(20, 11))
for peer, update, moment_count in [
    (optax.sgd(0.03, 0.9), lambda step, *arrays: kernels.momentum_update(*arrays, 0.03), 1),
    (optax.adam(0.03), lambda step, *arrays: kernels.adam_update(*arrays, step, 0.03), 2),
]:
    actual, expected, moments = np.ones(11), np.ones(11), np.zeros((moment_count, 11))
    state = peer.init(expected)
    for step, gradient in enumerate(gradients, 1):
        update(step, actual, gradient, *moments)
        updates, state = peer.update(gradient, state)
        expected = optax.apply_updates(expected, updates)
    expected_moments = jax.tree.leaves(state)[-moment_count:]
    print(abs(actual - expected).max(), abs(moments - np.array(expected_moments)).max())
"""


@pytest.mark.slow
def test_parameters_and_moments_match_optax():
    # In a subprocess, as JAX's threads would break the tests that fork.
    differences = run_script(ROOT, OPTAX_COMPARISON_SCRIPT)
    assert len(differences) == 4
    assert max(differences) < 1e-12


def run_both_updates(theta, gradient, mean, mean_square):
    kernels.adam_update(theta, gradient, mean, mean_square, step=1, rate=0.1, beta2=0.9)
    kernels.momentum_update(theta, gradient, mean, rate=0.1)


@pytest.mark.slow
def test_strided_float32_arrays_in_njit():
    state = np.random.default_rng(0).random((19, 4), np.float32)
    expected = np.array(state.T, np.float64, order="C")
    run_both_updates(*expected)
    numba.njit(run_both_updates)(*state.T)
    assert_allclose(state.T, expected, atol=1e-6)


@pytest.mark.parametrize("offset", [0, 1, 19, 20, 39])
def test_aliased_gradient_has_its_old_values(offset):
    state = np.linspace(1, 2, 60)
    expected, gradient = state.copy(), state[offset : offset + 20]
    kernels.adam_update(expected[:20], gradient.copy(), *expected.reshape(3, 20)[1:], 2, 0.1)
    kernels.adam_update(state[:20], gradient, *state.reshape(3, 20)[1:], 2, 0.1)
    assert_array_equal(state, expected)


@given(*[st.tuples(st.integers(12, 24), st.sampled_from([-3, -2, -1, 2, 3]))] * 2)
def test_overlap_is_detected_exactly(theta_layout, velocity_layout):
    buffer = np.zeros(40)
    theta, velocity = (buffer[start::step][:4] for start, step in (theta_layout, velocity_layout))
    if np.shares_memory(theta, velocity):
        with pytest.raises(ValueError, match="must not share memory"):
            kernels.momentum_update(theta, np.ones(4), velocity, 0.5, 0.5)
        assert not buffer.any()
    else:
        kernels.momentum_update(theta, np.ones(4), velocity, 0.5, 0.5)
        assert_array_equal([theta, velocity], [[-0.5] * 4, [1.0] * 4])


STATE = np.ones((3, 4))
MOMENTUM = {"theta": STATE[0], "gradient": np.ones(4), "velocity": STATE[1], "rate": 0.1}
ADAM = {"theta": STATE[0], "gradient": np.ones(4), "mean": STATE[1], "mean_square": STATE[2]}
ADAM |= {"step": 1, "rate": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        (MOMENTUM | {"gradient": np.ones(3)}, ValueError, "gradient must be as long"),
        (MOMENTUM | {"velocity": np.ones(5)}, ValueError, "velocity must be as long"),
        (MOMENTUM | {"velocity": np.ones(4, int)}, TypeError, "velocity must be a 1-D float"),
        (MOMENTUM | {"theta": np.broadcast_to(1.0, 4)}, TypeError, "theta is read-only"),
        (MOMENTUM | {"rate": -0.1}, ValueError, "rate must be"),
        (MOMENTUM | {"beta": 1.0}, ValueError, "beta must be"),
        (ADAM | {"theta": STATE}, TypeError, "theta must be a 1-D float"),
        (ADAM | {"mean_square": np.ones(3)}, ValueError, "must be as long"),
        (ADAM | {"mean_square": STATE[1]}, ValueError, "must not share memory"),
        (ADAM | {"mean_square": -np.arange(4.0)}, ValueError, "must not be negative"),
        (ADAM | {"step": 0}, ValueError, "step must be an integer, counted from 1"),
        (ADAM | {"rate": np.nan}, ValueError, "rate must be"),
        (ADAM | {"beta2": np.nan}, ValueError, "beta1 and beta2 must be"),
        (ADAM | {"eps": 0.0}, ValueError, "eps must be positive"),
    ],
)
def test_invalid_arguments_change_nothing(arguments, error, pattern):
    update = kernels.adam_update if "step" in arguments else kernels.momentum_update
    with pytest.raises(error, match=pattern):
        update(**arguments)
    assert_array_equal(STATE, 1.0)
