"""Machine code and constant folding give NumPy's results at the edges of every dtype."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.compiler.ir.elementwise import COMPARISONS, apply_operation, cast_node, check_index
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import INT64, Graph, TensorType
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.selection import make_selection
from fastgd.compiler.ir.structural import make_literal
from fastgd.compiler.passes.simplify import simplify_graph
from tests.compiler.random_graphs import DTYPES
from tests.compiler.support import compile_graph

_BOOLEAN_BINARY = [*COMPARISONS, "add", "multiply", "maximum", "minimum"]
_NUMERIC_BINARY = [*_BOOLEAN_BINARY, "subtract", "floor_divide", "remainder"]
_NUMERIC_UNARY = ["absolute", "negative", "square", "sign"]
_BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
# For each kind of dtype: its unary and its binary operations.
OPERATION_NAMES = {
    "b": (["absolute", "invert"], [*_BOOLEAN_BINARY, *_BITWISE]),
    **dict.fromkeys(
        "iu",
        ([*_NUMERIC_UNARY, "invert"], [*_NUMERIC_BINARY, *_BITWISE, "left_shift", "right_shift"]),
    ),
    "f": (
        [*_NUMERIC_UNARY, "floor", "ceil", "trunc", "rint", "sqrt"],
        [*_NUMERIC_BINARY, "divide", "fmod", "scaled"],
    ),
}


def list_edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        magnitudes = [0, 0.1, 0.5, 1, 2.5, 3, 1e10, info.max, info.smallest_normal, np.inf]
        return np.array([*magnitudes, *np.negative(magnitudes), np.nan], dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
    values = {low, low + 1, high - 1, high, high // 2 + 1, bits - 1, bits, 0, 1, 2, 7, -1, -2, -7}
    return np.array(sorted(value for value in values if value >= low), dtype)


def read_regions(regions):
    graph = Graph()
    return [
        read_argument(graph, Argument(name, 0, x.size, x.dtype), x.shape)
        for name, x in regions.items()
    ]


def assert_matches_evaluator(outputs, regions):
    actual_values = compile_graph(outputs, [*regions])(regions)
    expected_values = evaluate_graph(outputs, regions)
    for node, actual, expected in zip(outputs, actual_values, expected_values, strict=True):
        assert_array_equal(actual, expected, f"{node.op} to {node.dtype}", strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operations_match_numpy(dtype):
    left, right = np.meshgrid(*[list_edge_values(dtype)] * 2)
    regions = {"left": left.ravel(), "right": right.ravel()}
    (a, b), (unary_names, binary_names) = read_regions(regions), OPERATION_NAMES[dtype.kind]
    outputs = [apply_operation(name, a, is_exact=True) for name in unary_names]
    outputs += [apply_operation(name, a, b, is_exact=True) for name in binary_names]
    if dtype.kind in "iu":
        outputs.append(apply_operation("power", a, apply_operation("maximum", b, 0)))
    assert_matches_evaluator(outputs, regions)


@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
@pytest.mark.parametrize("is_exact", [False, True])
def test_elementary_functions_match_numpy(dtype, is_exact):
    left, right = np.meshgrid(*[list_edge_values(dtype)] * 2)
    regions = {"left": left.ravel(), "right": right.ravel()}
    a, b = read_regions(regions)
    names = [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "tanh",
        "sin",
        "cos",
        "expit",
        "log_expit",
        "erf",
        "arctan",
    ]
    outputs = [apply_operation(name, a, is_exact=is_exact) for name in names]
    outputs += [apply_operation(name, a, b, is_exact=is_exact) for name in ("power", "hypot")]
    values, info = compile_graph(outputs, [*regions])(regions), np.finfo(dtype)
    for node, actual, expected in zip(
        outputs, values, evaluate_graph(outputs, regions), strict=True
    ):
        assert_allclose(actual, expected, 200 * info.eps, info.smallest_normal, err_msg=node.op)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts_match_numpy(dtype):
    regions = {}
    for target in DTYPES:
        values = list_edge_values(dtype)
        if dtype.kind == "f" and target.kind in "iu":  # NumPy defines only the values in range.
            info = np.iinfo(target)
            values = np.append(values, np.array([0.75 * info.max, info.min], dtype))
            values = values[(values > info.min - 1) & (values < info.max)]
        regions[target.name] = values
    assert_matches_evaluator([*map(cast_node, read_regions(regions), DTYPES, strict=True)], regions)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_selections_match_numpy(dtype):
    regions = {"pairs": np.array([*itertools.product(list_edge_values(dtype), repeat=2)])}
    (x,) = read_regions(regions)
    outputs = [
        make_selection(x, Layout(x.shape, 0, strides), shape, combiner)
        for strides, shape in (((1, 0), x.shape[:1]), ((0, 1), (2,)), ((0, 0), ()))
        for combiner in ("maximum", "minimum")
    ]
    assert_matches_evaluator(outputs, regions)


def test_invalid_indices_become_zero():
    regions = {"index": list_edge_values(INT64)}
    (actual,) = compile_graph([check_index(*read_regions(regions), 7)], [*regions])(regions)
    expected = [index % 7 if -7 <= index < 7 else 0 for index in regions["index"].tolist()]
    assert actual.tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_simplification_preserves_edge_values(dtype):
    values, graph = list_edge_values(dtype), Graph()
    x = read_argument(graph, Argument("x", 0, values.size, dtype))
    literals = [make_literal(graph, value, TensorType(x.shape, dtype)) for value in values.tolist()]
    pairs = [pair for y in literals for pair in ((x, y), (y, x), (y, literals[-1]))]
    outputs = [
        apply_operation(name, *pair) for name in OPERATION_NAMES[dtype.kind][1] for pair in pairs
    ]
    outputs += [
        cast_node(cast_node(x, first), second)
        for first, second in itertools.product(DTYPES, repeat=2)
    ]
    actual_values, expected_values = (
        evaluate_graph(nodes, {"x": values}) for nodes in (simplify_graph(outputs), outputs)
    )
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert_array_equal(actual, expected, strict=True)
