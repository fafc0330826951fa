"""Guards for numba compilation: forks wait, SIGINT is deferred, and the JIT is enabled."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from fastgd.budget import measure_compilation
from fastgd.eager_imports import disable_lazy_imports

# One call of the main thread's handler for each deferred SIGINT.
_pending_interrupts: list[Callable[[], object]] = []

if sys.platform != "win32":
    _sigaction = ctypes.CDLL(None).sigaction

# A child forked during compilation would deadlock on a lock held by a thread that it lacks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def deliver_pending_interrupt() -> None:
    """Run the handler of a deferred SIGINT. Call this only where numba's state is consistent."""
    if _pending_interrupts and _is_main_thread():
        pending_handler = _pending_interrupts.pop()
        _pending_interrupts.clear()
        pending_handler()


def _set_python_sigint_handler(handler: Callable[..., object]) -> None:
    """`signal.signal` alone would also remove a native handler, such as the one of Polars."""
    if sys.platform == "win32":
        get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
        set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        native_handler = get_handler(("PyOS_getsig", ctypes.pythonapi))(signal.SIGINT)
        signal.signal(signal.SIGINT, handler)
        set_handler(("PyOS_setsig", ctypes.pythonapi))(signal.SIGINT, native_handler)
    else:
        action = (ctypes.c_uint64 * 64)()  # Opaque, and larger than any `struct sigaction`.
        _sigaction(signal.SIGINT, None, action)
        signal.signal(signal.SIGINT, handler)
        _sigaction(signal.SIGINT, action, None)


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Defer SIGINT until the context exits.

    LLVM's callbacks would discard a KeyboardInterrupt and leave numba without its object code.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and _is_main_thread()):
        yield
        return
    _set_python_sigint_handler(
        lambda *handler_arguments: _pending_interrupts.append(partial(handler, *handler_arguments))
    )
    try:
        yield
    finally:
        _set_python_sigint_handler(handler)
        deliver_pending_interrupt()


@contextlib.contextmanager
def guard_compilation() -> Iterator[None]:
    """Hold the compiler lock, defer SIGINT, enable the JIT and pause garbage collection."""
    with global_compiler_lock, _defer_interrupts(), measure_compilation(), disable_lazy_imports():
        config.reload_config()  # Reload now, or the compiler may do so later and reset DISABLE_JIT.
        jit_was_disabled, gc_was_enabled = config.DISABLE_JIT, gc.isenabled()
        config.DISABLE_JIT = 0
        # Collection would take a tenth of the compile time and find only live objects.
        gc.disable()
        try:
            yield
        finally:
            config.DISABLE_JIT = jit_was_disabled
            if gc_was_enabled:
                gc.enable()
