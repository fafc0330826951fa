"""The iterates, statuses and constraint violations of multistart runs under constraints."""

import math

import numpy as np

from fastgd.kernels.loops.monitor import DIVERGED, MINIMUM, PROBED_MINIMUM, STALLED
from fastgd.kernels.loops.sqp.workspace import (
    RELATIVE_VIOLATION,
    REPORT_SIZE,
    VIOLATED_INDEX,
    VIOLATION,
)
from fastgd.nonlinear.constraint_set import ConstraintSet, describe_row
from fastgd.nonlinear.multistart import DEFAULT_TOL, MultistartLog
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array

_MIN_FEASIBILITY_TOL = 1e-10  # A smaller tolerance would be below the rounding error of large rows.
_STALLED = Termination(
    "budget",
    "The search stalled short of an optimum: f or a constraint has kinks, jumps or noise here. "
    "Write a kink such as abs(u) as a new variable t, with the constraints t >= u and t >= -u.",
)


class ConstrainedLog(MultistartLog):
    """`reports` has the columns that `kernels.loops.sqp.workspace` lists."""

    def __init__(
        self, points: Array, bounds: Array, stopping: StoppingCriteria, constraints: ConstraintSet
    ) -> None:
        max_steps = stopping.get_epoch_limit(3000 + 30 * points.shape[1])
        super().__init__(points, bounds, stopping, max_steps)
        self.blocks = constraints.blocks
        self.feasibility_tol = max(stopping.get_tolerance(DEFAULT_TOL), _MIN_FEASIBILITY_TOL)
        self.reports = np.zeros((self.run_count, REPORT_SIZE + constraints.row_count))
        self.reports[:, RELATIVE_VIOLATION] = math.inf

    def is_feasible(self, run: int) -> bool:
        return bool(self.reports[run, RELATIVE_VIOLATION] <= self.feasibility_tol)

    def get_tolerances(self, run: int) -> Array:
        """Return the violation that each row may have at a feasible point near the run's."""
        return self.feasibility_tol * self.reports[run, REPORT_SIZE:]

    def compute_ranking_values(self) -> Array:
        """Return the losses of the feasible runs; or, if there are none, the violations."""
        values, violations = super().compute_ranking_values(), self.reports[:, RELATIVE_VIOLATION]
        feasible_values = np.where(violations <= self.feasibility_tol, values, math.inf)
        if feasible_values.min() < math.inf:
            return feasible_values
        return np.where(values < math.inf, np.minimum(self.reports[:, VIOLATION], 1e300), math.inf)

    def describe_violated_row(self, run: int) -> str:
        return describe_row(self.blocks, int(self.reports[run, VIOLATED_INDEX]))

    def get_termination(self, run: int, default: Termination) -> Termination:
        status = self.statuses[run]
        termination = _STALLED if status == STALLED else super().get_termination(run, default)
        violation = self.reports[run, VIOLATION]
        if status in (MINIMUM, PROBED_MINIMUM, DIVERGED) or self.is_feasible(run) or not violation:
            return termination
        description = f"{self.describe_violated_row(run)} is violated by {violation:.3g}"
        return termination._replace(message=f"{termination.message} At x, {description}.")
