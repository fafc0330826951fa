"""Validation and encoding of targets, sample weights and offsets."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.data.arrays import (
    as_column,
    as_floats,
    as_read_only,
    as_row_values,
    check_index_alignment,
    check_magnitude,
)
from fastgd.data.classes import (
    PROPORTION_CLASSES,
    are_proportions,
    as_labels,
    count_outputs,
    encode_labels,
    find_classes,
    order_classes,
)
from fastgd.data.frames import resolve_row_values
from fastgd.data.schema import TableSchema
from fastgd.kernels.loops.passes import RowTargets
from fastgd.kernels.model.losses import Loss
from fastgd.runtime.memory import Array

NO_WEIGHTS = as_read_only(np.empty(0))
NO_OFFSET = as_read_only(np.empty((0, 0)))


def as_sample_weights(value: object, row_count: int, *, allow_all_zero: bool = False) -> Array:
    if value is None:
        return NO_WEIGHTS
    weight = as_column("sample_weight", value, row_count)
    if weight.min() < 0:
        i = weight.argmin()
        raise ValueError(
            f"sample_weight must not be negative, but sample_weight[{i}] is {weight[i]:g}"
        )
    if not (allow_all_zero or weight.any()):
        raise ValueError("sample_weight is zero for every row")
    if (max_weight := weight.max()) and not 1e-150 <= max_weight <= 1e150:
        raise ValueError(
            f"sample_weight's largest value is {max_weight:g}; scale it to within 1e-150 and 1e150"
        )
    return as_read_only(weight)


def as_offset(value: object, row_count: int, output_count: int) -> Array:
    """Return the offset as outputs x rows."""
    if value is None:
        return NO_OFFSET
    offset = as_floats("offset", value)
    if output_count > 1 and offset.shape != (row_count, output_count):
        raise ValueError(
            f"offset needs one value per row and class, shape {(row_count, output_count)}, "
            f"but its shape is {offset.shape}"
        )
    if output_count == 1:
        offset = as_row_values(
            "offset", np.full(row_count, offset) if offset.ndim == 0 else offset, row_count
        )
    check_magnitude("offset", offset)
    return as_read_only(np.ascontiguousarray(offset.reshape(row_count, output_count).T, np.float64))


def as_regression_targets(name: str, value: object, row_count: int, loss: Loss) -> Array:
    """Return the targets as floats, checked against the domain of `loss`."""
    y = as_column(name, value, row_count)
    if violation := loss.find_invalid_targets(y):
        is_invalid, expected = violation
        for i in np.flatnonzero(is_invalid)[:1]:
            raise ValueError(
                f"{name} must be {expected} for the {type(loss).__name__} loss, "
                f"but {name}[{i}] is {y[i]:g}"
            )
    return y


class RawExamples(NamedTuple):
    """Unvalidated training input. `weight` and `offset` may name columns of X."""

    X: Any
    y: Any
    weight: Any = None
    offset: Any = None

    @property
    def has_offset_values(self) -> bool:
        return not isinstance(self.offset, str | None)

    def with_defaults(self, weight: str | None, offset: str | None) -> RawExamples:
        """Use the columns `weight` and `offset` where no value is given."""
        return self._replace(
            weight=weight if self.weight is None else self.weight,
            offset=offset if self.offset is None else self.offset,
        )

    def with_default_columns(self, columns: TableSchema | None) -> RawExamples:
        """Default `weight` and `offset` to the columns that supplied them in training."""
        return self.with_defaults(columns.weight, columns.offset) if columns else self

    def resolve_columns(self, prefix: str = "") -> RawExamples:
        """Replace column names in `weight` and `offset` by the values of those columns."""
        X, name = self.X, f"{prefix}X"
        check_index_alignment(f"{prefix}y", self.y, X, name)
        if self.weight is None and self.offset is None:
            return self
        weight = resolve_row_values("sample_weight", self.weight, X, name)
        return RawExamples(X, self.y, weight, resolve_row_values("offset", self.offset, X, name))


def build_initial_targets(
    examples: RawExamples, row_count: int, loss: Loss, class_order: Array | None = None
) -> tuple[RowTargets, Array | None]:
    """Return the encoded targets, and the classes found in them for a classification loss."""
    _, y, sample_weight, offset = examples.resolve_columns()
    weight, classes = as_sample_weights(sample_weight, row_count), None
    if loss.classifies:
        labels = as_labels("y", y, row_count)
        if are_proportions(labels, loss):
            classes = PROPORTION_CLASSES
        else:
            classes = order_classes(find_classes(labels, weight), class_order)
        values = encode_labels("y", labels, classes, weight, loss)
    else:
        values = as_regression_targets("y", y, row_count, loss)
    offset = as_offset(offset, row_count, count_outputs(classes))
    return RowTargets(as_read_only(values), weight, offset), classes


def build_targets(
    examples: RawExamples, row_count: int, loss: Loss, classes: Array | None, prefix: str = ""
) -> RowTargets:
    """Encode targets for a model with known `classes`. All sample weights may be zero."""
    (_, y, sample_weight, offset), name = examples.resolve_columns(prefix), f"{prefix}y"
    weight = as_sample_weights(sample_weight, row_count, allow_all_zero=True)
    values = (
        as_regression_targets(name, y, row_count, loss)
        if classes is None
        else encode_labels(name, as_labels(name, y, row_count), classes, weight, loss)
    )
    return RowTargets(
        as_read_only(values), weight, as_offset(offset, row_count, count_outputs(classes))
    )
