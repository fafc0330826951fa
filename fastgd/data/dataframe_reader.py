"""The reader of pandas, Polars and Arrow tables."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as narwhals

from fastgd.data.table_reader import CATEGORICAL_DTYPES, TableReader
from fastgd.runtime.memory import Array

_STORED_INDEX = re.compile(r"__index_level_\d+__")


def _is_arrow_dictionary(cells: object) -> bool:
    """Whether this is a dictionary-encoded Arrow array, or a pandas column that holds one."""
    if hasattr(cells, "dtype"):
        return str(cells.dtype).startswith("dictionary<")
    return hasattr(cells, "type") and str(cells.type).startswith("dictionary<")


def _as_arrow_series(array: object) -> narwhals.Series[Any]:
    return narwhals.from_dict({"cells": array}, backend="pyarrow")["cells"]


class DataFrameReader(TableReader):
    """Reads pandas, Polars and Arrow tables through narwhals."""

    def __init__(self, name: str, table: Any) -> None:
        if type(table) is not table.__class__:
            table = inspect.unwrap(table)
        if type(table).__name__ == "RecordBatch":
            table = narwhals.from_arrow(table, backend="pyarrow").to_native()
        try:
            self.frame = narwhals.from_native(table, eager_only=True)
        except TypeError:
            type_name = type(table).__name__
            raise TypeError(f"{name} is a {type_name}; pass a table that is in memory") from None
        self.name, self.row_count, schema = name, len(self.frame), self.frame.schema
        self._set_keys(list(schema))
        self.dtypes = {column: schema[key] for column, key in self.keys.items()}
        index_names = [*filter(_STORED_INDEX.fullmatch, self.keys)]
        if self.frame.implementation.is_pyarrow() and table.schema.pandas_metadata:
            index_names += table.schema.pandas_metadata["index_columns"]
        self.index_columns = frozenset(str(key).strip() for key in index_names)

    def is_numeric(self, column: str) -> bool:
        dtype = self.dtypes[column]
        # NumPy has no such type.
        is_integer = dtype.is_integer() and not str(dtype).endswith("128")
        return bool(is_integer or dtype.is_float() or str(dtype) == "Boolean")

    def _read_numeric_array(self, column: str) -> Array | None:
        if not self.is_numeric(column):
            return None
        # A third of the cost of a narwhals Series.
        values = self.frame.to_native()[self.keys[column]].to_numpy()
        return values if values.dtype.kind in "fiub" else None

    def read_cells(self, column: str) -> list[object]:
        return self.frame.get_column(self.keys[column]).to_list()

    def _factorize_column(self, column: str) -> tuple[Array, list[object]]:
        native = self.frame.get_column(self.keys[column]).to_native()
        # pandas factorises in one pass.
        if hasattr(native, "factorize") and native.dtype != np.dtype(object):
            codes, unique_cells = native.factorize(use_na_sentinel=False)
            return codes, unique_cells.tolist()
        return super()._factorize_column(column)

    def is_categorical(self, column: str) -> bool:
        return str(self.dtypes[column]).startswith(CATEGORICAL_DTYPES)

    def get_categories(self, column: str) -> Iterable[object]:
        series = self.frame.get_column(self.keys[column])
        if self.frame.implementation.is_pandas_like() and _is_arrow_dictionary(series.to_native()):
            series = _as_arrow_series(series.to_arrow())  # pandas has no `.cat` for this dtype.
        return series.cat.get_categories().to_list()

    def has_category_order(self, column: str) -> bool:
        by_pandas = self.frame.implementation.is_pandas_like() and self.is_categorical(column)
        return by_pandas or str(self.dtypes[column]).startswith("Enum")

    def as_floats(self) -> Array | None:
        has_uniform_dtype = set(map(str, self.dtypes.values())) in ({"Float64"}, {"Float32"})
        return self.frame.to_numpy() if has_uniform_dtype else None


def as_categorical_frame(name: str, column: str, cells: object) -> DataFrameReader | None:
    """A one-column table, if `cells` is a categorical column of pandas, Polars or Arrow."""
    if isinstance(cells, list | np.ndarray):
        return None
    series: object = narwhals.from_native(cells, series_only=True, pass_through=True)
    if not isinstance(series, narwhals.Series):
        if not _is_arrow_dictionary(cells):
            return None
        series = _as_arrow_series(cells)
    if not str(series.dtype).startswith(CATEGORICAL_DTYPES):
        return None
    return DataFrameReader(name, series.alias(column).to_frame().to_native())
