"""`save`, `load` and pickling, for every type that has registered an encoder and a decoder."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastgd.runtime.memory import Array
from fastgd.storage import archive
from fastgd.storage.sections import Header, SectionReader, SectionWriter

_ENCODERS: dict[type, tuple[str, Callable[[Any, SectionWriter], Header]]] = {}
_DECODERS: dict[str, Callable[[SectionReader], object]] = {}


def register_type[Value](
    type_name: str,
    value_type: type[Value],
    encode: Callable[[Value, SectionWriter], Header],
    decode: Callable[[SectionReader], Value],
) -> None:
    """Make `value_type` storable. `type_name` is the header's "type", and must never change."""
    _ENCODERS[value_type] = type_name, encode
    _DECODERS[type_name] = decode


def encode_parts(value: object, objects: list[object] | None) -> tuple[Header, dict[str, Array]]:
    type_name, encode = next(_ENCODERS[base] for base in type(value).__mro__ if base in _ENCODERS)
    writer = SectionWriter({}, objects)
    return {"type": type_name} | encode(value, writer), writer.arrays


def decode_parts(objects: Sequence[object], header: Header, arrays: dict[str, Array]) -> Any:
    reader = SectionReader(header, arrays, objects)
    return _DECODERS[reader.get_text("type", _DECODERS)](reader)


def reduce_to_file(value: object) -> tuple[Any, ...]:
    """Pickle `value` as a call of `fastgd.load`, so that the pickle names nothing internal."""
    file, objects = io.BytesIO(), list[object]()
    archive.write_archive(file, *encode_parts(value, objects))
    file.seek(0)
    return load, (file, objects) if objects else (file,)


class Storable:
    """Base of the types that `save` writes and `load` reads."""

    def save(self, path: archive.PathOrFile) -> None:
        """Write this object in fastgd's file format, which holds no pickle.

        Parameters
        ----------
        path : str, os.PathLike or binary file
            Where to write. A file at a path is replaced atomically.

        Raises
        ------
        TypeError
            If the object holds an instance of your own class, such as an enum as a label or as
            a parameter's key. Nothing is written. `pickle` can store such an object.

        Examples
        --------
        >>> import io, fastgd
        >>> file = io.BytesIO()
        >>> fastgd.minimize(lambda x: (x - 3) ** 2, 0.0).save(file)
        >>> fastgd.load(io.BytesIO(file.getvalue())).status
        'converged'
        """
        archive.write_archive(path, *encode_parts(self, None))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to_file(self)


def load(path: archive.PathOrFile, _objects: Sequence[object] = ()) -> Any:
    """Read what `save` wrote, in this or any earlier release. No code in the file is run.

    Parameters
    ----------
    path : str, os.PathLike or binary file
        The file to read.
    _objects : sequence
        Passed only by pickles: the instances of your own classes that the file refers to.

    Returns
    -------
    Model, PenaltyPath, Result, CurveFits or Trained
        An object of the type that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, is not fastgd's, or comes from a newer release.

    Examples
    --------
    >>> import io, fastgd
    >>> file = io.BytesIO()
    >>> fastgd.fit([0, 1, 2], [1, 3, 5]).save(file)
    >>> fastgd.load(io.BytesIO(file.getvalue())).predict([3]).round(6)
    array([7.])
    """
    return archive.read_archive(path, partial(decode_parts, _objects))
