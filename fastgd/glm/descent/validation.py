"""The validation set of a linear model, and its loss for early stopping."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd import checks
from fastgd.budget import BudgetExhaustedError
from fastgd.data.chunked import Data, get_statistics
from fastgd.data.dataset import Dataset
from fastgd.data.features import encode_features, warn_unseen_labels
from fastgd.data.folds import make_shuffled_order
from fastgd.data.holdout import make_holdout_mask
from fastgd.data.targets import RawExamples, build_targets
from fastgd.data.training_data import TrainingData
from fastgd.glm.objective import GLMObjective, make_unscaled_objective
from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.model.losses import Loss
from fastgd.optimize.early_stopping import EarlyStopping
from fastgd.optimize.report import History
from fastgd.optimize.run_log import RunLog
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array


def _select_subset(
    fraction: float, seed: int, classifies: bool, select_holdout: bool, data: Dataset
) -> Dataset | None:
    """Return the holdout rows if `select_holdout`, else the training rows; None if empty."""
    is_holdout = make_holdout_mask(make_shuffled_order(data, seed, stratified=classifies), fraction)
    indices = np.flatnonzero(is_holdout == select_holdout)
    return data.take_subset(indices) if indices.size else None


class ValidationSet(NamedTuple):
    data: Data
    # The columns with unseen labels. Each has one extra indicator feature.
    unseen_columns: list[str]


def split_validation(
    training: TrainingData, validation: object, loss: Loss, seed: int
) -> tuple[Data, ValidationSet]:
    """Return the training data and the validation set."""
    data = training.data
    if isinstance(validation, tuple | list):
        return data, _parse_validation_set(training, validation, loss)
    fraction = checks.check_real("validation", validation, 0.0, 1.0, brackets="()")
    selectors = (
        partial(_select_subset, fraction, seed, loss.classifies, select_holdout)
        for select_holdout in (False, True)
    )
    training_data, holdout_data = (data.map_and_recount(selector) for selector in selectors)
    if training_data is None or holdout_data is None:
        raise ValueError(
            f"validation={fraction:g} of {data.row_count} rows leaves no rows for training "
            "or validation"
        )
    return training_data, ValidationSet(holdout_data, [])


def _parse_validation_set(
    training: TrainingData, validation: Sequence[Any], loss: Loss
) -> ValidationSet:
    data, schema = training.data, training.columns
    if not 2 <= len(validation) <= 4:
        raise ValueError(
            "validation must be a fraction, (X, y), or (X, y, sample_weight, offset), "
            f"but it has {len(validation)} items"
        )
    examples = RawExamples(*validation).with_default_columns(schema)
    if examples.offset is None and data.reduce(lambda chunk: chunk.targets.offset.size, max):
        raise ValueError("validation needs an offset too: pass (X, y, sample_weight, offset)")
    matrix, unseen = encode_features("validation X", examples.X, schema, data.column_count)
    targets = build_targets(examples, matrix.row_count, loss, training.classes, "validation ")
    if targets.weight.size and not targets.weight.any():
        raise ValueError("validation sample_weight is zero for every row")
    if unseen:
        warn_unseen_labels(matrix, unseen, "validation X")
        matrix = matrix.append_indicator_columns([rows for rows, _ in unseen.values()])
    return ValidationSet(
        Dataset(matrix, targets, data.thread_count).drop_zero_weight_rows(), list(unseen)
    )


class Validator(EarlyStopping):
    """Tracks the mean validation loss, and retains the weights at its minimum."""

    def __init__(self, task: GLMTask, validation_set: ValidationSet) -> None:
        self.schema = task.schema and task.schema.with_label_fractions(task.statistics.mean)
        self.unseen_columns = validation_set.unseen_columns
        self.is_untrained = task.statistics.mean == 0
        task = replace(
            task,
            data=validation_set.data,
            statistics=get_statistics(validation_set.data, "validation X"),
            penalties=Penalties(),
            intercept=True,
        )
        self.objective = make_unscaled_objective(task)
        self.best_theta: Array | None = None
        self._training_loss = math.nan  # The history's entry for `best_theta`.

    def _compute_loss(self, coef: Array, intercept: Array) -> float:
        """Return the validation loss. As in prediction, an unseen label gets its column's mean."""
        if (schema := self.schema) and schema.categories:
            averages = {
                column: schema.compute_mean_coef(column, coef) for column in schema.categories
            }
            coef = np.column_stack([coef, *map(averages.__getitem__, self.unseen_columns)])
            for column, average in averages.items():
                feature_slice = schema.get_feature_slice(column)
                coef[:, feature_slice] = np.where(
                    self.is_untrained[feature_slice], average[:, None], coef[:, feature_slice]
                )
        return self.objective.evaluate(self.objective.from_original_units(coef, intercept)).value

    def restore_best(
        self, weights: tuple[Array, Array], objective: GLMObjective, previous_history: History
    ) -> None:
        """Start from the best `weights` of a previous run that also used validation."""
        if previous_history.validation is not None:
            self.best_loss = self._compute_loss(*weights)
            self.best_theta = objective.from_original_units(*weights)
            self.best_epoch = int(
                previous_history.step[
                    np.argmin(np.nan_to_num(previous_history.validation, nan=math.inf))
                ]
            )

    def check_epoch(self, objective: GLMObjective, theta: Array, log: RunLog) -> Termination | None:
        if self.record_loss(self._compute_loss(*objective.to_original_units(theta)), log):
            self.best_theta, self._training_loss = theta, log.loss
        return self.check_stall(log)

    def evaluate_best(self, objective: GLMObjective, stopping: StoppingCriteria) -> float:
        """Return the training objective at `best_theta`; from the history, after a timeout."""
        assert self.best_theta is not None
        if objective.data.is_in_memory or math.isnan(self._training_loss):
            return objective.evaluate(self.best_theta).value
        try:
            with stopping.create_grace_budget():
                return objective.evaluate(self.best_theta).value
        except BudgetExhaustedError:
            return self._training_loss
