"""Matrix and tensor products, as contractions over the operands' strided views."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastgd.compiler.frontend.branching import zero_unless_taken
from fastgd.compiler.frontend.dtypes import get_accumulator_dtype
from fastgd.compiler.frontend.gathers import read_strided
from fastgd.compiler.frontend.library.lookups import scatter_add
from fastgd.compiler.frontend.library.reducing import compute_sum
from fastgd.compiler.frontend.tape import Contraction, Shape
from fastgd.compiler.frontend.tracer import (
    TRACED_FUNCTIONS,
    Tracer,
    apply_elementwise,
    as_tracer,
    as_tracers,
    cast_to_common,
    find_tape,
    has_complex_dtype,
    make_filled,
    make_tracer,
)
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.compiler.ir.layout import get_packed_strides

type Labels = Sequence[Hashable]

_MAX_NARROW_WIDTH = 32  # Narrower data is stored by columns, so that its loops are long.


class _Operand(NamedTuple):
    x: Tracer
    labels: Labels  # One for each axis.
    varies: bool = True


def _get_lengths(operands: Sequence[_Operand]) -> dict[Hashable, int]:
    """Return the length of each label. An axis of length 1 is broadcast."""
    lengths: dict[Hashable, int] = {}
    for x, labels, _ in operands:
        for label, length in zip(labels, x.shape, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length not in (1, lengths[label]):
                raise ValueError(f"the shapes {[x.shape for x, _, _ in operands]} do not match")
    return lengths


def _order_strides(shape: Shape, strides: Shape, labels: Labels, loop: Labels) -> Shape:
    """Return a stride for each label of `loop`. A repeated label follows the diagonal."""
    totals = dict.fromkeys(loop, 0)
    for length, stride, label in zip(shape, strides, labels, strict=True):
        if length > 1:
            totals[label] += stride
    return tuple(totals.values())


def _contract_operands(left: _Operand, right: _Operand, result_labels: Labels) -> Tracer:
    """Multiply two operands, and sum over the labels that `result_labels` lacks."""
    a, b = cast_to_common([left.x, right.x])
    tape, dtype, lengths = a.tape, a.dtype, _get_lengths([left, right])
    shape = tuple([lengths[label] for label in result_labels])
    if not (a.size and b.size):
        return make_filled(as_tracer(tape, 0).astype(dtype), shape)
    if dtype.kind != "f":
        a, b = (x.astype(get_accumulator_dtype(dtype), copy=False) for x in (a, b))
    else:
        a, b = zero_unless_taken(a), zero_unless_taken(b)
    summed = [label for label in lengths if label not in result_labels]
    split = max(len(result_labels) - 1, 1)
    loop = [*result_labels[:split], *summed, *result_labels[split:]]
    loop_shape = tuple([lengths[label] for label in loop])
    (a_start, a_strides), (b_start, b_strides) = a.get_strided_layout(), b.get_strided_layout()
    a_strides = _order_strides(a.shape, a_strides, left.labels, loop)
    b_strides = _order_strides(b.shape, b_strides, right.labels, loop)
    if summed:
        strides = _order_strides(shape, get_packed_strides(shape), result_labels, loop)
        contraction = Contraction(
            loop_shape, a_strides, b_strides, strides, (left.varies, right.varies)
        )
        address = tape.add(("contract", shape, contraction), a_start, b_start)
    else:
        factors = (
            read_strided(tape, shape, *view)
            for view in ((a_start, a_strides), (b_start, b_strides))
        )
        address = tape.add(("multiply", shape, (1, 1)), *factors)
    return make_tracer(tape, address, shape, a.dtype).astype(dtype, copy=False)


def _multiply_sparse(matrix: Any, x: Tracer) -> Tracer:
    entries = matrix.tocoo()
    if entries.shape[1] != x.shape[0] or x.ndim > 2:
        raise ValueError(f"matmul: the shapes {entries.shape} and {x.shape} do not match")
    rows, width = entries.row.astype(np.int64), math.prod(x.shape[1:])
    if x.ndim == 1:
        return scatter_add(x[entries.col] * entries.data, rows, entries.shape[:1])
    positions = rows[:, None] * width + np.arange(width)
    return scatter_add(x[entries.col] * entries.data[:, None], positions, (entries.shape[0], width))


def _multiply_matrices(a: Tracer, b: Tracer, varies: tuple[bool, bool]) -> Tracer:
    """Multiply a float64 matrix by a matrix or vector. This is faster to trace than by labels."""
    a, b = zero_unless_taken(a), zero_unless_taken(b)
    (a_start, a_strides), (b_start, b_strides) = a.get_strided_layout(), b.get_strided_layout()
    if b.ndim == 1:
        loop = Contraction(a.shape, a_strides, (0, *b_strides), (1, 0), varies)
    else:
        width = b.shape[1]
        loop = Contraction(
            (*a.shape, width), (*a_strides, 0), (0, *b_strides), (width, 0, 1), varies
        )
    shape = a.shape[0], *b.shape[1:]
    return make_tracer(a.tape, a.tape.add(("contract", shape, loop), a_start, b_start), shape)


def matmul(left: Any, right: Any) -> Any:
    if type(right).__name__ in ("SparseTracer", "SparseBatchTracer"):
        return right.__rmatmul__(left)
    if hasattr(left, "tocoo"):
        return _multiply_sparse(left, as_tracers(right)[0])
    if hasattr(right, "tocoo"):
        return _multiply_sparse(right.T, as_tracers(left)[0].T).T
    tape = find_tape([left, right])
    if tape is None:
        return np.matmul(left, right)
    if has_complex_dtype(left) or has_complex_dtype(right):
        return TRACED_FUNCTIONS["complex.matmul"](left, right)
    varies = bool(find_tape([left])), bool(find_tape([right]))
    if (
        type(left) is np.ndarray
        and left.ndim == 2
        and left.shape[1] < min(len(left) // 8, _MAX_NARROW_WIDTH)
    ):
        left = as_tracer(tape, left.T).T
    a, b = as_tracer(tape, left), as_tracer(tape, right)
    if not (a.shape and b.shape and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise ValueError(f"matmul: the shapes {a.shape} and {b.shape} do not match")
    if a.dtype is b.dtype is FLOAT64 and b.ndim <= a.ndim <= 2 and a.size and b.size:
        return compute_sum(a * b) if a.ndim == 1 else _multiply_matrices(a, b, varies)
    # Batch axes are labelled by their negative indices.
    row, column = ["row"][: a.ndim - 1], ["column"][: b.ndim - 1]
    return _contract_operands(
        _Operand(a, [*range(-a.ndim, -2), *row, "inner"], varies[0]),
        _Operand(b, [*range(-b.ndim, -2), "inner", *column], varies[1]),
        [*range(-max(a.ndim, b.ndim), -2), *row, *column],
    )


def _compute_tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    left, right = as_tracers(a, b)
    left_axes, right_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left_axes = normalize_axis_tuple(left_axes, left.ndim)
    right_axes = normalize_axis_tuple(right_axes, right.ndim)
    if [left.shape[k] for k in left_axes] != [right.shape[k] for k in right_axes]:
        raise ValueError(f"the shapes {left.shape} and {right.shape} do not match along {axes=}")
    pairs = dict(zip(right_axes, left_axes, strict=True))
    left_labels, right_labels = range(left.ndim), [pairs.get(k, -1 - k) for k in range(right.ndim)]
    return _contract_operands(
        _Operand(left, left_labels, bool(find_tape([a]))),
        _Operand(right, right_labels, bool(find_tape([b]))),
        [label for label in (*left_labels, *right_labels) if label not in left_axes],
    )


def _count_axes(x: Any) -> int:
    return as_tracers(x)[0].ndim if find_tape([x]) else np.ndim(x)


def _compute_dot(a: Any, b: Any) -> Any:
    if hasattr(a, "tocoo") or hasattr(b, "tocoo"):
        return matmul(a, b)
    if not (_count_axes(a) and _count_axes(b)):
        return apply_elementwise("multiply", a, b)
    return matmul(a, b) if _count_axes(b) <= 2 else _compute_tensordot(a, b, (-1, -2))


def _compute_inner(a: Any, b: Any, /) -> Tracer:
    return _compute_tensordot(a, b, (-1, -1) if _count_axes(a) and _count_axes(b) else 0)


def _parse_subscripts(subscripts: str, tracers: list[Tracer]) -> tuple[list[str], str]:
    """Return each operand's labels and the result's, with an ellipsis replaced by digits."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, broadcast = inputs.split(","), ""
    for k, (term, x) in enumerate(zip(terms, tracers, strict=True)):
        digits = "9876543210"[10 - (x.ndim - len(term) + 3) :] if "..." in term else ""
        terms[k], broadcast = term.replace("...", digits), max(broadcast, digits, key=len)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    output = output.replace("...", broadcast)
    is_valid = len(set(output)) == len(output) and set(broadcast) <= set(output) <= set(
        "".join(terms)
    )
    if not is_valid or [*map(len, terms)] != [x.ndim for x in tracers]:
        raise ValueError(f"{subscripts=} does not fit the shapes {[x.shape for x in tracers]}")
    return terms, output


def _reduce_operand(operand: _Operand, needed: Labels) -> _Operand:
    """Take the diagonals of repeated labels, and sum over the labels that are not `needed`."""
    x, labels, varies = operand
    unique = [*dict.fromkeys(labels)]
    if len(unique) < len(labels):
        numbers = [unique.index(label) for label in labels]
        x = x.rearrange_elements(lambda array: np.einsum(array, numbers, range(len(unique))))
    if axes := tuple(k for k, label in enumerate(unique) if label not in needed):
        x = compute_sum(x, axes, x.dtype)
    return _Operand(x, [label for label in unique if label in needed], varies)


def _find_contraction_order(operands: list[_Operand], result_labels: Labels) -> list[Shape]:
    """Return the operands to contract at each step, in the format of `np.einsum_path`."""
    if len(operands) <= 2:
        return [tuple(range(len(operands)))]
    numbers = {label: k for k, label in enumerate(_get_lengths(operands))}
    arguments: list[Any] = []
    for x, labels, _ in operands:
        arguments += np.broadcast_to(0.0, x.shape), [numbers[label] for label in labels]
    strategy = "optimal" if len(operands) <= 4 else "greedy"
    result = [numbers[label] for label in result_labels]
    return np.einsum_path(*arguments, result, optimize=(strategy, 2**62))[0][1:]


def _compute_einsum(subscripts: str, *arrays: Any, optimize: Any = False) -> Tracer:
    """The order of contraction is always optimised."""
    tracers = cast_to_common(as_tracers(*arrays))
    if not isinstance(subscripts, str):
        raise tracers[0].tape.make_trace_error("it calls einsum without a string of subscripts")
    terms, output = _parse_subscripts(subscripts, tracers)
    operands = [*map(_Operand, tracers, terms, (bool(find_tape([x])) for x in arrays), strict=True)]
    for positions in _find_contraction_order(operands, output):
        left, *group = (operands.pop(k) for k in sorted(positions, reverse=True))
        while group:
            left, right = group.pop(), left
            needed = [*output, *(label for other in operands + group for label in other.labels)]
            left = _reduce_operand(left, [*needed, *right.labels])
            right = _reduce_operand(right, [*needed, *left.labels])
            labels = [c for c in dict.fromkeys([*left.labels, *right.labels]) if c in needed]
            labels = labels if operands or group else [*output]
            left = _Operand(
                _contract_operands(left, right, labels), labels, left.varies or right.varies
            )
        operands.append(left)
    result = _reduce_operand(operands[0], output)
    return result.x.transpose([result.labels.index(label) for label in output])


TRACED_FUNCTIONS |= {
    "matmul": matmul,
    "numpy.dot": _compute_dot,
    "numpy.tensordot": _compute_tensordot,
    "numpy.einsum": _compute_einsum,
    "numpy.inner": _compute_inner,
    "numpy.vdot": lambda a, b: matmul(*(x.reshape(-1) for x in as_tracers(a, b))),
    "numpy.outer": lambda a, b: np.multiply.outer(*(x.reshape(-1) for x in as_tracers(a, b))),
}
