"""Tracers have NumPy's dtypes, promotion and integer arithmetic."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgd.compiler.frontend.errors import TraceError
from fastgd.compiler.frontend.tracing import Tracing
from tests.compiler.tracing_support import assert_matches_numpy, trace_graph

DTYPES = [*map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])]
ARITHMETIC = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, np.maximum, np.minimum),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
]
INTEGER_ARITHMETIC = [
    *(operator.floordiv, operator.mod, np.fmod, operator.and_, operator.or_, operator.xor),
    *(operator.lshift, operator.rshift),
]
SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def make_array(dtype, seed=0, shape=(12,)):
    """Return values from the whole range of an integer dtype, with small ones among them."""
    rng = np.random.default_rng(seed)
    if dtype.kind in "fb":
        return (
            rng.normal(size=shape).astype(dtype) if dtype.kind == "f" else rng.random(shape) < 0.5
        )
    large = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, large, rng.integers(-3, 9, shape).astype(dtype))


def assert_same_outcome(function, *arrays):
    try:
        with np.errstate(all="ignore"):
            function(*arrays)
    except (TypeError, OverflowError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else OverflowError):
            trace_graph(function, *arrays)
    else:
        assert_matches_numpy(function, *arrays)


@st.composite
def draw_operands(draw, dtypes, numbers):
    """Draw an array, and an array, a NumPy scalar or a Python number."""
    first, second = (make_array(draw(st.sampled_from(dtypes)), seed) for seed in (0, 1))
    return first, draw(st.sampled_from([second, second, second[0], *numbers]))


def check_binary_operation(operation, operands, is_swapped):
    def apply(a, b):
        return operation(b, a) if is_swapped else operation(a, b)

    first, second = operands
    if isinstance(second, np.ndarray):
        assert_same_outcome(apply, first, second)
    else:
        assert_same_outcome(lambda a: apply(a, second), first)


@SEEDED
@given(
    st.sampled_from(ARITHMETIC),
    draw_operands(DTYPES, [True, -1, 300, 2**62 + 1, 0.1]),
    st.booleans(),
)
def test_promotion(operation, operands, is_swapped):
    check_binary_operation(operation, operands, is_swapped)


@SEEDED
@given(st.sampled_from(INTEGER_ARITHMETIC), draw_operands(DTYPES[:8], [0, 3, -7]), st.booleans())
def test_integer_arithmetic(operation, operands, is_swapped):
    check_binary_operation(operation, operands, is_swapped)


UNARY_FUNCTIONS = {
    "sum": lambda x: x.sum(0),
    "sum with dtype": lambda x: np.sum(x > 0, 1, np.int8, None, True),
    "prod": lambda x: x.prod(1),
    "cumsum": lambda x: np.cumsum(x, 1),
    "mean": lambda x: x.mean(),
    "max": lambda x: x.max(1),
    "argmin": lambda x: x.argmin(1),
    "sort": lambda x: np.sort(x, 0),
    "matmul": lambda x: x @ x.T,
    "einsum": lambda x: np.einsum("ij->j", x),
    "power": lambda x: x**3,
    "abs": abs,
    "negative": operator.neg,
    "floor": np.floor,
    "where": lambda x: np.where(x > 0, x, 1),
    "concatenate": lambda x: np.concatenate([x, np.ones((1, 4), np.int16)]),
    "pad": lambda x: np.pad(x, 1, constant_values=1),
    "astype": lambda x: (x > 0).astype(np.uint8) - 1 + x.astype(bool),
    "in place": lambda x: operator.iadd(x.copy(), 1.5),
}


@pytest.mark.parametrize("name", UNARY_FUNCTIONS)
def test_result_dtypes(name):
    for dtype in DTYPES:
        assert_same_outcome(UNARY_FUNCTIONS[name], make_array(dtype, shape=(3, 4)))


def test_large_integers_are_exact():
    ids = 2**60 + np.arange(4)
    assert_matches_numpy(lambda x: (x == 2**60 + 1) | (x == ids[::-1] - 1), ids)
    assert_matches_numpy(lambda x: (x * 6364136223846793005 + 1 >> 33) % 1000, ids)
    assert_matches_numpy(lambda k: 3**k, np.arange(40))


def test_repeated_subexpressions_are_one_node():
    def compute_twice(x):
        return np.exp(x * 0.5 + np.arange(12.0)) + np.exp(x * 0.5 + np.arange(12.0))

    assert len(trace_graph(compute_twice, np.zeros(12)).find_nodes("exp")) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype(np.int8) * 3 + 100,
        lambda x: x.astype(int).astype(np.uint8) - 200,
        lambda x: x.astype(int) // 7 + x.astype(int) % -7 + np.fmod(x.astype(int), 0),
        lambda x: 3 ** (x > 0).cumsum(),
    ],
)
def test_function_tape_has_numpy_integers(function):
    point = np.array([-120.7, -3.2, 0.4, 55.5, 127.9])
    result = Tracing(lambda _, x: function(x)).trace_at(point)
    with np.errstate(all="ignore"):
        expected = function(point)
    np.testing.assert_array_equal(result.get_value().astype(result.dtype), expected, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(np.float32), "float32"),
        (lambda x: x.astype(int) + (2**53 + 1), "above 2"),
        (lambda x: x.astype(int) << 2, "left_shift"),
    ],
)
def test_function_tape_refuses_what_float64_cannot_hold(function, message):
    with pytest.raises(TraceError, match=message):
        Tracing(lambda _, x: function(x)).trace_at(np.ones(3))
