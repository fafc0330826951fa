"""Validation of curve-fitting data: `xdata`, `ydata`, `sigma` and the loss."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals.stable.v2 as narwhals
lazy from scipy.linalg import solve_triangular

from fastgd import checks
from fastgd.compiler.frontend.tracer import Tracer, as_tracer
from fastgd.data.arrays import check_finite, check_index_alignment
from fastgd.data.frames import is_table
from fastgd.kernels.model.losses import Huber
from fastgd.nonlinear.curve_model import CurveModel
from fastgd.nonlinear.missing_points import (
    as_complete,
    as_floats_with_nan,
    as_unmasked,
    drop_missing_xdata,
    select_points,
)
from fastgd.runtime.memory import Array


def _cast_integers_to_float(xdata: Any) -> Any:
    """Return the same type of container, with integers converted to float64."""
    if isinstance(xdata, Mapping):
        return {key: _cast_integers_to_float(value) for key, value in xdata.items()}
    if isinstance(xdata, np.ndarray | list | tuple | range):
        array = np.asarray(xdata)
        return array.astype(np.float64) if array.dtype.kind in "iu" else xdata
    wrapped = narwhals.from_native(xdata, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(wrapped, narwhals.Series) and wrapped.dtype.is_integer():
        return wrapped.cast(narwhals.Float64).to_native()
    if isinstance(wrapped, narwhals.DataFrame):
        integer_columns = (column for column in wrapped.iter_columns() if column.dtype.is_integer())
        return wrapped.with_columns(
            column.cast(narwhals.Float64) for column in integer_columns
        ).to_native()
    return xdata


def _iterate_xdata_candidates(xdata: Any) -> Iterator[Any]:
    is_array_like = isinstance(xdata, range) or (
        hasattr(xdata, "__array__") and not is_table(xdata)
    )
    if is_array_like and np.asarray(xdata).dtype.kind in "fiub":
        yield as_complete("xdata", xdata)
    yield _cast_integers_to_float(xdata)


def as_xdata(model: CurveModel, xdata: Any, initial_parameters: Array) -> Any:
    """Convert `xdata` to floats, since integers overflow silently, unless `f` then fails."""
    if isinstance(xdata, list | tuple | np.ndarray):
        return as_complete("xdata", xdata)
    for candidate in _iterate_xdata_candidates(xdata):
        try:
            with np.errstate(all="ignore"):
                model.predict_values(candidate, initial_parameters)
        except ArithmeticError:  # Caused by the initial parameters, not by xdata's type.
            return candidate
        except Exception:  # f needs Series methods, or uses xdata as indices.
            continue
        return candidate
    return xdata


def take_xdata_points(xdata: Any, indices: Array) -> Any:
    """Select `indices` from `xdata`. May raise any exception, as `xdata` can be of any type."""
    return xdata.iloc[indices] if hasattr(xdata, "iloc") else xdata[..., indices]


class Measurements(NamedTuple):
    """The observed values of a curve, with their uncertainties and loss."""

    y: Array
    weight: Array | None = None  # 1 / standard deviation, per point.
    whitening: Array | None = None  # Alternatively, the inverse Cholesky factor of the covariance.
    delta: float | None = None  # Huber threshold; None for the squared loss.
    # For one of many curves: 0 at an omitted point, and elsewhere sqrt(points / observations), so
    # that a mean over all points equals the mean over the observations.
    residual_scale: Array | None = None
    output_mask: Array | None = None  # Which of the model's outputs `y` holds, if not all.

    @property
    def arrays(self) -> list[Array]:
        """The arrays that have one entry per point."""
        return [array for array in (self.y, self.weight, self.residual_scale) if array is not None]

    def with_arrays(self, *arrays: Array) -> Measurements:
        """Return a copy in which `arrays` replace `self.arrays`."""
        return self._replace(
            y=arrays[0],
            weight=None if self.weight is None else arrays[1],
            residual_scale=None if self.residual_scale is None else arrays[-1],
        )

    def take_points(self, indices: Array) -> Measurements:
        if self.whitening is not None or self.output_mask is not None:
            raise ValueError("cannot select a subset of points that depend on each other")
        return self.with_arrays(*(array.flat[indices] for array in self.arrays))

    @property
    def output_count(self) -> int:
        """The number of values that the model must return, unless it returns one for all."""
        return (self.y if self.output_mask is None else self.output_mask).size

    def align_predictions(self, predictions: Any) -> Any:
        """Convert `output_count` values, in an array or a tracer, to the shape of `y`."""
        if self.output_mask is not None:
            return predictions.reshape(self.output_count)[np.flatnonzero(self.output_mask)]
        shape = self.y.shape
        return predictions if predictions.shape == shape else predictions.reshape(shape)

    def whiten_errors(self, errors: Any) -> Any:
        if self.whitening is not None:
            return self.whitening @ errors.reshape(-1)
        return errors if self.weight is None else errors * self.weight

    def compute_residuals(self, predictions: Any) -> Any:
        """Return residuals r such that r**2 / 2 is the loss. `predictions` may be a tracer."""
        residuals, delta = self.whiten_errors(predictions - self.y), self.delta
        if delta is not None:
            tail_residuals = np.sign(residuals) * np.sqrt(delta * (2 * abs(residuals) - delta))
            residuals = np.where(abs(residuals) <= delta, residuals, tail_residuals)
        scale: Any = self.residual_scale
        if scale is None:
            return residuals
        if isinstance(residuals, Tracer):  # The comparison must be traced, as each curve differs.
            scale = as_tracer(residuals.tape, scale)
        return np.where(scale > 0, scale * residuals, 0.0)  # The model may be NaN where omitted.


def _get_huber_delta(loss: Any) -> float | None:
    if not isinstance(loss, Huber):
        checks.check_choice("loss", loss, ["squared", "huber"], alternatives="Huber(delta)")
        return None if loss == "squared" else Huber().delta
    return float(loss.delta)


def _compute_whitening_matrix(covariance: Array) -> Array:
    standard_deviations = np.sqrt(np.abs(covariance.diagonal()))
    if (
        np.abs(covariance - covariance.T)
        > 1e-8 * np.outer(standard_deviations, standard_deviations)
    ).any():
        raise ValueError(
            "sigma is a matrix, and so the covariance of ydata, but it is not symmetric"
        )
    try:
        lower = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        raise ValueError(
            "sigma is a matrix, and so the covariance of ydata, but it is not positive definite"
        ) from None
    return np.ascontiguousarray(solve_triangular(lower, np.eye(len(lower)), lower=True))


def _check_alignment(xdata: Any, ydata: Any, sigma: Any) -> None:
    check_index_alignment("ydata", ydata, xdata, "xdata")
    check_index_alignment("sigma", sigma, ydata, "ydata")


def _is_covariance(sigma: Array, y: Array) -> bool:
    return sigma.shape == (y.size, y.size) != y.shape


def _make_sigma_error(point_count: int) -> ValueError:
    return ValueError(
        f"sigma must be positive: one number, or one for each of the {point_count} points; or else "
        "their covariance matrix"
    )


def as_measurements(xdata: Any, ydata: Any, sigma: Any, loss: Any) -> Measurements:
    _check_alignment(xdata, ydata, sigma)
    # A view, so that tracing never identifies it with xdata.
    y = np.atleast_1d(as_complete("ydata", ydata)).view()
    if sigma is None:
        return Measurements(y, delta=_get_huber_delta(loss))
    sigma = as_complete("sigma", sigma)
    if _is_covariance(sigma, y):
        return Measurements(y, None, _compute_whitening_matrix(sigma), _get_huber_delta(loss))
    if sigma.shape not in ((), y.shape) or not (sigma > 1e-300).all():
        raise _make_sigma_error(y.size)
    return Measurements(y, np.broadcast_to(1 / sigma, y.shape), None, _get_huber_delta(loss))


def _select_observations(y: Array, sigma: Any, has_x: Array) -> tuple[Array, Array | None, Array]:
    """Return y and sigma at the points that miss none of x, y and sigma, and a mask of those."""
    is_observed = has_x & ~np.isnan(y).ravel()
    if sigma is not None:
        sigma = as_floats_with_nan("sigma", sigma)
        if _is_covariance(sigma, y):
            is_observed &= ~np.isnan(sigma.diagonal())
            check_finite("sigma", np.where(np.outer(is_observed, is_observed), sigma, 0.0))
            sigma = sigma[np.ix_(is_observed, is_observed)]
        elif sigma.shape in ((), y.shape):
            sigma = np.broadcast_to(sigma, y.shape)
            is_observed &= ~np.isnan(sigma).ravel()
            check_finite("sigma", np.where(is_observed.reshape(y.shape), sigma, 0.0))
            sigma = sigma.ravel()[is_observed]
        else:
            raise _make_sigma_error(y.size)
    if not is_observed.any():
        raise ValueError(f"each of the {y.size} points is NaN or masked in xdata, ydata or sigma")
    check_finite("ydata", np.where(is_observed.reshape(y.shape), y, 0.0))
    return y.ravel()[is_observed], sigma, is_observed


def _is_subset_exact(model: CurveModel, xdata: Any, is_selected: Array, x: Array) -> bool:
    """Return whether the model's values at the selected points do not depend on the others."""
    subset = select_points(xdata, is_selected)
    full, partial = (model.try_prediction(as_xdata(model, data, x), x) for data in (xdata, subset))
    if full is None or full.size != is_selected.size:
        return False
    if partial is None or partial.size != is_selected.sum():
        return False
    # Zeros may be underflow, which hides any dependence.
    return bool(partial.any()) and np.allclose(partial, full[is_selected], 1e-13, 0)


def as_observed_measurements(
    model: CurveModel, xdata: Any, ydata: Any, sigma: Any, loss: Any, x: Array
) -> tuple[Any, Measurements]:
    """Return xdata and the measurements without the missing points.

    A point that lacks only y or sigma stays in xdata if the model's other values depend on it, as
    in a convolution or an integration from the first point. That is tested at the parameters x.
    """
    _check_alignment(xdata, ydata, sigma)
    y = np.atleast_1d(as_floats_with_nan("ydata", ydata))
    xdata, has_x = drop_missing_xdata(model, xdata, x, y.size)
    y, sigma, is_observed = _select_observations(y, sigma, has_x)
    measurements, output_mask = as_measurements(None, y, sigma, loss), is_observed[has_x]
    if output_mask.all():
        return xdata, measurements
    if _is_subset_exact(model, xdata, output_mask, x):
        return select_points(xdata, output_mask), measurements
    return xdata, measurements._replace(output_mask=output_mask)


class CurveBatch(NamedTuple):
    """The data of many curves."""

    measurements: Measurements  # Of any one curve.
    targets: Array  # Curves x `Measurements.arrays` x points. An invalid curve gives NaN residuals.
    is_valid: Array
    observation_counts: Array


def as_batch_arrays(ydata: Any, sigma: Any, *, omits_missing: bool) -> tuple[Array, Array | None]:
    """Return ydata and sigma as curves x points, which may hold NaN."""
    convert_values = as_floats_with_nan if omits_missing else as_unmasked
    y = convert_values("ydata", ydata)
    if y.ndim < 2 or y.size == 0:
        raise ValueError(f"ydata must have a row for each curve, but its shape is {y.shape}")
    if sigma is not None:
        sigma = convert_values("sigma", sigma)
        if sigma.shape not in ((), y.shape[1:], y.shape, (len(y), *(1,) * (y.ndim - 1))):
            raise ValueError(
                "sigma must be one number, one for each point of a curve, a column with one for "
                f"each curve, or like ydata, {y.shape}; but its shape is {sigma.shape}"
            )
        sigma = np.broadcast_to(sigma, y.shape).reshape(len(y), -1)
    return y.reshape(len(y), -1), sigma


def build_curve_batch(
    y: Array, sigma: Array | None, loss: Any, *, omits_missing: bool
) -> CurveBatch:
    """Pack the results of `as_batch_arrays`."""
    (curve_count, point_count), arrays = y.shape, {"y": y}
    if sigma is not None:
        with np.errstate(all="ignore"):
            arrays["weight"] = np.where((sigma > 1e-300) & (sigma < np.inf), 1 / sigma, np.nan)
    observation_counts = np.full(curve_count, point_count)
    if omits_missing:
        is_missing = np.isnan(y) if sigma is None else np.isnan(y) | np.isnan(sigma)
        if is_missing.any():
            observation_counts -= is_missing.sum(axis=1)
            arrays["residual_scale"] = np.sqrt(
                point_count / np.maximum(observation_counts, 1)[:, None]
            )
            arrays = {name: np.where(is_missing, 0.0, array) for name, array in arrays.items()}
    targets = np.stack([*arrays.values()], 1, out=np.empty((curve_count, len(arrays), point_count)))
    is_valid = np.asarray(np.isfinite(targets).all(axis=(1, 2)))
    measurements = Measurements(y, delta=_get_huber_delta(loss))._replace(
        **dict(zip(arrays, targets[0], strict=True))
    )
    return CurveBatch(measurements, targets, is_valid, observation_counts)
