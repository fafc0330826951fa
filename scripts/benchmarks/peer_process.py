"""Time a peer library in a subprocess, which may have another interpreter.

This module, and those that the subprocess loads, must run on Python 3.12 without fastgd or numba.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks.timing import time_call

OLD_JAX_VARIABLE = "FASTGD_OLD_JAX_PYTHON"
PICKLE_PROTOCOL = 4  # Under protocol 5, NumPy's array pickles depend on its version.


class Runner(NamedTuple):
    """A warm call to time, and the untimed conversion of its output to a picklable result."""

    run: Callable
    convert_output: Callable


class PeerProcess:
    """A context manager for a subprocess that holds one set of `Runner`s at a time."""

    def __init__(self, python=sys.executable):
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._process.kill()
        self._process.communicate()

    def load_timers(self, builder_name, *args):
        """Call `builder_name`, a "module:function" that returns a `Runner` for each variant.

        Return a timer for each variant. It passes its arguments to `Runner.run`, and returns
        `(seconds, result)`. The timers of the previous call become invalid.
        """
        variants = self._send_request("load", builder_name, *args)
        return {variant: partial(self._send_request, "time", variant) for variant in variants}

    def _send_request(self, *request):
        pickle.dump(request, self._process.stdin, PICKLE_PROTOCOL)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(
                f"{self._process.args[0]} exited with status {self._process.wait()} "
                f"during request {request[:2]}"
            ) from None


def start_jax_processes(exit_stack):
    """Return a `PeerProcess` for each available JAX version, keyed by its name."""
    interpreters = {"JAX": sys.executable}
    if old_python := os.environ.get(OLD_JAX_VARIABLE):
        interpreters["JAX 0.4.31"] = old_python
    else:
        print(f"\nSkipping JAX 0.4.31: {OLD_JAX_VARIABLE} is unset. See scripts/setup_old_jax.sh.")
    return {
        name: exit_stack.enter_context(PeerProcess(python)) for name, python in interpreters.items()
    }


def serve_requests():
    # Redirect stdout, so that a library's output cannot corrupt the responses.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    runners = {}
    while sys.stdin.buffer.peek(1):
        command, name, *args = pickle.load(sys.stdin.buffer)
        if command == "load":
            runners = pkgutil.resolve_name(name)(*args)
            response = list(runners)
        else:
            seconds, output = time_call(runners[name].run, *args)
            response = seconds, runners[name].convert_output(output)
        pickle.dump(response, responses, PICKLE_PROTOCOL)
        responses.flush()


if __name__ == "__main__":
    serve_requests()
