"""Polynomials and splines, whose coefficients, values or evaluation points may be traced."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
lazy import scipy.interpolate

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    as_operand,
    call_checked,
    check_argument,
    register,
    register_all,
)
from fastgd.compiler.frontend.library.resampling import wrap_grid_interpolator
from fastgd.compiler.frontend.tracer import as_tracers, find_tape

# Each basis has P[k+1] = (a x + b) P[k] - c P[k-1]. These return (a, b, c) for k.
_RECURRENCES: dict[str, Callable[[int], tuple[float, float, float]]] = {
    "poly": lambda k: (1, 0, 0),
    "cheb": lambda k: (2 if k else 1, 0, 1),
    "leg": lambda k: ((2 * k + 1) / (k + 1), 0, k / (k + 1)),
    "herm": lambda k: (2, 0, 2 * k),
    "herme": lambda k: (1, 0, k),
    "lag": lambda k: (-1 / (k + 1), (2 * k + 1) / (k + 1), k / (k + 1)),
}
_SERIES_CLASSES = {
    **{"Polynomial": "poly", "Chebyshev": "cheb", "Legendre": "leg"},
    **{"Hermite": "herm", "HermiteE": "herme", "Laguerre": "lag"},
}
_ORTHOGONAL_BASES = {
    "legendre": "leg",
    "chebyt": "cheb",
    "hermite": "herm",
    "hermitenorm": "herme",
    "laguerre": "lag",
}
_SPLINE_KINDS = {"linear": 1, "slinear": 1, "quadratic": 2, "cubic": 3}


def _compute_basis(basis: str, x: Any, deg: int) -> Operand:
    """Return the basis polynomials up to degree `deg` at `x`, along a new last axis."""
    x = as_float_operand(x)
    terms: list[Operand] = [0.0, np.ones(x.shape, x.dtype)]
    for a, b, c in map(_RECURRENCES[basis], range(deg)):
        term = (a * x + b) * terms[-1]
        terms.append(term - c * terms[-2] if c else term)
    return np.stack(terms[1:], -1)


def _evaluate_series(basis: str, x: Any, c: Any) -> Operand:
    c = np.atleast_1d(as_float_operand(c))
    return np.tensordot(c, _compute_basis(basis, x, len(c) - 1), (0, -1))


def _evaluate_orthogonal(basis: str, n: Any, x: Any) -> Operand:
    n = as_operand(n)
    check_argument(
        "n", n, is_supported=not find_tape([n]) and n.dtype.kind in "iu" and n.min() >= 0
    )
    is_selected = n[..., None] == np.arange(n.max() + 1)
    return np.sum(np.where(is_selected, _compute_basis(basis, x, n.max()), 0.0), -1)


@register("numpy.vander")
def _make_vandermonde(x: Any, N: int | None = None, increasing: bool = False) -> Operand:
    powers = _compute_basis("poly", x, (len(x) if N is None else N) - 1)
    return powers if increasing else powers[:, ::-1]


@register("numpy.polyfit")
def _fit_polynomial(x: Any, y: Any, deg: int, *, w: Any = None) -> Operand:
    design, y = _make_vandermonde(x, deg + 1), as_float_operand(y)
    if w is not None:
        design, y = (design.T * w).T, (y.T * w).T
    scales = np.linalg.norm(design, axis=0)
    return (np.linalg.lstsq(design / scales, y)[0].T / scales).T


@register("numpy.polyder")
def _differentiate_polynomial(p: Any, m: int = 1) -> Operand:
    p = as_operand(p)
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


class _Series:
    """A `np.poly1d`, or a series of `np.polynomial`, that can be evaluated and differentiated."""

    def __init__(self, make_series: Callable[..., Any], coefficients: Any) -> None:
        self._make_series, self.coef = make_series, as_float_operand(coefficients)

    def __call__(self, x: Any) -> Operand:
        series = self._make_series([1.0])
        if isinstance(series, np.poly1d):
            return _evaluate_series("poly", x, self.coef[::-1])
        offset, scale = series.mapparms()
        basis = _SERIES_CLASSES[type(series).__name__]
        return _evaluate_series(basis, offset + scale * as_operand(x), self.coef)

    def deriv(self, m: int = 1) -> _Series:
        if self._make_series is np.poly1d:
            return _Series(np.poly1d, _differentiate_polynomial(self.coef, m))
        size = len(self.coef)
        columns = [self._make_series(unit).deriv(m).coef for unit in np.eye(size)]
        matrix = np.array([np.pad(column, (0, size - len(column))) for column in columns])
        return _Series(self._make_series, self.coef @ matrix)


def _make_series(kind: Any, coef: Any, domain: Any = None, window: Any = None) -> _Series:
    return _Series(partial(kind, domain=domain, window=window), coef)


class _Spline:
    """A piecewise polynomial, or the linear combination by `weights` of one with vector values."""

    def __init__(
        self, pieces: Any, weights: Operand | None = None, fill_values: Any = None
    ) -> None:
        """`pieces` is a `PPoly`. `fill_values` replace extrapolation below and above its range."""
        self._pieces, self._weights, self._fill_values = pieces, weights, fill_values

    def derivative(self, nu: int = 1) -> _Spline:
        return _Spline(self._pieces.derivative(nu), self._weights)

    def antiderivative(self, nu: int = 1) -> _Spline:
        return _Spline(self._pieces.antiderivative(nu), self._weights)

    def integrate(self, a: Any, b: Any) -> Operand:
        return self.antiderivative()(b) - self.antiderivative()(a)

    def _combine_columns(self, values: Operand) -> Operand:
        return values if self._weights is None else np.tensordot(values, self._weights, 1)

    def __call__(self, x: Any, nu: int = 0) -> Operand:
        x, pieces = as_float_operand(x), self._pieces.derivative(nu)
        low, high = pieces.x[[0, -1]]
        if not find_tape([x]):
            result = self._combine_columns(pieces(x))
        else:
            x = low + (x - low) % (high - low) if pieces.extrapolate == "periodic" else x
            tables: list[Operand] = as_tracers(pieces.x, self._combine_columns(pieces.c), x)
            knots, coefficients, _ = tables
            interval = np.clip(np.searchsorted(pieces.x, x, "right") - 1, 0, len(pieces.x) - 2)
            offset = (x - knots[interval]).reshape(x.shape + (1,) * (coefficients.ndim - 2))
            result = coefficients[0][interval]
            for coefficient in coefficients[1:]:
                result = result * offset + coefficient[interval]
        if self._fill_values is None and pieces.extrapolate:
            return result
        below, above = self._fill_values or (np.nan, np.nan)
        x = x.reshape(x.shape + (1,) * (result.ndim - x.ndim))
        return np.where(x < low, below, np.where(x > high, above, result))


def _convert_spline(spline: Any) -> Any:
    """Return a `BSpline` as a `PPoly`. `PPoly.from_spline` takes only scalar values."""
    knots = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    factorials = np.cumprod([1, *range(1, spline.k + 1)])
    terms = [spline(knots[:-1], nu) / factorials[nu] for nu in range(spline.k, -1, -1)]
    return scipy.interpolate.PPoly(np.array(terms), knots, spline.extrapolate)


def _make_identity(y: Operand, **constants: Any) -> Any:
    """Return one basis vector for each of the values `y`, and refuse traced `constants`."""
    for name, value in constants.items():
        check_argument(name, value, is_supported=not find_tape([value]))
    check_argument("len(y)", len(y), is_supported=len(y) <= 1024)
    return np.eye(len(y))


def _check_boundary(bc_type: Any) -> None:
    """Refuse boundary values, which would add a constant term, and periodicity."""
    ends = bc_type if isinstance(bc_type, tuple) else [bc_type]
    is_linear = all(
        end in (None, "not-a-knot", "natural", "clamped", (1, 0), (2, 0)) for end in ends
    )
    check_argument("bc_type", bc_type, is_supported=is_linear)


@register("scipy.interpolate.CubicSpline")
def _make_cubic_spline(
    x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> _Spline:
    check_argument("axis", axis, is_supported=axis == 0)
    _check_boundary(bc_type)
    pieces = scipy.interpolate.CubicSpline(x, _make_identity(y, x=x), 0, bc_type, extrapolate)
    return _Spline(pieces, as_operand(y))


@register("scipy.interpolate.make_interp_spline")
def _make_interpolating_spline(
    x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None
) -> _Spline:
    _check_boundary(bc_type)
    spline = scipy.interpolate.make_interp_spline(x, _make_identity(y, x=x, t=t), k, t, bc_type)
    return _Spline(_convert_spline(spline), as_operand(y))


@register("scipy.interpolate.BSpline")
def _make_bspline(t: Any, c: Any, k: int, extrapolate: Any = True) -> _Spline:
    spline = scipy.interpolate.BSpline(t, _make_identity(c, t=t), k, extrapolate)
    return _Spline(_convert_spline(spline), as_operand(c))


@register("scipy.interpolate.PchipInterpolator")
def _make_monotone_spline(x: Any, y: Any) -> _Spline:
    x, y = np.asarray(x, float), as_float_operand(y)
    check_argument("y.shape", y.shape, is_supported=y.ndim == 1 and len(y) > 2)
    h = np.diff(x)
    m = np.diff(y) / h
    w1, w2 = 2 * h[1:] + h[:-1], h[1:] + 2 * h[:-1]
    inner = np.where(m[:-1] * m[1:] > 0, (w1 + w2) / (w1 / m[:-1] + w2 / m[1:]), 0.0)
    h0, h1, m0, m1 = h[[0, -1]], h[[1, -2]], m[[0, -1]], m[[1, -2]]
    ends = ((2 * h0 + h1) * m0 - h0 * m1) / (h0 + h1)
    overshoots = (np.sign(m0) != np.sign(m1)) & (abs(ends) > 3 * abs(m0))
    ends = np.where(np.sign(ends) == np.sign(m0), np.where(overshoots, 3 * m0, ends), 0.0)
    weights = np.concatenate([y, ends[:1], inner, ends[1:]])
    pieces = scipy.interpolate.CubicHermiteSpline(x, *np.split(_make_identity(weights), 2))
    return _Spline(pieces, weights)


def _get_fill_values(fill_value: Any) -> Any:
    if isinstance(fill_value, str):
        return None
    return fill_value if isinstance(fill_value, tuple) else (fill_value, fill_value)


@register("scipy.interpolate.interp1d")
def _make_interp1d(
    x: Any,
    y: Any,
    kind: str = "linear",
    *,
    bounds_error: bool | None = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> _Spline:
    """Return the interpolant. Where SciPy would raise a bounds error, it gives NaN."""
    check_argument("kind", kind, is_supported=kind in _SPLINE_KINDS)
    check_argument("y.ndim", np.ndim(y), is_supported=np.ndim(y) == 1)
    check_argument("x", x, is_supported=not find_tape([x]))
    order = np.argsort(x := np.asarray(x))
    y, weights = (_make_identity(y), as_operand(y)[order]) if find_tape([y]) else (y[order], None)
    spline = scipy.interpolate.make_interp_spline(x[order], y, _SPLINE_KINDS[kind])
    fill_values = _get_fill_values(
        np.nan if bounds_error in (None, True) and not isinstance(fill_value, str) else fill_value
    )
    return _Spline(_convert_spline(spline), weights, fill_values)


def _convert_interpolant(original: Any) -> Callable[..., Any]:
    name, interpolate = type(original).__name__, scipy.interpolate
    if name == "interp1d":
        kind = getattr(original, "_kind", None)
        if kind == "spline":
            kind = ("zero", "slinear", "quadratic", "cubic", "higher")[min(original._spline.k, 4)]
        options = {"bounds_error": original.bounds_error, "fill_value": original.fill_value}
        return _make_interp1d(original.x, original.y, str(kind), **options)
    if isinstance(original, interpolate.UnivariateSpline):
        check_argument("ext", original.ext, is_supported=original.ext == 0)
        original = interpolate.BSpline(*original._eval_args)
    check_argument("axis", original.axis, is_supported=original.axis == 0)
    return _Spline(
        original if isinstance(original, interpolate.PPoly) else _convert_spline(original)
    )


class _InterpolantProxy:
    """One of SciPy's splines, which can be called with a tracer."""

    def __init__(self, original: Any) -> None:
        self._original = original

    @cached_property
    def _traced(self) -> Callable[..., Any]:
        return call_checked(type(self._original).__name__, _convert_interpolant, self._original)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return (self._traced if find_tape([x]) else self._original)(x, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._original, name)
        if name in ("derivative", "antiderivative"):
            return lambda *args, **kwargs: _InterpolantProxy(attribute(*args, **kwargs))
        return attribute


def wrap_interpolant(value: object) -> Any:
    """Return a proxy if `value` is a SciPy spline; else `value`."""
    names = {
        c.__name__ for c in type(value).__mro__ if c.__module__.startswith("scipy.interpolate")
    }
    if "RegularGridInterpolator" in names:
        return wrap_grid_interpolator(value)
    is_supported = names & {"PPoly", "BSpline", "UnivariateSpline", "interp1d"}
    return _InterpolantProxy(value) if is_supported else value


for _name, _basis in _ORTHOGONAL_BASES.items():
    register(f"eval_{_name}")(partial(_evaluate_orthogonal, _basis))
for _class_name, _basis in _SERIES_CLASSES.items():
    register(f"numpy.polynomial.{_class_name}")(
        partial(
            lambda name, *args, **kwargs: _make_series(
                getattr(np.polynomial, name), *args, **kwargs
            ),
            _class_name,
        )
    )
    register(f"numpy.polynomial.{_basis}vander")(partial(_compute_basis, _basis))
    if _basis != "poly":  # The elementwise functions include `polyval`, by Horner's rule.
        register(f"numpy.polynomial.{_basis}val")(partial(_evaluate_series, _basis))
register_all(
    "numpy",
    polymul=lambda a1, a2: np.convolve(a1, a2),
    poly1d=lambda c_or_r: _Series(np.poly1d, c_or_r),
)
register_all(
    "scipy.interpolate",
    splev=lambda x, tck, der=0: _make_bspline(tck[0], tck[1], tck[2])(x, der),
)
register_all(
    "numpy.polynomial",
    polyval2d=lambda x, y, c: np.sum(
        _compute_basis("poly", x, len(c) - 1)
        @ as_operand(c)
        * _compute_basis("poly", y, len(c[0]) - 1),
        -1,
    ),
)
