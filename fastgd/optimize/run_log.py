"""The loss history of a run, and the monitor arrays that kernels update."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from fastgd.kernels.loops.monitor import HISTORY_LIMIT, MONITOR_DTYPE, Monitor, make_monitor_state
from fastgd.optimize.report import History
from fastgd.optimize.stopping import STOPPING_RULES, StoppingCriteria
from fastgd.runtime.memory import Array


def get_history_stride(epochs: int) -> int:
    """Return the interval between recorded history entries after `epochs` epochs."""
    return 1 << (epochs // HISTORY_LIMIT).bit_length()


def get_recorded_steps(epoch: int, stride: int) -> Array:
    """Return every `stride`-th step up to `epoch`, and `epoch` itself."""
    steps = np.arange(0, epoch + 1, stride)
    return np.append(steps, epoch) if epoch % stride else steps


class EpochCounter(Protocol):
    """The epoch range, current epoch and current loss of a run."""

    first_epoch: int
    last_epoch: int

    @property
    def epoch(self) -> int: ...

    @property
    def loss(self) -> float: ...


class RunLog:
    """The loss history and stopping state of a run; owns the arrays that kernels update."""

    def __init__(
        self,
        initial_loss: float,
        origin: Array,
        epochs: int,
        previous_history: History | None = None,
        tracked_theta: Array | None = None,
    ) -> None:
        """Allocate the history, continuing `previous_history` if there is one.

        `tracked_theta` is the initial theta if it has two entries, whose path is then recorded.
        """
        first_epoch = 0 if previous_history is None else int(previous_history.step[-1])
        self.state = np.zeros(1, MONITOR_DTYPE)
        self.current, self._counters = self.state[0], self.state.view(np.int64).data
        stride, tracked_count = get_history_stride(first_epoch), 0 if tracked_theta is None else 2
        self.state[0] = make_monitor_state(
            epoch=first_epoch,
            stride=stride,
            target=-math.inf,
            divergence_threshold=math.inf,
            loss=initial_loss,
            best=initial_loss,
            tracked_count=tracked_count,
        )
        self.losses = np.empty((tracked_count + 2, min(first_epoch + epochs + 1, HISTORY_LIMIT)))
        if tracked_theta is not None:
            self.losses[1:-1, : first_epoch // stride + 1] = tracked_theta[0, :2, None]
        self._previous_history = previous_history
        self.losses[0, 0] = initial_loss
        self.monitor = Monitor(self.state, self.losses, origin)
        self.first_epoch, self.last_epoch = first_epoch, first_epoch + epochs
        self._validation_loss: float | None = None
        if previous_history is not None:
            recorded_count = first_epoch // stride + 1
            self.losses[0, :recorded_count] = previous_history.loss[:recorded_count]
            self.current["loss"] = previous_history.loss[-1]
            if previous_history.validation is not None:
                self.record_validation_loss(math.nan)
                self.losses[-1, :recorded_count] = previous_history.validation[:recorded_count]

    @property
    def epoch(self) -> int:
        return self._counters[0]  # Ten times faster than access by field name.

    @property
    def loss(self) -> float:
        return float(self.current["loss"])

    def enable_stopping_rule(
        self, stopping: StoppingCriteria, default_tol: float, stall_limit: int
    ) -> None:
        """Enable the "step" or "loss" stopping rule, if `stopping` selects one."""
        if stopping.tol is not None and stopping.rule != "optimum":
            self.current["rule"] = STOPPING_RULES[stopping.rule]
            self.current["stall_limit"] = stall_limit
            self.current["tol"] = stopping.get_tolerance(default_tol)

    def record_validation_loss(self, loss: float) -> None:
        # Filled lazily, since filling it in every fit would slow small fits.
        if self._validation_loss is None:
            self.losses[-1] = math.nan
        self._validation_loss = loss
        if self.epoch % self.current["stride"] == 0:
            self.losses[-1, self.epoch // self.current["stride"]] = loss

    def build_history(
        self,
        convert_losses: Callable[[Array], Array],
        theta: Array,
        convert_parameters: Callable[[Array], Array],
    ) -> History:
        """Return the history in original units, by `convert_losses` and `convert_parameters`."""
        stride, tracked_count = int(self.current["stride"]), len(self.losses) - 2
        step = get_recorded_steps(self.epoch, stride)
        if self.epoch % stride:  # The latest entry is not among the recorded ones.
            validation = math.nan if self._validation_loss is None else self._validation_loss
            latest_entry = self.loss, *theta[0, :tracked_count], validation
            losses = np.column_stack([self.losses[:, : step.size - 1], latest_entry])
        else:
            losses = self.losses[:, : step.size].copy()
        path = convert_parameters(losses[1:-1].T) if tracked_count else None
        if path is not None and (previous := self._previous_history):
            _, indices, previous_indices = np.intersect1d(step, previous.step, return_indices=True)
            path[indices] = (
                previous.x[previous_indices]
                if previous.x is not None and previous.x.shape[1] == path.shape[1]
                else math.nan
            )
        return History(
            step,
            convert_losses(losses[0]),
            None if self._validation_loss is None else losses[-1],
            path,
        )
