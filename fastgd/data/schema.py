"""The mapping from a table's columns to features, with categories one-hot in sparse rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np

from fastgd.data.labels import Vocabulary, as_text, normalize_label
from fastgd.data.table_reader import TableReader, suggest_name
from fastgd.runtime.memory import Array


@dataclass(frozen=True)
class TableSchema:
    """A table's encoding: one feature per numeric column, and one per label of the others."""

    names: list[str]
    categories: dict[str, list[str]]
    shares: dict[str, list[float]] | None = None  # Each label's fraction of the training rows.
    weight: str | None = None  # The columns that supply sample_weight and offset; not features.
    offset: str | None = None
    # From categorical dtypes.
    category_orders: dict[str, list[object]] = field(default_factory=dict, compare=False)

    @cached_property
    def feature_offsets(self) -> Array:
        """The index of each column's first feature, followed by the feature count."""
        return np.cumsum([0, *(len(self.categories.get(column, "1")) for column in self.names)])

    @property
    def feature_names(self) -> list[str]:
        names_by_column = (
            [f"{column}={label}" for label in self.categories[column]]
            if column in self.categories
            else [column]
            for column in self.names
        )
        return [feature for features in names_by_column for feature in features]

    def get_feature_slice(self, column: str) -> slice:
        k = self.names.index(column)
        return slice(self.feature_offsets[k], self.feature_offsets[k + 1])

    def with_label_fractions(self, means: Array) -> TableSchema:
        return replace(
            self,
            shares={
                column: means[self.get_feature_slice(column)].tolist() for column in self.categories
            },
        )

    def compute_mean_coef(self, column: str, coef: Array) -> Array:
        """Return the mean coefficient of a categorical `column` over the training rows."""
        assert self.shares
        return coef[..., self.get_feature_slice(column)] @ self.shares[column]

    def center_coef(self, coef: Array) -> Array:
        """Return `coef` with each categorical column's mean coefficient subtracted."""
        coef = coef.copy()
        for column in self.categories:
            coef[..., self.get_feature_slice(column)] -= np.asarray(
                self.compute_mean_coef(column, coef)
            )[..., None]
        return coef

    def _find_reference_label(self, column: str) -> int:
        """Return the first label seen in training, in the dtype's order or else sorted order."""
        assert self.shares is not None
        is_seen = np.greater(self.shares[column], 0)
        declared_labels = (
            normalize_label(as_text(label)) for label in self.category_orders.get(column, ())
        )
        indices = (self.vocabularies[column].find_index(label) for label in declared_labels)
        return next((k for k in indices if k >= 0 and is_seen[k]), int(is_seen.argmax()))

    def find_reference_features(self, is_free: Array) -> dict[str, int]:
        """Return the reference feature of each categorical column that is all `is_free`."""
        return {
            column: span.start + self._find_reference_label(column)
            for column in self.categories
            if is_free[span := self.get_feature_slice(column)].all()
        }

    def apply_reference_coding(
        self, coef: Array, intercept: Array | None, is_free: Array
    ) -> list[int]:
        """Convert `coef` and `intercept` to treatment coding in place; return the zeroed features.

        Without an intercept, the first eligible categorical column absorbs the shifts.
        """
        assert self.shares is not None
        references, is_seen = self.find_reference_features(is_free), np.zeros(len(is_free), bool)
        for column in references:
            is_seen[self.get_feature_slice(column)] = np.greater(self.shares[column], 0)
        intercept_slice = (
            self.get_feature_slice(next(iter(references)))
            if references and intercept is None
            else None
        )
        recoded = [*references.items()][intercept_slice is not None :]
        for column, j in recoded:
            level, span = coef[:, j, None].copy(), self.get_feature_slice(column)
            coef[:, span] -= level * is_seen[span]
            if intercept is None:
                coef[:, intercept_slice] += level * is_seen[intercept_slice]
            else:
                intercept += level[:, 0]
        return [j for _, j in recoded]

    def expand_option(self, option: str, value: Any, default: float) -> Any:
        """Expand an option given per column, or by name, to one value per feature."""
        if not _is_by_name(value):
            is_per_column = np.shape(value) == (len(self.names),)
            return np.repeat(value, np.diff(self.feature_offsets)) if is_per_column else value
        values_by_name: dict[Any, Any] = {
            key if key is ... else str(key).strip(): entry for key, entry in value.items()
        }
        indices: dict[str, int | slice] = {
            feature: j for j, feature in enumerate(self.feature_names)
        }
        indices |= zip(
            self.names,
            map(slice, self.feature_offsets, self.feature_offsets[1:], strict=False),
            strict=True,
        )
        values, fallback = np.empty(self.feature_offsets[-1], object), values_by_name.pop(..., None)
        values.fill(default if fallback is None else fallback)
        # A label's own value overrides that of its column, so it is assigned last.
        for key in sorted(values_by_name, key=lambda key: type(indices.get(key)) is int):
            if key not in indices:
                hint = suggest_name(key, indices)
                raise ValueError(f"{option} names {key!r}, which is no feature of X.{hint}")
            if np.ndim(values_by_name[key]):
                raise ValueError(
                    f"{option} must give {key!r} one number, not {values_by_name[key]!r:.60}"
                )
            values[indices[key]] = default if values_by_name[key] is None else values_by_name[key]
        return values

    @cached_property
    def vocabularies(self) -> dict[str, Vocabulary]:
        return {column: Vocabulary(labels) for column, labels in self.categories.items()}

    def check_finite(self, reader: TableReader) -> None:
        for column in self.names:
            if column not in self.categories:
                reader.check_finite(column, reader.read_numbers(column))


def _is_by_name(option: object) -> bool:
    """Return whether `option` is a dict, or a pandas Series indexed by name."""
    if isinstance(option, Mapping):
        return True
    return hasattr(option, "keys") and any(isinstance(key, str) for key in option.keys())  # noqa: SIM118


def format_features(columns: TableSchema | None, features: Iterable[SupportsIndex]) -> str:
    """Describe `features` for a message, by name if there is a schema and else by index."""
    if columns is None:
        descriptions = list(map(str, features))
    else:
        names = columns.feature_names
        descriptions = [f"{names[j]!r:.60}" for j in features]
    noun = "columns" if len(descriptions) > 1 else "column"
    return f"{noun} {', '.join(descriptions)}"
