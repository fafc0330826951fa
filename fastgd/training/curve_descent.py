"""SGD and mini-batch descent on a curve, and any descent on a curve at the automatic rate.

The steps are those of `train`, with the curve as a batch loss.

The automatic rate descends in a basis that whitens J'J. After each round of epochs it recomputes
the basis from the exact objective, and reverts the round if the objective increased.
"""

import math
from typing import NamedTuple

import numpy as np

from fastgd.data.row_selection import ALL_ROWS
from fastgd.kernels.loops.levenberg_marquardt import build_normal_equations, preserves_sensitivity
from fastgd.kernels.loops.monitor import DIVERGED, RUNNING
from fastgd.kernels.loops.steppers import COUNTERS_DTYPE
from fastgd.kernels.loops.training import EPS, MAX_GRADIENT_NORM, TrainingWeights
from fastgd.kernels.loops.user_objectives import CURRENT_X, MAX_ABS_X, PREVIOUS_X, initialize_run
from fastgd.nonlinear.curve import UserCurve
from fastgd.nonlinear.function_descent import FunctionDescent
from fastgd.nonlinear.multistart import MultistartLog
from fastgd.optimize.driver import EpochKernel, StochasticDriver, make_epoch_plan
from fastgd.optimize.methods import Batch, DescentMethod
from fastgd.optimize.rate_policies import CurvePolicy
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.runtime.memory import Array, allocate_aligned
from fastgd.training.curve_loss import CurveLoss
from fastgd.training.step_compiler import StepOptions

_DEFAULT_TOL = 2e-3
_UPDATES_PER_ROUND = 200
_INITIAL_DAMPING = 0.1


class _Linearization(NamedTuple):
    x: Array
    value: float
    products: Array  # J'J, with the gradient in the row after it.


class _CurveRun(StochasticDriver[CurvePolicy]):
    """Adapts the descent from one start to `StochasticDriver`."""

    slice_epochs = math.inf  # `CurveDescent` sets the length of a slice.

    def __init__(self, descent: CurveDescent, run: int) -> None:
        self.descent, self.run, self.method = descent, run, descent.method
        curve = descent.curve
        self.monitor, width = descent.log.runs.get_monitor(run), curve.bounds.shape[1]
        loss, self.counters = descent.curve_loss.batch_loss, np.zeros(1, COUNTERS_DTYPE)
        self.buffers = {name: loss.allocate_buffer() for name in ("theta", "mean", "mean_square")}
        self.weights = TrainingWeights(
            self.buffers["theta"][:, :width], *allocate_aligned(2, 1, width)
        )
        self.basis = loss.split_buffer(self.buffers["theta"])[1]
        self.order = np.arange(curve.point_count, dtype=np.uint32)
        sums = self.method.uses_sum_reduction and not self.method.has_auto_rate
        self.batches, self._callback = descent.curve_loss.bind_batches(
            self.order, self.buffers | descent.bounds, sums=sums, **descent.step_options
        )
        self.policy = CurvePolicy(descent.rule, epochs_per_round=descent.epochs_per_round)
        x = descent.log.iterates[run, CURRENT_X].copy()
        self.best = self.latest = self._linearize_at(x)
        initialize_run(descent.log.runs, run, self.best.value)
        if not self.method.has_auto_rate:
            self.weights.theta[:] = self.weights.average[:] = x
        elif descent.log.statuses[run] == RUNNING:
            self.restart_at(x)

    def restart_at(self, x: Array) -> None:
        curve, batch_size, policy = self.descent.curve, self.descent.batch_size, self.policy
        self.best = self._linearize_at(x)
        policy.best_value, policy.damping = self.best.value, _INITIAL_DAMPING
        is_stochastic = batch_size < curve.point_count
        lipschitz = 1 + curve.variable_count / batch_size if is_stochastic else 1.0
        gradient_scale = math.sqrt(2 * self.best.value / batch_size) or 1.0
        policy.initialize_rate(lipschitz, gradient_scale, _UPDATES_PER_ROUND, 2)
        if is_stochastic:  # A round takes many steps.
            policy.rate /= 100
        self._roll_back()

    def _linearize_at(self, x: Array) -> _Linearization:
        products = np.zeros((x.size, x.size))
        value = build_normal_equations(self.descent.kernel_objective, x[None], products)
        return _Linearization(x, value, products)

    def _roll_back(self) -> None:
        """Whiten the damped J'J at the best point, and reset the optimiser state."""
        parameter_count, (low, high) = self.descent.curve.variable_count, self.descent.curve.bounds
        x = self.best.x[:parameter_count]
        gradient = self.best.products[parameter_count, :parameter_count]
        is_bound_active = ((x <= low[:parameter_count]) & (gradient > 0)) | (
            (x >= high[:parameter_count]) & (gradient < 0)
        )
        products = np.nan_to_num(
            self.best.products[:parameter_count, :parameter_count], posinf=0, neginf=0
        )
        diagonal = products.diagonal()
        scale = np.divide(
            ~is_bound_active, np.sqrt(diagonal), out=np.zeros(parameter_count), where=diagonal > 0
        )
        curvatures, directions = np.linalg.eigh(products * scale * scale[:, None])
        self.basis[0] = x
        self.basis[1:] = (
            directions.T * scale / np.sqrt(np.abs(curvatures) + self.policy.damping)[:, None]
        )
        for buffer in (
            *self.weights.get_weight_arrays(),
            self.buffers["mean"],
            self.buffers["mean_square"],
        ):
            buffer[:] = 0.0
        self.counters["averaged"] = self.counters["updates"] = 0

    def _save_best(self) -> None:
        self.best = self.latest
        self._roll_back()  # Each round starts in a new basis.

    def get_current_theta(self) -> Array:
        return self.weights.average if self.descent.epoch_plan.averages else self.weights.theta

    def _bind_resident_rows(self) -> EpochKernel:
        if self.method.has_auto_rate:
            # In this basis the optimum is within sqrt(2 * value), so clip the gradient norm to a
            # multiple of that.
            self.batches.accumulators[MAX_GRADIENT_NORM] = 3 * math.sqrt(2 * self.best.value)
            self.batches.accumulators[EPS] = self.policy.eps
        plan = self.descent.epoch_plan
        return EpochKernel(self.batches, self.batches, self.weights, plan, self.counters)

    def _run_epochs(self, epoch_count: int) -> None:
        super()._run_epochs(epoch_count)
        curve = self.descent.curve
        x = np.zeros(curve.bounds.shape[1])
        x[: curve.variable_count] = self.descent.curve_loss.to_curve_parameters(
            self.get_current_theta()[0], self.basis
        )
        self.latest = self._linearize_at(np.clip(x, *curve.bounds))

    def _evaluate_check(self) -> float:
        """Return NaN, which rejects the round, if a parameter no longer affects the curve."""
        best, latest = self.best, self.latest
        is_degenerate = latest.value <= best.value and not preserves_sensitivity(
            best.products, latest.products, self.descent.curve.variable_count
        )
        return math.nan if is_degenerate else latest.value

    def advance(self, last_epoch: int) -> None:
        statuses, has_auto_rate = self.descent.log.statuses, self.method.has_auto_rate
        while statuses[self.run] == RUNNING and (epoch := self._get_epoch()) < last_epoch:
            self.run_slice(last_epoch - epoch)
            is_improved = self.counters["updates"][0] > 0 and self.latest.value <= self.best.value
            self._record_iterate(self.best if has_auto_rate and not is_improved else self.latest)
            if not (has_auto_rate or math.isfinite(self.latest.value)):
                statuses[self.run] = DIVERGED

    def _record_iterate(self, point: _Linearization) -> None:
        """Replace the kernel's running estimates in the log by the exact `point`."""
        log, monitor = self.descent.log, self.monitor.state[0]
        iterates, monitor["loss"] = log.iterates[self.run], point.value
        iterates[PREVIOUS_X] = iterates[CURRENT_X] = point.x
        iterates[MAX_ABS_X] = np.fmax(iterates[MAX_ABS_X], np.abs(point.x))
        if monitor["epoch"] % monitor["stride"] == 0:
            entry = log.runs.histories[self.run, :, monitor["epoch"] // monitor["stride"]]
            entry[:] = [point.value, *point.x[: monitor["tracked_count"]]]


class CurveDescent(FunctionDescent):
    def __init__(
        self,
        curve: UserCurve,
        points: Array,
        method: DescentMethod,
        stopping: StoppingCriteria,
        thread_count: int,
        seed: int,
    ) -> None:
        super().__init__(curve, points, method, stopping, thread_count)
        self.curve, self.kernel_objective = curve, curve.get_kernel_objective()
        self.batch_size = batch_size = method.get_batch_size(curve.point_count)
        self.updates_per_step = batch_count = -(-curve.point_count // batch_size)
        self.epochs_per_round = (
            1 if isinstance(method, Batch) else -(-_UPDATES_PER_ROUND // batch_count)
        )
        uses_averaging = method.uses_averaging and not isinstance(method, Batch)
        block_size = batch_size if uses_averaging else curve.point_count
        plan = make_epoch_plan(method, ALL_ROWS, seed, block_size)
        self.epoch_plan = plan._replace(averages=uses_averaging)
        self.curve_loss = CurveLoss(curve, batch_size, is_preconditioned=method.has_auto_rate)
        self.bounds: dict[str, Array] = {}
        if not method.has_auto_rate and np.isfinite(curve.bounds[:, : curve.variable_count]).any():
            low, high = (
                self.curve_loss.batch_loss.allocate_buffer([side, 0.0]) for side in curve.bounds
            )
            self.bounds = {"low": low, "high": high}
        self.step_options = StepOptions(
            computes_gradient=True,
            rule=self.rule,
            is_bounded=bool(self.bounds),
            is_tuned=method.has_auto_rate,
        )
        self.steps_per_slice = 1 + self.steps_per_slice // (
            1
            + 8 * batch_count * 8 // curve.point_count
            + 20_000 * batch_count * curve.uses_callback // curve.evaluation_work
        )
        self.next_check_step = (
            min(self.next_check_step, 2 * self.epochs_per_round)
            if stopping.tol is not None
            else math.inf
        )
        with np.errstate(all="ignore"):
            self.runs = [_CurveRun(self, run) for run in range(len(points))]

    def _restart_run(self, run: int, x: Array) -> bool:
        if self.method.has_auto_rate:
            self.runs[run].restart_at(np.pad(x, (0, self.curve.bounds.shape[1] - x.size)))
        return self.method.has_auto_rate

    def _has_small_steps(self) -> Array:
        return np.ones(self.log.run_count, bool)

    def _is_near_optimum(self, runs: Array, search_log: MultistartLog) -> Array:
        if isinstance(self.method, Batch):
            return super()._is_near_optimum(runs, search_log)
        optimal_values = search_log.monitors["loss"]
        initial_values = self.log.runs.histories[runs, 0, 0]
        # An exact fit needs a floor. Cap it by the scale of the data, or a distant start would
        # allow any gap.
        floor = 1e-12 * np.minimum(initial_values, self.curve.mean_square)
        allowed_gaps = self.stopping.get_tolerance(_DEFAULT_TOL) * np.maximum(optimal_values, floor)
        return self.log.monitors["loss"][runs] - optimal_values <= allowed_gaps

    def _run_steps(self, first_epoch: int, last_epoch: int) -> None:
        with np.errstate(all="ignore"):
            for run in self.runs:
                run.advance(last_epoch)
