"""Plots of optimisation runs. Requires Matplotlib: pip install 'fastgd[plot]'."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm

from fastgd.api.model import Model
from fastgd.api.penalty_path import PenaltyPath
from fastgd.api.result import Result
from fastgd.compiler.differences import call_user_function
from fastgd.optimize.report import Report
from fastgd.runtime.memory import Array

_CONTOUR_GRID_SIZE, _SURFACE_GRID_SIZE, _LINE_GRID_SIZE = 100, 60, 400
_COLOURS = "C3", "C1", "C2", "C4", "k", "C5", "C6", "C8", "C9"  # No blue, which is the background.
_MAX_PLOTTED_WEIGHTS = 300
_MAX_MARKED_STEPS = 200  # A longer path is drawn without markers.
_DIVERGENCE_CUTOFF = 3  # Truncate a diverging path at this multiple of its first step's length.
_UNBOUNDED_CUTOFF = 1e3  # The same, for an objective with no finite optimum.
_END_MARKER_STYLE: Any = {
    "marker": "*",
    "markeredgecolor": "black",
    "markersize": 15,
    "linestyle": "",
}


def _format_label(result: Report) -> str:
    if isinstance(result, Model):
        method_label = (
            method.label if (method := result._checkpoint and result._checkpoint.method) else ""
        )
    else:
        method_label = result._method_label if isinstance(result, Result) else ""
    suffix = " (diverged)" if _has_diverged(result) else ""
    return f"{result.method}{', ' if method_label else ''}{method_label}{suffix}"


def _add_legend(
    ax: Any, lines: list[Any], results: Sequence[Report], labels: Sequence[str] | None, **style: Any
) -> None:
    legend = ax.legend(lines, ["?"] * len(lines), **style)
    for text, label in zip(legend.get_texts(), labels or map(_format_label, results), strict=True):
        # Set afterwards, as legend() hides labels that start with _.
        text.set(text=str(label), parse_math=False)


def _check_results(name: str, results: Sequence[Any], labels: Sequence[str] | None) -> None:
    if not results or not all(isinstance(result, Report) for result in results):
        raise TypeError(f"{name} takes one or more results of fit, minimize, maximize or curve_fit")
    if labels is not None and len(labels) != len(results):
        raise ValueError(f"labels has {len(labels)} entries for {len(results)} results")


def _has_diverged(run: Report) -> bool:
    """Return whether `run` diverged, or ended unconverged and worse than it started."""
    sign = run._sign if isinstance(run, Result) else 1.0
    worse = not sign * run.history.loss[-1] <= sign * run.history.loss[0]
    return run.status == "diverged" or (worse and not run.converged)


def history(*results: Report, labels: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the loss curves of models or results, with any validation loss dashed.

    Parameters
    ----------
    *results : Model, Result or Trained
        One or more runs.
    labels : sequence of str, optional
        One legend entry for each run. The default is its method and learning rate.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 4.0], method="batch")
    >>> fastgd.plot.history(model).get_xlabel()
    'epoch'
    """
    _check_results("history", results, labels)
    ax, lines = ax or plt.subplots()[1], []
    for k, result in enumerate(results):
        steps, colour = result.history.step, _COLOURS[k % len(_COLOURS)]
        lines += ax.plot(steps, result.history.loss, color=colour)
        if result.history.validation is not None:
            ax.plot(steps, result.history.validation, "--", color=colour)
    losses = np.concatenate([result.history.loss for result in results])
    if np.nanmin(losses) >= 0 and np.nanmax(losses) > 0:
        ax.set_yscale("log")
    lengths = [result.history.step[-1] + 1 for result in results]
    if max(lengths) > 30 * min(lengths):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set(
        xlabel="step" if isinstance(results[0], Result) else "epoch",
        ylabel="objective",
        xlim=(0, None),
    )
    _add_legend(ax, lines, results, labels)
    return ax


def _get_trajectory(run: Report) -> Array:
    """Return the iterates as steps x variables, truncated if the run diverged."""
    if run.history.x is None:
        raise ValueError("only a run on one or two variables, or parameters, keeps its path")
    points = run.history.x[np.isfinite(run.history.x).all(axis=1)]
    if (_has_diverged(run) or run.status == "unbounded") and len(points) > 2:
        distances = np.abs(points - points[0]).max(axis=1)
        cutoff = _DIVERGENCE_CUTOFF if _has_diverged(run) else _UNBOUNDED_CUTOFF
        distant_steps = np.flatnonzero(distances > cutoff * distances[1])
        return points[: max(distant_steps.min(initial=len(points)), 2)]
    return points


def _get_variable_names(result: Report) -> list[str]:
    size = _get_trajectory(result).shape[1]
    if isinstance(result, Model):
        weights = result.feature_names or [f"coef[{j}]" for j in range(result.coef.size)]
        return ["intercept", *weights][-size:]
    assert isinstance(result, Result)
    return result._get_variable_names()[:size] if size > 1 or result._structure else ["x"]


def _wrap_objective(f: Any, result: Report, args: Any) -> Callable[[Array], Any]:
    """Return `f` as a function of the flat vector, passing variables as the run did."""
    args = args if isinstance(args, tuple) else (args,)
    if isinstance(result, Result) and (structure := result._structure):
        return lambda x: f(structure.unflatten(x), *args)
    if _get_trajectory(result).shape[1] == 1:
        try:
            f(_get_trajectory(result)[0, 0], *args)
        except TypeError, IndexError, AttributeError:
            pass
        else:
            return lambda x: f(x[0], *args)
    return lambda x: f(x, *args)


class _TrajectoryPlot(NamedTuple):
    """The objective, trajectories and axis limits that `path` and `surface` draw."""

    results: Sequence[Report]
    function: Callable[[Array], Any]
    paths: list[list[Array]]  # For each result, the trajectory of each run.
    axis_limits: Array

    @classmethod
    def from_results(
        cls, name: str, f: Any, results: Sequence[Report], labels: Any, args: Any
    ) -> _TrajectoryPlot:
        results = [f, *results] if isinstance(f, Report) else results
        _check_results(name, results, labels)
        paths = [
            [*map(_get_trajectory, getattr(result, "runs", None) or [result])] for result in results
        ]
        if len({run_paths[0].shape[1] for run_paths in paths}) > 1:
            raise ValueError("the results must all have the same number of variables")
        if isinstance(first := results[0], Result) and first._inference and callable(f):
            is_model = not first._inference.is_likelihood and not args
            if is_model and len(inspect.signature(f).parameters) > len(first._flat_x):
                raise TypeError(
                    f"{name} takes the objective, and not a curve's model: "
                    "lambda p: np.mean((f(xdata, *p) - ydata) ** 2) / 2"
                )
        if callable(f):
            function = _wrap_objective(f, results[0], args)
        elif isinstance(f, Model) and f._surface:
            function = f._surface.evaluate_at
        else:
            raise TypeError(
                f"{name} takes the objective first, as a function of the variables. Only a Model "
                "that was fitted to rows in memory, and not loaded from a file, can omit it."
            )
        points = np.concatenate([path for run_paths in paths for path in run_paths])
        low, high = points.min(axis=0), points.max(axis=0)
        # Extend the limits beyond each end point, to show both sides of the optimum.
        end_points = [
            run_paths[0][-1]
            for run_paths, result in zip(paths, results, strict=True)
            if not _has_diverged(result)
        ]
        for end_point in end_points:
            extension = 0.3 * (high - low)
            low = np.minimum(low, end_point - extension)
            high = np.maximum(high, end_point + extension)
        margin = np.where(high > low, 0.08 * (high - low), np.where(low == 0, 1.0, np.abs(low)))
        return cls(results, function, paths, np.array([low - margin, high + margin]))

    def evaluate_objective(self, points: Array) -> Array:
        """Evaluate the objective at `points`, whose last axis indexes the variables."""
        with np.errstate(all="ignore"):
            values = [
                call_user_function("f(x)", self.function, x, x.copy(), strict=False)
                for x in points.reshape(-1, points.shape[-1])
            ]
        return np.ma.masked_invalid(
            np.array([np.ravel(value)[0] for value in values], float).reshape(points.shape[:-1])
        )

    def evaluate_grid(self, grid_size: int) -> tuple[Array, Array, Array]:
        x_grid, y_grid = np.meshgrid(
            *np.linspace(self.axis_limits[0], self.axis_limits[1], grid_size).T
        )
        return x_grid, y_grid, self.evaluate_objective(np.stack([x_grid, y_grid], -1))

    def draw_trajectories(
        self, ax: Any, labels: Sequence[str] | None, *, with_objective: bool
    ) -> None:
        """Draw each path, with a circle at its start and, unless it diverged, a star at its end."""

        def to_coordinates(points: Array) -> Array:
            return (
                np.column_stack([points, self.evaluate_objective(points)]).T
                if with_objective
                else points.T
            )

        lines = []
        for k, (result, paths) in enumerate(zip(self.results, self.paths, strict=True)):
            style: Any = {"color": _COLOURS[k % len(_COLOURS)], "zorder": 5, "linewidth": 1.2}
            for points in paths:
                marker = "." if len(points) <= _MAX_MARKED_STEPS else ""
                (line,) = ax.plot(*to_coordinates(points), marker=marker, markersize=5, **style)
                ax.plot(
                    *to_coordinates(points[:1]), "o", markerfacecolor="white", markersize=6, **style
                )
            lines.append(line)
            if not (_has_diverged(result) or result.status == "unbounded"):
                ax.plot(
                    *to_coordinates(_get_trajectory(result)[-1:]),
                    **_END_MARKER_STYLE,
                    **style | {"zorder": 6},
                )
        for axis, name in zip(
            [ax.xaxis, ax.yaxis], [*_get_variable_names(self.results[0]), "objective"], strict=False
        ):
            axis.set_label_text(name, parse_math=False)
        _add_legend(ax, lines, self.results, labels)


def path(
    f: Callable[..., Any] | Model,
    *results: Report,
    labels: Sequence[str] | None = None,
    args: Any = (),
    ax: Axes | None = None,
) -> Axes:
    """Plot each run's steps: on the graph of f for one variable, and over its contours for two.

    Parameters
    ----------
    f : callable or Model
        The objective, `f(x, *args)`. A `Model` with at most two parameters, the intercept
        included, has its own objective and counts as the first run: `path(batch, sgd)`.
    *results : Model or Result
        The runs, all on the same one or two variables.
    labels : sequence of str, optional
        One legend entry for each run. The default is its method and learning rate.
    args : tuple, default=()
        Extra arguments of `f`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import fastgd
    >>> def f(x):
    ...     return (x - 3) ** 2
    >>> fastgd.plot.path(f, fastgd.minimize(f, 0.0)).get_ylabel()
    'objective'
    """
    trajectory_plot = _TrajectoryPlot.from_results("path", f, results, labels, args)
    ax, one_variable = ax or plt.subplots()[1], trajectory_plot.axis_limits.shape[1] == 1
    if one_variable:
        points = np.linspace(
            trajectory_plot.axis_limits[0], trajectory_plot.axis_limits[1], _LINE_GRID_SIZE
        )
        ax.plot(
            points[:, 0],
            trajectory_plot.evaluate_objective(points),
            color="C0",
            linewidth=2.5,
            alpha=0.6,
        )
    else:
        x_grid, y_grid, objective_values = trajectory_plot.evaluate_grid(_CONTOUR_GRID_SIZE)
        # Quantile levels resolve the region near the optimum as well as the steep regions.
        quantiles = np.linspace(0, 1, 17) ** 1.7
        is_maximizing = getattr(trajectory_plot.results[0], "_sign", 1) < 0
        levels = np.unique(
            np.quantile(
                np.ma.compressed(objective_values), 1 - quantiles if is_maximizing else quantiles
            )
        )
        if levels.size > 1:
            shading: Any = {
                "cmap": "Blues" if is_maximizing else "Blues_r",
                "norm": BoundaryNorm(levels, 256),
            }
            ax.contourf(x_grid, y_grid, objective_values, levels, alpha=0.55, **shading)
        ax.set(ylim=trajectory_plot.axis_limits[:, 1])
    trajectory_plot.draw_trajectories(ax, labels, with_objective=one_variable)
    ax.set(xlim=trajectory_plot.axis_limits[:, 0])
    return ax


def surface(
    f: Callable[..., Any] | Model,
    *results: Report,
    labels: Sequence[str] | None = None,
    args: Any = (),
    ax: Any = None,
) -> Axes:
    """Plot each run's steps on the 3-D surface of an objective of two variables.

    Parameters
    ----------
    f : callable or Model
        The objective, `f(x, *args)`, or a `Model` with two parameters, as in `path`.
    *results : Model or Result
        The runs, all on the same two variables.
    labels : sequence of str, optional
        One legend entry for each run. The default is its method and learning rate.
    args : tuple, default=()
        Extra arguments of `f`.
    ax : mpl_toolkits.mplot3d.Axes3D, optional
        Axes made with `projection="3d"`. The default is a new figure's.

    Returns
    -------
    mpl_toolkits.mplot3d.Axes3D
        The axes drawn on.

    Examples
    --------
    >>> import fastgd
    >>> def f(v):
    ...     return (v[0] - 1) ** 2 + 4 * v[1] ** 2
    >>> fastgd.plot.surface(f, fastgd.minimize(f, [3.0, 2.0])).get_zlabel()
    'objective'
    """
    trajectory_plot = _TrajectoryPlot.from_results("surface", f, results, labels, args)
    if trajectory_plot.axis_limits.shape[1] != 2:
        raise ValueError("surface needs two variables; for one, use path")
    if ax is not None and ax.name != "3d":
        raise ValueError("ax must have been made with projection='3d'")
    ax = ax or plt.figure().add_subplot(projection="3d")
    ax.computed_zorder = False  # Otherwise the surface would hide the paths.
    x_grid, y_grid, objective_values = trajectory_plot.evaluate_grid(_SURFACE_GRID_SIZE)
    shading = {"cmap": "Blues_r", "alpha": 0.6, "edgecolor": "C0", "linewidth": 0.15}
    ax.plot_surface(
        x_grid, y_grid, np.ma.filled(objective_values, np.nan), rcount=30, ccount=30, **shading
    )
    trajectory_plot.draw_trajectories(ax, labels, with_objective=True)
    ax.set(zlabel="objective")
    ax.locator_params(nbins=4)
    return ax


def penalties(path: PenaltyPath, *, ax: Any = None) -> Any:
    """Plot the weights against the penalty strength, and any held-out loss below them.

    Each weight is multiplied by its feature's standard deviation.

    Parameters
    ----------
    path : PenaltyPath
        The result of `fit_path`.
    ax : matplotlib.axes.Axes or a sequence of two, optional
        The axes for the weights, and for the held-out loss. The default is a new figure's.

    Returns
    -------
    matplotlib.axes.Axes or ndarray of Axes
        `ax` if it was passed. Otherwise two axes after cross-validation, and one without it.

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> X = np.random.default_rng(0).standard_normal((50, 3))
    >>> weights, losses = fastgd.plot.penalties(fastgd.fit_path(X, X[:, 0], cv=3))
    >>> losses.get_ylabel()
    'held-out loss'
    """
    if not isinstance(path, PenaltyPath):
        raise TypeError(f"penalties takes what fit_path returns, not {path!r:.60}")
    subplot_count = 1 if path.cv_loss is None else 2
    axes = plt.subplots(subplot_count, sharex=True, layout="constrained")[1] if ax is None else ax
    coef_axes, *loss_axes = np.ravel(axes)
    order, model = np.argsort(path.strengths), path[0]
    strengths = path.strengths[order]
    coef = path.coef.reshape(len(path), -1, model.coef.shape[-1])[order]
    effects = (coef * model._training_statistics[0].std).reshape(len(path), -1)
    largest_indices = np.argsort(-np.abs(effects).sum(axis=0), kind="stable")[:_MAX_PLOTTED_WEIGHTS]
    lines = coef_axes.plot(strengths, effects[:, largest_indices], linewidth=1.2)
    for line in lines[len(_COLOURS) :]:
        line.set(color="0.75", linewidth=0.6, zorder=1)
    names = model.feature_names or [f"x[{j}]" for j in range(coef.shape[2])]
    labels = [names[j % len(names)] for j in largest_indices[: len(_COLOURS)]]
    _add_legend(
        coef_axes,
        lines[: len(labels)],
        [],
        labels,
        fontsize="x-small",
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    coef_axes.set(xscale="log", ylabel="weight x std", xlabel="" if loss_axes else "strength")
    if loss_axes and path.cv_loss is not None and path.cv_error is not None:
        loss, error = path.cv_loss[order], path.cv_error[order]
        loss_axes[0].fill_between(strengths, loss - error, loss + error, alpha=0.25, linewidth=0)
        loss_axes[0].plot(strengths, loss)
        loss_axes[0].set(xscale="log", xlabel="strength", ylabel="held-out loss")
        for name, k, style in (
            ("best", path.best_index, "--"),
            ("simplest", path.simplest_index, ":"),
        ):
            for subplot in coef_axes, loss_axes[0]:
                subplot.axvline(
                    path.strengths[k], color="k", linestyle=style, linewidth=1, label=name
                )
        loss_axes[0].legend()
    return axes
