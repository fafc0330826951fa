"""Class labels and dict keys that are Python objects, as JSON: plain values, or {kind: parts}."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class _LabelCodec(NamedTuple):
    module: str
    type_name: str
    encode: Callable[[Any], list[Any]]
    decode: Callable[..., Any] = lambda label_type, *parts: label_type(*parts)


def _make_iso_codec(type_name: str) -> _LabelCodec:
    return _LabelCodec(
        "datetime",
        type_name,
        lambda x: [x.isoformat()],
        lambda label_type, x: label_type.fromisoformat(x),
    )


_CODECS = {
    "tuple": _LabelCodec("builtins", "tuple", list, lambda _, *parts: parts),
    "bytes": _LabelCodec(
        "builtins", "bytes", lambda x: [x.hex()], lambda label_type, x: label_type.fromhex(x)
    ),
    "decimal": _LabelCodec("decimal", "Decimal", lambda x: [str(x)]),
    "date": _make_iso_codec("date"),
    "time": _make_iso_codec("time"),
    "datetime": _make_iso_codec("datetime"),
    "duration": _LabelCodec("datetime", "timedelta", lambda x: [x.days, x.seconds, x.microseconds]),
    "pandas_timestamp": _LabelCodec("pandas", "Timestamp", lambda x: [x.isoformat()]),
    "pandas_duration": _LabelCodec("pandas", "Timedelta", lambda x: [x.isoformat()]),
    "pandas_period": _LabelCodec(
        "pandas",
        "Period",
        lambda x: [x.ordinal, x.freqstr],
        lambda label_type, ordinal, freq: label_type(ordinal=ordinal, freq=freq),
    ),
    "pandas_interval": _LabelCodec("pandas", "Interval", lambda x: [x.left, x.right, x.closed]),
}


class UnsavableLabelError(TypeError):
    pass


def to_json(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if label is None or type(label) in (str, int, float, bool):
        return label
    for tag, codec in _CODECS.items():
        if type(label) is getattr(sys.modules.get(codec.module), codec.type_name, None):
            return {tag: list(map(to_json, codec.encode(label)))}
    raise UnsavableLabelError(
        f"a model with the label {label!r} cannot be saved; use text, numbers or dates"
    )


def from_json(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    ((tag, parts),) = value.items()
    codec = _CODECS[tag]
    return codec.decode(
        getattr(import_module(codec.module), codec.type_name), *map(from_json, parts)
    )
