"""`fit`: validate the options, load the data, and fit one target or several."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from fastgd import checks
from fastgd.api.callbacks import State
from fastgd.api.docstrings import fill_docstring
from fastgd.api.linear_options import FitOptions
from fastgd.api.model import Model
from fastgd.api.model_errors import ErrorOptions
from fastgd.api.multi_target import fit_multi_target
from fastgd.api.problem import LinearProblem
from fastgd.data.arrays import MultipleColumnsError
from fastgd.data.targets import RawExamples
from fastgd.glm.inference.observations import WeightKind
from fastgd.kernels.model.losses import Loss
from fastgd.optimize.interruption import ensure_interrupt_result
from fastgd.optimize.methods import Batch, DescentMethod, as_method
from fastgd.optimize.stopping import StoppingCriteria, StopRule, ToleranceOption


@checks.with_sklearn_name_check
@ensure_interrupt_result
@fill_docstring
def fit(
    X: Any,
    y: Any = None,
    *,
    loss: str | Loss | Callable[[Any, Any], Any] = "squared",
    l2: Any = 0.0,
    l1: Any = 0.0,
    penalty_factor: Any = None,
    bounds: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    errors: Literal["model", "robust"] | None = None,
    clusters: Any = None,
    weight_kind: WeightKind = "auto",
    fit_intercept: bool = True,
    method: str | DescentMethod = "auto",
    standardize: bool = True,
    init: Any = None,
    seed: int = 0,
    threads: int | None = None,
    stop: StopRule = "optimum",
    tol: ToleranceOption = "auto",
    max_epochs: int | None = None,
    max_time: float | None = None,
    validation: Any = None,
    callback: Callable[[State], bool | None] | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Model:
    """Fit a linear model.

    With scores z = X w + b + offset and row weights s, this minimises

        sum(s * loss(z, y)) / sum(s) + l2/2 * |w|^2 + l1 * |w|_1

    A `y` with several columns gets one model per column.

    Parameters
    ----------
    {training_data}
    {linear_loss}
    {penalties}
    {weight_bounds}
    {row_options}
    errors : {"model", "robust"}, optional
        The standard errors to compute, for `summary()`. "robust" is the sandwich estimator.
    clusters : array-like, table, str or list of str, optional
        Labels for cluster-robust errors, in one or two dimensions. A string names a column of X,
        which is then not a feature.
    {weight_kind}
    {fit_intercept}
    method : str, Batch, MiniBatch or SGD, default="auto"
        "auto", which chooses among "newton", "lbfgs" and "dual"; or "batch", "minibatch" or "sgd".
    {initialization}
    {seed}
    {threads}
    {stop}
    {tol}
    {max_epochs}
    {max_time}
    {linear_monitoring}
    {progress}

    Returns
    -------
    Model
        The weights in the units of X, and how the run ended.

    Raises
    ------
    {run_errors}
    {setup_timeout}
    ValueError
        If `errors` does not apply to the fitted model, which is the exception's `result`.

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.status, model.coef.round(3), round(model.intercept, 3)
    ('converged', array([2.]), 1.0)
    """
    stopping = StoppingCriteria.from_options(stop, tol, max_epochs, max_time)
    resolved_method = as_method(method, ["newton", "lbfgs", "dual"])
    standardize = checks.check_bool("standardize", standardize)
    seed = checks.check_integer("seed", seed, 0)
    checks.check_callback_and_progress(callback, progress)
    error_options = ErrorOptions.from_options(errors, clusters, weight_kind)
    if callback:  # Run the callback under the caller's NumPy error state.
        callback = np.errstate(**np.geterr())(callback)
    fit_options = FitOptions(
        l2,
        l1,
        penalty_factor,
        bounds,
        error_options,
        resolved_method,
        standardize,
        init,
        seed,
        stopping,
        validation,
        callback,
        progress,
    )
    make_problem = partial(
        LinearProblem.from_examples,
        stopping=stopping,
        loss=loss,
        class_weight=class_weight,
        fit_intercept=fit_intercept,
        threads=threads,
        clusters=clusters,
        class_order=init.classes if isinstance(init, Model) else None,
        reference_schema=init._schema if isinstance(init, Model) else None,
        sequential_access=(
            isinstance(resolved_method, str | Batch) and isinstance(l1, float | int) and not l1
        ),
    )
    examples, shape = RawExamples(X, y, sample_weight, offset), [*getattr(y, "shape", ())]
    target_count = shape[1] if len(shape) == 2 and isinstance(shape[1], int) else 0
    # Trial steps may overflow, which the solvers handle.
    with np.errstate(all="ignore"):
        if target_count < 2:
            try:
                problem = make_problem(examples)
            except MultipleColumnsError as error:
                if error.name != "y" or (target_count := error.column_count) < 2:
                    raise
            else:
                return fit_options.solve(problem)
        for name, value in ("errors", error_options), ("init", init), ("validation", validation):
            if value is not None:
                raise ValueError(f"{name} is for one target, but y has {target_count} columns")
        return fit_multi_target(examples, target_count, make_problem, fit_options)
