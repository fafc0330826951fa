"""Newton's method for small problems, in one kernel call. Unclear cases go to the full search."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.glm.convergence import (
    SAFETY_FACTOR,
    ConvergenceTest,
    NewtonStep,
    SearchResult,
    SearchStep,
    Tolerances,
)
from fastgd.glm.factorization import MIN_RESOLVED_EIGENVALUE, DenseFactor
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers.proximal import allocate_elastic_model
from fastgd.kernels.linalg.dense import compute_inner_product, estimate_min_eigenvalue
from fastgd.kernels.loops.newton import (
    DIRECTION,
    GRADIENT,
    CholeskyStep,
    NewtonIterates,
    ProximalNewtonStep,
    RowHessian,
    run_newton_steps,
)
from fastgd.kernels.model.penalties import RidgePenalty
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.thread_pool import wake_workers

_MAX_STEPS = 40
# Above this minimum eigenvalue, X'X gives the weights to full precision.
_WELL_CONDITIONED_EIGENVALUE = 1e-3
_BARRIER_FACTOR = 10  # A barrier loss needs a Hessian at every step in any algorithm.
# The true gap must typically be this fraction of the tolerance for the duality gap to meet it; at
# worst, zero.
_DUALITY_TOL_FACTOR = 1e-4


def _estimate_step_work(objective: GLMObjective) -> float:
    output_count, width = objective.shape
    gram_work = math.comb(output_count + 1, 2) * objective.data.estimate_gram_work()
    return gram_work + costs.estimate_cholesky_work(output_count * width)


def is_applicable(objective: GLMObjective) -> bool:
    loss = objective.task.loss
    max_work = costs.SMALL_STEP_WORK * (_BARRIER_FACTOR if loss.is_barrier else 1)
    return bool(
        objective.is_single_call
        and not loss.is_user_defined
        and _estimate_step_work(objective) < max_work
    )


def _allocate_workspaces(
    objective: GLMObjective,
) -> tuple[RowHessian, CholeskyStep | ProximalNewtonStep]:
    (output_count, width), smooth = objective.shape, objective.task.penalties.is_smooth
    size = output_count * width
    matrices = np.empty((2, size, size))
    partitioning = objective.partitioning
    hessian = RowHessian(
        objective.design.scaled_rows,
        np.empty(pad_to_lanes(objective.data.row_count)),
        allocate_aligned(partitioning.worker_count + 1, *objective.dataset.panel_shape),
        allocate_aligned(partitioning.partition_count, width, width),
        np.empty((2, width)),
        objective.data.is_sparse,
        0 if smooth else objective.column_count,
    )
    if smooth:
        penalty = RidgePenalty(
            objective.penalty.l2
            if output_count == 1
            else np.tile(objective.penalty.l2, output_count)
        )
        return hessian, CholeskyStep(matrices[0], penalty, matrices[1], np.empty((2, size)))
    return hessian, ProximalNewtonStep(
        matrices[0], allocate_elastic_model(matrices[0], objective.elastic_penalty)
    )


class _NewtonAttempt(NamedTuple):
    steps: list[SearchStep]
    point: EvaluatedPoint
    direction: Array  # The Newton direction at `point`.
    predicted_decrease: float  # NaN if the Hessian is unusable.
    # Of the equilibrated Hessian; only for a smooth penalty.
    get_min_eigenvalue: Callable[[], float]


def _estimate_step_eigenvalue(step: CholeskyStep | ProximalNewtonStep) -> float:
    assert isinstance(step, CholeskyStep)
    return estimate_min_eigenvalue(step.factor, step.scratch)


def _run_newton_kernel(
    objective: GLMObjective, point: EvaluatedPoint, tolerances: Tolerances
) -> Iterator[_NewtonAttempt]:
    task, partition_count = objective.task, objective.partitioning.partition_count
    kernel_objective = objective.build_kernel_objective(
        partition_count, pad_to_lanes(-(-objective.data.row_count // partition_count))
    )
    points = np.empty((_MAX_STEPS + 2, *objective.shape))
    hessian, step = _allocate_workspaces(objective)
    path = NewtonIterates(points[2:], np.empty(_MAX_STEPS), points[:2])
    path.thetas[0], step_count = point.theta, 0
    kernel_arguments = kernel_objective, hessian, step, objective.penalty, path
    for tol in (
        (_DUALITY_TOL_FACTOR * tolerances.target_tol, 0.0)
        if task.has_duality_gap
        else (SAFETY_FACTOR**2 * tolerances.target_tol,)
    ):
        budget.charge_work(_estimate_step_work(objective))
        wake_workers(objective.partitioning.worker_count)
        step_count, predicted_decrease = run_newton_steps(
            *kernel_arguments, step_count, tol, task.loss_lower_bound, task.loss.quadratic
        )
        steps = list(
            map(SearchStep, path.thetas[: step_count + 1], path.values.tolist(), strict=False)
        )
        point = EvaluatedPoint(
            *steps[-1], path.scratch[GRADIENT], kernel_objective.sums[0, : point.row_means.size]
        )
        yield _NewtonAttempt(
            steps[1:],
            point,
            path.scratch[DIRECTION],
            predicted_decrease,
            partial(_estimate_step_eigenvalue, step),
        )


def _solve_normal_equations(
    objective: GLMObjective, point: EvaluatedPoint, tolerances: Tolerances
) -> Iterator[_NewtonAttempt]:
    """Solve smooth least squares directly, which avoids compiling the Newton kernel."""
    hessian, l2 = objective.design.compute_gram(), objective.penalty.l2
    hessian.reshape(-1)[:: l2.size + 1] += l2 + (objective.design.basis.scale == 0)
    factor = DenseFactor(hessian)
    is_verifiable = (
        factor.min_eigenvalue > MIN_RESOLVED_EIGENVALUE or objective.task.has_duality_gap
    )
    if factor.min_eigenvalue > _WELL_CONDITIONED_EIGENVALUE or (
        tolerances.target_tol == tolerances.tol and is_verifiable
    ):
        for iteration in range(3):
            gradient = point.gradient + l2 * point.theta
            factor.solve(direction := -gradient)
            if iteration:
                predicted_decrease = -0.5 * compute_inner_product(direction, gradient)
                steps = [SearchStep(point.theta, point.value)]
                yield _NewtonAttempt(
                    steps, point, direction, predicted_decrease, lambda: factor.min_eigenvalue
                )
            point = objective.evaluate(point.theta + direction)


def _check_attempt(attempt: _NewtonAttempt, convergence: ConvergenceTest) -> SearchResult | None:
    iterate, objective = convergence.measure_iterate(attempt.point), convergence.objective
    is_stalled = attempt.predicted_decrease <= iterate.get_allowed_gap(
        SAFETY_FACTOR * convergence.tolerances.target_tol
    )
    if result := convergence.check_duality_gap(iterate, is_stalled=is_stalled):
        return result
    is_near_optimum = convergence.should_check_newton_step(
        iterate, attempt.predicted_decrease, has_hessian=True
    )
    if (
        is_near_optimum
        and objective.task.penalties.is_smooth
        and attempt.get_min_eigenvalue() > MIN_RESOLVED_EIGENVALUE
    ):
        return convergence.check_newton_step(
            iterate, NewtonStep(attempt.direction, attempt.predicted_decrease, objective)
        )
    return None


def search_compiled_newton(
    objective: GLMObjective, point: EvaluatedPoint, convergence: ConvergenceTest
) -> Generator[SearchStep, None, SearchResult | EvaluatedPoint]:
    """Return a verified result, or else the point from which the full search continues."""
    task, attempt, result = objective.task, None, None
    generate_attempts = (
        _solve_normal_equations
        if task.loss.quadratic and task.penalties.is_smooth
        else _run_newton_kernel
    )
    for attempt in generate_attempts(objective, point, convergence.tolerances):
        if (result := _check_attempt(attempt, convergence)) or math.isnan(
            attempt.predicted_decrease
        ):
            break
    # Detecting separation needs iterates whose curvature has not yet vanished, so discard these
    # steps.
    if attempt is None or (task.may_separate and not result):
        return point
    yield from attempt.steps[-1:] if task.loss.is_barrier else attempt.steps
    return result or attempt.point
