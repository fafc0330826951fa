"""The base class of table readers, which validates and factorises the cells of a column."""

import datetime
import difflib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from fastgd.data.arrays import REAL_TYPES
from fastgd.data.labels import as_text, is_blank, normalize_label
from fastgd.data.text_detection import DATES_MESSAGE, find_non_numeric_label
from fastgd.runtime.memory import Array

_MISSING_MESSAGE = "a value is missing; drop or fill the missing values"
_INVALID_CELL_MESSAGE = "a cell must be one number or one label"
_TIME_TYPES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
CATEGORICAL_DTYPES = "Categorical", "Enum", "category"
MISSING_LABEL = ""  # No other label is blank.


def make_cell_error(name: str, column: str, row: int, cell: object, problem: str) -> ValueError:
    return ValueError(f"column {column!r} of {name} has {cell!r:.60} in row {row}: {problem}")


def suggest_name(requested: str, names: Iterable[str]) -> str:
    """Return a hint with the closest match to `requested` in `names`, or an empty string."""
    folded = {name.casefold(): name for name in names}
    matches = difflib.get_close_matches(requested.casefold(), folded, 1)
    return f" Is {folded[matches[0]]!r} meant?" if matches else ""


@dataclass
class LabelColumn:
    """A factorised text or categorical column, with each label's count and an example row."""

    counts: Counter[str]
    example_rows: dict[str, int]
    # The dtype is categorical, so the values are labels even if they look numeric.
    is_categorical: bool
    raw_labels: list[str]  # The unique cells as text, before normalisation.
    codes: Array  # Each row's index into `raw_labels`.


def _factorize_cells(cells: list[object]) -> tuple[Array, list[object]]:
    """Return each cell's index into the unique cells, and the unique cells."""
    code_by_cell = {cell: k for k, cell in enumerate(dict.fromkeys(cells))}
    codes = np.fromiter(map(code_by_cell.__getitem__, cells), np.intp, len(cells))
    return codes, list(code_by_cell)


def _find_cell_problem(cell: object, *, is_categorical: bool) -> str | None:
    """Return why `cell` is invalid, or None if it is a label or a number."""
    if is_blank(cell):
        return _MISSING_MESSAGE
    if is_categorical or isinstance(cell, str):
        return None
    if isinstance(cell, _TIME_TYPES) or hasattr(cell, "to_timestamp"):  # A pandas Period.
        return DATES_MESSAGE
    return None if isinstance(cell, REAL_TYPES) else _INVALID_CELL_MESSAGE


class TableReader(ABC):
    """Base class of table readers. Columns are identified by `str(key).strip()`."""

    name: str  # The argument name, for error messages.
    row_count: int
    keys: dict[str, Hashable]  # Maps each column name to its original key.
    index_columns: frozenset[str] = frozenset()  # Columns that store a pandas index.
    # If set, a blank cell is NaN among numbers and `MISSING_LABEL` among labels, and no error.
    allows_missing = False

    def _set_keys(self, keys: Iterable[Hashable]) -> None:
        self.keys = {}
        for key in keys:
            if (column := str(key).strip()) in self.keys:
                raise ValueError(f"{self.name} has two columns of the same name, {column!r}")
            self.keys[column] = key

    @abstractmethod
    def _read_numeric_array(self, column: str) -> Array | None:
        """Return the column if its dtype is numeric, else None."""

    @abstractmethod
    def read_cells(self, column: str) -> list[object]:
        """Return the column as Python objects."""

    def _factorize_column(self, column: str) -> tuple[Array, list[object]]:
        return _factorize_cells(self.read_cells(column))

    def is_numeric(self, column: str) -> bool:
        return self._read_numeric_array(column) is not None

    @abstractmethod
    def is_categorical(self, column: str) -> bool:
        """Return whether the column has a categorical dtype."""

    @abstractmethod
    def get_categories(self, column: str) -> Iterable[object]:
        """Return the categories of a categorical column, including the unused ones."""

    @abstractmethod
    def has_category_order(self, column: str) -> bool:
        """Return whether the user chose the order of the column's categories."""

    def as_floats(self) -> Array | None:
        """Return the table as an array if all columns have one float dtype; may avoid a copy."""
        return None

    def read_column(self, column: str, *, as_labels: bool = False) -> Array | LabelColumn:
        """Return a numeric column as an array, and any other as a `LabelColumn`."""
        if (values := self._read_numeric_array(column)) is not None:
            return values
        is_categorical = as_labels or self.is_categorical(column)
        try:
            codes, unique_cells = self._factorize_column(column)
        except TypeError, NotImplementedError:
            raise make_cell_error(
                self.name, column, 0, self.read_cells(column)[0], _INVALID_CELL_MESSAGE
            ) from None
        rows = np.empty(len(unique_cells), np.intp)
        rows[codes[::-1]] = np.arange(codes.size)[::-1]
        for k, (cell, row) in enumerate(zip(unique_cells, rows.tolist(), strict=True)):
            if self.allows_missing and is_blank(cell):
                unique_cells[k] = None  # NumPy converts it to NaN.
            elif problem := _find_cell_problem(cell, is_categorical=is_categorical):
                raise make_cell_error(self.name, column, row, cell, problem)
        if not is_categorical and not any(isinstance(cell, str) for cell in unique_cells):
            return np.array(unique_cells, np.float64)[codes]
        raw_labels = [MISSING_LABEL if cell is None else as_text(cell) for cell in unique_cells]
        counts = Counter[str]()
        labels = list(map(normalize_label, raw_labels))
        for label, count in zip(labels, np.bincount(codes).tolist(), strict=True):
            counts[label] += count
        example_rows = dict(zip(labels, rows.tolist(), strict=True))
        return LabelColumn(counts, example_rows, is_categorical, raw_labels, codes)

    def read_numbers(self, column: str, contents: Array | LabelColumn | None = None) -> Array:
        contents = self.read_column(column) if contents is None else contents
        if isinstance(contents, LabelColumn):
            label = find_non_numeric_label(contents.counts)
            problem = "the model takes numbers in this column"
            raise make_cell_error(self.name, column, contents.example_rows[label], label, problem)
        return contents

    def check_finite(self, column: str, values: Array) -> None:
        is_invalid = np.isinf(values) if self.allows_missing else ~np.isfinite(values)
        for row in np.flatnonzero(is_invalid)[:1]:
            cell = float(values[row])
            problem = _MISSING_MESSAGE if cell != cell else "it is infinite"
            raise make_cell_error(self.name, column, row, cell, problem)
