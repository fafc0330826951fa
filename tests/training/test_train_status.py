"""`train` reports the real loss, and says "converged" only at a regular optimum."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fastgd
from fastgd import Batch, ConvergenceWarning, MiniBatch, costs, train
from fastgd.optimize.report import make_divergence_error
from fastgd.training import first_pass
from tests.fixtures import models

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(64, 3)), RANDOM.normal(size=64)
LABELS = (X[:, 0] + X[:, 1] > 0).astype(int)


def compute_squared_error(w, x, y):
    return np.mean((x @ w - y) ** 2)


def train_with_warning(match, *arguments, **options):
    with pytest.warns(ConvergenceWarning, match=match):
        return train(*arguments, **options)


@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize("penalty", [np.inf, 1e10])
def test_a_discontinuity_is_not_converged(penalty, method):
    def compute_loss(v, target):
        return np.where(v.sum() > 1, penalty, np.mean(np.sum((v - target) ** 2, axis=1)))

    targets, start = np.tile([1.35, 0.69, 0.27], (64, 1)), np.full(3, 0.05)
    result = train_with_warning(
        "jumps to|not finite", compute_loss, start, targets, bounds=(0, 1), method=method
    )
    assert result.status == "budget"
    assert result.objective == pytest.approx(compute_loss(result.x, targets))
    assert result.objective < compute_loss(start, targets)


def compute_normal_loss(p, x):
    return np.mean(np.log(p["scale"]) + ((x - p["mean"]) / p["scale"]) ** 2 / 2)


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_a_collapsed_scale_is_unbounded(method):
    arguments = compute_normal_loss, {"mean": 1.0, "scale": 1.0}
    options = {"bounds": {"scale": (0, None)}, "method": method}
    result = train_with_warning("collapses", *arguments, np.full(64, 3.0), **options)
    assert result.status == "unbounded"
    regular = train(*arguments, 3 + Y / 100, **options)
    assert regular.converged
    assert regular.x["scale"] == pytest.approx(Y.std() / 100, rel=1e-3)


def test_a_wrong_traced_derivative_is_not_converged():
    def compute_loss(v, k):
        return -np.mean(np.log(0.7 * stats.poisson.pmf(k, v[0]) + 0.3 * stats.poisson.pmf(k, v[1])))

    def compute_loss_by_roots(v, k):
        return compute_loss(np.sqrt(v) ** 2, k)  # At 0, the chain rule gives 0 times infinity.

    arguments = np.array([3.0, 5.0]), np.repeat([0, 1, 6], [60, 25, 15])
    options = {"bounds": (0, 20), "method": "batch"}
    assert train(compute_loss, *arguments, **options).converged
    result = train_with_warning("traced derivative", compute_loss_by_roots, *arguments, **options)
    assert result.status == "budget"


@pytest.mark.parametrize(
    ("loss", "bounds"),
    [
        (lambda w, x, y: np.mean(np.abs(x @ w - y)), None),
        (lambda w, x, y: compute_squared_error(w, x, y) + np.abs(w).sum(), (0, None)),
        (lambda w, x, y: compute_squared_error(w, x, 1e6 * x[:, 0]), None),
        (lambda w, x, y: np.mean(np.maximum(1 - np.sign(x[:, 0]) * (x @ w), 0)), None),
    ],
    ids=["kinks", "kink at a bound", "exact fit", "separated hinge"],
)
def test_irregular_optima_still_converge(loss, bounds):
    assert train(loss, np.full(3, 0.1), (X, Y), bounds=bounds).converged


def test_objective_is_the_real_loss_where_one_row_of_many_differs():
    def compute_loss(w, k, y):
        is_traced = type(k) is not np.ndarray
        return np.mean((w - y) ** 2 + (1000 if is_traced else 0) * (k == 3))

    odd, y = np.ones(6400, np.int64), np.resize(Y, 6400)
    odd[4321] = 3
    result = train(compute_loss, 0.0, (odd, y), method=MiniBatch(32, 0.01), max_epochs=1, tol=None)
    assert result.objective == pytest.approx(compute_loss(result.x, odd, y), rel=1e-12)
    assert "where its trace gives" in result.message
    result = train_with_warning("where its trace gives", compute_loss, 0.0, (odd, y))
    assert result.status == "budget"
    assert result.objective == pytest.approx(compute_loss(result.x, odd, y), rel=1e-12)


@pytest.mark.parametrize("column_count", [2, 600], ids=["polished", "large"])
def test_overflow_is_reported_with_its_line(column_count):
    def compute_loss(w, x, y):
        q = special.expit(x @ w)
        return -np.mean(y * np.log(q) + (1 - y) * np.log(1 - q))

    random = np.random.default_rng(1)
    x = random.normal(size=(3200, column_count)).astype(np.float32)
    y = (random.random(3200) < special.expit(2 * x[:, 0])).astype(np.float32)
    x[:5, 0], y[:5] = 60, 1
    start = np.zeros(column_count, np.float32)
    result = train_with_warning(r"np.log\(1 - q\).*log_expit", compute_loss, start, (x, y))
    assert result.status == "budget"
    assert result.objective < np.log(2)


def test_a_real_loss_that_overflows_at_the_traced_optimum_backtracks():
    def compute_loss(w, x, y):
        q = special.expit(x @ w)
        return -np.mean(y * np.log(q) + (1 - y) * np.log(1 - q))

    # `Batch` computes in float64, where the large score of row 0 does not round q to 1.
    x = X[:, :1].astype(np.float32)
    y = (X[:, 0] + Y > 0).astype(np.float32)
    x[0], y[0] = 18, 1
    start = np.zeros(1, np.float32)
    result = train_with_warning("gives nan where", compute_loss, start, (x, y), method="batch")
    assert result.status == "budget"
    assert result.objective == compute_loss(result.x, x, y) < np.log(2)


@pytest.mark.parametrize("validation", [None, 0.5])
def test_a_network_without_gradient_names_its_parameters(validation):
    zeros = [(0 * weights, bias) for weights, bias in models.init_layers([3, 4, 2])]
    names = r"to params\[0\]\[0\], params\[0\]\[1\], params\[1\]\[0\] is zero"
    result = train_with_warning(names, models.classes, zeros, (X, LABELS), validation=validation)
    assert result.status == "stationary"


def test_a_factorisation_from_zeros_is_stationary():
    zeros = {name: 0 * table for name, table in models.init_factors(2, 2, 3).items()}
    result = train_with_warning(
        r"\['U'\].*\['V'\]", models.ratings, zeros, (LABELS, LABELS[::-1], Y)
    )
    assert result.status == "stationary"


def test_a_network_of_dead_units_is_stationary():
    (weights, bias), output_layer = models.init_layers([3, 4, 2])
    start = [(weights, bias - 20), output_layer]
    result = train_with_warning(r"params\[1\]\[0\] is zero", models.classes, start, (X, LABELS))
    assert result.status == "stationary"


@pytest.mark.parametrize("validation", [None, 0.5])
def test_an_output_bias_that_cancels_is_not_stationary(validation):
    def compute_loss(p, first, second):
        scores = [np.tanh(x @ p["W"]) @ p["v"] + p["bias"] for x in (first, second)]
        return np.mean(np.logaddexp(0, scores[0] - scores[1]))

    start = {"W": X[:3, :2], "v": Y[:2], "bias": 0.0}
    result = train(compute_loss, start, (X[:32], X[32:]), validation=validation)
    assert result.status == ("stopped" if validation else "converged")
    assert result.x["bias"] == 0


@pytest.mark.parametrize("log_variance", [0.0, -3.0], ids=["reaches the limit", "starts beyond it"])
def test_a_parameter_clipped_at_its_optimum_converges(log_variance):
    def compute_loss(p, x, y):
        clipped = np.clip(p["log_variance"], -2, 2)
        return compute_squared_error(p["w"], x, y) / np.exp(clipped) + clipped

    start = {"w": np.zeros(3), "log_variance": log_variance}
    result = train(compute_loss, start, (X, X[:, 0] + Y / 10))
    assert result.converged
    assert result.x["log_variance"] <= -2


def compute_rectified_loss(p, x, y):
    return np.mean((x[:, 0] * np.maximum(p["u"], 0) + x[:, 1] * np.maximum(p["v"], 0) - y) ** 2)


def test_a_rectified_coefficient_is_stationary_only_if_its_optimum_is_positive():
    result = train(compute_rectified_loss, {"u": 1.0, "v": 1.0}, (X, X[:, 0] - X[:, 1] + Y))
    assert result.converged
    assert result.x["v"] <= 0
    start, data = {"u": 1.0, "v": -1.0}, (X, X[:, 0] + X[:, 1] + Y)
    result = train_with_warning(r"to params\['v'\] is zero", compute_rectified_loss, start, data)
    assert result.status == "stationary"


def test_the_coefficient_of_a_zero_column_is_not_stationary():
    result = train(compute_rectified_loss, {"u": 1.0, "v": 1.0}, (X * [1, 0, 0], X[:, 0] + Y))
    assert result.converged
    assert result.x["v"] == 1


def test_a_product_of_scalars_from_zeros_is_stationary():
    def compute_loss(p, x, y):
        return np.mean((p["a"] * p["b"] * x - y) ** 2)

    start = {"a": 0.0, "b": 0.0}
    result = train_with_warning(r"\['a'\].*\['b'\]", compute_loss, start, (Y, -2 * Y))
    assert result.status == "stationary"


@pytest.mark.parametrize("validation", [None, 0.5])
def test_a_network_from_a_constant_names_its_identical_units(validation):
    start = [(0 * weights + 0.01, bias + 0.01) for weights, bias in models.init_layers([3, 4, 2])]
    names = r"4 units of params\[0\]\[0\], params\[0\]\[1\], params\[1\]\[0\] are identical"
    data = X, (X[:, 0] + Y > 0).astype(int)
    result = train_with_warning(names, models.classes, start, data, validation=validation)
    assert result.status == "stationary"


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_a_factorisation_from_a_constant_is_stationary(method):
    random = np.random.default_rng(0)
    users, items = random.integers(10, size=(2, 640))
    ratings = np.sum(random.normal(size=(10, 3))[users] * random.normal(size=(10, 3))[items], 1)
    start = {name: 0 * table + 0.1 for name, table in models.init_factors(10, 10, 3).items()}
    names, data = r"3 units of .*\['U'\].*\['V'\]", (users, items, ratings)
    result = train_with_warning(names, models.ratings, start, data, method=method)
    assert result.status == "stationary"


def test_a_mixture_from_equal_means_is_stationary():
    def compute_loss(means, x):
        return -np.mean(special.logsumexp(-((x[:, None] - means) ** 2) / 2, axis=1))

    result = train_with_warning("2 units of params", compute_loss, np.ones(2), Y + 6 * LABELS)
    assert result.status == "stationary"


def test_equal_coefficients_of_duplicate_columns_converge():
    result = train(
        compute_squared_error, np.zeros(3), (X[:, [0, 0, 0]], X[:, 0] + Y), method="batch"
    )
    assert result.converged
    assert_array_equal(result.x, result.x[0])


@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize("coefficients", [[1, 0, 0], [10, 20, 0]])
def test_a_log_scale_on_exact_data_is_not_converged(coefficients, method):
    def compute_loss(v, x, y):
        return compute_squared_error(v[:3], x, y) * np.exp(-2 * v[3]) / 2 + v[3]

    y = X @ coefficients
    result = train_with_warning("collapses", compute_loss, np.zeros(4), (X, y), method=method)
    assert result.status in {"unbounded", "budget"}
    regular = train(compute_loss, np.zeros(4), (X, y + Y), method=method)
    assert regular.converged
    assert regular.x[3] == pytest.approx(np.log(np.linalg.lstsq(X, Y)[1][0] / 64) / 2, abs=1e-3)


@pytest.mark.parametrize("noise_scale", [0, 1])
@pytest.mark.parametrize("target_scale", [1e4, 1e6])
def test_a_plateau_after_a_large_initial_loss_is_not_converged(target_scale, noise_scale):
    def compute_loss(v, x, y):
        return compute_squared_error(v[:3], x, y) * np.exp(-2 * v[3]) / 2 + v[3]

    data = X, target_scale * X @ [1, 2, 0] + noise_scale * Y
    result = train_with_warning("still lowers", compute_loss, np.zeros(4), data, method="batch")
    assert result.status == "budget"


@pytest.mark.parametrize("method", ["auto", "batch", "minibatch"])
@pytest.mark.parametrize("noise_scale", [0, 1])
def test_least_squares_after_a_large_initial_loss_converges(noise_scale, method):
    y = 1e4 * X @ [1, 2, 0] + noise_scale * Y
    result = train(compute_squared_error, np.zeros(3), (X, y), method=method)
    assert result.converged
    assert_allclose(result.x, np.linalg.lstsq(X, y)[0], atol=0.1)


def test_a_start_at_the_exact_optimum_converges():
    assert train(lambda m, y: np.mean((m - y) ** 2) + 1, 3.0, np.full(64, 3.0)).converged


def test_a_gradient_that_is_not_finite_keeps_the_start():
    def compute_loss(w, x, y):
        return compute_squared_error(w, x, y) + np.sqrt(w[0]) - np.sqrt(w[0] * 4)

    result = train_with_warning("not finite", compute_loss, np.zeros(3), (X, Y))
    assert result.status == "budget"
    assert result.objective <= compute_loss(np.zeros(3), X, Y)


def test_an_overflowing_second_moment_is_not_converged():
    def compute_loss(w, x):
        return np.mean((1e12 * (w - x)) ** 2)

    start = np.full(600, 10, np.float32)
    result = train_with_warning("updates have vanished", compute_loss, start, np.ones((32, 600)))
    assert result.status == "budget"


def test_a_fixed_rate_that_ends_above_the_start_is_not_converged():
    optimum, method = np.linalg.lstsq(X, Y)[0], MiniBatch(32, 1.0, "rmsprop")
    with pytest.warns(ConvergenceWarning):
        result = train(compute_squared_error, optimum, (X, Y), method=method, stop="loss")
    assert result.objective > result.history.loss[0]
    assert not result.converged


@pytest.mark.parametrize("method", ["auto", "batch"])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_callback_changes_the_loss(method, chunked):
    settings = {"target": 0.0}

    def compute_loss(m, y):
        return np.mean((m - settings["target"] - y) ** 2)

    def move_target(step):
        settings["target"] = 5.0 if step.step >= 3 else 0.0

    data = [(Y[:32],), (Y[32:],)] if chunked else Y
    result = train(compute_loss, 1.0, data, method=method, callback=move_target)
    assert result.converged
    assert result.x == pytest.approx(5 + Y.mean(), abs=1e-3)
    assert result.objective == pytest.approx(compute_loss(result.x, Y))


@pytest.mark.parametrize("method", [MiniBatch(64, 0.1), Batch(0.1)])
def test_annealing_takes_the_textbook_steps(method):
    weights = np.ones(3)

    def compute_loss(w, x, y):
        return compute_squared_error(w, x, y) + np.sum(weights * w**2)

    def anneal(step):
        weights[1] /= 2

    options = {"method": method, "max_epochs": 5, "tol": None}
    result, expected = (
        train(compute_loss, np.ones(3), (X, Y), callback=anneal, **options),
        np.ones(3),
    )
    for epoch in range(5):
        expected -= 0.2 * (X.T @ (X @ expected - Y) / 64 + [1, 0.5**epoch, 1] * expected)
    assert_allclose(result.x, expected, rtol=1e-12)
    assert result.objective == pytest.approx(compute_loss(expected, X, Y))


class Layer:
    mean = 0.0


@pytest.mark.parametrize("kind", ["dict", "list", "attribute", "namespace", "nonlocal"])
def test_a_running_mean_is_rejected(kind):
    entries, items, mean = {"mean": 0.0}, [0.0], 0.0
    holder = SimpleNamespace(mean=0.0) if kind == "namespace" else Layer()

    def compute_loss(w, x, y):
        nonlocal mean
        z = x @ w
        match kind:
            case "dict":
                entries["mean"] = 0.9 * entries["mean"] + 0.1 * z.mean()
            case "list":
                items[0] = 0.9 * items[0] + 0.1 * z.mean()
            case "nonlocal":
                mean = 0.9 * mean + 0.1 * z.mean()
            case _:
                holder.mean = 0.9 * holder.mean + 0.1 * z.mean()
        return np.mean((z - y) ** 2)

    with pytest.raises(TypeError, match="loss assigns a value"):
        train(compute_loss, np.ones(3), (X, Y))
    assert [entries["mean"], items[0], holder.mean, mean] == [0.0] * 4


def test_a_log_and_a_scratch_attribute_are_accepted():
    layer, log = Layer(), []

    def compute_loss(w, x, y):
        layer.output = x @ w
        log.append(np.mean((layer.output - y) ** 2))
        return log[-1]

    expected = train(compute_squared_error, np.ones(3), (X, Y))
    assert_array_equal(train(compute_loss, np.ones(3), (X, Y)).x, expected.x)


@pytest.mark.parametrize(
    "combine",
    [
        lambda z, y: np.logaddexp(0, z) - y * z,
        lambda z, y: (1 - y) * np.exp(z),
        lambda z, y: np.where(y > 0, z, -z) ** 2,
        lambda z, y: np.maximum(z, y),
    ],
)
def test_a_column_of_targets_warns_for_any_operation(combine):
    with pytest.warns(fastgd.DataWarning, match="32 x 32 square") as caught:
        train(
            lambda w, x, y: np.mean(combine(x @ w, y)),
            np.ones(3),
            (X, LABELS[:, None]),
            max_epochs=0,
            tol=None,
        )
    assert len(caught) == 1


def test_pairwise_losses_and_square_layers_do_not_warn():
    def compute_loss(w, x, y):
        z = np.tanh(x[:, 0][:, None] * w).sum(axis=1)
        return np.mean((y[:, None] > y) * np.logaddexp(0, z - z[:, None]))

    assert train(compute_loss, np.ones(32), (X, Y), max_epochs=0, tol=None).epochs == 0


@pytest.mark.parametrize("stable_rate", [0.0, np.nan, np.inf])
def test_divergence_advises_no_rate_that_is_not_known_to_work(stable_rate):
    error = make_divergence_error(0.5, stable_rate)
    assert (error.rate, "works here" in str(error)) == (0.0, False)
    assert str(make_divergence_error("auto", 0.123)).endswith("learning_rate=0.12 works here.")


def test_a_loss_that_overflows_at_any_rate_gets_no_rate_as_advice():
    def compute_loss(w, x, y):
        return np.mean(np.log(w - x[:, 0] / 100) + y)

    with pytest.raises(fastgd.DivergenceError, match=r"No lower rate.*bounds") as caught:
        train(compute_loss, 1.0, (X, Y), method=MiniBatch(32, 0.01, "adam"))
    assert caught.value.rate == 0


def test_a_run_that_ends_far_above_the_start_raises():
    options = {"method": Batch(3.0), "max_epochs": 4, "tol": None}
    with pytest.raises(fastgd.DivergenceError, match="by epoch 4"):
        train(lambda m, y: np.mean((m - y) ** 2), 5.0, Y, **options)


def test_a_plateau_on_unscaled_columns_reports_its_gap():
    x, y = X * [1, 1e-4, 1], X[:, 0] + X[:, 1] / 2 + Y
    result = train_with_warning(
        "above an optimum", compute_squared_error, np.zeros(3), (x, y), method="minibatch"
    )
    assert result.status == "budget"
    assert result.objective - result.gap == pytest.approx(np.linalg.lstsq(x, y)[1][0] / 64)


def test_a_model_too_large_to_polish_converges_without_a_gap(monkeypatch):
    monkeypatch.setattr(costs, "MAX_POLISHED_PARAMETERS", 2)
    result = train(compute_squared_error, np.zeros(3), (X, Y), method="minibatch")
    assert (result.status, result.gap) == ("converged", None)
    assert_allclose(result.x, np.linalg.lstsq(X, Y)[0], atol=0.01)


def test_an_overflow_in_the_descent_direction_is_reported_with_its_line():
    def compute_loss(m, y):
        return np.mean((m - y) ** 2) + 1e-12 * np.sqrt(1 - m)

    result = train_with_warning(r"jumps to inf.*np.sqrt", compute_loss, 0.0, Y + 3, method="batch")
    assert result.x == pytest.approx(1, abs=1e-3)


def test_a_parameter_of_rows_outside_the_probe_is_not_stationary(monkeypatch):
    monkeypatch.setattr(first_pass, "_MAX_PROBE_BATCHES", 1)

    def compute_loss(p, x, y):
        return np.mean((p["mean"] + p["rare"] * x - y) ** 2)

    x, y = np.zeros(3200), np.resize(Y, 3200)
    x[1234], y[1234] = 1, 10
    result = train(compute_loss, {"mean": 0.0, "rare": 0.0}, (x, y))
    assert result.converged
    assert result.x["mean"] + result.x["rare"] == pytest.approx(10, rel=1e-4)


@pytest.mark.parametrize(
    ("final_target", "switch_epoch", "options"),
    [
        (5.0, 3, {"validation": Y}),
        (1.0, 60, {}),
        (1e-12, 60, {"method": "batch"}),
    ],
    ids=["validation", "start is better than the best iterate", "insignificant change"],
)
def test_a_changed_loss_is_reevaluated(final_target, switch_epoch, options):
    settings = {"target": 0.0}

    def compute_loss(m, y):
        return np.mean((m - settings["target"] - y) ** 2)

    def move_target(step):
        settings["target"] = final_target if step.step >= switch_epoch else 0.0

    result = train(compute_loss, 1.0, Y, callback=move_target, **options)
    assert result.x == pytest.approx(final_target + Y.mean(), abs=0.01)


def test_a_change_in_the_epoch_of_convergence_continues_the_run():
    settings = {"target": 0.0}
    options = {"method": Batch(0.25), "stop": "step"}

    def compute_loss(m, y):
        return np.mean((m - settings["target"] - y) ** 2)

    def move_target(step):
        settings["target"] = 5.0 if step.step >= convergence_epoch else 0.0

    convergence_epoch = train(compute_loss, 1.0, Y, **options).epochs
    result = train(compute_loss, 1.0, Y, callback=move_target, **options)
    assert result.converged
    assert result.x == pytest.approx(5 + Y.mean(), abs=1e-3)


def test_a_domain_error_in_the_real_loss_counts_as_nan():
    def compute_loss(m, y):
        return np.mean((m - y) ** 2) + 1e-12 * math.sqrt(1 - m)

    result = train_with_warning("jumps to inf", compute_loss, 0.0, Y + 3, method="batch")
    assert result.objective == pytest.approx(compute_loss(result.x, Y + 3))


def test_an_invalid_index_computed_from_several_rows_names_the_first_row():
    def compute_loss(w, k):
        return np.mean(w[k - k[::-1]] ** 2)

    indices = np.zeros(64, int)
    indices[40] = 7
    with pytest.raises(ValueError, match="out of range in row 32"):
        train(compute_loss, np.ones(3), indices, method=MiniBatch(32, 0.1))
