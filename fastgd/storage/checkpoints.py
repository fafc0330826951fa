"""Serialisation of checkpoints, and their validation before a kernel may use them."""

import numpy as np

from fastgd.glm.descent import checkpoint as tables
from fastgd.glm.descent.checkpoint import Checkpoint
from fastgd.optimize.methods import DescentMethod
from fastgd.runtime.memory import Array
from fastgd.storage import settings
from fastgd.storage.sections import MAX_INTEGER, Header, SectionReader, SectionWriter

_SCALAR_FIELDS = {
    "batch": {"rows", *tables.BATCH_FIELDS},
    "stochastic": {"rows", "seed", *tables.COUNTER_FIELDS, *tables.TUNING_FIELDS},
    "stream": {"intercept", "standardize", "sparse", *tables.COUNTER_FIELDS, *tables.STREAM_FIELDS},
}
_COUNTERS = {"rows", "seed", "updates", "pending", "position", "averaged", "chunks"}
_PENALTIES = {"l2", "l1", "low", "high"}
_REQUIRED_ARRAYS = {
    "batch": {"center", "scale"},
    "stochastic": {"center", "scale", "best"},
    "stream": {"variance", *_PENALTIES},
}


def encode_checkpoint(checkpoint: Checkpoint, writer: SectionWriter) -> Header:
    for name, array in checkpoint.arrays.items():
        if name not in (*tables.SAVED_SLOTS, *tables.RATE_SUM_KEYS) or array.any():
            writer.add_array(name, array)
    method = settings.to_json(checkpoint.method)
    return {
        "kind": checkpoint.kind,
        "method": method if settings.is_builtin_setting(method) else None,
        "rule": checkpoint.rule,
        "numbers": checkpoint.scalars,
    }


def _has_valid_layout(name: str, array: Array, output_count: int, column_count: int) -> bool:
    shapes: list[tuple[int, ...]] = [(output_count, column_count + 1)]
    if name in ("center", "shift", "scale"):
        shapes = [(column_count + 1,)]
    elif name == "variance" or name in _PENALTIES:
        shapes = [(column_count,), ()]
    return array.shape in shapes and array.dtype == (np.int64 if name == "stamps" else np.float64)


def _is_consistent(checkpoint: Checkpoint, output_count: int, column_count: int) -> bool:
    kind, scalars, arrays = checkpoint.kind, checkpoint.scalars, checkpoint.arrays
    if scalars.keys() != _SCALAR_FIELDS[kind] or not arrays.keys() >= _REQUIRED_ARRAYS[kind]:
        return False
    counters = [scalars[name] for name in scalars.keys() & _COUNTERS]
    return (
        isinstance(checkpoint.method, DescentMethod | None)
        and all(isinstance(scalar, int | float) for scalar in scalars.values())
        and all(isinstance(counter, int) and 0 <= counter <= MAX_INTEGER for counter in counters)
        and scalars.get("position", 0) < (1 if kind == "stream" else scalars["rows"])
        and all(
            _has_valid_layout(name, array, output_count, column_count)
            for name, array in arrays.items()
        )
    )


def decode_checkpoint(reader: SectionReader, weights: Array) -> Checkpoint:
    header = reader.header
    arrays = {
        name.removeprefix(reader.prefix): array
        for name, array in reader.arrays.items()
        if name.startswith(reader.prefix)
    }
    method = (
        settings.from_json(header["method"])
        if settings.is_builtin_setting(header["method"])
        else None
    )
    checkpoint = Checkpoint(
        header["kind"], method, header["rule"], header["numbers"], arrays, weights
    )
    if not _is_consistent(checkpoint, len(weights), weights.shape[1] - 1):
        raise ValueError("its checkpoint is inconsistent")
    return checkpoint
