"""The interpreter's second derivatives of every operation, against those of the graph."""

from functools import partial

import numpy as np
import pytest

from fastgd.compiler.frontend.tracer import apply_elementwise
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.kernels.model.operations import OPERATIONS
from tests.compiler.pointwise import evaluate_pointwise

# Their derivatives in a shape parameter are differences, which amplify rounding error.
DIFFERENCED_OPERATIONS = {"gammainc", "gammaincc", "betainc", "stdtr"}


@pytest.mark.parametrize("name", OPERATIONS)
def test_second_derivatives_match_the_graph(name):
    x = np.array([0.7, 0.4, 0.15][: OPERATIONS[name].arity])
    apply_operation = partial(apply_elementwise, name)
    if name == "polygamma":
        x, apply_operation = x[:1], partial(apply_operation, 2.0)
    elif name == "arccosh":
        x += 1
    value = Tracing(lambda _, x: apply_operation(*x)).trace_at(x)
    interpreter = value.tape.interpreter.finalize_tape(value.tape)
    actual = interpreter.multiply_hessian(value.address, x, np.eye(x.size))
    expected = evaluate_pointwise(apply_operation, x[:, None]).second[..., 0]
    tolerance = 1e-8 if name in DIFFERENCED_OPERATIONS else 1e-12
    np.testing.assert_allclose(actual, expected, rtol=tolerance, equal_nan=False)
