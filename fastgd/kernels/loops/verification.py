"""Vector operations of the verification of a run, which in NumPy would dominate a small call."""

import math

from fastgd.kernels.loops.local_search import get_variable_scale
from fastgd.kernels.loops.user_objectives import CURRENT_X, INITIAL_X, MAX_ABS_X
from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array

_RELATIVE_STEP = 1e-5  # Of the derivative check.


@kernel
def make_test_step(iterates: Array, direction: Array, bounds: Array, step: Array) -> bool:
    """Write a short `step` that moves every free variable, and stays within the bounds.

    Return whether some variable is still at its initial value.
    """
    has_unmoved_variable = False
    for j in range(step.size):
        x, low, high = iterates[CURRENT_X, j], bounds[0, j], bounds[1, j]
        size = abs(x) + 1e-3 * iterates[MAX_ABS_X, j] if x else get_variable_scale(iterates, j)
        offset = _RELATIVE_STEP * direction[j] * size
        step[j] = min(max(x + offset if low <= x + offset <= high else x - offset, low), high) - x
        has_unmoved_variable |= x == iterates[INITIAL_X, j]
    return has_unmoved_variable


@kernel
def measure_max_error(actual: Array, expected: Array) -> tuple[float, float]:
    """Return max |actual - expected| and max |expected|. NaN counts as infinity."""
    error = magnitude = 0.0
    for j in range(expected.size):
        difference = abs(actual[j] - expected[j])
        error = math.inf if math.isnan(difference) else max(error, difference)
        magnitude = math.inf if math.isnan(expected[j]) else max(magnitude, abs(expected[j]))
    return error, magnitude
