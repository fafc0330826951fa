"""Whatever ends the computation of standard errors, the fitted model is kept."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import budget, fit
from fastgd.glm.inference import inverse_factor, standard_errors

X = np.random.default_rng(0).normal(size=(100, 8))
Y = X[:, 0] + np.random.default_rng(1).normal(size=100)


def assert_fitted_without_errors(model):
    assert model.converged
    assert model.covariance is None
    assert_allclose(model.coef, fit(X, Y).coef)
    assert "no standard errors" in model.message


def raise_in_factorization(monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(standard_errors, "factor_inverse", raise_error)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_an_exception_carries_the_model(monkeypatch, error_type):
    raise_in_factorization(monkeypatch, error_type())
    with pytest.raises(error_type) as raised:
        fit(X, Y, errors="model")
    assert_fitted_without_errors(raised.value.result)


@pytest.mark.parametrize("error_type", [MemoryError, np.linalg.LinAlgError])
def test_a_numerical_failure_returns_the_model(monkeypatch, error_type):
    raise_in_factorization(monkeypatch, error_type())
    with pytest.warns(fastgd.ConvergenceWarning, match=error_type.__name__):
        assert_fitted_without_errors(fit(X, Y, errors="model"))


def test_a_refusal_carries_the_model():
    with pytest.raises(ValueError, match="on a bound") as raised:
        fit(X, Y, bounds=(0, 0.5), errors="model")
    assert raised.value.result.coef[0] == 0.5


def test_max_time_ends_the_factorization(monkeypatch):
    """Each block advances the clock by 100 seconds."""
    read_clock, decompose, blocks = time.monotonic, np.linalg.eigh, []

    def record_block(matrix):
        blocks.append(len(matrix))
        return decompose(matrix)

    monkeypatch.setattr(inverse_factor, "BLOCK_SIZE", 2)
    monkeypatch.setattr(np.linalg, "eigh", record_block)
    monkeypatch.setattr(budget.time, "monotonic", lambda: read_clock() + 100 * len(blocks))
    with pytest.warns(fastgd.ConvergenceWarning, match="max_time=190") as warnings:
        model = fit(X, Y, errors="robust", max_time=190)
    assert (len(warnings), blocks) == (1, [2, 2])
    assert_fitted_without_errors(model)
    with pytest.raises(ValueError, match="message says why"):
        model.summary()


def test_a_run_that_times_out_warns_once(monkeypatch):
    read_clock, epochs = time.monotonic, []
    monkeypatch.setattr(budget.time, "monotonic", lambda: read_clock() + 1000 * len(epochs))
    with pytest.warns(fastgd.ConvergenceWarning, match="max_time") as warnings:
        model = fit(X, Y, method="batch", errors="model", max_time=500, callback=epochs.append)
    assert (len(warnings), model.status, model.covariance) == (1, "timeout", None)


@pytest.mark.parametrize("block_size", [2, 5, 256])
@pytest.mark.parametrize("errors", ["model", "robust"])
def test_blocks_resolve_ill_conditioned_and_collinear_columns(monkeypatch, block_size, errors):
    monkeypatch.setattr(inverse_factor, "BLOCK_SIZE", block_size)
    columns = np.column_stack([X[:, :7], X[:, 0] + 1e-7 * X[:, 7], X[:, 2] + X[:, 5]])
    model = fit(columns, Y, errors=errors)
    orthonormal, triangle = np.linalg.qr(np.column_stack([np.ones(100), columns[:, :-1]]))
    residuals = Y - model.predict(columns)
    noise = residuals if errors == "robust" else np.sqrt(residuals @ residuals / 91)
    expected = np.linalg.norm(np.linalg.solve(triangle, orthonormal.T * noise), axis=1)
    expected[[3, 6]] = np.inf
    assert_allclose(model.summary().stderr, [*expected, np.inf], rtol=1e-6)
