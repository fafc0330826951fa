"""Losses of the residual z - y."""

import math
from dataclasses import dataclass

import numpy as np

from fastgd import checks
from fastgd.kernels.model.losses.base import Kink, Likelihood, Loss, LossTerms
from fastgd.kernels.model.losses.kinks import BarrierLoss, MoreauEnvelopeLoss, compute_kink_terms
from fastgd.runtime.jit import packable
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real


@packable
@dataclass(frozen=True)
class Squared(Loss):
    """(z - y)^2 / 2"""

    option_name = "squared"
    link = "identity"
    target_domain = "real"
    shape = "quadratic"
    convex = True
    can_separate = False
    likelihood = Likelihood(has_dispersion=True, can_overdisperse=False, uses_student_t=True)
    max_curvature = 1.0

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        residual = z - y
        return 0.5 * residual * residual, residual, 1.0

    def compute_lower_bound(self, y: Array) -> float:
        return 0.0

    def compute_variance(self, mean: Array) -> Array:
        return np.ones_like(mean)

    def compute_information(self, scores: Array) -> Array:
        return np.ones_like(scores)

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        return np.full(y.size, -0.5 * np.log(math.tau * dispersion))

    def get_likelihood_dispersion(self, mean_loss: float, estimate: float) -> float:
        return 2 * mean_loss  # The maximum-likelihood estimate.


@packable
@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, whose optimum leaves a fraction `q` of the targets below the prediction.

    It is q r for a residual r = y - z >= 0, and (q - 1) r otherwise.

    Parameters
    ----------
    q : float, default=0.5
        The quantile, strictly between 0 and 1. The default gives median regression.

    Attributes
    ----------
    q : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> X, y = [[0]] * 3 + [[1]] * 3, [1, 2, 3, 10, 20, 30]
    >>> fastgd.fit(X, y, loss=fastgd.Quantile(q=0.9)).predict([[0], [1]]).round(1)
    array([ 3., 30.])
    """

    q: float = 0.5
    option_name = "quantile"
    link = "identity"
    target_domain = "real"
    shape = "piecewise_linear"
    convex = True
    can_separate = False
    likelihood = None

    def __post_init__(self) -> None:
        checks.check_real("Quantile's q", self.q, 0.0, 1.0, brackets="()")

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        return compute_kink_terms(z - y, -self.q, 1.0 - self.q, 0.0)

    def solve_implicit(
        self, z: float, y: float, previous_derivative: float, step_size: float
    ) -> float:
        return compute_kink_terms(
            z + step_size * previous_derivative - y, -self.q, 1.0 - self.q, step_size
        )[1]

    def smooth_kinks(self, width: float) -> Loss:
        return BarrierLoss(-self.q, 1.0 - self.q, width, False, -math.inf)

    def estimate_at_residual(self, residual: float) -> float:
        return residual

    def compute_lower_bound(self, y: Array) -> float:
        return 0.0

    def get_kink(self) -> Kink:
        return Kink(quantile=self.q, half_width=0.0)


@packable
@dataclass(frozen=True)
class Huber(Loss):
    """The Huber loss, which limits the influence of outlying targets.

    It is r^2 / 2 for a residual r with |r| <= delta, and delta (|r| - delta / 2) beyond.

    Parameters
    ----------
    delta : float, default=1.0
        The positive residual at which the loss becomes linear. It is in the units of y for a
        linear model, and in units of `sigma` for a curve.

    Attributes
    ----------
    delta : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 50, 3, 4]
    >>> fastgd.fit(X, y, loss=fastgd.Huber(delta=0.4)).predict([[2]]).round(2)
    array([2.1])
    """

    delta: float = 1.0
    option_name = "huber"
    link = "identity"
    target_domain = "real"
    shape = "piecewise_quadratic"
    convex = True
    can_separate = False
    likelihood = None

    def __post_init__(self) -> None:
        checks.check_positive("Huber's delta", self.delta)

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        return compute_kink_terms(z - y, -self.delta, self.delta, 1.0)

    def smooth_kinks(self, width: float) -> Loss:
        return (
            MoreauEnvelopeLoss(-self.delta, self.delta, width / self.delta)
            if width > self.delta
            else self
        )

    def estimate_at_residual(self, residual: float) -> float:
        return residual * min(residual, self.delta)

    def compute_lower_bound(self, y: Array) -> float:
        return 0.0

    def get_kink(self) -> Kink:
        return Kink(quantile=0.5, half_width=self.delta)
