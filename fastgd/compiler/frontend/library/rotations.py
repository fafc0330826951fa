"""SciPy's `Rotation`, for traced rotation vectors, Euler angles and quaternions."""

from functools import reduce
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.registration import (
    Operand,
    as_float_operand,
    call_checked,
)
from fastgd.compiler.frontend.tracer import find_tape

_GENERATORS = -np.cross(np.eye(3)[:, None], np.eye(3))  # Of the rotations about x, y and z.


def _compose_matrices(vectors: Operand, linear: Operand, quadratic: Operand) -> Operand:
    """Return I + linear K + quadratic K K, where K is the cross product with each of `vectors`."""
    cross = np.tensordot(vectors, _GENERATORS, 1)
    return np.eye(3) + linear[..., None] * cross + quadratic[..., None] * (cross @ cross)


def _convert_rotvec(rotvec: Any, degrees: bool = False) -> Operand:
    vectors = as_float_operand(rotvec) * (np.pi / 180 if degrees else 1.0)
    squares = np.sum(vectors**2, -1, keepdims=True)
    is_small = squares < 1e-6  # The angle has no derivative at zero, but its square has.
    half_angle = np.where(is_small, 1.0, squares) ** 0.5 / 2
    sinc = np.where(is_small, 1 - squares / 24 + squares**2 / 1920, np.sin(half_angle) / half_angle)
    cosine = np.where(is_small, 1 - squares / 8 + squares**2 / 384, np.cos(half_angle))
    return _compose_matrices(vectors, sinc * cosine, sinc**2 / 2)


def _convert_quat(quat: Any, *, scalar_first: bool = False) -> Operand:
    quat = np.roll(as_float_operand(quat), -1 if scalar_first else 0, -1)
    scale = 2 / np.sum(quat**2, -1, keepdims=True)
    return _compose_matrices(quat[..., :3], scale * quat[..., 3:], scale)


def _convert_euler(seq: str, angles: Any, degrees: bool = False) -> Operand:
    angles = np.atleast_1d(as_float_operand(angles)) * (np.pi / 180 if degrees else 1.0)
    if angles.shape[-1] != len(seq):
        raise ValueError(f"angles has shape {angles.shape}, which does not match {seq=}")
    factors = [
        _compose_matrices(np.eye(3)["xyz".index(axis)], np.sin(angle), 1 - np.cos(angle))
        for axis, angle in zip(seq.lower(), np.split(angles, len(seq), -1), strict=True)
    ]
    return reduce(np.matmul, factors if seq.isupper() else factors[::-1])


_CONVERSIONS: dict[str, Any] = {
    "from_rotvec": _convert_rotvec,
    "from_quat": _convert_quat,
    "from_euler": _convert_euler,
}


class _TracedRotation:
    def __init__(self, matrices: Operand) -> None:
        self._matrices = matrices

    def as_matrix(self) -> Operand:
        return +self._matrices

    def inv(self) -> _TracedRotation:
        return _TracedRotation(np.swapaxes(self._matrices, -1, -2))

    def apply(self, vectors: Any, inverse: bool = False) -> Operand:
        matrices = (self.inv() if inverse else self)._matrices
        return np.sum(matrices * as_float_operand(vectors)[..., None, :], -1)

    def __mul__(self, other: Any) -> _TracedRotation:
        return _TracedRotation(self._matrices @ other.as_matrix())


class RotationClassProxy:
    """The class `Rotation`, whose constructors accept tracers."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, (self._original, _TracedRotation))

    def __getattr__(self, name: str) -> Any:
        def make_rotation(*args: Any, **kwargs: Any) -> Any:
            if not find_tape([args, [*kwargs.values()]]):
                return getattr(self._original, name)(*args, **kwargs)
            return _TracedRotation(call_checked(name, _CONVERSIONS[name], *args, **kwargs))

        return make_rotation if name in _CONVERSIONS else getattr(self._original, name)
