"""A higher learning rate for a network's output layer, for targets in large units.

Adam moves every weight by about the rate. One rate that lets the output grow by 1e5 destroys the
hidden layers, and a factor on the output layer's rate does what standardising the target would.
"""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress

from fastgd import budget
from fastgd.compiler.programs.step_settings import get_decay_index, get_factor_index
from fastgd.training.batch_loss import BatchLoss
from fastgd.training.model_options import ModelOptions
from fastgd.training.step_compiler import StepCompiler

_FACTOR_GRID, _MAX_TRIALS = 10.0, 20
_MAX_FAILURES = 2  # Trials past the last tied one.
_TIE_FRACTION = 0.1  # Of the loss. Trials that differ by less are tied.


def apply_output_factor(
    loss: BatchLoss, options: ModelOptions, output_parameters: set[int], factor: float
) -> None:
    """Give `loss` the user's `options`, with `factor` on the rate of `output_parameters`.

    Batches that were bound before become invalid.
    """
    rate_factors, decays = [*options.rate_factors], [*options.weight_decays]
    for number in output_parameters:
        rate_factors[number] *= factor
        decays[number] /= factor  # A step multiplies the decay by the rate.
        loss.settings[get_factor_index(number)] = rate_factors[number]
        loss.settings[get_decay_index(number)] = decays[number]
    loss.options = options._replace(rate_factors=tuple(rate_factors), weight_decays=tuple(decays))
    if loss.options.list_updates(loss.structure) != loss.compiler.updates:
        loss.compiler = StepCompiler(loss.python_loss, loss.compiler.layout, loss.options)
        loss.compiler.warns_of_broadcast = False  # The first trace has been checked.


def _list_tied_factors(final_values: dict[float, float]) -> list[float]:
    min_value = min(final_values.values(), default=math.inf)
    limit = min_value + _TIE_FRACTION * abs(min_value)
    return [factor for factor, value in final_values.items() if value <= limit < math.inf]


def search_output_factor(
    run_trial: Callable[[float], float], initial_factor: float, deadline: float
) -> float:
    """Return the median of the factors whose `run_trial` ends about lowest.

    At the low end of that range the hidden layers must still grow, and at the high end the output
    is noisy. The search takes at most half of the remaining time.
    """
    final_values, factor = dict[float, float](), initial_factor
    with (
        suppress(budget.BudgetExhaustedError),
        budget.WorkBudget((time.monotonic() + deadline) / 2),
    ):
        for _ in range(_MAX_TRIALS):
            final_values[factor] = min(math.inf, run_trial(factor))  # NaN becomes inf.
            tied_factors = _list_tied_factors(final_values) or [initial_factor]
            if [*final_values][::-1].index(tied_factors[-1]) >= _MAX_FAILURES:
                # A higher rate for all the layers covers one step of the grid.
                is_needed = tied_factors[0] > _FACTOR_GRID * initial_factor
                return statistics.median_high(tied_factors) if is_needed else initial_factor
            factor *= _FACTOR_GRID
    return initial_factor  # Without the end of the range, no factor is known to be safe.
