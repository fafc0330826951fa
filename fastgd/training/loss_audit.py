"""A pass of the compiled loss, in which a sample of the batches is compared with the real loss."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.data.batches import BlockSource, RowBlock
from fastgd.data.cluster_rows import ClusterRows
from fastgd.kernels.loops.training import score_batches
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import wake_workers
from fastgd.training.batch_loss import BatchLoss, get_evaluation_context
from fastgd.training.python_loss import PythonLoss

_MIN_SPACED_BATCHES, _HIGHEST_COUNT = 4, 2
_MAX_SLICE_BATCHES = 2**16
_INTERPRETER_SLOWDOWN = 30  # Of the loss in NumPy, relative to the compiled loss.
_CALL_OVERHEADS = 8  # One call of the loss takes as long as this many of `costs.CALL_WORK`.


class ScoredBatch(NamedTuple):
    loss: float  # By the trace.
    block: RowBlock  # A copy of its rows, whose `row_offset` gives it the same random draws.


class Audit(NamedTuple):
    traced: float  # The mean loss by the trace.
    real: float | None  # The mean by the loss itself, if every batch was checked.
    agrees: bool  # Whether the two agree on every checked batch.
    highest: list[ScoredBatch]  # In descending order of loss; NaN counts as infinite.


def _rank_batch(batch: ScoredBatch) -> float:
    return math.inf if math.isnan(batch.loss) else batch.loss


class _Slice(NamedTuple):
    """Consecutive batches of one block, with the traced loss of each."""

    block: RowBlock
    rows: range
    batch_size: int
    means: Array

    def compute_total(self) -> float:
        last_size = len(self.rows) - (self.means.size - 1) * self.batch_size
        return float(self.means[:-1].sum() * self.batch_size + self.means[-1] * last_size)

    def copy_batch(self, index: int) -> ScoredBatch:
        start = self.rows[index * self.batch_size]
        stop, row_indices = min(start + self.batch_size, self.rows.stop), self.block.row_indices
        row_indices = row_indices[start:stop] if row_indices.size else np.arange(start, stop)
        block = RowBlock(
            self.block.take_rows(row_indices), row_offset=self.block.row_offset + start
        )
        return ScoredBatch(float(self.means[index]), block)


def _score_slices(
    loss: BatchLoss, blocks: Iterable[RowBlock], theta: Array, batch_work: int
) -> Iterator[_Slice]:
    step = min(1 + costs.PASS_SLICE_WORK // batch_work, _MAX_SLICE_BATCHES) * loss.batch_size
    for block in blocks:
        batches = loss.bind_batches(block, {"theta": theta})
        for start in range(0, block.size, step):
            budget.charge_work(0)
            stop = min(start + step, block.size)
            means = np.empty(-(-(stop - start) // loss.batch_size))
            wake_workers(batches.worker_count)
            score_batches(batches, start, stop, means)
            yield _Slice(block, range(start, stop), loss.batch_size, means)


class _Scan(NamedTuple):
    """The result of scoring some batches, and of comparing some of those."""

    traced: float = 0.0  # The sum over the rows.
    real: float = 0.0  # The sum over the rows of the compared batches.
    agrees: bool = True
    highest: tuple[ScoredBatch, ...] = ()
    lowest: tuple[ScoredBatch, ...] = ()
    deferred: tuple[ScoredBatch, ...] = ()  # To be compared by the caller.

    def merge(self, other: _Scan) -> _Scan:
        return _Scan(
            self.traced + other.traced,
            self.real + other.real,
            self.agrees and other.agrees,
            tuple(heapq.nlargest(_HIGHEST_COUNT, self.highest + other.highest, _rank_batch)),
            tuple(heapq.nsmallest(1, self.lowest + other.lowest, _rank_batch)),
            self.deferred + other.deferred,
        )


def _compare_batch(python_loss: PythonLoss, values: Sequence[Array], batch: ScoredBatch) -> _Scan:
    budget.charge_work(0)
    arrays, context = batch.block.arrays, get_evaluation_context(batch.block)
    value = python_loss.evaluate(values, arrays, context)
    agrees = python_loss.is_rounding_error(value, batch.loss, values, arrays, context)
    return _Scan(real=value * batch.block.size, agrees=agrees)


def _defer_batch(batch: ScoredBatch) -> _Scan:
    return _Scan(deferred=(batch,))


def _scan_batches(
    check_batch: Callable[[ScoredBatch], _Scan],
    stride: int,
    batch_work: int,
    loss: BatchLoss,
    buffers: dict[str, Array],
    blocks: Iterable[RowBlock],
    offset: int,
) -> _Scan:
    """Score all the batches, and apply `check_batch` to those whose index `stride` divides."""
    scan = _Scan()
    for part in _score_slices(loss, blocks, buffers["theta"], batch_work):
        means = part.means
        for index in range(-offset % stride, means.size, stride):
            scan = scan.merge(check_batch(part.copy_batch(index)))
        order, offset = np.argsort(means), offset + means.size  # NaN sorts last.
        highest = [
            part.copy_batch(index)
            for index in order[-_HIGHEST_COUNT:]
            if len(scan.highest) < _HIGHEST_COUNT or not means[index] <= scan.highest[-1].loss
        ]
        is_lowest = stride > 1 and (not scan.lowest or means[order[0]] < scan.lowest[0].loss)
        lowest = (part.copy_batch(order[0]),) if is_lowest else ()
        with np.errstate(all="ignore"):
            scan = scan.merge(_Scan(part.compute_total(), highest=tuple(highest), lowest=lowest))
    return scan


def audit_loss(
    loss: BatchLoss, rows: BlockSource, theta: Array, values: Sequence[Array], work: float = 0.0
) -> Audit:
    """Evaluate the trace at `theta`, and compare it with the real loss at `values`.

    The compared batches are those of highest and lowest loss, and as many evenly spaced ones as
    `work` pays for. With infinite `work`, that is all of them.
    """
    row_count, is_remote = rows.row_count or 1, isinstance(rows, ClusterRows)
    if is_remote and work < math.inf:  # Each compared batch is sent to the client.
        work = 0.0
    batch_work = loss.get_program(rows.first_block, theta).work
    batch_count = -(-row_count // loss.batch_size)
    affordable = work / (_CALL_OVERHEADS * costs.CALL_WORK + _INTERPRETER_SLOWDOWN * batch_work)
    stride = max(math.ceil(batch_count / max(affordable, _MIN_SPACED_BATCHES)), 1)
    if batch_count <= 2 * _MIN_SPACED_BATCHES:  # Sampling would take as many calls.
        stride = 1
    compare_batch = partial(_compare_batch, loss.python_loss, values)
    check_batch = _defer_batch if is_remote and work < math.inf else compare_batch
    scan = loss.reduce_batches(
        rows, {"theta": theta}, partial(_scan_batches, check_batch, stride, batch_work), _Scan.merge
    )
    loss.raise_recorded_error(rows, theta)
    for batch in scan.deferred + (scan.highest + scan.lowest if stride > 1 else ()):
        scan = scan.merge(compare_batch(batch))
    real = scan.real / row_count if stride == 1 else None
    return Audit(scan.traced / row_count, real, scan.agrees, list(scan.highest))
