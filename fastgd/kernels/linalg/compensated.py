"""Compensated products X w and X'r, as accurate as in twice the working precision.

See Ogita, Rump and Oishi (2005).
"""

from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import fused_multiply_add


@inlined
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """Return a + b and its rounding error (Knuth's TwoSum)."""
    rounded = a + b
    b_part = rounded - a
    return rounded, (a - (rounded - b_part)) + (b - b_part)


@inlined
def _add_product(
    high: float, low: float, x: float, center: float, factor: float
) -> tuple[float, float]:
    """Return (high + low) + (x - center) * factor as a new (high, low) pair."""
    centered, centering_error = _two_sum(x, -center)
    # A plain product could be contracted with the sum below.
    product = fused_multiply_add(centered, factor, 0.0)
    high, sum_error = _two_sum(high, product)
    return high, low + sum_error + fused_multiply_add(
        centered, factor, -product
    ) + centering_error * factor


@kernel
def compute_scores_compensated(X: Array, center: Array, weights: Array, out: Array) -> None:
    """Compute `out = (X - center) @ weights`.

    `center` and `weights` have a last entry for the intercept column, where x is 0.
    """
    column_count = X.shape[1]
    for i in range(X.shape[0]):
        high = low = 0.0
        for j in range(column_count + 1):
            high, low = _add_product(
                high, low, X[i, j] if j < column_count else 0.0, center[j], weights[j]
            )
        out[i] = high + low


@kernel
def add_gradient_compensated(
    X: Array, center: Array, derivatives: Array, high: Array, low: Array
) -> None:
    """Add `(X - center).T @ derivatives` to the double-double accumulators `high` and `low`."""
    column_count = X.shape[1]
    for i in range(X.shape[0]):
        for j in range(column_count + 1):
            x = X[i, j] if j < column_count else 0.0
            high[j], low[j] = _add_product(high[j], low[j], x, center[j], derivatives[i])
