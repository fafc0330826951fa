"""Selects the algorithm that finds a linear model's optimum, from estimates of work."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from fastgd import costs
from fastgd.data.arrays import as_read_only
from fastgd.data.dataset import Dataset
from fastgd.glm.convergence import (
    ConvergenceTest,
    Search,
    SearchIterator,
    SearchResult,
    SearchStep,
    Tolerances,
    map_steps,
)
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers import (
    compiled_newton,
    iterative_refinement,
    newton,
    preconditioner,
    sdca,
    smoothing,
    working_set,
)
from fastgd.glm.solvers.quadratic_model import QuadraticModel
from fastgd.glm.solvers.warm_start import compute_warm_start
from fastgd.kernels.model.outputs import OneVsRest
from fastgd.optimize.report import Status
from fastgd.runtime.memory import Array

_MAX_COORDINATE_STEPS = 30  # If coordinate descent needs more steps, a working set is faster.
_CLASS_REPORT_STRIDE = 10  # Reporting every step of one class would cost more than taking it.


def choose_method(objective: GLMObjective, name: str = "auto") -> str:
    """Resolve "auto" to a method name, or check that the task supports the method `name`."""
    task, fits_hessian = objective.task, objective.data.width <= costs.MAX_HESSIAN
    if name == "dual" and not sdca.is_applicable(task):
        raise ValueError(
            "method='dual' needs l2 > 0 for every column (or, for the hinge and quantile losses, "
            "l1 > 0 alone), a finite optimum and rows in memory; use 'auto'"
        )
    if name in ("dual", "lbfgs"):
        return name
    arrow = None if fits_hessian else preconditioner.get_usable_arrow(objective)
    if (
        name == "auto"
        and not (fits_hessian or (arrow and arrow.is_complete))
        and sdca.is_applicable(task)
        and sdca.is_faster_than_newton(task)
    ):
        return "dual"
    if fits_hessian or arrow or task.penalties.has_l1:
        return "newton"
    if name == "newton":
        raise ValueError(
            f"method='newton' takes up to {costs.MAX_HESSIAN - 1:,} columns besides one category, "
            "unless l1 is set; use 'lbfgs' or 'auto'"
        )
    return "lbfgs"


def _search_smooth(
    objective: GLMObjective,
    point: EvaluatedPoint,
    convergence: ConvergenceTest,
    *,
    use_hessian: bool,
) -> Search:
    if use_hessian and compiled_newton.is_applicable(objective):
        result = yield from compiled_newton.search_compiled_newton(objective, point, convergence)
        if isinstance(result, SearchResult):
            return result
        point = result
    if use_hessian and iterative_refinement.is_applicable(objective):
        return (yield from iterative_refinement.search_by_refinement(objective, point, convergence))
    model = QuadraticModel(objective, use_hessian=use_hessian)
    levels = model.preconditioner.levels
    if not objective.task.penalties.has_l1 or (
        levels and levels[0].cost < preconditioner.CHEAP_BUILD_PASSES
    ):
        return (yield from newton.search_newton(model, point, convergence))
    # Coordinate descent maintains its own active set.
    if model.coordinate_model and objective.data.is_sparse:
        for step in (iterator := SearchIterator(newton.search_newton(model, point, convergence))):
            yield step
            if model.step_count >= _MAX_COORDINATE_STEPS or model.coordinate_model.is_slow:
                break
        if iterator.result:
            return iterator.result
        point = objective.evaluate(step.theta)
    return (
        yield from working_set.search_working_set(
            objective, point, convergence, use_hessian=use_hessian
        )
    )


def _binarize_targets(k: int, data: Dataset) -> Dataset:
    y, offset = as_read_only(np.where(data.targets.y == k, 1.0, -1.0)), data.targets.offset
    return data.with_targets(
        data.targets._replace(y=y, offset=offset[k : k + 1] if offset.size else offset)
    )


def _search_one_vs_rest(
    objective: GLMObjective, theta: Array, tolerances: Tolerances, method: str
) -> Search:
    task, theta = objective.task, theta.copy()

    def make_class_objective(k: int) -> GLMObjective:
        data = task.data.map_chunks(partial(_binarize_targets, k))
        return GLMObjective(replace(task, data=data, output_count=1), objective.design.basis)

    def merge_step(k: int, step: SearchStep) -> SearchStep:
        theta[k], values[k] = step
        return SearchStep(theta.copy(), math.fsum(values))

    class_results: list[SearchResult] = []
    values = [
        make_class_objective(k).evaluate_value(theta[k : k + 1]).value
        for k in range(task.output_count)
    ]
    for k in range(task.output_count):
        class_objective = make_class_objective(k)
        class_start = class_objective.evaluate(theta[k : k + 1].copy())
        inner_search = search_optimum(class_objective, class_start, tolerances, method)
        stride = 1 if task.loss.is_piecewise_linear else _CLASS_REPORT_STRIDE
        class_results.append((yield from map_steps(inner_search, partial(merge_step, k), stride)))
        yield merge_step(k, SearchStep(class_results[-1].theta, class_results[-1].value))
    status: Status = (
        "converged"
        if all(class_result.status == "converged" for class_result in class_results)
        else "budget"
    )
    gap = sum(class_result.gap for class_result in class_results)
    is_bound = all(class_result.is_bound for class_result in class_results)
    return SearchResult(status, theta, math.fsum(values), gap, is_bound)


def _search_with_relaxed_bounds(
    objective: GLMObjective, point: EvaluatedPoint, tolerances: Tolerances, method: str
) -> Search:
    """Solve a softmax without its one-sided bounds on unpenalised columns, then shift into them.

    A common shift of all classes' weights does not change the objective.
    """
    penalties, bounds = objective.task.penalties, objective.elastic_penalty
    low = np.where(penalties.is_confined, penalties.low, -math.inf)
    high = np.where(penalties.is_confined, penalties.high, math.inf)
    relaxed_task = replace(
        objective.task,
        penalties=replace(
            penalties,
            low=low + np.zeros(objective.column_count),
            high=high + np.zeros(objective.column_count),
        ),
    )

    def shift_into_bounds(theta: Array) -> Array:
        shortfall, excess = bounds.low - theta.min(axis=0), theta.max(axis=0) - bounds.high
        return objective.clip_to_bounds(
            theta + np.maximum(shortfall, 0.0) - np.maximum(excess, 0.0)
        )

    inner_search = search_optimum(
        GLMObjective(relaxed_task, objective.design.basis), point, tolerances, method
    )
    result = yield from map_steps(
        inner_search, lambda step: step._replace(theta=shift_into_bounds(step.theta))
    )
    return result._replace(theta=shift_into_bounds(result.theta))


def search_optimum(
    objective: GLMObjective,
    point: EvaluatedPoint,
    tolerances: Tolerances,
    method: str,
    *,
    initial_value: float | None = None,
) -> Search:
    """Search for the optimum from `point`, which may lack its gradient.

    `initial_value` is the objective at the start of the fit, by default that of `point`.
    """
    task, use_hessian = objective.task, method == "newton"
    if isinstance(task.outputs, OneVsRest):
        return (yield from _search_one_vs_rest(objective, point.theta, tolerances, method))
    if objective.shape[0] > 1 and task.penalties.has_one_sided_bounds:
        return (yield from _search_with_relaxed_bounds(objective, point, tolerances, method))
    convergence = ConvergenceTest(
        objective, tolerances, point.value if initial_value is None else initial_value
    )
    solve = partial(_search_smooth, use_hessian=use_hessian)
    if method == "dual":
        return (yield from sdca.search_dual(objective, point, convergence, solve))
    if task.loss.smooth_kinks(math.inf) is not task.loss:
        is_small = use_hessian and compiled_newton.is_applicable(objective)
        return (
            yield from smoothing.search_by_smoothing(
                objective, point, convergence, solve, is_small=is_small
            )
        )
    is_cold_start = not point.theta[:, : objective.column_count].any()
    if (
        is_cold_start
        and not (use_hessian and preconditioner.should_solve_directly(objective))
        and (warm_point := compute_warm_start(objective, point))
    ):
        point = warm_point
        yield SearchStep(point.theta, point.value)
    return (yield from solve(objective, objective.ensure_gradient(point), convergence))
