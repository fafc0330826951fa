"""The `class_weight` option, applied as multipliers of the sample weights."""

from collections.abc import Mapping

import numpy as np

from fastgd import checks
from fastgd.data.arrays import as_read_only
from fastgd.data.chunked import Data
from fastgd.data.classes import find_class_indices
from fastgd.data.dataset import Dataset
from fastgd.kernels.loops.passes import RowTargets
from fastgd.runtime.memory import Array


def _compute_class_fractions(class_count: int, data: Dataset) -> Array:
    y = data.select_rows(data.targets.y)
    if class_count == 2:  # A binary target may be a proportion of the two classes.
        return 0.5 + np.array([-0.5, 0.5]) * data.compute_mean(y)
    return np.bincount(y.astype(np.intp), data.weight, class_count) / data.total_weight


def compute_class_weights(
    class_weight: object, classes: Array | None, data: Data | None = None
) -> Array:
    """Return one weight per class. `data` is needed only for "balanced"."""
    if classes is None:
        raise ValueError("class_weight is for a loss that classifies, such as 'logistic'")
    if not isinstance(class_weight, Mapping):
        checks.check_choice(
            "class_weight", class_weight, ["balanced"], alternatives="a dict by label"
        )
        assert data is not None
        return 1 / (
            classes.size * data.average(lambda chunk: _compute_class_fractions(classes.size, chunk))
        )
    class_weights, labels = np.ones(classes.size), np.fromiter(class_weight, object)
    codes, is_known = find_class_indices(labels, classes)
    # A fold may lack a label. As in scikit-learn, that is valid if every class has a weight.
    covers_classes = np.unique(codes[is_known]).size == classes.size
    for label, class_index, known in zip(labels, codes, is_known, strict=True):
        if not known:
            if covers_classes:
                continue
            raise ValueError(
                f"class_weight names {label!r}, but the classes are {classes[:10].tolist()}"
            )
        class_weights[class_index] = checks.check_positive(
            f"class_weight[{label!r}]", class_weight[label]
        )
    return class_weights


def reweight_targets(class_weights: Array, targets: RowTargets) -> RowTargets:
    y = targets.y
    if class_weights.size == 2:
        negative_weight = class_weights[0] * (1 - y) / 2
        positive_weight = class_weights[1] * (1 + y) / 2
        weight = negative_weight + positive_weight
        y = (positive_weight - negative_weight) / weight
    else:
        weight = class_weights[y.astype(np.intp)]
    weight *= targets.weight if targets.weight.size else 1.0
    return targets._replace(y=as_read_only(y), weight=as_read_only(weight))


def apply_class_weights(class_weights: Array, data: Dataset) -> Dataset:
    weighted = data.with_targets(reweight_targets(class_weights, data.targets))
    weighted.sample_weights = data.targets.weight
    return weighted
