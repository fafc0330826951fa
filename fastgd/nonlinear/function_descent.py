"""Batch descent on a function or a curve, from any number of starts."""

import math
from functools import partial

import numpy as np

from fastgd import costs
from fastgd.kernels.loops.batch_descent import (
    BARZILAI_BORWEIN,
    BATCH_STATE_DTYPE,
    BOLD_DRIVER,
    run_batch_epochs,
)
from fastgd.kernels.loops.function_descent import LaneGroups, run_fixed_rate_steps
from fastgd.kernels.loops.local_search import RELATIVE_NOISE
from fastgd.kernels.loops.monitor import (
    AT_DISCONTINUITY,
    AT_POLE,
    BY_TARGET,
    CONVERGED,
    DIVERGED,
    OSCILLATING,
    RUNNING,
    STATIONARY,
)
from fastgd.kernels.loops.user_objectives import CURRENT_X, MAX_ABS_X, PREVIOUS_X, initialize_run
from fastgd.kernels.model.penalties import ElasticNetPenalty
from fastgd.kernels.model.rules import Plain, Rule, as_rule
from fastgd.kernels.model.update import GRADIENT, SLOT_COUNT, THETA, OptimizerState
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.local_search import find_stationary_points
from fastgd.nonlinear.multistart import DEFAULT_TOL, MultistartLog, dispatch_runs
from fastgd.nonlinear.search_batches import ALL_RUNS_FINISHED
from fastgd.nonlinear.status import OPTIMAL_STATUSES
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.rate_phase import make_rate_phase
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.calls import NULL_FUNCTION
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes
from fastgd.runtime.simd import LANES

_DEFAULT_WORK_LIMIT = 2**33


def make_bounds_penalty(bounds: Array) -> ElasticNetPenalty:
    zeros = np.zeros(bounds.shape[1])
    return ElasticNetPenalty(zeros, zeros, bounds[0], bounds[1])


class FunctionDescent:
    """Base class of the descents on a function. Subclasses implement `_run_steps`.

    At intervals, each run whose steps are small is compared with a local search from its iterate.
    """

    updates_per_step = 1

    def __init__(
        self,
        function: DifferentiableFunction,
        points: Array,
        method: DescentMethod,
        stopping: StoppingCriteria,
        thread_count: int,
    ) -> None:
        self.function = function
        self.method = method
        self.stopping = stopping
        self.thread_count = thread_count
        self.name, self.rule = method.name, as_rule(method.rule)
        max_steps = stopping.get_epoch_limit(
            min(max(_DEFAULT_WORK_LIMIT // function.evaluation_work, 1000), 10**6)
        )
        self.log = MultistartLog(points, function.bounds, stopping, max_steps, stall_limit=3)
        self.objective_scale = (
            function.point_count
            if method.uses_sum_reduction and isinstance(function, UserCurve)
            else 1.0
        )
        self.steps_per_slice = 1 + costs.FUNCTION_SLICE_WORK // (
            function.evaluation_work * len(points)
        )
        self.next_check_step = 32 if stopping.tol is not None else math.inf
        self.rate_phase = make_rate_phase(method, stopping)

    def get_peak_rate(self) -> float:
        """Return about the largest learning rate so far."""
        if self.rate_phase:
            return self.rate_phase.estimate_peak_rate(self.log.epoch * self.updates_per_step)
        return float(self.method.compute_rates(0, 1)[0])

    def _prepare_steps(self, first_step: int, last_step: int) -> int:
        """Prepare a time slice. Return its last step, which may be before `last_step`."""
        return last_step

    def _run_steps(self, first_step: int, last_step: int) -> None:
        raise NotImplementedError

    def _restart_run(self, run: int, x: Array) -> bool:
        """Restart `run` at x to escape a saddle point. Return whether the method allows that."""
        return False

    def _detect_cycles(self) -> None:
        """Mark each run that has returned to a previous iterate as OSCILLATING."""

    def _is_near_optimum(self, runs: Array, search_log: MultistartLog) -> Array:
        """Compare `runs`, whose gaps are current, with the optima in `search_log`."""
        tol, log = self.stopping.get_tolerance(DEFAULT_TOL), self.log
        optima = search_log.iterates[:, CURRENT_X, : log.variable_count]
        distances = np.abs(log.iterates[runs, CURRENT_X, : log.variable_count] - optima)
        is_negligible = log.monitors["gap"][runs] <= RELATIVE_NOISE * np.abs(
            search_log.monitors["loss"]
        )
        # Only an optimum at zero is measured against the trajectory's scale, or a distant start
        # would allow any gap.
        magnitudes = np.abs(optima)
        scales = log.get_scales(runs)
        tolerances = np.where(
            magnitudes > 1e-14 * scales, tol * magnitudes + 1e-16 * scales, tol * scales
        )
        return (distances <= tolerances).all(axis=1) | is_negligible

    def _has_small_steps(self) -> Array:
        log = self.log
        step_sizes = np.abs(log.iterates[:, CURRENT_X] - log.iterates[:, PREVIOUS_X])[
            :, : log.variable_count
        ]
        limit = max(1e-4 * log.monitors["stride"].max(), 10 * self.stopping.get_tolerance(0.0))
        return np.max(step_sizes / log.get_scales(slice(None)), axis=1) <= limit

    def _check_convergence(self, runs: Array) -> None:
        log = self.log
        search = find_stationary_points(
            self.function, log.iterates[runs], self.stopping, self.thread_count
        )
        log.monitors["gap"][runs] = log.monitors["loss"][runs] - search.log.monitors["loss"]
        for i in np.flatnonzero(self._is_near_optimum(runs, search.log)).tolist():
            run, status = runs[i], search.log.statuses[i]
            if (
                status == STATIONARY
                and i in search.escape_points
                and self._restart_run(run, search.escape_points[i])
            ):
                log.statuses[run] = RUNNING
            elif status in (STATIONARY, AT_DISCONTINUITY, AT_POLE) or (
                status in OPTIMAL_STATUSES and self.stopping.seeks_optimum
            ):
                log.statuses[run] = status

    def advance(self, epochs: int) -> Termination | None:
        log = self.log
        if self.rate_phase and log.monitors["rule"][0] != BY_TARGET:
            # A run can only continue from a premature stall at the last step of a slice.
            stall_counts = log.monitors["stall_count"][log.statuses == RUNNING]
            epochs = min(epochs, int(log.monitors["stall_limit"][0] - stall_counts.max(initial=0)))
        last_step = int(min(log.epoch + min(epochs, self.steps_per_slice), self.next_check_step))
        last_step = self._prepare_steps(log.epoch, last_step)
        is_running = log.statuses == RUNNING
        self._run_steps(log.epoch, last_step)
        log.epoch, termination = last_step, None
        if self.rate_phase:
            monitors = log.monitors[is_running]
            termination = self.rate_phase.review_stalls(monitors, last_step * self.updates_per_step)
            log.monitors[is_running] = monitors
        if self.stopping.tol is not None:
            with np.errstate(all="ignore"):
                needs_check = (
                    is_running & (log.statuses == CONVERGED) & (not self.stopping.seeks_optimum)
                )
                if termination or last_step in (self.next_check_step, log.last_epoch):
                    # The interval is even, because most cycles have period 2.
                    self.next_check_step = last_step + max(last_step // 4, 1) * 2
                    self._detect_cycles()
                    needs_check |= (log.statuses == RUNNING) & self._has_small_steps()
                if needs_check.any():
                    self._check_convergence(np.flatnonzero(needs_check))
        return termination if (log.statuses == RUNNING).any() else ALL_RUNS_FINISHED

    def finalize_statuses(self) -> None:
        """Mark the runs that ended far above their initial value as DIVERGED."""
        log = self.log
        if not (self.method.has_auto_rate or self.rule.normalizes):
            initial_values, is_running = log.initial_values, log.statuses == RUNNING
            with np.errstate(all="ignore"):
                limits = 1e6 * np.where(initial_values == 0, 1.0, np.abs(initial_values))
                log.statuses[is_running & (log.monitors["loss"] > limits)] = DIVERGED


class FixedRateDescent(FunctionDescent):
    """`Batch` descent at a fixed or scheduled rate, with several runs in each SIMD vector."""

    def __init__(
        self,
        function: DifferentiableFunction,
        points: Array,
        method: DescentMethod,
        stopping: StoppingCriteria,
        thread_count: int,
        has_callback: bool,
    ) -> None:
        super().__init__(function, points, method, stopping, thread_count)
        run_count, variable_count = points.shape
        log, self.has_callback = self.log, has_callback
        self.program = (
            function.program
            if isinstance(function, UserFunction) and not function.uses_callback
            else None
        )
        self.rate_table, self.rates = method.make_rate_table(), np.zeros(1)
        self._last_checked_x = np.full((run_count, variable_count), math.nan)
        lane_count = self._choose_lane_count(run_count)
        group_count = -(-run_count // lane_count)
        width = (
            pad_to_lanes(variable_count * lane_count) if self.program else function.bounds.shape[1]
        )
        grouped_starts = np.resize(points, (group_count, lane_count, variable_count)).transpose(
            0, 2, 1
        )
        slots, bounds = allocate_aligned(group_count, SLOT_COUNT, 1, width), np.zeros((2, width))
        slots[:, THETA, 0, : variable_count * lane_count] = grouped_starts.reshape(group_count, -1)
        bounds[:, : variable_count * lane_count] = function.bounds[:, :variable_count].repeat(
            lane_count, axis=1
        )
        self.groups = LaneGroups(
            slots,
            self.rule.packed,
            make_bounds_penalty(bounds),
            bounds,
            lane_count,
            variable_count,
            float(self.objective_scale),
        )
        self.steps_per_slice = min(
            self.steps_per_slice * min(lane_count, run_count, LANES) * 4,
            2**62 if isinstance(method.learning_rate, float | int) else 2**16,
        )
        if stopping.tol is None and stopping.max_time == math.inf and not has_callback:
            # The history would be thinned to this stride anyway, and fewer entries allow longer
            # fused runs of steps.
            log.monitors["stride"] = min(
                1 << (log.last_epoch // log.history_capacity).bit_length(), 1024
            )

    def _detect_cycles(self) -> None:
        log = self.log
        current, previous = (
            log.iterates[:, slot, : log.variable_count] for slot in (CURRENT_X, PREVIOUS_X)
        )
        step_sizes, distances = (
            np.abs(current - other).max(axis=1) for other in (previous, self._last_checked_x)
        )
        has_cycled = (
            (distances < 1e-12 * step_sizes) & ~self._has_small_steps() & (log.statuses == RUNNING)
        )
        if isinstance(self.method.learning_rate, float | int):
            log.statuses[has_cycled] = OSCILLATING
        self._last_checked_x = current.copy()

    def finalize_statuses(self) -> None:
        """Also backdate a run that reached a fixed point before the first convergence check."""
        super().finalize_statuses()
        log = self.log
        if self.has_callback or not self.stopping.seeks_optimum or log.run_count > 1:
            return
        monitor = log.monitors[0]
        is_fixed_point = np.array_equal(*log.iterates[0, [CURRENT_X, PREVIOUS_X]])
        if is_fixed_point and monitor["status"] in OPTIMAL_STATUSES and monitor["stride"] == 1:
            history = log.runs.histories[0, :, : monitor["epoch"] + 1]
            monitor["epoch"] = (
                np.flatnonzero((history != history[:, -1:]).any(axis=0)).max(initial=-1) + 1
            )

    def _choose_lane_count(self, run_count: int) -> int:
        """Choose the runs per group. Several vectors hide latency, if they fit in the registers."""
        program, size = self.program, self.log.variable_count
        if program is None or program.intermediate_size > 1024:
            return 1
        if run_count < 4:
            return LANES if program.is_scalar and size <= 8 else 1
        vector_count = 4 if size <= 3 else 2 if size <= 8 else 1
        return LANES * min(vector_count, 1 << ((run_count - 1) // LANES).bit_length())

    def _prepare_steps(self, first_step: int, last_step: int) -> int:
        if self.rate_table is None:
            self.rates = self.method.compute_rates(first_step, last_step)
        elif last_step > first_step:
            self.rates = self.rate_table.compute_rates(first_step, 1, last_step - first_step)
            return first_step + self.rates.size
        return last_step

    def _run_steps(self, first_step: int, last_step: int) -> None:
        log, groups, fused_steps = self.log, self.groups, (NULL_FUNCTION, np.empty(0))
        skips_history = log.monitors["stride"][0] > 1 or last_step >= log.history_capacity
        if self.program and last_step - first_step > 1 and skips_history:
            assert isinstance(self.function, UserFunction)
            fused_steps = self.function.compile_steps(groups.lane_count, self.rule)
        work = (last_step - first_step) * self.function.evaluation_work * len(groups.slots)
        dispatch_runs(
            run_fixed_rate_steps,
            self.function,
            partial(self.function.get_kernel_objective, groups.lane_count),
            self.thread_count,
            len(groups.slots),
            work,
            *fused_steps,
            groups,
            log.runs,
            self.rates,
            first_step,
            last_step,
        )


class AdaptiveRateDescent(FunctionDescent):
    """`Batch` descent at the automatic rate, which never increases the objective."""

    def __init__(
        self,
        function: DifferentiableFunction,
        points: Array,
        method: DescentMethod,
        stopping: StoppingCriteria,
        thread_count: int,
    ) -> None:
        super().__init__(function, points, method, stopping, thread_count)
        self.slots = allocate_aligned(len(points), SLOT_COUNT, 1, function.bounds.shape[1])
        self.states, self.rules = np.zeros(len(points), BATCH_STATE_DTYPE), dict[int, Rule]()
        self.bounds = make_bounds_penalty(function.bounds)
        for run, x in enumerate(points):
            self._restart_run(run, x)
            initialize_run(self.log.runs, run, float(self.states[run]["value"]))

    def _restart_run(self, run: int, x: Array) -> bool:
        slots, state, rule = self.slots[run, :, 0, : x.size], self.states[run], self.rule
        slots[:] = 0.0
        slots[THETA] = x
        state["value"], slots[GRADIENT] = self.function.evaluate(x)
        max_gradient = float(np.abs(slots[GRADIENT]).max())
        max_step = 0.1 * float(self.log.get_scales(run).max())
        max_gradient = max_gradient if 0 < max_gradient < math.inf else 1.0
        self.rules[run] = (
            rule.with_eps(vars(rule)["eps"] * max_gradient) if rule.normalizes else rule
        ).packed
        state["rate"] = max_step / (1.0 if rule.normalizes else max_gradient * rule.amplification)
        state["control"] = BARZILAI_BORWEIN if isinstance(rule, Plain) else BOLD_DRIVER
        state["gain"] = 1.0
        state["short_rate"], state["floor"], state["updates"] = math.inf, -math.inf, 0
        return True

    def _run_steps(self, first_step: int, last_step: int) -> None:
        log = self.log
        for run in np.flatnonzero(log.statuses == RUNNING).tolist():
            optimizer = OptimizerState(self.slots[run], self.rules[run], self.bounds)
            iterates = log.iterates[run]
            run_batch_epochs(
                self.function.get_kernel_objective(),
                optimizer,
                self.states[run : run + 1],
                log.runs.get_monitor(run),
                np.zeros(1),
                last_step - first_step,
            )
            iterates[PREVIOUS_X] = iterates[CURRENT_X] = self.slots[run, THETA, 0]
            iterates[MAX_ABS_X] = np.maximum(iterates[MAX_ABS_X], np.abs(iterates[CURRENT_X]))
