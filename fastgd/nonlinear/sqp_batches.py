"""Driver of the SQP kernel, in batches of starts that fit a bounded workspace."""

import numpy as np

from fastgd import budget, costs
from fastgd.kernels.loops.sqp.search import run_sqp
from fastgd.kernels.loops.sqp.workspace import (
    MATRIX_COUNT,
    ROW_COUNT,
    SQP_STATE_DTYPE,
    VECTOR_COUNT,
    ConstrainedProblem,
    ConstraintBatch,
)
from fastgd.kernels.loops.user_objectives import FunctionObjective
from fastgd.nonlinear.constrained_log import ConstrainedLog
from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.multistart import dispatch_runs
from fastgd.nonlinear.search_batches import BatchedSearch
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.calls import NULL_FUNCTION, FunctionPointer
from fastgd.runtime.memory import Array

_NO_FUNCTION = FunctionObjective(NULL_FUNCTION, np.empty(0), np.empty(0))


def _check_deadline(_: int) -> None:
    """Raise if the deadline has passed. Any call from a kernel also delivers a pending Ctrl-C."""
    budget.charge_work(0)


_POLL = FunctionPointer(0, id(_check_deadline))


class BatchedSqp(BatchedSearch):
    """Runs end wherever the kernel makes no more progress, feasible or not."""

    function: UserFunction
    log: ConstrainedLog
    state_dtype = SQP_STATE_DTYPE

    def __init__(
        self,
        function: UserFunction,
        constraints: ConstraintSet,
        points: Array,
        stopping: StoppingCriteria,
        thread_count: int,
        resumed: ConstrainedLog | None = None,
    ) -> None:
        self.constraints = constraints
        super().__init__(
            function,
            points,
            function.bounds,
            stopping,
            thread_count,
            uses_residuals=False,
            resumed=resumed,
        )

    def _select_kernel(self, uses_residuals: bool) -> None:
        function, constraints, width = self.function, self.constraints, self.bounds.shape[1]
        self.name, self.kernel = "sqp", run_sqp
        self.workspace_shapes = (VECTOR_COUNT, width), (MATRIX_COUNT, width, width)
        self.extra_entries = (width + ROW_COUNT) * constraints.limits.shape[1]
        # The Hessian's differences of the gradient would amplify a one-sided difference's error.
        function.differences.prefers_one_sided = False
        size, constraint_work = function.variable_count, 0
        if constraints.function:
            constraint_work = constraints.function.evaluation_work
            self.has_costly_gradient |= constraints.function.trace_error is not None
        gradient_work = function.evaluation_work + constraint_work
        jacobian_work = (constraints.row_count - constraints.linear_count) * constraint_work
        subproblem_work = 2000 + size**2 * (size + constraints.row_count) // 2
        self.step_work = 2 * gradient_work + jacobian_work + subproblem_work
        # As many steps as cost one Hessian. A Python call costs more than its work suggests.
        self._hessian_period = 1 + size * gradient_work // self.step_work
        if self.has_costly_gradient:
            self._hessian_period = 25 + 4 * size

    def _create_log(self, points: Array, stopping: StoppingCriteria) -> ConstrainedLog:
        return ConstrainedLog(points, self.bounds, stopping, self.constraints)

    def _start_batch(self, first_run: int) -> None:
        super()._start_batch(first_run)
        constraints, run_count = self.constraints, self.batch.states.size
        if (
            constraints.function
            and constraints.function.difference_step > self.batch.difference_step
        ):
            self.batch = self.batch._replace(difference_step=constraints.function.difference_step)
        jacobians = np.zeros((run_count, constraints.row_count, self.bounds.shape[1]))
        constraints.write_linear_rows(jacobians)
        self.constraint_batch = ConstraintBatch(
            constraints.limits,
            np.zeros((run_count, ROW_COUNT, constraints.limits.shape[1])),
            jacobians,
            np.zeros((run_count, self.function.variable_count), np.int64),
            self.log.reports,
            constraints.linear_count,
            self._hessian_period,
            self.log.feasibility_tol,
        )

    def _make_problem(self, *, thread_local: bool = False) -> ConstrainedProblem:
        objective = self.function.get_kernel_objective(thread_local=thread_local)
        if not (function := self.constraints.function):
            return ConstrainedProblem(objective, _NO_FUNCTION, np.zeros(self.bounds.shape), _POLL)
        weighted_sum = function.get_kernel_objective(thread_local=thread_local)
        return ConstrainedProblem(objective, weighted_sum, np.zeros(function.bounds.shape), _POLL)

    def _run_kernel(self, max_steps: int) -> int:
        run_count, constraint_function = self.batch.states.size, self.constraints.function
        work = run_count * self.step_work
        last_step = self.log.epoch + min(max_steps, 1 + costs.FUNCTION_SLICE_WORK // work)
        function = self.function  # A callback in either function keeps the runs on this thread.
        if constraint_function and constraint_function.uses_callback:
            function = constraint_function
        dispatch_runs(
            self.kernel,
            function,
            self._make_problem,
            self.thread_count,
            run_count,
            10 * work,
            self.log.runs,
            self.batch,
            self.constraint_batch,
            last_step,
        )
        return last_step
