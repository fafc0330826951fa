"""Validation of the `init` option of `fit`."""

import numpy as np

from fastgd.api.model import Model
from fastgd.data.arrays import as_floats, check_finite
from fastgd.data.classes import count_outputs
from fastgd.data.training_data import TrainingData
from fastgd.glm.descent.first_order import InitialState


def _check_same_features(init_features: list[str], features: list[str]) -> None:
    if init_features != features:
        missing_features = sorted(set(init_features) - set(features))
        extra_features = sorted(set(features) - set(init_features))
        raise ValueError(
            "init was fitted on other columns or categories than X has: "
            f"only init has {missing_features[:5]}, and only X has {extra_features[:5]}"
        )


def as_initial_state(init: object, training: TrainingData, intercept: bool) -> InitialState:
    classes = training.classes
    column_count = training.data.column_count
    output_count = count_outputs(training.classes)
    if init is None:
        return InitialState()
    if isinstance(init, Model):
        weights = init._stack_weights()
        if init._schema and training.columns:
            _check_same_features(init._schema.feature_names, training.columns.feature_names)
        if weights.shape[1] != column_count + 1:
            raise ValueError(f"init has {weights.shape[1] - 1} features, but X has {column_count}")
        if not np.array_equal(np.asarray(init.classes), np.asarray(classes)):
            raise ValueError(f"init has the classes {init.classes}, but y has {classes}")
        check_finite("init", weights)
        return InitialState(
            (weights[:, 1:], weights[:, 0]),
            init.history,
            init._get_valid_checkpoint(),
            init.objective,
        )
    weights, weight_count = as_floats("init", init).astype(np.float64), column_count + intercept
    if weights.shape != ((weight_count,) if output_count == 1 else (output_count, weight_count)):
        layout = f"[{'b, ' if intercept else ''}w1, ..., w{column_count}]"
        if output_count > 1:
            layout += f" for each of {output_count} classes"
        raise ValueError(f"init must be a Model or {layout}, but its shape is {weights.shape}")
    check_finite("init", weights)
    weights = weights.reshape(output_count, weight_count)
    return InitialState((weights[:, -column_count:], weights[:, 0] * intercept))
