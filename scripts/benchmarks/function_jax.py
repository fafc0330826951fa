"""The JAX peers of `bench_functions`, in float64."""

import inspect
from functools import partial

import jax
import numpy as np
from scipy import optimize

from scripts.benchmarks.peer_process import Runner

jax.config.update("jax_enable_x64", True)


def bind_to_jax(f):
    """Return `f` with its `np` and `logsumexp` parameters bound to JAX's."""
    replacements = {"np": jax.numpy, "logsumexp": jax.nn.logsumexp}
    names = replacements.keys() & inspect.signature(f).parameters.keys()
    return partial(f, **{name: replacements[name] for name in names})


def make_value_and_gradient(f, args=()):
    """Return a compiled value and gradient for SciPy. It costs about as much as `f` in NumPy."""
    value_and_gradient, args = jax.jit(jax.value_and_grad(bind_to_jax(f))), jax.device_put(args)

    def evaluate(x):
        value, gradient = value_and_gradient(x, *args)
        return float(value), np.asarray(gradient)

    return evaluate


def build_fixed_rate_runners(f, points, args, learning_rate, step_count):
    """Compile a descent from one point or a matrix of them. Unlike fastgd, it keeps no history."""
    gradient = jax.grad(bind_to_jax(f))

    def descend(x):
        return jax.lax.fori_loop(
            0, step_count, lambda _, x: x - learning_rate * gradient(x, *args), x
        )

    run_loop = jax.jit(descend if points.ndim == 1 else jax.vmap(descend)).lower(points).compile()
    return {"fori_loop": Runner(lambda: run_loop(points).block_until_ready(), np.asarray)}


def build_lbfgs_runners(f, start, args, relative_gap):
    """Give L-BFGS-B exactly the iterations that bring it within `relative_gap` of the minimum."""

    def run_lbfgs(max_iterations, callback=None):
        options = {"maxiter": max_iterations, "ftol": 1e-14, "gtol": 0}
        return optimize.minimize(
            evaluate, start, jac=True, method="L-BFGS-B", callback=callback, options=options
        )

    evaluate, values = make_value_and_gradient(f, args), []
    minimum = run_lbfgs(
        1000, lambda intermediate_result: values.append(intermediate_result.fun)
    ).fun
    iteration_count = 1 + np.argmax(np.array(values) <= minimum + relative_gap * abs(minimum))
    return {"L-BFGS-B": Runner(partial(run_lbfgs, iteration_count), lambda result: result.fun)}
