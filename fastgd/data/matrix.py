"""A common interface to dense and sparse feature matrices."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from fastgd import costs
from fastgd.data.arrays import (
    NoRowsError,
    as_array,
    as_floats,
    as_read_only,
    copy_array,
    format_element,
    is_sparse,
    make_non_finite_error,
)
from fastgd.data.schema import TableSchema, format_features
from fastgd.data.sparse import as_csr, as_unsigned, sum_duplicates
from fastgd.data.table_reader import TableReader
from fastgd.kernels.linalg.signs import record_dense_signs, record_sparse_signs
from fastgd.kernels.linalg.sparse import copy_selected_columns, update_next_columns
from fastgd.kernels.model.rows import (
    BlockRowReader,
    DenseColumns,
    DenseRows,
    RowReader,
    SparseRows,
    StridedRows,
)
from fastgd.runtime.memory import Array, pad_to_lanes
from fastgd.runtime.simd import LANES
from fastgd.runtime.thread_pool import run_on_slices

MAX_ROWS = 2**32 - 1
_MIN_CONTIGUOUS_LENGTH = 8  # Entries.
MAX_WEIGHTS = 2**27  # Columns times outputs. A solver keeps some twenty vectors of this length.


def _has_contiguous_axis(array: Array) -> bool:
    """Return whether each row or each column is contiguous, as in `table[:, :-1]`.

    Segments shorter than `_MIN_CONTIGUOUS_LENGTH` would waste most of each cache line.
    """
    return array.flags.forc or any(
        stride == array.itemsize and length >= _MIN_CONTIGUOUS_LENGTH
        for stride, length in zip(array.strides, array.shape, strict=True)
    )


def _as_kernel_array(name: str, array: Array, thread_count: int, for_prediction: bool) -> Array:
    """Return an array that kernels can read.

    Integer arrays and views are not copied if they are large enough to justify compiling for them.
    """
    kind, item_size, flags = array.dtype.kind, array.itemsize, array.flags
    if array.size < costs.IN_PLACE_ENTRIES or kind not in "fiub" or item_size > 8:
        return as_floats(name, array)
    is_supported_dtype = item_size >= 4 or kind != "f"
    order: Literal["C", "F"] = "C" if abs(array.strides[1]) <= abs(array.strides[0]) else "F"
    is_supported_layout = _has_contiguous_axis(array) or (for_prediction and order == "C")
    if is_supported_dtype and is_supported_layout and flags.aligned and array.dtype.isnative:
        if kind != "b":
            return array
        if array.view(np.uint8).max() <= 1:  # Any byte but zero may stand for True.
            return array.view(np.uint8)
    return copy_array(
        array, np.float32 if kind == "f" and item_size <= 4 else np.float64, order, thread_count
    )


def _select_storage(values: Array) -> Callable[[Array, Array, Array | None], BlockRowReader]:
    if values.flags.c_contiguous or values.strides[1] == values.itemsize:
        return DenseRows
    is_column_major = values.flags.f_contiguous or values.strides[0] == values.itemsize
    # Strided rows are for prediction only.
    return DenseColumns if is_column_major else cast(Any, StridedRows)


class _MatrixBase:
    # The table's schema and reader, for error messages.
    source_table: tuple[TableSchema, TableReader] | None = None
    values: Any

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the values; the rest is recomputed for the receiving processor."""
        return type(self), (self.values,)

    def append_indicator_columns(self, row_groups: list[Array]) -> SparseMatrix:
        """Return the matrix with a 0/1 column appended for each of `row_groups`."""
        indicators = np.zeros((self.values.shape[0], len(row_groups)))
        for column, rows in enumerate(row_groups):
            indicators[rows, column] = 1.0
        extended = SparseMatrix(
            hstack([csr_array(self.values), csr_array(indicators)], format="csr")
        )
        extended.source_table = self.source_table
        return extended

    def format_column(self, j: int) -> str:
        return format_features(self.source_table[0] if self.source_table else None, [j])

    def check_finite(self, name: str) -> None:
        if self.source_table:
            self.source_table[0].check_finite(self.source_table[1])
        for index, value in self._find_non_finite():
            raise make_non_finite_error(format_element(name, index), value)

    def _find_non_finite(self) -> Iterator[tuple[tuple[int, int], float]]:
        raise NotImplementedError


class DenseMatrix(_MatrixBase):
    is_sparse = False

    def __init__(self, values: Array) -> None:
        self.values = values
        self.row_count, self.column_count = values.shape
        self.entry_count = values.size
        self._storage = _select_storage(values)
        self.is_row_major = self._storage is not DenseColumns
        self._kernel_data = as_read_only(values if self.is_row_major else values.T)
        # Rows per block: as many as fit the L1 cache, or enough to stream each column.
        self.block_rows = (
            min(max(pad_to_lanes(1024 // (self.column_count + 1)), LANES), 64)
            if self.is_row_major
            else 512
        )

    def as_kernel_rows(self, center: Array, scale: Array | None = None) -> BlockRowReader:
        return self._storage(self._kernel_data, center, scale)

    def as_sample_rows(self, center: Array, scale: Array | None) -> RowReader:
        assert self._storage is DenseRows
        return DenseRows(self._kernel_data, center, scale)

    def record_signs(self, rows: Array, groups: Array, sign_flags: Array) -> None:
        record_dense_signs(as_read_only(self.values), rows, groups, sign_flags)

    def get_dense_rows(self, rows: Array) -> Array:
        return self.values[rows]

    def get_row(self, i: int) -> Array:
        return self.values[i]

    def _take_along_axis(self, indices: Array, axis: int, thread_count: int) -> Matrix:
        stored = self.values if self.is_row_major else self.values.T
        if bool(axis) != self.is_row_major:
            result = np.ascontiguousarray(stored[indices])  # `take` would first copy all of a view.
        else:
            result = np.empty((len(stored), indices.size), stored.dtype)
            indices = indices.astype(int)

            def copy_slice(row_slice: slice) -> None:
                stored[row_slice].take(indices, axis=1, out=result[row_slice], mode="clip")

            run_on_slices(
                copy_slice, len(stored) * bool(indices.size), stored.shape[1], thread_count
            )
        return DenseMatrix(result if self.is_row_major else result.T)

    def take_rows(self, rows: Array, thread_count: int) -> Matrix:
        return self._take_along_axis(rows, 0, thread_count)

    def take_columns(self, columns: Array, thread_count: int) -> Matrix:
        return self._take_along_axis(columns, 1, thread_count)

    def to_row_major(self, thread_count: int) -> Matrix:
        if self.is_row_major:
            return self
        copy = DenseMatrix(copy_array(self.values, self.values.dtype, "C", thread_count))
        copy.source_table = self.source_table
        return copy

    def build_transpose(self, center: Array, thread_count: int) -> tuple[RowReader, Array]:
        columns = copy_array(self.values.T, np.float64, "C", thread_count)
        columns -= center[:, None]
        rows = DenseRows(as_read_only(columns), np.zeros(pad_to_lanes(self.row_count)), None)
        return rows, np.full(self.column_count, self.row_count)

    @property
    def products_per_row(self) -> float:
        return (self.column_count + 1.0) ** 2 / 2

    def _find_non_finite(self) -> Iterator[tuple[tuple[int, int], float]]:
        slice_rows = max(1, costs.CACHED_ENTRIES // self.column_count)
        for start in range(0, self.row_count, slice_rows):
            for i, j in np.argwhere(~np.isfinite(self.values[start : start + slice_rows])):
                yield (start + i, j), self.values[start + i, j]


class SparseMatrix(_MatrixBase):
    is_sparse = is_row_major = True
    block_rows = 64

    def __init__(self, values: csr_array) -> None:
        self.values = values
        self.row_count, self.column_count = values.shape
        self.entry_count: int = values.nnz
        self._kernel_data = (
            as_read_only(values.data),
            as_unsigned(values.indices),
            as_unsigned(values.indptr),
        )

    def as_kernel_rows(self, center: Array, scale: Array | None = None) -> SparseRows:
        return SparseRows(
            *self._kernel_data,
            3 * self.entry_count // (2 * self.row_count),
            self.column_count,
            -center[self.column_count],
            center if center[: self.column_count].any() else None,
            scale,
        )

    as_sample_rows = as_kernel_rows

    def record_signs(self, rows: Array, groups: Array, sign_flags: Array) -> None:
        record_sparse_signs(self._kernel_data, rows, groups, sign_flags)

    def find_next_cooccurring(self) -> Array:
        """Return, for each column, the first later column that may share a row with it."""
        (_, indices, indptr), column_indices = self._kernel_data, np.arange(self.column_count)
        update_next_columns(
            indices, indptr, nearest := np.full(self.column_count, self.column_count)
        )
        # Unsorted rows give no information.
        return nearest if (nearest > column_indices).all() else column_indices + 1

    def get_dense_rows(self, rows: Array) -> Array:
        return np.asarray(self.values[rows].toarray())

    def get_row(self, i: int) -> Array:
        row, stored = np.zeros(self.column_count), slice(*self.values.indptr[i : i + 2])
        row[self.values.indices[stored]] = self.values.data[stored]
        return row

    def take_rows(self, rows: Array, thread_count: int) -> Matrix:
        return SparseMatrix(self.values[rows])

    def take_columns(self, columns: Array, thread_count: int) -> Matrix:
        source, shape = self.values, (self.row_count, columns.size)
        if columns.size == 0:
            return SparseMatrix(type(source)(shape, dtype=source.dtype))
        column_map = np.zeros(self.column_count, np.int32)
        column_map[columns] = np.arange(1, columns.size + 1)
        # Pages that are never written cost nothing.
        data, indices = (
            np.empty(self.entry_count + 1, array.dtype) for array in (source.data, source.indices)
        )
        indptr = np.zeros_like(source.indptr)
        copy_selected_columns(self._kernel_data, column_map, (data, indices, indptr))
        for array in data, indices:
            array.resize(indptr[-1], refcheck=False)
        return SparseMatrix(type(source)((data, indices, indptr), shape))

    def to_row_major(self, thread_count: int) -> Matrix:
        return self

    def build_transpose(self, center: Array, thread_count: int) -> tuple[RowReader, Array]:
        columns = self.values.tocsc()
        counts = np.diff(columns.indptr)
        data = columns.data - np.repeat(center, counts) if center.any() else columns.data
        stored = as_read_only(data), as_unsigned(columns.indices), as_unsigned(columns.indptr)
        return SparseRows(*stored, 0, self.row_count, 0.0, None, None), 6 * counts

    @cached_property
    def products_per_row(self) -> float:
        lengths = self.values.indptr[1:] - self.values.indptr[:-1] + 1.0
        return float((lengths * lengths).sum()) / (2 * self.row_count)

    def _find_non_finite(self) -> Iterator[tuple[tuple[int, int], float]]:
        for position in np.flatnonzero(~np.isfinite(self.values.data)):
            i = int(np.searchsorted(self.values.indptr, position, side="right")) - 1
            yield (i, self.values.indices[position]), self.values.data[position]


Matrix = DenseMatrix | SparseMatrix


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must be a table of rows and columns, but its shape is {shape}")
    if shape[0] == 0:
        raise NoRowsError(f"{name} has no rows: its shape is {shape}")
    if shape[1] == 0:
        raise ValueError(f"{name} has no columns: its shape is {shape}")
    if shape[0] > MAX_ROWS or shape[1] > MAX_WEIGHTS:
        raise ValueError(
            f"{name} has shape {shape}; "
            f"the limits are {MAX_ROWS:,} rows and {MAX_WEIGHTS:,} columns"
        )


def convert_storage(matrix: Matrix, *, sparse: bool) -> Matrix:
    """Convert `matrix` to sparse or dense storage, since all chunks must use the same."""
    if matrix.is_sparse == sparse:
        return matrix
    compressed = csr_array(matrix.values, dtype=np.result_type(matrix.values.dtype, np.float32))
    return SparseMatrix(compressed) if sparse else DenseMatrix(compressed.toarray())


def check_weight_count(column_count: int, output_count: int) -> None:
    if output_count * column_count > MAX_WEIGHTS:
        raise ValueError(
            f"{column_count:,} columns of X for {output_count:,} classes of y exceed the limit of "
            f"{MAX_WEIGHTS:,} weights"
        )


def as_matrix(
    name: str,
    value: object,
    column_count: int | None,
    thread_count: int,
    *,
    for_prediction: bool = False,
) -> Matrix:
    """Validate `value`, except for finiteness, which the first pass checks at no extra cost.

    A vector is one feature. `column_count` is the number that a fitted model requires. With
    `for_prediction`, strided arrays and duplicate sparse entries are accepted.
    """
    matrix: Matrix
    if is_sparse(value):
        _check_shape(name, value.shape)
        compressed = as_csr(name, value)
        matrix = SparseMatrix(compressed if for_prediction else sum_duplicates(compressed))
    else:
        array = as_array(name, value)
        if array.ndim == 0:
            raise TypeError(
                f"{name} must be an array or a sparse matrix, not {type(value).__name__}"
            )
        if array.ndim == 1:
            if column_count not in (None, 1) and array.size:
                raise ValueError(
                    f"{name} must have {column_count} columns, but is a vector; "
                    "pass one row as [row]"
                )
            array = array[:, None]
        _check_shape(name, array.shape)
        matrix = DenseMatrix(_as_kernel_array(name, array, thread_count, for_prediction))
    if column_count not in (None, matrix.column_count):
        raise ValueError(
            f"{name} has {matrix.column_count} columns, but the model has {column_count}"
        )
    return matrix
