"""Ctrl-C and `max_time` in a public call: the partial result, and the limit on setup passes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps

from fastgd import budget
from fastgd.optimize.stopping import StoppingCriteria


def get_partial_result(error: BaseException) -> object:
    """Return the `result` that an inner `handle_interrupt` gave to `error`, or None."""
    return getattr(error, "result", None)


@contextmanager
def handle_interrupt(
    build_result: Callable[[BaseException], object],
    stopping: StoppingCriteria | None = None,
    error_type: type[BaseException] = KeyboardInterrupt,
) -> Iterator[None]:
    """On Ctrl-C, set the exception's `result` to `build_result(exception)`, and re-raise it.

    `stopping` expires first, which limits `build_result` to the grace period. Handlers nest, and
    the outermost sets the final `result`.
    """
    try:
        yield
    except error_type as error:
        if stopping:
            stopping.expire()
        error.result = build_result(error)  # type: ignore[attr-defined]
        raise


def ensure_interrupt_result[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Give a `KeyboardInterrupt` the `result` None, if it arrives before any work is finished."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        with handle_interrupt(get_partial_result):
            return function(*args, **kwargs)

    return call_function


@contextmanager
def _raise_on_timeout(stopping: StoppingCriteria) -> Iterator[None]:
    deadline = stopping.deadline + budget.GRACE_SECONDS - stopping.initial_compile_seconds
    try:
        with budget.CompileExemptBudget(deadline):
            yield
    except budget.BudgetExhaustedError:
        raise TimeoutError(
            f"max_time={stopping.max_time:g} ran out in the first passes over the chunks, "
            "before any model existed; raise max_time, or learn in one pass with partial_fit"
        ) from None


def limit_setup(stopping: StoppingCriteria, *, is_resident: bool) -> AbstractContextManager[None]:
    """Apply `max_time` to the passes that precede the first model, excluding compile time.

    Over rows in memory they are brief, and always finish so that there is a model to return.
    """
    return nullcontext() if is_resident else _raise_on_timeout(stopping)
