"""The thread pool: how many threads to use, and the Python calls that give its workers work.

numba's `parallel=True` aborts under concurrent callers or kills forked children, depending on its
threading layer. Serial kernels that release the GIL do neither.
"""

import concurrent.futures.process  # noqa: F401  (joblib's own import would fail at shutdown.)
import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
lazy from joblib import cpu_count  # Respects container quotas and CPU affinity.

from fastgd import checks, costs
from fastgd.runtime import parallel_for
from fastgd.runtime.memory import allocate_aligned
from fastgd.runtime.numba_internals import get_native_address
from fastgd.runtime.processor import get_numba_thread_limit

if sys.platform == "win32":
    _SCHED_YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _SCHED_YIELD = ctypes.CDLL(None).sched_yield
_POLL_ROUNDS = 16  # How long an idle worker polls for work, in units of about 20 microseconds.


@functools.cache
def _count_usable_cores() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    requested_count = int(limit) if limit.isdecimal() else 0
    return int(min(cpu_count(), get_numba_thread_limit(), requested_count or math.inf))


def resolve_thread_count(threads: object) -> int:
    return _count_usable_cores() if threads is None else checks.check_integer("threads", threads, 1)


class _WorkerState(threading.local):
    """The job descriptor of one calling thread, and the count of workers submitted for it."""

    def __init__(self) -> None:
        self.job_descriptor = allocate_aligned(parallel_for.JOB_DESCRIPTOR_SIZE).view(np.int64)
        self.submitted_count = 0
        self.job_descriptor[parallel_for.YIELD_ADDRESS] = (
            ctypes.cast(_SCHED_YIELD, ctypes.c_void_p).value or 0
        )


def _reset_pool() -> None:
    global _pool, _worker_state
    # It starts threads on demand. Its default limit is the same, but capped at 32.
    max_workers = (os.process_cpu_count() or 1) + 4
    _pool = ThreadPoolExecutor(max_workers, thread_name_prefix="fastgd")
    _worker_state = _WorkerState()
    _count_usable_cores.cache_clear()


_pool: ThreadPoolExecutor
_worker_state: _WorkerState
_reset_pool()
if hasattr(os, "register_at_fork"):  # A forked child inherits no threads.
    os.register_at_fork(after_in_child=_reset_pool)


def partition_range(
    begin: int, end: int, partition_count: int, thread_count: int
) -> parallel_for.PartitionedRange:
    """Partition `begin:end` into at most `partition_count` ranges.

    The count is a power of two, which divides evenly among common core counts.
    """
    partition_count = 1 << partition_count.bit_length() - 1
    return parallel_for.PartitionedRange(
        _worker_state.job_descriptor,
        min(thread_count, partition_count) - 1,
        begin,
        end,
        partition_count,
    )


def describe_pool(worker_count: int) -> tuple[int, int, int]:
    """Return what generated code needs to share its partitions with `worker_count` workers.

    That is the address of `run_generated_job`, that of the job descriptor, and `worker_count`.
    """
    if not worker_count:
        return 0, 0, 0
    address = get_native_address(parallel_for.run_generated_job, 5)
    return address, _worker_state.job_descriptor.ctypes.data, worker_count


def wake_workers(worker_count: int, *, long_poll: bool = False) -> None:
    """Ensure that `worker_count` workers are polling the job descriptor.

    With `long_poll`, they poll 100 times longer, to outlast a kernel's serial sections.
    """
    if worker_count:
        job_descriptor = _worker_state.job_descriptor
        # Compile on this thread: a compiling worker could hold numba's lock across a fork.
        if not _worker_state.submitted_count:
            parallel_for.run_worker_loop(job_descriptor)
            _worker_state.submitted_count = 1
        job_descriptor[parallel_for.MAX_IDLE_POLLS] = _POLL_ROUNDS * (100 if long_poll else 1)
        # Keep a worker that is about to time out from exiting.
        job_descriptor[parallel_for.JOB_SEQUENCE] += 1
        for _ in range(
            worker_count
            - (_worker_state.submitted_count - job_descriptor[parallel_for.EXITED_WORKERS])
        ):
            with contextlib.suppress(RuntimeError):  # See `submit_or_run`.
                _pool.submit(parallel_for.run_worker_loop, job_descriptor)
                _worker_state.submitted_count += 1


def submit_or_run[Result](
    pool: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object
) -> Future[Result]:
    """Submit `function`, or run it inline if `pool` rejects it at interpreter shutdown."""
    try:
        return pool.submit(function, *arguments)
    except RuntimeError:
        future: Future[Result] = Future()
    future.set_result(function(*arguments))
    return future


def run_on_threads(function: Callable[[], None], thread_count: int) -> None:
    """Call `function` on this thread and on workers.

    `function` must drain a shared queue, because calls that have not started are cancelled.
    """
    futures = [submit_or_run(_pool, function) for _ in range(thread_count - 1)]
    try:
        function()
    finally:
        running_futures = [future for future in futures if not future.cancel()]
        wait(running_futures)
    for future in running_futures:
        future.result()


def run_on_slices(
    function: Callable[[slice], object], row_count: int, width: int, thread_count: int
) -> None:
    """Call `function` in parallel on cache-sized slices of `row_count` rows."""
    slice_rows = 1 + costs.CACHED_ENTRIES // max(width, 1)
    # Unlike an iterator, a deque is thread-safe without the GIL.
    starts = deque(range(0, row_count, slice_rows))

    def process_slices() -> None:
        while True:
            try:
                start = starts.popleft()
            except IndexError:
                return
            function(slice(start, start + slice_rows))

    run_on_threads(
        process_slices, min(thread_count, 1 + row_count * width // costs.COPY_THREAD_ENTRIES)
    )
