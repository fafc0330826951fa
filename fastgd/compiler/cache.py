"""Caching compiled programs, in memory and on disk."""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastgd import costs
from fastgd.kernels.model.operations import OPERATIONS
from fastgd.runtime.cache import describe_target, find_cache_directory

_PROGRAMS_IN_MEMORY = 64
_DIGEST_BYTES = 32


@functools.cache
def hash_compiler_sources() -> bytes:
    """Return a digest of the compiler and its operations, which is the same on every machine."""
    sources = sorted(Path(__file__).parent.rglob("*.py"), key=Path.as_posix)
    content = b"".join([repr([*OPERATIONS]).encode(), *(path.read_bytes() for path in sources)])
    return hashlib.sha256(content).digest()


@functools.cache
def _hash_compiler() -> bytes:
    return hashlib.sha256(describe_target().encode() + hash_compiler_sources()).digest()


def _get_directory() -> Path:
    return Path(os.environ.get("FASTGD_CACHE_DIR") or find_cache_directory() / "fastgd_programs")


def _get_path(key: object) -> Path:
    thresholds = [value for name, value in vars(costs).items() if name.isupper()]
    digest = hashlib.sha256(_hash_compiler() + pickle.dumps((key, thresholds))).hexdigest()
    return _get_directory() / f"{digest}.program"


def _read_program(path: Path) -> Any:
    """Return the program in `path`, or None if the file is corrupt."""
    content = path.read_bytes()
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    with contextlib.suppress(OSError):  # The directory may be read-only.
        path.touch()
    return pickle.loads(payload)


def _evict_programs(directory: Path) -> None:
    """Delete the least recently used programs that exceed the size limit."""
    files = [(path.stat(), path) for path in directory.glob("*.program")]
    total_bytes = 0
    for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns, reverse=True):
        if (total_bytes := total_bytes + status.st_size) > costs.MAX_PROGRAM_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _write_program(path: Path, program: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    payload = pickle.dumps(program)
    # Renaming is atomic, so another process never reads a partial file.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        partial_path = Path(directory, path.name)
        partial_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        partial_path.replace(path)
    _evict_programs(path.parent)


def cache_programs[Program](
    compile_program: Callable[..., Program],
) -> functools._lru_cache_wrapper[Program]:
    """Cache a function of hashable, picklable arguments. A disk error only costs time."""

    @functools.lru_cache(_PROGRAMS_IN_MEMORY)
    @functools.wraps(compile_program)
    def get_program(*arguments: object) -> Program:
        key = compile_program.__name__, arguments
        with contextlib.suppress(OSError):
            if cached := _read_program(_get_path(key)):
                return cached
        program = compile_program(*arguments)
        with contextlib.suppress(OSError):
            _write_program(_get_path(key), program)
        return program

    return get_program
