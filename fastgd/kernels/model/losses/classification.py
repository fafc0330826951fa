"""Losses of a score z and a label y, which is -1 or 1."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import special

from fastgd.kernels.model.losses.base import Kink, Likelihood, Loss, LossTerms
from fastgd.kernels.model.losses.kinks import BarrierLoss, compute_kink_terms
from fastgd.runtime.elementary import exp, log
from fastgd.runtime.jit import packable
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, maximum, where

_FLAT_MARGIN = 100.0  # Beyond this margin, the smoothed hinge loss has zero derivative.


@packable
@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + exp(-y z)). A y in (-1, 1) is a soft label with P(label 1) = (1 + y) / 2."""

    option_name = "logistic"
    link = "logit"
    target_domain = "labels"
    shape = "smooth"
    convex = True
    can_separate = True
    likelihood = Likelihood(has_dispersion=False, can_overdisperse=False, uses_student_t=False)
    has_probabilities = True
    max_curvature = 0.25

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        sign = where(z > 0.0, 1.0, -1.0)
        # The fraction of the label that z predicts to be less likely.
        minority_fraction = 0.5 - 0.5 * sign * y
        odds = exp(-abs(z))
        denominator = 1.0 + odds
        majority_probability = 1.0 / denominator
        # Approximates log1p(odds) - log(denominator).
        rounding_correction = (odds - (denominator - 1.0)) * majority_probability
        value = where(minority_fraction > 0.0, minority_fraction * abs(z), 0.0) + (
            log(denominator) + rounding_correction
        )
        derivative = (
            sign * (minority_fraction - (1.0 - minority_fraction) * odds) * majority_probability
        )
        return value, derivative, odds * majority_probability * majority_probability

    def compute_lower_bound(self, y: Array) -> Array | float:
        return 0.0

    def compute_variance(self, mean: Array) -> Array:
        return (1 - mean) * (1 + mean)

    def compute_information(self, scores: Array) -> Array:
        return special.expit(scores) * special.expit(-scores)

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        return np.zeros(y.size)


@dataclass(frozen=True)
class _SoftLabelLogistic(Logistic):
    """The logistic loss for a fraction of successes, whose weight is the number of trials."""

    likelihood = Likelihood(has_dispersion=False, can_overdisperse=True, uses_student_t=False)
    has_soft_labels = True

    def compute_lower_bound(self, y: Array) -> Array:
        probabilities = 0.5 + 0.5 * np.array([y, -y])
        log_probabilities = np.log(np.where(probabilities > 0, probabilities, 1.0))
        return -(probabilities * log_probabilities).sum(axis=0)

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        successes = weights * (1 + y) / 2
        log_binomial = (
            special.gammaln(weights + 1)
            - special.gammaln(successes + 1)
            - special.gammaln(weights - successes + 1)
        )
        return log_binomial / weights


SOFT_LABEL_LOGISTIC = _SoftLabelLogistic()


@packable
@dataclass(frozen=True)
class SquaredHinge(Loss):
    """max(0, 1 - y z)^2"""

    option_name = "squared_hinge"
    link = "identity"
    target_domain = "labels"
    shape = "piecewise_quadratic"
    convex = True
    can_separate = False
    likelihood = None

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        violation = maximum(1.0 - y * z, 0.0)
        return violation * violation, -2.0 * y * violation, where(violation > 0.0, 2.0, 0.0)

    def compute_lower_bound(self, y: Array) -> float:
        return 0.0

    def get_kink(self) -> None:
        return None


@packable
@dataclass(frozen=True)
class Hinge(Loss):
    """max(0, 1 - y z)"""

    option_name = "hinge"
    link = "identity"
    target_domain = "labels"
    shape = "piecewise_linear"
    convex = True
    can_separate = False
    likelihood = None

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        value, derivative, curvature = compute_kink_terms(1.0 - y * z, 0.0, 1.0, 0.0)
        return value, -y * derivative, curvature

    def solve_implicit(
        self, z: float, y: float, previous_derivative: float, step_size: float
    ) -> float:
        violation = 1.0 - y * (z + step_size * previous_derivative)
        return -y * compute_kink_terms(violation, 0.0, 1.0, step_size)[1]

    def smooth_kinks(self, width: float) -> Loss:
        """Return a barrier loss that is constant beyond the point where its derivative is 0.

        A barrier on derivatives in [0, 1] would be unbounded below.
        """
        left_magnitude = min(width, 1.0) / _FLAT_MARGIN
        return BarrierLoss(
            -left_magnitude, 1.0, width, True, width * (left_magnitude - 1.0) / left_magnitude
        )

    def compute_lower_bound(self, y: Array) -> float:
        return 0.0

    def get_kink(self) -> Kink:
        return Kink(quantile=0.5, half_width=0.0)
