"""Small problems with closed-form answers, each a common failure case of other solvers."""

import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import sparse

import fastgd
from fastgd import SGD, Batch, fit
from tests.support import METHODS, TEXTBOOK_OPTIONS

parametrize_method = pytest.mark.parametrize("method", METHODS)
ORTHOGONAL_X = [[1, 1], [1, -1], [-1, 1], [-1, -1]]


def approx_for_method(expected, method):
    tolerance = 1e-2 if method in ("sgd", "minibatch") else 1e-5
    return approx(expected, rel=tolerance, abs=0 if np.all(expected) else tolerance)


@parametrize_method
def test_unscaled_features_converge(method):
    model = fit([1000, 2000, 3000, 4000], [250, 450, 650, 850], method=method)
    assert model.converged
    assert [*model.coef, model.intercept] == approx_for_method([0.2, 50], method)


def test_fixed_rate_diverges_above_stability_limit():
    x, y = [1, 2, 3], [2, 4, 6]
    assert fit(x, y, method=Batch(0.4), **TEXTBOOK_OPTIONS).coef == approx([2], rel=1e-12)
    for epochs in 5, None:
        with pytest.raises(fastgd.DivergenceError) as exc_info:
            fit(x, y, method=Batch(0.5), max_epochs=epochs, **TEXTBOOK_OPTIONS)
        assert f"learning_rate={exc_info.value.rate:g} works" in str(exc_info.value)
        assert 0.1 < exc_info.value.rate < 3 / 7


@pytest.mark.parametrize(
    ("method", "w"),
    [(SGD(0.1, shuffle=False), 0.92), (Batch(0.1), 0.5), (Batch(0.1, reduction="sum"), 1.0)],
)
def test_coefficient_after_one_epoch(method, w):
    assert fit([1, 2], [2, 4], method=method, max_epochs=1, **TEXTBOOK_OPTIONS).coef == approx(
        [w], rel=1e-14
    )


def test_loss_history_at_fixed_rate():
    model = fit([1], [2], method=Batch(0.5), max_epochs=3, **TEXTBOOK_OPTIONS)
    assert model.history.loss.tolist() == [2, 0.5, 0.125, 0.03125]
    assert model.coef.tolist() == [1.75]


@parametrize_method
@pytest.mark.parametrize("scale", [1e-20, 1e-200, 1e200])
def test_constant_column_with_extreme_scale_column(method, scale):
    model = fit([[0.1, scale], [0.1, 2 * scale], [0.1, 3 * scale]], [1, 2, 3], method=method)
    assert model.coef[0] == 0
    assert model.coef[1] == approx_for_method(1 / scale, method)


@parametrize_method
def test_tiny_targets(method):
    assert fit([1, 2, 3], [2e-6, 4e-6, 6e-6], method=method).coef == approx_for_method(
        [2e-6], method
    )


@parametrize_method
@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
def test_features_and_targets_with_huge_means(method, storage):
    x = np.arange(20.0)
    model = fit(storage(1.7e12 + x[:, None]), 1e9 + 3 * x, method=method)
    assert model.converged
    assert model.coef == approx_for_method([3], method)


def test_validation_returns_best_epoch():
    model = fit([1], [2], method=Batch(0.1), validation=([1], [1]), **TEXTBOOK_OPTIONS)
    assert model.coef == approx([1.0434062], rel=1e-12)
    assert (model.status, model.epochs, model.history.validation.argmin()) == ("stopped", 17, 7)
    assert model.objective == approx(0.5 * (2 - 1.0434062) ** 2)


@parametrize_method
def test_logistic_far_from_the_origin(method):
    model = fit([10000] * 4 + [10001] * 4, [1, 0, 0, 0, 1, 1, 1, 0], loss="logistic", method=method)
    assert model.coef == approx_for_method([2 * math.log(3)], method)


@parametrize_method
def test_large_sample_weights(method):
    model = fit(
        [-1, -1, 1, 1],
        [0, 1, 0, 1],
        sample_weight=[3000, 1000, 1000, 3000],
        loss="logistic",
        method=method,
    )
    assert [*model.coef, model.intercept] == approx_for_method([math.log(3), 0], method)


@parametrize_method
def test_separable_classes(method):
    with pytest.warns(fastgd.ConvergenceWarning, match="l2"):
        model = fit([-2, -1, 1, 2], [0, 0, 1, 1], loss="logistic", method=method)
    assert (model.status, model.converged) == ("unbounded", False)
    assert np.isfinite(model.coef).all()
    assert model.predict([-2, -1, 1, 2]).tolist() == [0, 0, 1, 1]


@parametrize_method
@pytest.mark.parametrize("index_dtype", [None, np.int32, np.int64])
def test_the_intercept_of_sparse_rows(method, index_dtype):
    X = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    if index_dtype:
        X = sparse.csr_array(X)
        X.indices, X.indptr = X.indices.astype(index_dtype), X.indptr.astype(index_dtype)
    model = fit(X, [100, 102, 97, 99], method=method)
    assert [*model.coef, model.intercept] == approx_for_method([2, -3, 100], method)


@parametrize_method
@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
def test_l1_gives_exact_zeros(method, storage):
    X, y = storage(ORTHOGONAL_X), [3.2, 2.8, -2.8, -3.2]
    model = fit(X, y, l1=0.5, method=method)
    assert (model.coef[0], model.coef[1]) == (approx_for_method(2.5, method), 0)
    assert fit(X, y, l1=(0.5, 0), method=method).coef == approx_for_method([2.5, 0.2], method)


@parametrize_method
def test_bounds_are_met_exactly(method):
    model = fit(ORTHOGONAL_X, [1, 5, -5, -1], bounds=(0, np.inf), method=method)
    assert (model.coef[0], model.coef[1]) == (approx_for_method(3, method), 0)
    assert fit(
        np.array(ORTHOGONAL_X) * 0.37, [1, 5, -5, -1], bounds=(-0.1, 0.3), method=method
    ).coef.tolist() == [0.3, -0.1]


@parametrize_method
def test_poisson_matches_closed_form(method):
    model = fit([0, 0, 1, 1], [0, 2, 3, 5], loss="poisson", method=method)
    assert [*model.coef, model.intercept] == approx_for_method([math.log(4), 0], method)


@parametrize_method
def test_a_quantile_of_a_constant_column(method):
    model = fit(np.ones(5), [1, 2, 3, 4, 100], loss=fastgd.Quantile(0.7), method=method)
    assert model.coef == [0]
    assert model.intercept == approx_for_method(4, "auto" if method == "auto" else "sgd")
