"""The training and holdout rows of each cross-validation fold."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd import checks
from fastgd.data.chunked import Data
from fastgd.data.dataset import Dataset
from fastgd.data.holdout import make_split_order
from fastgd.runtime.memory import Array

SubsetSelector = Callable[[Dataset], Dataset | None]
MAX_FOLDS = 10_000


def make_shuffled_order(data: Dataset, seed: int, *, stratified: bool) -> Array:
    """Return a random permutation of the rows, grouped by class if `stratified`."""
    order = make_split_order(data.row_count, seed)
    labels = data.select_rows(data.targets.y)
    return order[np.argsort(labels[order], kind="stable")] if stratified else order


def _select_random_fold(
    fold_count: int, seed: int, stratified: bool, fold: int, select_holdout: bool, data: Dataset
) -> Dataset | None:
    is_held_out = np.zeros(data.row_count, bool)
    is_held_out[make_shuffled_order(data, seed, stratified=stratified)[fold::fold_count]] = True
    return _select_rows(np.flatnonzero(is_held_out == select_holdout), data)


def _select_rows(indices: Array, data: Dataset) -> Dataset | None:
    return data.take_subset(indices) if indices.size else None


def _to_subset_indices(name: str, rows: object, has_weight: Array) -> Array:
    """Map the input row indices `rows` to indices among the rows that have nonzero weight."""
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == has_weight.shape:
        rows = np.flatnonzero(rows)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not rows.size:
        raise ValueError(f"{name} must list row numbers, not {rows!r:.60}")
    if rows.min() < 0 or rows.max() >= has_weight.size:
        raise ValueError(
            f"{name} has row indices from {rows.min()} to {rows.max()}, "
            f"but X has {has_weight.size:,} rows"
        )
    if not has_weight[rows].any():
        raise ValueError(f"{name} has no row with any weight")
    return (np.cumsum(has_weight) - 1)[rows[has_weight[rows]]]


class Folds(NamedTuple):
    """A (training, holdout) pair of subset selectors for each fold."""

    selectors: list[tuple[SubsetSelector, SubsetSelector]]

    @classmethod
    def from_count(cls, data: Data, fold_count: object, seed: int, stratified: bool) -> Folds:
        fold_count = checks.check_integer("cv", fold_count, 2, MAX_FOLDS)
        if fold_count > data.row_count // data.chunk_count:
            raise ValueError(f"cv={fold_count} needs at least that many rows, in each chunk too")
        make_selector = partial(partial, _select_random_fold, fold_count, seed, stratified)
        return cls(
            [(make_selector(fold, False), make_selector(fold, True)) for fold in range(fold_count)]
        )

    @classmethod
    def from_pairs(cls, pairs: object, has_weight: Array) -> Folds:
        """Build folds from explicit index pairs. `has_weight` marks rows of nonzero weight."""
        if not isinstance(pairs, Iterable) or isinstance(pairs, str):
            raise TypeError(
                f"cv must be a count, have a split method, or list pairs; not {pairs!r:.60}"
            )
        selectors: list[tuple[SubsetSelector, SubsetSelector]] = []
        for k, pair in enumerate(pairs):
            if not hasattr(pair, "__len__") or len(pair) != 2:
                raise ValueError(
                    f"cv[{k}] must be a pair: the rows to train on, and those held out"
                )
            training, holdout = (
                partial(_select_rows, _to_subset_indices(f"cv[{k}][{s}]", pair[s], has_weight))
                for s in (0, 1)
            )
            selectors.append((training, holdout))
        if not selectors:
            raise ValueError("cv lists no folds")
        return cls(selectors)
