"""The signs that occur in each column within each group of rows."""

import numpy as np

from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array

POSITIVE, NEGATIVE = 1, 2  # The bits of `sign_flags`, whose shape is groups x columns.


@kernel
def record_dense_signs(X: Array, row_indices: Array, groups: Array, sign_flags: Array) -> None:
    for index in range(row_indices.size):
        row, group_flags = X[row_indices[index]], sign_flags[groups[index]]
        for j in range(np.uint64(row.size)):
            group_flags[j] |= POSITIVE * (row[j] > 0) + NEGATIVE * (row[j] < 0)


@kernel
def record_sparse_signs(
    X: tuple[Array, Array, Array], row_indices: Array, groups: Array, sign_flags: Array
) -> None:
    data, indices, indptr = X
    for index in range(row_indices.size):
        i, group_flags = row_indices[index], sign_flags[groups[index]]
        for position in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            group_flags[indices[position]] |= POSITIVE * (data[position] > 0) + NEGATIVE * (
                data[position] < 0
            )
