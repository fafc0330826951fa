"""The workloads of `bench_train` in JAX, with one compiled scan per epoch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from scripts.benchmarks.peer_process import Runner
from scripts.benchmarks.train_workloads import HEAD_COUNT
from tests.fixtures import models, networks

OPTIMISERS = {"adam": optax.adam, "momentum": partial(optax.sgd, momentum=0.9), "plain": optax.sgd}
SCATTER_OPTIONS = {"mode": "promise_in_bounds", "unique_indices": True}
RATINGS_L2_PENALTY = 0.02  # As in `models.ratings`.


def apply_mlp(layers, x):
    for W, b in layers[:-1]:
        x = jax.nn.relu(x @ W + b)
    return x @ layers[-1][0] + layers[-1][1]


def convolve_by_lax(x, kernel):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_by_im2col(x, kernel):
    """Convolve by one product. Inside a scan, XLA's convolution gradients can be much slower."""
    size = len(kernel)
    x = jnp.concatenate([x[:, :, j : x.shape[2] - size + 1 + j] for j in range(size)], axis=-1)
    x = jnp.concatenate([x[:, i : x.shape[1] - size + 1 + i] for i in range(size)], axis=-1)
    return x @ kernel.reshape(-1, kernel.shape[-1])


def pool_by_reduce_window(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def apply_cnn(params, x, convolve, pool):
    for kernel, bias in params["convolutions"]:
        x = jax.nn.relu(pool(convolve(x, kernel) + bias))
    return apply_mlp(params["dense"], x.reshape(len(x), -1))


def apply_gru_cell(params, state, from_input):
    (h,) = state
    input_r, input_z, input_n = jnp.split(from_input, 3, axis=1)
    hidden_r, hidden_z, hidden_n = jnp.split(h @ params["W_hidden"] + params["b_hidden"], 3, axis=1)
    candidate = jnp.tanh(input_n + jax.nn.sigmoid(input_r + hidden_r) * hidden_n)
    return (candidate + jax.nn.sigmoid(input_z + hidden_z) * (h - candidate),)


def apply_lstm_cell(params, state, from_input):
    h, c = state
    i, f, g, o = jnp.split(from_input + h @ params["W_hidden"], 4, axis=1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def apply_recurrent(params, x, apply_cell, state_count, hoist_projection):
    """Scan over time. `hoist_projection` multiplies all the inputs before the scan."""

    def project(inputs):
        return inputs @ params["W_input"] + params["b_input"]

    def advance_state(state, inputs):
        return apply_cell(params, state, inputs if hoist_projection else project(inputs)), None

    state = (jnp.zeros((len(x), len(params["W_hidden"]))),) * state_count
    x = x.swapaxes(0, 1)
    state, _ = lax.scan(advance_state, state, project(x) if hoist_projection else x)
    return state[0] @ params["W_output"] + params["b_output"]


def attend_by_matmul(query, key, value):
    query, key, value = (array.swapaxes(1, 2) for array in (query, key, value))
    weights = jax.nn.softmax(query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5)
    return (weights @ value).swapaxes(1, 2)


def apply_transformer(params, x, attend):
    x = x @ params["W_embedding"] + params["position"]
    head_shape = *x.shape[:2], HEAD_COUNT, -1
    # Two-dimensional products have faster gradients.
    tokens = x.reshape(-1, x.shape[-1])
    normalized = networks.normalize_layer(tokens, *params["attention_norm"], jnp)
    heads = [(normalized @ params[w]).reshape(head_shape) for w in ("W_query", "W_key", "W_value")]
    tokens += attend(*heads).reshape(tokens.shape) @ params["W_projection"]
    normalized = networks.normalize_layer(tokens, *params["mlp_norm"], jnp)
    hidden = jax.nn.gelu(normalized @ params["W_up"] + params["b_up"])
    tokens += hidden @ params["W_down"] + params["b_down"]
    return tokens.reshape(x.shape).mean(axis=1) @ params["W_output"] + params["b_output"]


def make_recurrent_variants(apply_cell, state_count):
    apply = partial(apply_recurrent, apply_cell=apply_cell, state_count=state_count)
    return {
        "hoisted projection": partial(apply, hoist_projection=True),
        "projection in scan": partial(apply, hoist_projection=False),
    }


VARIANTS = {
    "cnn": {
        "conv, reduce_window": partial(
            apply_cnn, convolve=convolve_by_lax, pool=pool_by_reduce_window
        ),
        "conv, reshape": partial(
            apply_cnn, convolve=convolve_by_lax, pool=networks.pool_by_reshape
        ),
        "im2col, reshape": partial(
            apply_cnn, convolve=convolve_by_im2col, pool=networks.pool_by_reshape
        ),
    },
    "gru": make_recurrent_variants(apply_gru_cell, 1),
    "lstm": make_recurrent_variants(apply_lstm_cell, 2),
    "transformer": {
        "matmul": partial(apply_transformer, attend=attend_by_matmul),
        "dot_product_attention": partial(apply_transformer, attend=jax.nn.dot_product_attention),
    },
}


def compile_epochs(apply_update, initial_state, data, orders, gather_per_step):
    """Return a function of the epoch count that returns the final state."""
    initial_state, data, orders = jax.device_put((initial_state, data, orders))

    def run_epoch(state, data, order):
        def gather_rows(row_indices):
            return [array.at[row_indices].get(mode="promise_in_bounds") for array in data]

        def run_step(state, inputs):
            return apply_update(state, *(gather_rows(inputs) if gather_per_step else inputs)), None

        return lax.scan(run_step, state, order if gather_per_step else gather_rows(order))[0]

    run_compiled_epoch = (
        jax.jit(run_epoch, donate_argnums=0).lower(initial_state, data, orders[0]).compile()
    )
    copy_state = jax.jit(partial(jax.tree.map, jnp.copy)).lower(initial_state).compile()

    def run_epochs(epochs):
        state = copy_state(initial_state)
        for order in orders[:epochs]:
            state = run_compiled_epoch(state, data, order)
        return jax.block_until_ready(state)

    return run_epochs


def build_network_runner(workload, orders, apply_model, gather_per_step=True):
    optimiser = OPTIMISERS[workload.rule](workload.learning_rate)

    def compute_loss(params, x, y):
        output = apply_model(params, x)
        if output.shape[1] == 1:
            return optax.l2_loss(output[:, 0], y).mean()
        return optax.softmax_cross_entropy_with_integer_labels(output, y).mean()

    def apply_update(state, *batch):
        params, optimiser_state = state
        gradient = jax.grad(compute_loss)(params, *batch)
        updates, optimiser_state = optimiser.update(gradient, optimiser_state)
        return optax.apply_updates(params, updates), optimiser_state

    state = workload.params, optimiser.init(workload.params)
    return Runner(
        compile_epochs(apply_update, state, workload.data, orders, gather_per_step),
        lambda state: workload.compute_loss(jax.device_get(state[0])),
    )


def build_factorisation_runners(workload, orders):
    """Keep all parameters in one table. With several, XLA copies them at every step."""
    params, (user, item, rating) = workload.params, workload.data
    user_count = len(params["U"])
    table = np.block(
        [[params["U"], params["of_user"][:, None]], [params["V"], params["of_item"][:, None]]]
    )

    def split_table(table, user_count):
        users, items = table[:user_count], table[user_count:]
        return {
            "U": users[:, :-1],
            "of_user": users[:, -1],
            "V": items[:, :-1],
            "of_item": items[:, -1],
        }

    def compute_loss(rows, rating):
        return models.ratings(split_table(rows, 1), slice(None), slice(None), rating, jnp)

    def update_by_autodiff(table, index_pairs, rating):
        selection = table.at[index_pairs[0]]
        gradient = jax.grad(compute_loss)(selection.get(mode="promise_in_bounds"), rating)
        return selection.add(-workload.learning_rate * gradient, **SCATTER_OPTIONS)

    def update_by_formula(table, index_pairs, rating):
        user_row, item_row = table[index_pairs[0, 0]], table[index_pairs[0, 1]]
        error = user_row[:-1] @ item_row[:-1] + user_row[-1] + item_row[-1] - rating[0]
        rows = jnp.stack([user_row, item_row])
        gradient = error * rows[::-1].at[:, -1].set(1) + RATINGS_L2_PENALTY * rows
        rows -= workload.learning_rate * gradient
        return table.at[index_pairs[0]].set(rows, **SCATTER_OPTIONS)

    data = np.column_stack([user, item + user_count]), rating
    return {
        name: Runner(
            compile_epochs(apply_update, table, data, orders, gather_per_step=False),
            lambda table: workload.compute_loss(split_table(np.asarray(table), user_count)),
        )
        for name, apply_update in [("autodiff", update_by_autodiff), ("formula", update_by_formula)]
    }


def build_runners(workload, orders):
    if workload.architecture == "factorisation":
        return build_factorisation_runners(workload, orders)
    build_runner = partial(build_network_runner, workload, orders)
    if workload.architecture == "mlp":
        return {
            "gather per step": build_runner(apply_mlp),
            "gather per epoch": build_runner(apply_mlp, gather_per_step=False),
        }
    return {name: build_runner(apply) for name, apply in VARIANTS[workload.architecture].items()}
