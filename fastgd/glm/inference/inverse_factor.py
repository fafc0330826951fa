"""The inverse of a Hessian that may be singular, in blocks short enough to interrupt."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd import budget, costs
from fastgd.runtime.memory import Array

BLOCK_SIZE = 256
_MAX_PRODUCT_SIZE = 2**30  # Multiplications in one call to BLAS.
# Eigenvalues of the equilibrated Hessian, relative to the largest: the minimum that X'X gives to
# nine digits; and the minimum above rounding error, for X'X and for products with the rows.
_MIN_ACCURATE_EIGENVALUE, MIN_GRAM_EIGENVALUE, MIN_ROW_EIGENVALUE = 1e-7, 1e-13, 1e-26
_MIN_SCALING_EIGENVALUE = 1e-22  # The first pass over the rows resolves no smaller eigenvalue.

# From directions V, as rows, to V H and V H V'.
type Projection = Callable[[Array], tuple[Array, Array]]


class InverseFactor(NamedTuple):
    axes: Array  # Rows A with A H A' = I, so that A'A is a generalized inverse of H.
    null_space: Array  # Rows that span the directions without curvature.
    refined_count: int = 0  # The number of trailing axes too ill-conditioned for a Gram matrix.


class Refinement(NamedTuple):
    """Products with the rows of X, which have twice the digits of X'X."""

    project: Projection
    max_directions: int
    min_eigenvalue: float


def multiply_blocks(left: Array, right: Array) -> Array:
    """Return left @ right, with a check of the budget between tiles."""
    row_count = max(BLOCK_SIZE, _MAX_PRODUCT_SIZE // max(right.size, 1))
    column_count = max(BLOCK_SIZE, _MAX_PRODUCT_SIZE // max(left[:row_count].size, 1))
    product = np.empty((len(left), right.shape[1]))
    for row in range(0, len(left), row_count):
        for column in range(0, right.shape[1], column_count):
            rows, columns = slice(row, row + row_count), slice(column, column + column_count)
            budget.charge_work(product[rows, columns].size * len(right) * costs.PRODUCT_WORK)
            product[rows, columns] = left[rows] @ right[:, columns]
    return product


def add_submatrix(out: Array, factor: float, matrix: Array, indices: Array) -> None:
    """Add `factor` times the rows and columns `indices` of `matrix`, block by block."""
    for start in range(0, indices.size, BLOCK_SIZE):
        budget.charge_work(BLOCK_SIZE * indices.size)
        rows = slice(start, start + BLOCK_SIZE)
        out[rows] += factor * matrix[indices[rows]].take(indices, axis=1)


def symmetrize(matrix: Array) -> None:
    """Replace `matrix` with the mean of itself and its transpose."""
    for start in range(0, len(matrix), BLOCK_SIZE):
        stop = start + BLOCK_SIZE
        budget.charge_work(BLOCK_SIZE * stop)
        mean = (matrix[start:stop, :stop] + matrix[:stop, start:stop].T) / 2
        matrix[start:stop, :stop], matrix[:stop, start:stop] = mean, mean.T


def _orthogonalize(
    axes: Array, directions: Array, images: Array, gram: Array
) -> tuple[Array, Array, Array]:
    """Make `directions` H-orthogonal to `axes` and to each other.

    `images` and `gram` are their `Projection`. Returns the new directions, the curvature along
    each, and each one's squared norm.
    """
    overlaps = multiply_blocks(images, axes.T)
    curvatures, rotation = np.linalg.eigh(gram - multiply_blocks(overlaps, overlaps.T))
    directions = multiply_blocks(rotation.T, directions - multiply_blocks(overlaps, axes))
    return directions, curvatures, np.square(directions).sum(axis=1)


def _factor_blocks(matrix: Array, min_eigenvalue: float) -> tuple[Array, Array, float]:
    """Block Gram-Schmidt. Returns the axes, the other directions and the largest curvature."""
    size, rank, max_curvature = len(matrix), 0, 1.0
    axes, remainder = np.zeros((size, size)), [np.empty((0, size))]
    for start in range(0, size, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, size)
        directions, curvatures, norms = _orthogonalize(
            axes[:rank, :stop],
            np.eye(stop - start, stop, start),
            matrix[start:stop, :stop],
            matrix[start:stop, start:stop],
        )
        max_curvature = max(max_curvature, curvatures[-1])
        is_curved = curvatures > min_eigenvalue * max_curvature * norms
        new_axes = directions[is_curved] / np.sqrt(curvatures[is_curved, None])
        axes[rank : rank + len(new_axes), :stop] = new_axes
        rank += len(new_axes)
        remainder.append(np.zeros((stop - start - len(new_axes), size)))
        remainder[-1][:, :stop] = directions[~is_curved]
    return axes[:rank], np.vstack(remainder), max_curvature


def _refine_directions(
    axes: Array, directions: Array, project: Projection, min_curvature: float
) -> InverseFactor:
    """The first pass scales the directions so that the second has a well-conditioned matrix."""
    directions, curvatures, norms = _orthogonalize(axes, directions, *project(directions))
    directions /= np.sqrt(np.maximum(curvatures, _MIN_SCALING_EIGENVALUE * norms))[:, None]
    directions, curvatures, norms = _orthogonalize(axes, directions, *project(directions))
    is_curved = curvatures > min_curvature * norms
    new_axes = directions[is_curved] / np.sqrt(curvatures[is_curved, None])
    return InverseFactor(np.vstack([axes, new_axes]), directions[~is_curved], len(new_axes))


def factor_inverse(hessian: Array, refinement: Refinement | None = None) -> InverseFactor:
    scale = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1.0) ** -0.5
    budget.charge_work(hessian.size)
    matrix = hessian * scale
    budget.charge_work(hessian.size)
    matrix *= scale[:, None]
    axes, remainder, max_curvature = _factor_blocks(
        matrix, _MIN_ACCURATE_EIGENVALUE if refinement else MIN_GRAM_EIGENVALUE
    )
    factor = InverseFactor(axes, remainder)
    if refinement and len(remainder) > refinement.max_directions:
        factor = InverseFactor(*_factor_blocks(matrix, MIN_GRAM_EIGENVALUE)[:2])
    elif refinement and len(remainder):

        def project(directions: Array) -> tuple[Array, Array]:
            images, gram = refinement.project(directions * scale)
            return images * scale, gram

        min_curvature = refinement.min_eigenvalue * max_curvature
        factor = _refine_directions(axes, remainder, project, min_curvature)
    for directions in factor.axes, factor.null_space:
        directions *= scale
    return factor
