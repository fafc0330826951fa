"""A run's status code, loss history and stopping rules, compiled so that epochs need no Python."""

import numpy as np

from fastgd.runtime.jit import Record, inlined, kernel, record
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, broadcast_scalar, sqrt, sum_lanes

# The status codes of a run. `nonlinear.termination` maps them to `Termination`.
# Set by `Monitor`:
RUNNING = 0
CONVERGED = 1  # The run met its stopping criterion.
DIVERGED = 2
# Used by the search kernels:
MINIMUM = 3  # The Hessian is positive definite, and the Newton step is within the tolerance.
UNVERIFIED = 4  # The kernel has stopped, and Python must classify the point.
IDLE = 5  # At an optimum, but counting steps because `tol` is None.
# Set in Python:
PROBED_MINIMUM = 6  # The Hessian is inconclusive, but no nearby point is lower.
STATIONARY = 7  # A saddle point, a plateau or a maximum.
UNBOUNDED = 8
STALLED = 9
NOISE_LIMITED = 10  # The remaining decrease is below the noise in f.
OSCILLATING = 11
AT_DISCONTINUITY = 12
AT_POLE = 13
PRECISION_LOSS = 14  # Rounding error dominates f beyond this point.
INFEASIBLE = 15
STATUS_COUNT = 16

BY_TARGET, BY_STEP, BY_LOSS = range(3)  # Stopping criteria.
HISTORY_LIMIT = 10_000

MONITOR_DTYPE = np.dtype(
    [
        ("epoch", np.int64),
        ("status", np.int64),
        ("rule", np.int64),
        ("stall_count", np.int64),  # Consecutive epochs that met the stopping criterion.
        ("stall_limit", np.int64),  # The number of such epochs that ends the run.
        ("stride", np.int64),  # The history holds every stride-th epoch; a power of two.
        ("tol", np.float64),
        ("target", np.float64),  # A loss at or below this ends the run.
        ("divergence_threshold", np.float64),  # A loss above this is divergence.
        ("loss", np.float64),
        ("best", np.float64),
        ("gap", np.float64),
        # How many parameters the history holds, in the rows after the loss.
        ("tracked_count", np.int64),
    ]
)


_DEFAULT_STATE = dict.fromkeys(MONITOR_DTYPE.names or (), 0.0) | {"stride": 1, "stall_limit": 1}


def make_monitor_state(**fields: float) -> tuple[float, ...]:
    """Return a MONITOR_DTYPE record as a tuple, which is much faster to assign than its fields."""
    return tuple((_DEFAULT_STATE | fields).values())


@record
class Monitor(Record):
    state: Array  # One MONITOR_DTYPE record.
    # Row 0 is the loss, and later rows are parameters. All are decimated by 2 when full.
    losses: Array
    origin: Array  # The BY_STEP criterion measures the norm of the parameters from this point.

    def record(self, loss: float, theta: Array) -> None:
        """Record an epoch that ended at `loss`, and test it for divergence and the target."""
        current, capacity = self.state[0], self.losses.shape[1]
        current.epoch += 1
        current.loss = loss
        if current.epoch == capacity * current.stride:
            for row in range(self.losses.shape[0]):
                for index in range(capacity // 2):
                    self.losses[row, index] = self.losses[row, 2 * index]
            current.stride *= 2
        if current.epoch & (current.stride - 1) == 0:
            history_index = current.epoch // current.stride
            self.losses[0, history_index] = loss
            for j in range(current.tracked_count):
                self.losses[1 + j, history_index] = theta[0, j]
        if not loss <= current.divergence_threshold:
            current.status = DIVERGED
        elif loss <= current.target:
            current.status = CONVERGED

    def check_convergence(self, theta: Array, previous: Array) -> None:
        """Apply the BY_STEP or BY_LOSS criterion to the epoch just recorded."""
        current = self.state[0]
        if current.rule == BY_TARGET or current.status != RUNNING:
            return
        if current.rule == BY_STEP:
            step_norm = _compute_distance(theta, previous)
            within_tolerance = step_norm <= current.tol * _compute_distance(theta, self.origin)
        else:
            within_tolerance = current.best - current.loss <= current.tol * abs(current.best)
            current.best = min(current.best, current.loss)
        current.stall_count = current.stall_count + 1 if within_tolerance else 0
        if current.stall_count >= current.stall_limit:
            current.status = CONVERGED


@inlined
def _compute_distance(a: Array, b: Array) -> float:
    squares = broadcast_scalar(0.0)
    for k in range(a.shape[0]):
        for j in range(0, a.shape[1], LANES):
            difference = a[k][lane_slice(j)] - b[k][lane_slice(j)]
            squares += difference * difference
    return sqrt(sum_lanes(squares))


@kernel
def record_epoch(monitor: Monitor, loss: float, theta: Array, previous: Array) -> None:
    """Record an epoch and test convergence, for solvers that take their steps in Python."""
    monitor.record(loss, theta)
    monitor.check_convergence(theta, previous)
