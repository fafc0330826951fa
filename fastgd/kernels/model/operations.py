"""The table of elementwise operations and their derivatives, by NumPy and SciPy name.

Both the code generator and the interpreter are built from this table. A `rule` is a vector-Jacobian
product: it takes the adjoint `g`, the result `y` and the operands, all `Expression`s, and returns
each operand's adjoint, or None. Booleans are represented as 1 and 0.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import scipy.special

from fastgd.kernels.model import special_derivatives
from fastgd.kernels.model.expression import Expression as Expression
from fastgd.kernels.model.special_derivatives import Adjoints, differentiate_erf, divide_bessel
from fastgd.runtime import ir_elementary, ir_special
from fastgd.runtime.complex_pair import ComplexPair
from fastgd.runtime.ir_math import Emit, IRValue, wrap_c_function
from fastgd.runtime.special import wrap_scipy_function


class Operation(NamedTuple):
    emit: Emit
    rule: Callable[..., tuple[Any, ...]]
    # Whether an adjoint through this operation can be exactly 0 or infinite although the overall
    # derivative is finite.
    sharp: bool = False
    # The NumPy version, if neither NumPy nor `scipy.special` has one under this name.
    evaluate: Callable[..., Any] | None = None
    # A slower emitter that rounds as the C library does, for results that decide an index or a
    # comparison. None if `emit` is exact, or if there is no better one.
    exact_emit: Emit | None = None

    @property
    def arity(self) -> int:
        return self.rule.__code__.co_argcount - 2


def _make_comparison(compare: Callable[[IRValue, IRValue], Any]) -> Operation:
    return Operation(
        lambda a, b: a.coerce_operand(0).replace_where(compare(a, b), 1), lambda g, y, a, b: ()
    )


def _make_zero_gradient(emit: Emit) -> Operation:
    return Operation(emit, lambda g, y, x: ())


def _make_rounding(name: str) -> Operation:
    return _make_zero_gradient(lambda x: x.call_intrinsic(name))


def _make_extremum(compare: Callable[[Any, Any], Any]) -> Operation:
    def split_adjoint(g: Expression, y: Expression, a: Expression, b: Expression) -> Adjoints:
        tie_adjoint = a.apply_operation("equal", b).apply_operation("where", g / 2, 0)
        return tuple(
            compare(*pair).apply_operation("where", g, tie_adjoint) for pair in ((a, b), (b, a))
        )

    return Operation(
        lambda a, b: a.replace_where(compare(b, a), b).replace_where(b.is_nan(), b),
        split_adjoint,
        sharp=True,
    )


def _make_unary(
    emit: Emit,
    derivative: Callable[[Expression, Expression], Expression],
    c_name: str | None = None,
    *,
    sharp: bool = False,
) -> Operation:
    """Build a unary operation from `derivative(x, result)`. `c_name` gives its `exact_emit`."""
    exact_emit = wrap_c_function(c_name) if c_name else None
    return Operation(emit, lambda g, y, x: (g * derivative(x, y),), sharp, exact_emit=exact_emit)


def _make_logarithm(base: int) -> Operation:
    emit = ir_elementary.make_logarithm(base)
    return _make_unary(emit, lambda x, y: (1 / math.log(base)) / x, f"log{base}")


def _make_exponential(base: int) -> Operation:
    emit_power = wrap_c_function("pow")
    return Operation(
        ir_elementary.make_exponential(base),
        lambda g, y, x: (g * (y * math.log(base)),),
        sharp=True,
        exact_emit=lambda x: emit_power(x.coerce_operand(base), x),
    )


def _make_trigonometric(
    name: str, combine: Emit, derivative: Callable[[Expression, Expression], Expression]
) -> Operation:
    return _make_unary(ir_elementary.make_trigonometric(name, combine), derivative, name)


def _make_incomplete_gamma(name: str) -> Operation:
    return Operation(
        wrap_scipy_function(name, 2),
        lambda g, y, a, x: special_derivatives.differentiate_incomplete_gamma(name, g, a, x),
        sharp=True,
    )


def _subtract_square(x: Expression) -> Expression:
    """Return 1 - x^2. The product is accurate near 1, but its derivative cancels near 0."""
    return (abs(x) < 0.5).apply_operation("where", 1 - x * x, (1 - x) * (1 + x))


def _differentiate_expit(x: Expression, y: Expression) -> Expression:
    # 1 - y has only absolute accuracy, but saves networks a second exponential.
    return y * (1 - y if x.is_float32 else (-x).apply_operation("expit"))


def _differentiate_tanh(x: Expression, y: Expression) -> Expression:
    if x.is_float32:
        return 1 - y * y
    # Both factors are accurate in the tails. The product's own derivative would cancel near 0.
    tail = 4 * (2 * x).apply_operation("expit") * (-2 * x).apply_operation("expit")
    return (abs(x) < 1).apply_operation("where", 1 - y * y, tail)


def _differentiate_logaddexp(
    g: Expression, y: Expression, a: Expression, b: Expression
) -> Adjoints:
    # Equal infinities have no difference.
    difference = a - b
    difference = difference.apply_operation("equal", difference).apply_operation(
        "where", difference, 0
    )
    return g * difference.apply_operation("expit"), g * (-difference).apply_operation("expit")


def _differentiate_arctan2(g: Expression, y: Expression, a: Expression, b: Expression) -> Adjoints:
    inverse_radius = 1 / a.apply_operation("hypot", b)
    return g * (b * inverse_radius * inverse_radius), g * (-a * inverse_radius * inverse_radius)


def _differentiate_voigt_profile(
    g: Expression, y: Expression, x: Expression, sigma: Expression, gamma: Expression
) -> Adjoints:
    profile = ComplexPair(y, x.apply_operation("voigt_dispersion", sigma, gamma))
    partials = special_derivatives.differentiate_complex_voigt(x, sigma, gamma, profile)
    return tuple(g * derivative.real for derivative in partials)


def _differentiate_voigt_dispersion(
    g: Expression, y: Expression, x: Expression, sigma: Expression, gamma: Expression
) -> Adjoints:
    profile = ComplexPair(x.apply_operation("voigt_profile", sigma, gamma), y)
    partials = special_derivatives.differentiate_complex_voigt(x, sigma, gamma, profile)
    return tuple(g * derivative.imag for derivative in partials)


def _evaluate_voigt_dispersion(x: Any, sigma: Any, gamma: Any) -> Any:
    z, width = x + 1j * gamma, sigma * math.sqrt(2)
    profile = scipy.special.wofz(z / width) / (width * math.sqrt(math.pi))
    return np.where(sigma == 0, 1j / (math.pi * z), profile).imag


OPERATIONS = {
    "add": Operation(operator.add, lambda g, y, a, b: (g, g)),
    "subtract": Operation(operator.sub, lambda g, y, a, b: (g, -g)),
    "multiply": Operation(operator.mul, lambda g, y, a, b: (g * b, g * a)),
    # The adjoint multiplies first: y / b alone may leave the range in a second derivative.
    "divide": Operation(
        operator.truediv, lambda g, y, a, b: (g * (1 / b), g * (1 / b) * -y), sharp=True
    ),
    "negative": Operation(operator.neg, lambda g, y, x: (-g,)),
    "positive": Operation(lambda x: x, lambda g, y, x: (g,)),
    # Stops the gradient, for a shift that cancels and so needs no adjoint.
    "detached": _make_zero_gradient(lambda x: x),
    "square": _make_unary(lambda x: x * x, lambda x, y: 2 * x),
    "less": _make_comparison(operator.lt),
    "less_equal": _make_comparison(operator.le),
    "equal": _make_comparison(IRValue.equals),
    "where": Operation(
        lambda condition, a, b: a.replace_where(condition.equals(0), b),
        lambda g, y, condition, a, b: (
            None,
            condition.apply_operation("where", g, 0),
            condition.apply_operation("where", 0, g),
        ),
        sharp=True,
    ),
    # A product that is 0 if either factor is 0, even if the other is inf or NaN. Used for adjoints.
    "scaled": Operation(
        lambda a, b: (a * b).replace_where(a.builder.or_(a.equals(0), b.equals(0)), 0),
        lambda g, y, a, b: (g * b, g * a),
        sharp=True,
    ),
    "maximum": _make_extremum(operator.gt),
    "minimum": _make_extremum(operator.lt),
    "sign": _make_zero_gradient(lambda x: x.replace_where(x > 0, 1).replace_where(x < 0, -1)),
    **{name: _make_rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "absolute": _make_unary(abs, lambda x, y: x.apply_operation("sign")),
    "copysign": Operation(
        lambda a, b: a.call_intrinsic("copysign", b),
        lambda g, y, a, b: (g * (a.apply_operation("sign") * y.apply_operation("sign")), None),
    ),
    "floor_divide": Operation(
        lambda a, b: ir_elementary.emit_divmod(a, b)[0], lambda g, y, a, b: ()
    ),
    "remainder": Operation(
        lambda a, b: ir_elementary.emit_divmod(a, b)[1],
        lambda g, y, a, b: (g, g * -a.apply_operation("floor_divide", b)),
    ),
    "fmod": Operation(
        ir_elementary.emit_fmod, lambda g, y, a, b: (g, g * ((y - a) / b).apply_operation("rint"))
    ),
    "sqrt": _make_unary(lambda x: x.call_intrinsic("sqrt"), lambda x, y: 0.5 / y, sharp=True),
    "power": Operation(
        ir_elementary.emit_power,
        lambda g, y, a, b: (
            g * b.apply_operation("scaled", a.apply_operation("power", b - 1)),
            g * y.apply_operation("scaled", abs(a).apply_operation("log")),
        ),
        sharp=True,
        exact_emit=wrap_c_function("pow"),
    ),
    "exp": _make_unary(ir_elementary.emit_exp, lambda x, y: y, "exp", sharp=True),
    "exp2": _make_exponential(2),
    "exp10": _make_exponential(10),
    "expm1": _make_unary(ir_elementary.emit_expm1, lambda x, y: x.apply_operation("exp"), "expm1"),
    "log": _make_unary(ir_elementary.emit_log, lambda x, y: 1 / x, "log"),
    "log2": _make_logarithm(2),
    "log10": _make_logarithm(10),
    "log1p": _make_unary(ir_elementary.emit_log1p, lambda x, y: 1 / (1 + x), "log1p"),
    # x * log, where log is a logarithm of t. It is 0 where x is 0, unless t is NaN.
    "multiply_log": Operation(
        lambda x, log, t: (x * log).replace_where(t.builder.and_(x.equals(0), t.equals(t)), 0),
        lambda g, y, x, log, t: (g * log, g * x, None),
        sharp=True,
        evaluate=lambda x, log, t: np.where((x == 0) & ~np.isnan(t), 0, x * log),
    ),
    "expit": _make_unary(
        lambda x: 1 / (1 + ir_elementary.emit_exp(-x)), _differentiate_expit, sharp=True
    ),
    "logaddexp": Operation(ir_elementary.emit_logaddexp, _differentiate_logaddexp, sharp=True),
    "log_expit": _make_unary(
        ir_elementary.emit_log_expit, lambda x, y: (-x).apply_operation("expit"), sharp=True
    ),
    "sin": _make_trigonometric(
        "sin", lambda sine, cosine: sine, lambda x, y: x.apply_operation("cos")
    ),
    "cos": _make_trigonometric(
        "cos", lambda sine, cosine: cosine, lambda x, y: -x.apply_operation("sin")
    ),
    "tan": _make_trigonometric("tan", operator.truediv, lambda x, y: 1 + y * y),
    "tanh": _make_unary(ir_elementary.emit_tanh, _differentiate_tanh, "tanh"),
    "sinh": _make_unary(wrap_c_function("sinh"), lambda x, y: x.apply_operation("cosh")),
    "cosh": _make_unary(wrap_c_function("cosh"), lambda x, y: x.apply_operation("sinh")),
    "cbrt": _make_unary(wrap_c_function("cbrt"), lambda x, y: 1 / (3 * y * y)),
    "arcsin": _make_unary(
        wrap_c_function("asin"), lambda x, y: 1 / _subtract_square(x).apply_operation("sqrt")
    ),
    "arccos": _make_unary(
        wrap_c_function("acos"), lambda x, y: -1 / _subtract_square(x).apply_operation("sqrt")
    ),
    "arctan": _make_unary(wrap_c_function("atan"), lambda x, y: 1 / (1 + x * x)),
    "arcsinh": _make_unary(
        wrap_c_function("asinh"), lambda x, y: 1 / x.apply_operation("hypot", 1)
    ),
    "arccosh": _make_unary(
        wrap_c_function("acosh"),
        lambda x, y: 1 / ((x - 1).apply_operation("sqrt") * (x + 1).apply_operation("sqrt")),
    ),
    "arctanh": _make_unary(wrap_c_function("atanh"), lambda x, y: 1 / _subtract_square(x)),
    "arctan2": Operation(wrap_c_function("atan2"), _differentiate_arctan2),
    "hypot": Operation(
        ir_elementary.emit_hypot,
        lambda g, y, a, b: (
            g * a.apply_operation("scaled", 1 / y),
            g * b.apply_operation("scaled", 1 / y),
        ),
        exact_emit=wrap_c_function("hypot"),
    ),
    "gamma": _make_unary(
        wrap_scipy_function("gamma"), lambda x, y: y * x.apply_operation("psi"), sharp=True
    ),
    "rgamma": _make_unary(
        wrap_scipy_function("rgamma"), special_derivatives.differentiate_rgamma, sharp=True
    ),
    "gammaln": _make_unary(ir_special.emit_gammaln, lambda x, y: x.apply_operation("psi")),
    "psi": _make_unary(ir_special.emit_digamma, lambda x, y: x.apply_operation("trigamma")),
    "trigamma": Operation(
        ir_special.emit_trigamma,
        lambda g, y, x: (g * x.make_constant(2).apply_operation("polygamma", x),),
        evaluate=lambda x: scipy.special.zeta(2, x),
    ),
    # The order is an integer of at least 1.
    "polygamma": Operation(
        ir_special.emit_polygamma,
        lambda g, y, order, x: (None, g * (order + 1).apply_operation("polygamma", x)),
    ),
    "erf": _make_unary(ir_special.emit_erf, lambda x, y: differentiate_erf(x), "erf"),
    "erfc": _make_unary(
        ir_special.emit_erfc, lambda x, y: -differentiate_erf(x), "erfc", sharp=True
    ),
    "erfcx": _make_unary(ir_special.emit_erfcx, special_derivatives.differentiate_erfcx),
    "erfinv": _make_unary(
        wrap_scipy_function("erfinv"),
        lambda x, y: (y * y).apply_operation("exp") * (math.sqrt(math.pi) / 2),
    ),
    "log_ndtr": _make_unary(ir_special.emit_log_ndtr, special_derivatives.differentiate_log_ndtr),
    "ndtri": _make_unary(
        wrap_scipy_function("ndtri"),
        lambda x, y: (0.5 * y * y).apply_operation("exp") * math.sqrt(math.tau),
    ),
    "i0": _make_unary(wrap_scipy_function("i0"), lambda x, y: x.apply_operation("i1")),
    "i1": _make_unary(
        wrap_scipy_function("i1"), lambda x, y: x.apply_operation("i0") - divide_bessel("i1", x, y)
    ),
    "i0e": _make_unary(
        wrap_scipy_function("i0e"), partial(special_derivatives.differentiate_scaled_bessel, 0)
    ),
    "i1e": _make_unary(
        wrap_scipy_function("i1e"), partial(special_derivatives.differentiate_scaled_bessel, 1)
    ),
    "j0": _make_unary(wrap_scipy_function("j0"), lambda x, y: -x.apply_operation("j1")),
    "j1": _make_unary(
        wrap_scipy_function("j1"), lambda x, y: x.apply_operation("j0") - divide_bessel("j1", x, y)
    ),
    "gammainc": _make_incomplete_gamma("gammainc"),
    "gammaincc": _make_incomplete_gamma("gammaincc"),
    "betainc": Operation(
        wrap_scipy_function("betainc", 3), special_derivatives.differentiate_betainc, sharp=True
    ),
    "stdtr": Operation(wrap_scipy_function("stdtr", 2), special_derivatives.differentiate_stdtr),
    "voigt_profile": Operation(
        wrap_scipy_function("voigt_profile", 3), _differentiate_voigt_profile
    ),
    "voigt_dispersion": Operation(
        ir_special.emit_voigt_dispersion,
        _differentiate_voigt_dispersion,
        evaluate=_evaluate_voigt_dispersion,
    ),
}
