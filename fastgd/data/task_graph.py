"""Graphs of tasks for a `dask.distributed` cluster, each of which names its preferred worker."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

lazy import dask
lazy from dask.task_spec import DataNode, Task, TaskRef
lazy from distributed import Client, Future

from fastgd import budget
from fastgd.data.chunked import Combine, combine_optional

_FAN_IN = 16
_POLL_SECONDS = 0.05


def find_client() -> Client | None:
    """Return the client of the active scheduler, or None if that runs in this process."""
    owner: Any = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler") else None


def combine_results[R](combine: Combine[R], *results: R | None) -> R | None:
    return reduce(lambda left, right: combine_optional(combine, left, right), results)


def build_reduction_tree[Node](nodes: list[Node], join: Callable[[list[Node]], Node]) -> Node:
    """Return the root of a tree whose inner nodes each `join` some consecutive nodes."""
    while len(nodes) > 1:
        nodes = [join(nodes[k : k + _FAN_IN]) for k in range(0, len(nodes), _FAN_IN)]
    return nodes[0]


def wait_for_future(future: Future[Any]) -> None:
    """Wait without fetching the result, and poll the budget. Raise the error of a failed task."""
    if not future.done():
        is_done = threading.Event()
        future.add_done_callback(lambda _: is_done.set())
        while not is_done.is_set():
            budget.charge_work(0)
            is_done.wait(_POLL_SECONDS)
    if future.status != "finished":
        future.result()


def _call_function[R](_predecessor: object, function: Callable[..., R], *arguments: object) -> R:
    return function(*arguments)


class TaskGraph:
    """A graph that is submitted in one message, so no task waits for the client.

    Tasks must not modify their arguments: Dask shares them, and repeats the tasks of a lost worker.
    """

    def __init__(self, client: Client) -> None:
        self._client, self._token = client, uuid.uuid4().hex
        self._nodes: dict[Any, DataNode | Task] = {}
        self._workers: defaultdict[object, list[str]] = defaultdict(list)
        self._last_tasks: dict[int | None, TaskRef] = {}

    def _make_key(self, name: str) -> tuple[str, int]:
        return f"fastgd_{name}-{self._token}", len(self._nodes)

    def add_value(self, value: object) -> TaskRef:
        """Add a function or an argument, which is sent once to each worker that needs it."""
        key = self._make_key("value")
        self._nodes[key] = DataNode(key, value)
        return TaskRef(key)

    def add_task(
        self,
        name: str,
        worker: str,
        function: Callable[..., object] | TaskRef,
        *arguments: object,
        queue: int | None = None,
    ) -> TaskRef:
        """Add a call, which runs on `worker` unless that is lost. Dask times tasks by `name`.

        The tasks of one `queue` run one after another. That costs a round trip each, but leaves
        no waiting task for an idle worker to steal, together with its block.
        """
        key, predecessor = self._make_key(name), self._last_tasks.get(queue)
        self._nodes[key] = Task(key, _call_function, predecessor, function, *arguments)
        self._workers[key] = [worker]
        if queue is not None:
            self._last_tasks[queue] = TaskRef(key)
        return TaskRef(key)

    def add_reduction(self, combine: Combine[Any], results: list[TaskRef]) -> TaskRef:
        """Combine the `results` of some tasks in order, skipping None."""

        def join_results(group: list[TaskRef]) -> TaskRef:
            worker = self._workers[group[0].key][0]
            return self.add_task("combine", worker, combine_results, combine, *group)

        return build_reduction_tree(results, join_results)

    def submit_tasks(self, outputs: Sequence[TaskRef]) -> list[Future[Any]]:
        keys = [output.key for output in outputs]
        with dask.annotate(workers=self._workers.__getitem__, allow_other_workers=True):
            return list(self._client.get(self._nodes, keys, sync=False))

    @contextmanager
    def run_tasks(self, outputs: Sequence[TaskRef]) -> Iterator[list[Future[Any]]]:
        """Submit the graph. On exit, cancel the tasks that have not started."""
        futures = self.submit_tasks(outputs)
        try:
            yield futures
        finally:
            for future in futures:
                future.release()

    def compute_result(self, output: TaskRef) -> Any:
        with self.run_tasks([output]) as (future,):
            wait_for_future(future)
            return future.result()
