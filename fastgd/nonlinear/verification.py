"""Verification of finished runs against the user's real function.

A run that fails is rewound to the best point at which its objective could be trusted, and continues
from there by differences.
"""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from fastgd import budget
from fastgd.compiler.differences import get_test_direction
from fastgd.kernels.loops.local_search import RELATIVE_NOISE
from fastgd.kernels.loops.monitor import (
    AT_DISCONTINUITY,
    AT_POLE,
    DIVERGED,
    MINIMUM,
    NOISE_LIMITED,
    PRECISION_LOSS,
    RUNNING,
)
from fastgd.kernels.loops.user_objectives import CURRENT_X
from fastgd.kernels.loops.verification import make_test_step
from fastgd.nonlinear.accuracy_checks import (
    find_missed_descent,
    generate_lower_points,
    has_lost_precision,
    is_piecewise_constant,
)
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.differentiable import VALUE_MISMATCH, DifferentiableFunction
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.local_search import LocalSearch
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.nonlinear.saddle_check import create_probe
from fastgd.nonlinear.singularities import is_at_discontinuity
from fastgd.nonlinear.status import UNFINISHED_STATUSES
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array

DERIVATIVE_MISMATCH = "its traced derivative disagrees with its values"
_ROUNDING_ERROR = "the compiled search followed its rounding error"
_MAX_PATH_POINTS = 128
_MAX_AXES = 64  # With more variables, a search by differences looks for a lower point.
# Relative to x. The long ones serve a variable that is still far below its natural scale.
_LONG_STEPS, _SHORT_STEPS = (100.0, 1.0), (1e-2, 1e-4)
_GRACE_SECONDS = 0.25
_MAX_RESTARTS = 2  # Of one run.
_SAMPLED_RUNS = 3  # Those of highest loss, and as many again over all ranks.
_RUNS_PER_SAMPLE = 1000  # The sample grows by one for this many runs.


def extend_deadline(deadline: float) -> float:
    """Return the deadline for a phase that completes a result, and so runs even after a timeout."""
    return max(deadline, time.monotonic()) + _GRACE_SECONDS


class Iterate(NamedTuple):
    step: int
    x: Array
    value: float


class RunVerifier(Protocol):
    def verify_runs(self, log: MultistartLog, *, can_continue: bool) -> bool:
        """Correct `log` in place, and return whether some of its runs must continue."""


class Verifier:
    """Corrects the objectives and statuses in `MultistartLog`, in place."""

    def __init__(
        self, function: DifferentiableFunction, stopping: StoppingCriteria, *, is_search: bool
    ) -> None:
        """`is_search` is False for a descent, whose runs are repeated and never rewound."""
        self.function, self.stopping, self.is_search = function, stopping, is_search
        self._restarts: dict[int, list[Iterate]] = {}
        self._trace_error: str | None = None

    @np.errstate(all="ignore")
    def _verify_sample(self) -> None:
        log = self._log
        if log.run_count > 1:
            traced = log.monitors["loss"][best := log.best_run]
            if not self._verify_each(_sample_runs(log, best)):
                self._verify_each(range(log.run_count))
            elif log.best_run not in self._verified:
                log.select_best(best, traced)
        while (best := log.best_run) not in self._verified:
            traced = log.monitors["loss"][best]
            if self._verify_run(best):
                log.select_best(best, traced)
            else:
                self._verify_each(range(log.run_count))

    def verify_runs(self, log: MultistartLog, *, can_continue: bool) -> bool:
        """Verify the best run and a sample of the others; or all, if any of those fails.

        Return whether some runs must continue, for which the function now runs in Python.
        """
        self._log, self._trace_error = log, None
        self._verified: set[int] = set()
        deadline = extend_deadline(self.stopping.deadline if can_continue else 0.0)
        with suppress(budget.BudgetExhaustedError), budget.WorkBudget(deadline):
            self._verify_sample()
        if not (self._trace_error and can_continue):
            return False
        if not self.function.trace_error:
            if isinstance(self.function, UserFunction):  # A callback may have changed f(start).
                del self.function.initial_outputs
            self.function.fall_back_to_python(self._trace_error, self.function.start.copy())
        return True

    def _verify_each(self, indices: Iterable[int]) -> bool:
        """Verify runs, and return whether all of them are valid."""
        all_valid = True
        for index in indices:
            if self._trace_error and not self.is_search:  # Every run will be repeated.
                break
            if index not in self._verified:
                all_valid &= self._verify_run(index)
        return all_valid

    def _verify_run(self, index: int) -> bool:
        """Replace the run's objective by the real one. Return whether the run is valid."""
        function, log = self.function, self._log
        self._verified.add(index)
        x, monitor = log.get_x(index), log.monitors[index]
        status, traced = int(monitor["status"]), float(monitor["loss"])
        is_running = status in UNFINISHED_STATUSES
        if is_running and (math.isnan(traced) or function.trace_error):
            return True
        if not math.isfinite(sum(x.tolist())):
            return True
        function.select_run(index)
        step, direction = np.empty(x.size), get_test_direction(x.size)
        has_unmoved_variable = make_test_step(log.iterates[index], direction, function.bounds, step)
        value, agrees, is_smooth = function.compare_with_trace(
            x, traced, None if is_running or status == DIVERGED else step
        )
        if status == DIVERGED:
            if not agrees:
                self._reject_run(index, VALUE_MISMATCH)
            return agrees
        monitor["loss"], decrease = value, self._get_start_value(index) - value
        if not is_smooth:  # Then the tolerance for cancellation may hide any mismatch.
            agrees &= not abs(value - traced) > 1e-6 * (abs(value) + abs(decrease)) + 1e-12
        elif status != MINIMUM:  # Terms that have cancelled to a constant also pass for smooth.
            is_smooth = not is_piecewise_constant(function, x, log.get_start(index))
        if not (is_smooth or (is_running and agrees)) and self._is_rounding_error(index, x, value):
            self._reject_run(index, _ROUNDING_ERROR)
        elif not (agrees and value < math.inf) or (
            has_unmoved_variable and self._trace_ignores_variable(x)
        ):
            self._reject_run(index, VALUE_MISMATCH)
        elif self.is_search and decrease < 0:
            return self._restore_start(index, value)
        elif is_smooth or is_running or status == AT_POLE:
            return True
        elif function.trace_error:
            return status != MINIMUM or self._verify_no_discontinuity(index)
        elif lower := find_missed_descent(function, x, value, step, decrease):
            self._restart_run(index, Iterate(int(monitor["epoch"]), *lower), DERIVATIVE_MISMATCH)
        else:
            return True
        return False

    def _get_start_value(self, index: int) -> float:
        return float(self._log.initial_values[index])

    def _trace_ignores_variable(self, x: Array) -> bool:
        """A variable that never moved may be one that the trace does not depend on."""
        function = self.function
        return not (function.trace_error or self._log.last_epoch == 0 or function.agrees_near(x))

    def _is_rounding_error(self, index: int, x: Array, value: float) -> bool:
        return has_lost_precision(
            self.function, x, value, self._log.get_start(index), self._get_start_value(index)
        )

    def _verify_no_discontinuity(self, index: int) -> bool:
        """Differences across a discontinuity inflate the Jacobian, which shortens the last step."""
        # Only the kernel for curves reports a minimum from differences alone.
        is_blocked = isinstance(self.function, UserCurve) and is_at_discontinuity(
            create_probe(self.function, self._log, index)
        )
        if is_blocked:
            self._log.statuses[index] = AT_DISCONTINUITY
        return not is_blocked

    def _restore_start(self, index: int, value: float) -> bool:
        """Rewind a run that ended above its start. A rounding error leaves its status valid."""
        start = self._log.get_start(index)
        start_value = self.function.evaluate_directly(start)
        if not value > start_value:
            return True
        status = int(self._log.statuses[index])
        is_negligible = (
            value - start_value <= 1e3 * RELATIVE_NOISE * abs(value) + 10 * self.function.noise
        )
        step = int(self._log.monitors["epoch"][index])
        is_valid = is_negligible or status in UNFINISHED_STATUSES
        self._log.rewind(index, step, start, start_value, status if is_valid else PRECISION_LOSS)
        return is_valid

    def _replay_run(self, index: int, first: Iterate) -> list[Iterate]:
        """Return the run's iterates after `first`, which were not stored, by repeating it."""
        step_count = int(self._log.monitors["epoch"][index]) - first.step
        stopping = self.stopping
        stopping = StoppingCriteria(
            stopping.rule, stopping.tol, step_count, stopping.max_time, stopping.start_time
        )
        stride, path = 1 + step_count // _MAX_PATH_POINTS, list[Iterate]()
        search = LocalSearch(self.function, first.x[None], stopping, 1, is_nested=True)

        def record_iterate() -> None:
            if search.log.epoch % stride == 0:
                step = int(search.log.monitors["epoch"][0])
                path.append(Iterate(first.step + step, search.log.get_x(0), search.log.loss))

        run_solver(search, stopping, [record_iterate], False)
        return path

    def _find_trusted_iterate(self, index: int) -> Iterate:
        """Return the run's best iterate at which f is accurate, and agrees with its trace."""
        function, start = self.function, self._log.get_start(index)
        restarts = self._restarts.get(index)
        best = first = (
            restarts[-1] if restarts else Iterate(0, start, function.evaluate_directly(start))
        )
        with suppress(budget.BudgetExhaustedError):
            function.reset_noise()
            for step, x, traced in reversed(self._replay_run(index, first)):
                value = function.evaluate_directly(x)
                agrees = abs(value - traced) <= 1e-7 * abs(value)
                if value < best.value and agrees and not self._is_rounding_error(index, x, value):
                    best = Iterate(step, x, value)
        function.reset_noise()
        return best

    def _find_restart_iterate(self, index: int, iterate: Iterate) -> Iterate | None:
        """Return an accurate point to continue from, or None if f is flat at `iterate`."""
        step, x, value = iterate
        decrease = self._get_start_value(index) - value
        generate_points = partial(
            generate_lower_points, self.function, x, value, self._log.get_x(index), decrease
        )
        for point in generate_points(_LONG_STEPS + _SHORT_STEPS):
            if not self._is_rounding_error(index, *point):
                return Iterate(step, *point)
        # Only a long step is expected to reach rounding error.
        return iterate if any(generate_points(_SHORT_STEPS)) else None

    def _is_subnormal_pole(self, index: int) -> bool:
        """Return whether underflow, which a trace rounds differently, explains a pole's mismatch.

        Any other pole that f does not confirm is rounding error in the trace.
        """
        return (
            self._log.statuses[index] == AT_POLE
            and isinstance(self.function, UserFunction)
            and self.function.has_range_error(self._log.get_x(index))
        )

    def _reject_run(self, index: int, reason: str) -> None:
        """Handle a run whose final objective cannot be trusted."""
        log = self._log
        if self.is_search:
            iterate = self._find_trusted_iterate(index)
            has_ended = log.statuses[index] not in UNFINISHED_STATUSES
            if reason == _ROUNDING_ERROR and has_ended and iterate.x.size <= _MAX_AXES:
                with suppress(budget.BudgetExhaustedError):
                    if not (restart := self._find_restart_iterate(index, iterate)):
                        log.rewind(index, *iterate, NOISE_LIMITED)
                        return
                    iterate = restart
            if reason != _ROUNDING_ERROR and self._is_subnormal_pole(index):
                log.rewind(index, *iterate, AT_POLE)
                return
        else:
            monitor = log.monitors[index]
            iterate = Iterate(int(monitor["epoch"]), log.get_x(index), float(monitor["loss"]))
            start_value = self._get_start_value(index)
            if monitor["status"] != DIVERGED and not iterate.value <= start_value:
                log.rewind(index, 0, log.get_start(index), start_value, monitor["status"])
        self._restart_run(index, iterate, reason)

    def _restart_run(self, index: int, iterate: Iterate, reason: str) -> None:
        restarts = self._restarts.setdefault(index, [])
        # Differences from the same point would fail again in the same way.
        has_progressed = not restarts or iterate.value < restarts[-1].value
        may_retry = self.is_search and has_progressed and len(restarts) < _MAX_RESTARTS
        is_final = bool(self.function.trace_error) and not may_retry
        restarts.append(iterate)
        if not is_final:
            self._trace_error = self._trace_error or reason
        if self.is_search:
            self._log.rewind(index, *iterate, PRECISION_LOSS if is_final else RUNNING)
        elif self._log.statuses[index] not in (RUNNING, DIVERGED):
            self._log.statuses[index] = PRECISION_LOSS


def _sample_runs(log: MultistartLog, best_run: int) -> list[int]:
    """Return the indices of the best run, those of highest loss, others of all ranks, and a NaN.

    Runs that share an optimum count as one: their losses, or the points at which they found a
    minimum, are equal in single precision.
    """
    losses, ranked = np.unique(log.monitors["loss"].astype(np.float32), return_index=True)
    count = losses.size - math.isnan(losses[-1])
    size = _SAMPLED_RUNS + count // _RUNS_PER_SAMPLE
    lower_count = max(count - size, 0)
    lower = ranked[:lower_count][:: -(lower_count // size + 1)]
    distinct_runs: dict[bytes | int, int] = {}
    for index in best_run, *ranked[lower_count:].tolist(), *lower.tolist():
        point = log.iterates[index, CURRENT_X].astype(np.float32).tobytes()
        distinct_runs.setdefault(point if log.statuses[index] == MINIMUM else index, index)
    return [*distinct_runs.values()]
