"""The input rows of `train`: in-memory arrays or chunks of them, without copies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.data.arrays import as_array, as_floats, check_index_alignment, is_dask, is_sparse
from fastgd.data.chunks import (
    NO_SHUFFLE,
    ChunkReader,
    ChunkSource,
    make_slice_reader,
    make_stream_reader,
)
from fastgd.data.column_order import ColumnOrder
from fastgd.data.dask_source import make_dask_reader
from fastgd.data.holdout import split_row_indices
from fastgd.data.matrix import MAX_ROWS
from fastgd.data.row_selection import ALL_ROWS
from fastgd.data.sparse_rows import RowLengths, SparseRows, as_sparse_rows
from fastgd.runtime.memory import Array

type RowArray = Array | SparseRows


class RowBlock(NamedTuple):
    """A selection of rows from arrays of equal length."""

    arrays: tuple[RowArray, ...]
    row_indices: Array = ALL_ROWS  # The selected rows, in order; empty selects all.
    row_offset: int = 0  # Index of the arrays' first row in the full input.

    @property
    def size(self) -> int:
        return self.row_indices.size or len(self.arrays[0])

    def get_row_indices(self) -> Array:
        return self.row_indices if self.row_indices.size else np.arange(self.size, dtype=np.uint32)

    def take_rows(self, rows: Array) -> tuple[RowArray, ...]:
        return tuple(array[rows] for array in self.arrays)

    def locate_arrays(self) -> tuple[list[int], list[int]]:
        """Return the addresses of the arrays' buffers, and each array's first and last stride."""
        addresses, strides = list[int](), list[int]()
        for array in self.arrays:
            if isinstance(array, SparseRows):
                addresses += (buffer.ctypes.data for buffer in array.buffers)
                strides += 0, 0
            else:
                addresses.append(array.ctypes.data)
                strides += array.strides[0], array.strides[-1]
        return addresses, strides

    def pad_rows(self, batch_size: int) -> RowBlock:
        """Repeat rows to fill the last batch, which would otherwise need its own compiled code."""
        row_count = -(-self.size // batch_size) * batch_size
        return self._replace(row_indices=np.resize(self.get_row_indices(), row_count))

    def select_rows(self, indices: Array) -> RowBlock:
        """Return the rows at `indices` within this block, without copying them."""
        row_indices = (
            self.row_indices[indices] if self.row_indices.size else indices.astype(np.uint32)
        )
        return self._replace(row_indices=row_indices)


def concatenate_batches(batches: Iterable[Sequence[RowArray]]) -> tuple[RowArray, ...]:
    """Return the rows of all `batches`, in new contiguous arrays."""
    return tuple(
        SparseRows.concatenate(parts)
        if isinstance(parts[0], SparseRows)
        else np.ascontiguousarray(np.concatenate(parts))
        for parts in zip(*batches, strict=True)
    )


def _as_dense_rows(name: str, value: object) -> Array:
    array = as_array(name, value)
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise ValueError(f"{name} must hold numbers for each row, but its shape is {array.shape}")
    if array.dtype.kind in "iub":
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    elif array.dtype not in (np.float32, np.float64):
        all_integers = array.dtype == object and all(
            isinstance(x, int | np.integer) for x in array.flat
        )
        array = array.astype(np.int64) if all_integers else as_floats(name, array)
    has_valid_stride = array.ndim <= 2 and array.strides[-1] % array.itemsize == 0
    return (
        array if has_valid_stride or array[:1].flags.c_contiguous else np.ascontiguousarray(array)
    )


def _as_row_array(
    name: str, position: int, value: object, columns: ColumnOrder, row_offset: int
) -> RowArray:
    if isinstance(value, SparseRows):
        return value
    if is_sparse(value):
        return as_sparse_rows(name, value, row_offset)
    return columns.reorder_columns(name, position, value, _as_dense_rows(name, value))


def _as_block(name: str, values: object, columns: ColumnOrder, row_offset: int = 0) -> RowBlock:
    values = values if isinstance(values, tuple | list) else (values,)
    arrays = tuple(
        _as_row_array(f"{name}[{k}]", k, value, columns, row_offset)
        for k, value in enumerate(values)
    )
    if not arrays:
        raise ValueError(f"{name} holds no arrays")
    for k, (array, value) in enumerate(zip(arrays, values, strict=True)):
        check_index_alignment(f"{name}[{k}]", value, values[0], f"{name}[0]")
        if len(array) != len(arrays[0]):
            raise ValueError(
                f"{name}[{k}] has {len(array):,} rows, but {name}[0] has {len(arrays[0]):,}"
            )
    if len(arrays[0]) > MAX_ROWS:
        raise ValueError(f"{name} has more than {MAX_ROWS:,} rows; pass it in chunks")
    return RowBlock(arrays, row_offset=row_offset)


class BlockParser:
    """Converts raw chunks to row blocks, whose rows must all have the same shapes."""

    def __init__(self, name: str, columns: ColumnOrder) -> None:
        self._name, self._columns = name, columns
        self._row_shapes: list[tuple[int, ...]] = []
        self._row_lengths: dict[int, RowLengths] | None = None  # Of each sparse array so far.

    def __call__(self, chunk: object, chunk_index: int, row_offset: int) -> RowBlock:
        block = _as_block(self._name, chunk, self._columns, row_offset)
        shapes = [array.shape[1:] for array in block.arrays]
        self._row_shapes = self._row_shapes or shapes
        if shapes != self._row_shapes:
            raise ValueError(f"{self._name} has rows of shapes {shapes}, not {self._row_shapes}")
        return self._unify_sparse_arrays(block)

    def _unify_sparse_arrays(self, block: RowBlock) -> RowBlock:
        """Give each sparse array the largest row lengths so far, so that chunks share code."""
        sparse = {k: x for k, x in enumerate(block.arrays) if isinstance(x, SparseRows)}
        if self._row_lengths is None:
            self._row_lengths = {k: array.row_lengths for k, array in sparse.items()}
        if mixed := sparse.keys() ^ self._row_lengths.keys():
            raise ValueError(f"{self._name}[{min(mixed)}] must be sparse in all chunks, or in none")
        arrays = [*block.arrays]
        for k, array in sparse.items():
            arrays[k] = widened = array.widen_lengths(self._row_lengths[k])
            self._row_lengths[k] = widened.row_lengths
        return block._replace(arrays=tuple(arrays)) if sparse else block


class BlockSource(ChunkSource[RowBlock]):
    """The chunk source of `train`. `in_memory_block` is set if there is only one block."""

    def __init__(self, name: str, blocks: ChunkReader[RowBlock] | RowBlock) -> None:
        super().__init__(name, (lambda seed: [blocks]) if isinstance(blocks, RowBlock) else blocks)
        self.in_memory_block = blocks if isinstance(blocks, RowBlock) else None
        self.row_count = self.in_memory_block.size if self.in_memory_block else None

    @cached_property
    def first_block(self) -> RowBlock:
        """For shapes and types. A source that reuses its buffer may overwrite the values."""
        with budget.suspend_budget():  # Even the result of a timeout needs it.
            return next(self.iterate_blocks())

    def iterate_blocks(self, seed: int = NO_SHUFFLE) -> Iterator[RowBlock]:
        """Yield the blocks, and poll the budget before each further read."""
        for block in self.iterate_chunks(seed):
            yield block
            budget.charge_work(0)

    def split_holdout(self, fraction: float, seed: int) -> tuple[BlockSource, BlockSource]:
        """Return the training rows and the holdout rows, which are `fraction` of each block."""

        def read_subset(subset_index: int, order_seed: int) -> Iterator[RowBlock]:
            for block in self.iterate_blocks(order_seed):
                if (rows := split_row_indices(block.size, fraction, seed)[subset_index]).size:
                    yield block._replace(row_indices=rows)

        readers: list[ChunkReader[RowBlock] | RowBlock] = [partial(read_subset, k) for k in (0, 1)]
        if block := self.in_memory_block:
            subsets = split_row_indices(block.size, fraction, seed)
            if not all(rows.size for rows in subsets):
                raise ValueError(
                    f"validation={fraction:g} of {self.row_count} rows leaves the training set or "
                    "the validation set empty"
                )
            readers = [block._replace(row_indices=rows) for rows in subsets]
        return BlockSource(self.name, readers[0]), BlockSource(self.name, readers[1])


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or is_sparse(value)


def _holds_chunks(data: Sequence[object]) -> bool:
    """Return whether the items of a list or tuple are chunks rather than arrays."""
    # In a tuple, a list is an array.
    match data:
        case [tuple([first, *_]), *_] | list([list([first, *_]), *_]):
            return _is_array(first) and bool(np.ndim(first))
    return False


def as_block_source(name: str, data: object, columns: ColumnOrder) -> BlockSource:
    """Convert an array, a tuple of arrays, or chunks of either, to a `BlockSource`.

    Any array may be a memory map, a Dask array or a sparse matrix.
    """
    if isinstance(data, Mapping | str) or not (callable(data) or isinstance(data, Iterable)):
        raise TypeError(f"{name} must be a tuple of arrays, or chunks of them, not {data!r:.60}")
    data, parse = (data,) if _is_array(data) else data, BlockParser(name, columns)
    if not isinstance(data, tuple | list) or _holds_chunks(data):
        return BlockSource(name, make_stream_reader(name, data, parse))
    if any(map(is_dask, data)):
        arrays = {f"{name}[{k}]": array for k, array in enumerate(data)}
        return BlockSource(name, make_dask_reader(arrays, parse))
    block = _as_block(name, data, columns)
    if not block.size:
        raise ValueError(f"{name} has no rows")
    mapped_bytes = sum(array.nbytes for array in data if isinstance(array, np.memmap))
    if mapped_bytes <= costs.MAPPED_BYTES:
        return BlockSource(name, block)
    slice_rows = max(block.size * costs.SLICE_BYTES // mapped_bytes, 1)
    sliced_arrays: Sequence[Any] = block.arrays
    return BlockSource(name, make_slice_reader(sliced_arrays, slice_rows, parse))


def align_to_batches(blocks: Iterable[RowBlock], batch_size: int) -> Iterator[RowBlock]:
    """Yield the same rows, with a multiple of `batch_size` in every block but the last.

    The remainder of a block is joined to the first rows of the next.
    """
    remainder: tuple[RowArray, ...] = ()
    for block in blocks:
        rows = block.get_row_indices()
        if remainder:
            head_rows, rows = np.split(rows, [batch_size - len(remainder[0])])
            remainder = concatenate_batches([remainder, block.take_rows(head_rows)])
            if len(remainder[0]) < batch_size:
                continue
            yield RowBlock(remainder)
        if aligned_count := rows.size // batch_size * batch_size:
            yield block._replace(row_indices=rows[:aligned_count])
        remainder = block.take_rows(rows[aligned_count:]) if aligned_count < rows.size else ()
    if remainder:
        yield RowBlock(remainder)
