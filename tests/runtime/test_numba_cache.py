"""numba's disk cache, read-only installs, compilation across threads and forks, and packaging."""

import os
import shutil
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numba
import numpy as np
import pytest

import fastgd
from tests.support import METHODS, assert_bitwise_equal, make_problem, run_script

pytestmark = pytest.mark.slow

PACKAGE_DIRECTORY = Path(fastgd.__file__).parent

# Prints the coefficient after one SGD epoch, and the number of compile events.
ONE_EPOCH_SCRIPT = """
import sys, numpy as np, fastgd
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    X = np.array([[1], [2]], sys.argv[1])
    options = dict(standardize=False, fit_intercept=False, tol=None, max_epochs=1)
    model = fastgd.fit(X, [2, 4], method=fastgd.SGD(0.1, sys.argv[2], shuffle=False), **options)
print(round(model.coef[0], 9), len(compiled.buffer))
"""


@pytest.fixture
def install(tmp_path):
    """Return a directory that holds a copy of the package, with a cold cache."""
    shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "fastgd", ignore=shutil.ignore_patterns("__pycache__")
    )
    return tmp_path


def test_cache_is_reused_until_a_callee_is_edited(install):
    weight, compile_count = run_script(install, ONE_EPOCH_SCRIPT, "float64", "plain")
    assert (weight, compile_count > 0) == (0.92, True)
    assert run_script(install, ONE_EPOCH_SCRIPT, "float64", "plain") == [0.92, 0]
    losses = install / "fastgd/kernels/model/losses/regression.py"
    losses.write_text(losses.read_text().replace("residual = z - y", "residual = z - 2 * y"))
    assert run_script(install, ONE_EPOCH_SCRIPT, "float64", "plain")[0] == 1.84


# Prints a kernel's result, and 1 if anything was compiled.
ONE_KERNEL_SCRIPT = """
import numpy as np
from numba.core import event
from fastgd.kernels.linalg.dense import compute_inner_product
with event.install_recorder("numba:compile") as compiled:
    print(compute_inner_product(np.ones((1, 8)), np.ones((1, 8))), int(bool(compiled.buffer)))
"""


def test_edit_in_subpackage_invalidates_and_removes_cache_files(install):
    assert run_script(install, ONE_KERNEL_SCRIPT) == [8, 1]
    outdated = set(install.rglob("*.nb[ic]"))
    with (install / "fastgd/runtime/processor.py").open("a") as source:
        source.write("# An edit.\n")
    assert run_script(install, ONE_KERNEL_SCRIPT) == [8, 1]
    current = set(install.rglob("*.nb[ic]"))
    assert len(current) == len(outdated) > 0
    assert not current & outdated


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_file_is_a_cache_miss(pattern, install):
    run_script(install, ONE_KERNEL_SCRIPT)
    (file,) = install.rglob(pattern)
    for byte_count in 0, file.stat().st_size // 2:
        file.write_bytes(file.read_bytes()[:byte_count])
        assert run_script(install, ONE_KERNEL_SCRIPT) == [8, 1]
    assert run_script(install, ONE_KERNEL_SCRIPT) == [8, 0]


def test_numba_disable_jit_affects_only_user_code(install):
    user_code = """
import numba
f = lambda v: (v[0] - 3) ** 2
print(fastgd.minimize(f, [0]).x[0], int(numba.njit(f) is f))
"""
    weight, _, x, jit_disabled = run_script(
        install, ONE_EPOCH_SCRIPT + user_code, "float64", "plain", NUMBA_DISABLE_JIT="1"
    )
    assert (weight, x, jit_disabled) == (0.92, pytest.approx(3), 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(install):
    code = """
import os, signal, threading, warnings, numpy as np
from numba.core import event
from fastgd.kernels.linalg.dense import compute_inner_product
warnings.simplefilter("ignore", DeprecationWarning)
begun = threading.Event()

class Listener(event.Listener):
    on_start = on_end = lambda *_: begun.set()

event.register("numba:compile", Listener())
threading.Thread(target=compute_inner_product, args=[np.ones((1, 8))] * 2).start()
begun.wait()
if os.fork() == 0:
    signal.alarm(100)
    os._exit(int(compute_inner_product(np.ones((1, 8), int), np.ones((1, 8)))))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_script(install, code) == [8]


def test_sigint_in_llvm_callback_raises_keyboard_interrupt(install):
    code = """
import signal, sys, numpy as np
from fastgd.kernels.linalg.dense import compute_inner_product

def interrupt_the_callback(frame, *_):
    if frame.f_code.co_name == "_object_compiled_hook":
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.settrace(interrupt_the_callback)
try:
    compute_inner_product(np.ones((1, 8)), np.ones((1, 8)))
except KeyboardInterrupt:
    print(compute_inner_product(np.ones((1, 8)), np.ones((1, 8))))
"""
    assert run_script(install, code) == [8]


def test_concurrent_processes_share_a_cold_cache(install):
    expected = {
        ("float64", "plain"): 0.92,
        ("float32", "plain"): 0.92,
        ("float64", "momentum"): 1.1,
    }
    for warm in False, True:
        with ThreadPoolExecutor(3) as pool:
            results = list(
                pool.map(
                    lambda arguments: run_script(install, ONE_EPOCH_SCRIPT, *arguments), expected
                )
            )
        assert [weight for weight, _ in results] == list(expected.values())
        assert not warm or not any(compile_count for _, compile_count in results)


def test_fit_without_a_writable_cache_directory(install):
    # root ignores file modes, so a regular file blocks the path of each cache directory.
    for package in list(install.rglob("__init__.py")):
        (blocked := package.with_name("__pycache__")).touch()
    home_variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(blocked))
    assert run_script(install, ONE_EPOCH_SCRIPT, "float64", "plain", **home_variables)[0] == 0.92
    assert not list(install.rglob("*.nbi"))


# root ignores file modes, so make TemporaryFile raise instead.
READ_ONLY_PREAMBLE = """
import tempfile
def refuse(*_, **__):
    raise PermissionError
tempfile.TemporaryFile = refuse
"""


@pytest.mark.parametrize("use_cache_dir", [False, True])
def test_read_only_cache_is_loaded(use_cache_dir, install):
    environment = {"NUMBA_CACHE_DIR": str(install / "cache")} if use_cache_dir else {}
    assert run_script(install, READ_ONLY_PREAMBLE + ONE_KERNEL_SCRIPT, **environment) == [8, 1]
    assert run_script(install, ONE_KERNEL_SCRIPT, **environment) == [8, 1]
    assert run_script(install, READ_ONLY_PREAMBLE + ONE_KERNEL_SCRIPT, **environment) == [8, 0]


def test_after_precompile_a_new_process_compiles_nothing(install):
    run_script(install, "import fastgd; fastgd.precompile('functions')")
    code = """
import numpy as np, fastgd
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    best = fastgd.minimize(lambda v: (1 - v[0]) ** 2 + 100 * (v[1] - v[0] ** 2) ** 2, [-1.2, 1])
    line = fastgd.curve_fit(lambda x, a, b: a * x + b, [0, 1, 2, 3], [1, 3.1, 4.9, 7], [1, 0])
print(int(best.converged and line.converged), len(compiled.buffer))
"""
    assert run_script(install, READ_ONLY_PREAMBLE + code) == [1, 0]


def test_precompile_rejects_unknown_kind_and_read_only_cache(monkeypatch):
    with pytest.raises(ValueError, match=r"kinds must be among 'dense', .* not 'gpu'"):
        fastgd.precompile("dense", "gpu")
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=PermissionError))
    with pytest.raises(OSError, match="NUMBA_CACHE_DIR"):
        fastgd.precompile()


def test_compilation_notice_is_printed_once_and_only_to_a_tty(install):
    code = """
import io, sys, numpy as np
from fastgd.kernels.linalg.dense import compute_inner_product
sys.stderr = io.StringIO()
sys.stderr.isatty = lambda: sys.argv[1] == "terminal"
for dtype in sys.argv[2:]:
    compute_inner_product(np.ones((1, 8), dtype), np.ones((1, 8)))
print(sys.stderr.getvalue().count("compiling"))
"""
    assert run_script(install, code, "log", "i8") == [0]
    assert run_script(install, code, "terminal", "f4", "f8") == [1]
    assert run_script(install, code, "terminal", "f4", "f8") == [0]


def test_fit_on_generic_cpu_with_four_lanes(install):
    code = """
import numpy as np, fastgd
from fastgd.runtime.simd import LANES
X = np.random.default_rng(0).normal(size=(99, 13)).astype("float32")
y = X @ np.arange(13.0)
models = [fastgd.fit(X, y, method=method) for method in ("auto", "minibatch")]
print(LANES, *(abs(model.coef - np.arange(13)).max() for model in models))
"""
    lanes, *errors = run_script(
        install, code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", NUMBA_BOUNDSCHECK="1"
    )
    assert lanes == 4
    assert max(errors) < 1e-2


def test_concurrent_fits_match_serial_fits():
    X, y = make_problem(20_000, 50)
    jobs = [
        {"method": method, "tol": None, "max_epochs": 2, "threads": 2} for method in METHODS * 3
    ]
    with ThreadPoolExecutor(6) as pool:
        concurrent_models = list(pool.map(lambda job: fastgd.fit(X, y, **job), jobs))
    for job, model in zip(jobs, concurrent_models, strict=True):
        assert_bitwise_equal(model, fastgd.fit(X, y, **job))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_after_a_fork():
    code = """
import os, threading, warnings, numpy as np, fastgd
warnings.simplefilter("ignore", DeprecationWarning)
X = np.random.default_rng(0).normal(size=(50_000, 50))
before = fastgd.fit(X, X[:, 0] ** 3, threads=2).objective
if os.fork() == 0:
    same = fastgd.fit(X, X[:, 0] ** 3, threads=2).objective == before
    os._exit(0 if same and threading.active_count() > 1 else 1)
print(os.wait()[1])
"""
    assert run_script(PACKAGE_DIRECTORY.parent, code) == [0]


def test_import_changes_no_environment_and_loads_no_optional_dependency():
    code = """
import os, sys, numba
before = dict(os.environ), set(sys.modules)
import fastgd
extras = {"sklearn", "pandas", "matplotlib", "dask", "narwhals", "sympy", "tqdm", "scipy.sparse"}
print(int(before[0] == os.environ), len(extras & set(sys.modules) - before[1]))
"""
    assert run_script(PACKAGE_DIRECTORY.parent, code) == [1, 0]


def test_user_namedtuple_fields_do_not_resolve_to_record_methods():
    fastgd.fit(*make_problem())
    UserTuple = namedtuple("Adam", ["scores", "weights"])
    assert numba.njit(lambda value: value.scores + value.weights)(UserTuple(1.0, 2.0)) == 3


def test_new_values_flags_and_shapes_do_not_recompile():
    def run_fits(row_count, column_count, rate, writeable):
        X, y = make_problem(row_count, column_count)
        X.setflags(write=writeable)
        extra_options = (
            {} if writeable else {"sample_weight": np.arange(row_count), "offset": y / 2}
        )
        for method in (
            fastgd.SGD(rate / 100, fastgd.Adam(beta1=rate)),
            fastgd.MiniBatch(column_count, rate / 100),
        ):
            fastgd.fit(X, y, method=method, l2=rate, tol=None, max_epochs=2, **extra_options)

    run_fits(20, 3, 0.5, True)
    with numba.core.event.install_recorder("numba:compile") as recorder:
        run_fits(50, 17, np.float32(0.25), False)
    assert not recorder.buffer


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=PACKAGE_DIRECTORY.parent, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert (tmp_path / "site/fastgd/py.typed").exists()
    assert (
        run_script(
            tmp_path / "site",
            ONE_EPOCH_SCRIPT + "assert 'site' in fastgd.__file__",
            "float64",
            "plain",
        )[0]
        == 0.92
    )
