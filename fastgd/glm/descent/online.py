"""Online learning (`partial_fit`): one pass over each chunk of unstandardised rows.

Columns are standardised by the running moments of all rows so far. The weights stay in standardised
units while those moments converge, so that an inaccurate early scale has no lasting effect.
"""

import copy
import math
from functools import cached_property, partial

import numpy as np

from fastgd import budget, checks, costs
from fastgd.data.matrix import Matrix
from fastgd.data.row_selection import ALL_ROWS
from fastgd.data.statistics import ColumnStatistics
from fastgd.glm.descent.checkpoint import (
    COUNTER_FIELDS,
    MOMENT_SLOTS,
    SAVED_SLOTS,
    STREAM_FIELDS,
    Checkpoint,
    extract_scalars,
)
from fastgd.glm.task import Penalties, make_outputs
from fastgd.kernels.loops.online import (
    CENTER,
    MEAN,
    ONLINE_STATE_DTYPE,
    ORIGIN,
    ORIGINAL_PENALTY,
    REPORTED,
    SCALE,
    SCALED_PENALTY,
    TABLE_ROW_COUNT,
    UPDATE_MOMENTS,
    UPDATE_WEIGHTS,
    VARIANCE,
    X_OUT_OF_RANGE,
    Y_OUT_OF_RANGE,
    OnlineContext,
    process_chunk,
)
from fastgd.kernels.loops.passes import RowTargets
from fastgd.kernels.loops.steppers import (
    COUNTERS_DTYPE,
    DenseStepper,
    LazyStepper,
    ScaledStepper,
    Stepper,
)
from fastgd.kernels.loops.stochastic import (
    MiniBatchStrategy,
    PerSampleStrategy,
    ScheduledLazyStepper,
    ScheduledStrategy,
    UpdateStrategy,
)
from fastgd.kernels.model.losses import Loss
from fastgd.kernels.model.penalties import ElasticNetPenalty, RidgePenalty
from fastgd.kernels.model.rules import Plain, as_rule
from fastgd.kernels.model.update import AVERAGE, SLOT_COUNT, THETA, OptimizerState
from fastgd.optimize.methods import SGD, DescentMethod
from fastgd.optimize.report import make_divergence_error
from fastgd.runtime.memory import Array, allocate_aligned, pad_to_lanes


class OnlineLearner:
    def __init__(
        self,
        loss: Loss,
        output_count: int,
        column_count: int,
        penalties: Penalties,
        method: DescentMethod,
        *,
        sparse: bool,
        intercept: bool,
        standardize: bool,
        seed: int,
    ) -> None:
        self.loss, self.penalties, self.method = loss, penalties, method
        self.column_count, self.is_sparse, self.rule = column_count, sparse, as_rule(method.rule)
        self.intercept, self.standardize = intercept, standardize
        self.has_auto_rate, self.is_initialized = method.has_auto_rate, False
        self.rate_table, width = method.make_rate_table(), pad_to_lanes(column_count + 1)
        self.may_overflow = not method.has_auto_rate or loss.log_link or loss.is_user_defined
        self.table = table = allocate_aligned(TABLE_ROW_COUNT, width)
        for row, values in enumerate((penalties.l2, penalties.l1, penalties.low, penalties.high)):
            table[ORIGINAL_PENALTY + row, :column_count] = values
        table[CENTER, column_count], table[SCALE, column_count] = -float(intercept), 1.0
        table[SCALED_PENALTY + 2 : SCALED_PENALTY + 4, column_count] = -math.inf, math.inf
        self.slots = allocate_aligned(SLOT_COUNT, output_count, width, sparse_access=True)
        self.counters = np.zeros(1, COUNTERS_DTYPE)
        self.counters["weight_scale"] = 1.0
        self.update_counts = np.zeros((output_count, width if sparse else 0), np.int64)
        self.state = np.zeros(1, ONLINE_STATE_DTYPE)
        settings = {
            "columns": column_count,
            "seed": seed,
            "amplification": self.rule.amplification,
            "largest_l2": np.max(penalties.l2),
            "known_lipschitz": loss.max_curvature or 0.0,
            "intercept": intercept,
            "centers": intercept and standardize and not sparse,
            "scales": standardize,
            "sparse": sparse,
            "automatic": method.has_auto_rate,
            "averages": method.uses_averaging,
            "detects_drift": method.has_auto_rate
            and checks.is_auto(vars(method).get("average", "auto")),
            "shuffles": method.shuffles,
            "classifies": loss.classifies,
            "log_link": loss.log_link,
            "is_piecewise_linear": loss.is_piecewise_linear,
            "is_nonsmooth": loss.is_piecewise_linear or not penalties.is_smooth,
            "normalizes": self.rule.normalizes,
            "accumulates": self.rule.accumulates,
        }
        for name, value in settings.items():
            self.state[name] = value
        self._resumed_weights: tuple[Array, Array] | None = None

    @cached_property
    def _views(self) -> tuple[OnlineContext, Array, Array, UpdateStrategy | None]:
        """The kernel's `OnlineContext`, the rows' center and scale, and the per-sample strategy."""
        table, penalties, output_count = self.table, self.penalties, self.slots.shape[1]
        penalty = (
            RidgePenalty(table[SCALED_PENALTY])
            if penalties.is_smooth
            else ElasticNetPenalty(*table[SCALED_PENALTY:])
        )
        parameters = OptimizerState(self.slots, self.rule.packed, penalty)
        stepper: Stepper = (
            LazyStepper(parameters, self.update_counts)
            if self.is_sparse
            else DenseStepper(parameters)
        )
        if self.is_sparse and penalties.is_smooth and not penalties.has_l2 and self.rule == Plain():
            stepper = ScaledStepper(parameters, 0.0, self.column_count)
        elif self.is_sparse and self.rate_table:  # The sums are zero between chunks.
            rate_sums = np.zeros((2, *self.update_counts.shape))
            stepper = ScheduledLazyStepper(
                parameters, self.update_counts, rate_sums, self.column_count
            )
        outputs = make_outputs(self.loss, output_count)
        buffers = allocate_aligned(3, output_count, 16)
        update_strategy = (
            PerSampleStrategy(self.rule.amplification) if isinstance(self.method, SGD) else None
        )
        context = OnlineContext(self.state, table, outputs, buffers, stepper, self.counters)
        return context, table[CENTER], table[SCALE], update_strategy

    def _get_settings(self) -> tuple[dict[str, float], dict[str, Array]]:
        """Return the settings that, with the method and loss, must match to resume a checkpoint."""
        penalties = self.penalties
        flags: dict[str, float] = {
            "intercept": self.intercept,
            "standardize": self.standardize,
            "sparse": self.is_sparse,
        }
        penalty_fields = {
            "l2": penalties.l2,
            "l1": penalties.l1,
            "low": penalties.low,
            "high": penalties.high,
        }
        return flags, {name: np.asarray(values) for name, values in penalty_fields.items()}

    def make_checkpoint(self) -> Checkpoint:
        (scalars, arrays), column_count = self._get_settings(), self.column_count
        scalars |= extract_scalars(self.counters, COUNTER_FIELDS) | extract_scalars(
            self.state, STREAM_FIELDS
        )
        arrays["variance"] = self.table[VARIANCE, :column_count].copy()
        for name in ["theta", "average", *(() if self.rule == Plain() else MOMENT_SLOTS)]:
            arrays[name] = self.slots[SAVED_SLOTS[name], :, : column_count + 1].copy()
        return Checkpoint("stream", self.method, self.rule.option_name, scalars, arrays)

    def _can_resume(self, previous: Checkpoint) -> bool:
        flags, penalties = self._get_settings()
        return (
            previous.is_compatible("stream", self.method)
            and flags.items() <= previous.scalars.items()
            and all(
                np.array_equal(values, previous.arrays[name]) for name, values in penalties.items()
            )
        )

    def resume(
        self,
        weights: Array,
        statistics: ColumnStatistics,
        total_weight: float,
        previous: Checkpoint | None,
    ) -> None:
        """Continue from a model that was fitted to rows with this `total_weight`."""
        table, column_count = self.table, self.column_count
        row_count = int(min(total_weight, 2**52))
        table[MEAN, :column_count], self.state["weight"] = statistics.mean, total_weight
        table[ORIGIN, :column_count] = 0.0 if self.is_sparse else statistics.mean
        if previous and self._can_resume(previous):
            previous.restore_slots(self.slots)
            previous.restore_record(self.counters, COUNTER_FIELDS)
            previous.restore_record(self.state, STREAM_FIELDS)
            table[VARIANCE, :column_count], self.is_initialized = previous.arrays["variance"], True
        else:
            table[VARIANCE, :column_count] = np.minimum(statistics.std, 1e150) ** 2
            # Converted once the first chunk has set the basis.
            self._resumed_weights = weights[:, 1:], weights[:, 0]
            self.state["rows"] = self.state["age"] = row_count
            self.counters["averaged"] = row_count
            self.counters["updates"] = 0 if self.rate_table else row_count
        self.update_counts[:] = self.counters["updates"]

    def _initialize_weights(self) -> None:
        state, table, column_count, loss = self.state[0], self.table, self.column_count, self.loss
        theta = self.slots[THETA]
        if self._resumed_weights:
            (coef, intercept), scale = self._resumed_weights, table[SCALE, :column_count]
            np.divide(coef, scale, out=theta[:, :column_count], where=scale > 0)
            theta[:, column_count] = (
                state["intercept"] * intercept + coef @ table[CENTER, :column_count]
            )
        elif state["intercept"] and self.has_auto_rate and not loss.classifies:
            start = math.log(state["y_mean"] or 1.0) if loss.log_link else state["y_mean"]
            theta[:, column_count] = start if loss.initial_score is None else loss.initial_score
        self.slots[AVERAGE], self._resumed_weights, self.is_initialized = theta, None, True

    def _run_pass(
        self, matrix: Matrix, targets: RowTargets, row_indices: Array, stages: int
    ) -> None:
        (context, center, scale, update_strategy), method = self._views, self.method
        row_count, batch_size, block_rows, rate = row_indices.size or matrix.row_count, 1, 1, 0.0
        if update_strategy is None:
            block_rows = batch_size = method.get_batch_size(row_count)
            update_strategy = MiniBatchStrategy(
                self.rule.amplification,
                batch_size,
                method.uses_sum_reduction and not self.has_auto_rate,
            )
        if self.is_sparse:  # Adding an iterate to the average touches every column.
            entry_count = (
                matrix.take_rows(row_indices, 1).entry_count
                if row_indices.size
                else matrix.entry_count
            )
            block_rows *= max(
                scale.size * row_count // ((entry_count + 3 * row_count) * batch_size), 1
            )
        if self.rate_table:
            first_update = int(self.counters["updates"][0])
            update_count = (
                self.rate_table.count_updates(row_count) if stages & UPDATE_WEIGHTS else 0
            )
            rates = self.rate_table.compute_rates(first_update, update_count)
            update_strategy = ScheduledStrategy(update_strategy, batch_size, rates, first_update)
        elif not self.has_auto_rate:
            chunk_index = int(self.state[0]["chunks"])
            rate = method.compute_rates(chunk_index, chunk_index + 1)[0]
        rows = matrix.as_sample_rows(center, scale)
        order = np.empty(row_count, np.uint32)
        norms = np.empty(matrix.row_count)
        result = process_chunk(
            context,
            update_strategy,
            rows,
            targets,
            row_indices,
            order,
            norms,
            batch_size,
            block_rows,
            rate,
            stages,
        )
        if result == Y_OUT_OF_RANGE:
            raise ValueError("y holds values beyond 1e150; rescale it")
        if result == X_OUT_OF_RANGE:
            matrix.check_finite("X")
            raise ValueError("X holds values beyond 1e150, which partial_fit cannot standardise")

    def fit_chunk(self, matrix: Matrix, targets: RowTargets) -> None:
        """Run one pass over a chunk of nonzero total weight. On failure, restore the state."""
        entry_work = costs.SPARSE_ENTRY_WORK if self.is_sparse else 1
        work = (
            matrix.entry_count * entry_work + costs.ROW_WORK * matrix.row_count
        ) * self.slots.shape[1]
        is_long = work > costs.SLICE_WORK
        may_overflow = self.may_overflow or bool(targets.offset.size)
        backup = self._copy_state() if is_long or may_overflow or not self.is_initialized else None
        try:
            if is_long:  # The pass is one kernel call, which would block Ctrl-C on this thread.
                worker = copy.copy(self)  # After a cancellation, only it uses these arrays.
                row_count = budget.run_in_background(
                    partial(worker._learn_in_place, matrix, targets)
                )
                self.__dict__ = worker.__dict__
            else:
                row_count = self._learn_in_place(matrix, targets)
            if may_overflow and (error := self._detect_failure(row_count)):
                raise error
        except BaseException:
            if backup:
                self.__dict__ = backup.__dict__
            raise

    def _copy_state(self) -> OnlineLearner:
        other = copy.copy(self)
        other.__dict__.pop("_views", None)
        other.table, other.slots = self.table.copy(), self.slots.copy()
        other.counters, other.update_counts = self.counters.copy(), self.update_counts.copy()
        other.state = self.state.copy()
        return other

    def _learn_in_place(self, matrix: Matrix, targets: RowTargets) -> int:
        """Run the pass. Return the number of rows of nonzero weight."""
        row_indices = ALL_ROWS
        if targets.weight.size:
            row_indices = np.flatnonzero(targets.weight).astype(np.uint32)
        if self.is_initialized:
            self._run_pass(matrix, targets, row_indices, UPDATE_MOMENTS | UPDATE_WEIGHTS)
        else:
            if not (self._resumed_weights or self.is_sparse):
                self.table[ORIGIN, : self.column_count] = matrix.get_row(
                    row_indices[0] if row_indices.size else 0
                )
            self._run_pass(matrix, targets, row_indices, UPDATE_MOMENTS)
            self._initialize_weights()
            self._run_pass(matrix, targets, row_indices, UPDATE_WEIGHTS)
        return row_indices.size or matrix.row_count

    def _detect_failure(self, row_count: int) -> Exception | None:
        state, method, max_weight = self.state[0], self.method, np.abs(self.slots[THETA]).max()
        if self.has_auto_rate:
            is_finite = math.isfinite(max_weight) and math.isfinite(state["loss"])
            return (
                None
                if is_finite
                else ValueError("the loss overflows: offset or bounds is too large")
            )
        target_scale = max(1.0, abs(float(state["y_mean"])), float(state["std"]))
        if (
            math.sqrt(abs(state["loss"])) < 1e50 * target_scale
            and max_weight < 1e100 * target_scale
        ):
            return None
        safe_rate = (
            0.2
            * float(state["auto_rate"])
            / method.get_batch_size(row_count) ** method.uses_sum_reduction
        )
        return make_divergence_error(method.learning_rate, safe_rate)

    def get_weights(self) -> tuple[Array, Array]:
        """Return the coefficients and intercepts in original units."""
        table, column_count, penalties = self.table, self.column_count, self.penalties
        theta = self.slots[REPORTED]
        coef = theta[:, :column_count] * table[SCALE, :column_count]
        if not penalties.is_smooth:  # Undo the rounding error of scaling and unscaling.
            coef = np.clip(coef, penalties.low, penalties.high)
        return coef, theta[:, column_count] - coef @ table[CENTER, :column_count]

    def get_statistics(self) -> ColumnStatistics:
        mean = self.table[MEAN, : self.column_count].copy()
        std = np.sqrt(self.table[VARIANCE, : self.column_count])
        return ColumnStatistics(mean, std, std, None)
