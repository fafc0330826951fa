"""Training by mini-batches or single rows, with the driver that `fit` uses."""

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from fastgd import budget, costs
from fastgd.data.batches import RowBlock
from fastgd.data.cluster_rows import ClusterRows
from fastgd.data.row_selection import ALL_ROWS
from fastgd.data.sampling import compute_capacity
from fastgd.kernels.loops.steppers import COUNTERS_DTYPE
from fastgd.kernels.loops.training import UPDATES, CompiledBatches, TrainingWeights, run_loss_pass
from fastgd.optimize.cluster_descent import uses_local_sgd
from fastgd.optimize.driver import (
    FIRST_CHECK_UPDATES,
    EpochKernel,
    StochasticDriver,
    make_epoch_plan,
)
from fastgd.optimize.rate_function import RateTable
from fastgd.optimize.rate_policies import UserModelPolicy
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array
from fastgd.training import output_rate, rate_search, row_order
from fastgd.training.cluster_epochs import PREVIOUS_ROUND, ClusterEpochs
from fastgd.training.polishing import verify_convergence
from fastgd.training.step_compiler import StepOptions
from fastgd.training.step_runner import StepRunner
from fastgd.training.trace_check import verify_trace
from fastgd.training.trainer import Trainer, TrainerCheckpoint, TrainingSetup

# A neural network's training loss keeps decreasing as it memorises the rows.
_TOL, _NETWORK_TOL = 1e-4, 1e-3
_NOISY_CHECK_UPDATES = 1000  # For a random objective, whose optimum only a long average finds.
_AVERAGING_WORK_FRACTION = 0.05  # Fraction of the steps' work that averaging may cost.
_INITIAL_RATES = {True: 1e-2, False: 1e-1}  # Keyed by whether the rule normalises the gradient.


class StochasticTrainer(Trainer, StochasticDriver[UserModelPolicy]):
    """Adapts a user's model to `StochasticDriver`."""

    # Whether an epoch trains on a shuffled sample of all the chunks, not on each in turn.
    resamples = False
    output_factor = 1.0  # On the automatic rate of a network's output layer.

    def __init__(self, setup: TrainingSetup, initial_rate: float = 0.0) -> None:
        """An `initial_rate` replaces the search for the automatic one."""
        super().__init__(setup)
        loss, method = self.batch_loss, self.method
        theta = loss.allocate_buffer(setup.initial_values)
        self.state, self.buffers = np.zeros(1, COUNTERS_DTYPE), {"theta": theta}
        self.bounds: dict[str, Array] = {}
        if setup.bounds is not None:
            low, high = map(loss.structure.split_vector, setup.bounds)
            self.bounds = {"low": loss.allocate_buffer(low), "high": loss.allocate_buffer(high)}
        self.step_options = StepOptions(
            computes_gradient=True, rule=self.rule, is_bounded=bool(self.bounds)
        )
        gradient_scale = (
            min(loss.batch_size, self.first_block.size) if method.uses_sum_reduction else 1
        )
        self.program = loss.compile_training_step(
            self.first_block, theta, float(gradient_scale), **self.step_options
        )
        value = self._evaluate_start(theta)
        self._allocate_buffers()
        if self.modes.differs_in_training:
            verify_trace(loss, self.first_block, theta, self._run_first_update)
        self._size_intervals()
        self._user_options = loss.options
        if setup.previous and self._is_adam_like_network:
            self._set_output_factor(setup.previous.checkpoint.scalars.get("output_factor", 1.0))
        is_resumed = self._restore_checkpoint(value)
        scalars = setup.previous.checkpoint.scalars if is_resumed and setup.previous else {}
        is_mid_epoch = self.state["position"][0] > 0
        if is_mid_epoch:  # Finish a partial epoch with the seed that it started with.
            self.seed = scalars["seed"]
        self._initialize_run(value, is_resumed)
        self.monitor, self.checks_convergence = self.log.monitor, self.stopping.seeks_optimum
        if method.has_auto_rate and not is_resumed:
            self.plateau = self.plateau._replace(rate=initial_rate or self._search_initial_rate())
        if block := self.source.in_memory_block:
            # The kernel shuffles at the start of an epoch, so only one in progress needs its order.
            seed = self._order_seed if is_mid_epoch else -1
            self.batches = self._bind_batches(row_order.shuffle_block(block, seed, self.log.epoch))
        is_streamed = not (self.source.in_memory_block or isinstance(self.source, ClusterRows))
        if method.has_auto_rate and method.shuffles and is_streamed:
            fits_in_memory = self.row_count <= compute_capacity(self.first_block, loss.batch_size)
            self.resamples = fits_in_memory or (
                bool(scalars.get("resamples")) if is_resumed else self._is_order_harmful()
            )

    def _allocate_buffers(self) -> None:
        loss, start = self.batch_loss, self.setup.initial_values
        has_rounds = isinstance(self.source, ClusterRows) and uses_local_sgd(self.method)
        for name, is_needed, values in (
            ("mean", self.rule.uses_momentum, []),
            ("mean_square", self.rule.normalizes, []),
            ("average", self.method.uses_averaging, start),
            ("best", self.method.has_auto_rate, start),
            (PREVIOUS_ROUND, has_rounds, start),
            ("validated", self.validator, start),
        ):
            if is_needed:
                self.buffers[name] = loss.allocate_buffer(values)
        previous = loss.allocate_buffer(width=loss.width if self.stopping.rule == "step" else 0)
        self.weights = TrainingWeights(self.buffers["theta"], self.get_current_theta(), previous)

    def _run_first_update(self, batch: RowBlock, theta: Array) -> float:
        """Return the total loss of `batch` in a first step from `theta`, on scratch buffers."""
        loss = self.batch_loss
        scratch = {name: loss.allocate_buffer() for name in ("mean", "mean_square")}
        scratch["theta"] = loss.copy_buffer(theta)
        loss.accumulators[UPDATES] = 0
        return run_loss_pass(self._bind_batches(batch, scratch), 0, batch.size, 0.0)

    def _size_intervals(self) -> None:
        """Set the lengths of a batch, a block of steps, a time slice and a check interval."""
        loss, program = self.batch_loss, self.program
        self.batch_size = min(loss.batch_size, self.first_block.size)
        batch_count, self.step_work = -(-self.row_count // loss.batch_size), program.work + 16
        self.epoch_work = batch_count * self.step_work
        self.slice_epochs = costs.PASS_SLICE_WORK / self.epoch_work
        is_noisy = self.modes.draws_in_evaluation and not self.validator
        check_updates = _NOISY_CHECK_UPDATES if is_noisy else FIRST_CHECK_UPDATES
        self.check_interval = max(check_updates // batch_count, 1)
        self.tol = _NETWORK_TOL if program.properties.is_layered else _TOL
        if not self.method.uses_averaging:
            step_count = costs.UPDATE_BLOCK_WORK // self.step_work
        elif self.method.has_auto_rate or program.properties.is_sparse:
            # Each update of the average touches all the parameters.
            step_count = int(loss.width / (_AVERAGING_WORK_FRACTION * self.step_work))
        else:
            step_count = 1
        self.block_size = max(step_count, 1) * loss.batch_size

    def _rebind_batches(self) -> None:
        if block := self.source.in_memory_block:
            self.batches = self._bind_batches(block._replace(row_indices=self.batches.order))

    def make_checkpoint(self, traced_objective: float) -> TrainerCheckpoint:
        saved = super().make_checkpoint(traced_objective)
        saved.scalars |= {"resamples": int(self.resamples), "output_factor": self.output_factor}
        return saved

    def _bind_batches(
        self, block: RowBlock, buffers: dict[str, Array] | None = None
    ) -> CompiledBatches:
        return self.batch_loss.bind_batches(
            block,
            (buffers or self.buffers) | self.bounds,
            sums=self.method.uses_sum_reduction,
            **self.step_options,
        )

    def _bind_resident_rows(self) -> EpochKernel | None:
        if (block := self.source.in_memory_block) is None:
            return None
        plan = make_epoch_plan(self.method, block.row_indices, self.seed, self.block_size)
        batches = self.batches
        return EpochKernel(batches, batches, self.weights, plan, self.state, batches.worker_count)

    @property
    def _order_seed(self) -> int:
        return self.seed if self.method.shuffles else -1

    def _restart_at(self, values: list[Array]) -> None:
        """Set the parameters to `values`, and reset the optimiser state."""
        for name in self.buffers.keys() & {"theta", "average", PREVIOUS_ROUND}:
            for view, value in zip(
                self.batch_loss.split_buffer(self.buffers[name]), values, strict=True
            ):
                view[...] = value
        for name in self.buffers.keys() & {"mean", "mean_square"}:
            self.buffers[name][:] = 0.0
        self.state[:], self._cached_loss = 0, None

    @cached_property
    def _trial_orders(self) -> tuple[Array, Array]:
        return rate_search.make_trial_orders(
            self.first_block, self.row_count, self.batch_size, self.seed
        )

    @cached_property
    def _scored_rows(self) -> RowBlock:
        """The rows that score a trial: validation rows, where a network's would be trained on."""
        overlaps = sum(order.size for order in self._trial_orders) > self.row_count
        validation = self.setup.validation_source
        if validation and self._is_adam_like_network and overlaps:
            block = validation.first_block
            rows = rate_search.make_trial_orders(block, block.size, self.batch_size, self.seed)[1]
            return block._replace(row_indices=rows)
        return self.first_block._replace(row_indices=self._trial_orders[1])

    def _run_trial(self, order: Array, rate: float) -> float:
        self._restart_at(self.setup.initial_values)
        runner = self._runner._replace(plan=self._runner.plan._replace(averages=False))
        slice_rows = (1 + costs.PASS_SLICE_WORK // self.step_work) * self.batch_size
        for start in range(0, order.size if rate else 0, slice_rows):
            budget.charge_work(0)
            block = self.first_block._replace(row_indices=order[start : start + slice_rows])
            runner.run_block(block, rate)
        return self.batch_loss.sum_loss(
            self._scored_rows,
            self.buffers,
            # Running statistics lag far behind a short trial.
            is_training=self.batch_loss.structure.state is not None,
        )

    def _score_trial_rate(self, rate: float, epochs: float = 0.0) -> float:
        order = self._trial_orders[0]
        row_count = int(epochs * self.row_count) // self.batch_size * self.batch_size
        if row_count > order.size:
            order = np.resize(
                row_order.shuffle_block(self.first_block, self._order_seed, 0).row_indices,
                row_count,
            )
        return self._run_trial(order, rate)

    def _is_order_harmful(self) -> bool:
        run_trial = partial(self._run_trial, rate=self.plateau.rate)
        chunk_indices, start = self.setup.first_pass.block_indices, self._score_trial_rate(0.0)
        is_harmful = row_order.is_order_harmful(
            run_trial, self._trial_orders[0], chunk_indices, start
        )
        self._restart_at(self.setup.initial_values)
        return is_harmful

    @property
    def _is_adam_like_network(self) -> bool:
        """Whether this finds a network's rate, under a rule whose steps are of that size."""
        rule, is_layered = self.rule, self.program.properties.is_layered
        return self.method.has_auto_rate and is_layered and rule.normalizes and not rule.accumulates

    def _set_output_factor(self, factor: float) -> None:
        parameters, self.output_factor = self.program.properties.output_parameters, factor
        output_rate.apply_output_factor(self.batch_loss, self._user_options, parameters, factor)

    def _score_output_factor(self, rate: float, factor: float) -> float:
        self._set_output_factor(factor)
        return self._score_trial_rate(rate)

    def _search_initial_rate(self) -> float:
        gradient_scale = (
            self.batch_size if self.method.uses_sum_reduction and not self.rule.normalizes else 1
        )
        initial_rate = _INITIAL_RATES[self.rule.normalizes] / (
            gradient_scale * self.rule.amplification
        )
        deadline, is_network = self.stopping.deadline, self._is_adam_like_network
        can_memorize = self._trial_orders[0].size > self.row_count and not self.validator
        search_rate = partial(
            rate_search.search_before_deadline,
            self._score_trial_rate,
            initial_rate,
            deadline,
            rate_search.TieBreak(initial_rate, can_memorize) if is_network else None,
        )
        rate, factor = search_rate(), self.output_factor
        if is_network and rate > 2 * initial_rate and self.program.properties.output_parameters:
            run_trial = partial(self._score_output_factor, initial_rate)
            self._set_output_factor(output_rate.search_output_factor(run_trial, factor, deadline))
            if self.output_factor != factor:
                rate = search_rate()
        self._restart_at(self.setup.initial_values)
        self._cached_loss = 0, self.plateau.initial_value
        return rate

    @cached_property
    def _runner(self) -> StepRunner:
        slice_rows = costs.PASS_SLICE_WORK // self.step_work * self.batch_loss.batch_size
        return StepRunner(
            self.batch_loss,
            self.buffers | self.bounds,
            self.state,
            self.step_options,
            self.method.uses_sum_reduction,
            make_epoch_plan(self.method, ALL_ROWS, -1, self.block_size),
            slice_rows + self.block_size - slice_rows % self.block_size,
        )

    @cached_property
    def _cluster_epochs(self) -> ClusterEpochs | None:
        if not isinstance(self.source, ClusterRows):
            return None
        return ClusterEpochs(self._runner, self.source, self.method, self.step_work)

    def _stream_epoch(self, rate: float | RateTable) -> Iterator[float | None]:
        if self._cluster_epochs:
            yield self._cluster_epochs.run_epoch(rate, self._order_seed, self.log.epoch)
            return
        batch_size, total_loss, row_count = self.batch_loss.batch_size, 0.0, 0
        read_epoch = row_order.resample_chunks if self.resamples else row_order.shuffle_chunks
        for block in read_epoch(self.source, batch_size, self._order_seed, self.log.epoch):
            row_count += block.size
            for loss_sum in self._runner.run_slices(block, rate):
                total_loss += loss_sum
                yield None
        yield total_loss / row_count

    @property
    def policy(self) -> UserModelPolicy:
        tol = self.stopping.get_tolerance(self.tol)
        return UserModelPolicy(self.plateau, self.check_interval, tol)

    @policy.setter
    def policy(self, policy: UserModelPolicy) -> None:
        self.plateau = policy.plateau

    def _evaluate_check(self) -> float:
        if not math.isfinite(value := self.evaluate_current()) or self._has_diverged():
            self.overflow_count += 1
            self.overflow_objective = self.plateau.best_value
        return value

    def _save_best(self) -> None:
        self.buffers["best"][:] = self.get_current_theta()

    def _roll_back(self) -> None:
        self._restart_at(self.batch_loss.split_buffer(self.buffers["best"]))

    def _run_until_check(self, epochs: int) -> bool:
        previous_check_epoch = self.plateau.epoch
        if self.run_slice(epochs) and not self.method.has_auto_rate and not self._has_diverged():
            self._record_check()
        return self.plateau.epoch > previous_check_epoch

    def _test_convergence(self) -> Termination | None:
        termination = self._test_plateau()
        if termination and termination.status == "converged":
            return verify_convergence(self, termination)
        return termination

    def get_current_theta(self) -> Array:
        loss, theta = self.batch_loss, self.buffers["theta"]
        if not self.method.uses_averaging:
            return theta
        average = self.buffers["average"]
        for number in loss.structure.integer_dtypes:  # A counter or an index is not averaged.
            start, size = loss.spans[number]
            average[0, start : start + size] = theta[0, start : start + size]
        return average

    def get_fallback(self) -> tuple[Array, float] | None:
        if not self.method.has_auto_rate:
            return None
        if self.validator:
            return self.buffers["validated"], self.plateau.initial_value
        if self.minimizes_objective:
            return self.buffers["best"], self.plateau.best_value
        # The lowest loss may belong to a less regularised iterate, or to lucky draws.
        return self.buffers["best"], min(self.plateau.rollback_limit, self.plateau.initial_value)
