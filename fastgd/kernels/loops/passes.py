"""Passes over the rows: column moments, scores, derivatives, and products with X.

The partitioning depends only on the data, and each partition has its own output, so results do not
depend on thread scheduling. Each worker thread has its own scratch buffers.
"""

import numpy as np

from fastgd.kernels.model.outputs import BlockBuffers, OutputModel
from fastgd.kernels.model.rows import BlockRowReader, RowReader, SparseRows, get_row_index
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, gather_vector, lane_slice, prefetch
from fastgd.runtime.parallel_for import PartitionedRange, make_job, run_parallel
from fastgd.runtime.simd import LANES, Real, broadcast_scalar, make_prefix_mask, where

# The first entries of a partition's `sums`. The K x K Hessian in the outputs starts at
# OUTPUT_HESSIAN.
LOSS, DERIVATIVE_SQUARES, CURVATURE_SQUARES, OUTPUT_HESSIAN = range(4)
_VECTOR_ENTRIES = LANES // 2


@record
class RowTargets(Record):
    """Per-row targets, sample weights and offsets (outputs x rows). The last two may be empty."""

    y: Array
    weight: Array
    offset: Array

    def load_weights(self, order: Array, vector_start: int, stop: int) -> Real:
        """Load the sample weights of LANES rows, with zeros past `stop`."""
        weight = (
            gather_vector(self.weight, order, vector_start, stop)
            if self.weight.size
            else broadcast_scalar(1.0)
        )
        return where(make_prefix_mask(stop - vector_start), weight, 0.0)

    def prefetch_data(self, i: int) -> None:
        prefetch(self.y, i, 0)
        if self.weight.size:
            prefetch(self.weight, i, 0)
        if self.offset.size:
            prefetch(self.offset, 0, i)


@inlined
def differentiate_lanes(
    outputs: OutputModel,
    targets: RowTargets,
    order: Array,
    start: int,
    vector_start: int,
    stop: int,
    scratch: BlockBuffers,
) -> Real:
    """Return the losses of LANES rows from their scores in `scratch`, and store the derivatives."""
    index = lane_slice(vector_start - start)
    for k in range(outputs.count_outputs()):
        # Lanes past `stop` hold arbitrary values, and 0 * inf would make the sums NaN.
        score = where(make_prefix_mask(stop - vector_start), scratch.scores[k][index], 0.0)
        if targets.offset.size:
            score += gather_vector(targets.offset[k], order, vector_start, stop)
        scratch.scores[k][index] = score
    return outputs.differentiate_loss(
        scratch, index, gather_vector(targets.y, order, vector_start, stop)
    )


@inlined
def add_moments(
    rows: BlockRowReader,
    order: Array,
    targets: RowTargets,
    begin: int,
    end: int,
    factors: Array,
    out: Array,
) -> None:
    for start in range(begin, end, factors.size):
        stop = min(start + factors.size, end)
        for vector_start in range(start, stop, LANES):
            factors[lane_slice(vector_start - start)] = targets.load_weights(
                order, vector_start, stop
            )
        rows.accumulate_moments(order, start, stop, factors, out)


@inlined
def _add_partition_moments(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    buffers: Array,
    rows: BlockRowReader,
    order: Array,
    targets: RowTargets,
    moments: Array,
) -> None:
    add_moments(rows, order, targets, begin, end, buffers[worker_id], moments[partition])


@kernel
def run_moments_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Compute each partition's weighted column sums, sums of squares and largest magnitudes."""
    run_parallel(partitioning, make_job(_add_partition_moments, arguments))


@inlined
def _score_partition(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    block_size: int,
    rows: BlockRowReader,
    order: Array,
    weights: Array,
    out: Array,
) -> None:
    for start in range(begin, end, block_size):
        for k in range(weights.shape[0]):
            rows.compute_scores(
                order, start, min(start + block_size, end), weights[k], out[k, start:], k == 0
            )


@kernel
def run_scores_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Fill `out` (outputs x padded rows) with the scores, without any offset."""
    run_parallel(partitioning, make_job(_score_partition, arguments))


@inlined
def _add_partition_rows(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    block_size: int,
    rows: BlockRowReader,
    order: Array,
    factors: Array,
    sums: Array,
) -> None:
    for start in range(begin, end, block_size):
        for k in range(factors.shape[0]):
            rows.accumulate_rows(
                order, start, min(start + block_size, end), factors[k, start:], sums[partition, k]
            )


@kernel
def run_sums_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Add the rows, each times its `factors` (outputs x padded rows), to the partition's `sums`."""
    run_parallel(partitioning, make_job(_add_partition_rows, arguments))


@inlined
def _differentiate_partition(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    order: Array,
    outputs: OutputModel,
    targets: RowTargets,
    scratch: BlockBuffers,
) -> None:
    for vector_start in range(begin, end, LANES):
        differentiate_lanes(outputs, targets, order, 0, vector_start, end, scratch)


@kernel
def run_derivatives_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Compute every row's derivatives and curvatures from its scores. `scratch` holds all rows."""
    run_parallel(partitioning, make_job(_differentiate_partition, arguments))


@inlined
def add_outer_products(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    panels: Array,
    rows: BlockRowReader,
    order: Array,
    factors: Array,
    grams: Array,
) -> None:
    for start in range(begin, end, panels.shape[1]):
        stop = min(start + panels.shape[1], end)
        rows.add_outer_products(
            order, start, stop, factors[start:], panels[worker_id], grams[partition]
        )


@kernel
def run_gram_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Add the outer product of each row times its factor to the partition's upper triangle."""
    run_parallel(partitioning, make_job(add_outer_products, arguments))


@inlined
def _add_arrowhead_products(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    rows: SparseRows,
    order: Array,
    factors: Array,
    column_map: Array,
    index_buffers: Array,
    value_buffers: Array,
    arrowheads: Array,
) -> None:
    out = arrowheads[partition]
    output_indices = index_buffers[worker_id]
    values = value_buffers[worker_id, 0]
    dense_row = value_buffers[worker_id, 1]
    dense_size, one = np.uint64(out.shape[1] - LANES), np.uint64(1)
    output_indices[0] = column_map[rows.columns]
    for order_index in range(begin, end):
        i, factor = get_row_index(order, order_index), factors[order_index]
        values[0], entry_count, level_row, level_value = factor * rows.bias, one, np.uint64(0), 0.0
        dense_row[output_indices[0]] = values[0]
        for position in rows.get_positions(i):
            j, x = rows.load_entry(i, position)
            if column_map[j] < dense_size:
                output_indices[entry_count] = column_map[j]
                values[entry_count] = factor * x
                dense_row[column_map[j]] = factor * x
                entry_count += one
            elif column_map[j] < out.shape[0]:
                level_row, level_value = np.uint64(column_map[j]), factor * x
        out[level_row, dense_size] += level_value * level_value
        # A row this dense is faster to process as full vectors.
        if dense_size <= _VECTOR_ENTRIES * entry_count:
            for j in range(0, np.int64(dense_size), LANES):
                dense_values, dense_row[lane_slice(j)] = dense_row[lane_slice(j)], 0.0
                out[level_row][lane_slice(j)] += level_value * dense_values
                for a in range(entry_count):
                    out[output_indices[a]][lane_slice(j)] += (0.5 * values[a]) * dense_values
            continue
        for a in range(entry_count):
            row, x, dense_row[output_indices[a]] = out[output_indices[a]], values[a], 0.0
            out[level_row, output_indices[a]] += level_value * x
            row[output_indices[a]] += 0.5 * x * x
            for b in range(a + one, entry_count):
                row[output_indices[b]] += x * values[b]


@kernel
def run_arrowhead_pass(partitioning: PartitionedRange, arguments: tuple[object, ...]) -> None:
    """Compute the arrowhead Gram matrix of sparse rows that include a one-hot encoded category.

    `column_map` gives each column its output row, or one past the end to exclude it. The first rows
    are a square block for the other columns, to be added to its transpose. Each later row holds one
    level's products with those columns, followed by its product with itself.
    """
    run_parallel(partitioning, make_job(_add_arrowhead_products, arguments))


@kernel
def compute_squared_norms(rows: RowReader, order: Array, start: int, stop: int, out: Array) -> None:
    """Write the squared norm of each row i in `order[start:stop]` to `out[i]`."""
    for order_index in range(start, stop):
        i = get_row_index(order, order_index)
        out[i] = rows.compute_squared_norm(i)


@kernel
def compute_argmax(scores: Array, out: Array) -> None:
    """Write the index of the first maximum in each row of `scores` to `out`."""
    for i in range(scores.shape[0]):
        best_index, max_score = 0, scores[i, 0]
        for k in range(1, scores.shape[1]):
            best_index = best_index + (k - best_index) * (scores[i, k] > max_score)
            max_score = max(max_score, scores[i, k])
        out[i] = best_index
