"""Early stopping: end a run once its validation loss has stopped decreasing."""

import math

from fastgd.optimize.run_log import RunLog
from fastgd.optimize.termination import Termination

_MIN_STALL_LIMIT = 10


class EarlyStopping:
    best_loss, best_epoch, latest_loss = math.inf, 0, math.nan

    def record_loss(self, loss: float, log: RunLog) -> bool:
        """Record the validation `loss`, and return whether it is the lowest so far.

        Until there is a finite loss to compare with, the latest epoch counts as the best.
        """
        log.record_validation_loss(loss)
        self.latest_loss = loss
        if is_improved := loss < self.best_loss or not self.best_loss < math.inf:
            self.best_loss, self.best_epoch = math.inf if math.isnan(loss) else loss, log.epoch
        return is_improved

    def check_stall(self, log: RunLog, stall_limit: int = 0) -> Termination | None:
        stall_limit = max(_MIN_STALL_LIMIT, stall_limit, log.epoch // 10)
        return self.make_termination() if log.epoch - self.best_epoch >= stall_limit else None

    def make_termination(self) -> Termination:
        return Termination(
            "stopped",
            f"The validation loss was lowest after epoch {self.best_epoch:,}; "
            "these are the weights from there.",
        )
