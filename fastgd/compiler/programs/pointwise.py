"""Programs that kernels call for each point: a curve's residual, and a user's loss(z, y)."""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from fastgd.compiler.backend.executable import ENTRY_POINT, ExecutableBuilder, define_function
from fastgd.compiler.backend.plans import emit_plan
from fastgd.compiler.backend.values import get_llvm_type
from fastgd.compiler.backend.vectors import (
    POINTER,
    allocate_array,
    emit_load,
    load_word,
    offset_pointer,
)
from fastgd.compiler.cache import cache_programs
from fastgd.compiler.frontend.importer import import_trace
from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.ir.graph import FLOAT64, Graph, Node
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import concatenate_nodes
from fastgd.compiler.lowering.plan import CONSTANTS, plan_graph
from fastgd.compiler.passes.differentiate import compute_gradient
from fastgd.compiler.passes.lanes import map_lanes
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.simplify import simplify_graph
from fastgd.compiler.programs.function import differentiate_trace, write_outputs
from fastgd.compiler.programs.program import Program
from fastgd.runtime.elementary import DOUBLE
from fastgd.runtime.simd import INT64, LANES, emit_splat


@cache_programs
def compile_curve(trace: Trace, parameter_count: int, column_count: int) -> Program:
    """Compile a residual whose inputs are the parameters, and then one point of each column.

    The code is that of `CurveObjective`. Its `work` is that of LANES points.
    """
    input_count, vector_bytes = parameter_count + column_count, 8 * LANES
    residual, gradient = differentiate_trace(trace, input_count, LANES)
    plan = plan_graph(write_outputs(value=residual, gradient=gradient), is_inlined=True)
    executable = ExecutableBuilder()
    argument_types = [POINTER, POINTER, INT64, POINTER, INT64, INT64, POINTER]
    builder, (x, block, block_stride, columns, column_stride, point_count, constants) = (
        define_function(executable.module, ENTRY_POINT, ir.VoidType(), argument_types)
    )
    for pointer in x, block, columns, constants:
        pointer.add_attribute("noalias")
    inputs, gradient = (allocate_array(builder, FLOAT64, input_count * LANES) for _ in range(2))
    value = allocate_array(builder, FLOAT64, LANES)
    regions = {"theta": inputs, "gradient": gradient, "value": value, CONSTANTS: constants}
    parameters = [
        emit_splat(builder, load_word(builder, x, j, DOUBLE)) for j in range(parameter_count)
    ]
    with cgutils.for_range_slice(builder, INT64(0), point_count, INT64(LANES)) as (first, _):

        def get_points(array: ir.Value, stride: ir.Value, row: int) -> ir.Value:
            position = builder.add(builder.mul(stride, INT64(row)), first)
            return offset_pointer(builder, array, builder.mul(position, INT64(8)))

        data = [
            emit_load(builder, get_points(columns, column_stride, k), FLOAT64, LANES)
            for k in range(column_count)
        ]
        for k, vector in enumerate(parameters + data):
            builder.store(vector, offset_pointer(builder, inputs, k * vector_bytes), align=8)
        emit_plan(executable, builder, plan, regions)
        results = [
            offset_pointer(builder, gradient, j * vector_bytes) for j in range(parameter_count)
        ]
        for row, result in enumerate([*results, value]):
            vector = emit_load(builder, result, FLOAT64, LANES)
            builder.store(vector, get_points(block, block_stride, row), align=8)
    builder.ret_void()
    return Program.from_plan(plan, executable.build_executable())


def _append_derivatives(outputs: Sequence[Node]) -> list[Node]:
    value, z = outputs
    derivative = compute_gradient(value, z)
    return [value, derivative, compute_gradient(derivative, z)]


@cache_programs
def compile_loss(trace: Trace, lane_count: int) -> Program:
    """Compile a loss whose input is (z, y), as the code that `call_user_loss` calls."""
    graph = Graph()
    z, y = (read_argument(graph, Argument(region, 0, 1, FLOAT64), ()) for region in "zy")
    passes = [simplify_graph, _append_derivatives, simplify_graph]
    value, derivative, curvature = run_passes(
        [import_trace(trace, graph, lambda _: concatenate_nodes([z, y])), z],
        *passes,
        partial(map_lanes, lane_count=lane_count),
    )
    writes = write_outputs(value=value, derivative=derivative, curvature=curvature)
    plan, executable = plan_graph(writes, is_inlined=True), ExecutableBuilder()
    vector_type = get_llvm_type(FLOAT64, lane_count)
    builder, (z, y, frame, constants) = define_function(
        executable.module, ENTRY_POINT, vector_type, [vector_type, vector_type, POINTER, POINTER]
    )
    regions = {
        name: allocate_array(builder, FLOAT64, lane_count) for name in ("z", "y", "derivative")
    }
    regions |= {"value": frame, "curvature": offset_pointer(builder, frame, 8 * lane_count)}
    builder.store(z, regions["z"], align=8)
    builder.store(y, regions["y"], align=8)
    emit_plan(executable, builder, plan, regions | {CONSTANTS: constants})
    builder.ret(emit_load(builder, regions["derivative"], FLOAT64, lane_count))
    return Program.from_plan(plan, executable.build_executable())
