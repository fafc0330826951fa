"""The losses of the linear models."""

import numpy as np

from fastgd.reference.aliases import Array, Loss


def squared(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the loss (z - y)^2 / 2.

    Parameters
    ----------
    z : ndarray
        The scores.
    y : ndarray
        The targets.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.squared(np.array([4.0]), np.array([1.0]))).round(3).tolist()
    [4.5, 3.0]
    """
    return (z - y) ** 2 / 2, z - y


def logistic(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the loss log(1 + exp(-y z)).

    Parameters
    ----------
    z : ndarray
        The scores.
    y : ndarray
        The labels, as -1 or 1.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.logistic(np.array([0.0]), np.array([1.0]))).round(3).tolist()
    [0.693, -0.5]
    """
    return np.logaddexp(0, -y * z), -y * np.exp(-np.logaddexp(0, y * z))


def hinge(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the loss max(1 - y z, 0).

    Parameters
    ----------
    z : ndarray
        The scores.
    y : ndarray
        The labels, as -1 or 1.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.hinge(np.array([0.5]), np.array([1.0]))).round(3).tolist()
    [0.5, -1.0]
    """
    return np.maximum(1 - y * z, 0), -y * (y * z < 1)


def squared_hinge(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the loss max(1 - y z, 0)^2.

    Parameters
    ----------
    z : ndarray
        The scores.
    y : ndarray
        The labels, as -1 or 1.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.squared_hinge(np.array([0.5]), np.array([1.0]))).round(3).tolist()
    [0.25, -1.0]
    """
    return np.maximum(1 - y * z, 0) ** 2, -2 * y * np.maximum(1 - y * z, 0)


def poisson(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the loss exp(z) - y z.

    Parameters
    ----------
    z : ndarray
        The scores.
    y : ndarray
        The targets.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.poisson(np.array([0.0]), np.array([3.0]))).round(3).tolist()
    [1.0, -2.0]
    """
    return np.exp(z) - y * z, np.exp(z) - y


def gamma(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the loss z + y exp(-z).

    Parameters
    ----------
    z : ndarray
        The scores.
    y : ndarray
        The targets.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.gamma(np.array([0.0]), np.array([3.0]))).round(3).tolist()
    [3.0, -2.0]
    """
    return z + y * np.exp(-z), 1 - y * np.exp(-z)


def tweedie(power: float) -> Loss:
    """Make a Tweedie loss with a log link.

    Parameters
    ----------
    power : float
        The variance power, strictly between 1 and 2.

    Returns
    -------
    callable
        A function from `(z, y)` to the losses and their derivatives.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.tweedie(1.5)(np.array([0.0]), np.array([3.0]))).round(3).tolist()
    [8.0, -2.0]
    """

    def loss(z: Array, y: Array) -> tuple[Array, Array]:
        first_term, second_term = np.exp((2 - power) * z), y * np.exp((1 - power) * z * (y > 0))
        return first_term / (2 - power) - second_term / (1 - power), first_term - second_term

    return loss


def huber(delta: float) -> Loss:
    """Make a Huber loss.

    Parameters
    ----------
    delta : float
        The absolute residual at which the loss becomes linear.

    Returns
    -------
    callable
        A function from `(z, y)` to the losses and their derivatives.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.huber(1.0)(np.array([4.0]), np.array([1.0]))).round(3).tolist()
    [2.5, 1.0]
    """

    def loss(z: Array, y: Array) -> tuple[Array, Array]:
        abs_error = np.abs(z - y)
        return np.where(
            abs_error <= delta, abs_error**2 / 2, delta * (abs_error - delta / 2)
        ), np.clip(z - y, -delta, delta)

    return loss


def quantile(q: float) -> Loss:
    """Make a quantile (pinball) loss.

    Parameters
    ----------
    q : float
        The quantile, between 0 and 1.

    Returns
    -------
    callable
        A function from `(z, y)` to the losses and their derivatives.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> np.ravel(reference.quantile(0.9)(np.array([0.0]), np.array([2.0]))).round(3).tolist()
    [1.8, -0.9]
    """
    return lambda z, y: (
        np.maximum(q * (y - z), (1 - q) * (z - y)),
        (1 - q) * (z > y) - q * (z < y),
    )


def softmax(z: Array, y: Array) -> tuple[Array, Array]:
    """Compute the multinomial logistic loss.

    Parameters
    ----------
    z : ndarray of shape (n_samples, n_classes)
        The scores.
    y : ndarray of shape (n_samples,)
        The class indices.

    Returns
    -------
    loss, derivative : ndarray
        The loss of each row, and its derivative with respect to `z`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> reference.softmax(np.zeros((1, 4)), np.array([0]))[1].round(3).tolist()
    [[-0.75, 0.25, 0.25, 0.25]]
    """
    log_probabilities = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
    one_hot = y[:, None] == np.arange(z.shape[1])
    return np.logaddexp.reduce(z - z[one_hot][:, None], axis=1), np.exp(log_probabilities) - one_hot


def one_against_rest(two_class: Loss) -> Loss:
    """Make a multiclass loss that sums a binary loss over the classes.

    Parameters
    ----------
    two_class : callable
        A binary loss, such as `hinge`.

    Returns
    -------
    callable
        A loss with the arguments of `softmax`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> reference.one_against_rest(reference.hinge)(np.zeros((1, 3)), np.array([0]))[0]
    array([3.])
    """

    def loss(z: Array, y: Array) -> tuple[Array, Array]:
        values, derivatives = two_class(z, np.where(y[:, None] == np.arange(z.shape[1]), 1.0, -1.0))
        return values.sum(axis=1), derivatives

    return loss
