"""SciPy's quadrature and root finding, whose function argument may return tracers."""

import math
import operator
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_operand,
    call_checked,
    check_argument,
)
from fastgd.compiler.frontend.tracer import Tracer, add_guard, apply_unary, as_tracers, find_tape

_BISECTION_COUNT, _CHORD_STEP_COUNT = 60, 3


@cache
def _get_gauss_rule(node_count: int) -> list[tuple[float, float]]:
    """Return the Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return [*zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True)]


def _map_to_unit_interval(func: Callable[[Any], Any], a: Any, b: Any) -> Callable[[float], Any]:
    """Return an integrand on (0, 1), with the integral of `func` from `a` to `b`."""
    signs = [
        0 if find_tape([end]) or not math.isinf(end) else math.copysign(1, end) for end in (a, b)
    ]
    if not any(signs):
        return lambda u: func(a + (b - a) * u) * (b - a)
    origin = 0.0 if all(signs) else b if signs[0] else a
    tails = [(sign, side * sign) for sign, side in zip(signs, (-1, 1), strict=True) if sign]
    return lambda u: sum(func(origin + sign * (1 - u) / u) * scale for sign, scale in tails) / u**2


def _integrate_adaptively(
    func: Callable[[Any], Any],
    a: Any,
    b: Any,
    epsabs: float = 1.49e-8,
    epsrel: float = 1.49e-8,
    limit: int = 50,
) -> tuple[Operand, Operand]:
    """Bisect until two Gauss rules agree. A guard repeats this when they no longer do."""
    integrand = _map_to_unit_interval(func, a, b)

    def integrate_interval(start: float, width: float) -> tuple[Any, ...]:
        coarse, fine = (
            as_operand(
                sum(integrand(start + width * u) * (width * w) for u, w in _get_gauss_rule(n))
            ).item()
            for n in (10, 21)
        )
        error = abs(fine - coarse)
        return (
            float(error.get_value()) if isinstance(error, Tracer) else error,
            start,
            width,
            fine,
            error,
        )

    intervals = [integrate_interval(0.0, 1.0)]
    while True:
        total, error = (sum(interval[k] for interval in intervals) for k in (3, 4))
        tolerance = np.maximum(epsabs, epsrel * abs(total))
        if not isinstance(error, Tracer) or (error <= tolerance / 16).get_value():
            break  # The margin keeps the guard from failing at the next step.
        check_argument("limit", limit, is_supported=len(intervals) < limit)
        intervals.sort(key=operator.itemgetter(0))
        _, start, width, *_ = intervals.pop()
        intervals += [integrate_interval(start + k * width / 2, width / 2) for k in (0, 1)]
    check_argument("func", func, is_supported=isinstance(error, Tracer))
    add_guard(error <= tolerance)
    return total, error


def _call_quad(quad: Any, func: Any, a: Any, b: Any, args: Any = (), **options: Any) -> Any:
    """Call SciPy's `quad`, unless the limits or the integrand's values are tracers."""
    args = args if isinstance(args, tuple) else (args,)
    values = list[Any]()

    def call_integrand(x: Any) -> Any:
        values.append(func(x, *args))
        return values[-1]

    if not find_tape([a, b]) and callable(func):
        _map_to_unit_interval(call_integrand, a, b)(0.5)
    if not find_tape([a, b, values]):
        return quad(func, a, b, args, **options)
    return call_checked(
        "scipy.integrate.quad", _integrate_adaptively, call_integrand, a, b, **options
    )


def _call_fixed_quad(fixed_quad: Any, func: Any, a: Any, b: Any, args: Any = (), n: int = 5) -> Any:
    if not find_tape([a, b]):  # SciPy's own sum then accepts traced values.
        return fixed_quad(func, a, b, args, n)
    return fixed_quad(lambda u: func(a + (b - a) * u, *args) * (b - a), 0, 1, n=n)


def _find_root(
    f: Callable[[Any], Any], a: Any, b: Any, xtol: float = 0.0, rtol: float = 0.0, maxiter: int = 0
) -> Operand:
    """Return the root to full precision, or NaN if `a` and `b` do not bracket one.

    Bisection has no derivative. Newton steps with a constant derivative then supply those of the
    implicit function: each multiplies their error by the relative error of that constant.
    """
    first, last = f(a), f(b)
    x: Operand
    x, step = (
        apply_unary("detached", v.astype(float)) for v in as_tracers(a, b - a, first, last)[:2]
    )
    width = abs(step)
    for _ in range(_BISECTION_COUNT):
        step = step / 2
        x = np.where(np.sign(f(x + step)) == np.sign(first), x + step, x)
    spacing = 1e-6 * np.maximum(abs(x), 1e-6 * width)
    spacing = np.minimum(spacing, np.maximum(np.minimum(abs(x - a), abs(b - x)) / 2, 1e-12 * width))
    spacing = apply_unary("detached", spacing)
    derivative = apply_unary("detached", (f(x + spacing) - f(x - spacing)) / (2 * spacing))
    for _ in range(_CHORD_STEP_COUNT):
        x = x - f(x) / derivative
    return np.where(np.sign(first) * np.sign(last) <= 0, x, math.nan)


def _call_root_finder(finder: Any, f: Any, a: Any, b: Any, args: Any = (), **options: Any) -> Any:
    """Call SciPy's `finder`, unless the bracket or the function's values are tracers."""
    args = args if isinstance(args, tuple) else (args,)
    if not find_tape([a, b, f(a, *args)]):
        return finder(f, a, b, args, **options)
    name = f"scipy.optimize.{finder.__name__}"
    return call_checked(name, _find_root, lambda x: f(x, *args), a, b, **options)


def _call_root_scalar(root_scalar: Any, f: Any, args: Any = (), **options: Any) -> Any:
    args, bracket = args if isinstance(args, tuple) else (args,), options.get("bracket")
    if bracket is None or not find_tape([bracket, f(bracket[0], *args)]):
        return root_scalar(f, args, **options)
    root = _find_root(lambda x: f(x, *args), *bracket)
    return SimpleNamespace(root=root, converged=root == root)


# Each takes SciPy's function, and then its arguments.
SOLVERS: dict[str, Callable[..., Any]] = {
    "scipy.integrate.quad": _call_quad,
    "scipy.integrate.fixed_quad": _call_fixed_quad,
    "scipy.optimize.brentq": _call_root_finder,
    "scipy.optimize.root_scalar": _call_root_scalar,
    "scipy.optimize.brenth": _call_root_finder,
    "scipy.optimize.bisect": _call_root_finder,
}
