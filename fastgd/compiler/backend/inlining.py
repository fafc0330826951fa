"""A small plan as straight-line code, whose arrays LLVM can keep in registers."""

import functools
from collections.abc import Container, Sequence

from llvmlite import ir

from fastgd.compiler.backend.loops import emit_kernel
from fastgd.compiler.backend.vectors import (
    Regions,
    allocate_array,
    offset_pointer,
)
from fastgd.compiler.lowering.kernel import Kernel, Operand
from fastgd.compiler.lowering.plan import Call, Plan
from fastgd.compiler.lowering.schedule import choose_schedule, get_vector_length, is_scalarized


def _mark_shifted_arrays(calls: Sequence[Call], stack_regions: Container[str | int]) -> list[Call]:
    """Set `Operand.misalignment` for each array on the stack with a misaligned vector access."""

    def get_misalignment(call: Call, operand: Operand) -> int:
        offset = call.addresses[operand.pointer].byte_offset // operand.itemsize
        return offset % get_vector_length(operand.itemsize)

    shifted = {
        region
        for call in calls
        for operand in call.kernel.operands
        if (region := call.addresses[operand.pointer].region) in stack_regions
        and 1 in operand.strides
        and not is_scalarized(call.kernel)
        and operand.dtype.kind == "f"
        and get_misalignment(call, operand)
    }

    def mark_operand(call: Call, operand: Operand) -> Operand:
        if call.addresses[operand.pointer].region not in shifted:
            return operand
        return operand._replace(misalignment=get_misalignment(call, operand))

    marked = []
    for call in calls:
        operands = tuple(mark_operand(call, operand) for operand in call.kernel.operands)
        marked.append(call._replace(kernel=call.kernel._replace(operands=operands)))
    return marked


def emit_inlined(
    builder: ir.IRBuilder, plan: Plan, regions: Regions, stack_regions: Sequence[str]
) -> None:
    @functools.cache
    def get_function(kernel: Kernel) -> ir.Function:
        return emit_kernel(builder.module, kernel, choose_schedule(kernel, is_inlined=True))

    bases = dict[str | int, ir.Value](regions.items())
    for slot, buffer in enumerate(plan.stack_buffers):
        bases[slot] = allocate_array(builder, buffer.dtype, buffer.size)
    ((calls,),) = plan.phases
    on_stack = {*stack_regions, *range(len(plan.stack_buffers))}
    for kernel, addresses in _mark_shifted_arrays(calls, on_stack):
        pointers = [offset_pointer(builder, bases[region], offset) for region, offset in addresses]
        builder.call(get_function(kernel), pointers)
