"""Print the coefficient tables of fastgd/runtime/approximations.py, and their relative errors."""

from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
import scipy.special
from numpy.polynomial import polynomial

ERFCX_CENTER = 3


def print_table(name: str, coefficients: Any, dtype: type, error: float) -> None:
    numbers = ", ".join(str(dtype(coefficient)) for coefficient in coefficients)
    print(f"{name} = [{numbers}]  # Error: {float(error):.0e}")


def fit_polynomial(
    name: str, function: Callable[[Any], Any], interval: list[float], term_count: int, dtype: type
) -> None:
    """Interpolate `function` at the Chebyshev nodes of `interval`."""
    coefficients, error = mpmath.chebyfit(function, interval, term_count, error=True, asc=True)
    print_table(name, coefficients, dtype, error)


def fit_odd_rational(name: str, function: Callable[[Any], Any], limit: float, degree: int) -> None:
    """Fit x P(x^2) / Q(x^2) on (0, `limit`], by Lawson's reweighted least squares."""
    x = limit * np.sin(np.linspace(1e-4, np.pi / 2, 2000))
    target, powers = function(x) / x, polynomial.polyvander((x / limit) ** 2, degree)
    weights, denominator = np.ones(x.size), np.ones(x.size)
    for _ in range(200):
        row_scales = np.sqrt(weights) / (target * denominator)
        matrix = np.c_[powers, -target[:, None] * powers[:, 1:]] * row_scales[:, None]
        solution = np.linalg.lstsq(matrix, target * row_scales)[0]
        p, q = solution[: degree + 1], np.r_[1, solution[degree + 1 :]]
        denominator = powers @ q
        errors = abs(powers @ p / denominator / target - 1)
        weights *= np.sqrt(errors / errors.max()) + 1e-3
        weights /= weights.max()
    scales = limit ** (2.0 * np.arange(degree + 1))
    print_table(f"{name}_NUMERATOR", p / scales, np.float32, errors.max())
    print_table(f"{name}_DENOMINATOR", q / scales, np.float32, errors.max())


def compute_scaled_erfcx(t: Any) -> Any:
    """Return (x + c) erfcx(x), where t = (x - c) / (x + c) and c is `ERFCX_CENTER`."""
    if t == 1:
        return 1 / mpmath.sqrt(mpmath.pi)
    x = ERFCX_CENTER * (1 + t) / (1 - t)
    return (x + ERFCX_CENTER) * mpmath.erfc(x) * mpmath.exp(x * x)


def compute_erf_quotient(square: Any) -> Any:
    """Return erf(x) / x, where `square` = x^2."""
    return mpmath.hyp1f1(0.5, 1.5, -square) * 2 / mpmath.sqrt(mpmath.pi)


def compute_exp_remainder(r: Any) -> Any:
    """Return (exp(r) - 1 - r) / r^2."""
    return mpmath.hyp1f1(1, 3, r) / 2


def compute_gammaln_quotient(t: Any) -> Any:
    """Return gammaln(2 + t) / t."""
    return mpmath.loggamma(2 + t) / t if abs(t) > 1e-25 else mpmath.digamma(2)


if __name__ == "__main__":
    mpmath.mp.dps = 50
    fit_polynomial("EXP_FLOAT32", compute_exp_remainder, [-0.35, 0.35], 5, np.float32)
    fit_polynomial("EXP_FLOAT64", compute_exp_remainder, [-0.35, 0.35], 11, np.float64)
    fit_polynomial("ERF_FLOAT32", compute_erf_quotient, [0, 0.25], 5, np.float32)
    fit_polynomial("ERF_FLOAT64", compute_erf_quotient, [0, 0.25], 10, np.float64)
    fit_polynomial("ERFCX_FLOAT32", compute_scaled_erfcx, [-1, 1], 11, np.float32)
    fit_polynomial("ERFCX_FLOAT64", compute_scaled_erfcx, [-1, 1], 26, np.float64)
    fit_polynomial("GAMMALN", compute_gammaln_quotient, [-0.5, 0.5], 20, np.float64)
    fit_odd_rational("TANH", np.tanh, 9.0, 4)
    fit_odd_rational("ERF", scipy.special.erf, 4.0, 5)
