"""`train` on SciPy sparse matrices: its iterates, its cost, its errors, and real text."""

import itertools

import hypothesis
import numpy as np
import pytest
import scipy.sparse
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import train_test_split

import fastgd
from fastgd import reference
from fastgd.compiler.programs.step import compile_step
from fastgd.training import step_compiler
from tests.fixtures import datasets, models
from tests.support import requires_datasets

ROW_COUNT, COLUMN_COUNT, WIDTH, BATCH_SIZE, RATE = 24, 30, 3, 4, 0.002
FORMATS = "csr", "csc", "coo", "bsr", "lil", "dok", "dia"
# Of scikit-learn's MLPClassifier((32,), random_state=0), on the same split.
SKLEARN_SMS_ACCURACY = 0.9835


def make_problem(seed, density=0.15):
    """Return rows of very different lengths, whose second batch is empty; targets; and weights."""
    rng = np.random.default_rng(seed)
    densities = np.minimum(density * rng.pareto(1.5, (ROW_COUNT, 1)), 1)
    dense = rng.integers(1, 4, (ROW_COUNT, COLUMN_COUNT)) * (
        rng.random((ROW_COUNT, COLUMN_COUNT)) < densities
    )
    dense[BATCH_SIZE : 2 * BATCH_SIZE] = 0
    y, W = rng.normal(size=(ROW_COUNT, WIDTH)), rng.normal(size=(COLUMN_COUNT, WIDTH))
    return dense.astype(float), y, W


def split_entries(dense, seed):
    """Return an equal CSR array whose entries are duplicated and unsorted."""
    rows, columns = np.repeat(np.nonzero(dense), 2, axis=1)
    order = np.lexsort((np.random.default_rng(seed).random(rows.size), rows))
    indptr = np.searchsorted(rows, np.arange(len(dense) + 1))
    return scipy.sparse.csr_array(
        (dense[rows, columns][order] / 2, columns[order], indptr), dense.shape
    )


def squared_error(W, x, y):
    return np.mean((x @ W - y) ** 2)


def run_epochs(loss, params, data, rule="plain", batch_size=BATCH_SIZE, **options):
    method = fastgd.MiniBatch(batch_size, RATE, rule, shuffle=False)
    options = {"method": method, "max_epochs": 2, "tol": None, "threads": 1} | options
    return fastgd.train(loss, params, data, **options)


def run_reference(dense, y, W, rule_name, batch_size=BATCH_SIZE, bound=np.inf):
    def compute_gradient(W, rows):
        return 2 * dense[rows].T @ (dense[rows] @ W - y[rows]) / y[rows].size

    def find_read_rows(rows):
        return dense[rows].any(axis=0).reshape(-1, *[1] * (W.ndim - 1))

    rule, W, order = reference.make_rule(rule_name), W.clip(-bound, bound), np.arange(len(y))
    for _ in range(2):
        W = reference.train_epoch(
            compute_gradient, W, order, batch_size, RATE, rule, find_read_rows, -bound, bound
        )
    return W


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    seed=st.integers(0, 10**6),
    layout=st.sampled_from([*FORMATS, "duplicated"]),
    dtype=st.sampled_from(["f8", "i1", "u2", "i8", "?", "g"]),
    index_dtype=st.sampled_from([np.int32, np.int64]),
    kind=st.sampled_from([scipy.sparse.csr_array, scipy.sparse.csr_matrix]),
)
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_any_format_matches_dense_data(seed, layout, dtype, index_dtype, kind):
    dense, y, W = make_problem(seed)
    dense = dense.astype(dtype)
    if layout == "duplicated":
        matrix = kind(split_entries(dense.astype(float), seed))
    else:
        matrix = kind(dense).asformat(layout)
    if matrix.format == "csr":
        matrix.indices, matrix.indptr = (
            x.astype(index_dtype) for x in (matrix.indices, matrix.indptr)
        )
    expected = run_epochs(squared_error, W, (dense.astype(float), y))
    actual = run_epochs(squared_error, W, (matrix, y))
    assert_allclose(actual.x, expected.x, 1e-10, 1e-12)
    assert actual.objective == pytest.approx(expected.objective, 1e-10)


@pytest.mark.parametrize(
    ("rule_name", "batch_size", "is_vector", "bound"),
    [
        ("plain", BATCH_SIZE, False, 0.8),
        ("momentum", 1, False, np.inf),
        ("nesterov", BATCH_SIZE, True, np.inf),
        ("adagrad", BATCH_SIZE, False, np.inf),
        ("rmsprop", 1, True, 0.8),
        ("adam", 5, False, 0.8),
    ],
)
@hypothesis.settings(max_examples=8)
@hypothesis.given(seed=st.integers(0, 10**6))
def test_moments_are_lazy_as_in_reference(rule_name, batch_size, is_vector, bound, seed):
    dense, y, W = make_problem(seed)
    y, W = (y[:, 0], W[:, 0]) if is_vector else (y, W)
    bounds = (-bound, bound) if bound < np.inf else None
    data = split_entries(dense, seed), y
    result = run_epochs(squared_error, W, data, rule_name, batch_size, bounds=bounds)
    expected = run_reference(dense, y, W, rule_name, batch_size, bound)
    assert_allclose(result.x, expected, 1e-7, 1e-9)


PROJECTION = np.random.default_rng(0).normal(size=(COLUMN_COUNT, WIDTH))
PREDICTORS = {
    "transposed": lambda W, x: x @ W.reshape(WIDTH, -1).T,
    "left": lambda W, x: (W.T @ x.T).T,
    "computed": lambda W, x: x.dot(np.tanh(W)) / x.shape[1],
    "columns": lambda W, x: (x @ W[::-1, 0])[:, None] + x @ W[:, 1:2],
    "scaled": lambda W, x: (-(np.float64(0.5) * x) / 3 * W[0, 0]) @ W,
    "constant": lambda W, x: (x @ PROJECTION) * W[0] + (PROJECTION.T @ x.T).T,
    "dense": lambda W, x: np.sqrt((2 * x).toarray() if hasattr(x, "toarray") else 2 * x) @ W,
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_products_match_dense_data(name):
    dense, y, W = make_problem(1)

    def loss(W, x, y):
        return np.mean((PREDICTORS[name](W, x) - y) ** 2)

    actual, expected = (run_epochs(loss, W, (x, y)) for x in (split_entries(dense, 0), dense))
    assert_allclose(actual.x, expected.x, 1e-9, 1e-12)


def test_star_is_the_product_of_a_sparse_matrix():
    dense, y, W = make_problem(2)
    data = scipy.sparse.csr_matrix(dense), y
    result = run_epochs(lambda W, x, y: np.mean((x * W - y) ** 2), W, data)
    assert_allclose(result.x, run_reference(dense, y, W, "plain"), 1e-10)


def test_table_shared_by_two_matrices_and_an_index_gets_one_update():
    (first, y, W), (second, _, _) = make_problem(3), make_problem(4)
    index = np.arange(ROW_COUNT) % 7

    def loss(W, first, second, index, y):
        return np.mean((first @ W + W[index] + second @ W - y) ** 2)

    data = scipy.sparse.csr_array(first), scipy.sparse.coo_array(second), index, y
    expected = run_reference(first + second + np.eye(COLUMN_COUNT)[index], y, W, "adam")
    assert_allclose(run_epochs(loss, W, data, "adam").x, expected, 1e-7, 1e-9)


def test_matrix_without_entries_changes_no_weight():
    _, y, W = make_problem(0)
    data = scipy.sparse.csr_array((ROW_COUNT, COLUMN_COUNT)), y
    assert_array_equal(run_epochs(squared_error, W, data, "adam").x, W)


def test_single_column():
    dense, y, W = make_problem(5, density=0.5)
    result = run_epochs(squared_error, W[:1], (scipy.sparse.csr_array(dense[:, :1]), y))
    assert_allclose(result.x, run_reference(dense[:, :1], y, W[:1], "plain"), 1e-10)


def test_float32_parameters():
    dense, y, W = make_problem(6)
    result = run_epochs(squared_error, W.astype("f4"), (scipy.sparse.csr_array(dense), y), "adam")
    assert result.x.dtype == np.float32
    assert_allclose(result.x, run_reference(dense, y, W, "adam"), 1e-3, 1e-4)


def test_full_batch_and_holdout_match_dense_data():
    dense, y, W = make_problem(7)
    options = {"method": fastgd.Batch(RATE, "adam"), "validation": 0.25, "max_epochs": 5}
    actual, expected = (
        run_epochs(squared_error, W, (x, y), **options)
        for x in (scipy.sparse.csc_array(dense), dense)
    )
    assert_allclose(actual.x, expected.x, 1e-9)
    assert_allclose(actual.history.validation, expected.history.validation, 1e-9)


@pytest.mark.parametrize(
    "method", [fastgd.MiniBatch(BATCH_SIZE, 0.05), fastgd.Batch(0.05, "adam")], ids=["mini", "full"]
)
def test_training_options_match_dense_data(method):
    """Clipping sums repeated rows. W does not decay, since that would be lazy."""
    dense, y, W = make_problem(9)
    y[::5, 0], rng = np.nan, np.random.default_rng()

    def loss(p, x, y, *, state, training):
        hidden = fastgd.nn.dropout(x @ p["W"] + x @ p["frozen"], 0.3, rng, training=training)
        errors = np.where(np.isnan(y), 0, hidden @ p["V"] - y)
        return np.mean(errors**2), 0.9 * state + 0.1 * hidden.mean(axis=0)

    def measure_error(p, x, y):
        return np.nanmean(np.abs(x @ (p["W"] + p["frozen"]) @ p["V"] - y))

    options = {
        "method": method,
        "state": np.zeros(WIDTH),
        "clip_norm": 0.5,
        "weight_decay": {"V": 0.1, ...: 0},
        "learning_rate_factor": {"frozen": 0, ...: 0.5},
        "validation": 0.5,
        "metric": measure_error,
    }
    params = {"W": W, "frozen": PROJECTION, "V": np.eye(WIDTH)}
    actual, expected = (
        run_epochs(loss, params, (x, y), **options) for x in (split_entries(dense, 0), dense)
    )
    assert not np.allclose(actual.x["W"], W)
    for name in params:
        assert_allclose(actual.x[name], expected.x[name], 1e-7)
    assert_allclose(actual.state, expected.state, 1e-7)
    assert_allclose(actual.history.validation, expected.history.validation, 1e-7)


def test_weight_decay_shrinks_only_the_rows_read():
    dense, y, W = make_problem(10)
    data = split_entries(dense, 0), y
    result = run_epochs(lambda W, x, y: 0 * np.mean(x @ W), W, data, weight_decay=50)
    read_counts = 2 * dense.reshape(-1, BATCH_SIZE, COLUMN_COUNT).any(axis=1).sum(axis=0)
    assert_allclose(result.x, W * (1 - 50 * RATE) ** read_counts[:, None], 1e-12)


def test_large_batch_with_one_long_row_fits_the_workspace():
    """Its row count times its longest row would need 34 GB for each index."""
    size = 2**16
    matrix = scipy.sparse.eye_array(size, format="lil")
    matrix[0] = np.ones(size)
    data = matrix.tocsr(), np.ones(size)
    result = run_epochs(squared_error, np.zeros(size), data, batch_size=size, max_epochs=1)
    assert_allclose(result.x, 2 * RATE / size * data[0].sum(axis=0))


def test_chunks_match_one_matrix_and_resume():
    dense, y, W = make_problem(8)
    matrix = scipy.sparse.csr_array(dense)
    chunks = [(matrix[a:b], y[a:b]) for a, b in itertools.pairwise([0, 3, 3, 4, 8, 17, 24])]
    first = run_epochs(squared_error, W, chunks, "adam", max_epochs=1)
    second = run_epochs(squared_error, first, chunks, "adam", max_epochs=1)
    assert_array_equal(second.x, run_epochs(squared_error, W, (matrix, y), "adam").x)


def test_later_chunk_may_have_much_longer_rows():
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(8, 1500)) / 40
    dense[:6, 3:] = 0
    y, w = rng.normal(size=8), np.zeros(1500)
    chunks = [(scipy.sparse.csr_array(dense[rows]), y[rows]) for rows in (slice(6), slice(6, 8))]
    assert_allclose(run_epochs(squared_error, w, chunks).x, run_reference(dense, y, w, "plain"))


@pytest.mark.slow
def test_auto_reaches_least_squares_optimum_on_sorted_chunks():
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((2000, 40), density=0.1, format="csr", rng=rng)
    y = matrix @ rng.normal(size=40) + rng.normal(0, 0.1, 2000)
    chunks = [(matrix[rows], y[rows]) for rows in np.array_split(np.argsort(y), 7)]
    result = fastgd.train(squared_error, np.zeros(40), chunks, threads=1)
    assert result.status == "converged"
    assert_allclose(result.x, np.linalg.lstsq(matrix.toarray(), y)[0], atol=1e-3)


@pytest.mark.slow
@requires_datasets
def test_default_network_on_tf_idf_matches_sklearn():
    X, labels = datasets.load_dataset("sms")
    X, X_test, y, y_test = train_test_split(X, (labels == "spam").astype(int), random_state=0)
    params = models.init_layers([X.shape[1], 32, 2], np.float32)
    result = fastgd.train(models.classes, params, (X, y), validation=0.1, threads=1)
    assert result.status == "stopped"
    accuracy = np.mean(models.forward(result.x, X_test).argmax(axis=1) == y_test)
    assert accuracy >= SKLEARN_SMS_ACCURACY - 0.005
    unseen_words = X.getnnz(axis=0) == 0
    assert unseen_words.any()
    assert_array_equal(result.x[0][0][unseen_words], params[0][0][unseen_words])


def test_step_work_follows_the_entry_count(monkeypatch):
    programs = []

    def record_step(*arguments):
        programs.append(compile_step(*arguments))
        return programs[-1]

    monkeypatch.setattr(step_compiler, "compile_step", record_step)

    def measure_work(column_count, max_length):
        lengths = np.full(4096, 5)
        lengths[0] = max_length
        indptr = np.cumulative_sum(lengths, include_initial=True)
        columns = np.arange(indptr[-1]) % column_count
        matrix = scipy.sparse.csr_array(
            (np.ones(columns.size), columns, indptr), (4096, column_count)
        )
        programs.clear()
        run_epochs(squared_error, np.zeros(column_count), (matrix, np.ones(4096)), "adam", 32)
        return max(program.work for program in programs)

    assert measure_work(10**6, 10_000) == measure_work(1000, 5)


@pytest.mark.parametrize(
    "predict",
    [
        lambda W, x: x.sum(axis=1)[:, None] * W[0],
        lambda W, x: x[:, :5] @ W[:5],
        lambda W, x: (x + x) @ W,
        lambda W, x: (x * W[:, 0]) @ W,
        lambda W, x: (W[:, 0] * x) @ W,
        lambda W, x: (x > 1) @ W,
        lambda W, x: np.log1p(x) @ W,
        lambda W, x: x @ (x.T @ (x @ W)),
        lambda W, x: x.data.sum() * W[0],
    ],
)
def test_other_operations_are_refused_with_line_and_remedy(predict):
    dense, y, W = make_problem(0)
    with pytest.raises(TypeError, match=r"sparse batch.*toarray.*line \d+ of test_train_sparse"):
        run_epochs(
            lambda W, x, y: np.mean((predict(W, x) - y) ** 2), W, (scipy.sparse.csr_array(dense), y)
        )


def test_invalid_values_are_located():
    dense, y, W = make_problem(0)
    dense[17, 9] = np.nan
    matrix = scipy.sparse.csr_array(dense)
    for data in (matrix.tocsc(), y), [(matrix[:10], y[:10]), (matrix[10:], y[10:])]:
        with pytest.raises(ValueError, match=r"data\[0\]\[17, 9\] is NaN"):
            run_epochs(squared_error, W, data)
    dense[17, 9] = 1e300
    with pytest.raises(ValueError, match=r"data\[0\]\[17, 9\] is too large for float32"):
        run_epochs(squared_error, W.astype("f4"), (scipy.sparse.csr_array(dense), y))


@pytest.mark.parametrize(
    ("field", "value"), [("indices", COLUMN_COUNT), ("indices", -1), ("indptr", 10**6)]
)
def test_corrupt_structure_is_refused(field, value):
    dense, y, W = make_problem(0)
    matrix = scipy.sparse.csr_array(dense)
    getattr(matrix, field)[3] = value
    with pytest.raises(ValueError, match=r"data\[0\] is a corrupt sparse matrix"):
        run_epochs(squared_error, W, (matrix, y))


def test_invalid_shapes_and_types_are_refused():
    dense, y, W = make_problem(0)
    matrix = scipy.sparse.csr_array(dense)
    for data, error, message in [
        ((scipy.sparse.coo_array(dense[:, 0]), y), ValueError, "must have two axes"),
        ((matrix * 1j, y), TypeError, "complex"),
        ((matrix[:5], y), ValueError, "has 24 rows"),
        ((matrix[:, :5], y), ValueError, "mismatch"),
        ([(matrix, y), (dense, y)], ValueError, "sparse in all chunks"),
    ]:
        with pytest.raises(error, match=message):
            run_epochs(squared_error, W, data)
