"""Less common forms of input give the same result as the usual form."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import costs, fit, minimize
from tests.support import make_problem

X, y = make_problem(60, 3)


@pytest.mark.parametrize("method", ["decision_function", "predict_proba"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_lazy_scores_equal_those_in_memory(method, class_count):
    predict = getattr(fit(X, np.arange(60) % class_count, loss="logistic"), method)
    lazy, expected = predict(da.from_array(X, (25, 3))), predict(X)
    assert lazy.shape == expected.shape
    assert_allclose(lazy.compute(), expected)


def test_memory_map_is_predicted_in_chunks(tmp_path, monkeypatch):
    model = fit(X, y)
    np.save(tmp_path / "X.npy", X.astype(">f8"))  # The kernels cannot read this byte order.
    monkeypatch.setattr(costs, "SLICE_BYTES", 500)
    predicted = model.predict(np.load(tmp_path / "X.npy", mmap_mode="r"), offset=y)
    assert_allclose(predicted, model.predict(X) + y)


def test_user_loss_on_a_stream_equals_least_squares():
    chunks = [(X[:30], y[:30]), (X[30:], y[30:])]
    model = fit(lambda: iter(chunks), loss=lambda z, y: (z - y) ** 2 / 2)
    assert_allclose(model.coef, fit(X, y).coef, rtol=1e-4)


def test_integral_float_is_accepted_as_a_count():
    assert fit(X, y, method="batch", tol=None, max_epochs=3.0).epochs == 3


def test_list_of_vectors_is_one_start_per_vector():
    result = minimize(lambda v: (v[0] - 1) ** 2 + (v[1] - 2) ** 2, [np.zeros(2), np.ones(2)])
    assert repr(result.runs) == "<2 runs>"
    assert_allclose(result.x, [1, 2], atol=1e-4)


def test_matrix_with_one_row_is_one_start():
    result = minimize(lambda v: np.sum((v - 1) ** 2), np.zeros((1, 21)))
    assert result.x.shape == (21,)
    assert_allclose(result.x, 1, atol=1e-6)
    assert str(result).endswith("These are the first of 21; see x for all.")


def test_curve_without_a_signature_has_numbered_parameters():
    class Line:
        @property
        def __signature__(self):
            raise ValueError("no signature found")

        def __call__(self, t, slope):
            return slope * t

    result = fastgd.curve_fit(Line(), X[:, 0], 2 * X[:, 0] + y / 1e6, [1.0])
    assert result.summary().names.tolist() == ["p[0]"]
    assert_allclose(result.x, [2], rtol=1e-3)
