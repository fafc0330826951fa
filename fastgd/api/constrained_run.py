"""One run on a function under constraints."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastgd import costs
from fastgd.api.function_job import NonlinearJob
from fastgd.api.function_run import NonlinearRun
from fastgd.api.result import RunResults
from fastgd.data.constraints import parse_constraints
from fastgd.kernels.loops.monitor import DIVERGED
from fastgd.nonlinear.constrained_log import ConstrainedLog
from fastgd.nonlinear.constrained_search import ConstrainedSearch
from fastgd.nonlinear.constrained_verification import ConstrainedVerifier
from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.function import UserFunction
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.optimize.stopping import StoppingCriteria


def check_constrained_options(constraints: Any, method: object, stopping: StoppingCriteria) -> bool:
    """Return whether there are constraints. If so, raise ValueError unless the options suit SQP."""
    if constraints is None or (isinstance(constraints, list | tuple) and not constraints):
        return False
    if not (isinstance(method, str) and method == "auto"):
        raise ValueError(
            f"method={method!r} does not support constraints; use method='auto', which is SQP"
        )
    if stopping.rule != "optimum":
        raise ValueError(
            f"stop={stopping.rule!r} does not support constraints, since it could end at an "
            "infeasible point; use stop='optimum'"
        )
    return True


def make_constraint_set(constraints: Any, job: NonlinearJob, template: Any) -> ConstraintSet:
    """Validate and trace `constraints`. `template` is a `ParameterTree`, or else x0."""
    start = job.start_points[0]
    if start.size > costs.MAX_FUNCTION_HESSIAN:
        raise ValueError(
            f"constraints support up to {costs.MAX_FUNCTION_HESSIAN:,} variables, "
            f"not {start.size:,}"
        )
    return ConstraintSet(
        parse_constraints(constraints, start.size),
        job.structure,
        start,
        job.bounds,
        job.stopping.max_time,
        is_scalar=start.size == 1 and not job.structure and not np.ndim(template),
    )


@dataclass
class ConstrainedRun(NonlinearRun):
    function: UserFunction
    constraints: ConstraintSet = field(kw_only=True)

    def _create_search(self, resumed: MultistartLog | None = None) -> ConstrainedSearch:
        job = self.job
        assert resumed is None or isinstance(resumed, ConstrainedLog)
        return ConstrainedSearch(
            self.function,
            self.constraints,
            job.start_points,
            job.stopping,
            job.thread_count,
            resumed,
        )

    def _create_verifier(self) -> ConstrainedVerifier:
        return ConstrainedVerifier(self.function, self.constraints, self.job.stopping)

    def _get_trace_error(self) -> tuple[str, str | None]:
        function = self.constraints.function
        if function and function.trace_error and not self.function.trace_error:
            return function.untraced_name, function.trace_error
        return super()._get_trace_error()

    def _check_divergence(self, results: RunResults) -> None:
        log = results.log
        assert isinstance(log, ConstrainedLog)
        if log.statuses[log.best_run] == DIVERGED:
            for run, value in enumerate(log.initial_values.tolist()):
                if math.isfinite(value):
                    raise ValueError(
                        f"{log.describe_violated_row(run)} is NaN or infinite at the start "
                        f"{log.get_start(run)}; start inside its domain"
                    )
        super()._check_divergence(results)
