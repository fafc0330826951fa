"""Recording one call of a user's function."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.compiler.frontend import library  # noqa: F401  (It fills in the tracers' table.)
from fastgd.compiler.frontend.assignments import check_assignments
from fastgd.compiler.frontend.branching import BranchingTape
from fastgd.compiler.frontend.rebinding import Rebinding
from fastgd.compiler.frontend.tape import PRODUCTS, Tape
from fastgd.compiler.frontend.tracer import ArrayTracer, Tracer, as_tracer
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.runtime.memory import Array

# call(rebind, x) calls the user's function on the variables x, with `rebind` applied to it first.
Call = Callable[[Callable[[Any], Any], Any], Any]


def keep_original(value: Any) -> Any:
    """Return `value`. This is `rebind` for a call that is not traced."""
    return value


def record_call(call: Call, tape: Tape, x: Any) -> Tracer:
    rebinding = Rebinding(tape)
    try:
        with np.errstate(all="ignore"):
            result = as_tracer(tape, call(rebinding, x))
            if tape.is_batch:
                check_assignments(rebinding.list_proxies(), lambda: call(rebinding, x))
    except Exception as error:
        raise tape.trace_error or error from None
    finally:
        rebinding.release()
    if tape.trace_error:
        raise tape.trace_error
    return result


class Tracing:
    """Traces a call. A workaround has a cost, so it is enabled only after a trace has failed."""

    def __init__(self, call: Call, seconds: float = math.inf) -> None:
        """`seconds` is the time that the whole run may take."""
        self.call, self.seconds, self.workarounds = call, seconds, frozenset[str]()
        self.deadline = time.monotonic() + seconds

    def trace_at(self, x: Array) -> Tracer:
        def make_inputs() -> tuple[Tape, Any]:
            return (tape := Tape(x.copy(), self.deadline)), ArrayTracer(tape, 0, x.shape, FLOAT64)

        return self.trace_on(make_inputs)

    def trace_on(self, make_inputs: Callable[[], tuple[Tape, Any]]) -> Tracer:
        """`make_inputs` makes a fresh tape, and the argument for the call.

        For a `BranchingTape`, it gives a function that makes a fresh argument for each path.
        """
        tape, x = make_inputs()
        tape.workarounds = self.workarounds
        try:
            if isinstance(tape, BranchingTape):
                return tape.trace_paths(lambda: record_call(self.call, tape, x()))
            return record_call(self.call, tape, x)
        except Exception:
            if not (requested := tape.requested_workarounds - self.workarounds):
                raise
        self.workarounds |= {PRODUCTS} if PRODUCTS in requested else requested
        return self.trace_on(make_inputs)
