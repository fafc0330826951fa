"""The data and loss of a linear model, shared by `fit` and `fit_path`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastgd import checks
from fastgd.api.model import Model
from fastgd.data.arrays import is_dask
from fastgd.data.chunked import Data, get_statistics
from fastgd.data.class_weights import apply_class_weights, compute_class_weights
from fastgd.data.classes import count_outputs
from fastgd.data.matrix import check_weight_count
from fastgd.data.schema import TableSchema
from fastgd.data.targets import RawExamples
from fastgd.data.training_data import TrainingData, as_training_data
from fastgd.glm.penalty_factors import FACTOR_FUNCTIONS, as_penalty_factor
from fastgd.glm.task import GLMTask, Penalties, PerFeature
from fastgd.glm.user_loss import make_user_loss
from fastgd.kernels.model.losses import SOFT_LABEL_LOGISTIC, Loss, as_loss
from fastgd.optimize.interruption import limit_setup
from fastgd.optimize.report import History
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import resolve_thread_count


def _merge_quantiles(left: Array, right: Array) -> Array:
    """Return 100 evenly spaced order statistics of the two arrays combined."""
    merged = np.sort(np.concatenate([left, right]))
    return merged[np.linspace(0, merged.size - 1, 100).astype(int)]


def squeeze_single_output(coef: Array, intercept: Array) -> tuple[Array, Any]:
    return (coef[0], float(intercept[0])) if len(coef) == 1 else (coef, intercept)


@dataclass
class LinearProblem:
    training: TrainingData
    loss: Loss
    fit_intercept: bool

    @classmethod
    def from_examples(
        cls,
        examples: RawExamples,
        stopping: StoppingCriteria,
        *,
        loss: Any,
        class_weight: Any,
        fit_intercept: Any,
        threads: Any,
        reference_schema: TableSchema | None = None,
        **options: Any,
    ) -> LinearProblem:
        """Validate and load `examples`. `options` are passed to `as_training_data`."""
        custom_loss = loss if callable(loss) and not isinstance(loss, type) else None
        row_loss = as_loss("squared" if custom_loss else loss)
        intercept = checks.check_bool("fit_intercept", fit_intercept)
        if custom_loss and is_dask(examples.X):
            raise ValueError(
                "on Dask collections, loss must be built in; pass a function of your own to train"
            )
        X = examples.X
        is_chunked = examples.y is None or is_dask(X) or isinstance(X, np.memmap)
        with limit_setup(stopping, is_resident=not is_chunked):
            training = as_training_data(
                examples, row_loss, resolve_thread_count(threads), reference_schema, **options
            )
            data = training.data
            if custom_loss:
                sample = data.reduce(lambda chunk: chunk.targets.y, _merge_quantiles)
                row_loss = make_user_loss(custom_loss, sample)
            check_weight_count(data.column_count, count_outputs(training.classes))
            if class_weight is not None:
                factors = compute_class_weights(class_weight, training.classes, data)
                training = training._replace(
                    data=data.map_and_recount(partial(apply_class_weights, factors))
                )
        return cls(training, row_loss, intercept)

    @property
    def data(self) -> Data:
        return self.training.data

    @property
    def schema(self) -> TableSchema | None:
        return self.training.columns

    def with_data(self, data: Data) -> LinearProblem:
        return replace(self, training=self.training._replace(data=data))

    @cached_property
    def task(self) -> GLMTask:
        """The task, with no penalty."""
        data, classes, schema, has_proportions, _ = self.training
        loss = SOFT_LABEL_LOGISTIC if has_proportions else self.loss
        output_count = count_outputs(classes)
        return GLMTask(
            data, get_statistics(data), loss, output_count, Penalties(), self.fit_intercept, schema
        )

    def resolve_penalty_factor(self, value: Any) -> Callable[[GLMTask], PerFeature]:
        """Return a function of a task that gives `penalty_factor`, which may depend on its rows."""
        if isinstance(value, str):
            checks.check_choice(
                "penalty_factor",
                value,
                FACTOR_FUNCTIONS,
                alternatives="a number, or one for each column",
            )
            return FACTOR_FUNCTIONS[value]
        factor = as_penalty_factor(value, self.data.column_count, self.schema)
        return lambda task: factor

    def build_model(
        self,
        task: GLMTask,
        weights: tuple[Array, Array],
        termination: Termination,
        *,
        reference_coded: bool = True,
        **fields: Any,
    ) -> Model:
        """Return the `Model` for a solution.

        If `reference_coded`, recode the `weights` of unpenalised categories in place.
        """
        schema = self.schema and self.schema.with_label_fractions(task.statistics.mean)
        if reference_coded and schema and schema.categories:
            free = task.penalties.get_free_mask(task.data.column_count)
            schema.apply_reference_coding(
                weights[0], weights[1] if self.fit_intercept else None, free
            )
        coef, intercept = squeeze_single_output(*weights)
        return Model(
            coef=coef,
            intercept=intercept,
            loss=self.loss,
            classes=self.training.classes,
            l1=task.penalties.l1,
            l2=task.penalties.l2,
            _schema=schema,
            _had_offset=self.training.has_offset,
            _training_statistics=(task.statistics, task.data.total_weight),
            **termination._asdict(),
            **fields,
        )

    def build_direct_model(
        self, task: GLMTask, weights: tuple[Array, Array], termination: Termination, value: float
    ) -> Model:
        """Return the `Model` for a solution of objective `value` that has no recorded epochs."""
        history = History(np.zeros(1, int), np.zeros(1))
        return self.build_model(
            task, weights, termination, epochs=0, objective=value, method="newton", history=history
        )
