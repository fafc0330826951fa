"""Kernel objectives for a user's function or curve, and the state of multistart runs on them."""

from typing import Any

from fastgd.kernels.linalg.dense import clear_matrix, dot
from fastgd.kernels.loops.monitor import DIVERGED, Monitor
from fastgd.runtime.calls import FunctionPointer, call_function_pointer
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, pad_to_lanes
from fastgd.runtime.parallel_for import PartitionedRange, make_job, run_parallel

# Index in `workspace` of the objective value above which the search ignores the gradient, so that
# it need not be computed.
VALUE_CUTOFF = 1


@record
class FunctionObjective(Record):
    """A scalar function and its gradient, called through a function pointer."""

    code: FunctionPointer  # code(x, gradient, constants, work)
    constants: Array
    workspace: Array

    def evaluate(self, theta: Array, gradient: Array) -> float:
        call_function_pointer(self.code, (theta, gradient, self.constants, self.workspace))
        return self.workspace[0]


@inlined
def _accumulate_products(
    partition: int, worker: int, begin: int, end: int, curve: Any, theta: Array, first_row: int
) -> None:
    """Sum the partition's lower triangle of [J r]'[J r] / n, from `first_row` on."""
    block, out = curve.thread_blocks[worker], curve.partition_sums[partition]
    clear_matrix(out)
    for start in range(begin, end, block.shape[1]):
        padded_count = curve.linearize(
            theta, curve.columns, start, min(block.shape[1], end - start), block
        )
        for i in range(first_row, block.shape[0]):
            for j in range(i + 1):
                out[i, j] += (
                    dot(block[i, :padded_count], block[j, :padded_count]) / curve.point_count
                )


@kernel
def _run_products_pass(curve: Any, theta: Array, first_row: int) -> None:
    run_parallel(curve.partitioning, make_job(_accumulate_products, (curve, theta, first_row)))


@record
class CurveObjective(Record):
    """Half the mean squared residual.

    `jacobian_block` has one row per parameter for a block of points, then a row of residuals.
    """

    # code(x, block, block stride, columns, column stride, point count, constants)
    code: FunctionPointer
    constants: Array
    columns: Array  # The per-point input arrays of `code`, one per row.
    point_count: int
    jacobian_block: Array
    workspace: Array
    partitioning: PartitionedRange
    thread_blocks: Array  # One `jacobian_block` per thread.
    partition_sums: Array  # The products of each partition.
    run_targets: Array  # Per-run data, if any: runs x (targets, weights) x points.

    def select_run(self, run: int) -> None:
        """Copy the targets of `run` into the last rows of `columns`."""
        targets = self.run_targets[run]
        for k in range(targets.shape[0]):
            column = self.columns[self.columns.shape[0] - targets.shape[0] + k]
            for r in range(self.point_count):
                column[r] = targets[k, r]

    def linearize(
        self, theta: Array, columns: Array, start: int, point_count: int, block: Array
    ) -> int:
        """Fill `block` for `point_count` points, zero its padding, and return the padded count."""
        data, padded_count = columns[0, start:], pad_to_lanes(point_count)
        call_function_pointer(
            self.code,
            (theta, block, block.shape[1], data, columns.shape[1], point_count, self.constants),
        )
        for j in range(block.shape[0]):
            for r in range(point_count, padded_count):
                block[j, r] = 0.0
        return padded_count

    def compute_products(self, theta: Array, first_row: int, out: Array) -> float:
        """Write rows `first_row:` of the lower triangle of [J r]'[J r] / n to `out`.

        Return the objective.
        """
        residual_row = self.jacobian_block.shape[0] - 1
        _run_products_pass(self, theta, first_row)
        clear_matrix(out)
        for partition in range(self.partitioning.partition_count):
            for i in range(first_row, residual_row + 1):
                for j in range(i + 1):
                    out[i - first_row, j] += self.partition_sums[partition, i, j]
        self.workspace[0] = 0.5 * out[residual_row - first_row, residual_row]
        out[residual_row - first_row, residual_row] = 0.0
        return self.workspace[0]

    def evaluate(self, theta: Array, gradient: Array) -> float:
        return self.compute_products(theta, self.jacobian_block.shape[0] - 1, gradient)


# `evaluate` writes each lane's value to `workspace`.
type KernelObjective = FunctionObjective | CurveObjective


@kernel
def linearize_block(
    curve: CurveObjective, theta: Array, columns: Array, start: int, point_count: int, block: Array
) -> None:
    curve.linearize(theta, columns, start, point_count, block)


# Rows of `RunArrays.iterates`: the current, previous and initial x, and the maximum of |x| so far.
CURRENT_X, PREVIOUS_X, INITIAL_X, MAX_ABS_X = range(4)


@record
class RunArrays(Record):
    """The state of multistart runs. The first axis of each array is the run."""

    monitors: Array
    histories: Array
    iterates: Array

    def get_monitor(self, run: int) -> Monitor:
        initial_x = self.iterates[run, INITIAL_X : INITIAL_X + 1]
        return Monitor(self.monitors[run : run + 1], self.histories[run], initial_x)

    def initialize(self, run: int, value: float) -> None:
        state = self.monitors[run]
        state.loss = state.best = self.histories[run, 0, 0] = value
        for j in range(state.tracked_count):
            self.histories[run, 1 + j, 0] = self.iterates[run, CURRENT_X, j]
        if not abs(value) <= state.divergence_threshold:
            state.status = DIVERGED

    def record_step(self, run: int, x: Array, variable_count: int, value: float) -> None:
        """Record a step to `x[:variable_count]`, and check convergence."""
        iterates = self.iterates[run]
        for j in range(variable_count):
            iterates[PREVIOUS_X, j], iterates[CURRENT_X, j] = iterates[CURRENT_X, j], x[j]
            iterates[MAX_ABS_X, j] = max(iterates[MAX_ABS_X, j], abs(x[j]))
        monitor = self.get_monitor(run)
        monitor.record(value, iterates[CURRENT_X : CURRENT_X + 1])
        monitor.check_convergence(
            iterates[CURRENT_X : CURRENT_X + 1], iterates[PREVIOUS_X : PREVIOUS_X + 1]
        )


@kernel
def initialize_run(runs: RunArrays, run: int, value: float) -> None:
    runs.initialize(run, value)
