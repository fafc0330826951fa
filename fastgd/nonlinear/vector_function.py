"""A user's f(x) that returns an array, and its Jacobian."""

import math

import numpy as np

from fastgd.compiler.differences import call_user_function
from fastgd.compiler.frontend.errors import describe_trace_error
from fastgd.compiler.frontend.tracer import apply_guards
from fastgd.compiler.frontend.tracing import Tracing, keep_original
from fastgd.nonlinear.differentiable import TRACE_TOLERANCE, DifferentiableFunction
from fastgd.runtime.memory import Array


class VectorFunction(DifferentiableFunction):
    """An array-valued function, which is interpreted or else called in Python.

    Its methods return the outputs flattened.
    """

    output_shape: tuple[int, ...]

    def __init__(self, tracing: Tracing, start: Array, bounds: Array) -> None:
        super().__init__(tracing, start, bounds, max_compile_cost=0)
        self.initial_outputs  # noqa: B018  (Sets `output_shape`, and raises any error in f itself.)
        self.trace_and_verify()

    @np.errstate(all="ignore")
    def compute_outputs(self, x: Array, *, strict: bool = False) -> Array:
        result = call_user_function(
            "f(x, *args)", self.tracing.call, x, keep_original, x.copy(), strict=strict
        )
        outputs = np.asarray(result)
        is_real = outputs.dtype.kind in "fiub"
        if strict:
            if not is_real:
                raise TypeError(f"f must return real numbers, but it returned {result!r:.60}")
            self.output_shape = outputs.shape
        if not is_real or outputs.shape != self.output_shape:  # x is outside f's domain.
            return np.full(math.prod(self.output_shape), math.nan)
        return outputs.astype(np.float64).ravel()

    def _trace_at(self, x: Array) -> None:
        outputs = apply_guards(self.tracing.trace_at(x).reshape(self.output_shape))
        tape, self._result_address = outputs.tape, outputs.address
        self._has_guards, self._interpreter = tape.has_guards, tape.interpreter.finalize_tape(tape)

    def _discard_trace(self) -> None:
        self._has_guards = False

    def _interpret_outputs(self, x: Array) -> Array:
        values = self._interpreter.evaluate(x)
        return values[self._result_address :][: self.initial_outputs.size].copy()

    def _follow_branches(self, x: Array) -> None:
        """Retrace if a branch guard fails at x, which makes every output NaN."""
        if self._has_guards and np.isnan(self._interpret_outputs(x)).all():
            try:
                self._trace_at(x)
            except Exception as error:
                self.fall_back_to_python(describe_trace_error(error), x)

    def _matches_trace(self, x: Array) -> bool:
        expected = self.get_outputs(x)
        if not (is_finite := np.isfinite(expected)).any():
            return True
        self._follow_branches(x)
        if self.trace_error:
            return True
        errors = np.abs(self._interpret_outputs(x) - expected)[is_finite]
        tolerances = TRACE_TOLERANCE * np.abs(expected[is_finite])
        if not (errors <= tolerances).all():  # The terms may cancel, as they do at a root.
            derivatives = np.nan_to_num(self.compute_jacobian(x)[is_finite], posinf=0, neginf=0)
            tolerances += TRACE_TOLERANCE * np.abs(derivatives) @ np.abs(x)
            tolerances += 1e-14 * np.abs(expected[is_finite]).max()
        return bool((errors <= tolerances).all())

    def compute_jacobian(self, x: Array) -> Array:
        """Return the outputs x variables matrix: exact if f is traced, else by differences."""
        self._follow_branches(x)
        if self.trace_error:
            return self.differences(self.compute_outputs, x, self.get_outputs(x)).T.copy()
        return self._interpreter.compute_jacobian(
            x, self._result_address, self.initial_outputs.size
        )
