"""The iterates and statuses of multistart runs on a function or a curve."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fastgd import costs
from fastgd.kernels.loops.monitor import (
    AT_POLE,
    BY_TARGET,
    DIVERGED,
    HISTORY_LIMIT,
    MONITOR_DTYPE,
    make_monitor_state,
)
from fastgd.kernels.loops.user_objectives import (
    CURRENT_X,
    INITIAL_X,
    MAX_ABS_X,
    CurveObjective,
    RunArrays,
)
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.status import IS_OPTIMAL, UNBOUNDED_VALUE, make_termination
from fastgd.optimize.stopping import STOPPING_RULES, StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import run_on_threads, wake_workers

DEFAULT_TOL = 1e-8


@lru_cache(16)
def _get_monitor_template(rule: int, stall_limit: int, tol: float, tracked_count: int) -> Array:
    """Return the monitor of a new run. Copying it is much faster than building it."""
    state = make_monitor_state(
        rule=rule,
        stall_limit=stall_limit,
        tol=tol,
        target=UNBOUNDED_VALUE,
        divergence_threshold=sys.float_info.max,
        loss=math.nan,
        gap=math.nan,
        tracked_count=tracked_count,
    )
    return np.array([state], MONITOR_DTYPE)


class MultistartLog:
    """The monitors, iterates and histories of the runs, one per start."""

    first_epoch = 0
    selected: int | None = None  # The best run, once it has been verified.

    def __init__(
        self,
        points: Array,
        bounds: Array,
        stopping: StoppingCriteria,
        max_steps: int,
        *,
        stall_limit: int = 2,
    ) -> None:
        self.run_count, self.variable_count = points.shape
        self.stopping = stopping
        self.epoch, self.last_epoch = 0, max_steps
        tracked_count = self.variable_count if self.variable_count <= 2 else 0
        self.history_capacity = min(
            max(costs.HISTORY_ENTRIES // self.run_count // 2 * 2, 64), HISTORY_LIMIT, max_steps + 1
        )
        rule = BY_TARGET if stopping.tol is None else STOPPING_RULES[stopping.rule]
        tol = stopping.get_tolerance(DEFAULT_TOL)
        self.monitors = _get_monitor_template(rule, stall_limit, tol, tracked_count).repeat(
            self.run_count
        )
        self.statuses = self.monitors["status"]
        self.iterates = np.zeros((self.run_count, MAX_ABS_X + 1, bounds.shape[1]))
        self.iterates[:, :MAX_ABS_X, : self.variable_count] = points[:, None]
        self.iterates[:, MAX_ABS_X, : self.variable_count] = np.abs(points)
        self.runs = RunArrays(
            self.monitors,
            np.empty((self.run_count, 1 + tracked_count, self.history_capacity)),
            self.iterates,
        )

    @property
    def initial_values(self) -> Array:
        return self.runs.histories[:, 0, 0]

    def compute_ranking_values(self) -> Array:
        """Return the value by which each run is ranked; infinity for one that diverged."""
        losses = self.monitors["loss"]
        return np.where((self.statuses == DIVERGED) | np.isnan(losses), math.inf, losses)

    @property
    def best_run(self) -> int:
        """The index of the run with the lowest objective. In a tie, an optimal status wins.

        If any run found an optimum, those that ended at a pole are excluded.
        """
        if self.run_count == 1 or self.selected is not None:
            return self.selected or 0
        values, is_optimal = self.compute_ranking_values(), IS_OPTIMAL[self.statuses]
        if is_optimal[lowest := int(values.argmin())] and values[lowest] > UNBOUNDED_VALUE:
            return lowest
        if is_optimal.any():
            is_finite_point = np.abs(self.iterates[:, CURRENT_X]).max(axis=1) < 1e15
            values[(self.statuses == AT_POLE) | (is_finite_point & (values <= UNBOUNDED_VALUE))] = (
                math.inf
            )
        is_optimal &= values <= values.min() + 1e-9 * min(abs(values.min()), 1e300)
        return int(
            np.argmin(np.where(is_optimal, values, math.inf) if is_optimal.any() else values)
        )

    @property
    def loss(self) -> float:
        return float(self.monitors["loss"][self.best_run])

    def select_best(self, index: int, traced: float) -> None:
        """Keep a run the best, after rounding has moved its objective from `traced`."""
        self.selected, losses = index, self.monitors["loss"]
        if self.run_count > 1:
            losses[(traced <= losses) & (losses < losses[index])] = losses[index]

    def rewind(self, index: int, step: int, x: Array, value: float, status: int) -> None:
        """Put a run at x, with `step` steps of its history retained."""
        monitor = self.monitors[index]
        monitor["epoch"], monitor["status"], monitor["stall_count"] = step, status, 0
        monitor["loss"] = monitor["best"] = value
        self.iterates[index, CURRENT_X, : self.variable_count], self.selected = x, None
        entry, remainder = divmod(step, int(monitor["stride"]))
        if remainder == 0:
            self.runs.histories[index, :, entry] = value, *x[: monitor["tracked_count"]]

    def get_x(self, run: int) -> Array:
        return self.iterates[run, CURRENT_X, : self.variable_count].copy()

    def get_start(self, run: int) -> Array:
        return self.iterates[run, INITIAL_X, : self.variable_count].copy()

    def get_scales(self, runs: int | slice | Array) -> Array:
        max_magnitudes = self.iterates[runs, MAX_ABS_X, : self.variable_count]
        return np.where(max_magnitudes > 0, max_magnitudes, 1.0)

    def get_termination(self, run: int, default: Termination) -> Termination:
        """Return the termination of `run`, or `default` if it was still running."""
        return make_termination(self.monitors[run], self.stopping) or default


def dispatch_runs(
    kernel: Callable[..., None],
    function: DifferentiableFunction,
    make_objective: Callable[..., object],
    thread_count: int,
    job_count: int,
    work: int,
    *arguments: object,
) -> None:
    """Run a kernel whose threads claim `job_count` jobs from a shared counter.

    A function that calls back into Python stays on this thread.
    """
    job_counter = np.zeros(1, np.int64)
    if job_count == 1 or function.uses_callback or work < costs.MULTISTART_THREAD_WORK:
        kernel_objective = make_objective()
        if isinstance(kernel_objective, CurveObjective):
            wake_workers(kernel_objective.partitioning.worker_count)
        return kernel(job_counter, kernel_objective, *arguments)
    run_on_threads(
        lambda: kernel(job_counter, make_objective(thread_local=True), *arguments),
        min(thread_count, job_count),
    )
