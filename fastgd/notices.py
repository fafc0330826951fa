"""Warning classes, and helpers that emit warnings and notices."""

import functools
import sys
import warnings
from contextvars import ContextVar
from types import FrameType


class ConvergenceWarning(UserWarning):
    """A run ended short of the optimum, other than at the caller's request.

    Examples
    --------
    >>> import warnings
    >>> import fastgd
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     result = fastgd.minimize(lambda x: x**2, 1.0, method=fastgd.Batch(0.1), max_steps=1)
    >>> result.status, caught[0].category is fastgd.ConvergenceWarning
    ('budget', True)
    """


class DataWarning(UserWarning):
    """The input is usable, but may not be what was intended.

    Examples
    --------
    >>> import warnings
    >>> import fastgd
    >>> model = fastgd.fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], offset=[0.0, 0.5, 0.0])
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     predictions = model.predict([[3.0]])  # The offset is missing.
    >>> caught[0].category is fastgd.DataWarning
    True
    """


class PerformanceWarning(UserWarning):
    """A function could not be traced, and its finite differences will be slow.

    Examples
    --------
    >>> import warnings
    >>> import fastgd
    >>> with warnings.catch_warnings(action="error", category=fastgd.PerformanceWarning):
    ...     fastgd.minimize(lambda x: x**2, 1.0).compiled
    True
    """


# The scikit-learn estimators set this to a class that also subclasses scikit-learn's warning.
convergence_warning_class = ContextVar("convergence_warning", default=ConvergenceWarning)
_compile_notice_enabled = True


def emit_warning(message: str, category: type[Warning] = DataWarning) -> None:
    """Emit a warning attributed to the first stack frame outside fastgd."""
    frame: FrameType | None = sys._getframe()
    stack_level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "fastgd":
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)


def warn_unconverged(message: str) -> None:
    emit_warning(message, convergence_warning_class.get())


def is_interactive() -> bool:
    """Return whether the process runs in a terminal or a notebook."""
    if "ipykernel" in sys.modules:
        return True
    try:
        return bool(sys.stderr.isatty())
    except AttributeError, ValueError:  # None, a logger's adapter, or a closed file.
        return False


def set_compile_notice(*, enabled: bool) -> None:
    """Enable or disable the notice for all threads, since worker threads compile too."""
    global _compile_notice_enabled
    _compile_notice_enabled = enabled


def announce_compilation() -> None:
    """Print a compilation notice once per process, in interactive sessions only."""
    if _compile_notice_enabled:
        _print_compile_notice()


@functools.cache
def _print_compile_notice() -> None:
    if is_interactive():
        print("fastgd: compiling for a few seconds; later runs reuse this.", file=sys.stderr)
