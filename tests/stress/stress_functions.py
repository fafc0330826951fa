"""Functions and curves at extreme scales, with known optima."""

import numpy as np
from hypothesis import note
from hypothesis import strategies as st

import fastgd
from tests.stress.strategies import (
    IS_LONG_RUN,
    VECTOR_FORMATS,
    call_checked,
    magnitudes,
    rngs,
    sample_from,
    stress_test,
)

# Each has its minimum, 0, at u = 0, and no other stationary point.
OBJECTIVES = {
    "bowl": lambda u: np.sum(u**2) + u[0] * u[-1],
    "quartic": lambda u: np.sum(u**4),
    "cosh": lambda u: np.sum(np.exp(u) + np.exp(-u) - 2),
    "valley": lambda u: (
        u[0] ** 2 + 100 * (u[-1] - u[0] ** 2 - 2 * u[0]) ** 2 + np.sum(u[1:-1] ** 2)
    ),
    "corner": lambda u: np.sum(np.abs(u)),
}
METHODS = sample_from(["auto", "auto", "batch"] if IS_LONG_RUN else ["auto"])


@stress_test(
    0.03,
    sample_from(OBJECTIVES),
    rngs,
    magnitudes,
    magnitudes,
    sample_from([0.1, 1.0, 30.0]),
    sample_from(VECTOR_FORMATS),
    METHODS,
    st.booleans(),
    min_converged=0.7,
)
def test_minimize(
    objective_name, rng, x_scale, value_scale, distance, input_format, method, bounded
):
    optimum = rng.normal(size=rng.choice([2, 5]))
    start = VECTOR_FORMATS[input_format](
        (optimum + distance * rng.normal(size=optimum.size)) * x_scale
    )
    result = call_checked(
        fastgd.minimize,
        lambda x: value_scale * OBJECTIVES[objective_name](x / x_scale - optimum),
        start,
        bounds=((optimum - 40) * x_scale, (optimum + 0.5) * x_scale) if bounded else None,
        method=method,
        max_steps=2000,
    )
    note(f"{optimum}, {start}: {result}")
    assert np.isfinite([*result.x, result.objective]).all()
    assert result.status in ("converged", "budget")
    assert not result.converged or result.objective / value_scale < 1e-5


@stress_test(
    0.02,
    rngs,
    sample_from([2, 3, 9, 40]),
    magnitudes,
    magnitudes,
    sample_from([0.0, 0.1]),
    sample_from([1.0, 1e3]),
    sample_from(["auto", "auto", "batch", "minibatch"] if IS_LONG_RUN else ["auto"]),
    min_converged=0.7,
)
def test_curve_fit(rng, point_count, x_scale, value_scale, noise, distance, method):
    x, errors = np.linspace(1, 2, point_count), noise * rng.normal(size=point_count)
    y = 2 * x**2 - 1 + errors
    result = call_checked(
        fastgd.curve_fit,
        lambda x, a, b: a * (x / x_scale) ** 2 + b,
        x * x_scale,
        y * value_scale,
        distance * value_scale * rng.normal(size=2),
        method=method,
        max_steps=300,
    )
    if result:
        note(str(result))
        best_objective = 0.5 * np.mean((np.polyval(np.polyfit(x**2, y, 1), x**2) - y) ** 2)
        objective = 0.5 * np.mean((np.polyval(result.x / value_scale, x**2) - y) ** 2)
        tol = 4e-3 if method == "minibatch" else 1e-6
        assert not result.converged or objective - best_objective <= tol * best_objective + 1e-8
        assert not np.isnan(result.covariance).any()


@stress_test(
    0.02,
    rngs,
    sample_from([2, 9, 40]),
    magnitudes,
    sample_from(VECTOR_FORMATS),
    sample_from([np.nan, np.inf]),
)
def test_invalid_curve_does_not_affect_others(
    rng, point_count, value_scale, input_format, non_finite
):
    x = np.linspace(1, 2, point_count)
    rows = 2 * x**2 - 1 + 0.1 * rng.normal(size=(5, point_count))
    expected, rows[3, -1] = np.polyfit(x**2, rows.T, 1).T, non_finite
    ydata = VECTOR_FORMATS[input_format](rows * value_scale)
    results = call_checked(
        fastgd.curve_fit_many, lambda x, a, b: a * x**2 + b, x, ydata, [value_scale, value_scale]
    )
    assert results.converged.tolist() == [True, True, True, False, True]
    np.testing.assert_allclose(
        results.x[results.converged] / value_scale, expected[results.converged], atol=1e-6
    )


@stress_test(0.02, rngs, magnitudes, sample_from([1e-30, 1.0, 1e30]), sample_from(VECTOR_FORMATS))
def test_hessian(rng, x_scale, value_scale, input_format):
    x_scale, point = min(max(x_scale, 1e-50), 1e50), rng.normal(size=2)
    x = VECTOR_FORMATS[input_format](point * x_scale)
    hessian = call_checked(
        fastgd.hessian, lambda x: value_scale * OBJECTIVES["bowl"](x / x_scale), x
    )
    np.testing.assert_allclose(
        hessian * x_scale / value_scale * x_scale, [[2, 1], [1, 2]], rtol=1e-5
    )
