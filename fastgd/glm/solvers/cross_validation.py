"""Regularisation paths on all rows and on each cross-validation fold, in parallel threads."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.data.chunked import get_statistics
from fastgd.data.dataset import Dataset
from fastgd.data.folds import Folds, SubsetSelector
from fastgd.glm.objective import make_unscaled_objective
from fastgd.glm.solvers.continuation import CoefAndIntercept, PathSolution, PenaltyGrid
from fastgd.glm.solvers.path import solve_path
from fastgd.glm.task import GLMTask, Penalties
from fastgd.kernels.model.losses import add_losses
from fastgd.optimize.stopping import StoppingCriteria
from fastgd.optimize.termination import Termination
from fastgd.runtime.memory import Array, pad_to_lanes
from fastgd.runtime.thread_pool import run_on_threads

_SLICE_SECONDS = 0.1
_SCORING_BATCH_SIZE = 50


def _compute_mean_losses(task: GLMTask, weights: list[CoefAndIntercept], data: Dataset) -> Array:
    objective = make_unscaled_objective(replace(task, data=data))
    if task.output_count > 1:
        thetas = (objective.from_original_units(*solution_weights) for solution_weights in weights)
        return np.array([objective.evaluate(theta).value for theta in thetas])
    theta = objective.from_original_units(*map(np.concatenate, zip(*weights, strict=True)))
    losses, block_rows = np.zeros(len(theta)), costs.SCORED_ROWS
    for start in range(0, data.row_count, block_rows):
        block = (
            data.take_subset(np.arange(start, min(start + block_rows, data.row_count)))
            if data.row_count > block_rows
            else data
        )
        scores = objective.with_data(block).design.compute_scores(theta)
        y, normalized_weights = np.zeros((2, pad_to_lanes(block.row_count)))
        y[: block.row_count] = block.select_rows(block.targets.y)
        normalized_weights[: block.row_count] = block.normalized_weights
        if block.targets.offset.size:
            scores[:, : block.row_count] += block.select_rows(block.targets.offset)
        add_losses(
            task.loss.packed,
            scores,
            y,
            normalized_weights * (block.total_weight / data.total_weight),
            losses,
        )
    return losses


class _FoldPath:
    def __init__(self, selectors: tuple[SubsetSelector, SubsetSelector]) -> None:
        self.selectors, self.losses, self.holdout_weight = selectors, list[float](), 0.0
        self.last_weights: CoefAndIntercept | None = None

    def solve_path(
        self, paths: CrossValidatedPaths, task: GLMTask, strengths: Array
    ) -> Iterator[None]:
        """Solve each strength on the training rows, score it on the holdout, and yield."""
        training_data, holdout_data = (
            task.data.map_and_recount(selector) for selector in self.selectors
        )
        assert training_data is not None
        assert holdout_data is not None
        self.holdout_weight = holdout_data.total_weight
        task = replace(task, data=training_data, statistics=get_statistics(training_data))
        unpenalized = replace(task.without_data(), penalties=Penalties(), intercept=True)
        unscored: list[CoefAndIntercept] = []
        solutions = solve_path(
            task, paths.make_penalty_grid(task), strengths, paths.stopping, self.last_weights
        )
        for solved_count, solution in enumerate(solutions, 1):
            if solution.termination.status == "timeout":
                raise budget.BudgetExhaustedError
            self.last_weights = solution.weights
            unscored.append(self.last_weights)
            if len(unscored) == _SCORING_BATCH_SIZE or solved_count == strengths.size:
                self.losses += holdout_data.average(
                    partial(_compute_mean_losses, unpenalized, unscored)
                ).tolist()
                unscored = []
            yield


class HeldOutLoss(NamedTuple):
    """For each strength on all the rows; NaN for one that the folds have not reached."""

    mean: Array
    standard_error: Array
    fold_count: int


class CrossValidatedPaths:
    """A `Solver` for the paths of all rows and of each fold. Each solution counts as one epoch."""

    first_epoch, loss = 0, math.nan

    def __init__(
        self,
        task: GLMTask,
        make_penalty_grid: Callable[[GLMTask], PenaltyGrid],
        folds: Folds | None,
        stopping: StoppingCriteria,
    ) -> None:
        self.task, self.make_penalty_grid, self.stopping = task, make_penalty_grid, stopping
        self.penalty_grid = make_penalty_grid(task)
        self.folds = [_FoldPath(selectors) for selectors in folds.selectors] if folds else []
        is_parallel = (
            self.folds and task.data.is_in_memory and task.data.work >= costs.FOLD_THREAD_WORK
        )
        self.thread_count = task.data.thread_count if is_parallel else 1
        self.strengths, self.solutions = np.empty(0), list[PathSolution]()
        self.epoch = self.last_epoch = 0
        self._pending_paths: deque[Iterator[None]] = deque()

    @property
    def log(self) -> CrossValidatedPaths:
        return self

    def _solve_full_path(self, task: GLMTask, strengths: Array) -> Iterator[None]:
        start = self.solutions[-1].weights if self.solutions else None
        for solution in solve_path(task, self.penalty_grid, strengths, self.stopping, start):
            self.solutions.append(solution)
            self.loss = solution.value
            yield

    def add_strengths(self, strengths: Array) -> None:
        """Queue further `strengths`, which are decreasing and smaller than the previous ones."""
        task, self.strengths = self.task, np.append(self.strengths, strengths)
        if self.folds and isinstance(task.data, Dataset):
            data = task.data.to_row_major()  # Otherwise each fold would copy X.
            task = replace(task, data=Dataset(data.matrix, data.targets, 1, data.row_indices))
        self._pending_paths += [
            self._solve_full_path(task, strengths),
            *(fold.solve_path(self, task, strengths) for fold in self.folds),
        ]
        self.last_epoch += strengths.size * (1 + len(self.folds))

    def _advance_paths(self, slice_end: float, steps: list[None]) -> None:
        while time.monotonic() < slice_end:
            try:
                path_iterator = self._pending_paths.popleft()
            except IndexError:
                return
            for _ in path_iterator:
                steps.append(None)  # Unlike `+=`, this is atomic.
                if time.monotonic() > slice_end:
                    # Resume it first, to minimise the number of paths in progress.
                    self._pending_paths.appendleft(path_iterator)
                    return

    def advance(self, epochs: int) -> Termination | None:
        slice_end, steps = time.monotonic() + _SLICE_SECONDS, list[None]()
        with budget.BudgetedFunction(partial(self._advance_paths, slice_end, steps)) as advance:

            @np.errstate(all="ignore")
            def run_pending_paths() -> None:
                try:
                    advance()
                except KeyboardInterrupt:
                    advance.cancel()  # `run_on_threads` waits for the other threads.
                    raise

            run_on_threads(run_pending_paths, self.thread_count)
        self.epoch += len(steps)
        return None

    @property
    def is_complete(self) -> bool:
        completions = len(self.solutions), *(len(fold.losses) for fold in self.folds)
        return (
            min(completions) == self.strengths.size
            and self.solutions[-1].termination.status != "timeout"
        )

    def summarize_holdout_loss(self) -> HeldOutLoss | None:
        """In an incomplete run, over the folds and strengths that cover the most fits."""
        lengths = np.sort([len(fold.losses) for fold in self.folds])[::-1]
        if not (self.solutions and lengths.any()):
            return None
        lengths = np.minimum(lengths, len(self.solutions))
        strength_count = lengths[np.argmax(lengths * np.arange(1, lengths.size + 1))]
        folds = [fold for fold in self.folds if len(fold.losses) >= strength_count]
        losses = np.array([fold.losses[:strength_count] for fold in folds])
        weights = [fold.holdout_weight for fold in folds]
        mean, variance = np.full((2, len(self.solutions)), math.nan)
        mean[:strength_count] = np.average(losses, 0, weights)
        variance[:strength_count] = np.average((losses - mean[:strength_count]) ** 2, 0, weights)
        return HeldOutLoss(mean, np.sqrt(variance / max(len(folds) - 1, 1)), len(folds))
