"""Checking and slicing the structure of compressed sparse matrices."""

import numpy as np

from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array


@kernel
def has_sorted_indices(indices: Array, indptr: Array) -> bool:
    """Return whether `indices` strictly increase within every row, which excludes duplicates."""
    violation_count = 0
    for i in range(indptr.size - 1):
        for position in range(np.uint64(indptr[i] + 1), np.uint64(indptr[i + 1])):
            violation_count += indices[position] <= indices[position - np.uint64(1)]
        if violation_count:
            return False
    return True


@kernel
def has_duplicates(indices: Array, indptr: Array, last_row: Array) -> bool:
    """Return whether any row stores a column twice. `last_row` is one zero for each column."""
    for i in range(indptr.size - 1):
        for position in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            if last_row[indices[position]] == i + 1:
                return True
            last_row[indices[position]] = i + 1
    return False


@kernel
def update_next_columns(indices: Array, indptr: Array, next_columns: Array) -> None:
    """Lower `next_columns[j]` to the smallest column index that directly follows j in any row."""
    for i in range(indptr.size - 1):
        for position in range(np.uint64(indptr[i] + 1), np.uint64(indptr[i + 1])):
            j = indices[position - np.uint64(1)]
            next_columns[j] = min(next_columns[j], np.int64(indices[position]))


@kernel
def copy_selected_columns(
    source: tuple[Array, Array, Array], column_map: Array, target: tuple[Array, Array, Array]
) -> None:
    """Copy the entries of `source` with `column_map[j]` > 0 to column `column_map[j] - 1`.

    The data and index arrays of `target` need one extra element.
    """
    (data, indices, indptr), (target_data, target_indices, target_indptr) = source, target
    entry_count = np.uint64(0)
    for i in range(indptr.size - 1):
        for position in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            column = column_map[indices[position]]
            target_data[entry_count], target_indices[entry_count] = data[position], column - 1
            # A branch here would be mispredicted half the time.
            entry_count += np.uint64(column > 0)
        target_indptr[i + 1] = entry_count
