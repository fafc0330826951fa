"""A regularisation path: the optimum at decreasing strengths, each warm-started by the last."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastgd import budget
from fastgd.data.dataset import Dataset
from fastgd.glm.objective import make_standardized_objective
from fastgd.glm.solvers.continuation import (
    CoefAndIntercept,
    PathContinuation,
    PathSolution,
    PenaltyGrid,
)
from fastgd.glm.solvers.solver import OptimumSolver
from fastgd.glm.task import GLMTask
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array

# Minimum over maximum strength, keyed by whether rows outnumber columns.
_MIN_STRENGTH_RATIOS = {True: 1e-4, False: 1e-2}
_STRENGTH_RATIO_FLOOR = 1e-12
# An L2 of the first factor times the curvature shrinks the weights to almost zero. The second
# extends the range of a ridge path.
_RIDGE_MAX_FACTOR, _RIDGE_RATIO_FACTOR = 1e3, 1e-4


def solve_by_search(
    task: GLMTask, stopping: StoppingCriteria, start: CoefAndIntercept | None
) -> PathSolution:
    solver = OptimumSolver(task, "auto", stopping, start)
    termination, objective = run_solver(solver, stopping, [], False), solver.objective
    return PathSolution(
        objective.to_original_units(solver.theta),
        solver.value + objective.constant_penalty,
        termination,
    )


def compute_strength_range(
    task: GLMTask, penalty_grid: PenaltyGrid, stopping: StoppingCriteria
) -> tuple[float, float]:
    """Return the strength that zeroes all penalised weights, and a negligible strength."""
    task = replace(task, penalties=penalty_grid.base)
    is_penalized = (penalty_grid.unit_l1 > 0) | (penalty_grid.unit_l2 > 0)
    coef = np.zeros((task.output_count, task.data.column_count))
    unpenalized = np.flatnonzero(~is_penalized)
    coef[:, unpenalized], intercept = solve_by_search(
        task.take_columns(unpenalized), stopping, None
    ).weights
    objective = make_standardized_objective(task)
    point = objective.evaluate(objective.from_original_units(coef, intercept))
    scale = objective.design.basis.scale[: coef.shape[1]]
    is_active = is_penalized & (scale > 0)
    if not is_active.any():
        return 1.0, _MIN_STRENGTH_RATIOS[True]
    scale = scale[is_active]
    strength_ratio = _MIN_STRENGTH_RATIOS[task.data.row_count > task.data.column_count]
    gradient, base = point.gradient[:, : coef.shape[1]], penalty_grid.base
    # A weight on a bound stays there, at any strength, if its gradient points outwards.
    can_move = np.where(gradient > 0, base.low < 0, base.high > 0)
    gradient_magnitudes = (np.abs(gradient) * can_move).max(axis=0)[is_active]
    if penalty_grid.unit_l1.any():
        unit_penalties = penalty_grid.unit_l1[is_active] * scale
        max_strength = (gradient_magnitudes / unit_penalties).max() * (1 + 1e-9) or 1.0
    else:
        unit_penalties = penalty_grid.unit_l2[is_active] * scale**2
        aspect_ratio = max(task.data.column_count / task.data.row_count, 1.0)
        max_strength = (
            _RIDGE_MAX_FACTOR
            * aspect_ratio
            * objective.estimate_curvature(point)
            / unit_penalties.min()
        )
        strength_ratio *= _RIDGE_RATIO_FACTOR
    # With unequal units, the columns of small magnitude enter the model last.
    min_ratio = strength_ratio * unit_penalties.min() / float(np.median(unit_penalties))
    return max_strength, max_strength * max(min_ratio, _STRENGTH_RATIO_FLOOR)


def solve_path(
    task: GLMTask,
    penalty_grid: PenaltyGrid,
    strengths: Array,
    stopping: StoppingCriteria,
    start: CoefAndIntercept | None = None,
) -> Iterator[PathSolution]:
    """Yield the solution at each strength, by `PathContinuation` or else by a full search."""
    if isinstance(task.data, Dataset):
        task = replace(task, data=task.data.with_targets(task.data.targets))
        task.dataset.transpose_cache = {}
    tol = stopping.get_tolerance(math.nan)
    continuation = PathContinuation.from_task(task, penalty_grid, strengths[0], tol)
    solved_count = 0
    while solved_count < strengths.size:
        solutions = continuation.solve(strengths[solved_count:], start) if continuation else []
        if not solutions:
            solutions = [
                solve_by_search(
                    replace(task, penalties=penalty_grid.get_penalties(strengths[solved_count])),
                    stopping,
                    start,
                )
            ]
            continuation = continuation if continuation and continuation.is_usable else None
        yield from solutions
        if solutions[-1].termination.status == "timeout":
            raise budget.BudgetExhaustedError
        solved_count, start = solved_count + len(solutions), solutions[-1].weights
