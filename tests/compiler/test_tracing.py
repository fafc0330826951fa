"""A trace gives NumPy's value and the true gradient, whether it is compiled or interpreted."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, linalg, signal, sparse, special, stats
from scipy.spatial.distance import cdist

import fastgd
from tests.support import trace_function

RNG = np.random.default_rng(0)
POINT, DATA = RNG.uniform(0.2, 0.9, 12), RNG.normal(size=(5, 12))
SPARSE = sparse.random_array((7, 12), density=0.4, rng=0, format="csr")


def reduce_to_scalar(value):
    """Return a weighted sum of `value`, with a different weight for each element."""
    flat = np.ravel(value)
    return np.sum(flat * np.cos(np.arange(len(flat))))


def assert_trace_matches(f, x=POINT, interpreted_modes=(False, True)):
    steps = 1e-6 * np.eye(len(x))
    numerical_gradient = [(f(x + step) - f(x - step)) / 2e-6 for step in steps]
    for interpreted in interpreted_modes:
        value, gradient = trace_function(f, x, interpreted=interpreted).evaluate(x)
        assert value == pytest.approx(f(x.copy()), rel=1e-11, abs=1e-12)
        np.testing.assert_allclose(
            gradient, numerical_gradient, rtol=1e-5, atol=1e-7 * max(abs(value), 1)
        )


def make_square_matrix(x):
    return x[:9].reshape(3, 3) + np.eye(3)[::-1]


def make_positive_definite(x):
    return x.reshape(4, 3) @ x.reshape(4, 3).T + np.eye(4)


def assign_in_place(x):
    out = np.zeros((3, 4))
    out[0], out[1:, ::2] = x[:4], x[4:6]
    out += x[7]
    np.add.at(out, ([0, 0, 2], [1, 1, 3]), x[:3])
    np.fill_diagonal(out, x[8:11])
    return out


def add_to_ndarray(x):
    total = np.ones(12)
    total += x**2
    return total


def branch_on_values(x):
    return x[0] ** 2 if x[1] > x[2] else math.sqrt(float(x[3])) + max(x[4], x[5], 0.1) + min(x)


def combine_masks(x):
    mask = x > 0.7
    mask |= x < 0.3
    counts = np.sum([x[0] > 0.1, x[1] > 0.1]) + np.cumsum(mask)[1:] + np.diff(mask)
    return counts * x[1:] + x[mask].sum()


LIBRARY_CALLS = {
    "split": lambda x: np.split(x, [3, 6])[1] * np.array_split(x, 4)[3],
    "einsum": lambda x: np.einsum("ij,kj,k->i", x.reshape(3, 4), x[:8].reshape(2, 4), x[:2]),
    "einsum on a diagonal": lambda x: np.einsum("...ii->...i", x.reshape(3, 2, 2)),
    "diag": lambda x: (
        np.diag(x[:3], 1)
        + np.diag(np.tril(make_positive_definite(x), 1))
        + np.triu(make_positive_definite(x))
    ),
    "take_along_axis": lambda x: np.take_along_axis(x.reshape(3, 4), np.array([[1], [0], [3]]), 1),
    "convolve": lambda x: np.r_[np.convolve(x, x[:4]), np.convolve(DATA[0], x[:4], "same")],
    "correlate": lambda x: np.r_[np.correlate(x[:3], x, "same"), signal.convolve(x[:4], x, "same")],
    "lfilter": lambda x: signal.lfilter(x[:2], [1, -x[2], x[3] / 9], DATA[0]),
    "sinc": lambda x: np.sinc(x - POINT[0] * (x > 0)),
    "norms": lambda x: [
        np.linalg.norm(make_square_matrix(x), k) for k in (None, "fro", 1, -1, np.inf)
    ],
    "norms of rows": lambda x: [
        np.linalg.norm(make_square_matrix(x), k, axis=1) for k in (2, 1, 3, np.inf)
    ],
    "cholesky": lambda x: (
        np.linalg.cholesky(make_positive_definite(x)) + linalg.cholesky(make_positive_definite(x))
    ),
    "cho_solve": lambda x: linalg.cho_solve(linalg.cho_factor(make_positive_definite(x)), x[:4]),
    "solve": lambda x: (
        np.linalg.solve(make_square_matrix(x), x[9:]) + np.linalg.inv(make_square_matrix(x))
    ),
    "solve_triangular": lambda x: linalg.solve_triangular(make_square_matrix(x), x[9:], trans=1),
    "determinants": lambda x: [
        *np.linalg.slogdet(make_square_matrix(x)),
        np.linalg.det(make_square_matrix(x)),
    ],
    "stacked matrices": lambda x: np.linalg.inv(x.reshape(3, 2, 2) + np.eye(2)) @ x[:2],
    "sparse": lambda x: (SPARSE @ x) @ SPARSE + SPARSE.T.dot(x[:7]),
    "sparse by a matrix": lambda x: sparse.csr_matrix(SPARSE)[:, :4] * x.reshape(4, 3),
    "dot method": lambda x: DATA.dot(x) + x.dot(x),
    "products": lambda x: np.kron(x[:3], x[3:5]) @ np.outer(x[:6], np.cross(x[:3], x[3:6])),
    "matrix_power": lambda x: np.linalg.matrix_power(make_square_matrix(x), 3),
    "cdist": lambda x: cdist(x.reshape(4, 3), DATA[:, :3]),
    "logsumexp": lambda x: special.logsumexp(DATA * x, axis=1) + special.logsumexp(x, b=POINT),
    "softmax": lambda x: special.softmax(DATA * x, axis=0) + special.log_softmax(x),
    "infinite terms": lambda x: np.exp(np.logaddexp(x - np.inf, -np.inf)) + x,
    "sorting": lambda x: np.sort(x) * np.median(x) + x[np.argmax(x)] + x[np.argsort(-x)],
    "interp": lambda x: np.interp(x, np.linspace(0.3, 0.8, 12), x**2),
    "integrals": lambda x: integrate.cumulative_trapezoid(x, x**2, initial=0) + np.trapezoid(x),
    "running": lambda x: np.cumprod(x) + np.maximum.accumulate(x) + np.diff(x, prepend=0),
    "moments": lambda x: np.std(DATA * x, 0, ddof=1) + np.average(x, weights=x) + np.ptp(x),
    "pad": lambda x: np.pad(x, 2, constant_values=x[0]) + np.pad(x, 2, "reflect"),
    "bincount": lambda x: np.bincount(np.arange(12) % 5, x),
    "piecewise": lambda x: np.piecewise(x, [x < 0.5], [np.sin, lambda x: x**2]),
    "math": lambda x: [math.lgamma(x[0]), math.atan2(x[1], x[2]), math.fsum(x), math.log(x[3], 2)],
    "asarray": lambda x: np.asarray(x, float) + np.array(list(x), dtype=np.float64),
    "pandas": lambda x: pd.DataFrame(DATA) @ x + pd.Series(DATA[:, 0]) * x[0],
    **{f.__name__: f for f in (assign_in_place, add_to_ndarray, branch_on_values, combine_masks)},
}
SPECIAL_FUNCTIONS_BY_ARITY = {
    1: "gammaln gamma psi erf erfc erfcx erfinv ndtr ndtri log_ndtr expit log_expit logit entr "
    "exprel i0 i1 j0 j1",
    2: "betaln beta binom xlogy xlog1py rel_entr kl_div huber pseudo_huber boxcox gammainc "
    "gammaincc stdtr",
    3: "betainc voigt_profile",
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_library_calls(name):
    call = LIBRARY_CALLS[name]
    assert_trace_matches(lambda x: reduce_to_scalar(np.asarray(call(x))))


@pytest.mark.parametrize(
    ("arity", "name"),
    [(k, n) for k in SPECIAL_FUNCTIONS_BY_ARITY for n in SPECIAL_FUNCTIONS_BY_ARITY[k].split()],
)
def test_special_functions(arity, name):
    assert_trace_matches(lambda x: reduce_to_scalar(getattr(special, name)(*x.reshape(arity, -1))))


def test_multivariate_densities():
    proportions = special.softmax(DATA[:3], axis=0)
    assert_trace_matches(
        lambda x: (
            stats.dirichlet.logpdf(proportions, x[:3]).sum() + stats.norm.nnlf(x[3:5], DATA[0])
        )
    )
    assert_trace_matches(
        lambda x: stats.multinomial.logpmf([[1, 0, 3]], 4, special.softmax(x[:3])).sum()
    )
    assert_trace_matches(
        lambda x: stats.multivariate_normal.logpdf(
            DATA[:, :4], x[:4], make_positive_definite(x)
        ).sum()
    )


# Each statement may read and write any of the arrays a, b and c, of 6 numbers, and the mask m.
STATEMENT_TEMPLATES = [
    "{0} = {1}",
    "{0} = {1}[::-1]",
    "{0} = {1}.copy()",
    "{0} = np.array({1})",
    "{0} = np.asarray({1}).reshape(2, 3).ravel()",
    "{0} = {1}.reshape(2, 3).T.ravel()",
    "{0} = np.sin({1} * {2})",
    "{0} = ({1}[:2, None] * {2}[3:]).ravel()",
    "{0} = ({1}.reshape(2, 3) - {2}.reshape(2, 3).mean(axis=0)).reshape(-1)",
    "{0} = np.zeros(6)",
    "{0} = np.asarray(column * {1} + column)",
    "{0} = {1}[[0, 0, 5, 2, 2, 1]]",
    "{0} = np.where(m, {1}, 0.5 * {2})",
    "{0} = {1} * np.cumsum(m) / 6 + (m + m)",
    "{0} += {1}",
    "{0} *= 0.7",
    "{0}[1:] = {1}[:-1]",
    "{0}[2] = {1}[4] * {2}[0]",
    "{0}[:] = np.clip({1}, -0.41, 0.63)",
    "{0}[m] = 0.25",
    "{0}[::2] -= {1}[3:]",
    "{0}.reshape(3, 2)[:, 0] = {1}[1]",
    "np.multiply({1}, {2}, out={0})",
    "m = {0} > 0.437",
    "m |= {0} < 0.313",
    "m = ~m & np.roll(m, 1)",
    "{0} = {1} if {2}[0] > 0.519 else -{1}",
]
variable_names = st.sampled_from("abc")
statements = st.builds(
    str.format, st.sampled_from(STATEMENT_TEMPLATES), variable_names, variable_names, variable_names
)


@settings(max_examples=250)
@given(st.lists(statements, min_size=1, max_size=8), st.sampled_from([True] * 5 + [False]))
def test_generated_programs(lines, interpreted):
    start = "a, b, c, m = x[:6], x[6:], np.ones(6), x[3:9] > 0.5"
    body = "\n    ".join([start, *lines, "return reduce(np.r_[a, b, c, x])"])
    namespace = {
        "np": np,
        "reduce": reduce_to_scalar,
        "column": pd.Series(DATA[0, :6], index=[*"uvwxyz"]),
    }
    exec(f"def f(x):\n    x = x.copy()\n    {body}", namespace)
    try:
        namespace["f"](POINT)
    except ValueError:  # pandas returns read-only arrays.
        return
    assert_trace_matches(namespace["f"], interpreted_modes=[interpreted])


@pytest.mark.parametrize(
    "model",
    [
        lambda t, a, k: a * np.cumsum(np.exp(-k * t)),
        lambda t, a, k: np.convolve(a * np.exp(-k * t), [0.25, 0.5, 0.25], "same"),
        lambda t, a, k: a * np.exp(-k * t) / np.exp(-k * t).sum(),
        lambda t, a, k: [a * math.exp(-k * s) if s * k < 2 else a * 0.1353352832366127 for s in t],
    ],
)
def test_non_elementwise_curves_compile(model):
    t = np.linspace(0, 5, 40)
    result = fastgd.curve_fit(model, t, model(t, 2.0, 0.7), [1, 0.5])
    assert result.compiled
    np.testing.assert_allclose(result.x, [2, 0.7], rtol=1e-7)


def test_tracing_patches_no_module_and_leaks_no_tracer():
    log, before = [], (math.exp, np.zeros, special.logsumexp, stats.norm.logpdf)

    def f(x):
        log.append(x[0])
        return math.exp(x[0]) - stats.norm.logpdf(x[0])

    assert fastgd.minimize(f, [1.0]).compiled
    assert before == (math.exp, np.zeros, special.logsumexp, stats.norm.logpdf)
    assert {type(entry) for entry in log} == {np.float64}
