"""A user's model f(xdata, *params), traced for its Jacobian.

Whatever depends on the data alone is computed once, by NumPy, during tracing. The rest is compiled
if it is pointwise, and interpreted otherwise.
"""

import math
from functools import partial

import numpy as np

from fastgd import budget
from fastgd.compiler.differences import view_address
from fastgd.compiler.frontend.errors import describe_trace_error
from fastgd.compiler.frontend.tape import extract_point_trace
from fastgd.compiler.frontend.tracer import apply_guards
from fastgd.compiler.programs.pointwise import compile_curve
from fastgd.nonlinear.curve_comparison import compare_curve, matches_curve
from fastgd.nonlinear.curve_differences import DifferenceJacobian
from fastgd.nonlinear.differentiable import PYTHON_CALL_WORK, Comparison
from fastgd.nonlinear.residuals import ResidualFunction
from fastgd.runtime.memory import Array, pad_to_lanes
from fastgd.runtime.processor import LANES

_BLOCK_POINTS = 256


class UserCurve(ResidualFunction):
    """A curve that is linearised by compiled code, by the interpreter, or by differences."""

    def _trace_at(self, x: Array) -> None:
        model = self.tracing.trace_at(x)
        tape = model.tape
        tape.copies = False
        model = self.measurements.align_predictions(model) if model.size > 1 else model.item()
        model_array_count = len(tape.arrays)
        residuals = self.measurements.compute_residuals(model)
        self._result_address = apply_guards(residuals).address
        self._has_guards = tape.has_guards
        self._target_addresses = list(tape.arrays)[model_array_count:]
        should_compile = (
            not self.uses_callback
            and tape.estimate_compile_cost(self.max_compile_cost, loops=False)
            <= self.max_compile_cost
        )
        if (
            should_compile
            and (point_trace := extract_point_trace(tape, self._result_address, self.point_count))
            and (
                program := self._compile_before_deadline(
                    partial(compile_curve, point_trace, self.variable_count, len(tape.arrays))
                )
            )
        ):
            # Keep the program alive: `code` holds only the address of its machine code.
            self._program, self.point_trace = program, point_trace
            self.numbers = tape.get_constants()[0]
            self.code = program.executable.entry_point
            self.constants = program.pack_constants([self.numbers])
            self.block_size = min(_BLOCK_POINTS, pad_to_lanes(self.point_count))
            self._store_columns([*tape.arrays.values()])
            point_work = program.work // LANES + self.variable_count**2
            self.evaluation_work = self.point_count * point_work // 4 + 200
        else:
            self._interpreter = tape.interpreter.finalize_tape(tape)
            jacobian_work = self._interpreter.work * (1 + self.variable_count) // 2
            self.evaluation_work = PYTHON_CALL_WORK + jacobian_work
            self._switch_to_callback()

    def _discard_trace(self) -> None:
        call_work = PYTHON_CALL_WORK + 50 * self.point_count
        self.evaluation_work = (2 * self.variable_count + 1) * call_work
        self._difference_jacobian = DifferenceJacobian(self)
        self._switch_to_callback()

    def _switch_to_callback(self) -> None:
        if not self.uses_callback:
            self.code = self.register_callback(self._handle_kernel_call)
            self.constants, self.block_size = np.empty(0), pad_to_lanes(self.point_count)
            self._store_columns([np.arange(self.point_count), *self.measurements.arrays])

    def _matches_trace(self, x: Array) -> bool:
        return matches_curve(self, x)

    def _compare_with_trace(self, x: Array, traced_value: float, step: Array | None) -> Comparison:
        return compare_curve(self, x, traced_value, step)

    def _interpret_residuals(self, x: Array) -> Array:
        if self.run_targets.size:
            targets = zip(self._target_addresses, self.measurements.arrays, strict=True)
            for address, array in targets:
                self._interpreter.values[address : address + self.point_count] = array
        return self._interpreter.evaluate(x)[self._result_address :][: self.point_count]

    def _linearize_by_interpreter(self, x: Array, point_indices: Array, out: Array) -> None:
        residuals = self._interpret_residuals(x)
        if self._has_guards and math.isnan(residuals[0]):  # A branch guard may have failed.
            residuals = self.compute_outputs(x)
            if self.needs_jacobian(residuals):
                try:
                    self._trace_at(x)
                except Exception as error:
                    self.fall_back_to_python(describe_trace_error(error), x)
                    return self.linearize(x, point_indices, out)
                residuals = self._interpret_residuals(x)
        out[-1], rows = residuals[point_indices], np.zeros((self.variable_count, self.point_count))
        if self.needs_jacobian(residuals):
            self._interpreter.jacobian(self._result_address, rows)
        out[:-1] = rows.take(point_indices, 1)

    @np.errstate(all="ignore")
    def linearize(self, x: Array, point_indices: Array, out: Array) -> None:
        """Write the Jacobian's rows and then the residuals to `out`, for an uncompiled curve."""
        if self.trace_error:
            self._difference_jacobian.linearize(x, point_indices, out)
        else:
            self._linearize_by_interpreter(x, point_indices, out)

    def _handle_kernel_call(
        self,
        x_address: int,
        out_address: int,
        stride: int,
        indices_address: int,
        _column_stride: int,
        point_count: int,
        _constants_address: int,
    ) -> None:
        """Linearise for a kernel, which passes the arrays by address."""
        budget.charge_work(0)
        point_indices = view_address(indices_address, point_count).astype(np.intp)
        out = view_address(out_address, (self.variable_count + 1) * stride).reshape(-1, stride)
        self.linearize(
            view_address(x_address, self.variable_count), point_indices, out[:, :point_count]
        )
