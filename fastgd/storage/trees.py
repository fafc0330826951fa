"""Nested dicts, lists, tuples and named tuples of parameters, as JSON."""

import math
import sys
from collections import namedtuple
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

import numpy as np

from fastgd.data.structure import ParameterTree
from fastgd.storage import labels
from fastgd.storage.sections import Header, SectionReader, SectionWriter, is_reference

# Substitutes for named tuple classes that are not imported, by (module, name, fields).
_SUBSTITUTE_CLASSES: dict[tuple[str, str, tuple[str, ...]], type] = {}


def _encode_key(key: Hashable, writer: SectionWriter) -> object:
    try:
        encoded = labels.to_json(key)
        if labels.from_json(encoded) in {key}:  # Not so for NaN, or for some NumPy dates.
            return encoded
    except labels.UnsavableLabelError:
        pass
    return writer.add_object(
        key, f"the parameter key {key!r} cannot be saved; use text, numbers or tuples of them"
    )


def _encode_sequence_type(sequence_type: Any, writer: SectionWriter) -> Header:
    if sequence_type is list:
        return {"kind": "list"}
    if sequence_type is tuple:
        return {"kind": "tuple"}
    is_named = issubclass(sequence_type, tuple) and hasattr(sequence_type, "_fields")
    # A pickle refers to the class itself, so that unpickling imports its module.
    if is_named and (writer.objects is None or sequence_type in _SUBSTITUTE_CLASSES.values()):
        return {
            "kind": "namedtuple",
            "module": sequence_type.__module__,
            "name": sequence_type.__name__,
            "fields": list(sequence_type._fields),
        }
    reason = f"parameters in a {sequence_type.__name__} cannot be saved; use a list or a tuple"
    return {"kind": "class", "class": writer.add_object(sequence_type, reason)}


def _encode_tree(
    value: object, writer: SectionWriter, encode_leaf: Callable[[Any], Header]
) -> Header:
    if type(value) is dict:
        node: Header = {"kind": "dict", "keys": [_encode_key(key, writer) for key in value]}
        items = list(value.values())
    elif isinstance(value, list | tuple):
        node, items = _encode_sequence_type(type(value), writer), list(value)
    else:
        return encode_leaf(value)
    return node | {"items": [_encode_tree(item, writer, encode_leaf) for item in items]}


def _find_namedtuple_class(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """Return the original class if its module is imported, and otherwise an equivalent one."""
    # Importing `module`, or calling its __getattr__, would let the file choose code to run.
    candidate: Any = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    is_tuple_class = issubclass(type(candidate), type) and issubclass(candidate, tuple)
    if is_tuple_class and getattr(candidate, "_fields", None) == fields:
        return candidate
    if (key := (module, name, fields)) not in _SUBSTITUTE_CLASSES:
        _SUBSTITUTE_CLASSES[key] = namedtuple(name, fields, rename=True, module=module)
    return _SUBSTITUTE_CLASSES[key]


def _decode_tree(
    node: Header, reader: SectionReader, decode_leaf: Callable[[Header], object]
) -> Any:
    if is_reference(node):
        return reader.get_object(node)
    if "items" not in node:
        return decode_leaf(node)
    items = [_decode_tree(item, reader, decode_leaf) for item in node["items"]]
    match node["kind"]:
        case "dict":
            keys = (
                reader.get_object(key) if is_reference(key) else labels.from_json(key)
                for key in node["keys"]
            )
            return dict(zip(keys, items, strict=True))
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "namedtuple":
            fields = tuple(node["fields"])
            reader.check_consistent(len(fields) == len(items), "named tuple")
            return tuple.__new__(
                _find_namedtuple_class(node["module"], node["name"], fields), items
            )
        case "class":
            sequence_type = reader.get_object(node["class"])
            return getattr(sequence_type, "_make", sequence_type)(items)
    raise ValueError(f"its parameters hold the unknown kind {node['kind']!r:.60}")


def encode_values(name: str, value: object, writer: SectionWriter) -> Header:
    """Encode a tree of arrays and numbers, with the leaves as members `name`/0, `name`/1, ..."""
    indices = count()

    def encode_leaf(leaf: Any) -> Header:
        is_array = type(leaf) in (np.ndarray, np.memmap)
        is_number = isinstance(leaf, np.generic) or type(leaf) in (float, int)
        if not (is_array or is_number) or not np.issubdtype(np.asarray(leaf).dtype, np.number):
            reason = f"{name} holds a {type(leaf).__name__} that cannot be saved; use float arrays"
            return writer.add_object(leaf, reason)
        writer.add_array(member := f"{name}/{next(indices)}", leaf)
        kind = "array" if is_array else "scalar" if isinstance(leaf, np.generic) else "number"
        return {"kind": kind, "member": member}

    return _encode_tree(value, writer, encode_leaf)


def decode_values(name: str, reader: SectionReader) -> Any:
    def decode_leaf(node: Header) -> object:
        if node["kind"] == "array":
            return reader.get_array(node["member"], dtype=np.number)
        reader.check_consistent(node["kind"] in ("scalar", "number"), name)
        scalar = reader.get_array(node["member"], (), np.number)[()]
        return scalar if node["kind"] == "scalar" else scalar.item()

    return _decode_tree(reader.open_section(name).header, reader, decode_leaf)


def encode_structure(structure: ParameterTree | None, writer: SectionWriter) -> Header | None:
    """Encode the containers of `structure`, with a shape for each leaf."""

    def encode_leaf(leaf: ParameterTree) -> Header:
        return {"kind": "leaf", "shape": list(leaf.shape)}

    if structure is None:
        return None
    return _encode_tree(structure.assemble_leaves(structure.leaves), writer, encode_leaf)


def decode_structure(reader: SectionReader, variable_count: int) -> ParameterTree | None:
    """Decode "structure", whose leaves must hold `variable_count` numbers in total."""
    remaining_count = variable_count

    def decode_leaf(node: Header) -> object:
        nonlocal remaining_count
        shape = node["shape"]
        reader.check_consistent(
            all(type(length) is int and length > 0 for length in shape), "structure"
        )
        remaining_count -= math.prod(shape)
        reader.check_consistent(remaining_count >= 0, "structure")
        return np.zeros(shape)

    if not reader.has_value("structure"):
        return None
    structure = ParameterTree("x0", _decode_tree(reader.header["structure"], reader, decode_leaf))
    reader.check_consistent(structure.stop == variable_count, "structure")
    return structure
