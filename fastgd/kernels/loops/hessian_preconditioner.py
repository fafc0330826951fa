"""The finite-difference Hessian that preconditions L-BFGS. Alone, it gives Newton's direction."""

import math

from fastgd.kernels.linalg.dense import factorize_hessian
from fastgd.kernels.loops.local_search import (
    DEFINITE,
    FREE,
    GRADIENT,
    NO_FACTOR,
    SCALE,
    SCRATCH,
    SHIFTED,
    TRIAL,
    SearchBatch,
    get_variable_scale,
)
from fastgd.kernels.loops.user_objectives import CURRENT_X, FunctionObjective
from fastgd.runtime.jit import inlined
from fastgd.runtime.memory import Array

# For a Hessian that is not positive definite.
_MIN_SHIFT, _MAX_SHIFT, _MIN_PIVOT = 1e-7, 1e12, 1e-8
# Forward and backward differences that differ by a larger fraction indicate a kink.
_KINK_TOLERANCE = 0.2


@inlined
def _estimate_hessian(
    function: FunctionObjective, batch: SearchBatch, i: int, iterates: Array, two_sided: bool
) -> bool:
    """Estimate the Hessian by finite differences of the gradient.

    Return whether it is finite and, if `two_sided`, the same on both sides of x.
    """
    vectors, hessian, x = batch.vectors[i], batch.matrices[i, 0], iterates[CURRENT_X]
    is_reliable = True
    for j in range(batch.variable_count):
        vectors[TRIAL, j] = x[j]
    for j in range(batch.variable_count):
        step = batch.difference_step * max(abs(x[j]), 1e-4 * get_variable_scale(iterates, j))
        side_count = 0
        # Unequal steps, so that an estimate made only of higher-order terms fails the comparison.
        for sign in (1.0, -0.5):
            perturbed = min(max(x[j] + sign * step, batch.bounds[0, j]), batch.bounds[1, j])
            if perturbed == x[j] or not vectors[FREE, j] or (side_count and not two_sided):
                continue
            vectors[TRIAL, j], side_count = perturbed, side_count + 1
            function.evaluate(vectors[TRIAL : TRIAL + 1], vectors[SCRATCH : SCRATCH + 1])
            for k in range(batch.variable_count):
                entry = (vectors[SCRATCH, k] - vectors[GRADIENT, k]) / (perturbed - x[j])
                if side_count == 2 and k == j:
                    is_reliable &= abs(entry - hessian[j, j]) <= _KINK_TOLERANCE * abs(entry)
                hessian[j, k] = entry if side_count == 1 else (hessian[j, k] + 2.0 * entry) / 3.0
        vectors[TRIAL, j] = x[j]
    for j in range(batch.variable_count):
        for k in range(j + 1):
            is_free = vectors[FREE, j] and vectors[FREE, k]
            entry = 0.5 * (hessian[j, k] + hessian[k, j]) if is_free else 0.0
            is_reliable &= math.isfinite(entry)
            hessian[j, k] = hessian[k, j] = entry if math.isfinite(entry) else 0.0
    return is_reliable


@inlined
def refresh_hessian(
    function: FunctionObjective, batch: SearchBatch, i: int, iterates: Array, two_sided: bool
) -> None:
    """Recompute the Hessian and factorise it, shifting its diagonal until that succeeds."""
    state, vectors = batch.states[i], batch.vectors[i]
    hessian, factor = batch.matrices[i, 0], batch.matrices[i, 1]
    is_reliable = _estimate_hessian(function, batch, i, iterates, two_sided)
    for j in range(batch.variable_count):
        min_curvature = 1e-6 * abs(vectors[GRADIENT, j]) / get_variable_scale(iterates, j)
        curvature = max(abs(hessian[j, j]), min_curvature)
        is_scalable = 0.0 < curvature < math.inf and vectors[FREE, j]
        vectors[SCALE, j] = 1.0 / math.sqrt(curvature) if is_scalable else 0.0
        is_reliable &= vectors[SCALE, j] > 0.0 or not vectors[FREE, j]
    state.pair_count, state.age, state.factor_kind, shift = 0, 0, NO_FACTOR, 0.0
    while state.factor_kind == NO_FACTOR and shift < _MAX_SHIFT:
        if factorize_hessian(hessian, vectors[SCALE], shift, max(0.3 * shift, _MIN_PIVOT), factor):
            state.factor_kind = DEFINITE if is_reliable and shift == 0.0 else SHIFTED
        shift = max(10.0 * shift, _MIN_SHIFT)
