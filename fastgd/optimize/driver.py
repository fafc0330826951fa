"""The driver of mini-batch and stochastic descent, for linear models, curves and users' models.

A run is a sequence of time slices, and a slice never passes a check epoch. At a check under the
automatic rate, a `RatePolicy` reviews the exact objective. The driver then saves the iterate as the
best one, continues, or rolls back to the best one.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd import budget
from fastgd.kernels.loops.monitor import BY_STEP, DIVERGED, RUNNING, Monitor, record_epoch
from fastgd.kernels.loops.steppers import Stepper
from fastgd.kernels.loops.stochastic import (
    EpochPlan,
    ScheduledStrategy,
    TrainingSamples,
    UpdateStrategy,
    run_chunk,
    run_stochastic_epochs,
)
from fastgd.kernels.loops.training import CompiledBatches, TrainingWeights
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.rate_function import RateTable
from fastgd.optimize.rate_policies import CheckAction, RatePolicy
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import wake_workers

# Updates before the first check, whose objective would otherwise be noise.
FIRST_CHECK_UPDATES = 100
# Under the automatic rate, iterate t has weight t**_AVERAGING_POWER in the average.
_AVERAGING_POWER = 3.0
# A block cannot pause, and each of its updates may cost a call of a slow learning rate function.
_MAX_SCHEDULED_BLOCK_UPDATES = 1024


def make_epoch_plan(
    method: DescentMethod, row_indices: Array, seed: int, block_size: int
) -> EpochPlan:
    """Return the shuffling and averaging that `method` asks for, in the kernels' form."""
    if method.rate_function is not None and not method.uses_averaging:
        block_size = min(block_size, _MAX_SCHEDULED_BLOCK_UPDATES * method.get_batch_size(2**62))
    return EpochPlan(
        row_indices,
        seed if method.shuffles else -1,
        block_size,
        method.uses_averaging,
        _AVERAGING_POWER if method.has_auto_rate else 0.0,
    )


class EpochKernel(NamedTuple):
    """The compiled epoch loop, bound to some rows and to the weights that it updates."""

    strategy: UpdateStrategy
    samples: TrainingSamples | CompiledBatches
    stepper: Stepper | TrainingWeights
    plan: EpochPlan
    counters: Array
    worker_count: int = 0

    def run_epochs(self, monitor: Monitor, rates: Array, epoch_count: int, max_rows: int) -> None:
        """Run `epoch_count` epochs, or pause within an epoch after about `max_rows` rows."""
        self._call(run_stochastic_epochs, monitor, rates, epoch_count, max_rows)

    def run_scheduled_epochs(
        self, monitor: Monitor, table: RateTable, epoch_count: int, max_rows: int | None
    ) -> None:
        """`run_epochs` under a rate function, for as many rows as `table` has rates.

        With `max_rows=None`, it pauses only between epochs.
        """
        row_count, block_size = self.samples.order.size, self.plan.block_size
        remaining_rows = row_count - int(self.counters["position"][0])
        epoch_updates, remaining_updates = map(table.count_updates, (row_count, remaining_rows))
        min_rows = remaining_rows if max_rows is None else min(block_size, remaining_rows)
        max_rows = 2**62 if max_rows is None else max_rows
        max_updates = remaining_updates + (epoch_count - 1) * epoch_updates
        rates = table.compute_rates(
            self._get_update_count(),
            table.count_updates(min_rows),
            min(max_updates, table.count_updates(max_rows)),
        )
        epoch_count = 1 + max(rates.size - remaining_updates, 0) // epoch_updates
        if rates.size < remaining_updates:
            max_rows = min(max_rows, rates.size * table.batch_size // block_size * block_size)
        self._bind_rates(table, rates).run_epochs(monitor, rates, epoch_count, max_rows)

    def run_chunk(self, rate: float | RateTable, shuffle_index: int = 0) -> float:
        """Visit each row once, without recording an epoch. Return the sum of the losses."""
        if isinstance(rate, RateTable):
            update_count = rate.count_updates(self.samples.order.size)
            rates = rate.compute_rates(self._get_update_count(), update_count)
            return self._bind_rates(rate, rates).run_chunk(0.0, shuffle_index)
        return self._call(run_chunk, shuffle_index, rate)

    def _get_update_count(self) -> int:
        return int(self.counters["updates"][0])

    def _bind_rates(self, table: RateTable, rates: Array) -> EpochKernel:
        """Return the kernel that takes `rates` for its next updates."""
        strategy = ScheduledStrategy(
            self.strategy, table.batch_size, rates, self._get_update_count()
        )
        return self._replace(strategy=strategy)

    def _call[R](self, kernel: Callable[..., R], *arguments: object) -> R:
        *inputs, worker_count = self
        wake_workers(worker_count, long_poll=True)
        try:
            return kernel(*inputs, *arguments)
        finally:
            wake_workers(worker_count)


class StochasticDriver[Policy: RatePolicy](ABC):
    """Runs the epochs and the checks. A subclass adapts one kind of problem to it."""

    method: DescentMethod
    monitor: Monitor
    policy: Policy  # Under a fixed rate or a schedule, it only sets the check epochs.
    slice_epochs: float  # The length of a time slice, which may be a fraction of an epoch.
    checks_convergence = False  # Whether to stop at check epochs under a fixed rate too.
    # Whether Ctrl-C or a timeout waits for a due check, because a resumed run would skip it.
    awaits_due_check = False
    # The streamed epoch in progress, and the iterate at which it began.
    _stream: tuple[Iterator[float | None], Array] | None = None
    # The result of the check in the current slice, once its objective is known.
    _review: tuple[CheckAction, Policy] | None = None

    @abstractmethod
    def get_current_theta(self) -> Array:
        """Return the latest iterate, or the average if the method uses one."""

    @abstractmethod
    def _bind_resident_rows(self) -> EpochKernel | None:
        """Return the kernel for all the rows, or None if they are streamed."""

    def _stream_epoch(self, rate: float | RateTable) -> Iterator[float | None]:
        """Run one epoch over chunks. Yield None to end a slice, and the mean loss at the end."""
        raise NotImplementedError

    @abstractmethod
    def _evaluate_check(self) -> float:
        """Return the exact objective of the current iterate, for the policy to review."""

    @abstractmethod
    def _save_best(self) -> None:
        """Retain the iterate that `_evaluate_check` evaluated. Must be idempotent."""

    @abstractmethod
    def _roll_back(self) -> None:
        """Restart from the best iterate, with a new optimiser state. Must be idempotent."""

    @cached_property
    def _rate_table(self) -> RateTable | None:
        return self.method.make_rate_table()

    def _get_epoch(self) -> int:
        return int(self.monitor.state[0]["epoch"])

    def _has_diverged(self) -> bool:
        return bool(self.monitor.state[0]["status"] == DIVERGED)

    def run_slice(self, max_epochs: int) -> bool:
        """Run one time slice of at most `max_epochs`. Return whether it ended at a check epoch."""
        epoch, check_epoch, self._review = self._get_epoch(), math.inf, None
        if self.method.has_auto_rate or self.checks_convergence:
            check_epoch = self.policy.get_next_check_epoch(epoch)
        try:
            if epoch < check_epoch:  # Otherwise the previous run ended just before this check.
                self._run_epochs(int(min(max_epochs, check_epoch - epoch, 1 + self.slice_epochs)))
            self._adapt_rate(check_epoch)
        except KeyboardInterrupt, budget.BudgetExhaustedError:
            if self._review or self.awaits_due_check:
                with budget.suspend_budget():
                    self._adapt_rate(check_epoch)
            raise
        return self._get_epoch() >= check_epoch

    def _get_slice_rows(self, kernel: EpochKernel) -> int:
        return int(min(self.slice_epochs * kernel.samples.order.size, 2**62)) + 1

    def _run_scheduled_epochs(self, table: RateTable, epoch_count: int) -> None:
        if kernel := self._bind_resident_rows():
            max_rows = self._get_slice_rows(kernel) if self.slice_epochs < math.inf else None
            kernel.run_scheduled_epochs(self.monitor, table, epoch_count, max_rows)
        else:
            self._run_streamed_slice(table)

    def _run_epochs(self, epoch_count: int) -> None:
        if self._rate_table:
            self._run_scheduled_epochs(self._rate_table, epoch_count)
            return
        if self.method.has_auto_rate:
            rates = np.array([self.policy.rate])
        else:
            rates = self.method.compute_rates(epoch := self._get_epoch(), epoch + epoch_count)
        if kernel := self._bind_resident_rows():
            kernel.run_epochs(self.monitor, rates, epoch_count, self._get_slice_rows(kernel))
        else:
            self._run_streamed_slice(float(rates[0]))

    def _run_streamed_slice(self, rate: float | RateTable) -> None:
        stream, self._stream = self._stream, None  # After an exception, the epoch restarts.
        if stream is None:
            theta, measures_step = self.get_current_theta(), self.monitor.state["rule"] == BY_STEP
            stream = self._stream_epoch(rate), theta.copy() if measures_step else theta
        slices, initial_theta = stream
        if (loss := next(slices)) is None:
            self._stream = stream
        else:
            record_epoch(self.monitor, loss, self.get_current_theta(), initial_theta)

    def _adapt_rate(self, check_epoch: float) -> None:
        """Run the automatic rate's check, if it is due. Calling this again completes it."""
        if self._review is None:
            epoch = self._get_epoch()
            if not (self.method.has_auto_rate and (epoch >= check_epoch or self._has_diverged())):
                return
            policy = copy.copy(self.policy)  # Nothing changes until the review is complete.
            self._review = policy.review_objective(epoch, self._evaluate_check()), policy
        action, self.policy = self._review
        if self._has_diverged():
            self.monitor.state["status"] = RUNNING
        if action is CheckAction.SAVE_BEST:
            self._save_best()
        elif action is CheckAction.ROLL_BACK:
            self._roll_back()
