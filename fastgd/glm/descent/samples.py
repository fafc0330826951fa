"""The rows of a data set in the form that the stochastic kernels read."""

from typing import NamedTuple

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.glm.basis import Basis
from fastgd.glm.design import DesignMatrix
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.stochastic import TrainingSamples
from fastgd.runtime.memory import allocate_aligned, pad_to_lanes

_NO_NORMS = np.empty(0)


class SampleBuilder(NamedTuple):
    """It reads no rows of `task`, so it can be sent to a worker without them."""

    task: GLMTask
    basis: Basis
    is_scaled: bool
    batch_size: int
    clipping_factor: float | None  # Per squared row norm; None unless the rate is automatic.
    inverse_mean_weight: float
    inverse_max_step: float

    def build_samples(self, data: Dataset) -> TrainingSamples:
        task, basis, norms = self.task, self.basis, _NO_NORMS
        if self.clipping_factor is not None:
            design = DesignMatrix(data, task.statistics, task.intercept, basis)
            norms = design.compute_squared_row_norms()
            norms *= self.clipping_factor
        block_rows = min(pad_to_lanes(self.batch_size), data.matrix.block_rows)
        return TrainingSamples(
            data.matrix.as_sample_rows(basis.center, basis.scale if self.is_scaled else None),
            data.copy_row_indices(),
            task.outputs,
            data.targets,
            allocate_aligned(3, task.output_count, block_rows),
            self.inverse_mean_weight,
            norms,
            self.inverse_max_step,
        )
