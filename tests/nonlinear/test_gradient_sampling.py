"""Descent directions at kinks of the objective and of the constraints."""

import math

import numpy as np
import pytest

from fastgd.api.functions import make_user_function
from fastgd.data.constraints import parse_constraints
from fastgd.nonlinear.constraint_set import ConstraintSet
from fastgd.nonlinear.gradient_sampling import find_descent_direction
from fastgd.nonlinear.start_points import as_bounds_array

VERTEX = np.array([1.0, 0.0, 0.0])


def measure_slack(x):
    return 1 - np.abs(x).sum()


def compute_loss(x, coefficients, kink_weight):
    return coefficients @ x + kink_weight * np.abs(x[1] - x[2])


@pytest.mark.parametrize(
    ("coefficients", "kink_weight", "is_minimum"),
    [
        ([-1, 0.9, -0.9], 0, True),
        ([-1, 1.1, 0.5], 0, False),
        ([-1, 1.5, 0.3], 5, True),
        ([-1, 1.5, 0.7], 5, False),
    ],
)
def test_finds_a_direction_unless_the_vertex_is_a_minimum(coefficients, kink_weight, is_minimum):
    args, bounds = (np.array(coefficients), float(kink_weight)), as_bounds_array(None, 3)
    function = make_user_function(compute_loss, args, VERTEX, VERTEX, bounds)
    parsed = parse_constraints({"type": "ineq", "fun": measure_slack}, 3)
    constraints = ConstraintSet(parsed, None, VERTEX, bounds, math.inf, is_scalar=False)
    direction = find_descent_direction(function, constraints, VERTEX, np.ones(3), np.ones(4))
    assert (direction is None) == is_minimum
    if not is_minimum:
        point = VERTEX + 0.01 * direction
        assert measure_slack(point) > -1e-6
        assert compute_loss(point, *args) < compute_loss(VERTEX, *args) - 1e-4
