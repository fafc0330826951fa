"""`curve_fit`, and `curve_fit_many`."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np

from fastgd import checks
from fastgd.api.callbacks import Step
from fastgd.api.curve_errors import CurveErrors
from fastgd.api.curve_parameters import (
    build_batch_model,
    build_model,
    get_parameter_names,
    resolve_named_bounds,
)
from fastgd.api.docstrings import fill_docstring
from fastgd.api.function_job import NonlinearJob
from fastgd.api.function_run import NonlinearRun
from fastgd.api.result import CurveFits, Result
from fastgd.compiler.differences import perturb_point
from fastgd.kernels.model.losses import Huber
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.curve_data import (
    CurveBatch,
    Measurements,
    as_batch_arrays,
    as_measurements,
    as_observed_measurements,
    as_xdata,
    build_curve_batch,
)
from fastgd.nonlinear.curve_model import CurveModel
from fastgd.nonlinear.missing_points import (
    check_complete_table,
    check_no_missing,
    drop_missing_xdata,
)
from fastgd.optimize.interruption import ensure_interrupt_result
from fastgd.optimize.methods import DescentMethod, as_method
from fastgd.optimize.stopping import StoppingCriteria, StopRule, ToleranceOption
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array

type NanPolicy = Literal["raise", "omit"] | None


def _check_nan_policy(nan_policy: object) -> None:
    if nan_policy is not None:
        checks.check_choice("nan_policy", nan_policy, ["raise", "omit"], alternatives="None")


def _count_free_parameters(job: NonlinearJob) -> int:
    return int(np.count_nonzero(job.bounds[0] < job.bounds[1]))


def _make_probe_point(job: NonlinearJob) -> Array:
    """Return parameters near the first start, without zeros that would hide what f reads."""
    return perturb_point(job.start_points[0], job.bounds)


def _build_curve(
    job: NonlinearJob,
    model: CurveModel,
    xdata: Any,
    measurements: Measurements,
    first_run: int = 0,
    **curve_options: Array,
) -> UserCurve:
    """Return the curve, traced at the start of `first_run`."""
    free_count = _count_free_parameters(job)
    if measurements.y.size < free_count:
        raise ValueError(
            f"ydata has {measurements.y.size} points, too few for the {free_count} parameters of p0"
        )
    start = job.start_points[first_run]
    # With several starts, the threads take separate runs.
    thread_count = job.thread_count if len(job.start_points) == 1 else None
    return UserCurve(
        model,
        as_xdata(model, xdata, start),
        measurements,
        start,
        job.bounds,
        thread_count,
        max_time=job.stopping.max_time,
        **curve_options,
    )


def _create_errors(
    job: NonlinearJob, curve: UserCurve, is_variance_known: bool
) -> closing[CurveErrors]:
    return closing(
        CurveErrors(
            curve,
            get_parameter_names(curve.model, curve.variable_count),
            len(job.start_points),
            is_variance_known,
        )
    )


def _explain_rejection(
    is_valid: Array, observation_counts: Array, free_count: int, nan_policy: NanPolicy, row: int
) -> Termination | None:
    """Return the termination of a row that was not fitted, or None for any other row."""
    if is_valid[row]:
        return None
    if (count := observation_counts[row]) < max(free_count, 1):
        cause = f"it has {count} points that are not missing, too few for {free_count} parameters."
    else:
        cause = "its ydata or p0 is not all finite, or its sigma not all finite and positive."
        cause += "" if nan_policy else ' To skip NaN points, pass nan_policy="omit".'
    return Termination("diverged", f"Not fitted: {cause}")


def _reject_rows(batch: CurveBatch, is_rejected: Array) -> None:
    """Mark rows as invalid, and give them NaN residuals so that their runs end at the start."""
    batch.is_valid[is_rejected] = False
    batch.targets[is_rejected] = 1.0
    batch.targets[is_rejected, 0] = np.nan


def _describe_failures(fits: CurveFits) -> str:
    failed = np.flatnonzero(~fits.converged)
    return (
        f"{failed.size:,} of {len(fits):,} curves did not converge; see `status`. The first is "
        f"row {failed[0]}: {fits[failed[0]].message}"
    )


@ensure_interrupt_result
@fill_docstring
def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    *,
    loss: str | Huber = "squared",
    sigma: Any = None,
    absolute_sigma: bool = False,
    nan_policy: NanPolicy = None,
    bounds: Any = None,
    starts: Any = None,
    method: str | DescentMethod = "auto",
    max_steps: int | None = None,
    stop: StopRule = "optimum",
    tol: ToleranceOption = "auto",
    max_time: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    callback: Callable[[Step], bool | None] | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Result:
    """Fit a curve by minimising mean(((f(xdata, *params) - ydata) / sigma)^2) / 2.

    Parameters
    ----------
    {curve}
    ydata : array-like
        The measurements.
    p0 : array-like or dict, optional
        The initial parameters, or one row per start. Required unless `starts` holds the points.
        A dict maps the parameter names of `f` to numbers and arrays; `x` is then such a dict. It
        and `covariance` follow the order of the signature of `f`.
    {curve_loss}
    sigma : float or array-like, optional
        The standard deviation of `ydata`, as one number or one per point; or its covariance matrix.
    {absolute_sigma}
    nan_policy : {"raise", "omit"}, optional
        Under "omit", a point that is NaN or masked in `xdata`, `ydata` or `sigma` is no
        observation. Otherwise it is an error.
    {variable_bounds}
    {starts}
    method : str, Batch, MiniBatch or SGD, default="auto"
        "auto" (which is "gauss-newton"), "batch", "minibatch" or "sgd".
    {run_options}

    Returns
    -------
    Result
        The best run, with the parameters as `x`, and their `covariance`.

    Raises
    ------
    {run_errors}

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> t = np.linspace(0, 4, 20)
    >>> fastgd.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, 2 * np.exp(-t), [1, 2]).x.round(3)
    array([2., 1.])
    """
    stopping = StoppingCriteria.from_options(stop, tol, max_steps, max_time, "max_steps")
    resolved_method = as_method(method, ["gauss-newton"])
    _check_nan_policy(nan_policy)
    model = build_model(f, p0, starts)
    job = NonlinearJob(
        f,
        "p0",
        p0,
        resolve_named_bounds(bounds, model, p0),
        starts,
        resolved_method,
        stopping,
        seed,
        threads,
        callback,
        progress,
        model.structure,
    )
    if nan_policy == "omit":
        xdata, measurements = as_observed_measurements(
            model, xdata, ydata, sigma, loss, _make_probe_point(job)
        )
    else:
        measurements = as_measurements(xdata, ydata, sigma, loss)
    if nan_policy == "raise":
        check_complete_table(model, xdata, _make_probe_point(job), measurements.y.size)
    is_variance_known = checks.check_bool("absolute_sigma", absolute_sigma)
    with (
        closing(_build_curve(job, model, xdata, measurements)) as curve,
        _create_errors(job, curve, is_variance_known) as errors,
    ):
        try:
            return NonlinearRun(job, curve, errors.attach_inference).solve_and_report()
        except ValueError:
            # By default a table may hold NaN, as long as f handles it.
            values = model.try_prediction(curve.xdata, job.start_points[0])
            if values is not None and np.isnan(values).any():
                check_complete_table(model, curve.xdata, _make_probe_point(job), values.size)
            raise


@ensure_interrupt_result
@fill_docstring
def curve_fit_many(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any,
    *,
    loss: str | Huber = "squared",
    sigma: Any = None,
    absolute_sigma: bool = False,
    nan_policy: NanPolicy = None,
    bounds: Any = None,
    max_steps: int | None = None,
    tol: ToleranceOption = "auto",
    max_time: float | None = None,
    threads: int | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> CurveFits:
    """Fit one curve to each row of `ydata`, with the same `xdata` for all.

    A row that cannot be fitted, or at whose start `f` returns NaN, ends as "diverged" and does not
    affect the others. The `message` of its result gives the cause.

    Parameters
    ----------
    {curve}
    ydata : array-like of shape (n_curves, n_points)
        The measurements.
    p0 : array-like of shape (n_parameters,) or (n_curves, n_parameters), or dict
        The initial parameters. A row that holds NaN is not fitted. A dict maps the parameter names
        of `f` to numbers and arrays, each shared or with a first axis of length n_curves.
    {curve_loss}
    sigma : float or array-like, optional
        The standard deviation of `ydata`: one number, one per point, a column with one per curve,
        or an array with the shape of `ydata`.
    {absolute_sigma}
    nan_policy : {"raise", "omit"}, optional
        Under "omit", a point that is NaN or masked in `xdata`, `ydata` or `sigma` is no
        observation, and a row with fewer observations than free parameters is not fitted. Under
        "raise" such a point is an error. By default, a row that holds NaN is not fitted.
    {variable_bounds}
    {max_steps}
    {tol}
    {max_time}
    {threads}
    {progress}

    Returns
    -------
    CurveFits
        The parameters, covariance and status of each curve.

    Raises
    ------
    {interrupt}

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> t = np.linspace(0, 4, 20)
    >>> ydata = [2 * np.exp(-t), 3 * np.exp(-t)]
    >>> fits = fastgd.curve_fit_many(lambda t, a, b: a * np.exp(-b * t), t, ydata, [1, 2])
    >>> fits.x.round(3).tolist()
    [[2.0, 1.0], [3.0, 1.0]]
    """
    stopping = StoppingCriteria.from_options("optimum", tol, max_steps, max_time, "max_steps")
    _check_nan_policy(nan_policy)
    omits_missing = nan_policy == "omit"
    if nan_policy == "raise":
        check_no_missing("ydata", ydata)
        check_no_missing("sigma", 1.0 if sigma is None else sigma)
    y, sigma = as_batch_arrays(ydata, sigma, omits_missing=omits_missing)
    is_variance_known = checks.check_bool("absolute_sigma", absolute_sigma)
    model, points = build_batch_model(f, xdata, p0, *y.shape)
    points = np.broadcast_to(points, (len(y), points.shape[-1]))
    has_start = np.isfinite(points).all(axis=1)
    if has_start.any() and not has_start.all():
        points = np.where(has_start[:, None], points, points[has_start.argmax()])
    bounds = resolve_named_bounds(bounds, model, points)
    job = NonlinearJob(
        f, "p0", points, bounds, None, "auto", stopping, 0, threads, None, progress, model.structure
    )
    if omits_missing:
        xdata, has_x = drop_missing_xdata(model, xdata, _make_probe_point(job), y.shape[1])
        if not has_x.all():
            y, sigma = y[:, has_x], None if sigma is None else sigma[:, has_x]
    elif nan_policy == "raise":
        check_complete_table(model, xdata, _make_probe_point(job), y.shape[1])
    batch = build_curve_batch(y, sigma, loss, omits_missing=omits_missing)
    free_count = _count_free_parameters(job)
    has_enough_points = batch.observation_counts >= max(free_count, 1)
    _reject_rows(batch, ~(batch.is_valid & has_start & has_enough_points))
    get_rejection = partial(
        _explain_rejection, batch.is_valid, batch.observation_counts, free_count, nan_policy
    )
    first_run = int(batch.is_valid.argmax())
    if rejection := get_rejection(first_run):
        raise ValueError(f"every row of ydata is invalid. Row 0: {rejection.message}")
    measurements = batch.measurements.with_arrays(*batch.targets[first_run].copy())
    with (
        closing(
            _build_curve(job, model, xdata, measurements, first_run, run_targets=batch.targets)
        ) as curve,
        _create_errors(job, curve, is_variance_known) as errors,
    ):
        run = NonlinearRun(job, curve, errors.attach_inference, on_batch_end=errors.update_runs)
        fits = run.solve(partial(CurveFits.from_results, get_rejection=get_rejection))
    has_failures = tol is not None and not fits.converged.all()
    run.emit_warnings([_describe_failures(fits)] if has_failures else [])
    return fits
