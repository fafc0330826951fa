"""The same rows give the same fit in each storage, and in each division into chunks."""

import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastgd import costs, fit, fit_path
from fastgd.data.class_weights import apply_class_weights
from fastgd.data.dataset import Dataset
from fastgd.data.matrix import DenseMatrix
from fastgd.data.targets import NO_OFFSET, NO_WEIGHTS
from fastgd.kernels.loops.passes import RowTargets

X = np.random.default_rng(0).standard_normal((60, 3))
Y = X @ [1.0, -2.0, 0.5] + 2 * np.random.default_rng(1).standard_normal(60)


def test_a_chunk_without_weight_is_skipped():
    weightless = X[:5], np.full(5, 7), np.zeros(5)
    labels = (Y > 0).astype(int)
    model = fit([weightless, (X, labels), weightless], loss="logistic")
    assert_array_equal(model.classes, [0, 1])
    assert model.objective == pytest.approx(fit(X, labels, loss="logistic").objective)


def test_dense_and_sparse_chunks_can_be_mixed():
    model = fit([(X[:30], Y[:30]), (sparse.csr_array(X[30:]), Y[30:])])
    assert_allclose(model.coef, fit(X, Y).coef, rtol=1e-6)


def test_sparse_indices_may_be_narrow_integers():
    matrix = sparse.csr_array(X)
    matrix.indices = matrix.indices.astype(np.int16)
    assert_allclose(fit(matrix, Y).coef, fit(X, Y).coef, rtol=1e-6)


def test_any_nonzero_byte_of_a_boolean_array_is_true(monkeypatch):
    monkeypatch.setattr(costs, "IN_PLACE_ENTRIES", 1)
    flags = (2 * (X > 0)).astype(np.uint8).view(bool)
    assert_allclose(fit(flags, Y).coef, fit((X > 0).astype(float), Y).coef)


def test_folds_may_be_boolean_masks():
    mask = np.arange(60) % 3 > 0
    by_mask = fit_path(X, Y, cv=[(mask, ~mask)])
    by_index = fit_path(X, Y, cv=[(np.flatnonzero(mask), np.flatnonzero(~mask))])
    assert_array_equal(by_mask.best.coef, by_index.best.coef)


def test_an_unnamed_column_with_repeated_values_is_a_feature():
    column = np.round(X[:, 0])
    assert_allclose(fit({"": column}, Y).coef, fit(column, Y).coef)


def test_a_dataset_reports_its_size_and_survives_pickling():
    """Dask needs both to move a block between workers."""
    dataset = Dataset(DenseMatrix(X), RowTargets(Y, NO_WEIGHTS, NO_OFFSET), 1)
    assert sys.getsizeof(dataset) == pytest.approx(X.nbytes + Y.nbytes, abs=64)
    assert_array_equal(pickle.loads(pickle.dumps(dataset)).matrix.values, X)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_subset_retains_the_sample_weights_without_class_weights(order):
    weights, rows = np.arange(1.0, 61), np.array([5, 3, 40])
    targets = RowTargets(np.sign(Y), weights, NO_OFFSET)
    dataset = Dataset(DenseMatrix(np.asarray(X, order=order)), targets, 1)
    subset = apply_class_weights(np.array([2.0, 3.0]), dataset).take_subset(rows)
    assert_array_equal(subset.get_sample_weights(), weights[rows])
