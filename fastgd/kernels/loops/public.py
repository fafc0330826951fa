"""Public kernels for linear models on plain arrays, callable from Python or from `@njit` code.

Each checks its arguments, then runs the same loop as `fit`.
"""

import math

import numpy as np

from fastgd.kernels.loops.passes import RowTargets
from fastgd.kernels.loops.steppers import COUNTERS_DTYPE, DenseStepper
from fastgd.kernels.loops.stochastic import (
    MiniBatchStrategy,
    PipelinedStrategy,
    TrainingSamples,
    UpdateStrategy,
    shuffle_indices,
)
from fastgd.kernels.model.losses import CompiledLoss
from fastgd.kernels.model.losses.selection import HINGE, LOGISTIC, POISSON, select_loss
from fastgd.kernels.model.outputs import SingleOutput
from fastgd.kernels.model.penalties import RidgePenalty
from fastgd.kernels.model.rows import DenseRows
from fastgd.kernels.model.rules import Plain
from fastgd.kernels.model.update import (
    GRADIENT,
    SLOT_COUNT,
    THETA,
    OptimizerState,
    StepParameters,
    update_simultaneously,
)
from fastgd.runtime.jit import allocating_kernel, check_array_type, check_writable, inlined
from fastgd.runtime.memory import Array, pad_to_lanes
from fastgd.runtime.simd import LANES

_PLAIN = Plain().packed


@allocating_kernel
def _make_plain_optimizer(weight_count: int) -> OptimizerState:
    width = pad_to_lanes(weight_count + 1)
    return OptimizerState(np.zeros((SLOT_COUNT, 1, width)), _PLAIN, RidgePenalty(np.zeros(width)))


@inlined
def _encode_targets(targets: Array, loss_code: int) -> None:
    """Check the targets against the loss's domain, and convert labels to -1 and 1 in place."""
    if loss_code in (LOGISTIC, HINGE):
        for i in range(targets.size):
            if (targets[i] != 0.0) & (targets[i] != 1.0):  # `and` would branch on the label.
                raise ValueError("y must be 0 or 1 for the logistic and hinge losses")
            targets[i] = 2.0 * targets[i] - 1.0
    elif loss_code == POISSON:
        for i in range(targets.size):
            if not 0.0 <= targets[i] < math.inf:
                raise ValueError("y must be finite and not negative for the poisson loss")


@allocating_kernel
def _run_epoch(
    update_strategy: UpdateStrategy,
    X: Array,
    y: Array,
    theta: Array,
    order: Array,
    rate: float,
    l2: float,
    selected_loss: tuple[int, CompiledLoss],
) -> float:
    check_array_type(X, 2, "Float", "X must be a 2-D float array")
    check_array_type(y, 1, "Float Integer Boolean", "y must be a 1-D array of real numbers")
    check_array_type(theta, 1, "Float", "theta must be a 1-D float array")
    check_array_type(order, 1, "Integer", "order must be a 1-D integer array")
    check_writable(theta, "theta")
    row_count, column_count = X.shape
    intercept_count = theta.size - column_count
    if y.size != row_count:
        raise ValueError("y must have one value for each row of X")
    if intercept_count != 0 and intercept_count != 1:
        raise ValueError("theta must have one value for each column of X, after any intercept")
    if order.size == 0:
        raise ValueError("order is empty")
    for i in order:
        if not 0 <= i < row_count:
            raise ValueError("order contains an index outside range(len(X))")
    if not (0.0 < rate < math.inf and 0.0 <= l2 < math.inf):
        raise ValueError("rate must be positive and l2 not negative, and both finite")
    loss_code, loss = selected_loss
    targets = RowTargets(y.astype(np.float64), np.empty(0), np.empty((0, 0)))
    _encode_targets(targets.y, loss_code)

    optimizer = _make_plain_optimizer(column_count)
    weights = optimizer.slots[THETA, 0]
    center = np.zeros(weights.size)
    center[column_count] = -intercept_count
    for j in range(theta.size):
        weights[j - intercept_count if j >= intercept_count else column_count] = theta[j]
    optimizer.penalty.l2[:column_count] = l2
    rows = DenseRows(np.ascontiguousarray(X), center, None)
    buffers, row_order = np.zeros((3, 1, 2 * LANES)), order.astype(np.int64)
    samples = TrainingSamples(
        rows, row_order, SingleOutput(loss), targets, buffers, 1.0, np.empty(0), 0.0
    )
    total_loss = update_strategy.run_updates(
        samples, DenseStepper(optimizer), np.zeros(1, COUNTERS_DTYPE), 0, order.size, rate
    )
    for j in range(theta.size):
        theta[j] = weights[j - intercept_count if j >= intercept_count else column_count]
    return float(total_loss / order.size)


@allocating_kernel
def sgd_epoch(
    X: Array,
    y: Array,
    theta: Array,
    order: Array,
    rate: float,
    l2: float = 0.0,
    loss: str = "squared",
) -> float:
    """Run one epoch of per-sample updates for a linear model.

    For each i in `order`: theta -= rate * (loss'(x_i . theta, y_i) * x_i + l2 * w).

    Parameters
    ----------
    X : ndarray of float, shape (n, d)
        The features. They are copied only if they are not in C order.
    y : ndarray, shape (n,)
        The targets: 0 or 1 for "logistic" and "hinge", and not negative for "poisson".
    theta : ndarray of float, shape (d,) or (d + 1,)
        `[w1, ..., wd]`, or `[b, w1, ..., wd]` with an intercept. It is updated in place.
    order : ndarray of int
        The indices of the rows to visit, in order. Indices may repeat.
    rate : float
        The learning rate, which must be positive.
    l2 : float, default=0.0
        The strength of the penalty l2 * |w|^2 / 2, which excludes the intercept.
    loss : {"squared", "logistic", "hinge", "poisson"}, default="squared"
        The loss of each row's score x_i . theta, as in `fit`.

    Returns
    -------
    float
        The mean of the rows' losses, each evaluated before its update, without the penalty.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import kernels
    >>> X, y, theta = np.array([[1.0], [2.0]]), np.array([2.0, 4.0]), np.zeros(1)
    >>> kernels.sgd_epoch(X, y, theta, np.arange(2), 0.125)
    4.0625
    >>> theta
    array([1.125])
    >>> kernels.sgd_epoch(X, np.array([0.0, 1.0]), theta, np.arange(2), 0.125, loss="hinge")
    1.0625
    """
    width = pad_to_lanes(X.shape[-1] + 1)
    strengths = np.zeros(width)
    strengths[: X.shape[-1]] = l2
    return _run_epoch(
        PipelinedStrategy(np.zeros((2, width)), strengths),
        X,
        y,
        theta,
        order,
        float(rate),
        float(l2),
        select_loss(loss),
    )


@allocating_kernel
def minibatch_epoch(
    X: Array,
    y: Array,
    theta: Array,
    order: Array,
    rate: float,
    batch_size: int,
    l2: float = 0.0,
    summed: bool = False,
    loss: str = "squared",
) -> float:
    """Run one epoch of mini-batch updates for a linear model.

    Parameters
    ----------
    X : ndarray of float, shape (n, d)
        The features. They are copied only if they are not in C order.
    y : ndarray, shape (n,)
        The targets: 0 or 1 for "logistic" and "hinge", and not negative for "poisson".
    theta : ndarray of float, shape (d,) or (d + 1,)
        `[w1, ..., wd]`, or `[b, w1, ..., wd]` with an intercept. It is updated in place.
    order : ndarray of int
        The indices of the rows to visit, in order. Indices may repeat.
    rate : float
        The learning rate, which must be positive.
    batch_size : int
        The number of rows of `order` per update. The last batch may be shorter.
    l2 : float, default=0.0
        The strength of the penalty l2 * |w|^2 / 2, which excludes the intercept.
    summed : bool, default=False
        Whether an update follows the sum of its rows' gradients instead of their mean.
    loss : {"squared", "logistic", "hinge", "poisson"}, default="squared"
        The loss of each row's score x_i . theta, as in `fit`.

    Returns
    -------
    float
        The mean of the rows' losses, each evaluated before its update, without the penalty.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import kernels
    >>> X, y, theta = np.array([[1.0], [2.0]]), np.array([2.0, 4.0]), np.zeros(1)
    >>> kernels.minibatch_epoch(X, y, theta, np.arange(2), 0.125, batch_size=2)
    5.0
    >>> theta
    array([0.625])
    """
    if not batch_size >= 1 or batch_size != int(batch_size):
        raise ValueError("batch_size must be an integer, at least 1")
    update_strategy = MiniBatchStrategy(1.0, int(min(batch_size, order.size)), bool(summed))
    return _run_epoch(
        update_strategy, X, y, theta, order, float(rate), float(l2), select_loss(loss)
    )


@allocating_kernel
def simultaneous_update(theta: Array, gradient: Array, rate: float) -> None:
    """Compute `theta -= rate * gradient` in place, through a temporary buffer.

    Every coordinate moves from the old values, even if `gradient` is a view of `theta`.

    Parameters
    ----------
    theta : ndarray of float, shape (d,)
        The parameters to update.
    gradient : ndarray of float, shape (d,)
        The gradient at `theta`.
    rate : float
        The learning rate.

    Returns
    -------
    None

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import kernels
    >>> theta = np.array([2.0, 4.0])
    >>> kernels.simultaneous_update(theta, theta[::-1], 0.5)
    >>> theta
    array([0., 3.])
    """
    check_array_type(theta, 1, "Float", "theta must be a 1-D float array")
    check_array_type(gradient, 1, "Float", "gradient must be a 1-D float array")
    check_writable(theta, "theta")
    size = theta.size
    if gradient.size != size:
        raise ValueError("gradient must be as long as theta")
    optimizer = _make_plain_optimizer(size)
    for j in range(size):
        optimizer.slots[THETA, 0, j], optimizer.slots[GRADIENT, 0, j] = theta[j], gradient[j]
    update_simultaneously(optimizer, 1.0, StepParameters(float(rate), 1.0, 1.0))
    for j in range(size):
        theta[j] = optimizer.slots[THETA, 0, j]


@allocating_kernel
def epoch_order(count: int, seed: int, epoch: int) -> Array:
    """Return the order in which `fit(..., seed=seed)` visits the rows in an epoch.

    Parameters
    ----------
    count : int
        The number of rows, below 2**32.
    seed : int
        The non-negative seed of the shuffle.
    epoch : int
        The index of the epoch, counted from 0.

    Returns
    -------
    ndarray of uint32, shape (count,)
        A permutation of `range(count)`.

    Examples
    --------
    >>> from fastgd import kernels
    >>> sorted(kernels.epoch_order(4, seed=0, epoch=0).tolist())
    [0, 1, 2, 3]
    """
    if not (0 <= count < 2**32 and seed >= 0 and epoch >= 0):
        raise ValueError("count, seed and epoch must not be negative, and count below 2**32")
    order = np.zeros(count, np.uint32)
    shuffle_indices(order, np.empty(0, np.uint32), int(seed), int(epoch))
    return order
