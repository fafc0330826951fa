"""Properties of the target processor."""

import os
import platform

import llvmlite.binding
from numba.core import config

_CPU_FEATURES = config.CPU_FEATURES
if _CPU_FEATURES is None:
    _CPU_FEATURES = llvmlite.binding.get_host_cpu_features().flatten()

X86 = platform.machine().lower() in ("x86_64", "amd64")
AVX512 = "+avx512f" in _CPU_FEATURES

# The number of float64 lanes in a vector. LLVM supports either width on any processor, so tests set
# FASTGD_LANES to cover both on one machine.
MAX_LANES = 8
LANES = {"4": 4, "8": 8}[os.environ.get("FASTGD_LANES", "8" if AVX512 else "4")]
# Registers that hold a full vector. ARM has 32 of half the width.
VECTOR_REGISTER_COUNT = 32 if AVX512 else 16


def get_numba_thread_limit() -> int:
    return int(config.NUMBA_NUM_THREADS)
