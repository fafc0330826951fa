"""A run of `train` on an iterator, whose rows cannot be trained on again if it fails."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from fastgd.api.callbacks import Step
from fastgd.api.trained import Trained
from fastgd.api.training_run import TrainingRun
from fastgd.data.batches import BlockSource
from fastgd.optimize.report import DivergenceError
from fastgd.optimize.termination import Termination
from fastgd.training.one_shot import OneShotTrainer


def note_row_counts(result: Trained, trained_count: int, read_count: int) -> Trained:
    sentence = f"Trained once on {trained_count:,} of the {read_count:,} rows that were read."
    return replace(result, message=f"{result.message} {sentence}")


class OneShotRun(TrainingRun):
    trainer: OneShotTrainer

    def run_epochs(
        self, callback: Callable[[Step], bool | None] | None, progress: bool | Literal["auto"]
    ) -> Termination:
        """An error in a later chunk gets the model so far as its `result`."""
        try:
            return super().run_epochs(callback, progress)
        except DivergenceError:
            raise
        except Exception as error:
            if self.trainer.trained_row_count:
                error.add_note("The model so far is the attribute `result` of this exception.")
                termination = Termination("stopped", f"{type(error).__name__} ended the run.")
                error.result = self.build_result(termination)  # type: ignore[attr-defined]
            raise

    def select_objective_rows(self) -> BlockSource:
        return self.trainer.build_sample()

    def build_result(self, termination: Termination) -> Trained:
        trainer = self.trainer
        result = super().build_result(termination)
        return note_row_counts(result, trainer.trained_row_count, trainer.chunk_stream.row_count)
