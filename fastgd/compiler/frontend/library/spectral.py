"""QR, least squares, eigenvalues, singular values, matrix functions and norms.

The iterations run on detached values. Newton steps from their results then supply exact first and
second derivatives.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgd.compiler.frontend.library.complex_numbers import (
    COMPLEX_FUNCTIONS,
    apply_matrix_function,
)
from fastgd.compiler.frontend.library.linalg import (
    as_square,
    factor_cholesky,
    get_diagonals,
    mirror_triangle,
    solve_lower,
    solve_system,
    solve_upper,
    transpose_matrices,
)
from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    check_argument,
    register,
    register_all,
)
from fastgd.compiler.frontend.tracer import Tracer, apply_unary

_MAX_JACOBI_SIZE = 16  # Beyond this, LAPACK with finite differences is faster.
_ROOT_ITERATION_COUNT = 16  # Enough for condition numbers up to about 1e7.
_PADE_DEGREE, _MAX_SQUARINGS = 7, 24  # Accurate to float64 for 1-norms up to 2**23.


def _require_condition(condition: Operand, x: Operand, reason: str) -> Operand:
    """Return `x`. Where `condition` fails, refuse the trace; or on a batch tape, return NaN."""
    if x.tape.is_batch:
        return x * np.where(np.all(condition), 1.0, math.nan).astype(x.dtype)
    if not np.all(condition):
        raise x.tape.make_trace_error(reason)
    return x


def _compute_safe_root(squares: Operand) -> Operand:
    """Return the square root, with a derivative of 0 at 0."""
    return np.where(squares == 0, 0.0, np.where(squares == 0, 1.0, squares) ** 0.5)


def _factor_qr(a: Operand, *, complete: bool = False) -> tuple[Operand, Operand]:
    """Return Q and R by Householder reflections, with LAPACK's signs."""
    row_count, column_count = a.shape[-2:]
    rows, reflectors = np.arange(row_count)[:, None], []
    for k in range(min(row_count - 1, column_count)):
        column, head = np.where(rows >= k, a[..., k : k + 1], 0.0), a[..., k : k + 1, k : k + 1]
        norm = _compute_safe_root(np.sum(column**2, -2, keepdims=True))
        vector = np.where(rows == k, head + np.where(head < 0, -norm, norm), column)
        scaled = vector / np.where(norm == 0, 1.0, norm * (norm + abs(head)))
        a = a - scaled * (transpose_matrices(vector) @ a)
        reflectors.append((scaled, vector))
    rank = row_count if complete else min(row_count, column_count)
    q = np.eye(row_count, rank, dtype=a.dtype) + np.zeros_like(a[..., :1])
    for scaled, vector in reversed(reflectors):
        q = q - scaled * (transpose_matrices(vector) @ q)
    return q, np.triu(a[..., :rank, :])


@register("numpy.linalg.qr")
def _compute_qr(a: Any, mode: str = "reduced") -> Any:
    check_argument("mode", mode, is_supported=mode in ("reduced", "complete", "r"))
    q, r = _factor_qr(as_float_operand(a), complete=mode == "complete")
    return r if mode == "r" else type(np.linalg.qr([[1.0]]))(q, r)


@register("numpy.linalg.pinv")
def _compute_pseudoinverse(a: Any, rcond: float | None = None) -> Operand:
    """Return the pseudoinverse. A traced `a` must have full rank, where it is differentiable."""
    a = as_float_operand(a)
    if not isinstance(a, Tracer):
        return np.linalg.pinv(a, rcond)
    if a.shape[-2] < a.shape[-1]:
        return transpose_matrices(_compute_pseudoinverse(transpose_matrices(a), rcond))
    q, r = _factor_qr(a)
    inverse = solve_upper(r, transpose_matrices(q))
    # The Frobenius norms bound the condition number, so NumPy would drop no singular value.
    squared_condition = np.sum(r**2, (-2, -1)) * np.sum(inverse**2, (-2, -1))
    has_full_rank = squared_condition * (1e-15 if rcond is None else rcond) ** 2 < 1
    return _require_condition(has_full_rank, inverse, "it inverts a rank-deficient matrix")


@register("numpy.linalg.lstsq")
def _solve_least_squares(a: Any, b: Any, rcond: float | None = None) -> tuple[Any, ...]:
    """Return NumPy's tuple. For a traced `a`, None replaces the singular values."""
    a, b, epsilon = as_float_operand(a), as_float_operand(b), np.finfo(float).eps
    rcond = epsilon * max(a.shape) if rcond is None else epsilon if rcond < 0 else rcond
    x, rank, values = _compute_pseudoinverse(a, rcond) @ b, min(a.shape), None
    if not isinstance(a, Tracer):
        rank, values = np.linalg.lstsq(a, np.zeros(len(a)), rcond)[2:]
    has_residuals = len(a) > rank == a.shape[1]
    residuals = np.sum((b - a @ x) ** 2, 0).reshape(-1) if has_residuals else np.empty(0)
    return x, residuals, rank, values


@register("scipy.linalg.lstsq")
def _solve_scipy_least_squares(a: Any, b: Any, cond: float | None = None) -> tuple[Any, ...]:
    x, residuals, *rest = _solve_least_squares(a, b, -1 if cond is None else cond)
    return x, residuals[0] if x.ndim == residuals.size == 1 else residuals, *rest


def _estimate_eigenvectors(a: Operand) -> Operand:
    """Return detached eigenvectors, by ascending eigenvalue, from parallel Jacobi sweeps."""
    size = a.shape[-1]
    check_argument("a.shape", a.shape, is_supported=size <= _MAX_JACOBI_SIZE)
    a, indices, vectors = apply_unary("detached", a), np.arange(size), np.eye(size, dtype=a.dtype)
    sweep_count = 1 if size <= 2 else 3 + 2 * (size - 1).bit_length()
    for step in range(sweep_count * size):
        partners = (step - indices) % size  # Each sweep pairs every two indices once.
        signs = np.sign(partners - indices).astype(a.dtype)
        diagonal, coupling = (
            get_diagonals(a),
            a[..., np.minimum(indices, partners), np.maximum(indices, partners)],
        )
        gap = signs * (diagonal[..., partners] - diagonal)
        angle = signs * np.arctan2(np.where(gap < 0, -2 * coupling, 2 * coupling), abs(gap)) / 2
        cosine, sine = np.cos(angle)[..., None, :], np.sin(angle)[..., None, :]
        vectors = cosine * vectors - sine * vectors[..., partners]
        a = transpose_matrices(cosine * a - sine * a[..., partners])
        a = cosine * a - sine * a[..., partners]
    left, right = get_diagonals(a)[..., :, None], get_diagonals(a)[..., None, :]
    precedes = (right < left) | ((right == left) & (indices < indices[:, None]))
    permutation = np.sum(precedes, -1, keepdims=True) == indices
    return apply_unary("detached", vectors @ permutation.astype(a.dtype))


def _compute_eigenvectors(a: Operand, *, are_returned: bool) -> Operand:
    """Return the eigenvectors of symmetric `a`, as columns with arbitrary signs.

    One Newton step makes the eigenvalues' second derivatives exact, and two the vectors'. The
    vectors of a repeated eigenvalue have no derivative, so they must not be returned to the user.
    """
    vectors, identity = _estimate_eigenvectors(a), np.eye(a.shape[-1], dtype=a.dtype)
    tolerance = 1e-6 if a.tape.is_batch else 1e-12  # A batch may be computed in float32.
    for _ in range(2 if are_returned else 1):
        rotated = transpose_matrices(vectors) @ a @ vectors
        values = get_diagonals(rotated)[..., None, :]
        gaps = values - transpose_matrices(values)
        is_distinct = abs(gaps) > tolerance * np.max(abs(values), -1, keepdims=True)
        couplings = mirror_triangle(rotated, lower=True)
        angles = np.where(is_distinct, couplings / np.where(is_distinct, gaps, 1.0), 0.0)
        vectors = vectors @ (identity + angles + angles @ angles / 2)
    if not are_returned:
        return vectors
    reason = "it takes the eigenvectors or singular vectors of a repeated value"
    return _require_condition(is_distinct | (identity == 1), vectors, reason)


@register("scipy.linalg.eigh")
def _compute_eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    check_finite: bool = True,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    a = mirror_triangle(as_square(a), lower=lower)
    if b is not None:
        factor = factor_cholesky(mirror_triangle(as_square(b), lower=lower))
        a = solve_lower(factor, transpose_matrices(solve_lower(factor, a)))
    vectors = _compute_eigenvectors(a, are_returned=not eigvals_only)
    if subset_by_index is not None:
        vectors = vectors[..., subset_by_index[0] : subset_by_index[1] + 1]
    values = np.sum(vectors * (a @ vectors), -2)
    if eigvals_only:
        return values
    return values, vectors if b is None else solve_upper(transpose_matrices(factor), vectors)


@register("numpy.linalg.svdvals", "scipy.linalg.svdvals")
def _compute_singular_values(a: Any) -> Operand:
    a = as_float_operand(a)
    a = transpose_matrices(a) if a.shape[-2] < a.shape[-1] else a
    vectors = _compute_eigenvectors(transpose_matrices(a) @ a, are_returned=False)
    return abs(get_diagonals(_factor_qr(a @ vectors[..., ::-1])[1]))


@register("numpy.linalg.svd", "scipy.linalg.svd")
def _compute_svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a, result_type = as_float_operand(a), type(np.linalg.svd([[1.0]]))
    if not compute_uv:
        return _compute_singular_values(a)
    if a.shape[-2] < a.shape[-1]:
        u, values, vh = _compute_svd(transpose_matrices(a), full_matrices)
        return result_type(transpose_matrices(vh), values, transpose_matrices(u))
    v = _compute_eigenvectors(transpose_matrices(a) @ a, are_returned=True)[..., ::-1]
    u, r = _factor_qr(a @ v, complete=full_matrices)
    values = get_diagonals(r)
    vh = transpose_matrices(np.where(values[..., None, :] < 0, -v, v))
    return result_type(u, abs(values), vh)


@register("scipy.linalg.expm")
def _compute_exponential(A: Any) -> Operand:
    """Return exp(A) by a Padé approximant, with the number of squarings selected at run time."""
    a = as_square(A)
    norm = np.max(np.sum(abs(apply_unary("detached", a)), -2, keepdims=True), -1, keepdims=True)
    count = np.ceil(np.log2(np.maximum(2 * norm, 1.0)))
    a = a * np.exp2(-count)
    term = even = identity = np.eye(a.shape[-1], dtype=a.dtype)
    odd = 0.0
    for k in range(1, _PADE_DEGREE + 1):
        term = term @ a * ((_PADE_DEGREE - k + 1) / (k * (2 * _PADE_DEGREE - k + 1)))
        even, odd = (even, odd + term) if k % 2 else (even + term, odd)
    result = solve_system(even - odd, even + odd)
    for k in range(_MAX_SQUARINGS):
        result = result @ np.where(count > k, result, identity)
    return _require_condition(count <= _MAX_SQUARINGS, result, "it calls expm on a huge matrix")


COMPLEX_FUNCTIONS["scipy.linalg.expm"] = partial(apply_matrix_function, _compute_exponential)


@register("scipy.linalg.sqrtm")
def _compute_matrix_root(A: Any) -> Operand:
    """Return the principal root by the Denman-Beavers iteration, which needs no eigenvectors."""
    a = as_square(A)
    root = a / (scale := apply_unary("detached", np.linalg.norm(a, axis=(-2, -1), keepdims=True)))
    inverse: Operand = np.eye(a.shape[-1], dtype=a.dtype)
    for _ in range(_ROOT_ITERATION_COUNT):
        previous = root
        root, inverse = (root + np.linalg.inv(inverse)) / 2, (inverse + np.linalg.inv(root)) / 2
    has_converged = abs(root - previous) < np.finfo(a.dtype).eps ** 0.6
    reason = "it calls sqrtm on a matrix that is singular or has a negative eigenvalue"
    return _require_condition(has_converged, root * scale**0.5, reason)


@register("numpy.linalg.norm", "scipy.linalg.norm")
def _compute_norm(
    x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: bool = True
) -> Operand:
    x = as_float_operand(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return np.sum(x**2, axis, keepdims=keepdims) ** 0.5
    if len(axes) == 1:
        return _compute_vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    is_known = len(axes) == 2 and ord in (1, -1, 2, -2, math.inf, -math.inf, "nuc")
    check_argument("ord", ord, is_supported=is_known)
    x = np.moveaxis(x, axes, (-2, -1))
    if ord in (2, -2, "nuc"):
        terms = _compute_singular_values(x)
    else:
        terms = np.sum(abs(x), -2 if abs(ord) == 1 else -1)
    norm = np.sum(terms, -1) if ord == "nuc" else (np.max if ord > 0 else np.min)(terms, -1)
    return np.expand_dims(norm, axes) if keepdims else norm


@register("numpy.linalg.vector_norm")
def _compute_vector_norm(
    x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
) -> Operand:
    x = as_float_operand(x)
    check_argument("ord", ord, is_supported=not isinstance(ord, str))
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return np.sum((x != 0).astype(x.dtype), axis, keepdims=keepdims)
    return np.sum(x**2 if ord == 2 else abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def _compute_condition_number(x: Any, p: Any = None) -> Operand:
    if p is not None:
        return _compute_norm(x, p, (-2, -1)) * _compute_norm(np.linalg.inv(x), p, (-2, -1))
    values = _compute_singular_values(x)
    return values[..., 0] / values[..., -1]


register_all(
    "numpy.linalg",
    cond=_compute_condition_number,
    eigh=lambda a, UPLO="L": type(np.linalg.eigh([[1.0]]))(*_compute_eigh(a, lower=UPLO in "Ll")),
    eigvalsh=lambda a, UPLO="L": _compute_eigh(a, lower=UPLO in "Ll", eigvals_only=True),
    matrix_norm=lambda x, *, keepdims=False, ord="fro": _compute_norm(x, ord, (-2, -1), keepdims),
)
register_all(
    "scipy.linalg",
    eigvalsh=lambda a, b=None, **options: _compute_eigh(a, b, eigvals_only=True, **options),
    pinv=lambda a, *, rtol=None: _compute_pseudoinverse(
        a, np.finfo(float).eps * max(np.shape(a)[-2:]) if rtol is None else rtol
    ),
)
