"""From a raw table, an array or a sparse matrix to the scaled inputs of a network.

The *features* are the rows of `coefs_[0]`: one for each numeric column, one for each label of the
other columns, and then an indicator for each numeric column that had missing values in training.
Training splits them into a dense block and a sparse one, whose weights are embeddings.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from fastgd.data import features
from fastgd.data.arrays import as_floats, format_element, is_sparse, make_non_finite_error
from fastgd.data.frames import as_table_reader, is_table
from fastgd.data.schema import TableSchema
from fastgd.data.schema_inference import SchemaScanner
from fastgd.data.sparse import as_csr, sum_duplicates
from fastgd.data.table_encoding import ColumnCache, UnseenLabels, encode_table
from fastgd.data.table_reader import MISSING_LABEL, TableReader
from fastgd.runtime.memory import Array
from fastgd.sklearn.mlp.scaling import ColumnMoments

# Beyond these, a step is quicker if it reads only the weights of a batch's non-zeros.
_MAX_DENSE_LABELS, _MAX_DENSE_COLUMNS, _MIN_DENSITY = 64, 128, 1 / 8
_CHUNK_ENTRIES = 2**17  # Limits the size of the float64 temporaries.


class RawFeatures(NamedTuple):
    """Unscaled features, without the indicators. NaN is a missing value."""

    matrix: Array | csr_array
    schema: TableSchema | None
    unseen: dict[str, UnseenLabels]
    column_keys: list[object]  # Empty unless X is a table.

    def select_rows(self, is_selected: Array) -> RawFeatures:
        new_indices = np.cumsum(is_selected) - 1
        unseen = {
            column: labels._replace(rows=new_indices[labels.rows[is_selected[labels.rows]]])
            for column, labels in self.unseen.items()
        }
        return self._replace(matrix=self.matrix[is_selected], unseen=unseen)


def _open_table(X: object) -> TableReader:
    reader = as_table_reader("X", X)
    reader.allows_missing = True
    return reader


def _get_entries(matrix: Array | csr_array) -> Array:
    return matrix.data if is_sparse(matrix) else matrix


def _read_table(reader: TableReader, schema: TableSchema, cache: ColumnCache) -> RawFeatures:
    matrix, unseen = encode_table(schema, reader, cache, 1)
    if np.isinf(_get_entries(matrix)).any():
        schema.check_finite(reader)
    new_labels = {
        name: labels for name, labels in unseen.items() if labels.example != MISSING_LABEL
    }
    features.warn_unseen_labels(reader, new_labels)
    return RawFeatures(matrix, schema, unseen, list(reader.keys.values()))


def _read_matrix(X: Any) -> RawFeatures:
    matrix = csr_array(sum_duplicates(as_csr("X", X))) if is_sparse(X) else as_floats("X", X)
    if np.isinf(_get_entries(matrix)).any():
        row, column = (int(axis[0]) for axis in (abs(matrix) == np.inf).nonzero())
        raise make_non_finite_error(format_element("X", (row, column)), matrix[row, column])
    return RawFeatures(matrix, None, {}, [])


def read_initial_features(X: Any, *, include_unused_labels: bool) -> RawFeatures:
    """Read the first training rows, and infer the schema if they are a table."""
    if not is_table(X):
        return _read_matrix(X)
    reader = _open_table(X)
    scanner = SchemaScanner("X", reader, include_unused_labels=include_unused_labels)
    return _read_table(reader, scanner.build_schema(), scanner.contents)


def _select_dense_features(raw: RawFeatures) -> Array:
    row_count, feature_count = raw.matrix.shape
    if raw.schema:
        widths = np.diff(raw.schema.feature_offsets)
        return np.repeat(widths <= _MAX_DENSE_LABELS, widths)
    density = _get_entries(raw.matrix).size / (row_count * feature_count)
    return np.full(feature_count, feature_count <= _MAX_DENSE_COLUMNS or density >= _MIN_DENSITY)


def _find_incomplete_features(matrix: Array | csr_array) -> Array:
    if is_sparse(matrix):
        return np.unique(matrix.indices[np.isnan(matrix.data)])
    return np.flatnonzero(np.isnan(matrix).any(axis=0))


@dataclass(frozen=True)
class FeatureEncoder:
    """The layout and the statistics of the features."""

    schema: TableSchema | None
    is_dense: Array  # For each feature, including the indicators.
    incomplete_features: Array  # The features that have an indicator.
    dense_moments: ColumnMoments
    sparse_moments: ColumnMoments

    @classmethod
    def from_features(cls, raw: RawFeatures) -> Self:
        """Return an encoder with the layout of `raw`, and the statistics of no rows."""
        is_dense, incomplete = _select_dense_features(raw), _find_incomplete_features(raw.matrix)
        incomplete = incomplete[is_dense[incomplete]]
        is_dense = np.append(is_dense, np.ones(incomplete.size, bool))
        dense, sparse = (ColumnMoments.from_no_rows(x.sum()) for x in (is_dense, ~is_dense))
        return cls(raw.schema, is_dense, incomplete, dense, sparse)

    def to_state(self) -> dict[str, Any]:
        """Return the fields in built-in and NumPy types, for a pickle."""
        return vars(self) | {
            "schema": self.schema and (self.schema.names, self.schema.categories),
            "dense_moments": tuple(self.dense_moments),
            "sparse_moments": tuple(self.sparse_moments),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(
            state["schema"] and TableSchema(*state["schema"]),
            state["is_dense"],
            state["incomplete_features"],
            ColumnMoments(*state["dense_moments"]),
            ColumnMoments(*state["sparse_moments"]),
        )

    @property
    def _is_dense_input(self) -> Array:
        return self.is_dense[: self.is_dense.size - self.incomplete_features.size]

    def read_features(self, X: Any) -> RawFeatures:
        """Read more rows, whose columns are matched by name if both they and the model have any."""
        if not is_table(X):
            features.check_table_not_required("X", X, self.schema)
            features.warn_missing_names("X", self.schema)
            return _read_matrix(X)
        reader = _open_table(X)
        raw = _read_table(reader, self.schema or features.make_positional_schema(X, reader), {})
        if raw.matrix.shape[1] != self._is_dense_input.size:
            raise ValueError(
                f"X has {raw.matrix.shape[1]} features, but the model is expecting "
                f"{self._is_dense_input.size} features as input"
            )
        return raw

    def _iterate_dense(self, raw: RawFeatures) -> Iterator[tuple[slice, Array]]:
        """Yield slices of the rows, with their dense features and indicators in float64."""
        is_dense, row_count = self._is_dense_input, raw.matrix.shape[0]
        matrix = raw.matrix if is_dense.all() else raw.matrix[:, is_dense]
        dense_indices = np.cumsum(is_dense) - 1
        step = max(_CHUNK_ENTRIES // max(matrix.shape[1], 1), 64)
        for start in range(0, row_count, step):
            chunk = matrix[rows := slice(start, start + step)]
            values = np.array(chunk.toarray() if is_sparse(chunk) else chunk, float)
            for column, (unseen_rows, _) in raw.unseen.items():
                assert raw.schema
                span = raw.schema.get_feature_slice(column)
                inside = unseen_rows[(start <= unseen_rows) & (unseen_rows < rows.stop)] - start
                values[np.ix_(inside, dense_indices[span][is_dense[span]])] = np.nan
            if self.incomplete_features.size:
                indicators = np.isnan(values[:, dense_indices[self.incomplete_features]])
                values = np.hstack([values, indicators])
            yield rows, values

    def _extract_sparse(self, raw: RawFeatures) -> csr_array:
        """Return the sparse features, with 0 for a missing value."""
        is_dense = self._is_dense_input
        matrix = csr_array(raw.matrix[:, ~is_dense] if is_dense.any() else raw.matrix)
        values = np.nan_to_num(matrix.data.astype(float))
        return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)

    def add_rows(self, raw: RawFeatures, sample_weight: Array) -> FeatureEncoder:
        """Return an encoder whose statistics also cover these rows."""
        chunks = (
            ColumnMoments.from_dense(values, sample_weight[rows])
            for rows, values in self._iterate_dense(raw)
        )
        dense, sparse = reduce(ColumnMoments.merge, chunks, self.dense_moments), self.sparse_moments
        if not self.is_dense.all():
            sparse = sparse.merge(
                ColumnMoments.from_sparse(self._extract_sparse(raw), sample_weight)
            )
        return replace(self, dense_moments=dense, sparse_moments=sparse)

    def _interleave_blocks(self, dense: Array, sparse: Array | bool) -> Array:
        values = np.empty(self.is_dense.size, dense.dtype)
        values[self.is_dense], values[~self.is_dense] = dense, sparse
        return values

    def compute_scaling(self) -> tuple[Array, Array]:
        """Return each feature's offset and divisor."""
        dense, sparse = self.dense_moments, self.sparse_moments
        scale = self._interleave_blocks(dense.compute_scale(), sparse.compute_shared_scale())
        return self._interleave_blocks(dense.mean, sparse.mean), scale

    def find_varying_dense_features(self) -> Array:
        return self._interleave_blocks(self.dense_moments.std > 0, False)

    @property
    def block_masks(self) -> dict[str, Array]:
        """The features of each block that is not empty."""
        masks = {"dense": self.is_dense, "sparse": ~self.is_dense}
        return {name: mask for name, mask in masks.items() if mask.any()}

    @property
    def block_widths(self) -> dict[str, int]:
        """The padded column count of each block. Similar tables then share compiled code."""
        counts = {name: int(mask.sum()) for name, mask in self.block_masks.items()}
        steps = {name: max(16, 1 << count.bit_length() >> 4) for name, count in counts.items()}
        return {name: -(-count // steps[name]) * steps[name] for name, count in counts.items()}

    def build_blocks(self, raw: RawFeatures, dtype: type[np.floating]) -> list[Array | csr_array]:
        """Return the scaled and padded blocks. A missing value becomes 0, which is the mean."""
        blocks, row_count, widths = [], raw.matrix.shape[0], self.block_widths
        if "dense" in widths:
            dense, scale = (
                np.zeros((row_count, widths["dense"]), dtype),
                self.dense_moments.compute_scale(),
            )
            for rows, values in self._iterate_dense(raw):
                values -= self.dense_moments.mean
                values /= scale
                np.copyto(dense[rows, : scale.size], values, where=values == values)
            blocks.append(dense)
        if "sparse" in widths:
            matrix = self._extract_sparse(raw)
            values = matrix.data / self.sparse_moments.compute_shared_scale()[matrix.indices]
            arrays = values.astype(dtype), matrix.indices, matrix.indptr
            blocks.append(csr_array(arrays, (row_count, widths["sparse"])))
        return blocks

    def iterate_products(self, raw: RawFeatures, weights: Array) -> Iterator[Array]:
        """Yield chunks of `features @ weights`, with the mean in place of a missing value."""
        if self.is_dense.all():
            dense_weights, sparse, sparse_weights = weights, None, weights[:0]
        else:
            dense_weights, sparse = weights[self.is_dense], self._extract_sparse(raw)
            sparse_weights = weights[~self.is_dense] if dense_weights.size else weights
        for rows, values in self._iterate_dense(raw):
            np.copyto(values, self.dense_moments.mean, where=np.isnan(values))
            product = values @ dense_weights
            yield product if sparse is None else product + sparse[rows] @ sparse_weights
