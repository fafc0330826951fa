"""The JAX peer of `bench_numba`, in float64."""

from functools import partial

import jax
import numpy as np

from scripts.benchmarks.function_jax import bind_to_jax
from scripts.benchmarks.peer_process import Runner


def build_leapfrog_runners(f, position, momentum, args, step_size):
    """Compile the loop with the data as constants, and as arguments. A run takes the step count."""
    gradient = jax.grad(bind_to_jax(f))

    def integrate(args, position, momentum, step_count):
        def take_step(_, state):
            position, momentum = state
            momentum = momentum - step_size * gradient(position, *args)
            return position + step_size * momentum, momentum

        return jax.lax.fori_loop(0, step_count, take_step, (position, momentum))[0]

    def make_runner(loop):
        return Runner(lambda count: loop(position, momentum, count).block_until_ready(), np.asarray)

    args = jax.device_put(args)
    return {
        "constants": make_runner(jax.jit(partial(integrate, args), static_argnums=2)),
        "arguments": make_runner(partial(jax.jit(integrate, static_argnums=3), args)),
    }
