"""The data that a model of one or two parameters retains, to plot its objective."""

from typing import NamedTuple

import numpy as np

from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.model.losses import Loss, tabulate_terms
from fastgd.runtime.memory import Array

_MAX_SAMPLE_ROWS = 5000


class ObjectiveSurface(NamedTuple):
    """A copy or a sample of the rows. The parameters are [b, w], or only the weights."""

    rows: Array
    y: Array
    sample_weight: Array
    offset: Array
    intercept: bool
    loss: Loss
    penalties: Penalties
    objective_scale: float

    @classmethod
    def from_task(cls, task: GLMTask, objective_scale: float) -> ObjectiveSurface | None:
        if not (task.is_plottable and task.data.is_in_memory):
            return None
        data = task.dataset.sample_rows(_MAX_SAMPLE_ROWS)
        rows, targets = data.matrix.get_dense_rows(data.copy_row_indices()), data.targets
        y, sample_weight, offset = (
            data.select_rows(values).copy()
            for values in (targets.y, targets.weight, targets.offset)
        )
        return cls(
            rows,
            y,
            sample_weight,
            offset,
            task.intercept,
            task.loss,
            task.penalties,
            objective_scale,
        )

    def evaluate_at(self, parameters: Array) -> float:
        coef, terms = parameters[int(self.intercept) :], np.empty((3, self.y.size))
        scores = self.rows @ coef + parameters[0] * self.intercept
        tabulate_terms(
            self.loss.packed, scores + self.offset[0] if self.offset.size else scores, self.y, terms
        )
        mean_loss = (
            terms[0] @ self.sample_weight / self.sample_weight.sum()
            if self.sample_weight.size
            else terms[0].mean()
        )
        penalty = (self.penalties.l1 * np.abs(coef) + self.penalties.l2 / 2 * coef**2).sum()
        return float(self.objective_scale * (mean_loss + penalty))
