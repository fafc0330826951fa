"""Mini-batch descent on a curve: bounds and saddle points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from fastgd import MiniBatch

X = np.linspace(-1, 1, 64)


def test_a_fixed_rate_respects_the_bounds():
    result = fastgd.curve_fit(
        lambda x, a, b: a + b * x,
        X,
        1 + 3 * X,
        [0.0, 0.0],
        bounds=(-2, 2),
        method=MiniBatch(64, 0.5),
    )
    assert result.converged
    assert_allclose(result.x, [1, 2], atol=0.05)


def test_the_automatic_rate_escapes_a_saddle_point():
    y = 3 * X + np.cos(40 * X) / 10
    result = fastgd.curve_fit(lambda x, a, b: a * b * x, X, y, [0.0, 0.0], method="minibatch")
    assert result.converged
    assert np.prod(result.x) == pytest.approx(3, abs=0.01)
