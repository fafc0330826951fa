"""The value and derivatives of a scalar function of a vector, and fixed-rate descent on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from fastgd import costs
from fastgd.compiler.backend.executable import ENTRY_POINT, ExecutableBuilder, define_function
from fastgd.compiler.backend.plans import THREAD_POOL, emit_plan
from fastgd.compiler.backend.vectors import POINTER, allocate_array, offset_pointer
from fastgd.compiler.cache import cache_programs
from fastgd.compiler.frontend.importer import import_trace
from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.ir.graph import FLOAT64, Graph, Node, list_ancestors
from fastgd.compiler.ir.memory import Argument, read_argument, write_arguments
from fastgd.compiler.lowering.plan import CONSTANTS, WORKSPACE, Plan, plan_graph
from fastgd.compiler.passes.differentiate import compute_gradient
from fastgd.compiler.passes.lanes import map_lanes
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.simplify import simplify_graph
from fastgd.compiler.passes.update import UpdateSettings, update_dense
from fastgd.compiler.programs.program import Program
from fastgd.kernels.model.rules import Rule
from fastgd.kernels.model.update import MEAN, MEAN_SQUARE, THETA
from fastgd.runtime.elementary import DOUBLE
from fastgd.runtime.memory import pad_to_lanes
from fastgd.runtime.simd import INT64

# The header of a function's workspace: each lane's value, and then the region THREAD_POOL.
THREAD_POOL_INDEX, HEADER_SIZE = 56, 64
_MAX_PARTITIONS = 64  # Many partitions also keep each one's rows in the cache between two products.


@dataclass(frozen=True)
class FunctionProgram:
    """Its code is `void(x, gradient, constants, workspace)`, and writes the value to the header."""

    program: Program
    is_scalar: bool  # Whether it has no operation on an array.
    intermediate_size: int  # The float64 entries that its intermediate arrays take.


def _append_gradient(outputs: Sequence[Node]) -> list[Node]:
    value, x = outputs
    return [value, compute_gradient(value, x)]


def _differentiate_twice(outputs: Sequence[Node]) -> list[Node]:
    value, x, direction = outputs
    return [compute_gradient(compute_gradient(value, x), x, seed=direction)]


def differentiate_trace(trace: Trace, size: int, lane_count: int = 1) -> list[Node]:
    """Return the value and the gradient of a function of the region "theta".

    With several lanes, that region is a `size` x `lane_count` array.
    """
    x = read_argument(Graph(), Argument("theta", 0, size, FLOAT64))
    passes = [simplify_graph, _append_gradient, simplify_graph]
    if lane_count > 1:
        passes.append(partial(map_lanes, lane_count=lane_count))
    return run_passes([import_trace(trace, x.graph, lambda _: x), x], *passes)


def write_outputs(**outputs: Node) -> list[Node]:
    """Write each of `outputs` to the region of its name."""
    return [
        write_arguments({Argument(region, 0, node.size, node.dtype): node})
        for region, node in outputs.items()
    ]


def _build_program(plan: Plan) -> Program:
    """Compile `plan` as `void(x, gradient, constants, workspace)`."""
    executable = ExecutableBuilder()
    builder, (x, gradient, constants, header) = define_function(
        executable.module, ENTRY_POINT, ir.VoidType(), [POINTER] * 4
    )
    for argument in builder.function.args:
        argument.add_attribute("noalias")
    regions = {"theta": x, "gradient": gradient, "value": header, CONSTANTS: constants}
    regions[THREAD_POOL] = offset_pointer(builder, header, 8 * THREAD_POOL_INDEX)
    regions[WORKSPACE] = offset_pointer(builder, header, 8 * HEADER_SIZE)
    emit_plan(executable, builder, plan, regions)
    builder.ret_void()
    return Program.from_plan(plan, executable.build_executable())


@cache_programs
def compile_function(trace: Trace, size: int, lane_count: int) -> FunctionProgram:
    value, gradient = outputs = differentiate_trace(trace, size, lane_count)
    plan = plan_graph(write_outputs(value=value, gradient=gradient), _MAX_PARTITIONS)
    return FunctionProgram(
        _build_program(plan),
        not any(node.shape for node in list_ancestors(outputs) if node.primitive.is_elementwise),
        plan.workspace_bytes // 8 + sum(buffer.size for buffer in plan.stack_buffers),
    )


@cache_programs
def compile_hessian_product(trace: Trace, size: int) -> Program:
    """Compile `void(x, product, constants, workspace)`, where a direction follows x in memory."""
    graph = Graph()
    x, direction = (
        read_argument(graph, Argument("theta", start, size, FLOAT64)) for start in (0, size)
    )
    outputs = [import_trace(trace, graph, lambda _: x), x, direction]
    passes = simplify_graph, _differentiate_twice, simplify_graph
    (product,) = run_passes(outputs, *passes)
    return _build_program(plan_graph(write_outputs(gradient=product), _MAX_PARTITIONS))


@cache_programs
def compile_descent(
    trace: Trace, size: int, lane_count: int, rule: Rule, is_bounded: bool
) -> Program | None:
    """Compile many steps with the gradient, so that x can stay in registers; or return None.

    The code is `void(slots, bounds, constants, rates, rate_stride, done_count, step_count)`.
    """
    _, gradient = differentiate_trace(trace, size, lane_count)
    rate, update_number = (
        read_argument(gradient.graph, Argument(region, 0, 1, FLOAT64), ())
        for region in ("rate", "update_number")
    )
    settings = UpdateSettings(rule, rate, update_number, is_bounded=is_bounded)
    write = update_dense(Argument("theta", 0, gradient.size, FLOAT64), gradient, settings)
    plan = plan_graph([write])
    if not plan.is_inlined or plan.workspace_bytes or 8 * gradient.size > costs.STACK_BYTES:
        return None
    executable, row_bytes = ExecutableBuilder(), 8 * pad_to_lanes(gradient.size)
    builder, (slots, bounds, constants, rates, rate_stride, done_count, step_count) = (
        define_function(executable.module, ENTRY_POINT, ir.VoidType(), [POINTER] * 4 + [INT64] * 3)
    )
    regions = {
        "low": bounds,
        "high": offset_pointer(builder, bounds, row_bytes),
        CONSTANTS: constants,
    }
    slot_numbers = {"theta": THETA, "mean": MEAN, "mean_square": MEAN_SQUARE}
    state = {}
    for region in (target.region for target in write.attributes.targets):
        state[region] = offset_pointer(builder, slots, slot_numbers[region] * row_bytes)
        regions[region] = allocate_array(builder, FLOAT64, gradient.size)
        cgutils.raw_memcpy(builder, regions[region], state[region], INT64(gradient.size), 8)
    regions["update_number"] = allocate_array(builder, FLOAT64, 1)
    with cgutils.for_range(builder, step_count) as loop:
        rate_offset = builder.mul(loop.index, builder.mul(rate_stride, INT64(8)))
        regions["rate"] = offset_pointer(builder, rates, rate_offset)
        number = builder.add(done_count, builder.add(loop.index, INT64(1)))
        builder.store(builder.sitofp(number, DOUBLE), regions["update_number"])
        emit_plan(executable, builder, plan, regions, stack_regions=[*state])
    for region, pointer in state.items():
        cgutils.raw_memcpy(builder, pointer, regions[region], INT64(gradient.size), 8)
    builder.ret_void()
    return Program.from_plan(plan, executable.build_executable())
