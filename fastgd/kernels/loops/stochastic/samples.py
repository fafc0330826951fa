"""The training rows that an update strategy reads, and the clipping of their derivatives."""

from typing import Any, NamedTuple, Protocol

from fastgd.kernels.loops.passes import RowTargets
from fastgd.kernels.model.outputs import OutputModel
from fastgd.kernels.model.rows import RowReader
from fastgd.runtime.jit import inlined
from fastgd.runtime.memory import Array
from fastgd.runtime.simd import Real, maximum


class TrainingSamples(NamedTuple):
    """The training rows, in this epoch's order."""

    rows: RowReader
    order: Array
    outputs: OutputModel
    targets: RowTargets
    buffers: Array
    inverse_mean_weight: float
    squared_norms: Array  # Squared row norms under the automatic rate; otherwise empty.
    # The inverse of the largest change that a row's update may make to its score.
    inverse_max_step: float


class OrderedSamples(Protocol):
    """What the epoch loop reads of the training rows."""

    @property
    def order(self) -> Array: ...


class UpdateStrategy(Protocol):
    """Per-sample, mini-batch or generated updates. Each has its own types of rows and stepper."""

    def run_updates(
        self, samples: Any, stepper: Any, counters: Array, start: int, stop: int, rate: float, /
    ) -> float:
        """Update the weights with the rows `order[start:stop]`. Return their weighted loss."""


@inlined
def clip_derivative(
    derivative: Real, curvature: Real, lipschitz: Real, inverse_max_step: float
) -> Real:
    """Clip a `derivative` whose step would move the row's score past that row's minimiser."""
    return derivative / maximum(
        lipschitz * maximum(curvature, abs(derivative) * inverse_max_step), 1.0
    )
