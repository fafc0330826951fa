"""Values and derivatives of elementwise functions, from the IR and the real LLVM emitters.

Each operation is compiled once for each dtype, and the NumPy evaluator calls it. This is far
quicker than compiling a program for each function.
"""

import ctypes
import functools
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from llvmlite import binding, ir

from fastgd.compiler.frontend.importer import import_trace
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT64, Graph, TensorType, rewrite_graph
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import make_constant, make_literal
from fastgd.compiler.passes.differentiate import compute_gradient
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.elementary import DOUBLE, SINGLE
from fastgd.runtime.ir_math import IRValue

# These have Boolean operands or results in the IR, or are single instructions.
_EVALUATED_BY_NUMPY = {"less", "less_equal", "equal", "where"}
_EVALUATED_BY_NUMPY |= {"add", "subtract", "multiply", "divide", "negative", "positive"}


@functools.cache
def compile_emitter(emit, arity, dtype, lanes=8):
    """Return `emit` as a function of arrays of `dtype`, which it takes `lanes` at a time."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    scalar_type = SINGLE if dtype == np.float32 else DOUBLE
    value_type = ir.VectorType(scalar_type, lanes) if lanes > 1 else scalar_type
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [value_type.as_pointer()] * (arity + 1))
    function = ir.Function(module, signature, "apply")
    builder = ir.IRBuilder(function.append_basic_block())
    out, *pointers = function.args
    result = emit(*(IRValue(builder, builder.load(pointer, align=4)) for pointer in pointers))
    builder.store(result.raw, out, align=4)
    builder.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (arity + 1))

    def apply_to_arrays(*operands):
        operands = np.broadcast_arrays(*operands)
        size, call = operands[0].size, prototype(engine.get_function_address("apply"))
        buffer = np.ones((arity + 1, size + lanes), dtype)
        buffer[1:, :size] = [operand.ravel() for operand in operands]
        addresses = [row.ctypes.data for row in buffer]
        for offset in range(0, size * buffer.itemsize, lanes * buffer.itemsize):
            call(*(address + offset for address in addresses))
        return buffer[0, :size].reshape(operands[0].shape)

    return apply_to_arrays


def _evaluate_by_emitter(operation, *operands):
    return compile_emitter(operation.emit, operation.arity, operands[0].dtype.type)(*operands)


_EMITTED_OPERATIONS = {
    name: operation._replace(evaluate=functools.partial(_evaluate_by_emitter, operation))
    for name, operation in OPERATIONS.items()
    if name not in _EVALUATED_BY_NUMPY
}


def _convert_node(dtype, graph, node, inputs):
    """Rebuild a float64 `node` in `dtype`."""
    if node.op == "literal" and node.dtype == FLOAT64:
        with np.errstate(over="ignore"):
            value = float(evaluate_graph([node], {})[0].ravel()[0].astype(dtype))
        return make_literal(graph, value, TensorType(node.shape, dtype))
    if node.op == "constant":
        return make_constant(graph, node.attributes.number, TensorType(node.shape, dtype))
    if node.op == "input":
        return read_argument(graph, Argument("x", 0, node.size, dtype))
    is_float_cast = node.op == "cast" and node.dtype == FLOAT64
    return graph.add_node(node.primitive, inputs, dtype if is_float_cast else node.attributes)


class Derivatives(NamedTuple):
    value: np.ndarray
    first: np.ndarray  # Indexed by operand and point.
    second: np.ndarray  # Indexed by operand, operand and point.


def evaluate_pointwise(function, operands, dtype=np.float64, order=2):
    """Trace `function(*operands)`, and return its derivatives up to `order` at each point."""
    arity, count = np.shape(operands)
    dtype, point = np.dtype(dtype), np.r_[np.ravel(operands), np.ones(count)]

    def compute_weighted_sum(rebind, x):
        *rows, weights = (x[i * count : (i + 1) * count] for i in range(arity + 1))
        return (weights * rebind(function)(*rows)).sum()

    result = Tracing(compute_weighted_sum).trace_at(point)
    address = result.address
    trace, constants = result.tape.get_trace(address), result.tape.get_constants()
    graph = Graph()
    x = read_argument(graph, Argument("x", 0, point.size, FLOAT64))
    total = import_trace(trace, graph, lambda key: x)
    total, x = rewrite_graph([total, x], functools.partial(_convert_node, dtype))
    gradient = compute_gradient(total, x)
    outputs, constants = [gradient], [*constants]
    for index in range(arity if order == 2 else 0):
        seed = make_constant(x.graph, len(constants), x.type)
        constants.append(np.arange(point.size) // count == index)
        outputs.append(compute_gradient(gradient, x, seed))
    with patch.dict(OPERATIONS, _EMITTED_OPERATIONS), np.errstate(over="ignore"):
        results = evaluate_graph(outputs, {"x": point.astype(dtype)}, constants)
    results = np.reshape(results, (-1, arity + 1, count)).astype(float)
    return Derivatives(results[0, -1], results[0, :-1], results[1:, :-1])


def make_grid(*axes):
    """Return the Cartesian product of `axes`, with a row for each."""
    return np.array([axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")], float)


def assert_close_at(points, actual, expected, tolerance):
    """Assert an absolute `tolerance`, or equality where `expected` is not finite."""
    with np.errstate(invalid="ignore"):
        is_close = (abs(actual - expected) <= tolerance) & np.isfinite(expected)
    is_close |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    failures = [
        f"{index[:-1].tolist()} at {points[:, index[-1]].tolist()}: "
        f"{actual[*index]}, expected {expected[*index]}"
        for index in np.argwhere(~is_close)
    ]
    assert not failures, f"{len(failures)} mismatches: " + "; ".join(
        failures[:: len(failures) // 4 + 1]
    )
