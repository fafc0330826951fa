"""A time and work budget that can abort a long computation in the middle of a step."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Self

# After the deadline, the time allowed for the work that any result needs, such as its objective.
GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.05


class BudgetExhaustedError(Exception):
    """The active `WorkBudget` has exceeded its `deadline` or `max_work`."""


@dataclass
class WorkBudget:
    """A deadline and a work limit, active inside `with`. Work is counted as in `costs`.

    The deadlines of enclosing budgets still apply. Only the innermost budget counts work.
    """

    deadline: float  # A value of time.monotonic().
    max_work: float = math.inf
    spent_work: float = 0.0
    outer: WorkBudget | None = None

    def _is_past_deadline(self, now: float) -> bool:
        return now > self.deadline

    def is_expired(self, now: float) -> bool:
        return self._is_past_deadline(now) or (
            self.outer is not None and self.outer.is_expired(now)
        )

    def __enter__(self) -> None:
        self.outer = _active_budget.get()
        self._token = _active_budget.set(self)

    def __exit__(self, *_: object) -> None:
        _active_budget.reset(self._token)


class CompileExemptBudget(WorkBudget):
    """A budget whose `deadline` is a value of `time.monotonic() - get_compile_seconds()`."""

    def _is_past_deadline(self, now: float) -> bool:
        return now - get_compile_seconds() > self.deadline


_active_budget: ContextVar[WorkBudget | None] = ContextVar("active_budget", default=None)
# The seconds of finished compilations, and the start time of the current one. Other threads read
# the pair without a lock, so it is replaced as a whole.
_compile_clock: tuple[float, float | None] = 0.0, None


def get_compile_seconds() -> float:
    """Return the time that this process has spent compiling, including a compilation under way."""
    seconds, start_time = _compile_clock
    return seconds if start_time is None else seconds + time.monotonic() - start_time


@contextmanager
def measure_compilation() -> Iterator[None]:
    """Count the block as compile time. The caller holds the compiler lock; blocks may nest."""
    global _compile_clock
    seconds, start_time = _compile_clock
    if start_time is not None:
        yield
        return
    try:
        _compile_clock = seconds, time.monotonic()
        yield
    finally:
        _compile_clock = get_compile_seconds(), None


def charge_work(work: float) -> None:
    """Charge `work` to the active budget, if any. Call this before doing the work.

    Raises `BudgetExhaustedError` if the budget is exceeded.
    """
    if work_budget := _active_budget.get():
        work_budget.spent_work += work
        if work_budget.spent_work > work_budget.max_work or work_budget.is_expired(
            time.monotonic()
        ):
            raise BudgetExhaustedError


@contextmanager
def suspend_budget() -> Iterator[None]:
    token = _active_budget.set(None)
    try:
        yield
    finally:
        _active_budget.reset(token)


class BudgetedFunction[**P, R]:
    """A function that observes its creator's deadline on whichever thread calls it.

    Leaving its `with` block cancels the calls that are still running, at their next `charge_work`.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function
        self._budget = WorkBudget(math.inf, outer=_active_budget.get())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        token = _active_budget.set(self._budget)
        try:
            charge_work(0)
            return self._function(*args, **kwargs)
        finally:
            _active_budget.reset(token)

    def cancel(self) -> None:
        self._budget.deadline = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __reduce__(self) -> tuple[object, ...]:
        """Drop the deadline: another machine has another monotonic clock."""
        return partial, (self._function,)


def run_in_background[R](function: Callable[[], R]) -> R:
    """Wait for a native call that cannot poll, while Ctrl-C and the deadline still apply.

    An abandoned call runs to completion, so `function` must not write to shared state.
    """
    future = Future[R]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="fastgd", daemon=True).start()
    while not wait([future], _POLL_SECONDS).done:
        charge_work(0)
    return future.result()
