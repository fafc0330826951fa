"""The value and gradient of a function whose data is given at each call.

The code owns its workspace, so any number of threads can run it at once.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastgd import costs
from fastgd.compiler.backend.executable import ENTRY_POINT, ExecutableBuilder, define_function
from fastgd.compiler.backend.plans import THREAD_POOL, emit_plan
from fastgd.compiler.backend.vectors import (
    POINTER,
    allocate_array,
    load_word,
    offset_pointer,
    store_words,
)
from fastgd.compiler.cache import cache_programs
from fastgd.compiler.frontend.importer import import_trace
from fastgd.compiler.frontend.tape import Trace
from fastgd.compiler.ir.elementwise import cast_node, find_invalid_index
from fastgd.compiler.ir.graph import FLOAT64, Graph, Node, TensorType, list_ancestors
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import accumulate_terms, make_literal, make_sum
from fastgd.compiler.lowering.plan import CONSTANTS, WORKSPACE, Plan, plan_graph
from fastgd.compiler.passes.differentiate import compute_gradient
from fastgd.compiler.passes.forward import optimize_forward_graph
from fastgd.compiler.programs.function import write_outputs
from fastgd.compiler.programs.program import Program
from fastgd.runtime.argument_specs import ArgumentSpec
from fastgd.runtime.gradient_call import INVALID_INDEX, OUT_OF_MEMORY, SUCCESS
from fastgd.runtime.memory import CACHE_LINE
from fastgd.runtime.simd import INT32, INT64

_MAX_PARTITIONS = 64  # They run on one thread, but keep their rows in the cache between products.


def get_stored_shape(spec: ArgumentSpec) -> tuple[int, ...]:
    """Return the shape of the input node. That of a Fortran-ordered array is its transpose's."""
    return spec.shape[::-1] if spec.type.order == "F" else spec.shape


def _get_region(index: int) -> str:
    return f"argument{index}"


def _count_invalid_indices(value: Node) -> Node:
    masks = (find_invalid_index(x) for x in list_ancestors([value]) if x.op == "check_index")
    counts = [make_sum(cast_node(x, FLOAT64), Layout.make_broadcast(x.shape), ()) for x in masks]
    return accumulate_terms(counts or [make_literal(value.graph, 0, TensorType((), FLOAT64))])


def _build_graph(
    trace: Trace,
    specs: Sequence[ArgumentSpec],
    fixed_numbers: Sequence[tuple[int, float]],
    computes_value: bool,
) -> list[Node]:
    graph = Graph()

    def read_input(index: Any) -> Node:
        spec = specs[index]
        argument = Argument(_get_region(index), 0, math.prod(spec.shape), np.dtype(spec.type.dtype))
        return read_argument(graph, argument, get_stored_shape(spec))

    outputs = import_trace(trace, graph, read_input), read_input(0)
    value, x = optimize_forward_graph(outputs, outputs[1:], fixed_numbers)
    return write_outputs(
        **({"value": value} if computes_value else {}),
        gradient=compute_gradient(value, x),
        invalid_index_count=_count_invalid_indices(value),
    )


def _allocate_heap(builder: ir.IRBuilder, byte_count: int) -> tuple[ir.Value, ir.Value]:
    """Return a block of memory, and its first address that is aligned to a cache line."""
    malloc = ir.Function(builder.module, ir.FunctionType(POINTER, [INT64]), "malloc")
    block = builder.call(malloc, [INT64(byte_count + CACHE_LINE)])
    address = builder.ptrtoint(block, INT64)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
        builder.ret(INT32(OUT_OF_MEMORY))
    padding = builder.and_(builder.neg(address), INT64(CACHE_LINE - 1))
    return block, offset_pointer(builder, block, padding)


def _emit_entry_point(executable: ExecutableBuilder, plan: Plan, argument_count: int) -> None:
    """Emit the calling convention of `runtime.gradient_call`."""
    names = ["value", "gradient", CONSTANTS, *map(_get_region, range(argument_count))]
    builder, pointers = define_function(
        executable.module, ENTRY_POINT, INT32, [POINTER] * len(names)
    )
    for pointer in pointers:  # The arguments may overlap, but are only read.
        pointer.add_attribute("noalias")
    regions = dict(zip(names, pointers, strict=True))
    regions["invalid_index_count"] = allocate_array(builder, FLOAT64, 1)
    regions[THREAD_POOL] = allocate_array(builder, FLOAT64, 3)
    store_words(builder, regions[THREAD_POOL], [INT64(0)] * 3)
    heap_block = None
    if plan.workspace_bytes > costs.STACK_BYTES:
        heap_block, regions[WORKSPACE] = _allocate_heap(builder, plan.workspace_bytes)
    else:
        regions[WORKSPACE] = allocate_array(builder, FLOAT64, plan.workspace_bytes // 8)
    emit_plan(executable, builder, plan, regions)
    if heap_block is not None:
        free = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [POINTER]), "free")
        builder.call(free, [heap_block])
    count = load_word(builder, regions["invalid_index_count"], 0, ir.DoubleType())
    is_valid = builder.fcmp_ordered("==", count, count.type(0))
    builder.ret(builder.select(is_valid, INT32(SUCCESS), INT32(INVALID_INDEX)))


@cache_programs
def compile_value_and_gradient(
    trace: Trace,
    specs: tuple[ArgumentSpec, ...],
    fixed_numbers: tuple[tuple[int, float], ...],
    computes_value: bool,
) -> Program:
    """Compile a typed trace whose input keys index `specs`, and differentiate it in input 0."""
    plan = plan_graph(_build_graph(trace, specs, fixed_numbers, computes_value), _MAX_PARTITIONS)
    executable = ExecutableBuilder()
    _emit_entry_point(executable, plan, len(specs))
    return Program.from_plan(plan, executable.build_executable())
