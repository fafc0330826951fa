"""The checks of a batch in a training step: indices in range, and finite data."""

import functools
import math
from collections.abc import Sequence

from fastgd.compiler.ir.elementwise import apply_operation, cast_node, find_invalid_index
from fastgd.compiler.ir.graph import FLOAT64, Node, TensorType
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, write_arguments
from fastgd.compiler.ir.ragged import find_ragged_lengths
from fastgd.compiler.ir.selection import make_selection
from fastgd.compiler.ir.structural import make_literal
from fastgd.compiler.passes.differentiate import find_dependents
from fastgd.compiler.programs.step_settings import MASKED_COUNT, SETTINGS, read_scalar
from fastgd.compiler.programs.step_spec import StepSpec, list_source_arrays
from fastgd.kernels.loops import training as accumulators


def _reduce_any(mask: Node) -> Node:
    return make_selection(mask, Layout.make_broadcast(mask.shape), (), "maximum")


def _detect_non_finite(load: Node, spec: StepSpec) -> Node:
    magnitude = apply_operation("absolute", cast_node(load, spec.dtype))
    return _reduce_any(apply_operation("invert", apply_operation("less", magnitude, math.inf)))


def _may_mask(node: Node, values: set[Node]) -> bool:
    """Return whether `node` selects among `values`, or tests one for NaN."""
    if node.op in ("equal", "not_equal"):
        return node.inputs[0] is node.inputs[1] and node.inputs[0] in values
    is_gather = node.op == "view" and len(node.inputs) == 2
    return (is_gather or node.op in ("where", "fmax", "fmin")) and node in values


def _list_checked_values(load: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return the values from `load` that must be finite: itself, unless the loss may mask it.

    A NaN that only becomes a comparison or an integer would leave no sign in the loss.
    """
    values = find_dependents((node for node in nodes if node.dtype.kind == "f"), [load])
    if not any(_may_mask(node, values) for node in nodes):
        return [load]
    casts = [x for x in nodes if x.op == "cast" and x.dtype.kind in "iu" and x.inputs[0] in values]
    columns = (cast.inputs[0] for cast in casts)
    return [x for x in columns if load in (x, *x.inputs) and x.op in ("load", "view")]


def _compute_error_code(indices: Sequence[Node], loads: Sequence[Node], spec: StepSpec) -> Node:
    """Return -1 - k if array k is not finite, or else 1 + k if checked index k is invalid."""
    # Counting back to the first index gives equal code for all the indices of a Python loop.
    code = make_literal([*indices, *loads][0].graph, -math.inf, TensorType((), FLOAT64))
    for index in reversed(indices):
        is_invalid = _reduce_any(find_invalid_index(index))
        code = apply_operation("where", is_invalid, 1, apply_operation("add", code, 1))
    code = apply_operation("maximum", code, 0)
    for load in reversed(loads):
        array_code = -1 - list_source_arrays(load)[0]
        code = apply_operation("where", _detect_non_finite(load, spec), array_code, code)
    return code


def _record_error(code: Node, position: Node) -> Node:
    """Return the write that records the first error, and the `position` of its batch."""
    old_code, old_start = (
        read_scalar(code.graph, "accumulators", index)
        for index in (accumulators.ERROR_CODE, accumulators.ERROR_BATCH_START)
    )
    has_error = apply_operation("not_equal", old_code, 0)
    values = {
        old.attributes[0]: apply_operation("where", has_error, old, new)
        for old, new in ((old_code, code), (old_start, cast_node(position, FLOAT64)))
    }
    return write_arguments(values)


def build_checks(nodes: Sequence[Node], position: Node, spec: StepSpec) -> list[Node]:
    """Return the writes that report invalid values among `nodes`.

    Data that the loss may mask is only counted. The caller decides from the loss and its gradient.
    """
    indices = [node for node in nodes if node.op == "check_index"]
    loads = [node for node in nodes if node.op == "load" and node.dtype.kind == "f"]
    loads = [] if spec.computes_gradient else loads
    sparse_nodes = find_ragged_lengths(nodes)  # A product hides their entries from any mask.
    unmasked = [
        value
        for load in loads
        for value in ([load] if load in sparse_nodes else _list_checked_values(load, nodes))
    ]
    maskable, writes = [load for load in loads if load not in unmasked], []
    if indices or unmasked:
        writes.append(_record_error(_compute_error_code(indices, unmasked, spec), position))
    if maskable:
        flags = (_detect_non_finite(load, spec) for load in maskable)
        flag = functools.reduce(functools.partial(apply_operation, "maximum"), flags)
        counter = Argument(SETTINGS, MASKED_COUNT, 1, FLOAT64)
        writes.append(write_arguments({counter: cast_node(flag, FLOAT64)}, combiner="add"))
    return writes
