"""Exact Hessian-vector products at points where an intermediate value has no derivative."""

from collections.abc import Callable

import numpy as np

from fastgd.runtime.memory import Array

# The offset of the neighbouring points: relative to x, and absolute where x is 0.
_RELATIVE_OFFSET, _ZERO_OFFSET = 2.0**-40, 1e-140
# A relative change above the first is a discontinuity, and one below the second is rounding error.
_MIN_JUMP, _MAX_ROUNDING_ERROR = 1e-6, 1e-8


def compute_direction_scales(x: Array) -> Array:
    """Return powers of two near sqrt(|x|): directions this long keep tangents within range."""
    return np.ldexp(1.0, np.frexp(x)[1] // 2)


@np.errstate(all="ignore")
def compute_continuous_products(
    multiply_hessian: Callable[[Array, Array], Array], x: Array, directions: Array
) -> Array:
    """Return `multiply_hessian(x, directions)`, with its limit at a removable discontinuity.

    `abs(x) ** 2` and `norm(x) ** 2` are smooth at 0, but the chain rule loses their curvature.
    """
    products = multiply_hessian(x, directions)
    weights = np.sin(np.arange(1.0, max(directions.shape) + 1) ** 2)
    weights += np.sign(weights)
    offset = weights[: x.size] * np.where(x == 0, _ZERO_OFFSET, _RELATIVE_OFFSET * x)
    # One product along a generic direction shows whether any entry is discontinuous.
    weights = weights[None, : len(directions)]
    change = multiply_hessian(x + offset, weights @ directions) - weights @ products
    if (np.abs(change) / _MIN_JUMP <= np.abs(weights) @ np.abs(products)).all():
        return products
    limit = multiply_hessian(x + offset, directions)
    is_removable = ~np.isclose(products, limit, _MIN_JUMP, 0)
    for multiple in -1, 2:
        neighbour = multiply_hessian(x + multiple * offset, directions)
        is_removable &= np.isclose(neighbour, limit, _MAX_ROUNDING_ERROR, 0)
    return np.where(is_removable & np.isfinite(limit), limit, products)
