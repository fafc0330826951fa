"""Weight decay, clipping, rate factors and state match the reference and optax, and resume."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import Batch, MiniBatch, nn, reference, train
from fastgd.data.structure import ParameterTree
from fastgd.kernels import epoch_order
from fastgd.training.model_options import as_model_options
from tests.support import ROOT, RULES, run_script

RNG = np.random.default_rng(0)
X, Y, USER = RNG.normal(size=(48, 5)), RNG.normal(size=48), RNG.integers(20, size=48)
PARAMS = {
    "E": RNG.normal(size=(20, 4)),
    "W": RNG.normal(size=(5, 4)),
    "v": RNG.normal(size=4),
    "b": 0.5,
}
STATE = {"mean": np.zeros(4), "average_v": np.zeros(4), "count": 2**40}
TREE, DATA = ParameterTree("x", PARAMS), (X, USER, Y)
TWO_EPOCHS = {"tol": None, "max_epochs": 2}
ALL_OPTIONS = {
    "state": STATE,
    "weight_decay": {...: 0.1, "b": 0},
    "clip_norm": 1.0,
    "learning_rate_factor": {"W": 0, "v": 0.5},
}


def compute_loss(p, x, user, y, *, state, training, rng=RNG):
    hidden = x @ p["W"] + p["E"][user]
    mean = hidden.mean(axis=0) if training else state["mean"]
    hidden = nn.dropout(np.tanh(hidden - mean), 0.25, rng, training=training)
    new_state = {
        "mean": 0.9 * state["mean"] + 0.1 * mean,
        "average_v": 0.5 * (state["average_v"] + p["v"]),
        "count": state["count"] + 1,
    }
    return np.mean((hidden @ p["v"] + p["b"] - y) ** 2), new_state


def compute_linear_loss(p, x, y):
    return np.mean((x @ p["w"] + p["b"] - y) ** 2)


def train_with_reference(method, seed, weight_decay, clip_norm, learning_rate_factor, **bounds):
    batch_size, rule = method.get_batch_size(len(Y)), reference.make_rule(method.rule)
    scale = batch_size if method.uses_sum_reduction else 1

    def compute_step(x, state, rows):
        def call_loss(x):
            rng = reference.make_generator(seed, state["count"] - STATE["count"])
            batch = (array[rows] for array in DATA)
            return compute_loss(TREE.unflatten(x), *batch, state=state, training=True, rng=rng)

        return scale * reference.numerical_gradient(lambda x: call_loss(x)[0], x), call_loss(x)[1]

    def mask_read_entries(rows):
        is_read = np.isin(np.arange(20), USER[rows]).repeat(4).reshape(20, 4)
        return TREE.flatten("read", {"E": is_read}, 1.0) > 0

    x, state = np.clip(TREE.flatten("x", PARAMS), bounds.get("low"), bounds.get("high")), STATE
    for epoch in range(2):
        order = epoch_order(len(Y), seed, epoch) if method.shuffles else np.arange(len(Y))
        x, state = reference.train_epoch_with_state(
            compute_step,
            x,
            state,
            order,
            batch_size,
            method.learning_rate,
            rule,
            mask_read_entries,
            weight_decay=TREE.flatten("decay", weight_decay, 0.0),
            clip_norm=clip_norm or np.inf,
            learning_rate_factor=TREE.flatten("factor", learning_rate_factor, 1.0),
            **bounds,
        )
    return x, state


def assert_matches_reference(method, seed=0, bounds=None, **options):
    result = train(
        compute_loss,
        PARAMS,
        DATA,
        method=method,
        seed=seed,
        state=STATE,
        bounds=bounds,
        **options,
        **TWO_EPOCHS,
    )
    limits = dict(zip(["low", "high"], bounds or (), strict=False))
    x, state = train_with_reference(method, seed, **options, **limits)
    assert_allclose(TREE.flatten("x", result.x), x, atol=2e-6)
    for name in "mean", "average_v":
        assert_allclose(result.state[name], state[name], atol=2e-6)
    assert result.state["count"] == state["count"]
    return result


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 2**62),
    decay=st.floats(1e-3, 1),
    clip_norm=st.floats(0.1, 10),
    factor=st.floats(0.1, 0.9),
)
def test_all_options_match_the_reference(rule, seed, decay, clip_norm, factor):
    result = assert_matches_reference(
        MiniBatch(16, 0.02, rule),
        seed,
        weight_decay={"E": decay, "W": decay, "v": decay / 2},
        clip_norm=clip_norm,
        learning_rate_factor={"W": 0, "v": factor},
    )
    assert_array_equal(result.x["W"], PARAMS["W"])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (MiniBatch(16, 0.01, reduction="sum"), {"clip_norm": 20.0}),
        (MiniBatch(16, 0.1, "adam"), {"weight_decay": 0.5, "bounds": (0.2, 1.0)}),
        (Batch(0.05, "momentum"), {"weight_decay": 0.1, "clip_norm": 1.0}),
    ],
)
def test_sums_bounds_and_full_batches_match_the_reference(method, options):
    defaults = {"weight_decay": 0, "clip_norm": None, "learning_rate_factor": 1}
    assert assert_matches_reference(method, **defaults | options).method == method.name


OPTAX_SCRIPT = """
import jax, numpy as np, optax, fastgd
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X, y = rng.normal(size=(48, 5)), rng.normal(size=48)
params = {"W": rng.normal(size=(5, 4)), "b": rng.normal(size=4), "v": rng.normal(size=4)}
def loss(p, x, y, np=np):
    return np.mean((np.tanh(x @ p["W"] + p["b"]) @ p["v"] - y) ** 2)
def schedule(count):  # From optax's int32 count, the rate would be a float32.
    return optax.warmup_cosine_decay_schedule(0, 0.05, 3, 12)(np.float64(count))
optimizer = optax.chain(
    optax.clip_by_global_norm(1.5),
    optax.adamw(schedule, weight_decay=0.3, mask={"W": True, "b": False, "v": True}),
)
expected, state = params, optimizer.init(params)
for rows in np.tile(np.arange(48), 4).reshape(-1, 16):
    gradient = jax.grad(loss)(expected, X[rows], y[rows], jax.numpy)
    updates, state = optimizer.update(gradient, state, expected)
    expected = optax.apply_updates(expected, updates)
method = fastgd.MiniBatch(16, schedule, "adam", shuffle=False)
options = {"weight_decay": {...: 0.3, "b": 0}, "clip_norm": 1.5, "max_epochs": 4, "tol": None}
actual = fastgd.train(loss, params, (X, y), method=method, **options).x
print(max(float(np.abs(actual[name] - expected[name]).max()) for name in params))
"""


@pytest.mark.slow
def test_adamw_with_clipping_and_warmup_matches_optax():
    (difference,) = run_script(ROOT, OPTAX_SCRIPT)
    assert difference < 1e-12


def test_decay_below_float32_resolution_accumulates():
    def train_weights(weight_decay):
        params = {"w": np.full(5, 1.5, np.float32), "b": 0.0}
        method, data = MiniBatch(16, 1e-4, "adam"), (X, Y)
        options = {"weight_decay": weight_decay, "tol": None, "max_epochs": 1000}
        return train(compute_linear_loss, params, data, method=method, **options).x["w"]

    # Each of the 3,000 steps decays a weight by a fifth of its last bit.
    shrinkage = np.mean(train_weights(1e-30) - train_weights(2e-4))
    assert shrinkage == pytest.approx(3000 * 1e-4 * 2e-4 * 1.36, rel=0.25)


@pytest.mark.parametrize("method", ["auto", MiniBatch(16, 0.02, "adam")])
@pytest.mark.parametrize("validation", [None, 1 / 3])
def test_saved_result_resumes_bit_for_bit(method, validation, tmp_path):
    options = ALL_OPTIONS | {"method": method, "validation": validation, "tol": None}
    expected = train(compute_loss, PARAMS, DATA, max_epochs=8, **options)
    first = train(compute_loss, PARAMS, DATA, max_epochs=3, **options)
    first.save(tmp_path / "model")
    for start, state in (
        (fastgd.load(tmp_path / "model"), None),
        (
            pickle.loads(pickle.dumps(first)),
            STATE,
        ),
    ):
        resumed = train(compute_loss, start, DATA, max_epochs=5, **options | {"state": state})
        np.testing.assert_equal((resumed.x, resumed.state), (expected.x, expected.state))


def test_state_goes_with_the_best_epoch():
    steps, scores = [], iter([5, 4, 1, 2, 3])
    result = train(
        compute_loss,
        PARAMS,
        DATA,
        method=MiniBatch(16, 0.02, "adam"),
        validation=1 / 3,
        metric=lambda p, x, user, y: next(scores),
        callback=steps.append,
        max_epochs=4,
        tol=None,
        **ALL_OPTIONS,
    )
    assert [step.validation for step in steps] == [4, 1, 2, 3]
    assert_array_equal(result.history.validation, [5, 4, 1, 2, 3])
    np.testing.assert_equal((result.x, result.state), (steps[1].x, steps[1].state))
    assert result.state["count"] == STATE["count"] + 4


def test_objective_and_metric_use_the_returned_state():
    def compute_metric(p, x, user, y, state):
        return compute_loss(p, x, user, y, state=state, training=False)[0]

    options = ALL_OPTIONS | {"validation": DATA, "method": MiniBatch(16, 0.02, "adam")}
    plain, with_metric = (
        train(compute_loss, PARAMS, DATA, metric=metric, **options, **TWO_EPOCHS)
        for metric in (None, compute_metric)
    )
    assert plain.objective == pytest.approx(compute_metric(plain.x, *DATA, plain.state))
    assert_allclose(with_metric.history.validation, plain.history.validation)


def test_state_may_be_updated_in_place_and_on_a_branch():
    def compute_tracking_loss(w, y, *, state):
        if y.max() > state["peak"][0]:
            state["peak"][0] = y.max()
        state["total"] += y.sum()
        return np.mean((w - y) ** 2), state

    state = {"peak": np.full(1, -9.0), "total": 0.0}
    method = MiniBatch(16, 0.1)
    result = train(compute_tracking_loss, 0.0, Y, state=state, method=method, **TWO_EPOCHS)
    assert result.state["peak"] == [Y.max()]
    assert result.state["total"] == pytest.approx(2 * Y.sum())
    assert state == {"peak": [-9.0], "total": 0.0}


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_frozen_parameter_stays_at_the_optimum_of_the_others(method):
    params = {"w": np.zeros(5), "b": 2.0, "unused": np.ones(2)}
    frozen = {"b": 0, "unused": 0}
    result = train(compute_linear_loss, params, (X, Y), method=method, learning_rate_factor=frozen)
    assert (result.status, result.x["b"]) == ("converged", 2.0)
    assert_allclose(result.x["w"], np.linalg.lstsq(X, Y - 2)[0], atol=1e-4)


def test_automatic_rate_keeps_the_weight_decay():
    params, data = {"w": np.zeros(5), "b": 0.0}, (X, X @ np.full(5, 3.0))
    result = train(compute_linear_loss, params, data, weight_decay=1.0)
    # Adam's direction is at most about 1, so no weight passes 1 / weight_decay.
    assert result.status == "converged"
    assert 0.4 < result.x["w"].min() <= result.x["w"].max() < 1.05


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.5, [0.5] * 5),
        ({"b": 1}, [0, 1, 0, 1, 0]),
        ({...: 2, "layers": {0: 3}}, [3, 3, 2, 2, 2]),
        ({"layers": [{...: 4, "b": 5}, 6], "head": 7}, [4, 5, 6, 6, 7]),
        ({"layers": 2, "head": 3, "b": 1}, [2, 1, 2, 1, 3]),
        ({"layers": {0: {"b": 4}, 1: {"W": 5}}, "b": 1}, [0, 4, 5, 1, 0]),
    ],
)
def test_values_are_resolved_by_name(value, expected):
    layer = {"W": np.ones((2, 2)), "b": np.ones(2)}
    tree = ParameterTree("params", {"layers": [layer, layer], "head": 1.0})
    options = as_model_options(
        tree, seed=0, clip_norm=None, weight_decay=value, learning_rate_factor=1
    )
    assert list(options.weight_decays) == expected


def return_state(new_state):
    return lambda p, x, y, state: (compute_linear_loss(p, x, y), new_state(state, x))


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_state_is_retained_on_a_batch_where_it_is_undefined():
    loss = return_state(lambda state, x: 0.9 * state + 0.1 * x.var(axis=0, ddof=1))
    method = MiniBatch(47, 0.01, shuffle=False)  # The last batch has one row.
    params = {"w": np.zeros(5), "b": 0.0}
    result = train(loss, params, (X, Y), state=np.ones(5), method=method, **TWO_EPOCHS)
    assert_allclose(result.state, 0.81 + 0.19 * X[:47].var(axis=0, ddof=1))


def test_metric_that_is_never_finite_warns_and_retains_the_latest_epoch():
    params, steps = {"w": np.zeros(5), "b": 0.0}, []
    options = {"method": MiniBatch(48, 0.01), "callback": steps.append, **TWO_EPOCHS}
    options |= {"validation": (X, Y), "metric": lambda p, x, y: np.nan}
    with pytest.warns(fastgd.DataWarning, match="metric returned nan"):
        result = train(compute_linear_loss, params, (X, Y), **options)
    assert_array_equal(result.x["w"], steps[1].x["w"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": {"bias": 0}}, r"weight_decay has the key 'bias'.*\['w', 'b'\]"),
        ({"weight_decay": {"w": -1}}, r"weight_decay\['w'\] must be in \[0"),
        ({"weight_decay": {"w": {"x": 1}}}, r"key 'x', which is not in params\['w'\]"),
        ({"learning_rate_factor": {...: np.nan}}, r"learning_rate_factor\[\.\.\.\] must be"),
        ({"learning_rate_factor": 0}, "learning_rate_factor is 0 for every parameter"),
        ({"clip_norm": 0}, "clip_norm must be"),
        ({"method": "adamw"}, "pass weight_decay="),
        ({"metric": len}, "metric needs validation"),
        ({"metric": lambda p, x, y: y, "validation": 0.5}, "metric must return one number"),
        ({"state": {"m": np.nan}}, r"state\['m'\] is NaN"),
        (
            {"state": 0.0, "loss": lambda p, x, y, state: compute_linear_loss(p, x, y)},
            r"must return \(value, new_state\)",
        ),
        ({"loss": lambda p, x, y: (compute_linear_loss(p, x, y), 0.0)}, "pass state="),
        (
            {"state": {"m": np.zeros(4)}, "loss": return_state(lambda s, x: {"m": x.mean(0)})},
            r"new_state\['m'\] is of shape \(5,\), but state\['m'\] has shape \(4,\)",
        ),
        (
            {"state": {"m": 0.0}, "loss": return_state(lambda s, x: {"mean": x.mean()})},
            r"new_state has the keys \['mean'\], but state has the keys \['m'\]",
        ),
        (
            {"state": {"m": 0}, "loss": return_state(lambda s, x: {"m": x.mean()})},
            r"state\['m'\] has dtype int64, but new_state has a float",
        ),
        (
            {"state": {"m": 0.0}, "loss": return_state(lambda s, x: {"m": np.log(x.min())})},
            r"loss returns NaN for state\['m'\] at the start",
        ),
        ({"method": "batch", "clip_norm": 1, "data": [(X, Y)] * 2}, "Batch needs data in memory"),
    ],
)
def test_invalid_option_is_named_before_any_step(options, message):
    steps = []
    defaults = {"loss": compute_linear_loss, "params": {"w": np.zeros(5), "b": 0.0}, "data": (X, Y)}
    with pytest.raises((TypeError, ValueError), match=message):
        train(**defaults | options, callback=steps.append)
    assert not steps


def test_adamw_rule_names_weight_decay():
    with pytest.raises(ValueError, match=r"rule='adamw' does not exist.*weight_decay"):
        MiniBatch(rule="adamw")


def test_unfreezing_restarts_the_rule():
    options = {"method": MiniBatch(16, 0.01, "adam", shuffle=False), **TWO_EPOCHS}
    params, frozen = {"w": np.zeros(5), "b": 0.0}, {"w": 0}
    first = train(compute_linear_loss, params, (X, Y), learning_rate_factor=frozen, **options)
    resumed, fresh = (train(compute_linear_loss, x, (X, Y), **options) for x in (first, first.x))
    np.testing.assert_equal(resumed.x, fresh.x)
    assert resumed.epochs == 4
