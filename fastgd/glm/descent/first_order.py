"""The base of batch, mini-batch and stochastic descent: initialisation, termination, resuming."""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastgd.budget import BudgetExhaustedError
from fastgd.glm import basis
from fastgd.glm.convergence import SearchStep, Tolerances
from fastgd.glm.descent.checkpoint import (
    MOMENT_SLOTS,
    SAVED_SLOTS,
    Checkpoint,
    CheckpointKind,
    extract_scalars,
)
from fastgd.glm.descent.lookahead import Lookahead
from fastgd.glm.objective import EPSILON, EvaluatedPoint, GLMObjective, make_unscaled_objective
from fastgd.glm.solvers import solver
from fastgd.glm.task import GLMTask
from fastgd.kernels.loops.monitor import CONVERGED, DIVERGED
from fastgd.kernels.model.rules import Rule, as_rule
from fastgd.kernels.model.update import SLOT_COUNT, THETA
from fastgd.optimize.limits import DIVERGENCE_RATIO, FINAL_DIVERGENCE_RATIO, compute_epoch_limit
from fastgd.optimize.methods import DescentMethod
from fastgd.optimize.rate_phase import make_rate_phase
from fastgd.optimize.report import DivergenceError, History, make_divergence_error
from fastgd.optimize.run_log import RunLog
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination, make_stall_termination
from fastgd.runtime.memory import Array, allocate_aligned

_DEFAULT_WORK_LIMIT = 2**35  # A few seconds of work.
# Sums over the rows agree to this relative tolerance on any two processors.
_MATCH_TOLERANCE = 1e-10


@dataclass
class InitialState:
    """The state from which a fit starts, in original units."""

    weights: tuple[Array, Array] | None = None
    history: History | None = None
    checkpoint: Checkpoint | None = None
    objective: float = math.nan  # At `weights`, as the previous run reported it.


class FirstOrderSolver(ABC):
    """Subclasses run the epochs, and keep any further state in the record array `state`."""

    state: Array
    kind: ClassVar[CheckpointKind]
    work_factor: ClassVar[float] = 1.0  # Time per unit of work, relative to a full pass.
    checkpoint_fields: ClassVar[dict[str, str]]  # Maps saved names to fields of `state`.
    _is_estimated = False  # Whether `get_result` had no time to evaluate the objective.

    def __init__(
        self,
        task: GLMTask,
        method: DescentMethod,
        standardize: bool,
        stopping: StoppingCriteria,
        start: InitialState,
        *,
        per_sample: bool,
    ) -> None:
        self.task, self.method, self.stopping, self.name = task, method, stopping, method.name
        self.rule: Rule = as_rule(method.rule)
        self.rate_phase = make_rate_phase(method, stopping)
        self.objective_scale = task.data.total_weight if method.uses_sum_reduction else 1.0
        self.objective = objective = GLMObjective(task, self._choose_basis(standardize, per_sample))
        self.slots = allocate_aligned(SLOT_COUNT, *objective.shape, sparse_access=True)
        self._initial_state = start
        if start.weights is not None:
            self.slots[THETA] = objective.from_original_units(*start.weights)
        elif method.has_auto_rate:
            self.slots[THETA] = objective.make_constant_model()
        elif not task.penalties.is_smooth:
            self.slots[THETA] = objective.clip_to_bounds(self.slots[THETA])

    def _choose_basis(self, standardize: bool, per_sample: bool) -> basis.Basis:
        task = self.task
        if self.method.has_auto_rate:
            unscaled = make_unscaled_objective(task)
            self.null_point = unscaled.evaluate_value(unscaled.make_constant_model())
            self.typical_curvature = unscaled.estimate_curvature(self.null_point)
        if not standardize:
            return basis.make_identity_basis(task)
        return basis.make_standardized_basis(
            task,
            per_sample=per_sample,
            curvature=self.typical_curvature if self.method.has_auto_rate else "textbook",
        )

    def _has_same_basis(self, previous: Checkpoint) -> bool:
        """Return whether `previous` has this basis, up to processor-dependent rounding."""
        unpadded_width = self.objective.column_count + 1
        center, shift, scale = self.objective.design.basis
        arrays, scale = previous.arrays, scale[:unpadded_width]
        offset_pairs = [
            (center[:unpadded_width], arrays["center"]),
            (shift[:unpadded_width] if shift.size else 0.0, arrays.get("shift", 0.0)),
        ]
        return bool((np.abs(scale - arrays["scale"]) <= _MATCH_TOLERANCE * scale).all()) and all(
            ((np.abs(new - old) - 64 * EPSILON * np.abs(old)) * scale <= _MATCH_TOLERANCE).all()
            for new, old in offset_pairs
        )

    def _has_same_objective(self, point: EvaluatedPoint) -> bool:
        """Return whether the objective at the previous weights is unchanged.

        Any change of the rows, loss or penalty would change it.
        """
        assert self._initial_state.weights
        coef, intercept = self._initial_state.weights
        mean = self.task.statistics.mean
        std = self.task.statistics.std
        error = (
            64 * EPSILON * (np.sum(np.abs(coef) * (np.abs(mean) + std)) + np.abs(intercept).sum())
        )
        rounding = _MATCH_TOLERANCE * abs(point.value) + error * (
            point.derivative_rms + error * point.mean_curvature
        )
        previous_value = (
            self._initial_state.objective / self.objective_scale - self.objective.constant_penalty
        )
        return bool(
            abs(point.value - previous_value)
            <= rounding + _MATCH_TOLERANCE * self.objective.constant_penalty
        )

    def _restore_checkpoint(self) -> Checkpoint | None:
        """Restore a previous run's state. Return its checkpoint if this run continues it."""
        previous, data = self._initial_state.checkpoint, self.task.data
        if previous is None or previous.kind == "stream" or previous.rule != self.rule.option_name:
            return None
        if (
            previous.is_compatible(self.kind, self.method)
            and previous.scalars["rows"] == data.row_count
            and self._has_same_basis(previous)
            and self._has_same_objective(point := self.objective.evaluate(self.slots[THETA].copy()))
        ):
            previous.restore_slots(self.slots)
            previous.restore_record(self.state, self.checkpoint_fields)
            self.slots[THETA] = self.objective.clip_to_bounds(self.slots[THETA])
            self.initial_value = point.value
            return previous
        previous.restore_slots(self.slots, MOMENT_SLOTS)
        self.state["updates"] = previous.scalars["updates"]
        return None

    @abstractmethod
    def _get_extra_state(self) -> tuple[dict[str, float], dict[str, Array]]:
        """Return the subclass's additional scalars and arrays for a checkpoint."""

    def make_checkpoint(self) -> Checkpoint:
        (scalars, arrays), unpadded_width = self._get_extra_state(), self.objective.column_count + 1
        scalars |= extract_scalars(self.state, self.checkpoint_fields) | {
            "rows": self.task.data.row_count
        }
        basis = self.objective.design.basis
        arrays |= {"center": basis.center, "shift": basis.shift, "scale": basis.scale}
        arrays |= {name: self.slots[slot] for name, slot in SAVED_SLOTS.items()}
        arrays = {name: array[..., :unpadded_width] for name, array in arrays.items() if array.size}
        return Checkpoint(self.kind, self.method, self.rule.option_name, scalars, arrays)

    def _initialize_run(
        self, value: float, tolerances: Tolerances, epoch_work: float, stall_limit: int
    ) -> None:
        self.objective.check_initial_value(value)
        stopping = self.stopping
        self.tolerances = (
            Tolerances(stopping.tol, stopping.tol)
            if isinstance(stopping.tol, float)
            else tolerances
        )
        epoch_limit = compute_epoch_limit(stopping, _DEFAULT_WORK_LIMIT, epoch_work)
        origin = (
            self.objective.make_constant_model() if stopping.rule == "step" else self.slots[THETA]
        )
        self.log = RunLog(
            value,
            origin,
            epoch_limit,
            self._initial_state.history,
            self.slots[THETA] if self.task.is_plottable else None,
        )
        self.log.enable_stopping_rule(stopping, tolerances.tol / 10, stall_limit)
        self.initial_value = value
        work = self.work_factor * max(epoch_work, self.objective.work + self.task.data.latency)
        self.lookahead = (
            Lookahead(self.objective, self.tolerances, stopping, work)
            if stopping.seeks_optimum
            else None
        )
        has_bounded_steps = self.method.has_auto_rate or self.rule.normalizes
        ceiling = math.inf if has_bounded_steps else DIVERGENCE_RATIO * self._get_reference_value()
        self.log.current["divergence_threshold"] = min(ceiling, sys.float_info.max)

    def _get_reference_value(self) -> float:
        """Return a value that a stable run stays near or below, even from the optimum."""
        magnitude = abs(self.initial_value)
        if self._initial_state.weights is not None:
            value_at_zero = self.objective.evaluate_value(np.zeros(self.objective.shape)).value
            magnitude = max(magnitude, abs(value_at_zero))
        return magnitude + abs(self.task.loss_lower_bound) or 1.0

    @abstractmethod
    def estimate_safe_rate(self) -> float:
        """Return a constant learning rate at which the descent is stable."""

    def make_divergence_error(self) -> DivergenceError:
        safe_rate = self.estimate_safe_rate()
        if not 1e-306 < safe_rate < math.inf:
            advice = "No rate works on values this large; rescale them, or set standardize=True."
            return DivergenceError(f"The objective diverged. {advice}", 0.0)
        return make_divergence_error(
            self.method.learning_rate, safe_rate, f" by epoch {self.log.epoch:,}"
        )

    def _check_status(self) -> Termination | None:
        current = self.log.current
        if current["status"] == DIVERGED:
            raise self.make_divergence_error()
        phase = self.rate_phase
        termination = phase.review_stalls(self.log.state, self.update_count) if phase else None
        if current["status"] == CONVERGED:
            return make_stall_termination(self.stopping)
        return termination

    @property
    def update_count(self) -> int:
        return int(self.state["updates"][0])

    @property
    def is_warming_up(self) -> bool:
        return bool(self.rate_phase and self.rate_phase.is_warming_up(self.update_count))

    @abstractmethod
    def _evaluate_result(self) -> SearchStep:
        """Return the weights that the run would return now, and their exact objective."""

    def _estimate_result(self) -> SearchStep:
        """Return the result with an estimated objective, without a pass over the rows."""
        raise NotImplementedError

    def get_result(self) -> SearchStep:
        """Return the weights and objective; an estimate, if a pass outlasts the grace period."""
        if self.task.data.is_in_memory:
            return self._evaluate_result()
        try:
            with self.stopping.create_grace_budget():
                return self._evaluate_result()
        except BudgetExhaustedError:
            self._is_estimated = True
            return self._estimate_result()

    def _is_diverging(self, value: float) -> bool:
        return not value <= FINAL_DIVERGENCE_RATIO * self._get_reference_value() and not (
            self.rule.normalizes and math.isfinite(value)
        )

    def finalize_termination(self, termination: Termination) -> Termination:
        """Check the final point for divergence or convergence, and add its gap to `termination`."""
        (theta, value), lookahead = self.get_result(), self.lookahead
        if self._is_estimated and math.isfinite(value):
            note = "The objective is a running estimate: there was no time for another pass."
            return termination._replace(message=f"{termination.message} {note}")
        if (
            not self.method.has_auto_rate
            and not value <= self.initial_value
            and self._is_diverging(value)
        ):
            raise self.make_divergence_error()
        if lookahead is None:
            return termination
        if termination.status not in ("stopped", "timeout"):
            lookahead.advance_search(
                theta, value, self.log.epoch - self.log.first_epoch, is_final=True
            )
        if (
            lookahead.objective is None
            or (result := lookahead.result) is None
            or result.status == "budget"
        ):
            if value > lookahead.best_search_value:
                gap = (value - lookahead.best_search_value) * self.objective_scale
                gap_note = f"The objective is at least {gap:.1e} above the optimum."
                return termination._replace(message=f"{termination.message} {gap_note}")
            return termination
        result = result._replace(gap=max(value - (result.value - result.gap), 0.0))
        is_converged = (
            value <= lookahead.get_target_value(self.tolerances.tol)
            and termination.status != "stopped"
        )
        if is_converged or result.status == "unbounded":
            return solver.make_termination(lookahead.objective, result, self.objective_scale)
        gap = result.gap * self.objective_scale
        message = f"{termination.message} The objective is about {gap:.1e} above the optimum"
        message += "." if termination.status == "stopped" else ", which method='auto' would reach."
        return Termination(termination.status, message, gap, result.is_bound)
