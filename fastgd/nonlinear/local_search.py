"""`method="auto"` for a function (L-BFGS) or a curve (Levenberg-Marquardt), with a saddle check."""

import math
from collections import defaultdict

import numpy as np

from fastgd.kernels.loops.local_search import RESTARTED
from fastgd.kernels.loops.monitor import (
    AT_DISCONTINUITY,
    AT_POLE,
    MINIMUM,
    NOISE_LIMITED,
    PROBED_MINIMUM,
    RUNNING,
    STALLED,
    STATIONARY,
    UNBOUNDED,
)
from fastgd.kernels.loops.user_objectives import CURRENT_X, MAX_ABS_X, KernelObjective
from fastgd.nonlinear import profile_search, singularities
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.differentiable import DifferentiableFunction, NoiseState
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.nonlinear.saddle_check import MinimumProbe, create_probe
from fastgd.nonlinear.search_batches import BatchedSearch, run_short_search
from fastgd.nonlinear.status import OPTIMAL_STATUSES, UNBOUNDED_VALUE
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array

_MAX_ESCAPES = 200
_MAX_DISCONTINUITY_ESCAPES = 20
_KINK_SPACING = 1e-9  # Of differences, relative to each variable's scale.
_COSTLY_GAP_TOL = 1e-10  # Relative gap at which a search with costly gradients has converged.
# Gradients spent on verifying a minimum; or a third of the steps taken, if that is more.
_VERIFICATION_GRADIENTS = 8
# After this many Gauss-Newton steps, suspect the second-order term of the residuals.
_SLOW_PROGRESS_STEPS = 200


class LocalSearch(BatchedSearch):
    def __init__(
        self,
        function: DifferentiableFunction,
        points: Array,
        stopping: StoppingCriteria,
        thread_count: int,
        *,
        escapes_saddles: bool = True,
        is_nested: bool = False,
        resumed: MultistartLog | None = None,
    ) -> None:
        """Without `escapes_saddles`, a run stops at a saddle and records the escape direction.

        A nested search serves one run of another, and uses the data that is already selected.
        """
        is_curve = isinstance(function, UserCurve)
        super().__init__(
            function,
            points,
            function.bounds,
            stopping,
            thread_count,
            uses_residuals=is_curve,
            resumed=resumed,
        )
        self.is_nested, self.escapes_saddles = is_nested, escapes_saddles
        if is_curve:
            self.first_review_step = _SLOW_PROGRESS_STEPS
        self._discontinuity_escapes: defaultdict[int, int] = defaultdict(int)
        self.escape_points: dict[int, Array] = {}
        self._escape_counts: defaultdict[int, int] = defaultdict(int)
        self._initial_noise: NoiseState | None = None
        self._noise_states: dict[int, NoiseState] = {}
        self._restart_values: dict[int, float] = {}
        # The point from which each run first followed a valley.
        self._valley_entries: dict[int, Array] = {}

    def get_kernel_objective(self, *, thread_local: bool = False) -> KernelObjective:
        return (
            super().get_kernel_objective(thread_local=thread_local)
            if self.is_nested
            else self.function.get_kernel_objective(thread_local=thread_local)
        )

    def _select_data(self, run: int) -> None:
        if not self.is_nested:
            self.function.select_run(run)

    def _restart_at(self, i: int, value: float, x: Array) -> None:
        run = self.batch.first_run + i
        iterates = self.log.iterates[run, :, : x.size]
        iterates[CURRENT_X], self.log.monitors[run]["loss"] = x, value
        iterates[MAX_ABS_X] = np.maximum(iterates[MAX_ABS_X], np.abs(x))
        self.batch.states[i]["init_stage"] = RESTARTED

    def _restart_with_kinks(self, i: int) -> None:
        self.batch.states[i]["has_kinks"], self.batch.states[i]["init_stage"] = 1, RESTARTED

    def _adopt_noise(self) -> None:
        noise, step = self.function.noise, self.function.difference_step
        self.batch = self.batch._replace(noise=noise, difference_step=step)

    def _select_noise(self, run: int) -> None:
        """Noise that one run measured, perhaps near a pole, must not loosen another's tolerance."""
        function, current = self.function, self.function.get_noise_state()
        self._initial_noise = self._initial_noise or current
        if (state := self._noise_states.get(run, self._initial_noise)) != current:
            function.set_noise_state(state)
            self._adopt_noise()

    def review_slow_run(self, i: int) -> None:
        """Try L-BFGS with Hessians, since large residuals make Gauss-Newton converge slowly."""
        self._select_data(run := self.batch.first_run + i)
        value, x = run_short_search(
            self.function, self.log.get_x(run), self.bounds, _SLOW_PROGRESS_STEPS, force_lbfgs=True
        )
        if value < self.log.monitors[run]["loss"]:
            self._restart_at(i, value, x)

    def _accept_minimum(self, i: int, probe: MinimumProbe) -> int:
        """Move to the minimum that the rescaled search found, and return the status."""
        log, run = self.log, self.batch.first_run + i
        if probe.lower_point:
            if not self.escapes_saddles:
                return STATIONARY
            self._restart_at(i, *probe.lower_point)
            if singularities.is_at_pole(create_probe(self.function, log, run), log.get_start(run)):
                return AT_POLE
        log.monitors[run]["gap"] = probe.noise
        return MINIMUM

    def _classify_cheaply(self, i: int, probe: MinimumProbe) -> int | None:
        """Return the status if a few more calls of f decide it, and otherwise None."""
        function, monitor = self.function, self.log.monitors[self.batch.first_run + i]
        gap = probe.estimate_gap(
            max(_VERIFICATION_GRADIENTS, monitor["epoch"] // 3) // (1 + function.has_user_gradient)
        )
        if (
            gap <= _COSTLY_GAP_TOL * abs(probe.value) + 1e-4 * probe.negligible_decrease
            and not probe.lower_point
        ):
            monitor["gap"] = gap
            return MINIMUM
        if profile_search.search_rescaled(probe):
            return self._accept_minimum(i, probe)
        if function.differences.kink_spacings:
            return None
        if not (function.has_user_gradient or function.noise) and singularities.is_at_kink(probe):
            # The usual spacings straddle the kink, which would also pass for noise.
            function.differences.kink_spacings = tuple(_KINK_SPACING * probe.scales)
            self._restart_with_kinks(i)
            return RUNNING
        if function.update_noise_estimate(probe.x) or function.noise > self.batch.noise:
            self._adopt_noise()
            self.batch.states[i]["init_stage"] = RESTARTED
            return RUNNING
        return (
            NOISE_LIMITED
            if function.noise and gap <= 10 * probe.noise and not probe.lower_point
            else None
        )

    def _search_within(self, probe: MinimumProbe, bounds: Array) -> MultistartLog:
        """Search from `probe.x` with `bounds` in place of the function's own."""
        function = self.function
        stopping = StoppingCriteria("optimum", self.tol, None, math.inf, 0.0)
        original = function.bounds.copy()
        function.bounds[:] = bounds  # In place, because the differences share this array.
        try:
            search = LocalSearch(function, probe.x[None], stopping, 1, is_nested=True)
            search.log.iterates[0, MAX_ABS_X, : probe.x.size] = probe.scales
            run_solver(search, stopping, [], False)
        finally:
            function.bounds[:] = original
        return search.log

    def _examine_discontinuity(self, i: int, probe: MinimumProbe) -> int:
        """Treat a discontinuity in one variable as a bound. No other can be shown optimal."""
        discontinuities = singularities.find_axis_discontinuities(probe)
        if any(singularities.is_pole(probe, discontinuity) for discontinuity in discontinuities):
            return AT_POLE
        if (bounds := singularities.convert_to_bounds(probe, discontinuities)) is not None:
            bounded = self._search_within(probe, bounds)
            probe.try_point(bounded.get_x(0))
            if probe.lower_point:
                return STATIONARY
            return PROBED_MINIMUM if bounded.statuses[0] in OPTIMAL_STATUSES else AT_DISCONTINUITY
        run = self.batch.first_run + i
        self._discontinuity_escapes[run] += 1
        # Gradients beyond the discontinuity give no information about a ridge.
        probe.has_nonzero_gradient = False
        if self._discontinuity_escapes[run] <= _MAX_DISCONTINUITY_ESCAPES:
            probe.classify_point()
        return STATIONARY if probe.lower_point else AT_DISCONTINUITY

    def _classify_point(self, i: int, probe: MinimumProbe) -> int:
        run = self.batch.first_run + i
        if singularities.is_at_pole(probe, self.log.get_start(run)):
            return AT_POLE
        if singularities.is_at_discontinuity(probe):
            return self._examine_discontinuity(i, probe)
        if self.has_costly_gradient and (status := self._classify_cheaply(i, probe)) is not None:
            return status
        if (status := probe.classify_point()) != PROBED_MINIMUM:
            return status
        if not self.has_costly_gradient and profile_search.search_rescaled(probe):
            return self._accept_minimum(i, probe)
        # The kinks were only inferred, and a narrow valley has the same symptoms.
        if self.batch.states[i]["has_kinks"]:
            value, x = run_short_search(self.function, probe.x, self.bounds, _SLOW_PROGRESS_STEPS)
            probe.try_point(x)
            if probe.lower_point:
                return STATIONARY
            if value < probe.value:
                self._restart_at(i, value, x)
        profile_search.follow_valleys(probe, self.log.get_start(run))
        if probe.lower_point:
            self._valley_entries.setdefault(run, probe.x)
            return STATIONARY
        return (
            UNBOUNDED
            if run in self._valley_entries
            and profile_search.is_unbounded_valley(probe, self._valley_entries[run])
            else PROBED_MINIMUM
        )

    def resolve_status(self, i: int) -> int:
        log, run = self.log, self.batch.first_run + i
        self._escape_counts[run] += 1
        start_magnitude = min(np.abs(log.get_start(run)).max(), 1e280)
        if np.abs(log.get_x(run)).max() > max(1e150, 1e20 * start_magnitude):
            return UNBOUNDED
        self._select_data(run)
        self._select_noise(run)
        with np.errstate(all="ignore"):
            probe = create_probe(self.function, self.log, run)
            status = self._classify_point(i, probe)
        self._noise_states[run] = self.function.get_noise_state()
        if status in (RUNNING, MINIMUM, NOISE_LIMITED, AT_DISCONTINUITY, AT_POLE):
            return status
        return self._continue_from_probe(i, probe, status)

    def _continue_from_probe(self, i: int, probe: MinimumProbe, status: int) -> int:
        """Restart run `i` if `probe` suggests that it can descend further. Return its status."""
        run, state = self.batch.first_run + i, self.batch.states[i]
        has_improved = self._restart_values.get(run, math.inf) - probe.value > max(
            probe.noise, 1e-10 * abs(probe.value), probe.negligible_decrease
        )
        if (
            status == PROBED_MINIMUM
            and probe.has_nonzero_gradient
            and has_improved
            and self._escape_counts[run] <= _MAX_ESCAPES
        ):
            # Among many kinks the probe can miss a descent direction that a restart finds.
            self._restart_with_kinks(i)
            self._restart_values[run] = probe.value
            return RUNNING
        if probe.lower_point is None or status == UNBOUNDED:
            return status
        value, self.escape_points[run] = probe.lower_point
        if (
            not self.escapes_saddles
            and np.abs((self.escape_points[run] - probe.x) / probe.scales).max() >= 1e-4
        ):
            return STATIONARY
        self._restart_at(i, value, self.escape_points.pop(run))
        state["has_kinks"] |= probe.has_nonzero_gradient or self._escape_counts[run] > 3
        if value <= UNBOUNDED_VALUE:
            return UNBOUNDED
        return RUNNING if self._escape_counts[run] <= _MAX_ESCAPES else STALLED


def find_stationary_points(
    function: DifferentiableFunction,
    descent_iterates: Array,
    stopping: StoppingCriteria,
    thread_count: int,
) -> LocalSearch:
    """Search from each of `descent_iterates` (`RunArrays.iterates`) to a stationary point."""
    stopping = StoppingCriteria("optimum", 1e-10, None, stopping.max_time, stopping.start_time)
    points = descent_iterates[:, CURRENT_X, : function.variable_count]
    search = LocalSearch(function, points, stopping, thread_count, escapes_saddles=False)
    # Keep the scale of a variable that is now almost zero.
    scales = search.log.iterates[:, MAX_ABS_X]
    np.maximum(scales, 1e-3 * descent_iterates[:, MAX_ABS_X], out=scales)
    run_solver(search, stopping, [], False)
    function.differences.prefers_one_sided = False
    return search


def has_regular_minimum(
    function: DifferentiableFunction, descent: MultistartLog, stopping: StoppingCriteria
) -> bool:
    """Return whether a search from a descent's first run finds a minimum where f is continuous."""
    search = find_stationary_points(function, descent.iterates[:1], stopping, 1)
    if search.log.statuses[0] not in (*OPTIMAL_STATUSES, STATIONARY):
        return False
    with np.errstate(all="ignore"):
        probe = MinimumProbe(
            function, search.log.get_x(0), descent.get_scales(0), descent.initial_values[0]
        )
        return not singularities.is_at_discontinuity(probe)
