"""Inference of a `TableSchema` from training tables."""

import re

import numpy as np

from fastgd import budget
from fastgd.data.cluster_labels import get_cluster_columns
from fastgd.data.frames import as_table_reader
from fastgd.data.labels import as_text, normalize_label, warn_near_duplicate_labels
from fastgd.data.schema import TableSchema
from fastgd.data.table_reader import LabelColumn, TableReader, make_cell_error
from fastgd.data.text_detection import detect_numbers_or_dates, find_non_numeric_label
from fastgd.notices import emit_warning
from fastgd.runtime.memory import Array

# The names that pandas and Polars give a blank header.
_UNNAMED = re.compile(r"(Unnamed: 0(\.\d+)?)?")
_MIN_ROWS_FOR_ID_WARNING = 20  # With fewer rows, all labels may differ by chance.


def _as_column_name(option: object) -> str | None:
    return option.strip() if isinstance(option, str) else None


class SchemaScanner:
    """Collects which columns are numeric, and the labels of the rest, over a table or chunks."""

    def __init__(
        self,
        name: str,
        table: object,
        weight: object = None,
        offset: object = None,
        *,
        include_unused_labels: bool = False,
        clusters: object = None,
    ) -> None:
        """Scan `table`, skipping the columns named by `weight`, `offset` and `clusters`.

        With `include_unused_labels`, the unused categories of a categorical dtype are kept.
        """
        reader = as_table_reader(name, table)
        self.name, self.weight, self.offset = name, _as_column_name(weight), _as_column_name(offset)
        self.reader: TableReader | None = reader
        self.contents: dict[str, Array | LabelColumn | None] = {}
        self.category_orders: dict[str, list[object]] = {}
        cluster_columns = get_cluster_columns(clusters)
        for column in reader.keys:
            if (
                column in (self.weight, self.offset, *cluster_columns)
                or column in reader.index_columns
            ):
                continue
            budget.charge_work(0)
            contents = self.contents[column] = (
                None if reader.is_numeric(column) else reader.read_column(column)
            )
            if isinstance(contents, LabelColumn) and reader.has_category_order(column):
                self.category_orders[column] = list(reader.get_categories(column))
            if (
                include_unused_labels
                and isinstance(contents, LabelColumn)
                and contents.is_categorical
            ):
                unused = (
                    normalize_label(as_text(label)) for label in reader.get_categories(column)
                )
                contents.counts.update(dict.fromkeys(unused, 0))
        if not self.contents:
            raise ValueError(f"{name} has no columns that can be features")
        self._reject_index_column(reader, next(iter(self.contents)))

    def _reject_index_column(self, reader: TableReader, column: str) -> None:
        if _UNNAMED.fullmatch(column):
            contents = reader.read_column(column)
            cells = contents.codes if isinstance(contents, LabelColumn) else contents
            if np.unique(cells).size == reader.row_count > 1:
                raise ValueError(
                    f"column {column!r} of {self.name} has no heading and differs in every row, "
                    "like an index that was saved with the table; drop it (in pandas, read with "
                    "index_col=0), or name it if it is a feature"
                )

    def drop_row_data(self) -> SchemaScanner:
        """Discard the per-row data in place, and return self."""
        self.reader = None
        for column, contents in self.contents.items():
            if isinstance(contents, LabelColumn):
                contents.raw_labels, contents.codes = [], contents.codes[:0].copy()
            else:
                self.contents[column] = None
        return self

    def merge(self, other: SchemaScanner) -> SchemaScanner:
        for column in self.contents.keys() ^ other.contents.keys():
            raise ValueError(f"column {column!r} is in some chunks of {self.name}, but not in all")
        for column, contents in self.contents.items():
            other_contents = other.contents[column]
            if isinstance(contents, LabelColumn) and isinstance(other_contents, LabelColumn):
                contents.counts.update(other_contents.counts)
                contents.example_rows = other_contents.example_rows | contents.example_rows
            elif isinstance(text_column := contents or other_contents, LabelColumn):
                label = find_non_numeric_label(text_column.counts)
                problem = "it is text in that chunk, but numbers in another"
                raise make_cell_error(
                    self.name, column, text_column.example_rows[label], label, problem
                )
        return self

    def _resolve_labels(
        self, column: str, label_column: LabelColumn, previous_labels: list[str]
    ) -> list[str]:
        location, row_count = f"column {column!r} of {self.name}", label_column.counts.total()
        if not label_column.is_categorical:
            if detection := detect_numbers_or_dates(label_column.counts):
                label, problem = detection
                raise make_cell_error(
                    self.name, column, label_column.example_rows[label], label, problem
                )
            if row_count >= _MIN_ROWS_FOR_ID_WARNING and len(label_column.counts) > 0.9 * row_count:
                emit_warning(
                    f"{location} has {len(label_column.counts):,} labels in {row_count:,} rows, "
                    f"such as {min(label_column.counts)!r:.60}, so the model can memorise those "
                    "rows. Drop it if it is a row identifier, or give it a categorical type to "
                    "keep it."
                )
        labels = sorted(label_column.counts)
        warn_near_duplicate_labels(location, labels)
        return (
            previous_labels
            if set(map(normalize_label, previous_labels)) == label_column.counts.keys()
            else labels
        )

    def build_schema(self, previous_schema: TableSchema | None = None) -> TableSchema:
        """Return the schema, in the order and spelling of `previous_schema` where they match."""
        has_same_names = previous_schema and set(previous_schema.names) == self.contents.keys()
        names = list(previous_schema.names if previous_schema and has_same_names else self.contents)
        previous_categories = previous_schema.categories if previous_schema else {}
        categories = {
            column: self._resolve_labels(column, contents, previous_categories.get(column, []))
            for column in names
            if isinstance(contents := self.contents[column], LabelColumn)
        }
        return TableSchema(names, categories, None, self.weight, self.offset, self.category_orders)
