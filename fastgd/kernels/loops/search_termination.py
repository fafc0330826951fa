"""The tests that end an L-BFGS search: for convergence, and for a stall."""

from fastgd.kernels.loops.local_search import DEFINITE, NO_FACTOR, SHIFTED, SearchState
from fastgd.kernels.loops.search_direction import DirectionMeasures
from fastgd.runtime.jit import Record, record

# Consecutive negligible steps; the second limit applies where a Hessian cannot help.
_STALL_LIMIT, _SHORT_STALL_LIMIT = 60, 8
# The same, for costly gradients and for a Hessian that is not positive definite.
_COSTLY_STALL_LIMIT, _INDEFINITE_STALL_LIMIT = 2, 3
# A long sum's rounding error can be this many times larger, and look like a decrease.
_SUMMATION_ERROR_FACTOR = 100
# A Newton step that predicts less than this fraction of the noise may only follow rounding error.
_MIN_DECREASE_TO_NOISE = 1e-6
_MIN_DESCENT = 1e-290  # A directional derivative of smaller magnitude may have underflowed.


@record
class TerminationTest(Record):
    """The tolerances of one iteration."""

    tol: float  # On the relative step.
    min_decrease: float  # A smaller decrease of the objective may be noise.
    has_costly_gradient: bool
    is_certifiable: bool  # A fresh Hessian can confirm a minimum.

    def has_stalled(self, state: SearchState, direction: DirectionMeasures) -> bool:
        """Return whether too many steps were negligible, or the direction does not descend."""
        is_below_noise = (
            state.factor_kind == DEFINITE
            and -direction.derivative <= _MIN_DECREASE_TO_NOISE * self.min_decrease
        )
        if state.has_kinks:
            limit = _STALL_LIMIT
        elif self.has_costly_gradient:
            limit = _COSTLY_STALL_LIMIT
        elif state.factor_kind == SHIFTED:
            limit = _INDEFINITE_STALL_LIMIT
        else:
            limit = (
                _STALL_LIMIT if self.is_certifiable and not is_below_noise else _SHORT_STALL_LIMIT
            )
        return state.stall_count >= limit or not direction.derivative < -_MIN_DESCENT

    def is_step_too_costly(
        self, state: SearchState, direction: DirectionMeasures, is_stalled: bool
    ) -> bool:
        """Return whether the next step promises too little to pay for a costly gradient."""
        return (
            self.has_costly_gradient
            and not state.has_kinks
            and (state.stall_count > 0 or is_stalled)
            and (-direction.derivative <= self.min_decrease or direction.relative_step <= self.tol)
        )

    def should_certify(
        self, state: SearchState, direction: DirectionMeasures, is_stalled: bool
    ) -> bool:
        """Return whether to compute a fresh Hessian, because x may be a minimum."""
        # Without a Hessian, rounding error can move a run along a flat direction indefinitely.
        is_drifting = (
            state.factor_kind == NO_FACTOR
            and state.stall_count > 1
            and -direction.derivative <= self.min_decrease
        )
        is_candidate = direction.relative_step <= self.tol or is_drifting
        return self.is_certifiable and (is_stalled or (is_candidate and state.check_countdown <= 0))

    def has_converged(
        self, state: SearchState, direction: DirectionMeasures, is_stalled: bool
    ) -> bool:
        """Return whether a fresh Hessian is positive definite, and its Newton step within `tol`."""
        return state.factor_kind == DEFINITE and (
            direction.relative_step <= self.tol
            or (is_stalled and direction.scaled_step <= max(self.tol, 1e-7))
        )

    def ends_stall(self, state: SearchState, direction: DirectionMeasures, value: float) -> bool:
        """Return whether the step to `value` makes enough progress to continue a stalled run."""
        return (
            value < state.value - self.min_decrease
            and direction.scaled_step > self.tol
            and direction.derivative < -_MIN_DESCENT
        )

    def is_step_negligible(
        self, state: SearchState, direction: DirectionMeasures, value: float
    ) -> bool:
        """Return whether the step to `value` counts towards a stall."""
        margin = 1.0 if self.is_certifiable or self.has_costly_gradient else 100.0
        predicted, actual, noise = -direction.derivative, state.value - value, self.min_decrease
        return (
            margin * direction.scaled_step <= self.tol
            or not value < state.value - noise
            or (self.has_costly_gradient and predicted <= 1e3 * noise and not state.has_kinks)
            or (predicted <= noise and actual <= _SUMMATION_ERROR_FACTOR * noise)
        )
