"""Views, pieces, contractions and gathers have NumPy's values, and cost what they touch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from fastgd.compiler.frontend import storage
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.compiler.ir.graph import list_ancestors
from fastgd.compiler.passes.differentiate import compute_gradient
from tests.compiler.tracing_support import assert_matches_numpy, trace_graph

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 5, 6, 3))
INDEX = np.array([2, 0, -1, 2])
EDGES = np.sort(RNG.normal(size=37))
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(params=["eager", "lazy"])
def address_mode(request, monkeypatch):
    """Run small arrays through the code for large ones too."""
    if request.param == "lazy":
        monkeypatch.setattr(storage, "_MAX_EAGER_SIZE", 0)


def fill_by_time_step(x):
    out = np.zeros_like(x)
    for t in range(1, x.shape[1]):
        out[:, t] = np.tanh(out[:, t - 1] + x[:, t])
    return out


def interleave(x):
    out = np.full((4, 5, 12, 3), 2.5)
    out[:, :, ::2] = x
    out[1:3, :, 1::2, 0] *= x[:2, ::-1, :, 1]
    return out


def update_through_view(x):
    y = x * 2
    view = y[1].T
    y += 1
    view[0] = x[0, :, :, 2].T
    return y + view.T


def convolve(x):
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("bhwcij,fijc->bhwf", windows, x[:2, :3, :3])


AFFINE_FUNCTIONS = {
    "heads": lambda x: x.transpose(0, 2, 1, 3).reshape(4, 6, 15),
    "im2col": lambda x: sliding_window_view(x, (2, 3), (1, 2)).reshape(-1, 18),
    "fortran order": lambda x: x.reshape(10, -1, order="F") + x.ravel("F")[:36],
    "concatenate": lambda x: np.concatenate([x, np.ones((4, 5, 2, 3)), x[:, ::-1] ** 2], 2),
    "stack": lambda x: np.stack([x, -x], -2) + np.dstack([x[0, 0, 0], x[1, 1, 1]])[0].T,
    "column_stack": lambda x: np.column_stack([x[0, 0], x[1, 1, :, 0]]),
    "pad": lambda x: np.pad(x, [(0, 0), (1, 2), (2, 1), (0, 0)]),
    "pad by constants": lambda x: np.pad(x[0, 0], (1, 2), constant_values=[(1, 2), (3, 4.5)]),
    "pad by a variable": lambda x: np.pad(x, 1, constant_values=x[0, 0, 0, 0]),
    "pad by reflection": lambda x: np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect"),
    "roll": lambda x: np.roll(x, (1, 2), (1, 2)),
    "repeat": lambda x: x.repeat(2, 1).repeat(2, 2),
    "tile": lambda x: np.tile(x[0], (2, 1, 1, 2)),
    "progression": lambda x: x[np.arange(4), :, np.arange(4)[::-1] + 1],
    "diag": lambda x: np.diag(x[0, 0, :, 0], -1),
    "time steps": fill_by_time_step,
    "interleave": interleave,
    "write through a view": update_through_view,
    "batched matmul": lambda x: x[:, :1] @ x[0].swapaxes(1, 2),
    "vector by batch": lambda x: x[0, 0, :, 0] @ x + (x @ x[1, 1, 1])[..., :3],
    "tensordot": lambda x: np.tensordot(x, x[0], ([3, 1], [2, 0])),
    "dot": lambda x: np.dot(x[0], x[1].swapaxes(1, 2)),
    "convolution": convolve,
    "einsum of three": lambda x: np.einsum("ab,cb,cd->da", x[0, 0], x[1, 1], x[2, 2]),
    "einsum with a diagonal": lambda x: np.einsum("iij,...k->...j", x[:, :4, 0], x[0]),
    "einsum without a sum": lambda x: np.einsum("ij,kj->kji", x[0, 0], x[1, :, 0]),
    "extrema": lambda x: x.max((1, 3)) - np.min(x, 3, None, True)[:, 0, :, 0] + x.max(),
    "cumsum": lambda x: x.cumsum(2),
}


def assign_triangle(x):
    out = np.zeros((20, 20))
    out[np.tril_indices(20)] = x.ravel()[ORDER[:210]]
    out[np.triu_indices(20, 5)] = np.exp(x).ravel()[:120]
    return out


def add_at(x):
    out = np.zeros((3, 6, 3))
    np.add.at(out, INDEX, x[:, 0])
    np.maximum.at(out, (INDEX, 1), x[:, 1, 1])
    return out


ORDER = RNG.permutation(X.size)
OTHER_FUNCTIONS = {
    "constant index": lambda x: x[:, [4, 0, 1], :, [[0], [2]]],
    "constant mask": lambda x: x[X[..., 0] > 0],
    "triangle": assign_triangle,
    "add.at": add_at,
    "argmax": lambda x: x.argmax(2) + np.argmin(x, keepdims=True)[0] + x[..., 0, :],
    "sort": lambda x: np.sort(x, 1) + np.argsort(x, 2),
    "median": lambda x: np.median(x, 2) + np.median(x, 1, keepdims=True)[..., 0, :],
    "searchsorted": lambda x: x + np.searchsorted(EDGES, x) + np.digitize(x, EDGES[::-4]),
    "interp": lambda x: np.interp(x, EDGES, np.cos(EDGES), left=3.0),
    "where and initial": lambda x: (
        x.sum(1, where=X > 0, initial=2) + x.max(1, where=x < 0, initial=-9)
    ),
    "variance": lambda x: np.std(x, 0, None, None, 1) + x.mean(where=X > 0),
    "subtract.reduce": lambda x: np.subtract.reduce(x, 1),
    "logsumexp": lambda x: special.logsumexp(x + 1000 * (X > 1), (1, 2), b=X <= 1),
    "signed logsumexp": lambda x: np.multiply(*special.logsumexp(x, 1, X, return_sign=True)),
}


@pytest.mark.parametrize("name", AFFINE_FUNCTIONS)
def test_affine_functions_need_no_table(name, address_mode):
    traced = assert_matches_numpy(AFFINE_FUNCTIONS[name], X)
    assert all(node.dtype.kind == "f" for node in list_ancestors([traced.output]))
    assert all(constant.size < 16 for constant in traced.constants)
    assert len(traced.find_nodes("sum")) <= 12


@pytest.mark.parametrize("name", AFFINE_FUNCTIONS | OTHER_FUNCTIONS)
def test_interpreter_and_ir_match_numpy(name, address_mode):
    function = (AFFINE_FUNCTIONS | OTHER_FUNCTIONS)[name]
    assert_matches_numpy(function, X)
    expected, direction = function(X.copy()), np.cos(np.arange(X.size))
    weights = np.sin(np.arange(expected.size) + 1).reshape(expected.shape)

    def compute_scalar(x):
        return np.sum(function(x.reshape(X.shape)) * weights)

    point = X.ravel()
    high, low = (compute_scalar(point + step * direction) for step in (1e-6, -1e-6))
    result = Tracing(lambda rebind, x: rebind(compute_scalar)(x)).trace_at(point)
    address, gradient, jacobian = result.address, np.empty(X.size), np.empty((X.size, 1))
    interpreter = result.tape.interpreter.finalize_tape(result.tape)
    interpreter.evaluate(point)
    interpreter.jacobian(address, jacobian)
    value = interpreter.compute_gradient(point, address, gradient, np.inf)
    assert value == pytest.approx(np.sum(expected * weights), rel=1e-10)
    assert gradient @ direction == pytest.approx((high - low) / 2e-6, rel=1e-5, abs=1e-5)
    np.testing.assert_allclose(jacobian[:, 0], gradient, atol=1e-10)
    traced = trace_graph(compute_scalar, point)
    ir_gradient = compute_gradient(traced.output, traced.inputs[0])
    np.testing.assert_allclose(traced.evaluate(point, output=ir_gradient), gradient, atol=1e-10)


@SEEDED
@given(st.lists(basic_indices(X.shape), min_size=1, max_size=4))
def test_any_sequence_of_slice_assignments(indices):
    def assign(x):
        out = np.ones(X.shape)
        for k, index in enumerate(indices):
            out[index] = (x * k)[index] if k % 2 else out[::-1][index] + x[index]
        return out

    assert_matches_numpy(assign, X)


KEYS = [
    "traced",
    "column",
    1,
    slice(None),
    slice(None, 0, -2),
    np.array([0, 2, 1, 1]),
    np.array([2, 1, 0, -1]),
]


@SEEDED
@given(
    st.lists(st.sampled_from(KEYS), min_size=1, max_size=3),
    st.sampled_from([(), (None,), (...,)]),
    st.integers(0, 3),
)
def test_any_index_with_traced_arrays(keys, extra, position):
    def make_index(index):
        arrays = {"traced": index, "column": index[:2, None]}
        resolved = [arrays[key] if isinstance(key, str) else key for key in keys]
        return *resolved[:position], *extra, *resolved[position:]

    def read_and_write(x, index):
        out, key = x * 2, make_index(index)
        out[key] = np.cumsum(x[::-1][key]).reshape(x[key].shape)
        out[key] += 1
        np.add.at(out, key, x[key])
        return out

    assert_matches_numpy(lambda x, index: x[:, ::-1][make_index(index)], X, INDEX)
    assert_matches_numpy(read_and_write, X, INDEX)


def get_largest_computed_size(traced):
    return max(node.size for node in list_ancestors([traced.output]) if node.op != "input")


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((16, 500_000), lambda p, index: p[:, index]),
        ((10**8,), lambda p, index: p.reshape(-1, 16)[index]),
        ((10**6, 50), lambda p, index: p.T[2:18, ::2][:, index]),
        ((10**6, 50), lambda p, index: p[[5, 1, 70], :16] + p[7, 3]),
    ],
)
def test_gathers_cost_what_they_read(shape, function, monkeypatch):
    def refuse_to_fill(self):
        raise AssertionError(f"{self.addresses.size} addresses were computed")

    monkeypatch.setattr(storage.Storage, "fill_addresses", refuse_to_fill)
    traced = trace_graph(function, np.broadcast_to(0.0, shape), INDEX)
    assert get_largest_computed_size(traced) <= 16 * INDEX.size
    assert sum(constant.size for constant in traced.constants) <= 3


def test_columns_of_a_row_share_one_gather():
    traced = assert_matches_numpy(lambda p, user: p[user, 0] * p[user, 1:].sum(1), X[0, 0], INDEX)
    (gather,) = [node for node in traced.find_nodes("view") if node.attributes.index_length]
    assert gather.shape == (4, 3)
    assert gather.inputs[1].inputs == (*traced.find_nodes("check_index"),)


def test_a_progression_becomes_a_stride():
    traced = assert_matches_numpy(lambda z, y: z[np.arange(4), y], X[:, 0, :, 0], INDEX)
    (gather,) = [node for node in traced.find_nodes("view") if node.attributes.index_length]
    assert gather.attributes == ((4,), 0, (6,), 1, 6)


def test_one_hot_rows_cost_their_size():
    def encode(y):
        targets = np.zeros((len(y), 10))
        targets[np.arange(len(y)), y] = 1
        return targets + np.eye(10)[y]

    traced = assert_matches_numpy(encode, np.arange(256) * 7 % 10)
    assert get_largest_computed_size(traced) == 256 * 10


def test_bincount():
    def count(x, index):
        return np.bincount(index, x, 5) + np.bincount(index, minlength=5)

    assert_matches_numpy(count, X[:, 0, 0, 0], abs(INDEX))
    with pytest.raises(TypeError, match="without minlength"):
        trace_graph(np.bincount, INDEX)


def test_einsum_contracts_the_vector_first():
    matrix = RNG.normal(size=(30, 30))
    traced = assert_matches_numpy(lambda a, v: np.einsum("ij,jk,k", a, a, v), matrix, matrix[0])
    assert [node.size for node in traced.find_nodes("product")] == [900, 900]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(1) + 10 * x.argmin(1),
        lambda x: np.argsort(x, stable=True),
        lambda x: np.median(x, 1),
        lambda x: (
            np.searchsorted([0, 1, 1, np.nan], x)
            + 9 * np.searchsorted(np.arange(20) // 2, x, "right")
        ),
    ],
)
def test_ties_and_nan_are_ordered_as_in_numpy(function):
    assert_matches_numpy(
        function, np.array([[1, 0, 1, 0], [2, np.nan, -np.inf, np.nan], [0, 9, 9, np.inf]])
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T.ravel("K"),
        lambda x: x.sum(out=np.zeros(())),
        lambda x: np.take(x, [0], None, np.zeros(1)),
        lambda x: np.pad(x, 1, "reflect", reflect_type="odd"),
        lambda x: np.subtract.accumulate(x),
        lambda x: np.interp(x, EDGES, EDGES, period=1.0),
    ],
)
def test_unsupported_arguments_are_refused(function):
    with pytest.raises(TypeError):
        trace_graph(function, X)
