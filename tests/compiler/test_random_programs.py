"""Compiled random programs have NumPy's values, and JAX's first and second derivatives."""

import ctypes
import inspect
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import note
from numpy.testing import assert_allclose

from fastgd import MiniBatch, Momentum, reference, train
from fastgd.compiler.frontend.importer import import_trace
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT64, Graph
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.passes.differentiate import compute_gradient
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.simplify import simplify_graph
from fastgd.compiler.programs.function import compile_descent
from fastgd.kernels.model.update import THETA
from fastgd.runtime.memory import pad_to_lanes
from tests.compiler.random_programs import (
    NUMPY_NAMES,
    define_loss,
    generate_program,
    generate_stencil,
)
from tests.compiler.support import compile_graph, given_seeds, randomize_thresholds
from tests.compiler.tracing_support import TracedGraph, trace_graph

jax.config.update("jax_enable_x64", True)
JAX_NAMES = NUMPY_NAMES | {
    "np": jnp,
    "assign": lambda array, key, values: array.at[key].set(
        jnp.reshape(values, jnp.shape(values)[max(jnp.ndim(values) - array[key].ndim, 0) :])
    ),
    "add_at": lambda array, index, values: array.at[index].add(values),
}


def trace_as_function(loss, x, labels):
    result = Tracing(lambda rebind, x: rebind(loss)(x, labels)).trace_at(x)
    variable = read_argument(Graph(), Argument("0", 0, x.size, FLOAT64))
    output = import_trace(result.tape.get_trace(result.address), variable.graph, lambda _: variable)
    return TracedGraph(output, [variable], result.tape.get_constants())


def differentiate_twice(traced):
    """Return the value, the gradient, and the Hessian times the region "direction"."""
    value, x = run_passes([traced.output, traced.inputs[0]], simplify_graph)
    gradient = compute_gradient(value, x)
    direction = read_argument(x.graph, Argument("direction", 0, x.size, FLOAT64))
    return [value, gradient, compute_gradient(gradient, x, direction)]


@pytest.mark.parametrize("trace_loss", [trace_as_function, trace_graph])
@given_seeds(60)
def test_graph_matches_numpy_and_finite_differences(trace_loss, seed):
    source, x, labels = generate_program(seed)
    note(source)
    loss, direction = define_loss(source, NUMPY_NAMES), np.sin(np.arange(x.size))
    traced, regions = trace_loss(loss, x, labels), {"0": x, "1": labels}
    outputs = differentiate_twice(traced)[:2]
    value, gradient = evaluate_graph(outputs, regions, traced.constants)
    assert_allclose(value, loss(x, labels), 1e-10, 1e-10)
    step = 1e-8
    difference = loss(x + step * direction, labels) - loss(x - step * direction, labels)
    assert_allclose(gradient @ direction, difference / (2 * step), 1e-4, 1e-4)


@pytest.mark.slow
@given_seeds(8)
def test_machine_code_matches_jax(seed):
    source, x, labels = generate_program(seed)
    note(source)
    regions = {"0": x, "1": labels, "direction": np.sin(np.arange(x.size))}

    def compute_derivatives(x, labels, direction):
        function = jax.value_and_grad(partial(define_loss(source, JAX_NAMES), labels=labels))
        (value, gradient), (_, product) = jax.jvp(function, [x], [direction])
        return value, gradient, product

    options = {"xla_backend_optimization_level": 0}
    expected_values = jax.jit(compute_derivatives, compiler_options=options)(*regions.values())
    for trace_loss, partition_count in (trace_as_function, 1), (trace_graph, 1 + seed % 2):
        traced = trace_loss(define_loss(source, NUMPY_NAMES), x, labels)
        with randomize_thresholds(random.Random(seed), partition_count):
            run_program = compile_graph(differentiate_twice(traced), [*regions], partition_count)
        values = run_program(regions, traced.constants)
        for actual, expected in zip(values, expected_values, strict=True):
            assert_allclose(actual, expected, 1e-8, 1e-9 * (1 + np.abs(expected).max()))


@pytest.mark.slow
@given_seeds(8)
def test_training_step_follows_the_gradient(seed):
    source, x, labels = generate_program(seed)
    note(source)
    rng, generated_loss = random.Random(seed), define_loss(source, NUMPY_NAMES)

    def loss(x, labels):  # A program may overwrite all that it reads of x, which `train` refuses.
        return generated_loss(x, labels) + x[0]

    x = x.astype(rng.choice(["f4", "f8"]))
    traced, regions = (
        trace_graph(loss, x.astype(float), labels),
        {"0": x.astype(float), "1": labels},
    )
    _, gradient = evaluate_graph(differentiate_twice(traced)[:2], regions, traced.constants)
    rate = 0.01 / (1 + np.abs(gradient).max())
    method = MiniBatch(len(labels), rate, rng.choice(["plain", "momentum"]), shuffle=False)
    with randomize_thresholds(rng, rng.choice([1, 2])):
        result = train(loss, x, (labels,), method=method, max_epochs=1, tol=None)
    assert_allclose(result.x, x - rate * gradient, 0, 100 * np.finfo(x.dtype).eps)


@pytest.mark.slow
@given_seeds(20)
def test_descent_in_registers_follows_the_gradient(seed):
    source, x = generate_stencil(seed)
    note(source)
    loss, rates, lane_count = define_loss(source, NUMPY_NAMES), np.full(3, 0.01), 1 + seed % 2
    result = Tracing(lambda rebind, x: rebind(loss)(x)).trace_at(x)
    trace = result.tape.get_trace(result.address)
    program = inspect.unwrap(compile_descent)(trace, x.size, lane_count, Momentum(), False)
    points = np.outer(x, [1, 0.5][:lane_count])
    slots = np.zeros((3, pad_to_lanes(points.size)))
    slots[THETA, : points.size] = points.ravel()
    constants = program.pack_constants(result.tape.get_constants())
    function_type = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
    function_type(program.executable.entry_point.address)(
        slots.ctypes.data, None, constants.ctypes.data, rates.ctypes.data, 1, 0, rates.size
    )
    apply_rule = reference.make_rule("momentum")
    for rate in rates:
        gradients = [reference.numerical_gradient(loss, point) for point in points.T]
        points = points - rate * apply_rule(np.transpose(gradients))[0]
    assert_allclose(slots[THETA, : points.size], points.ravel(), 1e-7, 1e-7)
