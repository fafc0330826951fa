"""Code size does not grow with Python loops, workspaces are reused, and other targets compile."""

import inspect
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from fastgd import Adam, costs
from fastgd.compiler.frontend.tape import BatchTape
from fastgd.compiler.frontend.tracer import make_input
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.elementwise import apply_operation
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT64, INT64, Graph
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import make_view
from fastgd.compiler.lowering.plan import plan_graph
from fastgd.compiler.programs.function import write_outputs
from fastgd.compiler.programs.step import compile_step
from fastgd.compiler.programs.step_graph import build_step_graph
from fastgd.compiler.programs.step_spec import ArrayFormat, StepSpec
from tests.fixtures import networks


def trace_step(loss, params, row_count, row_shape):
    """Return the trace and the spec of an Adam step on `loss(params, x, labels)`."""
    formats = ArrayFormat(FLOAT64, row_shape, True), ArrayFormat(INT64, (), True)
    starts = np.cumsum([0, *(array.size for array in params.values())]).tolist()
    parameters = tuple(zip(starts, (array.shape for array in params.values()), strict=False))

    def make_inputs():
        tape = BatchTape()
        tracers = {
            name: make_input(tape, ("input", k), array.shape, FLOAT64)
            for k, (name, array) in enumerate(params.items())
        }
        arrays = [
            make_input(tape, ("rows", k), (row_count, *shape), dtype)
            for k, (dtype, shape, *_) in enumerate(formats)
        ]
        return tape, (tracers, *arrays)

    value = Tracing(lambda rebind, inputs: rebind(loss)(*inputs)).trace_on(make_inputs)
    spec = StepSpec(row_count, formats, parameters, False, True, Adam())
    return value.tape.get_trace(value.address), spec


def trace_gru(step_count):
    return trace_step(networks.compute_gru_loss, networks.init_gru(5, 8, 3), 8, (step_count, 5))


def trace_row_loop(row_count):
    def compute_loss(p, x, y):
        return networks.compute_row_loop_loss([(p["W"], p["b"]), (p["V"], p["c"])], x, y)

    (W, b), (V, c) = networks.init_row_loop(5, 8, 3)
    return trace_step(compute_loss, {"W": W, "b": b, "V": V, "c": c}, row_count, (5,))


def trace_scalar_recurrence(step_count):
    def compute_loss(p, x, y):
        level = total = 0.0
        for value in x[0]:
            total += (value - level) ** 2
            level = np.tanh(p["w"][0] * level + p["w"][1] * value)
        return total

    return trace_step(compute_loss, {"w": np.ones(2)}, 1, (step_count,))


def measure_code(trace, spec):
    """Return the count of distinct kernels, the count of calls, and the bytes of object code."""
    plan = plan_graph(build_step_graph(trace, spec)[0])
    calls = [call for phase in plan.phases for calls in phase for call in calls]
    object_files = inspect.unwrap(compile_step)(trace, spec).program.executable.object_files
    table_bytes = sum(8 + 8 * len(call.addresses) for call in calls)
    kernel_count = len({call.kernel for call in calls})
    return kernel_count, len(calls), sum(map(len, object_files)) - table_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trace_loop", "length"),
    [(trace_gru, 12), (trace_row_loop, 64), (trace_scalar_recurrence, 100)],
)
def test_code_does_not_grow_with_a_loop(trace_loop, length):
    """`length` is enough for every chain of operations to be cut into pieces."""
    with mock.patch.multiple(costs, MAX_INLINED_WORK=0, PARALLEL_PROGRAM_WORK=np.inf):
        short, long = (np.array(measure_code(*trace_loop(n))) for n in (length, 4 * length))
    kernel_ratio, call_ratio, byte_ratio = long / short
    assert call_ratio > 2.5
    assert max(kernel_ratio, byte_ratio) < 1.25


def reverse_repeatedly(size, count):
    """Return the writes of a chain whose every link needs a buffer."""
    x = read_argument(Graph(), Argument("x", 0, size, FLOAT64))
    for _ in range(count):
        x = make_view(apply_operation("exp", x), Layout((size,), size - 1, (-1,)))
    return write_outputs(result=x)


@pytest.mark.parametrize("partition_count", [1, 4])
def test_dead_buffers_are_reused(partition_count):
    size = 100_000
    plan = plan_graph(reverse_repeatedly(size, 30), partition_count)
    assert plan.partition_count == partition_count
    assert 2 <= plan.workspace_bytes / (8 * size) < 2.1


def test_workspace_limit_refuses_before_allocating():
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=r"need 16\.0 GB, and the limit is 8 GB"):
            plan_graph(reverse_repeatedly(2**30, 3))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "magic_bytes"),
    [
        ("arm64-apple-macos", b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),  # Mach-O, and the CPU type.
        ("x86_64-pc-windows-msvc", b"\x64\x86"),  # COFF's machine type.
    ],
)
def test_step_compiles_for_another_target(target, magic_bytes):
    with mock.patch.object(costs, "PARALLEL_PROGRAM_WORK", 0):
        step = inspect.unwrap(compile_step)(*trace_gru(2), target)
    assert {x[: len(magic_bytes)] for x in step.program.executable.object_files} == {magic_bytes}


@pytest.mark.parametrize(("row_count", "expected_rows"), [(1, [8]), (8, [8, 9, *[10] * 6])])
def test_embeddings_of_later_rows_are_prefetched(row_count, expected_rows):
    params = {"table": np.zeros(costs.PREFETCHED_TABLE_SIZE)}
    trace, spec = trace_step(lambda p, x, y: np.sum(p["table"][y]), params, row_count, ())
    outputs, _ = build_step_graph(trace, spec)
    (index,) = {
        node.inputs[0].inputs[1]
        for node in outputs
        if node.op == "prefetch" and node.inputs[0].op == "view"
    }
    # Eleven rows in their own order, each with its number as its label.
    regions = {
        "range": [0, 10, 0],
        "step": [0],
        "order": [0],
        "strides": [8] * 4,
        "data1": range(11),
    }
    (actual_rows,) = evaluate_graph([index], {name: np.array(x) for name, x in regions.items()})
    assert actual_rows.ravel().tolist() == expected_rows
