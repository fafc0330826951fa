"""Compiled programs are shared through the disk, and no state of the disk causes an error."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from fastgd import costs
from fastgd.compiler.backend import executable
from fastgd.compiler.cache import cache_programs
from tests.support import ROOT, run_script

SCRIPT = """
import numpy as np
from unittest import mock
import fastgd
from fastgd.compiler.backend import executable

x = np.linspace(0, 1, 8)
with mock.patch.object(executable, "compile_module", wraps=executable.compile_module) as spy:
    result = fastgd.train(
        lambda w, x: np.mean((np.tanh(w * x) - x) ** 2), 0.5, (x,),
        method=fastgd.MiniBatch(4, 0.1), max_epochs=2, tol=None,
    )
print(spy.call_count, float(result.x))
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTGD_CACHE_DIR", str(tmp_path / "programs"))
    return tmp_path / "programs"


def load_programs(*keys):
    """Get a program of 1000 bytes for each key, as a new process would. Return those compiled."""
    compiled_keys = []

    @cache_programs
    def compile_program(key):
        compiled_keys.append(key)
        return key * 1000

    assert [*map(compile_program, keys)] == [key * 1000 for key in keys]
    return compiled_keys


@pytest.mark.slow
def test_second_process_compiles_nothing(cache_directory):
    first, second = (run_script(ROOT, SCRIPT) for _ in range(2))
    assert first[0] > 0
    assert second == [0, first[1]]


def test_key_includes_the_arguments_and_the_thresholds(cache_directory):
    assert load_programs("a", "a") == ["a"]
    assert load_programs("a", "b") == ["b"]
    with mock.patch.object(costs, "MAX_NEST_OPERATIONS", 5):
        assert load_programs("a") == ["a"]


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda x: b"", lambda x: x[:-10], lambda x: x.replace(b"aaaa", b"aaab")],
    ids=["empty", "truncated", "changed"],
)
def test_corrupt_file_is_replaced(cache_directory, corrupt_bytes):
    load_programs("a")
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert load_programs("a") == ["a"]
    assert load_programs("a") == []


def test_unwritable_directory_only_costs_a_compilation(cache_directory):
    cache_directory.write_text("A file is in the way.")
    assert load_programs("a", "a") == load_programs("a") == ["a"]


def test_least_recently_used_programs_are_evicted(cache_directory):
    with mock.patch.object(costs, "MAX_PROGRAM_CACHE_BYTES", 2500):
        load_programs("a", "b")
        for path in cache_directory.iterdir():
            os.utime(path, (0, 0))
        assert load_programs("a", "c") == ["c"]
        assert len([*cache_directory.iterdir()]) == 2
        assert load_programs("a", "c", "b") == ["b"]


def test_threads_that_link_one_program_share_its_engine():
    barrier = threading.Barrier(2)
    program = executable.Executable((), calls_scipy=True)
    with (
        mock.patch.object(
            executable, "link_special_functions", side_effect=lambda: barrier.wait(10)
        ),
        mock.patch.object(executable, "link_objects", side_effect=lambda _: object()),
        ThreadPoolExecutor(2) as pool,
    ):
        first, second = pool.map(lambda _: program._engine, range(2))
    assert first is second
