"""Conversion of any input of `fit` to one validated data set."""

from functools import partial
from typing import NamedTuple

from fastgd.data import streams
from fastgd.data.arrays import is_dask
from fastgd.data.chunk_metadata import ChunkMetadata, scan_chunk
from fastgd.data.chunked import ChunkedDataset, ChunkReducer, Data, get_source_lanes
from fastgd.data.classes import PROPORTION_CLASSES, as_classes, get_declared_order, order_classes
from fastgd.data.cluster_labels import get_cluster_columns, read_cluster_labels
from fastgd.data.dask_source import open_dask_source
from fastgd.data.dataset import Dataset
from fastgd.data.features import encode_features, encode_training_features
from fastgd.data.frames import is_table
from fastgd.data.matrix import convert_storage
from fastgd.data.schema import TableSchema
from fastgd.data.targets import RawExamples, build_initial_targets, build_targets
from fastgd.kernels.model.losses import Loss
from fastgd.runtime.memory import Array


class TrainingData(NamedTuple):
    data: Data
    classes: Array | None
    columns: TableSchema | None
    has_proportions: bool
    has_offset: bool  # True only for an offset given as values, not as a column name.


def _finalize_dataset(data: Dataset, clusters: object, X: object) -> Dataset:
    """Attach the cluster labels, and drop the rows that have zero weight."""
    if clusters is not None:
        data.clusters = read_cluster_labels(clusters, X, data.row_count)
    return data.drop_zero_weight_rows()


def _as_dataset(
    metadata: ChunkMetadata,
    columns: TableSchema | None,
    loss: Loss,
    thread_count: int,
    lanes: int,
    clusters: object,
    chunk: RawExamples,
) -> Dataset | None:
    matrix, unseen = encode_features("X", chunk.X, columns, metadata.column_count, thread_count)
    for column, (_, label) in unseen.items():
        raise ValueError(f"column {column!r} has {label!r}, which the first pass did not see")
    matrix = convert_storage(matrix, sparse=metadata.is_sparse or matrix.is_sparse)
    targets = build_targets(chunk, matrix.row_count, loss, metadata.labels)
    if targets.weight.size and not targets.weight.any():
        return None
    return _finalize_dataset(Dataset(matrix, targets, thread_count, lanes=lanes), clusters, chunk.X)


def _load_chunked_data(
    source: ChunkReducer,
    loss: Loss,
    thread_count: int,
    previous_schema: TableSchema | None,
    clusters: object,
    class_order: Array | None,
) -> TrainingData:
    if clusters is not None and not get_cluster_columns(clusters):
        raise TypeError("for rows that are not in memory, clusters must name a column of a table")
    metadata = source.reduce(partial(scan_chunk, loss, clusters), ChunkMetadata.merge)
    if metadata is None or (loss.classifies and metadata.labels is None):
        raise ValueError("the chunks hold no rows that have any weight")
    class_count = 0
    if metadata.labels is not None:
        metadata.labels = as_classes(metadata.labels, metadata.row_count)
        if not metadata.has_proportions:
            class_order = metadata.class_order if class_order is None else class_order
            metadata.labels = order_classes(metadata.labels, class_order)
            class_count = metadata.labels.size
    columns = metadata.scanner.build_schema(previous_schema) if metadata.scanner else None
    metadata.scanner = None  # Its label counts need not be sent to the workers.
    chunk_threads, lanes = 1 if source.is_remote else thread_count, get_source_lanes(source)
    chunks = source.map_chunks(
        partial(_as_dataset, metadata, columns, loss, chunk_threads, lanes, clusters)
    )
    return TrainingData(
        ChunkedDataset(chunks, thread_count, class_count),
        metadata.labels,
        columns,
        metadata.has_proportions,
        metadata.has_offset,
    )


def _open_chunks(examples: RawExamples, *, slice_memmap: bool) -> ChunkReducer | None:
    """Return the chunks of out-of-core `examples`, or None for rows that are used in place."""
    X, y, weight, offset = examples
    if y is None:
        is_single_array = is_dask(X) or is_table(X) or hasattr(X, "shape")
        if is_single_array or not (callable(X) or hasattr(X, "__iter__")):
            raise TypeError("y is missing: fit needs a target for each row of X")
        if not (isinstance(weight, str | None) and isinstance(offset, str | None)):
            raise TypeError(
                "with chunks, name the columns that hold sample_weight and offset, "
                "or give them in each chunk: (X, y, sample_weight, offset)"
            )
        return streams.stream_chunks(X, weight, offset)
    if is_dask(X):
        return open_dask_source(examples)
    return streams.stream_memmap(*examples) if slice_memmap else None


def as_training_data(
    examples: RawExamples,
    loss: Loss,
    thread_count: int,
    previous_schema: TableSchema | None,
    *,
    sequential_access: bool,
    clusters: object = None,
    class_order: Array | None = None,
) -> TrainingData:
    """Validate and encode `examples`, in memory or as chunks.

    `sequential_access` says that the solver reads X only in order, and copies none of it.
    `class_order` takes precedence over the order that y's type declares.
    """
    X, y, weight, offset = examples
    if isinstance(y, str):
        raise TypeError(f"y must be the targets themselves, such as table[{y!r}], and not a name")
    if class_order is None and loss.classifies:
        class_order = get_declared_order(y)
    slice_memmap = clusters is None and streams.should_slice_memmap(
        X, sequential_access=sequential_access
    )
    if source := _open_chunks(examples, slice_memmap=slice_memmap):
        return _load_chunked_data(
            source, loss, thread_count, previous_schema, clusters, class_order
        )
    matrix, columns = encode_training_features(
        X, weight, offset, previous_schema, thread_count, clusters=clusters
    )
    targets, classes = build_initial_targets(examples, matrix.row_count, loss, class_order)
    data = _finalize_dataset(Dataset(matrix, targets, thread_count), clusters, X)
    return TrainingData(
        data, classes, columns, classes is PROPORTION_CLASSES, examples.has_offset_values
    )
