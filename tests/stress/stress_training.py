"""`train` on badly scaled data, and with out-of-range indices."""

import numpy as np
from hypothesis import note
from hypothesis import strategies as st

import fastgd
from tests.stress.strategies import (
    VECTOR_FORMATS,
    call_checked,
    magnitudes,
    rngs,
    sample_from,
    stress_test,
)

METHODS = ["auto", fastgd.SGD(0.02), fastgd.MiniBatch(4, 0.05, "adam"), fastgd.Batch()]
# A list of tuples would be read as chunks.
FORMAT_NAMES = [input_format for input_format in VECTOR_FORMATS if input_format != "list"]


def loss(p, x, group, y):
    return np.mean((x @ p["w"] + p["b"][group] - y) ** 2) / 2


def make_data(rng, row_count):
    x, group = rng.normal(size=(row_count, 3)), rng.integers(-5, 5, row_count)
    return x, group, x[:, 0] + group % 5 + 0.1 * rng.normal(size=row_count)


@stress_test(
    0.04,
    rngs,
    sample_from([1, 2, 9, 70]),
    magnitudes,
    magnitudes,
    sample_from(FORMAT_NAMES),
    sample_from(METHODS),
    sample_from([None, 0.3]),
)
def test_reported_objective_matches_parameters(
    rng, row_count, x_scale, y_scale, input_format, method, validation
):
    (x, group, y), start = make_data(rng, row_count), {"w": np.zeros(3), "b": np.zeros(5)}
    x, y = x * x_scale, y * y_scale
    data = VECTOR_FORMATS[input_format](x), group, VECTOR_FORMATS[input_format](y)
    options = {"method": method, "validation": validation, "max_epochs": 200}
    allowed_error = "diverged|validation|at the start"
    if result := call_checked(
        fastgd.train, loss, start, data, allowed_error=allowed_error, **options
    ):
        note(str(result))
        assert np.isfinite([*result.x["w"], *result.x["b"], result.objective]).all()
        if not validation:
            initial_loss = loss(start, x, group, y)
            assert abs(result.objective - loss(result.x, x, group, y)) <= 1e-9 * (
                initial_loss + result.objective
            )
            assert not result.converged or result.objective <= initial_loss


@stress_test(
    0.02,
    rngs,
    sample_from([1, 9, 70]),
    sample_from([np.int8, np.uint8, np.int32, np.int64, np.uint64]),
    st.data(),
    sample_from(METHODS),
)
def test_out_of_range_index_error_names_the_row(rng, row_count, dtype, draws, method):
    (x, group, y), limits = make_data(rng, row_count), np.iinfo(dtype)
    group, row = (group % 5).astype(dtype), int(rng.integers(row_count))
    group[row] = draws.draw(sample_from([5, limits.max, *([-6, limits.min] if limits.min else [])]))
    start, allowed_error = {"w": np.zeros(3), "b": np.zeros(5)}, rf"in row {row}: data\[1\]"
    assert not call_checked(
        fastgd.train, loss, start, (x, group, y), method=method, allowed_error=allowed_error
    )
