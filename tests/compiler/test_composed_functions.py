"""Functions that are composed from other traced ones have NumPy's values and true derivatives."""

import cmath
import math
import re
import statistics

import numpy as np
import pandas as pd
import pytest
from numpy import linalg as la
from numpy import polynomial as poly
from numpy.testing import assert_allclose
from scipy import fft, integrate, interpolate, linalg, ndimage, optimize, signal, special, stats
from scipy.spatial import distance
from scipy.spatial.transform import Rotation

from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.passes.differentiate import compute_gradient
from tests.compiler.test_tracing import assert_trace_matches, reduce_to_scalar
from tests.compiler.tracing_support import trace_graph

RNG = np.random.default_rng(1)
POINT, DATA = RNG.uniform(0.2, 0.9, 12), RNG.normal(size=(5, 12))
KNOTS, QUERIES = np.cumsum(RNG.uniform(0.5, 1, 12)) / 9, np.linspace(0.0, 1.3, 7)
FRAME = pd.DataFrame({"a": DATA[0], "b": DATA[1]})
HAS_NAN = np.where(DATA > 1, np.nan, DATA)
SPLINES = [
    interpolate.CubicSpline(KNOTS, DATA.T),
    interpolate.PchipInterpolator(KNOTS, DATA[0]),
    interpolate.UnivariateSpline(KNOTS, DATA[0]),
    interpolate.make_interp_spline(KNOTS, DATA[0], 2).derivative(),
    interpolate.interp1d(KNOTS, DATA[0], "cubic"),
    interpolate.interp1d(KNOTS[3:7], DATA[0, :4], bounds_error=False, fill_value=(1, 2)),
]
IMAGE_MODES = "reflect", "mirror", "nearest", "wrap", "constant"
STRUCTURES = None, "gen", "sym", "diagonal", "tridiagonal", "upper triangular", "lower triangular"


def make_matrix(x, size=4):
    return np.sin(np.outer(x[:size], x[-size:]) * 9 + DATA[:size, :size])


def make_stack(x):
    return np.stack([make_matrix(x), make_matrix(x[::-1]).T])


def make_covariance(x):
    return make_matrix(x) @ make_matrix(x).T + np.eye(4)


def compose_eigenpairs(values, vectors):
    """Return a result that does not depend on the signs of `vectors`."""
    return vectors * np.exp(values)[..., None, :] @ np.swapaxes(vectors, -1, -2)


def compose_singular_triples(u, values, vh):
    return u[:, : len(values)] * np.exp(values) @ vh[: len(values)]


def copy_where_positive(x):
    result = np.ones(12, np.result_type(x, float))
    np.copyto(result, x, where=DATA[0] > 0)
    return result


def update_complex_buffer(x):
    buffer = np.zeros((2, 6), complex)
    row, conjugate = buffer[1], buffer.conj()
    buffer[:, :3] = x[:3] * (1 + 2j)
    row *= np.exp(1j * x[6:])
    buffer[0, 5] = x[4]
    return [buffer.real, buffer.imag, row.imag, conjugate.real]


def assign_column(x):
    frame = FRAME.copy()
    frame["c"] = frame["a"] * x
    groups = frame["c"].groupby(frame["a"] > 0)
    totals = frame.groupby(frame["b"] > 0)["c"].sum()
    return [
        (frame.copy().c - frame["b"]).abs().pow(3),
        groups.transform("mean"),
        totals,
        frame.loc[frame["b"] > 0, "c"],
    ]


LINEAR_ALGEBRA = {
    "solve stacks": lambda x: [
        la.solve(make_stack(x), x[:4]),
        la.solve(make_matrix(x), make_stack(x)),
        la.solve(DATA[:4, :4], make_stack(x)),
        la.inv(x.reshape(3, 2, 2)),
        la.inv(x.reshape(-1, 1, 1)),
    ],
    "determinants of stacks": lambda x: [la.det(make_stack(x)), *la.slogdet(make_stack(x))],
    "assume_a": lambda x: [
        linalg.solve(make_matrix(x), x[:4], lower, assume_a=structure)
        for structure in STRUCTURES
        for lower in (False, True)
    ],
    "solve options": lambda x: [
        linalg.solve(make_matrix(x), x[:4], transposed=True),
        linalg.solve(make_matrix(x) + 4 * np.eye(4), x[:4], assume_a="pos"),
        linalg.inv(make_matrix(x), assume_a="sym", lower=True),
        linalg.solve_banded((1, 1), x.reshape(3, 4), x[:4]),
        linalg.solve_triangular(make_stack(x), x[:4], "T", True, True),
    ],
    "cholesky of stacks": lambda x: la.cholesky(make_stack(x) + 4 * np.eye(4), upper=True),
    "lyapunov": lambda x: [
        linalg.solve_discrete_lyapunov(make_matrix(x, 3) / 3, make_matrix(x[::-1], 3)),
        linalg.solve_continuous_lyapunov(make_matrix(x, 3) - 3 * np.eye(3), DATA[:3, :3]),
    ],
    "matrix_power": lambda x: [la.matrix_power(make_stack(x), n) for n in (-2, 0, 1)],
    "qr": lambda x: [
        *la.qr(x.reshape(4, 3)),
        *la.qr(x.reshape(4, 3), "complete"),
        *la.qr(make_stack(x)),
        la.qr(x.reshape(3, 4), "r"),
    ],
    "lstsq": lambda x: [
        *la.lstsq(x.reshape(6, 2), x[:6] ** 2)[:3],
        *la.lstsq(np.ones((12, 2)), x),
        *linalg.lstsq(x.reshape(2, 6), DATA[:2])[::2],
        la.pinv(x.reshape(2, 3, 2)),
        linalg.pinv(x.reshape(3, 4)),
    ],
    "eigvalsh": lambda x: [la.eigvalsh(make_matrix(x, n), "UL"[n % 2]) for n in range(1, 6)],
    "eigvalsh of size 16": lambda x: la.eigvalsh(np.kron(make_matrix(x), make_matrix(x).T)),
    "eigh": lambda x: [
        compose_eigenpairs(*la.eigh(make_stack(x))),
        compose_eigenpairs(
            *linalg.eigh(make_matrix(x), make_covariance(x), subset_by_index=(1, 2))
        ),
    ],
    "repeated eigenvalues": lambda x: np.exp(
        la.eigvalsh(np.eye(3) + make_matrix(x, 3) - make_matrix(POINT, 3))
    ).sum(),
    "svd": lambda x: [
        compose_singular_triples(*la.svd(x.reshape(3, 4))),
        compose_singular_triples(*linalg.svd(x.reshape(6, 2), False)),
        la.svdvals(make_stack(x)),
        la.cond(make_matrix(x)),
        la.cond(make_matrix(x), 1),
    ],
    "expm": lambda x: [
        linalg.expm(make_stack(x)),
        linalg.expm(50 * (make_matrix(x) - make_matrix(x).T)) / 50,
    ],
    "matrix norms": lambda x: [
        la.norm(make_stack(x), k, (2, 1), True) for k in ("nuc", 2, -2, 1, -np.inf)
    ],
    "vector norms": lambda x: [
        la.vector_norm(make_stack(x), ord=k, axis=(0, 2)) for k in (0, 1, 2, -np.inf)
    ],
    "array API": lambda x: [
        la.matrix_norm(make_stack(x)),
        la.trace(np.matrix_transpose(make_stack(x)), offset=1),
        np.vecdot(make_stack(x), x[:4]),
        np.matvec(make_stack(x), x[:4]),
        np.vecmat(x[:4], make_stack(x)),
        *np.unstack(make_stack(x), axis=1),
    ],
}
ARRAYS = {
    "block": lambda x: [
        np.block([[make_matrix(x), np.ones((4, 1))], [x[:4], 2]]),
        np.block([x[0], x]),
    ],
    "structured": lambda x: [
        linalg.block_diag(make_matrix(x), [[1, 2]], x[0]),
        linalg.toeplitz(x[:3], x[3:7]),
        linalg.hankel(x[:4]),
        linalg.circulant(x[:3]),
        np.vander(x[:4], 3),
        np.diagflat(x[:4].reshape(2, 2), 1),
    ],
    "shapes": lambda x: [
        np.atleast_3d(x) * x[:2],
        np.rollaxis(make_stack(x), 2),
        np.resize(x, (5, 5)),
        *np.broadcast_arrays(x, DATA),
        np.kron(x[:2], make_matrix(x)),
        np.cross(x.reshape(3, 4), DATA[:3, :4], axis=0),
    ],
    "ranges": lambda x: [np.geomspace(x[0], x[1], 4), np.logspace(x[0], x[1], 4, base=2)],
    "predicates": lambda x: (
        x * np.isin(np.digitize(x, KNOTS), [3, 5, 6])
        + np.digitize(x, KNOTS[::-1], True)
        + np.allclose(x, 0.5, atol=1)
        + np.array_equal(x, x)
    ),
    "gradient": lambda x: [
        np.gradient(x),
        np.gradient(x, KNOTS * x[0], edge_order=2),
        *np.gradient(x.reshape(3, 4), 2, KNOTS[:4]),
        np.ediff1d(x, 1, x[:2]),
        np.unwrap(x * 20),
        np.cumulative_sum(DATA * x, axis=1, include_initial=True),
    ],
    "simpson": lambda x: (
        [integrate.simpson(DATA[:, :n] * x[:n], x=KNOTS[:n] * x[0]) for n in (2, 3, 4, 11, 12)]
        + [
            integrate.simpson(DATA * x, dx=x[0], axis=0),
            integrate.cumulative_simpson(x, x=KNOTS, initial=0),
        ]
    ),
    "cov": lambda x: [
        np.cov(x),
        np.cov(x, DATA[0], bias=True),
        np.cov(DATA * x, rowvar=False, fweights=np.arange(5), aweights=x[:5]),
        np.corrcoef(DATA * x),
    ],
    "quantile": lambda x: [
        np.percentile(x, 5),
        np.quantile(DATA * x, [0, 0.3, 1], axis=1, keepdims=True),
    ],
    "NaN reductions": lambda x: [
        f(HAS_NAN + x, axis=1) for f in (np.nanmax, np.nanmin, np.nanstd, np.nanvar)
    ],
    "moments": lambda x: [
        *(f(DATA * x, 1, bias=bias) for f in (stats.skew, stats.kurtosis) for bias in (0, 1)),
        *(f(x) for f in (stats.entropy, stats.gmean, stats.hmean, stats.zscore)),
        stats.entropy(x, KNOTS, 2),
        stats.moment(x, 3),
    ],
    "metrics": lambda x: [
        distance.cdist(x.reshape(4, 3), DATA[:, :3], metric)
        for metric in ("sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation")
    ],
    "pdist": lambda x: [
        distance.squareform(distance.pdist(x.reshape(4, 3))),
        distance.pdist(x.reshape(4, 3), "minkowski", p=3),
        distance.mahalanobis(x[:4], DATA[0, :4], make_covariance(x)),
        distance.jensenshannon(x, KNOTS),
        distance.euclidean(x, DATA[0]),
    ],
    "vectorize": lambda x: [
        np.vectorize(lambda a, b: math.exp(a) if a > b else b)(x[:3, None], KNOTS[5:8]),
        np.vectorize(lambda a: math.sin(a * x[0]), otypes=[float])(KNOTS),
        np.apply_along_axis(lambda row: np.outer(row, x[:2]), 0, DATA),
        np.fromiter((a * a for a in x), float),
    ],
    "math": lambda x: [
        math.remainder(x[0], 0.3),
        math.fma(*x[:3]),
        math.hypot(-x[0]),
        math.dist(x[:2], (1, 2)),
        math.prod(x),
        x[0] * math.isclose(x[0], x[1], rel_tol=0.9),
    ],
    "selections": lambda x: [
        np.partition(x, 3)[:3].sum() + x[np.argpartition(x, 8)[8]] + statistics.fmean(x),
        np.histogram(DATA[0], 4, (-1, 1), weights=x)[0],
        np.choose([0, 1, 1], [x[:3], x[4]]),
        np.compress([1, 0, 1], x.reshape(3, 4), 0),
        np.extract(DATA[0] > 0, x),
        copy_where_positive(x),
    ],
    "variable extents": lambda x: [np.quantile(x, x[0]), ndimage.gaussian_filter1d(x, 3 * x[0])],
    "quad": lambda x: [
        integrate.quad(lambda t, k: math.exp(-k * t * t), 0, 9 * x[1], args=x[0])[0],
        integrate.quad(lambda t: np.exp(-x[0] * (t - x[1]) ** 2), -np.inf, np.inf)[0],
        integrate.quad(lambda t: 1 / (1 + t * t), -np.inf, x[2])[0],
        integrate.quad(math.sqrt, 0, 1)[0],
        integrate.fixed_quad(lambda t, k: np.exp(k * t), 0, x[0], (x[1],), 3)[0],
    ],
    "roots": lambda x: [
        optimize.brentq(lambda t: t - x[0] * math.sin(t) - x[1], 0, 7),
        optimize.bisect(lambda t, c: np.log(t) + c, 9 * x[2], 1e-9, args=(10 * x[3],), xtol=1e-17),
    ],
    "rotations": lambda x: [
        Rotation.from_rotvec(x.reshape(4, 3)).apply(DATA[:4, :3], inverse=True),
        Rotation.from_rotvec(x[:3] - POINT[:3]).as_matrix(),
        (Rotation.from_euler("zyx", x[:3]) * Rotation.from_euler("XZ", x[:2], True)).apply(x[:3]),
        Rotation.from_quat(x[:4], scalar_first=True).inv().apply(DATA[:, :3]),
    ],
    "pandas": assign_column,
}
SIGNALS = {
    "convolve2d": lambda x: [
        function(DATA * x, x[:6].reshape(2, 3), mode, boundary, x[0] if boundary == "fill" else 0)
        for function in (signal.convolve2d, signal.correlate2d)
        for mode in ("full", "same", "valid")
        for boundary in ("fill", "wrap", "symm")
    ],
    "convolve": lambda x: [
        function(*pair, mode)
        for function in (signal.convolve, signal.correlate, signal.fftconvolve)
        for pair in ((DATA, x[:8].reshape(2, 4)), (x[:4], DATA[0]))
        for mode in ("full", "same", "valid")
    ],
    "lfilter": lambda x: [
        *signal.lfilter(x[:2], [2, x[2], x[3]], DATA.T, 0, x[:10].reshape(2, 5)),
        signal.lfilter(x[:3], 2, DATA),
    ],
    "ndimage kernels": lambda x: [
        function(DATA * x, x[:6].reshape(2, 3), mode=mode, cval=2, origin=(0, 1))
        for function in (ndimage.convolve, ndimage.correlate)
        for mode in IMAGE_MODES
    ],
    "ndimage filters": lambda x: [
        *(ndimage.gaussian_filter1d(DATA * x, 2 * x[0], 0, order, radius=3) for order in range(3)),
        ndimage.gaussian_filter(DATA * x, (0, 1.5), mode="nearest"),
        ndimage.uniform_filter(DATA * x, 4),
        ndimage.convolve1d(x, x[:4]),
        ndimage.laplace(DATA * x),
        ndimage.sobel(DATA * x, 0),
    ],
    "linear filters": lambda x: [
        signal.savgol_filter(DATA * x, 5, 2, deriv=1),
        signal.detrend(DATA * x, axis=0),
        signal.filtfilt([1, 2], [1, 0.5], x),
        signal.resample(x, 7),
        abs(signal.hilbert(x)),
        fft.idct(x, norm="ortho"),
    ],
    "fft": lambda x: [
        abs(np.fft.fft(x, 16)) ** 2,
        np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(DATA[0])),
        fft.ifft(fft.fft(x) ** 2).real,
        np.abs(np.fft.fftshift(np.fft.fft2(DATA * x))),
    ],
    "complex scalars": lambda x: [
        part
        for function in (np.exp, np.log, np.sqrt, np.sin, np.cos, np.tanh, np.conj, cmath.exp)
        for z in [function(complex(-x[0], x[1])) / (2 - complex(x[2], 1) ** -1.5)]
        for part in (z.real, np.imag(z), np.angle(z))
    ],
    "complex arrays": lambda x: [
        abs(x[0] + x[1] / (1 + (1j * KNOTS * x[2]) ** x[3])),
        np.abs(np.exp(1j * DATA) @ x - x[0] ** 2j),
        np.angle(np.polyval(x[:3], 1j * KNOTS)) + x.imag,
        abs(la.solve(np.array([[x[0], 1j], [x[1] * 1j, 2]]), [1, 0])),
        np.concatenate([x, np.where(x > 0.5, 1j * x, 2)]).sum().imag,
        (1j * x.reshape(3, 4).mT * x.flat[2]).dot(x[:3]).conj().imag,
    ],
    "series": lambda x: [
        poly.chebyshev.chebval(QUERIES, x[:4]),
        poly.legendre.legval(x, x[:6].reshape(3, 2)),
        poly.hermite.hermval(x, [1, 2, 3]),
        poly.hermite_e.hermevander(x, 3),
        poly.Laguerre(x[:4], domain=[0, 3]).deriv()(x),
        poly.Polynomial(x[:3])(QUERIES),
        np.poly1d(x[:4]).deriv(2)(QUERIES),
        np.polyfit(KNOTS, x, 2, w=KNOTS),
        np.polyfit(x, DATA.T, 1),
        special.eval_legendre(3, x) + special.eval_hermite([[0], [2]], x),
        np.polymul(x[:3], [1, 2]),
        poly.polynomial.polyval2d(x, KNOTS, x[:6].reshape(2, 3)),
    ],
    "complex products": lambda x: [
        np.einsum("i,ji,j->j", np.exp(1j * x), DATA + 2j, x[:5] - 1j).imag,
        np.kron(np.diag([1j * x[0], 2]), x[:2] + 1j).real,
        abs(np.tensordot(DATA * (x + 1j), 1j * x, 1).take([3, 0])),
    ],
    "complex buffers": update_complex_buffer,
    "freqz": lambda x: [
        signal.freqz(x[:4], np.r_[2, x[4:6]], 5, fs=10)[1].imag,
        abs(signal.freqz([1, 2], x[:2], QUERIES)[1]),
        *np.real(signal.freqz(x, worN=4, whole=True)[:1]),
    ],
    "lambertw": lambda x: [
        special.lambertw(x - 0.55).real,
        special.lambertw(np.exp(500 * x)).real,
        special.lambertw(-0.367 + x * 1e-3).real,
    ],
    "sample correlation": lambda x: [
        *stats.pearsonr(x, DATA[0]),
        stats.variation(DATA + 3 * x, axis=1, ddof=1),
    ],
    "distribution summaries": lambda x: [
        stats.norm(x, x[0]).entropy(),
        stats.gamma(2.5, x[1], x).mean(),
        stats.t.std(5, scale=x),
        stats.expon(scale=x).median() + stats.laplace(x, 2).var(),
    ],
    "multivariate_t": lambda x: [
        stats.multivariate_t.logpdf(DATA[:, :4], x[:4], make_covariance(x), 9 * x[5]),
        stats.multivariate_t(x[:2], df=3).pdf(DATA[0, :2]),
    ],
    "splines through variables": lambda x: [
        interpolate.CubicSpline(KNOTS, x, bc_type="natural")(QUERIES, 1),
        interpolate.CubicSpline(KNOTS, x).integrate(0.2, x[0]),
        interpolate.make_interp_spline(KNOTS, x)(x),
        interpolate.BSpline(KNOTS, x[:9], 2)(QUERIES),
        interpolate.interp1d(KNOTS[::-1], x, "quadratic", fill_value="extrapolate")(QUERIES),
    ],
    "splines at variables": lambda x: (
        [spline(x) for spline in SPLINES] + [interpolate.CubicSpline(KNOTS, DATA[0])(x)]
    ),
}
CALLS = LINEAR_ALGEBRA | ARRAYS | SIGNALS
NEEDS_VALUES = {"quad", "vectorize", "variable extents"}  # These branch on a variable.


def make_objective(call):
    def compute_objective(x):
        results = call(x)
        parts = results if isinstance(results, list) else [results]
        # The rank enters too, so that a missing or extra axis changes the value.
        return sum(reduce_to_scalar(np.asarray(part)) + np.ndim(part) for part in parts)

    return compute_objective


@pytest.mark.parametrize("name", CALLS)
def test_value_and_gradient(name):
    assert_trace_matches(make_objective(CALLS[name]), POINT, interpreted_modes=[True])


@pytest.mark.parametrize("name", sorted(CALLS.keys() - NEEDS_VALUES))
def test_value_on_batch_tape(name):
    objective = make_objective(CALLS[name])
    assert trace_graph(objective, POINT).evaluate(POINT) == pytest.approx(objective(POINT), 1e-10)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: la.solve(make_matrix(x), x[:4]),
        lambda x: la.slogdet(make_matrix(x))[1],
        lambda x: la.eigvalsh(make_matrix(x, 3)),
        lambda x: compose_eigenpairs(*la.eigh(make_matrix(x, 3))),
        lambda x: la.svdvals(x.reshape(6, 2)),
        lambda x: la.pinv(x.reshape(6, 2)),
        lambda x: optimize.brentq(lambda t: t**3 + x[0] * t - x[1], 0, 2, xtol=1e-16),
        lambda x: linalg.expm(make_matrix(x, 2)),
    ],
)
def test_second_derivatives(call):
    objective, direction = make_objective(call), DATA[0]
    traced = trace_graph(lambda x, _: objective(x), POINT, direction)
    gradient = compute_gradient(traced.output, traced.inputs[0])
    product = compute_gradient(gradient, *traced.inputs)
    low, middle, high = (objective(POINT + step * direction) for step in (-3e-5, 0, 3e-5))
    assert traced.evaluate(POINT, direction, output=product) @ direction == pytest.approx(
        (low - 2 * middle + high) / 3e-5**2, rel=1e-4
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("first_entry", [0.0, 1e-4, 5.0])
def test_batch_tape_pivots_at_run_time(first_entry, dtype):
    a = np.array([[first_entry, 1, 0.3], [1, 0.2, -0.5], [-0.4, 0.6, 1.2]], dtype)
    tolerance = 100 * np.finfo(dtype).eps
    traced = trace_graph(lambda a: np.prod(la.slogdet(a)), a)
    gradient = traced.evaluate(a, output=compute_gradient(traced.output, traced.inputs[0]))
    assert gradient.dtype == dtype
    assert_allclose(gradient, la.slogdet(a).sign * la.inv(a).T, tolerance, tolerance)
    assert_allclose(trace_graph(la.inv, a).evaluate(a), la.inv(a), tolerance, tolerance)


def test_trace_length_is_independent_of_stack_size():
    def count_steps(stack_size):
        stack = np.tile(DATA[:3, :3], (stack_size, 1, 1))
        return len(Tracing(lambda _, x: la.inv(stack * x[0])).trace_at(POINT).tape)

    assert count_steps(400) <= count_steps(40)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: np.quantile(x, 0.3, method="lower"), "method='lower'"),
        (lambda x: np.cov(x, dtype=float), "'dtype'"),
        (lambda x: distance.pdist(x.reshape(4, 3), "canberra"), "metric='canberra'"),
        (lambda x: distance.euclidean(x, KNOTS, w=KNOTS), "'w'"),
        (lambda x: signal.fftconvolve(DATA * x, DATA, axes=1), "axes=1"),
        (lambda x: signal.savgol_filter(x, 5, 2, mode="constant", cval=1), "a constant term"),
        (lambda x: interpolate.CubicSpline(KNOTS, x, bc_type=((1, 2), (1, 2)))(0.5), "bc_type="),
        (lambda x: la.eigvalsh(np.diag(np.tile(x, 2))), "a.shape=(24, 24)"),
        (lambda x: la.eigh(x[0] * np.eye(2))[1], "a repeated value"),
        (lambda x: la.pinv(np.outer(x, [1, 0])), "rank-deficient"),
        (lambda x: special.lambertw(x, -1), "k=-1"),
        (lambda x: special.lambertw(-x), "z < -1/e"),
        (lambda x: stats.gamma(x).entropy(), "a traced shape"),
    ],
)
def test_unsupported_arguments_are_named(call, reason):
    with pytest.raises(TraceError, match=re.escape(reason)):
        Tracing(lambda rebind, x: rebind(call)(x)).trace_at(POINT)
