"""Why a function could not be traced, and at which line of its author's code."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

# Packages whose code is not the user's: it is neither rebound nor named in errors.
LIBRARIES = sys.stdlib_module_names - {"__main__", "test"} | {
    *("fastgd", "numpy", "scipy", "pandas", "polars", "xarray", "numba", "sklearn", "statsmodels"),
    *("matplotlib", "jax", "torch", "tqdm", "dask"),
}


def is_library(module: object) -> bool:
    return (package := str(module).partition(".")[0]) in LIBRARIES or package.startswith("_cython")


def _format_user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the first of `frames` that is in the user's code, as " (line ...)"."""
    for frame, line in frames:
        if not is_library(frame.f_globals.get("__name__")):
            file = frame.f_code.co_filename
            source = linecache.getline(file, line).strip()
            return f" (line {line} of {os.path.basename(file)}{source and ': '}{source:.100})"
    return ""


class TraceError(TypeError):
    """The function needs a value where there is only a tracer."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.line = _format_user_line(traceback.walk_stack(sys._getframe()))


def locate_error(error: Exception) -> str:
    """Return the innermost line of the user's code in the traceback, as " (line ...)"."""
    return _format_user_line(reversed([*traceback.walk_tb(error.__traceback__)]))


def describe_trace_error(error: Exception) -> str:
    if isinstance(error, TraceError):
        return f"{error}{error.line}"
    return f"tracing it raised {type(error).__name__}: {error!s:.80}{locate_error(error)}"
