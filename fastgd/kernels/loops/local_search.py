"""State, bounds and trial points shared by the L-BFGS and Levenberg-Marquardt searches."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.loops.user_objectives import MAX_ABS_X
from fastgd.runtime.jit import inlined
from fastgd.runtime.memory import Array

# Values of `init_stage`. A RESTARTED run keeps its history, but must be evaluated again.
NEW_RUN, RESTARTED, INITIALIZED = range(3)
# Values of `factor_kind`, the preconditioner of L-BFGS: none, the Cholesky factor of a shifted or a
# positive definite Hessian, or a BFGS inverse.
NO_FACTOR, SHIFTED, DEFINITE, BFGS_INVERSE = range(4)

SearchState = Any  # A SEARCH_STATE_DTYPE record, whose fields numba exposes as attributes.
SEARCH_STATE_DTYPE = np.dtype(
    [
        ("init_stage", np.int64),
        ("has_kinks", np.int64),  # f has kinks, across which a Hessian is misleading.
        ("pair_count", np.int64),
        ("newest_slot", np.int64),
        ("age", np.int64),  # Steps since the Hessian was computed.
        ("factor_kind", np.int64),
        ("stall_count", np.int64),  # Consecutive steps with negligible progress.
        ("check_countdown", np.int64),  # Steps until the next check for a minimum.
        ("value", np.float64),
        ("damping", np.float64),
    ]
)

# The first rows of a run's `vectors`.
GRADIENT, TRIAL, TRIAL_GRADIENT, DIRECTION, FREE, SCALE, SCRATCH, ZERO = range(8)
VECTOR_COUNT = 8
RELATIVE_NOISE = 2.0**-49  # Relative rounding error of an objective value.
ARMIJO_FRACTION = 1e-4  # Fraction of the predicted decrease that a step must achieve.


class SearchBatch(NamedTuple):
    """The workspaces and settings of a batch of consecutive runs, starting at `first_run`."""

    states: Array
    vectors: Array
    matrices: Array
    bounds: Array  # Rows of lower and upper bounds; both are zero in the padding.
    variable_count: int
    first_run: int
    tol: float
    difference_step: float  # Relative step for finite differences of the gradient.
    # The relative decrease that is not worth a Python call; 0 if gradients are compiled.
    value_resolution: float
    noise: float  # Absolute noise in the objective, beyond rounding error.


@inlined
def mark_free_variables(x: Array, vectors: Array, bounds: Array, variable_count: int) -> bool:
    """Mark the variables with no active bound in row FREE. Return whether that set changed."""
    changed = False
    for j in range(variable_count):
        g = vectors[GRADIENT, j]
        is_bound_active = (x[j] <= bounds[0, j] and g >= 0.0) or (x[j] >= bounds[1, j] and g <= 0.0)
        is_bound_active = is_bound_active and (g != 0.0 or bounds[0, j] == bounds[1, j])
        changed |= vectors[FREE, j] == is_bound_active
        vectors[FREE, j] = not is_bound_active
    return changed


@inlined
def get_variable_scale(iterates: Array, j: int) -> float:
    """Return the maximum of |x[j]| so far, or 1 if that is 0."""
    return iterates[MAX_ABS_X, j] if iterates[MAX_ABS_X, j] > 0.0 else 1.0


@inlined
def make_trial_point(
    x: Array, step_length: float, vectors: Array, bounds: Array, variable_count: int
) -> float:
    """Write the projected step to row TRIAL, and return the first-order change in the objective."""
    predicted_change = 0.0
    for j in range(variable_count):
        vectors[TRIAL, j] = min(
            max(x[j] + step_length * vectors[DIRECTION, j], bounds[0, j]), bounds[1, j]
        )
        predicted_change += vectors[GRADIENT, j] * (vectors[TRIAL, j] - x[j])
    return predicted_change
