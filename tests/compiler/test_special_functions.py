"""Every elementwise function matches NumPy or SciPy in value, and mpmath in its derivatives."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.frontend.tracer import TRACED_FUNCTIONS
from fastgd.compiler.ir.elementwise import COMPARISONS, apply_operation, cast_node
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import BOOL, FLOAT64, Graph, TensorType
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.structural import make_constant
from fastgd.compiler.passes.differentiate import compute_gradient
from fastgd.kernels.model.operations import OPERATIONS
from tests.compiler.pointwise import assert_close_at, compile_emitter, evaluate_pointwise, make_grid
from tests.compiler.support import compile_graph
from tests.support import trace_function

DTYPES = [np.float64, np.float32]
INF, NAN = math.inf, math.nan


def mirror_points(*magnitudes):
    return [*magnitudes, *(-x for x in magnitudes)]


def list_value_points(dtype, arity):
    """Return zeros, denormals, poles, the thresholds of overflow, infinities and NaN."""
    info = np.finfo(dtype)
    edges = [0.0, info.tiny / 8, 1e-20, 0.3, 1, 2, 2.5, 3, 40, 1e7, info.max / 4, INF]
    if arity == 1:
        exp_limits = math.log(info.max) - 0.01, 3 - math.log(info.tiny)
        edges += [*exp_limits, 1 - info.eps, 1 + info.eps, 35, 171.5, 1e15, 1e22]
        edges += [*np.geomspace(1e-9, 1e9, 120), *np.linspace(0.01, 12, 300)]
    return [*mirror_points(*edges), NAN]


REAL = [0.0, *mirror_points(2**-30, 0.02, 0.19, 0.45, 0.9, 2.25, 7.5, 12, 25)]
POSITIVE = [2**-30, 0.02, 0.45, 1, 2.25, 12, 25, 1e4, 1e9]
NONZERO = mirror_points(*POSITIVE)
UNIT = [0.0, *mirror_points(2**-30, 0.02, 0.45, 0.9, 1 - 2**-20)]
PROBABILITY = [2**-60, 2**-20, 0.02, 0.3, 0.5, 0.9, 1 - 2**-20]
TAILS = [*REAL, *mirror_points(49, 60, 1e4, 1e8)]
GAMMA = [*POSITIVE[:-2], -0.02, -0.7, -1.25, -2.999, -20.3]
PAIR = [-7.5, -0.45, 0.02, 2.25]
SHAPES = [0.3, 1, 2, 40]


class Row(NamedTuple):
    reference: Any  # The function in mpmath, or None if it is piecewise constant.
    axes: list = [REAL]  # noqa: RUF012  # The points at which derivatives are compared.
    ulp: float = 4  # The tolerance of values.
    # The tolerance also covers this absolute error, in ulp of 1, as near a root.
    absolute_ulp: float = 0
    # The points at which values are compared, where they are not `list_value_points`.
    value_axes: list | None = None
    # The tolerance of derivatives, as a multiple of the default.
    slack: float = 1


def compute_voigt(x, sigma, gamma):
    if abs(sigma) < 1e-9:
        # The series in sigma^2 of the convolution of the Lorentzian with a Gaussian.
        z = mp.mpc(x, gamma)
        return (1j / (mp.pi * z) * (1 + (sigma / z) ** 2 + 3 * (sigma / z) ** 4)).real
    z = mp.mpc(x, gamma) / (sigma * mp.sqrt(2))
    return (mp.exp(-z * z) * mp.erfc(-1j * z)).real / (sigma * mp.sqrt(2 * mp.pi))


def compute_stdtr(df, t):
    return 0.5 + t * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df) / mp.sqrt(df) / mp.beta(
        df / 2, 0.5
    )


def compute_log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def compute_gammainc(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def compute_gammaincc(a, x):
    return 1 - compute_gammainc(a, x)


def compute_boxcox(x, power):
    return mp.log(x) * mp.hyp1f1(1, 2, power * mp.log(x))


def compute_inverse_boxcox(y, power):
    return mp.exp(mp.log1p(power * y) / power if power else y)


POWERS = [0.0, -0.1, 2**-30, 0.01, 0.125]
FINITE = [*mirror_points(0.0, 1e-20, 0.3, 1, 2, 2.5, 3, 12), NAN]
BETA_AXES = [[*FINITE, 40, 1e12]] * 2
# For the functions that are sums of a fixed length.
MODERATE, ORDERS = POSITIVE[1:-2], [0.0, 0.3, 1, 2.5]
SERIES_POINTS = [0.0, 1e-8, *MODERATE, 80, -0.3, -2, INF, NAN]
CONSTANT = ["floor", "ceil", "trunc", "rint", "sign", "signbit", "gammasgn", "logical_not"]
CONSTANT += ["isnan", "isinf", "isfinite"]
BINARY_CONSTANT = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
BINARY_CONSTANT += ["logical_and", "logical_or", "logical_xor", "floor_divide"]
ROWS = {
    **dict.fromkeys(CONSTANT, Row(None, [[-0.45, 2.25]], 0)),
    **dict.fromkeys(BINARY_CONSTANT, Row(None, [PAIR, [0.3, -2]], 0)),
    "heaviside": Row(None, [PAIR, PAIR], 0),
    "add": Row(operator.add, [PAIR, PAIR], 0.5),
    "subtract": Row(operator.sub, [PAIR, PAIR], 0.5),
    "multiply": Row(operator.mul, [PAIR, PAIR], 0.5),
    "divide": Row(operator.truediv, [REAL, NONZERO], 0.5),
    "negative": Row(operator.neg, ulp=0),
    **dict.fromkeys(["positive", "conjugate"], Row(operator.pos, ulp=0)),
    **dict.fromkeys(["absolute", "fabs"], Row(abs, [NONZERO], 0)),
    **dict.fromkeys(["maximum", "fmax"], Row(max, [PAIR, [0.3, -2]], 0)),
    **dict.fromkeys(["minimum", "fmin"], Row(min, [PAIR, [0.3, -2]], 0)),
    "copysign": Row(lambda a, b: abs(a) * mp.sign(b), [PAIR, PAIR], 0),
    "remainder": Row(lambda a, b: a - b * mp.floor(a / b), [PAIR, [0.7, -2]], 0),
    "fmod": Row(lambda a, b: a - b * int(a / b), [PAIR, [0.7, -2]], 0),
    "square": Row(lambda x: x * x),
    "reciprocal": Row(lambda x: 1 / x, [NONZERO]),
    "sqrt": Row(mp.sqrt, [POSITIVE], 0.5),
    "cbrt": Row(lambda x: mp.sign(x) * mp.cbrt(abs(x)), [NONZERO]),
    **dict.fromkeys(
        ["power", "float_power"], Row(mp.power, [POSITIVE[1:-1], [-3, 0.0, 0.5, 1, 2]])
    ),
    **dict.fromkeys(["deg2rad", "radians"], Row(mp.radians)),
    **dict.fromkeys(["rad2deg", "degrees"], Row(mp.degrees)),
    "exp": Row(mp.exp, ulp=1.5),
    "exp2": Row(lambda x: 2**x, ulp=1.5),
    "exp10": Row(lambda x: 10**x),
    "expm1": Row(mp.expm1),
    "log": Row(mp.log, [POSITIVE], 2),
    "log2": Row(lambda x: mp.log(x, 2), [POSITIVE], 1),
    "log10": Row(mp.log10, [POSITIVE], 1),
    "log1p": Row(mp.log1p, [UNIT + POSITIVE]),
    "logaddexp": Row(lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), [PAIR, [*PAIR, 40]], 40, 1),
    "logaddexp2": Row(lambda a, b: mp.log(2**a + 2**b, 2), [PAIR, [*PAIR, 40]], 40, 1),
    "sin": Row(mp.sin, [[*TAILS, 2.0**70]]),
    "cos": Row(mp.cos, [[*TAILS, 2.0**70]]),
    "tan": Row(mp.tan, [[*TAILS, 2.0**70]]),
    "sinc": Row(mp.sincpi, absolute_ulp=1, value_axes=[[*REAL, 1, 1e9, INF, NAN]], slack=10),
    "sinh": Row(mp.sinh),
    "cosh": Row(mp.cosh),
    "tanh": Row(mp.tanh),
    "arcsin": Row(mp.asin, [UNIT]),
    "arccos": Row(mp.acos, [UNIT]),
    "arctan": Row(mp.atan, [TAILS]),
    "arcsinh": Row(mp.asinh, [TAILS]),
    "arccosh": Row(mp.acosh, [[1 + 2**-20, 1.5, 12, 1e9]]),
    "arctanh": Row(mp.atanh, [UNIT]),
    "arctan2": Row(mp.atan2, [[*PAIR, 1e12], [*PAIR, 0.0]]),
    "hypot": Row(mp.hypot, [[*PAIR, 1e12], [*PAIR, 0.0]], 2),
    "expit": Row(mp.sigmoid, [[*REAL, -50, 50]]),
    "log_expit": Row(lambda x: -mp.log1p(mp.exp(-x)), [TAILS]),
    "softplus": Row(lambda x: mp.log1p(mp.exp(x)), [TAILS]),
    "logit": Row(lambda p: mp.log(p / (1 - p)), [PROBABILITY]),
    "exprel": Row(lambda x: mp.hyp1f1(1, 2, x), slack=10),
    "erf": Row(mp.erf),
    "erfc": Row(mp.erfc, ulp=6),
    "erfcx": Row(lambda x: mp.erfc(x) * mp.exp(x * x), [[*REAL, 8.5, 1e4, 1e8]], 6, slack=10),
    "erfinv": Row(mp.erfinv, [UNIT]),
    "erfcinv": Row(lambda p: mp.erfinv(1 - p), [[*PROBABILITY, 1.5]]),
    "ndtr": Row(mp.ncdf, ulp=6),
    "log_ndtr": Row(compute_log_ndtr, [[*REAL, -11, -1e4, -1e8]], 6, slack=10),
    "ndtri": Row(lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), [PROBABILITY]),
    "gamma": Row(mp.gamma, [GAMMA]),
    "rgamma": Row(mp.rgamma, [[*GAMMA, 0.0, -1, -4]], slack=10),
    "gammaln": Row(lambda x: mp.log(abs(mp.gamma(x))), [[*GAMMA, 1e9]], 8, 16),
    "loggamma": Row(mp.loggamma, [POSITIVE], 8, 2),
    "psi": Row(mp.digamma, [[*GAMMA, 1e9]], 4, 40),
    "betaln": Row(
        lambda a, b: mp.log(abs(mp.beta(a, b))),
        [[*SHAPES, -0.7, 1e9], [0.5, 3, 1e4]],
        100,
        400,
        BETA_AXES,
        10,
    ),
    "beta": Row(mp.beta, [[0.3, 2, 40, -1.5], [0.5, 3.25]], 400, 0, [FINITE] * 2, 10),
    "binom": Row(
        mp.binomial, [[2, 5, 7.25, 40, -1.5], [-1, 0.0, 3, 0.5]], 400, 16, [FINITE] * 2, 10
    ),
    "xlogy": Row(lambda x, y: x * mp.log(y), [[*PAIR, 0.0], POSITIVE]),
    "xlog1py": Row(lambda x, y: x * mp.log1p(y), [[*PAIR, 0.0], UNIT]),
    "entr": Row(lambda x: -x * mp.log(x), [POSITIVE]),
    "rel_entr": Row(lambda x, y: x * mp.log(x / y), [SHAPES, SHAPES], 40, 0, [[*FINITE, 1e30]] * 2),
    "kl_div": Row(
        lambda x, y: x * mp.log(x / y) - x + y, [SHAPES, [0.5, 3]], 40, 10, [[*FINITE, 1e30]] * 2
    ),
    "huber": Row(lambda d, r: r * r / 2 if abs(r) < d else d * (abs(r) - d / 2), [SHAPES, PAIR]),
    "pseudo_huber": Row(
        lambda d, r: d * (mp.hypot(d, r) - d),
        [SHAPES, [*PAIR, 0.0]],
        20,
        1,
        [FINITE[:-1], [*FINITE, INF]],
        10,
    ),
    "boxcox": Row(compute_boxcox, [POSITIVE, POWERS], 400, 0, [[*FINITE, INF], POWERS], 10),
    "boxcox1p": Row(
        lambda x, p: compute_boxcox(1 + x, p),
        [POSITIVE, POWERS],
        40,
        0,
        [[*FINITE, INF], POWERS],
        10,
    ),
    "inv_boxcox": Row(compute_inverse_boxcox, [PAIR, POWERS], 40, 0, [FINITE, POWERS], 10),
    "inv_boxcox1p": Row(
        lambda y, p: compute_inverse_boxcox(y, p) - 1, [PAIR, POWERS], 40, 0, [FINITE, POWERS], 10
    ),
    "i0": Row(functools.partial(mp.besseli, 0)),
    "i1": Row(functools.partial(mp.besseli, 1)),
    "i0e": Row(lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), [TAILS[1:]], slack=10),
    "i1e": Row(lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [TAILS[1:]], slack=10),
    "k0": Row(functools.partial(mp.besselk, 0), [MODERATE], 400, 0, [SERIES_POINTS], 100),
    "k1": Row(functools.partial(mp.besselk, 1), [MODERATE], 400, 0, [SERIES_POINTS], 100),
    **{
        name: Row(reference, [ORDERS[1::2], MODERATE[::2]], 2000, 0, [ORDERS, SERIES_POINTS], 100)
        for name, reference in {
            "iv": mp.besseli,
            "ive": lambda v, z: mp.besseli(v, z) * mp.exp(-z),
            "kv": mp.besselk,
            "kve": lambda v, z: mp.besselk(v, z) * mp.exp(z),
        }.items()
    },
    "exp1": Row(mp.e1, [MODERATE], 400, 0, [SERIES_POINTS], 100),
    "dawsn": Row(
        lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), [[*PAIR, 0.0]], 100, slack=100
    ),
    "ellipk": Row(mp.ellipk, [UNIT], 20, 0, [[*SERIES_POINTS, 1 - 2**-20, -1e9, -INF]], 100),
    "ellipe": Row(
        mp.ellipe,
        [[-7.5, -0.9, 0.0, 0.45, 0.9]],
        100,
        0,
        [[*SERIES_POINTS, 1 - 2**-20, -1e9, -INF]],
        100,
    ),
    "j0": Row(mp.j0),
    "j1": Row(mp.j1),
    "gammainc": Row(compute_gammainc, [SHAPES, [2**-20, 0.5, 3, 45]], slack=1000),
    "gammaincc": Row(compute_gammaincc, [SHAPES, [2**-20, 0.5, 3, 45]], slack=1000),
    "chdtr": Row(
        lambda df, x: compute_gammainc(df / 2, x / 2),
        [[1, 5], [0.5, 9]],
        value_axes=[FINITE] * 2,
        slack=1000,
    ),
    "chdtrc": Row(
        lambda df, x: compute_gammaincc(df / 2, x / 2),
        [[1, 5], [0.5, 9]],
        value_axes=[FINITE] * 2,
        slack=1000,
    ),
    "betainc": Row(
        lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
        [[0.3, 2, 40], [1, 7.5], [0.02, 0.7]],
        value_axes=[[0.0, -1, 1e-20, 1, 1e7, INF, NAN]] * 3,
        slack=1000,
    ),
    "stdtr": Row(compute_stdtr, [[0.5, 3, 50], [-25, -0.5, 0.0, 2]], slack=1000),
    "voigt_profile": Row(
        compute_voigt,
        [[0.0, 0.7, -9, 11, 1e4], [0.0, 2**-10, 1, -1], [0.5, 3]],
        value_axes=[FINITE] * 3,
        slack=1000,
    ),
}


# The points at which values are not compared.
EXCLUDED_POINTS = {
    # SciPy overflows at denormal arguments.
    **dict.fromkeys(["gammaln", "loggamma"], lambda x: (x != 0) & (abs(x) < 1e-308)),
    # SciPy loses digits next to the poles.
    "psi": lambda x: (x < -0.5) & (x % 1 != 0) & (abs(x - np.rint(x)) < 0.1),
    # The sign of infinity is arbitrary where both operands are poles.
    "beta": lambda a, b: (a <= 0) & (b <= 0) & (a % 1 == 0) & (b % 1 == 0),
    # In float32, expm1 overflows a little before the quotient would.
    "exprel": lambda x: (x > 88.72) & (x < 93.3),
}


def get_function(name):
    return vars(np).get(name) or getattr(special, name)


def evaluate_named(name, points, dtype, order=2):
    function = get_function(name)
    return evaluate_pointwise(lambda *operands: function(*operands), points, dtype, order)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ROWS)
def test_values_match_numpy_and_scipy(name, dtype):
    row, info = ROWS[name], np.finfo(dtype)
    axes = row.value_axes or [list_value_points(dtype, len(row.axes))] * len(row.axes)
    points = make_grid(*axes).astype(dtype).astype(float)
    with np.errstate(all="ignore"):
        if name in EXCLUDED_POINTS:
            points = points[:, ~EXCLUDED_POINTS[name](*points)]
        # Floor division rounds as the dtype does. All else is compared with the float64 result.
        operands = points.astype(dtype) if name in ("floor_divide", "remainder") else points
        expected = get_function(name)(*operands).astype(dtype).astype(float)
        ulp = row.ulp
        if name in ("erfc", "erfcx", "ndtr", "log_ndtr"):
            ulp += np.minimum(points[0] ** 2, 1500)  # SciPy rounds the square of the argument.
        tolerance = info.eps * (ulp * abs(expected) + row.absolute_ulp)
    # SciPy flushes some denormal results to 0, but the elementary functions must not.
    floor = 2 * info.smallest_subnormal if name in vars(np) else info.tiny
    actual = evaluate_named(name, points, dtype, order=1).value
    assert_close_at(points, actual, expected, tolerance + (floor if row.ulp else 0))


@functools.cache
@mp.workdps(130)
def compute_reference(name):
    """Return the points, and the values and two derivatives there by 130-digit differences."""
    row = ROWS[name]
    points = make_grid(*row.axes).astype(np.float32).astype(float)
    arity, count = points.shape
    value, first, second = np.zeros(count), np.zeros(points.shape), np.zeros((arity, arity, count))
    step, units = mp.mpf(2) ** -120, np.eye(arity, dtype=int)
    for index, point in enumerate(points.T if row.reference else ()):

        @functools.cache
        def evaluate_at(*offsets, point=point):
            return row.reference(
                *(x + int(k) * step for x, k in zip(point.tolist(), offsets, strict=True))
            )

        value[index] = evaluate_at(*[0] * arity)
        for (i, u), (j, v) in itertools.product(enumerate(units), repeat=2):
            first[i, index] = (evaluate_at(*2 * u) - evaluate_at(*-2 * u)) / (4 * step)
            corners = evaluate_at(*u + v) - evaluate_at(*u - v) - evaluate_at(*v - u)
            second[i, j, index] = (corners + evaluate_at(*-u - v)) / (4 * step**2)
    return points, value, first, second


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ROWS)
def test_derivatives_match_mpmath(name, dtype):
    points, value, first, second = compute_reference(name)
    actual, slack = evaluate_named(name, points, dtype), ROWS[name].slack
    if dtype == np.float64:
        first_rtol, second_rtol = 1e-13 * slack, max(1e-10, 1e-9 * slack / 10)
    else:
        first_rtol, second_rtol = min(4e-6 * slack, 2e-4), min(2e-4 * slack, 1e-2)
    limits, scales = np.finfo(dtype), np.maximum(abs(points), 1)
    # A derivative's error is measured against its own change when the operands are perturbed.
    first_scale = abs(first) + 0.02 * (abs(second) * abs(points)).sum(axis=1)
    second_scale = abs(second) + 0.01 * abs(first)[:, None] / scales
    is_saturating = dtype == np.float32 and name in ("tanh", "expit")
    if slack >= 1000 or is_saturating:
        # These derivatives come from values, and so have only their absolute accuracy.
        first_scale += abs(value) / (1 if is_saturating else scales)
        second_scale += abs(value) / (1 if is_saturating else scales * scales[:, None])
    is_representable = (
        np.maximum(abs(first).max(axis=0), abs(second).max(axis=(0, 1))) < limits.max / 100
    ) & (abs(value) < limits.max)
    for result, expected, tolerance in (
        (actual.first, first, first_rtol * first_scale),
        (actual.second, second, second_rtol * second_scale),
    ):
        tolerance += max(limits.tiny, 1e-50, limits.eps * ROWS[name].absolute_ulp)
        assert_close_at(*(x[..., is_representable] for x in (points, result, expected, tolerance)))


POLYNOMIAL_BASES = {
    "eval_legendre": np.polynomial.Legendre,
    "eval_chebyt": np.polynomial.Chebyshev,
    "eval_hermite": np.polynomial.Hermite,
    "eval_hermitenorm": np.polynomial.HermiteE,
    "eval_laguerre": np.polynomial.Laguerre,
}


@pytest.mark.parametrize("name", POLYNOMIAL_BASES)
def test_orthogonal_polynomials(name):
    function, polynomial = get_function(name), POLYNOMIAL_BASES[name].basis(5)
    for order, actual in enumerate(evaluate_pointwise(lambda x: function(5, x), [REAL])):
        assert_allclose(actual.ravel(), polynomial.deriv(order)(REAL), rtol=1e-12, atol=1e-14)


def test_every_elementwise_function_has_a_row():
    # `add`, `psi` and so on are the names of ufuncs, and "numpy.clip" that of another function.
    ufuncs = {
        get_function(name).__name__
        for name in TRACED_FUNCTIONS
        if isinstance(vars(np).get(name) or vars(special).get(name), np.ufunc)
        and get_function(name).signature is None
        and any("d" in types.partition("-")[0] for types in get_function(name).types)
    }
    assert not ufuncs - {*ROWS, *POLYNOMIAL_BASES}


@pytest.mark.parametrize("name", OPERATIONS)
def test_emitters_match_the_evaluator_at_any_lane_count(name):
    operation = OPERATIONS[name]
    operands = np.random.default_rng(0).uniform(0.1, 0.9, (operation.arity, 7)).astype(np.float32)
    if name == "polygamma":
        operands[0] = 2
    graph, operand_type = Graph(), TensorType((7,), FLOAT64)
    nodes = [make_constant(graph, number, operand_type) for number in range(operation.arity)]
    if name == "where":
        nodes[0] = cast_node(nodes[0], BOOL)
    (expected,) = evaluate_graph([apply_operation(name, *nodes)], {}, operands)
    for emit, lanes in (operation.emit, 1), (operation.emit, 3), (operation.exact_emit, 3):
        if emit:
            actual = compile_emitter(emit, operation.arity, np.float32, lanes)(*operands)
            assert_allclose(actual, expected, rtol=2e-6, atol=1e-7)
    actual = compile_emitter(operation.emit, operation.arity, np.float64)(*operands)
    assert_allclose(actual, expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_program_of_all_operations_matches_the_evaluator(dtype):
    graph, outputs = Graph(), []
    x = read_argument(graph, Argument("x", 0, 19, np.dtype(dtype)))
    operands = [apply_operation("multiply", x, factor) for factor in (1, 0.7, 0.4)]
    for name, operation in OPERATIONS.items():
        if name not in (*COMPARISONS, "where"):
            arguments = [2, x] if name == "polygamma" else operands[: operation.arity]
            value = apply_operation(name, *arguments)
            outputs += [value, compute_gradient(value, x)]
    regions = {"x": np.linspace(0.1, 0.9, 19, dtype=dtype)}
    actual, tolerance = compile_graph(outputs, ["x"])(regions), np.finfo(dtype).eps ** 0.55
    assert_allclose(actual, evaluate_graph(outputs, regions), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("field", ["emit", "exact_emit"])
def test_results_that_become_indices_are_exact(field, dtype):
    def apply_emitter(name, *operands):
        return compile_emitter(getattr(OPERATIONS[name], field), len(operands), dtype)(*operands)

    k = np.arange(-100.0, 100)
    assert_array_equal(apply_emitter("power", 2.0, k), 2**k)
    assert_array_equal(apply_emitter("exp2", k), 2**k)
    assert_array_equal(apply_emitter("log2", 2**k), k)
    k = np.arange(11.0)
    assert_array_equal(apply_emitter("log10", 10**k), k)
    if field == "exact_emit":
        assert_array_equal(apply_emitter("power", k[:, None], k[:7]), k[:, None] ** k[:7])
        assert_array_equal(apply_emitter("exp10", k), 10**k)
        assert_array_equal(apply_emitter("hypot", 20 * k, 21 * k), 29 * k)


@pytest.mark.parametrize("dtype", DTYPES)
def test_power_is_accurate_for_huge_results(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    base = np.exp(rng.normal(0, 3, 4000)).astype(dtype)
    exponent = (rng.uniform(-0.95, 0.95, 4000) * np.log(info.max) / np.log(base)).astype(dtype)
    actual = compile_emitter(OPERATIONS["power"].emit, 2, dtype)(base, exponent)
    assert_allclose(actual, base.astype(float) ** exponent.astype(float), rtol=20 * info.eps)


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_float32_sigmoids_saturate_at_one(name):
    x = np.linspace(0, 20, 20_000).astype(np.float32)
    actual = compile_emitter(OPERATIONS[name].emit, 1, np.float32)(x)
    assert_allclose(actual, get_function(name)(x.astype(float)), rtol=5e-7)
    assert actual.max() == actual[x > 11].min() == 1


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_a_tie_splits_the_derivative(name):
    assert evaluate_named(name, [[2.0], [2.0]], np.float32).first.tolist() == [[0.5], [0.5]]


def test_log_of_expit_has_a_derivative_in_the_float32_tail():
    result = evaluate_pointwise(lambda z: np.log(special.expit(z)), [[-50.0, -80]], np.float32)
    assert_allclose(result.first, 1, rtol=1e-6)


@pytest.mark.parametrize("order", [0, 1, 2, 3, 7])
def test_polygamma(order):
    x = np.array([*GAMMA, 1e9])
    result = evaluate_pointwise(lambda x: special.polygamma(order, x), [x])
    for extra_order, actual in enumerate([result.value, result.first[0], result.second[0, 0]]):
        assert_allclose(actual, special.polygamma(order + extra_order, x), rtol=1e-12)


def replace_in_place(x):
    y = np.log(x)
    np.nan_to_num(y, False, posinf=1, neginf=-2)
    return y


ARGUMENT_CASES = {
    "nan_to_num copy": lambda x: np.nan_to_num(np.log(x), True, 3, 4, 5),
    "nan_to_num in place": replace_in_place,
    "nan_to_num to infinity": lambda x: np.nan_to_num(x, nan=INF, posinf=7),
    "isclose": lambda x: np.isclose(x, [INF, 0, 0.4, 1234.5001, -INF, NAN], 1e-6),
    "isclose equal_nan": lambda x: np.isclose(x, x, equal_nan=True),
    "round": lambda x: np.round(x, -2) + np.around(x, decimals=1),
    "clip": lambda x: np.clip(x, max=1) + np.clip(x, 2, 0) + np.clip(x),
    "polyval": lambda x: np.polyval([1, -2, 3], x),
    "tensor polyval": lambda x: np.polynomial.polynomial.polyval(x, np.eye(6)[:3] + 1)[1],
    "select": lambda x: np.select([x > 1, x > 0], [x, 2 * x], default=-1),
    "piecewise": lambda x: np.piecewise(
        x, np.stack([x < 1, x < 0]), [lambda t, k: k * t, 2, 3], k=4
    ),
    "multigammaln": lambda x: special.multigammaln(np.where(np.isfinite(x), abs(x), 0) + 2, 3),
    "xlogy of data": lambda x: special.xlogy(x, np.arange(6.0)) + special.xlog1py(x, 2),
}


@pytest.mark.parametrize("name", ARGUMENT_CASES)
def test_arguments_have_numpy_meaning(name):
    x, function = np.array([-3.0, 0, 0.35, 1234.5, INF, NAN]), ARGUMENT_CASES[name]
    with np.errstate(all="ignore"):
        assert_allclose(evaluate_pointwise(function, [x], order=1).value, function(x), rtol=1e-14)


def test_polygamma_of_a_fractional_order_is_refused():
    with pytest.raises(TraceError, match=r"polygamma with n=1\.5"):
        evaluate_pointwise(lambda x: special.polygamma(1.5, x), [[1.0]])


@pytest.mark.parametrize("name", ROWS)
def test_the_interpreter_matches_mpmath(name):
    points, value, first, second = compute_reference(name)
    function, arity = get_function(name), len(points)
    traced = trace_function(
        lambda x: (1.0 * function(*x.reshape(arity, -1))).sum(), points.ravel(), interpreted=True
    )
    actual = traced.evaluate(points.ravel())[1].reshape(points.shape)
    scale = abs(first) + (abs(second) * abs(points)).sum(axis=1) + abs(value)
    assert_close_at(points, actual, first, 1e-10 * scale + 1e-50)
