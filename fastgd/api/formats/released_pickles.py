"""Opens the pickles of release 0.2.0, which name that release's internal modules and classes.

Importing this module makes each of those names resolve. The old state is converted to format
version 3 and then loaded like a file, so it is checked and migrated like one.

Every string and number here describes release 0.2.0 or format version 3, and must never change.
Old state is read only by key or by position, so it does not matter whether a name resolves to a
stand-in or to a current class with other attributes.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, Self

import numpy as np

from fastgd.api.penalty_path import PenaltyPath
from fastgd.api.result import CurveFits, Result
from fastgd.api.trained import Trained
from fastgd.glm.user_loss import UserLoss
from fastgd.kernels.model.losses import Gamma, Hinge, Logistic, Poisson, Squared, SquaredHinge
from fastgd.storage.migrations import migrate_parts
from fastgd.storage.sections import Header, SectionWriter
from fastgd.storage.storable import decode_parts

InstanceState = Mapping[str, Any]
Converter = Callable[[InstanceState, SectionWriter], Header]
TerminationTuple = tuple[str, str, float | None, bool]  # Status, message, gap and gap_is_bound.


class _ObjectStandIn:
    """Receives the `__dict__` of an instance of a removed class."""


class _TupleStandIn(tuple[Any, ...]):
    """Receives the fields of a removed named tuple."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


class _RunsStandIn:
    """Receives the `__dict__` of an old `Results`, and becomes a `_ReleasedRuns`."""

    def __setstate__(self, state: InstanceState) -> None:
        self.__class__ = _ReleasedRuns  # type: ignore[assignment]
        vars(self).update(state)


_RELEASED_CLASSES: dict[str, dict[str, type]] = {
    "fastgd.api.result": {"Results": _RunsStandIn},
    "fastgd.api.summary": {"Inference": _TupleStandIn},
    "fastgd.data.structure": {"Structure": _ObjectStandIn},
    "fastgd.kernels.loops.functions": {"Runs": _TupleStandIn},
    "fastgd.kernels.model.losses": {
        "Gamma": Gamma,
        "Hinge": Hinge,
        "Logistic": Logistic,
        "Poisson": Poisson,
        "Squared": Squared,
        "SquaredHinge": SquaredHinge,
    },
    "fastgd.objectives.task": {"Penalties": _ObjectStandIn},
    "fastgd.objectives.user_loss": {"UserLoss": UserLoss},
    "fastgd.solvers.glm.continuation": {"Ladder": _TupleStandIn},
    "fastgd.solvers.loop": {"Ending": _TupleStandIn, "Stopping": _ObjectStandIn},
    "fastgd.solvers.nonlinear.multistart": {"Starts": _ObjectStandIn},
    "fastgd.solvers.training.trainer": {"Saved": _ObjectStandIn},
}

# A run's "verdict" code, and the termination that it stood for.
_SETTLED_CODE, _MINIMUM_CODE, _UNBOUNDED_CODE = 1, 3, 8
_UNBOUNDED_LOSS = -1e300
_TERMINATIONS = {
    2: ("diverged", "The objective became NaN or blew up."),
    6: ("converged", "Converged: the point is flat or has a corner, and none nearby is better."),
    7: (
        "stationary",
        "The gradient is zero here, but this is a saddle, a plateau or the wrong kind of extreme. "
        "Start elsewhere, or use method='auto'.",
    ),
    8: (
        "unbounded",
        "There is no finite optimum this way: the objective improves for ever. Set bounds.",
    ),
    9: ("budget", "The descent stalled short of an optimum: f is too rough or noisy here."),
    10: ("converged", "Converged: what is left to gain is lost in f's noise."),
    11: (
        "budget",
        "The steps oscillate: they return to the same points for ever. Lower learning_rate.",
    ),
}
_LAYER_KEYS = {
    "mean": "first_moment",
    "mean_square": "second_moment",
    "validated": "best_on_validation",
}
_NUMBER_KEYS = {"gain": "gradient_scale", "value": "objective", "floor": "loss_floor"}
_PLATEAU_KEYS = (
    "start_objective",
    "best_objective",
    "first_objective",
    "epoch",
    "stall_count",
    "rate",
)


def _refer_to(value: object, writer: SectionWriter) -> Header:
    """Pass on an object that the unpickler has already built from public or foreign classes."""
    return writer.add_object(value, "")


def _build_template(structure: object) -> object:
    """Return parameters of zeros, with the containers and shapes of an old `Structure`."""
    state = vars(structure)
    if state["parts"] is None:
        return np.zeros(state["shape"])
    items = {key: _build_template(item) for key, item in state["parts"].items()}
    if state["kind"] is dict:
        return items
    return getattr(state["kind"], "_make", state["kind"])(list(items.values()))


def _convert_structure(structure: object, writer: SectionWriter) -> Header | None:
    return None if structure is None else _refer_to(_build_template(structure), writer)


def _convert_report(state: InstanceState, writer: SectionWriter) -> Header:
    for name in "step", "loss", "validation", "x":
        writer.add_array(f"history/{name}", vars(state["history"])[name])
    return {
        "objective": float(state["objective"]),
        "status": state["status"],
        "message": state["message"],
        "method": state["method"],
        "gap": None if state["gap"] is None else float(state["gap"]),
        "gap_is_bound": bool(state["gap_is_bound"]),
        "label": state["_setting"],
    }


def _convert_terminations(
    terminations: Sequence[TerminationTuple], writer: SectionWriter
) -> list[Header]:
    gaps = [math.nan if entry[2] is None else entry[2] for entry in terminations]
    writer.add_array("termination_index", np.arange(len(terminations)))
    writer.add_array("gap", np.array(gaps, np.float64))
    return [
        {
            "status": entry[0],
            "message": entry[1],
            "has_gap": entry[2] is not None,
            "gap_is_bound": bool(entry[3]),
        }
        for entry in terminations
    ]


def _derive_termination(
    monitor: Any, stop_rule: str, default: TerminationTuple
) -> TerminationTuple:
    code = int(monitor["verdict"])
    if code == _MINIMUM_CODE:
        gap = max(0.0, float(monitor["gap"]))
        message = f"Converged: the objective is an estimated {gap:.1e} from a local optimum."
        return "converged", message, gap, False
    if code == _SETTLED_CODE and monitor["loss"] <= _UNBOUNDED_LOSS:
        code = _UNBOUNDED_CODE
    elif code == _SETTLED_CODE:
        cause = "parameters no longer move" if stop_rule == "step" else "objective no longer falls"
        message = f"The {cause}. Only stop='optimum' measures the distance from the optimum."
        return "converged", message, None, False
    return (*_TERMINATIONS[code], None, False) if code in _TERMINATIONS else default


def _convert_inference(inference: Any, writer: SectionWriter) -> Header | None:
    if inference is None:
        return None
    names, _, bounds, degrees_of_freedom, is_likelihood = inference[:5]
    writer.add_array("inference/bounds", bounds)
    return {
        "names": names,
        "degrees_of_freedom": None if degrees_of_freedom is None else int(degrees_of_freedom),
        "is_likelihood": is_likelihood,
    }


def _convert_runs(state: InstanceState, writer: SectionWriter) -> Header:
    starts, inference = vars(state["starts"]), state["inference"]
    monitors, history_buffers = starts["monitors"], starts["runs"][1]
    entry_counts = -(-monitors["epoch"] // monitors["stride"])
    entries = [rows[:, :count] for rows, count in zip(history_buffers, entry_counts, strict=True)]
    writer.add_array("x", starts["points"][:, 0, : starts["size"]].copy())
    writer.add_array("loss", monitors["loss"].copy())
    writer.add_array("steps", monitors["epoch"].copy())
    writer.add_array("history_stride", monitors["stride"].copy())
    writer.add_array("history_entries", np.concatenate(entries, axis=1))
    if inference is not None:
        covariances = inference[1]
        if isinstance(covariances, dict):
            writer.add_array("inference/covariance_runs", np.array(list(covariances), np.int64))
            covariances = np.array(list(covariances.values()))
        writer.add_array("inference/covariances", covariances)
    stop_rule = vars(starts["stopping"])["rule"]
    terminations = [_derive_termination(entry, stop_rule, state["otherwise"]) for entry in monitors]
    return {
        "type": "runs",
        "terminations": _convert_terminations(terminations, writer),
        "method": state["method"],
        "objective_scale": float(state["unit"]),
        "trace_error": state["obstacle"],
        "structure": _convert_structure(state["structure"], writer),
        "label": state["setting"],
        "inference": _convert_inference(inference, writer),
    }


def _convert_result(state: InstanceState, writer: SectionWriter) -> Header:
    writer.add_array("flat_x", state["_entries"])
    writer.add_array("covariance", state["covariance"])
    runs = None
    if isinstance(state["runs"], _ReleasedRuns):
        runs = _convert_runs(vars(state["runs"]), writer.open_section("runs"))
    elif state["runs"]:
        runs = _refer_to(state["runs"], writer)
    return _convert_report(state, writer) | {
        "type": "result",
        "x": None if state["x"] is state["_entries"] else _refer_to(state["x"], writer),
        "steps": int(state["steps"]),
        "compiled": bool(state["compiled"]),
        "is_maximum": state["_sign"] < 0,
        "structure": _convert_structure(state["_structure"], writer),
        "inference": _convert_inference(state["_inference"], writer),
        "runs": runs,
    }


def _convert_curve_fits(state: InstanceState, writer: SectionWriter) -> Header:
    for name in "x", "objective", "status", "steps":
        writer.add_array(name, state[name])
    runs = _convert_runs(vars(state["_runs"]), writer.open_section("runs"))
    return {"type": "curve_fits", "runs": runs}


def _convert_trained(state: InstanceState, writer: SectionWriter) -> Header:
    saved = vars(state["_saved"])
    for name, layer in saved["layers"].items():
        writer.add_array(f"checkpoint/{_LAYER_KEYS.get(name, name)}", layer)
    checkpoint = {_NUMBER_KEYS.get(name, name): value for name, value in saved["numbers"].items()}
    checkpoint["method"] = _refer_to(saved["method"], writer)
    plateau = (np.asarray(number).item() for number in checkpoint["plateau"])
    checkpoint["plateau"] = dict(zip(_PLATEAU_KEYS, plateau, strict=True))
    if "control" in checkpoint:
        checkpoint["rate_control"] = ("fixed", "spectral", "bold")[checkpoint.pop("control")]
    if "validation" in checkpoint:
        best_loss, best_epoch = checkpoint["validation"]
        checkpoint["validation"] = {"best_loss": float(best_loss), "best_epoch": int(best_epoch)}
    return _convert_report(state, writer) | {
        "type": "trained",
        "x": _refer_to(state["x"], writer),
        "epochs": int(state["steps"]),
        "checkpoint": checkpoint,
    }


def _convert_path(state: InstanceState, writer: SectionWriter) -> Header:
    for name in "strengths", "coef", "intercept", "objective", "cv_loss", "cv_error":
        writer.add_array(name, state[name])
    base, unit_l1, unit_l2 = state["_ladder"][:3]
    for name, strength in (
        ("base_l1", vars(base)["l1"]),
        ("base_l2", vars(base)["l2"]),
        ("unit_l1", unit_l1),
        ("unit_l2", unit_l2),
    ):
        writer.add_array(name, np.asarray(strength, np.float64))
    return {
        "type": "penalty_path",
        "terminations": _convert_terminations(state["_endings"], writer),
        "template": _refer_to(state["_template"], writer),
    }


def _load_state(convert: Converter, state: InstanceState) -> Any:
    objects: list[object] = []
    writer = SectionWriter({}, objects)
    header = convert(state, writer)
    migrate_parts(header, writer.arrays, 3)
    return decode_parts(objects, header, writer.arrays)


class _ReleasedRuns(Sequence[Result]):
    """An old `Results`. It converts itself only if it was pickled alone, as `result.runs`."""

    @cached_property
    def _current_runs(self) -> Any:
        return _load_state(_convert_runs, vars(self))

    def __len__(self) -> int:
        return len(self._current_runs)

    def __getitem__(self, index: Any) -> Any:
        return self._current_runs[index]

    def __repr__(self) -> str:
        return repr(self._current_runs)

    def __reduce__(self) -> Any:
        return self._current_runs.__reduce__()


def _install_converter(public_class: Any, convert: Converter) -> None:
    """Only old pickles call `__setstate__`: new ones are a call of `fastgd.load`."""

    def restore_state(instance: object, state: InstanceState) -> None:
        vars(instance).update(vars(_load_state(convert, state)))

    public_class.__setstate__ = restore_state


def _import_or_create_module(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        _import_or_create_module(name.rpartition(".")[0])
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        return sys.modules[name]


def _install_released_names() -> None:
    """Define each old name that no longer exists, in an empty module if its module is gone."""
    for module_name, classes in _RELEASED_CLASSES.items():
        namespace = vars(_import_or_create_module(module_name))
        for class_name, replacement in classes.items():
            namespace.setdefault(class_name, replacement)


_install_released_names()
_install_converter(Result, _convert_result)
_install_converter(Trained, _convert_trained)
_install_converter(CurveFits, _convert_curve_fits)
_install_converter(PenaltyPath, _convert_path)
