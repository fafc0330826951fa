"""`minimize` and `maximize`."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np

from fastgd import checks
from fastgd.api.callbacks import Step
from fastgd.api.constrained_run import (
    ConstrainedRun,
    check_constrained_options,
    make_constraint_set,
)
from fastgd.api.docstrings import fill_docstring
from fastgd.api.function_job import NonlinearJob
from fastgd.api.function_run import NonlinearRun
from fastgd.api.result import Result, RunResults
from fastgd.api.summary import CovarianceEstimates
from fastgd.compiler.frontend.tracing import Tracing, keep_original
from fastgd.data.arrays import as_array, as_finite
from fastgd.data.structure import ParameterTree, is_nested
from fastgd.nonlinear.constrained_covariance import ActiveSurface
from fastgd.nonlinear.constrained_log import ConstrainedLog
from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.covariance import compute_likelihood_covariance
from fastgd.nonlinear.function import UserFunction
from fastgd.notices import DataWarning, emit_warning
from fastgd.optimize.interruption import ensure_interrupt_result
from fastgd.optimize.methods import Batch, as_method
from fastgd.optimize.stopping import StoppingCriteria, StopRule, ToleranceOption
from fastgd.runtime.memory import Array

MAX_HESSIAN_VARIABLES = 5000


def as_args(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else (args,)


def _accepts_input(f: Callable[..., Any], x: Any, args: Any) -> bool:
    try:
        with np.errstate(all="ignore"):
            return np.size(f(x, *as_args(args))) == 1
    except Exception:
        return False


def _infer_structure(f: Any, x0: Any, starts: Any, args: Any) -> ParameterTree | None:
    """Return the variables' `ParameterTree`, or None if x0 is a vector or has one start per row."""
    if x0 is None:
        is_tree = isinstance(starts, list | tuple) and starts and is_nested(starts[0])
        return ParameterTree("starts[0]", starts[0]) if is_tree else None
    if is_tree := is_nested(x0):
        structure = ParameterTree("x0", x0)
        shapes = {getattr(part, "shape", ()) for part in (structure.children or {}).values()}
        if isinstance(x0, Mapping) or len(shapes) > 1 or len(shapes.pop()) != 1:
            return structure
    if (array := as_array("x0", x0)).ndim < 2 or array.size == 0:
        return None
    array, structure = as_finite("x0", array), structure if is_tree else ParameterTree("x0", array)
    if not _accepts_input(f, structure.unflatten(array.flatten()), args):
        return None
    if array.ndim > 2 or not _accepts_input(f, array[0].copy(), args):
        return structure
    if len(array) > 1:
        raise ValueError(
            f"x0 has the shape {array.shape}, and f takes both the whole of it and one row. "
            "For a start in each row, pass starts=x0 in its place. For one matrix of variables, "
            'pass {"W": x0}, and let f read x["W"].'
        )
    return None


def wrap_flat_function[Function](
    f: Any,
    args: Any,
    template: Any,
    build_function: Callable[[Tracing, Callable[[Any], Any]], Function],
    max_time: float = math.inf,
) -> Function:
    """Return `build_function(tracing, unflatten)`, where `tracing` calls f on a flat vector.

    `template` is a `ParameterTree`, or else x0.
    """
    args = as_args(args)

    def build_with(unflatten: Callable[[Any], Any]) -> Function:
        tracing = Tracing(
            lambda rebind, x: rebind(f)(*map(rebind, (unflatten(x), *args))), max_time
        )
        return build_function(tracing, unflatten)

    if isinstance(template, ParameterTree):
        return build_with(template.unflatten)
    if isinstance(template, list | tuple) or np.ndim(template):
        return build_with(keep_original)
    try:  # If x0 is a scalar, f may expect a scalar, or a vector of length 1 as in SciPy.
        return build_with(lambda x: x[0])
    except TypeError, IndexError, AttributeError:
        return build_with(keep_original)


def make_user_function(
    f: Any,
    args: Any,
    template: Any,
    start: Array,
    bounds: Array,
    *,
    grad: Any = None,
    sign: float = 1.0,
    max_time: float = math.inf,
    max_compile_cost: int | None = None,
    thread_count: int = 1,
) -> UserFunction:
    """Wrap f as a function of a flat vector. `template` is a `ParameterTree`, or else x0."""
    if grad is not None:
        checks.check_callable("grad", grad)

    def build_function(tracing: Tracing, unflatten: Callable[[Any], Any]) -> UserFunction:
        is_tree = isinstance(template, ParameterTree)
        flatten = partial(template.flatten, "grad(x)") if is_tree else keep_original
        flat_gradient = grad and (lambda x: flatten(grad(unflatten(x), *as_args(args))))
        return UserFunction(
            tracing, flat_gradient, start, bounds, sign, max_compile_cost, thread_count
        )

    return wrap_flat_function(f, args, template, build_function, max_time)


def check_hessian_size(name: str, variable_count: int) -> None:
    if variable_count > MAX_HESSIAN_VARIABLES:
        raise ValueError(
            f"{name} takes up to {MAX_HESSIAN_VARIABLES:,} variables, not {variable_count:,}"
        )


def _compute_inference(
    function: UserFunction,
    constraints: ConstraintSet | None,
    structure: ParameterTree | None,
    runs: RunResults,
) -> None:
    """Fill `runs.inference` for the best run alone. It is NaN if that is interrupted."""
    log = runs.log
    x, (low, high) = log.get_x(log.best_run), function.bounds[:, : log.variable_count]
    names = structure.get_entry_names() if structure else [f"x[{j}]" for j in range(x.size)]
    is_interior = (low < x) & (x < high)
    covariance = np.full((x.size, x.size), math.nan)
    runs.inference = CovarianceEstimates(
        names, {log.best_run: covariance}, function.bounds[:, : x.size], is_likelihood=True
    )
    with np.errstate(all="ignore"):
        if constraints is None:
            covariance[:] = compute_likelihood_covariance(function, x, is_interior)
        else:
            assert isinstance(log, ConstrainedLog)
            if not log.is_feasible(log.best_run):
                return
            surface = ActiveSurface(function, constraints, x, log.get_tolerances(log.best_run))
            runs.inference = runs.inference._replace(equality_count=surface.count_equalities())
            covariance[:] = surface.compute_covariance(is_interior)
    is_bound_active = ~is_interior & (low < high)
    covariance[is_bound_active], covariance[:, is_bound_active] = math.nan, math.nan
    undetermined = [names[j] for j in np.flatnonzero(~np.isfinite(covariance.diagonal()))]
    if undetermined and runs.default_termination.status not in ("stopped", "timeout"):
        suffix = ", ..." if len(undetermined) > 5 else ""
        emit_warning(
            f"There is no standard error for {', '.join(undetermined[:5])}{suffix}: "
            "each is on a bound, or f is flat or has a kink along some direction that moves it.",
            DataWarning,
        )


def _optimize_function(
    sign: float,
    f: Any,
    x0: Any,
    grad: Any,
    args: Any,
    bounds: Any,
    constraints: Any,
    starts: Any,
    errors: Any,
    method: str | Batch,
    stopping: StoppingCriteria,
    **run_options: Any,
) -> Result:
    """Minimise `sign` * f. `run_options` are passed to `NonlinearJob`."""
    has_constraints = check_constrained_options(constraints, method, stopping)
    resolved_method = as_method(method, ["lbfgs"], allow_stochastic=False)
    structure = _infer_structure(f, x0, starts, args)
    job = NonlinearJob(
        f, "x0", x0, bounds, starts, resolved_method, stopping, structure=structure, **run_options
    )
    if errors is not None:
        checks.check_choice("errors", errors, ["model"], alternatives="None")
        check_hessian_size("errors='model'", job.start_points.shape[1])
    template = structure or (np.asarray(starts)[0] if x0 is None else x0)
    constraint_set = make_constraint_set(constraints, job, template) if has_constraints else None
    function = make_user_function(
        f,
        args,
        template,
        job.start_points[0],
        job.bounds,
        grad=grad,
        sign=sign,
        max_time=job.stopping.max_time,
        max_compile_cost=job.max_compile_cost,
        thread_count=job.thread_count,
    )
    with closing(function):
        compute_inference = errors and partial(
            _compute_inference, function, constraint_set, structure
        )
        if constraint_set is None:
            return NonlinearRun(job, function, compute_inference, sign).solve_and_report()
        with closing(constraint_set):
            run = ConstrainedRun(job, function, compute_inference, sign, constraints=constraint_set)
            return run.solve_and_report()


@ensure_interrupt_result
@fill_docstring
def minimize(
    f: Callable[..., Any],
    x0: Any = None,
    *,
    grad: Callable[..., Any] | None = None,
    args: Any = (),
    bounds: Any = None,
    constraints: Any = None,
    starts: Any = None,
    errors: Literal["model"] | None = None,
    method: str | Batch = "auto",
    max_steps: int | None = None,
    stop: StopRule = "optimum",
    tol: ToleranceOption = "auto",
    max_time: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    callback: Callable[[Step], bool | None] | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Result:
    """Find a local minimum of a function.

    Parameters
    ----------
    {minimize_parameters}

    Returns
    -------
    Result
        The best run. Its `x` has the structure of `x0`.

    Raises
    ------
    {run_errors}

    Examples
    --------
    >>> import fastgd
    >>> fastgd.minimize(lambda v: (v[0] - 1) ** 2 + (v[1] + 2) ** 2, [0.0, 0.0]).x.round(3)
    array([ 1., -2.])
    >>> circle = {"type": "eq", "fun": lambda v: v @ v - 25}
    >>> fastgd.minimize(lambda v: 3 * v[0] + 4 * v[1], [0.0, 0.0], constraints=circle).x.round(3)
    array([-3., -4.])
    """
    stopping = StoppingCriteria.from_options(stop, tol, max_steps, max_time, "max_steps")
    return _optimize_function(
        1.0,
        f,
        x0,
        grad,
        args,
        bounds,
        constraints,
        starts,
        errors,
        method,
        stopping,
        seed=seed,
        threads=threads,
        callback=callback,
        progress=progress,
    )


@ensure_interrupt_result
@fill_docstring
def maximize(
    f: Callable[..., Any],
    x0: Any = None,
    *,
    grad: Callable[..., Any] | None = None,
    args: Any = (),
    bounds: Any = None,
    constraints: Any = None,
    starts: Any = None,
    errors: Literal["model"] | None = None,
    method: str | Batch = "auto",
    max_steps: int | None = None,
    stop: StopRule = "optimum",
    tol: ToleranceOption = "auto",
    max_time: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    callback: Callable[[Step], bool | None] | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Result:
    """Find a local maximum of a function. The result reports the values of `f` itself.

    Parameters
    ----------
    {minimize_parameters}

    Returns
    -------
    Result
        The best run. Its `x` has the structure of `x0`.

    Raises
    ------
    {run_errors}

    Examples
    --------
    >>> import fastgd
    >>> round(fastgd.maximize(lambda x: 5 - (x - 3) ** 2, 0.0).objective, 3)
    5.0
    """
    stopping = StoppingCriteria.from_options(stop, tol, max_steps, max_time, "max_steps")
    return _optimize_function(
        -1.0,
        f,
        x0,
        grad,
        args,
        bounds,
        constraints,
        starts,
        errors,
        method,
        stopping,
        seed=seed,
        threads=threads,
        callback=callback,
        progress=progress,
    )
