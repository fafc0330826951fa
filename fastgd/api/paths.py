"""`fit_path`: the regularisation path, and the choice of a strength by cross-validation."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from fastgd import checks
from fastgd.api.docstrings import fill_docstring
from fastgd.api.model import Model
from fastgd.api.penalty_path import PenaltyPath
from fastgd.api.problem import LinearProblem, squeeze_single_output
from fastgd.data.arrays import as_finite
from fastgd.data.folds import Folds
from fastgd.data.frames import is_table
from fastgd.data.matrix import MAX_WEIGHTS
from fastgd.data.targets import RawExamples, as_sample_weights
from fastgd.glm.solvers.continuation import PenaltyGrid
from fastgd.glm.solvers.cross_validation import CrossValidatedPaths
from fastgd.glm.solvers.path import compute_strength_range, solve_by_search
from fastgd.glm.task import GLMTask, Penalties, PerFeature
from fastgd.kernels.model.losses import Loss
from fastgd.notices import warn_unconverged
from fastgd.optimize.interruption import ensure_interrupt_result, handle_interrupt, limit_setup
from fastgd.optimize.progress import ProgressOption
from fastgd.optimize.run_loop import run_solver_with_budget
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array

# Each extension divides the smallest strength by this factor.
_MAX_EXTENSIONS, _EXTENSION_FACTOR = 6, 10.0
_CV_FACTOR = "adjusted_std"
# Relative to the held-out loss or its total decrease. A smaller last decrease is a plateau.
_PLATEAU_TOL = 1e-5


def _describe_folds(paths: CrossValidatedPaths) -> str:
    """Return how many folds and strengths an incomplete cross-validation covers."""
    if not (holdout_loss := paths.summarize_holdout_loss()):
        return f"Cross-validation was cut short: none of the {len(paths.folds):,} folds was scored."
    return (
        f"Cross-validation was cut short: it covers {holdout_loss.fold_count:,} of "
        f"{len(paths.folds):,} folds, at {np.count_nonzero(~np.isnan(holdout_loss.mean))} "
        "strengths."
    )


def _collect_path(
    problem: LinearProblem, paths: CrossValidatedPaths, requested_strengths: Array | None
) -> PenaltyPath:
    """Return the solved points, in the order of `requested_strengths` once all are solved."""
    holdout_loss, penalty_grid = paths.summarize_holdout_loss(), paths.penalty_grid
    strength_count = len(paths.solutions)
    order = np.arange(strength_count)
    if requested_strengths is not None and requested_strengths.size == strength_count:
        order = np.argsort(np.argsort(-requested_strengths, kind="stable"))
    solutions = [paths.solutions[k] for k in order]
    task = replace(paths.task, penalties=penalty_grid.get_penalties(paths.strengths[0]))
    coef, intercept = (np.concatenate([s.weights[k] for s in solutions]) for k in (0, 1))
    template = problem.build_direct_model(task, (coef, intercept), solutions[0].termination, 0.0)
    output_count = task.output_count
    first_coef, first_intercept = squeeze_single_output(
        coef[:output_count].copy(), intercept[:output_count]
    )
    template = replace(template, coef=first_coef, intercept=first_intercept)
    terminations = [solution.termination for solution in solutions]
    if paths.folds and not paths.is_complete:
        note = _describe_folds(paths)
        terminations = [
            termination._replace(message=f"{termination.message} {note}")
            for termination in terminations
        ]
    shape = (strength_count,) if output_count == 1 else (strength_count, output_count)
    return PenaltyPath(
        paths.strengths[order],
        coef.reshape(*shape, -1),
        intercept.reshape(shape),
        np.array([solution.value for solution in solutions]),
        holdout_loss.mean[order] if holdout_loss else None,
        holdout_loss.standard_error[order] if holdout_loss else None,
        terminations,
        penalty_grid,
        template,
    )


def _extend_strengths(paths: CrossValidatedPaths) -> Array | None:
    """Return smaller strengths if the held-out loss is still decreasing at the last, else None."""
    holdout_loss, strengths = paths.summarize_holdout_loss(), paths.strengths
    if not holdout_loss or strengths.size < 2 or holdout_loss.mean.argmin() < strengths.size - 1:
        return None
    losses, ratio = holdout_loss.mean, strengths[-1] / strengths[-2]
    if losses[-2] - losses[-1] <= _PLATEAU_TOL * min(
        losses[0] - losses[-1], abs(losses[-1])
    ) * -np.log(ratio):
        return None
    return strengths[-1] * ratio ** np.arange(1, 2 + np.log(_EXTENSION_FACTOR) / -np.log(ratio))


def _create_paths(
    problem: LinearProblem,
    base_penalties: Penalties,
    get_penalty_factor: Callable[[GLMTask], PerFeature],
    ratio: float,
    strengths: int | Array,
    folds: Folds | None,
    stopping: StoppingCriteria,
) -> CrossValidatedPaths:
    """`base_penalties` is added at every strength."""

    def make_penalty_grid(task: GLMTask) -> PenaltyGrid:
        factor = get_penalty_factor(task)
        factors = np.broadcast_to(factor, task.data.column_count)
        return PenaltyGrid(
            base_penalties.scale_by(factor), ratio * factors, (1 - ratio) * factors**2
        )

    task = problem.task
    strength_count = strengths if isinstance(strengths, int) else strengths.size
    if strength_count * task.output_count * task.data.column_count > MAX_WEIGHTS:
        raise ValueError(
            f"{strength_count:,} strengths exceed the limit of {MAX_WEIGHTS:,} weights in all"
        )
    fit_stopping = replace(stopping, rule="optimum", tol=stopping.tol or "auto", max_epochs=None)
    paths = CrossValidatedPaths(task, make_penalty_grid, folds, fit_stopping)
    descending_strengths = (
        np.geomspace(
            *compute_strength_range(task, paths.penalty_grid, fit_stopping), strength_count
        )
        if isinstance(strengths, int)
        else -np.sort(-strengths)
    )
    strongest = paths.penalty_grid.get_penalties(descending_strengths[0])
    if not np.isfinite(strongest.l1 + strongest.l2).all():
        raise ValueError("the strongest penalty overflows; rescale X or y, or set penalty_factor")
    paths.add_strengths(descending_strengths)
    return paths


def _run_paths(paths: CrossValidatedPaths, progress: ProgressOption, *, may_extend: bool) -> None:
    """Unless it raises, `paths` has at least one solution afterwards."""
    stopping = paths.stopping
    for remaining in range(_MAX_EXTENSIONS * may_extend, -1, -1):
        run_solver_with_budget(
            paths, replace(stopping, max_epochs=paths.last_epoch), [], progress, "fits"
        )
        if (
            not (remaining and paths.is_complete)
            or (extra_strengths := _extend_strengths(paths)) is None
        ):
            break
        paths.add_strengths(extra_strengths)
    if not paths.solutions:  # The deadline has passed, so this returns the starting point.
        task = replace(paths.task, penalties=paths.penalty_grid.get_penalties(paths.strengths[0]))
        with limit_setup(stopping, is_resident=task.data.is_in_memory):
            paths.solutions.append(solve_by_search(task, stopping, None))


def _collect_interrupted(
    problem: LinearProblem, paths: CrossValidatedPaths, requested_strengths: Array | None
) -> PenaltyPath | None:
    if paths.solutions and paths.solutions[-1].termination.status == "timeout":
        paths.solutions.pop()  # Another thread was cancelled in the middle of it.
    return _collect_path(problem, paths, requested_strengths) if paths.solutions else None


def _describe_progress(paths: CrossValidatedPaths) -> str:
    done = sum(solution.termination.status != "timeout" for solution in paths.solutions)
    message = f"after {done} of {paths.strengths.size} strengths"
    if not paths.folds:
        return f"{message}."
    if done < paths.strengths.size:
        return f"{message}. {_describe_folds(paths)}"
    return f"in the folds. {_describe_folds(paths)}"


def _select_incomplete(path: PenaltyPath, termination: Termination) -> Model:
    if path.cv_loss is None:
        model, choice = path[-1], "the last that was fitted"
    else:
        model, choice = path.best, "the best so far"
    message = f"{termination.message} The strength is {choice}."
    return replace(model, status=termination.status, message=message)


def cross_validate(
    problem: LinearProblem,
    base_penalties: Penalties,
    penalty_factor: object,
    l1_ratio: float,
    seed: int,
    stopping: StoppingCriteria,
    progress: ProgressOption,
) -> Model:
    """The model that `fit` selects for "cv". `base_penalties` is added at every strength."""
    factor = problem.resolve_penalty_factor(
        _CV_FACTOR if penalty_factor is None else penalty_factor
    )
    folds = Folds.from_count(problem.data, 5, seed, problem.loss.classifies)
    with limit_setup(stopping, is_resident=problem.data.is_in_memory):
        paths = _create_paths(problem, base_penalties, factor, l1_ratio, 100, folds, stopping)

    def select_interrupted(_: BaseException) -> Model | None:
        path = _collect_interrupted(problem, paths, None)
        termination = Termination("stopped", f"Interrupted {_describe_progress(paths)}")
        return _select_incomplete(path, termination) if path else None

    with handle_interrupt(select_interrupted):
        _run_paths(paths, progress, may_extend=True)
        path = _collect_path(problem, paths, None)
    if not paths.is_complete:
        termination = Termination("timeout", f"Reached max_time {_describe_progress(paths)}")
        return _select_incomplete(path, termination)
    if (model := path.best).converged:
        return model
    strength = path.strengths[path.best_index]
    return replace(model, message=f"At strength {strength:.4g}: {model.message}")


def _trace_path(
    problem: LinearProblem,
    paths: CrossValidatedPaths,
    requested_strengths: Array | None,
    progress: ProgressOption,
) -> PenaltyPath:
    with handle_interrupt(lambda _: _collect_interrupted(problem, paths, requested_strengths)):
        _run_paths(paths, progress, may_extend=requested_strengths is None)
        path = _collect_path(problem, paths, requested_strengths)
    if not paths.is_complete:
        warn_unconverged(f"Reached max_time {_describe_progress(paths)}")
    elif not path.converged.all():
        index = int(np.argmin(path.converged))
        warn_unconverged(f"At strength {path.strengths[index]:.4g}: {path[index].message}")
    return path


def _as_strengths(strengths: Any) -> int | Array:
    if isinstance(strengths, numbers.Integral):
        return checks.check_integer("strengths", strengths, 1)
    values = np.atleast_1d(as_finite("strengths", strengths))
    if values.ndim != 1 or not values.size or not (values > 0).all():
        raise ValueError(
            f"strengths must be a count, or a list of positive numbers, not {strengths!r:.60}"
        )
    return values


def _split_rows(splitter: Any, X: Any, y: Any) -> Iterator[tuple[Array, Array]]:
    if not hasattr(X, "shape") and is_table(X):  # The length of a dict is its column count.
        X = np.empty((len(y), 0))
    try:
        yield from splitter.split(X, y)
    except ValueError as error:
        if "'groups'" not in str(error):
            raise
        raise ValueError(
            f"cv={splitter!r} needs groups; pass its folds instead, as in "
            f"cv=list({splitter!r}.split(y, y, groups)), where groups has a label for each row"
        ) from None


def _as_folds(cv: Any, problem: LinearProblem, examples: RawExamples, seed: int) -> Folds:
    if isinstance(cv, numbers.Number):
        return Folds.from_count(problem.data, cv, seed, problem.loss.classifies)
    if not problem.data.is_in_memory:
        raise TypeError("for rows that are not in memory, cv must be a number of folds")
    _, y, weight, _ = examples.resolve_columns()
    has_weight = np.ones(len(y), bool) if weight is None else as_sample_weights(weight, len(y)) > 0
    is_splitter = hasattr(cv, "split") and not isinstance(cv, str)
    return Folds.from_pairs(_split_rows(cv, examples.X, y) if is_splitter else cv, has_weight)


@ensure_interrupt_result
@fill_docstring
def fit_path(
    X: Any,
    y: Any = None,
    *,
    l1_ratio: float = 1.0,
    strengths: Any = 100,
    penalty_factor: Any = "auto",
    cv: Any = None,
    loss: str | Loss | Callable[[Any, Any], Any] = "squared",
    bounds: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    seed: int = 0,
    threads: int | None = None,
    tol: float | Literal["auto"] = "auto",
    max_time: float | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> PenaltyPath:
    """Fit a linear model at many penalty strengths: the lasso, the elastic net or ridge.

    At strength s, with f as the `penalty_factor`, l1 = s * l1_ratio * f and
    l2 = s * (1 - l1_ratio) * f^2.

    Parameters
    ----------
    {training_data}
    l1_ratio : float, default=1.0
        The L1 fraction of the penalty: 1 is the lasso, and 0 is ridge.
    strengths : int or array-like, default=100
        The strengths; or their count, descending from the one that zeroes every weight. With a
        count, more are added while the last has the lowest held-out loss.
    penalty_factor : float, array-like, dict, "std", "adjusted_std" or "auto", default="auto"
        One number, one per feature, or a dict by column name; 0 leaves a column unpenalised. "std"
        is each feature's standard deviation. "adjusted_std" raises that for columns that are
        nearly all zero. "auto" is "adjusted_std" with `cv`, and otherwise "std".
    cv : int, splitter or iterable, optional
        A fold count, an object with `split`, or pairs of training and held-out row indices.
    {linear_loss}
    {weight_bounds}
    {row_options}
    {fit_intercept}
    {seed}
    {threads}
    tol : float or "auto", default="auto"
        The relative tolerance of each fit.
    {max_time}
    {progress}

    Returns
    -------
    PenaltyPath
        The model at each strength, with its held-out loss if `cv` is set.

    Raises
    ------
    {interrupt}
    {setup_timeout}

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> X = np.random.default_rng(0).standard_normal((50, 3))
    >>> path = fastgd.fit_path(X, 2 * X[:, 0], strengths=[10.0, 0.1])
    >>> np.count_nonzero(path.coef, axis=1).tolist()
    [0, 1]
    """
    stopping = StoppingCriteria.from_options("optimum", tol, None, max_time)
    seed = checks.check_integer("seed", seed, 0)
    ratio = checks.check_real("l1_ratio", l1_ratio, 0.0, 1.0, brackets="[]")
    strengths = _as_strengths(strengths)
    checks.check_callback_and_progress(None, progress)
    examples = RawExamples(X, y, sample_weight, offset)
    if checks.is_auto(penalty_factor):
        penalty_factor = "std" if cv is None else _CV_FACTOR
    with np.errstate(all="ignore"):
        problem = LinearProblem.from_examples(
            examples,
            stopping,
            loss=loss,
            class_weight=class_weight,
            sequential_access=False,
            fit_intercept=fit_intercept,
            threads=threads,
        )
        base_penalties = Penalties.from_options(
            0.0, 0.0, bounds, problem.data.column_count, problem.schema
        )
        factor = problem.resolve_penalty_factor(penalty_factor)
        folds = None if cv is None else _as_folds(cv, problem, examples, seed)
        with limit_setup(stopping, is_resident=problem.data.is_in_memory):
            paths = _create_paths(
                problem, base_penalties, factor, ratio, strengths, folds, stopping
            )
        requested_strengths = None if isinstance(strengths, int) else strengths
        return _trace_path(problem, paths, requested_strengths, progress)
