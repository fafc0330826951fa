"""Layouts, the verifier, the printer and the choice of precision."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd.compiler.ir.elementwise import CHECK_INDEX, apply_operation, cast_node, check_index
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import BOOL, FLOAT32, FLOAT64, INT64, Graph, IRError, TensorType
from fastgd.compiler.ir.layout import Layout, compose_layouts, merge_axes
from fastgd.compiler.ir.memory import (
    Argument,
    load_unchecked,
    prefetch_node,
    read_argument,
    write_arguments,
)
from fastgd.compiler.ir.printer import format_graph
from fastgd.compiler.ir.structural import accumulate_terms, make_literal, make_sum, make_view
from fastgd.compiler.ir.verifier import verify_graph
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.precision import assign_precision
from tests.compiler.random_graphs import make_random_layout


def draw_layout(rng, max_size=1000, index_length=0):
    shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 3))]
    layout = make_random_layout(rng, shape, max_size, index_length)
    return layout._replace(
        offset=layout.offset + rng.randrange(max_size - layout.position_range[1])
    )


def test_composed_layout_matches_brute_force():
    rng, composed_count = random.Random(0), 0
    for _ in range(3000):
        inner = draw_layout(rng)
        outer = draw_layout(rng, inner.size, rng.choice([0, 0, 2, 3]))
        if composed := compose_layouts(outer, inner):
            composed_count += not inner.is_packed and outer.footprint > 1
            for index in map(np.array, range(outer.index_length or 1)):
                expected = inner.compute_positions().ravel()[outer.compute_positions(index)]
                assert_array_equal(composed.compute_positions(index), expected)
    assert composed_count > 200


def test_slice_of_transpose_is_affine_but_its_flattening_is_not():
    transposed = Layout((4, 3), 0, (1, 4))
    assert compose_layouts(Layout((3, 2), 4, (3, 1)), transposed) == Layout((3, 2), 5, (1, 4))
    assert compose_layouts(Layout.make_packed((12,)), transposed) is None


def test_layout_properties_match_brute_force():
    rng = random.Random(0)
    for layout in (draw_layout(rng) for _ in range(1000)):
        positions = layout.compute_positions().ravel()
        assert layout.position_range == (positions.min(), positions.max())
        assert layout.is_packed == (np.diff(positions) == 1).all()
        assert len(set(positions)) <= layout.footprint
        assert len(set(positions)) == layout.footprint or layout.has_overlap
        assert_array_equal(merge_axes([layout])[0].compute_positions().ravel(), positions)


def read_vector(graph, region="x", dtype=FLOAT64, offset=0):
    return read_argument(graph, Argument(region, offset, 6, dtype))


GATHER = Layout((6,), 0, (0,), 1, 6)
# name: (a function of a float64 vector that builds an invalid graph, the error message)
INVALID_GRAPHS = {
    "mixed dtypes": (lambda x: apply_operation("add", x, cast_node(x, FLOAT32)), "operand types"),
    "mixed shapes": (
        lambda x: apply_operation("add", x, make_view(x, Layout.make_packed((5,)))),
        "operand types",
    ),
    "float condition": (lambda x: apply_operation("where", x, x, x), "operand types"),
    "integer function": (lambda x: apply_operation("exp", cast_node(x, INT64)), "not defined"),
    "view past the end": (lambda x: make_view(x, Layout((3,), 2, (2,))), "does not fit"),
    "view before the start": (lambda x: make_view(x, Layout((3,), 1, (-1,))), "does not fit"),
    "empty view": (lambda x: make_view(x, Layout((0,), 0, (1,))), "does not fit"),
    "missing index": (lambda x: make_view(x, GATHER), "index types"),
    "float index": (lambda x: make_view(x, GATHER, x), "index types"),
    "unchecked dtype": (lambda x: x.graph.add_node(CHECK_INDEX, [x], 6), "check_index has"),
    "sum of another shape": (lambda x: make_sum(x, Layout((5,), 0, (0,)), ()), "of shape"),
    "sum past the end": (lambda x: make_sum(x, Layout((6,), 0, (1,)), (5,)), "does not fit"),
    "mixed terms": (lambda x: accumulate_terms([x, cast_node(x, BOOL)]), "operand types"),
    "input shape": (lambda x: read_argument(x.graph, x.attributes[0], (7,)), "does not have"),
    "float offsets": (lambda x: load_unchecked("y", FLOAT64, x, (0,)), "byte offsets"),
    "written dtype": (lambda x: write_arguments({Argument("y", 0, 6, INT64): x}), "is assigned"),
    "prefetched input": (prefetch_node, "prefetch has"),
    "two graphs": (lambda x: apply_operation("add", x, read_vector(Graph())), "another graph"),
    "used write": (
        lambda x: apply_operation("negative", write_arguments({x.attributes[0]: x})),
        "has no value",
    ),
    "overlapping arguments": (
        lambda x: apply_operation("add", x, read_vector(x.graph, offset=5)),
        "overlaps",
    ),
}


@pytest.mark.parametrize(("build_graph", "message"), INVALID_GRAPHS.values(), ids=INVALID_GRAPHS)
def test_invalid_graph_is_rejected(build_graph, message):
    with pytest.raises(IRError, match=message):
        verify_graph([build_graph(read_vector(Graph()))], "import")


def test_verifier_names_the_faulty_pass():
    def corrupt_dtype(outputs):
        outputs[0].dtype = FLOAT32
        return outputs

    with pytest.raises(IRError, match=r"after corrupt_dtype, node 1 \(exp\): its type is"):
        run_passes([apply_operation("exp", read_vector(Graph()))], corrupt_dtype)


def test_equal_expressions_are_one_node_but_signed_zeros_are_two():
    x, scalar_type = read_vector(Graph()), TensorType((), FLOAT64)
    assert apply_operation("add", x, np.nan) is apply_operation("add", x, np.nan)
    assert make_literal(x.graph, 0.0, scalar_type) is not make_literal(x.graph, -0.0, scalar_type)


def test_printer_shows_each_node():
    x = read_vector(Graph())
    gathered = make_view(x, GATHER, check_index(read_vector(x.graph, "rows", INT64), 6))
    total = make_sum(
        apply_operation("multiply", gathered, 2, is_exact=True), Layout((6,), 0, (0,)), ()
    )
    write = write_arguments({Argument("loss", 3, 1, FLOAT64): total}, combiner="add")
    assert format_graph([write]).splitlines() == [
        "%0: float64[6] = input() x[0:6]",
        "%1: int64[6] = input() rows[0:6]",
        "%2: int64[6] = check_index(%1) length=6",
        "%3: float64[6] = view(%0, %2) offset=0 strides=[0] index_stride=1 index_length=6",
        "%4: float64[6] = literal() 2.0",
        "%5: float64[6] = multiply(%3, %4) exact",
        "%6: float64[] = sum(%5) add offset=0 strides=[0]",
        "%7: float64[] = write(%6) add loss[3:4] offset=0 strides=[]",
        "return %7",
    ]


STEP_FUNCTIONS = {
    "less": lambda x: apply_operation("less", x, 3),
    "floor": lambda x: apply_operation("floor", x),
    "remainder": lambda x: apply_operation("remainder", x, 3),
    "fmod": lambda x: apply_operation("fmod", x, 3),
    "sign": lambda x: apply_operation("sign", apply_operation("subtract", x, 3)),
    "copysign": lambda x: apply_operation("copysign", 1, apply_operation("subtract", x, 3)),
    "to integer": lambda x: cast_node(x, INT64),
    "to boolean": lambda x: cast_node(apply_operation("subtract", x, 3), BOOL),
}


@pytest.mark.parametrize("apply_step", STEP_FUNCTIONS.values(), ids=STEP_FUNCTIONS)
def test_step_function_of_data_keeps_float64(apply_step):
    x = read_vector(Graph())
    weight, regions = read_vector(x.graph, "weight"), {"x": 3 + 1e-9 * np.arange(-3, 3)}
    output = apply_operation("multiply", cast_node(apply_step(x), FLOAT64), weight)
    (demoted,) = assign_precision([output], [weight], is_float32=True)
    regions["weight"] = np.ones(6)
    expected = evaluate_graph([output], regions)[0].astype(FLOAT32)
    assert_array_equal(evaluate_graph([demoted], regions)[0], expected, strict=True)
