"""The kernels produce the same iterates as the NumPy reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import reference
from fastgd.kernels import epoch_order
from tests.support import (
    LOSSES,
    METHODS,
    RULES,
    assert_bitwise_equal,
    build_reference_objective,
    get_theta,
    make_problem,
)

seeds = st.integers(0, 2**32)
EPOCH_COUNT = 3


@st.composite
def descent_methods(draw, kind, rule="plain"):
    rate, batch_size = draw(st.sampled_from([0.001, 0.004])), draw(st.integers(1, 40))
    rate = draw(st.sampled_from([rate, fastgd.InversePower(rate)]))
    reduction, shuffle = draw(st.sampled_from(["mean", "sum"])), draw(st.booleans())
    if kind == "batch":
        return fastgd.Batch(rate, rule, reduction)
    return (
        fastgd.SGD(rate, rule, shuffle)
        if kind == "sgd"
        else fastgd.MiniBatch(batch_size, rate, rule, reduction, shuffle)
    )


def assert_matches_reference(X, y, method, loss="squared", seed=0, **options):
    objective, to_original_units = build_reference_objective(X, y, loss, **options)
    row_count, class_count = len(y), LOSSES[loss][2]
    theta = objective.prox(
        np.zeros((class_count, objective.A.shape[1]) if class_count > 2 else objective.A.shape[1]),
        0,
    )
    rule, reduction = reference.make_rule(method.rule), getattr(method, "reduction", "mean")
    objective_scale = objective.weights.sum() if reduction == "sum" else 1
    expected, objective_values = [], [objective.value(theta)]
    for epoch in range(EPOCH_COUNT):
        rate = (
            method.learning_rate(np.array(epoch))
            if callable(method.learning_rate)
            else method.learning_rate
        )
        order = (
            epoch_order(row_count, seed, epoch)
            if getattr(method, "shuffle", False)
            else np.arange(row_count)
        )
        if isinstance(method, fastgd.Batch):
            theta = reference.batch_epoch(objective, theta, rate, rule, reduction)
        elif isinstance(method, fastgd.SGD):
            theta = reference.sgd_epoch(objective, theta, order, rate, rule)
        else:
            theta = reference.minibatch_epoch(
                objective, theta, order, method.batch_size, rate, rule, reduction
            )
        expected.append(to_original_units(theta))
        objective_values.append(objective.value(theta))

    iterates, intercept = [], options.get("fit_intercept", True)
    options = {"standardize": False, **options}
    model = fastgd.fit(
        X,
        y,
        loss=LOSSES[loss][0],
        method=method,
        seed=seed,
        tol=None,
        max_epochs=EPOCH_COUNT,
        callback=lambda state: iterates.append(get_theta(state, intercept)),
        **options,
    )
    # Dividing by sqrt(v) + 1e-8 amplifies the rounding error of a gradient that should be zero.
    is_adaptive = method.rule in ("adagrad", "rmsprop", "adam")
    assert_allclose(iterates, expected, rtol=1e-9, atol=1e-8 if is_adaptive else 1e-12)
    exact_entries = slice(None) if isinstance(method, fastgd.Batch) else slice(1)
    assert_allclose(
        model.history.loss[exact_entries],
        objective_scale * np.array(objective_values)[exact_entries],
        rtol=1e-7,
        atol=1e-12,
    )
    assert_allclose(model.objective, objective_scale * objective_values[-1], rtol=1e-7, atol=1e-12)


@given(st.integers(1, 30), st.integers(1, 20), seeds)
def test_per_sample_and_matrix_gradients_agree(row_count, column_count, seed):
    X, y = make_problem(row_count, column_count, seed=seed)
    theta = np.random.default_rng(seed).normal(size=column_count)
    per_sample_gradient = reference.gradient_by_samples(X, y, theta)
    assert_allclose(per_sample_gradient, reference.gradient_by_matrix(X, y, theta), atol=1e-11)
    assert_allclose(
        per_sample_gradient, row_count * reference.Objective(X, y).gradient(theta), atol=1e-11
    )


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [*((rule, np.float64) for rule in RULES), ("plain", np.float32), ("adam", np.float32)],
)
@pytest.mark.parametrize("kind", ["batch", "minibatch", "sgd"])
@given(st.data(), st.integers(4, 40), st.integers(1, 20), st.booleans(), st.booleans(), seeds)
def test_least_squares_matches_reference(
    kind, rule, dtype, data, row_count, column_count, intercept, standardize, seed
):
    X, y = make_problem(row_count, column_count, seed=seed)
    method, l2 = data.draw(descent_methods(kind, rule)), data.draw(st.sampled_from([0.0, 0.1]))
    assert_matches_reference(
        X.astype(dtype),
        y,
        method,
        seed=seed,
        l2=l2,
        fit_intercept=intercept,
        standardize=standardize,
    )


@st.composite
def optional_arguments(draw, row_count, column_count, class_count):
    rng = np.random.default_rng(draw(seeds))
    choices = {
        "l2": rng.random(column_count),
        "sample_weight": rng.uniform(0.2, 2, row_count),
        "offset": rng.normal(0, 0.3, (row_count, class_count) if class_count > 2 else row_count),
    }
    return {name: value for name, value in choices.items() if draw(st.booleans())}


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["batch", "minibatch", "sgd"])
@given(st.data(), st.integers(6, 30), st.integers(1, 12), st.booleans(), seeds)
def test_every_loss_with_l1_and_bounds(
    kind, loss, data, row_count, column_count, standardize, seed
):
    X, y = make_problem(row_count, column_count, loss, seed)
    options = data.draw(optional_arguments(row_count, column_count, LOSSES[loss][2]))
    bounds = data.draw(st.sampled_from([None, (0.0, np.inf), (-0.002, 0.01), (0.001, 1.0)]))
    assert_matches_reference(
        X,
        y,
        data.draw(descent_methods(kind)),
        loss,
        seed,
        l1=0.05,
        bounds=bounds,
        standardize=standardize,
        **options,
    )


@pytest.mark.parametrize("rule", ["nesterov", "adam"])
@given(st.data(), seeds)
def test_l1_with_nesterov_and_adam(rule, data, seed):
    assert_matches_reference(
        *make_problem(20, 5, seed=seed),
        data.draw(descent_methods("minibatch", rule)),
        seed=seed,
        l1=0.2,
    )


@pytest.mark.parametrize("loss", ["squared", "softmax"])
@pytest.mark.parametrize("penalty", ["one l2", "each l2", "elastic"])
@pytest.mark.parametrize("kind", ["batch", "minibatch", "sgd"])
@given(st.data(), st.integers(6, 40), st.integers(1, 20), st.booleans(), seeds)
def test_lazy_sparse_updates_match_dense(
    kind, penalty, loss, data, row_count, column_count, intercept, seed
):
    X, y = make_problem(row_count, column_count, loss, seed, density=0.25)
    options = {
        **data.draw(optional_arguments(row_count, column_count, LOSSES[loss][2])),
        "fit_intercept": intercept,
    }
    options |= {
        "one l2": {"l2": 2.0},
        "each l2": {"l2": np.geomspace(1e-9, 3, column_count)},
        "elastic": {"l1": 0.05, "bounds": (-0.01, 1.0)},
    }[penalty]
    assert_matches_reference(
        sparse.csr_array(X), y, data.draw(descent_methods(kind)), loss, seed, **options
    )


@pytest.mark.parametrize("storage", [sparse.csr_array, np.asfortranarray])
@given(st.integers(6, 40), st.integers(2, 20), seeds)
def test_batch_standardization_for_csr_and_fortran(storage, row_count, column_count, seed):
    X, y = make_problem(row_count, column_count, "poisson", seed, density=0.5)
    X[:, 0] += 1000
    assert_matches_reference(storage(X), y, fastgd.Batch(0.01), "poisson", standardize=True)


@pytest.mark.parametrize("rule", ["plain", "adam"])
@given(st.integers(2, 40), st.integers(1, 12), seeds)
def test_batch_size_one_is_sgd_and_size_n_is_batch(rule, row_count, column_count, seed):
    X, y = make_problem(row_count, column_count, seed=seed)
    for batch_size, other_method in (
        (1, fastgd.SGD(0.01, rule)),
        (row_count, fastgd.Batch(0.01, rule)),
    ):
        methods = fastgd.MiniBatch(batch_size, 0.01, rule), other_method
        minibatch_model, other_model = (
            fastgd.fit(X, y, method=method, seed=seed, tol=None, max_epochs=4) for method in methods
        )
        assert_allclose(get_theta(minibatch_model), get_theta(other_model), rtol=1e-8, atol=1e-10)


@given(st.integers(1, 20), seeds)
def test_averaging_is_the_mean_of_all_iterates(batch_size, seed):
    X, y = make_problem(25, 3, seed=seed)
    objective, _ = build_reference_objective(X, y)
    batches = np.split(np.arange(25), range(batch_size, 25, batch_size)) * 2
    iterates = list(
        reference.descend(objective, np.zeros(4), batches, 0.05, reference.make_rule("plain"))
    )
    method = fastgd.MiniBatch(batch_size, 0.05, shuffle=False, average=True)
    model = fastgd.fit(X, y, method=method, standardize=False, tol=None, max_epochs=2)
    assert_allclose(get_theta(model), np.mean(iterates, axis=0), atol=1e-12)


@pytest.mark.parametrize("method", [*METHODS, fastgd.SGD(0.01), fastgd.MiniBatch(rule="adam")])
@given(st.lists(st.integers(-100, 100), min_size=5, max_size=5), seeds)
def test_fit_is_invariant_to_rescaling(method, exponents, seed):
    X, y = make_problem(seed=seed)
    *units, y_unit = 10.0 ** np.array(exponents)
    options = {"method": method, "tol": None, "max_epochs": 4}
    model, rescaled = (
        fastgd.fit(X, y, **options),
        fastgd.fit((X + 7) * units, y * y_unit, **options),
    )
    assert_allclose(rescaled.coef * units / y_unit, model.coef, rtol=1e-7, atol=1e-9)
    assert_allclose(rescaled.objective / y_unit**2, model.objective, rtol=1e-9)


@pytest.mark.parametrize("stop", ["optimum", "step", "loss"])
def test_stopping_criteria_are_scale_invariant(stop):
    X, y = make_problem()
    epochs = [
        fastgd.fit(X * unit, y / unit, method=fastgd.Batch(0.2), stop=stop, tol=1e-6).epochs
        for unit in (1, 1e-30, 1e30)
    ]
    assert epochs[0] == epochs[1] == epochs[2] > 10


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("method", METHODS)
def test_results_are_bitwise_equal_across_thread_counts(method, storage):
    X, y = make_problem(30_000, 60, "logistic", density=0.4)
    options = {"loss": "logistic", "method": method, "tol": None, "max_epochs": 3}
    first, *others = (
        fastgd.fit(storage(X), y, threads=threads, **options) for threads in (1, 2, 5)
    )
    for model in others:
        assert_bitwise_equal(first, model)


def test_partitioned_passes_match_reference():
    X, y = make_problem(9001, 250)
    assert_matches_reference(X, y, fastgd.Batch(0.05), l2=0.1, standardize=True)


def test_switch_to_gram_matrix_preserves_iterates():
    X, y = make_problem(2000, 140)
    objective, _ = build_reference_objective(X, y)
    theta = np.zeros(141)
    for _ in range(60):
        theta = reference.batch_epoch(objective, theta, 0.05, reference.make_rule("plain"))
    model = fastgd.fit(X, y, method=fastgd.Batch(0.05), standardize=False, tol=None, max_epochs=60)
    assert_allclose(get_theta(model), theta, atol=1e-12)
