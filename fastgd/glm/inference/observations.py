"""How many independent observations each weighted row stands for."""

from typing import Literal, NamedTuple, cast

import numpy as np

from fastgd.data.chunked import Combine
from fastgd.data.dataset import Dataset
from fastgd.glm.task import GLMTask
from fastgd.runtime.memory import Array

WeightKind = Literal["auto", "frequency", "precision"]


class Weighting(NamedTuple):
    """A row's weight is its frequency times its precision. A class weight is a precision."""

    kind: Literal["frequency", "precision", "trials"] | None  # None without sample_weight.
    has_class_weights: bool

    def get_frequencies(self, data: Dataset) -> Array:
        return data.get_sample_weights() if self.kind == "frequency" else np.ones(data.row_count)

    def get_precisions(self, data: Dataset) -> Array:
        return (1.0 if data.weight is None else data.weight) / self.get_frequencies(data)

    def count_observations(self, task: GLMTask) -> float:
        if self.kind != "frequency":
            return float(task.data.row_count)
        if not self.has_class_weights:
            return float(task.data.total_weight)
        return float(task.data.reduce(lambda chunk: chunk.get_sample_weights().sum(), np.add))


def _inspect_weights(data: Dataset) -> Array:
    """Whether there are sample weights, whether any is fractional, and whether class weights."""
    has_class_weights = data.sample_weights is not None
    weights = data.targets.weight if data.sample_weights is None else data.sample_weights
    weights = data.select_rows(weights)
    return np.array([weights.size > 0, (weights != np.rint(weights)).any(), has_class_weights])


def resolve_weighting(task: GLMTask, requested: WeightKind) -> Weighting:
    flags = task.data.reduce(_inspect_weights, cast("Combine[Array]", np.logical_or))
    has_weights, has_fractions, has_class_weights = flags.tolist()
    if not has_weights:
        return Weighting(None, has_class_weights)
    if task.loss.has_soft_labels:  # The trials of one row are one observation.
        return Weighting("trials", has_class_weights)
    if requested == "auto":
        return Weighting("precision" if has_fractions else "frequency", has_class_weights)
    return Weighting(requested, has_class_weights)
