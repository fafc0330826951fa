"""Invalid input raises an error that names the argument and the cause."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

from fastgd import fit, fit_path, minimize, train

X = np.random.default_rng(0).standard_normal((6, 2))
Y = X @ [1.0, -2.0]
TABLE = {"a": X[:, 0], "b": X[:, 1]}
ROWS = np.arange(6)
ZERO_WEIGHTS = np.zeros(6)


def compute_loss(params, x, y):
    return np.mean((x @ params - y) ** 2)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, sparse.csr_array(Y[:, None])), {}, TypeError, "y must be dense"),
        ((X, [10**400] * 6), {}, ValueError, "y holds a number too large for a float"),
        ((X, Y * 1e295), {}, ValueError, r"y holds values beyond 1e\+290"),
        ((TABLE, "a"), {}, TypeError, r"y must be the targets themselves, such as table\['a'\]"),
        ((X, Y * 1j), {"loss": "logistic"}, TypeError, "y holds complex numbers"),
        ((X, [{1}] * 6), {"loss": "logistic"}, TypeError, "y holds something that cannot be a"),
        ((X, Y), {"sample_weight": 1e200}, ValueError, r"largest value is 1e\+200"),
        ((X, Y), {"offset": "a"}, TypeError, "offset is the column 'a', so X must be a table"),
        (({}, Y), {}, ValueError, "X has no columns"),
        (({"a": Y}, Y), {"offset": "a"}, ValueError, "X has no columns that can be features"),
        (([{"a": 1}, 2], Y[:2]), {}, TypeError, "X is a list of records, but row 1 is 2"),
        (({"a": {1, 2}}, Y[:2]), {}, TypeError, "column 'a' of X must be a list"),
        (({"a": Y, " a": Y}, Y), {}, ValueError, "two columns of the same name, 'a'"),
        ((TABLE, Y), {"bounds": {"a": 0}}, TypeError, "bounds must give 'a' a pair"),
        ((TABLE, Y), {"penalty_factor": {"a": [1, 2]}}, ValueError, "must give 'a' one number"),
        ((TABLE, Y), {"clusters": ["p", "q", "r"]}, ValueError, "clusters has 3 values"),
        ((da.from_array(X, 3), Y[:5]), {}, ValueError, "y has 5 values, but X has 6 rows"),
        (([(X,)],), {}, TypeError, r"y is missing: pass X and y, or chunks that are each \(X, y\)"),
        (([(X, Y)],), {"offset": Y}, TypeError, "with chunks, name the columns"),
        (([(X, Y)],), {"clusters": ROWS}, TypeError, "clusters must name a column of a table"),
        (([(X, Y, ZERO_WEIGHTS)],), {}, ValueError, "no rows that have any weight"),
        (([(X, Y > 0, ZERO_WEIGHTS)],), {"loss": "logistic"}, ValueError, "no rows that have any"),
        (([(TABLE, Y), ({"a": Y}, Y)],), {}, ValueError, "column 'b' is in some chunks of X"),
        (
            ([({"a": Y}, Y), ({"a": ["red"] * 6}, Y)],),
            {},
            ValueError,
            "has 'red' in row 0: it is text in that chunk, but numbers in another",
        ),
    ],
)
def test_fit_rejects_invalid_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        fit(*arguments, **options)


def test_fit_rejects_a_label_that_the_first_pass_did_not_read():
    labels = iter(["red", "green"])
    with pytest.raises(ValueError, match="has 'green', which the first pass did not see"):
        fit(lambda: [({"color": ["blue", next(labels)] * 3}, Y)])


def test_fit_rejects_too_many_weights():
    wide = sparse.csr_array((6, 2**26))
    with pytest.raises(ValueError, match="67,108,864 columns of X for 3 classes of y exceed"):
        fit(wide, ROWS % 3, loss="logistic")


def test_a_model_fitted_on_an_array_rejects_named_columns():
    with pytest.raises(TypeError, match="fitted on an array, so X cannot be given by name"):
        fit(X, Y).predict(TABLE)


@pytest.mark.parametrize(
    ("storage", "attribute", "value", "message"),
    [
        ("csr", "indices", np.zeros(12), "its indices are not a vector of integers"),
        ("csr", "data", np.ones((12, 1)), "its data has the wrong shape"),
        ("coo", "data", np.ones(11), "its indices and data differ in length"),
        ("dia", "offsets", np.arange(2), "its offsets and data differ in length"),
        ("dia", "offsets", np.zeros(7, int), "its offsets are not distinct integers"),
    ],
)
def test_fit_rejects_a_corrupt_sparse_matrix(storage, attribute, value, message):
    matrix = sparse.csr_array(X).asformat(storage)
    setattr(matrix, attribute, value)
    with pytest.raises(ValueError, match=f"X is a corrupt sparse matrix: {message}"):
        fit(matrix, Y)


@pytest.mark.parametrize(
    ("cv", "error", "message"),
    [
        (object(), TypeError, "cv must be a count, have a split method, or list pairs"),
        ([], ValueError, "cv lists no folds"),
        ([(ROWS,)], ValueError, r"cv\[0\] must be a pair"),
        ([(ROWS, [0.5])], ValueError, r"cv\[0\]\[1\] must list row numbers"),
        ([(ROWS, [0])], ValueError, r"cv\[0\]\[1\] has no row with any weight"),
    ],
)
def test_fit_path_rejects_invalid_folds(cv, error, message):
    with pytest.raises(error, match=message):
        fit_path(X, Y, cv=cv, sample_weight=ROWS)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((), {}, "data holds no arrays"),
        ((X, 1.0), {}, r"data\[1\] must hold numbers for each row, but its shape is \(\)"),
        ((np.broadcast_to(1.0, 2**32),), {}, "data has more than 4,294,967,295 rows"),
        ((X, Y), {"validation": 0.01}, "validation=0.01 of 6 rows leaves the training set or"),
    ],
)
def test_train_rejects_invalid_data(data, options, message):
    with pytest.raises(ValueError, match=message):
        train(compute_loss, np.zeros(2), data, **options)


@pytest.mark.parametrize(
    ("x0", "options", "message"),
    [
        ({"a": []}, {}, r"x0\['a'\] holds no numbers"),
        ({"a": [1.0, 2.0]}, {"starts": [{"a": [1.0]}]}, r"must have the shape \(2,\), not \(1,\)"),
        ({"a": 1.0}, {"starts": [{"b": 1.0}]}, r"must be a dict with the keys \['a'\]"),
        ([1.0] * 3, {"bounds": ([0] * 4, 1)}, "bounds must give one number or 3 for each side"),
        ([1.0] * 2, {"bounds": ([0, 1], [0, 2])}, "bounds could mean"),
        ([1.0] * 2, {"bounds": [(0, 0), (1, 2)]}, "bounds could mean"),
    ],
)
def test_minimize_rejects_invalid_starts_and_bounds(x0, options, message):
    with pytest.raises(ValueError, match=message):
        minimize(lambda x: 0.0, x0, **options)


def test_validation_rejects_text_labels_for_numeric_classes():
    with pytest.raises(ValueError, match="'red', which is not one of the model's classes"):
        fit(X, ROWS % 3, loss="logistic", method="sgd", validation=(X, ["red"] * 6))


def test_train_rejects_a_masked_cell_in_deeply_nested_lists():
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    with pytest.raises(ValueError, match=r"data\[1\]\[0, 0, 1\] is masked"):
        train(compute_loss, np.zeros(2), (X[:1], [[masked]]))
