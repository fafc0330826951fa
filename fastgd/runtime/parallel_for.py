"""A parallel for loop inside kernels, which reaches the thread pool in about a microsecond.

The calling thread publishes a job in a shared job descriptor (an int64 array) and processes its
partitions. Worker threads that are polling the descriptor join in. Waking a sleeping thread takes
longer than a small pass, so workers keep polling for a third of a millisecond. The calling thread
never waits for a worker that has not joined.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastgd.runtime.denormals import emit_set_flush_flags, set_flush_flags
from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array
from fastgd.runtime.processor import X86
from fastgd.runtime.simd import INT32, INT64, LANES, IntrinsicDefinition, call_llvm

# The fields of a job descriptor. OPEN_SLOTS is the number of workers that may still join, and each
# job increments JOB_SEQUENCE.
(
    OPEN_SLOTS,
    JOB_SEQUENCE,
    NEXT_PARTITION,
    FINISHED_WORKERS,
    FUNCTION_ADDRESS,
    ARGUMENTS_ADDRESS,
    BEGIN,
    END,
    PARTITION_COUNT,
    REVERSED,
    FLUSH_FLAGS,
) = range(11)
STATUS, EXCEPTION, EXITED_WORKERS, YIELD_ADDRESS, MAX_IDLE_POLLS, JOB_DESCRIPTOR_SIZE = range(
    11, 17
)
_SPIN_COUNT = 1000 if X86 else 50_000  # About 20 microseconds.


class PartitionedRange(NamedTuple):
    """The range `begin:end` in `partition_count` partitions that start at multiples of LANES.

    `partition_count` is a power of two. `worker_count` excludes the calling thread.
    """

    job_descriptor: Array
    worker_count: int
    begin: int
    end: int
    partition_count: int


def _emit_field_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    job_descriptor = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(job_descriptor.data, [values[1]])


@intrinsic
def _fetch_and_add(
    typing_context: TypingContext, job_descriptor: types.Type, field: types.Type, amount: types.Type
) -> IntrinsicDefinition:
    """Atomically add `amount` to `field`, and return its previous value."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        field = _emit_field_pointer(context, builder, signature, values)
        return builder.atomic_rmw("add", field, values[2], "acq_rel")

    return types.int64(job_descriptor, types.int64, types.int64), codegen


@inlined
def claim_next_index(counter: Array) -> int:
    """Atomically increment the shared `counter`, and return its previous value."""
    return _fetch_and_add(counter, 0, 1)


@intrinsic
def _compare_and_swap(
    typing_context: TypingContext,
    job_descriptor: types.Type,
    field: types.Type,
    expected: types.Type,
    desired: types.Type,
) -> IntrinsicDefinition:
    """Atomically set `field` to `desired` if it equals `expected`. Return whether it did."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        field = _emit_field_pointer(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(field, *values[2:], "acq_rel", "acquire"), 1)

    return types.boolean(job_descriptor, types.int64, types.int64, types.int64), codegen


@intrinsic
def _load_atomic(
    typing_context: TypingContext, job_descriptor: types.Type, field: types.Type
) -> IntrinsicDefinition:
    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.load_atomic(
            _emit_field_pointer(context, builder, signature, values), "acquire", 8
        )

    return types.int64(job_descriptor, types.int64), codegen


@intrinsic
def _poll_for_change(
    typing_context: TypingContext,
    job_descriptor: types.Type,
    field: types.Type,
    previous: types.Type,
) -> IntrinsicDefinition:
    """Spin until `field` differs from `previous`, or time out and yield. Return its value."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        field = _emit_field_pointer(context, builder, signature, values)
        exit_block = builder.append_basic_block()
        with cgutils.for_range(builder, INT64(_SPIN_COUNT)):
            current = builder.load_atomic(field, "acquire", 8)
            with builder.if_then(builder.icmp_signed("!=", current, values[2])):
                builder.branch(exit_block)
            if X86:
                call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        address = builder.load(
            _emit_field_pointer(context, builder, signature, (values[0], INT64(YIELD_ADDRESS)))
        )
        builder.call(builder.inttoptr(address, ir.FunctionType(INT32, []).as_pointer()), [])
        builder.branch(exit_block)
        builder.position_at_end(exit_block)
        return builder.load_atomic(field, "acquire", 8)

    return types.int64(job_descriptor, types.int64, types.int64), codegen


@intrinsic
def _get_flush_flags(typing_context: TypingContext) -> IntrinsicDefinition:
    def codegen(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        emit_set_flush_flags(builder, previous_flags := emit_set_flush_flags(builder))
        return previous_flags

    return types.int32(), codegen


def _get_task_function_type(context: BaseContext) -> ir.FunctionType:
    """Return the LLVM type of `task(arguments_address, partition, worker_id, begin, end)`."""
    return context.call_conv.get_function_type(types.none, [types.int64] * 5)


@intrinsic
def make_job(
    typing_context: TypingContext, body: types.Type, arguments: types.Type
) -> IntrinsicDefinition:
    """Return the function and argument addresses of a job for `run_parallel`.

    The job calls `body(partition, worker_id, begin, end, *arguments)`, with a distinct `worker_id`
    on each thread. It is valid until the kernel that created it returns.
    """
    body_signature = body.get_call_type(
        typing_context, (*[types.int64] * 4, *map(types.unliteral, arguments)), {}
    )

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        arguments_slot = cgutils.alloca_once_value(builder, values[1])
        task_function = ir.Function(
            builder.module, _get_task_function_type(context), builder.module.get_unique_name("task")
        )
        task_function.linkage = "internal"
        task_function.attributes.add("optsize")  # Prevents loop unrolling, as in `numba_internals`.
        task_builder = ir.IRBuilder(task_function.append_basic_block())
        address, *integer_arguments = context.call_conv.get_arguments(task_function)
        body_arguments = cgutils.unpack_tuple(
            task_builder, task_builder.load(task_builder.inttoptr(address, arguments_slot.type))
        )
        context.get_function(body, body_signature)(
            task_builder, [*integer_arguments, *body_arguments]
        )
        task_builder.ret(INT32(0))
        return cgutils.pack_array(
            builder, [builder.ptrtoint(x, INT64) for x in (task_function, arguments_slot)]
        )

    return types.UniTuple(types.int64, 2)(body, arguments), codegen


@intrinsic
def _call_task(
    typing_context: TypingContext, function_address: types.Type, integer_arguments: types.Type
) -> IntrinsicDefinition:
    """Call a task, and return numba's status code (0 on success) and the exception's address."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        function_type = _get_task_function_type(context)
        slots = [
            cgutils.alloca_once(builder, slot.pointee, zfill=True)
            for slot in function_type.args[:2]
        ]
        task_function = builder.inttoptr(values[0], function_type.as_pointer())
        status = builder.call(task_function, [*slots, *cgutils.unpack_tuple(builder, values[1])])
        exception = builder.ptrtoint(builder.load(slots[1]), INT64)
        return cgutils.pack_array(builder, [builder.sext(status, INT64), exception])

    return types.UniTuple(types.int64, 2)(types.int64, types.UniTuple(types.int64, 5)), codegen


@intrinsic
def _reraise_exception(
    typing_context: TypingContext, status: types.Type, exception: types.Type
) -> IntrinsicDefinition:
    """Propagate the exception of a task if `status` is nonzero."""

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, values[0])):
            slot = builder.function.args[1]
            builder.store(builder.inttoptr(values[1], slot.type.pointee), slot)
            builder.ret(builder.trunc(values[0], INT32))

    return types.none(types.int64, types.int64), codegen


@inlined
def _run_partition(
    function_address: int,
    arguments_address: int,
    begin: int,
    end: int,
    partition_count: int,
    partition: int,
    worker_id: int,
) -> tuple[int, int]:
    vector_count = (end - begin + LANES - 1) // LANES
    start = begin + partition * vector_count // partition_count * LANES
    stop = min(begin + (partition + 1) * vector_count // partition_count * LANES, end)
    return _call_task(function_address, (arguments_address, partition, worker_id, start, stop))


@inlined
def _process_partitions(job_descriptor: Array, worker_id: int) -> None:
    """Claim and run partitions of the current job until none remain."""
    # Consecutive partitions have adjacent outputs, so hardware prefetching would cause false
    # sharing between cores. An odd stride separates them and still visits every partition.
    partition_count = job_descriptor[PARTITION_COUNT]
    stride = 3 * partition_count // 8 | 1
    while True:
        claim_index = _fetch_and_add(job_descriptor, NEXT_PARTITION, 1)
        if claim_index >= partition_count:
            return
        partition = (
            partition_count - 1 - claim_index if job_descriptor[REVERSED] else claim_index
        ) * stride & (partition_count - 1)
        status, exception = _run_partition(
            job_descriptor[FUNCTION_ADDRESS],
            job_descriptor[ARGUMENTS_ADDRESS],
            job_descriptor[BEGIN],
            job_descriptor[END],
            partition_count,
            partition,
            worker_id,
        )
        if status:
            job_descriptor[STATUS], job_descriptor[EXCEPTION] = status, exception


@kernel
def run_parallel(partitioning: PartitionedRange, job: tuple[int, int]) -> None:
    """Run every partition of `job`. A job that calls Python requires `worker_count` == 0."""
    job_descriptor, worker_count, begin, end, partition_count = partitioning
    if worker_count == 0:
        for partition in range(partition_count):
            status, exception = _run_partition(
                job[0], job[1], begin, end, partition_count, partition, 0
            )
            _reraise_exception(status, exception)
        return
    job_descriptor[FUNCTION_ADDRESS] = job[0]
    job_descriptor[ARGUMENTS_ADDRESS] = job[1]
    job_descriptor[FLUSH_FLAGS] = _get_flush_flags()
    job_descriptor[BEGIN] = begin
    job_descriptor[END] = end
    job_descriptor[PARTITION_COUNT] = partition_count
    # Alternate the direction, so that a pass starts on the data that is still cached. With one
    # partition per thread, the same order achieves that.
    job_descriptor[REVERSED] = partition_count > worker_count + 1 and not job_descriptor[REVERSED]
    job_descriptor[NEXT_PARTITION] = job_descriptor[FINISHED_WORKERS] = job_descriptor[STATUS] = 0
    _fetch_and_add(job_descriptor, OPEN_SLOTS, worker_count)
    _fetch_and_add(job_descriptor, JOB_SEQUENCE, 1)
    _process_partitions(job_descriptor, 0)
    unclaimed_slots = _load_atomic(job_descriptor, OPEN_SLOTS)
    while not _compare_and_swap(job_descriptor, OPEN_SLOTS, unclaimed_slots, 0):
        unclaimed_slots = _load_atomic(job_descriptor, OPEN_SLOTS)
    finished_count = _load_atomic(job_descriptor, FINISHED_WORKERS)
    while finished_count < worker_count - unclaimed_slots:
        finished_count = _poll_for_change(job_descriptor, FINISHED_WORKERS, finished_count)
    _reraise_exception(job_descriptor[STATUS], job_descriptor[EXCEPTION])


@intrinsic
def _as_job_descriptor(typing_context: TypingContext, address: types.Type) -> IntrinsicDefinition:
    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        array = context.make_array(signature.return_type)(context, builder)
        data, shape = builder.inttoptr(values[0], INT64.as_pointer()), [INT64(JOB_DESCRIPTOR_SIZE)]
        context.populate_array(
            array, data=data, shape=shape, strides=[INT64(8)], itemsize=8, meminfo=None
        )
        return array._getvalue()

    return types.int64[::1](types.int64), codegen


@kernel
def run_generated_job(
    descriptor_address: int,
    worker_count: int,
    partition_count: int,
    function_address: int,
    arguments_address: int,
) -> None:
    """`run_parallel` with integer arguments, which generated code calls by its address."""
    job_descriptor = _as_job_descriptor(descriptor_address)
    partitioning = PartitionedRange(job_descriptor, worker_count, 0, 0, partition_count)
    run_parallel(partitioning, (function_address, arguments_address))


@kernel
def run_worker_loop(job_descriptor: Array) -> None:
    """Join each published job, and return after MAX_IDLE_POLLS consecutive idle polls."""
    last_sequence, idle_polls = _load_atomic(job_descriptor, JOB_SEQUENCE), 0
    while idle_polls < _load_atomic(job_descriptor, MAX_IDLE_POLLS):
        worker_id = _load_atomic(job_descriptor, OPEN_SLOTS)
        if worker_id == 0:
            sequence = _poll_for_change(job_descriptor, JOB_SEQUENCE, last_sequence)
            last_sequence, idle_polls = sequence, idle_polls + 1 if sequence == last_sequence else 0
        elif _compare_and_swap(job_descriptor, OPEN_SLOTS, worker_id, worker_id - 1):
            # Use the caller's denormal mode, so that results do not depend on the thread.
            previous_flags = set_flush_flags(job_descriptor[FLUSH_FLAGS])
            _process_partitions(job_descriptor, worker_id)
            set_flush_flags(previous_flags)
            _fetch_and_add(job_descriptor, FINISHED_WORKERS, 1)
    _fetch_and_add(job_descriptor, EXITED_WORKERS, 1)
