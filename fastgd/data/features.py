"""Encoding of an in-memory X as a matrix, matching columns by name where it has names."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastgd.data.frames import as_table_reader, is_table
from fastgd.data.matrix import Matrix, SparseMatrix, as_matrix
from fastgd.data.schema import TableSchema
from fastgd.data.schema_inference import SchemaScanner
from fastgd.data.table_encoding import ColumnCache, UnseenLabels, encode_table
from fastgd.data.table_reader import TableReader
from fastgd.notices import emit_warning


def interpret_series(X: Any, columns: TableSchema | None) -> Any:
    """Interpret a Series as the model's only column or, for pandas, as one row, by its names."""
    if columns is None or getattr(X, "ndim", 1) != 1 or not hasattr(X, "name"):
        return X
    if [str(X.name).strip()] == columns.names:
        return {X.name: X}
    is_row = hasattr(X, "keys") and not isinstance(X, Mapping) and columns.names[0] in X
    return dict(X) if is_row and len(columns.names) > 1 else X


def _encode_frame(
    columns: TableSchema,
    frame: TableReader,
    cached_columns: ColumnCache,
    feature_count: int | None,
    thread_count: int,
) -> tuple[Matrix, dict[str, UnseenLabels]]:
    values, unseen = encode_table(columns, frame, cached_columns, thread_count)
    matrix = (
        SparseMatrix(values)
        if columns.categories
        else as_matrix(frame.name, values, feature_count, thread_count)
    )
    matrix.source_table = columns, frame
    return matrix, unseen


def make_positional_schema(X: object, frame: TableReader) -> TableSchema:
    """Return the schema of the table X, for a model that has no column names."""
    if isinstance(X, Mapping | list | tuple):
        raise TypeError(
            f"the model was fitted on an array, so {frame.name} cannot be given by name"
        )
    return TableSchema([key for key in frame.keys if key not in frame.index_columns], {})


def check_table_not_required(name: str, X: object, columns: TableSchema | None) -> None:
    """Reject the array X if the model has categorical `columns`."""
    if columns and columns.categories and np.shape(cast(ArrayLike, X))[:1] != (0,):
        raise TypeError(
            f"{name} must be a table with the columns {columns.names[:10]}, as in training"
        )


def warn_missing_names(name: str, columns: TableSchema | None) -> None:
    """Warn that an array is matched by position, if the model has named `columns`."""
    if columns and columns.names != list(map(str, range(len(columns.names)))):
        # The message starts like scikit-learn's, so that existing warning filters match it.
        emit_warning(
            f"{name} does not have valid feature names, but the model was fitted on a table. "
            f"Its columns are taken to be {columns.names[:10]}, in that order."
        )


def encode_features(
    name: str,
    X: object,
    columns: TableSchema | None,
    feature_count: int | None = None,
    thread_count: int = 1,
    *,
    for_prediction: bool = False,
) -> tuple[Matrix, dict[str, UnseenLabels]]:
    """Return X as `feature_count` features, and the unseen labels of each categorical column."""
    if is_table(X):
        frame = as_table_reader(name, X)
        columns = columns or make_positional_schema(X, frame)
        return _encode_frame(columns, frame, {}, feature_count, thread_count)
    check_table_not_required(name, X, columns)
    matrix = as_matrix(name, X, feature_count, thread_count, for_prediction=for_prediction)
    warn_missing_names(name, columns)
    return matrix, {}


def warn_unseen_labels(
    source: Matrix | TableReader, unseen: dict[str, UnseenLabels], name: str = "X"
) -> None:
    for column, (rows, example) in unseen.items():
        emit_warning(
            f"column {column!r} of {name} has labels that training did not see, such as "
            f"{example!r:.60}, in {100 * rows.size / source.row_count:.3g}% of the rows. "
            "They score as the column's average."
        )


def encode_training_features(
    X: object,
    weight: object,
    offset: object,
    previous_schema: TableSchema | None = None,
    thread_count: int = 1,
    *,
    include_unused_labels: bool = False,
    clusters: object = None,
) -> tuple[Matrix, TableSchema | None]:
    """Encode the training X, and return the schema inferred from it if it is a table."""
    if not is_table(X):
        return as_matrix("X", X, None, thread_count), None
    scanner = SchemaScanner(
        "X", X, weight, offset, include_unused_labels=include_unused_labels, clusters=clusters
    )
    columns = scanner.build_schema(previous_schema)
    assert scanner.reader
    return _encode_frame(columns, scanner.reader, scanner.contents, None, thread_count)[0], columns
