"""The covariance of the estimates, for a likelihood or a curve."""

import math

import numpy as np

from fastgd.compiler.differences import estimate_step_sizes
from fastgd.kernels.loops.levenberg_marquardt import compute_covariances
from fastgd.kernels.loops.user_objectives import CURRENT_X, RunArrays
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.gauss_newton import compute_qr_factor
from fastgd.runtime.memory import Array

# A parameter with a larger relative component in a null direction is not determined.
_NULL_COMPONENT_TOLERANCE = 1e-4
# A smaller relative eigenvalue of the equilibrated J'J is rounding error.
_GRAM_RANK_TOLERANCE = 1e-14
# The smallest eigenvalues that the first and the second Hessian of a likelihood resolve.
_MIN_EIGENVALUES_EXACT, _MIN_EIGENVALUES_NUMERICAL = (1e-9, 1e-4), (1e-5, 1e-3)
# A point is no observation if its weight is below this fraction of the largest, and its squared
# residual and squared derivatives are each below this fraction of their mean.
_IGNORED_WEIGHT, _IGNORED_SQUARE = 1e-3, 1e-4


def _decompose_equilibrated(information: Array, min_diagonal: float) -> tuple[Array, Array, Array]:
    """Return the equilibrating scale, the eigenvalues, and the eigenvectors as rows."""
    diagonal = np.abs(information.diagonal())
    scale = np.where(diagonal > min_diagonal, diagonal, 1.0) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(information * scale * scale[:, None])
    return scale, eigenvalues, eigenvectors.T


def _assemble_covariance(axes: Array, null_directions: Array, free: Array) -> Array:
    """Build the covariance from `axes`, each one standard error long.

    `null_directions` are in equilibrated units.
    """
    covariance, block = np.zeros((free.size, free.size)), axes.T @ axes
    is_undetermined = (
        np.abs(null_directions)
        > _NULL_COMPONENT_TOLERANCE * np.linalg.norm(null_directions, axis=1, keepdims=True)
    ).any(axis=0)
    block[is_undetermined], block[:, is_undetermined] = math.inf, math.inf
    covariance[np.ix_(free, free)] = block
    return covariance


def _invert_gram(information: Array, free: Array) -> Array:
    """Invert J'J, with 0 for parameters that are not `free` and inf for undetermined ones."""
    scale, eigenvalues, eigenvectors = _decompose_equilibrated(
        np.nan_to_num(information, posinf=0, neginf=0), 0.0
    )
    is_resolved = eigenvalues > _GRAM_RANK_TOLERANCE * eigenvalues.max(initial=0.0)
    return _assemble_covariance(
        eigenvectors[is_resolved] * scale / np.sqrt(eigenvalues[is_resolved, None]),
        eigenvectors[~is_resolved],
        free,
    )


def _refine_axes(function: UserFunction, x: Array, axes: Array, free_basis: Array) -> Array:
    """Whiten `axes` by the exact Hessian, if there is one and it describes f around x.

    It does not where many small kinks add up to a curvature, as in a Laplace likelihood.
    """
    directions = axes @ free_basis
    if not len(axes) or (products := function.multiply_hessian(x, directions)) is None:
        return axes
    curvature = np.nan_to_num(products @ directions.T, posinf=0, neginf=0)
    eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
    if not ((eigenvalues > 0.5) & (eigenvalues < 2)).all():
        return axes
    return eigenvectors.T @ axes / np.sqrt(eigenvalues)[:, None]


def compute_likelihood_covariance(function: UserFunction, x: Array, free: Array) -> Array:
    """Return the inverse Hessian, with 0 and inf as in `_invert_gram`.

    A first Hessian only finds the axes along which a second is well conditioned. f must then
    increase quadratically along each axis, which fails at a kink or at the edge of its domain.
    Both are differences, so that a kink gets its own axis. The exact Hessian refines the others.
    """
    (low, high), has_exact_gradient = function.bounds[:, : x.size], function.has_exact_gradient
    value, free_basis = function.evaluate_value(x), np.eye(x.size)[free]
    noise = function.noise + 1e-15 * abs(value)
    step_length = 1e-3 if has_exact_gradient else max(2e-2, 2 * noise**0.25)

    def compute_curvature(axes: Array) -> Array:
        projected_hessian = (
            function.compute_projected_hessian(x, step_length * axes @ free_basis) / step_length**2
        )
        return np.nan_to_num(projected_hessian, posinf=0, neginf=0)

    def compute_second_difference(step: Array) -> float:
        return (
            function.evaluate_value(x + step @ free_basis)
            + function.evaluate_value(x - step @ free_basis)
            - 2 * value
        )

    def is_quadratic_along(axis: Array) -> bool:
        min_distance = max(1e-2, math.sqrt(200 * noise))
        return all(
            0.5 < compute_second_difference(distance * axis) / distance**2 < 2
            for distance in (min_distance, 8 * min_distance)
        )

    max_steps = np.minimum(
        np.minimum(x - low, high - x) / step_length, 1e6 * np.maximum(np.abs(x), 1.0)
    )
    scales = estimate_step_sizes(function.evaluate_value, x, 0.5, max_steps * free)[free]
    scale, eigenvalues, eigenvectors = _decompose_equilibrated(
        compute_curvature(np.diag(scales)), 1e-12
    )
    min_eigenvalue, null_threshold = (
        _MIN_EIGENVALUES_EXACT if has_exact_gradient else _MIN_EIGENVALUES_NUMERICAL
    )
    whitened = eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), min_eigenvalue))[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(compute_curvature(whitened * scale * scales))
    directions = eigenvectors.T @ whitened
    axes = directions * scale * scales / np.sqrt(np.maximum(eigenvalues, null_threshold))[:, None]
    is_resolved = (eigenvalues > null_threshold) & np.array([*map(is_quadratic_along, axes)], bool)
    axes = _refine_axes(function, x, axes[is_resolved], free_basis)
    return _assemble_covariance(axes, directions[~is_resolved], free)


def _compute_covariances(
    curve: UserCurve, runs: RunArrays, batch: slice, is_variance_known: bool
) -> Array:
    """Return the covariances of `batch`. The residual variance is 1 if `is_variance_known`."""
    size, width = curve.variable_count, curve.bounds.shape[1]
    batch_runs = RunArrays(runs.monitors[batch], runs.histories[batch], runs.iterates[batch])
    free, out = curve.bounds[0] < curve.bounds[1], np.zeros((len(batch_runs.iterates), size, width))
    objective = curve.get_kernel_objective()
    if curve.run_targets.size:
        objective = objective._replace(run_targets=curve.run_targets[batch])
    compute_covariances(
        objective, batch_runs, free, is_variance_known, np.zeros((3, width, width)), out
    )
    out, free = out[:, :, :size], free[:size]
    for index in np.isnan(out[:, 0, 0]).nonzero()[0].tolist():
        curve.select_run(batch.start + index)
        with np.errstate(all="ignore"):
            r_factor = compute_qr_factor(curve, batch_runs.iterates[index, CURRENT_X, :size], free)
            variance = (
                1.0
                if is_variance_known
                else np.sum(r_factor[:, -1] ** 2) / (curve.point_count - free.sum())
            )
            inverse = _invert_gram(
                r_factor[:, :-1].T @ r_factor[:, :-1] * (variance < math.inf), free
            )
            out[index] = np.where(
                np.isfinite(inverse) & (inverse != 0), variance * inverse, inverse
            )
    return out


def _get_residual_scales(curve: UserCurve, batch: slice) -> Array | None:
    """Return `Measurements.residual_scale` for each run, or None if no run omits a point."""
    return None if curve.measurements.residual_scale is None else curve.run_targets[batch, -1]


def _find_ignored_points(curve: UserCurve, runs: RunArrays, batch: slice) -> dict[int, Array]:
    """Return, by run, a mask of the points that a huge sigma leaves no leverage and no residual."""
    measurements = curve.measurements
    if measurements.whitening is not None:
        weights = measurements.whitening.diagonal()[None]
    elif measurements.weight is None:
        return {}
    else:
        weights = (
            curve.run_targets[batch, 1]
            if curve.run_targets.size
            else measurements.weight.reshape(1, -1)
        )
    has_low_weight = weights < _IGNORED_WEIGHT * weights.max(axis=1, keepdims=True)
    if (scales := _get_residual_scales(curve, batch)) is not None:
        has_low_weight &= scales > 0
    has_low_weight = np.broadcast_to(has_low_weight, (batch.stop - batch.start, curve.point_count))
    masks = {}
    for index in np.flatnonzero(has_low_weight.any(axis=1)).tolist():
        curve.select_run(run := batch.start + index)
        with np.errstate(all="ignore"):
            squares = curve.compute_rows(runs.iterates[run, CURRENT_X, : curve.variable_count]) ** 2
            count = curve.point_count if scales is None else np.count_nonzero(scales[index])
            limits = _IGNORED_SQUARE / count * squares.sum(axis=1, keepdims=True)
        masks[run] = has_low_weight[index] & (squares <= limits).all(axis=0)
    return masks


def _compute_huber_variance(residuals: Array, size: int, delta: float) -> float:
    """Huber's (1981) first estimate, as a factor of the covariance under the squared loss."""
    count = residuals.size
    min_inside = math.ceil(max(count - size, 1) ** (2 / 3))
    inside = np.mean(np.abs(residuals) <= delta)
    squares = np.sum(np.clip(residuals, -delta, delta) ** 2) / (count - size)
    correction = 1 + size / count * (1 - inside) / inside
    factor = (correction / inside) ** 2 * squares
    # The fit itself draws `size` residuals to zero. With few others inside delta, their
    # density is taken from a wider window.
    window = float(np.sort(np.abs(residuals))[min(size + min_inside, count) - 1])
    if window > delta:
        factor = (window / delta * (count - size) / min_inside) ** 2 * squares
    return float(factor) if factor > 0 else math.inf if np.isnan(factor) else 0.0


def _compute_observed_residuals(curve: UserCurve, x: Array, is_ignored: Array | None) -> Array:
    """Return the selected run's residuals at the points that are neither omitted nor ignored."""
    residuals, scale = curve.compute_outputs(x), curve.measurements.residual_scale
    is_observed = np.ones(residuals.size, bool) if is_ignored is None else ~is_ignored
    if scale is None:
        return residuals[is_observed]
    return (residuals / scale)[is_observed & (scale > 0)]


def estimate_batch(
    curve: UserCurve, runs: RunArrays, batch: slice, is_variance_known: bool, delta: float | None
) -> tuple[Array, Array]:
    """Return the covariance and the residual degrees of freedom of each run in `batch`.

    `curve` has the squared loss, and `delta` is Huber's if the fit used that loss.
    """
    matrices = _compute_covariances(curve, runs, batch, is_variance_known or delta is not None)
    free = (curve.bounds[0] < curve.bounds[1])[: curve.variable_count]
    size = int(np.count_nonzero(free))
    degrees_of_freedom = np.full(len(matrices), curve.point_count - size)
    ignored, scales = _find_ignored_points(curve, runs, batch), _get_residual_scales(curve, batch)
    if not ignored and scales is None and delta is None:
        return matrices, degrees_of_freedom
    factors = np.ones(len(matrices))
    if scales is not None:
        degrees_of_freedom = np.count_nonzero(scales, axis=1) - size
        if is_variance_known or delta is not None:  # Undo the scaling of the Jacobian.
            factors = scales.max(axis=1) ** 2
    for run, is_ignored in ignored.items():
        degrees_of_freedom[run - batch.start] -= np.count_nonzero(is_ignored)
    np.maximum(degrees_of_freedom, 0, out=degrees_of_freedom)
    with np.errstate(all="ignore"):
        if delta is not None:
            for index, run in enumerate(range(batch.start, batch.stop)):
                curve.select_run(run)
                x = runs.iterates[run, CURRENT_X, : curve.variable_count]
                residuals = _compute_observed_residuals(curve, x, ignored.get(run))
                factors[index] *= _compute_huber_variance(residuals, size, delta)
        elif not is_variance_known:
            factors = np.where(
                degrees_of_freedom, (curve.point_count - size) / degrees_of_freedom, math.inf
            )
        np.multiply(matrices, factors[:, None, None], out=matrices, where=matrices != 0)
    # Without a degree of freedom, even a residual of zero gives no variance.
    matrices[np.isinf(factors)[:, None, None] & np.outer(free, free)] = math.inf
    return matrices, degrees_of_freedom
