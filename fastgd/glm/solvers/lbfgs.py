"""The L-BFGS inverse Hessian approximation (Nocedal, 1980), over any preconditioner."""

from collections.abc import Callable

import numpy as np

from fastgd import costs
from fastgd.glm.objective import EvaluatedPoint, GLMObjective
from fastgd.kernels.linalg.dense import compute_inner_product
from fastgd.kernels.loops.quasi_newton import (
    CurvaturePairs,
    run_first_loop,
    run_second_loop,
    store_pair,
)
from fastgd.runtime.memory import Array

_MIN_PAIRS, _MAX_PAIRS = 5, 30


class LBFGSMemory:
    """A ring buffer of correction pairs: steps and their gradient changes."""

    def __init__(self, objective: GLMObjective, capacity: int = 0) -> None:
        self.penalty, size = objective.penalty, objective.shape[0] * objective.shape[1]
        # Each pair is read four times per step, which should cost less than half a pass.
        max_affordable = min((objective.work + costs.CALL_WORK) // (8 * size), _MAX_PAIRS)
        self.capacity = max(capacity, max_affordable, _MIN_PAIRS)
        steps, gradient_changes = np.empty((2, self.capacity, size))
        self.pairs = CurvaturePairs(steps, gradient_changes, np.empty((2, self.capacity)))
        self.newest_slot, self.pair_count = -1, 0
        self.may_fix_weights = not objective.task.penalties.is_smooth

    def clear_pairs(self) -> None:
        self.pair_count = 0

    def add_step(self, previous: EvaluatedPoint, current: EvaluatedPoint) -> bool:
        """Store the pair from `previous` to `current` if its curvature is positive."""
        slot = (self.newest_slot + 1) % self.capacity
        thetas, gradients = (previous.theta, current.theta), (previous.gradient, current.gradient)
        if (
            store_pair(self.pairs, slot, self.penalty, *thetas, *gradients, self.may_fix_weights)
            > 0
        ):
            self._advance_slot()
            return True
        self.pair_count = min(self.pair_count, self.capacity - 1)
        return False

    def add_pair(self, step: Array, gradient_change: Array, curvature: float) -> None:
        self._advance_slot()
        self.pairs.steps[self.newest_slot] = step.ravel()
        self.pairs.gradient_changes[self.newest_slot] = gradient_change.ravel()
        self.pairs.products[0, self.newest_slot] = curvature

    def _advance_slot(self) -> None:
        self.newest_slot = (self.newest_slot + 1) % self.capacity
        self.pair_count = min(self.pair_count + 1, self.capacity)

    @property
    def newest_pair(self) -> tuple[Array, Array]:
        return self.pairs.steps[self.newest_slot], self.pairs.gradient_changes[self.newest_slot]

    def compute_direction(
        self, gradient: Array, precondition: Callable[[Array], object], *, rescale: bool
    ) -> Array:
        """Return -H gradient by the two-loop recursion, where H approximates the inverse Hessian.

        With `rescale`, scale the preconditioner to match the newest pair.
        """
        direction = -gradient
        if self.pair_count == 0:
            precondition(direction)
            return direction
        run_first_loop(self.pairs, self.newest_slot, self.pair_count, direction.reshape(-1))
        precondition(direction)
        if rescale:
            gradient_change = self.newest_pair[1].reshape(gradient.shape)
            preconditioned_change = gradient_change.copy()
            precondition(preconditioned_change)
            direction *= self.pairs.products[0, self.newest_slot] / compute_inner_product(
                gradient_change, preconditioned_change
            )
        run_second_loop(self.pairs, self.newest_slot, self.pair_count, direction.reshape(-1))
        return direction
