"""The container of a saved object: an uncompressed zip of one JSON header and .npy arrays."""

import io
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastgd.runtime.memory import Array
from fastgd.storage.migrations import VERSION, migrate_parts
from fastgd.storage.sections import Header

FORMAT = "fastgd model"
PathOrFile = str | os.PathLike[str] | IO[bytes]


def _check_file(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(
            f"path must be a path, or a file that is open in binary mode, not {file!r:.60}"
        )


def _write_zip(file: IO[bytes], header: Header, arrays: dict[str, Array]) -> None:
    header = {"format": FORMAT, "version": VERSION} | header
    with zipfile.ZipFile(file, "w") as archive:
        # A bare `ZipInfo` has a fixed date, so equal models give identical bytes.
        archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header, default=float))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_atomically(target: Path, header: Header, arrays: dict[str, Array]) -> None:
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.fastgd-draft")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            _write_zip(file, header, arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_archive(file: PathOrFile, header: Header, arrays: dict[str, Array]) -> None:
    """Write the archive to `file`. Writing to a path is atomic."""
    if not isinstance(file, str | os.PathLike):
        _check_file(file, "write")
        # Buffer it: ZipFile seeks, which a stream may not support.
        _write_zip(content := io.BytesIO(), header, arrays)
        file.write(content.getvalue())
    # Do not replace a pipe or a device by a regular file.
    elif os.path.exists(file) and not os.path.isfile(file):
        with open(file, "wb") as stream:
            write_archive(stream, header, arrays)
    else:
        try:
            _write_atomically(Path(os.path.realpath(file)), header, arrays)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(file)) from None


def _read_zip[Parsed](
    file: IO[bytes], name: str, parse: Callable[[Header, dict[str, Array]], Parsed]
) -> Parsed:
    try:
        with zipfile.ZipFile(file) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")  # It could expand to any size.
            header = json.loads(archive.read("header.json"))
            version = header["version"]
            if header["format"] != FORMAT or version < 1:
                raise ValueError("its header is inconsistent")
            if version <= VERSION:
                if archive.testzip() is not None:
                    raise ValueError("its checksum is inconsistent")
                arrays = {
                    member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                    for member in archive.namelist()
                    if member.endswith(".npy")
                }
                migrate_parts(header, arrays, version)
                return parse(header, arrays)
    except ImportError:  # The labels need pandas; the file is not damaged.
        raise
    except Exception as error:
        raise ValueError(
            f"{name} is not a fastgd model or result, or is truncated or damaged: {error}"
        ) from error
    raise ValueError(
        f"{name} is in format version {version}, from a newer fastgd; "
        f"this one reads up to version {VERSION}, so upgrade it"
    )


def read_archive[Parsed](
    file: PathOrFile, parse: Callable[[Header, dict[str, Array]], Parsed]
) -> Parsed:
    """Migrate the contents to the current version and pass them to `parse`, which may raise."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            return _read_zip(stream, str(file), parse)
    _check_file(file, "read")
    return _read_zip(io.BytesIO(file.read()), "the file", parse)
