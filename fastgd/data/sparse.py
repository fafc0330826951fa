"""Validation of SciPy sparse matrices, before SciPy's unchecked C code converts them."""

import copy

import numpy as np
lazy from scipy.sparse import csr_array, sparray

from fastgd.data.arrays import as_floats, as_read_only
from fastgd.kernels.linalg.sparse import has_duplicates, has_sorted_indices
from fastgd.runtime.memory import Array


def _make_corruption_error(name: str, cause: str) -> ValueError:
    return ValueError(f"{name} is a corrupt sparse matrix: {cause}")


def as_unsigned(index: Array) -> Array:
    """Return an unsigned view, which avoids numba's negative-index check on every read."""
    signed_type, unsigned_type = (
        (np.int64, np.uint64) if index.itemsize > 4 else (np.int32, np.uint32)
    )
    if not (index.dtype == signed_type and index.flags.aligned and index.flags.c_contiguous):
        index = index.astype(signed_type, order="C")
    return as_read_only(index.view(unsigned_type))


def _check_indices(name: str, indices: object, limit: int) -> None:
    if not isinstance(indices, np.ndarray) or indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise _make_corruption_error(name, "its indices are not a vector of integers")
    if indices.size and as_unsigned(indices).max() >= limit:
        raise _make_corruption_error(name, f"an index lies outside 0 to {limit - 1}")


def _check_compressed(name: str, matrix: sparray) -> None:
    block_shape = matrix.data.shape[1:] if matrix.format == "bsr" else (1, 1)
    if matrix.data.ndim != (3 if matrix.format == "bsr" else 1) or 0 in block_shape:
        raise _make_corruption_error(name, "its data has the wrong shape")
    major, minor = (length // size for length, size in zip(matrix.shape, block_shape, strict=True))
    if matrix.format == "csc":
        major, minor = minor, major
    indptr = matrix.indptr
    _check_indices(name, indptr, min(len(matrix.indices), len(matrix.data)) + 1)
    if indptr.size != major + 1 or indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        raise _make_corruption_error(name, f"indptr must rise from 0 in {major + 1} entries")
    _check_indices(name, matrix.indices[: indptr[-1]], minor)


def _check_structure(name: str, matrix: sparray) -> None:
    if matrix.format in ("csr", "csc", "bsr"):
        _check_compressed(name, matrix)
    elif matrix.format == "coo":
        for indices, limit in zip((matrix.row, matrix.col), matrix.shape, strict=True):
            _check_indices(name, indices, limit)
            if indices.shape != matrix.data.shape:
                raise _make_corruption_error(name, "its indices and data differ in length")
    elif matrix.format == "lil":
        lengths = list(map(len, matrix.rows))
        if len(lengths) != matrix.shape[0] or lengths != list(map(len, matrix.data)):
            raise _make_corruption_error(name, "its rows and data differ in length")
    elif matrix.format == "dia":
        offsets = matrix.offsets
        if matrix.data.ndim != 2 or offsets.shape != matrix.data.shape[:1]:
            raise _make_corruption_error(name, "its offsets and data differ in length")
        are_valid = offsets.dtype.kind in "iu" and np.unique(offsets).size == offsets.size
        if not are_valid or (np.abs(offsets.astype(float)) > sum(matrix.shape) + 2**20).any():
            raise _make_corruption_error(
                name, "its offsets are not distinct integers near its shape"
            )


def as_csr(name: str, matrix: sparray) -> csr_array:
    """Return a float CSR matrix that shares memory with `matrix` where possible."""
    _check_structure(name, matrix)
    if matrix.format != "csr":
        if matrix.format not in ("lil", "dok"):  # Conversion sums duplicates, which may overflow.
            matrix = copy.copy(matrix)
            matrix.data = as_floats(name, matrix.data)
        matrix = matrix.tocsr()
        _check_compressed(name, matrix)
    entry_count, data = matrix.indptr[-1], matrix.data
    is_canonical = (
        data.size == matrix.indices.size == entry_count
        and matrix.indices.dtype == matrix.indptr.dtype
    )
    if not is_canonical or as_floats(name, data) is not data:
        arrays = as_floats(name, data[:entry_count]), matrix.indices[:entry_count], matrix.indptr
        matrix = csr_array(arrays, shape=matrix.shape)
    return matrix


def sum_duplicates(matrix: sparray) -> csr_array:
    indices, indptr = as_unsigned(matrix.indices), as_unsigned(matrix.indptr)
    # Kernels accept unsorted rows, and sorting them costs many passes.
    if not has_sorted_indices(indices, indptr) and has_duplicates(
        indices, indptr, np.full(matrix.shape[1], 0, np.uint32)
    ):
        matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), matrix.shape, copy=True)
        matrix.sum_duplicates()
    return matrix
