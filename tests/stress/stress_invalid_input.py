"""Invalid input: options, array elements, sparse structures and saved files."""

import io
import json
import zipfile
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from scipy import sparse

import fastgd
from fastgd import kernels
from tests.stress.strategies import call_checked, rngs, sample_from, stress_test
from tests.support import assert_bitwise_equal, get_theta, make_problem

X, Y = make_problem(12, 3, density=0.7)
ARBITRARY_VALUES = [
    *(None, True, -1, 0, 2, 10**30, 10**400, -0.5, 0.5, 1e300, 1e-320, np.nan, np.inf, 1j),
    *("", "auto", "1", b"1", (), [], {}, {1, 2}, {"a": 1}, object, len, range(3), slice(2), ...),
    *([None] * 3, [np.nan] * 3, ["a"] * 3, [[1], [2, 3]], (1, 0), (None, None), (X, Y), [X, Y[:5]]),
    *(np.zeros(shape) for shape in [(), 0, 1, 3, 4, 12, (12, 0), (0, 3), (12, 3), (12, 1, 1)]),
    *(np.ones(12, dtype) for dtype in ["U1", "S1", "M8[s]", "m8[s]", "c8", "?", "f2", "f8,f8"]),
    *(np.full(12, 1e308), np.full((12, 3), -1e308), np.ma.masked_less(Y, 0), sparse.csr_array(X)),
    *(pd.Series(Y), pd.DataFrame(X), pd.DataFrame(), pd.NA, np.float32(0.1), np.int8(3)),
]
COMMON_OPTIONS = ["bounds", "method", "seed", "threads", "stop", "tol", "max_time", "progress"]


def quadratic(x):
    return np.sum((x - 1) ** 2)


def line(x, a, b):
    return a * x + b


# function: (valid arguments, names of its other parameters)
CALLS = {
    fastgd.fit: (
        {"X": X, "y": Y, "max_epochs": 50},
        [
            *("l1", "l2", "sample_weight", "offset", "fit_intercept", "standardize", "init"),
            *("validation", *COMMON_OPTIONS),
        ],
    ),
    fastgd.minimize: ({"f": quadratic, "x0": X[0], "max_steps": 50}, ["starts", *COMMON_OPTIONS]),
    fastgd.curve_fit: (
        {"f": line, "xdata": X[:, 0], "ydata": Y, "p0": [1, 1], "max_steps": 50},
        ["sigma", "absolute_sigma", "starts", *COMMON_OPTIONS],
    ),
}


@stress_test(0.12, sample_from(CALLS), st.data())
def test_arbitrary_value_as_any_argument(call, data):
    valid_arguments, optional_names = CALLS[call]
    names = data.draw(
        st.lists(
            sample_from(sorted({*valid_arguments, *optional_names} - {"f"})), min_size=1, max_size=2
        )
    )
    overrides = {name: data.draw(sample_from(ARBITRARY_VALUES)) for name in names}
    if result := call_checked(call, **valid_arguments | overrides):
        assert np.isfinite(result.objective)


@stress_test(
    0.03,
    sample_from(["X", "y", "sample_weight", "offset"]),
    sample_from([np.nan, np.inf]),
    st.data(),
)
def test_non_finite_element_is_reported(name, value, data):
    inputs = {"X": X.copy(), "y": Y.copy(), "sample_weight": np.ones(12), "offset": np.zeros(12)}
    inputs[name].flat[data.draw(st.integers(0, inputs[name].size - 1))] = value
    inputs["sample_weight"][data.draw(st.integers(0, 11))] *= data.draw(sample_from([1, 2]))
    inputs["X"] = data.draw(sample_from([np.array, np.asfortranarray, sparse.csr_array]))(
        inputs["X"]
    )
    with pytest.raises(ValueError, match=rf"{name}\[\d+.* is (NaN|infinite)"):
        fastgd.fit(**inputs, method=data.draw(sample_from(["auto", "batch", "sgd"])))


def corrupt_array(array, data):
    array = array.copy()
    if data.draw(st.booleans()):
        index = data.draw(st.integers(0, array.size - 1))
        array.flat[index] = data.draw(
            sample_from([0, 1, 2, 3, 11, 12, 13, -1, 2**31 - 1, -(2**31)])
        )
        return array
    mutations = [
        *(lambda a: a[:-1], lambda a: a[1:], lambda a: a[:0], lambda a: a[::-1]),
        *(lambda a: a[None], lambda a: np.concatenate([a, a]), lambda a: a.repeat(2, 0)[::2]),
        *(lambda a, dtype=dtype: a.astype(dtype) for dtype in ("i1", "u2", "i8", ">i4", "f8", "O")),
    ]
    return data.draw(sample_from(mutations))(array)


SPARSE_ATTRIBUTES = {
    "csr": ["data", "indices", "indptr"],
    "csc": ["data", "indices", "indptr"],
    "bsr": ["data", "indices", "indptr"],
    "coo": ["data", "row", "col"],
    "dia": ["data", "offsets"],
}


@stress_test(0.1, sample_from(SPARSE_ATTRIBUTES), st.data())
def test_corrupt_sparse_structures(layout, data):
    matrix, attribute = (
        sparse.csr_array(X).asformat(layout),
        data.draw(sample_from(SPARSE_ATTRIBUTES[layout])),
    )
    if attribute in ("row", "col"):
        row, col = matrix.coords
        matrix.coords = (
            (corrupt_array(row, data), col)
            if attribute == "row"
            else (row, corrupt_array(col, data))
        )
    else:
        setattr(matrix, attribute, corrupt_array(getattr(matrix, attribute), data))
    if model := call_checked(fastgd.fit, matrix, Y, l2=0.1):  # The corrupted matrix is still valid.
        residuals = model.predict(matrix) - Y
        objective = 0.5 * np.mean(residuals**2) + 0.05 * model.coef @ model.coef
        assert model.objective == pytest.approx(objective, rel=1e-6)


@cache
def save_model(method, directory):
    table = pd.DataFrame(X).assign(kind=list("abc") * 4) if method == "auto" else X
    options = {"method": method, "tol": None, "max_epochs": 3}
    model = fastgd.fit(table, Y, **options)
    model.save(directory / method)
    return (directory / method).read_bytes(), model, table, options


def corrupt_archive_member(content, data):
    """Return the archive `content` with one member corrupted, and with valid checksums."""
    source, result = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    members = {name: source.read(name) for name in source.namelist()}
    name = data.draw(sample_from(["header.json"] * 6 + list(members)))
    if name == "header.json":
        node = header = json.loads(members[name])
        while True:
            key = data.draw(sample_from(node if isinstance(node, dict) else range(len(node))))
            if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.booleans())):
                break
            node = node[key]
        node[key] = data.draw(
            sample_from([None, -1, 0, 2, 1e400, np.nan, "", "x", [], [1], {}, True])
        )
        members[name] = json.dumps(header)
    else:
        array, stream = np.load(io.BytesIO(members.pop(name))), io.BytesIO()
        noise = np.frombuffer(data.draw(rngs).bytes(array.nbytes), array.dtype)
        replacements = [noise.reshape(array.shape), array[None], np.zeros(0), np.array("x"), None]
        replacements += [np.zeros_like(array), *([array[..., :-1]] if array.ndim else [])]
        if (replacement := data.draw(sample_from(replacements))) is not None:
            np.save(stream, replacement)
            members[name] = stream.getvalue()
    with zipfile.ZipFile(result, "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return result.getvalue()


@stress_test(
    0.1,
    sample_from(["auto", "batch", "sgd"]),
    sample_from(["cut", "flip", "repack", "repack"]),
    st.data(),
)
def test_corrupt_model_files(tmp_path_factory, method, corruption, data):
    directory = tmp_path_factory.getbasetemp()
    content, original, table, options = save_model(method, directory)
    offset = data.draw(st.integers(0, len(content) - 1))
    if corruption == "repack":
        content = corrupt_archive_member(content, data)
    else:
        flipped_tail = (
            bytes([content[offset] ^ data.draw(st.integers(1, 255))]) + content[offset + 1 :]
        )
        content = content[:offset] + flipped_tail * (corruption == "flip")
    (directory / "damaged").write_bytes(content)
    if (model := call_checked(fastgd.load, directory / "damaged")) is None:
        return
    if corruption != "repack":  # The changed byte is unused.
        assert_bitwise_equal(model, original)
    assert repr(model)
    scores = call_checked(model.predict, table, offset=0)  # The damage may have set had_offset.
    assert scores is None or np.isfinite(scores).all()
    if resumed := call_checked(fastgd.fit, table, Y, init=model, **options):
        assert np.isfinite(get_theta(resumed)).all()


@stress_test(0.02, st.data())
def test_public_kernels_validate_arguments(data):
    row_count, target_count, theta_size = (
        data.draw(sample_from([n, n, n, 0, 1, n + 1])) for n in (5, 5, 3)
    )
    order = np.array(data.draw(st.lists(st.integers(-1, 5), max_size=9)), np.int64)
    rate, theta = data.draw(sample_from([0.1, 0.1, 0.0, np.nan, np.inf])), np.zeros(theta_size)
    batch_arguments = data.draw(sample_from([(), (1,), (3,), (0,), (2**62,)]))
    kernel = kernels.minibatch_epoch if batch_arguments else kernels.sgd_epoch
    loss = call_checked(
        lambda: kernel(X[:row_count], Y[:target_count], theta, order, rate, *batch_arguments)
    )
    assert not theta.any() if loss is None else np.isfinite([loss, *theta]).all()
