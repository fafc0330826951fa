"""Comparison of a curve's trace with direct calls of its model."""

import math
from contextlib import suppress

import numpy as np

from fastgd import costs
from fastgd.compiler.differences import perturb_point
from fastgd.kernels.loops.verification import measure_max_error
from fastgd.nonlinear.differentiable import RELATIVE_PERTURBATION, TRACE_TOLERANCE, Comparison
from fastgd.nonlinear.residuals import ResidualFunction
from fastgd.runtime.memory import Array

_SAMPLED_POINTS = 250
_SCANNED_POINTS = 4096  # In one block of the search for the largest residuals.


def _sample_points(curve: ResidualFunction) -> Array | None:
    """Return the indices at which a large curve is compared first; None for a small curve."""
    if curve.point_count <= costs.COMPARED_POINTS or curve.uses_callback:
        return None
    return np.arange(curve.point_count - 1, -1, -1 - curve.point_count // _SAMPLED_POINTS)


def _find_extreme_points(curve: ResidualFunction, x: Array) -> list[int]:
    """Return the indices of each block's lowest and highest traced residual, or of its NaN."""
    return [
        block_index * _SCANNED_POINTS + int(index)
        for block_index, rows in enumerate(curve.iterate_row_blocks(x, _SCANNED_POINTS))
        for index in (rows[-1].argmin(), rows[-1].argmax())
    ]


def _residuals_agree(
    curve: ResidualFunction, x: Array, direct: Array, traced: Array, point_indices: Array | None
) -> bool:
    error, magnitude = measure_max_error(traced, direct)
    if error <= TRACE_TOLERANCE * magnitude < math.inf:
        return True
    if not (math.isfinite(magnitude) and math.isfinite(error)):
        return not (math.isfinite(magnitude) or np.isfinite(traced).all())
    perturbed = x + 1e3 * RELATIVE_PERTURBATION * (perturb_point(x, curve.bounds) - x)
    change = np.nan_to_num(curve.compute_rows(perturbed, point_indices)[-1] - traced)
    tolerance = TRACE_TOLERANCE * (magnitude + curve.output_magnitude)
    return error <= tolerance + float(np.abs(change).max()) / 10


def _compare_points(
    curve: ResidualFunction, x: Array, step: Array | None, point_indices: Array | None
) -> Comparison:
    direct = curve.compute_outputs(x, point_indices, strict=point_indices is not None)
    rows, value = curve.compute_rows(x, point_indices), curve.compute_objective(direct)
    value_agrees = _residuals_agree(curve, x, direct, rows[-1], point_indices)
    if step is None or not value_agrees:
        return Comparison(value, value_agrees, False)
    step = step / 10  # The prediction is only of first order.
    change = curve.compute_outputs(x + step, point_indices) - direct
    error, magnitude = measure_max_error(change, step.dot(rows[:-1]))
    return Comparison(value, True, error <= 1e-3 * magnitude < math.inf)


def compare_curve(
    curve: ResidualFunction, x: Array, traced_value: float, step: Array | None
) -> Comparison:
    """Compare the residuals at x, and their derivatives along `step`.

    A large curve is compared on a sample and its extreme residuals; on a mismatch, on all points.
    """
    if (sample := _sample_points(curve)) is not None:
        point_indices = np.append(sample, _find_extreme_points(curve, x))
        with suppress(Exception):  # f may not take a subset of xdata.
            sampled = _compare_points(curve, x, step, point_indices)
            if sampled.derivative_agrees or (sampled.value_agrees and step is None):
                return sampled._replace(value=traced_value)
    return _compare_points(curve, x, step, None)


def matches_curve(curve: ResidualFunction, x: Array) -> bool:
    """Return whether the trace gives the model's residuals at x."""
    if (sample := _sample_points(curve)) is not None:
        with suppress(Exception):  # f may not take a subset of xdata.
            if _compare_points(curve, x, None, sample).value_agrees:
                return True
    return _residuals_agree(curve, x, curve.get_outputs(x), curve.compute_rows(x)[-1], None)
