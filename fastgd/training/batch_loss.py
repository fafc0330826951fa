"""A user's loss(params, *batch), bound to rows and buffers, and its passes over the rows."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Unpack

import numpy as np

from fastgd import budget, costs
from fastgd.compiler.programs.step import BUFFER_REGIONS, StepProgram
from fastgd.compiler.programs.step_graph import StepProperties
from fastgd.compiler.programs.step_settings import (
    MASKED_COUNT,
    POSITION_OFFSET,
    get_pass_counter,
    pack_settings,
)
from fastgd.data.batches import BlockSource, RowBlock, align_to_batches
from fastgd.data.chunked import Combine
from fastgd.data.cluster_rows import ClusterRows
from fastgd.kernels.loops.training import (
    ACCUMULATOR_COUNT,
    ERROR_BATCH_START,
    ERROR_CODE,
    BatchRoutine,
    CompiledBatches,
    run_loss_pass,
)
from fastgd.runtime.memory import Array, allocate_aligned
from fastgd.runtime.thread_pool import describe_pool, wake_workers
from fastgd.training import remote_passes, row_errors
from fastgd.training.buffer_layout import BufferLayout
from fastgd.training.model_options import ModelOptions
from fastgd.training.model_tree import ModelTree
from fastgd.training.python_loss import CallContext, PythonLoss
from fastgd.training.step_compiler import StepCompiler, StepOptions

_DEFAULT_OPTIONS = ModelOptions()
_ROUND_OFFSET = 2**40  # Between the positions of two passes that need different random draws.

# function(loss, buffers, blocks, index of their first batch), over blocks of full batches.
type PassFunction[R] = Callable[[BatchLoss, dict[str, Array], Iterable[RowBlock], int], R]


def get_evaluation_context(block: RowBlock, position: int = 0) -> CallContext:
    """Return the context in which a pass evaluates the batch at `position` in `block`."""
    return CallContext(counter=get_pass_counter(block.row_offset + position))


def _sum_blocks(
    gradient_scale: float,
    loss: BatchLoss,
    buffers: dict[str, Array],
    blocks: Iterable[RowBlock],
    _: int,
    *,
    is_training: bool = False,
) -> float:
    return sum(loss.sum_loss(x, buffers, gradient_scale, is_training=is_training) for x in blocks)


class BatchLoss(BufferLayout):
    """A compiled batch loss, over buffers of its own layout."""

    def __init__(
        self,
        loss: Callable[..., object],
        structure: ModelTree,
        batch_size: int,
        thread_count: int,
        options: ModelOptions = _DEFAULT_OPTIONS,
        *,
        is_float32: bool = False,
        aligned: bool = False,
    ) -> None:
        super().__init__(structure, is_float32=is_float32, aligned=aligned)
        self.batch_size, self.thread_count = batch_size, thread_count
        self.python_loss = PythonLoss(loss, structure, options.seed, is_float32=is_float32)
        # A layout of its own: a reference cycle would delay the release of the workspaces.
        layout = BufferLayout(structure, is_float32=is_float32, aligned=aligned)
        self.compiler = StepCompiler(self.python_loss, layout, options)
        self._step_properties: StepProperties | None = None
        self.options, self._round_number = options, 0
        self.settings = pack_settings(
            options.seed, options.clip_norm or 0.0, options.rate_factors, options.weight_decays
        )
        self.accumulators = allocate_aligned(ACCUMULATOR_COUNT)
        # The relative tolerance between the mean loss in Python and that of the trace.
        self.mean_tolerance = 1e-3 if is_float32 else 1e-6

    def get_program(
        self,
        block: RowBlock,
        theta: Array,
        gradient_scale: float = 1.0,
        **options: Unpack[StepOptions],
    ) -> StepProgram:
        """Return the program for a full batch of `block`."""
        row_count = min(self.batch_size, block.size)
        return self.compiler.get_step(block, row_count, theta, gradient_scale, **options).program

    def compile_training_step(
        self,
        block: RowBlock,
        theta: Array,
        gradient_scale: float = 1.0,
        **options: Unpack[StepOptions],
    ) -> StepProgram:
        """Return the program for a full batch. Raise if it ignores a parameter or the data."""
        program = self.get_program(block, theta, gradient_scale, **options)
        for k, leaf in enumerate(self.structure.leaves):
            if (
                self.compiler.updates[k].is_trained
                and k not in program.properties.trained_parameters
            ):
                raise ValueError(
                    f"loss never reads {leaf.name}, or has no gradient with respect to it; use it, "
                    "or leave it out of params"
                )
        if not program.properties.arrays:
            raise ValueError("loss reads none of its batch; it must use what follows params")
        self._step_properties = program.properties
        return program

    def bind_batches(
        self,
        block: RowBlock,
        buffers: dict[str, Array],
        *,
        sums: bool = False,
        **options: Unpack[StepOptions],
    ) -> CompiledBatches:
        """Bind the routines to `block` and `buffers`.

        The result holds only addresses, so the caller must keep both alive. A pass has the
        random draws of the block that was bound last.
        """
        position_offset = block.row_offset + self._round_number * _ROUND_OFFSET
        self.settings.view(np.int64)[POSITION_OFFSET] = position_offset
        buffer_addresses = [buffers[x].ctypes.data if x in buffers else 0 for x in BUFFER_REGIONS]
        data_addresses, strides = block.locate_arrays()
        full_size, routines, max_worker_count = min(self.batch_size, block.size), [], 0
        # The last batch shares the first one's routine, unless it is shorter.
        for row_count in dict.fromkeys([full_size, block.size % full_size or full_size]):
            scale = float(row_count if sums else 1)
            step = self.compiler.get_step(block, row_count, buffers["theta"], scale, **options)
            program = step.program.program
            worker_count = min(self.thread_count, program.partition_count) - 1
            addresses = [
                *buffer_addresses,
                self.settings.ctypes.data,
                *step.addresses,
                *data_addresses,
            ]
            addresses += *describe_pool(worker_count), *strides
            routines.append(
                BatchRoutine(
                    program.executable.entry_point, np.array(addresses, np.int64), row_count
                )
            )
            max_worker_count = max(max_worker_count, worker_count)
        return CompiledBatches(
            block.row_indices, routines[0], routines[-1], self.accumulators, max_worker_count
        )

    def iterate_blocks(self, source: BlockSource) -> Iterator[RowBlock]:
        return (
            source.iterate_blocks()
            if source.in_memory_block
            else align_to_batches(source.iterate_blocks(), self.batch_size)
        )

    def export_traces(self, rows: ClusterRows, theta: Array, modes: Iterable[bool]) -> BatchLoss:
        """Return a copy to send to workers, for the batches of `rows` in these `training` modes."""
        row_count, exported = sum(rows.data.sizes), copy.copy(self)
        full_size = min(self.batch_size, row_count)
        sizes = dict.fromkeys([full_size, row_count % full_size or full_size])
        exported.compiler = self.compiler.export_traces(rows.first_block, theta, sizes, modes)
        exported.thread_count = 1  # The worker's other threads run other tasks.
        del exported.python_loss
        return exported

    def create_replica(self) -> BatchLoss:
        """Return a copy of an exported loss, with its own scratch memory, for one task."""
        replica = copy.copy(self)
        replica.compiler, replica.settings = copy.copy(self.compiler), self.settings.copy()
        replica.settings[MASKED_COUNT] = 0
        replica.accumulators = allocate_aligned(ACCUMULATOR_COUNT)
        return replica

    def reduce_batches[R](
        self,
        source: BlockSource,
        buffers: dict[str, Array],
        function: PassFunction[R],
        combine: Combine[R],
        modes: Iterable[bool] = (False,),
    ) -> R:
        """Apply `function` to all the batches: in one call, or on a cluster to each block's."""
        if not isinstance(source, ClusterRows):
            return function(self, buffers, self.iterate_blocks(source), 0)
        exported = self.export_traces(source, buffers["theta"], modes)
        batches = source.get_batches(self.batch_size)
        return remote_passes.run_pass(self, exported, batches, buffers, function, combine)

    def sweep_slices(
        self,
        block: RowBlock,
        buffers: dict[str, Array],
        gradient_scale: float = 0.0,
        *,
        is_training: bool = False,
    ) -> Iterator[tuple[float, int]]:
        """Yield the total loss and the row count of each slice, and poll the budget in between."""
        options = StepOptions(computes_gradient=True) if "gradient" in buffers else StepOptions()
        if is_training:
            options["is_training"] = True
        batches = self.bind_batches(block, buffers, **options)
        work = self.get_program(block, buffers["theta"], **options).work
        step = (1 + costs.PASS_SLICE_WORK // work) * self.batch_size
        for start in range(0, block.size, step):
            wake_workers(batches.worker_count)
            stop = min(start + step, block.size)
            yield run_loss_pass(batches, start, stop, gradient_scale), stop - start
            budget.charge_work(0)

    def sum_loss(
        self,
        block: RowBlock,
        buffers: dict[str, Array],
        gradient_scale: float = 0.0,
        *,
        is_training: bool = False,
    ) -> float:
        """Return the loss summed over `block`.

        Add `gradient_scale` times each row's gradient to `buffers["gradient"]`, if it exists.
        """
        slices = self.sweep_slices(block, buffers, gradient_scale, is_training=is_training)
        return sum(total for total, _ in slices)

    def compute_mean_loss(
        self, source: BlockSource, theta: Array, gradient: Array | None = None
    ) -> float:
        """Return the mean loss over all rows.

        Fill `gradient` if given; otherwise validate the rows.
        """
        buffers, gradient_scale = {"theta": theta}, 1 / (source.row_count or 1)
        if gradient is not None:
            buffers["gradient"], gradient[:] = gradient, 0.0
        total = self.reduce_batches(
            source, buffers, partial(_sum_blocks, gradient_scale), operator.add
        )
        self.raise_recorded_error(source, theta)
        return total / (source.row_count or 1)

    def average_rounds(self, evaluate: Callable[[], float], round_count: int) -> float:
        """Return the mean of `round_count` calls of `evaluate`, each with other random draws."""
        total = 0.0
        try:
            for self._round_number in range(round_count):
                total += evaluate()
        finally:
            self._round_number = 0
        return total / round_count

    def get_trained_mask(self) -> Array:
        """Return which entries of the flattened model are trained."""
        sizes = [size for _, size in self.spans]
        return np.repeat([update.is_trained for update in self.compiler.updates], sizes)

    def search_rows(
        self,
        source: BlockSource,
        theta: Array,
        find_error: PassFunction[ValueError | None],
        modes: Iterable[bool] = (False,),
    ) -> ValueError | None:
        """Return the first result of `find_error`, on blocks that know their rows' indices.

        Their batches have the sizes that training uses.
        """
        buffers = {"theta": theta}
        if not isinstance(source, ClusterRows):
            return find_error(self, buffers, self._iterate_searched_rows(source), 0)
        exported = self.export_traces(source, theta, modes)
        blocks = source.pad_blocks(min(self.batch_size, sum(source.data.sizes)))
        return remote_passes.run_pass(
            self, exported, blocks, buffers, find_error, row_errors.get_first_error
        ) or find_error(self, buffers, source.fetch_short_batch(self.batch_size), 0)

    def _iterate_searched_rows(self, source: BlockSource) -> Iterator[RowBlock]:
        if all_rows := source.in_memory_block:
            yield all_rows
            return
        for block in source.iterate_blocks():  # Training fills a chunk's last batch from the next.
            yield block.pad_rows(min(self.batch_size, source.row_count or self.batch_size))
        for last_batch in deque(self.iterate_blocks(source), maxlen=1):
            if last_batch.size < self.batch_size:
                row_offset = block.row_offset + len(block.arrays[0]) - last_batch.size
                yield last_batch._replace(row_offset=row_offset)

    def validate_training_inputs(self, source: BlockSource, block: RowBlock, theta: Array) -> None:
        """Make a pass with `training=True`, if a step reads or indexes more than evaluation."""
        step, evaluation = self._step_properties, self.get_program(block, theta).properties
        if step and (step.arrays, step.indices) != (evaluation.arrays, evaluation.indices):
            sum_blocks = partial(_sum_blocks, 0.0, is_training=True)
            self.reduce_batches(source, {"theta": theta}, sum_blocks, operator.add, [True])
            self.raise_recorded_error(source, theta, is_training=True)

    def raise_recorded_error(
        self, source: BlockSource, theta: Array, *, is_training: bool = False
    ) -> None:
        """If the compiled code recorded an error, raise ValueError naming the array and the row."""
        if not self.accumulators[ERROR_CODE]:
            return
        array_count = len(source.first_block.arrays)
        names = row_errors.format_array_names(self.python_loss.function, source.name, array_count)
        find_error = partial(_find_row_error, source.name, names, is_training=is_training)
        if error := self.search_rows(source, theta, find_error, [is_training]):
            raise error
        self.accumulators[ERROR_CODE] = 0


def _find_row_error(
    name: str,
    array_names: list[str],
    loss: BatchLoss,
    buffers: dict[str, Array],
    blocks: Iterable[RowBlock],
    _: int,
    *,
    is_training: bool,
) -> ValueError | None:
    def find_invalid_batch(block: RowBlock, order: Array) -> int | None:
        """Return the index in `order` of the first batch that records an error, or None."""
        loss.accumulators[ERROR_CODE] = 0
        loss.sum_loss(block._replace(row_indices=order), buffers, is_training=is_training)
        return int(loss.accumulators[ERROR_BATCH_START]) if loss.accumulators[ERROR_CODE] else None

    for block in blocks:
        find_batch = partial(find_invalid_batch, block)
        order, batch_size = block.get_row_indices(), min(loss.batch_size, block.size)
        if (location := row_errors.find_invalid_row(order, batch_size, find_batch)) is None:
            continue
        row, row_count = location
        if (code := int(loss.accumulators[ERROR_CODE])) < 0:
            return row_errors.make_value_error(name, block, row, -1 - code, loss.dtype)
        step = loss.compiler.get_step(block, row_count, buffers["theta"], is_training=is_training)
        lookup = step.program.properties.indices[code - 1]
        return row_errors.make_index_error(array_names, block, row, *lookup)
    return None
