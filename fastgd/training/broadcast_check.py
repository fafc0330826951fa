"""Detecting a column of targets that is broadcast against a vector of predictions."""

import functools

from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.ir.graph import Node, list_ancestors
from fastgd.compiler.ir.structural import is_strided_view
from fastgd.compiler.passes.differentiate import find_dependents
from fastgd.compiler.programs.step_graph import import_loss
from fastgd.compiler.programs.step_spec import StepSpec, list_source_arrays


def _is_mismatch(column: Node, vector: Node, varying: set[Node]) -> bool:
    """Whether both come from the batch, and only one is a prediction."""
    if not (list_source_arrays(column) and list_source_arrays(vector)):
        return False
    return (column in varying) != (vector in varying)


@functools.lru_cache(64)  # Importing a trace can take longer than a small run.
def find_outer_broadcast(trace: Trace, spec: StepSpec) -> str | None:
    """Return the operation that pairs every row's prediction with every row's target, if any."""
    square = spec.row_count, spec.row_count
    if spec.row_count == 1 or all(form[1] != square for form in trace.forms):
        return None
    loss, parameters, _ = import_loss(trace, spec)
    nodes = list_ancestors([loss])
    varying = find_dependents(nodes, parameters)
    for node in nodes:
        if node.primitive.is_elementwise and node.shape == square and node.op != "product":
            views = [*filter(is_strided_view, node.inputs)]
            columns, vectors = (
                [view.inputs[0] for view in views if not view.attributes.strides[axis]]
                for axis in (1, 0)
            )
            if any(
                _is_mismatch(column, vector, varying) for column in columns for vector in vectors
            ):
                return node.op
    return None
