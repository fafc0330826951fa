"""The stopping rules under a learning rate function.

Slow progress shows convergence only in proportion to the learning rate. So no run converges during
a warm-up, and the tolerance shrinks with the ratio of the rate to its peak.
"""

from fastgd.kernels.loops.monitor import CONVERGED, RUNNING
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.rate_function import RateFunction, probe_rate
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array

# Ratios of the rate to its peak. Below the first, rounding may hide the progress of the steps.
# Below the second, there is none.
_MIN_CONCLUSIVE_RATIO, _ZERO_RATIO = 1e-3, 1e-12
_MIN_RISE = 1e-5  # The relative increase that counts as a warm-up; above float32's rounding.


class RatePhase:
    """Tells whether `function` is warming up or has decayed, after `update_count` updates."""

    def __init__(self, function: RateFunction, stopping: StoppingCriteria) -> None:
        self.function, self.stopping = function, stopping
        # The peak is sampled at update numbers that grow by an eighth.
        self._sampled_peak, self._next_sample = 0.0, 0
        self._full_tolerance: float | None = None

    def _get_last_rate(self, update_count: int) -> float:
        return probe_rate(self.function, max(update_count - 1, 0))

    def estimate_peak_rate(self, update_count: int) -> float:
        while (sample := self._next_sample) < update_count:
            self._sampled_peak = max(self._sampled_peak, probe_rate(self.function, sample))
            self._next_sample += 1 + sample // 8
        return max(self._sampled_peak, self._get_last_rate(update_count))

    def compute_peak_ratio(self, update_count: int) -> float:
        """Return the last rate divided by the peak rate, or 0 if all were zero."""
        return self._get_last_rate(update_count) / (self.estimate_peak_rate(update_count) or 1.0)

    def is_warming_up(self, update_count: int) -> bool:
        """Return whether the rate rose over the last eighth of the updates, or was always zero."""
        previous_rate = self._get_last_rate(update_count * 7 // 8)
        has_risen = self._get_last_rate(update_count) > (1 + _MIN_RISE) * previous_rate
        return has_risen or self.estimate_peak_rate(update_count) == 0.0

    def is_stall_conclusive(self, update_count: int) -> bool:
        """Return whether a lack of progress at the current rate is evidence of convergence."""
        is_large = self.compute_peak_ratio(update_count) >= _MIN_CONCLUSIVE_RATIO
        return is_large and not self.is_warming_up(update_count)

    def check_decay(self, update_count: int, *, is_stalled: bool = False) -> Termination | None:
        """End a run that has no epoch limit, once its rate has decayed too far for progress."""
        if self.stopping.max_epochs is not None or self.stopping.tol is None:
            return None
        max_ratio = _MIN_CONCLUSIVE_RATIO if is_stalled else _ZERO_RATIO
        peak_rate = self.estimate_peak_rate(update_count)
        # Two samples, so that the trough of a cyclic schedule does not end the run.
        counts = update_count, update_count * 7 // 8
        has_decayed = all(self._get_last_rate(count) < max_ratio * peak_rate for count in counts)
        if not has_decayed or self.is_warming_up(update_count):
            return None
        return Termination(
            "budget",
            f"learning_rate decayed from {peak_rate:.2g} to "
            f"{self._get_last_rate(update_count):.2g} by update {update_count:,}, before the run "
            "met its stopping rule. Decay it more slowly, or pass tol=None and a limit.",
        )

    def review_stalls(self, monitors: Array, update_count: int) -> Termination | None:
        """Continue the runs that met the "step" or "loss" rule only because the rate is low.

        Return a termination if they can make no more progress.
        """
        is_premature = (monitors["status"] == CONVERGED) & (
            monitors["stall_count"] >= monitors["stall_limit"]
        )
        if not is_premature.any():
            return self.check_decay(update_count)
        if self._full_tolerance is None:
            self._full_tolerance = float(monitors["tol"].max())
        if self.is_stall_conclusive(update_count):
            tolerance = self._full_tolerance * self.compute_peak_ratio(update_count)
            is_premature &= monitors["tol"] > 2 * tolerance
            monitors["tol"][is_premature] = tolerance
        monitors["status"][is_premature], monitors["stall_count"][is_premature] = RUNNING, 0
        return self.check_decay(update_count, is_stalled=True)


def make_rate_phase(method: DescentMethod, stopping: StoppingCriteria) -> RatePhase | None:
    return None if method.rate_function is None else RatePhase(method.rate_function, stopping)
