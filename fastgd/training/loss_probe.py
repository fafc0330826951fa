"""Values and gradients of the traced loss near the point at which a run has ended."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from fastgd.data.batches import BlockSource, RowBlock
from fastgd.runtime.memory import Array
from fastgd.training.trainer import Trainer

# Changes, relative to the magnitude of the loss.
JUMP, SIGNIFICANT, NEGLIGIBLE = 1e-2, 1e-3, 1e-4


class LossProbe:
    """Evaluates the loss near `theta`, whose flattened float64 form is `x`."""

    def __init__(
        self, trainer: Trainer, theta: Array, objective: float, highest: list[RowBlock]
    ) -> None:
        """`highest` holds the batches of highest loss."""
        self.trainer, self.loss, self.objective = trainer, trainer.batch_loss, objective
        self.rows, self.highest = trainer.setup.first_pass.probe_rows, highest
        self.x = self.loss.flatten_buffer(theta)
        self.start = np.concatenate(trainer.setup.initial_values, axis=None, dtype=np.float64)
        self.scale = np.where(self.x == 0, 1.0, np.abs(self.x))
        self.low, self.high = trainer.compute_limits(self.x)
        # The initial loss is the scale of a loss that tends to zero. A negative loss does not,
        # and a poor start would hide its faults.
        initial = abs(trainer.plateau.initial_value)
        self.magnitude = abs(objective) + (min(initial, 1.0) if objective < 0 else initial)

    def build_buffer(self, x: Array) -> Array:
        return self.loss.allocate_buffer(self.loss.structure.split_vector(x))

    def apply_step(self, step: Array) -> Array:
        return np.clip(self.x + step, self.low, self.high)

    def evaluate_loss(self, x: Array, rows: BlockSource | None = None) -> float:
        """Return the traced loss on the probe rows, with infinity for NaN."""
        value = self.loss.compute_mean_loss(rows or self.rows, self.build_buffer(x))
        return math.inf if math.isnan(value) else value

    def compute_gradient(self, rows: BlockSource) -> Array:
        gradient = self.loss.allocate_buffer()
        self.loss.compute_mean_loss(rows, self.build_buffer(self.x), gradient)
        return self.loss.flatten_buffer(gradient)

    def pad_batches(self, block: RowBlock) -> RowBlock:
        return block.pad_rows(min(self.loss.batch_size, self.trainer.row_count))

    @cached_property
    def value(self) -> float:
        return self.evaluate_loss(self.x)

    @cached_property
    def gradient(self) -> Array:
        block = self.pad_batches(self.rows.first_block)
        return self.compute_gradient(BlockSource(self.rows.name, block))

    @cached_property
    def latest(self) -> Array:
        """The last iterate, which early stopping need not have selected."""
        return np.concatenate(self.loss.split_buffer(self.trainer.get_current_theta()), axis=None)

    @cached_property
    def relative_descent(self) -> Array:
        """The negative gradient in relative coordinates, with 0 where a bound blocks it."""
        descent = -np.nan_to_num(self.gradient * self.scale)
        descent[np.where(descent < 0, self.x <= self.low, self.x >= self.high)] = 0.0
        return descent

    @cached_property
    def descent_direction(self) -> Array:
        """The feasible steepest descent in relative coordinates, whose largest entry is 1."""
        return self.relative_descent / (np.abs(self.relative_descent).max() or 1.0) * self.scale

    @property
    def is_loss_zero(self) -> bool:
        """A loss that has reached zero, such as a hinge, is optimal whatever the parameters."""
        return abs(self.objective) <= SIGNIFICANT * self.magnitude

    def find_lower_point(self, points: Iterable[Array], threshold: float) -> Array | None:
        """Return the best of `points`, if it lowers the loss on all rows by over `threshold`."""
        best, best_value = None, self.value - threshold
        for point in points:
            if (value := self.evaluate_loss(point)) < best_value:
                best, best_value = point, value
        if (
            best is None
            or self.objective - self.evaluate_loss(best, self.trainer.source) <= threshold
        ):
            return None
        return best

    def covers_trained_leaves(self, vector: Array) -> bool:
        """Return whether `vector` has a non-zero entry in each leaf that is trained."""
        pairs = zip(
            self.loss.structure.split_vector(vector), self.loss.compiler.updates, strict=True
        )
        return all(np.any(part) for part, update in pairs if update.is_trained)

    def name_parameters(self, mask: Array) -> str:
        pairs = zip(self.loss.structure.leaves, self.loss.structure.split_vector(mask), strict=True)
        return ", ".join(leaf.name for leaf, part in pairs if np.any(part))

    def measure_increase(self, step: Array) -> float:
        """Return the smaller of the increases of the loss at x + step and x - step."""
        return (
            min(self.evaluate_loss(self.apply_step(sign * step)) for sign in (1, -1)) - self.value
        )
