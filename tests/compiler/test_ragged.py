"""Ragged axes: the verifier's rules, and steps on sparse rows in the evaluator, plans and code."""

import random

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from fastgd import reference
from fastgd.compiler.ir.elementwise import apply_operation, check_index
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import FLOAT64, INT64, Graph, IRError, TensorType
from fastgd.compiler.ir.layout import Layout
from fastgd.compiler.ir.memory import Argument, read_argument, write_arguments
from fastgd.compiler.ir.ragged import RaggedLength, make_prefix_sum, make_ragged_range
from fastgd.compiler.ir.structural import (
    accumulate_terms,
    make_literal,
    make_sum,
    make_view,
)
from fastgd.compiler.ir.verifier import verify_graph
from fastgd.compiler.passes.differentiate import differentiate_graph
from fastgd.compiler.passes.simplify import simplify_graph
from fastgd.compiler.passes.update import UpdateSettings, update_sparse
from fastgd.compiler.programs.sparse_rows import (
    SparseFormat,
    list_sparse_regions,
    load_sparse_entries,
)
from tests.compiler.plan_interpreter import interpret_plan, make_checked_plan
from tests.compiler.support import compile_plan, copy_regions, given_seeds, randomize_thresholds
from tests.compiler.test_updates import RATE, RULES

ROW_COUNT, ROW_CAPACITY = 6, 8


def read_length(graph, offset=0):
    return RaggedLength(read_argument(graph, Argument("length", offset, 1, INT64), ()), 4)


def test_verifier_rejects_reads_beyond_the_length():
    graph = Graph()
    x, other = (make_ragged_range(read_length(graph, offset), 8) for offset in (0, 1))
    for node, message in [
        (apply_operation("add", x, other), "different run-time lengths"),
        (make_view(x, Layout((8,), 7, (-1,))), "beyond the length"),
        (make_view(x, Layout.make_packed((2, 4))), "beyond the length"),
        (accumulate_terms([x, x]), "beyond the length"),
    ]:
        with pytest.raises(IRError, match=message):
            verify_graph([node], "test")


def test_only_existing_rows_are_reduced_and_written():
    graph = Graph()
    sums = make_prefix_sum(make_ragged_range(read_length(graph), 8))
    total = make_sum(sums, Layout.make_broadcast((8,)), ())
    writes = [
        write_arguments({Argument("sums", 0, 8, INT64): sums}),
        write_arguments({Argument("total", 0, 1, INT64): total}),
    ]
    plan = make_checked_plan(writes)
    for run in (
        lambda regions: evaluate_graph(writes, regions),
        lambda regions: interpret_plan(plan, regions),
        compile_plan(plan, ["length", "sums", "total"]),
    ):
        for length in -1, 0, 3, 8, 11:
            regions = {
                "length": np.array([length]),
                "sums": np.full(8, -1),
                "total": np.array([-1]),
            }
            run(regions)
            expected = np.cumsum(np.arange(np.clip(length, 0, 8))).tolist()
            assert regions["sums"].tolist() == expected + [-1] * (8 - len(expected))
            assert regions["total"] == sum(expected)


class SparseStep:
    """One step on `sum(((x[rows] + ...) @ W + W[index]) ** 2)`, and its result in NumPy."""

    def __init__(self, seed):
        self.rng, self.data_rng, graph = random.Random(seed), np.random.default_rng(seed), Graph()
        self.batch_size, self.column_count, self.width = (
            self.rng.choice(choices) for choices in ([1, 2, 5, 16], [2, 7, 100], [1, 3, 8, 21])
        )
        W = self.data_rng.normal(size=(self.column_count, self.width))
        rows = self.data_rng.integers(ROW_COUNT, size=self.batch_size)
        self.regions = {"theta": W, "rows": rows, "mean": 0 * W, "mean_square": 0 * W}
        argument = Argument("theta", 0, W.size, FLOAT64)
        self.table = read_argument(graph, argument, W.shape)
        self.rows = read_argument(graph, Argument("rows", 0, rows.size, INT64))
        terms = [self._multiply_matrix(f"data{k}") for k in range(self.rng.choice([1, 1, 2]))]
        if self.rng.random() < 0.3:
            terms.append(self._gather_rows())
        nodes, matrices = zip(*terms, strict=True)
        squares = apply_operation("square", accumulate_terms(nodes))
        loss = make_sum(squares, Layout.make_broadcast(squares.shape), ())
        loss, table = simplify_graph([loss, self.table])
        (gradient,) = differentiate_graph(loss, [table])
        rule_name, x = self.rng.choice([*RULES]), sum(matrices)
        rate, number = (make_literal(loss.graph, x, TensorType((), FLOAT64)) for x in (RATE, 1))
        self.writes = update_sparse(
            argument, gradient, UpdateSettings(RULES[rule_name], rate, number)
        )
        self.expected = W - RATE * reference.make_rule(rule_name)(2 * x.T @ x @ W)[0]

    def _spread_entries(self, x):
        return make_view(x, Layout((x.size, self.width), 0, (1, 0)))

    def _make_layout(self, index, length):
        return Layout((index.size, self.width), 0, (0, 1), self.width, length)

    def _gather_table(self, index):
        layout = self._make_layout(index, self.column_count)
        return make_view(self.table, layout, self._spread_entries(index))

    def _gather_rows(self):
        index = check_index(apply_operation("remainder", self.rows, 2), self.column_count)
        return self._gather_table(index), np.eye(self.column_count)[self.regions["rows"] % 2]

    def _multiply_matrix(self, region):
        choices = self.rng.choice([[0], [0, 0, 1, 3], range(ROW_CAPACITY + 1), [ROW_CAPACITY]])
        indptr = np.cumsum([0, *self.rng.choices(choices, k=ROW_COUNT)])
        columns = self.data_rng.integers(self.column_count, size=indptr[-1])
        buffers = self.data_rng.normal(size=columns.size), columns, indptr
        self.regions |= zip(list_sparse_regions(region), buffers, strict=True)
        capacity = self.batch_size * ROW_CAPACITY + 1
        sparse_format = SparseFormat(INT64, capacity, self.rng.choice([1, 8]), False)
        entries = load_sparse_entries(region, FLOAT64, self.column_count, sparse_format, self.rows)
        terms = apply_operation(
            "product",
            self._gather_table(entries.column_indices),
            self._spread_entries(entries.values),
        )
        product = make_sum(
            terms,
            self._make_layout(entries.row_indices, self.batch_size),
            (self.batch_size, self.width),
            self._spread_entries(entries.row_indices),
        )
        matrix = scipy.sparse.csr_array(buffers, (ROW_COUNT, self.column_count))
        return product, matrix.toarray()[self.regions["rows"]]

    def make_plan(self, partition_count):
        with randomize_thresholds(self.rng, partition_count):
            return make_checked_plan(self.writes, partition_count)

    def assert_correct(self, run):
        regions = copy_regions(self.regions)
        run(regions)
        assert_allclose(regions["theta"], self.expected, 1e-7, 1e-7)


@pytest.mark.parametrize("partition_count", [1, 2, 4])
@given_seeds(12)
def test_sparse_step_matches_numpy_without_races(partition_count, seed):
    step = SparseStep(seed + partition_count)
    step.assert_correct(lambda regions: evaluate_graph(step.writes, regions))
    step.assert_correct(lambda regions: interpret_plan(step.make_plan(partition_count), regions))


@pytest.mark.parametrize("partition_count", [1, 2])
@given_seeds(3)
def test_compiled_sparse_step_matches_numpy(partition_count, seed):
    step = SparseStep(seed + partition_count)
    run_plan = compile_plan(step.make_plan(partition_count), [*step.regions])
    step.assert_correct(lambda regions: run_plan(regions, (), partition_count - 1))
