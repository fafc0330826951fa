"""Matching the columns of `train`'s tables by name, between chunks and with `validation`."""

from collections.abc import Hashable
from typing import Any

from fastgd.data.arrays import is_sparse
from fastgd.runtime.memory import Array


def _get_column_names(value: Any) -> list[Hashable] | None:
    if hasattr(type(value), "column_names"):  # Arrow's `columns` holds the data.
        return list(value.column_names)
    return list(value.columns) if hasattr(value, "columns") and not is_sparse(value) else None


class ColumnOrder:
    """The first table seen at each position of the data tuple defines that position's order."""

    def __init__(self) -> None:
        self._references: dict[int, tuple[str, list[Hashable]]] = {}

    def reorder_columns(self, name: str, position: int, table: object, array: Array) -> Array:
        """Return `array`, which holds the values of `table`, in the reference order."""
        if (names := _get_column_names(table)) is None:
            return array
        reference_name, expected = self._references.setdefault(position, (name, names))
        if names == expected:
            return array
        indices = {column: index for index, column in enumerate(names)}
        if indices.keys() != set(expected) or not len(indices) == len(names) == len(expected):
            missing = [column for column in expected if column not in indices]
            unexpected = [column for column in names if column not in expected]
            raise ValueError(
                f"the columns of {name} do not match those of {reference_name} one to one: "
                f"missing {missing!s:.200}, unexpected {unexpected!s:.200}. Tables are matched by "
                "column name; pass an array to match by position."
            )
        return array.take([indices[column] for column in expected], axis=1)
