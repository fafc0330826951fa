"""One run on a function or a curve: solve, verify, estimate errors, and report."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastgd import budget
from fastgd.api.callbacks import Step
from fastgd.api.function_job import NonlinearJob
from fastgd.api.result import Result, RunResults
from fastgd.kernels.loops.monitor import DIVERGED
from fastgd.kernels.loops.user_objectives import initialize_run
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.divergence import StableRateSearch
from fastgd.nonlinear.function_descent import FunctionDescent
from fastgd.nonlinear.local_search import LocalSearch
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.nonlinear.search_batches import BatchCallback, BatchedSearch
from fastgd.nonlinear.verification import RunVerifier, Verifier, extend_deadline
from fastgd.notices import warn_unconverged
from fastgd.optimize.interruption import handle_interrupt
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.run_loop import EpochCallback, run_solver
from fastgd.optimize.termination import (
    INTERRUPTED,
    Termination,
    interpret_callback_result,
    make_timeout_termination,
    should_warn,
)

ErrorEstimator = Callable[[RunResults], None]  # It sets `inference`, even if it is interrupted.
_MISSING_COVARIANCE = "Reached max_time before every covariance was computed; the others are NaN."


@dataclass
class NonlinearRun:
    """Runs `job` on `function`. `sign` is -1 to maximise."""

    job: NonlinearJob
    function: DifferentiableFunction
    compute_inference: ErrorEstimator | None
    sign: float = 1.0
    on_batch_end: BatchCallback | None = None

    def __post_init__(self) -> None:
        self._is_search = isinstance(self.job.method, str)
        self._is_covariance_missing = False
        # The latest attempt's solver, and its results once it has terminated.
        self._solver: BatchedSearch | FunctionDescent | None = None
        self._results: RunResults | None = None

    def _create_search(self, resumed: MultistartLog | None = None) -> BatchedSearch:
        job = self.job
        return LocalSearch(
            self.function, job.start_points, job.stopping, job.thread_count, resumed=resumed
        )

    def _create_verifier(self) -> RunVerifier:
        return Verifier(self.function, self.job.stopping, is_search=self._is_search)

    def _get_trace_error(self) -> tuple[str, str | None]:
        """Return the name of the function that was not compiled, and the reason or None."""
        return "f", self.function.trace_error

    def _collect_results(
        self, solver: BatchedSearch | FunctionDescent, termination: Termination
    ) -> RunResults:
        untraced_name, trace_error = self._get_trace_error()
        return RunResults(
            solver.log,
            termination,
            solver.name,
            self.sign * solver.objective_scale,
            trace_error,
            self.job.structure,
            "" if isinstance(self.job.method, str) else self.job.method.label,
            untraced_name,
        )

    def _invoke_callback(self, solver: BatchedSearch | FunctionDescent) -> Termination | None:
        job, log = self.job, solver.log
        assert job.callback
        x, step = log.get_x(log.best_run), int(log.monitors[log.best_run]["epoch"])
        x = job.structure.unflatten(x) if job.structure else x
        loss = self.sign * solver.objective_scale * log.loss
        return interpret_callback_result(job.callback(Step(step, loss, x)))

    def _restore_best_loss(self, log: MultistartLog) -> int:
        """Recompute the best run's loss after an abort within a step. Return its step count."""
        best_run = log.best_run
        if math.isnan(log.loss) or not self._is_search:
            self.function.select_run(best_run)
            value = self.function.evaluate_directly(log.get_x(best_run))
            if math.isnan(log.loss):
                initialize_run(log.runs, best_run, value)
            log.monitors[best_run]["loss"] = value
        return int(log.monitors[best_run]["epoch"])

    def _solve_once(self, resumed: MultistartLog | None) -> RunResults:
        job, stopping = self.job, self.job.stopping
        solver: BatchedSearch | FunctionDescent | None = None
        try:
            with budget.WorkBudget(stopping.deadline):
                if isinstance(job.method, str):
                    solver = self._create_search(resumed)
                else:
                    solver = job.make_descent(self.function, job.start_points, job.method, stopping)
                self._solver, self._results = solver, None
                if isinstance(solver, BatchedSearch):
                    solver.on_batch_end = self.on_batch_end
                if solver.log.last_epoch == 0:
                    solver.advance(0)
                callbacks: list[EpochCallback] = (
                    [partial(self._invoke_callback, solver)] if job.callback else []
                )
                termination = run_solver(solver, stopping, callbacks, job.progress, "steps")
        except budget.BudgetExhaustedError:
            solver = solver or self._create_search()
            step_count = self._restore_best_loss(solver.log)
            termination = make_timeout_termination(step_count, stopping, "steps")
        if isinstance(solver, FunctionDescent):
            solver.finalize_statuses()
        self._results = self._collect_results(solver, termination)
        return self._results

    def _solve_verified(self) -> RunResults:
        """Solve, and continue by finite differences while the real f contradicts its trace."""
        verifier = self._create_verifier()
        resumed = None
        while True:
            results = self._solve_once(resumed)
            status, losses = results.default_termination.status, results.log.monitors["loss"]
            reported = losses.copy() if status == "stopped" else None
            must_continue = verifier.verify_runs(
                results.log, can_continue=status not in ("stopped", "timeout")
            )
            if reported is not None:  # Rounding alone does not change what the callback saw.
                np.copyto(losses, reported, where=np.isclose(losses, reported, 1e-12, 0))
            if not must_continue:
                return results
            resumed = results.log if self._is_search else None

    def _check_divergence(self, results: RunResults) -> None:
        job, log = self.job, results.log
        if log.statuses[log.best_run] != DIVERGED:
            return
        initial_values = log.runs.histories[:, 0, 0]
        if not (is_finite := np.isfinite(initial_values)).any():
            location = f"at the start, {job.start_name}" if log.run_count == 1 else "at every start"
            description = "NaN" if np.isnan(initial_values[0]) else "an infinite value"
            raise ValueError(f"f returns {description} {location}; start inside its domain")
        assert isinstance(job.method, DescentMethod)
        assert isinstance(self._solver, FunctionDescent)
        index = int(is_finite.argmax())
        start = job.start_points[index : index + 1]
        make_descent = partial(job.make_descent, self.function)
        error = StableRateSearch(
            self.function,
            start,
            job.method,
            job.stopping,
            make_descent,
            self._solver.get_peak_rate(),
        ).make_error()
        error.result = results.build_best_result()
        raise error

    def _estimate_errors(self, results: RunResults, deadline: float) -> None:
        if self.compute_inference:
            try:
                with budget.WorkBudget(extend_deadline(deadline)):
                    self.compute_inference(results)
            except budget.BudgetExhaustedError:
                self._is_covariance_missing = True

    def _complete_interrupted[T](self, build_result: Callable[[RunResults], T]) -> T | None:
        """Verify the runs and estimate their errors, until a short deadline or a second Ctrl-C."""
        results = self._results
        if results is None:
            if self._solver is None:
                return None
            results = self._collect_results(self._solver, INTERRUPTED)
        results.default_termination = INTERRUPTED
        if results.inference is None:
            verifier = self._create_verifier()
            with suppress(KeyboardInterrupt):
                self._restore_best_loss(results.log)
                verifier.verify_runs(results.log, can_continue=False)
            with suppress(KeyboardInterrupt):
                self._estimate_errors(results, 0.0)
        return build_result(results)

    def solve[T](
        self, build_result: Callable[[RunResults], T], *, raises_divergence: bool = False
    ) -> T:
        """Return the verified result. A `KeyboardInterrupt` carries the same type of result."""
        with handle_interrupt(lambda _: self._complete_interrupted(build_result)):
            results = self._solve_verified()
            if raises_divergence:
                self._check_divergence(results)
            self._estimate_errors(results, self.job.stopping.deadline)
        return build_result(results)

    def emit_warnings(self, messages: list[str]) -> None:
        """Emit one warning with `messages` and any note on missing covariances."""
        if self._is_covariance_missing:
            messages = [*messages, _MISSING_COVARIANCE]
        if messages:
            warn_unconverged(" ".join(messages))

    def solve_and_report(self) -> Result:
        """Return the best run, and warn if it did not converge."""
        result = self.solve(RunResults.build_best_result, raises_divergence=True)
        self.emit_warnings(
            [result.message] if should_warn(result.status, self.job.stopping) else []
        )
        return result
