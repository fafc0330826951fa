"""Resampling, sparse matrices, seeded draws and special functions match NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, linalg, ndimage, optimize, sparse, special, stats
from scipy.sparse.linalg import spsolve

from fastgd.compiler.frontend.tracing import Tracing
from tests.compiler.test_tracing import assert_trace_matches, reduce_to_scalar
from tests.compiler.tracing_support import trace_graph

RNG = np.random.default_rng(0)
POINT, IMAGE = RNG.uniform(0.2, 0.9, 6), RNG.normal(size=(5, 6))
COORDINATES, KEYS = RNG.uniform(-2, 7, (2, 20)), RNG.integers(0, 3, (2, 6))
GRID = np.array([0, 0.3, 0.5, 0.6, 1]), np.linspace(1, 0, 6)
TABLE = interpolate.RegularGridInterpolator(GRID, IMAGE, bounds_error=False, fill_value=None)
STIFFNESS = sparse.csr_matrix(IMAGE.T @ IMAGE + np.eye(6))


def apply_complex_matrix_functions(x):
    matrix = np.eye(2) + x[:4].reshape(2, 2) * (1 + 2j) + 1j * x[4:]
    results = [
        linalg.expm(matrix),
        linalg.expm(-1j * x[:2, None, None] * IMAGE[:2, :2]),
        np.linalg.inv(matrix),
        *(np.linalg.matrix_power(matrix, n) for n in (-2, 0, 3)),
    ]
    return [result.real + 2 * result.imag for result in results]


def fill_complex_buffers(x):
    z = np.exp(1j * x)
    buffers = [
        np.zeros_like(z),
        np.zeros_like(z, dtype=complex),
        np.ones_like(x, dtype=complex),
        np.ones_like(z, shape=4),
        np.full_like(z, 2 - 1j),
        np.full_like(z, z[0]),
    ]
    for buffer in buffers:
        buffer[:2] += z[2:4]
    return [np.ones_like(z, dtype=float) * x, *(part.real + 2 * part.imag for part in buffers)]


def draw_samples(x):
    rng = np.random.default_rng(1)
    return [
        rng.normal(x[0], x[1], 3),
        rng.lognormal(sigma=x),
        rng.uniform(x[0], 2, size=(2, 2)),
        rng.exponential(x[2]) + rng.normal(),
    ]


def modify_in_place(x):
    result = IMAGE * x
    np.clip(result, -0.5, x[0], out=result)
    np.putmask(result, IMAGE > 1, x[1])
    result.sort(axis=0)
    return [result]


def compute_rates(t, y, beta, gamma):
    s, i = y
    return [-beta * s * i, beta * s * i - gamma * i + 0.01 * np.sin(t)]


def simulate_epidemic(x, **options):
    times = np.linspace(0, 12, 7)
    return integrate.solve_ivp(
        compute_rates, (0, 12), [1, x[2] / 9], t_eval=times, args=(3 * x[0], x[1]), **options
    ).y


CALLS = {
    "map_coordinates": lambda x: [
        ndimage.map_coordinates(IMAGE * x, COORDINATES + x[0], order=order, mode=mode, cval=2)
        for order in (0, 1, 3)
        for mode in ("constant", "nearest", "mirror", "reflect", "grid-wrap")
    ],
    "geometric transforms": lambda x: [
        ndimage.map_coordinates(IMAGE * x, COORDINATES),
        ndimage.shift(IMAGE, x[:2]),
        ndimage.shift(IMAGE[0], x[0], order=1, mode="nearest"),
        ndimage.affine_transform(IMAGE, x[:4].reshape(2, 2), x[4:], order=1),
        ndimage.affine_transform(IMAGE, x.reshape(2, 3), output_shape=(2, 3)),
    ],
    "grid interpolation": lambda x: [
        TABLE(1.5 * x.reshape(3, 2)),
        TABLE((x[0], x[1:])),
        interpolate.RegularGridInterpolator(GRID, IMAGE * x)([0.4, 0.7]),
        interpolate.interpn(GRID[:1], IMAGE, 2 * x, bounds_error=False, fill_value=3),
        interpolate.PchipInterpolator(np.arange(6) ** 1.5, x)(COORDINATES + 2),
    ],
    "sparse matrices": lambda x: [
        spsolve(sparse.diags([x[1:], x + 2, -x[0]], [-1, 0, 1], format="csc"), IMAGE[0]),
        spsolve((STIFFNESS - x[0] * sparse.eye(6) / 2).tocsc()[1:, 1:], x[1:]),
        spsolve(STIFFNESS, x),
        x[:3] @ sparse.coo_array((x, tuple(KEYS)), shape=(3, 3)).T,
        (STIFFNESS.T @ sparse.diags(x) @ STIFFNESS) * x,
        (sparse.csr_array(STIFFNESS) * x).toarray(),
    ],
    "special functions": lambda x: [
        *(function(x[0], 3 * x) for function in (special.iv, special.kv)),
        *(function(x) for function in (special.k0, special.k1, special.exp1, special.dawsn)),
        special.iv(1, x - POINT[0]) + special.ellipk(x) + special.ellipe(-x),
        np.angle(special.wofz(IMAGE + 1j * x)),
    ],
    "statistics": lambda x: [
        *stats.linregress(IMAGE[0], x)[:5],
        stats.rankdata(IMAGE * x, axis=0) * x,
        stats.trim_mean(x, 0.2) + stats.sem(x) + stats.iqr(x),
    ],
    "arrays": lambda x: [
        np.add.reduceat(IMAGE * x, [0, 4, 2], axis=1),
        x[np.lexsort((x, KEYS[0]))],
        np.nancumsum(np.where(IMAGE > 0, x, np.nan)),
        x[np.nanargmax(x)] - x[np.nanargmin(x)],
    ],
    "roots": lambda x: [
        linalg.sqrtm(STIFFNESS.toarray()[:3, :3] * x[:3]),
        optimize.root_scalar(lambda t: t**3 + t - x[0], bracket=[0, 2], xtol=1e-15).root,
    ],
    "solve_ivp": lambda x: [
        simulate_epidemic(x),
        simulate_epidemic(x, method="RK23", max_step=1.5),
        simulate_epidemic(x, rtol=1e-7, atol=1e-9),
    ],
    "fsolve": lambda x: [
        optimize.fsolve(
            lambda z: [z[0] ** 3 + z[1] - x[0], np.exp(z[1]) - x[1]], [1, 0], xtol=1e-13
        )
    ],
    "complex matrix functions": apply_complex_matrix_functions,
    "complex buffers": fill_complex_buffers,
    "seeded draws": draw_samples,
    "in place": modify_in_place,
}


@pytest.mark.parametrize("name", CALLS)
def test_value_and_gradient(name):
    def compute_objective(x):
        return reduce_to_scalar(np.concatenate([np.ravel(part) for part in CALLS[name](x)]))

    assert_trace_matches(compute_objective, POINT, interpreted_modes=(True,))


def test_batch_tape_resamples():
    def sample_image(points):
        return ndimage.map_coordinates(IMAGE, points, order=1) + TABLE(points.T)

    assert_allclose(
        trace_graph(sample_image, COORDINATES).evaluate(COORDINATES), sample_image(COORDINATES)
    )


@pytest.mark.parametrize(
    "function",
    [special.ive, special.kve, lambda _, z: special.exp1(np.minimum(z, 500))],
)
def test_accuracy_over_wide_range(function):
    orders, z = np.array([[-0.5], [0], [0.3], [1], [2.5], [15]]), np.geomspace(1e-8, 1e4, 80)
    traced = Tracing(lambda _, x: function(orders, x)).trace_at(z)
    assert_allclose(traced.get_value(), function(orders, z), rtol=1e-10)
