"""The progress bar of a run."""

from typing import Any, Literal

lazy from tqdm import tqdm

from fastgd import checks
from fastgd.notices import is_interactive
from fastgd.optimize.run_log import EpochCounter
from fastgd.optimize.stopping import StoppingCriteria

ProgressOption = bool | Literal["auto"]

_PROGRESS_DELAY_SECONDS = 1.0


class ProgressBar:
    """A progress bar. In automatic mode it appears after `_PROGRESS_DELAY_SECONDS`."""

    def __init__(
        self, progress: ProgressOption, stopping: StoppingCriteria, log: EpochCounter, unit: str
    ) -> None:
        self.is_automatic = checks.is_auto(progress)
        self.is_enabled = bool(progress)
        self.stopping, self.log, self.unit = stopping, log, unit
        self.bar: Any = None

    def update(self) -> None:
        if not self.is_enabled or (
            self.is_automatic and self.stopping.get_elapsed_seconds() < _PROGRESS_DELAY_SECONDS
        ):
            return
        completed_epochs = self.log.epoch - self.log.first_epoch
        if self.bar is None:
            if self.is_automatic and not is_interactive():
                self.is_enabled = False
                return
            self.bar = tqdm(
                total=self.stopping.max_epochs,
                initial=completed_epochs,
                unit=f" {self.unit}",
                leave=not self.is_automatic,
                miniters=0,
            )
        self.bar.set_postfix_str(f"objective {self.log.loss:.8g}", refresh=False)
        self.bar.update(completed_epochs - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
