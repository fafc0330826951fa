"""A user's metric on the validation rows, for early stopping."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fastgd import budget
from fastgd.data.arrays import as_read_only
from fastgd.data.batches import BlockSource, RowArray, concatenate_batches
from fastgd.data.sparse_rows import SparseRows
from fastgd.notices import emit_warning
from fastgd.training.python_loss import accepts_keyword


class Metric:
    def __init__(self, function: Callable[..., object], rows: BlockSource) -> None:
        self._function, self._rows = function, rows
        self._call_count, self._has_finite_value = 0, False

    @cached_property
    def _arrays(self) -> tuple[RowArray, ...]:
        """All the rows at once, since a metric such as the AUC is no mean over chunks."""
        blocks = [block.take_rows(block.get_row_indices()) for block in self._rows.iterate_blocks()]
        return concatenate_batches(blocks)

    def compute_score(self, params: object, state: object) -> float:
        arrays = [
            x.to_scipy() if isinstance(x, SparseRows) else as_read_only(x) for x in self._arrays
        ]
        takes_state = accepts_keyword(self._function, "state", 1 + len(arrays))
        keywords = {"state": state} if takes_state and state is not None else {}
        with budget.suspend_budget():  # The metric may call fastgd itself.
            result = self._function(params, *arrays, **keywords)
        if (array := np.asarray(result)).size != 1 or array.dtype.kind not in "fiub":
            raise TypeError(f"metric must return one number, but it returned {result!r:.60}")
        value = float(array.item())
        self._call_count += 1
        self._has_finite_value |= math.isfinite(value)
        # At the start alone it may be undefined, as the correlation of constant predictions is.
        if self._call_count == 2 and not self._has_finite_value:
            emit_warning(f"metric returned {value}; there is no early stopping until it is finite.")
        return value
