"""Tracing a batch loss, and compiling it for each batch size and array format."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from fastgd import budget
from fastgd.compiler.frontend.assignments import AssignmentError
from fastgd.compiler.frontend.branching import BranchingBatchTape
from fastgd.compiler.frontend.errors import describe_trace_error
from fastgd.compiler.frontend.library.sparse_batches import make_sparse_input
from fastgd.compiler.frontend.random_stream import COUNTER_INPUT
from fastgd.compiler.frontend.tape import Tape, Trace
from fastgd.compiler.frontend.tracer import make_input
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.compiler.programs.sparse_rows import SparseFormat
from fastgd.compiler.programs.step import StepProgram, compile_step
from fastgd.compiler.programs.step_spec import ArrayFormat, StepSpec, find_fixed_numbers
from fastgd.data.batches import RowBlock
from fastgd.data.sparse_rows import SparseRows
from fastgd.kernels.model.rules import Rule
from fastgd.notices import emit_warning
from fastgd.runtime.memory import Array
from fastgd.training.broadcast_check import find_outer_broadcast
from fastgd.training.buffer_layout import BufferLayout
from fastgd.training.model_options import ModelOptions
from fastgd.training.python_loss import CallContext, PythonLoss


class StepOptions(TypedDict, total=False):
    """The fields of `StepSpec` that say what a step does with the gradient, except its scale."""

    is_training: bool  # The loss's `training`. It is true by default if there is a `rule`.
    computes_gradient: bool
    rule: Rule
    is_bounded: bool
    is_tuned: bool


class CompiledStep(NamedTuple):
    program: StepProgram
    memory: tuple[Array, Array]  # The workspace and the constants.
    addresses: list[int]  # Of `memory`.


class LossModes(NamedTuple):
    differs_in_training: bool  # Whether the argument `training` changes the trace.
    draws_numbers: bool
    draws_in_evaluation: bool


def _get_sparse_format(rows: SparseRows, row_count: int) -> ArrayFormat:
    capacity, expected_length = rows.compute_batch_capacity(row_count), rows.row_lengths.expected
    sparse = SparseFormat(rows.index_dtype, capacity, expected_length, rows.is_matrix)
    return ArrayFormat(rows.dtype, rows.shape[1:], False, sparse)


def _list_formats(block: RowBlock, row_count: int) -> list[tuple[Any, ...]]:
    """Return the fields of each `ArrayFormat`. Plain tuples are several times quicker to build."""
    return [
        _get_sparse_format(a, row_count)
        if isinstance(a, SparseRows)
        else (a.dtype, a.shape[1:], a.ndim == 1 or a[:1].flags.c_contiguous)
        for a in block.arrays
    ]


def _make_batch_tracer(tape: Tape, spec: StepSpec, number: int) -> object:
    dtype, row_shape, _, sparse = spec.formats[number]
    if not sparse:
        return make_input(tape, ("rows", number), (spec.row_count, *row_shape), dtype)
    shape = spec.row_count, row_shape[0]
    return make_sparse_input(
        tape, number, shape, dtype, sparse.capacity, is_matrix=sparse.is_matrix
    )


class _TracedLoss(NamedTuple):
    spec: StepSpec
    is_training: bool
    trace: Trace
    constants: list[Array]

    def is_equal(self, other: _TracedLoss) -> bool:
        are_equal = partial(np.array_equal, equal_nan=True)
        return self.trace == other.trace and all(
            map(are_equal, self.constants, other.constants, strict=True)
        )


class _BudgetedTape(BranchingBatchTape):
    has_fresh_draws = True

    def check_limits(self) -> None:
        budget.charge_work(0)
        super().check_limits()


class StepCompiler:
    """Caches the traces and the compiled steps of one loss."""

    def __init__(
        self, python_loss: PythonLoss, layout: BufferLayout, options: ModelOptions
    ) -> None:
        self.updates, self._is_clipped = (
            options.list_updates(layout.structure),
            bool(options.clip_norm),
        )
        self.python_loss, self.layout, self.warns_of_broadcast = python_loss, layout, True
        self._compiled: dict[tuple[object, ...], CompiledStep] = {}
        self._traces: dict[tuple[object, ...], _TracedLoss] = {}

    def _make_tracers(self, tape: Tape, spec: StepSpec, is_training: bool) -> tuple[object, ...]:
        leaves = [
            make_input(tape, ("input", k), leaf.shape, spec.dtype)
            for k, leaf in enumerate(self.layout.structure.leaves)
        ]
        arrays = [_make_batch_tracer(tape, spec, k) for k in range(len(spec.formats))]
        return leaves, arrays, self.python_loss.get_keywords(len(arrays), is_training=is_training)

    def _trace_loss(
        self, spec: StepSpec, is_training: bool, block: RowBlock, theta: Array
    ) -> _TracedLoss:
        try:
            value = self.python_loss.tracing.trace_on(
                lambda: (
                    tape := _BudgetedTape(),
                    partial(self._make_tracers, tape, spec, is_training),
                )
            )
            value = value.item().astype(FLOAT64)
        except AssignmentError, budget.BudgetExhaustedError:
            raise
        except Exception as error:
            reason = describe_trace_error(error)
        else:
            trace = value.tape.get_trace(value.address)
            if self.warns_of_broadcast and (operation := find_outer_broadcast(trace, spec)):
                self.warns_of_broadcast = False
                emit_warning(
                    f"loss applies {operation} to a column and a vector, which makes a "
                    f"{spec.row_count} x {spec.row_count} square. If one is the predictions and "
                    "the other the targets, give them one shape."
                )
            if any(
                kind == "input" and COUNTER_INPUT in (key or ()) for kind, _, key in trace.forms
            ):
                self.python_loss.random_modes.add(is_training)
            return _TracedLoss(spec, is_training, trace, value.tape.get_constants())
        self.python_loss.evaluate_checked(
            self.layout.split_buffer(theta),
            block.take_rows(np.resize(block.get_row_indices()[: spec.row_count], spec.row_count)),
            CallContext(is_training),
        )
        raise TypeError(
            f"loss cannot be traced, because {reason}. train needs exact gradients: write that "
            "line with NumPy's own functions on whole arrays, and compute beforehand whatever "
            "needs only the data."
        )

    def _get_trace(
        self, spec: StepSpec, is_training: bool, block: RowBlock, theta: Array
    ) -> _TracedLoss:
        # A loss without the parameter `training` has one trace for both.
        keywords = self.python_loss.get_keywords(len(spec.formats), is_training=is_training)
        is_training = bool(keywords.get("training"))
        key = is_training, spec.row_count, *((x.dtype, x.sparse) for x in spec.formats)
        if key not in self._traces:
            self._traces[key] = self._trace_loss(spec, is_training, block, theta)
        return self._traces[key]

    def _make_spec(self, block: RowBlock, row_count: int) -> StepSpec:
        layout = self.layout
        formats = tuple(itertools.starmap(ArrayFormat, _list_formats(block, row_count)))
        spans = zip(layout.spans, layout.structure.leaves, strict=True)
        parameters = tuple((start, leaf.shape) for (start, _), leaf in spans)
        return StepSpec(row_count, formats, parameters, layout.is_float32)

    def describe_modes(self, block: RowBlock, row_count: int, theta: Array) -> LossModes:
        spec = self._make_spec(block, row_count)
        training, evaluation = (self._get_trace(spec, mode, block, theta) for mode in (True, False))
        differs = training is not evaluation and not training.is_equal(evaluation)
        random_modes = self.python_loss.random_modes
        return LossModes(differs, bool(random_modes), False in random_modes)

    def _compile_step(
        self, spec: StepSpec, options: dict[str, Any], block: RowBlock, theta: Array
    ) -> CompiledStep:
        is_training = options.pop("is_training", "rule" in options)
        _, _, trace, constants = self._get_trace(spec, is_training, block, theta)
        if options.get("computes_gradient"):  # Evaluation has one code for all settings.
            options |= {"updates": self.updates, "is_clipped": self._is_clipped}
        spec = spec._replace(**options)
        step = compile_step(trace, spec._replace(fixed_numbers=find_fixed_numbers(constants[0])))
        memory = step.program.allocate_workspace(), step.program.pack_constants(constants)
        return CompiledStep(step, memory, [array.ctypes.data for array in memory])

    def get_step(
        self,
        block: RowBlock,
        row_count: int,
        theta: Array,
        gradient_scale: float = 1.0,
        **options: Unpack[StepOptions],
    ) -> CompiledStep:
        """Return the step for `row_count` rows of `block`."""
        key = row_count, gradient_scale, *_list_formats(block, row_count), *options.items()
        if (step := self._compiled.get(key)) is None:
            spec = self._make_spec(block, row_count)._replace(gradient_scale=gradient_scale)
            step = self._compiled[key] = self._compile_step(spec, {**options}, block, theta)
        return step

    def export_traces(
        self, block: RowBlock, theta: Array, row_counts: Iterable[int], modes: Iterable[bool]
    ) -> ExportedCompiler:
        """Trace batches like those of `block`, for each row count and value of `training`."""
        specs = (self._make_spec(block, row_count) for row_count in row_counts)
        traces = {
            _get_export_key(spec, mode): self._get_trace(spec, mode, block, theta)
            for spec, mode in itertools.product(specs, modes)
        }
        return ExportedCompiler(self, traces)

    def retrace(self, block: RowBlock, theta: Array) -> bool:
        """Trace the loss again, and return whether it has changed.

        If so, every `CompiledBatches` that was bound before is invalid.
        """
        # The first trace of each mode.
        keys = {traced.is_training: key for key, traced in reversed(self._traces.items())}.values()
        with budget.suspend_budget():  # Even the result of a timeout needs the current loss.
            current = {key: self._trace_loss(*self._traces[key][:2], block, theta) for key in keys}
        if all(traced.is_equal(self._traces[key]) for key, traced in current.items()):
            return False
        self._traces, self._compiled = current, {}
        return True


def _get_export_key(spec: StepSpec, is_training: bool) -> tuple[object, ...]:
    capacities = (x.sparse and x.sparse.capacity for x in spec.formats)
    return is_training, spec.row_count, *capacities


class ExportedCompiler(StepCompiler):
    """Compiles traces on a worker, for its processor. It holds neither code nor the user's loss.

    So the loss need not be picklable, and a value that a callback changes reaches the workers.
    """

    def __init__(self, source: StepCompiler, traces: dict[tuple[object, ...], _TracedLoss]) -> None:
        self.layout, self.updates = source.layout, source.updates
        self._is_clipped, self._compiled, self._traces = source._is_clipped, {}, traces

    def __copy__(self) -> ExportedCompiler:
        """Return a compiler whose steps have their own workspaces."""
        return ExportedCompiler(self, self._traces)

    def _get_trace(
        self, spec: StepSpec, is_training: bool, block: RowBlock, theta: Array
    ) -> _TracedLoss:
        if traced := self._traces.get(_get_export_key(spec, is_training)):
            return traced
        raise ValueError(
            f"a batch of {spec.row_count:,} sparse rows may have too many entries for a cluster; "
            "use smaller blocks, or a smaller batch_size"
        )
