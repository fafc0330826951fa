"""NumPy passes over the rows, in slices between which Ctrl-C and `max_time` take effect."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from fastgd import budget
from fastgd.glm.objective import GLMObjective
from fastgd.runtime.memory import Array

MAX_SLICE_ROWS, MAX_SLICE_ENTRIES = 2**16, 2**22


def _reduce_resident[T](
    function: Callable[[GLMObjective], T],
    combine: Callable[[T, T], T],
    values_per_row: int,
    objective: GLMObjective,
) -> T:
    data = objective.dataset
    row_size = data.entry_count // data.row_count + values_per_row
    max_rows = min(MAX_SLICE_ROWS, 1 + MAX_SLICE_ENTRIES // row_size)

    # A balanced tree keeps the cost at n log n where results grow with the rows.
    def reduce_range(start: int, stop: int) -> T:
        budget.charge_work(row_size)
        if stop - start <= max_rows:
            is_full = stop - start == data.row_count
            return function(
                objective
                if is_full
                else objective.with_data(data.take_subset(np.arange(start, stop)))
            )
        middle = (start + stop) // 2
        left, right = reduce_range(start, middle), reduce_range(middle, stop)
        budget.charge_work(row_size)
        return combine(left, right)

    return reduce_range(0, data.row_count)


def reduce_slices[T](
    objective: GLMObjective,
    function: Callable[[GLMObjective], T],
    combine: Callable[[T, T], T],
    values_per_row: int = 1,
) -> T:
    """Like `GLMObjective.reduce`. `function` allocates about `values_per_row` numbers per row."""
    return objective.reduce(partial(_reduce_resident, function, combine, values_per_row), combine)


def _scale_mean(
    function: Callable[[GLMObjective], Array], total_weight: float, objective: GLMObjective
) -> Array:
    return function(objective) * (objective.data.total_weight / total_weight)


def average_slices(
    objective: GLMObjective, function: Callable[[GLMObjective], Array], values_per_row: int = 1
) -> Array:
    """Like `GLMObjective.average`."""
    scaled = partial(_scale_mean, function, objective.data.total_weight)
    return reduce_slices(objective, scaled, operator.add, values_per_row)
