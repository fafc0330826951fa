"""Stochastic and mini-batch gradient descent, with averaging (Polyak and Juditsky, 1992)."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastgd import costs
from fastgd.data.dataset import Dataset
from fastgd.data.row_selection import ALL_ROWS
from fastgd.glm import basis
from fastgd.glm.convergence import SearchStep, Tolerances
from fastgd.glm.descent import lipschitz_bounds
from fastgd.glm.descent.checkpoint import COUNTER_FIELDS, RATE_SUM_KEYS, TUNING_FIELDS
from fastgd.glm.descent.first_order import FirstOrderSolver, InitialState
from fastgd.glm.descent.samples import SampleBuilder
from fastgd.glm.objective import EvaluatedPoint
from fastgd.glm.solvers.proximal import apply_prox
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.monitor import RUNNING
from fastgd.kernels.loops.steppers import (
    COUNTERS_DTYPE,
    DenseStepper,
    LazyL1Stepper,
    LazyStepper,
    ScaledStepper,
    Stepper,
)
from fastgd.kernels.loops.stochastic import (
    EpochPlan,
    MiniBatchStrategy,
    ParallelBatchStrategy,
    PerSampleStrategy,
    PipelinedStrategy,
    ScheduledLazyStepper,
    ScheduledScaledStepper,
    TrainingSamples,
    flush_stepper,
    shuffle_indices,
)
from fastgd.kernels.model.rules import Plain
from fastgd.kernels.model.update import AVERAGE, MEAN, MEAN_SQUARE, THETA, OptimizerState
from fastgd.optimize.driver import (
    FIRST_CHECK_UPDATES,
    EpochKernel,
    StochasticDriver,
    make_epoch_plan,
)
from fastgd.optimize.methods import SGD, DescentMethod
from fastgd.optimize.rate_policies import LinearModelPolicy
from fastgd.optimize.schedules import Schedule
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array, allocate_aligned

_DEFAULT_TOLERANCES = Tolerances(tol=2e-3, target_tol=1e-7)
_UPDATE_OVERHEAD = 64  # The work of an update, excluding its rows.
_AVERAGING_INTERVAL_ROWS = 32  # Rows between two iterates of the automatic average.
_MAX_BATCH_PARTITIONS = 8
_SAMPLE_ROWS, _POWER_STEPS = 2000, 4  # For a mini-batch's largest eigenvalue.
# Non-constant curvature usually decreases, so the rate may grow by this factor.
_MAX_RATE_GROWTH = 16


class StochasticDescent(FirstOrderSolver, StochasticDriver[LinearModelPolicy]):
    """Adapts a linear model to `StochasticDriver`."""

    kind, checkpoint_fields = "stochastic", COUNTER_FIELDS
    worker_count, work_factor = 0, 3.0

    def __init__(
        self,
        task: GLMTask,
        method: DescentMethod,
        standardize: bool,
        stopping: StoppingCriteria,
        start: InitialState,
        seed: int,
    ) -> None:
        if task.data.is_in_memory and not task.dataset.matrix.is_row_major:
            task = replace(task, data=task.dataset.to_row_major())
        super().__init__(task, method, standardize, stopping, start, per_sample=True)
        objective, data = self.objective, task.data
        self.batch_size = method.get_batch_size(data.row_count)
        self.uses_averaging = method.uses_averaging
        first_check_epoch = max(1, FIRST_CHECK_UPDATES * self.batch_size // data.row_count)
        self.policy = LinearModelPolicy(
            self.rule, first_check_epoch=first_check_epoch, is_kinked=task.loss.is_piecewise_linear
        )
        self.state = np.zeros(1, COUNTERS_DTYPE)
        self.state["weight_scale"] = 1.0
        self.update_counts = np.zeros(objective.shape if data.is_sparse else (0, 0), np.int64)
        has_rate_sums = data.is_sparse and method.rate_function is not None
        self.rate_sums = np.zeros((2, *objective.shape) if has_rate_sums else (0, 0, 0))
        self.slots[AVERAGE] = self.slots[THETA]
        self.best_theta, self.seed = self.slots[THETA].copy(), seed
        self.inverse_mean_weight = data.row_count / data.total_weight
        self.clipping_factor = self._initialize_rate() if method.has_auto_rate else 0.0
        resumed = self._resume_run()
        row_indices = data.row_indices if isinstance(data, Dataset) else ALL_ROWS
        self.epoch_plan = make_epoch_plan(method, row_indices, self.seed, self._choose_block_rows())
        self.update_strategy = self._choose_update_strategy()
        self.stepper = self._make_stepper(self.slots, self.update_counts, self.rate_sums)

        self.epoch_work = (
            data.latency + objective.work + _UPDATE_OVERHEAD * data.row_count // self.batch_size
        )
        self._cached_step: tuple[int, SearchStep] | None = None
        value = self.initial_value if resumed else objective.evaluate_value(self.slots[THETA]).value
        if method.has_auto_rate and not resumed:
            self.policy.set_initial_value(value)
        self._initialize_run(value, _DEFAULT_TOLERANCES, self.epoch_work, stall_limit=5)
        self.monitor, self.slice_epochs = self.log.monitor, costs.SLICE_WORK / self.epoch_work
        self.checks_convergence = self.lookahead is not None
        self.awaits_due_check = data.is_in_memory  # A pass over chunks may take any time.
        if self.state["position"][0] and method.shuffles:
            shuffle_indices(
                self._samples.order, task.dataset.row_indices, self.seed, self.log.epoch
            )

    def _resume_run(self) -> bool:
        previous, unpadded_width = self._restore_checkpoint(), self.objective.column_count + 1
        self.update_counts[:] = self.state["updates"]
        if previous is None:
            return False
        for key, field in TUNING_FIELDS.items():
            setattr(self.policy, field, previous.scalars[key])
        self.best_theta[:, :unpadded_width] = previous.arrays["best"]
        self.best_theta = self.objective.clip_to_bounds(self.best_theta)
        if "stamps" in previous.arrays and self.update_counts.size:
            self.update_counts[:, :unpadded_width] = previous.arrays["stamps"]
        for key, sums in zip(RATE_SUM_KEYS, self.rate_sums, strict=False):
            sums[:, :unpadded_width] = previous.arrays.get(key, 0.0)
        if self.state["position"][0]:  # A partial epoch must finish in the order in which it began.
            self.seed = previous.scalars["seed"]
        return True

    @cached_property
    def sample_builder(self) -> SampleBuilder:
        task = self.task
        inverse_max_step = (
            1.0
            if task.loss.log_link
            else 1 / task.score_scale
            if task.loss.is_piecewise_linear
            else 0.0
        )
        return SampleBuilder(
            task,
            self.objective.design.basis,
            self.is_scaled,
            self.batch_size,
            self.clipping_factor if self.method.has_auto_rate else None,
            self.inverse_mean_weight,
            inverse_max_step,
        )

    @cached_property
    def _samples(self) -> TrainingSamples:
        return self.sample_builder.build_samples(self.task.dataset)

    def _choose_basis(self, standardize: bool, per_sample: bool) -> basis.Basis:
        row_basis = super()._choose_basis(standardize, per_sample)
        task, l2 = self.task, self.task.penalties.l2
        self.is_scaled = standardize
        if (
            standardize
            and self.method.has_auto_rate
            and task.data.is_sparse
            and isinstance(l2, float)
        ):
            # Unscaled sparse steps are far cheaper, and L2 may condition them well enough.
            mean, std = task.statistics.mean, task.statistics.std
            squared_norm = float(np.sum(mean * mean + std * std))
            if (
                squared_norm > 0.1
                and self.typical_curvature * squared_norm < l2 * task.data.row_count
            ):
                self.is_scaled = False
                return basis.make_identity_basis(task)
        return row_basis

    def _choose_update_strategy(
        self,
    ) -> MiniBatchStrategy | ParallelBatchStrategy | PerSampleStrategy | PipelinedStrategy:
        method, task, step_scale = self.method, self.task, self.rule.amplification
        if not isinstance(method, SGD):
            return self._parallelize_batch(
                MiniBatchStrategy(
                    step_scale,
                    self.batch_size,
                    method.uses_sum_reduction and not method.has_auto_rate,
                )
            )
        is_linear_update = (
            isinstance(self.rule, Plain) and task.penalties.is_smooth and task.output_count == 1
        )
        # The vectors that the pipeline reads per step. Incoming float32 rows save one vector.
        vector_count = 4 + self.is_scaled + task.penalties.has_l2 - task.data.is_float32
        fits_l1_cache = vector_count * task.data.width <= costs.L1_CACHE_ENTRIES
        if (
            is_linear_update
            and fits_l1_cache
            and not task.data.is_sparse
            and self.epoch_plan.block_size > 1
            and method.rate_function is None
        ):
            l2 = self.objective.penalty.l2
            return PipelinedStrategy(allocate_aligned(2, task.data.width), l2 if l2.any() else None)
        return PerSampleStrategy(step_scale)

    def _parallelize_batch(
        self, update_strategy: MiniBatchStrategy
    ) -> MiniBatchStrategy | ParallelBatchStrategy:
        data, shape = self.task.data, self.objective.shape
        partition_count = min(
            update_strategy.batch_size * math.prod(shape) // costs.BATCH_PARTITION_WORK,
            update_strategy.batch_size // costs.BATCH_PARTITION_ROWS,
            _MAX_BATCH_PARTITIONS,
        )
        if partition_count < 2 or data.is_sparse or not isinstance(data, Dataset):
            return update_strategy
        partitioning = data.partition_rows(partition_count, self.task.outputs)
        self.worker_count, partition_count = partitioning.worker_count, partitioning.partition_count
        buffers = allocate_aligned(partitioning.worker_count + 1, *self._samples.buffers.shape)
        return ParallelBatchStrategy(
            update_strategy.step_scale,
            update_strategy.batch_size,
            update_strategy.uses_sum,
            partitioning,
            buffers,
            allocate_aligned(partition_count, *shape),
            allocate_aligned(partition_count, 8),
        )

    def _choose_block_rows(self) -> int:
        data, batch_size = self.task.data, self.batch_size
        row_count = costs.UPDATE_BLOCK_WORK * data.row_count // data.work
        if self.uses_averaging:
            # Adding an iterate to the average touches every column, so do it less often for sparse
            # rows.
            row_count = 8 * data.width * data.row_count // data.work if data.is_sparse else 1
            row_count = max(row_count, _AVERAGING_INTERVAL_ROWS if self.method.has_auto_rate else 1)
        return max(row_count // batch_size, 1) * batch_size

    def _make_stepper(self, slots: Array, update_counts: Array, rate_sums: Array) -> Stepper:
        penalties, rate, l2 = self.task.penalties, self.method.learning_rate, self.task.penalties.l2
        parameters = OptimizerState(
            slots, self.policy.get_tuned_rule().packed, self.objective.penalty
        )
        if not self.task.data.is_sparse:
            return DenseStepper(parameters)
        is_plain = isinstance(self.rule, Plain)
        intercept_index = self.objective.column_count
        if (
            is_plain
            and penalties.is_smooth
            and isinstance(l2, float)
            and not (l2 and self.is_scaled)
        ):
            rate = rate.rate if isinstance(rate, Schedule) else rate
            if callable(rate):
                return ScheduledScaledStepper(parameters, l2, intercept_index)
            max_rate = self.policy.max_rate if isinstance(rate, str) else rate
            if max_rate * self._reduction_factor * l2 < 0.9:
                return ScaledStepper(parameters, l2, intercept_index)
        if rate_sums.size:
            return ScheduledLazyStepper(parameters, update_counts, rate_sums, intercept_index)
        if is_plain and penalties.has_l1 and not (penalties.has_l2 or penalties.has_bounds):
            return LazyL1Stepper(parameters, update_counts)
        return LazyStepper(parameters, update_counts)

    @property
    def _reduction_factor(self) -> float:
        return self.batch_size / self.inverse_mean_weight if self.method.uses_sum_reduction else 1.0

    def _initialize_rate(self) -> float:
        """Set the initial rate. Return the factor from squared row norm to Lipschitz constant."""
        objective, data, policy = self.objective, self.task.data, self.policy
        batch_size, l2 = self.batch_size, objective.penalty.l2.max()
        policy.null_value, policy.lower_bound = self.null_point.value, self.task.loss_lower_bound
        squared_norm = float(objective.design.mean_squares.sum()) or 1.0
        if batch_size > 1:
            max_eigenvalue = min(
                lipschitz_bounds.estimate_max_eigenvalue(
                    objective.with_data(data.sample_rows(_SAMPLE_ROWS)), _POWER_STEPS
                ),
                squared_norm,
            )
            squared_norm = squared_norm / batch_size + (1 - 1 / batch_size) * max_eigenvalue
        std = math.sqrt(
            (objective.design.mean_squares.max() or 1.0) / (batch_size * objective.shape[0])
        )
        gradient_scale = (self.null_point.derivative_rms or 1.0) * std
        headroom = 1 if self.task.loss.quadratic else _MAX_RATE_GROWTH
        clipping_factor = policy.initialize_rate(
            self.typical_curvature * squared_norm + l2,
            gradient_scale,
            data.row_count / batch_size,
            headroom,
        )
        if l2 and not self.rule.normalizes:
            policy.max_rate = min(policy.max_rate, 0.5 / (l2 * self.rule.amplification))
        return clipping_factor

    def _get_extra_state(self) -> tuple[dict[str, float], dict[str, Array]]:
        scalars = {key: float(getattr(self.policy, field)) for key, field in TUNING_FIELDS.items()}
        return scalars | {"seed": self.seed}, {
            "best": self.best_theta,
            "stamps": self.update_counts,
            **dict(zip(RATE_SUM_KEYS, self.rate_sums, strict=False)),
        }

    def _bind_kernel(self, samples: TrainingSamples, plan: EpochPlan) -> EpochKernel:
        if self.rule.normalizes:  # The policy may have changed the rule's eps.
            self.stepper = self._make_stepper(self.slots, self.update_counts, self.rate_sums)
        return EpochKernel(
            self.update_strategy, samples, self.stepper, plan, self.state, self.worker_count
        )

    def _bind_resident_rows(self) -> EpochKernel | None:
        return self._bind_kernel(self._samples, self.epoch_plan)

    def _evaluate_check(self) -> float:
        return math.inf if self._has_diverged() else self._evaluate_current().value

    def _save_best(self) -> None:
        self.best_theta = self._evaluate_current().theta

    def _roll_back(self) -> None:
        self.slots[THETA] = self.slots[AVERAGE] = self.best_theta
        self.slots[MEAN] = self.slots[MEAN_SQUARE] = 0.0
        self.state["averaged"], self._cached_step = 0, None

    def advance(self, epochs: int) -> Termination | None:
        log, lookahead = self.log, self.lookahead
        if self.run_slice(epochs) and lookahead and log.current["status"] == RUNNING:
            lookahead.advance_search(*self._evaluate_result(), log.epoch - log.first_epoch)
            is_cheap = (log.epoch - log.first_epoch) * self.epoch_work < costs.TIGHT_TOLERANCE_WORK
            if self._evaluate_result().value <= lookahead.get_target_value(
                self.tolerances.target_tol if is_cheap else self.tolerances.tol
            ):
                return Termination("converged", "")
        return self._check_status()

    def get_current_theta(self) -> Array:
        """Return the weights that the run would return now, before the best-iterate safeguard."""
        if self.uses_averaging:
            return self.slots[AVERAGE].copy()
        if not (self.state["position"][0] and self.update_counts.size):
            return self.slots[THETA].copy()
        # Applying deferred updates in place mid-epoch would change later rounding.
        slots = self.slots.copy()
        stepper = self._make_stepper(slots, self.update_counts.copy(), self.rate_sums.copy())
        flush_stepper(stepper, self.state.copy())
        return slots[THETA]

    def _evaluate_current(self) -> SearchStep:
        update_count = int(self.state["updates"][0])
        if self._cached_step is None or self._cached_step[0] != update_count:
            objective = self.objective
            point = objective.evaluate(objective.clip_to_bounds(self.get_current_theta()))
            if (
                self.method.has_auto_rate
                and not self.task.penalties.is_smooth
                and math.isfinite(point.value)
            ):
                point = self._snap_to_active_set(point)
            self._cached_step = update_count, SearchStep(point.theta, point.value)
        return self._cached_step[1]

    def _snap_to_active_set(self, point: EvaluatedPoint) -> EvaluatedPoint:
        """Move weights that noise keeps off zero or a bound onto it, by a full proximal step."""
        objective, penalty = self.objective, self.objective.elastic_penalty
        diagonal = self.typical_curvature * objective.design.mean_squares + penalty.l2
        step = np.divide(1.0, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)
        for _ in range(4):
            candidate = point.theta - step * (point.gradient + penalty.l2 * point.theta)
            candidate = apply_prox(penalty, candidate, step)
            trial = objective.evaluate(np.where(penalty.is_free(candidate), point.theta, candidate))
            if trial.value <= point.value:
                return trial
            step /= 4
        return point

    def _evaluate_result(self) -> SearchStep:
        latest = self._evaluate_current()
        if self.method.has_auto_rate and not latest.value <= self.policy.best_value:
            return SearchStep(self.best_theta, self.objective.evaluate(self.best_theta).value)
        return latest

    def estimate_safe_rate(self) -> float:
        objective = self.objective
        squared_norm = (
            objective.reduce(lipschitz_bounds.compute_max_row_norm, max) * self.inverse_mean_weight
        )
        lipschitz = (
            squared_norm * lipschitz_bounds.estimate_max_curvature(objective)
            + objective.penalty.l2.max()
        )
        return 1 / (float(lipschitz) * self._reduction_factor * self.rule.amplification)
