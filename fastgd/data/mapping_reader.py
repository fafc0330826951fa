"""The reader of dicts of columns, lists of records and record arrays."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastgd.data.arrays import as_array, check_index_alignment
from fastgd.data.dataframe_reader import as_categorical_frame
from fastgd.data.table_reader import CATEGORICAL_DTYPES, TableReader
from fastgd.runtime.memory import Array

type PlainTable = Mapping[Hashable, object] | Sequence[Mapping[Hashable, object]] | Array


def _is_scalar(value: object) -> bool:
    return (
        isinstance(value, str | bytes)
        or not hasattr(value, "__len__")
        or getattr(value, "ndim", 1) == 0
    )


def _as_column_mapping(name: str, table: PlainTable) -> Mapping[Hashable, Any]:
    if isinstance(table, Mapping):
        return table
    if isinstance(table, np.ndarray):
        return {key: table[key] for key in table.dtype.names or ()}
    for row, record in enumerate(table):
        if not isinstance(record, Mapping):
            raise TypeError(f"{name} is a list of records, but row {row} is {record!r:.60}")
    keys = dict.fromkeys(key for record in table for key in record)
    return {key: [record.get(key) for record in table] for key in keys}


class MappingReader(TableReader):
    """Reads dicts, lists of records and record arrays.

    A scalar is broadcast to a column, so a dict of scalars is one row.
    """

    def __init__(self, name: str, table: PlainTable) -> None:
        self.name = name
        columns = _as_column_mapping(name, table)
        self._set_keys(columns)
        self.columns = dict(zip(self.keys, columns.values(), strict=True))
        lengths = {
            column: len(cells) for column, cells in self.columns.items() if not _is_scalar(cells)
        }
        first_column, self.row_count = next(iter(lengths.items()), ("", 1))
        for column, cells in self.columns.items():
            if column not in lengths:
                cell = cells[()] if isinstance(cells, np.ndarray) else cells
                self.columns[column] = [cell] * self.row_count
            elif isinstance(cells, Mapping | set):
                raise TypeError(f"column {column!r} of {name} must be a list, not {cells!r:.60}")
            elif lengths[column] != self.row_count:
                raise ValueError(
                    f"column {column!r} of {name} has {lengths[column]} values, "
                    f"but {first_column!r} has {self.row_count}"
                )
            else:
                check_index_alignment(
                    f"column {column!r}",
                    cells,
                    self.columns[first_column],
                    f"column {first_column!r}",
                )
        self._categorical_frames = {
            column: reader
            for column, cells in self.columns.items()
            if (reader := as_categorical_frame(name, column, cells))
        }

    def _read_numeric_array(self, column: str) -> Array | None:
        if self.is_categorical(column):
            return None
        values = as_array(f"column {column!r} of {self.name}", self.columns[column])
        return values if values.dtype.kind in "fiub" and values.ndim == 1 else None

    def read_cells(self, column: str) -> list[object]:
        if reader := self._categorical_frames.get(column):
            return reader.read_cells(column)
        cells = self.columns[column]
        if isinstance(cells, list | tuple):
            return list(cells)
        array = np.asarray(cells)
        return list(array) if array.dtype.kind in "Mm" else array.tolist()

    def is_categorical(self, column: str) -> bool:
        if column in self._categorical_frames:
            return True
        return str(getattr(self.columns[column], "dtype", "")).startswith(CATEGORICAL_DTYPES)

    def get_categories(self, column: str) -> Iterable[object]:
        if reader := self._categorical_frames.get(column):
            return reader.get_categories(column)
        return getattr(self.columns[column].dtype, "categories", ())

    def has_category_order(self, column: str) -> bool:
        reader = self._categorical_frames.get(column)
        return reader.has_category_order(column) if reader else self.is_categorical(column)
