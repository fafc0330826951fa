"""A `Trained` as a header and arrays, with the checks that its checkpoint must pass to resume."""

import numpy as np

from fastgd.api.trained import Trained
from fastgd.kernels.loops.batch_descent import BARZILAI_BORWEIN, BOLD_DRIVER, FIXED_RATE
from fastgd.optimize.methods import Batch, DescentMethod
from fastgd.optimize.plateau import PlateauDetector
from fastgd.runtime.memory import Array
from fastgd.storage import settings, trees
from fastgd.storage.reports import decode_epochs, decode_report, encode_report
from fastgd.storage.sections import MAX_INTEGER, Header, SectionReader, SectionWriter
from fastgd.storage.storable import register_type
from fastgd.training.trainer import TrainerCheckpoint

# In these tables a key is the file's name, which must never change, and its value is the solver's.
_BUFFER_KEYS = {
    "theta": "theta",
    "first_moment": "mean",
    "second_moment": "mean_square",
    "gradient": "gradient",
    "average": "average",
    "best": "best",
    "previous_round": "previous_round",
    "best_on_validation": "validated",
}
_BATCH_FLOATS = {
    "gradient_scale": "gain",
    "rate": "rate",
    "short_rate": "short_rate",
    "objective": "value",
    "loss_floor": "floor",
}
_STOCHASTIC_FLOATS = {
    "loss_sum": "loss_sum",
    "magnitude": "weight_scale",
    "idle_rate": "deferred_rate",
}
# A checkpoint from an earlier release lacks these, and the trainer has a default for each.
_OPTIONAL_FLOATS = {
    "traced_objective": "traced_objective",
    "overflow_objective": "overflow_objective",
    "output_factor": "output_factor",
}
_OPTIONAL_INTEGERS = {"overflow_count": "overflow_count", "resamples": "resamples"}
_RATE_CONTROLS = {"fixed": FIXED_RATE, "spectral": BARZILAI_BORWEIN, "bold": BOLD_DRIVER}
_RATE_CONTROL_NAMES = {code: name for name, code in _RATE_CONTROLS.items()}


def _encode_plateau(plateau: PlateauDetector) -> Header:
    return {
        "start_objective": plateau.initial_value,
        "best_objective": plateau.best_value,
        "first_objective": plateau.first_check_value,
        "epoch": int(plateau.epoch),
        "stall_count": int(plateau.stall_count),
        "rate": plateau.rate,
    }


def _decode_plateau(reader: SectionReader, epochs: int) -> PlateauDetector:
    return PlateauDetector(
        initial_value=reader.get_float("start_objective"),
        best_value=reader.get_float("best_objective"),
        first_check_value=reader.get_float("first_objective"),
        epoch=reader.get_integer("epoch", high=epochs),
        stall_count=reader.get_integer("stall_count"),
        rate=reader.get_float("rate"),
    )


def _encode_checkpoint(checkpoint: TrainerCheckpoint, writer: SectionWriter) -> Header:
    scalars = checkpoint.scalars
    for key, name in _BUFFER_KEYS.items():
        writer.add_array(key, checkpoint.buffers.get(name))
    header = {
        "method": settings.encode_setting("method", checkpoint.method, writer),
        "rows": int(scalars["rows"]),
        "seed": int(scalars["seed"]),
        "updates": int(scalars["updates"]),
        "plateau": _encode_plateau(PlateauDetector(*scalars["plateau"])),
    }
    header |= {
        key: float(scalars[name]) for key, name in _OPTIONAL_FLOATS.items() if name in scalars
    }
    header |= {
        key: int(scalars[name]) for key, name in _OPTIONAL_INTEGERS.items() if name in scalars
    }
    if step_settings := scalars.get("settings"):
        writer.add_array("step_settings", np.array(step_settings, np.float64))
    if "validation" in scalars:
        best_loss, best_epoch = scalars["validation"]
        header["validation"] = {"best_loss": best_loss, "best_epoch": int(best_epoch)}
    if isinstance(checkpoint.method, Batch):
        header["rate_control"] = _RATE_CONTROL_NAMES[scalars["control"]]
        header["pending"] = scalars["pending"]
        return header | {key: scalars[name] for key, name in _BATCH_FLOATS.items()}
    header["position"], header["averaged"] = scalars["position"], scalars["averaged"]
    return header | {key: scalars[name] for key, name in _STOCHASTIC_FLOATS.items()}


def _decode_buffers(reader: SectionReader) -> dict[str, Array]:
    theta = reader.get_array("theta", (1, None), np.floating)
    return {
        name: reader.get_array(key, theta.shape, theta.dtype)
        for key, name in _BUFFER_KEYS.items()
        if reader.has_array(key)
    }


def _decode_counters(
    reader: SectionReader, method: DescentMethod, row_count: int
) -> dict[str, float]:
    """Return the fields of the kernel's state record, other than "updates"."""
    if isinstance(method, Batch):
        return {
            "control": _RATE_CONTROLS[reader.get_text("rate_control", _RATE_CONTROLS)],
            "pending": reader.get_integer("pending", high=1),
        } | {name: reader.get_float(key) for key, name in _BATCH_FLOATS.items()}
    position = reader.get_integer("position", high=row_count - 1)
    # Steps are compiled for exact batch sizes, and would read past the rows from another position.
    reader.check_consistent(position % method.get_batch_size(MAX_INTEGER) == 0, "position")
    return {
        "position": position,
        "averaged": reader.get_integer("averaged"),
    } | {name: reader.get_float(key) for key, name in _STOCHASTIC_FLOATS.items()}


def _decode_checkpoint(reader: SectionReader, epochs: int) -> TrainerCheckpoint:
    method = settings.decode_setting("method", DescentMethod, reader)
    row_count = reader.get_integer("rows", low=1)
    scalars: dict[str, object] = {
        "rows": row_count,
        "seed": reader.get_integer("seed"),
        "updates": reader.get_integer("updates"),
        "plateau": _decode_plateau(reader.open_section("plateau"), epochs),
        **_decode_counters(reader, method, row_count),
    }
    for key, name in _OPTIONAL_FLOATS.items():
        if reader.has_value(key):
            scalars[name] = reader.get_float(key)
    for key, name in _OPTIONAL_INTEGERS.items():
        if reader.has_value(key):
            scalars[name] = reader.get_integer(key)
    if reader.has_array("step_settings"):
        scalars["settings"] = reader.get_array("step_settings", (None,), np.float64).tolist()
    if reader.has_value("validation") or reader.has_array("best_on_validation"):
        section = reader.open_section("validation")
        best_epoch = section.get_integer("best_epoch", high=epochs)
        scalars["validation"] = section.get_float("best_loss"), best_epoch
    return TrainerCheckpoint(method=method, scalars=scalars, buffers=_decode_buffers(reader))


def encode_trained(trained: Trained, writer: SectionWriter) -> Header:
    return encode_report(trained, writer) | {
        "x": trees.encode_values("x", trained.x, writer),
        "state": None
        if trained.state is None
        else trees.encode_values("state", trained.state, writer),
        "epochs": int(trained.steps),
        "label": trained._method_label,
        "checkpoint": _encode_checkpoint(trained._checkpoint, writer.open_section("checkpoint")),
    }


def decode_trained(reader: SectionReader) -> Trained:
    report = decode_report(reader)
    epochs = decode_epochs(reader, report["history"])
    return Trained(
        **report,
        x=trees.decode_values("x", reader),
        state=trees.decode_values("state", reader) if reader.has_value("state") else None,
        steps=epochs,
        compiled=True,
        _flat_x=np.empty(0),
        _method_label=reader.get_text("label"),
        _checkpoint=_decode_checkpoint(reader.open_section("checkpoint"), epochs),
    )


register_type("trained", Trained, encode_trained, decode_trained)
