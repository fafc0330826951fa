"""Classes of the status codes in `kernels.loops.monitor`, and the `Termination` of each code."""

import numpy as np

from fastgd.kernels.loops.monitor import (
    AT_DISCONTINUITY,
    AT_POLE,
    CONVERGED,
    DIVERGED,
    IDLE,
    INFEASIBLE,
    MINIMUM,
    NOISE_LIMITED,
    OSCILLATING,
    PRECISION_LOSS,
    PROBED_MINIMUM,
    RUNNING,
    STALLED,
    STATIONARY,
    STATUS_COUNT,
    UNBOUNDED,
    UNVERIFIED,
)
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination, make_stall_termination

OPTIMAL_STATUSES = MINIMUM, PROBED_MINIMUM, NOISE_LIMITED
UNFINISHED_STATUSES = RUNNING, IDLE, UNVERIFIED
# The same classes as masks that an array of statuses can index, which is far faster than `np.isin`.
IS_OPTIMAL = np.array([status in OPTIMAL_STATUSES for status in range(STATUS_COUNT)])
IS_UNFINISHED = np.array([status in UNFINISHED_STATUSES for status in range(STATUS_COUNT)])
UNBOUNDED_VALUE = -1e300  # An objective at or below this counts as minus infinity.

_TERMINATIONS = {
    PROBED_MINIMUM: Termination(
        "converged", "Converged: the point is flat or has a corner, and none nearby is better."
    ),
    STATIONARY: Termination(
        "stationary",
        "The gradient is zero here, but this is a saddle, a plateau or the wrong kind of extreme. "
        "Start elsewhere, or use method='auto'.",
    ),
    UNBOUNDED: Termination(
        "unbounded",
        "There is no finite optimum this way: the objective improves for ever. Set bounds.",
    ),
    STALLED: Termination(
        "budget", "The descent stalled short of an optimum: f is too rough or noisy here."
    ),
    NOISE_LIMITED: Termination(
        "converged", "Converged: what is left to gain is lost in f's noise."
    ),
    OSCILLATING: Termination(
        "budget",
        "The steps oscillate: they return to the same points for ever. Lower learning_rate.",
    ),
    AT_DISCONTINUITY: Termination(
        "budget",
        "The search is blocked where f jumps to infinity, NaN or a large constant, and the "
        "objective may still improve along that boundary. Express it by bounds, by the "
        "constraints option of minimize, or by a change of variables.",
    ),
    AT_POLE: Termination(
        "unbounded",
        "There is no finite optimum this way: the objective improves without limit as a scale "
        "collapses to zero. Bound that scale away from zero, or start elsewhere.",
    ),
    PRECISION_LOSS: Termination(
        "budget",
        "The search stopped short of an optimum: beyond this point, rounding error dominates f. "
        "Rewrite f to avoid the cancellation, or set bounds.",
    ),
    INFEASIBLE: Termination(
        "infeasible",
        "No feasible point was found, from this start or near its end. Check that the constraints "
        "and bounds are consistent, or start elsewhere.",
    ),
    DIVERGED: Termination("diverged", "The objective became NaN or blew up."),
}


def make_termination(monitor: np.void, stopping: StoppingCriteria) -> Termination | None:
    """Return the termination of a run from its MONITOR_DTYPE record, or None if unfinished."""
    status = int(monitor["status"])
    if status == MINIMUM:
        gap = max(0.0, float(monitor["gap"]))
        message = f"Converged: the objective is an estimated {gap:.1e} from a local optimum."
        return Termination("converged", message, gap)
    if status == CONVERGED and not monitor["loss"] <= UNBOUNDED_VALUE:
        return make_stall_termination(stopping)
    return _TERMINATIONS.get(UNBOUNDED if status == CONVERGED else status)
