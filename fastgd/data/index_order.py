"""Comparing the row order of two pandas or Dask indexes, without collecting either one."""

from typing import Any, NamedTuple

import numpy as np
lazy import dask
lazy from dask.delayed import Delayed
lazy from pandas.util import hash_pandas_object  # type: ignore[import-untyped]

_MODULUS = 2**64


class _Checksum(NamedTuple):
    row_count: int
    unordered: int  # The sum of the labels' hashes.
    ordered: int  # The sum of each hash times its row number.


def _compute_checksum(index: object) -> _Checksum:
    hashes = hash_pandas_object(index, index=False).to_numpy()
    row_numbers = np.arange(hashes.size, dtype=np.uint64)
    return _Checksum(hashes.size, int(hashes.sum()), int(hashes @ row_numbers))


def _concatenate_checksums(checksums: list[_Checksum]) -> _Checksum:
    row_count = unordered = ordered = 0
    for partition in checksums:
        ordered += partition.ordered + row_count * partition.unordered
        unordered += partition.unordered
        row_count += partition.row_count
    return _Checksum(row_count, unordered % _MODULUS, ordered % _MODULUS)


def _schedule_checksums(index: Any) -> list[_Checksum | Delayed]:
    if not dask.is_dask_collection(index):
        return [_compute_checksum(index)]
    # Without optimisation, two columns of one data frame share the tasks that read it.
    partitions = index.to_delayed(optimize_graph=False)
    return [dask.delayed(_compute_checksum)(partition) for partition in partitions]


def is_permutation(index: object, other: object) -> bool:
    """Whether the indexes hold the same labels in different orders. One or both are Dask's."""
    partitions = dask.compute(_schedule_checksums(index), _schedule_checksums(other))
    left, right = map(_concatenate_checksums, partitions)
    same_labels = (left.row_count, left.unordered) == (right.row_count, right.unordered)
    return same_labels and left.ordered != right.ordered
