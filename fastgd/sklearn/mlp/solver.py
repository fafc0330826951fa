"""The calls of `train` or `minimize` that make up one `fit` or `partial_fit`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastgd import notices
from fastgd.api.functions import minimize
from fastgd.api.result import Result
from fastgd.api.trained import Trained
from fastgd.api.training import train
from fastgd.data.arrays import is_sparse
from fastgd.optimize.methods import LearningRate, MiniBatch
from fastgd.optimize.plateau import PlateauDetector
from fastgd.optimize.report import DivergenceError
from fastgd.optimize.schedules import CosineDecay, InversePower
from fastgd.runtime.memory import Array
from fastgd.sklearn.mlp.monitor import EpochMonitor, Holdout
from fastgd.sklearn.mlp.network import ACTIVATIONS, Params, compute_dropout_loss, compute_loss
from fastgd.sklearn.mlp.rows import TrainingRows
from fastgd.sklearn.mlp.settings import MLPSettings

# Few sizes, because each has its own compiled code. A larger one costs less per row.
_BATCH_SIZES, _MIN_BATCH_COUNT = (32, 128), 24
_SKLEARN_BATCH_SIZE = 200  # scikit-learn divides `alpha` by the batch size; this is its default.
_MAX_WEIGHT_DECAY = 1.0
_SPARSE_RATE_FACTOR = 0.1  # At the full rate, Adam memorises the rows of rare features at once.
_DEFAULT_RATES = {"adam": 1e-3, "sgd": 1e-2}  # By solver, where no search is possible.
_ADAPTIVE_RATE_DIVISOR, _MIN_ADAPTIVE_RATE = 5, 1e-6

# These apply under early_stopping="auto".
_MAX_MERGED_ROWS = 128
_MIN_ROWS_FOR_HOLDOUT, _PREFERRED_HOLDOUT_ROWS = 30, 100
_ADAM_RATE = 1e-2
_ADAM_RATE_FAN_IN, _ADAM_RATE_BATCH_COUNT = 128, 64  # Beyond these, the rate is lower.
_FINAL_EPOCH_FRACTION = 0.5
_MIN_FINAL_EPOCHS, _MIN_FINAL_UPDATES = 2, 150
# These apply under n_iter_no_change="auto". An average of the iterates is less noisy than one.
_STALL_EPOCHS, _AVERAGED_STALL_EPOCHS = 10, 5
_STALL_UPDATES, _MAX_HOLDOUT_STALL_EPOCHS, _MAX_STALL_EPOCHS = 300, 15, 100
_RELATIVE_TOL = 1e-2


def _compute_adam_rate(params: Params, batch_count: int) -> float:
    """Return a rate for scaled data, without the trials that take as long as a short fit.

    Adam moves each weight by about the rate, so a unit's input changes with its fan-in. A long
    epoch needs less noise, because only one of its iterates is averaged.
    """
    matrices = [*params.get("weights", ()), params.get("dense", ())]
    fan_in_ratio = max(map(len, matrices)) / _ADAM_RATE_FAN_IN
    return _ADAM_RATE / max(1.0, fan_in_ratio, math.sqrt(batch_count / _ADAM_RATE_BATCH_COUNT))


class MLPSolver:
    """Trains a network on scaled rows. `monitor` has the history afterwards."""

    def __init__(
        self,
        settings: MLPSettings,
        out_activation: str,
        rows: TrainingRows,
        rng: np.random.Generator,
        *,
        is_incremental: bool,
    ) -> None:
        self.settings, self.out_activation, self.rng = settings, out_activation, rng
        self.monitor = EpochMonitor(settings.verbose, tol=settings.tol)
        is_auto = settings.early_stopping is None and not is_incremental
        # Among few rows, a held-out copy of a training row would hide overfitting.
        is_small = rows.row_count <= _MAX_MERGED_ROWS
        self.rows = rows.merge_duplicates() if is_auto and is_small and settings.shuffle else rows
        self.visited_row_count = 0

    def _bind_loss(self, row_count: int) -> partial[Any]:
        """Divide `alpha` by the total weight of `row_count` rows, as scikit-learn does."""
        settings, weight = self.settings, self.rows.sample_weight
        options: dict[str, Any] = {
            "activation": ACTIVATIONS[settings.activation],
            "out_activation": self.out_activation,
            "l2": settings.alpha / float(weight.mean() * min(row_count, weight.size)),
        }
        if not settings.dropout:
            return partial(compute_loss, **options)
        # The tracer reaches the generator through a `partial`, and not through fastgd's closures.
        return partial(compute_dropout_loss, dropout=settings.dropout, rng=self.rng, **options)

    def _make_sparse_options(self) -> dict[str, Any]:
        """Regularise the sparse block's weights, which the loss does not penalise."""
        if not is_sparse(self.rows.blocks[-1]):
            return {}
        is_tuned = self.settings.solver == "adam" and self.settings.learning_rate_init is None
        return {
            "weight_decay": {"sparse": min(self.settings.alpha, _MAX_WEIGHT_DECAY)},
            "learning_rate_factor": {"sparse": _SPARSE_RATE_FACTOR if is_tuned else 1},
        }

    def _choose_batch_size(self, row_count: int) -> int:
        if self.settings.batch_size:
            return min(self.settings.batch_size, row_count)
        fitting_sizes = (
            size for size in _BATCH_SIZES if self.rows.row_count >= _MIN_BATCH_COUNT * size
        )
        return max(fitting_sizes, default=_BATCH_SIZES[0])

    def _count_batches(self, row_count: int) -> int:
        return -(-row_count // self._choose_batch_size(row_count))

    def _run_epochs(
        self, start: Params | Trained, indices: Array, rate: LearningRate, epoch_count: int
    ) -> Trained:
        settings, batch_size = self.settings, self._choose_batch_size(indices.size)
        first_epoch = len(self.monitor.losses)
        try:
            result = train(
                self._bind_loss(settings.batch_size or _SKLEARN_BATCH_SIZE),
                start,
                self.rows.build_data(indices, batch_size),
                method=MiniBatch(batch_size, rate, settings.rule, shuffle=settings.shuffle),
                max_epochs=epoch_count,
                tol=None,
                seed=int(self.rng.integers(2**31)),
                callback=self.monitor,
                progress=False,
                **self._make_sparse_options(),
            )
        except DivergenceError as error:
            error.add_note("The estimator's parameter for that rate is learning_rate_init.")
            raise
        self.visited_row_count += indices.size * (len(self.monitor.losses) - first_epoch)
        return result

    def _make_explicit_rate(self) -> float | InversePower:
        settings = self.settings
        rate = settings.learning_rate_init or _DEFAULT_RATES[settings.solver]
        return (
            InversePower(rate, settings.power_t) if settings.learning_rate == "invscaling" else rate
        )

    def _split_rows(self) -> Array:
        """Give the monitor its held-out rows, if any, and return the indices of the others."""
        settings, row_count = self.settings, self.rows.row_count
        fraction = settings.validation_fraction
        if settings.early_stopping is None:
            if row_count < _MIN_ROWS_FOR_HOLDOUT or not fraction:
                return np.arange(row_count)
            fraction = max(fraction, min(2 * fraction, 0.2, _PREFERRED_HOLDOUT_ROWS / row_count))
            fraction = float(np.clip(fraction, 2 / row_count, 1 - 1 / row_count))
        elif not settings.early_stopping:
            return np.arange(row_count)
        training, held_out = self.rows.split_holdout(fraction, self.rng)
        if held_out.size < 2 or not training.size:
            raise ValueError(
                f"validation_fraction={fraction} holds out {held_out.size} of {row_count} rows, "
                "but early_stopping=True needs at least 2, and 1 to train on"
            )
        rows = self.rows.select_rows(held_out)
        self.monitor.holdout = Holdout(rows, settings.activation, self.out_activation)
        self.monitor.uses_score = bool(settings.early_stopping)
        return training

    def _set_stall_limit(self, row_count: int, *, is_averaged: bool) -> None:
        monitor = self.monitor
        if self.settings.n_iter_no_change is None:
            min_epochs = _AVERAGED_STALL_EPOCHS if is_averaged else _STALL_EPOCHS
            epoch_count = _STALL_UPDATES // self._count_batches(row_count)
            max_epochs = _MAX_HOLDOUT_STALL_EPOCHS if monitor.holdout else _MAX_STALL_EPOCHS
            monitor.stall_limit = min(max(epoch_count, min_epochs), max_epochs)
            monitor.relative_tol = 0.0 if monitor.uses_score else _RELATIVE_TOL
        else:
            monitor.stall_limit = self.settings.n_iter_no_change + 1

    def _run_until_stall(
        self, params: Params, indices: Array, rate: LearningRate, max_epochs: int
    ) -> tuple[Trained, float]:
        """Return the result and the last rate."""
        result = self._run_epochs(params, indices, rate, max_epochs)
        if isinstance(rate, InversePower):
            return result, float(rate(np.array(result.epochs)))
        if not isinstance(rate, float):
            return result, PlateauDetector(*result._checkpoint.scalars["plateau"]).rate
        is_adaptive = self.settings.learning_rate == "adaptive"
        while is_adaptive and rate > _MIN_ADAPTIVE_RATE and result.epochs < max_epochs:
            rate, self.monitor.stall_count = rate / _ADAPTIVE_RATE_DIVISOR, 0
            result = self._run_epochs(result, indices, rate, max_epochs - result.epochs)
        return result, rate

    def _run_final_epochs(self, params: Params, rate: float) -> Trained:
        """Continue on all the rows at a decaying rate, so that holding some out wastes none."""
        monitor, row_count = self.monitor, self.rows.row_count
        epoch_count = max(
            int(_FINAL_EPOCH_FRACTION * monitor.best_epoch),
            _MIN_FINAL_EPOCHS,
            _MIN_FINAL_UPDATES // self._count_batches(row_count),
        )
        epoch_count = min(epoch_count, self.settings.max_iter - len(monitor.losses))
        monitor.holdout, monitor.stall_limit = None, np.inf
        schedule = CosineDecay(rate, epoch_count)
        return self._run_epochs(params, np.arange(row_count), schedule, epoch_count)

    def run_stochastic(self, params: Params) -> Trained:
        settings, monitor, indices = self.settings, self.monitor, self._split_rows()
        is_auto_holdout = monitor.holdout and settings.early_stopping is None
        reserved_epochs = settings.max_iter // 4 if is_auto_holdout else 0
        rate: LearningRate = self._make_explicit_rate()
        if settings.learning_rate_init is None and settings.learning_rate != "invscaling":
            # A constant rate is too noisy unless the final epochs follow it.
            has_final_adam_epochs = reserved_epochs and settings.solver == "adam"
            batch_count = self._count_batches(indices.size)
            rate = _compute_adam_rate(params, batch_count) if has_final_adam_epochs else "auto"
        monitor.averages = reserved_epochs > 0 and rate != "auto"
        self._set_stall_limit(indices.size, is_averaged=monitor.averages or rate == "auto")
        result, last_rate = self._run_until_stall(
            params, indices, rate, settings.max_iter - reserved_epochs
        )
        if not monitor.is_stalled:
            notices.warn_unconverged(
                f"Maximum iterations reached: max_iter={settings.max_iter} ended training before "
                f"the {'held-out' if monitor.holdout else 'training'} loss had stopped decreasing."
            )
        params = monitor.best_params or result.x
        if reserved_epochs:
            return self._run_final_epochs(params, last_rate)
        return replace(result, x=params)

    def run_one_epoch(self, params: Params, previous: Result | None) -> Trained:
        """Continue from `params`, with the rule's moments and the epoch count of `previous`."""
        start = replace(previous, x=params) if isinstance(previous, Trained) else params
        return self._run_epochs(
            start, np.arange(self.rows.row_count), self._make_explicit_rate(), 1
        )

    def run_lbfgs(self, params: Params) -> Result:
        settings, row_count = self.settings, self.rows.row_count
        return minimize(
            self._bind_loss(row_count),
            params,
            args=self.rows.build_data(np.arange(row_count), row_count),
            method="lbfgs",
            max_steps=min(settings.max_iter, settings.max_fun),
            stop="loss",
            tol=min(settings.tol, 0.5),
            progress=settings.verbose,
        )
