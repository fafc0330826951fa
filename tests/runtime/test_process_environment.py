"""Unusual standard streams, many cores, and other libraries' signal handlers."""

import io
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import fastgd
from fastgd import notices
from fastgd.runtime import thread_pool


def make_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [None, SimpleNamespace(write=len), make_closed_stream()])
def test_stderr_without_a_working_isatty_is_no_terminal(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    assert not notices.is_interactive()


def test_all_of_64_cores_get_a_thread(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr(thread_pool, "_pool", None)
    monkeypatch.setattr(thread_pool, "_worker_state", None)
    thread_pool._reset_pool()
    barrier, thread_ids = threading.Barrier(64, timeout=20), set()

    def wait_for_all_threads():
        thread_ids.add(threading.get_ident())
        barrier.wait()

    with thread_pool._pool:
        thread_pool.run_on_threads(wait_for_all_threads, 64)
    assert len(thread_ids) == 64


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(sys.platform == "win32", reason="faulthandler.register needs sigaction")
def test_a_native_sigint_handler_survives_compiling():
    code = """
import faulthandler, signal
from fastgd.runtime.compiling import guard_compilation

signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.register(signal.SIGINT, all_threads=False, chain=True)
try:
    with guard_compilation():
        signal.raise_signal(signal.SIGINT)
        print("deferred")
except KeyboardInterrupt:
    print("delivered")
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("immediate")
"""
    result = run_python("-c", code)
    assert result.stdout.split() == ["deferred", "delivered", "immediate"]
    assert result.stderr.count("most recent call first") == 2


@pytest.mark.slow
def test_compiling_under_global_lazy_imports(tmp_path):
    code = """
import sys, numpy as np, fastgd
x = np.arange(10.0)
print(round(fastgd.fit(x, 3 * x).coef[0], 6), sys.get_lazy_imports())
"""
    result = run_python("-X", "lazy_imports=all", "-c", code, NUMBA_CACHE_DIR=str(tmp_path))
    assert result.stdout.split() == ["3.0", "all"]


@pytest.mark.parametrize(("progress", "notice_count"), [(False, 0), ("auto", 1)])
def test_progress_false_hides_the_compile_notice(monkeypatch, progress, notice_count):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", stream)
    notices._print_compile_notice.cache_clear()
    fastgd.fit(
        [0.0, 1.0, 2.0],
        [0.0, 1.0, 3.0],
        progress=progress,
        callback=lambda state: notices.announce_compilation(),
    )
    assert stream.getvalue().count("compiling") == notice_count
