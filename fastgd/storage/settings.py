"""Losses, descents, rules and schedules as JSON: {"kind": option name, **fields}."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from fastgd.glm.user_loss import UserLoss
from fastgd.kernels.model.losses import LOSSES
from fastgd.kernels.model.rules import RULES
from fastgd.optimize.methods import DESCENT_METHODS, DescentMethod
from fastgd.optimize.rate_function import OmittedFunction, get_function_name
from fastgd.optimize.schedules import SCHEDULES
from fastgd.storage.sections import Header, SectionReader, SectionWriter, is_reference

_CLASSES_BY_NAME: dict[str, Any] = (
    LOSSES
    | {UserLoss.option_name: UserLoss}
    | DESCENT_METHODS
    | RULES
    | SCHEDULES
    | {OmittedFunction.option_name: OmittedFunction}
)
_NAMES_BY_CLASS = {
    setting_class: option_name for option_name, setting_class in _CLASSES_BY_NAME.items()
}


def to_json(setting: Any) -> Any:
    """Key the settings by the public constructor's parameters. An unknown class gets no `kind`."""
    if isinstance(setting, UserLoss):
        return {"kind": "own", "name": setting.name}
    if isinstance(setting, DescentMethod) and (function := setting.rate_function) is not None:
        marker = OmittedFunction(get_function_name(function))
        setting = replace(setting, learning_rate=marker)  # type: ignore[type-var]
    if not is_dataclass(setting):
        if callable(setting):
            return {"kind": None}
        return setting.item() if isinstance(setting, np.generic) else setting
    field_names = (field.name for field in fields(setting) if field.repr)
    settings = {name: to_json(getattr(setting, name)) for name in field_names}
    return {"kind": _NAMES_BY_CLASS.get(type(setting)), **settings}


def is_builtin_setting(value: Any) -> bool:
    return not isinstance(value, dict) or (
        value["kind"] in _CLASSES_BY_NAME and all(map(is_builtin_setting, value.values()))
    )


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value["kind"] == "own":
        return UserLoss(str(value["name"]))
    settings = {
        name: from_json(field_value) for name, field_value in value.items() if name != "kind"
    }
    return _CLASSES_BY_NAME[value["kind"]](**settings)


def encode_setting(name: str, setting: object, writer: SectionWriter) -> Header:
    """Encode `setting`. Only a pickle can hold one that contains a user's class or function."""
    if is_builtin_setting(encoded := to_json(setting)):
        return encoded
    return writer.add_object(setting, f"{name}={setting!r} cannot be saved; use fastgd's classes")


def decode_setting[Setting](key: str, base: type[Setting], reader: SectionReader) -> Setting:
    encoded = reader.open_section(key).header
    setting = reader.get_object(encoded) if is_reference(encoded) else from_json(encoded)
    reader.check_consistent(isinstance(setting, base), key)
    return setting
