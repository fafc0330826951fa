"""A batch of a sparse matrix in the data of `train`, as the ragged list of its entries."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
lazy import scipy.sparse

from fastgd.compiler.frontend.library.registration import Operand, as_operand
from fastgd.compiler.frontend.tape import Access, Shape, Tape
from fastgd.compiler.frontend.tracer import (
    ArrayTracer,
    Tracer,
    as_tracer,
    get_common_dtype,
    make_input,
)
from fastgd.compiler.ir.graph import INT64, DType
from fastgd.compiler.ir.layout import Layout, get_packed_strides

_BUFFER_NAMES = "data", "indices", "indptr"
_REFUSED_OPERATORS = {
    **dict.fromkeys(["add", "radd", "sub", "rsub"], "adds to"),
    **dict.fromkeys(["lt", "le", "gt", "ge", "eq", "ne"], "compares"),
    **dict.fromkeys(["getitem", "setitem", "iter"], "indexes"),
    **dict.fromkeys(["len", "bool"], "takes the length or truth of"),
    "pow": "takes a power of",
    "abs": "takes the absolute value of",
    "rtruediv": "divides by",
    "array": "passes to NumPy",
}


@dataclass(frozen=True, eq=False)
class SparseBatchTracer:
    """`scale` times the matrix whose entries are `values`; duplicates add up.

    The three vectors are ragged, so they must meet only the steps that this class records.
    """

    row_indices: Tracer
    column_indices: Tracer
    values: Tracer
    batch_shape: tuple[int, int]
    is_matrix: bool  # Whether `*` is the matrix product.
    scale: Operand = 1
    is_transposed: bool = False

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.batch_shape[::-1] if self.is_transposed else self.batch_shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def transpose(self) -> SparseBatchTracer:
        return replace(self, is_transposed=not self.is_transposed)

    T = property(transpose)

    def tocsr(self, copy: bool = False) -> SparseBatchTracer:
        return self

    def refuse_operation(self, action: str) -> NoReturn:
        raise self.values.tape.make_trace_error(
            f"it {action} a sparse batch x, which supports only x @ W, x.shape and scaling by a "
            "number; do the rest on the matrix beforehand, or on x.toarray(), which costs every "
            "column"
        )

    def __getattr__(self, name: str) -> NoReturn:
        is_scipy_name = hasattr(scipy.sparse.csr_matrix, name) or name in _BUFFER_NAMES
        if is_scipy_name and not name.startswith("_"):
            self.refuse_operation(f"uses .{name} of")
        raise AttributeError(f"a sparse batch has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """A NumPy array or scalar on the left of an operator comes this way."""
        if ufunc in (np.matmul, np.multiply) and operands[-1] is self and not options:
            reflected = self.__rmatmul__ if ufunc is np.matmul else self.__rmul__
            return reflected(operands[0])
        self.refuse_operation(f"applies {ufunc.__name__} to")

    def _apply_scale(self, x: Tracer) -> Tracer:
        return x if type(self.scale) is int and self.scale == 1 else x * self.scale

    def _scatter_entries(self, terms: Tracer, index: Tracer, shape: Shape, count: int) -> Tracer:
        """Add each row of `terms` to one of the `count` equal parts of an array of `shape`."""
        row_shape, tape = terms.shape[1:], terms.tape
        strides = 0, *get_packed_strides(row_shape)
        layout = Layout(terms.shape, 0, strides, math.prod(row_shape), count)
        access = Access(layout, (1, *(0 for _ in row_shape)))
        address = tape.add(("reduce", shape, access), terms.address, index.address)
        return self._apply_scale(ArrayTracer(tape, address, shape, terms.dtype))

    def toarray(self) -> Tracer:
        shape = self.batch_shape
        positions = self.row_indices * shape[1] + self.column_indices
        dense = self._scatter_entries(self.values, positions, shape, math.prod(shape))
        return dense.T if self.is_transposed else dense

    def _multiply_rows(self, weights: Tracer) -> Tracer:
        """Return the batch, not transposed, times `weights`."""
        tape, (row_count, column_count) = weights.tape, self.batch_shape
        if weights.ndim not in (1, 2) or weights.shape[0] != column_count or not weights.size:
            raise ValueError(
                f"matmul: the shapes {self.batch_shape} and {weights.shape} do not match"
            )
        dtype = get_common_dtype([self.values, weights])
        shape = self.values.size, *weights.shape[1:]
        entry_strides = (1, 0)[: weights.ndim]
        start, (row_stride, *strides) = weights.get_strided_layout()
        layout = Layout(shape, 0, (0, *strides), row_stride, column_count)
        gather = "gather", shape, Access(layout, entry_strides)
        address = tape.add(gather, start, self.column_indices.address)
        gathered = ArrayTracer(tape, address, shape, weights.dtype).astype(dtype, copy=False)
        values = self.values.astype(dtype, copy=False)
        repeated = tape.add(("read", shape, entry_strides), values.address)
        address = tape.add(("product", shape, (1, 1)), gathered.address, repeated)
        terms = ArrayTracer(tape, address, shape, dtype)
        return self._scatter_entries(terms, self.row_indices, (row_count, *shape[1:]), row_count)

    def __matmul__(self, other: Any) -> Tracer:
        if self.is_transposed:
            self.refuse_operation("sums over the rows of")
        if hasattr(other, "tocsr"):
            self.refuse_operation("multiplies another sparse matrix by")
        return self._multiply_rows(as_tracer(self.values.tape, other))

    def __rmatmul__(self, other: Any) -> Tracer:
        """`W @ x.T` is `(x @ W.T).T`."""
        return (self.T @ (other if hasattr(other, "tocsr") else as_operand(other).T)).T

    def multiply(self, other: Any) -> SparseBatchTracer:
        if getattr(other, "shape", None) or isinstance(other, list | tuple):
            self.refuse_operation("multiplies an array, element by element, by")
        return replace(self, scale=self.scale * other)

    def __mul__(self, other: Any) -> Any:
        is_product = self.is_matrix and getattr(other, "shape", None)
        return self @ other if is_product else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        is_product = self.is_matrix and getattr(other, "shape", None)
        return self.__rmatmul__(other) if is_product else self.multiply(other)

    def __truediv__(self, other: Any) -> SparseBatchTracer:
        return self.multiply(1 / other)

    def __neg__(self) -> SparseBatchTracer:
        return self.multiply(-1)

    def dot(self, other: Any) -> Any:
        return self @ other if np.ndim(other) else self.multiply(other)


def _make_refusal(action: str) -> Any:
    return lambda self, *args, **kwargs: self.refuse_operation(action)


for _name, _action in _REFUSED_OPERATORS.items():
    setattr(SparseBatchTracer, f"__{_name}__", _make_refusal(_action))


def make_sparse_input(
    tape: Tape,
    key: Hashable,
    shape: tuple[int, int],
    dtype: DType,
    capacity: int,
    *,
    is_matrix: bool,
) -> SparseBatchTracer:
    """Add the inputs ("row_indices", key), ("column_indices", key) and ("values", key)."""
    dtypes = {"row_indices": INT64, "column_indices": INT64, "values": dtype}
    rows, columns, values = (
        make_input(tape, (name, key), (capacity,), dtypes[name]) for name in dtypes
    )
    return SparseBatchTracer(rows, columns, values, shape, is_matrix)
