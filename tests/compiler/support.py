"""Running an IR graph as machine code, and configuring the tests on random programs."""

import contextlib
import ctypes
import os
from unittest import mock

import hypothesis
import numpy as np
from hypothesis import strategies as st
from llvmlite import ir

from fastgd import costs
from fastgd.compiler.backend.executable import ENTRY_POINT, ExecutableBuilder, define_function
from fastgd.compiler.backend.plans import THREAD_POOL, emit_plan
from fastgd.compiler.backend.vectors import POINTER, load_word
from fastgd.compiler.lowering import partition
from fastgd.compiler.lowering.plan import CONSTANTS, WORKSPACE, plan_graph
from fastgd.compiler.programs.function import write_outputs
from fastgd.compiler.programs.program import Program
from fastgd.runtime.thread_pool import describe_pool, wake_workers

_EXAMPLE_FACTOR = float(os.environ.get("FASTGD_EXAMPLE_FACTOR", "1"))


def given_seeds(example_count):
    """Run a test on that many values of `seed`, times FASTGD_EXAMPLE_FACTOR."""
    settings = hypothesis.settings(
        max_examples=round(example_count * _EXAMPLE_FACTOR),
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # A seed does not shrink.
    )
    # `st.integers` also draws the constants of whichever modules are loaded, so its values vary.
    bits = st.tuples(*[st.booleans()] * 24)
    seeds = bits.map(lambda values: sum(value << k for k, value in enumerate(values)))
    return lambda test: settings(hypothesis.given(seed=seeds)(test))


@contextlib.contextmanager
def randomize_thresholds(rng, partition_count):
    """Make small graphs take the code paths of large ones: tables, cuts and partitions."""
    thresholds = {
        "MAX_NEST_OPERATIONS": rng.choice([4, 12, costs.MAX_NEST_OPERATIONS]),
        "MAX_INLINED_WORK": rng.choice([0, 10**9]),
        "STACK_BYTES": rng.choice([100, costs.STACK_BYTES]),
    }
    if partition_count > 1:
        thresholds |= {"PARALLEL_PROGRAM_WORK": 0, "PROGRAM_PARTITION_WORK": 1}
    overheads = {
        "_BARRIER_WORK": rng.choice([0, 0, 100]),
        "_SPLIT_WORK": rng.choice([0, 0, 10]),
        "_REMOTE_BYTE_WORK": rng.choice([0, 0.001, 0.1]),
    }
    with mock.patch.multiple(costs, **thresholds), mock.patch.multiple(partition, **overheads):
        yield


def compile_plan(plan, region_names):
    """Return `run(regions, constants=(), worker_count=0)`, which writes to the `regions`."""
    names = [*region_names, CONSTANTS, WORKSPACE, THREAD_POOL]
    executable = ExecutableBuilder()
    builder, (addresses,) = define_function(
        executable.module, ENTRY_POINT, ir.VoidType(), [POINTER]
    )
    pointers = {name: load_word(builder, addresses, k, POINTER) for k, name in enumerate(names)}
    emit_plan(executable, builder, plan, pointers)
    builder.ret_void()
    program = Program.from_plan(plan, executable.build_executable())

    def run_program(regions, constants=(), worker_count=0):
        workspace = program.allocate_workspace()
        workspace.view(np.uint8).fill(0x7F)
        arrays = [
            *(regions[name] for name in region_names),
            program.pack_constants(constants),
            workspace,
            np.array(describe_pool(worker_count), np.int64),
        ]
        assert all(array.flags.c_contiguous for array in arrays)
        addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        wake_workers(worker_count)
        function_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        function_type(program.executable.entry_point.address)(addresses.ctypes.data)

    return run_program


def make_output_writes(outputs):
    """Return writes of `outputs` to regions of their own, and those regions."""
    named_outputs = {f"output{k}": node for k, node in enumerate(outputs)}
    regions = {name: np.full(node.shape, 77, node.dtype) for name, node in named_outputs.items()}
    return write_outputs(**named_outputs), regions


def copy_regions(regions):
    return {name: np.array(array, order="C") for name, array in regions.items()}


def compile_graph(outputs, input_regions, max_partition_count=1):
    """Return `run(regions, constants=(), worker_count=0)`, which returns the outputs' values.

    `input_regions` names the regions that the graph reads.
    """
    writes, output_regions = make_output_writes(outputs)
    plan = plan_graph(writes, max_partition_count)
    run_plan = compile_plan(plan, [*input_regions, *output_regions])

    def run_program(regions, constants=(), worker_count=0):
        memory = copy_regions(regions | output_regions)
        run_plan(memory, constants, worker_count)
        return [memory[name] for name in output_regions]

    return run_program
