"""One run of `train`: its epochs with the user's callback, and its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from fastgd import budget
from fastgd.api.callbacks import ReadOnlyCallback, Step
from fastgd.api.trained import Trained
from fastgd.data.batches import BlockSource
from fastgd.kernels.loops.batch_descent import BATCH_STATE_DTYPE
from fastgd.kernels.loops.steppers import COUNTERS_DTYPE
from fastgd.optimize.methods import Batch, DescentMethod
from fastgd.optimize.plateau import PlateauDetector
from fastgd.optimize.report import History
from fastgd.optimize.run_loop import EpochCallback, run_solver
from fastgd.optimize.termination import (
    INTERRUPTED,
    Termination,
    interpret_callback_result,
    make_timeout_termination,
)
from fastgd.runtime.memory import Array
from fastgd.training.buffer_layout import BufferLayout
from fastgd.training.first_pass import FirstPass
from fastgd.training.model_tree import ModelTree
from fastgd.training.outcome import build_outcome
from fastgd.training.trainer import Trainer, TrainerCheckpoint


def build_model(
    layout: BufferLayout, dtypes: list[Any], theta: Array, *, copy: bool = False
) -> tuple[Any, Any]:
    """Return the parameters and the state in the buffer `theta`, as the user passed them."""
    arrays_and_dtypes = zip(layout.split_buffer(theta), dtypes, strict=True)
    return layout.structure.assemble_model(
        array.astype(dtype, copy=copy)[()] for array, dtype in arrays_and_dtypes
    )


@dataclass
class TrainingRun:
    trainer: Trainer
    dtypes: list[Any]
    method_name: str
    # The effects of the latest call of the callback.
    loss_changed: bool = False
    callback_termination: Termination | None = None

    def invoke_callback(self, callback: Callable[[Step], bool | None]) -> Termination | None:
        trainer, log = self.trainer, self.trainer.log
        x, state = build_model(
            trainer.batch_loss, self.dtypes, trainer.get_current_theta(), copy=True
        )
        validation = trainer.validator.latest_loss if trainer.validator else None
        with budget.suspend_budget():  # The callback may call fastgd itself.
            callback_result = callback(
                Step(log.epoch, trainer.objective_scale * log.loss, x, validation, state)
            )
        self.loss_changed = not isinstance(callback, ReadOnlyCallback) and trainer.reload_loss()
        self.callback_termination = interpret_callback_result(callback_result)
        return self.callback_termination

    def run_epochs(
        self, callback: Callable[[Step], bool | None] | None, progress: bool | Literal["auto"]
    ) -> Termination:
        trainer, epoch_callbacks = self.trainer, list[EpochCallback]()
        if trainer.validator:
            epoch_callbacks.append(trainer.check_validation)
        if callback:
            epoch_callbacks.append(partial(self.invoke_callback, callback))
        try:
            if trainer.validator:
                trainer.check_validation()
            while True:
                self.loss_changed = False
                termination = run_solver(trainer, trainer.stopping, epoch_callbacks, progress)
                # Convergence on a loss that the callback has since changed does not count.
                if not (self.loss_changed and termination.status == "converged"):
                    return termination
                if self.callback_termination:
                    return self.callback_termination
        except budget.BudgetExhaustedError:
            return make_timeout_termination(
                trainer.log.epoch - trainer.log.first_epoch, trainer.stopping, "epochs"
            )

    def select_objective_rows(self) -> BlockSource:
        return self.trainer.source

    def build_result(self, termination: Termination) -> Trained:
        trainer = self.trainer
        method = self.trainer.method
        is_interrupted = termination is INTERRUPTED
        is_cut_short = is_interrupted or termination.status == "timeout"
        theta, value, audit, termination = build_outcome(
            trainer,
            self.select_objective_rows(),
            termination,
            self.dtypes,
            is_cut_short=is_cut_short,
        )
        if not is_interrupted:
            with trainer.stopping.create_grace_budget():
                trainer.check_divergence(audit.traced)
        label = (
            method.label.replace("auto", f"{trainer.plateau.rate:.2g}")
            if trainer.plateau.rate
            else method.label
        )
        x, state = build_model(trainer.batch_loss, self.dtypes, theta)
        return Trained(
            x=x,
            state=state,
            objective=trainer.objective_scale * value,
            steps=trainer.log.epoch,
            status=termination.status,
            message=termination.message,
            method=self.method_name,
            history=trainer.log.build_history(
                lambda losses: trainer.objective_scale * losses, theta, np.asarray
            ),
            gap=termination.gap and trainer.objective_scale * termination.gap,
            compiled=True,
            _flat_x=np.empty(0),
            _method_label=label,
            _checkpoint=trainer.make_checkpoint(audit.traced),
        )


def build_initial_result(
    structure: ModelTree,
    values: list[Array],
    previous: Trained | None,
    method: DescentMethod,
    first_pass: FirstPass | None,
    termination: Termination,
) -> Trained:
    """Return the start `values` as the result of a run that ended before its first step."""
    x, model_state = structure.assemble_model(value[()] for value in values)
    objective, note = math.nan, " No row was read, so objective was not evaluated."
    if first_pass:
        objective, row_count = first_pass.estimate_objective(values)
        objective *= row_count if method.uses_sum_reduction else 1
        note = "" if first_pass.is_complete else f" objective is from the first {row_count:,} rows."
    if previous and note:
        objective, note = previous.objective, " objective is that of the resumed result."
    message = termination.message + note
    if previous:
        scalars = {"traced_objective": previous.objective} | previous._checkpoint.scalars
        checkpoint = replace(previous._checkpoint, scalars=scalars)
        return replace(
            previous,
            x=x,
            state=model_state,
            objective=objective,
            status=termination.status,
            message=message,
            gap=None,
            _checkpoint=checkpoint,
        )
    # The empty "theta" buffer marks a run that has no state to resume.
    state = np.zeros((), BATCH_STATE_DTYPE if isinstance(method, Batch) else COUNTERS_DTYPE)
    scalars = dict(zip(state.dtype.names or (), state.item(), strict=True))
    scalars |= {"rows": 1, "plateau": tuple(PlateauDetector(objective, objective)), "seed": 0}
    return Trained(
        x=x,
        state=model_state,
        objective=objective,
        steps=0,
        status=termination.status,
        message=message,
        method=method.name,
        history=History(np.zeros(1, np.int64), np.array([objective])),
        compiled=True,
        _flat_x=np.empty(0),
        _method_label=method.label,
        _checkpoint=TrainerCheckpoint(method, scalars, {"theta": np.zeros((1, 0))}),
    )
