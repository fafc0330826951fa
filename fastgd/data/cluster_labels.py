"""The `clusters` option: one or two labels for each row."""

from fastgd.data.arrays import as_array, check_index_alignment
from fastgd.data.classes import as_labels
from fastgd.data.frames import as_table_reader, is_table, read_label_column
from fastgd.runtime.memory import Array

_MAX_DIMENSIONS = 2


def get_cluster_columns(clusters: object) -> list[str]:
    """Return the columns of X that `clusters` names; none if it holds the labels themselves."""
    if isinstance(clusters, str):
        return [clusters.strip()]
    if isinstance(clusters, list | tuple) and len(clusters) <= _MAX_DIMENSIONS:
        names = [name.strip() for name in clusters if isinstance(name, str)]
        return names if len(names) == len(clusters) else []
    return []


def _split_columns(clusters: object, X: object, row_count: int) -> list[object]:
    if names := get_cluster_columns(clusters):
        return [read_label_column("clusters", name, X) for name in names]
    check_index_alignment("clusters", clusters, X)
    if is_table(clusters):
        names = list(as_table_reader("clusters", clusters).keys)
        return [read_label_column("clusters", name, clusters) for name in names]
    labels = as_array("clusters", clusters)
    if labels.ndim == 2:
        return list(labels.T)
    if labels.ndim == 1 and labels.size != row_count and is_table(X):
        columns = as_table_reader("X", X).keys
        if all(isinstance(label, str) and label in columns for label in labels.tolist()):
            return [read_label_column("clusters", name, X) for name in labels.tolist()]
    return [clusters]


def read_cluster_labels(clusters: object, X: object, row_count: int) -> tuple[Array, ...]:
    """Return one array of labels for each dimension."""
    columns = _split_columns(clusters, X, row_count)
    if not 1 <= len(columns) <= _MAX_DIMENSIONS:
        raise ValueError(f"clusters must be one or two columns, but it has {len(columns)}")
    return tuple(as_labels("clusters", column, row_count) for column in columns)
