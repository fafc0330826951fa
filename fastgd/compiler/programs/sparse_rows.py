"""Reading a batch of CSR rows as a flat, ragged list of their entries."""

from typing import NamedTuple

import numpy as np

from fastgd.compiler.ir.elementwise import apply_operation, cast_node
from fastgd.compiler.ir.graph import INT64, DType, Node, TensorType
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import load_unchecked
from fastgd.compiler.ir.ragged import (
    RaggedLength,
    make_prefix_sum,
    make_ragged_range,
    truncate_node,
)
from fastgd.compiler.ir.structural import make_literal, make_sum, make_view, reshape_node


class SparseFormat(NamedTuple):
    """How a CSR matrix stores its rows, and how many entries a batch has."""

    index_dtype: DType
    capacity: int  # A batch has fewer entries. Any beyond that are dropped.
    expected_row_length: int
    is_matrix: bool  # Whether `*` is its matrix product.


class SparseEntries(NamedTuple):
    """Ragged vectors with an element for each stored entry of a batch."""

    row_indices: Node  # Within the batch.
    column_indices: Node
    values: Node


def list_sparse_regions(region: str) -> list[str]:
    """Return the regions of a CSR matrix's values, column indices and row starts."""
    return [region, f"{region}.indices", f"{region}.indptr"]


def _load_elements(region: str, dtype: DType, positions: Node) -> Node:
    offsets = apply_operation("multiply", positions, dtype.itemsize)
    return load_unchecked(region, dtype, offsets, (0,))


def load_sparse_entries(
    region: str, dtype: DType, column_count: int, sparse_format: SparseFormat, rows: Node
) -> SparseEntries:
    """Load the entries of `rows`, a vector of valid row indices, which may repeat."""
    index_dtype, capacity, expected_row_length, _ = sparse_format
    value_region, column_region, start_region = list_sparse_regions(region)
    starts, stops = (
        cast_node(_load_elements(start_region, index_dtype, row), INT64)
        for row in (rows, apply_operation("add", rows, 1))
    )
    row_lengths = apply_operation("subtract", stops, starts)
    flat_stops = make_prefix_sum(row_lengths)
    entry_count = reshape_node(make_view(flat_stops, Layout((1,), rows.size - 1, (1,))), ())
    length = RaggedLength(
        apply_operation("minimum", entry_count, capacity - 1), rows.size * expected_row_length
    )
    flat_starts = apply_operation("subtract", flat_stops, row_lengths)
    # An entry's row is the number of rows that start at or before it, less one.
    start_counts = make_sum(
        make_literal(rows.graph, 1, TensorType(rows.shape, INT64)),
        Layout(rows.shape, 0, (0,), 1, capacity),
        (capacity,),
        apply_operation("minimum", flat_starts, capacity - 1),
    )
    row_indices = apply_operation(
        "subtract", make_prefix_sum(truncate_node(start_counts, length)), 1
    )
    shifts = make_view(
        apply_operation("subtract", stops, flat_stops),
        Layout((capacity,), 0, (0,), 1, rows.size),
        row_indices,
    )
    positions = apply_operation("add", make_ragged_range(length, capacity), shifts)
    # The columns were validated, but they lie in the user's memory, which a callback can change.
    columns = _load_elements(column_region, np.dtype(f"u{index_dtype.itemsize}"), positions)
    column_indices = cast_node(apply_operation("minimum", columns, column_count - 1), INT64)
    return SparseEntries(
        row_indices, column_indices, _load_elements(value_region, dtype, positions)
    )
