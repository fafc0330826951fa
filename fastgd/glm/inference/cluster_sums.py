"""Sums of the rows' gradients by cluster, in one or two dimensions."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from fastgd import budget
from fastgd.glm.inference.information import RowSums
from fastgd.glm.inference.inverse_factor import multiply_blocks
from fastgd.glm.inference.row_slices import MAX_SLICE_ENTRIES, reduce_slices
from fastgd.glm.objective import GLMObjective
from fastgd.runtime.memory import Array

type SumMatrix = Array | sparse.csr_array


def _encode_labels(labels: Array) -> Array:
    if labels.dtype.kind != "O":
        return np.unique(labels, return_inverse=True)[1]
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.fromiter(map(codes.__getitem__, labels.tolist()), np.intp, labels.size)


def _group_rows(labels: Sequence[Array]) -> tuple[list[Array], sparse.csr_array]:
    """Return the distinct combinations of `labels`, and the groups x rows indicator matrix."""
    codes = _encode_labels(labels[0])
    for column in labels[1:]:
        codes = _encode_labels(codes * column.size + _encode_labels(column))
    rows, representatives = np.arange(codes.size), np.empty(codes.max() + 1, np.intp)
    representatives[codes] = rows
    indicator = sparse.csr_array((np.ones(codes.size), (codes, rows)))
    return [column[representatives] for column in labels], indicator


class ClusterSums(NamedTuple):
    """One row for each cluster. Sums of sparse rows stay sparse, and so are not centred."""

    labels: list[Array]  # For each dimension.
    gradients: list[SumMatrix]  # For each contrast: the sums of weight * derivative * x.
    derivatives: Array  # Clusters x contrasts: the sums of weight * derivative.
    # Clusters x category labels: how many rows have both. The type is quoted because NamedTuple
    # evaluates annotations, which would import scipy.sparse with fastgd.
    label_counts: "sparse.csr_array"  # noqa: UP037

    @property
    def cluster_count(self) -> int:
        return len(self.derivatives)

    def group_by(self, labels: Sequence[Array]) -> ClusterSums:
        distinct, indicator = _group_rows(labels)
        budget.charge_work(indicator.nnz)
        gradients = [indicator @ part for part in self.gradients]
        return ClusterSums(
            distinct, gradients, indicator @ self.derivatives, indicator @ self.label_counts
        )

    def compute_products(
        self, objective: GLMObjective, mask: Array, axes: Array, factor: float
    ) -> Array:
        """Return `factor` times the sum of u u', for each cluster's gradient u along `axes`."""
        design, columns = objective.design, objective.column_count
        products = np.zeros((len(axes), len(axes)))
        step = 1 + MAX_SLICE_ENTRIES // (len(self.gradients) * mask.size)
        for start in range(0, self.cluster_count, step):
            blocks = []
            for k, gradients in enumerate(self.gradients):
                sums = gradients[start : start + step]
                totals = self.derivatives[start : start + step, k, None]
                sums = sums if isinstance(sums, np.ndarray) else sums.toarray()
                sums = np.hstack([sums - totals * design.center[:columns], totals])
                blocks.append((sums * design.basis.scale[: columns + 1])[:, mask])
            projected = multiply_blocks(np.hstack(blocks), axes.T)
            products += multiply_blocks(projected.T, projected)
        products *= factor
        return products


def _sum_slice(
    row_sums: RowSums, label_features: Array, total_weight: float, objective: GLMObjective
) -> ClusterSums:
    data = objective.dataset
    labels, indicator = _group_rows([data.select_rows(column) for column in data.clusters])
    rows = data.matrix.values[data.row_indices] if data.row_indices.size else data.matrix.values
    weights = (1.0 if data.weight is None else data.weight) / total_weight
    derivatives = row_sums.compute_derivatives(objective) * weights
    gradients = [(indicator * part).tocsr() @ rows for part in derivatives]
    label_counts = indicator @ sparse.csr_array(rows[:, label_features])
    return ClusterSums(labels, gradients, indicator @ derivatives.T, label_counts)


def _stack_rows(upper: SumMatrix, lower: SumMatrix) -> SumMatrix:
    if sparse.issparse(upper):
        return sparse.vstack([upper, lower], format="csr")
    return np.vstack([upper, lower])


def _merge_sums(left: ClusterSums, right: ClusterSums) -> ClusterSums:
    stacked = ClusterSums(
        [np.concatenate(pair) for pair in zip(left.labels, right.labels, strict=True)],
        list(map(_stack_rows, left.gradients, right.gradients, strict=True)),
        _stack_rows(left.derivatives, right.derivatives),
        _stack_rows(left.label_counts, right.label_counts),
    )
    return stacked.group_by(stacked.labels)


class Clustering(NamedTuple):
    dimensions: list[ClusterSums]
    intersection: ClusterSums | None  # Of two dimensions.
    # The features of each category whose labels each occur in only one cluster.
    nested_categories: list[slice]

    @property
    def min_cluster_count(self) -> int:
        return min(sums.cluster_count for sums in self.dimensions)


def sum_by_cluster(
    objective: GLMObjective, row_sums: RowSums, categories: list[slice]
) -> Clustering:
    """Weights are divided by their total. `categories` has the features of each category."""
    is_label = np.zeros(objective.column_count, bool)
    for features in categories:
        is_label[features] = True
    sum_slice = partial(_sum_slice, row_sums, np.flatnonzero(is_label), objective.data.total_weight)
    intersection = reduce_slices(objective, sum_slice, _merge_sums, len(row_sums.theta))
    is_two_way = len(intersection.labels) == 2
    dimensions = (
        [intersection.group_by([column]) for column in intersection.labels]
        if is_two_way
        else [intersection]
    )
    if min(sums.cluster_count for sums in dimensions) < 2:
        raise ValueError("clusters has only one label, and errors by cluster need several")
    cluster_counts = np.zeros((len(dimensions), objective.column_count))
    cluster_counts[:, is_label] = [(sums.label_counts > 0).sum(axis=0) for sums in dimensions]
    nested = [
        features for features in categories if (cluster_counts[:, features] <= 1).all(axis=1).any()
    ]
    return Clustering(dimensions, intersection if is_two_way else None, nested)
