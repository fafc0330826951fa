"""A loss's random numbers are fresh at each step, well distributed, and decided by `seed`."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fastgd import MiniBatch, nn, reference, train
from fastgd.compiler.frontend.random_stream import RandomStream

# ruff: noqa: NPY002

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(64, 40)), RNG.normal(size=64)
PYTHON_RNG = random.Random(0)
WEIGHTS = np.array([0.1, 0.0, 0.6, 0.3])


def record_draws(draw_samples, **options):
    """Return what `draw_samples` gives in the compiled steps of three updates."""

    def compute_loss(w, y, *, state):
        return np.mean((w - y) ** 2), [1.0 * samples for samples in draw_samples()]

    steps, state = [], [np.zeros(np.shape(samples)) for samples in draw_samples()]
    options |= {"method": MiniBatch(64, 0.1), "max_epochs": 3, "tol": None}
    train(compute_loss, 0.0, Y, state=state, callback=steps.append, **options)
    return [step.state for step in steps]


def draw_each_kind(rng):
    return [
        rng.random((2, 3)),
        rng.uniform(-1, np.arange(3)),
        rng.standard_normal(5),
        rng.normal(np.ones((2, 1)), np.arange(3)),
        rng.normal(),
        rng.integers(-5, 2**40, 7),
        rng.binomial(1, WEIGHTS, (3, 4)),
    ]


def test_draws_match_the_reference():
    for update_number, draws in enumerate(record_draws(lambda: draw_each_kind(RNG), seed=7)):
        expected = draw_each_kind(reference.make_generator(7, update_number))
        for actual, samples in zip(draws, expected, strict=True):
            assert_allclose(actual, samples, rtol=1e-13, atol=1e-14)


def test_every_sampling_method_has_its_distribution():
    size, holder = 1000, SimpleNamespace(legacy=np.random.RandomState(0), draw=RNG.gumbel)
    continuous = [
        (lambda: np.random.rand(size), stats.uniform()),
        (lambda: np.random.ranf(size), stats.uniform()),
        (lambda: np.random.randn(10, size // 10), stats.norm()),
        (lambda: holder.legacy.normal(2, 3, size), stats.norm(2, 3)),
        (lambda: np.random.default_rng().exponential(2, size), stats.expon(scale=2)),
        (lambda: np.random.default_rng(RNG).random(size, np.float32), stats.uniform()),
        (lambda: holder.draw(size=size), stats.gumbel_r()),
    ]
    discrete = [
        (lambda: np.random.randint(4, size=size), [0.25] * 4),
        (lambda: RNG.integers(1, 3, size, endpoint=True), [0, 1 / 3, 1 / 3, 1 / 3]),
        (lambda: np.random.choice(4, size, p=WEIGHTS), WEIGHTS),
        (lambda: RNG.choice([3, 0], size), [0.5, 0, 0, 0.5]),
    ]
    draws = record_draws(
        lambda: [*(draw() for draw, _ in continuous + discrete), RNG.permutation(20)]
    )
    *samples, orders = map(np.array, zip(*draws, strict=True))
    for values, (_, distribution) in zip(samples, continuous, strict=False):
        assert stats.kstest(values.ravel(), distribution.cdf).pvalue > 1e-3
    for values, (_, expected) in zip(samples[len(continuous) :], discrete, strict=True):
        assert_allclose(np.bincount(values.ravel().astype(int)) / values.size, expected, atol=0.03)
    assert_array_equal(np.sort(orders), [range(20)] * 3)
    assert len({tuple(order) for order in orders}) == 3


def test_elements_draws_steps_and_seeds_are_uncorrelated():
    streams = [RandomStream.from_numbers(seed, step) for seed in range(8) for step in range(-4, 4)]
    samples = np.array([stream.draw_uniform((4096,)) for stream in streams for _ in range(4)])
    rows = np.r_[samples[:, 1:], samples[:, :-1]]
    correlations = np.corrcoef(rows)[np.triu_indices(len(rows), 1)] * 4095**0.5
    assert np.abs(correlations).max() < 5.5
    assert correlations.std() == pytest.approx(1, abs=0.02)


@pytest.mark.usefixtures("small_parts")
def test_only_seed_decides_the_result():
    def compute_loss(p, x, y, training):
        hidden = nn.dropout(np.tanh(x @ p[0]), 0.5, RNG, training=training)
        return np.mean((hidden @ p[1] - y) ** 2)

    params, method = [X[:40, :32] / 6, X[0, :32]], MiniBatch(64, 0.1, shuffle=False)
    generator_state = RNG.bit_generator.state
    first, second, third = (
        train(compute_loss, params, (X, Y), method=method, max_epochs=3, tol=None, **options)
        for options in ({"threads": 1}, {"threads": 2}, {"seed": 1})
    )
    np.testing.assert_equal(first.x, second.x)
    assert np.abs(first.x[0] - third.x[0]).max() > 1e-3
    assert first.objective == pytest.approx(compute_loss(first.x, X, Y, training=False))
    assert RNG.bit_generator.state == generator_state


def test_loss_that_seeds_itself_repeats_its_numbers():
    def draw_samples():
        np.random.seed(3)
        return [np.random.rand(2), np.random.default_rng(3).normal(size=2)]

    assert_array_equal(record_draws(draw_samples), [draw_samples()] * 3)


@pytest.mark.parametrize("method", ["auto", "batch"])
def test_noise_in_evaluation_does_not_bias_a_small_model(method):
    def compute_negative_elbo(p, y):
        sample = p["mean"] + np.exp(p["log_scale"]) * RNG.standard_normal()
        return np.mean((y - sample) ** 2) / 2 - p["log_scale"] / 64

    result = train(compute_negative_elbo, {"mean": 1.0, "log_scale": 0.0}, Y, method=method)
    assert result.status == "converged"
    assert result.x["mean"] == pytest.approx(Y.mean(), abs=0.03)
    assert np.exp(result.x["log_scale"]) == pytest.approx(1 / 8, rel=0.15)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: RNG.gamma(2.0), r"generator's gamma, which is not traced \(line"),
        (lambda: RNG.binomial(5, 0.5), "binomial with n='other than 1'"),
        (lambda: random.random(), "Python's random module"),
        (lambda: 1 if random.uniform(0, 1) < 1e-9 else 0, "Python's random module"),
        (lambda draw=random.random: draw() < 1e-9, "Python's random module"),
        (lambda rng=PYTHON_RNG: rng.randrange(10**9) == 0, "Python's random module"),
        (lambda: np.random.RandomState().rand(), "another result at each call"),
        (lambda: RNG.integers(3, 3), "low >= high"),
    ],
)
def test_unsupported_draw_is_refused_even_if_only_steps_make_it(draw, message):
    def compute_loss(w, y, *, training):
        return np.mean((w - y - (draw() if training else 0)) ** 2)

    with pytest.raises((TypeError, ValueError), match=message):
        train(compute_loss, 0.0, Y)


def test_python_generator_that_the_loss_seeds_repeats_its_numbers():
    def draw_samples():
        random.seed(3)
        return [random.gauss(), random.Random(4).random()]

    assert_array_equal(record_draws(draw_samples), [draw_samples()] * 3)


@pytest.mark.parametrize("counts_evaluations", [False, True])
def test_python_counter_is_refused_in_a_loss_that_draws(counts_evaluations):
    model = SimpleNamespace(step_count=0)

    def compute_loss(w, y, *, training):
        if training or counts_evaluations:
            model.step_count += 1
        return np.mean((w + RNG.normal() - y) ** 2) + min(1, model.step_count / 100) * w**2

    with pytest.raises(ValueError, match="a counter must be part of state="):
        train(compute_loss, 1.0, Y)


def test_drawn_index_out_of_range_is_an_error_even_if_only_steps_draw_it():
    def compute_loss(w, y, *, training):
        return np.mean((w[RNG.integers(5, size=len(y)) if training else 0] - y) ** 2)

    with pytest.raises(ValueError, match=r"loss draws .* out of range for an axis of length 4"):
        train(compute_loss, np.zeros(4), Y)
