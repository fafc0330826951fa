"""Updates in place: they follow the reference rules, and read every value before overwriting it."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import reference
from fastgd.compiler.ir.elementwise import apply_operation, check_index
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT64, INT64, Graph, TensorType
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import accumulate_terms, make_literal, make_sum, make_view
from fastgd.compiler.passes.differentiate import differentiate_graph
from fastgd.compiler.passes.simplify import simplify_graph
from fastgd.compiler.passes.update import UpdateSettings, list_scatters, update_dense, update_sparse
from tests.compiler.plan_interpreter import interpret_plan, make_checked_plan
from tests.compiler.random_graphs import GraphGenerator
from tests.compiler.support import compile_plan, copy_regions, given_seeds, randomize_thresholds

RULES = {
    "plain": fastgd.Plain(),
    "momentum": fastgd.Momentum(),
    "nesterov": fastgd.Nesterov(),
    "adagrad": fastgd.Adagrad(),
    "adam": fastgd.Adam(),
}
RATE, BOUND = 0.25, 4.0


def gather_table(generator, table):
    """Gather along one axis, as `table[index]`, `table[1:][index, :2]` or `table[:, index]` do."""
    rng, offset, axes = generator.rng, 0, []
    for length, stride in zip(table.shape, get_packed_strides(table.shape), strict=True):
        positions = range(length)
        if rng.random() < 0.3:
            positions = positions[rng.randrange(length) :][:: rng.choice([1, 1, 2, -1])]
        offset += stride * positions[0]
        axes.append((len(positions), stride * positions.step))
    axis = rng.choice([0, 0, rng.randrange(len(axes))])
    index_length, index_stride = axes[axis]
    index_shape = rng.choice([(), (generator.lengths[0],), (generator.lengths[0],), (3, 2)])
    axes[axis : axis + 1] = [(length, 0) for length in index_shape]
    shape, strides = tuple(n for n, _ in axes), tuple(s for _, s in axes)
    index_strides = [0] * len(shape)
    index_strides[axis : axis + len(index_shape)] = get_packed_strides(index_shape)
    index = generator.draw_index(index_shape, index_length)
    layout = Layout(shape, offset, strides, index_stride, index_length)
    return make_view(table, layout, make_view(index, Layout(shape, 0, tuple(index_strides))))


class RandomUpdate:
    """One step on a random loss, of parameters whose gradients read each other."""

    def __init__(self, seed):
        self.generator = generator = GraphGenerator(seed, [FLOAT64])
        rng, shapes = generator.rng, [generator.draw_shape() for _ in range(1 + seed % 3)]
        self.rule_name, self.is_bounded = rng.choice([*RULES]), rng.random() < 0.3
        size, parameters = sum(map(math.prod, shapes)), []
        generator.regions["theta"] = generator.draw_array(size, FLOAT64)
        for shape in shapes:
            offset = sum(x.size for x in parameters)
            argument = Argument("theta", offset, math.prod(shape), FLOAT64)
            parameters.append(read_argument(generator.graph, argument, shape))
        loss, *parameters = simplify_graph([self._make_loss(parameters), *parameters])
        gradients = differentiate_graph(loss, parameters)
        self.gradients = {
            x.attributes[0]: gradient
            for x, gradient in zip(parameters, gradients, strict=True)
            if gradient
        }
        rate, number = (make_literal(loss.graph, x, TensorType((), FLOAT64)) for x in (RATE, 1))
        settings = UpdateSettings(RULES[self.rule_name], rate, number, is_bounded=self.is_bounded)
        self.writes = []
        for argument, gradient in self.gradients.items():
            if list_scatters(gradient):
                self.writes += update_sparse(argument, gradient, settings)
            else:
                self.writes.append(update_dense(argument, gradient, settings))
        self.constants = generator.constants
        self.regions = generator.regions | {
            "mean": generator.draw_array(size, FLOAT64),
            "mean_square": 1 + generator.data_rng.random(size),
            "low": np.full(size, -BOUND),
            "high": np.full(size, BOUND),
        }

    def _make_loss(self, parameters):
        generator, rng = self.generator, self.generator.rng
        generator.nodes.append(generator.make_input(generator.draw_shape(), FLOAT64))
        sources = []
        for parameter in parameters:
            if parameter.shape and rng.random() < 0.6:
                sources += [gather_table(generator, parameter) for _ in range(rng.randint(1, 3))]
            else:
                sources.append(parameter)
        generator.nodes += sources
        generator.add_nodes(rng.randint(0, 5))
        products = [
            apply_operation("multiply", x, generator.draw_operand(x.shape, FLOAT64))
            for x in (*sources, generator.nodes[-1])
        ]
        return accumulate_terms([make_sum(x, Layout.make_broadcast(x.shape), ()) for x in products])

    def assert_matches_evaluator(self, actual):
        expected = copy_regions(self.regions)
        evaluate_graph(self.writes, expected, self.constants)
        for name, values in expected.items():
            assert_allclose(actual[name], values, 1e-9, 1e-9, err_msg=name)


@given_seeds(150)
def test_update_matches_reference(seed):
    update = RandomUpdate(seed)
    regions = copy_regions(update.regions)
    regions["mean"][:] = regions["mean_square"][:] = 0
    expected = regions["theta"].copy()
    for argument, gradient in update.gradients.items():
        (values,) = evaluate_graph([gradient], regions, update.constants)
        entries = expected[argument.offset :][: argument.size]
        entries -= RATE * reference.make_rule(update.rule_name)(values.ravel())[0]
    if update.is_bounded:
        expected = expected.clip(-BOUND, BOUND)
    evaluate_graph(update.writes, regions, update.constants)
    assert_allclose(regions["theta"], expected, 1e-6, 1e-4)


@pytest.mark.parametrize("partition_count", [1, 2, 4])
@given_seeds(50)
def test_planned_update_matches_evaluator_without_races(partition_count, seed):
    update = RandomUpdate(seed + partition_count)
    with randomize_thresholds(update.generator.rng, partition_count):
        plan = make_checked_plan(update.writes, partition_count)
    regions = copy_regions(update.regions)
    interpret_plan(plan, regions, update.constants)
    update.assert_matches_evaluator(regions)


@pytest.mark.slow
@pytest.mark.parametrize("partition_count", [1, 2])
@given_seeds(10)
def test_compiled_update_matches_evaluator(partition_count, seed):
    update = RandomUpdate(seed + partition_count)
    with randomize_thresholds(update.generator.rng, partition_count):
        plan = make_checked_plan(update.writes, partition_count)
    regions = copy_regions(update.regions)
    compile_plan(plan, [*regions])(regions, update.constants, partition_count - 1)
    update.assert_matches_evaluator(regions)


@pytest.mark.parametrize("rule_name", ["plain", "momentum"])
@pytest.mark.parametrize("term_count", [1, 3])
def test_equal_terms_and_repeated_rows_all_count(rule_name, term_count):
    graph, table, rows = Graph(), Argument("theta", 0, 5, FLOAT64), np.arange(64) % 3
    index = check_index(read_argument(graph, Argument("rows", 0, rows.size, INT64)), table.size)
    ones = make_literal(graph, 1, TensorType(rows.shape, FLOAT64))
    scatter = make_sum(ones, Layout(rows.shape, 0, (0,), 1, table.size), (table.size,), index)
    one = make_literal(graph, 1, TensorType((), FLOAT64))
    settings = UpdateSettings(RULES[rule_name], one, one)
    writes = update_sparse(table, accumulate_terms([scatter] * term_count), settings)
    for seed in range(5):
        regions = {"theta": np.zeros(table.size), "mean": np.zeros(table.size), "rows": rows}
        with randomize_thresholds(random.Random(seed), 4):
            interpret_plan(make_checked_plan(writes, 4), regions)
        assert_allclose(regions["theta"], -term_count * np.array([22, 21, 21, 0, 0]), 1e-14)
