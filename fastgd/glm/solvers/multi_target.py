"""Least squares for many targets, from one Cholesky factor of X'X."""

from collections.abc import Iterator

import numpy as np

from fastgd import budget, costs
from fastgd.glm.factorization import MIN_RESOLVED_EIGENVALUE, DenseFactor
from fastgd.glm.objective import make_standardized_objective
from fastgd.glm.task import GLMTask
from fastgd.runtime.memory import Array

# A sum of squares below this fraction of its terms has lost too many digits.
_CANCELLATION_LIMIT = 1e-6
# In standard deviations. A larger column mean causes similar cancellation.
_MAX_STANDARDIZED_MEAN = 1e4


def solve_least_squares(task: GLMTask, Y: Array) -> Iterator[tuple[int, Array, float, float]]:
    """Yield (index, coef, intercept, objective) for each target that is solved accurately."""
    data, objective = task.dataset, make_standardized_objective(task)
    design, column_count = objective.design, data.column_count
    if (
        data.width > costs.MAX_HESSIAN
        or np.abs(design.center * design.basis.scale).max() > _MAX_STANDARDIZED_MEAN
    ):
        return
    hessian = design.compute_gram()
    hessian[np.diag_indices(data.width)] += objective.penalty.l2 + (design.mean_squares == 0)
    if not (factor := DenseFactor(hessian)).min_eigenvalue > MIN_RESOLVED_EIGENVALUE:
        return
    sums, squares = np.zeros((Y.shape[1], data.width)), np.zeros(Y.shape[1])
    is_plain = not (data.row_indices.size or data.targets.weight.size or data.targets.offset.size)
    block_rows = max(
        costs.SLICE_BYTES // (8 * max(Y.shape[1], data.entry_count // data.row_count)), 1
    )
    block_rows = min(block_rows, 1 + int(costs.PASS_SLICE_WORK / costs.PRODUCT_WORK) // sums.size)
    for start in range(0, data.row_count, block_rows):
        budget.charge_work(block_rows * data.width * Y.shape[1] * costs.PRODUCT_WORK)
        positions = slice(start, start + block_rows)
        rows = data.row_indices[positions] if data.row_indices.size else positions
        weighted = values = Y[rows].astype(float, copy=False)
        if not is_plain:
            values = values - (
                data.targets.offset[0, rows, None] if data.targets.offset.size else 0.0
            )
            weighted = values * (
                data.row_count
                * np.broadcast_to(data.normalized_weights, data.row_count)[positions, None]
            )
        sums[:, :column_count] += (data.matrix.values[rows].T @ weighted).T
        sums[:, column_count] += np.ones(len(weighted)) @ weighted
        squares += np.einsum("ij,ij->j", values, weighted)
    sums[:, :column_count] -= sums[:, column_count, None] * design.center[:column_count]
    right_sides = sums * (design.basis.scale / data.row_count)
    theta = right_sides.copy()
    block_rows = 1 + costs.SLICE_WORK // hessian.size
    for start in range(0, len(theta), block_rows):
        block = theta[start : start + block_rows]
        budget.charge_work(len(block) * hessian.size)
        factor.solve(block)
        # The factor has a small shift.
        factor.solve(correction := right_sides[start : start + block_rows] - block @ hessian)
        block += correction
    losses = (squares / data.row_count - np.sum(theta * right_sides, axis=1)) / 2
    coef, intercept = objective.to_original_units(theta)
    term_magnitudes = squares / data.row_count + np.abs(theta).sum(axis=1) ** 2
    for k in np.flatnonzero(
        (losses > _CANCELLATION_LIMIT * term_magnitudes) & np.isfinite(term_magnitudes)
    ).tolist():
        yield k, coef[k], float(intercept[k]), float(losses[k])
