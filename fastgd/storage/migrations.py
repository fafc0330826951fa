"""Migrations from each released format version to the next.

They hard-code the old formats, and import nothing that could change.
"""

import ast
from typing import Any

import numpy as np

VERSION = 3

_V1_OPTION_NAMES = {
    "SquaredHinge": "squared_hinge",
    "UserLoss": "own",
    "InversePower": "inverse_power",
    "ExponentialDecay": "exponential_decay",
    "StepDecay": "step_decay",
    "CosineDecay": "cosine_decay",
}
_V1_SLOTS = {
    "theta": 0,
    "first_moment": 1,
    "second_moment": 2,
    "gradient": 4,
    "previous_theta": 5,
    "previous_gradient": 6,
    "average": 7,
}
_V1_FIELD_NAMES = {
    "value": "objective",
    "best": "best_objective",
    "last": "last_objective",
    "slowed": "slowed_objective",
}


def _get_v1_option_name(class_name: str) -> str:
    return _V1_OPTION_NAMES.get(class_name, class_name.lower())


def _parse_v1_setting(node: ast.expr) -> Any:
    """Convert a descent's `repr`, as version 1 stored it, to JSON without executing it."""
    if isinstance(node, ast.Attribute):  # np.True_
        return {"True_": True, "False_": False}[node.attr]
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    if isinstance(node.func, ast.Attribute):  # np.float32(0.1)
        return np.dtype(node.func.attr).type(ast.literal_eval(node.args[0])).item()
    settings = {keyword.arg: _parse_v1_setting(keyword.value) for keyword in node.keywords}
    return {"kind": _get_v1_option_name(ast.unparse(node.func)), **settings}


def _migrate_v1_checkpoint(checkpoint: dict[str, Any], arrays: dict[str, Any]) -> None:
    def pop_array(name: str) -> Any:
        return arrays.pop(f"checkpoint/{name}")

    try:
        checkpoint["method"] = _parse_v1_setting(ast.parse(checkpoint["method"], mode="eval").body)
    except SyntaxError, ValueError:  # The repr contains a user-defined object.
        checkpoint["method"] = None
    is_stochastic, slots = "checkpoint/tuning" in arrays, pop_array("layers")
    scalars = {"rows": pop_array("problem")[0].item()}
    for record in (
        (pop_array("state"), pop_array("tuning")) if is_stochastic else (pop_array("state"),)
    ):
        for field in set(record.dtype.names) - {"control", "gain", "floor"}:
            scalars[_V1_FIELD_NAMES.get(field, field)] = record[field].item()
    if is_stochastic:
        scalars["seed"] = pop_array("seed").item()
    for name in [name for name, array in arrays.items() if array.size == 0]:  # No shift or stamps.
        del arrays[name]
    arrays |= {f"checkpoint/{name}": slots[slot_index] for name, slot_index in _V1_SLOTS.items()}
    kind, rule = "stochastic" if is_stochastic else "batch", _get_v1_option_name(checkpoint["rule"])
    checkpoint |= {"kind": kind, "rule": rule, "numbers": scalars}


def _migrate_v1(header: dict[str, Any], arrays: dict[str, Any]) -> None:
    name, settings = header["loss"]
    header["loss"] = {"kind": _get_v1_option_name(name), **settings}
    header["had_offset"], arrays["std"] = False, arrays.pop("spread")
    if header["columns"] is not None:
        header["columns"] |= {"weight": None, "offset": None}
    if header["checkpoint"] is not None:
        weights = np.column_stack(
            [np.atleast_1d(arrays["intercept"]), np.atleast_2d(arrays["coef"])]
        )
        if np.array_equal(arrays.pop("checkpoint/weights"), weights):
            _migrate_v1_checkpoint(header["checkpoint"], arrays)
        else:  # The weights were modified after the checkpoint was made.
            header["checkpoint"] = None


def _migrate_v2(header: dict[str, Any], arrays: dict[str, Any]) -> None:
    header["type"] = "model"
    if findings := header.get("findings"):  # Version 2 wrote these indices as floats.
        findings["references"] = list(map(int, findings["references"]))


MIGRATIONS = {1: _migrate_v1, 2: _migrate_v2}


def migrate_parts(header: dict[str, Any], arrays: dict[str, Any], version: int) -> None:
    """Convert `header` and `arrays` in place, from format `version` to the current one."""
    for source_version in range(version, VERSION):
        MIGRATIONS[source_version](header, arrays)
