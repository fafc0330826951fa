"""Immutable settings for batch, mini-batch and stochastic gradient descent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from fastgd import checks
from fastgd.kernels.model.rules import Rule, as_rule
from fastgd.optimize.rate_function import RateFunction, RateTable, get_function_name
from fastgd.optimize.schedules import Schedule
from fastgd.runtime.memory import Array

LearningRate = float | Schedule | RateFunction | Literal["auto"]
Reduction = Literal["mean", "sum"]
Average = bool | Literal["auto"]


def _reject_adamw(name: str, value: object) -> None:
    if isinstance(value, str) and value.lower() == "adamw":
        raise ValueError(
            f"{name}={value!r} does not exist; for AdamW, pass weight_decay= to train, with "
            "method='auto' or MiniBatch(rule='adam')"
        )


class DescentMethod:
    """Base class of `Batch`, `MiniBatch` and `SGD`."""

    name: ClassVar[str]
    learning_rate: LearningRate
    rule: str | Rule

    def __post_init__(self) -> None:
        if isinstance(self.learning_rate, str):
            checks.check_choice(
                "learning_rate", self.learning_rate, ["auto"], alternatives="a number or a schedule"
            )
        elif isinstance(self.learning_rate, type) or not callable(self.learning_rate):
            checks.check_positive("learning_rate", self.learning_rate)
        _reject_adamw("rule", self.rule)
        as_rule(self.rule)
        options = vars(self)
        checks.check_choice("reduction", options.get("reduction", "mean"), ["mean", "sum"])
        checks.check_integer("batch_size", options.get("batch_size", 1), 1)
        checks.check_bool("shuffle", options.get("shuffle", True))
        if not checks.is_auto(options.get("average", "auto")):
            checks.check_bool("average", options["average"])

    def is_equivalent(self, other: DescentMethod) -> bool:
        """Return whether the settings are equal, treating a rule's name and object alike.

        All learning rate functions count as equal, because functions cannot be compared or saved.
        """
        settings, other_settings = (
            vars(method)
            | {"rule": as_rule(method.rule)}
            | ({} if method.rate_function is None else {"learning_rate": RateFunction})
            for method in (self, other)
        )
        return self.name == other.name and settings == other_settings

    @property
    def label(self) -> str:
        """The update rule and learning rate, as text for a plot legend."""
        rule, rate = as_rule(self.rule).option_name, self.learning_rate
        rate_text = (
            get_function_name(rate)
            if callable(rate)
            else rate
            if isinstance(rate, str)
            else f"{float(rate):g}"
        )
        return f"{'' if rule == 'plain' else f'{rule}, '}rate {rate_text}"

    @property
    def has_auto_rate(self) -> bool:
        return isinstance(self.learning_rate, str)

    @property
    def rate_function(self) -> RateFunction | None:
        """`learning_rate`, if it is a function of the update number."""
        rate = self.learning_rate
        return rate if callable(rate) and not isinstance(rate, Schedule) else None

    def make_rate_table(self) -> RateTable | None:
        """Return the evaluator of `rate_function`, if there is one."""
        function = self.rate_function
        return None if function is None else RateTable(function, self.get_batch_size(2**62))

    @property
    def uses_averaging(self) -> bool:
        average = vars(self).get("average", "auto")
        return self.has_auto_rate if isinstance(average, str) else bool(average)

    @property
    def shuffles(self) -> bool:
        return bool(vars(self).get("shuffle", False))

    def get_batch_size(self, row_count: int) -> int:
        return min(
            int(vars(self).get("batch_size", 1 if self.name == "sgd" else row_count)), row_count
        )

    def compute_rates(self, first_epoch: int, last_epoch: int) -> Array:
        """Return the learning rate of each epoch in the range, or a single constant rate.

        For a function of the update number, each epoch counts as one update.
        """
        rate = self.learning_rate
        if isinstance(rate, Schedule):
            return np.asarray(rate(np.arange(first_epoch, max(last_epoch, first_epoch + 1))), float)
        if callable(rate):
            return RateTable(rate, 1).compute_rates(first_epoch, max(last_epoch - first_epoch, 1))
        return np.array([0.0 if isinstance(rate, str) else rate], float)

    @property
    def uses_sum_reduction(self) -> bool:
        return vars(self).get("reduction") == "sum"


@dataclass(frozen=True)
class Batch(DescentMethod):
    """Batch gradient descent: one update per epoch, from the gradient over all rows.

    Parameters
    ----------
    learning_rate : float, schedule, callable or "auto", default="auto"
        A number gives the textbook iterates, and a schedule varies it by epoch. Any other
        callable, such as an optax schedule, maps the update number (from 0) to its rate.
        "auto" adapts it, and never lets the objective increase.
    rule : str or update rule, default="plain"
        The update rule, such as "momentum", "adam" or `Adam(beta1=0.8)`.
    reduction : {"mean", "sum"}, default="mean"
        Whether the gradients of the rows are averaged or added.

    Examples
    --------
    >>> import fastgd
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> model = fastgd.fit(X, y, method=fastgd.Batch(learning_rate=0.1))
    >>> model.coef.round(2)
    array([2.])
    """

    name = "batch"
    learning_rate: LearningRate = "auto"
    rule: str | Rule = "plain"
    reduction: Reduction = "mean"


@dataclass(frozen=True)
class MiniBatch(DescentMethod):
    """Mini-batch gradient descent: one update per `batch_size` rows.

    Parameters
    ----------
    batch_size : int, default=32
        Rows per update. The last batch of an epoch may be shorter.
    learning_rate : float, schedule, callable or "auto", default="auto"
        A number gives the textbook iterates, and a schedule varies it by epoch. Any other
        callable, such as an optax schedule, maps the update number (from 0) to its rate.
        "auto" adapts it, and rolls back the epochs that diverge.
    rule : str or update rule, default="plain"
        The update rule, such as "momentum", "adam" or `Adam(beta1=0.8)`.
    reduction : {"mean", "sum"}, default="mean"
        Whether the gradients of the rows are averaged or added.
    shuffle : bool, default=True
        Whether each epoch visits the rows in a new random order.
    average : bool or "auto", default="auto"
        Whether the result is the mean of the iterates; with "auto", under the automatic rate.

    Examples
    --------
    >>> import fastgd
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> model = fastgd.fit(X, y, method=fastgd.MiniBatch(2, 0.1, "momentum"))
    >>> model.coef.round(2)
    array([2.])
    """

    name = "minibatch"
    batch_size: int = 32
    learning_rate: LearningRate = "auto"
    rule: str | Rule = "plain"
    reduction: Reduction = "mean"
    shuffle: bool = True
    average: Average = "auto"


@dataclass(frozen=True)
class SGD(DescentMethod):
    """Stochastic gradient descent: one update per row.

    Parameters
    ----------
    learning_rate : float, schedule, callable or "auto", default="auto"
        A number gives the textbook iterates, and a schedule varies it by epoch. Any other
        callable, such as an optax schedule, maps the update number (from 0) to its rate.
        "auto" adapts it, and rolls back the epochs that diverge.
    rule : str or update rule, default="plain"
        The update rule, such as "momentum", "adam" or `Adam(beta1=0.8)`.
    shuffle : bool, default=True
        Whether each epoch visits the rows in a new random order.
    average : bool or "auto", default="auto"
        Whether the result is the mean of the iterates; with "auto", under the automatic rate.

    Examples
    --------
    >>> import fastgd
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> model = fastgd.fit(X, y, method=fastgd.SGD(learning_rate=0.05))
    >>> model.coef.round(2)
    array([2.])
    """

    name = "sgd"
    learning_rate: LearningRate = "auto"
    rule: str | Rule = "plain"
    shuffle: bool = True
    average: Average = "auto"


DESCENT_METHODS: dict[str, type[DescentMethod]] = {
    kind.name: kind for kind in (Batch, MiniBatch, SGD)
}
_DEFAULT_METHODS = {name: kind() for name, kind in DESCENT_METHODS.items()}


def as_method(
    method: object, solver_names: Sequence[str], *, allow_stochastic: bool = True
) -> DescentMethod | str:
    """Return a `DescentMethod`, "auto", or one of `solver_names`.

    Unless `allow_stochastic`, the only descent method accepted is `Batch`.
    """
    if isinstance(method, DescentMethod) and (allow_stochastic or isinstance(method, Batch)):
        return method
    _reject_adamw("method", method)
    names = ["auto", *solver_names, *(DESCENT_METHODS if allow_stochastic else ["batch"])]
    name = checks.check_choice(
        "method", method, names, alternatives="an object such as Batch(learning_rate=0.01)"
    )
    return _DEFAULT_METHODS.get(name, name)
