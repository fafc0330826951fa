"""The fitting problem as the caller specifies it, in original units."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fastgd.data.arrays import as_per_feature
from fastgd.data.bounds import parse_bounds
from fastgd.data.chunked import Data
from fastgd.data.dataset import Dataset
from fastgd.data.schema import TableSchema, format_features
from fastgd.data.statistics import ColumnStatistics
from fastgd.kernels.model.losses import Loss
from fastgd.kernels.model.outputs import OneVsRest, OutputModel, SingleOutput, Softmax
from fastgd.runtime.memory import Array

PerFeature = Array | float
_NO_ROWS = np.empty(0)
_MEDIAN_ROWS = 1000  # Enough rows to estimate the typical magnitude of the targets.
# An objective above this multiple of the typical loss is dominated by outliers.
_OUTLIER_LOSS_RATIO = 10


def _is_any(condition: Array | bool) -> bool:
    return condition if isinstance(condition, bool) else bool(condition.any())


def _scale_strength(strength: PerFeature, factor: PerFeature) -> PerFeature:
    return strength * factor if _is_any(strength > 0) else 0.0


@dataclass
class Penalties:
    """L2 and L1 strengths and bounds, each a scalar or one value per feature."""

    l2: PerFeature = 0.0
    l1: PerFeature = 0.0
    low: PerFeature = -math.inf
    high: PerFeature = math.inf

    @classmethod
    def from_options(
        cls,
        l2: object,
        l1: object,
        bounds: object,
        column_count: int,
        schema: TableSchema | None = None,
    ) -> Penalties:
        def parse_per_feature(name: str, value: object, default: float) -> PerFeature:
            if type(value) is not float:
                if schema:
                    value = schema.expand_option(name, value, default)
                elif isinstance(value, Mapping):
                    raise TypeError(f"{name} is given by name, but X is not a table")
            return as_per_feature(name, value, column_count)

        def reject_if(is_invalid: Array | bool, template: str) -> None:
            if _is_any(is_invalid):
                location = (
                    f" for {format_features(schema, [np.argmax(is_invalid)])}"
                    if np.ndim(is_invalid)
                    else ""
                )
                raise ValueError(template.format(location))

        strengths = {"l2": parse_per_feature("l2", l2, 0.0), "l1": parse_per_feature("l1", l1, 0.0)}
        for name, strength in strengths.items():
            reject_if(
                (strength < 0) | (strength == math.inf), name + " must be finite and not negative{}"
            )
        if bounds is None:
            return cls(**strengths)
        lows, highs = parse_bounds(
            bounds, [column_count, len(schema.names) if schema else column_count]
        )
        low = parse_per_feature("bounds[0]", lows, -math.inf)
        high = parse_per_feature("bounds[1]", highs, math.inf)
        reject_if(
            (low > high) | (low == math.inf) | (high == -math.inf),
            "bounds are infeasible{}: low must be at most high, and admit a finite weight",
        )
        return cls(**strengths, low=low, high=high)

    @property
    def has_l1(self) -> bool:
        return _is_any(self.l1 > 0)

    @property
    def has_l2(self) -> bool:
        return _is_any(self.l2 > 0)

    @property
    def has_bounds(self) -> bool:
        return _is_any(self.low > -math.inf) or _is_any(self.high < math.inf)

    @cached_property
    def is_smooth(self) -> bool:
        return not (self.has_l1 or self.has_bounds)

    @cached_property
    def is_confined(self) -> Array | bool:
        """Whether a penalty or two bounds keep each weight finite for any data."""
        return (self.l2 > 0) | (self.l1 > 0) | ((self.low > -math.inf) & (self.high < math.inf))

    @cached_property
    def is_all_confined(self) -> bool:
        return (
            self.is_confined if isinstance(self.is_confined, bool) else bool(self.is_confined.all())
        )

    @property
    def has_one_sided_bounds(self) -> bool:
        """Whether any unconfined weight is bounded on one side."""
        bounded = (self.low > -math.inf) | (self.high < math.inf)
        return _is_any(bounded > self.is_confined)

    def get_free_mask(self, column_count: int) -> Array:
        """Return a mask of the weights that have neither a penalty nor a bound."""
        is_constrained = (
            (self.l1 > 0) | (self.l2 > 0) | (self.low > -math.inf) | (self.high < math.inf)
        )
        return ~np.broadcast_to(is_constrained, column_count)

    def scale_by(self, factor: PerFeature) -> Penalties:
        return replace(
            self, l1=_scale_strength(self.l1, factor), l2=_scale_strength(self.l2, factor * factor)
        )

    def take_columns(self, columns: Array) -> Penalties:
        fields = self.l2, self.l1, self.low, self.high
        return Penalties(
            *(values if isinstance(values, float) else values[columns] for values in fields)
        )


def make_outputs(loss: Loss, output_count: int) -> OutputModel:
    if output_count == 1:
        return SingleOutput(loss.packed)
    return Softmax(output_count) if loss.has_probabilities else OneVsRest(output_count, loss.packed)


def _compute_target_mean(function: Callable[[Array, Array | float], Array], data: Dataset) -> float:
    """Return the weighted mean of `function(y, offset)` over the rows."""
    y, offset = data.targets.y, data.targets.offset
    return data.compute_mean(
        function(data.select_rows(y), data.select_rows(offset[0]) if offset.size else 0.0)
    )


def _compute_class_fractions(class_count: int, data: Dataset) -> Array:
    y = data.select_rows(data.targets.y).astype(np.intp)
    return np.bincount(y, data.weight, class_count) / data.total_weight


def _compute_median_deviation(data: Dataset) -> float:
    """Estimate the median of the nonzero absolute deviations of y from its median."""
    y = np.sort(data.select_rows(data.targets.y)[:: 1 + data.row_count // _MEDIAN_ROWS])
    deviations = np.sort(np.abs(y - y[y.size // 2]))
    return float(deviations[(np.searchsorted(deviations, 0.0, "right") + y.size - 1) // 2])


def _compute_max_offset(data: Dataset) -> float:
    return float(data.select_rows(data.targets.offset).max(initial=-math.inf))


@dataclass
class GLMTask:
    """The data, loss and penalties that define a linear model's objective."""

    data: Data
    statistics: ColumnStatistics
    loss: Loss
    output_count: int
    penalties: Penalties
    intercept: bool
    schema: TableSchema | None = None  # Names the columns in messages.

    @property
    def dataset(self) -> Dataset:
        """The data, for code that needs its rows in memory."""
        assert isinstance(self.data, Dataset)
        return self.data

    @cached_property
    def outputs(self) -> OutputModel:
        return make_outputs(self.loss, self.output_count)

    def without_data(self) -> GLMTask:
        """Return a copy to send to the chunks, each of which supplies its own data."""
        return replace(self, data=None, schema=None)  # type: ignore[arg-type]

    def take_columns(self, columns: Array) -> GLMTask:
        data = self.data.map_chunks(partial(Dataset.take_columns, columns=columns), columns.size)
        statistics = self.statistics.take_columns(columns)
        penalties = self.penalties.take_columns(columns)
        return replace(self, data=data, statistics=statistics, penalties=penalties, schema=None)

    def _average_targets(self, function: Callable[[Array, Array | float], Array]) -> float:
        return float(
            (self.data.label_summary or self.data).average(partial(_compute_target_mean, function))
        )

    @cached_property
    def initial_intercept(self) -> Array | float:
        """The optimal constant score, or an approximation that suffices as a starting point."""
        loss = self.loss
        if not self.intercept or (loss.classifies and not loss.can_separate):
            return 0.0
        if loss.initial_score is not None:
            return loss.initial_score
        if loss.log_link:
            mean = self._average_targets(lambda y, _: y)
            max_offset = self.data.reduce(_compute_max_offset, max)
            if max_offset == -math.inf or mean == 0:
                return math.log(mean or 1.0)
            return (
                math.log(
                    mean
                    / self._average_targets(lambda y, offset: np.exp(offset - max_offset) + 0 * y)
                )
                - max_offset
            )
        if not loss.classifies:
            return self._average_targets(
                lambda y, offset: y if type(offset) is float else y - offset
            )
        if self.output_count == 1:
            return 2 * math.atanh(
                min(max(self._average_targets(lambda y, _: y), -1 + 1e-12), 1 - 1e-12)
            )
        class_fractions = (self.data.label_summary or self.data).average(
            partial(_compute_class_fractions, self.output_count)
        )
        log_fractions: Array = np.log(np.maximum(class_fractions, 1e-12))
        return log_fractions - log_fractions.mean()

    @cached_property
    def score_scale(self) -> float:
        """The typical distance that scores must move from the initial intercept."""
        if self.loss.classifies or self.loss.log_link or self.loss.initial_score is not None:
            return 1.0
        start = self.initial_intercept
        return self._average_targets(lambda y, offset: np.abs(y - (offset + start))) or 1.0

    @cached_property
    def inlier_loss(self) -> float:
        """For a robust loss, an upper estimate of its mean without outlying targets."""
        if self.loss.estimate_at_residual(1.0) == math.inf:
            return math.inf
        return (
            _OUTLIER_LOSS_RATIO
            * self.loss.estimate_at_residual(self.data.average(_compute_median_deviation))
            or math.inf
        )

    @cached_property
    def loss_lower_bound(self) -> float:
        """A lower bound on the mean loss of any model."""
        get_lower_bound = self.loss.compute_lower_bound
        if isinstance(constant_bound := get_lower_bound(_NO_ROWS), float):
            return constant_bound
        return self._average_targets(lambda y, _: np.asarray(get_lower_bound(y)))

    @cached_property
    def has_duality_gap(self) -> bool:
        """Whether a duality gap can be computed."""
        return self.penalties.is_all_confined and self.loss.convex and not self.may_separate

    @property
    def is_plottable(self) -> bool:
        """Whether the model has no more than two parameters."""
        return self.output_count == 1 and self.data.column_count + self.intercept <= 2

    @cached_property
    def may_separate(self) -> bool:
        """Whether the objective may have a recession direction, and so no finite minimum."""
        if not self.loss.can_separate:
            return False
        if self.loss.log_link:
            if self.intercept and self._average_targets(lambda y, _: y > 0) == 0:
                return True
            return self._has_unconfined_column and self._average_targets(lambda y, _: y == 0) > 0
        return self._has_unconfined_column

    @property
    def _has_unconfined_column(self) -> bool:
        """Whether some unconfined column is not redundant with the intercept."""
        if self.penalties.is_confined is False or self.penalties.is_all_confined:
            return not self.penalties.is_all_confined
        mean, std = self.statistics.mean, self.statistics.std
        is_informative = std > 0 if self.intercept else (std > 0) | (mean != 0)
        return bool((is_informative & ~self.penalties.is_confined).any())
