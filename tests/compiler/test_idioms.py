"""Numbers that are compiled in, and the formulas that they let the compiler recognise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import fastgd
from fastgd.compiler.ir.elementwise import apply_operation
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT64, Graph, TensorType, list_ancestors
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import make_constant, make_view
from fastgd.compiler.passes.idioms import fix_numbers, replace_idioms
from fastgd.compiler.programs.step_spec import find_fixed_numbers

Z = np.array([-np.inf, -800, -30, -0.5, 0, 2, 40, 800, np.inf, np.nan])


@pytest.mark.parametrize("is_negated", [True, False])
@pytest.mark.parametrize("numbers", [(1.0, 1.0), (2.0, 1.0), (1.0, 0.0)])
def test_only_the_logistic_function_is_replaced(numbers, is_negated):
    graph, numbers = Graph(), np.array(numbers)
    z = read_argument(graph, Argument("z", 0, Z.size, FLOAT64))
    constant = make_constant(graph, 0, TensorType((2,), FLOAT64))
    numerator, addend = (make_view(constant, Layout.make_broadcast(Z.shape, k)) for k in (0, 1))
    exponential = apply_operation("exp", apply_operation("negative", z) if is_negated else z)
    original = [apply_operation("divide", numerator, apply_operation("add", exponential, addend))]
    replaced = replace_idioms(fix_numbers(original, dict(find_fixed_numbers(numbers))))
    assert any(node.op == "expit" for node in list_ancestors(replaced)) == all(numbers == 1)
    actual, expected = (evaluate_graph(x, {"z": Z}, [numbers]) for x in (replaced, original))
    assert_allclose(actual, expected, rtol=1e-15)


def test_negative_zero_is_not_fixed():
    assert find_fixed_numbers(np.array([-0.0, 0.5, 0.0, 1.0])) == ((2, 0.0), (3, 1.0))


def test_a_step_through_the_logistic_function():
    x, w = np.linspace(-900, 5, 8), 1.0

    def compute_loss(w, x):
        return np.mean(1 / (1 + np.exp(-w * x)))

    result = fastgd.train(
        compute_loss, w, x, method=fastgd.MiniBatch(8, 0.1), max_epochs=1, tol=None
    )
    assert_allclose(result.x, w - 0.1 * np.mean(x * expit(x) * expit(-x)), rtol=1e-14)
