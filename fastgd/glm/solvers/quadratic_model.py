"""The quadratic model of the objective, from which a search takes its directions.

It is L-BFGS (Liu and Nocedal, 1989), preconditioned by the best Hessian that saves more work than
it costs. Cheap Hessians are rebuilt at every step. Under L1 or bounds it gives the proximal Newton
step (Lee, Sun and Saunders, 2014), or without a Hessian the OWL-QN step (Andrew and Gao, 2007).
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastgd.glm.convergence import SAFETY_FACTOR, MeasuredIterate, NewtonStep, Tolerances
from fastgd.glm.hessian import Hessian, estimate_hessian_diagonal
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.glm.solvers import coordinate_descent
from fastgd.glm.solvers.conjugate_gradients import compute_null_component, solve_newton_cg
from fastgd.glm.solvers.lbfgs import LBFGSMemory
from fastgd.glm.solvers.line_search import LineSearchResult, SearchRay
from fastgd.glm.solvers.preconditioner import Preconditioner
from fastgd.glm.solvers.proximal import (
    allocate_elastic_model,
    make_orthant_ray,
    minimize_elastic_model,
)
from fastgd.kernels.linalg.dense import compute_inner_product
from fastgd.runtime.memory import Array

_MIN_DAMPING, _MAX_DAMPING = 1e-7, 0.1
_SHORT_STEP = 0.25  # Increase the damping if the line search shortens a Newton step below this.
# Consecutive full proximal steps, on the full Hessian, whose predicted decrease does not halve.
_MAX_SLOW_STEPS = 3
_MODEL_PRECISION = 1e-3  # The proximal subproblem is solved to this fraction of the tolerance.
# CG iterations with an exact Hessian's factor: about one per near-null direction.
_REFINEMENT_PRODUCTS = 30
# CG iterations without one: the minimum, and the allowance per step of the search.
_MIN_PRODUCTS, _PRODUCTS_PER_STEP = 100, 3
_TRUNCATED_PRODUCTS = 6
# Convergence checks on a sample before all rows are used, under the "estimate" certificate;
# otherwise one.
_MAX_SAMPLED_CHECKS = 3


class QuadraticModel:
    def __init__(self, objective: GLMObjective, *, use_hessian: bool) -> None:
        self.objective, self.is_smooth = objective, objective.task.penalties.is_smooth
        self.preconditioner = Preconditioner(objective, use_hessian=use_hessian)
        self.memory = LBFGSMemory(objective)
        uses_coordinate_descent = (
            use_hessian and not self.is_smooth and coordinate_descent.is_applicable(objective)
        )
        self.coordinate_model = (
            coordinate_descent.CoordinateDescentModel(objective)
            if uses_coordinate_descent
            else None
        )
        self.damping = 0.0
        # Whether the Hessian is undamped and was evaluated at the current point.
        self.is_exact = False
        self.step_count = self.check_count = self._slow_steps = 0
        self._predicted_decrease = math.inf  # Of the last step.
        # The last direction and its gap, if it was an exact Newton step.
        self._cached_newton_ray: tuple[SearchRay, float] | None = None

    @property
    def has_hessian(self) -> bool:
        """Whether an exact Hessian can be built."""
        return any(level.is_exact for level in self.preconditioner.levels)

    def get_sample_fraction(self, tolerances: Tolerances) -> float:
        """Return the sample's fraction of the total weight, or 1 if no correction is needed.

        A sample is a subset of the rows, so it overstates no curvature by more than 1 / fraction.
        """
        hessian = self.preconditioner.hessian
        return (
            hessian.sample_fraction
            if hessian and self.has_hessian and tolerances.certificate != "estimate"
            else 1.0
        )

    def _rebuild_hessian(self, point: EvaluatedPoint, level: int) -> Hessian:
        # Coordinate descent needs far more damping than a Hessian does.
        if self.preconditioner.level_index < 0:
            self.damping /= 100
        self.is_exact = self.damping == 0
        self.memory.clear_pairs()
        return self.preconditioner.rebuild_hessian(point, level, self.damping)

    def _make_ray(self, point: EvaluatedPoint, subgradient: Array, direction: Array) -> SearchRay:
        if self.is_smooth:
            return SearchRay(direction, compute_inner_product(direction, subgradient))
        return make_orthant_ray(self.objective.elastic_penalty, point.theta, subgradient, direction)

    def _solve_proximal(
        self, hessian: Hessian, point: EvaluatedPoint, allowed_gap: float
    ) -> tuple[SearchRay, bool]:
        model = allocate_elastic_model(hessian.matrix, self.objective.elastic_penalty)
        ray, is_solved = minimize_elastic_model(model, point, _MODEL_PRECISION * allowed_gap)
        if len(ray.direction) > 1:  # The softmax is invariant to a common shift of the intercepts.
            intercepts = ray.direction[:, self.objective.column_count]
            intercepts -= intercepts.mean()
        return ray, is_solved

    def _make_preconditioner(self, point: EvaluatedPoint) -> Callable[[Array], object]:
        """Return a function that applies the inverse preconditioner in place."""
        if self.is_smooth and self.preconditioner.hessian:
            return self.preconditioner.hessian.factor.solve
        inverse_diagonal = 1 / estimate_hessian_diagonal(self.objective, point)
        return lambda vectors: np.multiply(vectors, inverse_diagonal, out=vectors)

    def compute_direction(self, iterate: MeasuredIterate, tolerances: Tolerances) -> SearchRay:
        preconditioner = self.preconditioner
        point = iterate.point
        allowed_gap = iterate.get_allowed_gap(tolerances.target_tol)
        duality_gap = iterate.duality_gap if self.objective.task.has_duality_gap else 0.0
        is_stale = preconditioner.is_stale(point.value, iterate.scale)
        level = preconditioner.choose_rebuild_level(
            is_stale,
            duality_gap,
            allowed_gap,
            self.coordinate_model.passes_per_step if self.coordinate_model else 1.0,
        )
        if (
            tolerances.certificate == "estimate"
            and preconditioner.level_index < 0
            and self.has_hessian
            and preconditioner.levels[0].is_exact
        ):
            level = 0  # The convergence test will need it anyway.
        self._cached_newton_ray = None
        if level is not None:
            self._rebuild_hessian(point, level)
        if (
            preconditioner.hessian
            and self.is_exact
            and preconditioner.is_full_hessian
            and self.is_smooth
        ):
            self._cached_newton_ray = self._solve_by_factor(
                iterate, tolerances, preconditioner.hessian
            )
            return self._cached_newton_ray[0]
        # The factor's diagonal shift may be shortening the steps.
        if self._slow_steps >= _MAX_SLOW_STEPS:
            return self.compute_newton_step(iterate, tolerances)[0]
        if preconditioner.hessian and not self.is_smooth:
            return self._solve_proximal(preconditioner.hessian, point, allowed_gap)[0]
        subgradient = self.objective.compute_subgradient(point)
        # Under L1, the duality gap shrinks as the square root of the true gap.
        if self.coordinate_model:
            gap_ratio = min(allowed_gap / duality_gap, 1.0) if duality_gap > 0 else 0.0
            return self.coordinate_model.compute_direction(
                point, subgradient, self.damping, gap_ratio * gap_ratio
            )
        rescale = (
            preconditioner.level_index < 0
            or (is_stale and level is None)
            or not preconditioner.levels[preconditioner.level_index].is_exact
        )
        return self._make_ray(
            point,
            subgradient,
            self.memory.compute_direction(
                subgradient, self._make_preconditioner(point), rescale=rescale
            ),
        )

    def _solve_by_cg(
        self,
        iterate: MeasuredIterate,
        tolerances: Tolerances,
        precondition: Callable[[Array], object],
        max_products: int,
    ) -> tuple[SearchRay, float]:
        point, subgradient = iterate.point, self.objective.compute_subgradient(iterate.point)
        free = (
            True
            if self.is_smooth
            else self.objective.elastic_penalty.is_free(point.theta) | (subgradient != 0)
        )
        direction, gap = solve_newton_cg(
            self.objective,
            point,
            subgradient,
            free,
            precondition,
            max_products,
            iterate.get_allowed_gap(tolerances.target_tol),
        )
        return self._make_ray(point, subgradient, direction), gap

    def _solve_by_factor(
        self, iterate: MeasuredIterate, tolerances: Tolerances, hessian: Hessian
    ) -> tuple[SearchRay, float]:
        """Return the Newton ray and its decrease, refined by CG if the factor is too imprecise."""
        objective, point = self.objective, iterate.point
        subgradient = objective.compute_subgradient(point)
        if self.is_smooth:
            factor = hessian.factor
            factor.solve(direction := -subgradient)
            ray, is_solved = self._make_ray(point, subgradient, direction), True
        else:
            ray, is_solved = self._solve_proximal(
                hessian, point, iterate.get_allowed_gap(tolerances.target_tol)
            )
            factor = hessian.factor_free_block(
                objective.elastic_penalty.is_free(point.theta) | (subgradient != 0)
            )
        gap = max(-0.5 * ray.derivative, 0.0) if is_solved else math.inf
        term_scale = point.derivative_rms / math.sqrt(objective.estimate_curvature(point))
        if hessian.sample is objective and factor.has_null_component(subgradient, term_scale):
            refined, refined_gap = self._solve_by_cg(
                iterate, tolerances, partial(factor.solve, project=False), _REFINEMENT_PRODUCTS
            )
            is_better = refined_gap > max(
                gap, SAFETY_FACTOR * iterate.get_allowed_gap(tolerances.tol) * (not self.is_smooth)
            )
            if is_better and refined.derivative < ray.derivative:
                ray = refined
            gap = max(gap, refined_gap)
        return ray, gap

    def compute_newton_step(
        self, iterate: MeasuredIterate, tolerances: Tolerances, *, is_truncated: bool = False
    ) -> tuple[SearchRay, NewtonStep]:
        """Return the Newton step from second derivatives evaluated at `iterate` itself."""
        objective, preconditioner, point = self.objective, self.preconditioner, iterate.point
        self.check_count, self.damping = self.check_count + 1, 0.0
        if not self.has_hessian:
            if preconditioner.levels and not self.is_exact:
                self._rebuild_hessian(point, max(preconditioner.level_index, 0))
            precondition = (
                partial(preconditioner.hessian.factor.solve, project=False)
                if preconditioner.hessian
                else self._make_preconditioner(point)
            )
            max_products = (
                _TRUNCATED_PRODUCTS
                if is_truncated
                else max(_MIN_PRODUCTS, _PRODUCTS_PER_STEP * self.step_count)
            )
            ray, gap = self._solve_by_cg(iterate, tolerances, precondition, max_products)
            is_final = (
                objective.task.may_separate
                and not is_truncated
                and gap <= iterate.get_allowed_gap(tolerances.tol)
            )
            null_component = (
                compute_null_component(objective, point, precondition, max_products)
                if is_final
                else None
            )
            return ray, NewtonStep(ray.direction, gap, objective, null_component)
        top_level = len(preconditioner.levels) - 1
        first_exact_level = [level.is_exact for level in preconditioner.levels].index(True)
        is_estimate = (
            tolerances.certificate == "estimate" and self.check_count <= _MAX_SAMPLED_CHECKS
        )
        level = (
            top_level
            if self.check_count > 1 and not is_estimate
            else max(preconditioner.level_index, first_exact_level)
        )
        # With an older Hessian, the step along a separating direction would appear short.
        is_recent = (
            is_estimate
            and self.is_smooth
            and not (
                objective.task.may_separate or preconditioner.is_stale(point.value, iterate.scale)
            )
        )
        hessian = (
            preconditioner.hessian
            if (self.is_exact or is_recent) and level == preconditioner.level_index
            else None
        )
        hessian = hessian or self._rebuild_hessian(point, level)
        if hessian.is_undersampled:
            hessian = self._rebuild_hessian(point, top_level)
        ray, gap = self._cached_newton_ray or self._solve_by_factor(iterate, tolerances, hessian)
        null_component = (
            hessian.project_onto_null_space(point.theta) if objective.task.may_separate else None
        )
        sample_fraction = self.get_sample_fraction(tolerances)
        return ray, NewtonStep(
            ray.direction / sample_fraction, gap / sample_fraction, hessian.sample, null_component
        )

    def _adapt_damping(self, step_length: float) -> None:
        """Update the damping by Levenberg's rule, after a step on a newly built model."""
        if step_length < _SHORT_STEP:
            min_damping = 10 * _MIN_DAMPING / (step_length or _MIN_DAMPING)
            self.damping = min(max(10 * self.damping, min_damping), _MAX_DAMPING)
        elif step_length >= 1:
            self.damping = self.damping / 10 if self.damping > _MIN_DAMPING else 0.0

    def record_step(
        self, previous: EvaluatedPoint, ray: SearchRay, accepted: LineSearchResult
    ) -> None:
        preconditioner, loss = self.preconditioner, self.objective.task.loss
        uses_coordinate_descent = self.coordinate_model is not None and not preconditioner.hessian
        if (
            uses_coordinate_descent
            or (preconditioner.hessian and not preconditioner.predicted_decreases)
        ) and not (loss.quadratic or loss.is_barrier):
            self._adapt_damping(accepted.step_length)
        previous_decrease = self._predicted_decrease
        self._predicted_decrease = -0.5 * ray.derivative
        is_slow = (
            preconditioner.is_full_hessian
            and not self.is_smooth
            and accepted.step_length >= 1
            and self._predicted_decrease > previous_decrease / 2
        )
        self._slow_steps = self._slow_steps + 1 if is_slow else 0
        preconditioner.predicted_decreases.append(self._predicted_decrease)
        self.step_count += 1
        self.is_exact &= loss.quadratic and (self.is_smooth or preconditioner.is_full_hessian)
        if not (uses_coordinate_descent or (self.is_exact and preconditioner.is_full_hessian)):
            is_pair_added = self.memory.add_step(previous, accepted.point)
            if is_pair_added and preconditioner.hessian and not self.is_smooth:
                preconditioner.hessian.apply_bfgs_update(*self.memory.newest_pair)
