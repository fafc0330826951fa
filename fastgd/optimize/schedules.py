"""Learning rate schedules, as functions of the zero-based epoch."""

from dataclasses import dataclass

import numpy as np

from fastgd import checks
from fastgd.runtime.jit import collect_named_classes
from fastgd.runtime.memory import Array


@dataclass(frozen=True)
class Schedule:
    """Base class of schedules: maps an array of epochs to learning rates."""

    rate: float

    def __post_init__(self) -> None:
        checks.check_positive(f"{type(self).__name__}'s rate", self.rate)
        self._check_parameters()

    def _check_parameters(self) -> None:
        pass

    def __call__(self, epoch: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class InversePower(Schedule):
    """The schedule ``rate / (1 + epoch) ** power``.

    Parameters
    ----------
    rate : float
        The learning rate of epoch 0.
    power : float, default=0.5
        The exponent, at least 0.

    Examples
    --------
    >>> import fastgd
    >>> import numpy as np
    >>> fastgd.InversePower(0.6, power=1)(np.arange(4)).round(3).tolist()
    [0.6, 0.3, 0.2, 0.15]
    """

    power: float = 0.5
    option_name = "inverse_power"

    def _check_parameters(self) -> None:
        checks.check_real("InversePower's power", self.power, 0.0)

    def __call__(self, epoch: Array) -> Array:
        return self.rate * (1.0 + epoch) ** -self.power


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """The schedule ``rate * factor ** epoch``.

    Parameters
    ----------
    rate : float
        The learning rate of epoch 0.
    factor : float, default=0.95
        The decay per epoch, in (0, 1].

    Examples
    --------
    >>> import fastgd
    >>> import numpy as np
    >>> fastgd.ExponentialDecay(0.8, factor=0.5)(np.arange(4)).round(3).tolist()
    [0.8, 0.4, 0.2, 0.1]
    """

    factor: float = 0.95
    option_name = "exponential_decay"

    def _check_parameters(self) -> None:
        checks.check_real("ExponentialDecay's factor", self.factor, 0.0, 1.0, brackets="(]")

    def __call__(self, epoch: Array) -> Array:
        return self.rate * float(self.factor) ** epoch


@dataclass(frozen=True)
class StepDecay(Schedule):
    """The schedule ``rate * factor ** (epoch // every)``.

    Parameters
    ----------
    rate : float
        The learning rate of epoch 0.
    every : int, default=10
        Epochs between two reductions.
    factor : float, default=0.5
        The decay per reduction, in (0, 1].

    Examples
    --------
    >>> import fastgd
    >>> import numpy as np
    >>> fastgd.StepDecay(0.8, every=2)(np.arange(4)).round(3).tolist()
    [0.8, 0.8, 0.4, 0.4]
    """

    every: int = 10
    factor: float = 0.5
    option_name = "step_decay"

    def _check_parameters(self) -> None:
        checks.check_integer("StepDecay's every", self.every, 1)
        checks.check_real("StepDecay's factor", self.factor, 0.0, 1.0, brackets="(]")

    def __call__(self, epoch: Array) -> Array:
        return self.rate * float(self.factor) ** (epoch // self.every)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Half a cosine from `rate` down to `final` over `epochs`, and `final` from then on.

    Parameters
    ----------
    rate : float
        The learning rate of epoch 0.
    epochs : int, default=100
        The epoch at which the rate reaches `final`.
    final : float, default=0.0
        The final rate, at most `rate`.

    Examples
    --------
    >>> import fastgd
    >>> import numpy as np
    >>> fastgd.CosineDecay(0.8, epochs=2, final=0.2)(np.arange(4)).round(3).tolist()
    [0.8, 0.5, 0.2, 0.2]
    """

    epochs: int = 100
    final: float = 0.0
    option_name = "cosine_decay"

    def _check_parameters(self) -> None:
        checks.check_integer("CosineDecay's epochs", self.epochs, 1)
        checks.check_real("CosineDecay's final", self.final, 0.0, self.rate, brackets="[]")

    def __call__(self, epoch: Array) -> Array:
        remaining_fraction: Array = 0.5 + 0.5 * np.cos(np.pi * np.minimum(epoch / self.epochs, 1.0))
        return self.final + (self.rate - self.final) * remaining_fraction


SCHEDULES = collect_named_classes(globals())
