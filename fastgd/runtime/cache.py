"""On-disk cache of compiled kernels.

numba's cache ignores edits to callees in other files, and lets two processes that compile different
signatures of one function write the same file. Here each specialisation has its own files, named by
a hash of its types and a hash of all kernel sources.
"""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
from numba.core import config
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, NullCache
from numba.core.compiler import CompileResult
from numba.core.typing import Signature

from fastgd.notices import announce_compilation
from fastgd.runtime.numba_internals import ReadOnlyCache, describe_host_target, load_without_runtime
from fastgd.runtime.processor import LANES


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def _hash_kernel_sources() -> str:
    root = Path(__file__).parents[1]
    sources = sorted([*root.glob("kernels/**/*.py"), *root.glob("runtime/*.py")])
    return _compute_digest(b"".join(path.read_bytes() for path in sources))


@functools.cache
def _remove_stale_files(cache_directory: str) -> None:
    """Delete the cache files of other versions of the kernel sources.

    `cache_directory` serves one kernel package of one installation, so fastgd owns all its files.
    """
    for file in Path(cache_directory).glob("*.nb[ic]*"):
        if _hash_kernel_sources() not in file.name:
            file.unlink(missing_ok=True)


def find_cache_directory() -> Path:
    """Return numba's cache directory for this package, or raise OSError if none is writable."""
    try:
        return Path(FunctionCache(_compute_digest).cache_path)
    except RuntimeError:
        raise OSError("no writable cache directory was found; set NUMBA_CACHE_DIR") from None


def describe_target() -> str:
    """Return all that generated machine code depends on, besides its generator."""
    versions = sys.version, numba.__version__, np.__version__
    return repr((_hash_kernel_sources(), describe_host_target(), LANES, versions))


class CachePerSignature(NullCache):
    """A numba cache with separate index and data files for each signature."""

    def __init__(self, function: Callable[..., object], allocates: bool) -> None:
        self._function, self._allocates = function, allocates

    def _open_cache(
        self, cache_class: type[FunctionCache], signature: Signature, context: BaseContext
    ) -> FunctionCache:
        cache_key = signature, context.codegen().magic_tuple(), config.BOUNDSCHECK, LANES
        alias = FunctionType(self._function.__code__, self._function.__globals__)
        alias.__qualname__ = "_".join(
            [
                self._function.__name__,
                _hash_kernel_sources(),
                _compute_digest(repr(cache_key).encode()),
            ]
        )
        return cache_class(alias)

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        load = FunctionCache.load_overload if self._allocates else load_without_runtime
        for cache_class in ReadOnlyCache, FunctionCache:
            # Unpickling a corrupt file can raise any exception. Treat it as a cache miss.
            with contextlib.suppress(Exception):
                if compile_result := load(
                    self._open_cache(cache_class, signature, context), signature, context
                ):
                    return compile_result
        announce_compilation()
        return None

    def save_overload(self, signature: Signature, compile_result: CompileResult) -> None:
        # A full disk (OSError) or no writable directory (RuntimeError) must not fail the fit.
        with contextlib.suppress(OSError, RuntimeError):
            function_cache = self._open_cache(
                FunctionCache, signature, compile_result.target_context
            )
            # Reset the index file: saving reads it first, and it may be corrupt.
            function_cache.flush()
            function_cache.save_overload(signature, compile_result)
            _remove_stale_files(function_cache.cache_path)
