"""A user's f(x), as a value and its derivatives."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from fastgd import budget, costs
from fastgd.compiler.differences import (
    call_user_function,
    compute_second_differences,
    estimate_step_sizes,
    matches_trapezoid,
    perturb_point,
    view_address,
)
from fastgd.compiler.frontend.errors import describe_trace_error
from fastgd.compiler.frontend.tape import Tape
from fastgd.compiler.frontend.tracer import apply_guards
from fastgd.compiler.frontend.tracing import Tracing, keep_original
from fastgd.compiler.programs.function import (
    HEADER_SIZE,
    THREAD_POOL_INDEX,
    FunctionProgram,
    compile_descent,
    compile_function,
    compile_hessian_product,
)
from fastgd.compiler.programs.program import Program
from fastgd.kernels.loops.objective import compute_value_and_gradient
from fastgd.kernels.loops.user_objectives import VALUE_CUTOFF, FunctionObjective
from fastgd.kernels.model.rules import Rule
from fastgd.nonlinear.differentiable import (
    DETERMINISM_CHECK_CALL,
    PYTHON_CALL_WORK,
    RELATIVE_PERTURBATION,
    TRACE_TOLERANCE,
    Comparison,
    DifferentiableFunction,
)
from fastgd.nonlinear.gradient_check import check_user_gradient
from fastgd.nonlinear.hessian import compute_continuous_products, compute_direction_scales
from fastgd.runtime.calls import NULL_FUNCTION, FunctionPointer
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import describe_pool, wake_workers

_ABSOLUTE_TOLERANCE = 1e-20  # Multiplies min(|f(start)|, 1).
# Beyond either limit, second derivatives are compiled: the tape's values times the directions,
# which take the interpreter as long as a compilation; and the values alone, at 56 bytes each.
_MAX_INTERPRETED_HESSIAN_WORK, _MAX_INTERPRETED_HESSIAN_VALUES = 2**25, 2**22


def as_real_number(result: object, *, strict: bool) -> float:
    """Return what f returned as a float. Unless `strict`, a complex number gives NaN."""
    if isinstance(result, float):
        return float(result)
    array = np.asarray(result)
    if array.size == 1 and array.dtype.kind == "c" and not strict:
        return math.nan  # Python's ** gives a complex number for a negative base.
    if array.size != 1 or array.dtype.kind not in "fiub":
        description = f"an array of shape {array.shape}" if array.size != 1 else f"{result!r:.60}"
        raise TypeError(f"f must return one real number (a scalar), but it returned {description}")
    return float(array.item())


class UserFunction(DifferentiableFunction):
    """The objective `sign` * f. `grad` takes only the flat vector."""

    is_constant = False  # Whether f ignores x, as in a search for any feasible point.

    program: FunctionProgram | None = None

    def __init__(
        self,
        tracing: Tracing,
        grad: Callable[[Array], object] | None,
        start: Array,
        bounds: Array,
        sign: float = 1.0,
        max_compile_cost: int | None = None,
        thread_count: int = 1,
    ) -> None:
        super().__init__(tracing, start, bounds, max_compile_cost or costs.MAX_COMPILE_COST)
        self.grad, self.has_user_gradient, self.sign = grad, grad is not None, sign
        self.thread_count, self._evaluation_count = thread_count, 0
        # By id, each with its packed constants. This also keeps their code alive.
        self._programs: dict[int, tuple[Program, Array]] = {}
        self.trace_and_verify()
        if grad:
            check_user_gradient(self, self.call_user_gradient, sign)

    def _trace_at(self, x: Array) -> None:
        """Trace f at x.

        Only the first trace is compiled, since branches may differ at each point.
        """
        value = self.tracing.trace_at(x)
        value = apply_guards(value.reshape(()) if value.shape else value)
        tape, self._result_address = value.tape, (value if self.sign > 0 else -value).address
        self._has_guards = tape.has_guards
        self.is_constant = value.address < 0  # The address of a number.
        self.program = None
        if (
            not self.uses_callback
            and tape.estimate_compile_cost(self.max_compile_cost) <= self.max_compile_cost
        ):
            self._compile_tape(tape)
        if self.program:
            self.evaluation_work = self.program.program.work + 20
        else:
            self._interpreter = tape.interpreter.finalize_tape(tape)
            self.evaluation_work = self._interpreter.work
        if not self.uses_callback and (tape.has_guards or not self.program):
            self.code = self.register_callback(self._handle_kernel_call)
            self.evaluation_work += PYTHON_CALL_WORK // 4

    def _compile_tape(self, tape: Tape) -> None:
        """Set `program`, unless `max_time` expires first."""
        self._tape, self._constants = tape, tape.get_constants()
        self._trace = tape.get_trace(self._result_address)
        self.program = self._compile_before_deadline(
            partial(compile_function, self._trace, self.variable_count, 1)
        )

    def _discard_trace(self) -> None:
        self.program = None
        if not self.uses_callback:
            self.code = self.register_callback(self._handle_kernel_call)
        self.difference_step = self.difference_step if self.grad else 1e-4
        self.evaluation_work = PYTHON_CALL_WORK * (2 if self.grad else 2 * self.variable_count + 1)

    def _matches_trace(self, x: Array) -> bool:
        return self._values_agree(x, self.get_outputs(x), self.evaluate(x)[0])

    def _compare_with_trace(self, x: Array, traced_value: float, step: Array | None) -> Comparison:
        direct_value = self.compute_outputs(x)
        value_agrees = self._values_agree(x, direct_value, traced_value)
        if step is None or not value_agrees:
            return Comparison(direct_value, value_agrees, False)
        moved = x + step
        first, last = float(step.dot(self.evaluate(x)[1])), float(step.dot(self.evaluate(moved)[1]))
        change = self.compute_outputs(moved) - direct_value
        return Comparison(
            direct_value, True, matches_trapezoid(change, first, last, 1e-13 * abs(direct_value))
        )

    def has_range_error(self, x: Array) -> bool:
        """Return whether some operation in f overflows or underflows at x."""
        try:
            with np.errstate(all="ignore", over="raise", under="raise"):
                self.tracing.call(keep_original, x.copy())
        except ArithmeticError:
            return True
        except ValueError:  # x is outside f's domain.
            pass
        return False

    def _values_agree(self, x: Array, direct_value: float, traced_value: float) -> bool:
        if not math.isfinite(direct_value):
            return not math.isfinite(traced_value)
        absolute_tolerance = _ABSOLUTE_TOLERANCE * min(abs(self.initial_outputs), 1.0)
        if (
            abs(traced_value - direct_value)
            <= TRACE_TOLERANCE * abs(direct_value) + absolute_tolerance
        ):
            return True
        traced_value, gradient = self.evaluate(x)
        # The terms may cancel, as they do at a minimum of zero.
        perturbed_values = [
            self.evaluate_value(
                x + RELATIVE_PERTURBATION * 1e3 * k * (perturb_point(x, self.bounds) - x)
            )
            for k in (1, -2)
        ]
        term_magnitude = np.abs(np.nan_to_num(gradient, posinf=0, neginf=0) * x).sum()
        perturbation_change = np.nan_to_num(
            np.abs(np.subtract(perturbed_values, traced_value)), posinf=0
        ).max()
        return bool(
            abs(traced_value - direct_value)
            <= TRACE_TOLERANCE * term_magnitude + 10 * perturbation_change
        )

    @np.errstate(all="ignore")
    def compute_outputs(self, x: Array, *, strict: bool = False) -> float:
        budget.charge_work(0)
        result = call_user_function(
            "f(x, *args)", self.tracing.call, x, keep_original, x.copy(), strict=strict
        )
        return self.sign * as_real_number(result, strict=strict)

    def evaluate_directly(self, x: Array) -> float:
        return self.compute_outputs(x)

    def call_user_gradient(self, x: Array) -> Array:
        assert self.grad
        with np.errstate(all="ignore"):
            result = np.asarray(
                call_user_function("grad(x, *args)", self.grad, x, x.copy(), strict=True)
            )
        if result.size != x.size or result.dtype.kind not in "fiub":
            raise ValueError(
                f"grad must return {x.size} real numbers, but it returned {result!r:.80}"
            )
        return self.sign * result.reshape(-1)

    def _evaluate_trace(self, x: Array, gradient: Array, value_cutoff: float) -> float:
        if self.program:
            return compute_value_and_gradient(self._get_shared_objective(), x[None], gradient[None])
        return self._interpreter.compute_gradient(x, self._result_address, gradient, value_cutoff)

    def _evaluate_guarded_trace(self, x: Array, gradient: Array, value_cutoff: float) -> float:
        """Evaluate the trace, and retrace if a branch guard fails.

        A failed guard gives NaN. f is called first, since that is cheaper than a new trace.
        """
        value = self._evaluate_trace(x, gradient, value_cutoff)
        if not (self._has_guards and math.isnan(value)):
            return value
        value = self.compute_outputs(x)
        if not (math.isfinite(value) and value <= value_cutoff):
            gradient[:] = math.nan
            return value
        try:
            self._trace_at(x)
        except Exception as error:
            self.fall_back_to_python(describe_trace_error(error), x)
            return self._evaluate_in_python(x, gradient, value_cutoff)
        return self._evaluate_trace(x, gradient, math.inf)

    def _evaluate_in_python(self, x: Array, gradient: Array, value_cutoff: float) -> float:
        value = self.initial_outputs if np.array_equal(x, self.start) else self.compute_outputs(x)
        self._evaluation_count += 1
        if self._evaluation_count == DETERMINISM_CHECK_CALL and not self.noise:
            self.check_deterministic(x, value)
        if not (math.isfinite(value) and value <= value_cutoff):
            gradient[:] = math.nan
        else:
            gradient[:] = (
                self.call_user_gradient(x)
                if self.grad
                else self.differences(self.compute_outputs, x, value)
            )
        return value

    def _handle_kernel_call(
        self, x_address: int, gradient_address: int, _: int, work_address: int
    ) -> None:
        budget.charge_work(0)
        x = view_address(x_address, self.variable_count)
        gradient = view_address(gradient_address, self.variable_count)
        workspace = view_address(work_address, VALUE_CUTOFF + 1)
        evaluate = self._evaluate_in_python if self.trace_error else self._evaluate_guarded_trace
        workspace[0] = evaluate(x, gradient, workspace[VALUE_CUTOFF])

    def _pack_constants(self, program: Program) -> Array:
        if id(program) not in self._programs:
            self._programs[id(program)] = program, program.pack_constants(self._constants)
        return self._programs[id(program)][1]

    def _make_compiled_objective(self, lane_count: int, worker_count: int) -> FunctionObjective:
        assert self.program
        program = self.program.program
        if lane_count > 1:
            program = compile_function(self._trace, self.variable_count, lane_count).program
        return self._bind_program(program, worker_count)

    def _bind_program(self, program: Program, worker_count: int) -> FunctionObjective:
        workspace = program.allocate_workspace(HEADER_SIZE)
        if worker_count:
            workspace.view(np.int64)[THREAD_POOL_INDEX:][:3] = describe_pool(worker_count)
        return FunctionObjective(
            program.executable.entry_point, self._pack_constants(program), workspace
        )

    @cached_property
    def _worker_count(self) -> int:
        assert self.program
        return min(self.thread_count, self.program.program.partition_count) - 1

    @cached_property
    def _shared_objective(self) -> FunctionObjective:
        return self._make_compiled_objective(1, self._worker_count)

    def _get_shared_objective(self) -> FunctionObjective:
        wake_workers(self._worker_count)
        return self._shared_objective

    def get_kernel_objective(
        self, lane_count: int = 1, *, thread_local: bool = False
    ) -> FunctionObjective:
        if self.uses_callback:
            workspace = np.array([math.inf] * (VALUE_CUTOFF + 1))
            return FunctionObjective(self.code, np.empty(0), workspace)
        if thread_local or lane_count > 1:
            return self._make_compiled_objective(lane_count, 0)
        return self._get_shared_objective()

    def compile_steps(self, lane_count: int, rule: Rule) -> tuple[FunctionPointer, Array]:
        """Return code that takes many fixed-rate steps, or NULL_FUNCTION; and its constants."""
        is_bounded = bool(np.isfinite(self.bounds[:, : self.variable_count]).any())
        program = compile_descent(self._trace, self.variable_count, lane_count, rule, is_bounded)
        if program is None:
            return NULL_FUNCTION, np.empty(0)
        return program.executable.entry_point, self._pack_constants(program)

    @property
    def has_exact_gradient(self) -> bool:
        return self.has_user_gradient or not self.trace_error

    def _multiply_compiled_hessian(self, x: Array, directions: Array) -> Array:
        program = compile_hessian_product(self._trace, self.variable_count)
        worker_count = min(self.thread_count, program.partition_count) - 1
        objective, products = self._bind_program(program, worker_count), np.empty(directions.shape)
        for direction, product in zip(directions, products, strict=True):
            budget.charge_work(0)
            wake_workers(worker_count)
            compute_value_and_gradient(objective, np.append(x, direction)[None], product[None])
        return products

    def multiply_hessian(self, x: Array, directions: Array) -> Array | None:
        """Return the exact product of each row of `directions` and the Hessian at x.

        Return None if f is not traced, or if the user supplies its gradient.
        """
        if not (self.has_user_gradient or self.trace_error) and self._has_guards:
            self.evaluate(x)  # This retraces if x takes another branch, and tracing may fail.
        if self.has_user_gradient or self.trace_error:
            return None
        if self.program:
            tape = self._tape
            work = max(tape.size, self.evaluation_work) * len(directions)
            if work > _MAX_INTERPRETED_HESSIAN_WORK or tape.size > _MAX_INTERPRETED_HESSIAN_VALUES:
                return compute_continuous_products(self._multiply_compiled_hessian, x, directions)
            self._interpreter = tape.interpreter.finalize_tape(tape)
        multiply = partial(self._interpreter.multiply_hessian, self._result_address)
        return compute_continuous_products(multiply, x, directions)

    def compute_projected_hessian(self, x: Array, steps: Array) -> Array:
        """Return S H S' by differences over the rows of S = `steps`, where H is the Hessian.

        Unlike `multiply_hessian`, this detects a kink within one step of x.
        """
        if not self.has_exact_gradient:
            return compute_second_differences(self.compute_outputs, x, steps)
        forward_gradients, backward_gradients = (
            np.array([self.evaluate(x + step)[1] for step in side]).reshape(steps.shape)
            for side in (steps, -steps)
        )
        rows = (forward_gradients - backward_gradients) @ steps.T
        return (rows + rows.T) / 4

    def compute_hessian(self, x: Array) -> Array:
        """Return the Hessian: exact if f is traced, and otherwise by differences."""
        scales = compute_direction_scales(x)
        if (products := self.multiply_hessian(x, np.diag(scales))) is not None:
            with np.errstate(all="ignore"):
                products /= 2 * scales[:, None]
                return products + products.T
        max_widths = np.maximum(np.abs(x), 1.0)
        steps = 1e-3 * estimate_step_sizes(
            self.compute_outputs, x, 0.1 * abs(self.compute_outputs(x)) or math.inf, max_widths
        )
        return self.compute_projected_hessian(x, np.diag(steps)) / np.outer(steps, steps)

    def make_rescaled(self, center: Array, scales: Array) -> UserFunction:
        """Return this function in the variables u = (x - center) / scales."""
        call, bounds = self.tracing.call, self.bounds.copy()
        bounds[:, : self.variable_count] = (bounds[:, : self.variable_count] - center) / scales
        tracing = Tracing(lambda rebind, u: call(rebind, center + scales * u), self.tracing.seconds)
        return UserFunction(
            tracing, None, np.zeros(self.variable_count), bounds, self.sign, max_compile_cost=1
        )
