"""The estimators' parameters, checked."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastgd import checks
from fastgd.kernels.model.rules import Adam, Momentum, Nesterov, Rule
from fastgd.sklearn.mlp.network import ACTIVATIONS


def _check_hidden_sizes(value: Any) -> list[int]:
    sizes = value if np.iterable(value) else [value]
    return [checks.check_integer("hidden_layer_sizes", size, 1) for size in sizes]


def _make_rule(solver: str, estimator: Any) -> Rule:
    momentum, beta_1, beta_2 = (
        checks.check_real(name, getattr(estimator, name), 0.0, 1.0)
        for name in ("momentum", "beta_1", "beta_2")
    )
    epsilon = checks.check_positive("epsilon", estimator.epsilon)
    uses_nesterov = checks.check_bool("nesterovs_momentum", estimator.nesterovs_momentum)
    if solver == "sgd":
        return Nesterov(momentum) if uses_nesterov else Momentum(momentum)
    return Adam(beta_1, beta_2, epsilon)


@dataclass(frozen=True)
class MLPSettings:
    """The fields are named as the parameters are. None stands for "auto"."""

    hidden_layer_sizes: list[int]
    activation: str
    solver: str
    rule: Rule
    alpha: float
    dropout: float
    batch_size: int | None
    learning_rate: str
    learning_rate_init: float | None
    power_t: float
    max_iter: int
    max_fun: int
    shuffle: bool
    tol: float
    verbose: bool
    warm_start: bool
    early_stopping: bool | None
    validation_fraction: float
    n_iter_no_change: float | None

    @classmethod
    def from_estimator(cls, estimator: Any) -> Self:
        def check_parameter(check: Any, name: str, *args: Any) -> Any:
            return check(name, getattr(estimator, name), *args)

        def check_unless_auto(check: Any, name: str, *args: Any) -> Any:
            is_auto = checks.is_auto(getattr(estimator, name))
            return None if is_auto else check_parameter(check, name, *args)

        solver = check_parameter(checks.check_choice, "solver", ("adam", "sgd", "lbfgs"))
        dropout = check_parameter(checks.check_real, "dropout", 0.0, 1.0)
        if dropout and solver == "lbfgs":
            raise ValueError(f"dropout={dropout} needs solver 'adam' or 'sgd', not 'lbfgs'")
        schedules = "constant", "invscaling", "adaptive"
        schedule = checks.check_choice(
            "learning_rate",
            estimator.learning_rate,
            schedules,
            alternatives="pass a number as learning_rate_init",
        )
        is_verbose = estimator.verbose
        if not isinstance(is_verbose, bool | np.bool_):
            is_verbose = check_parameter(checks.check_integer, "verbose", 0)
        return cls(
            hidden_layer_sizes=_check_hidden_sizes(estimator.hidden_layer_sizes),
            activation=check_parameter(checks.check_choice, "activation", ACTIVATIONS),
            solver=solver,
            rule=_make_rule(solver, estimator),
            alpha=check_parameter(checks.check_real, "alpha", 0.0),
            dropout=dropout,
            batch_size=check_unless_auto(checks.check_integer, "batch_size", 1),
            learning_rate=schedule if solver == "sgd" else "constant",
            learning_rate_init=check_unless_auto(checks.check_positive, "learning_rate_init"),
            power_t=check_parameter(checks.check_real, "power_t", 0.0),
            max_iter=check_parameter(checks.check_integer, "max_iter", 1),
            max_fun=check_parameter(checks.check_integer, "max_fun", 1),
            shuffle=check_parameter(checks.check_bool, "shuffle"),
            tol=check_parameter(checks.check_real, "tol", 0.0),
            verbose=bool(is_verbose),
            warm_start=check_parameter(checks.check_bool, "warm_start"),
            early_stopping=check_unless_auto(checks.check_bool, "early_stopping"),
            validation_fraction=check_parameter(checks.check_real, "validation_fraction", 0.0, 1.0),
            n_iter_no_change=(
                math.inf
                if estimator.n_iter_no_change == math.inf
                else check_unless_auto(checks.check_integer, "n_iter_no_change", 1)
            ),
        )
