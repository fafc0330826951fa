"""The validation of y, and its mapping to and from a network's outputs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from fastgd.data import classes as class_labels
from fastgd.data.arrays import as_array, as_floats, check_magnitude, is_sparse
from fastgd.runtime.memory import Array
from fastgd.sklearn.mlp.scaling import ColumnMoments


def _validate_shape(y: Any, row_count: int) -> Array:
    """Return y as a vector, or as a matrix of at least two columns."""
    array = y.toarray() if is_sparse(y) else as_array("y", y)
    if array.ndim != 2 or array.shape[1] < 2:
        array = array if array.ndim == 1 else column_or_1d(array, warn=True)
    if len(array) != row_count:
        raise ValueError(f"y has {len(array)} rows, but X has {row_count} rows")
    return array


def validate_numbers(y: Any, row_count: int) -> Array:
    """Return a float64 matrix with a column for each target."""
    values = as_floats("y", _validate_shape(y, row_count)).astype(float)
    check_magnitude("y", values)
    return values.reshape(row_count, -1)


def validate_labels(y: Any, row_count: int) -> Array:
    """Return a vector of labels, or a boolean matrix with a column for each label."""
    if (array := _validate_shape(y, row_count)).ndim == 2:
        if not np.isin(array, (0, 1)).all():
            raise ValueError(
                f"y has {array.shape[1]} columns, so it must hold only 0 and 1; for several "
                "multiclass targets, use sklearn.multioutput.MultiOutputClassifier"
            )
        return array.astype(bool)
    labels = class_labels.as_labels("y", y if isinstance(y, list | tuple) else array, row_count)
    if labels.dtype.kind == "f" and (labels != np.rint(labels)).any():
        check_classification_targets(labels)
    return labels


@dataclass(frozen=True)
class NumberEncoder:
    """Standardises the targets, or divides them by their mean under `out_activation="exp"`."""

    out_activation: str
    moments: ColumnMoments

    @classmethod
    def from_targets(cls, y: Array, out_activation: str) -> Self:
        return cls(out_activation, ColumnMoments.from_no_rows(y.shape[1]))

    def to_state(self) -> dict[str, Any]:
        return {"out_activation": self.out_activation, "moments": tuple(self.moments)}

    @property
    def output_count(self) -> int:
        return self.moments.mean.size

    def encode_targets(self, y: Array) -> Array:
        if y.shape[1] != self.output_count:
            raise ValueError(f"y has {y.shape[1]} columns, but the model has {self.output_count}")
        if self.out_activation == "exp" and y.min() < 0:
            raise ValueError(f"loss='poisson' needs a non-negative y, but y holds {y.min():g}")
        return y

    def add_rows(self, y: Array, sample_weight: Array) -> NumberEncoder:
        return replace(self, moments=self.moments.merge(ColumnMoments.from_dense(y, sample_weight)))

    def compute_scaling(self) -> tuple[Array, Array]:
        """Return the offset and the factor that take the linear outputs to the units of y."""
        mean, std = self.moments.mean, self.moments.std
        if self.out_activation == "exp":
            return np.log(np.where(mean > 0, mean, 1.0)), np.ones_like(mean)
        return mean, np.where(std > 0, std, 1.0)

    def scale_targets(self, y: Array, dtype: type[np.floating]) -> Array:
        offset, scale = self.compute_scaling()
        scaled = y / np.exp(offset) if self.out_activation == "exp" else (y - offset) / scale
        return scaled.astype(dtype, order="C")

    def decode_outputs(self, outputs: Array) -> Array:
        predictions = np.exp(outputs) if self.out_activation == "exp" else outputs
        return predictions[:, 0] if self.output_count == 1 else predictions


@dataclass(frozen=True)
class LabelEncoder:
    """Two classes have one logistic output, and more have a softmax, unless `is_multilabel`."""

    classes: Array
    is_multilabel: bool

    @classmethod
    def from_targets(cls, y: Array, classes: Any) -> Self:
        if y.ndim == 2:
            return cls(np.arange(y.shape[1]), True)
        labels = y if classes is None else class_labels.as_labels("classes", classes, len(classes))
        return cls(
            class_labels.as_classes(np.unique(class_labels.find_unique_labels(labels)), len(y)),
            False,
        )

    def to_state(self) -> dict[str, Any]:
        return {"classes": self.classes, "is_multilabel": self.is_multilabel}

    @property
    def output_count(self) -> int:
        return self.classes.size if self.is_multilabel or self.classes.size > 2 else 1

    @property
    def out_activation(self) -> str:
        return "logistic" if self.is_multilabel or self.classes.size == 2 else "softmax"

    def encode_targets(self, y: Array) -> Array:
        """Return class indices for a softmax, and otherwise a column for each output."""
        if y.shape[1:] != ((self.classes.size,) if self.is_multilabel else ()):
            expected = f"{self.classes.size} columns" if self.is_multilabel else "one column"
            raise ValueError(f"y has shape {y.shape}, but the model was fitted on {expected}")
        if self.is_multilabel:
            return y
        indices, is_known = class_labels.find_class_indices(y, self.classes)
        if not is_known.all():
            raise ValueError(
                f"y has the label {y[~is_known].tolist()[0]!r}, which is not in "
                f"classes_={self.classes[:20].tolist()}"
            )
        return indices if self.out_activation == "softmax" else indices[:, None]

    def add_rows(self, y: Array, sample_weight: Array) -> LabelEncoder:
        return self

    def compute_scaling(self) -> tuple[Array, Array]:
        return np.zeros(self.output_count), np.ones(self.output_count)

    def scale_targets(self, y: Array, dtype: type[np.floating]) -> Array:
        return y.astype(np.int64 if self.out_activation == "softmax" else dtype, order="C")

    def decode_outputs(self, outputs: Array) -> Array:
        if self.is_multilabel:
            return (outputs > 0).astype(int)
        indices = outputs.argmax(axis=1) if self.output_count > 1 else outputs[:, 0] > 0
        return self.classes.take(indices)


type TargetEncoder = NumberEncoder | LabelEncoder


def restore_encoder(state: dict[str, Any]) -> TargetEncoder:
    """Invert `to_state`."""
    if "classes" in state:
        return LabelEncoder(state["classes"], state["is_multilabel"])
    return NumberEncoder(state["out_activation"], ColumnMoments(*state["moments"]))
