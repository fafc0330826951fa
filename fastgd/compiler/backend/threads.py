"""Running the phases of a plan on several threads, with barriers in the generated code.

The threads are dispatched once for a whole range of steps. Each partition has two counters: the
phases that a thread has claimed, and those that are finished. A thread claims its own partitions,
whose data is in its cache. It then waits for the others, and takes over any that stay unclaimed. So
a worker may join late or never, and a barrier moves only the finished counters between cores.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from llvmlite import ir
from numba.core import cgutils

from fastgd.compiler.backend.executable import ExecutableBuilder, define_function
from fastgd.compiler.backend.vectors import (
    BYTE,
    POINTER,
    allocate_stack,
    load_word,
    offset_pointer,
    store_words,
)
from fastgd.runtime.memory import CACHE_LINE
from fastgd.runtime.parallel_for import YIELD_ADDRESS
from fastgd.runtime.simd import INT32, INT64, call_llvm

_COUNTER_BYTES = 2 * CACHE_LINE  # Processors fetch lines in pairs.
_CLAIMED, _FINISHED = range(2)
_POLLS_BEFORE_STEALING, _POLLS_BEFORE_YIELDING = 64, 1024

# start_task(builder, frame) returns run(phase, partition), which emits the call of one partition.
# The phases of all steps are numbered consecutively.
type TaskStarter = Callable[[ir.IRBuilder, ir.Value], Callable[[ir.Value, ir.Value], None]]


@contextlib.contextmanager
def _emit_while(builder: ir.IRBuilder, emit_condition: Callable[[], ir.Value]) -> Iterator[None]:
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(emit_condition(), body, end)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(end)


class _TaskEmitter:
    """Defines the task that each thread runs, in the form of `parallel_for.make_job`."""

    def __init__(
        self, executable: ExecutableBuilder, partition_count: int, start_task: TaskStarter
    ) -> None:
        self.builder, (_, _, arguments, _, self.thread, _, _) = define_function(
            executable.module, "task", INT32, [POINTER] * 3 + [INT64] * 4
        )
        builder, self.partition_count, self.is_x86 = (
            self.builder,
            partition_count,
            executable.is_x86,
        )
        builder.function.linkage = "internal"
        frame, self.counters, self.pool = (
            load_word(builder, arguments, k, POINTER) for k in range(3)
        )
        self.phase_count, self.run_partition = (
            load_word(builder, arguments, 3),
            start_task(builder, frame),
        )

    def _get_counter(self, partition: ir.Value, kind: int) -> ir.Value:
        offset = self.builder.mul(partition, INT64(2 * _COUNTER_BYTES))
        pointer = offset_pointer(self.builder, self.counters, offset)
        return offset_pointer(self.builder, pointer, kind * _COUNTER_BYTES)

    def _count_finished_phases(self) -> ir.Value:
        builder = self.builder
        counters = (self._get_counter(INT64(k), _FINISHED) for k in range(self.partition_count))
        counts = [builder.load_atomic(counter, "acquire", 8, typ=INT64) for counter in counters]
        return functools.reduce(
            functools.partial(call_llvm, builder, "llvm.smin.i64", INT64), counts
        )

    def _run_unclaimed(self, phase: ir.Value, start: ir.Value, stop: ir.Value) -> None:
        builder, next_phase = self.builder, self.builder.add(phase, INT64(1))
        with cgutils.for_range(builder, stop, start) as loop:
            claimed = self._get_counter(loop.index, _CLAIMED)
            is_unclaimed = builder.icmp_signed(
                "==", builder.load_atomic(claimed, "monotonic", 8, typ=INT64), phase
            )
            with builder.if_then(is_unclaimed):
                exchange = builder.cmpxchg(claimed, phase, next_phase, "monotonic", "monotonic")
                with builder.if_then(builder.extract_value(exchange, 1)):
                    self.run_partition(phase, loop.index)
                    builder.atomic_rmw(
                        "xchg", self._get_counter(loop.index, _FINISHED), next_phase, "release"
                    )

    def _wait_for_phase(self, phase: ir.Value) -> None:
        builder, poll_count = self.builder, allocate_stack(self.builder, INT64)
        builder.store(INT64(0), poll_count)
        with _emit_while(
            builder, lambda: builder.icmp_signed("==", self._count_finished_phases(), phase)
        ):
            count = builder.add(builder.load(poll_count, typ=INT64), INT64(1))
            builder.store(count, poll_count)
            if self.is_x86:
                call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
            with builder.if_then(builder.icmp_signed("==", count, INT64(_POLLS_BEFORE_STEALING))):
                self._run_unclaimed(phase, INT64(0), INT64(self.partition_count))
            with builder.if_then(
                cgutils.is_null(builder, builder.urem(count, INT64(_POLLS_BEFORE_YIELDING)))
            ):
                address = load_word(
                    builder, load_word(builder, self.pool, 1, POINTER), YIELD_ADDRESS
                )
                builder.call(builder.inttoptr(address, ir.FunctionType(INT32, []).as_pointer()), [])

    def emit_task(self) -> ir.Function:
        builder, current = self.builder, allocate_stack(self.builder, INT64)
        thread_count = builder.add(load_word(builder, self.pool, 2), INT64(1))
        start, stop = (
            builder.udiv(
                builder.mul(builder.add(self.thread, INT64(k)), INT64(self.partition_count)),
                thread_count,
            )
            for k in (0, 1)
        )

        def has_phase() -> ir.Value:
            builder.store(phase := self._count_finished_phases(), current)
            return builder.icmp_signed("<", phase, self.phase_count)

        with _emit_while(builder, has_phase):
            self._run_unclaimed(phase := builder.load(current, typ=INT64), start, stop)
            self._wait_for_phase(phase)
        builder.ret(INT32(0))
        return builder.function


def emit_parallel_phases(
    executable: ExecutableBuilder,
    builder: ir.IRBuilder,
    start_task: TaskStarter,
    frame: ir.Value,
    pool: ir.Value,
    phase_count: ir.Value,
    partition_count: int,
) -> None:
    """Emit `phase_count` phases, on the threads of `pool`; see `thread_pool.describe_pool`."""
    task = _TaskEmitter(executable, partition_count, start_task).emit_task()
    counter_bytes = 2 * partition_count * _COUNTER_BYTES
    counters = allocate_stack(builder, ir.ArrayType(BYTE, counter_bytes), _COUNTER_BYTES)
    cgutils.memset(builder, counters, INT64(counter_bytes), 0)
    arguments = allocate_stack(builder, ir.ArrayType(INT64, 4))
    store_words(builder, arguments, [frame, counters, pool, phase_count])
    dispatcher, descriptor, worker_count = (load_word(builder, pool, k) for k in range(3))
    # numba's calling convention begins with slots for the result and for an exception.
    slots = [allocate_stack(builder, POINTER) for _ in range(2)]
    with builder.if_else(cgutils.is_null(builder, worker_count)) as (serial, parallel):
        with serial:
            builder.call(task, [*slots, arguments, *[INT64(0)] * 4])
        with parallel:
            values = [*slots, descriptor, worker_count, INT64(partition_count)]
            values += (builder.ptrtoint(pointer, INT64) for pointer in (task, arguments))
            function_type = ir.FunctionType(INT32, [value.type for value in values])
            builder.call(builder.inttoptr(dispatcher, function_type.as_pointer()), values)
