"""`rolling`, `ewm` and `groupby` of a traced pandas object."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastgd.compiler.frontend.library.missing_values import (
    REDUCTIONS,
    SCANS,
    fill_missing,
    find_missing,
    reduce_present,
    scan_present,
)
from fastgd.compiler.frontend.library.registration import Operand, call_checked, check_argument
from fastgd.compiler.frontend.tracer import TRACED_FUNCTIONS, as_tracers

type Labelled = Any  # A `LabelledTracer`.

_MAX_TABLE_SIZE = 2**24  # Elements in all windows, or in all groups after padding.


class RollingWindow:
    def __init__(
        self, x: Labelled, window: int, min_periods: int | None = None, center: bool = False
    ) -> None:
        is_supported = isinstance(window, int | np.integer) and window * x.size <= _MAX_TABLE_SIZE
        check_argument("window", window, is_supported=is_supported)
        self._x, self._length = x, window
        self._min_count = window if min_periods is None else min_periods
        future_count = (window - 1) // 2 if center else 0
        self._padding = [(window - 1 - future_count, future_count), (0, 0)][: x.ndim]

    def _reduce_windows(self, name: str, ddof: int = 1) -> Labelled:
        x = self._x.array
        values, missing = (
            sliding_window_view(np.pad(a, self._padding, constant_values=True), self._length, 0)
            for a in (x.astype(float), find_missing(x))
        )
        is_short = np.sum(~missing, -1) < self._min_count
        result = reduce_present(name, values, missing, -1, ddof=ddof)
        return self._x.relabel(fill_missing(result, is_short, np.nan))

    def __getattr__(self, name: str) -> Any:
        if name not in ("sum", "mean", "var", "std", "min", "max"):
            raise AttributeError(f"a traced rolling window has no attribute {name!r}")
        return partial(self._reduce_windows, name)


class ExponentialWindow:
    def __init__(
        self,
        x: Labelled,
        com: Any = None,
        span: Any = None,
        halflife: Any = None,
        alpha: Any = None,
        min_periods: int = 0,
        adjust: bool = True,
    ) -> None:
        if halflife is not None:
            alpha = -np.expm1(-np.log(2) / halflife)
        elif alpha is None:
            alpha = 2 / (span + 1) if com is None else 1 / (1 + com)
        self._x, self._alpha, self._min_count, self._is_adjusted = x, alpha, min_periods, adjust

    def mean(self) -> Labelled:
        x, alpha = self._x.array, self._alpha
        missing = np.asarray(find_missing(x))
        counts, weights = np.cumsum(~missing, 0), 1.0 * ~missing
        if not self._is_adjusted:  # The first value has the weight of all before it.
            if (missing & (counts > 0)).any():
                raise x.tape.make_trace_error("it calls ewm with adjust=False across a NaN")
            weights = weights * np.where(counts == 1, 1.0, alpha)
        total, weight = (
            TRACED_FUNCTIONS["scipy.signal.lfilter"]([1.0], [1.0, alpha - 1], terms, 0)
            for terms in as_tracers(fill_missing(x, missing, 0) * weights, weights)
        )
        is_short = counts < max(self._min_count, 1)
        return self._x.relabel(fill_missing(total / weight, is_short, np.nan))


class Groups:
    """The groups of the Series `x`. `groups` is pandas' own grouping of the same rows."""

    def __init__(self, x: Labelled, groups: Any) -> None:
        codes = groups.ngroup().to_numpy()
        if np.isnan(codes).any():
            raise x.tape.make_trace_error("it groups by a key that is NaN")
        self._x, self._groups, self._codes = x, groups, codes
        self._ranks = groups.cumcount().to_numpy()

    def _tabulate_groups(self) -> tuple[Operand, Operand]:
        """Return a matrix with a row for each group, and where it is NaN or padding."""
        shape = self._codes.max() + 1, self._ranks.max() + 1
        check_argument("groups", shape, is_supported=np.prod(shape) <= _MAX_TABLE_SIZE)
        table = np.full(shape, -1)
        table[self._codes, self._ranks] = np.arange(len(self._x))
        return self._x.array[table], find_missing(self._x.array)[table] | (table < 0)

    def _reduce_groups(self, name: str, **options: Any) -> Operand:
        x = self._x.array
        if name in ("sum", "mean"):
            missing = find_missing(x)
            total = np.bincount(self._codes, fill_missing(x, missing, 0))
            return total if name == "sum" else total / np.bincount(self._codes, ~missing)
        check_argument("func", name, is_supported=name in REDUCTIONS)
        return as_tracers(reduce_present(name, *self._tabulate_groups(), 1, **options), x)[0]

    def _apply_method(self, name: str, **options: Any) -> Labelled:
        x = self._x
        if name in SCANS:
            scanned = scan_present(name, *self._tabulate_groups(), 1, **options)
            return x.relabel(scanned[self._codes, self._ranks])
        return type(x)(self._reduce_groups(name, **options), [self._groups.size().index], x.name)

    def __getattr__(self, name: str) -> Any:
        if name not in (*REDUCTIONS, *SCANS):
            raise AttributeError(f"traced groups have no attribute {name!r}")
        return partial(self.agg, name)

    def agg(self, func: str, **options: Any) -> Labelled:
        method = partial(self._apply_method, func, **options)
        return call_checked("pandas' groupby", lambda _: method(), self._x)

    def transform(self, func: Any) -> Labelled:
        x = self._x
        if not callable(func):
            result = self.agg(func)
            return result if func in SCANS else x.relabel(result.array[self._codes])
        result = +x.array.astype(float)
        for rows in self._groups.indices.values():
            result[rows] = func(x.iloc[rows])
        return x.relabel(result)

    def shift(self, periods: int = 1) -> Labelled:
        return self._x.move_elements(lambda rows: rows.groupby(self._codes).shift(periods))

    def diff(self, periods: int = 1) -> Labelled:
        return self._x - self.shift(periods)
