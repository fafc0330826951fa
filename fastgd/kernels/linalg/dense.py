"""Small dense linear algebra on padded arrays.

BLAS is avoided: its threads spin after each call and starve the data passes, they ignore the
`threads` option, and their count changes the rounding.
"""

import math

from fastgd.runtime.jit import inlined, kernel
from fastgd.runtime.memory import Array, add_tile, broadcast_tile, lane_slice
from fastgd.runtime.simd import LANES, broadcast_scalar, make_zero_tile, sum_lanes

# Added to a unit diagonal before factoring, as collinear columns make it singular.
DIAGONAL_SHIFT = 1e-11
# The shift grows when rounding errors in the matrix exceed it.
SHIFT_GROWTH, MAX_SHIFT = 100.0, 1e300


@inlined
def dot(a: Array, b: Array) -> float:
    products = broadcast_scalar(0.0)
    for j in range(0, a.size, LANES):
        products += a[lane_slice(j)] * b[lane_slice(j)]
    return sum_lanes(products)


@inlined
def add_scaled(target: Array, factor: float, source: Array) -> None:
    """Compute `target += factor * source` (BLAS axpy)."""
    for j in range(0, target.size, LANES):
        target[lane_slice(j)] += factor * source[lane_slice(j)]


@inlined
def copy_matrix(source: Array, target: Array) -> None:
    for k in range(source.shape[0]):
        for j in range(0, source.shape[1], LANES):
            target[k][lane_slice(j)] = source[k][lane_slice(j)]


@inlined
def clear_matrix(matrix: Array) -> None:
    for k in range(matrix.shape[0]):
        for j in range(0, matrix.shape[1], LANES):
            matrix[k][lane_slice(j)] = 0.0


@kernel
def compute_inner_product(a: Array, b: Array) -> float:
    """Return the Frobenius inner product of two matrices of the same shape."""
    products = 0.0
    for k in range(a.shape[0]):
        products += dot(a[k], b[k])
    return products


@inlined
def add_panel_product(
    panel: Array, start: int, stop: int, offset: int, sign: float, out: Array
) -> None:
    """Add `sign` * P'P, for P = panel[start:stop], to the upper tiles of out[offset:, offset:]."""
    width = out.shape[1]
    first_strip = offset + (width - offset) % (2 * LANES)
    # Strips are two tiles wide, so an odd tile count leaves one single tile.
    if first_strip > offset:
        products = make_zero_tile()
        for r in range(start, stop):
            products += broadcast_tile(panel[r], offset) * panel[r][lane_slice(offset)]
        add_tile(out, offset, offset, sign * products)
    for column in range(first_strip, width, 2 * LANES):
        for row in range(offset, column + 2 * LANES, LANES):
            left = right = make_zero_tile()
            for r in range(start, stop):
                factors = broadcast_tile(panel[r], row)
                left += factors * panel[r][lane_slice(column)]
                right += factors * panel[r][lane_slice(column + LANES)]
            add_tile(out, row, column, sign * left)
            add_tile(out, row, column + LANES, sign * right)


@kernel
def factor_cholesky_rows(matrix: Array, start: int, stop: int, min_pivot: float) -> bool:
    """Advance the in-place Cholesky factorisation U'U of `matrix` over rows `start:stop`.

    Only the upper triangle is read. Return False if a pivot is below `min_pivot`.
    """
    width = matrix.shape[1]
    for block_start in range(start, stop, 32):
        block_stop = min(block_start + 32, stop)
        for i in range(block_start, block_stop):
            aligned_start = i - i % LANES
            row = matrix[i, aligned_start:]
            for previous_row in range(block_start, i):
                add_scaled(row, -matrix[previous_row, i], matrix[previous_row, aligned_start:])
            if matrix[i, i] < min_pivot:
                return False
            root = math.sqrt(matrix[i, i])
            for j in range(0, width - aligned_start, LANES):
                row[lane_slice(j)] *= 1.0 / root
            for j in range(i):
                matrix[i, j] = 0.0
            matrix[i, i] = root
        if block_stop % LANES == 0:  # Otherwise only padding remains.
            add_panel_product(matrix, block_start, block_stop, block_stop, -1.0, matrix)
    return True


@inlined
def drop_cholesky_row(factor: Array, dropped_index: int) -> None:
    """Update U so that row and column `dropped_index` of U'U become those of the identity."""
    dropped_row = factor[dropped_index]
    for i in range(dropped_index + 1):
        factor[i, dropped_index] = 0.0
    # Givens rotations eliminate the dropped row against the rows below it.
    for i in range(dropped_index + 1, dropped_row.size):
        radius = math.hypot(factor[i, i], dropped_row[i])
        cosine, sine = factor[i, i] / radius, dropped_row[i] / radius
        for j in range(i - i % LANES, dropped_row.size, LANES):
            row_values, dropped_values = factor[i][lane_slice(j)], dropped_row[lane_slice(j)]
            factor[i][lane_slice(j)] = cosine * row_values + sine * dropped_values
            dropped_row[lane_slice(j)] = cosine * dropped_values - sine * row_values
        dropped_row[i] = 0.0
    dropped_row[dropped_index] = 1.0


@kernel
def equilibrate_matrix(matrix: Array, scale: Array, shift: float, out: Array) -> None:
    """Compute `out = S @ matrix @ S` for S = diag(scale), and set its diagonal to 1 + shift."""
    for i in range(matrix.shape[0]):
        for j in range(0, scale.size, LANES):
            out[i][lane_slice(j)] = matrix[i][lane_slice(j)] * scale[lane_slice(j)] * scale[i]
        out[i, i] = 1.0 + shift


@inlined
def _count_active_variables(scale: Array) -> int:
    """Return the length of `scale` without its trailing zeros, such as padding; at least 1."""
    count = scale.size
    while count > 1 and scale[count - 1] == 0.0:
        count -= 1
    return count


@inlined
def factorize_hessian(
    hessian: Array, scale: Array, shift: float, min_pivot: float, factor: Array
) -> bool:
    """Write the Cholesky factor of S H S + shift I to `factor`, and return whether it exists.

    S is diag(scale). A zero in `scale` excludes that variable.
    """
    equilibrate_matrix(hessian, scale, shift, factor)
    for j in range(scale.size):
        if scale[j] > 0.0:
            factor[j, j] = hessian[j, j] * scale[j] * scale[j] + shift
    active_count = _count_active_variables(scale)
    return factor_cholesky_rows(factor, 0, active_count, min_pivot) and math.isfinite(
        factor[active_count - 1, active_count - 1]
    )


@kernel
def solve_cholesky(factor: Array, scale: Array, vectors: Array) -> None:
    """Multiply each row of `vectors` in place by S (U'U)^-1 S, where S is diag(scale)."""
    active_count = _count_active_variables(scale)
    for k in range(vectors.shape[0]):
        x = vectors[k]
        for j in range(0, x.size, LANES):
            x[lane_slice(j)] *= scale[lane_slice(j)]
        for i in range(active_count):
            aligned_start, solved = i - i % LANES, x[i] / factor[i, i]
            add_scaled(x[aligned_start:], -solved, factor[i, aligned_start:])
            x[i] = solved
        for i in range(active_count - 1, -1, -1):
            aligned_start, right_hand_side = i - i % LANES, x[i]
            x[i] = 0.0
            solved_sum = dot(x[aligned_start:], factor[i, aligned_start:])
            x[i] = (right_hand_side - solved_sum) / factor[i, i]
        for j in range(0, x.size, LANES):
            x[lane_slice(j)] *= scale[lane_slice(j)]


@kernel
def multiply_matrix_vector(matrix: Array, x: Array, out: Array) -> None:
    for i in range(matrix.shape[0]):
        out[i] = dot(matrix[i], x)


@kernel
def add_outer_product(matrix: Array, factor: float, x: Array) -> None:
    for i in range(matrix.shape[0]):
        add_scaled(matrix[i], factor * x[i], x)


@kernel
def subtract_transposed_product(matrix: Array, x: Array, out: Array) -> None:
    """Compute `out -= matrix.T @ x`."""
    for i in range(matrix.shape[0]):
        add_scaled(out, -x[i], matrix[i])


@kernel
def subtract_gram(panel: Array, out: Array) -> None:
    """Compute the upper triangle of `out -= panel.T @ panel`."""
    add_panel_product(panel, 0, panel.shape[0], 0, -1.0, out)


@kernel
def estimate_min_eigenvalue(factor: Array, scratch: Array) -> float:
    """Estimate the smallest eigenvalue of U'U by inverse iteration. `scratch` has two rows."""
    x, previous_squared_norm = scratch[1:], 0.0
    for j in range(x.size):
        scratch[0, j], x[0, j] = 1.0, math.sin((j + 1.0) * (j + 1.0))
    for _ in range(3):
        previous_squared_norm = dot(x[0], x[0])
        solve_cholesky(factor, scratch[0], x)
    return math.sqrt(previous_squared_norm / dot(x[0], x[0]))


@inlined
def mirror_lower_triangle(matrix: Array, size: int) -> None:
    for i in range(size):
        for j in range(i):
            matrix[j, i] = matrix[i, j]
