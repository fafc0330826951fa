"""The implementation of `partial_fit`: validates each chunk and passes it to an `OnlineLearner`."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastgd import checks
from fastgd.api.model import Model
from fastgd.api.problem import squeeze_single_output
from fastgd.data.class_weights import compute_class_weights, reweight_targets
from fastgd.data.classes import as_labels, count_outputs, find_classes
from fastgd.data.features import encode_features, encode_training_features
from fastgd.data.matrix import Matrix, check_weight_count, convert_storage
from fastgd.data.targets import RawExamples, build_targets
from fastgd.glm.descent.online import OnlineLearner
from fastgd.glm.penalty_factors import as_penalty_factor
from fastgd.glm.task import Penalties
from fastgd.glm.user_loss import make_user_loss
from fastgd.kernels.model.losses import as_loss
from fastgd.optimize.methods import SGD, as_method
from fastgd.optimize.report import History
from fastgd.runtime.memory import Array

_MESSAGE = "The objective is the mean loss on the last chunk."


class IncrementalFit:
    online: OnlineLearner

    def __init__(self, previous_model: Model | None, options: dict[str, Any]) -> None:
        """Take the `options` of `fit`. The stopping options do not apply to a single pass."""
        init = options["init"]
        if init is not None and not isinstance(init, Model):
            raise TypeError("partial_fit can start from a Model as init, but not from a vector")
        for name in "l1", "l2", "penalty_factor", "class_weight", "errors":
            if isinstance(value := options.get(name), str):
                raise ValueError(f"{name}={value!r} needs all the rows at once; use fit")
        self.previous_model, self.options, self.is_started = previous_model or init, options, False
        self.classes = self.previous_model.classes if self.previous_model else None
        schema = self.previous_model and self.previous_model._schema
        # Without shares, every label's weight is trainable.
        self.schema = replace(schema, shares=None) if schema else None
        self.loss = as_loss("squared" if callable(options["loss"]) else options["loss"])
        if self.previous_model and self.previous_model.loss.classifies != self.loss.classifies:
            raise ValueError(
                f"the model to resume has loss={self.previous_model.loss}, and only one of that "
                f"and loss={self.loss} is for classification"
            )
        self._cached_model: Model | None = None

    def _initialize_learner(self, matrix: Matrix, y: Array) -> None:
        options, output_count = self.options, count_outputs(self.classes)
        check_weight_count(matrix.column_count, output_count)
        method = as_method(options["method"], [])
        if callable(options["loss"]):
            self.loss = make_user_loss(options["loss"], y)
        previous_model = self.previous_model
        checkpoint = (
            previous_model._get_valid_checkpoint()
            if previous_model and repr(previous_model.loss) == repr(self.loss)
            else None
        )
        self.online = OnlineLearner(
            self.loss,
            output_count,
            matrix.column_count,
            Penalties.from_options(
                options["l2"], options["l1"], options["bounds"], matrix.column_count, self.schema
            ).scale_by(
                as_penalty_factor(options["penalty_factor"], matrix.column_count, self.schema)
            ),
            SGD() if isinstance(method, str) else method,
            sparse=bool(
                checkpoint.scalars.get("sparse", matrix.is_sparse)
                if checkpoint
                else matrix.is_sparse
            ),
            intercept=checks.check_bool("fit_intercept", options["fit_intercept"]),
            standardize=checks.check_bool("standardize", options["standardize"]),
            seed=checks.check_integer("seed", options["seed"], 0),
        )
        if previous_model:
            self.online.resume(
                previous_model._stack_weights(), *previous_model._training_statistics, checkpoint
            )

    def _encode_features(self, examples: RawExamples) -> Matrix:
        X, _, weight, offset = examples
        if self.is_started:
            column_count = self.online.column_count
        elif self.previous_model:
            column_count = self.previous_model.coef.shape[-1]
        else:
            matrix, self.schema = encode_training_features(
                X, weight, offset, include_unused_labels=True
            )
            return matrix
        matrix, unseen = encode_features("X", X, self.schema, column_count)
        for column, (rows, label) in unseen.items():
            raise ValueError(
                f"column {column!r} of X has a new category, {label!r}, in row {rows[0]}, and the "
                "model has no weight for it; a stream can list them all in its first chunk's "
                "categorical type"
            )
        return matrix

    def _set_classes(self, classes: Any) -> None:
        if classes is not None and classes is not self.classes:
            declared = find_classes(
                as_labels(
                    "classes", list(classes) if isinstance(classes, set) else classes, len(classes)
                )
            )
            if self.classes is not None and not np.array_equal(declared, self.classes):
                raise ValueError(
                    f"classes={declared} is not the same as on the first call, {self.classes}"
                )
            self.classes = declared
        elif self.classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")

    def fit_chunk(self, examples: RawExamples, classes: Any) -> bool:
        """Update the model on one chunk. Return False if all its sample weights are zero."""
        if self.loss.classifies:
            self._set_classes(classes)
        matrix = self._encode_features(examples)
        targets = build_targets(
            examples.with_default_columns(self.schema), matrix.row_count, self.loss, self.classes
        )
        if targets.weight.size and not targets.weight.any():
            return False
        if (class_weight := self.options["class_weight"]) is not None:
            targets = reweight_targets(compute_class_weights(class_weight, self.classes), targets)
        if not self.is_started:
            self._initialize_learner(matrix, targets.y)
        self._cached_model = None  # Ctrl-C may arrive just after the pass.
        self.online.fit_chunk(
            convert_storage(matrix, sparse=self.online.is_sparse).to_row_major(1), targets
        )
        self.is_started, self.previous_model = True, None
        return True

    def get_model(self) -> Model:
        if self._cached_model is None:
            online, (coef, intercept) = self.online, self.online.get_weights()
            loss, rows, weight = online.state[["loss", "rows", "weight"]].item()
            statistics, checkpoint = online.get_statistics(), online.make_checkpoint()
            checkpoint.weights = np.column_stack([intercept, coef])
            coef, intercept = squeeze_single_output(coef, intercept)
            self._cached_model = Model(
                coef=coef,
                intercept=intercept,
                loss=self.loss,
                classes=self.classes,
                l1=online.penalties.l1,
                l2=online.penalties.l2,
                epochs=0,
                objective=loss,
                status="budget",
                message=f"Learnt from {rows:,} rows so far. {_MESSAGE}",
                method=online.method.name,
                history=History(np.zeros(1, int), np.array([loss])),
                _schema=self.schema and self.schema.with_label_fractions(statistics.mean),
                _checkpoint=checkpoint,
                _training_statistics=(statistics, weight),
            )
        return self._cached_model
