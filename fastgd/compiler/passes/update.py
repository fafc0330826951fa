"""Appending the parameter update to a gradient, by running the kernels' own rule on IR nodes."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from fastgd.compiler.ir.elementwise import NodeExpression, apply_operation, cast_node
from fastgd.compiler.ir.graph import FLOAT64, Node, TensorType, list_ancestors
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.compiler.ir.memory import Argument, read_argument, write_arguments
from fastgd.compiler.ir.ragged import find_ragged_lengths, truncate_node
from fastgd.compiler.ir.selection import make_selection
from fastgd.compiler.ir.structural import (
    accumulate_terms,
    concatenate_nodes,
    make_iota,
    make_literal,
    make_sum,
    make_view,
    reshape_node,
)
from fastgd.compiler.passes.distinct_rows import find_distinct_rows
from fastgd.kernels.model.penalties import BoxConstraint, NoPenalty
from fastgd.kernels.model.rules import Plain, Rule
from fastgd.kernels.model.update import MEAN, MEAN_SQUARE, THETA, OptimizerState, StepParameters


class UpdateSettings(NamedTuple):
    """How to update a parameter in the region "theta". The nodes are float scalars.

    Its moments and bounds are at the same offset in the regions "mean", "mean_square", "low" and
    "high".
    """

    rule: Rule
    rate: Node
    update_number: Node
    gradient_scale: float = 1.0
    is_bounded: bool = False
    eps: Node | None = None  # Replaces the rule's.
    gradient_factor: Node | None = None
    weight_decay: Node | None = None  # Per unit of `rate`, and apart from the rule.


class _RuleOperand(NodeExpression):
    """An operand of an update rule. A float64 scalar takes the dtype of a float32 operand."""

    def make_constant(self, number: float) -> _RuleOperand:
        scalar_type = TensorType((), self.node.dtype)
        return _RuleOperand(make_literal(self.node.graph, number, scalar_type))

    def apply_operation(self, name: str, *others: Any) -> _RuleOperand:
        return self.apply_lanewise(name, self, *others)

    def __gt__(self, other: Any) -> _RuleOperand:
        return self.apply_lanewise("less", other, self)

    def apply_lanewise(self, name: str, *operands: Any) -> _RuleOperand:
        """`simd.make_lanewise` dispatches to this method."""
        nodes = [x.node if isinstance(x, _RuleOperand) else x for x in operands]
        is_float = [isinstance(x, Node) and x.dtype.kind == "f" for x in nodes]
        dtype = min(x.dtype for x, flag in zip(nodes, is_float, strict=True) if flag)
        nodes = [
            cast_node(x, dtype) if flag else x for x, flag in zip(nodes, is_float, strict=True)
        ]
        return _RuleOperand(apply_operation(name, *nodes))


class _Slot:
    """What a rule takes for an array. It has one entry, which is read on first use."""

    def __init__(self, argument: Argument, read: Callable[[Argument], Node]) -> None:
        self.argument, self._read = argument, read
        self.written: _RuleOperand | None = None

    def __getitem__(self, _: object) -> _RuleOperand:
        return self.written or _RuleOperand(self._read(self.argument))

    def __setitem__(self, _: object, value: _RuleOperand) -> None:
        self.written = value


def _apply_rule(
    parameter: Argument, gradient: Node, settings: UpdateSettings, read: Callable[[Argument], Node]
) -> dict[Argument, Node]:
    """Return the new values of the parameter and its moments, given how to `read` the old ones."""
    theta, mean, mean_square, low, high = (
        _Slot(parameter._replace(region=region), read)
        for region in ("theta", "mean", "mean_square", "low", "high")
    )
    rate, update_number = _RuleOperand(settings.rate), _RuleOperand(settings.update_number)
    rule = object.__new__(type(settings.rule))
    vars(rule).update(
        {name: rate.make_constant(x) for name, x in settings.rule.__getstate__().items()}
    )
    if settings.eps:
        vars(rule)["eps"] = _RuleOperand(settings.eps)
    # The kernels' records are typed for arrays and floats.
    slots: Any = {(THETA, 0): theta, (MEAN, 0): mean, (MEAN_SQUARE, 0): mean_square}
    box: Any = low, high
    step: Any = rate, settings.gradient_scale, update_number
    no_penalty: Any = NoPenalty(0.0)
    penalty: Any = BoxConstraint(*box) if settings.is_bounded else no_penalty
    scaled: Any = _RuleOperand(gradient)
    if settings.gradient_factor:
        scaled *= _RuleOperand(settings.gradient_factor)
    if settings.weight_decay:
        # A small decay would round away by itself, so it is added to the rule's step from zero.
        weight, theta[0] = theta[0], scaled.make_constant(0)
        change: Any = OptimizerState(slots, rule, no_penalty).compute_updated_weight(
            0, 0, scaled, StepParameters(*step)
        )
        change -= rate * _RuleOperand(settings.weight_decay) * weight
        theta[0] = penalty.apply_prox(weight + change, rate, 0)
    else:
        theta[0] = OptimizerState(slots, rule, penalty).compute_updated_weight(
            0, 0, scaled, StepParameters(*step)
        )
    return {slot.argument: slot.written.node for slot in (theta, mean, mean_square) if slot.written}


def update_dense(parameter: Argument, gradient: Node, settings: UpdateSettings) -> Node:
    def read(argument: Argument) -> Node:
        return read_argument(gradient.graph, argument, gradient.shape)

    return write_arguments(_apply_rule(parameter, gradient, settings, read))


def list_scatters(gradient: Node) -> list[Node]:
    """Return the terms of `gradient` if all of them have an index, and otherwise none."""
    terms = gradient.inputs if gradient.op == "accumulate" else [gradient]
    return [*terms] if all(term.op == "sum" and len(term.inputs) == 2 for term in terms) else []


def add_scaled_gradient(target: Argument, gradient: Node, factor: Node) -> list[Node]:
    """Return writes that add `factor * gradient` to `target`, where the gradient has terms."""
    factor = cast_node(factor, gradient.dtype)
    if not (scatters := list_scatters(gradient)):
        return [
            write_arguments({target: apply_operation("multiply", gradient, factor)}, None, "add")
        ]
    writes = []
    for number, scatter in enumerate(scatters):
        (x, index), layout = scatter.inputs, scatter.attributes.layout
        values = {target: apply_operation("multiply", x, factor)}
        writes.append(write_arguments(values, layout, "add", index, term_number=number))
    return writes


class _RowTerm(NamedTuple):
    """Gradients of rows: `values` is scattered through `layout` by `row_numbers`."""

    values: Node
    row_numbers: Node  # Has the axes of `values` that do not run along a row.
    row_axes: tuple[int, ...]
    row_layout: Layout  # Of one row, with an index that selects it.


def _split_rows(scatter: Node, size: int) -> _RowTerm | None:
    """Return `scatter` as disjoint rows of an array of `size` elements, if it writes such rows."""
    (values, index), layout = scatter.inputs, scatter.attributes.layout
    source, index_layout = (
        (index.inputs[0], index.attributes)
        if index.op == "view" and len(index.inputs) == 1
        else (index, Layout.make_packed(index.shape))
    )
    row_axes = tuple(axis for axis, stride in enumerate(layout.strides) if stride)
    other_axes = [axis for axis, stride in enumerate(layout.strides) if not stride]
    if layout.index_stride <= 0 or any(index_layout.strides[axis] for axis in row_axes):
        return None

    def take_axes(full: Layout, axes: Sequence[int]) -> Layout:
        shape, strides = ([values[axis] for axis in axes] for values in (full.shape, full.strides))
        return full._replace(shape=tuple(shape), strides=tuple(strides))

    row_layout, first_row = take_axes(layout, row_axes), 0
    if Layout(*row_layout[:3]).position_range[1] - layout.offset < layout.index_stride:
        # Slices of one table, as in `table[1:][index]`, number its rows alike.
        first_row, offset = divmod(layout.offset, layout.index_stride)
        row_layout = row_layout._replace(offset=offset, index_length=size // layout.index_stride)
    low, high = row_layout.position_range
    if row_layout.has_overlap or low < 0 or high >= size:
        return None
    if first_row + layout.index_length > row_layout.index_length:
        return None
    row_numbers = make_view(source, take_axes(index_layout, other_axes))
    if first_row:
        row_numbers = apply_operation("add", row_numbers, first_row)
    return _RowTerm(values, row_numbers, row_axes, row_layout)


def _split_elements(scatter: Node, size: int) -> _RowTerm:
    """Return `scatter` as rows of one element."""
    (values, index), layout = scatter.inputs, scatter.attributes.layout
    positions = apply_operation(
        "add",
        make_iota(scatter.graph, Layout(*layout[:3])),
        apply_operation("multiply", index, layout.index_stride),
    )
    return _RowTerm(values, positions, (), Layout((), 0, (), 1, size))


def _sum_rows(terms: Sequence[_RowTerm], targets: Sequence[Node], count: int) -> Node:
    """Add up the rows of `terms` in `count` rows. `targets` replace their row numbers."""
    sums = []
    for (values, numbers, row_axes, row_layout), target in zip(terms, targets, strict=True):
        row_strides = iter(get_packed_strides(row_layout.shape))
        number_strides = iter(get_packed_strides(numbers.shape))
        axes = range(len(values.shape))
        strides = tuple(next(row_strides) if axis in row_axes else 0 for axis in axes)
        index_strides = tuple(0 if axis in row_axes else next(number_strides) for axis in axes)
        index = make_view(target, Layout(values.shape, 0, index_strides))
        layout = Layout(values.shape, 0, strides, row_layout.size, count)
        sums.append(make_sum(values, layout, (count, *row_layout.shape), index))
    return accumulate_terms(sums)


def _sum_repeated_rows(terms: Sequence[_RowTerm]) -> tuple[Node, Node, Node | None]:
    """Return row numbers and their total gradients. If the numbers may repeat, add a mask.

    That marks each row's last occurrence, which has its total. The cost does not depend on the row
    count of the table.
    """
    row_layout, numbers = terms[0].row_layout, [term.row_numbers for term in terms]
    if find_ragged_lengths(list_ancestors(numbers)).keys() & numbers:
        row_numbers, length, targets = find_distinct_rows(numbers, row_layout.index_length)
        return row_numbers, truncate_node(_sum_rows(terms, targets, row_numbers.size), length), None
    row_numbers = concatenate_nodes(numbers)
    if (count := row_numbers.size) == 1:
        return row_numbers, reshape_node(terms[0].values, (1, *row_layout.shape)), None
    occurrences = make_iota(row_numbers.graph, Layout.make_packed((count,)))
    by_row = Layout((count,), 0, (0,), 1, row_layout.index_length)
    table = make_selection(occurrences, by_row, (by_row.index_length,), "last", row_numbers)
    last_occurrences = make_view(table, by_row, row_numbers)
    targets = [
        make_view(last_occurrences, Layout.make_packed(x.shape, start))
        for x, start in zip(numbers, accumulate((x.size for x in numbers), initial=0), strict=False)
    ]
    is_last = apply_operation("equal", last_occurrences, occurrences)
    return row_numbers, _sum_rows(terms, targets, count), is_last


class _RowGradient(NamedTuple):
    """The gradient of the rows that a step reads."""

    rows: Node  # Zero except at the last read of each row.
    is_last: Node | None  # In the shape of `rows`; None if no row repeats.
    layout: Layout  # With `row_numbers`, it maps `rows` to the parameter.
    row_numbers: Node


def _collect_rows(parameter: Argument, scatters: Sequence[Node]) -> _RowGradient:
    terms = [term for scatter in scatters if (term := _split_rows(scatter, parameter.size))]
    if len(terms) < len(scatters) or len({term.row_layout for term in terms}) > 1:
        terms = [_split_elements(scatter, parameter.size) for scatter in scatters]
    row_numbers, rows, is_last = _sum_repeated_rows(terms)
    row_layout, count = terms[0].row_layout, row_numbers.size
    shape = count, *row_layout.shape
    layout = row_layout._replace(shape=shape, strides=(0, *row_layout.strides))
    along_rows = Layout(shape, 0, (1, *(0 for _ in row_layout.shape)))
    index = make_view(row_numbers, along_rows)
    return _RowGradient(rows, is_last and make_view(is_last, along_rows), layout, index)


def compact_gradient(parameter: Argument, gradient: Node) -> Node:
    """Return an array with the non-zero entries of `gradient`, without the rows that it skips."""
    scatters = list_scatters(gradient)
    return _collect_rows(parameter, scatters).rows if scatters else gradient


def update_sparse(parameter: Argument, gradient: Node, settings: UpdateSettings) -> list[Node]:
    """Update only the rows that the scatters of `gradient` write, and only their moments."""
    graph = gradient.graph
    if isinstance(settings.rule, Plain) and not (settings.is_bounded or settings.weight_decay):
        scale = make_literal(graph, -settings.gradient_scale, TensorType((), FLOAT64))
        if settings.gradient_factor:
            scale = apply_operation("multiply", scale, cast_node(settings.gradient_factor, FLOAT64))
        return add_scaled_gradient(
            parameter, gradient, apply_operation("multiply", settings.rate, scale)
        )
    rows, is_last, layout, index = _collect_rows(parameter, list_scatters(gradient))

    def read(argument: Argument) -> Node:
        return make_view(read_argument(graph, argument), layout, index)

    values = _apply_rule(parameter, rows, settings, read)
    if is_last:
        values = {
            argument: apply_operation("where", is_last, value, read(argument))
            for argument, value in values.items()
        }
    return [write_arguments(values, layout, index=index)]
