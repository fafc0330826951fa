"""Validation of `constraints=`, in the forms that SciPy's `minimize` takes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import optimize, sparse

from fastgd import checks
from fastgd.data.arrays import as_finite, as_floats
from fastgd.runtime.memory import Array

_MAX_MATRIX_ENTRIES = 2**26
_DICT_KEYS = "type", "fun", "jac", "args"
_DIFFERENCE_SCHEMES = "2-point", "3-point", "cs"  # SciPy's values of `jac` that give no function.


class MatrixConstraint(NamedTuple):
    """lower <= matrix @ x <= upper, on the flattened variables."""

    name: str
    lower: Any
    upper: Any
    matrix: Array


class FunctionConstraint(NamedTuple):
    """lower <= fun(x, *args) <= upper."""

    name: str
    lower: Any
    upper: Any
    fun: Callable[..., Any]
    jac: Callable[..., Any] | None
    args: tuple[Any, ...]


type Constraint = MatrixConstraint | FunctionConstraint


def _make_function_constraint(
    name: str, lower: Any, upper: Any, fun: Any, jac: Any, args: Any
) -> FunctionConstraint:
    checks.check_callable(f"fun of {name}", fun)
    if jac is None or (isinstance(jac, str) and jac in _DIFFERENCE_SCHEMES):
        jac = None
    else:
        checks.check_callable(f"jac of {name}", jac)
    # SciPy unpacks any sequence here.
    args = tuple(args) if isinstance(args, tuple | list) or np.ndim(args) else (args,)
    return FunctionConstraint(name, lower, upper, fun, jac, args)


def _parse_dict(name: str, fields: Mapping[Any, Any]) -> FunctionConstraint:
    if unknown := [key for key in fields if key not in _DICT_KEYS]:
        raise ValueError(f"{name} has the key {unknown[0]!r}; the valid keys are {_DICT_KEYS}")
    if missing := [key for key in _DICT_KEYS[:2] if key not in fields]:
        raise ValueError(f"{name} lacks the key {missing[0]!r}")
    kind = fields["type"].lower() if isinstance(fields["type"], str) else fields["type"]
    checks.check_choice(f"{name}['type']", kind, ["eq", "ineq"])
    upper = 0.0 if kind == "eq" else math.inf
    return _make_function_constraint(
        name, 0.0, upper, fields["fun"], fields.get("jac"), fields.get("args", ())
    )


def _parse_constraint(name: str, value: Any, variable_count: int) -> Constraint:
    if isinstance(value, Mapping):
        return _parse_dict(name, value)
    if not isinstance(value, optimize.LinearConstraint | optimize.NonlinearConstraint):
        raise TypeError(
            f"{name} must be a LinearConstraint, a NonlinearConstraint, or a dict with the keys "
            f"'type' and 'fun', not {value!r:.60}"
        )
    if value.keep_feasible is not False and np.count_nonzero(value.keep_feasible):
        raise ValueError(
            f"{name} has keep_feasible=True, which is not supported: only bounds hold at every step"
        )
    if isinstance(value, optimize.NonlinearConstraint):
        return _make_function_constraint(name, value.lb, value.ub, value.fun, value.jac, ())
    if math.prod(np.shape(value.A)) > _MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"A of {name} has the shape {np.shape(value.A)}, but it is solved as a dense matrix "
            f"of at most {_MAX_MATRIX_ENTRIES:,} entries"
        )
    matrix = as_finite(f"A of {name}", value.A.toarray() if sparse.issparse(value.A) else value.A)
    if matrix.ndim != 2 or matrix.shape[1] != variable_count:
        raise ValueError(
            f"A of {name} must have {variable_count} columns, one for each variable, "
            f"but its shape is {matrix.shape}"
        )
    return MatrixConstraint(name, value.lb, value.ub, matrix)


def parse_constraints(constraints: Any, variable_count: int) -> list[Constraint]:
    """Return a list of the constraints, each named as the caller would index it."""
    if not isinstance(constraints, list | tuple):
        return [_parse_constraint("constraints", constraints, variable_count)]
    return [
        _parse_constraint(f"constraints[{index}]", constraint, variable_count)
        for index, constraint in enumerate(constraints)
    ]


def write_limits(constraint: Constraint, limits: Array) -> None:
    """Write the lower and upper limits of `constraint` to the two rows of `limits`."""
    row_count = limits.shape[1]
    for side, (field, limit) in enumerate([("lb", constraint.lower), ("ub", constraint.upper)]):
        if type(limit) not in (float, int):
            limit = as_floats(f"{field} of {constraint.name}", limit).reshape(-1)
            if limit.size not in (1, row_count):
                raise ValueError(
                    f"{field} of {constraint.name} must have 1 or {row_count} entries, one for "
                    f"each of its rows, not {limit.size}"
                )
        limits[side] = limit
