"""Tracing a function on a batch tape, and evaluating its IR in NumPy."""

from typing import NamedTuple

import numpy as np

from fastgd.compiler.frontend.importer import import_trace
from fastgd.compiler.frontend.tape import BatchTape
from fastgd.compiler.frontend.tracer import make_input
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import Graph, Node, list_ancestors
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import make_view
from fastgd.compiler.ir.verifier import verify_graph


class TracedGraph(NamedTuple):
    output: Node
    inputs: list[Node]
    constants: list[np.ndarray]

    def evaluate(self, *arrays, output=None):
        regions = {str(k): np.ascontiguousarray(array) for k, array in enumerate(arrays)}
        return evaluate_graph([output or self.output], regions, self.constants)[0]

    def find_nodes(self, op):
        return [node for node in list_ancestors([self.output]) if node.op == op]


def trace_graph(function, *arrays):
    """Return the IR of `function`, for arguments with the shapes and dtypes of `arrays`."""

    def make_inputs():
        tape = BatchTape()
        return tape, [make_input(tape, k, x.shape, x.dtype) for k, x in enumerate(arrays)]

    result = Tracing(lambda rebind, inputs: rebind(function)(*inputs)).trace_on(make_inputs)
    graph, address = Graph(), result.address
    inputs = [
        read_argument(graph, Argument(str(k), 0, x.size, x.dtype), x.shape)
        for k, x in enumerate(arrays)
    ]
    # The importer returns a view of the result's first element.
    output = import_trace(result.tape.get_trace(address), graph, inputs.__getitem__)
    if result.shape:
        output = make_view(
            output.inputs[0], Layout.make_packed(result.shape, output.attributes.offset)
        )
    verify_graph([output], "import")
    assert output.dtype == result.dtype
    return TracedGraph(output, inputs, result.tape.get_constants())


def assert_matches_numpy(function, *arrays):
    """Check the traced value, shape and dtype against a direct call, and return the graph."""
    with np.errstate(all="ignore"):
        expected = np.asarray(function(*(x.copy() for x in arrays)))
    traced = trace_graph(function, *arrays)
    if expected.dtype.kind == "f":
        tolerance = 100 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(
            traced.evaluate(*arrays), expected, tolerance, tolerance, strict=True
        )
    else:
        np.testing.assert_array_equal(traced.evaluate(*arrays), expected, strict=True)
    return traced
