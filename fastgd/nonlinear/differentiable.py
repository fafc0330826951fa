"""Base class of a user's function and curve: a trace that is verified against direct calls."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.compiler.differences import Differences, estimate_noise, perturb_point
from fastgd.compiler.frontend.errors import describe_trace_error
from fastgd.compiler.frontend.tracing import Tracing
from fastgd.kernels.loops.objective import compute_value_and_gradient
from fastgd.kernels.loops.user_objectives import KernelObjective
from fastgd.notices import PerformanceWarning, emit_warning
from fastgd.runtime.calls import FunctionPointer
from fastgd.runtime.memory import Array

TRACE_TOLERANCE = 1e-9  # Relative tolerance between a trace and its function.
# A relative change in x of this size changes f by more than its rounding error.
RELATIVE_PERTURBATION = 1e-7
PYTHON_CALL_WORK = 20_000  # The cost of a Python call, in compiled operations.
# By this evaluation x has left the start, where randomness in f may have no effect.
DETERMINISM_CHECK_CALL = 2
_MAX_DIFFERENCE_STEP = 1e-2  # Upper limit on `difference_step`, however noisy f is.
# If calls at one point differ by a larger fraction, f is rejected as random.
_MAX_RELATIVE_NOISE = 1e-3
# Thresholds for warning that a finite-difference gradient is slow.
_SLOW_VARIABLES, _SLOW_SECONDS = 300, 0.5
_COMPILE_COST_PER_SECOND = 500  # LLVM's throughput on a slow machine; see `Tape.effort`.
VALUE_MISMATCH = "its trace does not give the result that a call gives"

# A function's value as a float, or a curve's residuals as an array.
type Outputs = Any


class Comparison(NamedTuple):
    """The real function and its trace, compared at one point."""

    value: float  # The real objective.
    value_agrees: bool
    derivative_agrees: bool  # Also False at a kink, and if it was not compared.


class NoiseState(NamedTuple):
    output_noise: float
    objective_noise: float
    difference_step: float
    kink_spacings: tuple[float, ...]


class DifferentiableFunction:
    """A function that is compiled, interpreted, or called in Python with finite differences.

    Kernels reach the last two through a callback, so those run on one thread.
    """

    variable_count: int
    evaluation_work: int
    trace_error: str | None = None  # Why f could not be traced.
    uses_callback = False
    has_user_gradient = False
    difference_step = 1e-6  # Relative step for finite differences of the gradient.
    noise = 0.0  # Absolute noise in the objective, beyond rounding error.

    def __init__(
        self, tracing: Tracing, start: Array, bounds: Array, max_compile_cost: int
    ) -> None:
        """Store the settings. A tape that exceeds `max_compile_cost` is interpreted."""
        self.tracing, self.start, self.bounds = tracing, start, bounds
        self.variable_count = start.size
        affordable_cost = _COMPILE_COST_PER_SECOND * tracing.seconds
        self.max_compile_cost = min(max_compile_cost, affordable_cost - costs.BASE_COMPILE_COST)

    @cached_property
    def differences(self) -> Differences:
        return Differences(self.bounds, self.variable_count)

    def trace_and_verify(self) -> None:
        try:
            self._trace_at(self.start)
        except Exception as error:
            self.fall_back_to_python(describe_trace_error(error), self.start)
        else:
            self.verify_trace(self.start)

    @cached_property
    def initial_outputs(self) -> Outputs:
        """The result of `compute_outputs` at `start`."""
        start_time = time.perf_counter()
        outputs = self.compute_outputs(self.start, strict=True)
        self._call_seconds = time.perf_counter() - start_time
        return outputs

    def _trace_at(self, x: Array) -> None:
        raise NotImplementedError

    def _compile_before_deadline[P](self, compile_program: Callable[[], P]) -> P | None:
        """Return the compiled program, or None if `max_time` expires first."""
        deadline = self.tracing.deadline + budget.GRACE_SECONDS
        with suppress(budget.BudgetExhaustedError), budget.WorkBudget(deadline):
            return compile_program()
        return None

    def _discard_trace(self) -> None:
        raise NotImplementedError

    def _matches_trace(self, x: Array) -> bool:
        raise NotImplementedError

    def compute_outputs(self, x: Array, *, strict: bool = False) -> Outputs:
        """Call f, and return its value or a curve's residuals.

        Unless `strict`, failure gives NaN.
        """
        raise NotImplementedError

    def get_outputs(self, x: Array) -> Outputs:
        return self.initial_outputs if x is self.start else self.compute_outputs(x)

    def select_run(self, run: int) -> None:
        """Select the data of `run`, if each run has separate data."""

    def evaluate_directly(self, x: Array) -> float:
        """Return the objective by calling f, without the trace."""
        raise NotImplementedError

    def get_kernel_objective(
        self, lane_count: int = 1, *, thread_local: bool = False
    ) -> KernelObjective:
        """Return the objective in the form that kernels take.

        A `thread_local` objective shares no workspace. Only compiled code supports several lanes.
        """
        raise NotImplementedError

    def register_callback(self, method: Callable[..., None]) -> FunctionPointer:
        # Keep `method` alive: the kernel holds only its id.
        self._callback, self.uses_callback = method, True
        return FunctionPointer(0, id(method))

    def close(self) -> None:
        """Break the callback's reference cycle, which would keep a long tape until the next GC."""
        vars(self).clear()

    @np.errstate(all="ignore")
    def verify_trace(self, x: Array) -> None:
        """Call f in Python from now on, unless the trace matches it at x."""
        if not (self.trace_error or self._matches_trace(x)):
            self.fall_back_to_python(VALUE_MISMATCH, x)

    def agrees_near(self, x: Array) -> bool:
        """Return whether the trace gives what f does at a generic point close to x."""
        return self._matches_trace(perturb_point(x, self.bounds))

    def compare_with_trace(self, x: Array, traced_value: float, step: Array | None) -> Comparison:
        """Compare f with `traced_value` at x, and with its derivative along `step`."""
        if self.trace_error:
            return Comparison(self.evaluate_directly(x), True, False)
        return self._compare_with_trace(x, traced_value, step)

    def _compare_with_trace(self, x: Array, traced_value: float, step: Array | None) -> Comparison:
        raise NotImplementedError

    def get_noise_state(self) -> NoiseState:
        return NoiseState(
            self.differences.noise, self.noise, self.difference_step, self.differences.kink_spacings
        )

    def set_noise_state(self, state: NoiseState) -> None:
        self.differences.set_noise(state.output_noise)
        self.differences.kink_spacings = state.kink_spacings
        self.noise, self.difference_step = state.objective_noise, state.difference_step

    def reset_noise(self) -> None:
        """Discard the noise level and the spacings that were measured elsewhere."""
        self.noise, self.difference_step = 0.0, min(self.difference_step, 1e-4)
        self.differences = Differences(self.bounds, self.variable_count)

    def check_deterministic(self, x: Array, outputs: Outputs) -> None:
        with np.errstate(all="ignore"):
            if not (spread := float(np.max(np.abs(self.compute_outputs(x) - outputs)))) > 0:
                return
            samples = np.array([outputs, *(self.compute_outputs(x) for _ in range(4))])
            spread = np.ptp(samples, axis=0).max()
            magnitude = np.abs([self.initial_outputs, outputs]).max()
        if spread > _MAX_RELATIVE_NOISE * magnitude:
            raise ValueError(
                f"f gives results that differ by {spread:.2g} from call to call at one point, so "
                "it has no optimum to find. Draw any random numbers once, outside f. To train on "
                "random batches of rows, give all the rows to fastgd.train."
            )
        self._set_noise(spread / 2, outputs)

    def _set_noise(self, noise: float, outputs: Outputs) -> None:
        """Adapt the finite-difference steps to an absolute `noise` in each of the `outputs`."""
        self.differences.set_noise(noise)
        optimal_step = math.cbrt(noise / (np.max(np.abs(outputs)) + noise))
        self.noise = noise
        self.difference_step = min(max(optimal_step, self.difference_step), _MAX_DIFFERENCE_STEP)

    def update_noise_estimate(self, x: Array) -> bool:
        """Measure the noise at x. If it far exceeds the estimate, adopt it and return True."""
        outputs = self.compute_outputs(x)
        noise = estimate_noise(self.compute_outputs, x, self.bounds)
        rounding_error = 1e-13 * max(np.max(np.abs(outputs)), self.output_magnitude)
        if has_increased := noise > max(10 * self.differences.noise, rounding_error):
            self._set_noise(noise, outputs)
        return bool(has_increased)

    @property
    def output_magnitude(self) -> float:
        """The magnitude of the terms that cancel in the outputs, or 0 if it is unknown."""
        return 0.0

    def fall_back_to_python(self, trace_error: str, x: Array) -> None:
        self.trace_error = trace_error
        self._discard_trace()
        self.initial_outputs  # noqa: B018  (Raises any error in f itself.)
        self.check_deterministic(x, self.get_outputs(x))
        is_slow = (
            self.variable_count >= _SLOW_VARIABLES
            or self.variable_count * self._call_seconds > _SLOW_SECONDS
        )
        if is_slow and not self.has_user_gradient:
            emit_warning(
                f"f runs in Python, because {trace_error}. Each gradient then takes "
                f"{self.variable_count:,} calls of f or more. Rewrite that line in NumPy, or else "
                "give minimize a grad.",
                PerformanceWarning,
            )

    def clip_to_bounds(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.bounds[0, : x.size]), self.bounds[1, : x.size])

    def pad_point(self, x: Array) -> Array:
        """Return x as the zero-padded row that kernels take."""
        theta = np.zeros((1, self.bounds.shape[1]))
        theta[0, : self.variable_count] = x
        return theta

    def evaluate(self, x: Array) -> tuple[float, Array]:
        """Return the objective and its gradient, as the kernels compute them."""
        budget.charge_work(0)
        theta, gradient = self.pad_point(x), np.zeros((1, self.bounds.shape[1]))
        value = compute_value_and_gradient(self.get_kernel_objective(), theta, gradient)
        return value, gradient[0, : self.variable_count]

    def evaluate_value(self, x: Array) -> float:
        """Return the objective without the gradient, where that would cost more."""
        return self.evaluate_directly(x) if self.trace_error else self.evaluate(x)[0]
