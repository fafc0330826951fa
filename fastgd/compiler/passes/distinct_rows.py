"""Numbering the distinct values of ragged indices, at a cost that follows their length."""

import math
from collections.abc import Sequence

from fastgd.compiler.ir.elementwise import apply_operation, cast_node
from fastgd.compiler.ir.graph import INT64, Node, TensorType
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.ragged import (
    RaggedLength,
    find_ragged_length,
    make_prefix_sum,
    make_ragged_range,
    truncate_node,
)
from fastgd.compiler.ir.selection import make_selection
from fastgd.compiler.ir.structural import (
    accumulate_terms,
    broadcast_scalar,
    make_literal,
    make_sum,
    make_view,
)

_EXPECTED_REPEATS = 2  # Of a row in a batch, for the cost models. Text has about this many.


def _concatenate_ragged(parts: Sequence[Node]) -> tuple[Node, RaggedLength]:
    """Return the existing elements of `parts` as one ragged vector, and its length."""
    lengths = [*map(find_ragged_length, parts)]
    if len(parts) == len(parts[0].shape) == 1 and lengths[0]:
        return parts[0], lengths[0]
    graph, capacity = parts[0].graph, sum(part.size for part in parts)
    start, expected, terms = make_literal(graph, 0, TensorType((), INT64)), 0, []
    for part, length in zip(parts, lengths, strict=True):
        layout = Layout.make_packed(part.shape)._replace(
            index_stride=1, index_length=capacity - part.size + 1
        )
        terms.append(make_sum(part, layout, (capacity,), broadcast_scalar(start, part.shape)))
        if length:
            row_size = math.prod(part.shape[1:])
            row_count = apply_operation("maximum", length.node, 0)
            row_count = apply_operation("minimum", row_count, part.shape[0])
            start = apply_operation("add", start, apply_operation("multiply", row_count, row_size))
            expected += length.expected * row_size
        else:
            start, expected = apply_operation("add", start, part.size), expected + part.size
    total = RaggedLength(start, expected)
    return truncate_node(accumulate_terms(terms), total), total


def _make_scatter_layout(index: Node, length: int) -> Layout:
    return Layout.make_broadcast(index.shape)._replace(index_stride=1, index_length=length)


def _scatter_last(values: Node, index: Node, length: int) -> Node:
    return make_selection(values, _make_scatter_layout(index, length), (length,), "last", index)


def _gather_elements(table: Node, index: Node) -> Node:
    return make_view(table, _make_scatter_layout(index, table.size), index)


def find_distinct_rows(
    indices: Sequence[Node], row_count: int
) -> tuple[Node, RaggedLength, list[Node]]:
    """Return the distinct values of `indices`, their count, and each index's position among them.

    The values lie in `range(row_count)`, and at least one of `indices` is ragged.
    """
    rows, length = _concatenate_ragged(indices)
    occurrences = make_ragged_range(length, rows.size)
    last_occurrences = _gather_elements(_scatter_last(occurrences, rows, row_count), rows)
    is_last = cast_node(apply_operation("equal", last_occurrences, occurrences), INT64)
    distinct_length = RaggedLength(
        make_sum(is_last, Layout.make_broadcast(is_last.shape), ()),
        min(-(-length.expected // _EXPECTED_REPEATS), row_count),
    )
    capacity = max(min(rows.size, row_count), 2)
    # An earlier occurrence takes the position of the next distinct row, which overwrites it.
    positions = apply_operation("subtract", make_prefix_sum(is_last), is_last)
    distinct = truncate_node(_scatter_last(rows, positions, capacity), distinct_length)
    table = _scatter_last(make_ragged_range(distinct_length, capacity), distinct, row_count)
    return distinct, distinct_length, [_gather_elements(table, index) for index in indices]
