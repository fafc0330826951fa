"""Functions from many fields compile unchanged, and have NumPy's values and true gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd.compiler.frontend.tracing import Tracing
from tests.fixtures.field_functions import CURVES, LOSSES, OBJECTIVES

pytestmark = pytest.mark.slow

BATCH_SIZE, LEARNING_RATE, STEP = 16, 1e-3, 1e-6
# The cases that do not trace, with the reason that the user is given.
UNTRACED = {
    "epidemic_ode": "needs plain floats",
    "prototype_network": "numpy.unique",
}


def flatten_tree(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, list):
        return np.concatenate([flatten_tree(item) for item in tree])
    return np.ravel(tree).astype(float)


def unflatten_tree(vector, template):
    offset = 0

    def fill_node(node):
        nonlocal offset
        if isinstance(node, dict):
            return {key: fill_node(node[key]) for key in sorted(node)}
        if isinstance(node, list):
            return [fill_node(item) for item in node]
        offset += np.size(node)
        return vector[offset - np.size(node) : offset].reshape(np.shape(node))

    return fill_node(template)


def assert_gradient_matches(gradient, function, point):
    vector = flatten_tree(point)
    expected = np.array(
        [
            function(unflatten_tree(vector + shift, point))
            - function(unflatten_tree(vector - shift, point))
            for shift in STEP * np.eye(vector.size)
        ]
    ) / (2 * STEP)
    assert_allclose(gradient, expected, rtol=0, atol=1e-6 * abs(expected).max())


def make_objective(name):
    """Return a scalar function of one argument, and its initial point."""
    rng = np.random.default_rng(0)
    if name in OBJECTIVES:
        function, x0, args = OBJECTIVES[name](rng)
        return lambda x: function(x, *args), x0
    model, xdata, p0 = CURVES[name](rng)
    ydata = model(xdata, *np.multiply(p0, 1.03))
    return lambda p: np.sum((model(xdata, *p) - ydata) ** 2), np.array(p0, float)


def trace_objective(objective, x0):
    def call_objective(rebind, x):
        return rebind(objective)(unflatten_tree(x, x0))

    return Tracing(call_objective).trace_at(flatten_tree(x0))


def train_one_step(loss, params, batch):
    method = fastgd.MiniBatch(BATCH_SIZE, LEARNING_RATE, "plain")
    return fastgd.train(loss, params, batch, method=method, max_epochs=1, tol=None)


@pytest.mark.parametrize("name", [name for name in OBJECTIVES | CURVES if name not in UNTRACED])
def test_objective_value_and_gradient(name):
    objective, x0 = make_objective(name)
    assert trace_objective(objective, x0).get_value() == pytest.approx(objective(x0), rel=1e-9)
    assert_gradient_matches(flatten_tree(fastgd.gradient(objective, x0)), objective, x0)


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in UNTRACED])
def test_loss_value_and_gradient(name):
    loss, params, arrays = LOSSES[name](np.random.default_rng(0))
    batch = tuple(array[:BATCH_SIZE] for array in arrays)
    result = train_one_step(loss, params, batch)
    assert result.history.loss[-1] == pytest.approx(loss(params, *batch), rel=1e-9)
    gradient = (flatten_tree(params) - flatten_tree(result.x)) / LEARNING_RATE
    assert_gradient_matches(gradient, lambda p: loss(p, *batch), params)


@pytest.mark.parametrize(("name", "reason"), UNTRACED.items())
def test_untraced_function_reports_reason(name, reason):
    if name in LOSSES:
        with pytest.raises(TypeError, match=reason):
            train_one_step(*LOSSES[name](np.random.default_rng(0)))
    else:
        with pytest.warns(fastgd.ConvergenceWarning):
            result = fastgd.minimize(*make_objective(name), max_steps=1)
        assert not result.compiled
        assert reason in result.message
