"""Losses of models that predict exp(z)."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import special

from fastgd import budget, checks, costs
from fastgd.kernels.model.losses.base import Likelihood, Loss, LossTerms
from fastgd.runtime.elementary import exp
from fastgd.runtime.jit import packable
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, where

_BESSEL_BATCH_SIZE = 1024  # One value of Wright's function can take 0.1 ms.


@packable
@dataclass(frozen=True)
class Poisson(Loss):
    """exp(z) - y z"""

    option_name = "poisson"
    link = "log"
    target_domain = "nonnegative"
    shape = "smooth"
    convex = True
    can_separate = True
    likelihood = Likelihood(has_dispersion=False, can_overdisperse=True, uses_student_t=False)
    power = 1.0

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        mean = exp(z)
        return mean - y * z, mean - y, mean

    def compute_lower_bound(self, y: Array) -> Array:
        return y - y * np.log(np.where(y > 0, y, 1.0))

    def compute_variance(self, mean: Array) -> Array:
        return mean

    def compute_information(self, scores: Array) -> Array:
        return np.exp(scores)

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        return -special.gammaln(y + 1)


@packable
@dataclass(frozen=True)
class Gamma(Loss):
    """z + y exp(-z)"""

    option_name = "gamma"
    link = "log"
    target_domain = "positive"
    shape = "smooth"
    convex = True
    can_separate = False
    likelihood = Likelihood(has_dispersion=True, can_overdisperse=False, uses_student_t=False)
    power = 2.0

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        ratio = y * exp(-z)
        return z + ratio, 1.0 - ratio, ratio

    def compute_lower_bound(self, y: Array) -> Array:
        return np.log(y) + 1.0

    def compute_variance(self, mean: Array) -> Array:
        return mean**2

    def compute_information(self, scores: Array) -> Array:
        return np.ones_like(scores)

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        shape = 1 / np.float64(dispersion)
        return shape * np.log(shape) - special.gammaln(shape) + (shape - 1) * np.log(y)


@packable
@dataclass(frozen=True)
class Tweedie(Loss):
    """The Tweedie loss with a log link, for targets that are positive or exactly zero.

    It is exp((2 - p) z) / (2 - p) + y exp((1 - p) z) / (p - 1) for the power p, and the model
    predicts exp(z).

    Parameters
    ----------
    power : float, default=1.5
        The variance is proportional to mean ** power. It lies in [1, 2], where the loss is convex.
        Power 1 gives the Poisson loss, and power 2 the gamma loss.

    Attributes
    ----------
    power : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> X, y = [[0], [0], [1], [1]], [0, 4, 5, 7]
    >>> fastgd.fit(X, y, loss=fastgd.Tweedie(power=1.5)).predict([[0], [1]]).round(2)
    array([2., 6.])
    """

    power: float = 1.5
    option_name = "tweedie"
    link = "log"
    target_domain = "nonnegative"
    shape = "smooth"
    convex = True
    can_separate = True
    likelihood = Likelihood(has_dispersion=True, can_overdisperse=False, uses_student_t=False)

    def __post_init__(self) -> None:
        checks.check_real("Tweedie's power", self.power, 1.0, 2.0, brackets="[]")

    def get_canonical_form(self) -> Loss:
        return Poisson() if self.power == 1 else Gamma() if self.power == 2 else self

    def compute_terms(self, z: Real, y: Real) -> LossTerms:
        growth_rate, decay_rate = 2.0 - self.power, self.power - 1.0
        growth_term = exp(growth_rate * z)
        decay_term = where(y > 0.0, y * exp(-decay_rate * z), 0.0)  # The `where` avoids 0 * inf.
        value = growth_term * (1.0 / growth_rate) + decay_term * (1.0 / decay_rate)
        return value, growth_term - decay_term, growth_rate * growth_term + decay_rate * decay_term

    def compute_lower_bound(self, y: Array) -> Array:
        return y ** (2.0 - self.power) / ((2.0 - self.power) * (self.power - 1.0))

    def compute_variance(self, mean: Array) -> Array:
        return mean**self.power

    def compute_information(self, scores: Array) -> Array:
        return np.exp((2 - self.power) * scores)

    def compute_log_normalizer(self, y: Array, weights: Array, dispersion: float) -> Array:
        power = self.power
        positive, inverse = np.unique(y[y > 0], return_inverse=True)
        exponent = (2 - power) / (power - 1)
        values = (positive / ((power - 1) * dispersion)) ** exponent / ((2 - power) * dispersion)
        for start in range(0, values.size, _BESSEL_BATCH_SIZE):
            budget.charge_work(costs.CALL_WORK)
            batch = values[start : start + _BESSEL_BATCH_SIZE]
            batch[:] = special.log_wright_bessel(exponent, 0, batch)
        normalizers = np.zeros(y.size)
        normalizers[y > 0] = (values - np.log(positive))[inverse]
        return normalizers
