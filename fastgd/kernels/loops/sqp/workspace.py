"""The problem that SQP solves, and the state of one run.

A constraint index k counts the linear rows, then the nonlinear rows, and then the variables, whose
limits are their bounds. The Lagrangian is f - sum(multiplier * value), so a multiplier is positive
at a lower limit and negative at an upper one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.linalg.dense import dot
from fastgd.kernels.loops.user_objectives import FunctionObjective
from fastgd.runtime.calls import FunctionPointer, call_function_pointer
from fastgd.runtime.jit import Record, inlined, record
from fastgd.runtime.memory import Array

SQP_STATE_DTYPE = np.dtype(
    [
        ("init_stage", np.int64),
        ("age", np.int64),  # Steps since the Hessian was computed.
        ("active_count", np.int64),  # The size of the subproblem's active set.
        ("check_count", np.int64),  # Undamped Hessians computed at the current point.
        ("failed_check_count", np.int64),
        ("stall_count", np.int64),  # Consecutive steps with negligible progress.
        ("failure_count", np.int64),  # Failed line searches since the last progress.
        ("short_step_count", np.int64),  # Steps that the line search cut severely.
        ("shifted_count", np.int64),  # Consecutive Hessians that were not positive definite.
        ("penalty_increase_count", np.int64),
        ("restoration_count", np.int64),  # Restarts from a feasible point, after infeasible ends.
        ("is_stationary", np.int64),  # The first-order conditions hold.
        ("value", np.float64),
        ("max_abs_value", np.float64),
        ("gradient_scale", np.float64),  # The largest entry of the scaled gradient.
        ("damping", np.float64),  # Relative to `gradient_scale`.
    ]
)

# Rows of `SqpWorkspace.vectors`, which have an entry for each variable.
(
    GRADIENT,
    TRIAL,
    TRIAL_GRADIENT,
    DIRECTION,
    CORRECTION,  # The second-order correction of DIRECTION.
    SCALE,  # The variable's magnitude: the larger of |x| and MIN_SCALE.
    MIN_SCALE,
    EQUILIBRATION,  # Scales the model Hessian to a unit diagonal.
    LAGRANGIAN_GRADIENT,
    PROJECTION,
    PRIMAL_STEP,
    DUAL_STEP,
    VECTOR_COUNT,
) = range(13)

# Rows of `SqpWorkspace.rows`, which have an entry for each constraint index.
(
    VALUE,
    TRIAL_VALUE,
    NORM,  # The 1-norm of the scaled gradient.
    MAGNITUDE,  # The size of the terms, which sets the rounding error.
    MULTIPLIER,  # Of the last subproblem.
    ESTIMATE,  # The multiplier in the Hessian of the Lagrangian.
    MAX_MULTIPLIER,  # The elastic penalty: beyond it, the subproblem accepts a violation.
    WEIGHT,  # Of the violation, in the merit function.
    TARGET,  # The limit at which the subproblem holds the constraint.
    MEMBERSHIP,  # INACTIVE, ACTIVE or REDUNDANT.
    ROW_COUNT,
) = range(11)
INACTIVE, ACTIVE, REDUNDANT = range(3)

MODEL, FACTOR, BASIS, MATRIX_COUNT = range(4)  # The matrices of a run.
# Columns of `ConstraintBatch.reports`: the largest relative violation, its constraint index, its
# absolute size, and the change in f that violations and rounding error can account for.
# After REPORT_SIZE, each row has the violation that a tolerance of 1 allows.
RELATIVE_VIOLATION, VIOLATED_INDEX, VIOLATION, UNCERTAINTY, REPORT_SIZE = range(5)
_POLLED_SIZE = 256  # With this many constraint indices, one step may outlast a time slice.


class ConstrainedProblem(NamedTuple):
    """The functions of a problem, with the buffers of one thread."""

    objective: FunctionObjective
    # The function w . c(x) of (x, w). Its gradient is J'w, followed by the nonlinear rows c(x).
    weighted_sum: FunctionObjective
    buffers: Array  # The argument and the gradient of `weighted_sum`.
    poll: FunctionPointer  # A Python callback that raises on Ctrl-C and at the deadline.


class ConstraintBatch(NamedTuple):
    """The arrays that constraints add to a `SearchBatch`."""

    limits: Array  # Rows of lower and upper limits, by constraint index.
    rows: Array
    jacobians: Array  # The linear rows are filled in advance.
    active_sets: Array
    reports: Array  # One row for every run, not only those of this batch.
    linear_count: int
    hessian_period: int
    feasibility_tol: float


@record
class SqpWorkspace(Record):
    """One run's views of the arrays of its batch."""

    state: Any
    x: Array
    vectors: Array
    matrices: Array
    rows: Array
    jacobian: Array
    active_set: Array
    limits: Array
    variable_count: int
    linear_count: int
    poll: FunctionPointer

    def multiply_row(self, k: int, vector: Array) -> float:
        """Return the product of constraint k's gradient and `vector`."""
        row_count = self.jacobian.shape[0]
        return dot(self.jacobian[k], vector) if k < row_count else vector[k - row_count]

    def measure_violation(self, k: int, value: float) -> float:
        """Return the distance of `value` from constraint k's limits; infinite if not finite."""
        if not math.isfinite(value):
            return math.inf
        return max(self.limits[0, k] - value, value - self.limits[1, k], 0.0)

    def measure_distance(self, k: int) -> float:
        """Return the distance from constraint k's VALUE to its nearer limit, on either side."""
        value = self.rows[VALUE, k]
        return min(abs(value - self.limits[0, k]), abs(value - self.limits[1, k]))

    def clip_variable(self, j: int, value: float) -> float:
        k = self.jacobian.shape[0] + j
        return min(max(value, self.limits[0, k]), self.limits[1, k])

    def is_equality(self, k: int) -> bool:
        return self.limits[0, k] == self.limits[1, k]

    def poll_interrupt(self, iteration: int) -> None:
        if self.rows.shape[1] >= _POLLED_SIZE and iteration % 32 == 31:
            call_function_pointer(self.poll, (iteration,))


@inlined
def copy_vector(source: Array, target: Array) -> None:
    for j in range(target.size):
        target[j] = source[j]


@inlined
def clear_vector(vector: Array) -> None:
    for j in range(vector.size):
        vector[j] = 0.0


@inlined
def get_violation_unit(magnitude: float) -> float:
    """Return the violation that a tolerance of 1 allows: absolute, unless the terms are extreme."""
    return min(magnitude, 1.0) + 1e-4 * magnitude + 1e-300
