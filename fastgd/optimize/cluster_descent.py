"""Epochs of stochastic descent on a cluster: the state travels, and the blocks stay in place.

A fixed rate passes the state from block to block. The automatic rate uses local SGD:
in each round, every worker thread descends on its own shard, and the states are averaged.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from dask.task_spec import Task, TaskRef

from fastgd import budget, costs
from fastgd.data.block_mixing import RowOperations, SizedBlocks, make_shards, take_span
from fastgd.data.task_graph import TaskGraph, wait_for_future
from fastgd.optimize.methods import DescentMethod
from fastgd.runtime.memory import Array

_MIN_SHARD_BATCHES = 16
# Replicas drift apart fastest at the start, so a round is at most a fraction of the updates so far.
_MIN_ROUND_STEPS, _ROUND_GROWTH = 32, 0.5
_MIN_EPOCH_ROUNDS = 4  # Where rounds of `_MIN_ROUND_STEPS` allow that many.


class DescentState(NamedTuple):
    """All that one task passes to the next. It suits any processor."""

    arrays: dict[str, Array]  # The weights, their average and the rule's moments.
    counters: Array  # Of `COUNTERS_DTYPE`.
    unaveraged: Array | None = None  # Values that an average takes from the first replica.
    # The rest covers the current epoch.
    loss_sum: float = 0.0
    row_count: int = 0
    chunk_count: int = 0
    error_code: int = 0  # Nonzero if a step has recorded an invalid row.
    remainder: Any = None  # The first rows of a batch that continues in the next block.

    def get_shuffle_index(self, epoch: int) -> int:
        return (epoch << 32) + self.chunk_count

    def add_chunk(self, loss_sum: float, row_count: int) -> DescentState:
        return self._replace(
            loss_sum=self.loss_sum + loss_sum,
            row_count=self.row_count + row_count,
            chunk_count=self.chunk_count + 1,
        )


# descend(state, replica_index, *chunks) visits the rows of some chunks, and returns a new state.
type Descend = Callable[..., DescentState]
type _WeightedState = tuple[DescentState, int]
type _Round = list[tuple[str, list[Any]]]  # The worker and the chunks of each replica.


def _run_replica(
    descend: Descend, start: _WeightedState, replica_index: int, *chunks: object
) -> _WeightedState:
    """Return the state after `chunks` and their row count. Replica 0 keeps the epoch's totals."""
    state = start[0]._replace(loss_sum=0.0, row_count=0) if replica_index else start[0]
    result = descend(state, replica_index, *chunks)
    return result, result.row_count - state.row_count


@np.errstate(all="ignore")
def _average_states(left: _WeightedState, right: _WeightedState) -> _WeightedState:
    (first, first_weight), (second, second_weight) = left, right
    fraction = second_weight / (first_weight + second_weight)
    # This form leaves an entry that no replica has changed exactly as it was.
    arrays = {name: x + fraction * (second.arrays[name] - x) for name, x in first.arrays.items()}
    average = first._replace(
        arrays=arrays,
        counters=max(first.counters, second.counters, key=lambda x: x["updates"][0]),
        loss_sum=first.loss_sum + second.loss_sum,
        row_count=first.row_count + second.row_count,
        error_code=first.error_code or second.error_code,
    )
    return average, first_weight + second_weight


def _plan_rounds(step_count: int, update_count: int, max_steps: int) -> list[float]:
    """Return the fractions of an epoch of `step_count` steps at which rounds start and end."""
    boundaries = [0]
    max_steps = min(max_steps, max(-(-step_count // _MIN_EPOCH_ROUNDS), _MIN_ROUND_STEPS))
    while boundaries[-1] < step_count:
        length = max(int(_ROUND_GROWTH * (update_count + boundaries[-1])), _MIN_ROUND_STEPS)
        boundaries.append(boundaries[-1] + min(length, max_steps))
    return [boundary / boundaries[-1] for boundary in boundaries]


def uses_local_sgd(method: DescentMethod) -> bool:
    return method.has_auto_rate and method.shuffles


class ClusterDescent:
    """Runs each epoch as one graph, so the client receives one state per epoch."""

    def __init__(
        self,
        data: SizedBlocks,
        operations: RowOperations[Any],
        method: DescentMethod,
        step_work: float,
    ) -> None:
        row_count = sum(data.sizes)
        self._operations, self._step_work = operations, step_work
        self._batch_size = method.get_batch_size(row_count)
        self._is_parallel = uses_local_sgd(method)
        self.replica_count = 1
        if self._is_parallel:
            max_count = max(row_count // (_MIN_SHARD_BATCHES * self._batch_size), 1)
            shard_count = min(len(data.blocks.thread_workers), max_count)
            data = make_shards(data, operations, shard_count, self._batch_size)
            self.replica_count = len(set(data.blocks.threads))
        self._blocks, self._sizes = data.blocks, data.sizes
        self._batch_counts = [-(-size // self._batch_size) for size in data.sizes]

    def _iterate_spans(
        self, shard: list[int], first_rows: Array, fractions: tuple[float, float]
    ) -> Iterator[Task]:
        """Yield the batches between two `fractions` of a `shard`, as one chunk for each block.

        A block's last batch is filled with its first rows, so all batches have the same size.
        """
        counts = [self._batch_counts[index] for index in shard]
        start, stop = (round(fraction * sum(counts)) for fraction in fractions)
        select_span = partial(take_span, self._operations.select_rows)
        for index, count in zip(shard, counts, strict=True):
            if (first := max(start, 0)) < (last := min(stop, count)):
                rows = (int(first_rows[index]) + self._batch_size * k for k in (first, last))
                yield Task(None, select_span, self._blocks.nodes[index], self._sizes[index], *rows)
            start, stop = start - count, stop - count

    def _plan_parallel_epoch(self, state: DescentState, seed: list[int]) -> Iterator[_Round]:
        random, shards = np.random.default_rng(seed), dict[int, list[int]]()
        for index in random.permutation(len(self._sizes)).tolist():
            shards.setdefault(self._blocks.threads[index], []).append(index)
        step_count = max(sum(self._batch_counts[k] for k in shard) for shard in shards.values())
        state_size = sum(array.size for array in state.arrays.values())
        round_work = costs.ROUND_WORK + costs.ROUND_WORK_PER_ENTRY * state_size
        fractions = _plan_rounds(
            step_count, int(state.counters["updates"][0]), int(round_work / self._step_work) + 1
        )
        first_rows = random.integers(self._sizes)
        for interval in itertools.pairwise(fractions):
            yield [
                (self._blocks.thread_workers[thread], chunks)
                for thread, shard in sorted(shards.items())
                if (chunks := list(self._iterate_spans(shard, first_rows, interval)))
            ]

    def _add_rounds(
        self,
        graph: TaskGraph,
        descend: Descend,
        state: DescentState,
        rounds: Iterable[_Round],
    ) -> Iterator[TaskRef]:
        function, current = graph.add_value(descend), graph.add_value((state, 0))
        for replicas in filter(None, rounds):
            results = [
                graph.add_task("descend", worker, _run_replica, function, current, index, *chunks)
                for index, (worker, chunks) in enumerate(replicas)
            ]
            yield (current := graph.add_reduction(_average_states, results))

    def run_epoch(
        self,
        descend: Descend,
        state: DescentState,
        restore_state: Callable[[DescentState], None],
        seed: list[int],
        order: Iterable[int] | None = None,
    ) -> float:
        """Run an epoch from `state`, and return the mean loss.

        Local SGD shuffles by `seed`. Otherwise the blocks are visited in `order`, or in their own.
        `restore_state` receives the final state; after Ctrl-C or a timeout, the latest one.
        """
        blocks, graph = self._blocks, TaskGraph(self._blocks.client)
        order = range(len(blocks)) if order is None else order
        rounds: Iterable[_Round] = (
            self._plan_parallel_epoch(state, seed)
            if self._is_parallel
            else ([(blocks.get_worker(index), [blocks.nodes[index]])] for index in order)
        )
        with graph.run_tasks(list(self._add_rounds(graph, descend, state, rounds))) as futures:
            try:
                for previous, future in itertools.pairwise(futures):
                    wait_for_future(future)
                    previous.release()
                wait_for_future(futures[-1])
                state = futures[-1].result()[0]
            except KeyboardInterrupt, budget.BudgetExhaustedError:
                if finished := [future for future in futures if future.status == "finished"]:
                    restore_state(finished[-1].result()[0])
                raise
        restore_state(state)
        return state.loss_sum / state.row_count
