"""A large plan as a table of calls, and the loop that interprets it."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from llvmlite import ir

from fastgd.compiler.backend.executable import ExecutableBuilder, define_function
from fastgd.compiler.backend.loops import emit_kernel
from fastgd.compiler.backend.vectors import (
    BYTE,
    POINTER,
    load_word,
    offset_pointer,
)
from fastgd.compiler.lowering.kernel import Kernel
from fastgd.compiler.lowering.plan import Plan
from fastgd.compiler.lowering.schedule import choose_schedule
from fastgd.runtime.simd import INT64

_REGION_BITS = 16  # An address in the table is its byte offset, and then the number of its region.


def _emit_table_kernel(module: ir.Module, name: str, kernel: Kernel) -> None:
    """Define `name(bases, entries)`, which decodes its addresses from the table's `entries`."""
    builder, (bases, entries) = define_function(module, name, ir.VoidType(), [POINTER] * 2)
    pointers = []
    for number in range(len(kernel.noalias)):
        entry = load_word(builder, entries, number)
        base = load_word(
            builder, bases, builder.and_(entry, INT64((1 << _REGION_BITS) - 1)), POINTER
        )
        pointers.append(offset_pointer(builder, base, builder.ashr(entry, INT64(_REGION_BITS))))
    builder.call(emit_kernel(module, kernel, choose_schedule(kernel, is_inlined=False)), pointers)
    builder.ret_void()


def _encode_table(plan: Plan, kernels: Mapping[Kernel, int], regions: Sequence[str]) -> list[int]:
    """Return where each partition's calls start, and then the calls.

    A call is the number of its kernel, and then its addresses. -1 ends a partition.
    """
    region_numbers: dict[str | int, int] = {name: k for k, name in enumerate(regions)}
    call_lists = []
    for calls in (calls for phase in plan.phases for calls in phase):
        entries = []
        for kernel, addresses in calls:
            entries.append(kernels[kernel])
            entries += (
                offset << _REGION_BITS | region_numbers[region] for region, offset in addresses
            )
        call_lists.append([*entries, -1])
    starts = accumulate(map(len, call_lists[:-1]), initial=len(call_lists))
    return [*starts, *(entry for entries in call_lists for entry in entries)]


def emit_call_table(
    executable: ExecutableBuilder, plan: Plan, region_names: Sequence[str]
) -> ir.Function:
    """Define `run(bases, number)`, which makes the calls of one partition of one phase.

    `bases` has the address of each region, and `number` counts the partitions of all phases.
    """
    module = executable.module
    calls = (call for phase in plan.phases for calls in phase for call in calls)
    kernels = {kernel: k for k, kernel in enumerate(dict.fromkeys(call.kernel for call in calls))}
    data = bytearray(np.array(_encode_table(plan, kernels, region_names), np.int64).tobytes())
    table = ir.GlobalVariable(module, ir.ArrayType(BYTE, len(data)), "table")
    table.initializer, table.global_constant = table.value_type(data), True
    table.linkage, table.align, table.type = "internal", 8, POINTER
    builder, (bases, number) = define_function(module, "run", ir.VoidType(), [POINTER, INT64])
    builder.function.linkage, entry_block = "internal", builder.block
    start = load_word(builder, table, number)
    first_call = offset_pointer(builder, table, builder.mul(start, INT64(8)))
    dispatch_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(dispatch_block)
    builder.position_at_end(dispatch_block)
    cursor = builder.phi(POINTER)
    cursor.add_incoming(first_call, entry_block)
    switch = builder.switch(load_word(builder, cursor, 0), exit_block)
    for kernel, kernel_number in kernels.items():
        name = f"kernel{kernel_number}"
        executable.add_function(functools.partial(_emit_table_kernel, name=name, kernel=kernel))
        switch.add_case(INT64(kernel_number), block := builder.append_basic_block())
        builder.position_at_end(block)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER] * 2), name)
        builder.call(function, [bases, offset_pointer(builder, cursor, 8)])
        cursor.add_incoming(offset_pointer(builder, cursor, 8 + 8 * len(kernel.noalias)), block)
        builder.branch(dispatch_block)
    builder.position_at_end(exit_block)
    builder.ret_void()
    return builder.function
