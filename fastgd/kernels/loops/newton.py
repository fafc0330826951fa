"""Newton's method with a backtracking line search, compiled as one kernel.

It mirrors the Python Newton solver, for problems whose steps cost less than a Python call.
"""

import math
from typing import NamedTuple

from fastgd.kernels.linalg.dense import (
    DIAGONAL_SHIFT,
    add_scaled,
    clear_matrix,
    dot,
    factorize_hessian,
    solve_cholesky,
)
from fastgd.kernels.loops.local_search import ARMIJO_FRACTION
from fastgd.kernels.loops.objective import RowObjective, finalize_gram
from fastgd.kernels.loops.passes import add_outer_products
from fastgd.kernels.loops.proximal import (
    ITERATE,
    MAX_REFINEMENTS,
    START,
    ElasticNetModel,
    refine_model,
)
from fastgd.kernels.model.outputs import BlockBuffers
from fastgd.kernels.model.penalties import Penalty, RidgePenalty, sum_penalty
from fastgd.kernels.model.rows import BlockRowReader
from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.parallel_for import make_job, run_parallel
from fastgd.runtime.simd import LANES, sqrt

GRADIENT, DIRECTION = range(2)  # The slots of `NewtonIterates.scratch`.
_MIN_PIVOT = 1e-9  # A problem with a smaller pivot is left to the general solver.
# The factor on a rejected step length, and the length at which the line search fails.
_BACKTRACK_FACTOR, _MIN_STEP_LENGTH = 0.4, 1e-12
_RELATIVE_NOISE = 1e-14  # The relative rounding error of the objective.


@kernel
def regularize_softmax_hessian(hessian: Array, width: int, start: int, stop: int) -> None:
    """Add curvature along the null directions of the softmax Hessian, for columns `start:stop`.

    Adding a constant to a column's weight in every class changes no probability. The added
    curvature does not move an optimum that is orthogonal to those directions.
    """
    size = hessian.shape[0]
    for j in range(start, stop):
        trace = 0.0
        for k in range(j, size, width):
            trace += hessian[k, k]
        for k in range(j, size, width):
            for other_k in range(j, size, width):
                hessian[k, other_k] += trace * (width / size) * (width / size)


@record
class RowHessian(Record):
    """The Hessian at the last point evaluated by a `RowObjective` whose buffers hold all rows."""

    rows: BlockRowReader  # Scaled.
    sqrt_weights: Array
    panels: Array
    grams: Array
    scratch: Array
    sparse: bool
    first_regularized: int

    def build_hessian(self, objective: RowObjective, l2: Array, out: Array) -> bool:
        """Write the Hessian to `out`, and return whether its diagonal is positive and finite."""
        outputs, gram = objective.outputs, self.grams[0]
        width, has_positive_diagonal = gram.shape[0], True
        for k in range(outputs.count_outputs()):
            for other_k in range(k + 1):
                _run_hessian_block_pass(self, objective, k, other_k)
                for partition in range(1, self.grams.shape[0]):
                    for i in range(width):
                        add_scaled(gram[i], 1.0, self.grams[partition, i])
                finalize_gram(
                    gram,
                    self.sparse,
                    objective.shift,
                    objective.scale,
                    objective.columns,
                    self.scratch,
                )
                for i in range(width):
                    for j in range(0, width, LANES):
                        entries = gram[i][lane_slice(j)] * (1.0 if k == other_k else -1.0)
                        out[k * width + i][lane_slice(other_k * width + j)] = entries
                        out[other_k * width + i][lane_slice(k * width + j)] = entries
        if outputs.count_outputs() > 1:
            regularize_softmax_hessian(out, width, self.first_regularized, objective.columns + 1)
        for j in range(out.shape[0]):
            out[j, j] += l2[j % width] + (objective.scale[j % width] == 0.0)
            has_positive_diagonal &= 1e-300 < out[j, j] < math.inf
        return has_positive_diagonal


@inlined
def _accumulate_hessian_block(
    partition: int,
    worker_id: int,
    begin: int,
    end: int,
    hessian: RowHessian,
    objective: RowObjective,
    k: int,
    other_k: int,
) -> None:
    """Compute one partition's contribution to the Hessian block of outputs `k` and `other_k`."""
    partition_buffers = objective.buffers[partition]
    sqrt_weights = hessian.sqrt_weights
    grams = hessian.grams
    scratch = BlockBuffers(partition_buffers[0], partition_buffers[1], partition_buffers[2])
    for vector_start in range(begin, end, LANES):
        weight = objective.targets.load_weights(objective.order, vector_start, end)
        curvature = abs(
            objective.outputs.get_hessian_entry(
                scratch, lane_slice(vector_start - begin), k, other_k
            )
        )
        sqrt_weights[lane_slice(vector_start)] = sqrt(
            objective.inverse_total_weight * (objective.weight_scale * weight) * curvature
        )
    clear_matrix(grams[partition])
    add_outer_products(
        partition,
        worker_id,
        begin,
        end,
        hessian.panels,
        hessian.rows,
        objective.order,
        sqrt_weights,
        grams,
    )


@kernel
def _run_hessian_block_pass(
    hessian: RowHessian, objective: RowObjective, k: int, other_k: int
) -> None:
    run_parallel(
        objective.partitioning,
        make_job(_accumulate_hessian_block, (hessian, objective, k, other_k)),
    )


# Each `compute_direction` writes `direction` and returns the objective's directional derivative
# along it, or NaN on failure. All vectors are flattened.


@record
class CholeskyStep(Record):
    hessian: Array
    penalty: RidgePenalty
    factor: Array
    scratch: Array

    def compute_direction(
        self, theta: Array, gradient: Array, direction: Array, tolerance: float
    ) -> float:
        scale, full_gradient = self.scratch[0], self.scratch[1]
        for j in range(theta.size):
            scale[j] = 1.0 / math.sqrt(self.hessian[j, j])
            full_gradient[j] = self.penalty.add_l2_gradient(gradient[j], theta[j], j)
            direction[0, j] = -full_gradient[j]
        if not factorize_hessian(self.hessian, scale, DIAGONAL_SHIFT, _MIN_PIVOT, self.factor):
            return math.nan
        solve_cholesky(self.factor, scale, direction)
        return dot(direction[0], full_gradient)


@record
class ProximalNewtonStep(Record):
    hessian: Array
    model: ElasticNetModel

    def compute_direction(
        self, theta: Array, gradient: Array, direction: Array, tolerance: float
    ) -> float:
        self.model.reset_at(theta, gradient)
        for _ in range(MAX_REFINEMENTS):
            solved, predicted_change = refine_model(self.model, tolerance)
            if solved:
                for j in range(theta.size):
                    direction[0, j] = self.model.vectors[ITERATE, j] - self.model.vectors[START, j]
                return predicted_change
        return math.nan


class NewtonIterates(NamedTuple):
    thetas: Array
    values: Array
    scratch: Array


@kernel
def run_newton_steps(
    objective: RowObjective,
    hessian: RowHessian,
    step: CholeskyStep | ProximalNewtonStep,
    penalty: Penalty,
    iterates: NewtonIterates,
    iteration: int,
    tol: float,
    lower_bound: float,
    constant_hessian: bool,
) -> tuple[int, float]:
    """Continue from `iteration` until the predicted decrease is at most `tol` of the excess loss.

    Return the index of the last iterate, at which the objective was last evaluated, and the
    predicted decrease there, which is NaN if the Hessian is unusable. With `constant_hessian`, the
    Hessian is built only once.
    """
    thetas, values, scratch = iterates
    gradient, direction, size = scratch[GRADIENT], scratch[DIRECTION], scratch[GRADIENT].size
    first_iteration = iteration
    step_length = 0.0
    directional_derivative = 0.0
    predicted_decrease = math.inf
    while True:
        theta = thetas[iteration]
        value = values[iteration] = objective.evaluate(theta, gradient) + sum_penalty(
            penalty, theta
        )
        noise = _RELATIVE_NOISE * abs(values[max(iteration - 1, first_iteration)])
        if (
            iteration > first_iteration
            and not value - values[iteration - 1]
            <= ARMIJO_FRACTION * step_length * directional_derivative + noise
        ):
            step_length *= _BACKTRACK_FACTOR
            # The line search failed: re-evaluate the previous iterate and return it.
            if step_length < _MIN_STEP_LENGTH:
                first_iteration = iteration = iteration - 1
                predicted_decrease = math.nan
                continue
        else:
            if math.isnan(predicted_decrease) or not (
                (constant_hessian and iteration > 0)
                or hessian.build_hessian(objective, penalty.l2, step.hessian)
            ):
                return iteration, math.nan
            target_decrease = tol * min(value - lower_bound, abs(value))
            flattened = theta.reshape(size), gradient.reshape(size), direction.reshape(1, size)
            directional_derivative = step.compute_direction(
                *flattened, 1e-3 * max(target_decrease, noise)
            )
            stalled = 0.25 * predicted_decrease < -0.5 * directional_derivative < noise
            predicted_decrease = -0.5 * directional_derivative
            if (
                not predicted_decrease > max(target_decrease, 1e-18 * noise)
                or stalled
                or iteration + 1 == values.size
            ):
                return iteration, predicted_decrease
            iteration, step_length = iteration + 1, 1.0
        for k in range(direction.shape[0]):
            for j in range(0, direction.shape[1], LANES):
                trial = (
                    thetas[iteration - 1, k][lane_slice(j)]
                    + step_length * direction[k][lane_slice(j)]
                )
                thetas[iteration, k][lane_slice(j)] = penalty.apply_prox(trial, 0.0, lane_slice(j))
