"""A sparse matrix in the data of `train`: validated CSR rows that slice like an array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
lazy import scipy.sparse
lazy from scipy.sparse import sparray

from fastgd.data.arrays import format_element, make_non_finite_error
from fastgd.data.sparse import as_csr
from fastgd.runtime.memory import Array

# A capacity costs only untouched memory, and a generous one serves most chunks with one program.
_MIN_ROW_CAPACITY = 512
_MAX_GENEROUS_CAPACITY = 2**25  # Entries of a batch.


class RowLengths(NamedTuple):
    """Entries in a row, as powers of two, so that similar matrices share their compiled code."""

    capacity: int  # No row has more.
    expected: int  # At least the mean.

    def merge(self, other: RowLengths) -> RowLengths:
        return RowLengths(*map(max, self, other, strict=True))


class SparseRows:
    """The part of an ndarray's interface that `train` uses. Subsets inherit `row_lengths`."""

    ndim = 2

    def __init__(self, matrix: sparray, row_lengths: RowLengths) -> None:
        """`matrix` is a valid float CSR matrix, whose `indptr` no user can change."""
        self._matrix, self.row_lengths = matrix, row_lengths
        self.shape: tuple[int, int] = matrix.shape
        self.dtype: np.dtype[Any] = matrix.dtype
        self.index_dtype: np.dtype[Any] = matrix.indices.dtype
        self.is_matrix = isinstance(matrix, scipy.sparse.spmatrix)

    @property
    def buffers(self) -> tuple[Array, Array, Array]:
        """The values, their columns, and where each row starts in those."""
        return self._matrix.data, self._matrix.indices, self._matrix.indptr

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def compute_batch_capacity(self, row_count: int) -> int:
        """Return more than the entry count of any batch of `row_count` rows.

        A very large bound holds only for distinct rows. Only the search for an error repeats one.
        """
        capacity = row_count * self.row_lengths.capacity
        if capacity > _MAX_GENEROUS_CAPACITY:
            capacity = min(
                capacity, max(_round_up_to_power(self._matrix.nnz), _MAX_GENEROUS_CAPACITY)
            )
        return capacity + 1

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | Array) -> Any:
        """Return a copy of `rows`. A single row is a dense vector."""
        if isinstance(rows, int):
            return self._matrix[[rows]].toarray()[0]
        return SparseRows(self._matrix[rows], self.row_lengths)

    def take(self, rows: Array, axis: int = 0) -> SparseRows:
        assert axis == 0
        return self[rows]

    def copy(self) -> SparseRows:
        return SparseRows(self.to_scipy(), self.row_lengths)

    def astype(self, dtype: DTypeLike) -> SparseRows:
        return SparseRows(self.to_scipy(dtype), self.row_lengths)

    def widen_lengths(self, row_lengths: RowLengths) -> SparseRows:
        return SparseRows(self._matrix, self.row_lengths.merge(row_lengths))

    def to_scipy(self, dtype: DTypeLike | None = None) -> sparray:
        """Return a copy: many of SciPy's operations sum duplicates in place."""
        matrix = self._matrix.copy()
        matrix.data = matrix.data.astype(dtype or self.dtype, copy=False)
        return matrix

    @staticmethod
    def concatenate(parts: Sequence[SparseRows]) -> SparseRows:
        matrix = scipy.sparse.vstack([part._matrix for part in parts], format="csr")
        row_lengths = RowLengths(*np.max([part.row_lengths for part in parts], axis=0).tolist())
        return SparseRows(type(parts[0]._matrix)(matrix), row_lengths)


def _round_up_to_power(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _check_finite(name: str, matrix: sparray, row_offset: int) -> None:
    if not (is_finite := np.isfinite(matrix.data)).all():
        position = int(is_finite.argmin())
        row = row_offset + int(np.searchsorted(matrix.indptr, position, "right")) - 1
        location = format_element(name, (row, matrix.indices[position]))
        raise make_non_finite_error(location, float(matrix.data[position]))


def as_sparse_rows(name: str, value: sparray, row_offset: int = 0) -> SparseRows:
    """Validate `value`. The result shares the values and columns of a float CSR matrix.

    `row_offset` is the index of its first row in the full input.
    """
    if value.ndim != 2 or not value.shape[1]:
        raise ValueError(
            f"{name} is sparse, so it must have two axes and some columns, but its shape is "
            f"{value.shape}"
        )
    source = as_csr(name, value)
    is_matrix = isinstance(value, scipy.sparse.spmatrix)
    # Generated code trusts `indptr`, which a callback could change in the user's matrix.
    buffers = source.data, np.require(source.indices, requirements=["C", "A"]), source.indptr.copy()
    matrix = (scipy.sparse.csr_matrix if is_matrix else scipy.sparse.csr_array)(
        buffers, shape=source.shape
    )
    _check_finite(name, matrix, row_offset)
    row_count, column_count = matrix.shape
    max_length = int(np.diff(matrix.indptr).max(initial=0))
    capacity = max(max_length, min(column_count, _MIN_ROW_CAPACITY))
    mean_length = -(-matrix.nnz // max(row_count, 1))
    return SparseRows(matrix, RowLengths(*map(_round_up_to_power, (capacity, mean_length))))
