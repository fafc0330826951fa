"""The lowering pipeline, and its result: which kernels each thread calls, on which addresses."""

from collections.abc import Sequence
from typing import NamedTuple

from fastgd import budget, costs
from fastgd.compiler.ir.graph import Node
from fastgd.compiler.ir.memory import Argument, UncheckedLoad
from fastgd.compiler.ir.structural import Constant
from fastgd.compiler.lowering.allocate import allocate_buffers, get_aligned_bytes
from fastgd.compiler.lowering.fuse import fuse_graph
from fastgd.compiler.lowering.kernel import Kernel, make_kernel_call
from fastgd.compiler.lowering.nest import Buffer, LoopNest, count_operations
from fastgd.compiler.lowering.operand_layouts import choose_operand_layouts
from fastgd.compiler.lowering.partition import assign_phases, split_nests, split_sources
from fastgd.compiler.lowering.reductions import initialize_reductions
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.simplify import merge_sums, simplify_graph
from fastgd.runtime.memory import CACHE_LINE

# Regions besides those of the graph's arguments. An iota lies at the address 0.
WORKSPACE, CONSTANTS, NULL_REGION = "workspace", "constants", "null"
STEP_REGION = "step"  # An int64: how many times the plan has run in this call.
_CALL_OPERATIONS = 8  # What inlining a kernel costs LLVM, beyond its operations.


class Address(NamedTuple):
    region: str | int  # A number identifies a slot on the stack.
    byte_offset: int


class Call(NamedTuple):
    kernel: Kernel
    addresses: list[Address]


class ConstantPool(NamedTuple):
    byte_offsets: dict[Constant, int]
    byte_count: int


class Plan(NamedTuple):
    phases: list[list[list[Call]]]  # For each phase and each of its partitions, the calls in order.
    is_inlined: bool  # Otherwise each distinct kernel is compiled once, and called from a table.
    stack_buffers: list[Buffer]
    workspace_bytes: int
    constants: ConstantPool
    work: int

    @property
    def partition_count(self) -> int:
        return max(map(len, self.phases), default=1)


def _choose_partition_count(work: int, max_count: int) -> int:
    count = 2 if work >= costs.PARALLEL_PROGRAM_WORK else 1
    while work > count * costs.PROGRAM_PARTITION_WORK:
        count *= 2
    return min(count, max_count)


def _lay_out_constants(buffers: Sequence[Buffer]) -> ConstantPool:
    byte_offsets, byte_count = {}, 0
    for buffer in buffers:
        if isinstance(buffer.source, Constant):
            byte_offsets[buffer.source] = byte_count
            byte_count += get_aligned_bytes(buffer)
    return ConstantPool(byte_offsets, byte_count + CACHE_LINE)


def _choose_stack_buffers(buffers: Sequence[Buffer], max_bytes: float) -> list[Buffer]:
    chosen = []
    for buffer in sorted(buffers, key=get_aligned_bytes):
        if (
            not buffer.source
            and (max_bytes := max_bytes - buffer.size * buffer.dtype.itemsize) >= 0
        ):
            chosen.append(buffer)
    return chosen


def _arrange_phases(nests: list[LoopNest], partition_count: int) -> list[list[LoopNest]]:
    if partition_count == 1:
        return [initialize_reductions(nests)]
    nests = initialize_reductions(split_nests(nests, partition_count))
    return assign_phases(split_sources(nests, partition_count), partition_count)


def plan_graph(
    outputs: Sequence[Node], max_partition_count: int = 1, *, is_inlined: bool = False
) -> Plan:
    """Lower the writes in `outputs`. `max_partition_count` is a power of two.

    If `is_inlined`, the plan is inlined whatever its size, and needs no workspace.
    """
    outputs = run_passes(outputs, simplify_graph, merge_sums, choose_operand_layouts)
    nests = fuse_graph(outputs)
    work = sum(nest.work for nest in nests)
    partition_count = _choose_partition_count(work, max_partition_count)
    phases = _arrange_phases(nests, partition_count)
    code_size = sum(count_operations(nest.instructions) + _CALL_OPERATIONS for nest in nests)
    max_stack_bytes = float("inf") if is_inlined else costs.STACK_BYTES
    is_inlined |= (
        code_size <= costs.MAX_INLINED_OPERATIONS
        and work < costs.MAX_INLINED_WORK
        and partition_count == 1
    )

    accesses = (access for phase in phases for nest in phase for access in nest.accesses)
    buffers = [*dict.fromkeys(access.buffer for access in accesses if access.buffer)]
    stack_buffers = _choose_stack_buffers(buffers, max_stack_bytes) if is_inlined else []
    offsets, workspace_bytes = allocate_buffers(phases, partition_count, set(stack_buffers))
    if workspace_bytes > costs.MAX_WORKSPACE_BYTES:
        raise MemoryError(
            f"the intermediate arrays of one evaluation need {workspace_bytes / 2**30:.1f} GB, and "
            f"the limit is {costs.MAX_WORKSPACE_BYTES / 2**30:g} GB; use fewer rows at a time"
        )
    constants = _lay_out_constants(buffers)
    stack_slots = {buffer: slot for slot, buffer in enumerate(stack_buffers)}

    def get_address(buffer: Buffer | None, offset: int) -> Address:
        if buffer is None:
            return Address(NULL_REGION, offset)
        byte_offset = offset * buffer.dtype.itemsize
        match buffer.source:
            case Argument(region, start):
                return Address(region, start * buffer.dtype.itemsize + byte_offset)
            case UncheckedLoad(region):
                return Address(region, byte_offset)
            case Constant():
                return Address(CONSTANTS, constants.byte_offsets[buffer.source] + byte_offset)
        if buffer in stack_slots:
            return Address(stack_slots[buffer], byte_offset)
        return Address(WORKSPACE, offsets[buffer] + byte_offset)

    def list_calls(phase: Sequence[LoopNest], partition: int) -> list[Call]:
        budget.charge_work(0)
        calls = (
            make_kernel_call(nest, partition, partition_count)
            for nest in phase
            if nest.parallel_axis is not None or not partition
        )
        return [Call(kernel, [get_address(*x) for x in arguments]) for kernel, arguments in calls]

    calls = [[list_calls(phase, k) for k in range(partition_count)] for phase in phases]
    if not any(partitions[-1] for partitions in calls):  # No nest was worth splitting.
        calls = [partitions[:1] for partitions in calls]
    padded_bytes = workspace_bytes and workspace_bytes + CACHE_LINE
    return Plan(calls, is_inlined, stack_buffers, padded_bytes, constants, work)
