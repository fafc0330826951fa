"""Every supported input format gives the same model, and invalid input raises a clear error."""

import decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import fit
from tests.support import METHODS, get_theta, make_problem

X, y = make_problem(30, 3, density=0.6)
X = np.round(X * 10)
EXPECTED_THETA = np.linalg.lstsq(np.c_[np.ones(30), X], y)[0]


def copy_with_value(array, index, value, dtype=float):
    copy = array.astype(dtype)
    copy[index] = value
    return copy


def make_unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), offset=1).reshape(array.shape)


def make_unsorted_csr(matrix):
    """Return `matrix` as CSR, with each row's column indices in descending order."""
    csr = sparse.csr_array(matrix[:, ::-1])
    return sparse.csr_array((csr.data, 2 - csr.indices, csr.indptr), matrix.shape)


def make_csr_with_duplicates(matrix):
    csr = sparse.csr_array(matrix)
    return sparse.csr_array(
        (np.repeat(csr.data / 2, 2), np.repeat(csr.indices, 2), csr.indptr * 2), matrix.shape
    )


INPUT_FORMATS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "int8": lambda X: X.astype(np.int8),
    "float16": lambda X: X.astype(np.float16),
    "longdouble": lambda X: X.astype(np.longdouble),
    "byte-swapped": lambda X: X.astype(">f8"),
    "unaligned": make_unaligned,
    "decimals": np.vectorize(decimal.Decimal),
    "nothing masked": np.ma.array,
    "frame": pd.DataFrame,
    "unsorted": make_unsorted_csr,
    "duplicates": make_csr_with_duplicates,
    "integer matrix": lambda X: sparse.csr_matrix(X.astype(int)),
    **{
        name: lambda X, name=name: sparse.csr_array(X).asformat(name)
        for name in ("csc", "coo", "bsr", "lil", "dok", "dia")
    },
}


@pytest.mark.parametrize("format_name", INPUT_FORMATS)
def test_every_input_format_gives_the_same_model(format_name):
    data = INPUT_FORMATS[format_name](X)
    model = fit(data, y[:, None])
    assert_allclose(get_theta(model), EXPECTED_THETA, rtol=1e-6)
    assert_allclose(model.predict(data), X @ model.coef + model.intercept, atol=1e-12)


def test_a_memory_map(tmp_path):
    np.save(tmp_path / "X.npy", X)
    assert_allclose(get_theta(fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)), EXPECTED_THETA)


@pytest.mark.parametrize("method", METHODS)
def test_inputs_are_not_modified(method):
    data, arrays = (
        make_csr_with_duplicates(X),
        {
            "y": y.copy(),
            "sample_weight": np.arange(30.0),
            "offset": y / 2,
            "init": np.ones(4),
            "l2": np.ones(3),
        },
    )
    input_arrays = [X, data.data, data.indices, data.indptr, *arrays.values()]
    before = [array.copy() for array in input_arrays]
    for matrix in X, data:
        fit(matrix, method=method, **arrays)
    assert all(
        np.array_equal(*pair) and pair[0].flags.writeable
        for pair in zip(input_arrays, before, strict=True)
    )


@pytest.mark.parametrize(
    "labels",
    [
        [False, True],
        [-5, 7],
        [0.5, 1.5],
        ["ham", "spam"],
        [b"a", b"b"],
        np.array(["no", "yes"], object),
        np.array(["2020", "2021"], "M8[Y]"),
        ["a", "b", "c"],
        [2, 30, 400],
    ],
    ids=str,
)
def test_labels_of_any_type(labels):
    codes = np.arange(30) % len(labels)
    model, expected = (
        fit(X, targets, loss="logistic") for targets in (np.asarray(labels)[codes], codes)
    )
    assert np.array_equal(model.classes, labels)
    assert np.array_equal(model.coef, expected.coef)
    assert np.array_equal(model.predict(X), np.asarray(labels)[expected.predict(X)])


def make_corrupt_sparse(attribute, index, value, format_name="csr"):
    matrix = sparse.csr_array(X).asformat(format_name)
    getattr(matrix, attribute)[index] = value
    return matrix


INVALID_INPUTS = [
    ({"X": copy_with_value(X, (4, 1), np.nan)}, r"X\[4, 1\] is NaN"),
    ({"X": copy_with_value(X, (0, 2), -np.inf, np.float32)}, r"X\[0, 2\] is infinite"),
    ({"X": np.asfortranarray(copy_with_value(X, (29, 0), np.inf))}, r"X\[29, 0\] is infinite"),
    ({"X": sparse.csc_array(copy_with_value(X, (7, 2), np.nan))}, r"X\[7, 2\] is NaN"),
    ({"X": np.ma.masked_invalid(copy_with_value(X, (3, 0), np.nan))}, r"X\[3, 0\] is masked"),
    ({"X": copy_with_value(X, (2, 1), "1.5", object)}, r"X\[2, 1\] is '1.5'"),
    ({"X": copy_with_value(X, (2, 1), None, object)}, r"X\[2, 1\] is None"),
    ({"X": X.astype(str)}, "X must hold real numbers, not text"),
    ({"X": X + 0j}, "X must hold real numbers, not complex"),
    ({"X": sparse.csr_array(X + 1j)}, "X must hold real numbers, not complex"),
    ({"X": X[:0]}, "X has no rows"),
    ({"X": X[:, :0]}, "X has no columns"),
    ({"X": X[:, :, None]}, "X must be a table"),
    ({"X": [[1, 2], [3]]}, "rows differ in length"),
    ({"X": "data.csv"}, "X must be an array"),
    ({"X": sparse.csr_array((30, 2**40))}, "the limits are"),
    ({"X": make_corrupt_sparse("indices", 0, 3)}, "corrupt"),
    ({"X": make_corrupt_sparse("indices", 0, -1)}, "corrupt"),
    ({"X": make_corrupt_sparse("indptr", 3, 0)}, "corrupt"),
    ({"X": make_corrupt_sparse("indptr", -1, 10**6)}, "corrupt"),
    ({"X": make_corrupt_sparse("indices", 0, 30, "csc")}, "corrupt"),
    ({"X": make_corrupt_sparse("row", 0, 10**6, "coo")}, "corrupt"),
    ({"X": make_corrupt_sparse("rows", 0, [0] * 50, "lil")}, "corrupt"),
    ({"y": None}, "y is missing"),
    ({"y": y[:-1]}, "y has 29 values, but X has 30 rows"),
    ({"y": np.ones((30, 2, 2))}, "y must have one value per row"),
    ({"y": copy_with_value(y, 5, np.nan)}, r"y\[5\] is NaN"),
    ({"y": y.astype(str)}, "y must hold real numbers"),
    ({"y": y * 1e200}, "overflows"),
    ({"y": -np.abs(y), "loss": "poisson"}, r"y must be zero or more .* y\[0\]"),
    ({"y": np.arange(30), "loss": "gamma"}, r"y must be positive .* y\[0\]"),
    ({"y": np.ones(30), "loss": "logistic"}, "one class"),
    ({"loss": "logistic"}, "looks continuous"),
    ({"y": ["a", "b", None] * 10, "loss": "logistic"}, r"y\[2\] is missing"),
    ({"y": ["a", "b", np.nan] * 10, "loss": "logistic"}, r"y\[2\] is missing"),
    ({"y": ["a", 1] * 15, "loss": "hinge"}, "mixes labels"),
    ({"sample_weight": -np.ones(30)}, "sample_weight must not be negative"),
    ({"sample_weight": np.zeros(30)}, "zero for every row"),
    ({"offset": np.ones(3)}, "offset has 3 values"),
    ({"y": np.arange(30) % 3, "loss": "logistic", "offset": y}, "one value per row and class"),
    ({"l2": -1}, "l2 must be finite and not negative"),
    ({"l2": np.nan}, "l2 must not be NaN"),
    ({"l1": [1, 2]}, "l1 must be one number or one for each of the 3"),
    ({"bounds": (1, 0)}, "bounds are infeasible"),
    ({"bounds": 3}, "bounds must be a pair"),
    ({"loss": "mse"}, "loss must be one of"),
    ({"method": "adam"}, "method must be one of"),
    ({"method": fastgd.SGD}, "method must be one of"),
    ({"init": [0, 0, 0]}, r"init must be a Model or \[b, w1"),
    ({"init": [0, 0, 0, np.inf]}, r"init\[3\] is infinite"),
    ({"stop": "never"}, "stop must be one of"),
    ({"tol": -1}, "tol must be in"),
    ({"max_epochs": 1.5}, "max_epochs must be an integer"),
    ({"max_time": 0}, "max_time must be in"),
    ({"threads": 0}, "threads must be at least 1"),
    ({"seed": None}, "seed must be an integer"),
    ({"standardize": "no"}, "standardize must be True or False"),
    ({"callback": 3}, "callback must be a function"),
    ({"progress": "yes"}, "progress must be True or False"),
    ({"validation": 1.5}, "validation must be in"),
    ({"validation": 0.001}, "leaves no rows"),
    ({"validation": (X[:, :2], y)}, "validation X has 2 columns"),
    ({"validation": (copy_with_value(X, (1, 1), np.nan), y)}, r"validation X\[1, 1\] is NaN"),
    (
        {"y": y > 0, "loss": "logistic", "validation": (X, np.arange(30))},
        "not one of the model's classes",
    ),
]


@pytest.mark.parametrize(
    ("overrides", "pattern"), INVALID_INPUTS, ids=[pattern for _, pattern in INVALID_INPUTS]
)
def test_invalid_input_raises_descriptive_error(overrides, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        fit(**{"X": X, "y": y, **overrides})


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: fastgd.SGD(0), "learning_rate must be in"),
        (lambda: fastgd.SGD("fast"), "learning_rate must be one of"),
        (lambda: fastgd.SGD(average="yes"), "average must be True or False"),
        (lambda: fastgd.Batch(rule="lion"), "rule must be one of"),
        (lambda: fastgd.Batch(reduction="max"), "reduction must be one of"),
        (lambda: fastgd.MiniBatch(0), "batch_size must be at least 1"),
        (lambda: fastgd.Adam(beta2=1), "Adam's beta2"),
        (lambda: fastgd.StepDecay(0.1, every=0), "StepDecay's every"),
        (lambda: fastgd.Quantile(1), "Quantile's q"),
        (lambda: fastgd.Huber(0), "Huber's delta"),
        (lambda: fastgd.Tweedie(3), "Tweedie's power"),
        (lambda: fit(X, y).predict(X[:, :2]), "X has 2 columns, but the model has 3"),
        (lambda: fit(X, y).predict(X[0]), "pass one row as"),
        (lambda: fit(X, y).predict(copy_with_value(X, (1, 2), np.nan)), r"X\[1, 2\] is NaN"),
        (lambda: fit(X, y).predict_proba(X), "needs loss='logistic'"),
        (lambda: fit(X[:, :2], y, init=fit(X, y)), "init has 3 features"),
    ],
)
def test_invalid_settings_and_calls_raise(call, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        call()
