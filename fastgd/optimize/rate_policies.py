"""The automatic learning rates of stochastic descent, as policies for `StochasticDriver`.

Batch descent needs none of them, because it has the exact objective at every step. Online learning
can use none, because it reads each row once.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from fastgd.kernels.model.rules import Rule
from fastgd.optimize.plateau import PlateauDetector

# A plateau is an interval that adds at most this fraction to the decrease at the current rate. At a
# kink, the bias of a constant rate is of first order, so the rate must be reduced sooner.
_PLATEAU_FRACTION, _KINKED_PLATEAU_FRACTION = 0.03, 0.3
_RATE_GROWTH = 1.1  # Applied at each check that finds no plateau.
# The maximum rate growth for rules whose steps decay by themselves, such as AdaGrad.
_ACCUMULATING_HEADROOM = 16
# Roll back if the objective exceeds the best by this fraction of the initial excess loss.
_ROLLBACK_FRACTION = 0.5


class CheckAction(Enum):
    """What the driver does with the iterate that a policy has reviewed."""

    SAVE_BEST = auto()
    CONTINUE = auto()
    ROLL_BACK = auto()


class RatePolicy(Protocol):
    """Sets the check epochs and the rate. The driver makes shallow copies of it."""

    @property
    def rate(self) -> float: ...

    def get_next_check_epoch(self, epoch: int) -> int:
        """Return the epoch of the next check, for a run that has completed `epoch` epochs."""

    def review_objective(self, epoch: int, value: float) -> CheckAction:
        """Adapt the rate to the exact objective `value`, which may be infinite or NaN."""


def get_next_check_epoch(epoch: int, first_check: int) -> int:
    """Return the first check after `epoch`. Checks start at `first_check` and grow by about 25%."""
    check_epoch = first_check
    while check_epoch <= epoch:
        check_epoch += max(first_check, check_epoch // 4)
    return check_epoch


@dataclass
class _LipschitzRate:
    """A rate that starts from a known Lipschitz constant of the gradient."""

    rule: Rule
    rate: float = 0.0
    max_rate: float = 0.0
    eps: float = 0.0  # For a rule that normalises the gradient.
    gradient_size: float = 0.0
    best_value: float = 0.0

    def initialize_rate(
        self, lipschitz: float, gradient_scale: float, batch_count: float, headroom: float
    ) -> float:
        """Set the rate from a batch's `lipschitz` constant and `gradient_scale`.

        Return the factor from a row's squared norm to the Lipschitz constant that clips its step.
        """
        rule, gain = self.rule, 1.0
        if rule.normalizes:  # The rule divides by the gradient's scale, so multiply the rate by it.
            self.gradient_size, self.eps = gradient_scale, vars(rule)["eps"] * gradient_scale
            gain = gradient_scale * (math.sqrt(batch_count) if rule.accumulates else 0.25)
        self.rate = 0.5 * gain / (lipschitz * rule.amplification)
        self.max_rate = self.rate * (_ACCUMULATING_HEADROOM if rule.accumulates else headroom)
        # Steps that decay by themselves need no clipping, and would be biased by it.
        return 0.0 if rule.accumulates else 1 / gradient_scale if rule.normalizes else 1.0


@dataclass
class LinearModelPolicy(_LipschitzRate):
    """Reduce on plateau, and grow slowly otherwise. Checks are geometrically spaced."""

    first_check_epoch: int = 1
    is_kinked: bool = False
    null_value: float = math.nan  # The objective of the constant model.
    lower_bound: float = 0.0  # Of the objective.
    last_value: float = 0.0
    value_at_reduction: float = 0.0

    def set_initial_value(self, value: float) -> None:
        self.best_value = self.last_value = self.value_at_reduction = value

    def get_next_check_epoch(self, epoch: int) -> int:
        return get_next_check_epoch(epoch, self.first_check_epoch)

    def reduce_rate(self, factor: float) -> None:
        if self.rule.normalizes and not self.rule.accumulates:
            # Normalising by recent gradients biases the steps at any rate. A larger eps both
            # shortens the steps and removes that bias.
            self.eps = max(self.eps * factor, self.gradient_size * (factor - 1))
        else:
            self.rate /= factor

    def review_objective(self, epoch: int, value: float) -> CheckAction:
        excess_loss = max(self.null_value, self.best_value) - self.lower_bound
        if not value - self.best_value <= _ROLLBACK_FRACTION * excess_loss:
            self.reduce_rate(4.0)
            return CheckAction.ROLL_BACK
        fraction = _KINKED_PLATEAU_FRACTION if self.is_kinked else _PLATEAU_FRACTION
        if self.last_value - value <= fraction * max(self.value_at_reduction - value, 0.0):
            self.value_at_reduction = value
            self.reduce_rate(2.0)
        else:
            self.rate = min(_RATE_GROWTH * self.rate, self.max_rate)
        action = CheckAction.SAVE_BEST if value < self.best_value else CheckAction.CONTINUE
        self.last_value, self.best_value = value, min(value, self.best_value)
        return action

    def get_tuned_rule(self) -> Rule:
        return self.rule.with_eps(self.eps) if self.rule.normalizes and self.eps else self.rule


@dataclass
class CurvePolicy(_LipschitzRate):
    """Accept or reject each round of epochs, and adapt the preconditioner's `damping` too."""

    epochs_per_round: int = 1
    damping: float = 0.0

    def get_next_check_epoch(self, epoch: int) -> int:
        return (epoch // self.epochs_per_round + 1) * self.epochs_per_round

    def review_objective(self, epoch: int, value: float) -> CheckAction:
        if value <= self.best_value:
            self.best_value, self.damping = value, max(self.damping / 5, 1e-14)
            self.rate = min(1.5 * self.rate, self.max_rate)
            return CheckAction.SAVE_BEST
        # A larger increase means that the linearisation was wrong.
        is_noise = value < 1.3 * self.best_value
        self.damping = min(self.damping * (1 if is_noise else 5), 1e6)
        self.rate /= 1.5 if is_noise else 1.2
        return CheckAction.ROLL_BACK


@dataclass
class UserModelPolicy:
    """Reduce on plateau, for a loss of unknown curvature. Trials find the initial rate."""

    plateau: PlateauDetector
    check_interval: int
    tol: float  # The relative decrease required per `check_interval` epochs.

    @property
    def rate(self) -> float:
        return self.plateau.rate

    def get_next_check_epoch(self, epoch: int) -> int:
        return self.plateau.get_next_check_epoch(self.check_interval)

    def review_objective(self, epoch: int, value: float) -> CheckAction:
        previous = self.plateau
        self.plateau = previous.record_check(epoch, value, self.check_interval, self.tol)
        if previous.needs_rollback(value):
            return CheckAction.ROLL_BACK
        return CheckAction.SAVE_BEST if value < previous.best_value else CheckAction.CONTINUE
