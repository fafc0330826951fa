"""One epoch over an iterator of chunks that cannot be read again.

The trials and the checks of the trace use its first window. Each later window is validated before
it is trained on, and a random sample of all the rows gives the final objective.
"""

import math
import numbers
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastgd import budget
from fastgd.data.batches import BlockSource, RowBlock
from fastgd.data.column_order import ColumnOrder
from fastgd.data.one_shot import OneShotStream
from fastgd.data.sampling import RowSampler, subsample_rows
from fastgd.optimize.limits import DIVERGENCE_RATIO
from fastgd.optimize.methods import Batch, DescentMethod
from fastgd.optimize.rate_function import RateTable
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training.first_pass import compute_sample_size
from fastgd.training.masked_values import verify_masking
from fastgd.training.row_order import shuffle_chunks
from fastgd.training.stochastic import StochasticTrainer
from fastgd.training.trainer import TrainingSetup

_MAX_RETRIES, _RETRY_RATE_DIVISOR = 30, 3
_MAX_INCREASE = 4  # Of the loss of a slice under the automatic rate, relative to its magnitude.
# Under a fixed rate the iterates do not depend on the windows, so a slow source gets short ones.
_FIXED_RATE_WINDOW_SECONDS = 1.0
_ITERATOR = "data is a generator or iterator, which can be read only once"
_REMEDY = "pass a list of chunks, or a function that returns a new generator"
_END_OF_DATA = Termination("budget", "The iterator has ended. This need not be an optimum.")


def limit_to_one_epoch(
    stopping: StoppingCriteria, max_epochs: int | None, method: DescentMethod, validation: object
) -> StoppingCriteria:
    """Return the criteria of a single epoch. Raise if an option needs a second pass."""
    if max_epochs not in (None, 1):
        raise ValueError(f"{max_epochs=}, but {_ITERATOR}; {_REMEDY}")
    if isinstance(method, Batch):
        raise ValueError(f"method=Batch needs a pass for each step, but {_ITERATOR}; {_REMEDY}")
    if isinstance(validation, numbers.Number):
        raise ValueError(
            f"{validation=} needs several passes, but {_ITERATOR}; pass other rows as validation"
        )
    if isinstance(validation, Iterator):
        raise TypeError(f"validation is a generator or iterator, but it is read twice; {_REMEDY}")
    return replace(stopping, max_epochs=1, tol=None)


def open_stream(
    chunks: Iterator[object], columns: ColumnOrder, method: DescentMethod, deadline: float
) -> OneShotStream:
    seconds = math.inf if method.has_auto_rate else _FIXED_RATE_WINDOW_SECONDS
    return OneShotStream("data", chunks, columns, method.get_batch_size(2**62), deadline, seconds)


class OneShotTrainer(StochasticTrainer):
    """`source` is the first window, but `row_count` counts the rows of all windows so far."""

    def __init__(self, setup: TrainingSetup, stream: OneShotStream) -> None:
        super().__init__(setup)
        loss, self.chunk_stream, self.trained_row_count = self.batch_loss, stream, 0
        self._start = loss.allocate_buffer(setup.initial_values)
        self._initial_total = setup.first_pass.total
        self._sampler = RowSampler(compute_sample_size(self.first_block, loss.batch_size), [0])
        self._is_sampled, self._window_rows = False, self.source

    def _add_window(self, block: RowBlock) -> None:
        """Do for `block` what the first pass does: validate it, and add its loss at the start."""
        loss, name = self.batch_loss, self.source.name
        rows = BlockSource(name, block.pad_rows(loss.batch_size))
        value = loss.compute_mean_loss(rows, self._start)
        verify_masking(loss, rows, self._start)
        if not math.isfinite(value):
            raise ValueError(
                f"loss is {value} at the start, on some batch of the rows {block.row_offset:,} to "
                f"{block.row_offset + block.size - 1:,} of {name}"
            )
        self._window_rows, self.row_count = rows, self.row_count + block.size
        self._initial_total += value * block.size
        if self.method.uses_sum_reduction:
            self.objective_scale = float(self.row_count)
        initial_value, state = self._initial_total / self.row_count, self.log.current
        self.plateau = self.plateau._replace(initial_value=initial_value)
        self.reference_value = max(self.reference_value, abs(initial_value))
        state["divergence_threshold"] = max(
            state["divergence_threshold"], DIVERGENCE_RATIO * self.reference_value
        )
        if not self.log.first_epoch:
            self.log.losses[0, 0] = initial_value

    def _read_chunks(self, seed: int) -> Iterator[RowBlock]:
        """Under the automatic rate, the rows of a whole window are shuffled together."""
        for window in self.chunk_stream.iterate_windows():
            if window.block.row_offset:
                self._add_window(window.block)
            for chunk in window.iterate_chunks():
                self._sampler.add_block(chunk)
            self._is_sampled = True
            yield from [window.block] if self.method.has_auto_rate else window.iterate_chunks()

    def _is_moderate(self, block: RowBlock, total: float) -> bool:
        """Return whether `total`, the loss of the steps on `block`, shows no divergence."""
        if total <= block.size * _MAX_INCREASE * abs(self.plateau.initial_value):
            return True
        # These rows may have a high loss at any rate.
        before = self.batch_loss.sum_loss(block, {"theta": self.buffers["best"]}, is_training=True)
        return total <= _MAX_INCREASE * abs(before)

    def _run_with_retries(self, block: RowBlock) -> float:
        """Train on `block`. If the steps diverge, undo them, and repeat them at a lower rate."""
        self._save_best()
        rate, previous_total = self.plateau.rate, math.inf
        for _ in range(_MAX_RETRIES):
            total = self._runner.run_block(block, rate)
            if not (math.isfinite(total) and np.isfinite(self.buffers["theta"]).all()):
                total = math.inf
            elif total > previous_total / 2:  # The previous rate was not the cause.
                return total
            self.plateau = self.plateau._replace(rate=rate)
            if total < math.inf and self._is_moderate(block, total):
                return total
            self._roll_back()
            rate, previous_total = rate / _RETRY_RATE_DIVISOR, total
            budget.charge_work(0)
        raise ValueError(
            f"loss diverges after {self.trained_row_count:,} rows, even at "
            f"learning_rate={self.plateau.rate:.2g}; keep params inside its domain with bounds"
        )

    def _stream_epoch(self, rate: float | RateTable) -> Iterator[float | None]:
        batch_size, total_loss = self.batch_loss.batch_size, 0.0
        chunks = BlockSource(self.source.name, self._read_chunks)
        for block in shuffle_chunks(chunks, batch_size, self._order_seed, self.log.epoch):
            for part in self._runner.split_block(block):
                if self.method.has_auto_rate:
                    total_loss += self._run_with_retries(part)
                else:
                    total_loss += self._runner.run_block(part, rate)
                self.trained_row_count += part.size
                self.batch_loss.raise_recorded_error(self._window_rows, self.get_current_theta())
                if not math.isfinite(total_loss):  # The iterator may never end.
                    yield total_loss
                    return
                yield None
        yield total_loss / self.trained_row_count

    def _run_until_check(self, epochs: int) -> bool:
        """No check is due, since it would need a pass."""
        self._run_epochs(1)
        return False

    def advance(self, epochs: int) -> Termination | None:
        termination = super().advance(epochs)
        return _END_OF_DATA if self.log.epoch > self.log.first_epoch else termination

    def get_fallback(self) -> tuple[Array, float] | None:
        return (self._start, self.plateau.initial_value) if self.method.has_auto_rate else None

    def build_sample(self) -> BlockSource:
        """Return the rows that give the objective, and draw the probe rows from them."""
        if not self._is_sampled:
            return self.source
        sample, batch_size = self._sampler.build_block(), self.batch_loss.batch_size
        # A short last batch would need its own code.
        if batch_size <= sample.size < self.row_count:
            sample = subsample_rows(sample, sample.size - sample.size % batch_size)
        first_pass, name = self.setup.first_pass, self.source.name
        probe_size = first_pass.probe_rows.first_block.size
        first_pass.probe_rows = BlockSource(name, subsample_rows(sample, probe_size))
        return BlockSource(name, sample)
