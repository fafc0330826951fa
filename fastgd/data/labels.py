"""Normalisation and approximate matching of text labels."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from fastgd.notices import emit_warning

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\xad"))
_DECIMAL = re.compile(r"\+?(-?)0*(\d+)(?:\.(\d*?)0*)?")
_BOOLEAN_LABELS = {"true": "1", "false": "0"}


def as_text(cell: object) -> str:
    """Return `cell` as text, such that 3, 3.0 and " 3" are equal."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def normalize_label(label: str) -> str:
    """Normalise whitespace and Unicode composition, and remove invisible characters."""
    if not label.isascii():
        label = unicodedata.normalize("NFC", label.translate(_INVISIBLE))
    return " ".join(label.replace("\0", " ").split())  # Fixed-width exports pad with NUL.


def is_blank(cell: object) -> bool:
    """Return whether `cell` is None, NaN, NA, or text that normalises to nothing."""
    if isinstance(cell, str):
        return not normalize_label(cell)
    equals_itself = cell == cell  # pandas' NA compares as neither True nor False.
    return cell is None or not isinstance(equals_itself, bool | np.bool_) or not equals_itself


def _canonicalize_label(label: str) -> str:
    """Normalise `label`, and also its case and its number, date or boolean format."""
    label = (
        unicodedata.normalize("NFKC", normalize_label(label)).casefold().removesuffix(" 00:00:00")
    )
    if number := _DECIMAL.fullmatch(label):
        return f"{number[1]}{number[2]}.{number[3] or ''}".removesuffix(".")
    return _BOOLEAN_LABELS.get(label, label)


def _group_labels(labels: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(key(label), []).append(label)
    return groups


def warn_near_duplicate_labels(location: str, labels: Iterable[str]) -> None:
    if duplicates := [
        group for group in _group_labels(labels, _canonicalize_label).values() if len(group) > 1
    ]:
        suffix = f", and {len(duplicates) - 1:,} more such pairs" if duplicates[1:] else ""
        emit_warning(
            f"{location} has both {duplicates[0][0]!r:.60} and "
            f"{duplicates[0][1]!r:.60}{suffix}. They count as "
            "different labels; if they are one, spell them alike."
        )


class Vocabulary:
    """An index of known labels, which also matches any unambiguous variant of one."""

    def __init__(self, labels: list[str]) -> None:
        self.indices = {label: k for k, label in enumerate(labels)}

    @cached_property
    def _variant_groups(self) -> dict[Callable[[str], str], dict[str, list[str]]]:
        return {
            key: _group_labels(self.indices, key) for key in (normalize_label, _canonicalize_label)
        }

    def find_index(self, label: str) -> int:
        """Return the index of `label`, or -1."""
        if label in self.indices:
            return self.indices[label]
        for key, groups in self._variant_groups.items():
            if len(group := groups.get(key(label), [])) == 1:
                return self.indices[group[0]]
        return -1
