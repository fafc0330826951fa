"""The update rules and the learning rate."""

from typing import Any

import numpy as np

from fastgd.reference.aliases import Array, Rate, Rule


def make_rule(name: str, beta: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> Rule:
    """Make an update rule with zeroed state.

    Parameters
    ----------
    name : {"plain", "momentum", "nesterov", "adagrad", "rmsprop", "adam"}
        The rule.
    beta : float, default=0.9
        The decay of the momentum, of RMSprop's mean square, or of Adam's first moment.
    beta2 : float, default=0.999
        The decay of Adam's second moment.
    eps : float, default=1e-8
        Added to the root mean square.

    Returns
    -------
    callable
        `rule(gradient, read=True)`, which returns the update and the proximal step, each per unit
        of learning rate. It updates only the entries that the mask `read` selects.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import reference
    >>> rule = reference.make_rule("momentum", beta=0.5)
    >>> [rule(np.ones(1))[0].item() for _ in range(3)]
    [1.0, 1.5, 1.75]
    """
    m: Any = 0.0
    v: Any = 0.0
    t = 0

    def normalize_direction(direction: Array, mean_square: Array) -> tuple[Array, Array]:
        step = (mean_square > 0) / (np.sqrt(mean_square) + eps)
        return direction * step, step

    def rule(g: Array, read: Any = True) -> tuple[Array, Array | float]:
        nonlocal m, v
        previous_moments = m, v
        update, step = update_all(g)
        m, v = np.where(read, m, previous_moments[0]), np.where(read, v, previous_moments[1])
        return update * read, step

    def update_all(g: Array) -> tuple[Array, Array | float]:
        nonlocal m, v, t
        t += 1
        match name:
            case "plain":
                return g, 1.0
            case "momentum" | "nesterov":
                m = beta * m + g
                return m if name == "momentum" else g + beta * m, 1 / (1 - beta)
            case "adagrad":
                v = v + g**2
                return normalize_direction(g, v)
            case "rmsprop":
                v = beta * v + (1 - beta) * g**2
                return normalize_direction(g, v)
            case "adam":
                m, v = beta * m + (1 - beta) * g, beta2 * v + (1 - beta2) * g**2
                return normalize_direction(m / (1 - beta**t), v / (1 - beta2**t))
        raise ValueError(f"there is no rule named {name!r}")

    return rule


def get_rate(rate: Rate, update_number: int) -> float:
    return float(rate(update_number)) if callable(rate) else rate
