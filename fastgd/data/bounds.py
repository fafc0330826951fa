"""Parsing of `bounds`: (lows, highs), a pair per variable, or a mapping by name."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastgd.data.arrays import as_floats

BoundPair = tuple[Any, Any]


def _replace_none(bound: Any, default: float) -> Any:
    if isinstance(bound, tuple | list) or getattr(bound, "dtype", None) == np.dtype(object):
        return [default if entry is None else entry for entry in bound]
    return default if bound is None else bound


def _make_bound_pair(lows: object, highs: object) -> BoundPair:
    return _replace_none(lows, -math.inf), _replace_none(highs, math.inf)


def _is_pair(value: Any) -> bool:
    is_sequence = isinstance(value, tuple | list) or np.ndim(value) > 0
    return is_sequence and len(value) == 2


def _disambiguate_bounds(
    bounds: object, by_side: BoundPair, by_variable: BoundPair, list_means_pairs: bool
) -> BoundPair:
    """Decide whether two pairs mean (lows, highs) or one (low, high) per variable.

    Prefer the interpretation in which the intervals have positive width.
    """
    sides, pairs = as_floats("bounds", by_side), as_floats("bounds", by_variable)
    side_width_signs, pair_width_signs = (
        np.sign(np.nan_to_num(high) / 2 - np.nan_to_num(low) / 2) for low, high in (sides, pairs)
    )
    if pair_width_signs.min() < 0 or not pair_width_signs.any() or np.array_equal(sides, pairs):
        return by_side
    if side_width_signs.min() < 0 or not side_width_signs.any():
        return by_variable
    if isinstance(bounds, tuple) and not isinstance(bounds[0], tuple):  # ([lows], [highs])
        if side_width_signs.all() or not pair_width_signs.all():
            return by_side
    elif isinstance(bounds, list) and isinstance(bounds[0], tuple) and list_means_pairs:
        if pair_width_signs.all() or not side_width_signs.all():
            return by_variable
    elif side_width_signs.all() != pair_width_signs.all():
        return by_side if side_width_signs.all() else by_variable
    (a, b), (c, d) = sides.tolist()
    raise ValueError(
        f"bounds could mean that the two variables lie in {[a, c]} and {[b, d]}, or in "
        f"{pairs[:, 0].tolist()} and {pairs[:, 1].tolist()}; "
        "write scipy.optimize.Bounds([low0, low1], [high0, high1])"
    )


def parse_bounds(
    bounds: Any, variable_counts: Collection[int], *, list_means_pairs: bool = True
) -> BoundPair:
    """Return (lows, highs), for a number of variables that is in `variable_counts`.

    If `list_means_pairs`, a list of tuples is one pair per variable, as in SciPy's `minimize`.
    """
    if isinstance(bounds, Mapping):
        for key, pair in bounds.items():
            if not _is_pair(pair):
                raise TypeError(f"bounds must give {key!r} a pair (low, high), not {pair!r:.60}")
        lows, highs = ({key: pair[k] for key, pair in bounds.items()} for k in range(2))
        return lows, highs
    if hasattr(bounds, "lb"):
        return np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    is_sequence = isinstance(bounds, tuple | list) or (
        hasattr(bounds, "__array__") and np.ndim(bounds) > 0
    )
    # A Series holds all lower or all upper bounds, and may be indexed by name.
    if (
        is_sequence
        and len(bounds) in variable_counts
        and all(
            _is_pair(pair) and not (hasattr(pair, "keys") or any(map(np.ndim, pair)))
            for pair in bounds
        )
    ):
        by_variable = _make_bound_pair(*zip(*bounds, strict=True))
        if len(bounds) != 2:
            return by_variable
        return _disambiguate_bounds(
            bounds, _make_bound_pair(*bounds), by_variable, list_means_pairs
        )
    if not is_sequence or len(bounds) != 2:
        raise TypeError(
            "bounds must be a pair (low, high), each one number or one for each variable, "
            f"not {bounds!r:.60}"
        )
    return _make_bound_pair(*bounds)
