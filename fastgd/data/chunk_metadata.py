"""The first pass of `fit` over chunks, which finds the classes and the table's labels."""

from dataclasses import dataclass

import numpy as np

from fastgd.data.arrays import is_sparse
from fastgd.data.classes import (
    PROPORTION_CLASSES,
    are_comparable,
    are_proportions,
    as_labels,
    check_discrete_labels,
    find_unique_labels,
    get_declared_order,
)
from fastgd.data.frames import count_rows, is_table
from fastgd.data.schema_inference import SchemaScanner
from fastgd.data.targets import RawExamples, as_sample_weights
from fastgd.kernels.model.losses import Loss
from fastgd.runtime.memory import Array


@dataclass
class ChunkMetadata:
    """What the first pass over the chunks collects, and later passes need to encode them."""

    row_count: int
    column_count: int | None  # None for tables.
    is_sparse: bool
    labels: Array | None
    has_proportions: bool
    has_offset: bool
    scanner: SchemaScanner | None
    class_order: Array | None  # As the first chunk's y declares it.

    def merge(self, other: ChunkMetadata) -> ChunkMetadata:
        if self.column_count != other.column_count:
            widths = [
                f"{column_count} columns" if column_count else "a table"
                for column_count in (self.column_count, other.column_count)
            ]
            raise ValueError(f"one chunk of X has {widths[0]}, and another {widths[1]}")
        if self.labels is not None and other.labels is not None:
            dtype = None if are_comparable(self.labels, other.labels) else object
            self.labels = find_unique_labels(
                np.concatenate([self.labels, other.labels], dtype=dtype)
            )
            check_discrete_labels(self.labels, self.row_count + other.row_count)
        elif self.labels is None:
            self.labels = other.labels
        self.scanner = self.scanner.merge(other.scanner) if self.scanner and other.scanner else None
        self.row_count += other.row_count
        self.is_sparse |= other.is_sparse
        self.has_proportions |= other.has_proportions
        self.has_offset |= other.has_offset
        return self


def scan_chunk(loss: Loss, clusters: object, chunk: RawExamples) -> ChunkMetadata:
    X, y, weight, offset = chunk
    class_order = get_declared_order(y) if loss.classifies else None
    scanner = None
    if is_table(X):
        scanner = SchemaScanner("X", X, weight, offset, clusters=clusters).drop_row_data()
    row_count, unique_labels, has_proportions = count_rows(X), None, False
    if loss.classifies:
        weight = chunk.resolve_columns().weight
        labels = as_labels("y", y, row_count)
        weights = as_sample_weights(weight, row_count, allow_all_zero=True)
        labels = labels[weights > 0] if weights.size else labels
        has_proportions = are_proportions(labels, loss)
        if labels.size:
            unique_labels = PROPORTION_CLASSES if has_proportions else find_unique_labels(labels)
    return ChunkMetadata(
        row_count=row_count,
        column_count=None if scanner else (*np.shape(X), 1)[1],
        is_sparse=is_sparse(X),
        labels=unique_labels,
        has_proportions=has_proportions,
        has_offset=chunk.has_offset_values,
        scanner=scanner,
        class_order=class_order,
    )
