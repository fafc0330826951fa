"""Classes whose rows all have weight 0, which `fit` drops and scikit-learn's ensembles expect."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.api.linear import fit
from fastgd.api.model import Model
from fastgd.data.classes import (
    are_proportions,
    as_labels,
    find_class_indices,
    find_classes,
    find_unique_labels,
)
from fastgd.data.frames import count_rows
from fastgd.data.targets import RawExamples, as_sample_weights
from fastgd.kernels.model.losses import as_loss
from fastgd.runtime.memory import Array

_SCORE_MARGIN = 37.0  # exp(-37) is below float64's rounding error at 1.


def _expand_classes(model: Model, classes: Array, indices: Array, parameters: Array) -> Model:
    """`parameters` is [b, w] for each of `classes[indices]`; the others get probability 0."""
    expanded = np.tile(parameters.mean(axis=0), (classes.size, 1))
    expanded[:, 0] -= _SCORE_MARGIN
    expanded[indices] = parameters
    intercept: float | Array
    if classes.size == 2:
        difference = expanded[1] - expanded[0]
        coef, intercept = difference[1:], float(difference[0])
    else:
        coef, intercept = expanded[:, 1:].copy(), expanded[:, 0].copy()
    return replace(
        model, classes=classes, coef=coef, intercept=intercept, _checkpoint=None, _surface=None
    )


def _fit_constant_classifier(examples: RawExamples, index: int, loss: Any) -> Model:
    # An unweighted fit of zero epochs validates X, and records its columns and the classes.
    X, y, _, offset = examples
    model = fit(X, y, offset=offset, loss=loss, tol=None, max_epochs=0, progress=False)
    classes = np.asarray(model.classes)
    label = classes.tolist()[index]
    message = f"Only class {label!r} has any sample_weight, so the model always predicts it."
    model = replace(model, objective=0.0, status="stopped", message=message, gap=None)
    return _expand_classes(
        model, classes, np.array([index]), np.zeros_like(model._stack_weights()[:1])
    )


def fit_all_classes(
    fit_model: Callable[..., Model], examples: RawExamples, loss: Any, class_weight: Any
) -> Model:
    """Call `fit_model(class_weight=...)`, and give the model a class for every label of y."""
    count = count_rows(examples.X)
    weighted_rows = as_sample_weights(examples.resolve_columns().weight, count) > 0
    if weighted_rows.all():
        return fit_model(class_weight=class_weight)
    labels = as_labels("y", examples.y, count)
    weighted_labels = find_unique_labels(labels[weighted_rows])
    if (
        are_proportions(labels, as_loss(loss))
        or find_class_indices(labels, weighted_labels)[1].all()
    ):
        return fit_model(class_weight=class_weight)
    classes = find_classes(labels)
    indices = np.unique(find_class_indices(weighted_labels, classes)[0]).astype(np.intp)
    if indices.size == 1 and not isinstance(examples.weight, str):
        return _fit_constant_classifier(examples, indices[0], loss)
    if isinstance(class_weight, Mapping):
        weightless = np.delete(classes, indices).tolist()
        class_weight = {key: value for key, value in class_weight.items() if key not in weightless}
    model = fit_model(class_weight=class_weight)
    parameters = model._stack_weights()
    if indices.size == 2:
        parameters = np.concatenate([-parameters, parameters]) / 2
    return _expand_classes(model, classes, indices, parameters)
