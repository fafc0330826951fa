"""Small networks train as under JAX, with the same bits on any thread count and after resuming."""

import pickle
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastgd import MiniBatch, costs, train
from fastgd.compiler.programs.step import compile_step
from tests.fixtures import networks

jax.config.update("jax_enable_x64", True)
pytestmark = pytest.mark.slow

ROW_COUNT, BATCH_SIZE, RATE = 32, 16, 0.1
IMAGES = networks.make_images(ROW_COUNT, 10, 3)
SEQUENCES = networks.make_sequences(ROW_COUNT, 3, 5, 3)
CNN_PARAMS = networks.init_cnn(10, (3, 5), 3, (7,), 3)
# name: (loss, parameters, data)
NETWORKS = {
    **{
        convolve.__name__: (
            partial(networks.compute_cnn_loss, convolve=convolve),
            CNN_PARAMS,
            IMAGES,
        )
        for convolve in (
            networks.convolve_by_einsum,
            networks.convolve_by_im2col,
            networks.convolve_by_offsets,
        )
    },
    "gru": (networks.compute_gru_loss, networks.init_gru(5, 6, 3), SEQUENCES),
    "lstm": (networks.compute_lstm_loss, networks.init_lstm(5, 6, 3), SEQUENCES),
    "transformer": (
        networks.compute_transformer_loss,
        networks.init_transformer(3, 5, 8, 13, 3),
        SEQUENCES,
    ),
    "row_loop": (
        networks.compute_row_loop_loss,
        networks.init_row_loop(5, 6, 3),
        networks.make_vectors(ROW_COUNT, 5, 3),
    ),
}


@pytest.fixture(autouse=True)
def force_partitions():
    compile_step.cache_clear()  # The thresholds are not part of its key in memory.
    with mock.patch.object(costs, "PARALLEL_PROGRAM_WORK", 0):
        yield
    compile_step.cache_clear()


def flatten_params(params):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])


@pytest.mark.parametrize("name", NETWORKS)
def test_steps_match_jax(name):
    loss, params, (x, y) = NETWORKS[name]
    method = MiniBatch(BATCH_SIZE, RATE, shuffle=False)
    result = train(loss, params, (x, y), method=method, max_epochs=1, tol=None)
    options = {"convolve": networks.convolve_by_offsets} if params is CNN_PARAMS else {}
    compute_gradient = jax.jit(jax.grad(partial(loss, np=jnp, **options)))
    for rows in np.arange(ROW_COUNT).reshape(-1, BATCH_SIZE):
        gradient = compute_gradient(params, x[rows], y[rows])
        params = jax.tree.map(lambda p, g: p - RATE * np.asarray(g), params, gradient)
    assert_allclose(flatten_params(result.x), flatten_params(params), 1e-10, 1e-13)


@pytest.mark.parametrize("name", ["convolve_by_einsum", "gru", "transformer"])
def test_threads_and_resuming_keep_the_bits(name):
    loss, params, data = NETWORKS[name]
    params = jax.tree.map(np.float32, params)
    run_training = partial(train, loss, data=data, method=MiniBatch(16, 0.01, "adam"), tol=None)
    results = [run_training(params, max_epochs=4, threads=count) for count in (1, 2, 3)]
    interrupted = pickle.loads(pickle.dumps(run_training(params, max_epochs=1)))
    results.append(run_training(interrupted, max_epochs=3))
    assert len({flatten_params(result.x).tobytes() for result in results}) == 1
    assert results[0].history.loss[-1] < results[0].history.loss[0]
