"""The Hessians that a search may build as preconditioners, their costs, and when to build one.

The levels are Hessians over increasing samples, up to all rows. Level -1 is the diagonal.
"""

import math
from typing import NamedTuple

from fastgd import costs
from fastgd.glm.design import ArrowStructure
from fastgd.glm.hessian import Hessian
from fastgd.glm.objective import EvaluatedPoint, GLMObjective

# The size of the smallest sample, and the ratio between successive sizes.
_ROWS_PER_COLUMN, _SAMPLE_GROWTH = 12, 6
_CLASS_WORK = 0.6  # The relative cost of each extra output in a pass, which reads the rows once.
_VECTOR_WORK, _MATRIX_WORK = 40, 20  # The work of one step per entry of theta, and per entry of H.
_HESSIAN_WEIGHT_PASSES = 0.5  # The cost of computing the per-row Hessian weights.
# A Hessian is built immediately, or rebuilt at every step, if it costs fewer passes than this.
CHEAP_BUILD_PASSES, _CHEAP_REBUILD_PASSES, _CHEAP_BARRIER_PASSES = 4, 0.7, 100
# The same for X'X, which solves least squares in one step.
_DIRECT_PASSES, _DIRECT_PROXIMAL_PASSES = 4.5, 8
# After this relative decrease of the objective, the rows' curvatures have changed.
_STALE_DECREASE = 0.01
_NEWTON_STEPS = 3  # The steps that a search still needs after building a Hessian.


class HessianLevel(NamedTuple):
    row_count: int
    is_coupled: bool  # False if one matrix approximates the block of every softmax class.
    cost: float  # In passes.
    rebuild_cost: float  # In steps that use this Hessian.
    arrow: ArrowStructure | None = None

    @property
    def is_exact(self) -> bool:
        """Whether it is the exact Hessian of its sample."""
        return self.is_coupled and (self.arrow is None or self.arrow.is_complete)


def _add_call_overhead(work: float) -> float:
    """Return `work` plus call overhead.

    The result is constant for tiny data, so that weighting a row and repeating it select the same
    algorithm.
    """
    return costs.CALL_WORK + max(work, 0.7 * costs.CALL_WORK)


def get_usable_arrow(objective: GLMObjective) -> ArrowStructure | None:
    """Return the arrow structure, or None under L1 or bounds, which need the explicit matrix."""
    return objective.design.arrow if objective.task.penalties.is_smooth else None


def should_solve_directly(objective: GLMObjective) -> bool:
    """Return whether least squares is cheapest in one step, from X'X over all rows."""
    data, task = objective.data, objective.task
    if not task.loss.quadratic or data.width > costs.MAX_HESSIAN or get_usable_arrow(objective):
        return False
    passes = (data.estimate_gram_work() + costs.estimate_cholesky_work(data.width)) / (
        data.work + data.latency
    )
    return bool(passes < (_DIRECT_PASSES if task.penalties.is_smooth else _DIRECT_PROXIMAL_PASSES))


def list_hessian_levels(objective: GLMObjective) -> list[HessianLevel]:
    """Return the Hessians that are worth considering, in increasing order of cost."""
    if should_solve_directly(objective) or objective.design.cached_gram is not None:
        return [HessianLevel(objective.data.row_count, True, 1.0, 1.0)]
    data = objective.data
    output_count, width = objective.shape
    smooth = objective.task.penalties.is_smooth
    pass_work = data.latency + _add_call_overhead(
        data.work * (1 + _CLASS_WORK * (output_count - 1)) + _VECTOR_WORK * output_count * width
    )
    row_work, levels = data.estimate_gram_work() / data.row_count, list[HessianLevel]()
    coupling_options = [False, True] if output_count > 1 and smooth else [True]
    if arrow := get_usable_arrow(objective):
        size = arrow.dense_columns.size
        one_hot_count = arrow.one_hot_columns.stop - arrow.one_hot_columns.start
        work = (
            data.latency
            + _add_call_overhead(data.estimate_gram_work())
            + _MATRIX_WORK * size * (size + one_hot_count)
        )
        cost = (
            work
            + one_hot_count * size**2 * costs.PRODUCT_WORK / 2
            + costs.estimate_cholesky_work(size)
        ) / pass_work
        levels.append(HessianLevel(data.row_count, coupling_options.pop(0), cost, cost, arrow))
    for coupled in coupling_options:
        size, gram_count = (
            (output_count * width, output_count * (output_count + 1) // 2)
            if coupled
            else (width, 1)
        )
        half_pass_rows = int((pass_work - data.latency) / (2 * gram_count * row_work))
        row_count = max(_ROWS_PER_COLUMN * width * (1 + (size > width)), half_pass_rows)
        while size <= costs.MAX_HESSIAN:
            row_count = (
                data.row_count
                if 3 * row_count > data.row_count or objective.task.loss.is_barrier
                else row_count
            )
            build_work = (
                data.latency
                + gram_count * _add_call_overhead(row_count * row_work)
                + _MATRIX_WORK * size**2
            )
            factor_work = costs.estimate_cholesky_work(size)
            rebuild_cost = cost = (
                build_work + factor_work
            ) / pass_work + _HESSIAN_WEIGHT_PASSES * row_count / data.row_count
            if not smooth:  # Every step factors the block of its free weights.
                rebuild_cost = (cost * pass_work - factor_work) / (
                    pass_work + factor_work + _MATRIX_WORK * size**2
                )
            levels = [level for level in levels if level.cost < cost / 2]
            levels.append(HessianLevel(row_count, coupled, cost, rebuild_cost))
            # More rows would not compensate for the missing class coupling.
            if row_count == data.row_count or not coupled:
                break
            row_count *= _SAMPLE_GROWTH
    return levels


class Preconditioner:
    """The current Hessian, if any, and the convergence history that triggers a rebuild."""

    def __init__(self, objective: GLMObjective, *, use_hessian: bool) -> None:
        self.objective = objective
        self.levels = list_hessian_levels(objective) if use_hessian else []
        self.level_index, self.value_at_build = -1, math.inf
        self.hessian: Hessian | None = None
        self.predicted_decreases: list[float] = []  # One per step since the Hessian was built.

    @property
    def is_full_hessian(self) -> bool:
        """Whether the current Hessian is exact and covers all rows."""
        return self.level_index == len(self.levels) - 1 >= 0 and self.levels[-1].is_exact

    def is_stale(self, value: float, scale: float) -> bool:
        return (
            not self.objective.task.loss.quadratic
            and self.value_at_build - value > _STALE_DECREASE * scale
        )

    def rebuild_hessian(self, point: EvaluatedPoint, level_index: int, damping: float) -> Hessian:
        objective, requested = self.objective, self.levels[level_index]
        if self.hessian and self.levels[self.level_index].row_count == requested.row_count:
            sample = self.hessian.sample
        else:
            sample = (
                objective
                if requested.row_count == objective.data.row_count
                else objective.with_data(objective.data.sample_rows(requested.row_count))
            )
        self.hessian = None  # Free the old matrix first.
        self.level_index = level_index
        self.value_at_build = point.value
        self.predicted_decreases = []
        self.hessian = Hessian(
            objective,
            sample,
            point,
            coupled=requested.is_coupled,
            arrow=requested.arrow,
            damping=damping,
        )
        return self.hessian

    def _estimate_remaining_steps(self, duality_gap: float, allowed_gap: float) -> float:
        """Estimate the steps to convergence from the recent linear rate."""
        recent = self.predicted_decreases[-5:]
        rate = (recent[-1] / (recent[0] or 1.0)) ** (1 / (len(recent) - 1)) if recent[1:] else 0.1
        distance = max(min(duality_gap, 1e300), recent[-1]) / allowed_gap
        return math.log(max(distance, 1.0)) / -math.log(min(max(rate, 1e-9), 0.999))

    def choose_rebuild_level(
        self, is_stale: bool, duality_gap: float, allowed_gap: float, step_cost: float
    ) -> int | None:
        """Return the index of the level to build, or None if it would not save enough steps.

        `step_cost` is the cost of a step without a Hessian, in passes.
        """
        level_index = self.level_index
        step_count = len(self.predicted_decreases)
        loss = self.objective.task.loss
        is_top_level = level_index == len(self.levels) - 1
        # An uncoupled Hessian changes only in scale.
        is_stale = is_stale and (level_index < 0 or self.levels[level_index].is_coupled)
        improvable = is_stale or (self.is_full_hessian and not loss.quadratic)
        if (
            not self.levels
            or (is_top_level and not improvable)
            or (level_index >= 0 and step_count == 0)
        ):
            return None
        next_index = (
            level_index if is_top_level or (is_stale and level_index >= 0) else level_index + 1
        )
        cost = (
            self.levels[next_index].cost / step_cost
            if level_index < 0
            else self.levels[next_index].rebuild_cost
        )
        if cost < (
            _CHEAP_BARRIER_PASSES
            if loss.is_barrier
            else CHEAP_BUILD_PASSES
            if level_index < 0
            else _CHEAP_REBUILD_PASSES
        ):
            return next_index
        # Too few steps to estimate the rate.
        if step_count < max(0.25 * cost, 1 if next_index == level_index else 2):
            return None
        is_slow = self._estimate_remaining_steps(duality_gap, allowed_gap) > cost + _NEWTON_STEPS
        return next_index if is_slow or step_count > 2 * cost + _NEWTON_STEPS else None
