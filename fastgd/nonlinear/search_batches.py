"""Driver of the compiled searches, in batches of starts that fit a bounded workspace."""

import math
from collections.abc import Callable

import numpy as np

from fastgd import budget, costs
from fastgd.kernels.loops import levenberg_marquardt, minimize
from fastgd.kernels.loops.local_search import (
    INITIALIZED,
    NEW_RUN,
    RESTARTED,
    SEARCH_STATE_DTYPE,
    VECTOR_COUNT,
    SearchBatch,
)
from fastgd.kernels.loops.monitor import IDLE, MINIMUM, PROBED_MINIMUM, RUNNING, UNVERIFIED
from fastgd.kernels.loops.search_direction import WORKSPACE_ROWS
from fastgd.kernels.loops.user_objectives import CurveObjective, KernelObjective
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.multistart import DEFAULT_TOL, MultistartLog, dispatch_runs
from fastgd.nonlinear.status import IS_OPTIMAL, IS_UNFINISHED
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array

BatchCallback = Callable[[MultistartLog, slice], None]
ALL_RUNS_FINISHED = Termination("converged", "")  # A placeholder: each run has its own termination.
# A smaller relative decrease is not worth Python calls. A curve's steps each decrease less.
_RESOLUTION, _CURVE_RESOLUTION = 1e-13, 1e-15
# With more variables, a search with costly gradients uses L-BFGS instead of BFGS.
_MAX_BFGS_VARIABLES = 300


class BatchedSearch:
    """Levenberg-Marquardt if `uses_residuals`, else L-BFGS. Runs end at any stationary point."""

    objective_scale = 1.0
    on_batch_end: BatchCallback | None = None  # Called with each batch of runs but the last.
    # `review_slow_run` is called at this step, and at each doubling of it.
    first_review_step = 2**62
    state_dtype = SEARCH_STATE_DTYPE
    extra_entries = 0  # The size of a subclass's further arrays, for one run.

    def __init__(
        self,
        function: DifferentiableFunction,
        points: Array,
        bounds: Array,
        stopping: StoppingCriteria,
        thread_count: int,
        *,
        uses_residuals: bool,
        resumed: MultistartLog | None = None,
    ) -> None:
        """The unfinished runs of `resumed` continue, in place of new ones from `points`."""
        self.function, self.bounds, self.thread_count = function, bounds, thread_count
        self.has_costly_gradient = function.trace_error is not None
        if self.has_costly_gradient:
            function.differences.prefers_one_sided = True
        self._select_kernel(uses_residuals)
        self.value_resolution = _CURVE_RESOLUTION if uses_residuals else _RESOLUTION
        self.log = resumed or self._create_log(points, stopping)
        self.log.selected, self._is_resumed = None, resumed is not None
        self.tol = stopping.get_tolerance(DEFAULT_TOL) if stopping.seeks_optimum else 1e-14
        self._start_batch(0)

    def _select_kernel(self, uses_residuals: bool) -> None:
        """Set `name`, `kernel`, and the shapes of one run's vectors and matrices."""
        variable_count, width = self.function.variable_count, self.bounds.shape[1]
        self.kernel: Callable[..., None]
        if uses_residuals:
            self.name, self.kernel = "gauss-newton", levenberg_marquardt.run_levenberg_marquardt
            self.workspace_shapes = (VECTOR_COUNT, width), (3, width, width)
        else:
            limit = _MAX_BFGS_VARIABLES if self.has_costly_gradient else costs.MAX_FUNCTION_HESSIAN
            matrix_size = width if variable_count <= limit else 0
            self.name, self.kernel = "lbfgs", minimize.run_lbfgs
            self.workspace_shapes = (WORKSPACE_ROWS, width), (2, matrix_size, matrix_size)

    def _create_log(self, points: Array, stopping: StoppingCriteria) -> MultistartLog:
        max_steps = stopping.get_epoch_limit(20_000 + 100 * self.function.variable_count)
        return MultistartLog(points, self.bounds, stopping, max_steps)

    def _start_batch(self, first_run: int) -> None:
        vectors_shape, matrices_shape = self.workspace_shapes
        run_entries = math.prod(vectors_shape) + math.prod(matrices_shape) + self.extra_entries
        max_runs = max(costs.START_BATCH_ENTRIES // run_entries, self.thread_count)
        run_count, function = min(max_runs, self.log.run_count - first_run), self.function
        if isinstance(function, UserCurve) and function.run_targets.size:
            # Finish some curves before the next begin, so that a timeout keeps finished fits.
            per_thread = 1 + costs.FUNCTION_SLICE_WORK // (3 * function.evaluation_work)
            run_count = min(
                run_count, 1 if function.uses_callback else self.thread_count * per_thread
            )
        self.batch = SearchBatch(
            np.zeros(run_count, self.state_dtype),
            np.zeros((run_count, *vectors_shape)),
            np.zeros((run_count, *matrices_shape)),
            self.bounds,
            function.variable_count,
            first_run,
            self.tol,
            function.difference_step,
            self.value_resolution if self.has_costly_gradient else 0.0,
            function.noise,
        )
        self.log.epoch = 0
        if self._is_resumed:
            monitors = self.log.monitors[first_run : first_run + run_count]
            stages = np.where(np.isnan(monitors["loss"]), NEW_RUN, RESTARTED)
            stages[monitors["status"] != RUNNING] = INITIALIZED
            self.batch.states["init_stage"] = stages

    def resolve_status(self, i: int) -> int:
        """Return the status of run `i` of the batch, which the kernel left UNVERIFIED."""
        return PROBED_MINIMUM

    def review_slow_run(self, i: int) -> None:
        """Handle run `i` of the batch, which is still running after many steps."""

    def get_kernel_objective(self, *, thread_local: bool = False) -> KernelObjective:
        """Return the kernel objective, on the data of the currently selected run."""
        objective = self.function.get_kernel_objective(thread_local=thread_local)
        if isinstance(objective, CurveObjective):
            return objective._replace(run_targets=objective.run_targets[:0])
        return objective

    def _run_kernel(self, max_steps: int) -> int:
        """Advance the batch by one time slice. Return the step at which the slice ends."""
        function, run_count = self.function, self.batch.states.size
        size = function.variable_count
        step_work = run_count * (3 * function.evaluation_work + 100 * size + size**2 // 8)
        last_step = self.log.epoch + min(max_steps, 1 + costs.FUNCTION_SLICE_WORK // step_work)
        dispatch_runs(
            self.kernel,
            function,
            self.get_kernel_objective,
            self.thread_count,
            run_count,
            30 * step_work,
            self.log.runs,
            self.batch,
            last_step,
        )
        return last_step

    def advance(self, epochs: int) -> Termination | None:
        log, first_run = self.log, self.batch.first_run
        if log.epoch:
            budget.charge_work(0)
        review_step = self.first_review_step << (log.epoch // self.first_review_step).bit_length()
        log.epoch = self._run_kernel(min(epochs, review_step - log.epoch))
        runs = slice(first_run, first_run + self.batch.states.size)
        statuses = log.statuses[runs]
        if log.run_count == 1 and statuses[0] == MINIMUM and log.stopping.tol is not None:
            return ALL_RUNS_FINISHED
        if log.epoch == review_step:
            for i in np.flatnonzero(statuses == RUNNING).tolist():
                self.review_slow_run(i)
        for i in np.flatnonzero(statuses == UNVERIFIED).tolist():
            statuses[i] = self.resolve_status(i)
        if log.stopping.tol is None:
            statuses[IS_OPTIMAL[statuses]] = IDLE
        steps = log.monitors["epoch"][runs][IS_UNFINISHED[statuses]]
        log.epoch = int(steps.min(initial=log.last_epoch))
        if log.epoch == log.last_epoch and runs.stop < log.run_count:
            if self.on_batch_end:
                self.on_batch_end(log, runs)
            self._start_batch(runs.stop)
            return self.advance(0) if log.last_epoch == 0 else None
        if steps.size or runs.stop < log.run_count:
            return None
        # A run of an earlier batch may have reached the step limit.
        return None if np.count_nonzero(IS_UNFINISHED[log.statuses]) else ALL_RUNS_FINISHED


def run_short_search(
    function: DifferentiableFunction,
    x: Array,
    bounds: Array,
    max_steps: int,
    *,
    force_lbfgs: bool = False,
) -> tuple[float, Array]:
    """Return the value and the point after at most `max_steps` steps from x.

    A curve uses Levenberg-Marquardt unless `force_lbfgs`.
    """
    stopping = StoppingCriteria("optimum", DEFAULT_TOL, max_steps, math.inf, 0.0)
    uses_residuals = isinstance(function, UserCurve) and not force_lbfgs
    search = BatchedSearch(function, x[None], bounds, stopping, 1, uses_residuals=uses_residuals)
    run_solver(search, stopping, [], False)
    return search.log.loss, search.log.get_x(0)
