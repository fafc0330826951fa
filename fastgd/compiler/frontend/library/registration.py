"""Registering a traced function, and refusing the arguments that it does not support."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.frontend.tracer import TRACED_FUNCTIONS, as_tracers, find_tape

type Operand = Any  # A tracer or a plain array. NumPy's functions accept either.


class UnsupportedArgumentError(Exception):
    """Raised by a registered function. `call_checked` converts it to a trace error."""


def check_argument(name: str, value: object, *, is_supported: object) -> None:
    if not is_supported:
        raise UnsupportedArgumentError(f"{name}={value!r:.40}")


def call_checked(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. An unknown or unsupported argument raises a trace error that names it."""
    try:
        return function(*args, **kwargs)
    except UnsupportedArgumentError as error:
        reason = f"it calls {name} with {error}, which is not traced"
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # Raised in the function's body.
            raise
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as mismatch:
            reason = f"it calls {name} in a way that is not traced ({mismatch})"
        else:
            raise
    tape = find_tape([args, [*kwargs.values()]])
    raise tape.make_trace_error(reason) if tape else TraceError(reason)


def register[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    """Return a decorator that makes a function the traced form of each of `names`."""

    def decorate(function: F) -> F:
        TRACED_FUNCTIONS.update({name: partial(call_checked, name, function) for name in names})
        return function

    return decorate


def register_all(package: str, **functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        register(f"{package}.{name}")(function)


def as_operand(value: Any) -> Operand:
    """Return a tracer if `value` holds one; else an array, so that NumPy computes with it once."""
    return as_tracers(value)[0] if find_tape([value]) else np.asarray(value)


def as_float_operand(value: Any) -> Operand:
    operand = as_operand(value)
    return operand if operand.dtype.kind in "fc" else operand.astype(float)
