"""Blocks that are held by the workers of a `dask.distributed` cluster."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

lazy from dask.delayed import Delayed
lazy from dask.task_spec import Task, TaskRef
lazy from distributed import Client, Future

from fastgd.data.chunked import Combine
from fastgd.data.chunks import apply_unless_empty, get_chunk
from fastgd.data.task_graph import TaskGraph, wait_for_future

# The index of a block, and the further arguments of the function that copies some of its rows.
type Piece = tuple[int, tuple[object, ...]]


def _list_threads(client: Client) -> list[str]:
    """Return the worker of each thread, with the first threads of all the workers first."""
    counts = cast("dict[str, int]", client.nthreads())
    threads = ((index, worker) for worker, count in counts.items() for index in range(count))
    return [worker for _, worker in sorted(threads)]


def assign_threads(holders: Sequence[Sequence[str]], thread_workers: Sequence[str]) -> list[int]:
    """Give each block to a thread of one of its `holders`, unless those have their full quota."""
    quota, loads = -(-len(holders) // len(thread_workers)), Counter[int]()
    worker_threads: dict[str, list[int]] = {}
    for thread, worker in enumerate(thread_workers):
        worker_threads.setdefault(worker, []).append(thread)

    def reserve_thread(candidates: Iterable[int]) -> int | None:
        thread = min(candidates, key=loads.__getitem__, default=None)
        if thread is None or loads[thread] == quota:
            return None
        loads[thread] += 1
        return thread

    local_threads = [
        reserve_thread(thread for worker in workers for thread in worker_threads.get(worker, ()))
        for workers in holders
    ]
    return [
        cast(int, reserve_thread(range(len(thread_workers)))) if thread is None else thread
        for thread in local_threads
    ]


def _wrap_in_list[R](function: Callable[[Any], R], block: object) -> list[R]:
    return [function(block)]


class ClusterBlocks:
    """A `ChunkReducer` whose blocks each belong to one worker thread, which runs their tasks.

    A block of None has no rows.
    """

    is_remote = True

    def __init__(
        self,
        client: Client,
        thread_workers: list[str],
        threads: list[int],
        futures: list[Future[Any]],
        nodes: list[Task | TaskRef] | None = None,
    ) -> None:
        """`threads` has each block's index in `thread_workers`.

        The blocks are the `futures`, or `nodes` that are computed from them within each task.
        """
        self.client, self.thread_workers, self.threads = client, thread_workers, threads
        self._futures = futures  # The workers retain their results.
        self.nodes = [TaskRef(future.key) for future in futures] if nodes is None else nodes

    @classmethod
    def from_delayed(cls, client: Client, blocks: list[Delayed]) -> ClusterBlocks:
        """Compute the `blocks`, and leave them where they are unless that is unbalanced."""
        futures = client.compute(blocks, optimize_graph=False)
        for future in futures:
            wait_for_future(future)
        holders, thread_workers = client.who_has(futures), _list_threads(client)
        threads = assign_threads([holders[future.key] for future in futures], thread_workers)
        return cls(client, thread_workers, threads, futures)

    def __len__(self) -> int:
        return len(self.nodes)

    def get_worker(self, index: int) -> str:
        return self.thread_workers[self.threads[index]]

    def select_blocks(self, indices: Sequence[int]) -> ClusterBlocks:
        threads, nodes = [self.threads[k] for k in indices], [self.nodes[k] for k in indices]
        return ClusterBlocks(self.client, self.thread_workers, threads, self._futures, nodes)

    def map_lazily(
        self, function: Callable[..., object], *arguments: Iterable[object] | ClusterBlocks
    ) -> ClusterBlocks:
        """Return blocks that are `function` of each block and of its item of all `arguments`.

        Nothing is stored: `function` is part of every task that reads the block.
        """
        futures, columns = list(self._futures), list[Iterable[object]]()
        for argument in arguments:
            if isinstance(argument, ClusterBlocks):
                futures += argument._futures
            columns.append(argument.nodes if isinstance(argument, ClusterBlocks) else argument)
        nodes = [Task(None, function, *row) for row in zip(self.nodes, *columns, strict=True)]
        return ClusterBlocks(self.client, self.thread_workers, self.threads, futures, [*nodes])

    def _add_map(
        self, graph: TaskGraph, function: Callable[[Any], object], *, prevents_stealing: bool
    ) -> list[TaskRef]:
        shared_function = graph.add_value(function)
        return [
            graph.add_task(
                "map",
                self.get_worker(index),
                apply_unless_empty,
                shared_function,
                index,
                node,
                queue=self.threads[index] if prevents_stealing else None,
            )
            for index, node in enumerate(self.nodes)
        ]

    def map_chunks(self, function: Callable[[Any], object]) -> ClusterBlocks:
        """Return `function` of each block, which the workers store."""
        graph = TaskGraph(self.client)
        futures = graph.submit_tasks(self._add_map(graph, function, prevents_stealing=True))
        return ClusterBlocks(self.client, self.thread_workers, self.threads, futures)

    def regroup_rows(
        self,
        copy_rows: Callable[..., object],
        concatenate: Callable[..., object],
        groups: Sequence[Sequence[Piece]],
        threads: list[int],
    ) -> ClusterBlocks:
        """Return a stored block for each group of pieces, or None for an empty group.

        Only the pieces move between workers.
        """
        graph, outputs = TaskGraph(self.client), []

        def add_copy(index: int, arguments: tuple[object, ...]) -> TaskRef:
            worker, node, queue = self.get_worker(index), self.nodes[index], self.threads[index]
            return graph.add_task("copy", worker, copy_rows, node, *arguments, queue=queue)

        copies = [[add_copy(*piece) for piece in group] for group in groups]
        for pieces, thread in zip(copies, threads, strict=True):
            join, inputs = (concatenate, pieces) if pieces else (get_chunk, [None])
            worker = self.thread_workers[thread]
            outputs.append(graph.add_task("join", worker, join, *inputs, queue=thread))
        return ClusterBlocks(self.client, self.thread_workers, threads, graph.submit_tasks(outputs))

    def reduce[R](
        self,
        function: Callable[[Any], R | None],
        combine: Combine[R],
        *,
        prevents_stealing: bool = False,
    ) -> R | None:
        """Dask steals a task, and moves its block, only if it takes longer than that transfer."""
        graph = TaskGraph(self.client)
        results = self._add_map(graph, function, prevents_stealing=prevents_stealing)
        return graph.compute_result(graph.add_reduction(combine, results))

    def collect_results[R](self, function: Callable[[Any], R]) -> list[R]:
        """Return `function` of each block that is not None."""
        return self.reduce(partial(_wrap_in_list, function), operator.add) or []

    def fetch_block(self, index: int) -> Any:
        """Copy one block to the client."""
        graph = TaskGraph(self.client)
        task = graph.add_task("fetch", self.get_worker(index), get_chunk, self.nodes[index])
        return graph.compute_result(task)
