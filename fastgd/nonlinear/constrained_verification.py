"""Verification of constrained runs against the user's real objective and constraint functions."""

import math
from contextlib import suppress

import numpy as np

from fastgd import budget
from fastgd.compiler.differences import get_test_direction
from fastgd.kernels.loops.monitor import DIVERGED, RUNNING
from fastgd.kernels.loops.user_objectives import CURRENT_X
from fastgd.kernels.loops.verification import make_test_step
from fastgd.nonlinear.constrained_log import ConstrainedLog
from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.differentiable import TRACE_TOLERANCE, VALUE_MISMATCH
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.nonlinear.status import OPTIMAL_STATUSES
from fastgd.nonlinear.verification import DERIVATIVE_MISMATCH, extend_deadline
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array


def _compare_function(
    function: UserFunction, x: Array, traced_value: float, step: Array | None
) -> tuple[float, str | None]:
    """Return the real value at x, and the reason to distrust the trace, if any."""
    value, value_agrees, derivative_agrees = function.compare_with_trace(x, traced_value, step)
    if not value_agrees:
        return value, VALUE_MISMATCH
    if derivative_agrees or step is None or function.trace_error:
        return value, None
    # A kink, a high-order minimum or the edge of the domain fails at x, but not at a generic point.
    for multiple in 100.0, 1e4, -1e3:
        point = function.clip_to_bounds(x + multiple * step)
        point_step = function.clip_to_bounds(point + 0.1 * step) - point
        traced_value = function.evaluate(point)[0]
        comparison = function.compare_with_trace(point, traced_value, point_step)
        if not comparison.value_agrees:
            return value, VALUE_MISMATCH
        if comparison.derivative_agrees or not math.isfinite(comparison.value):
            return value, None
    return value, DERIVATIVE_MISMATCH


class ConstrainedVerifier:
    """Replaces the objectives in a log by the real ones, and restarts runs if a trace is wrong."""

    def __init__(
        self, function: UserFunction, constraints: ConstraintSet, stopping: StoppingCriteria
    ) -> None:
        self.function, self.constraints, self.stopping = function, constraints, stopping

    def _compare_constraints(
        self, log: ConstrainedLog, run: int, x: Array, step: Array | None
    ) -> str | None:
        """Return the reason to distrust the trace of the constraints, if any."""
        constraints, function = self.constraints, self.constraints.function
        if not function or function.trace_error:
            return None
        rows = slice(constraints.linear_count, constraints.row_count)
        tolerances = log.get_tolerances(run)[rows]
        weights = get_test_direction(tolerances.size) / np.maximum(tolerances, 1e-100)
        point = np.concatenate([x, weights])
        traced_sum, gradient = function.evaluate(point)
        function.clear_cache()
        values = function.compute_values(x)
        errors = np.abs(values - gradient[x.size :]) - TRACE_TOLERANCE * np.abs(values)
        if step is not None:  # The run claims to be feasible.
            lower, upper = constraints.limits[:, rows]
            errors = np.maximum(errors, np.maximum(lower - values, values - upper))
            step = np.concatenate([step, np.zeros(weights.size)])
        if not (errors <= tolerances).all():
            return VALUE_MISMATCH
        return _compare_function(function, point, traced_sum, step)[1]

    def _verify_run(self, log: ConstrainedLog, run: int) -> tuple[UserFunction, str] | None:
        """Return the function whose trace is wrong at the run's end, with the reason; or None."""
        x, monitor, step = log.get_x(run), log.monitors[run], None
        status, traced_value = int(monitor["status"]), float(monitor["loss"])
        if status == DIVERGED or not math.isfinite(traced_value):
            return None
        if status in OPTIMAL_STATUSES:
            step = np.empty(x.size)
            make_test_step(
                log.iterates[run], get_test_direction(x.size), self.function.bounds, step
            )
        monitor["loss"], reason = _compare_function(self.function, x, traced_value, step)
        if reason:
            return self.function, reason
        if reason := self._compare_constraints(log, run, x, step):
            assert self.constraints.function
            return self.constraints.function, reason
        return None

    def _find_mismatch(self, log: ConstrainedLog) -> tuple[UserFunction, str] | None:
        """Verify the best run, and then one of the runs at each other end point."""
        best_run = log.best_run
        traced_value = log.monitors["loss"][best_run]
        if (mismatch := self._verify_run(log, best_run)) or log.run_count == 1:
            return mismatch
        log.select_best(best_run, traced_value)
        best_value = log.monitors["loss"][best_run]
        points = log.iterates[:, CURRENT_X].astype(np.float32)
        for run in np.unique(points, axis=0, return_index=True)[1].tolist():
            budget.charge_work(0)
            if (points[run] != points[best_run]).any() and (mismatch := self._verify_run(log, run)):
                return mismatch
        log.select_best(best_run, best_value - TRACE_TOLERANCE * abs(best_value))
        return None

    @np.errstate(all="ignore")
    def verify_runs(self, log: MultistartLog, *, can_continue: bool) -> bool:
        """Return whether the runs must continue, for which a function now runs in Python."""
        assert isinstance(log, ConstrainedLog)
        mismatch, deadline = None, extend_deadline(self.stopping.deadline if can_continue else 0.0)
        with suppress(budget.BudgetExhaustedError), budget.WorkBudget(deadline):
            mismatch = self._find_mismatch(log)
        if not mismatch:
            return False
        log.statuses[log.statuses != DIVERGED] = RUNNING
        if not can_continue:
            return False
        function, reason = mismatch
        function.fall_back_to_python(reason, function.start.copy())
        for run in range(log.run_count):
            # The wrong trace may have led the run outside the real functions' domain.
            x = log.get_x(run)
            values = self.constraints.function.compute_values(x) if self.constraints.function else 0
            if not np.isfinite(self.function.evaluate_directly(x) + values).all():
                start = log.get_start(run)
                log.rewind(run, 0, start, self.function.evaluate_directly(start), RUNNING)
        return True
