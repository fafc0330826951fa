import matplotlib.pyplot as plt
import numpy as np
import pytest

import fastgd
from fastgd import SGD, Batch, minimize
from tests.fixtures.standard_functions import himmelblau

plt.switch_backend("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_end_markers(ax):
    return [line for line in ax.lines if line.get_marker() == "*"]


def get_legend_labels(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_path_plot_compares_learning_rates():
    runs = [
        minimize(lambda x: x**2, 2, method=Batch(rate), tol=None, max_steps=8)
        for rate in (0.1, 0.8, 1.1)
    ]
    ax = fastgd.plot.path(lambda x: x**2, *runs)
    assert get_legend_labels(ax) == [
        "batch, rate 0.1",
        "batch, rate 0.8",
        "batch, rate 1.1 (diverged)",
    ]
    assert (
        len({marker.get_color() for marker in get_end_markers(ax)}) == len(get_end_markers(ax)) == 2
    )
    iterates = 2 * 0.8 ** np.arange(9)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), np.c_[iterates, iterates**2])


def test_path_plot_of_linear_models():
    x = np.linspace(0, 2, 30)
    y, options = 1 + 2 * x + np.cos(40 * x), {"tol": None, "max_epochs": 20}
    models = [fastgd.fit({"$a$": x}, y, method=m, **options) for m in (Batch(0.3), SGD(0.05))]
    ax = fastgd.plot.path(*models, labels=["_one", r"$\bad$"])
    assert get_legend_labels(ax) == ["_one", r"$\bad$"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("intercept", "$a$")
    for model, marker in zip(models, get_end_markers(ax), strict=True):
        np.testing.assert_allclose(marker.get_xydata(), [[model.intercept, *model.coef]])
    with pytest.raises(ValueError, match="one or two"):
        fastgd.plot.path(fastgd.fit(np.c_[x, x**2], y))


def test_multistart_path_surface_and_history_plots():
    result = minimize(himmelblau, [0, 0], bounds=(-5, 5), starts=5)
    assert len(fastgd.plot.path(himmelblau, result).lines) == 2 * 5 + 1
    (marker,) = get_end_markers(fastgd.plot.surface(himmelblau, result))
    np.testing.assert_allclose(np.ravel(marker.get_data_3d()), [*result.x, 0], atol=1e-9)
    ax = fastgd.plot.history(result, fastgd.fit([1, 2, 3], [1, 2, 4]))
    assert len(get_legend_labels(ax)) == len(ax.lines) == 2
    with pytest.raises(ValueError, match="two variables"):
        fastgd.plot.surface(np.cosh, minimize(np.cosh, 1))


def test_history_plot_chooses_scales_and_draws_validation_loss():
    x = np.linspace(0, 2, 30)
    model = fastgd.fit(x, x + np.cos(40 * x), method="batch", validation=0.3)
    validation_line = fastgd.plot.history(model).lines[1]
    np.testing.assert_array_equal(validation_line.get_ydata(), model.history.validation)
    runs = [
        minimize(lambda x: x**2 - 1, 2, method=Batch(0.01), tol=None, max_steps=step_count)
        for step_count in (1, 100)
    ]
    ax = fastgd.plot.history(*runs)
    assert (ax.get_xscale(), ax.get_yscale()) == ("symlog", "linear")


@pytest.mark.parametrize(
    ("f", "x0"), [(lambda v: (v["a"] - 1) ** 2, {"a": 3.0}), (lambda v: (v[0] - 1) ** 2, [3.0])]
)
def test_path_plot_passes_variables_as_the_run_did(f, x0):
    x, objective = fastgd.plot.path(f, minimize(f, x0)).lines[0].get_data()
    np.testing.assert_allclose(objective, (x - 1) ** 2)


def test_constant_objective_has_no_contours():
    assert not fastgd.plot.path(lambda v: 1.0, minimize(himmelblau, [0, 0])).collections


def test_penalty_plot_without_cross_validation_has_one_axes():
    x = np.linspace(0, 2, 30)
    ax = fastgd.plot.penalties(fastgd.fit_path(x, 2 * x, strengths=3))
    assert ax.figure.axes == [ax]
    assert ax.get_xlabel() == "strength"


def test_path_plot_of_a_curve_takes_the_objective():
    t = np.linspace(0, 2, 30)
    result = fastgd.curve_fit(lambda t, slope: slope * t, t, 2 * t, [1.0])
    with pytest.raises(TypeError, match="not a curve's model"):
        fastgd.plot.path(lambda t, slope: slope * t, result)
    (marker,) = get_end_markers(fastgd.plot.path(lambda p: np.mean((p * t - 2 * t) ** 2), result))
    np.testing.assert_allclose(marker.get_xydata(), [[2, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("draw", "pattern"),
    [
        (lambda run: fastgd.plot.history(run.x), "history takes one or more results"),
        (lambda run: fastgd.plot.history(run, labels=[]), "labels has 0 entries for 1 results"),
        (lambda run: fastgd.plot.path(np.cosh, run, minimize(np.cosh, 1)), "same number of"),
        (lambda run: fastgd.plot.path(run), "path takes the objective first"),
        (lambda run: fastgd.plot.surface(himmelblau, run, ax=plt.gca()), "projection='3d'"),
        (lambda run: fastgd.plot.penalties(run), "penalties takes what fit_path returns"),
    ],
)
def test_invalid_plot_arguments_raise(draw, pattern):
    run = minimize(himmelblau, [0, 0])
    with pytest.raises((TypeError, ValueError), match=pattern):
        draw(run)
