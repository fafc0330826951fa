"""A curve's `p0` as a dict by the model's parameter names."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import curve_fit, curve_fit_many
from tests.support import make_untraceable

T = np.linspace(0, 5, 40)
P0 = {"baseline": [0, 0], "rate": 1, "height": 1}  # Not in the order of the signature.
NAMES = ["height", "rate", "baseline[0]", "baseline[1]"]


def decay(t, height, rate, baseline, shift=0.0):
    return height * np.exp(-rate * (t - shift)) + baseline[0] + baseline[1] * t


def flat_decay(t, height, rate, intercept, slope):
    return decay(t, height, rate, [intercept, slope])


def keyword_decay(t, height, /, shift=0.0, *, rate, **others):
    return decay(t, height, rate, others["baseline"], shift)


def untraceable_decay(t, height, rate, baseline):
    values = make_untraceable(decay)(t, height, rate, baseline)
    baseline[:] = np.nan  # This must not reach the solver's own vector.
    return values


CURVES = decay(T, 3, 1.5, [0.5, -0.1]) + np.random.default_rng(0).normal(0, 0.05, (3, T.size))
Y = CURVES[0]


def flatten_parameters(x):
    return np.hstack([*x.values()])


@pytest.mark.parametrize("model", [decay, keyword_decay, untraceable_decay])
def test_fit_equals_that_of_a_list(model, tmp_path):
    expected, steps = curve_fit(flat_decay, T, Y, [1, 1, 0, 0]), []
    result = curve_fit(model, T, Y, P0, callback=steps.append)
    assert result.compiled == (model is not untraceable_decay)
    assert_allclose(steps[-1].x["baseline"], expected.x[2:], rtol=1e-5)
    result.save(tmp_path / "result.fastgd")
    for actual in result, fastgd.load(tmp_path / "result.fastgd"):
        assert list(actual.x) == ["height", "rate", "baseline"]
        assert np.ndim(actual.x["rate"]) == 0
        assert_allclose(flatten_parameters(actual.x), expected.x, rtol=1e-5)
        assert_allclose(actual.covariance, expected.covariance, rtol=1e-4)
        assert actual.summary().names.tolist() == NAMES
        assert "baseline[1]" in str(actual)


def test_bounds_and_starts_by_name():
    bounds = {"rate": (None, 1.2), "baseline": ([-1, 0], [1, 0])}
    flat_bounds = {"rate": (None, 1.2), "intercept": (-1, 1), "slope": (0, 0)}
    expected = curve_fit(flat_decay, T, Y, [1, 1, 0, 0], bounds=flat_bounds)
    for p0, starts in (P0, 2), (P0, [P0 | {"rate": 0.5}]), (None, [P0, P0 | {"rate": 0.5}]):
        result = curve_fit(decay, T, Y, p0, bounds=bounds, starts=starts)
        assert len(result.runs) == 2
        assert result.runs[1].x.keys() == P0.keys()
        assert_allclose(flatten_parameters(result.x), expected.x, rtol=1e-6)
        assert result.summary().notes == ["", "on a bound", "", "fixed"]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [({"b": (1, 1)}, [3, 1]), ({"a": (0, 0), "b": (1, 1)}, [0, 1]), ({"a": (None, 2)}, [2, 4])],
)
def test_named_bounds_of_two_parameters_are_unambiguous(bounds, expected):
    t = np.linspace(-1, 1, 5)
    result = curve_fit(lambda t, a, b: a + b * t, t, 3 + 4 * t, [1, 1], bounds=bounds)
    assert_allclose(result.x, expected)


@pytest.mark.parametrize("curve_count", [1, 2, 3])  # 2 is also the length of `baseline`.
def test_many_curves_give_an_array_for_each_name(curve_count, tmp_path):
    ydata = CURVES[:curve_count]
    expected = curve_fit_many(flat_decay, T, ydata, [1, 1, 0, 0], bounds={"rate": (0, 1.4)})
    fits = curve_fit_many(decay, T, ydata, P0, bounds={"rate": (0, 1.4)})
    fits.save(tmp_path / "fits.fastgd")
    for actual in fits, fastgd.load(tmp_path / "fits.fastgd"):
        assert len(actual) == curve_count
        assert actual.x["rate"].shape == (curve_count,)
        assert_allclose(np.column_stack([*actual.x.values()]), expected.x, rtol=1e-6)
        assert_array_equal(actual[-1].x["baseline"], actual.x["baseline"][-1])
        assert actual[0].summary().names.tolist() == NAMES
    restarted = curve_fit_many(decay, T, ydata, fits.x, max_steps=0, tol=None)
    assert_allclose(restarted.objective, fits.objective)


def test_many_curves_mix_shared_and_per_curve_starts():
    p0 = P0 | {"height": [1, np.nan, 3]}
    with pytest.warns(fastgd.ConvergenceWarning, match="row 1: Not fitted"):
        fits = curve_fit_many(decay, T, CURVES, p0)
    assert fits.converged.tolist() == [True, False, True]
    expected = np.mean((decay(T, 3, 1, [0, 0]) - CURVES[2]) ** 2) / 2
    assert fits[2].history.loss[0] == pytest.approx(expected)


def test_incomplete_start_raises():
    with pytest.raises(ValueError, match=r"starts\[1\] lacks 'baseline'"):
        curve_fit(decay, T, Y, starts=[P0, {"height": 1, "rate": 1}])


@pytest.mark.parametrize("fit_curves", [curve_fit, curve_fit_many])
@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"p0": {"height": 1, "rte": 1}}, "unknown 'rte' and lacks 'rate', 'baseline'"),
        ({"p0": P0 | {"t": 1}}, "unknown 't'"),
        ({"p0": P0 | {"rate": np.nan}}, r"p0\['rate'\] is NaN"),
        ({"bounds": {"shift": (0, 1)}}, "bounds names 'shift'"),
        ({"bounds": {"baseline": ([0, 0, 0], 1)}}, r"bounds\['baseline'\] must have the shape"),
    ],
)
def test_invalid_names_raise(overrides, pattern, fit_curves):
    ydata = Y if fit_curves is curve_fit else CURVES
    with pytest.raises(ValueError, match=pattern):
        fit_curves(decay, T, ydata, **{"p0": P0} | overrides)
