"""Evaluation of a `learning_rate` that is a function of the update number.

The function is called with an array for each page of updates, and per update where that fails or
disagrees with scalar calls. The pages have fixed bounds, so the rounding of a rate does not depend
on where a run pauses or resumes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsFloat

import numpy as np

from fastgd import budget
from fastgd.runtime.memory import Array

RateFunction = Callable[[Any], SupportsFloat]

# JAX compiles for each array shape, so there are few sizes. A page is no longer than the run so
# far, and the updates before the first page are evaluated singly.
_PAGE_SIZES = (256, 4096, 65536)
_MIN_SLICE_UPDATES, _MAX_SCALAR_UPDATES = 16, 4096  # Per time slice.
_MATCH_TOLERANCE = 1e-5  # Between array and scalar calls, which may round to float32.


@dataclass(frozen=True)
class OmittedFunction:
    """Stands for a learning rate function in a saved result, which holds no code."""

    name: str
    option_name = "function"

    def __call__(self, update_number: object) -> NoReturn:
        raise ValueError(
            f"learning_rate was the function {self.name}, and a saved result holds no code; "
            "pass a method with that function again"
        )


def get_function_name(function: RateFunction) -> str:
    if isinstance(function, OmittedFunction):
        return str(function.name)
    return str(getattr(function, "__name__", type(function).__name__))


def evaluate_rate(function: RateFunction, update_number: int) -> float:
    """Return the validated learning rate of one update."""
    try:
        value = function(update_number)
    except Exception as error:
        error.add_note(f"Raised by learning_rate({update_number}), given the update number.")
        raise
    if not isinstance(value, float):
        array = np.asarray(value if isinstance(value, SupportsFloat) else None)
        if array.shape or array.dtype.kind in "bcUS" or array.item() is None:
            raise TypeError(
                f"learning_rate must return a number, but returned {value!r} "
                f"for update {update_number}"
            )
        value = array.item()
    if not 0.0 <= (rate := float(value)) < math.inf:
        raise ValueError(
            f"learning_rate must be finite and at least 0, but is {rate!r} "
            f"for update {update_number}"
        )
    return rate


def probe_rate(function: RateFunction, update_number: int) -> float:
    """Return the rate of an update that the run may never make, or NaN if it has no valid one."""
    try:
        return evaluate_rate(function, update_number)
    except Exception:
        return math.nan


def _get_page_bounds(update_number: int) -> tuple[int, int]:
    size = max((size for size in _PAGE_SIZES if size <= update_number), default=_PAGE_SIZES[0])
    start = update_number - update_number % size
    return start, start + size


class RateTable:
    """Evaluates `function` for ranges of updates, each of `batch_size` rows."""

    def __init__(self, function: RateFunction, batch_size: int) -> None:
        self.function, self.batch_size = function, batch_size
        # The start and rates of the latest page; no rates if the function rejected the array.
        self._page: tuple[int, Array | None] = 0, None

    def count_updates(self, row_count: int) -> int:
        return -(-row_count // self.batch_size)

    def compute_rates(self, first_update: int, min_count: int, max_count: int = 0) -> Array:
        """Return the rates of `min_count` updates, and of more if cheap, up to `max_count` in all.

        An error beyond `min_count` only ends the table, because the run may stop before it.
        """
        slice_limit = _MAX_SCALAR_UPDATES if self._page[1] is None else _PAGE_SIZES[-1]
        count = max(min_count, min(max_count, slice_limit, max(first_update, _MIN_SLICE_UPDATES)))
        rates, index = np.empty(count), 0
        while index < count:
            start = first_update + index
            stop = min(_get_page_bounds(start)[1], first_update + count)
            if (page_rates := self._read_page(start, stop)) is not None:
                rates[index : index + page_rates.size] = page_rates
                index += page_rates.size
                continue
            for update_number in range(start, stop):
                if index % 1024 == 1023:
                    budget.charge_work(0)
                try:
                    rates[index] = evaluate_rate(self.function, update_number)
                except Exception:
                    if index < min_count:
                        raise
                    return rates[:index]
                index += 1
        return rates

    def _read_page(self, start: int, stop: int) -> Array | None:
        """Return the rates of `start:stop` within one page, if an array call gives valid ones."""
        page_start, page_stop = _get_page_bounds(start)
        if page_start == 0:
            return None
        if self._page[0] != page_start:
            self._page = page_start, self._evaluate_page(page_start, page_stop)
        if (page := self._page[1]) is None:
            return None
        rates = page[start - page_start : stop - page_start]
        if not 0.0 <= rates.min() <= (max_rate := rates.max()) < math.inf:
            return None
        # This also detects a function whose values a callback has changed since the array call.
        for update_number in {start, (start + stop) // 2, stop - 1}:
            expected = probe_rate(self.function, update_number)
            if not abs(rates[update_number - start] - expected) <= _MATCH_TOLERANCE * max_rate:
                return None
        return rates

    def _evaluate_page(self, start: int, stop: int) -> Array | None:
        try:
            with np.errstate(all="ignore"):
                rates = np.asarray(self.function(np.arange(start, stop)))
        except Exception:  # Such as `if` or `min` on an array, or an index past a table's end.
            return None
        is_valid = rates.shape == (stop - start,) and rates.dtype.kind in "fiu"
        return rates.astype(float) if is_valid else None
