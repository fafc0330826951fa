"""The chunks of a `ChunkedDataset` on a cluster, as blocks for stochastic descent."""

import sys
from functools import partial

import numpy as np
lazy from scipy.sparse import vstack

from fastgd.data.arrays import as_read_only
from fastgd.data.block_mixing import RowOperations, SizedBlocks
from fastgd.data.chunked import ChunkedDataset, apply_transformed
from fastgd.data.chunks import get_chunk, pack_values
from fastgd.data.cluster_blocks import ClusterBlocks
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import DenseMatrix, SparseMatrix
from fastgd.kernels.loops.passes import RowTargets
from fastgd.runtime.memory import Array


def _copy_rows(chunk: Dataset, indices: Array) -> Dataset:
    return chunk.copy_rows(chunk.row_indices[indices] if chunk.row_indices.size else indices)


def _concatenate_datasets(*chunks: Dataset) -> Dataset:
    values = [chunk.matrix.values for chunk in chunks]
    matrix = (
        SparseMatrix(vstack(values, format="csr"))
        if chunks[0].is_sparse
        else DenseMatrix(np.concatenate(values)).to_row_major(1)
    )
    columns = zip(*(chunk.targets for chunk in chunks), strict=True)
    targets = RowTargets(*(as_read_only(np.concatenate(parts, axis=-1)) for parts in columns))
    return Dataset(matrix, targets, chunks[0].thread_count, lanes=chunks[0].lanes)


DATASET_OPERATIONS = RowOperations[Dataset](
    Dataset.take_subset,
    _copy_rows,
    _concatenate_datasets,
    lambda chunk: (chunk.matrix.values, chunk.targets.y),
)


def _measure_chunk(packed: tuple[Dataset | None]) -> tuple[int, int]:
    return (chunk.row_count, sys.getsizeof(chunk)) if (chunk := packed[0]) else (0, 0)


def list_cluster_blocks(data: ChunkedDataset) -> SizedBlocks:
    """Return the chunks of `data` that have rows, after its transforms."""
    assert isinstance(data.source, ClusterBlocks)
    blocks = data.source.map_lazily(partial(apply_transformed, data.transforms, get_chunk))
    measures = blocks.map_lazily(pack_values).collect_results(_measure_chunk)
    sizes, byte_counts = zip(*measures, strict=True)
    return SizedBlocks(blocks, list(sizes), sum(byte_counts)).drop_empty()
