"""Out-of-core data sets, with the subset of the `Dataset` interface that full passes need."""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from fastgd import budget
from fastgd.data.arrays import as_read_only
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import DenseMatrix
from fastgd.data.row_selection import get_padded_width
from fastgd.data.statistics import ColumnStatistics, compute_statistics, merge_statistics
from fastgd.data.targets import NO_OFFSET, RawExamples
from fastgd.kernels.loops.passes import RowTargets
from fastgd.runtime.memory import Array
from fastgd.runtime.processor import LANES, MAX_LANES

_ROUND_TRIP_WORK, _CHUNK_WORK = 6 * 10**7, 10**6

type Combine[R] = Callable[[R, R], R]
type Transform = Callable[[Dataset], Dataset | None]
type _Summary = tuple[_ChunkTotals, ColumnStatistics]


class ChunkReducer(Protocol):
    """Runs a map-reduce pass over chunks, in this process or on Dask workers."""

    is_remote: bool

    def reduce[R](self, function: Callable[[Any], R | None], combine: Combine[R]) -> R | None:
        """Apply `function` to each chunk and combine the results in order, skipping None."""

    def map_chunks(self, function: Callable[[RawExamples], object]) -> ChunkReducer:
        """Return a reducer whose chunks are `function` of the raw examples."""


def get_source_lanes(source: ChunkReducer) -> int:
    """Return the SIMD lane count to pad to: the maximum of any processor, for a remote source."""
    return MAX_LANES if source.is_remote else LANES


def combine_optional[R](combine: Combine[R], left: R | None, right: R | None) -> R | None:
    return right if left is None else left if right is None else combine(left, right)


class _ChunkTotals(NamedTuple):
    chunk_count: int
    row_count: int
    entry_count: int
    work: int
    gram_work: float
    float32_count: int
    sparse_count: int
    weight: float
    label_weights: Array  # Total weight of each label, from -1 up; NaN if there is an offset.


def _summarize_chunk(class_count: int, chunk: Dataset) -> _Summary:
    label_weights = np.array([np.nan])
    if class_count and not chunk.targets.offset.size:
        label_weights = np.bincount(
            chunk.select_rows(chunk.targets.y).astype(np.intp) + 1, chunk.weight, class_count + 1
        )
    totals = _ChunkTotals(
        chunk_count=1,
        row_count=chunk.row_count,
        entry_count=chunk.entry_count,
        work=chunk.work,
        gram_work=chunk.estimate_gram_work(),
        float32_count=chunk.is_float32,
        sparse_count=chunk.is_sparse,
        weight=chunk.total_weight,
        label_weights=label_weights,
    )
    return totals, compute_statistics(chunk)


def _merge_summaries(left: _Summary, right: _Summary) -> _Summary:
    totals = _ChunkTotals(*map(operator.add, left[0], right[0], strict=True))
    return totals, merge_statistics(left[1], right[1], right[0].weight / totals.weight)


def _build_label_summary(weights: Array) -> Dataset | None:
    """Return one weighted row per label, which evaluates a constant predictor without a pass."""
    if np.isnan(weights).any():
        return None
    present = np.flatnonzero(weights)
    targets = RowTargets(
        as_read_only(present - 1.0), as_read_only(weights[present].astype(float)), NO_OFFSET
    )
    return Dataset(DenseMatrix(np.zeros((present.size, 1))), targets, 1)


def apply_transformed[R](
    transforms: tuple[Transform, ...], function: Callable[[Dataset], R], chunk: Dataset | None
) -> R | None:
    for transform in transforms:
        chunk = None if chunk is None else transform(chunk)
    return None if chunk is None else function(chunk)


def _evaluate_with_weight[R](function: Callable[[Dataset], R], chunk: Dataset) -> tuple[R, float]:
    return function(chunk), chunk.total_weight


def _merge_weighted_means(left: tuple[Any, float], right: tuple[Any, float]) -> tuple[Any, float]:
    weight = left[1] + right[1]
    return left[0] * (left[1] / weight) + right[0] * (right[1] / weight), weight


def _sample_chunk(fraction: float, chunk: Dataset) -> Dataset:
    return chunk.sample_rows(1 + int(fraction * chunk.row_count))


class ChunkedDataset:
    """A data set whose passes run the in-memory code on each chunk and combine the results."""

    is_in_memory = False
    work = latency = 0  # Placeholders until the first pass has counted the rows.

    def __init__(
        self,
        source: ChunkReducer,
        thread_count: int,
        class_count: int,
        transforms: tuple[Transform, ...] = (),
    ) -> None:
        """Each chunk of `source` is a `Dataset` or None; `transforms` are applied on each read.

        `class_count` is 0 if y does not hold class labels.
        """
        self.source, self.transforms = source, transforms
        self.thread_count, self.class_count = thread_count, class_count
        self.lanes = get_source_lanes(source)
        if not (summary := self.reduce(partial(_summarize_chunk, class_count), _merge_summaries)):
            raise ValueError("the chunks hold no rows that have any weight")
        totals, self.statistics = summary
        self.chunk_count, self.total_weight = totals.chunk_count, totals.weight
        self.row_count, self.entry_count = totals.row_count, totals.entry_count
        self.work, self._gram_work = totals.work, totals.gram_work
        self.label_summary = _build_label_summary(totals.label_weights)
        self.is_float32, self.is_sparse = totals.float32_count > 0, totals.sparse_count > 0
        self.column_count = self.statistics.mean.size
        # Fixed cost of a pass: reading the rows, or one scheduler round trip.
        read_work = _ROUND_TRIP_WORK if source.is_remote else 2 * self.work
        self.latency = read_work + self.chunk_count * _CHUNK_WORK

    @property
    def width(self) -> int:
        return get_padded_width(self.column_count, self.lanes)

    def estimate_gram_work(self) -> float:
        return self._gram_work

    def reduce[R](self, function: Callable[[Dataset], R], combine: Combine[R]) -> R:
        budget.charge_work(self.work + self.latency)
        # It is None only if no chunk has rows, which the constructor rejects.
        return cast(
            R, self.source.reduce(partial(apply_transformed, self.transforms, function), combine)
        )

    def average[R](self, function: Callable[[Dataset], R]) -> R:
        return self.reduce(partial(_evaluate_with_weight, function), _merge_weighted_means)[0]

    def map_chunks(
        self, transform: Callable[[Dataset], Dataset], column_count: int | None = None
    ) -> ChunkedDataset:
        other = copy.copy(self)
        other.transforms, other.label_summary = (*self.transforms, transform), None
        if column_count is not None:
            column_fraction = (column_count + 1) / (self.column_count + 1)
            other.column_count, other.work = column_count, int(self.work * column_fraction) + 1
            other._gram_work = self._gram_work * column_fraction**2
        return other

    def map_and_recount(self, transform: Transform) -> ChunkedDataset:
        """Apply `transform` like `map_chunks`, then recompute the counts and statistics."""
        return ChunkedDataset(
            self.source, self.thread_count, self.class_count, (*self.transforms, transform)
        )

    def sample_rows(self, sample_size: int) -> ChunkedDataset:
        other = self.map_chunks(partial(_sample_chunk, sample_size / self.row_count))
        other.row_count = sample_size
        other.total_weight = self.total_weight * sample_size / self.row_count
        return other


# Both have the counts, `reduce`, `average`, `map_chunks`, `map_and_recount` and `sample_rows`.
Data = Dataset | ChunkedDataset


def get_statistics(data: Data, name: str = "X") -> ColumnStatistics:
    return compute_statistics(data, name) if isinstance(data, Dataset) else data.statistics
