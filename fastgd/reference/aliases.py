"""The types of the reference's arguments."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Loss = Callable[[Array, Array], tuple[Array, Array]]  # (z, y) -> each row's loss, and d loss / d z
# gradient -> (update per unit learning rate, L1 proximal step)
Rule = Callable[..., tuple[Array, Array | float]]
Rate = float | Callable[[int], float]  # A number, or a function of the update number.
