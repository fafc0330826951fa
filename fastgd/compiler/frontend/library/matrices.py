"""Structured matrices, and the array functions that are short compositions of others."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy import scipy.linalg

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_operand,
    check_argument,
    register,
    register_all,
)
from fastgd.compiler.frontend.tracer import as_tracers, find_tape


def _arrange_elements(arrange: Callable[..., Any], *arrays: Any) -> Operand:
    """Return `arrange(*arrays)`, for a function that only copies elements and inserts zeros."""
    tracers, positions, start = as_tracers(*arrays), [], 1
    for x in tracers:
        positions.append(np.arange(start, start + x.size).reshape(x.shape))
        start += x.size
    elements = np.concatenate([np.zeros(1, tracers[0].dtype), *(x.reshape(-1) for x in tracers)])
    return elements[arrange(*positions)]


@register("numpy.block")
def _join_blocks(arrays: Any) -> Operand:
    def measure_depth(blocks: Any) -> int:
        return 1 + measure_depth(blocks[0]) if isinstance(blocks, list) else 0

    def measure_ndim(blocks: Any) -> int:
        return max(map(measure_ndim, blocks)) if isinstance(blocks, list) else np.ndim(blocks)

    def join_level(blocks: Any, depth: int) -> Operand:
        if depth:
            return np.concatenate([join_level(block, depth - 1) for block in blocks], -depth)
        return as_operand(blocks).reshape((1,) * (ndim - np.ndim(blocks)) + np.shape(blocks))

    ndim = max(measure_depth(arrays), measure_ndim(arrays))
    return join_level(arrays, measure_depth(arrays))


def _make_structured(name: str, c: Any, r: Any = None) -> Operand:
    return _arrange_elements(getattr(scipy.linalg, name), *([c] if r is None else [c, r]))


@register("numpy.cross", "numpy.linalg.cross")
def _compute_cross(a: Any, b: Any, *, axis: int = -1) -> Operand:
    a, b = (np.moveaxis(as_operand(x), axis, -1) for x in (a, b))
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError(f"cross needs 3-vectors, but a and b have shapes {a.shape} and {b.shape}")
    product = a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]
    return np.moveaxis(product, -1, axis)


@register("numpy.kron")
def _compute_kronecker(a: Any, b: Any) -> Operand:
    a, b = as_operand(a), as_operand(b)
    ndim = max(a.ndim, b.ndim)
    left, right = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([length for n in left for length in (n, 1)])
    b = b.reshape([length for n in right for length in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@register("numpy.trace")
def _compute_trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Operand:
    return np.sum(np.diagonal(as_operand(a), offset, axis1, axis2), -1)


@register("vecdot", "numpy.linalg.vecdot")
def _compute_vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Operand:
    x1, x2 = (np.moveaxis(as_operand(x), axis, -1) for x in (x1, x2))
    check_argument("x2.shape", x2.shape, is_supported=x1.shape[-1] == x2.shape[-1])
    return np.sum(x1 * x2, -1)


@register("numpy.isin")
def _test_membership(element: Any, test_elements: Any, *, invert: bool = False) -> Operand:
    is_member = np.any(as_operand(element)[..., None] == as_operand(test_elements).reshape(-1), -1)
    return ~is_member if invert else is_member


def _broadcast_arrays(*args: Any) -> tuple[Operand, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(np.broadcast_to(as_operand(x), shape) for x in args)


def _make_geometric(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Operand:
    return start * np.exp(np.linspace(0.0, np.log(stop / start), num, endpoint))


@register("numpy.choose")
def _choose_elements(a: Any, choices: Any) -> Operand:
    return np.select([as_operand(a) == k for k in range(len(choices))], list(choices), np.nan)


@register("numpy.copyto")
def _copy_elements(dst: Operand, src: Any, *, where: Any = True) -> None:
    dst[...] = np.where(where, src, dst)


register("matvec")(lambda x1, x2: (as_operand(x1) @ as_operand(x2)[..., None])[..., 0])
register("vecmat")(lambda x1, x2: (as_operand(x1)[..., None, :] @ as_operand(x2))[..., 0, :])
register_all(
    "numpy",
    allclose=lambda a, b, rtol=1e-5, atol=1e-8: np.all(np.isclose(a, b, rtol, atol)),
    array_equal=lambda a1, a2: np.shape(a1) == np.shape(a2) and np.all(np.equal(a1, a2)),
    astype=lambda x, dtype, *, copy=True: x.astype(dtype, copy=copy),
    atleast_3d=lambda x: as_operand(x).reshape(np.atleast_3d(np.empty(np.shape(x), bool)).shape),
    broadcast_arrays=_broadcast_arrays,
    compress=lambda condition, a, axis=None: np.take(a, np.flatnonzero(condition), axis),
    extract=lambda condition, arr: np.take(arr, np.flatnonzero(condition)),
    diagflat=lambda v, k=0: np.diag(as_operand(v).reshape(-1), k),
    putmask=lambda a, mask, values: _copy_elements(a, np.resize(values, a.shape), where=mask),
    nancumsum=lambda a, axis=None: np.cumsum(np.where(np.isnan(a), 0, a), axis),
    nanargmax=lambda a, axis=None: np.argmax(np.where(np.isnan(a), -np.inf, a), axis),
    nanargmin=lambda a, axis=None: np.argmin(np.where(np.isnan(a), np.inf, a), axis),
    real_if_close=lambda a, tol=100: a,
    geomspace=_make_geometric,
    result_type=lambda *args: np.result_type(*(x.dtype if find_tape([x]) else x for x in args)),
    iscomplexobj=lambda x: False,
    isrealobj=lambda x: True,
    logspace=lambda start, stop, num=50, endpoint=True, base=10.0: (
        base ** np.linspace(start, stop, num, endpoint)
    ),
    resize=lambda a, new_shape: _arrange_elements(lambda x: np.resize(x, new_shape), a),
    rollaxis=lambda a, axis, start=0: a.rearrange_elements(lambda x: np.rollaxis(x, axis, start)),
    unstack=lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
)
register_all(
    "numpy.linalg",
    diagonal=lambda x, *, offset=0: np.diagonal(x, offset, -2, -1),
    matmul=lambda x1, x2: np.matmul(x1, x2),
    outer=lambda x1, x2: np.outer(x1, x2),
    trace=lambda x, *, offset=0: _compute_trace(x, offset, -2, -1),
)
register_all(
    "scipy.linalg",
    block_diag=lambda *arrs: _arrange_elements(scipy.linalg.block_diag, *arrs),
    **{name: partial(_make_structured, name) for name in ("toeplitz", "hankel", "circulant")},
)
