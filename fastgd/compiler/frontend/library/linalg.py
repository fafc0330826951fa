"""Linear systems, determinants, and the LU and Cholesky factorisations.

Factorisations are recursive block algorithms, so nearly all their work is in matrix products.
Every function is vectorised over the leading axes. SciPy's `overwrite_*` and `check_finite`
arguments do not affect the result, and are accepted.
"""

from functools import reduce
from typing import Any

import numpy as np
lazy import scipy.linalg

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    as_operand,
    check_argument,
    register,
    register_all,
)
from fastgd.compiler.frontend.tracer import Tracer, add_guard, apply_unary, as_tracers

_MAX_MULTIPLIER = 100  # An elimination with a larger one is traced again, with new pivots.
_SYMMETRIC = {"sym", "symmetric", "her", "hermitian", "pos", "positive definite"}
# The numbers of subdiagonals and superdiagonals that SciPy reads; None for all.
_BANDWIDTHS: dict[str, tuple[int | None, int | None]] = {
    "diagonal": (0, 0),
    "tridiagonal": (1, 1),
    "upper triangular": (0, None),
    "lower triangular": (None, 0),
}


@register("numpy.matrix_transpose", "numpy.linalg.matrix_transpose")
def transpose_matrices(a: Operand) -> Operand:
    return np.swapaxes(as_operand(a), -1, -2)


def get_diagonals(a: Operand) -> Operand:
    return np.diagonal(a, 0, -2, -1)


def as_square(a: Any) -> Operand:
    a = as_float_operand(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"expected square matrices, but a has shape {a.shape}")
    return a


def mirror_triangle(a: Operand, *, lower: bool) -> Operand:
    """Return the symmetric matrices that have the lower or the upper triangle of `a`."""
    is_read = np.tri(a.shape[-1], dtype=bool)
    return np.where(is_read if lower else is_read.T, a, transpose_matrices(a))


def _split_blocks(a: Operand) -> tuple[Operand, Operand, Operand, Operand]:
    half = a.shape[-1] // 2
    top, bottom = a[..., :half, :], a[..., half:, :]
    return top[..., :half], top[..., half:], bottom[..., :half], bottom[..., half:]


def _join_blocks(first: Operand, upper: Operand, lower: Operand, last: Operand) -> Operand:
    rows = [np.concatenate([first, upper], -1), np.concatenate([lower, last], -1)]
    return np.concatenate(rows, -2)


def solve_lower(lower: Operand, b: Operand, *, unit_diagonal: bool = False) -> Operand:
    """Solve by forward substitution. `b` holds matrices, with all the leading axes of `lower`."""
    if lower.shape[-1] == 1:
        return +b if unit_diagonal else b / lower
    first, _, below, last = _split_blocks(lower)
    half = first.shape[-1]
    top = solve_lower(first, b[..., :half, :], unit_diagonal=unit_diagonal)
    bottom = solve_lower(last, b[..., half:, :] - below @ top, unit_diagonal=unit_diagonal)
    return np.concatenate([top, bottom], -2)


def solve_upper(upper: Operand, b: Operand, *, unit_diagonal: bool = False) -> Operand:
    flipped = solve_lower(upper[..., ::-1, ::-1], b[..., ::-1, :], unit_diagonal=unit_diagonal)
    return flipped[..., ::-1, :]


def _divide_by_transpose(b: Operand, lower: Operand) -> Operand:
    """Return b L^-T."""
    return transpose_matrices(solve_lower(lower, transpose_matrices(b)))


def factor_cholesky(a: Operand) -> Operand:
    """Return L from the lower triangle of `a`. It has NaN unless `a` is positive definite."""
    if a.shape[-1] == 1:
        return a**0.5
    first, upper, lower, last = _split_blocks(a)
    first = factor_cholesky(first)
    lower = _divide_by_transpose(lower, first)
    last = factor_cholesky(last - lower @ transpose_matrices(lower))
    return _join_blocks(first, np.zeros(upper.shape, a.dtype), lower, last)


def _factor_unpivoted(a: Operand) -> Operand:
    """Return L and U in one matrix."""
    if a.shape[-1] == 1:
        return a
    first, upper, lower, last = _split_blocks(a)
    first = _factor_unpivoted(first)
    upper = solve_lower(first, upper, unit_diagonal=True)
    lower = _divide_by_transpose(lower, transpose_matrices(first))
    return _join_blocks(first, upper, lower, _factor_unpivoted(last - lower @ upper))


def _choose_pivots(a: Operand) -> Operand:
    """Return the permutation matrices of partial pivoting, computed at run time.

    Rows are selected by masks and never swapped, so that every step has the same shapes.
    """
    size = a.shape[-1]
    remainder, indices = apply_unary("detached", a), np.arange(size, dtype=a.dtype)
    is_used, selections = np.zeros(a.shape[:-1], bool), []
    for k in range(size - 1):
        column = remainder[..., k]
        scores = np.where(is_used, -1.0, np.where(column == column, abs(column), 0.0))
        is_largest = scores == np.max(scores, -1, keepdims=True)
        is_pivot = indices == np.min(np.where(is_largest, indices, size), -1, keepdims=True)
        row = np.sum(np.where(is_pivot[..., None], remainder, 0.0), -2, keepdims=True)
        remainder = remainder - column[..., None] / row[..., k : k + 1] * row
        is_used = is_used | is_pivot
        selections.append(is_pivot)
    return np.stack([*selections, ~is_used], -2).astype(a.dtype)


def _factor_lu(a: Operand) -> tuple[Operand, Operand]:
    """Return the factors of P a in one matrix, and the permutation matrix P."""
    if a.tape.is_batch or a.ndim > 2:
        permutation = _choose_pivots(a)
        return _factor_unpivoted(permutation @ a), permutation
    # One matrix seldom changes its pivots, and a guard costs less than choosing them each time.
    order = np.argsort(scipy.linalg.lu(np.nan_to_num(a.get_value()), p_indices=True)[0])
    factors = _factor_unpivoted(a[order])
    add_guard(~(abs(factors[np.tril_indices(len(order), -1)]) > _MAX_MULTIPLIER))
    return factors, np.eye(len(order))[order]


def _solve_general(a: Operand, b: Operand) -> Operand:
    if not isinstance(a, Tracer):
        return np.linalg.inv(a) @ b
    if a.shape[-1] == 1:
        return b / a
    if a.shape[-1] == 2:  # Cramer's rule is forward stable at this size, and needs no pivot.
        p, q, r, s = _split_blocks(a)
        top, bottom = b[..., :1, :], b[..., 1:, :]
        return np.concatenate([s * top - q * bottom, p * bottom - r * top], -2) / (p * s - q * r)
    factors, permutation = _factor_lu(a)
    return solve_upper(factors, solve_lower(factors, permutation @ b, unit_diagonal=True))


@register("numpy.linalg.solve")
def solve_system(a: Any, b: Any, solver: Any = _solve_general) -> Operand:
    """Broadcast `b` as NumPy does, and return `solver(a, b)`. A 1-D `b` is one vector."""
    a, b = as_square(a), as_float_operand(b)
    columns = b[:, None] if b.ndim == 1 else b
    if columns.ndim < 2 or columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"a has shape {a.shape}, which does not match b's shape {b.shape}")
    stack_shape = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    solution = solver(a, np.broadcast_to(columns, stack_shape + columns.shape[-2:]))
    return solution[..., 0] if b.ndim == 1 else solution


def _assume_structure(a: Any, assume_a: str | None, lower: bool) -> Operand:
    """Return the matrix that SciPy sees, which reads only the entries of that structure."""
    a = as_square(a)
    if assume_a in _SYMMETRIC:
        return mirror_triangle(a, lower=lower)
    if assume_a in _BANDWIDTHS:
        below, above = _BANDWIDTHS[assume_a]
        a = a if below is None else np.triu(a, -below)
        return a if above is None else np.tril(a, above)
    check_argument(
        "assume_a", assume_a, is_supported=assume_a in (None, "gen", "general", "banded")
    )
    return a


@register("scipy.linalg.solve")
def _solve_structured(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Operand:
    a = _assume_structure(a, assume_a, lower)
    if assume_a in ("pos", "positive definite"):
        return _solve_cholesky((factor_cholesky(a), True), b)
    return solve_system(transpose_matrices(a) if transposed else a, b)


@register("scipy.linalg.inv")
def invert_matrices(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Operand:
    a = as_square(a)
    return _solve_structured(a, np.eye(a.shape[-1], dtype=a.dtype), lower, assume_a=assume_a)


@register("scipy.linalg.solve_triangular")
def _solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Operand:
    check_argument("trans", trans, is_supported=trans in (0, 1, 2, "N", "T", "C"))
    if trans not in (0, "N"):
        a, lower = transpose_matrices(a), not lower
    solver = solve_lower if lower else solve_upper
    return solve_system(a, b, lambda a, b: solver(a, b, unit_diagonal=unit_diagonal))


@register("scipy.linalg.cholesky")
def _compute_cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Operand:
    a = as_square(a)
    return (
        factor_cholesky(a)
        if lower
        else transpose_matrices(_compute_cholesky(transpose_matrices(a), True))
    )


@register("scipy.linalg.cho_solve")
def _solve_cholesky(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Operand:
    factor, lower = c_and_lower
    return solve_system(
        factor if lower else transpose_matrices(factor),
        b,
        lambda a, b: solve_upper(transpose_matrices(a), solve_lower(a, b)),
    )


@register("scipy.linalg.solve_banded")
def _solve_banded(
    l_and_u: tuple[int, int],
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Operand:
    ab = as_float_operand(ab)
    check_argument("ab.shape", ab.shape, is_supported=ab.ndim == 2 and ab.shape[1] <= 128)
    rows, columns = np.indices((ab.shape[1],) * 2)
    bands = l_and_u[1] + rows - columns
    stored = np.clip(bands, 0, sum(l_and_u))
    return solve_system(np.where(bands == stored, ab[stored, columns], 0.0), b)


def _solve_vectorized(operator: Operand, q: Any) -> Operand:
    """Return the matrix X that has `operator @ X.ravel() == q.ravel()`."""
    check_argument("q.shape", np.shape(q), is_supported=len(operator) <= 144)
    return solve_system(operator, as_operand(q).reshape(-1)).reshape(np.shape(q))


@register("scipy.linalg.solve_discrete_lyapunov")
def _solve_discrete_lyapunov(a: Any, q: Any) -> Operand:
    return _solve_vectorized(np.eye(len(a) ** 2) - np.kron(a, a), q)


@register("scipy.linalg.solve_continuous_lyapunov")
def _solve_continuous_lyapunov(a: Any, q: Any) -> Operand:
    return _solve_vectorized(np.kron(a, np.eye(len(a))) + np.kron(np.eye(len(a)), a), q)


def _compute_pivots(a: Any) -> Operand:
    """Return factors along the last axis, whose product is the determinant."""
    a = as_square(a)
    if a.shape[-1] == 1:
        return a[..., 0]
    if a.shape[-1] == 2:
        p, q, r, s = _split_blocks(a)
        return (p * s - q * r)[..., 0]
    factors, permutation = _factor_lu(a)
    indices = np.arange(a.shape[-1], dtype=a.dtype)
    order = permutation @ indices
    is_inversion = (order[..., :, None] > order[..., None, :]) & (indices[:, None] < indices)
    pivots = get_diagonals(factors)
    return np.where(np.sum(is_inversion, -1) % 2 == 1, -pivots, pivots)


@register("numpy.linalg.det", "scipy.linalg.det")
def _compute_determinant(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Operand:
    return np.prod(_compute_pivots(a), -1)


@register("numpy.linalg.slogdet")
def _compute_slogdet(a: Any) -> tuple[Operand, Operand]:
    pivots, result_type = _compute_pivots(a), type(np.linalg.slogdet([[1.0]]))
    return result_type(np.prod(np.sign(pivots), -1), np.sum(np.log(abs(pivots)), -1))


@register("numpy.linalg.matrix_power")
def _compute_power(a: Any, n: int) -> Operand:
    (a,) = as_tracers(a)
    if n < 0:
        return _compute_power(invert_matrices(a), -n)
    if n < 2:
        return +a if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    root = _compute_power(a, n // 2)
    return root @ root @ a if n % 2 else root @ root


register_all(
    "numpy.linalg",
    inv=lambda a: invert_matrices(a),
    cholesky=lambda a, *, upper=False: _compute_cholesky(a, not upper),
    multi_dot=lambda arrays: reduce(np.matmul, map(as_operand, arrays)),
)
register_all(
    "scipy.linalg",
    cho_factor=lambda a, lower=False, overwrite_a=False, check_finite=True: (
        _compute_cholesky(a, lower),
        lower,
    ),
)
