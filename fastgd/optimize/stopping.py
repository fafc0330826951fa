"""The stopping criteria of a run: rule, tolerance, epoch limit and deadline."""

import math
import time
from dataclasses import dataclass, field
from typing import Literal

from fastgd import checks
from fastgd.budget import GRACE_SECONDS, WorkBudget, get_compile_seconds
from fastgd.kernels.loops.monitor import BY_LOSS, BY_STEP, BY_TARGET

StopRule = Literal["optimum", "step", "loss"]
ToleranceOption = float | Literal["auto"] | None

STOPPING_RULES = {"optimum": BY_TARGET, "step": BY_STEP, "loss": BY_LOSS}

_EPOCHS_WITHOUT_TOL = 1000


@dataclass
class StoppingCriteria:
    """The validated `stop`, `tol`, `max_epochs` and `max_time` options of a run."""

    rule: str
    tol: float | str | None
    max_epochs: int | None
    max_time: float
    start_time: float
    initial_compile_seconds: float = field(default_factory=get_compile_seconds)

    @classmethod
    def from_options(
        cls,
        stop: str,
        tol: float | str | None,
        max_epochs: int | None,
        max_time: float | None,
        limit_name: str = "max_epochs",
    ) -> StoppingCriteria:
        if isinstance(tol, str):
            checks.check_choice("tol", tol, ["auto"], alternatives="a number, or None")
        elif tol is not None:
            tol = checks.check_real("tol", tol, 0.0, 1.0)
        if max_epochs is not None:
            max_epochs = checks.check_integer(limit_name, max_epochs, 0)
        elif tol is None and max_time is None:
            max_epochs = _EPOCHS_WITHOUT_TOL
        seconds = (
            math.inf
            if max_time is None
            else checks.check_real("max_time", max_time, 0.0, brackets="(]")
        )
        return cls(
            checks.check_choice("stop", stop, STOPPING_RULES),
            tol,
            max_epochs,
            seconds,
            time.monotonic(),
        )

    @property
    def seeks_optimum(self) -> bool:
        return self.tol is not None and self.rule == "optimum"

    def get_tolerance(self, default: float) -> float:
        return self.tol if isinstance(self.tol, float) else default

    def get_epoch_limit(self, default: int) -> int:
        """Return the epoch limit. A finite `max_time` disables the `default` limit."""
        if self.max_epochs is not None:
            return self.max_epochs
        return default if self.max_time == math.inf else 2**62

    @property
    def deadline(self) -> float:
        return self.start_time + self.max_time

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def is_expired(self) -> bool:
        return self.get_elapsed_seconds() >= self.max_time

    def expire(self) -> None:
        """Move the deadline to now, so that after Ctrl-C only the grace period remains."""
        self.max_time = min(self.max_time, self.get_elapsed_seconds())

    def create_grace_budget(self, fraction: float = 1.0) -> WorkBudget:
        """Return a budget that expires this `fraction` of the grace period after the deadline."""
        return WorkBudget(self.deadline + fraction * GRACE_SECONDS)
