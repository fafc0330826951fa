"""Penalties, with one padded entry per coordinate.

The L2 term is added to the gradient. The L1 term and the bounds are applied by a proximal operator.
"""

import math
from typing import Protocol

from fastgd.runtime.jit import Record, inlined, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import (
    LANES,
    Real,
    SimdIndex,
    broadcast_scalar,
    maximum,
    minimum,
    sum_lanes,
    where,
)


class StepPenalty(Protocol):
    """The penalty methods that a proximal gradient step needs."""

    def add_l2_gradient(self, g: Real, weight: Real, index: SimdIndex) -> Real:
        """Return the loss gradient `g` plus the gradient of the smooth (L2) term."""

    def apply_prox(self, weight: Real, step: Real, index: SimdIndex) -> Real: ...


class Penalty(StepPenalty, Protocol):
    @property
    def l2(self) -> Array: ...

    def compute_value(self, weight: Real, index: SimdIndex) -> Real: ...

    def has_prox(self) -> bool: ...

    def compute_min_subgradient(self, weight: Real, g: Real, index: SimdIndex) -> Real:
        """Return the objective's minimum-norm subgradient, given the loss gradient `g`."""

    def compute_fenchel_young_gap(
        self, weight: Real, g: Real, index: SimdIndex
    ) -> tuple[Real, Real]:
        """Return the excess of penalty(w) + g w over its minimum in w, and the dual infeasibility.

        The infeasibility is |g| / l1 - 1 where there is no minimum, and otherwise 0.
        """


class _IdentityPenalty(Record):
    def add_l2_gradient(self, g: Real, weight: Real, index: SimdIndex) -> Real:
        return g

    def apply_prox(self, weight: Real, step: Real, index: SimdIndex) -> Real:
        return weight


@record
class NoPenalty(_IdentityPenalty):
    """The zero penalty, which adds no instructions to a step."""

    unused: float


@record
class BoxConstraint(_IdentityPenalty):
    low: Array
    high: Array

    def apply_prox(self, weight: Real, step: Real, index: SimdIndex) -> Real:
        return minimum(maximum(weight, self.low[index]), self.high[index])


@record
class RidgePenalty(_IdentityPenalty):
    l2: Array

    def add_l2_gradient(self, g: Real, weight: Real, index: SimdIndex) -> Real:
        return g + self.l2[index] * weight

    def compute_value(self, weight: Real, index: SimdIndex) -> Real:
        return 0.5 * self.l2[index] * weight * weight

    def has_prox(self) -> bool:
        return False

    def compute_min_subgradient(self, weight: Real, g: Real, index: SimdIndex) -> Real:
        return self.add_l2_gradient(g, weight, index)

    def compute_fenchel_young_gap(
        self, weight: Real, g: Real, index: SimdIndex
    ) -> tuple[Real, Real]:
        subgradient = self.compute_min_subgradient(weight, g, index)
        return where(
            subgradient == 0.0, 0.0, 0.5 * subgradient * subgradient / self.l2[index]
        ), 0.0 * g


@inlined
def soft_threshold(x: Real, threshold: Real) -> Real:
    return x - minimum(maximum(x, -threshold), threshold)


@record
class ElasticNetPenalty(RidgePenalty):
    """L2 and L1 penalties with the box constraint `low <= weight <= high`."""

    l1: Array
    low: Array
    high: Array

    def compute_value(self, weight: Real, index: SimdIndex) -> Real:
        return 0.5 * self.l2[index] * weight * weight + self.l1[index] * abs(weight)

    def has_prox(self) -> bool:
        return True

    def is_free(self, weight: Real, index: SimdIndex = ...) -> Real:
        """Return whether `weight` is at neither a bound nor the L1 kink.

        From Python, omit `index` to test all coordinates.
        """
        within_bounds = (self.low[index] < weight) & (weight < self.high[index])
        return within_bounds & ((weight != 0.0) | (self.l1[index] == 0.0))

    def apply_prox(self, weight: Real, step: Real, index: SimdIndex) -> Real:
        """Soft-threshold `weight` by `step` * l1, and then clip it to the bounds."""
        return minimum(
            maximum(soft_threshold(weight, step * self.l1[index]), self.low[index]),
            self.high[index],
        )

    def compute_min_subgradient(self, weight: Real, g: Real, index: SimdIndex) -> Real:
        subgradient, l1 = g + self.l2[index] * weight, self.l1[index]
        subgradient = where(
            weight > 0.0,
            subgradient + l1,
            where(weight < 0.0, subgradient - l1, soft_threshold(subgradient, l1)),
        )
        subgradient = where(weight <= self.low[index], minimum(subgradient, 0.0), subgradient)
        return where(weight >= self.high[index], maximum(subgradient, 0.0), subgradient)

    def compute_fenchel_young_gap(
        self, weight: Real, g: Real, index: SimdIndex
    ) -> tuple[Real, Real]:
        thresholded = soft_threshold(-g, self.l1[index])
        minimizer = where(thresholded == 0.0, 0.0, thresholded / self.l2[index])
        minimizer = minimum(maximum(minimizer, self.low[index]), self.high[index])
        is_unbounded = abs(minimizer) == math.inf
        minimizer = where(is_unbounded, 0.0, minimizer)
        gap = (
            self.compute_value(weight, index)
            - self.compute_value(minimizer, index)
            + g * (weight - minimizer)
        )
        return gap, where(is_unbounded, abs(thresholded) / self.l1[index], 0.0)


@inlined
def sum_penalty(penalty: Penalty, theta: Array) -> float:
    values = broadcast_scalar(0.0)
    for k in range(theta.shape[0]):
        for j in range(0, theta.shape[1], LANES):
            values += penalty.compute_value(theta[k][lane_slice(j)], lane_slice(j))
    return sum_lanes(values)
