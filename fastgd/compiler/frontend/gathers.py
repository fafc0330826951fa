"""Recording a copy of scattered elements. Each function returns the address of the packed copy."""

from collections.abc import Sequence

import numpy as np

from fastgd.compiler.frontend.pieces import find_pieces
from fastgd.compiler.frontend.tape import Access, Assembly, Piece, Shape, Tape
from fastgd.compiler.ir.graph import INT64
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.runtime.memory import Array

MAX_SMALL_SIZE = 16  # Up to this many elements are quicker to handle one by one.
_MIN_LONG_RUN = 64
# A function is traced at every call, and searching a smaller array for pieces would slow that.
_MIN_PIECEWISE_SIZE = 1024
_RUNS_PER_TABLE = 8  # A gather by a table costs about as much to compile as this many runs.


def read_strided(tape: Tape, shape: Shape, start: int, strides: Shape) -> int:
    return tape.add(("read", shape, strides), start)


def make_flat_access(shape: Shape, length: int, combiner: str = "add") -> Access:
    """Return the access by a table of `shape`, whose entries are positions in `range(length)`."""
    layout = Layout(shape, 0, (0,) * len(shape), 1, length)
    return Access(layout, get_packed_strides(shape), combiner)


def take_elements(tape: Tape, start: int, length: int, table: Array) -> int:
    """Copy the elements at `start + table`, for a constant `table` in `range(length)`."""
    form = "gather", table.shape, make_flat_access(table.shape, length)
    return tape.add(form, start, tape.add_array(table, INT64))


def assemble_pieces(tape: Tape, pieces: Sequence[Piece], shape: Shape) -> int:
    """Copy one or more disjoint `pieces` into an array of zeros."""
    pieces = [
        piece for piece in pieces if piece.address >= 0 or tape.numbers[-1 - piece.address] != 0
    ] or pieces[:1]
    address, strides, target = pieces[0]
    if target.shape != shape:
        return tape.add(("assemble", shape, Assembly(tuple(pieces), tape.add_number(0.0))))
    is_packed = Layout(shape, 0, strides).is_packed
    return address if is_packed else read_strided(tape, shape, address, strides)


def _find_run_starts(addresses: Array) -> Array:
    """Return where each run of consecutive addresses starts. A number is a run of its own."""
    return np.flatnonzero(np.append(True, (np.diff(addresses) != 1) | (addresses[:-1] < 0)))


def _take_from_step(tape: Tape, addresses: Array) -> int:
    low, high = tape.get_step_range(addresses.item(0))
    return take_elements(tape, low, high - low, addresses - low)


def _gather_by_tables(tape: Tape, addresses: Array, sources: Array) -> int:
    """Gather from each step by a table. `sources` has each element's step, by its start."""
    order, counts = np.argsort(sources, kind="stable"), np.unique(sources, return_counts=True)[1]
    runs = list[int]()
    for group in np.split(addresses.ravel()[order], np.cumsum(counts)[:-1]):
        runs += _take_from_step(tape, group), group.size
    table = np.argsort(order).reshape(addresses.shape)
    return take_elements(tape, tape.join((order.size,), runs), order.size, table)


def gather_addresses(tape: Tape, addresses: Array) -> int:
    """Copy the elements at `addresses`, by the cheapest kind of step that fits."""
    flat, shape = addresses.ravel(), addresses.shape
    if flat.size <= (1 if tape.is_batch else MAX_SMALL_SIZE):
        runs = [1] * (2 * flat.size)
        runs[::2] = flat.tolist()
        return tape.join(shape, runs)
    starts = _find_run_starts(flat)
    has_few_runs = starts.size <= MAX_SMALL_SIZE and not tape.is_batch
    if not (has_few_runs or (len(shape) == 1 and 1 < starts.size <= flat.size // _MIN_LONG_RUN)):
        is_large = tape.is_batch or flat.size >= _MIN_PIECEWISE_SIZE
        if is_large and (pieces := find_pieces(tape, addresses)):
            return assemble_pieces(tape, pieces, shape)
        low, high = tape.get_step_range(flat.item(0))
        if low <= flat.min() and flat.max() < high:
            return _take_from_step(tape, addresses)
        if is_large:
            bounds = np.array([0, *tape.array_bounds])
            steps = np.searchsorted(bounds[1:], flat, "right")
            sources = np.where(steps % 2, bounds[steps], flat)
            if _RUNS_PER_TABLE * np.unique(sources).size < starts.size:
                return _gather_by_tables(tape, addresses, sources)
    runs = np.column_stack([flat[starts], np.diff(starts, append=flat.size)]).ravel().tolist()
    return tape.join(shape, runs)
