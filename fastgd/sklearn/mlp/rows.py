"""Scaled training rows: merging duplicates, holding some out, and padding to full batches."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.data.arrays import is_sparse
from fastgd.data.holdout import make_holdout_mask
from fastgd.runtime.memory import Array


class TrainingRows(NamedTuple):
    y: Array  # Class indices, or one column per output.
    sample_weight: Array
    blocks: list[Any]  # Arrays and CSR matrices.

    @property
    def row_count(self) -> int:
        return len(self.y)

    def select_rows(self, indices: Array | slice) -> TrainingRows:
        blocks = [block[indices] for block in self.blocks]
        return TrainingRows(self.y[indices], self.sample_weight[indices], blocks)

    def merge_duplicates(self) -> TrainingRows:
        """Replace equal rows by one with their total weight, in an order that only they decide."""
        columns = [
            block[:, np.unique(block.indices)].toarray() if is_sparse(block) else block
            for block in self.blocks
        ]
        # One opaque key per row sorts much faster than `np.unique(axis=0)`.
        table = np.ascontiguousarray(np.column_stack([self.y, *columns]))
        keys = table.view(f"V{table[0].nbytes}").ravel()
        _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
        merged = self.select_rows(first_rows)
        return merged._replace(sample_weight=np.bincount(groups, self.sample_weight))

    def split_holdout(self, fraction: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the indices of the training and the held-out rows, stratified by the target."""
        order = rng.permutation(self.row_count)
        strata = self.y if self.y.ndim == 1 else self.y[:, 0]
        is_held_out = make_holdout_mask(order[np.argsort(strata[order], stable=True)], fraction)
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def build_data(self, indices: Array, batch_size: int) -> tuple[Any, ...]:
        """Return these rows as the `data` of `train`, with weights of mean 1.

        Rows of weight 0 fill the last batch, which would otherwise need its own compiled code.
        """
        rows = self.select_rows(np.resize(indices, -(-indices.size // batch_size) * batch_size))
        weight = rows.sample_weight
        weight[indices.size :] = 0.0
        return rows.y, (weight / weight.mean()).astype(rows.blocks[0].dtype), *rows.blocks
