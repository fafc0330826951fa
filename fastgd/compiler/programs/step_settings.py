"""The region "settings" of a training step: numbers that can change without compiling."""

from collections.abc import Sequence

import numpy as np

from fastgd.compiler.ir.graph import FLOAT64, DType, Graph, Node
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.runtime.memory import Array

SETTINGS = "settings"
# Two int64: the seed of the random draws, and the offset that a pass adds to a batch's position.
SEED, POSITION_OFFSET = range(2)
# The others are float64. A pass adds 1 to MASKED_COUNT for each batch that may have masked values.
# An update whose loss is NaN records UNDEFINED_LOSS instead.
CLIP_NORM, MASKED_COUNT, UNDEFINED_LOSS = range(2, 5)
_FIRST_PARAMETER = 5  # From here, each parameter has a rate factor and a weight decay.


def get_factor_index(parameter_number: int) -> int:
    return _FIRST_PARAMETER + 2 * parameter_number


def get_decay_index(parameter_number: int) -> int:
    return get_factor_index(parameter_number) + 1


def get_pass_counter(position: int) -> int:
    """Return the random counter of the batch at `position` in a pass. An update's is its number."""
    return ~position


def pack_settings(
    seed: int, clip_norm: float, rate_factors: Sequence[float], weight_decays: Sequence[float]
) -> Array:
    settings = np.zeros(get_factor_index(len(rate_factors)))
    settings.view(np.int64)[SEED], settings[CLIP_NORM] = seed, clip_norm
    settings[UNDEFINED_LOSS] = np.nan
    settings[get_factor_index(0) :: 2] = rate_factors
    settings[get_decay_index(0) :: 2] = weight_decays
    return settings


def read_scalar(graph: Graph, region: str, index: int = 0, dtype: DType = FLOAT64) -> Node:
    return read_argument(graph, Argument(region, index, 1, dtype), ())
