"""The callback that records each epoch, scores the held-out rows and detects a stall."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastgd.api.callbacks import ReadOnlyCallback, Step
from fastgd.runtime.memory import Array
from fastgd.sklearn.mlp.network import ACTIVATIONS, ROW_LOSSES, Params, compute_outputs
from fastgd.sklearn.mlp.rows import TrainingRows

_CHUNK_ROWS = 2048  # Limits the size of the hidden activations.
_ROWS_PER_CLIPPED_LOSS = 200
# Of the first epoch's loss. One that tends to zero would otherwise never stall in relative terms.
_LOSS_FLOOR_FRACTION = 0.5
_AVERAGING_POWER = 3  # Epoch t has a weight of about t**3 in the average.


def _interpolate_params(start: Any, stop: Any, fraction: float) -> Any:
    if isinstance(start, dict):
        return {key: _interpolate_params(start[key], stop[key], fraction) for key in start}
    if isinstance(start, list):
        return [_interpolate_params(*pair, fraction) for pair in zip(start, stop, strict=True)]
    return start + fraction * (stop - start)


@dataclass
class Holdout:
    rows: TrainingRows
    activation: str
    out_activation: str

    def _compute_score(self, outputs: Array, fractions: Array) -> float:
        """Return the accuracy or R^2. scikit-learn's metrics take longer than a small epoch."""
        y = self.rows.y
        if self.out_activation == "softmax":
            return float(fractions @ (outputs.argmax(axis=1) == y))
        if self.out_activation == "logistic":
            return float(fractions @ ((outputs > 0) == y).all(axis=1))
        predictions = np.exp(outputs) if self.out_activation == "exp" else outputs
        variances = fractions @ (y - fractions @ y) ** 2
        errors = fractions @ (y - predictions) ** 2
        return float(np.mean(1 - errors / np.where(variances > 0, variances, 1.0)))

    @np.errstate(all="ignore")  # A result that is not finite counts as no improvement.
    def evaluate_params(self, params: Params) -> tuple[float, float]:
        """Return the winsorised mean loss, without the penalty, and the score."""
        rows, apply_activation = self.rows, ACTIVATIONS[self.activation]
        chunks = (
            [block[start : start + _CHUNK_ROWS] for block in rows.blocks]
            for start in range(0, rows.row_count, _CHUNK_ROWS)
        )
        outputs = np.concatenate(
            [compute_outputs(params, blocks, apply_activation) for blocks in chunks]
        )
        fractions = rows.sample_weight / rows.sample_weight.sum()
        losses = ROW_LOSSES[self.out_activation](outputs, rows.y)
        # One row with an outlying feature could otherwise hide the progress on all the others.
        rank = -1 - losses.size // _ROWS_PER_CLIPPED_LOSS
        loss = float(fractions @ np.minimum(losses, np.partition(losses, rank)[rank]))
        return loss, self._compute_score(outputs, fractions)


@dataclass
class EpochMonitor(ReadOnlyCallback):
    """Its criterion is the training loss or, given `holdout`, the held-out loss or score."""

    is_verbose: bool
    holdout: Holdout | None = None
    uses_score: bool = False
    averages: bool = (
        False  # Whether to score an average of the epochs' iterates, which is less noisy.
    )
    stall_limit: float = math.inf  # Epochs in a row without an improvement, which end a run.
    # An improvement must exceed `tol + relative_tol * (abs(criterion) + _loss_floor)`.
    tol: float = 0.0
    relative_tol: float = 0.0
    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    stall_count: int = 0
    best_epoch: int = 0
    best_params: Params | None = None  # Retained only with a `holdout`.
    _params: Params | None = None
    _best_values: tuple[float, float] = (math.inf, math.inf)
    _loss_floor: float = 0.0
    _last_improved_value: float = math.inf

    @property
    def is_stalled(self) -> bool:
        return self.stall_count >= self.stall_limit

    def __call__(self, step: Step) -> bool:
        self.losses.append(value := step.loss)
        if self.is_verbose:
            print(f"Iteration {len(self.losses)}, loss = {step.loss:.8f}")
        if self.holdout:
            fraction = (_AVERAGING_POWER + 1) / (_AVERAGING_POWER + len(self.losses))
            is_mixed = self.averages and self._params
            params = self._params = (
                _interpolate_params(self._params, step.x, fraction) if is_mixed else step.x
            )
            loss, score = self.holdout.evaluate_params(params)
            self.scores.append(score)
            if self.is_verbose:
                print(f"Validation score: {score:f}")
            value = -score if self.uses_score else loss
            if (value, loss) < self._best_values:  # Accuracies on few rows often tie.
                self._best_values, self.best_params = (value, loss), params
                self.best_epoch = len(self.losses)
        self.stall_count += 1
        if len(self.losses) == 1:
            self._loss_floor = _LOSS_FLOOR_FRACTION * abs(value) if math.isfinite(value) else 0.0
        margin = self.tol + self.relative_tol * (abs(value) + self._loss_floor)
        if value + margin < self._last_improved_value:
            self._last_improved_value, self.stall_count = value, 0
        return self.is_stalled
