"""`solve_ivp` and `fsolve`, as a fixed number of iterations whose sufficiency is guarded."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
lazy import scipy.integrate

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    call_checked,
    check_argument,
)
from fastgd.compiler.frontend.tracer import Tracer, add_guard, apply_unary, as_tracers, find_tape

_MAX_STEP_COUNT, _MAX_NEWTON_COUNT, _MAX_UNKNOWN_COUNT = 500, 30, 10
_EXTRA_FRACTION, _EXTRA_COUNT = 0.3, 3  # Extra iterations, so that the guard seldom fails.


def _iterate_until(advance: Callable[[], Any], max_count: int) -> bool:
    """Repeat `advance` until it returns true at the traced point, and return whether it did."""
    for count in range(max_count):
        if (is_done := advance()).get_value():
            for _ in range(int(_EXTRA_FRACTION * count) + _EXTRA_COUNT):
                is_done = advance()
            add_guard(is_done)
            return bool(is_done.get_value())
    return False


def _compute_rms(x: Operand) -> Operand:
    return np.sqrt(np.mean(x**2) + 1e-300)


def _combine_stages(weights: Any, stages: list[Operand]) -> Operand:
    return weights[..., : len(stages)] @ as_float_operand(stages)


def _integrate_explicitly(
    fun: Callable[[Any, Any], Operand],
    t_span: Any,
    y: Operand,
    method: Any = "RK45",
    t_eval: Any = None,
    *,
    rtol: Any = 1e-3,
    atol: Any = 1e-6,
    max_step: float = math.inf,
) -> Any:
    """Take the steps that SciPy takes. Its control of their size is traced too."""
    check_argument("method", method, is_supported=method in ("RK45", "RK23"))
    check_argument("t_eval", t_eval, is_supported=t_eval is not None)
    t, end = t_span
    check_argument("t_span", t_span, is_supported=t < end)
    tableau, times = getattr(scipy.integrate, method), as_float_operand(t_eval)
    exponent = 1 / (tableau.error_estimator_order + 1)
    derivative, scale = fun(t, y), atol + abs(y) * rtol
    size, speed = _compute_rms(y / scale), _compute_rms(derivative / scale)
    trial = np.minimum(np.where(np.minimum(size, speed) < 1e-5, 1e-6, 0.01 * size / speed), end - t)
    curvature = _compute_rms((fun(t + trial, y + trial * derivative) - derivative) / scale) / trial
    rate = np.maximum(speed, curvature)
    step = np.where(rate <= 1e-15, np.maximum(1e-6, trial * 1e-3), (0.01 / rate) ** exponent)
    step, max_factor = np.minimum(100 * trial, step), as_float_operand(10.0)
    solution = y[:, None] * np.ones(len(times))

    def attempt_step() -> Operand:
        nonlocal t, y, derivative, step, max_factor, solution
        next_t = np.minimum(t + np.minimum(step, max_step), end)
        h, stages = next_t - t, [derivative]
        for weights, offset in zip(tableau.A[1:], tableau.C[1:], strict=True):
            stages.append(fun(t + offset * h, y + h * _combine_stages(weights, stages)))
        next_y = y + h * _combine_stages(tableau.B, stages)
        stages.append(fun(next_t, next_y))
        scale = atol + np.maximum(abs(y), abs(next_y)) * rtol
        error = _compute_rms(h * _combine_stages(tableau.E, stages) / scale)
        is_accepted, fraction = error < 1, (times - t) / h
        increment: Operand = 0.0
        for coefficient in _combine_stages(tableau.P.T, stages)[::-1, :, None]:
            increment = (increment + coefficient) * fraction
        is_covered = is_accepted & (t < times) & (times <= next_t)
        solution = np.where(is_covered, y[:, None] + h * increment, solution)
        step = h * np.minimum(np.fmax(0.9 * error**-exponent, 0.2), max_factor)
        max_factor = np.where(is_accepted, 10.0, 1.0)
        t, y, derivative = (
            np.where(is_accepted, new, old)
            for new, old in ((next_t, t), (next_y, y), (stages[-1], derivative))
        )
        return t >= end

    is_finished = _iterate_until(attempt_step, _MAX_STEP_COUNT)
    check_argument("fun", f"over {_MAX_STEP_COUNT} steps", is_supported=is_finished)
    return SimpleNamespace(t=times, y=solution, success=True, status=0)


def _call_solve_ivp(
    solve_ivp: Any, fun: Any, t_span: Any, y0: Any, *rest: Any, **options: Any
) -> Any:
    def compute_derivative(t: Any, y: Any) -> Operand:
        return as_float_operand(fun(t, +y, *args))

    args, y = options.pop("args", None) or (), as_float_operand(y0)
    if not find_tape([t_span, y, derivative := compute_derivative(t_span[0], y)]):
        return solve_ivp(fun, t_span, y0, *rest, args=args, **options)
    y = as_tracers(y, derivative, [*t_span])[0]
    return call_checked(
        "scipy.integrate.solve_ivp",
        _integrate_explicitly,
        lambda t, y: compute_derivative(t, y).reshape(-1),
        t_span,
        y,
        *rest,
        **options,
    )


def _solve_equations(
    func: Callable[[Any], Operand], start: Tracer, *, xtol: float = 0.0, maxfev: int = 0
) -> Operand:
    """Run Newton's method on detached values. Chord steps then supply the implicit derivatives."""
    check_argument("len(x0)", start.size, is_supported=start.size <= _MAX_UNKNOWN_COUNT)
    x: Operand = start
    inverse: Operand = None

    def take_newton_step() -> Operand:
        nonlocal x, inverse
        residual, spacings = (
            func(x),
            1e-7 * np.where(x == 0, 1.0, np.maximum(abs(x), 1e-3 * abs(x).max())),
        )
        columns = [func(x + spacings * unit) - residual for unit in np.eye(x.size)]
        inverse = apply_unary("detached", np.linalg.inv(np.stack(columns, 1) / spacings))
        step = inverse @ residual
        x = apply_unary("detached", x - step)
        return np.all(abs(step) <= 0.1 * spacings)

    has_converged = _iterate_until(take_newton_step, _MAX_NEWTON_COUNT)
    check_argument("x0", "too far from a root", is_supported=has_converged)
    for _ in range(3):
        x = x - inverse @ func(x)
    return x


def _call_fsolve(fsolve: Any, func: Any, x0: Any, args: Any = (), **options: Any) -> Any:
    def compute_residual(x: Any) -> Operand:
        return as_float_operand(func(+x, *args)).reshape(-1)

    args, x = args if isinstance(args, tuple) else (args,), as_float_operand(x0).reshape(-1)
    if not find_tape([x, residual := compute_residual(x)]):
        return fsolve(func, x0, args, **options)
    start = as_tracers(x, residual)[0]
    return call_checked(
        "scipy.optimize.fsolve", _solve_equations, compute_residual, start, **options
    )


# Each takes SciPy's function, and then its arguments.
ITERATIVE_SOLVERS: dict[str, Callable[..., Any]] = {
    "scipy.integrate.solve_ivp": _call_solve_ivp,
    "scipy.optimize.fsolve": _call_fsolve,
}
