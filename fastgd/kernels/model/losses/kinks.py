"""Piecewise linear functions, and the smoothed losses that solvers substitute for them."""

import math
from dataclasses import dataclass
from typing import ClassVar

from fastgd.kernels.model.losses.base import Loss, LossTerms, Shape
from fastgd.runtime.elementary import log
from fastgd.runtime.jit import inlined, packable
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, maximum, minimum, sqrt, where


@inlined
def compute_kink_terms(
    x: Real, left_derivative: Real, right_derivative: Real, width: float
) -> LossTerms:
    """Return the terms of max(left_derivative * x, right_derivative * x).

    If `width` is positive, return those of its Moreau envelope, which is quadratic at the kink.
    """
    if width == 0.0:
        derivative = where(x > 0.0, right_derivative, where(x < 0.0, left_derivative, 0.0))
        return derivative * x, derivative, 0.0 * derivative
    unclipped = x * (1.0 / width)
    derivative = minimum(maximum(unclipped, left_derivative), right_derivative)
    return (
        derivative * (x - 0.5 * width * derivative),
        derivative,
        where(derivative == unclipped, 1.0 / width, 0.0),
    )


@inlined
def _compute_barrier_terms(
    x: Real, left_derivative: float, right_derivative: float, width: float
) -> LossTerms:
    """Return the terms of max(left_derivative * x, right_derivative * x), smoothed from below.

    The smoothing is a log barrier on the derivative. Newton's method follows the minimiser as
    `width` goes to zero, as in an interior-point method.
    """
    midpoint = 0.5 * (right_derivative + left_derivative)
    half_range = 0.5 * (right_derivative - left_derivative)
    scaled_x = x * (half_range / width)
    root = sqrt(1.0 + scaled_x * scaled_x)
    reciprocal = 1.0 / (1.0 + root)
    dual_variable, slack = scaled_x * reciprocal, 2.0 * reciprocal  # slack = 1 - dual_variable^2.
    value = (midpoint + half_range * dual_variable) * x + width * log(slack)
    return (
        value,
        midpoint + half_range * dual_variable,
        half_range * (half_range / width) * reciprocal / root,
    )


class _SurrogateLoss(Loss):
    """A result of `smooth_kinks`. A solver minimises it, but no model predicts with it."""

    link = "identity"
    target_domain = "real"
    shape: ClassVar[Shape] = "smooth"
    convex = True
    can_separate = False
    likelihood = None

    def compute_lower_bound(self, y: Array) -> float:
        return 0.0

    def estimate_at_residual(self, residual: float) -> float:
        return math.inf  # The original loss sets the tolerance.


@packable
@dataclass(frozen=True)
class BarrierLoss(_SurrogateLoss):
    """A kinked loss smoothed by a log barrier: of 1 - y z if `uses_margin`, else of z - y."""

    left_derivative: float
    right_derivative: float
    width: float
    uses_margin: float
    flat_threshold: float  # The loss is constant for arguments below this value.
    shape = "barrier"

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        sign = 1.0 - self.uses_margin * (1.0 + y)
        x = sign * (z - y)
        value, derivative, curvature = _compute_barrier_terms(
            maximum(x, self.flat_threshold), self.left_derivative, self.right_derivative, self.width
        )
        return (
            value,
            where(x > self.flat_threshold, sign * derivative, 0.0),
            where(x > self.flat_threshold, curvature, 0.0),
        )

    def compute_lower_bound(self, y: Array) -> float:
        return -60.0 * self.width


@packable
@dataclass(frozen=True)
class MoreauEnvelopeLoss(_SurrogateLoss):
    """A piecewise linear loss of the residual, whose two pieces are joined by a parabola."""

    left_derivative: float
    right_derivative: float
    width: float

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        return compute_kink_terms(z - y, self.left_derivative, self.right_derivative, self.width)
