"""Recognition of tables, and of options that name one of their columns."""

import numbers
from collections.abc import Mapping, Sized
from typing import Any, cast

import numpy as np

from fastgd.data.arrays import NoRowsError, check_index_alignment, is_dask, is_sparse
from fastgd.data.dataframe_reader import DataFrameReader
from fastgd.data.labels import normalize_label
from fastgd.data.mapping_reader import MappingReader
from fastgd.data.table_reader import LabelColumn, TableReader, suggest_name
from fastgd.runtime.memory import Array


def is_table(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    if isinstance(value, Mapping):
        return not is_sparse(value)  # SciPy's DOK format is a dict.
    # A proxy, such as formulaic's ModelMatrix, reports the class that it wraps in `__class__`.
    return hasattr(value.__class__, "columns") and not is_dask(value)


def count_rows(X: object) -> int:
    if hasattr(X, "shape"):
        return int(X.shape[0])
    return (
        as_table_reader("X", X, allow_empty=True).row_count if is_table(X) else len(cast(Sized, X))
    )


def as_table_reader(name: str, table: object, *, allow_empty: bool = False) -> TableReader:
    reader: TableReader
    if isinstance(table, TableReader):
        reader = table
    elif isinstance(table, Mapping | list | tuple | np.ndarray):
        reader = MappingReader(name, table)
    else:
        reader = DataFrameReader(name, table)
    if not (reader.row_count or allow_empty):
        raise NoRowsError(f"{name} has no rows")
    if not (reader.keys or allow_empty):
        raise ValueError(f"{name} has no columns")
    return reader


def _find_named_column(option: str, value: str, X: object, name: str) -> tuple[TableReader, str]:
    if not is_table(X):
        raise TypeError(f"{option} is the column {value!r}, so {name} must be a table that has it")
    reader, column = as_table_reader(name, X), value.strip()
    if column not in reader.keys:
        hint = suggest_name(column, reader.keys)
        raise ValueError(f"{option} is the column {value!r}, which {name} lacks.{hint}")
    return reader, column


def resolve_row_values(option: str, value: object, X: object, name: str = "X") -> Any:
    """Return the per-row option `value`, or the column of X that it names."""
    if option == "sample_weight" and isinstance(value, numbers.Real):
        return np.full(count_rows(X), value)
    if not isinstance(value, str):
        check_index_alignment(option, value, X, name)
        return value
    reader, column = _find_named_column(option, value, X, name)
    reader.check_finite(column, values := reader.read_numbers(column))
    return values


def read_label_column(option: str, value: str, X: object) -> Array:
    """Return the column of X that `value` names, which may hold numbers or text."""
    reader, column = _find_named_column(option, value, X, "X")
    contents = reader.read_column(column)
    if not isinstance(contents, LabelColumn):
        return contents
    return np.array([*map(normalize_label, contents.raw_labels)], object)[contents.codes]
