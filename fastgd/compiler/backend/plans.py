"""A plan as LLVM code: inlined, or called from a table on one thread or several."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from fastgd.compiler.backend.call_table import emit_call_table
from fastgd.compiler.backend.executable import ExecutableBuilder
from fastgd.compiler.backend.inlining import emit_inlined
from fastgd.compiler.backend.threads import emit_parallel_phases
from fastgd.compiler.backend.vectors import (
    POINTER,
    Regions,
    allocate_stack,
    load_word,
    store_words,
)
from fastgd.compiler.lowering.plan import NULL_REGION, STEP_REGION, Plan
from fastgd.runtime.simd import INT64

# The region that holds the result of `thread_pool.describe_pool`, if a plan has partitions.
THREAD_POOL = "thread_pool"


def emit_plan(
    executable: ExecutableBuilder,
    builder: ir.IRBuilder,
    plan: Plan,
    regions: Regions,
    step_count: ir.Value | None = None,
    stack_regions: Sequence[str] = (),
) -> None:
    """Emit `step_count` runs of `plan`, or one, given a pointer to each region.

    STEP_REGION holds the number of the run, from 0. `allocate_array` made `stack_regions`.
    """
    regions = {**regions, NULL_REGION: POINTER(None)}
    if plan.is_inlined:
        if step_count is None:
            return emit_inlined(builder, plan, regions, stack_regions)
        regions[STEP_REGION] = allocate_stack(builder, INT64)
        with cgutils.for_range(builder, step_count) as loop:
            builder.store(loop.index, regions[STEP_REGION])
            emit_inlined(builder, plan, regions, stack_regions)
        return
    run_calls = emit_call_table(executable, plan, [*regions, STEP_REGION])
    frame = allocate_stack(builder, ir.ArrayType(INT64, len(regions)))
    store_words(builder, frame, regions.values())
    phases_per_step = INT64(len(plan.phases))

    def start_task(builder: ir.IRBuilder, frame: ir.Value) -> Callable[[ir.Value, ir.Value], None]:
        """Each thread has its own STEP_REGION."""
        step, bases = (
            allocate_stack(builder, INT64),
            allocate_stack(builder, ir.ArrayType(INT64, len(regions) + 1)),
        )
        store_words(
            builder, bases, [*(load_word(builder, frame, k) for k in range(len(regions))), step]
        )

        def run_partition(phase: ir.Value, partition: ir.Value) -> None:
            builder.store(builder.udiv(phase, phases_per_step), step)
            first = builder.mul(builder.urem(phase, phases_per_step), INT64(plan.partition_count))
            builder.call(run_calls, [bases, builder.add(first, partition)])

        return run_partition

    phase_count = builder.mul(step_count or INT64(1), phases_per_step)
    if plan.partition_count > 1:
        pool = regions[THREAD_POOL]
        emit_parallel_phases(
            executable, builder, start_task, frame, pool, phase_count, plan.partition_count
        )
        return
    run_partition = start_task(builder, frame)
    with cgutils.for_range(builder, phase_count) as loop:
        run_partition(loop.index, INT64(0))
