"""Running a plan in NumPy while checking its memory accesses, which shows races reliably."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np

from fastgd.compiler.ir.elementwise import CAST, CHECK_INDEX, ELEMENTWISE
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.ragged import PREFIX_SUM
from fastgd.compiler.ir.structural import combine_into, get_identity
from fastgd.compiler.lowering import plan as planning
from fastgd.compiler.programs.program import Program

_PRIMITIVES = {**ELEMENTWISE, "cast": CAST, "check_index": CHECK_INDEX, "prefix_sum": PREFIX_SUM}
POISON_BYTE = 0x7F


def _check_allocation(phases, offsets, partition_count):
    """Check that accesses stay in their buffers, and that live buffers do not overlap."""
    lifetimes = {}
    for time, nest in enumerate(itertools.chain(*phases)):
        for buffer, layout, partition_stride in nest.accesses:
            if buffer and buffer.size:
                low, high = layout.position_range
                assert low >= 0
                assert high + (partition_count - 1) * partition_stride < buffer.size
            if buffer in offsets:
                lifetimes[buffer] = lifetimes.get(buffer, [time])[0], time
    for first, second in itertools.combinations(lifetimes, 2):
        if lifetimes[second][0] <= lifetimes[first][1]:
            low, high = sorted((first, second), key=offsets.get)
            assert offsets[low] + low.size * low.dtype.itemsize <= offsets[high]


def make_checked_plan(writes, max_partition_count=1):
    allocate_buffers = planning.allocate_buffers

    def allocate_checked(phases, partition_count, *arguments):
        offsets, byte_count = allocate_buffers(phases, partition_count, *arguments)
        _check_allocation(phases, offsets, partition_count)
        return offsets, byte_count

    with mock.patch.object(planning, "allocate_buffers", allocate_checked):
        return planning.plan_graph(writes, max_partition_count)


class _Partition:
    """Runs the calls of one partition in one phase, and records the bytes that they access."""

    def __init__(self, memory):
        self.memory = memory
        self.reads, self.writes = (
            {region: np.zeros(data.size, bool) for region, data in memory.items()} for _ in range(2)
        )

    def _locate_elements(self, call, access, index, accessed):
        """Return the region as an array of the operand's dtype, and the positions in it."""
        operand = call.kernel.operands[access]
        region, byte_offset = call.addresses[operand.pointer]
        steps = Layout(call.kernel.shape, 0, operand.strides).compute_positions()
        offsets = byte_offset + operand.itemsize * steps
        if index is not None:
            offsets = offsets + operand.index_bytes * index
        if accessed is None:
            return offsets
        data, itemsize = self.memory[region], operand.itemsize
        assert 0 <= offsets.min() <= offsets.max() <= data.size - itemsize, region
        assert not (offsets % itemsize).any()
        size, positions = data.size // itemsize * itemsize, np.asarray(offsets // itemsize)
        accessed[region][:size].reshape(-1, itemsize)[positions] = True
        return data[:size].view(operand.dtype), positions

    def _evaluate_instruction(self, call, instruction, operands):
        op, dtype, _, attribute = instruction
        match op:
            case "literal":
                return np.frombuffer(attribute, dtype)[0]
            case "iota":
                return self._locate_elements(call, attribute, None, None)
            case "load":
                index = operands[0] if operands else None
                array, positions = self._locate_elements(call, attribute, index, self.reads)
                return array[positions]
        node = SimpleNamespace(op=op, dtype=dtype, attributes=attribute)
        return _PRIMITIVES[op].evaluate(node, *operands)

    def run_call(self, call):
        values, targets = [], []
        if call.kernel.is_ragged:
            length = self._evaluate_instruction(call, call.kernel.instructions[0], []).item(0)
            if length <= 0:
                return
            shape = min(length, call.kernel.shape[0]), *call.kernel.shape[1:]
            call = call._replace(kernel=call.kernel._replace(shape=shape))
        for instruction in call.kernel.instructions:
            operands = [values[number] for number in instruction.operands]
            value = self._evaluate_instruction(call, instruction, operands)
            values.append(np.broadcast_to(np.asarray(value, instruction.dtype), call.kernel.shape))
        for store in call.kernel.stores:
            if store.combiner != "prefetch":
                index = None if store.index_operand is None else values[store.index_operand]
                array, positions = self._locate_elements(call, store.access, index, self.writes)
                if store.initializes:
                    array[positions] = get_identity(store.combiner, array.dtype)
                targets.append((array, positions, values[store.value], store.combiner))
        for target in targets:
            combine_into(*target)


@np.errstate(all="ignore")
def interpret_plan(plan, regions, constants=()):
    """Apply `plan` to the contiguous `regions`, and assert that its partitions do not race."""
    memory = {name: array.reshape(-1).view(np.uint8) for name, array in regions.items()}
    memory[planning.CONSTANTS] = Program.from_plan(plan, None).pack_constants(constants).view("u1")
    byte_counts = {planning.WORKSPACE: plan.workspace_bytes}
    for slot, buffer in enumerate(plan.stack_buffers):
        byte_counts[slot] = buffer.size * buffer.dtype.itemsize
    memory |= {name: np.full(size, POISON_BYTE, np.uint8) for name, size in byte_counts.items()}
    for phase_number, phase in enumerate(plan.phases):
        partitions = [_Partition(memory) for _ in phase]
        for partition, calls in zip(partitions, reversed(phase), strict=True):
            for call in calls:
                partition.run_call(call)
        for region in memory:
            is_written = np.any([x.writes[region] for x in partitions], axis=0)
            user_counts = sum(x.reads[region] | x.writes[region] for x in partitions)
            assert not (is_written & (user_counts > 1)).any(), (
                f"partitions race on {region} in phase {phase_number}"
            )
