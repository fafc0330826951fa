"""`method="auto"` under constraints: SQP, and a status for each end that it cannot certify.

The test is to search again from nearby points. Those runs leave a saddle, a maximum or an
inflection, and return to a minimum, even one that is flat or has a kink.
"""

import math
from collections import Counter
from functools import cached_property

import numpy as np

from fastgd.compiler.frontend.tracing import Tracing
from fastgd.kernels.loops.local_search import RESTARTED
from fastgd.kernels.loops.monitor import (
    AT_POLE,
    DIVERGED,
    INFEASIBLE,
    PROBED_MINIMUM,
    RUNNING,
    STALLED,
    STATIONARY,
    UNBOUNDED,
    record_epoch,
)
from fastgd.kernels.loops.sqp.search import MAX_GROWTH
from fastgd.kernels.loops.sqp.workspace import (
    MULTIPLIER,
    NORM,
    RELATIVE_VIOLATION,
    SCALE,
    UNCERTAINTY,
)
from fastgd.kernels.loops.user_objectives import CURRENT_X, MAX_ABS_X
from fastgd.nonlinear.constrained_log import ConstrainedLog
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.gradient_sampling import find_descent_direction
from fastgd.nonlinear.saddle_check import create_probe
from fastgd.nonlinear.singularities import is_at_pole
from fastgd.nonlinear.sqp_batches import BatchedSqp
from fastgd.nonlinear.status import UNBOUNDED_VALUE
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array

# Distances of the nearby starts, relative to the variables' scales. Each gives two starts.
_OPTIMALITY_RADII, _COSTLY_OPTIMALITY_RADII = (
    np.array([0.01, 0.01, 0.1, 0.3]),
    np.array([0.01, 0.1]),
)
_FEASIBILITY_RADII = np.array([0.01, 0.1, 0.5, 1.0, 3.0])
_DESCENT_LENGTHS = 1e-5, 1e-3, 0.1  # Of further starts, along a descent direction.
_RADIUS_REDUCTION, _MIN_RADIUS_FACTOR = 1e-2, 1e-9
_RADIUS_GROWTH, _MAX_RADIUS_FACTOR = 5.0, 1e3
_MIN_DIFFERENCE_STEP = 1e-13
_MAX_CHEAP_STEP_WORK = 10**6
_MAX_RESTARTS, _MAX_RESTORATIONS = 40, 3
_MIN_RETURNS = 2  # Without the first-order conditions, this many runs must return to a minimum.
_RUNAWAY_GROWTH = 1e10  # An uncertified end this far beyond the start is on its way to infinity.


class ConstrainedSearch(BatchedSqp):
    @cached_property
    def _restart_counts(self) -> Counter[int]:
        return Counter()

    @cached_property
    def _zero_function(self) -> UserFunction:
        """The objective of a search for any feasible point. It is not worth compiling."""
        tracing, function = Tracing(lambda _, x: 0.0 * x[0]), self.function
        return UserFunction(tracing, None, function.start, function.bounds, max_compile_cost=1)

    def _sample_points(self, x: Array, scales: Array, radii: Array, seed: int) -> Array:
        """Return pairs of opposite points around x. Alternate pairs are reflected at the bounds."""
        rng = np.random.default_rng(seed)
        shape = len(radii), x.size
        offsets = rng.uniform(0.3, 1, shape) * rng.choice([-1, 1], shape) * radii[:, None]
        offsets[:-1] *= scales
        offsets[-1] *= np.maximum(scales, 1.0)  # A tiny start says little about a variable's scale.
        points = x + np.stack([offsets, -offsets])
        low, high = self.bounds[:, : x.size]
        points[:, ::2] = 2 * np.clip(points[:, ::2], low, high) - points[:, ::2]
        return np.clip(points, low, high).reshape(-1, x.size)

    def _search_from(
        self, function: UserFunction, points: Array, step_factor: float = 1.0
    ) -> ConstrainedLog:
        """`step_factor` multiplies the step of the differences that give the Hessian."""
        max_steps = 300 + 20 * points.shape[1]
        stopping = StoppingCriteria("optimum", self.tol, max_steps, math.inf, 0.0)
        search = BatchedSqp(function, self.constraints, points, stopping, 1)
        search.log.feasibility_tol = self.log.feasibility_tol
        search.constraint_batch = search.constraint_batch._replace(
            feasibility_tol=self.log.feasibility_tol
        )
        difference_step = max(step_factor * search.batch.difference_step, _MIN_DIFFERENCE_STEP)
        search.batch = search.batch._replace(difference_step=difference_step)
        run_solver(search, stopping, [], False)
        return search.log

    def _move_run(self, i: int, source: ConstrainedLog, source_run: int) -> None:
        """Move run `i` of the batch to the end of another run, from which it may restart."""
        run, x = self.batch.first_run + i, source.get_x(source_run)
        value = self.function.evaluate_value(x)
        iterates = self.log.iterates[run, :, : x.size]
        iterates[CURRENT_X], iterates[MAX_ABS_X] = x, np.maximum(iterates[MAX_ABS_X], np.abs(x))
        if self.log.monitors[run]["epoch"] < self.log.last_epoch:  # The move counts as a step.
            theta = self.log.iterates[run, CURRENT_X : CURRENT_X + 1]
            record_epoch(self.log.runs.get_monitor(run), value, theta, theta)
        self.log.monitors[run]["loss"] = value
        self.log.reports[run] = source.reports[source_run]
        self.batch.states[i]["init_stage"] = RESTARTED

    def _restore_feasibility(self, i: int, has_run_away: bool) -> int:
        """Search for a feasible point, ignoring f. Restart run `i` from it, or end the run."""
        log, run, state = self.log, self.batch.first_run + i, self.batch.states[i]
        start = log.get_start(run)
        x = start if has_run_away else log.get_x(run)
        scales = np.maximum(np.abs(x), np.where(start == 0, 1.0, np.abs(start)))
        samples = self._sample_points(x, scales, _FEASIBILITY_RADII, self._restart_counts[run])
        probes = self._search_from(self._zero_function, np.vstack([x, start, samples]))
        feasible_runs = [k for k in range(probes.run_count) if probes.is_feasible(k)]
        if not feasible_runs:
            if probes.statuses[probes.best_run] != DIVERGED:
                self._move_run(i, probes, probes.best_run)
            return INFEASIBLE
        if has_run_away and (log.is_feasible(run) or state["restoration_count"]):
            return UNBOUNDED
        values = np.array([self.function.evaluate_value(probes.get_x(k)) for k in feasible_runs])
        if not (is_finite := np.isfinite(values)).any():
            return STALLED
        self._move_run(
            i, probes, feasible_runs[int(np.where(is_finite, values, math.inf).argmin())]
        )
        state["restoration_count"] += 1
        return RUNNING if state["restoration_count"] <= _MAX_RESTORATIONS else STALLED

    def _probe_minimum(self, i: int, radius_factor: float = 1.0) -> int:
        """Restart run `i` from any better point that nearby runs find, or else end it."""
        log, run, state = self.log, self.batch.first_run + i, self.batch.states[i]
        x, value = log.get_x(run), float(log.monitors[run]["loss"])
        is_costly = self.step_work > _MAX_CHEAP_STEP_WORK or self.has_costly_gradient
        radii = _COSTLY_OPTIMALITY_RADII if is_costly else _OPTIMALITY_RADII
        scales = self.batch.vectors[i, SCALE, : x.size]
        points = self._sample_points(x, scales, radius_factor * radii, self._restart_counts[run])
        sample_count = len(points)
        min_change = self.tol * (abs(value) + 1e-4 * min(state["max_abs_value"], 1.0))
        # SQP can stall at a kink that is no minimum, and return to it from every random start.
        if not state["is_stationary"] and state["gradient_scale"] > min_change:
            norms = self.constraint_batch.rows[i, NORM]
            direction = find_descent_direction(self.function, self.constraints, x, scales, norms)
            if direction is not None:
                descents = x + np.multiply.outer(_DESCENT_LENGTHS, direction)
                points = np.vstack([points, np.clip(descents, *self.bounds[:, : x.size])])
        probes = self._search_from(self.function, points, min(radius_factor, 1.0))
        is_feasible = probes.reports[:, RELATIVE_VIOLATION] <= log.feasibility_tol
        changes = np.where(is_feasible, probes.monitors["loss"] - value, math.nan)
        noise = 10 * self.function.noise + 2 * (
            log.reports[run, UNCERTAINTY] + probes.reports[:, UNCERTAINTY]
        )
        # With a large constant in f, `min_change` may exceed all of f's variation near a saddle.
        start_values = probes.initial_values[:sample_count]
        variation = np.abs(start_values - value).max(initial=0, where=np.isfinite(start_values))
        min_decrease = np.clip(1e-3 * variation / radius_factor, 1e-4 * min_change, min_change)
        if (is_lower := (changes < -min_decrease - noise) | (changes <= UNBOUNDED_VALUE)).any():
            self._move_run(i, probes, int(np.where(is_lower, changes, math.inf).argmin()))
            if log.monitors[run]["loss"] <= UNBOUNDED_VALUE:
                return UNBOUNDED
            return RUNNING if self._restart_counts[run] <= _MAX_RESTARTS else STALLED
        is_flat = (start_values == value).all() and not changes[is_feasible].any()
        if is_flat and value == log.initial_values[run] and not self.function.is_constant:
            if 1 <= radius_factor < _MAX_RADIUS_FACTOR:  # f may have underflowed at the start.
                return self._probe_minimum(i, radius_factor * _RADIUS_GROWTH)
            return STATIONARY
        return_count = np.count_nonzero((np.abs(changes) <= min_change + noise)[:sample_count])
        if state["is_stationary"] or return_count >= _MIN_RETURNS:
            return PROBED_MINIMUM
        # A variable such as a timestamp is far larger than its basin, which every start missed.
        has_moved = np.abs(probes.monitors["loss"][:sample_count] - start_values) > min_change
        is_in_basin = has_moved & (start_values < 1e6 * state["max_abs_value"])
        if not is_in_basin.any() and radius_factor > _MIN_RADIUS_FACTOR:
            return self._probe_minimum(i, radius_factor * _RADIUS_REDUCTION)
        return STALLED

    def _has_run_away(self, i: int) -> bool:
        """Return whether run `i` ended very far from its start, and f is no higher further out."""
        run = self.batch.first_run + i
        x, value = self.log.get_x(run), self.log.monitors[run]["loss"]
        is_distant = np.abs(x) > _RUNAWAY_GROWTH * max(np.abs(self.log.get_start(run)).max(), 1.0)
        if self.batch.states[i]["is_stationary"] or not is_distant.any():
            return False
        if (np.abs(x) > MAX_GROWTH * np.maximum(np.abs(self.log.get_start(run)), 1.0)).any():
            return True
        further = self.function.clip_to_bounds(np.where(is_distant, 2 * x, x))
        if (further == x).all():
            return False
        return not self.function.evaluate_value(further) > value

    def _is_at_pole(self, i: int) -> bool:
        """Return whether run `i` has collapsed a scale that no binding constraint holds."""
        run, batch = self.batch.first_run + i, self.constraint_batch
        probe = create_probe(self.function, self.log, run)
        is_binding = batch.rows[i, MULTIPLIER, : self.constraints.row_count] != 0
        is_held = batch.jacobians[i, is_binding, : probe.x.size].any(axis=0)
        probe.low, probe.high = np.where(is_held, probe.x, [probe.low, probe.high])
        return is_at_pole(probe, self.log.get_start(run))

    def _update_noise(self, x: Array) -> bool:
        """Adapt the differences to the untraced functions' noise. Return whether it has grown."""
        functions = [f for f in (self.function, self.constraints.function) if f and f.trace_error]
        if not sum(function.update_noise_estimate(x) for function in functions):
            return False
        step = max(function.difference_step for function in functions)
        self.batch = self.batch._replace(noise=self.function.noise, difference_step=step)
        return True

    @np.errstate(all="ignore")
    def resolve_status(self, i: int) -> int:
        log, run = self.log, self.batch.first_run + i
        self._restart_counts[run] += 1
        x, value = log.get_x(run), log.monitors[run]["loss"]
        if value <= UNBOUNDED_VALUE:
            return UNBOUNDED
        if self._update_noise(x):
            self.batch.states[i]["init_stage"] = RESTARTED
            return RUNNING
        has_run_away = self._has_run_away(i)
        if has_run_away or not log.is_feasible(run):
            return self._restore_feasibility(i, has_run_away)
        status = self._probe_minimum(i)
        return AT_POLE if status in (STALLED, PROBED_MINIMUM) and self._is_at_pole(i) else status
