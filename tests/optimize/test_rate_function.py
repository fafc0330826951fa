"""The evaluation of a learning rate function into a table."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd.optimize.rate_function import OmittedFunction, RateTable

STORED_RATES = np.linspace(0.0, 1.0, 5000)
FUNCTIONS = {
    "numpy": lambda t: 0.1 * np.minimum(t / 300, 0.5 + 0.5 * np.cos(t / 1600)),
    "min": lambda t: 0.1 * min(1, t / 300),
    "if": lambda t: 0 if t < 700 else 0.1,
    "constant": lambda t: Fraction(1, 10),
    "list": STORED_RATES.tolist().__getitem__,
    "array": STORED_RATES.__getitem__,
    "integer overflow": lambda t: 1 / 2 ** (t // 10),
    "reduction": lambda t: t / np.max([np.max(t), 1000]),
    "float32": lambda t: np.asarray(t / 7, np.float32),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_table_equals_scalar_calls_wherever_it_is_split(name):
    function = FUNCTIONS[name]
    rates = RateTable(function, 1).compute_rates(0, 5000)
    assert_allclose(rates, [float(function(t)) for t in range(5000)], rtol=1e-14)
    parts = [RateTable(function, 1).compute_rates(start, 125) for start in range(0, 5000, 125)]
    assert_array_equal(np.concatenate(parts), rates)


def test_vectorized_function_takes_few_calls_and_stays_near_the_run():
    max_updates = []

    def compute_rate(t):
        max_updates.append(np.max(t))
        return 1 / (1 + t)

    RateTable(compute_rate, 1).compute_rates(0, 200_000)
    assert len(max_updates) < 400
    assert max(max_updates) < 2 * 200_000


def test_change_to_the_function_takes_effect_within_a_page():
    scale = [1.0]
    table = RateTable(lambda t: scale[0] / t, 1)
    table.compute_rates(300, 10)
    scale[0] = 0.5
    assert_array_equal(table.compute_rates(310, 10), 0.5 / np.arange(310, 320))


def test_error_beyond_the_required_updates_only_ends_the_table():
    table = RateTable(lambda t: (400 - t) / 400, 1)
    assert table.compute_rates(390, 1, 100).size == 11
    with pytest.raises(ValueError, match=r"at least 0, but is -0\.0025 for update 401"):
        table.compute_rates(390, 12, 100)


@pytest.mark.parametrize(
    ("value", "error"),
    [(value, ValueError) for value in (math.nan, math.inf, -1)]
    + [(value, TypeError) for value in (None, "0.1", True, 1j, [0.1], np.ones(2))],
)
def test_invalid_rate_names_its_update(value, error):
    table = RateTable(lambda t: value if t == 300 else 0.1, 1)
    with pytest.raises(error, match=r"learning_rate must .* for update 300"):
        table.compute_rates(0, 400)


def test_exception_of_the_function_names_its_update():
    with pytest.raises(ZeroDivisionError, match=r"learning_rate\(0\)"):
        RateTable(lambda t: 1 / t, 1).compute_rates(0, 1)


def test_omitted_function_asks_for_the_original():
    with pytest.raises(ValueError, match=r"function warm_up.* pass a method with that function"):
        fastgd.minimize(lambda x: x**2, 1.0, method=fastgd.Batch(OmittedFunction("warm_up")))


def test_label_names_the_function():
    assert fastgd.SGD(math.sqrt, "adam").label == "adam, rate sqrt"
    assert fastgd.SGD(fastgd.CosineDecay(0.1)).label == "rate CosineDecay"


def test_schedule_class_is_rejected():
    with pytest.raises(TypeError, match="learning_rate must be a number"):
        fastgd.SGD(fastgd.CosineDecay)
