"""The derivatives of the special functions, in forms that do not cancel in the tails.

Each is written in operations that have rules, so that it can be differentiated again.
"""

import math
from typing import Any

from fastgd.kernels.model.expression import Expression, evaluate_polynomial
from fastgd.runtime.complex_pair import ComplexPair

type Adjoints = tuple[Expression | None, ...]

# Beyond this argument, `_compute_erfcx_remainder` has full precision.
_ERFCX_TAIL_START = 8
_BESSEL_TAIL_START = 50
# Beyond this multiple of sigma, the continued fraction of the Voigt profile has full precision.
_VOIGT_TAIL_START = 10


def differentiate_erf(x: Expression) -> Expression:
    return (-(x * x)).apply_operation("exp") * (2 / math.sqrt(math.pi))


def _compute_erfcx_remainder(x: Expression) -> Expression:
    """Return the continued fraction k for which erfcx(x) = 1 / (sqrt(pi) (x + k))."""
    remainder = x.make_constant(0)
    for depth in range(12, 0, -1):
        remainder = (depth / 2) / (x + remainder)
    return remainder


def differentiate_erfcx(x: Expression, y: Expression) -> Expression:
    tail = -2 * y * _compute_erfcx_remainder(x)
    return (x > _ERFCX_TAIL_START).apply_operation(
        "where", tail, 2 * x * y - 2 / math.sqrt(math.pi)
    )


def differentiate_log_ndtr(x: Expression, y: Expression) -> Expression:
    t = x * -math.sqrt(0.5)
    tail = math.sqrt(2) * _compute_erfcx_remainder(t) - x
    center = (-0.5 * x * x - y).apply_operation("exp") * (1 / math.sqrt(math.tau))
    return (t > _ERFCX_TAIL_START).apply_operation("where", tail, center)


def differentiate_rgamma(x: Expression, y: Expression) -> Expression:
    """The reflection formula avoids the poles of psi, which coincide with the roots of y."""
    is_reflected = x < 0.5
    z = is_reflected.apply_operation("where", 1 - x, x)
    reflection_term = z.apply_operation("gamma") * (math.pi * x).apply_operation("cos")
    return is_reflected.apply_operation("where", reflection_term, 0) - y * z.apply_operation("psi")


def divide_bessel(name: str, x: Expression, y: Expression) -> Expression:
    """Return y / x, where y is the Bessel function `name` (j1, i1 or i1e) of x."""
    sign = -1 if name == "j1" else 1
    series = evaluate_polynomial(
        x * x, [(sign / 4) ** k / (2 * math.factorial(k) * math.factorial(k + 1)) for k in range(6)]
    )
    if name == "i1e":
        series = series * (-abs(x)).apply_operation("exp")
    return (abs(x) < 0.2).apply_operation("where", series, y / x)


def differentiate_scaled_bessel(order: int, x: Expression, y: Expression) -> Expression:
    """Return the derivative of y = i0e(x) or i1e(x). The tails use Hankel's expansion."""
    coefficient, coefficients = 1 / math.sqrt(math.tau), []
    for k in range(12):
        coefficients.append(-(k + 0.5) * coefficient)
        coefficient *= ((2 * k + 1) ** 2 - 4 * order**2) / (8 * (k + 1))
    inverse, sign = 1 / abs(x), x.apply_operation("sign")
    tail = evaluate_polynomial(inverse, coefficients) * inverse * inverse.apply_operation("sqrt")
    if order == 0:
        tail, center = tail * sign, x.apply_operation("i1e")
    else:
        center = x.apply_operation("i0e") - divide_bessel("i1e", x, y)
    return (abs(x) > _BESSEL_TAIL_START).apply_operation("where", tail, center - sign * y)


def _differentiate_in_shape(
    name: str, index: int, sensitivity: Expression, *operands: Expression
) -> Expression:
    """Return the derivative in `operands[index]` by a central difference of the fourth order.

    The incomplete gamma and beta functions have no closed-form derivative in a shape parameter.
    `sensitivity` estimates the derivative of the function's logarithm, and sets the step.
    """
    shape = operands[index]
    step = (0.05 if shape.is_float32 else 0.003) / sensitivity
    step = ((shape + step) - shape).apply_operation("detached")

    def evaluate_at(multiple: int) -> Expression:
        first, *others = (x + multiple * step if i == index else x for i, x in enumerate(operands))
        return first.apply_operation(name, *others)

    near, far = (evaluate_at(multiple) - evaluate_at(-multiple) for multiple in (1, 2))
    return (8 * near - far) / (12 * step)


def _estimate_sensitivity(shape: Expression, ratio: Expression) -> Expression:
    """`ratio` is the argument of a distribution function, divided by a typical argument."""
    return (
        1 / shape
        + 1 / shape.apply_operation("sqrt")
        + abs(ratio.apply_operation("log")).apply_operation("minimum", 750)
    )


def _compute_log_beta(a: Expression, b: Expression) -> Expression:
    return (
        a.apply_operation("gammaln")
        + b.apply_operation("gammaln")
        - (a + b).apply_operation("gammaln")
    )


def _split_power(base: Expression, exponent: Expression) -> tuple[Expression, Expression]:
    """Return l and f with base ** exponent = exp(l) f. f has the derivatives where base is 0."""
    log_factor = exponent * base.apply_operation("where", base, 1).apply_operation("log")
    return log_factor, base.apply_operation("where", 1, base.apply_operation("power", exponent))


def differentiate_incomplete_gamma(
    name: str, g: Expression, a: Expression, x: Expression
) -> Adjoints:
    log_power, root_factor = _split_power(x, a - 1)
    density = (log_power - x - a.apply_operation("gammaln")).apply_operation("exp") * root_factor
    density = x.apply_operation("equal", math.inf).apply_operation("where", 0, density)
    return (
        g * _differentiate_in_shape(name, 0, _estimate_sensitivity(a, x / (a + 1)), a, x),
        g * (density if name == "gammainc" else -density),
    )


def differentiate_betainc(
    g: Expression, y: Expression, a: Expression, b: Expression, x: Expression
) -> Adjoints:
    (log_left, left), (log_right, right) = _split_power(x, a - 1), _split_power(1 - x, b - 1)
    a_sensitivity = _estimate_sensitivity(a, x * (a + b + 1) / (a + 1))
    b_sensitivity = _estimate_sensitivity(b, (1 - x) * (a + b + 1) / (b + 1))
    return (
        g * _differentiate_in_shape("betainc", 0, a_sensitivity, a, b, x),
        g * _differentiate_in_shape("betainc", 1, b_sensitivity, a, b, x),
        g
        * ((log_left + log_right - _compute_log_beta(a, b)).apply_operation("exp") * left * right),
    )


def differentiate_stdtr(g: Expression, y: Expression, df: Expression, t: Expression) -> Adjoints:
    half = 0.5 * df
    # log(gamma(half + 1/2) / (gamma(half) sqrt(half))), whose terms cancel for a large `df`.
    series = evaluate_polynomial(1 / (half * half), [-1 / 8, 1 / 192, -1 / 640, 17 / 14336]) / half
    direct = (
        (half + 0.5).apply_operation("gammaln")
        - half.apply_operation("gammaln")
        - 0.5 * half.apply_operation("log")
    )
    log_density = (half > 20).apply_operation("where", series, direct) - (half + 0.5) * (
        t * t / df
    ).apply_operation("log1p")
    sensitivity = (1 - y.apply_operation("log")).apply_operation("minimum", 750) / df
    return (
        g * _differentiate_in_shape("stdtr", 0, sensitivity, df, t),
        g * (log_density.apply_operation("exp") * (1 / math.sqrt(math.tau))),
    )


def differentiate_complex_voigt(
    x: Expression, sigma: Expression, gamma: Expression, profile: ComplexPair
) -> tuple[ComplexPair, ComplexPair, ComplexPair]:
    """Return the derivatives of F = voigt_profile + i voigt_dispersion in x, sigma and gamma.

    With z = x + i gamma they are F', sigma F'' and i F', and sigma^2 F' = i / pi - z F. That
    cancels if |z| is much larger than sigma, where F^(n) / F^(n-1) is a continued fraction.
    """
    z, variance = ComplexPair(x, gamma), sigma * sigma
    product = z * profile
    first = ComplexPair(-product.real, 1 / math.pi - product.imag) * (1 / variance)
    second = (z * first + profile) * (-1 / variance)
    ratios = [ComplexPair(x.make_constant(0), x.make_constant(0))]
    for order in range(16, 0, -1):
        ratios.append((z + ratios[-1] * variance).compute_reciprocal() * -order)
    tail_first = ratios[-1] * profile
    # The continued fraction omits a Gaussian term, which matters only if gamma is negligible.
    has_no_gaussian = (
        (gamma * sigma > 1e-6 * variance)
        + (x * x > 1600 * variance)
        + sigma.apply_operation("equal", 0)
    )
    is_tail = (x * x + gamma * gamma > _VOIGT_TAIL_START**2 * variance) * has_no_gaussian

    def select_tail(tail: Any, center: Any) -> ComplexPair:
        return ComplexPair(
            is_tail.apply_operation("where", tail.real, center.real),
            is_tail.apply_operation("where", tail.imag, center.imag),
        )

    first, second = select_tail(tail_first, first), select_tail(ratios[-2] * tail_first, second)
    return first, second * sigma, ComplexPair(-first.imag, first.real)
