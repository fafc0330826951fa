"""Encoding of a table by its schema: dense if all is numeric, else one-hot in sparse rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from fastgd import budget, costs
from fastgd.data.labels import as_text
from fastgd.data.schema import TableSchema
from fastgd.data.table_reader import (
    MISSING_LABEL,
    LabelColumn,
    TableReader,
    make_cell_error,
    suggest_name,
)
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import run_on_slices

# The columns that have already been read; None for one that has not.
type ColumnCache = Mapping[str, Array | LabelColumn | None]


class UnseenLabels(NamedTuple):
    """The rows of a categorical column whose label training did not see."""

    rows: Array
    example: str


def _encode_labels(
    schema: TableSchema, reader: TableReader, column: str, contents: Array | LabelColumn
) -> tuple[Array, str | None]:
    """Return each row's label index (-1 if unseen in training), and an unseen example."""
    if isinstance(contents, LabelColumn):
        raw_labels, codes = contents.raw_labels, contents.codes
    else:
        reader.check_finite(column, contents)
        unique_values, codes = np.unique(contents, return_inverse=True)
        raw_labels = [as_text(x) if x == x else MISSING_LABEL for x in unique_values.tolist()]
    label_indices = list(map(schema.vocabularies[column].find_index, raw_labels))
    if not isinstance(contents, LabelColumn) and len(label_indices) > 1 and max(label_indices) < 0:
        label = schema.categories[column][0]
        problem = f"the column has become numbers, and none is a label such as {label!r}"
        raise make_cell_error(reader.name, column, 0, raw_labels[codes[0]], problem)
    if schema.shares:
        label_indices = [k if schema.shares[column][k] > 0 else -1 for k in label_indices]
    example = raw_labels[label_indices.index(-1)] if -1 in label_indices else None
    return np.array(label_indices, np.int32)[codes], example


def encode_table(
    schema: TableSchema, reader: TableReader, cached_columns: ColumnCache, thread_count: int
) -> tuple[Array | csr_array, dict[str, UnseenLabels]]:
    """Return a dense or CSR matrix, and the unseen labels. Reuses `cached_columns`."""
    if missing_columns := [column for column in schema.names if column not in reader.keys]:
        hint = suggest_name(missing_columns[0], reader.keys.keys() - set(schema.names))
        raise ValueError(f"{reader.name} lacks the model's columns {missing_columns[:10]}.{hint}")
    matches_schema = not schema.categories and list(reader.keys) == schema.names
    if matches_schema and (values := reader.as_floats()) is not None:
        return values, {}
    column_arrays, unseen = [], {}
    for column in schema.names:
        budget.charge_work(0)
        if (contents := cached_columns.get(column)) is None:
            contents = reader.read_column(column, as_labels=column in schema.categories)
        if column not in schema.categories:
            column_arrays.append(reader.read_numbers(column, contents))
            continue
        codes, example = _encode_labels(schema, reader, column, contents)
        column_arrays.append(codes)
        if example is not None:
            unseen[column] = UnseenLabels(np.flatnonzero(codes < 0), example)
    dtype = (
        np.float32
        if all(column_values.dtype == np.float32 for column_values in column_arrays)
        else np.float64
    )
    if schema.categories:
        return _encode_one_hot(schema, column_arrays, dtype, thread_count), unseen
    values = np.empty((len(column_arrays), reader.row_count), dtype)
    for k, column_values in enumerate(column_arrays):  # One NumPy call would delay Ctrl-C.
        values[k] = column_values
    return values.T, {}


def _encode_one_hot(
    schema: TableSchema, column_arrays: list[Array], dtype: type[np.floating], thread_count: int
) -> csr_array:
    """Build CSR rows with one entry per column, from numeric values or label indices."""
    row_count, width = shape = len(column_arrays[0]), len(column_arrays)
    values, indices = np.empty(shape, dtype), np.empty(shape, np.int32)
    feature_starts = schema.feature_offsets[:-1].astype(np.int32)
    categorical_columns = [
        k for k, column in enumerate(schema.names) if column in schema.categories
    ]

    def fill_rows(rows: slice) -> None:
        values[rows] = np.array([column_values[rows] for column_values in column_arrays], dtype).T
        indices[rows] = feature_starts
        for k in categorical_columns:
            values[rows, k] = column_arrays[k][rows] >= 0
            indices[rows, k] += np.maximum(column_arrays[k][rows], 0)

    run_on_slices(fill_rows, row_count, width, thread_count)
    fits_int32 = values.size < costs.INT32_ENTRIES
    indptr = np.arange(0, values.size + 1, width, dtype=np.int32 if fits_int32 else np.int64)
    return csr_array(
        (values.ravel(), indices.ravel(), indptr), (row_count, schema.feature_offsets[-1])
    )
