"""Validation of the starting points and bounds of a function's variables."""

import math
from typing import Any

import numpy as np

from fastgd import checks
from fastgd.data.arrays import as_finite, as_floats
from fastgd.data.bounds import BoundPair, parse_bounds
from fastgd.data.structure import ParameterTree, is_nested
from fastgd.runtime.memory import Array, pad_to_lanes

MAX_START_ENTRIES = 2**26  # Starts times variables.


def _as_start_matrix(name: str, value: Any) -> Array:
    # `as_finite` would search a list for masked and missing values, which plain numbers cannot be.
    is_plain = type(value) in (list, tuple) and {*map(type, value)} <= {float, int}
    points = as_finite(name, np.array(value) if is_plain else value)
    if points.ndim > 2 or points.size == 0:
        raise ValueError(
            f"{name} must be a vector, or a row for each start, but its shape is {points.shape}"
        )
    return np.array(points, order="C", ndmin=2)


def _combine_starts(
    name: str, x0: Array | None, starts: Any, structure: ParameterTree | None
) -> Array:
    """Return `starts` as rows, with `x0` prepended unless it is already one of them."""
    if structure:
        starts = [structure.flatten(f"starts[{k}]", start) for k, start in enumerate(starts)]
    points = _as_start_matrix("starts", starts)
    if np.ndim(starts) == 1:  # Each entry is a start for a single variable.
        points = points.T.copy()
    if x0 is None:
        return points
    if points.shape[1] != x0.size:
        raise ValueError(
            f"starts must have a row of {x0.size} values for each start, as {name} has, "
            f"but its shape is {np.shape(starts)}"
        )
    return points if (points == x0).all(axis=1).any() else np.vstack([x0, points])


def _flatten_bound(structure: ParameterTree, bound: Any, default: float) -> Any:
    """Flatten a lower or upper `bound`, which is either structured or already flat."""
    is_flat = (
        isinstance(bound, list | np.ndarray)
        and len(bound) == structure.stop
        and not is_nested(bound)
    )
    return bound if is_flat and np.ndim(bound) == 1 else structure.flatten("bounds", bound, default)


def build_bounds_array(
    bounds: Any,
    variable_count: int,
    structure: ParameterTree | None,
    *,
    list_means_pairs: bool = True,
) -> Array:
    bound_pair = (
        None
        if bounds is None
        else parse_bounds(bounds, [variable_count], list_means_pairs=list_means_pairs)
    )
    if bound_pair and structure:
        bound_pair = (
            _flatten_bound(structure, bound_pair[0], -math.inf),
            _flatten_bound(structure, bound_pair[1], math.inf),
        )
    return as_bounds_array(bound_pair, variable_count)


def as_starts_and_bounds(
    name: str, x0: Any, starts: Any, bounds: Any, seed: int, structure: ParameterTree | None
) -> tuple[Array, Array]:
    """Return the starts x variables matrix, clipped to the bounds, and the bounds array."""
    has_explicit_starts = starts is not None and (
        isinstance(starts, list | tuple) or np.ndim(starts) > 0
    )
    if x0 is None and not has_explicit_starts:
        raise TypeError(f"{name} is missing: pass it, or starts with a row for each start")
    # For a dict of parameters, an array holds starts that are already flattened.
    if structure and x0 is not None:
        is_flat = structure.container_type is dict and isinstance(x0, np.ndarray)
        x0 = x0 if is_flat else structure.flatten(name, x0)
    points = None if x0 is None else _as_start_matrix(name, x0)
    if points is not None and len(points) > 1 and starts is not None:
        raise ValueError(f"give either starts, or a row of {name} for each start, but not both")
    if has_explicit_starts or points is None:
        points = _combine_starts(name, points, starts, structure)
    variable_count = points.shape[1]
    # SciPy's curve_fit reads two pairs as (lows, highs); its minimize, as a pair per variable.
    bounds_array = build_bounds_array(
        bounds, variable_count, structure, list_means_pairs=name == "x0"
    )
    if bounds is not None:
        points = np.clip(points, *bounds_array[:, :variable_count])
    if starts is not None and not has_explicit_starts:
        points = _sample_starts(points[0], starts, bounds_array, seed)
    return points, bounds_array


def as_bounds_array(bound_pair: BoundPair | None, variable_count: int) -> Array:
    """Return the lower and upper bounds as two rows.

    The rows are padded to leave space for a curve's residual and for L-BFGS pairs.
    """
    bounds_array = np.zeros((2, pad_to_lanes(max(variable_count + 1, 8))))
    bounds_array[0, :variable_count], bounds_array[1, :variable_count] = -math.inf, math.inf
    if bound_pair is None:
        return bounds_array
    for row, bound in zip(bounds_array, bound_pair, strict=True):
        bound = as_floats("bounds", bound)
        if bound.shape not in ((), (variable_count,)):
            raise ValueError(
                f"bounds must give one number or {variable_count} for each side, not {bound.shape}"
            )
        row[:variable_count] = bound
    low, high = bounds_array[:, :variable_count]
    is_feasible = (low <= high) & (low < math.inf) & (high > -math.inf)
    if not is_feasible.all():
        index = int(is_feasible.argmin())
        raise ValueError(
            f"bounds are infeasible for variable {index}: low={low[index]:g}, high={high[index]:g}"
        )
    return bounds_array


def _sample_starts(x: Array, starts: Any, bounds_array: Array, seed: int) -> Array:
    """Return `x` and random starts: uniform between finite bounds, else normal around `x`."""
    variable_count = x.size
    start_count = checks.check_integer(
        "starts", starts, 1, MAX_START_ENTRIES // bounds_array.shape[1]
    )
    low, high = bounds_array[:, :variable_count]
    rng, is_bounded = np.random.default_rng(seed), np.isfinite(low) & np.isfinite(high)
    with np.errstate(invalid="ignore", over="ignore"):
        scales = np.where(x == 0, 1.0, np.abs(x))
        samples = x + scales * rng.standard_normal((start_count, variable_count))
        reflected = np.where(samples > high, 2 * high - samples, samples)
        samples = np.where(samples < low, 2 * low - samples, reflected)
    if bounded_count := np.count_nonzero(is_bounded):
        fractions = rng.random((start_count, bounded_count))
        samples[:, is_bounded] = low[is_bounded] * (1 - fractions) + high[is_bounded] * fractions
    samples[0] = x
    return np.where(np.isfinite(samples), samples, x)
