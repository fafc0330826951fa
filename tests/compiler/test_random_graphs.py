"""Every pass, every plan and the machine code agree with the NumPy evaluator on random graphs."""

import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd.compiler.ir.elementwise import apply_operation
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT32, FLOAT64, list_ancestors
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.compiler.ir.structural import is_strided_view, make_sum, make_view
from fastgd.compiler.lowering.operand_layouts import choose_operand_layouts
from fastgd.compiler.passes.lanes import map_lanes
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.precision import assign_precision
from fastgd.compiler.passes.simplify import merge_sums, simplify_graph
from fastgd.compiler.passes.views import push_views
from tests.compiler.plan_interpreter import interpret_plan, make_checked_plan
from tests.compiler.random_graphs import GraphGenerator
from tests.compiler.support import (
    compile_graph,
    copy_regions,
    given_seeds,
    make_output_writes,
    randomize_thresholds,
)


def assert_values_equal(actual_values, expected_values):
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert_array_equal(actual.ravel(), expected.ravel(), strict=True)


@given_seeds(120)
def test_passes_preserve_values(seed):
    generator = GraphGenerator(seed)
    outputs = generator.generate_outputs()
    expected = [*map(generator.get_value, outputs)]
    for apply_pass in (
        *(simplify_graph, push_views, simplify_graph),
        *(merge_sums, choose_operand_layouts, simplify_graph),
    ):
        outputs = run_passes(outputs, apply_pass)
        actual = evaluate_graph(outputs, generator.regions, generator.constants)
        assert_values_equal(actual, expected)


@given_seeds(120)
def test_simplified_graph_is_canonical(seed):
    for node in list_ancestors(simplify_graph(GraphGenerator(seed).generate_outputs())):
        assert 1 not in node.shape
        if node.op == "view":
            assert node.inputs[0].op not in ("literal", "iota")
            assert not is_strided_view(node.inputs[0])


@given_seeds(100)
def test_precision_preserves_small_integers(seed):
    generator = GraphGenerator(seed)
    outputs = generator.generate_outputs()
    apply_pass = partial(assign_precision, variables=generator.nodes[:1], is_float32=seed % 4 > 0)
    values = evaluate_graph(run_passes(outputs, apply_pass), generator.regions, generator.constants)
    for actual, output in zip(values, outputs, strict=True):
        assert actual.dtype.kind == output.dtype.kind
        assert_array_equal(actual, generator.get_value(output))


@given_seeds(100)
def test_lanes_are_independent(seed):
    generator, lane_count = GraphGenerator(seed), 2 + seed % 3
    outputs = generator.generate_outputs()
    lanes = [
        {name: np.array(generator.draw_array(x.shape, x.dtype)) for name, x in regions.items()}
        for regions in [generator.regions] * lane_count
    ]
    stacked = {name: np.stack([lane[name] for lane in lanes], axis=-1) for name in lanes[0]}
    mapped = run_passes(outputs, partial(map_lanes, lane_count=lane_count))
    actual = evaluate_graph(mapped, stacked, generator.constants)
    for k, regions in enumerate(lanes):
        expected = evaluate_graph(outputs, regions, generator.constants)
        assert_values_equal([value[..., k] for value in actual], expected)


@pytest.mark.parametrize("partition_count", [1, 2, 4, 8])
@given_seeds(70)
def test_plan_matches_evaluator_without_races(partition_count, seed):
    generator = GraphGenerator(seed + partition_count)
    outputs = generator.generate_outputs(20)
    writes, output_regions = make_output_writes(outputs)
    with randomize_thresholds(generator.rng, partition_count):
        plan = make_checked_plan(writes, partition_count)
    regions = copy_regions(generator.regions) | output_regions
    interpret_plan(plan, regions, generator.constants)
    assert_values_equal(output_regions.values(), map(generator.get_value, outputs))


@pytest.mark.slow
@pytest.mark.parametrize("partition_count", [1, 2, 4, 8])
@given_seeds(15)
def test_machine_code_matches_evaluator(partition_count, seed):
    generator = GraphGenerator(seed + partition_count)
    outputs, regions, constants = (
        generator.generate_outputs(),
        generator.regions,
        generator.constants,
    )
    with randomize_thresholds(generator.rng, partition_count):
        run_program = compile_graph(outputs, [*regions], partition_count)
    assert_values_equal(run_program(regions, constants), map(generator.get_value, outputs))
    # With fractions, the bits of a sum depend on its order.
    for array in regions.values():
        if array.dtype.kind == "f":
            array += generator.data_rng.random(array.shape)
    serial, *parallel = (run_program(regions, constants, count) for count in (0, 1, 3))
    for values in parallel:
        assert [x.tobytes() for x in values] == [x.tobytes() for x in serial]


@pytest.mark.slow
@given_seeds(25)
def test_large_contraction_matches_einsum(seed):
    generator = GraphGenerator(seed)
    rng, dtype = generator.rng, generator.rng.choice([FLOAT32, FLOAT64])
    # The batch axis b, the free axes i and j, and the summed axes k and l.
    lengths = {axis: rng.choice([1, 3, 13, 24, 64, 100, 300, 1100]) for axis in "ijk"}
    lengths |= {axis: rng.choice([1, 1, 3, 5]) for axis in "bl"}
    while math.prod(lengths.values()) > 4_000_000:
        lengths[rng.choice("ijk")] = 7
    subscripts = [
        "".join(rng.sample(axes, len(axes)) if rng.random() < 0.5 else axes)
        for axes in ("bilk", "blkj", "bij")
    ]
    shapes = [tuple(map(lengths.get, axes)) for axes in subscripts]
    layouts = []
    for axes, shape in zip(subscripts, shapes, strict=True):
        strides = dict(zip(axes, get_packed_strides(shape), strict=True))
        layouts.append(Layout((*lengths.values(),), 0, tuple(strides.get(k, 0) for k in lengths)))
    # A computed factor is in the workspace, where vectors may be read past its end.
    name = rng.choice(["positive", "copy"])
    factors = [apply_operation(name, generator.make_input(shape, dtype)) for shape in shapes[:2]]
    product = apply_operation("product", *map(make_view, factors, layouts[:2], strict=True))
    partition_count = rng.choice([1, 1, 2, 8])
    with randomize_thresholds(rng, partition_count):
        output = make_sum(product, layouts[2], shapes[2])
        run_program = compile_graph([output], [*generator.regions], partition_count)
    expected = np.einsum("{},{}->{}".format(*subscripts), *generator.regions.values())
    assert_values_equal(run_program(generator.regions), [expected])
