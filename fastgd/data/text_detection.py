"""Detection of numbers and dates stored as text, which must not be treated as categories."""

import re
from collections import Counter

DATES_MESSAGE = (
    "dates and times have no one meaning as a feature; turn them into numbers or categories"
)
_NUMBERS_MESSAGE = (
    "the column is text, but looks like numbers; convert it to numbers, "
    "or to a categorical type if they are labels"
)

_CURRENCY = "$¢-¥\u058f\u09f3\u0e3f\u17db\u20a0-\u20c0\ufdfc\uffe0\uffe1\uffe5\uffe6"
_NUMBER = re.compile(
    rf"['(~<>≈≤≥]?\s?[-+\u2212]?([A-Z]{{3}} |(?:Rs|Rp|kr|Fr)\.?|[A-Z]{{0,2}}[{_CURRENCY}])?"
    rf"\s?[-+]?[.,]?\d+([.,'\u2019]\d*|\s\d{{3}})*([eE][-+]?\d+)?\s?[%{_CURRENCY})-]?"
)
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_QUANTITY = re.compile(_NUMBER.pattern + r"\s?(?P<unit>[^\d\s]\D*(?:(?<=[a-z^])[23])?)")
_SHORT_UNIT = re.compile(r"[^\d\s]{1,5}")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERNS = [
    r"\d{1,4}([-/.])\d\d?\2\d{1,4}|\d{8}(?=T)|(19|20)\d\d-[01]\d|\d\d?:\d\d(:[\d.]+)?",
    rf"([a-z]+, )?(\d\d?[- ])?{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}",
]
_DATE = re.compile(rf"({'|'.join(_DATE_PATTERNS)})([ T].*)?", re.IGNORECASE)
_MISSING_MARKERS = {
    "",
    "n/a",
    "na",
    "nan",
    "null",
    "none",
    "?",
    "-",
    "--",
    "#n/a",
    "missing",
    "inf",
    "-inf",
}
_INTERVAL = re.compile(r"\d[\d.,]*\s?(-|\u2013|to)\s?\d[\d.,]*\D*")
# Fewer labels, such as "36 months" and "60 months", serve well as categories.
_MIN_DISTINCT_MATCHES = 12


def find_non_numeric_label(labels: Counter[str]) -> str:
    """Return the label that best shows why a column is not numeric."""
    return min(
        labels,
        key=lambda label: (bool(_NUMBER.fullmatch(label)), bool(_PLAIN_NUMBER.fullmatch(label))),
    )


def _find_quantities(labels: list[str]) -> set[str]:
    """Return the labels that are a number with a unit: a short word, or a shared suffix."""
    units = {label: match["unit"] for label in labels if (match := _QUANTITY.fullmatch(label))}
    unit_counts = Counter(units.values())
    return {
        label
        for label, unit in units.items()
        if unit_counts[unit] > 2 or _SHORT_UNIT.fullmatch(unit)
    }


def detect_numbers_or_dates(counts: Counter[str]) -> tuple[str, str] | None:
    """Return an example label and an error message if the labels are numbers or dates."""
    present_labels = [label for label in counts if label.lower() not in _MISSING_MARKERS]
    row_count = sum(counts[label] for label in present_labels)

    def covers_many_labels(matches: set[str]) -> bool:
        return len(matches) >= max(_MIN_DISTINCT_MATCHES, len(present_labels) / 2)

    def covers_most_rows(matches: set[str]) -> bool:
        return bool(matches) and 2 * sum(counts[label] for label in matches) >= row_count

    dates, numbers = (
        set(filter(pattern.fullmatch, present_labels)) for pattern in (_DATE, _NUMBER)
    )
    if covers_most_rows(dates) or covers_many_labels(dates):
        return min(dates), DATES_MESSAGE
    open_ended = all(label[0] in "<>≤≥" for label in numbers)
    if len(numbers) < _MIN_DISTINCT_MATCHES and (
        open_ended or any(map(_INTERVAL.fullmatch, present_labels))
    ):
        numbers = set()  # The labels are intervals, such as "<25", "25-29" and ">35".
    if covers_most_rows(numbers) or covers_many_labels(
        numbers := numbers | _find_quantities(present_labels)
    ):
        formatted_labels = (label for label in counts if not re.fullmatch(r"-?\d+(\.\d+)?", label))
        return next(formatted_labels, min(numbers)), _NUMBERS_MESSAGE
    return None
