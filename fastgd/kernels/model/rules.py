"""Update rules. Each moves a coordinate by rate * direction * step scale.

`compute_direction` updates the running moments m and v with the gradient g. `compute_step_scale`
returns the factor on the learning rate under a constant gradient, which is also the factor on the
proximal step of an L1 penalty.
"""

import numbers
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from fastgd import checks
from fastgd.runtime.elementary import exp, log
from fastgd.runtime.jit import Setting, collect_named_classes, inlined, packable
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, SimdIndex, sqrt, where

# Contains every typical learning rate, and no typical beta or eps.
_LEARNING_RATE_RANGE = 1e-6, 0.1


class Rule(Setting):
    # A rule that divides by the gradient's magnitude has an `eps`, and its learning rate is in the
    # units of the weights.
    normalizes: ClassVar[bool] = False
    # It accumulates squared gradients, so its steps decay without a schedule.
    accumulates: ClassVar[bool] = False
    # It stores the first moment m. Only a rule that `normalizes` stores v.
    uses_momentum: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Reject a learning rate, which other libraries take as the first argument."""
        first_argument = float(args[0]) if args and isinstance(args[0], numbers.Real) else 0.0
        is_positional_rate = _LEARNING_RATE_RANGE[0] < first_argument <= _LEARNING_RATE_RANGE[1]
        if is_positional_rate or kwargs.keys() & {"learning_rate", "lr"}:
            rate = (
                first_argument
                if is_positional_rate
                else kwargs.get("learning_rate", kwargs.get("lr"))
            )
            name, settings = cls.__name__, fields(cls)  # type: ignore[arg-type]
            message = f"{name} takes no learning rate; write "
            message += f"MiniBatch(learning_rate={rate}, rule={name}())"
            if is_positional_rate and settings:
                message += f", or {name}({settings[0].name}={rate}) if that is what you mean"
            raise TypeError(message)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            label = f"{type(self).__name__}'s {name}"
            if name == "eps":
                checks.check_positive(label, value)
            else:
                checks.check_real(label, value, 0.0, 1.0)

    @property
    def amplification(self) -> float:
        """The factor on a constant gradient; 1 for a rule that normalises."""
        return 1.0 if self.normalizes else self.compute_step_scale(np.empty(0), 0, 1.0)

    def with_eps(self: Any, eps: float) -> Rule:
        """Return a copy with this `eps`, capped because scaling it to gradients may overflow."""
        return replace(self, eps=min(float(eps), 1e300))

    def compute_direction(
        self, g: Real, m: Array, v: Array, index: SimdIndex, update_number: float
    ) -> Real:
        """Update the moments with `g` and return the step direction.

        `update_number` starts at 1.
        """
        return g

    def compute_step_scale(self, v: Array, index: SimdIndex, update_number: float) -> Real:
        return 1.0


@inlined
def _compute_inverse_rms(mean_square: Real, eps: float) -> Real:
    """Return 1 / (sqrt(mean_square) + eps), or 0 before the first nonzero gradient.

    The zero prevents a proximal step of size rate / eps.
    """
    return where(mean_square > 0.0, 1.0 / (sqrt(mean_square) + eps), 0.0)


@inlined
def _compute_bias_correction(beta: float, update_number: float) -> float:
    """Return 1 - beta^update_number, the bias correction of an exponential moving average."""
    return 1.0 - exp(update_number * log(beta))


@packable
@dataclass(frozen=True)
class Plain(Rule):
    """The plain gradient descent update: theta -= rate g, for the gradient g.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(learning_rate=0.1, rule=fastgd.Plain())
    >>> fastgd.fit([[0], [1], [2]], [1, 3, 5], method=method).coef.round(2)
    array([2.])
    """

    option_name = "plain"


@packable
@dataclass(frozen=True)
class Momentum(Rule):
    """The heavy-ball update rule (Polyak, 1964).

    For the gradient g: m = beta m + g, then theta -= rate m.

    Parameters
    ----------
    beta : float, default=0.9
        The decay factor of the velocity m, in [0, 1).

    Attributes
    ----------
    beta : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(learning_rate=0.1, rule=fastgd.Momentum(beta=0.5))
    >>> fastgd.fit([[0], [1], [2]], [1, 3, 5], method=method).coef.round(2)
    array([2.])
    """

    beta: float = 0.9
    option_name = "momentum"
    uses_momentum = True

    def compute_direction(
        self, g: Real, m: Array, v: Array, index: SimdIndex, update_number: float
    ) -> Real:
        m[index] = velocity = self.beta * m[index] + g
        return (1.0 - self.beta) * velocity

    def compute_step_scale(self, v: Array, index: SimdIndex, update_number: float) -> Real:
        return 1.0 / (1.0 - self.beta)


@packable
@dataclass(frozen=True)
class Nesterov(Momentum):
    """Nesterov's momentum, in the form of Sutskever et al. (2013).

    For the gradient g: m = beta m + g, then theta -= rate (g + beta m).

    Parameters
    ----------
    beta : float, default=0.9
        The decay factor of the velocity m, in [0, 1).

    Attributes
    ----------
    beta : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(learning_rate=0.1, rule=fastgd.Nesterov(beta=0.5))
    >>> fastgd.fit([[0], [1], [2]], [1, 3, 5], method=method).coef.round(2)
    array([2.])
    """

    option_name = "nesterov"

    def compute_direction(
        self, g: Real, m: Array, v: Array, index: SimdIndex, update_number: float
    ) -> Real:
        m[index] = velocity = self.beta * m[index] + g
        return (1.0 - self.beta) * (g + self.beta * velocity)


@packable
@dataclass(frozen=True)
class Adagrad(Rule):
    """The Adagrad update rule (Duchi et al., 2011), whose steps decay without a schedule.

    For the gradient g: v += g^2, then theta -= rate g / (sqrt(v) + eps).

    Parameters
    ----------
    eps : float, default=1e-8
        A positive term in the denominator, which prevents division by zero.

    Attributes
    ----------
    eps : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(learning_rate=1.0, rule=fastgd.Adagrad())
    >>> fastgd.fit([[0], [1], [2]], [1, 3, 5], method=method).coef.round(2)
    array([2.])
    """

    eps: float = 1e-8
    option_name = "adagrad"
    normalizes = accumulates = True

    def compute_direction(
        self, g: Real, m: Array, v: Array, index: SimdIndex, update_number: float
    ) -> Real:
        v[index] += g * g
        return g

    def compute_step_scale(self, v: Array, index: SimdIndex, update_number: float) -> Real:
        return _compute_inverse_rms(v[index], self.eps)


@packable
@dataclass(frozen=True)
class RMSprop(Rule):
    """The RMSprop update rule (Hinton, 2012).

    For the gradient g: v = beta v + (1 - beta) g^2, then theta -= rate g / (sqrt(v) + eps).

    Parameters
    ----------
    beta : float, default=0.9
        The decay factor of the mean square v, in [0, 1).
    eps : float, default=1e-8
        A positive term in the denominator, which prevents division by zero.

    Attributes
    ----------
    beta, eps : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(learning_rate=0.01, rule=fastgd.RMSprop(beta=0.99))
    >>> fastgd.fit([[0], [1], [2]], [1, 3, 5], method=method).coef.round(2)
    array([2.])
    """

    beta: float = 0.9
    eps: float = 1e-8
    option_name = "rmsprop"
    normalizes = True

    def compute_direction(
        self, g: Real, m: Array, v: Array, index: SimdIndex, update_number: float
    ) -> Real:
        v[index] = self.beta * v[index] + (1.0 - self.beta) * g * g
        return g

    def compute_step_scale(self, v: Array, index: SimdIndex, update_number: float) -> Real:
        return _compute_inverse_rms(v[index], self.eps)


@packable
@dataclass(frozen=True)
class Adam(Rule):
    """The Adam update rule (Kingma and Ba, 2015).

    For the gradient g: m = beta1 m + (1 - beta1) g and v = beta2 v + (1 - beta2) g^2. Then, in
    update t, theta -= rate (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps).

    Parameters
    ----------
    beta1 : float, default=0.9
        The decay factor of the mean m, in [0, 1).
    beta2 : float, default=0.999
        The decay factor of the mean square v, in [0, 1).
    eps : float, default=1e-8
        A positive term in the denominator, which prevents division by zero.

    Attributes
    ----------
    beta1, beta2, eps : float
        As passed.

    Examples
    --------
    >>> import fastgd
    >>> method = fastgd.Batch(learning_rate=0.1, rule=fastgd.Adam(beta1=0.8))
    >>> fastgd.fit([[0], [1], [2]], [1, 3, 5], method=method).coef.round(2)
    array([2.])
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    option_name = "adam"
    normalizes = uses_momentum = True

    def compute_direction(
        self, g: Real, m: Array, v: Array, index: SimdIndex, update_number: float
    ) -> Real:
        m[index] = mean = self.beta1 * m[index] + (1.0 - self.beta1) * g
        v[index] = self.beta2 * v[index] + (1.0 - self.beta2) * g * g
        return mean * (1.0 / _compute_bias_correction(self.beta1, update_number))

    def compute_step_scale(self, v: Array, index: SimdIndex, update_number: float) -> Real:
        return _compute_inverse_rms(
            v[index] * (1.0 / _compute_bias_correction(self.beta2, update_number)), self.eps
        )


RULES = collect_named_classes(globals())
_RULES_BY_NAME: dict[str, Rule] = {name: rule_class() for name, rule_class in RULES.items()}


def as_rule(rule: object) -> Rule:
    if isinstance(rule, Rule):
        return rule
    return _RULES_BY_NAME[
        checks.check_choice(
            "rule", rule, _RULES_BY_NAME, alternatives="an object such as Adam(beta1=0.8)"
        )
    ]
