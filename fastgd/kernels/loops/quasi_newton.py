"""Vector kernels of the quasi-Newton solver: the L-BFGS two-loop recursion and the duality gap."""

from typing import NamedTuple

from fastgd.kernels.linalg.dense import add_scaled, dot
from fastgd.kernels.model.penalties import Penalty
from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array, lane_slice
from fastgd.runtime.simd import (
    LANES,
    broadcast_scalar,
    make_prefix_mask,
    max_lanes,
    maximum,
    sqrt,
    sum_lanes,
    where,
)


@kernel
def compute_min_subgradient(penalty: Penalty, theta: Array, gradient: Array, out: Array) -> None:
    """Write the objective's minimum-norm subgradient to `out`."""
    for k in range(theta.shape[0]):
        for j in range(0, theta.shape[1], LANES):
            lanes = lane_slice(j)
            out[k][lanes] = penalty.compute_min_subgradient(
                theta[k][lanes], gradient[k][lanes], lanes
            )


@kernel
def estimate_score_magnitude(theta: Array, mean_squares: Array) -> float:
    """Return the summed magnitudes of a typical score's terms, which set its rounding error."""
    magnitudes = broadcast_scalar(0.0)
    for k in range(theta.shape[0]):
        for j in range(0, theta.shape[1], LANES):
            magnitudes += abs(theta[k][lane_slice(j)]) * sqrt(mean_squares[lane_slice(j)])
    return sum_lanes(magnitudes)


@kernel
def compute_duality_gap(
    penalty: Penalty,
    theta: Array,
    gradient: Array,
    mean_squares: Array,
    gradient_tolerance: float,
    column_count: int,
    max_l1_penalty: float,
) -> float:
    """Return the features' part of the duality gap.

    Each gradient entry may be off by `gradient_tolerance` times its column's root mean square. The
    L1 penalty at the optimum is at most `max_l1_penalty`, which bounds the decrease that an
    unbounded weight could give.
    """
    gaps = excesses = broadcast_scalar(0.0)
    for k in range(theta.shape[0]):
        for j in range(0, column_count, LANES):
            lanes, is_feature = lane_slice(j), make_prefix_mask(column_count - j)
            gradient_error = gradient_tolerance * sqrt(mean_squares[lanes])
            low_gap, low_excess = penalty.compute_fenchel_young_gap(
                theta[k][lanes], gradient[k][lanes] - gradient_error, lanes
            )
            high_gap, high_excess = penalty.compute_fenchel_young_gap(
                theta[k][lanes], gradient[k][lanes] + gradient_error, lanes
            )
            gaps += where(is_feature, maximum(low_gap, high_gap), 0.0)
            excesses = maximum(where(is_feature, maximum(low_excess, high_excess), 0.0), excesses)
    excess = max_lanes(excesses)
    return sum_lanes(gaps) + (max_l1_penalty * excess if excess > 0.0 else 0.0)


class CurvaturePairs(NamedTuple):
    """Ring buffer of L-BFGS pairs: flattened steps s and their gradient changes y."""

    steps: Array
    gradient_changes: Array
    products: Array  # Row 0 holds s'y; row 1 holds the first loop's coefficients.


@kernel
def store_pair(
    pairs: CurvaturePairs,
    slot: int,
    penalty: Penalty,
    old_theta: Array,
    new_theta: Array,
    old_gradient: Array,
    new_gradient: Array,
    may_fix_weights: bool,
) -> float:
    """Store the pair for the step from `old_theta` to `new_theta`, and return s'y.

    If a bound or L1 `may_fix_weights`, y is zeroed for the weights that did not move.
    """
    products, width = broadcast_scalar(0.0), old_theta.shape[1]
    for k in range(old_theta.shape[0]):
        for j in range(0, width, LANES):
            lanes, flat_lanes = lane_slice(j), lane_slice(k * width + j)
            s = new_theta[k][lanes] - old_theta[k][lanes]
            y = new_gradient[k][lanes] - old_gradient[k][lanes] + penalty.l2[lanes] * s
            pairs.steps[slot][flat_lanes] = s
            pairs.gradient_changes[slot][flat_lanes] = (
                where(s == 0.0, 0.0, y) if may_fix_weights else y
            )
            products += s * y
    pairs.products[0, slot] = sum_lanes(products)
    return sum_lanes(products)


@kernel
def run_first_loop(pairs: CurvaturePairs, newest_slot: int, pair_count: int, x: Array) -> None:
    """Apply the first loop of the two-loop recursion (Nocedal, 1980) to x, in place."""
    for age in range(pair_count):
        slot = (newest_slot - age) % pairs.steps.shape[0]
        pairs.products[1, slot] = dot(pairs.steps[slot], x) / pairs.products[0, slot]
        add_scaled(x, -pairs.products[1, slot], pairs.gradient_changes[slot])


@kernel
def run_second_loop(pairs: CurvaturePairs, newest_slot: int, pair_count: int, x: Array) -> None:
    """Apply the second loop of the two-loop recursion to x, in place."""
    for age in range(pair_count - 1, -1, -1):
        slot = (newest_slot - age) % pairs.steps.shape[0]
        beta = dot(pairs.gradient_changes[slot], x) / pairs.products[0, slot]
        add_scaled(x, pairs.products[1, slot] - beta, pairs.steps[slot])
