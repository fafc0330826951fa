"""The mapping from the kernels' status codes to `Termination`."""

import math

import numpy as np
import pytest

from fastgd.kernels.loops.monitor import CONVERGED, MONITOR_DTYPE, STATUS_COUNT, make_monitor_state
from fastgd.nonlinear.status import OPTIMAL_STATUSES, UNFINISHED_STATUSES, make_termination
from fastgd.optimize.stopping import StoppingCriteria


def get_termination(status, loss=1.0):
    monitors = np.array([make_monitor_state(status=status, loss=loss)], MONITOR_DTYPE)
    return make_termination(monitors[0], StoppingCriteria("step", 1e-8, None, math.inf, 0.0))


@pytest.mark.parametrize("status", range(STATUS_COUNT))
def test_every_final_status_has_a_termination(status):
    termination = get_termination(status)
    assert (termination is None) == (status in UNFINISHED_STATUSES)
    is_converged = termination is not None and termination.status == "converged"
    assert is_converged == (status in (*OPTIMAL_STATUSES, CONVERGED))


def test_a_run_that_reaches_minus_infinity_is_unbounded():
    assert get_termination(CONVERGED, -math.inf).status == "unbounded"
