"""The error for a descent that diverged, with a learning rate that was tried and works."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from fastgd import budget
from fastgd.kernels.loops.monitor import DIVERGED, RUNNING
from fastgd.nonlinear.differentiable import DifferentiableFunction
from fastgd.nonlinear.function_descent import FunctionDescent
from fastgd.nonlinear.local_search import LocalSearch, has_regular_minimum
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.nonlinear.verification import extend_deadline
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.report import DivergenceError, describe_learning_rate, make_divergence_error
from fastgd.optimize.run_loop import run_solver
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array

DescentFactory = Callable[[Array, DescentMethod, StoppingCriteria], LocalSearch | FunctionDescent]


@dataclass
class StableRateSearch:
    """Repeats the run from `start`, a matrix of one row, under lower learning rates."""

    function: DifferentiableFunction
    start: Array
    method: DescentMethod
    stopping: StoppingCriteria
    make_descent: DescentFactory
    failed_rate: float  # The largest learning rate of the run that diverged.

    def _try_rate(self, rate: float, stopping: StoppingCriteria) -> MultistartLog | None:
        """Return the run under `rate`, or None if it diverges or ends higher."""
        method = replace(self.method, learning_rate=rate)  # type: ignore[type-var]
        trial = self.make_descent(self.start, method, stopping)
        run_solver(trial, stopping, [], False)
        budget.charge_work(0)
        log = trial.log
        is_stable = log.statuses[0] != DIVERGED and log.loss <= log.initial_values[0]
        return log if is_stable else None

    def _find_stable_rate(self) -> float | None:
        """Try ever lower rates in short runs, and confirm the one to advise in a full run."""
        function, stopping, rate = self.function, self.stopping, self.failed_rate
        if rate == 0.0:
            return None
        step_count = min(max(2**27 // function.evaluation_work, 20), 1000)
        short = replace(stopping, rule="optimum", tol=None, max_epochs=step_count)
        full = replace(stopping, max_epochs=min(stopping.max_epochs or 10**6, 100 * step_count))
        for _ in range(60):
            rate = float(f"{rate / 3:.1g}")
            if not self._try_rate(rate, short):
                continue
            # `rate` may be at the limit of stability.
            advised = make_divergence_error(rate, rate / 2).rate
            if trial := self._try_rate(advised, full):
                # A low rate only postpones a divergence at a pole or at the edge of f's domain.
                has_ended = trial.statuses[0] != RUNNING
                return advised if has_ended or has_regular_minimum(function, trial, full) else None
        return None

    def make_error(self) -> DivergenceError:
        rate = None
        with (
            suppress(budget.BudgetExhaustedError),
            budget.WorkBudget(extend_deadline(self.stopping.deadline)),
        ):
            rate = self._find_stable_rate()
        if rate is None:
            description = describe_learning_rate(self.method.learning_rate)
            return DivergenceError(
                f"The objective diverged under {description}, and no "
                "lower rate was found that avoids this. The steps may be leaving f's domain: set "
                "bounds, or use method='auto'.",
                0.0,
            )
        # The factor keeps `rate` intact when it is rounded down to two digits.
        return make_divergence_error(self.method.learning_rate, rate * (1 + 1e-9))
