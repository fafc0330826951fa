"""Small SciPy sparse matrices with traced values, which are held as dense ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
lazy import scipy.sparse

from fastgd.compiler.frontend.library.lookups import scatter_at
from fastgd.compiler.frontend.library.registration import Operand, as_operand, register
from fastgd.compiler.frontend.library.sparse_batches import SparseBatchTracer
from fastgd.compiler.frontend.tracer import TRACED_FUNCTIONS, as_tracers, find_tape

_MAX_SIZE = 200**2  # Beyond this, SciPy's sparse solvers with finite differences may be faster.


def _check_size(shape: Any, operand: Any) -> None:
    if np.prod(shape) > _MAX_SIZE:
        reason = f"it puts variables into a sparse matrix of shape={shape}, which is too large"
        raise find_tape([operand]).make_trace_error(reason)


def _as_dense(value: Any, tracer: Any) -> Operand:
    if not hasattr(value, "toarray"):
        return as_operand(value)
    _check_size(value.shape, tracer)
    return value.toarray()


class SparseTracer:
    """A sparse array; or if `is_matrix`, a sparse matrix, whose `*` is the matrix product."""

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, dense: Operand, is_matrix: bool) -> None:
        self._dense, self._is_matrix, self.shape = dense, is_matrix, dense.shape

    def toarray(self) -> Operand:
        return +self._dense

    def tocsr(self) -> SparseTracer:
        return self

    tocsc = tocsr

    def diagonal(self, k: int = 0) -> Operand:
        return np.diagonal(self._dense, k)

    def _combine_with(self, function: Callable[..., Any], other: Any) -> Any:
        """Return a dense result for a dense array `other`, and else a sparse one."""
        result = function(self._dense, _as_dense(other, self._dense))
        is_sparse = hasattr(other, "toarray") or not np.ndim(other)
        return SparseTracer(result, self._is_matrix) if is_sparse else result

    def __mul__(self, other: Any) -> Any:
        return self @ other if self._is_matrix and np.ndim(other) else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__rmatmul__(other) if self._is_matrix and np.ndim(other) else self * other

    def multiply(self, other: Any) -> SparseTracer:
        return SparseTracer(self._dense * _as_dense(other, self._dense), self._is_matrix)

    def __getitem__(self, index: Any) -> Any:
        part = self._dense[index]
        if part.ndim == 1:
            raise part.tape.make_trace_error("it takes a vector from a traced sparse matrix")
        return SparseTracer(part, self._is_matrix) if part.ndim else part

    def __add__(self, other: Any) -> Any:
        return self._combine_with(np.add, other)

    def __sub__(self, other: Any) -> Any:
        return self._combine_with(np.subtract, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> SparseTracer:
        return self.multiply(-1)

    def __truediv__(self, other: Any) -> SparseTracer:
        return self.multiply(1 / other)

    def __matmul__(self, other: Any) -> Any:
        return self._combine_with(np.matmul, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._combine_with(lambda a, b: b @ a, other)

    __radd__, dot = __add__, __matmul__
    T = property(lambda self: SparseTracer(self._dense.T, self._is_matrix))


def _multiply_sparse(left: Any, right: Any) -> Any:
    """Return `left * right` for a tracer and a sparse matrix, in either order."""
    matrix, x = (left, right) if hasattr(left, "toarray") else (right, left)
    if isinstance(matrix, SparseTracer | SparseBatchTracer):
        return matrix.__rmul__(x)
    is_matrix = isinstance(matrix, scipy.sparse.spmatrix)
    if is_matrix and x.ndim:
        return TRACED_FUNCTIONS["matmul"](left, right)
    return SparseTracer(x * _as_dense(matrix, x), is_matrix)


def _make_diagonals(
    is_matrix: bool, diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None
) -> SparseTracer:
    if not np.ndim(offsets):
        diagonals, offsets = [diagonals], [offsets]
    parts = [x.reshape(-1) for x in as_tracers(*diagonals)]
    starts = np.cumsum([1, *(x.size for x in parts)])
    positions = [np.arange(a, b, dtype=float) for a, b in pairwise(starts)]
    table = _as_dense(scipy.sparse.diags_array(positions, offsets=offsets, shape=shape), parts)
    return SparseTracer(np.concatenate([np.zeros(1), *parts])[table.astype(int)], is_matrix)


def _call_constructor(original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    is_matrix = original.__name__.endswith("matrix")
    if isinstance(data, SparseBatchTracer):
        return replace(data, is_matrix=is_matrix)
    if isinstance(data, SparseTracer):
        return SparseTracer(data.toarray(), is_matrix)
    if not find_tape([data]):
        return original(data, *args, **kwargs)
    if not isinstance(data, tuple):
        return SparseTracer(+as_operand(data), is_matrix)
    values = as_operand(data[0])
    if len(data) != 2:
        raise values.tape.make_trace_error(f"it calls {original.__name__} with an indptr")
    shape = original((np.ones(values.size), data[1]), *args, **kwargs).shape
    _check_size(shape, values)
    return SparseTracer(scatter_at(values, tuple(data[1]), shape), is_matrix)


def _call_spsolve(spsolve: Any, A: Any, b: Any, **options: Any) -> Any:
    dense = A.toarray() if isinstance(A, SparseTracer) else None
    if not find_tape([dense, b]):
        return spsolve(A, b, **options)
    return np.linalg.solve(_as_dense(A, [dense, b]), as_operand(b))


register("multiply_sparse")(_multiply_sparse)
register("scipy.sparse.diags")(partial(_make_diagonals, True))
register("scipy.sparse.diags_array")(partial(_make_diagonals, False))
# Each takes SciPy's function, and then its arguments.
SPARSE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scipy.sparse.spsolve": _call_spsolve,
    **{
        f"scipy.sparse.{layout}_{kind}": _call_constructor
        for layout in ("coo", "csr", "csc")
        for kind in ("matrix", "array")
    },
}
