"""The automatic rate's searches: near ties, and the factor for a network's output layer."""

import math
import time

import numpy as np
import pytest
from sklearn import datasets
from sklearn.preprocessing import scale

import fastgd
from fastgd.training.output_rate import search_output_factor
from fastgd.training.rate_search import TieBreak, search_learning_rate
from tests.fixtures import models


def memorize(rate):
    """A trial whose loss tends to zero, until the rate is so high that it diverges."""
    return 1 / (1 + 3000 * rate) if rate < 3 else math.inf


@pytest.mark.parametrize(("can_memorize", "expected_rate"), [(True, 0.01), (False, 0.81)])
def test_only_a_memorising_trial_is_overruled(can_memorize, expected_rate):
    rate = search_learning_rate(memorize, 0.01, tie_break=TieBreak(0.01, can_memorize))
    assert rate == pytest.approx(expected_rate)


@pytest.mark.parametrize(("loss_at_usual_rate", "expected_rate"), [(1.01, 0.01), (1.2, 0.001 / 3)])
def test_a_higher_rate_must_tie_in_terms_of_the_loss(loss_at_usual_rate, expected_rate):
    final_values = {0.001: 1.0, 0.03: loss_at_usual_rate}
    rate = TieBreak(0.01, True).select_rate(final_values, initial_value=1000.0)
    assert rate / 3 == pytest.approx(expected_rate)


@pytest.mark.parametrize("target", [1.0, 1e3, 1e12])
def test_output_factor_search_crosses_a_flat_range(target):
    def run_trial(factor):
        return 0.1 + (1 - factor / target) ** 2 if factor < 50 * target else math.nan

    assert search_output_factor(run_trial, 1.0, math.inf) == target


def test_output_factor_search_keeps_its_start_after_the_deadline():
    def run_trial(factor):
        fastgd.budget.charge_work(0)
        return 1 / factor

    assert search_output_factor(run_trial, 10.0, time.monotonic() - 1) == 10.0


@pytest.fixture(scope="module")
def large_targets():
    X, y = datasets.load_diabetes(return_X_y=True)
    return scale(X[:416]), 1e4 * y[:416]


def train_network(params, data, **options):
    return fastgd.train(models.numbers, params, data, weight_decay=0.01, threads=1, **options)


def test_output_factor_resumes_bit_for_bit(large_targets, tmp_path):
    params = models.init_layers([10, 16, 1])
    expected = train_network(params, large_targets, max_epochs=12, tol=None)
    assert expected._checkpoint.scalars["output_factor"] >= 1e4
    assert 2 * expected.objective < 0.6 * large_targets[1].var()
    train_network(params, large_targets, max_epochs=5, tol=None).save(tmp_path / "model")
    resumed = train_network(fastgd.load(tmp_path / "model"), large_targets, max_epochs=7, tol=None)
    np.testing.assert_equal(resumed.x, expected.x)


def test_output_factor_leaves_a_fixed_rate_alone(large_targets):
    start = train_network(models.init_layers([10, 16, 1]), large_targets, max_epochs=1, tol=None)
    method = fastgd.MiniBatch(32, 1e-6, "adam")
    result = fastgd.train(
        models.numbers, start, large_targets, method=method, max_epochs=1, tol=None
    )
    # Each of the 13 steps moves a weight by about the rate.
    assert 0 < np.abs(result.x[1][0] - start.x[1][0]).max() < 1e-4
