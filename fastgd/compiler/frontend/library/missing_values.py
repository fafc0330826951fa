"""Reductions and scans that skip NaN, as pandas' do."""

from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.registration import Operand, check_argument
from fastgd.compiler.frontend.tracer import Tracer, add_guard

REDUCTIONS = (
    *("sum", "prod", "mean", "var", "std", "min", "max"),
    *("any", "all", "count", "median", "quantile"),
)
SCANS: dict[str, tuple[Any, float]] = {
    "cumsum": (np.cumsum, 0),
    "cumprod": (np.cumprod, 1),
    "cummax": (np.maximum.accumulate, -np.inf),
    "cummin": (np.minimum.accumulate, np.inf),
}
_IDENTITIES = {"sum": 0, "prod": 1, "any": 0, "all": 1, "max": -np.inf, "min": np.inf}


def find_missing(x: Tracer) -> Operand:
    """Return where `x` is NaN: at the point of tracing, unless its tape has no values.

    An element that becomes NaN later makes the result NaN, so a line search backs off from it.
    """
    if x.kind != "f":
        return np.zeros(x.shape, bool)
    if x.tape.is_batch:
        return x != x
    missing = np.isnan(x.get_value())
    if missing.any():
        add_guard(x[missing] != x[missing])
    return missing


def fill_missing(x: Operand, missing: Operand, value: Any) -> Operand:
    return np.where(missing, value, x) if isinstance(missing, Tracer) or missing.any() else x


def reduce_present(
    name: str, x: Operand, missing: Operand, axis: int, *, ddof: int = 1, q: Any = 0.5
) -> Operand:
    """Apply one of `REDUCTIONS` to the elements that are not `missing`."""
    count = np.sum(~missing, axis)
    if name == "count":
        return count
    if name in ("median", "quantile"):
        if x.ndim == 1:
            return np.quantile(fill_missing(x, missing, 0)[~np.asarray(missing)], q)
        check_argument("values", "NaN", is_supported=not np.any(missing))
        return np.quantile(x, q, axis)
    if name in _IDENTITIES:
        result = getattr(np, name)(fill_missing(x, missing, _IDENTITIES[name]), axis)
        return fill_missing(result, count == 0, np.nan) if name in ("min", "max") else result
    mean = np.sum(fill_missing(x, missing, 0), axis) / count
    if name == "mean":
        return mean
    deviations = fill_missing(x - np.expand_dims(mean, axis), missing, 0)
    variance = np.sum(deviations**2, axis) / np.maximum(count - ddof, 0)
    return variance if name == "var" else np.sqrt(variance)


def scan_present(name: str, x: Operand, missing: Operand, axis: int) -> Operand:
    scan, identity = SCANS[name]
    return fill_missing(scan(fill_missing(x, missing, identity), axis=axis), missing, np.nan)
