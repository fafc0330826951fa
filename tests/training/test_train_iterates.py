"""`train` matches the reference iterates, for any loss and any input format."""

import pickle
from unittest import mock

import dask.array
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fastgd
from fastgd import SGD, Batch, MiniBatch, costs, reference, train
from fastgd.data.structure import ParameterTree
from fastgd.kernels import epoch_order
from fastgd.optimize import driver
from tests.fixtures import models
from tests.support import ROOT, RULES, run_script

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(45, 19)), RNG.normal(size=45)
LABEL, USER, ITEM = (RNG.integers(level_count, size=45) for level_count in (5, 30, 4))
USER_FEATURES, CLASS_WEIGHT, GENRE = (
    RNG.normal(size=(30, 3)),
    RNG.uniform(1, 2, 5),
    RNG.integers(4, size=30),
)
TWO_EPOCH_OPTIONS = {"tol": None, "max_epochs": 2}


def make_random_params(**shapes):
    return {name: RNG.normal(0, 0.4, shape) for name, shape in shapes.items()}


def flatten_params(params):
    return ParameterTree("x", params).flatten("x", params)


def train_with_reference(loss, params, data, batch_size, rate, rule, epochs=2, seed=0, **options):
    structure, rule = ParameterTree("x", params), reference.make_rule(rule)

    def compute_gradient(x, rows):
        batch = tuple(array[rows] for array in data)
        return reference.numerical_gradient(lambda x: loss(structure.unflatten(x), *batch), x)

    x = flatten_params(params)
    for epoch in range(epochs):
        order = epoch_order(len(data[0]), seed, epoch)
        x = reference.train_epoch(compute_gradient, x, order, batch_size, rate, rule, **options)
    return x


def one_hot_loss(p, x, y):
    encoded = np.zeros((len(y), 5))
    encoded[np.arange(len(y)), y] = 1
    probabilities = special.softmax(x @ p["W"], axis=1)
    return np.mean((encoded + np.eye(5)[y] + (y[:, None] == np.arange(5)) - 3 * probabilities) ** 2)


def embedding_loss(p, user, item, x, y):
    inputs = np.concatenate([p["U"][user], p["V"][item], x[:, :2], USER_FEATURES[user]], axis=1)
    return np.mean((np.tanh(inputs @ p["W"]).sum(axis=1) - y) ** 2)


def layer_norm_loss(p, x, y):
    z = x.dot(p["W"].T)
    z = (z - z.mean(axis=1, keepdims=True)) / np.sqrt(z.var(axis=1, keepdims=True) + 0.1)
    return np.mean((np.sin(z) @ p["W"] - x) ** 2) + 0.1 * np.sum(p["W"] ** 2)


def full_covariance_mixture_loss(p, x):
    log_densities = []
    for mean, root in zip(p["mean"], p["root"], strict=True):
        covariance, differences = root @ root.T + np.eye(3), x[:, :3] - mean
        squares = np.sum(differences @ np.linalg.inv(covariance) * differences, axis=1)
        log_densities.append(-(squares + np.linalg.slogdet(covariance)[1]) / 2)
    return -special.logsumexp(np.column_stack(log_densities), axis=1).mean()


def attention_loss(p, tokens, y):
    e = p["E"][tokens]
    weights = special.softmax(np.einsum("bid,bjd->bij", e @ p["Q"], e), axis=-1)
    return np.mean(((weights @ e).mean(axis=1)[:, 0] - y) ** 2)


INDEX_COLUMNS = np.c_[USER, ITEM, LABEL]
MODELS = {
    "classes": (models.classes, models.init_layers([19, 21, 5]), (X, LABEL)),
    "numbers": (
        lambda *a: models.numbers(*a, tanh=True),
        models.init_layers([19, 6, 18, 1]),
        (X, Y),
    ),
    "linear": (
        lambda p, x, y: np.mean((x @ p["w"] + p["b"] - y) ** 2),
        make_random_params(w=19, b=()),
        (X, Y),
    ),
    "one number": (lambda m, y: np.mean(np.cosh(y - m)), 0.3, (Y,)),
    "ratings": (models.ratings, models.init_factors(30, 4, 3), (USER, ITEM, Y)),
    "duels": (lambda s, a, b: np.logaddexp(0, s[b - 1] - s[a]).mean(), X[:30, 0], (USER, ITEM)),
    "one-hot": (one_hot_loss, make_random_params(W=(19, 5)), (X, LABEL)),
    "weighted": (
        lambda W, x, y: (
            -np.mean(
                CLASS_WEIGHT[y]
                * np.take_along_axis(special.log_softmax(x @ W, 1), y[:, None], 1)[:, 0]
            )
        ),
        X[:19, :5] / 4,
        (X, LABEL.astype(np.uint8)),
    ),
    "embedded": (
        embedding_loss,
        make_random_params(U=(30, 2), V=(4, 3), W=(10, 4)),
        (USER, ITEM, X, Y),
    ),
    "normalised": (layer_norm_loss, make_random_params(W=(6, 19)), (X, Y)),
    "mixture": (
        lambda p, x: (
            -special.logsumexp(
                special.log_softmax(p["share"])
                + stats.norm.logpdf(x[:, None, :2], p["mean"], np.exp(p["spread"])).sum(-1),
                axis=1,
            ).mean()
        ),
        make_random_params(share=3, mean=(3, 2), spread=(3, 2)),
        (X,),
    ),
    "full mixture": (
        full_covariance_mixture_loss,
        make_random_params(mean=(2, 3), root=(2, 3, 3)),
        (X,),
    ),
    "attention": (attention_loss, make_random_params(E=(30, 3), Q=(3, 3)), (INDEX_COLUMNS, Y)),
    "indices": (
        lambda p, k, y: np.mean(
            (p["T"][k[:, 1], k[:, 2]] + p["T"][1, k[:, 2], ::-1] + p["T"][:2, k[:, 2], 0].T) ** 2
            * p["g"][GENRE[k[:, 0]], None]
            + np.take(p["g"], k[:, 0] % 4)[:, None] * y[:, [0, 2]]
        ),
        make_random_params(T=(4, 5, 2), g=4),
        (INDEX_COLUMNS, X),
    ),
    "counts": (
        lambda w, x, k: (
            -stats.nbinom.logpmf(k, np.exp(w[0]), special.expit(x[:, ::7] @ w[1:])).mean()
        ),
        X[0, :4] / 4,
        (np.asfortranarray(X), LABEL),
    ),
}


def as_float32(params):
    structure = ParameterTree("x", params)
    return structure.assemble_leaves(
        leaf.astype(np.float32)[()] for leaf in structure.extract_leaves(params)
    )


@pytest.mark.parametrize(
    ("batch_size", "use_float32"), [(1, False), (9, True), (20, False), (1, True)]
)
@pytest.mark.parametrize("name", MODELS)
def test_models_match_reference_iterates(name, batch_size, use_float32):
    loss, params, data = MODELS[name]
    data = tuple(array[: 5 if batch_size == 1 else None] for array in data)
    start = as_float32(params) if use_float32 else params
    result = train(loss, start, data, method=MiniBatch(batch_size, 0.02), **TWO_EPOCH_OPTIONS)
    expected = train_with_reference(loss, params, data, batch_size, 0.02, "plain")
    assert_allclose(flatten_params(result.x), expected, atol=2e-5 if use_float32 else 1e-8)
    assert result.objective == pytest.approx(
        loss(result.x, *data), rel=1e-5 if use_float32 else 1e-12
    )
    assert {
        leaf.dtype.itemsize for leaf in ParameterTree("x", params).extract_leaves(result.x)
    } == {8 >> use_float32}


@settings(max_examples=25)
@given(
    rule=st.sampled_from(RULES),
    batch_size=st.sampled_from([1, 15]),
    bounded=st.booleans(),
    rate=st.floats(0.0005, 0.005),
    seed=st.integers(0, 99),
)
def test_every_rule_updates_only_gathered_rows(rule, batch_size, bounded, rate, seed):
    params, data = {"U": X[:30, :2] / 3, "w": X[31, :2] / 3}, (USER, ITEM, Y)
    lower, upper = (-0.5, 0.6) if bounded else (-np.inf, np.inf)
    params = {name: leaf.clip(lower, upper) for name, leaf in params.items()}

    def loss(p, a, b, y):
        return np.mean(((p["U"][a] + 2 * p["U"][b]) @ p["w"] + p["U"][a, 0] - y) ** 2)

    def get_gathered_mask(rows):
        return np.r_[np.isin(range(30), [USER[rows], ITEM[rows]]).repeat(2), True, True]

    method, bounds = MiniBatch(batch_size, rate, rule), (lower, upper) if bounded else None
    result = train(loss, params, data, method=method, bounds=bounds, seed=seed, **TWO_EPOCH_OPTIONS)
    options = {"seed": seed, "read": get_gathered_mask, "low": lower, "high": upper}
    assert_allclose(
        flatten_params(result.x),
        train_with_reference(loss, params, data, batch_size, rate, rule, **options),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "method",
    [
        SGD(fastgd.InversePower(0.01), "nesterov"),
        SGD(0.01, average=True),
        MiniBatch(8, 0.002, "momentum", reduction="sum"),
        MiniBatch(8, fastgd.StepDecay(0.05, 1), "adam", shuffle=False),
        Batch(0.1, "rmsprop"),
        Batch(0.002, reduction="sum"),
    ],
)
def test_descent_methods_match_fit(method):
    options = {"method": method, "tol": None, "max_epochs": 4, "seed": 3}
    model = fastgd.fit(X, Y, standardize=False, fit_intercept=False, **options)
    result = train(lambda w, x, y: np.mean((x @ w - y) ** 2) / 2, np.zeros(19), (X, Y), **options)
    assert_allclose(result.x, model.coef, atol=1e-12)
    assert_allclose(
        [result.objective, *result.history.loss], [model.objective, *model.history.loss]
    )


OPTAX_COMPARISON_SCRIPT = """
import jax, numpy as np, optax, fastgd
from tests.fixtures import models
jax.config.update("jax_enable_x64", True)
X, net = np.random.default_rng(0).normal(size=(24, 6)), models.init_layers([5, 7, 1])
gradient = jax.jit(jax.grad(lambda *a: models.numbers(*a, np=jax.numpy, tanh=True)))
for rule, peer in {
    "plain": optax.sgd(0.03),
    "momentum": optax.sgd(0.03, 0.9),
    "nesterov": optax.sgd(0.03, 0.9, nesterov=True),
    fastgd.Adagrad(eps=1e-30): optax.adagrad(0.03, 0.0, 1e-60),
    "rmsprop": optax.rmsprop(0.03, eps_in_sqrt=False),
    "adam": optax.adam(0.03),
}.items():
    theirs, state = net, peer.init(net)
    for rows in np.split(np.vstack([X, X]), 6):
        moves, state = peer.update(gradient(theirs, rows[:, 1:], rows[:, 0]), state)
        theirs = optax.apply_updates(theirs, moves)
    method = fastgd.MiniBatch(8, 0.03, rule, shuffle=False)
    loss = lambda *a: models.numbers(*a, tanh=True)
    ours = fastgd.train(loss, net, (X[:, 1:], X[:, 0]), method=method, max_epochs=2, tol=None).x
    print(max(abs(a - b).max() for a, b in zip(*map(jax.tree.leaves, (ours, theirs)))))
"""


def test_every_rule_matches_optax():
    # In a subprocess, as JAX's threads would break the tests that fork.
    differences = run_script(ROOT, OPTAX_COMPARISON_SCRIPT)
    assert len(differences) == len(RULES)
    assert max(differences) < 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_network_is_bitwise_equal_across_thread_counts(dtype):
    rng = np.random.default_rng(1)
    data = rng.normal(size=(150, 310)).astype(dtype), rng.integers(7, size=150)
    net, method = models.init_layers([310, 130, 75, 7], dtype), MiniBatch(50, 0.1)
    one, two, three = (
        train(models.classes, net, data, method=method, threads=threads, **TWO_EPOCH_OPTIONS)
        for threads in (1, 2, 3)
    )
    assert_array_equal(
        [flatten_params(two.x), flatten_params(three.x)], [flatten_params(one.x)] * 2
    )
    structure, x, rule = ParameterTree("x", net), flatten_params(net), reference.make_rule("plain")

    def compute_gradient(x, rows):
        return flatten_params(
            fastgd.gradient(
                models.classes, structure.unflatten(x), args=(data[0][rows], data[1][rows])
            )
        )

    for epoch in range(2):
        x = reference.train_epoch(compute_gradient, x, epoch_order(150, 0, epoch), 50, 0.1, rule)
    assert_allclose(flatten_params(one.x), x, atol=500 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation": 0.2},
        {"method": MiniBatch(9, fastgd.InversePower(0.01), "adam")},
        {"method": SGD(0.002, "momentum", average=True)},
        {"method": Batch()},
        {"method": Batch(0.01, "adam")},
    ],
)
@pytest.mark.parametrize("name", ["classes", "ratings"])
def test_a_pickled_result_resumes_bit_for_bit(name, options):
    loss, params, data = MODELS[name]
    options = options | {"tol": None}
    uninterrupted = train(loss, as_float32(params), data, max_epochs=70, **options)
    first = train(
        loss, as_float32(params), data, max_epochs=min(uninterrupted.epochs // 2, 9), **options
    )
    before = flatten_params(first.x)
    for previous in pickle.loads(pickle.dumps(first)), first:
        resumed = train(loss, previous, data, max_epochs=70 - first.epochs, **options)
        assert_array_equal(flatten_params(resumed.x), flatten_params(uninterrupted.x))
        assert_array_equal(resumed.history.loss, uninterrupted.history.loss)
    assert_array_equal(flatten_params(first.x), before)


def test_keyboard_interrupt_resumes_mid_epoch(monkeypatch):
    (loss, params, data), calls = MODELS["classes"], []
    options = {"method": MiniBatch(9, 0.01, "adam"), "tol": None}
    uninterrupted, original = (
        train(loss, params, data, max_epochs=3, **options),
        driver.run_stochastic_epochs,
    )

    def interrupt_seventh_call(*arguments):
        calls.append(original(*arguments))
        if len(calls) == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(driver, "run_stochastic_epochs", interrupt_seventh_call)
    with (
        mock.patch.multiple(costs, PASS_SLICE_WORK=1, UPDATE_BLOCK_WORK=1),
        pytest.raises(KeyboardInterrupt) as exc_info,
    ):
        train(loss, params, data, max_epochs=3, **options)
    assert (exc_info.value.result.status, exc_info.value.result.epochs) == ("stopped", 1)
    resumed = train(loss, exc_info.value.result, data, max_epochs=2, **options)
    assert_array_equal(flatten_params(resumed.x), flatten_params(uninterrupted.x))


def make_memory_map(directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r"), LABEL


INPUT_FORMATS = {
    "list": lambda directory: [X, LABEL],
    "lists": lambda directory: (X.tolist(), LABEL.tolist()),
    "pandas": lambda directory: (pd.DataFrame(X), pd.Series(LABEL, dtype="Int64")),
    "views": lambda directory: (np.repeat(X, 2, 1)[:, ::2], LABEL[::-1].astype(">i2")[::-1]),
    "backwards": lambda directory: (X[::-1, ::-1].copy()[::-1, ::-1], LABEL),
    "memory map": make_memory_map,
    "chunks": lambda directory: [
        (X[a:b], LABEL[a:b]) for a, b in [(0, 20), (20, 20), (20, 23), (23, 45)]
    ],
    "function": lambda directory: lambda: zip(np.split(X, 9), np.split(LABEL, 9), strict=True),
    "dask": lambda directory: (dask.array.from_array(X, (13, 10)), LABEL),
}


@pytest.mark.parametrize("method", [MiniBatch(9, 0.01, "adam", shuffle=False), Batch(0.1)])
@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_every_input_format_gives_the_same_result(input_format, method, tmp_path):
    loss, params, data = MODELS["classes"]
    expected = train(loss, params, data, method=method, **TWO_EPOCH_OPTIONS)
    with mock.patch.multiple(costs, MAPPED_BYTES=1000, SLICE_BYTES=2000, PASS_ROWS=20):
        actual = train(
            loss, params, INPUT_FORMATS[input_format](tmp_path), method=method, **TWO_EPOCH_OPTIONS
        )
    assert_allclose(flatten_params(actual.x), flatten_params(expected.x), atol=1e-12)
    assert_allclose(
        [actual.objective, *actual.history.loss], [expected.objective, *expected.history.loss]
    )


def copy_with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"data": (USER, ITEM, Y[1:])}, ValueError, r"data\[2\] has 44 rows, but data\[0\] has 45"),
        (
            {"data": (USER, ITEM, copy_with_value(Y, 44, np.nan))},
            ValueError,
            r"data\[2\]\[44\] is NaN",
        ),
        (
            {"data": (USER, copy_with_value(ITEM, 43, 4), Y)},
            ValueError,
            r"row 43: data\[1\] \(item\) has 4",
        ),
        (
            {"data": (copy_with_value(USER, 7, -31), ITEM, Y)},
            ValueError,
            r"row 7: data\[0\] \(user\)",
        ),
        ({"data": (copy_with_value(USER, 0, 2**62), ITEM, Y)}, ValueError, r"row 0: data\[0\]"),
        ({"data": [(USER, ITEM, Y), (USER, copy_with_value(ITEM, 2, 9), Y)]}, ValueError, "row 47"),
        ({"validation": (USER + 1, ITEM, Y)}, ValueError, r"validation\[0\] \(user\) has 30"),
        (
            {
                "params": as_float32(MODELS["ratings"][1]),
                "data": (USER, ITEM, copy_with_value(Y, 3, 1e300)),
            },
            ValueError,
            r"data\[2\]\[3\] is too large for float32",
        ),
        (
            {
                "loss": lambda p, *batch: models.ratings(p, *batch),
                "data": (USER, copy_with_value(ITEM, 43, 4), Y),
            },
            ValueError,
            r"row 43: data\[1\] has 4",
        ),
        ({"validation": (USER, Y)}, ValueError, "validation has rows of shapes"),
        ({"data": (USER * 1.0, ITEM, Y)}, IndexError, "integer"),
        ({"data": (USER, ITEM, Y.astype(str))}, TypeError, r"data\[2\] must hold real numbers"),
        ({"data": (USER[:0], ITEM[:0], Y[:0])}, ValueError, "no rows"),
        ({"data": iter([(USER, ITEM, Y)]), "max_epochs": 2}, ValueError, "generator"),
        ({"data": {"user": USER}}, TypeError, "tuple of arrays"),
        (
            {"params": MODELS["ratings"][1] | {"idle": 0.0}},
            ValueError,
            r"never reads params\['idle'\]",
        ),
        ({"loss": lambda p, u, i, y: models.predicted(p, u, i) - y}, TypeError, "one number"),
        (
            {"loss": lambda p, u, i, y: np.log(models.ratings(p, u, i, y) - 9)},
            ValueError,
            "NaN at the start",
        ),
        (
            {"loss": lambda p, u, i, y: models.ratings(p, u, i, y) / y[y > 0].shape[0]},
            TypeError,
            r"selects by a mask.*np.where \(line \d+ of test_train_iterates",
        ),
        (
            {"loss": lambda p, u, i, y: models.ratings(p, u, i, y) * sum(1 for v in y if v)},
            TypeError,
            "it branches",
        ),
        (
            {
                "loss": lambda w, u, i, y: np.mean((w[u % 8] - y) ** 2) + hasattr(u, "strides"),
                "params": np.zeros(8),
            },
            ValueError,
            "but its trace gives",
        ),
        (
            {"loss": lambda w, *_: np.mean((w - Y) ** 2), "params": 0.0},
            ValueError,
            "none of its batch",
        ),
        (
            {"loss": lambda w, u, i, y: np.mean((w * u[:, None] - y) ** 2), "params": 0.0},
            fastgd.DataWarning,
            "20 x 20 square",
        ),
    ],
)
def test_invalid_input_raises_before_any_step(overrides, error, pattern):
    options, steps = dict(zip(["loss", "params", "data"], MODELS["ratings"], strict=True)), []
    before = flatten_params(options["params"])
    with pytest.raises(error, match=pattern):
        train(**options | overrides, method=MiniBatch(20, 0.1), callback=steps.append)
    assert not steps
    assert_array_equal(flatten_params(options["params"]), before)


@pytest.mark.parametrize("make_method", [SGD, Batch, lambda rate: MiniBatch(9, rate, "momentum")])
def test_divergence_error_suggests_a_stable_rate(make_method):
    loss, params, data = MODELS["linear"]
    with pytest.raises(fastgd.DivergenceError, match="works here") as exc_info:
        train(loss, params, data, method=make_method(3.0))
    result = train(
        loss, params, data, method=make_method(exc_info.value.rate), tol=None, max_epochs=300
    )
    assert result.objective < result.history.loss[0] / 2


def test_budgets_callbacks_and_stopping_rules():
    (loss, params, data), states = MODELS["linear"], []
    with pytest.warns(fastgd.ConvergenceWarning, match="max_epochs"):
        assert train(loss, params, data, method=SGD(1e-9), max_epochs=500).status == "budget"
    assert train(loss, params, data, tol=None, max_time=0.01).status == "timeout"
    result = train(loss, params, data, callback=lambda step: states.append(step) or step.step == 3)
    assert (result.status, [step.step for step in states]) == ("stopped", [1, 2, 3])
    assert_array_equal(flatten_params(states[-1].x), flatten_params(result.x))
    for stop in "optimum", "step", "loss":
        assert train(
            loss, params, data, method=SGD(fastgd.ExponentialDecay(0.01, 0.98)), stop=stop
        ).converged
    assert len(str(result).splitlines()) == 4


def test_a_batch_result_does_not_retain_the_solver_slots():
    def compute_loss(w, x):
        return np.mean((x @ w - 1) ** 2)

    result = train(
        compute_loss, np.zeros(500), np.ones((4, 500)), method="batch", tol=None, max_epochs=2
    )
    for array in result.x, *result._checkpoint.buffers.values():
        owner = array if array.base is None else array.base
        assert owner.nbytes < 1.2 * result.x.nbytes
