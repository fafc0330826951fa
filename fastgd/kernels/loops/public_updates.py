"""Public kernels that take one step of an update rule, from Python or from `@njit` code.

Each checks its arguments, then applies the same rule as `fit`.
"""

import math

import numpy as np

from fastgd.kernels.model.rules import Adam, Momentum, Rule
from fastgd.runtime.jit import allocating_kernel, check_array_type, check_writable, inlined
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import LANES, SimdIndex

_PackedMomentum, _PackedAdam = Momentum.Packed, Adam.Packed


@inlined
def _get_byte_range(array: Array) -> tuple[int, int]:
    """Return the lowest address of a non-empty vector, and the address after its highest byte."""
    first = int(np.int64(array.ctypes.data))
    last = first + (array.size - 1) * array.strides[0]
    return min(first, last), max(first, last) + array.itemsize


@inlined
def _shares_memory(left: Array, right: Array) -> bool:
    """Return whether two vectors overlap. The columns of a matrix do not."""
    if left.size == 0 or right.size == 0:
        return False
    left_start, left_stop = _get_byte_range(left)
    right_start, right_stop = _get_byte_range(right)
    if left_stop <= right_start or right_stop <= left_start:
        return False
    # Merge the two ascending sequences of elements.
    left_count = right_count = 0
    while left_count < left.size and right_count < right.size:
        if left_start + left.itemsize <= right_start:
            left_start, left_count = left_start + abs(left.strides[0]), left_count + 1
        elif right_start + right.itemsize <= left_start:
            right_start, right_count = right_start + abs(right.strides[0]), right_count + 1
        else:
            return True
    return False


@inlined
def _check_step_arguments(theta: Array, gradient: Array, rate: float) -> None:
    if gradient.size != theta.size:
        raise ValueError("gradient must be as long as theta")
    if not 0.0 <= rate < math.inf:
        raise ValueError("rate must be finite and not negative")


@inlined
def _update_entries(
    rule: Rule, arrays: tuple[Array, ...], index: SimdIndex, rate: float, step: float
) -> None:
    theta, gradient, mean, mean_square = arrays
    direction = rule.compute_direction(gradient[index], mean, mean_square, index, step)
    theta[index] -= rate * rule.compute_step_scale(mean_square, index, step) * direction


@inlined
def _copy_back(source: Array, target: Array) -> None:
    if source.ctypes.data != target.ctypes.data:
        for j in range(target.size):
            target[j] = source[j]


@allocating_kernel
def _apply_rule(
    rule: Rule,
    theta: Array,
    gradient: Array,
    mean: Array,
    mean_square: Array,
    rate: float,
    step: float,
) -> None:
    """Update `theta` and the moments in place. Only strided or aliased arrays are copied."""
    is_aliased = (
        _shares_memory(gradient, theta)
        or _shares_memory(gradient, mean)
        or _shares_memory(gradient, mean_square)
    )
    arrays = (
        np.ascontiguousarray(theta),
        gradient.copy() if is_aliased else np.ascontiguousarray(gradient),
        np.ascontiguousarray(mean),
        np.ascontiguousarray(mean_square),
    )
    vectorized_count = theta.size - theta.size % LANES
    for j in range(0, vectorized_count, LANES):
        _update_entries(rule, arrays, lane_slice(j), rate, step)
    for j in range(vectorized_count, theta.size):
        _update_entries(rule, arrays, j, rate, step)
    _copy_back(arrays[0], theta)
    _copy_back(arrays[2], mean)
    _copy_back(arrays[3], mean_square)


@allocating_kernel
def momentum_update(
    theta: Array, gradient: Array, velocity: Array, rate: float, beta: float = 0.9
) -> None:
    """Take one step of `Momentum` in place, as `optax.sgd(rate, momentum=beta)` does.

    velocity = beta * velocity + gradient, and then theta -= rate * velocity.

    Parameters
    ----------
    theta : ndarray of float, shape (d,)
        The parameters to update.
    gradient : ndarray of float, shape (d,)
        The gradient at `theta`. It may be a view of another argument, whose old values are read.
    velocity : ndarray of float, shape (d,)
        The state of the rule, which starts as zeros. It must not overlap `theta`.
    rate : float
        The learning rate, which must not be negative.
    beta : float, default=0.9
        The decay factor of `velocity`, in [0, 1).

    Returns
    -------
    None

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import kernels
    >>> theta, velocity = np.array([2.0]), np.zeros(1)
    >>> for _ in range(2):
    ...     kernels.momentum_update(theta, np.ones(1), velocity, 0.5, beta=0.5)
    >>> theta, velocity
    (array([0.75]), array([1.5]))
    """
    check_array_type(theta, 1, "Float", "theta must be a 1-D float array")
    check_array_type(gradient, 1, "Float", "gradient must be a 1-D float array")
    check_array_type(velocity, 1, "Float", "velocity must be a 1-D float array")
    check_writable(theta, "theta")
    check_writable(velocity, "velocity")
    _check_step_arguments(theta, gradient, float(rate))
    if velocity.size != theta.size:
        raise ValueError("velocity must be as long as theta")
    if _shares_memory(theta, velocity):
        raise ValueError("theta and velocity must not share memory")
    if not 0.0 <= beta < 1.0:
        raise ValueError("beta must be in [0, 1)")
    rule, no_mean_square = _PackedMomentum(float(beta)), velocity[:0]
    _apply_rule(rule, theta, gradient, velocity, no_mean_square, float(rate), 1.0)


@allocating_kernel
def adam_update(
    theta: Array,
    gradient: Array,
    mean: Array,
    mean_square: Array,
    step: int,
    rate: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
) -> None:
    """Take one step of `Adam` in place, as `optax.adam(rate, beta1, beta2, eps)` does.

    Parameters
    ----------
    theta : ndarray of float, shape (d,)
        The parameters to update.
    gradient : ndarray of float, shape (d,)
        The gradient at `theta`. It may be a view of another argument, whose old values are read.
    mean, mean_square : ndarray of float, shape (d,)
        The moving averages of the gradient and of its square, which start as zeros. They must not
        overlap each other or `theta`.
    step : int
        The number of this update, counted from 1, for the bias correction.
    rate : float
        The learning rate, which must not be negative.
    beta1 : float, default=0.9
        The decay factor of `mean`, in [0, 1).
    beta2 : float, default=0.999
        The decay factor of `mean_square`, in [0, 1).
    eps : float, default=1e-8
        A positive term in the denominator, which prevents division by zero.

    Returns
    -------
    None

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import kernels
    >>> theta, mean, mean_square = np.zeros(2), np.zeros(2), np.zeros(2)
    >>> for step in range(1, 501):
    ...     kernels.adam_update(theta, theta - [1, 2], mean, mean_square, step, 0.1)
    >>> theta.round(3)
    array([1., 2.])
    """
    check_array_type(theta, 1, "Float", "theta must be a 1-D float array")
    check_array_type(gradient, 1, "Float", "gradient must be a 1-D float array")
    check_array_type(mean, 1, "Float", "mean must be a 1-D float array")
    check_array_type(mean_square, 1, "Float", "mean_square must be a 1-D float array")
    check_writable(theta, "theta")
    check_writable(mean, "mean")
    check_writable(mean_square, "mean_square")
    _check_step_arguments(theta, gradient, float(rate))
    if mean.size != theta.size or mean_square.size != theta.size:
        raise ValueError("mean and mean_square must be as long as theta")
    if (
        _shares_memory(theta, mean)
        or _shares_memory(theta, mean_square)
        or _shares_memory(mean, mean_square)
    ):
        raise ValueError("theta, mean and mean_square must not share memory")
    if not step >= 1 or step != int(step):
        raise ValueError("step must be an integer, counted from 1")
    if not (0.0 <= beta1 < 1.0 and 0.0 <= beta2 < 1.0):
        raise ValueError("beta1 and beta2 must be in [0, 1)")
    if not 0.0 < eps < math.inf:
        raise ValueError("eps must be positive and finite")
    for j in range(mean_square.size):
        if mean_square[j] < 0.0:
            raise ValueError("mean_square must not be negative")
    rule = _PackedAdam(float(beta1), float(beta2), float(eps))
    _apply_rule(rule, theta, gradient, mean, mean_square, float(rate), float(step))
