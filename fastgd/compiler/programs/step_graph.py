"""The graph of a training step: read a batch's rows, differentiate the loss, and update."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd import costs
from fastgd.compiler.frontend.importer import import_results
from fastgd.compiler.frontend.random_stream import COUNTER_INPUT, SEED_INPUT
from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.ir.elementwise import apply_operation, cast_node
from fastgd.compiler.ir.graph import (
    FLOAT64,
    INT64,
    Graph,
    Node,
    copy_node,
    list_ancestors,
    rewrite_graph,
)
from fastgd.compiler.ir.layout import Layout, Shape, get_packed_strides
from fastgd.compiler.ir.memory import (
    Argument,
    load_unchecked,
    prefetch_node,
    read_argument,
    write_arguments,
)
from fastgd.compiler.ir.ragged import find_ragged_lengths
from fastgd.compiler.ir.structural import make_iota, make_view
from fastgd.compiler.lowering.plan import STEP_REGION
from fastgd.compiler.passes.differentiate import differentiate_graph, find_dependents
from fastgd.compiler.passes.forward import optimize_forward_graph
from fastgd.compiler.passes.update import (
    list_scatters,
)
from fastgd.compiler.programs.sparse_rows import SparseEntries, load_sparse_entries
from fastgd.compiler.programs.step_checks import build_checks
from fastgd.compiler.programs.step_settings import (
    POSITION_OFFSET,
    SEED,
    SETTINGS,
    UNDEFINED_LOSS,
    read_scalar,
)
from fastgd.compiler.programs.step_spec import StepSpec, get_data_region, list_source_arrays
from fastgd.compiler.programs.step_update import ParameterGradient, apply_gradients, count_updates
from fastgd.kernels.loops import training as accumulators

# The region "range" has the first position in the order, its last one, and the byte stride of the
# region "order". That is 0 for the identity.
_FIRST_POSITION, _LAST_POSITION, _ORDER_STRIDE = range(3)
_MIN_PREFETCH_DISTANCE = 8  # Rows.
_PREFETCH_BYTES = 512  # The processor fetches the rest of a longer row by itself.


class StepProperties(NamedTuple):
    trained_parameters: set[int]  # Those that have a gradient.
    # For each checked index: the arrays that it is computed from, and the length of its axis.
    indices: list[tuple[list[int], int]]
    is_layered: bool  # Whether both factors of a matrix product depend on the parameters.
    is_sparse: bool  # Whether a step updates only some rows of a parameter.
    arrays: list[int]  # Those of the data that the loss reads.
    output_parameters: set[int]  # The trained ones that are not below a layer.


def _get_prefetch_distance(spec: StepSpec) -> int:
    return max(spec.row_count, _MIN_PREFETCH_DISTANCE)


def _get_position(graph: Graph, spec: StepSpec, prefetch_level: int = 0) -> Node:
    """Return the position of the batch in the order, plus `prefetch_level` prefetch distances."""
    offset = apply_operation("multiply", read_scalar(graph, STEP_REGION, 0, INT64), spec.row_count)
    position = apply_operation("add", read_scalar(graph, "range", _FIRST_POSITION, INT64), offset)
    distance = prefetch_level * _get_prefetch_distance(spec)
    return apply_operation("add", position, distance) if distance else position


def _load_row_indices(graph: Graph, spec: StepSpec, shape: Shape, prefetch_level: int = 0) -> Node:
    """Return the index in the data of each row of the batch, along the first axis of `shape`."""
    read_integer, zeros = partial(read_scalar, graph, dtype=INT64), (0,) * len(shape)
    positions = make_iota(graph, Layout(shape, 0, (1, *zeros[1:])))
    positions = apply_operation("add", positions, _get_position(graph, spec, prefetch_level))
    positions = apply_operation("minimum", positions, read_integer("range", _LAST_POSITION))
    order_stride = read_integer("range", _ORDER_STRIDE)
    entries = load_unchecked(
        "order", np.dtype(np.uint32), apply_operation("multiply", positions, order_stride), zeros
    )
    is_identity = apply_operation("equal", order_stride, 0)
    return apply_operation("where", is_identity, positions, cast_node(entries, INT64))


def _load_sparse_batch(graph: Graph, spec: StepSpec, number: int) -> SparseEntries:
    dtype, (column_count,), _, sparse = spec.formats[number]
    assert sparse
    rows = _load_row_indices(graph, spec, (spec.row_count,))
    return load_sparse_entries(get_data_region(number), dtype, column_count, sparse, rows)


def _load_rows(
    graph: Graph, spec: StepSpec, number: int, prefetch_level: int = 0, shape: Shape | None = None
) -> Node:
    """Load a batch of array `number`, or as much of each row as fills `shape`."""
    dtype, row_shape, is_contiguous, _ = spec.formats[number]
    shape = spec.row_count, *(row_shape if shape is None else shape)
    read_integer, zeros = partial(read_scalar, graph, dtype=INT64), (0,) * len(shape)
    rows = _load_row_indices(graph, spec, shape, prefetch_level)
    offsets = apply_operation("multiply", rows, read_integer("strides", 2 * number))
    strides = 0, *get_packed_strides(shape[1:])
    if not is_contiguous:
        columns, strides = make_iota(graph, Layout(shape, 0, strides)), zeros
        column_offsets = apply_operation(
            "multiply", columns, read_integer("strides", 2 * number + 1)
        )
        offsets = apply_operation("add", offsets, column_offsets)
    return load_unchecked(get_data_region(number), dtype, offsets, strides)


def _get_random_counter(graph: Graph, spec: StepSpec) -> Node:
    if spec.rule:
        return count_updates(graph)
    offset = read_scalar(graph, SETTINGS, POSITION_OFFSET, INT64)
    # As in `get_pass_counter`.
    return apply_operation("invert", apply_operation("add", offset, _get_position(graph, spec)))


class ImportedLoss(NamedTuple):
    loss: Node  # Of a batch.
    parameters: list[Node]
    new_state: list[Node]  # Empty unless the step is an update.


def import_loss(trace: Trace, spec: StepSpec) -> ImportedLoss:
    graph = Graph()
    parameters = [
        read_argument(graph, Argument("theta", start, math.prod(shape), spec.dtype, True), shape)
        for start, shape in spec.parameters
    ]

    def get_input(key: Any) -> Node:
        if key == SEED_INPUT:
            return read_scalar(graph, SETTINGS, SEED, INT64)
        if key == COUNTER_INPUT:
            return _get_random_counter(graph, spec)
        kind, number = key
        if kind in SparseEntries._fields:
            return getattr(_load_sparse_batch(graph, spec, number), kind)
        return parameters[number] if kind == "input" else _load_rows(graph, spec, number)

    loss, *new_state = import_results(trace, graph, get_input)
    new_state = [cast_node(node, spec.dtype) for node in new_state if spec.rule]
    loss, *others = optimize_forward_graph(
        [cast_node(loss, FLOAT64), *parameters, *new_state],
        parameters,
        spec.fixed_numbers,
        is_float32=spec.is_float32,
    )
    return ImportedLoss(loss, others[: len(parameters)], others[len(parameters) :])


def _prefetch_data(loss: Node, spec: StepSpec) -> Iterator[Node]:
    for number in list_source_arrays(loss):
        dtype, shape, is_contiguous, _ = spec.formats[number]
        if is_contiguous:
            count = min(math.prod(shape), _PREFETCH_BYTES // dtype.itemsize)
            yield prefetch_node(_load_rows(loss.graph, spec, number, 2, (count,)))


def _prefetch_tables(nodes: Sequence[Node], spec: StepSpec, varying: set[Node]) -> Iterator[Node]:
    """Prefetch the rows of large parameters that a later batch gathers, and their state."""
    ragged_nodes = find_ragged_lengths(nodes)  # Their loops prefetch for themselves.
    gathers = [
        node
        for node in nodes
        if node.op == "view"
        and node.attributes.index_length
        and node.inputs[0].op == "input"
        and node.inputs[0].size >= costs.PREFETCHED_TABLE_SIZE
        and node.inputs[1] not in varying
        and node not in ragged_nodes
    ]
    regions = ["theta"]
    if rule := spec.rule:
        moments = {"mean": rule.uses_momentum, "mean_square": rule.normalizes}
        regions += (region for region, is_used in moments.items() if is_used)
    elif spec.computes_gradient:
        regions.append("gradient")

    def advance_position(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        if node is read_scalar(graph, "range", _FIRST_POSITION, INT64):
            return apply_operation("add", node, _get_prefetch_distance(spec))
        return copy_node(graph, node, inputs)

    graph = nodes[0].graph
    indices = rewrite_graph([node.inputs[1] for node in gathers], advance_position, graph)
    for gather, index in zip(gathers, indices, strict=True):
        argument, shape = gather.inputs[0].attributes
        for region in regions:
            table = read_argument(graph, argument._replace(region=region), shape)
            yield prefetch_node(make_view(table, gather.attributes, index))


def _is_layer(node: Node, varying: set[Node]) -> bool:
    """Return whether `node` is a product of two varying factors, and more than a dot product."""
    return (
        node.op == "product"
        and varying.issuperset(node.inputs)
        and any(x.op == "view" and x.attributes.footprint < x.size for x in node.inputs)
    )


def _list_hidden_nodes(nodes: Sequence[Node], layers: Sequence[Node]) -> list[Node]:
    """Return the activations that enter `layers`, and all that they are computed from."""
    activations = find_dependents(nodes, (node for node in nodes if node.op == "load"))
    return list_ancestors(x for layer in layers for x in layer.inputs if x in activations)


def build_step_graph(trace: Trace, spec: StepSpec) -> tuple[list[Node], StepProperties]:
    loss, parameters, new_state = import_loss(trace, spec)
    trained = {k: x for k, x in enumerate(parameters) if spec.get_update(k).is_trained}
    nodes = list_ancestors([loss])
    total = apply_operation("multiply", cast_node(loss, FLOAT64), spec.row_count)
    if spec.rule:
        substitute = read_scalar(loss.graph, SETTINGS, UNDEFINED_LOSS)
        total = apply_operation("where", apply_operation("equal", total, total), total, substitute)
    checked_nodes = list_ancestors([loss, *new_state])
    outputs = [
        *_prefetch_data(loss, spec),
        *_prefetch_tables(nodes, spec, find_dependents(nodes, parameters)),
        write_arguments(
            {Argument("accumulators", accumulators.LOSS, 1, FLOAT64): total}, combiner="add"
        ),
        *build_checks(checked_nodes, _get_position(loss.graph, spec), spec),
    ]
    results = differentiate_graph(loss, [*trained.values()]) if spec.computes_gradient else []
    gradients = [
        ParameterGradient(number, parameter.attributes[0], gradient)
        for (number, parameter), gradient in zip(trained.items(), results, strict=False)
        if gradient
    ]
    outputs += apply_gradients(gradients, spec)
    for old, new in zip(parameters[::-1], new_state[::-1], strict=False):
        if new is not old:
            # A statistic may be undefined on one batch, as the sample variance of a single row is.
            defined = apply_operation("where", apply_operation("equal", new, new), new, old)
            outputs.append(write_arguments({old.attributes[0]: defined}))
    varying = find_dependents(nodes, trained.values())
    layers = [node for node in nodes if _is_layer(node, varying)]
    hidden_nodes = set(_list_hidden_nodes(nodes, layers))
    return outputs, StepProperties(
        {gradient.number for gradient in gradients},
        [(list_source_arrays(x), x.attributes) for x in checked_nodes if x.op == "check_index"],
        bool(layers),
        any(list_scatters(gradient) for _, _, gradient in gradients),
        list_source_arrays(loss),
        {number for number, parameter in trained.items() if parameter not in hidden_nodes},
    )
