"""Column means and standard deviations from the sums of a moments pass."""

import math

from fastgd.kernels.model.rows import MAX_ABS, SUM, SUM_SQUARES
from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array

MEAN, STD, MAX_DEVIATION = range(3)


@kernel
def summarize_moments(
    moments: Array, origin: Array, unit: Array, total_weight: float, out: Array
) -> bool:
    """Fill `out` from the `moments` of (x - origin) / unit. Return whether they were accurate."""
    is_accurate = True
    for j in range(out.shape[1]):
        mean, mean_square = moments[SUM, j] / total_weight, moments[SUM_SQUARES, j] / total_weight
        variance, max_abs = mean_square - mean * mean, moments[MAX_ABS, j]
        is_constant = max_abs == 0.0 and mean == 0.0
        is_accurate &= is_constant or (
            1e-280 < mean_square < 1e280 and variance > 1e-6 * mean_square
        )
        out[MEAN, j] = origin[j] + mean * unit[j]
        out[STD, j] = math.sqrt(max(variance, 0.0)) * unit[j]
        out[MAX_DEVIATION, j] = (max_abs + abs(mean)) * unit[j]
    return is_accurate
