"""Validators for single options. Each raises an error that names the option."""

import functools
import math
import numbers
from collections.abc import Callable, Collection

import numpy as np

from fastgd.notices import set_compile_notice

_SKLEARN_EQUIVALENTS = {
    "alpha": "l2=alpha / n for Ridge and LogisticRegression, l1=alpha for Lasso, l2=alpha for SGD",
    "C": "l2=1 / (C * n), for n rows",
    "max_iter": "max_epochs",
    "random_state": "seed",
    "penalty": "l2 and l1, which are the strengths",
    "l1_ratio": "l1=alpha * l1_ratio and l2=alpha * (1 - l1_ratio)",
    "solver": "method",
    "eta0": "learning_rate",
    "n_jobs": "threads",
    "positive": "bounds=(0, None)",
    "warm_start": "init=an earlier model",
    "early_stopping": "validation=0.1",
    "verbose": "progress",
}


def check_real(
    name: str, value: object, low: float, high: float = math.inf, *, brackets: str = "[)"
) -> float:
    """Return `value` as a float in the interval from `low` to `high`.

    `brackets` is interval notation: a square bracket includes that endpoint.
    """
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None
    satisfies_low = number >= low if brackets[0] == "[" else number > low
    satisfies_high = number <= high if brackets[1] == "]" else number < high
    if not (satisfies_low and satisfies_high):
        raise ValueError(
            f"{name} must be in {brackets[0]}{low:g}, {high:g}{brackets[1]}, not {value!r}"
        )
    return number


def check_positive(name: str, value: object) -> float:
    return check_real(name, value, 0.0, brackets="()")


def check_integer(name: str, value: object, low: int, high: int = 2**62) -> int:
    """Return `value` as an int in [`low`, `high`]. Integral floats such as 1e6 are accepted."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = int(value)
    if not low <= number <= high:
        limit = f"at least {low}" if number < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, not {value!r}")
    return number


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r:.60}")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def check_choice(
    name: str, value: object, choices: Collection[str], *, alternatives: str = ""
) -> str:
    """Return `value` if it is in `choices`. `alternatives` describes other accepted values."""
    if not isinstance(value, str) or value not in choices:
        choices_text = ", ".join(map(repr, choices)) + (
            f", or {alternatives}" if alternatives else ""
        )
        error_type = ValueError if isinstance(value, str) else TypeError
        raise error_type(f"{name} must be one of {choices_text}; got {value!r}")
    return value


def check_callback_and_progress(callback: object, progress: object) -> None:
    """Also apply `progress` to the compile notice, until the next call that takes `progress`."""
    if callback is not None:
        check_callable("callback", callback)
    if not is_auto(progress):
        check_bool("progress", progress)
    set_compile_notice(enabled=bool(progress))


def reject_sklearn_names(names: Collection[str], error_type: type[Exception] = TypeError) -> None:
    """Raise `error_type`, with the fastgd equivalent, if a name is a scikit-learn option."""
    for name in names:
        if name in _SKLEARN_EQUIVALENTS:
            raise error_type(f"fastgd has no option {name}; use {_SKLEARN_EQUIVALENTS[name]}")


def with_sklearn_name_check[**Parameters, Returned](
    function: Callable[Parameters, Returned],
) -> Callable[Parameters, Returned]:
    """Wrap `function` so that it applies `reject_sklearn_names` to its keyword arguments."""

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        reject_sklearn_names(kwargs)
        return function(*args, **kwargs)

    return call_function
