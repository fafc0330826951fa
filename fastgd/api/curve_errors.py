"""The covariances of a curve's runs, computed in batches so that an interruption keeps them."""

import numpy as np

from fastgd import budget, costs
from fastgd.api.result import RunResults
from fastgd.api.summary import CovarianceEstimates
from fastgd.kernels.loops.monitor import RUNNING
from fastgd.kernels.loops.user_objectives import CURRENT_X
from fastgd.nonlinear.covariance import estimate_batch
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.multistart import MultistartLog


class CurveErrors:
    """A covariance is NaN until it is computed, and is computed again only if its run has moved."""

    def __init__(
        self, curve: UserCurve, names: list[str], run_count: int, absolute_sigma: bool
    ) -> None:
        self.curve, self.names, self.absolute_sigma = curve, names, absolute_sigma
        self.bounds = curve.bounds[:, : curve.variable_count]
        self.covariances = np.full((run_count, curve.variable_count, curve.variable_count), np.nan)
        free_count = np.count_nonzero(self.bounds[0] < self.bounds[1])
        self.degrees_of_freedom = np.full(run_count, curve.point_count - free_count)
        self._computed_at = np.full((run_count, curve.variable_count), np.nan)
        self._squared_curve = curve if curve.measurements.delta is None else None

    def close(self) -> None:
        if self._squared_curve and self._squared_curve is not self.curve:
            self._squared_curve.close()

    def _get_squared_curve(self, log: MultistartLog) -> UserCurve:
        """Return the same curve under the squared loss, from which Huber's errors derive."""
        curve = self.curve
        if self._squared_curve is None:
            curve.select_run(best := log.best_run)
            self._squared_curve = UserCurve(
                curve.model,
                curve.xdata,
                curve.measurements._replace(delta=None),
                log.get_x(best),
                curve.bounds,
                curve.thread_count,
                run_targets=curve.run_targets,
            )
        # The two traces have the same defects.
        if curve.trace_error and not self._squared_curve.trace_error:
            self._squared_curve.fall_back_to_python(curve.trace_error, self._squared_curve.start)
        return self._squared_curve

    def _split_pending(self, log: MultistartLog, runs: slice) -> list[slice]:
        """Return short batches that cover those of `runs` that have begun and are out of date."""
        if log.run_count == 1:
            return [runs]
        curve, monitors = self.curve, log.monitors[runs]
        size = (
            1
            if curve.uses_callback
            else 1 + costs.FUNCTION_SLICE_WORK // (16 * curve.evaluation_work)
        )
        is_pending = (monitors["status"] != RUNNING) | ~np.isnan(monitors["loss"])
        is_pending &= (
            self._computed_at[runs] != log.iterates[runs, CURRENT_X, : curve.variable_count]
        ).any(1)
        batch_offsets = (runs.start + np.unique(np.flatnonzero(is_pending) // size) * size).tolist()
        if not curve.run_targets.size:
            best = log.best_run
            batch_offsets.sort(key=lambda first: not first <= best < first + size)
        return [slice(first, min(first + size, runs.stop)) for first in batch_offsets]

    def update_runs(self, log: MultistartLog, runs: slice) -> None:
        for batch in self._split_pending(log, runs):
            budget.charge_work(0)
            curve, delta = self._get_squared_curve(log), self.curve.measurements.delta
            self.covariances[batch], self.degrees_of_freedom[batch] = estimate_batch(
                curve, log.runs, batch, self.absolute_sigma, delta
            )
            self._computed_at[batch] = log.iterates[batch, CURRENT_X, : curve.variable_count]

    def attach_inference(self, runs: RunResults) -> None:
        """Set `runs.inference`, with as many covariances as the deadline allows."""
        log = runs.log
        try:
            self.update_runs(log, slice(0, log.run_count))
        finally:
            degrees = self.degrees_of_freedom
            is_per_run = not self.absolute_sigma and log.run_count > 1
            runs.inference = CovarianceEstimates(
                self.names,
                self.covariances,
                self.bounds,
                None if self.absolute_sigma else int(degrees[0]),
                run_degrees_of_freedom=degrees if is_per_run else None,
            )
