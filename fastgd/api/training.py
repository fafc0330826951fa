"""`train`: fit a user's model with the same descents as `fit`."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from fastgd import budget, checks
from fastgd.api.callbacks import Step
from fastgd.api.docstrings import fill_docstring
from fastgd.api.one_shot_run import OneShotRun, note_row_counts
from fastgd.api.result import Result
from fastgd.api.trained import Trained
from fastgd.api.training_run import TrainingRun, build_initial_result, build_model
from fastgd.data.batches import BlockSource
from fastgd.data.cluster_rows import open_block_source
from fastgd.data.column_order import ColumnOrder
from fastgd.nonlinear.start_points import build_bounds_array
from fastgd.notices import warn_unconverged
from fastgd.optimize.interruption import ensure_interrupt_result, handle_interrupt
from fastgd.optimize.methods import Batch, DescentMethod, MiniBatch, as_method
from fastgd.optimize.stopping import StoppingCriteria, StopRule, ToleranceOption
from fastgd.optimize.termination import (
    INTERRUPTED,
    Termination,
    make_timeout_termination,
    should_warn,
)
from fastgd.runtime.memory import Array
from fastgd.runtime.thread_pool import resolve_thread_count
from fastgd.training.auto_method import choose_method, choose_trainer
from fastgd.training.buffer_layout import BufferLayout
from fastgd.training.first_pass import FirstPass
from fastgd.training.full_batch import FullBatchTrainer
from fastgd.training.metric import Metric
from fastgd.training.model_options import as_model_options
from fastgd.training.model_tree import ModelTree
from fastgd.training.one_shot import OneShotTrainer, limit_to_one_epoch, open_stream
from fastgd.training.row_errors import name_missing_index
from fastgd.training.step_method import build_batch_loss
from fastgd.training.stochastic import StochasticTrainer
from fastgd.training.trainer import PreviousRun, Trainer, TrainingSetup

_GRACE_FRACTION = 0.2  # Of the grace period, so that a round which is nearly done is not discarded.


def _split_validation(
    source: BlockSource, validation: Any, columns: ColumnOrder, seed: int
) -> tuple[BlockSource, BlockSource | None]:
    if validation is None:
        return source, None
    if isinstance(validation, numbers.Number):
        return source.split_holdout(
            checks.check_real("validation", validation, 0.0, 1.0, brackets="()"), seed
        )
    # The data is read first, since the first table defines the order of the columns.
    training_shapes = [array.shape[1:] for array in source.first_block.arrays]
    validation_source = open_block_source("validation", validation, columns)
    validation_shapes = [array.shape[1:] for array in validation_source.first_block.arrays]
    if training_shapes != validation_shapes:
        raise ValueError(
            f"validation has rows of shapes {validation_shapes}, but data has {training_shapes}"
        )
    return source, validation_source


def _read_model(params: Any, state: Any) -> tuple[ModelTree, list[Array]]:
    """Return the structure and the leaves of the start. A result continues with its own state."""
    if isinstance(params, Trained) and params.state is not None:
        structure = ModelTree(params.x, params.state)
        if state is not None:
            ModelTree(params.x, state).encode_state(params.state, "params.state")
        return structure, structure.extract_model(params.x, params.state)
    params = params.x if isinstance(params, Result) else params
    structure = ModelTree(params, state)
    return structure, structure.extract_model(params, state)


def _build_bounds(bounds: Any, structure: ModelTree) -> Array:
    """Return the lower and the upper bounds of the flattened model. State has none."""
    parameters, limits = structure.parameters, np.outer([-np.inf, np.inf], np.ones(structure.stop))
    span = slice(parameters.stop)
    limits[:, span] = build_bounds_array(bounds, parameters.stop, parameters)[:, span]
    return limits


def _bind_metric(
    function: Callable[..., float] | None,
    rows: BlockSource | None,
    layout: BufferLayout,
    dtypes: list[Any],
) -> Callable[[Array], float] | None:
    if function is None or rows is None:
        return None
    metric = Metric(function, rows)
    return lambda theta: metric.compute_score(*build_model(layout, dtypes, theta, copy=True))


def _create_trainer(setup: TrainingSetup, *, is_automatic: bool) -> Trainer:
    if is_automatic:
        return choose_trainer(setup)
    return FullBatchTrainer(setup) if isinstance(setup.method, Batch) else StochasticTrainer(setup)


@ensure_interrupt_result
@fill_docstring
def train(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    *,
    method: str | DescentMethod = "auto",
    bounds: Any = None,
    validation: Any = None,
    metric: Callable[..., float] | None = None,
    state: Any = None,
    weight_decay: Any = 0,
    clip_norm: float | None = None,
    learning_rate_factor: Any = 1,
    max_epochs: int | None = None,
    stop: StopRule = "optimum",
    tol: ToleranceOption = "auto",
    max_time: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    callback: Callable[[Step], bool | None] | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Trained:
    """Train any model on rows of data by gradient descent.

    Parameters
    ----------
    loss : callable
        `loss(params, *batch)`: the mean loss of a batch, in plain Python and NumPy. It may draw
        from NumPy's random generators. If it has the keyword parameter `training`, that is True in
        a step and False in evaluation.
    params : float, array-like, nested dicts, lists and tuples of them, or Trained
        The initial parameters, or a result to resume. If all arrays are float32, so is the
        arithmetic.
    data : tuple of array-like, or iterable
        Arrays with equal row counts, or a re-iterable of such tuples. An iterator of them gives
        one epoch. Integer arrays keep their type, and may index the parameters. A SciPy sparse
        matrix may be used as in `x @ W`.
    method : str, Batch, MiniBatch or SGD, default="auto"
        "auto", which tunes Adam on mini-batches to the data; or "batch", "minibatch" or "sgd".
    bounds : tuple or dict, optional
        `(lower, upper)`, each one number or structured like `params`; or a dict of such pairs.
    validation : float, tuple or iterable, optional
        A fraction of the rows, or more data, for early stopping at the best parameters.
    metric : callable, optional
        `metric(params, *validation_data)`, in plain Python; lower is better. It replaces the
        validation loss. It also receives `state` if it has that keyword parameter.
    state : array-like or nested containers of them, optional
        Arrays that are not trained, such as running means. `loss` is then called with
        `state=state`, and returns `(value, new_state)`. A resumed result keeps its own state.
    weight_decay : float or dict, default=0
        Each step also subtracts learning rate x `weight_decay` x parameter, so with Adam this is
        AdamW. A dict gives it by parameter name, with `...` for the rest.
    clip_norm : float, optional
        The largest global norm of the gradient, before the update rule.
    learning_rate_factor : float or dict, default=1
        A factor on the learning rate, like `weight_decay`. 0 freezes a parameter.
    {max_epochs}
    stop : {"optimum", "step", "loss"}, default="optimum"
        "optimum" ends once the loss has stopped decreasing. With "step" or "loss", `tol` bounds the
        step or the decrease in the loss.
    {tol}
    {max_time}
    {seed}
    {threads}
    callback : callable, optional
        Called with a `Step` after each epoch. Returning True ends the run. It may change values
        that `loss` reads.
    {progress}

    Returns
    -------
    Trained
        The trained parameters as `x`, and how the run ended.

    Raises
    ------
    {run_errors}

    Examples
    --------
    >>> import numpy as np
    >>> import fastgd
    >>> x = np.linspace(-1, 1, 64)
    >>> def loss(w, x, y):
    ...     return np.mean((w * x - y) ** 2)
    >>> round(float(fastgd.train(loss, 0.0, (x, 3 * x)).x), 2)
    3.0
    """
    stopping = StoppingCriteria.from_options(stop, tol, max_epochs, max_time)
    resolved_method = as_method(method, [])
    seed, threads = checks.check_integer("seed", seed, 0), resolve_thread_count(threads)
    checks.check_callback_and_progress(callback, progress)
    checks.check_callable("loss", loss)
    if metric is not None:
        checks.check_callable("metric", metric)
        if validation is None:
            raise ValueError("metric needs validation: a fraction of the rows, or more data")
    previous = params if isinstance(params, Trained) else None
    # It ended before its first step.
    if previous and not previous._checkpoint.buffers["theta"].size:
        previous = None
    previous_run = (
        PreviousRun(previous.objective, previous.history, previous._checkpoint)
        if previous
        else None
    )
    structure, start = _read_model(params, state)
    options = as_model_options(
        structure.parameters,
        seed=seed,
        clip_norm=clip_norm,
        weight_decay=weight_decay,
        learning_rate_factor=learning_rate_factor,
    )
    values, dtypes, bounds_array = start, [value.dtype for value in start], None
    if bounds is not None:
        bounds_array = _build_bounds(bounds, structure)
        values = [*map(np.clip, values, *map(structure.split_vector, bounds_array), strict=True)]
    descent = MiniBatch(rule="adam") if isinstance(resolved_method, str) else resolved_method
    columns, stream = ColumnOrder(), None
    if isinstance(data, Iterator):
        stopping = limit_to_one_epoch(stopping, max_epochs, descent, validation)
        stream = open_stream(data, columns, descent, stopping.deadline)
    first_pass: FirstPass | None = None
    training_run: TrainingRun | None = None

    def build_result(termination: Termination) -> Trained:
        if training_run and not training_run.trainer.has_diverged:
            return training_run.build_result(termination)
        copies = [np.array(value, dtype) for value, dtype in zip(values, dtypes, strict=True)]
        result = build_initial_result(structure, copies, previous, descent, first_pass, termination)
        return note_row_counts(result, 0, stream.row_count) if stream else result

    with handle_interrupt(lambda _: build_result(INTERRUPTED), stopping):
        work_budget = stopping.create_grace_budget(_GRACE_FRACTION)
        try:
            with work_budget:
                source = stream.prefix if stream else open_block_source("data", data, columns)
                source, validation_source = _split_validation(source, validation, columns, seed)
            descent = choose_method(source) if isinstance(resolved_method, str) else resolved_method
            with work_budget, name_missing_index(source):
                batch_loss, step_method = build_batch_loss(
                    loss, structure, start, options, source, descent, threads
                )
            first_pass = FirstPass(batch_loss, source, work_budget)
            setup = TrainingSetup(
                batch_loss,
                values,
                bounds_array,
                source,
                validation_source,
                step_method,
                stopping,
                seed,
                previous_run,
                first_pass,
                _bind_metric(metric, validation_source, batch_loss, dtypes),
            )
            with work_budget, name_missing_index(source, validation_source):
                if stream:
                    training_run = OneShotRun(OneShotTrainer(setup, stream), dtypes, descent.name)
                else:
                    trainer = _create_trainer(setup, is_automatic=isinstance(resolved_method, str))
                    training_run = TrainingRun(trainer, dtypes, descent.name)
                termination = training_run.run_epochs(callback, progress)
        except budget.BudgetExhaustedError:  # Before the first step; `run_epochs` handles its own.
            termination = make_timeout_termination(0, stopping, "epochs")
        result = build_result(termination)
    if should_warn(result.status, stopping):
        warn_unconverged(result.message)
    return result
