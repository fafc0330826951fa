"""Run the stress suite in a subprocess with numba's bounds checking enabled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS_DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize(
    "file", sorted(TESTS_DIRECTORY.glob("stress/stress_*.py")), ids=lambda file: file.stem
)
def test_stress_suite_with_bounds_checking(file):
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", file],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
