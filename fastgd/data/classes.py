"""Class labels: validation, the set and order of the classes, and their numeric codes."""

import numpy as np

from fastgd.data.arrays import as_array, as_read_only, as_row_values, check_finite
from fastgd.data.frames import as_table_reader, is_table
from fastgd.data.labels import is_blank, normalize_label, warn_near_duplicate_labels
from fastgd.kernels.model.losses import Loss
from fastgd.runtime.memory import Array

MAX_CLASSES = 2000
PROPORTION_CLASSES = as_read_only(np.array([0, 1]))


def count_outputs(classes: Array | None) -> int:
    return 1 if classes is None or classes.size == 2 else classes.size


def _make_missing_label_error(name: str, labels: Array, i: int) -> ValueError:
    label = labels[i : i + 1].tolist()[0]
    return ValueError(f"{name}[{i}] is missing ({label!r}); drop the rows that have no label")


def as_labels(name: str, value: object, row_count: int) -> Array:
    labels = as_row_values(name, as_array(name, value), row_count)
    if labels.dtype.kind in "US" and isinstance(value, list | tuple):
        # NumPy converts any number or NaN in a list of strings to a string.
        originals = np.array(value, dtype=object).reshape(row_count)
        if not all(isinstance(label, str | bytes) for label in originals):
            labels = originals
    if labels.dtype.kind in "fMm":
        check_finite(name, labels)
    elif labels.dtype.kind == "c":
        raise TypeError(f"{name} holds complex numbers, which cannot be labels")
    elif labels.dtype.kind == "O":
        try:
            unique_labels = set(labels)
        except TypeError as error:
            raise TypeError(f"{name} holds something that cannot be a label: {error}") from None
        if any(map(is_blank, unique_labels)):
            raise _make_missing_label_error(name, labels, [*map(is_blank, labels)].index(True))
    elif labels.dtype.kind in "UST":
        for i in np.flatnonzero((np.strings.str_len(labels) == 0) | np.strings.isspace(labels))[:1]:
            raise _make_missing_label_error(name, labels, i)
    return labels


def are_proportions(labels: Array, loss: Loss) -> bool:
    """Return whether `labels` are binomial proportions rather than class labels."""
    if labels.dtype.kind != "f" or not loss.has_probabilities:
        return False
    return bool(
        np.count_nonzero((labels > 0) & (labels < 1)) and labels.min() >= 0 and labels.max() <= 1
    )


def find_unique_labels(labels: Array) -> Array:
    if labels.dtype.kind in "fiub":  # Two classes are the usual case, and need no sort.
        low, high = labels[labels.argmin()], labels[labels.argmax()]  # Faster than min and max.
        if np.count_nonzero(labels == low) + np.count_nonzero(labels == high) == labels.size:
            return np.array([low, high])
    if labels.dtype.kind != "O":
        return np.unique(labels)
    unique_labels = set(labels)
    try:
        ordered = sorted(unique_labels)
    except TypeError:
        type_names = " and ".join(sorted({type(label).__name__ for label in unique_labels}))
        raise TypeError(
            f"y mixes labels of type {type_names}, which cannot be put in order"
        ) from None
    return np.fromiter(ordered, dtype=object, count=len(ordered))


def find_classes(labels: Array, weight: Array | None = None) -> Array:
    """Return the sorted labels of the rows that have nonzero weight."""
    return as_classes(
        find_unique_labels(labels[weight > 0] if weight is not None and weight.size else labels),
        labels.size,
    )


def as_classes(labels: Array, row_count: int) -> Array:
    """Return the classes, given the unique `labels` of `row_count` rows.

    Text is normalised only if that merges labels, as users compare predictions with their own y.
    """
    check_discrete_labels(labels, row_count)
    if labels.dtype.kind in "OUT" and all(isinstance(label, str) for label in labels.tolist()):
        normalized = sorted(set(map(normalize_label, labels.tolist())))
        labels = np.array(normalized, labels.dtype) if len(normalized) < labels.size else labels
        warn_near_duplicate_labels("y", normalized)
    if labels.size < 2:
        raise ValueError(
            f"y has one class ({labels.tolist()[0]!r}), and a classifier needs two or more"
        )
    return labels


def check_discrete_labels(classes: Array, row_count: int) -> None:
    looks_continuous = (
        classes.dtype.kind == "f" and classes.size > max(20, row_count / 2) and (classes % 1).any()
    )
    if looks_continuous or classes.size > MAX_CLASSES:
        raise ValueError(
            f"y has {classes.size:,} different values, so it looks continuous; "
            f"use a regression loss such as 'squared' (the limit is {MAX_CLASSES:,} classes)"
        )


def are_comparable(labels: Array, other: Array) -> bool:
    """Return whether both arrays are numeric, or neither is."""
    return (labels.dtype.kind in "fiub") == (other.dtype.kind in "fiub")


def find_class_indices(labels: Array, classes: Array) -> tuple[Array, Array]:
    """Return each label's index into `classes`, and a mask of the labels that were found."""
    if "O" in (labels.dtype.kind, classes.dtype.kind):
        index_by_label = {label: k for k, label in enumerate(classes.tolist())}
        codes = np.array([index_by_label.get(label, -1) for label in labels.tolist()])
        codes, is_known = codes.clip(0), codes >= 0
    elif classes.size == 2:
        codes = labels == classes[1]
        is_known = codes | (labels == classes[0])
    else:
        if are_comparable(labels, classes):
            order = np.argsort(classes)
            codes = order[np.searchsorted(classes[order[:-1]], labels)]
        else:
            codes = np.zeros(labels.size, int)
        is_known = classes[codes] == labels
    if labels.dtype.kind in "OUT" and not is_known.all():
        index_by_label = {
            normalize_label(label): k
            for k, label in enumerate(classes.tolist())
            if isinstance(label, str)
        }
        unmatched_rows = np.flatnonzero(~is_known)
        matched_indices = np.array(
            [
                index_by_label.get(normalize_label(label), -1) if isinstance(label, str) else -1
                for label in labels[unmatched_rows].tolist()
            ]
        )
        codes[unmatched_rows] = matched_indices.clip(0)
        is_known[unmatched_rows] = matched_indices >= 0
    return codes, is_known


def get_declared_order(y: object) -> Array | None:
    """Return the categories of a pandas categorical or a Polars enum, or of a table of one."""
    if isinstance(y, np.ndarray):
        return None
    if is_table(y):
        frame = as_table_reader("y", y)
        column = next(iter(frame.keys))
        return (
            np.asarray(frame.get_categories(column)) if frame.has_category_order(column) else None
        )
    if hasattr(y, "dtype") and type(y.dtype).__name__ in ("CategoricalDtype", "Enum"):
        return np.asarray(y.dtype.categories)
    return None


def order_classes(classes: Array, order: Array | None) -> Array:
    """Return `classes` in the sequence of `order`, if that lists every one of them."""
    if order is None or not order.size:
        return classes
    if order.dtype.kind != classes.dtype.kind:
        order = order.astype(object)
    codes, is_known = find_class_indices(order, classes)
    indices = list(dict.fromkeys(codes[is_known].astype(int).tolist()))
    return classes[indices] if len(indices) == classes.size else classes


def encode_labels(name: str, labels: Array, classes: Array, weight: Array, loss: Loss) -> Array:
    """Encode `labels` in [-1, 1] for two classes, and as class indices otherwise."""
    codes, is_known = find_class_indices(labels, classes)
    if np.count_nonzero(is_known) < is_known.size:
        if classes.tolist() == [0, 1] and are_proportions(labels, loss):
            return 2.0 * labels.astype(np.float64) - 1.0
        for i in np.flatnonzero(~is_known & (weight > 0 if weight.size else True))[:1]:
            raise ValueError(
                f"{name}[{i}] is {labels[i : i + 1].tolist()[0]!r}, "
                f"which is not one of the model's classes, {classes[:10].tolist()}"
            )
    return 2.0 * codes - 1.0 if classes.size == 2 else codes.astype(np.float64)
